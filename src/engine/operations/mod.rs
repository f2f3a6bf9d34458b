//! The commands that an operator runs. Most write a topic's checkpoints, which changes their tokens and so fences the
//! owning worker. The worker then reads the change: within a moment if it is running, or else at its next start.
//!
//! This file has pausing, resuming, `rebuild` and the replacement of a halted record. The rest have a file each.

pub mod accept;
pub mod erase;
pub mod held;
pub mod inspect;
pub mod prune;
pub mod release;
pub mod reload;
mod removed_topic;
pub mod reset;
pub mod unused;
pub mod verify;

use std::sync::Arc;

use crate::base::error::{Action, Attempt, BAD_REQUEST, Fault, Result};
use crate::engine::worker::save_start::StartPlan;
use crate::engine::worker::start_offset::is_about_topic;
use crate::kafka::{Message, Partition, Record, read_one};
use crate::projection::erasure::audit::erase_in_new;
use crate::projection::stage::{Context, Feeds, PartitionBatch, Stream};
use crate::projection::{self, redaction};
use crate::store::formats::audit::{self, AuditAction, Entry, Overrides};
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::owner;
use crate::store::retry::retry_on_conflict;
use crate::store::{Session, transaction};

async fn draft(context: &Context, stream: &Stream, session: &mut dyn Session) -> Attempt<StartPlan> {
    let missing = || BAD_REQUEST.error(format_args!("the topic {} does not exist", stream.subject()));
    // The named topic may have no slot yet, if no replica has seen it.
    if let (Some(members), Some(named)) = (&stream.members, &stream.named)
        && members.wants(named)
        && !stream.topics().contains(named)
    {
        context.add_to_union(stream, vec![named.clone()]).await?;
    }
    Ok(StartPlan::draft(context, stream, session).await?.ok_or_else(missing)?)
}

/// Fails while a topic that was removed from the projection still has checkpoints, as that topic cannot be read again.
fn reject_removed_topics(stream: &Stream, start_plan: &StartPlan) -> Result<()> {
    let mut partitions = start_plan.wanted.checkpoints.iter().map(|checkpoint| checkpoint.partition);
    let Some(gone) = partitions.find(|number| start_plan.observed.topic.id_of(*number).is_none()) else {
        return Ok(());
    };
    let (topic, name) = (stream.in_kafka(gone).topic, &stream.name);
    Err(BAD_REQUEST.error(format_args!("{topic} no longer feeds {name}; first `prune` or `accept` that topic")))
}

/// The index of the projection that a topic feeds.
fn projection_of(stream: &Stream) -> Result<usize> {
    match stream.feeds {
        Feeds::Projection(index) => Ok(index),
        Feeds::View { .. } => {
            Err(BAD_REQUEST.error(format_args!("{} holds a view's triggers; name a projection's topic", stream.topic)))
        }
        Feeds::Transactions(_) => {
            Err(BAD_REQUEST.error(format_args!("{} is a transaction topic; name a projection's topic", stream.topic)))
        }
    }
}

/// A projection's basis and checkpoints, for a transaction that changes them.
async fn stored(context: &Context, stream: &Stream, session: &mut dyn Session) -> Attempt<(Basis, Vec<Checkpoint>)> {
    let checkpoints = checkpoint::load(session, context.name(), &[&stream.name]).await?;
    let basis = Basis::load(session, &[&stream.name]).await?.pop().filter(|_| !checkpoints.is_empty());
    let unread = || BAD_REQUEST.error(format_args!("the service has not read {} yet", stream.subject()));
    Ok((basis.ok_or_else(unread)?, checkpoints))
}

/// The audit entry for a request about a whole projection, under the topic that the command names.
fn entry(action: AuditAction, stream: &Stream, checkpoints: &[Checkpoint]) -> Attempt<Entry> {
    let own = checkpoints.iter().find(|checkpoint| stream.is_chosen(checkpoint.partition, None));
    let own = own.or(checkpoints.first()).ok_or(Fault::Fenced)?;
    Ok(Entry::new(action, &stream.in_kafka(own.partition).topic, own, 0..0))
}

