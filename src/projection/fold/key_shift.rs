//! Keys that shift or swap within a transaction. `UPDATE t SET id = id + 1` moves row 1 onto key 2 before row 2 leaves.
//!
//! The old row 2 is then kept in `Row::displaced`, and each further change of key 2 goes to the row that matches the
//! change's old values. Once the displaced row has left, its delete marker stays there, so that a replay of its delete
//! does not remove the row that arrived.

use std::cmp::Ordering::{Equal, Greater, Less};

use bson::{RawDocument, RawDocumentBuf};

use super::{Fold, Item};
use crate::base::error::{KEY_SHIFT_UNCLEAR, Result};
use crate::base::value::{Lookup, fields};
use crate::decode::{Kind, Operation};
use crate::projection::computed::{is_source, source_values, without_unstored};
use crate::projection::order::{in_one_transaction, reflects, same_transaction};
use crate::store::formats::handoff::Move;
use crate::store::formats::row::Row;

/// Which of a key's two rows a change is about.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Target {
    Displaced,
    Arrived,
    /// Both rows have the same values.
    Either,
}

/// A row, and the one that it has displaced.
type Pair = (Option<Row>, Option<Row>);

impl Item {
    /// Whether the change puts a row under its key: a key update's create, or an insert with a transaction id.
    pub(super) fn arrives(&self) -> bool {
        let (change, source) = (&self.change, &self.change.source);
        let is_inserted = change.operation == Some(Operation::Create) && source.transaction.is_some();
        change.kind != Kind::Delete
            && source.position.is_some()
            && source.snapshot.is_none()
            && change.moved.as_ref().map_or(is_inserted, |old| *old != change.key)
    }

    /// The row's values before the change, if the record has them.
    fn earlier(&self) -> Option<RawDocumentBuf> {
        Some(self.change.before.clone()?.whole(&self.change.kind).columns)
    }
}

fn marker(row: &Row) -> Row {
    Row { version: row.version, ..Row::default() }
}

impl Fold {
    /// Applies a change to the key's row or to its displaced row. `rows` must hold the change's own holder.
    pub(super) fn apply_to_holder(&mut self, item: &Item) -> Result<()> {
        if item.is_erased {
            return self.apply_erased(item);
        }
        let key = &item.change.key;
        let may_shift = |row: &&Row| {
            row.displaced.is_some()
                || row.is_live() && (item.arrives() || item.is_one_record_delete || self.is_of_another(item, row))
        };
        let Some(stored) = self.rows.get(key).filter(may_shift).cloned() else {
            return self.apply_to_row(item);
        };
        let mut row = stored.clone();
        let displaced = row.displaced.take().map(|old| *old).filter(|old| !self.is_truncated(&old.version));
        let outcome = match displaced {
            Some(old) if old.is_live() => self.beside_displaced(item, row, old),
            Some(gone) => self.after_displaced(item, row, gone),
            None => self.displace(item, row),
        };
        let next = match &outcome {
            Ok((Some(row), displaced)) => Row { displaced: displaced.clone().map(Box::new), ..row.clone() },
            _ => stored.clone(),
        };
        if next != stored {
            self.touch(item);
        }
        self.rows.insert(key.clone(), next);
        outcome.map(drop)
    }

    /// The result of applying the change to `row`. Leaves the key without an entry in `rows`.
    fn applied(&mut self, item: &Item, row: Option<Row>) -> Result<Option<Row>> {
        self.rows.remove(&item.change.key);
        self.rows.extend(row.map(|row| (item.change.key.clone(), row)));
        self.apply_to_row(item)?;
        Ok(self.rows.remove(&item.change.key))
    }

    /// Applies a change to a key that has one row. That row becomes displaced if the change brings another.
    fn displace(&mut self, item: &Item, row: Row) -> Result<Pair> {
        let is_newer = row.is_live()
            && row.version.epoch == item.version.epoch
            && self.order.compare(&item.version, &row.version) == Some(Greater)
            && !reflects(&row.version.source, &item.change.source)
            && !self.is_truncated(&row.version);
        if is_newer && self.is_of_another(item, &row) {
            // After partitions have been added, the row that `row` displaced was in the key's old partition.
            if self.keeps_its_values(item) || self.is_of_unread_row(item, &row) {
                let columns = item.earlier().map(|columns| without_unstored(&self.projection, &columns));
                let old = Row { columns, ..marker(&row) };
                return Ok((Some(row), self.applied(item, Some(old))?));
            }
            // Reading ahead for other keys does not find the key update's create.
            let is_unread = |moved: Move| self.scratch.arrival(&moved).is_none() && !self.searched.contains(&moved.to);
            if !self.complete_until.has_reached(&item.version) || item.key_update().is_some_and(is_unread) {
                return self.fail_unclear(item);
            }
        }
        let displaced = match item.change.kind {
            _ if !is_newer => None,
            // The row that displaces this one may be on its way to another partition.
            Kind::Delete if item.is_one_record_delete => self.matches_before(item, &row).then(|| marker(&row)),
            _ => item.arrives().then(|| Row { columns: row.columns.clone(), ..marker(&row) }),
        };
        let next = self.applied(item, Some(row))?;
        let is_applied = next.as_ref().is_some_and(|next| next.version.is_at(&item.version));
        Ok((next, displaced.filter(|_| is_applied)))
    }

