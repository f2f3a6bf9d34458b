//! Watches the whole pipeline and writes the freshness markers. Every replica runs a monitor, separately from its
//! workers, so lag, halts and freshness stay current while a topic is paused or a server is unreachable.
//!
//! Start at `Monitor::tick`. It reads a `sample` and checks the `sources`, from which `freshness` computes the markers.
//! `read_progress` chooses steps to take, and `status`, `progress`, `swap` and `gauges` report the state.

pub mod freshness;
pub mod gauges;
pub mod progress;
mod read_progress;
pub mod sample;
mod shutdown;
pub mod sources;
pub mod status;
pub mod swap;

use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use tokio::time::Instant;

use crate::base::clock::millis_between;
use crate::base::error::{
    Action, Attempt, Error, Fault, KAFKA_UNREACHABLE, MONGODB_UNREACHABLE, RELOADING, Result, SUPERSEDED,
};
use crate::base::telemetry::{self, KafkaLocation, metrics};
use crate::engine::completeness::steps::{self, Step};
use crate::projection::columns;
use crate::projection::stage::Context;
use crate::store::formats::audit::Trail;
use crate::store::formats::marker::{self, Marker, Reason};
use crate::store::formats::registration::PIPELINES;
use freshness::Probes;
use read_progress::ReadProgress;
use sample::{BrokerState, Sample, StoreState};
use status::Status;

/// A server that takes longer than this to answer counts as unreachable.
const SERVER_TIMEOUT: Duration = Duration::from_secs(12);
/// A step's transaction races with busy workers. If it loses every time, the next tick retries it.
const STEP_RETRIES: ConstantBuilder = ConstantBuilder::new().with_delay(Duration::from_millis(10)).with_max_times(9);
/// A tick begins no more steps after this long, so that the markers are kept current.
const STEP_TIME_LIMIT: Duration = Duration::from_secs(4);
/// The pause between ticks. It grows with the partitions, so that a large pipeline costs little more than a small one.
const INTERVAL: Duration = Duration::from_millis(500);
const INTERVAL_PER_PARTITION: Duration = Duration::from_millis(5);
const MAX_INTERVAL: Duration = Duration::from_secs(2);
/// A probe can need a tick for each level of a chain of views. The ticks are made short enough to fit in this time.
const PROBE_TIME: Duration = Duration::from_secs(4);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// An unchanged marker is written again after this many milliseconds, to show that it is still being checked.
const RECHECK_AFTER: i64 = 5_000;

pub struct Monitor {
    context: Arc<Context>,
    /// The latest state of MongoDB and of Kafka. The two differ in age while one server is unreachable.
    sample: Sample,
    probes: Vec<Probes>,
    read_progress: ReadProgress,
    /// By view: whether it was being backfilled at the last tick.
    building: Vec<bool>,
    /// The problems that have been logged and still hold, as error code and topic.
    logged_problems: Vec<(&'static str, String)>,
    /// The warnings that applied at the last tick.
    logged_warnings: Vec<Error>,
    /// The error from each server that did not answer last time: MongoDB, then Kafka.
    outages: [Option<Error>; 2],
    heartbeat_due: Instant,
    /// When another replica was last seen to have written a marker.
    peer_seen_at: Option<Instant>,
}

/// What a tick writes.
#[derive(Default)]
struct Writes {
    /// Each new marker comes after the stored marker that it replaces.
    markers: Vec<(Option<Marker>, Marker)>,
    reached: Option<Vec<(String, bson::DateTime)>>,
    /// `steps` and `new_topics` are by stream.
    steps: Vec<(usize, Step)>,
    new_topics: Vec<(usize, Vec<String>)>,
}

/// Stops waiting after `SERVER_TIMEOUT` but lets the future run on, so that a slow server still finishes its writes.
async fn with_timeout<T: Send + 'static>(
    work: impl Future<Output = Attempt<T>> + Send + 'static,
    silence: Error,
) -> Attempt<T> {
    let answer = tokio::time::timeout(SERVER_TIMEOUT, tokio::spawn(work)).await;
    answer.ok().and_then(Result::ok).unwrap_or(Err(silence.into()))
}

