//! The `Context` that the worker, the monitor and commands share: one generation of a pipeline, with its connections.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Feeds, MatchedTopics, Members, Stream, stream};
use crate::base::error::{Attempt, BAD_REQUEST, Fault, Result};
use crate::base::settings::Tuning;
use crate::decode::Decoder;
use crate::kafka::union::{Slots, Unions};
use crate::kafka::{Broker, Topic};
use crate::pipeline::{Pipeline, View};
use crate::store::Store;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::registration::{PIPELINES, Registration, TopicList};
use crate::store::formats::transactions::MARKERS;

/// The connections and settings that do not depend on the pipeline.
#[derive(Clone)]
pub struct Dependencies {
    pub store: Arc<dyn Store>,
    pub broker: Arc<dyn Broker>,
    pub group: String,
    pub decoder: Decoder,
    pub tuning: Tuning,
    /// How a suggested command names the pipeline, such as `--pipeline shop`.
    pub arguments: String,
}

/// The name of a topic that the service creates. It includes the consumer group, so that two deployments of a pipeline
/// on one Kafka cluster do not share a topic.
pub fn own_topic(group: &str, name: &str) -> String {
    let legal = |c: char| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '-' };
    let room = 249_usize.saturating_sub("viewkeeper..".len() + name.len());
    format!("viewkeeper.{}.{name}", group.chars().map(legal).take(room).collect::<String>())
}

#[derive(Clone)]
pub struct Context {
    pub deps: Dependencies,
    pub pipeline: Arc<Pipeline>,
    pub registration: Registration,
    /// The UUID of `_viewkeeper_pipelines`, which tells this database from any other, even a restored copy.
    pub database: String,
    /// The projections' source streams in order, then the views' trigger streams, then the transaction topics.
    pub streams: Vec<Stream>,
    /// The streams that have several topics. `deps.broker` already translates their names and partitions.
    pub unions: Unions,
    /// Held by the one batch that may exceed `MAX_BATCH_READ_BYTES`.
    pub large_batch: Arc<tokio::sync::Mutex<()>>,
    pub(super) listing: Arc<Mutex<Option<MatchedTopics>>>,
}

impl Context {
    pub fn new(
        mut deps: Dependencies,
        pipeline: Arc<Pipeline>,
        registration: Registration,
        identities: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let sources = pipeline.projections().iter().enumerate().map(|(index, projection)| {
            let unregistered = TopicList::default();
            let topic_list = registration.rosters.iter().find(|topic_list| topic_list.projection == projection.name);
            let topic_list = topic_list.or(projection.topic.is_empty().then_some(&unregistered));
            Ok(Stream {
                name: projection.name.clone(),
                topic: if topic_list.is_some() { stream::union_name(projection) } else { projection.topic.clone() },
                feeds: Feeds::Projection(index),
                members: topic_list
                    .map(|topic_list| Arc::new(Members::new(&pipeline, index, &registration, topic_list))),
                named: None,
            })
        });
        let triggers = pipeline.views.iter().enumerate().map(|(index, view)| {
            let unknown =
                || BAD_REQUEST.error(format_args!("the view {} has not run against this database yet", view.name));
            let entry = registration.view(&view.name).ok_or_else(unknown)?;
            let feeds = Feeds::View { index, partitions: entry.partitions, since: entry.since };
            Ok(Stream { name: view.name.clone(), topic: entry.topic.clone(), feeds, members: None, named: None })
        });
        let transactions = pipeline.spec.sources.iter().enumerate().filter_map(|(index, source)| {
            // Only a sole owner can apply whole transactions. A rehearsal has none, and needs only the final state.
            deps.tuning.cache_bytes?;
            let (name, topic) = (format!("{MARKERS}.{}", source.name), source.transaction_topic.clone()?);
            Some(Ok(Stream { name, topic, feeds: Feeds::Transactions(index), members: None, named: None }))
        });
        let streams: Vec<_> = sources.chain(triggers).chain(transactions).collect::<Result<_>>()?;
        // A transaction goes into one commit, so one replica must read all its partitions.
        deps.tuning.is_standby |= streams.iter().any(Stream::is_of_transactions);
        let union = |stream: &Stream| Some((stream.topic.clone(), stream.members.clone()? as Arc<dyn Slots>));
        let unions = Unions::new(streams.iter().filter_map(union));
        deps.broker = unions.broker(deps.broker);
        let database = identities.get(PIPELINES).cloned().unwrap_or_default();
        Ok(Self {
            deps,
            pipeline,
            registration,
            database,
            streams,
            unions,
            large_batch: Arc::default(),
            listing: Arc::default(),
        })
    }

