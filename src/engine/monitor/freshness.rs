//! Computes a view's `freshAsOf`, and the reasons why a view is not up to date. Does no I/O.
//!
//! A probe notes a time and the source topics' end offsets. Once ingest has passed those offsets with no pending keys,
//! the probe notes the trigger topic's end offsets. Once build has passed those too, the view holds every change that
//! was in Kafka at the probe's time. If the view reads other views, the probe goes through their trigger topics first,
//! one level at a time.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bson::DateTime;

use super::sample::{BrokerState, Sample};
use crate::base::clock::millis_between;
use crate::base::error::{Error, SERVICE_STOPPED, TRANSACTION_OPEN, TRANSACTION_SPLIT};
use crate::engine::completeness::{members, missing_transactions};
use crate::kafka::{Partition, Topic};
use crate::projection::stage::{Context, Stream};
use crate::store::formats::marker::{REBUILDING, Reason};

/// A view counts as up to date while it is at most this far behind, in milliseconds.
const UP_TO_DATE_WITHIN: i64 = 10_000;
const MAX_PROBES: usize = 32;

/// The end offsets of one topic.
pub struct Ends {
    stream: usize,
    topic: Topic,
    offsets: BTreeMap<i32, i64>,
}

impl Ends {
    /// Whether the topic still contains these offsets. A recreated or restored topic may never reach them.
    pub fn are_reachable_in(&self, now: &Self) -> bool {
        let is_in = |(partition, then): (&i32, &i64)| now.offsets.get(partition).is_some_and(|now| then <= now);
        self.topic.has_same_ids(&now.topic) && self.offsets.iter().all(is_in)
    }
}

struct Probe {
    at: DateTime,
    /// For each of `Context::levels` so far. A level's ends are noted once those before it have been passed.
    levels: Vec<Vec<Ends>>,
}

/// One view's probes, oldest first.
#[derive(Default)]
pub struct Probes(VecDeque<Probe>);

pub fn ends(context: &Context, kafka: &BrokerState, stream: usize) -> Option<Ends> {
    let of = &context.streams[stream];
    let offsets = kafka.ends_of(of).collect();
    Some(Ends { stream, topic: kafka.topics.get(&of.topic)?.clone(), offsets })
}

pub fn has_reached(context: &Context, sample: &Sample, ends: &Ends) -> bool {
    let passed = |(&partition, &end): (&i32, &i64)| {
        let checkpoint = sample.checkpoint(&context.streams[ends.stream], partition);
        checkpoint.is_some_and(|checkpoint| {
            Some(&*checkpoint.topic_id) == ends.topic.id_of(partition) && checkpoint.settled() >= end
        })
    };
    ends.offsets.iter().all(passed)
}

/// Whether the topic was read and is now gone. Unlike a topic that never existed, it may have held unread changes.
fn is_deleted(sample: &Sample, stream: &Stream) -> bool {
    sample.kafka.is_some() && sample.topic(stream).is_none() && !sample.stored.of(stream).is_empty()
}

impl Probes {
    /// Starts a probe and returns the time of the latest one that has succeeded. Both parts of the sample must be new.
    pub fn advance(&mut self, context: &Context, view: usize, sample: &Sample) -> Option<DateTime> {
        let (kafka, levels) = (sample.kafka.as_ref()?, levels(context, view));
        let sources = &levels[0];
        // Drop probes from the future: MongoDB's clock was set back, or another server answered.
        self.0.retain(|probe| probe.at <= kafka.at);
        let has_unknown_ends = |stream: &Stream| is_deleted(sample, stream) || !kafka.new_topics_of(stream).is_empty();
        if !sources.iter().any(|&source| has_unknown_ends(&context.streams[source])) {
            // A pattern misses topics created since the last listing, so the probe can be no newer than the listing.
            let has_pattern = |source: &usize| {
                context.pipeline.projections().get(*source).is_some_and(|it| it.topic_pattern.is_some())
            };
            let listing = kafka.listing.as_ref().filter(|_| sources.iter().any(has_pattern));
            let at = listing.map_or(kafka.at, |listing| listing.at.min(kafka.at));
            let sources = sources.iter().filter_map(|&source| ends(context, kafka, source)).collect();
            self.0.push_back(Probe { at: at.min(sample.stored.began()), levels: vec![sources] });
        }
        if self.0.len() > MAX_PROBES {
            // Drop every second probe but keep the oldest, which is the next to succeed under a backlog.
            self.0 = std::mem::take(&mut self.0).into_iter().step_by(2).collect();
        }

        let has_passed = |level: &Vec<Ends>| {
            let is_built = |ends: &Ends| !sample.is_backfilling(&context.streams[ends.stream]);
            level.iter().all(|ends| is_built(ends) && has_reached(context, sample, ends))
        };
        let unsent = sample.stored.views_with_pending_keys();
        let note = |level: &Vec<usize>| {
            let has_all_triggers = |stream: &&usize| !unsent.contains(&context.streams[**stream].name);
            level.iter().map(|stream| ends(context, kafka, *Some(stream).filter(has_all_triggers)?)).collect()
        };
        let mut proven = None;
        for (place, Probe { levels: noted, .. }) in self.0.iter_mut().enumerate() {
            // Check again each time, since a restore or a rewind moves a stage back.
            let mut passed = 0;
            while noted.get(passed).is_some_and(has_passed) {
                passed += 1;
                noted.extend(levels.get(passed).filter(|_| noted.len() == passed).and_then(note));
            }
            noted.truncate(passed + 1);
            proven = (passed == levels.len()).then_some(place).or(proven);
        }
        let proven = proven?;
        self.0.drain(..=proven).next_back().map(|probe| probe.at)
    }
}

