//! The fold: applies a batch's changes to the stored rows in memory, so that each row is written once. Does no I/O.
//!
//! A change that is older than its row is ignored, and the row's own last change is applied again. No placeholder is
//! ever stored: an omitted (TOAST) value comes from the row's earlier state, or else the change waits.
//!
//! Read `Fold::apply` and `apply_to_row` first. Between the two, a change goes through three layers that usually just
//! pass it on: `reload` (drafts), `shared_key` (several source rows with one key) and `key_shift` (displaced rows).
//! `partial` fills in omitted values, and `soft_delete` those of a row that is already deleted. `erased` has
//! the rules for rows whose values an operator has erased, and `stale` those for changes that lose.

mod erased;
mod item;
mod key_shift;
mod partial;
mod reload;
mod scratch;
mod shared_key;
mod soft_delete;
mod stale;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use bson::RawDocumentBuf;

use super::erasure::Erasures;
use super::order::{self, Frontier, Order};
use crate::base::error::{Result, VALUE_UNAVAILABLE};
use crate::base::value::Key;
use crate::decode::{Kind, Operation, Source, Unchanged};
use crate::pipeline::Projection;
use crate::store::formats::handoff::{Handoff, Move};
use crate::store::formats::pending::Times;
use crate::store::formats::row::{Birth, Kept, Row, Version};
use crate::store::formats::tables::{Tables, Truncates};
pub use item::{Anomaly, Item, Origin};
pub use reload::ReloadFold;
use scratch::Scratch;
pub use shared_key::Collision;

const MAY_BE_ELSEWHERE: &str = "the row's earlier values may be in a partition that cannot be read";

/// The state of one fold. `rows` and `handoffs` start as what is stored, and end as what should be stored.
#[derive(Debug, Default)]
pub struct Fold {
    pub rows: BTreeMap<Key, Row>,
    pub handoffs: BTreeMap<Move, Handoff>,
    pub order: Order,
    /// The projection's key columns.
    pub key: Vec<String>,
    /// The settings that say which columns are computed and which are stored.
    pub projection: Projection,
    pub truncated: Truncates,
    pub tables: Tables,
    /// Whether the projection may have several topics.
    pub has_several_topics: bool,
    /// Whether the format sends a tombstone after each delete, as Debezium does.
    pub sends_tombstones: bool,
    /// Whether a deleted row keeps its columns. A truncated one never does.
    pub is_soft: bool,
    /// Up to here, all of the other partitions' changes to these keys are stored or among the items.
    pub complete_until: Frontier,
    /// Like `complete_until`, but known only after reading ahead. Needed for the delete of a one-record key update.
    pub read_ahead_until: Frontier,
    /// Whether reading ahead has gone as far as it can, so the items include all readable later changes of their keys.
    pub read_ahead_done: bool,
    /// The keys that were read ahead for.
    pub searched: BTreeSet<Key>,
    /// By partition: the offset of a later snapshot. Before it, a change that cannot be completed is dropped.
    pub superseded: BTreeMap<i32, i64>,
    /// By partition: where the last gap in its offsets ended.
    pub gaps: BTreeMap<i32, i64>,
    /// The erasures of the items' keys. The covered items have already lost their values.
    pub erasures: Erasures,
    /// Set during a reload that reads the topic.
    pub reloading: Option<ReloadFold>,
    /// The keys in `ReloadFold::shown` whose rows a truncate has turned into delete markers.
    pub emptied: BTreeSet<Key>,
    /// For each row that a change was applied to: the last such change's `part`, and the times of the first.
    pub touched: BTreeMap<Key, (usize, Times)>,
    /// How many changes were older than their row.
    pub stale: usize,
    /// The keys to read ahead for, because a waiting change needs their other changes.
    pub awaited: BTreeSet<Key>,
    /// Each anomaly, with its change's `part` and version.
    pub anomalies: Vec<(usize, Version, Anomaly)>,
    /// Set if the fold failed with a key collision.
    pub collision: Option<Collision>,
    pub scratch: Scratch,
}

