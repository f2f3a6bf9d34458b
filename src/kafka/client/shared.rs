//! The librdkafka context that all of a replica's Kafka clients share. It supplies the OAuth token, turns error codes
//! into faults, and logs librdkafka's messages at debug level.

use std::error::Error as StdError;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use super::KafkaSettings;
use super::failures::Failures;
use super::oauth::Tokens;
use crate::base::error::{ACCESS_DENIED, Error, Fault, KAFKA_UNREACHABLE, Result, VARIABLE_INVALID};

/// A process that was frozen for this long may have missed an entire broker outage.
const FREEZE_THRESHOLD: Duration = Duration::from_secs(3);

#[derive(Clone, Default)]
pub struct SharedContext {
    failures: Arc<Mutex<Failures>>,
    tokens: Option<Arc<Tokens>>,
    has_worked: Arc<AtomicBool>,
    /// When `freeze_count` was last called, and the count that it returned.
    freeze_watch: Arc<Mutex<(Option<Instant>, u64)>>,
}

impl SharedContext {
    pub fn new(settings: &KafkaSettings) -> Self {
        Self { tokens: settings.security.oauth.clone().map(Tokens::start), ..Self::default() }
    }

    /// How often the process has been frozen. A thread calls this several times a second, so a long gap is a freeze.
    pub fn freeze_count(&self) -> u64 {
        let (last, count) = &mut *self.freeze_watch.lock();
        *count += u64::from(last.replace(Instant::now()).is_some_and(|last| last.elapsed() >= FREEZE_THRESHOLD));
        *count
    }

    fn token_failure(&self) -> Option<Error> {
        self.tokens.as_ref()?.failure()
    }

    /// Records that a request succeeded, but fails if new connections are being refused. An open connection still works
    /// after its credentials are revoked, and a reader that cannot connect would wait without an error.
    pub fn record_success(&self) -> Result<()> {
        self.has_worked.store(true, Ordering::Relaxed);
        let refusal = self.failures.lock().persistent_refusal(Instant::now()).map(|why| ACCESS_DENIED.error(why));
        refusal.or_else(|| self.token_failure().filter(|error| error.is(ACCESS_DENIED))).map_or(Ok(()), Err)
    }

    /// Classifies a failed request as a refusal, a changed topic or an outage.
    pub fn fault(&self, request: impl Display, code: Option<Code>) -> Fault {
        let code = code.unwrap_or(Code::Unknown);
        match code {
            Code::TopicAuthorizationFailed | Code::GroupAuthorizationFailed | Code::ClusterAuthorizationFailed => {
                return ACCESS_DENIED.error(format_args!("Kafka's ACLs do not allow {request}: {code}")).into();
            }
            Code::UnknownTopic | Code::UnknownPartition | Code::UnknownTopicOrPartition | Code::AutoOffsetReset => {
                return Fault::TopicChanged;
            }
            _ => {}
        }
        if let Some(error) = self.token_failure() {
            return error.into();
        }
        let (failures, now) = (self.failures.lock(), Instant::now());
        match (failures.refusal(now), failures.cause(now)) {
            (Some(why), _) => ACCESS_DENIED.error(why).into(),
            (None, Some(why)) => KAFKA_UNREACHABLE.error(format_args!("{request} failed: {why}")).into(),
            (None, None) => KAFKA_UNREACHABLE.error(format_args!("{request} failed: {code}")).into(),
        }
    }
}

/// Explains why a client could not be created. A rejected setting's value is left out, as it may be a secret.
pub fn misconfigured(error: KafkaError) -> Error {
    match error {
        KafkaError::ClientConfig(_, _, name, _) => {
            VARIABLE_INVALID.error(format_args!("the Kafka setting {name} is unknown or its value is not allowed"))
        }
        KafkaError::ClientCreation(why) if why.contains("ssl.key.location") => VARIABLE_INVALID.error(format_args!(
            "the client key is not usable (see KAFKA_CLIENT_KEY_PATH and KAFKA_CLIENT_KEY_PASSWORD): {why}"
        )),
        other => VARIABLE_INVALID.error(format_args!("the Kafka settings are not usable: {other}")),
    }
}

impl ClientContext for SharedContext {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "librdkafka: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!("librdkafka: {error}: {reason}");
        // Once a token has worked, a rejection is temporary: the token has expired, or the broker has not yet fetched
        // its signing key.
        let has_worked = self.has_worked.load(Ordering::Relaxed);
        let login_is_final = self.tokens.as_ref().is_none_or(|tokens| !has_worked && !tokens.may_be_stale());
        let code = error.rdkafka_error_code().unwrap_or(Code::Unknown);
        self.failures.lock().record(Instant::now(), code, reason, login_is_final);
    }

    fn generate_oauth_token(&self, _: Option<&str>) -> Result<OAuthToken, Box<dyn StdError>> {
        Ok(self.tokens.as_ref().and_then(|tokens| tokens.current()).ok_or("the token endpoint has not given one")?)
    }
}

impl ConsumerContext for SharedContext {}
