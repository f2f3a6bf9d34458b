//! BSON values by MongoDB's rules: equality, sort order and keys.
//!
//! Read `key` first. `order` and `number` compare values, and `kind` says which values are comparable. `typed` carries
//! what BSON cannot hold, such as microseconds, and `json` prints values.

mod json;
mod key;
mod kind;
mod number;
mod order;
mod typed;

use bson::raw::CStr;
use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

pub use json::relaxed;
pub use key::Key;
pub use kind::Kind;
pub use number::is_nan;
pub use order::{compare, index_order, is_number};
pub use typed::{Typed, shown, shown_document};

/// MongoDB's limit on one document, in bytes.
pub const MAX_DOCUMENT_BYTES: usize = 16 * 1024 * 1024;

/// Iterates over a well-formed document, such as one from the decoder or from MongoDB. Ends at a malformed field.
pub fn fields(document: &RawDocument) -> impl Iterator<Item = (&CStr, RawBsonRef<'_>)> {
    document.iter().map_while(Result::ok)
}

/// A field by its exact name: a dot is not a path.
pub fn field<'a>(document: &'a RawDocument, name: &str) -> Option<RawBsonRef<'a>> {
    document.get(name).ok().flatten()
}

/// Copies a document. Where `new` returns a value for a field, that value replaces the field's own.
pub fn replaced(document: &RawDocument, new: impl Fn(&str, RawBsonRef<'_>) -> Option<RawBson>) -> RawDocumentBuf {
    let mut copy = RawDocumentBuf::new();
    for (name, value) in fields(document) {
        copy.append(name, new(name.as_str(), value).as_ref().map_or(value, RawBson::as_raw_bson_ref));
    }
    copy
}

/// Appends a field. Panics if the name contains NUL, which validation rules out for the names in a pipeline.
pub fn put(document: &mut RawDocumentBuf, name: &str, value: RawBsonRef<'_>) {
    let name: &CStr = name.try_into().expect("validated names hold no NUL");
    document.append(name, value);
}
