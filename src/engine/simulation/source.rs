//! The simulated PostgreSQL: tables that change at random, and the Debezium messages for those changes. The messages
//! queue in `Source::events` until `connector` sends them. `oracle` computes the expected result from the tables.

use serde_json::{Map, Value, json};

use super::dice::{one_in, pick};
use super::hazard::Hazard;
use super::keys::{HOMES, Layout};
use super::whole::Journal;
use crate::base::clock;
use crate::kafka::Message;
use crate::pipeline::Projection;

pub type Row = Map<String, Value>;

pub const PLACEHOLDER: &str = "__debezium_unavailable_value";
pub const IDS: i64 = 4;
const CODES: i64 = 5;

#[derive(Clone)]
pub struct Table {
    pub projection: Projection,
    pub layout: Layout,
    pub rows: Vec<Row>,
    /// The last row of each key that has been deleted since the last truncate, and not used again.
    pub deleted: Vec<Row>,
}

/// One message, as the connector would send it.
#[derive(Clone)]
pub struct Event {
    pub table: usize,
    /// The `_id` of the row's document; null for a truncate.
    pub id: Value,
    /// The row's old `_id`, if this message is a key update in a single record. Otherwise null.
    pub old_id: Value,
    /// The row's physical table, if the projection has several. See `Table::home`.
    pub home: Option<i64>,
    /// The raw value of the row's `home` column, under any `Layout`. It distinguishes rows that share an `_id`.
    pub holder: Option<i64>,
    /// The number of its transaction or snapshot. Unlike the LSN, it always gives the true order.
    pub serial: usize,
    /// Debezium's `source.snapshot`, if this is a snapshot's row.
    pub snapshot: Option<&'static str>,
    pub message: Message,
}

#[derive(Default)]
pub struct Source {
    pub tables: Vec<Table>,
    /// Every event so far, in order, like a write-ahead log.
    pub events: Vec<Event>,
    pub serial: usize,
    /// Debezium's `source` block for the current change, without the table name.
    pub source_block: Value,
    /// The amounts subtracted from LSNs after failovers, and added to times after failovers and snapshots.
    lsn_shift: i64,
    time_shift: i64,
    overlaps: bool,
    /// While set, changes produce no events, as if the connector had missed them.
    pub is_blackout: bool,
    /// Set once the connector provides transaction metadata. A transaction may then have several changes.
    pub journal: Option<Journal>,
    /// A restarted connector re-sends no event before this index. Snapshots and failovers advance it.
    pub resend_floor: usize,
}

impl Table {
    pub fn key(&self, row: &Row) -> Value {
        self.projection.key.iter().map(|column| (column.clone(), row[column].clone())).collect()
    }

    pub fn id(&self, row: &Row) -> Value {
        match &self.projection.key[..] {
            [column] => row[column].clone(),
            _ => self.key(row),
        }
    }

    fn place(&self, row: &Row) -> Option<usize> {
        self.rows.iter().position(|other| self.projection.key.iter().all(|column| other[column] == row[column]))
    }

    pub fn add(&mut self, row: Row) {
        self.deleted.retain(|other| self.projection.key.iter().any(|column| other[column] != row[column]));
        self.rows.push(row);
    }

    /// A random value for the unique column `code`. If a row has it already, null, which any number of rows may have.
    fn free_code(&self) -> Value {
        let code = json!(fastrand::i64(1..=CODES));
        if self.rows.iter().any(|row| row["code"] == code) { Value::Null } else { code }
    }
}

fn reference() -> Value {
    if one_in(6) { Value::Null } else { fastrand::i64(1..=IDS).into() }
}

pub fn with(row: &Row, changes: Value) -> Row {
    row.clone().into_iter().chain(changes.as_object().cloned().unwrap_or_default()).collect()
}

fn bytes(value: &Value) -> Vec<u8> {
    serde_json::to_vec(value).unwrap()
}

