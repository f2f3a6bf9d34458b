//! `publish`: the formats of `pr-update` and `sv-update` events, and their delivery guarantees.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::support::{Fixture, Record, eventually, eventually_equal};

const UNSENT: &str = "FD_RTVU_E3003";

/// Both `publish`es get these further settings.
fn publishing(label: &str, settings: &str) -> Fixture {
    let fixture = Fixture::new(label);
    fixture.set_pipeline(&format!(
        "projections: [{{name: item, topic: item, key: [id], types: {{price: decimal, made: date}}, publish: {{topic: rows, {settings}}}}}]
views: [{{name: items, from: item, fields: [id, name], rename: {{id: itemId}}, publish: {{topic: documents, {settings}}}}}]"
    ));
    fixture.create_topics(&["item"], 3);
    fixture
}

fn row(id: i64, name: &str, price: &str) -> Record {
    Record::row("item", json!({"id": id, "name": name, "price": price, "made": "2030-01-31"}))
}

fn parsed(bytes: &Option<Vec<u8>>) -> Value {
    serde_json::from_slice(bytes.as_ref().unwrap()).unwrap()
}

/// Each change is built before the next is sent. Gives the two topics' records.
fn life_of_a_row(fixture: &Fixture) -> [Vec<Record>; 2] {
    fixture.create_topics(&["rows", "documents"], 3);
    let _replica = fixture.start();
    let changes =
        [row(7, "a", "1.50"), row(7, "a", "1.50"), row(7, "a", "2.00"), row(7, "b", "2.00"), Record::delete("item", 7)];
    for change in changes.into_iter().chain([Record::tombstone("item", &json!({"id": 7}))]) {
        fixture.send([change]);
        fixture.await_fresh(&["items"]);
    }
    eventually("all events are out", || fixture.mongo.ids("_viewkeeper_outbox").is_empty());
    ["rows", "documents"].map(|topic| fixture.kafka.read_all(&fixture.topic(topic)))
}

fn each(records: &[Record], pointer: &str) -> Value {
    records.iter().map(|record| parsed(&record.value).pointer(pointer).cloned()).collect()
}

#[test]
fn events_have_the_first_shape_and_none_tells_of_no_change() {
    let fixture = publishing("events", "source: erp");
    let [rows, documents] = life_of_a_row(&fixture);
    assert_eq!(each(&rows, "/operationType"), json!(["INSERT", "UPDATE", "UPDATE", "DELETE"]));
    assert_eq!(each(&rows, "/before/price"), json!([null, "1.50", "2.00", "2.00"]));
    assert_eq!(each(&rows, "/__internal__kafkaInfo/offset"), json!([0, 2, 3, 4]));
    let mut first = parsed(&rows[0].value);
    assert!(first["operationTimestamp"].take().as_str().unwrap().parse::<jiff::Timestamp>().is_ok());
    assert_eq!(first["__internal__kafkaInfo"].take()["topic"], fixture.topic("item"));
    let after = json!({"_id": 7, "id": 7, "name": "a", "price": "1.50", "made": "2030-01-31T00:00:00.000Z", "__STATE__": "PUBLIC"});
    let expected = json!({
        "operationType": "INSERT", "operationTimestamp": null, "documentId": 7, "source": "erp", "projectionName": "item",
        "primaryKeys": ["id"], "__internal__kafkaInfo": null, "after": after,
    });
    assert_eq!((parsed(&rows[0].key), first), (json!({"id": 7}), expected));
    assert_eq!(rows[0].headers["messageSchema"].as_deref(), Some(r#"{"type":"pr-update","version":"v1.0.0"}"#));
    // The test's own producer chooses partitions as Java's does.
    assert_eq!(each(&rows[..1], "/__internal__kafkaInfo/partition"), json!([rows[0].partition]));

    assert_eq!(each(&documents, "/operationType"), json!(["INSERT", "UPDATE", "DELETE"]));
    assert_eq!(each(&documents, "/after/name"), json!(["a", "b", null]));
    assert_eq!(
        (parsed(&documents[2].key), parsed(&documents[2].value)["singleViewName"].take()),
        (json!({"itemId": 7}), json!("items"))
    );
}

#[test]
fn events_have_the_second_shape_and_can_leave_the_content_out() {
    let fixture = publishing("keys", "version: v2.0.0, keysOnly: true");
    let [rows, documents] = life_of_a_row(&fixture);
    assert_eq!(each(&documents, "/operation/type"), json!(["INSERT", "UPDATE", "DELETE"]));
    let mut update = parsed(&documents[1].value);
    update["operation"].take();
    assert_eq!(
        update,
        json!({"operation": null, "source": fixture.name, "storageNamespace": "items", "primaryKeys": ["itemId"]})
    );
    assert_eq!(rows[1].headers["context"].as_ref().unwrap().parse::<Value>().unwrap()["ingestion"]["offset"], 2);
}

/// Repeats aside, each of a key's events must start where the one before ended. Gives each key's last name.
fn last_names(fixture: &Fixture, topic: &str) -> Value {
    let (mut seen, mut chain, mut last) = (BTreeSet::new(), BTreeMap::new(), serde_json::Map::new());
    for record in fixture.kafka.read_all(&fixture.topic(topic)) {
        let event = parsed(&record.value);
        let id = event["documentId"].to_string();
        if seen.insert(record.value) {
            assert_eq!(
                chain.insert(id.clone(), event["after"].clone()).unwrap_or_default(),
                event["before"],
                "{event}"
            );
        }
        last.insert(id, event["after"]["name"].clone());
    }
    last.into()
}

#[test]
fn no_event_is_lost_or_out_of_order_across_a_missing_topic_kills_and_a_frozen_sender() {
    let mut fixture = publishing("outbox", "");
    fixture.set_env("KAFKA_SESSION_TIMEOUT_MS", "2000");
    let mut round = 0;
    let mut change_all = || {
        round += 1;
        fixture.send((0..40).map(|id| row(id, &format!("round {round}"), "1")));
        (0..40).map(|id| (id.to_string(), format!("round {round}"))).collect::<Value>()
    };
    let await_events = |names: &Value| {
        for topic in ["rows", "documents"] {
            eventually_equal(topic, names.clone(), || last_names(&fixture, topic));
        }
    };

    // The documents are written, their events cannot be sent, and the process dies between the two.
    let replica = fixture.start();
    let names = change_all();
    fixture.await_fresh(&["items"]);
    assert!(replica.await_log(UNSENT)["message"].as_str().unwrap().contains("does not exist"));
    replica.await_metric_above("viewkeeper_unsent_events_age_seconds", &[], 0.5);
    eventually("status says so", || fixture.cli(&["status"]).success().contains("Events have waited"));
    replica.kill();
    fixture.create_topics(&["rows", "documents"], 3);
    let mut replica = fixture.start();
    await_events(&names);

    for _kill in 0..3 {
        let written =
            |replica: &crate::support::Replica| replica.metrics().sum("viewkeeper_view_documents_written_total", &[]);
        let before = written(&replica);
        eventually("the replica writes", || change_all().is_object() && written(&replica) > before.or(Some(0.0)));
        replica.kill();
        replica = fixture.start();
    }
    await_events(&change_all());

    change_all();
    replica.signal("STOP");
    let other = fixture.start();
    await_events(&change_all());
    replica.signal("CONT");
    fixture.await_members(2);
    await_events(&change_all());
    other.await_metric("viewkeeper_unsent_events_age_seconds", &[], 0.0);
}
