//! Reads the first and last records of each topic, from Kafka or an events file. It joins no group.

use std::collections::BTreeMap;

use crate::base::error::{Attempt, Fault, KAFKA_UNREACHABLE, NOTHING_TO_DRAFT, Result};
use crate::base::settings::BatchLimit;
use crate::kafka::client::KafkaBroker;
use crate::kafka::events_file::Entry;
use crate::kafka::{Broker, Message, Partition, Reader, fetch_expected, read_ranges};

const SAMPLE_LIMIT: BatchLimit = BatchLimit { records: 1000, bytes: 4 << 20 };
/// All samples are in memory at once, and a pipeline file has a size limit.
const MAX_TOPICS: usize = 500;
/// How many offsets at each partition's end are read. The very last may be a transaction's marker.
const LAST_OFFSETS: i64 = 4;
const ATTEMPTS: usize = 3;
const MAX_NAMES_SHOWN: usize = 10;
/// Debezium's heartbeat topic is named with this prefix, followed by the connector's `topic.prefix`.
pub const HEARTBEATS: &str = "__debezium-heartbeat.";
/// By default, Debezium's transaction topic is named with the connector's `topic.prefix`, followed by this.
const TRANSACTIONS: &str = ".transaction";

#[derive(Default)]
pub struct Sample {
    pub topic: String,
    pub messages: Vec<Message>,
    /// Of a partial sample, each partition's last record. It shows whether anything has followed the snapshot.
    pub last: Vec<Message>,
    /// Whether the topic holds more records than the sample.
    pub is_partial: bool,
    /// The `topic.prefix` of the connector that writes this topic, if the connector sends heartbeats.
    pub connector: Option<String>,
    pub partitions: i32,
    /// Set if the topic was not asked for, and is read only because its name is that of a transaction topic.
    pub is_unasked: bool,
    bytes: usize,
}

/// Whether a connector with this `topic.prefix` would write the topic.
pub fn has_prefix(topic: &str, prefix: &str) -> bool {
    topic.strip_prefix(prefix).is_some_and(|rest| rest.starts_with('.'))
}

impl Sample {
    fn of(topic: &str) -> Self {
        Self { topic: topic.to_owned(), ..Self::default() }
    }

    /// The samples of several topics, as if they were of one topic with this name.
    pub fn joined(topic: String, samples: impl Iterator<Item = Self>) -> Self {
        samples.fold(Self { topic, ..Self::default() }, |mut all, one| {
            all.messages.extend(one.messages);
            Self { is_partial: all.is_partial || one.is_partial, connector: one.connector, ..all }
        })
    }

    /// Sets `connector` from the heartbeat topics among `all`, the names of all topics.
    fn with_connector(self, all: &[String]) -> Self {
        let is_own = |prefix: &&str| has_prefix(&self.topic, prefix);
        let prefixes = all.iter().filter_map(|topic| topic.strip_prefix(HEARTBEATS)).filter(is_own);
        Self { connector: prefixes.max_by_key(|prefix| prefix.len()).map(str::to_owned), ..self }
    }

    /// The sampled records that have a value, from the last one back.
    pub fn newest(&self) -> impl Iterator<Item = &Message> {
        self.messages.iter().chain(&self.last).rev().filter(|message| message.value.is_some())
    }

    fn offer(&mut self, message: Message) {
        self.is_partial = self.messages.len() >= SAMPLE_LIMIT.records || self.bytes >= SAMPLE_LIMIT.bytes;
        if !self.is_partial {
            self.bytes += [&message.key, &message.value].into_iter().flatten().map(Vec::len).sum::<usize>();
            self.messages.push(message);
        } else {
            self.last = vec![message];
        }
    }
}

/// The topics of Kafka itself, Debezium's heartbeats and signals, a schema registry and this service.
fn is_internal(topic: &str) -> bool {
    ["__", "_schemas", "_confluent", "viewkeeper."].iter().any(|prefix| topic.starts_with(prefix))
        || topic.ends_with(".debezium_signal")
}

fn choose(mut all: Vec<String>, wanted: impl Fn(&str) -> bool) -> Result<Vec<String>> {
    all.retain(|topic| !is_internal(topic));
    all.sort();
    let chosen: Vec<_> = all.iter().filter(|topic| wanted(topic)).cloned().collect();
    if chosen.len() > MAX_TOPICS {
        let count = chosen.len();
        return Err(NOTHING_TO_DRAFT.error(format_args!("{count} topics match; narrow --topics to {MAX_TOPICS}")));
    }
    if !chosen.is_empty() {
        return Ok(chosen);
    }
    let more = if all.len() > MAX_NAMES_SHOWN { ", ..." } else { "" };
    all.truncate(MAX_NAMES_SHOWN);
    Err(match all.is_empty() {
        true => NOTHING_TO_DRAFT.error("there are no topics"),
        false => NOTHING_TO_DRAFT.error(format_args!("no topic matches; there are {}{more}", all.join(", "))),
    })
}

