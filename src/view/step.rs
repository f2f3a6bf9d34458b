//! A sole owner's shortcut: walks from the changed rows to their roots and builds the documents inside the ingest
//! transaction. Keys that are too much work for that, or that meet an error, stay pending and become triggers.
//! A view that reads another is built after it, in the same transaction.
//!
//! A step for whole source transactions does much more work, and fails instead of leaving any.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;

use super::documents::{self, Comparison, Roots};
use super::lookups::LookupCache;
use super::patch::{self, Changed};
use super::write::{self, Built, Passes};
use crate::base::error::{Action, Attempt, Fault};
use crate::pipeline::Table;
use crate::projection::Documents;
use crate::projection::stage::Context;
use crate::projection::walk::Hop;
use crate::store::formats::pending::{Pending, Times};
use crate::store::{MAX_BATCH_READ_BYTES, MAX_READ_BYTES, Query, Session};

/// The most bytes of documents, old and new together, that a step for whole transactions changes.
const MAX_WHOLE_BYTES: usize = 128 << 20;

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
    /// In a step for whole transactions: how many more bytes of documents it may hold.
    room: Option<usize>,
}

impl<'a> Step<'a> {
    pub fn new(context: &'a Context, views: &'a BTreeMap<usize, Buildable>) -> Self {
        Self { context, views, built: Vec::new(), room: None }
    }

    pub fn whole(context: &'a Context, views: &'a BTreeMap<usize, Buildable>) -> Self {
        Self { room: Some(MAX_WHOLE_BYTES), ..Self::new(context, views) }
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
        let (context, limit) = (self.context, self.room.map(|_| self.context.deps.tuning.transaction_limit));
        let compared = async {
            let mut roots = walk(session, context, (view, limit), changed.clone(), time).await?;
            roots.retain(|root, _| !done.contains_key(root));
            if limit.is_some_and(|limit| roots.len() + done.len() > limit) {
                return Err(Fault::TooLarge);
            }
            Ok((self.compare(session, view, &roots, is_patch.then_some(changed)).await?, roots))
        };
        let (comparisons, roots) = match compared.await {
            Err(fault) if limit.is_some() => return Err(fault),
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

    /// Compares the roots' documents. For whole transactions it goes in pieces whose rows fit in memory.
    async fn compare(
        &mut self,
        session: &mut dyn Session,
        view: usize,
        roots: &Roots,
        changed: Option<&Changed>,
    ) -> Attempt<Vec<Comparison>> {
        let (pipeline, lookups) = (&self.context.pipeline, &mut LookupCache::none());
        let Some(room) = &mut self.room else {
            return documents::patch_or_compare(session, pipeline, view, roots, changed, lookups, false).await;
        };
        let (mut all, mut size) = (Vec::new(), self.context.deps.tuning.batch.records);
        let unread = Vec::from_iter(roots.clone());
        let mut unread = &unread[..];
        while !unread.is_empty() {
            let piece = Roots::from_iter(unread.iter().take(size).cloned());
            let is_single = size == 1;
            match documents::patch_or_compare(session, pipeline, view, &piece, changed, lookups, is_single).await {
                Err(Fault::TooLarge) if !is_single => size = (piece.len() / 2).max(1),
                compared => {
                    unread = &unread[piece.len()..];
                    for comparison in compared? {
                        let both = comparison.stored.iter().chain(&comparison.wanted);
                        let bytes = both.map(|document| document.as_bytes().len()).sum();
                        *room = room.checked_sub(bytes).ok_or(Fault::TooLarge)?;
                        all.push(comparison);
                    }
                }
            }
        }
        Ok(all)
    }
}

/// The roots above the changed rows. Fails with `TooLarge` at a fan-out or, with a `limit`, at more rows than that.
async fn walk(
    session: &mut dyn Session,
    context: &Context,
    (view, limit): (usize, Option<usize>),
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
        let most = limit.unwrap_or(keys.len() + context.deps.tuning.fan_out_threshold);
        let max_bytes = if limit.is_some() { MAX_READ_BYTES } else { MAX_BATCH_READ_BYTES };
        let parents = session.find(Query { limit: Some(most + 1), ..query }, max_bytes).await?;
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
