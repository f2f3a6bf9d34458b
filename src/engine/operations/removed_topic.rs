//! `prune` and `accept` for a topic that no longer feeds its projection: the topic's rows are removed, or kept.
//!
//! Either way the topic's checkpoints are deleted, and any pending keys with them, so the views are backfilled.

use bson::RawBson;

use super::prune::Pruned;
use crate::base::error::{Attempt, BAD_REQUEST, Error, Fault, TOPIC_REMOVED};
use crate::engine::completeness::members::{self, Cause, RemovedTopic};
use crate::engine::monitor::sample::Sample;
use crate::kafka::{number_in_union, slot_of};
use crate::projection::rows::Writer;
use crate::projection::stage::{Context, Stream};
use crate::store::formats::audit::{self, AuditAction, Entry};
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::evidence::{After, Doubt};
use crate::store::formats::owner;
use crate::store::formats::registration::{MemberState, TopicList};
use crate::store::formats::row::{self, Row};
use crate::store::retry::retry_on_conflict;
use crate::store::{self, Query, Session, Writes, transaction};

/// A small page, because rows are read whole to make their events.
const PAGE: usize = 500;

/// The topic that the command names, if it no longer feeds the projection.
pub fn named(sample: &Sample, stream: &Stream) -> Option<RemovedTopic> {
    members::removed_topics(sample, stream).into_iter().find(|removed| removed.topic == stream.subject())
}

pub async fn keep(context: &Context, stream: &Stream, removed: &RemovedTopic, execute: bool) -> Attempt<Error> {
    if removed.cause == Cause::HalfPruned {
        let message = format!("{} has been partly pruned; run `prune` again", removed.topic);
        return Err(BAD_REQUEST.error(message).into());
    }
    let mut session = context.deps.store.session().await?;
    retry_on_conflict!(retire(context, stream, session.as_mut(), (removed.slot, AuditAction::Accept), execute))?;
    Ok(removed.error(stream))
}

/// The slot of the topic that the command names, if the topic no longer feeds the projection and may still have rows.
pub fn prunable(sample: &Sample, stream: &Stream) -> Option<i32> {
    let topic_list = stream.members.as_ref()?.topic_list();
    let last = topic_list.members.iter().rposition(|member| member.topic == stream.subject());
    let kept = last.filter(|slot| matches!(topic_list.members[*slot].standing, MemberState::Kept(_)));
    named(sample, stream).map(|removed| removed.slot).or(kept.map(|slot| slot as i32))
}

/// Removes the topic's rows without leaving delete markers, which would get in the way if the topic were added again.
pub async fn prune(context: &Context, stream: &Stream, slot: i32, execute: bool) -> Attempt<Pruned> {
    let index = super::projection_of(stream)?;
    let mut session = context.deps.store.session().await?;
    let session = session.as_mut();
    match stream.standing(number_in_union(slot, 0)) {
        Some(MemberState::Open) => {
            retry_on_conflict!(retire(context, stream, session, (slot, AuditAction::Prune), execute))?
        }
        Some(MemberState::Kept(_)) if execute => retry_on_conflict!(prune_kept_topic(context, stream, session, slot))?,
        _ => {}
    }
    let (mut pruned, mut after) = (Pruned { has_left: true, ..Pruned::default() }, None::<RawBson>);
    loop {
        let page = session.page(&stream.name, after, PAGE, row::meta_fields()).await?;
        let mut ids = Vec::new();
        for document in &page {
            let Some(row) = Row::from_document_if_ours(document)? else { continue };
            let is_its = slot_of(row.version.partition) == slot;
            *if is_its { &mut pruned.removed } else { &mut pruned.kept } += usize::from(row.columns.is_some());
            ids.extend(is_its.then(|| RawBson::from(store::id(document))));
        }
        let mut batches = Vec::from_iter((execute && !ids.is_empty()).then_some(&ids[..]));
        while let Some(ids) = batches.pop() {
            match retry_on_conflict!(remove(context, index, session, slot, ids)) {
                Err(Fault::TooLarge) if ids.len() > 1 => batches.extend(ids.chunks(ids.len().div_ceil(2))),
                removed => removed?,
            }
        }
        let Some(last) = page.last() else { break };
        after = Some(store::id(last).into());
    }
    if execute {
        retry_on_conflict!(mark_pruned(context, stream, session, slot))?;
    }
    Ok(pruned)
}

