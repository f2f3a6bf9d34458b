//! Keeps apart the source rows that share a projection key. Each is a *holder* of the key. For example, with
//! `key: [id]`, the record keys `{id: 1, region: eu}` and `{id: 1, region: us}` are two holders, as are rows of two
//! tables.
//!
//! Each holder is folded on its own, so the order between holders does not matter. Several may be live during a fold,
//! as when a moved row's create is read before its delete. Two live holders at the end are a collision.

#[cfg(test)]
mod tests;

use std::cmp::Ordering::{Greater, Less};

use super::{Anomaly, Fold, Item, MAY_BE_ELSEWHERE};
use crate::base::error::{Error, KEY_COLLISION, Result, VALUE_UNAVAILABLE};
use crate::base::value::{Lookup, fields};
use crate::decode::{Kind, Operation, Source};
use crate::projection::computed::source_values;
use crate::projection::order::{by_position, by_source, in_one_transaction};
use crate::store::formats::row::{Birth, Row, Version};

/// How many former holders a row remembers.
const MAX_OTHERS: usize = 16;

/// Two source rows that are live under one projection key.
#[derive(Debug, Clone, PartialEq)]
pub struct Collision {
    pub rows: [Version; 2],
    /// The columns of the record key that the projection's key lacks.
    pub extra: Vec<String>,
}

/// All the holders of a key. The one that readers see comes last.
fn split(mut row: Row) -> Vec<Row> {
    let mut holders = std::mem::take(&mut row.others);
    holders.push(row);
    holders
}

/// Whether two live rows agree in the source columns that both have.
fn is_alike(a: &Row, b: &Row) -> bool {
    let [a, b] = [a, b].map(|row| row.columns.as_deref().map(source_values));
    let both = a.as_ref().zip(b.as_deref().map(Lookup::fields));
    both.is_some_and(|(a, b)| fields(a).all(|(name, own)| b.get(name.as_str()).is_none_or(|other| other == own)))
}

/// A hash of the connector's name, and a hash of the table's name.
fn names(version: &Version) -> Option<(i64, i64)> {
    version.source.table.map(Source::split)
}

impl Fold {
    /// Drops the holders of a key that a truncate covers. The others stay: another table's delete may be among them.
    pub fn without_truncated(&self, row: Row) -> Option<Row> {
        let mut holders = split(row);
        holders.retain(|holder| !self.is_truncated(&holder.version));
        let shown = holders.pop()?;
        Some(Row { others: holders, ..shown })
    }

    /// Applies a change to the holder that it is about. On failure, changes nothing but `awaited` and `collision`.
    pub(super) fn apply_to_key(&mut self, item: &Item) -> Result<()> {
        let key = &item.change.key;
        let is_shared = |row: &Row| !row.others.is_empty() || !row.version.is_same_row(&item.version);
        if !self.rows.get(key).is_some_and(is_shared) {
            return self.apply_to_holder(item);
        }
        let Some(stored) = self.rows.remove(key) else { return Ok(()) };
        let mut holders = split(stored.clone());
        // A record from a new epoch drops the other holders from earlier epochs.
        holders.retain(|holder| holder.version.epoch >= item.version.epoch || holder.version == stored.version);
        let outcome = self.apply_among(&mut holders, item);
        let row = outcome.as_ref().ok().and_then(|had_values| self.join(holders, &stored.version, *had_values));
        self.rows.insert(key.clone(), row.unwrap_or(stored));
        outcome.map(drop)
    }

