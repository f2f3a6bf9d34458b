//! Implements the Kafka traits with librdkafka. `KafkaBroker`, in this file, makes its requests through `admin` and
//! `offsets`. `reader`, `group`, `event_producer` and `gateway_producer` each wrap one more client. `config`,
//! `security` and `oauth` configure all the clients, and `shared` and `failures` classify their errors.

mod admin;
mod config;
mod event_producer;
mod failures;
mod gateway_producer;
mod group;
mod oauth;
mod offsets;
mod reader;
mod security;
mod shared;

use std::collections::BTreeMap;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use itertools::Itertools;
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::topic_partition_list::TopicPartitionListElem;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use super::{Broker, Commit, Compaction, EventProducer, Message, Partition, Reader, Topic};
use crate::base::error::{
    ACCESS_DENIED, Attempt, Fault, INTERNAL, KAFKA_UNREACHABLE, Result, TOPIC_REFUSED, TRIGGERS_UNSENT,
};
pub use config::KafkaSettings;
pub use gateway_producer::GatewayProducer;
pub use group::{KafkaGroup, Standby};
use reader::KafkaReader;
use shared::{SharedContext, misconfigured};

/// The metadata of every offset that viewkeeper commits. It tells these commits from an operator's reset.
const COMMIT_MARK: &str = "viewkeeper";
const DATABASE_TAG: &str = ".database-";
const STANDBY_TAG: &str = ".standby";
const TIMEOUT: Duration = Duration::from_secs(5);
/// Retention is one day: a trigger is useless once read, and a trigger that expires unread only causes a backfill.
const TRIGGER_TOPIC: [(&str, &str); 3] =
    [("cleanup.policy", "delete"), ("retention.ms", "86400000"), ("segment.ms", "3600000")];
/// The answers of a broker that is up, and will not create the topic as asked.
const REFUSALS: [Code; 6] = [
    Code::InvalidConfig,
    Code::InvalidPartitions,
    Code::InvalidReplicationFactor,
    Code::InvalidRequest,
    Code::InvalidTopic,
    Code::PolicyViolation,
];
/// Small enough to fit the producer's queue even when every worker is sending.
const TRIGGERS_IN_FLIGHT: usize = 2_000;

/// A client that is dropped on a separate thread, because closing a librdkafka client blocks with no timeout.
struct BackgroundDrop<T: Send + Sync + 'static>(Option<Arc<T>>);

impl<T: Send + Sync + 'static> BackgroundDrop<T> {
    fn create(config: &ClientConfig, connection: &SharedContext) -> Result<Self>
    where
        T: FromClientConfigAndContext<SharedContext>,
    {
        Ok(Self(Some(Arc::new(config.create_with_context(connection.clone()).map_err(misconfigured)?))))
    }

    async fn blocking<R: Send + 'static>(&self, call: impl FnOnce(&T) -> R + Send + 'static) -> Result<R> {
        let client = Arc::clone(self);
        tokio::task::spawn_blocking(move || call(&client)).await.map_err(|error| INTERNAL.error(error))
    }
}

impl<T: Send + Sync + 'static> Deref for BackgroundDrop<T> {
    type Target = Arc<T>;

    fn deref(&self) -> &Arc<T> {
        self.0.as_ref().expect("taken only on drop")
    }
}

impl<T: Send + Sync + 'static> Drop for BackgroundDrop<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        std::thread::spawn(move || drop(client));
    }
}

fn to_record<'a>(topic: &'a str, message: &'a Message) -> FutureRecord<'a, [u8], [u8]> {
    let add = |all: OwnedHeaders, (key, value): &(String, Vec<u8>)| all.insert(Header { key, value: Some(value) });
    let headers = (!message.headers.is_empty()).then(|| message.headers.iter().fold(OwnedHeaders::new(), add));
    FutureRecord { key: message.key.as_deref(), payload: message.value.as_deref(), headers, ..FutureRecord::to(topic) }
}

fn partition_list<'a>(partitions: impl IntoIterator<Item = &'a Partition>, offset: Offset) -> TopicPartitionList {
    let mut partition_list = TopicPartitionList::new();
    for partition in partitions {
        partition_list.add_partition(&partition.topic, partition.number);
    }
    // This fails only for a negative offset. The list then holds "no offset", which no request accepts.
    let _ = partition_list.set_all_offsets(offset);
    partition_list
}

/// A consumer that is used only to query topics and offsets. It does not join the group.
type QueryClient = BackgroundDrop<BaseConsumer<SharedContext>>;

