//! Presents several topics as one, a union, so that a projection always reads one set of numbered partitions.
//!
//! Each member topic has a permanent slot. Partition 2 of the topic in slot 3 is partition `3 * 65536 + 2` of the
//! union. A union's name has characters that Kafka does not allow, so it never matches a real topic's name. All other
//! names pass through unchanged.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use itertools::Itertools;

use super::{
    Broker, Commit, Compaction, EventProducer, Fetched, Group, Message, Partition, Reader, Topic, number_in_kafka,
    number_in_union, slot_of,
};
use crate::base::error::{Attempt, Fault};
use crate::base::settings::BatchLimit;

/// A union's member topics, which may change from one call to the next.
pub trait Slots: Send + Sync {
    /// The topics that are currently read, by slot.
    fn read(&self) -> BTreeMap<i32, String>;
    /// The topic in a slot, whether or not it is still read.
    fn topic(&self, slot: i32) -> Option<String>;
}

/// Wraps a broker, group or reader, and translates between the partitions of unions and Kafka's partitions.
pub struct UnionAdapter<T> {
    inner: T,
    unions: Unions,
}

#[derive(Clone, Default)]
pub struct Unions(Arc<BTreeMap<String, Arc<dyn Slots>>>);

impl Unions {
    pub fn new(unions: impl Iterator<Item = (String, Arc<dyn Slots>)>) -> Self {
        Self(Arc::new(unions.collect()))
    }

    pub fn broker(&self, inner: Arc<dyn Broker>) -> Arc<dyn Broker> {
        if self.0.is_empty() { inner } else { Arc::new(UnionAdapter { inner, unions: self.clone() }) }
    }

    pub fn group(&self, inner: Arc<dyn Group>) -> Arc<dyn Group> {
        if self.0.is_empty() { inner } else { Arc::new(UnionAdapter { inner, unions: self.clone() }) }
    }

    fn in_kafka(&self, partition: &Partition) -> Attempt<Partition> {
        let Some(slots) = self.0.get(&partition.topic) else { return Ok(partition.clone()) };
        let topic = slots.topic(slot_of(partition.number)).ok_or(Fault::TopicChanged)?;
        Ok(Partition { topic, number: number_in_kafka(partition.number) })
    }

    /// Makes the request with Kafka's names for the partitions, and returns the answers under the caller's names.
    async fn translate_request<T: Clone, F: Future<Output = Attempt<BTreeMap<Partition, T>>>>(
        &self,
        asked: Vec<Partition>,
        request: impl FnOnce(Vec<Partition>) -> F,
    ) -> Attempt<BTreeMap<Partition, T>> {
        let real: Vec<_> = asked.iter().map(|partition| self.in_kafka(partition)).try_collect()?;
        let answers = request(real.iter().sorted().dedup().cloned().collect()).await?;
        Ok(asked.into_iter().zip(real).filter_map(|(asked, real)| Some((asked, answers.get(&real)?.clone()))).collect())
    }
}

#[async_trait]
impl Broker for UnionAdapter<Arc<dyn Broker>> {
    /// A union exists if any of its members does.
    async fn describe(&self, topics: Vec<String>) -> Attempt<BTreeMap<String, Topic>> {
        let asked: Vec<_> = topics.iter().map(|name| self.unions.0.get(name).map(|slots| slots.read())).collect();
        let mut names = BTreeSet::new();
        for (name, members) in topics.iter().zip(&asked) {
            names.extend(members.as_ref().map_or(vec![name], |members| members.values().collect()));
        }
        let found = self.inner.describe(names.into_iter().cloned().collect()).await?;
        let describe = |(name, members): (String, Option<BTreeMap<i32, String>>)| {
            let Some(members) = members else { return found.get(&name).map(|topic| (name, topic.clone())) };
            let existing = members.iter().filter_map(|(slot, name)| Some((*slot, found.get(name)?)));
            Some((name, Topic::union(existing)?))
        };
        Ok(topics.into_iter().zip(asked).filter_map(describe).collect())
    }

