//! The formats of everything that the service stores. A change here must still read what earlier releases wrote.
//!
//! Read `row` (a projection's document) and `checkpoint` (a partition's progress) first. `pending` and `trigger` carry
//! changes to the build stage. `basis`, `evidence`, `snapshot` and `reload` track whether a projection is complete.
//! `table` reads a row, a view's `document` or a group's `totals` alike. `docs/storage.md` lists the collections.

pub mod audit;
pub mod basis;
pub mod checkpoint;
pub mod columns;
pub mod document;
pub mod erasure;
pub mod evidence;
pub mod handoff;
pub mod held;
pub mod indexes;
pub mod marker;
pub mod outbox;
pub mod owner;
pub mod pending;
pub mod registration;
pub mod reload;
pub mod row;
pub mod skipped;
pub mod snapshot;
pub mod table;
pub mod tables;
pub mod totals;
pub mod transactions;
pub mod trigger;

use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::error::{Attempt, FORMAT_NEWER, INTERNAL, Result};
use crate::base::value::{Key, field};
use crate::store::{self, Fields, Query, Session, Writes};

/// Written on every stored document and trigger record. Format 1 only has fewer fields, so it needs no conversion.
pub const FORMAT: i32 = 2;
/// View documents have not changed since format 1. A new number would cause every document to be rewritten.
pub const VIEW_FORMAT: i32 = 1;

/// Rejects a document, or a row's `_meta`, that has a newer format than this release reads.
pub fn check_format(stamped: &RawDocument, what: &str) -> Result<()> {
    match field(stamped, "format").and_then(RawBsonRef::as_i32) {
        Some(format) if format > FORMAT => {
            Err(FORMAT_NEWER.error(format_args!("{what} has format {format}; this release reads up to {FORMAT}")))
        }
        _ => Ok(()),
    }
}

/// The `_id` of a document about one of a projection's rows, in a collection that all projections share.
pub fn scoped_id(projection: &str, parts: &[&[u8]]) -> RawBson {
    let bytes = [projection.as_bytes(), b"\0", &parts.concat()].concat();
    RawBson::Binary(bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes })
}

/// Splits a `scoped_id` into the projection's name and the remaining bytes.
pub fn scope_of(id: RawBsonRef<'_>) -> Option<(&str, &[u8])> {
    let bytes = id.as_binary()?.bytes;
    let (name, rest) = bytes.split_at(bytes.iter().position(|byte| *byte == 0)?);
    Some((str::from_utf8(name).ok()?, &rest[1..]))
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub fn new_token() -> i64 {
    fastrand::i64(..)
}

fn write(value: &impl Serialize) -> Result<RawDocumentBuf> {
    let mut document = bson::serialize_to_raw_document_buf(value).map_err(|error| INTERNAL.error(error))?;
    document.append(bson::raw::cstr!("format"), FORMAT);
    Ok(document)
}

fn read<T: DeserializeOwned>(document: &RawDocument, what: &str) -> Result<T> {
    check_format(document, what)?;
    bson::deserialize_from_slice(document.as_bytes())
        .map_err(|error| INTERNAL.error(format_args!("{what} is damaged: {error}")))
}

async fn find<T: DeserializeOwned>(session: &mut dyn Session, query: Query) -> Attempt<Vec<T>> {
    let what = format!("a document in {}", query.collection);
    let documents = session.find(query, usize::MAX).await?;
    Ok(documents.iter().map(|document| read(document, &what)).collect::<Result<_>>()?)
}

async fn find_named<T: DeserializeOwned>(
    session: &mut dyn Session,
    collection: &str,
    names: &[&str],
) -> Attempt<Vec<T>> {
    find(session, Query::by_id(collection, names.iter().map(|name| RawBson::from(*name)).collect())).await
}

async fn insert<T: Serialize>(session: &mut dyn Session, collection: &str, values: &[T]) -> Attempt<()> {
    let insert = values.iter().map(write).collect::<Result<_>>()?;
    session.write(collection, Writes { insert, ..Writes::default() }).await
}

/// Inserts a document if `read_with` is `None`. Otherwise replaces it, provided that it still has that token.
async fn put(
    session: &mut dyn Session,
    collection: &str,
    read_with: Option<i64>,
    value: &(impl Serialize + Sync),
) -> Attempt<()> {
    match read_with {
        Some(token) => session.write(collection, Writes::swaps(vec![(token, write(value)?)])).await,
        None => insert(session, collection, &[value]).await,
    }
}

/// Stores a document whose `_id` is `name`, in place of any that has that `_id`. Call it in a transaction.
async fn overwrite(
    session: &mut dyn Session,
    collection: &str,
    name: &str,
    value: &(impl Serialize + Sync),
) -> Attempt<()> {
    let writes = Writes { delete: vec![name.into()], insert: vec![write(value)?], ..Writes::default() };
    session.write(collection, writes).await
}

pub async fn remove_named(session: &mut dyn Session, collection: &str, names: &[&str]) -> Attempt<()> {
    let delete = names.iter().map(|name| RawBson::from(*name)).collect();
    session.write(collection, Writes { delete, ..Writes::default() }).await
}

/// Removes a pipeline's documents about some of its streams.
pub async fn remove_of_streams(
    session: &mut dyn Session,
    collection: &str,
    pipeline: &str,
    streams: &[&str],
) -> Attempt<()> {
    let query = by_streams(collection, pipeline, streams).fields(Fields::Only(Vec::new()));
    let delete = session.find(query, usize::MAX).await?.iter().map(|found| store::id(found).into()).collect();
    session.write(collection, Writes { delete, ..Writes::default() }).await
}

/// The query for a pipeline's documents about some of its streams.
fn by_streams(collection: &str, pipeline: &str, streams: &[&str]) -> Query {
    let keys = streams.iter().filter_map(|stream| Key::new([RawBsonRef::String(pipeline), RawBsonRef::String(stream)]));
    Query::by_keys(collection, &BY_STREAM, keys.collect())
}

pub const BY_STREAM: [&str; 2] = ["pipeline", "stream"];

/// Bytes as BSON binary.
#[derive(Debug, Clone, PartialEq, Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Bytes(bson::Binary);

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes })
    }
}

impl From<Bytes> for RawBson {
    fn from(bytes: Bytes) -> Self {
        bytes.0.into()
    }
}

impl std::ops::Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_refused_before_it_is_read() {
        let newer = bson::rawdoc! {"format": FORMAT + 1, "offset": "of another shape"};
        assert!(read::<checkpoint::Checkpoint>(&newer, "a checkpoint").unwrap_err().is(FORMAT_NEWER));
    }
}
