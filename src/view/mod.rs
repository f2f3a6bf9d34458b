//! The build stage: reads triggers, and rebuilds the view documents that they name from the projections' rows.
//!
//! All triggers for a root go to one partition, so each document has one writer, and a backlog collapses into one build
//! per root. One snapshot transaction reads the rows, writes the documents and saves the checkpoints.
//!
//! Start at `Build::commit` below. It calls `plan` to pick the roots (from triggers, a `backfill` or a `fan_out`), then
//! `documents` to build them: `read` fetches the rows, `assemble` nests them, and `write` stores those that differ.
//! `lookups` caches shared rows, `patch` replaces such rows in stored documents, and `unique` handles a document that a
//! unique index rejects. `step` builds documents inside a sole owner's ingest transaction, with no trigger.
//! `tally` keeps totals, and `catch_up` makes a failed build wait for the views that it reads.
//!
//! Sorting is evaluated in `order`, `where` and `limit` in `select`, groups in `aggregate`, and the rest in `assemble`.
//! All of these run in Rust. MongoDB sorts only so that `read` can fetch just the first rows of a large group.

mod aggregate;
mod assemble;
pub mod backfill;
mod catch_up;
pub mod documents;
mod fan_out;
pub mod lookups;
mod object;
mod order;
mod patch;
mod plan;
mod read;
mod select;
mod step;
pub mod tally;
pub mod timestamps;
pub mod trace;
mod unique;
pub mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::base::error::{Attempt, DOCUMENT_TOO_LARGE, EXPRESSION_FAILED, Fault};
use crate::base::value::Key;
use crate::projection::stage::{Context, PartitionBatch};
use crate::projection::walk;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::pending::{Pending, Times};
use crate::store::{Session, transaction};
use catch_up::Until;
use documents::Roots;
use lookups::LookupCache;
pub use plan::PartitionState;
use plan::Plan;
pub use step::{Buildable, Step};
use write::{Built, Passes};

/// One lane's build stage.
pub struct Build {
    context: Arc<Context>,
    lookups: LookupCache,
}

/// The index of the view whose trigger partition this is.
fn view_of(context: &Context, part: &PartitionBatch) -> usize {
    part.stream - context.triggers_of(0)
}

impl Build {
    pub fn new(context: Arc<Context>) -> Self {
        Self { lookups: LookupCache::new(context.deps.tuning.batch.records), context }
    }

    /// Applies the batch and advances its checkpoints, all or nothing. `states` has one entry for each part.
    pub async fn apply(
        &mut self,
        session: &mut dyn Session,
        parts: &mut [PartitionBatch],
        states: &mut [PartitionState],
    ) -> Attempt<()> {
        let (context, mut conflicting_roots, mut large) = (self.context.clone(), BTreeSet::new(), None);
        loop {
            let outcome = self.commit(session, parts, states, &conflicting_roots, large.is_some()).await;
            match (outcome, PartitionBatch::only(parts)) {
                (Err(Fault::Duplicate(_) | Fault::TooLarge), Some(_)) if large.is_none() => {
                    large = Some(context.large_batch.try_lock().map_err(|_| Fault::RetryLater)?)
                }
                (Err(Fault::Duplicate(duplicate)), Some(part)) => {
                    unique::add_conflicting_root(session, &context, part, duplicate, &mut conflicting_roots).await?
                }
                (Err(Fault::TooLarge), Some(part)) => {
                    let why = format!("a document of {} does not fit in a transaction", part.checkpoint.stream);
                    return Err(DOCUMENT_TOO_LARGE.error(why).into());
                }
                (Err(Fault::Failed(error)), Some(part))
                    if error.is(EXPRESSION_FAILED) && context.pipeline.views[view_of(&context, part)].depth > 1 =>
                {
                    let is_final = catch_up::has_caught_up(session, &context, part, Until::RowsStored).await?;
                    return Err(if is_final { error.into() } else { Fault::RetryLater });
                }
                (outcome, _) => return outcome,
            }
        }
    }

