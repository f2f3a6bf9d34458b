//! *Evidence*: the facts in a source partition's checkpoint that tell whether its projection is complete.
//!
//! The ingest stage collects them, and `engine::completeness` draws the conclusions.

use bson::DateTime;
use serde::{Deserialize, Serialize};

use super::is_default;
use super::row::Version;
use crate::base::error::{Code, Error, INTERNAL};
use crate::decode::Source;
use crate::kafka::Record;

/// Identifies a record, to detect that a restored topic has a different record at the same offset.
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

#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Evidence {
    /// If the last record was a delete: its offset and a hash of its key, so that its tombstone can be ignored.
    pub deleted: Option<(i64, u32)>,
    /// The first change that was ever read.
    pub opening: Option<Version>,
    /// The last change that was not a snapshot's row.
    pub streamed: Option<Version>,
    /// The first two tables that records came from.
    pub tables: Vec<i64>,
    pub gaps: Option<Gaps>,
    pub drops: Option<Drops>,
    /// The offset at which a snapshot follows. An earlier partial update that cannot be completed may be dropped.
    pub superseded: i64,
    /// The partition's end offset when lost records were last noticed. A snapshot that starts later has lost none.
    pub noticed: i64,
    /// The columns of the most recently read tables, latest first.
    pub layouts: Vec<Layout>,
    /// At most one for each code.
    pub doubts: Vec<Doubt>,
}

/// The column names in a table's latest whole row in the partition, and that record's position.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// Each name is followed by a NUL.
    pub names: String,
    pub offset: i64,
    pub source: Source,
}

/// Offsets that held no record: transaction markers, or records removed by compaction.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Gaps {
    /// The offset at which the last gap ended.
    pub end: i64,
    /// The longest time, in milliseconds, that the topic had gone without being read to its end when a gap was found.
    pub absence: i64,
    /// The partition's end offset when a gap was found. An earlier partial update may depend on a removed record.
    pub suspect: i64,
    /// Like `suspect`, for a gap found during a first load or a reload, when compaction may overtake the reader.
    #[serde(default, skip_serializing_if = "is_default")]
    pub suspect_in_load: i64,
}

/// Records that were ignored as older, going only by a timestamp or only by a source position.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Drops {
    pub since: DateTime,
    /// The partition's end offset at `since`. A record written after that should not be older than the stored rows.
    pub until: i64,
    /// The time of the latest record that they lost to.
    pub winner: i64,
}

/// A reason why the projection is incomplete. A whole snapshot that began after the cause resolves it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Doubt {
    pub code: String,
    pub message: String,
    pub after: After,
    /// Whether an operator has accepted it. The doubt is kept, because a snapshot that lost rows is still not whole.
    #[serde(default, skip_serializing_if = "is_default")]
    pub accepted: bool,
}

/// The point after which a snapshot must begin in order to resolve a `Doubt`.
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
    /// The offset in `Evidence::noticed`.
    Notice,
    /// Like `Notice`, in a topic that was restored from a backup: any earlier snapshot may lack rows.
    Restore,
}

impl Doubt {
    pub fn error(&self) -> Error {
        crate::base::error::find(&self.code).unwrap_or(INTERNAL).error(&self.message)
    }
}

impl Gaps {
    /// For a topic that went unread for an unknown time. Longer than any `delete.retention.ms`.
    pub const UNKNOWN_ABSENCE: i64 = i64::MAX;
}

impl After {
    pub fn hole(offset: i64, found: DateTime) -> Self {
        Self::Hole { offset, next: None, found }
    }

    /// Whether records are known to be gone from the topic, and not merely suspect.
    pub fn is_loss(&self) -> bool {
        matches!(self, Self::Restore | Self::Hole { offset: 1.., .. })
    }
}

impl Evidence {
    pub fn doubt(&mut self, error: Error, after: After) {
        self.clear_doubt(error.code);
        self.doubts.push(Doubt { code: error.code.id.to_owned(), message: error.message, after, accepted: false });
    }

    /// Drops the doubt with this code, and returns whether there was one.
    pub fn clear_doubt(&mut self, code: &Code) -> bool {
        self.doubts.extract_if(.., |doubt| doubt.code == code.id).count() > 0
    }
}
