//! Folds a projection's changes over its stored rows, so that each row is written once. Pure.
//!
//! An older change is ignored and an equal one is applied again. No placeholder is ever stored: a value that a
//! message leaves out comes from the row's earlier state, or the change waits.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use bson::{RawDocument, RawDocumentBuf};

use crate::decode::{Change, Kind, Unchanged};
use crate::error::{Error, ORDER_UNKNOWN, Result, VALUE_UNAVAILABLE};
use crate::rules::Rule;
use crate::state::handoff::{Handoff, Move};
use crate::state::row::{Row, Version};
use crate::value::{Key, field, fields};

#[derive(Debug, Clone)]
pub struct Item {
    pub change: Change,
    pub version: Version,
    /// The batch's part that answers for the triggers.
    pub part: usize,
    pub origin: Origin,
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

impl Item {
    /// The key update that this change is half of.
    pub fn half_of(&self) -> Option<Move> {
        let (own, other, source) = (self.change.key.clone(), self.change.moved.clone()?, self.change.source);
        Some(match self.change.kind {
            Kind::Delete => Move { from: own, to: other, source },
            Kind::Upsert { .. } => Move { from: other, to: own, source },
        })
    }
}

/// Starts with what is stored, and ends with what should be.
#[derive(Debug, Default)]
pub struct Fold {
    pub rows: BTreeMap<Key, Row>,
    pub handoffs: BTreeMap<Move, Handoff>,
    pub truncated: Option<Version>,
    /// Whether a deleted row keeps its columns. A truncated one never does.
    pub is_soft: bool,
    /// Up to this record time, every change that another partition has for these keys is stored or among the items.
    pub complete_until: i64,
    /// For each row that a change was applied to: that change's part, and the time of the first.
    pub touched: BTreeMap<Key, (usize, i64)>,
    /// How many changes were older than their row.
    pub stale: usize,
    /// The keys whose earlier changes some change is still waiting for.
    pub awaited: BTreeSet<Key>,
}

/// How `version` stands to `other`, or the error for when nothing tells.
pub fn order(version: &Version, other: &Version) -> Result<Ordering> {
    version.order(other).or((!Rule::TieHalts.holds()).then_some(Ordering::Less)).ok_or_else(|| {
        let (partition, offset) = (other.partition, other.offset);
        ORDER_UNKNOWN.error(format_args!(
            "it has the same time as offset {offset} of partition {partition}, which affects the same row"
        ))
    })
}

impl Fold {
    /// Applies the changes in order. One that must wait holds back the later ones of its key, and is tried again
    /// after the others. Fails if it still cannot be applied, unless it was fetched ahead.
    pub fn apply(&mut self, items: &[Item]) -> Result<()> {
        let mut queue: Vec<&Item> = items.iter().collect();
        loop {
            let (mut waiting, mut held, mut failure) = (Vec::new(), BTreeSet::new(), None);
            self.awaited.clear();
            for item in &queue {
                if held.contains(&item.change.key) && item.origin != Origin::TruncateAhead {
                    waiting.push(*item);
                } else if let Err(error) = self.apply_one(item) {
                    held.insert(&item.change.key);
                    waiting.push(*item);
                    failure = failure.or(Some(error));
                }
            }
            if waiting.is_empty() || waiting.len() == queue.len() {
                return failure
                    .filter(|_| waiting.iter().any(|item| matches!(item.origin, Origin::Batch | Origin::Truncate)))
                    .map_or(Ok(()), Err);
            }
            queue = waiting;
        }
    }

