//! The fold's input, `Item`, and the `Anomaly`s that the fold makes about items.

use bson::RawDocumentBuf;

use crate::decode::{Change, Kind, Operation, Unchanged};
use crate::store::formats::erasure::Subject;
use crate::store::formats::handoff::Move;
use crate::store::formats::row::Version;

/// One change to one row, with its record's position.
#[derive(Debug, Clone)]
pub struct Item {
    pub change: Change,
    pub version: Version,
    /// The index of the partition batch whose checkpoint gets this change's pending keys.
    pub part: usize,
    pub origin: Origin,
    /// Whether this is the delete of a key update sent as one record. It may not be in the old key's partition.
    pub is_one_record_delete: bool,
    /// For a replacement that was stored without its withheld columns: the computed columns that read them.
    pub results: Option<RawDocumentBuf>,
    /// The record's Kafka key. Set only if the projection has erasures.
    pub record_key: Option<Subject>,
    /// Whether an erasure covers the change, which then has no values.
    pub is_erased: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    Batch,
    /// The batch's truncate, expressed as a delete of one row.
    Truncate,
    /// Read ahead in the topic to unblock another change. It may be left unapplied.
    Ahead,
    /// A truncate that was read ahead. It does not queue behind its key's waiting changes, as it makes them irrelevant.
    TruncateAhead,
}

/// A fact about a change that may affect whether the projection is complete. See `evidence::record_anomalies`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Anomaly {
    /// The change lost to a record with this Kafka time, going only by a timestamp or only by a source position.
    Dropped { winner: i64 },
    /// This record, the change's or its row's, lost to another partition's by a timestamp that is known to be wrong.
    Misdated { loser: Version },
    /// The change was read after a later partial update, which should have used its values.
    Missed,
    /// The change took omitted values from the record at this offset, or (`None`) from one in another partition.
    Inherited { from: Option<i64> },
    /// The change took omitted values from a stored row that a reload was meant to replace.
    Outdated,
    /// The change's omitted values are unknown, so it was dropped in favour of the snapshot that follows.
    Superseded,
    /// The key also has this record, in another partition.
    Repartitioned { other: Version },
    /// The change shows that table `new` has taken over the rows of table `old`.
    Renamed { old: i64, new: i64 },
    /// Another table deleted this key later without having been seen to have it, and the live row was kept.
    Unclaimed,
}

impl Item {
    /// An item with `part` 0.
    pub fn new(change: Change, version: Version, origin: Origin) -> Self {
        Self {
            change,
            version,
            part: 0,
            origin,
            is_one_record_delete: false,
            results: None,
            record_key: None,
            is_erased: false,
        }
    }

    /// Whether the change carries a whole row, and does not call itself an update.
    pub fn looks_like_insert(&self) -> bool {
        self.change.kind != Kind::Delete && !self.is_partial() && self.change.operation != Some(Operation::Update)
    }

    pub fn is_truncate(&self) -> bool {
        matches!(self.origin, Origin::Truncate | Origin::TruncateAhead)
    }

    /// Whether `later`, a change of the same key, must wait while this one waits. A change from another table must too,
    /// as that may be this table renamed, unless this change is itself a move between tables.
    pub(super) fn holds_back(&self, later: &Self) -> bool {
        let is_move = self.change.moved.as_ref() == Some(&self.change.key);
        self.version.is_same_record_key(&later.version) && (!is_move || self.version.is_same_table(&later.version))
    }

    pub(super) fn is_tombstone(&self) -> bool {
        self.change.kind == Kind::Delete && self.change.source.is_blank() && !self.is_truncate()
    }

    /// The key update that this change is half of.
    pub fn key_update(&self) -> Option<Move> {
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
