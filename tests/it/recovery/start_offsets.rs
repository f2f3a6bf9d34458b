//! Where reading starts when the checkpoint, the group's offset and the partition disagree. No case may skip a record.

use bson::doc;
use serde_json::json;

use crate::support::{Fixture, MongoSet, Record, Replica, block_on, item, items};

const STRAY_OFFSET: &str = "FD_RTVU_E2005";
const ACCEPT: &str = "viewkeeper offsets reset -f pipeline.yaml --topic $TOPIC --to-earliest --execute";

/// Items 1 to 3 are applied and the service has stopped.
fn stopped_at_three(label: &str) -> Fixture {
    let fixture = Fixture::new(label).with_items(1).pausing();
    fixture.send(items(1..=3));
    let replica = fixture.start();
    fixture.await_ids("item_view", 1..=3);
    replica.stop();
    assert_eq!(fixture.committed("item", 0), Some(3));
    fixture
}

/// Changes a stored row behind the service's back: it is right again only if its record is applied again.
fn deface(fixture: &Fixture, id: i64) {
    block_on(fixture.mongo.collection("item").update_one(doc! {"_id": id}, doc! {"$set": {"name": "defaced"}}))
        .unwrap();
}

#[test]
fn a_new_pipeline_starts_at_the_beginning_whatever_its_group_says() {
    let fixture = Fixture::new("inherited").with_items(1);
    fixture.send(items(1..=5));
    fixture.kafka.commit(&fixture.name, &fixture.topic("item"), 0, 4);
    let _replica = fixture.start();
    fixture.await_ids("item_view", 1..=5);
    assert!(fixture.audit().is_empty());
}

#[test]
fn with_expired_group_offsets_reading_starts_at_the_checkpoint() {
    let fixture = stopped_at_three("expired");
    fixture.kafka.delete_group(&fixture.name);
    deface(&fixture, 3);
    fixture.send(items(4..=5));
    let _replica = fixture.start();
    fixture.await_ids("item_view", 1..=5);
    fixture.await_committed("item", 0, 5);
    assert_eq!(fixture.mongo.document("item", 3)["name"], "defaced");
}

#[test]
fn a_group_behind_the_checkpoint_replays_without_showing_old_data() {
    let fixture = stopped_at_three("rewound");
    fixture.send([Record::row("item", json!({"id": 1, "name": "newer"})), Record::delete("item", 2)]);
    let replica = fixture.start();
    fixture.await_ids("item_view", [1, 3]);
    replica.stop();

    deface(&fixture, 3);
    // MongoDB now refuses the older versions, so writing one would halt the topic.
    fixture.mongo.command(doc! {"collMod": "item", "validator": {"name": {"$nin": ["item 1", "item 2"]}}});
    fixture.kafka.commit(&fixture.name, &fixture.topic("item"), 0, 0);
    let _replica = Replica::spawn(fixture.command(&["run"]).env("BATCH_MAX_RECORDS", "1"));
    fixture.await_committed("item", 0, 5);
    assert_eq!(fixture.mongo.document("item", 3)["name"], "item 3");
    assert_eq!(fixture.mongo.document("item", 1)["name"], "newer");
    assert_eq!(fixture.mongo.ids("item"), [1, 3]);
}

#[test]
fn a_group_moved_ahead_without_a_halt_is_not_followed() {
    let fixture = stopped_at_three("stray");
    fixture.send(items(4..=6));
    fixture.kafka.commit(&fixture.name, &fixture.topic("item"), 0, 6);
    let replica = fixture.start();
    let warning = replica.await_log(STRAY_OFFSET);
    assert!(warning["level"] == "WARN" && warning.to_string().contains("offsets reset"), "{warning}");
    fixture.await_ids("item_view", 1..=6);
    assert!(fixture.audit().is_empty());
}

#[test]
fn an_offset_that_was_ahead_before_the_halt_is_not_taken_for_a_reset() {
    let fixture = Fixture::new("ahead").with_items(1);
    fixture.send([Record::malformed("item", 1), item(2), item(3)]);
    fixture.kafka.commit(&fixture.name, &fixture.topic("item"), 0, 2);
    for _restart in 0..2 {
        let replica = fixture.start();
        assert_eq!(replica.exit_code(), Some(1));
        assert_eq!(replica.await_log("FD_RTVU_E5002")["offset"], 0);
    }
    assert!(fixture.audit().is_empty() && fixture.mongo.ids("item").is_empty());
}

#[test]
fn a_restored_mongodb_is_caught_up_whether_the_service_ran_meanwhile_or_not() {
    let mut set = MongoSet::running(1);
    let fixture = Fixture::on("restored", None, Some(&set.url())).with_items(2);
    let replica = fixture.start();
    fixture.send(items(1..=4));
    fixture.await_ids("item_view", 1..=4);
    set.members[0].back_up();
    fixture.send(items(5..=8).into_iter().chain([Record::delete("item", 1)]));
    fixture.await_ids("item_view", 2..=8);
    // Nothing is produced after this, so the service must notice while it is idle.
    set.members[0].restore();
    fixture.await_ids("item_view", 2..=8);

    set.members[0].back_up();
    fixture.send(items(9..=12));
    fixture.await_ids("item_view", 2..=12);
    replica.stop();
    set.members[0].restore();
    assert_eq!(fixture.mongo.ids("item_view").len(), 7);
    let replica = fixture.start();
    replica.await_log(STRAY_OFFSET);
    fixture.await_ids("item_view", 2..=12);
    assert!(fixture.audit().is_empty());
}