/// `Context::levels`, with the transaction topics among the sources: an END may count events that have yet to arrive.
fn levels(context: &Context, view: usize) -> Vec<Vec<usize>> {
    let mut levels = context.levels(view);
    levels[0].extend(context.transactions_of_view(view));
    levels
}

/// The streams that a view depends on: its sources' topics, the views that it reads, and then its trigger topic.
pub fn inputs(context: &Context, view: usize) -> impl Iterator<Item = usize> + use<> {
    levels(context, view).into_iter().flatten()
}

/// The streams that can hold a view back: its inputs, and every topic of a source whose transactions it shows whole.
pub fn awaited(context: &Context, view: usize) -> impl Iterator<Item = usize> {
    let transactions = context.transactions_of_view(view);
    let is_sibling = move |index: &usize| context.transactions_of(*index).is_some_and(|it| transactions.contains(&it));
    inputs(context, view).chain((0..context.triggers_of(0)).filter(is_sibling))
}

/// The name of the user's view that a stream feeds, unless that is `view`.
fn other_view<'a>(context: &'a Context, view: usize, stream: &Stream) -> Option<&'a str> {
    context.owner(stream).filter(|owner| *owner != context.pipeline.views[view].declared_name())
}

/// The halt or pause that keeps a view from catching up, if any.
pub fn stop_reason(context: &Context, view: usize, sample: &Sample) -> Option<Reason> {
    awaited(context, view).map(|index| &context.streams[index]).find_map(|stream| {
        let name = |topic: &str| match other_view(context, view, stream) {
            Some(other) => format!("the view {other}, which it reads,"),
            None if stream.is_source() || stream.is_of_transactions() => format!("the topic {topic}"),
            None => "the view".to_owned(),
        };
        let checkpoints = sample.stored.of(stream);
        if let Some((partition, halt)) = checkpoints.iter().find_map(|at| Some((at.partition, at.halt.as_ref()?))) {
            let what = name(&stream.in_kafka(partition).topic);
            let text = format!("{what} is halted: {}, {}", halt.code, halt.error().code.title.to_lowercase());
            return Some(Reason { text, code: Some(halt.code.clone()) });
        }
        let what = name(&stream.in_kafka(checkpoints.iter().find(|checkpoint| checkpoint.paused)?.partition).topic);
        Some(format!("{what} is paused by an operator").as_str().into())
    })
}

/// Why a view could be wrong even with a lag of 0, such as an incomplete projection. `freshAsOf` then stands still.
pub fn doubt<'a>(context: &Context, view: usize, sample: &'a Sample) -> Option<&'a Error> {
    let source_of = |index: usize| context.pipeline.spec.source_of(context.pipeline.projections().get(index)?);
    let silence = |index| sample.source_facts.silence(source_of(index)?);
    let problem = || inputs(context, view).find_map(|index| sample.problem(index));
    sample.obstacle.as_ref().or_else(problem).or_else(|| inputs(context, view).find_map(silence))
}

