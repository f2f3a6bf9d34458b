//! A partition's share of a batch, and what a stage does with a batch.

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
use crate::store::formats::audit::Amendments;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::evidence::Fingerprint;
pub use context::{Context, Dependencies};
pub use grace::GracePeriod;
pub use members::{Listing, Members};
pub use stream::{Feeds, Stream};

#[async_trait]
pub trait Stage: Send {
    fn name(&self) -> &'static str;

    /// Takes up a partition afresh, and drops from its checkpoint the pending keys that it has finished.
    async fn resume(&mut self, checkpoint: &mut Checkpoint) -> Attempt<()>;

    /// Names, by id, the checkpoints that the worker is still working on.
    fn retain(&mut self, _checkpoints: &BTreeSet<&str>) {}

    /// Applies the parts and moves their checkpoints, all or nothing. After a fault that calls for the batch to be
    /// tried again or halved, the parts' checkpoints are still good. A processing error is precise only for a batch of
    /// one record; the worker halves others until it is.
    async fn apply(&mut self, session: &mut dyn Session, parts: &mut [PartitionBatch]) -> Attempt<()>;
}

#[derive(Debug, Clone, Default)]
pub struct PartitionBatch {
    /// An index into the deployment's streams.
    pub stream: usize,
    pub checkpoint: Checkpoint,
    /// The stored checkpoint still holds pending keys that this one has dropped.
    pub unsaved: bool,
    pub records: Vec<Record>,
    pub amendments: Arc<Amendments>,
    /// The position after this part.
    pub next: i64,
    /// How many ids of the partition's backfill, fan-out or sweep to go through. A part has these or records.
    pub background: usize,
    /// Set by the stage: how many roots it built or rows it swept. `None` if the background work was held back.
    pub built: Option<usize>,
    pub grace_period: Option<GracePeriod>,
}

impl PartitionBatch {
    /// The batch's only part, if the batch cannot be split.
    pub fn only(parts: &mut [Self]) -> Option<&mut Self> {
        match parts {
            [part] if part.records.len() + part.background <= 1 => Some(part),
            _ => None,
        }
    }

    /// As Kafka knows it.
    pub fn partition(&self, context: &Context) -> Partition {
        context.streams[self.stream].in_kafka(self.checkpoint.partition)
    }

    /// Its checkpoint once it is applied.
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
