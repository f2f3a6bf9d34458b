//! Checks, between fetching and applying, that a topic has not been recreated or restored since its checkpoint.
//!
//! A topic restored from a backup keeps its id and can repeat its leader epochs. Once it has grown past the checkpoint,
//! its offsets look right too. So reading always begins at the last record applied, which must match the fingerprint in
//! the checkpoint. Reading goes back to that record whenever the reader has lost its connection to a broker.
//!
//! In a recreated topic a reader just continues at its offset, so the ids of busy topics are checked regularly.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::inbox::Queue;
use super::partitions::{Claim, Partitions, State};
use super::start_offset::DIVERGED;
use crate::base::error::Attempt;
use crate::kafka::{Compaction, Partition};
use crate::projection::stage::Context;
use crate::store::formats::checkpoint;
use crate::store::formats::evidence::{Fingerprint, Gaps};
use crate::store::{Session, transaction};

/// When a topic is deleted, librdkafka's next fetch fails, and it waits half a second before it tries again. So records
/// that have arrived this soon after their topic's id was confirmed are from that topic.
const ID_VALID_FOR: Duration = Duration::from_millis(450);
/// From this age on, an id is confirmed while a job is running, so that no record has to wait for that.
const ID_RENEWED_AFTER: Duration = Duration::from_millis(250);
/// A topic that has had records this recently is expected to have more.
const BUSY_FOR: Duration = Duration::from_secs(2);

/// By topic: when its id was last confirmed.
#[derive(Default)]
pub struct TopicIds(BTreeMap<String, Instant>);

impl TopicIds {
    /// Confirms the ids of the topics that have records waiting, and stops the partitions of those that have changed.
    /// With `is_early`, also those of busy topics that will soon need it.
    pub async fn confirm(
        &mut self,
        context: &Context,
        queues: &BTreeMap<Partition, Queue>,
        partitions: &mut Partitions,
        is_early: bool,
    ) -> Attempt<()> {
        let is_busy = |queue: &Queue| !queue.is_empty() || queue.since.elapsed() < BUSY_FOR;
        let is_due = |(topic, queue): (&String, &Queue)| {
            let is_older = |age| self.0.get(topic).is_none_or(|at| at.elapsed() >= age);
            if is_early {
                is_busy(queue) && is_older(ID_RENEWED_AFTER)
            } else {
                !queue.is_empty() && is_older(ID_VALID_FOR)
            }
        };
        if !queues.iter().any(|(partition, queue)| is_due((&partition.topic, queue))) {
            return Ok(());
        }
        let busy = queues.iter().filter(|(_, queue)| is_busy(queue));
        self.0 = busy.map(|(partition, _)| (partition.topic.clone(), Instant::now())).collect();
        let topics = context.deps.broker.describe(self.0.keys().cloned().collect()).await?;
        for (partition, queue) in queues.iter().filter(|(partition, _)| self.0.contains_key(&partition.topic)) {
            if topics.get(&partition.topic).and_then(|topic| topic.id_of(partition.number)) != Some(&queue.topic_id) {
                partitions.slots.get_mut(partition).into_iter().for_each(|slot| slot.stop());
            }
        }
        Ok(())
    }
}

/// After the reader has lost a connection: stops the partitions that now end before their checkpoints, and the busy
/// ones. Taking them over deals with that.
pub async fn check_ends(context: &Context, partitions: &mut Partitions) -> Attempt<()> {
    let read = partitions.slots.iter().filter(|(_, slot)| !matches!(slot.state, State::Stopped { .. }));
    for (partition, bounds) in context.deps.broker.bounds(read.map(|(it, _)| it.clone()).collect()).await? {
        let Some(slot) = partitions.slots.get_mut(&partition) else { continue };
        match slot.claim_mut().filter(|claim| claim.part.checkpoint.offset <= bounds.end) {
            Some(claim) => claim.part.end = bounds.end,
            None => slot.stop(),
        }
    }
    Ok(())
}

/// Compares the last record applied, if it is among the claim's records, and drops the records that are applied. If it
/// differs, marks the checkpoint as `DIVERGED` and returns false. The next start then halts a source topic, or
/// backfills a view.
pub async fn verify(context: &Context, session: &mut dyn Session, claim: &mut Claim) -> Attempt<bool> {
    let (position, part) = (claim.part.checkpoint.position, &mut claim.part);
    let is_same = match claim.unverified_record.take_if(|last| last.offset < part.next) {
        Some(last) => match part.records.iter().find(|record| record.offset == last.offset) {
            Some(record) => Fingerprint::of(record) == last,
            None if context.deps.broker.compaction(&part.partition(context).topic).await? == Compaction::Off => false,
            // Compaction may have removed the record. Then only a reload can tell if the topic is the same.
            None => {
                if part.checkpoint.reload.is_none() && position > last.offset {
                    part.checkpoint.evidence.gaps.get_or_insert_default().absence = Gaps::UNKNOWN_ABSENCE;
                }
                true
            }
        },
        None => true,
    };
    part.records.retain(|record| record.offset >= position);
    if !is_same {
        part.checkpoint.topic_id = DIVERGED.to_owned();
        match transaction!(session, checkpoint::save(session, std::slice::from_mut(&mut part.checkpoint))) {
            Err(fault) if !fault.is_retryable() => return Err(fault),
            _ => {}
        }
    }
    Ok(is_same)
}
