//! Topics that have lost records, because they were trimmed, compacted, recreated or restored.

use serde_json::json;

use super::{CHANGES_MISSING, TRIMMED, UNCHANGED, UNCONFIRMED, deploy, fixture, row};
use crate::support::{Fixture, KafkaServer, Record, eventually, item, items, snapshot};

const ANOTHER_LOG: &str = "FD_RTVU_E2004";
const RESET: [&str; 3] = ["offsets", "reset", "--to-earliest"];

fn trimmed(label: &str) -> Fixture {
    let fixture = fixture(label, 1);
    fixture.send(snapshot(1, items(1..=6)));
    fixture.kafka.delete_records(&fixture.topic("item"), 0, 3);
    fixture
}

#[test]
fn a_new_projection_on_a_trimmed_topic_is_incomplete_until_a_whole_snapshot() {
    let fixture = trimmed("trimmed");
    let replica = fixture.start();
    fixture.await_doubt(&replica, "item_view", TRIMMED);
    assert_eq!(replica.await_log(TRIMMED)["topic"], fixture.topic("item"));
    replica.await_metric("viewkeeper_projection_incomplete", &[("projection", "item"), ("code", TRIMMED)], 1.0);
    // It is no halt, and a restart does not forget it.
    fixture.send([item(7).committed(2)]);
    fixture.await_ids("item_view", 4..=7);
    replica.stop();
    let replica = fixture.start();
    fixture.await_doubt(&replica, "item_view", TRIMMED);
    assert!(fixture.marker("item_view")["freshAsOf"].is_null());

    fixture.send(snapshot(3, items(1..=7)));
    fixture.assert_settles_on(1..=7);
    replica.await_metric("viewkeeper_projection_incomplete", &[], 0.0);
    replica.await_route("/-/check-up", 200);
    assert!(fixture.audit().is_empty());
}

#[test]
fn an_operator_can_accept_the_rows_as_they_are() {
    let fixture = trimmed("accept");
    let (replica, topic) = (fixture.start(), fixture.topic("item"));
    fixture.await_doubt(&replica, "item_view", TRIMMED);
    let suggested = fixture.topic_status(&topic)["incomplete"]["next"].take();
    assert!(fixture.follow(&suggested, "").success().contains(TRIMMED));
    fixture.runbook(&[("TOPIC", &topic)], "viewkeeper accept -f pipeline.yaml --topic $TOPIC").success();
    assert!(fixture.audit().is_empty());
    fixture.runbook(&[("TOPIC", &topic)], "viewkeeper accept -f pipeline.yaml --topic $TOPIC --execute").success();
    fixture.assert_settles_on(4..=6);
    assert_eq!(fixture.actions(), ["accept"]);
}

#[test]
fn accepting_a_recreated_topics_rows_does_not_vouch_for_the_topic() {
    let fixture = fixture("vouched", 1);
    fixture.send(snapshot(1, items(1..=4)));
    let replica = fixture.start();
    fixture.assert_settles_on(1..=4);
    fixture.kafka.delete_topic(&fixture.topic("item"));
    fixture.create_topics(&["item"], 1);
    fixture.send([item(1).committed(2)]);
    fixture.await_halt(&fixture.topic("item"), ANOTHER_LOG);
    fixture.execute(&RESET);
    fixture.await_doubt(&replica, "item_view", CHANGES_MISSING);
    fixture.execute(&["accept"]);
    fixture.assert_settles_on(1..=4);
    fixture.mongo.command(bson::doc! {"drop": "item"});
    fixture.await_doubt(&replica, "item_view", CHANGES_MISSING);
}

#[test]
fn a_trimmed_topic_that_holds_a_whole_snapshot_is_complete() {
    let fixture = fixture("retaken", 3);
    fixture.send((1..=9).map(|id| item(id).committed(id)));
    let ends = [0, 1, 2].map(|partition| fixture.kafka.end_offset(&fixture.topic("item"), partition));
    fixture.send(snapshot(10, items(2..=9)).into_iter().chain([item(10).committed(11)]));
    (0..).zip(ends).for_each(|(partition, end)| fixture.kafka.delete_records(&fixture.topic("item"), partition, end));
    let _replica = fixture.start();
    fixture.assert_settles_on(2..=10);
}

