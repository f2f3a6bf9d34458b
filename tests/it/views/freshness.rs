//! Staleness is never hidden: the marker in MongoDB, the metrics and `status` agree on which view is behind and why.

use std::process::Command;

use bson::doc;
use serde_json::Value;

use crate::recovery::halts::send_a_bad_record;
use crate::support::{
    Fixture, ITEMS, Mongo, Record, Replica, eventually, eventually_equal, item, now_ms, repository, run,
};

const STOPPED: &str = "FD_RTVU_E1005";

fn fresh_as_of(fixture: &Fixture, view: &str) -> i64 {
    let marker = fixture.mongo.find("_viewkeeper_views", doc! {"_id": view}).remove(0);
    marker.get_datetime("freshAsOf").unwrap().timestamp_millis()
}

fn view_status(fixture: &Fixture) -> Value {
    let mut status = fixture.runbook(&[], "viewkeeper status -f pipeline.yaml --json").json();
    assert_eq!(status["views"][0]["view"], "item_view");
    status["views"][0].take()
}

#[test]
fn a_halt_makes_only_its_own_views_stale() {
    let fixture = Fixture::new("stale").with_items(1).pausing();
    let (replica, topic) = (fixture.start(), fixture.topic("item"));
    let up_to_date = |view| fixture.mongo.document("_viewkeeper_views", view)["upToDate"].take();
    eventually_equal("upToDate", true, || up_to_date("item_view"));

    send_a_bad_record(&fixture);
    let sent = now_ms();
    fixture.await_stale("item_view", &topic);
    fixture.await_stale("item_view", "FD_RTVU_E5002");
    replica.await_metric("viewkeeper_view_up_to_date", &[("view", "item_view")], 0.0);
    replica.await_metric_above("viewkeeper_view_staleness_seconds", &[("view", "item_view")], 3.0);
    fixture.await_fresh(&["note_view"]);
    eventually_equal("upToDate", true, || up_to_date("note_view"));
    assert!(fresh_as_of(&fixture, "item_view") <= sent);
    let status = view_status(&fixture);
    assert!(status["upToDate"] == false && status["reason"].as_str().unwrap().contains(&topic), "{status}");

    fixture.cli(&["offsets", "reset", "--topic", &topic, "--shift-by", "1", "--execute"]).success();
    fixture.await_fresh(&["item_view"]);
    eventually_equal("upToDate", true, || up_to_date("item_view"));
}

#[test]
fn a_crash_leaves_the_marker_saying_why() {
    let fixture = Fixture::new("last-word").with_items(1);
    let replica = fixture.start();
    fixture.await_fresh(&["item_view"]);
    send_a_bad_record(&fixture);
    assert_eq!(replica.exit_code(), Some(1));
    // Both are cleared by the time that it has exited.
    assert_eq!(fixture.marker("item_view")["code"], "FD_RTVU_E5002");
    assert_eq!(fixture.marker("note_view")["code"], STOPPED);
}

#[test]
fn the_last_replica_to_stop_clears_the_markers() {
    let fixture = Fixture::new("farewell").with_items(2);
    let [first, second, third] = [(); 3].map(|()| fixture.start());
    fixture.await_members(3);
    fixture.await_up_to_date("item_view");
    first.stop();
    fixture.await_up_to_date("item_view");
    [&second, &third].iter().for_each(|replica| replica.signal("TERM"));
    assert_eq!([second.exit_code(), third.exit_code()], [Some(0); 2]);
    let marker = fixture.marker("item_view");
    assert!(marker["upToDate"] == false && marker["code"] == STOPPED, "{marker}");
}

#[test]
fn staleness_grows_while_the_service_is_dead() {
    let fixture = Fixture::new("dead").with_items(1);
    let replica = fixture.start();
    fixture.await_up_to_date("item_view");
    replica.kill();
    let killed = now_ms();
    fixture.send([item(1)]);
    eventually("status shows the view as stale", || view_status(&fixture)["stalenessSeconds"].as_f64() > Some(3.0));
    assert!(fresh_as_of(&fixture, "item_view") <= killed);
    assert_eq!(fixture.topic_status(&fixture.topic("item"))["lag"], 1);
    eventually("status misses the replica", || fixture.cli(&["status"]).success().contains("No replica has been seen"));
    assert_eq!(view_status(&fixture)["code"], STOPPED);
    eventually("MongoDB takes the marker away", || fixture.marker("item_view")["upToDate"] != true);
    assert_eq!(view_status(&fixture)["upToDate"], false);
}

