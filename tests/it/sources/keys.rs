//! Source rows that share a projection key, and rows whose key changes.

use serde_json::{Value, json};

use crate::support::{Fixture, Outcome, Record, snapshot};

const UNCHANGED: &str = "__debezium_unavailable_value";
const SHARD: &str = "__dbz__physicalTableIdentifier";
const COLLISION: &str = "FD_RTVU_E5020";

fn fixture(label: &str, settings: &str) -> Fixture {
    let fixture = Fixture::new(label).pausing();
    fixture.set_pipeline(&format!(
        "projections: [{{name: item, topic: item, onTruncate: apply, {settings}}}]
views: [{{name: item_view, from: item, fields: [name]}}]"
    ));
    fixture
}

fn preview(settings: &str, records: impl IntoIterator<Item = Record>) -> Outcome {
    fixture("preview", settings).preview("item_view", records)
}

fn documents(names: &[(i64, &str)]) -> Vec<Value> {
    names.iter().map(|(id, name)| json!({"_id": id, "name": name})).collect()
}

#[track_caller]
fn assert_previews(records: impl IntoIterator<Item = Record>, names: &[(i64, &str)]) {
    assert_eq!(preview("key: [id]", records).documents(), documents(names));
}

/// Sends the records, and compares the view at the moment when it is called up to date.
#[track_caller]
fn assert_gives(fixture: &Fixture, records: impl IntoIterator<Item = Record>, names: &[(i64, &str)]) {
    fixture.send(records);
    fixture.await_up_to_date("item_view");
    assert_eq!(fixture.mongo.documents("item_view"), documents(names));
}

/// A change of a table that is routed into the topic, as the transaction of this number.
fn of(table: &str, op: &str, id: i64, name: &str, number: i64) -> Record {
    let after = if op == "d" || op == "t" { Value::Null } else { json!({"id": id, "name": name}) };
    let record = Record::change("item", op, &json!({"id": id}), &after).source(json!({"table": table}));
    Record { key: record.key.clone().filter(|_| op != "t"), ..record.committed(number) }
}

/// Adds a column to the record's key.
fn keyed(record: Record, column: &str, value: impl Into<Value>) -> Record {
    let mut key: Value = serde_json::from_slice(record.key.as_ref().unwrap()).unwrap();
    key[column] = value.into();
    Record { key: Some(key.to_string().into()), ..record }
}

fn routed(table: &str, op: &str, id: i64, name: &str, number: i64) -> Record {
    keyed(of(table, op, id, name, number), SHARD, format!("test.public.{table}"))
}

fn tombstone(delete: &Record) -> Record {
    Record { value: None, ..delete.clone() }
}

fn header(record: Record, name: &str, key: Value) -> Record {
    Record { headers: [(format!("__debezium.{name}"), Some(key.to_string()))].into(), ..record }
}

