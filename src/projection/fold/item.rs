//! A change as the fold takes it, and what the fold has to say of it.

use crate::decode::{Change, Kind, Unchanged};
use crate::store::formats::handoff::Move;
use crate::store::formats::row::Version;

#[derive(Debug, Clone)]
pub struct Item {
    pub change: Change,
    pub version: Version,
    /// The batch's part that answers for the triggers.
    pub part: usize,
    pub origin: Origin,
    /// The delete in a key update that is one record. It may be in another partition than its key's other changes.
    pub is_stray: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    Batch,
    /// The batch's truncate, as a delete of one row.
    Truncate,
    /// Fetched from further on in the log to make way for another change. It may be left unapplied.
    Ahead,
    /// The same, and it stands for a truncate, which makes its key's waiting changes moot and so does not wait.
    TruncateAhead,
}

/// Something about a change that may bear on whether the projection is complete.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Remark {
    /// It lost to a record of this time by a clock or a position alone.
    Dropped { winner: i64 },
    /// It came after a later change that had built on the row without it.
    Missed,
    /// It took values from the record at this offset of its partition, or from one in another.
    Inherited { from: Option<i64> },
    /// It took stored values that a reload was to replace.
    Outdated,
    /// It could not be completed, and was left to the snapshot that follows it.
    Superseded,
    /// It shows that one table has gone on with the rows of another.
    Renamed { old: i64, new: i64 },
    /// Its key's live row is older than another table's delete of a row that was never seen.
    Unclaimed,
}

impl Item {
    /// Of the batch's first part.
    pub fn new(change: Change, version: Version, origin: Origin) -> Self {
        Self { change, version, part: 0, origin, is_stray: false }
    }

    pub(super) fn is_truncate(&self) -> bool {
        matches!(self.origin, Origin::Truncate | Origin::TruncateAhead)
    }

    /// While it waits: whether a later change of its key must too. Another table may be its own under a new name,
    /// unless it is waiting for that table's row to move.
    pub(super) fn holds_back(&self, later: &Self) -> bool {
        let is_move = self.change.moved.as_ref() == Some(&self.change.key);
        self.version.is_of_key(&later.version) && (!is_move || self.version.is_of_table(&later.version))
    }

    pub(super) fn is_tombstone(&self) -> bool {
        self.change.kind == Kind::Delete && self.change.source.is_blank() && !self.is_truncate()
    }

    /// The key update that this change is half of.
    pub fn half_of(&self) -> Option<Move> {
        let (other, own, position) = (self.change.moved.clone()?, self.change.key.clone(), self.change.source.position);
        Some(match self.change.kind {
            Kind::Delete => Move { from: own, to: other, position },
            Kind::Upsert { .. } => Move { from: other, to: own, position },
        })
    }

    pub(super) fn is_partial(&self) -> bool {
        matches!(&self.change.kind, Kind::Upsert { unchanged, .. } if *unchanged != Unchanged::Named(Vec::new()))
    }
}
