//! Maintains `skippedRows`, the number of rows whose last change an operator skipped. Stores an entry for each skipped
//! record's key, and removes the entry when the row changes again.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Housekeeping;
use crate::base::error::{Attempt, Fault, Result};
use crate::base::value::Key;
use crate::decode::{Change, Decoder};
use crate::kafka::{Partition, Record, fetch_expected};
use crate::pipeline::Projection;
use crate::projection::identify;
use crate::projection::order::Order;
use crate::projection::rows::versions;
use crate::store::formats::audit::{self, AuditAction, Skip};
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::registration::MemberState;
use crate::store::formats::row::{Row, Version};
use crate::store::formats::skipped::{self, Skipped, SkippedCount};
use crate::store::formats::snapshot::State;
use crate::store::{Fields, Query, Session, Writes, transaction};

/// The most fetches for one skipped range in one round.
const MAX_BATCHES: usize = 20;

/// The keys of the rows that a skipped record changes, with `None` for an unknown key. `place` is where the record is.
async fn rows_of(
    decoder: &mut Decoder,
    projection: &Projection,
    record: &Record,
    place: Version,
) -> Result<Vec<(Option<Key>, Version)>> {
    let row = |change: Change| (Some(change.key), Version { source: change.source, event: change.event, ..place });
    let changes = identify(decoder, projection, &record.message).await?;
    Ok(changes.map_or_else(|| vec![(None, place)], |changes| changes.into_iter().map(row).collect()))
}

/// Whether the row has changed since the record that was skipped. Pure.
fn has_changed(entry: &Skipped, rows: &BTreeMap<Key, Row>, topic: &Checkpoint, order: Order) -> bool {
    let row = entry.key().and_then(|key| Some(rows.get(&key)?.holder(&entry.record)?.version));
    row.iter()
        .chain(topic.truncated.of(&entry.record))
        .any(|later| order.compare(later, &entry.record).is_some_and(|age| age.is_ge()))
}

impl Housekeeping {
    pub(super) async fn count_skipped(&self, session: &mut dyn Session) -> Attempt<()> {
        let (context, names) = (&self.context, self.context.stream_names());
        let history = audit::history(session, context.name(), &names[..context.triggers_of(0)]).await?;
        for (index, name) in names.iter().enumerate() {
            let own: Vec<_> = history.iter().filter(|entry| entry.stream == *name).cloned().collect();
            let Some(epoch) = own.iter().map(|entry| entry.epoch).max() else { continue };
            let skips = audit::skips(&own, epoch);
            let tally = SkippedCount::load(session, &[name]).await?.pop().unwrap_or_default();
            if let Some(skip) = skips.iter().find(|skip| tally.uncounted(skip) < skip.offsets.end) {
                self.count(session, index, skip, tally.uncounted(skip)).await?;
            }
        }
        Ok(())
    }

    /// Stores entries for the skipped records from offset `from` on. Records that Kafka has deleted cannot be counted.
    async fn count(&self, session: &mut dyn Session, index: usize, skip: &Skip, mut from: i64) -> Attempt<()> {
        let (deps, stream) = (&self.context.deps, &self.context.streams[index]);
        let (projection, partition) =
            (&self.context.pipeline.projections()[index], Partition::new(&stream.topic, skip.partition));
        let topic = self.checkpoint(session, index).await?.ok_or(Fault::Fenced)?;
        let has_left = stream.members.is_some()
            && self.context.describe(stream).await?.is_none_or(|union| union.id_of(skip.partition).is_none());
        let bounds = match has_left {
            true if stream.standing(skip.partition) == Some(MemberState::Open) => return Ok(()),
            true => 0..0,
            false => {
                deps.broker.bounds(vec![partition.clone()]).await?.remove(&partition).ok_or(Fault::TopicChanged)?
            }
        };
        let (start, end) = (from.max(bounds.start), skip.offsets.end.min(bounds.end));
        if start >= end {
            return self.store(session, projection, &topic, Vec::new(), (skip, from..skip.offsets.end)).await;
        }
        let (mut reader, mut decoder) = (deps.broker.reader()?, deps.decoder.clone());
        reader.start(&partition, start)?;
        for _ in 0..MAX_BATCHES {
            for run in fetch_expected(reader.as_mut(), deps.tuning.batch).await? {
                let mut entries = Vec::new();
                for record in run.records.iter().filter(|record| record.offset < end) {
                    let place = Version {
                        epoch: topic.epoch,
                        partition: skip.partition,
                        offset: record.offset,
                        time: record.time,
                        ..Version::default()
                    };
                    for (key, version) in rows_of(&mut decoder, projection, record, place).await? {
                        entries.push(Skipped::new(&projection.name, key.as_ref(), version, skip.at));
                    }
                }
                let next = if run.next >= end { skip.offsets.end } else { run.next };
                self.store(session, projection, &topic, entries, (skip, std::mem::replace(&mut from, next)..next))
                    .await?;
            }
            if from >= end {
                break;
            }
        }
        Ok(())
    }