/// The error for a partition that has been read up to an open transaction, with records waiting behind it.
pub fn open_transaction(stream: &Stream, sample: &Sample) -> Option<Error> {
    let kafka = sample.kafka.as_ref()?;
    let is_blocked = |&((partition, bounds), (_, end)): &((i32, &Range<i64>), (i32, i64))| {
        bounds.end < end
            && sample.checkpoint(stream, partition).is_some_and(|checkpoint| checkpoint.position >= bounds.end)
    };
    let ((partition, bounds), _) = kafka.bounds_of(stream).zip(kafka.ends_of(stream)).find(is_blocked)?;
    let (Partition { topic, number }, offset) = (stream.in_kafka(partition), bounds.end);
    let message = format!("an open transaction blocks partition {number} of {topic} at offset {offset}");
    Some(TRANSACTION_OPEN.error(message))
}

/// Why a view may lack changes that its checkpoints have passed.
pub fn unsound_reason(context: &Context, view: usize, sample: &Sample) -> Option<Reason> {
    let backfill = || {
        let mut streams = inputs(context, view).map(|index| &context.streams[index]);
        let stream = streams.find(|stream| sample.kafka.is_some() && sample.is_backfilling(stream))?;
        let other =
            other_view(context, view, stream).map(|other| format!("the view {other}, which it reads, is being built"));
        Some(other.as_deref().unwrap_or(REBUILDING).into())
    };
    let doubt = || doubt(context, view, sample).map(Reason::from);
    let unread = || {
        let topic = inputs(context, view).find_map(|index| members::unread(sample, &context.streams[index]))?;
        Some(format!("the topic {topic} is new, and has yet to be read").as_str().into())
    };
    doubt().or_else(backfill).or_else(unread)
}

/// Why a view is not up to date however recent its `freshAsOf` is.
pub fn not_fresh_reason(context: &Context, view: usize, sample: &Sample) -> Option<Reason> {
    let split = || {
        let name = &context.pipeline.views[view].name;
        let marker = sample.stored.transaction_markers.iter().find(|marker| marker.view == *name && !marker.whole)?;
        Some(split_reason(&marker.source))
    };
    stop_reason(context, view, sample).or_else(|| unsound_reason(context, view, sample)).or_else(split)
}

pub fn is_service_stopped(sample: &Sample) -> bool {
    let mut markers = sample.stored.markers.values();
    sample.stored.seconds_without_replica().is_some()
        || markers.any(|it| it.code.as_deref() == Some(SERVICE_STOPPED.id))
}

/// The names of a view's sources that have a transaction topic, each after that topic's stream.
pub fn transactional_sources(context: &Context, view: usize) -> Vec<(usize, &str)> {
    let own = context.transactions_of_view(view);
    let streams = context.transaction_streams().filter(|(stream, _)| own.contains(stream));
    streams.map(|(stream, source)| (stream, context.pipeline.spec.sources[source].name.as_str())).collect()
}

/// By source: the last transaction that the view was seen to hold whole.
pub fn last_transactions(context: &Context, view: usize, sample: &Sample) -> BTreeMap<String, String> {
    let (name, stored) = (&context.pipeline.views[view].name, &sample.stored);
    let last = |(_, source): (usize, &str)| {
        let marker = stored.transaction_markers.iter().find(|it| it.view == *name && it.source == source)?;
        let id =
            if marker.whole { marker.transaction.as_ref() } else { stored.markers.get(name)?.transactions.get(source) };
        Some((source.to_owned(), id?.clone()))
    };
    transactional_sources(context, view).into_iter().filter_map(last).collect()
}

pub fn split_reason(source: &str) -> Reason {
    (&TRANSACTION_SPLIT.error(format_args!("the documents are catching up with the source {source} one by one"))).into()
}

/// Why a `freshAsOf` is not recent enough, if it is not.
pub fn delay(context: &Context, view: usize, sample: &Sample, fresh_as_of: Option<DateTime>) -> Option<Reason> {
    if fresh_as_of.is_some_and(|fresh| millis_between(fresh, sample.stored.time()) <= UP_TO_DATE_WITHIN) {
        return None;
    }
    let blocked = inputs(context, view).find_map(|index| open_transaction(&context.streams[index], sample));
    let mut transactions = context.transactions_of_view(view).into_iter().map(|index| &context.streams[index]);
    let missing = transactions.find(|stream| sample.kafka.is_some() && sample.topic(stream).is_none());
    let blocked = blocked.or_else(|| missing.filter(|_| fresh_as_of.is_some()).map(missing_transactions));
    let behind = match fresh_as_of {
        Some(_) => "the view is behind its sources",
        None => "the view has not yet caught up with its sources",
    };
    Some(blocked.as_ref().map_or(behind.into(), Reason::from))
}