impl Source {
    pub fn new(projections: &[Projection]) -> Self {
        let tables = projections.iter().map(|projection| Table {
            projection: projection.clone(),
            layout: Layout::Plain,
            rows: Vec::new(),
            deleted: Vec::new(),
        });
        Self { tables: tables.collect(), ..Self::default() }
    }

    /// Begins a transaction. As in Debezium's PostgreSQL connector, `sequence` starts with the previous commit's LSN.
    pub fn begin(&mut self) {
        if self.is_in_transaction() {
            return self.step();
        }
        self.next_position();
        self.open();
    }

    /// The LSN of the commit before the transaction with this serial.
    pub fn commit_lsn(&self, serial: usize) -> i64 {
        10_000_000 + serial as i64 * 1_000 - self.lsn_shift
    }

    fn next_position(&mut self) {
        self.serial += 1;
        let (serial, time) = (self.serial as i64, 1_000 + clock::exact().timestamp_millis() + self.time_shift);
        let commit = self.commit_lsn(self.serial);
        let lsn = commit + serial - if self.overlaps { fastrand::i64(0..4) * 1_000 } else { 0 };
        let sequence = format!("[\"{commit}\",\"{lsn}\"]");
        self.source_block = json!({"name": "source", "lsn": lsn, "sequence": sequence, "txId": serial, "ts_ms": time, "snapshot": "false"});
    }

    /// Advances the LSN for the transaction's next change.
    pub fn step(&mut self) {
        let lsn = self.source_block["lsn"].as_i64().unwrap() + 1;
        let (commit, _) = self.source_block["sequence"].as_str().unwrap().split_once(',').unwrap();
        (self.source_block["sequence"], self.source_block["lsn"]) = (format!("{commit},\"{lsn}\"]").into(), lsn.into());
    }

    pub fn fail_over(&mut self) {
        self.lsn_shift += 500_000;
        self.time_shift += 1_000;
        self.resend_floor = self.events.len();
    }

    /// Whether one of the table's messages is half of a key update, and one has left out an unchanged value.
    pub fn has_key_updates_and_omitted_values(&self, table: usize) -> bool {
        let events = || self.events.iter().filter(|event| event.table == table);
        let mut values = events().flat_map(|event| &event.message.value);
        events().any(|event| !event.message.headers.is_empty() || !event.old_id.is_null())
            && values.any(|value| String::from_utf8_lossy(value).contains(PLACEHOLDER))
    }

    /// Truncates the physical table that has the row `member`.
    pub fn truncate(&mut self, table: usize, member: &Row) {
        let of = self.tables[table].clone();
        self.tables[table].rows.retain(|row| of.home(row) != of.home(member));
        self.tables[table].deleted.retain(|row| of.home(row) != of.home(member));
        self.begin();
        self.emit(table, member, Some(("t", Value::Null, Value::Null)), None);
    }

    /// Emits every row of these tables, with Debezium's snapshot markers. Returns false if the tables are empty.
    pub fn snapshot(&mut self, tables: &[usize]) -> bool {
        self.commit();
        let overlaps = std::mem::take(&mut self.overlaps);
        self.time_shift += 1;
        self.next_position();
        (self.overlaps, self.time_shift) = (overlaps, self.time_shift + 1);
        let rows_of = |&table: &usize| self.tables[table].rows.iter().map(move |row| (table, row.clone()));
        let mut rows: Vec<_> = tables.iter().flat_map(rows_of).collect();
        let homes = self.tables.clone();
        let name = |(table, row): &(usize, Row)| (*table, homes[*table].home(row));
        rows.sort_by_key(name);
        for (place, own @ (table, row)) in rows.iter().enumerate() {
            let is_other = |other: Option<&(usize, Row)>| other.is_none_or(|other| name(other) != name(own));
            let marker = match () {
                () if place + 1 == rows.len() => "last",
                () if place == 0 => "first",
                () if is_other(rows.get(place + 1)) => "last_in_data_collection",
                () if is_other(rows.get(place - 1)) => "first_in_data_collection",
                () => "true",
            };
            self.source_block["snapshot"] = marker.into();
            self.emit(*table, row, Some(("r", Value::Null, row.clone().into())), None);
            self.events.last_mut().unwrap().snapshot = Some(marker);
        }
        self.resend_floor = self.events.len();
        !rows.is_empty()
    }

