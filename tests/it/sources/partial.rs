//! Updates that carry only the changed columns: `updates: partial`, and MongoDB updates without the full document.

use serde_json::{Value, json};

use super::rows::{documents, notes, preview};
use crate::support::{Fixture, Record, now_ms};

fn bare(row: Value) -> Record {
    Record::raw("note", json!({"id": row["id"]}).to_string(), row.to_string())
}

fn change_pipeline(fixture: &Fixture, from: &str, to: &str) {
    let text = std::fs::read_to_string(fixture.pipeline_file()).unwrap();
    fixture.write("pipeline.yaml", text.replace(from, to));
}

#[test]
fn turning_partial_updates_on_brings_back_the_columns_that_were_left_out() {
    let fixture = notes("format: basic, updates: whole");
    fixture.create_topics(&["note"], 3);
    fixture.send([
        bare(json!({"id": 1, "a": "x", "b": "y", "c": "z"})),
        bare(json!({"id": 1, "b": null})),
        bare(json!({"id": 2, "a": "gone"})),
        Record::tombstone("note", &json!({"id": 2})),
        bare(json!({"id": 2, "b": "new"})),
    ]);
    let second = json!({"_id": 2, "id": 2, "b": "new"});
    let replica = fixture.start();
    fixture.await_documents("notes", json!([{"_id": 1, "id": 1, "b": null}, second]));
    replica.stop();

    change_pipeline(&fixture, "updates: whole", "updates: partial");
    let _replica = fixture.start();
    fixture.send([bare(json!({"id": 1, "c": "w"}))]);
    fixture.await_documents("notes", json!([{"_id": 1, "id": 1, "a": "x", "b": null, "c": "w"}, second]));
    fixture.await_fresh(&["notes"]);
}

#[test]
fn a_reload_of_a_trimmed_topic_does_not_take_an_update_for_the_insert() {
    let fixture = notes("format: basic, updates: partial, deletes: hard");
    fixture.create_topics(&["note"], 1);
    fixture.send([json!({"id": 1, "a": "x", "n": 0}), json!({"id": 1, "n": 1}), json!({"id": 1, "n": 2})].map(bare));
    let replica = fixture.start();
    fixture.await_documents("notes", json!([{"_id": 1, "id": 1, "a": "x", "n": 2}]));
    replica.stop();

    fixture.kafka.delete_records(&fixture.topic("note"), 0, 1);
    change_pipeline(&fixture, "deletes: hard", "deletes: soft, types: {n: string}");
    let _replica = fixture.start();
    fixture.await_documents("notes", json!([{"_id": 1, "id": 1, "a": "x", "n": "2"}]));
}

#[test]
fn a_row_that_began_without_its_insert_in_another_partition_is_not_called_up_to_date() {
    let fixture = notes("format: basic, updates: partial");
    fixture.create_topics(&["note"], 2);
    let replica = fixture.start();
    fixture.send([bare(json!({"id": 1, "n": 1})).on(1)]);
    fixture.await_fresh(&["notes"]);
    fixture.send([bare(json!({"id": 1, "a": "x", "n": 0})).on(0).at(now_ms() - 60_000)]);
    replica.await_route("/-/check-up", 503);
    assert_eq!(fixture.marker("notes")["upToDate"], false);
}

fn mongodb(op: &str, id: i64, field: &str, body: Value) -> Record {
    let value = json!({"op": op, field: body, "source": {"connector": "mongodb"}});
    Record::raw("note", json!({"id": id.to_string()}).to_string(), value.to_string())
}

fn set(id: i64, fields: Value) -> Record {
    mongodb("u", id, "updateDescription", json!({"updatedFields": fields.to_string()}))
}

#[test]
fn a_mongodb_update_changes_part_of_the_stored_document() {
    let fixture = notes("");
    change_pipeline(&fixture, "key: [id]", "key: [_id]");
    let create = mongodb("c", 1, "after", json!({"_id": 1, "job": {"state": "new", "log": ["a"]}}).to_string().into());
    let found = documents(preview(&fixture, &[create, set(1, json!({"job.state": "done", "job.log.1": "b", "n": 2}))]));
    assert_eq!(found, json!([{"_id": 1, "job": {"state": "done", "log": ["a", "b"]}, "n": 2}]));
}

#[test]
fn a_mongodb_update_of_an_unseen_document_halts_until_its_delete_has_come() {
    let fixture = notes("").pausing();
    change_pipeline(&fixture, "key: [id]", "key: [_id]");
    fixture.create_topics(&["note"], 1);
    fixture.send([set(1, json!({"n": 1})), mongodb("c", 2, "after", r#"{"_id": 2}"#.into())]);
    let replica = fixture.start();
    assert!(replica.await_log("FD_RTVU_E5004").to_string().contains("capture.mode"));
    fixture.send([set(1, json!({"n": 2})), mongodb("d", 1, "after", Value::Null)]);
    fixture.await_documents("notes", json!([{"_id": 2}]));
    fixture.await_fresh(&["notes"]);
}
