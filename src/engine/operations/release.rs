//! `release`: lets an incomplete source transaction through, with the events of it that have arrived.

use crate::base::error::{Attempt, BAD_REQUEST, Error, Fault, TRANSACTION_INCOMPLETE};
use crate::projection::stage::{Context, Stream};
use crate::store::formats::audit::{self, AuditAction, Entry};
use crate::store::formats::{checkpoint, owner};
use crate::store::retry::retry_on_conflict;
use crate::store::{Session, transaction};

/// How many released transactions a checkpoint remembers, so that their late events are not waited for again.
const MAX_RELEASED: usize = 32;

#[derive(Debug, Clone, Copy)]
pub struct Release {
    /// Whether to release every transaction that is in Kafka now, not only the one that has halted the topic.
    pub all: bool,
    pub execute: bool,
}

/// Returns the error of the halt that it ends.
pub async fn release(context: &Context, stream: &Stream, request: Release) -> Attempt<Error> {
    if !stream.is_of_transactions() {
        let own = Vec::from_iter(context.transaction_streams().map(|(index, _)| &*context.streams[index].topic));
        let advice = if own.is_empty() { "no source has one".to_owned() } else { format!("name {}", own.join(" or ")) };
        return Err(BAD_REQUEST
            .error(format_args!("{} is not a `transactionTopic`; {advice}", stream.subject()))
            .into());
    }
    let mut session = context.deps.store.session().await?;
    retry_on_conflict!(attempt(context, stream, session.as_mut(), request))
}

/// For `accept`: stops counting the events that released transactions lacked. Returns what it clears.
pub async fn accept(
    context: &Context,
    stream: &Stream,
    session: &mut dyn Session,
    execute: bool,
) -> Attempt<Vec<Error>> {
    transaction!(session, async {
        if execute {
            owner::depose(session, context.name()).await?;
        }
        let mut checkpoints = checkpoint::load(session, context.name(), &[&stream.name]).await?;
        let sequences = checkpoints.iter_mut().flat_map(|checkpoint| &mut checkpoint.sequence);
        let missing: i64 = sequences.map(|sequence| std::mem::take(&mut sequence.missing_events)).sum();
        if execute && missing > 0 {
            checkpoint::save(session, &mut checkpoints).await?;
            let entry = super::entry(AuditAction::Accept, stream, &checkpoints)?;
            audit::record(context.deps.store.as_ref(), session, &[entry]).await?;
        }
        let cleared = TRANSACTION_INCOMPLETE.error(format_args!("events that released transactions lacked: {missing}"));
        Ok(Vec::from_iter((missing > 0).then_some(cleared)))
    })
}

async fn attempt(context: &Context, stream: &Stream, session: &mut dyn Session, request: Release) -> Attempt<Error> {
    transaction!(session, async {
        if request.execute {
            owner::depose(session, context.name()).await?;
        }
        let refuse = |why: &str| Fault::from(BAD_REQUEST.error(format_args!("{} {why}", stream.topic)));
        let mut checkpoints = checkpoint::load(session, context.name(), &[&stream.name]).await?;
        let halted = checkpoints.iter_mut().find_map(|at| Some((at.halt.as_ref()?.error(), at)));
        let (error, at) = halted.ok_or_else(|| refuse("has not halted, so no transaction waits for a release"))?;
        let entry = Entry::new(AuditAction::Release, &stream.topic, at, at.position..at.position);
        let sequence = at.sequence.get_or_insert_default();
        let awaited = sequence.awaited.take().filter(|_| error.is(TRANSACTION_INCOMPLETE));
        if awaited.is_none() && !request.all {
            return Err(refuse(&format!("has halted with {}, which is not about one transaction", error.code.id)));
        }
        let (awaited, missing) = awaited.unzip();
        sequence.missing_events += missing.unwrap_or(0).max(1);
        sequence.released.extend(awaited.clone());
        sequence.released.drain(..sequence.released.len().saturating_sub(MAX_RELEASED));
        sequence.is_realigning |= request.all;
        at.halt = None;
        if request.execute {
            checkpoint::save(session, &mut checkpoints).await?;
            let keys = awaited.into_iter().chain(request.all.then(|| "all".to_owned())).collect();
            audit::record(context.deps.store.as_ref(), session, &[Entry { keys, ..entry }]).await?;
        }
        Ok(error)
    })
}
