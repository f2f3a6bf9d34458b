//! What the ingest and build stages share. Read this file first: the worker passes each batch to a stage, as one
//! `PartitionBatch` for each partition. The stage applies it and advances the checkpoints, all or nothing. After a fault
//! that is not `Unfinished` or an outage, the checkpoints in the parts are still valid.
//!
//! `context` has the pipeline and the connections. `stream` and `members` tell which topics feed each collection.
//! `grace` has the grace period for which a failing record is retried.

mod context;
mod grace;
mod members;
mod stream;

use std::sync::Arc;

use super::Progress;
use crate::decode::{Event, Shape};
use crate::kafka::{Partition, Record};
use crate::store::formats::audit::Overrides;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::evidence::Fingerprint;
pub use context::{Context, Dependencies, own_topic};
pub use grace::{GracePeriod, GracePeriods};
pub use members::{MatchedTopics, Members};
pub use stream::{Feeds, Stream};

/// One partition's share of a batch: either records or a page of background work. The worker keeps it, without the
/// records, from one batch to the next.
#[derive(Debug, Clone, Default)]
pub struct PartitionBatch {
    /// An index into `Context::streams`.
    pub stream: usize,
    pub checkpoint: Checkpoint,
    /// Whether the stored checkpoint still has pending keys that `checkpoint` has dropped.
    pub unsaved: bool,
    pub records: Vec<Record>,
    /// Set if the batch is made of whole source transactions. It has an entry for each record.
    pub staged: Option<Vec<Staged>>,
    pub overrides: Arc<Overrides>,
    /// The partition's position once this batch is applied. A truncate takes several batches to get there.
    pub next: i64,
    /// Where the partition ended when the records were fetched.
    pub end: i64,
    /// Whether to work on the partition's backfill, fan-out or sweep.
    pub is_background: bool,
    /// How many ids to process, in background work or in a truncate.
    pub page: usize,
    /// Whether this is the retry of work that has failed. Only then may the stage take long, as by reading ahead.
    pub is_retry: bool,
    /// Set by the stage if it knows that this part has caused the batch's fault.
    pub is_to_blame: bool,
    /// Set by the stage: how many roots it built or rows it went through. `None` if background work was held back.
    pub built: Option<usize>,
    pub grace_periods: GracePeriods,
    pub progress: Progress,
}

/// What is known of a record in a batch of whole source transactions.
#[derive(Debug, Clone)]
pub struct Staged {
    /// Its place in the order of all the batch's records.
    pub rank: u64,
    /// The decoder's output, if it was made while the previous batch is being committed.
    pub decoded: Option<Box<(Event, Shape)>>,
}

impl PartitionBatch {
    /// The only element of `parts`, if the batch is a retry that cannot be halved any further. A processing error
    /// identifies its record only in such a batch.
    pub fn only(parts: &mut [Self]) -> Option<&mut Self> {
        match parts {
            [part] if part.is_indivisible() => Some(part),
            _ => None,
        }
    }

    pub fn is_indivisible(&self) -> bool {
        self.is_retry && self.size() <= 1
    }

    /// How many records, or ids of background work, there are.
    pub fn size(&self) -> usize {
        if self.is_background { self.page } else { self.records.len() }
    }

    /// The real Kafka topic and partition, not those of a union.
    pub fn partition(&self, context: &Context) -> Partition {
        context.streams[self.stream].in_kafka(self.checkpoint.partition)
    }

    /// The checkpoint as it will be once this batch is applied.
    pub fn advanced(&self) -> Checkpoint {
        let mut checkpoint = self.checkpoint.clone();
        checkpoint.advance(self.next);
        if self.staged.is_some() {
            checkpoint.admit(self.next);
        }
        let furthest =
            self.records.last().filter(|record| checkpoint.last.is_none_or(|last| record.offset > last.offset));
        checkpoint.last = furthest.map(Fingerprint::of).or(checkpoint.last);
        checkpoint
    }

    /// The rank of the record at this offset.
    pub fn rank(&self, offset: i64) -> Option<u64> {
        let place = self.records.binary_search_by_key(&offset, |record| record.offset).ok()?;
        Some(self.staged.as_ref()?.get(place)?.rank)
    }

    /// The offset of the first record; `None` for background work.
    pub fn offset(&self) -> Option<i64> {
        self.records.first().map(|record| record.offset)
    }
}
