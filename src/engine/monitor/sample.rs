//! A `Sample` is one reading of the pipeline's state in MongoDB and in Kafka. Freshness, completeness and status are
//! all computed from it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use bson::DateTime;
use tokio::time::Instant;

use super::sources::SourceFacts;
use crate::base::clock::{self, millis_between};
use crate::base::error::{Attempt, Error, Fault};
use crate::engine::completeness::{self, Finding};
use crate::kafka::{Partition, Topic};
use crate::projection::columns::{self, Catalogues};
use crate::projection::stage::{Context, Feeds, MatchedTopics, Stream};
use crate::store::formats::audit::{self, Skip, Trail};
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::columns::Catalogue;
use crate::store::formats::marker::{self, Heartbeat, Marker};
use crate::store::formats::skipped::SkippedCount;
use crate::store::formats::snapshot::SnapshotMarks;
use crate::store::formats::transactions::TransactionMarker;

/// By how many milliseconds the clocks of two MongoDB servers may differ.
const MAX_CLOCK_SKEW_MS: i64 = 2_000;
/// Replicas write a heartbeat every five seconds.
const NO_REPLICA_AFTER_SECONDS: i64 = 20;

/// MongoDB's part of a sample. Each map is by stream.
#[derive(Debug, Clone)]
pub struct StoreState {
    checkpoints: BTreeMap<String, Vec<Checkpoint>>,
    pub markers: BTreeMap<String, Marker>,
    pub transaction_markers: Vec<TransactionMarker>,
    pub bases: BTreeMap<String, Basis>,
    marks: BTreeMap<String, Vec<SnapshotMarks>>,
    pub audit: Trail,
    pub tallies: BTreeMap<String, SkippedCount>,
    pub catalogues: Catalogues,
    pub identities: BTreeMap<String, String>,
    pub heartbeat: Option<Heartbeat>,
    /// MongoDB's time after the other fields were read. `read` is the same moment on this replica's clock.
    pub now: DateTime,
    read: Instant,
    took: Duration,
}

/// Kafka's part of a sample.
#[derive(Debug, Clone)]
pub struct BrokerState {
    /// A time from before the end offsets were asked for.
    pub at: DateTime,
    /// Includes the heartbeat topics, and the topics that a union lists or is about to add.
    pub topics: BTreeMap<String, Topic>,
    pub listing: Option<MatchedTopics>,
    /// By stream: the existing topics that the stream should read, but that have no slot yet.
    new_topics: BTreeMap<String, Vec<String>>,
    /// The readable offsets of each partition. An open transaction holds back the end.
    pub bounds: BTreeMap<Partition, Range<i64>>,
    /// The ends of source and heartbeat partitions, open transactions included.
    pub high_watermarks: BTreeMap<Partition, i64>,
}

/// Kafka is read after the checkpoints, so the end offsets include every trigger that a checkpoint shows as sent.
#[derive(Debug, Clone, Default)]
pub struct Sample {
    pub stored: StoreState,
    /// `None` until Kafka has answered once.
    pub kafka: Option<BrokerState>,
    pub source_facts: SourceFacts,
    /// By stream. Empty until `judge` has run.
    pub findings: Vec<Finding>,
    /// The error that keeps this replica from doing any work, if any.
    pub obstacle: Option<Error>,
}

impl Default for StoreState {
    fn default() -> Self {
        let (checkpoints, markers, bases, marks, audit, tallies, identities, heartbeat) = Default::default();
        Self {
            checkpoints,
            markers,
            transaction_markers: Vec::new(),
            bases,
            marks,
            audit,
            tallies,
            catalogues: Catalogues::new(),
            identities,
            heartbeat,
            now: clock::now(),
            took: Duration::ZERO,
            read: Instant::now(),
        }
    }
}

fn grouped<T>(all: Vec<T>, name: impl Fn(&T) -> &String) -> BTreeMap<String, Vec<T>> {
    let mut groups = BTreeMap::<String, Vec<T>>::new();
    all.into_iter().for_each(|one| groups.entry(name(&one).clone()).or_default().push(one));
    groups
}

