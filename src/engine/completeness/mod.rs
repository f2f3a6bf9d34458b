//! Decides whether each projection is complete: whether its rows are what `preview` would make of the whole topic with
//! the current settings. If not, the projection is reloaded, or is incomplete where the topic cannot repair it.
//!
//! Start at `judge`, which does no I/O. It uses the projection's basis (its settings and its collection's UUID), what
//! ingest noted in the checkpoints, and the snapshot markers. `steps` stores the step that `judge` chooses, and
//! `members` has the checks for a projection with several topics.

pub mod members;
pub mod steps;

use itertools::{Itertools, chain};

use crate::base::clock::millis_between;
use crate::base::error::{
    COLLECTION_REPLACED, DOCUMENTS_HELD, Error, RELOADING, ROWS_LEFT_OUT, ROWS_UNCONFIRMED, SNAPSHOT_OPEN,
    TOPIC_MISSING, TOPIC_RECREATED, TOPIC_SETTINGS_HIDDEN, TRANSACTION_TOPIC_MISSING, TRIGGERS_LOST,
};
use crate::engine::monitor::sample::Sample;
use crate::kafka::Compaction;
use crate::pipeline::Projection;
use crate::projection::snapshots::{self, Connector};
use crate::projection::stage::{Context, Feeds, Stream};
use crate::store::formats::FORMAT;
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::evidence::{After, Doubt};
use crate::store::formats::reload::{Outdated, Request};
use crate::store::formats::row::Version;
use crate::store::formats::snapshot::{SnapshotSpan, State, Sweep, table_of};
use steps::Step;

const MAX_SIMILAR: usize = 3;

/// The result for one stream's collection: what is wrong, and the step to take next.
#[derive(Debug, Clone, Default)]
pub struct Finding {
    /// Why the collection cannot be trusted now.
    pub problem: Option<Error>,
    pub step: Option<Step>,
}

fn finding(problem: Error, step: impl Into<Option<Step>>) -> Finding {
    Finding { problem: Some(problem), step: step.into() }
}

/// Returns a finding for each stream, in order.
pub fn judge(context: &Context, sample: &Sample) -> Vec<Finding> {
    let records = latest_records(context, sample);
    let judge = |stream: &Stream| match (sample.stored.bases.get(&stream.name), stream.feeds) {
        // No replica of this release has run yet.
        (None, _) if context.registration.format < FORMAT => Finding::default(),
        (basis, Feeds::Projection(index)) => {
            let (projection, checkpoints) = (&context.pipeline.projections()[index], sample.stored.of(stream));
            let found =
                ProjectionCheck { context, sample, stream, projection, checkpoints, basis, records: &records }.judge();
            let absence = || members::absence(sample, stream).filter(|_| !projection.allow_missing_topic);
            Finding { problem: found.problem.or_else(absence), ..found }
        }
        (_, Feeds::Transactions(source)) => {
            let mut checkpoints =
                context.pipeline.projections_of(source).flat_map(|it| sample.stored.of(&context.streams[it]));
            // The connector creates the topic with its first transaction, so a snapshot alone proves nothing.
            let is_missed = sample.kafka.is_some()
                && sample.topic(stream).is_none()
                && checkpoints.any(|checkpoint| checkpoint.evidence.streamed.is_some());
            Finding { problem: is_missed.then(|| missing_transactions(stream)), step: None }
        }
        (basis, Feeds::View { .. }) if is_replaced(sample, stream, basis) => finding(
            COLLECTION_REPLACED.error(format_args!("the collection {} was dropped or replaced", stream.name)),
            Step::Rebuild,
        ),
        _ if sample.ends_before_checkpoint(stream) => {
            finding(TRIGGERS_LOST.error(format_args!("{} was cut short", stream.topic)), None)
        }
        _ => {
            let is_behind =
                |at: &Checkpoint| at.backfill.is_none() && sample.checkpoint(stream, at.partition).is_none();
            let is_recreated = sample.topic(stream).is_some() && sample.stored.of(stream).iter().any(is_behind);
            let (held, view) = (sample.stored.held(stream), context.view(stream).map_or("", |view| &view.owner));
            let problem =
                (held > 0).then(|| DOCUMENTS_HELD.error(format_args!("documents of {view} are held: {held}")));
            Finding { problem, step: is_recreated.then_some(Step::Restart) }
        }
    };
    context.streams.iter().map(judge).collect()
}

