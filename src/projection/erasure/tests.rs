//! Which records an erasure covers, and which keys belong to a row.

use bson::RawBsonRef;

use super::lineage::{History, trace};
use super::*;
use crate::decode::{Operation, Snapshot, Source};
use crate::kafka::number_in_union;
use crate::projection::records::no_values;
use crate::store::formats::erasure::End;

fn key(id: i32) -> Key {
    Key::new([RawBsonRef::Int32(id)]).unwrap()
}

/// A record whose source position, source time and Kafka time are all `made`.
fn record(offset: i64, made: i64) -> Version {
    let source = Source { position: Some(made), time: Some(made), ..Source::default() };
    Version { offset, time: made, source, ..Version::default() }
}

fn erasure() -> Erasure {
    let ends = vec![End { partition: 0, offset: 10, time: 100 }];
    Erasure { at: 100, ends, latest: vec![record(7, 70)], ..Erasure::default() }
}

#[test]
fn an_erasure_covers_what_was_in_kafka_and_its_copies() {
    let snapshot = |at: Version| Version { source: Source { snapshot: Some(Snapshot::Row), ..at.source }, ..at };
    let bare = |at: Version| Version { source: Source::default(), ..at };
    let failover = Version { source: Source { time: Some(200), ..record(0, 5).source }, ..record(10, 200) };
    for (what, record, is_covered) in [
        ("unread", bare(record(9, 90)), true),
        ("later", record(10, 110), false),
        ("later, with no position and a slow clock", bare(record(10, 1)), false),
        ("re-sent", Version { time: 110, ..record(10, 70) }, true),
        ("after a failover", failover, false),
        ("a new snapshot", snapshot(record(10, 70)), false),
        ("at an offset that a restored broker uses again", record(9, 110), false),
        ("in an added partition", Version { partition: 1, ..bare(record(0, 90)) }, false),
        ("copied to a recreated topic", Version { epoch: 1, time: 110, ..snapshot(record(50, 60)) }, true),
        ("copied with no position", Version { epoch: 1, ..bare(record(50, 60)) }, true),
        ("new in a recreated topic", Version { epoch: 1, time: 1, ..record(0, 110) }, false),
        ("old, in a topic that is added", Version { partition: number_in_union(1, 0), ..bare(record(0, 90)) }, true),
        ("new, in a topic that is added", Version { partition: number_in_union(1, 0), ..bare(record(0, 110)) }, false),
    ] {
        assert_eq!(erasure().covers(&record, false), is_covered, "{what}");
    }
}

/// The offsets that erasing `named` covers. A record is its key, the other key of its key update, whether it is a
/// delete, and its transaction.
fn covered(named: i32, records: &[(i32, Option<i32>, bool, i64)]) -> Vec<i64> {
    let (mut histories, mut changes) = (BTreeMap::<Key, History>::new(), Vec::new());
    for (&(own, other, is_delete, transaction), offset) in records.iter().zip(0..) {
        let at = Version { offset, ..record(0, transaction) };
        let at = Version { source: Source { transaction: Some(transaction), ..at.source }, ..at };
        let kind = if is_delete { Kind::Delete } else { no_values() };
        let change = Change { moved: other.map(key), ..Change::new(key(own), at.source, kind) };
        histories.entry(key(own)).or_default().note(&change, at);
        changes.push((change, at));
    }
    let lineages = trace(&key(named), histories).unwrap().into_iter();
    let ends = vec![End { partition: 0, offset: 100, time: 100 }];
    let erasure = |spared| vec![Erasure { spared, ends: ends.clone(), ..Erasure::default() }];
    let erasures = Erasures(lineages.map(|(key, lineage)| (key, erasure(lineage.spared))).collect());
    changes.iter().filter(|(change, at)| erasures.cover(change, at)).map(|(_, at)| at.offset).collect()
}

