//! A broker that only reads, for a rehearsal. It shows no group offsets, because the rehearsal cannot commit any.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;

use super::{Broker, Commit, Compaction, EventProducer, Message, Partition, Reader, Topic};
use crate::base::error::{Attempt, INTERNAL};

pub struct ReadOnlyBroker(pub Arc<dyn Broker>);

#[async_trait]
impl Broker for ReadOnlyBroker {
    async fn describe(&self, topics: Vec<String>) -> Attempt<BTreeMap<String, Topic>> {
        self.0.describe(topics).await
    }

    async fn bounds(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, Range<i64>>> {
        self.0.bounds(partitions).await
    }

    async fn high_watermarks(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, i64>> {
        self.0.high_watermarks(partitions).await
    }

    async fn compaction(&self, topic: &str) -> Attempt<Compaction> {
        self.0.compaction(topic).await
    }

    async fn topic_names(&self) -> Attempt<Vec<String>> {
        self.0.topic_names().await
    }

    async fn offsets_at(&self, partitions: Vec<Partition>, time: i64) -> Attempt<BTreeMap<Partition, i64>> {
        self.0.offsets_at(partitions, time).await
    }

    async fn committed(&self, _: Vec<Partition>) -> Attempt<BTreeMap<Partition, Commit>> {
        Ok(BTreeMap::new())
    }

    /// Creates nothing.
    async fn create_topic(&self, _: &str, _: i32) -> Attempt<()> {
        Ok(())
    }

    async fn delete_topic(&self, _: &str) -> Attempt<()> {
        Err(INTERNAL.error("a rehearsal deletes no topics").into())
    }

    /// Drops the messages.
    async fn produce(&self, _: Vec<(Partition, Message)>) -> Attempt<()> {
        Ok(())
    }

    fn reader(&self) -> Attempt<Box<dyn Reader>> {
        self.0.reader()
    }

    async fn event_producer(&self) -> Attempt<Box<dyn EventProducer>> {
        Err(INTERNAL.error("a rehearsal publishes no events").into())
    }
}