    /// Whether a key update's delete is about another row, because its old values differ from those that the same
    /// transaction put in `row`.
    fn is_of_another(&self, item: &Item, row: &Row) -> bool {
        item.change.kind == Kind::Delete
            && item.change.moved.is_some()
            && same_transaction(&row.version.source, &item.change.source) == Some(true)
            && self.differs_from_before(item, row)
    }

    /// Whether a key update's new row matches its old values, which shows that the old values are real.
    fn keeps_its_values(&self, item: &Item) -> bool {
        let Some(moved) = item.key_update() else { return false };
        // The create may have been applied in an earlier batch, and its row may have changed since.
        if let Some(checksum) = self.handoffs.get(&moved).and_then(|create| create.checksum) {
            return item.earlier().and_then(|earlier| self.checksum(&earlier)) == Some(checksum);
        }
        let stored = || {
            let new = self.rows.get(&moved.to).filter(|new| reflects(&new.version.source, &item.change.source));
            new?.columns.as_ref()
        };
        let values = self.scratch.arrival(&moved).or_else(stored);
        self.matches_before(item, &Row { columns: values.cloned(), ..Row::default() })
    }

    /// Whether a key update's old values are those of a change that was read ahead in the key's former partition. That
    /// decides only if the key update's create is missing, as after a connector crash.
    fn is_of_unread_row(&self, item: &Item, row: &Row) -> bool {
        let is_its_change = |other: &&Item| {
            other.version.is_in_other_partition(&row.version)
                && same_transaction(&other.change.source, &item.change.source) == Some(false)
                && self.order.is_before(&other.version, &row.version)
        };
        let values = |other: &Item| Row { columns: other.change.kind.stated(), ..Row::default() };
        item.key_update()
            .is_some_and(|moved| self.scratch.arrival(&moved).is_none() && !self.handoffs.contains_key(&moved))
            && self
                .scratch
                .ahead_of(&item.change.key)
                .filter(is_its_change)
                .any(|it| self.matches_before(item, &values(it)))
    }

    /// A checksum of the source columns that are stored and are not in the key. `None` if there are none.
    pub(super) fn checksum(&self, values: &RawDocument) -> Option<i64> {
        let stored = without_unstored(&self.projection, &source_values(values));
        let rest: RawDocumentBuf = fields(&stored).filter(|(name, _)| !self.is_key_column(name.as_str())).collect();
        (!rest.is_empty()).then(|| crc32fast::hash(rest.as_bytes()).into())
    }

    fn is_key_column(&self, name: &str) -> bool {
        self.key.iter().any(|column| column == name)
    }

    /// Applies a change to a key that a displaced row has left. `gone` is that row's last change if the key is free,
    /// and otherwise its delete.
    fn after_displaced(&mut self, item: &Item, row: Row, gone: Row) -> Result<Pair> {
        let (own, source) = (&item.version, &item.change.source);
        let is_late = item.arrives()
            && own.partition != row.version.partition
            && self.order.is_later_change(&gone.version, own)
            && self.order.is_later_change(own, &row.version);
        if !row.is_live() && is_late {
            let arrived = self.applied(item, None)?;
            return Ok(arrived.map_or((Some(row.clone()), None), |new| (Some(new), Some(marker(&row)))));
        }
        let is_repeat = self.order.compare(own, &gone.version).is_some_and(|age| age != Greater)
            || source.snapshot.is_none() && reflects(&gone.version.source, source)
            || self.is_tombstone_of(item, &gone);
        // A change that is not later than the row is handled as if there had been no shift.
        let is_later = self.order.compare(own, &row.version) == Some(Greater);
        if (row.is_live() || row.is_erased) && is_repeat && is_later && !item.is_truncate() {
            // The delete of a one-record key update, in another partition, may have overtaken the new row's updates.
            let is_update = item.change.operation == Some(Operation::Update);
            if is_update && own.partition != gone.version.partition && self.matches_before(item, &row) {
                return Ok((self.applied(item, Some(row))?, Some(gone)));
            }
            self.stale += 1;
            return Ok((Some(row), Some(gone)));
        }
        match is_later {
            true => self.displace(item, row),
            false => Ok((self.applied(item, Some(row))?, Some(gone))),
        }
    }

