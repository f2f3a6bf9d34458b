//! The log in memory, reached over a network that has faults.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{sleep, sleep_until};

use super::faults::{Call, outage};
use super::process::Handle;
use super::world::Server;
use crate::base::error::Attempt;
use crate::base::settings::Limit;
use crate::kafka::memory::MemoryLog;
use crate::kafka::{Commit, Compaction, Log, Message, Outlet, Partition, Reader, Run, Topic};

fn call(name: &'static str) -> Call {
    Call { server: Server::Log, name, is_work: name == "produce" }
}

impl Handle {
    fn log(&self) -> MemoryLog {
        self.world.state().log.clone()
    }
}

#[async_trait]
impl Log for Handle {
    async fn describe(&self, topics: Vec<String>) -> Attempt<BTreeMap<String, Topic>> {
        self.call(call("describe"), self.log().describe(topics)).await
    }

    async fn bounds(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, Range<i64>>> {
        self.call(call("bounds"), self.log().bounds(partitions)).await
    }

    async fn written(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, i64>> {
        self.call(call("written"), self.log().written(partitions)).await
    }

    async fn compaction(&self, topic: &str) -> Attempt<Compaction> {
        self.call(call("compaction"), self.log().compaction(topic)).await
    }

    async fn topic_names(&self) -> Attempt<Vec<String>> {
        self.call(call("topic_names"), self.log().topic_names()).await
    }

    async fn offsets_at(&self, partitions: Vec<Partition>, time: i64) -> Attempt<BTreeMap<Partition, i64>> {
        self.call(call("offsets_at"), self.log().offsets_at(partitions, time)).await
    }

    async fn committed(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, Commit>> {
        self.call(call("committed"), self.log().committed(partitions)).await
    }

    async fn create_topic(&self, topic: &str, partitions: i32) -> Attempt<()> {
        self.call(call("create_topic"), self.log().create_topic(topic, partitions)).await
    }

    /// In two requests, so that a fault can come between them.
    async fn produce(&self, mut messages: Vec<(Partition, Message)>) -> Attempt<()> {
        let (call, log) = (call("produce"), self.log());
        let rest = messages.split_off(fastrand::usize(..=messages.len()));
        for messages in [messages, rest].into_iter().filter(|messages| !messages.is_empty()) {
            self.before(call).await?;
            if let Some(until) = self.lateness(call) {
                tokio::spawn(async move {
                    sleep_until(until).await;
                    log.produce(messages).await
                });
                return Err(outage(Server::Log));
            }
            self.after(call, log.produce(messages).await).await?;
        }
        Ok(())
    }

    fn reader(&self) -> Attempt<Box<dyn Reader>> {
        Ok(Box::new(Remote { handle: self.clone(), reader: self.log().reader()? }))
    }

    async fn outlet(&self) -> Attempt<Box<dyn Outlet>> {
        let outlet = self.call(call("outlet"), self.log().outlet()).await?;
        Ok(Box::new(RemoteOutlet { handle: self.clone(), outlet: Some(outlet) }))
    }
}

struct RemoteOutlet {
    handle: Handle,
    outlet: Option<Box<dyn Outlet>>,
}

#[async_trait]
impl Outlet for RemoteOutlet {
    async fn send(&mut self, messages: Vec<(String, Message)>) -> Attempt<()> {
        let (call, mut outlet) = (call("produce"), self.outlet.take().unwrap());
        self.handle.before(call).await?;
        if let Some(until) = self.handle.lateness(call) {
            tokio::spawn(async move {
                sleep_until(until).await;
                outlet.send(messages).await
            });
            return Err(outage(Server::Log));
        }
        self.handle.after(call, self.outlet.insert(outlet).send(messages).await).await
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

    async fn fetch(&mut self, limit: Limit, wait: Duration) -> Attempt<Vec<Run>> {
        let runs = self.handle.call(call("fetch"), self.reader.fetch(limit, Duration::ZERO)).await?;
        // Time must pass even in a loop that waits for nothing, or nobody else would run.
        sleep(Duration::from_millis(1).max(if runs.is_empty() { wait } else { Duration::ZERO })).await;
        Ok(runs)
    }

    fn was_interrupted(&mut self) -> bool {
        self.reader.was_interrupted()
    }
}
