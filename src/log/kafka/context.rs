//! What all of a replica's Kafka clients share: how their errors are told apart and how their logs are kept quiet.

use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use crate::error::{ACCESS_DENIED, Error, Fault, KAFKA_UNREACHABLE, VARIABLE_INVALID};
use crate::sync::lock;

/// For how long a connection's failure explains a request's.
const RECENT: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct Connection {
    /// librdkafka says why connections fail only through its callback; the requests merely time out.
    last_failure: Arc<Mutex<Option<(Instant, Code, String)>>>,
}

impl Connection {
    /// What it means that a request failed.
    pub fn fault(&self, request: impl Display, code: Option<Code>) -> Fault {
        let code = code.unwrap_or(Code::Unknown);
        match code {
            Code::TopicAuthorizationFailed | Code::GroupAuthorizationFailed | Code::ClusterAuthorizationFailed => {
                return ACCESS_DENIED.error(format_args!("Kafka's ACLs do not allow {request}: {code}")).into();
            }
            Code::UnknownTopic | Code::UnknownPartition | Code::UnknownTopicOrPartition | Code::AutoOffsetReset => {
                return Fault::Stale;
            }
            _ => {}
        }
        match lock(&self.last_failure).as_ref().filter(|(at, ..)| at.elapsed() < RECENT) {
            Some((_, Code::Authentication, why)) => ACCESS_DENIED.error(format_args!("Kafka: {why}")).into(),
            Some((_, _, why)) => KAFKA_UNREACHABLE.error(format_args!("{request} failed: {why}")).into(),
            None => KAFKA_UNREACHABLE.error(format_args!("{request} failed: {code}")).into(),
        }
    }
}

/// Why a client could not be made. The value of a refused setting is left out, as it may be a secret.
pub fn misconfigured(error: KafkaError) -> Error {
    match error {
        KafkaError::ClientConfig(_, _, name, _) => {
            VARIABLE_INVALID.error(format_args!("the Kafka setting {name} is unknown or its value is not allowed"))
        }
        other => VARIABLE_INVALID.error(format_args!("the Kafka settings are not usable: {other}")),
    }
}

impl ClientContext for Connection {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "librdkafka: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!("librdkafka: {error}: {reason}");
        if let Some(code @ (Code::Authentication | Code::SSL | Code::Resolve | Code::BrokerTransportFailure)) =
            error.rdkafka_error_code()
        {
            *lock(&self.last_failure) = Some((Instant::now(), code, reason.to_owned()));
        }
    }
}

impl ConsumerContext for Connection {}
