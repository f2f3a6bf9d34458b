//! The values of a soft-deleted row whose delete was read before its last changes, as after partitions were added.

use std::cmp::Ordering;

use bson::RawDocumentBuf;

use super::partial::next_columns;
use super::{Fold, Item, MAY_BE_ELSEWHERE, is_older_row};
use crate::base::error::{Result, VALUE_UNAVAILABLE};
use crate::decode::Kind;
use crate::store::formats::row::Version;

impl Fold {
    /// For a change that is older than its row's delete: the whole row, if it is the latest that the marker has seen.
    /// Omitted values come from where they would for a live row, and the change waits for them in the same way.
    pub(super) fn last_values(&mut self, item: &Item) -> Result<Option<RawDocumentBuf>> {
        let Item { change, version, .. } = item;
        let marker = self.rows.get(&change.key).filter(|row| self.is_soft && !row.is_live());
        let (Kind::Upsert { columns, unchanged }, Some(marker)) = (&change.kind, marker) else { return Ok(None) };
        let last = marker.soft_deleted.as_ref();
        let is_latest = last.is_none_or(|(last, _)| self.order.compare(version, last).is_some_and(Ordering::is_ge));
        // The erased marker has no `soft_deleted` that would outrank an earlier row's values.
        let is_erased =
            item.is_erased || marker.is_erased && self.erasures.of(&change.key).any(|it| it.follows(version));
        if !is_latest || is_erased || self.is_truncated(version) {
            return Ok(None);
        }

        let moved = item.key_update();
        let old_values = moved.as_ref().and_then(|moved| self.handoffs.get(moved)?.columns.as_deref());
        let earlier = last.filter(|(last, _)| moved.is_none() || !is_older_row(&last.source, &change.source));
        let old = old_values.or(earlier.map(|(_, columns)| &**columns));
        let has_lost_values = old.is_none() && self.has_read_to_end() && self.erasures.of(&change.key).next().is_some();
        if self.lacks_erased_values(item, old) || has_lost_values && item.is_partial() && moved.is_none() {
            return Ok(self.without_erased_values(item));
        }
        let whole = next_columns(&self.projection, (columns, unchanged), item.results.as_deref(), old);
        if !self.may_be_shown(version, &marker.version) {
            return Ok(whole.ok());
        }
        let may_be_outdated = |(base, _): &(Version, _)| {
            version.is_in_other_partition(base) && !self.complete_until.has_reached(version)
                || moved.is_some() && base.source.snapshot.is_some() && !self.read_ahead_done
        };
        let whole = match item.is_partial() && old_values.is_none() && earlier.is_some_and(may_be_outdated) {
            true => Err(VALUE_UNAVAILABLE.error(MAY_BE_ELSEWHERE)),
            false => whole,
        };
        if whole.is_err() {
            self.awaited.extend(moved.map(|moved| moved.from).into_iter().chain([change.key.clone()]));
        }
        whole.map(Some)
    }

    /// Whether readers may need the values of a change that is older than `delete`. In the delete's own partition, the
    /// change has been read before. A later truncate, or a later holder of the key, leaves nothing of it to show.
    fn may_be_shown(&self, change: &Version, delete: &Version) -> bool {
        let is_successor =
            |other: &Version| self.order.is_before(change, other) && other.source.position != change.source.position;
        change.is_in_other_partition(delete)
            && self.later_truncates(change).next().is_none()
            && !self.scratch.neighbours.iter().any(is_successor)
    }
}
