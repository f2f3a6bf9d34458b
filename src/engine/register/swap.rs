//! Ends a swap, in two steps, because MongoDB cannot rename a collection in a transaction.
//!
//! 1. `commit` starts a generation without the staged views, which lists the collections to rename. It does so only at a
//!    moment when they have no work left. So there is nothing to hand over, and no document goes back to an older state.
//! 2. Every replica calls `rename` before it works for that or any later generation. A rename names its collection's
//!    UUID, so that it takes effect once, however late it is repeated.

use std::collections::{BTreeMap, BTreeSet};

use super::{forget_views, mark_outdated, next_generation};
use crate::base::error::{Attempt, Fault};
use crate::engine::monitor::sample::Sample;
use crate::kafka::Partition;
use crate::projection::stage::{Context, Dependencies, Stream};
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::registration::{Registration, Rename};
use crate::store::formats::{held, marker, owner, remove_of_streams};
use crate::store::{Session, transaction};

/// By the name that a staged view will have: its trigger topic's id, and each partition's end.
type Ends = BTreeMap<String, (String, Vec<i64>)>;

/// The staged views' streams, and all the streams that lead to them.
fn streams(context: &Context) -> Vec<&Stream> {
    let indexes = context.pipeline.staged_views().flat_map(|(index, _)| context.levels(index)).flatten();
    BTreeSet::from_iter(indexes).into_iter().map(|index| &context.streams[index]).collect()
}

/// Whether a stream has passed everything on. A source may have unread records, which no view has seen.
fn is_at_rest(sample: &Sample, stream: &Stream) -> bool {
    let is_done = |at: &Checkpoint| at.settled() == at.position && at.reload.is_none() && at.loads.is_empty();
    let has_no_triggers = |(partition, end): (i32, i64)| {
        sample.checkpoint(stream, partition).is_some_and(|at| at.position >= end && at.held == 0 && !at.is_stopped())
    };
    let is_built =
        || !sample.is_backfilling(stream) && sample.kafka.iter().all(|it| it.ends_of(stream).all(has_no_triggers));
    let basis = sample.stored.bases.get(&stream.name).filter(|basis| basis.wanted.is_none());
    sample.stored.of(stream).iter().all(|at| is_done(at) && at.pending_from.is_none())
        && (stream.is_source() || is_built())
        && basis.is_some_and(|basis| sample.stored.identities.get(&stream.name) == Some(&basis.identity))
}

async fn ends(context: &Context) -> Attempt<Ends> {
    let (broker, mut all) = (&context.deps.broker, Ends::new());
    for entry in context.pipeline.staged_views().filter_map(|(_, view)| context.registration.view(&view.final_name())) {
        broker.create_topic(&entry.topic, entry.partitions).await?;
        let topic = broker.describe(vec![entry.topic.clone()]).await?.remove(&entry.topic);
        let id = topic.as_ref().and_then(|topic| topic.id_of(0)).ok_or(Fault::TopicChanged)?;
        let bounds = broker.bounds(Partition::all(&entry.topic, entry.partitions)).await?;
        all.insert(entry.name.clone(), (id.to_owned(), bounds.into_values().map(|bounds| bounds.end).collect()));
    }
    Ok(all)
}

/// Starts the next generation if the staged views are at rest, and returns whether it did. A retryable fault means that
/// they have moved meanwhile.
pub async fn commit(context: &Context) -> Attempt<bool> {
    let (sample, streams) = (Sample::read(context).await?, streams(context));
    if !streams.iter().all(|stream| is_at_rest(&sample, stream)) {
        return Ok(false);
    }
    let (ends, mut session) = (ends(context).await?, context.deps.store.session().await?);
    let session = session.as_mut();
    transaction!(session, async {
        owner::depose(session, context.name()).await?;
        // Writing these checkpoints fences their owners, and proves that none has worked since the sample.
        let names = Vec::from_iter(streams.iter().map(|stream| stream.name.as_str()));
        let mut resting = checkpoint::load(session, context.name(), &names).await?;
        let seen = streams.iter().flat_map(|stream| sample.stored.of(stream)).map(|at| at.token);
        if BTreeSet::from_iter(seen) != resting.iter().map(|at| at.token).collect() {
            return Err(Fault::Fenced);
        }
        resting.iter_mut().for_each(|at| at.generation = context.registration.generation + 1);
        checkpoint::save(session, &mut resting).await?;
        start_generation(session, context, &sample, &ends).await
    })?;
    Ok(true)
}

