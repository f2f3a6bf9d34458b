//! Starts reading partitions: fences the previous owner, finishes its pending keys, and reads from the checkpoint. This
//! runs for a newly assigned partition, and again whenever a partition has been stopped.

use std::sync::Arc;

use tokio::time::Instant;

use super::background::Page;
use super::build_delay::ReadState;
use super::save_start::StartPlan;
use super::start_offset::{ignored_offset, is_about_topic};
use super::{Active, Connections, Worker};
use crate::base::error::{Attempt, Fault};
use crate::base::telemetry;
use crate::kafka::Partition;
use crate::store::formats::audit::Overrides;
use crate::store::formats::checkpoint::{self, Checkpoint};

impl Worker {
    /// Takes over partitions of one stream. A partition that must not be read now, such as a paused one, stays idle.
    pub(super) async fn start(
        &mut self,
        connections: &mut Connections,
        stream: usize,
        partitions: &[Partition],
    ) -> Attempt<()> {
        let context = self.context.clone();
        let (stream, session) = (&context.streams[stream], connections.session.as_mut());
        let Some(mut start_plan) = StartPlan::draft(&context, stream, session).await? else { return Ok(()) };
        // The consumer group may still assign partitions of a union's topic that is gone.
        let exists = |partition: &&Partition| start_plan.observed.topic.id_of(partition.number).is_some();
        let partitions: Vec<_> = partitions.iter().filter(exists).cloned().collect();
        let partition_of =
            |checkpoint: &Checkpoint| partitions.iter().find(|partition| partition.number == checkpoint.partition);

        let own_id = session.id();
        let mut evicted = vec![own_id.clone()];
        let is_claimed = |checkpoint: &Checkpoint| partition_of(checkpoint).is_some();
        for checkpoint in start_plan.wanted.checkpoints.iter_mut().filter(|checkpoint| is_claimed(checkpoint)) {
            let former = checkpoint.owner.replace(own_id.clone().into()).map(|owner| owner.to_vec());
            if let Some(owner) = former.filter(|owner| !evicted.contains(owner)) {
                context.deps.store.kill_session(&owner).await?;
                evicted.push(owner);
            }
            // Once the cause of a halt about the topic is gone, there is no record to retry.
            let is_clear = start_plan.observed.obstacle(checkpoint).is_none();
            checkpoint.halt.take_if(|halt| is_clear && is_about_topic(halt));
            start_plan.force_fence.push(checkpoint.partition);
        }
        start_plan.commit(&context, stream, session).await?;

        let StartPlan { observed, wanted, .. } = start_plan;
        let topic_halted = wanted.checkpoints.iter().any(|checkpoint| checkpoint.halt.is_some());
        let mut claimed: Vec<_> = wanted.checkpoints.into_iter().filter(is_claimed).collect();
        let Some(any) = claimed.first() else { return Ok(()) };
        let overrides = Arc::new(Overrides::load(session, any).await?);

        let is_same_topic = |checkpoint: &Checkpoint| observed.is_topic_of(checkpoint);
        let mut has_cleared_pending = false;
        for checkpoint in &mut claimed {
            let was_pending = checkpoint.pending.is_some();
            self.stage.resume(checkpoint).await?;
            has_cleared_pending |= was_pending && checkpoint.pending.is_none();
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
        if has_cleared_pending || claimed.iter().any(has_stray) {
            for checkpoint in &mut claimed {
                checkpoint.stray = checkpoint.stray.filter(|_| !is_same_topic(checkpoint));
            }
            checkpoint::clear_pending(session, &mut claimed).await?;
        }

        for checkpoint in claimed {
            let partition = Partition::new(&stream.topic, checkpoint.partition);
            let Some(assignment) = self.assignments.get_mut(&partition) else { continue };
            assignment.seen_token = Some(checkpoint.token);
            if checkpoint.paused {
                continue;
            }
            if let Some(obstacle) = observed.obstacle(&checkpoint) {
                self.halt(connections, &partition, checkpoint.clone(), Some(checkpoint.offset), obstacle).await?;
            } else if checkpoint.halt.is_some() || !topic_halted {
                let (page, overrides) = (Page::first(context.deps.tuning.batch.records), overrides.clone());
                let read_state = ReadState::first();
                let active =
                    Active { checkpoint, unsaved_since: None, overrides, page, read_state, unverified_record: None };
                assignment.active.insert(active).read(connections, &partition)?;
                assignment.due = Instant::now();
            }
        }
        Ok(())
    }
}
