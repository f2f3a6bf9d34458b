//! `status`, `pause`, `resume` and `offsets reset`: while the service runs, and while it crash-loops.

use serde_json::{Value, json};

use crate::recovery::halts::send_a_bad_record;
use crate::support::{Fixture, Record, Replica, eventually_equal, item, items, note, now_ms};

const MALFORMED: &str = "FD_RTVU_E5002";
const REFUSED: &str = "FD_RTVU_E0006";
const FIXED: &str = r#"{"op":"u","after":{"id":3,"name":"fixed"}}"#;

/// A service that has met the bad record: paused and running, or crashed.
fn halted(pausing: bool) -> (Fixture, Option<Replica>) {
    let fixture = Fixture::new("operate").with_items(1);
    let fixture = if pausing { fixture.pausing() } else { fixture };
    send_a_bad_record(&fixture);
    let replica = fixture.start();
    replica.await_log(MALFORMED);
    if !pausing {
        assert_eq!(replica.exit_code(), Some(1));
    }
    fixture.await_halt(&fixture.topic("item"), MALFORMED);
    (fixture, pausing.then_some(replica))
}

fn inspect_and_replace(pausing: bool) {
    let (fixture, replica) = halted(pausing);
    let topic = fixture.topic("item");
    let variables = [("TOPIC", topic.as_str())];
    let status = fixture.topic_status(&topic);
    let halt = &status["halt"];
    assert_eq!(json!([status["state"], status["lag"], halt["partition"], halt["offset"]]), json!(["halted", 2, 0, 2]));
    let table = fixture.runbook(&[], "viewkeeper status -f pipeline.yaml").success();
    for part in [&topic, "item_view", MALFORMED, halt["hint"].as_str().unwrap(), "viewkeeper status"] {
        assert!(table.contains(part), "no {part} in:\n{table}");
    }
    assert!(halt["next"].as_str().unwrap().contains(&topic), "{halt}");
    assert!(fixture.runbook(&[("CODE", MALFORMED)], "viewkeeper explain $CODE").success().contains("malformed"));

    let bad = Record::malformed("item", 3);
    let shown = fixture.runbook(&variables, "viewkeeper status -f pipeline.yaml --topic $TOPIC --record").json();
    let bytes = |text: &Value| text.as_str().map(|text| text.as_bytes().to_vec());
    assert_eq!(
        (&shown["topic"], bytes(&shown["key"]), bytes(&shown["value"])),
        (&json!(topic), bad.key, bad.value.clone())
    );

    let replace = "viewkeeper resume -f pipeline.yaml --topic $TOPIC --replace-value fixed.json";
    fixture.write("fixed.json", "{still broken");
    fixture.runbook(&variables, replace).failure("FD_RTVU_E");
    assert!(fixture.audit().is_empty());

    // A later record of the same row must win over the replacement.
    fixture.send([Record::row("item", json!({"id": 3, "name": "__debezium_unavailable_value", "later": true}))]);
    fixture.write("fixed.json", FIXED);
    let before = now_ms();
    fixture.runbook(&variables, replace).success();
    let replica = replica.unwrap_or_else(|| fixture.start());
    fixture.await_fresh(&["item_view"]);
    assert_eq!(fixture.mongo.ids("item_view"), [1, 2, 3, 4]);
    assert_eq!(fixture.mongo.document("item_view", 3), json!({"_id": 3, "id": 3, "name": "fixed", "later": true}));
    replica.await_route("/-/check-up", 200);

    assert_eq!(fixture.audit_summary(), ["replace 0 2..3"]);
    let entry = fixture.audit().remove(0);
    assert_eq!(entry.get_str("topic").unwrap(), topic);
    assert!(entry.get_datetime("at").unwrap().timestamp_millis() >= before);
    assert_eq!(entry.get_document("record").unwrap().get_binary_generic("value").ok(), bad.value.as_ref());
    assert_eq!(entry.get_binary_generic("replacement").unwrap(), FIXED.as_bytes());
}

#[test]
fn a_record_is_inspected_and_replaced_while_paused() {
    inspect_and_replace(true);
}

#[test]
fn a_record_is_inspected_and_replaced_while_crash_looping() {
    inspect_and_replace(false);
}

