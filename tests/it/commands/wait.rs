//! `wait` and `/-/wait`: they return once a view holds a write, and never before.

use std::io::Write;
use std::net::TcpStream;
use std::thread::scope;
use std::time::{Duration, Instant};

use bson::{Document, doc};
use serde_json::{Value, json};

use crate::support::{Fixture, Record, Replica, eventually, eventually_equal, item, items, note, patience, snapshot};

const BAD_REQUEST: &str = "FD_RTVU_E0006";
const TIMED_OUT: &str = "FD_RTVU_E0030";
const BLOCKED: &str = "FD_RTVU_E0031";
pub const SHOP: &str = "
sources: [{name: shop, transactionTopic: NAME.shop}]
projections: [{name: item, topic: item, key: [id]}, {name: note, topic: note, key: [id]}]
views:
  - {name: item_view, from: item, onError: holdDocument, computed: {share: 100 / id}}
  - {name: total, from: item_view, group: {aggregates: {items: count}}}
";
const TWO_SOURCES: &str = "
sources: [{name: shop, transactionTopic: NAME.shop}, {name: crm, transactionTopic: NAME.crm}]
projections: [{name: item, source: shop, topic: item, key: [id]}, {name: note, source: crm, topic: note, key: [id]}]
views: [{name: item_view, from: item, embed: [{as: note, one: note, match: {id: id}}]}]
";

pub fn with_transactions(label: &str, pipeline: &str) -> Fixture {
    let fixture = Fixture::new(label).pausing();
    fixture.set_pipeline(&pipeline.replace("NAME", &fixture.name));
    fixture.create_topics(&["item", "note", "shop", "crm"], 1);
    fixture
}

/// PostgreSQL's transaction `xid`, the `place`th to commit, with one change: its BEGIN, the change and its END.
pub fn transaction(topic: &str, place: i64, xid: i64, change: Record) -> [Record; 3] {
    let id = |step: i64| format!("{xid}:{}", place * 100 + step);
    let boundary = |status: &str, step, mut value: Value| {
        (value["status"], value["id"]) = (status.into(), id(step).into());
        value["ts_ms"] = (1_700_000_000_000 + place * 1_000).into();
        Record::raw(topic, json!({"id": id(step)}).to_string(), value.to_string())
    };
    let counts = json!([{"data_collection": format!("public.{}", change.topic), "event_count": 1}]);
    let block = json!({"id": id(0), "total_order": 1, "data_collection_order": 1});
    [
        boundary("BEGIN", 0, json!({})),
        change.committed(place).source(json!({"txId": xid})).with(|value| value["transaction"] = block),
        boundary("END", 1, json!({"event_count": 1, "data_collections": counts})),
    ]
}

fn wait(replica: &Replica, query: &str) -> (u16, Value) {
    let (status, body) = replica.get(&format!("/-/wait?{query}"));
    (status, serde_json::from_str(&body).unwrap())
}

#[track_caller]
fn holds(replica: &Replica, query: &str) {
    let (status, body) = wait(replica, query);
    assert_eq!(status, 200, "{query}: {body}");
}

#[track_caller]
fn fails(replica: &Replica, query: &str, status: u16, code: &str, cause: &str) {
    let (found, body) = wait(replica, query);
    assert!(found == status && body["code"] == code && body["message"].to_string().contains(cause), "{query}: {body}");
}

fn ready(fixture: &Fixture) -> Replica {
    let replica = fixture.start();
    replica.await_ready();
    replica
}

/// Waits, and gives the time from when the document could first be read until the wait ended.
#[track_caller]
fn lateness(fixture: &Fixture, replica: &Replica, query: &str, (view, filter): (&str, Document)) -> Duration {
    let is_there = || !fixture.mongo.find(view, filter.clone()).is_empty();
    scope(|threads| {
        let seen = threads.spawn(|| {
            let began = Instant::now();
            while !is_there() && began.elapsed() < patience() {
                std::thread::sleep(Duration::from_millis(5));
            }
            Instant::now()
        });
        holds(replica, query);
        let ended = Instant::now();
        assert!(is_there(), "{query} ended too early");
        ended.saturating_duration_since(seen.join().unwrap())
    })
}

