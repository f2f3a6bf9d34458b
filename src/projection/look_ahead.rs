//! Applies a record that fails until some later record is applied. For example, it needs a unique value or a key that
//! another row has yet to give up, or an unchanged value that is under its old key or in the key's former partition.
//!
//! Partitions advance independently, so valid data causes this, and two partitions can block each other. Waiting could
//! deadlock. Instead, the later changes of the few rows involved are read ahead and applied with the record. That is
//! safe because rows store their position: when a partition reaches those changes, they alter nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::connector_crash::{self, ReadAhead};
use super::fold::{Item, Origin};
use super::order::{Frontier, across_partitions};
use super::records::{DecodeState, DecodedRecord};
use super::rows::{self, Changes, Findings};
use super::{Ingest, collision};
use crate::base::error::{
    Action, Attempt, Duplicate, Error, Fault, KEY_COLLISION, KEY_SHIFT_UNCLEAR, ROW_NOT_UNIQUE, VALUE_UNAVAILABLE,
};
use crate::base::value::Key;
use crate::decode::{Change, Kind};
use crate::kafka::{Partition, fetch_expected};
use crate::pipeline::spec::OnTruncate;
use crate::projection::stage::{GracePeriod, PartitionBatch};
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::row::{self, Row, Version};
use crate::store::{Query, Session};

/// How many offsets of each partition are read ahead at first. The window grows fourfold, up to the end.
const FIRST_WINDOW: i64 = 4_096;
/// The most changes, and bytes of them, that are held for one record. The search gives up there.
const MAX_FOUND: (usize, usize) = (50_000, 64 << 20);

/// The result of reading ahead once.
struct Found {
    items: Vec<Item>,
    complete_until: Frontier,
    /// Whether a larger window could find nothing more.
    is_last: bool,
    /// Whether an open Kafka transaction hides records that were written before the search began.
    has_hidden: bool,
    /// The partition and offset of a record that has stopped the search, as its partition will halt there.
    blocker: Option<(i32, i64)>,
    /// The last streamed change seen in each partition.
    streamed: Vec<Option<Version>>,
}

impl Ingest {
    /// Retries a batch of one record that failed with `fault`, reading further ahead each time.
    pub(super) async fn look_ahead(
        &mut self,
        session: &mut dyn Session,
        part: &mut PartitionBatch,
        (mut own, mut decode_states): (Changes, Vec<DecodeState>),
        (mut fault, mut findings): (Fault, Findings),
    ) -> Attempt<()> {
        let context = self.context.clone();
        let projection = &context.pipeline.projections()[part.stream];
        // Such a reload may never reach the row that has the unique value: that row has a new key now, or is gone.
        let may_evict = own.reload.as_ref().is_some_and(|reload| reload.request.rekeyed || reload.request.new_log);
        let (mut involved, mut seen, mut stopped_at) = (BTreeSet::new(), ReadAhead::default(), None);
        let (mut window, mut saw_the_end, mut saw_all, mut awaits_commit) = (FIRST_WINDOW, false, false, false);
        loop {
            let known = involved.len() + own.evicted.len();
            let error = match fault {
                Fault::Duplicate(Duplicate { paths, values }) => {
                    let query = Query::by_keys(&projection.name, &paths, values.into_iter().collect());
                    for holder in session.find(query.fields(row::meta_fields()), usize::MAX).await? {
                        let is_unreached =
                            may_evict && Row::from_document_if_ours(&holder)?.is_some_and(|row| row.pass != own.pass);
                        let key = row::key_of(projection, &holder);
                        if is_unreached { &mut own.evicted } else { &mut involved }.extend(key);
                    }
                    let paths = paths.join(", ");
                    ROW_NOT_UNIQUE.error(format_args!("another row of {} has the same {paths}", projection.name))
                }
                Fault::Failed(error) if error.is(KEY_COLLISION) => (findings.collision.take())
                    .map_or(error, |(rows, tables)| collision::describe(&context, part, &rows, &tables)),
                Fault::Failed(error) if error.is(VALUE_UNAVAILABLE) || error.is(KEY_SHIFT_UNCLEAR) => error,
                other => return Err(other),
            };
            let has_nothing_to_await = error.is(VALUE_UNAVAILABLE) && findings.awaited.is_empty();
            involved.append(&mut findings.awaited);
            involved.extend(own.items.iter().map(|item| item.change.key.clone()));
            // If the last attempt involved no new row, only a larger window can help.
            let is_stuck = involved.len() + own.evicted.len() == known;
            if has_nothing_to_await || is_stuck && saw_the_end {
                // A value is not lost if it may lie beyond a halt in another partition.
                let is_lost = error.is(VALUE_UNAVAILABLE) && (has_nothing_to_await || saw_all);
                if self.is_dry_run && !has_nothing_to_await && !saw_all {
                    return Ok(());
                }
                if awaits_commit && !has_nothing_to_await {
                    return Err(GracePeriod::await_transaction(&context, part, &error));
                }
                // A reload that is about to begin may store the column that the row lacks.
                if is_lost && !self.is_dry_run && is_reload_due(session, &projection.name).await? {
                    return Err(Fault::RetryLater);
                }
                let snapshot = if is_lost { self.next_snapshot(part).await? } else { None };
                let snapshot = snapshot.zip(decode_states.first_mut());
                let Some((offset, decode_state)) =
                    snapshot.filter(|(offset, decode_state)| *offset > decode_state.evidence.superseded)
                else {
                    if has_nothing_to_await {
                        return Err(error.into());
                    }
                    let awaits_connector =
                        saw_all && connector_crash::awaits_resend(&context, session, part, &error, &seen).await?;
                    let error = stopped_at.into_iter().fold(error, blame_blocker);
                    return Err(GracePeriod::retry_or_halt(&context, part, error, awaits_connector));
                };
                decode_state.evidence.superseded = offset;
                own.merge_state(decode_state);
            } else if is_stuck {
                window = window.saturating_mul(4);
            }

            let mut changes = Changes { is_retry: true, searched: involved.clone(), ..own.clone() };
            let Found { items, complete_until, is_last, has_hidden, blocker, streamed } =
                self.later_changes(session, part, &decode_states, &involved, window, &mut changes).await?;
            (saw_the_end, saw_all, awaits_commit) = (is_last, complete_until == Frontier::END, has_hidden);
            stopped_at = blocker;
            changes.items = in_source_order(own.items.iter().cloned().chain(items));
            (changes.complete_until, changes.read_ahead_done) = (complete_until, is_last && !has_hidden);
            findings = Findings::default();
            let admission = part.checkpoint.admission.clone();
            if let Some(admission) = &mut part.checkpoint.admission {
                changes.items.iter().for_each(|item| admission.note_ahead(item.version.partition, item.version.offset));
            }
            let changes = BTreeMap::from([(part.stream, changes)]);
            match self
                .commit(session, std::slice::from_mut(part), (&changes, &decode_states), &mut findings, None)
                .await
            {
                Err(again) => (fault, part.checkpoint.admission) = (again, admission),
                done => return done,
            }
            let items = changes.into_values().flat_map(|changes| changes.items).collect();
            seen = ReadAhead { items, last_streamed: streamed };
        }
    }