    /// Changes nothing but `awaited` when it fails.
    fn apply_one(&mut self, item: &Item) -> Result<()> {
        let Item { change, version, .. } = item;
        let row = self.rows.get(&change.key);
        // A tombstone has no place in the source's log, so it can tie with a truncate. Two removals need no order.
        let is_live = row.is_some_and(|row| row.columns.is_some());
        let tie = if is_live { Ordering::Greater } else { Ordering::Less };
        let against = |other: Option<&Version>, is_removal: bool| match other {
            None => Ok(Ordering::Greater),
            Some(other) if is_removal && change.kind == Kind::Delete => Ok(version.order(other).unwrap_or(tie)),
            Some(other) => order(version, other),
        };
        let age = against(row.map(|row| &row.version), !is_live)?;
        if age.is_lt() {
            self.stale += 1;
            self.update_remains(item);
            return Ok(());
        }
        if against(self.truncated.as_ref(), true)?.is_lt() {
            self.stale += 1;
            return Ok(());
        }
        let earlier = row.and_then(|row| row.columns.as_deref());
        // On a replay the halves have already met.
        let moved = item.half_of().filter(|_| age.is_gt());
        let met = moved.as_ref().and_then(|moved| self.handoffs.get(moved));

        let stored_source = row.and_then(|row| row.version.source);
        let is_repeat = version.source.zip(stored_source).is_some_and(|(change, stored)| change < stored);
        // What a change takes over from the row is as new as the row was, and a tombstone has no place of its own.
        let inherits = match &change.kind {
            Kind::Delete => earlier.is_none(),
            Kind::Upsert { unchanged, .. } => earlier.is_some() && *unchanged != Unchanged::Named(Vec::new()),
        };
        let source = if inherits { version.source.max(stored_source) } else { version.source };

        let builds_on_earlier = match &change.kind {
            Kind::Delete => moved.is_some() && met.is_none(),
            Kind::Upsert { unchanged, .. } => {
                *unchanged != Unchanged::Named(Vec::new()) && !matches!(met, Some(Handoff::Left(_)))
            }
        };
        // Adding partitions moves keys, and the partition that this one has left may still hold older changes.
        let may_have_moved =
            row.is_none_or(|row| row.version.epoch == version.epoch && row.version.partition != version.partition);
        if builds_on_earlier && may_have_moved && version.time > self.complete_until {
            self.awaited.insert(change.key.clone());
            return Err(VALUE_UNAVAILABLE.error("the row's earlier values may be in a partition that cannot be read"));
        }

        let (columns, handoff) = match &change.kind {
            Kind::Delete => (
                None,
                match (met, earlier) {
                    (Some(Handoff::Declined), _) => None,
                    // Sent again, by when the old key may be another row's.
                    (Some(left), _) if change.source.is_some() => Some(left.clone()),
                    // When a key update is sent again, the old key may by now be another row's.
                    (_, Some(columns)) if moved.is_some() && !is_repeat => Some(Handoff::Left(columns.to_owned())),
                    _ => met.cloned(),
                },
            ),
            Kind::Upsert { columns, unchanged } => {
                let left = if let Some(Handoff::Left(columns)) = met { Some(columns.as_ref()) } else { None };
                // A key update's new key was free. An older row under it only awaits a truncate in another partition.
                let is_older = |row: &Row| row.version.source.zip(change.source).is_some_and(|(row, new)| row < new);
                let earlier = earlier.filter(|_| moved.is_none() || !row.is_some_and(is_older));
                match complete(columns, unchanged, left.or(earlier)) {
                    Ok(whole) => {
                        let handoff = match left {
                            Some(left) => taken(left, unchanged).filter(|_| change.source.is_some()),
                            None => earlier.is_none().then_some(Handoff::Declined),
                        };
                        (Some(whole), handoff)
                    }
                    Err(_)
                        if is_redelivery(
                            version,
                            [row.filter(|_| !is_live).map(|row| row.version), self.truncated],
                        ) =>
                    {
                        self.stale += 1;
                        return Ok(());
                    }
                    Err(error) => {
                        self.awaited.extend(moved.map(|moved| moved.from));
                        return Err(error);
                    }
                }
            }
        };
        match (moved, handoff) {
            (Some(moved), Some(handoff)) => drop(self.handoffs.insert(moved, handoff)),
            (Some(moved), None) => drop(self.handoffs.remove(&moved)),
            (None, _) => {}
        }
        // A delete that has no time of its own must still keep older changes out.
        let event = version.event.or(row.filter(|_| columns.is_none()).and_then(|row| row.version.event));
        let keeps = self.is_soft && columns.is_none() && matches!(item.origin, Origin::Batch | Origin::Ahead);
        let remains = row.filter(|_| keeps).and_then(Row::last).filter(|(last, _)| !self.is_truncated(last));
        self.rows.insert(change.key.clone(), Row { version: Version { source, event, ..*version }, columns, remains });
        self.touch(item);
        Ok(())
    }

