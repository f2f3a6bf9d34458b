//! What a fold knows about its items as a whole, and what it remembers from one change to the next.

use std::collections::BTreeMap;

use bson::RawDocumentBuf;

use super::{Collision, Item, Origin};
use crate::base::value::Key;
use crate::store::formats::handoff::Move;
use crate::store::formats::row::Version;

#[derive(Debug, Default)]
pub struct Scratch {
    /// For each key with several holders: the last change that may have left the wrong one live.
    pub(super) contested: BTreeMap<Key, Item>,
    /// The keys that certainly had two live rows at once.
    pub(super) overlaps: BTreeMap<Key, Collision>,
    /// The versions of the other holders of the key being changed.
    pub(super) neighbours: Vec<Version>,
    pub(super) has_erased_neighbour: bool,
    /// The truncates that were read ahead.
    pub(super) truncates: Vec<Version>,
    /// Whether no omitted value can turn up any more, so that one change of a replaced holder may be dropped.
    pub(super) may_give_up: bool,
    /// For each key update: the values that its create carries, and whether it omits none.
    arrivals: BTreeMap<Move, (RawDocumentBuf, bool)>,
    /// The changes that were read ahead.
    ahead: BTreeMap<Key, Vec<Item>>,
}

impl Scratch {
    pub(super) fn of(items: &[Item]) -> Self {
        let mut scratch = Self::default();
        for item in items {
            let arrival = |moved| Some((moved, (item.change.kind.stated()?, !item.is_partial())));
            scratch.arrivals.extend(item.key_update().and_then(arrival));
            match item.origin {
                Origin::Ahead => scratch.ahead.entry(item.change.key.clone()).or_default().push(item.clone()),
                Origin::TruncateAhead => scratch.truncates.push(item.version),
                Origin::Batch | Origin::Truncate => {}
            }
        }
        scratch
    }

    /// The values in a key update's create, if that is among the items.
    pub(super) fn arrival(&self, moved: &Move) -> Option<&RawDocumentBuf> {
        self.arrivals.get(moved).map(|(values, _)| values)
    }

    pub(super) fn arrives_whole(&self, moved: &Move) -> bool {
        self.arrivals.get(moved).is_some_and(|(_, is_whole)| *is_whole)
    }

    pub(super) fn ahead_of(&self, key: &Key) -> impl Iterator<Item = &Item> + use<'_> {
        self.ahead.get(key).into_iter().flatten()
    }
}
