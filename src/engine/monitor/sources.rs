//! What the monitor needs besides offsets: whether connectors send heartbeats, and facts that it fetches only on
//! demand, such as whether a topic is compacted.

use std::collections::{BTreeMap, BTreeSet};

use bson::DateTime;
use futures::{StreamExt, TryStreamExt};

use super::sample::{BrokerState, Sample};
use crate::base::clock::millis_between;
use crate::base::error::{Attempt, Error, SOURCE_SILENT};
use crate::engine::completeness::{members, needs_compaction};
use crate::kafka::{Compaction, Partition};
use crate::pipeline::spec::Source;
use crate::projection::stage::Context;
use crate::store::Fields;

/// How long an answer from Kafka is cached, in milliseconds.
const CACHE_MS: i64 = 10_000;
/// Checks that are more than this many milliseconds apart do not show when a heartbeat arrived.
const MAX_CHECK_GAP_MS: i64 = 5_000;
const AT_ONCE: usize = 8;

#[derive(Debug, Clone, Default)]
pub struct SourceFacts {
    /// By topic, each with the time of the answer.
    compaction: BTreeMap<String, (Compaction, DateTime)>,
    /// All topics in the cluster, fetched while one of the pipeline's is missing, to suggest similar names.
    pub topic_names: Vec<String>,
    listed: Option<DateTime>,
    /// After a restore of the whole database: the collections that hold documents.
    pub filled: BTreeSet<String>,
    /// By source.
    pub heartbeat_states: BTreeMap<String, HeartbeatState>,
}

/// A heartbeat topic as this replica has seen it. A record's arrival counts, so the connector's clock does not matter.
#[derive(Debug, Clone)]
pub struct HeartbeatState {
    /// The sum of the topic's end offsets at the last check. `None` if the topic did not exist.
    ends: Option<i64>,
    looked: DateTime,
    /// Since when the topic has been checked without a break.
    watched: DateTime,
    /// The last heartbeat arrived between the checks at `heard_after` and `heard_by`.
    pub heard_after: Option<DateTime>,
    heard_by: Option<DateTime>,
    pub silence: Option<Error>,
}

impl SourceFacts {
    pub fn compaction(&self, topic: &str) -> Option<Compaction> {
        self.compaction.get(topic).map(|(compaction, _)| *compaction)
    }

    pub fn silence(&self, source: &Source) -> Option<&Error> {
        self.heartbeat_states.get(&source.name)?.silence.as_ref()
    }

    /// Fetches the facts that are needed to judge this sample.
    pub async fn fetch_missing(mut self, context: &Context, sample: &Sample) -> Attempt<Self> {
        let (broker, now) = (&context.deps.broker, sample.stored.now);
        let is_recent = |at: DateTime| (0..CACHE_MS).contains(&millis_between(at, now));
        self.compaction.retain(|_, (_, at)| is_recent(*at));
        let sources = || context.streams.iter().filter(|stream| stream.is_source());
        let unknown = sources().filter(|stream| {
            sample.topic(stream).is_some()
                && needs_compaction(sample, stream)
                && self.compaction(&stream.topic).is_none()
        });
        let asks: Vec<_> = unknown
            .map(|stream| async { Attempt::Ok((stream.topic.clone(), (broker.compaction(&stream.topic).await?, now))) })
            .collect();
        self.compaction.extend(futures::stream::iter(asks).buffered(AT_ONCE).try_collect::<Vec<_>>().await?);

        let is_missed = sources().zip(context.pipeline.projections()).any(|(stream, projection)| {
            (sample.topic(stream).is_none() || members::missing_topics(sample, stream).next().is_some())
                && !projection.allow_missing_topic
        });
        if is_missed && !self.listed.is_some_and(is_recent) {
            (self.topic_names, self.listed) = (broker.topic_names().await?, Some(now));
        }

        self.filled.clear();
        for basis in sample.stored.bases.values().filter(|basis| basis.database != context.database) {
            let first =
                context.deps.store.session().await?.page(&basis.collection, None, 1, Fields::Only(Vec::new())).await?;
            self.filled.extend(first.first().map(|_| basis.collection.clone()));
        }
        Ok(self)
    }

    /// Checks the heartbeat topic of every source that has one.
    pub async fn check_heartbeats(mut self, context: &Context, kafka: &BrokerState) -> Attempt<Self> {
        for source in &context.pipeline.spec.sources {
            let Some(topic) = &source.heartbeat_topic else { continue };
            let pulse =
                HeartbeatState::next(self.heartbeat_states.get(&source.name), context, source, topic, kafka).await?;
            self.heartbeat_states.insert(source.name.clone(), pulse);
        }
        Ok(self)
    }
}

impl HeartbeatState {
    async fn next(
        last: Option<&Self>,
        context: &Context,
        source: &Source,
        topic: &str,
        kafka: &BrokerState,
    ) -> Attempt<Self> {
        let (now, most) = (kafka.at, i64::from(source.max_silence()) * 1000);
        let partitions = kafka.topics.get(topic).map(|found| Partition::all(topic, found.partitions));
        let ends = partitions
            .as_ref()
            .map(|all| all.iter().filter_map(|partition| kafka.high_watermarks.get(partition)).sum());
        let mut pulse = Self { ends, looked: now, watched: now, heard_after: None, heard_by: None, silence: None };
        if let Some(last) = last {
            (pulse.heard_after, pulse.heard_by) = (last.heard_after, last.heard_by);
            let is_watching = (0..=MAX_CHECK_GAP_MS).contains(&millis_between(last.looked, now));
            pulse.watched = if is_watching { last.watched } else { now };
            if ends > last.ends.or(Some(0)) {
                (pulse.heard_after, pulse.heard_by) =
                    (Some(last.looked), Some(if is_watching { now } else { last.looked }));
            }
        }

        let mut is_alive = pulse.heard_by.is_some_and(|at| (0..=most).contains(&millis_between(at, now)));
        // Until the topic has been watched for long enough, use the records' timestamps, unless they are in the future.
        if let Some(partitions) = partitions.filter(|_| !is_alive && millis_between(pulse.watched, now) < most) {
            let since = |time| context.deps.broker.offsets_at(partitions.clone(), now.timestamp_millis() + time);
            is_alive = !since(-most).await?.is_empty() && since(MAX_CHECK_GAP_MS).await?.is_empty();
        }
        let (name, seconds) = (&source.name, source.max_silence());
        let message = || match ends {
            Some(_) => format!("the source {name} has sent no heartbeat to {topic} for {seconds} seconds"),
            None => format!("the heartbeat topic {topic} of the source {name} does not exist"),
        };
        pulse.silence = (!is_alive).then(|| SOURCE_SILENT.error(message()));
        Ok(pulse)
    }
}
