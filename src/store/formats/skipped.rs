//! The rows whose last change an operator skipped, and each projection's count of them.

use std::collections::BTreeMap;

use bson::oid::ObjectId;
use bson::{DateTime, RawBson, RawDocument, RawDocumentBuf};
use serde::{Deserialize, Serialize};

use super::audit::Skip;
use super::row::Version;
use super::{Bytes, find_named, new_token, put, scoped_id};
use crate::base::error::{Attempt, Result};
use crate::base::value::Key;
use crate::store::{Query, Session};

pub const COLLECTION: &str = "_viewkeeper_skipped";

/// A skipped record. Of its content, only the row's key is stored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Skipped {
    #[serde(rename = "_id")]
    id: Bytes,
    /// `None` if the record has no key, or the key cannot be decoded.
    key: Option<Bytes>,
    pub record: Version,
    /// When the operator skipped it.
    pub at: DateTime,
}

impl Skipped {
    pub fn new(projection: &str, key: Option<&Key>, record: Version, at: DateTime) -> Self {
        let place = format!("{}/{}/{}", record.epoch, record.partition, record.offset);
        let id = scoped_id(projection, &[key.map_or(place.as_bytes(), Key::as_bytes)]);
        let id = id.as_binary().map_or_else(Vec::new, |id| id.bytes.to_vec()).into();
        Self { id, key: key.map(|key| key.as_bytes().to_vec().into()), record, at }
    }

    pub fn id(&self) -> RawBson {
        RawBson::Binary(self.id.0.clone())
    }

    pub fn identity(&self) -> Vec<u8> {
        self.id.to_vec()
    }

    pub fn key(&self) -> Option<Key> {
        Key::from_bytes(self.key.as_ref()?)
    }

    pub fn from_document(document: &RawDocument) -> Result<Self> {
        super::read(document, "a skipped record")
    }

    pub fn to_document(&self) -> Result<RawDocumentBuf> {
        super::write(self)
    }
}

/// The last skipped record of each of these rows that has one.
pub async fn records(
    session: &mut dyn Session,
    projection: &str,
    keys: impl Iterator<Item = &Key> + Send,
) -> Attempt<BTreeMap<Key, Version>> {
    let ids = keys.map(|key| scoped_id(projection, &[key.as_bytes()])).collect();
    let entries: Vec<Skipped> = super::find(session, Query::by_id(COLLECTION, ids)).await?;
    Ok(entries.into_iter().filter_map(|entry| Some((entry.key()?, entry.record))).collect())
}

/// A projection's count of skipped rows. Stored in the same collection, with the projection's name as `_id`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SkippedCount {
    #[serde(rename = "_id")]
    pub projection: String,
    /// `None` until it is stored.
    token: Option<i64>,
    pub rows: i64,
    /// For each audit entry, the offset up to which its records have been counted.
    counted: Vec<(ObjectId, i64)>,
}

impl SkippedCount {
    pub fn new(projection: &str) -> Self {
        Self { projection: projection.to_owned(), ..Self::default() }
    }

    pub async fn load(session: &mut dyn Session, projections: &[&str]) -> Attempt<Vec<Self>> {
        find_named(session, COLLECTION, projections).await
    }

    /// Fails if the count has been written since it was read.
    pub async fn save(self, session: &mut dyn Session) -> Attempt<()> {
        put(session, COLLECTION, self.token, &Self { token: Some(new_token()), ..self }).await
    }

    /// The first of a skip's offsets that has not been counted.
    pub fn uncounted(&self, skip: &Skip) -> i64 {
        self.counted.iter().find(|(entry, _)| *entry == skip.entry).map_or(skip.offsets.start, |(_, offset)| *offset)
    }

    pub fn counted(&mut self, skip: &Skip, until: i64) {
        self.counted.retain(|(entry, _)| *entry != skip.entry);
        self.counted.push((skip.entry, until));
    }

    /// The number of skipped rows. Each skipped record that has not been examined yet counts as one row.
    pub fn total(&self, skips: &[Skip]) -> i64 {
        self.rows + skips.iter().map(|skip| skip.offsets.end - self.uncounted(skip)).sum::<i64>()
    }
}
