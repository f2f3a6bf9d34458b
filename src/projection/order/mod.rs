//! Decides which of two records of a stream is the later. No other code does. The first rule that applies wins:
//!
//! 1. The event time, if both records have one.
//! 2. The epoch, if the topic has been recreated.
//! 3. Within a partition, the offset, unless the higher offset holds a change that the connector re-sent.
//! 4. Across partitions, the source's commit order, or else the Kafka timestamp.

mod frontier;

use std::cmp::Ordering::{self, Equal, Greater, Less};

use crate::base::error::{ORDER_UNKNOWN, Result};
use crate::decode::Source;
use crate::pipeline::Projection;
use crate::pipeline::spec::SourceOrder;
use crate::store::formats::row::Version;
use crate::store::formats::tables::Truncates;
pub use frontier::Frontier;

/// A record's timestamp is wrong if it is this many milliseconds ahead of MongoDB's clock, or behind the source's.
pub const MAX_CLOCK_SKEW_MS: i64 = 60_000;

#[derive(Debug, Clone, Copy, Default)]
pub struct Order {
    /// Under `eventTime: {source: position}` a lower position loses even where no time confirms it.
    pub by_position: bool,
    /// Whether a new epoch's topic may be a copy of the old topic, so that its records can be the older ones.
    pub may_be_copy: bool,
}

/// Compares two source positions in commit order. `None` if one is missing, or they are from different servers.
pub fn by_position(a: &Source, b: &Source) -> Option<Ordering> {
    let (at, other) = a.position.zip(b.position).filter(|_| a.server.zip(b.server).is_none_or(|(a, b)| a == b))?;
    Some(match a.commit.zip(b.commit) {
        // All rows of a snapshot have one position. A change was committed after both its `commit` and its `position`.
        _ if a.snapshot.is_some() || b.snapshot.is_some() => a.commit.max(Some(at)).cmp(&b.commit.max(Some(other))),
        // A restarted connector may give the rest of a transaction a lower `commit` than its start.
        Some(_) if a.transaction.is_some() && a.transaction == b.transaction => at.cmp(&other),
        Some((commit, others)) => commit.cmp(&others).then(at.cmp(&other)),
        None => at.cmp(&other),
    })
}

/// `Equal` if the times do not tell the two apart, as for a row that was written while a truncate waited for its table.
fn by_time(a: &Source, b: &Source) -> Option<Ordering> {
    a.time.zip(b.time).map(|(time, other)| if overlap(a, b) { Equal } else { time.cmp(&other) })
}

/// Whether one record's time falls in the period that the other has in place of an exact time.
fn overlap(a: &Source, b: &Source) -> bool {
    let covers = |period: &Source, other: &Source| period.time <= other.time && other.time <= period.until;
    a.time.is_some() && b.time.is_some() && (covers(a, b) || covers(b, a))
}

/// The order by source position and time. `None` without positions, or if the two disagree, as after a failover.
pub fn by_source(a: &Source, b: &Source) -> Option<Ordering> {
    let (position, time) = (by_position(a, b)?, by_time(a, b).unwrap_or(Equal));
    (position == Equal || position != time.reverse()).then_some(position.then(time))
}

/// Whether two changes belong to one transaction. `None` if the records do not say.
pub fn same_transaction(a: &Source, b: &Source) -> Option<bool> {
    a.transaction.zip(b.transaction).or(a.commit.zip(b.commit)).map(|(a, b)| a == b)
}

/// Like `same_transaction`, falling back on source times. GoldenGate gives a transaction's changes one time.
pub fn in_one_transaction(a: &Source, b: &Source) -> bool {
    same_transaction(a, b).unwrap_or(a.time.is_some() && a.time == b.time)
}

/// The order of two records that may be in different partitions or topics. `Equal` if it cannot be determined.
pub fn across_partitions(a: &Version, b: &Version) -> Ordering {
    // The first change after a snapshot may have the snapshot's own position.
    let streamed = || a.source.snapshot.is_none().cmp(&b.source.snapshot.is_none());
    by_source(&a.source, &b.source).map_or(Equal, |order| order.then_with(streamed)).then(a.time.cmp(&b.time))
}

/// Whether a row last changed at `row` already reflects `change`, or something later. If the change raced a snapshot,
/// the answer is no unless the change was certainly committed first.
pub fn reflects(row: &Source, change: &Source) -> bool {
    match (row.snapshot, by_source(change, row)) {
        (None, Some(order)) => order.is_le(),
        (Some(_), Some(Less)) => change.commit.is_some() && by_time(change, row) == Some(Less),
        _ => false,
    }
}

