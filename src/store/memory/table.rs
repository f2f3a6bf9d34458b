//! One collection in memory: the committed versions of its documents, and indexes over them.

use std::collections::{BTreeMap, BTreeSet};

use bson::{RawDocument, RawDocumentBuf};

use crate::base::value::Key;
use crate::store::entries::query_keys;

/// The number of the commit that wrote a version.
pub type CommitNumber = u64;

/// About the memory that a document takes besides its bytes: in the table, and in each index.
pub const BYTES_PER_DOCUMENT: usize = 300;
const BYTES_PER_ENTRY: usize = 400;

/// Stands in for a collection's UUID: random for each new table.
#[derive(Clone)]
pub struct Identity(pub u64);

impl Default for Identity {
    fn default() -> Self {
        Self(fastrand::u64(..))
    }
}

#[derive(Clone, Default)]
pub struct Table {
    pub identity: Identity,
    /// Each document's versions by `_id`, oldest first. `None` is a deletion.
    pub versions: BTreeMap<Key, Vec<(CommitNumber, Option<RawDocumentBuf>)>>,
    /// The paths of each unique index, and whether deleted rows are exempt.
    pub unique: BTreeSet<(Vec<String>, bool)>,
    /// Indexes built on demand: for each list of paths queried, the ids of the documents that have ever had each key.
    ids_by_key: BTreeMap<Vec<String>, BTreeMap<Key, BTreeSet<Key>>>,
    /// The bytes of the documents in `versions`.
    bytes: usize,
}

impl Table {
    pub fn at(&self, id: &Key, commit_number: CommitNumber) -> Option<&RawDocumentBuf> {
        self.versions.get(id)?.iter().rev().find(|(written, _)| *written <= commit_number)?.1.as_ref()
    }

    /// About how much memory the table takes.
    pub fn bytes(&self) -> usize {
        self.bytes + self.versions.len() * (BYTES_PER_DOCUMENT + BYTES_PER_ENTRY * self.ids_by_key.len())
    }

    pub fn changed_after(&self, id: &Key, commit_number: CommitNumber) -> bool {
        self.versions.get(id).and_then(|versions| versions.last()).is_some_and(|(written, _)| *written > commit_number)
    }

    /// Adds a version. `drop_older` means that no transaction is open, so the earlier versions can be discarded.
    pub fn commit(&mut self, id: Key, commit_number: CommitNumber, document: Option<RawDocumentBuf>, drop_older: bool) {
        let versions = self.versions.entry(id).or_default();
        let size = |document: &Option<RawDocumentBuf>| document.as_ref().map_or(0, |it| it.as_bytes().len());
        if drop_older {
            self.bytes -= versions.drain(..).map(|(_, document)| size(&document)).sum::<usize>();
        }
        self.bytes += size(&document);
        versions.push((commit_number, document));
    }

    /// Adds a document to the indexes. This happens when a transaction writes the document, before the commit.
    pub fn index(&mut self, id: &Key, document: &RawDocument) {
        for (paths, ids_by_key) in &mut self.ids_by_key {
            for key in query_keys(document, paths) {
                ids_by_key.entry(key).or_default().insert(id.clone());
            }
        }
    }

    /// The ids of documents that have one of the keys, and of some that no longer do. `uncommitted` holds the documents
    /// that open transactions have written to this table.
    pub fn candidates<'a>(
        &mut self,
        paths: &[String],
        wanted: &[Key],
        uncommitted: impl Iterator<Item = (&'a Key, &'a RawDocumentBuf)>,
    ) -> BTreeSet<Key> {
        let ids_by_key = self.ids_by_key.entry(paths.to_vec()).or_insert_with(|| {
            let mut ids_by_key = BTreeMap::<Key, BTreeSet<Key>>::new();
            let mut add = |id: &Key, document: &RawDocument| {
                for key in query_keys(document, paths) {
                    ids_by_key.entry(key).or_default().insert(id.clone());
                }
            };
            for (id, versions) in &self.versions {
                versions.iter().flat_map(|(_, document)| document).for_each(|document| add(id, document));
            }
            uncommitted.for_each(|(id, document)| add(id, document));
            ids_by_key
        });
        wanted.iter().filter_map(|key| ids_by_key.get(key)).flatten().cloned().collect()
    }
}
