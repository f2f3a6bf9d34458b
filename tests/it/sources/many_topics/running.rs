//! A running service that reads several topics into one projection, and the operator's commands on those topics.

use serde_json::{Value, json};

use super::{VIEW, sale, sales};
use crate::support::{Fixture, Record, eventually, eventually_some, snapshot};

#[test]
fn two_replicas_pick_up_new_topics_and_partitions_and_go_on_after_a_restart() {
    let fixture = Fixture::new("union-new");
    fixture.set_sales(&fixture.matching(r"p\d"));
    let (first, second) = (fixture.start(), fixture.start());
    assert!(fixture.await_doubt(&first, VIEW, "FD_RTVU_E2002").contains("no topic matches"));
    fixture.await_members(2);

    fixture.create_topics(&["p2", "p2_old"], 2);
    fixture.send(sales("p2", 1..=6).into_iter().chain([sale("p2_old", 99)]));
    fixture.expect_sales(1..=6);
    // The first proof from after a topic's records must cover them, although no replica knew of the topic.
    for (topic, id) in [("p1", 7), ("p3", 8)] {
        fixture.create_topics(&[topic], 1);
        fixture.send([sale(topic, id)]);
        fixture.await_fresh(&[VIEW]);
        assert_eq!(fixture.mongo.ids(VIEW), Vec::from_iter(1..=id));
    }
    fixture.kafka.grow_topic(&fixture.topic("p1"), 2);
    fixture.send([sale("p1", 9).on(1), Record::delete("p2", 1)]);
    fixture.expect_sales(2..=9);

    let topic = fixture.topic("p1");
    let partition = |number| json!({"partition": number, "offset": 1, "start": 0, "end": 1, "lag": 0});
    assert_eq!(fixture.topic_status(&topic)["partitions"], json!([partition(0), partition(1)]));
    fixture.await_committed("p1", 1, 1);
    for replica in [&first, &second] {
        replica.await_metric("viewkeeper_checkpoint_offset", &[("topic", &topic), ("partition", "1")], 1.0);
    }
    let applied =
        [&first, &second].map(|it| it.metrics().sum("viewkeeper_records_applied_total", &[("topic", &topic)]));
    assert_eq!(applied.into_iter().flatten().sum::<f64>(), 2.0);

    first.kill();
    second.stop();
    fixture.create_topics(&["p0"], 1);
    fixture.send([sale("p0", 10), Record::delete("p3", 8)]);
    assert_eq!(fixture.topic_status(&fixture.topic("p0"))["projection"], "sale");
    let reason = fixture.cli(&["status", "--json"]).json()["views"][0]["reason"].take();
    assert_eq!(reason, format!("the topic {} is new, and has yet to be read", fixture.topic("p0")));
    let _replica = fixture.start();
    fixture.expect_sales([2, 3, 4, 5, 6, 7, 9, 10]);
    fixture.cli(&["verify"]).success();
}

#[test]
fn a_listed_topic_is_waited_for_unless_it_may_be_missing() {
    let fixture = Fixture::new("union-missing");
    let listing = fixture.listing(&["p1", "p2"]);
    fixture.set_sales(&listing);
    fixture.create_topics(&["p2"], 1);
    fixture.send([sale("p2", 1)]);
    let (replica, missing) = (fixture.start(), fixture.topic("p1"));
    assert!(fixture.await_doubt(&replica, VIEW, "FD_RTVU_E2002").contains(&format!("{missing} does not exist")));
    fixture.await_ids(VIEW, [1]);
    replica.await_metric("viewkeeper_topic_missing", &[("topic", &missing)], 1.0);
    replica.await_metric("viewkeeper_topic_missing", &[("topic", &fixture.topic("p2"))], 0.0);
    replica.stop();

    fixture.set_sales(&format!("{listing}, allowMissingTopic: true"));
    let _replica = fixture.start();
    fixture.expect_sales([1]);
    fixture.create_topics(&["p1"], 1);
    fixture.send([sale("p1", 2)]);
    fixture.expect_sales([1, 2]);
}

