//! Tests of the fold: record order, omitted values, key updates and truncates.

use bson::{RawBsonRef, rawdoc};

use super::*;
use crate::decode::{Before, Change, Source};
use crate::store::formats::tables::Truncate;

fn key(id: i32) -> Key {
    Key::new([RawBsonRef::Int32(id)]).unwrap()
}

/// A row's partition is its id, so the halves of a key update are never in the same one.
fn item(id: i32, offset: i64, source: i64, moved: Option<i32>, kind: Kind) -> Item {
    let source = Source { position: Some(source), ..Source::default() };
    let change = Change { moved: moved.map(key), ..Change::new(key(id), source, kind) };
    Item::new(change, Version { epoch: 0, partition: id, offset, time: 0, source, event: None }, Origin::Batch)
}

fn with(text: &str) -> Kind {
    Kind::Upsert { columns: rawdoc! {"text": text}, unchanged: Unchanged::Named(vec![]) }
}

fn toasted() -> Kind {
    Kind::Upsert { columns: rawdoc! {"text": null}, unchanged: Unchanged::Named(vec!["text".into()]) }
}

fn text(fold: &Fold, id: i32) -> Option<&str> {
    fold.rows[&key(id)].columns.as_ref().map(|columns| columns.get_str("text").unwrap())
}

#[test]
fn older_is_ignored_and_equal_is_applied_again() {
    let mut fold = Fold::default();
    fold.apply(&[item(1, 5, 5, None, with("new")), item(1, 4, 4, None, Kind::Delete)]).unwrap();
    assert_eq!((text(&fold, 1), fold.stale), (Some("new"), 1));
    fold.apply(&[item(1, 5, 5, None, with("cast anew"))]).unwrap();
    assert_eq!(text(&fold, 1), Some("cast anew"));
    fold.apply(&[item(1, 6, 6, None, Kind::Delete), item(1, 5, 5, None, with("new"))]).unwrap();
    assert_eq!(text(&fold, 1), None);
}

#[test]
fn an_unchanged_value_follows_a_chain_of_key_updates_in_any_order() {
    let mut fold = Fold::default();
    fold.apply(&[
        item(3, 0, 3, Some(2), toasted()),
        item(2, 0, 2, Some(1), toasted()),
        item(2, 1, 3, Some(3), Kind::Delete),
        item(1, 0, 1, None, with("big")),
        item(1, 1, 2, Some(2), Kind::Delete),
    ])
    .unwrap();
    assert_eq!([1, 2, 3].map(|id| text(&fold, id)), [None, None, Some("big")]);
}

#[test]
fn a_redelivered_key_update_does_not_take_the_value_of_a_later_row() {
    let mut fold = Fold::default();
    let changes = |offset| {
        [
            item(1, offset, 2, Some(2), Kind::Delete),
            item(2, offset, 2, Some(1), toasted()),
            item(1, offset + 1, 3, None, with("other")),
        ]
    };
    fold.apply(&[item(1, 0, 1, None, with("big"))]).unwrap();
    fold.apply(&changes(1)).unwrap();
    fold.apply(&changes(3)).unwrap();
    assert_eq!([1, 2].map(|id| text(&fold, id)), [Some("other"), Some("big")]);
}

#[test]
fn a_key_update_that_needs_nothing_leaves_nothing() {
    let mut fold = Fold::default();
    fold.apply(&[
        item(1, 0, 1, None, with("a")),
        item(2, 0, 2, Some(1), with("a")),
        item(1, 1, 2, Some(2), Kind::Delete),
    ])
    .unwrap();
    assert!(fold.handoffs.is_empty());
}

#[test]
fn a_value_never_seen_is_an_error_that_names_the_awaited_key() {
    let mut fold = Fold { complete_until: Frontier::END, ..Fold::default() };
    assert!(fold.apply(&[item(2, 0, 2, Some(1), toasted())]).unwrap_err().is(VALUE_UNAVAILABLE));
    assert_eq!(fold.awaited, [key(1)].into());
    assert!(fold.rows.is_empty());
}

#[test]
fn a_later_truncate_frees_a_change_that_can_never_be_completed() {
    let mut fold = Fold::default();
    let truncate = Item { origin: Origin::TruncateAhead, ..item(2, 1, 3, None, Kind::Delete) };
    fold.apply(&[item(2, 0, 2, Some(1), toasted()), truncate]).unwrap();
    assert_eq!(text(&fold, 2), None);
}

