//! The records that have been fetched and not yet applied, in one queue for each partition, within a memory limit.
//!
//! librdkafka lets a partition with a backlog fill every fetch. So such a partition fetches a few batches at a time, and
//! then goes to the back of the line. Partitions that have caught up are always being fetched.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use crate::base::error::Attempt;
use crate::base::settings::BatchLimit;
use crate::kafka::{Partition, Reader, Record};
use crate::store::formats::checkpoint::Checkpoint;

/// Nothing is fetched while the queues hold this many batches' bytes. Backlogs stop at two thirds of that.
const MAX_BATCHES: usize = 6;
/// The same where partitions are merged by transaction, which needs the first records of all of them at once.
const MAX_MERGED_BATCHES: usize = 18;
/// How many batches' records a partition fetches before it makes way, unless one batch's bytes come first.
const BATCHES_AT_A_TIME: usize = 4;
const MAX_FETCHING_BACKLOGS: usize = 4;
/// The memory that a record takes besides its bytes.
const BYTES_PER_RECORD: usize = 160;
/// If nothing arrives for this long, the rest of the partition is behind an open transaction, and is no backlog.
const DRY_AFTER: Duration = Duration::from_secs(1);

fn size(record: &Record) -> usize {
    BYTES_PER_RECORD + record.bytes()
}

pub struct Queue {
    records: VecDeque<Record>,
    bytes: usize,
    /// The queue covers the offsets from `start` to `next`, and the partition ends at about `end`.
    start: i64,
    next: i64,
    pub end: i64,
    /// Set when the partition falls over half a batch behind, until everything has been taken.
    pub is_backlog: bool,
    /// When the queue got its first record or was last served.
    pub since: Instant,
    /// While the partition is being fetched: how many records and bytes have come.
    fetched: Option<(usize, usize)>,
    /// When fetching last began, or brought something.
    pub heard_at: Instant,
    pub topic_id: String,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.start == self.next
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.iter()
    }

    pub fn start(&self) -> i64 {
        self.start
    }

    pub fn next(&self) -> i64 {
        self.next
    }

    /// About how many records wait, here and in Kafka.
    pub fn waiting(&self) -> i64 {
        self.end.max(self.next) - self.start
    }

    fn is_behind(&self, batch: BatchLimit) -> bool {
        self.waiting() > (batch.records as i64 / 2).max(1)
    }
}

pub struct Inbox {
    reader: Box<dyn Reader>,
    batch: BatchLimit,
    pub queues: BTreeMap<Partition, Queue>,
    /// The partitions that have a queue and are not being fetched, in the order in which they will be.
    line: VecDeque<Partition>,
    /// Whether full queues may be waiting for an empty one, so that an empty one must always be fetched.
    pub is_merging: bool,
}

impl Inbox {
    pub fn new(reader: Box<dyn Reader>, batch: BatchLimit) -> Self {
        Self { reader, batch, queues: BTreeMap::new(), line: VecDeque::new(), is_merging: false }
    }

    /// Begins at the checkpoint's last record, for `continuity` to compare.
    pub fn open(&mut self, partition: &Partition, checkpoint: &Checkpoint, end: i64) {
        let (start, now) = (checkpoint.reads_from(), Instant::now());
        let mut queue = Queue {
            records: VecDeque::new(),
            bytes: 0,
            start,
            next: start,
            end,
            is_backlog: false,
            since: now,
            fetched: None,
            heard_at: now,
            topic_id: checkpoint.topic_id.clone(),
        };
        queue.is_backlog = queue.is_behind(self.batch);
        self.queues.insert(partition.clone(), queue);
        self.line.push_back(partition.clone());
    }

    pub fn close(&mut self, partition: &Partition) -> Attempt<()> {
        if self.queues.remove(partition).is_none() {
            return Ok(());
        }
        self.line.retain(|other| other != partition);
        self.reader.stop(partition)
    }