/// The topics among `all`, other than the `chosen`, that by their names may hold the transactions of the chosen.
fn unasked(all: &[String], chosen: &[String]) -> Vec<String> {
    let is_theirs = |prefix| chosen.iter().any(|topic| has_prefix(topic, prefix));
    let named = all.iter().filter(|topic| topic.strip_suffix(TRANSACTIONS).is_some_and(is_theirs));
    named.filter(|topic| !chosen.contains(topic)).cloned().collect()
}

pub fn of_events(events: impl Iterator<Item = Result<Entry>>, wanted: impl Fn(&str) -> bool) -> Result<Vec<Sample>> {
    let mut samples = BTreeMap::new();
    for entry in events {
        let Entry { topic, partition, message, .. } = entry?;
        let sample = samples.entry(topic).or_insert_with_key(|topic| Sample::of(topic));
        sample.partitions = sample.partitions.max(partition.unwrap_or(0).saturating_add(1));
        sample.is_unasked = !wanted(&sample.topic);
        if !sample.is_unasked || sample.topic.ends_with(TRANSACTIONS) {
            sample.offer(message);
        }
    }
    let all = Vec::from_iter(samples.keys().cloned());
    let chosen = choose(all.clone(), wanted)?;
    let topics = [unasked(&all, &chosen), chosen].concat();
    Ok(topics.iter().filter_map(|topic| Some(samples.remove(topic)?.with_connector(&all))).collect())
}

pub async fn of_kafka(broker: &KafkaBroker, wanted: impl Fn(&str) -> bool) -> Attempt<Vec<Sample>> {
    let all = broker.topic_names().await?;
    let chosen = choose(all.clone(), wanted)?;
    let topics = broker.describe(chosen.clone()).await?;
    let (mut samples, mut reader) = (Vec::new(), broker.reader()?);
    for (name, topic) in topics {
        for attempt in 1.. {
            match of_topic(broker, reader.as_mut(), &name, topic.partitions).await {
                // Retention deleted the first records during the read.
                Err(Fault::TopicChanged) if attempt < ATTEMPTS => reader = broker.reader()?,
                Err(Fault::TopicChanged) => {
                    return Err(KAFKA_UNREACHABLE.error(format_args!("{name} keeps changing while it is read")).into());
                }
                sample => {
                    samples.push(sample?.with_connector(&all));
                    break;
                }
            }
        }
    }
    for (name, topic) in broker.describe(unasked(&all, &chosen)).await? {
        // This account may not be allowed to read it, and a draft can do without.
        let sample = of_topic(broker, broker.reader()?.as_mut(), &name, topic.partitions).await;
        samples.extend(sample.ok().map(|sample| Sample { is_unasked: true, ..sample }));
    }
    Ok(samples)
}

async fn of_topic(broker: &dyn Broker, reader: &mut dyn Reader, topic: &str, partitions: i32) -> Attempt<Sample> {
    let mut unread = broker.bounds(Partition::all(topic, partitions)).await?;
    unread.retain(|_, offsets| !offsets.is_empty());
    let ends =
        unread.iter().map(|(partition, all)| (partition.clone(), all.start.max(all.end - LAST_OFFSETS)..all.end));
    let ends = ends.collect();
    unread.iter().try_for_each(|(partition, offsets)| reader.start(partition, offsets.start))?;
    let mut sample = Sample { partitions, ..Sample::of(topic) };
    while !unread.is_empty() && !sample.is_partial {
        for run in fetch_expected(reader, SAMPLE_LIMIT).await? {
            run.records.into_iter().for_each(|record| sample.offer(record.message));
            if unread.get(&run.partition).is_some_and(|offsets| run.next >= offsets.end) {
                reader.stop(&run.partition)?;
                unread.remove(&run.partition);
            }
        }
    }
    unread.keys().try_for_each(|partition| reader.stop(partition))?;
    if sample.is_partial {
        let mut last = BTreeMap::new();
        read_ranges(broker, ends, SAMPLE_LIMIT, |at, record| drop(last.insert(at.number, record.message))).await?;
        sample.last = last.into_values().collect();
    }
    Ok(sample)
}
