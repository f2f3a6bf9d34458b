//! Sends the source's events to the log, and remembers what it put at each offset.

use std::collections::BTreeMap;

use serde_json::Value;

use super::source::Source;
use crate::clock;
use crate::decode::Message;
use crate::log::Partition;
use crate::log::memory::Broker;

#[derive(Debug, Clone, PartialEq)]
pub enum Poison {
    /// It stands for no change, and is to be skipped.
    Junk,
    /// It should have had this value.
    Garbled(Vec<u8>),
}

#[derive(Debug, Clone)]
pub struct Sent {
    /// Counts all records, so that it orders those of different partitions.
    pub serial: usize,
    /// In milliseconds.
    pub at: i64,
    /// As in `Event`.
    pub id: Value,
    pub is_repeat: bool,
    pub is_tombstone: bool,
    pub poison: Option<Poison>,
}

#[derive(Default)]
pub struct Connector {
    /// Indexes into the source's events: the next to send, and the first that has never been sent.
    next: usize,
    furthest: usize,
    /// By table, partition and offset.
    pub sent: BTreeMap<(usize, i32, i64), Sent>,
    pub last_sent_at: i64,
}

impl Connector {
    pub fn is_done(&self, source: &Source) -> bool {
        self.next == source.events.len()
    }

    /// Goes back over the last few changes.
    pub fn restart(&mut self, source: &Source) {
        let Some(from) = source.events.get(self.next.saturating_sub(fastrand::usize(1..=12))) else { return };
        self.next = source.events.partition_point(|event| event.lsn < from.lsn);
    }

    /// Sends the next event, if there is one. With `poisoned` it is garbled, or junk goes before it.
    pub fn send(&mut self, source: &Source, broker: &mut Broker, poisoned: bool) {
        let Some(event) = source.events.get(self.next) else { return };
        let topic = &source.tables[event.table].projection.topic;
        let hash = event.message.key.as_deref().map_or_else(|| fastrand::u32(..), crc32fast::hash);
        // Small keys differ too little in their checksum's low bits.
        let partition = Partition::new(topic, (hash % 1009) as i32 % broker.topics[topic].partitions);

        let poison = poisoned.then(|| event.message.value.clone().filter(|_| fastrand::bool()));
        let poison = poison.map(|value| value.map_or(Poison::Junk, Poison::Garbled));
        let value = if poisoned { Some(b"{\"op\":".to_vec()) } else { event.message.value.clone() };
        let (at, is_repeat) = (clock::now().timestamp_millis(), self.next < self.furthest);
        let offset = broker.append(&partition, at, Message { value, ..event.message.clone() }).unwrap();
        if poison != Some(Poison::Junk) {
            self.next += 1;
        }
        let is_tombstone = event.message.value.is_none();
        let sent = Sent { serial: self.sent.len(), at, id: event.id.clone(), is_repeat, is_tombstone, poison };
        self.sent.insert((event.table, partition.number, offset), sent);
        (self.furthest, self.last_sent_at) = (self.furthest.max(self.next), at);
    }
}
