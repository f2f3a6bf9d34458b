//! Finds the roots that a fan-out reaches, such as every order of a renamed product. Ingest sends such keys to every
//! trigger partition, and each partition walks up from them in pages, between live batches, so memory stays bounded.
//!
//! The keys stay in the partition's checkpoint until all their roots are built, so a new owner walks them again. A
//! fan-out that reaches much of the view is replaced by a backfill, which needs no walk and writes in `_id` order.

use std::collections::{BTreeSet, HashSet};

use super::backfill;
use super::documents::Roots;
use super::patch::{self, Changed};
use crate::base::error::Attempt;
use crate::base::value::Key;
use crate::projection::stage::Context;
use crate::projection::walk::Hop;
use crate::store::Pages;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::pending::{Pending, Times};
use crate::store::formats::trigger;

/// Once a node has this many keys waiting, the walk follows them before it reads more below that node.
const MAX_KEYS: usize = 1_000;
/// The most pages that one call of `next_roots` reads, so that live changes do not wait for the walk.
const MAX_PAGES: usize = 2;
/// The size limit of `seen`, which avoids building a root twice. Beyond it some are built again, which is harmless.
const MAX_SEEN: usize = 100_000;
/// Nothing is built until the walk has ended or found this many roots, as a backfill may yet take over.
const MAX_GATHERED: usize = 25_000;
/// A backfill is cheaper than a fan-out that reaches at least one in this many of the view's roots.
const BACKFILL_AT_ONE_IN: i64 = 5;

pub struct FanOut {
    view: usize,
    partition: i32,
    time: Times,
    /// Every trigger that this walk covers is before this offset.
    pub before: i64,
    /// The changed rows' keys, if they are all lookups that can be patched into the documents.
    pub patch: Option<Changed>,
    /// By node: the keys to walk up from. Those of node 0 are roots. `scans` has each node's running query.
    frontier: Vec<BTreeSet<Key>>,
    scans: Vec<Option<Box<dyn Pages>>>,
    seen: HashSet<Key>,
    /// How many of this partition's roots the walk has found.
    found: usize,
    /// The view's estimated number of roots, fetched on first use.
    size: Option<i64>,
    /// Roots that are found but not yet built.
    ready: BTreeSet<Key>,
    /// The offset of the first fan-out trigger that arrived after this walk began, and the keys of all such triggers.
    later: Option<(i64, Pending)>,
}

impl FanOut {
    pub fn new(context: &Context, view: usize, checkpoint: &Checkpoint, keys: &Pending) -> Self {
        let frontier = keys.by_node(&context.pipeline, view);
        Self {
            view,
            partition: checkpoint.partition,
            time: keys.time,
            before: checkpoint.position,
            // A patch would show a transaction's lookup rows beside the rows from before that transaction.
            patch: (context.transactions_of_view(view).is_empty()
                && patch::covers(&context.pipeline.views[view], &frontier))
            .then(|| frontier.clone()),
            scans: frontier.iter().map(|_| None).collect(),
            frontier,
            seen: HashSet::new(),
            found: 0,
            size: None,
            ready: BTreeSet::new(),
            later: None,
        }
    }

    /// Keeps new keys for the next walk, because this walk may already have built the documents that they affect.
    pub fn defer(&mut self, offset: i64, keys: Pending) {
        self.later.get_or_insert((offset, Pending::default())).1.merge(keys);
    }

    /// The node to walk up from next. To keep few keys in memory, prefers the node nearest the root that has a running
    /// scan or `MAX_KEYS` keys. Otherwise picks the deepest node that has keys. `None` when the walk has ended.
    fn next_node(&self) -> Option<usize> {
        let nodes = || 1..self.frontier.len();
        let urgent = nodes().find(|&node| self.scans[node].is_some() || self.frontier[node].len() >= MAX_KEYS);
        urgent.or_else(|| nodes().rfind(|&node| !self.frontier[node].is_empty()))
    }

    fn is_gathering(&self) -> bool {
        self.found < MAX_GATHERED && self.next_node().is_some()
    }

    /// Whether a backfill of the partition is cheaper than finishing the walk.
    pub async fn is_worth_a_backfill(&mut self, context: &Context) -> Attempt<bool> {
        let reached = self.found as i64 * i64::from(context.trigger_partitions(self.view));
        // The next source transaction, and the views that read this one, wait for a fan-out but not for a backfill.
        let is_whole = !context.transactions_of_view(self.view).is_empty();
        if is_whole || reached < context.deps.tuning.backlog_threshold || self.next_node().is_none() {
            return Ok(false);
        }
        let size = match self.size {
            Some(size) => size,
            None => *self.size.insert(backfill::size(context, self.view).await?),
        };
        Ok(reached * BACKFILL_AT_ONE_IN >= size)
    }

    /// Walks further, and returns up to `limit` roots to build. They stay in `ready` until `built` is called. After an
    /// error, the walk must be dropped.
    pub async fn next_roots(&mut self, context: &Context, limit: usize) -> Attempt<Roots> {
        let partitions = context.trigger_partitions(self.view);
        for _ in 0..MAX_PAGES {
            let Some(node) = self.next_node().filter(|_| self.is_gathering() || self.ready.len() < limit) else {
                break;
            };
            let Some(hop) = Hop::from(&context.pipeline, self.view, node) else { break };
            if self.scans[node].is_none() {
                let keys = std::mem::take(&mut self.frontier[node]);
                match hop.query(&keys) {
                    Some(query) => self.scans[node] = Some(context.deps.store.scan(query).await?),
                    None => self.frontier[hop.parent].extend(keys),
                }
            }
            if let Some(scan) = &mut self.scans[node] {
                match scan.next().await? {
                    Some(page) => self.frontier[hop.parent].extend(hop.keys(&page)),
                    None => self.scans[node] = None,
                }
            }
            if self.seen.len() >= MAX_SEEN {
                self.seen.clear();
            }
            let reached = std::mem::take(&mut self.frontier[0]);
            let mine = reached.into_iter().filter(|root| trigger::partition(root, partitions) == self.partition);
            for root in mine.filter(|root| self.seen.insert(root.clone())) {
                self.found += 1;
                self.ready.insert(root);
            }
        }
        let limit = if self.is_gathering() { 0 } else { limit };
        Ok(self.ready.iter().take(limit).map(|root| (root.clone(), self.time)).collect())
    }

    /// Whether building this many roots finishes the fan-out. If so, the deferred keys become the next fan-out.
    pub fn finish_if_done(&self, context: &Context, roots: usize, checkpoint: &mut Checkpoint) -> Attempt<bool> {
        let is_over = roots == self.ready.len() && self.next_node().is_none();
        if is_over {
            let later = self.later.as_ref();
            checkpoint.fan_out = later.map(|(_, keys)| keys.to_bytes(&context.pipeline)).transpose()?.flatten();
            checkpoint.fan_out_from = later.map(|(offset, _)| *offset).filter(|_| checkpoint.fan_out.is_some());
            // Clear a halt only now: a new owner restarts the walk, and its first pages may lack the failing root.
            checkpoint.halt.take_if(|halt| halt.offset.is_none());
        }
        Ok(is_over)
    }

    pub fn built(&mut self, roots: usize) {
        (0..roots).for_each(|_| drop(self.ready.pop_first()));
    }
}