#[test]
fn records_deleted_unread_leave_the_projection_incomplete_after_the_reset() {
    let fixture = fixture("lost", 1);
    fixture.send(snapshot(1, items(1..=3)));
    let replica = fixture.start();
    fixture.assert_settles_on(1..=3);
    replica.stop();
    fixture.send([Record::delete("item", 1).committed(2), item(4).committed(3), item(5).committed(4)]);
    fixture.kafka.delete_records(&fixture.topic("item"), 0, 5);
    let replica = fixture.start();
    let halt = fixture.await_halt(&fixture.topic("item"), "FD_RTVU_E2003");
    fixture.follow(&halt["next"], "--execute").success();
    fixture.await_doubt(&replica, "item_view", CHANGES_MISSING);

    fixture.send(snapshot(5, items(2..=5)));
    fixture.await_doubt(&replica, "item_view", super::LEFT_OUT);
    fixture.execute(&["prune"]);
    fixture.assert_settles_on(2..=5);
}

#[test]
fn a_recreated_or_changed_topic_replaces_the_old_topics_rows() {
    let fixture = fixture("new-log", 2);
    let topic = fixture.topic("item");
    fixture.send(snapshot(5, items(1..=4)));
    let replica = fixture.start();
    fixture.assert_settles_on(1..=4);
    fixture.kafka.delete_topic(&topic);
    fixture.create_topics(&["item"], 1);
    fixture.send(snapshot(1, items(3..=6)));
    fixture.await_halt(&topic, ANOTHER_LOG);
    fixture.execute(&RESET);
    fixture.assert_settles_on(3..=6);
    replica.stop();

    fixture.create_topics(&["other"], 3);
    fixture.send(snapshot(1, (6..=8).map(|id| Record::row("other", json!({"id": id})))));
    fixture
        .set_pipeline("projections: [{name: item, topic: other, key: [id]}]\nviews: [{name: item_view, from: item}]");
    let replica = fixture.start();
    replica.await_log(ANOTHER_LOG);
    fixture.follow(&fixture.await_halt(&fixture.topic("other"), ANOTHER_LOG)["next"], "--execute").success();
    fixture.assert_settles_on(6..=8);
}

/// The cleaner runs often, and every new batch closes a segment.
fn compacting() -> (KafkaServer, Fixture) {
    let mut kafka = KafkaServer::stopped();
    kafka.set("log.cleaner.backoff.ms", "100");
    kafka.start();
    let fixture = Fixture::on("compacted", Some(&kafka.brokers()), None).pausing();
    deploy(&fixture, "");
    let settings = [
        ("cleanup.policy", "compact"),
        ("delete.retention.ms", "15000"),
        ("segment.ms", "1"),
        ("min.cleanable.dirty.ratio", "0"),
    ];
    fixture.kafka.create_topics(&[fixture.topic("item")], 1, &settings);
    (kafka, fixture)
}

/// Waits until the log has this many records of a row.
fn await_compaction(fixture: &Fixture, id: i64, records: usize) {
    eventually("the topic is compacted", || {
        fixture.send([item(9)]);
        let own = |record: &&Record| record.key == item(id).key;
        fixture.kafka.read_all(&fixture.topic("item")).iter().filter(own).count() == records
    });
}

#[test]
fn what_compaction_takes_unread_is_made_up_for_or_doubted() {
    let (_kafka, fixture) = compacting();
    let text = |id, text| row(json!({"id": id, "text": text}));
    fixture.send([item(1), item(2), text(3, "kept"), text(3, UNCHANGED), text(4, "old")]);
    let replica = fixture.start();
    fixture.assert_settles_on(1..=4);
    replica.stop();
    fixture.send([Record::delete("item", 2), Record::tombstone("item", &json!({"id": 2}))]);
    await_compaction(&fixture, 2, 0);
    let replica = fixture.start();
    fixture.assert_settles_on([1, 3, 4, 9]);
    assert_eq!(fixture.mongo.document("item_view", 3)["text"], "kept");
    replica.stop();

    // The only record with the new text is gone.
    fixture.send([text(4, "new"), text(4, UNCHANGED)]);
    await_compaction(&fixture, 4, 1);
    let replica = fixture.start();
    fixture.await_doubt(&replica, "item_view", UNCONFIRMED);
}

