//! An accepted record is never lost: clients keep posting while Kafka stops and starts and the gateway is killed.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use super::harness::lines;
use super::{Answer, Gateway, ROWS, TOKEN, consume, value_of};
use crate::support::{Fixture, KafkaServer, eventually};

const CLIENTS: i64 = 4;
/// Each client's rows that it changes over and over.
const HOT: i64 = 3;

/// Three changes of hot rows, two of them of the same one; and two rows that are never written again, so that no later
/// change can hide their loss. `count` rises with each change of a row.
fn request(client: i64, number: i64) -> Vec<Value> {
    let (hot, once) = (|step: i64| client * HOT + (number + step) % HOT, 100 + (number * CLIENTS + client) * 2);
    let rows = [hot(0), once, hot(1), hot(0), once + 1];
    (number * 5..).zip(rows).map(|(count, id)| json!({"id": id, "count": count, "client": client})).collect()
}

#[derive(Default)]
struct Clients {
    url: Mutex<String>,
    accepted: AtomicI64,
    stop: AtomicBool,
}

impl Clients {
    /// Gives each request's number, and whether it was accepted. One that got no answer is not sent again, so that a
    /// repeat in the topic is the gateway's doing.
    fn run(&self, client: i64) -> Vec<(i64, bool)> {
        let mut sent = Vec::new();
        while !self.stop.load(SeqCst) {
            let (number, url) = (sent.len() as i64, self.url.lock().unwrap().clone());
            let records =
                request(client, number).into_iter().map(|row| json!({"key": {"id": row["id"]}, "value": row}));
            match Answer::to(&url, Some(TOKEN), lines(records)) {
                Ok(answer) => {
                    assert_eq!(answer.status, 202, "{answer:?}");
                    self.accepted.fetch_add(1, SeqCst);
                    sent.push((number, true));
                }
                Err(error) if error.is_connect() => std::thread::sleep(Duration::from_millis(20)),
                Err(_) => sent.push((number, false)),
            }
        }
        sent
    }

    /// Lets the clients post at full speed, and kills the gateway in the thick of it.
    fn kill_under_load(&self, gateway: Gateway) {
        let goal = self.accepted.load(SeqCst) + fastrand::i64(20..60);
        *self.url.lock().unwrap() = gateway.url("item");
        eventually("requests are accepted", || self.accepted.load(SeqCst) >= goal);
        gateway.process.kill();
    }
}

#[test]
fn every_accepted_record_reaches_the_view_in_order_through_outages_and_kills() {
    let mut kafka = KafkaServer::running();
    let fixture = Fixture::on("gateway-kills", Some(&kafka.brokers()), None);
    fixture.set_pipeline(ROWS);
    fixture.create_topics(&["item", "note"], 3);
    let _updater = fixture.start();
    let (clients, mut gateway) = (Arc::new(Clients::default()), Gateway::start(&fixture));
    *clients.url.lock().unwrap() = gateway.url("item");
    let spawn = |client| {
        let clients = clients.clone();
        std::thread::spawn(move || clients.run(client))
    };
    let threads: Vec<_> = (0..CLIENTS).map(spawn).collect();
    let forwarded = "viewkeeper_gateway_records_forwarded_total";
    let restart = |gateway| {
        clients.kill_under_load(gateway);
        Gateway::start(&fixture)
    };
    // Between the kills the clients are turned away, which keeps the test short.
    let nowhere = format!("http://127.0.0.1:{}", crate::support::free_port());
    let hold = || *clients.url.lock().unwrap() = nowhere.clone();

    for end in [KafkaServer::kill, KafkaServer::stop] {
        for _ in 0..3 {
            gateway.process.await_metric_above(forwarded, &[], 0.0);
            gateway = restart(gateway);
            *clients.url.lock().unwrap() = gateway.url("item");
        }
        gateway.process.await_metric_above(forwarded, &[], 0.0);
        hold();
        end(&mut kafka);
        for _ in 0..3 {
            gateway = restart(gateway);
        }
        // This process meets the outage with records in hand, and sees Kafka return.
        gateway.process.await_ready();
        kafka.start();
        *clients.url.lock().unwrap() = gateway.url("item");
    }
    gateway.process.await_metric_above(forwarded, &[], 0.0);
    clients.stop.store(true, SeqCst);
    let sent: Vec<_> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
    gateway.await_drained();

    let mut counts = BTreeMap::<i64, Vec<i64>>::new();
    for row in consume(&fixture, "item").iter().map(value_of) {
        counts.entry(row["id"].as_i64().unwrap()).or_default().push(row["count"].as_i64().unwrap());
    }
    assert!(counts.values().all(|counts| counts.is_sorted()), "a row went back: {counts:?}");
    let (mut view, mut unanswered) = (BTreeMap::new(), 0);
    for (client, (number, accepted)) in
        (0..).zip(sent).flat_map(|(client, sent)| sent.into_iter().map(move |it| (client, it)))
    {
        let rows = request(client, number);
        let id = |row: &Value| row["id"].as_i64().unwrap();
        let is_in =
            |row: &&Value| counts.get(&id(row)).is_some_and(|all| all.contains(&row["count"].as_i64().unwrap()));
        let found = rows.iter().filter(is_in).count();
        assert!(found == rows.len() || !accepted && found == 0, "{found} of {rows:?} came; accepted: {accepted}");
        unanswered += i64::from(!accepted);
        for mut row in rows.into_iter().take(found) {
            row["_id"] = row["id"].clone();
            view.insert(id(&row), row);
        }
    }
    assert!(unanswered > 0, "no kill met a request under way");
    eprintln!("{} requests were accepted, and {unanswered} cut short", clients.accepted.load(SeqCst));
    fixture.await_documents("item_view", view.into_values().collect::<Vec<_>>());
}

#[test]
fn one_process_rides_out_a_broker_that_dies_under_its_sends() {
    let mut kafka = KafkaServer::running();
    let fixture = Fixture::on("gateway-outage", Some(&kafka.brokers()), None);
    fixture.set_pipeline(ROWS);
    fixture.create_topics(&["item", "note"], 3);
    let gateway = Gateway::start(&fixture);
    let change = |count: i64| json!({"key": {"id": count % 5}, "value": {"id": count % 5, "count": count}});
    gateway.send("item", (0..3000).map(change));
    gateway.process.await_metric_above("viewkeeper_gateway_records_forwarded_total", &[], 0.0);
    kafka.kill();
    gateway.process.await_metric("viewkeeper_gateway_kafka_up", &[], 0.0);
    gateway.send("item", (3000..3100).map(change));
    gateway.process.await_ready();
    kafka.start();
    gateway.await_drained();

    let mut counts: Vec<_> =
        consume(&fixture, "item").iter().map(|it| value_of(it)["count"].as_i64().unwrap()).collect();
    counts.sort_by_key(|count| count % 5);
    counts.dedup();
    assert_eq!(counts, (0..5).flat_map(|id| (id..3100).step_by(5)).collect::<Vec<_>>());
}
