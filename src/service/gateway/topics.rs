//! What is known of Kafka and of each topic, so that a request which Kafka would refuse is refused at once.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Gateway;
use crate::base::error::{Action, Error, FORWARDING_BLOCKED, KAFKA_UNREACHABLE, Result};
use crate::base::telemetry::{self, Place};

/// Kafka's default `max.message.bytes`, assumed until it tells a topic's own.
const DEFAULT_SIZE_LIMIT: usize = 1_048_588;
const LOOK_EVERY: Duration = Duration::from_secs(1);
const LIMITS_EVERY: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Topic {
    size_limit: Option<usize>,
    /// Why Kafka does not show the topic.
    absent: Option<Error>,
    /// Why Kafka refused the last records.
    refused: Option<Error>,
}

pub struct Topics {
    topics: Mutex<BTreeMap<String, Topic>>,
    /// How the last look at Kafka went, once there has been one.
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

    /// Why Kafka will not take this topic's records until somebody acts. An outage is no such reason.
    pub fn blockage(&self, topic: &str) -> Option<Error> {
        self.topics.lock().get(topic).and_then(|topic| topic.absent.clone().or_else(|| topic.refused.clone()))
    }

    pub fn is_absent(&self, topic: &str) -> bool {
        self.topics.lock().get(topic).is_some_and(|topic| topic.absent.is_some())
    }

    pub fn kafka_is_up(&self) -> bool {
        matches!(*self.kafka.lock(), Some(Ok(())))
    }

    /// Whether it is worth waiting for this topic's records to leave the spool.
    pub fn is_flowing(&self, topic: &str) -> bool {
        let is_away = matches!(*self.kafka.lock(), Some(Err(_)));
        !is_away && self.blockage(topic).is_none()
    }

    pub fn problems(&self, in_use: &[String]) -> Vec<Error> {
        let kafka = self.kafka.lock().clone();
        let kafka = kafka.unwrap_or_else(|| Err(KAFKA_UNREACHABLE.error("Kafka has not answered yet")));
        kafka.err().into_iter().chain(in_use.iter().filter_map(|topic| self.blockage(topic))).collect()
    }

    pub fn note_refusal(&self, topic: &str, refusal: Option<Error>) {
        self.change(topic, |topic| topic.refused = refusal);
    }

    fn change(&self, topic: &str, change: impl FnOnce(&mut Topic)) {
        self.topics.lock().get_mut(topic).map(change);
    }
}

/// Keeps asking Kafka about the topics. Through an outage, the last answers stand.
pub async fn follow(gateway: Arc<Gateway>) {
    let topics = &gateway.topics;
    // For which topics the limits were last asked, and when.
    let mut asked = (Vec::new(), Instant::now());
    loop {
        let names = gateway.topics_in_use();
        let found = if names.is_empty() { Ok(BTreeMap::new()) } else { gateway.kafka.look_up(names).await };
        // The updater exits when its login is refused. The gateway is of more use spooling.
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
                        telemetry::report(error, Place::topic(name));
                    }
                }
            }
            Err(error) => telemetry::report(error, None),
        }
        *topics.kafka.lock() = Some(found.map(drop));
        tokio::time::sleep(LOOK_EVERY).await;
    }
}
