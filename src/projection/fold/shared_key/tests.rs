//! Tests of the fold for source rows that share a projection key.

use bson::{DateTime, RawBsonRef, rawdoc};

use crate::base::error::KEY_COLLISION;
use crate::decode::{Before, Change, Snapshot, Source};
use crate::projection::fold::*;
use crate::projection::order::Frontier;
use crate::store::formats::reload::{Reload, Request};
use crate::store::formats::tables::Truncate;

fn key() -> Key {
    Key::new([RawBsonRef::Int32(1)]).unwrap()
}

/// A change that names no table, in a topic's first partition. Its offset is its position, and so is its time.
fn item(topic: i32, at: i64, operation: Option<Operation>, text: Option<&str>) -> Item {
    let source = Source { position: Some(at), time: Some(at), ..Source::default() };
    let upsert = |text| Kind::Upsert { columns: rawdoc! {"text": text}, unchanged: Unchanged::Named(Vec::new()) };
    let change = Change { operation, ..Change::new(key(), source, text.map_or(Kind::Delete, upsert)) };
    let version = Version { partition: topic * 65_536, offset: at, time: at, source, ..Version::default() };
    Item::new(change, version, Origin::Batch)
}

fn create(topic: i32, at: i64, text: &str) -> Item {
    item(topic, at, Some(Operation::Create), Some(text))
}

fn delete(topic: i32, at: i64) -> Item {
    item(topic, at, None, None)
}

fn with(mut item: Item, change: impl Fn(&mut Source)) -> Item {
    change(&mut item.change.source);
    change(&mut item.version.source);
    item
}

fn fold() -> Fold {
    Fold { has_several_topics: true, read_ahead_done: true, ..Fold::default() }
}

fn text(fold: &Fold) -> Option<&str> {
    fold.rows[&key()].columns.as_ref().map(|columns| columns.get_str("text").unwrap())
}

#[test]
fn a_row_that_moves_between_topics_ends_right_in_every_interleaving() {
    let first = [create(0, 1, "a"), delete(0, 2), create(0, 5, "c"), delete(0, 7)];
    let second = [create(1, 3, "b"), delete(1, 4), create(1, 6, "d")];
    for choices in (0..128u32).filter(|choices| choices.count_ones() == 3) {
        let (mut topics, mut fold) = ([first.iter(), second.iter()], fold());
        let items = Vec::from_iter((0..7).map(|step| topics[(choices >> step & 1) as usize].next().unwrap().clone()));
        for _replay in 0..2 {
            fold.apply(&items).unwrap();
            assert_eq!(text(&fold), Some("d"), "{choices:b}");
        }
    }
}

#[test]
fn two_topics_live_rows_collide() {
    let read = |topic, at, text| with(item(topic, at, None, Some(text)), |it| it.snapshot = Some(Snapshot::Row));
    for items in [[create(0, 1, "a"), create(1, 2, "a")], [read(0, 1, "a"), read(1, 2, "b")]] {
        assert!(fold().apply(&items).unwrap_err().is(KEY_COLLISION));
    }
}

#[test]
fn a_table_that_changes_its_topic_keeps_its_rows_in_either_order() {
    let mut items = [create(0, 1, "old"), item(1, 2, Some(Operation::Update), Some("new"))];
    for _ in 0..2 {
        let mut fold = fold();
        fold.apply(&items).unwrap();
        assert_eq!(text(&fold), Some("new"));
        items.reverse();
    }
}

#[test]
fn a_move_from_a_table_whose_create_is_unread_is_no_rename() {
    let of = |transaction, item| with(item, |it| it.transaction = Some(transaction));
    let mut fold = fold();
    fold.apply(&[of(1, item(0, 1, Some(Operation::Update), Some("old"))), of(2, delete(0, 3))]).unwrap();
    fold.apply(&[of(2, create(1, 2, "moved"))]).unwrap();
    assert_eq!(text(&fold), Some("moved"));
}

#[test]
fn a_truncate_keeps_out_only_its_own_topics_records() {
    let mut fold = fold();
    fold.truncated.note(Truncate { at: delete(1, 9).version, formerly: Vec::new() }, |_| false);
    fold.apply(&[create(0, 1, "kept"), create(1, 2, "truncated")]).unwrap();
    assert_eq!((text(&fold), fold.stale), (Some("kept"), 1));
}

