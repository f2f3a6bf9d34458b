//! What the gateway writes to Kafka, and what happens when Kafka does not accept it.

use std::collections::BTreeMap;

use rdkafka::Message;
use rdkafka::message::Headers;
use serde_json::json;

use super::{Answer, Gateway, ROWS, TOKEN, consume, ids_in, padded, row};
use crate::support::{Fixture, KafkaServer, eventually, free_port, now_ms, run_with_input, script};

#[test]
fn keys_go_where_the_java_producer_sends_them_however_they_are_spelt() {
    let fixture = Fixture::new("gateway-keys");
    fixture.set_pipeline("projections: [{name: line, topic: line, key: [shop, id], format: basic}]");
    fixture.create_topics(&["line", "java"], 7);
    let gateway = Gateway::start(&fixture);
    let spellings = |id| {
        let keys = [format!(r#"{{"shop":"Zoë","id":{id}}}"#), format!(r#"{{ "id": {id}.0, "shop": "Zo\u00eb" }}"#)];
        keys.map(|key| format!("{{\"key\": {key}, \"value\": {{}}}}\n"))
    };
    let ids = (0..100_i64).map(|id| id.pow(5));
    assert_eq!(
        Answer::to(&gateway.url("line"), Some(TOKEN), ids.clone().flat_map(spellings).collect()).unwrap().status,
        202
    );

    let input: String = ids.map(|id| format!("{{\"shop\":\"Zoë\",\"id\":{id}}}\t{{}}\n")).collect();
    let mut java = script("kafka");
    java.args(["console-producer", "--topic", &fixture.topic("java"), "--property", "parse.key=true"]);
    run_with_input(java.env("KAFKA_BROKERS", &fixture.kafka.brokers), input.as_bytes()).success();
    gateway.await_drained();

    let places = |topic| {
        let mut places = BTreeMap::<_, Vec<_>>::new();
        for record in consume(&fixture, topic) {
            places
                .entry(String::from_utf8(record.key().unwrap().into()).unwrap())
                .or_default()
                .push(record.partition());
        }
        places
    };
    let twice: BTreeMap<_, _> = places("java").into_iter().map(|(key, partition)| (key, partition.repeat(2))).collect();
    assert_eq!(twice.len(), 100);
    assert_eq!(places("line"), twice);
}

#[test]
fn the_event_time_is_fixed_on_arrival_and_travels_in_a_header() {
    let fixture = Fixture::new("gateway-time");
    fixture.set_pipeline(ROWS);
    fixture.create_topics(&["item", "note"], 1);
    let (gateway, before) = (cut_off(&fixture), now_ms());
    gateway
        .send("item", [row(1), json!({"key": {"id": 1}, "value": null, "eventTime": "2001-02-03T04:05:06.7+01:00"})]);
    let after = now_ms();
    gateway.process.stop();
    Gateway::start(&fixture).await_drained();

    let records = consume(&fixture, "item");
    let time = |at: usize| {
        let header = records[at].headers().unwrap().get(0);
        assert_eq!(header.key, "viewkeeper.eventTime");
        str::from_utf8(header.value.unwrap()).unwrap()
    };
    assert!((before..=after).contains(&time(0).parse::<jiff::Timestamp>().unwrap().as_millisecond()));
    assert_eq!((time(1), records[1].payload()), ("2001-02-03T03:05:06.7Z", None));
    assert!(records.iter().all(|record| record.timestamp().to_millis() >= Some(after)));
}

/// A gateway for which Kafka is away.
pub fn cut_off(fixture: &Fixture) -> Gateway {
    Gateway::spawn(fixture, Gateway::command(fixture).env("KAFKA_BROKERS", format!("127.0.0.1:{}", free_port())))
}

#[track_caller]
pub fn await_blocked(fixture: &Fixture, gateway: &Gateway, short: &str, why: &str) {
    gateway.process.await_metric("viewkeeper_gateway_topic_blocked", &[("topic", &fixture.topic(short))], 1.0);
    let answer = gateway.post(short, [row(99)]);
    assert!(answer.refused(503, "E3113").contains(why), "{answer:?}");
    assert!(gateway.process.await_route("/-/check-up", 503).contains(why));
    gateway.process.await_log("FD_RTVU_E3113");
    gateway.process.await_ready();
}

#[test]
fn a_missing_topic_or_a_record_too_large_holds_up_its_own_topic_alone_and_loses_nothing() {
    let fixture = Fixture::new("gateway-blocked");
    fixture.set_pipeline(ROWS);
    fixture.kafka.create_topics(&[fixture.topic("item")], 1, &[("max.message.bytes", "2000")]);
    let gateway = cut_off(&fixture);
    gateway.send("item", (1..=40).map(|id| padded(id, if id == 30 { 5000 } else { 300 })));
    gateway.send("note", [row(1)]);
    gateway.process.stop();

    let gateway = Gateway::start(&fixture);
    await_blocked(&fixture, &gateway, "note", "does not exist");
    await_blocked(&fixture, &gateway, "item", "MessageSizeTooLarge");
    // Now that the limit is known, such a record is refused at once.
    eventually("the limit is known", || gateway.post("item", [padded(50, 5000)]).status == 413);
    fixture.create_topics(&["note"], 1);
    gateway.send("note", [row(2)]);
    gateway.process.await_metric("viewkeeper_gateway_spool_records", &[], 11.0);
    gateway.process.await_metric_above("viewkeeper_gateway_spool_age_seconds", &[], 0.0);
    assert_eq!(ids_in(&fixture, "note"), [1, 2]);
    gateway.process.stop();

    // What was accepted is owed even after its topic has left the pipeline.
    fixture.set_pipeline("projections: [{name: note, topic: note, key: [id], format: basic}]");
    let gateway = Gateway::start(&fixture);
    let topic = fixture.topic("item");
    fixture.kafka.tool(&["configs", "--alter", "--topic", &topic, "--add-config", "max.message.bytes=9000"]).success();
    gateway.await_drained();
    let mut ids = ids_in(&fixture, "item");
    let mut seen = std::collections::BTreeSet::new();
    ids.retain(|id| seen.insert(*id));
    assert_eq!(ids, Vec::from_iter(1..=40));
}

#[test]
fn without_the_right_to_write_records_wait_and_the_documented_rights_suffice() {
    let (mut kafka, login) = (KafkaServer::stopped(), format!("127.0.0.1:{}", free_port()));
    let users = r#"org.apache.kafka.common.security.plain.PlainLoginModule required user_gateway="secret";"#;
    for (name, value) in [
        ("listeners", format!("{},LOGIN://{login}", kafka.listeners()).as_str()),
        ("listener.security.protocol.map", "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,LOGIN:SASL_PLAINTEXT"),
        ("listener.name.login.sasl.enabled.mechanisms", "PLAIN"),
        ("listener.name.login.plain.sasl.jaas.config", users),
        ("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer"),
        ("super.users", "User:ANONYMOUS"),
    ] {
        kafka.set(name, value);
    }
    kafka.start();
    let fixture = Fixture::on("gateway-acls", Some(&kafka.brokers()), None);
    fixture.set_pipeline(ROWS);
    fixture.create_topics(&["item", "note"], 1);
    let allow = |operation| {
        let rule = ["--allow-principal", "User:gateway", "--operation", operation, "--topic", &fixture.topic("item")];
        fixture.kafka.tool(&[&["acls", "--add"], &rule[..]].concat()).success();
    };
    allow("Describe");
    let mut command = Gateway::command(&fixture);
    command.env("KAFKA_BROKERS", login).env("KAFKA_SECURITY_PROTOCOL", "SASL_PLAINTEXT");
    command.envs([
        ("KAFKA_SASL_MECHANISM", "plain"),
        ("KAFKA_SASL_USERNAME", "gateway"),
        ("KAFKA_SASL_PASSWORD", "secret"),
    ]);
    let gateway = Gateway::spawn(&fixture, &mut command);

    await_blocked(&fixture, &gateway, "note", "ACLs");
    gateway.send("item", [row(1), row(2)]);
    await_blocked(&fixture, &gateway, "item", "AuthorizationFailed");
    allow("Write");
    gateway.send("item", [row(3)]);
    gateway.await_drained();
    assert_eq!(ids_in(&fixture, "item"), [1, 2, 3]);

    // Without the right to read, each change of a key has a round of its own, and other keys go with the first.
    gateway.send("item", [4, 4, 4, 5].map(row));
    gateway.await_drained();
    assert_eq!(ids_in(&fixture, "item"), [1, 2, 3, 4, 5, 4, 4]);
    assert!(consume(&fixture, "item").iter().all(|record| record.headers().unwrap().count() == 1));
    gateway.process.stop();

    // Reading back needs no right on a group.
    allow("Read");
    super::hot_keys::await_readable(&fixture, &Gateway::spawn(&fixture, &mut command));
}
