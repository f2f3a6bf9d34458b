//! Runs a pipeline over recorded events with no servers. It uses the service's own worker, on the in-memory
//! implementations of Kafka and MongoDB.

#[cfg(test)]
mod chain_tests;
#[cfg(test)]
mod column_tests;
#[cfg(test)]
mod computed_tests;
mod load;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bson::{RawBsonRef, RawDocumentBuf};
use itertools::Itertools;

use crate::base::error::{Action, Attempt, BAD_REQUEST, Error, Fault, Result};
use crate::base::pulse::Pulse;
use crate::base::settings::{Env, Tuning};
use crate::base::value::{field, index_order};
use crate::decode::Decoder;
use crate::engine::completeness::members;
use crate::engine::monitor::sample::Sample;
use crate::engine::monitor::status::Status;
use crate::engine::worker::Worker;
use crate::kafka::events_file::Entry;
use crate::kafka::memory::MemoryBroker;
use crate::kafka::{Group, Partition};
use crate::pipeline::{PART_PREFIX, Pipeline, paths};
use crate::projection::columns;
use crate::projection::stage::{Context, Dependencies, Feeds, Stream};
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::memory::MemoryStore;
use crate::store::{self, Fields};

pub struct Built {
    /// The documents of each collection that was asked for, in `_id` order.
    pub collections: Vec<Vec<RawDocumentBuf>>,
    /// How many of the records are of the pipeline's topics, and the topics of the others.
    pub records: usize,
    pub unread_topics: BTreeSet<String>,
    /// The pipeline's topics and topic patterns for which the events file has no record.
    pub topics_without_events: Vec<String>,
    pub warnings: Vec<Error>,
}

/// A consumer group whose only member owns the partitions of these topics.
struct Owning(MemoryBroker, BTreeSet<String>);

#[async_trait]
impl Group for Owning {
    fn owned(&self) -> BTreeSet<Partition> {
        self.0.partitions().into_iter().filter(|partition| self.1.contains(&partition.topic)).collect()
    }

    fn commit(&self, partition: &Partition, offset: i64) {
        self.0.commit(partition, offset);
    }

    async fn flush(&self) {}
}