async fn start_generation(session: &mut dyn Session, context: &Context, sample: &Sample, ends: &Ends) -> Attempt<()> {
    let stored = context.registration.load_current(session).await?;
    let pipeline = context.pipeline.with_outgoing(Vec::new())?;
    let mut next = next_generation(Some(&stored), stored.spec.clone(), &context.deps, &pipeline)?;
    for (index, view) in context.pipeline.staged_views() {
        let (from, to) = (view.name.clone(), view.final_name());
        let staged = sample.stored.of(&context.streams[context.triggers_of(index)]);
        adopt_checkpoints(session, &next, &to, staged, ends).await?;
        adopt_marker(session, &from, &to).await?;
        let identity = sample.stored.bases[&from].identity.clone();
        let basis = Basis::load(session, &[&to]).await?.pop().unwrap_or_else(|| Basis::new(context.name(), &to));
        Basis { identity: identity.clone(), database: context.database.clone(), ..basis }.save(session).await?;
        next.renames.push(Rename { from, to, identity });
    }
    let (staged, replaced): (Vec<_>, Vec<_>) = next.renames.iter().map(|it| (&*it.from, &*it.to)).unzip();
    remove_of_streams(session, held::COLLECTION, context.name(), &replaced).await?;
    forget_views(session, context.name(), &staged).await?;
    mark_outdated(session, &next).await?;
    next.save(session, Some(&stored)).await
}

/// Makes the checkpoints of the view `name` say that its new definition is built. The triggers in its topic were for the
/// old one.
async fn adopt_checkpoints(
    session: &mut dyn Session,
    next: &Registration,
    name: &str,
    staged: &[Checkpoint],
    ends: &Ends,
) -> Attempt<()> {
    let (topic_id, ends) = ends.get(name).ok_or(Fault::TopicChanged)?;
    let stored = checkpoint::load(session, &next.pipeline, &[name]).await?;
    let (mut known, mut created) = (Vec::new(), Vec::new());
    for (staged, &end) in staged.iter().zip(ends) {
        let old = stored.iter().find(|old| old.partition == staged.partition).cloned();
        let mut new = Checkpoint::new(&next.pipeline, name, staged.partition);
        new.begin_epoch(old.as_ref().map_or(0, |old| old.epoch + 1), topic_id, end..end);
        (new.generation, new.view_since, new.pass) = (next.generation, next.view(name).map(|it| it.since), staged.pass);
        match old {
            Some(Checkpoint { token, owner, stray, paused, .. }) => {
                known.push(Checkpoint { token, owner, stray, paused, ..new })
            }
            None => created.push(new),
        }
    }
    checkpoint::save(session, &mut known).await?;
    checkpoint::create(session, &created).await
}

/// Readers see the old collection until the rename, so the marker must hold for both.
async fn adopt_marker(session: &mut dyn Session, from: &str, to: &str) -> Attempt<()> {
    let Some(old) = marker::load(session, &[to]).await?.pop() else { return Ok(()) };
    let staged = marker::load(session, &[from]).await?.pop();
    let fresh_as_of = old.fresh_as_of.min(staged.as_ref().and_then(|staged| staged.fresh_as_of));
    let reason = old.why().or(staged.map_or(Some(marker::REBUILDING.into()), |staged| staged.why()));
    marker::save(session, &[(Some(old.clone()), marker::Marker { fresh_as_of, ..old }.with(reason))]).await
}

/// Carries out the renames that a generation lists and that are not done yet. If a staged collection has been lost, its
/// view's UUID is not the expected one, and the view is rebuilt in place.
pub async fn rename(deps: &Dependencies, session: &mut dyn Session, registration: &Registration) -> Attempt<()> {
    if registration.renames.is_empty() {
        return Ok(());
    }
    let identities = deps.store.identities().await?;
    let due = Vec::from_iter(registration.renames.iter().filter(|rename| rename.is_due(&identities)));
    // A rename waits for open transactions, and a killed replica's would last a minute.
    let names = Vec::from_iter(due.iter().map(|rename| rename.to.as_str()));
    let checkpoints = checkpoint::load_without_pending(session, &registration.pipeline, &names).await?;
    for owner in BTreeSet::from_iter(checkpoints.iter().flat_map(|at| at.owner.as_deref())) {
        deps.store.kill_sessions(owner).await?;
    }
    for Rename { from, to, identity } in due {
        deps.store.rename_collection(from, to, identity).await?;
    }
    Ok(())
}
