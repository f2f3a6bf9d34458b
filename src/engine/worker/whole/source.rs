//! Follows one transactional source: keeps its staging going, and says what should be committed or halted next.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::commit::Task;
use super::realignment::Realignment;
use super::staging::{Goal, Staging, Stop};
use super::waits::{self, Wait};
use super::{Desk, settling};
use crate::base::error::{Action, Attempt, Error, TRANSACTION_PARTITIONS, TRANSACTIONS_MISSING};
use crate::decode::{Decoder, Membership};
use crate::engine::transactions::{Head, Sequencer, Tables};
use crate::engine::worker::continuity;
use crate::engine::worker::inbox::Inbox;
use crate::engine::worker::partitions::{Claim, Partitions, State};
use crate::kafka::{Compaction, Partition, slot_of};
use crate::projection::stage::{Context, PartitionBatch};
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::transactions::Sequence;

/// A BEGIN is committed by itself only after this long, since its END usually follows at once.
const BEGIN_DELAY: Duration = Duration::from_millis(200);
/// How long the schema registry is left alone after it has failed.
const OUTAGE_DELAY: Duration = Duration::from_millis(500);

pub struct Source {
    /// Its place in `Transactions::sources`, and the stream and the partition of its transaction topic.
    index: usize,
    pub stream: usize,
    pub log: Partition,
    pub projections: Vec<usize>,
    /// For `Sequence::topics`.
    pub topics: i64,
    patience: Duration,
    decoder: Decoder,
    pub sequencer: Sequencer,
    pub staging: Option<Staging>,
    goal: Goal,
    stop: Stop,
    wait: Wait,
    due: Instant,
    pub realignment: Option<Realignment>,
    /// While the transaction topic does not exist: a partition and offset that wait for it, and since when.
    blocked: Option<(Partition, i64, Instant)>,
    /// The most transactions in a step. It is halved when a step fails. At 0, ordinary batches apply the next one.
    pub max_units: usize,
}

pub fn sequence_of(checkpoint: &Checkpoint) -> Sequence {
    checkpoint.sequence.as_deref().cloned().unwrap_or_default()
}

/// Whether reading ahead has applied a record that its partition has not reached. A partition that was just added to a
/// topic has no checkpoint yet.
fn has_read_ahead(checkpoints: &[&Checkpoint]) -> bool {
    let is_unreached = |own: &Checkpoint, &(number, offset): &(i32, i64)| {
        let mut of_topic = checkpoints
            .iter()
            .filter(|at| at.stream == own.stream && slot_of(at.partition) == slot_of(number))
            .peekable();
        of_topic.peek().is_some() && !of_topic.any(|at| at.partition == number && at.offset > offset)
    };
    checkpoints.iter().any(|own| own.admission.iter().flat_map(|it| &it.ahead).any(|it| is_unreached(own, it)))
}

impl Source {
    pub fn new(context: &Arc<Context>, index: usize, (stream, source): (usize, usize)) -> Self {
        let (pipeline, mut sequencer) = (&context.pipeline, Sequencer::default());
        sequencer.tables = Tables::of(pipeline.clone(), source);
        let projections = Vec::from_iter(pipeline.projections_of(source));
        let topics = projections.iter().map(|&index| &pipeline.projections()[index]);
        let topics = topics.map(|it| format!("{} {:?} {:?}", it.name, it.listed_topics(), it.topic_pattern));
        Self {
            index,
            stream,
            log: Partition::new(&context.streams[stream].topic, 0),
            topics: topics.map(|text| i64::from(crc32fast::hash(text.as_bytes()))).sum(),
            projections,
            // Without a grace period, as in `preview`, no record is on its way.
            patience: match context.deps.tuning.grace {
                Duration::ZERO => Duration::ZERO,
                _ => Duration::from_secs(pipeline.spec.sources[source].max_silence().into()),
            },
            decoder: context.deps.decoder.clone(),
            sequencer,
            staging: None,
            goal: Goal { units: usize::MAX, is_open: false, is_overdue: false },
            stop: Stop::Waiting(None),
            wait: Wait::new(None),
            due: Instant::now(),
            realignment: None,
            blocked: None,
            max_units: usize::MAX,
        }
    }

    /// The partitions of the source's tables that this replica has.
    pub fn inputs(&self, partitions: &Partitions) -> Vec<Partition> {
        let own = partitions.slots.iter().filter(|(_, slot)| self.projections.contains(&slot.stream));
        own.map(|(partition, _)| partition.clone()).collect()
    }

