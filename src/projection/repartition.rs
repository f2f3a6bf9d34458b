//! Knows when no partition holds older changes of a key that has moved to another.
//!
//! Until then, a change that builds on such a row's earlier values needs a look at the other partitions, which is slow.
//! Once a moved key has been seen, all that was sent under the old partition count is in the log. When that much is
//! applied, the looks can end.

use std::collections::BTreeMap;

use super::Ingest;
use crate::base::error::{Attempt, Fault};
use crate::kafka::Topic;
use crate::store::Session;
use crate::store::formats::checkpoint;

pub struct OldPartitionEnds {
    topic: Topic,
    /// By partition.
    ends: BTreeMap<i32, i64>,
}

impl Ingest {
    /// Takes note of what the log holds now, unless that has been done under this partition count.
    pub(super) async fn note_repartition(&mut self, index: usize) -> Attempt<()> {
        if !self.old_partition_ends.contains_key(&index) {
            let stream = &self.context.streams[index];
            let topic = self.context.describe(stream).await?.ok_or(Fault::TopicChanged)?;
            let bounds = self.context.deps.broker.bounds(stream.partitions(&topic)).await?;
            let ends = bounds.into_iter().map(|(partition, bounds)| (partition.number, bounds.end)).collect();
            self.old_partition_ends.insert(index, OldPartitionEnds { topic, ends });
        }
        Ok(())
    }

    /// Asked anew for each batch, since a restore takes checkpoints back. It costs nothing until a key has moved.
    pub(super) async fn is_past_repartition(&mut self, session: &mut dyn Session, index: usize) -> Attempt<bool> {
        let Some(OldPartitionEnds { topic, ends }) = self.old_partition_ends.get(&index) else { return Ok(false) };
        let stream = &self.context.streams[index];
        if self.context.describe(stream).await?.as_ref() != Some(topic) {
            self.old_partition_ends.remove(&index);
            return Ok(false);
        }
        let checkpoints = checkpoint::load_without_pending(session, self.context.name(), &[&stream.name]).await?;
        let is_passed =
            |(&partition, &end)| checkpoints.iter().any(|at| at.partition == partition && at.applied() >= end);
        Ok(ends.iter().all(is_passed))
    }
}
