//! Where the two halves of a key update meet. They may sit in different partitions and come in either order, and the
//! new row may leave out unchanged values that only the old row has. The first half leaves a document; the second
//! removes it, but for values that it took: a restarted connector may send both halves again.

use bson::raw::cstr;
use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};

use super::{FORMAT, check_format};
use crate::error::Result;
use crate::value::{Key, field};

pub const COLLECTION: &str = "_viewkeeper_handoffs";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Move {
    pub from: Key,
    pub to: Key,
    /// Tells two moves between the same keys apart.
    pub source: Option<i64>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Handoff {
    /// The delete came first, and these were the old row's columns.
    Left(RawDocumentBuf),
    /// The new row came first, and needs nothing.
    Declined,
}

impl Move {
    pub fn id(&self, projection: &str) -> RawBson {
        let source = self.source.map(i64::to_be_bytes);
        let parts = [
            projection.as_bytes(),
            b"\0",
            self.from.as_bytes(),
            self.to.as_bytes(),
            source.as_ref().map_or(&[], |s| s),
        ];
        RawBson::Binary(bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes: parts.concat() })
    }
}

impl Handoff {
    pub fn from_document(document: &RawDocument) -> Result<Self> {
        check_format(document, "a key update")?;
        let columns = field(document, "columns").and_then(RawBsonRef::as_document);
        Ok(columns.map_or(Self::Declined, |columns| Self::Left(columns.to_owned())))
    }

    pub fn to_document(&self, id: RawBson) -> RawDocumentBuf {
        let mut document = rawdoc! {"_id": id, "format": FORMAT};
        if let Self::Left(columns) = self {
            document.append(cstr!("columns"), RawBsonRef::Document(columns));
        }
        document
    }
}
