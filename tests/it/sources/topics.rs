//! Source topics as they come in practice: compressed, transactional, late, growing, and too busy to keep up with.

use serde_json::json;

use crate::support::{Fixture, ITEMS, Record, eventually, item, items, note, now_ms};

#[test]
fn every_compression_codec_is_read() {
    let fixture = Fixture::new("codecs").with_items(1);
    // librdkafka sends a batch uncompressed unless compressing makes it smaller.
    let padded = |id| Record::row("item", json!({"id": id, "padding": "compress me ".repeat(200)}));
    for (first, codec) in (0..).step_by(10).zip(["gzip", "snappy", "lz4", "zstd"]) {
        let producer = fixture.kafka.producer(&[("compression.type", codec)]);
        producer.send(fixture.addressed((first..first + 10).map(padded)));
    }
    let _replica = fixture.start();
    fixture.await_ids("item_view", 0..40);
}

#[test]
fn transaction_markers_and_aborted_records_leave_no_lag() {
    let fixture = Fixture::new("transactions").with_items(1);
    let replica = fixture.start();
    let producer = fixture.kafka.producer(&[("transactional.id", &fixture.name)]);
    producer.init_transactions();
    producer.send_committed(fixture.addressed(items(1..=2)));
    producer.send_aborted(fixture.addressed([item(3), Record::malformed("item", 4)]));
    producer.send_committed(fixture.addressed([item(5)]));
    producer.send_aborted(fixture.addressed([item(6)]));

    // Six records and four markers.
    let topic = fixture.topic("item");
    replica.await_metric("viewkeeper_checkpoint_offset", &[("topic", &topic)], 10.0);
    replica.await_metric("viewkeeper_consumer_lag", &[("topic", &topic)], 0.0);
    fixture.await_committed("item", 0, 10);
    fixture.await_fresh(&["item_view"]);
    assert_eq!(fixture.mongo.ids("item_view"), [1, 2, 5]);
}

#[test]
fn a_missing_topic_is_waited_for_while_the_others_flow() {
    let fixture = Fixture::new("missing");
    fixture.set_pipeline(ITEMS);
    fixture.create_topics(&["note"], 1);
    let (replica, topic) = (fixture.start(), fixture.topic("item"));
    assert_eq!(replica.await_log("FD_RTVU_E2002")["topic"], topic);
    replica.await_metric("viewkeeper_topic_missing", &[("topic", &topic)], 1.0);
    fixture.await_state(&topic, "waiting");
    replica.await_ready();
    fixture.send([note(1)]);
    fixture.await_ids("note_view", [1]);
    assert_eq!(fixture.kafka.partitions(&topic), None);

    fixture.create_topics(&["item"], 3);
    fixture.send(items(1..=9));
    fixture.await_ids("item_view", 1..=9);
    replica.await_metric("viewkeeper_topic_missing", &[("topic", &topic)], 0.0);
}

#[test]
fn a_backlog_that_never_ends_does_not_starve_another_topic() {
    let mut fixture = Fixture::new("starved");
    fixture.set_pipeline("projections: [{name: a, topic: a, key: [id]}, {name: b, topic: b, key: [id]}]");
    fixture.create_topics(&["a", "b"], 1);
    // One slow reader for both.
    fixture.set_env("WORKERS", "1");
    fixture.set_env("BATCH_MAX_RECORDS", "1");
    let replica = fixture.start();
    // Each way round, since Kafka's client favours one of the two.
    for (busy, quiet) in [("a", "b"), ("b", "a")] {
        let (topic, mut sent) = (fixture.topic(busy), 0.0);
        let applied = || replica.metrics().sum("viewkeeper_records_applied_total", &[("topic", &topic)]).unwrap_or(0.0);
        // Several times what is prefetched.
        let mut keep_busy = || {
            let missing = (applied() + 100.0 - sent).max(0.0);
            let large = Record::row(busy, json!({"id": 0, "text": "x".repeat(200_000)}));
            fixture.send(std::iter::repeat_n(large, missing as usize));
            sent += missing;
        };
        eventually("the backlog is under way", || {
            keep_busy();
            applied() > 30.0
        });
        fixture.send([Record::row(quiet, json!({"id": 1}))]);
        eventually("the quiet topic is read", || {
            keep_busy();
            fixture.mongo.ids(quiet).contains(&json!(1))
        });
        fixture.await_committed(busy, 0, fixture.kafka.end_offset(&topic, 0));
    }
}

#[test]
fn added_partitions_are_read_from_their_start_and_a_moved_key_keeps_its_order() {
    let fixture = Fixture::new("grown").with_items(1);
    let named = |id, name| Record::row("item", json!({"id": id, "name": name}));
    let _replica = fixture.start();
    let time = now_ms();
    fixture.send([item(9), item(9), named(1, "before").at(time)]);
    fixture.await_ids("item_view", [1, 9]);

    fixture.kafka.grow_topic(&fixture.topic("item"), 3);
    // Row 1 moves on, to a lower offset than it had. Row 2 is deleted there before its older record is read.
    fixture.send([named(1, "after").on(1).at(time + 1), Record::delete("item", 2).on(2).at(time + 1), item(3).on(2)]);
    fixture.await_fresh(&["item_view"]);
    assert_eq!(fixture.mongo.ids("item_view"), [1, 3, 9]);
    fixture.send([named(1, "late").on(0).at(time), named(2, "late").on(0).at(time)]);
    fixture.await_fresh(&["item_view"]);
    assert_eq!(fixture.mongo.ids("item_view"), [1, 3, 9]);
    assert_eq!(fixture.mongo.document("item_view", 1)["name"], "after");
}