    /// Returns whether the changed holder had any values before or after the change.
    fn apply_among(&mut self, holders: &mut Vec<Row>, item: &Item) -> Result<bool> {
        let version = &item.version;
        if item.is_truncate() {
            let is_emptied =
                |row: &Row| row.version.is_same_row(version) || self.tables.is_renamed(&row.version, version);
            let mut places = Vec::from_iter((0..holders.len()).filter(|place| is_emptied(&holders[*place])));
            if places.is_empty() {
                return self.apply_at(holders, holders.len(), item);
            }
            // An unclaimed delete's marker keeps its position, which `check_holders` compares with the live row's.
            let is_unclaimed = |row: &Row| row.birth == Birth::Unseen && !row.is_live() && row.soft_deleted.is_none();
            places.retain(|place| !is_unclaimed(&holders[*place]));
            return places.into_iter().try_fold(false, |any, place| Ok(self.apply_at(holders, place, item)? || any));
        }
        let own = self.own_place(holders, item);
        let is_passed = |row: &Row| {
            (row.version.epoch, row.version.partition) == (version.epoch, version.partition)
                && row.version.offset > version.offset
        };
        let is_forgotten = own.is_none() && holders.len() > MAX_OTHERS && holders.iter().any(is_passed);
        if is_forgotten || holders.iter().any(|marker| self.is_tombstone_of(item, marker)) {
            self.stale += 1;
            return Ok(false);
        }
        if let Some(place) = holders.iter().position(|heir| self.predates_rename(item, heir)) {
            let rename = self.proven_rename(item, version, &holders[place].version)?;
            self.note_rename(item, rename);
            self.stale += 1;
            return Ok(false);
        }
        if let Some(place) = holders.iter().position(|old| self.inherits(item, old)).filter(|_| own.is_none()) {
            let former = Row { version: holders[place].version, ..Row::default() };
            let rename = self.proven_rename(item, &former.version, version)?;
            self.apply_at(holders, place, item)?;
            if holders[place].version.is_at(version) {
                self.note_rename(item, rename);
                holders[place].birth = Birth::Inherited;
                holders.insert(0, former);
            }
            return Ok(true);
        }

        let (place, was_live) = (own.unwrap_or(holders.len()), own.is_some_and(|own| holders[own].is_live()));
        let had_values = self.apply_at(holders, place, item)?;
        match holders.get(place).map(Row::is_live) {
            Some(true) => {
                self.replace_renamed(holders, place);
                self.scratch.contested.insert(item.change.key.clone(), item.clone());
                if !was_live {
                    self.note_overlap(holders, item);
                }
            }
            Some(false) if was_live && holders.iter().any(Row::is_live) => self.end_overlap(item)?,
            // An upsert leaves a marker too, if a truncate that was read ahead covers it. That is no delete.
            Some(false) if own.is_none() && !holders[place].is_erased && item.change.kind == Kind::Delete => {
                holders[place].birth = Birth::Unseen;
                self.scratch.contested.insert(item.change.key.clone(), item.clone());
            }
            _ => {}
        }
        Ok(had_values)
    }

    /// The index of the change's holder. A tombstone names no table, so several holders may fit. A holder from the same
    /// partition is preferred, and then a live one.
    fn own_place(&self, holders: &[Row], item: &Item) -> Option<usize> {
        let (version, is_delete) = (&item.version, item.change.kind == Kind::Delete);
        let fit = |row: &Row| {
            let is_exact =
                (row.version.source.table, row.version.source.rest) == (version.source.table, version.source.rest);
            let is_near = row.version.partition == version.partition;
            (is_exact && version.source.table.is_some(), is_near, row.is_live() && is_delete, -row.version.offset)
        };
        let own = holders.iter().enumerate().filter(|(_, row)| row.version.is_same_row(version));
        own.max_by_key(|(_, row)| fit(row)).map(|(place, _)| place)
    }

    /// Applies the change to the holder at `place`, or to a new holder if `place` is past the end.
    fn apply_at(&mut self, holders: &mut Vec<Row>, place: usize, item: &Item) -> Result<bool> {
        let has_values = |row: &Row| row.is_live() || row.soft_deleted.is_some() || row.is_erased;
        let (key, before) = (&item.change.key, (place < holders.len()).then(|| holders.remove(place)));
        let had_values = before.as_ref().is_some_and(has_values);
        self.rows.extend(before.map(|row| (key.clone(), row)));
        self.scratch.neighbours = holders.iter().map(|row| row.version).collect();
        self.scratch.has_erased_neighbour = holders.iter().any(|row| row.is_erased);
        let outcome = self.apply_to_holder(item);
        self.scratch.neighbours.clear();
        self.scratch.has_erased_neighbour = false;
        let after = self.rows.remove(key);
        let had_values = had_values || after.as_ref().is_some_and(has_values);
        holders.splice(place..place, after);
        outcome.map(|()| had_values)
    }

    /// The reverse of `split`. Readers get the live holder, or else the last one deleted. `shown` is the one they had.
    fn join(&self, mut holders: Vec<Row>, shown: &Version, has_changed: bool) -> Option<Row> {
        for holder in &mut holders {
            holder.soft_deleted.take_if(|(last, _)| self.is_truncated(last));
        }
        let places = || (0..holders.len()).rev();
        let had_key = |place: &usize| holders[*place].birth != Birth::Unseen || holders[*place].soft_deleted.is_some();
        let later =
            |a: usize, b: usize| if self.order.is_before(&holders[a].version, &holders[b].version) { b } else { a };
        let place = (places().filter(|place| holders[*place].is_live()).reduce(later))
            .or_else(|| places().find(|place| !has_changed && holders[*place].version.is_same_row(shown)))
            .or_else(|| places().filter(had_key).reduce(later));
        let last_deleted = places().filter(|place| holders[*place].soft_deleted.is_some()).reduce(later);
        let place = place.or(holders.len().checked_sub(1))?;
        // If the shown row is older than a soft delete, its own delete is unread. Readers then need that one's values.
        let next = last_deleted.filter(|last| self.order.is_before(&holders[place].version, &holders[*last].version));
        for other in places().filter(|other| *other != place && Some(*other) != next).collect::<Vec<_>>() {
            holders[other].soft_deleted = None;
        }
        let mut row = holders.remove(place);
        let mut surplus = holders.len().saturating_sub(MAX_OTHERS);
        holders.retain(|holder| holder.is_live() || surplus.checked_sub(1).map(|left| surplus = left).is_none());
        row.others = holders;
        Some(row)
    }

