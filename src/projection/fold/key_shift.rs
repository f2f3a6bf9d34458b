//! Keys that shift or swap within a transaction, as under `UPDATE t SET id = id + 1`. Pure.
//!
//! A row then arrives under a key that another has yet to leave. That one is kept with it, as *displaced*, and the
//! key's next changes go to whichever of the two their old values match. Once it has left, its marker stays there, so
//! that a replay of its delete does not take the row that has arrived.

use std::cmp::Ordering::{Equal, Greater, Less};

use bson::{RawDocument, RawDocumentBuf};

use super::{Fold, Item, is_between};
use crate::base::error::{KEY_SHIFT_UNCLEAR, Result};
use crate::base::value::{field, fields};
use crate::decode::{Kind, Operation};
use crate::projection::order::{in_one_transaction, same_transaction, shows};
use crate::store::formats::row::Row;

/// Which of a key's two rows a change is about.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Meant {
    Displaced,
    Arrived,
    /// They have the same values.
    Either,
}

/// A row, and the one that it has displaced.
type Pair = (Option<Row>, Option<Row>);

impl Item {
    /// Whether it brings a row to its key, in a way that shows where its transaction ends or where the row came from.
    fn arrives(&self) -> bool {
        let (change, source) = (&self.change, &self.change.source);
        let is_inserted = change.operation == Some(Operation::Create) && source.transaction.is_some();
        change.kind != Kind::Delete
            && source.position.is_some()
            && source.snapshot.is_none()
            && change.moved.as_ref().map_or(is_inserted, |old| *old != change.key)
    }

    /// What it says of its row's earlier values.
    fn earlier(&self) -> Option<RawDocumentBuf> {
        Some(self.change.before.clone()?.whole(&self.change.kind).columns)
    }
}

fn marker(row: &Row) -> Row {
    Row { version: row.version, ..Row::default() }
}