impl Monitor {
    pub fn new(context: Arc<Context>) -> Self {
        let probes = context.pipeline.views.iter().map(|_| Probes::default()).collect();
        let building = vec![false; context.pipeline.views.len()];
        Self {
            context,
            sample: Sample::default(),
            probes,
            read_progress: ReadProgress::default(),
            building,
            logged_problems: Vec::new(),
            logged_warnings: Vec::new(),
            peer_seen_at: None,
            outages: [None, None],
            heartbeat_due: Instant::now(),
        }
    }

    pub fn status(&self) -> Status {
        let mut status = Status::new(&self.context, &self.sample);
        status.other_problems.extend(self.read_progress.stuck(&self.context, &self.sample));
        status
    }

    pub fn sample(&self) -> &Sample {
        &self.sample
    }

    pub fn interval(&self) -> Duration {
        let partitions = self.sample.kafka.as_ref().map_or(0, |kafka| kafka.bounds.len());
        let levels = self.context.pipeline.views.iter().map(|view| view.depth as u32).max().unwrap_or(1) + 1;
        (INTERVAL_PER_PARTITION * partitions as u32).clamp(INTERVAL, MAX_INTERVAL).min(PROBE_TIME / levels.min(40))
    }

    /// Sets or clears the error that keeps this replica from doing any work.
    pub fn set_obstacle(&mut self, obstacle: Option<Error>) {
        self.sample.obstacle = obstacle;
    }

    pub fn outages(&self) -> impl Iterator<Item = &Error> {
        self.outages.iter().flatten()
    }

    /// Whether Kafka has been seen with every trigger topic in place.
    pub fn has_seen_kafka(&self) -> bool {
        self.sample.kafka.is_some()
    }

    /// Samples MongoDB and Kafka, updates the markers, and takes any steps that are due. An outage is no error.
    pub async fn tick(&mut self) -> Result<()> {
        let has_store = self.refresh_store_state().await?;
        let (context, mut sample) = (self.context.clone(), self.sample.clone());
        let look = async move {
            let at = if has_store { sample.stored.now } else { sample.stored.time() };
            let kafka = BrokerState::read_or_create_topics(&context, at).await?;
            let source_facts = std::mem::take(&mut sample.source_facts).check_heartbeats(&context, &kafka).await?;
            sample.kafka = Some(kafka);
            let source_facts =
                if has_store { source_facts.fetch_missing(&context, &sample).await? } else { source_facts };
            Ok((sample.kafka, source_facts))
        };
        let seen = with_timeout(look, KAFKA_UNREACHABLE.error("Kafka does not answer")).await;
        let seen = self.note_outcome(1, "kafka", seen)?;
        let has_kafka = seen.is_some();
        if let Some((kafka, source_facts)) = seen {
            (self.sample.kafka, self.sample.source_facts) = (kafka, source_facts);
        }
        if !has_store {
            return Ok(());
        }
        self.sample.judge(&self.context);
        self.report_warnings();

        let mut writes = Writes::default();
        if has_kafka {
            self.report_builds();
            self.report_problems();
            writes.steps = self.read_progress.advance(&self.context, &self.sample);
            if let Some(kafka) = &self.sample.kafka {
                let all = self.context.streams.iter().map(|stream| kafka.new_topics_of(stream).to_vec());
                writes.new_topics = all.enumerate().filter(|(_, topics)| !topics.is_empty()).collect();
            }
        }
        if Instant::now() >= self.heartbeat_due {
            // Due on every tick until Kafka has been seen, so that such a heartbeat is stored before any worker starts.
            self.heartbeat_due = Instant::now() + HEARTBEAT_INTERVAL * u32::from(self.has_seen_kafka());
            writes.reached = Some(self.read_progress.reached(&self.context, &self.sample));
        }
        writes.markers = self.update_markers(has_kafka);
        let write = write_store(self.context.clone(), self.sample.clone(), writes);
        let written = with_timeout(write, MONGODB_UNREACHABLE.error("MongoDB does not confirm writes")).await;
        self.note_outcome(0, "mongodb", written).map(drop)
    }

