//! Sends the outbox's events in Kafka transactions. All replicas use the same transactional id, so opening a producer
//! makes the broker fence the previous sender.

use std::time::Duration;

use async_trait::async_trait;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::producer::{FutureProducer, Producer};

use super::shared::SharedContext;
use super::{BackgroundDrop, KafkaSettings, TIMEOUT, to_record};
use crate::base::error::{Attempt, EVENTS_UNSENT, Fault};
use crate::kafka::{EventProducer, Message};

/// Small enough to fit the producer's queue.
const IN_FLIGHT: usize = 10_000;

pub struct KafkaEventProducer(BackgroundDrop<FutureProducer<SharedContext>>);

/// A missing ACL is retried like an outage, since projections and views can still be updated.
fn send_fault(what: &str, error: &KafkaError) -> Fault {
    match error.rdkafka_error_code().unwrap_or(Code::Unknown) {
        Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch => Fault::Fenced,
        code => EVENTS_UNSENT.error(format_args!("{what} failed: {code}")).into(),
    }
}

impl KafkaEventProducer {
    pub async fn open(settings: &KafkaSettings, connection: &SharedContext) -> Attempt<Self> {
        let event_producer = Self(BackgroundDrop::create(&settings.publisher(), connection)?);
        event_producer.blocking("starting Kafka transactions", |producer| producer.init_transactions(TIMEOUT)).await?;
        Ok(event_producer)
    }

    async fn blocking(&self, what: &str, call: fn(&FutureProducer<SharedContext>) -> KafkaResult<()>) -> Attempt<()> {
        self.0.blocking(call).await?.map_err(|error| send_fault(what, &error))
    }
}

#[async_trait]
impl EventProducer for KafkaEventProducer {
    async fn send(&mut self, messages: Vec<(String, Message)>) -> Attempt<()> {
        self.blocking("beginning a Kafka transaction", Producer::begin_transaction).await?;
        let unsent = |topic: &str, error: KafkaError| send_fault(&format!("writing to {topic}"), &error);
        for chunk in messages.chunks(IN_FLIGHT) {
            let mut deliveries = Vec::new();
            for (topic, message) in chunk {
                let queued = self.0.send_result(to_record(topic, message));
                deliveries.push((topic, queued.map_err(|(error, _)| unsent(topic, error))?));
            }
            for (topic, delivery) in deliveries {
                let delivered = delivery.await.map_err(|_| Fault::Unfinished)?;
                delivered.map_err(|(error, _)| unsent(topic, error))?;
            }
        }
        self.blocking("committing a Kafka transaction", |producer| producer.commit_transaction(Duration::from_secs(10)))
            .await
    }
}
