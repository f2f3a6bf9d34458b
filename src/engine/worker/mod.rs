//! A replica's worker: fetches the records of its partitions, has them applied in MongoDB transactions that also write
//! the checkpoints, and then commits the offsets to Kafka. After a fault that leaves a partition's state in doubt, the
//! worker drops what it knows of the partition and starts again from the stored checkpoint.
//!
//! Read `Worker::work` first. Each part that it uses has its own file and state:
//!
//! ```text
//! ownership --> partitions --> inbox --> jobs, scheduler --> lanes --> outcome, failure
//! ```
//!
//! `control` takes partitions over and halts them, with `start_offset` and `save_start`. `continuity` detects a
//! recreated or restored topic, and `bulk_load` spares a large backlog its triggers. `whole` makes the jobs of
//! sources that have a transaction topic.

mod bulk_load;
mod continuity;
mod control;
mod failure;
mod inbox;
mod jobs;
mod lanes;
mod outcome;
mod ownership;
mod partitions;
pub mod save_start;
mod scheduler;
pub mod start_offset;
mod whole;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::base::error::{Action, Attempt, Error, Fault, Result, SUPERSEDED};
use crate::base::pulse::Pulse;
use crate::base::telemetry;
use crate::engine::switcher::LULL;
use crate::kafka::Group;
use crate::projection::stage::Context;
use crate::store::formats::checkpoint;
use continuity::TopicIds;
use control::Control;
pub use failure::ERROR_PATIENCE;
use inbox::Inbox;
use jobs::Lag;
use lanes::Lanes;
use ownership::Ownership;
use partitions::Partitions;
use scheduler::{Offer, Scheduler};
use whole::{Desk, Transactions};

/// How often the stored checkpoints are read, to notice a pause, a halt elsewhere, an operator's request or a restore.
/// It grows with the checkpoints, so that a large pipeline costs little more than a small one.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);
const WATCH_INTERVAL_PER_CHECKPOINT: Duration = Duration::from_millis(5);
const MAX_WATCH_INTERVAL: Duration = Duration::from_secs(2);
/// How long the worker waits for records, or for a job to end, before it looks at what has become due.
const WAIT: Duration = Duration::from_millis(100);
/// After this long without a job, the worker waits until the next reading of the checkpoints, but at most `IDLE_WAIT`.
const IDLE_AFTER: Duration = Duration::from_secs(2);
const IDLE_WAIT: Duration = Duration::from_millis(500);
/// The waits between attempts during an outage.
const OUTAGE_RETRY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(2))
    .without_max_times();

pub struct Worker {
    context: Arc<Context>,
    group: Arc<dyn Group>,
    pulse: Pulse,
    ownership: Ownership,
    partitions: Partitions,
    scheduler: Scheduler,
    transactions: Transactions,
    /// Whether the last job came from `transactions`. Their jobs and the scheduler's take turns.
    was_whole: bool,
    connections: Option<Connections>,
    watch_due: Instant,
    /// The last request for a lull that was seen, and when that lull ends. See `switcher`.
    lull: (Option<i64>, Instant),
    /// When a job last ended.
    busy_at: Instant,
    /// An outage that has held up one partition during this turn.
    outage: Option<Error>,
}

/// Dropped and opened again whenever a turn fails.
struct Connections {
    control: Control,
    inbox: Inbox,
    topic_ids: TopicIds,
    lanes: Lanes,
}

impl Worker {
    pub fn new(context: Arc<Context>, group: Arc<dyn Group>, pulse: Pulse) -> Self {
        Self {
            group: context.unions.group(group),
            pulse,
            ownership: Ownership::new(context.clone()),
            partitions: Partitions::default(),
            scheduler: Scheduler::new(&context.deps.tuning),
            transactions: Transactions::new(context.clone()),
            was_whole: false,
            connections: None,
            watch_due: Instant::now(),
            lull: (context.registration.lull, Instant::now()),
            busy_at: Instant::now(),
            outage: None,
            context,
        }
    }

