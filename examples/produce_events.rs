//! Stands in for Debezium: produces an events file from standard input to `KAFKA_BROKERS`, creating its topics.
//!
//!     cargo run --example produce_events < examples/shop/events.jsonl

use std::collections::HashSet;
use std::error::Error;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::{FutureProducer, FutureRecord};
use serde_json::value::RawValue;

/// A line with other fields, such as headers or binary values, is rejected: without them it would be another record.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Event {
    topic: String,
    key: Option<Box<RawValue>>,
    value: Option<Box<RawValue>>,
}

/// Text is the record's bytes, and other JSON stands for its own text.
fn text(json: &RawValue) -> String {
    serde_json::from_str(json.get()).unwrap_or_else(|_| json.get().to_owned())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", std::env::var("KAFKA_BROKERS").map_err(|_| "set KAFKA_BROKERS")?);
    let admin: AdminClient<_> = config.create()?;
    // The partitioner of Kafka's Java producer, so that its console producer puts a key in the same place.
    let producer: FutureProducer = config.set("partitioner", "murmur2_random").set("linger.ms", "0").create()?;

    let mut topics = HashSet::new();
    for line in std::io::stdin().lines() {
        let event: Event = serde_json::from_str(&line?)?;
        if topics.insert(event.topic.clone()) {
            // As with the recommended connector settings: only one partition keeps transactions in order.
            let partitions = if event.topic.ends_with(".transaction") { 1 } else { 3 };
            let topic = NewTopic::new(&event.topic, partitions, TopicReplication::Fixed(-1));
            match admin.create_topics([&topic], &AdminOptions::new()).await?.remove(0) {
                Ok(_) | Err((_, RDKafkaErrorCode::TopicAlreadyExists)) => {}
                Err((_, error)) => return Err(error.into()),
            }
        }
        let mut record = FutureRecord::to(&event.topic);
        let (key, value) = (event.key.as_deref().map(text), event.value.as_deref().map(text));
        (record.key, record.payload) = (key.as_ref(), value.as_ref());
        producer.send(record, Duration::ZERO).await.map_err(|(error, _)| error)?;
    }
    Ok(())
}