fn named<T>(all: Vec<T>, name: impl Fn(&T) -> &String) -> BTreeMap<String, T> {
    all.into_iter().map(|one| (name(&one).clone(), one)).collect()
}

impl StoreState {
    /// The reads share no snapshot, so their order matters. A step writes a basis and checkpoints together, so reading
    /// the basis first shows either that the step is due or that it was taken. The snapshot markers and the
    /// collections' UUIDs are read after the checkpoints, so they cover every record that the checkpoints have passed.
    pub async fn read(context: &Context, audit: Trail) -> Attempt<Self> {
        let (store, pipeline, streams) = (&context.deps.store, context.name(), context.stream_names());
        let (projections, views) = streams.split_at(context.triggers_of(0));
        let (began, mut session) = (Instant::now(), store.session().await?);
        let session = session.as_mut();
        let markers = named(marker::load(session, views).await?, |marker| &marker.view);
        let bases = named(Basis::load(session, &streams).await?, |basis| &basis.collection);
        let checkpoints = checkpoint::load_without_pending(session, pipeline, &streams).await?;
        context.refresh_members(session).await?;
        let marks = grouped(SnapshotMarks::of_streams(session, pipeline, projections).await?, |marks| &marks.stream);
        let audit = audit.refresh(session, pipeline, &streams).await?;
        let tallies =
            if audit.entries.is_empty() { Vec::new() } else { SkippedCount::load(session, projections).await? };
        Ok(Self {
            markers,
            transaction_markers: match context.transaction_streams().next() {
                Some(_) => TransactionMarker::load_all(session, pipeline).await?,
                None => Vec::new(),
            },
            bases,
            checkpoints: grouped(checkpoints, |checkpoint| &checkpoint.stream),
            marks,
            audit,
            tallies: named(tallies, |tally| &tally.projection),
            catalogues: Catalogue::load(session, context.pipeline.projections(), (0..projections.len()).collect())
                .await?,
            heartbeat: marker::heartbeat(session, pipeline).await?,
            identities: store.identities().await?,
            now: store.now().await?,
            read: Instant::now(),
            took: began.elapsed(),
        })
    }

    /// MongoDB's time before the first read. Whatever happened in MongoDB before then shows in this state.
    pub fn began(&self) -> DateTime {
        DateTime::from_millis(self.now.timestamp_millis() - self.took.as_millis() as i64)
    }

    /// An estimate of MongoDB's current time, which works even while MongoDB is unreachable.
    pub fn time(&self) -> DateTime {
        DateTime::from_millis(self.now.timestamp_millis() + self.read.elapsed().as_millis() as i64)
    }

    pub fn of(&self, stream: &Stream) -> &[Checkpoint] {
        self.checkpoints.get(&stream.name).map_or(&[], Vec::as_slice)
    }

    /// How many of a view's or a part's documents are held.
    pub fn held(&self, stream: &Stream) -> u32 {
        self.of(stream).iter().map(|checkpoint| checkpoint.held).sum()
    }

    /// The views that any checkpoint names in `pending_for`.
    pub fn views_with_pending_keys(&self) -> BTreeSet<&String> {
        self.checkpoints.values().flatten().flat_map(|checkpoint| &checkpoint.pending_for).collect()
    }

