//! Puts the records of a source's partitions back into the order of its transactions. Does no I/O.
//!
//! The transaction topic has each transaction's END in commit order, with a count of events for each table. Every
//! partition is in commit order too, so `Sequencer::next` looks only at the first record of each. It takes a table's
//! events by ordinal, and counts each ordinal once, whichever of them were sent twice.
//!
//! `repeats` recognises what a restarted connector sends again, and `tables` says which of END's tables the pipeline
//! reads. The worker's side is `worker::whole`.

mod repeats;
mod tables;
#[cfg(test)]
mod tests;

use std::cmp::Ordering::Less;

use crate::base::error::Error;
use crate::decode::{Boundary, Membership, Source, stable_id};
use crate::projection::order::by_position;
use crate::store::formats::transactions::{Begun, Ended, Ordinals, Sequence};
use repeats::Recent;
pub use tables::{Tables, is_same_table};

/// By how many milliseconds an event's time in Kafka may be before that of the BEGIN that was sent ahead of it.
const MAX_TIME_SKEW_MS: i64 = 500;

/// A transaction's events are taken around at most this many gaps in a table's ordinals.
const MAX_GAPS: usize = 1_000;

/// A partition's next record.
#[derive(Debug, Clone, PartialEq)]
pub enum Head<T> {
    /// The partition has records that have not been fetched yet.
    Unfetched,
    Empty,
    Unreadable {
        offset: i64,
        error: Error,
    },
    /// `time` is Kafka's.
    Record {
        offset: i64,
        time: i64,
        content: T,
    },
}

impl<T> Head<T> {
    pub fn error(&self) -> Option<(i64, &Error)> {
        if let Self::Unreadable { offset, error } = self { Some((*offset, error)) } else { None }
    }
}

/// What has been fetched, and what only the worker's clock can tell.
pub struct Heads<'a> {
    /// The transaction topic's. `None` stands for an offset without a BEGIN or an END.
    pub boundary: &'a Head<Option<Boundary>>,
    pub changes: &'a [Head<Membership>],
    /// For each of `changes`: its `Admission::unlabelled_until`.
    pub unlabelled_until: &'a [i64],
    /// Whether no partition may have more of the changes below those offsets that precede the transactions.
    pub has_all_unlabelled: bool,
    /// During a realignment: the transactions that began below this offset may have been applied in part.
    pub excused_below: i64,
    /// Whether all the events of those transactions have arrived, and their BEGINs have been taken.
    pub may_realign: bool,
    /// Whether snapshot rows and changes without metadata have stopped coming.
    pub is_quiet: bool,
    /// Whether a table's next event is so late that it may be behind later ones, as after partitions were added.
    pub is_overdue: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Next {
    /// Take the first record of the transaction topic.
    Boundary,
    /// Take the first record of the partition at this index.
    Change(usize),
    /// Nothing is to be taken, but the `Sequence` has changed.
    Again,
    /// Nothing can be taken until more has been fetched.
    Wait(Option<Lack>),
}

/// What should have come, and has not.
#[derive(Debug, Clone, PartialEq)]
pub enum Lack {
    /// Some of the table's events: only `taken` have come, of the `count` in END.
    Events {
        id: String,
        table: String,
        taken: i64,
        count: i64,
    },
    End {
        id: String,
        table: Option<String>,
    },
    /// The transaction of the first record of the partition at this index.
    Metadata(usize),
}

#[derive(Default)]
pub struct Sequencer {
    pub sequence: Sequence,
    pub tables: Tables,
    recent: Recent,
}

impl Sequence {
    /// Whether the records taken so far give a state that the source had.
    pub fn is_between_transactions(&self) -> bool {
        self.ordinals.is_empty() && !self.has_loose_rows && !self.is_realigning
    }

    /// Notes an event as the last so far, unless its transaction has had a later one.
    pub fn note_event(&mut self, id: &str, source: &Source) {
        self.latest = self.latest.max(source.time);
        match &mut self.last_event {
            Some((own, last)) if own == id && by_position(source, last) == Some(Less) => {}
            Some((own, last)) if own == id => *last = *source,
            last => *last = Some((id.to_owned(), *source)),
        }
    }

    /// How many of the table's first `count` events have been taken. `None` if none has been seen.
    fn taken(&self, table: &str, count: i64) -> Option<i64> {
        self.ordinals.iter().find(|(own, _)| is_same_table(own, table)).map(|(_, ordinals)| ordinals.count(count))
    }

    fn has_begun(&self, id: &str) -> Option<&Begun> {
        self.begun.as_ref().filter(|begun| begun.id == id)
    }

    fn is_released(&self, id: &str) -> bool {
        self.released.iter().any(|released| released == id)
    }
}