impl Order {
    pub fn of(projection: &Projection) -> Self {
        let source = projection.event_time.as_ref().and_then(|stated| stated.source);
        Self { by_position: source == Some(SourceOrder::Position), may_be_copy: false }
    }

    /// Whether `second`, which has the higher offset, is an earlier change that was re-sent. A change after a failover
    /// may also have a lower position, but has a later time.
    fn is_sent_again(self, second: &Version, first: &Version) -> bool {
        let is_lower = by_position(&second.source, &first.source) == Some(Less);
        if !is_lower || second.source.snapshot.is_some() || first.source.snapshot.is_some() {
            return false;
        }
        match (second.source.time, first.source.time) {
            _ if overlap(&second.source, &first.source) => true,
            (Some(time), Some(other)) => time <= other,
            // A change is made before it reaches Kafka.
            (time, _) => self.by_position && time.is_none_or(|time| time / 1000 <= first.time),
        }
    }

    /// The order in which two changes were made, ignoring event times. `None` if it cannot be determined.
    pub fn ignoring_event_time(self, a: &Version, b: &Version) -> Option<Ordering> {
        if a.epoch != b.epoch {
            let (new, old) = if a.epoch > b.epoch { (a, b) } else { (b, a) };
            let is_copy =
                self.may_be_copy && new.time < old.time && by_source(&new.source, &old.source) != Some(Greater);
            return Some(if is_copy { b.epoch.cmp(&a.epoch) } else { a.epoch.cmp(&b.epoch) });
        }
        if a.partition != b.partition {
            return Some(across_partitions(a, b)).filter(|order| order.is_ne());
        }
        Some(match a.offset.cmp(&b.offset) {
            Greater if self.is_sent_again(a, b) => Less,
            Less if self.is_sent_again(b, a) => Greater,
            order => order,
        })
    }

    /// The order by all four rules: the greater record wins. `None` if it cannot be determined.
    pub fn compare(self, a: &Version, b: &Version) -> Option<Ordering> {
        self.by_event(a, b).or_else(|| self.ignoring_event_time(a, b))
    }

    pub fn by_event(self, a: &Version, b: &Version) -> Option<Ordering> {
        a.event.zip(b.event).map(|(a, b)| a.cmp(&b)).filter(|order| order.is_ne())
    }

    pub fn is_before(self, a: &Version, b: &Version) -> bool {
        self.compare(a, b) == Some(Less)
    }

    /// Whether `change` is later than `from`, and not the same change re-sent.
    pub fn is_later_change(self, from: &Version, change: &Version) -> bool {
        self.is_before(from, change) && by_source(&from.source, &change.source) != Some(Equal)
    }

    /// Whether a record is before a truncate of its table.
    pub fn is_truncated(self, version: &Version, truncates: &Truncates) -> bool {
        truncates.of(version).any(|truncate| self.is_before(version, truncate))
    }

    /// Like `compare`, but fails with `ORDER_UNKNOWN` instead of returning `None`.
    pub fn decide(self, version: &Version, other: &Version) -> Result<Ordering> {
        self.compare(version, other).ok_or_else(|| {
            let (partition, offset) = (other.partition, other.offset);
            ORDER_UNKNOWN.error(format_args!(
                "it has the same time as offset {offset} of partition {partition}, which affects the same row"
            ))
        })
    }

    /// Whether `loser` is known to be replayed, re-sent or late. If not, it lost only by a timestamp or only by a
    /// source position, which may be wrong.
    pub fn is_explained(self, loser: &Version, winner: &Version) -> bool {
        let is_confirmed = self.by_position || by_time(&loser.source, &winner.source).is_some();
        self.by_event(loser, winner).is_some()
            || loser.epoch != winner.epoch
            || loser.partition == winner.partition && loser.offset < winner.offset
            || is_confirmed && by_source(&loser.source, &winner.source) == Some(Less)
    }

    /// Whether `loser` lost by a timestamp that its source time shows to be too early, and may really be the later.
    pub fn is_misdated(self, loser: &Version, winner: &Version) -> bool {
        let Some(made) = loser.source.time.map(|micros| micros / 1000) else { return false };
        loser.partition != winner.partition
            && made - MAX_CLOCK_SKEW_MS > loser.time
            && made + MAX_CLOCK_SKEW_MS > winner.time
            && by_source(&loser.source, &winner.source).is_none()
            && !self.is_explained(loser, winner)
    }
}

#[cfg(test)]
mod tests;
