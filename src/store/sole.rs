//! The transactions of a sole owner: a replica that nobody else writes beside. It reads from its `Cache` where it can,
//! and sends a transaction's writes together, just before the commit.
//!
//! Every commit replaces the token of the owner document, which anyone else removes before they write. So a transaction
//! that has used an outdated cache cannot commit. The same holds for what a second session has read for it.

use std::collections::{BTreeMap, HashMap};
use std::pin::Pin;

use async_trait::async_trait;
use bson::{RawBson, RawDocument, RawDocumentBuf};
use futures::FutureExt;
use futures::future::{BoxFuture, Either, MaybeDone, maybe_done, select};

use super::cache::Cache;
use super::formats::owner::{self, Owner};
use super::{Fields, Query, Session, Store, Visit, Writes, id};
use crate::base::error::{Attempt, Fault, INTERNAL};
use crate::base::value::Key;

/// A query that finds more than this is not cached.
const MAX_CACHED_ANSWER_BYTES: usize = 4 << 20;

/// What a sole owner keeps between transactions. It must be dropped after any failure.
pub struct Tenure {
    pub owner: Owner,
    pub cache: Cache,
}

pub struct SoleSession<'a> {
    id: Vec<u8>,
    /// `None` while `early` has it.
    session: Option<&'a mut dyn Session>,
    early: Option<EarlyWrites<'a>>,
    tenure: &'a mut Tenure,
    /// The open transaction's writes that reads from MongoDB do not show yet. `None` outside a transaction.
    unsent: Option<Vec<(String, Writes)>>,
    /// Whether any of the open transaction's writes have gone to MongoDB.
    has_sent: bool,
    /// Why some of the open transaction's writes could not be sent. A reader may ignore that, but the commit must not.
    failure: Option<Fault>,
}

/// The first `count` of the unsent writes, on their way to MongoDB. Meanwhile `reader` reads for the cache, in a
/// transaction of its own that does not see them.
struct EarlyWrites<'a> {
    sending: MaybeDone<BoxFuture<'a, (&'a mut dyn Session, Attempt<()>)>>,
    count: usize,
    reader: Box<dyn Session>,
}

impl EarlyWrites<'_> {
    async fn find_each(&mut self, query: Query, visit: Visit<'_>) -> Attempt<()> {
        match select(self.reader.find_each(query, visit), &mut self.sending).await {
            Either::Left((found, _)) => found,
            Either::Right(((), read)) => read.await,
        }
    }
}

fn at_hand<'a>(session: &'a mut Option<&mut dyn Session>) -> Attempt<&'a mut dyn Session> {
    Ok(*session.as_mut().ok_or_else(|| INTERNAL.error("the session is still sending"))?)
}

impl<'a> SoleSession<'a> {
    pub fn new(session: &'a mut dyn Session, tenure: &'a mut Tenure) -> Self {
        Self {
            id: session.id(),
            session: Some(session),
            early: None,
            tenure,
            unsent: None,
            has_sent: false,
            failure: None,
        }
    }

    /// Waits until any early writes have been sent.
    async fn finish_early_writes(&mut self) {
        let Some(early) = &mut self.early else { return };
        (&mut early.sending).await;
        if let Some((session, written)) = Pin::new(&mut early.sending).take_output() {
            (self.session, self.failure) = (Some(session), self.failure.take().or(written.err()));
            self.unsent.iter_mut().for_each(|unsent| drop(unsent.drain(..early.count)));
        }
        if let Some(mut early) = self.early.take() {
            early.reader.abort().await;
        }
    }

    /// The transaction's own session, once a read of this collection there would miss no write.
    async fn flushed_for(&mut self, collection: &str) -> Attempt<&mut dyn Session> {
        self.finish_early_writes().await;
        self.failure.clone().map_or(Ok(()), Err)?;
        let session = at_hand(&mut self.session)?;
        if let Some(unsent) = self.unsent.as_mut().filter(|unsent| unsent.iter().any(|(name, _)| name == collection)) {
            self.has_sent = true;
            let written = session.write_all(std::mem::take(unsent)).await;
            written.inspect_err(|fault| self.failure = Some(fault.clone()))?;
        }
        Ok(session)
    }

