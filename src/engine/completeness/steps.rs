//! The steps of a reload, and of a census: the count of rows that a snapshot left out. Any replica's monitor may take a
//! step, in one transaction over a collection's basis and checkpoints. Between steps, the workers read the topic and
//! sweep (scan) the rows.

use bson::DateTime;

use crate::base::error::{Attempt, COLLECTION_REPLACED, RELOADING, ROWS_LEFT_OUT, ROWS_UNCONFIRMED};
use crate::base::telemetry::{self, KafkaLocation};
use crate::engine::monitor::sample::Sample;
use crate::projection::stage::{Context, Feeds, Stream};
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::evidence::After;
use crate::store::formats::indexes;
use crate::store::formats::reload::{Reload, Request};
use crate::store::formats::snapshot::{Census, SnapshotSpan, State, Sweep};
use crate::store::{Session, transaction};

/// A census that found rows is repeated after this many milliseconds, or this multiple of its duration if longer.
const CENSUS_INTERVAL: (i64, i64) = (5_000, 10);

#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    /// Updates the basis of a projection that has read nothing yet, and so has nothing to reload.
    UpdateBasis,
    /// Backfills a view whose collection was dropped or replaced.
    Rebuild,
    /// Backfills a view whose trigger topic was recreated. With no trigger to read, its workers would not notice.
    Restart,
    Reload {
        request: Request,
        compacted: bool,
        /// The snapshots that have ended, to be compared with the rows afterwards.
        spans: Vec<SnapshotSpan>,
    },
    Sweep(Sweep),
    /// Ends a reload whose sweep is done.
    Finish {
        is_too_slow: bool,
    },
    /// Stores the result of a census.
    StoreCensus(Sweep),
}

impl Step {
    /// Whether the step must wait until every partition has been read past the moment when the step became due. A
    /// snapshot's end marker may be read before its rows in other partitions.
    pub fn needs_all_read(&self) -> bool {
        matches!(self, Self::Sweep(_) | Self::StoreCensus(Sweep { is_done: false, .. }))
    }

    /// Applies the step in memory. Returns false, having changed nothing, if the step is not possible now.
    fn apply(&self, stream: &Stream, sample: &Sample, basis: &mut Basis, checkpoints: &mut [Checkpoint]) -> bool {
        let now = sample.stored.now;
        let offsets = checkpoints.iter().map(|checkpoint| checkpoint.offset).sum();
        match (self, &mut *checkpoints) {
            (Self::UpdateBasis, []) => basis.wanted = None,
            (Self::Rebuild | Self::Restart, all) => all.iter_mut().for_each(Checkpoint::start_backfill),
            (Self::UpdateBasis, _) | (_, []) => return false,
            (Self::Reload { request, compacted, spans }, all) => {
                let bounds: Vec<_> =
                    sample.kafka.iter().flat_map(|kafka| kafka.bounds_of(stream)).map(|(_, bounds)| bounds).collect();
                // If retention has deleted unread records, an operator must deal with that first.
                let has_lost = all.iter().zip(&bounds).any(|(checkpoint, bounds)| checkpoint.offset < bounds.start);
                if bounds.len() != all.len() || has_lost {
                    return false;
                }
                let trimmed = bounds.iter().any(|bounds| bounds.start > 0);
                let (request, compacted) = (request.clone(), *compacted);
                let reload = Reload { request, since: now, until: 0, trimmed, compacted, is_overtaken: false };
                let pass = checkpoint::new_pass();
                for (checkpoint, bounds) in all.iter_mut().zip(bounds) {
                    checkpoint.begin_reload(pass, reload.clone(), bounds);
                }
                basis.wanted = None;
                if !spans.is_empty() {
                    let left_out = basis.census.as_ref().map_or(0, |census| census.left_out);
                    basis.census =
                        Some(Census { spans: spans.clone(), left_out, offsets, again_at: now, is_outdated: true });
                }
                if reload.request.exact || !reload.request.outdated.is_empty() {
                    basis.accepted.clear();
                }
            }
            (Self::Sweep(sweep), [first, ..]) => {
                first.sweep = Some(Sweep { since: now.timestamp_millis(), offsets, ..sweep.clone() })
            }
            (Self::Finish { is_too_slow }, [first, others @ ..]) => {
                let Some(sweep) = first.sweep.take().filter(|sweep| sweep.is_done) else { return false };
                if *is_too_slow {
                    let message =
                        "its reload took longer than the topic's delete.retention.ms, so deletes may be missing";
                    first.evidence.doubt(ROWS_UNCONFIRMED.error(message), After::Notice);
                } else if sweep.unconfirmed > 0 {
                    let message = format!("the reload found no record for {} of its rows", sweep.unconfirmed);
                    first.evidence.doubt(ROWS_UNCONFIRMED.error(message), After::Notice);
                }
                if first.reading_reload().is_some() {
                    first.evidence.clear_doubt(ROWS_LEFT_OUT);
                }
                if sweep.revived > 0 {
                    let message = format!("the reload brought back {} of the rows that were pruned", sweep.revived);
                    first.evidence.doubt(ROWS_LEFT_OUT.error(message), After::Notice);
                }
                for checkpoint in others.iter_mut().chain([first]) {
                    if *is_too_slow {
                        checkpoint.evidence.noticed = checkpoint.offset;
                    }
                    let has_read = checkpoint.reload.take().is_some_and(|reload| reload.request.reads);
                    checkpoint.evidence.gaps.iter_mut().filter(|_| has_read).for_each(|gaps| gaps.absence = 0);
                }
                basis.topic = stream.topic.clone();
                basis.outdate_census();
            }
            (Self::StoreCensus(sweep), all) => {
                if all[0].sweep.as_ref() != Some(sweep).filter(|sweep| sweep.is_done) {
                    return false;
                }
                all[0].sweep = None;
                store_census(sweep, now, basis, all);
            }
        }
        true
    }
}