    /// Makes a few changes that the connector misses, then takes a snapshot. An empty table first gets a row, because
    /// its snapshot would have no record.
    pub fn black_out(&mut self) {
        self.commit();
        self.is_blackout = true;
        (0..fastrand::usize(1..=4)).for_each(|_| _ = self.change(&[]));
        let all = Vec::from_iter(0..self.tables.len());
        all.iter().for_each(|table| self.fill(*table));
        self.commit();
        self.is_blackout = false;
        self.snapshot(&all);
    }

    /// Gives an empty table a row.
    pub fn fill(&mut self, table: usize) {
        if self.tables[table].rows.is_empty() {
            self.insert(table, self.row(table));
        }
    }

    /// Makes one random change, and returns the hazard that it exercised, if any.
    pub fn change(&mut self, hazards: &[Hazard]) -> Option<Hazard> {
        if self.is_in_transaction() && one_in(3) {
            self.commit();
        }
        let (table, toast) = (fastrand::usize(..self.tables.len()), hazards.contains(&Hazard::Toast));
        self.overlaps |= hazards.contains(&Hazard::Overlap);
        let key = json!({"id": fastrand::i64(1..=IDS), "part": fastrand::i64(1..=2)});
        let new = with(&self.row(table), key.clone());
        let is_free = self.tables[table].place(&new).is_none();
        let Some(old) = fastrand::choice(&self.tables[table].rows).cloned().filter(|_| !is_free || one_in(2)) else {
            self.insert(table, new);
            return None;
        };
        if self.tables[table].layout != Layout::Plain && one_in(3) {
            self.move_home(table, &old, toast);
            return Some(Hazard::Move);
        }
        if hazards.contains(&Hazard::KeyShift) && one_in(5) {
            // A single-record key update goes to the new key's partition. The service can order it against the old
            // key's records only if no partition lacks records, so it is not combined with a connector crash.
            let is_one_record =
                self.tables[table].layout == Layout::Plain && !hazards.contains(&Hazard::ConnectorCrash);
            self.shift(table, is_one_record && table % 2 == 0);
            return Some(Hazard::KeyShift);
        }
        let changes = match fastrand::u8(..12) {
            0..=3 if is_free && hazards.contains(&Hazard::KeyUpdate) => {
                self.update_key(table, &old, with(&old, key), toast);
                return Some(Hazard::KeyUpdate);
            }
            4 if hazards.contains(&Hazard::Truncate) => {
                self.truncate(table, &old);
                return Some(Hazard::Truncate);
            }
            5 | 6 => {
                self.delete(table, &old, None);
                if one_in(2) {
                    self.insert(table, with(&self.row(table), json!({"id": old["id"], "part": old["part"]})));
                }
                return None;
            }
            // One statement under a deferred constraint: after its first message, two rows have the same code.
            7 | 8 if hazards.contains(&Hazard::Unique) => {
                let other = pick(&self.tables[table].rows);
                self.update(table, with(&old, json!({"code": other["code"]})), toast);
                self.update(table, with(&other, json!({"code": old["code"]})), toast);
                return Some(Hazard::Unique);
            }
            _ => {
                let column = pick(&["a", "a", "b", "code", "text", "extra", "note"]);
                json!({column: new[column]})
            }
        };
        self.update(table, with(&old, changes), toast);
        fastrand::choice([Hazard::Toast, Hazard::Overlap]).filter(|hazard| hazards.contains(hazard))
    }

