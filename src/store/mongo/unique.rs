//! Exempts the nulls in an array from a unique index.
//!
//! MongoDB's partial filter includes or excludes a whole document, so `["a", null]` and `["b", null]` would conflict on
//! null. A document that mixes values and nulls is therefore stored with a flag in `_meta`, which keeps it out of that
//! index. Reads remove the flag. To make up for the index, each write of arrays is followed by a query for other
//! documents with the same values. That query cannot see a concurrent transaction's writes.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bson::spec::ElementType;
use bson::{RawBsonRef, RawDocument, RawDocumentBuf};
use parking_lot::Mutex;

use crate::base::error::{Attempt, Duplicate, Fault};
use crate::base::value::{Key, field, fields, put, replaced};
use crate::pipeline::TIMESTAMPS;
use crate::pipeline::indexes::Index;
use crate::pipeline::paths::{META, STATE};
use crate::store::entries::Entries;
use crate::store::{Fields, Query, Session, id, is_indexed};

const FLAG_PREFIX: &str = "nullsIn";
/// What `createdAt` and `updatedAt` take: each has a type, a name with its terminator, and eight bytes.
const TIMESTAMP_BYTES: usize = TIMESTAMPS[0].len() + TIMESTAMPS[1].len() + 2 * 10;

/// The unique indexes that this process has created or found, by collection.
pub type UniqueIndexes = Arc<Mutex<BTreeMap<String, BTreeSet<Index>>>>;

/// The name of an index's flag in `_meta`.
pub fn flag(index: &Index) -> String {
    format!("{FLAG_PREFIX}{:08x}", crc32fast::hash(index.names().join("\0").as_bytes()))
}

fn with_meta(document: &RawDocument, meta: &RawDocument) -> RawDocumentBuf {
    replaced(document, |name, _| (name == META).then(|| meta.to_owned().into()))
}

/// A stored document with its flags removed, as the caller originally wrote it.
pub fn without_flags(document: &RawDocument) -> Cow<'_, RawDocument> {
    // Flags come last in `_meta`, and only a view's timestamps follow that. So a flagged document has this near its end:
    // a boolean's type, the flag's name and its terminator, `true`, and the terminator of `_meta`.
    let has_flag_before = |tail: usize| {
        let bytes = &document.as_bytes()[..document.as_bytes().len().saturating_sub(tail + 1)];
        let rest = bytes.strip_suffix(&[0, 1, 0]).unwrap_or_default();
        let name = rest.rsplit(|byte| *byte == ElementType::Boolean as u8).next().unwrap_or_default();
        name.starts_with(FLAG_PREFIX.as_bytes())
    };
    let is_flagged = has_flag_before(0) || has_flag_before(TIMESTAMP_BYTES);
    let meta = is_flagged.then(|| field(document, META)?.as_document()).flatten();
    let Some(meta) = meta else { return Cow::Borrowed(document) };
    let meta: RawDocumentBuf = fields(meta).filter(|(name, _)| !name.as_str().starts_with(FLAG_PREFIX)).collect();
    Cow::Owned(with_meta(document, &meta))
}

/// Collects the keys that documents have through arrays in one unique index, to check them for duplicates.
pub struct ArrayKeys<'a> {
    index: &'a Index,
    paths: Vec<String>,
    keys: BTreeSet<Key>,
}

impl<'a> ArrayKeys<'a> {
    pub fn new(index: &'a Index) -> Self {
        Self { index, paths: index.names(), keys: BTreeSet::new() }
    }

    /// The fields that `add` reads.
    pub fn fields(&self) -> Fields {
        let tops = self.paths.iter().filter_map(|path| path.split('.').next()).chain([STATE]);
        Fields::Only(BTreeSet::from_iter(tops).into_iter().map(str::to_owned).collect())
    }

    /// Collects the document's keys. Returns whether the document needs the flag.
    pub fn add(&mut self, document: &RawDocument) -> bool {
        let entries = Entries::of(document, &self.paths);
        let has_array_keys = entries.spans_array && is_indexed(document, self.index.live_only);
        self.keys.extend(entries.keys.into_iter().filter(|_| has_array_keys));
        has_array_keys && entries.mixes_nulls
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

    /// Fails with `Duplicate`, as the index would, if two stored documents have one of the collected keys.
    pub async fn check(self, session: &mut dyn Session, collection: &str) -> Attempt<()> {
        if self.keys.is_empty() {
            return Ok(());
        }
        let query = Query::by_keys(collection, &self.paths, self.keys.iter().cloned().collect()).fields(self.fields());
        let found = session.find(query, usize::MAX).await?;
        let mut holders = BTreeMap::new();
        for document in found.iter().filter(|document| is_indexed(document, self.index.live_only)) {
            for key in Entries::of(document, &self.paths).keys.into_iter().filter(|key| self.keys.contains(key)) {
                if holders.insert(key.clone(), id(document)).is_some_and(|other| other != id(document)) {
                    return Err(Fault::Duplicate(Duplicate { paths: self.paths, values: Some(key) }));
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use bson::{DateTime, rawdoc};

    use super::*;

    #[test]
    fn flags_are_removed_with_and_without_timestamps() {
        let (plain, flagged) = (rawdoc! {"format": 1}, rawdoc! {"format": 1, "nullsIn0a": true, "nullsIn0b": true});
        let bare = |meta: &RawDocumentBuf| rawdoc! {"_id": 1, "_meta": meta.clone()};
        let stamped = |meta: &RawDocumentBuf| {
            rawdoc! {"_id": 1, "_meta": meta.clone(), "createdAt": DateTime::MIN, "updatedAt": DateTime::MAX}
        };
        assert_eq!(without_flags(&bare(&flagged)).into_owned(), bare(&plain));
        assert_eq!(without_flags(&stamped(&flagged)).into_owned(), stamped(&plain));
        assert!(matches!(without_flags(&rawdoc! {"_meta": {"snapshot": true}}), Cow::Borrowed(_)));
    }
}
