//! The ingest stage: source records become projection rows, and triggers for the views that show those rows.
//!
//! Start at `Ingest::apply`. A batch goes through these steps:
//! 1. `records` decodes the records into changes.
//! 2. `rows` reads the stored rows, applies the changes in memory (`fold`, `order`), and writes the rows that differ.
//!    The same transaction writes the checkpoints, with the join keys of the changed rows as pending keys.
//! 3. `walk` follows the pending keys to the roots, and sends the triggers. The keys stay in the checkpoint until Kafka
//!    has acknowledged the triggers, so the next owner can finish after a crash.
//!
//! A sole owner builds the `Documents` in the same transaction, and has pending keys only for what is left over.
//!
//! `look_ahead`, `collision`, `connector_crash` and `repartition` handle a record that cannot be applied on its own.
//! `computed` adds a projection's computed columns, and `redaction` keeps omitted ones out of the audit trail.
//! `erasure` keeps an erased row's old records from bringing its values back.
//! `evidence`, `snapshots` and `sweep` track whether the projection is complete. `columns` checks column names and
//! types, `truncate` applies truncates, `publish` writes events, and `stage` is shared with the build stage.

mod collision;
pub mod columns;
pub mod computed;
mod connector_crash;
pub mod erasure;
mod evidence;
mod fold;
mod look_ahead;
pub mod order;
pub mod publish;
pub mod readers;
mod records;
pub mod redaction;
mod repartition;
pub mod rows;
pub mod snapshots;
pub mod stage;
mod sweep;
mod truncate;
pub mod walk;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bson::RawBson;

use crate::base::error::{Attempt, Fault, ROW_TOO_LARGE, TRUNCATE};
use crate::base::telemetry::metrics;
use crate::decode::{Decoder, Kind};
use crate::pipeline::spec::OnTruncate;
use crate::pipeline::{Projection, View};
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::pending::Pending;
use crate::store::formats::row::Version;
use crate::store::{MAX_BATCH_READ_BYTES, MAX_READ_BYTES, Session, finish};
use columns::Catalogues;
use columns::save::update_catalogue;
pub use evidence::GapCheck;
use fold::{Anomaly, Item};
use order::Frontier;
use records::{DecodeState, DecodedRecord};
pub use records::{as_delete, identify};
use repartition::OldPartitionEnds;
use rows::{Changes, Findings};
use stage::{Context, PartitionBatch};

/// How long a batch that is not a retry waits for the schema registry, so that other topics' records do not.
const REGISTRY_PATIENCE: Duration = Duration::from_millis(200);

/// One lane's ingest stage.
pub struct Ingest {
    context: Arc<Context>,
    decoder: Decoder,
    /// By stream.
    old_partition_ends: BTreeMap<usize, OldPartitionEnds>,
    /// By stream: the cached column catalogue, which may be older than the stored one.
    catalogues: Catalogues,
    /// If set, every transaction is rolled back.
    is_dry_run: bool,
}

/// What ingest remembers about a partition between batches. It is dropped when the partition is stopped.
#[derive(Debug, Clone, Default)]
pub struct Progress {
    gap_check: GapCheck,
    /// The offsets that `next_snapshot` has searched without finding a snapshot row.
    searched: Range<i64>,
    /// The offset of a truncate that is under way, and the last `_id` that it has reached.
    truncated_to: Option<(i64, RawBson)>,
    /// Whether the last batch was applied, and met no stored row.
    had_only_new_rows: bool,
}

impl Progress {
    pub fn start() -> Self {
        Self { gap_check: GapCheck::start(), ..Self::default() }
    }
}

/// Builds view documents inside the ingest transaction, after its rows are written.
#[async_trait]
pub trait Documents: Send {
    /// Returns the nodes, as (view, node), whose pending keys need no triggers any more. Also returns the keys that the
    /// new documents leave pending, for views that read them and were not built.
    async fn build(
        &mut self,
        session: &mut dyn Session,
        pending: Pending,
    ) -> Attempt<(BTreeSet<(usize, usize)>, Pending)>;
}