pub fn missing_transactions(stream: &Stream) -> Error {
    TRANSACTION_TOPIC_MISSING.error(format_args!("the transaction topic {} does not exist", stream.topic))
}

/// Each table's latest snapshot, as far as a projection's markers tell.
pub fn spans(context: &Context, sample: &Sample, index: usize) -> Vec<SnapshotSpan> {
    let (stream, projection) = (&context.streams[index], &context.pipeline.projections()[index]);
    let (checkpoints, records) = (sample.stored.of(stream), &latest_records(context, sample));
    ProjectionCheck { context, sample, stream, projection, checkpoints, basis: None, records }.spans()
}

/// Plans a sweep: a scan that compares the projection's rows with these snapshots.
pub fn sweep(sample: &Sample, stream: &Stream, spans: Vec<SnapshotSpan>) -> Sweep {
    let mut tables = sample.stored.of(stream).iter().flat_map(|checkpoint| &checkpoint.evidence.tables);
    let first = tables.next();
    let is_one_topic = stream.members.as_ref().is_none_or(|members| members.topic_list().members.len() <= 1);
    let bounds = sample.kafka.iter().flat_map(|kafka| kafka.bounds_of(stream));
    Sweep {
        left_out: vec![0; spans.len()],
        spans,
        one_table: is_one_topic && tables.all(|table| Some(table) == first),
        starts: bounds.map(|(partition, bounds)| (partition, bounds.start)).collect(),
        pruned_before: sample.stored.pruned_before(stream),
        ..Sweep::default()
    }
}

/// Whether `judge` must know if the topic is compacted.
pub fn needs_compaction(sample: &Sample, stream: &Stream) -> bool {
    let (basis, checkpoints) = (sample.stored.bases.get(&stream.name), sample.stored.of(stream));
    let may_reload = is_reload_wanted(sample, stream, basis) || is_overtaken(checkpoints) || absence(checkpoints) > 0;
    stream.is_source() && !checkpoints.is_empty() && may_reload
}

fn latest_records(context: &Context, sample: &Sample) -> Vec<Version> {
    let of = |stream| {
        let streamed = sample.stored.of(stream).iter().filter_map(|checkpoint| checkpoint.evidence.streamed);
        let marks = sample.stored.marks(stream);
        streamed.chain(marks.flat_map(|marks| chain!(&marks.ended, &marks.begun, [&marks.first, &marks.last])).copied())
    };
    context.streams.iter().flat_map(of).collect()
}

fn is_replaced(sample: &Sample, stream: &Stream, basis: Option<&Basis>) -> bool {
    basis.is_none_or(|basis| sample.stored.identities.get(&stream.name) != Some(&basis.identity))
}

fn is_reload_wanted(sample: &Sample, stream: &Stream, basis: Option<&Basis>) -> bool {
    is_replaced(sample, stream, basis) || basis.is_some_and(|basis| basis.wanted.is_some())
}

fn is_overtaken(checkpoints: &[Checkpoint]) -> bool {
    checkpoints.iter().flat_map(|checkpoint| &checkpoint.reload).any(|reload| reload.is_overtaken)
}

fn absence(checkpoints: &[Checkpoint]) -> i64 {
    checkpoints.iter().flat_map(|checkpoint| &checkpoint.evidence.gaps).map(|gaps| gaps.absence).max().unwrap_or(0)
}

/// The topics whose names are most like a missing one's.
fn similar(missing: &str, names: &[String]) -> Vec<String> {
    let table = |name: &str| name.rsplit('.').next().unwrap_or_default().to_lowercase();
    let distance = |name: &str| strsim::osa_distance(&missing.to_lowercase(), &name.to_lowercase());
    let near = names.iter().filter(|name| distance(name) <= 3 || table(name) == table(missing));
    near.sorted_by_cached_key(|name| distance(name)).take(MAX_SIMILAR).cloned().collect()
}

