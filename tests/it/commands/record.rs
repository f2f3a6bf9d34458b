//! `record` on a real Kafka, and `test` on what it printed. What it hides is tested beside its code.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::sources::registry::Registry;
use crate::support::{Fixture, Record, run, viewkeeper};

/// A record's topic, partition, offset and timestamp.
fn place(line: &Value) -> Value {
    let topic = line["topic"].as_str().unwrap().rsplit('.').next();
    json!([topic, line["partition"], line["offset"], line["timestamp"]])
}

#[test]
fn a_recording_has_what_a_consumer_reads_and_becomes_a_case() {
    let mut fixture = Fixture::new("record");
    let pattern = format!("'{}[.]note_p.'", fixture.name);
    fixture.set_pipeline(&format!(
        "projections:\n- {{name: item, topic: item, key: [id], format: basic}}\n\
         - {{name: note, topicPattern: {pattern}, key: [sku], format: basic, encoding: avro, omit: [pin]}}\n\
         views:\n- {{name: v, from: item, embed: [{{as: notes, many: note, match: {{sku: id}}, value: sku}}]}}"
    ));
    let record =
        |fields: Value| json!({"schema": json!({"type": "record", "name": "R", "fields": fields}).to_string()});
    let (sku, pin) = (json!({"name": "sku", "type": "int"}), json!({"name": "pin", "type": "string"}));
    let answers = [(1, record(json!([sku]))), (2, record(json!([sku, pin])))];
    Registry::start(HashMap::from(answers.map(|(id, it)| (format!("/schemas/ids/{id}"), it)))).configure(&mut fixture);
    fixture.set_env("MONGODB_URL", "");
    fixture.create_topics(&["item", "note_p1", "unrelated"], 2);

    let start = crate::support::now_ms();
    let item = |id: i64, name: &str| Record::raw("item", id.to_string(), json!({"id": id, "name": name}).to_string());
    let mut note = Record::raw("note_p1", *b"\0\0\0\0\x01\x02", *b"\0\0\0\0\x02\x02\x08hush").on(0).at(start);
    note.headers.insert("trace".to_owned(), Some("hush".to_owned()));
    let mut first = item(1, "earlier").on(1).at(start + 1);
    first.headers.insert("trace".to_owned(), Some("a\0b".to_owned()));
    let tombstone = Record::tombstone("item", &json!(2)).on(0).at(start + 3);
    // Only the timestamps say that partition 0 has the later change of row 1.
    let items = [item(9, "trimmed").on(0), item(2, "deleted").on(0).at(start), item(1, "later").on(0).at(start + 2)];
    fixture.send(items.into_iter().chain([first, tombstone, note, Record::row("unrelated", json!({"id": 1}))]));
    fixture.kafka.delete_records(&fixture.topic("item"), 0, 1);
    let producer = fixture.kafka.producer(&[("transactional.id", &fixture.name)]);
    producer.init_transactions();
    producer.send_aborted(fixture.addressed([item(3, "aborted").on(1)]));
    producer.send_committed(fixture.addressed([item(4, "committed").on(1).at(start + 4)]));
    producer.send_uncommitted(fixture.addressed([item(5, "open").on(1)]));

    let raw = fixture.cli(&["record", "--raw"]);
    for note in ["Kafka has deleted the first records", "still open", "recorded 6 records of 2 topics"] {
        assert!(raw.stderr.contains(note), "{raw:?}");
    }
    let (schemas, lines): (Vec<_>, Vec<_>) = raw.json_lines().into_iter().partition(|line| line["topic"].is_null());
    let places = json!([
        ["item", 0, 1, start],
        ["item", 0, 2, start + 2],
        ["item", 0, 3, start + 3],
        ["item", 1, 0, start + 1],
        ["item", 1, 3, start + 4],
        ["note_p1", 0, 0, start],
    ]);
    assert_eq!((schemas.len(), Value::from_iter(lines.iter().map(place))), (2, places));
    assert_eq!(json!([lines[2]["value"], lines[3]["headersBase64"]]), json!([null, {"trace": "YQBi"}]));
    assert_eq!(json!([lines[5]["keyBase64"], lines[5]["valueBase64"]]), json!(["AAAAAAEC", "AAAAAAICCGh1c2g="]));
    assert_eq!(fixture.kafka.group(&fixture.name), ("Dead".to_owned(), 0));

    let runbook = |line| fixture.runbook(&[("VIEW", "v"), ("TABLE", "item")], line).success();
    runbook("mkdir -p cases/recorded");
    runbook("viewkeeper record -f pipeline.yaml --view $VIEW > cases/recorded/events.jsonl");
    runbook("viewkeeper test -f pipeline.yaml cases --update");
    runbook("viewkeeper test -f pipeline.yaml cases");
    runbook("viewkeeper schema > pipeline.schema.json");
    runbook("viewkeeper init --events cases/recorded/events.jsonl --root $TABLE > draft.yaml");
    let folder = fixture.pipeline_file().with_file_name("cases");
    let read = |name| std::fs::read_to_string(folder.join("recorded").join(name)).unwrap();
    let documents = json!([
        {"_id": 1, "id": 1, "name": "later", "notes": [1]}, {"_id": 4, "id": 4, "name": "committed", "notes": []},
    ]);
    assert_eq!(read("expected/v.json").parse::<Value>().unwrap(), documents);
    let events = read("events.jsonl");
    assert!(events.contains("\"AAAAAAICAA==\"") && !events.contains("hush"), "{events}");

    // A line added by hand follows the recorded ones. Neither command has a registry.
    let added = json!({"topic": fixture.topic("item"), "key": "4", "value": {"id": 4, "name": "edited"}});
    let file = fixture.write("cases/recorded/events.jsonl", format!("{events}{added}"));
    let offline =
        |arguments: &[&str], path| run(viewkeeper().args(arguments).arg(path).arg("-f").arg(fixture.pipeline_file()));
    assert_eq!(offline(&["preview", "--view", "v", "--events"], &file).documents()[1]["name"], "edited");
    assert!(offline(&["test"], &folder).stdout.contains(r#"name: expected "committed", got "edited""#));
}
