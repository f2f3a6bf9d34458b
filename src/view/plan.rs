//! Decides which roots a partition builds next, before the transaction starts: those that its triggers name, or the
//! next page of a fan-out. A backfill is only started here; its pages are read inside the transaction.

use std::collections::HashMap;

use super::documents::Roots;
use super::fan_out::FanOut;
use super::held::HeldRoots;
use super::patch::{self, Changed};
use super::{backfill, view_of};
use crate::base::error::{Attempt, Fault};
use crate::base::value::Key;
use crate::projection::stage::{Context, PartitionBatch};
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::pending::{Pending, Times};
use crate::store::formats::trigger::{self, Trigger};

/// `covered_until` is cleared when it holds more roots than this.
const MAX_COVERED: usize = 50_000;

/// What a worker remembers about a trigger partition between batches. Dropped when the partition is stopped.
#[derive(Default)]
pub struct PartitionState {
    fan_out: Option<FanOut>,
    pub(super) held: HeldRoots,
    /// For each root built under a backlog: the partition's end offset just before that build's snapshot. For example,
    /// if the end was 900, the root's triggers below offset 900 need no further build.
    covered_until: HashMap<Key, i64>,
    /// The largest offset in `covered_until`. Once the partition is past it, `covered_until` is cleared.
    max_covered: i64,
}

pub struct Plan {
    pub view: usize,
    pub roots: Roots,
    /// If set, the roots' documents need only these lookup rows patched in.
    pub patch: Option<Changed>,
    /// The checkpoint to save. The transaction may still move its backfill cursor.
    pub checkpoint: Checkpoint,
    /// Whether the transaction is to read a backfill's next page.
    pub has_page: bool,
    /// How many roots this plan takes from the fan-out, and whether they are the last.
    fan_out_progress: Option<(usize, bool)>,
}

impl PartitionState {
    /// Whether a held root is due for a retry.
    pub fn has_retry(&self, checkpoint: &Checkpoint) -> bool {
        self.held.is_due(checkpoint)
    }

    fn is_covered(&self, root: &Key, offset: i64) -> bool {
        self.covered_until.get(root).is_some_and(|end| offset < *end)
    }

    /// `backfill_waits` means that the view's backfill cannot begin yet. Triggers are then dropped, as the backfill
    /// covers them. `retry` is a held root, which takes the place of a page of background work.
    pub async fn plan(
        &mut self,
        context: &Context,
        part: &PartitionBatch,
        backfill_waits: bool,
        retry: Option<&Key>,
    ) -> Attempt<Plan> {
        let (view, checkpoint, has_page) = (view_of(context, part), part.advanced(), false);
        let mut plan = Plan { view, roots: Roots::new(), patch: None, checkpoint, has_page, fan_out_progress: None };
        match &part.checkpoint.backfill {
            // Only a backfill can find the roots again.
            _ if self.held.are_lost(&part.checkpoint) => {
                plan.checkpoint.held = self.held.count();
                plan.checkpoint.start_backfill();
            }
            _ if backfill_waits => {}
            _ if !part.is_background => self.read_triggers(context, part, &mut plan).await?,
            _ if let Some(root) = retry => {
                plan.roots.insert(root.clone(), Times::default());
                let has_background = plan.checkpoint.has_background();
                plan.checkpoint.halt.take_if(|halt| halt.offset.is_none() && !has_background);
            }
            _ if !part.checkpoint.has_pages() => {}
            Some(backfill) if backfill.cursor.is_none() => {
                backfill::begin(context, view, &mut plan.checkpoint, None).await?;
                self.fan_out = None;
            }
            Some(backfill) => {
                plan.has_page = true;
                let patch = backfill.cursor.as_ref().and_then(|cursor| cursor.patch.as_ref());
                let patch = patch.map(|keys| Pending::from_bytes(keys, &context.pipeline)).transpose()?;
                plan.patch = patch.map(|keys| keys.by_node(&context.pipeline, view));
            }
            None => self.continue_fan_out(context, part.page, &mut plan).await?,
        }
        Ok(plan)
    }

