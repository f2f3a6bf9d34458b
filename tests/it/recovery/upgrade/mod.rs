//! The current binary starts on data that a released version stored, and loses none of it.
//!
//! `format-N.json` is what the release of that format left in MongoDB and in its trigger topics at the end of `story`.
//! To record another, run this test with `VIEWKEEPER_RECORD_WITH` naming that release's binary.

use std::collections::BTreeMap;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use bson::{Bson, Document, doc};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::support::{Fixture, Record, Replica, block_on, eventually, repository, run, snapshot};

const FORMATS: [i32; 1] = [1];
/// Stands for the fixture's name.
const NAME: &str = "recorded";
const PIPELINE: &str = "
projections:
  - {name: person, topic: person, key: [id], deletes: soft}
  - {name: visit, topic: visit, key: [id]}
  - {name: pulse, topic: pulse, key: [at]}
  - {name: alarm, topic: alarm, key: [id]}
views:
  - {name: people, from: person, embed: [{as: visits, many: visit, match: {person: id}, value: id}]}
  - {name: visits, from: visit}
  - {name: pulses, from: pulse, fields: [id]}
  - {name: alarms, from: alarm, fields: [], embed: [{as: worst, one: alarm, match: {ward: ward}, sort: [-level], value: level}]}";
const SOURCES: [&str; 4] = ["person", "visit", "pulse", "alarm"];
const VIEWS: [&str; 4] = ["people", "visits", "pulses", "alarms"];

#[derive(Default, Serialize, Deserialize)]
struct Recording {
    topic_ids: Vec<String>,
    /// Canonical Extended JSON.
    collections: BTreeMap<String, Vec<Value>>,
    /// Each with its topic and partition, and its key and value in Base64.
    triggers: Vec<(String, i32, String, String)>,
}

/// A snapshot, a key update with a large value, two deletes, two bad records, two keys within a millisecond and an
/// enum.
fn changes() -> Vec<Record> {
    let person = |id, bio| Record::row("person", json!({"id": id, "bio": bio}));
    let half = |record: Record, name: &str, id: i64| Record {
        headers: [(format!("__debezium.{name}"), Some(json!({"id": id}).to_string()))].into(),
        ..record.committed(2)
    };
    let streamed = [
        half(Record::delete("person", 1), "newkey", 4),
        half(person(4, "__debezium_unavailable_value"), "oldkey", 1),
        Record::delete("person", 2).committed(3),
        Record::malformed("person", 3),
        Record::malformed("person", 5),
        visit(1),
        visit(2),
        Record::delete("visit", 1),
        typed("pulse", json!({"id": 1, "at": 1_000_001})),
        typed("pulse", json!({"id": 2, "at": 1_000_002})),
        typed("alarm", json!({"id": 1, "ward": 1, "level": "high", "at": 1_000_001})),
        typed("alarm", json!({"id": 2, "ward": 1, "level": "low", "at": 1_000_002})),
    ];
    snapshot(1, [person(1, "long"), person(2, "b"), person(3, "c")]).into_iter().chain(streamed).collect()
}

fn typed(topic: &str, row: Value) -> Record {
    let columns = json!([
        {"field": "at", "type": "int64", "name": "io.debezium.time.MicroTimestamp"},
        {"field": "level", "type": "string", "name": "io.debezium.data.Enum", "parameters": {"allowed": "low,high"}},
    ]);
    Record { key: None, ..Record::row(topic, row) }.with_schema(columns)
}

fn visit(id: i64) -> Record {
    Record::row("visit", json!({"id": id, "person": 4}))
}

fn send(fixture: &Fixture, records: Vec<Record>) {
    fixture.send(records.into_iter().map(|record| record.at(1_700_000_100_000)));
}