#[test]
fn the_printed_record_serves_as_its_replacement_once_its_value_is_mended() {
    let fixture = Fixture::new("mended").pausing();
    fixture.set_pipeline("projections: [{name: item, topic: item, key: [id], format: basic}]");
    fixture.create_topics(&["item"], 1);
    fixture.send([Record::malformed("item", 3)]);
    let (_replica, topic) = (fixture.start(), fixture.topic("item"));
    fixture.await_halt(&topic, MALFORMED);
    let mut line = fixture.cli(&["status", "--topic", &topic, "--record"]).json();
    line["value"] = json!({"id": 3, "name": "mended"});
    let replace = |line: &Value| {
        fixture.write("fixed.json", format!("{line:#}"));
        fixture.cli(&["resume", "--topic", &topic, "--replace-value", "fixed.json"])
    };
    let mut rekeyed = line.clone();
    rekeyed["key"] = json!({"id": 4});
    assert!(replace(&rekeyed).failure("FD_RTVU_E0006").contains("another key"));
    replace(&line).success();
    fixture.await_ids("item", [3]);
    let row = fixture.mongo.document("item", 3);
    assert_eq!(json!([row["name"], row["topic"]]), json!(["mended", null]));
}

fn skip(pausing: bool) {
    let (fixture, replica) = halted(pausing);
    let topic = fixture.topic("item");
    let variables = [("TOPIC", topic.as_str()), ("PARTITION", "0")];
    let dry_run = "viewkeeper offsets reset -f pipeline.yaml --topic $TOPIC --partition $PARTITION --shift-by 1";
    assert!(fixture.runbook(&variables, dry_run).success().contains("--execute"));
    match &replica {
        Some(_) => fixture.await_fresh(&["note_view"]),
        None => assert_eq!(fixture.start().exit_code(), Some(1)),
    }
    assert!(fixture.audit().is_empty());
    assert_eq!(fixture.mongo.ids("item"), [1, 2]);

    let execute =
        "viewkeeper offsets reset -f pipeline.yaml --topic $TOPIC --partition $PARTITION --shift-by 1 --execute";
    fixture.runbook(&variables, execute).success();
    let _replica = replica.unwrap_or_else(|| fixture.start());
    fixture.await_ids("item_view", [1, 2, 4]);
    fixture.await_state(&topic, "running");
    assert_eq!(fixture.audit_summary(), ["skip 0 2..3"]);
    let record = fixture.audit()[0].get_document("record").unwrap().clone();
    let bytes = |field| record.get_binary_generic(field).ok().cloned();
    let bad = Record::malformed("item", 3);
    assert_eq!((bytes("key"), bytes("value")), (bad.key, bad.value));
}

#[test]
fn a_record_is_skipped_while_paused() {
    skip(true);
}

#[test]
fn a_record_is_skipped_while_crash_looping() {
    skip(false);
}

#[test]
fn every_way_to_name_an_offset() {
    let fixture = Fixture::new("offsets").with_items(1);
    let (replica, topic) = (fixture.start(), fixture.topic("item"));
    fixture.send([item(0).at(1_767_225_600_000)]);
    fixture.await_ids("item_view", [0]);
    fixture.cli(&["pause", "--topic", &topic]).success();
    replica.await_metric("viewkeeper_topic_paused", &[("topic", &topic)], 1.0);
    fixture.await_fresh(&["note_view"]);
    // Item N is at offset N, and N minutes into 2026.
    fixture.send((1..10).map(|id| item(id).at(1_767_225_600_000 + id * 60_000)));

    let reset = |target: &[&str], offset: i64| {
        fixture.cli(&[&["offsets", "reset", "--topic", &topic, "--execute"], target].concat()).success();
        eventually_equal("the checkpoint", offset, || fixture.topic_status(&topic)["partitions"][0]["offset"].take());
    };
    reset(&["--to-offset", "3"], 3);
    reset(&["--shift-by", "2"], 5);
    reset(&["--to-datetime", "2026-01-01T00:06:30Z"], 7);
    reset(&["--to-latest"], 10);
    // As with Kafka's tool, an offset beyond the log means its end.
    reset(&["--to-offset", "99"], 10);
    assert_eq!(fixture.audit_summary(), ["skip 0 1..3", "skip 0 3..5", "skip 0 5..7", "skip 0 7..10"]);
    assert_eq!(fixture.topic_status(&topic)["state"], "paused");
    fixture.cli(&["resume", "--topic", &topic]).success();
    fixture.send([item(10)]);
    fixture.await_ids("item_view", [0, 10]);

    // Going back does not apply what was passed.
    for back in [&["--shift-by", "-3"][..], &["--to-earliest"]] {
        fixture.cli(&[&["offsets", "reset", "--topic", &topic, "--execute"], back].concat()).success();
        fixture.await_up_to_date("item_view");
        assert_eq!(fixture.mongo.ids("item_view"), [0, 10]);
    }
    let rewinds = fixture.audit().iter().filter(|entry| entry.get_str("action").unwrap() == "rewind").count();
    assert_eq!(rewinds, 2);
    fixture
        .runbook(&[("TOPIC", &topic)], "viewkeeper reload -f pipeline.yaml --topic $TOPIC --with-skipped --execute")
        .success();
    fixture.await_ids("item_view", 0..=10);
    eventually_equal("the skipped rows", 0, || fixture.topic_status(&topic)["skippedRows"].take());
}

