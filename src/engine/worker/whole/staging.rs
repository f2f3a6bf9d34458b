//! Takes a source's records out of the inbox in the order of its transactions, and holds them until a job applies them.
//! That goes on while the previous job runs. Nothing here is stored: after any doubt the records go back to the inbox.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use crate::base::error::{Action, Result};
use crate::decode::{Boundary, Decoder, Membership};
use crate::engine::transactions::{Head, Heads, Lack, Next, Sequencer};
use crate::engine::worker::inbox::Inbox;
use crate::kafka::{Message, Partition, Record};
use crate::pipeline::Projection;
use crate::projection::stage::{Context, PartitionBatch, Staged};
use crate::store::formats::audit::Overrides;
use crate::store::formats::transactions::Sequence;

/// A transaction whose records are larger than this does not go into one commit.
const MAX_TRANSACTION_BYTES: usize = 96 << 20;
/// Under a backlog, a commit takes transactions until it has this many batches' records or bytes.
const BATCHES_AT_A_TIME: usize = 5;

/// One partition's staged records.
pub struct Input {
    pub partition: Partition,
    pub stream: usize,
    overrides: Arc<Overrides>,
    records: Vec<Record>,
    /// One for each record.
    staged: Vec<Staged>,
    /// The records cover the offsets from `start` to `next`.
    pub start: i64,
    pub next: i64,
    /// How many of the records are before the cut, and the offset that follows them.
    cut: (usize, i64),
    /// Its offset in `Realignment::ends`, or 0.
    excused_below: i64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Size {
    records: usize,
    /// The records that are changes, so no tombstones.
    changes: usize,
    bytes: usize,
    /// How many ways there are to end a commit after a change.
    units: usize,
}

/// A point up to which the staged records may be committed.
pub struct Cut {
    pub sequence: Sequence,
    size: Size,
    /// When the first record before it was staged.
    pub since: Instant,
}

/// How far to stage.
#[derive(Clone, Copy)]
pub struct Goal {
    /// The most transactions.
    pub units: usize,
    /// Whether the views are waiting, so that a commit may end anywhere.
    pub is_open: bool,
    pub is_overdue: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Stop {
    /// There is enough for a commit.
    Full,
    /// The transaction after the cut is too large for one commit.
    Oversize,
    Waiting(Option<Lack>),
}

pub struct Staging {
    /// The transaction topic.
    pub log: Input,
    pub boundary: Head<Option<Boundary>>,
    pub inputs: Vec<Input>,
    pub heads: Vec<Head<Membership>>,
    unlabelled_until: Vec<i64>,
    pub cut: Option<Cut>,
    size: Size,
    /// Whether something has been taken since the cut, and whether a change has been since the last unit.
    has_moved: bool,
    has_change: bool,
    rank: u64,
    /// From when snapshot rows and changes without metadata count as having stopped.
    quiet_at: Instant,
    /// Whether the last row of a snapshot has been taken since the source was last between transactions.
    has_last_row: bool,
}

impl Cut {
    pub fn units(&self) -> usize {
        self.size.units
    }
}

impl Input {
    fn new(partition: &Partition, part: &PartitionBatch, ends: &BTreeMap<Partition, i64>) -> Self {
        let position = part.checkpoint.position;
        Self {
            partition: partition.clone(),
            stream: part.stream,
            overrides: part.overrides.clone(),
            records: Vec::new(),
            staged: Vec::new(),
            start: position,
            next: position,
            cut: (0, position),
            excused_below: ends.get(partition).copied().unwrap_or(0),
        }
    }

    /// Reads the partition's next record with `read`. `skipped` stands for an offset that has no record to read.
    async fn head<T>(
        &self,
        inbox: &Inbox,
        skipped: T,
        read: impl AsyncFnOnce(&Message) -> Result<T>,
    ) -> Result<Head<T>> {
        let Some(queue) = inbox.queues.get(&self.partition) else { return Ok(Head::Unfetched) };
        let Some(record) = queue.records().next() else {
            return Ok(match () {
                () if !queue.is_empty() => Head::Record { offset: self.next, time: 0, content: skipped },
                () if queue.waiting() > 0 => Head::Unfetched,
                () => Head::Empty,
            });
        };
        let (offset, time) = (record.offset, record.time);
        let Some(message) = self.overrides.message(self.partition.number, record) else {
            return Ok(Head::Record { offset, time, content: skipped });
        };
        match read(&message).await {
            Ok(content) => Ok(Head::Record { offset, time, content }),
            Err(error) if error.code.action == Action::Halt => Ok(Head::Unreadable { offset, error }),
            Err(outage) => Err(outage),
        }
    }

