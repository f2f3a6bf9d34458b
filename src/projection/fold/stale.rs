//! Changes that lose to their row or to a truncate. They may still supply values, or show that the order is in doubt.

use std::cmp::Ordering;

use bson::RawDocumentBuf;

use super::{Anomaly, Fold, Item, partial};
use crate::decode::Kind;
use crate::projection::order::{self, Order};
use crate::store::formats::row::Version;

impl Fold {
    /// Handles a change that is older than its row or than a truncate. Such a change may still supply some values.
    pub(super) fn apply_stale(&mut self, item: &Item, winner: &Version, last_values: Option<RawDocumentBuf>) {
        self.stale += 1;
        let Item { change, version, .. } = item;
        let Kind::Upsert { columns, unchanged } = &change.kind else {
            // A delete that loses to another removal makes no difference.
            if self.rows.get(&change.key).is_some_and(|row| row.columns.is_some()) {
                self.note_if_unexplained(item, winner);
            }
            return;
        };
        self.note_if_unexplained(item, winner);
        let (order, is_truncated) = (self.order, self.is_truncated(version));
        let Some(row) = self.rows.get_mut(&change.key).filter(|_| !is_truncated) else { return };
        let before = row.clone();

        // With soft deletes, this change may hold the last values that the deleted row had.
        if let Some(whole) = last_values {
            row.soft_deleted = Some((*version, whole));
        } else if item.is_erased {
            row.soft_deleted.take_if(|(last, _)| order.is_before(last, version));
        }
        // Record that a snapshot included the row, even if the stored event time is later.
        if change.source.snapshot.is_some()
            && row.columns.is_some()
            && order.ignoring_event_time(version, &row.version) == Some(Ordering::Greater)
        {
            row.version = Version { event: row.version.event, ..*version };
        }
        // The key has been in another partition and come back, so the row's kept values may predate this change.
        let is_elsewhere = version.is_in_other_partition(&row.version);
        let mut is_missed = is_elsewhere && item.was_missed_by(row);
        // If the row has left this key with all its values, only the other row of a key shift can have been missed.
        let has_left_whole = row.kept.as_ref().is_some_and(|kept| kept.has_left_whole);
        let may_be_shift =
            item.arrives() && order::same_transaction(&row.version.source, &change.source) != Some(false);
        let is_needed = is_elsewhere && (!has_left_whole || may_be_shift);
        if let Some(kept) = row.kept.as_mut().filter(|kept| is_needed && is_later_change(order, &kept.from, version)) {
            let is_plain = (change.moved.is_none() || !item.is_partial()) && item.results.is_none();
            let own = row.columns.as_deref().filter(|_| is_plain);
            match own.and_then(|own| partial::repair(&self.projection, own, kept, columns, unchanged)) {
                Some(Some(repaired)) => (row.columns, kept.from) = (Some(repaired), *version),
                Some(None) => {}
                None => is_missed = true,
            }
        }
        if *row != before {
            self.touch(item);
        }
        if is_missed {
            self.anomaly(item, Anomaly::Missed);
        }
    }

    pub(super) fn note_if_unexplained(&mut self, item: &Item, winner: &Version) {
        if self.order.is_misdated(&item.version, winner) {
            self.anomaly(item, Anomaly::Misdated { loser: item.version });
        }
        if !self.order.is_explained(&item.version, winner) {
            self.anomaly(item, Anomaly::Dropped { winner: winner.time });
        }
    }
}

/// Whether `change` is later than `from`, and not the same change re-sent.
pub(super) fn is_later_change(order: Order, from: &Version, change: &Version) -> bool {
    order.is_before(from, change) && order::by_source(&from.source, &change.source) != Some(Ordering::Equal)
}
