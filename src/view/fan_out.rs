//! Walks a wide fan-out, a little at a time between live batches. Memory is bounded by pages, however wide it is.
//!
//! The keys stay in the partition's checkpoint until all their roots are built, so a new owner walks them again.
//! A fan-out that reaches much of the view gives way to a backfill, which needs no walk and writes in `_id` order.

use std::collections::{BTreeSet, HashSet};

use super::backfill;
use super::documents::Roots;
use crate::base::error::Attempt;
use crate::base::value::Key;
use crate::projection::stage::Context;
use crate::projection::walk::Step;
use crate::store::Pages;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::pending::{Pending, Times};
use crate::store::formats::trigger;

/// A node that has gathered this many keys is walked on before more are read.
const MAX_KEYS: usize = 1_000;
/// How many pages one turn reads at most, so that live work does not wait on the walk.
const MAX_PAGES: usize = 4;
/// How many roots are remembered, to build each only once. Beyond that some are built again, which is harmless.
const MAX_REMEMBERED: usize = 100_000;
/// Nothing is built until the walk has ended or found this many roots, as a backfill may yet take over.
const MAX_GATHERED: usize = 25_000;
/// A backfill costs less than a fan-out that reaches one in this many of a view's roots.
const BACKFILL_AT_ONE_IN: i64 = 5;

pub struct FanOut {
    view: usize,
    partition: i32,
    time: Times,
    /// Every trigger that this walk answers for is before this offset.
    pub before: i64,
    /// By node: the keys still to be walked from, and the scan under way.
    frontier: Vec<BTreeSet<Key>>,
    scans: Vec<Option<Box<dyn Pages>>>,
    seen: HashSet<Key>,
    /// How many roots it has found.
    found: usize,
    /// About how many the view has, once that was asked.
    size: Option<i64>,
    /// Found and not yet built.
    ready: BTreeSet<Key>,
    /// The keys that have come since this walk began, and the offset of the first of their triggers.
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
            scans: frontier.iter().map(|_| None).collect(),
            frontier,
            seen: HashSet::new(),
            found: 0,
            size: None,
            ready: BTreeSet::new(),
            later: None,
        }
    }

    /// Keeps keys for the next walk. This one may already have built the documents that they change.
    pub fn defer(&mut self, offset: i64, keys: Pending) {
        self.later.get_or_insert((offset, Pending::default())).1.merge(keys);
    }

    /// The node to work on: the one nearest the root that is under way or full, so that little piles up; else the
    /// deepest that has keys.
    fn next_node(&self) -> Option<usize> {
        let nodes = || 1..self.frontier.len();
        let urgent = nodes().find(|&node| self.scans[node].is_some() || self.frontier[node].len() >= MAX_KEYS);
        urgent.or_else(|| nodes().rfind(|&node| !self.frontier[node].is_empty()))
    }

    fn is_gathering(&self) -> bool {
        self.found < MAX_GATHERED && self.next_node().is_some()
    }

    /// Whether building all of the partition's documents is the cheaper way on.
    pub async fn is_worth_a_backfill(&mut self, context: &Context) -> Attempt<bool> {
        let reached = self.found as i64 * i64::from(context.trigger_partitions(self.view));
        if reached < context.deps.tuning.far_behind || self.next_node().is_none() {
            return Ok(false);
        }
        let size = match self.size {
            Some(size) => size,
            None => *self.size.insert(backfill::size(context, self.view).await?),
        };
        Ok(reached * BACKFILL_AT_ONE_IN >= size)
    }

    /// Up to `limit` roots to build. They come again until `built` is called. After a failure the walk is of no use.
    pub async fn next_roots(&mut self, context: &Context, limit: usize) -> Attempt<Roots> {
        let partitions = context.trigger_partitions(self.view);
        for _ in 0..MAX_PAGES {
            let Some(node) = self.next_node().filter(|_| self.is_gathering() || self.ready.len() < limit) else {
                break;
            };
            let Some(step) = Step::from(&context.pipeline, self.view, node) else { break };
            if self.scans[node].is_none() {
                let keys = std::mem::take(&mut self.frontier[node]);
                match step.query(&keys) {
                    Some(query) => self.scans[node] = Some(context.deps.store.scan(query).await?),
                    None => self.frontier[step.parent].extend(keys),
                }
            }
            if let Some(scan) = &mut self.scans[node] {
                match scan.next().await? {
                    Some(page) => self.frontier[step.parent].extend(step.keys(&page)),
                    None => self.scans[node] = None,
                }
            }
            if self.seen.len() >= MAX_REMEMBERED {
                self.seen.clear();
            }
            let mine = std::mem::take(&mut self.frontier[0])
                .into_iter()
                .filter(|root| trigger::partition(root, partitions) == self.partition);
            for root in mine.filter(|root| self.seen.insert(root.clone())) {
                self.found += 1;
                self.ready.insert(root);
            }
        }
        let limit = if self.is_gathering() { 0 } else { limit };
        Ok(self.ready.iter().take(limit).map(|root| (root.clone(), self.time)).collect())
    }

    /// If building this many roots ends the walk, puts what has come since in the checkpoint and says so.
    pub fn conclude(&self, context: &Context, roots: usize, checkpoint: &mut Checkpoint) -> Attempt<bool> {
        let is_over = roots == self.ready.len() && self.next_node().is_none();
        if is_over {
            let later = self.later.as_ref();
            checkpoint.pending = later.map(|(_, keys)| keys.to_bytes(&context.pipeline)).transpose()?.flatten();
            checkpoint.pending_from = later.map(|(offset, _)| *offset).filter(|_| checkpoint.pending.is_some());
            // Not sooner: a new owner starts the walk over, and its first pages prove nothing.
            checkpoint.halt.take_if(|halt| halt.offset.is_none());
        }
        Ok(is_over)
    }

    pub fn built(&mut self, roots: usize) {
        (0..roots).for_each(|_| drop(self.ready.pop_first()));
    }
}
