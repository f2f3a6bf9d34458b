//! One look at where every partition stands, in MongoDB and in Kafka.

use std::collections::BTreeMap;
use std::ops::Range;

use bson::DateTime;

use crate::clock;
use crate::deployment::{Deployment, Feeds, Stream};
use crate::error::{Attempt, Fault};
use crate::log::{Partition, Topic};
use crate::state::audit::{self, Entry};
use crate::state::checkpoint::{self, Checkpoint};
use crate::state::marker::{self, Marker};

/// MongoDB's side.
#[derive(Debug, Clone, Default)]
pub struct Stored {
    /// By stream.
    checkpoints: BTreeMap<String, Vec<Checkpoint>>,
    pub markers: BTreeMap<String, Marker>,
    /// By stream: the latest entry.
    pub audit: BTreeMap<String, Entry>,
}

/// Kafka's side.
#[derive(Debug, Clone)]
pub struct Logs {
    /// Taken before the end offsets were asked for.
    pub at: DateTime,
    pub topics: BTreeMap<String, Topic>,
    pub bounds: BTreeMap<Partition, Range<i64>>,
}

/// The logs are read after the checkpoints: triggers sent before a checkpoint settled are then within the bounds.
#[derive(Debug, Clone, Default)]
pub struct Survey {
    pub stored: Stored,
    /// `None` until Kafka has answered once.
    pub logs: Option<Logs>,
}

impl Stored {
    pub async fn read(deployment: &Deployment) -> Attempt<Self> {
        let mut session = deployment.site.store.session().await?;
        let (session, streams) = (session.as_mut(), deployment.stream_names());
        let mut stored = Self::default();
        let views: Vec<_> = deployment.pipeline.views.iter().map(|view| view.name.as_str()).collect();
        stored
            .markers
            .extend(marker::load(session, &views).await?.into_iter().map(|marker| (marker.view.clone(), marker)));
        for checkpoint in checkpoint::glance(session, deployment.name(), &streams).await? {
            stored.checkpoints.entry(checkpoint.stream.clone()).or_default().push(checkpoint);
        }
        let history = audit::history(session, deployment.name(), &streams).await?;
        stored.audit.extend(history.into_iter().map(|entry| (entry.stream.clone(), entry)));
        Ok(stored)
    }

    pub fn of(&self, stream: &Stream) -> &[Checkpoint] {
        self.checkpoints.get(&stream.name).map_or(&[], Vec::as_slice)
    }
}

impl Logs {
    pub async fn read(deployment: &Deployment) -> Attempt<Self> {
        let (log, at) = (&deployment.site.log, clock::now());
        let topics = log.describe(deployment.topics()).await?;
        let partitions =
            deployment.streams.iter().filter_map(|stream| Some(stream.partitions(topics.get(&stream.topic)?)));
        let bounds = log.bounds(partitions.flatten().collect()).await?;
        Ok(Self { at, topics, bounds })
    }

    /// The same, after creating the trigger topics that are missing or short of partitions.
    pub async fn read_and_mend(deployment: &Deployment) -> Attempt<Self> {
        let (logs, mut mended) = (Self::read(deployment).await?, false);
        for stream in &deployment.streams {
            if let Feeds::View { partitions, .. } = stream.feeds
                && logs.topics.get(&stream.topic).is_none_or(|topic| topic.partitions < partitions)
            {
                deployment.site.log.create_topic(&stream.topic, partitions).await?;
                tracing::info!(topic = stream.topic, partitions, "created the trigger topic of {}", stream.name);
                mended = true;
            }
        }
        if mended { Err(Fault::Stale) } else { Ok(logs) }
    }

    pub fn bounds_of<'a>(&'a self, stream: &Stream) -> impl Iterator<Item = (i32, &'a Range<i64>)> + use<'a> {
        let all = Partition::new(&stream.topic, 0)..=Partition::new(&stream.topic, i32::MAX);
        self.bounds.range(all).map(|(partition, bounds)| (partition.number, bounds))
    }
}

impl Survey {
    pub async fn read(deployment: &Deployment) -> Attempt<Self> {
        Ok(Self { stored: Stored::read(deployment).await?, logs: Some(Logs::read(deployment).await?) })
    }

    pub fn topic(&self, stream: &Stream) -> Option<&Topic> {
        self.logs.as_ref()?.topics.get(&stream.topic)
    }

    /// A partition's checkpoint, unless it is about an earlier log of the same name.
    pub fn checkpoint(&self, stream: &Stream, partition: i32) -> Option<&Checkpoint> {
        let is_current =
            |checkpoint: &&Checkpoint| self.topic(stream).is_some_and(|topic| topic.id == checkpoint.topic_id);
        self.stored.of(stream).iter().find(|checkpoint| checkpoint.partition == partition).filter(is_current)
    }

    /// Whether a view's documents are still to be built under its present definition.
    pub fn is_backfilling(&self, stream: &Stream) -> bool {
        let Feeds::View { partitions, since, .. } = stream.feeds else { return false };
        let is_built = |checkpoint: &Checkpoint| checkpoint.view_since == Some(since) && checkpoint.backfill.is_none();
        !(0..partitions).all(|partition| self.checkpoint(stream, partition).is_some_and(is_built))
    }
}
