//! The writes to one collection, as a `Session` takes them.

use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use super::id;

/// The deletes are applied first, then the replaces, then the inserts.
#[derive(Debug, Clone, Default)]
pub struct Writes {
    pub delete: Vec<RawBson>,
    /// The stored documents that `delete` removes, where the caller has them. A cache needs them to find their groups.
    pub deleted: Vec<RawDocumentBuf>,
    pub replace: Vec<Replace>,
    pub insert: Vec<RawDocumentBuf>,
    /// Makes each replace a delete and an insert. Two documents can swap a unique value only that way.
    pub reinserts: bool,
}

/// A new version of a stored document. The write fails with `Fenced` if there is no such document.
#[derive(Debug, Clone)]
pub struct Replace {
    /// The stored version, if the caller has it. Then a large document needs only its differences written.
    pub before: Option<RawDocumentBuf>,
    pub after: RawDocumentBuf,
    /// If given, the write also fails with `Fenced` unless the stored document has this `token`.
    pub token: Option<i64>,
}

impl From<RawDocumentBuf> for Replace {
    fn from(after: RawDocumentBuf) -> Self {
        Self { before: None, after, token: None }
    }
}

impl Writes {
    /// Replaces each document, provided that its stored `token` is the given one.
    pub fn swaps(documents: Vec<(i64, RawDocumentBuf)>) -> Self {
        let replace = documents.into_iter().map(|(token, after)| Replace { token: Some(token), ..after.into() });
        Self { replace: replace.collect(), ..Self::default() }
    }

    /// Queues the write that turns `stored` into `wanted`, unless they are equal.
    pub fn change(&mut self, stored: Option<RawDocumentBuf>, wanted: Option<RawDocumentBuf>) {
        match (stored, wanted) {
            (None, Some(wanted)) => self.insert.push(wanted),
            (Some(stored), Some(wanted)) if stored.as_bytes() != wanted.as_bytes() => {
                self.replace.push(Replace { before: Some(stored), ..wanted.into() })
            }
            (Some(stored), None) => {
                self.delete.push(id(&stored).into());
                self.deleted.push(stored);
            }
            _ => {}
        }
    }

    pub fn is_empty(&self) -> bool {
        self.delete.is_empty() && self.replace.is_empty() && self.insert.is_empty()
    }

    /// Each written `_id`, with its new document. `None` is a delete.
    pub fn outcomes(&self) -> impl Iterator<Item = (RawBsonRef<'_>, Option<&RawDocument>)> {
        let written = self.replace.iter().map(|replace| &replace.after).chain(&self.insert);
        let deleted = self.delete.iter().map(|id| (id.as_raw_bson_ref(), None));
        deleted.chain(written.map(|document| (id(document), Some(&**document))))
    }

    /// Turns replaces into a delete and an insert: all under `reinserts`, and otherwise the chosen ones.
    pub(super) fn reinsert(&mut self, is_chosen: impl Fn(&RawDocument) -> bool) {
        for Replace { after, .. } in self.replace.extract_if(.., |it| self.reinserts || is_chosen(&it.after)) {
            self.delete.push(id(&after).into());
            self.insert.push(after);
        }
    }
}
