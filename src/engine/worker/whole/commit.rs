//! What a lane does for a transactional source: one MongoDB transaction, as sole owner.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;

use crate::base::error::{Attempt, Fault};
use crate::engine::monitor::freshness::split_reason;
use crate::kafka::{Partition, Record, read_ranges};
use crate::projection::stage::{Context, PartitionBatch};
use crate::projection::{Documents, Ingest, walk};
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::evidence::Fingerprint;
use crate::store::formats::marker;
use crate::store::formats::pending::Pending;
use crate::store::formats::transactions::TransactionMarker;
use crate::store::formats::trigger::Trigger;
use crate::store::{Session, transaction};
use crate::view::{Buildable, Step};

/// A document may have many triggers. With more than this for each that a commit may write, none is attempted.
const TRIGGERS_PER_DOCUMENT: usize = 4;

/// `source` is an index into `Transactions::sources`.
#[derive(Debug, Clone, PartialEq)]
pub enum Task {
    /// Applies the staged transactions, rows and documents alike.
    Step { source: usize, units: usize },
    /// Makes the views wait, and lets ordinary batches apply the staged records.
    Admit { source: usize },
    /// Makes the views wait, and admits all that is in the source's topics.
    Realign { source: usize },
    /// Lets the views go on.
    Close { source: usize },
    /// Builds all the triggers of these views.
    CatchUp(BTreeSet<usize>),
    /// Only writes markers. These views are then built in batches.
    Mark(BTreeSet<usize>),
}

pub struct Commit {
    pub task: Task,
    /// What the checkpoints of the job's first shares become. Any further shares have records to apply.
    pub checkpoints: Vec<Checkpoint>,
    /// Each with whether it is stored already.
    pub markers: Vec<(TransactionMarker, bool)>,
    /// The views that need no triggers, because a backfill will follow.
    pub spared: BTreeSet<usize>,
}

struct Writer<'a> {
    context: &'a Context,
    commit: &'a Commit,
    step: Step<'a>,
    checkpoints: Vec<Checkpoint>,
}

#[async_trait]
impl Documents for Writer<'_> {
    async fn build(
        &mut self,
        session: &mut dyn Session,
        pending: Pending,
    ) -> Attempt<(BTreeSet<(usize, usize)>, Pending)> {
        // In a large step, MongoDB writes the rows on one core while the documents are built on another.
        if pending.keys.values().map(BTreeSet::len).sum::<usize>() > self.context.deps.tuning.batch.records {
            session.send_early(self.context.deps.store.as_ref()).await?;
        }
        let is_spared = |(view, _): &(usize, usize)| self.commit.spared.contains(view);
        let spared = Vec::from_iter(pending.keys.keys().copied().filter(is_spared));
        let (mut built, mut left) = self.step.build(session, pending).await?;
        built.extend(spared);
        left.keys.retain(|node, _| !is_spared(node));
        if let (Task::CatchUp(_), Some(first)) = (&self.commit.task, self.checkpoints.first_mut()) {
            // No offset tells which triggers these keys stand for.
            first.set_pending(left.to_bytes(&self.context.pipeline)?, first.position);
            first.pending_for = left.views(&self.context.pipeline);
        }
        // Other commits are fenced by their checkpoints, which a new generation stamps.
        if matches!(self.commit.task, Task::Mark(_)) {
            self.context.registration.lock_current(session).await?;
        }
        for (marker, is_stored) in &self.commit.markers {
            marker.save(session, *is_stored).await?;
            if matches!(&self.commit.task, Task::Mark(split) if !split.is_empty()) && !marker.whole {
                marker::mark_not_up_to_date(session, &[&marker.view], split_reason(&marker.source)).await?;
            }
        }
        checkpoint::save(session, &mut self.checkpoints).await?;
        Ok((built, left))
    }
}

impl Commit {
    pub async fn run(
        &self,
        context: &Context,
        (session, ingest): (&mut dyn Session, &mut Ingest),
        views: &BTreeMap<usize, Buildable>,
        parts: &mut [PartitionBatch],
    ) -> Attempt<()> {
        let (own, changes) = parts.split_at_mut(self.checkpoints.len());
        let (step, checkpoints) = (Step::whole(context, views), self.checkpoints.clone());
        let (mut writer, mut left) = (Writer { context, commit: self, step, checkpoints }, Pending::default());
        if changes.is_empty() {
            let is_catch_up = matches!(self.task, Task::CatchUp(_));
            let triggers = if is_catch_up { &mut writer.checkpoints[..] } else { &mut [] };
            let pending = read_triggers(context, own, triggers).await?;
            (_, left) = transaction!(session, writer.build(session, pending))?;
        } else {
            ingest.apply(session, changes, Some(&mut writer)).await?;
        }
        writer.step.committed();
        walk::hand_on(context, own, writer.checkpoints, &left).await
    }
}

/// Reads all the triggers that wait, and moves the checkpoints past them. Fails with `TooLarge` if they are too many,
/// or if anything is unusual, which ordinary batches then deal with.
async fn read_triggers(
    context: &Context,
    parts: &[PartitionBatch],
    checkpoints: &mut [Checkpoint],
) -> Attempt<Pending> {
    let (mut pending, pipeline, tuning) = (Pending::default(), &context.pipeline, &context.deps.tuning);
    let mut all = BTreeMap::from_iter(parts.iter().zip(checkpoints).map(|(it, at)| (it.partition(context), (it, at))));
    if all.is_empty() {
        return Ok(pending);
    }
    let (mut unread, mut total) = (BTreeMap::new(), 0);
    for (partition, bounds) in context.deps.broker.bounds(all.keys().cloned().collect()).await? {
        let (_, at) = all.get(&partition).ok_or(Fault::TopicChanged)?;
        if at.reads_from() < bounds.start || at.position > bounds.end || at.fan_out.is_some() {
            return Err(Fault::TooLarge);
        }
        total += (bounds.end - at.position) as usize;
        unread.extend((at.position < bounds.end).then_some((partition, at.reads_from()..bounds.end)));
    }
    if total > TRIGGERS_PER_DOCUMENT * tuning.transaction_limit {
        return Err(Fault::TooLarge);
    }
    let mut is_usual = true;
    let visit = |partition: &Partition, record: Record| {
        let Some((part, at)) = all.get_mut(partition) else { return };
        if record.offset < at.position {
            is_usual &= at.last.is_none_or(|last| last.offset != record.offset || last == Fingerprint::of(&record));
            return;
        }
        let view = part.stream - context.triggers_of(0);
        match Trigger::from_message(&record.message) {
            Ok(Trigger::Root(root, time)) if root.values().count() == pipeline.views[view].root().columns.len() => {
                pending.add(view, 0, root, time)
            }
            Ok(Trigger::FanOut(bytes)) if let Ok(keys) = Pending::from_bytes(&bytes, pipeline) => pending.merge(keys),
            _ => is_usual = false,
        }
        at.advance(record.offset + 1);
        at.last = at.last.filter(|last| last.offset > record.offset).or_else(|| Some(Fingerprint::of(&record)));
    };
    read_ranges(context.deps.broker.as_ref(), unread, tuning.batch, visit).await?;
    if is_usual { Ok(pending) } else { Err(Fault::TooLarge) }
}
