//! A `Store` that reads MongoDB and writes only to memory, so that the service's own code can rehearse a change.
//!
//! A collection is read from MongoDB until it is *taken over*: copied into memory, begun empty there, or discarded. A
//! write to any other collection is an error, so no call ever changes MongoDB.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use bson::{DateTime, RawBson, RawDocument, RawDocumentBuf};
use itertools::Itertools;
use parking_lot::Mutex;

use super::entries::Entries;
use super::memory::{BYTES_PER_DOCUMENT, MemoryStore};
use super::{Fields, MAX_READ_BYTES, Pages, Query, Session, Store, Visit, Writes, id, is_indexed};
use crate::base::error::{Attempt, BAD_REQUEST, INTERNAL, PLAN_TOO_LARGE, Result};
use crate::base::value::Key;
use crate::pipeline::indexes::Index;
use crate::pipeline::paths::STATE;

const ID_PAGE: usize = 2_000;
/// The memory that a value of a unique index takes while it is checked, besides its bytes and its document's key.
const BYTES_PER_VALUE: usize = 160;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Memory,
    /// Writes are dropped, so the collection stays empty.
    Nowhere,
}

#[derive(Clone)]
pub struct Overlay {
    real: Arc<dyn Store>,
    memory: MemoryStore,
    taken: Arc<Mutex<BTreeMap<String, Place>>>,
    /// The UUIDs of the collections in MongoDB. A copy keeps its original's.
    identities: Arc<BTreeMap<String, String>>,
    max_bytes: usize,
}

/// Reads a collection in `_id` order, in pages that stay small however large the documents are.
pub struct Pager {
    after: Option<RawBson>,
    limit: usize,
}

impl Default for Pager {
    fn default() -> Self {
        Self { after: None, limit: 8 }
    }
}

impl Pager {
    /// `None` at the end of the collection.
    pub async fn next(
        &mut self,
        session: &mut dyn Session,
        collection: &str,
        fields: Fields,
    ) -> Attempt<Option<Vec<RawDocumentBuf>>> {
        let page = session.page(collection, self.after.clone(), self.limit, fields).await?;
        let Some(last) = page.last() else { return Ok(None) };
        let largest = page.iter().map(|document| document.as_bytes().len()).max().unwrap_or(1);
        (self.after, self.limit) = (Some(id(last).into()), (MAX_READ_BYTES / 4 / largest).clamp(1, ID_PAGE));
        Ok(Some(page))
    }
}

impl Overlay {
    pub async fn new(real: Arc<dyn Store>, max_bytes: usize) -> Attempt<Self> {
        let identities = Arc::new(real.identities().await?);
        Ok(Self { real, memory: MemoryStore::default(), taken: Arc::default(), identities, max_bytes })
    }

    /// The collections that are in MongoDB.
    pub fn collections(&self) -> impl Iterator<Item = &String> {
        self.identities.keys()
    }

    pub fn is_taken(&self, collection: &str) -> bool {
        self.taken.lock().contains_key(collection)
    }

    pub async fn open(&self) -> Attempt<OverlaySession> {
        let memory = self.memory.session().await?;
        Ok(OverlaySession { overlay: self.clone(), memory, real: None, is_open: false, is_real_open: false })
    }

    /// Fails if what is in memory, and `more` bytes, exceed the limit. `subject` is what needs the room.
    pub fn check_room(&self, subject: &str, more: usize) -> Result<()> {
        let (needed, limit) = (self.memory.bytes().saturating_add(more), self.max_bytes);
        let (needed_mib, limit_mib) = (needed.div_ceil(1 << 20), limit >> 20);
        let message = || format!("{subject} needs {needed_mib} MiB of memory or more, and --max-memory is {limit_mib}");
        if needed > limit { Err(PLAN_TOO_LARGE.error(message())) } else { Ok(()) }
    }

    /// Takes a collection over as empty, with these indexes.
    pub async fn begin_empty(&self, collection: &str, indexes: &[Index]) -> Attempt<()> {
        self.taken.lock().insert(collection.to_owned(), Place::Memory);
        self.memory.create_indexes(collection, indexes).await.map(drop)
    }

