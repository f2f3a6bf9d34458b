//! Follows a row through its key updates. Does no I/O.
//!
//! A row that moved from key 3 to key 7 has records under both, and key 3 may have belonged to other rows before and
//! after. So a key's records are divided into *stays*, one for each row. The erased row's stays are covered, and the
//! stays of rows that live on are spared: a reload needs their values.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::compare;
use crate::base::value::Key;
use crate::decode::{Change, Kind, Operation};
use crate::projection::order::{by_source, in_one_transaction, reflects};
use crate::store::formats::erasure::Period;
use crate::store::formats::row::Version;

/// What a record does to its key.
#[derive(Debug, Clone, PartialEq)]
enum Act {
    Sets,
    Deletes,
    /// Begins a new row even if the key still seems to have one, as after a truncate or in a key shift.
    Inserts,
    /// The create of a key update that changed only a column outside the projection's key. The row stays the same.
    Returns,
    ArrivesFrom(Key),
    LeavesFor(Key),
}

/// One key's records by partition, without their values. Of a run of ordinary changes, only the last is kept.
#[derive(Debug, Clone, Default)]
pub struct History {
    acts: BTreeMap<i32, Vec<(Act, Version)>>,
    ends_in_delete: BTreeMap<i32, bool>,
}

/// How many of a table's last records are compared with one that may be re-sent. Several can share a position.
const LOOK_BACK: usize = 3;

/// The list in a `History` for halves of key updates that the topic does not hold.
const INFERRED: i32 = -1;

/// The time that one row spent under a key.
#[derive(Default)]
struct Stay {
    from: Option<Version>,
    came: Option<(Key, Version)>,
    left: Option<(Key, Version)>,
    /// The row's last change, unless it has since been deleted or has left.
    live: Option<Version>,
    deleted: Option<Version>,
}

/// A key that the erased row has had.
#[derive(Debug)]
pub struct Lineage {
    pub latest: Vec<Version>,
    pub spared: Vec<Period>,
}

impl History {
    /// Adds the next record of its partition.
    pub fn note(&mut self, change: &Change, record: Version) {
        let is_delete = change.kind == Kind::Delete;
        let follows_delete = self.ends_in_delete.insert(record.partition, is_delete) == Some(true);
        // A tombstone repeats its delete, with the header of a key update too.
        if is_delete && follows_delete && record.source.is_blank() {
            return;
        }
        let act = match change.moved.clone().filter(|other| *other != change.key) {
            Some(new) if is_delete => Act::LeavesFor(new),
            Some(old) => Act::ArrivesFrom(old),
            None if is_delete => Act::Deletes,
            None if change.moved.is_some() => Act::Returns,
            None if change.operation == Some(Operation::Create) => Act::Inserts,
            None => Act::Sets,
        };
        let acts = self.acts.entry(record.partition).or_default();
        if last_of_table(acts.iter(), &record).any(|known| repeats(known, &act, &record)) {
            return;
        }
        acts.pop_if(|(known, at)| (&*known, &act) == (&Act::Sets, &Act::Sets) && series(at) == series(&record));
        acts.push((act, record));
    }

    /// After partitions have been added, a re-sent record may be in another partition than its original.
    fn in_order(&self) -> impl Iterator<Item = &(Act, Version)> {
        let mut all = Vec::<&(Act, Version)>::new();
        for next @ (act, at) in self.acts.values().map(|acts| acts.iter()).kmerge_by(|a, b| compare(&a.1, &b.1).is_lt())
        {
            let is_original = |known: &(Act, Version)| known.1.partition != at.partition && repeats(known, act, at);
            if !last_of_table(all.iter().copied(), at).any(is_original) {
                all.push(next);
            }
        }
        all.into_iter()
    }

    /// The record that is the other half of a key update, or else the given half in its place.
    fn other_half(&mut self, act: Act, half: Version) -> Version {
        // Compaction may have left only the tombstone, which has no position.
        let is_at = |at: &Version| at.source.position.zip(half.source.position).is_none_or(|(a, b)| a == b);
        let matching = self.in_order().filter(|(known, at)| *known == act && is_at(at));
        let found = matching.map(|(_, at)| *at).min_by_key(|at| at.time.abs_diff(half.time));
        found.unwrap_or_else(|| {
            let inferred = self.acts.entry(INFERRED).or_default();
            let place = inferred.iter().take_while(|(_, at)| compare(at, &half).is_le()).count();
            inferred.insert(place, (act, half));
            half
        })
    }

