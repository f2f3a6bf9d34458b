//! The last step of a batch: walks from the join keys of changed rows up to the roots, and sends a trigger for each. The
//! rows are a projection's, or the documents of a view that other views read. For example,
//! a changed line leads to its invoice, and the invoice to the customer whose document is rebuilt.
//!
//! The walk runs after the commit. Inside the transaction, a line and its invoice that two replicas insert at once
//! would each miss the other. After it, at least one of the two walks sees both. Only a sole owner, which
//! writes alone, walks inside the transaction: see `view::step`.
//!
//! A hop that finds many rows is a fan-out. Its keys go to every trigger partition, whose owners continue the walk as
//! background work.

use std::collections::BTreeSet;

use bson::RawDocumentBuf;

use crate::base::error::{Action, Attempt, Fault};
use crate::base::value::Key;
use crate::decode::MAX_KEY_BYTES;
use crate::kafka::Partition;
use crate::pipeline::{Pipeline, View};
use crate::projection::stage::{Context, PartitionBatch};
use crate::store::Query;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::pending::{Pending, Times};
use crate::store::formats::table;
use crate::store::formats::trigger::{self, Trigger};

/// The size at which a fan-out's keys are split into another trigger. Well below Kafka's default record limit.
const MAX_TRIGGER_BYTES: usize = 256 * 1024;
/// A root that is another view's document has that view's key, with the names of its columns added.
const MAX_ROOT_BYTES: usize = 2 * MAX_KEY_BYTES;

/// One hop of a walk: from a node's keys to its parent's.
pub struct Hop<'a> {
    pipeline: &'a Pipeline,
    view: &'a View,
    node: usize,
    pub parent: usize,
}

impl<'a> Hop<'a> {
    /// `None` for the root.
    pub fn from(pipeline: &'a Pipeline, view: usize, node: usize) -> Option<Self> {
        let view = &pipeline.views[view];
        Some(Self { pipeline, view, node, parent: view.nodes[node].parent? })
    }

    /// The query for the parent rows. `None` if the parent joins upwards on the same columns, so the keys carry over.
    pub fn query(&self, keys: &BTreeSet<Key>) -> Option<Query> {
        let (node, parent) = (&self.view.nodes[self.node], &self.view.nodes[self.parent]);
        let (keys, wanted) = (|| keys.iter().cloned().collect(), Some(&parent.columns[..]));
        (!node.passes_keys_to(parent))
            .then(|| table::query(self.pipeline, parent, &node.parent_columns, keys(), wanted))
    }

    /// The parent's join keys in one page of that query's results.
    pub fn keys(&self, page: &[RawDocumentBuf]) -> impl Iterator<Item = Key> {
        let parent = &self.view.nodes[self.parent];
        page.iter().filter_map(|document| table::seen_by(parent, document)).flat_map(|row| parent.keys(&row))
    }
}

/// Ends a committed batch: sends the triggers for its pending keys, and gives the parts their saved checkpoints.
pub async fn hand_on(
    context: &Context,
    parts: &mut [PartitionBatch],
    checkpoints: Vec<Checkpoint>,
    pending: &Pending,
) -> Attempt<()> {
    // The batch must not be retried or halved any more. Only restarting the partitions can finish it.
    send_triggers(context, pending).await.map_err(|fault| match fault {
        Fault::Failed(error) if error.code.action != Action::Halt => Fault::Failed(error),
        _ => Fault::Unfinished,
    })?;
    for (part, checkpoint) in parts.iter_mut().zip(checkpoints) {
        (part.unsaved, part.checkpoint) = (checkpoint.pending.is_some(), checkpoint);
        part.checkpoint.drop_pending();
    }
    Ok(())
}

/// Walks all the views concurrently, and returns once Kafka has acknowledged their triggers.
pub async fn send_triggers(context: &Context, pending: &Pending) -> Attempt<()> {
    let views: BTreeSet<_> = pending.keys.keys().map(|(view, _)| *view).collect();
    let walks: Vec<_> = views.into_iter().map(|view| walk(context, view, pending)).collect();
    futures::future::join_all(walks).await.into_iter().collect()
}

/// Walks one view from its pending keys to its roots, and sends its triggers.
async fn walk(context: &Context, view: usize, pending: &Pending) -> Attempt<()> {
    let pipeline = &context.pipeline;
    let (mut frontier, mut fan_outs) = (pending.by_node(pipeline, view), Vec::new());
    // Children come after their parents in `nodes`, so in reverse order each node has all its keys when it is reached.
    for node in (0..frontier.len()).rev() {
        let Some(hop) = Hop::from(pipeline, view, node).filter(|_| !frontier[node].is_empty()) else { continue };
        let keys = std::mem::take(&mut frontier[node]);
        match parent_keys(context, &hop, &keys).await? {
            Some(reached) => frontier[hop.parent].extend(reached),
            None => fan_outs.extend(split_fan_out(view, node, keys, pending.time)),
        }
    }

    let (topic, partitions) = (&context.streams[context.triggers_of(view)].topic, context.trigger_partitions(view));
    let mut messages = Vec::new();
    // A join column's value can be too long for a key. No row has such a key, and Kafka might reject the trigger.
    for root in std::mem::take(&mut frontier[0]).into_iter().filter(|root| root.as_bytes().len() <= MAX_ROOT_BYTES) {
        let partition = Partition::new(topic, trigger::partition(&root, partitions));
        messages.push((partition, Trigger::Root(root, pending.time).to_message()));
    }
    for keys in fan_outs {
        let message = keys.to_bytes(pipeline)?.map(|bytes| Trigger::FanOut(bytes).to_message());
        let all = Partition::all(topic, partitions);
        messages.extend(all.into_iter().filter_map(|partition| Some((partition, message.clone()?))));
    }
    context.deps.broker.produce(messages).await
}

/// Takes one hop, and returns the parent's keys. `None` for a fan-out: over `fan_out_threshold` more rows than keys.
async fn parent_keys(context: &Context, hop: &Hop<'_>, keys: &BTreeSet<Key>) -> Attempt<Option<BTreeSet<Key>>> {
    let Some(query) = hop.query(keys) else { return Ok(Some(keys.clone())) };
    // Keys that are too large for a trigger are walked here, however many rows they find.
    let can_be_sent = keys.iter().all(|key| key.as_bytes().len() <= MAX_KEY_BYTES);
    let (mut pages, mut reached, mut rows) = (context.deps.store.scan(query).await?, BTreeSet::new(), 0);
    while let Some(page) = pages.next().await? {
        rows += page.len();
        if can_be_sent && rows > keys.len() + context.deps.tuning.fan_out_threshold {
            return Ok(None);
        }
        reached.extend(hop.keys(&page));
    }
    Ok(Some(reached))
}

fn split_fan_out(view: usize, node: usize, keys: BTreeSet<Key>, time: Times) -> Vec<Pending> {
    let (mut pieces, mut bytes) = (Vec::<Pending>::new(), 0);
    for key in keys {
        if pieces.is_empty() || bytes > MAX_TRIGGER_BYTES {
            pieces.push(Pending { time, ..Pending::default() });
            bytes = 0;
        }
        bytes += key.as_bytes().len();
        pieces.last_mut().map(|piece| piece.keys.entry((view, node)).or_default().insert(key));
    }
    pieces
}
