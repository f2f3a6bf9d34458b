//! Clients that idle, trickle or stall hurt neither other senders nor the probes.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use super::api::{answer_on, begin};
use super::harness::lines;
use super::{Gateway, ROWS, TOKEN, ids_in, row};
use crate::support::{Fixture, eventually, patience};

fn started(label: &str) -> (Fixture, Gateway) {
    let fixture = Fixture::new(label);
    fixture.set_pipeline(ROWS);
    fixture.create_topics(&["item", "note"], 1);
    let gateway = Gateway::start(&fixture);
    (fixture, gateway)
}

fn connect(gateway: &Gateway) -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", gateway.process.port)).unwrap();
    stream.set_read_timeout(Some(patience())).unwrap();
    stream
}

/// Posts a row and leaves the connection open.
#[track_caller]
fn post_on(mut stream: &TcpStream, topic: &str, id: i64) {
    let body = lines([row(id)]);
    let head = format!("POST /v1/topics/{topic} HTTP/1.1\r\nHost: gateway\r\nAuthorization: Bearer {TOKEN}\r\n");
    stream.write_all(format!("{head}Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes()).unwrap();
    let mut answer = Vec::new();
    BufReader::new(stream).read_until(b'}', &mut answer).unwrap();
    assert!(answer.starts_with(b"HTTP/1.1 202"), "{}", String::from_utf8_lossy(&answer));
}

#[test]
fn more_slow_connections_than_there_are_places_starve_neither_probes_nor_senders() {
    let (fixture, gateway) = started("gateway-idle");
    let (topic, sender) = (fixture.topic("item"), connect(&gateway));
    post_on(&sender, &topic, 0);
    let idle = || connect(&gateway);
    let in_head = || {
        let mut stream = connect(&gateway);
        stream.write_all(b"POST /v1/top").unwrap();
        stream
    };
    let in_body = || begin(&gateway, &topic, &lines([row(-1)]), 5);
    let kinds: [&dyn Fn() -> TcpStream; 3] = [&idle, &in_head, &in_body];
    // Each post has a key of its own, because a key's second record may reach Kafka after another key's first.
    for (id, kind) in (1..).step_by(2).zip(kinds) {
        let _crowd: Vec<_> = (0..600).map(|_| kind()).collect();
        assert_eq!(gateway.process.get("/-/healthz").0, 200);
        post_on(&connect(&gateway), &topic, id);
        // The oldest connection of all has kept its place.
        post_on(&sender, &topic, id + 1);
    }
    gateway.await_drained();
    assert_eq!(ids_in(&fixture, "item"), [0, 1, 2, 3, 4, 5, 6]);
}

#[test]
fn uploads_that_stall_with_all_the_memory_give_way_to_other_posts() {
    let (fixture, gateway) = started("gateway-stalled");
    let large = |id| format!("{}{}", row(id), " ".repeat((8 << 20) - row(id).to_string().len()));
    let stalled = [-1; 4].map(|id| begin(&gateway, &fixture.topic("item"), &large(id), 1));
    let dropped =
        || gateway.process.metrics().sum("viewkeeper_gateway_requests_refused_total", &[("code", "FD_RTVU_E3110")]);
    // The four leave no room once the gateway has read all that they sent.
    eventually("a stalled upload is dropped", || {
        assert_eq!(gateway.post("note", [row(1)]).status, 202);
        dropped() > Some(0.0)
    });
    let _more = [-1; 4].map(|id| begin(&gateway, &fixture.topic("item"), &large(id), 1));
    assert_eq!(answer_on(begin(&gateway, &fixture.topic("item"), &large(2), 0)).status, 202);
    for upload in stalled {
        answer_on(upload).refused(503, "E3110");
    }
    gateway.await_drained();
    assert_eq!(ids_in(&fixture, "item"), [2]);
}