    /// Takes a collection over as one that keeps nothing, and frees its memory.
    pub async fn discard(&self, collection: &str) -> Attempt<()> {
        self.taken.lock().insert(collection.to_owned(), Place::Nowhere);
        self.memory.drop_collection(collection).await
    }

    /// Takes a collection over with the documents that `keep` accepts. `progress` gets the documents read so far, and
    /// about how many there are. Without `keep`, a collection that cannot fit is refused after its first page.
    pub async fn copy(
        &self,
        from: &mut dyn Session,
        collection: &str,
        keep: Option<&(dyn Fn(&RawDocument) -> bool + Sync)>,
        progress: &(dyn Fn(i64, i64) + Sync),
    ) -> Attempt<()> {
        let (total, subject) = (self.real.count(collection).await?, format!("a copy of {collection}"));
        let (mut pager, mut session, mut done) = (Pager::default(), self.memory.session().await?, 0);
        let copied = async {
            while let Some(mut insert) = pager.next(from, collection, Fields::All).await? {
                done += insert.len() as i64;
                insert.retain(|document| keep.is_none_or(|keep| keep(document)));
                let smallest = insert.iter().map(|it| it.as_bytes().len() + BYTES_PER_DOCUMENT).min();
                session.write(collection, Writes { insert, ..Writes::default() }).await?;
                let rest = smallest.filter(|_| keep.is_none()).unwrap_or(0) * (total - done).max(0) as usize;
                self.check_room(&subject, rest)?;
                progress(done, total);
            }
            Attempt::Ok(())
        };
        if let Err(fault) = copied.await {
            return self.memory.drop_collection(collection).await.and(Err(fault));
        }
        self.begin_empty(collection, &[]).await
    }

    /// Up to `most` pairs of documents in MongoDB that have the same value in a unique index, each as two whole `_id`s.
    pub async fn duplicates(
        &self,
        (collection, index): (&str, &Index),
        most: usize,
        progress: &(dyn Fn(i64, i64) + Sync),
    ) -> Attempt<Vec<[Key; 2]>> {
        let (paths, subject) = (index.names(), format!("checking a unique index on {collection}"));
        let tops = paths.iter().filter_map(|path| path.split('.').next()).chain([STATE]).unique();
        let fields = Fields::Only(tops.map(str::to_owned).collect());
        let values = |document: &RawDocument| {
            let keys = is_indexed(document, index.live_only).then(|| Entries::of(document, &paths).keys);
            keys.into_iter().flatten().unique().collect_vec()
        };
        let (mut session, mut pager) = (self.real.session().await?, Pager::default());
        let (mut holders, mut pairs, mut bytes, mut done) = (HashMap::new(), Vec::new(), 0, 0);
        let total = self.real.count(collection).await?;
        while let Some(page) = pager.next(session.as_mut(), collection, fields.clone()).await? {
            for (document, own) in page.iter().filter_map(|document| Some((document, Key::whole_id(id(document))?))) {
                for value in values(document) {
                    bytes += BYTES_PER_VALUE + value.as_bytes().len() + own.as_bytes().len();
                    let Some(other) = holders.insert(value.clone(), own.clone()) else { continue };
                    // The pages share no snapshot, so the value may only have moved from one document to the other.
                    let pair = [other, own.clone()];
                    let both = Query::by_id(collection, pair.iter().flat_map(Key::values).map(Into::into).collect());
                    let both = session.find(both.fields(fields.clone()), usize::MAX).await?;
                    if both.iter().filter(|it| values(it).contains(&value)).count() == 2 && !pairs.contains(&pair) {
                        pairs.push(pair);
                    }
                    if pairs.len() >= most {
                        return Ok(pairs);
                    }
                }
            }
            done += page.len() as i64;
            match self.check_room(&subject, bytes) {
                Err(_) if !pairs.is_empty() => break,
                room => room?,
            }
            progress(done, total);
        }
        Ok(pairs)
    }

    fn holding(&self, collection: &str) -> &dyn Store {
        if self.is_taken(collection) { &self.memory } else { self.real.as_ref() }
    }
}

#[async_trait]
impl Store for Overlay {
    async fn session(&self) -> Attempt<Box<dyn Session>> {
        Ok(Box::new(self.open().await?))
    }