    /// Whether the item is the tombstone that Debezium sends after the delete that left this marker. Only after a gap
    /// in the offsets can the tombstone stand for another delete, which compaction has removed.
    pub(super) fn is_tombstone_of(&self, item: &Item, marker: &Row) -> bool {
        let (own, delete) = (&item.version, &marker.version);
        self.sends_tombstones
            && item.is_tombstone()
            && !marker.is_live()
            && delete.is_same_row(own)
            && (delete.epoch, delete.partition) == (own.epoch, own.partition)
            && delete.offset < own.offset
            && (delete.offset + 1 == own.offset
                || self.gaps.get(&own.partition).is_none_or(|end| *end <= delete.offset))
    }

    /// Whether the change continues the live row `old` under a new table name. A second table would have created its
    /// own row first.
    fn inherits(&self, item: &Item, old: &Row) -> bool {
        let (own, former) = (&item.version, &old.version);
        let is_continued = || match item.change.kind {
            Kind::Delete if item.change.moved.as_ref().is_some_and(|new| *new != item.change.key) => {
                !self.tables.overlap(former.source.table, own.source.table)
                    && !in_one_transaction(&own.source, &former.source)
            }
            Kind::Delete => self.tables.is_renamed(former, own),
            Kind::Upsert { .. } => {
                item.change.operation == Some(Operation::Update)
                    && !self.tables.overlap(former.source.table, own.source.table)
            }
        };
        // If `before` does not match, the change is about another shard's row, whose create was never captured.
        let was_alike = || {
            let before = item.change.before.clone().filter(|_| item.change.kind != Kind::Delete);
            let before = Row { columns: before.map(|it| it.whole(&item.change.kind).columns), ..Row::default() };
            own.topic() == former.topic() || before.columns.is_none() || is_alike(&before, old)
        };
        old.is_live()
            && former.is_same_record_key(own)
            && !former.is_same_row(own)
            && self.order.compare(own, former).is_none_or(|age| age == Greater)
            && is_continued()
            && was_alike()
    }

    /// Like `inherits`, with the records read in the other order: the change is from before its table was renamed to
    /// that of `heir`.
    fn predates_rename(&self, item: &Item, heir: &Row) -> bool {
        let (own, new) = (&item.version, &heir.version);
        let is_continued = || match heir.birth {
            Birth::Created => false,
            // A create and a delete in one transaction are a move, unless the rename is known.
            Birth::Inherited if heir.is_live() || !in_one_transaction(&own.source, &new.source) => {
                !self.tables.overlap(own.source.table, new.source.table)
            }
            Birth::Inherited | Birth::Unseen => self.tables.is_renamed(own, new),
        };
        item.change.kind != Kind::Delete
            && new.is_same_record_key(own)
            && !new.is_same_row(own)
            && self.order.is_before(own, new)
            && is_continued()
    }

    /// The table's old and new name, if `new` proves a rename by changing a row that its table has never created. After
    /// partitions have been added the create may just be unread, so this fails until the others have been searched.
    fn proven_rename(&mut self, item: &Item, old: &Version, new: &Version) -> Result<Option<(i64, i64)>> {
        let names = old.source.table.zip(new.source.table).filter(|(old, new)| old != new);
        if names.is_none() || old.partition == new.partition || self.tables.is_renamed(old, new) {
            return Ok(names);
        } else if old.topic() == new.topic() && old.source.shard == new.source.shard {
            return Ok(None);
        } else if !self.complete_until.has_reached(new) {
            self.awaited.insert(item.change.key.clone());
            return Err(VALUE_UNAVAILABLE.error(MAY_BE_ELSEWHERE));
        }
        let is_its_create = |other: &Item| {
            other.change.operation == Some(Operation::Create)
                && other.version.is_same_row(new)
                && self.order.is_before(&other.version, new)
        };
        Ok(names.filter(|_| !self.scratch.ahead_of(&item.change.key).any(is_its_create)))
    }

    fn note_rename(&mut self, item: &Item, names: Option<(i64, i64)>) {
        if let Some((old, new)) = names {
            self.tables.note_rename(old, new);
            self.anomaly(item, Anomaly::Renamed { old, new });
        }
    }

