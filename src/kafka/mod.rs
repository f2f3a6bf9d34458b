//! Kafka behind a few traits. Read this file first. `client` implements the traits with librdkafka, and `memory`
//! implements them for `preview` and the simulation. `union` presents several topics as one, and `events_file` reads
//! and writes records as JSON. `read_only` is the broker of `plan`.
//!
//! Owning partitions (`Group`) is separate from reading them (`Reader`). So group membership never waits for a write,
//! every read starts at an explicit offset, and a partition is paused simply by not reading it.

pub mod client;
pub mod events_file;
pub mod memory;
pub mod read_only;
pub mod union;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;

use crate::base::error::Attempt;
use crate::base::settings::BatchLimit;
use crate::base::telemetry::KafkaLocation;

/// A partition's number in a union is its topic's slot times this constant, plus its number in Kafka.
const PARTITIONS_PER_TOPIC: i32 = 1 << 16;

pub fn slot_of(partition: i32) -> i32 {
    partition / PARTITIONS_PER_TOPIC
}

pub fn number_in_kafka(partition: i32) -> i32 {
    partition % PARTITIONS_PER_TOPIC
}

pub fn number_in_union(slot: i32, number: i32) -> i32 {
    slot * PARTITIONS_PER_TOPIC + number
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    pub topic: String,
    pub number: i32,
}

impl Partition {
    pub fn new(topic: &str, number: i32) -> Self {
        Self { topic: topic.to_owned(), number }
    }

    /// The topic, partition and offset to log with an error.
    pub fn place(&self, offset: Option<i64>) -> Option<KafkaLocation<'_>> {
        Some(KafkaLocation { topic: &self.topic, partition: Some(self.number), offset })
    }

    pub fn all(topic: &str, count: i32) -> Vec<Self> {
        (0..count).map(|number| Self::new(topic, number)).collect()
    }
}

/// A topic, or a union of topics.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topic {
    /// The number of partitions, summed over all members.
    pub partitions: i32,
    /// Each member topic's id and partition count, by slot. An ordinary topic is a single member in slot 0.
    members: BTreeMap<i32, (String, i32)>,
}

impl Topic {
    pub fn new(id: String, partitions: i32) -> Self {
        Self { partitions, members: BTreeMap::from([(0, (id, partitions))]) }
    }

    /// `None` if there are no members.
    fn union<'a>(members: impl Iterator<Item = (i32, &'a Self)>) -> Option<Self> {
        let members: BTreeMap<_, _> =
            members.filter_map(|(slot, topic)| Some((slot, topic.members.get(&0)?.clone()))).collect();
        let partitions = members.values().map(|(_, count)| count).sum();
        (!members.is_empty()).then_some(Self { partitions, members })
    }

    /// The id of the topic that a partition belongs to. The id changes when the topic is deleted and created again.
    pub fn id_of(&self, partition: i32) -> Option<&str> {
        self.members.get(&slot_of(partition)).map(|(id, _)| id.as_str())
    }

    pub fn has_slot(&self, slot: i32) -> bool {
        self.members.contains_key(&slot)
    }

    /// Whether each slot that both descriptions have holds the same topic id, so that no topic was recreated.
    pub fn has_same_ids(&self, other: &Self) -> bool {
        self.members.iter().all(|(slot, (id, _))| other.members.get(slot).is_none_or(|(other, _)| other == id))
    }

    /// All partitions in order, with `name` as their topic.
    pub fn partitions(&self, name: &str) -> Vec<Partition> {
        let numbers =
            self.members.iter().flat_map(|(slot, (_, count))| (0..*count).map(move |own| number_in_union(*slot, own)));
        numbers.map(|number| Partition::new(name, number)).collect()
    }
}

/// Whether a topic keeps only each key's last record.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Compaction {
    #[default]
    Off,
    /// Holds the topic's `delete.retention.ms`: the minimum time for which a tombstone is kept.
    On(i64),
    /// The account may not read the topic's settings.
    Hidden,
}

/// The consumer group's committed offset.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Commit {
    pub offset: i64,
    /// Whether viewkeeper made the commit, as shown by a mark in its metadata. Other tools' commits have no mark.
    pub ours: bool,
}

/// Room for the largest row that MongoDB can store, twice over (`before` and `after`) and in base64.
pub const MAX_MESSAGE_BYTES: usize = 64 * 1024 * 1024;

/// A Kafka record's content.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Message {
    pub key: Option<Vec<u8>>,
    /// `None` is a tombstone.
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Vec<u8>)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    pub offset: i64,
    /// Milliseconds since 1970.
    pub time: i64,
    pub message: Message,
}

impl Record {
    pub fn bytes(&self) -> usize {
        let Message { key, value, headers } = &self.message;
        [key, value].into_iter().flatten().chain(headers.iter().map(|(_, value)| value)).map(Vec::len).sum()
    }
}

/// One partition's records, from where the previous fetch ended up to the offset `next`. Transaction markers and
/// compaction leave gaps in the offsets, so `records` can be empty.
#[derive(Debug, Clone)]
pub struct Fetched {
    pub partition: Partition,
    pub records: Vec<Record>,
    pub next: i64,
    /// Where the partition ended at about the time of the fetch, and never later than the end when `fetch` returned.
    pub end: i64,
}