    async fn scan(&self, query: Query) -> Attempt<Box<dyn Pages>> {
        self.holding(&query.collection).scan(query).await
    }

    async fn now(&self) -> Attempt<DateTime> {
        self.real.now().await
    }

    async fn identities(&self) -> Attempt<BTreeMap<String, String>> {
        Ok(self.memory.identities().await?.into_iter().chain((*self.identities).clone()).collect())
    }

    async fn count(&self, collection: &str) -> Attempt<i64> {
        self.holding(collection).count(collection).await
    }

    /// The sessions that a checkpoint names are the running service's, so they are left alone.
    async fn kill_sessions(&self, _: &[u8]) -> Attempt<()> {
        Ok(())
    }

    /// A collection that MongoDB lacks is created in memory. One that is read from MongoDB gets no index.
    async fn create_indexes(&self, collection: &str, indexes: &[Index]) -> Attempt<usize> {
        if !self.identities.contains_key(collection) {
            self.taken.lock().entry(collection.to_owned()).or_insert(Place::Memory);
        }
        if self.is_taken(collection) { self.memory.create_indexes(collection, indexes).await } else { Ok(0) }
    }

    async fn retain_indexes(&self, collection: &str, indexes: &[Index]) -> Attempt<()> {
        self.memory.retain_indexes(collection, indexes).await
    }

    async fn drop_collection(&self, collection: &str) -> Attempt<()> {
        self.discard(collection).await
    }

    async fn rename_collection(&self, _: &str, to: &str, _: &str) -> Attempt<()> {
        Err(BAD_REQUEST
            .error(format_args!("the swap of {to} is just ending; try again once a replica has ended it"))
            .into())
    }
}

/// A transaction has one snapshot of memory, and one of MongoDB from its first read there.
pub struct OverlaySession {
    overlay: Overlay,
    memory: Box<dyn Session>,
    real: Option<Box<dyn Session>>,
    is_open: bool,
    is_real_open: bool,
}

impl OverlaySession {
    /// The session on MongoDB, for reading what a collection holds there even if it has been taken over.
    pub async fn real(&mut self) -> Attempt<&mut dyn Session> {
        let real = match self.real.take() {
            Some(real) => real,
            None => self.overlay.real.session().await?,
        };
        let real = self.real.insert(real).as_mut();
        if self.is_open && !self.is_real_open {
            real.begin().await?;
            self.is_real_open = true;
        }
        Ok(real)
    }

    async fn holding(&mut self, collection: &str) -> Attempt<&mut dyn Session> {
        if self.overlay.is_taken(collection) { Ok(self.memory.as_mut()) } else { self.real().await }
    }

    async fn close_real(&mut self) {
        (self.is_open, self.is_real_open) = (false, false);
        if let Some(real) = &mut self.real {
            real.abort().await;
        }
    }
}

#[async_trait]
impl Session for OverlaySession {
    fn id(&self) -> Vec<u8> {
        self.memory.id()
    }

    async fn begin(&mut self) -> Attempt<()> {
        self.is_open = true;
        self.memory.begin().await
    }

    async fn commit(&mut self) -> Attempt<()> {
        self.close_real().await;
        self.memory.commit().await
    }

    async fn abort(&mut self) {
        self.close_real().await;
        self.memory.abort().await;
    }

    async fn find_each(&mut self, query: Query, visit: Visit<'_>) -> Attempt<()> {
        self.holding(&query.collection).await?.find_each(query, visit).await
    }

    async fn page(
        &mut self,
        collection: &str,
        after: Option<RawBson>,
        limit: usize,
        fields: Fields,
    ) -> Attempt<Vec<RawDocumentBuf>> {
        self.holding(collection).await?.page(collection, after, limit, fields).await
    }

    async fn write_all(&mut self, all: Vec<(String, Writes)>) -> Attempt<()> {
        let mut kept = Vec::new();
        for (collection, writes) in all {
            let place = self.overlay.taken.lock().get(&collection).copied();
            let place = place.ok_or_else(|| INTERNAL.error(format_args!("a rehearsal may not write {collection}")))?;
            kept.extend((place == Place::Memory).then_some((collection, writes)));
        }
        self.memory.write_all(kept).await
    }
}
