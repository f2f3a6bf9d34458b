//! Checks, between fetching and applying, that a topic has not been recreated or restored since its checkpoint.
//!
//! A topic restored from a backup keeps its id and can repeat its leader epochs. Once it has grown past the checkpoint,
//! its offsets look right too. So reading always begins at the last record applied, which must match the fingerprint in
//! the checkpoint. Reading goes back to that record whenever the reader has lost its connection to a broker.

use std::collections::BTreeSet;

use super::start_offset::DIVERGED;
use super::{Connections, Worker};
use crate::base::error::Attempt;
use crate::kafka::{Compaction, Fetched, Partition};
use crate::store::formats::checkpoint;
use crate::store::formats::evidence::{Fingerprint, Gaps};
use crate::store::transaction;

impl Worker {
    /// Returns the fetched records that are not yet applied. Stops any partition that fails the check.
    pub(super) async fn check_continuity(
        &mut self,
        connections: &mut Connections,
        runs: Vec<Fetched>,
    ) -> Attempt<Vec<Fetched>> {
        if connections.reader.was_interrupted() {
            let read = self.being_read().filter(|partition| !self.fairness.is_suspended(partition));
            for (partition, bounds) in self.context.deps.broker.bounds(read.cloned().collect()).await? {
                match self.active(&partition) {
                    // The partition now ends before its checkpoint. The next start deals with that.
                    Some(active) if active.checkpoint.offset > bounds.end => self.stop(connections, &partition)?,
                    Some(active) => active.read(connections, &partition)?,
                    None => {}
                }
            }
            return Ok(Vec::new());
        }
        // In a recreated topic a reader just continues at its offset, so check the topic's id after every fetch.
        let names: BTreeSet<_> = runs.iter().map(|run| self.in_kafka(&run.partition).topic).collect();
        let broker = self.context.deps.broker.clone();
        let topics =
            if names.is_empty() { Default::default() } else { broker.describe(names.into_iter().collect()).await? };

        let mut unapplied = Vec::new();
        for mut run in runs {
            let name = self.in_kafka(&run.partition).topic;
            let Some(active) = self.active(&run.partition) else { continue };
            if topics.get(&name).and_then(|topic| topic.id_of(0)) != Some(&active.checkpoint.topic_id) {
                self.stop(connections, &run.partition)?;
                continue;
            }
            let position = active.checkpoint.position;
            let is_same = match active.unverified_record.take_if(|last| last.offset < run.next) {
                Some(last) => {
                    match run.records.iter().find(|record| record.offset == last.offset) {
                        Some(record) => Fingerprint::of(record) == last,
                        None if broker.compaction(&name).await? == Compaction::Off => false,
                        // Compaction may have removed the record. Then only a reload can tell if the topic is the same.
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
                self.mark_diverged(connections, &run.partition).await?;
            } else if run.next > position {
                run.records.retain(|record| record.offset >= position);
                unapplied.push(run);
            }
        }
        Ok(unapplied)
    }

    /// Marks the checkpoint as `DIVERGED`. The next start then halts a source topic, or backfills a view.
    async fn mark_diverged(&mut self, connections: &mut Connections, partition: &Partition) -> Attempt<()> {
        let mut diverged = Vec::from_iter(self.active(partition).map(|active| active.checkpoint.clone()));
        diverged.iter_mut().for_each(|checkpoint| checkpoint.topic_id = DIVERGED.to_owned());
        let session = connections.session.as_mut();
        match transaction!(session, checkpoint::save(session, &mut diverged)) {
            Err(fault) if !fault.is_retryable() => Err(fault),
            _ => self.stop(connections, partition),
        }
    }
}
