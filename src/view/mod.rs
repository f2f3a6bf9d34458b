//! The build stage: reads triggers, and rebuilds the view documents that they name from the projections' rows.
//!
//! All triggers for a root go to one partition, so each document has one writer, and a backlog collapses into one build
//! per root. One snapshot transaction reads the rows, writes the documents and saves the checkpoints.
//!
//! Start at `Build::commit` below. It calls `plan` to pick the roots (from triggers, a `backfill` or a `fan_out`), then
//! `documents` to build them: `read` fetches the rows, `assemble` nests them, and `write` stores those that differ.
//! `lookups` caches shared rows, `patch` replaces such rows in stored documents, and `unique` handles a document that a
//! unique index rejects. `step` builds documents inside a sole owner's ingest transaction, with no trigger.
//! `tally` keeps totals, and `catch_up` makes a failed build wait for the views that it reads. `held` sets a failed
//! root aside. `trace` tells `inspect` which rows go into a document.
//!
//! Sorting is evaluated in `order`, `where` and `limit` in `select`, groups in `aggregate`, and the rest in `assemble`.
//! All of these run in Rust. MongoDB sorts only so that `read` can fetch just the first rows of a large group.

mod aggregate;
mod assemble;
pub mod backfill;
mod catch_up;
pub mod documents;
mod fan_out;
mod held;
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

use crate::base::error::{Attempt, DOCUMENT_NOT_UNIQUE, DOCUMENT_TOO_LARGE, EXPRESSION_FAILED, Error, Fault};
use crate::base::value::Key;
use crate::pipeline::spec::OnError;
use crate::projection::stage::{Context, PartitionBatch};
use crate::projection::walk;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::pending::{Pending, Times};
use crate::store::{Session, transaction};
use catch_up::Until;
use documents::Roots;
use held::Change;
pub use held::is_about_one_document;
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

/// What is done for a single root, after batches have failed on it. All of it concerns the first part.
#[derive(Default)]
struct Remedies {
    /// Allows more memory, and makes too much data an error.
    is_unsplittable: bool,
    /// Extra roots to build, whose documents have a unique value that the root needs. They may be of any partition.
    conflicting_roots: BTreeSet<Key>,
    /// A held root to build, in place of a page of background work.
    retry: Option<Key>,
    /// If set, the root is not built but held, with this error.
    hold: Option<Error>,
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
        let (context, mut remedies, mut large) = (self.context.clone(), Remedies::default(), None);
        for (part, state) in parts.iter().zip(&mut *states) {
            state.held.load(session, &part.checkpoint).await?;
        }
        remedies.retry = states[0].held.next_retry(&parts[0]);
        if remedies.retry.is_some() {
            (parts[0].page, parts[0].is_retry) = (1, true);
        }
        loop {
            let outcome = self.commit(session, parts, states, &remedies).await;
            let (Err(fault), Some(part)) = (outcome.clone(), PartitionBatch::only(parts)) else { return outcome };
            let error = match fault {
                Fault::Duplicate(_) | Fault::TooLarge if large.is_none() => {
                    large = Some(context.large_batch.try_lock().map_err(|_| Fault::RetryLater)?);
                    remedies.is_unsplittable = true;
                    continue;
                }
                Fault::Duplicate(duplicate) => {
                    let roots = &mut remedies.conflicting_roots;
                    let error = unique::add_conflicting_root(session, &context, part, duplicate, roots).await?;
                    let Some(error) = error else { continue };
                    error
                }
                Fault::TooLarge => {
                    let view = &part.checkpoint.stream;
                    DOCUMENT_TOO_LARGE.error(format_args!("a document of {view} does not fit in a transaction"))
                }
                Fault::Failed(error) if remedies.hold.is_none() => error,
                fault => return Err(fault),
            };
            let view = &context.pipeline.views[view_of(&context, part)];
            let holds = view.spec.on_error == OnError::HoldDocument && context.deps.tuning.max_held > 0;
            if holds && is_about_one_document(&error) && remedies.hold.is_none() {
                (remedies.hold, remedies.conflicting_roots) = (Some(error), BTreeSet::new());
            } else if error.is(DOCUMENT_NOT_UNIQUE) {
                return Err(unique::wait_or_halt(session, &context, part, error).await?);
            } else if error.is(EXPRESSION_FAILED) && view.depth > 1 {
                let is_final = catch_up::has_caught_up(session, &context, part, Until::RowsStored).await?;
                return Err(if is_final { error.into() } else { Fault::RetryLater });
            } else {
                return Err(error.into());
            }
        }
    }

    /// Plans the batch and builds it in one transaction.
    async fn commit(
        &mut self,
        session: &mut dyn Session,
        parts: &mut [PartitionBatch],
        states: &mut [PartitionState],
        remedies: &Remedies,
    ) -> Attempt<()> {
        let (context, mut plans) = (&*self.context, Vec::new());
        for (part, state) in parts.iter().zip(&mut *states) {
            let backfill_waits = part.checkpoint.awaits_backfill()
                && backfill::must_wait(session, context, view_of(context, part)).await?;
            if backfill_waits && part.is_background {
                return Ok(());
            }
            plans.push(state.plan(context, part, backfill_waits, remedies.retry.as_ref()).await?);
        }
        let (change, (checkpoints, built, pending)) = transaction!(session, async {
            check_closed(session, context, &plans).await?;
            let pending = read_pages(session, context, parts, &mut plans).await?;
            let change = set_aside(context, &mut plans, states, remedies);
            if let Some(change) = &change {
                states[0].held.write(session, context, change, &mut plans[0].checkpoint).await?;
            }
            Ok((change, build(session, context, parts, (&plans, pending), remedies, &mut self.lookups).await?))
        })?;

        change.into_iter().for_each(|change| states[0].held.committed(context, change));
        built.iter().for_each(|(view, built)| built.report(&context.pipeline.views[*view]));
        for ((part, state), plan) in parts.iter_mut().zip(states).zip(&plans) {
            // The partition's end was noted before the snapshot, so this build covers its roots' triggers up to there.
            state.committed(plan, Some(part.end).filter(|end| !part.is_background && *end > part.next));
            part.built = Some(plan.roots.len());
        }
        walk::hand_on(context, parts, checkpoints, &pending).await
    }
}

