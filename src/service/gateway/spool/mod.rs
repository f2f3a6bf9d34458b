//! The spool: a durable queue for each topic, all in one file. `Spool` is the async handle. It sends commands to the
//! thread in `writer`, which owns the database in `file` and the lock and disk reserve in `directory`.
//! `lanes` picks the records to forward next.

mod directory;
mod file;
mod lanes;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;

use crate::base::error::{Error, INTERNAL, Result, SPOOL_FULL, SPOOL_UNWRITABLE};
use crate::base::settings::BatchLimit;
use crate::decode::EVENT_TIME_HEADER;
use crate::kafka::Message;
use writer::{Command, Writer};

/// An upper bound on what Kafka adds to the key and value in a batch of one record, including the event time header.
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
    /// The bytes that this entry counts as, against the spool's limit and the topic's `max.message.bytes`.
    pub fn size(&self) -> usize {
        size_of(&self.key, self.value.as_deref())
    }

    pub fn into_message(self) -> Message {
        let headers = vec![(EVENT_TIME_HEADER.to_owned(), self.event_time.into())];
        Message { key: Some(self.key.into()), value: self.value.map(Into::into), headers }
    }
}

/// The next records to forward, each with its sequence number.
#[derive(Debug, Default)]
pub struct Round {
    /// The oldest record of each key.
    pub firsts: Vec<(u64, Entry)>,
    /// The records that follow those, oldest first, each with the index in `firsts` of its key.
    pub repeats: Vec<(u64, Entry, usize)>,
}

/// A send of which any beginning may be in each partition. Its records must not be sent again until that is known.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Unconfirmed {
    /// Tells this send's records from all others in the topic.
    pub id: u64,
    /// By partition, an offset that the records cannot precede, and their sequence numbers in order.
    pub partitions: BTreeMap<i32, (i64, Vec<u64>)>,
}

#[derive(Debug)]
pub enum Next {
    Send(Round),
    Confirm(Unconfirmed),
}

/// What a removal does to the topic's note of an unconfirmed send.
pub enum Note {
    Keep,
    Set(Unconfirmed),
    Clear,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Unsent {
    pub records: u64,
    pub bytes: u64,
    /// The arrival time of the first waiting record.
    pub oldest: i64,
}

#[derive(Debug, Clone)]
pub struct State {
    /// By topic. A topic with no waiting records has no entry.
    pub backlogs: BTreeMap<String, Unsent>,
    pub file_bytes: u64,
    /// The disk error, if any, that keeps the spool from accepting records.
    pub failure: Option<Error>,
    /// When the writer thread last published this state, for the liveness probe.
    pub last_progress: Instant,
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
    /// Unbounded, but each caller waits for its reply, so the requests in progress limit the queue's length.
    commands: mpsc::Sender<Command>,
    state: watch::Receiver<State>,
    /// Cancelled once the file is closed and the lock is free.
    ended: CancellationToken,
}

impl Spool {
    /// Blocks while the whole file is checked for damage.
    pub fn open(directory: &Path, max_bytes: u64) -> Result<Self> {
        let (writer, state) = Writer::open(directory, max_bytes)?;
        let (commands, inbox) = mpsc::channel();
        let thread = std::thread::Builder::new().name("spool".to_owned());
        let ended = CancellationToken::new();
        let guard = ended.clone().drop_guard();
        let run = move || {
            let _guard = guard;
            writer.run(&inbox);
        };
        thread.spawn(run).map_err(|error| INTERNAL.error(error))?;
        Ok(Self { max_bytes, commands, state, ended })
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<Result<T>>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.commands.send(command(reply));
        answer.await.unwrap_or_else(|_| Err(SPOOL_UNWRITABLE.error("the gateway is stopping")))
    }

    /// Stores all of the entries or none, and returns once they are on disk. After a failed write they may still have
    /// been stored. If the future is dropped before the write begins, they are not stored.
    pub async fn append(&self, topic: &str, entries: Vec<Entry>) -> Result<()> {
        self.ask(|reply| Command::Append(topic.to_owned(), entries, reply)).await
    }

    /// The topic's unconfirmed send, or else a round within `limit`. The first record may exceed `limit`.
    pub async fn next(&self, topic: &str, limit: BatchLimit, with_repeats: bool) -> Result<Next> {
        self.ask(|reply| Command::Read(topic.to_owned(), limit, with_repeats, reply)).await
    }

    /// Removes records, by ascending sequence number, and changes the note in the same write. A key's records must be
    /// removed oldest first. Returns once that is on disk, and is safe to retry.
    pub async fn remove(&self, topic: &str, numbers: &[u64], note: Note) -> Result<()> {
        self.ask(|reply| Command::Remove(topic.to_owned(), numbers.to_vec(), note, reply)).await
    }

    pub async fn await_records(&self, topic: &str) {
        let _ = self.state.clone().wait_for(|state| state.backlogs.contains_key(topic)).await;
    }

    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    /// Why the spool cannot accept records, if it is full or its disk is failing.
    pub fn problem(&self) -> Option<Error> {
        let state = self.state.borrow();
        // 99% counts as full, because whole requests seldom fill the spool to the last byte.
        let is_full = state.bytes() >= self.max_bytes - self.max_bytes / 100;
        state.failure.clone().or_else(|| is_full.then(|| full(state.bytes(), self.max_bytes)))
    }

    pub async fn close(&self) {
        let _ = self.commands.send(Command::Close);
        self.ended().await;
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }
}

fn full(bytes: u64, max_bytes: u64) -> Error {
    SPOOL_FULL.error(format_args!("the spool holds {bytes} bytes, and its limit is {max_bytes}"))
}
