//! Records in the checkpoints the signs that a projection may be incomplete: offset gaps after the topic went unread,
//! new records that keep losing to stored rows, partial updates that depend on records that are gone, and keys that have
//! changed partitions in a compacted topic.

use std::time::Duration;

use tokio::time::Instant;

use super::fold::Anomaly;
use super::order::MAX_CLOCK_SKEW_MS;
use super::records::DecodeState;
use crate::base::clock::millis_between;
use crate::base::error::{Attempt, DELETE_FROM_OTHER_TABLE, OUT_OF_ORDER, ROWS_UNCONFIRMED};
use crate::kafka::{Compaction, Partition, read_one, slot_of};
use crate::projection::stage::{Context, PartitionBatch};
use crate::store::Session;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::evidence::{After, Drops, Evidence, Gaps};
use crate::store::formats::marker;
use crate::store::formats::row::Version;

/// In milliseconds. A worker that reached the topic's end this recently, and has read ever since, was not absent.
const ABSENT_AFTER_MS: i64 = 60_000;
/// How long the check of a gap is cached, because a transactional producer leaves a gap after every commit.
const GAP_CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// For how many milliseconds new records may keep losing to stored rows. This allows for a producer's retries.
const MAX_LOSING_MS: i64 = 5_000;

/// Measures how long a partition had gone unread when a gap appears in its offsets.
#[derive(Debug, Clone, Default)]
pub struct GapCheck {
    /// When the worker took the partition over. `None` in a dry run.
    started_at: Option<Instant>,
    /// When a gap was last checked, and the partition's end offset at that time.
    checked_at: Option<Instant>,
    end: i64,
}

impl GapCheck {
    pub fn start() -> Self {
        Self { started_at: Some(Instant::now()), ..Self::default() }
    }

    /// If the records had a gap, notes how long the topic had gone unread. In that time, compaction may have removed a
    /// tombstone that was never read.
    pub async fn check_gap(
        session: &mut dyn Session,
        context: &Context,
        part: &mut PartitionBatch,
        decode_state: &mut DecodeState,
    ) -> Attempt<()> {
        let checkpoint = &part.checkpoint;
        let is_new = part.next > checkpoint.offset || checkpoint.reload.is_some();
        let Some(started_at) = part.progress.gap_check.started_at.filter(|_| decode_state.has_gap && is_new) else {
            return Ok(());
        };
        let Some(gaps) = &mut decode_state.evidence.gaps else { return Ok(()) };
        let reload = checkpoint.reading_reload();
        let is_loading = reload.is_some() || checkpoint.is_on_first_load();
        if part.progress.gap_check.checked_at.is_none_or(|at| at.elapsed() >= GAP_CHECK_INTERVAL) {
            let heartbeat = marker::heartbeat(session, context.name()).await?;
            let reached = heartbeat.and_then(|beat| beat.reached(&checkpoint.stream));
            let now = context.deps.store.now().await?;
            let last_read = reached.max(reload.map(|reload| reload.since));
            let absence = last_read.map_or(Gaps::UNKNOWN_ABSENCE, |at| millis_between(at, now));
            if absence > ABSENT_AFTER_MS || !is_loading && absence > started_at.elapsed().as_millis() as i64 {
                gaps.absence = gaps.absence.max(absence);
            }
            (part.progress.gap_check.end, decode_state.is_gap_checked) = (end_of(context, part).await?, true);
        }
        gaps.suspect = part.progress.gap_check.end;
        if is_loading {
            gaps.suspect_in_load = part.progress.gap_check.end;
        }
        Ok(())
    }

    /// Like `check_gap`, for the offsets without records that a halt passes on its way to `offset`.
    pub async fn check_before_halt(
        session: &mut dyn Session,
        context: &Context,
        part: &PartitionBatch,
        (checkpoint, offset): (&mut Checkpoint, i64),
    ) -> Attempt<()> {
        let mut decode_state = DecodeState::new(checkpoint);
        decode_state.reach(offset);
        let mut passed = PartitionBatch { checkpoint: checkpoint.clone(), next: offset, ..part.clone() };
        Self::check_gap(session, context, &mut passed, &mut decode_state).await?;
        checkpoint.evidence = decode_state.evidence;
        Ok(())
    }

    /// Called after the commit. Only then is the check in `check_gap` stored, so that it can be cached.
    pub fn committed(&mut self, decode_state: &DecodeState) {
        if decode_state.is_gap_checked {
            self.checked_at = Some(Instant::now());
        }
    }
}

async fn end_of(context: &Context, part: &PartitionBatch) -> Attempt<i64> {
    let bounds = context.deps.broker.bounds(vec![part.partition(context)]).await?;
    Ok(bounds.into_values().next().map_or(0, |bounds| bounds.end))
}

