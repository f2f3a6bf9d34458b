//! Changes that lose to their row or to a truncate. They may still supply values, or show that the order is in doubt.

use std::cmp::Ordering;

use bson::RawDocumentBuf;

use super::{Anomaly, Fold, Item, partial};
use crate::decode::{Kind, Operation};
use crate::projection::order;
use crate::store::formats::row::{Birth, Version};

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

        // The row's own table has created it after all.
        if row.birth == Birth::Inherited && item.change.operation == Some(Operation::Create) {
            row.birth = Birth::Created;
        }
        // With soft deletes, this change may hold the last values that the deleted row had.
        let is_last = last_values.is_some();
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
        let deleted =
            row.soft_deleted.as_mut().filter(|(last, _)| has_left_whole && order.is_later_change(version, last));
        let own = row.columns.as_mut().or(deleted.map(|(_, columns)| columns));
        let is_needed = is_elsewhere && (own.is_some() || !has_left_whole || may_be_shift);
        if let Some(kept) = row.kept.as_mut().filter(|kept| order.is_later_change(&kept.from, version)) {
            let is_plain = (change.moved.is_none() || !item.is_partial()) && item.results.is_none();
            match own
                .filter(|_| is_needed && is_plain)
                .and_then(|own| Some((partial::repair(&self.projection, own, kept, columns, unchanged)?, own)))
            {
                Some((Some(repaired), own)) => (*own, kept.from) = (repaired, *version),
                Some((None, _)) => {}
                None => is_missed |= is_needed,
            }
            if is_last && has_left_whole {
                kept.from = *version;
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