    /// Lets a snapshot row replace a live row that was stored under its table's former name. Either may be at `place`.
    fn replace_renamed(&self, holders: &mut [Row], place: usize) {
        let succeeds = |new: &Row, old: &Row| {
            let (own, former) = (&new.version, &old.version);
            let (connector, table) =
                names(own).zip(names(former)).map_or((true, false), |(a, b)| (a.0 == b.0, a.1 == b.1));
            let is_one_snapshot =
                connector && former.source.snapshot.is_some() && own.source.position == former.source.position;
            let may_be_one_table = own.topic() == former.topic()
                && own.source.shard == former.source.shard
                && (connector || table)
                && !self.tables.overlap(former.source.table, own.source.table);
            own.source.snapshot.is_some()
                && own.is_same_record_key(former)
                && !self.order.is_before(own, former)
                && !is_one_snapshot
                && (may_be_one_table || is_alike(new, old))
        };
        let Some(other) = (0..holders.len()).find(|other| *other != place && holders[*other].is_live()) else { return };
        let orders = [(place, other), (other, place)];
        if let Some((new, old)) = orders.into_iter().find(|(new, old)| succeeds(&holders[*new], &holders[*old])) {
            holders[old] = Row { version: holders[old].version, ..Row::default() };
            holders[new].birth = Birth::Inherited;
        }
    }

    /// Notes that two rows were live at once. Only one connector's records within one partition can prove that.
    fn note_overlap(&mut self, holders: &[Row], item: &Item) {
        let new = &item.version;
        self.scratch.overlaps.remove(&item.change.key);
        let is_certain = |old: &Version| {
            old.partition == new.partition
                && old.offset < new.offset
                && names(old).zip(names(new)).is_some_and(|(old, new)| old.0 == new.0)
                && by_position(&new.source, &old.source) != Some(Less)
        };
        if let Some(old) = holders.iter().filter(|row| row.is_live()).map(|row| row.version).find(is_certain) {
            let collision = Collision { rows: [old, *new], extra: item.change.extra.clone() };
            self.scratch.overlaps.insert(item.change.key.clone(), collision);
        }
    }

    /// Handles the delete of one of two live rows. The overlap was a move if the older row is deleted first and, when
    /// the record keys differ, in the same transaction as the create. Otherwise it was a collision.
    fn end_overlap(&mut self, item: &Item) -> Result<()> {
        let Some(collision) = self.scratch.overlaps.get(&item.change.key) else { return Ok(()) };
        let ([old, new], own) = (&collision.rows, &item.version);
        let is_one_key = old.is_same_record_key(new) && old.source.shard == new.source.shard;
        let is_move = old.is_same_row(own) && (is_one_key || in_one_transaction(&own.source, &new.source));
        // A connector's crash may have lost the first row's delete or truncate, which then comes after later changes.
        let as_delete =
            |it: &Item| (it.change.kind == Kind::Delete && it.version.is_same_row(old)).then_some(it.version);
        let is_late = |delete: Version| {
            by_source(&delete.source, &old.source) == Some(Greater)
                && by_source(&delete.source, &own.source) == Some(Less)
        };
        let is_move = is_move
            || self
                .scratch
                .ahead_of(&item.change.key)
                .filter_map(as_delete)
                .chain(self.later_truncates(old))
                .any(is_late);
        if !is_move && own.partition == new.partition && by_source(&own.source, &new.source) != Some(Less) {
            return Err(self.collide(collision.clone()));
        }
        self.scratch.overlaps.remove(&item.change.key);
        Ok(())
    }

    fn collide(&mut self, collision: Collision) -> Error {
        self.collision = Some(collision);
        KEY_COLLISION.error("two rows have the same key")
    }

    /// Fails if a key has two live rows, or one live row that unread records are likely to delete.
    pub(super) fn check_holders(&mut self) -> Result<()> {
        // A delete that was read ahead may be waiting for the changes of one more key.
        let awaits_key = !self.awaited.is_subset(&self.searched);
        for (key, item) in std::mem::take(&mut self.scratch.contested) {
            let Some(row) = self.rows.get(&key).filter(|row| row.is_live()) else { continue };
            let own = row.version;
            let is_later = |other: &&Row| {
                self.order.is_before(&own, &other.version) && !in_one_transaction(&own.source, &other.version.source)
            };
            let is_unclaimed = |other: &Row| other.birth == Birth::Unseen && other.version.is_same_record_key(&own);
            let is_unread = |other: &&Row| {
                let is_passed = self.read_ahead_until.has_passed(&other.version);
                awaits_key || !self.read_ahead_done && (is_unclaimed(other) || !is_passed)
            };
            let later = row.others.iter().filter(is_later).find(is_unread);
            if let Some(other) = row.others.iter().find(|other| other.is_live()).or(later) {
                let rows = [other.version, own];
                return Err(self.collide(Collision { rows, extra: item.change.extra }));
            }
            if row.others.iter().filter(is_later).any(is_unclaimed) {
                self.anomaly(&item, Anomaly::Unclaimed);
            }
        }
        Ok(())
    }
}