impl Fold {
    /// For a key whose entry in `rows` is the change's own holder.
    pub(super) fn apply_to_holder(&mut self, item: &Item) -> Result<()> {
        let key = &item.change.key;
        let may_shift = |row: &&Row| {
            row.displaced.is_some()
                || row.is_live() && (item.arrives() || item.is_stray || self.is_of_another(item, row))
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

    fn applied(&mut self, item: &Item, row: Option<Row>) -> Result<Option<Row>> {
        self.rows.remove(&item.change.key);
        self.rows.extend(row.map(|row| (item.change.key.clone(), row)));
        self.apply_to_row(item)?;
        Ok(self.rows.remove(&item.change.key))
    }

    /// For a key with one row.
    fn displace(&mut self, item: &Item, row: Row) -> Result<Pair> {
        let is_news = row.is_live()
            && row.version.epoch == item.version.epoch
            && self.order.compare(&item.version, &row.version) == Some(Greater)
            && !shows(&row.version.source, &item.change.source)
            && !self.is_truncated(&row.version);
        if is_news && self.is_of_another(item, &row) {
            // After partitions have been added, the row that this one displaced was in the key's old partition.
            if self.keeps_its_values(item) {
                let old = Row { columns: item.earlier(), ..marker(&row) };
                return Ok((Some(row), self.applied(item, Some(old))?));
            }
            if item.version.time > self.complete_until {
                return self.unclear(item);
            }
        }
        let displaced = match item.change.kind {
            _ if !is_news => None,
            // The row that displaces this one may be on its way to another partition.
            Kind::Delete if item.is_stray => self.names(item, &row).then(|| marker(&row)),
            _ => item.arrives().then(|| Row { columns: row.columns.clone(), ..marker(&row) }),
        };
        let next = self.applied(item, Some(row))?;
        let is_applied = next.as_ref().is_some_and(|next| next.version.is_at(&item.version));
        Ok((next, displaced.filter(|_| is_applied)))
    }

    /// Whether a key update takes from its key other values than those that its own transaction has put there.
    fn is_of_another(&self, item: &Item, row: &Row) -> bool {
        item.change.kind == Kind::Delete
            && item.change.moved.is_some()
            && !item.is_stray
            && same_transaction(&row.version.source, &item.change.source) == Some(true)
            && item.earlier().is_some_and(|values| self.agreement(&values, row).is_none())
    }

    /// Whether a key update's new row has its old values, so that the connector has not made those up.
    fn keeps_its_values(&self, item: &Item) -> bool {
        let arrival = item.half_of().and_then(|moved| self.scratch.arrivals.get(&moved));
        arrival.is_some_and(|values| self.names(item, &Row { columns: Some(values.clone()), ..Row::default() }))
    }

    /// For a key that a displaced row has left. If the key is free, `gone` is that row's last change; otherwise it is
    /// its delete.
    fn after_displaced(&mut self, item: &Item, row: Row, gone: Row) -> Result<Pair> {
        let (own, source) = (&item.version, &item.change.source);
        let is_late = item.arrives()
            && own.partition != row.version.partition
            && is_between(self.order, &gone.version, own)
            && is_between(self.order, own, &row.version);
        if !row.is_live() && is_late {
            return Ok(self
                .applied(item, None)?
                .map_or((Some(row.clone()), None), |new| (Some(new), Some(marker(&row)))));
        }
        let is_repeat = self.order.compare(own, &gone.version).is_some_and(|age| age != Greater)
            || source.snapshot.is_none() && shows(&gone.version.source, source)
            || self.is_echo(item, &gone);
        // What is no later than the row goes the usual way.
        let is_later = self.order.compare(own, &row.version) == Some(Greater);
        if row.is_live() && is_repeat && is_later && !item.is_truncate() {
            // A stray delete may have overtaken the updates of the row that arrived.
            let is_update = item.change.operation == Some(Operation::Update);
            if is_update && own.partition != gone.version.partition && self.names(item, &row) {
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

    /// For a key with two live rows.
    fn beside_displaced(&mut self, item: &Item, row: Row, old: Row) -> Result<Pair> {
        let (change, is_delete) = (&item.change, item.change.kind == Kind::Delete);
        let (source, arrival) = (&change.source, &row.version.source);
        let is_elsewhere = item.version.partition != row.version.partition || item.is_truncate();
        // A stray delete may be of a row that was displaced before this one.
        let is_of_another =
            item.is_stray && item.earlier().is_some_and(|values| self.agreement(&values, &old).is_none());
        let is_between = is_elsewhere && !is_of_another && self.order.is_before(&old.version, &item.version);
        match self.order.compare(&item.version, &row.version) {
            // It is from another partition, and from when the old row was alone.
            Some(Less) if is_between && !item.arrives() => {
                return Ok((Some(row), self.applied(item, Some(old))?.filter(Row::is_live)));
            }
            Some(Less) if is_between => return self.displace(item, row),
            Some(Less | Equal) => return Ok((self.applied(item, Some(row))?, Some(old))),
            _ if item.is_truncate() || item.is_tombstone() || source.snapshot.is_some() => {
                return self.displace(item, row);
            }
            _ if shows(arrival, source) || shows(&old.version.source, source) => {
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
        match self.meant(item, &row, &old).filter(|_| !item.arrives()) {
            Some(Meant::Displaced) => Ok((Some(row), self.applied(item, Some(old))?)),
            Some(Meant::Either) if is_delete && !has_ended => Ok((Some(row), self.applied(item, Some(old))?)),
            Some(Meant::Arrived | Meant::Either) if !is_delete && !has_ended => {
                Ok((self.applied(item, Some(row))?, Some(old)))
            }
            _ if !self.has_looked => self.unclear(item),
            Some(Meant::Arrived) if !has_ended => Ok((Some(old), self.applied(item, Some(row))?.as_ref().map(marker))),
            Some(Meant::Arrived) => self.displace(item, row),
            // PostgreSQL replicates a table with a deferrable key only with its whole old rows.
            _ if !is_leaving && (has_ended || is_known.is_some() && !item.arrives()) => self.displace(item, row),
            _ => self.unclear(item),
        }
    }

    fn unclear(&mut self, item: &Item) -> Result<Pair> {
        self.awaited.extend(item.change.moved.clone());
        Err(KEY_SHIFT_UNCLEAR.error(
            "a row was moved onto a key that another still had, and the record does not carry the old values that \
             would tell which of them it changes",
        ))
    }

    /// Goes by the row's old values, or else by those with which a key update leaves it under its new key.
    fn meant(&self, item: &Item, row: &Row, old: &Row) -> Option<Meant> {
        if row.columns == old.columns {
            return Some(Meant::Either);
        }
        let tell = |values: &RawDocument| match [old, row].map(|row| self.agreement(values, row).is_some()) {
            [true, false] => Some(Meant::Displaced),
            [false, true] => Some(Meant::Arrived),
            _ => None,
        };
        let by_other_half = || {
            let moved = item.half_of().filter(|_| item.change.kind == Kind::Delete)?;
            let is_other_half = |new: &&Row| new.version.source.position == moved.position;
            let stored = || self.rows.get(&moved.to).filter(is_other_half)?.columns.as_ref();
            tell(self.scratch.arrivals.get(&moved).or_else(stored)?)
        };
        item.earlier().and_then(|earlier| tell(&earlier)).or_else(by_other_half)
    }

    /// Whether the change's old values are this row's.
    fn names(&self, item: &Item, row: &Row) -> bool {
        item.earlier().and_then(|earlier| self.agreement(&earlier, row)).is_some_and(|count| count > 0)
    }

    /// In how many columns beside the key a row has these values; `None` if it has another in any.
    fn agreement(&self, values: &RawDocument, row: &Row) -> Option<usize> {
        let columns = row.columns.as_ref()?;
        let values = fields(values).filter(|(name, _)| !self.key.iter().any(|column| column == name.as_str()));
        let mut shared = values.filter_map(|(name, value)| Some(field(columns, name.as_str())? == value));
        shared.try_fold(0, |count, is_same| is_same.then_some(count + 1))
    }
}
