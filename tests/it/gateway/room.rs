//! With a full spool, the gateway rejects requests, keeps the records that it has, and recovers automatically.

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use super::{Answer, Gateway, ROWS, ids_in, padded};
use crate::support::{Fixture, eventually, free_port};

fn fixture(label: &str) -> Fixture {
    let fixture = Fixture::new(label);
    fixture.set_pipeline(ROWS);
    fixture.create_topics(&["item", "note"], 1);
    fixture
}

/// Posts ten rows at a time until a request is refused. Gives the number that were accepted, and the refusal.
fn fill(gateway: &Gateway, bytes: usize) -> (i64, Answer) {
    let post = |first| (first, gateway.post("item", (first..first + 10).map(|id| padded(id, bytes))));
    (0..10_000).step_by(10).map(post).find(|(_, answer)| answer.status != 202).expect("the spool fills up")
}

fn without_kafka(mut command: Command) -> Command {
    command.env("KAFKA_BROKERS", format!("127.0.0.1:{}", free_port()));
    command
}

/// The command, with the kernel refusing any write beyond this length of a file, as it does on a full disk.
fn on_small_disk(command: &Command, mebibytes: u32) -> Command {
    let mut shell = Command::new("bash");
    shell.arg("-c").arg(format!("trap '' XFSZ; ulimit -f {}; exec \"$0\" \"$@\"", mebibytes * 1024));
    shell.arg(command.get_program()).args(command.get_args()).env_clear();
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

#[test]
fn at_the_size_limit_it_refuses_and_once_drained_it_gives_the_space_back() {
    let mut fixture = fixture("gateway-limit");
    fixture.set_env("GATEWAY_SPOOL_MAX_BYTES", "10030000");
    let gateway = Gateway::spawn(&fixture, &mut without_kafka(Gateway::command(&fixture)));
    gateway.process.await_log("FD_RTVU_E2001");
    assert_eq!(["/-/ready", "/-/check-up"].map(|route| gateway.process.get(route).0), [200, 503]);
    let (accepted, refusal) = fill(&gateway, 100_000);
    refusal.refused(503, "E3111");
    assert_eq!((accepted, refusal.headers["retry-after"].to_str().unwrap()), (100, "2"));
    assert_eq!(["/-/healthz", "/-/ready"].map(|route| gateway.process.get(route).0), [200, 503]);
    let file_bytes = || Gateway::spool(&fixture).join("records.redb").metadata().unwrap().len();
    assert!(file_bytes() > 10_000_000);
    gateway.process.kill();

    let gateway = Gateway::start(&fixture);
    gateway.await_drained();
    gateway.process.await_ready();
    eventually("the space is given back", || file_bytes() <= 1 << 20);
    gateway.send("item", [padded(100, 100_000)]);
    gateway.await_drained();
    assert_eq!(ids_in(&fixture, "item"), Vec::from_iter(0..=100));
}

/// From now on, this port leads to the broker.
fn relay(port: u16, broker: String) {
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let far = TcpStream::connect(&broker).unwrap();
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
}

#[test]
fn after_a_write_fails_the_same_process_drains_and_accepts_again() {
    let (fixture, port) = (fixture("gateway-disk"), free_port());
    let mut command = on_small_disk(&Gateway::command(&fixture), 12);
    let gateway = Gateway::spawn(&fixture, command.env("KAFKA_BROKERS", format!("127.0.0.1:{port}")));
    let (accepted, refusal) = fill(&gateway, 20_000);
    refusal.refused(503, "E3112");
    assert!(accepted > 0);
    gateway.process.await_log("FD_RTVU_E3112");

    relay(port, fixture.kafka.brokers.clone());
    gateway.await_drained();
    gateway.send("item", [padded(accepted, 20_000)]);
    gateway.await_drained();
    gateway.process.await_ready();
    assert_eq!(ids_in(&fixture, "item"), Vec::from_iter(0..=accepted));
}

#[test]
fn on_a_disk_with_no_room_to_spare_it_still_drains() {
    let fixture = fixture("gateway-spare");
    let gateway = Gateway::spawn(&fixture, &mut without_kafka(Gateway::command(&fixture)));
    gateway.send("item", (0..500).map(|id| padded(id, 1000)));
    gateway.process.kill();

    let gateway = Gateway::spawn(&fixture, &mut on_small_disk(&Gateway::command(&fixture), 6));
    gateway.post("item", [padded(500, 0)]).refused(503, "E3112");
    assert!(gateway.process.await_route("/-/ready", 503).contains("FD_RTVU_E3112"));
    gateway.process.await_metric("viewkeeper_gateway_spool_writable", &[], 0.0);
    gateway.await_drained();
    assert_eq!(ids_in(&fixture, "item"), Vec::from_iter(0..500));
}
