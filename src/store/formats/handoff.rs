//! A primary key update arrives as a delete and a create, in either order and often in different partitions. The create
//! may omit unchanged (TOAST) values that only the old row has.
//!
//! So the half that is read first stores a *handoff* document, and the second half uses and removes it.

use bson::raw::cstr;
use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};

use super::row::Version;
use super::{FORMAT, check_format, scoped_id};
use crate::base::error::Result;
use crate::base::value::{Key, field};

pub const COLLECTION: &str = "_viewkeeper_handoffs";

/// Identifies one key update.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Move {
    pub from: Key,
    pub to: Key,
    /// The source position, which tells two moves between the same keys apart.
    pub position: Option<i64>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Handoff {
    /// The record of the half that was read first. Format 1 does not store it.
    pub record: Option<Version>,
    /// The old row's columns, if the delete came first. `None` if the create came first and needed no old values.
    /// Empty if the old row was erased.
    pub columns: Option<RawDocumentBuf>,
    /// If the create came first: a checksum of its values. In a key shift it tells which row the delete is about.
    pub checksum: Option<i64>,
}

/// Splits a key off the front of some bytes.
fn take_key(bytes: &[u8]) -> Option<(Key, &[u8])> {
    let (key, rest) = bytes.split_at_checked(usize::try_from(i32::from_le_bytes(*bytes.first_chunk()?)).ok()?)?;
    Some((Key::from_bytes(key)?, rest))
}

impl Move {
    /// The handoff's `_id`. It includes the pass, so a reload does not see the handoffs of an earlier pass.
    pub fn id(&self, projection: &str, pass: i32) -> RawBson {
        let (position, pass) = (self.position.map(i64::to_be_bytes), (pass != 0).then(|| pass.to_be_bytes()));
        let (position, pass) =
            (position.as_ref().map_or(&[][..], |bytes| bytes), pass.as_ref().map_or(&[][..], |bytes| bytes));
        scoped_id(projection, &[self.from.as_bytes(), self.to.as_bytes(), position, pass])
    }

    /// The reverse of `id`: the move and the pass, from the bytes after the projection's name.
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
        Ok(Self {
            record: part("record").and_then(Version::read),
            columns: part("columns").map(RawDocument::to_owned),
            checksum: field(document, "checksum").and_then(RawBsonRef::as_i64),
        })
    }

    pub fn to_document(&self, id: RawBson) -> RawDocumentBuf {
        let mut document = rawdoc! {"_id": id, "format": FORMAT};
        self.record.iter().for_each(|record| document.append(cstr!("record"), record.write(RawDocumentBuf::new())));
        self.columns.iter().for_each(|columns| document.append(cstr!("columns"), RawBsonRef::Document(columns)));
        self.checksum.iter().for_each(|checksum| document.append(cstr!("checksum"), *checksum));
        document
    }
}
