//! Has the stage apply fetched records, and handles the outcome. A batch that fails is halved until the failing record
//! is alone. If offset 7 of 0 to 9 fails, then 0 to 6 are applied and the partition halts at 7.

use std::iter::zip;
use std::time::Duration;

use tokio::time::Instant;

use super::{Connections, Worker};
use crate::base::clock;
use crate::base::error::{Action, Attempt, Error, Fault};
use crate::base::telemetry::{self, metrics};
use crate::kafka::{Fetched, Partition};
use crate::projection::stage::{GracePeriods, PartitionBatch};
use crate::store::formats::checkpoint::{self, Checkpoint, Halt};
use crate::store::transaction;

/// After this many write conflicts in a row the partitions restart, which aborts a former owner's open transaction.
const MAX_CONFLICTS: u64 = 8;
/// How soon a record is retried after `Fault::RetryLater`, which means that it waits for other records.
const RETRY_LATER_DELAY: Duration = Duration::from_millis(500);

/// One partition's share of a batch: either fetched records, or the number of ids in a page of background work.
type Work = (Fetched, usize);

fn halve(mut batch: Vec<Work>) -> [Vec<Work>; 2] {
    let second = match &mut batch[..] {
        [(run, _)] => {
            let records = run.records.split_off(run.records.len() / 2);
            let second = Fetched { partition: run.partition.clone(), next: run.next, records };
            run.next = second.records.first().map_or(run.next, |record| record.offset);
            vec![(second, 0)]
        }
        _ => batch.split_off(batch.len() / 2),
    };
    [batch, second]
}

impl Worker {
    pub(super) async fn apply_fetched(&mut self, connections: &mut Connections, runs: Vec<Fetched>) -> Attempt<()> {
        if runs.is_empty() {
            return Ok(());
        }
        let began = Instant::now();
        self.apply(connections, runs.into_iter().map(|run| (run, 0)).collect()).await?;
        self.pace.last_live = Some((Instant::now(), began.elapsed()));
        Ok(())
    }