    /// Reads the groups of `keys` from MongoDB, corrects them for the unsent writes, and caches them.
    async fn read_groups(
        &mut self,
        index: usize,
        keys: Vec<Key>,
        limit: Option<usize>,
        visit: Visit<'_>,
    ) -> Attempt<()> {
        let shape = &self.tenure.cache.shapes[index];
        let query = shape.query(keys.clone());
        let unsent = self.unsent.iter().flatten().filter(|(name, _)| *name == query.collection);
        let unsent: BTreeMap<_, _> =
            unsent.flat_map(|(_, writes)| writes.outcomes()).map(|(id, new)| (Key::whole_id(id), new)).collect();

        let mut groups: HashMap<_, _> = keys.iter().map(|key| (key.clone(), Vec::new())).collect();
        let (mut stored, mut bytes) = (0, 0);
        let mut take = |document: &RawDocument| {
            let mut is_wanted = false;
            for key in shape.keys(document) {
                let Some(group) = groups.get_mut(&key) else { continue };
                bytes += document.as_bytes().len();
                group.extend((bytes <= MAX_CACHED_ANSWER_BYTES).then(|| document.to_owned()));
                is_wanted = true;
            }
            is_wanted
        };
        // A result that has reached its limit must still look that way, so the limit allows for the dropped documents.
        let query = Query { limit: limit.map(|limit| limit.saturating_add(unsent.len())), ..query };
        let most = query.limit;
        let mut each = |document: &RawDocument| {
            stored += 1;
            if !unsent.is_empty() && unsent.contains_key(&Key::whole_id(id(document))) {
                return Ok(());
            }
            take(document);
            visit(document)
        };
        match &mut self.early {
            Some(early) => early.find_each(query, &mut each).await?,
            None => at_hand(&mut self.session)?.find_each(query, &mut each).await?,
        }
        for document in unsent.into_values().flatten().map(|document| shape.fields.project(document)) {
            if take(&document) {
                visit(&document)?;
            }
        }
        if most.is_none_or(|most| stored < most) && bytes <= MAX_CACHED_ANSWER_BYTES {
            for key in keys {
                let group = groups.remove(&key).unwrap_or_default();
                self.tenure.cache.insert((index, key), group);
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Session for SoleSession<'_> {
    fn id(&self) -> Vec<u8> {
        self.id.clone()
    }

    async fn begin(&mut self) -> Attempt<()> {
        at_hand(&mut self.session)?.begin().await?;
        (self.unsent, self.has_sent, self.failure) = (Some(Vec::new()), false, None);
        Ok(())
    }

    async fn commit(&mut self) -> Attempt<()> {
        self.finish_early_writes().await;
        let (session, mut writes) = (at_hand(&mut self.session)?, self.unsent.take().unwrap_or_default());
        writes.push((owner::COLLECTION.to_owned(), self.tenure.owner.renew()?));
        let written = match self.failure.take() {
            Some(fault) => Err(fault),
            None => session.write_all(writes).await,
        };
        super::finish(session, written).await
    }

    async fn abort(&mut self) {
        self.finish_early_writes().await;
        (self.unsent, self.failure) = (None, None);
        self.tenure.cache.clear();
        if let Some(session) = &mut self.session {
            session.abort().await;
        }
    }

    async fn send_early(&mut self, store: &dyn Store) -> Attempt<()> {
        let Some(writes) = self.unsent.clone().filter(|it| !it.is_empty() && !self.has_sent) else { return Ok(()) };
        let (mut reader, count) = (store.session().await?, writes.len());
        reader.begin().await?;
        self.has_sent = true;
        self.early = self.session.take().map(|session| {
            let sending = async move {
                let written = session.write_all(writes).await;
                (session, written)
            };
            EarlyWrites { sending: maybe_done(sending.boxed()), count, reader }
        });
        Ok(())
    }

    async fn find_each(&mut self, query: Query, visit: Visit<'_>) -> Attempt<()> {
        let Some((index, keys)) = self.unsent.as_ref().and_then(|_| self.tenure.cache.split(&query)) else {
            return self.flushed_for(&query.collection).await?.find_each(query, visit).await;
        };
        let mut missing = Vec::new();
        for place in keys.into_iter().map(|key| (index, key)) {
            match self.tenure.cache.group(&place) {
                Some(group) => group.iter().try_for_each(|document| visit(document))?,
                None => missing.push(place.1),
            }
        }
        if missing.is_empty() { Ok(()) } else { self.read_groups(index, missing, query.limit, visit).await }
    }

    async fn page(
        &mut self,
        collection: &str,
        after: Option<RawBson>,
        limit: usize,
        fields: Fields,
    ) -> Attempt<Vec<RawDocumentBuf>> {
        self.flushed_for(collection).await?.page(collection, after, limit, fields).await
    }

    async fn write_all(&mut self, all: Vec<(String, Writes)>) -> Attempt<()> {
        all.iter().for_each(|(collection, writes)| self.tenure.cache.apply(collection, writes));
        match &mut self.unsent {
            Some(unsent) => unsent.extend(all),
            None => at_hand(&mut self.session)?.write_all(all).await?,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;
    use crate::store::memory::MemoryStore;

    #[tokio::test]
    async fn a_commit_reports_a_failed_write_that_a_reader_has_ignored() {
        let store = MemoryStore::default();
        let mut inner = store.session().await.unwrap();
        let owner = Owner::create(inner.as_mut(), "shop").await.unwrap();
        let mut tenure = Tenure { owner, cache: Cache::new([].into(), 0) };
        let mut session = SoleSession::new(inner.as_mut(), &mut tenure);
        let replace_missing = Writes { replace: vec![rawdoc! {"_id": 1}.into()], ..Writes::default() };

        session.begin().await.unwrap();
        session.write("rows", replace_missing).await.unwrap();
        assert_eq!(session.find(Query::by_id("rows", vec![1.into()]), usize::MAX).await, Err(Fault::Fenced));
        session.write("view", Writes { insert: vec![rawdoc! {"_id": 1}], ..Writes::default() }).await.unwrap();
        assert_eq!(session.commit().await, Err(Fault::Fenced));
        assert_eq!(store.documents("view"), []);
    }

    #[tokio::test]
    async fn reads_beside_early_writes_see_all_the_transactions_writes() {
        let store = MemoryStore::default();
        let mut inner = store.session().await.unwrap();
        let insert = |id: i32| Writes { insert: vec![rawdoc! {"_id": id}], ..Writes::default() };
        inner.write("rows", insert(1)).await.unwrap();
        let owner = Owner::create(inner.as_mut(), "shop").await.unwrap();
        let mut tenure = Tenure { owner, cache: Cache::new(["rows".to_owned()].into(), 0) };
        let mut session = SoleSession::new(inner.as_mut(), &mut tenure);
        let all = || Query::by_id("rows", (1..=4).map(Into::into).collect());

        session.begin().await.unwrap();
        for id in 2..=4 {
            session.write("rows", insert(id)).await.unwrap();
            session.send_early(&store).await.unwrap();
            assert_eq!(session.find(all(), usize::MAX).await.unwrap().len(), id as usize);
            // This sends the rest, after which a second session would miss writes.
            if id == 3 {
                session.page("rows", None, 1, Fields::All).await.unwrap();
            }
        }
        session.commit().await.unwrap();
        assert_eq!(store.documents("rows").len(), 4);

        session.begin().await.unwrap();
        let replace_missing = Writes { replace: vec![rawdoc! {"_id": 9}.into()], ..Writes::default() };
        session.write("rows", replace_missing).await.unwrap();
        session.send_early(&store).await.unwrap();
        assert_eq!(session.commit().await, Err(Fault::Fenced));
    }
}
