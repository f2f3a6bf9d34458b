//! The worker's own writes to checkpoints, between jobs: taking partitions over, halting them, and clearing the pending
//! keys whose triggers have been sent.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::partitions::{Claim, Partitions, State};
use super::save_start::StartPlan;
use super::start_offset::{ignored_offset, is_about_topic};
use crate::base::error::{Attempt, Error, Fault, TOPIC_RECREATED};
use crate::base::{clock, telemetry};
use crate::kafka::{Group, Partition};
use crate::projection::stage::{Context, PartitionBatch};
use crate::projection::{self, GapCheck, Progress};
use crate::store::formats::audit::Overrides;
use crate::store::formats::checkpoint::{self, Checkpoint, Halt};
use crate::store::{Session, transaction};

pub struct Control {
    pub context: Arc<Context>,
    pub group: Arc<dyn Group>,
    pub session: Box<dyn Session>,
    /// The ids of this session and the lanes', for `Checkpoint::owner`.
    pub session_ids: Vec<u8>,
}

impl Control {
    /// Takes over partitions of one stream: fences the previous owner and finishes its pending keys. A partition that
    /// must not be read now, such as a paused one, stays stopped. Returns whether any checkpoint was written.
    pub async fn take_over(&mut self, all: &mut Partitions, index: usize, partitions: &[Partition]) -> Attempt<bool> {
        let context = self.context.clone();
        let (stream, session) = (&context.streams[index], self.session.as_mut());
        let Some(mut start_plan) = StartPlan::draft(&context, stream, session).await? else { return Ok(false) };
        // The consumer group may still assign partitions of a union's topic that is gone.
        let exists = |partition: &&Partition| start_plan.observed.topic.id_of(partition.number).is_some();
        let partitions: Vec<_> = partitions.iter().filter(exists).cloned().collect();
        let partition_of =
            |checkpoint: &Checkpoint| partitions.iter().find(|partition| partition.number == checkpoint.partition);
        let is_claimed = |checkpoint: &Checkpoint| partition_of(checkpoint).is_some();
        if !start_plan.wanted.checkpoints.iter().any(is_claimed) {
            return Ok(false);
        }

        let mut evicted = vec![self.session_ids.clone()];
        let is_stopped = start_plan.wanted.checkpoints.iter().any(Checkpoint::is_stopped);
        for checkpoint in start_plan.wanted.checkpoints.iter_mut().filter(|checkpoint| is_claimed(checkpoint)) {
            let former = checkpoint.owner.replace(self.session_ids.clone().into()).map(|owner| owner.to_vec());
            if let Some(owner) = former.filter(|owner| !evicted.contains(owner)) {
                context.deps.store.kill_sessions(&owner).await?;
                evicted.push(owner);
            }
            // Once the cause of a halt about the topic is gone, there is no record to retry.
            let is_clear = start_plan.observed.obstacle(checkpoint).is_none();
            checkpoint.halt.take_if(|halt| is_clear && is_about_topic(halt));
            // A view must not wait for the bulk load of a topic that has stopped.
            checkpoint.loads.retain(|_| !is_stopped);
            start_plan.force_fence.push(checkpoint.partition);
        }
        start_plan.commit(&context, stream, session).await?;

        let StartPlan { observed, wanted, .. } = start_plan;
        let topic_halted = wanted.checkpoints.iter().any(|checkpoint| checkpoint.halt.is_some());
        let mut claimed: Vec<_> = wanted.checkpoints.into_iter().filter(is_claimed).collect();
        let overrides = Arc::new(Overrides::load(session, &claimed[0]).await?);

        let is_same_topic = |checkpoint: &Checkpoint| observed.is_topic_of(checkpoint);
        let has_pending = claimed.iter().any(|checkpoint| checkpoint.pending.is_some());
        for checkpoint in &mut claimed {
            if has_pending {
                projection::finish_pending(&context, checkpoint).await?;
            }
            if is_same_topic(checkpoint) {
                if let Some(warning) = ignored_offset(checkpoint, &observed) {
                    telemetry::report(&warning, stream.in_kafka(checkpoint.partition).place(Some(checkpoint.offset)));
                }
                self.group.commit(&Partition::new(&stream.topic, checkpoint.partition), checkpoint.position);
            }
        }
        // Forget a stray group offset only once our own commit has replaced it, or it could pass for a new reset.
        let has_stray = |checkpoint: &Checkpoint| checkpoint.stray.is_some() && is_same_topic(checkpoint);
        if claimed.iter().any(has_stray) {
            self.group.flush().await;
            let strays = claimed.iter().filter(|checkpoint| has_stray(checkpoint)).filter_map(partition_of);
            if context.deps.broker.committed(strays.cloned().collect()).await?.values().any(|commit| !commit.ours) {
                return Err(Fault::Fenced);
            }
        }
        if has_pending || claimed.iter().any(has_stray) {
            for checkpoint in &mut claimed {
                checkpoint.stray = checkpoint.stray.filter(|_| !is_same_topic(checkpoint));
            }
            checkpoint::clear_pending(session, &mut claimed).await?;
        }

        for checkpoint in claimed {
            let partition = Partition::new(&stream.topic, checkpoint.partition);
            let Some(slot) = all.slots.get_mut(&partition) else { continue };
            slot.state = State::Stopped { due: Instant::now(), seen_token: Some(checkpoint.token) };
            if checkpoint.paused {
                continue;
            }
            if let Some(obstacle) = observed.obstacle(&checkpoint) {
                self.halt(all, &partition, checkpoint.clone(), Some(checkpoint.offset), obstacle).await?;
            } else if checkpoint.halt.is_some() || !topic_halted {
                match checkpoint.halt.as_ref().map(|halt| halt.offset) {
                    Some(Some(offset)) => slot.trouble.retry_below(offset + 1),
                    halt => slot.trouble.has_page_failed |= halt.is_some(),
                }
                let end = observed.bounds.get(&partition.number).map_or(0, |bounds| bounds.end);
                let (overrides, progress) = (overrides.clone(), Progress::start());
                let part = PartitionBatch { stream: index, checkpoint, overrides, end, progress, ..Default::default() };
                let (build, unsaved_since) = (Default::default(), Instant::now());
                slot.state = State::Ready(Box::new(Claim { part, build, unverified_record: None, unsaved_since }));
                (slot.records.due, slot.pages.due) = (Instant::now(), Instant::now());
            }
        }
        Ok(true)
    }

