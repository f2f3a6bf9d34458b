//! Which partitions this replica reads, and whether that makes it the pipeline's sole owner.
//!
//! Owning every partition only makes it worth trying. What makes a replica sole owner is one transaction that fences
//! the owner of every checkpoint and creates the owner document. See `store::sole`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::partitions::Partitions;
use crate::base::error::{Attempt, Fault};
use crate::base::telemetry::metrics;
use crate::kafka::{Group, Partition};
use crate::projection::stage::{Context, Feeds};
use crate::store::cache::Cache;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::columns;
use crate::store::formats::owner::Owner;
use crate::store::formats::registration::MemberState;
use crate::store::sole::Tenure;
use crate::store::{Session, transaction};

/// How often the active replica in standby mode looks for new topics and partitions.
const LISTING_INTERVAL: Duration = Duration::from_secs(1);

pub struct Ownership {
    context: Arc<Context>,
    /// Each stream's index, by its topic and by its name.
    by_topic: BTreeMap<String, usize>,
    by_name: BTreeMap<String, usize>,
    /// In standby mode: every partition of the pipeline, and when they were listed.
    listing: Option<(Instant, Vec<Partition>)>,
    /// Whether every partition was this replica's at the last look, and nothing has spoken against that since.
    pub owns_all: bool,
    /// Whether they have all been taken over too. It stays set when one starts again, as for the retry of a halt.
    has_taken_all: bool,
    /// Absent while a job has it, and until the first job that runs alone.
    tenure: Option<Tenure>,
}

impl Ownership {
    pub fn new(context: Arc<Context>) -> Self {
        let streams = || context.streams.iter().zip(0..);
        let by_topic = streams().map(|(stream, index)| (stream.topic.clone(), index)).collect();
        let by_name = streams().map(|(stream, index)| (stream.name.clone(), index)).collect();
        Self { context, by_topic, by_name, listing: None, owns_all: false, has_taken_all: false, tenure: None }
    }

    /// The partitions to read, each with its stream.
    pub async fn assigned(&mut self, group: &dyn Group) -> Attempt<BTreeMap<Partition, usize>> {
        let (context, mut owned) = (&self.context, Vec::from_iter(group.owned()));
        if context.deps.tuning.is_standby && owned.iter().any(|partition| partition.number == 0) {
            if self.listing.as_ref().is_none_or(|(at, _)| at.elapsed() >= LISTING_INTERVAL) {
                let topics = self.by_topic.keys().cloned().collect();
                self.listing =
                    Some((Instant::now(), crate::kafka::partitions_of(&*context.deps.broker, topics).await?));
            }
            owned = self.listing.iter().flat_map(|(_, all)| all).cloned().collect();
        }
        let with_stream = |partition: Partition| {
            let stream = *self.by_topic.get(&partition.topic)?;
            // A trigger topic may have more partitions than are in use.
            let is_spare = matches!(context.streams[stream].feeds, Feeds::View { partitions, .. } if partition.number >= partitions);
            (!is_spare).then_some((partition, stream))
        };
        Ok(owned.into_iter().filter_map(with_stream).collect())
    }

    /// A checkpoint's partition. `None` if its topic has left the projection, so that nobody reads it.
    fn partition_of(&self, checkpoint: &Checkpoint) -> Option<Partition> {
        let stream = &self.context.streams[*self.by_name.get(&checkpoint.stream)?];
        let is_read = stream.standing(checkpoint.partition).is_none_or(|standing| standing == MemberState::Open);
        is_read.then(|| Partition::new(&stream.topic, checkpoint.partition))
    }

    /// Updates `owns_all`, given all of the pipeline's checkpoints.
    pub fn review(&mut self, partitions: &Partitions, stored: &[Checkpoint]) {
        let mut read = stored.iter().filter_map(|checkpoint| self.partition_of(checkpoint));
        self.owns_all = self.context.deps.tuning.cache_bytes.is_some()
            && !stored.is_empty()
            && read.all(|partition| partitions.slots.contains_key(&partition));
        self.tenure.take_if(|_| !self.owns_all);
        self.has_taken_all = self.owns_all && (self.has_taken_all || partitions.starts.is_empty());
        metrics::sole_owner(self.has_taken_all);
    }

    /// Ends sole ownership until the next `review`.
    pub fn resign(&mut self) {
        (self.owns_all, self.tenure) = (false, None);
    }

    /// Call before a job that does not run alone, since the cache will not see its writes.
    pub fn clear_cache(&mut self) {
        self.tenure.iter_mut().for_each(|tenure| tenure.cache.clear());
    }

    /// Takes the tenure back from a job that has succeeded.
    pub fn keep(&mut self, tenure: Tenure) {
        self.tenure = self.owns_all.then_some(tenure);
    }

    /// The tenure for a job that runs alone, while no other is running. `None` if this replica is not sole owner.
    pub async fn lend(&mut self, session: &mut dyn Session, partitions: &mut Partitions) -> Attempt<Option<Tenure>> {
        if let Some(tenure) = self.tenure.take() {
            return Ok(Some(tenure));
        }
        match self.acquire(session, partitions).await {
            Err(fault) if fault.is_retryable() => {
                self.resign();
                Ok(None)
            }
            acquired => acquired.map(Some),
        }
    }

    async fn acquire(&self, session: &mut dyn Session, partitions: &mut Partitions) -> Attempt<Tenure> {
        let context = &self.context;
        let (owner, stored) = transaction!(session, async {
            // This conflicts with a replica that is creating a checkpoint for a new partition.
            context.registration.lock_current(session).await?;
            let mut stored = checkpoint::load(session, context.name(), &context.stream_names()).await?;
            for (checkpoint, partition) in stored.iter().filter_map(|it| Some((it, self.partition_of(it)?))) {
                let token = partitions.slots.get_mut(&partition).and_then(|slot| slot.token_mut().copied());
                if token != Some(checkpoint.token) {
                    return Err(Fault::Fenced);
                }
            }
            checkpoint::save(session, &mut stored).await?;
            Ok((Owner::create(session, context.name()).await?, stored))
        })?;
        for checkpoint in &stored {
            let slot = self.partition_of(checkpoint).and_then(|partition| partitions.slots.get_mut(&partition));
            slot.and_then(|slot| slot.token_mut()).into_iter().for_each(|token| *token = checkpoint.token);
        }
        let cached = self.by_name.keys().cloned().chain([columns::COLLECTION.to_owned()]).collect();
        Ok(Tenure { owner, cache: Cache::new(cached, context.deps.tuning.cache_bytes.unwrap_or_default()) })
    }
}