/// Marks a union's topic as removed, and deletes its checkpoints. Without `execute` it only checks that it could.
async fn retire(
    context: &Context,
    stream: &Stream,
    session: &mut dyn Session,
    (slot, action): (i32, AuditAction),
    execute: bool,
) -> Attempt<()> {
    let readers = context.pipeline.readers(super::projection_of(stream)?);
    transaction!(session, async {
        let (mut basis, all) = super::stored(context, stream, session).await?;
        let (mut own, mut others): (Vec<_>, Vec<_>) = all.into_iter().partition(|at| slot_of(at.partition) == slot);
        let Some(first) = own.first().cloned() else { return Ok(()) };
        let topic = stream.in_kafka(first.partition).topic;
        let is_kept = |topic_list: &TopicList| {
            topic_list.members.iter().any(|member| matches!(member.standing, MemberState::Kept(_)))
        };
        let keeps_rows = action == AuditAction::Accept || stream.members.iter().any(|all| is_kept(&all.topic_list()));
        // Kept rows need a checkpoint, which records from which topic and under which settings rows were read.
        if others.is_empty() && keeps_rows {
            let name = &stream.name;
            let message =
                format!("{topic} is the last topic of {name}, and rows would stay; wait until another is read");
            return Err(BAD_REQUEST.error(message).into());
        }
        if !execute {
            return Ok(());
        }
        if let Some(first_remaining) = others.first_mut() {
            // These doubts concern the whole projection but are stored only in its first partition, so move them.
            let is_general = |doubt: &&Doubt| doubt.after == After::Notice && !doubt.accepted;
            for doubt in first.evidence.doubts.iter().filter(is_general) {
                first_remaining.evidence.doubt(doubt.error(), After::Notice);
            }
        }
        // A reload under way has partly recomputed rows from this topic, so it must begin again.
        first.reload.iter().for_each(|reload| basis.request_reload(reload.request.clone()));
        basis.census.iter_mut().for_each(|census| census.spans.retain(|span| slot_of(span.start.partition) != slot));
        basis.outdate_census();
        basis.save(session).await?;
        others.iter_mut().filter(|other| other.reload.is_none()).for_each(|other| other.sweep = None);
        checkpoint::save(session, &mut others).await?;
        checkpoint::save(session, &mut own).await?;
        checkpoint::remove(session, &own).await?;
        checkpoint::start_backfills(session, context.name(), &readers).await?;
        let standing =
            if action == AuditAction::Prune { MemberState::Pruning } else { MemberState::Kept(first.topic_id.clone()) };
        let mark = |topic_list: &mut TopicList| topic_list.set(slot, standing);
        context.registration.change_topic_list(session, &stream.name, mark).await?;
        let entry = Entry { code: Some(TOPIC_REMOVED.id.to_owned()), ..Entry::new(action, &topic, &first, 0..0) };
        audit::record(context.deps.store.as_ref(), session, &[entry]).await
    })
}

/// Marks a topic for pruning after an earlier `accept` had kept its rows.
async fn prune_kept_topic(context: &Context, stream: &Stream, session: &mut dyn Session, slot: i32) -> Attempt<()> {
    transaction!(session, async {
        let (mut basis, checkpoints) = super::stored(context, stream, session).await?;
        basis.outdate_census();
        basis.save(session).await?;
        let mark = |topic_list: &mut TopicList| topic_list.set(slot, MemberState::Pruning);
        context.registration.change_topic_list(session, &stream.name, mark).await?;
        let own = Checkpoint { partition: number_in_union(slot, 0), ..checkpoints[0].clone() };
        let entry = Entry::new(AuditAction::Prune, stream.subject(), &own, 0..0);
        audit::record(context.deps.store.as_ref(), session, &[entry]).await
    })
}

/// Removes the given rows, except any that another topic has changed meanwhile.
async fn remove(context: &Context, index: usize, session: &mut dyn Session, slot: i32, ids: &[RawBson]) -> Attempt<()> {
    let pipeline = &context.pipeline;
    transaction!(session, async {
        owner::depose(session, context.name()).await?;
        context.registration.lock_current(session).await?;
        checkpoint::start_backfills(session, context.name(), &pipeline.readers(index)).await?;
        let mut writer = Writer::new(pipeline, index);
        let query = Query::by_id(&pipeline.projections()[index].name, ids.to_vec());
        let mut delete = Vec::new();
        for document in session.find(query, store::MAX_READ_BYTES).await? {
            let row = Row::from_document_if_ours(&document)?;
            if let Some(row) = row.filter(|row| slot_of(row.version.partition) == slot) {
                writer.remove(&document, &row, row.version)?;
                delete.push(store::id(&document).into());
            }
        }
        writer.writes = Writes { delete, ..Writes::default() };
        writer.store(session, false).await
    })
}

async fn mark_pruned(context: &Context, stream: &Stream, session: &mut dyn Session, slot: i32) -> Attempt<()> {
    let mark = |topic_list: &mut TopicList| topic_list.set(slot, MemberState::Pruned);
    transaction!(session, context.registration.change_topic_list(session, &stream.name, mark))
}
