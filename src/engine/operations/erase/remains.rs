//! Finds out where an erased row's values may still be, after the transaction of `erase`.
//!
//! A view is free of them once it reflects the rows as they are stored now. Building the documents that showed the row
//! does not prove that: one under a parent that the row has left may still wait for its trigger. So each view must pass
//! a freshness probe that begins at the projections' checkpoints. A view with nothing waiting passes without a replica.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use itertools::Itertools;
use tokio::time::{Instant, sleep};

use super::Erase;
use crate::base::error::Attempt;
use crate::engine::monitor::freshness::{Probes, is_service_stopped};
use crate::engine::monitor::sample::Sample;
use crate::kafka::Partition;
use crate::projection::publish::Unsent;
use crate::projection::stage::Context;
use crate::store::Session;
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::outbox;
use crate::store::retry::retry_on_conflict;

const POLL: Duration = Duration::from_millis(200);
/// How long a halted view gets for its retry, which may succeed without the row.
const RETRY_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remainder {
    /// The key is stored with the values of a row that has left it, in records that the service has yet to read.
    EarlierRow,
    View {
        name: String,
        why: String,
    },
    /// Unsent events of a projection or view.
    Events {
        name: String,
        count: usize,
    },
    /// The collection of a view or projection that was removed from the pipeline.
    Unused(String),
}

/// A collection that a view rests on and that was dropped or replaced, or is being reloaded. Its rows then do not lead
/// to all the documents that show them.
pub fn unsound_input<'a>(
    context: &'a Context,
    view: usize,
    bases: &[Basis],
    checkpoints: &[Checkpoint],
    identities: &BTreeMap<String, String>,
) -> Option<&'a String> {
    context.levels(view).into_iter().flatten().map(|stream| &context.streams[stream].name).find(|name| {
        let is_changed = |basis: &Basis| basis.wanted.is_some() || identities.get(*name) != Some(&basis.identity);
        bases.iter().any(|basis| basis.collection == **name && is_changed(basis))
            || checkpoints.iter().any(|at| at.stream == **name && at.reload.is_some())
    })
}

/// A sample in which each source partition ends at its checkpoint, since unread records cannot bring the values back.
async fn sample(context: &Context) -> Attempt<Sample> {
    let mut sample = retry_on_conflict!(Sample::read(context))?;
    for stream in context.streams.iter().filter(|stream| stream.is_source()) {
        // A truncate's page has pending keys and leaves the position as it is.
        let end = |at: &Checkpoint| at.position + i64::from(at.pending_from == Some(at.position));
        let ends = sample.stored.of(stream).iter().map(|at| (Partition::new(&stream.topic, at.partition), end(at)));
        let ends = Vec::from_iter(ends);
        sample.kafka.iter_mut().for_each(|kafka| kafka.high_watermarks.extend(ends.clone()));
    }
    Ok(sample)
}

/// Why waiting for a view is of no use, if it is not.
fn obstacle(context: &Context, view: usize, sample: &Sample, waited: Duration) -> Option<String> {
    let views = context.levels(view).into_iter().skip(1).flatten().map(|stream| &context.streams[stream]);
    let mut checkpoints = views.flat_map(|stream| sample.stored.of(stream).iter().map(move |at| (stream, at)));
    let stop = checkpoints.find_map(|(stream, at)| {
        let halt =
            at.halt.as_ref().filter(|_| waited >= RETRY_PATIENCE).map(|it| format!("is halted with {}", it.code));
        let held = (at.held > 0 && waited >= RETRY_PATIENCE).then(|| "holds documents as they last were".to_owned());
        let state = at.paused.then(|| "is paused".to_owned()).or(halt).or(held)?;
        let other = context.owner(stream).filter(|owner| *owner != context.pipeline.views[view].declared_name());
        Some(other.map_or_else(|| format!("it {state}"), |other| format!("the view {other}, which it reads, {state}")))
    });
    stop.or_else(|| {
        is_service_stopped(sample).then(|| "it has work waiting, and the service is not running".to_owned())
    })
}

/// Waits until the views and then the outbox are free of the row, as long as that can help. Returns what is not.
pub async fn after_waiting(
    context: &Context,
    session: &mut dyn Session,
    request: &Erase<'_>,
    unsent: &Unsent<'_>,
) -> Attempt<Vec<Remainder>> {
    let (views, began, mut remains) = (&context.pipeline.views, Instant::now(), Vec::new());
    let readers = (0..views.len()).filter(|view| views[*view].projections.contains(&request.projection));
    let (mut waiting, mut stuck) =
        (BTreeMap::from_iter(readers.map(|view| (view, Probes::default()))), BTreeMap::new());
    let mut has_said = false;
    let is_stopped = loop {
        let sample = sample(context).await?;
        let bases = Vec::from_iter(sample.stored.bases.values().cloned());
        let checkpoints = Vec::from_iter(context.streams.iter().flat_map(|it| sample.stored.of(it)).cloned());
        waiting.retain(|&view, probes| {
            let unsound = unsound_input(context, view, &bases, &checkpoints, &sample.stored.identities);
            // A held document has passed its triggers, and may show any row that it once had.
            let mut inputs = context.levels(view).into_iter().flatten();
            if unsound.is_some() || inputs.any(|stream| sample.stored.held(&context.streams[stream]) > 0) {
                *probes = Probes::default();
            } else if probes.advance(context, view, &sample).is_some() {
                return false;
            }
            let late = || match unsound {
                Some(name) => format!("it waits for {name} to be loaded again"),
                None => format!("it has not caught up in {} seconds", request.timeout.as_secs()),
            };
            let why = obstacle(context, view, &sample, began.elapsed());
            let why = why.or_else(|| (began.elapsed() >= request.timeout).then(late));
            why.map(|why| stuck.entry(&views[view].owner).or_insert(why)).is_none()
        });
        if waiting.is_empty() {
            break is_service_stopped(&sample);
        }
        if !std::mem::replace(&mut has_said, true) {
            (request.progress)("Erased. Waiting for the service to bring the views up to date".to_owned());
        }
        sleep(POLL).await;
    };
    remains.extend(stuck.into_iter().map(|(name, why)| Remainder::View { name: name.clone(), why }));

    let mut doubtful = unsent.doubtful(session).await?;
    while !doubtful.is_empty() && !is_stopped && began.elapsed() < request.timeout {
        sleep(POLL).await;
        let ids = BTreeSet::from_iter(outbox::all_ids(session, context.name()).await?.iter().map(|id| id.as_i64()));
        doubtful.retain(|(id, _)| ids.contains(&id.as_i64()));
    }
    let counts = doubtful.into_iter().flat_map(|(_, names)| names).counts().into_iter().sorted();
    remains.extend(counts.map(|(name, count)| Remainder::Events { name, count }));
    Ok(remains)
}