    /// The snapshot markers from the current reading of the stream's topic, not from before a reload.
    pub fn marks(&self, stream: &Stream) -> impl Iterator<Item = &SnapshotMarks> + use<'_> {
        let checkpoints = self.of(stream);
        let is_current = |marks: &&SnapshotMarks| {
            let place = checkpoints.binary_search_by_key(&marks.last.partition, |checkpoint| checkpoint.partition);
            place.is_ok_and(|place| checkpoints[place].pass == marks.pass)
        };
        self.marks.get(&stream.name).into_iter().flatten().filter(is_current)
    }

    fn skips(&self, stream: &Stream) -> Vec<Skip> {
        let history = self.audit.entries.get(&stream.name).zip(self.of(stream).first()).filter(|_| stream.is_source());
        history.map(|(history, checkpoint)| audit::skips(history, checkpoint.epoch)).unwrap_or_default()
    }

    /// The seconds since any replica's last heartbeat, if that is so long that no replica can be running.
    pub fn seconds_without_replica(&self) -> Option<i64> {
        let seconds = millis_between(self.heartbeat.as_ref()?.at, self.now) / 1000;
        (seconds > NO_REPLICA_AFTER_SECONDS).then_some(seconds)
    }

    pub fn pruned_before(&self, stream: &Stream) -> Option<DateTime> {
        audit::pruned_before(self.audit.entries.get(&stream.name)?)
    }

    /// How many of a projection's rows had their last change skipped. For a transaction topic: how many events its
    /// released transactions lacked.
    pub fn skipped_rows(&self, stream: &Stream) -> i64 {
        match stream.is_of_transactions() {
            true => self.of(stream).iter().filter_map(|at| Some(at.sequence.as_ref()?.missing_events)).sum(),
            false => self.tallies.get(&stream.name).unwrap_or(&SkippedCount::default()).total(&self.skips(stream)),
        }
    }

    pub fn skipped_rows_of_view(&self, context: &Context, view: usize) -> i64 {
        let streams = context.pipeline.views[view].projections.iter().copied();
        streams.chain(context.transactions_of_view(view)).map(|it| self.skipped_rows(&context.streams[it])).sum()
    }

    pub fn has_uncounted_skips(&self, stream: &Stream) -> bool {
        self.skipped_rows(stream) != self.tallies.get(&stream.name).map_or(0, |tally| tally.rows)
    }

    /// A view's `freshAsOf`. A time in the future came from a wrong clock, and is ignored.
    pub fn fresh_as_of(&self, view: &str) -> Option<DateTime> {
        let stated = match self.markers.get(view) {
            Some(marker) => marker.fresh_as_of,
            None => self.heartbeat.as_ref()?.reached(view),
        };
        stated.filter(|time| clock::millis_between(self.now, *time) <= MAX_CLOCK_SKEW_MS)
    }
}

impl BrokerState {
    /// `at` must be a time in the past, by MongoDB's clock.
    pub async fn read(context: &Context, at: DateTime) -> Attempt<Self> {
        let broker = &context.deps.broker;
        let heartbeats = || context.pipeline.spec.sources.iter().filter_map(|source| source.heartbeat_topic.as_ref());
        let listing = context.list_topics(at).await?;
        let mut names = BTreeSet::from_iter(heartbeats().cloned().chain(context.standby_topic()));
        let mut new_topics = BTreeMap::new();
        for stream in &context.streams {
            names.insert(stream.topic.clone());
            if let Some(members) = &stream.members {
                let new = members.new_topics(listing.as_ref());
                names.extend(members.listed().iter().chain(&new).cloned());
                new_topics.insert(stream.name.clone(), new);
            }
        }
        let topics = broker.describe(names.into_iter().collect()).await?;
        new_topics.values_mut().for_each(|new| new.retain(|name| topics.contains_key(name)));
        let partitions =
            context.streams.iter().filter_map(|stream| Some(stream.partitions(topics.get(&stream.topic)?)));
        let bounds = broker.bounds(partitions.flatten().collect()).await?;
        let sources = context.streams.iter().filter(|stream| stream.is_source() || stream.is_of_transactions());
        let foreign: BTreeSet<_> = sources.map(|stream| &stream.topic).chain(heartbeats()).collect();
        let foreign = foreign.into_iter().filter_map(|name| Some(topics.get(name)?.partitions(name)));
        let high_watermarks = broker.high_watermarks(foreign.flatten().collect()).await?;
        Ok(Self { at, topics, listing, new_topics, bounds, high_watermarks })
    }

    pub fn new_topics_of(&self, stream: &Stream) -> &[String] {
        self.new_topics.get(&stream.name).map_or(&[], Vec::as_slice)
    }

