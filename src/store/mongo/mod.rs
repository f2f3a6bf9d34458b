//! Implements `Store` with the MongoDB driver. Read `session` (transactions) next, then `commands` (the raw commands).
//! `connect` and `url` open the client, `faults` and `access` classify errors, and `deadline` limits each call.
//! `indexes` and `unique` manage indexes, `difference` shortens the write of a large document, and `causality` prevents
//! stale reads on a sharded cluster. `swap` replaces one collection by another.

mod access;
mod causality;
mod commands;
mod connect;
mod deadline;
mod difference;
mod faults;
mod indexes;
mod session;
mod swap;
mod unique;
mod url;

use std::collections::BTreeMap;

use async_trait::async_trait;
use bson::{Bson, DateTime, Document, RawBsonRef, RawDocument, RawDocumentBuf, doc};
use futures::{StreamExt, TryStreamExt};
use mongodb::raw_batch_cursor::{RawBatch, RawBatchCursor};
use mongodb::{ClientSession, Database};

use super::{Pages, Query, Session, Store, Visit};
use crate::base::error::{ACCESS_DENIED, Attempt, Fault, INTERNAL};
use crate::pipeline::indexes::Index;
pub use connect::MongoSettings;
use deadline::in_time;
use faults::classify;
pub use indexes::IndexChanges;
use session::MongoSession;

#[derive(Clone)]
pub struct MongoStore {
    database: Database,
    admin: Database,
    is_sharded: bool,
    /// Whether one command can write to several collections.
    has_bulk_write: bool,
    unique: unique::UniqueIndexes,
}

impl MongoStore {
    pub async fn connect(settings: &MongoSettings) -> Attempt<Self> {
        let database = settings.open().await?;
        let (hello, admin) = (connect::hello(&database).await?, database.client().database("admin"));
        let (is_sharded, has_bulk_write) = (connect::is_router(&hello), connect::has_bulk_write(&hello));
        Ok(Self { database, admin, is_sharded, has_bulk_write, unique: unique::UniqueIndexes::default() })
    }

    async fn start_session(&self) -> Attempt<ClientSession> {
        in_time(self.database.client().start_session()).await.map_err(classify)
    }
}

fn visit_batch(batch: &RawBatch, visit: Visit<'_>) -> Attempt<()> {
    for item in batch.doc_slices().map_err(classify)? {
        let document = item.ok().and_then(RawBsonRef::as_document);
        let document = document.ok_or_else(|| INTERNAL.error("MongoDB sent a batch that is not BSON documents"))?;
        visit(&unique::without_flags(document))?;
    }
    Ok(())
}

#[async_trait]
impl Store for MongoStore {
    async fn session(&self) -> Attempt<Box<dyn Session>> {
        Ok(Box::new(MongoSession::new(self.clone(), self.start_session().await?)))
    }

    fn has_unique_ids(&self) -> bool {
        !self.is_sharded
    }

    async fn scan(&self, query: Query) -> Attempt<Box<dyn Pages>> {
        let mut session = None;
        if self.is_sharded {
            let session = session.insert(self.start_session().await?);
            causality::synchronise(&self.database, session).await.map_err(classify)?;
        }
        Ok(Box::new(Scan {
            concern: causality::read_concern("local", session.as_ref()),
            database: self.database.clone(),
            commands: commands::finds(query, commands::SCAN_PAGE),
            cursor: None,
        }))
    }

    async fn now(&self) -> Attempt<DateTime> {
        let hello = connect::hello(&self.database).await?;
        Ok(*hello.get_datetime("localTime").map_err(|_| INTERNAL.error("MongoDB did not give its time"))?)
    }

    async fn identities(&self) -> Attempt<BTreeMap<String, String>> {
        let listed = async { self.database.run_cursor_command(doc! {"listCollections": 1}).await?.try_collect().await };
        let listed: Vec<Document> = in_time(listed).await.map_err(|error| match classify(error) {
            Fault::Failed(error) if error.is(ACCESS_DENIED) => error.within("listCollections").into(),
            fault => fault,
        })?;
        let identity = |collection: &Document| {
            let Bson::Binary(uuid) = collection.get_document("info").ok()?.get("uuid")? else { return None };
            Some((collection.get_str("name").ok()?.to_owned(), uuid.to_uuid().ok()?.to_string()))
        };
        Ok(listed.iter().filter_map(identity).collect())
    }

    async fn count(&self, collection: &str) -> Attempt<i64> {
        let collection = self.database.collection::<Document>(collection);
        Ok(in_time(collection.estimated_document_count()).await.map_err(classify)? as i64)
    }

    async fn kill_sessions(&self, mut sessions: &[u8]) -> Attempt<()> {
        let ids = Vec::from_iter(std::iter::from_fn(|| Document::from_reader(&mut sessions).ok()));
        // An empty list would kill every session of the account.
        if !ids.is_empty() {
            // An account may kill its own sessions. If a hosted MongoDB forbids that, the transactions expire instead.
            let _ = in_time(self.admin.run_command(doc! {"killSessions": ids})).await;
        }
        Ok(())
    }

    async fn create_indexes(&self, collection: &str, indexes: &[Index]) -> Attempt<usize> {
        let created = indexes::create(self, collection, indexes).await?;
        let unique = indexes.iter().filter(|index| index.unique).cloned();
        self.unique.lock().entry(collection.to_owned()).or_default().extend(unique);
        Ok(created)
    }

    async fn retain_indexes(&self, collection: &str, indexes: &[Index]) -> Attempt<()> {
        indexes::retain(&self.database, collection, indexes).await?;
        self.unique.lock().entry(collection.to_owned()).or_default().retain(|index| indexes.contains(index));
        Ok(())
    }

    async fn drop_collection(&self, collection: &str) -> Attempt<()> {
        in_time(self.database.collection::<Document>(collection).drop()).await.map_err(classify)
    }

    async fn prepare_rename(&self, from: &str, to: &str) -> Attempt<()> {
        self.prepare(from, to).await
    }

    async fn rename_collection(&self, from: &str, to: &str, identity: &str) -> Attempt<()> {
        self.rename(from, to, identity).await
    }
}

/// Uses read concern `local` on the primary: just after an election, a majority read could miss a confirmed write.
struct Scan {
    database: Database,
    concern: RawDocumentBuf,
    commands: Vec<RawDocumentBuf>,
    cursor: Option<RawBatchCursor>,
}

#[async_trait]
impl Pages for Scan {
    async fn next(&mut self) -> Attempt<Option<Vec<RawDocumentBuf>>> {
        loop {
            if let Some(cursor) = &mut self.cursor
                && let Some(batch) = in_time(async { cursor.next().await.transpose() }).await.map_err(classify)?
            {
                let mut page = Vec::new();
                let mut keep = |document: &RawDocument| {
                    page.push(document.to_owned());
                    Ok(())
                };
                return visit_batch(&batch, &mut keep).map(|()| Some(page));
            }
            let Some(mut command) = self.commands.pop() else { return Ok(None) };
            command.append(bson::raw::cstr!("readConcern"), self.concern.clone());
            let run = self.database.run_raw_cursor_command(command).batch_size(commands::SCAN_PAGE as u32);
            self.cursor = Some(in_time(run.batch()).await.map_err(classify)?);
        }
    }
}