    /// A new random row with the key 1. Its `text` and `note` come from the serial, so that a stale value shows.
    pub fn row(&self, table: usize) -> Row {
        let (code, text) = (self.tables[table].free_code(), format!("text {}", self.serial));
        let row = json!({"id": 1, "part": 1, "a": reference(), "b": reference(), "code": code, "text": text, "extra": text, "note": self.serial});
        let home = if self.tables[table].layout == Layout::Plain { 0 } else { fastrand::i64(0..HOMES) };
        with(&with(&Row::new(), row), json!({"home": home}))
    }

    pub fn insert(&mut self, table: usize, row: Row) {
        self.begin();
        self.emit(table, &row, Some(("c", Value::Null, row.clone().into())), None);
        self.tables[table].add(row);
    }

    pub fn update(&mut self, table: usize, row: Row, toast: bool) {
        let place = self.tables[table].place(&row).unwrap();
        let old = std::mem::replace(&mut self.tables[table].rows[place], row.clone());
        self.begin();
        self.emit(table, &row, Some(("u", Value::Null, after_image(&old, &row, toast))), None);
    }

    /// A delete and a tombstone. `before` has the key and made-up values, as under the default replica identity.
    pub fn delete(&mut self, table: usize, row: &Row, new_key: Option<Value>) {
        let place = self.tables[table].place(row).unwrap();
        let last = self.tables[table].rows.remove(place);
        self.tables[table].deleted.push(last);
        self.begin();
        let before = with(&with(&Row::new(), json!({"a": 0, "b": 0, "text": ""})), self.tables[table].key(row));
        let header = new_key.map(|key| ("__debezium.newkey", key));
        self.emit(table, row, Some(("d", before.into(), Value::Null)), header.clone());
        self.emit(table, row, None, header);
    }

    pub fn update_key(&mut self, table: usize, old: &Row, new: Row, toast: bool) {
        self.delete(table, old, Some(self.tables[table].primary_key(&new)));
        let header = ("__debezium.oldkey", self.tables[table].primary_key(old));
        self.emit(table, &new, Some(("c", Value::Null, after_image(old, &new, toast))), Some(header));
        self.tables[table].add(new);
    }

    /// Appends an event. `body` is Debezium's `op`, `before` and `after`, or `None` for a tombstone.
    pub fn emit(&mut self, table: usize, row: &Row, body: Option<(&str, Value, Value)>, header: Option<(&str, Value)>) {
        if self.is_blackout {
            return;
        }
        let (home, mut source) = (self.tables[table].home(row), self.source_block.clone());
        let name = self.tables[table].projection.name.clone() + &home.map_or(String::new(), |home| format!("_{home}"));
        let (label, of) = (if body.is_some() { self.label(&name) } else { Value::Null }, &self.tables[table]);
        source["table"] = name.into();
        // For a truncate, `row` only identifies the table. The record has no key.
        let row = Some(row).filter(|_| !matches!(body, Some(("t", ..))));
        let envelope = |(op, before, after)| json!({"before": before, "after": after, "source": source, "op": op, "transaction": label});
        let message = Message {
            key: row.map(|row| bytes(&of.record_key(row))),
            value: body.map(|body| bytes(&envelope(body))),
            headers: header.into_iter().map(|(name, key)| (name.to_owned(), bytes(&key))).collect(),
        };
        self.events.push(Event {
            table,
            id: row.map_or(Value::Null, |row| of.id(row)),
            old_id: Value::Null,
            home,
            holder: row.and_then(|row| row["home"].as_i64()),
            serial: self.serial,
            snapshot: None,
            message,
        });
    }
}

pub fn after_image(old: &Row, new: &Row, toast: bool) -> Value {
    let unchanged = ["text", "extra"].into_iter().filter(|column| toast && old[*column] == new[*column]);
    with(new, unchanged.map(|column| (column, PLACEHOLDER)).collect()).into()
}
