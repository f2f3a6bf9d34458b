//! Topics that are added to a projection, removed from it, deleted or recreated.

use bson::doc;

use super::{VIEW, sale, sales};
use crate::support::{Fixture, Record, Replica, snapshot};

const LEFT: &str = "FD_RTVU_E2020";

fn redeploy(fixture: &Fixture, replica: Replica, settings: &str) -> Replica {
    replica.stop();
    fixture.set_sales(settings);
    let replica = fixture.start();
    replica.await_ready();
    replica
}

#[test]
fn a_projection_gains_topics_without_reading_its_first_again() {
    let fixture = Fixture::new("union-grown");
    fixture.set_sales("topic: p2");
    fixture.create_topics(&["p1", "p2"], 1);
    fixture.send([sale("p2", 1), sale("p2", 2), sale("p1", 3)]);
    let replica = fixture.start();
    fixture.expect_sales([1, 2]);
    fixture.kafka.delete_records(&fixture.topic("p2"), 0, 2);

    let replica = redeploy(&fixture, replica, &fixture.listing(&["p1", "p2"]));
    fixture.send([Record::delete("p2", 2)]);
    fixture.expect_sales([1, 3]);
    let replica = redeploy(&fixture, replica, &fixture.matching(r"p\d"));
    fixture.send([sale("p1", 4)]);
    fixture.expect_sales([1, 3, 4]);
    assert!(replica.logged("FD_RTVU_E2013").is_empty());

    // A reload keeps the row whose record is trimmed, in whichever topic, and reads the others.
    let replica = redeploy(&fixture, replica, &format!("{}, deletes: soft", fixture.matching(r"p\d")));
    replica.await_log("FD_RTVU_E2013");
    fixture.expect_sales([1, 3, 4]);
}

#[test]
fn the_rows_of_a_topic_that_is_taken_out_are_pruned_or_accepted() {
    let fixture = Fixture::new("union-left");
    let all = fixture.listing(&["p1", "p2", "p3"]);
    fixture.set_sales(&all);
    fixture.create_topics(&["p1", "p2", "p3"], 2);
    fixture.send([sales("p1", 1..=2), sales("p2", 3..=4), sales("p3", 5..=6)].concat());
    let replica = fixture.start();
    fixture.expect_sales(1..=6);

    let replica = redeploy(&fixture, replica, "topic: p3");
    assert!(fixture.await_doubt(&replica, VIEW, LEFT).contains(&format!("{} no longer feeds", fixture.topic("p1"))));
    fixture.send([sale("p3", 7), sale("p2", 8), Record::delete("p2", 3)]);
    fixture.await_ids(VIEW, 1..=7);
    fixture.cli(&["reload", "--topic", &fixture.topic("p3")]).failure("first `prune` or `accept`");
    let next = &fixture.topic_status(&fixture.topic("p3"))["incomplete"]["next"];
    assert!(fixture.follow(next, "").success().contains("p1: 2. Rows that stay: 5"));
    assert_eq!(fixture.mongo.ids("sale").len(), 7);
    fixture.follow(next, "--execute").success();
    fixture.await_stale(VIEW, &format!("{} no longer feeds", fixture.topic("p2")));
    fixture.on_topic("p2", "accept --execute");
    fixture.expect_sales(3..=7);
    assert_eq!(fixture.audit_by_topic(), ["prune p1 0 0..0", "accept p2 0 0..0"]);

    // The first topic has gone, and another's owner sweeps in its place.
    assert!(fixture.on_topic("p3", "reload").contains("holds: 3. Rows that it does not hold, and that are lost: 2"));
    let _replica = redeploy(&fixture, replica, &all);
    fixture.expect_sales([1, 2, 4, 5, 6, 7, 8]);
    assert!(
        fixture
            .on_topic("p3", "reload --execute")
            .contains("holds: 7. Rows that it does not hold, and that are lost: 0")
    );
    fixture.expect_sales([1, 2, 4, 5, 6, 7, 8]);
}

