//! Wraps the in-memory Kafka so that every call goes through `faults`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{sleep, sleep_until};

use super::faults::{Call, outage};
use super::process::Handle;
use super::world::Server;
use crate::base::error::{Attempt, TOPIC_REFUSED};
use crate::base::settings::BatchLimit;
use crate::kafka::memory::MemoryBroker;
use crate::kafka::{Broker, Commit, Compaction, EventProducer, Fetched, Message, Partition, Reader, Topic};

fn call(name: &'static str) -> Call {
    Call { server: Server::Broker, name, is_work: name == "produce" }
}

impl Handle {
    fn broker(&self) -> MemoryBroker {
        self.world.state().broker.clone()
    }
}

#[async_trait]
impl Broker for Handle {
    async fn describe(&self, topics: Vec<String>) -> Attempt<BTreeMap<String, Topic>> {
        self.call(call("describe"), self.broker().describe(topics)).await
    }

    async fn bounds(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, Range<i64>>> {
        self.call(call("bounds"), self.broker().bounds(partitions)).await
    }

    async fn high_watermarks(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, i64>> {
        self.call(call("high_watermarks"), self.broker().high_watermarks(partitions)).await
    }

    async fn compaction(&self, topic: &str) -> Attempt<Compaction> {
        self.call(call("compaction"), self.broker().compaction(topic)).await
    }

    async fn topic_names(&self) -> Attempt<Vec<String>> {
        self.call(call("topic_names"), self.broker().topic_names()).await
    }

    async fn offsets_at(&self, partitions: Vec<Partition>, time: i64) -> Attempt<BTreeMap<Partition, i64>> {
        self.call(call("offsets_at"), self.broker().offsets_at(partitions, time)).await
    }

    async fn committed(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, Commit>> {
        self.call(call("committed"), self.broker().committed(partitions)).await
    }

    async fn delete_topic(&self, topic: &str) -> Attempt<()> {
        self.call(call("delete_topic"), self.broker().delete_topic(topic)).await
    }

    async fn create_topic(&self, topic: &str, partitions: i32) -> Attempt<()> {
        if self.world.state().refused_topic.as_deref() == Some(topic) {
            return Err(TOPIC_REFUSED.error(topic).into());
        }
        self.call(call("create_topic"), self.broker().create_topic(topic, partitions)).await
    }

    /// Splits the messages into two requests, so that a fault can leave only some of them written.
    async fn produce(&self, mut messages: Vec<(Partition, Message)>) -> Attempt<()> {
        let (call, broker) = (call("produce"), self.broker());
        let rest = messages.split_off(fastrand::usize(..=messages.len()));
        for messages in [messages, rest].into_iter().filter(|messages| !messages.is_empty()) {
            self.before(call).await?;
            if let Some(until) = self.late_write_at(call) {
                tokio::spawn(async move {
                    sleep_until(until).await;
                    broker.produce(messages).await
                });
                return Err(outage(Server::Broker));
            }
            self.after(call, broker.produce(messages).await).await?;
        }
        Ok(())
    }

    fn reader(&self) -> Attempt<Box<dyn Reader>> {
        Ok(Box::new(Remote { handle: self.clone(), reader: self.broker().reader()? }))
    }

    async fn event_producer(&self) -> Attempt<Box<dyn EventProducer>> {
        let event_producer = self.call(call("event_producer"), self.broker().event_producer()).await?;
        Ok(Box::new(RemoteProducer { handle: self.clone(), event_producer: Some(event_producer) }))
    }
}

struct RemoteProducer {
    handle: Handle,
    event_producer: Option<Box<dyn EventProducer>>,
}

#[async_trait]
impl EventProducer for RemoteProducer {
    async fn send(&mut self, messages: Vec<(String, Message)>) -> Attempt<()> {
        let (call, mut event_producer) = (call("produce"), self.event_producer.take().unwrap());
        self.handle.before(call).await?;
        if let Some(until) = self.handle.late_write_at(call) {
            tokio::spawn(async move {
                sleep_until(until).await;
                event_producer.send(messages).await
            });
            return Err(outage(Server::Broker));
        }
        self.handle.after(call, self.event_producer.insert(event_producer).send(messages).await).await
    }
}

struct Remote {
    handle: Handle,
    reader: Box<dyn Reader>,
}

#[async_trait]
impl Reader for Remote {
    fn start(&mut self, partition: &Partition, offset: i64) -> Attempt<()> {
        self.reader.start(partition, offset)
    }

    fn stop(&mut self, partition: &Partition) -> Attempt<()> {
        self.reader.stop(partition)
    }

    async fn fetch(&mut self, limit: BatchLimit, wait: Duration) -> Attempt<Vec<Fetched>> {
        // Always sleep, or a busy loop would stop the virtual clock and no other task would run.
        sleep(Duration::from_millis(1)).await;
        self.handle.before(call("fetch")).await?;
        // Nothing may be awaited once records have been taken, since the caller may drop this future.
        self.reader.fetch(limit, wait).await
    }

    fn was_interrupted(&mut self) -> bool {
        self.reader.was_interrupted()
    }
}
