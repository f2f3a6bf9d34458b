//! Implements `Session` on MongoDB: snapshot transactions, and majority reads and writes outside a transaction.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use bson::raw::cstr;
use bson::{RawBson, RawBsonRef, RawDocumentBuf, rawdoc};
use futures::StreamExt;
use mongodb::error::Error as DriverError;
use mongodb::options::{ReadConcern, ReadPreference, SelectionCriteria, WriteConcern};
use mongodb::{ClientSession, Database};

use super::faults::{classify, fault_in_reply};
use super::unique::{self, ArrayKeys};
use super::{causality, commands, documents};
use crate::base::error::{Attempt, Fault};
use crate::base::value::{Key, field};
use crate::store::{Fields, Query, Session, Writes, id};

/// MongoDB aborts a transaction after a minute, and then gives the same error as after a conflict. So two conflicts in
/// a row, each in a transaction older than this, are reported as `TooLarge`, and the batch is halved.
const SLOW: Duration = Duration::from_secs(30);

pub struct MongoSession {
    database: Database,
    session: ClientSession,
    stopwatch: Stopwatch,
    is_sharded: bool,
    unique: unique::UniqueIndexes,
}

/// Tells a transaction that is too slow from one that lost a race, or whose process was frozen once.
#[derive(Default)]
struct Stopwatch {
    /// Set while a transaction is open.
    began: Option<Instant>,
    /// Whether the previous transaction failed with a conflict after more than `SLOW`.
    was_slow: bool,
}

impl Stopwatch {
    fn fault_of(&mut self, error: DriverError) -> Fault {
        let fault = classify(error);
        let is_slow = fault == Fault::Conflict && self.began.is_some_and(|began| began.elapsed() > SLOW);
        if std::mem::replace(&mut self.was_slow, is_slow) && is_slow { Fault::TooLarge } else { fault }
    }
}

impl MongoSession {
    pub fn new(database: Database, session: ClientSession, is_sharded: bool, unique: unique::UniqueIndexes) -> Self {
        Self { database, session, stopwatch: Stopwatch::default(), is_sharded, unique }
    }

    async fn synchronise(&mut self) -> Attempt<()> {
        if self.is_sharded { causality::synchronise(&self.database, &mut self.session).await } else { Ok(()) }
    }

    async fn read(&mut self, commands: Vec<RawDocumentBuf>, max_bytes: usize) -> Attempt<Vec<RawDocumentBuf>> {
        let (mut found, mut bytes) = (Vec::new(), 0);
        for mut command in commands {
            if self.stopwatch.began.is_none() {
                let after = self.is_sharded.then_some(&self.session);
                command.append(cstr!("readConcern"), causality::read_concern("majority", after));
            }
            let run = self.database.run_raw_cursor_command(command).session(&mut self.session);
            let mut cursor = run.batch().await.map_err(|error| self.stopwatch.fault_of(error))?;
            let mut batches = cursor.stream(&mut self.session);
            while let Some(batch) = batches.next().await {
                let batch = documents(&batch.map_err(|error| self.stopwatch.fault_of(error))?)?;
                bytes += batch.iter().map(|document| document.as_bytes().len()).sum::<usize>();
                if bytes > max_bytes {
                    return Err(Fault::TooLarge);
                }
                found.extend(batch);
            }
        }
        Ok(found)
    }

    /// Returns the number of documents that the commands matched.
    async fn send(&mut self, commands: Vec<RawDocumentBuf>) -> Attempt<usize> {
        let mut matched = 0;
        for mut command in commands {
            if self.stopwatch.began.is_none() {
                command.append(cstr!("writeConcern"), rawdoc! {"w": "majority"});
            }
            let reply = self.database.run_raw_command(command).session(&mut self.session).as_raw().await;
            let reply = reply.map_err(|error| self.stopwatch.fault_of(error))?;
            if let Some(fault) = fault_in_reply(&reply) {
                return Err(fault);
            }
            matched += field(&reply, "n").and_then(RawBsonRef::as_i32).unwrap_or_default() as usize;
        }
        Ok(matched)
    }
}

#[async_trait]
impl Session for MongoSession {
    fn id(&self) -> Vec<u8> {
        self.session.id().to_vec().unwrap_or_default()
    }

    async fn begin(&mut self) -> Attempt<()> {
        self.synchronise().await?;
        let start = self.session.start_transaction().read_concern(ReadConcern::snapshot());
        let start = start.selection_criteria(SelectionCriteria::ReadPreference(ReadPreference::Primary));
        start.write_concern(WriteConcern::majority()).await.map_err(classify)?;
        self.stopwatch.began = Some(Instant::now());
        Ok(())
    }

    async fn commit(&mut self) -> Attempt<()> {
        let outcome = self.session.commit_transaction().await.map_err(|error| self.stopwatch.fault_of(error));
        self.stopwatch = Stopwatch { began: None, was_slow: self.stopwatch.was_slow && outcome.is_err() };
        outcome?;
        // The commit succeeded. A failure here must not look like a conflict, or the caller would apply it again.
        let synchronised = self.synchronise().await;
        synchronised.map_err(|fault| if matches!(fault, Fault::Failed(_)) { fault } else { Fault::Unfinished })
    }

    async fn abort(&mut self) {
        if self.stopwatch.began.take().is_some() {
            // If the abort fails, the next owner kills the session or the transaction expires.
            let _ = self.session.abort_transaction().await;
        }
    }

    async fn find(&mut self, query: Query, max_bytes: usize) -> Attempt<Vec<RawDocumentBuf>> {
        self.read(commands::finds(query, commands::CURSOR_BATCH), max_bytes).await
    }

    async fn page(
        &mut self,
        collection: &str,
        after: Option<RawBson>,
        limit: usize,
        fields: Fields,
    ) -> Attempt<Vec<RawDocumentBuf>> {
        let seen = after.as_ref().map(|after| Key::new([after.as_raw_bson_ref()]));
        let command = commands::page(collection, after, limit + 1, &fields);
        let mut page = self.read(vec![command], usize::MAX).await?;
        if page.first().is_some_and(|first| Some(Key::new([id(first)])) == seen) {
            page.remove(0);
        }
        page.truncate(limit);
        Ok(page)
    }

    async fn write(&mut self, collection: &str, mut writes: Writes) -> Attempt<()> {
        let unique = self.unique.lock().get(collection).cloned().unwrap_or_default();
        let mut array_keys: Vec<_> = unique.iter().map(ArrayKeys::new).collect();
        for document in writes.replace.iter_mut().chain(&mut writes.insert) {
            array_keys.iter_mut().for_each(|array_keys| array_keys.prepare(document));
        }
        self.send(commands::writes(collection, writes)).await?;
        for array_keys in array_keys {
            array_keys.check(self, collection).await?;
        }
        Ok(())
    }

    async fn swap(&mut self, collection: &str, documents: Vec<(i64, RawDocumentBuf)>) -> Attempt<()> {
        let expected = documents.len();
        if self.send(commands::swaps(collection, documents)).await? == expected { Ok(()) } else { Err(Fault::Fenced) }
    }
}
