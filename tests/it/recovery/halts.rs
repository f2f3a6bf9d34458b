//! A record that cannot be processed: both error modes, and what holds while a topic is paused.

use bson::doc;
use serde_json::{Value, json};

use crate::support::{Fixture, ITEMS, Record, eventually, item, items, note, now_ms};

const MALFORMED: &str = "FD_RTVU_E5002";

/// Items 1 and 2, a malformed record at offset 2, then item 4: all in partition 0.
pub fn send_a_bad_record(fixture: &Fixture) {
    fixture.send([item(1), item(2), Record::malformed("item", 3), item(4)].map(|record| record.on(0)));
}

#[track_caller]
fn assert_names_the_record(line: &Value, fixture: &Fixture) {
    assert_eq!(json!([line["topic"], line["partition"], line["offset"]]), json!([fixture.topic("item"), 0, 2]));
    assert_eq!(line["level"], "ERROR");
    assert!(line["hint"].as_str().is_some_and(|hint| !hint.is_empty()), "{line}");
    assert!(!line.to_string().contains("row-content"), "{line}");
}

/// With the service stopped, passes the bad record by Kafka's own tool. A restart goes on, and audits the skip.
fn reset_with_kafkas_tool(fixture: &Fixture) {
    fixture
        .runbook(
            &[("TOPIC", &fixture.topic("item")), ("PARTITION", "0")],
            "kafka-consumer-groups.sh --bootstrap-server $KAFKA_BROKERS --group $GROUP --topic $TOPIC:$PARTITION --reset-offsets --shift-by 1 --execute",
        )
        .success();
    assert_eq!(fixture.committed("item", 0), Some(3));

    let replica = fixture.start();
    fixture.await_ids("item_view", [1, 2, 4]);
    replica.await_route("/-/check-up", 200);
    assert_eq!(fixture.audit_summary(), ["skip 0 2..3"]);
    let kept = fixture.audit()[0].get_document("record").unwrap().get_binary_generic("value").unwrap().clone();
    assert_eq!(Some(kept), Record::malformed("item", 3).value);
}

#[test]
fn by_default_the_process_exits_at_the_record_until_the_group_is_reset() {
    let mut fixture = Fixture::new("crash").with_items(1);
    // Too long to run out during the test: the group is empty only if the process left it.
    fixture.set_env("KAFKA_SESSION_TIMEOUT_MS", "290000");
    send_a_bad_record(&fixture);
    for _restart in 0..2 {
        let replica = fixture.start();
        assert_eq!(replica.exit_code(), Some(1));
        assert_names_the_record(&replica.await_log(MALFORMED), &fixture);
        assert_eq!(fixture.committed("item", 0), Some(2));
        assert_eq!(fixture.mongo.ids("item"), [1, 2]);
        fixture.await_members(0);
    }
    reset_with_kafkas_tool(&fixture);
}

#[test]
fn when_pausing_only_that_topic_stops_and_its_lag_grows() {
    let fixture = Fixture::new("pause").with_items(2).pausing();
    let (replica, topic) = (fixture.start(), fixture.topic("item"));
    let of_topic = [("topic", topic.as_str())];
    send_a_bad_record(&fixture);
    assert_names_the_record(&replica.await_log(MALFORMED), &fixture);
    replica.await_metric("viewkeeper_topic_paused", &of_topic, 1.0);
    replica.await_metric("viewkeeper_consumer_lag", &of_topic, 2.0);
    replica.await_metric_above("viewkeeper_errors_total", &[("code", MALFORMED)], 0.0);
    fixture.await_committed("item", 0, 2);
    fixture.await_ids("item_view", [1, 2]);
    let problems = replica.await_route("/-/check-up", 503);
    assert!(problems.contains(&topic) && problems.contains(MALFORMED), "{problems}");
    replica.await_ready();
    replica.await_route("/-/healthz", 200);

    fixture.send([item(1).on(0), item(2).on(0), note(1)]);
    replica.await_metric("viewkeeper_consumer_lag", &of_topic, 4.0);
    fixture.await_ids("note_view", [1]);
    replica.await_metric("viewkeeper_topic_paused", &[("topic", &fixture.topic("note"))], 0.0);
    assert_eq!(fixture.mongo.ids("item"), [1, 2]);

    replica.stop();
    assert_eq!(fixture.committed("item", 0), Some(2));
    fixture.await_members(0);
    reset_with_kafkas_tool(&fixture);
}

#[test]
fn a_replica_stays_sole_owner_while_it_retries_a_halt() {
    let fixture = Fixture::new("retrying").with_items(1).pausing();
    let replica = fixture.start();
    replica.await_metric("viewkeeper_sole_owner", &[], 1.0);
    send_a_bad_record(&fixture);
    eventually("the record has failed three times", || {
        let metrics = replica.metrics();
        assert_eq!(metrics.sum("viewkeeper_sole_owner", &[]), Some(1.0));
        metrics.sum("viewkeeper_errors_total", &[("code", MALFORMED)]) >= Some(3.0)
    });
}

