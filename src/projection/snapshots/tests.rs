//! Tests of how snapshot markers in several partitions combine into a snapshot's state.

use super::*;
use crate::decode::Snapshot::{Document, First, FirstOfTable, Last, LastOfTable, Row};
use crate::decode::Source;

/// One connector's records, all of them read.
#[derive(Default)]
struct Topics {
    records: Vec<Version>,
    position: i64,
    gaps: Vec<(i32, i64)>,
}

impl Topics {
    /// A snapshot's rows share a position.
    fn send(&mut self, table: i64, partition: i32, snapshot: Option<Snapshot>) -> Version {
        let is_neighbour = |other: &&Version| (other.source.table, other.partition) == (Some(table), partition);
        let (offset, time) = (self.records.iter().filter(is_neighbour).count() as i64, self.records.len() as i64);
        let at = Some(self.position);
        let source = Source { position: at, commit: at, time: at, table: Some(table), snapshot, ..Source::default() };
        self.records.push(Version { partition, offset, time, source, ..Version::default() });
        self.records[self.records.len() - 1]
    }

    fn snapshot(&mut self, rows: &[(i64, i32, Snapshot)]) -> Vec<Version> {
        self.position += 1;
        rows.iter().map(|&(table, partition, marker)| self.send(table, partition, Some(marker))).collect()
    }

    fn change(&mut self, table: i64, partition: i32) -> Version {
        self.position += 1;
        self.send(table, partition, None)
    }

    /// As seen `later` milliseconds after the last record.
    fn span(&self, table: i64, later: i64) -> Option<SnapshotSpan> {
        let notes = |partition| {
            let (mut marks, mut streamed) = (None, None);
            for record in self.records.iter().filter(|it| (it.source.table, it.partition) == (Some(table), partition)) {
                match record.source.snapshot {
                    Some(_) => {
                        marks = Some(note(marks, &Checkpoint::default(), *record, streamed, DateTime::from_millis(0)))
                    }
                    None => streamed = Some(record.offset),
                }
            }
            marks
        };
        let marks: Vec<_> = (0..3).filter_map(notes).collect();
        let now = DateTime::from_millis(later);
        span(&Vec::from_iter(&marks), &Connector { records: &self.records, heard: None, gaps: &self.gaps, now })
    }

    fn state(&self, table: i64) -> Option<State> {
        self.span(table, 0).map(|span| span.state)
    }
}

#[test]
fn a_snapshot_is_open_until_its_end_marker_in_whichever_partition() {
    let mut topics = Topics::default();
    topics.snapshot(&[(1, 2, First), (1, 0, Row)]);
    assert_eq!(topics.span(1, i64::from(u32::MAX)).unwrap().state, State::Open);
    topics.send(1, 1, Some(Last));
    assert_eq!(topics.state(1), Some(State::Whole));
}

#[test]
fn a_first_table_of_one_row_is_ended_by_the_next_table_or_by_a_change() {
    let mut topics = Topics::default();
    topics.snapshot(&[(1, 0, First)]);
    assert_eq!(topics.state(1), Some(State::Open));
    topics.change(2, 0);
    assert_eq!(topics.state(1), Some(State::Over));

    let mut topics = Topics::default();
    topics.snapshot(&[(1, 0, First), (2, 0, LastOfTable), (3, 0, FirstOfTable)]);
    assert_eq!([1, 2, 3].map(|table| topics.state(table).unwrap()), [State::Whole, State::Whole, State::Open]);
}

#[test]
fn a_snapshot_that_broke_off_stays_open_though_changes_follow() {
    let mut topics = Topics::default();
    topics.snapshot(&[(1, 0, First), (1, 0, Row)]);
    topics.change(1, 0);
    assert_eq!(topics.state(1), Some(State::Open));
}

