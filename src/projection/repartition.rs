//! Adding partitions moves keys, so a key's older changes may still be unread in its former partition.
//!
//! Until they are applied, a partial update of such a row must read ahead in the other partitions, which is slow. Once
//! a moved key has been seen, everything sent under the old partition count is in the topic. So this file notes the end
//! offsets at that moment, and reading ahead stops when every checkpoint has reached them.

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
    /// Notes the partitions' high watermarks, unless that has been done under this partition count.
    pub(super) async fn note_repartition(&mut self, index: usize) -> Attempt<()> {
        if !self.old_partition_ends.contains_key(&index) {
            let stream = &self.context.streams[index];
            let topic = self.context.describe(stream).await?.ok_or(Fault::TopicChanged)?;
            let ends = self.context.deps.broker.high_watermarks(stream.partitions(&topic)).await?;
            let ends = ends.into_iter().map(|(partition, end)| (partition.number, end)).collect();
            self.old_partition_ends.insert(index, OldPartitionEnds { topic, ends });
        }
        Ok(())
    }

    /// Whether the noted offsets are all applied. Checked for each batch, because a restore moves checkpoints back.
    /// Costs nothing until a key has moved.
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
