//! Tracks a connector's snapshots by Debezium's start and end markers, to tell whether a whole one has been read.
//!
//! The markers land in different partitions. So `note` records what each partition has seen, and `span` combines those
//! notes into a table's latest snapshot. A table with one row has one marker, and an empty table has none.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::collections::BTreeMap;

use bson::DateTime;

use super::order::{self, by_position, by_source};
use crate::base::clock::millis_between;
use crate::decode::Snapshot;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::evidence::{After, Doubt};
use crate::store::formats::row::Version;
use crate::store::formats::snapshot::{SnapshotMarks, SnapshotSpan, State, Sweep, table_of};

/// Rows without a start marker count as an open snapshot while they arrive less than this many milliseconds apart.
const MAX_ROW_INTERVAL_MS: i64 = 10_000;
/// A row's Kafka time may be later than that of the end marker sent after it, but by less than this many milliseconds.
const MAX_REORDER_MS: i64 = 1_000;
/// Retention is assumed not to have reached a snapshot that began less than this many milliseconds ago.
const MIN_RETENTION_MS: i64 = 3_600_000;

fn is_start(row: &Version) -> bool {
    matches!(row.source.snapshot, Some(Snapshot::First | Snapshot::FirstOfTable))
}

fn is_end(row: &Version) -> bool {
    matches!(row.source.snapshot, Some(Snapshot::Last | Snapshot::LastOfTable))
}

/// Adds a row to its partition's notes. `streamed` is the offset of the last streamed change before it.
pub fn note(
    marks: Option<SnapshotMarks>,
    of: &Checkpoint,
    row: Version,
    streamed: Option<i64>,
    now: DateTime,
) -> SnapshotMarks {
    let mut marks = match marks.filter(|marks| marks.pass == of.pass) {
        // A replay.
        Some(marks) if row.offset <= marks.last.offset => return marks,
        Some(marks) if is_start(&row) || is_end(&marks.last) || streamed > Some(marks.last.offset) => {
            SnapshotMarks { first: row, ..marks }
        }
        Some(marks) => marks,
        None => SnapshotMarks {
            id: SnapshotMarks::id(&of.stream, &row),
            pipeline: of.pipeline.clone(),
            stream: of.stream.clone(),
            pass: of.pass,
            first: row,
            last: row,
            begun: None,
            ended: Vec::new(),
            seen_at: now,
        },
    };
    (marks.last, marks.seen_at) = (row, now);
    if is_start(&row) {
        marks.begun = Some(row);
    } else if is_end(&row) {
        marks.ended = marks.ended.pop().into_iter().chain([row]).collect();
    }
    marks
}

/// The order of two of a table's snapshot rows. Across partitions, rows of one snapshot are `Equal`.
fn sent(a: &Version, b: &Version) -> Ordering {
    match a.partition == b.partition {
        true => a.offset.cmp(&b.offset),
        false => by_source(&a.source, &b.source).unwrap_or(a.time.cmp(&b.time)),
    }
}

/// What else is known of the connector, from the pipeline's other tables too.
pub struct Connector<'a> {
    /// Each partition's markers, its last snapshot row and its last streamed change.
    pub records: &'a [Version],
    /// A time after which the connector has sent a heartbeat.
    pub heard: Option<DateTime>,
    /// Each partition of this topic that has gaps in its offsets, with the end of its last gap.
    pub gaps: &'a [(i32, i64)],
    pub now: DateTime,
}