#[test]
fn a_second_snapshot_follows_what_came_before_it_and_nothing_else() {
    let mut topics = Topics::default();
    let mut before = topics.snapshot(&[(1, 0, First), (1, 1, Row), (1, 2, Last)]);
    before.extend([topics.change(1, 1), topics.change(1, 2)]);
    let mut after = topics.snapshot(&[(1, 0, First), (1, 1, Row)]);
    assert_eq!(topics.state(1), Some(State::Open));
    after.extend([topics.send(1, 0, Some(Last)), topics.change(1, 1), topics.change(1, 2)]);
    let span = topics.span(1, 0).unwrap();
    // Kafka's times have no say.
    for shift in [0, -1_000, 1_000] {
        let began_after = |record: &Version| span.began_after(&Version { time: record.time + shift, ..*record });
        assert!(before.iter().all(began_after) && !after.iter().any(began_after), "{shift}");
    }
}

#[test]
fn the_start_of_one_snapshot_and_the_end_of_another_are_not_one() {
    let mut topics = Topics::default();
    let broken_off = topics.snapshot(&[(1, 0, First), (1, 0, Row)]);
    let only = topics.snapshot(&[(1, 1, Last)]);
    let span = topics.span(1, 0).unwrap();
    assert_eq!((span.state, &span.rows), (State::Whole, &only));
    assert!(broken_off.iter().all(|row| span.began_after(row)));
}

#[test]
fn a_clock_that_was_set_back_does_not_make_a_snapshots_only_row_older_than_itself() {
    for has_positions in [true, false] {
        let mut topics = Topics::default();
        topics.snapshot(&[(1, 0, Last)]);
        topics.snapshot(&[(1, 1, Last)]);
        let mut span = topics.span(1, 0).unwrap();
        span.start.time -= 3_600_000;
        span.start.source.position.take_if(|_| !has_positions);
        assert_eq!((span.state, span.after), (State::Whole, Some(topics.records[0])));
        assert!(span.began_after(&topics.records[0]) && !span.began_after(&span.start), "{has_positions}");
    }
}

#[test]
fn the_source_tells_a_snapshot_without_a_start_from_the_one_before_whatever_kafkas_times() {
    let mut topics = Topics::default();
    let older = topics.snapshot(&[(1, 2, First), (1, 0, Last)]);
    let only = topics.snapshot(&[(1, 1, Last)])[0];
    let span = SnapshotSpan { is_placed: false, ..topics.span(1, 0).unwrap() };
    for time in [-3_600_000, 3_600_000] {
        assert!(span.began_after(&Version { time, ..older[0] }), "{time}");
        assert!(!span.began_after(&Version { time, partition: 2, offset: 1, ..only }), "{time}");
    }
}

#[test]
fn an_end_marker_without_a_start_shows_older_rows_but_is_not_whole() {
    let mut topics = Topics::default();
    let older = topics.change(1, 0);
    let rows = topics.snapshot(&[(1, 0, First), (1, 1, Row), (1, 0, Row), (1, 0, Last)]);
    topics.records.retain(|record| *record != rows[0]);
    let span = topics.span(1, 0).unwrap();
    assert!(span.state == State::Over && span.began_after(&older) && !rows.iter().any(|row| span.began_after(row)));
}

#[test]
fn the_mongodb_connector_marks_only_the_end_of_its_last_collection() {
    let mut topics = Topics::default();
    topics.snapshot(&[(1, 0, Document), (1, 1, Document), (2, 0, Document)]);
    assert_eq!([1, 2].map(|table| topics.state(table)), [Some(State::Open); 2]);
    assert_eq!(topics.span(1, MAX_ROW_INTERVAL_MS), None);
    topics.send(2, 1, Some(Last));
    assert_eq!([1, 2].map(|table| topics.state(table)), [Some(State::Whole); 2]);
}

