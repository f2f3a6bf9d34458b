//! The source tables that feed one projection: which table a record belongs to, and their renames and truncates.

use bson::Bson;
use serde::{Deserialize, Deserializer, Serialize};

use super::is_default;
use super::row::Version;
use crate::decode::Source;
use crate::kafka::slot_of;

/// The most tables, and the most truncates, that a checkpoint remembers. The oldest are forgotten.
const MAX_TABLES: usize = 128;

/// In these comparisons a missing field matches anything: format 1 stored neither table nor record key, and a tombstone
/// names no table.
impl Version {
    pub fn topic(&self) -> i32 {
        slot_of(self.partition)
    }

    pub fn is_same_table(&self, other: &Self) -> bool {
        let agree = |a: Option<i64>, b: Option<i64>| a.zip(b).is_none_or(|(a, b)| a == b);
        self.topic() == other.topic()
            && agree(self.source.table, other.source.table)
            && agree(self.source.shard, other.source.shard)
    }

    /// Whether the record keys agree in the columns that the projection's key lacks. Record keys with different
    /// columns, as after a change of the primary key, cannot be compared and count as equal.
    pub fn is_same_record_key(&self, other: &Self) -> bool {
        let both = self.source.rest.zip(other.source.rest);
        both.is_none_or(|(a, b)| a == b || Source::split(a).0 != Source::split(b).0)
    }

