//! What is known of a connector's snapshots: the snapshot markers in each partition, and how many stored rows a
//! snapshot left out. `projection::snapshots` interprets the markers.

use bson::{DateTime, RawDocumentBuf};
use serde::{Deserialize, Serialize};

use super::row::Version;
use super::{Bytes, by_streams, find, find_named};
use crate::base::error::{Attempt, Result};
use crate::kafka::slot_of;
use crate::store::{Session, Writes};

pub const COLLECTION: &str = "_viewkeeper_snapshots";

/// Summarises one table's snapshot rows in one partition. The partition's owner writes it with the rows.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotMarks {
    #[serde(rename = "_id")]
    pub id: String,
    pub pipeline: String,
    pub stream: String,
    /// The `Checkpoint::pass` that wrote this. Marks from an earlier pass are ignored.
    pub pass: i32,
    /// The first and the last row of the latest run that no marker or streamed change interrupts.
    pub first: Version,
    pub last: Version,
    /// The latest start marker, and the latest two end markers, oldest first.
    pub begun: Option<Version>,
    pub ended: Vec<Version>,
    /// When `last` was applied.
    pub seen_at: DateTime,
}

/// The extent of one table's latest snapshot, combined from the `SnapshotMarks` of all partitions.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotSpan {
    pub state: State,
    /// The start marker, or else the earliest known row. It also identifies the table.
    pub start: Version,
    /// The snapshot's last row in each partition that has any.
    pub rows: Vec<Version>,
    /// If the start marker is missing: the end marker of the connector's previous snapshot.
    pub after: Option<Version>,
    /// If the start marker is missing: whether this snapshot's rows, and no earlier ones, have the position of `start`.
    pub is_placed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    Open,
    /// The connector has moved on, but the markers do not prove that it sent every row.
    Over,
    Whole,
}

/// A *sweep* is a scan of all of a projection's rows, by the owner of its first partition. It either finishes a reload
/// or takes a `Census`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sweep {
    /// The snapshots that have ended.
    pub spans: Vec<SnapshotSpan>,
    /// Whether the topic has only ever had one table. Rows that name no table then belong to that one.
    pub one_table: bool,
    /// Each partition, in order, with its log start offset.
    pub starts: Vec<(i32, i64)>,
    /// A one-value key holding the last `_id` done.
    pub after: Option<Bytes>,
    pub is_done: bool,
    /// For each of `spans`: how many live rows are older than that snapshot.
    pub left_out: Vec<i64>,
    /// In a reload: how many rows may be wrong. In a census: how many belong to tables without a whole snapshot.
    pub unconfirmed: i64,
    /// The result of `audit::pruned_before`.
    pub pruned_before: Option<DateTime>,
    /// In a reload: how many live rows are older than `pruned_before`, and so were brought back.
    pub revived: i64,
    /// When the sweep began, in milliseconds since 1970, and the sum of the checkpoints' offsets at that time.
    pub since: i64,
    pub offsets: i64,
}

/// A *census* is a count of the live rows that are older than their table's latest snapshot.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Census {
    pub spans: Vec<SnapshotSpan>,
    /// How many live rows the snapshots left out, not counting rows that an operator has accepted.
    pub left_out: i64,
    /// `Sweep::offsets`, to tell whether rows may have changed since the count.
    pub offsets: i64,
    /// When the rows are worth counting again.
    pub again_at: DateTime,
    /// The rows have been reloaded or pruned since.
    pub is_outdated: bool,
}

/// Identifies a record's table: by the hash of its name or, if it has none, by its topic's slot.
pub fn table_of(record: &Version) -> (Option<i64>, i32) {
    (record.source.table, if record.source.table.is_some() { 0 } else { slot_of(record.partition) })
}

impl SnapshotSpan {
    /// Whether the snapshot has rows in the topic that this partition belongs to.
    pub fn is_in_topic_of(&self, partition: i32) -> bool {
        self.rows.iter().chain([&self.start]).any(|row| slot_of(row.partition) == slot_of(partition))
    }
}

impl Sweep {
    /// Whether the record is at or after its partition's log start offset, so that retention has not deleted it.
    pub fn is_in_range(&self, record: &Version) -> bool {
        let place = self.starts.binary_search_by_key(&record.partition, |(partition, _)| *partition);
        place.is_ok_and(|place| record.offset >= self.starts[place].1)
    }
}

impl SnapshotMarks {
    pub fn id(stream: &str, row: &Version) -> String {
        format!("{stream}/{}/{:x}", row.partition, row.source.table.unwrap_or_default())
    }

    pub async fn load(session: &mut dyn Session, ids: &[&str]) -> Attempt<Vec<Self>> {
        find_named(session, COLLECTION, ids).await
    }

    pub async fn of_streams(session: &mut dyn Session, pipeline: &str, streams: &[&str]) -> Attempt<Vec<Self>> {
        let mut all: Vec<Self> = find(session, by_streams(COLLECTION, pipeline, streams)).await?;
        all.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(all)
    }

    pub async fn save(session: &mut dyn Session, stored: &[Self], wanted: Vec<Self>) -> Attempt<()> {
        let (replace, insert) = wanted.into_iter().partition(|marks| stored.iter().any(|old| old.id == marks.id));
        let documents = |all: Vec<Self>| all.iter().map(super::write).collect::<Result<Vec<RawDocumentBuf>>>();
        let replace = documents(replace)?.into_iter().map(Into::into).collect();
        let writes = Writes { replace, insert: documents(insert)?, ..Writes::default() };
        session.write(COLLECTION, writes).await
    }
}