    /// Runs until `stop`, and retries through outages. Fails on a processing error in crash mode (already logged), on
    /// an error that calls for an exit, and with `SUPERSEDED` once this replica's generation is no longer current.
    pub async fn run(mut self, stop: CancellationToken) -> Result<()> {
        let (pulse, mut delays) = (self.pulse.clone(), OUTAGE_RETRY.build());
        let run = async {
            while !stop.is_cancelled() {
                match self.turn().await {
                    Ok(outage) => {
                        outage.inspect(|outage| telemetry::report(outage, None));
                        delays = OUTAGE_RETRY.build();
                        continue;
                    }
                    Err(Fault::Failed(error)) if error.code.action != Action::Wait || error.is(SUPERSEDED) => {
                        return Err(error);
                    }
                    Err(Fault::Failed(outage)) => telemetry::report(&outage, None),
                    Err(routine) => tracing::debug!("starting again: {}", routine.into_error().message),
                }
                stop.run_until_cancelled(tokio::time::sleep(delays.next().unwrap_or_default())).await;
            }
            // If this fails, the partitions' next owners repeat a batch or a few triggers.
            let _ = self.drain().await;
            Ok(())
        };
        pulse.watch(run).await
    }

    /// Lets the running jobs end, and clears the pending keys whose triggers have been sent.
    pub async fn drain(&mut self) -> Attempt<()> {
        let Some(mut connections) = self.connections.take() else { return Ok(()) };
        while let Some(done) = connections.lanes.next().await {
            self.settle(&mut connections, done?).await?;
        }
        connections.control.clear_pending_keys(&mut self.partitions, Duration::ZERO).await
    }

    /// Runs one round of the loop, and returns any outage that only some partitions wait for. If the round fails, every
    /// partition must start again from its checkpoint.
    pub async fn turn(&mut self) -> Attempt<Option<Error>> {
        let mut connections = match self.connections.take() {
            Some(connections) => connections,
            None => self.connect().await?,
        };
        let outcome = self.work(&mut connections).await;
        if outcome.is_ok() {
            self.connections = Some(connections);
        } else {
            connections.lanes.abandon();
            self.partitions.stop_all();
            self.transactions.disconnect();
            self.ownership.resign();
            self.watch_due = Instant::now();
        }
        outcome.map(|()| self.outage.take())
    }

    async fn connect(&mut self) -> Attempt<Connections> {
        let (context, group) = (self.context.clone(), self.group.clone());
        let (session, lanes) = (context.deps.store.session().await?, Lanes::open(&context, self.pulse.clone()).await?);
        let mut inbox = Inbox::new(context.deps.broker.reader()?, context.deps.tuning.batch);
        inbox.is_merging = !self.transactions.is_empty();
        let session_ids = session.id().into_iter().chain(lanes.session_ids()).collect();
        Ok(Connections {
            control: Control { context, group, session, session_ids },
            inbox,
            topic_ids: TopicIds::default(),
            lanes,
        })
    }

    async fn work(&mut self, connections: &mut Connections) -> Attempt<()> {
        self.take_over(connections).await?;
        self.start_jobs(connections).await?;
        if Instant::now() >= self.watch_due {
            self.watch(connections).await?;
        }
        let Connections { inbox, lanes, .. } = connections;
        let wait = match self.partitions.starts.is_empty() || lanes.has_job_alone() {
            true if self.busy_at.elapsed() < IDLE_AFTER => WAIT,
            true => self.watch_due.duration_since(Instant::now()).clamp(WAIT, IDLE_WAIT),
            false => Duration::ZERO,
        };
        tokio::select! {
            biased;
            Some(done) = lanes.next() => self.settle(connections, done?).await,
            is_connected = inbox.fetch(wait) => match is_connected? {
                true => Ok(()),
                false => continuity::check_ends(&self.context, &mut self.partitions).await,
            },
        }
    }

    /// Follows the consumer group and the stored checkpoints.
    async fn watch(&mut self, Connections { control, inbox, .. }: &mut Connections) -> Attempt<()> {
        let context = &self.context;
        self.partitions.assign(context, self.ownership.assigned(self.group.as_ref()).await?);
        let revoked = inbox.queues.keys().filter(|partition| !self.partitions.slots.contains_key(partition));
        Vec::from_iter(revoked.cloned()).iter().try_for_each(|partition| inbox.close(partition))?;
        control.clear_pending_keys(&mut self.partitions, WATCH_INTERVAL).await?;

        let (session, mut stored) = (control.session.as_mut(), Vec::new());
        let lull = context.registration.lull_if_current(session).await?;
        if lull != self.lull.0 {
            self.lull = (lull, Instant::now() + LULL);
        }
        if !self.partitions.slots.is_empty() {
            stored = checkpoint::load_without_pending(session, context.name(), &context.stream_names()).await?;
        }
        self.partitions.compare(context, &stored);
        self.transactions.watch(&self.partitions, &stored);
        self.ownership.review(&self.partitions, &stored);
        let interval = WATCH_INTERVAL_PER_CHECKPOINT * stored.len() as u32;
        self.watch_due = Instant::now() + interval.clamp(WATCH_INTERVAL, MAX_WATCH_INTERVAL);
        Ok(())
    }

