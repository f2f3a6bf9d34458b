//! A test's client for a Kafka cluster: topics, producing, offsets and Kafka's tools. It takes full topic names.

use std::sync::Mutex;
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::{Header, Headers, Message, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer as _};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use super::wait::retry;
use super::{Outcome, Record, block_on, eventually, patience, run, script};

const REQUEST: Duration = Duration::from_secs(10);

/// Where a record landed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub partition: i32,
    pub offset: i64,
}

pub struct Kafka {
    pub brokers: String,
    admin: AdminClient<DefaultClientContext>,
    /// Forgotten when topics change, so that it never works from stale metadata.
    producer: Mutex<Option<Producer>>,
}

fn config(brokers: &str) -> ClientConfig {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", brokers)
        .set("reconnect.backoff.max.ms", "500")
        .set_log_level(RDKafkaLogLevel::Emerg);
    config
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(patience())).operation_timeout(Some(Duration::from_secs(60)))
}

impl Kafka {
    pub fn connect(brokers: &str) -> Self {
        Self { brokers: brokers.to_owned(), admin: config(brokers).create().unwrap(), producer: Mutex::default() }
    }

    /// Creates topics with the broker's default replication, and waits until their partitions have a leader.
    pub fn create_topics(&self, topics: &[String], partitions: i32, settings: &[(&str, &str)]) {
        let new = |name| NewTopic {
            config: settings.to_vec(),
            ..NewTopic::new(name, partitions, TopicReplication::Fixed(-1))
        };
        let new: Vec<_> = topics.iter().map(|name| new(name.as_str())).collect();
        for result in block_on(self.admin.create_topics(&new, &options())).unwrap() {
            result.unwrap();
        }
        topics.iter().for_each(|topic| self.await_partitions(topic, partitions));
    }

    pub fn grow_topic(&self, topic: &str, partitions: i32) {
        let grown = NewPartitions::new(topic, partitions as usize);
        block_on(self.admin.create_partitions([&grown], &options())).unwrap().remove(0).unwrap();
        self.await_partitions(topic, partitions);
    }

    fn await_partitions(&self, topic: &str, partitions: i32) {
        *self.producer.lock().unwrap() = None;
        eventually(&format!("{topic} has {partitions} partitions"), || self.partitions(topic) == Some(partitions));
        self.end_offset(topic, partitions - 1);
    }

    pub fn delete_topic(&self, topic: &str) {
        block_on(self.admin.delete_topics(&[topic], &options())).unwrap().remove(0).unwrap();
        *self.producer.lock().unwrap() = None;
    }

    /// Does what retention does: drops the records before `offset`.
    pub fn delete_records(&self, topic: &str, partition: i32, offset: i64) {
        let deleted = block_on(self.admin.delete_records(&list(topic, partition, Offset::Offset(offset)), &options()));
        deleted.unwrap().elements()[0].error().unwrap();
    }

    /// Does what expiry does. Waits until the group is empty.
    pub fn delete_group(&self, group: &str) {
        retry("the group is deleted", || {
            let mut results = block_on(self.admin.delete_groups(&[group], &options())).unwrap();
            results.remove(0).map_err(|error| format!("{error:?}"))
        });
    }

    /// `None` if the topic does not exist or the broker does not answer.
    pub fn partitions(&self, topic: &str) -> Option<i32> {
        let metadata = self.admin.inner().fetch_metadata(Some(topic), REQUEST).ok()?;
        let count = metadata.topics().first()?.partitions().len();
        (count > 0).then_some(count as i32)
    }

    /// How many of a topic's partitions this broker leads.
    pub fn led_by(&self, broker: i32, topic: &str) -> usize {
        let metadata = retry("the leaders are known", || {
            self.admin.inner().fetch_metadata(Some(topic), REQUEST).map_err(|error| error.to_string())
        });
        metadata.topics()[0].partitions().iter().filter(|partition| partition.leader() == broker).count()
    }

    pub fn end_offset(&self, topic: &str, partition: i32) -> i64 {
        retry("the end offset is known", || {
            let watermarks = self.admin.inner().fetch_watermarks(topic, partition, REQUEST);
            watermarks.map(|(_, end)| end).map_err(|error| error.to_string())
        })
    }

    fn outsider(&self, group: &str) -> BaseConsumer {
        config(&self.brokers).set("group.id", group).set("enable.auto.commit", "false").create().unwrap()
    }

    pub fn committed(&self, group: &str, topic: &str, partition: i32) -> Option<i64> {
        let consumer = self.outsider(group);
        let found = retry("the group's offset is known", || {
            consumer
                .committed_offsets(list(topic, partition, Offset::Invalid), REQUEST)
                .map_err(|error| error.to_string())
        });
        match found.elements()[0].offset() {
            Offset::Offset(offset) => Some(offset),
            _ => None,
        }
    }

    /// Commits as some other application with the same group id would. Waits until the group is empty.
    pub fn commit(&self, group: &str, topic: &str, partition: i32, offset: i64) {
        let (consumer, offsets) = (self.outsider(group), list(topic, partition, Offset::Offset(offset)));
        retry("the offset is committed", || {
            consumer.commit(&offsets, rdkafka::consumer::CommitMode::Sync).map_err(|error| error.to_string())
        });
    }