#[test]
fn a_mongodb_snapshot_is_told_from_the_one_before_by_that_ones_end() {
    let mut topics = Topics::default();
    let rows = [(1, 0, Document), (1, 1, Document), (2, 1, Document), (2, 2, Document), (2, 0, Document), (2, 0, Last)];
    topics.snapshot(&rows);
    topics.snapshot(&rows);
    for (place, record) in topics.records.iter_mut().enumerate() {
        record.source = Source { position: None, commit: None, time: Some(0), ..record.source };
        record.time += if place < rows.len() { 0 } else { 30_000 };
    }
    for (place, record) in topics.records.iter().enumerate() {
        let span = topics.span(record.source.table.unwrap(), 0).unwrap();
        assert_eq!((span.state, span.began_after(record)), (State::Whole, place < rows.len()), "{place}");
    }
}

#[test]
fn rows_that_each_have_a_position_of_their_own_are_still_one_snapshot() {
    let mut topics = Topics::default();
    let rows = [(1, 0, First), (1, 1, Row), (1, 2, Last)].map(|row| topics.snapshot(&[row])[0]);
    let span = topics.span(1, 0).unwrap();
    assert!(span.state == State::Whole && !rows.iter().any(|row| span.began_after(row)));
}

#[test]
fn only_a_gap_after_its_last_row_can_have_held_the_end_marker() {
    let mut topics = Topics::default();
    topics.snapshot(&[(1, 0, First), (1, 0, Row), (1, 0, Row)]);
    topics.change(1, 0);
    for (gap, state) in [((0, 2), State::Open), ((0, 3), State::Over), ((1, 1), State::Over)] {
        topics.gaps = vec![gap];
        assert_eq!(topics.state(1), Some(state));
    }
}

#[test]
fn rows_between_two_markers_that_were_compacted_away_show_what_was_left_out() {
    let mut topics = Topics::default();
    let older = topics.change(1, 0);
    let rows = topics.snapshot(&[(1, 0, Row)]);
    let later = topics.change(1, 1);
    assert_eq!(topics.state(1), None);
    topics.gaps = vec![(1, 2)];
    let span = topics.span(1, 0).unwrap();
    assert_eq!(span.state, State::Over);
    assert_eq!([older, rows[0], later].map(|record| span.began_after(&record)), [true, false, false]);
}

#[test]
fn a_snapshot_from_a_clock_that_was_ahead_does_not_make_up_for_later_records() {
    let mut topics = Topics::default();
    topics.change(1, 0);
    topics.snapshot(&[(1, 0, First), (1, 0, Last)]);
    let span = topics.span(1, 0).unwrap();
    let resolves = |(partition, lost_below): (usize, i64)| {
        let mut checkpoints = [0, 1].map(|partition| Checkpoint { partition, ..Checkpoint::default() });
        checkpoints[0].evidence.noticed = 9;
        checkpoints[partition].note_trimmed_start(lost_below, DateTime::from_millis(-3_600_000));
        span.resolves(&checkpoints[partition].evidence.doubts[0], &checkpoints)
    };
    // In partition 1, the snapshot's own rows may be among the lost records.
    assert_eq!([(0, 1), (0, 9), (1, 1)].map(resolves), [true, false, false]);
}

#[test]
fn a_hole_from_before_a_snapshot_does_not_show_that_a_later_hole_has_spared_it() {
    let mut topics = Topics::default();
    topics.change(1, 0);
    topics.snapshot(&[(1, 0, First), (1, 0, Last)]);
    let span = topics.span(1, 0).unwrap();
    let resolves = |found: [i64; 2]| {
        let mut checkpoints = [0, 1].map(|partition| Checkpoint { partition, ..Checkpoint::default() });
        for (checkpoint, found) in checkpoints.iter_mut().zip(found) {
            checkpoint.note_trimmed_start(1, DateTime::from_millis(span.start.time + found));
            checkpoint.evidence.noticed = 9;
        }
        span.resolves(&checkpoints[1].evidence.doubts[0], &checkpoints)
    };
    assert_eq!([[-500, -500], [500, 500], [-500, 500]].map(resolves), [true, true, false]);
}