    pub fn unstage(&mut self, inbox: &mut Inbox) {
        self.staging.take().into_iter().for_each(|staging| staging.put_back(inbox));
        (self.stop, self.wait) = (Stop::Waiting(None), Wait::new(None));
    }

    /// Stages what has been fetched, unless a partition has been stopped or added. Returns an outage, if there is one.
    pub async fn stage(&mut self, context: &Context, partitions: &mut Partitions, inbox: &mut Inbox) -> Option<Error> {
        let staging = self.staging.as_mut()?;
        let are_read = staging.all_inputs().all(|input| {
            inbox.queues.contains_key(&input.partition)
                && partitions.slots.get(&input.partition).is_some_and(|it| !matches!(it.state, State::Stopped { .. }))
        });
        let count = partitions.slots.values().filter(|slot| self.projections.contains(&slot.stream)).count();
        if count != staging.inputs.len() || !are_read {
            self.unstage(inbox);
            return None;
        } else if Instant::now() < self.due {
            return None;
        }
        let units = if self.goal.is_open { self.goal.units } else { self.max_units.max(1) };
        let waited = if self.wait.lack.is_some() { self.wait.since.elapsed() } else { Duration::ZERO };
        let is_overdue = waited >= settling(context) / 4;
        let own = (&mut self.sequencer, &context.pipeline.projections()[self.projections[0]]);
        match staging.advance((context, &mut self.decoder, inbox), own, Goal { units, is_overdue, ..self.goal }).await {
            Ok(stop) => self.stop = stop,
            Err(outage) => {
                (self.stop, self.due) = (Stop::Waiting(None), Instant::now() + OUTAGE_DELAY);
                return Some(outage);
            }
        }
        None
    }

    /// What to commit next. May halt a topic instead.
    pub async fn review(&mut self, desk: &mut Desk<'_>) -> Attempt<Option<Task>> {
        let (source, context) = (self.index, desk.control.context.clone());
        self.blocked.take_if(|_| desk.partitions.slots.contains_key(&self.log));
        if let Some((partition, offset, _)) =
            self.blocked.clone().filter(|(.., since)| since.elapsed() >= self.patience)
            && desk.part(&partition).is_some_and(|part| part.checkpoint.position == offset)
        {
            let message = format!("the record is in a transaction, but the topic {} does not exist", self.log.topic);
            return self.halt(desk, &partition, (Some(offset), TRANSACTIONS_MISSING.error(message)), None).await;
        }
        let Some(checkpoint) = desk.partitions.slots.get(&self.log).and_then(|slot| slot.checkpoint()) else {
            return Ok(None);
        };
        let (is_open, has_halted) = (checkpoint.is_open(), checkpoint.halt.is_some());
        let count = desk.partitions.of_topic(&self.log.topic).count();
        if count > 1 {
            let error = TRANSACTION_PARTITIONS.error(format_args!("{} has {count} partitions", self.log.topic));
            return self.halt(desk, &self.log.clone(), (None, error), None).await;
        }
        if self.staging.is_none() {
            let task = self.start(desk).await?;
            if self.staging.is_none() {
                return Ok(task);
            }
            *desk.outage = self.stage(&context, desk.partitions, desk.inbox).await.or(desk.outage.take());
        }
        let Some(staging) = &mut self.staging else { return Ok(None) };
        if let Some(cut) = &staging.cut {
            let is_begin =
                cut.units() == 0 && cut.sequence.begun.is_some() && cut.sequence.last == desk.last(&self.log);
            return Ok(match () {
                () if is_open || self.max_units == 0 && cut.units() > 0 => Some(Task::Admit { source }),
                () if is_begin && self.stop != Stop::Full && cut.since.elapsed() < BEGIN_DELAY => None,
                () => Some(Task::Step { source, units: cut.units() }),
            });
        }
        let Stop::Waiting(lack) = &self.stop else { return Ok(Some(Task::Admit { source })) };
        if self.wait.lack != *lack {
            self.wait = Wait::new(lack.clone());
        }

        // An unreadable record may be of a later transaction than one whose last records are still on their way.
        let is_settled = self.wait.lack.is_none() || self.wait.since.elapsed() >= settling(&context);
        let is_fetched = staging.boundary != Head::Unfetched && !staging.heads.contains(&Head::Unfetched);
        let changes =
            staging.inputs.iter().zip(&staging.heads).filter_map(|(input, head)| Some((input, head.error()?)));
        let unreadable = changes.chain(staging.boundary.error().map(|error| (&staging.log, error))).next();
        if let Some((input, (offset, error))) = unreadable.filter(|_| is_settled && is_fetched) {
            // A partition halts only where all its earlier records are applied.
            if input.next > input.start {
                return Ok(Some(Task::Admit { source }));
            }
            let (partition, error) = (input.partition.clone(), error.clone());
            return self.halt(desk, &partition, (Some(offset), error), None).await;
        }
        let patience = if has_halted { settling(&context) } else { self.patience };
        if unreadable.is_none()
            && self.wait.is_in_vain(&context, staging, patience).await?
            && let Some(lack) = self.wait.lack.clone()
        {
            let (error, id) = waits::describe(&context, staging, lack);
            return self.halt(desk, &self.log.clone(), (None, error), id).await;
        }
        Ok(None)
    }