    async fn bounds(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, Range<i64>>> {
        self.unions.translate_request(partitions, |real| self.inner.bounds(real)).await
    }

    async fn high_watermarks(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, i64>> {
        self.unions.translate_request(partitions, |real| self.inner.high_watermarks(real)).await
    }

    /// For a union, the worst case among its members: unknown settings, or else the shortest tombstone retention.
    async fn compaction(&self, topic: &str) -> Attempt<Compaction> {
        let Some(slots) = self.unions.0.get(topic) else { return self.inner.compaction(topic).await };
        let mut least = Compaction::Off;
        for member in self.inner.describe(slots.read().into_values().collect()).await?.keys() {
            least = match (least, self.inner.compaction(member).await?) {
                (Compaction::Hidden, _) | (_, Compaction::Hidden) => Compaction::Hidden,
                (Compaction::On(one), Compaction::On(other)) => Compaction::On(one.min(other)),
                (Compaction::Off, other) | (other, Compaction::Off) => other,
            };
        }
        Ok(least)
    }

    async fn topic_names(&self) -> Attempt<Vec<String>> {
        self.inner.topic_names().await
    }

    async fn offsets_at(&self, partitions: Vec<Partition>, time: i64) -> Attempt<BTreeMap<Partition, i64>> {
        self.unions.translate_request(partitions, |real| self.inner.offsets_at(real, time)).await
    }

    async fn committed(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, Commit>> {
        self.unions.translate_request(partitions, |real| self.inner.committed(real)).await
    }

    async fn delete_topic(&self, topic: &str) -> Attempt<()> {
        self.inner.delete_topic(topic).await
    }

    async fn create_topic(&self, topic: &str, partitions: i32) -> Attempt<()> {
        self.inner.create_topic(topic, partitions).await
    }

    async fn produce(&self, messages: Vec<(Partition, Message)>) -> Attempt<()> {
        self.inner.produce(messages).await
    }

    fn reader(&self) -> Attempt<Box<dyn Reader>> {
        let inner = UnionReader { reader: self.inner.reader()?, started: BTreeMap::new() };
        Ok(Box::new(UnionAdapter { inner, unions: self.unions.clone() }))
    }

    async fn event_producer(&self) -> Attempt<Box<dyn EventProducer>> {
        self.inner.event_producer().await
    }
}

struct UnionReader {
    reader: Box<dyn Reader>,
    /// Maps each Kafka partition that is being read to the caller's name for it.
    started: BTreeMap<Partition, Partition>,
}

impl UnionAdapter<UnionReader> {
    /// The Kafka partition that was started as this one. A topic that left the union and rejoined may now be read under
    /// another slot, and that read must go on.
    fn started(&self, partition: &Partition) -> Attempt<Option<Partition>> {
        Ok(Some(self.unions.in_kafka(partition)?).filter(|real| self.inner.started.get(real) == Some(partition)))
    }
}

#[async_trait]
impl Reader for UnionAdapter<UnionReader> {
    fn start(&mut self, partition: &Partition, offset: i64) -> Attempt<()> {
        let real = self.unions.in_kafka(partition)?;
        self.inner.reader.start(&real, offset)?;
        self.inner.started.insert(real, partition.clone());
        Ok(())
    }

    fn stop(&mut self, partition: &Partition) -> Attempt<()> {
        let Some(real) = self.started(partition)? else { return Ok(()) };
        self.inner.started.remove(&real);
        self.inner.reader.stop(&real)
    }

    fn pause(&mut self, partition: &Partition) -> Attempt<()> {
        self.started(partition)?.map_or(Ok(()), |real| self.inner.reader.pause(&real))
    }

    async fn fetch(&mut self, limit: BatchLimit, wait: Duration) -> Attempt<Vec<Fetched>> {
        let runs = self.inner.reader.fetch(limit, wait).await?;
        let named = |run: Fetched| Some(Fetched { partition: self.inner.started.get(&run.partition)?.clone(), ..run });
        Ok(runs.into_iter().filter_map(named).collect())
    }

    fn was_interrupted(&mut self) -> bool {
        self.inner.reader.was_interrupted()
    }
}

#[async_trait]
impl Group for UnionAdapter<Arc<dyn Group>> {
    fn owned(&self) -> BTreeSet<Partition> {
        let mut members = BTreeMap::new();
        for (name, slots) in self.unions.0.iter() {
            members.extend(slots.read().into_iter().map(|(slot, topic)| (topic, (name, slot))));
        }
        let named = |partition: Partition| match members.get(&partition.topic) {
            Some((name, slot)) => Partition::new(name, number_in_union(*slot, partition.number)),
            None => partition,
        };
        self.inner.owned().into_iter().map(named).collect()
    }

    fn commit(&self, partition: &Partition, offset: i64) {
        if let Ok(real) = self.unions.in_kafka(partition) {
            self.inner.commit(&real, offset);
        }
    }

    async fn flush(&self) {
        self.inner.flush().await;
    }
}
