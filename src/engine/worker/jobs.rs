//! Goes between the partitions' queues and the scheduler: lists the work that waits, and turns a choice into a job.

use std::time::Duration;

use tokio::time::Instant;

use super::continuity;
use super::inbox::Inbox;
use super::lanes::Job;
use super::partitions::{Partitions, Slot, State};
use super::scheduler::{Choice, Offer, Scheduler, Work};
use crate::base::error::Attempt;
use crate::base::settings::BatchLimit;
use crate::projection::stage::{Context, Feeds};
use crate::store::Session;
use crate::view::Buildable;

/// While a checkpoint has more bytes of fan-out keys than this, its partition reads no records and works them off.
const MAX_FAN_OUT_BYTES: usize = 512 * 1024;
/// After a page and the rest that follows it, triggers get this long to arrive. Otherwise the next page would always win.
const TIME_TO_FETCH: Duration = Duration::from_millis(300);

/// By projection: about how many records this replica has yet to apply. A partition that is failing does not count.
pub struct Lag {
    waiting: Vec<i64>,
    /// Whether that is too much for one live batch.
    pub is_backlog: bool,
}

impl Lag {
    pub fn of(context: &Context, partitions: &Partitions, inbox: &Inbox) -> Self {
        let mut lag = Self { waiting: vec![0; context.pipeline.projections().len()], is_backlog: false };
        for (partition, queue) in inbox.queues.iter().filter(|(_, queue)| queue.waiting() > 0) {
            let slot = partitions.slots.get(partition).filter(|slot| slot.trouble.bound().is_none());
            let slot = slot.filter(|slot| slot.checkpoint().is_none_or(|at| at.position < at.admitted()));
            if let Some(waiting) = slot.and_then(|slot| lag.waiting.get_mut(slot.stream)) {
                *waiting += queue.waiting();
                lag.is_backlog |= queue.is_backlog;
            }
        }
        lag.is_backlog |= lag.waiting.iter().sum::<i64>() > context.deps.tuning.batch.records as i64;
        lag
    }

    /// How many records of a view's sources wait, if they are a large backlog.
    pub fn of_view(&self, context: &Context, view: usize) -> Option<i64> {
        Some(self.waiting_for(context, view)).filter(|waiting| *waiting >= context.deps.tuning.backlog_threshold)
    }

    /// Whether a view's sources have a large backlog. Once they had one, it lasts until a single batch can clear it.
    pub fn is_behind(&self, context: &Context, view: usize, was_behind: bool) -> bool {
        self.of_view(context, view).is_some()
            || was_behind && self.waiting_for(context, view) > context.deps.tuning.batch.records as i64
    }

    fn waiting_for(&self, context: &Context, view: usize) -> i64 {
        context.pipeline.views[view].sources().into_iter().map(|source| self.waiting[source]).sum()
    }
}

/// Lists the queues that have work. Opens the inbox to the partitions that may be read now, and closes it to the others.
pub fn offers(
    context: &Context,
    partitions: &mut Partitions,
    inbox: &mut Inbox,
    scheduler: &Scheduler,
) -> Attempt<Vec<Offer>> {
    let (mut offers, now) = (Vec::new(), Instant::now());
    for (partition, Slot { stream, state, records, pages, trouble, .. }) in &mut partitions.slots {
        let claim = match state {
            State::Ready(claim) => claim,
            State::Busy { .. } => continue,
            State::Stopped { .. } => {
                inbox.close(partition)?;
                continue;
            }
        };
        let (stream, checkpoint) = (&context.streams[*stream], &claim.part.checkpoint);
        let is_resting = matches!(stream.feeds, Feeds::View { index, .. } if scheduler.is_resting(index));
        let is_swamped =
            checkpoint.has_pages() && checkpoint.fan_out.as_ref().is_some_and(|keys| keys.len() > MAX_FAN_OUT_BYTES);
        let mut offer = |work, is_retry, since| {
            offers.push(Offer { partition: partition.clone(), work, is_source: stream.is_source(), is_retry, since })
        };
        if is_resting && claim.part.is_background {
            pages.due = now + TIME_TO_FETCH;
        }
        if (checkpoint.has_pages() || claim.build.has_retry(checkpoint)) && !is_resting && now >= pages.due {
            offer(Work::Page, trouble.has_page_failed, pages.due);
        }
        match inbox.queues.get(partition) {
            // Records that cannot be applied now would only take the room of those that can.
            _ if is_resting || is_swamped || now < records.due => inbox.close(partition)?,
            Some(queue) if queue.is_empty() || checkpoint.position >= checkpoint.admitted() => {}
            Some(queue) => {
                offer(if queue.is_backlog { Work::Backlog } else { Work::Live }, trouble.bound().is_some(), queue.since)
            }
            None => {
                claim.unverified_record = checkpoint.last;
                inbox.open(partition, checkpoint, claim.part.end);
            }
        }
    }
    Ok(offers)
}