impl Connector<'_> {
    /// Whether the connector has sent a `wanted` record no earlier than `row`.
    fn has_sent(&self, row: &Version, wanted: impl Fn(&Version) -> bool) -> bool {
        let is_later = |other: &Version| match by_source(&other.source, &row.source) {
            Some(Equal) => true,
            _ => order::across_partitions(other, row).is_ge(),
        };
        let connector = row.source.connector;
        self.records.iter().any(|other| other.source.connector == connector && wanted(other) && is_later(other))
    }

    fn snapshot_rows(&self, like: &Version) -> impl Iterator<Item = &Version> + Clone {
        let connector = like.source.connector;
        self.records.iter().filter(move |row| row.source.connector == connector && row.source.snapshot.is_some())
    }

    /// Whether the connector is seen to give a snapshot's rows one position, which then tells its snapshots apart.
    fn shares_positions(&self, like: &Version) -> bool {
        let mut seen = BTreeMap::new();
        let mut rows = self.snapshot_rows(like).filter(|row| row.source.position.is_some());
        rows.any(|row| seen.insert(row.source.position, row).is_some_and(|other| other != row))
    }

    /// The end marker of the connector's previous snapshot, of any table, before the snapshot that contains `last`.
    fn end_before(&self, last: &Version) -> Option<Version> {
        let is_earlier = |end: &&Version| match (end.source.table, end.partition) == (last.source.table, last.partition)
        {
            true => end.offset < last.offset,
            false => end.time + MAX_REORDER_MS < last.time,
        };
        let ends = self.snapshot_rows(last).filter(|row| row.source.snapshot == Some(Snapshot::Last));
        ends.filter(is_earlier).max_by_key(|end| end.time).copied()
    }
}

/// The latest snapshot of one table, given all its partitions' notes. `None` if they show no usable snapshot.
pub fn span(marks: &[&SnapshotMarks], connector: &Connector<'_>) -> Option<SnapshotSpan> {
    let extent = Extent::of(marks, connector)?;
    let state = extent.state(marks, connector)?;
    let Extent { begun, start, last, rows, former_end, has_own_position, .. } = extent;
    let after = connector.end_before(&last).into_iter().chain(former_end).max_by_key(|end| end.time);
    let after = after.filter(|_| begun.is_none() && state != State::Open);
    let is_placed = begun.is_none()
        && has_own_position
        && after.is_none_or(|end| by_position(&end.source, &start.source) != Some(Equal));
    Some(SnapshotSpan { state, start, rows, after, is_placed })
}

/// Which of the noted rows belong to a table's latest snapshot.
struct Extent {
    /// The snapshot's start marker.
    begun: Option<Version>,
    /// `start` and `rows` are as in `SnapshotSpan`.
    start: Version,
    rows: Vec<Version>,
    /// The row that was sent last.
    last: Version,
    /// Whether its end marker has been read.
    is_ended: bool,
    /// The end marker of the table's previous snapshot.
    former_end: Option<Version>,
    /// Whether the end marker's position tells this snapshot's rows from earlier ones.
    has_own_position: bool,
}

impl Extent {
    fn of(marks: &[&SnapshotMarks], connector: &Connector<'_>) -> Option<Self> {
        let ends = || marks.iter().flat_map(|marks| &marks.ended).copied();
        let begun = marks.iter().filter_map(|marks| marks.begun).max_by(sent);
        let last = marks.iter().map(|marks| marks.last).max_by(sent)?;

        // Rows that were read in parallel differ in their times, so only a position shows that one follows the end.
        let began_after = |row: &Version, end: &Version| match by_position(&row.source, &end.source) {
            Some(Equal) if row.partition != end.partition => false,
            _ => sent(row, end) == Greater,
        };
        let is_own = |end: &Version| begun.is_none_or(|start| sent(&start, end) != Greater) && !began_after(&last, end);
        let (ended, former_end) = match ends().max_by(sent) {
            Some(end) if is_own(&end) => (Some(end), ends().filter(|other| sent(other, &end) == Less).max_by(sent)),
            former_end => (None, former_end),
        };
        // An earlier snapshot may have no end marker, but it has another position.
        let telling_end = ended.filter(|end| connector.shares_positions(end));
        let is_current = |row: &Version| {
            former_end.is_none_or(|end| sent(row, &end) == Greater)
                && telling_end.is_none_or(|end| by_position(&row.source, &end.source).is_none_or(Ordering::is_eq))
        };
        let begun = begun.filter(is_current);
        // A partition's run of rows may reach back into an earlier snapshot, which ended in another partition.
        let earliest = |marks: &&SnapshotMarks| [marks.first, marks.last].into_iter().find(is_current);
        let start = begun.or_else(|| marks.iter().filter_map(earliest).min_by(sent))?;
        let rows = marks.iter().map(|marks| marks.last).filter(|row| is_current(row) && sent(row, &start) != Less);
        let (is_ended, has_own_position) = (ended.is_some(), telling_end.is_some());
        Some(Self { begun, start, rows: rows.collect(), last, is_ended, former_end, has_own_position })
    }

