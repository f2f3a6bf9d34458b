//! The source database: tables that change at random, and the Debezium messages that PostgreSQL's changes become.

use serde_json::{Map, Value, json};

use super::dice::{one_in, pick};
use super::hazard::Hazard;
use crate::decode::Message;
use crate::pipeline::Projection;

pub type Row = Map<String, Value>;

const PLACEHOLDER: &str = "__debezium_unavailable_value";
const IDS: i64 = 4;
const CODES: i64 = 5;

pub struct Table {
    pub projection: Projection,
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
    pub lsn: usize,
    pub message: Message,
}

pub struct Source {
    pub tables: Vec<Table>,
    /// The write-ahead log.
    pub events: Vec<Event>,
    lsn: usize,
}

impl Table {
    fn key(&self, row: &Row) -> Value {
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

    fn add(&mut self, row: Row) {
        self.deleted.retain(|other| self.projection.key.iter().any(|column| other[column] != row[column]));
        self.rows.push(row);
    }

    /// Null, which any number of rows may have, if the code drawn is taken.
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
            rows: Vec::new(),
            deleted: Vec::new(),
        });
        Self { tables: tables.collect(), events: Vec::new(), lsn: 0 }
    }

    /// Makes one random change, and returns the hazard that it was, if any.
    pub fn change(&mut self, hazards: &[Hazard]) -> Option<Hazard> {
        let (table, toast) = (fastrand::usize(..self.tables.len()), hazards.contains(&Hazard::Toast));
        let key = json!({"id": fastrand::i64(1..=IDS), "part": fastrand::i64(1..=2)});
        let new = with(&self.row(table), key.clone());
        let is_free = self.tables[table].place(&new).is_none();
        let Some(old) = fastrand::choice(&self.tables[table].rows).cloned().filter(|_| !is_free || one_in(2)) else {
            self.insert(table, new);
            return None;
        };
        let changes = match fastrand::u8(..12) {
            0..=3 if is_free && hazards.contains(&Hazard::KeyUpdate) => {
                self.update_key(table, &old, with(&old, key), toast);
                return Some(Hazard::KeyUpdate);
            }
            4 if hazards.contains(&Hazard::Truncate) => {
                self.tables[table].rows.clear();
                self.tables[table].deleted.clear();
                self.lsn += 1;
                self.log(table, None, Some(("t", Value::Null, Value::Null)), None);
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
                let column = pick(&["a", "a", "b", "code", "text", "note"]);
                json!({column: new[column]})
            }
        };
        self.update(table, with(&old, changes), toast);
        toast.then_some(Hazard::Toast)
    }

    /// A row that no other has been like.
    pub fn row(&self, table: usize) -> Row {
        let (code, text) = (self.tables[table].free_code(), format!("text {}", self.lsn));
        let row = json!({"id": 1, "part": 1, "a": reference(), "b": reference(), "code": code, "text": text, "note": self.lsn});
        with(&Row::new(), row)
    }

    pub fn insert(&mut self, table: usize, row: Row) {
        self.lsn += 1;
        self.log(table, Some(&row), Some(("c", Value::Null, row.clone().into())), None);
        self.tables[table].add(row);
    }

    pub fn update(&mut self, table: usize, row: Row, toast: bool) {
        let place = self.tables[table].place(&row).unwrap();
        let old = std::mem::replace(&mut self.tables[table].rows[place], row.clone());
        self.lsn += 1;
        self.log(table, Some(&row), Some(("u", Value::Null, image(&old, &row, toast))), None);
    }

    /// A delete and a tombstone. `before` has the key and made-up values, as under the default replica identity.
    pub fn delete(&mut self, table: usize, row: &Row, new_key: Option<Value>) {
        let place = self.tables[table].place(row).unwrap();
        let last = self.tables[table].rows.remove(place);
        self.tables[table].deleted.push(last);
        self.lsn += 1;
        let before = with(&with(&Row::new(), json!({"a": 0, "b": 0, "text": ""})), self.tables[table].key(row));
        let header = new_key.map(|key| ("__debezium.newkey", key));
        self.log(table, Some(row), Some(("d", before.into(), Value::Null)), header.clone());
        self.log(table, Some(row), None, header);
    }

    fn update_key(&mut self, table: usize, old: &Row, new: Row, toast: bool) {
        self.delete(table, old, Some(self.tables[table].key(&new)));
        let header = ("__debezium.oldkey", self.tables[table].key(old));
        self.log(table, Some(&new), Some(("c", Value::Null, image(old, &new, toast))), Some(header));
        self.tables[table].add(new);
    }

    fn log(
        &mut self,
        table: usize,
        row: Option<&Row>,
        body: Option<(&str, Value, Value)>,
        header: Option<(&str, Value)>,
    ) {
        let (of, lsn) = (&self.tables[table], self.lsn);
        let envelope =
            |(op, before, after)| json!({"before": before, "after": after, "source": {"lsn": lsn}, "op": op});
        let message = Message {
            key: row.map(|row| bytes(&of.key(row))),
            value: body.map(|body| bytes(&envelope(body))),
            headers: header.into_iter().map(|(name, key)| (name.to_owned(), bytes(&key))).collect(),
        };
        self.events.push(Event { table, id: row.map_or(Value::Null, |row| of.id(row)), lsn, message });
    }
}

fn image(old: &Row, new: &Row, toast: bool) -> Value {
    if toast && old["text"] == new["text"] { with(new, json!({"text": PLACEHOLDER})) } else { new.clone() }.into()
}