#[test]
fn a_pause_holds_on_every_replica_and_through_rebalances() {
    let fixture = Fixture::new("replicas").with_items(4).pausing();
    let topic = fixture.topic("item");
    let (first, second) = (fixture.start(), fixture.start());
    fixture.await_members(2);
    send_a_bad_record(&fixture);
    for replica in [&first, &second] {
        replica.await_metric("viewkeeper_topic_paused", &[("topic", &topic)], 1.0);
    }
    // Once the other topic has moved on every partition, each replica has had the time to learn of the halt.
    let mut notes = 0;
    let mut assert_only_notes_flow = |held: &[Record]| {
        fixture.send(held.iter().cloned().chain((0..4).map(|partition| note(notes + partition).on(partition as i32))));
        notes += 4;
        fixture.await_ids("note_view", 0..notes);
        fixture.await_fresh(&["note_view"]);
        assert_eq!(fixture.mongo.ids("item"), [1, 2]);
    };
    assert_only_notes_flow(&[]);
    assert_only_notes_flow(&[item(11).on(1), item(12).on(2), item(13).on(3)]);

    let third = fixture.start();
    fixture.await_members(3);
    assert_only_notes_flow(&[]);
    first.stop();
    second.kill();
    fixture.await_members(1);
    assert_only_notes_flow(&[]);
    third.await_metric("viewkeeper_consumer_lag", &[("topic", &topic)], 5.0);

    fixture.cli(&["offsets", "reset", "--topic", &topic, "--partition", "0", "--shift-by", "1", "--execute"]).success();
    fixture.await_ids("item_view", [1, 2, 4, 11, 12, 13]);
}

#[test]
fn a_cause_that_goes_away_needs_nobody() {
    let fixture = Fixture::new("retry").with_items(1).pausing();
    let (replica, topic) = (fixture.start(), fixture.topic("item"));
    fixture.send([item(1)]);
    fixture.await_ids("item_view", [1]);
    fixture.mongo.command(doc! {"collMod": "item", "validator": {"name": {"$ne": "item 3"}}});
    fixture.send(items(2..=4));
    assert_eq!(fixture.await_halt(&topic, "FD_RTVU_E4002")["offset"], 2);
    eventually("the record is tried again", || {
        replica.metrics().sum("viewkeeper_errors_total", &[("code", "FD_RTVU_E4002")]) >= Some(3.0)
    });
    assert_eq!(fixture.mongo.ids("item"), [1, 2]);
    assert!(!replica.log_text().contains("item 3"), "the log quotes a row");

    fixture.mongo.command(doc! {"collMod": "item", "validator": {}});
    fixture.await_ids("item_view", 1..=4);
    replica.await_route("/-/check-up", 200);
    assert!(fixture.audit().is_empty());
}

#[test]
fn resume_tries_again_without_waiting_for_the_backoff() {
    let mut fixture = Fixture::new("backoff").with_items(1).pausing();
    fixture.set_env("RETRY_BACKOFF_MIN_MS", "3600000");
    fixture.set_env("RETRY_BACKOFF_MAX_MS", "3600000");
    let (_replica, topic) = (fixture.start(), fixture.topic("item"));
    fixture.send([item(1)]);
    fixture.await_ids("item_view", [1]);
    fixture.mongo.command(doc! {"collMod": "item", "validator": {"name": {"$ne": "item 2"}}});
    fixture.send([item(2)]);
    fixture.await_halt(&topic, "FD_RTVU_E4002");

    fixture.mongo.command(doc! {"collMod": "item", "validator": {}});
    for _ in 0..3 {
        fixture.await_fresh(&["note_view"]);
    }
    assert_eq!(fixture.mongo.ids("item"), [1]);
    fixture.runbook(&[("TOPIC", &topic)], "viewkeeper resume -f pipeline.yaml --topic $TOPIC").success();
    fixture.await_ids("item_view", [1, 2]);
}

#[test]
fn each_kind_of_bad_record_halts_with_its_own_code_and_can_be_passed() {
    let fixture = Fixture::new("kinds").pausing();
    fixture.set_pipeline(ITEMS);
    let topic = fixture.topic("item");
    fixture.kafka.create_topics(std::slice::from_ref(&topic), 2, &[("max.message.bytes", "33554432")]);
    fixture.create_topics(&["note"], 1);
    let _replica = fixture.start();
    let time = now_ms();
    fixture.send([item(0).on(1).at(time)]);
    fixture.await_ids("item_view", [0]);

    let bad = [
        ("FD_RTVU_E5001", Record { key: Some(b"{}".into()), ..Record::row("item", json!({"name": "no id"})) }),
        ("FD_RTVU_E5003", Record::change("item", "x", &json!({"id": 90}), &json!({"id": 90}))),
        ("FD_RTVU_E5004", Record::row("item", json!({"id": 91, "name": "__debezium_unavailable_value"}))),
        ("FD_RTVU_E5005", Record::row("item", json!({"id": 0, "name": "same time, other partition"})).at(time)),
        ("FD_RTVU_E5006", Record { key: None, ..Record::change("item", "t", &Value::Null, &Value::Null) }),
        ("FD_RTVU_E4004", Record::row("item", json!({"id": 92, "name": "x".repeat(17 << 20)}))),
    ];
    let variables = [("TOPIC", topic.as_str()), ("PARTITION", "0")];
    for (good, (code, record)) in (1..).zip(bad) {
        let at = fixture.send([record.on(0), item(good).on(0)])[0];
        assert_eq!(fixture.await_halt(&topic, code)["offset"], at.offset);
        assert_eq!(fixture.mongo.ids("item").len() as i64, good);
        let skip =
            "viewkeeper offsets reset -f pipeline.yaml --topic $TOPIC --partition $PARTITION --shift-by 1 --execute";
        fixture.runbook(&variables, skip).success();
        fixture.await_ids("item_view", 0..=good);
    }
    assert_eq!(fixture.audit().len(), 6);
}