    /// Uses the stored generation without starting a new one, for commands that inspect or operate on a pipeline.
    pub async fn attach(deps: Dependencies, pipeline: Arc<Pipeline>) -> Attempt<Self> {
        let registration = Registration::load(deps.store.session().await?.as_mut(), &pipeline.name).await?;
        let unknown = || {
            BAD_REQUEST.error(format_args!(
                "the pipeline {} has not run against this database yet; check MONGODB_URL, or start `viewkeeper run`",
                pipeline.name
            ))
        };
        let registration = registration.ok_or_else(unknown)?;
        let identities = deps.store.identities().await?;
        let outgoing = if registration.is_of(&pipeline.spec) { registration.outgoing()? } else { Vec::new() };
        Ok(Self::new(deps, pipeline.with_outgoing(outgoing)?, registration, &identities)?)
    }

    pub fn name(&self) -> &str {
        &self.pipeline.name
    }

    pub fn stream_names(&self) -> Vec<&str> {
        self.streams.iter().map(|stream| stream.name.as_str()).collect()
    }

    /// In standby mode: an empty topic of one partition, whose owner in the consumer group is the active replica. No
    /// view can have its name.
    pub fn standby_topic(&self) -> Option<String> {
        self.deps.tuning.is_standby.then(|| own_topic(&self.deps.group, "_viewkeeper_standby"))
    }

    /// The Kafka topics whose partitions the consumer group shares out.
    pub fn subscriptions(&self) -> Vec<String> {
        self.standby_topic().map_or_else(|| self.streams.iter().flat_map(Stream::topics).collect(), |topic| vec![topic])
    }

    /// The index of a view's trigger stream.
    pub fn triggers_of(&self, view: usize) -> usize {
        self.pipeline.projections().len() + view
    }

    /// The streams of the transaction topics, each with the index of its source.
    pub fn transaction_streams(&self) -> impl Iterator<Item = (usize, usize)> {
        let source = |stream: usize| match self.streams[stream].feeds {
            Feeds::Transactions(source) => Some((stream, source)),
            _ => None,
        };
        (self.triggers_of(self.pipeline.views.len())..self.streams.len()).filter_map(source)
    }

    /// The stream of the transaction topic of a projection's source, if that has one.
    pub fn transactions_of(&self, projection: usize) -> Option<usize> {
        let own = self.pipeline.spec.source_of(self.pipeline.projections().get(projection)?)?;
        let is_own = |(_, source): &(usize, usize)| self.pipeline.spec.sources[*source].name == own.name;
        self.transaction_streams().find(is_own).map(|(stream, _)| stream)
    }

    /// The streams of the transaction topics of all the sources that a view shows.
    pub fn transactions_of_view(&self, view: usize) -> BTreeSet<usize> {
        self.pipeline.views[view].projections.iter().filter_map(|&index| self.transactions_of(index)).collect()
    }

    /// The name of the user's view that a trigger stream belongs to. `None` for a source.
    pub fn owner(&self, stream: &Stream) -> Option<&str> {
        self.view(stream).map(View::declared_name)
    }

    /// The view or part that a trigger stream feeds. `None` for a source.
    pub fn view(&self, stream: &Stream) -> Option<&View> {
        let Feeds::View { index, .. } = stream.feeds else { return None };
        Some(&self.pipeline.views[index])
    }

    /// The streams that a change passes on its way into a view: the projections, then the views by depth, and last the
    /// view's own.
    pub fn levels(&self, view: usize) -> Vec<Vec<usize>> {
        let views = &self.pipeline.views;
        let mut levels = vec![Vec::new(); views[view].depth + 1];
        levels[0].extend(&views[view].projections);
        for &index in views[view].upstream.iter().chain([&view]) {
            levels[views[index].depth].push(self.triggers_of(index));
        }
        levels
    }

    /// The number of partitions that a view's roots are spread over. It comes from MongoDB, not from the broker,
    /// because a document would otherwise have two writers while partitions are added.
    pub fn trigger_partitions(&self, view: usize) -> i32 {
        match self.streams[self.triggers_of(view)].feeds {
            Feeds::View { partitions, .. } => partitions,
            _ => unreachable!("the views' streams follow the projections'"),
        }
    }

    pub async fn describe(&self, stream: &Stream) -> Attempt<Option<Topic>> {
        Ok(self.deps.broker.describe(vec![stream.topic.clone()]).await?.remove(&stream.topic))
    }

    /// Describes the stream's topic. Fails with `TopicChanged` if it is missing, or is not the checkpoints' topic.
    pub async fn describe_unchanged<'a>(
        &self,
        stream: &Stream,
        mut checkpoints: impl Iterator<Item = &'a Checkpoint> + Send,
    ) -> Attempt<Topic> {
        let is_as_read =
            |topic: &Topic| checkpoints.all(|at| topic.id_of(at.partition).is_none_or(|id| id == at.topic_id));
        self.describe(stream).await?.filter(is_as_read).ok_or(Fault::TopicChanged)
    }
}
