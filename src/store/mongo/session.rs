//! Implements `Session` on MongoDB: snapshot transactions, and majority reads and writes outside a transaction.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use bson::raw::cstr;
use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};
use futures::StreamExt;
use mongodb::ClientSession;
use mongodb::error::Error as DriverError;
use mongodb::options::{ReadConcern, ReadPreference, SelectionCriteria, WriteConcern};

use super::commands::{self, Statements};
use super::deadline::{self, in_time};
use super::faults::{classify, fault_in_reply, silence};
use super::unique::ArrayKeys;
use super::{MongoStore, causality, visit_batch};
use crate::base::error::{Attempt, Fault, INTERNAL};
use crate::base::value::{Key, field};
use crate::store::{Fields, Query, Session, Visit, Writes, id};

/// Above this many writes at once, making the commands takes long enough to do it on other threads.
const MANY_WRITES: usize = 5_000;

/// MongoDB aborts a transaction after a minute, and then gives the same error as after a conflict. So two conflicts in
/// a row, each in a transaction older than this, are reported as `TooLarge`, and the batch is halved.
const SLOW: Duration = Duration::from_secs(30);

pub struct MongoSession {
    store: MongoStore,
    session: ClientSession,
    stopwatch: Stopwatch,
}

/// Tells a transaction that is too slow from one that lost a race, or whose process was frozen once.
#[derive(Default)]
struct Stopwatch {
    /// Set while a transaction is open.
    began: Option<Instant>,
    /// Whether the previous transaction failed with a conflict after more than `SLOW`.
    was_slow: bool,
    /// Whether a call has missed its deadline. The session's state is then unknown, so every later call fails.
    is_abandoned: bool,
}

impl Stopwatch {
    fn fault_of(&mut self, error: DriverError) -> Fault {
        self.is_abandoned |= deadline::has_passed(&error);
        let fault = classify(error);
        let is_slow = fault == Fault::Conflict && self.began.is_some_and(|began| began.elapsed() > SLOW);
        if std::mem::replace(&mut self.was_slow, is_slow) && is_slow { Fault::TooLarge } else { fault }
    }

    fn check(&self) -> Attempt<()> {
        if self.is_abandoned { Err(silence()) } else { Ok(()) }
    }
}

impl MongoSession {
    pub fn new(store: MongoStore, session: ClientSession) -> Self {
        Self { store, session, stopwatch: Stopwatch::default() }
    }

    async fn synchronise(&mut self) -> Attempt<()> {
        if !self.store.is_sharded {
            return Ok(());
        }
        let outcome = causality::synchronise(&self.store.database, &mut self.session).await;
        outcome.map_err(|error| self.stopwatch.fault_of(error))
    }

    async fn read(&mut self, commands: Vec<RawDocumentBuf>, visit: Visit<'_>) -> Attempt<()> {
        self.stopwatch.check()?;
        for mut command in commands {
            if self.stopwatch.began.is_none() {
                let after = self.store.is_sharded.then_some(&self.session);
                command.append(cstr!("readConcern"), causality::read_concern("majority", after));
            }
            let run = self.store.database.run_raw_cursor_command(command).session(&mut self.session);
            let mut cursor = in_time(run.batch()).await.map_err(|error| self.stopwatch.fault_of(error))?;
            let mut batches = cursor.stream(&mut self.session);
            while let Some(batch) =
                in_time(async { batches.next().await.transpose() }).await.map_err(|it| self.stopwatch.fault_of(it))?
            {
                visit_batch(&batch, visit)?;
            }
        }
        Ok(())
    }

    /// Returns the number of documents that the command's updates matched.
    async fn send(&mut self, mut command: RawDocumentBuf) -> Attempt<usize> {
        self.stopwatch.check()?;
        if self.stopwatch.began.is_none() {
            command.append(cstr!("writeConcern"), rawdoc! {"w": "majority"});
        }
        let (database, count) = match command.iter().next().and_then(Result::ok).map(|(name, _)| name.as_str()) {
            Some("bulkWrite") => (&self.store.admin, "nMatched"),
            Some("update") => (&self.store.database, "n"),
            _ => (&self.store.database, ""),
        };
        let reply = in_time(database.run_raw_command(command).session(&mut self.session).as_raw()).await;
        let reply = reply.map_err(|error| self.stopwatch.fault_of(error))?;
        let matched = field(&reply, count).and_then(RawBsonRef::as_i32).unwrap_or_default();
        fault_in_reply(&reply).map_or(Ok(matched as usize), Err)
    }
}

#[async_trait]
impl Session for MongoSession {
    fn id(&self) -> Vec<u8> {
        self.session.id().to_vec().unwrap_or_default()
    }

