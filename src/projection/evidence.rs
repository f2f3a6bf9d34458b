//! Turns what a batch has met into evidence in its checkpoints: gaps after a time away, records that keep losing, and
//! rows that rest on records which are gone.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::fold::Remark;
use super::records::Reading;
use crate::base::clock::millis_between;
use crate::base::error::{Attempt, DELETE_UNCLAIMED, ORDER_DOUBTFUL, ROWS_UNCONFIRMED};
use crate::kafka::{Compaction, Partition, read_one};
use crate::projection::stage::{Context, PartitionBatch};
use crate::store::Session;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::evidence::{After, Drops, Evidence, Gaps};
use crate::store::formats::marker;
use crate::store::formats::row::Version;

/// A reader that was at its topic's end this many milliseconds ago, and has been reading since, is not away.
const AWAY_AFTER: i64 = 60_000;
/// A transactional producer leaves a gap after every commit, so the answer is kept for a while.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(10);
/// For how many milliseconds records may go on losing to what was already applied: a producer's retry takes a moment.
const LOSING_FOR: i64 = 5_000;
/// A record's time that is further ahead of the store's clock than this is wrong.
const CLOCKS_DIFFER: i64 = 60_000;

/// By checkpoint id.
#[derive(Default)]
pub struct Absences(BTreeMap<String, Tenure>);

struct Tenure {
    taken_up: Instant,
    /// When a gap was last weighed, and where the log ended then.
    weighed: Option<Instant>,
    end: i64,
}

impl Absences {
    pub fn take_up(&mut self, checkpoint: &Checkpoint) {
        self.0.insert(checkpoint.id.clone(), Tenure { taken_up: Instant::now(), weighed: None, end: 0 });
    }

    /// If the reading has passed a gap, notes for how long the topic had not been read. On a compacted topic a
    /// tombstone may have come and gone meanwhile.
    pub async fn weigh(
        &mut self,
        session: &mut dyn Session,
        context: &Context,
        part: &PartitionBatch,
        reading: &mut Reading,
    ) -> Attempt<()> {
        let checkpoint = &part.checkpoint;
        let is_new = part.next > checkpoint.offset || checkpoint.reload.is_some();
        let Some(tenure) = self.0.get_mut(&checkpoint.id).filter(|_| reading.has_gap && is_new) else { return Ok(()) };
        let Some(gaps) = &mut reading.evidence.gaps else { return Ok(()) };
        if tenure.weighed.is_none_or(|at| at.elapsed() >= ASK_AGAIN_AFTER) {
            let heartbeat = marker::heartbeat(session, context.name()).await?;
            let reached = heartbeat.and_then(|beat| beat.reached(&checkpoint.stream));
            let reload = checkpoint.reload.as_ref().filter(|reload| reload.request.reads);
            let now = context.deps.store.now().await?;
            let last_read = reached.max(reload.map(|reload| reload.since));
            let absence = last_read.map_or(Gaps::UNKNOWN_ABSENCE, |at| millis_between(at, now));
            let is_loading = reload.is_some() || checkpoint.is_on_first_load();
            if absence > AWAY_AFTER || !is_loading && absence > tenure.taken_up.elapsed().as_millis() as i64 {
                gaps.absence = gaps.absence.max(absence);
            }
            (tenure.end, reading.is_weighed) = (end_of(context, part).await?, true);
        }
        gaps.suspect = tenure.end;
        Ok(())
    }

    /// The batch is in, and what `weigh` noted with it.
    pub fn committed(&mut self, checkpoint: &Checkpoint, reading: &Reading) {
        if let Some(tenure) = self.0.get_mut(&checkpoint.id).filter(|_| reading.is_weighed) {
            tenure.weighed = Some(Instant::now());
        }
    }
}

async fn end_of(context: &Context, part: &PartitionBatch) -> Attempt<i64> {
    let bounds = context.deps.broker.bounds(vec![part.partition(context)]).await?;
    Ok(bounds.into_values().next().map_or(0, |bounds| bounds.end))
}

/// `evidence` is that of the part's next checkpoint.
pub async fn weigh_remarks(
    context: &Context,
    part: &PartitionBatch,
    remarks: Vec<(Version, Remark)>,
    evidence: &mut Evidence,
) -> Attempt<()> {
    let (mut dropped, mut is_compacted) = (None, false);
    for (record, remark) in remarks {
        let is_own = record.partition == part.checkpoint.partition;
        let place = || format!("offset {} of partition {}", record.offset, record.partition);
        let error = match remark {
            // A replayed record lost the first time too, or has been overtaken since.
            Remark::Dropped { winner } if is_own && record.offset >= part.checkpoint.offset => {
                dropped = Some((record, dropped.map_or(winner, |(_, latest)| winner.max(latest))));
                continue;
            }
            Remark::Inherited { from } if is_own => {
                let is_suspect = |gaps: &&mut Gaps| {
                    record.offset < gaps.suspect && from.is_none_or(|from| from < gaps.end && from + 1 < record.offset)
                };
                let Some(gaps) = evidence.gaps.as_mut().filter(is_suspect) else { continue };
                let was_away = gaps.absence > 0 || part.checkpoint.reload.is_some();
                if !is_compacted {
                    match has_been_compacted(context, &part.partition(context), from).await? {
                        Some(false) => gaps.suspect = 0,
                        answer => is_compacted = answer.unwrap_or(was_away),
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
            Remark::Dropped { .. } | Remark::Inherited { .. } | Remark::Renamed { .. } => continue,
            Remark::Unclaimed => DELETE_UNCLAIMED.error(format_args!(
                "the key of {} was deleted by a table that never had it, and another table's row was kept",
                place()
            )),
            Remark::Missed => ORDER_DOUBTFUL
                .error(format_args!("{} was read after a later change that left out unchanged values", place())),
            Remark::Outdated => ROWS_UNCONFIRMED.error(format_args!(
                "{} leaves out values that the topic no longer has, and the stored ones are outdated",
                place()
            )),
            Remark::Superseded => {
                ROWS_UNCONFIRMED.error(format_args!("{} leaves out values that the topic no longer has", place()))
            }
        };
        evidence.doubt(error, After::Record(record));
    }

    let Some((record, winner)) = dropped else { return Ok(()) };
    let now = context.deps.store.now().await?;
    let is_lasting = match evidence.drops.as_ref().filter(|drops| winner <= drops.winner) {
        Some(drops) => record.offset >= drops.until && millis_between(drops.since, now) >= LOSING_FOR,
        None => {
            evidence.drops = Some(Drops { since: now, until: end_of(context, part).await?, winner });
            false
        }
    };
    if is_lasting || winner > now.timestamp_millis() + CLOCKS_DIFFER {
        let message = format!(
            "new records of partition {}, up to offset {}, are dropped as older than a row or a truncate from another partition",
            record.partition, record.offset
        );
        evidence.doubt(ORDER_DOUBTFUL.error(message), After::Record(record));
    }
    Ok(())
}

/// Whether compaction has taken the record at this offset. If it has not, it has not reached the later record of the
/// same key either, nor any after that. `None` if retention has taken it, so that there is no telling. Without a
/// record to go by, any gap in a compacted topic counts.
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