fn query_client(config: &ClientConfig, connection: &SharedContext) -> Result<QueryClient> {
    let client = QueryClient::create(config, connection)?;
    let (polled, connection) = (Arc::downgrade(&client), connection.clone());
    // librdkafka runs a client's callbacks only while the client is polled.
    std::thread::spawn(move || {
        while let Some(client) = polled.upgrade() {
            client.poll(Duration::from_millis(200));
            connection.freeze_count();
        }
    });
    Ok(client)
}

pub struct KafkaBroker {
    settings: KafkaSettings,
    connection: SharedContext,
    client: QueryClient,
    /// Like `client`, but with `read_uncommitted`, so its end offsets include open transactions.
    uncommitted: QueryClient,
    producer: BackgroundDrop<FutureProducer<SharedContext>>,
}

impl KafkaBroker {
    /// Connects in the background, so an outage does not make this call fail.
    pub fn new(settings: KafkaSettings) -> Result<Self> {
        let connection = SharedContext::new(&settings);
        let client = query_client(&settings.consumer(), &connection)?;
        let uncommitted = query_client(&settings.uncommitted(), &connection)?;
        let producer = BackgroundDrop::create(&settings.producer(), &connection)?;
        Ok(Self { settings, connection, client, uncommitted, producer })
    }

    /// Joins the consumer group. The database and the mode go into the member's client id, where `members` reads them.
    pub fn join(&self, topics: &[String], database: &str, standby: Option<Standby>) -> Result<KafkaGroup> {
        let (mut config, mode) = (self.settings.consumer(), if standby.is_some() { STANDBY_TAG } else { "" });
        let id = format!("{}{mode}{DATABASE_TAG}{database}", config.get("client.id").unwrap_or_default());
        KafkaGroup::join(config.set("client.id", id), self.connection.clone(), topics, standby)
    }

    /// For each of viewkeeper's members of the consumer group: the database that it writes to, and whether it is in
    /// standby mode.
    pub async fn members(&self) -> Attempt<Vec<(String, bool)>> {
        let group = self.settings.group.clone();
        let members = self.client.blocking(move |client| admin::members(client.client(), &group)).await?;
        let members = members.map_err(|code| self.connection.fault("describing the consumer group", Some(code)))?;
        let tagged = members.iter().filter_map(|id| id.rsplit_once(DATABASE_TAG));
        Ok(tagged.map(|(name, database)| (database.to_owned(), name.ends_with(STANDBY_TAG))).collect())
    }

    fn send_fault(&self, what: String, code: Option<Code>) -> Fault {
        match self.connection.fault(&what, code) {
            Fault::Failed(error) if error.is(ACCESS_DENIED) => error.into(),
            _ => TRIGGERS_UNSENT.error(format_args!("{what} failed: {}", code.unwrap_or(Code::Unknown))).into(),
        }
    }
}

#[async_trait]
impl Broker for KafkaBroker {
    async fn describe(&self, topics: Vec<String>) -> Attempt<BTreeMap<String, Topic>> {
        let mut found = BTreeMap::new();
        if topics.is_empty() {
            return Ok(found);
        }
        let described = self.client.blocking(move |client| admin::describe(client.client(), &topics)).await?;
        for (name, topic) in described.map_err(|code| self.connection.fault("describing topics", Some(code)))? {
            match topic {
                Ok(topic) => drop(found.insert(name, topic)),
                Err(Code::UnknownTopicOrPartition) => {}
                Err(code) => return Err(self.connection.fault(format_args!("describing {name}"), Some(code))),
            }
        }
        self.connection.record_success()?;
        Ok(found)
    }