/// Turns the fold's anomalies into reasons for being incomplete. `evidence` belongs to the checkpoint being written.
pub async fn record_anomalies(
    context: &Context,
    part: &PartitionBatch,
    anomalies: Vec<(Version, Anomaly)>,
    evidence: &mut Evidence,
) -> Attempt<()> {
    doubt_deletes(context, part, &anomalies, evidence).await?;
    let (mut dropped, mut is_compacted) = (None, false);
    for (record, anomaly) in anomalies {
        let is_own = record.partition == part.checkpoint.partition;
        let place = || format!("offset {} of partition {}", record.offset, record.partition);
        let error = match anomaly {
            // Only new records count. A replayed record lost the first time too, or its row has changed since.
            Anomaly::Dropped { winner } if is_own && record.offset >= part.checkpoint.offset => {
                dropped = Some((record, dropped.map_or(winner, |(_, latest)| winner.max(latest))));
                continue;
            }
            Anomaly::Inherited { from } if is_own => {
                let is_suspect = |gaps: &&mut Gaps| {
                    record.offset < gaps.suspect && from.is_none_or(|from| from < gaps.end && from + 1 < record.offset)
                };
                let Some(gaps) = evidence.gaps.as_mut().filter(is_suspect) else { continue };
                let was_absent =
                    gaps.absence > 0 || part.checkpoint.reload.is_some() || record.offset < gaps.suspect_in_load;
                if !is_compacted {
                    match has_been_compacted(context, &part.partition(context), from).await? {
                        Some(false) => gaps.suspect = 0,
                        answer => is_compacted = answer.unwrap_or(was_absent),
                    }
                }
                if !is_compacted {
                    continue;
                }
                ROWS_UNCONFIRMED.error(format_args!(
                    "{} leaves out unchanged values, and compaction has taken records before it unread",
                    place()
                ))
            }
            Anomaly::Dropped { .. } | Anomaly::Inherited { .. } => continue,
            Anomaly::Renamed { .. } | Anomaly::Repartitioned { .. } => continue,
            Anomaly::Unclaimed => DELETE_FROM_OTHER_TABLE.error(format_args!(
                "the key of {} was deleted by a table that never had it, and another table's row was kept",
                place()
            )),
            // A snapshot that has the loser among its rows makes up for nothing.
            Anomaly::Misdated { loser } => {
                let message = format!(
                    "offset {} of partition {} is dropped for its timestamp, which is over a minute before its change",
                    loser.offset, loser.partition
                );
                evidence.doubt(OUT_OF_ORDER.error(message), After::Record(loser));
                continue;
            }
            Anomaly::Missed => OUT_OF_ORDER
                .error(format_args!("{} was read after a later change that left out unchanged values", place())),
            Anomaly::Outdated => ROWS_UNCONFIRMED.error(format_args!(
                "{} leaves out values that the topic no longer has, and the stored ones are outdated",
                place()
            )),
            Anomaly::Superseded => {
                ROWS_UNCONFIRMED.error(format_args!("{} leaves out values that the topic no longer has", place()))
            }
        };
        evidence.doubt(error, After::Record(record));
    }

    let Some((record, winner)) = dropped else { return Ok(()) };
    let now = context.deps.store.now().await?;
    let is_lasting = match evidence.drops.as_ref().filter(|drops| winner <= drops.winner) {
        Some(drops) => record.offset >= drops.until && millis_between(drops.since, now) >= MAX_LOSING_MS,
        None => {
            // The records that an open Kafka transaction hides are not new either.
            let ends = context.deps.broker.high_watermarks(vec![part.partition(context)]).await?;
            evidence.drops = Some(Drops { since: now, until: ends.into_values().next().unwrap_or(0), winner });
            false
        }
    };
    if is_lasting || winner > now.timestamp_millis() + MAX_CLOCK_SKEW_MS {
        let message = format!(
            "new records of partition {}, up to offset {}, are dropped as older than a row or a truncate from another partition",
            record.partition, record.offset
        );
        evidence.doubt(OUT_OF_ORDER.error(message), After::Record(record));
    }
    Ok(())
}

/// Kafka compacts each partition by itself. So when a key has changed partitions and its tombstone has expired, the old
/// partition still has the row, and a load brings it back. That row shows no sign of this, but other keys that moved do.
async fn doubt_deletes(
    context: &Context,
    part: &PartitionBatch,
    anomalies: &[(Version, Anomaly)],
    evidence: &mut Evidence,
) -> Attempt<()> {
    let (checkpoint, stream) = (&part.checkpoint, &context.streams[part.stream]);
    if !checkpoint.is_on_first_load() && checkpoint.reading_reload().is_none() {
        return Ok(());
    }
    let moves = anomalies.iter().filter_map(|(record, anomaly)| match anomaly {
        Anomaly::Repartitioned { other } if slot_of(record.partition) == slot_of(other.partition) => {
            Some(if record.time < other.time { [record, other] } else { [other, record] })
        }
        _ => None,
    });
    let Some([earlier, later]) = moves.min_by_key(|[_, later]| later.time) else { return Ok(()) };
    let retention = match context.deps.broker.compaction(&stream.topic).await? {
        Compaction::On(retention) => retention,
        Compaction::Hidden if evidence.gaps.is_some() => 0,
        Compaction::Hidden | Compaction::Off => return Ok(()),
    };
    if context.deps.store.now().await?.timestamp_millis() - later.time > retention {
        let message = format!(
            "keys of its compacted topic have moved from partition {} to partition {}, so the former may still hold rows \
             whose deletes are gone",
            earlier.partition, later.partition
        );
        evidence.doubt(ROWS_UNCONFIRMED.error(message), After::Record(*later));
    }
    Ok(())
}

/// Whether compaction has removed the record at `offset`. If not, compaction has not reached the key's later record
/// either, nor any record after that. `None` if retention has deleted the record, so the answer is unknown. Without an
/// offset, any gap in a compacted topic counts.
async fn has_been_compacted(context: &Context, partition: &Partition, offset: Option<i64>) -> Attempt<Option<bool>> {
    let broker = context.deps.broker.as_ref();
    if broker.compaction(&partition.topic).await? == Compaction::Off {
        return Ok(Some(false));
    }
    let Some(offset) = offset else { return Ok(Some(true)) };
    if broker.bounds(vec![partition.clone()]).await?.values().any(|bounds| offset < bounds.start) {
        return Ok(None);
    }
    Ok(Some(read_one(broker, partition, offset).await?.is_none()))
}
