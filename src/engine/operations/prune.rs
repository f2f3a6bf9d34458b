//! `prune`: removes the rows that a new snapshot did not include. A snapshot has no deletes, so a row that was deleted
//! while the connector was down would otherwise stay forever.
//!
//! Each page of rows is removed in a transaction that also starts a backfill of the projection's views, so the command
//! can be interrupted and run again.

use std::collections::BTreeSet;
use std::time::Duration;

use bson::{DateTime, RawBson};

use super::removed_topic;
use crate::base::error::{Attempt, BAD_REQUEST, Fault, ROWS_LEFT_OUT};
use crate::base::value::Key;
use crate::engine::completeness;
use crate::engine::monitor::freshness::{ends, has_reached};
use crate::engine::monitor::sample::Sample;
use crate::kafka::Partition;
use crate::pipeline::Projection;
use crate::pipeline::spec::Deletes;
use crate::projection::rows::Writer;
use crate::projection::stage::{Context, Stream};
use crate::store::formats::audit::{self, AuditAction, Entry};
use crate::store::formats::basis::Basis;
use crate::store::formats::row::{self, Row, Version};
use crate::store::formats::snapshot::{State, Sweep};
use crate::store::formats::{checkpoint, owner, skipped};
use crate::store::retry::retry_on_conflict;
use crate::store::{self, Fields, Session, transaction};

const PAGE: usize = 2_000;
/// How many times to wait, 200 ms each, for the topic to be read to its end.
const CATCH_UP_ROUNDS: usize = 50;