    /// Reads MongoDB's part of the sample. Returns whether MongoDB answered.
    async fn refresh_store_state(&mut self) -> Result<bool> {
        let silence = MONGODB_UNREACHABLE.error("MongoDB does not answer");
        let stored = with_timeout(read_store(self.context.clone(), self.sample.stored.audit.clone()), silence).await;
        let Some(stored) = self.note_outcome(0, "mongodb", stored)? else { return Ok(false) };
        let known = &self.sample.stored.markers;
        if stored.markers.iter().any(|(view, marker)| known.get(view).is_some_and(|known| known.token != marker.token))
        {
            self.peer_seen_at = Some(Instant::now());
        }
        self.sample.stored = stored;
        Ok(true)
    }

    /// Logs each warning when it begins.
    fn report_warnings(&mut self) {
        let warnings = columns::warnings(&self.context.pipeline, &self.sample.stored.catalogues);
        for new in warnings.iter().filter(|warning| !self.logged_warnings.contains(warning)) {
            telemetry::report(new, None);
        }
        self.logged_warnings = warnings;
    }

    /// Logs an incomplete projection or a silent source once. A reload is logged by the replica that begins it.
    fn report_problems(&mut self) {
        let (context, sample) = (&self.context, &self.sample);
        let streams = context.streams.iter().enumerate();
        let problems = streams.filter_map(|(index, stream)| Some((sample.problem(index)?, &stream.topic)));
        let sources = context.pipeline.spec.sources.iter();
        let silences =
            sources.filter_map(|source| sample.source_facts.silence(source).zip(source.heartbeat_topic.as_ref()));
        let logged_problems = std::mem::take(&mut self.logged_problems);
        let is_logged_here = |error: &Error| error.code.action == Action::NotUpToDate && !error.is(RELOADING);
        for (error, topic) in problems.chain(silences).filter(|(error, _)| is_logged_here(error)) {
            let doubt = (error.code.id, topic.clone());
            if !logged_problems.contains(&doubt) {
                telemetry::report(error, KafkaLocation::topic(topic));
            }
            self.logged_problems.push(doubt);
        }
    }

    /// Logs the end of each load, rebuild or other backfill that lasted long enough to be seen.
    fn report_builds(&mut self) {
        for (index, _) in self.context.pipeline.whole_views() {
            let (stream, building) =
                (&self.context.streams[self.context.triggers_of(index)], &mut self.building[index]);
            if std::mem::replace(building, self.sample.is_backfilling(stream)) && !*building {
                tracing::info!(view = stream.name, "every document of the view is built");
            }
        }
    }

    /// Records whether a server answered.
    fn note_outcome<T>(&mut self, index: usize, server: &str, outcome: Attempt<T>) -> Result<Option<T>> {
        let (value, outage) = match outcome {
            Ok(value) => (Some(value), None),
            Err(Fault::Failed(error)) if error.code.action != Action::Wait || error.is(SUPERSEDED) => {
                return Err(error);
            }
            Err(Fault::Failed(outage)) => (None, Some(outage)),
            // A topic was created or deleted during the read.
            Err(_) => (None, None),
        };
        match (&outage, &self.outages[index]) {
            (Some(outage), _) => telemetry::report(outage, None),
            (None, Some(_)) => tracing::info!(server, "the server is back"),
            (None, None) => {}
        }
        metrics::dependency(server, outage.is_none());
        self.outages[index] = outage;
        Ok(value)
    }

