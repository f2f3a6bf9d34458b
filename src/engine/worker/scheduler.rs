//! Decides what to work on next. Does no I/O, and never decides what is applied, only when.
//!
//! Each partition has two durable queues: its records, and the background work in its checkpoint. The scheduler serves
//! them in slices. Live records go first, all partitions' in one batch, but never twice in a row while other work
//! waits. The other queues are served longest waiting first, and never get the last free lane.
//!
//! While changes are live, a sole owner runs one job at a time, *alone*. That lets a batch build its documents itself,
//! and lets every job use the cache. A backlog goes through all lanes at once.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::base::settings::Tuning;
use crate::kafka::Partition;

/// While changes are live, a slice of other work takes as long as two usual live batches, within these bounds.
const SLICE: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(200));
/// Smaller slices cost more in commits than they save in waiting.
const MIN_SLICE_SIZE: usize = 32;
/// Changes count as live for this long after a live batch.
const LIVE_FOR: Duration = Duration::from_secs(2);
/// Live records wait for no job that has run longer than this, unless that job runs alone.
const OVERDUE_AFTER: Duration = Duration::from_millis(500);
/// While a view's sources have a large backlog, the view rests this many times as long as it has just worked. Its
/// triggers pile up meanwhile, and each document is then built once for many changes.
const REST_FACTOR: u32 = 12;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// The records of a partition that has nearly caught up.
    Live,
    Backlog,
    /// A page of a backfill, a fan-out or a sweep.
    Page,
}

/// A queue that has work.
#[derive(Debug, Clone)]
pub struct Offer {
    pub partition: Partition,
    pub work: Work,
    pub is_source: bool,
    /// Whether the work has failed before. It may take long, so it never runs alone or with other partitions' work.
    pub is_retry: bool,
    pub since: Instant,
}

impl Offer {
    /// Stands for a job that `whole` has made, which counts as live.
    pub fn of_whole_transactions() -> Self {
        let partition = Partition::new("", 0);
        Self { partition, work: Work::Live, is_source: true, is_retry: false, since: Instant::now() }
    }

    fn is_live(&self) -> bool {
        self.work == Work::Live && !self.is_retry
    }
}

/// A job that a lane is working on, with the first of its offers.
#[derive(Debug, Clone)]
pub struct Running {
    pub offer: Offer,
    pub is_alone: bool,
    pub began: Instant,
}

#[derive(Debug)]
pub struct Choice {
    pub offers: Vec<Offer>,
    pub is_alone: bool,
    /// How long the job should take, if live changes have to wait for it.
    pub slice: Option<Duration>,
}

/// When one queue may be served, and with how many records or ids.
#[derive(Debug)]
pub struct Pace {
    pub due: Instant,
    /// The size of the last slice, and how long it took.
    last: (usize, Duration),
    /// Halved when a slice is too large, and then raised slowly up to `most`.
    ceiling: usize,
    most: usize,
}

impl Pace {
    pub fn new(first: usize, most: usize) -> Self {
        Self { due: Instant::now(), last: (first, Duration::ZERO), ceiling: most, most }
    }

    pub fn limit(&self) -> usize {
        self.ceiling
    }

    pub fn size(&self, slice: Option<Duration>) -> usize {
        let (size, took) = self.last;
        let fitting =
            slice.filter(|_| !took.is_zero()).map(|slice| (size as f64 * slice.div_duration_f64(took)) as usize);
        fitting.unwrap_or(usize::MAX).min(size * 2).max(MIN_SLICE_SIZE).min(self.ceiling)
    }

    /// `timed` is the slice's size and duration, if they show how much fits in a slice.
    pub fn succeeded(&mut self, timed: Option<(usize, Duration)>) {
        self.last = timed.unwrap_or(self.last);
        (self.due, self.ceiling) = (Instant::now(), (self.ceiling + self.ceiling / 8 + 1).min(self.most));
    }

    pub fn halve(&mut self, size: usize) {
        self.ceiling = (size / 2).max(1);
    }
}

pub struct Scheduler {
    lanes: usize,
    /// The most documents per second for pages.
    rate: Option<u32>,
    /// When the rate allows the next page.
    pages_due: Instant,
    /// When the last live batch ended, and a moving average of how long such batches take.
    last_live: Option<(Instant, Duration)>,
    /// Whether the last job chosen was live.
    was_live: bool,
    /// For each view whose sources have a large backlog: when its rest ends.
    rests: BTreeMap<usize, Instant>,
}

