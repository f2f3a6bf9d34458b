//! A sole owner's shortcut: walks from the changed rows to their roots and builds the documents inside the ingest
//! transaction. Keys that are too much work for that, or that meet an error, stay pending and become triggers.
//! A view that reads another is built after it, in the same transaction.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;

use super::documents::{self, Roots};
use super::lookups::LookupCache;
use super::patch::{self, Changed};
use super::write::{self, Built, Passes};
use crate::base::error::{Action, Attempt, Fault};
use crate::pipeline::Table;
use crate::projection::Documents;
use crate::projection::stage::Context;
use crate::projection::walk::Hop;
use crate::store::formats::pending::{Pending, Times};
use crate::store::{MAX_BATCH_READ_BYTES, Query, Session};

/// What a step needs to know of the trigger partitions of a view that it may build.
#[derive(Default)]
pub struct Buildable {
    /// Whether the stored documents may be patched.
    pub may_patch: bool,
    pub passes: Passes,
}

pub struct Step<'a> {
    context: &'a Context,
    views: &'a BTreeMap<usize, Buildable>,
    built: Vec<(usize, Built)>,
}

impl<'a> Step<'a> {
    pub fn new(context: &'a Context, views: &'a BTreeMap<usize, Buildable>) -> Self {
        Self { context, views, built: Vec::new() }
    }

    /// Each view that was built, with how many of its documents have changed.
    pub fn written(&self) -> impl Iterator<Item = (usize, usize)> {
        self.built.iter().map(|(view, built)| (*view, built.count()))
    }

    /// Call after the transaction has committed.
    pub fn committed(self) {
        self.built.iter().for_each(|(view, built)| built.report(&self.context.pipeline.views[*view]));
    }

    /// Builds or patches the documents that show the changed rows, except those in `done`, and adds them to `done`.
    /// Returns the keys for the views that read them, or `None`, having written nothing, if that is left to the triggers.
    async fn try_build(
        &mut self,
        session: &mut dyn Session,
        (view, time): (usize, Times),
        (changed, is_patch): (&Changed, bool),
        done: &mut Roots,
    ) -> Attempt<Option<Pending>> {
        let pipeline = &self.context.pipeline;
        let compared = async {
            let mut roots = walk(session, self.context, view, changed.clone(), time).await?;
            roots.retain(|root, _| !done.contains_key(root));
            let (lookups, changed) = (&mut LookupCache::none(), is_patch.then_some(changed));
            let comparisons = documents::patch_or_compare(session, pipeline, view, &roots, changed, lookups, false);
            Ok((comparisons.await?, roots))
        };
        let (comparisons, roots) = match compared.await {
            Err(Fault::TooLarge) => return Ok(None),
            Err(Fault::Failed(error)) if error.code.action == Action::Halt => return Ok(None),
            compared => compared?,
        };
        let writer = (view, &self.views[&view].passes);
        let mut built = write::write(session, self.context, writer, (&roots, comparisons), false).await?;
        let pending = Pending::merged(std::mem::take(&mut built.pending).into_values());
        self.built.push((view, built));
        done.extend(roots);
        Ok(Some(pending))
    }
}

/// The roots above the changed rows. Fails with `TooLarge` at a fan-out.
async fn walk(
    session: &mut dyn Session,
    context: &Context,
    view: usize,
    mut frontier: Changed,
    time: Times,
) -> Attempt<Roots> {
    for node in (0..frontier.len()).rev() {
        let Some(hop) = Hop::from(&context.pipeline, view, node).filter(|_| !frontier[node].is_empty()) else {
            continue;
        };
        let keys = std::mem::take(&mut frontier[node]);
        let Some(query) = hop.query(&keys) else {
            frontier[hop.parent].extend(keys);
            continue;
        };
        let most = keys.len() + context.deps.tuning.fan_out_threshold;
        let parents = session.find(Query { limit: Some(most + 1), ..query }, MAX_BATCH_READ_BYTES).await?;
        if parents.len() > most {
            return Err(Fault::TooLarge);
        }
        frontier[hop.parent].extend(hop.keys(&parents));
    }
    Ok(frontier.swap_remove(0).into_iter().map(|root| (root, time)).collect())
}

#[async_trait]
impl Documents for Step<'_> {
    async fn build(
        &mut self,
        session: &mut dyn Session,
        mut pending: Pending,
    ) -> Attempt<(BTreeSet<(usize, usize)>, Pending)> {
        let (pipeline, mut built_nodes) = (&self.context.pipeline, BTreeSet::new());
        for (&view, Buildable { may_patch, .. }) in self.views {
            let mut others = pending.by_node(pipeline, view);
            let take_lookups = |(node, keys): (usize, &mut BTreeSet<_>)| {
                let is_patch = *may_patch && !keys.is_empty() && patch::is_patchable(&pipeline.views[view], node, keys);
                if is_patch { std::mem::take(keys) } else { BTreeSet::new() }
            };
            let lookups: Changed = others.iter_mut().enumerate().map(take_lookups).collect();
            let mut done = Roots::new();
            for (changed, is_patch) in [(others, false), (lookups, true)] {
                let nodes = Vec::from_iter((0..changed.len()).filter(|&node| !changed[node].is_empty()));
                if !nodes.is_empty()
                    && let Some(keys) =
                        self.try_build(session, (view, pending.time), (&changed, is_patch), &mut done).await?
                {
                    built_nodes.extend(nodes.into_iter().map(|node| (view, node)));
                    pending.merge(keys);
                }
            }
        }
        let reads_view =
            |(view, node): (usize, usize)| !matches!(pipeline.views[view].nodes[node].table, Table::Projection(_));
        pending.keys.retain(|node, _| reads_view(*node) && !built_nodes.contains(node));
        Ok((built_nodes, pending))
    }
}