    /// The offset of the partition's next row from a snapshot that has markers. Such a snapshot sends every row whole.
    async fn next_snapshot(&mut self, part: &mut PartitionBatch) -> Attempt<Option<i64>> {
        let context = self.context.clone();
        let (projection, partition) = (&context.pipeline.projections()[part.stream], part.partition(&context));
        let end =
            context.deps.broker.bounds(vec![partition.clone()]).await?.get(&partition).ok_or(Fault::TopicChanged)?.end;
        let searched = &mut part.progress.searched;
        if searched.start != part.next {
            *searched = part.next..part.next;
        }
        if searched.end >= end {
            return Ok(None);
        }
        let (mut reader, mut decode_state) = (context.deps.broker.reader()?, DecodeState::new(&part.checkpoint));
        reader.start(&partition, searched.end)?;
        while searched.end < end {
            for run in fetch_expected(reader.as_mut(), context.deps.tuning.batch).await? {
                for record in &run.records {
                    match decode_state.read(&mut self.decoder, projection, &part.overrides, record).await {
                        Err(error) if error.code.action != Action::Halt => return Err(error.into()),
                        _ if decode_state.snapshot_rows.is_empty() => {}
                        _ => return Ok(Some(record.offset)),
                    }
                }
                searched.end = run.next;
            }
        }
        Ok(None)
    }

