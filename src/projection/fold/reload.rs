//! The fold during a reload. Each key is recomputed from scratch, as a *draft*.
//!
//! Readers see the stored row until the draft reaches the record that last changed that row, so no row returns to an
//! older state. If the topic has lost records, the stored values take their place.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::{Anomaly, Fold, Item};
use crate::base::error::{Result, VALUE_UNAVAILABLE};
use crate::base::value::{Key, Lookup};
use crate::decode::{Kind, Unchanged};
use crate::store::formats::reload::Reload;
use crate::store::formats::row::Row;

#[derive(Debug)]
pub struct ReloadFold {
    pub reload: Reload,
    /// The stored rows that the reload has not reached. For these keys, `Fold::rows` holds the drafts.
    pub shown: BTreeMap<Key, Row>,
}

impl Fold {
    /// Applies a change, to the row's draft if it has one.
    pub(super) fn apply_to_draft(&mut self, item: &Item) -> Result<()> {
        let key = &item.change.key;
        let Some((ReloadFold { reload, .. }, shown)) =
            self.reloading.as_ref().and_then(|reloading| Some((reloading, reloading.shown.get(key)?)))
        else {
            return self.apply_to_key(item);
        };
        let (age, gaps) = (self.age(item, shown), &self.gaps);
        let is_compacted = reload.compacted && !gaps.is_empty();
        let is_lossy = reload.trimmed || reload.request.new_log || is_compacted;
        // Compaction may have taken a change between the draft's record and this one.
        let precedes_gap =
            |draft: &Row| gaps.get(&draft.version.partition).is_some_and(|end| draft.version.offset < *end);
        if is_compacted && self.rows.get(key).is_some_and(precedes_gap) {
            self.rows.remove(key);
        }

        // If the topic has lost records, a record that may be a partial update cannot start a draft either.
        let needs_stored = (age.is_ge() || item.may_be_insert()) && is_lossy && !self.rows.contains_key(key);
        match (!needs_stored).then(|| self.apply_to_key(item)) {
            Some(Ok(())) => {}
            Some(Err(error)) if !is_lossy || !error.is(VALUE_UNAVAILABLE) => return Err(error),
            _ if age.is_lt() => drop(self.rows.remove(key)),
            _ => self.apply_to_stored(item, age)?,
        }
        if age.is_ge() && self.rows.contains_key(key) && !self.keeps_draft_hidden(item) {
            self.reloading.as_mut().map(|reloading| reloading.shown.remove(key));
            self.touch(item);
        }
        Ok(())
    }

    /// Whether the draft must stay hidden although the change has reached the stored row. A truncate, or a change that
    /// a truncate or an erasure covers, leaves no row of its own, so the draft may still be an earlier holder whose
    /// delete is unread. A truncate then empties the stored row instead. And if a delete is read before its create, the
    /// draft may still be an earlier holder's delete marker, which must not replace a later one.
    fn keeps_draft_hidden(&mut self, item: &Item) -> bool {
        let key = &item.change.key;
        let leaves_no_row = item.is_truncate() || item.is_erased || self.is_truncated(&item.version);
        let shown = self.reloading.as_mut().and_then(|reloading| reloading.shown.get_mut(key));
        let Some((shown, draft)) = shown.zip(self.rows.get(key)) else { return false };
        if !leaves_no_row && (shown.is_live() || draft.is_live())
            || self.order.ignoring_event_time(&draft.version, &shown.version) != Some(Ordering::Less)
        {
            return false;
        }
        if item.is_truncate() {
            let others = std::mem::take(&mut shown.others);
            *shown = Row { version: shown.version, pass: shown.pass, others, ..Row::default() };
            self.emptied.insert(key.clone());
            self.touch(item);
        }
        true
    }

    /// Compares a change with the stored row. Another holder's change catches up with the row only by replacing it.
    fn age(&self, item: &Item, shown: &Row) -> Ordering {
        let against =
            |row: &Row| self.order.ignoring_event_time(&item.version, &row.version).unwrap_or(Ordering::Greater);
        match shown.holder(&item.version) {
            _ if shown.version.is_same_row(&item.version) => against(shown),
            _ if item.change.kind == Kind::Delete && !self.tables.is_renamed(&shown.version, &item.version) => {
                Ordering::Less
            }
            own => own.map_or(Ordering::Greater, against).min(against(shown)),
        }
    }

    /// Applies a change to the stored row instead of the draft. `age` is the result of `Self::age`.
    fn apply_to_stored(&mut self, item: &Item, age: Ordering) -> Result<()> {
        let key = &item.change.key;
        let Some(reloading) = &self.reloading else { return Ok(()) };
        let outdated = &reloading.reload.request.outdated;
        let mut is_outdated = match &item.change.kind {
            Kind::Upsert { unchanged: Unchanged::Named(names), .. } => {
                !names.is_empty() && outdated.any(|column| names.iter().any(|name| name == column))
            }
            Kind::Upsert { columns, .. } => {
                let columns = Lookup::fields(columns);
                outdated.any(|column| !columns.has(column))
            }
            Kind::Delete => !outdated.is_empty() && (self.is_soft || item.change.moved.is_some()),
        };
        let draft = reloading.shown.get(key).cloned().and_then(|shown| self.rows.insert(key.clone(), shown));
        match self.apply_to_key(item) {
            Ok(()) => {}
            // The change was applied before, when the column that it omits was not stored.
            Err(_) if age.is_eq() => is_outdated = true,
            Err(error) => {
                self.rows.remove(key);
                self.rows.extend(draft.map(|draft| (key.clone(), draft)));
                return Err(error);
            }
        }
        if is_outdated {
            self.anomaly(item, Anomaly::Outdated);
        }
        Ok(())
    }
}
