//! The record of every time that an operator moved a partition or replaced a message.
//!
//! A replacement is also applied from here, each time that its offset is read, so a replay gives the same rows.

use std::collections::BTreeMap;
use std::ops::Range;

use bson::DateTime;
use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};

use super::checkpoint::Checkpoint;
use super::{Bytes, about};
use crate::clock;
use crate::error::Attempt;
use crate::log::Record;
use crate::store::{Fields, Query, Session};
use crate::value::Key;

pub const COLLECTION: &str = "_viewkeeper_audit";
/// Of a record's value. With its replacement the entry must fit in a document.
pub const MOST_BYTES: usize = 7 * 1024 * 1024;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Intervention {
    Skip,
    Replace,
    Rewind,
    NewEpoch,
    Prune,
}

impl Intervention {
    pub fn name(self) -> &'static str {
        match self {
            Self::Skip => "skip",
            Self::Replace => "replace",
            Self::Rewind => "rewind",
            Self::NewEpoch => "new-epoch",
            Self::Prune => "prune",
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    #[serde(rename = "_id")]
    pub id: ObjectId,
    pub pipeline: String,
    pub stream: String,
    pub action: Intervention,
    pub topic: String,
    pub partition: i32,
    pub epoch: i32,
    pub from: i64,
    pub to: i64,
    pub at: DateTime,
    /// The code of the halt that this answered.
    pub code: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub record: Option<Original>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replacement: Option<Bytes>,
    /// Of a prune: the time before which rows were removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before: Option<DateTime>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Original {
    pub offset: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<(String, Bytes)>,
    /// Whether only the first bytes of the key or value are kept.
    pub cut: bool,
}

impl From<Record> for Original {
    fn from(record: Record) -> Self {
        let mut cut = false;
        let mut keep = |mut bytes: Vec<u8>, most: usize| {
            cut |= bytes.len() > most;
            bytes.truncate(most);
            Bytes::from(bytes)
        };
        let message = record.message;
        let (key, value) =
            (message.key.map(|key| keep(key, MOST_BYTES / 8)), message.value.map(|value| keep(value, MOST_BYTES)));
        let headers = message.headers.into_iter().take(64).map(|(name, value)| (name, keep(value, 4096))).collect();
        Self { offset: record.offset, key, value, headers, cut }
    }
}

impl Entry {
    /// `checkpoint` is as it was before the move.
    pub fn new(action: Intervention, topic: &str, checkpoint: &Checkpoint, moved: Range<i64>) -> Self {
        Self {
            id: ObjectId::new(),
            pipeline: checkpoint.pipeline.clone(),
            stream: checkpoint.stream.clone(),
            action,
            topic: topic.to_owned(),
            partition: checkpoint.partition,
            epoch: checkpoint.epoch,
            from: moved.start,
            to: moved.end,
            at: clock::now(),
            code: checkpoint.halt.as_ref().map(|halt| halt.code.clone()),
            record: None,
            replacement: None,
            before: None,
        }
    }

    /// A move to `target` within the epoch.
    pub fn of_move(topic: &str, checkpoint: &Checkpoint, target: i64) -> Self {
        let action = if target > checkpoint.position { Intervention::Skip } else { Intervention::Rewind };
        Self::new(action, topic, checkpoint, checkpoint.position..target)
    }
}

pub async fn record(session: &mut dyn Session, entries: &[Entry]) -> Attempt<()> {
    super::insert(session, COLLECTION, entries).await
}

async fn oldest_first(session: &mut dyn Session, query: Query) -> Attempt<Vec<Entry>> {
    let mut entries: Vec<Entry> = super::find(session, query).await?;
    entries.sort_by_key(|entry| (entry.at, entry.id));
    Ok(entries)
}

/// The streams' entries without their bytes, oldest first.
pub async fn history(session: &mut dyn Session, pipeline: &str, streams: &[&str]) -> Attempt<Vec<Entry>> {
    let fields = ["format", "pipeline", "stream", "action", "topic", "partition", "epoch", "from", "to", "at", "code"];
    oldest_first(session, about(COLLECTION, pipeline, streams).fields(Fields::Only(fields.map(str::to_owned).into())))
        .await
}

/// The corrected values of one topic's records, by partition and offset.
#[derive(Debug, Clone, Default)]
pub struct Replacements(BTreeMap<(i32, i64), Bytes>);

impl Replacements {
    pub async fn load(session: &mut dyn Session, of: &Checkpoint) -> Attempt<Self> {
        let key = Key::new([&of.pipeline, &of.stream, Intervention::Replace.name()].map(bson::RawBsonRef::String));
        let query = Query::by_keys(COLLECTION, &["pipeline", "stream", "action"], key.into_iter().collect());
        let entries = oldest_first(session, query.fields(Fields::Without("record"))).await?.into_iter();
        let current = entries.filter(|entry| entry.epoch == of.epoch);
        Ok(Self(current.filter_map(|entry| Some(((entry.partition, entry.from), entry.replacement?))).collect()))
    }

    pub fn apply(&self, partition: i32, records: &mut [Record]) {
        for record in records {
            if let Some(value) = self.0.get(&(partition, record.offset)) {
                record.message.value = Some(value.to_vec());
            }
        }
    }
}
