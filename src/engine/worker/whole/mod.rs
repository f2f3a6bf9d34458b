//! Applies the records of sources that have a `transactionTopic`, so that views show only states that the source had.
//!
//! Such a source's records are not offered to the scheduler. `staging` takes them in the order of their transactions,
//! and a *step* commits some whole transactions: rows, documents, checkpoints and markers together. A transaction that
//! is too large for that, or fails in it, is *admitted* instead. The source is marked as open, which makes its views
//! wait, and ordinary batches apply the records, with all their remedies. Then the source is closed, and `views` has
//! its views catch up before the next transaction.
//!
//! `source` chooses each `Task`, this file turns it into a job, and `commit` runs the job. `waits` gives up on a
//! transaction that stays incomplete.

mod commit;
mod realignment;
mod source;
mod staging;
mod views;
mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::control::Control;
use super::inbox::Inbox;
use super::lanes::Job;
use super::partitions::{Claim, Partitions, State};
use crate::base::error::{Attempt, Error, Fault};
use crate::base::telemetry::metrics;
use crate::kafka::Partition;
use crate::projection::stage::{Context, Feeds, PartitionBatch};
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::evidence::Fingerprint;
use crate::store::formats::transactions::{Admission, Ended, Sequence};
use crate::view::Buildable;
pub use commit::{Commit, Task};
use realignment::Realignment;
use source::{Source, sequence_of};
use views::{Committed, Sources, Views};

/// A realignment reads this many records from the end of the transaction topic, for the ids of events in flight.
const REALIGNMENT_RECORDS: i64 = 10_000;
/// After this many conflicts in a row, a commit counts as too large: MongoDB may be aborting it for its length.
const MAX_CONFLICTS: u32 = 5;

/// How long a record may take to arrive in Kafka after one that the connector sent at the same time.
fn settling(context: &Context) -> Duration {
    context.deps.tuning.grace / 5
}

/// The worker's state that this module works on.
pub struct Desk<'a> {
    pub control: &'a mut Control,
    pub partitions: &'a mut Partitions,
    pub inbox: &'a mut Inbox,
    pub outage: &'a mut Option<Error>,
}

impl Desk<'_> {
    fn part(&self, partition: &Partition) -> Option<&PartitionBatch> {
        Some(&self.partitions.slots.get(partition)?.claim()?.part)
    }

    fn last(&self, log: &Partition) -> Option<Ended> {
        self.part(log)?.checkpoint.sequence.as_ref()?.last.clone()
    }

    /// Adds a partition to the job. Its claim must be at hand.
    fn lend<'a>(&mut self, job: &'a mut Job, partition: &Partition) -> &'a mut Claim {
        let claim = self.partitions.slots.get_mut(partition).and_then(|slot| slot.lend());
        let mut claim = claim.expect("a task is chosen from partitions that are ready, and started while no job runs");
        let part = &mut claim.part;
        (part.is_background, part.is_retry, part.is_to_blame) = (false, false, false);
        part.next = part.checkpoint.position;
        &mut job.shares.push_mut((partition.clone(), claim)).1
    }
}

pub struct Transactions {
    context: Arc<Context>,
    sources: Vec<Source>,
    committed: Sources,
    /// The streams of the transaction topics whose sources are waiting for a realignment. Those count as open.
    moved: BTreeSet<usize>,
    views: Views,
    /// The source to ask first.
    turn: usize,
    /// Set once the views have failed to catch up together, so that each gets an attempt of its own.
    is_one_by_one: bool,
    /// The views that have failed to catch up in one commit.
    split: BTreeSet<usize>,
    conflicts: u32,
}

