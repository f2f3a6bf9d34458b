//! Moves one topic's records from the spool to Kafka, in rounds.
//!
//! A round holds each key at most once, and its removal from the spool is on disk before the next round begins. So when
//! a crash or a refusal has a round sent again, a key's record may repeat, but never after the key's next one.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Gateway;
use super::spool::Entry;
use crate::base::error::{KAFKA_UNREACHABLE, Result};
use crate::base::settings::BatchLimit;
use crate::base::telemetry::{self, Place};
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
        // The topic's limit applies to a batch as a whole.
        let limit = BatchLimit { records, bytes: ROUND.bytes.min(topics.size_limit(&topic)) };
        // The spool reports its own failures.
        let Ok(Some((last, entries))) = spool.next_round(&topic, limit).await else {
            sleep(RETRY_AFTER).await;
            continue;
        };
        let messages: Vec<_> = entries.into_iter().map(Entry::into_message).collect();
        match send(&gateway, &topic, &messages).await {
            Ok(()) => {
                topics.note_refusal(&topic, None);
                gateway.counters.forwarded(&topic, messages.len());
                while spool.remove_through(&topic, last).await.is_err() {
                    sleep(RETRY_AFTER).await;
                }
                records = ROUND.records.min(records * 2);
            }
            // One at a time, the records before a refused one get through, and those after it are not sent over and over.
            Err(_) if messages.len() > 1 => records = 1,
            Err(error) => {
                telemetry::report(&error, Place::topic(&topic));
                topics.note_refusal(&topic, Some(error));
                records = 1;
                sleep(RETRY_AFTER).await;
            }
        }
    }
}

/// Never abandons a send, which could then land after a later one.
async fn send(gateway: &Gateway, topic: &str, messages: &[Message]) -> Result<()> {
    let mut sending = pin!(gateway.kafka.send(topic, messages));
    loop {
        match timeout(SLOW, &mut sending).await {
            Ok(outcome) => return outcome,
            Err(_) if gateway.topics.kafka_is_up() => {
                let why = "records are not being acknowledged; check the topic's leaders and in-sync replicas";
                telemetry::report(&KAFKA_UNREACHABLE.error(why), Place::topic(topic));
            }
            Err(_) => {}
        }
    }
}
