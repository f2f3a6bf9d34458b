//! An in-memory MongoDB, for `preview` and the simulation. This file implements `Store` and `Session`, `database` has
//! the transactions, `table` has one collection, and `inspect` gives tests direct access.

mod database;
#[cfg(test)]
pub mod inspect;
mod table;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use bson::{DateTime, RawBson, RawDocumentBuf};
use parking_lot::Mutex;

use super::{Fields, Pages, Query, Session, Store, Visit, Writes};
use crate::base::error::Attempt;
use crate::pipeline::indexes::Index;
use database::{Database, SessionId};
pub use table::BYTES_PER_DOCUMENT;

#[derive(Clone, Default)]
pub struct MemoryStore {
    database: Arc<Mutex<Database>>,
    sessions: Arc<AtomicU64>,
}

struct MemorySession {
    database: Arc<Mutex<Database>>,
    id: SessionId,
    in_transaction: bool,
}

struct MemoryPages(Option<Vec<RawDocumentBuf>>);

fn unique_paths(indexes: &[Index]) -> impl Iterator<Item = (Vec<String>, bool)> {
    indexes.iter().filter(|index| index.unique).map(|index| (index.names(), index.live_only))
}

impl MemoryStore {
    /// About how much memory the committed documents take.
    pub fn bytes(&self) -> usize {
        self.database.lock().tables.values().map(table::Table::bytes).sum()
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn session(&self) -> Attempt<Box<dyn Session>> {
        let id = self.sessions.fetch_add(1, Ordering::Relaxed);
        Ok(Box::new(MemorySession { database: self.database.clone(), id, in_transaction: false }))
    }

    async fn scan(&self, query: Query) -> Attempt<Box<dyn Pages>> {
        Ok(Box::new(MemoryPages(Some(self.session().await?.find(query, usize::MAX).await?))))
    }

    async fn now(&self) -> Attempt<DateTime> {
        Ok(crate::base::clock::exact())
    }

    async fn identities(&self) -> Attempt<BTreeMap<String, String>> {
        let database = self.database.lock();
        Ok(database.tables.iter().map(|(name, table)| (name.clone(), table.identity.0.to_string())).collect())
    }

    async fn count(&self, collection: &str) -> Attempt<i64> {
        Ok(self.database.lock().tables.get(collection).map_or(0, |table| table.versions.len() as i64))
    }

    async fn kill_sessions(&self, sessions: &[u8]) -> Attempt<()> {
        sessions.as_chunks().0.iter().for_each(|id| self.database.lock().abort(SessionId::from_be_bytes(*id)));
        Ok(())
    }

    async fn create_indexes(&self, collection: &str, indexes: &[Index]) -> Attempt<usize> {
        let mut database = self.database.lock();
        let unique = &mut database.tables.entry(collection.to_owned()).or_default().unique;
        Ok(unique_paths(indexes).filter(|paths| unique.insert(paths.clone())).count())
    }

    async fn retain_indexes(&self, collection: &str, indexes: &[Index]) -> Attempt<()> {
        if let Some(table) = self.database.lock().tables.get_mut(collection) {
            table.unique.retain(|paths| unique_paths(indexes).any(|kept| kept == *paths));
        }
        Ok(())
    }

    async fn drop_collection(&self, collection: &str) -> Attempt<()> {
        self.database.lock().tables.remove(collection);
        Ok(())
    }

    async fn rename_collection(&self, from: &str, to: &str, identity: &str) -> Attempt<()> {
        let mut database = self.database.lock();
        if database.tables.get(from).is_some_and(|table| table.identity.0.to_string() == identity) {
            database.abort_all();
            let renamed = database.tables.remove(from).map(|table| (to.to_owned(), table));
            database.tables.extend(renamed);
        }
        Ok(())
    }
}

#[async_trait]
impl Pages for MemoryPages {
    async fn next(&mut self) -> Attempt<Option<Vec<RawDocumentBuf>>> {
        Ok(self.0.take())
    }
}

impl MemorySession {
    /// Runs one operation in the open transaction, or else in a new transaction. A failure aborts the transaction.
    fn run<T>(&mut self, operation: impl FnOnce(&mut Database, SessionId) -> Attempt<T>) -> Attempt<T> {
        let mut database = self.database.lock();
        if !self.in_transaction {
            database.begin(self.id);
        }
        let value = operation(&mut database, self.id).inspect_err(|_| database.abort(self.id))?;
        if !self.in_transaction {
            database.commit(self.id)?;
        }
        Ok(value)
    }
}

#[async_trait]
impl Session for MemorySession {
    fn id(&self) -> Vec<u8> {
        self.id.to_be_bytes().to_vec()
    }

    async fn begin(&mut self) -> Attempt<()> {
        self.in_transaction = true;
        self.database.lock().begin(self.id);
        Ok(())
    }

    async fn commit(&mut self) -> Attempt<()> {
        self.in_transaction = false;
        self.database.lock().commit(self.id)
    }

    async fn abort(&mut self) {
        self.in_transaction = false;
        self.database.lock().abort(self.id);
    }

    async fn find_each(&mut self, query: Query, visit: Visit<'_>) -> Attempt<()> {
        self.run(|database, session| database.find(session, &query))?.iter().try_for_each(|document| visit(document))
    }

    async fn page(
        &mut self,
        collection: &str,
        after: Option<RawBson>,
        limit: usize,
        fields: Fields,
    ) -> Attempt<Vec<RawDocumentBuf>> {
        let after = after.as_ref().map(RawBson::as_raw_bson_ref);
        self.run(|database, session| database.page(session, collection, after, limit, &fields))
    }

    async fn write_all(&mut self, all: Vec<(String, Writes)>) -> Attempt<()> {
        self.run(|database, session| {
            all.into_iter().try_for_each(|(name, writes)| database.write(session, &name, writes))
        })
    }
}

impl Drop for MemorySession {
    fn drop(&mut self) {
        self.database.lock().abort(self.id);
    }
}
