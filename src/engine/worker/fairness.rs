//! Keeps a partition with a backlog from starving the worker's others.
//!
//! Each time that librdkafka's prefetch has been full, its next fetch begins with the same partition, which may then
//! take all of it. So when records have waited unread for a whole turn, the busy partitions stand aside for one.
//! This decides only when records are read, never which.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::build_delay::ReadState;
use super::{Connections, Worker};
use crate::base::error::Attempt;
use crate::base::settings::BatchLimit;
use crate::kafka::{Fetched, Partition};

/// Standing aside drops what was prefetched, so a shorter turn would fetch much twice.
const TURN: Duration = Duration::from_secs(3);
/// A full prefetch yields a batch of at least this size, unless the batch limits are lower.
const LARGE_BYTES: usize = 256 << 10;

type Offsets = BTreeMap<Partition, i64>;

pub struct Fairness {
    ends: Instant,
    /// Whether this turn has had a large batch. Without one nobody is starved, and Kafka is asked nothing.
    is_busy: bool,
    /// The partitions that have been read in this turn, and those that had unread records as it began.
    heard: BTreeSet<Partition>,
    waited: BTreeSet<Partition>,
    aside: BTreeSet<Partition>,
    /// The starved partitions, each with the offset at which it has caught up.
    owed: Offsets,
}

impl Fairness {
    pub fn new() -> Self {
        let (heard, waited, aside, owed) = Default::default();
        Self { ends: Instant::now() + TURN, is_busy: false, heard, waited, aside, owed }
    }

    pub fn is_aside(&self, partition: &Partition) -> bool {
        self.aside.contains(partition)
    }

    pub fn hear(&mut self, runs: &[Fetched], limit: BatchLimit) {
        let records = || runs.iter().flat_map(|run| &run.records);
        let bytes: usize = records().map(|record| record.bytes()).sum();
        self.is_busy |= records().count() >= limit.records || bytes >= limit.bytes.min(LARGE_BYTES);
        self.heard.extend(runs.iter().map(|run| run.partition.clone()));
    }

    /// Ends a turn, given the end offsets of the partitions that have unread records. Returns those that now stand
    /// aside. If there are none, all are read again.
    fn pass(&mut self, waiting: Offsets) -> Vec<Partition> {
        let heard = std::mem::take(&mut self.heard);
        let waited = std::mem::replace(&mut self.waited, waiting.keys().cloned().collect());
        let (busy, mut starved): (Offsets, Offsets) = (waiting.into_iter())
            .filter(|(partition, _)| !self.aside.contains(partition))
            .partition(|(partition, _)| heard.contains(partition));
        starved.retain(|partition, _| waited.contains(partition));
        if starved.is_empty() || busy.is_empty() {
            self.owed.clear();
            return Vec::new();
        }
        self.owed = starved;
        self.aside.extend(busy.keys().cloned());
        busy.into_keys().collect()
    }

    /// The partitions that need stand aside no longer, given how far each has been read.
    fn recall(&mut self, position: impl Fn(&Partition) -> Option<i64>) -> BTreeSet<Partition> {
        self.owed.retain(|partition, end| position(partition).is_some_and(|position| position < *end));
        if self.owed.is_empty() { std::mem::take(&mut self.aside) } else { BTreeSet::new() }
    }
}

impl Worker {
    /// The next offset of a partition that is to be read.
    pub(super) fn position(&self, partition: &Partition) -> Option<i64> {
        let active = self.assignments.get(partition)?.active.as_ref()?;
        matches!(active.read_state, ReadState::Reading { .. }).then_some(active.checkpoint.position)
    }

    /// After each batch.
    pub(super) async fn take_turns(&mut self, connections: &mut Connections) -> Attempt<()> {
        if Instant::now() >= self.fairness.ends {
            let read = self.assignments.keys().filter(|partition| self.position(partition).is_some());
            let (read, mut waiting) = (Vec::from_iter(read.cloned()), Offsets::new());
            if self.fairness.is_busy && read.iter().any(|partition| !self.fairness.heard.contains(partition)) {
                // An outage is the next batch's to report.
                let bounds = self.context.deps.broker.bounds(read).await.unwrap_or_default();
                waiting.extend(bounds.into_iter().map(|(partition, bounds)| (partition, bounds.end)));
                waiting.retain(|partition, end| self.position(partition).is_some_and(|position| position < *end));
            }
            (self.fairness.ends, self.fairness.is_busy) = (Instant::now() + TURN, false);
            self.fairness.pass(waiting).iter().try_for_each(|partition| connections.reader.stop(partition))?;
        }
        let positions: Offsets =
            self.fairness.owed.keys().filter_map(|owed| Some((owed.clone(), self.position(owed)?))).collect();
        for partition in self.fairness.recall(|partition| positions.get(partition).copied()) {
            if self.position(&partition).is_some() {
                self.active(&partition).map(|active| active.read(connections, &partition)).transpose()?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which partition is read in each turn, if all have a backlog and the first that may be read takes every fetch.
    fn course(partitions: i32, length: usize) -> Vec<i32> {
        let (all, mut fairness) = (Partition::all("item", partitions), Fairness::new());
        let turn = |_| {
            let first = all.iter().find(|partition| !fairness.aside.contains(partition)).unwrap();
            fairness.heard.insert(first.clone());
            fairness.pass(all.iter().map(|partition| (partition.clone(), 100)).collect());
            fairness.recall(|_| Some(0));
            first.number
        };
        (0..length).map(turn).collect()
    }

    /// The first partition stands aside for the second, which has ten records to read.
    fn with_one_aside() -> (Fairness, Vec<Partition>, Offsets) {
        let (all, mut fairness) = (Partition::all("item", 2), Fairness::new());
        let waiting: Offsets = all.iter().cloned().zip([1_000, 10]).collect();
        for expected in [&[], &all[..1]] {
            fairness.heard.insert(all[0].clone());
            assert_eq!(fairness.pass(waiting.clone()), expected);
        }
        (fairness, all, waiting)
    }

    #[test]
    fn endless_backlogs_are_read_in_turn() {
        assert_eq!(course(3, 10), [0, 0, 1, 2, 0, 1, 2, 0, 1, 2]);
    }

    #[test]
    fn a_busy_partition_returns_as_soon_as_the_starved_one_has_caught_up() {
        let (mut fairness, all, _) = with_one_aside();
        assert!(fairness.recall(|_| Some(9)).is_empty());
        assert_eq!(fairness.recall(|_| Some(10)), BTreeSet::from([all[0].clone()]));
    }

    #[test]
    fn a_partition_that_cannot_be_read_holds_up_another_for_one_turn_only() {
        let (mut fairness, all, waiting) = with_one_aside();
        fairness.pass(waiting);
        assert_eq!(fairness.recall(|_| Some(0)), BTreeSet::from([all[0].clone()]));
    }
}