    /// Halts at a record, or else at the partition's position. `awaited` is the transaction that is incomplete.
    async fn halt(
        &mut self,
        desk: &mut Desk<'_>,
        partition: &Partition,
        (offset, error): (Option<i64>, Error),
        awaited: Option<(String, i64)>,
    ) -> Attempt<Option<Task>> {
        self.unstage(desk.inbox);
        let Some(mut checkpoint) = desk.part(partition).map(|part| part.checkpoint.clone()) else {
            return Ok(None);
        };
        let offset = offset.unwrap_or(checkpoint.position);
        if !checkpoint.has_left_admission() {
            checkpoint.admit(offset);
        }
        if *partition == self.log {
            let first = Sequence { topics: self.topics, ..Sequence::default() };
            checkpoint.sequence.get_or_insert_with(|| first.into()).awaited = awaited;
        }
        desk.control.halt(desk.partitions, partition, checkpoint, Some(offset), error).await.map(|()| None)
    }

    /// Begins to stage if every partition is ready and has applied what was admitted. Or says what must come first.
    async fn start(&mut self, desk: &mut Desk<'_>) -> Attempt<Option<Task>> {
        let (source, context, inputs) = (self.index, desk.control.context.clone(), self.inputs(desk.partitions));
        for partition in inputs.iter().chain([&self.log.clone()]) {
            self.prepare(desk, partition).await?;
        }
        let parts: Option<Vec<_>> = inputs.iter().map(|it| Some((it, desk.part(it)?))).collect();
        let (Some(parts), Some(log)) = (parts, desk.part(&self.log)) else { return Ok(None) };
        let all = || parts.iter().map(|(_, part)| &part.checkpoint);
        let (at, mut sequence) = (&log.checkpoint, sequence_of(&log.checkpoint));

        let mut is_lost = all().chain([at]).any(Checkpoint::has_left_admission)
            || at.position < at.offset
            || at.sequence.is_some() && sequence.topics != self.topics
            || sequence.is_realigning && self.realignment.is_none();
        // Compaction has removed events from the transactions in a topic's history.
        for &index in self.projections.iter().filter(|_| at.sequence.is_none()) {
            let stream = &context.streams[index];
            if parts.iter().any(|(_, part)| part.stream == index && part.end > 0) {
                is_lost |= matches!(context.deps.broker.compaction(&stream.topic).await?, Compaction::On(_));
            }
        }
        if is_lost {
            return Ok(Some(Task::Realign { source }));
        }
        let is_ready = |(partition, part): &(&Partition, &PartitionBatch)| {
            let at = &part.checkpoint;
            at.position == at.admitted() && desk.inbox.queues.get(partition).is_some_and(|it| it.start() == at.position)
        };
        if !parts.iter().all(|it| is_ready(it) && it.1.checkpoint.halt.is_none()) || !is_ready(&(&self.log, log)) {
            return Ok(None);
        }

        let has_ahead = has_read_ahead(&Vec::from_iter(all()));
        match (sequence.is_open, sequence.is_between_transactions() && !has_ahead) {
            (true, true) => return Ok(Some(Task::Close { source })),
            (false, false) => return Ok(Some(Task::Admit { source })),
            _ => {}
        }
        self.realignment.take_if(|_| !sequence.is_realigning);
        let mut ends = BTreeMap::new();
        if let Some(realignment) = &mut self.realignment {
            let Some(known) = realignment.ends(&context, &self.log, &inputs).await? else { return Ok(None) };
            ends = known.clone();
        }
        if sequence.is_realigning {
            let streamed = all().filter_map(|at| Some(at.evidence.streamed?.source));
            let last = streamed.max_by_key(|it| (it.time, it.commit, it.position));
            last.filter(|last| last.time >= sequence.latest).inspect(|last| sequence.note_event("", last));
        }
        for (_, part) in &parts {
            part.checkpoint.tables.names().for_each(|name| self.sequencer.tables.learn(part.stream, name));
        }
        self.goal =
            Goal { units: if has_ahead { usize::MAX } else { 0 }, is_open: sequence.is_open, is_overdue: false };
        self.sequencer.rewind(Sequence { topics: self.topics, ..sequence }, at.position);
        self.staging = Some(Staging::new(&context, (&self.log, log), &parts, &ends));
        Ok(None)
    }

