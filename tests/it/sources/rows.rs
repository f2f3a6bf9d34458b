//! Records whose effect depends on stored values, on other partitions, or on MongoDB's rules for field names.

use serde_json::{Value, json};

use crate::support::{Fixture, Record, eventually, now_ms};

const UNAVAILABLE: &str = "__debezium_unavailable_value";

/// A Debezium change at a place in PostgreSQL's log.
fn change(op: &str, lsn: i64, row: Value) -> Record {
    let after = if op == "d" { &Value::Null } else { &row };
    let value = json!({"op": op, "after": after, "source": {"lsn": lsn}});
    Record::raw("note", json!({"id": row["id"]}).to_string(), value.to_string())
}

/// A key update as Debezium sends it: a delete, a tombstone and a create, with the other key in a header.
fn key_update(lsn: i64, old: i64, row: Value) -> [Record; 3] {
    let header = |name: &str, id: &Value| [(format!("__debezium.{name}"), Some(json!({"id": id}).to_string()))].into();
    let delete = Record { headers: header("newkey", &row["id"]), ..change("d", lsn, json!({"id": old})) };
    let create = Record { headers: header("oldkey", &old.into()), ..change("c", lsn, row) };
    [delete.clone(), Record { value: None, ..delete }, create]
}

pub fn notes(settings: &str) -> Fixture {
    let fixture = Fixture::new("rows");
    fixture.set_pipeline(&format!(
        "projections: [{{name: note, topic: note, key: [id], {settings}}}]\nviews: [{{name: notes, from: note}}]"
    ));
    fixture
}

pub fn preview(fixture: &Fixture, records: &[Record]) -> crate::support::Outcome {
    fixture.preview("notes", records.to_vec())
}

pub fn documents(outcome: crate::support::Outcome) -> Value {
    let mut documents = outcome.json_lines();
    documents.iter_mut().for_each(|document| drop(document.as_object_mut().unwrap().remove("_meta")));
    documents.into()
}

#[test]
fn an_unchanged_value_follows_its_row_to_another_key_in_another_partition() {
    let fixture = notes("");
    fixture.create_topics(&["note"], 3);
    let [delete_1, tombstone_1, create_2] = key_update(30, 1, json!({"id": 2, "n": 1, "body": UNAVAILABLE}));
    let [delete_2, tombstone_2, create_3] = key_update(40, 2, json!({"id": 3, "n": 1, "body": UNAVAILABLE}));
    let _replica = fixture.start();
    // The old key's partition lags: its last change has not arrived when the new key does.
    fixture.send([change("c", 5, json!({"id": 1, "n": 0, "body": "draft"})).on(0)]);
    fixture.await_ids("notes", [1]);
    fixture.send([create_3.on(2), create_2.on(1), delete_2.on(1), tombstone_2.on(1)]);
    fixture.send([
        change("u", 10, json!({"id": 1, "n": 0, "body": "final"})).on(0),
        change("u", 20, json!({"id": 1, "n": 1, "body": UNAVAILABLE})).on(0),
        delete_1.on(0),
        tombstone_1.on(0),
    ]);
    fixture.await_documents("notes", json!([{"_id": 3, "id": 3, "n": 1, "body": "final"}]));
}

/// In crash mode, so that even a passing halt fails the test.
#[test]
fn half_a_key_update_waits_for_a_dead_connector_and_halts_only_if_it_goes_on_without_the_rest() {
    let fixture = notes("");
    fixture.create_topics(&["note"], 2);
    let died = now_ms() - 60_000;
    let [delete, tombstone, create] = key_update(30, 1, json!({"id": 2, "body": UNAVAILABLE}));
    let other = change("c", 10, json!({"id": 9, "body": "other"})).on(0);
    fixture.send([change("c", 5, json!({"id": 1, "body": "draft"})), other.clone()].map(|one| one.on(0).at(died)));
    fixture.send([create.clone().on(1).at(died)]);
    let replica = fixture.start();
    replica.await_log("FD_RTVU_E2019");
    assert_eq!(fixture.marker("notes")["upToDate"], false);

    // It is back, and takes longer than five seconds to get as far again.
    fixture.send([other]);
    let (errors, waits) = ("viewkeeper_errors_total", [("code", "FD_RTVU_E2019")]);
    replica.await_metric_above(errors, &waits, replica.metrics().sum(errors, &waits).unwrap() + 14.0);
    let last_change = change("u", 20, json!({"id": 1, "body": "final"}));
    fixture.send([last_change.on(0), delete.on(0), tombstone.on(0), create.on(1)]);
    let expected = json!([{"_id": 2, "id": 2, "body": "final"}, {"_id": 9, "id": 9, "body": "other"}]);
    fixture.await_documents("notes", expected);
    fixture.await_fresh(&["notes"]);

    let [.., alone] = key_update(40, 7, json!({"id": 8, "body": UNAVAILABLE}));
    fixture.send([alone.on(1), change("c", 50, json!({"id": 10, "body": "later"})).on(1).at(now_ms() + 10_000)]);
    replica.await_log("FD_RTVU_E5004");
    assert_ne!(replica.exit_code(), Some(0));
}

#[test]
fn an_unchanged_value_that_was_never_seen_halts() {
    let message = preview(&notes(""), &[change("u", 1, json!({"id": 1, "body": UNAVAILABLE}))]).failure("E5004");
    assert!(message.contains("body"), "{message}");
}