    /// The group's state, such as `Stable` or `Empty`, and how many members it has.
    pub fn group(&self, group: &str) -> (String, usize) {
        let groups = retry("the group is described", || {
            self.admin.inner().fetch_group_list(Some(group), REQUEST).map_err(|error| error.to_string())
        });
        match groups.groups().first() {
            // librdkafka gives a null pointer for an empty group's members, which `members` must not be asked for.
            Some(found) if matches!(found.state(), "Empty" | "Dead") => (found.state().to_owned(), 0),
            Some(found) => (found.state().to_owned(), found.members().len()),
            None => ("Dead".to_owned(), 0),
        }
    }

    /// A producer with librdkafka settings of the test's choosing.
    pub fn producer(&self, settings: &[(&str, &str)]) -> Producer {
        let mut config = config(&self.brokers);
        // The Java producer's partitioner, and no reordering or duplicates when the broker restarts.
        config.set("partitioner", "murmur2_random").set("enable.idempotence", "true");
        config.set("message.max.bytes", "33554432");
        for (name, value) in settings {
            config.set(*name, *value);
        }
        Producer(config.create().unwrap())
    }

    /// Produces, and waits for the acknowledgements.
    pub fn send(&self, records: impl IntoIterator<Item = Record>) -> Vec<Position> {
        let producer = self.producer.lock().unwrap().get_or_insert_with(|| self.producer(&[])).clone();
        producer.send(records)
    }

    /// Every committed record that a topic holds, a partition after another.
    pub fn read_all(&self, topic: &str) -> Vec<Record> {
        let mut config = config(&self.brokers);
        config.set("group.id", "unjoined").set("enable.auto.commit", "false").set("enable.partition.eof", "true");
        let (consumer, mut records): (BaseConsumer, _) =
            (config.set("fetch.wait.max.ms", "10").create().unwrap(), Vec::new());
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        for partition in 0..self.partitions(topic).unwrap() {
            consumer.assign(&list(topic, partition, Offset::Beginning)).unwrap();
            loop {
                let message = match consumer.poll(patience()).expect("the partition has an end") {
                    Err(KafkaError::PartitionEOF(_)) => break,
                    message => message.unwrap(),
                };
                let headers = message.headers().into_iter().flat_map(|headers| headers.iter());
                records.push(Record {
                    topic: topic.to_owned(),
                    key: message.key().map(Into::into),
                    value: message.payload().map(Into::into),
                    headers: headers.map(|header| (header.key.to_owned(), header.value.map(text))).collect(),
                    partition: Some(partition),
                    timestamp: message.timestamp().to_millis(),
                });
            }
        }
        records
    }

    /// Runs one of Kafka's own Java tools, such as `consumer-groups`.
    pub fn tool(&self, arguments: &[&str]) -> Outcome {
        run(script("kafka").args(arguments).env("KAFKA_BROKERS", &self.brokers))
    }

    /// Deletes every topic and group whose name contains `mark`, as far as the broker allows.
    pub(super) fn clean(&self, mark: &str) {
        let Ok(metadata) = self.admin.inner().fetch_metadata(None, REQUEST) else { return };
        let topics: Vec<_> =
            metadata.topics().iter().map(|topic| topic.name()).filter(|name| name.contains(mark)).collect();
        let options = AdminOptions::new().request_timeout(Some(REQUEST));
        if !topics.is_empty() {
            let _ = block_on(self.admin.delete_topics(&topics, &options));
        }
        let _ = block_on(self.admin.delete_groups(&[mark], &options));
    }
}

fn list(topic: &str, partition: i32, offset: Offset) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(topic, partition, offset).unwrap();
    list
}

#[derive(Clone)]
pub struct Producer(FutureProducer);

impl Producer {
    /// Produces, and waits for the acknowledgements.
    pub fn send(&self, records: impl IntoIterator<Item = Record>) -> Vec<Position> {
        let mut records = records.into_iter().peekable();
        let mut positions = Vec::new();
        while records.peek().is_some() {
            // Few enough to fit the producer's queue.
            let deliveries: Vec<_> = records.by_ref().take(10_000).map(|record| self.enqueue(&record)).collect();
            positions.extend(block_on(futures::future::join_all(deliveries)).into_iter().map(|delivery| {
                let delivery = delivery.unwrap().map_err(|(error, _)| error).unwrap();
                Position { partition: delivery.partition, offset: delivery.offset }
            }));
        }
        positions
    }

    fn enqueue(&self, record: &Record) -> rdkafka::producer::DeliveryFuture {
        let headers = (record.headers.iter())
            .fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value: value.as_ref() }));
        let record: FutureRecord<[u8], [u8]> = FutureRecord {
            topic: &record.topic,
            partition: record.partition,
            key: record.key.as_deref(),
            payload: record.value.as_deref(),
            timestamp: record.timestamp,
            headers: Some(headers),
        };
        self.0.send_result(record).map_err(|(error, _)| error).unwrap()
    }

    /// Needs `transactional.id`, and comes before the first transaction.
    pub fn init_transactions(&self) {
        self.0.init_transactions(patience()).unwrap();
    }

    pub fn send_committed(&self, records: impl IntoIterator<Item = Record>) {
        self.send_uncommitted(records);
        self.commit();
    }

    /// Leaves the transaction open.
    pub fn send_uncommitted(&self, records: impl IntoIterator<Item = Record>) {
        self.0.begin_transaction().unwrap();
        self.send(records);
    }

    pub fn commit(&self) {
        self.0.commit_transaction(patience()).unwrap();
    }

    pub fn send_aborted(&self, records: impl IntoIterator<Item = Record>) {
        self.send_uncommitted(records);
        self.0.abort_transaction(patience()).unwrap();
    }
}
