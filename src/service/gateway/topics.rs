//! Tracks whether Kafka is reachable, and each topic's existence and size limit, so that the gateway can reject a
//! request at once if Kafka would reject its records. Also tracks which topics the gateway may read.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Gateway;
use crate::base::error::{Action, Error, FORWARDING_BLOCKED, KAFKA_UNREACHABLE, Result};
use crate::base::telemetry::{self, KafkaLocation};

/// Kafka's default `max.message.bytes`, assumed until the topic's own value has been read.
const DEFAULT_SIZE_LIMIT: usize = 1_048_588;
const POLL_EVERY: Duration = Duration::from_secs(1);
const LIMITS_EVERY: Duration = Duration::from_secs(30);
const READ_ACCESS_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Topic {
    size_limit: Option<usize>,
    /// Why Kafka's metadata lacks the topic.
    absent: Option<Error>,
    /// Why Kafka rejected the last send.
    refused: Option<Error>,
    may_read: bool,
}

pub struct Topics {
    topics: Mutex<BTreeMap<String, Topic>>,
    /// The result of the last metadata request. `None` before the first.
    kafka: Mutex<Option<Result<()>>>,
}

impl Topics {
    pub fn new(names: impl Iterator<Item = String>) -> Self {
        Self { topics: Mutex::new(names.map(|name| (name, Topic::default())).collect()), kafka: Mutex::default() }
    }

    pub fn names(&self) -> Vec<String> {
        self.topics.lock().keys().cloned().collect()
    }

    pub fn size_limit(&self, topic: &str) -> usize {
        self.topics.lock().get(topic).and_then(|topic| topic.size_limit).unwrap_or(DEFAULT_SIZE_LIMIT)
    }

    /// Why Kafka will not accept this topic's records until an operator acts. An outage does not count.
    pub fn blocking_error(&self, topic: &str) -> Option<Error> {
        self.topics.lock().get(topic).and_then(|topic| topic.absent.clone().or_else(|| topic.refused.clone()))
    }

    pub fn is_absent(&self, topic: &str) -> bool {
        self.topics.lock().get(topic).is_some_and(|topic| topic.absent.is_some())
    }

    /// False until Kafka has allowed a read.
    pub fn may_read(&self, topic: &str) -> bool {
        self.topics.lock().get(topic).is_some_and(|topic| topic.may_read)
    }

    pub fn kafka_is_up(&self) -> bool {
        matches!(*self.kafka.lock(), Some(Ok(())))
    }

    /// Whether this topic's records can drain now, so that a shutdown should wait for them.
    pub fn can_drain(&self, topic: &str) -> bool {
        let is_unreachable = matches!(*self.kafka.lock(), Some(Err(_)));
        !is_unreachable && self.blocking_error(topic).is_none()
    }

    pub fn problems(&self, in_use: &[String]) -> Vec<Error> {
        let kafka = self.kafka.lock().clone();
        let kafka = kafka.unwrap_or_else(|| Err(KAFKA_UNREACHABLE.error("Kafka has not answered yet")));
        kafka.err().into_iter().chain(in_use.iter().filter_map(|topic| self.blocking_error(topic))).collect()
    }

    pub fn set_rejection(&self, topic: &str, refusal: Option<Error>) {
        self.change(topic, |topic| topic.refused = refusal);
    }

    fn change(&self, topic: &str, change: impl FnOnce(&mut Topic)) {
        self.topics.lock().get_mut(topic).map(change);
    }
}

/// Tries a read of each topic now and then. It has a task of its own, because a try can take seconds.
pub async fn keep_read_access_updated(gateway: Arc<Gateway>) {
    let mut answered = BTreeMap::<String, Instant>::new();
    loop {
        for name in gateway.topics_in_use() {
            let is_due = answered.get(&name).is_none_or(|last| last.elapsed() > READ_ACCESS_EVERY);
            if is_due
                && gateway.topics.can_drain(&name)
                && let Ok(may_read) = gateway.kafka.may_read(&name).await
            {
                gateway.topics.change(&name, |topic| topic.may_read = may_read);
                answered.insert(name, Instant::now());
            }
        }
        tokio::time::sleep(POLL_EVERY).await;
    }
}

/// Polls Kafka for the topics' metadata and size limits. During an outage, the last answers stay in use.
pub async fn keep_updated(gateway: Arc<Gateway>) {
    let topics = &gateway.topics;
    // The topics whose size limits were last requested, and when.
    let mut asked = (Vec::new(), Instant::now());
    loop {
        let names = gateway.topics_in_use();
        let found = if names.is_empty() { Ok(BTreeMap::new()) } else { gateway.kafka.check_topics(names).await };
        // The updater exits if Kafka rejects its credentials. The gateway keeps running, as it can still spool records.
        let found = found.map_err(|error| match error.code.action {
            Action::Wait => error,
            _ => FORWARDING_BLOCKED.error(error),
        });
        match &found {
            Ok(found) => {
                let present = found.iter().filter(|(_, verdict)| verdict.is_ok());
                let present: Vec<_> = present.map(|(name, _)| name.clone()).collect();
                if !present.is_empty() && (present != asked.0 || asked.1.elapsed() > LIMITS_EVERY) {
                    for (name, limit) in gateway.kafka.size_limits(present.clone()).await {
                        topics.change(&name, |topic| topic.size_limit = Some(limit));
                    }
                    asked = (present, Instant::now());
                }
                for (name, verdict) in found {
                    topics.change(name, |topic| topic.absent = verdict.clone().err());
                    if let Err(error) = verdict {
                        telemetry::report(error, KafkaLocation::topic(name));
                    }
                }
            }
            Err(error) => telemetry::report(error, None),
        }
        *topics.kafka.lock() = Some(found.map(drop));
        tokio::time::sleep(POLL_EVERY).await;
    }
}
