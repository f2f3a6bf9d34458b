//! Estimates how far a view's load or backfill has got. Does no I/O.

use bson::DateTime;
use serde::Serialize;

use super::sample::Sample;
use crate::projection::stage::{Context, Stream};
use crate::store::formats::checkpoint::Checkpoint;

/// How far a view's load or backfill has got.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// "loading" while the projections fill, then "building".
    pub phase: &'static str,
    /// From 0 to 1, within the phase.
    pub ratio: f64,
    /// An estimate for the phase, once the phase has made some progress. None while the view is stopped.
    pub remaining_seconds: Option<f64>,
}

fn sources(context: &Context, view: usize) -> Vec<&Stream> {
    context.pipeline.views[view].projections.iter().map(|&source| &context.streams[source]).collect()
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
    let applied = checkpoints_with_ends.iter().map(|(checkpoint, _)| checkpoint.applied_count()).sum();
    (applied, checkpoints_with_ends.iter().map(|(checkpoint, end)| (end - checkpoint.applied()).max(0)).sum())
}

/// `None` unless the view is being loaded or backfilled.
pub fn progress(context: &Context, view: usize, sample: &Sample, now: DateTime) -> Option<Progress> {
    // Each view before this one takes an equal share, and counts as done if it has no backfill.
    let streams = context.levels(view).into_iter().skip(1).flatten();
    let checkpoints = Vec::from_iter(streams.flat_map(|stream| sample.stored.of(&context.streams[stream])));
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
        ("building", checkpoints.iter().copied().map(share).sum::<f64>() / checkpoints.len() as f64)
    };
    let elapsed = (now.timestamp_millis() - earliest.since.timestamp_millis()).max(0) as f64 / 1e3;
    let is_moving = ratio > 0.0 && !checkpoints.iter().any(|checkpoint| checkpoint.is_stopped());
    Some(Progress { phase, ratio, remaining_seconds: is_moving.then(|| (elapsed * (1.0 - ratio) / ratio).round()) })
}
