//! The simulated Debezium connector. It sends the source's events to Kafka and remembers what it wrote at each offset,
//! which is what `promises` checks the service against.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use super::source::{Event, Source};
use super::whole::{BOUNDARY, TOPIC};
use crate::base::clock;
use crate::kafka::Partition;
use crate::kafka::memory::State;

#[derive(Debug, Clone, PartialEq)]
pub enum Poison {
    /// An extra unreadable record that carries no change. The operator should skip it.
    Junk,
    /// A real change that was made unreadable. The operator should replace it with this original value.
    Garbled(Vec<u8>),
}

pub struct Sent {
    /// Has the message as it was sent, so with `poison` its value is unreadable. A re-sent change keeps its serial.
    pub event: Event,
    /// When the record was really sent, in milliseconds, regardless of `Connector::skew`.
    pub at: i64,
    pub poison: Option<Poison>,
}

#[derive(Default)]
pub struct Connector {
    /// The index of the source's next event.
    next: usize,
    /// Added to the records' Kafka timestamps, in milliseconds.
    pub skew: i64,
    /// By table, partition and offset.
    pub sent: BTreeMap<(usize, i32, i64), Sent>,
    pub last_sent_at: i64,
    /// During a crash, the partitions whose records are lost.
    cut_off: BTreeSet<Partition>,
    down_until: Option<Instant>,
}

impl Connector {
    pub fn is_done(&self, source: &Source) -> bool {
        self.next == source.events.len()
    }

    pub fn can_send(&self, source: &Source) -> bool {
        !self.is_done(source) && self.down_until.is_none_or(|until| Instant::now() >= until)
    }

    /// Crashes with all unsent changes in flight, so that they reach only some partitions, and re-sends them from
    /// `until`. Returns what `send` does, or `None` if the connector is down, has nothing to send or is in a snapshot.
    pub fn crash(&mut self, source: &Source, broker: &mut State, until: Instant) -> Option<Vec<(usize, i32, i64)>> {
        let from = Some(self.next).filter(|next| *next >= source.resend_floor && self.can_send(source))?;
        self.cut_off = broker.segments.keys().filter(|_| fastrand::bool()).cloned().collect();
        let mut places = Vec::new();
        while !self.is_done(source) {
            places.extend(self.send(source, broker, false));
        }
        self.cut_off.clear();
        self.go_back(source, from);
        // The stored offset may be older still.
        if source.journal.is_some() && fastrand::bool() {
            self.restart(source);
        }
        self.down_until = Some(until);
        Some(places)
    }

    /// Rewinds, so that the last few changes are re-sent.
    pub fn restart(&mut self, source: &Source) {
        let from = self.next.saturating_sub(fastrand::usize(1..=12)).max(source.resend_floor);
        if from < self.next {
            self.go_back(source, from);
        }
    }

    /// Rewinds to the start of the transaction that contains the event at index `from`. With transaction metadata,
    /// it may also resume in the middle.
    fn go_back(&mut self, source: &Source, from: usize) {
        let start = source.events.partition_point(|event| event.serial < source.events[from].serial);
        let may_resume = source.journal.is_some() && source.events[from].message.value.is_some();
        self.next = if may_resume && fastrand::bool() { from } else { start };
    }

    pub fn resume(&mut self) {
        self.down_until = None;
    }

    /// Sends the next event, if any, and its tombstone. With `poisoned`, sends an unreadable record instead: see
    /// `Poison`. Returns the table, partition and offset of each record.
    pub fn send(&mut self, source: &Source, broker: &mut State, poisoned: bool) -> Vec<(usize, i32, i64)> {
        let Some(event) = source.events.get(self.next).filter(|_| self.can_send(source)) else { return Vec::new() };
        if event.table == BOUNDARY {
            let (partition, at) = (Partition::new(TOPIC, 0), clock::exact().timestamp_millis());
            if !self.cut_off.contains(&partition) {
                broker.append(&partition, at + self.skew, event.message.clone());
            }
            (self.next, self.last_sent_at) = (self.next + 1, at);
            return Vec::new();
        }
        let topic = &source.tables[event.table].projection.topic;
        let hash = event.message.key.as_deref().map_or_else(|| fastrand::u32(..), crc32fast::hash);
        // Small keys differ too little in their checksum's low bits.
        let partition = Partition::new(topic, (hash % 1009) as i32 % broker.topics[topic].partitions);
        if self.cut_off.contains(&partition) {
            self.next += 1;
            return Vec::new();
        }

        let poison = poisoned.then(|| event.message.value.clone().filter(|_| fastrand::bool()));
        let poison = poison.map(|value| value.map_or(Poison::Junk, Poison::Garbled));
        let (mut event, at) = (event.clone(), clock::exact().timestamp_millis());
        if poisoned {
            event.message.value = Some(b"{\"op\":".to_vec());
        }
        let offset = broker.append(&partition, at + self.skew, event.message.clone()).unwrap();
        if poison != Some(Poison::Junk) {
            self.next += 1;
        }
        let place = (event.table, partition.number, offset);
        self.sent.insert(place, Sent { event, at, poison });
        self.last_sent_at = at;
        let has_tombstone = source.events.get(self.next).is_some_and(|next| next.message.value.is_none());
        [vec![place], if has_tombstone { self.send(source, broker, false) } else { Vec::new() }].concat()
    }
}
