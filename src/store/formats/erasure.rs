//! Erasures: for each key that `erase` was run on, which of the key's records must never supply values again.
//!
//! They are kept apart from the rows, so they outlast a dropped collection. They hold positions, and no values.

use std::collections::BTreeMap;

use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};

use super::row::Version;
use super::{Bytes, find, scoped_id, write};
use crate::base::error::Attempt;
use crate::base::value::Key;
use crate::store::{Query, Session, Writes};

pub const COLLECTION: &str = "_viewkeeper_erasures";

/// One run of `erase`, for one key. `projection::erasure` decides which records it covers.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Erasure {
    /// When the ends were noted, in milliseconds since 1970 by MongoDB's clock.
    pub at: i64,
    pub epoch: i32,
    pub ends: Vec<End>,
    /// The key's last changes. A connector that sends them again gives them offsets beyond the ends.
    pub latest: Vec<Version>,
    /// The periods in which the key was another row's, which now has another key or still has this one.
    pub spared: Vec<Period>,
    /// The settings that decided which key a record has.
    pub keying: String,
}

/// Where a partition ended.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub partition: i32,
    pub offset: i64,
    /// No record before the end had a later time. After a restore of the broker, newer records can reuse offsets.
    pub time: i64,
}

/// The records of a key from `from` up to, and without, `until`. `None` is no bound.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Period {
    pub from: Option<Version>,
    pub until: Option<Version>,
    /// The delete by which the row left for another key. In a key shift it comes after `until`.
    pub left: Option<Version>,
}

/// What an erasure is found by.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Row(Key),
    /// A hash of a Kafka key. It still finds the row's records after a new cast has given the row another key.
    Record([u8; 16]),
}

#[derive(Serialize, Deserialize)]
struct Stored {
    #[serde(rename = "_id")]
    id: Bytes,
    erasures: Vec<Erasure>,
}

impl Subject {
    pub fn of_record(key: &[u8]) -> Self {
        Self::Record(Md5::digest(key).into())
    }

    pub fn id(&self, projection: &str) -> Bytes {
        let id = match self {
            Self::Row(key) => scoped_id(projection, &[b"k", key.as_bytes()]),
            Self::Record(hash) => scoped_id(projection, &[b"r", hash]),
        };
        id.as_binary().map_or_else(Vec::new, |id| id.bytes.to_vec()).into()
    }
}

/// The erasures of those subjects that have any.
pub async fn load(
    session: &mut dyn Session,
    projection: &str,
    subjects: Vec<Subject>,
) -> Attempt<BTreeMap<Subject, Vec<Erasure>>> {
    let mut by_id = BTreeMap::from_iter(subjects.into_iter().map(|subject| (subject.id(projection).to_vec(), subject)));
    let ids = by_id.keys().map(|id| Bytes::from(id.clone()).into()).collect();
    let found: Vec<Stored> = find(session, Query::by_id(COLLECTION, ids)).await?;
    Ok(found.into_iter().filter_map(|stored| Some((by_id.remove(&*stored.id)?, stored.erasures))).collect())
}

/// Adds an erasure to a subject's, in place of the earlier ones that it includes. Call it in a transaction.
pub async fn add(session: &mut dyn Session, projection: &str, subject: &Subject, mut new: Erasure) -> Attempt<()> {
    let mut erasures = load(session, projection, vec![subject.clone()]).await?.remove(subject).unwrap_or_default();
    let has_partition = |end: &End| new.ends.iter().any(|own| own.partition == end.partition);
    let is_included = |old: &mut Erasure| {
        (old.epoch, &old.spared, &old.keying) == (new.epoch, &new.spared, &new.keying)
            && old.ends.iter().all(has_partition)
    };
    for version in Vec::from_iter(erasures.extract_if(.., is_included).flat_map(|old| old.latest)) {
        new.latest.extend((!new.latest.iter().any(|own| own.is_at(&version))).then_some(version));
    }
    erasures.push(new);
    let id = subject.id(projection);
    let insert = vec![write(&Stored { id: id.clone(), erasures })?];
    session.write(COLLECTION, Writes { delete: vec![id.into()], insert, ..Writes::default() }).await
}
