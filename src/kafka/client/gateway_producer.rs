//! The gateway's Kafka producer. It never times out a record, so once it has reported a record's result, that record
//! cannot still be on its way to the topic.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rdkafka::ClientConfig;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{FutureProducer, Producer, PurgeConfig};

use super::shared::SharedContext;
use super::{BackgroundDrop, KafkaSettings, TIMEOUT, admin, to_record};
use crate::base::error::{FORWARDING_BLOCKED, INTERNAL, KAFKA_UNREACHABLE, Result};
use crate::kafka::Message;

/// `linger.ms` is short because the gateway builds its own batches.
const DEFAULTS: [(&str, &str); 2] = [("client.id", "viewkeeper-gateway"), ("linger.ms", "1")];
/// These settings override `KAFKA_PROPERTIES`.
const RULES: [(&str, &str); 10] = [
    ("acks", "all"),
    ("delivery.report.only.error", "false"),
    // A request that timed out may still arrive after its retry and later records. The broker then drops it.
    ("enable.idempotence", "true"),
    // Idempotence covers only the producer's own retries, so the producer must never give up.
    ("message.timeout.ms", "0"),
    ("retries", "2147483647"),
    ("message.send.max.retries", "2147483647"),
    // Partition by key as the Java producer does.
    ("partitioner", "murmur2_random"),
    // High, so that the topic's own size limit decides.
    ("message.max.bytes", "33554432"),
    // No limit here: the caller limits the records in flight.
    ("queue.buffering.max.messages", "0"),
    // An auto-created topic would get the broker's default partitions and retention, which nobody chose.
    ("allow.auto.create.topics", "false"),
];

pub struct GatewayProducer {
    config: ClientConfig,
    connection: SharedContext,
    producer: Mutex<BackgroundDrop<FutureProducer<SharedContext>>>,
}

impl GatewayProducer {
    /// Connects in the background, so an outage does not make this call fail.
    pub fn new(settings: &KafkaSettings) -> Result<Self> {
        let (config, connection) = (settings.config(&DEFAULTS, &RULES), SharedContext::new(settings));
        let producer = Mutex::new(BackgroundDrop::create(&config, &connection)?);
        Ok(Self { config, connection, producer })
    }

    /// Replaces the producer after a fatal error, as when an idempotent producer loses track of its sequence numbers.
    fn producer(&self) -> Result<Arc<FutureProducer<SharedContext>>> {
        let mut producer = self.producer.lock();
        if producer.client().fatal_error().is_some() {
            *producer = BackgroundDrop::create(&self.config, &self.connection)?;
        }
        Ok(Arc::clone(&producer))
    }

    /// Waits, through any outage, until Kafka has acknowledged or refused each message. After an error, any of them
    /// may be in the topic.
    pub async fn send(&self, topic: &str, messages: &[Message]) -> Result<()> {
        let producer = self.producer()?;
        let enqueue = |message: &Message| producer.send_result(to_record(topic, message)).map_err(|(error, _)| error);
        let mut deliveries = Vec::with_capacity(messages.len());
        let mut outcome = messages.iter().try_for_each(|message| enqueue(message).map(|sent| deliveries.push(sent)));
        for mut delivery in deliveries {
            let delivered = loop {
                match tokio::time::timeout(TIMEOUT, &mut delivery).await {
                    Ok(delivered) => break delivered.map_err(|_| KafkaError::Canceled),
                    // After a fatal error, messages that were in flight may be back in the queue and never leave it.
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

    /// For each topic, `Ok` or why it cannot be written to. Fails if Kafka is unreachable or rejects the login.
    pub async fn check_topics(&self, topics: Vec<String>) -> Result<BTreeMap<String, Result<()>>> {
        let producer = self.producer()?;
        let described = tokio::task::spawn_blocking(move || admin::describe(producer.client(), &topics));
        let described = described.await.map_err(|error| INTERNAL.error(error))?;
        let described =
            described.map_err(|code| self.connection.fault("describing topics", Some(code)).into_error())?;
        self.connection.record_success()?;
        let judge = |(name, topic): (String, std::result::Result<_, Code>)| {
            let why = match topic {
                Ok(_) => return Ok((name, Ok(()))),
                Err(Code::UnknownTopicOrPartition) => format!("{name} does not exist"),
                Err(Code::TopicAuthorizationFailed) => format!("Kafka's ACLs do not allow writing to {name}"),
                Err(code) => return Err(KAFKA_UNREACHABLE.error(format_args!("describing {name} failed: {code}"))),
            };
            Ok((name, Err(FORWARDING_BLOCKED.error(why))))
        };
        described.into_iter().map(judge).collect()
    }

    /// Each topic's `max.message.bytes`. A topic is left out if Kafka does not give its limit.
    pub async fn size_limits(&self, topics: Vec<String>) -> Vec<(String, usize)> {
        let Ok(producer) = self.producer() else { return Vec::new() };
        let limits = topics.into_iter().map_while(move |topic| match admin::settings(producer.client(), &topic) {
            // Each further topic would take as long to fail.
            Err(Code::OperationTimedOut) => None,
            settings => Some(settings.ok().and_then(|all| Some((topic, all.get("max.message.bytes")?.parse().ok()?)))),
        });
        tokio::task::spawn_blocking(|| limits.flatten().collect()).await.unwrap_or_default()
    }
}