    async fn bounds(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, Range<i64>>> {
        let starts = self.list_offsets(&self.client, &partitions, Offset::Beginning).await?;
        let ends = self.list_offsets(&self.client, &partitions, Offset::End).await?;
        let both = |partition: Partition| match (starts.get(&partition), ends.get(&partition)) {
            (Some(&start), Some(&end)) => Ok((partition, start..end)),
            _ => Err(KAFKA_UNREACHABLE.error(format_args!("no offsets came for {}", partition.topic)).into()),
        };
        partitions.into_iter().map(both).collect()
    }

    async fn high_watermarks(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, i64>> {
        let ends = match self.list_offsets(&self.uncommitted, &partitions, Offset::End).await {
            Ok(ends) => ends,
            // This client may not have heard of a new topic or partition yet.
            Err(_) => {
                let topics = partitions.iter().map(|it| it.topic.clone()).sorted().dedup().collect_vec();
                let _ = self.uncommitted.blocking(move |client| admin::describe(client.client(), &topics)).await?;
                self.list_offsets(&self.uncommitted, &partitions, Offset::End).await?
            }
        };
        if ends.len() != partitions.len() {
            return Err(KAFKA_UNREACHABLE.error("no end offsets came").into());
        }
        Ok(ends)
    }

    async fn compaction(&self, topic: &str) -> Attempt<Compaction> {
        let name = topic.to_owned();
        let settings = match self.client.blocking(move |client| admin::settings(client.client(), &name)).await? {
            Err(Code::TopicAuthorizationFailed) => return Ok(Compaction::Hidden),
            settings => settings.map_err(|code| self.connection.fault("reading a topic's settings", Some(code)))?,
        };
        let retention = settings.get("delete.retention.ms").and_then(|millis| millis.parse().ok());
        Ok(match settings.get("cleanup.policy").map(|policy| policy.contains("compact")) {
            Some(true) => Compaction::On(retention.unwrap_or(0)),
            Some(false) => Compaction::Off,
            None => Compaction::Hidden,
        })
    }

    async fn topic_names(&self) -> Attempt<Vec<String>> {
        let listed = self.client.blocking(|client| {
            let metadata = client.fetch_metadata(None, TIMEOUT);
            metadata.map(|metadata| metadata.topics().iter().map(|topic| topic.name().to_owned()).collect())
        });
        listed.await?.map_err(|error| self.connection.fault("listing topics", error.rdkafka_error_code()))
    }

    async fn offsets_at(&self, partitions: Vec<Partition>, time: i64) -> Attempt<BTreeMap<Partition, i64>> {
        self.list_offsets(&self.client, &partitions, Offset::Offset(time.max(0))).await
    }

    async fn committed(&self, partitions: Vec<Partition>) -> Attempt<BTreeMap<Partition, Commit>> {
        let read =
            |offset, element: &TopicPartitionListElem<'_>| Commit { offset, ours: element.metadata() == COMMIT_MARK };
        let asked = partition_list(&partitions, Offset::Invalid);
        self.offsets(&self.client, "reading the group's offsets", asked, BaseConsumer::committed_offsets, read).await
    }

    async fn delete_topic(&self, topic: &str) -> Attempt<()> {
        let name = topic.to_owned();
        match self.client.blocking(move |client| admin::delete(client.client(), &name)).await? {
            Ok(Ok(()) | Err((Code::UnknownTopicOrPartition, _))) => Ok(()),
            Ok(Err((Code::TopicAuthorizationFailed | Code::TopicDeletionDisabled, why))) => {
                Err(ACCESS_DENIED.error(format_args!("Kafka refuses to delete {topic}: {why}")).into())
            }
            Ok(Err((code, _))) | Err(code) => Err(self.send_fault(format!("deleting {topic}"), Some(code))),
        }
    }

    async fn create_topic(&self, topic: &str, partitions: i32) -> Attempt<()> {
        let present = self.describe(vec![topic.to_owned()]).await?.get(topic).map(|topic| topic.partitions);
        // An account whose topics were made for it may lack the ACLs to create or alter them.
        if present >= Some(partitions) {
            return Ok(());
        }
        let exists = present.is_some();
        let (name, replicas) = (topic.to_owned(), self.settings.trigger_replicas);
        let outcome = self.client.blocking(move |client| match exists {
            true => admin::add_partitions(client.client(), &name, partitions),
            false => admin::create(client.client(), &name, partitions, replicas, &TRIGGER_TOPIC),
        });
        match outcome.await? {
            Ok(Ok(())) => Ok(()),
            // Another replica did it first.
            Ok(Err((Code::TopicAlreadyExists, _))) => Ok(()),
            Ok(Err((Code::InvalidPartitions, _))) if exists => Ok(()),
            Ok(Err((code, why))) if REFUSALS.contains(&code) => {
                Err(TOPIC_REFUSED.error(format_args!("Kafka refuses to create {topic}: {why}")).into())
            }
            Ok(Err((code, _))) | Err(code) => Err(self.send_fault(format!("creating {topic}"), Some(code))),
        }
    }

    async fn produce(&self, messages: Vec<(Partition, Message)>) -> Attempt<()> {
        for chunk in messages.chunks(TRIGGERS_IN_FLIGHT) {
            let sends = chunk.iter().map(|(partition, message)| async {
                let record = to_record(&partition.topic, message).partition(partition.number);
                let failed = |(error, _): (KafkaError, _)| {
                    self.send_fault(format!("writing to {}", partition.topic), error.rdkafka_error_code())
                };
                self.producer.send(record, TIMEOUT).await.map_err(failed)
            });
            futures::future::try_join_all(sends).await?;
        }
        Ok(())
    }

    fn reader(&self) -> Attempt<Box<dyn Reader>> {
        Ok(Box::new(KafkaReader::new(&self.settings, self.connection.clone())?))
    }

    async fn event_producer(&self) -> Attempt<Box<dyn EventProducer>> {
        Ok(Box::new(event_producer::KafkaEventProducer::open(&self.settings, &self.connection).await?))
    }
}