impl Scheduler {
    pub fn new(tuning: &Tuning) -> Self {
        let (lanes, rate) = (tuning.lanes, tuning.background_rate);
        Self { lanes, rate, pages_due: Instant::now(), last_live: None, was_live: false, rests: BTreeMap::new() }
    }

    /// The next job, if one may start now. `may_run_alone` holds for a sole owner whose sources have no backlog.
    pub fn choose(&mut self, mut offers: Vec<Offer>, running: &[Running], may_run_alone: bool) -> Option<Choice> {
        let last_live = self.last_live.filter(|(ended, _)| ended.elapsed() < LIVE_FOR);
        let is_live = last_live.is_some() || offers.iter().any(Offer::is_live);
        let is_overdue = |job: &Running| job.began.elapsed() > OVERDUE_AFTER;
        let is_serial = may_run_alone && is_live && !running.iter().any(is_overdue);
        if running.len() >= self.lanes || running.iter().any(|job| job.is_alone || is_serial) {
            return None;
        }

        let others_fit = running.iter().filter(|job| !job.offer.is_live()).count() + 1 < self.lanes;
        let has_page = running.iter().any(|job| job.offer.work == Work::Page);
        let pages_fit = self.rate.is_none() || !has_page && Instant::now() >= self.pages_due;
        offers.retain(|offer| match offer.is_live() {
            // One live batch at a time for each stage: what arrives meanwhile then shares a transaction.
            true => !running
                .iter()
                .any(|job| job.offer.is_live() && job.offer.is_source == offer.is_source && !is_overdue(job)),
            false => others_fit && (offer.work != Work::Page || pages_fit),
        });
        offers.sort_by_key(|offer| (offer.is_live() == self.was_live, offer.since));
        let first = offers.first()?.clone();
        self.was_live = first.is_live();
        offers.retain(|offer| first.is_live() && offer.is_live() && offer.is_source == first.is_source);

        // Beside other lanes, only a page holds up live records: those of its own partition.
        let is_in_the_way = is_live && (may_run_alone || first.work == Work::Page);
        let slice = is_in_the_way.then(|| last_live.map_or(SLICE.0, |(_, usual)| (usual * 2).clamp(SLICE.0, SLICE.1)));
        let is_alone = is_serial && !first.is_retry;
        Some(Choice { offers: if first.is_live() { offers } else { vec![first] }, is_alone, slice })
    }

    /// The most ids in one page: a second's worth under a rate limit.
    pub fn max_page(&self) -> usize {
        self.rate.map_or(usize::MAX, |rate| rate as usize)
    }

    /// Notes a job that has succeeded. `built` counts the documents or rows of a page.
    pub fn finished(&mut self, job: &Running, built: usize) {
        match (job.offer.work, self.rate) {
            // Averaged, or one slow batch would cause a long slice, and the records that pile up another slow batch.
            _ if job.offer.is_live() => {
                let usual = self.last_live.map_or(Duration::ZERO, |(_, usual)| usual);
                self.last_live = Some((Instant::now(), (usual * 15 + job.began.elapsed()) / 16));
            }
            (Work::Page, Some(rate)) => {
                self.pages_due = job.began + Duration::from_secs_f64(built as f64 / f64::from(rate))
            }
            _ => {}
        }
    }

    /// Has a view rest after a job, if its sources have a large backlog.
    pub fn rest(&mut self, view: usize, job: &Running) {
        self.rests.entry(view).and_modify(|rest| *rest = Instant::now().max(*rest) + job.began.elapsed() * REST_FACTOR);
    }

    /// Notes which views' sources have a large backlog. `is_behind` also gets the view's previous answer.
    pub fn wake(&mut self, views: usize, is_behind: impl Fn(usize, bool) -> bool) {
        for view in 0..views {
            match is_behind(view, self.rests.contains_key(&view)) {
                true => _ = self.rests.entry(view).or_insert_with(Instant::now),
                false => _ = self.rests.remove(&view),
            }
        }
    }

