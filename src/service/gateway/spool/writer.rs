//! The thread that owns the spool's file. All waiting changes share one transaction, and so one fsync. After a disk
//! error the thread frees the reserve, reopens the file, and rejects appends until the reserve fits again.

use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};

use super::directory::{Directory, unusable};
use super::file::{Change, Records};
use super::{Entry, Next, Note, State, full};
use crate::base::error::{Error, POST_TOO_LARGE, Result, SPOOL_UNWRITABLE};
use crate::base::settings::BatchLimit;
use crate::base::telemetry;

/// How often the thread retries a failed disk, and checks whether the file can shrink.
const UPKEEP_EVERY: Duration = Duration::from_secs(2);
/// The file shrinks only if it is longer than four times its records plus this.
const SLACK_BYTES: u64 = 1 << 20;
/// Shrinking moves the remaining records and blocks all requests meanwhile, so it waits for a backlog this small.
const MAX_BYTES_TO_MOVE: u64 = 16 << 20;
/// How long a removal waits to share the fsync of the next append, while appends are this frequent. A removal with an
/// fsync of its own would make that append wait for two.
const SHARE_WITHIN: Duration = Duration::from_millis(3);

type Reply<T> = oneshot::Sender<Result<T>>;

pub enum Command {
    Append(String, Vec<Entry>, Reply<()>),
    Remove(String, Vec<u64>, Note, Reply<()>),
    Read(String, BatchLimit, bool, Reply<Next>),
    Close,
}

pub struct Writer {
    /// `None` from a failure until the file has been reopened.
    records: Option<Records>,
    next: u64,
    /// Set from a failure until the reserve is recreated. Meanwhile appends are rejected, but removals continue.
    failure: Option<Error>,
    directory: Directory,
    max_bytes: u64,
    state: watch::Sender<State>,
}

impl Writer {
    pub fn open(path: &Path, max_bytes: u64) -> Result<(Self, watch::Receiver<State>)> {
        let directory = Directory::claim(path)?;
        // Free the reserve first: the disk may be full, and crash recovery needs a write.
        directory.release_reserve();
        let records = Records::open(&directory, 0).map_err(|error| unusable(&directory.records(), error))?;
        let (state, published) =
            watch::channel(State { backlogs: [].into(), file_bytes: 0, failure: None, last_progress: Instant::now() });
        let mut writer = Self { records: Some(records), next: 0, failure: None, directory, max_bytes, state };
        writer.make_reserve();
        writer.publish();
        tracing::info!(records = published.borrow().records(), "opened the spool");
        Ok((writer, published))
    }

    pub fn run(mut self, inbox: &Receiver<Command>) {
        let (mut last_upkeep, mut last_append, mut closing) = (Instant::now(), Instant::now(), false);
        while !closing {
            let first = match inbox.recv_timeout(UPKEEP_EVERY.saturating_sub(last_upkeep.elapsed())) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            let mut commands: Vec<_> = first.into_iter().chain(inbox.try_iter()).collect();
            if commands.iter().all(|command| matches!(command, Command::Remove(..))) {
                commands.extend(inbox.recv_timeout(SHARE_WITHIN.saturating_sub(last_append.elapsed())));
            }
            let (mut changes, mut reads, mut bytes) = (Vec::new(), Vec::new(), self.state.borrow().bytes());
            for command in commands {
                match command {
                    // The client has given up, and may already have re-sent these records, followed by newer ones.
                    Command::Append(_, _, reply) if reply.is_closed() => {}
                    Command::Append(topic, entries, reply) => match self.admit(&entries, &mut bytes) {
                        Ok(()) => changes.push((Change::Append(topic, entries), reply)),
                        Err(error) => drop(reply.send(Err(error))),
                    },
                    Command::Remove(topic, numbers, note, reply) => {
                        changes.push((Change::Remove(topic, numbers, note), reply))
                    }
                    Command::Read(topic, limit, with_repeats, reply) => reads.push((topic, limit, with_repeats, reply)),
                    Command::Close => closing = true,
                }
            }
            // Answer reads first, so that records are sent to Kafka while the commit waits for the disk.
            for (topic, limit, with_repeats, reply) in reads {
                let _ = reply.send(self.attempt(|records| records.next(&topic, limit, with_repeats)));
            }
            if !changes.is_empty() {
                let outcome = self.attempt(|records| records.commit(changes.iter().map(|(change, _)| change)));
                self.publish();
                if changes.iter().any(|(change, _)| matches!(change, Change::Append(..))) {
                    last_append = Instant::now();
                }
                changes.into_iter().for_each(|(_, reply)| drop(reply.send(outcome.clone())));
            }
            if closing || last_upkeep.elapsed() >= UPKEEP_EVERY {
                self.upkeep();
                self.publish();
                last_upkeep = Instant::now();
            }
        }
    }

