//! What the ingest and build stages share. Read this file first: a worker passes each batch to a `Stage`, as one
//! `PartitionBatch` for each partition.
//!
//! `context` has the pipeline and the connections. `stream` and `members` tell which topics feed each collection.
//! `grace` has the grace period for which a failing record is retried.

mod context;
mod grace;
mod members;
mod stream;

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;

use crate::base::error::Attempt;
use crate::kafka::{Partition, Record};
use crate::store::Session;
use crate::store::formats::audit::Overrides;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::evidence::Fingerprint;
pub use context::{Context, Dependencies};
pub use grace::{GracePeriod, GracePeriods};
pub use members::{MatchedTopics, Members};
pub use stream::{Feeds, Stream};

#[async_trait]
pub trait Stage: Send {
    fn name(&self) -> &'static str;

    /// Called when a worker starts or restarts a partition. Drops the pending keys that it finishes.
    async fn resume(&mut self, checkpoint: &mut Checkpoint) -> Attempt<()>;

    /// Tells the stage the ids of the checkpoints that the worker still has, so that it can forget the others.
    fn retain(&mut self, _checkpoints: &BTreeSet<&str>) {}

    /// Applies the batch and advances its checkpoints, all or nothing. After a fault that calls for retrying or halving
    /// the batch, the checkpoints in `parts` are still valid. A processing error identifies its record only in a batch
    /// of one, so the worker halves larger batches.
    async fn apply(&mut self, session: &mut dyn Session, parts: &mut [PartitionBatch]) -> Attempt<()>;
}

/// One partition's share of a batch: either records or a page of background work.
#[derive(Debug, Clone, Default)]
pub struct PartitionBatch {
    /// An index into `Context::streams`.
    pub stream: usize,
    pub checkpoint: Checkpoint,
    /// Whether the stored checkpoint still has pending keys that `checkpoint` has dropped.
    pub unsaved: bool,
    pub records: Vec<Record>,
    pub overrides: Arc<Overrides>,
    /// The partition's position once this batch is applied.
    pub next: i64,
    /// How many ids of the partition's backfill, fan-out or sweep to process. 0 in a batch of records.
    pub background: usize,
    /// Set by the stage: how many roots it built or rows it swept. `None` if the background work was held back.
    pub built: Option<usize>,
    pub grace_periods: GracePeriods,
}

impl PartitionBatch {
    /// The only element of `parts`, if the batch cannot be halved any further.
    pub fn only(parts: &mut [Self]) -> Option<&mut Self> {
        match parts {
            [part] if part.records.len() + part.background <= 1 => Some(part),
            _ => None,
        }
    }

    /// The real Kafka topic and partition, not those of a union.
    pub fn partition(&self, context: &Context) -> Partition {
        context.streams[self.stream].in_kafka(self.checkpoint.partition)
    }

    /// The checkpoint as it will be once this batch is applied.
    pub fn advanced(&self) -> Checkpoint {
        let mut checkpoint = self.checkpoint.clone();
        checkpoint.advance(self.next);
        let furthest =
            self.records.last().filter(|record| checkpoint.last.is_none_or(|last| record.offset > last.offset));
        checkpoint.last = furthest.map(Fingerprint::of).or(checkpoint.last);
        checkpoint
    }

    /// The offset of the first record; `None` for background work.
    pub fn offset(&self) -> Option<i64> {
        self.records.first().map(|record| record.offset)
    }
}
