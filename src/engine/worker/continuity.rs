//! Sees that a partition's log is still the one that its checkpoint is about.
//!
//! A log that is restored from a backup keeps its topic id and can repeat its leader epochs, and once it has grown past
//! the checkpoint its offsets look right too. So reading always begins at the last record applied, which must be the
//! same as it was. It begins there again whenever the reader has lost sight of a broker.

use std::collections::BTreeSet;

use super::start_offset::DIVERGED;
use super::{Connections, Worker};
use crate::base::error::Attempt;
use crate::kafka::{Compaction, Fetched, Partition};
use crate::store::finish;
use crate::store::formats::checkpoint;
use crate::store::formats::evidence::{Fingerprint, Gaps};

impl Worker {
    /// Returns what is new in the runs, of the partitions that may go on.
    pub(super) async fn check_continuity(
        &mut self,
        connections: &mut Connections,
        runs: Vec<Fetched>,
    ) -> Attempt<Vec<Fetched>> {
        if connections.reader.was_interrupted() {
            let read = self
                .assignments
                .keys()
                .filter(|partition| self.position(partition).is_some() && !self.fairness.is_aside(partition));
            for (partition, bounds) in self.context.deps.broker.bounds(read.cloned().collect()).await? {
                match self.active(&partition) {
                    // The next start says what that means.
                    Some(active) if active.checkpoint.offset > bounds.end => self.stop(connections, &partition)?,
                    Some(active) => active.read(connections, &partition)?,
                    None => {}
                }
            }
            return Ok(Vec::new());
        }
        // A reader goes on at its offset in a recreated topic, so the id is checked between fetching and applying.
        let names: BTreeSet<_> = runs.iter().map(|run| self.in_kafka(&run.partition).topic).collect();
        let broker = self.context.deps.broker.clone();
        let topics =
            if names.is_empty() { Default::default() } else { broker.describe(names.into_iter().collect()).await? };

        let mut news = Vec::new();
        for mut run in runs {
            let name = self.in_kafka(&run.partition).topic;
            let Some(active) = self.active(&run.partition) else { continue };
            if topics.get(&name).and_then(|topic| topic.id_of(0)) != Some(&active.checkpoint.topic_id) {
                self.stop(connections, &run.partition)?;
                continue;
            }
            let position = active.checkpoint.position;
            let is_same = match active.unchecked.take_if(|last| last.offset < run.next) {
                Some(last) => {
                    match run.records.iter().find(|record| record.offset == last.offset) {
                        Some(record) => Fingerprint::of(record) == last,
                        None if broker.compaction(&name).await? == Compaction::Off => false,
                        // Compaction may have taken it, and then only a reload can tell whether the log is the same.
                        None => {
                            if active.checkpoint.reload.is_none() && position > last.offset {
                                active.checkpoint.evidence.gaps.get_or_insert_default().absence = Gaps::UNKNOWN_ABSENCE;
                            }
                            true
                        }
                    }
                }
                _ => true,
            };
            if !is_same {
                self.diverge(connections, &run.partition).await?;
            } else if run.next > position {
                run.records.retain(|record| record.offset >= position);
                news.push(run);
            }
        }
        Ok(news)
    }

    /// Notes that the log is another one. The next start halts a source, and has a view built again.
    async fn diverge(&mut self, connections: &mut Connections, partition: &Partition) -> Attempt<()> {
        let mut diverged = Vec::from_iter(self.active(partition).map(|active| active.checkpoint.clone()));
        diverged.iter_mut().for_each(|checkpoint| checkpoint.topic_id = DIVERGED.to_owned());
        connections.session.begin().await?;
        let saved = checkpoint::save(connections.session.as_mut(), &mut diverged).await;
        match finish(connections.session.as_mut(), saved).await {
            Err(fault) if !fault.is_retryable() => Err(fault),
            _ => self.stop(connections, partition),
        }
    }
}