/// On a broker of its own, which can go back to a backup.
fn restorable(partitions: i32) -> (KafkaServer, Fixture) {
    let kafka = KafkaServer::running();
    let fixture = Fixture::on("backup", Some(&kafka.brokers()), None).pausing();
    deploy(&fixture, "");
    fixture.create_topics(&["item"], partitions);
    (kafka, fixture)
}

/// With a new producer, since a restored broker has forgotten the old one's sequence numbers.
fn send(fixture: &Fixture, records: Vec<Record>) {
    fixture.kafka.producer(&[]).send(fixture.addressed(records));
}

#[test]
fn a_log_that_is_restored_and_grows_past_the_checkpoint_halts() {
    let (mut kafka, fixture) = restorable(1);
    send(&fixture, snapshot(1, items(1..=3)));
    kafka.back_up();
    send(&fixture, (4..=6).map(|id| item(id).committed(id)).collect());
    let replica = fixture.start();
    fixture.assert_settles_on(1..=6);
    replica.stop();

    kafka.restore();
    send(&fixture, (7..=12).map(|id| item(id).committed(id)).collect());
    let replica = fixture.start();
    fixture.await_halt(&fixture.topic("item"), ANOTHER_LOG);
    fixture.await_stale("item_view", ANOTHER_LOG);
    fixture.execute(&RESET);
    // The snapshot that it still holds is from before what it lost.
    fixture.await_ids("item_view", 1..=12);
    fixture.await_doubt(&replica, "item_view", CHANGES_MISSING);
    send(&fixture, snapshot(13, items(1..=12)));
    fixture.assert_settles_on(1..=12);
}

/// One partition loses its part of an unread snapshot. What is left looks like the snapshot of a table of one row.
#[test]
fn a_snapshot_from_before_the_reset_does_not_vouch_for_a_restored_log() {
    let (mut kafka, fixture) = restorable(2);
    let placed = |id: i64| item(id).on(i32::from(id == 3));
    kafka.back_up();
    send(&fixture, snapshot(1, (1..=3).map(placed)));
    let replica = fixture.start();
    fixture.assert_settles_on(1..=3);
    replica.stop();

    kafka.restore();
    send(&fixture, snapshot(2, (1..=3).map(placed)).split_off(2));
    let replica = fixture.start();
    fixture.await_halt(&fixture.topic("item"), ANOTHER_LOG);
    fixture.execute(&RESET);
    fixture.await_doubt(&replica, "item_view", CHANGES_MISSING);
    assert_eq!(fixture.mongo.ids("item"), [1, 2, 3]);
    send(&fixture, snapshot(3, (1..=3).map(placed)));
    fixture.assert_settles_on(1..=3);
}

#[test]
fn a_topic_that_does_not_exist_is_not_an_empty_one_unless_the_pipeline_says_so() {
    let fixture = Fixture::new("typo");
    deploy(&fixture, "");
    fixture.create_topics(&["items"], 1);
    let replica = fixture.start();
    let reason = fixture.await_doubt(&replica, "item_view", "FD_RTVU_E2002");
    assert!(reason.contains(&fixture.topic("items")), "{reason}");
    replica.stop();

    deploy(&fixture, "allowMissingTopic: true");
    let replica = fixture.start();
    fixture.assert_settles_on([]);
    replica.await_route("/-/check-up", 200);
    fixture.create_topics(&["item"], 1);
    fixture.send([item(1)]);
    fixture.assert_settles_on([1]);
}

#[test]
fn a_reload_says_beforehand_which_rows_a_compacted_topic_holds() {
    let fixture = Fixture::new("forecast");
    let topic = fixture.topic("item");
    deploy(&fixture, "");
    fixture.kafka.create_topics(std::slice::from_ref(&topic), 3, &[("cleanup.policy", "compact,delete")]);
    fixture.send((1..=5).map(|id| item(id).on(id as i32 % 2)));
    let _replica = fixture.start();
    fixture.assert_settles_on(1..=5);
    fixture.kafka.delete_records(&topic, 1, 1);
    let said = fixture.cli(&["reload", "--topic", &topic]).success();
    assert!(said.contains("the topic holds: 4.") && said.contains("are lost: 1."), "{said}");
}