#[test]
fn a_replica_whose_clock_is_ahead_makes_no_view_fresher() {
    let fixture = Fixture::new("clock").with_items(1);
    let library = fixture.write("ahead.so", "");
    let source = repository("tests/it/support/ahead.c");
    run(Command::new("cc").args(["-Wall", "-Werror", "-shared", "-fPIC", "-o"]).arg(&library).arg(source)).success();
    let replica = Replica::spawn(fixture.command(&["run"]).env("LD_PRELOAD", library));
    fixture.await_up_to_date("item_view");
    let logged: jiff::Timestamp = replica.logs()[0]["timestamp"].as_str().unwrap().parse().unwrap();
    assert!(logged.as_millisecond() > now_ms() + 1_800_000, "the replica's clock is not ahead");
    assert!(fresh_as_of(&fixture, "item_view") <= now_ms());
    replica.kill();
    fixture.send([item(1)]);
    eventually("the view is behind", || view_status(&fixture)["upToDate"] == false);
}

#[test]
fn records_behind_an_open_transaction_are_lag() {
    let fixture = Fixture::new("open").with_items(1);
    let (replica, topic) = (fixture.start(), fixture.topic("item"));
    fixture.await_up_to_date("item_view");
    let producer = fixture.kafka.producer(&[("transactional.id", &fixture.name), ("transaction.timeout.ms", "600000")]);
    producer.init_transactions();
    producer.send_uncommitted(fixture.addressed([item(1)]));
    let opened = now_ms();
    fixture.send([item(2), item(3)]);
    replica.await_metric("viewkeeper_consumer_lag", &[("topic", &topic)], 3.0);
    fixture.await_doubt(&replica, "item_view", "FD_RTVU_E2014");
    assert!(fresh_as_of(&fixture, "item_view") <= opened);
    producer.commit();
    fixture.await_up_to_date("item_view");
    assert_eq!(fixture.mongo.ids("item_view"), [1, 2, 3]);
}

#[test]
fn a_silent_connector_makes_only_its_own_views_stale() {
    const SILENT: &str = "FD_RTVU_E2015";
    let fixture = Fixture::new("silent").with_items(1);
    let sources =
        format!("sources: [{{name: a, heartbeatTopic: {}, maxSilenceSeconds: 5}}, {{name: b}}]", fixture.topic("beat"));
    fixture.set_pipeline(
        &(sources
            + &ITEMS.replace("topic: item", "source: a, topic: item").replace("topic: note", "source: b, topic: note")),
    );
    let replica = fixture.start();
    assert!(fixture.await_doubt(&replica, "item_view", SILENT).contains("does not exist"));
    fixture.create_topics(&["beat"], 1);
    // The connector's clock is a day behind.
    let beat = || fixture.send([Record::raw("beat", "{}", r#"{"ts_ms":1}"#).at(now_ms() - 86_400_000)]);
    fixture.send([item(1).source(serde_json::json!({"ts_ms": now_ms() - 100_000}))]);
    eventually("heartbeats make the view up to date", || {
        beat();
        fixture.marker("item_view")["upToDate"] == true && replica.get("/-/check-up").0 == 200
    });

    assert!(fixture.await_doubt(&replica, "item_view", SILENT).contains("for 5 seconds"));
    replica.await_metric("viewkeeper_source_silent", &[("source", "a")], 1.0);
    fixture.await_up_to_date("note_view");
    fixture.send([item(2).source(serde_json::json!({"ts_ms": now_ms() - 100_000}))]);
    replica.await_metric_above("viewkeeper_commit_to_view_seconds_sum", &[("view", "item_view")], 100.0);
}

#[test]
fn a_second_deployment_stays_out_of_the_group_and_says_so() {
    let fixture = Fixture::new("twins").with_items(2);
    let first = fixture.start();
    fixture.await_members(1);
    let other = Mongo::connect(&fixture.mongo.url, &format!("{}-twin", fixture.name));
    let second = Replica::spawn(fixture.command(&["run"]).env("MONGODB_URL", &other.url));
    eventually("the second says why it waits", || {
        let (status, problems) = second.get("/-/check-up");
        status == 503 && problems.contains("FD_RTVU_E2016")
    });
    fixture.send([item(1).on(0), item(2).on(1)]);
    fixture.await_up_to_date("item_view");
    assert_eq!(fixture.mongo.ids("item_view"), [1, 2]);
    assert_eq!(other.document("_viewkeeper_views", "item_view")["code"], "FD_RTVU_E2016");
    let status = run(fixture.command(&["status", "--json"]).env("MONGODB_URL", &other.url)).json();
    assert_eq!(status["views"][0]["code"], "FD_RTVU_E2016");
    first.stop();
    eventually_equal("the second's view", vec![1, 2], || other.ids("item_view"));
    second.stop();
    other.command(doc! {"dropDatabase": 1});
}
