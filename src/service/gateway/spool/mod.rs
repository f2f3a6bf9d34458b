//! A durable queue for each topic, all in one file. One thread owns the file; this is the handle to it.

mod directory;
mod file;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc;
use std::time::Instant;

use tokio::sync::{oneshot, watch};

use crate::base::error::{Error, INTERNAL, Result, SPOOL_FULL, SPOOL_UNWRITABLE};
use crate::base::settings::BatchLimit;
use crate::decode::EVENT_TIME_HEADER;
use crate::kafka::Message;
use writer::{Command, Writer};

/// At least what Kafka adds to a key and a value that are alone in their batch, the event time's header included.
const OVERHEAD_BYTES: usize = 160;

/// An accepted record.
#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    /// In microseconds since 1970.
    pub arrival: i64,
    pub event_time: String,
    pub key: String,
    pub value: Option<String>,
}

fn size_of(key: &str, value: Option<&str>) -> usize {
    key.len() + value.map_or(0, str::len) + OVERHEAD_BYTES
}

impl Entry {
    /// What it counts for against the limits of the spool and of its topic.
    pub fn size(&self) -> usize {
        size_of(&self.key, self.value.as_deref())
    }

    pub fn into_message(self) -> Message {
        let headers = vec![(EVENT_TIME_HEADER.to_owned(), self.event_time.into())];
        Message { key: Some(self.key.into()), value: self.value.map(Into::into), headers }
    }
}

/// A topic's first records, and the number of the last of them.
pub type Round = (u64, Vec<Entry>);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Unsent {
    pub records: u64,
    pub bytes: u64,
    /// The first record's arrival.
    pub oldest: i64,
}

#[derive(Debug, Clone)]
pub struct State {
    /// Of the topics that have records waiting.
    pub backlogs: BTreeMap<String, Unsent>,
    pub file_bytes: u64,
    /// Why the disk takes no more records.
    pub failure: Option<Error>,
    pub turned: Instant,
}

impl State {
    pub fn records(&self) -> u64 {
        self.backlogs.values().map(|backlog| backlog.records).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.backlogs.values().map(|backlog| backlog.bytes).sum()
    }
}

pub struct Spool {
    pub max_bytes: u64,
    /// Each caller waits for its answer, so the requests under way bound this queue.
    commands: mpsc::Sender<Command>,
    state: watch::Receiver<State>,
}

impl Spool {
    /// Blocks while it checks the whole file.
    pub fn open(directory: &Path, max_bytes: u64) -> Result<Self> {
        let (writer, state) = Writer::open(directory, max_bytes)?;
        let (commands, inbox) = mpsc::channel();
        let thread = std::thread::Builder::new().name("spool".to_owned());
        thread.spawn(move || writer.run(&inbox)).map_err(|error| INTERNAL.error(error))?;
        Ok(Self { max_bytes, commands, state })
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<Result<T>>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.commands.send(command(reply));
        answer.await.unwrap_or_else(|_| Err(SPOOL_UNWRITABLE.error("the gateway is stopping")))
    }

    /// Stores all of the entries or none, and returns once they are on disk. After a failed write they may be there
    /// nonetheless. Cancelling it before the write begins withdraws them.
    pub async fn append(&self, topic: &str, entries: Vec<Entry>) -> Result<()> {
        self.ask(|reply| Command::Append(topic.to_owned(), entries, reply)).await
    }

    /// The topic's first records, up to the limit or to one whose key is among them. At least one, if there are any.
    pub async fn next_round(&self, topic: &str, limit: BatchLimit) -> Result<Option<Round>> {
        self.ask(|reply| Command::Read(topic.to_owned(), limit, reply)).await
    }

    /// Returns once the removal is on disk. It is safe to repeat.
    pub async fn remove_through(&self, topic: &str, last: u64) -> Result<()> {
        self.ask(|reply| Command::Remove(topic.to_owned(), last, reply)).await
    }

    pub async fn await_records(&self, topic: &str) {
        let _ = self.state.clone().wait_for(|state| state.backlogs.contains_key(topic)).await;
    }

    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    /// Why there is no room for records.
    pub fn problem(&self) -> Option<Error> {
        let state = self.state.borrow();
        // Whole requests seldom fill it to the last byte.
        let is_full = state.bytes() >= self.max_bytes - self.max_bytes / 100;
        state.failure.clone().or_else(|| is_full.then(|| full(state.bytes(), self.max_bytes)))
    }

    pub async fn close(&self) {
        let _ = self.commands.send(Command::Close);
        self.ended().await;
    }

    pub async fn ended(&self) {
        let _ = self.state.clone().wait_for(|_| false).await;
    }
}

fn full(bytes: u64, max_bytes: u64) -> Error {
    SPOOL_FULL.error(format_args!("the spool holds {bytes} bytes, and its limit is {max_bytes}"))
}