#[test]
fn a_deleted_topic_is_named_while_the_others_flow() {
    let fixture = Fixture::new("union-deleted");
    fixture.set_sales(&fixture.matching(r"p\d"));
    fixture.create_topics(&["p1", "p2"], 1);
    fixture.send([sale("p1", 1), sale("p2", 2)]);
    let replica = fixture.start();
    fixture.expect_sales([1, 2]);

    fixture.kafka.delete_topic(&fixture.topic("p1"));
    assert!(fixture.await_doubt(&replica, VIEW, LEFT).contains(&format!("{} has been deleted", fixture.topic("p1"))));
    fixture.send([sale("p2", 3)]);
    fixture.await_ids(VIEW, 1..=3);
    fixture.on_topic("p1", "accept --execute");
    fixture.expect_sales(1..=3);
    fixture.on_topic("p1", "prune --execute");
    fixture.expect_sales([2, 3]);
    assert_eq!(fixture.audit_by_topic(), ["accept p1 0 0..0", "prune p1 0 0..0"]);

    // Under the same name it is a new topic now.
    fixture.create_topics(&["p1"], 1);
    fixture.send([sale("p1", 4)]);
    fixture.expect_sales([2, 3, 4]);

    ["p1", "p2"].into_iter().for_each(|topic| fixture.kafka.delete_topic(&fixture.topic(topic)));
    fixture.await_doubt(&replica, VIEW, LEFT);
    fixture.on_topic("p1", "prune --execute");
    fixture.cli(&["accept", "--execute", "--topic", &fixture.topic("p2")]).failure("is the last topic");
    fixture.on_topic("p2", "prune --execute");
    fixture.await_doubt(&replica, VIEW, "FD_RTVU_E2002");
    fixture.create_topics(&["p3"], 1);
    fixture.send([sale("p3", 2)]);
    fixture.expect_sales([2]);
}

#[test]
fn a_recreated_topic_halts_until_a_reset_and_is_whole_with_a_snapshot() {
    let fixture = Fixture::new("union-recreated").pausing();
    fixture.set_sales(&fixture.listing(&["p1", "p2"]));
    fixture.create_topics(&["p1", "p2"], 1);
    fixture.send([snapshot(1, sales("p1", 1..=2)), snapshot(1, sales("p2", 3..=5))].concat());
    let (replica, topic) = (fixture.start(), fixture.topic("p2"));
    fixture.expect_sales(1..=5);

    let recreate = |records: Vec<Record>| {
        fixture.kafka.delete_topic(&topic);
        fixture.create_topics(&["p2"], 2);
        fixture.send(records);
        let halt = fixture.await_halt(&topic, "FD_RTVU_E2004");
        assert!(fixture.topic_status(&fixture.topic("p1"))["halt"].is_null());
        fixture.follow(&halt["next"], "--execute").success();
    };
    recreate(snapshot(2, sales("p2", [3, 4, 6])));
    fixture.expect_sales([1, 2, 3, 4, 6]);

    recreate(Vec::new());
    assert!(fixture.await_doubt(&replica, VIEW, "FD_RTVU_E2008").contains(&topic));
    fixture.send([snapshot(3, sales("p1", 1..=2)), snapshot(3, sales("p2", [3, 4, 6, 7]))].concat());
    fixture.expect_sales([1, 2, 3, 4, 6, 7]);
}

#[test]
fn an_interrupted_prune_is_finished_before_any_topic_joins() {
    let fixture = Fixture::new("union-half");
    fixture.set_sales(&fixture.listing(&["p1", "p2"]));
    fixture.create_topics(&["p1", "p2"], 1);
    fixture.send([sale("p1", 1), sale("p2", 2)]);
    let replica = fixture.start();
    fixture.expect_sales([1, 2]);
    let replica = redeploy(&fixture, replica, "topic: p2");
    fixture.await_doubt(&replica, VIEW, LEFT);
    // The command fails at its first page, once it has taken the topic out.
    fixture.mongo.command(doc! {"update": "sale", "updates": [{"q": {"_id": 2}, "u": {"$set": {"_meta.format": 99}}}]});
    fixture.cli(&["prune", "--execute", "--topic", &fixture.topic("p1")]).failure("FD_RTVU_E1003");
    replica.stop();
    fixture.mongo.command(doc! {"update": "sale", "updates": [{"q": {"_id": 2}, "u": {"$set": {"_meta.format": 2}}}]});

    fixture.set_sales(&fixture.listing(&["p1", "p2"]));
    let replica = fixture.start();
    replica.await_ready();
    assert!(fixture.await_doubt(&replica, VIEW, LEFT).contains("only partly"));
    fixture.cli(&["accept", "--topic", &fixture.topic("p1")]).failure("run `prune` again");
    assert!(fixture.on_topic("p1", "prune --execute").contains("p1: 1. Rows that stay: 1"));
    fixture.await_ids("sale", [1, 2]);
    fixture.expect_sales([1, 2]);
}