#[test]
fn a_redelivered_update_of_a_deleted_row_is_stale_but_a_new_one_is_not() {
    let mut tombstone = item(1, 2, 0, None, Kind::Delete);
    (tombstone.version.source, tombstone.change.source) = Default::default();

    let mut fold = Fold::default();
    fold.apply(&[
        item(1, 0, 1, None, with("a")),
        item(1, 1, 3, None, Kind::Delete),
        tombstone,
        item(1, 3, 2, None, toasted()),
    ])
    .unwrap();
    assert_eq!((text(&fold, 1), fold.stale), (None, 1));
    assert!(fold.apply(&[item(1, 4, 4, None, toasted())]).is_err());
}

#[test]
fn a_key_that_moves_to_the_partition_of_a_truncate_is_looked_for_in_the_one_it_left() {
    let in_the_truncates = |mut item: Item| {
        item.version.partition = 0;
        item
    };
    let truncate = in_the_truncates(item(1, 3, 3, None, Kind::Delete));
    let update = in_the_truncates(item(1, 4, 5, None, toasted()));
    let mut fold = Fold::default();
    fold.truncated.note(Truncate { at: truncate.version, formerly: Vec::new() }, |_| false);
    fold.rows.insert(key(1), Row { version: truncate.version, ..Row::default() });
    assert!(fold.apply(std::slice::from_ref(&update)).is_err());
    assert_eq!(fold.awaited, BTreeSet::from([key(1)]));

    fold.complete_until = Frontier::END;
    fold.apply(&[item(1, 0, 4, None, with("big")), update]).unwrap();
    assert_eq!(text(&fold, 1), Some("big"));
    // Compaction may have taken a change in between.
    assert!(fold.anomalies.iter().any(|(.., anomaly)| *anomaly == Anomaly::Inherited { from: None }));
}

/// Rows 1 and 2 swap keys. Key 2's old row is still unread, in the partition that the key had before others were added.
#[test]
fn a_swap_keeps_the_arrived_row_when_the_other_create_was_applied_earlier() {
    let mut fold = Fold { complete_until: Frontier::END, ..Fold::default() };
    fold.apply(&[in_shift(item(2, 0, 10, Some(1), with("first")), None)]).unwrap();
    fold.apply(&[in_shift(item(1, 0, 11, Some(2), with("second")), None)]).unwrap();
    fold.apply(&[in_shift(item(2, 1, 11, Some(1), Kind::Delete), Some("second"))]).unwrap();
    assert_eq!([1, 2].map(|id| text(&fold, id)), [Some("second"), Some("first")]);
}

fn in_partition(partition: i32, mut item: Item) -> Item {
    item.version.partition = partition;
    item
}

#[test]
fn a_late_change_of_a_kept_value_repairs_the_computed_columns() {
    use serde_json::json;
    for (omit, name, stored) in [(json!([]), "x", "late"), (json!(["text"]), "x", ""), (json!([]), "text", "late!")] {
        let settings = json!({"name": "p", "key": ["id"], "omit": omit, "computed": {name: "text + '!'"}});
        let projection = serde_json::from_value(settings).unwrap();
        let mut fold = Fold { projection, complete_until: Frontier::END, ..Fold::default() };
        let late = in_partition(0, item(1, 0, 2, None, with("late")));
        fold.apply(&[item(1, 0, 1, None, with("first")), item(1, 1, 3, None, toasted()), late]).unwrap();
        let columns = fold.rows[&key(1)].columns.as_ref().unwrap();
        assert_eq!((columns.get_str(name).unwrap(), columns.get_str("text").unwrap_or_default()), ("late!", stored));
    }
}

fn deleted_text(fold: &Fold, id: i32) -> Option<&str> {
    fold.rows[&key(id)].soft_deleted.as_ref().map(|(_, columns)| columns.get_str("text").unwrap())
}

#[test]
fn a_soft_delete_that_overtakes_a_key_update_gets_the_old_keys_values() {
    let earlier_row = [item(2, 0, 1, None, with("other")), item(2, 1, 2, None, Kind::Delete)];
    let old_key = [item(1, 0, 3, None, with("big")), item(1, 1, 4, Some(2), Kind::Delete)];
    let new_key = [item(2, 2, 4, Some(1), toasted()), item(2, 3, 5, None, toasted())];
    for earlier in [&[][..], &earlier_row] {
        let mut fold = Fold { is_soft: true, ..Fold::default() };
        fold.apply(&[in_partition(3, item(2, 0, 6, None, Kind::Delete))]).unwrap();
        fold.apply(earlier).unwrap();
        assert!(fold.apply(&new_key).unwrap_err().is(VALUE_UNAVAILABLE));
        assert!(fold.awaited.contains(&key(1)));

        fold.apply(&old_key).unwrap();
        for _replay in 0..2 {
            fold.apply(&new_key).unwrap();
            assert_eq!((text(&fold, 2), deleted_text(&fold, 2)), (None, Some("big")));
            fold.handoffs.clear();
        }
    }
}

