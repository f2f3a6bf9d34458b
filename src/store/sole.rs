//! The transactions of a sole owner: a replica that nobody else writes beside. It reads from its `Cache` where it can,
//! and sends a transaction's writes together, just before the commit.
//!
//! Every commit replaces the token of the owner document, which anyone else removes before they write. So a transaction
//! that has used an outdated cache cannot commit.

use std::collections::{BTreeMap, HashMap};

use async_trait::async_trait;
use bson::{RawBson, RawDocument, RawDocumentBuf};

use super::cache::Cache;
use super::formats::owner::{self, Owner};
use super::{Fields, Query, Session, Visit, Writes, id};
use crate::base::error::{Attempt, Fault};
use crate::base::value::Key;

/// A query that finds more than this is not cached.
const MAX_CACHED_ANSWER_BYTES: usize = 4 << 20;

/// What a sole owner keeps between transactions. It must be dropped after any failure.
pub struct Tenure {
    pub owner: Owner,
    pub cache: Cache,
}

pub struct SoleSession<'a> {
    session: &'a mut dyn Session,
    tenure: &'a mut Tenure,
    /// The open transaction's writes that MongoDB has not seen yet. `None` outside a transaction.
    unsent: Option<Vec<(String, Writes)>>,
    /// Why some of the open transaction's writes could not be sent. A reader may ignore that, but the commit must not.
    failure: Option<Fault>,
}

impl<'a> SoleSession<'a> {
    pub fn new(session: &'a mut dyn Session, tenure: &'a mut Tenure) -> Self {
        Self { session, tenure, unsent: None, failure: None }
    }

    /// Sends the writes so far, if a read of this collection would otherwise miss some.
    async fn flush_for(&mut self, collection: &str) -> Attempt<()> {
        match self.unsent.as_mut().filter(|unsent| unsent.iter().any(|(name, _)| name == collection)) {
            Some(unsent) => {
                let written = self.session.write_all(std::mem::take(unsent)).await;
                written.inspect_err(|fault| self.failure = Some(fault.clone()))
            }
            None => Ok(()),
        }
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
        self.session.find_each(query, &mut each).await?;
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
        self.session.id()
    }

    async fn begin(&mut self) -> Attempt<()> {
        self.session.begin().await?;
        (self.unsent, self.failure) = (Some(Vec::new()), None);
        Ok(())
    }

    async fn commit(&mut self) -> Attempt<()> {
        let mut writes = self.unsent.take().unwrap_or_default();
        writes.push((owner::COLLECTION.to_owned(), self.tenure.owner.renew()?));
        let written = match self.failure.take() {
            Some(fault) => Err(fault),
            None => self.session.write_all(writes).await,
        };
        super::finish(self.session, written).await
    }

    async fn abort(&mut self) {
        self.unsent = None;
        self.tenure.cache.clear();
        self.session.abort().await;
    }

    async fn find_each(&mut self, query: Query, visit: Visit<'_>) -> Attempt<()> {
        let Some((index, keys)) = self.unsent.as_ref().and_then(|_| self.tenure.cache.split(&query)) else {
            self.flush_for(&query.collection).await?;
            return self.session.find_each(query, visit).await;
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
        self.flush_for(collection).await?;
        self.session.page(collection, after, limit, fields).await
    }

    async fn write_all(&mut self, all: Vec<(String, Writes)>) -> Attempt<()> {
        all.iter().for_each(|(collection, writes)| self.tenure.cache.apply(collection, writes));
        match &mut self.unsent {
            Some(unsent) => unsent.extend(all),
            None => self.session.write_all(all).await?,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;
    use crate::store::Store;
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
}