    async fn begin(&mut self) -> Attempt<()> {
        self.stopwatch.check()?;
        self.synchronise().await?;
        let start = self.session.start_transaction().read_concern(ReadConcern::snapshot());
        let start = start.selection_criteria(SelectionCriteria::ReadPreference(ReadPreference::Primary));
        in_time(start.write_concern(WriteConcern::majority())).await.map_err(|it| self.stopwatch.fault_of(it))?;
        self.stopwatch.began = Some(Instant::now());
        Ok(())
    }

    async fn commit(&mut self) -> Attempt<()> {
        self.stopwatch.check()?;
        let outcome = in_time(self.session.commit_transaction()).await.map_err(|it| self.stopwatch.fault_of(it));
        self.stopwatch.began = None;
        self.stopwatch.was_slow &= outcome.is_err();
        outcome?;
        // The commit succeeded. A failure here must not look like a conflict, or the caller would apply it again.
        let synchronised = self.synchronise().await;
        synchronised.map_err(|fault| if matches!(fault, Fault::Failed(_)) { fault } else { Fault::Unfinished })
    }

    async fn abort(&mut self) {
        if self.stopwatch.began.take().is_some() && !self.stopwatch.is_abandoned {
            // If the abort fails, the next owner kills the session or the transaction expires.
            let outcome = in_time(self.session.abort_transaction()).await;
            self.stopwatch.is_abandoned = outcome.is_err_and(|error| deadline::has_passed(&error));
        }
    }

    async fn find_each(&mut self, query: Query, visit: Visit<'_>) -> Attempt<()> {
        self.read(commands::finds(query, commands::CURSOR_BATCH), visit).await
    }

    async fn page(
        &mut self,
        collection: &str,
        after: Option<RawBson>,
        limit: usize,
        fields: Fields,
    ) -> Attempt<Vec<RawDocumentBuf>> {
        let seen = after.as_ref().map(|after| Key::whole_id(after.as_raw_bson_ref()));
        let (command, mut page) = (commands::page(collection, after, limit + 1, &fields), Vec::new());
        let mut keep = |document: &RawDocument| {
            page.push(document.to_owned());
            Ok(())
        };
        self.read(vec![command], &mut keep).await?;
        if page.first().is_some_and(|first| Some(Key::whole_id(id(first))) == seen) {
            page.remove(0);
        }
        page.truncate(limit);
        Ok(page)
    }

    async fn write_all(&mut self, all: Vec<(String, Writes)>) -> Attempt<()> {
        let indexes = |(collection, _): &(String, _)| self.store.unique.lock().get(collection).cloned();
        let unique: Vec<_> = all.iter().map(indexes).collect();
        let (mut prepared, mut checks) = (Vec::new(), Vec::new());
        for ((collection, mut writes), unique) in all.into_iter().zip(&unique) {
            for mut array_keys in unique.iter().flatten().map(ArrayKeys::new) {
                // `before` lacks the stored document's flags, so it does not show what differs.
                writes.replace.iter_mut().for_each(|replace| replace.before = None);
                let replaced = writes.replace.iter_mut().map(|replace| &mut replace.after);
                replaced.chain(&mut writes.insert).for_each(|document| array_keys.prepare(document));
                checks.push((collection.clone(), array_keys));
            }
            prepared.push((collection, writes));
        }
        let (mut expected, mut matched) = (0, 0);
        if prepared.len() > 1
            && prepared.iter().map(|(_, writes)| writes.outcomes().count()).sum::<usize>() > MANY_WRITES
        {
            // MongoDB works on one collection's commands while the others' are made.
            let make = |(collection, writes)| {
                let statements = Statements::new(collection, writes);
                (statements.updates(), statements.into_commands())
            };
            let tasks = Vec::from_iter(prepared.into_iter().map(|it| tokio::task::spawn_blocking(move || make(it))));
            for task in tasks {
                let (updates, commands) = task.await.map_err(|panic| INTERNAL.error(panic))?;
                expected += updates;
                for command in commands {
                    matched += self.send(command).await?;
                }
            }
        } else {
            let statements = Vec::from_iter(prepared.into_iter().map(|(name, writes)| Statements::new(name, writes)));
            expected = statements.iter().map(Statements::updates).sum();
            let commands = match self.store.has_bulk_write && commands::fit_one_bulk_write(&statements) {
                true => vec![commands::bulk_write(self.store.database.name(), statements)],
                false => statements.into_iter().flat_map(Statements::into_commands).collect(),
            };
            for command in commands {
                matched += self.send(command).await?;
            }
        }
        if matched != expected {
            return Err(Fault::Fenced);
        }
        for (collection, array_keys) in checks {
            array_keys.check(self, &collection).await?;
        }
        Ok(())
    }
}