/// The key updates of transaction 10, as Debezium sends them. Each record is in its key's partition, of two.
fn shift(moves: &[(i64, i64, &str)], is_whole: bool) -> Vec<Record> {
    let halves = |(step, &(from, to, name)): (usize, &(i64, i64, &str))| {
        let lsn = json!({"lsn": 1_000 + step, "sequence": format!(r#"["950","{}"]"#, 1_000 + step)});
        let before = if is_whole { json!({"id": from, "name": name}) } else { json!({"id": from, "name": null}) };
        let delete = of("item", "d", from, "", 10).with(|value| value["before"] = before).source(lsn.clone());
        let delete = header(delete, "newkey", json!({"id": to})).on(from as i32 % 2);
        let create = header(of("item", "c", to, name, 10).source(lsn), "oldkey", json!({"id": from}));
        [delete.clone(), tombstone(&delete), create.on(to as i32 % 2)]
    };
    moves.iter().enumerate().flat_map(halves).collect()
}

fn seats() -> Vec<Record> {
    Vec::from_iter([(1, "a"), (2, "b"), (3, "c")].map(|(id, name)| of("item", "c", id, name, id).on(id as i32 % 2)))
}

const UP: [(i64, i64, &str); 3] = [(1, 2, "a"), (2, 3, "b"), (3, 4, "c")];
const SHIFTED: [(i64, &str); 3] = [(2, "a"), (3, "b"), (4, "c")];

/// The same table and changes from GoldenGate, whose records are in the partition of their new key.
fn golden_gate(moves: &[(i64, i64, &str)], is_whole: bool) -> Vec<Record> {
    let record = |op: &str, position: usize, before: Value, after: Value| {
        let (id, time) = (after["id"].as_i64().unwrap(), format!("2030-01-01 00:00:0{}.000000", position / 100));
        let position = format!("{position:020}");
        let value =
            json!({"table": "S.ITEM", "op_type": op, "op_ts": time, "pos": position, "before": before, "after": after});
        Record::raw("item", id.to_string(), value.to_string()).on(id as i32 % 2)
    };
    let image = |id: i64, name: &str| if is_whole { json!({"id": id, "name": name}) } else { json!({"id": id}) };
    let inserts =
        UP.iter().map(|(id, _, name)| record("I", *id as usize, Value::Null, json!({"id": id, "name": name})));
    let updates = moves.iter().enumerate();
    inserts
        .chain(updates.map(|(step, (from, to, name))| record("U", 100 + step, image(*from, name), image(*to, name))))
        .collect()
}

#[test]
fn two_record_keys_on_one_row_halt_and_name_the_column() {
    let line = |op, id, line: i64, number| keyed(of("item", op, id, "x", number), "line", line);
    assert_previews([line("c", 1, 1, 1), line("c", 2, 2, 2), line("u", 1, 1, 3)], &[(1, "x"), (2, "x")]);
    for op in ["c", "u", "r"] {
        let message = preview("key: [id]", [line("c", 1, 1, 1), line(op, 1, 2, 2)]).failure(COLLISION);
        assert!(message.contains("line 2") && message.contains("`line`"), "{message}");
    }
    let delete = line("d", 1, 2, 2);
    assert_previews([line("c", 1, 1, 1), tombstone(&delete), delete], &[(1, "x")]);
}

#[test]
fn shards_collide_unless_their_identifier_is_in_the_key() {
    let delete = routed("eu", "d", 1, "", 3);
    let records =
        [routed("eu", "c", 1, "Ghent", 1), routed("us", "c", 1, "Tulsa", 2), delete.clone(), tombstone(&delete)];
    let message = preview("key: [id]", records.clone()).failure(COLLISION);
    assert!(message.contains("line 2") && message.contains(SHARD), "{message}");

    // The router adds nothing to a key update's headers.
    let halves = [("d", 1, "newkey", 2), ("c", 2, "oldkey", 1)];
    let halves =
        halves.map(|(op, id, name, other)| header(routed("us", op, id, UNCHANGED, 4), name, json!({"id": other})));
    let found = preview(&format!("key: [id, {SHARD}]"), records.into_iter().chain(halves)).documents();
    assert_eq!(found, [json!({"_id": {"id": 2, SHARD: "test.public.us"}, "name": "Tulsa"})]);
}

#[test]
fn two_tables_on_one_row_halt_and_are_both_named() {
    let (first, second) = (of("client", "c", 1, "a", 1), of("bill", "c", 1, "b", 2));
    let read = snapshot(1, [first.clone(), second.clone()]);
    let updates = vec![first.clone(), of("bill", "u", 1, "b", 2), of("client", "u", 1, "c", 3)];
    for records in [vec![first.clone(), second, of("bill", "d", 1, "", 3)], read, updates] {
        let message = preview("key: [id]", records).failure(COLLISION);
        assert!(message.contains("public.client") && message.contains("public.bill"), "{message}");
    }
    let delete = of("bill", "d", 1, "", 3);
    assert_previews([first, delete.clone(), of("bill", "c", 2, "b", 4), tombstone(&delete)], &[(1, "a"), (2, "b")]);
}

#[test]
fn a_renamed_table_goes_on_with_its_rows() {
    for change in [of, routed] {
        let old = [1, 2, 3].map(|id| change("old", "c", id, "a", id));
        let new = [change("new", "u", 1, UNCHANGED, 4), change("new", "d", 2, "", 5)];
        let records = Vec::from_iter(old.into_iter().chain(new));
        assert_previews(records.clone(), &[(1, "a"), (3, "a")]);
        let read = snapshot(6, [1, 3].map(|id| change("new", "r", id, "a", 6)));
        assert_previews(records.iter().cloned().chain(read), &[(1, "a"), (3, "a")]);
        assert_previews(records.into_iter().chain([of("new", "t", 0, "", 6)]), &[]);
    }
    let halves = [("d", 1, "newkey", 2), ("c", 2, "oldkey", 1)];
    let halves =
        halves.map(|(op, id, name, other)| header(of("new", op, id, UNCHANGED, 2), name, json!({"id": other})));
    assert_previews([of("old", "c", 1, "a", 1)].into_iter().chain(halves), &[(2, "a")]);
    let prefixed = of("item", "r", 1, "newer", 2).source(json!({"name": "another"}));
    assert_previews(
        snapshot(1, [of("item", "r", 1, "a", 1)]).into_iter().chain(snapshot(2, [prefixed])),
        &[(1, "newer")],
    );
}

#[test]
fn a_collision_halts_its_record_until_one_row_is_deleted() {
    let fixture = fixture("collision", "key: [id]");
    fixture.create_topics(&["item"], 2);
    let _replica = fixture.start();
    assert_gives(&fixture, [routed("eu", "c", 1, "Ghent", 1).on(0)], &[(1, "Ghent")]);
    fixture.send([routed("us", "c", 1, "Tulsa", 2).on(1)]);
    let halt = fixture.await_halt(&fixture.topic("item"), COLLISION).to_string();
    assert!(halt.contains("public.eu") && halt.contains("public.us") && halt.contains(SHARD), "{halt}");
    assert_eq!(fixture.mongo.documents("item_view"), documents(&[(1, "Ghent")]));
    assert_gives(&fixture, [routed("eu", "d", 1, "", 3).on(0)], &[(1, "Tulsa")]);
}

#[test]
fn a_row_moves_between_tables_and_a_truncate_takes_only_its_own() {
    let fixture = fixture("moves", "key: [id]");
    fixture.create_topics(&["item"], 2);
    let [a, b] = [("a", 0), ("b", 1)]
        .map(|(table, partition)| move |op, id, name, number| routed(table, op, id, name, number).on(partition));
    let moves = [b("c", 1, "in b", 2), b("d", 1, "", 3), b("c", 1, "in b again", 4), b("u", 1, UNCHANGED, 5)];
    let back = [a("c", 1, "in a", 1), a("d", 1, "", 2), a("c", 1, "back", 3), a("d", 1, "", 4), a("c", 2, "stays", 6)];
    fixture.send(moves.clone().into_iter().chain(back.clone()));
    let _replica = fixture.start();
    assert_gives(&fixture, [], &[(1, "in b again"), (2, "stays")]);
    assert_gives(&fixture, back.into_iter().chain(moves), &[(1, "in b again"), (2, "stays")]);
    assert_gives(&fixture, [of("b", "t", 0, "", 9).on(0)], &[(2, "stays")]);
    assert_gives(&fixture, [b("c", 3, "truncated", 7), a("c", 4, "late", 8).on(1)], &[(2, "stays"), (4, "late")]);
}

#[test]
fn a_move_between_tables_hands_on_unchanged_values_in_either_order() {
    let delete = header(routed("a", "d", 1, "", 2), "newkey", json!({"id": 1}));
    let create = header(routed("b", "c", 1, UNCHANGED, 2), "oldkey", json!({"id": 1}));
    for halves in [[delete.clone(), create.clone()], [create, delete]] {
        assert_previews([routed("a", "c", 1, "large", 1)].into_iter().chain(halves), &[(1, "large")]);
    }
}

#[test]
fn an_extra_key_column_is_updated_in_either_order() {
    let fixture = fixture("extra", "key: [id]");
    fixture.create_topics(&["item"], 2);
    let _replica = fixture.start();
    let half = |op, name, year: i64, other: i64, number| {
        let record = keyed(of("item", op, 1, UNCHANGED, number), "year", year).on(year as i32 % 2);
        header(record, name, json!({"id": 1, "year": other}))
    };
    assert_gives(&fixture, [keyed(of("item", "c", 1, "large", 1), "year", 2030).on(0)], &[(1, "large")]);
    assert_gives(&fixture, [half("d", "newkey", 2030, 2031, 2)], &[]);
    assert_gives(&fixture, [half("c", "oldkey", 2031, 2030, 2)], &[(1, "large")]);
    let delete = half("d", "newkey", 2031, 2032, 3);
    assert_gives(&fixture, [half("c", "oldkey", 2032, 2031, 3), delete.clone(), tombstone(&delete)], &[(1, "large")]);
}

#[test]
fn a_delete_by_a_table_that_never_had_the_row_is_not_up_to_date() {
    let fixture = fixture("unclaimed", "key: [id]");
    fixture.create_topics(&["item"], 1);
    let replica = fixture.start();
    fixture.send([of("old", "c", 1, "a", 1), of("old", "c", 2, "b", 2), of("new", "d", 1, "", 3)]);
    fixture.await_doubt(&replica, "item_view", "FD_RTVU_E5022");
    fixture.send([of("new", "u", 2, "c", 4)]);
    fixture.await_documents("item_view", documents(&[(1, "a"), (2, "c")]));
    fixture.cli(&["reload", "--topic", &fixture.topic("item"), "--execute"]).success();
    fixture.await_documents("item_view", documents(&[(2, "c")]));
}

#[test]
fn keys_shift_and_swap_within_a_transaction() {
    let gives = |moves: &[_], names: &[_]| {
        for is_whole in [true, false] {
            assert_previews([seats(), shift(moves, is_whole)].concat(), names);
        }
        assert_eq!(preview("key: [id], format: golden-gate", golden_gate(moves, true)).documents(), documents(names));
    };
    gives(&UP, &SHIFTED);
    gives(&[(1, 2, "a"), (2, 1, "b")], &[(1, "b"), (2, "a"), (3, "c")]);
    gives(&[(1, 2, "a"), (2, 5, "a")], &[(2, "b"), (3, "c"), (5, "a")]);

    let compressed = |moves| preview("key: [id], format: golden-gate", golden_gate(moves, false));
    assert_eq!(compressed(&[UP[2], UP[1], UP[0]]).documents(), documents(&SHIFTED));
    compressed(&UP).failure("FD_RTVU_E5021");
}

#[test]
fn a_shift_survives_batch_boundaries_repeats_and_replays() {
    let fixture = fixture("shift", "key: [id]");
    fixture.create_topics(&["item"], 2);
    let (_replica, records) = (fixture.start(), shift(&UP, true));
    assert_gives(&fixture, [&seats(), &records[..3]].concat(), &[(2, "a"), (3, "c")]);
    assert_gives(&fixture, records[3..].to_vec(), &SHIFTED);
    assert_gives(&fixture, records[3..].to_vec(), &SHIFTED);
    assert_gives(&fixture, records, &SHIFTED);
    fixture.cli(&["offsets", "reset", "--topic", &fixture.topic("item"), "--to-earliest", "--execute"]).success();
    assert_gives(&fixture, [of("item", "d", 3, "", 11).on(1)], &[(2, "a"), (4, "c")]);
}

#[test]
fn golden_gates_shift_ends_right_across_partitions() {
    let records = golden_gate(&UP, true);
    for is_overtaken in [false, true] {
        let fixture = fixture("gate", "key: [id], format: golden-gate");
        fixture.create_topics(&["item"], 2);
        let _replica = fixture.start();
        assert_gives(&fixture, records[..3].to_vec(), &[(1, "a"), (2, "b"), (3, "c")]);
        if is_overtaken {
            assert_gives(&fixture, [records[4].clone()], &[(1, "a"), (3, "b")]);
            assert_gives(&fixture, [records[3].clone(), records[5].clone()], &SHIFTED);
        } else {
            assert_gives(&fixture, records[3..].to_vec(), &SHIFTED);
        }
    }
}

#[test]
fn a_shift_waits_for_the_records_that_an_open_transaction_hides() {
    // Key 2 is left by "b", taken by "a", taken by "c", and then left by "a". Only the arrivals are in partition 0.
    let records = golden_gate(&[(2, 9, "b"), (1, 2, "a"), (3, 2, "c"), (2, 7, "a")], true);
    let fixture = fixture("hidden", "key: [id], format: golden-gate");
    fixture.create_topics(&["item"], 2);
    let replica = fixture.start();
    assert_gives(&fixture, records[..3].to_vec(), &[(1, "a"), (2, "b"), (3, "c")]);

    let producer = fixture.kafka.producer(&[("transactional.id", &fixture.name)]);
    producer.init_transactions();
    producer.send_uncommitted(fixture.addressed(records[4..6].to_vec()));
    fixture.send([records[3].clone(), records[6].clone()]);
    replica.await_log("FD_RTVU_E2022");
    producer.commit();
    assert_gives(&fixture, [], &[(2, "c"), (7, "a"), (9, "b")]);
}

#[test]
fn a_truncate_of_one_of_several_tables_halts_over_rows_that_name_none() {
    let unnamed = of("a", "c", 1, "x", 1).with(|value| value["source"] = json!({}));
    assert_previews([unnamed.clone(), of("a", "t", 0, "", 3)], &[]);
    let message =
        preview("key: [id]", [unnamed, of("b", "c", 2, "y", 2), of("a", "t", 0, "", 3)]).failure("FD_RTVU_E5023");
    assert!(message.contains("public.a") && message.contains("public.b"), "{message}");
}