/// Prints the times, and checks that they are below what the monitor's ticks would give.
#[track_caller]
fn assert_prompt(mut times: Vec<Duration>) {
    times.sort();
    eprintln!("late by: {times:?}");
    assert!(times[times.len() / 2] < Duration::from_millis(400), "{times:?}");
}

#[test]
fn all_that_is_in_kafka_is_in_the_view_afterwards() {
    let fixture = Fixture::new("wait-all").with_items(2);
    fixture.send(items(1..=3_000));
    let (replica, mut times) = (ready(&fixture), Vec::new());
    assert_eq!(fixture.cli(&["wait", "--view", "item_view"]).success(), "item_view holds all that was in Kafka\n");
    assert_eq!(fixture.mongo.ids("item_view").len(), 3_000);
    for id in 3_001..=3_020 {
        fixture.send([item(id)]);
        times.push(lateness(&fixture, &replica, "view=item_view", ("item_view", doc! {"_id": id})));
    }
    assert_prompt(times);
    assert_eq!(fixture.marker("item_view").get("transactions"), None);

    replica.stop();
    fixture.cli(&["wait", "--view", "item_view"]).success();
    fixture.send([item(0)]);
    let message = fixture.cli(&["wait", "--view", "item_view", "--timeout", "3"]).failure(TIMED_OUT);
    assert!(message.contains("no replica is running"), "{message}");
}

#[test]
fn a_topic_that_a_pattern_has_just_come_to_match_counts() {
    let fixture = Fixture::new("wait-new");
    let pattern = format!("topicPattern: '{}\\.item_\\d'", fixture.name);
    fixture.set_pipeline(&format!(
        "projections: [{{name: item, {pattern}, key: [id]}}]\nviews: [{{name: all, from: item}}]"
    ));
    fixture.create_topics(&["item_1"], 1);
    let replica = ready(&fixture);
    holds(&replica, "view=all");
    fixture.create_topics(&["item_2"], 1);
    fixture.send([Record::row("item_2", json!({"id": 2}))]);
    holds(&replica, "view=all");
    assert_eq!(fixture.mongo.ids("all"), [2]);
}

#[test]
fn a_stop_fails_the_wait_only_if_it_holds_the_view_back() {
    let fixture = Fixture::new("wait-stop").pausing().with_items(1);
    let replica = ready(&fixture);
    holds(&replica, "view=item_view");
    fixture.cli(&["pause", "--view", "item_view"]).success();
    holds(&replica, "view=item_view");
    fixture.send([item(1)]);
    fails(&replica, "view=item_view", 409, BLOCKED, "the view is paused");
    fixture.cli(&["resume", "--view", "item_view"]).success();
    holds(&replica, "view=item_view");

    fixture.send([Record::malformed("item", 2), note(1)]);
    fails(&replica, "view=item_view", 409, BLOCKED, "is halted: FD_RTVU_E5");
    fixture.cli(&["wait", "--view", "item_view"]).failure(BLOCKED);
    holds(&replica, "view=note_view");

    // Half a snapshot leaves the projection incomplete, although nothing is left to read.
    let rows = snapshot(1, [note(2), note(3), note(4)]);
    fixture.send(rows[..2].to_vec());
    fixture.await_ids("note_view", [1, 2, 3]);
    fails(&replica, "view=note_view&timeout=1.5", 504, TIMED_OUT, "FD_RTVU_E2009");
}