#[test]
fn halts_and_their_answers_name_the_real_topic_and_partition() {
    let fixture = Fixture::new("union-halts").pausing();
    fixture.set_sales(&fixture.listing(&["p1", "p2"]));
    fixture.create_topics(&["p1", "p2"], 2);
    fixture.send([sale("p1", 1).on(1)]);
    let (replica, topic) = (fixture.start(), fixture.topic("p2"));
    fixture.expect_sales([1]);
    let halt_at = |id: i64, offset: i64| {
        fixture.send([Record::malformed("p2", id).on(1)]);
        let halt = || Some(fixture.topic_status(&topic)["halt"].take()).filter(|halt| halt["offset"] == offset);
        eventually_some("the topic halts", halt)
    };

    let halt = halt_at(2, 0);
    assert_eq!(halt["partition"], 1);
    let logged = replica.await_log(halt["code"].as_str().unwrap());
    assert_eq!((&logged["topic"], &logged["partition"]), (&json!(topic), &json!(1)));
    fixture.await_stale(VIEW, &format!("{topic} is halted"));
    assert_eq!(fixture.follow(&halt["next"], "").json()["topic"], topic);
    fixture.cli(&["status", "--record", "--topic", &fixture.topic("p1")]).failure("has not halted");
    // The other topic's record at the same partition and offset is not passed.
    let moves = fixture.on_topic("p2", "offsets reset --to-latest --execute");
    assert!(moves.contains(&topic) && !moves.contains(&fixture.topic("p1")), "{moves}");

    halt_at(3, 1);
    let value = fixture.write("value.json", sale("p2", 3).value.unwrap());
    assert!(
        fixture
            .on_topic("p2", &format!("resume --replace-value {}", value.display()))
            .contains("partition 1, offset 1")
    );
    fixture.expect_sales([1, 3]);

    halt_at(4, 2);
    replica.stop();
    fixture.await_members(0);
    let (group, partition) = (fixture.name.as_str(), format!("{topic}:1"));
    let reset =
        ["consumer-groups", "--group", group, "--topic", &partition, "--reset-offsets", "--shift-by", "1", "--execute"];
    fixture.kafka.tool(&reset).success();
    fixture.on_topic("p1", "pause");
    fixture.send([sale("p1", 5).on(1), sale("p2", 6).on(1)]);
    let _replica = fixture.start();
    fixture.await_state(&topic, "paused");
    fixture.on_topic("p2", "resume");
    fixture.expect_sales([1, 3, 5, 6]);
    assert_eq!(fixture.audit_by_topic(), ["skip p2 1 0..1", "replace p2 1 1..2", "skip p2 1 2..3"]);

    fixture.mongo.command(bson::doc! {"delete": "sale", "deletes": [{"q": {}, "limit": 0}]});
    fixture.on_topic("p2", "reload --execute");
    fixture.await_ids("sale", [1, 3, 5, 6]);
    fixture.expect_sales([1, 3, 5, 6]);
    assert_eq!(fixture.audit_by_topic()[3], "reload p2 0 0..0");
}

#[test]
fn a_pattern_leaves_out_the_pipelines_own_topics_and_events_name_the_real_one() {
    let fixture = Fixture::new("union-own");
    fixture.set_pipeline(&format!(
        "sources: [{{name: shop, heartbeatTopic: {0}.beat, maxSilenceSeconds: 600}}]
projections: [{{name: sale, key: [id], topicPattern: '.*{0}.*', publish: {{topic: events}}}}]
views: [{{name: {VIEW}, from: sale}}]",
        fixture.name
    ));
    fixture.create_topics(&["p1", "p2", "beat", "events"], 2);
    fixture.send([sale("p2", 1).on(1), Record::raw("beat", "{}", "beat")]);
    let replica = fixture.start();
    fixture.expect_sales([1]);
    let event = eventually_some("an event", || fixture.kafka.read_all(&fixture.topic("events")).pop());
    let told =
        String::from_utf8(event.value.unwrap()).unwrap() + &Value::from_iter(event.headers.into_values()).to_string();
    assert!(told.contains(&fixture.topic("p2")) && !told.contains("65537"), "{told}");
    fixture.expect_sales([1]);
    let topics =
        replica.status()["topics"].as_array().unwrap().iter().map(|it| it["topic"].clone()).collect::<Vec<_>>();
    assert_eq!(topics, [fixture.topic("p1"), fixture.topic("p2"), fixture.trigger_topic(VIEW)]);
}

#[test]
fn a_topic_that_two_patterns_match_is_read_by_neither() {
    let fixture = Fixture::new("union-contest");
    let set = |other: &str| {
        let (one, other) = (fixture.matching("p.*"), fixture.matching(other));
        fixture.set_pipeline(&format!(
            "projections: [{{name: sale, key: [id], {one}}}, {{name: other, key: [id], {other}}}]
views: [{{name: {VIEW}, from: sale}}]"
        ));
    };
    set(".*1");
    fixture.create_topics(&["p1", "p2", "q1"], 1);
    fixture.send([sale("p1", 1), sale("p2", 2), sale("q1", 3)]);
    let replica = fixture.start();
    assert!(fixture.await_doubt(&replica, VIEW, "FD_RTVU_E2021").contains(&fixture.topic("p1")));
    fixture.await_ids("sale", [2]);
    fixture.await_ids("other", [3]);
    replica.stop();
    set("q1");
    let _replica = fixture.start();
    fixture.expect_sales([1, 2]);
}