impl Transactions {
    pub fn new(context: Arc<Context>) -> Self {
        let sources = context.transaction_streams().enumerate().map(|(index, it)| Source::new(&context, index, it));
        Self {
            sources: sources.collect(),
            committed: Sources::new(),
            moved: BTreeSet::new(),
            views: Views::new(&context),
            turn: 0,
            is_one_by_one: false,
            split: BTreeSet::new(),
            conflicts: 0,
            context,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    /// Call when partitions of this stream have been taken over.
    pub fn took_over(&mut self, stream: usize) {
        self.views.forget();
        self.sources.iter_mut().filter(|source| source.stream == stream).for_each(|source| source.realignment = None);
    }

    /// Call when the inbox is dropped.
    pub fn disconnect(&mut self) {
        self.sources.iter_mut().for_each(|source| source.staging = None);
    }

    /// Learns from the stored checkpoints what the claims cannot tell, since a stopped partition has none.
    pub fn watch(&mut self, partitions: &Partitions, stored: &[Checkpoint]) {
        self.moved.clear();
        for Source { stream, log, projections, .. } in &self.sources {
            let name = &self.context.streams[*stream].name;
            let is_read = |at: &&Checkpoint| {
                let mut own = projections.iter().map(|&index| &self.context.streams[index]);
                own.any(|it| {
                    it.name == at.stream && partitions.slots.contains_key(&Partition::new(&it.topic, at.partition))
                })
            };
            self.moved.extend(stored.iter().filter(is_read).any(Checkpoint::has_left_admission).then_some(*stream));
            let own = stored.iter().find(|checkpoint| checkpoint.stream == *name && checkpoint.partition == 0);
            if partitions.slots.get(log).is_none_or(|slot| matches!(slot.state, State::Stopped { .. })) {
                self.committed.remove(stream);
                self.committed.extend(own.map(|checkpoint| (*stream, Committed::of(checkpoint))));
            }
        }
    }

    /// Stages what has been fetched, even while a job runs. It must be called between closing a queue and opening it.
    pub async fn stage(&mut self, desk: &mut Desk<'_>) {
        self.views.observe(desk.partitions);
        for source in &mut self.sources {
            match desk.partitions.slots.get(&source.log) {
                Some(slot) => self.committed.extend(slot.checkpoint().map(|it| (source.stream, Committed::of(it)))),
                None if self.committed.contains_key(&source.stream) => {}
                None => source.admit_without_log(&self.context, desk.partitions, desk.inbox).await,
            }
            if let Some(committed) = self.committed.get_mut(&source.stream) {
                committed.is_open |= self.moved.contains(&source.stream);
            }
            *desk.outage = source.stage(&self.context, desk.partitions, desk.inbox).await.or(desk.outage.take());
        }
    }

    /// Whether an ordinary job must not be given this stream's work now.
    pub fn withholds(&self, stream: usize) -> bool {
        match self.context.streams[stream].feeds {
            Feeds::Projection(_) => false,
            Feeds::View { index, .. } => self.views.is_withheld(&self.context, index, &self.committed),
            Feeds::Transactions(_) => true,
        }
    }

    /// Keeps an ordinary job from building a view that must wait, or from backfilling one that is called whole.
    pub fn restrict(&self, job: &mut Job) {
        let (context, views) = (&self.context, &self.views);
        job.views.retain(|view, _| !views.is_behind(*view) && !views.is_withheld(context, *view, &self.committed));
        job.far_behind.retain(|(view, _)| !views.is_called_whole(context, *view));
    }

    /// What to commit next. Call it only while this replica has taken over every partition, and no job runs alone.
    /// The sources in `lulled` are left alone.
    pub async fn review(&mut self, desk: &mut Desk<'_>, lulled: &BTreeSet<usize>) -> Attempt<Option<Task>> {
        let (context, committed) = (&*self.context, &self.committed);
        self.views.settle(context, desk.control.session.as_mut(), committed).await?;
        let catching_up = self.views.catching_up(context, committed);
        self.is_one_by_one &= !catching_up.is_empty();
        self.split.retain(|view| catching_up.contains(view));
        if !self.views.changed_markers(context, committed, (&BTreeSet::new(), &self.split)).is_empty() {
            return Ok(Some(Task::Mark(self.split.clone())));
        }
        let together = self.views.for_one_commit(context, committed, self.is_one_by_one);
        if !together.is_empty() {
            return Ok(Some(Task::CatchUp(together)));
        }
        for index in (0..self.sources.len()).map(|place| (place + self.turn) % self.sources.len()).collect::<Vec<_>>() {
            let (source, views) = (&mut self.sources[index], &self.views);
            let own = views.of_source(source.stream);
            if source.projections.iter().all(|projection| !lulled.contains(projection))
                && !catching_up.iter().any(|view| own.contains(view))
                && let Some(task) = source.review(desk).await?
            {
                return Ok(Some(task));
            }
        }
        Ok(None)
    }

    /// Makes the job for a task that `review` has just given. No job may be running, and the tenure must be at hand.
    pub async fn prepare(&mut self, desk: &mut Desk<'_>, task: Task) -> Attempt<Job> {
        let (mut job, mut committed, none) = (Job::default(), self.committed.clone(), BTreeSet::new());
        let (mut checkpoints, mut spared) = (Vec::new(), BTreeSet::new());
        match &task {
            Task::Mark(_) => {}
            Task::CatchUp(views) => {
                job.views = self.buildable(desk.partitions, views);
                for &view in views {
                    let topic = &self.context.streams[self.context.triggers_of(view)].topic;
                    for partition in Partition::all(topic, self.context.trigger_partitions(view)) {
                        desk.inbox.close(&partition)?;
                        checkpoints.push(desk.lend(&mut job, &partition).part.checkpoint.clone());
                    }
                }
                let readers = self.context.pipeline.views.iter().enumerate();
                let readers = readers.filter(|(index, it)| !views.contains(index) && !it.upstream.is_disjoint(views));
                self.views.fall_behind(&readers.map(|(index, _)| index).collect());
            }
            Task::Step { source, .. } | Task::Admit { source } | Task::Realign { source } | Task::Close { source } => {
                let (own, is_step) = (&mut self.sources[*source], matches!(task, Task::Step { .. }));
                checkpoints = match task {
                    Task::Realign { .. } => realign(own, desk, &mut job).await?,
                    _ => take_staged(own, desk, &mut job, &task),
                };
                committed.insert(own.stream, Committed::of(&checkpoints[0]));
                let (context, mut affected) = (&*self.context, self.views.of_source(own.stream));
                self.turn = source + 1;
                if is_step {
                    let changed = BTreeSet::from_iter(job.shares[1..].iter().map(|(_, claim)| claim.part.stream));
                    affected.retain(|&view| !context.pipeline.views[view].projections.is_disjoint(&changed));
                    let current = affected.extract_if(.., |&view| self.views.is_current(context, view, &committed));
                    job.views = self.buildable(desk.partitions, &current.collect());
                    spared.extend(affected.iter().filter(|view| self.views.awaits_backfill(**view)));
                }
                self.views.fall_behind(&affected);
            }
        }
        let views = match &task {
            Task::CatchUp(built) => (built, &none),
            Task::Mark(split) => (&none, split),
            _ => (&none, &none),
        };
        let markers = self.views.changed_markers(&self.context, &committed, views);
        Ok(Job { whole: Some(Commit { task, checkpoints, markers, spared }), ..job })
    }

    fn buildable(&self, partitions: &mut Partitions, views: &BTreeSet<usize>) -> BTreeMap<usize, Buildable> {
        let buildable = |&view: &usize| Some((view, super::jobs::buildable(&self.context, partitions, view)?));
        views.iter().filter_map(buildable).collect()
    }

    pub fn succeeded(&mut self, commit: Commit) {
        self.conflicts = 0;
        self.views.stored(commit.markers);
        match commit.task {
            Task::Step { source, .. } | Task::Admit { source } => {
                let most = &mut self.sources[source].max_units;
                *most = most.saturating_mul(2).max(1);
            }
            Task::Realign { source } => {
                self.moved.remove(&self.sources[source].stream);
                self.sources[source].realignment = Some(Realignment::new())
            }
            Task::Close { .. } => {}
            Task::CatchUp(views) => self.views.caught_up(&views),
            Task::Mark(_) => self.split.clear(),
        }
    }

    /// Call before the job's own records go back to the inbox.
    pub fn failed(&mut self, inbox: &mut Inbox, task: Task, fault: &Fault) {
        tracing::debug!("{task:?} has failed: {}", fault.clone().into_error().message);
        self.conflicts = if *fault == Fault::Conflict { self.conflicts + 1 } else { 0 };
        let is_own_fault = super::failure::is_about_the_work(fault) || self.conflicts >= MAX_CONFLICTS;
        self.views.forget();
        match task {
            Task::Step { source, units } => {
                let source = &mut self.sources[source];
                source.unstage(inbox);
                source.max_units = if is_own_fault { units / 2 } else { source.max_units };
            }
            Task::CatchUp(views) if is_own_fault => {
                let whole = self.context.pipeline.whole_views().filter(|(index, _)| views.contains(index));
                if let [(_, view)] = Vec::from_iter(whole)[..] {
                    metrics::split_transaction(&view.name, u64::from(*fault == Fault::TooLarge));
                    self.split.extend(views);
                }
                self.is_one_by_one = true;
            }
            _ => {}
        }
    }
}

/// Lends the partitions that the source's cut moves, the transaction topic first. Returns the checkpoints that are
/// written as they are: that topic's, and in an admission all the others.
fn take_staged(source: &mut Source, desk: &mut Desk<'_>, job: &mut Job, task: &Task) -> Vec<Checkpoint> {
    let (is_step, is_open) = (matches!(task, Task::Step { .. }), matches!(task, Task::Admit { .. }));
    let log = &mut desk.lend(job, &source.log).part;
    let (mut sequence, mut checkpoints) = (sequence_of(&log.checkpoint), vec![log.checkpoint.clone()]);
    if let Some(staging) = &mut source.staging {
        if staging.cut.is_none() {
            staging.cut_here(&source.sequencer.sequence);
        }
        sequence = staging.take_cut().map_or(sequence, |cut| cut.sequence);
        if let Some((records, _, next)) = staging.log.split_off_cut() {
            checkpoints[0].last = records.last().map(Fingerprint::of).or(checkpoints[0].last);
            checkpoints[0].advance(next);
            checkpoints[0].admit(next);
            (log.records, log.next) = (records, next);
        }
        let cuts = staging.inputs.iter_mut().filter_map(|it| Some((it.partition.clone(), it.split_off_cut()?)));
        let cuts = Vec::from_iter(cuts);
        if !is_step {
            source.unstage(desk.inbox);
        }
        for (partition, (records, staged, next)) in cuts {
            let end = desk.inbox.queues.get(&partition).map_or(next, |queue| queue.end);
            let part = &mut desk.lend(job, &partition).part;
            if is_step {
                (part.records, part.staged, part.next, part.end) = (records, Some(staged), next, end);
            } else {
                desk.inbox.put_back(&partition, records, part.checkpoint.position);
                checkpoints.push_mut(part.checkpoint.clone()).admit(next);
            }
        }
    }
    checkpoints[0].sequence = Some(Sequence { is_open, topics: source.topics, ..sequence }.into());
    checkpoints
}

/// Lends all the source's partitions. Returns their checkpoints with all their records admitted, after that of the
/// transaction topic, which moves near its end.
async fn realign(source: &Source, desk: &mut Desk<'_>, job: &mut Job) -> Attempt<Vec<Checkpoint>> {
    let (broker, inputs) = (desk.control.context.deps.broker.clone(), source.inputs(desk.partitions));
    let log = broker.bounds(vec![source.log.clone()]).await?.remove(&source.log).ok_or(Fault::TopicChanged)?;
    let ends = broker.high_watermarks(inputs.clone()).await?;
    desk.inbox.close(&source.log)?;
    let mut first = desk.lend(job, &source.log).part.checkpoint.clone();
    let (position, mut sequence) = (first.offset.max(log.end - REALIGNMENT_RECORDS), sequence_of(&first));
    if position > first.offset {
        (first.last, sequence.begun) = (None, None);
    }
    first.reset(position);
    first.admit(position);
    (sequence.ordinals, sequence.awaited, sequence.topics) = (Vec::new(), None, source.topics);
    first.sequence = Some(Sequence { is_open: true, is_realigning: true, has_loose_rows: false, ..sequence }.into());
    let admitted = |partition: &Partition| {
        let at = &desk.lend(job, partition).part.checkpoint;
        let until = ends.get(partition).copied().unwrap_or(0).max(at.admitted());
        let admission = Admission { until, unlabelled_until: until, ..at.admission.clone().unwrap_or_default() };
        Checkpoint { admission: Some(admission), ..at.clone() }
    };
    Ok([first].into_iter().chain(inputs.iter().map(admitted)).collect())
}
