//! Polls MongoDB and Kafka in rounds, and gives every waiter its verdict from the same reads.
//!
//! A round reads the transaction markers and then, if anyone needs it, a `Sample`. A waiter succeeds only by a sample
//! that was begun after it arrived, and after the marker that it goes by. So the sample shows any backfill or held
//! document that keeps the view from showing what the marker names.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bson::DateTime;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::index::{Index, SEARCH_LIMIT};
use super::{Transaction, Verdict, Waits, id};
use crate::base::error::{Action, Attempt, Fault, SUPERSEDED, TOPIC_RECREATED, WAIT_BLOCKED, WAIT_INTERRUPTED};
use crate::engine::monitor::freshness::{self, Probes};
use crate::engine::monitor::read_store;
use crate::engine::monitor::sample::{BrokerState, Sample};
use crate::kafka::Partition;
use crate::projection::stage::Context;
use crate::store::formats::marker::Reason;
use crate::store::formats::transactions::TransactionMarker;

/// The pause between rounds is a tenth of the newest waiter's age, within these limits.
const MIN_PAUSE: Duration = Duration::from_millis(5);
const MAX_PAUSE: Duration = Duration::from_millis(50);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(200);
/// While only transactions are waited for and no marker has reached one, samples serve just to notice a halt.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);
/// A transaction that has just been committed shows up within this time, with no search of older records.
const SEARCH_BACK_AFTER: Duration = Duration::from_millis(200);
/// The indexes and their consumers are closed after this long without a waiter.
const KEEP_INDEXES: Duration = Duration::from_secs(300);
const BEHIND: &str = "the view is behind its sources";

pub struct Waiter {
    view: usize,
    transaction: Option<Transaction>,
    arrived: Instant,
    /// The number of the first sample that was begun after it arrived.
    first_sample: Option<u64>,
    verdict: watch::Sender<Verdict>,
}

/// The probes of those who wait for all that is in Kafka, in one view and since the same sample. They have their own,
/// so that no clock has to tell whether a probe began before they arrived.
struct Cohort {
    probes: Probes,
    since: DateTime,
    has_passed: bool,
}

pub struct Watcher {
    waits: Arc<Waits>,
    context: Arc<Context>,
    waiters: Vec<Waiter>,
    /// By view and `Waiter::first_sample`.
    cohorts: BTreeMap<(usize, u64), Cohort>,
    /// By stream.
    indexes: BTreeMap<usize, Index>,
    sample: Sample,
    samples_taken: u64,
    sampled: Instant,
}

impl Waiter {
    pub(super) fn new(view: usize, transaction: Option<Transaction>, verdict: watch::Sender<Verdict>) -> Self {
        Self { view, transaction, arrived: Instant::now(), first_sample: None, verdict }
    }

    pub fn is_waiting(&self) -> bool {
        !self.verdict.is_closed() && matches!(*self.verdict.borrow(), Verdict::NotYet(_))
    }

    fn cohort(&self) -> Option<(usize, u64)> {
        Some((self.view, self.first_sample?)).filter(|_| self.transaction.is_none())
    }

    /// Wakes the waiting task only for a final verdict.
    fn tell(&self, new: Verdict) {
        self.verdict.send_if_modified(|verdict| {
            *verdict = new;
            !matches!(verdict, Verdict::NotYet(_))
        });
    }
}

impl Watcher {
    pub fn new(waits: Arc<Waits>) -> Self {
        Self {
            context: waits.context.clone(),
            waits,
            waiters: Vec::new(),
            cohorts: BTreeMap::new(),
            indexes: BTreeMap::new(),
            sample: Sample::default(),
            samples_taken: 0,
            sampled: Instant::now(),
        }
    }

