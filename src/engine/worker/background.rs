//! Paces background work (backfills, fan-outs and sweeps of a projection's rows) so that live changes come first. A
//! worker does one page between live batches, sized to end soon, and stays within the configured rate.

use std::time::Duration;

use tokio::time::Instant;

use super::{Active, Connections, FETCH_WAIT, Worker};
use crate::base::error::Attempt;
use crate::kafka::{Fetched, Partition};

/// A page's target duration, with and without live traffic: the given time, or the given multiple of
/// `BackgroundPace::overhead` if MongoDB is so slow that this is longer. Longer pages are more efficient.
const PAGE_WHILE_LIVE: (Duration, u32) = (Duration::from_millis(50), 2);
const PAGE_OTHERWISE: (Duration, u32) = (Duration::from_millis(250), 6);
/// A live batch is mostly overhead, so a page as short as one live batch would get little done.
const LIVE_BATCHES_PER_PAGE: u32 = 3;
/// Traffic counts as live for this long after a batch of records.
const LIVE_FOR: Duration = Duration::from_secs(2);
/// Small pages cost more in commits than they save in waiting.
const MIN_PAGE: usize = 32;
/// How soon a backfill that could not begin is retried.
const BLOCKED_RETRY: Duration = Duration::from_millis(200);
/// While a checkpoint has more bytes of pending keys than this, its worker fetches nothing and works them off.
const MAX_PENDING_BYTES: usize = 512 * 1024;

/// The timing of one worker's background work.
pub struct BackgroundPace {
    /// When the rate limit allows the next page.
    due: Instant,
    /// When the last live batch ended, and how long it took.
    pub last_live: Option<(Instant, Duration)>,
    /// Roughly how long an empty transaction takes.
    pub overhead: Duration,
    turn: usize,
}

/// The size of a partition's next page, in ids, and when the page is due.
pub struct Page {
    pub size: usize,
    due: Instant,
}

impl BackgroundPace {
    pub fn new() -> Self {
        Self { due: Instant::now(), last_live: None, overhead: Duration::MAX, turn: 0 }
    }

    /// A page's target duration. It grows with the live batches', or steady traffic would starve background work.
    fn page_time(&self) -> Duration {
        let (time, overheads) = match self.last_live.filter(|(ended, _)| ended.elapsed() < LIVE_FOR) {
            Some((_, took)) => {
                ((took * LIVE_BATCHES_PER_PAGE).clamp(PAGE_WHILE_LIVE.0, PAGE_OTHERWISE.0), PAGE_WHILE_LIVE.1)
            }
            None => PAGE_OTHERWISE,
        };
        time.max(self.overhead.saturating_mul(overheads))
    }
}

impl Page {
    pub fn first(most: usize) -> Self {
        Self { size: MIN_PAGE.min(most), due: Instant::now() }
    }
}

impl Worker {
    fn with_background(&self) -> impl Iterator<Item = (&Partition, &Active)> {
        self.all_active().filter(|(_, Active { checkpoint, .. })| {
            // While the partition is halted at a trigger, its background work waits too.
            let is_paused = checkpoint.halt.as_ref().is_some_and(|halt| halt.offset.is_some());
            !is_paused && checkpoint.has_background()
        })
    }

    /// How long the worker may wait for records before a page is due.
    pub(super) fn fetch_timeout(&self) -> Duration {
        let due = self.with_background().map(|(_, active)| active.page.due.max(self.pace.due)).min();
        due.map_or(FETCH_WAIT, |due| due.saturating_duration_since(Instant::now()).min(FETCH_WAIT))
    }

    pub(super) fn has_too_many_pending_keys(&self) -> bool {
        self.with_background()
            .any(|(_, active)| active.checkpoint.pending.as_ref().is_some_and(|keys| keys.len() > MAX_PENDING_BYTES))
    }

    /// This worker's share of the rate limit, in documents per second.
    fn rate(&self) -> Option<f64> {
        let tuning = &self.context.deps.tuning;
        tuning.background_rate.map(|rate| f64::from(rate) / tuning.workers as f64)
    }

    /// Does one page, if any is due. The partitions take turns.
    pub(super) async fn work_in_background(&mut self, connections: &mut Connections) -> Attempt<()> {
        self.pace.turn += 1;
        let now = Instant::now();
        let due: Vec<_> =
            self.with_background().filter(|(_, active)| active.page.due.max(self.pace.due) <= now).collect();
        let Some((partition, active)) = due.get(self.pace.turn % due.len().max(1)) else { return Ok(()) };
        let size = self.rate().map_or(active.page.size, |rate| active.page.size.min(rate.ceil() as usize));
        let run = Fetched { partition: (*partition).clone(), records: Vec::new(), next: active.checkpoint.position };
        self.apply(connections, vec![(run, size)]).await
    }

    /// Sets the time and size of the next page from the last one. `built` is `None` if the last page had to wait.
    pub(super) fn plan_next_page(&mut self, partition: &Partition, size: usize, built: Option<usize>, began: Instant) {
        if let Some((built, rate)) = built.zip(self.rate()) {
            self.pace.due = began + Duration::from_secs_f64(built as f64 / rate);
        }
        if size <= MIN_PAGE && built.is_some() {
            self.pace.overhead = began.elapsed();
        }
        let aim = self.pace.page_time();
        let most = self.context.deps.tuning.batch.records;
        let Some(Active { page, checkpoint, .. }) = self.active(partition) else { return };
        match built {
            None => page.due = Instant::now() + BLOCKED_RETRY,
            // A page that only walked, or that ended a backfill, does not show how many documents fit in a page.
            Some(0) if checkpoint.backfill.is_none() => *page = Page::first(most),
            Some(_) => {
                let fitting =
                    (size as f64 * aim.div_duration_f64(began.elapsed().max(Duration::from_micros(1)))) as usize;
                page.size = fitting.max(MIN_PAGE).min(size * 2).min(most);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_takes_as_long_as_three_live_batches_within_bounds() {
        let after = |millis| {
            let last_live = Some((Instant::now(), Duration::from_millis(millis)));
            let pace = BackgroundPace { last_live, overhead: Duration::from_millis(5), ..BackgroundPace::new() };
            pace.page_time().as_millis()
        };
        assert_eq!([8, 40, 3_000].map(after), [50, 120, 250]);
    }
}