    fn is_truncated(&self, version: &Version) -> bool {
        self.truncated.is_some_and(|truncate| version.order(&truncate).is_some_and(Ordering::is_lt))
    }

    /// A change that comes after its row's delete may still be the last that the row had.
    fn update_remains(&mut self, item: &Item) {
        let Kind::Upsert { columns, unchanged } = &item.change.kind else { return };
        let wanted = self.is_soft && !self.is_truncated(&item.version);
        let Some(row) = self.rows.get_mut(&item.change.key).filter(|row| wanted && row.columns.is_none()) else {
            return;
        };
        if row.remains.as_ref().is_none_or(|(last, _)| item.version.order(last).is_some_and(Ordering::is_ge))
            && let Ok(whole) = complete(columns, unchanged, row.remains.as_ref().map(|(_, columns)| &**columns))
        {
            row.remains = Some((item.version, whole));
            self.touch(item);
        }
    }

    fn touch(&mut self, item: &Item) {
        self.touched.entry(item.change.key.clone()).or_insert((item.part, item.version.time)).0 = item.part;
    }
}

/// A restarted connector sends its last changes again, at new offsets. An update from before the row's removal can
/// no longer be completed, and the delete or truncate is about to come again too.
fn is_redelivery(version: &Version, removals: [Option<Version>; 2]) -> bool {
    let mut removals = removals.into_iter().filter_map(|removal| removal?.source);
    version.source.is_some_and(|change| removals.any(|removal| change <= removal))
}

/// The values that a new key took over. They are kept, since the key update may be sent again when neither key's row
/// has them any more.
fn taken(left: &RawDocument, unchanged: &Unchanged) -> Option<Handoff> {
    let is_taken = |name: &str| match unchanged {
        Unchanged::Named(names) => names.iter().any(|left_out| left_out == name),
        Unchanged::Absent => true,
    };
    let values: RawDocumentBuf = fields(left).filter(|(name, _)| is_taken(name.as_str())).collect();
    (!values.is_empty()).then_some(Handoff::Left(values))
}

/// The whole row: the message's columns, with those that it left out taken from the earlier state.
fn complete(
    columns: &RawDocumentBuf,
    unchanged: &Unchanged,
    earlier: Option<&RawDocument>,
) -> Result<RawDocumentBuf, Error> {
    let mut whole = RawDocumentBuf::new();
    match unchanged {
        Unchanged::Named(names) if names.is_empty() => return Ok(columns.clone()),
        Unchanged::Named(names) => {
            for (name, value) in fields(columns) {
                let unknown = || {
                    VALUE_UNAVAILABLE.error(format_args!(
                        "the column {:?} is sent as unchanged, but no earlier value is stored",
                        name.as_str()
                    ))
                };
                let kept = || earlier.and_then(|earlier| field(earlier, name.as_str())).ok_or_else(unknown);
                whole
                    .append(name, if names.iter().any(|left_out| left_out == name.as_str()) { kept()? } else { value });
            }
        }
        Unchanged::Absent => {
            let earlier = earlier.ok_or_else(|| {
                VALUE_UNAVAILABLE.error("the update may carry only some columns, but the row is not stored")
            })?;
            fields(earlier).for_each(|(name, old)| whole.append(name, field(columns, name.as_str()).unwrap_or(old)));
            fields(columns)
                .filter(|(name, _)| field(earlier, name.as_str()).is_none())
                .for_each(|(name, new)| whole.append(name, new));
        }
    }
    Ok(whole)
}

#[cfg(test)]
mod tests {
    use bson::{RawBsonRef, rawdoc};

    use super::*;

    fn key(id: i32) -> Key {
        Key::new([RawBsonRef::Int32(id)]).unwrap()
    }

    /// A row's partition is its id, so the halves of a key update are never in the same one.
    fn item(id: i32, offset: i64, source: i64, moved: Option<i32>, kind: Kind) -> Item {
        let change = Change { key: key(id), source: Some(source), event: None, moved: moved.map(key), kind };
        Item {
            change,
            version: Version { epoch: 0, partition: id, offset, time: 0, source: Some(source), event: None },
            part: 0,
            origin: Origin::Batch,
        }
    }

