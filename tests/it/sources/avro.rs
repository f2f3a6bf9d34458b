//! Avro records written by the Java library, with schemas like those that Confluent's converter makes for Debezium.

use std::collections::HashMap;
use std::process::Command;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::registry::{PASSWORD, Registry, State};
use crate::support::{Fixture, Outcome, Record, repository, run_with_input, tool};

const KEY: u32 = 1;
const FIRST: u32 = 2;
const EVOLVED: u32 = 300;

fn record(name: &str, fields: Value) -> Value {
    let fields = fields.as_object().unwrap().iter().map(|(name, of)| json!({"name": name, "type": of}));
    json!({"type": "record", "name": name, "fields": fields.collect::<Vec<_>>()})
}

/// A schema after those that it refers to, which are the subjects `ref/0`, `ref/1` and so on.
fn schemas(id: u32) -> Vec<Value> {
    let envelope = |row| {
        let source = record("io.debezium.connector.postgresql.Source", json!({"lsn": ["null", "long"]}));
        record(
            "shop.Envelope",
            json!({"before": ["null", row], "after": ["null", "Value"], "source": source, "op": "string"}),
        )
    };
    let named = |plain, name| json!({"type": plain, "connect.name": format!("io.debezium.{name}")});
    let first = json!({
        "id": "int",
        "price": ["null", {"type": "bytes", "logicalType": "decimal", "precision": 10, "scale": 2}],
        "ratio": record("io.debezium.data.VariableScaleDecimal", json!({"scale": "int", "value": "bytes"})),
        "day": named("int", "time.Date"),
        "at": [named("long", "time.MicroTimestamp"), "null"],
        "doc": named("string", "data.Json"),
        "weight": "float",
        "photo": "bytes",
    });
    let evolved = json!({
        "id": "long",
        "photo": "bytes",
        "home": "geo.Address",
        "either": ["null", "string", {"type": "long", "logicalType": "timestamp-millis"}],
        "sizes": {"type": "map", "values": {"type": "array", "items": "double"}},
    });
    let country = json!({"type": "enum", "name": "Country", "namespace": "geo", "symbols": ["IT", "JP"]});
    let address = record("geo.Address", json!({"country": "Country", "former": ["null", "Address"]}));
    match id {
        KEY => vec![record("shop.Key", json!({"id": "int"}))],
        FIRST => vec![envelope(record("Value", first))],
        _ => vec![country, address, envelope(record("Value", evolved))],
    }
}

struct Bytes {
    keys: [Vec<u8>; 2],
    creates: [Vec<u8>; 2],
    evolved_update: Vec<u8>,
}

static BYTES: LazyLock<Bytes> = LazyLock::new(|| {
    let change =
        |op, row| json!({"before": null, "after": {"shop.Value": row}, "source": {"lsn": {"long": 7}}, "op": op});
    let create = |id| {
        change(
            "c",
            json!({
                "id": id, "price": {"bytes": "\u{ff}\u{6}"}, "ratio": {"scale": 1, "value": "\u{19}"}, "day": 19782,
                "at": {"long": -1}, "doc": r#"{"a.b": ["東京"]}"#, "weight": 1.1, "photo": "\u{0}\u{ff}",
            }),
        )
    };
    let update = change(
        "u",
        json!({
            "id": 1, "photo": "__debezium_unavailable_value", "either": {"long": 1000}, "sizes": {"b": [0.5], "a": []},
            "home": {"country": "JP", "former": {"geo.Address": {"country": "IT", "former": null}}},
        }),
    );
    let data =
        [(KEY, json!({"id": 1})), (KEY, json!({"id": 2})), (FIRST, create(1)), (FIRST, create(2)), (EVOLVED, update)];
    let line = |(id, datum): &(u32, Value)| {
        schemas(*id).iter().chain([datum]).map(Value::to_string).collect::<Vec<_>>().join("\t")
    };
    let mut java = Command::new(super::java());
    java.arg("-cp").arg(tool("avro").join("*")).arg(repository("tests/it/sources/Encode.java"));
    let output = run_with_input(&mut java, data.each_ref().map(line).join("\n").as_bytes()).success();
    let mut framed = data
        .iter()
        .zip(output.lines())
        .map(|((id, _), datum)| [&[0], &id.to_be_bytes()[..], &BASE64_STANDARD.decode(datum).unwrap()].concat());
    let mut next = || framed.next().unwrap();
    Bytes { keys: [next(), next()], creates: [next(), next()], evolved_update: next() }
});

