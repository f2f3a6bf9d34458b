//! The loop that both stages share: fetch a batch from the partitions that the consumer group gave this replica, apply
//! it in one MongoDB transaction with their checkpoints, then commit the offsets to Kafka. After any failure, the
//! worker drops what it knows of the partition and starts again from the stored checkpoint.
//!
//! Read `Worker::work` first, then `batch`, which applies the records. `take_over` starts a partition, with
//! `start_offset` and `save_start`. `continuity` detects a recreated or restored topic. `fairness`, `build_delay` and
//! `background` only decide when work is done.

mod background;
mod batch;
mod build_delay;
mod continuity;
mod fairness;
pub mod save_start;
pub mod start_offset;
mod take_over;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::base::error::{Action, Attempt, Fault, Result, SUPERSEDED};
use crate::base::telemetry;
use crate::kafka::{Group, Partition, Reader, number_in_kafka, slot_of};
use crate::projection::Ingest;
use crate::projection::stage::{Context, GracePeriods, Stage};
use crate::store::Session;
use crate::store::formats::audit::Overrides;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::evidence::Fingerprint;
use crate::view::Build;
use background::{BackgroundPace, Page};
use build_delay::{IngestLag, ReadState};
use fairness::Fairness;

/// How often the stored checkpoints are read, to notice a pause, a halt elsewhere, an operator's request or a restore.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);
/// How long a fetch waits for a first record.
const FETCH_WAIT: Duration = Duration::from_millis(100);
/// How soon a partition that could not be started is retried.
const START_RETRY: Duration = Duration::from_millis(500);
/// The waits between attempts during an outage.
const OUTAGE_RETRY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(2))
    .without_max_times();

/// Runs one stage, ingest or build, on a share of this replica's partitions.
pub struct Worker {
    context: Arc<Context>,
    group: Arc<dyn Group>,
    stage: Box<dyn Stage>,
    /// This stage's topics, each with its index in `Context::streams`.
    streams: BTreeMap<String, usize>,
    /// This worker's index among the stage's workers, which decides its share of the partitions.
    number: usize,
    assignments: BTreeMap<Partition, Assignment>,
    connections: Option<Connections>,
    watch_due: Instant,
    pace: BackgroundPace,
    fairness: Fairness,
    /// Shared by the replica's workers.
    ingest_lag: IngestLag,
}

/// Dropped and opened again whenever a turn fails.
struct Connections {
    session: Box<dyn Session>,
    reader: Box<dyn Reader>,
}

/// A partition that is assigned to this worker.
struct Assignment {
    stream: usize,
    /// Present while the partition is being read.
    active: Option<Active>,
    /// The earliest time to start the partition, while it is idle.
    due: Instant,
    /// The checkpoint's token after this worker last started or halted the partition. If `None`, the worker takes the
    /// partition over even though its topic is paused or halted.
    seen_token: Option<i64>,
    /// The last delay before retrying a halt.
    backoff: Option<Duration>,
    grace_periods: GracePeriods,
}

/// The state of a partition that is being read.
struct Active {
    checkpoint: Checkpoint,
    /// Set while the stored checkpoint still has pending keys that `checkpoint` has dropped: when their batch began.
    unsaved_since: Option<Instant>,
    overrides: Arc<Overrides>,
    page: Page,
    read_state: ReadState,
    /// The last record applied, until it has been fetched again and compared. See `continuity`.
    unverified_record: Option<Fingerprint>,
}

impl Active {
    fn read(&mut self, connections: &mut Connections, partition: &Partition) -> Attempt<()> {
        self.unverified_record = self.checkpoint.last;
        connections.reader.start(partition, self.checkpoint.reads_from())
    }
}

impl Assignment {
    /// Whether to start this idle partition now, given its stored checkpoint and whether its topic has halted.
    fn should_start(&self, stored: Option<&Checkpoint>, topic_halted: bool) -> bool {
        let is_due = Instant::now() >= self.due;
        match stored {
            // Retry a halt after its backoff, or at once if the token has changed, as after an operator's `resume`.
            Some(stored) if stored.halt.is_some() && self.seen_token.is_some() => {
                !stored.paused && (is_due || self.seen_token != Some(stored.token))
            }
            Some(stored) if stored.paused || topic_halted => is_due && self.seen_token != Some(stored.token),
            _ => is_due || self.backoff.is_some(),
        }
    }
}