    /// Takes over one stream's waiting partitions. Views come first, since a bulk load needs their checkpoints.
    async fn take_over(&mut self, Connections { control, inbox, lanes, .. }: &mut Connections) -> Attempt<()> {
        // Taking over deposes the sole owner, even if that is this replica.
        let starts = (!lanes.has_job_alone()).then(|| self.partitions.starts.pop_last());
        let Some((stream, partitions)) = starts.flatten() else { return Ok(()) };
        partitions.iter().try_for_each(|partition| inbox.close(partition))?;
        match control.take_over(&mut self.partitions, stream, &partitions).await {
            Ok(false) => return Ok(()),
            // For example, another replica wrote the same topic's checkpoints at the same time.
            Err(fault) if fault.is_retryable() => self
                .partitions
                .slots
                .iter_mut()
                .filter(|(own, _)| partitions.contains(own))
                .for_each(|(_, slot)| slot.stop()),
            taken => taken.map(drop)?,
        }
        lanes.take_overs += 1;
        self.transactions.took_over(stream);
        self.ownership.resign();
        Ok(())
    }

    async fn start_jobs(&mut self, connections: &mut Connections) -> Attempt<()> {
        let (Connections { control, inbox, topic_ids, lanes }, context) = (connections, &*self.context);
        while !lanes.has_job_alone() || !self.transactions.is_empty() {
            topic_ids.confirm(context, &inbox.queues, &mut self.partitions, false).await?;
            let staged = context.pipeline.staged_views().filter(|_| Instant::now() < self.lull.1);
            let lulled = BTreeSet::from_iter(staged.flat_map(|(_, view)| &view.projections).copied());
            let is_sole = self.ownership.owns_all && self.partitions.starts.is_empty();
            let mut desk = Desk { control, partitions: &mut self.partitions, inbox, outage: &mut self.outage };
            self.transactions.stage(&mut desk).await;
            if lanes.has_job_alone() {
                break;
            }
            let task = if is_sole { self.transactions.review(&mut desk, &lulled).await? } else { None };

            let lag = Lag::of(context, &self.partitions, inbox);
            self.scheduler.wake(context.pipeline.views.len(), |view, was| lag.is_behind(context, view, was));
            let mut offers = jobs::offers(context, &mut self.partitions, inbox, &self.scheduler)?;
            offers.retain(|offer| {
                let stream = self.partitions.slots[&offer.partition].stream;
                !lulled.contains(&stream) && !self.transactions.withholds(stream)
            });
            let is_its_turn = task.is_none() || self.was_whole;
            let choice = is_its_turn.then(|| self.scheduler.choose(offers, &lanes.running, is_sole && !lag.is_backlog));
            let Some(mut choice) = choice.flatten() else {
                if let Some(task) = task.filter(|_| lanes.running.is_empty())
                    && let Some(tenure) = self.ownership.lend(control.session.as_mut(), &mut self.partitions).await?
                {
                    let mut desk = Desk { control, partitions: &mut self.partitions, inbox, outage: &mut self.outage };
                    let job = self.transactions.prepare(&mut desk, task).await?;
                    lanes.start(Offer::of_whole_transactions(), lanes::Job { tenure: Some(tenure), ..job });
                    self.was_whole = true;
                    continue;
                }
                break;
            };
            self.was_whole = false;

            let session = control.session.as_mut();
            let tenure = if choice.is_alone { self.ownership.lend(session, &mut self.partitions).await? } else { None };
            choice.is_alone = tenure.is_some();
            let queues = (&mut self.partitions, &mut *inbox);
            let mut job = jobs::prepare(context, session, queues, (&choice, self.scheduler.max_page()), &lag).await?;
            self.transactions.restrict(&mut job);
            if job.shares.is_empty() {
                tenure.into_iter().for_each(|tenure| self.ownership.keep(tenure));
            } else {
                self.ownership.clear_cache();
                lanes.start(choice.offers.swap_remove(0), lanes::Job { tenure, ..job });
            }
        }
        match lanes.running.is_empty() {
            true => Ok(()),
            false => topic_ids.confirm(context, &inbox.queues, &mut self.partitions, true).await,
        }
    }
}
