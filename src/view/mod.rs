//! The build stage: reads triggers, and rebuilds the view documents that they name from the projections' rows.
//!
//! All triggers for a root go to one partition, so each document has one writer, and a backlog collapses into one build
//! per root. One snapshot transaction reads the rows, writes the documents and saves the checkpoints.
//!
//! Start at `Build::commit` below. It calls `plan` to pick the roots (from triggers, a `backfill` or a `fan_out`), then
//! `documents` to build them: `read` fetches the rows, `assemble` nests them, and only changed documents are written.
//! `lookups` caches shared rows, and `unique` handles a document that a unique index rejects.
//!
//! Sorting is evaluated in `order`, `where` and `limit` in `select`, and aggregates and computed fields in `assemble`.
//! All of these run in Rust. MongoDB sorts only so that `read` can fetch just the first rows of a large group.

mod assemble;
pub mod backfill;
pub mod documents;
mod fan_out;
pub mod lookups;
mod object;
mod order;
mod plan;
mod read;
mod select;
mod timestamps;
mod unique;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;

use crate::base::error::{Attempt, DOCUMENT_TOO_LARGE, Fault};
use crate::base::telemetry::metrics;
use crate::base::value::Key;
use crate::projection::stage::{Context, PartitionBatch, Stage};
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::pending::Times;
use crate::store::{Session, transaction};
use documents::{Built, Roots};
use lookups::LookupCache;
use plan::{PartitionState, Plan};

/// One worker's build stage.
pub struct Build {
    context: Arc<Context>,
    /// By checkpoint id.
    partitions_state: BTreeMap<String, PartitionState>,
    lookups: LookupCache,
}

/// The index of the view whose trigger partition this is.
fn view_of(context: &Context, part: &PartitionBatch) -> usize {
    part.stream - context.triggers_of(0)
}

impl Build {
    pub fn new(context: Arc<Context>) -> Self {
        let lookups = LookupCache::new(context.deps.tuning.batch.records);
        Self { context, partitions_state: BTreeMap::new(), lookups }
    }

    /// Plans the batch and builds it in one transaction. `conflicting_roots` are extra roots to build, whose documents
    /// hold a unique value that the batch needs. They belong to the first part's view, but to any of its partitions.
    async fn commit(
        &mut self,
        session: &mut dyn Session,
        parts: &mut [PartitionBatch],
        conflicting_roots: &BTreeSet<Key>,
    ) -> Attempt<()> {
        let (context, is_unsplittable) = (&*self.context, PartitionBatch::only(parts).is_some());
        let mut plans = Vec::new();
        for part in &*parts {
            let is_waiting = part.checkpoint.backfill.as_ref().is_some_and(|backfill| backfill.cursor.is_none());
            let backfill_waits = is_waiting && backfill::must_wait(session, context, view_of(context, part)).await?;
            if backfill_waits && part.background > 0 {
                return Ok(());
            }
            let state = self.partitions_state.entry(part.checkpoint.id.clone()).or_default();
            plans.push(state.plan(context, part, backfill_waits).await?);
        }
        // Under a backlog, note where the partitions end before the snapshot starts. This build also covers the unread
        // triggers for its roots up to there.
        let is_backlog =
            2 * parts.iter().map(|part| part.records.len()).sum::<usize>() >= context.deps.tuning.batch.records;
        let partitions = parts.iter().filter(|_| is_backlog).map(|part| part.partition(context));
        let bounds = context.deps.broker.bounds(partitions.collect()).await?;

        let (checkpoints, built) = transaction!(
            session,
            write(session, context, parts, &mut plans, conflicting_roots, &mut self.lookups, is_unsplittable)
        )?;

        for ((part, plan), checkpoint) in parts.iter_mut().zip(&plans).zip(checkpoints) {
            let end = bounds.get(&part.partition(context)).map(|bounds| bounds.end);
            self.partitions_state.entry(checkpoint.id.clone()).or_default().committed(plan, end);
            (part.checkpoint, part.built) = (checkpoint, Some(plan.roots.len()));
        }
        for (view, built) in built {
            let times: Vec<_> = built.written.iter().map(|times| (times.record, times.commit)).collect();
            metrics::built(&context.pipeline.views[view].name, &times, built.largest_bytes);
        }
        Ok(())
    }
}

/// The transaction's body. Returns the saved checkpoints, and what was built for each view.
async fn write(
    session: &mut dyn Session,
    context: &Context,
    parts: &[PartitionBatch],
    plans: &mut [Plan],
    conflicting_roots: &BTreeSet<Key>,
    lookups: &mut LookupCache,
    is_unsplittable: bool,
) -> Attempt<(Vec<Checkpoint>, Vec<(usize, Built)>)> {
    let mut views = BTreeMap::<usize, Roots>::new();
    for (part, plan) in parts.iter().zip(&mut *plans) {
        if part.background > 0 {
            let page = backfill::next_page(session, context, plan.view, &mut plan.checkpoint, part.background).await?;
            plan.roots.extend(page);
        }
        let conflicting_roots =
            conflicting_roots.iter().map(|conflicting_root| (conflicting_root.clone(), Times::default()));
        views.entry(plan.view).or_default().extend(conflicting_roots.chain(plan.roots.clone()));
    }
    let mut built = Vec::new();
    for (&view, roots) in &views {
        built.push((view, documents::build(session, &context.pipeline, view, roots, lookups, is_unsplittable).await?));
    }
    unique::fence_owners(session, context, &parts[0], conflicting_roots).await?;

    let mut checkpoints: Vec<_> = plans.iter().map(|plan| plan.checkpoint.clone()).collect();
    // Change the tokens even if no document differs. Otherwise a former owner could still write a document from an
    // older snapshot, after the trigger that would correct that document has been consumed.
    checkpoint::save(session, &mut checkpoints).await?;
    Ok((checkpoints, built))
}

#[async_trait]
impl Stage for Build {
    fn name(&self) -> &'static str {
        "build"
    }

    /// Leaves the pending keys in the checkpoint: they are a fan-out, which is done as background work.
    async fn resume(&mut self, checkpoint: &mut Checkpoint) -> Attempt<()> {
        self.partitions_state.remove(&checkpoint.id);
        self.lookups.clear();
        Ok(())
    }

    fn retain(&mut self, checkpoints: &BTreeSet<&str>) {
        self.partitions_state.retain(|id, _| checkpoints.contains(id.as_str()));
    }

    async fn apply(&mut self, session: &mut dyn Session, parts: &mut [PartitionBatch]) -> Attempt<()> {
        let mut conflicting_roots = BTreeSet::new();
        loop {
            match (self.commit(session, parts, &conflicting_roots).await, PartitionBatch::only(parts)) {
                (Err(Fault::Duplicate(duplicate)), Some(part)) => {
                    unique::add_conflicting_root(session, &self.context, part, duplicate, &mut conflicting_roots)
                        .await?
                }
                (Err(Fault::TooLarge), Some(part)) => {
                    let why = format!("a document of {} does not fit in a transaction", part.checkpoint.stream);
                    return Err(DOCUMENT_TOO_LARGE.error(why).into());
                }
                (outcome, _) => return outcome,
            }
        }
    }
}