/// A reload of a row that moved from topic 0 to topic 1, which has read only the first create.
fn reload_of_a_moved_row() -> Fold {
    let mut before = fold();
    before.apply(&[create(0, 1, "old"), delete(0, 2), create(1, 3, "new")]).unwrap();
    let request = Request::reading("an operator asked");
    let reload =
        Reload { request, since: DateTime::MIN, until: 0, trimmed: false, compacted: false, is_overtaken: false };
    let mut fold = Fold { reloading: Some(ReloadFold { reload, shown: before.rows }), ..fold() };
    fold.apply(&[create(0, 1, "old")]).unwrap();
    fold
}

/// The text that readers see during a reload.
fn shown(fold: &Fold) -> Option<&str> {
    let row = fold.reloading.as_ref().unwrap().shown.get(&key()).unwrap_or(&fold.rows[&key()]);
    row.columns.as_ref().map(|columns| columns.get_str("text").unwrap())
}

#[test]
fn a_truncate_in_a_reload_does_not_uncover_the_row_of_a_former_table() {
    let mut fold = reload_of_a_moved_row();
    fold.apply(&[Item { origin: Origin::Truncate, ..delete(1, 4) }]).unwrap();
    assert_eq!((shown(&fold), fold.emptied.contains(&key())), (None, true));
    fold.apply(&[delete(0, 2), create(0, 5, "newest")]).unwrap();
    assert_eq!(shown(&fold), Some("newest"));
}

#[test]
fn an_erased_change_in_a_reload_does_not_uncover_the_row_of_a_former_table() {
    let mut fold = reload_of_a_moved_row();
    let stored = fold.reloading.as_mut().unwrap().shown.get_mut(&key()).unwrap();
    (stored.columns, stored.is_erased) = (None, true);
    fold.apply(&[create(1, 3, "new").erased()]).unwrap();
    assert_eq!(shown(&fold), None);
}

#[test]
fn a_truncated_change_in_a_reload_does_not_uncover_the_row_of_a_former_table() {
    for change in [create(1, 3, "new"), create(2, 5, "of a third table")] {
        let mut fold = reload_of_a_moved_row();
        let at = Version { offset: 9, ..change.version };
        fold.truncated.note(Truncate { at, formerly: Vec::new() }, |_| false);
        fold.apply(&[change]).unwrap();
        assert_eq!(shown(&fold), Some("new"));
    }
}

#[test]
fn a_reload_does_not_replace_a_delete_marker_with_another_tables_older_one() {
    let mut fold = reload_of_a_moved_row();
    let marker = Row { version: delete(1, 4).version, ..Row::default() };
    fold.reloading.as_mut().unwrap().shown.insert(key(), marker.clone());
    fold.apply(&[delete(0, 2), delete(1, 4)]).unwrap();
    assert_eq!(fold.reloading.as_ref().unwrap().shown.get(&key()), Some(&marker));
    fold.apply(&[create(0, 5, "newest")]).unwrap();
    assert_eq!(shown(&fold), Some("newest"));
}

#[test]
fn a_truncated_draft_keeps_the_delete_of_another_table() {
    let mut fold = fold();
    fold.apply(&[create(0, 1, "truncated"), delete(1, 8)]).unwrap();
    fold.truncated.note(Truncate { at: delete(0, 3).version, formerly: Vec::new() }, |_| false);
    let draft = fold.without_truncated(fold.rows[&key()].clone()).unwrap();
    fold.rows.insert(key(), draft);
    fold.apply(&[create(1, 5, "deleted later")]).unwrap();
    assert_eq!(text(&fold), None);
}

#[test]
fn a_row_of_format_1_is_any_tables_and_any_record_keys() {
    let named = |item, rest| with(item, |source| (source.table, source.rest) = (Some(7), Some(rest)));
    let mut fold = fold();
    fold.apply(&[create(0, 1, "a"), named(create(0, 2, "b"), 2), named(delete(0, 3), 1)]).unwrap();
    assert_eq!(text(&fold), Some("b"));
}

#[test]
fn a_row_remembers_few_holders_and_a_replay_revives_none() {
    let life = |rest| [create(0, rest * 2, "x"), delete(0, rest * 2 + 1)].map(|it| with(it, |it| it.rest = Some(rest)));
    let mut fold = fold();
    fold.apply(&Vec::from_iter((0..100).flat_map(life))).unwrap();
    fold.apply(&life(0)[..1]).unwrap();
    assert_eq!((text(&fold), fold.rows[&key()].others.len()), (None, super::MAX_OTHERS));
}