    pub fn is_resting(&self, view: usize) -> bool {
        self.rests.get(&view).is_some_and(|until| Instant::now() < *until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::settings::Env;

    fn scheduler() -> Scheduler {
        Scheduler::new(&Tuning::from_env(&Env::default()).unwrap())
    }

    /// The lower its number, the longer the partition has waited.
    fn offer(number: i32, work: Work) -> Offer {
        let since = Instant::now() + Duration::from_millis(number as u64);
        Offer { partition: Partition::new("item", number), work, is_source: true, is_retry: false, since }
    }

    fn numbers(choice: &Choice) -> Vec<i32> {
        choice.offers.iter().map(|offer| offer.partition.number).collect()
    }

    fn started(choice: &Choice) -> Running {
        Running { offer: choice.offers[0].clone(), is_alone: choice.is_alone, began: Instant::now() }
    }

    #[tokio::test(start_paused = true)]
    async fn live_records_go_first_and_together_but_not_twice_in_a_row() {
        let offers = vec![offer(2, Work::Backlog), offer(1, Work::Page), offer(3, Work::Live), offer(4, Work::Live)];
        let mut scheduler = scheduler();
        let choices = [(); 3].map(|()| scheduler.choose(offers.clone(), &[], true).unwrap());
        assert_eq!(choices.each_ref().map(numbers), [vec![3, 4], vec![1], vec![3, 4]]);
        assert!(choices.iter().all(|choice| choice.is_alone && choice.slice == Some(SLICE.0)));
        assert!(scheduler.choose(offers, &[started(&choices[0])], true).is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn backlogs_leave_a_lane_for_live_records() {
        let (mut scheduler, mut running) = (scheduler(), Vec::new());
        while let Some(choice) = scheduler.choose(vec![offer(1, Work::Backlog)], &running, false) {
            running.push(started(&choice));
        }
        assert_eq!(running.len(), 3);
        assert!(!scheduler.choose(vec![offer(2, Work::Live)], &running, false).unwrap().is_alone);
    }

    #[tokio::test(start_paused = true)]
    async fn a_step_waits_for_work_in_flight_and_then_goes_ahead_without_being_alone() {
        let mut scheduler = scheduler();
        let running = [started(&scheduler.choose(vec![offer(1, Work::Page)], &[], true).unwrap())];
        assert!(!running[0].is_alone && scheduler.choose(vec![offer(2, Work::Live)], &running, true).is_none());
        tokio::time::advance(OVERDUE_AFTER * 2).await;
        assert!(!scheduler.choose(vec![offer(2, Work::Live)], &running, true).unwrap().is_alone);
    }

    #[tokio::test(start_paused = true)]
    async fn slices_follow_the_usual_live_batch_and_not_a_single_slow_one() {
        let (mut scheduler, mut slices) = (scheduler(), Vec::new());
        for _ in 0..100 {
            let choice = scheduler.choose(vec![offer(1, Work::Live)], &[], true).unwrap();
            let job = started(&choice);
            tokio::time::advance(Duration::from_millis(80)).await;
            scheduler.finished(&job, 0);
            slices.push(choice.slice.unwrap().as_millis());
        }
        assert_eq!((slices[1], slices[99]), (20, 159));
    }

    #[tokio::test(start_paused = true)]
    async fn a_view_rests_only_while_its_sources_are_behind() {
        let mut scheduler = scheduler();
        let job = started(&scheduler.choose(vec![offer(1, Work::Backlog)], &[], false).unwrap());
        tokio::time::advance(Duration::from_millis(100)).await;
        scheduler.wake(3, |view, _| view < 2);
        (0..3).for_each(|view| scheduler.rest(view, &job));
        tokio::time::advance(Duration::from_millis(1_199)).await;
        scheduler.wake(3, |view, _| view < 1);
        assert_eq!([0, 1, 2].map(|view| scheduler.is_resting(view)), [true, false, false]);
        tokio::time::advance(Duration::from_millis(1)).await;
        assert!(!scheduler.is_resting(0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_slice_fits_its_time_and_at_most_doubles() {
        let (mut pace, slice) = (Pace::new(1, 2_000), Some(Duration::from_millis(40)));
        let after = |(size, millis)| {
            pace.succeeded(Some((size, Duration::from_millis(millis))));
            (pace.size(slice), pace.size(None))
        };
        assert_eq!([(100, 1), (400, 80), (1_500, 9_000)].map(after), [(200, 200), (200, 800), (32, 2_000)]);
    }
}