impl Worker {
    /// Creates a replica's workers: `tuning.workers` for each stage that has topics.
    pub fn all(context: &Arc<Context>, group: &Arc<dyn Group>) -> Vec<Self> {
        let (ingest_lag, group) = (IngestLag::default(), context.unions.group(group.clone()));
        let worker = |number, is_ingest| {
            let streams = context.streams.iter().enumerate().filter(|(_, stream)| stream.is_source() == is_ingest);
            let stage: Box<dyn Stage> =
                if is_ingest { Box::new(Ingest::new(context.clone())) } else { Box::new(Build::new(context.clone())) };
            Self {
                context: context.clone(),
                group: group.clone(),
                stage,
                streams: streams.map(|(index, stream)| (stream.topic.clone(), index)).collect(),
                number,
                assignments: BTreeMap::new(),
                connections: None,
                watch_due: Instant::now(),
                pace: BackgroundPace::new(),
                fairness: Fairness::new(),
                ingest_lag: ingest_lag.clone(),
            }
        };
        let workers = (0..context.deps.tuning.workers).flat_map(|number| [worker(number, true), worker(number, false)]);
        workers.filter(|worker| !worker.streams.is_empty()).collect()
    }

    /// Runs until `stop`, and retries through outages. Fails on a processing error in crash mode (already logged), on
    /// an error that calls for an exit, and with `SUPERSEDED` once this replica's generation is no longer current.
    pub async fn run(mut self, stop: CancellationToken) -> Result<()> {
        let mut delays = OUTAGE_RETRY.build();
        while !stop.is_cancelled() {
            match self.turn().await {
                Ok(()) => {
                    delays = OUTAGE_RETRY.build();
                    continue;
                }
                Err(Fault::Failed(error)) if error.code.action != Action::Wait || error.is(SUPERSEDED) => {
                    return Err(error);
                }
                Err(Fault::Failed(outage)) => telemetry::report(&outage, None),
                Err(routine) => {
                    tracing::debug!(stage = self.stage.name(), "starting again: {}", routine.into_error().message)
                }
            }
            stop.run_until_cancelled(tokio::time::sleep(delays.next().unwrap_or_default())).await;
        }
        if let Some(mut connections) = self.connections.take() {
            // If this fails, the partition's next owner re-sends a few triggers.
            let _ = self.clear_pending_keys(&mut connections, Duration::ZERO).await;
        }
        Ok(())
    }

    /// Runs one round of the loop. If the round fails, every active partition must start again from its checkpoint.
    pub async fn turn(&mut self) -> Attempt<()> {
        let deps = &self.context.deps;
        let mut connections = match self.connections.take() {
            Some(connections) => connections,
            None => Connections { session: deps.store.session().await?, reader: deps.broker.reader()? },
        };
        match self.work(&mut connections).await {
            Ok(()) => self.connections = Some(connections),
            Err(fault) => {
                for assignment in self.assignments.values_mut().filter(|assignment| assignment.active.is_some()) {
                    (assignment.active, assignment.seen_token) = (None, None);
                }
                self.watch_due = Instant::now();
                return Err(fault);
            }
        }
        Ok(())
    }

    async fn work(&mut self, connections: &mut Connections) -> Attempt<()> {
        if Instant::now() >= self.watch_due {
            self.sync_assignments(connections)?;
            self.clear_pending_keys(connections, WATCH_INTERVAL).await?;
            self.watch_checkpoints(connections).await?;
            self.watch_due = Instant::now() + WATCH_INTERVAL;
        }
        self.delay_builds(connections)?;
        if self.has_too_many_pending_keys() {
            tokio::time::sleep(self.fetch_timeout()).await;
        } else {
            let runs = connections.reader.fetch(self.context.deps.tuning.batch, self.fetch_timeout()).await?;
            let runs = self.check_continuity(connections, runs).await?;
            let fetched = runs.iter().map(|run| run.records.len()).sum();
            self.fairness.note_fetched(&runs, self.context.deps.tuning.batch);
            self.apply_fetched(connections, runs).await?;
            self.count_ingest_lag(fetched).await;
        }
        self.rotate_partitions(connections).await?;
        self.work_in_background(connections).await
    }

    /// Updates `assignments` to this worker's share of the partitions that the consumer group gave the replica.
    fn sync_assignments(&mut self, connections: &mut Connections) -> Attempt<()> {
        let workers = self.context.deps.tuning.workers;
        let share = |partition: Partition| {
            let stream = *self.streams.get(&partition.topic)?;
            // Add the slot, or partition 0 of every topic in a union would go to the same worker.
            let place = slot_of(partition.number) + number_in_kafka(partition.number);
            ((stream + place as usize) % workers == self.number).then_some((partition, stream))
        };
        let mine: BTreeMap<_, _> = self.group.owned().into_iter().filter_map(share).collect();
        for (partition, _) in self.assignments.extract_if(.., |partition, _| !mine.contains_key(partition)) {
            connections.reader.stop(&partition)?;
        }
        let due = Instant::now();
        for (partition, stream) in mine {
            let grace_periods = GracePeriods::default();
            let new = Assignment { stream, active: None, due, seen_token: None, backoff: None, grace_periods };
            self.assignments.entry(partition).or_insert(new);
        }
        let active = self.assignments.values().flat_map(|assignment| &assignment.active);
        self.stage.retain(&active.map(|active| active.checkpoint.id.as_str()).collect());
        Ok(())
    }

