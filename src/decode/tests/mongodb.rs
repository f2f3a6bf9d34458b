//! Debezium's MongoDB connector: its keys, its JSON, and its updates without a document.

use bson::{Bson, Document, RawDocumentBuf};
use serde_json::{Value, json};

use super::formats::check;
use super::{decode, message, projection};
use crate::decode::{Event, Kind, Unchanged, edit};

fn event(op: &str, field: &str, body: Value) -> String {
    json!({"op": op, field: body, "source": {"connector": "mongodb"}}).to_string()
}

#[test]
fn debezium_from_mongodb() {
    let key = r#"{"id":"{\"$oid\": \"596e275826f08b2730779e1f\"}"}"#;
    let id = r#"{"$oid":"596e275826f08b2730779e1f"}"#;
    let legacy = r#""a":{"$date":1000},"b":[{"$numberLong":"9007199254740993"}],"c":{"$binary":"AQ==","$type":"00"}"#;
    let modern = r#""a":{"$date":"1970-01-01T00:00:01Z"},"b":[9007199254740993],"c":{"$binary":{"base64":"AQ==","subType":"00"}}"#;
    let create = event("c", "after", format!(r#"{{"_id":{id},{legacy}}}"#).into());
    let update =
        |fields: &str| event("u", "updateDescription", json!({"updatedFields": fields, "removedFields": ["b"]}));
    check(
        json!({"key": ["_id"]}),
        &[
            (key, &create, &format!(r#"put {id} {{"_id":{id},{modern}}}"#)),
            (r#"{"id":"7"}"#, &update(r#"{"a":1}"#), r#"put 7 {"a":1,"b":null,"_id":7} keep the rest"#),
            (r#"{"id":"7"}"#, &update(r#"{"a.b":1}"#), r#"put 7 {"b":null,"_id":7} keep the rest edit a.b"#),
            (r#"{"id":"\"7\""}"#, &event("d", "after", Value::Null), r#"delete "7""#),
            (key, "", &format!("delete {id}")),
        ],
    );
    check(
        json!({"key": ["_id"], "columns": ["_id"], "types": {"_id": "string"}}),
        &[(key, &create, r#"put "596e275826f08b2730779e1f" {"_id":"596e275826f08b2730779e1f"}"#)],
    );
    check(json!({}), &[(key, &create, "E5001: the record comes from MongoDB")]);
}

#[test]
fn a_delete_is_read_whatever_converter_wrote_its_key() {
    let id = r#"{"$oid":"596e275826f08b2730779e1f"}"#;
    let (delete, deleted) = (event("d", "after", Value::Null), format!("delete {id}"));
    check(
        json!({"key": ["_id"]}),
        &[
            (&format!("Struct{{id={id}}}"), &delete, &deleted),
            (&format!("Struct{{id={id}}}"), "", &deleted),
            (r#"Struct{id="a,b=}"}"#, &delete, r#"delete "a,b=}""#),
            ("Struct{id=7}", &delete, "delete 7"),
            (id, &delete, &deleted),
            (id, "", &deleted),
            (&json!(id).to_string(), &delete, &deleted),
            ("7", &delete, "delete 7"),
            (r#""k7""#, &delete, r#"delete "k7""#),
            (r#""\"7\"""#, &delete, r#"delete "7""#),
            (r#""7""#, &delete, "E5001"),
            ("Struct{id=7,shard=2}", &delete, "E5001"),
        ],
    );
}

#[test]
fn numbers_that_json_lacks_are_read_and_text_is_left_alone() {
    let document =
        r#"{"_id": 1,"a": [NaN, -Infinity],"b": "é\"NaN\\","c": Infinity,"d": "__debezium_unavailable_value"}"#;
    let double = |word| json!({"$numberDouble": word});
    let row = json!({
        "_id": 1, "a": [double("NaN"), double("-Infinity")], "b": "é\"NaN\\", "c": double("Infinity"),
        "d": "__debezium_unavailable_value",
    });
    check(json!({"key": ["_id"]}), &[("", &event("u", "after", document.into()), &format!("put 1 {row}"))]);
}

/// A stored document after an update. Also checks that applying the update again changes nothing.
fn edited(stored: Value, set: Value, removed: Value, truncated: Value) -> Option<Value> {
    let update = json!({"updatedFields": set.to_string(), "removedFields": removed, "truncatedArrays": truncated});
    let record = message(r#"{"id":"1"}"#, &event("u", "updateDescription", update));
    let Ok(Event::Changes(changes)) = decode(&projection(json!({"key": ["_id"]})), &record) else { panic!() };
    let Kind::Upsert { unchanged: Unchanged::Edited(edits), .. } = &changes[0].kind else { panic!() };
    let stored = RawDocumentBuf::try_from(Bson::try_from(stored).unwrap().as_document().unwrap()).unwrap();
    let once = edit::apply(&stored, edits)?;
    assert_eq!(edit::apply(&once, edits).as_ref(), Some(&once));
    Some(Bson::from(Document::try_from(once).unwrap()).into_relaxed_extjson())
}

#[test]
fn a_dotted_path_is_applied_where_it_has_one_meaning() {
    let stored = json!({"a": {"b": 1, "c": 2, "0": 3}, "list": [{"n": 1}, 2, 3, 4], "x.y": 5});
    let set = json!({"a.b": {"k": []}, "a.0": 4, "a.new": 6, "list.0.n": 7, "list.3": 8, "x.y": 9});
    assert_eq!(
        edited(stored, set, json!(["a.c"]), json!([{"field": "list", "size": 2}])),
        Some(json!({"a": {"b": {"k": []}, "0": 4, "new": 6}, "list": [{"n": 7}, 2, null, 8], "x.y": 9}))
    );
    for (stored, path) in [
        (json!({"a": {"b": 1}, "a.b": 2}), "a.b"),
        (json!({}), "a.b"),
        (json!({"a": 1}), "a.b"),
        (json!({"a": []}), "a.b"),
        (json!({"a": []}), "a.18446744073709551615"),
    ] {
        assert_eq!(edited(stored, json!({path: 0}), Value::Null, Value::Null), None, "{path}");
    }
}

#[test]
fn an_edit_is_dropped_with_its_column_and_refused_under_a_cast() {
    let (key, update) = (r#"{"id":"7"}"#, event("u", "updateDescription", json!({"updatedFields": r#"{"a.b":1}"#})));
    check(json!({"key": ["_id"], "columns": ["_id", "ab"]}), &[(key, &update, r#"put 7 {"_id":7} keep the rest"#)]);
    check(json!({"key": ["_id"], "types": {"a": "string"}}), &[(key, &update, "E5003: the update has no `after`")]);
}