fn missing(sample: &Sample, topic: &str) -> Error {
    TOPIC_MISSING.error(match similar(topic, &sample.source_facts.topic_names).join(", ") {
        similar if similar.is_empty() => format!("the topic {topic} does not exist"),
        similar => format!("the topic {topic} does not exist; similar topics are {similar}"),
    })
}

/// The inputs for judging one projection.
struct ProjectionCheck<'a> {
    context: &'a Context,
    sample: &'a Sample,
    stream: &'a Stream,
    projection: &'a Projection,
    checkpoints: &'a [Checkpoint],
    basis: Option<&'a Basis>,
    /// See `Connector::records`.
    records: &'a [Version],
}

impl ProjectionCheck<'_> {
    fn judge(&self) -> Finding {
        let (name, topic) = (&self.stream.name, &self.stream.topic);
        if let Some(obstacle) = members::obstacle(self.context, self.sample, self.stream) {
            return finding(obstacle, None);
        }
        let is_new = self.checkpoints.is_empty();
        if is_new && is_reload_wanted(self.sample, self.stream, self.basis) {
            let problem = RELOADING.error(format_args!("the projection {name} has yet to read its topic"));
            return finding(problem, Step::UpdateBasis);
        }
        if let Some(kafka) = self.sample.kafka.as_ref().filter(|_| self.sample.topic(self.stream).is_none()) {
            let is_awaited =
                is_new && self.projection.allow_missing_topic || !kafka.new_topics_of(self.stream).is_empty();
            let problem = match (&self.projection.topic_pattern, self.projection.listed_topics()) {
                _ if is_awaited => return Finding::default(),
                (Some(pattern), _) => TOPIC_MISSING.error(format_args!("no topic matches the pattern {pattern}")),
                (None, [first, ..]) if is_new || self.basis.is_some_and(|basis| basis.topic != *topic) => {
                    missing(self.sample, first)
                }
                (None, _) => TOPIC_MISSING.error(format_args!("the topic {topic} has been deleted")),
            };
            return finding(problem, None);
        }
        let is_another_topic = |checkpoint: &&Checkpoint| {
            self.sample.kafka.is_some() && self.sample.checkpoint(self.stream, checkpoint.partition).is_none()
        };
        let other = self.checkpoints.iter().find(is_another_topic).map(|at| self.stream.in_kafka(at.partition).topic);
        if let Some(topic) = other.or_else(|| self.sample.ends_before_checkpoint(self.stream).then(|| topic.clone())) {
            let problem = TOPIC_RECREATED.error(format_args!("the topic {topic} is not the log that was read"));
            return finding(problem, None);
        }
        self.reload().unwrap_or_else(|| self.compare())
    }

    fn spans(&self) -> Vec<SnapshotSpan> {
        let source = self.context.pipeline.spec.source_of(self.projection);
        let gap = |checkpoint: &Checkpoint| Some((checkpoint.partition, checkpoint.evidence.gaps.as_ref()?.end));
        let connector = Connector {
            records: self.records,
            heard: source.and_then(|source| self.sample.source_facts.heartbeat_states.get(&source.name)?.heard_after),
            gaps: &Vec::from_iter(self.checkpoints.iter().filter_map(gap)),
            now: self.sample.stored.now,
        };
        // Disregard a snapshot if some of its rows may have been among lost records.
        let is_clear = |span: &SnapshotSpan| {
            let own = self.checkpoints.iter().filter(|checkpoint| span.is_in_topic_of(checkpoint.partition));
            let mut losses =
                own.flat_map(|checkpoint| &checkpoint.evidence.doubts).filter(|doubt| doubt.after.is_loss());
            losses.all(|doubt| span.resolves(doubt, self.checkpoints))
        };
        let mut marks: Vec<_> = self.sample.stored.marks(self.stream).collect();
        marks.sort_by_key(|marks| table_of(&marks.last));
        marks
            .chunk_by(|a, b| table_of(&a.last) == table_of(&b.last))
            .filter_map(|table| snapshots::span(table, &connector))
            .filter(|span| span.state == State::Open || is_clear(span))
            .collect()
    }

    fn doubts(&self) -> impl Iterator<Item = &Doubt> {
        self.checkpoints.iter().flat_map(|checkpoint| &checkpoint.evidence.doubts)
    }

    /// The snapshots that have ended, or the error for one that has not.
    fn ended(&self) -> Result<Vec<SnapshotSpan>, Error> {
        let (open, ended): (Vec<_>, Vec<_>) = self.spans().into_iter().partition(|span| span.state == State::Open);
        if let Some(span) = open.iter().find(|span| self.basis.is_none_or(|basis| !basis.accepted.contains(span))) {
            let topic = self.stream.in_kafka(span.start.partition).topic;
            return Err(SNAPSHOT_OPEN.error(format_args!("a snapshot in {topic} has begun and not ended")));
        }
        Ok(self.with_census(ended))
    }

    /// The snapshots that a new reload must remember, because compaction or retention may have taken their markers.
    fn to_remember(&self) -> Vec<SnapshotSpan> {
        let mut ended = self.spans();
        ended.retain(|span| span.state != State::Open);
        // A reload that is under way has remembered some, and may have read only an earlier snapshot so far.
        if self.checkpoints.iter().any(|checkpoint| checkpoint.reload.is_some()) {
            for known in self.with_census(Vec::new()) {
                ended.retain(|span| table_of(&span.start) != table_of(&known.start) || span.began_after(&known.start));
            }
        }
        self.with_census(ended)
    }

    /// Adds the snapshots of the last census. Their markers may be gone, but the rows that they left out remain.
    fn with_census(&self, mut ended: Vec<SnapshotSpan>) -> Vec<SnapshotSpan> {
        let epoch = self.checkpoints.first().map(|checkpoint| checkpoint.epoch);
        for span in self.basis.iter().flat_map(|basis| &basis.census).flat_map(|census| &census.spans) {
            let is_replaced = ended.iter().any(|later| table_of(&later.start) == table_of(&span.start));
            ended.extend((Some(span.start.epoch) == epoch && !is_replaced).then(|| span.clone()));
        }
        ended.sort_by_key(|span| table_of(&span.start));
        ended
    }

    fn may_have_missed_tombstones(&self, compaction: Option<Compaction>) -> bool {
        matches!(compaction, Some(Compaction::On(retention)) if absence(self.checkpoints) > retention)
    }

    /// The request for a reload, if one must begin or begin again.
    fn request(&self, compaction: Option<Compaction>) -> Option<Request> {
        let under_way = self.checkpoints.iter().find_map(|checkpoint| checkpoint.reload.as_ref());
        let mut request = self.basis.and_then(|basis| basis.wanted.clone());
        if is_replaced(self.sample, self.stream, self.basis) {
            // Restoring a dump of the whole database brings back matching rows and checkpoints, under new UUIDs.
            let is_restored = self.basis.is_some_and(|basis| basis.database != self.context.database)
                && self.sample.source_facts.filled.contains(&self.stream.name);
            let lost = Request {
                lost: true,
                outdated: Outdated::everything(),
                ..Request::reading("its collection was dropped or replaced")
            };
            request = Some(if is_restored { Request::reading("the database was restored") } else { lost }.and(request));
        }
        let is_rereading = under_way.is_some_and(|reload| reload.request.reads);
        if !is_rereading && self.may_have_missed_tombstones(compaction) {
            let cause = "compaction may have taken records of its topic unread";
            request = Some(Request { lost: true, ..Request::reading(cause) }.and(request));
        }
        let under_way = under_way.map(|reload| reload.request.clone());
        match request {
            Some(request) => Some(request.and(under_way)),
            None => under_way.filter(|_| is_overtaken(self.checkpoints)),
        }
    }

    fn reload(&self) -> Option<Finding> {
        let (name, topic) = (&self.stream.name, &self.stream.topic);
        let reloading = |request: &Request| {
            RELOADING.error(format_args!("the projection {name} is being reloaded, because {}", request.cause))
        };
        let compaction = self.sample.source_facts.compaction(topic);
        let request = self.request(compaction);
        let needs_it = request.as_ref().is_some_and(|request| request.reads) || absence(self.checkpoints) > 0;
        let is_unknown = compaction.is_none_or(|compaction| compaction == Compaction::Hidden);
        if needs_it && self.sample.kafka.is_some() && is_unknown {
            let problem = TOPIC_SETTINGS_HIDDEN.error(format_args!("it is not known whether {topic} is compacted"));
            return Some(finding(problem, None));
        }
        if let Some(request) = request {
            let compacted = matches!(compaction, Some(Compaction::On(_)));
            return Some(finding(reloading(&request), Step::Reload { request, compacted, spans: self.to_remember() }));
        }

        let first = self.checkpoints.first()?;
        let problem = reloading(&first.reload.as_ref()?.request);
        let is_read = |checkpoint: &Checkpoint| {
            checkpoint.reload.as_ref().is_none_or(|reload| checkpoint.position >= reload.until)
        };
        Some(match &first.sweep {
            Some(sweep) if sweep.is_done => {
                finding(problem, Step::Finish { is_too_slow: self.may_have_missed_tombstones(compaction) })
            }
            None if self.checkpoints.iter().all(is_read) => match self.ended() {
                Ok(spans) => finding(problem, Step::Sweep(sweep(self.sample, self.stream, spans))),
                Err(open) => finding(open, None),
            },
            _ => finding(problem, None),
        })
    }

    /// Compares the rows with the snapshots that have ended.
    fn compare(&self) -> Finding {
        let spans = match self.ended() {
            Ok(spans) => spans,
            Err(open) => return finding(open, None),
        };
        let (name, topic) = (&self.stream.name, &self.stream.topic);
        let census = self.basis.and_then(|basis| basis.census.as_ref());
        let is_due = census.map_or(!spans.is_empty(), |census| census.is_outdated || census.spans != spans);
        let left_out = census.filter(|census| census.left_out > 0);
        // Count again after new records: a delete sent after the snapshot may remove a row that was left out.
        let offsets: i64 = self.checkpoints.iter().map(|checkpoint| checkpoint.offset).sum();
        let is_worth_repeating = left_out.is_some_and(|census| {
            census.offsets != offsets && millis_between(census.again_at, self.sample.stored.now) >= 0
        });

        // Prefer a doubt about one partition, which says more than a doubt about the whole projection.
        let doubt = self.doubts().filter(|doubt| !doubt.accepted).min_by_key(|doubt| doubt.after == After::Notice);
        let doubt = doubt.map(|doubt| self.stream.in_kafka_terms(doubt.error()));
        let doubt = doubt.map(|doubt| doubt.within(format_args!("the projection {name} is incomplete")));
        let step = match self.checkpoints.first().and_then(|first| first.sweep.as_ref()) {
            Some(sweep) => sweep.is_done.then(|| Step::StoreCensus(sweep.clone())),
            // A row whose snapshot record was skipped does not count as left out, so wait until the skips are counted.
            None if self.sample.stored.has_uncounted_skips(self.stream) => None,
            None if is_due && self.doubts().next().is_none() && self.is_first(&spans) => {
                Some(Step::StoreCensus(sweep(self.sample, self.stream, spans)))
            }
            None => (is_due || is_worth_repeating).then(|| Step::Sweep(sweep(self.sample, self.stream, spans))),
        };
        let problem = match (is_due, left_out) {
            (true, _) => Some(
                SNAPSHOT_OPEN
                    .error(format_args!("the rows of {name} are being compared with the last snapshot in {topic}")),
            ),
            (false, Some(census)) if doubt.is_none() => {
                let rows = format!("{} of the rows of {name}", census.left_out);
                Some(match census.spans.iter().all(|span| span.state == State::Whole) {
                    true => ROWS_LEFT_OUT.error(format_args!("the last snapshot in {topic} left out {rows}")),
                    false => ROWS_UNCONFIRMED
                        .error(format_args!("the last snapshot in {topic} is not known to be whole, and lacks {rows}")),
                })
            }
            _ => doubt,
        };
        Finding { problem, step }
    }

    /// Whether nothing was read before these snapshots, so that no row can be older.
    fn is_first(&self, spans: &[SnapshotSpan]) -> bool {
        self.checkpoints.iter().all(|checkpoint| match &checkpoint.evidence.opening {
            _ if (checkpoint.epoch, checkpoint.pass) != (0, 0) => false,
            Some(opening) => spans.iter().all(|span| !span.began_after(opening)),
            None => checkpoint.offset == checkpoint.first_seen.start,
        })
    }
}