/// Each of `names` is a view, or a projection, whose live rows are returned.
pub async fn build(
    pipeline: Arc<Pipeline>,
    decoder: Decoder,
    events: impl Iterator<Item = Result<Entry>>,
    names: &[String],
) -> Attempt<Built> {
    let broker = MemoryBroker::default();
    let tuning = Tuning {
        lanes: 2,
        cache_bytes: pipeline.spec.sources.iter().any(|source| source.transaction_topic.is_some()).then_some(0),
        trigger_partitions: 1,
        grace: Duration::ZERO,
        max_held: 0,
        ..Tuning::from_env(&Env::default())?
    };
    let deps = Dependencies {
        store: Arc::new(MemoryStore::default()),
        broker: Arc::new(broker.clone()),
        group: pipeline.name.clone(),
        decoder,
        tuning,
        arguments: String::new(),
    };
    let context = Arc::new(Context::register(deps, pipeline).await?);
    let declared = || context.streams.iter().filter(|it| !it.name.starts_with(PART_PREFIX) && !it.is_of_transactions());
    let named = |name: &String| {
        declared().find(|stream| stream.name == *name).ok_or_else(|| {
            let names = declared().map(|stream| &stream.name).join(", ");
            BAD_REQUEST.error(format_args!("the pipeline has no view or projection named {name:?}; it has {names}"))
        })
    };
    let wanted: Vec<_> = names.iter().map(named).try_collect()?;

    let listed = context.pipeline.projections().iter().flat_map(|projection| projection.listed_topics());
    let logs = context.transaction_streams().map(|(stream, _)| &context.streams[stream].topic);
    let listed: BTreeSet<_> = listed.chain(logs).collect();
    listed.iter().for_each(|topic| broker.0.lock().create_topic(topic, 1));
    let loaded = load::load(&context, &broker, events)?;
    let mut topics_without_events: Vec<_> = listed.into_iter().filter(|it| !loaded.has_topic(it)).cloned().collect();
    let sample = Sample::read(&context).await?;
    for (stream, projection) in context.streams.iter().zip(context.pipeline.projections()) {
        members::pattern_conflict(&context, &sample, stream).map_or(Ok(()), Err)?;
        match sample.kafka.as_ref().map_or(&[][..], |kafka| kafka.new_topics_of(stream)) {
            [] => topics_without_events.extend(projection.topic_pattern.clone()),
            topics => context.add_to_union(stream, topics.to_vec()).await?,
        }
    }

    // Finish the ingest stage first, and then the views by depth, so that each document is built only once. But whole
    // transactions need a sole owner.
    let depth = |stream: &&Stream| match stream.feeds {
        _ if context.transaction_streams().next().is_some() => 0,
        Feeds::Projection(_) | Feeds::Transactions(_) => 0,
        Feeds::View { index, .. } => context.pipeline.views[index].depth,
    };
    for streams in context.streams.iter().sorted_by_key(depth).collect_vec().chunk_by(|a, b| depth(a) == depth(b)) {
        let topics = streams.iter().flat_map(|stream| stream.topics());
        let group = Arc::new(Owning(broker.clone(), topics.collect()));
        let mut worker = Worker::new(context.clone(), group, Pulse::default());
        while !has_finished(&context, streams).await? {
            match worker.turn().await {
                Err(Fault::Failed(error)) if error.code.action == Action::Halt => {
                    let status = Status::new(&context, &Sample::read(&context).await?);
                    let place = status.topics.iter().find_map(|topic| {
                        let halt = topic.halt.as_ref()?;
                        let line = loaded.line(&Partition::new(&topic.topic, halt.partition), halt.offset?)?;
                        Some(format!("line {line}, topic {}", topic.topic))
                    });
                    return Err(place.map_or(error.clone(), |place| error.within(place)).into());
                }
                turned => turned?.map_or(Ok(()), Err)?,
            }
        }
        worker.drain().await?;
    }

    let (mut session, mut collections) = (context.deps.store.session().await?, Vec::new());
    for stream in wanted {
        let mut documents = session.page(&stream.name, None, usize::MAX, Fields::All).await?;
        documents.retain(|it| !stream.is_source() || field(it, paths::STATE) == Some(RawBsonRef::String("PUBLIC")));
        documents.sort_by(|a, b| index_order(store::id(a), store::id(b)));
        collections.push(documents);
    }
    let (pipeline, catalogues) = (&context.pipeline, Sample::read(&context).await?.stored.catalogues);
    // Check the columns here too: a build checks only what it reads, and an empty view is never built.
    for (index, projection) in pipeline.projections().iter().enumerate() {
        columns::first_error(columns::of_projection(projection, &catalogues[&index]))?;
    }
    pipeline.views.iter().try_for_each(|view| columns::check_view(pipeline, view, &catalogues))?;
    let (records, warnings) = (loaded.records(), columns::warnings(pipeline, &catalogues));
    Ok(Built { collections, records, unread_topics: loaded.unread_topics, topics_without_events, warnings })
}

async fn has_finished(context: &Context, streams: &[&Stream]) -> Attempt<bool> {
    let sample = Sample::read(context).await?;
    Ok(streams.iter().all(|stream| {
        let mut ends = sample.kafka.iter().flat_map(|kafka| kafka.bounds_of(stream));
        let is_read = ends.all(|(partition, bounds)| {
            sample.checkpoint(stream, partition).is_some_and(|at| at.position >= bounds.end)
        });
        let is_done = |at: &Checkpoint| at.pending_from.is_none() && at.fan_out_from.is_none() && !at.is_open();
        let is_alone = context.transaction_streams().next().is_some();
        is_read && !sample.is_backfilling(stream) && (!is_alone || sample.stored.of(stream).iter().all(is_done))
    }))
}