    /// Like `read`, but creates the missing ones of the service's own topics, and then fails with `TopicChanged`.
    pub async fn read_or_create_topics(context: &Context, at: DateTime) -> Attempt<Self> {
        let (kafka, mut created_any) = (Self::read(context, at).await?, false);
        for stream in &context.streams {
            if let Feeds::View { partitions, .. } = stream.feeds
                && kafka.topics.get(&stream.topic).is_none_or(|topic| topic.partitions < partitions)
            {
                context.deps.broker.create_topic(&stream.topic, partitions).await?;
                tracing::info!(topic = stream.topic, partitions, "created the trigger topic of {}", stream.name);
                created_any = true;
            }
        }
        if let Some(topic) = context.standby_topic().filter(|topic| !kafka.topics.contains_key(topic)) {
            context.deps.broker.create_topic(&topic, 1).await?;
            created_any = true;
        }
        if created_any { Err(Fault::TopicChanged) } else { Ok(kafka) }
    }

    /// Each partition's end offset, open transactions included.
    pub fn ends_of<'a>(&'a self, stream: &'a Stream) -> impl Iterator<Item = (i32, i64)> {
        let end = |(number, bounds): (i32, &Range<i64>)| {
            (number, self.high_watermarks.get(&Partition::new(&stream.topic, number)).copied().unwrap_or(bounds.end))
        };
        self.bounds_of(stream).map(end)
    }

    pub fn bounds_of<'a>(&'a self, stream: &Stream) -> impl Iterator<Item = (i32, &'a Range<i64>)> + use<'a> {
        let all = Partition::new(&stream.topic, 0)..=Partition::new(&stream.topic, i32::MAX);
        self.bounds.range(all).map(|(partition, bounds)| (partition.number, bounds))
    }
}

impl Sample {
    pub async fn read(context: &Context) -> Attempt<Self> {
        let stored = StoreState::read(context, Trail::default()).await?;
        Ok(Self { kafka: Some(BrokerState::read(context, stored.now).await?), stored, ..Self::default() })
    }

    pub fn judge(&mut self, context: &Context) {
        self.findings = completeness::judge(context, self);
        // A column conflict halts a view at its next build. Until then the view must not count as up to date.
        let (pipeline, catalogues) = (&context.pipeline, &self.stored.catalogues);
        for (index, view) in pipeline.whole_views() {
            let problem = &mut self.findings[context.triggers_of(index)].problem;
            *problem = problem.take().or_else(|| columns::check_view(pipeline, view, catalogues).err());
        }
    }

    /// Why a stream's collection cannot be trusted now.
    pub fn problem(&self, stream: usize) -> Option<&Error> {
        self.findings.get(stream)?.problem.as_ref()
    }

    /// Whether a partition ends before its checkpoint. End offsets that are older than the checkpoints are ignored.
    pub fn ends_before_checkpoint(&self, stream: &Stream) -> bool {
        let mut ends =
            self.kafka.iter().filter(|kafka| kafka.at >= self.stored.now).flat_map(|kafka| kafka.ends_of(stream));
        ends.any(|(partition, end)| {
            self.checkpoint(stream, partition).is_some_and(|checkpoint| checkpoint.offset > end)
        })
    }

    pub fn topic(&self, stream: &Stream) -> Option<&Topic> {
        self.kafka.as_ref()?.topics.get(&stream.topic)
    }

    /// The projections that would read a topic that a `topicPattern` matches.
    pub fn projections_matching(&self, topic: &str) -> &[usize] {
        let listing = self.kafka.as_ref().and_then(|kafka| kafka.listing.as_ref());
        listing.and_then(|listing| listing.topics.get(topic)).map_or(&[], Vec::as_slice)
    }

    /// A partition's checkpoint, unless it belongs to an earlier topic of the same name.
    pub fn checkpoint(&self, stream: &Stream, partition: i32) -> Option<&Checkpoint> {
        let (all, id) = (self.stored.of(stream), self.topic(stream)?.id_of(partition)?);
        let place = all.binary_search_by_key(&partition, |checkpoint| checkpoint.partition).ok()?;
        Some(&all[place]).filter(|checkpoint| checkpoint.topic_id == id)
    }

    /// Whether a view's documents are still to be built under its present definition.
    pub fn is_backfilling(&self, stream: &Stream) -> bool {
        let Feeds::View { partitions, since, .. } = stream.feeds else { return false };
        let is_built = |checkpoint: &Checkpoint| checkpoint.is_built(since);
        !(0..partitions).all(|partition| self.checkpoint(stream, partition).is_some_and(is_built))
    }
}