impl Fold {
    /// Applies the changes in order. A change that fails waits, along with its row's later changes, and is retried
    /// after the others. Returns an error if it still fails, unless only changes that were read ahead are left.
    pub fn apply(&mut self, items: &[Item]) -> Result<()> {
        self.scratch = Scratch::of(items);
        let mut queue: Vec<&Item> = items.iter().collect();
        loop {
            let (mut waiting, mut held, mut failure) = (Vec::new(), BTreeMap::<&Key, Vec<&Item>>::new(), None);
            self.awaited.clear();
            for item in &queue {
                let is_held = held.get(&item.change.key).is_some_and(|by| by.iter().any(|by| by.holds_back(item)));
                if is_held && item.origin != Origin::TruncateAhead {
                    waiting.push(*item);
                    continue;
                }
                let repartitioned = self.repartitioned(item);
                match self.apply_to_draft(item) {
                    Ok(()) => repartitioned.into_iter().for_each(|anomaly| self.anomaly(item, anomaly)),
                    Err(error) if error.is(VALUE_UNAVAILABLE) && self.is_superseded(item) => {
                        self.anomaly(item, Anomaly::Superseded)
                    }
                    Err(error) if error.is(VALUE_UNAVAILABLE) && self.is_obsolete(item, items) => self.stale += 1,
                    Err(error) => {
                        held.entry(&item.change.key).or_default().push(item);
                        waiting.push(*item);
                        failure = failure.or(Some(error));
                    }
                }
            }
            // With no change applied and no key left to read ahead for, the next round may drop one change.
            let is_stuck = waiting.len() == queue.len();
            self.scratch.may_give_up = is_stuck
                && !self.scratch.may_give_up
                && self.has_read_to_end()
                && self.awaited.is_subset(&self.searched);
            if self.scratch.may_give_up {
                continue;
            }
            // A change cannot be completed either if it waits behind one that cannot, as in the key's former partition.
            if is_stuck && failure.as_ref().is_some_and(|error| error.is(VALUE_UNAVAILABLE)) {
                let is_lost =
                    |item: &&Item| item.origin == Origin::Batch && item.is_partial() && self.is_superseded(item);
                if let Some(place) = waiting.iter().position(is_lost) {
                    self.anomaly(waiting.remove(place), Anomaly::Superseded);
                }
            }
            if waiting.is_empty() || waiting.len() == queue.len() {
                return failure
                    .filter(|_| waiting.iter().any(|item| matches!(item.origin, Origin::Batch | Origin::Truncate)))
                    .map_or_else(|| self.check_holders(), Err);
            }
            queue = waiting;
        }
    }

    fn repartitioned(&self, Item { change, version, .. }: &Item) -> Option<Anomaly> {
        let other = self.rows.get(&change.key)?.version;
        version.is_in_other_partition(&other).then_some(Anomaly::Repartitioned { other })
    }

    /// Whether reading ahead has reached the end of every partition.
    fn has_read_to_end(&self) -> bool {
        self.read_ahead_until == Frontier::END
    }

    fn is_superseded(&self, item: &Item) -> bool {
        self.superseded.get(&item.version.partition).is_some_and(|until| item.version.offset < *until)
    }

    /// Compares a change with its row and its table's truncates. The inner `Err` is the version that it loses to.
    fn rank(&self, item: &Item) -> Result<Result<Ordering, Version>> {
        let row = self.rows.get(&item.change.key);
        // A tombstone has no source position, so it can tie with a truncate. Two removals need no order.
        let is_live = row.is_some_and(|row| row.columns.is_some());
        let tie = if is_live { Ordering::Greater } else { Ordering::Less };
        let against = |other: Option<Version>, is_removal: bool| {
            let Some(other) = other else { return Ok(Ok(Ordering::Greater)) };
            let ordering = match is_removal && item.change.kind == Kind::Delete {
                true => self.order.compare(&item.version, &other).unwrap_or(tie),
                false => self.order.decide(&item.version, &other)?,
            };
            Ok(if ordering.is_lt() { Err(other) } else { Ok(ordering) })
        };
        let mut ordering = against(row.map(|row| row.version), !is_live)?;
        // A tombstone names no table either, so use the row's table to find the truncates.
        let named = row.filter(|_| item.version.source.table.is_none()).map_or(&item.version, |row| &row.version);
        for truncate in self.truncated.of(named) {
            if let Ok(own) = ordering {
                ordering = against(Some(*truncate), true)?.map(|_| own);
            }
        }
        Ok(ordering)
    }

