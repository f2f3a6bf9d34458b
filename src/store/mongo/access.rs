//! Tells a refusal (rejected credentials or certificates) from an unreachable MongoDB. The driver reports any failure
//! during a login, even a lost connection, as an authentication error, so only the error's text tells them apart.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::error::{ACCESS_DENIED, Error, Fault, MONGODB_UNREACHABLE};
use crate::base::tls::RejectedCertificate;

/// A rejected login counts as a refusal only if it happens again at least this much later. MongoDB gives the same
/// answer for a wrong password as for a user that it temporarily cannot look up, as during a shutdown.
pub const CONFIRM_AFTER: Duration = Duration::from_secs(3);
/// Refusals further apart than this have nothing to do with each other.
const SERIES_GAP: Duration = Duration::from_secs(30);
const UNCONFIRMED_REFUSAL: &str = "MongoDB refused a login; trying again";
/// Lower-case fragments of the messages that mean a rejected login: MongoDB's, Atlas's, an unknown mechanism, and the
/// driver's complaints about the URL's credentials.
const REJECTION_TEXTS: [&str; 5] = ["authentication failed", "bad auth", "mechanism", "supplied", "saslprep"];

/// The times of the first and last refusal in the current series. Global, because a process has one MongoDB account.
static REFUSALS: Mutex<Option<(Instant, Instant)>> = Mutex::new(None);

pub fn failed_login(message: &str) -> Error {
    let lower = message.to_lowercase();
    if !REJECTION_TEXTS.iter().any(|verdict| lower.contains(verdict)) {
        return MONGODB_UNREACHABLE.error(format_args!("a login to MongoDB was cut short: {message}"));
    }
    let (mut refusals, now) = (REFUSALS.lock(), Instant::now());
    let first = refusals.filter(|(_, last)| now - *last < SERIES_GAP).map_or(now, |(first, _)| first);
    *refusals = Some((first, now));
    match now - first < CONFIRM_AFTER {
        true => MONGODB_UNREACHABLE.error(UNCONFIRMED_REFUSAL),
        false => ACCESS_DENIED.error(format_args!(
            "MongoDB refused the login (check the user, password and authSource in MONGODB_URL): {message}"
        )),
    }
}

pub fn is_unconfirmed_refusal(fault: &Fault) -> bool {
    matches!(fault, Fault::Failed(error) if error.message == UNCONFIRMED_REFUSAL)
}

pub fn failed_connection(message: &str) -> Error {
    let refusal = match RejectedCertificate::find(message) {
        Some(RejectedCertificate::Server) => {
            "MongoDB's certificate is not trusted or is for another host (see MONGODB_CA_CERT_PATH)"
        }
        Some(RejectedCertificate::Client) => {
            "MongoDB wants a client certificate that it trusts (see MONGODB_CLIENT_CERT_PATH)"
        }
        None => return MONGODB_UNREACHABLE.error(message),
    };
    ACCESS_DENIED.error(format_args!("{refusal}: {message}"))
}