    /// Stores the entries for a range of the skipped offsets, unless another replica has done so.
    async fn store(
        &self,
        session: &mut dyn Session,
        projection: &Projection,
        topic: &Checkpoint,
        entries: Vec<Skipped>,
        (skip, offsets): (&Skip, Range<i64>),
    ) -> Attempt<()> {
        let order = Order::of(projection);
        transaction!(session, async {
            let tally = SkippedCount::load(session, &[&projection.name]).await?.pop();
            let mut tally = tally.unwrap_or_else(|| SkippedCount::new(&projection.name));
            if tally.uncounted(skip) != offsets.start {
                return Err(Fault::Fenced);
            }
            let rows = versions(session, projection, entries.iter().filter_map(Skipped::key)).await?;
            let stored = session.find(query(&entries), usize::MAX).await?;
            let mut latest = BTreeMap::new();
            for document in &stored {
                let entry = Skipped::from_document(document)?;
                latest.insert(entry.identity(), (Some(&**document), entry));
            }
            for entry in entries.into_iter().filter(|entry| !has_changed(entry, &rows, topic, order)) {
                let (_, known) = latest.entry(entry.identity()).or_insert((None, entry.clone()));
                if order.is_before(&known.record, &entry.record) {
                    *known = entry;
                }
            }
            let mut writes = Writes::default();
            for (before, entry) in latest.into_values() {
                writes.change(before.map(ToOwned::to_owned), Some(entry.to_document()?));
            }
            tally.rows += writes.insert.len() as i64;
            tally.counted(skip, offsets.end);
            session.write(skipped::COLLECTION, writes).await?;
            tally.save(session).await
        })
    }

    pub(super) async fn forget_skipped(&mut self, session: &mut dyn Session) -> Attempt<()> {
        for (index, page) in self.next_page(session, skipped::COLLECTION, Fields::All).await? {
            let (pipeline, projection) = (self.context.name(), &self.context.pipeline.projections()[index]);
            let entries = page.iter().map(|document| Skipped::from_document(document)).collect::<Result<Vec<_>>>()?;
            let Some(topic) = self.checkpoint(session, index).await? else { continue };
            let rows = versions(session, projection, entries.iter().filter_map(Skipped::key)).await?;
            let history = audit::history(session, pipeline, &[&projection.name]).await?;
            let accepted =
                history.iter().filter(|entry| entry.action == AuditAction::Accept).map(|entry| entry.at).max();
            let census = Basis::load(session, &[&projection.name]).await?.pop().and_then(|basis| basis.census);
            let census = census.filter(|census| census.left_out == 0 && !census.is_outdated);
            let spans = census.map(|census| census.spans).unwrap_or_default();
            let is_taken_back = |Version { epoch, partition, offset, .. }: Version| {
                let covers = |skip: &Skip| skip.partition == partition && skip.offsets.contains(&offset);
                !audit::skips(&history, epoch).iter().any(covers)
            };
            // No later change can clear an entry that has no key, but `accept` can. A whole snapshot clears them all.
            let is_obsolete = |entry: &Skipped| {
                has_changed(entry, &rows, &topic, Order::of(projection))
                    || is_taken_back(entry.record)
                    || self.context.streams[index].standing(entry.record.partition) == Some(MemberState::Pruned)
                    || entry.key().is_none() && accepted >= Some(entry.at)
                    || !spans.is_empty()
                        && spans.iter().all(|span| span.state == State::Whole && span.began_after(&entry.record))
            };
            let over: Vec<_> = entries.into_iter().filter(is_obsolete).collect();
            if !over.is_empty() {
                transaction!(session, forget(session, &projection.name, &over))?;
            }
        }
        Ok(())
    }
}

fn query(entries: &[Skipped]) -> Query {
    Query::by_id(skipped::COLLECTION, entries.iter().map(Skipped::id).collect())
}

/// Removes the entries that have not been written since they were read.
async fn forget(session: &mut dyn Session, projection: &str, over: &[Skipped]) -> Attempt<()> {
    let mut delete = Vec::new();
    for document in session.find(query(over), usize::MAX).await? {
        let stored = Skipped::from_document(&document)?;
        delete.extend(over.contains(&stored).then(|| stored.id()));
    }
    let mut tally = SkippedCount::load(session, &[projection]).await?.pop().ok_or(Fault::Fenced)?;
    tally.rows -= delete.len() as i64;
    session.write(skipped::COLLECTION, Writes { delete, ..Writes::default() }).await?;
    tally.save(session).await
}