/// Applies each batch to the row as it is read back from its document.
fn apply_stored(fold: &mut Fold, batches: &[&[Item]]) {
    for batch in batches {
        fold.apply(batch).unwrap();
        let document = fold.rows[&key()].to_document(1.into());
        fold.rows.insert(key(), Row::from_document_if_ours(&document).unwrap().unwrap());
    }
}

fn deleted_text(row: &Row) -> Option<&str> {
    row.soft_deleted.as_ref().map(|(_, columns)| columns.get_str("text").unwrap())
}

#[test]
fn a_soft_delete_keeps_its_values_while_an_older_holder_is_shown() {
    let mut fold = Fold { is_soft: true, ..fold() };
    apply_stored(&mut fold, &[&[create(1, 3, "last"), delete(1, 4)], &[create(0, 1, "first")], &[delete(0, 2)]]);
    let row = &fold.rows[&key()];
    assert_eq!((deleted_text(row), deleted_text(&row.others[0])), (Some("last"), None));
}

#[test]
fn a_truncate_takes_the_values_of_a_soft_delete_that_is_not_shown() {
    let mut fold = Fold { is_soft: true, ..fold() };
    apply_stored(&mut fold, &[&[create(1, 3, "last"), delete(1, 4)], &[create(0, 1, "first")]]);
    fold.truncated.note(Truncate { at: delete(1, 5).version, formerly: Vec::new() }, |_| false);
    apply_stored(&mut fold, &[&[delete(0, 2)]]);
    assert_eq!(deleted_text(&fold.rows[&key()]), None);
}

#[test]
fn the_last_soft_delete_is_shown_even_if_it_is_read_before_its_create() {
    let (mut fold, mut overtaking) = (Fold { is_soft: true, ..fold() }, delete(1, 4));
    overtaking.version.partition += 1;
    apply_stored(&mut fold, &[&[create(0, 1, "first"), delete(0, 2)], &[overtaking], &[create(1, 3, "last")]]);
    assert_eq!(deleted_text(&fold.rows[&key()]), Some("last"));
}

/// A row changes a column of its record key, and its unchanged values are gone. A failover comes before the truncate.
#[test]
fn a_truncate_after_a_failover_frees_a_new_holder_that_cannot_be_completed() {
    let of = |item: Item, holder: i64| with(item, |source| (source.table, source.rest) = (Some(1), Some(holder)));
    let mut arrival = of(create(0, 20, "unused"), 2);
    arrival.change.moved = Some(key());
    arrival.change.kind =
        Kind::Upsert { columns: rawdoc! {"text": null}, unchanged: Unchanged::Named(vec!["text".into()]) };
    let truncate = |table: i64, at: i64| {
        let item = with(delete(0, at), |source| (source.table, source.position) = (Some(table), Some(5)));
        Item { origin: Origin::TruncateAhead, ..item }
    };
    let apply = |items: &[Item]| {
        let mut fold = Fold { read_ahead_until: Frontier::END, complete_until: Frontier::END, ..fold() };
        fold.apply(&[of(create(0, 10, "a"), 1), of(delete(0, 11), 1)]).unwrap();
        fold.apply(items).map(|()| fold)
    };

    let mut fold = apply(&[arrival.clone(), truncate(1, 30)]).unwrap();
    assert_eq!(text(&fold), None);
    let mut update = of(item(0, 21, Some(Operation::Update), None), 2);
    update.change.kind = arrival.change.kind.clone();
    fold.apply(&[update, of(create(0, 31, "b"), 2)]).unwrap();
    assert_eq!(text(&fold), Some("b"));

    // An earlier truncate frees nothing, nor does another table's.
    for other in [truncate(1, 15), truncate(2, 30)] {
        assert!(apply(&[arrival.clone(), other]).unwrap_err().is(VALUE_UNAVAILABLE));
    }
}

fn key_of(id: i32) -> Key {
    Key::new([RawBsonRef::Int32(id)]).unwrap()
}

