//! Holds a view's builds back, for a bounded time, while this replica has much of its sources still to ingest. A
//! document built now would be built again for each later change in the backlog; built afterwards, it is built once.
//!
//! This decides only when triggers are read, never which, so nothing is stored and a wrong guess costs time alone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Links, Worker};
use crate::base::error::Attempt;
use crate::base::settings::Tuning;
use crate::projection::stage::Feeds;

/// An older count is ignored: the worker that made it is stuck.
const COUNT_HOLDS_FOR: Duration = Duration::from_secs(5);

/// What a replica's ingest workers have yet to read, by worker.
#[derive(Clone, Default)]
pub struct Backlog(Arc<Mutex<BTreeMap<usize, Count>>>);

struct Count {
    taken: Instant,
    by_stream: BTreeMap<usize, i64>,
}

impl Backlog {
    fn waiting(&self, streams: &[usize]) -> i64 {
        let counts = self.0.lock();
        let recent = counts.values().filter(|count| count.taken.elapsed() < COUNT_HOLDS_FOR);
        recent.flat_map(|count| streams.iter().filter_map(|stream| count.by_stream.get(stream))).sum()
    }
}

/// Whether a trigger partition is being read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Duty {
    /// It is read at least until then.
    Working {
        until: Instant,
    },
    Resting {
        since: Instant,
    },
}

impl Duty {
    pub fn first() -> Self {
        Self::Working { until: Instant::now() }
    }

    /// Work follows a rest for at least as long, so a backlog that never ends cannot starve the view.
    fn next(self, waiting: i64, now: Instant, tuning: &Tuning) -> Self {
        let is_nearly_done = waiting < tuning.far_behind.min(tuning.batch.records as i64);
        match self {
            Self::Working { until } if now >= until && waiting >= tuning.far_behind => Self::Resting { since: now },
            Self::Resting { since } if is_nearly_done || now - since >= tuning.build_delay => {
                Self::Working { until: now + (now - since) }
            }
            _ => self,
        }
    }
}

impl Worker {
    /// After an ingest batch of so many records. Only a large one shows a backlog, so live traffic costs no request.
    pub(super) async fn count_backlog(&mut self, fetched: usize) {
        let site = &self.deployment.site;
        let is_ingest = self.streams.values().any(|&stream| self.deployment.streams[stream].is_source());
        let is_of_use = is_ingest && !site.tuning.build_delay.is_zero() && !self.deployment.pipeline.views.is_empty();
        let is_behind = fetched * 2 >= site.tuning.batch.records || self.backlog.0.lock().contains_key(&self.number);
        if !is_of_use || !is_behind {
            return;
        }
        let read: Vec<_> = (self.slots.iter())
            .filter_map(|(partition, slot)| Some((partition, slot.stream, slot.active.as_ref()?.checkpoint.position)))
            .collect();
        // An outage is the next batch's to report.
        let bounds = site.log.bounds(read.iter().map(|(partition, ..)| (*partition).clone()).collect()).await;
        let (bounds, mut by_stream) = (bounds.unwrap_or_default(), BTreeMap::new());
        for (partition, stream, position) in read {
            *by_stream.entry(stream).or_default() += bounds.get(partition).map_or(0, |all| (all.end - position).max(0));
        }
        let mut counts = self.backlog.0.lock();
        if by_stream.values().sum::<i64>() * 2 < site.tuning.batch.records as i64 {
            counts.remove(&self.number);
        } else {
            counts.insert(self.number, Count { taken: Instant::now(), by_stream });
        }
    }

    /// Stops and starts reading trigger partitions as their views' sources fall behind and catch up.
    pub(super) fn follow_backlog(&mut self, links: &mut Links) -> Attempt<()> {
        let (deployment, now) = (&self.deployment, Instant::now());
        for (partition, slot) in &mut self.slots {
            let Feeds::View { index, .. } = deployment.streams[slot.stream].feeds else { continue };
            // A halted trigger is tried again without delay.
            let Some(active) = slot.active.as_mut().filter(|active| active.checkpoint.halt.is_none()) else { continue };
            let sources = Vec::from_iter(deployment.pipeline.views[index].sources());
            let duty = active.duty.next(self.backlog.waiting(&sources), now, &deployment.site.tuning);
            match (std::mem::replace(&mut active.duty, duty), duty) {
                (Duty::Working { .. }, Duty::Resting { .. }) => links.reader.stop(partition)?,
                (Duty::Resting { .. }, Duty::Working { .. }) => active.read(links, partition)?,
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
        let mut duty = Duty::Working { until: start };
        let step = |&(seconds, waiting)| {
            duty = duty.next(waiting, start + Duration::from_secs(seconds), &tuning);
            matches!(duty, Duty::Working { .. })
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
