//! Injects the hazards that remove data from a collection or a source topic. The service must detect each of them.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::chaos::trim;
use super::hazard::Hazard;
use super::world::State;
use crate::base::clock;
use crate::engine::worker::start_offset::DIVERGED;
use crate::kafka::Partition;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::memory::inspect::Backup;

/// The compacted topics' `delete.retention.ms`.
pub const DELETE_RETENTION_MS: i64 = 150;

impl State {
    /// Injects a hazard into the stream of the checkpoint `at`, unless the current state rules it out.
    pub fn damage(&mut self, hazard: Hazard, at: &Checkpoint, backup: Option<&Backup>) -> Option<()> {
        let table = self.table_of(&at.stream);
        match hazard {
            Hazard::ReplacedCollection => self.store.replace(&at.stream, backup),
            _ => self.damage_topic(hazard, table?, at)?,
        }
        self.note(format_args!("damaged {}", at.id));
        self.damaged.extend(table);
        self.replace_vanished_snapshots();
        self.damaged_at = clock::exact().timestamp_millis();
        Some(())
    }

    /// Only the snapshot after a blackout shows the deletes that the connector missed. If all of a table's rows in it are
    /// compacted away unread, the service cannot know, so the operator takes another.
    pub fn replace_vanished_snapshots(&mut self) {
        if !self.happened.contains(&Hazard::Blackout) {
            return;
        }
        let (checkpoints, broker) = (self.checkpoints(), self.broker.clone());
        for &table in &self.damaged {
            let projection = &self.source.tables[table].projection;
            let sent = self.connector.sent.range((table, 0, 0)..(table + 1, 0, 0));
            let rows = sent.filter(|(_, sent)| sent.event.snapshot.is_some()).max_set_by_key(|(_, it)| it.event.serial);
            let is_seen = |&(&(_, number, offset), _): &(&(usize, i32, i64), _)| {
                let segments = &broker.0.lock().segments;
                let mut records = segments[&Partition::new(&projection.topic, number)].records.iter();
                records.any(|record| record.offset == offset)
                    || checkpoints
                        .iter()
                        .any(|at| (&at.stream, at.partition) == (&projection.name, number) && at.offset > offset)
            };
            if !rows.is_empty() && !rows.iter().any(is_seen) {
                self.skipped.insert(projection.name.clone());
            }
        }
    }

    fn damage_topic(&mut self, hazard: Hazard, table: usize, at: &Checkpoint) -> Option<()> {
        let (partition, broker) = (self.partition_of(at), self.broker.clone());
        let mut broker = broker.0.lock();
        let others = broker.segments.iter().filter(|(at, _)| at.topic == partition.topic && **at != partition);
        let elsewhere: BTreeSet<_> = others.flat_map(|(_, it)| &it.records).map(|it| it.message.key.clone()).collect();
        let segment = broker.segments.get_mut(&partition).filter(|segment| segment.open.is_none())?;
        let sent = |offset| &self.connector.sent[&(table, at.partition, offset)];
        match hazard {
            Hazard::LostRecords => trim(segment, segment.bounds.end - fastrand::i64(0..=2)),
            Hazard::Compaction => {
                // The service assumes that a running consumer misses no tombstone for a minute, far longer than their
                // retention here. So tombstones expire only while no replica is reading.
                let is_unread = self.processes.iter().all(|process| !process.alive || process.member.is_none())
                    && !at.is_on_first_load()
                    && at.reload.is_none();
                let expired =
                    if is_unread { clock::exact().timestamp_millis() - DELETE_RETENTION_MS } else { i64::MIN };
                // A row that its former partition brings back can be detected only by another key that has moved.
                let last_records: BTreeMap<_, _> = segment.records.iter().map(|it| (&it.message.key, it)).collect();
                let has_witness = last_records.iter().any(|(key, record)| {
                    elsewhere.contains(*key) && record.message.value.is_some() && sent(record.offset).at < expired
                });
                let (mut seen, last) = (BTreeSet::new(), segment.records.back()?.offset);
                let latest_first = std::mem::take(&mut segment.records).into_iter().rev().filter(|record| {
                    let is_expired = record.message.value.is_none()
                        && sent(record.offset).at < expired
                        && (has_witness || !elsewhere.contains(&record.message.key));
                    record.offset == last
                        || sent(record.offset).poison.is_some()
                        || seen.insert(record.message.key.clone()) && !is_expired
                });
                segment.records = latest_first.collect::<Vec<_>>().into_iter().rev().collect();
            }
            _ => {
                // The restore must remove an applied record, because losing only unread records cannot be detected. Nor
                // can a gap on a compacted topic.
                let last = at.last.filter(|last| segment.bounds.contains(&last.offset) && at.topic_id != DIVERGED)?;
                let end = fastrand::i64(segment.bounds.start..=last.offset);
                let causes_gaps = [Hazard::Compaction, Hazard::Retention, Hazard::LostRecords];
                if causes_gaps.iter().any(|hazard| self.hazards.contains(hazard)) {
                    return None;
                }
                segment.records.retain(|record| record.offset < end);
                segment.bounds.end = end;
                let restored = (table, at.partition);
                self.connector.sent.retain(|&(of, number, offset), _| (of, number) != restored || offset < end);
                broker.restarts += 1;
                // Later records reuse the removed offsets.
                drop(broker);
                for _ in 0..fastrand::usize(..8) {
                    self.source.change(&[]);
                }
            }
        }
        Some(())
    }
}
