//! Keeps an erased row's values from coming back. An erasure *covers* the row's records that were in Kafka when `erase`
//! ran, and their copies. Ingest takes the values out of a covered change before the fold sees it.
//!
//! This file decides what is covered. `lineage` follows a row through its key updates, and `audit` takes its values out
//! of the audit trail. `fold::erased` applies covered changes, and the later changes that omit erased values.

pub mod audit;
pub mod lineage;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::fold::Item;
use super::order::{Order, across_partitions, by_source, reflects};
use crate::base::error::Attempt;
use crate::base::value::Key;
use crate::decode::{Change, Kind};
use crate::kafka::slot_of;
use crate::pipeline::Projection;
use crate::store::Session;
use crate::store::formats::erasure::{self, Erasure, Period, Subject};
use crate::store::formats::row::{Row, Version};

/// The order in which two changes were made. A new epoch's topic may be a copy, so the epoch does not decide.
fn compare(a: &Version, b: &Version) -> Ordering {
    let in_one_log = Order::default().ignoring_event_time(a, b).filter(|_| a.epoch == b.epoch);
    in_one_log.unwrap_or_else(|| across_partitions(a, b))
}

/// The settings that decide which key a record has, as text.
pub fn keying(projection: &Projection) -> String {
    let casts = Vec::from_iter(projection.key.iter().map(|column| projection.types.get(column)));
    serde_json::json!([projection.format, casts]).to_string()
}

/// Whether the change is the delete of a key update.
fn leaves_key(change: &Change) -> bool {
    change.kind == Kind::Delete && change.moved.as_ref().is_some_and(|new| *new != change.key)
}

impl Period {
    fn includes(&self, record: &Version, leaves: bool) -> bool {
        if leaves {
            let is_resent = |left: &Version| by_source(&record.source, &left.source) == Some(Ordering::Equal);
            return self.left.is_some_and(|left| compare(record, &left).is_eq() || is_resent(&left));
        }
        self.from.is_none_or(|from| compare(record, &from).is_ge())
            && self.until.is_none_or(|until| compare(record, &until).is_lt())
    }
}

impl Erasure {
    /// Whether a record of the key was in Kafka when `erase` ran, or is a copy of one that was.
    pub fn follows(&self, record: &Version) -> bool {
        let same_table = || self.latest.iter().filter(|latest| latest.source.table == record.source.table);
        let is_resent =
            record.source.snapshot.is_none() && same_table().any(|latest| reflects(&latest.source, &record.source));
        if is_resent || record.epoch < self.epoch {
            return true;
        }
        let is_of_topic = |partition| record.epoch == self.epoch && slot_of(partition) == slot_of(record.partition);
        if self.ends.iter().any(|end| is_of_topic(end.partition)) {
            let mut ends = self.ends.iter().filter(|end| end.partition == record.partition);
            return ends.any(|end| record.offset < end.offset && record.time <= end.time);
        }
        // The topic is new to the projection, or was recreated or restored. Its offsets tell nothing.
        let timed = same_table().filter(|_| record.source.time.is_some());
        match timed.filter_map(|latest| by_source(&record.source, &latest.source)).min() {
            Some(age) => age.is_le(),
            None => record.time < self.at || self.latest.iter().any(|latest| record.time <= latest.time),
        }
    }

    /// `leaves` says that the record is the delete of a key update.
    pub fn covers(&self, record: &Version, leaves: bool) -> bool {
        self.follows(record) && !self.spared.iter().any(|period| period.includes(record, leaves))
    }

    /// Whether a key update that ends at this key brings the erased row. `half` may be its delete, which is before the
    /// period of the row that it brings.
    pub fn covers_arrival(&self, half: &Version) -> bool {
        let mut arrivals = self.spared.iter().filter_map(|period| period.from);
        self.covers(half, false) && !arrivals.any(|create| create.source.position == half.source.position)
    }

    /// Removes the values that covered records supplied, from the row and from the rows in its `_meta`.
    pub fn wipe(&self, row: &mut Row) {
        if row.is_live() && self.covers(&row.version, false) {
            (row.columns, row.kept, row.is_erased) = (None, None, true);
        }
        row.soft_deleted.take_if(|(last, _)| self.covers(last, false));
        row.others.iter_mut().chain(row.displaced.as_deref_mut()).for_each(|aside| self.wipe(aside));
    }
}

/// The erasures of some keys.
#[derive(Debug, Default)]
pub struct Erasures(pub BTreeMap<Key, Vec<Erasure>>);

impl Erasures {
    /// Loads the erasures of rows, each given with the Kafka key of one of its records.
    pub async fn load(
        session: &mut dyn Session,
        projection: &Projection,
        rows: Vec<(&Key, Option<&Subject>)>,
    ) -> Attempt<Self> {
        let subjects =
            rows.iter().flat_map(|(key, record)| record.cloned().into_iter().chain([Subject::Row((*key).clone())]));
        let stored = erasure::load(session, &projection.name, subjects.collect()).await?;
        let (mut found, keying) = (Self::default(), keying(projection));
        for (key, record) in rows.into_iter().filter(|_| !stored.is_empty()) {
            let rekeyed = record.and_then(|record| stored.get(record)).into_iter().flatten();
            let own = stored.get(&Subject::Row(key.clone())).into_iter().flatten();
            for erasure in own.chain(rekeyed.filter(|erasure| erasure.keying != keying)) {
                let known = found.0.entry(key.clone()).or_default();
                known.extend((!known.contains(erasure)).then(|| erasure.clone()));
            }
        }
        Ok(found)
    }

    pub fn of(&self, key: &Key) -> impl Iterator<Item = &Erasure> + use<'_> {
        self.0.get(key).into_iter().flatten()
    }

    pub fn cover(&self, change: &Change, record: &Version) -> bool {
        self.of(&change.key).any(|erasure| erasure.covers(record, leaves_key(change)))
    }

    /// The items, with the values taken out of those that are covered.
    pub(super) fn apply<'a>(&self, items: &'a [Item]) -> Cow<'a, [Item]> {
        if self.0.is_empty() {
            return Cow::Borrowed(items);
        }
        let is_covered = |item: &Item| !item.is_truncate() && self.cover(&item.change, &item.version);
        items.iter().map(|item| if is_covered(item) { item.clone().erased() } else { item.clone() }).collect()
    }
}

/// The records that have supplied a stored row's values, or last changed a row that is erased.
pub fn records_of(row: &Row) -> Vec<Version> {
    let own = |row: &Row| {
        let last = row.soft_deleted.as_ref().map(|(last, _)| *last);
        (row.is_live() || row.is_erased).then_some(row.version).or(last)
    };
    row.holders().chain(row.displaced.as_deref()).filter_map(own).collect()
}