#[test]
fn an_operators_pause_outlasts_a_restart() {
    let fixture = Fixture::new("hold").with_items(2);
    let (topic, triggers) = (fixture.topic("item"), fixture.trigger_topic("note_view"));
    let variables = [("TOPIC", topic.as_str()), ("VIEW", "note_view")];
    let replica = fixture.start();
    fixture.send([item(1), note(1)]);
    fixture.await_fresh(&["item_view", "note_view"]);
    fixture.runbook(&variables, "viewkeeper pause -f pipeline.yaml --topic $TOPIC").success();
    fixture.runbook(&variables, "viewkeeper pause -f pipeline.yaml --view $VIEW").success();
    replica.await_route("/-/check-up", 503);
    replica.stop();

    fixture.send(items(2..=5).into_iter().chain([note(2)]));
    let replica = fixture.start();
    fixture.await_ids("note", [1, 2]);
    replica.await_metric("viewkeeper_consumer_lag", &[("topic", &triggers)], 1.0);
    replica.await_metric("viewkeeper_consumer_lag", &[("topic", &topic)], 4.0);
    for (paused, view) in [(&topic, "item_view"), (&triggers, "note_view")] {
        fixture.await_state(paused, "paused");
        fixture.await_stale(view, "paused");
        assert_eq!(fixture.mongo.ids(view), [1]);
    }

    fixture.runbook(&variables, "viewkeeper resume -f pipeline.yaml --view $VIEW").success();
    fixture.await_ids("note_view", [1, 2]);
    assert_eq!(fixture.mongo.ids("item"), [1]);
    fixture.runbook(&variables, "viewkeeper resume -f pipeline.yaml --topic $TOPIC").success();
    fixture.await_ids("item_view", 1..=5);
    replica.await_route("/-/check-up", 200);
}

#[test]
fn pausing_a_bad_topic_ends_a_crash_loop() {
    let (fixture, _) = halted(false);
    fixture.cli(&["pause", "--topic", &fixture.topic("item")]).success();
    let replica = fixture.start();
    fixture.send([note(1)]);
    fixture.await_ids("note_view", [1]);
    fixture.await_fresh(&["note_view"]);
    replica.stop();
}

#[test]
fn a_request_that_makes_no_sense_changes_nothing() {
    let fixture = Fixture::new("refused").with_items(1);
    let (_replica, topic) = (fixture.start(), fixture.topic("item"));
    fixture.send(items(1..=3));
    fixture.await_ids("item_view", 1..=3);
    fixture.write("fixed.json", FIXED);
    let requests: [&[&str]; 6] = [
        &["pause", "--topic", "nothing"],
        &["resume", "--view", "nothing"],
        &["resume", "--topic", &topic, "--replace-value", "fixed.json"],
        &["status", "--topic", &topic, "--record"],
        &["offsets", "reset", "--topic", "nothing", "--to-latest", "--execute"],
        &["offsets", "reset", "--topic", &topic, "--partition", "7", "--to-latest", "--execute"],
    ];
    for request in requests {
        fixture.cli(request).failure(REFUSED);
    }
    let reset = ["offsets", "reset", "--topic", &topic, "--execute"];
    fixture.cli(&reset).failure("--to-offset");
    fixture.cli(&[&reset[..], &["--to-latest", "--to-earliest"]].concat()).failure("--to-earliest");
    fixture.cli(&[&reset[..], &["--to-datetime", "yesterday"]].concat()).failure("yesterday");

    fixture.send([item(4)]);
    fixture.await_ids("item_view", 1..=4);
    assert!(fixture.audit().is_empty());
}
