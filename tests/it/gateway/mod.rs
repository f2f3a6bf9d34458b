//! The gateway, against real servers. [`Gateway`] starts one for a fixture's pipeline and posts to it.

mod api;
mod durability;
mod harness;
mod hot_keys;
mod kafka;
mod order;
mod room;
mod slow_clients;

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::OwnedMessage;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde_json::{Value, json};

use crate::support::{Fixture, eventually};
pub use harness::{Answer, Gateway, TOKEN};

const ROWS: &str = "
projections:
  - {name: item, topic: item, key: [id], format: basic, types: {count: int}}
  - {name: note, topic: note, key: [id], format: basic}
views:
  - {name: item_view, from: item}
";

fn row(id: i64) -> Value {
    json!({"key": {"id": id}, "value": {"id": id}})
}

/// A row with about this many bytes.
fn padded(id: i64, bytes: usize) -> Value {
    json!({"key": {"id": id}, "value": {"id": id, "padding": "x".repeat(bytes)}})
}

/// All that a topic holds, each partition in order.
fn consume(fixture: &Fixture, short: &str) -> Vec<OwnedMessage> {
    let (topic, mut wanted, mut count) = (fixture.topic(short), TopicPartitionList::new(), 0);
    for partition in 0..fixture.kafka.partitions(&topic).unwrap() {
        wanted.add_partition_offset(&topic, partition, Offset::Beginning).unwrap();
        count += fixture.kafka.end_offset(&topic, partition) as usize;
    }
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", &fixture.kafka.brokers)
        .set("group.id", "unused")
        .set("enable.auto.commit", "false");
    let consumer: BaseConsumer = config.create().unwrap();
    consumer.assign(&wanted).unwrap();
    let mut records = Vec::new();
    eventually("the topic is read", || {
        let poll = || consumer.poll(Duration::from_millis(200))?.ok().map(|record| record.detach());
        records.extend(std::iter::from_fn(poll));
        records.len() >= count
    });
    records
}

fn value_of(record: &OwnedMessage) -> Value {
    record.payload().map_or(Value::Null, |value| serde_json::from_slice(value).unwrap())
}

fn ids_in(fixture: &Fixture, short: &str) -> Vec<i64> {
    consume(fixture, short).iter().map(|record| value_of(record)["id"].as_i64().unwrap()).collect()
}