    /// Returns the record's size.
    fn take(&mut self, inbox: &mut Inbox, rank: u64) -> usize {
        let Some((record, next)) = inbox.pop(&self.partition) else { return 0 };
        let bytes = record.as_ref().map_or(0, Record::bytes);
        self.staged.extend(record.as_ref().map(|_| Staged { rank, decoded: None }));
        self.records.extend(record);
        self.next = next;
        bytes
    }

    /// Decodes the last record taken. If that fails, the job meets the same error.
    async fn decode_last(&mut self, decoder: &mut Decoder, projection: &Projection) {
        if let Some((record, staged @ Staged { decoded: None, .. })) = self.records.last().zip(self.staged.last_mut())
            && let Some(message) = self.overrides.message(self.partition.number, record)
            && let Ok(event) = decoder.decode(projection, &message).await
        {
            staged.decoded = Some(Box::new((event, std::mem::take(&mut decoder.shape))));
        }
    }

    /// Removes what is before the cut, and returns it. `None` if the cut does not move this partition.
    pub fn split_off_cut(&mut self) -> Option<(Vec<Record>, Vec<Staged>, i64)> {
        let (count, next) = self.cut;
        (next > self.start).then(|| {
            (self.start, self.cut) = (next, (0, next));
            (self.records.drain(..count).collect(), self.staged.drain(..count).collect(), next)
        })
    }
}

impl Staging {
    /// The partitions' records must all be unapplied, from their positions on. `ends` are a realignment's.
    pub fn new(
        context: &Context,
        log: (&Partition, &PartitionBatch),
        inputs: &[(&Partition, &PartitionBatch)],
        ends: &BTreeMap<Partition, i64>,
    ) -> Self {
        let admissions = inputs.iter().map(|(_, part)| part.checkpoint.admission.as_ref());
        Self {
            log: Input::new(log.0, log.1, ends),
            boundary: Head::Empty,
            inputs: inputs.iter().map(|(partition, part)| Input::new(partition, part, ends)).collect(),
            heads: vec![Head::Empty; inputs.len()],
            unlabelled_until: admissions.map(|admission| admission.map_or(0, |it| it.unlabelled_until)).collect(),
            cut: None,
            size: Size::default(),
            has_moved: false,
            has_change: false,
            rank: 0,
            has_last_row: false,
            quiet_at: Instant::now() + super::settling(context),
        }
    }

    pub fn all_inputs(&mut self) -> impl Iterator<Item = &mut Input> {
        [&mut self.log].into_iter().chain(&mut self.inputs)
    }

    pub fn put_back(mut self, inbox: &mut Inbox) {
        for input in self.all_inputs() {
            inbox.put_back(&input.partition, std::mem::take(&mut input.records), input.start);
        }
    }

    /// Moves the cut behind all that is staged.
    pub fn cut_here(&mut self, sequence: &Sequence) {
        if std::mem::take(&mut self.has_moved) {
            self.all_inputs().for_each(|input| input.cut = (input.records.len(), input.next));
            let since = self.cut.as_ref().map_or_else(Instant::now, |cut| cut.since);
            self.cut = Some(Cut { sequence: sequence.clone(), size: self.size, since });
        }
    }

    /// Call along with `Input::split_off_cut`.
    pub fn take_cut(&mut self) -> Option<Cut> {
        self.cut.take().inspect(|cut| self.size = self.beyond(cut.size))
    }

    fn beyond(&self, cut: Size) -> Size {
        let Size { records, changes, bytes, units } = self.size;
        Size {
            records: records - cut.records,
            changes: changes - cut.changes,
            bytes: bytes - cut.bytes,
            units: units - cut.units,
        }
    }

    /// Whether each table's partition has been taken up to its offset in `ends`, or to a record that waits for its
    /// turn. An unreadable record or an open Kafka transaction may hide the rest.
    fn has_reached(&self, ends: impl Iterator<Item = i64>) -> bool {
        let mut all = self.inputs.iter().zip(&self.heads).zip(ends);
        all.all(|((input, head), end)| input.next >= end || matches!(head, Head::Record { .. }))
    }

    async fn read_change(
        &mut self,
        (context, decoder, inbox): (&Context, &mut Decoder, &Inbox),
        sequencer: &mut Sequencer,
        index: usize,
    ) -> Result<()> {
        let input = &self.inputs[index];
        let projection = &context.pipeline.projections()[input.stream];
        self.heads[index] = Head::Unfetched;
        let read = async |message: &Message| {
            let (membership, table) = decoder.membership_and_table(projection, message).await?;
            sequencer.tables.learn(input.stream, &table);
            Ok(membership)
        };
        self.heads[index] = input.head(inbox, Membership::Neutral, read).await?;
        Ok(())
    }

