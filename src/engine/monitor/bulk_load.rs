//! Starts a bulk load when a view is far behind: ingest sends no triggers for the view up to its topics' current end
//! offsets, and a backfill then builds the view once.
//!
//! "Far" means that more records are waiting than have ever been applied, so the backfill costs less than the triggers.

use bson::DateTime;
use serde::Serialize;

use super::sample::Sample;
use crate::base::clock;
use crate::base::error::Attempt;
use crate::projection::stage::{Context, Stream};
use crate::store::formats::checkpoint::{self, Backfill, Checkpoint, Silence};
use crate::store::transaction;

/// How far a view's load or backfill has got.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// "loading" while the projections fill, then "building".
    pub phase: &'static str,
    /// From 0 to 1, within the phase.
    pub ratio: f64,
    /// An estimate for the phase, once the phase has made some progress.
    pub remaining_seconds: Option<f64>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    /// Suppresses triggers up to `ends`, given by checkpoint id. `applied` counts the records applied before the load.
    Begin { ends: Vec<(String, i64)>, applied: i64 },
    /// Ends the bulk load, because a source topic has stopped and the view must not wait for it.
    Abandon,
}

fn sources(context: &Context, view: usize) -> Vec<&Stream> {
    context.pipeline.views[view].sources().into_iter().map(|source| &context.streams[source]).collect()
}

/// Each source partition's checkpoint and end offset.
fn checkpoints_with_ends<'a>(sources: &[&'a Stream], sample: &'a Sample) -> Vec<(&'a Checkpoint, i64)> {
    let of = |&stream: &&'a Stream| {
        let bounds = sample.kafka.iter().flat_map(move |kafka| kafka.bounds_of(stream));
        bounds.filter_map(move |(partition, bounds)| Some((sample.checkpoint(stream, partition)?, bounds.end)))
    };
    sources.iter().flat_map(of).collect()
}

/// How many records have been applied, and how many wait.
fn totals(checkpoints_with_ends: &[(&Checkpoint, i64)]) -> (i64, i64) {
    let applied =
        checkpoints_with_ends.iter().map(|(checkpoint, _)| checkpoint.applied() - checkpoint.first_seen.start).sum();
    (applied, checkpoints_with_ends.iter().map(|(checkpoint, end)| (end - checkpoint.applied()).max(0)).sum())
}

/// Whether to begin or abandon a view's bulk load. Both the MongoDB and the Kafka part of the sample must be new.
pub fn next_step(context: &Context, view: usize, sample: &Sample) -> Option<Step> {
    let (name, sources) = (&context.pipeline.views[view].name, sources(context, view));
    let stored = || {
        sources.iter().flat_map(|stream| sample.stored.of(stream).iter().map(move |checkpoint| (stream, checkpoint)))
    };
    let is_stopped = stored().any(|(stream, checkpoint)| {
        checkpoint.is_stopped() || sample.checkpoint(stream, checkpoint.partition).is_none()
    });
    if stored().any(|(_, checkpoint)| checkpoint.is_silent_for(name)) {
        return is_stopped.then_some(Step::Abandon);
    }
    let checkpoints_with_ends = checkpoints_with_ends(&sources, sample);
    let (applied, waiting) = totals(&checkpoints_with_ends);
    let ends = checkpoints_with_ends.into_iter().map(|(checkpoint, end)| (checkpoint.id.clone(), end)).collect();
    let is_reloading = stored().any(|(_, checkpoint)| checkpoint.reload.is_some());
    (!is_stopped && !is_reloading && waiting >= applied.max(context.deps.tuning.backlog_threshold))
        .then_some(Step::Begin { ends, applied })
}

/// Stores the suppression of triggers in the same transaction as the backfill that makes up for it.
pub async fn take_step(context: &Context, view: usize, step: Step) -> Attempt<()> {
    let name = &context.pipeline.views[view].name;
    let streams: Vec<_> =
        sources(context, view).into_iter().map(|stream| stream.name.as_str()).chain([name.as_str()]).collect();
    let mut session = context.deps.store.session().await?;
    if transaction!(session.as_mut(), async {
        let before = checkpoint::load(session.as_mut(), context.name(), &streams).await?;
        let is_under_way = before.iter().any(|checkpoint| checkpoint.is_silent_for(name));
        let mut after = before.clone();
        for checkpoint in &mut after {
            match &step {
                Step::Abandon => checkpoint.silences.retain(|silence| silence.view != *name),
                // Another replica was first.
                Step::Begin { .. } if is_under_way => {}
                Step::Begin { applied, .. } if checkpoint.stream == *name => {
                    checkpoint.backfill = Some(Backfill { since: clock::now(), baseline: *applied, cursor: None });
                }
                Step::Begin { ends, .. } => {
                    let end = ends.iter().find(|(id, end)| *id == checkpoint.id && *end > checkpoint.position);
                    checkpoint.silences.extend(end.map(|(_, until)| Silence { view: name.clone(), until: *until }));
                }
            }
        }
        // Wait until every trigger partition has a checkpoint. One created later could begin its backfill too early.
        let partitions = after.iter().filter(|checkpoint| checkpoint.stream == *name).count() as i32;
        if step != Step::Abandon && partitions < context.trigger_partitions(view) {
            return Ok(false);
        }
        after.retain(|checkpoint| !before.contains(checkpoint));
        checkpoint::save(session.as_mut(), &mut after).await?;
        Ok(step != Step::Abandon && !is_under_way)
    })? {
        tracing::info!(view = name, "far behind: the projections are loaded first, and then the view is built");
    }
    Ok(())
}

/// `None` unless the view is being loaded or backfilled. Pure.
pub fn progress(context: &Context, view: usize, sample: &Sample, now: DateTime) -> Option<Progress> {
    let checkpoints = sample.stored.of(&context.streams[context.triggers_of(view)]);
    let backfills = || checkpoints.iter().flat_map(|checkpoint| &checkpoint.backfill);
    let earliest = backfills().min_by_key(|backfill| (backfill.cursor.is_none(), backfill.since))?;
    let (applied, waiting) = totals(&checkpoints_with_ends(&sources(context, view), sample));
    let (phase, ratio) = if earliest.cursor.is_none() && backfills().count() == checkpoints.len() && waiting > 0 {
        let done = (applied - earliest.baseline).max(0);
        ("loading", done as f64 / (done + waiting).max(1) as f64)
    } else {
        let share = |checkpoint: &Checkpoint| match checkpoint.backfill.as_ref().map(|backfill| &backfill.cursor) {
            Some(None) => 0.0,
            Some(Some(cursor)) if !cursor.sweeping => (cursor.done as f64 / cursor.total.max(1) as f64).min(1.0),
            _ => 1.0,
        };
        ("building", checkpoints.iter().map(share).sum::<f64>() / checkpoints.len() as f64)
    };
    let elapsed = (now.timestamp_millis() - earliest.since.timestamp_millis()).max(0) as f64 / 1e3;
    Some(Progress { phase, ratio, remaining_seconds: (ratio > 0.0).then(|| (elapsed * (1.0 - ratio) / ratio).round()) })
}
