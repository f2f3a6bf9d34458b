//! An in-memory Kafka, for `preview` and the simulation.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::{Broker, Commit, Compaction, EventProducer, Fetched, Message, Partition, Reader, Record, Topic};
use crate::base::error::{Attempt, Fault, TRIGGERS_UNSENT};
use crate::base::settings::BatchLimit;

#[derive(Default)]
pub struct PartitionLog {
    pub bounds: Range<i64>,
    pub records: VecDeque<Record>,
    pub commit: Option<Commit>,
    /// The first offset of an open transaction, if there is one.
    pub open: Option<i64>,
}

impl PartitionLog {
    /// The offsets that a `read_committed` consumer can read.
    fn stable(&self) -> Range<i64> {
        self.bounds.start..self.open.unwrap_or(self.bounds.end)
    }
}

#[derive(Default)]
pub struct State {
    pub topics: BTreeMap<String, Topic>,
    pub segments: BTreeMap<Partition, PartitionLog>,
    /// Counts the changes to the set of topics and partitions.
    pub changes: u64,
    pub compaction: BTreeMap<String, Compaction>,
    /// Counts simulated broker restarts, each of which interrupts every reader.
    pub restarts: u64,
    /// How many event producers have been opened. Only the latest can write.
    event_producers: u64,
}

impl State {
    pub fn delete_topic(&mut self, name: &str) {
        self.topics.remove(name);
        self.segments.retain(|partition, _| partition.topic != name);
        self.changes += 1;
    }

    pub fn create_topic(&mut self, name: &str, partitions: i32) {
        self.changes += 1;
        let known = self.topics.get(name);
        let id = known.and_then(|topic| topic.id_of(0)).map_or(self.changes.to_string(), str::to_owned);
        let topic = Topic::new(id, known.map_or(partitions, |topic| topic.partitions.max(partitions)));
        self.topics.insert(name.to_owned(), topic);
        for partition in Partition::all(name, partitions) {
            self.segments.entry(partition).or_default();
        }
    }

    /// Returns the record's offset, or `None` if there is no such partition.
    pub fn append(&mut self, partition: &Partition, time: i64, message: Message) -> Option<i64> {
        let segment = self.segments.get_mut(partition)?;
        let offset = segment.bounds.end;
        segment.records.push_back(Record { offset, time, message });
        segment.bounds.end += 1;
        Some(offset)
    }
}

#[derive(Clone, Default)]
pub struct MemoryBroker(pub Arc<Mutex<State>>);

impl MemoryBroker {
    pub fn partitions(&self) -> BTreeSet<Partition> {
        self.0.lock().segments.keys().cloned().collect()
    }

    /// Sets the group's offset, with viewkeeper's mark.
    pub fn commit(&self, partition: &Partition, offset: i64) {
        if let Some(segment) = self.0.lock().segments.get_mut(partition) {
            segment.commit = Some(Commit { offset, ours: true });
        }
    }

    fn each<T>(
        &self,
        partitions: Vec<Partition>,
        value: impl Fn(&PartitionLog) -> Option<T>,
    ) -> Attempt<BTreeMap<Partition, T>> {
        let state = self.0.lock();
        let mut found = BTreeMap::new();
        for partition in partitions {
            let segment = state.segments.get(&partition).ok_or(Fault::TopicChanged)?;
            found.extend(value(segment).map(|value| (partition, value)));
        }
        Ok(found)
    }
}

#[async_trait]
impl Broker for MemoryBroker {
    async fn describe(&self, topics: Vec<String>) -> Attempt<BTreeMap<String, Topic>> {
        let state = self.0.lock();
        Ok(topics.into_iter().filter_map(|name| state.topics.get(&name).map(|topic| (name, topic.clone()))).collect())
    }

