//! What a source partition's checkpoint keeps in order to tell whether its projection is complete.

use bson::DateTime;
use serde::{Deserialize, Serialize};

use super::is_default;
use super::row::Version;
use crate::base::error::{Code, Error, INTERNAL};
use crate::decode::Source;
use crate::kafka::Record;

/// Tells a record from any other that a restored log may have at its offset.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub offset: i64,
    pub time: i64,
    hash: u32,
}

impl Fingerprint {
    pub fn of(record: &Record) -> Self {
        let mut hasher = crc32fast::Hasher::new();
        [&record.message.key, &record.message.value].into_iter().flatten().for_each(|bytes| hasher.update(bytes));
        Self { offset: record.offset, time: record.time, hash: hasher.finalize() }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Evidence {
    /// The offset of the last record, if it was a delete, and a hash of its key. Its tombstone says nothing new.
    #[serde(skip_serializing_if = "is_default")]
    pub deleted: Option<(i64, u32)>,
    /// The first change that was ever read.
    #[serde(skip_serializing_if = "is_default")]
    pub opening: Option<Version>,
    /// The last change that was not a snapshot's row.
    #[serde(skip_serializing_if = "is_default")]
    pub streamed: Option<Version>,
    /// The first two tables that records came from.
    #[serde(skip_serializing_if = "is_default")]
    pub tables: Vec<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub gaps: Option<Gaps>,
    #[serde(skip_serializing_if = "is_default")]
    pub drops: Option<Drops>,
    /// A snapshot follows at this offset, so a change before it that cannot be completed can be done without.
    #[serde(skip_serializing_if = "is_default")]
    pub superseded: i64,
    /// Where the log ended when a hole was last found in the topic. A snapshot that begins from here on is read whole.
    #[serde(skip_serializing_if = "is_default")]
    pub noticed: i64,
    /// For the tables that were read last, the latest first.
    #[serde(skip_serializing_if = "is_default")]
    pub layouts: Vec<Layout>,
    /// At most one for each code.
    #[serde(skip_serializing_if = "is_default")]
    pub doubts: Vec<Doubt>,
}

/// The columns of a table's latest whole row in the partition, and that record's place.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// Each followed by a NUL.
    pub names: String,
    pub offset: i64,
    pub source: Source,
}

/// Offsets that held no record: transaction markers, or what compaction took.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Gaps {
    /// Where the last one ended.
    pub end: i64,
    /// The longest time, in milliseconds, for which the topic had not been read to its end when one was met.
    pub absence: i64,
    /// Where the log ended at a gap: a partial record before this offset may build on one that is gone.
    pub suspect: i64,
}

/// Records that lost to a later one by a clock or a position alone.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Drops {
    pub since: DateTime,
    /// Where the log ended then. A record that came later cannot be older than what was already applied.
    pub until: i64,
    /// The time of the latest record that they lost to.
    pub winner: i64,
}

/// A reason why the projection is incomplete. A whole snapshot that began after it ends it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Doubt {
    pub code: String,
    pub message: String,
    pub after: After,
    /// By an operator. It is kept, since a snapshot that lost rows in a hole is still not whole.
    #[serde(default, skip_serializing_if = "is_default")]
    pub accepted: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum After {
    /// Records before `offset` are missing. `next` is the first change that was read from there on.
    Hole {
        offset: i64,
        next: Option<Version>,
        found: DateTime,
    },
    Record(Version),
    /// `Evidence::noticed`.
    Notice,
    /// The same, in a log that was restored from a backup: any snapshot from before then may lack rows.
    Restore,
}

impl Doubt {
    pub fn error(&self) -> Error {
        crate::base::error::find(&self.code).unwrap_or(INTERNAL).error(&self.message)
    }
}

impl Gaps {
    /// An absence of unknown length, which no `delete.retention.ms` covers.
    pub const UNKNOWN_ABSENCE: i64 = i64::MAX;
}

impl After {
    pub fn hole(offset: i64, found: DateTime) -> Self {
        Self::Hole { offset, next: None, found }
    }

    /// Whether records are gone from the log, as opposed to being in doubt.
    pub fn is_loss(&self) -> bool {
        matches!(self, Self::Restore | Self::Hole { offset: 1.., .. })
    }
}

impl Evidence {
    pub fn doubt(&mut self, error: Error, after: After) {
        self.settle(error.code);
        self.doubts.push(Doubt { code: error.code.id.to_owned(), message: error.message, after, accepted: false });
    }

    /// Drops the doubt with this code, and returns whether there was one.
    pub fn settle(&mut self, code: &Code) -> bool {
        self.doubts.extract_if(.., |doubt| doubt.code == code.id).count() > 0
    }
}