#[derive(Debug, Clone, Copy, Default)]
pub struct Prune {
    /// In milliseconds since 1970: the snapshot began no earlier.
    pub before: Option<i64>,
    /// The operator confirms that every row has been sent since `before`, where no snapshot marker shows it.
    pub assume_whole: bool,
    /// If false, the rows are only counted.
    pub execute: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Pruned {
    pub removed: usize,
    pub kept: usize,
    /// Whether the rows came from a topic that was removed from the projection, rather than missing from a snapshot.
    pub has_left: bool,
}

/// What a row must be older than to be pruned.
enum Cutoff {
    Snapshots(Sweep),
    Time(i64),
}

impl Cutoff {
    fn began_after(&self, record: &Version) -> bool {
        match self {
            Self::Snapshots(sweep) => sweep.span_of(record).is_some_and(|place| sweep.spans[place].began_after(record)),
            Self::Time(time) => record.time < *time,
        }
    }
}

pub async fn prune(context: &Context, stream: &Stream, request: Prune) -> Attempt<Pruned> {
    let index = super::projection_of(stream)?;
    if stream.members.is_some() {
        let sample = retry_on_conflict!(Sample::read(context))?;
        if let Some(slot) = removed_topic::prunable(&sample, stream) {
            return removed_topic::prune(context, stream, slot, request.execute).await;
        }
    }
    let sample = caught_up(context, index).await?;
    if request.assume_whole && stream.members.is_some() {
        check_every_topic_resent(context, stream, &sample, request).await?;
    }
    let cutoff = cutoff(context, index, &sample, request).await?;
    let mut session = context.deps.store.session().await?;
    let (session, projection) = (session.as_mut(), &context.pipeline.projections()[index]);
    let first = sample.stored.of(stream).first().ok_or(Fault::Fenced)?;
    let before = if let Cutoff::Time(time) = cutoff { Some(DateTime::from_millis(time)) } else { None };
    let entry = Entry { before, ..super::entry(AuditAction::Prune, stream, sample.stored.of(stream))? };
    let mut removal = Removal { context, projection, index, cutoff, pass: first.pass, entry: Some(entry) };

    let limit = if needs_columns(projection) { PAGE / 20 } else { PAGE };
    let (mut pruned, mut after) = (Pruned::default(), None::<RawBson>);
    loop {
        let page = session.page(&projection.name, after, limit, row::meta_fields()).await?;
        let (mut old, mut live) = (BTreeSet::new(), 0);
        for document in &page {
            let row = Row::from_document(document, projection)?;
            live += usize::from(row.columns.is_some());
            old.extend(Key::from_id(store::id(document), projection.key.len()).filter(|_| removal.is_old(&row)));
        }
        // Keep a row whose snapshot record an operator skipped: the snapshot did include it.
        let skipped = skipped::records(session, &projection.name, old.iter()).await?;
        old.retain(|key| skipped.get(key).is_none_or(|record| removal.cutoff.began_after(record)));
        let removed = if request.execute && !old.is_empty() {
            retry_on_conflict!(removal.remove(session, &old))?
        } else {
            old.len()
        };
        (pruned.removed, pruned.kept) = (pruned.removed + removed, pruned.kept + live - removed);
        let Some(last) = page.last() else { break };
        after = Some(store::id(last).into());
    }
    if request.execute {
        let is_repeated = before.is_some() && before >= sample.stored.pruned_before(stream);
        retry_on_conflict!(request_recount(context, stream, session, is_repeated.then_some(first.pass)))?;
    }
    Ok(pruned)
}

/// Fails if one of a union's topics has no record since `--before`, because all of that topic's rows would be removed.
async fn check_every_topic_resent(context: &Context, stream: &Stream, sample: &Sample, request: Prune) -> Attempt<()> {
    let (Some(kafka), Some(before)) = (&sample.kafka, request.before) else { return Ok(()) };
    let used = kafka.bounds_of(stream).filter(|(_, bounds)| bounds.end > 0).map(|(number, _)| stream.in_kafka(number));
    let used: Vec<_> = used.collect();
    let sent = context.deps.broker.offsets_at(used.clone(), before).await?;
    let quiet = used.iter().find(|partition| sent.keys().all(|other| other.topic != partition.topic));
    let Some(Partition { topic, .. }) = quiet else { return Ok(()) };
    let message = format!("{topic} has no record at or after that time, and this prunes all of {}", stream.name);
    Err(BAD_REQUEST.error(message).into())
}

fn needs_columns(projection: &Projection) -> bool {
    projection.deletes == Deletes::Soft || projection.publish.is_some()
}

fn refuse(stream: &Stream, why: &str) -> Fault {
    BAD_REQUEST.error(format_args!("{} {why}", stream.subject())).into()
}

/// Waits for a sample in which the topic has been read to its current end, with no snapshot row after that end.
async fn caught_up(context: &Context, index: usize) -> Attempt<Sample> {
    let stream = &context.streams[index];
    let mut earlier = retry_on_conflict!(Sample::read(context))?;
    for _ in 0..CATCH_UP_ROUNDS {
        let missing = || refuse(stream, "does not exist");
        let ends = earlier.kafka.as_ref().and_then(|kafka| ends(context, kafka, index)).ok_or_else(missing)?;
        let sample = retry_on_conflict!(Sample::read(context))?;
        let is_wanted = sample.stored.bases.get(&stream.name).is_some_and(|basis| basis.wanted.is_some());
        if is_wanted || sample.stored.of(stream).iter().any(|checkpoint| checkpoint.reload.is_some()) {
            return Err(refuse(stream, "is being reloaded; wait until that has ended"));
        }
        if !has_reached(context, &sample, &ends) || sample.stored.has_uncounted_skips(stream) {
            tokio::time::sleep(Duration::from_millis(200)).await;
        } else if sample.stored.marks(stream).eq(earlier.stored.marks(stream)) {
            return Ok(sample);
        } else {
            earlier = sample;
        }
    }
    Err(refuse(stream, "has not been read to its end; wait until the service runs and its lag is 0"))
}

/// Fails unless a whole snapshot has been read. Anything less would remove rows that the table still has.
async fn cutoff(context: &Context, index: usize, sample: &Sample, request: Prune) -> Attempt<Cutoff> {
    let stream = &context.streams[index];
    let mut spans = completeness::spans(context, sample, index);
    if spans.iter().any(|span| span.state == State::Open) {
        return Err(refuse(stream, "holds a snapshot that has not ended; wait for its end, or take another"));
    }
    if let Some(before) = request.before.filter(|_| request.assume_whole) {
        let partitions = sample.topic(stream).map(|topic| stream.partitions(topic)).unwrap_or_default();
        if context.deps.broker.offsets_at(partitions, before).await?.is_empty() {
            return Err(refuse(stream, "has no record at or after that time, so no snapshot"));
        }
        return Ok(Cutoff::Time(before));
    }
    spans.retain(|span| {
        span.state == State::Whole && span.rows.iter().any(|last| request.before.is_none_or(|time| last.time >= time))
    });
    if spans.is_empty() {
        let since = if request.before.is_some() { " since that time" } else { "" };
        let advice =
            "take a blocking snapshot; or, if you know that every row was sent, give --before and --assume-whole";
        return Err(refuse(stream, &format!("has had no snapshot{since} that its markers show to be whole; {advice}")));
    }
    Ok(Cutoff::Snapshots(completeness::sweep(sample, stream, spans)))
}

/// Has the service compare the rows with the snapshot again, in place of any comparison under way. `repruned_pass` is
/// the checkpoints' `pass`, given if this prune covers every row that an earlier prune had removed.
async fn request_recount(
    context: &Context,
    stream: &Stream,
    session: &mut dyn Session,
    repruned_pass: Option<i32>,
) -> Attempt<()> {
    transaction!(session, async {
        let Some(mut basis) = Basis::load(session, &[&stream.name]).await?.pop() else { return Ok(()) };
        let mut counting = checkpoint::load(session, context.name(), &[&stream.name]).await?;
        counting.retain_mut(|checkpoint| {
            let is_repruned = repruned_pass == Some(checkpoint.pass) && checkpoint.evidence.clear_doubt(ROWS_LEFT_OUT);
            checkpoint.reload.is_none() && checkpoint.sweep.take().is_some() || is_repruned
        });
        checkpoint::save(session, &mut counting).await?;
        basis.outdate_census();
        basis.save(session).await
    })
}

struct Removal<'a> {
    context: &'a Context,
    projection: &'a Projection,
    index: usize,
    cutoff: Cutoff,
    /// The checkpoints' `pass` when the cutoff was chosen. A reload that reads the topic changes it.
    pass: i32,
    /// Stored with the first page.
    entry: Option<Entry>,
}

