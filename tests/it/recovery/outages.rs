//! During an outage the service stays alive, logs little and still stops on request. Afterwards it continues.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::{Fixture, ITEMS, KafkaServer, MongoSet, Record, Replica, Shop, eventually, items};

/// Long enough for the group to give up on a consumer that stopped polling, twice over.
const OUTAGE: Duration = Duration::from_secs(13);

fn with_short_poll_interval(mut fixture: Fixture) -> Fixture {
    fixture.set_env("KAFKA_PROPERTIES", "max.poll.interval.ms=6000");
    fixture
}

/// Watches a replica for the length of an outage.
#[track_caller]
fn assert_waits(fixture: &Fixture, replica: &Replica, dependency: &str, code: &str) {
    let (began, lines) = (Instant::now(), replica.logs().len());
    replica.await_log(code);
    replica.await_metric("viewkeeper_dependency_up", &[("dependency", dependency)], 0.0);
    replica.await_route("/-/ready", 503);
    let check_up = "curl --silent http://$REPLICA/-/check-up";
    let problems = fixture.runbook(&[("REPLICA", &format!("127.0.0.1:{}", replica.port))], check_up).success();
    assert!(problems.to_lowercase().contains(dependency), "{problems}");
    eventually("the outage has lasted", || {
        assert_eq!([replica.get("/-/healthz").0, replica.get("/-/ready").0], [200, 503]);
        began.elapsed() > OUTAGE
    });
    let logged = replica.logs().len() - lines;
    assert!(logged as u64 <= 10 + began.elapsed().as_secs() / 2, "{logged} lines in {:?}", began.elapsed());
}

#[test]
fn kafka_away_at_the_start_and_later() {
    let mut kafka = KafkaServer::stopped();
    let fixture = with_short_poll_interval(Fixture::on("no-kafka", Some(&kafka.brokers()), None));
    fixture.set_pipeline(ITEMS);
    let replica = fixture.start();
    replica.await_log("FD_RTVU_E2001");
    assert_eq!([replica.get("/-/healthz").0, replica.get("/-/ready").0], [200, 503]);
    kafka.start();
    fixture.create_topics(&["item", "note"], 2);
    fixture.send(items(1..=5));
    fixture.await_ids("item_view", 1..=5);
    replica.await_ready();

    kafka.kill();
    assert_waits(&fixture, &replica, "kafka", "FD_RTVU_E2001");
    fixture.await_stale("item_view", "Kafka");
    kafka.start();
    fixture.send(items(6..=10));
    fixture.await_ids("item_view", 1..=10);
    replica.await_route("/-/check-up", 200);

    // It cannot commit or leave the group now, and must not wait for that.
    kafka.kill();
    replica.await_route("/-/ready", 503);
    replica.stop();
}

#[test]
fn mongodb_away_at_the_start_and_later() {
    let mut set = MongoSet::running(1);
    let fixture = with_short_poll_interval(Fixture::on("no-mongodb", None, Some(&set.url()))).with_items(2);
    set.members[0].stop();
    fixture.send(items(1..=5));
    let replica = fixture.start();
    replica.await_log("FD_RTVU_E4001");
    assert_eq!([replica.get("/-/healthz").0, replica.get("/-/ready").0], [200, 503]);
    set.members[0].start();
    fixture.await_ids("item_view", 1..=5);
    replica.await_ready();
    // During the outage, lag counts from the last checkpoints that the replica has read.
    let item = fixture.topic("item");
    replica.await_metric("viewkeeper_consumer_lag", &[("topic", &item)], 0.0);

    // A backlog of 400 MB piles up, and must stay in Kafka.
    let before = replica.resident_bytes();
    set.members[0].kill();
    for id in 0..20 {
        fixture.send(std::iter::repeat_n(Record::row("note", json!({"id": id, "text": "x".repeat(200_000)})), 100));
    }
    fixture.send(items(6..=10));
    assert_waits(&fixture, &replica, "mongodb", "FD_RTVU_E4001");
    let grown = replica.resident_bytes().saturating_sub(before);
    assert!(grown < 150 << 20, "memory grew by {grown} bytes");
    replica.await_metric("viewkeeper_consumer_lag", &[("topic", &item)], 5.0);

    set.members[0].start();
    fixture.await_fresh(&["item_view", "note_view"]);
    fixture.await_ids("item_view", 1..=10);
    replica.await_route("/-/check-up", 200);

    set.members[0].kill();
    fixture.send(items([11]));
    replica.await_route("/-/ready", 503);
    replica.stop();
}

#[test]
fn sigterm_finishes_commits_and_leaves_the_group() {
    let mut fixture = Fixture::new("sigterm");
    // Too long to run out during the test: the group is empty only if the process left it.
    fixture.set_env("KAFKA_SESSION_TIMEOUT_MS", "290000");
    fixture.set_env("BATCH_MAX_RECORDS", "100");
    Shop::install(&fixture);
    let mut shop = Shop::new(4, 100);
    fixture.send(shop.changes(5000));
    let replica = fixture.start();
    replica.await_metric_above("viewkeeper_records_applied_total", &[], 0.0);
    replica.stop();
    fixture.await_members(0);
    for table in Shop::TABLES {
        for partition in fixture.topic_status(&fixture.topic(table))["partitions"].as_array().unwrap() {
            let committed = fixture.committed(table, partition["partition"].as_i64().unwrap() as i32);
            assert_eq!(committed.unwrap_or(0), partition["offset"].as_i64().unwrap_or(0), "{table}: {partition}");
        }
    }
    let _replica = fixture.start();
    shop.assert_converges(&fixture);
}

#[test]
fn rebalancing_is_cooperative() {
    let fixture = Fixture::new("cooperative").with_items(2);
    let _replicas = [fixture.start(), fixture.start()];
    fixture.await_members(2);
    let describe = "kafka-consumer-groups.sh --bootstrap-server $KAFKA_BROKERS --group $GROUP --describe --state";
    eventually("Kafka's tool shows the assignor", || {
        fixture.runbook(&[], describe).success().contains("cooperative-sticky")
    });
}
