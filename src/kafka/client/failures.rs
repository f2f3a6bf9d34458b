//! Tells a refusal (rejected credentials or certificates) from an unreachable broker. Does no I/O.
//!
//! librdkafka gives the reason for a failed connection only to its error callback, while requests just time out. It
//! reports an unchanged failure again every 30 seconds, and labels a connection lost during login "authentication".

use std::time::{Duration, Instant};

use rdkafka::error::RDKafkaErrorCode as Code;

use crate::base::tls::RejectedCertificate;

/// A request that fails within this time after a refusal is blamed on the refusal.
const BLAME_WINDOW: Duration = Duration::from_secs(10);
/// A failure that has not been reported again for this long has ended.
const FAILURE_EXPIRY: Duration = Duration::from_secs(40);
/// Refusals that continue for this long are an error even if all requests succeed, as they do on older connections.
const PERSISTENT_AFTER: Duration = Duration::from_secs(25);

#[derive(Default)]
pub struct Failures {
    latest: Option<(Instant, String)>,
    refusals: Option<Refusals>,
}

struct Refusals {
    first: Instant,
    last: Instant,
    why: String,
}

/// Whether the broker itself rejected the login. "Not valid in current SASL state" does not count, because the broker
/// also gives that answer to a badly timed re-authentication.
fn refuses_login(code: Code, reason: &str) -> bool {
    let is_verdict = reason.contains("SASL authentication error") && !reason.contains("SaslAuthenticateRe");
    code == Code::Authentication && (is_verdict || reason.contains("Unsupported SASL mechanism"))
}

impl Failures {
    /// Records an error from the callback. `login_is_final` is false if the same credentials may be accepted next time.
    pub fn record(&mut self, now: Instant, code: Code, reason: &str, login_is_final: bool) {
        let refusal = match RejectedCertificate::find(reason) {
            Some(RejectedCertificate::Server) => {
                "Kafka's certificate is not trusted or is for another host (see CA_CERT_PATH)"
            }
            Some(RejectedCertificate::Client) => {
                "Kafka wants a client certificate that it trusts (see KAFKA_CLIENT_CERT_PATH)"
            }
            None if login_is_final && refuses_login(code, reason) => "Kafka refused the login",
            None => {
                if matches!(code, Code::Authentication | Code::SSL | Code::Resolve | Code::BrokerTransportFailure) {
                    self.latest = Some((now, reason.to_owned()));
                }
                return;
            }
        };
        let why = format!("{refusal}: {reason}");
        let first = self.refusals_within(now, FAILURE_EXPIRY).map_or(now, |refusals| refusals.first);
        self.latest = Some((now, why.clone()));
        self.refusals = Some(Refusals { first, last: now, why });
    }

    fn refusals_within(&self, now: Instant, window: Duration) -> Option<&Refusals> {
        self.refusals.as_ref().filter(|refusals| now - refusals.last < window)
    }

    /// The refusal that explains a failed request.
    pub fn refusal(&self, now: Instant) -> Option<&str> {
        self.refusals_within(now, BLAME_WINDOW).map(|refusals| refusals.why.as_str())
    }

    pub fn persistent_refusal(&self, now: Instant) -> Option<&str> {
        self.refusal(now).filter(|_| self.refusals.as_ref().is_some_and(|all| all.last - all.first >= PERSISTENT_AFTER))
    }

    pub fn cause(&self, now: Instant) -> Option<&str> {
        self.latest.as_ref().filter(|(at, _)| now - *at < FAILURE_EXPIRY).map(|(_, why)| why.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WRONG: &str = "SASL authentication error: Authentication failed: Invalid username or password";

    #[test]
    fn a_later_disconnect_does_not_hide_a_refusal() {
        let (mut failures, now) = (Failures::default(), Instant::now());
        failures.record(now, Code::Authentication, WRONG, true);
        failures.record(now, Code::BrokerTransportFailure, "Disconnected", true);
        assert!(failures.refusal(now).unwrap().contains(WRONG));
        assert_eq!(failures.refusal(now + BLAME_WINDOW), None);
    }

    #[test]
    fn only_repeated_refusals_count_while_requests_work() {
        let (mut failures, start) = (Failures::default(), Instant::now());
        for (second, persistent) in [(0, false), (1, false), (100, false), (101, false), (131, true)] {
            let now = start + Duration::from_secs(second);
            failures.record(now, Code::Authentication, WRONG, true);
            assert_eq!(failures.persistent_refusal(now).is_some(), persistent, "at {second}");
        }
    }
}
