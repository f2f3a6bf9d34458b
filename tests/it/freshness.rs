//! Staleness is never hidden: the marker in MongoDB, the metrics and `status` agree on which view is behind and why.

use bson::doc;
use serde_json::Value;

use crate::halts::send_a_bad_record;
use crate::support::{Fixture, eventually, eventually_equal, item, now_ms};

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
    fixture.await_stale("item_view", "FD_RTVU_E5002");
}

#[test]
fn staleness_grows_while_the_service_is_dead() {
    let fixture = Fixture::new("dead").with_items(1);
    let replica = fixture.start();
    fixture.await_fresh(&["item_view"]);
    replica.kill();
    let killed = now_ms();
    fixture.send([item(1)]);
    eventually("status shows the view as stale", || view_status(&fixture)["stalenessSeconds"].as_f64() > Some(3.0));
    assert!(fresh_as_of(&fixture, "item_view") <= killed);
    assert_eq!(fixture.topic_status(&fixture.topic("item"))["lag"], 1);
    eventually("status misses the replica", || fixture.cli(&["status"]).success().contains("No replica has been seen"));
}
