//! Stores the checkpoints that `start_offset::reconcile` decided on, with their audit entries, in one transaction.

use super::start_offset::{Reconciled, TopicOffsets, reconcile};
use crate::base::error::Attempt;
use crate::base::telemetry;
use crate::kafka::{Partition, read_one};
use crate::projection::erasure::audit::erase_in_new;
use crate::projection::snapshots::save;
use crate::projection::stage::{Context, Feeds, Stream};
use crate::projection::{as_delete, identify};
use crate::store::formats::audit::{self, AuditAction};
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::owner;
use crate::store::{Session, transaction};

/// Planned changes to a stream's checkpoints. A new owner or an operator's command edits `wanted`, then commits.
pub struct StartPlan {
    stored: Vec<Checkpoint>,
    pub observed: TopicOffsets,
    pub wanted: Reconciled,
    /// Partitions whose token must change even if nothing else does, which fences their current owner.
    pub force_fence: Vec<i32>,
}

impl StartPlan {
    /// Reads the checkpoints and Kafka, and reconciles them. `None` while the topic does not exist.
    pub async fn draft(context: &Context, stream: &Stream, session: &mut dyn Session) -> Attempt<Option<Self>> {
        let stored = checkpoint::load(session, context.name(), &[&stream.name]).await?;
        // Check after loading the checkpoints: if a newer generation wrote them, its registration is stored by now.
        context.registration.check_current(session).await?;
        if stream.members.is_some() {
            context.refresh_members(session).await?;
        }
        let Some(observed) = TopicOffsets::read(context, stream).await? else { return Ok(None) };
        let wanted = reconcile(context, stream, &stored, &observed);
        Ok(Some(Self { stored, observed, wanted, force_fence: Vec::new() }))
    }

    /// A replay may begin between a delete and its tombstone. Notes that delete, so that the tombstone is ignored as it
    /// was the first time.
    async fn recall_deletes(&mut self, context: &Context, stream: &Stream) -> Attempt<()> {
        let Feeds::Projection(index) = stream.feeds else { return Ok(()) };
        let projection = &context.pipeline.projections()[index];
        for new in &mut self.wanted.checkpoints {
            let is_replay = |old: &Checkpoint| {
                (&old.id, old.epoch) == (&new.id, new.epoch)
                    && new.position != old.position
                    && (1..=old.offset).contains(&new.position)
            };
            let partition = Partition::new(&stream.topic, new.partition);
            if self.stored.iter().any(is_replay)
                && let Some(last) = read_one(context.deps.broker.as_ref(), &partition, new.position - 1).await?
            {
                let changes = identify(&mut context.deps.decoder.clone(), projection, &last.message).await?;
                new.evidence.deleted = as_delete(last.offset, &changes.unwrap_or_default());
            }
        }
        Ok(())
    }

    /// Stores the plan. Fails with `Fenced` if a checkpoint that it changes has been written since the plan was made.
    pub async fn commit(&mut self, context: &Context, stream: &Stream, session: &mut dyn Session) -> Attempt<()> {
        self.recall_deletes(context, stream).await?;
        let (mut entries, mut skipped) = (Vec::new(), Vec::new());
        let projections = context.pipeline.projections();
        let withholds = matches!(stream.feeds, Feeds::Projection(index) if projections[index].withholds());
        for (mut entry, offending) in std::mem::take(&mut self.wanted.audit) {
            if let Some(offset) = offending {
                let partition = Partition::new(&stream.topic, entry.number());
                let record = read_one(context.deps.broker.as_ref(), &partition, offset).await?;
                entry.record = record.clone().filter(|_| !withholds).map(Into::into);
                if let (Feeds::Projection(index), Some(record)) = (stream.feeds, &record)
                    && self.stored.iter().any(|checkpoint| checkpoint.has_erasures)
                {
                    let decoder = &mut context.deps.decoder.clone();
                    erase_in_new(session, decoder, &projections[index], &mut entry, record).await?;
                }
                let is_own = |old: &&Checkpoint| old.partition == entry.number() && entry.action == AuditAction::Skip;
                skipped.extend(self.stored.iter().find(is_own).zip(record));
            }
            entries.push(entry);
        }
        let is_in = |all: &[Checkpoint], one: &Checkpoint| all.iter().any(|other| other.id == one.id);
        let removed: Vec<_> = self.stored.iter().filter(|old| !is_in(&self.wanted.checkpoints, old)).cloned().collect();
        let (known, created): (Vec<_>, Vec<_>) =
            self.wanted.checkpoints.drain(..).partition(|new| is_in(&self.stored, new));
        // A new checkpoint copies fields from the stream's other checkpoints, so those must be unchanged too.
        let is_changed = |new: &Checkpoint| {
            !created.is_empty() || self.force_fence.contains(&new.partition) || !self.stored.contains(new)
        };
        let (mut changed, same): (Vec<_>, Vec<_>) = known.into_iter().partition(is_changed);

        let is_reloading = |new: &Checkpoint| self.stored.iter().any(|old| old.id == new.id && old.pass != new.pass);
        let readers = match stream.feeds {
            Feeds::Projection(index) if changed.iter().any(is_reloading) => context.pipeline.readers(index),
            _ => Vec::new(),
        };

        transaction!(session, async {
            owner::depose(session, context.name()).await?;
            checkpoint::start_backfills(session, context.name(), &readers).await?;
            checkpoint::save(session, &mut changed).await?;
            checkpoint::save(session, &mut removed.clone()).await?;
            checkpoint::remove(session, &removed).await?;
            if !created.is_empty() {
                // Otherwise an old replica could add a checkpoint that a new generation has not stamped.
                context.registration.lock_current(session).await?;
            }
            checkpoint::create(session, &created).await?;
            for (checkpoint, record) in &skipped {
                if let Feeds::Projection(index) = stream.feeds {
                    let projection = &context.pipeline.projections()[index];
                    save::save_skipped(context, session, projection, (checkpoint, record)).await?;
                }
            }
            audit::record(context.deps.store.as_ref(), session, &entries).await
        })?;

        self.wanted.checkpoints = [changed, same, created].concat();
        for (partition, notice) in self.wanted.notices.drain(..) {
            telemetry::report(&notice, stream.in_kafka(partition).place(None));
        }
        Ok(())
    }
}