    /// Adds the entries' size to `bytes`, or fails if the spool has no room for them.
    fn admit(&self, entries: &[Entry], bytes: &mut u64) -> Result<()> {
        let size: u64 = entries.iter().map(|entry| entry.size() as u64).sum();
        if size > self.max_bytes {
            let why = format!("the records take {size} bytes, and the whole spool holds {}", self.max_bytes);
            return Err(POST_TOO_LARGE.error(why));
        }
        self.failure.clone().map_or(Ok(()), Err)?;
        if *bytes + size > self.max_bytes {
            let error = full(*bytes, self.max_bytes).within(format_args!("no room for {size} bytes"));
            telemetry::report(&error, None);
            return Err(error);
        }
        *bytes += size;
        Ok(())
    }

    fn attempt<T>(&mut self, work: impl FnOnce(&mut Records) -> Result<T, redb::Error>) -> Result<T> {
        let Some(records) = &mut self.records else {
            return Err(SPOOL_UNWRITABLE.error("the spool has yet to be reopened"));
        };
        let outcome = work(records);
        self.next = records.next;
        outcome.map_err(|error| {
            self.records = None;
            self.directory.release_reserve();
            self.fail(error)
        })
    }

    fn fail(&mut self, why: impl std::fmt::Display) -> Error {
        let error = SPOOL_UNWRITABLE.error(format_args!("the spool's disk is full or failing: {why}"));
        telemetry::report(&error, None);
        self.failure.insert(error).clone()
    }

    fn make_reserve(&mut self) {
        match self.directory.make_reserve() {
            Ok(()) if self.failure.take().is_some() => tracing::info!("the spool takes records again"),
            Ok(()) => {}
            Err(error) => drop(self.fail(error)),
        }
    }

    fn upkeep(&mut self) {
        if self.records.is_none() {
            match Records::open(&self.directory, self.next) {
                Ok(records) => self.records = Some(records),
                Err(error) => return drop(self.fail(error)),
            }
            self.publish();
        }
        let bytes = self.state.borrow().bytes();
        // After a disk failure, shrink only an empty spool: moving records could keep failing, and block forwarding.
        let movable = if self.failure.is_some() { 0 } else { MAX_BYTES_TO_MOVE };
        if bytes <= movable && self.file_bytes() > 4 * bytes + SLACK_BYTES {
            let _ = self.attempt(Records::shrink);
        }
        if self.failure.is_some() && self.records.is_some() {
            self.make_reserve();
        }
    }

    fn file_bytes(&self) -> u64 {
        self.directory.records().metadata().map_or(0, |file| file.len())
    }

    fn publish(&self) {
        let file_bytes = self.file_bytes();
        self.state.send_modify(|state| {
            if let Some(records) = &self.records {
                state.backlogs.clone_from(&records.backlogs);
            }
            (state.file_bytes, state.failure, state.last_progress) = (file_bytes, self.failure.clone(), Instant::now());
        });
    }
}
