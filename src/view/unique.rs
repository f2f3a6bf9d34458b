//! Handles a view document that a unique index rejects, since the conflict may be temporary.
//!
//! The other document that holds the value (a *conflicting root*) may be outdated, so it is rebuilt in the same
//! transaction. Or one source topic or partition may be behind another, so the projections get time to catch up. Only a
//! conflict that outlasts both halts the view.

use std::collections::BTreeSet;

use super::backfill::root_of;
use super::catch_up::{Until, has_caught_up};
use super::{view_of, write};
use crate::base::error::{Attempt, DOCUMENT_NOT_UNIQUE, Duplicate, Error, Fault};
use crate::base::value::Key;
use crate::projection::stage::{Context, GracePeriod, PartitionBatch};
use crate::store::formats::{checkpoint, trigger};
use crate::store::{self, Fields, Query, Session, transaction};

/// Adds the root of the document that holds the duplicate value to `conflicting_roots`, so that the caller can retry.
/// Returns the error if that was already tried.
pub async fn add_conflicting_root(
    session: &mut dyn Session,
    context: &Context,
    part: &PartitionBatch,
    duplicate: Duplicate,
    conflicting_roots: &mut BTreeSet<Key>,
) -> Attempt<Option<Error>> {
    let view = &context.pipeline.views[view_of(context, part)];
    let query = Query::by_keys(&view.name, &duplicate.paths, duplicate.values.into_iter().collect());
    let found = session.find(query.fields(Fields::Only(Vec::new())), usize::MAX).await?;
    let known = conflicting_roots.len();
    let mut leftovers = Vec::new();
    for document in &found {
        match root_of(document, &view.key) {
            Some(root) => drop(conflicting_roots.insert(root)),
            None => leftovers.push(store::id(document).into()),
        }
    }
    // These are left from an earlier definition of the view. No build would ever update them, so delete them.
    if !leftovers.is_empty() {
        return transaction!(session, async {
            // After a swap, they would be the documents of a later definition.
            context.registration.lock_current(session).await?;
            write::remove_strays(session, &context.pipeline, view_of(context, part), leftovers).await.map(|()| None)
        });
    } else if conflicting_roots.len() > known {
        return Ok(None);
    }
    let roots = conflicting_roots.iter().take(3).map(Key::to_string).collect::<Vec<_>>().join("; ");
    Ok(Some(DOCUMENT_NOT_UNIQUE.for_row(roots, |roots| {
        let held = if roots.trim().is_empty() { String::new() } else { format!(" (the value is held by root{roots})") };
        format!("two documents of {} have the same {}{held}", view.name, duplicate.paths.join(", "))
    })))
}

/// Gives `RetryLater` until the projections have caught up and the grace period is over, and then the error.
pub async fn wait_or_halt(
    session: &mut dyn Session,
    context: &Context,
    part: &mut PartitionBatch,
    error: Error,
) -> Attempt<Fault> {
    let view = &context.pipeline.views[view_of(context, part)];
    if !has_caught_up(session, context, part, Until::RecordsInKafka).await? {
        return Ok(Fault::RetryLater);
    }
    let heartbeats = view.projections.iter().filter_map(|&source| context.pipeline.heartbeat_topic(source));
    let mut awaits_connector = false;
    for topic in BTreeSet::from_iter(heartbeats) {
        awaits_connector |= GracePeriod::is_silent(context, part, vec![topic.clone()]).await?;
    }
    Ok(GracePeriod::retry_or_halt(context, part, error, awaits_connector))
}

/// Changes the tokens of the other partitions whose documents this transaction builds. Their owners may be building the
/// same documents from another snapshot, and only one of the two transactions may commit.
pub async fn fence_owners(
    session: &mut dyn Session,
    context: &Context,
    part: &PartitionBatch,
    conflicting_roots: &BTreeSet<Key>,
) -> Attempt<()> {
    if conflicting_roots.is_empty() {
        return Ok(());
    }
    let partitions = context.trigger_partitions(view_of(context, part));
    let owners: BTreeSet<_> = conflicting_roots.iter().map(|root| trigger::partition(root, partitions)).collect();
    let own = &part.checkpoint;
    let mut others = checkpoint::load(session, &own.pipeline, &[&own.stream]).await?;
    others.retain(|other| other.partition != own.partition && owners.contains(&other.partition));
    checkpoint::save(session, &mut others).await
}