#[test]
fn bad_input_is_refused_and_waiters_are_bounded() {
    let mut fixture = Fixture::new("wait-full").with_items(1);
    fixture.set_env("MAX_WAITERS", "50");
    // A view with a missing topic is never up to date, so its waiters stay.
    fixture.kafka.delete_topic(&fixture.topic("note"));
    let replica = ready(&fixture);
    for (query, cause) in [
        ("", "view is missing"),
        ("view=items", "its views are: item_view, note_view"),
        ("view=item_view&view=note_view", "twice"),
        ("view=item_view&transation=1", "none of the parameters"),
        ("view=item_view&transaction=", "one line"),
        ("view=item_view&transaction=1", "has a transactionTopic"),
        ("view=item_view&source=shop", "needs a transaction"),
    ] {
        fails(&replica, query, 400, BAD_REQUEST, cause);
    }
    for timeout in ["", "0", "-1", "61", "NaN", "1e400", "5s"] {
        fails(&replica, &format!("view=item_view&timeout={timeout}"), 400, BAD_REQUEST, "at most 60");
    }
    fixture.cli(&["wait", "--view", "items"]).failure(BAD_REQUEST);
    fixture.cli(&["wait", "--view", "item_view", "--timeout", "0"]).failure(BAD_REQUEST);

    holds(&replica, "view=item_view");
    let open = |_| {
        let mut client = TcpStream::connect(("127.0.0.1", replica.port)).unwrap();
        client.write_all(b"GET /-/wait?view=note_view&timeout=60 HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        client
    };
    let mut clients = Vec::from_iter((0..50).map(open));
    // A probing request may have taken the place of one of them.
    eventually("the places are taken", || {
        clients.push(open(0));
        wait(&replica, "view=item_view").0 == 429
    });
    fails(&replica, "view=item_view", 429, "FD_RTVU_E0032", "50 requests");
    assert_eq!(replica.get("/-/ready").0, 200);
    let left = Instant::now();
    drop(clients);
    replica.await_route("/-/wait?view=item_view", 200);
    assert!(left.elapsed() < Duration::from_secs(20));
}

#[test]
fn a_transaction_is_waited_for_on_any_replica() {
    let fixture = with_transactions("wait-one", SHOP);
    let (replicas, mut times) = ([ready(&fixture), ready(&fixture)], Vec::new());
    fixture.await_members(2);
    fixture.send(transaction("shop", 1, 900, item(1)));
    holds(&replicas[0], "view=total&transaction=900");
    // Each id is lower than those that were committed before it.
    for place in 2..=21 {
        let (xid, replica) = (900 - place, &replicas[place as usize % 2]);
        fixture.send(transaction("shop", place, xid, item(place)));
        let query = format!("view=total&transaction={}", (1 << 32) + xid);
        times.push(lateness(&fixture, replica, &query, ("total", doc! {"items": place})));
    }
    assert_prompt(times);
    let said = fixture.cli(&["wait", "--view", "item_view", "--transaction", "890:1000"]).success();
    assert_eq!(said, "item_view holds the transaction 890:1000\n");

    // The END comes before its change, and many wait for it.
    fails(&replicas[0], "view=item_view&transaction=5&timeout=1", 504, TIMED_OUT, "no END");
    let [begin, change, end] = transaction("shop", 22, 5, item(22));
    fixture.send([begin, end]);
    for query in ["view=item_view&transaction=5&timeout=1", "view=item_view&timeout=1"] {
        fails(&replicas[1], query, 504, TIMED_OUT, "behind");
    }
    let url = format!("http://127.0.0.1:{}/-/wait?view=item_view&transaction=5", replicas[1].port);
    let client = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    scope(|threads| {
        for _ in 0..50 {
            threads.spawn(|| {
                assert_eq!(client.get(&url).send().unwrap().status(), 200);
                assert_eq!(fixture.mongo.document("item_view", 22)["_id"], 22);
            });
        }
        fixture.send([change]);
    });
    holds(&replicas[0], "view=item_view");

    let last = json!({"shop": "5:2201"});
    eventually_equal("the marker", last.clone(), || fixture.marker("item_view")["transactions"].clone());
    eventually_equal("/-/status", last, || replicas[1].status()["views"][0]["transactions"].clone());
    let status = fixture.cli(&["status"]).success().split_whitespace().collect::<Vec<_>>().join(" ");
    for line in ["shop transactions of shop running 0", "LAST TRANSACTION item_view shop 5:2201"] {
        assert!(status.contains(line), "{status}");
    }
}

#[test]
fn a_halted_view_holds_its_old_transactions_even_if_they_are_sent_again() {
    let fixture = with_transactions("wait-old", SHOP);
    let replica = ready(&fixture);
    let numbered = |place| transaction("shop", place, place, item(1 + place % 10));
    fixture.send((1..=4_000).flat_map(numbered));
    holds(&replica, "view=item_view&transaction=4000");
    let topic = fixture.topic("shop");
    fixture.send([Record::raw("shop", "{}", "no boundary")]);
    fixture.await_state(&topic, "halted");
    fixture.send([2, 4_001].into_iter().flat_map(numbered));

    for xid in ["1", "2", "3999"] {
        fixture.cli(&["wait", "--view", "item_view", "--transaction", xid]).success();
    }
    holds(&replica, "view=item_view&transaction=2");
    for query in ["view=item_view&transaction=4001", "view=item_view&transaction=9999", "view=item_view"] {
        fails(&replica, query, 409, BLOCKED, &format!("the topic {topic} is halted"));
    }
    replica.await_metric("viewkeeper_topic_paused", &[("topic", &topic)], 1.0);
    replica.await_metric("viewkeeper_consumer_lag", &[("topic", &topic)], 5.0);
    let status = fixture.cli(&["status"]).success();
    assert!(status.contains(&format!("{topic} is halted at partition 0, offset 8000")), "{status}");
}

#[test]
fn a_view_that_is_rebuilt_or_holds_a_document_holds_no_transaction() {
    let fixture = with_transactions("wait-held", SHOP);
    let replica = ready(&fixture);
    fixture.send(transaction("shop", 1, 1, item(1)));
    holds(&replica, "view=item_view&transaction=1");
    fixture.send(transaction("shop", 2, 2, item(0)));
    for query in ["view=item_view&transaction=2", "view=total&transaction=2", "view=item_view"] {
        fails(&replica, &format!("{query}&timeout=3"), 504, TIMED_OUT, "FD_RTVU_E6006");
    }
    fixture.send(transaction("shop", 3, 3, Record::delete("item", 0)));
    holds(&replica, "view=total&transaction=2");

    replica.stop();
    fixture.cli(&["wait", "--view", "item_view", "--transaction", "3"]).success();
    fixture.cli(&["rebuild", "--view", "item_view"]).success();
    let message =
        fixture.cli(&["wait", "--view", "item_view", "--transaction", "3", "--timeout", "3"]).failure(TIMED_OUT);
    assert!(message.contains("being built"), "{message}");
    let _replica = fixture.start();
    fixture.cli(&["wait", "--view", "item_view", "--transaction", "3"]).success();
}

#[test]
fn each_source_has_its_own_transactions() {
    let fixture = with_transactions("wait-two", TWO_SOURCES);
    let replica = ready(&fixture);
    fixture.send(transaction("shop", 1, 7, item(1)));
    fails(&replica, "view=item_view&transaction=7", 400, BAD_REQUEST, "name one of: shop, crm");
    fails(&replica, "view=item_view&transaction=7&source=erp", 400, BAD_REQUEST, "only of: shop, crm");
    holds(&replica, "view=item_view&transaction=7&source=shop");
    fails(&replica, "view=item_view&transaction=7&source=crm&timeout=1", 504, TIMED_OUT, "no END");
    fixture.send(transaction("crm", 1, 7, note(1)));
    fixture.cli(&["wait", "--view", "item_view", "--transaction", "7", "--source", "crm"]).success();
    assert_eq!(fixture.mongo.find("item_view", doc! {"note.id": 1}).len(), 1);
}
