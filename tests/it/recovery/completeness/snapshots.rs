//! Unfinished snapshots, and stored rows that a later snapshot omits.

use serde_json::json;

use super::{CHANGES_MISSING, LEFT_OUT, SNAPSHOT_OPEN, deploy, fixture, row};
use crate::support::{Record, Replica, item, items, now_ms, snapshot};

const REFUSED: &str = "FD_RTVU_E0006";

#[test]
fn half_a_snapshot_is_not_up_to_date_even_if_its_end_marker_is_read_first() {
    let fixture = fixture("half", 2);
    let rows = snapshot(1, items(1..=6));
    fixture.send(rows[..3].iter().map(|row| row.clone().on(0)));
    let (replica, topic) = (fixture.start(), fixture.topic("item"));
    fixture.await_ids("item_view", 1..=3);
    fixture.await_doubt(&replica, "item_view", SNAPSHOT_OPEN);
    assert!(fixture.marker("item_view")["freshAsOf"].is_null());
    assert!(fixture.cli(&["prune", "--topic", &topic, "--execute"]).failure(REFUSED).contains("has not ended"));

    let producer = fixture.kafka.producer(&[("transactional.id", &fixture.name)]);
    producer.init_transactions();
    producer.send_uncommitted(fixture.addressed(rows[3..5].iter().map(|row| row.clone().on(0))));
    fixture.send([rows[5].clone().on(1)]);
    fixture.await_ids("item_view", [1, 2, 3, 6]);
    assert_eq!(fixture.marker("item_view")["upToDate"], false);
    producer.commit();
    fixture.assert_settles_on(1..=6);
}

#[test]
fn rows_that_a_second_snapshot_leaves_out_are_pruned_or_kept() {
    let fixture = fixture("second", 3);
    let (replica, topic) = (fixture.start(), fixture.topic("item"));
    let variables = [("TOPIC", topic.as_str())];
    let dry_run = "viewkeeper prune -f pipeline.yaml --topic $TOPIC";
    fixture.send((1..=9).map(|id| item(id).committed(id)));
    fixture.assert_settles_on(1..=9);
    assert!(fixture.runbook(&variables, dry_run).failure(REFUSED).contains("no snapshot"));

    fixture.send(snapshot(10, items(1..=7)).into_iter().chain([item(10).committed(11)]));
    assert!(fixture.await_doubt(&replica, "item_view", LEFT_OUT).contains("left out 2 "));
    assert!(fixture.runbook(&variables, dry_run).success().contains("snapshot: 2. Rows that stay: 8"));
    fixture.runbook(&variables, "viewkeeper prune -f pipeline.yaml --topic $TOPIC --execute").success();
    fixture.assert_settles_on((1..=7).chain([10]));

    // A snapshot with a filter.
    fixture.send(snapshot(12, items(1..=2)));
    fixture.await_doubt(&replica, "item_view", LEFT_OUT);
    fixture.execute(&["accept"]);
    fixture.assert_settles_on((1..=7).chain([10]));
    assert_eq!(fixture.actions(), ["prune", "accept"]);
}

#[test]
fn each_table_of_a_topic_has_its_own_snapshots() {
    let fixture = fixture("tables", 2);
    let of = |table: &'static str| move |id| item(id).source(json!({"table": table}));
    fixture.send([snapshot(1, (1..=3).map(of("north"))), snapshot(2, (4..=6).map(of("south")))].concat());
    let replica = fixture.start();
    fixture.assert_settles_on(1..=6);
    fixture.send(snapshot(3, (4..=5).map(of("south"))));
    fixture.await_doubt(&replica, "item_view", LEFT_OUT);
    fixture.execute(&["prune"]);
    fixture.assert_settles_on(1..=5);
}