    /// Stores a processing error in the checkpoint and stops the topic. In crash mode it also returns the error.
    pub async fn halt(
        &mut self,
        all: &mut Partitions,
        partition: &Partition,
        mut checkpoint: Checkpoint,
        offset: Option<i64>,
        error: Error,
    ) -> Attempt<()> {
        let (context, session) = (&self.context, self.session.as_mut());
        let Some(slot) = all.slots.get_mut(partition) else { return Ok(()) };
        let stream = &context.streams[slot.stream];
        let error = stream.in_kafka_terms(error);
        let since =
            checkpoint.halt.as_ref().filter(|halt| halt.offset == offset).map_or_else(clock::now, |halt| halt.since);
        // Advance over any offsets without records, so that the committed offset is that of the failing record.
        let position = offset.unwrap_or(checkpoint.position).max(checkpoint.position);
        if let Some(claim) = slot.claim().filter(|_| stream.is_source()) {
            GapCheck::check_before_halt(session, context, &claim.part, (&mut checkpoint, position)).await?;
        }
        checkpoint.advance(position);
        let (code, message, group) = (error.code.id.to_owned(), error.message.clone(), context.deps.group.clone());
        checkpoint.halt = Some(Halt { code, message, detail: Some(error.detailed().to_owned()), offset, since, group });
        checkpoint.loads.clear();

        slot.stop();
        match transaction!(session, checkpoint::save(session, std::slice::from_mut(&mut checkpoint))) {
            // The checkpoint has been written by someone else, which may be the only cause of the error.
            Err(fault) if fault.is_retryable() => return Ok(()),
            saved => saved?,
        }
        telemetry::report(&error, stream.in_kafka(partition.number).place(offset));
        if !error.is(TOPIC_RECREATED) {
            self.group.commit(partition, checkpoint.position);
        }
        let backoff = context.deps.tuning.next_backoff(&mut slot.backoff);
        slot.state = State::Stopped { due: Instant::now() + backoff, seen_token: Some(checkpoint.token) };

        // A partition that is retrying its own halt keeps running, or one halt could keep another from ending.
        for (_, other) in all.of_topic(&partition.topic) {
            let is_busy = matches!(other.state, State::Busy { .. }) && other.backoff.is_none();
            if is_busy || other.checkpoint().is_some_and(|checkpoint| checkpoint.halt.is_none()) {
                other.stop();
            }
        }
        // In a swap, an exit over one definition of a view would stop the other too.
        let is_swapped = context.view(stream).is_some_and(|it| it.is_staged() || context.pipeline.is_outgoing(it));
        if context.deps.tuning.pause_on_error || is_swapped { Ok(()) } else { Err(error.into()) }
    }

    /// Removes pending keys from the stored checkpoints, if their triggers have been sent and their batch is `idle`
    /// old. A busy partition needs no such write, because its next batch saves the checkpoint anyway.
    pub async fn clear_pending_keys(&mut self, all: &mut Partitions, idle: Duration) -> Attempt<()> {
        let is_due = |claim: &Claim| claim.part.unsaved && claim.unsaved_since.elapsed() >= idle;
        let slots = Vec::from_iter(all.slots.values_mut().filter(|slot| slot.claim().is_some_and(is_due)));
        let mut checkpoints = Vec::from_iter(slots.iter().filter_map(|slot| slot.checkpoint().cloned()));
        if checkpoints.is_empty() {
            return Ok(());
        }
        let saved = checkpoint::clear_pending(self.session.as_mut(), &mut checkpoints).await;
        for (slot, checkpoint) in slots.into_iter().zip(checkpoints) {
            match slot.claim_mut().filter(|_| saved.is_ok()) {
                Some(claim) => (claim.part.checkpoint, claim.part.unsaved) = (checkpoint, false),
                None => slot.stop(),
            }
        }
        saved.or_else(|fault| if fault.is_retryable() { Ok(()) } else { Err(fault) })
    }
}