    /// Applies a batch in one transaction, or in several if it has to be halved.
    pub(super) async fn apply(&mut self, connections: &mut Connections, batch: Vec<Work>) -> Attempt<()> {
        let (mut batches, mut conflicts) = (vec![batch], 0);
        while let Some(batch) = batches.pop() {
            let (partitions, mut parts): (Vec<_>, Vec<_>) =
                batch.into_iter().filter_map(|share| self.part(share)).unzip();
            if parts.is_empty() {
                continue;
            }
            let began = Instant::now();
            let outcome = self.stage.apply(connections.session.as_mut(), &mut parts).await;
            let (is_indivisible, built) = (PartitionBatch::only(&mut parts).is_some(), parts[0].built);
            let batch: Vec<_> =
                zip(partitions, parts).map(|(partition, part)| self.restore_work(partition, part, began)).collect();
            match outcome {
                Ok(()) => {
                    conflicts = 0;
                    if let [(run, ids @ 1..)] = &batch[..] {
                        self.plan_next_page(&run.partition, *ids, built, began);
                        if built.is_none() {
                            continue;
                        }
                    }
                    self.pace.overhead = self.pace.overhead.min(began.elapsed());
                    metrics::batch(self.stage.name(), began.elapsed());
                    batch.iter().for_each(|share| self.applied(share));
                }
                Err(Fault::Conflict) if conflicts < MAX_CONFLICTS => {
                    conflicts += 1;
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(1..=conflicts * 10))).await;
                    batches.push(batch);
                }
                Err(fault) if fault.is_retryable() => {
                    batch.iter().try_for_each(|(run, _)| self.stop(connections, &run.partition))?
                }
                Err(Fault::Failed(error)) if error.code.action != Action::Halt => return Err(error.into()),
                Err(_) if !is_indivisible => match &batch[..] {
                    [(run, ids)] if *ids > 0 => {
                        self.active(&run.partition).into_iter().for_each(|active| active.page.size = ids / 2)
                    }
                    _ => batches.extend(halve(batch).into_iter().rev()),
                },
                Err(Fault::RetryLater) => {
                    self.stop(connections, &batch[0].0.partition)?;
                    self.assignments
                        .entry(batch[0].0.partition.clone())
                        .and_modify(|assignment| assignment.due = Instant::now() + RETRY_LATER_DELAY);
                }
                Err(fault) => {
                    let run = &batch[0].0;
                    let Some(checkpoint) = self.active(&run.partition).map(|active| active.checkpoint.clone()) else {
                        continue;
                    };
                    let offset = run.records.first().map(|record| record.offset);
                    self.halt(connections, &run.partition, checkpoint, offset, fault.into_error()).await?;
                }
            }
        }
        Ok(())
    }

    /// Prepares one partition's work for the stage. `None` if the partition has been stopped since the fetch.
    fn part(&mut self, (run, background): Work) -> Option<(Partition, PartitionBatch)> {
        let assignment = self.assignments.get_mut(&run.partition)?;
        let (active, stream) = (assignment.active.as_ref()?, assignment.stream);
        let part = PartitionBatch {
            stream,
            checkpoint: active.checkpoint.clone(),
            overrides: active.overrides.clone(),
            unsaved: false,
            records: run.records,
            next: run.next,
            background,
            built: None,
            grace_periods: std::mem::take(&mut assignment.grace_periods),
        };
        Some((run.partition, part))
    }

    /// The reverse of `part`: keeps the checkpoint and grace periods as the stage left them, and returns the work.
    fn restore_work(&mut self, partition: Partition, part: PartitionBatch, began: Instant) -> Work {
        if let Some(assignment) = self.assignments.get_mut(&partition) {
            assignment.grace_periods = part.grace_periods;
            if let Some(active) = assignment.active.as_mut().filter(|active| active.checkpoint != part.checkpoint) {
                (active.checkpoint, active.unsaved_since) = (part.checkpoint, part.unsaved.then_some(began));
            }
        }
        (Fetched { partition, records: part.records, next: part.next }, part.background)
    }

    /// Runs after a successful transaction: commits the offset to Kafka, and ends the grace period and the backoff.
    fn applied(&mut self, (run, ids): &Work) {
        let Partition { topic, number } = self.in_kafka(&run.partition);
        metrics::applied(&topic, run.records.len());
        self.group.commit(&run.partition, run.next);
        let Some(assignment) = self.assignments.get_mut(&run.partition) else { return };
        let Some(active) = &mut assignment.active else { return };
        // A fan-out restarts with each attempt, so its early pages do not show that a waiting root can now be built.
        let is_in_fan_out = active.checkpoint.backfill.is_none() && active.checkpoint.pending.is_some();
        if *ids == 0 {
            assignment.grace_periods.record = None;
        } else if !is_in_fan_out {
            assignment.grace_periods.background = None;
        }
        if active.checkpoint.halt.is_none() && assignment.backoff.take().is_some() {
            tracing::info!(topic, partition = number, "the halt is over");
        }
    }

    /// Stores a processing error in the checkpoint and stops the topic. In crash mode it also returns the error.
    pub(super) async fn halt(
        &mut self,
        connections: &mut Connections,
        partition: &Partition,
        checkpoint: Checkpoint,
        offset: Option<i64>,
        error: Error,
    ) -> Attempt<()> {
        let context = self.context.clone();
        let error = context.streams[self.streams[&partition.topic]].in_kafka_terms(error);
        let mut halted = [checkpoint];
        let [checkpoint] = &mut halted;
        let since =
            checkpoint.halt.as_ref().filter(|halt| halt.offset == offset).map_or_else(clock::now, |halt| halt.since);
        // Advance over any offsets without records, so that the committed offset is that of the failing record.
        checkpoint.advance(offset.unwrap_or(checkpoint.position).max(checkpoint.position));
        let (code, message, group) = (error.code.id.to_owned(), error.message.clone(), context.deps.group.clone());
        checkpoint.halt = Some(Halt { code, message, detail: Some(error.detailed().to_owned()), offset, since, group });

        let session = connections.session.as_mut();
        match transaction!(session, checkpoint::save(session, &mut halted)) {
            // The checkpoint has been written by someone else, which may be the only cause of the error.
            Err(fault) if fault.is_retryable() => return self.stop(connections, partition),
            saved => saved?,
        }
        telemetry::report(&error, self.in_kafka(partition).place(offset));
        if !error.is(crate::base::error::TOPIC_RECREATED) {
            self.group.commit(partition, halted[0].position);
        }

        let topic: Vec<_> = self.assignments.keys().filter(|other| other.topic == partition.topic).cloned().collect();
        for other in topic {
            // A partition that is retrying its own halt keeps running, or one halt could keep another from ending.
            if other == *partition || self.active(&other).is_some_and(|active| active.checkpoint.halt.is_none()) {
                self.stop(connections, &other)?;
            }
        }
        let (least, most) = context.deps.tuning.retry;
        if let Some(assignment) = self.assignments.get_mut(partition) {
            let backoff = assignment.backoff.map_or(least, |last| (last * 2).min(most));
            (assignment.backoff, assignment.due, assignment.seen_token, assignment.grace_periods) =
                (Some(backoff), Instant::now() + backoff, Some(halted[0].token), GracePeriods::default());
        }
        if context.deps.tuning.pause_on_error { Ok(()) } else { Err(error.into()) }
    }
}