#[test]
fn a_soft_deleted_rows_unchanged_value_is_looked_for_in_every_partition() {
    let mut fold = Fold { is_soft: true, ..Fold::default() };
    fold.apply(&[item(1, 0, 1, None, with("old")), in_partition(4, item(1, 0, 4, None, Kind::Delete))]).unwrap();
    let update = in_partition(3, item(1, 0, 3, None, toasted()));
    assert!(fold.apply(std::slice::from_ref(&update)).unwrap_err().is(VALUE_UNAVAILABLE));
    assert_eq!(fold.awaited, [key(1)].into());

    fold.complete_until = Frontier::END;
    fold.apply(&[in_partition(2, item(1, 0, 2, None, with("new"))), update]).unwrap();
    assert_eq!(deleted_text(&fold, 1), Some("new"));
}

#[test]
fn a_change_before_a_soft_delete_waits_for_nothing_if_it_is_replayed_or_truncated() {
    let (update, delete) = (item(1, 0, 1, None, toasted()), item(1, 1, 3, None, Kind::Delete));
    let truncate = Item { origin: Origin::TruncateAhead, ..in_partition(0, item(1, 0, 2, None, Kind::Delete)) };
    for items in [vec![delete.clone(), update.clone()], vec![in_partition(2, delete), update, truncate]] {
        let mut fold = Fold { is_soft: true, ..Fold::default() };
        fold.apply(&items).unwrap();
        assert_eq!(deleted_text(&fold, 1), None);
    }
}

/// A change of transaction 7, with the row's old text.
fn in_shift(mut item: Item, before: Option<&str>) -> Item {
    item.change.before = before.map(|text| Before { columns: rawdoc! {"text": text}, is_difference: false });
    item.change.source.transaction = Some(7);
    item.version.source = item.change.source;
    item
}

/// Key 2's old row was never read. It leaves with one record, after another row has taken its key.
#[test]
fn a_one_record_key_update_of_an_unread_row_keeps_the_arrived_row() {
    let mut fold = Fold { complete_until: Frontier::END, read_ahead_until: Frontier::END, ..Fold::default() };
    fold.apply(&[in_shift(item(2, 0, 10, Some(1), with("arrived")), None)]).unwrap();
    let delete = in_partition(3, in_shift(item(2, 0, 11, Some(3), Kind::Delete), Some("old")));
    let create = in_shift(item(3, 0, 11, Some(2), with("old")), None);
    fold.apply(&[Item { is_one_record_delete: true, ..delete }, create]).unwrap();
    assert_eq!([2, 3].map(|id| text(&fold, id)), [Some("arrived"), Some("old")]);
}

/// Partitions were added in the middle of a swap, so key 2's rows are unread when the older one leaves.
#[test]
fn a_key_updates_delete_waits_for_the_former_partition_even_after_its_create() {
    let mut fold = Fold::default();
    fold.apply(&[in_shift(item(3, 0, 11, Some(2), with("old")), None)]).unwrap();
    let delete = in_partition(3, in_shift(item(2, 0, 11, Some(3), Kind::Delete), Some("old")));
    assert!(fold.apply(std::slice::from_ref(&delete)).unwrap_err().is(VALUE_UNAVAILABLE));

    fold.complete_until = Frontier::END;
    let arrival = in_shift(item(2, 1, 10, Some(3), with("arrived")), None);
    fold.apply(&[item(2, 0, 1, None, with("old")), arrival, delete]).unwrap();
    assert_eq!([2, 3].map(|id| text(&fold, id)), [Some("arrived"), Some("old")]);
}

