//! Source changes that briefly put two rows under one projection key: moves between tables, and key shifts such as
//! `UPDATE t SET id = id + 1`. docs/keys.md describes both.

use serde_json::{Value, json};

use super::dice::one_in;
use super::source::{IDS, Row, Source, Table, after_image, with};

pub const HOMES: i64 = 3;

/// Every row has a `home` column, which a move changes. The layout says what that column means.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Layout {
    /// The column is unused.
    Plain,
    /// The column identifies the row's table, among several that share a topic.
    Tables,
    /// As `Tables`, and Debezium's topic router has added the table to the record key.
    Routed,
    /// The column is part of the primary key, but not of the projection's key.
    WideKey,
}

impl Table {
    /// Which of the projection's tables has the row, if there are several.
    pub fn home(&self, row: &Row) -> Option<i64> {
        row["home"].as_i64().filter(|_| matches!(self.layout, Layout::Tables | Layout::Routed))
    }

    /// The source's primary key, as it appears in a key update's headers.
    pub fn primary_key(&self, row: &Row) -> Value {
        let mut key = self.key(row);
        if self.layout == Layout::WideKey {
            key["home"] = row["home"].clone();
        }
        key
    }

    pub fn record_key(&self, row: &Row) -> Value {
        let mut key = self.primary_key(row);
        if self.layout == Layout::Routed {
            key["__dbz__physicalTableIdentifier"] = format!("source.home{}", row["home"]).into();
        }
        key
    }
}

impl Source {
    /// Changes a row's `home` in one transaction: a key update under `WideKey`, otherwise a move to another table.
    pub fn move_home(&mut self, table: usize, old: &Row, toast: bool) {
        let home = (old["home"].as_i64().unwrap() + fastrand::i64(1..HOMES)) % HOMES;
        let new = with(old, json!({"home": home}));
        if self.tables[table].layout == Layout::WideKey {
            return self.update_key(table, old, new, toast);
        }
        self.begin();
        let is_created_first = one_in(3);
        for creates in [is_created_first, !is_created_first] {
            if creates {
                self.emit(table, &new, Some(("c", Value::Null, after_image(old, &new, false))), None);
            } else {
                self.emit(table, old, Some(("d", self.tables[table].key(old), Value::Null)), None);
                self.emit(table, old, None, None);
            }
            self.step();
        }
        self.tables[table].rows.retain(|row| row != old);
        self.tables[table].add(new);
    }

    /// Rotates or swaps the ids under a deferred constraint, for which PostgreSQL must send whole old rows. With
    /// `is_one_record` a key update is a single `u`, under its new key.
    pub fn shift(&mut self, table: usize, is_one_record: bool) {
        let (first, swaps) = (fastrand::i64(1..=IDS), one_in(3));
        let next = |id: i64| id % IDS + 1;
        let shifted = |id: i64| match () {
            () if !swaps || id == first => next(id),
            () if id == next(first) => first,
            () => id,
        };
        let mut olds = self.tables[table].rows.clone();
        olds.retain(|row| row["id"] != shifted(row["id"].as_i64().unwrap()));
        fastrand::shuffle(&mut olds);
        self.tables[table].rows.retain(|row| !olds.contains(row));
        self.tables[table].deleted.extend(olds.clone());
        self.begin();
        for old in olds {
            let mut new = with(&old, json!({"id": shifted(old["id"].as_i64().unwrap())}));
            let [from, to] = [&old, &new].map(|row| self.tables[table].primary_key(row));
            if is_one_record {
                self.emit(table, &new, Some(("u", old.clone().into(), new.clone().into())), None);
                let old_id = self.tables[table].id(&old);
                self.events.last_mut().unwrap().old_id = old_id;
            } else {
                let header = Some(("__debezium.newkey", to));
                self.emit(table, &old, Some(("d", old.clone().into(), Value::Null)), header.clone());
                self.emit(table, &old, None, header);
                let header = Some(("__debezium.oldkey", from));
                self.emit(table, &new, Some(("c", Value::Null, new.clone().into())), header);
            }
            self.step();
            // Sometimes updates the shifted row, while another row may still have the same key.
            if one_in(4) {
                let before = new.clone();
                new = with(&new, json!({"note": fastrand::i64(0..1_000)}));
                self.emit(table, &new, Some(("u", before.into(), new.clone().into())), None);
                self.step();
            }
            self.tables[table].add(new);
        }
    }
}
