//! What the worker does when a job has ended: it commits the offsets, or carries out the remedy that `failure` chooses.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::failure::Remedy;
use super::inbox::Inbox;
use super::lanes::Done;
use super::partitions::Claim;
use super::scheduler::{Running, Work};
use super::{Connections, Worker, whole};
use crate::base::error::{Action, Attempt, Fault, MONGODB_ERROR};
use crate::base::telemetry::{self, metrics};
use crate::kafka::Partition;
use crate::projection::stage::Feeds;

/// How soon a backfill that could not begin is retried.
const HELD_BACK_RETRY: Duration = Duration::from_millis(200);

impl Worker {
    /// Acts on the outcome of a job, for each of its partitions.
    pub(super) async fn settle(
        &mut self,
        connections: &mut Connections,
        Done { job, running, outcome }: Done,
    ) -> Attempt<()> {
        self.busy_at = Instant::now();
        match job.tenure {
            Some(tenure) if outcome.is_ok() => self.ownership.keep(tenure),
            Some(_) => self.ownership.resign(),
            None => {}
        }
        if job.has_begun_load && !self.transactions.is_empty() {
            // The claims do not show the backfills yet, so the views would seem to have caught up.
            self.ownership.resign();
            self.watch_due = Instant::now();
        }
        if let Some(commit) = job.whole {
            return self.settle_whole(&mut connections.inbox, (commit, job.shares), &running, outcome);
        }
        let has_culprit = job.shares.iter().any(|(_, claim)| claim.part.is_to_blame);
        for stream in BTreeSet::from_iter(job.shares.iter().map(|(_, claim)| claim.part.stream)) {
            if let Feeds::View { index, .. } = self.context.streams[stream].feeds {
                self.scheduler.rest(index, &running);
            }
        }
        let mut settled = Ok(());
        for (place, (partition, claim)) in job.shares.into_iter().enumerate() {
            match &outcome {
                Ok(()) => {
                    if place == 0 {
                        self.scheduler.finished(&running, claim.part.built.unwrap_or_default());
                    }
                    self.succeeded(&mut connections.inbox, &partition, claim, &running)
                }
                Err(fault) => {
                    let fault = (claim.part.is_to_blame || !has_culprit).then(|| fault.clone());
                    settled = settled.and(self.failed(connections, &partition, claim, fault, &running).await);
                }
            }
        }
        settled
    }

    /// No partition is halted here. A step that fails is halved, and at last left to ordinary batches.
    fn settle_whole(
        &mut self,
        inbox: &mut Inbox,
        (commit, shares): (whole::Commit, Vec<(Partition, Box<Claim>)>),
        running: &Running,
        outcome: Attempt<()>,
    ) -> Attempt<()> {
        match &outcome {
            Ok(()) => {
                self.scheduler.finished(running, 0);
                self.transactions.succeeded(commit);
            }
            Err(fault) => {
                self.transactions.failed(inbox, commit.task, fault);
                self.watch_due = Instant::now();
            }
        }
        for (partition, mut claim) in shares {
            let part = &mut claim.part;
            part.staged = None;
            if outcome.is_ok() {
                part.next = part.checkpoint.position;
                self.succeeded(inbox, &partition, claim, running);
            } else if let Some(slot) = self.partitions.slots.get_mut(&partition) {
                if part.next > part.checkpoint.position {
                    inbox.put_back(&partition, std::mem::take(&mut part.records), part.checkpoint.position);
                }
                slot.give_back(claim);
                if matches!(outcome, Err(Fault::Unfinished | Fault::TopicChanged)) {
                    slot.stop();
                }
            }
        }
        match outcome {
            Err(Fault::Failed(error)) if error.code.action != Action::Halt => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Commits the offset to Kafka, sets the queue's pace, and ends the grace period and the backoff.
    fn succeeded(&mut self, inbox: &mut Inbox, partition: &Partition, mut claim: Box<Claim>, running: &Running) {
        let Some(slot) = self.partitions.slots.get_mut(partition) else { return };
        let (part, took) = (&mut claim.part, running.began.elapsed());
        let (Partition { topic, number }, records) = (part.partition(&self.context), std::mem::take(&mut part.records));
        slot.trouble.succeeded(part);
        if part.is_background && part.built.is_none() {
            slot.pages.due = Instant::now() + HELD_BACK_RETRY;
        } else if part.is_background {
            // A page that only walked, or that ended the work, does not show how many documents fit in a page.
            let is_typical =
                part.built != Some(0) && part.checkpoint.has_background() || part.checkpoint.backfill.is_some();
            slot.pages.succeeded(Some(if is_typical { (part.page, took) } else { (1, Duration::ZERO) }));
            // A fan-out restarts with each attempt, so its early pages do not show that a waiting root can now be built.
            part.grace_periods
                .background
                .take_if(|_| part.checkpoint.backfill.is_some() || part.checkpoint.fan_out.is_none());
        } else if part.checkpoint.position < part.next {
            // A truncate has more pages to go.
            slot.pages.succeeded(Some((part.page, took)));
            inbox.put_back(partition, records, part.checkpoint.position);
        } else {
            slot.records.succeeded((running.offer.work == Work::Backlog).then_some((records.len(), took)));
            part.grace_periods.record = None;
            metrics::applied(&topic, records.len());
            self.group.commit(partition, part.next);
        }
        if part.checkpoint.halt.is_none() && slot.backoff.take().is_some() {
            tracing::info!(topic, partition = number, "the halt is over");
        }
        claim.unsaved_since = running.began;
        slot.give_back(claim);
    }

    /// Carries out the remedy. With no `fault`, another partition has caused the job to fail.
    async fn failed(
        &mut self,
        Connections { control, inbox, .. }: &mut Connections,
        partition: &Partition,
        mut claim: Box<Claim>,
        fault: Option<Fault>,
        running: &Running,
    ) -> Attempt<()> {
        let Some(slot) = self.partitions.slots.get_mut(partition) else { return Ok(()) };
        let part = &mut claim.part;
        if let Some(Fault::Failed(error)) =
            fault.as_ref().filter(|fault| matches!(fault, Fault::Failed(it) if it.is(MONGODB_ERROR)))
        {
            telemetry::report(error, None);
        }
        let is_too_large = fault == Some(Fault::TooLarge);
        let remedy = fault.map_or(Remedy::Repeat, |fault| slot.trouble.remedy(fault, part, running.is_alone));
        let pace = if part.is_background { &mut slot.pages } else { &mut slot.records };
        if remedy == Remedy::Split || slot.trouble.is_stubborn() {
            slot.trouble.split(part);
            if part.is_retry && (part.is_background || is_too_large) {
                pace.halve(part.size());
            }
        }
        if let Remedy::Wait(delay, _) = &remedy {
            pace.due = Instant::now() + *delay;
        }
        let (offset, checkpoint) = (part.offset(), part.checkpoint.clone());
        if !part.is_background {
            inbox.put_back(partition, std::mem::take(&mut part.records), checkpoint.position);
        }
        slot.give_back(claim);
        match remedy {
            Remedy::Repeat | Remedy::Split | Remedy::Wait(_, None) => {}
            Remedy::Wait(_, Some(outage)) => self.outage = Some(outage),
            Remedy::Restart => slot.stop(),
            Remedy::Halt(error) if slot.claim().is_some() => {
                control.halt(&mut self.partitions, partition, checkpoint, offset, error).await?
            }
            Remedy::Halt(_) => {}
            Remedy::Reconnect(error) => return Err(error.into()),
        }
        Ok(())
    }
}