    async fn bounds(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, Range<i64>>> {
        self.each(partitions, |segment| Some(segment.stable()))
    }

    async fn high_watermarks(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, i64>> {
        self.each(partitions, |segment| Some(segment.bounds.end))
    }

    async fn compaction(&self, topic: &str) -> Attempt<Compaction> {
        Ok(self.0.lock().compaction.get(topic).copied().unwrap_or_default())
    }

    async fn topic_names(&self) -> Attempt<Vec<String>> {
        Ok(self.0.lock().topics.keys().cloned().collect())
    }

    async fn offsets_at(&self, partitions: Vec<Partition>, time: i64) -> Attempt<BTreeMap<Partition, i64>> {
        self.each(partitions, |segment| {
            segment.records.iter().find(|record| record.time >= time).map(|record| record.offset)
        })
    }

    async fn committed(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, Commit>> {
        self.each(partitions, |segment| segment.commit)
    }

    async fn delete_topic(&self, topic: &str) -> Attempt<()> {
        self.0.lock().delete_topic(topic);
        Ok(())
    }

    async fn create_topic(&self, topic: &str, partitions: i32) -> Attempt<()> {
        self.0.lock().create_topic(topic, partitions);
        Ok(())
    }

    async fn produce(&self, messages: Vec<(Partition, Message)>) -> Attempt<()> {
        let mut state = self.0.lock();
        for (partition, message) in messages {
            let missing = || TRIGGERS_UNSENT.error(format_args!("{} does not exist", partition.topic));
            state.append(&partition, 0, message).ok_or_else(missing)?;
        }
        Ok(())
    }

    fn reader(&self) -> Attempt<Box<dyn Reader>> {
        Ok(Box::new(MemoryReader { broker: self.clone(), cursors: VecDeque::new(), restarts: self.0.lock().restarts }))
    }

    async fn event_producer(&self) -> Attempt<Box<dyn EventProducer>> {
        let mut state = self.0.lock();
        state.event_producers += 1;
        Ok(Box::new(MemoryEventProducer { broker: self.clone(), number: state.event_producers }))
    }
}

struct MemoryEventProducer {
    broker: MemoryBroker,
    number: u64,
}

#[async_trait]
impl EventProducer for MemoryEventProducer {
    async fn send(&mut self, messages: Vec<(String, Message)>) -> Attempt<()> {
        if self.broker.0.lock().event_producers != self.number {
            return Err(Fault::Fenced);
        }
        let placed = messages.into_iter().map(|(topic, message)| (Partition::new(&topic, 0), message));
        self.broker.produce(placed.collect()).await
    }
}

struct MemoryReader {
    broker: MemoryBroker,
    cursors: VecDeque<(Partition, i64)>,
    /// The value of `State::restarts` at the last call of `was_interrupted`.
    restarts: u64,
}

impl MemoryReader {
    fn take(&mut self, mut room: BatchLimit) -> Attempt<Vec<Fetched>> {
        let state = self.broker.0.lock();
        let mut runs = Vec::new();
        if state.restarts != self.restarts {
            return Ok(runs);
        }
        for (partition, cursor) in &mut self.cursors {
            let segment = state.segments.get(partition).ok_or(Fault::TopicChanged)?;
            if *cursor < segment.bounds.start || *cursor > segment.bounds.end {
                return Err(Fault::TopicChanged);
            }
            let (next, end) = (segment.stable().end, segment.bounds.end);
            let mut run = Fetched { partition: partition.clone(), records: Vec::new(), next, end };
            for record in segment.records.range(segment.records.partition_point(|record| record.offset < *cursor)..) {
                if room.records == 0 || room.bytes == 0 || record.offset >= run.next {
                    run.next = run.next.min(record.offset);
                    break;
                }
                room = BatchLimit { records: room.records - 1, bytes: room.bytes.saturating_sub(record.bytes()) };
                run.records.push(record.clone());
            }
            if run.next > *cursor {
                *cursor = run.next;
                runs.push(run);
            }
        }
        // The next fetch serves another partition first.
        self.cursors.rotate_left(self.cursors.len().min(1));
        Ok(runs)
    }
}

#[async_trait]
impl Reader for MemoryReader {
    fn start(&mut self, partition: &Partition, offset: i64) -> Attempt<()> {
        self.stop(partition)?;
        self.cursors.push_back((partition.clone(), offset));
        Ok(())
    }

    fn stop(&mut self, partition: &Partition) -> Attempt<()> {
        self.cursors.retain(|(reading, _)| reading != partition);
        Ok(())
    }

    async fn fetch(&mut self, limit: BatchLimit, wait: Duration) -> Attempt<Vec<Fetched>> {
        let runs = self.take(limit)?;
        if runs.is_empty() && !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
        Ok(runs)
    }

    fn was_interrupted(&mut self) -> bool {
        let restarts = self.broker.0.lock().restarts;
        std::mem::replace(&mut self.restarts, restarts) != restarts
    }
}
