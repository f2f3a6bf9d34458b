//! The store on MongoDB.

mod access;
mod commands;
mod connect;
mod faults;
mod indexes;
mod session;

use async_trait::async_trait;
use bson::{Document, RawBsonRef, RawDocumentBuf, doc};
use futures::StreamExt;
use mongodb::Database;
use mongodb::raw_batch_cursor::{RawBatch, RawBatchCursor};

use super::{Index, Pages, Query, Session, Store};
use crate::error::{Attempt, INTERNAL};
pub use connect::MongoSettings;
use faults::classify;
use session::MongoSession;

pub struct MongoStore {
    database: Database,
}

impl MongoStore {
    pub async fn connect(settings: &MongoSettings) -> Attempt<Self> {
        Ok(Self { database: settings.open().await? })
    }
}

fn documents(batch: &RawBatch) -> Attempt<Vec<RawDocumentBuf>> {
    let owned = |item: bson::error::Result<RawBsonRef<'_>>| Some(item.ok()?.as_document()?.to_owned());
    let all: Option<Vec<_>> = batch.doc_slices().map_err(classify)?.into_iter().map(owned).collect();
    Ok(all.ok_or_else(|| INTERNAL.error("MongoDB sent a batch that is not BSON documents"))?)
}

#[async_trait]
impl Store for MongoStore {
    async fn session(&self) -> Attempt<Box<dyn Session>> {
        let session = self.database.client().start_session().await.map_err(classify)?;
        Ok(Box::new(MongoSession::new(self.database.clone(), session)))
    }

    async fn scan(&self, query: Query) -> Attempt<Box<dyn Pages>> {
        Ok(Box::new(Scan {
            database: self.database.clone(),
            commands: commands::finds(query, commands::SCAN_PAGE),
            cursor: None,
        }))
    }

    async fn count(&self, collection: &str) -> Attempt<i64> {
        Ok(self.database.collection::<Document>(collection).estimated_document_count().await.map_err(classify)? as i64)
    }

    async fn evict(&self, session: &[u8]) -> Attempt<()> {
        if let Ok(id) = Document::from_reader(session) {
            // An account may end its own sessions. Where a host forbids it, the transaction expires instead.
            let _ = self.database.client().database("admin").run_command(doc! {"killSessions": [id]}).await;
        }
        Ok(())
    }

    async fn create_indexes(&self, collection: &str, indexes: &[Index]) -> Attempt<()> {
        indexes::create(&self.database, collection, indexes).await
    }

    async fn retain_indexes(&self, collection: &str, indexes: &[Index]) -> Attempt<()> {
        indexes::retain(&self.database, collection, indexes).await
    }
}

/// Reads the primary's latest state: just after an election, a majority read could miss a confirmed write.
struct Scan {
    database: Database,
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
            command.append(bson::raw::cstr!("readConcern"), bson::rawdoc! {"level": "local"});
            let run = self.database.run_raw_cursor_command(command).batch_size(commands::SCAN_PAGE as u32);
            self.cursor = Some(run.batch().await.map_err(classify)?);
        }
    }
}