/// Pauses a topic, or resumes it and has a halted record retried at once. A view's parts go with it. Returns the
/// checkpoints as they were before. Once the checkpoints exist, this needs only MongoDB.
pub async fn set_paused(context: &Context, stream: &Stream, paused: bool) -> Attempt<Vec<Checkpoint>> {
    let (mut session, mut before) = (context.deps.store.session().await?, Vec::new());
    let is_part = |other: &&Stream| other.name != stream.name && context.owner(other) == Some(stream.name.as_str());
    for stream in context.streams.iter().filter(is_part).chain([stream]) {
        before.extend(retry_on_conflict!(edit(context, stream, session.as_mut(), &|it| it.paused = paused))?);
    }
    Ok(before)
}

/// Starts a backfill of a view, which builds all its documents again in place. Live changes keep priority. The views
/// that it reads are built first, and those that read it afterwards.
pub async fn rebuild(context: &Context, view: usize) -> Attempt<()> {
    let (mut session, views) = (context.deps.store.session().await?, &context.pipeline.views);
    let is_in_chain = |&other: &usize| {
        other == view || views[view].upstream.contains(&other) || views[other].upstream.contains(&view)
    };
    for stream in (0..views.len()).filter(is_in_chain).map(|index| &context.streams[context.triggers_of(index)]) {
        retry_on_conflict!(edit(context, stream, session.as_mut(), &Checkpoint::start_backfill))?;
    }
    Ok(())
}

/// Makes one change to all of a topic's checkpoints, and returns them as they were.
async fn edit(
    context: &Context,
    stream: &Stream,
    session: &mut dyn Session,
    change: &(dyn Fn(&mut Checkpoint) + Sync),
) -> Attempt<Vec<Checkpoint>> {
    if checkpoint::load_without_pending(session, context.name(), &[&stream.name]).await?.is_empty() {
        draft(context, stream, session).await?.commit(context, stream, session).await?;
    }
    transaction!(session, async {
        owner::depose(session, context.name()).await?;
        let before = checkpoint::load(session, context.name(), &[&stream.name]).await?;
        let mut after = before.clone();
        after.iter_mut().for_each(change);
        checkpoint::save(session, &mut after).await?;
        Ok(before)
    })
}

/// The checkpoint of the partition that has halted at a record, and that record's offset. If several have halted,
/// `partition` must choose one, unless `any` is set.
fn halted<'a>(
    stream: &Stream,
    checkpoints: &'a [Checkpoint],
    partition: Option<i32>,
    any: bool,
) -> Result<(&'a Checkpoint, i64)> {
    let refuse = |why: &str| BAD_REQUEST.error(format_args!("{} {why}", stream.subject()));
    let chosen = checkpoints.iter().filter(|checkpoint| stream.is_chosen(checkpoint.partition, partition));
    let halts: Vec<_> = chosen.filter_map(|checkpoint| Some((checkpoint, checkpoint.halt.as_ref()?))).collect();
    match halts[..] {
        [] => Err(refuse(if partition.is_some() { "has not halted in that partition" } else { "has not halted" })),
        [_, _, ..] if !any => Err(refuse("has halted in several partitions; name one with --partition")),
        [(checkpoint, halt), ..] => match halt.offset.filter(|_| !is_about_topic(halt)) {
            Some(offset) => Ok((checkpoint, offset)),
            None => Err(refuse(&format!("has halted with {}, which is not about one record", halt.code))),
        },
    }
}

async fn fetch(context: &Context, partition: &Partition, offset: i64) -> Attempt<Record> {
    let gone =
        || BAD_REQUEST.error(format_args!("offset {offset} of partition {} is no longer in the log", partition.number));
    Ok(read_one(context.deps.broker.as_ref(), partition, offset).await?.ok_or_else(gone)?)
}

/// The record that has halted a topic, and its partition.
pub async fn offending_record(context: &Context, stream: &Stream, partition: Option<i32>) -> Attempt<(i32, Record)> {
    let checkpoints =
        checkpoint::load_without_pending(context.deps.store.session().await?.as_mut(), context.name(), &[&stream.name])
            .await?;
    let (checkpoint, offset) = halted(stream, &checkpoints, partition, true)?;
    let partition = stream.in_kafka(checkpoint.partition);
    Ok((partition.number, fetch(context, &partition, offset).await?))
}