    /// Applies a change to a key with two live rows: `row` has arrived, and `old` is displaced.
    fn beside_displaced(&mut self, item: &Item, row: Row, old: Row) -> Result<Pair> {
        let (change, is_delete) = (&item.change, item.change.kind == Kind::Delete);
        let (source, arrival) = (&change.source, &row.version.source);
        let is_elsewhere = item.version.partition != row.version.partition || item.is_truncate();
        // A key update's delete may be about a row that was displaced before `old`.
        let is_of_another =
            item.is_one_record_delete && self.differs_from_before(item, &old) || self.is_of_another(item, &old);
        let is_later_change = is_elsewhere && !is_of_another && self.order.is_later_change(&old.version, &item.version);
        match self.order.compare(&item.version, &row.version) {
            // The change is from another partition, and was made while the old row was alone under the key.
            Some(Less) if is_later_change && !item.arrives() => {
                return Ok((Some(row), self.applied(item, Some(old))?.filter(Row::is_live)));
            }
            Some(Less) if is_later_change => return self.displace(item, row),
            Some(Less | Equal) => return Ok((self.applied(item, Some(row))?, Some(old))),
            _ if item.is_truncate() || item.is_tombstone() || source.snapshot.is_some() => {
                return self.displace(item, row);
            }
            _ if reflects(arrival, source) || reflects(&old.version.source, source) => {
                self.stale += 1;
                return Ok((Some(row), Some(old)));
            }
            _ => {}
        }
        // If the transaction has ended, the old row's delete was lost, or is unread in another partition.
        let is_known = same_transaction(arrival, source);
        if is_known == Some(false) {
            return self.displace(item, row);
        }
        let has_ended = !in_one_transaction(arrival, source) && arrival.time.is_some();
        let is_leaving = is_delete && change.moved.is_some();
        match self.target_of(item, &row, &old).filter(|_| !item.arrives()) {
            Some(Target::Displaced) => Ok((Some(row), self.applied(item, Some(old))?)),
            Some(Target::Either) if is_delete && !has_ended => Ok((Some(row), self.applied(item, Some(old))?)),
            Some(Target::Arrived | Target::Either) if !is_delete && !has_ended => {
                Ok((self.applied(item, Some(row))?, Some(old)))
            }
            _ if !self.read_ahead_done => self.fail_unclear(item),
            Some(Target::Arrived) if !has_ended => Ok((Some(old), self.applied(item, Some(row))?.as_ref().map(marker))),
            Some(Target::Arrived) => self.displace(item, row),
            // PostgreSQL always sends whole old rows for a table with a deferrable key, so this is not a shift.
            _ if !is_leaving && (has_ended || is_known.is_some() && !item.arrives()) => self.displace(item, row),
            _ => self.fail_unclear(item),
        }
    }

    fn fail_unclear(&mut self, item: &Item) -> Result<Pair> {
        self.awaited.extend(item.change.moved.clone());
        Err(KEY_SHIFT_UNCLEAR.error(
            "a row was moved onto a key that another still had, and the record does not carry the old values that \
             would tell which of them it changes",
        ))
    }

    /// Which row a change is about, going by its old values or else by the values that it has under its new key.
    fn target_of(&self, item: &Item, row: &Row, old: &Row) -> Option<Target> {
        if row.columns == old.columns {
            return Some(Target::Either);
        }
        let tell = |values: &RawDocument| match [old, row].map(|row| self.matching_columns(values, row).is_some()) {
            [true, false] => Some(Target::Displaced),
            [false, true] => Some(Target::Arrived),
            _ => None,
        };
        let by_other_half = || {
            let moved = item.key_update().filter(|_| item.change.kind == Kind::Delete)?;
            let is_other_half = |new: &&Row| new.version.source.position == moved.position;
            let stored = || self.rows.get(&moved.to).filter(is_other_half)?.columns.as_ref();
            tell(self.scratch.arrival(&moved).or_else(stored)?)
        };
        item.earlier().and_then(|earlier| tell(&earlier)).or_else(by_other_half)
    }

    /// Whether the change's old values are this row's.
    fn matches_before(&self, item: &Item, row: &Row) -> bool {
        item.earlier().and_then(|earlier| self.matching_columns(&earlier, row)).is_some_and(|count| count > 0)
    }

    /// Whether the change has old values, and they are not this row's.
    pub(super) fn differs_from_before(&self, item: &Item, row: &Row) -> bool {
        item.earlier().is_some_and(|earlier| self.matching_columns(&earlier, row).is_none())
    }

    /// The number of non-key source columns in which the row has these values. `None` if any shared column differs.
    fn matching_columns(&self, values: &RawDocument, row: &Row) -> Option<usize> {
        let columns = row.columns.as_ref()?;
        let (is_stated, is_stored, columns) = (is_source(values), is_source(columns), Lookup::fields(columns));
        let values = fields(values).filter(|(name, _)| is_stated(name.as_str()) && is_stored(name.as_str()));
        let values = values.filter(|(name, _)| !self.is_key_column(name.as_str()));
        let mut shared = values.filter_map(|(name, value)| Some(columns.get(name.as_str())? == value));
        shared.try_fold(0, |count, is_same| is_same.then_some(count + 1))
    }
}