/// A decoded batch. The maps are keyed by stream index, which for a source stream is also its projection's index.
#[derive(Default)]
struct DecodedBatch {
    changes: BTreeMap<usize, Changes>,
    /// One for each partition batch, in order.
    decode_states: Vec<DecodeState>,
    ignored: BTreeMap<(usize, &'static str), usize>,
    truncate: Option<Version>,
}

impl DecodedBatch {
    /// Adds the records of the partition batch at `place`. Fails with `TooLarge` once their rows exceed `room`.
    async fn add(
        &mut self,
        decoder: &mut Decoder,
        projection: &Projection,
        (place, part): (usize, &mut PartitionBatch),
        room: &mut usize,
    ) -> Attempt<()> {
        let mut decode_state = DecodeState::new(&part.checkpoint);
        let changes = self.changes.entry(part.stream).or_insert_with(|| Changes::under(&part.checkpoint));
        changes.has_erasures |= part.overrides.has_erasures;
        let mut staged = part.staged.iter_mut().flatten();
        for record in &part.records {
            decode_state.decoded = staged.next().and_then(|staged| staged.decoded.take());
            match decode_state.read(decoder, projection, &part.overrides, record).await? {
                DecodedRecord::Changes(items) => {
                    for item in items {
                        if let Kind::Upsert { columns, .. } = &item.change.kind {
                            *room = room.checked_sub(columns.as_bytes().len()).ok_or(Fault::TooLarge)?;
                        }
                        changes.items.push(Item { part: place, ..item });
                    }
                }
                DecodedRecord::Ignored(reason) => *self.ignored.entry((part.stream, reason)).or_default() += 1,
                DecodedRecord::Truncate(_) if projection.on_truncate != OnTruncate::Apply => {
                    let error = TRUNCATE.error(format_args!("the table behind {} was truncated", projection.name));
                    return Err(error.into());
                }
                DecodedRecord::Truncate(at) if part.is_retry && part.records.len() == 1 => self.truncate = Some(at),
                DecodedRecord::Truncate(_) => return Err(Fault::NeedsOwnBatch),
            }
        }
        decode_state.reach(part.next);
        changes.merge_state(&decode_state);
        changes.seen.merge(projection, &decode_state.seen);
        let partition = part.checkpoint.partition;
        changes.ambiguous_nulls.extend(decode_state.ambiguous_nulls.iter().map(|offset| (partition, *offset)));
        self.decode_states.push(decode_state);
        Ok(())
    }
}

/// Tries a batch of one record, and returns the error that applying it would give. Writes nothing.
pub async fn dry_run(context: Arc<Context>, session: &mut dyn Session, part: PartitionBatch) -> Attempt<()> {
    let part = PartitionBatch { is_retry: true, ..part };
    Ingest { is_dry_run: true, ..Ingest::new(context) }.apply(session, &mut [part], None).await
}

/// Sends the triggers for the pending keys that a partition's former owner has left, and drops the keys.
pub async fn finish_pending(context: &Context, checkpoint: &mut Checkpoint) -> Attempt<()> {
    let Some(bytes) = &checkpoint.pending else { return Ok(()) };
    walk::send_triggers(context, &Pending::from_bytes(bytes, &context.pipeline)?).await?;
    checkpoint.drop_pending();
    Ok(())
}

impl Ingest {
    pub fn new(context: Arc<Context>) -> Self {
        let (old_partition_ends, catalogues) = Default::default();
        Self { decoder: context.deps.decoder.clone(), context, old_partition_ends, catalogues, is_dry_run: false }
    }

    /// Call when a partition has been taken over, since MongoDB may have been restored.
    pub fn forget_catalogues(&mut self) {
        self.catalogues.clear();
    }

