//! A stream is the topic, or union of topics, that feeds one collection. This file maps its partitions to Kafka's.

use std::sync::{Arc, LazyLock};

use regex::{Captures, Regex};

use super::Members;
use crate::base::error::Error;
use crate::kafka::union::Slots;
use crate::kafka::{Partition, Topic, number_in_kafka, slot_of};
use crate::pipeline::Projection;
use crate::store::formats::registration::MemberState;

/// A source topic, a union of them, a trigger topic or a transaction topic. `name` is the collection that it feeds.
#[derive(Debug, Clone)]
pub struct Stream {
    pub name: String,
    /// The name to pass to `Dependencies::broker`. A union's name is unknown to Kafka: see `in_kafka`.
    pub topic: String,
    pub feeds: Feeds,
    /// The topics of a union. `None` for a single topic.
    pub members: Option<Arc<Members>>,
    /// In a command: the topic of the union that the operator named.
    pub named: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feeds {
    Projection(usize),
    View {
        index: usize,
        partitions: i32,
        since: i64,
    },
    /// The transaction topic of the source at this index. It feeds no collection.
    Transactions(usize),
}

/// A name for a union. It is unique, because no two projections share a pattern or a listed topic.
pub fn union_name(projection: &Projection) -> String {
    match (&projection.topic_pattern, projection.listed_topics()) {
        (Some(pattern), _) => format!("/{pattern}/"),
        (None, [first, _, _, ..]) => format!("[{first}, ...]"),
        (None, few) => format!("[{}]", few.join(", ")),
    }
}

impl Stream {
    pub fn is_source(&self) -> bool {
        matches!(self.feeds, Feeds::Projection(_))
    }

    pub fn is_of_transactions(&self) -> bool {
        matches!(self.feeds, Feeds::Transactions(_))
    }

    /// The partitions in use. A trigger topic may have more, which stay empty.
    pub fn partitions(&self, topic: &Topic) -> Vec<Partition> {
        let mut all = topic.partitions(&self.topic);
        if let Feeds::View { partitions, .. } = self.feeds {
            all.truncate(partitions as usize);
        }
        all
    }

    /// The Kafka topics that the stream reads.
    pub fn topics(&self) -> Vec<String> {
        self.members.as_ref().map_or_else(|| vec![self.topic.clone()], |members| members.read().into_values().collect())
    }

    /// Whether the settings include this topic in the stream.
    pub fn wants(&self, topic: &str) -> bool {
        self.members.as_ref().map_or(self.topic == topic, |members| members.wants(topic))
    }

    /// The real Kafka topic and partition for one of the stream's partition numbers.
    pub fn in_kafka(&self, partition: i32) -> Partition {
        match self.members.as_ref().and_then(|members| members.topic(slot_of(partition))) {
            Some(topic) => Partition { topic, number: number_in_kafka(partition) },
            None => Partition::new(&self.topic, partition),
        }
    }

    /// The state of the topic that a union's partition belongs to.
    pub fn standing(&self, partition: i32) -> Option<MemberState> {
        Some(self.members.as_ref()?.topic_list().member(partition)?.standing.clone())
    }

    /// The topic that a command is about.
    pub fn subject(&self) -> &str {
        self.named.as_ref().unwrap_or(&self.topic)
    }

    /// Whether a command is about this partition, given its `--partition`.
    pub fn is_chosen(&self, partition: i32, chosen: Option<i32>) -> bool {
        let Partition { topic, number } = self.in_kafka(partition);
        self.named.as_ref().is_none_or(|named| *named == topic) && chosen.is_none_or(|chosen| chosen == number)
    }

    /// Rewrites each "partition N" in an error as a real Kafka topic and partition. The stages know only union numbers.
    pub fn in_kafka_terms(&self, error: Error) -> Error {
        static NUMBERED: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\bpartition (\d{1,10})\b").expect("valid"));
        if self.members.is_none() {
            return error;
        }
        let spell = |text: String| {
            let place = |found: &Captures<'_>| match found[1].parse().map(|number| self.in_kafka(number)) {
                Ok(Partition { topic, number }) => format!("partition {number} of {topic}"),
                Err(_) => found[0].to_owned(),
            };
            NUMBERED.replace_all(&text, place).into_owned()
        };
        Error { code: error.code, message: spell(error.message), detail: error.detail.map(spell) }
    }
}
