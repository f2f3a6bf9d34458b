//! Picks a topic's next round. The waiting records are sorted into a lane for each key, and a round takes one record
//! from every lane before it takes a second from any. So a key with a long backlog does not hold up the others.

use std::collections::{HashMap, VecDeque};

use itertools::Itertools;
use redb::{Error, ReadOnlyTable, ReadableTable};

use super::file::Stored;
use super::{Entry, Round, size_of};
use crate::base::settings::BatchLimit;

/// These bound the lanes' memory. Later records join the lanes as earlier ones leave.
const MAX_RECORDS: usize = 1_000_000;
const MAX_KEY_BYTES: usize = 1 << 20;
/// The most that one round adds to the lanes, because requests wait meanwhile.
const SCAN_BYTES: usize = 8 << 20;

/// Held only in memory, and rebuilt from the table after a restart.
#[derive(Default)]
pub struct Lanes {
    /// Each key's sequence numbers, in order. No lane is empty.
    lanes: HashMap<String, VecDeque<u64>>,
    /// Every waiting record below this number is in a lane.
    scanned: u64,
    records: usize,
    /// The keys' sizes, each counted as a record with no value.
    key_bytes: usize,
}

impl Lanes {
    pub fn round(
        &mut self,
        table: &ReadOnlyTable<u64, Stored>,
        limit: BatchLimit,
        with_repeats: bool,
    ) -> Result<Round, Error> {
        self.scan(table)?;
        let lanes: Vec<_> = self.lanes.values().sorted_unstable_by_key(|lane| lane[0]).collect();
        let firsts = lanes.iter().map(|lane| (lane[0], None));
        let repeats = lanes.iter().enumerate().filter(|(_, lane)| with_repeats && lane.len() > 1);
        let repeats = repeats.map(|(first, lane)| lane.iter().skip(1).map(move |&number| (number, Some(first))));
        let (mut round, mut bytes) = (Round::default(), 0);
        for (number, first) in firsts.chain(repeats.kmerge()).take(limit.records) {
            let stored = table.get(number)?.ok_or_else(|| std::io::Error::other("a waiting record is missing"))?;
            let (arrival, event_time, key, value) = stored.value();
            bytes += size_of(key, value);
            if bytes > limit.bytes && !round.firsts.is_empty() {
                break;
            }
            let entry = Entry { arrival, event_time: event_time.into(), key: key.into(), value: value.map(Into::into) };
            match first {
                None => round.firsts.push((number, entry)),
                Some(first) => round.repeats.push((number, entry, first)),
            }
        }
        Ok(round)
    }

    fn scan(&mut self, table: &ReadOnlyTable<u64, Stored>) -> Result<(), Error> {
        let mut bytes = 0;
        for record in table.range(self.scanned..)? {
            if bytes >= SCAN_BYTES || self.records >= MAX_RECORDS || self.key_bytes >= MAX_KEY_BYTES {
                break;
            }
            let (number, stored) = record?;
            let (number, (_, _, key, value)) = (number.value(), stored.value());
            if let Some(lane) = self.lanes.get_mut(key) {
                lane.push_back(number);
            } else {
                self.lanes.insert(key.to_owned(), [number].into());
                self.key_bytes += size_of(key, None);
            }
            (self.scanned, self.records, bytes) = (number + 1, self.records + 1, bytes + size_of(key, value));
        }
        Ok(())
    }

    /// Takes out a key's oldest record, if the scan has reached it.
    pub fn remove(&mut self, key: &str, number: u64) {
        let Some(lane) = self.lanes.get_mut(key).filter(|lane| lane[0] == number) else { return };
        lane.pop_front();
        self.records -= 1;
        if lane.is_empty() {
            self.lanes.remove(key);
            self.key_bytes -= size_of(key, None);
        } else if lane.len() < lane.capacity() / 4 {
            lane.shrink_to_fit();
        }
    }
}
