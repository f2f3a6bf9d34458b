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

pub struct Backlog {
    topic: Topic,
    /// By partition.
    ends: BTreeMap<i32, i64>,
}

impl Ingest {
    /// Takes note of what the log holds now, unless that has been done under this partition count.
    pub(super) async fn note_backlog(&mut self, index: usize) -> Attempt<()> {
        if !self.backlogs.contains_key(&index) {
            let stream = &self.deployment.streams[index];
            let topic = self.deployment.describe(stream).await?.ok_or(Fault::TopicChanged)?;
            let bounds = self.deployment.site.log.bounds(stream.partitions(&topic)).await?;
            let ends = bounds.into_iter().map(|(partition, bounds)| (partition.number, bounds.end)).collect();
            self.backlogs.insert(index, Backlog { topic, ends });
        }
        Ok(())
    }

    /// Asked anew for each batch, since a restore takes checkpoints back. It costs nothing until a key has moved.
    pub(super) async fn is_past_backlog(&mut self, session: &mut dyn Session, index: usize) -> Attempt<bool> {
        let Some(Backlog { topic, ends }) = self.backlogs.get(&index) else { return Ok(false) };
        let stream = &self.deployment.streams[index];
        if self.deployment.describe(stream).await?.as_ref() != Some(topic) {
            self.backlogs.remove(&index);
            return Ok(false);
        }
        let checkpoints = checkpoint::glance(session, self.deployment.name(), &[&stream.name]).await?;
        let is_passed =
            |(&partition, &end)| checkpoints.iter().any(|at| at.partition == partition && at.applied() >= end);
        Ok(ends.iter().all(is_passed))
    }
}