fn store_census(sweep: &Sweep, now: DateTime, basis: &mut Basis, checkpoints: &mut [Checkpoint]) {
    let before = checkpoints.to_vec();
    let whole: Vec<_> = sweep.spans.iter().filter(|span| span.state == State::Whole).collect();
    if sweep.unconfirmed == 0 && !whole.is_empty() {
        for checkpoint in checkpoints {
            let partition = checkpoint.partition;
            checkpoint.evidence.doubts.retain(|doubt| {
                // One topic's snapshot does not make up for records that another topic has lost.
                let is_of_topic = matches!(doubt.after, After::Hole { .. } | After::Restore);
                let mut spans = whole.iter().filter(|span| !is_of_topic || span.is_in_topic_of(partition)).peekable();
                spans.peek().is_none() || !spans.all(|span| span.resolves(doubt, &before))
            });
        }
    }
    let counts = sweep.spans.iter().zip(&sweep.left_out).filter(|(span, _)| !basis.accepted.contains(span));
    let took = if sweep.is_done { now.timestamp_millis() - sweep.since } else { 0 };
    basis.census = Some(Census {
        spans: sweep.spans.clone(),
        left_out: counts.map(|(_, rows)| rows).sum(),
        offsets: sweep.offsets,
        again_at: DateTime::from_millis(now.timestamp_millis() + CENSUS_INTERVAL.0.max(took * CENSUS_INTERVAL.1)),
        is_outdated: false,
    });
}

/// Does nothing if the basis or the topic's reading has changed since the sample. Fails with `Conflict` on a lost race.
pub async fn take(context: &Context, sample: &Sample, stream: &Stream, step: &Step) -> Attempt<()> {
    let store = &context.deps.store;
    let Some(identity) = sample.stored.identities.get(&stream.name) else {
        // The collection does not exist, so create it. The next sample finds it.
        let wanted = indexes::wanted(&context.pipeline).remove(&stream.name).unwrap_or_default();
        return store.create_indexes(&stream.name, &wanted).await.map(drop);
    };
    let mut session = store.session().await?;
    if !transaction!(session.as_mut(), write(session.as_mut(), context, sample, stream, step, identity))? {
        return Ok(());
    }
    let (name, place) = (&stream.name, KafkaLocation::topic(&stream.topic));
    match step {
        Step::Rebuild => telemetry::report(&COLLECTION_REPLACED.error(format_args!("{name} is built again")), place),
        Step::Reload { request, .. } => {
            telemetry::report(&RELOADING.error(format_args!("reloading {name}, because {}", request.cause)), place)
        }
        Step::Finish { .. } => tracing::info!(projection = name, "the reload has ended"),
        _ => {}
    }
    Ok(())
}

async fn write(
    session: &mut dyn Session,
    context: &Context,
    sample: &Sample,
    stream: &Stream,
    step: &Step,
    identity: &str,
) -> Attempt<bool> {
    let before = checkpoint::load(session, context.name(), &[&stream.name]).await?;
    let stored = Basis::load(session, &[&stream.name]).await?.pop();
    let reading = |checkpoint: &Checkpoint| (checkpoint.pass, checkpoint.topic_id.clone());
    if stored.as_ref() != sample.stored.bases.get(&stream.name)
        || !before.iter().map(reading).eq(sample.stored.of(stream).iter().map(reading))
    {
        return Ok(false);
    }
    let mut basis = stored.unwrap_or_else(|| Basis::new(context.name(), &stream.name));
    let mut after = before.clone();
    if !step.apply(stream, sample, &mut basis, &mut after) {
        return Ok(false);
    }
    after.retain(|checkpoint| !before.contains(checkpoint));
    checkpoint::save(session, &mut after).await?;
    // Backfill again when the reload ends, for any view that was added meanwhile.
    let readers = match (step, stream.feeds) {
        (Step::Reload { .. } | Step::Finish { .. }, Feeds::Projection(index)) => context.pipeline.readers(index),
        // The documents that were dropped have left no keys.
        (Step::Rebuild, Feeds::View { index, .. }) => context.pipeline.readers_of_view(index),
        _ => Vec::new(),
    };
    checkpoint::start_backfills(session, context.name(), &readers).await?;
    context.registration.lock_current(session).await?;
    Basis { identity: identity.to_owned(), database: context.database.clone(), ..basis }.save(session).await?;
    Ok(true)
}
