//! Recognises the ENDs and events that a restarted connector sends again: by their ids while those are remembered, and
//! otherwise by their positions. Nothing counts as a repeat if it was committed later than all that has been applied,
//! because a failover can bring both an id and a position back.

use std::cmp::Ordering::{self, Greater, Less};
use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::Sequencer;
use crate::decode::{Boundary, Source, stable_id};
use crate::projection::order::by_position;

/// Between this many ids and twice as many are remembered.
const REMEMBERED: usize = 100_000;

/// Hashes of the ids of the last transactions, each with the offset of its END if that was seen.
#[derive(Default)]
pub struct Recent([HashMap<u64, Option<i64>>; 2]);

fn hash(id: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(id)
}

impl Recent {
    pub fn add(&mut self, id: &str, offset: Option<i64>) {
        if self.0[0].len() >= REMEMBERED {
            self.0 = [HashMap::new(), std::mem::take(&mut self.0[0])];
        }
        self.0[0].insert(hash(id), offset);
    }

    pub fn forget_from(&mut self, position: i64) {
        self.0.iter_mut().for_each(|ids| ids.retain(|_, offset| *offset < Some(position)));
    }

    /// Whether the transaction's END was seen, if the transaction is remembered at all.
    fn has_ended(&self, id: &str) -> Option<bool> {
        let hash = hash(id);
        self.0.iter().find_map(|ids| ids.get(&hash)).map(Option::is_some)
    }
}

/// An END's id as a series and a number that grows with each commit in it. Oracle's ids have no order.
fn rank(id: &str) -> Option<(&str, u128)> {
    let hex = |part| u32::from_str_radix(part, 16).ok().map(u128::from);
    if let [file, block, slot] = id.splitn(4, ':').collect::<Vec<_>>()[..]
        && let Some(((file, block), slot)) = hex(file).zip(hex(block)).zip(hex(slot))
    {
        // SQL Server's commit LSN.
        return Some(("", file << 64 | block << 32 | slot));
    }
    // PostgreSQL's `xid:lsn`, a GTID, `file=…,pos=…` from MySQL without GTIDs, or MongoDB's `session:number`.
    let (series, number) = id.rsplit_once([':', '='])?;
    Some((if stable_id(id) == id { series } else { "" }, number.parse().ok()?))
}

fn by_rank(a: &str, b: &str) -> Option<Ordering> {
    rank(a).zip(rank(b)).filter(|(a, b)| a.0 == b.0).map(|(a, b)| a.1.cmp(&b.1))
}

impl Sequencer {
    pub(super) fn is_repeated_end(&self, end: &Boundary) -> bool {
        let (sequence, id) = (&self.sequence, stable_id(&end.id));
        let is_earlier = |last: &str| match by_rank(&end.id, last) {
            Some(order) => order == Less,
            None => sequence.has_begun(id).is_none(),
        };
        let (has_ended, mut last) =
            (self.recent.has_ended(id), sequence.last.iter().filter(|it| end.time <= it.latest));
        last.any(|last| has_ended.is_some() || stable_id(&last.id) == id || is_earlier(&last.id))
            || has_ended == Some(false) && end.time.map(|time| time.saturating_mul(1000)) <= sequence.latest
    }

    /// If so, the transaction's END will count as a repeat too.
    pub(super) fn is_repeated_event(&mut self, id: &str, source: &Source) -> bool {
        let sequence = &self.sequence;
        let is_of_last = sequence.last.as_ref().is_some_and(|last| stable_id(&last.id) == id);
        if source.time > sequence.latest {
            return false;
        } else if is_of_last || self.recent.has_ended(id).is_some() {
            // A realignment passes ENDs ahead of their events. After a restart, only the position tells these repeats.
            // The last END's events are the newest, even if a failover has lowered their positions.
            let is_before = |last: &Source| {
                last.time <= source.time && by_position(source, last) == Some(Greater)
                    || last.time < source.time && is_of_last
            };
            if sequence.last_event.as_ref().is_none_or(|(_, last)| is_before(last)) {
                self.sequence.note_event(id, source);
            }
            return true;
        }
        let is_earlier = |(last_id, last): &(String, Source)| match by_position(source, last) {
            _ if last_id == id => true,
            // Two transactions may share one of Oracle's commit numbers.
            Some(order) => order == Less && (source.commit.is_none() || source.commit != last.commit),
            None => source.time < last.time,
        };
        let is_repeat = sequence.last_event.as_ref().is_some_and(is_earlier);
        if is_repeat {
            self.recent.add(id, None);
        }
        is_repeat
    }
}