    /// Applies the batch. With `documents`, the transaction builds the views too, as far as it can.
    pub async fn apply(
        &mut self,
        session: &mut dyn Session,
        parts: &mut [PartitionBatch],
        documents: Option<&mut dyn Documents>,
    ) -> Attempt<()> {
        // Ingest's only background work is the sweep.
        if let [part @ PartitionBatch { is_background: true, .. }] = parts {
            return self.sweep(session, part).await;
        }
        let is_whole = parts.iter().any(|part| part.staged.is_some());
        let is_unsplittable = is_whole || PartitionBatch::only(parts).is_some();
        let DecodedBatch { mut changes, mut decode_states, ignored, truncate } = self.decode(parts).await?;
        for (part, decode_state) in parts.iter_mut().zip(&mut decode_states) {
            GapCheck::check_gap(session, &self.context, part, decode_state).await?;
        }
        match truncate {
            Some(_) if self.is_dry_run => return Ok(()),
            Some(at) => return self.truncate(session, &mut parts[0], at, &decode_states).await,
            None => {}
        }
        // A run of inserts, as in a first load, saves itself the reading. A step reads, because that fills its cache.
        let mut expects_new_rows = documents.is_none() && self.context.deps.store.has_unique_ids();
        for part in &mut *parts {
            expects_new_rows &= std::mem::take(&mut part.progress.had_only_new_rows) && !part.is_retry;
        }
        for (&stream, changes) in &mut changes {
            changes.presumes_new_rows =
                expects_new_rows && changes.reload.is_none() && changes.items.iter().all(Item::looks_like_insert);
            if self.is_past_repartition(session, stream).await? {
                changes.complete_until = Frontier::END;
            }
            changes.is_unsplittable = is_unsplittable;
            if is_whole {
                changes.items.sort_by_cached_key(|item| parts[item.part].rank(item.version.offset));
            }
        }
        // The worker halves a failed batch. Once a single record fails, `look_ahead` may still get it applied.
        let mut findings = Findings::default();
        let outcome = self.commit(session, parts, (&changes, &decode_states), &mut findings, documents).await;
        match (outcome, PartitionBatch::only(parts)) {
            (Ok(()), _) => {}
            // The lane tries again, and this time the rows are read.
            (Err(Fault::Fenced), None) if expects_new_rows => return Err(Fault::Conflict),
            (Err(fault), None) => return Err(fault),
            (Err(Fault::TooLarge), Some(_)) => {
                return Err(ROW_TOO_LARGE.error("the row does not fit in a transaction").into());
            }
            (Err(fault), Some(part)) => {
                let own = changes.remove(&part.stream).unwrap_or_default();
                if own.items.iter().any(|item| findings.awaited.contains(&item.change.key)) {
                    self.note_repartition(part.stream).await?;
                }
                return self.look_ahead(session, part, (own, decode_states), (fault, findings)).await;
            }
        }
        parts.iter_mut().for_each(|part| part.progress.had_only_new_rows = !findings.has_met_stored_rows);
        let stale = findings.stale.into_iter().map(|(stream, count)| ((stream, "stale"), count));
        for ((stream, reason), count) in ignored.into_iter().chain(stale) {
            metrics::ignored(&self.context.streams[stream].topic, reason, count);
        }
        Ok(())
    }

    async fn decode(&mut self, parts: &mut [PartitionBatch]) -> Attempt<DecodedBatch> {
        // A row can be several times as large as its record, as with an array of small numbers.
        let most = MAX_BATCH_READ_BYTES.max(self.context.deps.tuning.batch.bytes);
        let mut room = if PartitionBatch::only(parts).is_some() { usize::MAX } else { most };
        if parts.iter().any(|part| part.staged.is_some()) {
            room = room.max(MAX_READ_BYTES);
        }
        let mut decoded = DecodedBatch::default();
        for (place, part) in parts.iter_mut().enumerate() {
            let projection = &self.context.pipeline.projections()[part.stream];
            let may_wait = part.is_retry || part.staged.is_some();
            let adding = decoded.add(&mut self.decoder, projection, (place, part), &mut room);
            let added = match may_wait {
                true => adding.await,
                false => tokio::time::timeout(REGISTRY_PATIENCE, adding).await.unwrap_or(Err(Fault::NeedsOwnBatch)),
            };
            part.is_to_blame = added.is_err();
            added?;
        }
        Ok(decoded)
    }