    async fn read_boundary(&mut self, decoder: &mut Decoder, projection: &Projection, inbox: &Inbox) -> Result<()> {
        self.boundary = Head::Unfetched;
        self.boundary = self.log.head(inbox, None, async |it| decoder.boundary(projection, it).await).await?;
        Ok(())
    }

    /// Stages what has been fetched. Fails only while the schema registry does not answer.
    pub async fn advance(
        &mut self,
        (context, decoder, inbox): (&Context, &mut Decoder, &mut Inbox),
        (sequencer, projection): (&mut Sequencer, &Projection),
        goal: Goal,
    ) -> Result<Stop> {
        // A head without content may stand for a gap in the offsets, after which a record has been fetched since.
        if matches!(self.boundary, Head::Unfetched | Head::Empty | Head::Record { content: None, .. }) {
            self.read_boundary(decoder, projection, inbox).await?;
        }
        for index in 0..self.heads.len() {
            if let Head::Unfetched | Head::Empty | Head::Record { content: Membership::Neutral, .. } = self.heads[index]
            {
                self.read_change((context, decoder, inbox), sequencer, index).await?;
            }
        }
        let (tuning, now) = (&context.deps.tuning, Instant::now());
        let stop = loop {
            let is_between = sequencer.sequence.is_between_transactions();
            let is_full = self.size.records >= BATCHES_AT_A_TIME * tuning.batch.records
                || self.size.bytes >= tuning.batch.bytes.saturating_mul(BATCHES_AT_A_TIME);
            let uncut = self.beyond(self.cut.as_ref().map_or_else(Size::default, |cut| cut.size));
            if is_between && self.size.units >= goal.units || is_full && (is_between || goal.is_open) {
                break Stop::Full;
            } else if !is_between && (uncut.changes > tuning.transaction_limit || uncut.bytes > MAX_TRANSACTION_BYTES) {
                break Stop::Oversize;
            }
            let heads = Heads {
                boundary: &self.boundary,
                changes: &self.heads,
                unlabelled_until: &self.unlabelled_until,
                excused_below: self.log.excused_below,
                may_realign: sequencer.sequence.is_realigning
                    && self.log.next >= self.log.excused_below
                    && self.has_reached(self.inputs.iter().map(|input| input.excused_below)),
                has_all_unlabelled: !sequencer.sequence.has_loose_rows
                    || self.has_reached(self.unlabelled_until.iter().copied()),
                is_quiet: now >= self.quiet_at,
                is_overdue: goal.is_overdue,
            };
            let next = sequencer.next(&heads);
            self.has_moved |= !matches!(next, Next::Wait(_));
            self.rank += 1;
            match next {
                Next::Wait(lack) => break Stop::Waiting(lack),
                Next::Again => {}
                Next::Boundary => {
                    self.size.bytes += self.log.take(inbox, self.rank);
                    self.read_boundary(decoder, projection, inbox).await?;
                }
                Next::Change(index) => {
                    self.note_change(context, index, now);
                    let input = &mut self.inputs[index];
                    self.size.bytes += input.take(inbox, self.rank);
                    // Only as many as a usual commit takes, since a row may be far larger than its record.
                    if !goal.is_open && !is_full {
                        input.decode_last(decoder, &context.pipeline.projections()[input.stream]).await;
                    }
                    self.read_change((context, decoder, inbox), sequencer, index).await?;
                }
            }
            if sequencer.sequence.is_between_transactions() {
                self.size.units += usize::from(std::mem::take(&mut self.has_change));
                self.has_last_row = false;
                self.cut_here(&sequencer.sequence);
            }
        };
        if goal.is_open {
            self.cut_here(&sequencer.sequence);
        }
        Ok(stop)
    }

    fn note_change(&mut self, context: &Context, index: usize, now: Instant) {
        let Head::Record { content, .. } = &self.heads[index] else { return };
        (self.has_change, self.size.records) = (true, self.size.records + 1);
        self.size.changes += usize::from(*content != Membership::Neutral);
        match content {
            // The next table may take a while to read. After the last row, other partitions' rows are still in flight.
            Membership::Snapshot { is_last } => {
                self.has_last_row |= is_last;
                self.quiet_at =
                    now + if self.has_last_row { super::settling(context) } else { context.deps.tuning.grace };
            }
            Membership::Unlabelled(_) => self.quiet_at = now + super::settling(context),
            _ => {}
        }
    }
}