    /// Computes each view's marker. Returns the markers to write, each after the stored marker that it replaces.
    fn update_markers(&mut self, has_kafka: bool) -> Vec<(Option<Marker>, Marker)> {
        let (context, now, mut changed) = (&self.context, self.sample.stored.now, Vec::new());
        for (index, view) in context.pipeline.whole_views() {
            let (sample, probes) = (&self.sample, &mut self.probes[index]);
            let proven = match freshness::doubt(context, index, sample) {
                Some(_) => {
                    *probes = Probes::default();
                    None
                }
                None => has_kafka.then(|| probes.advance(context, index, sample)).flatten(),
            };
            let stored = sample.stored.markers.get(&view.name).cloned();
            let fresh_as_of = proven.max(sample.stored.fresh_as_of(&view.name));
            // The stored reason may have arisen after `freshAsOf`, so it stays until a probe succeeds again.
            let unproven = || match &stored {
                _ if proven.is_some() => None,
                Some(stored) => stored.why(),
                None => Some("the view has not yet caught up with its sources".into()),
            };
            let reason = (self.outages[1].as_ref())
                .map(|outage| Reason { code: Some(outage.code.id.to_owned()), ..outage.code.title.into() })
                .or_else(|| freshness::not_fresh_reason(context, index, sample))
                .or_else(|| freshness::delay(context, index, sample, fresh_as_of))
                .or_else(unproven);
            let skipped_rows = sample.stored.skipped_rows_of_view(context, index);
            let transactions = freshness::last_transactions(context, index, sample);
            let is_known = |stored: &Marker| {
                (stored.why(), stored.fresh_as_of, stored.skipped_rows) == (reason.clone(), fresh_as_of, skipped_rows)
                    && stored.transactions == transactions
                    && (0..RECHECK_AFTER).contains(&millis_between(stored.checked_at, now))
            };
            if !stored.as_ref().is_some_and(is_known) {
                let marker = Marker { transactions, ..Marker::new(&view.name, reason, fresh_as_of, skipped_rows, now) };
                self.sample.stored.markers.insert(view.name.clone(), marker.clone());
                changed.push((stored, marker));
            }
        }
        changed
    }
}

/// Fails with `SUPERSEDED` unless the context is still of the current generation.
pub async fn read_store(context: Arc<Context>, audit: Trail) -> Attempt<StoreState> {
    let stored = StoreState::read(&context, audit).await?;
    // Check after reading the markers: a newer generation changes their tokens in the commit that makes it current.
    context.registration.check_current(context.deps.store.session().await?.as_mut()).await?;
    if stored.identities.get(PIPELINES) != Some(&context.database) {
        return Err(SUPERSEDED.error("the database has been restored, so this replica starts afresh").into());
    }
    Ok(stored)
}

async fn write_store(context: Arc<Context>, sample: Sample, writes: Writes) -> Attempt<()> {
    let mut session = context.deps.store.session().await?;
    ignore_lost_race(marker::save(session.as_mut(), &writes.markers).await)?;
    if let Some(reached) = writes.reached {
        let (last, now) = (sample.stored.heartbeat.as_ref(), sample.stored.now);
        ignore_lost_race(marker::beat(session.as_mut(), context.name(), last, now, reached).await)?;
    }
    let deadline = Instant::now() + STEP_TIME_LIMIT;
    for (stream, step) in writes.steps.iter().take_while(|_| Instant::now() < deadline) {
        with_retries(|| steps::take(&context, &sample, &context.streams[*stream], step)).await?;
    }
    for (stream, topics) in &writes.new_topics {
        with_retries(|| context.add_to_union(&context.streams[*stream], topics.clone())).await?;
    }
    Ok(())
}

async fn with_retries<F: Future<Output = Attempt<()>>>(attempt: impl Fn() -> F) -> Attempt<()> {
    ignore_lost_race(attempt.retry(STEP_RETRIES).when(Fault::is_retryable).await)
}

/// Losing a race to another replica's write counts as success.
fn ignore_lost_race(outcome: Attempt<()>) -> Attempt<()> {
    if outcome.as_ref().is_err_and(Fault::is_retryable) { Ok(()) } else { outcome }
}