    /// Waits up to `wait` for records. Dropping the future loses none. Returns false, with every queue closed, if the
    /// reader has lost a broker's connection, since the topics may then have been restored from a backup.
    pub async fn fetch(&mut self, wait: Duration) -> Attempt<bool> {
        if !self.regulate()? {
            tokio::time::sleep(wait.max(Duration::from_millis(1))).await;
            return Ok(true);
        }
        let runs = self.reader.fetch(self.batch, wait).await?;
        if self.reader.was_interrupted() {
            Vec::from_iter(self.queues.keys().cloned()).iter().try_for_each(|partition| self.close(partition))?;
            return Ok(false);
        }
        for run in runs {
            let Some(queue) = self.queues.get_mut(&run.partition) else { continue };
            let bytes: usize = run.records.iter().map(size).sum();
            if queue.is_empty() {
                queue.since = Instant::now();
            }
            queue.fetched = queue.fetched.map(|(count, total)| (count + run.records.len(), total + bytes));
            (queue.bytes, queue.next, queue.end, queue.heard_at) =
                (queue.bytes + bytes, run.next, run.end, Instant::now());
            queue.records.extend(run.records);
            queue.is_backlog |= queue.is_behind(self.batch);
        }
        Ok(true)
    }

    /// Stops fetching the partitions that have had their share, and starts those whose time has come. Returns whether
    /// there is room for more records.
    fn regulate(&mut self) -> Attempt<bool> {
        let (batch, mut total, mut backlogs) = (self.batch, 0_usize, 0);
        let max_bytes = batch.bytes.saturating_mul(if self.is_merging { MAX_MERGED_BATCHES } else { MAX_BATCHES });
        if self.is_merging && self.queues.values().map(|queue| queue.bytes).sum::<usize>() >= max_bytes {
            self.trim(max_bytes / 2 / self.queues.values().filter(|queue| queue.bytes > 0).count())?;
        }
        let is_much =
            |(records, bytes): (usize, usize)| records >= BATCHES_AT_A_TIME * batch.records || bytes >= batch.bytes;
        for (partition, queue) in &mut self.queues {
            total += queue.bytes;
            let Some(fetched) = queue.fetched else { continue };
            if queue.end > queue.next && queue.heard_at.elapsed() >= DRY_AFTER {
                queue.end = queue.next;
                queue.is_backlog &= !queue.is_empty();
            }
            if is_much((queue.records.len(), queue.bytes))
                || queue.is_backlog && !self.line.is_empty() && is_much(fetched)
            {
                self.reader.pause(partition)?;
                queue.fetched = None;
                self.line.push_back(partition.clone());
            } else {
                backlogs += usize::from(queue.is_backlog && queue.end > queue.next);
            }
        }
        for partition in std::mem::take(&mut self.line) {
            let Some(queue) = self.queues.get_mut(&partition) else { continue };
            let has_room = queue.records.len() <= batch.records && queue.bytes < batch.bytes / 2;
            let may_go_first = !queue.is_backlog || self.is_merging && queue.is_empty();
            if has_room && (may_go_first || backlogs < MAX_FETCHING_BACKLOGS && total < max_bytes / 3 * 2) {
                self.reader.start(&partition, queue.next)?;
                (queue.fetched, queue.heard_at) = (Some((0, 0)), Instant::now());
                backlogs += usize::from(queue.is_backlog);
            } else {
                self.line.push_back(partition);
            }
        }
        Ok(total < max_bytes || self.is_merging && self.queues.values().any(Queue::is_empty))
    }

    /// Drops the records beyond each queue's first `bytes`, to be fetched again later.
    fn trim(&mut self, bytes: usize) -> Attempt<()> {
        for (partition, queue) in self.queues.iter_mut().filter(|(_, it)| it.bytes > bytes && it.records.len() > 1) {
            (queue.end, queue.is_backlog) = (queue.end.max(queue.next), true);
            while queue.bytes > bytes
                && queue.records.len() > 1
                && let Some(record) = queue.records.pop_back()
            {
                (queue.bytes, queue.next) = (queue.bytes - size(&record), record.offset);
            }
            self.reader.stop(partition)?;
            self.line.extend(queue.fetched.take().map(|_| partition.clone()));
        }
        Ok(())
    }