    fn stays(&self) -> Vec<Stay> {
        let (mut stays, mut stay) = (Vec::<Stay>::new(), Stay::default());
        for (act, at) in self.in_order() {
            let is_apart = |other: &Version| !in_one_transaction(&other.source, &at.source);
            // A row that moves to another table is deleted and inserted, in either order, and stays the same row.
            let is_replaced = stay.live.is_some_and(|live| *act == Act::Inserts && live.is_same_row(at));
            let from = match (act, &stay.left) {
                (Act::ArrivesFrom(_), _) => Some(*at),
                (Act::Deletes, _) => None,
                (_, Some((_, left))) => Some(*left),
                (Act::LeavesFor(_), None) => None,
                _ => (is_replaced || stay.live.is_none() && stay.deleted.as_ref().is_some_and(is_apart)).then_some(*at),
            };
            if from.is_some() {
                stays.push(std::mem::replace(&mut stay, Stay { from, ..Stay::default() }));
            }
            // In a key shift, the row that leaves is the one that the last arrival has displaced.
            let is_shift = stay.from.is_some_and(|from| !is_apart(&from));
            let leaving = stays.last_mut().filter(|old| old.live.is_some() && is_shift).unwrap_or(&mut stay);
            match act {
                Act::Deletes => {
                    leaving.live.take_if(|live| live.is_same_row(at));
                    leaving.deleted = Some(*at);
                }
                Act::LeavesFor(new) => (leaving.left, leaving.live) = (Some((new.clone(), *at)), None),
                Act::ArrivesFrom(old) => (stay.came, stay.live) = (Some((old.clone(), *at)), Some(*at)),
                Act::Sets | Act::Inserts | Act::Returns => stay.live = Some(*at),
            }
        }
        stays.push(stay);
        stays
    }
}

/// The last records of the table that `record` is from, newest first. Two tables' positions may not be comparable.
fn last_of_table<'a>(
    acts: impl DoubleEndedIterator<Item = &'a (Act, Version)>,
    record: &Version,
) -> impl Iterator<Item = &'a (Act, Version)> {
    acts.rev().filter(|(_, at)| at.source.table == record.source.table).take(LOOK_BACK)
}

/// Whether the record is a re-sent copy of the known one, or of an older one.
fn repeats((known, at): &(Act, Version), act: &Act, record: &Version) -> bool {
    record.source.snapshot.is_none()
        && reflects(&at.source, &record.source)
        && (known == act || by_source(&record.source, &at.source) == Some(Ordering::Less))
}

/// Records whose source positions can be compared.
fn series(record: &Version) -> (Option<i64>, bool) {
    (record.source.table, record.source.snapshot.is_some())
}

/// Finds every key of the row that has, or last had, the key `named`. Fails with the keys whose history is missing.
pub fn trace(named: &Key, mut histories: BTreeMap<Key, History>) -> Result<BTreeMap<Key, Lineage>, BTreeSet<Key>> {
    // By key: the records by which the row came and left.
    let mut links = BTreeMap::from([(named.clone(), Vec::<Version>::new())]);
    let (mut queue, mut missing, mut found) = (vec![named.clone()], BTreeSet::new(), BTreeMap::new());
    while let Some(key) = queue.pop() {
        let history = histories.entry(key.clone()).or_default();
        let (stays, own_links) = (history.stays(), links[&key].clone());
        let is_own = |place: &usize| {
            let mut ends = stays[*place].came.iter().chain(&stays[*place].left);
            key == *named && place + 1 == stays.len() || ends.any(|(_, at)| own_links.iter().any(|it| it.is_at(at)))
        };
        let own = Vec::from_iter((0..stays.len()).filter(is_own));
        // An earlier row that was deleted needs its values no more, and a snapshot may have shown this row early.
        let is_spared =
            |place: &usize| !own.contains(place) && (stays[*place].left.is_some() || Some(place) > own.last());
        let period = |place: usize| Period {
            from: stays[place].from,
            until: stays.get(place + 1).and_then(|next| next.from),
            left: stays[place].left.as_ref().map(|(_, left)| *left),
        };
        let spared = (0..stays.len()).filter(is_spared).map(period).collect();
        let with_values = history.in_order().filter(|(act, _)| *act != Act::Deletes);
        let latest = BTreeMap::from_iter(with_values.map(|(_, at)| (series(at), *at))).into_values().collect();
        found.insert(key.clone(), Lineage { latest, spared });

        for Stay { came, left, .. } in own.into_iter().map(|place| &stays[place]) {
            let before = came.iter().map(|link| (link, Act::LeavesFor(key.clone())));
            for ((other, half), act) in before.chain(left.iter().map(|link| (link, Act::ArrivesFrom(key.clone())))) {
                let Some(history) = histories.get_mut(other) else {
                    missing.insert(other.clone());
                    continue;
                };
                let (link, known) = (history.other_half(act, *half), links.entry(other.clone()).or_default());
                if !known.contains(&link) {
                    known.push(link);
                    queue.push(other.clone());
                }
            }
        }
    }
    if missing.is_empty() { Ok(found) } else { Err(missing) }
}
