//! Reads a projection's topic for the records of the row to erase. Only the topic tells which other keys the row has
//! had, and which of its changes are still unread. Each further key costs one more reading.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::base::error::{Attempt, BAD_REQUEST};
use crate::base::value::Key;
use crate::decode::{Decoder, Kind, NEW_KEY};
use crate::kafka::{Partition, Record, fetch_expected};
use crate::pipeline::Projection;
use crate::projection::erasure::lineage::{self, History, Lineage};
use crate::projection::erasure::{Erasures, keying};
use crate::projection::rows::versions;
use crate::projection::stage::Context;
use crate::projection::{erasure, identify};
use crate::store::Session;
use crate::store::formats::audit::Overrides;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::erasure::{End, Erasure, Subject};
use crate::store::formats::row::{Row, Version};

/// How many times to wait, 200 ms each, for an open Kafka transaction to end.
const TRANSACTION_ROUNDS: usize = 75;

/// The erasures to store for a row, one for each of its keys.
pub struct Traced {
    pub epoch: i32,
    pub erasures: Erasures,
    /// By key: the Kafka keys of its records.
    pub record_keys: BTreeMap<Key, BTreeSet<Subject>>,
    pub records: usize,
    /// The versions that the rows had before the ends were noted.
    pub known: Vec<Version>,
}

#[derive(Default)]
struct Found {
    history: History,
    record_keys: BTreeSet<Subject>,
    records: usize,
}

pub struct Search<'a> {
    context: &'a Context,
    index: usize,
    progress: &'a (dyn Fn(String) + Sync),
    decoder: Decoder,
    overrides: Overrides,
    /// `None` until the ends have been noted.
    epoch: Option<i32>,
    at: i64,
    /// By partition: how far every key in `found` has been searched for.
    ends: BTreeMap<i32, End>,
    found: BTreeMap<Key, Found>,
    known: Vec<Version>,
}

impl<'a> Search<'a> {
    pub fn new(context: &'a Context, index: usize, progress: &'a (dyn Fn(String) + Sync)) -> Self {
        let (overrides, ends, found, known) = Default::default();
        Self {
            context,
            index,
            progress,
            decoder: context.deps.decoder.clone(),
            overrides,
            epoch: None,
            at: 0,
            ends,
            found,
            known,
        }
    }

