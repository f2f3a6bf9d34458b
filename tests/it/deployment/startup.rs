//! The cases in which `run` refuses to start. Each gives one message that names the cause.

use std::net::TcpListener;

use crate::support::{Fixture, ITEMS, Mongod, Outcome, eventually_equal, free_port, item, run};

#[track_caller]
fn assert_refused(outcome: Outcome, code: &str, cause: &str) {
    let log = outcome.failure(code);
    assert!(log.contains(cause), "{log}");
    assert_eq!(log.matches("FD_RTVU_E").count(), 1, "{log}");
}

fn fixture(mut fixture: Fixture) -> Fixture {
    fixture.set_pipeline(ITEMS);
    fixture.set_env("HTTP_PORT", &free_port().to_string());
    fixture
}

#[test]
fn a_bad_pipeline_file() {
    let fixture = fixture(Fixture::new("bad-file"));
    fixture.set_pipeline(&ITEMS.replace("from: item", "from: itme"));
    assert_refused(fixture.cli(&["run"]), "FD_RTVU_E0002", "itme");
    fixture.write("pipeline.yaml", "spec: [");
    assert_refused(fixture.cli(&["run"]), "FD_RTVU_E0002", "line");
    std::fs::remove_file(fixture.pipeline_file()).unwrap();
    assert_refused(fixture.cli(&["run"]), "FD_RTVU_E0001", "pipeline.yaml");
}

#[test]
fn a_missing_or_invalid_variable() {
    let fixture = fixture(Fixture::new("variables"));
    for name in ["KAFKA_BROKERS", "MONGODB_URL"] {
        assert_refused(run(fixture.command(&["run"]).env_remove(name)), "FD_RTVU_E0003", name);
    }
    let (server, _) = fixture.mongo.url.rsplit_once('/').unwrap();
    let invalid = [
        ("HTTP_PORT", "http"),
        ("PAUSE_TOPIC_CONSUMPTION_ON_ERROR", "perhaps"),
        ("LOG_LEVEL", "loud"),
        ("WORKERS", "0"),
        ("REPLICA_MODE", "active"),
        ("MONGODB_URL", "postgres://127.0.0.1"),
        ("MONGODB_URL", server),
    ];
    for (name, value) in invalid {
        assert_refused(run(fixture.command(&["run"]).env(name, value)), "FD_RTVU_E0003", name);
    }
}

#[test]
fn a_mongodb_that_is_not_a_replica_set() {
    let mongod = Mongod::running(&[]);
    let fixture = fixture(Fixture::on("standalone", None, Some(&format!("mongodb://{}", mongod.address()))));
    assert_refused(fixture.cli(&["run"]), "FD_RTVU_E1001", "replica set");
}

#[test]
fn a_port_that_is_taken() {
    let (fixture, port) = (fixture(Fixture::new("port")), free_port());
    let _other_program = TcpListener::bind(("127.0.0.1", port)).unwrap();
    let port = port.to_string();
    assert_refused(run(fixture.command(&["run"]).env("HTTP_PORT", &port)), "FD_RTVU_E1002", &port);
}

#[test]
fn the_group_and_the_database_can_be_named() {
    let mut fixture = Fixture::new("named").with_items(1);
    let group = format!("{}-group", fixture.name);
    let server = fixture.mongo.url.rsplit_once('/').unwrap().0.to_owned();
    fixture.set_env("KAFKA_GROUP_ID", &group);
    fixture.set_env("MONGODB_URL", &server);
    fixture.set_env("PROJECTIONS_DATABASE_NAME", &fixture.name.clone());
    let replica = fixture.start();
    fixture.send([item(1)]);
    fixture.await_ids("item_view", [1]);
    eventually_equal("the group's offset", 1, || fixture.kafka.committed(&group, &fixture.topic("item"), 0));
    replica.stop();
    fixture.kafka.delete_group(&group);
}
