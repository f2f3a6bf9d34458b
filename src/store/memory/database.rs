//! The in-memory database: snapshot transactions, with MongoDB's rules for write conflicts and unique indexes.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use bson::{RawBsonRef, RawDocumentBuf};

use super::table::{CommitNumber, Table};
use crate::base::error::{Attempt, Duplicate, Fault, INTERNAL};
use crate::base::value::{Key, MAX_DOCUMENT_BYTES, field, index_order};
use crate::store::entries::{Entries, query_keys};
use crate::store::{Fields, Filter, Query, Replace, Writes, id, is_indexed};

pub type SessionId = u64;

#[derive(Clone, Default)]
struct Transaction {
    snapshot: CommitNumber,
    written: BTreeMap<String, BTreeMap<Key, Option<RawDocumentBuf>>>,
}

#[derive(Clone, Default)]
pub struct Database {
    pub tables: BTreeMap<String, Table>,
    open: BTreeMap<SessionId, Transaction>,
    now: CommitNumber,
    #[cfg(test)]
    pub journal: Vec<super::inspect::Written>,
}

fn identity(id: RawBsonRef<'_>) -> Attempt<Key> {
    Ok(Key::whole_id(id).ok_or_else(|| INTERNAL.error("a document has no usable _id"))?)
}

fn at<'a>(document: &'a RawDocumentBuf, path: &str) -> RawBsonRef<'a> {
    let inner = |value: RawBsonRef<'a>, name| field(value.as_document()?, name);
    path.split('.').try_fold(RawBsonRef::Document(document), inner).unwrap_or(RawBsonRef::Null)
}

impl Database {
    pub fn begin(&mut self, session: SessionId) {
        self.open.insert(session, Transaction { snapshot: self.now, ..Transaction::default() });
    }

    pub fn abort(&mut self, session: SessionId) {
        self.open.remove(&session);
    }

    pub fn abort_all(&mut self) {
        self.open.clear();
    }

    pub fn commit(&mut self, session: SessionId) -> Attempt<()> {
        let transaction = self.open.remove(&session).ok_or(Fault::Conflict)?;
        self.now += 1;
        for (collection, written) in transaction.written {
            let table = self.tables.entry(collection.clone()).or_default();
            for (id, document) in written {
                #[cfg(test)]
                self.journal.push(super::inspect::Written {
                    collection: collection.clone(),
                    before: table.at(&id, self.now).cloned(),
                    after: document.clone(),
                });
                table.commit(id, self.now, document, self.open.is_empty());
            }
        }
        Ok(())
    }

    /// Fails with `Conflict`, as MongoDB does, if the transaction has been aborted from outside.
    fn transaction(&self, session: SessionId) -> Attempt<&Transaction> {
        self.open.get(&session).ok_or(Fault::Conflict)
    }

    fn get<'a>(&'a self, reader: &'a Transaction, collection: &str, id: &Key) -> Option<&'a RawDocumentBuf> {
        match reader.written.get(collection).and_then(|written| written.get(id)) {
            Some(own) => own.as_ref(),
            None => self.tables.get(collection)?.at(id, reader.snapshot),
        }
    }

    fn candidates(&mut self, collection: &str, paths: &[String], wanted: &[Key]) -> BTreeSet<Key> {
        let uncommitted = self.open.values().filter_map(|transaction| transaction.written.get(collection)).flatten();
        let uncommitted = uncommitted.filter_map(|(id, document)| Some((id, document.as_ref()?)));
        self.tables.entry(collection.to_owned()).or_default().candidates(paths, wanted, uncommitted)
    }

    pub fn find(&mut self, session: SessionId, query: &Query) -> Attempt<Vec<RawDocumentBuf>> {
        let ids = match &query.filter {
            Filter::Ids(ids) => ids.iter().map(|id| identity(id.as_raw_bson_ref())).collect::<Attempt<_>>()?,
            Filter::Keys { paths, keys } => self.candidates(&query.collection, paths, keys),
        };
        let reader = self.transaction(session)?;
        let mut found: Vec<_> = ids.iter().filter_map(|id| self.get(reader, &query.collection, id)).collect();
        if let Filter::Keys { paths, keys: wanted } = &query.filter {
            let wanted: BTreeSet<_> = wanted.iter().collect();
            found.retain(|document| query_keys(document, paths).iter().any(|key| wanted.contains(key)));
        }
        found.sort_by(|a, b| {
            let by = |(path, descends): &(String, bool)| {
                let order = index_order(at(a, path), at(b, path));
                if *descends { order.reverse() } else { order }
            };
            query.sort.iter().map(by).fold(Ordering::Equal, Ordering::then)
        });
        found.truncate(query.limit.unwrap_or(usize::MAX));
        Ok(found.into_iter().map(|document| query.fields.project(document)).collect())
    }