/// A connector crash delays a change of key 2 until after the row has left that key, with one record.
#[test]
fn a_late_change_is_missed_only_by_a_key_update_that_omits_values() {
    for (kind, is_missed) in [(with("late"), false), (toasted(), true)] {
        let (complete_until, read_ahead_until) = (Frontier::END, Frontier::END);
        let mut fold = Fold { key: vec!["id".into()], complete_until, read_ahead_until, ..Fold::default() };
        let delete = Item { is_one_record_delete: true, ..in_partition(3, item(2, 0, 11, Some(3), Kind::Delete)) };
        fold.apply(&[item(2, 0, 1, None, with("first")), delete, item(3, 0, 11, Some(2), kind)]).unwrap();
        fold.apply(&[item(2, 1, 2, None, with("late"))]).unwrap();
        assert_eq!(fold.anomalies.iter().any(|(.., anomaly)| matches!(anomaly, Anomaly::Missed)), is_missed);
    }
}

/// The tombstone was sent at minute 100. The row's record, in another partition, has a timestamp of minute 41.
#[test]
fn a_timestamp_long_before_its_change_is_not_trusted_against_a_tombstone() {
    const MINUTE: i64 = 60_000;
    let mut tombstone = in_partition(0, item(1, 0, 0, None, Kind::Delete));
    (tombstone.version.source, tombstone.change.source) = Default::default();
    tombstone.version.time = 100 * MINUTE;
    for (made, is_misdated) in [(41, false), (90, false), (100, true), (101, true)] {
        let mut row = item(1, 0, 7, None, with("back"));
        (row.version.time, row.version.source.time) = (41 * MINUTE, Some(made * MINUTE * 1000));
        for items in [[tombstone.clone(), row.clone()], [row, tombstone.clone()]] {
            let mut fold = Fold::default();
            fold.apply(&items).unwrap();
            assert_eq!(
                fold.anomalies
                    .iter()
                    .any(|(.., anomaly)| matches!(anomaly, Anomaly::Misdated { loser } if loser.partition == 1)),
                is_misdated
            );
        }
    }
}

/// Kafka's times say that key 2's partition has been read far enough, but the source's positions show otherwise.
#[test]
fn a_one_record_key_update_waits_for_earlier_changes_with_a_clock_set_back() {
    let first = item(2, 0, 1, None, with("first"));
    let until = |last: &Item| Frontier::from_iter([Some(Version { time: 9, ..last.version })]);
    let mut fold = Fold { complete_until: until(&first), read_ahead_until: until(&first), ..Fold::default() };
    fold.apply(&[first]).unwrap();
    let delete = in_partition(3, in_shift(item(2, 0, 11, Some(3), Kind::Delete), Some("second")));
    let delete = Item { is_one_record_delete: true, ..delete };
    assert!(fold.apply(std::slice::from_ref(&delete)).unwrap_err().is(VALUE_UNAVAILABLE));

    let arrival = in_shift(item(2, 2, 10, Some(3), with("arrived")), None);
    fold.read_ahead_until = until(&item(2, 3, 12, None, with("later")));
    fold.apply(&[item(2, 1, 2, None, with("second")), arrival, delete]).unwrap();
    assert_eq!(text(&fold, 2), Some("arrived"));
}

/// Key 2's old row is in the key's former partition. Only the create under key 3 shows that the delete is about it.
#[test]
fn a_delete_of_an_unread_row_waits_for_its_new_key_to_be_searched() {
    let mut fold = Fold { complete_until: Frontier::END, searched: [key(2)].into(), ..Fold::default() };
    fold.apply(&[in_shift(item(2, 0, 10, Some(1), with("arrived")), None)]).unwrap();
    let delete = in_shift(item(2, 1, 11, Some(3), Kind::Delete), Some("old"));
    assert!(fold.apply(std::slice::from_ref(&delete)).is_err());
    assert_eq!(fold.awaited, [key(3)].into());
    fold.apply(&[delete, in_shift(item(3, 0, 11, Some(2), with("old")), None)]).unwrap();
    assert_eq!([2, 3].map(|id| text(&fold, id)), [Some("arrived"), Some("old")]);
}

#[test]
fn a_displaced_row_outlasts_its_insert_being_resent_to_another_partition() {
    let mut insert = in_shift(item(2, 0, 5, None, with("old")), None);
    insert.change.operation = Some(Operation::Create);
    let mut resent = in_partition(3, insert.clone());
    resent.version.time += 1;
    let mut fold = Fold::default();
    fold.apply(&[insert, in_shift(item(2, 1, 10, Some(1), with("arrived")), None), resent]).unwrap();
    fold.apply(&[in_shift(item(2, 2, 11, Some(3), Kind::Delete), Some("old"))]).unwrap();
    assert_eq!(text(&fold, 2), Some("arrived"));
}