    /// Applies one change to one row. On failure, changes nothing but `awaited`.
    fn apply_to_row(&mut self, item: &Item) -> Result<()> {
        let Item { change, version, .. } = item;
        let ordering = match self.rank(item)? {
            Ok(ordering) => ordering,
            Err(winner) => {
                let last_values = self.last_values(item)?;
                self.apply_stale(item, &winner, last_values);
                return Ok(());
            }
        };
        let row = self.rows.get(&change.key);
        let live = row.filter(|row| row.columns.is_some());
        // On a replay, the two halves of a key update have already met, so no handoff is needed.
        let moved = item.key_update().filter(|_| ordering.is_gt());
        let met = moved.as_ref().and_then(|moved| self.handoffs.get(moved));
        let old_values = met.and_then(|met| met.columns.as_deref());

        let builds_on_earlier = match &change.kind {
            Kind::Delete => moved.is_some() && met.is_none(),
            Kind::Upsert { .. } => item.is_partial() && old_values.is_none(),
        };
        // Adding partitions moves keys, and this key's former partition may still hold older changes. A delete marker
        // from a truncate does not tell which partition the key was in.
        let placed = row.filter(|row| self.truncated.of(&row.version).all(|at| self.order.is_before(at, &row.version)));
        // An erased row has no values that a late change could repair, so the key must not have been away and come back.
        let may_have_moved =
            placed.is_none_or(|row| version.is_in_other_partition(&row.version) || row.is_erased && !item.is_erased);
        // Waiting for every new key would make a load very slow. `apply_stale` notices if such a row began too early.
        let starts = row.is_none() && item.may_be_insert();
        let is_unsure = match item.is_one_record_delete {
            // This record is in the new key's partition, so only its old values show that the row is the latest.
            true if ordering.is_eq()
                || !may_have_moved && live.is_some_and(|row| !self.differs_from_before(item, row)) =>
            {
                false
            }
            true => !self.read_ahead_until.has_reached(version),
            false => {
                // In a key shift, the key's other row may also be unread in the former partition.
                let may_be_shift = moved.is_some() && (placed.is_some() || change.kind == Kind::Delete);
                (builds_on_earlier && !starts || may_be_shift)
                    && may_have_moved
                    && !self.complete_until.has_reached(version)
            }
        };
        if is_unsure {
            self.awaited.insert(change.key.clone());
            return Err(VALUE_UNAVAILABLE.error(MAY_BE_ELSEWHERE));
        }

        // Build the row's next state, and the handoff if the change is half of a key update. `base` is the stored row,
        // if values are taken from it.
        let half = |columns| Handoff { record: Some(*version), columns, checksum: None };
        let (mut next, mut base) = (Row { version: *version, ..Row::default() }, None);
        let handoff = match (&change.kind, live) {
            // The key update's create came first, and needed no old values.
            (Kind::Delete, _) if met.is_some() && old_values.is_none() => None,
            // A re-sent delete. The old key may belong to another row by now, so keep the stored handoff.
            (Kind::Delete, _) if met.is_some() && change.source.position.is_some() => met.cloned(),
            (Kind::Delete, Some(live)) if moved.is_some() && !order::reflects(&live.version.source, &change.source) => {
                base = Some(live);
                let has_left_whole = moved.as_ref().is_some_and(|moved| self.scratch.arrives_whole(moved));
                next.kept = Some(Kept { has_left_whole, ..partial::kept(live, &Unchanged::Absent, version) });
                Some(half(live.columns.clone()))
            }
            (Kind::Delete, None) if met.is_none() && self.moves_erased_row(item) => {
                Some(half(Some(RawDocumentBuf::new())))
            }
            (Kind::Delete, _) => met.cloned(),
            (Kind::Upsert { columns, unchanged }, _) => {
                // A key update's new key was free, so an older row there only awaits a truncate in another partition.
                let earlier = live.filter(|row| moved.is_none() || !is_older_row(&row.version.source, &change.source));
                // A snapshot row under the new key is this row if the update raced the snapshot. Otherwise it is a row
                // that this one displaces.
                if let Some(moved) = moved.as_ref().filter(|_| builds_on_earlier && !self.read_ahead_done)
                    && earlier.is_some_and(|row| row.version.source.snapshot.is_some())
                {
                    self.awaited.insert(moved.from.clone());
                    return Err(VALUE_UNAVAILABLE.error("the row's earlier values may be under its old key"));
                }
                let old = old_values.or(earlier.and_then(|row| row.columns.as_deref()));
                next.columns = match self.lacks_erased_values(item, old) {
                    true => self.without_erased_values(item),
                    false => match partial::next_columns(
                        &self.projection,
                        (columns, unchanged),
                        item.results.as_deref(),
                        old,
                    ) {
                        Ok(whole) => Some(whole),
                        Err(error) => return self.handle_incomplete(item, moved, error),
                    },
                };
                next.is_erased = !next.is_live();
                base = earlier.filter(|_| builds_on_earlier);
                next.kept = base.and_then(|base| {
                    if ordering.is_eq() { base.kept.clone() } else { Some(partial::kept(base, unchanged, version)) }
                });
                // A re-sent create has met its delete before, even if the row has since been erased.
                let is_resent =
                    row.is_some_and(|row| row.is_erased && order::reflects(&row.version.source, &change.source));
                match met {
                    None if moved.is_some() && earlier.is_none() && !is_resent => {
                        Some(Handoff { checksum: self.checksum(columns), ..half(None) })
                    }
                    // A re-sent create finds its own handoff, which still awaits the delete.
                    _ => met.filter(|met| met.columns.is_none()).cloned(),
                }
            }
        };

        if let Some(stored) = row.map(|row| row.version) {
            // A tombstone has no source position, and a re-sent change without a source time is applied as new. If
            // either inherits from the stored row, keep the row's later position.
            let inherits = if next.columns.is_some() { base.is_some() } else { live.is_none() };
            if inherits && change.source.time.is_none() && stored.source.position > change.source.position {
                next.version.source = stored.source;
            }
            if !next.is_live() {
                let (own, row) = (&mut next.version.source, stored.source);
                (own.table, own.rest, own.shard) =
                    (own.table.or(row.table), own.rest.or(row.rest), own.shard.or(row.shard));
            }
            // A delete or a snapshot row without an event time keeps the row's, so that older changes still lose.
            let is_timeless = next.columns.is_none() || change.source.snapshot.is_some();
            next.version.event = version.event.or(stored.event.filter(|_| is_timeless));
        }
        // Only with several topics or a router can records under a table's former name be in another partition, and so
        // be read later.
        let may_be_heir = (self.has_several_topics || version.source.shard.is_some()) && !item.is_truncate();
        next.birth = match (row, change.operation) {
            (None, _) if may_be_heir && !next.is_live() && !next.is_erased => Birth::Unseen,
            (None, Some(Operation::Update)) if may_be_heir => Birth::Inherited,
            (Some(row), _) if row.is_live() || !next.is_live() => row.birth,
            _ => Birth::Created,
        };
        let keeps = self.is_soft
            && !next.is_live()
            && !next.is_erased
            && !item.is_erased
            && matches!(item.origin, Origin::Batch | Origin::Ahead);
        next.soft_deleted = row.filter(|_| keeps).and_then(Row::last).filter(|(last, _)| !self.is_truncated(last));
        if !next.is_live() && next.kept.is_none() {
            next.kept = partial::kept_by_marker(item, row, next.soft_deleted.is_some());
        }

        let misdated = live.map(|live| live.version).filter(|live| self.order.is_misdated(live, version));
        if let Some(base) = base.map(|base| base.version).filter(|base| ordering.is_gt() && base.epoch == version.epoch)
        {
            let from = (base.partition == version.partition).then_some(base.offset);
            self.anomaly(item, Anomaly::Inherited { from });
        }
        if let Some(loser) = misdated {
            self.anomaly(item, Anomaly::Misdated { loser });
        }
        match (moved, handoff) {
            (Some(moved), Some(handoff)) => drop(self.handoffs.insert(moved, handoff)),
            (Some(moved), None) => drop(self.handoffs.remove(&moved)),
            (None, _) => {}
        }
        self.rows.insert(change.key.clone(), next);
        self.touch(item);
        Ok(())
    }