    /// Reads ahead in every partition for unapplied changes to `keys`. Adds the gaps and tables it finds to `changes`.
    async fn later_changes(
        &mut self,
        session: &mut dyn Session,
        part: &mut PartitionBatch,
        own: &[DecodeState],
        keys: &BTreeSet<Key>,
        window: i64,
        changes: &mut Changes,
    ) -> Attempt<Found> {
        let context = self.context.clone();
        let (stream, projection) = (&context.streams[part.stream], &context.pipeline.projections()[part.stream]);
        let checkpoints = checkpoint::load_without_pending(session, context.name(), &[&stream.name]).await?;
        let topic = context.describe_unchanged(stream, checkpoints.iter().chain([&part.checkpoint])).await?;

        let (mut reader, mut stops, mut ended) =
            (context.deps.broker.reader()?, BTreeMap::<Partition, i64>::new(), true);
        // `unfinished` has each partition not yet read to its end, with that end and the last record read.
        let (mut unfinished, mut decode_states) = (BTreeMap::new(), BTreeMap::new());
        let rows = rows::versions(session, projection, keys.iter().cloned()).await?;
        let holders = rows.values().flat_map(|row| row.others.iter().chain([row])).map(|holder| holder.version);
        let applied = Vec::from_iter(holders.filter(|version| version.epoch == part.checkpoint.epoch));
        let present = context.deps.broker.high_watermarks(stream.partitions(&topic)).await?;
        let ends = GracePeriod::fix_ends(part, present, &applied);
        let mut has_hidden = false;
        for (partition, stable) in context.deps.broker.bounds(stream.partitions(&topic)).await? {
            let end = *ends.get(&partition).ok_or(Fault::TopicChanged)?;
            let bounds = stable.start..stable.end.min(end);
            has_hidden |= stable.end < end;
            let stored = checkpoints.iter().find(|checkpoint| checkpoint.partition == partition.number);
            let position = stored.map_or(0, |c| c.position.max(bounds.start.min(c.offset)));
            let is_own = partition.number == part.checkpoint.partition;
            let from = if is_own { part.next } else { position };
            let start = || Checkpoint {
                epoch: part.checkpoint.epoch,
                partition: partition.number,
                position,
                ..stored.cloned().unwrap_or_default()
            };
            let decode_state = own.first().filter(|_| is_own).cloned().unwrap_or_else(|| DecodeState::new(&start()));
            // If retention has deleted a partition's next records, nothing after them may be applied.
            if (bounds.start..end).contains(&from) {
                let own = part.records.first().filter(|_| is_own);
                unfinished.insert(partition.number, (end, own.map(|record| decode_state.reached(record))));
            }
            decode_states.insert(partition.number, decode_state);
            if bounds.contains(&from) {
                reader.start(&partition, from)?;
                ended &= from.saturating_add(window) >= bounds.end;
                stops.insert(partition, bounds.end.min(from.saturating_add(window)));
            }
        }

        let (mut found, mut bytes, mut blocker) = (Vec::new(), 0, None);
        while !stops.is_empty() {
            for run in fetch_expected(reader.as_mut(), context.deps.tuning.batch).await? {
                let Some((&stop, decode_state)) =
                    stops.get(&run.partition).zip(decode_states.get_mut(&run.partition.number))
                else {
                    continue;
                };
                let mut blocked = false;
                // A record past the noted end may follow changes in other partitions that this read does not see.
                let end = unfinished.get(&run.partition.number).map_or(stop, |(end, _)| *end);
                for record in run.records.iter().take_while(|record| record.offset < end) {
                    let read = decode_state.read(&mut self.decoder, projection, &part.overrides, record).await;
                    let mut reached = decode_state.reached(record);
                    if read.is_err() {
                        let source = self.decoder.source(projection, &record.message).await?;
                        reached.source = if source.is_blank() { reached.source } else { source };
                    }
                    unfinished.entry(run.partition.number).and_modify(|(_, last)| *last = Some(reached));
                    let items: Vec<_> = match read {
                        Ok(DecodedRecord::Changes(items)) => {
                            items.into_iter().map(|item| Item { origin: Origin::Ahead, ..item }).collect()
                        }
                        Ok(DecodedRecord::Ignored(_)) => continue,
                        Ok(DecodedRecord::Truncate(version)) if projection.on_truncate == OnTruncate::Apply => {
                            let delete = |key: &Key| Change::new(key.clone(), version.source, Kind::Delete);
                            keys.iter().map(|key| Item::new(delete(key), version, Origin::TruncateAhead)).collect()
                        }
                        Err(error) if error.code.action != Action::Halt => return Err(error.into()),
                        // That partition will halt here, so nothing after it may be applied.
                        _ => {
                            blocker = blocker.into_iter().chain([(run.partition.number, record.offset)]).min();
                            blocked = true;
                            break;
                        }
                    };
                    for item in items.into_iter().filter(|item| keys.contains(&item.change.key)) {
                        bytes += record.bytes();
                        found.push(item);
                    }
                }
                decode_state.snapshot_rows.clear();
                changes.merge_state(decode_state);
                unfinished.retain(|number, (end, _)| *number != run.partition.number || blocked || run.next < *end);
                if blocked || run.next >= stop {
                    stops.remove(&run.partition);
                    reader.stop(&run.partition)?;
                }
            }
            if found.len() > MAX_FOUND.0 || bytes > MAX_FOUND.1 {
                ended = true;
                break;
            }
        }
        let complete_until = unfinished.into_values().map(|(_, last)| last).collect();
        let streamed = decode_states.into_values().map(|decode_state| decode_state.evidence.streamed).collect();
        Ok(Found { items: found, complete_until, is_last: ended, has_hidden, blocker, streamed })
    }
}

fn blame_blocker(error: Error, (partition, offset): (i32, i64)) -> Error {
    error.within(format_args!(
        "offset {offset} of partition {partition} cannot be applied, and may hide the change that resolves this"
    ))
}

async fn is_reload_due(session: &mut dyn Session, projection: &str) -> Attempt<bool> {
    Ok(Basis::load(session, &[projection]).await?.iter().any(|basis| basis.wanted.is_some()))
}

/// Interleaves partitions by the order of their records, and keeps each one's own order.
fn in_source_order(items: impl Iterator<Item = Item>) -> Vec<Item> {
    let mut partitions = BTreeMap::<i32, VecDeque<Item>>::new();
    items.for_each(|item| partitions.entry(item.version.partition).or_default().push_back(item));
    let next = || {
        let heads = partitions.values_mut().filter(|items| !items.is_empty());
        heads.min_by(|a, b| across_partitions(&a[0].version, &b[0].version))?.pop_front()
    };
    std::iter::from_fn(next).collect()
}