    /// How far the snapshot has got. `None` if its rows cannot be treated as a snapshot.
    fn state(&self, marks: &[&SnapshotMarks], connector: &Connector<'_>) -> Option<State> {
        let Self { begun, start, ref rows, last, is_ended, .. } = *self;
        let seen_at = marks.iter().map(|marks| marks.seen_at).max()?;
        let is_one_row = *rows == [start] && (begun.is_some() || marks.iter().any(|marks| marks.first == start));
        let may_hide_end = |&(partition, end): &(i32, i64)| {
            rows.iter().find(|row| row.partition == partition).is_none_or(|row| row.offset < end)
        };
        let is_streaming = connector.has_sent(&last, |other| other.source.snapshot.is_none());
        let may_have_lost_end = is_streaming && connector.gaps.iter().any(may_hide_end);
        let has_gone_on = is_streaming || connector.heard.is_some_and(|heard| heard > seen_at);
        let is_of_documents = marks.iter().any(|marks| marks.first.source.snapshot == Some(Snapshot::Document))
            || start.source.snapshot == Some(Snapshot::Document);
        let is_last_of_all = |other: &Version| other.source.snapshot == Some(Snapshot::Last);
        match begun {
            _ if is_ended && (begun.is_some() || is_one_row || is_of_documents) => Some(State::Whole),
            // Without a start marker, only the position tells the snapshot's rows from older ones.
            _ if is_ended => start.source.position.map(|_| State::Over),
            Some(first) if is_one_row && first.source.snapshot == Some(Snapshot::First) => {
                let is_of_later_table =
                    |other: &Version| other.source.snapshot.is_some() && other.source.table != first.source.table;
                Some(match connector.has_sent(&first, is_of_later_table) {
                    true => State::Whole,
                    false if has_gone_on => State::Over,
                    false => State::Open,
                })
            }
            Some(_) if may_have_lost_end => Some(State::Over),
            Some(_) => Some(State::Open),
            None if is_of_documents && connector.has_sent(&last, is_last_of_all) => Some(State::Whole),
            None if may_have_lost_end && start.source.position.is_some() => Some(State::Over),
            None if has_gone_on => is_of_documents.then_some(State::Over),
            None => (millis_between(seen_at, connector.now) < MAX_ROW_INTERVAL_MS).then_some(State::Open),
        }
    }
}

impl SnapshotSpan {
    /// Whether a record was sent before the snapshot began.
    pub fn began_after(&self, record: &Version) -> bool {
        let start = &self.start;
        let by_source = by_source(&record.source, &start.source);
        let is_own_row = record.source.snapshot.is_some() && by_source == Some(Equal);
        let is_same_position = by_position(&record.source, &start.source) == Some(Equal);
        let last_there = self.rows.iter().find(|row| row.partition == record.partition);
        match last_there {
            _ if record.epoch != start.epoch => {
                record.epoch < start.epoch && (record.time < start.time || by_source == Some(Less))
            }
            // Without a start marker, the snapshot's rows may precede `start`. Format 1 rows may lack `snapshot`.
            _ if !is_start(start) && (record.source.snapshot.is_some() || is_same_position) => self.is_after(record),
            _ if record.partition == start.partition => record.offset < start.offset,
            // Nothing is streamed during a snapshot, but changes from before it may be re-sent afterwards.
            Some(last) if record.source.snapshot.is_none() => record.offset < last.offset,
            _ => {
                let is_earlier_snapshot = record.source.snapshot.is_some()
                    && by_source == Some(Less)
                    && by_position(&record.source, &start.source) == Some(Less);
                let is_earlier = is_earlier_snapshot || order::reflects(&start.source, &record.source);
                !is_own_row && by_source != Some(Greater) && (is_earlier || record.time < start.time)
            }
        }
    }

