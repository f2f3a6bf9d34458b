//! Exempts the nulls in an array from a unique index.
//!
//! MongoDB's partial filter takes or leaves a whole document, so `["a", null]` and `["b", null]` would clash on null.
//! A document that mixes values and nulls is therefore stored with a flag in `_meta`, which keeps it out of that index.
//! The flag is taken off again when the document is read. In the index's place, each write of arrays is followed by a
//! look for other holders of their values. That look cannot see a transaction that is open at the same moment.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bson::{RawBsonRef, RawDocument, RawDocumentBuf};
use parking_lot::Mutex;

use crate::base::error::{Attempt, Duplicate, Fault};
use crate::base::value::{Key, field, fields, put, replaced};
use crate::pipeline::indexes::Index;
use crate::pipeline::paths::{META, STATE};
use crate::store::entries::Entries;
use crate::store::{Fields, Query, Session, counts, id};

const FLAG_PREFIX: &str = "nullsIn";

/// By collection, the unique indexes that this process has made sure of.
pub type Known = Arc<Mutex<BTreeMap<String, BTreeSet<Index>>>>;

/// The name of an index's flag in `_meta`.
pub fn flag(index: &Index) -> String {
    format!("{FLAG_PREFIX}{:08x}", crc32fast::hash(index.names().join("\0").as_bytes()))
}

fn with_meta(document: &RawDocument, meta: &RawDocument) -> RawDocumentBuf {
    replaced(document, |name, _| (name == META).then(|| meta.to_owned().into()))
}

/// A stored document as it was given to the store.
pub fn without_flags(document: &RawDocument) -> RawDocumentBuf {
    // `_meta` is the last field, and a flag is its last: true, and the ends of two documents.
    let meta = document.as_bytes().ends_with(&[1, 0, 0]).then(|| field(document, META)?.as_document()).flatten();
    let Some(meta) = meta else { return document.to_owned() };
    let meta: RawDocumentBuf = fields(meta).filter(|(name, _)| !name.as_str().starts_with(FLAG_PREFIX)).collect();
    with_meta(document, &meta)
}

/// The values that some documents hold in arrays, in one index.
pub struct Claims<'a> {
    index: &'a Index,
    paths: Vec<String>,
    keys: BTreeSet<Key>,
}

impl<'a> Claims<'a> {
    pub fn new(index: &'a Index) -> Self {
        Self { index, paths: index.names(), keys: BTreeSet::new() }
    }

    /// The fields that `add` reads.
    pub fn fields(&self) -> Fields {
        let tops = self.paths.iter().filter_map(|path| path.split('.').next()).chain([STATE]);
        Fields::Only(BTreeSet::from_iter(tops).into_iter().map(str::to_owned).collect())
    }

    /// Returns whether the document needs the flag.
    pub fn add(&mut self, document: &RawDocument) -> bool {
        let entries = Entries::of(document, &self.paths);
        let is_claim = entries.spans_array && counts(document, self.index.live_only);
        self.keys.extend(entries.keys.into_iter().filter(|_| is_claim));
        is_claim && entries.mixes_nulls
    }

    /// Adds a document that is about to be written, and flags it if need be.
    pub fn prepare(&mut self, document: &mut RawDocumentBuf) {
        if self.add(document)
            && let Some(meta) = field(document, META).and_then(RawBsonRef::as_document)
        {
            let mut meta = meta.to_owned();
            put(&mut meta, &flag(self.index), RawBsonRef::Boolean(true));
            *document = with_meta(document, &meta);
        }
    }

    /// Fails as the index would, if two stored documents hold one of the values.
    pub async fn check(self, session: &mut dyn Session, collection: &str) -> Attempt<()> {
        if self.keys.is_empty() {
            return Ok(());
        }
        let query = Query::by_keys(collection, &self.paths, self.keys.iter().cloned().collect()).fields(self.fields());
        let found = session.find(query, usize::MAX).await?;
        let mut holders = BTreeMap::new();
        for document in found.iter().filter(|document| counts(document, self.index.live_only)) {
            for key in Entries::of(document, &self.paths).keys.into_iter().filter(|key| self.keys.contains(key)) {
                if holders.insert(key.clone(), id(document)).is_some_and(|other| other != id(document)) {
                    return Err(Fault::Duplicate(Duplicate { paths: self.paths, values: Some(key) }));
                }
            }
        }
        Ok(())
    }
}