    pub async fn run(mut self) {
        loop {
            self.waiters.append(&mut self.waits.arrivals.lock());
            self.waiters.retain(Waiter::is_waiting);
            let Some(newest) = self.waiters.last().map(|waiter| waiter.arrived) else {
                self.cohorts.clear();
                if timeout(KEEP_INDEXES, self.waits.arrived.notified()).await.is_err() {
                    self.indexes.clear();
                }
                continue;
            };
            match self.round().await {
                Ok(true) => tokio::task::yield_now().await,
                Ok(false) => {
                    sleep(MIN_PAUSE).await;
                    let rest = (newest.elapsed() / 10).min(MAX_PAUSE).saturating_sub(MIN_PAUSE);
                    let _ = timeout(rest, self.waits.arrived.notified()).await;
                }
                Err(fault) => {
                    self.report(&fault);
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    }

    /// An outage is waited out, and is named if the timeout comes first.
    fn report(&self, fault: &Fault) {
        let Fault::Failed(error) = fault else { return };
        let verdict = || match error.code.action {
            _ if error.is(SUPERSEDED) => {
                Verdict::Failed(WAIT_INTERRUPTED.error("another version of the pipeline has taken over"))
            }
            Action::Wait => Verdict::NotYet(Reason::from(error).text),
            _ => Verdict::Failed(error.clone()),
        };
        self.waiters.iter().for_each(|waiter| waiter.tell(verdict()));
    }

    /// Returns whether an index has more to read at once.
    async fn round(&mut self) -> Attempt<bool> {
        let has_more = self.advance_indexes().await?;
        let markers = match self.waiters.iter().any(|waiter| waiter.transaction.is_some()) {
            true => {
                let mut session = self.context.deps.store.session().await?;
                TransactionMarker::load_all(session.as_mut(), self.context.name()).await?
            }
            false => Vec::new(),
        };
        let needs_sample = |waiter: &Waiter| match &waiter.transaction {
            Some(transaction) if waiter.first_sample.is_some() => {
                self.is_reached(waiter.view, transaction, &markers)
                    && freshness::unsound_reason(&self.context, waiter.view, &self.sample).is_none()
            }
            _ => true,
        };
        if self.sampled.elapsed() >= SAMPLE_INTERVAL || self.waiters.iter().any(needs_sample) {
            self.take_sample().await?;
            self.align_indexes()?;
            self.advance_cohorts();
            self.give_verdicts(&markers);
        }
        Ok(has_more)
    }

    async fn take_sample(&mut self) -> Attempt<()> {
        let context = &self.context;
        if self.waiters.iter().any(|waiter| waiter.first_sample.is_none() && waiter.transaction.is_none()) {
            // A topic that a `topicPattern` matches may have been created a moment ago.
            context.expire_listing();
        }
        let stored = read_store(context.clone(), self.sample.stored.audit.clone()).await?;
        let mut sample =
            Sample { kafka: Some(BrokerState::read(context, stored.now).await?), stored, ..Sample::default() };
        sample.source_facts = self.sample.source_facts.clone().fetch_missing(context, &sample).await?;
        sample.judge(context);
        (self.sample, self.sampled, self.samples_taken) = (sample, Instant::now(), self.samples_taken + 1);
        self.waiters.iter_mut().for_each(|waiter| _ = waiter.first_sample.get_or_insert(self.samples_taken));
        Ok(())
    }

    async fn advance_indexes(&mut self) -> Attempt<bool> {
        let mut has_more = false;
        for stream in Vec::from_iter(self.indexes.keys().copied()) {
            let searches_back = self.waiters.iter().any(|waiter| {
                waiter.transaction.as_ref().is_some_and(|transaction| transaction.stream == stream)
                    && waiter.arrived.elapsed() >= SEARCH_BACK_AFTER
            });
            let Some(mut index) = self.indexes.remove(&stream) else { continue };
            has_more |= match index.advance(&self.context, searches_back).await {
                Err(Fault::TopicChanged) => continue,
                outcome => outcome?,
            };
            self.indexes.insert(stream, index);
        }
        Ok(has_more)
    }

    /// The id and the bounds of a transaction topic. With several partitions, its offsets give no order.
    fn log(&self, stream: usize) -> Option<(String, Range<i64>)> {
        let stream = &self.context.streams[stream];
        let id = self.sample.topic(stream).filter(|topic| topic.partitions == 1)?.id_of(0)?;
        Some((id.to_owned(), self.sample.kafka.as_ref()?.bounds.get(&Partition::new(&stream.topic, 0))?.clone()))
    }

    /// Drops the indexes that do not fit the sample's topics, and opens those that are needed.
    fn align_indexes(&mut self) -> Attempt<()> {
        for (stream, _) in self.context.transaction_streams() {
            let index = self.indexes.remove(&stream);
            let Some((id, bounds)) = self.log(stream) else { continue };
            let is_needed = self.waiters.iter().flat_map(|waiter| &waiter.transaction).any(|it| it.stream == stream);
            let index = match index.and_then(|mut index| index.align(&id, &bounds).then_some(index)) {
                Some(index) => index,
                None if is_needed => Index::open(&self.context, stream, &id, &bounds)?,
                None => continue,
            };
            self.indexes.insert(stream, index);
        }
        Ok(())
    }

    fn advance_cohorts(&mut self) {
        let (context, sample, mut former) = (&self.context, &self.sample, std::mem::take(&mut self.cohorts));
        for key @ (view, _) in self.waiters.iter().filter_map(Waiter::cohort) {
            self.cohorts.entry(key).or_insert_with(|| {
                let new = || Cohort { probes: Probes::default(), since: sample.stored.began(), has_passed: false };
                let mut cohort = former.remove(&key).unwrap_or_else(new);
                match freshness::doubt(context, view, sample) {
                    Some(_) => cohort.probes = Probes::default(),
                    // A probe is older than its sample if it rests on an earlier listing of the topics.
                    None => cohort.has_passed = cohort.probes.advance(context, view, sample) >= Some(cohort.since),
                }
                cohort
            });
        }
    }

    /// The view's marker with its offset, if it is whole and that offset is one of the topic as it is now.
    fn marker<'a>(
        &self,
        view: usize,
        transaction: &Transaction,
        markers: &'a [TransactionMarker],
    ) -> Option<(&'a TransactionMarker, i64)> {
        let (name, (id, _)) = (&self.context.pipeline.views[view].name, self.log(transaction.stream)?);
        let marker = markers.iter().find(|marker| marker.view == *name && marker.source == transaction.source)?;
        let stream = &self.context.streams[transaction.stream];
        // A topic that was restored from a backup keeps its id, and gives the same offsets to other records.
        let mut halts = self.sample.stored.of(stream).iter().flat_map(|at| &at.halt);
        let is_restored =
            halts.any(|halt| halt.code == TOPIC_RECREATED.id) || self.sample.ends_before_checkpoint(stream);
        (marker.whole && marker.topic_id == id && !is_restored).then_some((marker, marker.offset?))
    }

    /// Whether the marker is at the transaction's END or beyond it.
    fn is_reached(&self, view: usize, transaction: &Transaction, markers: &[TransactionMarker]) -> bool {
        self.marker(view, transaction, markers).is_some_and(|(marker, offset)| {
            marker.transaction.as_ref().is_some_and(|last| transaction.id.keys().contains(&id::key(last)))
                || self.end_of(transaction).is_some_and(|end| end <= offset)
        })
    }

    fn end_of(&self, transaction: &Transaction) -> Option<i64> {
        self.indexes.get(&transaction.stream)?.find(&transaction.id)
    }

    fn give_verdicts(&self, markers: &[TransactionMarker]) {
        let (context, sample, mut reasons) = (&self.context, &self.sample, BTreeMap::new());
        for waiter @ &Waiter { view, .. } in &self.waiters {
            let (unsound, stop) = &*reasons.entry(view).or_insert_with(|| {
                (freshness::unsound_reason(context, view, sample), blocking_stop(context, view, sample))
            });
            let (is_reached, may_be_reached) = match &waiter.transaction {
                Some(transaction) => {
                    (self.is_reached(view, transaction, markers), self.may_be_reached(view, transaction))
                }
                None => (waiter.cohort().is_some_and(|key| self.cohorts[&key].has_passed), false),
            };
            waiter.tell(match (unsound, stop) {
                (None, _) if is_reached => Verdict::Holds,
                (_, Some(stop)) if unsound.is_some() || !may_be_reached => {
                    Verdict::Failed(WAIT_BLOCKED.error(&stop.text))
                }
                (Some(reason), _) | (_, Some(reason)) => Verdict::NotYet(reason.text.clone()),
                (None, None) => Verdict::NotYet(self.what_is_missing(waiter)),
            });
        }
    }

    /// Whether a view that has stopped may yet turn out to hold the transaction. This goes by the sample's markers, which
    /// were read after the halt.
    fn may_be_reached(&self, view: usize, transaction: &Transaction) -> bool {
        let markers = &self.sample.stored.transaction_markers;
        let is_searched =
            |offset| self.indexes.get(&transaction.stream).is_some_and(|index| index.has_searched(offset));
        self.is_reached(view, transaction, markers)
            || self.marker(view, transaction, markers).is_some_and(|(_, offset)| !is_searched(offset))
    }

    fn what_is_missing(&self, waiter: &Waiter) -> String {
        let (context, sample) = (&self.context, &self.sample);
        if freshness::is_service_stopped(sample) {
            return "no replica is running".to_owned();
        }
        match &waiter.transaction {
            Some(transaction) if self.end_of(transaction).is_none() => {
                let stream = &context.streams[transaction.stream];
                match sample.topic(stream) {
                    Some(_) => format!("no END of it was found in the last {SEARCH_LIMIT} records of {}", stream.topic),
                    None => format!("the transaction topic {} does not exist", stream.topic),
                }
            }
            _ => {
                let mut inputs = freshness::inputs(context, waiter.view);
                let open = inputs.find_map(|stream| freshness::open_transaction(&context.streams[stream], sample));
                open.map_or(BEHIND.to_owned(), |error| Reason::from(&error).text)
            }
        }
    }
}

/// The halt or pause that holds the view back. A paused topic with nothing to read does so only if transactions wait
/// for it.
fn blocking_stop(context: &Context, view: usize, sample: &Sample) -> Option<Reason> {
    let is_blocking = |index: usize| {
        let stream = &context.streams[index];
        let is_read = |ends| freshness::has_reached(context, sample, &ends);
        let ends = sample.kafka.as_ref().and_then(|kafka| freshness::ends(context, kafka, index));
        let checkpoints = sample.stored.of(stream);
        checkpoints.iter().any(|at| at.halt.is_some())
            || (checkpoints.iter().any(|at| at.paused) && (sample.is_backfilling(stream) || !ends.is_some_and(is_read)))
    };
    let mut inputs = freshness::inputs(context, view);
    freshness::stop_reason(context, view, sample)
        .filter(|_| !context.transactions_of_view(view).is_empty() || inputs.any(is_blocking))
}