fn setup(settings: &str) -> (Fixture, Registry) {
    let mut answers = HashMap::new();
    for id in [KEY, FIRST, EVOLVED] {
        let all = schemas(id);
        for (place, schema) in all.iter().enumerate() {
            let earlier =
                place.checked_sub(1).map(|n| json!({"name": "any", "subject": format!("ref/{n}"), "version": 3}));
            let last = place + 1 == all.len();
            let path = if last { format!("/schemas/ids/{id}") } else { format!("/subjects/ref%2F{place}/versions/3") };
            answers.insert(path, json!({"schema": schema.to_string(), "references": Vec::from_iter(earlier)}));
        }
    }
    let registry = Registry::start(answers);
    let mut fixture = Fixture::new("avro");
    fixture.set_pipeline(&format!(
        "projections: [{{name: item, topic: item, key: [id], {settings}}}]\nviews: [{{name: items, from: item}}]"
    ));
    registry.configure(&mut fixture);
    (fixture, registry)
}

fn preview(fixture: &Fixture, key: &[u8], value: &[u8]) -> Outcome {
    let (key, value) = (BASE64_STANDARD.encode(key), BASE64_STANDARD.encode(value));
    fixture.write(
        "events.jsonl",
        json!({"topic": fixture.topic("item"), "keyBase64": key, "valueBase64": value}).to_string(),
    );
    fixture.cli(&["preview", "--events", "events.jsonl", "--view", "items"])
}

#[test]
fn schemas_evolve_and_a_registry_outage_is_waited_out() {
    let (fixture, registry) = setup("encoding: avro");
    let Bytes { keys, creates, evolved_update } = &*BYTES;
    fixture.create_topics(&["item"], 1);
    fixture.send([0, 1].map(|n| Record::raw("item", &*keys[n], &*creates[n])));
    let replica = fixture.start();
    let photo = json!({"$binary": {"base64": "AP8=", "subType": "00"}});
    let first = |id| {
        json!({
            "_id": id, "id": id, "price": {"$numberDecimal": "-2.50"}, "ratio": {"$numberDecimal": "2.5"},
            "day": {"$date": "2024-02-29T00:00:00Z"}, "at": {"$date": {"$numberLong": "-1"}},
            "doc": {"a.b": ["東京"]}, "weight": 1.1, "photo": photo,
        })
    };
    fixture.await_documents("items", json!([first(1), first(2)]));

    registry.set(State::HangsUp);
    let tombstone = Record { value: None, ..Record::raw("item", &*keys[1], "") };
    fixture.send([Record::raw("item", &*keys[0], &**evolved_update), tombstone]);
    replica.await_log("FD_RTVU_E5010");
    replica.await_metric("viewkeeper_dependency_up", &[("dependency", "schema-registry")], 0.0);
    assert_eq!(replica.get("/-/healthz").0, 200);
    assert_eq!(fixture.mongo.documents("items"), [first(1), first(2)]);

    registry.set(State::Up);
    let home = json!({"country": "JP", "former": {"country": "IT", "former": null}});
    let (either, sizes) = (json!({"$date": "1970-01-01T00:00:01Z"}), json!({"a": [], "b": [0.5]}));
    fixture.await_documents(
        "items",
        json!([{"_id": 1, "id": 1, "photo": photo, "home": home, "either": either, "sizes": sizes}]),
    );
    replica.await_metric("viewkeeper_dependency_up", &[("dependency", "schema-registry")], 1.0);
    assert!(!replica.log_text().contains(PASSWORD));
}

#[test]
fn each_fault_of_a_record_or_the_registry_has_its_own_code() {
    let (key, value) = (br#"{"id":1}"#, &BYTES.creates[0]);
    let (mut fixture, registry) = setup("encoding: avro, keyEncoding: json");
    assert_eq!(preview(&fixture, key, value).json()["weight"], 1.1);
    preview(&fixture, &BYTES.keys[0], value).failure("E5009");
    for length in [5, 6, value.len() / 2, value.len() - 1] {
        preview(&fixture, key, &value[..length]).failure("E5002");
    }
    preview(&fixture, key, &[value, &[0][..]].concat()).failure("E5002");
    preview(&fixture, key, &[0, 0, 0, 0, 99, 2]).failure("E5011");
    assert!(preview(&setup("").0, key, value).failure("E5009").contains("encoding: avro"));

    registry.set(State::Unrouted);
    preview(&fixture, key, value).failure("E5010");
    registry.set(State::Up);
    fixture.set_env("SCHEMA_REGISTRY_PASSWORD", "wrong");
    assert!(preview(&fixture, key, value).failure("E0007").contains("SCHEMA_REGISTRY_PASSWORD"));
    fixture.set_env("SCHEMA_REGISTRY_CA_FILE", "");
    assert!(preview(&fixture, key, value).failure("E0007").contains("certificate"));
}