    /// Plans the batch and builds it in one transaction. `conflicting_roots` are extra roots to build, whose documents
    /// hold a unique value that the batch needs. They belong to the first part's view, but to any of its partitions.
    async fn commit(
        &mut self,
        session: &mut dyn Session,
        parts: &mut [PartitionBatch],
        states: &mut [PartitionState],
        conflicting_roots: &BTreeSet<Key>,
        is_unsplittable: bool,
    ) -> Attempt<()> {
        let (context, mut plans) = (&*self.context, Vec::new());
        for (part, state) in parts.iter().zip(&mut *states) {
            let backfill_waits = part.checkpoint.awaits_backfill()
                && backfill::must_wait(session, context, view_of(context, part)).await?;
            if backfill_waits && part.is_background {
                return Ok(());
            }
            plans.push(state.plan(context, part, backfill_waits).await?);
        }
        let (checkpoints, built, pending) = transaction!(
            session,
            build(session, context, parts, &mut plans, conflicting_roots, &mut self.lookups, is_unsplittable)
        )?;

        built.iter().for_each(|(view, built)| built.report(&context.pipeline.views[*view]));
        for ((part, state), plan) in parts.iter_mut().zip(states).zip(&plans) {
            // The partition's end was noted before the snapshot, so this build covers its roots' triggers up to there.
            state.committed(plan, Some(part.end).filter(|end| !part.is_background && *end > part.next));
            part.built = Some(plan.roots.len());
        }
        walk::hand_on(context, parts, checkpoints, &pending).await
    }
}

/// The transaction's body. Returns the saved checkpoints, what was built for each view, and all the pending keys.
async fn build(
    session: &mut dyn Session,
    context: &Context,
    parts: &[PartitionBatch],
    plans: &mut [Plan],
    conflicting_roots: &BTreeSet<Key>,
    lookups: &mut LookupCache,
    is_unsplittable: bool,
) -> Attempt<(Vec<Checkpoint>, BTreeMap<usize, Built>, Pending)> {
    let (mut views, mut pending) = (BTreeMap::<usize, (Roots, Passes)>::new(), vec![Pending::default(); parts.len()]);
    for ((part, plan), pending) in parts.iter().zip(&mut *plans).zip(&mut pending) {
        // A backfill that begins in this transaction has its first page in the next, with the plan that fits it.
        if part.is_background && part.checkpoint.backfill.as_ref().is_some_and(|backfill| backfill.cursor.is_some()) {
            let (page, keys) =
                backfill::next_page(session, context, plan.view, &mut plan.checkpoint, part.page).await?;
            plan.roots.extend(page);
            *pending = keys;
        }
        let conflicting_roots =
            conflicting_roots.iter().map(|conflicting_root| (conflicting_root.clone(), Times::default()));
        let (roots, passes) = views.entry(plan.view).or_default();
        roots.extend(conflicting_roots.chain(plan.roots.clone()));
        passes.insert(plan.checkpoint.partition, plan.checkpoint.pass);
    }
    // Only background work patches, and it has one plan.
    let (pipeline, mut built) = (&context.pipeline, BTreeMap::new());
    let patch = plans[0].patch.as_ref().filter(|_| !is_unsplittable);
    for (&view, (roots, passes)) in &views {
        let compared =
            documents::patch_or_compare(session, pipeline, view, roots, patch, lookups, is_unsplittable).await?;
        built.insert(view, write::write(session, context, (view, passes), (roots, compared), is_unsplittable).await?);
    }
    unique::fence_owners(session, context, &parts[0], conflicting_roots).await?;

    let mut checkpoints: Vec<_> = plans.iter().map(|plan| plan.checkpoint.clone()).collect();
    for ((part, checkpoint), pending) in parts.iter().zip(&mut checkpoints).zip(&mut pending) {
        let Some(all) = built.get_mut(&view_of(context, part)).map(|built| &mut built.pending) else { continue };
        pending.merge(all.remove(&checkpoint.partition).unwrap_or_default());
        if !conflicting_roots.is_empty() {
            pending.merge(Pending::merged(std::mem::take(all).into_values()));
            checkpoint.pending_for = pending.views(pipeline);
        }
        checkpoint.set_pending(pending.to_bytes(pipeline)?, part.checkpoint.settled());
    }
    // Change the tokens even if no document differs. Otherwise a former owner could still write a document from an
    // older snapshot, after the trigger that would correct that document has been consumed.
    checkpoint::save(session, &mut checkpoints).await?;
    Ok((checkpoints, built, Pending::merged(pending.into_iter())))
}
