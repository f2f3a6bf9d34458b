//! Maintains a view document's `createdAt` and `updatedAt`. They are ignored when deciding whether it has changed.

use bson::{DateTime, RawBsonRef, RawDocument, RawDocumentBuf};

use crate::base::value::{field, put, replaced};
use crate::pipeline::TIMESTAMPS;

/// Copies the stored times, so that an unchanged document equals the stored one. A missing time becomes `MIN`.
pub fn carry_over(stored: Option<&RawDocument>, wanted: &mut RawDocumentBuf) {
    for name in TIMESTAMPS {
        let time = stored.and_then(|stored| field(stored, name)?.as_datetime());
        put(wanted, name, RawBsonRef::DateTime(time.unwrap_or(DateTime::MIN)));
    }
}

/// The document to write: `updatedAt` is `now`, and so is `createdAt` if there was none to carry over.
pub fn stamp(wanted: &RawDocument, now: DateTime) -> RawDocumentBuf {
    let [created, updated] = TIMESTAMPS;
    replaced(wanted, |name, value| {
        let is_due = name == updated || name == created && value == RawBsonRef::DateTime(DateTime::MIN);
        is_due.then(|| now.into())
    })
}
