//! Moves one topic's records from the spool to Kafka, in batches called rounds.
//!
//! A round holds each key at most once, and its removal from the spool is on disk before the next round begins. If a
//! crash or a rejection causes a round to be re-sent, a key can get `v1, v1, v2`, but never `v1, v2, v1`.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Gateway;
use super::spool::Entry;
use crate::base::error::{KAFKA_UNREACHABLE, Result};
use crate::base::settings::BatchLimit;
use crate::base::telemetry::{self, KafkaLocation};
use crate::kafka::Message;

const ROUND: BatchLimit = BatchLimit { records: 5_000, bytes: 1 << 20 };
const RETRY_AFTER: Duration = Duration::from_secs(1);
const SLOW: Duration = Duration::from_secs(30);

pub async fn run(gateway: Arc<Gateway>, topic: String) {
    let Gateway { spool, topics, .. } = &*gateway;
    let mut records = ROUND.records;
    loop {
        spool.await_records(&topic).await;
        if topics.is_absent(&topic) {
            sleep(RETRY_AFTER).await;
            continue;
        }
        // Kafka applies the topic's `max.message.bytes` to a whole batch.
        let limit = BatchLimit { records, bytes: ROUND.bytes.min(topics.size_limit(&topic)) };
        // The spool logs its own failures.
        let Ok(Some((last, entries))) = spool.next_round(&topic, limit).await else {
            sleep(RETRY_AFTER).await;
            continue;
        };
        let messages: Vec<_> = entries.into_iter().map(Entry::into_message).collect();
        match send(&gateway, &topic, &messages).await {
            Ok(()) => {
                topics.set_rejection(&topic, None);
                gateway.counters.forwarded(&topic, messages.len());
                while spool.remove_through(&topic, last).await.is_err() {
                    sleep(RETRY_AFTER).await;
                }
                records = ROUND.records.min(records * 2);
            }
            // Retry one at a time: records before the rejected one get through, and later ones are not re-sent.
            Err(_) if messages.len() > 1 => records = 1,
            Err(error) => {
                telemetry::report(&error, KafkaLocation::topic(&topic));
                topics.set_rejection(&topic, Some(error));
                records = 1;
                sleep(RETRY_AFTER).await;
            }
        }
    }
}

/// Never abandons a slow send, because its records could then reach Kafka after later ones.
async fn send(gateway: &Gateway, topic: &str, messages: &[Message]) -> Result<()> {
    let mut sending = pin!(gateway.kafka.send(topic, messages));
    loop {
        match timeout(SLOW, &mut sending).await {
            Ok(outcome) => return outcome,
            Err(_) if gateway.topics.kafka_is_up() => {
                let why = "records are not being acknowledged; check the topic's leaders and in-sync replicas";
                telemetry::report(&KAFKA_UNREACHABLE.error(why), KafkaLocation::topic(topic));
            }
            Err(_) => {}
        }
    }
}