    /// Takes the partition's first record, if it has one, and gives the offset that follows.
    pub fn pop(&mut self, partition: &Partition) -> Option<(Option<Record>, i64)> {
        let (mut records, next) = self.take(partition, &mut BatchLimit { records: 1, bytes: 0 }, 0)?;
        Some((records.pop(), next))
    }

    /// Takes the partition's first records below the offset `bound`, at least one, and the offset that follows them.
    /// Subtracts them from `room`.
    pub fn take(&mut self, partition: &Partition, room: &mut BatchLimit, bound: i64) -> Option<(Vec<Record>, i64)> {
        let (queue, mut records) = (self.queues.get_mut(partition)?, Vec::new());
        while let Some(record) = queue
            .records
            .pop_front_if(|next| records.is_empty() || next.offset < bound && room.records > 0 && room.bytes > 0)
        {
            *room = BatchLimit {
                records: room.records.saturating_sub(1),
                bytes: room.bytes.saturating_sub(record.bytes()),
            };
            queue.bytes -= size(&record);
            records.push(record);
        }
        (queue.start, queue.since) = (queue.records.front().map_or(queue.next, |record| record.offset), Instant::now());
        if queue.is_empty() {
            queue.records = VecDeque::new();
            queue.is_backlog &= queue.end > queue.next;
        }
        Some((records, queue.start))
    }

    /// Returns records that were taken and not applied. `start` is the offset at which the queue now begins.
    pub fn put_back(&mut self, partition: &Partition, records: Vec<Record>, start: i64) {
        let Some(queue) = self.queues.get_mut(partition) else { return };
        queue.start = start;
        for record in records.into_iter().rev() {
            queue.bytes += size(&record);
            queue.records.push_front(record);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kafka::memory::MemoryBroker;
    use crate::kafka::{Broker, Message};

    #[tokio::test(start_paused = true)]
    async fn many_backlogs_share_a_bounded_memory_and_leave_room_for_a_live_partition() {
        let (broker, batch) = (MemoryBroker::default(), BatchLimit { records: 10, bytes: 20_000 });
        let (all, message) = (Partition::all("item", 41), Message { value: Some(vec![0; 340]), ..Message::default() });
        broker.0.lock().create_topic("item", 41);
        let mut inbox = Inbox::new(broker.reader().unwrap(), batch);
        for (partition, length) in all.iter().zip([1].into_iter().chain([1_000; 40])) {
            (0..length).for_each(|_| _ = broker.0.lock().append(partition, 0, message.clone()));
            inbox.open(partition, &Checkpoint::default(), length);
        }
        let mut applied = BTreeMap::<i32, Vec<i64>>::new();
        for round in 0..400 {
            for _ in 0..5 {
                inbox.fetch(Duration::from_millis(1)).await.unwrap();
            }
            assert!(inbox.queues.values().map(|queue| queue.bytes).sum::<usize>() <= (MAX_BATCHES + 1) * batch.bytes);
            let waiting = inbox.queues.iter().filter(|(_, queue)| !queue.is_empty());
            let partition = waiting.min_by_key(|(_, queue)| queue.since).unwrap().0.clone();
            let (records, _) = inbox.take(&partition, &mut batch.clone(), i64::MAX).unwrap();
            applied.entry(partition.number).or_default().extend(records.iter().map(|record| record.offset));
            assert!(round < 5 || applied.contains_key(&0));
        }
        assert_eq!(applied.len(), 41);
        assert!(applied.values().all(|offsets| offsets.iter().copied().eq(0..offsets.len() as i64)));
    }
}
