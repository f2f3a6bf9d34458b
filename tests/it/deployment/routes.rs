//! The HTTP routes and metrics of a healthy service. The test of each failure checks what they show for that failure.

use serde_json::json;

use crate::support::{Fixture, eventually_equal, items, now_ms};

#[test]
fn a_healthy_service_says_so_and_counts_its_work() {
    let fixture = Fixture::new("routes").with_items(2);
    fixture.send(items(1..=10));
    let started = now_ms() as f64 / 1000.0;
    let replica = fixture.start();
    fixture.await_fresh(&["item_view", "note_view"]);
    for route in ["/-/healthz", "/-/ready", "/-/check-up", "/-/metrics", "/-/status"] {
        replica.await_route(route, 200);
    }
    assert_eq!(replica.get("/-/nothing").0, 404);

    let topic = fixture.topic("item");
    let (of_topic, of_view) = ([("topic", topic.as_str())], [("view", "item_view")]);
    replica.await_metric("viewkeeper_records_applied_total", &of_topic, 10.0);
    replica.await_metric("viewkeeper_checkpoint_offset", &of_topic, 10.0);
    replica.await_metric("viewkeeper_log_start_offset", &of_topic, 0.0);
    replica.await_metric("viewkeeper_consumer_lag", &[("topic", &topic), ("partition", "1")], 0.0);
    replica.await_metric("viewkeeper_topic_paused", &of_topic, 0.0);
    replica.await_metric("viewkeeper_view_up_to_date", &of_view, 1.0);
    replica.await_metric("viewkeeper_view_documents_written_total", &of_view, 10.0);
    replica.await_metric("viewkeeper_dependency_up", &[("dependency", "kafka")], 1.0);
    replica.await_metric("viewkeeper_dependency_up", &[("dependency", "mongodb")], 1.0);
    replica.await_metric_above("viewkeeper_batch_duration_seconds_count", &[("stage", "step")], 0.0);
    replica.await_metric_above("viewkeeper_batch_duration_seconds_count", &[("stage", "build")], 0.0);
    replica.await_metric_above("viewkeeper_view_document_max_bytes", &of_view, 0.0);
    replica.await_metric_above("viewkeeper_start_time_seconds", &[], started - 1.0);
    fixture.send(items([11]));
    replica.await_metric_above("viewkeeper_record_to_view_seconds_sum", &of_view, 0.0);
    let metrics = replica.metrics();
    assert!(metrics.sum("viewkeeper_view_staleness_seconds", &of_view).is_some());
    assert!(metrics.sum("viewkeeper_lag_sample_age_seconds", &[]).is_some());
    assert_eq!(metrics.sum("viewkeeper_errors_total", &[]).unwrap_or(0.0), 0.0, "{}", replica.log_text());

    let expected = json!([fixture.name, true, [], [topic, "item", "running", 0, null], ["item_view", ["item"], true]]);
    eventually_equal("/-/status", expected, || {
        let status = replica.status();
        let (topic, view) = (&status["topics"][0], &status["views"][0]);
        json!([
            status["pipeline"],
            status["ready"],
            status["problems"],
            [topic["topic"], topic["projection"], topic["state"], topic["lag"], topic["halt"]],
            [view["view"], view["projections"], view["upToDate"]],
        ])
    });

    let logs = replica.logs();
    assert!(!logs.is_empty());
    for line in logs {
        assert!(line["timestamp"].is_string() && line["message"].is_string() && line["level"] != "ERROR", "{line}");
    }
}