/// A change that was read ahead, of the row with the record key `{id, holder}`. Each holder has its own partition.
fn under((id, holder): (i32, i32), item: Item) -> Item {
    let mut item = with(item, |source| (source.table, source.rest) = (Some(1), Some(holder.into())));
    (item.change.key, item.version.partition, item.origin) = (key_of(id), holder, Origin::Ahead);
    item
}

/// The delete and the create of a key update that omits `text`.
fn key_update(at: i64, from: (i32, i32), to: (i32, i32)) -> [Item; 2] {
    let (mut leaves, mut arrives) = (under(from, delete(0, at)), under(to, create(0, at, "unused")));
    (leaves.change.moved, arrives.change.moved) = (Some(key_of(to.0)), Some(key_of(from.0)));
    arrives.change.kind =
        Kind::Upsert { columns: rawdoc! {"text": null}, unchanged: Unchanged::Named(vec!["text".into()]) };
    [leaves, arrives]
}

/// A fold that has read ahead for these keys, to the end of the topic. Holder 9 has taken over key 1.
fn taken_over(searched: &[i32]) -> Fold {
    let searched = searched.iter().copied().map(key_of).collect();
    let mut fold = Fold { read_ahead_until: Frontier::END, complete_until: Frontier::END, searched, ..fold() };
    fold.apply(&[under((1, 9), create(0, 90, "successor"))]).unwrap();
    fold
}

fn text_of(fold: &Fold, id: i32) -> Option<&str> {
    fold.rows.get(&key_of(id))?.columns.as_ref().map(|columns| columns.get_str("text").unwrap())
}

/// A row goes from key 2 through key 1 to key 3.
#[test]
fn a_row_that_passes_through_a_key_that_is_taken_over_keeps_its_unchanged_value() {
    let ([leaves_2, mut arrives_1], [leaves_1, arrives_3]) =
        (key_update(2, (2, 0), (1, 0)), key_update(3, (1, 0), (3, 0)));
    arrives_1.origin = Origin::Batch;
    let mut fold = taken_over(&[1]);
    assert!(fold.apply(&[arrives_1.clone(), leaves_1.clone()]).unwrap_err().is(VALUE_UNAVAILABLE));
    assert!(fold.awaited.contains(&key_of(2)));

    let mut fold = taken_over(&[1, 2]);
    fold.apply(&[under((2, 0), create(0, 1, "big")), arrives_1, leaves_2, leaves_1]).unwrap();
    fold.apply(&[arrives_3]).unwrap();
    assert_eq!([1, 2, 3].map(|id| text_of(&fold, id)), [Some("successor"), None, Some("big")]);
}

/// The first row of holder 0 has lost its value. Its second row goes through holder 1 to key 3.
#[test]
fn only_the_change_whose_value_is_lost_is_dropped_from_a_key_that_is_taken_over() {
    let [_, lost] = key_update(1, (2, 0), (1, 0));
    let mut items = vec![Item { origin: Origin::Batch, ..lost }];
    items.extend([delete(0, 2), create(0, 3, "big")].map(|item| under((1, 0), item)));
    let [leaves, arrives] = key_update(4, (1, 0), (1, 1));
    items.extend([arrives, leaves].into_iter().chain(key_update(5, (1, 1), (3, 1))));
    let mut fold = taken_over(&[1, 2, 3]);
    fold.apply(&items).unwrap();
    assert_eq!(([1, 3].map(|id| text_of(&fold, id)), fold.stale), ([Some("successor"), Some("big")], 1));
}

/// The row has moved on from holder 0. Its delete there was read ahead, but needs the changes of key 2 to be applied.
#[test]
fn a_former_holders_row_is_not_shown_while_its_delete_waits_for_another_key() {
    let of = |transaction, item| with(item, |it| it.transaction = Some(transaction));
    let created = Item { origin: Origin::Batch, ..of(1, under((1, 0), create(0, 1, "old"))) };
    let [mut leaves, arrives] = key_update(2, (1, 0), (2, 0)).map(|item| of(1, item));
    leaves.change.before = Some(Before { columns: rawdoc! {"text": ""}, is_difference: false });
    let apply = |searched: &[i32], items: &[Item]| {
        let mut fold = taken_over(searched);
        fold.apply(&[under((1, 9), delete(0, 91))]).unwrap();
        fold.apply(items).map(|()| fold)
    };
    assert!(apply(&[1], &[created.clone(), leaves.clone()]).unwrap_err().is(KEY_COLLISION));

    let fold = apply(&[1, 2], &[created, leaves, arrives]).unwrap();
    assert_eq!([1, 2].map(|id| text_of(&fold, id)), [None, Some("old")]);
}