    /// Writes the changes and advances the checkpoints in one transaction, then sends the triggers. A partition batch
    /// with no entry in `decode_states` keeps its stored evidence.
    async fn commit(
        &mut self,
        session: &mut dyn Session,
        parts: &mut [PartitionBatch],
        (changes, decode_states): (&BTreeMap<usize, Changes>, &[DecodeState]),
        findings: &mut Findings,
        documents: Option<&mut dyn Documents>,
    ) -> Attempt<()> {
        let pipeline = &self.context.pipeline;
        // If any of these checkpoints holds back a view, its backfill cannot begin before this transaction commits. So
        // the view needs no triggers for the whole batch.
        let is_held_back = |view: &View| {
            parts.iter().any(|part| part.checkpoint.holds_back(&view.name) && view.sources().contains(&part.stream))
        };
        let triggered_views: Vec<_> =
            (0..pipeline.views.len()).filter(|&view| !is_held_back(&pipeline.views[view])).collect();
        let mut new_catalogues = Catalogues::new();
        session.begin().await?;
        let body = async {
            for (&projection, changes) in changes {
                let (seen, nulled) =
                    rows::apply(session, pipeline, projection, changes, &triggered_views, findings).await?;
                // Prefer a partition that is on its first load, whose records may predate a change of the columns.
                let own = parts.iter().filter(|part| part.stream == projection).map(|part| &part.checkpoint);
                if let Some(checkpoint) = own.max_by_key(|checkpoint| checkpoint.is_on_first_load()) {
                    let (known, seen) = (self.catalogues.get(&projection), (&*seen, nulled));
                    let new = update_catalogue(session, pipeline, (projection, checkpoint), known, seen).await?;
                    new_catalogues.extend(new.map(|catalogue| (projection, catalogue)));
                }
            }
            if self.is_dry_run {
                return Ok(Vec::new());
            }
            let mut pending_for = Vec::new();
            if let Some(documents) = documents {
                let (built, left) =
                    documents.build(session, Pending::merged(findings.pending.values().cloned())).await?;
                findings.pending.values_mut().for_each(|pending| pending.keys.retain(|node, _| !built.contains(node)));
                pending_for = left.views(pipeline);
                findings.pending.entry(0).or_default().merge(left);
            }
            snapshots::save::save(&self.context, session, parts.iter().map(|part| &part.checkpoint).zip(decode_states))
                .await?;
            let mut checkpoints = Vec::new();
            for (place, part) in parts.iter().enumerate() {
                let (mut checkpoint, pending) = (part.advanced(), findings.pending.entry(place).or_default());
                checkpoint.set_pending(pending.to_bytes(pipeline)?, part.checkpoint.position);
                checkpoint.pending_for = std::mem::take(&mut pending_for);
                if let Some(decode_state) = decode_states.get(place) {
                    (checkpoint.evidence, checkpoint.tables) =
                        (decode_state.evidence.clone(), decode_state.tables.clone());
                }
                let anomalies = findings.anomalies.iter().filter(|(of, ..)| *of == place);
                let anomalies: Vec<_> = anomalies.map(|(_, record, anomaly)| (*record, *anomaly)).collect();
                for (_, anomaly) in &anomalies {
                    if let Anomaly::Renamed { old, new } = *anomaly {
                        checkpoint.tables.note_rename(old, new);
                    }
                }
                evidence::record_anomalies(&self.context, part, anomalies, &mut checkpoint.evidence).await?;
                checkpoints.push(checkpoint);
            }
            // Last, so that an operator's write to a checkpoint seldom has to wait for ours.
            checkpoint::save(session, &mut checkpoints).await?;
            Ok(checkpoints)
        };
        let body = body.await;
        if self.is_dry_run {
            session.abort().await;
            return body.map(drop);
        }
        let checkpoints = finish(session, body).await?;

        self.catalogues.append(&mut new_catalogues);
        for (part, decode_state) in parts.iter_mut().zip(decode_states) {
            part.progress.gap_check.committed(decode_state);
        }
        let pending = Pending::merged(std::mem::take(&mut findings.pending).into_values());
        walk::hand_on(&self.context, parts, checkpoints, &pending).await
    }
}