impl Heads<'_> {
    fn records(&self) -> impl Iterator<Item = (usize, i64, i64, &Membership)> {
        self.changes.iter().enumerate().filter_map(|(index, head)| match head {
            Head::Record { offset, time, content } => Some((index, *offset, *time, content)),
            _ => None,
        })
    }

    /// The earliest change that waits, whether or not it is in a transaction.
    fn earliest(&self, is_wanted: impl Fn(&Membership) -> bool) -> Option<(usize, &Source, &Membership)> {
        let changes = self.records().filter_map(|(index, _, _, content)| match content {
            Membership::Event { source, .. } | Membership::Single(source) | Membership::Unlabelled(source) => {
                is_wanted(content).then_some((index, source, content))
            }
            _ => None,
        });
        changes.min_by_key(|(_, source, _)| (source.time, source.position))
    }

    /// When the next transaction was sent, by Kafka's time. That places a snapshot, whose source time is not the
    /// database's.
    fn next_transaction_sent(&self) -> Option<i64> {
        let events = self.records().filter(|(.., content)| matches!(content, Membership::Event { .. }));
        match self.boundary {
            Head::Record { time, .. } => Some(*time),
            Head::Empty => events.map(|(_, _, time, _)| time).min(),
            _ => Some(i64::MIN),
        }
    }

    fn table_in(&self, transaction: &str) -> Option<&String> {
        self.records().find_map(|(.., content)| match content {
            Membership::Event { id, table, .. } if id == transaction => Some(table),
            _ => None,
        })
    }
}

impl Sequencer {
    /// Goes back to a stored sequence, whose transaction topic is at `position`.
    pub fn rewind(&mut self, sequence: Sequence, position: i64) {
        self.sequence = sequence;
        self.recent.forget_from(position);
    }

    /// Decides what to take, and notes it as taken.
    pub fn next(&mut self, heads: &Heads<'_>) -> Next {
        let end = match heads.boundary {
            Head::Record { content: None, .. } => return Next::Boundary,
            Head::Record { offset, time, content: Some(Boundary { id, counts: None, .. }) } => {
                self.begin(stable_id(id), *offset, *time);
                return Next::Boundary;
            }
            Head::Record { content: Some(end), .. } if self.is_repeated_end(end) => {
                self.sequence.begun.take_if(|begun| begun.id == stable_id(&end.id));
                self.sequence.begun.iter_mut().for_each(|begun| begun.is_replayed = true);
                return Next::Boundary;
            }
            Head::Record { offset, content: Some(end), .. } => Some((*offset, end)),
            _ => None,
        };
        if let Some(index) = self.take_without_turn(heads, end.map(|(_, end)| stable_id(&end.id))) {
            return Next::Change(index);
        }
        // A record that is in no transaction may be among those, and may have to go first.
        if *heads.boundary == Head::Unfetched || heads.changes.contains(&Head::Unfetched) {
            return Next::Wait(None);
        }
        let sequence = &mut self.sequence;
        let is_unfinished = |begun: &&Begun| begun.offset < heads.excused_below && !sequence.is_released(&begun.id);
        let unfinished = sequence.begun.as_ref().filter(is_unfinished).map(|begun| begun.id.clone());
        if sequence.is_realigning && heads.may_realign && unfinished.is_none() {
            sequence.is_realigning = false;
            return Next::Again;
        }
        match (end, heads.earliest(|_| true)) {
            (Some((offset, end)), _) => self.complete(heads, offset, end),
            _ if heads.is_quiet && heads.has_all_unlabelled && std::mem::take(&mut sequence.has_loose_rows) => {
                Next::Again
            }
            (None, Some((index, _, Membership::Single(_)))) => Next::Change(index),
            (None, Some((_, _, Membership::Event { id, table, .. }))) => {
                Next::Wait(Some(Lack::End { id: id.clone(), table: Some(table.clone()) }))
            }
            (None, Some((index, ..))) => Next::Wait(Some(Lack::Metadata(index))),
            (None, None) => Next::Wait(unfinished.map(|id| Lack::End { id, table: None })),
        }
    }

    /// A connector that restarts first repeats older transactions, so the one that was under way stays the begun one.
    fn begin(&mut self, id: &str, offset: i64, time: i64) {
        match &mut self.sequence.begun {
            Some(begun) if begun.id == id && begun.is_replayed => begun.is_replayed = false,
            Some(begun) if begun.id == id => begun.again_at = Some(time),
            Some(_) => {}
            begun => *begun = Some(Begun { id: id.to_owned(), offset, again_at: None, is_replayed: false }),
        }
    }

    /// Takes a record that needs no END: one that has been applied before, or that belongs to no transaction.
    fn take_without_turn(&mut self, heads: &Heads<'_>, current: Option<&str>) -> Option<usize> {
        let mut is_free = |&(index, offset, time, content): &(usize, i64, i64, &Membership)| match content {
            Membership::Neutral => true,
            Membership::Event { id, .. } if self.sequence.is_released(id) => {
                // No END will name this transaction as the last.
                if current.is_none() && self.sequence.begun.take_if(|begun| begun.id == *id).is_some() {
                    let (offset, latest) = self.sequence.last.as_ref().map_or((-1, None), |it| (it.offset, it.latest));
                    self.sequence.last = Some(Ended { id: id.clone(), offset, latest });
                }
                true
            }
            Membership::Event { id, source, .. } => Some(id.as_str()) != current && self.is_repeated_event(id, source),
            Membership::Single(_) => false,
            Membership::Unlabelled(_) if offset >= heads.unlabelled_until[index] => false,
            Membership::Snapshot { .. } if heads.next_transaction_sent().is_some_and(|sent| sent <= time) => false,
            Membership::Unlabelled(_) | Membership::Snapshot { .. } => {
                self.sequence.has_loose_rows = true;
                true
            }
        };
        heads.records().find(|head| is_free(head)).map(|(index, ..)| index)
    }