    /// Whether a row belongs to an earlier snapshot, when this one has no start marker.
    fn is_after(&self, row: &Version) -> bool {
        if let Some(position) = by_position(&row.source, &self.start.source).filter(|_| self.is_placed) {
            return position.is_ne() && sent(row, &self.start) == Less;
        }
        let (Some(end), start) = (&self.after, &self.start) else { return false };
        let is_beside = |other: &Version| (other.source.table, other.partition) == (row.source.table, row.partition);
        let is_known_apart = by_source(&end.source, &start.source) == Some(Less);
        // Kafka's times come last, because a producer's clock may have been set back between the two snapshots.
        match (by_source(&row.source, &end.source), by_source(&row.source, &start.source)) {
            _ if is_beside(end) => row.offset <= end.offset,
            // Only an end marker is certainly this snapshot's own: an unmarked `start` may be of the one before.
            _ if is_end(start) && is_beside(start) && row.offset >= start.offset => false,
            (Some(Less | Equal), _) if is_known_apart => true,
            (_, Some(Equal | Greater)) if is_known_apart => false,
            _ => row.time <= end.time,
        }
    }

    /// Whether the snapshot is whole and began after the doubt's cause. `checkpoints` are all of the topic's.
    pub fn resolves(&self, doubt: &Doubt, checkpoints: &[Checkpoint]) -> bool {
        let start = &self.start;
        let own = checkpoints.iter().find(|checkpoint| checkpoint.partition == start.partition);
        let is_since_notice = own.is_some_and(|own| start.offset >= own.evidence.noticed);
        // A hole that was found before the snapshot began tells nothing of what a later one has taken.
        let is_at_hole = |doubt: &Doubt, age: i64| {
            matches!(doubt.after, After::Hole { offset, found, .. }
                if offset == start.offset && (age < 0 || found.timestamp_millis() >= start.time))
        };
        let is_before_hole = |row: &Version, offset: i64| {
            let is_holed = |at: &Checkpoint| at.partition == row.partition && at.evidence.doubts.contains(doubt);
            row.offset < offset && checkpoints.iter().any(is_holed)
        };
        self.state == State::Whole
            && match &doubt.after {
                After::Notice | After::Restore => is_since_notice,
                After::Record(record) => self.began_after(record),
                After::Hole { offset, next, found } => {
                    // Retention trims each partition separately, so a start marker proves nothing about the others,
                    // unless trimming stopped exactly at the marker and the snapshot is too young to have expired.
                    let age = found.timestamp_millis() - start.time;
                    // Offsets count for more than `age`, which is wrong if the producer's clock is.
                    let is_beyond = !self.rows.iter().chain([start]).any(|row| is_before_hole(row, *offset));
                    let is_spared =
                        is_beyond && own.is_some_and(|own| own.evidence.doubts.iter().any(|it| is_at_hole(it, age)));
                    *offset == 0
                        || is_since_notice
                        || next.is_some_and(|next| self.began_after(&next) || is_start(start) && next == *start)
                        || is_start(start) && is_spared && age < MIN_RETENTION_MS
                }
            }
    }
}

impl Sweep {
    /// The index in `spans` of the snapshot that should have included a row.
    pub fn span_of(&self, row: &Version) -> Option<usize> {
        let is_of_table = |span: &SnapshotSpan| {
            table_of(&span.start) == table_of(row) || row.source.table.is_none() && self.one_table
        };
        self.spans.iter().position(is_of_table)
    }
}

pub mod save;
#[cfg(test)]
mod tests;