    /// Does for a partition with nothing admitted what its next ordinary batch would: compares the last record
    /// applied, and retries a record that has halted it.
    async fn prepare(&mut self, desk: &mut Desk<'_>, partition: &Partition) -> Attempt<()> {
        let (context, session) = (desk.control.context.clone(), desk.control.session.as_mut());
        let Some(slot) = desk.partitions.slots.get_mut(partition) else { return Ok(()) };
        let is_idle = |claim: &&mut Claim| claim.part.checkpoint.position == claim.part.checkpoint.admitted();
        let Some(claim) = slot.claim_mut().filter(is_idle) else { return Ok(()) };
        let position = claim.part.checkpoint.position;
        while desk.inbox.queues.get(partition).is_some_and(|queue| queue.start() < position && !queue.is_empty()) {
            let mut room = context.deps.tuning.batch;
            (claim.part.records, claim.part.next) = desk.inbox.take(partition, &mut room, position).unwrap_or_default();
            if !continuity::verify(&context, session, claim).await? {
                slot.stop();
                return Ok(());
            }
            desk.inbox.put_back(partition, std::mem::take(&mut claim.part.records), claim.part.next.min(position));
        }
        let part = &claim.part;
        let first = desk.inbox.queues.get(partition).and_then(|queue| queue.records().next());
        let Some(record) = first.filter(|_| part.checkpoint.halt.is_some() && *partition != self.log) else {
            return Ok(());
        };
        let (offset, mut checkpoint) = (record.offset, part.checkpoint.clone());
        if let Some(message) = part.overrides.message(partition.number, record)
            && let Err(error) = self.decoder.membership(&context.pipeline.projections()[part.stream], &message).await
        {
            return match error.code.action {
                Action::Halt => self.halt(desk, partition, (Some(offset), error), None).await.map(drop),
                _ => Err(error.into()),
            };
        }
        checkpoint.halt = None;
        slot.stop();
        let saved = checkpoint::clear_pending(session, std::slice::from_mut(&mut checkpoint)).await;
        saved.or_else(|fault| if fault.is_retryable() { Ok(()) } else { Err(fault) })
    }

    /// Until the connector has created the transaction topic, admits all that is before the first transaction.
    pub async fn admit_without_log(&mut self, context: &Context, partitions: &mut Partitions, inbox: &Inbox) {
        for (partition, slot) in partitions.slots.iter_mut().filter(|(_, it)| self.projections.contains(&it.stream)) {
            let (Some(claim), Some(queue)) = (slot.claim_mut(), inbox.queues.get(partition)) else { continue };
            let (projection, at) = (&context.pipeline.projections()[claim.part.stream], &mut claim.part.checkpoint);
            let (admitted, mut until) = (at.admitted(), queue.next());
            for record in queue.records().skip_while(|record| record.offset < admitted) {
                if let Ok(Membership::Event { .. }) = self.decoder.membership(projection, &record.message).await {
                    until = record.offset;
                    self.blocked.take_if(|(own, offset, _)| own == partition && *offset != until);
                    self.blocked.get_or_insert_with(|| (partition.clone(), until, Instant::now()));
                    break;
                }
            }
            if until > admitted {
                at.admit(until);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_was_read_ahead_in_an_added_partition_keeps_the_views_waiting() {
        let (mut first, mut added) = (Checkpoint::new("p", "t", 0), Checkpoint::new("p", "t", 1));
        first.admission.get_or_insert_default().note_ahead(1, 2);
        assert!(has_read_ahead(&[&first]) && has_read_ahead(&[&first, &added]));
        added.offset = 3;
        assert!(!has_read_ahead(&[&first, &added]));
    }
}
