//! Tracks when each source topic was last read to its end, and whether its partitions advance. Also holds back the
//! completeness steps that must wait until the whole topic has been read.

use std::collections::BTreeMap;

use bson::DateTime;

use super::freshness::{Ends, ends, has_reached, open_transaction};
use super::sample::Sample;
use crate::base::clock::millis_between;
use crate::base::error::{Error, NOT_ADVANCING};
use crate::engine::completeness::steps::Step;
use crate::kafka::Partition;
use crate::projection::stage::Context;

/// In milliseconds: how long a partition may have records waiting and not move.
const STUCK_AFTER: i64 = 60_000;
/// The same limit behind an open Kafka transaction. It equals the time for which a view stays up to date.
const BLOCKED_AFTER: i64 = 10_000;

/// A topic's end offsets at one time, and the step that its projection needed at that time.
struct Probe {
    at: DateTime,
    ends: Ends,
    step: Option<Step>,
}

#[derive(Default)]
pub struct ReadProgress {
    /// `probes` and `reached` are by projection. `reached` is the last time up to which the topic has been read.
    probes: BTreeMap<usize, Probe>,
    reached: BTreeMap<usize, DateTime>,
    /// For each projection and partition with records waiting: the position, and since when it has not moved.
    waiting: BTreeMap<(usize, i32), (i64, DateTime)>,
    /// When a partition with a backlog last moved. Other partitions may just be waiting for their turn.
    busy: Option<DateTime>,
}

impl ReadProgress {
    /// Returns the steps that are due, by stream. Both the MongoDB and the Kafka part of the sample must be new.
    pub fn advance(&mut self, context: &Context, sample: &Sample) -> Vec<(usize, Step)> {
        let (Some(kafka), mut steps) = (&sample.kafka, Vec::new()) else { return Vec::new() };
        let mut waiting = BTreeMap::new();
        for (index, (stream, finding)) in context.streams.iter().zip(&sample.findings).enumerate() {
            let is_reachable =
                |probe: &Probe| ends(context, kafka, index).is_some_and(|now| probe.ends.are_reachable_in(&now));
            let probe = self.probes.remove(&index).filter(is_reachable);
            let (passed, probe) = match probe {
                Some(probe) if has_reached(context, sample, &probe.ends) => (Some(probe), None),
                probe => (None, probe),
            };
            let is_due = |step: &&Step| {
                !step.needs_all_read() || passed.as_ref().is_some_and(|probe| probe.step.as_ref() == Some(step))
            };
            steps.extend(finding.step.as_ref().filter(is_due).map(|step| (index, step.clone())));
            if !stream.is_source() {
                continue;
            }
            let new = || Some(Probe { at: kafka.at, ends: ends(context, kafka, index)?, step: finding.step.clone() });
            self.probes.extend(probe.or_else(new).map(|probe| (index, probe)));

            let checkpoints = sample.stored.of(stream);
            // A topic from which nothing has been applied counts as read up to now, since nothing can have been missed.
            let is_unread = checkpoints.iter().all(|checkpoint| checkpoint.offset == checkpoint.first_seen.start);
            self.reached.extend(passed.map(|probe| probe.at).or(is_unread.then_some(kafka.at)).map(|at| (index, at)));

            let is_stopped = checkpoints.iter().any(|checkpoint| checkpoint.is_stopped());
            for (partition, end) in kafka.ends_of(stream).filter(|_| !is_stopped) {
                let offset = sample.checkpoint(stream, partition).map_or(-1, |checkpoint| checkpoint.position);
                let before = self.waiting.get(&(index, partition)).filter(|(before, _)| *before == offset);
                if before.is_none() && offset >= 0 && end - offset >= context.deps.tuning.batch.records as i64 {
                    self.busy = Some(kafka.at);
                }
                if offset.max(0) < end {
                    waiting.insert((index, partition), before.copied().unwrap_or((offset, kafka.at)));
                }
            }
        }
        self.waiting = waiting;
        steps
    }

    /// The times to store in `Heartbeat::reached`.
    pub fn reached(&self, context: &Context, sample: &Sample) -> Vec<(String, DateTime)> {
        let (stored, beat) = (&sample.stored, sample.stored.heartbeat.as_ref());
        // Keep the times of projections that were removed from the pipeline, in case they are added again.
        let mut all: BTreeMap<_, _> = beat.iter().flat_map(|beat| beat.reached.iter().cloned()).collect();
        for (index, stream) in context.streams.iter().enumerate() {
            // Format 1 did not store this time. Use a view's `freshAsOf`, since a view is no fresher than its topics.
            let inherited = || {
                let views = context.pipeline.readers(index).into_iter();
                views.filter_map(|view| stored.fresh_as_of(view)).max().or(beat.map(|beat| beat.at))
            };
            let known = all.remove(&stream.name).filter(|time| *time <= stored.now);
            let time = match stream.is_source() {
                true => self.reached.get(&index).copied().max(known).or_else(inherited),
                false => stored.fresh_as_of(&stream.name),
            };
            all.extend(time.map(|time| (stream.name.clone(), time)));
        }
        all.into_iter().collect()
    }

    /// An error for each topic with a partition that has records waiting but does not advance.
    pub fn stuck(&self, context: &Context, sample: &Sample) -> Vec<Error> {
        let (mut errors, lasts) =
            (BTreeMap::new(), |since: DateTime, millis| millis_between(since, sample.stored.now) >= millis);
        for (&(index, partition), &(_, since)) in &self.waiting {
            let stream = &context.streams[index];
            let is_stuck = lasts(since, STUCK_AFTER) && self.busy.is_none_or(|busy| lasts(busy, STUCK_AFTER));
            let stuck = || {
                is_stuck.then(|| {
                    let Partition { topic, number } = stream.in_kafka(partition);
                    NOT_ADVANCING.error(format_args!("partition {number} of {topic} does not advance"))
                })
            };
            if lasts(since, BLOCKED_AFTER) && !errors.contains_key(&index) {
                errors.extend(open_transaction(stream, sample).or_else(stuck).map(|error| (index, error)));
            }
        }
        errors.into_values().collect()
    }
}
