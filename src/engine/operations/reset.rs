//! `offsets reset`: moves a topic's checkpoints, and writes an audit entry for every move.

use std::collections::BTreeMap;

use crate::base::error::{Attempt, BAD_REQUEST, CHANGES_MISSING, Fault};
use crate::engine::worker::save_start::StartPlan;
use crate::engine::worker::start_offset::{DIVERGED, first, move_to, record_ends_after_loss};
use crate::kafka::{Partition, slot_of};
use crate::projection::stage::{Context, Stream};
use crate::store::Session;
use crate::store::formats::audit::{AuditAction, Entry};
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::evidence::After;
use crate::store::formats::pending::Pending;
use crate::store::formats::reload::{Reload, Request};
use crate::store::retry::retry_on_conflict;

#[derive(Debug, Clone, Copy)]
pub enum Target {
    Offset(i64),
    Earliest,
    Latest,
    /// Milliseconds since 1970.
    Time(i64),
    Shift(i64),
}

#[derive(Debug, Clone, Copy)]
pub struct Reset {
    /// `None` for all partitions.
    pub partition: Option<i32>,
    pub target: Target,
    /// If false, this is a dry run.
    pub execute: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Move {
    /// With Kafka's own topic name and partition number.
    pub partition: Partition,
    pub from: i64,
    pub to: i64,
    /// `None` when the partition stays where it is.
    pub action: Option<AuditAction>,
}

pub async fn reset(context: &Context, stream: &Stream, request: Reset) -> Attempt<Vec<Move>> {
    let mut session = context.deps.store.session().await?;
    retry_on_conflict!(attempt(context, stream, session.as_mut(), request))
}

async fn attempt(context: &Context, stream: &Stream, session: &mut dyn Session, request: Reset) -> Attempt<Vec<Move>> {
    let mut start_plan = super::draft(context, stream, session).await?;
    let mut own = stream.partitions(&start_plan.observed.topic);
    own.retain(|partition| stream.is_chosen(partition.number, None));
    let (topic, count) = (stream.subject(), own.len());
    if count == 0 {
        return Err(BAD_REQUEST.error(format_args!("the topic {topic} does not exist, or is not read")).into());
    }
    if let Some(partition) = request.partition.filter(|partition| !(0..count as i32).contains(partition)) {
        return Err(BAD_REQUEST.error(format_args!("{topic} has no partition {partition}: it has {count}")).into());
    }
    let at_time = match request.target {
        Target::Time(time) => context.deps.broker.offsets_at(own, time).await?,
        _ => BTreeMap::new(),
    };
    let before = start_plan.wanted.checkpoints.clone();
    let is_new_topic = stream.is_source() && start_plan.observed.is_another_topic(&before);
    if is_new_topic {
        if let Target::Shift(_) = request.target {
            let message = "the topic was recreated or restored, so there is no offset to shift from; use --to-earliest";
            return Err(BAD_REQUEST.error(message).into());
        }
        super::reject_removed_topics(stream, &start_plan)?;
        let basis = Basis::load(session, &[&stream.name]).await?.pop().filter(|_| stream.members.is_none());
        begin_epoch(context, stream, &mut start_plan, basis.is_some_and(|basis| basis.topic != stream.topic))?;
    }

    let mut moves = Vec::new();
    for checkpoint in &mut start_plan.wanted.checkpoints {
        let (partition, from) = (checkpoint.partition, checkpoint.position);
        let (is_chosen, real) = (stream.is_chosen(partition, request.partition), stream.in_kafka(partition));
        if !is_chosen && !is_new_topic {
            continue;
        }
        let bounds = start_plan.observed.bounds.get(&partition).ok_or(Fault::TopicChanged)?;
        let to = match request.target {
            Target::Offset(offset) if is_chosen => offset,
            Target::Latest if is_chosen => bounds.end,
            Target::Time(_) if is_chosen => {
                at_time.get(&Partition::new(&stream.topic, partition)).copied().unwrap_or(bounds.end)
            }
            Target::Shift(by) => from.saturating_add(by),
            _ => bounds.start,
        };
        // As Kafka's own tool does.
        let to = to.clamp(bounds.start, bounds.end.max(bounds.start));
        let entry = if is_new_topic {
            let old = before.iter().find(|old| old.partition == partition);
            let code = old.and_then(|old| Some(old.halt.as_ref()?.code.clone()));
            let offsets = old.map_or(0, |old| old.position)..to;
            Some(Entry { code, ..Entry::new(AuditAction::NewEpoch, &real.topic, checkpoint, offsets) })
        } else {
            (to != from).then(|| Entry::of_move(&real.topic, checkpoint, to))
        };
        let (from, action) = entry.as_ref().map_or((from, None), |entry| (entry.from, Some(entry.action)));
        moves.push(Move { partition: real, from, to, action });
        if let Some(entry) = entry {
            start_plan.wanted.audit.push((entry, checkpoint.halted_before(to)));
            move_to(stream, checkpoint, to, &start_plan.observed);
        }
    }
    record_ends_after_loss(&before, &mut start_plan.wanted.checkpoints, &start_plan.observed);
    if request.execute {
        start_plan.commit(context, stream, session).await?;
    }
    Ok(moves)
}

/// For a recreated, restored or changed topic: starts a new epoch at the first offsets, and begins a reload.
fn begin_epoch(context: &Context, stream: &Stream, start_plan: &mut StartPlan, renamed: bool) -> Attempt<()> {
    let (old, observed) = (std::mem::take(&mut start_plan.wanted.checkpoints), &start_plan.observed);
    let epoch = old.iter().map(|checkpoint| checkpoint.epoch + 1).max().unwrap_or_default();
    // The new topic may have fewer partitions, so its first partition takes over all the pending keys.
    let mut pending = Pending::default();
    for bytes in old.iter().flat_map(|checkpoint| &checkpoint.pending) {
        pending.merge(Pending::from_bytes(bytes, &context.pipeline)?);
    }
    let mut pending = pending.to_bytes(&context.pipeline)?;
    let mut pending_for = old.iter().flat_map(|checkpoint| checkpoint.pending_for.clone()).collect();
    let request = Request { new_log: true, renamed, ..Request::reading("its topic was recreated or restored") };
    let reload = Reload {
        request: request.and(old.iter().find_map(|checkpoint| Some(checkpoint.reload.as_ref()?.request.clone()))),
        since: observed.at,
        until: 0,
        trimmed: observed.bounds.values().any(|bounds| bounds.start > 0),
        compacted: false,
        is_overtaken: false,
    };
    // A snapshot in a restored topic may lack rows, or be older than the lost records. Only a new snapshot counts.
    let is_restored = old.iter().any(|checkpoint| checkpoint.topic_id == DIVERGED);
    let pass = checkpoint::new_pass();
    for (&partition, bounds) in &observed.bounds {
        let known = old.iter().find(|checkpoint| checkpoint.partition == partition).cloned();
        let base = known.unwrap_or_else(|| first(context, stream, &old, partition, observed));
        let pending = pending.take();
        let pending_from = pending.as_ref().map(|_| 0);
        let (pending_for, stray) = (std::mem::take(&mut pending_for), observed.external_offset(partition));
        let mut checkpoint = Checkpoint { pending, pending_from, pending_for, stray, ..base };
        checkpoint.begin_epoch(epoch, observed.id_of(partition), bounds.clone());
        checkpoint.begin_reload(pass, reload.clone(), bounds);
        let mut of_topic = old.iter().filter(|other| slot_of(other.partition) == slot_of(partition));
        if is_restored || of_topic.any(|other| !observed.is_topic_of(other)) {
            let what = if is_restored { "restored or cut short" } else { "recreated or changed" };
            let named = stream.members.as_ref().map(|_| format!(" {}", stream.in_kafka(partition).topic));
            let message =
                format!("the topic{} was {what}, and no whole snapshot has followed", named.unwrap_or_default());
            let after = if is_restored { After::Restore } else { After::hole(bounds.start, observed.at) };
            checkpoint.evidence.doubt(CHANGES_MISSING.error(message), after);
        } else {
            // This topic of the union is unchanged, but is read again from its start too.
            checkpoint.note_trimmed_start(bounds.start, observed.at);
        }
        start_plan.wanted.checkpoints.push(checkpoint);
    }
    Ok(())
}
