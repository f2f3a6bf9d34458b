//! `scripts/stack`, from nothing to nothing, on ports of its own.

use std::net::{TcpListener, TcpStream};

use bson::doc;

use crate::support::{Fixture, Outcome, Record, block_on, example, free_ports, run, script};

struct Stack(u16);

impl Stack {
    fn run(&self, action: &str) -> Outcome {
        run(script("stack").args(action.split(' ')).env("STACK_PORT", self.0.to_string()))
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.run("down");
    }
}

#[test]
fn comes_up_once_serves_and_goes_down() {
    let stack = Stack(free_ports(5));
    stack.run("env").failure("scripts/stack up");
    stack.run("up").success();
    let (brokers, url) = (format!("127.0.0.1:{}", stack.0), format!("mongodb://127.0.0.1:{}/viewkeeper", stack.0 + 2));
    assert_eq!(stack.run("env").success(), format!("export KAFKA_BROKERS={brokers}\nexport MONGODB_URL={url}\n"));

    let fixture = Fixture::on("stack", Some(&brokers), Some(&url));
    fixture.create_topics(&["item"], 1);
    fixture.send([Record::delete("item", 1)]);
    block_on(fixture.mongo.collection("item").insert_one(doc! {"_id": 1})).unwrap();

    stack.run("up").success();
    assert_eq!(fixture.kafka.end_offset(&fixture.topic("item"), 0), 1);
    assert_eq!(fixture.mongo.ids("item"), [1]);

    // A connector that Kafka Connect refuses, and one whose task fails.
    let connector = example("sources.md", "properties");
    for (mistake, cause) in [
        ("database.user=stranger", "role \"stranger\" does not exist"),
        ("database.user=postgres\npublication.autocreate.mode=disabled", "Publication autocreation is disabled"),
    ] {
        let file = fixture.write("connector.properties", connector.clone() + mistake);
        let message = stack.run(&format!("up debezium {}", file.display())).failure("the connector failed");
        assert!(message.contains(cause), "{message}");
    }

    stack.run("down").success();
    assert!((stack.0..stack.0 + 5).all(|port| TcpStream::connect(("127.0.0.1", port)).is_err()));
    stack.run("down").success();
}

#[test]
fn says_what_to_do_when_its_port_is_taken() {
    let stack = Stack(free_ports(5));
    for (port, action) in [(stack.0, "up"), (stack.0 + 3, "up postgres")] {
        let _other_program = TcpListener::bind(("127.0.0.1", port)).unwrap();
        stack.run(action).failure("set STACK_PORT");
    }
    stack.run("env").failure("not running");
}