#[test]
fn when_retention_has_passed_the_checkpoint_the_topic_halts_and_names_the_range() {
    let fixture = stopped_at_three("retention");
    let topic = fixture.topic("item");
    fixture.send(items(4..=9));
    fixture.kafka.delete_records(&topic, 0, 7);
    let replica = fixture.start();
    let line = replica.await_log("FD_RTVU_E2003");
    let message = line["message"].as_str().unwrap().replace(&topic, "");
    assert!(message.contains('3') && message.contains(['6', '7']), "{line}");
    assert!(line["hint"].as_str().unwrap().contains("initial load"), "{line}");
    fixture.await_stale("item_view", "FD_RTVU_E2003");
    assert_eq!(fixture.mongo.ids("item"), [1, 2, 3]);

    let retain = "kafka-configs.sh --bootstrap-server $KAFKA_BROKERS --topic $TOPIC --alter --add-config retention.ms=2592000000";
    fixture.runbook(&[("TOPIC", &topic)], retain).success();
    fixture.runbook(&[("TOPIC", &topic)], ACCEPT).success();
    fixture.await_ids("item_view", [1, 2, 3, 8, 9]);
    assert_eq!(fixture.audit_summary(), ["skip 0 3..7"]);
}

#[test]
fn retention_that_stops_at_the_checkpoint_loses_nothing() {
    let fixture = stopped_at_three("just-kept");
    fixture.send(items(4..=5));
    fixture.kafka.delete_records(&fixture.topic("item"), 0, 3);
    // Not even a group that lags behind the log's start makes it a loss.
    fixture.kafka.commit(&fixture.name, &fixture.topic("item"), 0, 1);
    let _replica = fixture.start();
    fixture.await_ids("item_view", 1..=5);
}

#[test]
fn a_recreated_topic_halts_until_a_reset_starts_a_new_epoch() {
    let fixture = stopped_at_three("recreated");
    let topic = fixture.topic("item");
    fixture.kafka.delete_topic(&topic);
    fixture.create_topics(&["item"], 1);
    // Longer than the old log, so only the topic's id gives it away. Row 3 is now at a lower offset than it was.
    fixture.send([Record::row("item", json!({"id": 3, "name": "new epoch"}))].into_iter().chain(items(4..=8)));
    let replica = fixture.start();
    assert_eq!(replica.await_log("FD_RTVU_E2004")["topic"], topic);
    fixture.await_halt(&topic, "FD_RTVU_E2004");
    assert_eq!(fixture.mongo.ids("item"), [1, 2, 3]);

    fixture.runbook(&[("TOPIC", &topic)], ACCEPT).success();
    fixture.await_ids("item_view", 1..=8);
    assert_eq!(fixture.mongo.document("item_view", 3)["name"], "new epoch");
    let audit = fixture.audit();
    assert_eq!(audit.iter().map(|entry| entry.get_str("action").unwrap()).collect::<Vec<_>>(), ["new-epoch"]);
}

#[test]
fn lost_triggers_cause_a_rebuild() {
    let fixture = Fixture::new("triggers").with_items(1);
    let (replica, triggers) = (fixture.start(), fixture.trigger_topic("item_view"));
    fixture.send(items(1..=3));
    fixture.await_fresh(&["item_view"]);
    let partitions = fixture.kafka.partitions(&triggers).unwrap();
    let lose_triggers_of = |changes: Vec<Record>, lose: &dyn Fn()| {
        fixture.cli(&["pause", "--view", "item_view"]).success();
        replica.await_metric("viewkeeper_topic_paused", &[("topic", &triggers)], 1.0);
        let last = fixture.send(changes).pop().unwrap();
        fixture.await_committed("item", 0, last.offset + 1);
        replica.await_metric_above("viewkeeper_consumer_lag", &[("topic", &triggers)], 0.0);
        lose();
        fixture.cli(&["resume", "--view", "item_view"]).success();
        fixture.await_fresh(&["item_view"]);
    };

    lose_triggers_of(vec![Record::delete("item", 1), item(4)], &|| {
        for partition in 0..partitions {
            fixture.kafka.delete_records(&triggers, partition, fixture.kafka.end_offset(&triggers, partition));
        }
    });
    assert_eq!(fixture.mongo.ids("item_view"), [2, 3, 4]);
    replica.await_log("FD_RTVU_E3002");

    lose_triggers_of(vec![Record::delete("item", 2), item(5)], &|| fixture.kafka.delete_topic(&triggers));
    assert_eq!(fixture.mongo.ids("item_view"), [3, 4, 5]);
    assert_eq!(fixture.kafka.partitions(&triggers), Some(partitions));
    fixture.send([item(6)]);
    fixture.await_ids("item_view", 3..=6);
}
