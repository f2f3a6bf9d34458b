//! The cache of a sole owner: the answers to its recent queries, kept right by applying its own writes to them.
//!
//! An entry is a *group*: all the documents that one key matches, such as the lines with `order_id` 7. A key that
//! matches nothing has an empty group. The cache cannot see anyone else's writes: `sole` makes sure there are none.

use std::collections::BTreeSet;

use bson::{RawDocument, RawDocumentBuf};
use foldhash::quality::FixedState;
use quick_cache::{Weighter, unsync};

use super::entries::query_keys;
use super::{Fields, Filter, Query, Writes, id};
use crate::base::value::Key;

/// About what the cache and the allocator spend on a group, and on each document in it, besides their bytes.
const BYTES_PER_GROUP: usize = 240;
const BYTES_PER_DOCUMENT: usize = 64;

/// A query without its keys.
#[derive(PartialEq)]
pub struct Shape {
    collection: String,
    /// Empty for a query by `_id`.
    paths: Vec<String>,
    /// Includes `paths`, so that a document shows which group it is in.
    pub fields: Fields,
}

impl Shape {
    /// The groups that a document is in.
    pub fn keys(&self, document: &RawDocument) -> Vec<Key> {
        if self.paths.is_empty() {
            Vec::from_iter(Key::whole_id(id(document)))
        } else {
            query_keys(document, &self.paths)
        }
    }

    pub fn query(&self, keys: Vec<Key>) -> Query {
        let query = match self.paths.is_empty() {
            true => Query::by_id(&self.collection, keys.iter().flat_map(Key::values).map(Into::into).collect()),
            false => Query::by_keys(&self.collection, &self.paths, keys),
        };
        query.fields(self.fields.clone())
    }
}

#[derive(Clone)]
struct Size;

impl Weighter<(usize, Key), Vec<RawDocumentBuf>> for Size {
    fn weight(&self, (_, key): &(usize, Key), group: &Vec<RawDocumentBuf>) -> u64 {
        let documents: usize = group.iter().map(|document| BYTES_PER_DOCUMENT + document.as_bytes().len()).sum();
        (BYTES_PER_GROUP + key.as_bytes().len() + documents) as u64
    }
}

pub struct Cache {
    /// The collections that are cached.
    collections: BTreeSet<String>,
    pub shapes: Vec<Shape>,
    /// By index into `shapes`, and key. The hasher has a fixed seed, so that a simulation replays exactly.
    groups: unsync::Cache<(usize, Key), Vec<RawDocumentBuf>, Size, FixedState>,
}

impl Cache {
    pub fn new(collections: BTreeSet<String>, max_bytes: usize) -> Self {
        let groups = unsync::Cache::with(max_bytes.max(1) as u64, Size, FixedState::default(), Default::default());
        Self { collections, shapes: Vec::new(), groups }
    }

    pub fn clear(&mut self) {
        if !self.groups.is_empty() {
            self.groups.clear();
        }
    }

    /// Splits a query into the index of its shape and its keys. `None` if the cache does not answer such a query.
    pub fn split(&mut self, query: &Query) -> Option<(usize, BTreeSet<Key>)> {
        if !self.collections.contains(&query.collection) || !query.sort.is_empty() {
            return None;
        }
        let (paths, keys) = match &query.filter {
            Filter::Ids(ids) => {
                (Vec::new(), ids.iter().map(|id| Key::whole_id(id.as_raw_bson_ref())).collect::<Option<_>>()?)
            }
            Filter::Keys { paths, keys } => (paths.clone(), keys.iter().cloned().collect()),
        };
        let fields = match &query.fields {
            Fields::Only(names) => {
                Fields::Only(BTreeSet::from_iter(names.iter().chain(&paths)).into_iter().cloned().collect())
            }
            fields => fields.clone(),
        };
        let shape = Shape { collection: query.collection.clone(), paths, fields };
        let known = self.shapes.iter().position(|known| *known == shape).unwrap_or_else(|| {
            self.shapes.push(shape);
            self.shapes.len() - 1
        });
        Some((known, keys))
    }

    pub fn group(&self, place: &(usize, Key)) -> Option<&[RawDocumentBuf]> {
        self.groups.get(place).map(Vec::as_slice)
    }

    pub fn insert(&mut self, place: (usize, Key), mut group: Vec<RawDocumentBuf>) {
        group.shrink_to_fit();
        self.groups.insert(place, group);
    }

    /// Moves the written documents out of their old groups and into their new ones.
    pub fn apply(&mut self, collection: &str, writes: &Writes) {
        let knows_old_groups =
            writes.delete.len() == writes.deleted.len() && writes.replace.iter().all(|it| it.before.is_some());
        for (index, shape) in self.shapes.iter().enumerate().filter(|(_, shape)| shape.collection == collection) {
            if !shape.paths.is_empty() && !knows_old_groups {
                self.groups.retain(|(of, _), _| *of != index);
                continue;
            }
            let deleted = writes.delete.iter().filter(|_| shape.paths.is_empty()).map(|id| id.as_raw_bson_ref());
            let deleted = deleted.filter_map(|id| Some((Key::whole_id(id)?, id)));
            let replaced = writes.replace.iter().map(|replace| replace.before.as_ref().unwrap_or(&replace.after));
            let replaced =
                replaced.chain(&writes.deleted).flat_map(|old| shape.keys(old).into_iter().map(|key| (key, id(old))));
            for (key, old) in deleted.chain(replaced) {
                if let Some(mut group) = self.groups.peek_mut(&(index, key)) {
                    group.retain(|document| !shape.paths.is_empty() && id(document) != old);
                }
            }
            for new in writes.outcomes().filter_map(|(_, new)| new) {
                for key in shape.keys(new) {
                    if let Some(mut group) = self.groups.peek_mut(&(index, key)) {
                        group.reserve_exact(1);
                        group.push(shape.fields.project(new));
                    }
                }
            }
        }
    }
}
