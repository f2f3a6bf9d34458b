//! Walks from changed join keys up to the roots that contain them, and sends one trigger for each root.
//!
//! This comes after the commit. Inside it, a line and its invoice inserted at once by two replicas would each miss the
//! other; after it, at least one of the two walks sees both. Memory is bounded by pages, whatever the fan-out.

use std::collections::BTreeSet;

use futures::future::BoxFuture;

use crate::decode::MAX_KEY_BYTES;
use crate::deployment::Deployment;
use crate::error::Attempt;
use crate::log::Partition;
use crate::pipeline::{Node, View};
use crate::state::pending::Pending;
use crate::state::row;
use crate::state::trigger::{self, Trigger};
use crate::store::{Query, Session};
use crate::value::Key;

/// A node that has gathered this many keys is walked on before more are read.
const MOST_KEYS: usize = 10_000;
/// How many sent roots are remembered, to send each only once. Beyond that some are sent again, which is harmless.
const MOST_REMEMBERED: usize = 100_000;

pub async fn send_triggers(deployment: &Deployment, pending: &Pending) -> Attempt<()> {
    let walk = |(index, view)| async move {
        let mut walk =
            Walk { deployment, index, view, time: pending.time, frontier: Vec::new(), sent: BTreeSet::new() };
        walk.frontier =
            (0..view.nodes.len()).map(|node| pending.keys.get(&(index, node)).cloned().unwrap_or_default()).collect();
        // Children stand after their parents, so each node has all its keys by the time that it is reached.
        for node in (0..view.nodes.len()).rev() {
            walk.drain(node).await?;
        }
        Ok(())
    };
    let walks: Vec<_> = deployment.pipeline.views.iter().enumerate().map(walk).collect();
    futures::future::join_all(walks).await.into_iter().collect()
}

/// The query for the parent rows of a node's keys. `None` when the keys are already the parent's own.
fn upward(deployment: &Deployment, node: &Node, parent: &Node, keys: &BTreeSet<Key>) -> Option<Query> {
    let (source, keys) = (deployment.pipeline.source(parent), keys.iter().cloned());
    (node.parent_columns != parent.columns)
        .then(|| row::query(source, &node.parent_columns, keys.collect(), Some(&parent.columns)))
}

fn keys_of<'a>(parent: &'a Node, page: &'a [bson::RawDocumentBuf]) -> impl Iterator<Item = Key> + 'a {
    page.iter().filter_map(|document| Key::of(&row::columns(document)?, &parent.columns))
}

struct Walk<'a> {
    deployment: &'a Deployment,
    index: usize,
    view: &'a View,
    time: Option<i64>,
    /// By node: the keys still to be walked from.
    frontier: Vec<BTreeSet<Key>>,
    sent: BTreeSet<Key>,
}

impl Walk<'_> {
    fn drain(&mut self, place: usize) -> BoxFuture<'_, Attempt<()>> {
        Box::pin(async move {
            let (keys, node) = (std::mem::take(&mut self.frontier[place]), &self.view.nodes[place]);
            if keys.is_empty() {
                return Ok(());
            }
            let Some(above) = node.parent else { return self.send(keys).await };
            let parent = &self.view.nodes[above];
            let Some(query) = upward(self.deployment, node, parent, &keys) else {
                return self.reach(above, keys).await;
            };
            let mut pages = self.deployment.site.store.scan(query).await?;
            while let Some(page) = pages.next().await? {
                self.reach(above, keys_of(parent, &page).collect()).await?;
            }
            Ok(())
        })
    }

    async fn reach(&mut self, place: usize, keys: BTreeSet<Key>) -> Attempt<()> {
        self.frontier[place].extend(keys);
        if self.frontier[place].len() >= MOST_KEYS { self.drain(place).await } else { Ok(()) }
    }

    async fn send(&mut self, mut roots: BTreeSet<Key>) -> Attempt<()> {
        if self.sent.len() >= MOST_REMEMBERED {
            self.sent.clear();
        }
        // A join column can hold more than a key can. No row has such a key, and Kafka might refuse its trigger.
        roots.retain(|root| root.as_bytes().len() <= MAX_KEY_BYTES && self.sent.insert(root.clone()));
        let topic = &self.deployment.streams[self.deployment.triggers_of(self.index)].topic;
        let partitions = self.deployment.trigger_partitions(self.index).await?;
        let message = |root: Key| {
            (
                Partition::new(topic, trigger::partition(&root, partitions)),
                Trigger { root, time: self.time }.to_message(),
            )
        };
        self.deployment.site.log.produce(roots.into_iter().map(message).collect()).await
    }
}

/// The walk as it must not be done: inside the transaction. It runs only when a test has taken that rule out.
pub async fn too_early(deployment: &Deployment, session: &mut dyn Session, pending: &mut Pending) -> Attempt<()> {
    while let Some(&(view, place)) = pending.keys.keys().rfind(|(_, place)| *place > 0) {
        let keys = pending.keys.remove(&(view, place)).unwrap_or_default();
        let nodes = &deployment.pipeline.views[view].nodes;
        let above = nodes[place].parent.unwrap_or_default();
        let reached = match upward(deployment, &nodes[place], &nodes[above], &keys) {
            Some(query) => keys_of(&nodes[above], &session.find(query, usize::MAX).await?).collect(),
            None => keys,
        };
        pending.keys.entry((view, above)).or_default().extend(reached);
    }
    Ok(())
}
