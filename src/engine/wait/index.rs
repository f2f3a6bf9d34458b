//! Finds the offset of a transaction's END in the transaction topic. The ids do not tell: PostgreSQL numbers its
//! transactions as they begin, not as they commit.
//!
//! The index covers one range of offsets. One reader extends it at the topic's end. A second extends it backwards, in
//! growing windows, while someone looks for a transaction that may be older. Neither holds up the watcher.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use super::id::{self, TransactionId};
use crate::base::error::{Action, Attempt, Fault};
use crate::base::settings::BatchLimit;
use crate::decode::{Boundary, Decoder};
use crate::kafka::{Fetched, Partition, Reader, Record};
use crate::projection::stage::{Context, Feeds};

/// How many of the topic's last records are searched. A transaction has two.
pub const SEARCH_LIMIT: i64 = 200_000;
const FIRST_WINDOW: i64 = 1_000;
/// An index that is further behind the topic's end starts again there, where most of the wanted transactions are.
const MAX_GAP: i64 = 20_000;
const OLDER_WAIT: Duration = Duration::from_millis(5);
const FETCH: BatchLimit = BatchLimit { records: 2_000, bytes: 4 << 20 };

pub struct Index {
    stream: usize,
    partition: Partition,
    topic_id: String,
    log_start: i64,
    decoder: Decoder,
    /// By `id::key`: the lowest offset of an END, since a restarted connector may send one again.
    ends: HashMap<String, i64>,
    covered: Range<i64>,
    newer: Box<dyn Reader>,
    /// The reader of the window below `covered`, with that window's first offset.
    older: Option<(Box<dyn Reader>, i64)>,
}

impl Index {
    pub fn open(context: &Context, stream: usize, topic_id: &str, bounds: &Range<i64>) -> Attempt<Self> {
        let partition = Partition::new(&context.streams[stream].topic, 0);
        let (first, mut newer) = (bounds.start.max(bounds.end - FIRST_WINDOW), context.deps.broker.reader()?);
        newer.start(&partition, first)?;
        Ok(Self {
            stream,
            partition,
            topic_id: topic_id.to_owned(),
            log_start: bounds.start,
            decoder: context.deps.decoder.clone(),
            ends: HashMap::new(),
            covered: first..first,
            newer,
            older: None,
        })
    }

    /// Takes note of the topic as it is now. Returns false if the index is of no use for it.
    pub fn align(&mut self, topic_id: &str, bounds: &Range<i64>) -> bool {
        self.log_start = bounds.start;
        self.topic_id == topic_id && (0..=MAX_GAP).contains(&(bounds.end - self.covered.end))
    }

    pub fn find(&self, id: &TransactionId) -> Option<i64> {
        id.keys().iter().filter_map(|key| self.ends.get(key)).min().copied()
    }

    /// Whether every record up to this offset has been read, as far back as the search goes.
    pub fn has_searched(&self, offset: i64) -> bool {
        self.covered.start <= self.floor() && offset < self.covered.end
    }

    fn floor(&self) -> i64 {
        self.log_start.max(self.covered.end - SEARCH_LIMIT)
    }

    /// Adds the records that have arrived. Returns whether more are likely to be there. Drop the index after a failure.
    pub async fn advance(&mut self, context: &Context, searches_back: bool) -> Attempt<bool> {
        let mut has_more = false;
        for Fetched { records, next, .. } in self.newer.fetch(FETCH, Duration::ZERO).await? {
            has_more |= records.len() >= FETCH.records;
            self.add(context, records).await?;
            self.covered.end = next;
        }
        if self.newer.was_interrupted() {
            return Err(Fault::TopicChanged);
        }
        let (floor, length) = (self.floor(), self.covered.end - self.covered.start);
        if self.older.is_none() && searches_back && self.covered.start > floor {
            let first = floor.max(self.covered.start - 4 * length.max(FIRST_WINDOW));
            let mut reader = context.deps.broker.reader()?;
            reader.start(&self.partition, first)?;
            self.older = Some((reader, first));
        }
        if let Some((mut reader, first)) = self.older.take() {
            let mut is_read = false;
            for Fetched { records, next, .. } in reader.fetch(FETCH, OLDER_WAIT).await? {
                self.add(context, records).await?;
                has_more = true;
                is_read = next >= self.covered.start;
            }
            match is_read {
                true => self.covered.start = first,
                false => self.older = Some((reader, first)),
            }
        }
        // Some slack, so that the map is not scanned for each new transaction.
        if self.covered.start < floor - SEARCH_LIMIT / 10 {
            self.ends.retain(|_, offset| *offset >= floor);
            self.covered.start = floor;
        }
        Ok(has_more)
    }

    async fn add(&mut self, context: &Context, records: Vec<Record>) -> Attempt<()> {
        let Feeds::Transactions(source) = context.streams[self.stream].feeds else { return Ok(()) };
        let Some(projection) = context.pipeline.projections_of(source).next() else { return Ok(()) };
        for Record { offset, message, .. } in &records {
            match self.decoder.boundary(&context.pipeline.projections()[projection], message).await {
                Ok(Some(Boundary { id, counts: Some(_), .. })) => {
                    let lowest = self.ends.entry(id::key(&id)).or_insert(*offset);
                    *lowest = (*lowest).min(*offset);
                }
                Err(error) if error.code.action != Action::Halt => return Err(error.into()),
                // The worker halts at an unreadable record, or an operator has skipped it.
                Ok(_) | Err(_) => {}
            }
        }
        Ok(())
    }
}
