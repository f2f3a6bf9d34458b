//! MongoDB behind the traits `Store` and `Session`. Read this file first. `mongo` implements the traits with the
//! driver, and `memory` implements them for `preview` and the simulation. `formats` defines what is stored, `retry`
//! retries after a conflict, and `entries` computes a document's index entries for both implementations.

mod entries;
pub mod formats;
pub mod memory;
pub mod mongo;
pub mod retry;

use std::collections::BTreeMap;

use async_trait::async_trait;
use bson::{DateTime, RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use crate::base::error::Attempt;
use crate::base::value::{Key, MAX_DOCUMENT_BYTES, field};
use crate::pipeline::indexes::Index;
use crate::pipeline::paths::STATE;
use formats::row::LIVE;

#[derive(Debug, Clone)]
pub enum Filter {
    Ids(Vec<RawBson>),
    /// Documents whose values at these dotted paths form one of the keys. An array matches by any element.
    Keys {
        paths: Vec<String>,
        keys: Vec<Key>,
    },
}

#[derive(Debug, Clone)]
pub enum Fields {
    All,
    /// `_id` and these fields. For a dotted path such as `a.b`, the result may include the rest of `a` too.
    Only(Vec<String>),
    Without(&'static str),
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

/// Writes to one collection. The deletes are applied first, then the replaces, then the inserts.
#[derive(Debug, Clone, Default)]
pub struct Writes {
    pub delete: Vec<RawBson>,
    pub replace: Vec<RawDocumentBuf>,
    pub insert: Vec<RawDocumentBuf>,
}

impl Writes {
    /// Queues the write that turns `stored` into `wanted`. Returns false, and queues nothing, if they are equal.
    pub fn change(&mut self, stored: Option<&RawDocument>, wanted: Option<RawDocumentBuf>) -> bool {
        match (stored, wanted) {
            (None, Some(wanted)) => self.insert.push(wanted),
            (Some(stored), Some(wanted)) if stored.as_bytes() != wanted.as_bytes() => self.replace.push(wanted),
            (Some(stored), None) => self.delete.push(id(stored).into()),
            _ => return false,
        }
        true
    }

    /// Turns the chosen replaces into a delete and an insert. Two documents can swap a unique value only that way.
    pub fn reinsert(&mut self, chosen: impl Fn(&RawDocument) -> bool) {
        for document in self.replace.extract_if(.., |document| chosen(document)) {
            self.delete.push(id(&document).into());
            self.insert.push(document);
        }
    }
}

/// A byte limit for `Session::find`. A read that exceeds it fails with `TooLarge`, so that the batch can be halved.
pub const MAX_READ_BYTES: usize = 4 * MAX_DOCUMENT_BYTES;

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

    /// Reads in pages, outside any transaction. The scan sees at least every write confirmed before the call, and every
    /// document that matches from the call until the last page.
    async fn scan(&self, query: Query) -> Attempt<Box<dyn Pages>>;

    /// MongoDB's current time. Freshness is always measured by this clock, never by a replica's.
    async fn now(&self) -> Attempt<DateTime>;

    /// Each collection's UUID, by name. The UUID changes when a collection is dropped and created again.
    async fn identities(&self) -> Attempt<BTreeMap<String, String>>;

    /// The estimated number of documents in a collection.
    async fn count(&self, collection: &str) -> Attempt<i64>;

    /// Aborts the open transaction, if any, of the session with this id. A killed process leaves its transaction open,
    /// which would block the next owner's writes until the transaction expires.
    async fn kill_session(&self, session: &[u8]) -> Attempt<()>;

    /// Creates the collection and the indexes, where they are missing. Returns how many indexes were created.
    async fn create_indexes(&self, collection: &str, indexes: &[Index]) -> Attempt<usize>;

    /// Drops the indexes that `create_indexes` created earlier and that are not in `indexes`.
    async fn retain_indexes(&self, collection: &str, indexes: &[Index]) -> Attempt<()>;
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

    /// Fails with `TooLarge` once the documents exceed `max_bytes`.
    async fn find(&mut self, query: Query, max_bytes: usize) -> Attempt<Vec<RawDocumentBuf>>;

    /// Up to `limit` documents that follow `after` in `_id` order.
    async fn page(
        &mut self,
        collection: &str,
        after: Option<RawBson>,
        limit: usize,
        fields: Fields,
    ) -> Attempt<Vec<RawDocumentBuf>>;

    async fn write(&mut self, collection: &str, writes: Writes) -> Attempt<()>;

    /// Replaces each document if its stored `token` is the given token, and otherwise fails with `Fenced`. Replacing
    /// several documents is atomic only inside a transaction.
    async fn swap(&mut self, collection: &str, documents: Vec<(i64, RawDocumentBuf)>) -> Attempt<()>;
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
