//! Keeps a partition with a backlog from starving the worker's other partitions.
//!
//! Whenever librdkafka's prefetch queue has been full, the next fetch begins with the same partition, which may fill
//! the queue again. So when a partition's records have waited unread for a whole `TURN`, the busy partitions are
//! suspended until it catches up or has had a turn. This decides only when records are read, never which.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::build_delay::ReadState;
use super::{Connections, Worker};
use crate::base::error::Attempt;
use crate::base::settings::BatchLimit;
use crate::kafka::{Fetched, Partition};

/// Suspending a partition drops its prefetched records, so a shorter turn would fetch many records twice.
const TURN: Duration = Duration::from_secs(3);
/// A full prefetch queue yields a batch of at least this size, unless the batch limits are lower.
const LARGE_BYTES: usize = 256 << 10;

type Offsets = BTreeMap<Partition, i64>;

pub struct Fairness {
    ends: Instant,
    /// Whether this turn has had a large batch. If not, no partition is starved, and Kafka is not asked for offsets.
    is_busy: bool,
    /// The partitions that have been read in this turn.
    read_this_turn: BTreeSet<Partition>,
    /// The partitions that had unread records when this turn began.
    had_backlog: BTreeSet<Partition>,
    suspended: BTreeSet<Partition>,
    /// The starved partitions, each with the offset at which it will have caught up.
    catch_up_offsets: Offsets,
}

impl Fairness {
    pub fn new() -> Self {
        let (read_this_turn, had_backlog, suspended, catch_up_offsets) = Default::default();
        Self { ends: Instant::now() + TURN, is_busy: false, read_this_turn, had_backlog, suspended, catch_up_offsets }
    }

    pub fn is_suspended(&self, partition: &Partition) -> bool {
        self.suspended.contains(partition)
    }

    pub fn note_fetched(&mut self, runs: &[Fetched], limit: BatchLimit) {
        let records = || runs.iter().flat_map(|run| &run.records);
        let bytes: usize = records().map(|record| record.bytes()).sum();
        self.is_busy |= records().count() >= limit.records || bytes >= limit.bytes.min(LARGE_BYTES);
        self.read_this_turn.extend(runs.iter().map(|run| run.partition.clone()));
    }

    /// Ends a turn, given the end offsets of the partitions that have unread records. Returns the partitions to
    /// suspend. If there are none, the next `take_resumable` resumes every suspended partition.
    fn end_turn(&mut self, waiting: Offsets) -> Vec<Partition> {
        let read_this_turn = std::mem::take(&mut self.read_this_turn);
        let had_backlog = std::mem::replace(&mut self.had_backlog, waiting.keys().cloned().collect());
        let (busy, mut starved): (Offsets, Offsets) = (waiting.into_iter())
            .filter(|(partition, _)| !self.suspended.contains(partition))
            .partition(|(partition, _)| read_this_turn.contains(partition));
        starved.retain(|partition, _| had_backlog.contains(partition));
        if starved.is_empty() || busy.is_empty() {
            self.catch_up_offsets.clear();
            return Vec::new();
        }
        self.catch_up_offsets = starved;
        self.suspended.extend(busy.keys().cloned());
        busy.into_keys().collect()
    }

    /// Returns the suspended partitions to resume: all of them once the starved ones have caught up, and none before.
    fn take_resumable(&mut self, position: impl Fn(&Partition) -> Option<i64>) -> BTreeSet<Partition> {
        self.catch_up_offsets.retain(|partition, end| position(partition).is_some_and(|position| position < *end));
        if self.catch_up_offsets.is_empty() { std::mem::take(&mut self.suspended) } else { BTreeSet::new() }
    }
}

impl Worker {
    /// A partition's next offset. `None` if the partition is idle or its builds are delayed.
    pub(super) fn position(&self, partition: &Partition) -> Option<i64> {
        let active = self.assignments.get(partition)?.active.as_ref()?;
        matches!(active.read_state, ReadState::Reading { .. }).then_some(active.checkpoint.position)
    }

    /// The partitions that have a `position`.
    pub(super) fn being_read(&self) -> impl Iterator<Item = &Partition> {
        self.assignments.keys().filter(|partition| self.position(partition).is_some())
    }

    /// Suspends busy partitions at the end of a turn, and resumes them when it can. Runs after each batch.
    pub(super) async fn rotate_partitions(&mut self, connections: &mut Connections) -> Attempt<()> {
        if Instant::now() >= self.fairness.ends {
            let (read, mut waiting) = (Vec::from_iter(self.being_read().cloned()), Offsets::new());
            if self.fairness.is_busy && read.iter().any(|partition| !self.fairness.read_this_turn.contains(partition)) {
                // Ignore an outage here: the next batch reports it.
                let bounds = self.context.deps.broker.bounds(read).await.unwrap_or_default();
                waiting.extend(bounds.into_iter().map(|(partition, bounds)| (partition, bounds.end)));
                waiting.retain(|partition, end| self.position(partition).is_some_and(|position| position < *end));
            }
            (self.fairness.ends, self.fairness.is_busy) = (Instant::now() + TURN, false);
            self.fairness.end_turn(waiting).iter().try_for_each(|partition| connections.reader.stop(partition))?;
        }
        let starved = self.fairness.catch_up_offsets.keys();
        let positions: Offsets =
            starved.filter_map(|partition| Some((partition.clone(), self.position(partition)?))).collect();
        for partition in self.fairness.take_resumable(|partition| positions.get(partition).copied()) {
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

    /// Which partition is read in each turn, if all have a backlog and the first unsuspended one takes every fetch.
    fn course(partitions: i32, length: usize) -> Vec<i32> {
        let (all, mut fairness) = (Partition::all("item", partitions), Fairness::new());
        let turn = |_| {
            let first = all.iter().find(|partition| !fairness.suspended.contains(partition)).unwrap();
            fairness.read_this_turn.insert(first.clone());
            fairness.end_turn(all.iter().map(|partition| (partition.clone(), 100)).collect());
            fairness.take_resumable(|_| Some(0));
            first.number
        };
        (0..length).map(turn).collect()
    }

    /// The first partition is suspended for the second, which has ten records to read.
    fn with_one_aside() -> (Fairness, Vec<Partition>, Offsets) {
        let (all, mut fairness) = (Partition::all("item", 2), Fairness::new());
        let waiting: Offsets = all.iter().cloned().zip([1_000, 10]).collect();
        for expected in [&[], &all[..1]] {
            fairness.read_this_turn.insert(all[0].clone());
            assert_eq!(fairness.end_turn(waiting.clone()), expected);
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
        assert!(fairness.take_resumable(|_| Some(9)).is_empty());
        assert_eq!(fairness.take_resumable(|_| Some(10)), BTreeSet::from([all[0].clone()]));
    }

    #[test]
    fn a_partition_that_cannot_be_read_holds_up_another_for_one_turn_only() {
        let (mut fairness, all, waiting) = with_one_aside();
        fairness.end_turn(waiting);
        assert_eq!(fairness.take_resumable(|_| Some(0)), BTreeSet::from([all[0].clone()]));
    }
}
