//! Delays a view's builds, for a bounded time, while this replica has a large backlog of the view's source records. A
//! document built now would be built again for each later change in the backlog; built afterwards, it is built once.
//!
//! This decides only when triggers are read, never which. So nothing is stored, and a wrong guess costs only time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Connections, Worker};
use crate::base::error::Attempt;
use crate::base::settings::Tuning;
use crate::projection::stage::Feeds;

/// An older count is ignored, because the worker that made it is stuck.
const COUNT_MAX_AGE: Duration = Duration::from_secs(5);

/// How many records each of a replica's ingest workers has yet to read. The build workers consult it.
#[derive(Clone, Default)]
pub struct IngestLag(Arc<Mutex<BTreeMap<usize, Count>>>);

struct Count {
    taken: Instant,
    by_stream: BTreeMap<usize, i64>,
}

impl IngestLag {
    fn waiting(&self, streams: &[usize]) -> i64 {
        let counts = self.0.lock();
        let recent = counts.values().filter(|count| count.taken.elapsed() < COUNT_MAX_AGE);
        recent.flat_map(|count| streams.iter().filter_map(|stream| count.by_stream.get(stream))).sum()
    }
}

/// Whether a trigger partition is being read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadState {
    /// Reading continues at least until this time.
    Reading {
        until: Instant,
    },
    Delayed {
        since: Instant,
    },
}

impl ReadState {
    pub fn first() -> Self {
        Self::Reading { until: Instant::now() }
    }

    /// After a delay, reading continues for at least as long, so an endless backlog cannot starve the view.
    fn next(self, waiting: i64, now: Instant, tuning: &Tuning) -> Self {
        let is_nearly_done = waiting < tuning.backlog_threshold.min(tuning.batch.records as i64);
        match self {
            Self::Reading { until } if now >= until && waiting >= tuning.backlog_threshold => {
                Self::Delayed { since: now }
            }
            Self::Delayed { since } if is_nearly_done || now - since >= tuning.build_delay => {
                Self::Reading { until: now + (now - since) }
            }
            _ => self,
        }
    }
}

impl Worker {
    /// Updates `IngestLag` after a batch. Only a large batch starts the counting, so light traffic costs no request.
    pub(super) async fn count_ingest_lag(&mut self, fetched: usize) {
        let deps = &self.context.deps;
        let is_ingest = self.streams.values().any(|&stream| self.context.streams[stream].is_source());
        let is_needed = is_ingest && !deps.tuning.build_delay.is_zero() && !self.context.pipeline.views.is_empty();
        let is_behind = fetched * 2 >= deps.tuning.batch.records || self.ingest_lag.0.lock().contains_key(&self.number);
        if !is_needed || !is_behind {
            return;
        }
        // Ignore an outage here: the next batch reports it.
        let bounds = deps.broker.bounds(self.all_active().map(|(partition, _)| partition.clone()).collect()).await;
        let (bounds, mut by_stream) = (bounds.unwrap_or_default(), BTreeMap::new());
        for (partition, active) in self.all_active() {
            let unread = bounds.get(partition).map_or(0, |all| (all.end - active.checkpoint.position).max(0));
            *by_stream.entry(self.assignments[partition].stream).or_default() += unread;
        }
        let mut counts = self.ingest_lag.0.lock();
        if by_stream.values().sum::<i64>() * 2 < deps.tuning.batch.records as i64 {
            counts.remove(&self.number);
        } else {
            counts.insert(self.number, Count { taken: Instant::now(), by_stream });
        }
    }

    /// Stops and starts reading trigger partitions as their views' sources fall behind and catch up.
    pub(super) fn delay_builds(&mut self, connections: &mut Connections) -> Attempt<()> {
        let (context, now) = (&self.context, Instant::now());
        for (partition, assignment) in &mut self.assignments {
            let Feeds::View { index, .. } = context.streams[assignment.stream].feeds else { continue };
            // The retry of a halted trigger is never delayed.
            let Some(active) = assignment.active.as_mut().filter(|active| active.checkpoint.halt.is_none()) else {
                continue;
            };
            let sources = Vec::from_iter(context.pipeline.views[index].sources());
            let read_state = active.read_state.next(self.ingest_lag.waiting(&sources), now, &context.deps.tuning);
            match (std::mem::replace(&mut active.read_state, read_state), read_state) {
                (ReadState::Reading { .. }, ReadState::Delayed { .. }) => connections.reader.stop(partition)?,
                (ReadState::Delayed { .. }, ReadState::Reading { .. }) => active.read(connections, partition)?,
                _ => {}
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::settings::Env;

    /// Whether the partition is read after each step, given as seconds from the start and records waiting.
    fn course(steps: &[(u64, i64)]) -> Vec<bool> {
        let (tuning, start) = (Tuning::from_env(&Env::default()).unwrap(), Instant::now());
        let mut read_state = ReadState::Reading { until: start };
        let step = |&(seconds, waiting)| {
            read_state = read_state.next(waiting, start + Duration::from_secs(seconds), &tuning);
            matches!(read_state, ReadState::Reading { .. })
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn builds_rest_from_far_behind_until_the_last_batch() {
        assert_eq!(course(&[(0, 9_999), (1, 10_000), (2, 2_000), (3, 1_999)]), [true, false, false, true]);
    }

    #[test]
    fn a_backlog_that_never_ends_leaves_half_the_time_for_builds() {
        let steps = [0, 29, 30, 59, 60].map(|seconds| (seconds, 1_000_000));
        assert_eq!(course(&steps), [false, false, true, true, false]);
    }
}