    fn projection(&self) -> &'a Projection {
        &self.context.pipeline.projections()[self.index]
    }

    /// The first of the readings that is stored, has a record or has been erased before.
    pub async fn choose(&mut self, session: &mut dyn Session, readings: &[Key]) -> Attempt<Key> {
        let projection = self.projection();
        self.found.extend(readings.iter().map(|key| (key.clone(), Found::default())));
        self.continue_to_end(session).await?;
        let stored = versions(session, projection, readings.iter().cloned()).await?;
        let erased = Erasures::load(session, projection, readings.iter().map(|key| (key, None)).collect()).await?;
        let is_known =
            |key: &&Key| stored.contains_key(key) || self.found[key].records > 0 || erased.0.contains_key(key);
        let unknown = || {
            let (name, key) = (&projection.name, readings.first().map(Key::to_string).unwrap_or_default());
            BAD_REQUEST.error(format_args!("nothing was erased: neither {name} nor its topic has the key {key}"))
        };
        Ok(readings.iter().find(is_known).ok_or_else(unknown)?.clone())
    }

    /// Notes where the topic ends now, and searches up to there.
    pub async fn continue_to_end(&mut self, session: &mut dyn Session) -> Attempt<()> {
        let (context, stream) = (self.context, &self.context.streams[self.index]);
        let (_, checkpoints) = super::super::stored(context, stream, session).await?;
        context.refresh_members(session).await?;
        let topic = context.describe(stream).await?;
        if self.epoch.replace(checkpoints[0].epoch) != Some(checkpoints[0].epoch) {
            self.ends.clear();
            self.found.values_mut().for_each(|found| *found = Found::default());
        }
        self.overrides = Overrides::load(session, &checkpoints[0]).await?;
        let rows = versions(session, self.projection(), self.found.keys().cloned()).await?;
        self.known = rows.values().flat_map(Row::holders).map(|row| row.version).collect();
        self.at = context.deps.store.now().await?.timestamp_millis();
        let partitions = topic.as_ref().map(|topic| stream.partitions(topic)).unwrap_or_default();
        let from = self.ends.iter().map(|(partition, end)| (*partition, end.offset)).collect();
        for (Partition { number, .. }, offset) in context.deps.broker.high_watermarks(partitions).await? {
            let time = self.ends.get(&number).map_or(self.at, |end| end.time.max(self.at));
            self.ends.insert(number, End { partition: number, offset, time });
        }
        let is_of_another_log = |at: &&Checkpoint| {
            topic.as_ref().and_then(|topic| topic.id_of(at.partition)).is_some_and(|id| id != at.topic_id)
                || self.ends.get(&at.partition).is_some_and(|end| end.offset < at.offset)
        };
        if let Some(at) = checkpoints.iter().find(is_of_another_log) {
            let topic = stream.in_kafka(at.partition).topic;
            let why = "was recreated or restored, and needs `offsets reset --to-earliest` first";
            return Err(BAD_REQUEST.error(format_args!("nothing was erased: {topic} {why}")).into());
        }
        self.read(&self.found.keys().cloned().collect(), from).await
    }

    /// The erasures for the row that has, or last had, the key `named`.
    pub async fn trace(&mut self, session: &mut dyn Session, named: &Key) -> Attempt<Traced> {
        let lineages = loop {
            let histories = self.found.iter().map(|(key, found)| (key.clone(), found.history.clone()));
            match lineage::trace(named, histories.collect()) {
                Ok(lineages) => break lineages,
                Err(missing) => {
                    self.found.extend(missing.iter().map(|key| (key.clone(), Found::default())));
                    self.read(&missing, BTreeMap::new()).await?;
                }
            }
        };
        let (projection, epoch) = (self.projection(), self.epoch.unwrap_or_default());
        let stored = versions(session, projection, lineages.keys().cloned()).await?;
        let mut traced = Traced {
            epoch,
            erasures: Erasures::default(),
            record_keys: BTreeMap::new(),
            records: 0,
            known: self.known.clone(),
        };
        for (key, Lineage { mut latest, spared }) in lineages {
            // Retention may have taken the records behind the stored row.
            let mut ends = self.ends.clone();
            let is_searched = |at: &Version| {
                at.epoch < epoch || self.ends.get(&at.partition).is_none_or(|end| at.offset < end.offset)
            };
            for at in stored.get(&key).into_iter().flat_map(erasure::records_of).filter(is_searched) {
                ends.entry(at.partition).and_modify(|end| end.time = end.time.max(at.time));
                latest.extend((!latest.iter().any(|known| known.is_at(&at))).then_some(at));
            }
            let ends = ends.into_values().collect();
            let erasure = Erasure { at: self.at, epoch, ends, latest, spared, keying: keying(projection) };
            traced.records += self.found[&key].records;
            traced.record_keys.insert(key.clone(), self.found[&key].record_keys.clone());
            traced.erasures.0.insert(key, vec![erasure]);
        }
        Ok(traced)
    }

    /// Reads each partition from its offset in `from`, or else from its start, to its noted end.
    async fn read(&mut self, keys: &BTreeSet<Key>, from: BTreeMap<i32, i64>) -> Attempt<()> {
        let (context, stream) = (self.context, &self.context.streams[self.index]);
        let (mut reader, mut unread, mut count) = (context.deps.broker.reader()?, BTreeSet::new(), 0);
        for (partition, start) in self.starts().await? {
            let (start, end) =
                (start.max(*from.get(&partition.number).unwrap_or(&0)), self.ends[&partition.number].offset);
            if start < end {
                reader.start(&partition, start)?;
                unread.insert(partition);
                count += end - start;
            }
        }
        (self.progress)(format!("Searching {count} offsets of {} for the row's records", stream.subject()));
        while !unread.is_empty() {
            for run in fetch_expected(reader.as_mut(), context.deps.tuning.batch).await? {
                let Some(end) = unread.get(&run.partition).map(|it| self.ends[&it.number].offset) else { continue };
                for record in run.records.iter().take_while(|record| record.offset < end) {
                    self.note(keys, run.partition.number, record).await?;
                }
                if run.next >= end {
                    unread.remove(&run.partition);
                    reader.stop(&run.partition)?;
                }
            }
        }
        Ok(())
    }

    /// Each partition's first offset. Waits until no open transaction hides records before the noted ends.
    async fn starts(&self) -> Attempt<Vec<(Partition, i64)>> {
        let stream = &self.context.streams[self.index];
        let partitions = Vec::from_iter(self.ends.keys().map(|number| Partition::new(&stream.topic, *number)));
        for _ in 0..TRANSACTION_ROUNDS {
            let bounds = self.context.deps.broker.bounds(partitions.clone()).await?;
            if bounds.iter().all(|(partition, bounds)| bounds.end >= self.ends[&partition.number].offset) {
                return Ok(bounds.into_iter().map(|(partition, bounds)| (partition, bounds.start)).collect());
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        let message = format!("nothing was erased: an open Kafka transaction hides records of {}", stream.subject());
        Err(BAD_REQUEST.error(message).into())
    }

    async fn note(&mut self, keys: &BTreeSet<Key>, partition: i32, record: &Record) -> Attempt<()> {
        self.ends.entry(partition).and_modify(|end| end.time = end.time.max(record.time));
        // A skipped record counts too, since `reload --with-skipped` would apply it.
        let (projection, message) = (self.projection(), self.overrides.message(partition, record));
        let changes = identify(&mut self.decoder, projection, message.as_deref().unwrap_or(&record.message)).await?;
        let (changes, epoch) = (changes.unwrap_or_default(), self.epoch.unwrap_or_default());
        // The create of a key update may not be in Kafka yet. The delete has its Kafka key in a header.
        for new in changes.iter().filter_map(|change| change.moved.as_ref()).filter(|new| keys.contains(new)) {
            let headers = record.message.headers.iter().filter(|(name, _)| name == NEW_KEY);
            self.found
                .entry(new.clone())
                .or_default()
                .record_keys
                .extend(headers.map(|(_, key)| Subject::of_record(key)));
        }
        for change in changes.iter().filter(|change| keys.contains(&change.key)) {
            let Record { offset, time, .. } = *record;
            let found = self.found.entry(change.key.clone()).or_default();
            found.history.note(change, Version { epoch, partition, offset, time, source: change.source, event: None });
            found.records += 1;
            let is_own_key = changes.len() == 1 || change.kind != Kind::Delete;
            found.record_keys.extend(record.message.key.as_deref().filter(|_| is_own_key).map(Subject::of_record));
        }
        Ok(())
    }
}