    /// Removes pending keys from the stored checkpoints, if their triggers have been sent and their batch is `idle`
    /// old. A busy partition needs no such write, because its next batch saves the checkpoint anyway.
    async fn clear_pending_keys(&mut self, connections: &mut Connections, idle: Duration) -> Attempt<()> {
        let unsaved =
            self.all_active().filter(|(_, active)| active.unsaved_since.is_some_and(|since| since.elapsed() >= idle));
        let (partitions, mut checkpoints): (Vec<_>, Vec<_>) =
            unsaved.map(|(partition, active)| (partition.clone(), active.checkpoint.clone())).unzip();
        if partitions.is_empty() {
            return Ok(());
        }
        match checkpoint::clear_pending(connections.session.as_mut(), &mut checkpoints).await {
            Err(fault) if fault.is_retryable() => {
                return partitions.iter().try_for_each(|partition| self.stop(connections, partition));
            }
            saved => saved?,
        }
        for (partition, checkpoint) in partitions.iter().zip(checkpoints) {
            if let Some(active) = self.active(partition) {
                (active.checkpoint, active.unsaved_since) = (checkpoint, None);
            }
        }
        Ok(())
    }

    /// Reads the stored checkpoints, stops partitions that are fenced or whose topic has halted, and starts idle ones.
    async fn watch_checkpoints(&mut self, connections: &mut Connections) -> Attempt<()> {
        let context = self.context.clone();
        context.registration.check_current(connections.session.as_mut()).await?;
        let names: BTreeSet<_> =
            self.assignments.values().map(|assignment| context.streams[assignment.stream].name.as_str()).collect();
        let session = connections.session.as_mut();
        let stored = checkpoint::load_without_pending(session, context.name(), &Vec::from_iter(names)).await?;
        let halted: BTreeSet<_> =
            stored.iter().filter(|stored| stored.halt.is_some()).map(|stored| &stored.stream).collect();
        let stored: BTreeMap<_, _> = stored.iter().map(|stored| ((&stored.stream, stored.partition), stored)).collect();

        let mut wanted = BTreeMap::<usize, Vec<Partition>>::new();
        for (partition, assignment) in &mut self.assignments {
            let name = &context.streams[assignment.stream].name;
            let (stored, topic_halted) = (stored.get(&(name, partition.number)).copied(), halted.contains(name));
            if let Some(Active { checkpoint, .. }) = &assignment.active {
                let is_fenced = stored.is_none_or(|stored| stored.token != checkpoint.token);
                if is_fenced || topic_halted && checkpoint.halt.is_none() {
                    (assignment.active, assignment.seen_token) = (None, None);
                    connections.reader.stop(partition)?;
                }
            }
            if assignment.active.is_none() && assignment.should_start(stored, topic_halted) {
                assignment.due = Instant::now() + START_RETRY;
                assignment.seen_token = None;
                assignment.backoff = assignment.backoff.filter(|_| stored.is_some_and(|stored| stored.halt.is_some()));
                wanted.entry(assignment.stream).or_default().push(partition.clone());
            }
        }
        for (stream, partitions) in wanted {
            match self.start(connections, stream, &partitions).await {
                // For example, another worker wrote the same topic's checkpoints at the same time.
                Err(fault) if fault.is_retryable() => {
                    partitions.iter().try_for_each(|partition| self.stop(connections, partition))?
                }
                started => started?,
            }
        }
        Ok(())
    }

    /// Stops reading a partition and drops its state. The next `watch_checkpoints` starts it again, if it may be read.
    fn stop(&mut self, connections: &mut Connections, partition: &Partition) -> Attempt<()> {
        if let Some(assignment) = self.assignments.get_mut(partition) {
            (assignment.active, assignment.seen_token, assignment.due) = (None, None, Instant::now());
        }
        connections.reader.stop(partition)
    }

    /// Translates a partition to Kafka's own topic name and partition number, which differ in a union.
    fn in_kafka(&self, partition: &Partition) -> Partition {
        self.context.streams[self.streams[&partition.topic]].in_kafka(partition.number)
    }

    fn all_active(&self) -> impl Iterator<Item = (&Partition, &Active)> {
        self.assignments.iter().filter_map(|(partition, assignment)| Some((partition, assignment.active.as_ref()?)))
    }

    fn active(&mut self, partition: &Partition) -> Option<&mut Active> {
        self.assignments.get_mut(partition)?.active.as_mut()
    }
}