    /// Whether two records with one projection key are about the same source row. Always true across epochs.
    pub fn is_same_row(&self, other: &Self) -> bool {
        self.is_same_table(other) && self.is_same_record_key(other) || self.epoch != other.epoch
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Table {
    /// As in `Source::table`.
    id: i64,
    name: String,
    /// The times of the table's first and last records, in microseconds.
    first: i64,
    last: i64,
    /// The tables whose rows this table has updated, which are taken for its former names.
    #[serde(default, skip_serializing_if = "is_default")]
    formerly: Vec<i64>,
}

/// The tables that records have come from.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Tables(Vec<Table>);

impl Tables {
    fn get(&self, id: Option<i64>) -> Option<&Table> {
        self.0.iter().find(|table| Some(table.id) == id)
    }

    pub fn name(&self, id: Option<i64>) -> Option<&str> {
        self.get(id).map(|table| &*table.name).filter(|name| !name.is_empty())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|table| &*table.name)
    }

    /// Notes the time of a record. Returns false if its table is unknown, and must be added with `add`.
    pub fn note(&mut self, record: &Version) -> bool {
        let Some(id) = record.source.table else { return true };
        let Some(table) = self.0.iter_mut().find(|table| table.id == id) else { return false };
        (table.first, table.last) = (table.first.min(time(record)), table.last.max(time(record)));
        true
    }

    pub fn add(&mut self, record: &Version, name: String) {
        if self.0.len() >= MAX_TABLES {
            self.0.sort_by_key(|table| table.last);
            self.0.remove(0);
        }
        let (first, last, name) = (time(record), time(record), format!("{name:.200}"));
        self.0.extend(record.source.table.map(|id| Table { id, name, first, last, formerly: Vec::new() }));
    }

    pub fn merge(&mut self, other: &Self) {
        for theirs in &other.0 {
            match self.0.iter_mut().find(|table| table.id == theirs.id) {
                Some(table) => {
                    (table.first, table.last) = (table.first.min(theirs.first), table.last.max(theirs.last));
                    if table.name.is_empty() {
                        table.name.clone_from(&theirs.name);
                    }
                }
                None => self.0.push(theirs.clone()),
            }
            theirs.formerly.iter().for_each(|old| self.note_rename(*old, theirs.id));
        }
    }

    pub fn note_rename(&mut self, old: i64, new: i64) {
        // The new table's records are in other partitions, whose checkpoints have its name and times.
        if self.get(Some(new)).is_none() {
            self.0.push(Table { id: new, name: String::new(), first: i64::MAX, last: i64::MIN, formerly: Vec::new() });
        }
        if let Some(table) = self.0.iter_mut().find(|table| table.id == new && !table.formerly.contains(&old)) {
            table.formerly.push(old);
        }
    }

    /// Whether one connector sent a record of `old` after its first of `new`. Then they are two tables, not a rename.
    pub fn overlap(&self, old: Option<i64>, new: Option<i64>) -> bool {
        let both = self.get(old).zip(self.get(new));
        both.is_some_and(|(old, new)| Source::split(old.id).0 == Source::split(new.id).0 && old.last > new.first)
    }

    /// A table's earlier names.
    pub fn formerly(&self, id: Option<i64>) -> Vec<i64> {
        let (mut found, mut next) = (Vec::from_iter(id), 0);
        while let Some(&new) = found.get(next) {
            for &old in self.get(Some(new)).iter().flat_map(|table| &table.formerly) {
                if !found.contains(&old) && !self.overlap(Some(old), Some(new)) {
                    found.push(old);
                }
            }
            next += 1;
        }
        found.into_iter().skip(1).collect()
    }

    pub fn is_renamed(&self, old: &Version, new: &Version) -> bool {
        old.source.table.is_some_and(|old| self.formerly(new.source.table).contains(&old))
    }

    /// The name of any known table that is neither `id` nor one of its former names.
    pub fn other_than(&self, id: Option<i64>) -> Option<&str> {
        let formerly = self.formerly(id);
        self.0.iter().find(|table| Some(table.id) != id && !formerly.contains(&table.id)).map(|table| &*table.name)
    }
}

fn time(record: &Version) -> i64 {
    record.source.time.unwrap_or(record.time.saturating_mul(1000))
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Truncate {
    #[serde(flatten)]
    pub at: Version,
    /// The table's earlier names, which rows may still have.
    #[serde(default, skip_serializing_if = "is_default")]
    pub formerly: Vec<i64>,
}

impl Truncate {
    /// Whether the record is of the truncated table.
    pub fn concerns(&self, record: &Version) -> bool {
        self.at.is_same_table(record) || record.source.table.is_some_and(|table| self.formerly.contains(&table))
    }
}

/// The latest truncate of each table.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Truncates(Vec<Truncate>);

impl Truncates {
    /// The truncates of a record's table.
    pub fn of<'a>(&'a self, record: &'a Version) -> impl Iterator<Item = &'a Version> {
        self.0.iter().filter(|truncate| truncate.concerns(record)).map(|truncate| &truncate.at)
    }

    /// Replaces the table's stored truncate, unless `is_later` says that the stored one is the later.
    pub fn note(&mut self, truncate: Truncate, is_later: impl Fn(&Version) -> bool) {
        let table = |at: &Version| (at.topic(), at.source.table);
        self.0.retain(|known| table(&known.at) != table(&truncate.at) || is_later(&known.at));
        if self.0.iter().all(|known| table(&known.at) != table(&truncate.at)) {
            self.0.push(truncate);
        }
        self.0.drain(..self.0.len().saturating_sub(MAX_TABLES));
    }
}

/// Format 1 has one truncate or null.
impl<'de> Deserialize<'de> for Truncates {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let all = match Bson::deserialize(deserializer)? {
            Bson::Null => Vec::new(),
            Bson::Array(all) => all,
            one => vec![one],
        };
        let all = all.into_iter().map(bson::deserialize_from_bson).collect::<Result<_, _>>();
        all.map(Self).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;

    #[test]
    fn the_one_truncate_of_format_1_concerns_every_table() {
        #[derive(Serialize, Deserialize)]
        struct Stored {
            truncated: Truncates,
        }
        let read =
            |document: bson::RawDocumentBuf| bson::deserialize_from_slice::<Stored>(document.as_bytes()).unwrap();
        let record = Version { source: Source { table: Some(7), ..Source::default() }, ..Version::default() };
        assert_eq!(read(rawdoc! {"truncated": null}).truncated.of(&record).count(), 0);
        let old =
            read(rawdoc! {"truncated": {"epoch": 0, "partition": 1, "offset": 2i64, "time": 3i64, "source": null}});
        assert_eq!(Vec::from_iter(old.truncated.of(&record).map(|at| at.offset)), [2]);
        assert_eq!(read(bson::serialize_to_raw_document_buf(&old).unwrap()).truncated, old.truncated);
    }
}