#[test]
fn a_snapshot_supersedes_a_change_that_waits_behind_one_in_the_keys_former_partition() {
    let former = in_partition(0, item(1, 0, 1, None, toasted()));
    let items = [Item { origin: Origin::Ahead, ..former.clone() }, item(1, 0, 2, None, toasted())];
    let mut fold = Fold { complete_until: Frontier::END, ..Fold::default() };
    assert!(fold.apply(&items).unwrap_err().is(VALUE_UNAVAILABLE));

    fold.superseded.insert(1, 1);
    fold.apply(&items).unwrap();
    assert_eq!(fold.anomalies, [(0, items[1].version, Anomaly::Superseded)]);
    fold.apply(&[item(1, 1, 3, None, with("whole")), former]).unwrap();
    assert_eq!(text(&fold, 1), Some("whole"));
}

#[test]
fn a_resent_key_update_of_a_displaced_row_does_not_take_the_erased_row_with_it() {
    let leaves = |offset| Item {
        is_one_record_delete: true,
        ..in_shift(item(1, offset, 3, Some(2), Kind::Delete), Some("old"))
    };
    let arrives = |offset| in_shift(item(1, offset, 2, Some(0), with("secret")), None).erased();
    let mut fold = Fold::default();
    fold.rows.insert(
        key(1),
        Row {
            version: arrives(1).version,
            is_erased: true,
            displaced: Some(Box::new(Row { version: leaves(2).version, ..Row::default() })),
            ..Row::default()
        },
    );
    fold.apply(&[arrives(3), leaves(4)]).unwrap();
    assert!(fold.rows[&key(1)].is_erased && fold.handoffs.keys().all(|moved| moved.from != key(1)), "{:?}", fold.rows);
}

/// The key was erased, was inserted again in another partition, and has come back to its first partition.
#[test]
fn an_update_of_an_erased_row_waits_for_the_other_partitions() {
    let mut fold = Fold::default();
    fold.apply(&[item(1, 0, 1, None, with("secret")).erased()]).unwrap();
    let update = item(1, 1, 3, None, toasted());
    assert!(fold.apply(std::slice::from_ref(&update)).unwrap_err().is(VALUE_UNAVAILABLE));
    fold.complete_until = Frontier::END;
    fold.apply(&[in_partition(2, item(1, 0, 2, None, with("new"))), update]).unwrap();
    assert_eq!(text(&fold, 1), Some("new"));
}

/// Key 1 is in two shifts, and changes partition between them. The first shift is read ahead, and then read again.
#[test]
fn a_replayed_shift_does_not_remove_the_row_that_a_later_shift_has_displaced() {
    let mut fold = Fold { complete_until: Frontier::END, read_ahead_done: true, ..Fold::default() };
    let later = |mut item: Item| {
        item.change.source.transaction = Some(99);
        item.version.source = item.change.source;
        in_partition(5, item)
    };
    let first_shift = [
        in_shift(item(1, 1, 10, Some(2), with("second")), None),
        in_shift(item(1, 2, 11, Some(2), Kind::Delete), Some("first")),
    ];
    fold.apply(&[item(1, 0, 1, None, with("first"))]).unwrap();
    fold.apply(&first_shift).unwrap();
    fold.apply(&[later(item(1, 0, 20, Some(4), with("third")))]).unwrap();
    fold.apply(&first_shift).unwrap();
    fold.apply(&[later(in_shift(item(1, 1, 21, Some(2), Kind::Delete), Some("second")))]).unwrap();
    assert_eq!(text(&fold, 1), Some("third"));
}

/// The delete, of a one-record key update, was read first. The key's last row was the erased one.
#[test]
fn a_soft_delete_of_an_erased_row_does_not_show_the_keys_earlier_row() {
    let mut fold = Fold { is_soft: true, ..Fold::default() };
    fold.apply(&[in_partition(2, item(1, 0, 3, None, Kind::Delete)), item(1, 0, 1, None, with("earlier"))]).unwrap();
    assert_eq!(deleted_text(&fold, 1), Some("earlier"));
    fold.apply(&[item(1, 1, 2, None, with("secret")).erased()]).unwrap();
    assert_eq!(deleted_text(&fold, 1), None);
}