    pub fn page(
        &self,
        session: SessionId,
        collection: &str,
        after: Option<RawBsonRef<'_>>,
        limit: usize,
        wanted: &Fields,
    ) -> Attempt<Vec<RawDocumentBuf>> {
        let reader = self.transaction(session)?;
        let from = after.map(identity).transpose()?.map_or(Bound::Unbounded, Bound::Excluded);
        let Some(table) = self.tables.get(collection) else { return Ok(Vec::new()) };
        let ids = table.versions.range((from, Bound::Unbounded));
        let documents = ids.filter_map(|(id, _)| self.get(reader, collection, id));
        Ok(documents.take(limit).map(|document| wanted.project(document)).collect())
    }

    pub fn write(&mut self, session: SessionId, collection: &str, mut writes: Writes) -> Attempt<()> {
        writes.reinsert(|_| false);
        for id in writes.delete {
            self.put(session, collection, identity(id.as_raw_bson_ref())?, None)?;
        }
        for Replace { after, token, .. } in writes.replace {
            let id = identity(id(&after))?;
            let stored = self.get(self.transaction(session)?, collection, &id).ok_or(Fault::Fenced)?;
            if token.is_some_and(|token| field(stored, "token") != Some(RawBsonRef::Int64(token))) {
                return Err(Fault::Fenced);
            }
            self.put(session, collection, id, Some(after))?;
        }
        for document in writes.insert {
            let id = identity(id(&document))?;
            if self.get(self.transaction(session)?, collection, &id).is_some() {
                return Err(Fault::Fenced);
            }
            self.put(session, collection, id, Some(document))?;
        }
        Ok(())
    }

    /// Whether another session has written this document since this session's snapshot, committed or not.
    fn has_write_conflict(&self, session: SessionId, collection: &str, id: &Key) -> Attempt<bool> {
        let snapshot = self.transaction(session)?.snapshot;
        let mut others = self.open.iter().filter(|(other, _)| **other != session);
        Ok(self.tables.get(collection).is_some_and(|table| table.changed_after(id, snapshot))
            || others.any(|(_, other)| other.written.get(collection).is_some_and(|written| written.contains_key(id))))
    }

    fn put(&mut self, session: SessionId, collection: &str, id: Key, document: Option<RawDocumentBuf>) -> Attempt<()> {
        // As in MongoDB, a write that changes nothing conflicts with nothing.
        if self.get(self.transaction(session)?, collection, &id) == document.as_ref() {
            return Ok(());
        }
        if self.has_write_conflict(session, collection, &id)? {
            return Err(Fault::Conflict);
        }
        if let Some(document) = &document {
            if document.as_bytes().len() > MAX_DOCUMENT_BYTES {
                return Err(Fault::TooLarge);
            }
            self.check_unique(session, collection, &id, document)?;
            self.tables.entry(collection.to_owned()).or_default().index(&id, document);
        }
        let transaction = self.open.get_mut(&session).ok_or(Fault::Conflict)?;
        transaction.written.entry(collection.to_owned()).or_default().insert(id, document);
        Ok(())
    }

    fn check_unique(
        &mut self,
        session: SessionId,
        collection: &str,
        id: &Key,
        document: &RawDocumentBuf,
    ) -> Attempt<()> {
        for (paths, live_only) in self.tables.get(collection).map(|table| table.unique.clone()).unwrap_or_default() {
            let claims = |document: &RawDocumentBuf| match is_indexed(document, live_only) {
                true => Entries::of(document, &paths).keys,
                false => Vec::new(),
            };
            for key in claims(document) {
                let candidates = self.candidates(collection, &paths, std::slice::from_ref(&key));
                for other in candidates.iter().filter(|other| *other != id) {
                    if self.has_write_conflict(session, collection, other)? {
                        return Err(Fault::Conflict);
                    }
                    let held = self.get(self.transaction(session)?, collection, other);
                    if held.is_some_and(|held| claims(held).contains(&key)) {
                        return Err(Fault::Duplicate(Duplicate { paths, values: Some(key) }));
                    }
                }
            }
        }
        Ok(())
    }
}
