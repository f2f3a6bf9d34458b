//! `accept`: keeps an incomplete projection's rows as they are, so that the projection counts as complete.

use super::removed_topic;
use crate::base::error::{Attempt, BAD_REQUEST, Error, Fault, ROWS_LEFT_OUT, SNAPSHOT_OPEN};
use crate::engine::completeness;
use crate::engine::monitor::sample::Sample;
use crate::projection::stage::{Context, Stream};
use crate::store::formats::audit::{self, AuditAction, Entry};
use crate::store::formats::checkpoint;
use crate::store::formats::snapshot::{SnapshotSpan, State};
use crate::store::retry::retry_on_conflict;
use crate::store::{Session, transaction};

/// Returns the reasons for incompleteness that it clears. Without `execute` it only lists them.
pub async fn accept(context: &Context, stream: &Stream, execute: bool) -> Attempt<Vec<Error>> {
    if stream.is_of_transactions() {
        let mut session = context.deps.store.session().await?;
        return retry_on_conflict!(super::release::accept(context, stream, session.as_mut(), execute));
    }
    let sample = retry_on_conflict!(Sample::read(context))?;
    if let Some(removed) = removed_topic::named(&sample, stream) {
        return Ok(vec![removed_topic::keep(context, stream, &removed, execute).await?]);
    }
    let spans = completeness::spans(context, &sample, super::projection_of(stream)?);
    let mut session = context.deps.store.session().await?;
    retry_on_conflict!(attempt(context, stream, session.as_mut(), &spans, execute))
}

async fn attempt(
    context: &Context,
    stream: &Stream,
    session: &mut dyn Session,
    spans: &[SnapshotSpan],
    execute: bool,
) -> Attempt<Vec<Error>> {
    transaction!(session, async {
        let (mut basis, mut checkpoints) = super::stored(context, stream, session).await?;
        let open: Vec<_> =
            spans.iter().filter(|span| span.state == State::Open && !basis.accepted.contains(span)).cloned().collect();
        let is_reloading = basis.wanted.is_some() || checkpoints[0].reload.is_some();
        if is_reloading && open.is_empty() {
            let message = format!("{} is being reloaded; wait until that has ended", stream.name);
            return Err(Fault::from(BAD_REQUEST.error(message)));
        }

        let mut doubts =
            Vec::from_iter(open.first().map(|_| SNAPSHOT_OPEN.error("a snapshot has begun and not ended")));
        basis.accepted.retain(|span| {
            spans.contains(span) || basis.census.as_ref().is_some_and(|census| census.spans.contains(span))
        });
        basis.accepted.extend(open);
        let mut before = None;
        if !is_reloading {
            for doubt in checkpoints.iter_mut().flat_map(|checkpoint| &mut checkpoint.evidence.doubts) {
                if !std::mem::replace(&mut doubt.accepted, true) {
                    doubts.push(stream.in_kafka_terms(doubt.error()));
                }
            }
            if checkpoints[0].evidence.clear_doubt(ROWS_LEFT_OUT) {
                before = audit::pruned_before(&audit::history(session, context.name(), &[&stream.name]).await?);
            }
            if let Some(census) = basis.census.as_mut().filter(|census| census.left_out > 0) {
                let left_out = std::mem::take(&mut census.left_out);
                doubts.push(ROWS_LEFT_OUT.error(format_args!("the last snapshot left out {left_out} of the rows")));
                basis.accepted.extend(census.spans.iter().cloned());
            }
        }
        // Each partition has its own copy of a doubt about the whole topic.
        doubts.dedup_by(|a, b| a.message == b.message);
        if execute {
            checkpoint::save(session, &mut checkpoints).await?;
            let code = doubts.first().map(|doubt| doubt.code.id.to_owned());
            let entry = Entry { code, before, ..super::entry(AuditAction::Accept, stream, &checkpoints)? };
            audit::record(context.deps.store.as_ref(), session, &[entry]).await?;
            basis.save(session).await?;
        }
        Ok(doubts)
    })
}
