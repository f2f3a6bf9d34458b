//! Other tools' envelopes and framings halt with an error that names them, and tables that resemble them do not.

use serde_json::{Value, json};

use super::formats::{ID, check};
use super::{decode, describe, message, projection};
use crate::kafka::Message;

/// Each envelope has the key column at its top level, as a row would.
fn envelopes() -> Vec<(Value, &'static str)> {
    let (row, time) = (json!({"id": "1", "name": "tern"}), "2026-01-31 08:00:00.000000");
    let event = json!({"specversion": "1.0", "id": "1", "source": "/shop", "type": "change", "data": {"after": row}});
    vec![
        (json!({"id": "1", "op": "d", "before": row, "after": null, "source": {"db": "a"}}), "`format: debezium`"),
        (json!({"id": "1", "table": "A.B", "op_type": "I", "pos": "01", "after": row}), "`format: golden-gate`"),
        (json!({"id": "1", "table": "A.B", "op_type": "D", "op_ts": time, "pos": "01"}), "GoldenGate's row format"),
        (json!({"id": "1", "table": "A.B.C", "op_type": "R", "scn": "5", "op_ts": null}), "Confluent's Oracle"),
        (json!({"id": "1", "data": [row], "database": "a", "table": "b", "isDdl": false, "type": "DELETE"}), "Canal"),
        (json!({"id": "1", "database": "a", "table": "b", "type": "delete", "ts": 5, "data": row}), "Maxwell"),
        (event, "CloudEvents"),
        (json!({"id": "1", "specversion": "1.0", "iodebeziumop": "c", "data": "AAE="}), "CloudEvents"),
        (json!({"id": "1", "operationType": "delete", "ns": {"db": "a"}, "documentKey": {"_id": 1}}), "change stream"),
        (json!({"id": "1", "data": row, "metadata": {"record-type": "data", "operation": "delete"}}), "AWS DMS"),
        (json!({"id": "1", "action": "D", "table": "b", "identity": [{"name": "id", "value": "1"}]}), "wal2json"),
    ]
}

fn outcome(settings: Value, value: &Value) -> String {
    describe(decode(&projection(settings), &message(r#"{"id":"1"}"#, &value.to_string())))
}

#[test]
fn an_envelope_is_named_under_every_format_but_its_own() {
    for (envelope, name) in envelopes() {
        for format in ["basic", "debezium-flat", "debezium", "golden-gate"] {
            for value in [&envelope, &json!({"payload": envelope})] {
                let found = outcome(json!({"format": format}), value);
                let is_own = name == format!("`format: {format}`");
                assert_eq!(found.starts_with('E') && found.contains(name), !is_own, "{value} as {format}: {found}");
            }
        }
        let stored = outcome(json!({"format": "basic", "onEnvelope": "store"}), &envelope);
        assert_eq!(stored, format!(r#"put "1" {envelope}"#));
    }
    let apicurio = json!({"schemaId": 4, "payload": {"id": "1"}});
    assert!(outcome(json!({"format": "basic"}), &apicurio).contains("ExtJsonConverter"));
    let changefeed = outcome(json!({"format": "basic"}), &json!({"after": {"id": "1"}, "updated": "17.0"}));
    assert!(changefeed.starts_with("E5014") && changefeed.contains("bare rows"), "{changefeed}");
}

#[test]
fn a_table_with_some_of_those_names_is_a_table() {
    for row in [
        json!({"id": "1", "op": "u", "before": {"id": "1"}, "after": {"id": "1"}, "source": "web"}),
        json!({"id": "1", "op": "merge", "before": null, "after": null, "source": {}}),
        json!({"id": "1", "op_type": "U", "table": "a", "op_ts": "2026-01-31"}),
        json!({"id": "1", "database": "a", "table": "b", "type": "insert", "ts": 5, "data": "{}"}),
        json!({"id": "1", "specversion": "1.0", "source": "/a", "type": "b", "data": "{}"}),
        json!({"id": "1", "operationType": "insert", "ns": "a"}),
        json!({"id": "1", "data": {"id": "1"}, "metadata": {"operation": "delete"}}),
        json!({"id": "1", "action": "U", "table": "a", "columns": "name"}),
        json!({"id": "1", "schemaId": 4, "payload": {}}),
        json!({"id": "1", "limit": {"value": 1, "set": true}}),
        json!({"id": "1", "place": {"long": 9.5}, "tuning": {"string": "E", "fret": 2}}),
        json!({"id": "1", "a": {"string": "E"}, "b": {"k": 1}}),
        json!({"id": "1", "hosts": {"example.org": 1}}),
    ] {
        assert_eq!(outcome(json!({"format": "basic"}), &row), format!(r#"put "1" {row}"#));
    }
}

#[test]
fn values_in_wrappers_are_named() {
    let cell = |value| json!({"value": value, "set": true});
    for (row, name) in [
        (json!({"id": cell("1"), "a": null, "b": cell("x")}), "PGCompatible"),
        (json!({"id": "1", "a": {"string": "x"}, "b": null, "c": {"geo.Place": {}}}), "Avro's JSON encoding"),
        (json!({"shop.item.Value": {"id": "1"}}), "Avro's JSON encoding"),
    ] {
        for (format, value) in [
            ("debezium-flat", row.clone()),
            ("debezium", json!({"op": "c", "after": row})),
            ("debezium", json!({"op": "d", "before": row})),
        ] {
            let found = outcome(json!({"format": format}), &value);
            assert!(found.starts_with("E5014") && found.contains(name), "{value}: {found}");
        }
    }
    let row = json!({"id": "1", "a": {"string": "x"}});
    assert_eq!(outcome(json!({"format": "basic", "onEnvelope": "store"}), &row), format!(r#"put "1" {row}"#));
}

#[test]
fn json_is_read_in_confluents_framing_and_other_framings_are_named() {
    check(
        json!({"format": "basic"}),
        &[
            ("\0\0\0\0\x06{\"id\":1}", "\0\0\0\0\x07{\"a\":2}", r#"put 1 {"a":2,"id":1}"#),
            ("\0\0\0\0\x06\"k\"", "", r#"delete "k""#),
            ("\0\0\0\0\x062", "", "E5009: the key is not JSON"),
            (ID, "\0\0\0\0\x07\0\x08\x01\x12\x02hi", "E5015: the value looks like Protobuf"),
            (ID, "\x08\x01\x12\x02hi", "E5015: the value looks like Protobuf"),
            (ID, "\x08\x01\x12\x03hi", "E5002"),
        ],
    );
    for encoding in ["json", "avro"] {
        let settings = json!({"format": "basic", "encoding": encoding});
        check(settings.clone(), &[("", "\0\0\0\0\0\0\0\0\x07\x02", "E5015: the value has Apicurio's framing")]);
        let headers = vec![("apicurio.value.globalId".to_owned(), 7_u64.to_be_bytes().into())];
        let found =
            describe(decode(&projection(settings), &Message { headers, ..message("", "\0\x02\x02\x02a\x02c") }));
        assert!(found.starts_with("E5015") && found.contains("headers.enabled=false"), "{found}");
    }
}
