//! The grace period: how long a failing record is retried before it halts, in case other records make it valid.
//!
//! The rest of a source transaction may still be on its way to Kafka. Also, a connector crash leaves some partitions
//! ahead of others, until the connector has restarted and re-sent its last changes.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::{Context, PartitionBatch};
use crate::base::error::{Attempt, CONNECTOR_AWAITED, Error, Fault, TRANSACTION_AWAITED};
use crate::base::{clock, telemetry};
use crate::kafka::{Partition, partitions_of};
use crate::store::formats::row::Version;

/// A partition's records and its background work take turns, and both may be failing. Each has its own grace period,
/// or they would keep restarting each other's and the partition would never halt.
#[derive(Debug, Clone, Default)]
pub struct GracePeriods {
    pub record: Option<GracePeriod>,
    pub background: Option<GracePeriod>,
}

#[derive(Debug, Clone)]
pub struct GracePeriod {
    offset: Option<i64>,
    /// The record's time in Kafka; for background work, when the wait began.
    written: i64,
    began: Instant,
    /// When the grace period last restarted. It keeps restarting while the record waits for the connector.
    since: Instant,
    /// For a build: how many levels of its inputs have caught up, and the offsets that the next has yet to reach.
    pub awaited: Option<(usize, BTreeMap<Partition, i64>)>,
    /// The high watermarks that reading ahead has to reach, and when they were noted.
    noted_ends: Option<(Instant, BTreeMap<Partition, i64>)>,
    /// The high watermarks of a silent connector's partitions, once nothing could be in flight any more.
    silent_ends: BTreeMap<Partition, i64>,
}

impl GracePeriod {
    pub fn of(part: &mut PartitionBatch) -> &mut Self {
        let (offset, now) = (part.offset(), Instant::now());
        let written = part.records.first().map_or_else(|| clock::now().timestamp_millis(), |record| record.time);
        let GracePeriods { record, background } = &mut part.grace_periods;
        let own = if offset.is_some() { record } else { background };
        own.take_if(|grace_period| grace_period.offset != offset);
        let silent_ends = BTreeMap::new();
        own.get_or_insert(Self {
            offset,
            written,
            began: now,
            since: now,
            awaited: None,
            noted_ends: None,
            silent_ends,
        })
    }

    /// Limits the present high watermarks to those noted first for this record. A transactional producer may always
    /// have a transaction open, so ends that kept moving would never be reached. But if a row has been `applied`
    /// beyond them meanwhile, they are noted again: the changes that led there must be read too.
    pub fn fix_ends(
        part: &mut PartitionBatch,
        present: BTreeMap<Partition, i64>,
        applied: &[Version],
    ) -> BTreeMap<Partition, i64> {
        let noted_ends = &mut Self::of(part).noted_ends;
        noted_ends.take_if(|(_, noted)| {
            let is_below = |at: &Version| noted.iter().any(|(it, end)| it.number == at.partition && at.offset < *end);
            !applied.iter().all(is_below)
        });
        let (_, noted) = noted_ends.get_or_insert_with(|| (Instant::now(), present.clone()));
        let fixed = |(partition, end): (Partition, i64)| {
            let noted = noted.get(&partition).copied().unwrap_or(0);
            (partition, end.min(noted))
        };
        present.into_iter().map(fixed).collect()
    }

    /// The Kafka time from which a record cannot have been in flight together with the failing record.
    pub fn in_flight_until(context: &Context, part: &mut PartitionBatch) -> i64 {
        Self::of(part).written.saturating_add(context.deps.tuning.grace.as_millis() as i64)
    }

    /// Whether a connector's topics have no record since `in_flight_until`, so the connector may have crashed.
    pub async fn is_silent(context: &Context, part: &mut PartitionBatch, topics: Vec<String>) -> Attempt<bool> {
        let broker = context.deps.broker.as_ref();
        let partitions = partitions_of(broker, topics).await?;
        if !broker.offsets_at(partitions.clone(), Self::in_flight_until(context, part)).await?.is_empty() {
            return Ok(false);
        }
        if Self::of(part).began.elapsed() < context.deps.tuning.grace {
            return Ok(true);
        }
        // After a producer's clock is set back, new records have earlier times. They still move the ends.
        let (ends, noted) = (broker.high_watermarks(partitions).await?, &mut Self::of(part).silent_ends);
        Ok(ends.into_iter().filter(|(partition, end)| end > noted.entry(partition.clone()).or_insert(*end)).count()
            == 0)
    }

    /// Retries a record that cannot be judged until an open Kafka transaction ends. Kafka times such a transaction out.
    pub fn await_transaction(context: &Context, part: &mut PartitionBatch, error: &Error) -> Fault {
        let notice = format_args!("waiting for an open Kafka transaction, as {}", error.message);
        Self::report_long_wait(context, part, TRANSACTION_AWAITED.error(notice));
        Fault::RetryLater
    }

    /// Returns `error` if the record has halted before, or has failed for `grace` without waiting for the connector.
    /// Otherwise returns `RetryLater`, and the record is retried.
    pub fn retry_or_halt(context: &Context, part: &mut PartitionBatch, error: Error, awaits_connector: bool) -> Fault {
        let grace = context.deps.tuning.grace;
        let has_halted = part.checkpoint.halt.as_ref().is_some_and(|halt| halt.offset == part.offset());
        let grace_period = Self::of(part);
        if awaits_connector {
            (grace_period.since, grace_period.awaited) = (Instant::now(), None);
        }
        // The failure shows nothing about records that were written after the ends were noted.
        let seen_until = grace_period.noted_ends.take().map_or_else(Instant::now, |(at, _)| at);
        if has_halted || seen_until.saturating_duration_since(grace_period.since) >= grace {
            return error.into();
        }
        if awaits_connector {
            let notice = format_args!("waiting for the connector, as {}", error.message);
            Self::report_long_wait(context, part, CONNECTOR_AWAITED.error(notice));
        }
        Fault::RetryLater
    }

    /// Logs what the record waits for, once it has waited for longer than the grace period.
    fn report_long_wait(context: &Context, part: &mut PartitionBatch, notice: Error) {
        if Self::of(part).began.elapsed() >= context.deps.tuning.grace {
            let notice = context.streams[part.stream].in_kafka_terms(notice);
            telemetry::report(&notice, part.partition(context).place(part.offset()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::kafka::{Message, Record};

    #[tokio::test(start_paused = true)]
    async fn only_another_record_restarts_a_grace_period() {
        let (mut part, mut waited) = (PartitionBatch::default(), Vec::new());
        for offset in [Some(7), None, Some(7), None, Some(8), None] {
            part.records = Vec::from_iter(offset.map(|offset| Record { offset, time: 0, message: Message::default() }));
            waited.push(GracePeriod::of(&mut part).since.elapsed().as_secs());
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        assert_eq!(waited, [0, 0, 2, 2, 0, 4]);
    }
}