    /// Takes the next record on the way to the END at `offset`, and at last the END itself.
    fn complete(&mut self, heads: &Heads<'_>, offset: i64, end: &Boundary) -> Next {
        let (sequence, id) = (&mut self.sequence, stable_id(&end.id));
        let began = sequence.has_begun(id).map_or(offset, |begun| begun.offset);
        if began < heads.excused_below || sequence.is_released(id) {
            return self.pass(heads, offset, end);
        }
        if let Some(earlier) = sequence.begun.as_ref().filter(|begun| begun.id != id)
            && let Some(table) = heads.table_in(&earlier.id)
        {
            return Next::Wait(Some(Lack::End { id: earlier.id.clone(), table: Some(table.clone()) }));
        }
        let outside = heads.earliest(|content| !matches!(content, Membership::Event { .. }));
        let millis = outside.and_then(|(_, source, _)| source.time).map(|time| time / 1000);
        let is_earlier = millis.zip(end.time).is_some_and(|(own, end)| own < end);
        if !is_earlier {
            let next = self.take_event(heads, id, false);
            if let Some(index) = next.or_else(|| heads.is_overdue.then(|| self.take_event(heads, id, true))?) {
                return Next::Change(index);
            }
            let mut counts = end.counts.iter().flatten();
            let lack = counts.find_map(|(table, count)| {
                let taken = self.sequence.taken(table, *count).or_else(|| self.tables.is_read(table).then_some(0))?;
                (taken < *count).then(|| Lack::Events { id: id.to_owned(), table: table.clone(), taken, count: *count })
            });
            let Some(lack) = lack else { return self.pass(heads, offset, end) };
            // A snapshot row from the same millisecond may be in the way.
            let sent = heads.next_transaction_sent();
            let is_in_the_way = |(_, _, time, it): &(_, _, i64, &Membership)| {
                matches!(it, Membership::Snapshot { .. }) && Some(*time) == sent
            };
            if let Some((index, ..)) = heads.records().find(is_in_the_way).filter(|_| heads.is_overdue) {
                self.sequence.has_loose_rows = true;
                return Next::Change(index);
            } else if outside.is_none() || millis.zip(end.time).is_some_and(|(own, end)| own > end) {
                return Next::Wait(Some(lack));
            }
        }
        let Some((index, _, content)) = outside else { return Next::Wait(None) };
        self.sequence.has_loose_rows |= matches!(content, Membership::Unlabelled(_));
        Next::Change(index)
    }

    /// Takes an event of the transaction: its table's next one, a repeat of an earlier one, or with `may_skip` any.
    fn take_event(&mut self, heads: &Heads<'_>, transaction: &str, may_skip: bool) -> Option<usize> {
        let sequence = &mut self.sequence;
        // Up to Debezium 3.6.0, a connector that resumes in the middle sends BEGIN again and counts only the rest.
        let counts_from = sequence.has_begun(transaction).and_then(|begun| begun.again_at);
        heads.records().find_map(|(index, _, time, content)| {
            let Membership::Event { id, table, ordinal, source } = content else { return None };
            if id != transaction {
                return None;
            }
            let (all, none) = (&mut sequence.ordinals, Ordinals::default());
            let place = all.iter().position(|(own, _)| own == table).unwrap_or(all.len());
            let taken = all.get(place).map_or(&none, |(_, taken)| taken);
            let is_counted = counts_from.is_none_or(|from| time >= from.saturating_sub(MAX_TIME_SKEW_MS));
            if is_counted && !taken.is_next(*ordinal) && (!may_skip || taken.runs() >= MAX_GAPS) {
                return None;
            }
            all.extend((place == all.len()).then(|| (table.clone(), none)));
            if is_counted {
                all[place].1.insert(*ordinal);
            }
            sequence.note_event(id, source);
            Some(index)
        })
    }

    fn pass(&mut self, heads: &Heads<'_>, offset: i64, end: &Boundary) -> Next {
        let sequence = &mut self.sequence;
        self.recent.add(stable_id(&end.id), Some(offset));
        sequence.latest = sequence.latest.max(end.time.map(|time| time.saturating_mul(1000).saturating_add(999)));
        let latest = end.time.max(sequence.last.as_ref().and_then(|last| last.latest));
        sequence.last = Some(Ended { id: end.id.clone(), offset, latest });
        (sequence.begun, sequence.awaited) = (None, None);
        sequence.has_loose_rows &= !heads.has_all_unlabelled;
        sequence.ordinals.clear();
        Next::Boundary
    }
}
