//! A document's `createdAt` and `updatedAt`. They take no part in telling whether it has changed.

use bson::{DateTime, RawBsonRef, RawDocument, RawDocumentBuf};

use crate::base::value::{field, fields, put};
use crate::pipeline::TIMESTAMPS;

/// Gives a new document the stored one's times, so that the two are equal if all else is.
pub fn carry_over(stored: Option<&RawDocument>, wanted: &mut RawDocumentBuf) {
    for name in TIMESTAMPS {
        let time = stored.and_then(|stored| field(stored, name)?.as_datetime());
        put(wanted, name, RawBsonRef::DateTime(time.unwrap_or(DateTime::MIN)));
    }
}

/// The same document, as written now.
pub fn renew(wanted: &RawDocument, now: DateTime) -> RawDocumentBuf {
    let [created, updated] = TIMESTAMPS;
    let is_due = |name: &str, value| name == updated || name == created && value == RawBsonRef::DateTime(DateTime::MIN);
    fields(wanted)
        .map(|(name, value)| (name, if is_due(name.as_str(), value) { RawBsonRef::DateTime(now) } else { value }))
        .collect()
}