/// One bad record is skipped and one replaced. The last visit's trigger waits behind a pause.
fn story(fixture: &Fixture, binary: &str) {
    let command = |arguments: &[&str]| {
        let mut command = Command::new(binary);
        command.args(arguments).arg("-f").arg(fixture.pipeline_file()).envs(fixture.env.iter().cloned());
        command
    };
    let (replica, topic) = (Replica::spawn(&mut command(&["run"])), fixture.topic("person"));
    let await_halt = |offset: i64| {
        eventually("it halts", || {
            !fixture.mongo.find("_viewkeeper_checkpoints", doc! {"halt.offset": offset}).is_empty()
        })
    };
    await_halt(6);
    run(&mut command(&["offsets", "reset", "--topic", &topic, "--shift-by", "1", "--execute"])).success();
    await_halt(7);
    let fixed = fixture.write("fixed.json", r#"{"op":"u","after":{"id":5,"bio":"replaced"}}"#);
    run(&mut command(&["resume", "--topic", &topic, "--replace-value", fixed.to_str().unwrap()])).success();
    fixture.await_fresh(&VIEWS);
    run(&mut command(&["pause", "--view", "visits"])).success();
    fixture.await_stale("visits", "paused");
    send(fixture, vec![visit(3)]);
    fixture.await_fresh(&["people"]);
    replica.stop();
}

fn fixture() -> Fixture {
    let mut fixture = Fixture::new("upgrade").pausing();
    fixture.set_env("TRIGGER_TOPIC_PARTITIONS", "1");
    fixture.set_pipeline(PIPELINE);
    fixture.create_topics(&SOURCES, 1);
    send(&fixture, changes());
    fixture
}

fn topic_ids(fixture: &Fixture) -> Vec<String> {
    let described =
        fixture.kafka.tool(&["topics", "--describe", "--topic", &format!(".*{}.*", fixture.name)]).success();
    let id = |topic: String| {
        let (_, rest) = described.split_once(&format!("{topic}\tTopicId: ")).unwrap();
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(rest.split('\t').next().unwrap()).unwrap();
        format!("{:032x}", u128::from_be_bytes(bytes.try_into().unwrap()))
    };
    let topics =
        SOURCES.map(|name| fixture.topic(name)).into_iter().chain(VIEWS.map(|view| fixture.trigger_topic(view)));
    topics.map(id).collect()
}

fn record(binary: &str) {
    let fixture = fixture();
    story(&fixture, binary);
    let mut recording = Recording { topic_ids: topic_ids(&fixture), ..Recording::default() };
    for name in block_on(fixture.mongo.database.list_collection_names()).unwrap() {
        let documents = fixture.mongo.find(&name, doc! {}).into_iter();
        recording.collections.insert(name, documents.map(|it| Bson::from(it).into_canonical_extjson()).collect());
    }
    for record in VIEWS.iter().flat_map(|view| fixture.kafka.read_all(&fixture.trigger_topic(view))) {
        let [key, value] = [record.key, record.value].map(|bytes| BASE64_STANDARD.encode(bytes.unwrap()));
        recording.triggers.push((record.topic, record.partition.unwrap(), key, value));
    }
    let format = fixture.mongo.documents("_viewkeeper_pipelines")[0]["format"].take();
    let text =
        serde_json::to_string(&recording).unwrap().replace(&fixture.name, NAME).replace("{\"_id\"", "\n{\"_id\"");
    std::fs::write(repository(&format!("tests/it/recovery/upgrade/format-{format}.json")), text + "\n").unwrap();
}

/// Kafka gives every topic a new id, so the recording's are replaced.
fn restore(fixture: &Fixture, format: i32) {
    send(fixture, vec![visit(3)]);
    fixture.kafka.create_topics(&VIEWS.map(|view| fixture.trigger_topic(view)), 1, &[]);
    let text = std::fs::read_to_string(repository(&format!("tests/it/recovery/upgrade/format-{format}.json"))).unwrap();
    let recorded: Recording = serde_json::from_str(&text).unwrap();
    let ids = recorded.topic_ids.iter().zip(topic_ids(fixture));
    let text = ids.fold(text.replace(NAME, &fixture.name), |text, (old, new)| text.replace(old, &new));
    let recording: Recording = serde_json::from_str(&text).unwrap();
    for (name, documents) in recording.collections.into_iter().filter(|(_, documents)| !documents.is_empty()) {
        let document = |json: Value| -> Document { Bson::try_from(json).unwrap().as_document().unwrap().clone() };
        fixture.mongo.command(doc! {"insert": name, "documents": Vec::from_iter(documents.into_iter().map(document))});
    }
    fixture.kafka.send(recording.triggers.into_iter().map(|(topic, partition, key, value)| {
        Record::raw(&topic, BASE64_STANDARD.decode(key).unwrap(), BASE64_STANDARD.decode(value).unwrap()).on(partition)
    }));
}

#[test]
fn a_released_formats_data_opens_whole_and_complete() {
    if let Ok(binary) = std::env::var("VIEWKEEPER_RECORD_WITH") {
        record(&binary);
    }
    for format in FORMATS {
        let fixture = fixture();
        restore(&fixture, format);
        let topic = fixture.topic("person");
        // Retention has gone on since, which takes nothing from what was read whole.
        fixture.kafka.delete_records(&fixture.topic("visit"), 0, 4);
        let stored = || ["person", "visit", "people"].map(|collection| fixture.mongo.find(collection, doc! {}));
        let (before, people) = (stored(), fixture.mongo.documents("people"));
        assert_eq!(people[1], json!({"_id": 4, "id": 4, "bio": "long", "visits": [2, 3]}));
        assert_eq!(fixture.topic_status(&topic)["lag"], 0);

        let replica = fixture.start();
        fixture.await_up_to_date("people");
        assert_eq!(stored(), before);
        assert_eq!(fixture.mongo.ids("visits"), [2]);
        fixture.cli(&["resume", "--view", "visits"]).success();
        fixture.await_up_to_date("visits");
        assert_eq!(fixture.mongo.ids("visits"), [2, 3]);
        assert_eq!(fixture.marker("people")["skippedRows"], 1);
        fixture.await_documents("_viewkeeper_handoffs", json!([]));
        let complaints = Vec::from_iter(replica.logs().into_iter().filter(|line| line["code"].is_string()));
        assert!(complaints.iter().all(|line| line["topic"] == fixture.topic("pulse")), "{complaints:?}");

        // Its skip and its replacement hold.
        for replay in [&["offsets", "reset", "--to-earliest"][..], &["reload"]] {
            fixture.cli(&[replay, &["--topic", &topic, "--execute"]].concat()).success();
            fixture.await_up_to_date("people");
            assert_eq!(fixture.mongo.documents("people"), people);
        }
    }
}

#[test]
fn what_format_1_cut_short_or_ordered_as_text_is_mended() {
    let fixture = fixture();
    restore(&fixture, 1);
    let worst = |level| json!([{"_id": 1, "worst": level}, {"_id": 2, "worst": level}]);
    let ids = || Vec::from_iter(fixture.mongo.documents("pulses").into_iter().map(|pulse| pulse["id"].clone()));
    assert_eq!((json!(ids()), json!(fixture.mongo.documents("alarms"))), (json!([2]), worst("low")));

    let replica = fixture.start();
    fixture.await_up_to_date("pulses");
    fixture.await_up_to_date("alarms");
    assert_eq!((json!(ids()), json!(fixture.mongo.documents("alarms"))), (json!([1, 2]), worst("high")));

    // The alarms' times were not needed until now, and their records are gone.
    replica.stop();
    fixture.kafka.delete_records(&fixture.topic("alarm"), 0, 2);
    fixture.set_pipeline(&PIPELINE.replace("-level", "-at"));
    let replica = fixture.start();
    fixture.await_doubt(&replica, "alarms", "FD_RTVU_E2011");
}

#[test]
fn a_gap_that_was_passed_under_format_1_is_not_forgotten() {
    let fixture = fixture();
    restore(&fixture, 1);
    fixture.mongo.command(doc! {"update": "_viewkeeper_audit", "updates": [
        {"q": {"action": "skip"}, "u": {"$set": {"code": "FD_RTVU_E2003"}}},
    ]});
    fixture.kafka.delete_records(&fixture.topic("person"), 0, 7);
    let people = fixture.mongo.documents("people");
    let replica = fixture.start();
    fixture.await_doubt(&replica, "people", "FD_RTVU_E2006");
    assert_eq!(fixture.mongo.documents("people"), people);
}

#[test]
fn half_a_snapshot_that_format_1_read_is_still_half() {
    let fixture = fixture();
    restore(&fixture, 1);
    let rows = snapshot(9, [visit(2), visit(3), visit(4)]);
    send(&fixture, rows[..2].to_vec());
    let read = doc! {"q": {"stream": "visit"}, "u": {"$inc": {"offset": 2, "position": 2}}};
    fixture.mongo.command(doc! {"update": "_viewkeeper_checkpoints", "updates": [read]});
    let replica = fixture.start();
    fixture.await_doubt(&replica, "people", "FD_RTVU_E2009");
    send(&fixture, rows[2..].to_vec());
    fixture.await_up_to_date("people");
    assert_eq!(fixture.mongo.document("people", 4)["visits"], json!([2, 3, 4]));
}
