//! A sole owner's shortcut: walks from the changed rows to their roots and builds the documents inside the ingest
//! transaction. Keys that are too much work for that, or that meet an error, stay pending and become triggers.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;

use super::documents::{self, Built, Roots};
use super::lookups::LookupCache;
use super::patch::{self, Changed};
use crate::base::error::{Action, Attempt, Fault};
use crate::projection::Documents;
use crate::projection::stage::Context;
use crate::projection::walk::Hop;
use crate::store::formats::pending::{Pending, Times};
use crate::store::{MAX_BATCH_READ_BYTES, Query, Session};

pub struct Step<'a> {
    context: &'a Context,
    /// The views that may be built now, each with whether its stored documents may be patched.
    views: &'a BTreeMap<usize, bool>,
    built: Vec<(usize, Built)>,
}

impl<'a> Step<'a> {
    pub fn new(context: &'a Context, views: &'a BTreeMap<usize, bool>) -> Self {
        Self { context, views, built: Vec::new() }
    }

    /// Call after the transaction has committed.
    pub fn committed(self) {
        self.built.iter().for_each(|(view, built)| built.report(&self.context.pipeline.views[*view].name));
    }

    /// Builds or patches the documents that show the changed rows, except those in `done`, and adds them to `done`.
    /// Returns false, having written nothing, if that is left to the triggers.
    async fn try_build(
        &mut self,
        session: &mut dyn Session,
        (view, time): (usize, Times),
        (changed, is_patch): (&Changed, bool),
        done: &mut Roots,
    ) -> Attempt<bool> {
        let pipeline = &self.context.pipeline;
        let compared = async {
            let mut roots = walk(session, self.context, view, changed.clone(), time).await?;
            roots.retain(|root, _| !done.contains_key(root));
            let (lookups, changed) = (&mut LookupCache::none(), is_patch.then_some(changed));
            let comparisons = documents::patch_or_compare(session, pipeline, view, &roots, changed, lookups, false);
            Ok((comparisons.await?, roots))
        };
        let (comparisons, roots) = match compared.await {
            Err(Fault::TooLarge) => return Ok(false),
            Err(Fault::Failed(error)) if error.code.action == Action::Halt => return Ok(false),
            compared => compared?,
        };
        self.built.push((view, documents::write(session, pipeline, view, &roots, comparisons, false).await?));
        done.extend(roots);
        Ok(true)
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
    async fn build(&mut self, session: &mut dyn Session, pending: &Pending) -> Attempt<BTreeSet<(usize, usize)>> {
        let (pipeline, mut built_nodes) = (&self.context.pipeline, BTreeSet::new());
        for (&view, &may_patch) in self.views {
            let mut others = pending.by_node(pipeline, view);
            let take_lookups = |(node, keys): (usize, &mut BTreeSet<_>)| {
                let is_patch =
                    may_patch && !keys.is_empty() && patch::is_patchable(pipeline, &pipeline.views[view], node, keys);
                if is_patch { std::mem::take(keys) } else { BTreeSet::new() }
            };
            let lookups: Changed = others.iter_mut().enumerate().map(take_lookups).collect();
            let mut done = Roots::new();
            for (changed, is_patch) in [(others, false), (lookups, true)] {
                let nodes = Vec::from_iter((0..changed.len()).filter(|&node| !changed[node].is_empty()));
                if !nodes.is_empty()
                    && self.try_build(session, (view, pending.time), (&changed, is_patch), &mut done).await?
                {
                    built_nodes.extend(nodes.into_iter().map(|node| (view, node)));
                }
            }
        }
        Ok(built_nodes)
    }
}