#[async_trait]
pub trait Broker: Send + Sync {
    /// Topics that do not exist are left out of the result.
    async fn describe(&self, topics: Vec<String>) -> Attempt<BTreeMap<String, Topic>>;
    /// Each partition's log start offset and last stable offset, so the range excludes open transactions.
    async fn bounds(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, Range<i64>>>;
    /// Each partition's high watermark, which includes open transactions.
    async fn high_watermarks(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, i64>>;
    async fn compaction(&self, topic: &str) -> Attempt<Compaction>;
    /// The topics that this account may describe.
    async fn topic_names(&self) -> Attempt<Vec<String>>;
    /// The first offset at or after a time, for the partitions that have one.
    async fn offsets_at(&self, partitions: Vec<Partition>, time: i64) -> Attempt<BTreeMap<Partition, i64>>;
    /// The group's offsets, for the partitions that have one.
    async fn committed(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, Commit>>;
    /// Creates a trigger topic, or adds partitions to an existing topic until it has this many.
    async fn create_topic(&self, topic: &str, partitions: i32) -> Attempt<()>;
    /// Deletes a trigger topic, if it exists.
    async fn delete_topic(&self, topic: &str) -> Attempt<()>;
    /// Returns once every message is durable. After a failure any of them may have been written.
    async fn produce(&self, messages: Vec<(Partition, Message)>) -> Attempt<()>;
    fn reader(&self) -> Attempt<Box<dyn Reader>>;
    /// Once this returns, every earlier event producer of the consumer group is fenced and cannot write.
    async fn event_producer(&self) -> Attempt<Box<dyn EventProducer>>;
}

/// Sends published events to their topics. The caller must drop the producer after any failure.
#[async_trait]
pub trait EventProducer: Send {
    /// Writes each message to its topic, in order and partitioned by key. Returns once all are durable.
    async fn send(&mut self, messages: Vec<(String, Message)>) -> Attempt<()>;
}

/// The caller must drop a reader after any failure, because it might skip the records that it could not read.
#[async_trait]
pub trait Reader: Send + Sync {
    fn start(&mut self, partition: &Partition, offset: i64) -> Attempt<()>;
    fn stop(&mut self, partition: &Partition) -> Attempt<()>;
    /// Like `stop`, for a partition that will soon be started again.
    fn pause(&mut self, partition: &Partition) -> Attempt<()> {
        self.stop(partition)
    }
    /// Waits up to `wait` for a first record, then takes what has arrived. Fails with `TopicChanged` if an offset is
    /// out of range. Dropping the future loses no record.
    async fn fetch(&mut self, limit: BatchLimit, wait: Duration) -> Attempt<Vec<Fetched>>;
    /// Whether the reader may have lost a broker's connection since the last call. If so, the last fetch and all later
    /// fetches may come from a topic that was restored from a backup.
    fn was_interrupted(&mut self) -> bool;
}

/// This replica's membership of the consumer group. Ownership is only advisory: checkpoints fence a former owner.
#[async_trait]
pub trait Group: Send + Sync {
    fn owned(&self) -> BTreeSet<Partition>;
    /// Queues a commit that carries viewkeeper's mark. Does nothing unless this replica owns the partition, or is
    /// the active one in standby mode.
    fn commit(&self, partition: &Partition, offset: i64);
    /// Waits for the commits queued so far. Gives up after a few seconds, since a committed offset that lags is safe.
    async fn flush(&self);
}

/// Every partition of the topics. A topic that does not exist is left out.
pub async fn partitions_of(broker: &dyn Broker, topics: Vec<String>) -> Attempt<Vec<Partition>> {
    let topics = broker.describe(topics).await?;
    Ok(topics.iter().flat_map(|(name, topic)| topic.partitions(name)).collect())
}

/// Calls `visit` for each record in the ranges, in order within a partition. The ranges must be within `bounds`.
pub async fn read_ranges(
    broker: &dyn Broker,
    mut unread: BTreeMap<Partition, Range<i64>>,
    limit: BatchLimit,
    mut visit: impl FnMut(&Partition, Record) + Send,
) -> Attempt<()> {
    unread.retain(|_, offsets| !offsets.is_empty());
    let mut reader = broker.reader()?;
    unread.iter().try_for_each(|(partition, offsets)| reader.start(partition, offsets.start))?;
    while !unread.is_empty() {
        for Fetched { partition, records, next, .. } in fetch_expected(reader.as_mut(), limit).await? {
            let Some(end) = unread.get(&partition).map(|offsets| offsets.end) else { continue };
            records.into_iter().filter(|record| record.offset < end).for_each(|record| visit(&partition, record));
            if next >= end {
                unread.remove(&partition);
                reader.stop(&partition)?;
            }
        }
    }
    Ok(())
}

/// The record at an offset, or `None` if the partition has no record there.
pub async fn read_one(broker: &dyn Broker, partition: &Partition, offset: i64) -> Attempt<Option<Record>> {
    let bounds = broker.bounds(vec![partition.clone()]).await?;
    if !bounds.get(partition).is_some_and(|bounds| bounds.contains(&offset)) {
        return Ok(None);
    }
    let mut reader = broker.reader()?;
    reader.start(partition, offset)?;
    let runs = fetch_expected(reader.as_mut(), BatchLimit { records: 1, bytes: usize::MAX }).await?;
    Ok(runs.into_iter().flat_map(|run| run.records).find(|record| record.offset == offset))
}

/// Fetches from partitions that are known to have more records, so 15 seconds without a result is an outage.
pub async fn fetch_expected(reader: &mut dyn Reader, limit: BatchLimit) -> Attempt<Vec<Fetched>> {
    for _ in 0..150 {
        let runs = reader.fetch(limit, Duration::from_millis(100)).await?;
        if !runs.is_empty() {
            return Ok(runs);
        }
    }
    Err(crate::base::error::KAFKA_UNREACHABLE.error("records that the log holds did not arrive").into())
}