impl Removal<'_> {
    fn is_old(&self, row: &Row) -> bool {
        row.columns.is_some() && self.cutoff.began_after(&row.version)
    }

    /// Removes the rows that are still older than the cutoff, and returns their number.
    async fn remove(&mut self, session: &mut dyn Session, keys: &BTreeSet<Key>) -> Attempt<usize> {
        let (context, projection) = (self.context, self.projection);
        let removed = transaction!(session, async {
            owner::depose(session, context.name()).await?;
            context.registration.lock_current(session).await?;
            // Write the checkpoints first. Otherwise busy workers would always have changed them in the meantime.
            checkpoint::start_backfills(session, context.name(), &context.pipeline.readers(self.index)).await?;
            let checkpoints = checkpoint::load_without_pending(session, context.name(), &[&projection.name]).await?;
            if checkpoints.iter().any(|now| now.pass != self.pass) {
                return Err(refuse(&context.streams[self.index], "is being reloaded; run this again afterwards"));
            }

            let mut writer = Writer::new(&context.pipeline, self.index);
            let query = row::query(projection, &projection.key, keys.iter().cloned().collect(), None);
            let fields = if needs_columns(projection) { Fields::All } else { row::meta_fields() };
            for document in session.find(query.fields(fields), usize::MAX).await? {
                let row = Row::from_document(&document, projection)?;
                if self.is_old(&row) {
                    // Place the delete just after the row's last record, so that only a later record revives the row.
                    writer.remove(&document, &row, Version { offset: row.version.offset + 1, ..row.version })?;
                }
            }
            let removed = writer.writes.replace.len();
            writer.store(session, false).await?;
            audit::record(self.context.deps.store.as_ref(), session, self.entry.as_slice()).await?;
            Ok(removed)
        })?;
        self.entry = None;
        Ok(removed)
    }
}
