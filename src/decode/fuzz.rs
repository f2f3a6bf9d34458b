//! Checks the decoder's invariants on arbitrary bytes. Both `cargo fuzz` and the seeded tests call it.

use std::sync::LazyLock;

use bson::Document;
use futures::FutureExt;
use serde_json::json;

use super::wire::registered::Schema;
use super::{Decoder, Event, Kind, Unchanged, edit};
use crate::base::error::{Action, VARIABLE_INVALID};
use crate::base::value::Key;
use crate::decode::registry::{FetchedSchema, SchemaId};
use crate::kafka::Message;
use crate::pipeline::Projection;

/// Schema 1 of the fuzzer's registry.
const AVRO: &str = r#"{"type": "record", "name": "Row", "fields": [
    {"name": "id", "type": "long"},
    {"name": "a", "type": ["null", "string", {"type": "bytes", "logicalType": "decimal", "scale": 2}]},
    {"name": "b", "type": {"type": "array", "items": {"type": "map", "values": "float"}}},
    {"name": "c", "type": ["null", "Row"]}]}"#;

/// Schema 2. Schema 3 is Protobuf.
const JSON: &str = r#"{"type": "object", "properties": {
    "id": {"type": "integer", "connect.type": "int64"},
    "a": {"type": "object", "title": "io.debezium.time.StructuredTimestamp"},
    "b": {"oneOf": [{"type": "null"}, {"type": "array", "items": {"type": "string", "connect.type": "bytes"}}]}}}"#;

static PROJECTIONS: LazyLock<Vec<Projection>> = LazyLock::new(|| {
    let casts = json!({
        "a": "decimal(2)", "b": "timestamp(us)", "c": "json", "d": "string", "e": "date or null", "f": "long",
        "g": "decimal", "h": "bool", "i": "time(ns)", "j": "bits", "k": "double",
    });
    let mut all = Vec::new();
    for format in ["debezium", "debezium-flat", "golden-gate", "basic"] {
        for (key, types) in [(json!(["id"]), json!({})), (json!(["id"]), casts.clone()), (json!(["_id"]), json!({}))] {
            all.push(json!({"name": "t", "topic": "t", "key": key, "format": format, "types": types}));
        }
    }
    all.push(json!({"name": "t", "topic": "t", "key": ["id"], "format": "basic", "encoding": "avro"}));
    for format in ["debezium", "debezium-flat", "golden-gate"] {
        all.push(json!({
            "name": "t", "topic": "t", "key": ["id"], "format": format, "columns": ["id", "a"], "updates": "partial",
            "onEnvelope": "store",
        }));
    }
    serde_json::from_value(all.into()).unwrap()
});

/// The input is a key, a value and a header, one per line. The header serves as a key update's and as a schema id.
/// Returns how many of the test projections decode a change from it.
pub fn decode(input: &[u8]) -> usize {
    let mut lines = input.splitn(3, |&byte| byte == b'\n').map(<[u8]>::to_vec);
    let (key, value, header) = (lines.next(), lines.next(), lines.next().unwrap_or_default());
    let names = ["__debezium.oldkey", "__debezium.newkey", "__value_schema_id", "apicurio.value.globalId"];
    let count = match header.first() {
        None => 0,
        Some(2) => 4,
        Some(_) => 3,
    };
    let headers = names[..count].iter().map(|name| (name.to_string(), header.clone())).collect();
    let message = Message { key, value, headers };

    static SHARED: LazyLock<Decoder> = LazyLock::new(|| {
        let decoder = Decoder::default();
        for (id, kind, text) in [(1, "AVRO", AVRO), (2, "JSON", JSON), (3, "PROTOBUF", "")] {
            decoder.unpacker.registered.insert(SchemaId::Number(id), parse(kind, text).unwrap());
        }
        decoder
    });
    // A registry's answer is input too.
    let _ = ["AVRO", "JSON"].map(|kind| parse(kind, &String::from_utf8_lossy(input)));
    PROJECTIONS.iter().filter(|projection| check(SHARED.clone(), projection, &message)).count()
}

fn parse(kind: &str, text: &str) -> crate::base::error::Result<Schema> {
    Schema::parse(&FetchedSchema { kind: kind.to_owned(), schema: text.to_owned(), references: vec![AVRO.to_owned()] })
}

fn check(mut decoder: Decoder, projection: &Projection, message: &Message) -> bool {
    let mut decode = || decoder.decode(projection, message).now_or_never().expect("there is no registry to wait for");
    let outcome = decode();
    // As text, since NaN equals nothing.
    assert_eq!(format!("{:?}", decode()), format!("{outcome:?}"), "a cached schema changed the outcome");
    if let Err(error) = &outcome {
        assert!(error.code.action == Action::Halt || error.is(VARIABLE_INVALID), "{error}");
    }
    let Ok(Event::Changes(changes)) = outcome else { return false };
    let stored = bson::rawdoc! {"a": {"b": [1, {"c": 2}], "c.d": 3}, "b": [[], 4]};
    for change in changes {
        let Kind::Upsert { columns, unchanged } = &change.kind else { continue };
        if let Unchanged::Edited(edits) = unchanged
            && let Some(edited) = edit::apply(&stored, edits)
        {
            Document::try_from(edited.as_ref()).expect("it is well-formed");
        }
        let row = Document::try_from(columns.as_ref()).expect("the row is well-formed");
        assert_eq!(row.len(), columns.iter().count(), "a column came twice");
        assert_eq!(Key::of(columns, &projection.key).as_ref(), Some(&change.key));
    }
    true
}