/// Has `value` applied instead of the halted record's value, and resumes the topic. Returns the partition and offset.
pub async fn replace_value(
    context: &Context,
    stream: &Stream,
    partition: Option<i32>,
    value: &[u8],
) -> Attempt<(i32, i64)> {
    if value.len() > audit::MAX_BYTES {
        let message = format!("a replacement may have at most {} bytes", audit::MAX_BYTES);
        return Err(BAD_REQUEST.error(message).into());
    }
    let mut session = context.deps.store.session().await?;
    retry_on_conflict!(write_replacement(context, stream, session.as_mut(), partition, value))
}

/// Extracts the replacement value. An operator may give the value alone, or the whole line from `status --record` with
/// the value fixed. In a format without an envelope, that line would otherwise be accepted as a row.
fn replacement_value(given: &[u8], stream: &Stream, original: &Message) -> Result<Vec<u8>> {
    let Some((_, line)) = crate::kafka::events_file::parse_line(given).filter(|(topic, _)| topic == stream.subject())
    else {
        return Ok(given.to_vec());
    };
    if line.key.is_some() && line.key != original.key {
        let message = "the line has another key than the halted record; only the value can be replaced";
        return Err(BAD_REQUEST.error(message));
    }
    let empty = || BAD_REQUEST.error("the line has no value; to delete the row, give the format's delete message");
    line.value.filter(|value| !value.is_empty()).ok_or_else(empty)
}

async fn write_replacement(
    context: &Context,
    stream: &Stream,
    session: &mut dyn Session,
    partition: Option<i32>,
    value: &[u8],
) -> Attempt<(i32, i64)> {
    let Feeds::Projection(index) = stream.feeds else {
        let why = match stream.is_of_transactions() {
            true => "a transaction topic's records cannot be replaced; use `release`",
            false => "a view's triggers cannot be replaced; fix the rows at the source",
        };
        return Err(BAD_REQUEST.error(why).into());
    };
    let mut start_plan = draft(context, stream, session).await?;
    let (checkpoint, offset) = halted(stream, &start_plan.wanted.checkpoints, partition, false)?;
    let (number, partition) = (checkpoint.partition, stream.in_kafka(checkpoint.partition));
    let original = fetch(context, &partition, offset).await?;

    let value = &replacement_value(value, stream, &original.message)?;
    let corrected =
        Record { message: Message { value: Some(value.to_vec()), ..original.message.clone() }, ..original.clone() };
    let has_erasures = start_plan.wanted.checkpoints.iter().any(|checkpoint| checkpoint.has_erasures);
    let part = PartitionBatch {
        stream: index,
        checkpoint: checkpoint.clone(),
        records: vec![corrected],
        next: offset + 1,
        overrides: Arc::new(Overrides::only_erasures(has_erasures)),
        ..PartitionBatch::default()
    };
    match projection::dry_run(Arc::new(context.clone()), session, part).await {
        Err(Fault::Failed(error)) if error.code.action == Action::Halt => {
            let error = stream.in_kafka_terms(error);
            return Err(error.within("nothing was changed, because the replacement would halt too").into());
        }
        rehearsed => rehearsed?,
    }

    let entry = Entry::new(AuditAction::Replace, &partition.topic, checkpoint, offset..offset + 1);
    let mut entry = Entry { record: Some(original.clone().into()), replacement: Some(value.to_vec().into()), ..entry };
    let settings = &context.pipeline.projections()[index];
    let decoder = &mut context.deps.decoder.clone();
    if has_erasures {
        erase_in_new(session, decoder, settings, &mut entry, &original).await?;
    }
    if entry.erased.is_empty() {
        redaction::redact_entry(decoder, settings, &mut entry).await?;
        redaction::results(settings, &entry).map_err(|error| error.within("nothing was changed"))?;
    }
    start_plan.wanted.audit.push((entry, None));
    start_plan.wanted.checkpoints.iter_mut().for_each(|checkpoint| checkpoint.paused = false);
    start_plan.force_fence.push(number);
    start_plan.commit(context, stream, session).await?;
    Ok((partition.number, offset))
}
