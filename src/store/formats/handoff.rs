//! Where the two halves of a key update meet. They may sit in different partitions and come in either order, and the
//! new row may leave out unchanged values that only the old row has. The first half leaves a document, and the second
//! removes it.

use bson::raw::cstr;
use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};

use super::row::Version;
use super::{FORMAT, check_format, scoped_id};
use crate::base::error::Result;
use crate::base::value::{Key, field};

pub const COLLECTION: &str = "_viewkeeper_handoffs";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Move {
    pub from: Key,
    pub to: Key,
    /// Tells two moves between the same keys apart.
    pub position: Option<i64>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Handoff {
    /// The first half. Format 1 does not have it.
    pub record: Option<Version>,
    /// The old row's columns if the delete came first. `None` if the new row did, and needs nothing.
    pub columns: Option<RawDocumentBuf>,
}

/// Splits a key off the front of some bytes.
fn take_key(bytes: &[u8]) -> Option<(Key, &[u8])> {
    let (key, rest) = bytes.split_at_checked(usize::try_from(i32::from_le_bytes(*bytes.first_chunk()?)).ok()?)?;
    Some((Key::from_bytes(key)?, rest))
}

impl Move {
    /// Each reading of the topic has handoffs of its own.
    pub fn id(&self, projection: &str, pass: i32) -> RawBson {
        let (position, pass) = (self.position.map(i64::to_be_bytes), (pass != 0).then(|| pass.to_be_bytes()));
        let (position, pass) =
            (position.as_ref().map_or(&[][..], |bytes| bytes), pass.as_ref().map_or(&[][..], |bytes| bytes));
        scoped_id(projection, &[self.from.as_bytes(), self.to.as_bytes(), position, pass])
    }

    /// The move and the pass in an id, less its projection.
    pub fn from_id(bytes: &[u8]) -> Option<(Self, i32)> {
        let (from, rest) = take_key(bytes)?;
        let (to, rest) = take_key(rest)?;
        let (position, rest) =
            rest.split_first_chunk().map_or((None, rest), |(bytes, rest)| (Some(i64::from_be_bytes(*bytes)), rest));
        Some((Self { from, to, position }, rest.first_chunk().copied().map_or(0, i32::from_be_bytes)))
    }
}

impl Handoff {
    pub fn from_document(document: &RawDocument) -> Result<Self> {
        check_format(document, "a key update")?;
        let part = |name| field(document, name).and_then(RawBsonRef::as_document);
        Ok(Self { record: part("record").and_then(Version::read), columns: part("columns").map(RawDocument::to_owned) })
    }

    pub fn to_document(&self, id: RawBson) -> RawDocumentBuf {
        let mut document = rawdoc! {"_id": id, "format": FORMAT};
        self.record.iter().for_each(|record| document.append(cstr!("record"), record.write(RawDocumentBuf::new())));
        self.columns.iter().for_each(|columns| document.append(cstr!("columns"), RawBsonRef::Document(columns)));
        document
    }
}