/// Key 2's old row is not stored. The create that shows its values was applied first, and its row has changed since.
#[test]
fn a_shift_is_recognised_by_a_create_whose_row_has_changed() {
    let mut fold = Fold { complete_until: Frontier::END, searched: [key(3)].into(), ..Fold::default() };
    let create = |offset| in_shift(item(3, offset, 11, Some(2), with("old")), None);
    fold.apply(&[in_shift(item(2, 0, 10, Some(1), with("arrived")), None), create(0), create(1)]).unwrap();
    fold.apply(&[item(3, 2, 12, None, with("changed"))]).unwrap();
    for handoff in fold.handoffs.values_mut() {
        *handoff = Handoff::from_document(&handoff.to_document(1.into())).unwrap();
    }
    fold.apply(&[in_shift(item(2, 1, 11, Some(3), Kind::Delete), Some("old"))]).unwrap();
    assert_eq!([2, 3].map(|id| text(&fold, id)), [Some("arrived"), Some("changed")]);
}

/// A connector crash has cut off the create under key 3. Key 2's old row is unread, in the key's former partition.
#[test]
fn a_shift_is_recognised_by_the_old_rows_unread_change() {
    let mut old = Item { origin: Origin::Ahead, ..in_partition(0, item(2, 0, 1, None, with("old"))) };
    old.change.source.transaction = Some(1);
    for (before, expected) in [("old", Some("arrived")), ("a default that stands for no value", None)] {
        let mut fold = Fold { complete_until: Frontier::END, searched: [key(3)].into(), ..Fold::default() };
        fold.apply(&[in_shift(item(2, 0, 10, Some(1), with("arrived")), None)]).unwrap();
        fold.apply(&[old.clone(), in_shift(item(2, 1, 11, Some(3), Kind::Delete), Some(before))]).unwrap();
        assert_eq!(text(&fold, 2), expected);
    }
}

/// Key 2 has gone to an added partition. The key update is in the former one, because that is where key 3 belongs.
#[test]
fn a_one_record_key_update_waits_if_its_old_values_are_not_the_rows() {
    let mut fold = Fold::default();
    fold.apply(&[item(2, 0, 1, None, with("first"))]).unwrap();
    let delete = Item { is_one_record_delete: true, ..in_shift(item(2, 1, 11, Some(3), Kind::Delete), Some("old")) };
    assert!(fold.apply(std::slice::from_ref(&delete)).unwrap_err().is(VALUE_UNAVAILABLE));

    (fold.complete_until, fold.read_ahead_until) = (Frontier::END, Frontier::END);
    let unread = [item(2, 0, 2, None, with("old")), in_shift(item(2, 1, 10, Some(1), with("arrived")), None)];
    fold.apply(&[&unread.map(|item| in_partition(5, item))[..], &[delete]].concat()).unwrap();
    assert_eq!(text(&fold, 2), Some("arrived"));
}

/// The key has been in another partition and come back. Its delete is sent twice.
#[test]
fn a_late_change_repairs_a_value_that_a_soft_deleted_row_has_kept() {
    let mut fold = Fold { is_soft: true, ..Fold::default() };
    let deletes = [2, 3].map(|offset| item(1, offset, 4, None, Kind::Delete));
    fold.apply(&[item(1, 0, 1, None, with("first")), item(1, 1, 3, None, toasted())]).unwrap();
    fold.apply(&deletes).unwrap();
    fold.apply(&[in_partition(0, item(1, 0, 2, None, with("late")))]).unwrap();
    assert_eq!((text(&fold, 1), deleted_text(&fold, 1)), (None, Some("late")));
    assert!(!fold.anomalies.iter().any(|(.., anomaly)| *anomaly == Anomaly::Missed));
}

/// A connector crash has cut off key 2's partition. The key's old row leaves with one record, which is sent twice.
#[test]
fn an_arrival_that_comes_after_the_other_row_has_left_is_not_dropped_in_silence() {
    let leaves = |offset| {
        let delete = in_partition(3, in_shift(item(2, offset, 11, Some(3), Kind::Delete), Some("old")));
        [Item { is_one_record_delete: true, ..delete }, in_shift(item(3, offset, 11, Some(2), with("old")), None)]
    };
    for stored in [&[][..], &[item(2, 0, 1, None, with("outdated"))]] {
        let mut fold = Fold { complete_until: Frontier::END, read_ahead_until: Frontier::END, ..Fold::default() };
        fold.apply(&[stored, &leaves(0), &leaves(1)].concat()).unwrap();
        let mut arrival = in_shift(item(2, 1, 10, Some(1), with("arrived")), None);
        arrival.version.time = 5_000;
        fold.apply(&[arrival]).unwrap();
        assert!(fold.anomalies.iter().any(|(.., anomaly)| *anomaly == Anomaly::Missed));
    }
}
