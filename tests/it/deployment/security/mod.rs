//! TLS, logins and permissions against real servers, with exactly the permissions that docs/security.md lists.

mod broker;
mod certificates;
mod kafka;
mod mongodb;
mod token_endpoint;

use std::process::Command;

use crate::support::{Fixture, Record, Replica, eventually, item, repository, run};

/// Part of every password, key password and client secret, right or wrong.
const SECRET: &str = "hunter2";
const DENIED: &str = "FD_RTVU_E0007";

type Variables = Vec<(&'static str, String)>;

fn manual() -> String {
    std::fs::read_to_string(repository("docs/security.md")).unwrap()
}

/// The later of two values for a variable wins.
fn with(base: &Variables, more: &[(&'static str, &str)]) -> Variables {
    base.iter().cloned().chain(more.iter().map(|(name, value)| (*name, (*value).to_owned()))).collect()
}

/// A command that says all that it can.
fn command(fixture: &Fixture, variables: &Variables, arguments: &[&str]) -> Command {
    let mut command = fixture.command(arguments);
    command.env("LOG_LEVEL", "trace").env("KAFKA_PROPERTIES", "debug=security,conf").envs(variables.clone());
    command
}

fn start(fixture: &Fixture, variables: &Variables) -> Replica {
    Replica::spawn(&mut command(fixture, variables, &["run"]))
}

#[track_caller]
fn assert_discreet(text: &str) {
    // The second begins every token of the test's endpoint.
    for secret in [SECRET, token_endpoint::HEADER, "PRIVATE KEY"] {
        assert_eq!(text.lines().find(|line| line.contains(secret)), None);
    }
}

/// Checks all that a replica shows, and stops it.
#[track_caller]
fn stop_discreet(replica: Replica) {
    for route in ["/", "/-/status", "/-/metrics", "/-/ready", "/-/check-up"] {
        assert_discreet(&replica.get(route).1);
    }
    replica.signal("TERM");
    assert_eq!(replica.exit_code(), Some(0));
    assert_discreet(&replica.log_text());
}

/// One record goes all the way, which takes each kind of Kafka client.
#[track_caller]
fn assert_flows(fixture: &Fixture, replica: &Replica) {
    let id = fastrand::i64(1..1 << 40);
    let position = fixture.send([item(id)])[0];
    eventually("the item is in its view", || {
        assert!(replica.is_running(), "the replica exited");
        !fixture.mongo.document("item_view", id).is_null()
    });
    fixture.await_committed("item", position.partition, position.offset + 1);
}

#[track_caller]
fn assert_exits(replica: &Replica, code: &str, cause: &str) {
    let line = replica.await_log(code);
    assert!(line["message"].as_str().unwrap().contains(cause), "expected {cause:?} in {line}");
    assert_eq!(replica.exit_code(), Some(1));
    assert_discreet(&replica.log_text());
}

/// Waits until the replica is not ready, and says why in these words.
#[track_caller]
fn await_outage(replica: &Replica, cause: &str) {
    eventually(&format!("{cause:?} is the problem"), || {
        let (status, body) = replica.get("/-/ready");
        assert_discreet(&body);
        status == 503 && body.contains(cause)
    });
}

/// Every operations command, beside a running replica that pauses on errors.
fn operate(fixture: &Fixture, variables: &Variables, replica: &Replica) {
    let topic = fixture.topic("item");
    let cli = |line: &str| {
        let outcome = run(&mut command(fixture, variables, &line.split(' ').collect::<Vec<_>>()));
        assert_discreet(&format!("{}{}", outcome.stdout, outcome.stderr));
        outcome.success()
    };
    let halt = || {
        let offset = fixture.send([Record { value: Some(b"{broken".to_vec()), ..item(1) }])[0].offset;
        eventually("the topic halts", || replica.status()["topics"][0]["halt"]["offset"] == offset);
    };
    cli("pause --view note_view");
    cli("resume --view note_view");
    halt();
    assert!(cli("status").contains("FD_RTVU_E5002"));
    assert!(cli(&format!("status --record --topic {topic}")).contains("{broken"));
    fixture.write("mended.json", item(1).value.unwrap());
    cli(&format!("resume --topic {topic} --replace-value mended.json"));
    halt();
    cli(&format!("offsets reset --topic {topic} --to-datetime 2000-01-01T00:00:00Z"));
    cli(&format!("offsets reset --topic {topic} --to-latest --execute"));
    assert_flows(fixture, replica);
    assert_eq!(fixture.audit().len(), 2);

    cli("rebuild --view item_view");
    fixture.await_fresh(&["item_view", "note_view"]);
    cli("verify");
    let before = bson::DateTime::now().try_to_rfc3339_string().unwrap();
    assert_flows(fixture, replica);
    cli(&format!("prune --topic {topic} --before {before} --assume-whole --execute"));
    eventually("only the latest item is left", || fixture.mongo.ids("item_view").len() == 1);
    cli(&format!("accept --topic {topic} --execute"));
    cli(&format!("reload --topic {topic} --execute"));
    eventually("the reload brings the others back", || fixture.mongo.ids("item_view").len() > 1);
}
