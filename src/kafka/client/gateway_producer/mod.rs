//! The gateway's producer. It never gives up on a record by itself, so none that it has reported on is still on its way.

mod limits;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rdkafka::ClientConfig;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer, PurgeConfig};

use super::shared::{Connection, misconfigured};
use super::{KafkaSettings, Lingering, TIMEOUT, admin};
use crate::base::error::{FORWARDING_BLOCKED, INTERNAL, KAFKA_UNREACHABLE, Result};
use crate::kafka::Message;

/// The gateway gathers its own batches.
const DEFAULTS: [(&str, &str); 2] = [("client.id", "viewkeeper-gateway"), ("linger.ms", "1")];
/// These win over `KAFKA_PROPERTIES`.
const RULES: [(&str, &str); 10] = [
    ("acks", "all"),
    ("delivery.report.only.error", "false"),
    // A request that timed out may yet land after its retry and later records. The broker then drops it.
    ("enable.idempotence", "true"),
    // That holds only while the producer itself does the retrying.
    ("message.timeout.ms", "0"),
    ("retries", "2147483647"),
    ("message.send.max.retries", "2147483647"),
    // The Java producer's choice for a key.
    ("partitioner", "murmur2_random"),
    // The topic's own limit decides.
    ("message.max.bytes", "33554432"),
    // The caller bounds what is in flight.
    ("queue.buffering.max.messages", "0"),
    // The broker's defaults for partitions and retention are nobody's choice.
    ("allow.auto.create.topics", "false"),
];

pub struct KafkaSender {
    config: ClientConfig,
    connection: Connection,
    producer: Mutex<Lingering<FutureProducer<Connection>>>,
}

impl KafkaSender {
    /// Connects in the background, so it does not fail for an outage.
    pub fn new(settings: &KafkaSettings) -> Result<Self> {
        let (config, connection) = (settings.config(&DEFAULTS, &RULES), Connection::new(settings));
        let producer: FutureProducer<_> = config.create_with_context(connection.clone()).map_err(misconfigured)?;
        Ok(Self { config, connection, producer: Lingering::new(Arc::new(producer)).into() })
    }

    /// An idempotent producer that has lost track of its sequence numbers stops for good, and is replaced.
    fn producer(&self) -> Result<Arc<FutureProducer<Connection>>> {
        let mut producer = self.producer.lock();
        if producer.client().fatal_error().is_some() {
            let fresh: FutureProducer<_> =
                self.config.create_with_context(self.connection.clone()).map_err(misconfigured)?;
            *producer = Lingering::new(Arc::new(fresh));
        }
        Ok(Arc::clone(&producer))
    }

    /// Waits, through any outage, until Kafka has acknowledged or refused each message. After an error, any of them
    /// may be in the topic.
    pub async fn send(&self, topic: &str, messages: &[Message]) -> Result<()> {
        let producer = self.producer()?;
        let enqueue = |message: &Message| {
            let add =
                |all: OwnedHeaders, (key, value): &(String, Vec<u8>)| all.insert(Header { key, value: Some(value) });
            let headers = message.headers.iter().fold(OwnedHeaders::new(), add);
            let mut record = FutureRecord::<[u8], [u8]>::to(topic).headers(headers);
            (record.key, record.payload) = (message.key.as_deref(), message.value.as_deref());
            producer.send_result(record).map_err(|(error, _)| error)
        };
        let mut deliveries = Vec::with_capacity(messages.len());
        let mut outcome = messages.iter().try_for_each(|message| enqueue(message).map(|sent| deliveries.push(sent)));
        for mut delivery in deliveries {
            let delivered = loop {
                match tokio::time::timeout(TIMEOUT, &mut delivery).await {
                    Ok(delivered) => break delivered.map_err(|_| KafkaError::Canceled),
                    // What was in flight when the producer stopped for good may be back in its queue, for ever.
                    Err(_) if producer.client().fatal_error().is_some() => {
                        producer.purge(PurgeConfig::default().queue().non_blocking());
                    }
                    Err(_) => {}
                }
            };
            outcome = outcome.and(delivered.and_then(|report| report.map(drop).map_err(|(error, _)| error)));
        }
        outcome.map_err(|error| {
            let code = producer.client().fatal_error().map(|(code, _)| code).or(error.rdkafka_error_code());
            FORWARDING_BLOCKED.error(format_args!("writing to {topic} failed: {}", code.unwrap_or(Code::Unknown)))
        })
    }

    /// Whether each topic is there to be written to. It fails if Kafka is away or refuses the login.
    pub async fn look_up(&self, topics: Vec<String>) -> Result<BTreeMap<String, Result<()>>> {
        let producer = self.producer()?;
        let described = tokio::task::spawn_blocking(move || admin::describe(producer.client(), &topics, TIMEOUT));
        let described = described.await.map_err(|error| INTERNAL.error(error))?;
        let described =
            described.map_err(|code| self.connection.fault("describing topics", Some(code)).into_error())?;
        self.connection.answered()?;
        let judge = |(name, topic): (String, std::result::Result<_, Code>)| {
            let verdict = match topic {
                Ok(_) => Ok(()),
                Err(Code::UnknownTopicOrPartition) => {
                    Err(FORWARDING_BLOCKED.error(format_args!("{name} does not exist")))
                }
                Err(Code::TopicAuthorizationFailed) => {
                    Err(FORWARDING_BLOCKED.error(format_args!("Kafka's ACLs do not allow writing to {name}")))
                }
                Err(code) => return Err(KAFKA_UNREACHABLE.error(format_args!("describing {name} failed: {code}"))),
            };
            Ok((name, verdict))
        };
        described.into_iter().map(judge).collect()
    }

    /// The `max.message.bytes` of those topics for which Kafka tells it.
    pub async fn size_limits(&self, topics: Vec<String>) -> Vec<(String, usize)> {
        let Ok(producer) = self.producer() else { return Vec::new() };
        tokio::task::spawn_blocking(move || limits::ask(producer.client(), &topics, TIMEOUT)).await.unwrap_or_default()
    }
}
