//! What is known of a connector's snapshots: the markers in each partition, and how the rows compare with them.

use bson::{DateTime, RawDocumentBuf};
use serde::{Deserialize, Serialize};

use super::row::Version;
use super::{Bytes, about, find, find_named};
use crate::base::error::{Attempt, Result};
use crate::kafka::slot_of;
use crate::store::{Session, Writes};

pub const COLLECTION: &str = "_viewkeeper_snapshots";

/// The snapshot rows of one table that one partition has held. Written with the rows, by the partition's owner.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Marks {
    #[serde(rename = "_id")]
    pub id: String,
    pub pipeline: String,
    pub stream: String,
    /// As in the checkpoint. Those of an earlier reading do not count.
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

/// One table's latest snapshot, put together from all partitions.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Span {
    pub state: State,
    /// Its start marker, or else its earliest known row. It names the table.
    pub start: Version,
    /// Its last row in each partition that has any.
    pub rows: Vec<Version>,
    /// These two stand in for a missing start marker: the end marker of the connector's snapshot before it, and whether
    /// its rows, and no earlier snapshot's, have the position of `start`.
    pub after: Option<Version>,
    pub is_placed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    Open,
    /// The connector has gone on to other things, but no marker says that it sent every row.
    Over,
    Whole,
}

/// A walk through all of a projection's rows, by the owner of its first partition. It ends a reload, or takes a census.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sweep {
    /// The snapshots that have ended.
    pub spans: Vec<Span>,
    /// Whether the topic has only ever shown one table, to which rows that do not name theirs then belong.
    pub one_table: bool,
    /// Each partition, in order, with the log's first offset.
    pub starts: Vec<(i32, i64)>,
    /// A one-value key holding the last `_id` done.
    pub after: Option<Bytes>,
    pub is_done: bool,
    /// For each span: how many live rows are older.
    pub left_out: Vec<i64>,
    /// In a reload: rows that may be wrong. In a census: rows of tables that have no whole snapshot.
    pub unconfirmed: i64,
    /// As `audit::pruned_before` gives it. In a reload, how many live rows are older.
    pub pruned_before: Option<DateTime>,
    pub revived: i64,
    /// When it began, in milliseconds since 1970, and the sum of the checkpoints' offsets then.
    pub since: i64,
    pub offsets: i64,
}

/// The outcome of the last census.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Census {
    pub spans: Vec<Span>,
    /// The live rows that they left out, and that no operator has accepted.
    pub left_out: i64,
    /// As in its sweep, to tell whether rows may have changed since, and when it is worth counting them again.
    pub offsets: i64,
    pub again_at: DateTime,
    /// The rows have been reloaded or pruned since.
    pub is_outdated: bool,
}

/// What tells a record's table from others: its name, or for want of one, its topic.
pub fn table_of(record: &Version) -> (Option<i64>, i32) {
    (record.source.table, if record.source.table.is_some() { 0 } else { slot_of(record.partition) })
}

impl Span {
    /// Whether its rows are in the topic that has this partition.
    pub fn is_in_topic_of(&self, partition: i32) -> bool {
        self.rows.iter().chain([&self.start]).any(|row| slot_of(row.partition) == slot_of(partition))
    }
}

impl Sweep {
    /// Whether the log began no later than this record.
    pub fn is_in_range(&self, record: &Version) -> bool {
        let place = self.starts.binary_search_by_key(&record.partition, |(partition, _)| *partition);
        place.is_ok_and(|place| record.offset >= self.starts[place].1)
    }
}

impl Marks {
    pub fn id(stream: &str, row: &Version) -> String {
        format!("{stream}/{}/{:x}", row.partition, row.source.table.unwrap_or_default())
    }

    pub async fn load(session: &mut dyn Session, ids: &[&str]) -> Attempt<Vec<Self>> {
        find_named(session, COLLECTION, ids).await
    }

    pub async fn of_streams(session: &mut dyn Session, pipeline: &str, streams: &[&str]) -> Attempt<Vec<Self>> {
        let mut all: Vec<Self> = find(session, about(COLLECTION, pipeline, streams)).await?;
        all.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(all)
    }

    pub async fn save(session: &mut dyn Session, stored: &[Self], wanted: Vec<Self>) -> Attempt<()> {
        let (replace, insert) = wanted.into_iter().partition(|marks| stored.iter().any(|old| old.id == marks.id));
        let documents = |all: Vec<Self>| all.iter().map(super::write).collect::<Result<Vec<RawDocumentBuf>>>();
        session
            .write(COLLECTION, Writes { replace: documents(replace)?, insert: documents(insert)?, ..Writes::default() })
            .await
    }
}
