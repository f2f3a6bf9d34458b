//! Values as MongoDB sees them: when two are equal, how they sort, and the one form that a key takes.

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

/// The fields of a document that the decoder built or MongoDB returned, and that is therefore well-formed.
pub fn fields(document: &RawDocument) -> impl Iterator<Item = (&CStr, RawBsonRef<'_>)> {
    document.iter().map_while(Result::ok)
}

/// A field by its exact name: a dot is not a path.
pub fn field<'a>(document: &'a RawDocument, name: &str) -> Option<RawBsonRef<'a>> {
    document.get(name).ok().flatten()
}

/// A copy in which some fields have other values.
pub fn replaced(document: &RawDocument, new: impl Fn(&str, RawBsonRef<'_>) -> Option<RawBson>) -> RawDocumentBuf {
    let mut copy = RawDocumentBuf::new();
    for (name, value) in fields(document) {
        copy.append(name, new(name.as_str(), value).as_ref().map_or(value, RawBson::as_raw_bson_ref));
    }
    copy
}

/// Appends a field whose name comes from the pipeline, where validation has ruled out NUL.
pub fn put(document: &mut RawDocumentBuf, name: &str, value: RawBsonRef<'_>) {
    let name: &CStr = name.try_into().expect("validated names hold no NUL");
    document.append(name, value);
}