#[test]
fn the_halt_for_an_unchanged_value_names_the_mend_for_a_renamed_or_an_added_column() {
    let halt = |first: Value| {
        let update = change("u", 2, json!({"id": 1, "body": UNAVAILABLE}));
        preview(&notes(""), &[change("c", 1, first), update]).failure("E5004")
    };
    let (renamed, added) = (halt(json!({"id": 1, "text": "a"})), halt(json!({"id": 1})));
    assert!(renamed.contains("aliases: {body: [text]}"), "{renamed}");
    assert!(added.contains("snapshot") && added.contains("--replace-value") && !added.contains("REPLICA"), "{added}");
}

#[test]
fn a_connector_that_sends_its_last_changes_again_halts_nothing_and_mixes_up_no_values() {
    let update = |lsn, id| change("u", lsn, json!({"id": id, "body": UNAVAILABLE}));
    let mut again = vec![update(3, 1), change("d", 4, json!({"id": 1})), Record::tombstone("note", &json!({"id": 1}))];
    again.push(update(5, 2));
    again.extend(key_update(6, 2, json!({"id": 3, "body": UNAVAILABLE})));
    again.push(change("c", 7, json!({"id": 2, "body": "another row's"})));
    let first = [change("c", 1, json!({"id": 1, "body": "a"})), change("c", 2, json!({"id": 2, "body": "b"}))];
    let found = documents(preview(&notes(""), &[&first[..], &again, &again].concat()));
    assert_eq!(found, json!([{"_id": 2, "id": 2, "body": "another row's"}, {"_id": 3, "id": 3, "body": "b"}]));
}

#[test]
fn golden_gate_updates_keep_the_columns_that_they_leave_out() {
    let operations = [
        json!({"op_type": "I", "pos": "00000000010000000001", "after": {"id": 1, "a": "x", "b": "y", "c": "z"}}),
        json!({"op_type": "U", "pos": "00000000010000000002", "before": {}, "after": {"id": 1, "a": null}}),
        json!({"op_type": "U", "pos": "00000000010000000003", "before": {"id": 1}, "after": {"id": 2, "b": "w"}}),
    ];
    let records = operations.map(|operation| Record::raw("note", "1", operation.to_string()));
    let found = documents(preview(&notes("format: golden-gate"), &records));
    assert_eq!(found, json!([{"_id": 2, "id": 2, "a": null, "b": "w", "c": "z"}]));
}

#[test]
fn a_truncate_halts_until_the_pipeline_asks_for_it_and_then_spares_newer_rows_in_every_partition() {
    let fixture = notes("");
    fixture.create_topics(&["note"], 3);
    let start = now_ms() - 1000;
    let row = |lsn, id: i64| change("c", lsn, json!({"id": id})).on(id as i32 % 3).at(start + lsn);
    let truncate = Record { key: None, ..Record::raw("note", "", r#"{"op":"t","source":{"lsn":50}}"#) };
    fixture.send([row(1, 0), row(2, 1), row(3, 2), row(60, 4), truncate.on(0).at(start + 50), row(61, 3)]);
    let replica = fixture.start();
    replica.await_log("FD_RTVU_E5006");
    assert_ne!(replica.exit_code(), Some(0));

    let text = std::fs::read_to_string(fixture.pipeline_file()).unwrap();
    fixture.write("pipeline.yaml", text.replace("key: [id],", "key: [id], onTruncate: apply"));
    let _replica = fixture.start();
    fixture.await_ids("notes", [3, 4]);
    // An older row that arrives after the truncate, from a partition that was behind.
    fixture.send([row(4, 5), row(62, 8)]);
    fixture.await_ids("notes", [3, 4, 8]);
    fixture.await_ids("note", [3, 4, 8]);
}

#[test]
fn odd_names_are_data_and_what_is_not_a_row_is_counted() {
    let fixture = Fixture::new("odd");
    fixture.set_pipeline(
        "
projections:
  - {name: parent, topic: parent, key: [a.b, $c], format: basic, columns: [a.b, $c, _id, doc], types: {doc: json}}
  - {name: child, topic: child, key: [id]}
views:
  - name: family
    from: parent
    rename: {_id: legacy}
    embed: [{as: children, many: child, match: {$parent: a.b, _meta: _id}, fields: [id, $parent]}]",
    );
    fixture.create_topics(&["parent", "child"], 1);
    let doc = json!({"$set": {"x.y": 1}, "": {"$oid": "no"}});
    let parent = json!({"a.b": 1.0, "$c": "$d", "_id": "k", "doc": doc.to_string(), "password": "secret"});
    let child = |id, parent: Value| Record::row("child", json!({"id": id, "$parent": parent, "_meta": "k"}));
    let replica = fixture.start();
    fixture.send([Record::raw("parent", r#"{"$c":"$d","a.b":1.00}"#, parent.to_string())]);
    eventually("the parent is stored", || fixture.mongo.documents("family").len() == 1);
    let heartbeat = Record::raw("child", r#"{"serverName":"shop"}"#, r#"{"ts_ms":1}"#);
    fixture.send([child(2, json!("1")), child(3, json!({"$gt": 0})), heartbeat, child(1, json!(1))]);
    let children = json!([{"id": 1, "$parent": 1}]);
    let id = json!({"a.b": 1, "%24c": "$d"});
    fixture.await_documents(
        "family",
        json!([{"_id": id, "a.b": 1.0, "$c": "$d", "legacy": "k", "doc": doc, "children": children}]),
    );
    replica.await_metric("viewkeeper_records_ignored_total", &[("reason", "heartbeat")], 1.0);
    assert!(!format!("{:?}", fixture.mongo.find("parent", bson::doc! {})).contains("secret"));
}