#[test]
fn without_markers_prune_needs_the_operators_word_and_a_reload_takes_it_back() {
    let fixture = fixture("prune", 3);
    let (topic, began) = (fixture.topic("item"), now_ms() - 60_000);
    let time = bson::DateTime::from_millis(began).try_to_rfc3339_string().unwrap();
    let variables = [("TOPIC", topic.as_str()), ("BEGAN", time.as_str())];
    let dry_run = "viewkeeper prune -f pipeline.yaml --topic $TOPIC --before $BEGAN --assume-whole";
    fixture.send((1..=6).map(|id| item(id).at(began - 1)));
    let replica = fixture.start();
    fixture.assert_settles_on(1..=6);
    assert!(fixture.runbook(&variables, dry_run).failure(REFUSED).contains("no snapshot"));

    fixture.send((1..=4).map(|id| item(id).at(began)));
    fixture.cli(&["prune", "--topic", &topic, "--before", &time, "--execute"]).failure(REFUSED);
    assert!(fixture.runbook(&variables, dry_run).success().contains("snapshot: 2. Rows that stay: 4"));
    fixture.await_ids("item", 1..=6);
    let execute = "viewkeeper prune -f pipeline.yaml --topic $TOPIC --before $BEGAN --assume-whole --execute";
    fixture.runbook(&variables, execute).success();
    fixture.assert_settles_on(1..=4);
    assert_eq!(fixture.audit()[0].get_datetime("before").unwrap().timestamp_millis(), began);

    // A replay revives nothing.
    fixture.execute(&["offsets", "reset", "--to-earliest"]);
    fixture.send([item(6), Record::delete("item", 1)]);
    fixture.assert_settles_on([2, 3, 4, 6]);
    fixture.execute(&["reload"]);
    assert!(fixture.await_doubt(&replica, "item_view", LEFT_OUT).contains("1 of the rows"));
    fixture.execute(&["accept"]);
    fixture.assert_settles_on(2..=6);
    fixture.execute(&["reload"]);
    fixture.assert_settles_on(2..=6);
}

#[test]
fn rows_that_were_pruned_on_the_operators_word_do_not_come_back_unnoticed() {
    let fixture = fixture("revived", 2);
    let (topic, began) = (fixture.topic("item"), now_ms() - 60_000);
    fixture.send((1..=3).map(|id| item(id).at(began - 1)).chain((1..=2).map(|id| item(id).at(began))));
    let replica = fixture.start();
    fixture.assert_settles_on(1..=3);
    let time = bson::DateTime::from_millis(began).try_to_rfc3339_string().unwrap();
    fixture.execute(&["prune", "--before", &time, "--assume-whole"]);
    fixture.assert_settles_on(1..=2);
    let mend = |replica: &Replica| {
        fixture.await_doubt(replica, "item_view", LEFT_OUT);
        fixture.follow(&fixture.topic_status(&topic)["incomplete"]["next"], "--execute").success();
        fixture.await_up_to_date("item_view");
    };

    fixture.mongo.command(bson::doc! {"drop": "item"});
    mend(&replica);
    assert_eq!(fixture.mongo.ids("item_view"), [1, 2]);
    replica.stop();
    deploy(&fixture, "types: {id: string}");
    let replica = fixture.start();
    replica.await_ready();
    mend(&replica);
    assert_eq!(fixture.mongo.ids("item_view"), ["1", "2"]);
}

#[test]
fn a_skipped_row_of_a_snapshot_keeps_its_marker_and_is_not_left_out() {
    let fixture = fixture("marker", 1);
    deploy(&fixture, "types: {size: int}");
    let (replica, topic) = (fixture.start(), fixture.topic("item"));
    // Each round leaves one more row out, and has a bad value in its first, a middle or its last row.
    fixture.send(snapshot(1, items(1..=6)));
    for (round, (rows, bad)) in (2..).zip([(5, 1), (4, 2), (3, 3)]) {
        let sized = |id| row(json!({"id": id, "size": if id == bad { "large" } else { "1" }}));
        fixture.send(snapshot(round, (1..=rows).map(sized)));
        fixture.await_halt(&topic, "FD_RTVU_E5007");
        fixture.execute(&["offsets", "reset", "--shift-by", "1"]);
        assert!(fixture.await_doubt(&replica, "item_view", LEFT_OUT).contains("left out 1 "));
        fixture.execute(&["prune"]);
        fixture.assert_settles_on(1..=rows);
    }
}

#[test]
fn the_end_of_a_snapshot_whose_other_rows_were_lost_prunes_nothing() {
    let fixture = fixture("remnant", 1);
    let topic = fixture.topic("item");
    fixture.send(snapshot(1, items(1..=4)));
    let replica = fixture.start();
    fixture.assert_settles_on(1..=4);
    replica.stop();
    fixture.send(snapshot(2, items(1..=4)));
    fixture.kafka.delete_records(&topic, 0, 7);
    let replica = fixture.start();
    fixture.await_halt(&topic, "FD_RTVU_E2003");
    fixture.execute(&["offsets", "reset", "--to-earliest"]);
    fixture.await_doubt(&replica, "item_view", CHANGES_MISSING);
    fixture.cli(&["prune", "--topic", &topic, "--execute"]).failure(REFUSED);
    fixture.execute(&["accept"]);
    fixture.assert_settles_on(1..=4);
    fixture.cli(&["prune", "--topic", &topic, "--execute"]).failure(REFUSED);
}
