//! MongoDB behind the traits `Store` and `Session`. Read this file first. `mongo` implements the traits with the
//! driver, and `memory` implements them for `preview` and the simulation. `formats` defines what is stored, `retry`
//! retries after a conflict, and `entries` computes a document's index entries. `sole` is the session of a replica that
//! writes alone, and so can read from a `cache`. `overlay` reads MongoDB and writes to memory, for `plan`.

pub mod cache;
mod entries;
pub mod formats;
pub mod memory;
pub mod mongo;
pub mod overlay;
pub mod retry;
pub mod sole;
mod writes;

use std::collections::BTreeMap;

use async_trait::async_trait;
use bson::{DateTime, RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use crate::base::error::{Attempt, Fault};
use crate::base::value::{Key, MAX_DOCUMENT_BYTES, field, fields};
use crate::pipeline::indexes::Index;
use crate::pipeline::paths::STATE;
use formats::row::LIVE;
pub use writes::{Replace, Writes};

#[derive(Debug, Clone)]
pub enum Filter {
    Ids(Vec<RawBson>),
    /// Documents whose values at these dotted paths form one of the keys. An array matches by any element.
    Keys {
        paths: Vec<String>,
        keys: Vec<Key>,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub enum Fields {
    All,
    /// `_id` and these fields. For a dotted path such as `a.b`, the result may include the rest of `a` too.
    Only(Vec<String>),
    Without(&'static [&'static str]),
}

impl Fields {
    pub fn project(&self, document: &RawDocument) -> RawDocumentBuf {
        let is_kept = |name: &str| match self {
            Self::All => true,
            Self::Only(names) => name == "_id" || names.iter().any(|only| only.split('.').next() == Some(name)),
            Self::Without(others) => !others.contains(&name),
        };
        match self {
            Self::All => document.to_owned(),
            _ => fields(document).filter(|(name, _)| is_kept(name.as_str())).collect(),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Query {
    pub collection: String,
    pub filter: Filter,
    pub fields: Fields,
    /// Dotted paths, each with `true` for descending order. Only for a query with a single key.
    pub sort: Vec<(String, bool)>,
    /// A result with fewer documents than the limit is complete. A query with many keys may exceed the limit.
    pub limit: Option<usize>,
}

impl Query {
    fn new(collection: &str, filter: Filter) -> Self {
        Self { collection: collection.to_owned(), filter, fields: Fields::All, sort: Vec::new(), limit: None }
    }

    pub fn first(self, limit: usize, sort: Vec<(String, bool)>) -> Self {
        Self { limit: Some(limit), sort, ..self }
    }

    pub fn by_id(collection: &str, ids: Vec<RawBson>) -> Self {
        Self::new(collection, Filter::Ids(ids))
    }

    pub fn by_keys(collection: &str, paths: &[impl ToString], keys: Vec<Key>) -> Self {
        let paths = paths.iter().map(ToString::to_string).collect();
        Self::new(collection, Filter::Keys { paths, keys })
    }

    pub fn fields(self, fields: Fields) -> Self {
        Self { fields, ..self }
    }
}

/// Takes each document that a query finds. An error ends the query, and leaves the transaction open.
pub type Visit<'a> = &'a mut (dyn FnMut(&RawDocument) -> Attempt<()> + Send);

/// How many bytes of rows or documents a batch may read before it is halved.
pub const MAX_BATCH_READ_BYTES: usize = MAX_DOCUMENT_BYTES / 2;
/// The same for a batch that cannot be halved.
pub const MAX_READ_BYTES: usize = 3 * MAX_DOCUMENT_BYTES;

pub fn id(document: &RawDocument) -> RawBsonRef<'_> {
    field(document, "_id").unwrap_or(RawBsonRef::Null)
}

/// Whether a unique index applies to the document. A `live_only` index ignores deleted rows.
fn is_indexed(document: &RawDocument, live_only: bool) -> bool {
    !live_only || field(document, STATE) == Some(RawBsonRef::String(LIVE))
}

#[async_trait]
pub trait Store: Send + Sync {
    async fn session(&self) -> Attempt<Box<dyn Session>>;

    /// Whether an insert is certain to fail if its `_id` exists. A sharded collection checks that only within a shard.
    fn has_unique_ids(&self) -> bool {
        true
    }

    /// Reads in pages, outside any transaction. The scan sees at least every write confirmed before the call, and every
    /// document that matches from the call until the last page.
    async fn scan(&self, query: Query) -> Attempt<Box<dyn Pages>>;

    /// MongoDB's current time. Freshness is always measured by this clock, never by a replica's.
    async fn now(&self) -> Attempt<DateTime>;

    /// Each collection's UUID, by name. The UUID changes when a collection is dropped and created again.
    async fn identities(&self) -> Attempt<BTreeMap<String, String>>;

    /// The estimated number of documents in a collection.
    async fn count(&self, collection: &str) -> Attempt<i64>;

    /// Aborts the open transactions of some sessions, given their ids one after another. A killed process leaves its
    /// transactions open, which would block the next owner's writes until they expire.
    async fn kill_sessions(&self, sessions: &[u8]) -> Attempt<()>;

    /// Creates the collection and the indexes, where they are missing. Returns how many indexes were created.
    async fn create_indexes(&self, collection: &str, indexes: &[Index]) -> Attempt<usize>;

    /// Drops the indexes that `create_indexes` created earlier and that are not in `indexes`.
    async fn retain_indexes(&self, collection: &str, indexes: &[Index]) -> Attempt<()>;

    /// Does nothing if there is no such collection.
    async fn drop_collection(&self, collection: &str) -> Attempt<()>;

    /// Gives `from` the indexes and options that users have added to `to`. Fails with `SWAP_BLOCKED` if that is not
    /// possible, or if `from` cannot replace `to` for another reason.
    async fn prepare_rename(&self, _from: &str, _to: &str) -> Attempt<()> {
        Ok(())
    }

    /// Replaces `to` by `from` in one step. Does nothing unless `from` exists and has this UUID.
    async fn rename_collection(&self, from: &str, to: &str, identity: &str) -> Attempt<()>;
}

#[async_trait]
pub trait Pages: Send {
    async fn next(&mut self) -> Attempt<Option<Vec<RawDocumentBuf>>>;
}

/// Between `begin` and `commit`, reads see one snapshot, which includes every commit already confirmed to any process.
/// If two transactions write the same document, the first writer wins. Outside a transaction, reads see only
/// majority-committed data. A commit that fails with an outage may still take effect, even later.
#[async_trait]
pub trait Session: Send {
    fn id(&self) -> Vec<u8>;
    async fn begin(&mut self) -> Attempt<()>;
    async fn commit(&mut self) -> Attempt<()>;
    /// Does nothing outside a transaction.
    async fn abort(&mut self);

    async fn find_each(&mut self, query: Query, visit: Visit<'_>) -> Attempt<()>;

    /// Fails with `TooLarge` once the documents exceed `max_bytes`.
    async fn find(&mut self, query: Query, mut max_bytes: usize) -> Attempt<Vec<RawDocumentBuf>> {
        let mut found = Vec::new();
        let mut keep = |document: &RawDocument| {
            max_bytes = max_bytes.checked_sub(document.as_bytes().len()).ok_or(Fault::TooLarge)?;
            found.push(document.to_owned());
            Ok(())
        };
        self.find_each(query, &mut keep).await?;
        Ok(found)
    }

    /// Up to `limit` documents that follow `after` in `_id` order.
    async fn page(
        &mut self,
        collection: &str,
        after: Option<RawBson>,
        limit: usize,
        fields: Fields,
    ) -> Attempt<Vec<RawDocumentBuf>>;

    /// Writes to each collection in turn. No `Writes` is empty. Several writes are atomic only inside a transaction.
    async fn write_all(&mut self, all: Vec<(String, Writes)>) -> Attempt<()>;

    /// Lets a session that holds writes back until the commit send them now, while it goes on reading through `store`.
    async fn send_early(&mut self, _store: &dyn Store) -> Attempt<()> {
        Ok(())
    }

    async fn write(&mut self, collection: &str, writes: Writes) -> Attempt<()> {
        if writes.is_empty() { Ok(()) } else { self.write_all(vec![(collection.to_owned(), writes)]).await }
    }
}

/// Commits the transaction if `body` is `Ok`, and aborts it otherwise.
pub async fn finish<T>(session: &mut dyn Session, body: Attempt<T>) -> Attempt<T> {
    match body {
        Ok(value) => session.commit().await.map(|()| value),
        Err(fault) => {
            session.abort().await;
            Err(fault)
        }
    }
}

/// Awaits the body in a transaction, and gives the result of [`finish`]. If the transaction cannot begin, the calling
/// function returns that fault. It is a macro so that the body can borrow the session too.
macro_rules! transaction {
    ($session:expr, $body:expr) => {{
        $session.begin().await?;
        let outcome = $body.await;
        $crate::store::finish($session, outcome).await
    }};
}
pub(crate) use transaction;
