//! Gets one root past a unique index that refuses it only for now.
//!
//! The value's holder may be a stale document, so it is built in the same transaction. Or the projections are caught
//! between two topics or partitions, so they are given time to catch up. Only then is it a violation.

use std::collections::BTreeSet;

use super::backfill::root_of;
use super::{documents, view_of};
use crate::base::error::{Attempt, DOCUMENT_NOT_UNIQUE, Duplicate, Fault};
use crate::base::value::Key;
use crate::kafka::{Partition, partitions_of};
use crate::projection::stage::{Context, GracePeriod, PartitionBatch};
use crate::store::formats::{checkpoint, trigger};
use crate::store::{self, Fields, Query, Session};

/// Adds the document that holds the contested value to `holders`. Fails when it is among them already.
pub async fn involve_holder(
    session: &mut dyn Session,
    context: &Context,
    part: &mut PartitionBatch,
    duplicate: Duplicate,
    holders: &mut BTreeSet<Key>,
) -> Attempt<()> {
    let view = &context.pipeline.views[view_of(context, part)];
    let query = Query::by_keys(&view.name, &duplicate.paths, duplicate.values.into_iter().collect());
    let found = session.find(query.fields(Fields::Only(Vec::new())), usize::MAX).await?;
    let known = holders.len();
    let mut strays = Vec::new();
    for document in &found {
        match root_of(document, &view.root().columns) {
            Some(root) => drop(holders.insert(root)),
            None => strays.push(store::id(document).into()),
        }
    }
    // Left from an earlier definition of the view, and nobody's to write.
    documents::remove(session, &context.pipeline, view_of(context, part), strays.clone()).await?;
    if holders.len() > known || !strays.is_empty() {
        return Ok(());
    }
    let roots = holders.iter().take(3).map(Key::to_string).collect::<Vec<_>>().join("; ");
    let error = DOCUMENT_NOT_UNIQUE.about(roots, |roots| {
        let held = if roots.trim().is_empty() { String::new() } else { format!(" (the value is held by root{roots})") };
        format!("two documents of {} have the same {}{held}", view.name, duplicate.paths.join(", "))
    });
    if !sources_caught_up(session, context, part).await? {
        return Err(Fault::NotYet);
    }
    let heartbeats = view.sources().into_iter().filter_map(|source| context.pipeline.heartbeat_topic(source));
    let mut awaits_connector = false;
    for topic in BTreeSet::from_iter(heartbeats) {
        awaits_connector |= GracePeriod::is_silent(context, part, vec![topic.clone()]).await?;
    }
    Err(GracePeriod::verdict(context, part, error, awaits_connector))
}

/// Whether an earlier attempt already saw every source record applied that was in the log when the wait began.
async fn sources_caught_up(session: &mut dyn Session, context: &Context, part: &mut PartitionBatch) -> Attempt<bool> {
    let sources = context.pipeline.views[view_of(context, part)].sources();
    let streams: Vec<_> = sources.into_iter().map(|source| &context.streams[source]).collect();
    let grace_period = GracePeriod::of(part);
    let awaited = match &mut grace_period.awaited {
        Some(awaited) if awaited.is_empty() => return Ok(true),
        Some(awaited) => awaited,
        None => {
            let broker = context.deps.broker.as_ref();
            let partitions = partitions_of(broker, streams.iter().map(|stream| stream.topic.clone()).collect()).await?;
            let bounds = broker.bounds(partitions).await?;
            grace_period.awaited.insert(bounds.into_iter().map(|(partition, bounds)| (partition, bounds.end)).collect())
        }
    };
    for stream in streams {
        for checkpoint in checkpoint::load_without_pending(session, context.name(), &[&stream.name]).await? {
            let partition = Partition::new(&stream.topic, checkpoint.partition);
            if awaited.get(&partition).is_some_and(|end| checkpoint.position >= *end) {
                awaited.remove(&partition);
            }
        }
    }
    Ok(false)
}

/// Changes the tokens of the other partitions whose documents this transaction builds. Their owners may be
/// building the same documents from another snapshot, and only one of the two may commit.
pub async fn fence_owners(
    session: &mut dyn Session,
    context: &Context,
    part: &PartitionBatch,
    holders: &BTreeSet<Key>,
) -> Attempt<()> {
    if holders.is_empty() {
        return Ok(());
    }
    let partitions = context.trigger_partitions(view_of(context, part));
    let owners: BTreeSet<_> = holders.iter().map(|root| trigger::partition(root, partitions)).collect();
    let own = &part.checkpoint;
    let mut others = checkpoint::load(session, &own.pipeline, &[&own.stream]).await?;
    others.retain(|other| other.partition != own.partition && owners.contains(&other.partition));
    checkpoint::save(session, &mut others).await
}