#[test]
fn each_topic_has_its_own_snapshots_and_holes() {
    let fixture = Fixture::new("union-snapshots");
    fixture.set_sales(&fixture.matching(r"p\d"));
    fixture.create_topics(&["p1", "p2"], 2);
    fixture.send(snapshot(1, sales("p1", 1..=3)).into_iter().chain(snapshot(1, sales("p2", 4..=6))));
    let replica = fixture.start();
    fixture.expect_sales(1..=6);

    let mut second = snapshot(2, sales("p2", [4, 6]));
    let end = second.split_off(1);
    fixture.send(second);
    assert!(fixture.await_doubt(&replica, VIEW, "FD_RTVU_E2009").contains(&fixture.topic("p2")));
    fixture.send(end);
    fixture.await_doubt(&replica, VIEW, "FD_RTVU_E2010");
    assert!(fixture.on_topic("p2", "prune --execute").contains("snapshot: 1. Rows that stay: 5"));
    fixture.expect_sales([1, 2, 3, 4, 6]);

    // A topic that is found trimmed lacks rows, and only its own snapshot brings them.
    replica.stop();
    fixture.create_topics(&["p3"], 1);
    fixture.send([sale("p3", 7).committed(3)]);
    fixture.kafka.delete_records(&fixture.topic("p3"), 0, 1);
    let replica = fixture.start();
    let reason = fixture.await_doubt(&replica, VIEW, "FD_RTVU_E2006");
    assert!(reason.contains(&format!("partition 0 of {} starts at offset 1", fixture.topic("p3"))), "{reason}");
    fixture.send(snapshot(4, sales("p1", [1, 2, 3, 9])).into_iter().chain(snapshot(4, sales("p2", [4, 6, 10]))));
    eventually("the snapshots are in", || fixture.mongo.ids(VIEW).len() == 7);
    fixture.await_doubt(&replica, VIEW, "FD_RTVU_E2006");
    fixture.send(snapshot(5, sales("p3", [7, 8])));
    fixture.expect_sales([1, 2, 3, 4, 6, 7, 8, 9, 10]);
}

#[test]
fn prune_spares_the_rows_of_other_topics_where_records_name_no_table() {
    let fixture = Fixture::new("union-nameless");
    fixture.set_sales(&fixture.listing(&["p1", "p2"]));
    fixture.create_topics(&["p1", "p2"], 1);
    let nameless = |record: Record| record.source(json!({"name": null, "schema": null, "table": null}));
    let send = |number, records| fixture.send(snapshot(number, records).into_iter().map(nameless));
    send(1, sales("p1", 1..=2));
    send(2, sales("p2", 3..=5));
    let replica = fixture.start();
    fixture.expect_sales(1..=5);

    let before = jiff::Timestamp::now().to_string();
    send(3, sales("p2", 3..=4));
    fixture.await_doubt(&replica, VIEW, "FD_RTVU_E2010");
    let by_time = fixture.cli(&["prune", "--topic", &fixture.topic("p2"), "--before", &before, "--assume-whole"]);
    by_time.failure(&format!("{} has no record at or after that time", fixture.topic("p1")));
    fixture.on_topic("p2", "prune --execute");
    fixture.expect_sales(1..=4);
}

#[test]
fn a_row_moves_between_topics_in_either_order_and_two_live_ones_collide() {
    let fixture = Fixture::new("moved").pausing();
    fixture.set_sales(&fixture.matching(r"p\d"));
    fixture.create_topics(&["p1", "p2"], 2);
    let change = |topic, op, id: i64, transaction| {
        let after = if op == "d" { json!(null) } else { json!({"id": id, "part": topic}) };
        Record::change(topic, op, &json!({"id": id}), &after).committed(transaction)
    };
    let _replica = fixture.start();
    fixture.send([1, 2, 3].map(|id| change("p1", "c", id, 1)));
    fixture.expect_sales([1, 2, 3]);

    fixture.send([change("p1", "d", 1, 2)]);
    fixture.await_ids(VIEW, [2, 3]);
    fixture.send([change("p2", "c", 1, 2), change("p2", "c", 2, 3)]);
    fixture.send([change("p1", "d", 2, 3)]);
    let row = |id, part| json!({"_id": id, "id": id, "part": part});
    fixture.await_documents(VIEW, json!([row(1, "p2"), row(2, "p2"), row(3, "p1")]));

    fixture.send([change("p2", "c", 3, 4)]);
    let halt = fixture.await_halt(&fixture.topic("p2"), "FD_RTVU_E5020");
    assert!(["public.p1", "public.p2"].iter().all(|table| halt["message"].as_str().unwrap().contains(table)), "{halt}");
    fixture.send([change("p1", "d", 3, 5)]);
    fixture.await_documents(VIEW, json!([row(1, "p2"), row(2, "p2"), row(3, "p2")]));
    fixture.expect_sales([1, 2, 3]);
}