    /// Handles a change whose omitted values are unknown. Without a source time, a re-sent change looks new. But if the
    /// row's removal has a later position, the change was re-sent and the removal will be too, so the change is
    /// ignored.
    fn handle_incomplete(&mut self, item: &Item, moved: Option<Move>, error: crate::base::error::Error) -> Result<()> {
        let marker = self.rows.get(&item.change.key).filter(|row| row.columns.is_none()).map(|row| row.version);
        // If another holder has taken over the key, this holder's row is gone, and its values may be too. But the
        // row may have moved on to a key that needs them, so dropping the change is the last resort. Another table's
        // truncate does not count: it leaves a marker whether or not that table had the key.
        let is_truncate =
            |other: &Version| self.scratch.truncates.iter().chain(self.truncated.of(other)).any(|at| at.is_at(other));
        let successors = self.scratch.neighbours.iter().filter(|other| {
            self.scratch.may_give_up && other.source.position != item.change.source.position && !is_truncate(other)
        });
        let ahead = self.scratch.truncates.iter().filter(|at| at.is_same_table(&item.version));
        let is_repeat = (marker.iter().chain(self.truncated.of(&item.version)).chain(ahead).chain(successors))
            .any(|removal| order::reflects(&removal.source, &item.change.source));
        // Positions cannot be compared across a failover, but a later truncate removes the row all the same.
        let truncate = self.later_truncates(&item.version).next().filter(|_| !is_repeat);
        if (is_repeat || truncate.is_some()) && (moved.is_none() || self.has_read_to_end()) {
            // The holder's next changes cannot be completed either, and no checkpoint has the truncate yet. So store
            // the truncate's delete marker now.
            let row = self.rows.get(&item.change.key);
            let is_behind =
                |at: &Version| row.is_none_or(|row| !row.is_live() && self.order.is_before(&row.version, at));
            let unstored = self.later_truncates(&item.version).find(is_behind);
            if let Some(mut version) = unstored {
                (version.source.rest, version.source.shard) = (item.version.source.rest, item.version.source.shard);
                self.rows.insert(item.change.key.clone(), Row { version, ..Row::default() });
                self.touch(item);
            }
            truncate.iter().for_each(|truncate| self.note_if_unexplained(item, truncate));
            // The changes that waited behind this one may supply the values that others lack.
            self.scratch.may_give_up = false;
            self.stale += 1;
            return Ok(());
        }
        self.awaited.extend(moved.map(|moved| moved.from));
        // The row's delete may come later. After a delete, a create may be in another partition that the key has used.
        self.awaited.extend((item.is_edit() || marker.is_some()).then(|| item.change.key.clone()));
        Err(error)
    }

    fn anomaly(&mut self, item: &Item, anomaly: Anomaly) {
        self.anomalies.push((item.part, item.version, anomaly));
    }

    pub fn is_truncated(&self, version: &Version) -> bool {
        self.order.is_truncated(version, &self.truncated)
    }

    /// The truncates of a change's table that were read ahead and are later than the change.
    fn later_truncates(&self, change: &Version) -> impl Iterator<Item = Version> {
        let is_later = |at: &Version| at.is_same_table(change) && self.order.is_before(change, at);
        self.scratch.truncates.iter().copied().filter(is_later)
    }

    fn touch(&mut self, item: &Item) {
        self.touched.entry(item.change.key.clone()).or_insert((item.part, Times::of(&item.version))).0 = item.part;
    }
}

/// Whether a row under a key update's new key was there before the update, and so is another row.
fn is_older_row(row: &Source, update: &Source) -> bool {
    row.snapshot.is_none()
        && row.position.and(update.position).is_some()
        && order::by_source(row, update).is_none_or(Ordering::is_lt)
}
