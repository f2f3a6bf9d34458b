//! Merges a large backlog's triggers into one backfill: the partition sends a view no triggers up to its present end,
//! and the view is built once afterwards. That is cheaper when more records wait than have ever been applied.

use crate::base::error::Attempt;
use crate::projection::stage::{Context, PartitionBatch};
use crate::store::formats::checkpoint::{self, Checkpoint, Load};
use crate::store::{Session, transaction};

/// Stores the load in the same transaction as the backfill that makes up for it. `waiting` counts the records of all
/// the view's sources that this replica has yet to apply.
pub async fn begin_if_cheaper(
    session: &mut dyn Session,
    context: &Context,
    view: usize,
    waiting: i64,
    part: &mut PartitionBatch,
) -> Attempt<()> {
    let (name, own) = (&context.pipeline.views[view].name, &part.checkpoint);
    if own.holds_back(name) || part.end <= part.next {
        return Ok(());
    }
    let sources = context.pipeline.views[view].sources().into_iter().map(|source| &*context.streams[source].name);
    let sources = checkpoint::load_without_pending(session, context.name(), &Vec::from_iter(sources)).await?;
    let (baseline, is_under_way) =
        (sources.iter().map(Checkpoint::applied_count).sum(), sources.iter().any(|it| it.is_loading_for(name)));
    // Each load of a partition at least doubles what it has applied, so an endless backlog cannot put the view off.
    let is_cheaper = waiting >= baseline || is_under_way && part.end - own.position >= own.applied_count();
    if !is_cheaper || sources.iter().any(|source| source.is_stopped() || source.reload.is_some()) {
        return Ok(());
    }
    let saved = transaction!(session, async {
        let mut all = checkpoint::load(session, context.name(), &[name]).await?;
        // Wait until every trigger partition has a checkpoint. One created later could begin its backfill too early.
        if all.len() < context.trigger_partitions(view) as usize {
            return Ok(None);
        }
        for triggers in all.iter_mut().filter(|triggers| !is_under_way || !triggers.awaits_backfill()) {
            triggers.start_backfill();
            triggers.backfill.iter_mut().for_each(|backfill| backfill.baseline = baseline);
        }
        let load = Load { view: name.clone(), until: part.end };
        all.push(Checkpoint { loads: own.loads.iter().cloned().chain([load]).collect(), ..own.clone() });
        checkpoint::save(session, &mut all).await.map(|()| all.pop())
    })?;
    if saved.is_some() && !is_under_way {
        tracing::info!(view = name, "far behind: the projections are loaded first, and then the view is built");
    }
    part.checkpoint = saved.unwrap_or_else(|| own.clone());
    Ok(())
}
