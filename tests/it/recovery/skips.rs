//! An operator's skips and replacements of bad records, and what happens to them on a replay.

use serde_json::json;

use crate::support::{Fixture, Record, eventually_equal, item, items};

#[test]
fn a_skip_holds_on_every_replay_and_its_row_is_counted_until_it_changes() {
    let fixture = Fixture::new("skips").with_items(2).pausing();
    let topic = fixture.topic("item");
    fixture.send([
        item(1).on(0),
        Record::malformed("item", 1).on(0),
        item(2).on(0),
        Record::malformed("item", 3).on(1),
    ]);
    fixture.send([item(4).on(1)]);
    let replica = fixture.start();
    for _ in 0..2 {
        let halt = fixture.await_halt(&topic, "FD_RTVU_E5002");
        let partition = halt["partition"].to_string();
        assert_eq!(fixture.follow(&halt["next"], "").json()["topic"], topic);
        fixture
            .cli(&["offsets", "reset", "--topic", &topic, "--partition", &partition, "--shift-by", "1", "--execute"])
            .success();
    }
    let assert_counts = |rows: i64| {
        fixture.await_up_to_date("item_view");
        eventually_equal("the marker's count", rows, || fixture.marker("item_view")["skippedRows"].take());
        assert_eq!(fixture.topic_status(&topic)["skippedRows"], rows);
        replica.await_metric("viewkeeper_skipped_rows", &[("projection", "item")], rows as f64);
    };
    assert_counts(2);
    assert_eq!(fixture.marker("note_view")["skippedRows"], 0);

    for replay in [&["offsets", "reset", "--to-earliest"][..], &["reload"]] {
        fixture.cli(&[replay, &["--topic", &topic, "--execute"]].concat()).success();
        assert_counts(2);
        assert_eq!(fixture.mongo.ids("item_view"), [1, 2, 4]);
    }
    fixture.send([item(1).on(0)]);
    assert_counts(1);
    fixture.send([item(3).on(1)]);
    assert_counts(0);
}

#[test]
fn a_skipped_delete_and_its_tombstone_are_not_counted_once_the_skip_is_taken_back() {
    let fixture = Fixture::new("taken-back").with_items(1).pausing();
    let (_replica, topic) = (fixture.start(), fixture.topic("item"));
    let command = |words: &[&str]| fixture.cli(&[words, &["--topic", &topic]].concat()).success();
    let await_count = |rows| eventually_equal("the count", rows, || fixture.marker("item_view")["skippedRows"].take());
    fixture.send(items(1..=2));
    fixture.await_ids("item_view", 1..=2);
    command(&["pause"]);
    fixture.await_state(&topic, "paused");
    fixture.send([Record::delete("item", 1).committed(1), Record::tombstone("item", &json!({"id": 1}))]);
    command(&["offsets", "reset", "--to-latest", "--execute"]);
    command(&["resume"]);
    await_count(1);
    command(&["reload", "--with-skipped", "--execute"]);
    fixture.await_ids("item_view", [2]);
    await_count(0);
}

#[test]
fn every_halted_partition_is_listed() {
    let fixture = Fixture::new("several").with_items(3).pausing();
    let topic = fixture.topic("item");
    let replica = fixture.start();
    fixture.await_up_to_date("item_view");
    replica.stop();
    for partition in [0, 2] {
        fixture.send([item(1).on(partition)]);
        fixture.kafka.delete_records(&topic, partition, 1);
    }
    let replica = fixture.start();
    let listed = || {
        let halts = fixture.topic_status(&topic)["halts"].take();
        Vec::from_iter(halts.as_array().unwrap().iter().map(|halt| halt["partition"].clone()))
    };
    eventually_equal("the halted partitions", json!([0, 2]), listed);
    let table = fixture.cli(&["status"]).success();
    assert!(table.contains("--partition 0") && table.contains("--partition 2"), "{table}");
    eventually_equal("the problems", 2, || replica.get("/-/check-up").1.matches("is halted").count());
}

#[test]
fn a_replacement_that_would_halt_too_is_refused() {
    let fixture = Fixture::new("rehearsed").pausing();
    fixture.set_pipeline(
        "projections: [{name: item, topic: item, key: [id], indexes: [{columns: [name], unique: true}]}]",
    );
    fixture.create_topics(&["item"], 1);
    let renamed = Record::row("item", json!({"id": 2, "name": "renamed"}));
    fixture.send(items(1..=2).into_iter().chain([Record::malformed("item", 3), renamed]));
    let (_replica, topic) = (fixture.start(), fixture.topic("item"));
    fixture.await_halt(&topic, "FD_RTVU_E5002");
    let replace = |name: &str| {
        fixture.write("fixed.json", json!({"op": "u", "after": {"id": 3, "name": name}}).to_string());
        fixture.cli(&["resume", "--topic", &topic, "--replace-value", "fixed.json"])
    };
    replace("__debezium_unavailable_value").failure("FD_RTVU_E5004");
    replace("item 1").failure("FD_RTVU_E4003");
    assert!(fixture.audit().is_empty());
    // The next record frees this one.
    replace("item 2").success();
    fixture.await_ids("item", 1..=3);
}
