//! Implements `Store` with the MongoDB driver. Read `session` (transactions) next, then `commands` (the raw commands).
//! `connect` and `url` open the client, `faults` and `access` classify errors, `indexes` and `unique` manage indexes,
//! and `causality` prevents stale reads on a sharded cluster.

mod access;
mod causality;
mod commands;
mod connect;
mod faults;
mod indexes;
mod session;
mod unique;
mod url;

use std::collections::BTreeMap;

use async_trait::async_trait;
use bson::{Bson, DateTime, Document, RawBsonRef, RawDocumentBuf, doc};
use futures::{StreamExt, TryStreamExt};
use mongodb::Database;
use mongodb::raw_batch_cursor::{RawBatch, RawBatchCursor};

use super::{Pages, Query, Session, Store};
use crate::base::error::{ACCESS_DENIED, Attempt, Fault, INTERNAL};
use crate::pipeline::indexes::Index;
pub use connect::MongoSettings;
use faults::classify;
use session::MongoSession;

pub struct MongoStore {
    database: Database,
    is_sharded: bool,
    unique: unique::UniqueIndexes,
}

impl MongoStore {
    pub async fn connect(settings: &MongoSettings) -> Attempt<Self> {
        let database = settings.open().await?;
        let is_sharded = connect::is_router(&connect::hello(&database).await?);
        Ok(Self { database, is_sharded, unique: unique::UniqueIndexes::default() })
    }
}

fn documents(batch: &RawBatch) -> Attempt<Vec<RawDocumentBuf>> {
    let owned = |item: bson::error::Result<RawBsonRef<'_>>| Some(unique::without_flags(item.ok()?.as_document()?));
    let all: Option<Vec<_>> = batch.doc_slices().map_err(classify)?.into_iter().map(owned).collect();
    Ok(all.ok_or_else(|| INTERNAL.error("MongoDB sent a batch that is not BSON documents"))?)
}

#[async_trait]
impl Store for MongoStore {
    async fn session(&self) -> Attempt<Box<dyn Session>> {
        let session = self.database.client().start_session().await.map_err(classify)?;
        Ok(Box::new(MongoSession::new(self.database.clone(), session, self.is_sharded, self.unique.clone())))
    }

    async fn scan(&self, query: Query) -> Attempt<Box<dyn Pages>> {
        let mut session = None;
        if self.is_sharded {
            let session = session.insert(self.database.client().start_session().await.map_err(classify)?);
            causality::synchronise(&self.database, session).await?;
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
        let listed: Vec<Document> = listed.await.map_err(|error| match classify(error) {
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
        Ok(self.database.collection::<Document>(collection).estimated_document_count().await.map_err(classify)? as i64)
    }

    async fn kill_session(&self, session: &[u8]) -> Attempt<()> {
        if let Ok(id) = Document::from_reader(session) {
            // An account may kill its own sessions. If a hosted MongoDB forbids that, the transaction expires instead.
            let _ = self.database.client().database("admin").run_command(doc! {"killSessions": [id]}).await;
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
                && let Some(batch) = cursor.next().await
            {
                return documents(&batch.map_err(classify)?).map(Some);
            }
            let Some(mut command) = self.commands.pop() else { return Ok(None) };
            command.append(bson::raw::cstr!("readConcern"), self.concern.clone());
            let run = self.database.run_raw_cursor_command(command).batch_size(commands::SCAN_PAGE as u32);
            self.cursor = Some(run.batch().await.map_err(classify)?);
        }
    }
}
