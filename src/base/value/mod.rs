//! BSON values by MongoDB's rules: equality, sort order and keys.
//!
//! Read `key` first. `order` and `number` compare values, `rank` lets an index compare them alike, and `kind` says
//! which values are comparable. `typed` carries what BSON cannot hold, such as microseconds, `json` prints values, and
//! `lookup` finds them by name. `difference` says where two documents differ.

mod difference;
mod json;
mod key;
mod kind;
mod lookup;
mod number;
mod order;
mod rank;
mod typed;

use bson::raw::CStr;
use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

pub use difference::{Difference, differences};
pub use json::{json, relaxed};
pub use key::Key;
pub use kind::Kind;
pub use lookup::Lookup;
pub use number::is_nan;
pub use order::{compare, index_order, is_number};
pub use rank::Rank;
pub use typed::{Typed, may_be_typed, shown, shown_document};

/// MongoDB's limit on one document, in bytes.
pub const MAX_DOCUMENT_BYTES: usize = 16 * 1024 * 1024;
const EMPTY: [u8; 5] = [5, 0, 0, 0, 0];

/// Iterates over a well-formed document, such as one from the decoder or from MongoDB. Ends at a malformed field.
pub fn fields(document: &RawDocument) -> impl Iterator<Item = (&CStr, RawBsonRef<'_>)> {
    document.iter().map_while(Result::ok)
}

/// A field by its exact name: a dot is not a path. This scans the document, so use `Lookup` to find many fields.
pub fn field<'a>(document: &'a RawDocument, name: &str) -> Option<RawBsonRef<'a>> {
    document.get(name).ok().flatten()
}

/// A field by its exact name, or else by a dotted path.
pub fn pick<'a>(document: &'a RawDocument, name: &str) -> Option<RawBsonRef<'a>> {
    field(document, name).or_else(|| {
        let (outer, rest) = name.split_once('.')?;
        pick(field(document, outer)?.as_document()?, rest)
    })
}

/// Whether two values have the same bytes. With `==`, 0.0 would equal -0.0, and NaN would not equal itself.
pub fn is_identical(a: Option<RawBsonRef<'_>>, b: Option<RawBsonRef<'_>>) -> bool {
    match (a, b) {
        (Some(RawBsonRef::Double(a)), Some(RawBsonRef::Double(b))) => a.to_bits() == b.to_bits(),
        _ => a == b,
    }
}

pub fn empty() -> &'static RawDocument {
    RawDocument::from_bytes(&EMPTY).expect("it is a document")
}

/// An empty document with room for this many bytes. A document that outgrows its room doubles it.
pub fn with_capacity(bytes: usize) -> RawDocumentBuf {
    let mut buffer = Vec::with_capacity(bytes.max(EMPTY.len()));
    buffer.extend(EMPTY);
    RawDocumentBuf::from_bytes(buffer).expect("it is a document")
}

/// Frees a document's unused room, if that is worth a reallocation.
pub fn trimmed(document: RawDocumentBuf) -> RawDocumentBuf {
    let mut buffer = document.into_bytes();
    if buffer.capacity() - buffer.len() > 256 {
        buffer.shrink_to_fit();
    }
    RawDocumentBuf::from_bytes(buffer).expect("it was a document")
}

/// Copies a document. Where `new` returns a value for a field, that value replaces the field's own.
pub fn replaced(document: &RawDocument, new: impl Fn(&str, RawBsonRef<'_>) -> Option<RawBson>) -> RawDocumentBuf {
    let mut copy = with_capacity(document.as_bytes().len());
    for (name, value) in fields(document) {
        copy.append(name, new(name.as_str(), value).as_ref().map_or(value, RawBson::as_raw_bson_ref));
    }
    trimmed(copy)
}

/// Appends a field. Panics if the name contains NUL, which validation rules out for the names in a pipeline.
pub fn put(document: &mut RawDocumentBuf, name: &str, value: RawBsonRef<'_>) {
    let name: &CStr = name.try_into().expect("validated names hold no NUL");
    document.append(name, value);
}