/// `None` unless a step may build the view. One that is stopped, waits for a backfill or holds a document gets triggers
/// instead.
pub fn buildable(context: &Context, partitions: &mut Partitions, view: usize) -> Option<Buildable> {
    let mut ready = Buildable { may_patch: true, ..Buildable::default() };
    for (_, slot) in partitions.of_topic(&context.streams[context.triggers_of(view)].topic) {
        let own = slot.checkpoint().filter(|own| own.halt.is_none() && !own.awaits_backfill() && own.held == 0)?;
        ready.passes.insert(own.partition, own.pass);
        // During a backfill a stored document may be of an earlier definition.
        ready.may_patch &= own.backfill.iter().flat_map(|it| &it.cursor).all(|cursor| cursor.patch.is_some());
    }
    (ready.passes.len() == context.trigger_partitions(view) as usize).then_some(ready)
}

/// Takes the chosen work out of its queues. The job has no shares if all the records turn out to be applied already.
pub async fn prepare(
    context: &Context,
    session: &mut dyn Session,
    (partitions, inbox): (&mut Partitions, &mut Inbox),
    (choice, max_page): (&Choice, usize),
    lag: &Lag,
) -> Attempt<Job> {
    let (mut job, mut room) = (Job::default(), context.deps.tuning.batch);
    for Offer { partition, work, is_retry, .. } in &choice.offers {
        let Some(slot) = partitions.slots.get_mut(partition).filter(|_| room.records > 0 && room.bytes > 0) else {
            continue;
        };
        let Some(mut claim) = slot.lend() else { continue };
        let part = &mut claim.part;
        (part.is_background, part.is_retry, part.is_to_blame, part.built) =
            (*work == Work::Page, *is_retry, false, None);
        (part.next, part.page) = (part.checkpoint.position, slot.pages.size(choice.slice).min(max_page));
        if !part.is_background {
            let most = if *work == Work::Live { slot.records.limit() } else { slot.records.size(choice.slice) };
            let mut own = BatchLimit { records: most.min(room.records), ..room };
            let admitted = part.checkpoint.admitted();
            let taken = inbox.take(partition, &mut own, slot.trouble.bound().map_or(admitted, |it| it.min(admitted)));
            (part.records, part.next) = taken.unwrap_or((Vec::new(), part.next));
            if part.next > admitted {
                let beyond = part.records.split_off(part.records.partition_point(|record| record.offset < admitted));
                inbox.put_back(partition, beyond, admitted);
                part.next = admitted;
            }
            part.end = inbox.queues.get(partition).map_or(part.next, |queue| queue.end);
            room = BatchLimit { records: room.records.saturating_sub(part.records.len()), ..own };
            if !continuity::verify(context, session, &mut claim).await? {
                slot.give_back(claim);
                slot.stop();
                continue;
            } else if claim.part.next <= claim.part.checkpoint.position {
                slot.give_back(claim);
                continue;
            }
        }
        job.shares.push((partition.clone(), claim));
    }
    let (first, stream) = (&choice.offers[0], job.shares.first().map(|(_, claim)| claim.part.stream));
    if choice.is_alone && first.is_source {
        let is_changed = |view: &usize| {
            job.shares.iter().any(|(_, claim)| context.pipeline.views[*view].projections.contains(&claim.part.stream))
        };
        let changed = (0..context.pipeline.views.len()).filter(is_changed);
        job.views = changed.filter_map(|view| Some((view, buildable(context, partitions, view)?))).collect();
    } else if let Some(stream) = stream.filter(|_| first.is_source && first.work == Work::Backlog && !first.is_retry) {
        let views =
            (0..context.pipeline.views.len()).filter(|&view| context.pipeline.views[view].sources().contains(&stream));
        job.far_behind = views.filter_map(|view| Some((view, lag.of_view(context, view)?))).collect();
    }
    Ok(job)
}
