//! Many changes to one key share a round, hold up no other key, and never go back after a crash or a rejection.

use std::ops::Range;

use rdkafka::Message;
use rdkafka::message::{Header, Headers, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use serde_json::{Value, json};

use super::kafka::{await_blocked, cut_off};
use super::{Gateway, ROWS, consume, ids_in, row, value_of};
use crate::support::{Fixture, KafkaServer, block_on, eventually};

fn fixture(label: &str, brokers: Option<&str>) -> Fixture {
    let fixture = Fixture::on(label, brokers, None);
    fixture.set_pipeline(ROWS);
    fixture.create_topics(&["item", "note"], 1);
    fixture
}

fn change(count: i64) -> Value {
    json!({"key": {"id": 1}, "value": {"id": 1, "count": count}})
}

pub fn await_readable(fixture: &Fixture, gateway: &Gateway) {
    gateway.process.await_metric("viewkeeper_gateway_topic_readable", &[("topic", &fixture.topic("item"))], 1.0);
}

/// Asserts that the topic has each of these changes, in order. A change may come twice in a row.
#[track_caller]
fn assert_changes(fixture: &Fixture, expected: Range<i64>) {
    let mut counts: Vec<_> =
        consume(fixture, "item").iter().map(|it| value_of(it)["count"].as_i64().unwrap()).collect();
    counts.dedup();
    let wrong = counts.iter().zip(expected.clone()).find(|(count, due)| *count != due);
    assert_eq!((wrong, counts.len()), (None, expected.count()));
}

/// Only the first record of a key in each round lacks the second header.
fn rounds(fixture: &Fixture) -> usize {
    consume(fixture, "item").iter().filter(|record| record.headers().unwrap().count() == 1).count()
}

#[test]
fn a_keys_changes_share_a_round_whether_posted_in_bulk_or_singly() {
    let mut kafka = KafkaServer::running();
    let fixture = fixture("gateway-hot", Some(&kafka.brokers()));
    let gateway = Gateway::start(&fixture);
    await_readable(&fixture, &gateway);
    gateway.send("item", (0..3000).map(change));
    gateway.await_drained();
    assert_eq!(rounds(&fixture), 1);

    kafka.stop();
    (3000..3200).for_each(|count| gateway.send("item", [change(count)]));
    kafka.start();
    gateway.await_drained();
    assert!(rounds(&fixture) <= 3);
    assert_changes(&fixture, 0..3200);
}

#[test]
fn a_keys_backlog_does_not_hold_up_another_key() {
    let fixture = fixture("gateway-fair", None);
    let gateway = cut_off(&fixture);
    gateway.send("item", (0..10_000).map(change));
    gateway.send("item", [row(2)]);
    gateway.process.stop();
    Gateway::start(&fixture).await_drained();
    let ids = ids_in(&fixture, "item");
    assert_eq!((ids.len(), ids.iter().position(|&id| id == 2)), (10_001, Some(1)));
}

#[test]
fn a_kill_in_the_middle_of_a_keys_changes_loses_none_and_repeats_no_older_one() {
    let fixture = fixture("gateway-hot-kills", None);
    let (mut gateway, mut posted) = (Gateway::start(&fixture), 0);
    eventually("a kill leaves written records in the spool", || {
        await_readable(&fixture, &gateway);
        let before = fixture.kafka.end_offset(&fixture.topic("item"), 0);
        gateway.send("item", (posted..posted + 10_000).map(change));
        posted += 10_000;
        let has_repeats = |_| fixture.kafka.end_offset(&fixture.topic("item"), 0) > before + 1;
        eventually("repeats reach the topic", || (0..1000).any(has_repeats));
        gateway.process.signal("KILL");
        gateway.process.exit_code();
        gateway = Gateway::start(&fixture);
        gateway.await_drained();
        let is_find = |line: &&Value| line.to_string().contains("interrupted send");
        gateway.process.logs().iter().filter(is_find).any(|line| !line.to_string().contains("\"records\":0"))
    });
    assert_changes(&fixture, 0..posted);
}

#[test]
fn a_rejected_change_is_not_overtaken_by_the_keys_later_ones() {
    let fixture = fixture("gateway-hot-rejected", None);
    let mut command = Gateway::command(&fixture);
    // Small batches, so that the rejected one has others before and after it.
    let gateway = Gateway::spawn(&fixture, command.env("KAFKA_PROPERTIES", "batch.num.messages=2"));
    await_readable(&fixture, &gateway);
    let topic = fixture.topic("item");
    let limit = |bytes: u32| {
        let setting = format!("max.message.bytes={bytes}");
        fixture.kafka.tool(&["configs", "--alter", "--topic", &topic, "--add-config", &setting]).success();
    };
    // The gateway has just read the old limit, and goes by it for another half minute.
    gateway.process.await_route("/-/check-up", 200);
    limit(2000);
    let mut changes: Vec<_> = (0..100).map(change).collect();
    changes[50]["value"]["padding"] = "x".repeat(5000).into();
    gateway.send("item", changes);
    await_blocked(&fixture, &gateway, "item", "MessageSizeTooLarge");
    gateway.send("note", [row(1), row(1)]);
    assert_changes(&fixture, 0..50);
    limit(9000);
    gateway.await_drained();
    assert_changes(&fixture, 0..100);
    assert_eq!(ids_in(&fixture, "note"), [1, 1]);
}

#[test]
fn changes_that_only_the_leader_has_are_not_sent_again() {
    let [leader, mut follower] = KafkaServer::pair();
    let fixture = Fixture::on("gateway-hot-hidden", Some(&leader.brokers()), None);
    fixture.set_pipeline(ROWS);
    let topic = fixture.topic("item");
    fixture.kafka.tool(&["topics", "--create", "--topic", &topic, "--replica-assignment", "1:2"]).success();
    let gateway = cut_off(&fixture);
    gateway.send("item", (0..10).map(change));
    gateway.process.stop();

    // What a gateway leaves if it dies after six of ten repeats have reached the leader.
    let database = redb::Database::open(Gateway::spool(&fixture).join("records.redb")).unwrap();
    let (writing, notes) =
        (database.begin_write().unwrap(), redb::TableDefinition::<&str, &[u8]>::new("(unconfirmed)"));
    let note = json!({"id": 255, "partitions": {"0": [0, Vec::from_iter(0..10)]}}).to_string();
    writing.open_table(notes).unwrap().insert(topic.as_str(), note.as_bytes()).unwrap();
    writing.commit().unwrap();
    drop(database);
    let mut config = rdkafka::ClientConfig::new();
    let producer: FutureProducer = config.set("bootstrap.servers", leader.brokers()).set("acks", "1").create().unwrap();
    // Consumers see nothing new until the leader gives up on its follower.
    follower.kill();
    for count in 0..6 {
        let (value, label) = (change(count)["value"].to_string(), format!("00000000000000ff-{count}"));
        let headers = OwnedHeaders::new().insert(Header { key: "viewkeeper.send", value: Some(&label) });
        let record = FutureRecord::to(&topic).key(r#"{"id":1}"#).payload(&value).headers(headers);
        block_on(producer.send_result(record).unwrap()).unwrap().unwrap();
    }

    Gateway::start(&fixture).await_drained();
    assert_changes(&fixture, 0..10);
}