#[test]
fn another_tables_truncate_is_no_unclaimed_delete() {
    let of = |item: Item, table: i64| with(item, |source| source.table = Some(table));
    let mut partial = of(item(0, 3, Some(Operation::Update), None), 2);
    partial.change.kind =
        Kind::Upsert { columns: rawdoc! {"text": null}, unchanged: Unchanged::Named(vec!["text".into()]) };
    let truncate = Item { origin: Origin::TruncateAhead, ..of(delete(0, 9), 2) };
    for first in [partial, of(delete(0, 3), 2)] {
        let mut fold = Fold { read_ahead_until: Frontier::END, complete_until: Frontier::END, ..fold() };
        fold.apply(&[of(create(0, 1, "a"), 1), of(delete(0, 2), 1)]).unwrap();
        fold.apply(&[first, of(create(0, 4, "b"), 1), truncate.clone()]).unwrap();
        assert_eq!((text(&fold), &fold.anomalies[..]), (Some("b"), &[][..]));
    }
}

/// The first table's row was in another partition, until partitions were added and the connector sent it again.
#[test]
fn a_resent_create_behind_another_tables_later_delete_waits_for_its_own_delete() {
    let of = |table, item| with(item, |it| it.table = Some(table));
    let at = |offset, mut item: Item| {
        item.version.offset = offset;
        item
    };
    let mut fold = Fold::default();
    fold.apply(&[of(2, create(0, 2, "moved")), of(2, delete(0, 4))]).unwrap();
    let (stored, resent) = (fold.rows.clone(), [at(5, of(1, create(0, 1, "old"))), at(6, of(1, delete(0, 3)))]);
    assert!(fold.apply(&resent[..1]).unwrap_err().is(KEY_COLLISION));
    fold.rows = stored;
    fold.apply(&resent).unwrap();
    assert_eq!(text(&fold), None);
}

/// The second table's create is unread, in the partition that its record key had before others were added.
#[test]
fn an_update_proves_a_rename_only_if_no_partition_has_its_create() {
    let of = |table: i64, partition, mut item: Item| {
        item.version.partition = partition;
        with(item, |it| (it.table, it.shard) = (Some(table), Some(table)))
    };
    let (old, update) = (of(1, 0, create(0, 1, "old")), of(2, 1, item(0, 4, Some(Operation::Update), Some("new"))));
    let ahead =
        [of(1, 0, delete(0, 2)), of(2, 0, create(0, 3, "moved"))].map(|it| Item { origin: Origin::Ahead, ..it });
    for [first, second] in [[&old, &update], [&update, &old]] {
        for (unread, is_renamed) in [(&[][..], true), (&ahead[..], false)] {
            let mut fold = Fold { complete_until: Frontier::default(), ..fold() };
            fold.apply(std::slice::from_ref(first)).unwrap();
            assert!(fold.apply(std::slice::from_ref(second)).unwrap_err().is(VALUE_UNAVAILABLE));

            fold.complete_until = Frontier::END;
            let mut items = [std::slice::from_ref(second), unread].concat();
            items.sort_by_key(|item| item.version.time);
            fold.apply(&items).unwrap();
            assert_eq!((text(&fold), fold.tables.is_renamed(&old.version, &update.version)), (Some("new"), is_renamed));
        }
    }
}

/// A connector crash has cut off a truncate, which comes again after the key's next row has been created and deleted.
#[test]
fn a_late_truncate_shows_that_two_rows_were_never_live_at_once() {
    let of = |holder: Option<i64>, item| with(item, |it| (it.table, it.rest) = (Some(1), holder));
    let mut truncate = Item { origin: Origin::TruncateAhead, ..of(None, delete(0, 2)) };
    truncate.version.offset = 5;
    let mut items = vec![of(Some(1), create(0, 1, "a")), of(Some(2), create(0, 3, "b")), of(Some(2), delete(0, 4))];
    assert!(fold().apply(&items).unwrap_err().is(KEY_COLLISION));
    items.push(truncate);
    let mut fold = fold();
    fold.apply(&items).unwrap();
    assert_eq!(text(&fold), None);
}