/// Fails if the snapshot may show half a source transaction. The worker starts no build then, unless it is outdated.
async fn check_closed(session: &mut dyn Session, context: &Context, plans: &[Plan]) -> Attempt<()> {
    let streams = BTreeSet::from_iter(plans.iter().flat_map(|plan| context.transactions_of_view(plan.view)));
    let names = Vec::from_iter(streams.into_iter().map(|stream| context.streams[stream].name.as_str()));
    if !names.is_empty() && checkpoint::load(session, context.name(), &names).await?.iter().any(Checkpoint::is_open) {
        return Err(Fault::Fenced);
    }
    Ok(())
}

/// Adds the roots of each backfill's next page to its plan. Returns each part's pending keys so far.
async fn read_pages(
    session: &mut dyn Session,
    context: &Context,
    parts: &[PartitionBatch],
    plans: &mut [Plan],
) -> Attempt<Vec<Pending>> {
    let mut pending = vec![Pending::default(); parts.len()];
    for ((part, plan), pending) in parts.iter().zip(plans).zip(&mut pending).filter(|((_, plan), _)| plan.has_page) {
        let (page, keys) = backfill::next_page(session, context, plan.view, &mut plan.checkpoint, part.page).await?;
        plan.roots.extend(page);
        *pending = keys;
    }
    Ok(pending)
}

/// Takes the roots that are held, or are about to be, out of the plans. Returns what changes about the first plan's.
fn set_aside(
    context: &Context,
    plans: &mut [Plan],
    states: &mut [PartitionState],
    remedies: &Remedies,
) -> Option<Change> {
    if remedies.retry.is_none() {
        plans.iter_mut().zip(states).for_each(|(plan, state)| state.held.defer(&mut plan.roots));
    }
    let Plan { view, roots, .. } = &mut plans[0];
    if let Some(error) = &remedies.hold {
        return roots.pop_first().map(|(root, _)| Change::Hold(root, error.clone()));
    }
    let retried = remedies.retry.clone().filter(|root| roots.contains_key(root))?;
    // A key with the wrong number of columns is from an earlier definition of the view.
    roots.retain(|root, _| root.values().count() == context.pipeline.views[*view].root().columns.len());
    Some(Change::Release(retried))
}

/// Builds the plans' roots. Returns the saved checkpoints, what was built for each view, and all the pending keys.
async fn build(
    session: &mut dyn Session,
    context: &Context,
    parts: &[PartitionBatch],
    (plans, mut pending): (&[Plan], Vec<Pending>),
    &Remedies { ref conflicting_roots, is_unsplittable, .. }: &Remedies,
    lookups: &mut LookupCache,
) -> Attempt<(Vec<Checkpoint>, BTreeMap<usize, Built>, Pending)> {
    let mut views = BTreeMap::<usize, (Roots, Passes)>::new();
    for plan in plans {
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