    async fn read_triggers(&mut self, context: &Context, part: &PartitionBatch, plan: &mut Plan) -> Attempt<()> {
        let pipeline = &context.pipeline;
        let (columns, partitions) =
            (pipeline.views[plan.view].root().columns.len(), context.trigger_partitions(plan.view));
        let mut fan_outs = None::<(i64, Pending)>;
        for record in &part.records {
            match Trigger::from_message(&record.message)? {
                Trigger::Root(root, time) => {
                    let is_mine = trigger::partition(&root, partitions) == part.checkpoint.partition;
                    // A key with the wrong number of columns is from an earlier definition of the view. The backfill
                    // for the new definition covers it.
                    if is_mine && root.values().count() == columns && !self.is_covered(&root, record.offset) {
                        plan.roots.entry(root).or_insert(time);
                    }
                }
                Trigger::FanOut(bytes) => fan_outs
                    .get_or_insert((record.offset, Pending::default()))
                    .1
                    .merge(Pending::from_bytes(&bytes, pipeline)?),
            }
        }
        let Some((offset, mut keys)) = fan_outs else { return Ok(()) };
        // Safe before the commit: if this batch fails, the next walk only has some keys that it does not need.
        if let Some(fan_out) = &mut self.fan_out {
            fan_out.defer(offset, keys.clone());
        }
        let checkpoint = &mut plan.checkpoint;
        if let Some(earlier) = &checkpoint.fan_out {
            keys.merge(Pending::from_bytes(earlier, pipeline)?);
        }
        checkpoint.fan_out = keys.to_bytes(pipeline)?;
        checkpoint.fan_out_from = checkpoint.fan_out.as_ref().map(|_| checkpoint.fan_out_from.unwrap_or(offset));
        Ok(())
    }

    /// Continues or starts the walk from the checkpoint's fan-out keys, and plans up to `limit` of the roots found.
    async fn continue_fan_out(&mut self, context: &Context, limit: usize, plan: &mut Plan) -> Attempt<()> {
        let (Some(bytes), pipeline) = (plan.checkpoint.fan_out.clone(), &context.pipeline) else { return Ok(()) };
        let mut fan_out = match self.fan_out.take() {
            Some(fan_out) => fan_out,
            None => FanOut::new(context, plan.view, &plan.checkpoint, &Pending::from_bytes(&bytes, pipeline)?),
        };
        // A failure drops the walk, and a smaller page would not help. Ask for a retry, which restarts the walk.
        let roots = fan_out.next_roots(context, limit).await;
        plan.roots = roots.map_err(|fault| if fault == Fault::TooLarge { Fault::Conflict } else { fault })?;
        if fan_out.is_worth_a_backfill(context).await? {
            let (view, partition) = (&plan.checkpoint.stream, plan.checkpoint.partition);
            tracing::info!(view, partition, "a change reaches much of the view, so all its documents are built");
            plan.roots.clear();
            // The stored keys include those that arrived after the walk began.
            let changed = Pending::from_bytes(&bytes, pipeline)?.by_node(pipeline, plan.view);
            let patch = patch::covers(&pipeline.views[plan.view], &changed).then_some(bytes);
            return backfill::begin(context, plan.view, &mut plan.checkpoint, patch).await;
        }
        plan.fan_out_progress =
            Some((plan.roots.len(), fan_out.finish_if_done(context, plan.roots.len(), &mut plan.checkpoint)?));
        plan.roots.retain(|root, _| !self.is_covered(root, fan_out.before - 1));
        plan.patch.clone_from(&fan_out.patch);
        self.fan_out = Some(fan_out);
        Ok(())
    }

    /// Call after the plan has committed. Under a backlog, `end` is the partition's end before the transaction.
    pub fn committed(&mut self, plan: &Plan, end: Option<i64>) {
        match (plan.fan_out_progress, &mut self.fan_out) {
            (Some((_, true)), fan_out) => *fan_out = None,
            (Some((roots, false)), Some(fan_out)) => fan_out.built(roots),
            _ => {}
        }
        if plan.checkpoint.settled() >= self.max_covered || self.covered_until.len() > MAX_COVERED {
            self.covered_until = HashMap::new();
        }
        if let Some(end) = end {
            self.max_covered = end;
            self.covered_until.extend(plan.roots.keys().map(|root| (root.clone(), end)));
        }
    }
}
