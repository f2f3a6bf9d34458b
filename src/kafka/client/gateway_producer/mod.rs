//! The gateway's Kafka producer. It never times out a record, so once it has reported a record's result, that record
//! cannot still be on its way to the topic. `read_back` finds out what a send wrote if its result is unknown.

mod read_back;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rdkafka::ClientConfig;
use rdkafka::consumer::BaseConsumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer, PurgeConfig};

use super::shared::SharedContext;
use super::{BackgroundDrop, KafkaSettings, TIMEOUT, admin, to_record};
use crate::base::error::{FORWARDING_BLOCKED, INTERNAL, KAFKA_UNREACHABLE, Result};
use crate::kafka::Message;
use read_back::Tail;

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

/// A client that is created when first needed.
struct Slot {
    config: ClientConfig,
    producer: Mutex<Option<Sender>>,
}

impl Slot {
    /// Replaces the client after a fatal error, as when an idempotent producer loses track of its sequence numbers.
    fn get(&self, connection: &SharedContext) -> Result<Sender> {
        let mut slot = self.producer.lock();
        let usable = slot.take().filter(|sender| sender.0.client().fatal_error().is_none());
        let create = || BackgroundDrop::create(&self.config, connection).map(|client| Sender(Arc::new(client)));
        Ok(slot.insert(usable.map_or_else(create, Ok)?).clone())
    }
}

/// One producer, with one identity at the brokers.
#[derive(Clone)]
pub struct Sender(Arc<BackgroundDrop<FutureProducer<SharedContext>>>);

impl Sender {
    /// Sends each message to the partition that is given, or else to its key's. Waits, through any outage, until Kafka
    /// has acknowledged or refused each, and returns their partitions and offsets. After an error, any of them may be
    /// in the topic.
    pub async fn send(&self, topic: &str, messages: &[(Option<i32>, Message)]) -> Result<Vec<(i32, i64)>> {
        let producer = &self.0;
        let enqueue = |(partition, message): &(Option<i32>, Message)| {
            let record = FutureRecord { partition: *partition, ..to_record(topic, message) };
            producer.send_result(record).map_err(|(error, _)| error)
        };
        let mut places = Vec::with_capacity(messages.len());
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
            let report = delivered.and_then(|report| report.map_err(|(error, _)| error));
            outcome = outcome.and(report.map(|report| places.push((report.partition, report.offset))));
        }
        outcome.map(|()| places).map_err(|error| {
            let code = producer.client().fatal_error().map(|(code, _)| code).or(error.rdkafka_error_code());
            FORWARDING_BLOCKED.error(format_args!("writing to {topic} failed: {}", code.unwrap_or(Code::Unknown)))
        })
    }
}

pub struct GatewayProducer {
    connection: SharedContext,
    plain: Slot,
    gapless: Slot,
    reader: ClientConfig,
}

impl GatewayProducer {
    /// Connects in the background, so an outage does not make this call fail.
    pub fn new(settings: &KafkaSettings) -> Result<Self> {
        let slot = |gapless| {
            let mut config = settings.config(&DEFAULTS, &RULES);
            config.set("enable.gapless.guarantee", gapless);
            Slot { config, producer: Mutex::default() }
        };
        let mut reader = settings.uncommitted();
        // The consumer never joins this group, but librdkafka needs a name.
        reader.set("group.id", "viewkeeper-gateway").set("enable.partition.eof", "true").remove("group.instance.id");
        // Only the leader knows where its log ends.
        reader.remove("client.rack");
        let kafka =
            Self { connection: SharedContext::new(settings), plain: slot("false"), gapless: slot("true"), reader };
        kafka.plain().map(|_| kafka)
    }

    /// A producer that carries on with later records after Kafka rejects one.
    pub fn plain(&self) -> Result<Sender> {
        self.plain.get(&self.connection)
    }

    /// A producer that stops for good, on all topics, when Kafka rejects a record. Once a partition has acknowledged
    /// one of its records, that partition takes its later records only in order and with none left out.
    pub fn gapless(&self) -> Result<Sender> {
        self.gapless.get(&self.connection)
    }

    async fn read<T: Send + 'static>(
        &self,
        topic: &str,
        partition: i32,
        read: impl FnOnce(&Tail<'_>) -> Result<T, Code> + Send + 'static,
    ) -> Result<T> {
        let consumer = BackgroundDrop::<BaseConsumer<SharedContext>>::create(&self.reader, &self.connection)?;
        let name = topic.to_owned();
        let outcome = consumer.blocking(move |consumer| {
            // This also logs the consumer in, which takes polling.
            Tail { consumer, topic: &name, partition: 0 }.check_access()?;
            read(&Tail { consumer, topic: &name, partition })
        });
        outcome.await?.map_err(|code| match code {
            Code::TopicAuthorizationFailed => {
                FORWARDING_BLOCKED.error(format_args!("Kafka's ACLs do not allow reading {topic} back"))
            }
            _ => KAFKA_UNREACHABLE.error(format_args!("reading {topic} back failed: {code}")),
        })
    }

    /// Whether the ACLs allow `last_header`. Fails if Kafka does not say.
    pub async fn may_read(&self, topic: &str) -> Result<bool> {
        match self.read(topic, 0, |_| Ok(())).await {
            Err(error) if error.is(FORWARDING_BLOCKED) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// The last value of the header `name` that begins with `prefix`, from the offset `from` on, without the prefix.
    /// Waits for records that the leader has but its replicas lack. A missing ACL is `FORWARDING_BLOCKED`.
    pub async fn last_header(
        &self,
        topic: &str,
        (partition, from): (i32, i64),
        name: &'static str,
        prefix: String,
    ) -> Result<Option<String>> {
        self.read(topic, partition, move |tail| tail.last_header(from, name, &prefix)).await
    }

    /// For each topic, `Ok` or why it cannot be written to. Fails if Kafka is unreachable or rejects the login.
    pub async fn check_topics(&self, topics: Vec<String>) -> Result<BTreeMap<String, Result<()>>> {
        let Sender(producer) = self.plain()?;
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
        let Ok(Sender(producer)) = self.plain() else { return Vec::new() };
        let limits = topics.into_iter().map_while(move |topic| match admin::settings(producer.client(), &topic) {
            // Each further topic would take as long to fail.
            Err(Code::OperationTimedOut) => None,
            settings => Some(settings.ok().and_then(|all| Some((topic, all.get("max.message.bytes")?.parse().ok()?)))),
        });
        tokio::task::spawn_blocking(|| limits.flatten().collect()).await.unwrap_or_default()
    }
}