    fn with(text: &str) -> Kind {
        Kind::Upsert { columns: rawdoc! {"text": text}, unchanged: Unchanged::Named(vec![]) }
    }

    fn toasted() -> Kind {
        Kind::Upsert { columns: rawdoc! {"text": null}, unchanged: Unchanged::Named(vec!["text".into()]) }
    }

    fn text(fold: &Fold, id: i32) -> Option<&str> {
        fold.rows[&key(id)].columns.as_ref().map(|columns| columns.get_str("text").unwrap())
    }

    #[test]
    fn older_is_ignored_and_equal_is_applied_again() {
        let mut fold = Fold::default();
        fold.apply(&[item(1, 5, 5, None, with("new")), item(1, 4, 4, None, Kind::Delete)]).unwrap();
        assert_eq!((text(&fold, 1), fold.stale), (Some("new"), 1));
        fold.apply(&[item(1, 5, 5, None, with("cast anew"))]).unwrap();
        assert_eq!(text(&fold, 1), Some("cast anew"));
        fold.apply(&[item(1, 6, 6, None, Kind::Delete), item(1, 5, 5, None, with("new"))]).unwrap();
        assert_eq!(text(&fold, 1), None);
    }

    #[test]
    fn an_unchanged_value_follows_a_chain_of_key_updates_in_any_order() {
        let mut fold = Fold::default();
        fold.apply(&[
            item(3, 0, 3, Some(2), toasted()),
            item(2, 0, 2, Some(1), toasted()),
            item(2, 1, 3, Some(3), Kind::Delete),
            item(1, 0, 1, None, with("big")),
            item(1, 1, 2, Some(2), Kind::Delete),
        ])
        .unwrap();
        assert_eq!([1, 2, 3].map(|id| text(&fold, id)), [None, None, Some("big")]);
    }

    #[test]
    fn a_redelivered_key_update_does_not_take_the_value_of_a_later_row() {
        let mut fold = Fold::default();
        let changes = |offset| {
            [
                item(1, offset, 2, Some(2), Kind::Delete),
                item(2, offset, 2, Some(1), toasted()),
                item(1, offset + 1, 3, None, with("other")),
            ]
        };
        fold.apply(&[item(1, 0, 1, None, with("big"))]).unwrap();
        fold.apply(&changes(1)).unwrap();
        fold.apply(&changes(3)).unwrap();
        assert_eq!([1, 2].map(|id| text(&fold, id)), [Some("other"), Some("big")]);
    }

    #[test]
    fn a_key_update_that_needs_nothing_leaves_nothing() {
        let mut fold = Fold::default();
        fold.apply(&[
            item(1, 0, 1, None, with("a")),
            item(2, 0, 2, Some(1), with("a")),
            item(1, 1, 2, Some(2), Kind::Delete),
        ])
        .unwrap();
        assert!(fold.handoffs.is_empty());
    }

    #[test]
    fn a_value_never_seen_is_an_error_that_names_the_awaited_key() {
        let mut fold = Fold::default();
        assert!(fold.apply(&[item(2, 0, 2, Some(1), toasted())]).unwrap_err().is(VALUE_UNAVAILABLE));
        assert_eq!(fold.awaited, [key(1)].into());
        assert!(fold.rows.is_empty());
    }

    #[test]
    fn a_later_truncate_frees_a_change_that_can_never_be_completed() {
        let mut fold = Fold::default();
        let truncate = Item { origin: Origin::TruncateAhead, ..item(2, 1, 3, None, Kind::Delete) };
        fold.apply(&[item(2, 0, 2, Some(1), toasted()), truncate]).unwrap();
        assert_eq!(text(&fold, 2), None);
    }

    #[test]
    fn a_redelivered_update_of_a_deleted_row_is_stale_but_a_new_one_is_not() {
        let mut tombstone = item(1, 2, 0, None, Kind::Delete);
        tombstone.version.source = None;

        let mut fold = Fold::default();
        fold.apply(&[
            item(1, 0, 1, None, with("a")),
            item(1, 1, 3, None, Kind::Delete),
            tombstone,
            item(1, 3, 2, None, toasted()),
        ])
        .unwrap();
        assert_eq!((text(&fold, 1), fold.stale), (None, 1));
        assert!(fold.apply(&[item(1, 4, 4, None, toasted())]).is_err());
    }
}