#[test]
fn a_row_is_followed_through_its_keys_and_other_rows_are_spared() {
    let moved_and_replaced = [(1, None, false, 1), (1, Some(2), true, 2), (2, Some(1), false, 2), (1, None, false, 3)];
    assert_eq!(covered(1, &moved_and_replaced[..3]), [0, 1, 2]);
    assert_eq!(covered(2, &moved_and_replaced), [0, 1, 2]);
    assert_eq!(covered(1, &moved_and_replaced), [3]);

    let moved_deleted_and_reused = [&moved_and_replaced[..3], &[(2, None, true, 3), (2, None, false, 4)]].concat();
    assert_eq!(covered(1, &moved_deleted_and_reused), [0, 1, 2, 3]);

    // `SET id = id + 1`, in which row 1 arrives at key 2 before row 2 has left.
    let shift = [
        (1, None, false, 1),
        (2, None, false, 2),
        (1, Some(2), true, 3),
        (2, Some(1), false, 3),
        (2, Some(3), true, 3),
        (3, Some(2), false, 3),
        (2, None, false, 4),
    ];
    assert_eq!(covered(2, &shift), [0, 2, 3, 6]);
    assert_eq!(covered(3, &shift), [1, 4, 5]);
}

#[test]
fn a_key_update_that_is_sent_again_to_an_added_partition_is_of_the_same_row() {
    let mut histories = BTreeMap::<Key, History>::new();
    for (partition, delay) in [(0, 0), (1, 50)] {
        let records = [(1, None, no_values(), 1), (1, Some(2), Kind::Delete, 2), (2, Some(1), no_values(), 2)];
        for ((own, other, kind, made), offset) in records.into_iter().zip(0..) {
            let at = Version { partition, time: made + delay, ..record(offset, made) };
            let change = Change { moved: other.map(key), ..Change::new(key(own), at.source, kind) };
            histories.entry(key(own)).or_default().note(&change, at);
        }
    }
    let lineages = trace(&key(2), histories).unwrap();
    assert_eq!(Vec::from_iter(lineages.values().map(|lineage| lineage.spared.len())), [0, 0]);
}

#[test]
fn a_key_whose_records_have_not_been_searched_is_asked_for() {
    let (mut history, at) = (History::default(), record(0, 1));
    history.note(&Change { moved: Some(key(1)), ..Change::new(key(2), at.source, no_values()) }, at);
    assert_eq!(trace(&key(2), [(key(2), history)].into()).unwrap_err(), [key(1)].into());
}

#[test]
fn a_row_stays_the_same_when_a_key_column_outside_the_projections_key_changes() {
    let moved = [(1, None, false, 1), (1, Some(2), true, 2), (2, Some(1), false, 2)];
    let widened_and_updated = [(2, Some(2), true, 3), (2, Some(2), false, 3), (2, None, false, 4)];
    assert_eq!(covered(2, &[moved, widened_and_updated].concat()), [0, 1, 2, 3, 4, 5]);
}

/// The row moves to a second table, is updated, and gets key 2. The connector then sends its first insert again.
#[test]
fn an_insert_that_is_sent_again_long_after_is_no_new_row() {
    let mut histories = BTreeMap::<Key, History>::new();
    let (insert, delete) = (Some(Operation::Create), None);
    let records = [(1, 1, None, insert, 1), (1, 1, None, delete, 2), (1, 2, None, insert, 2)];
    let later = [(1, 2, None, Some(Operation::Update), 3), (1, 2, Some(2), delete, 4), (2, 2, Some(1), insert, 4)];
    for ((own, table, other, operation, made), offset) in records.into_iter().chain(later).chain(records).zip(0..) {
        let mut at = record(offset, made);
        at.source.table = Some(table);
        let kind = operation.map_or(Kind::Delete, |_| no_values());
        let change = Change { moved: other.map(key), operation, ..Change::new(key(own), at.source, kind) };
        histories.entry(key(own)).or_default().note(&change, at);
    }
    let lineages = trace(&key(1), histories).unwrap();
    assert_eq!(Vec::from_iter(lineages.values().map(|lineage| lineage.spared.len())), [0, 0]);
}

/// The other row's delete, under its old key, is before the create that begins its period.
#[test]
fn the_handoff_of_a_spared_row_is_not_covered() {
    let spared = vec![Period { from: Some(record(5, 50)), until: None, left: None }];
    let erasure = Erasure { spared, ..erasure() };
    assert_eq!([record(3, 50), record(1, 10)].map(|delete| erasure.covers_arrival(&delete)), [false, true]);
}
