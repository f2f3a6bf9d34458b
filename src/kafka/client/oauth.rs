//! Fetches OAUTHBEARER tokens. One thread renews the token for all of a replica's clients, because the clients ask for
//! it while they are polled and must not wait there for a slow endpoint.
//!
//! The endpoint's response may echo the credentials, so its text never goes into an error.
//!
//! The `oauth2` crate is not used: it rejects responses that real endpoints give, such as an `expires_in` in quotes,
//! and it would replace only the code that makes the request.

use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use parking_lot::{Condvar, Mutex};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rdkafka::client::OAuthToken;
use reqwest::blocking::Client;
use reqwest::redirect::Policy;
use reqwest::{Certificate, Url};
use serde_json::Value;

use super::security::choice;
use crate::base::error::{ACCESS_DENIED, Error, KAFKA_UNREACHABLE, Result, VARIABLE_INVALID};
use crate::base::settings::Env;
use crate::base::telemetry;
use crate::base::tls::{PemFile, RejectedCertificate};

const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);
const MAX_ANSWER_BYTES: u64 = 1024 * 1024;
/// For a token that does not say when it expires.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(300);
const MAX_LIFETIME: Duration = Duration::from_secs(86_400);
/// Each client needs a few seconds to pick up the new token.
const MIN_MARGIN: Duration = Duration::from_secs(10);
/// A client that got no token asks again after ten seconds, and sends the broker its old token until then.
const STALE_TOKEN_WINDOW: Duration = Duration::from_secs(30);
/// The errors of RFC 6749, section 5.2.
const REFUSALS: [&str; 6] = [
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
];

/// No `Debug`: it holds secrets.
#[derive(Clone)]
pub struct Endpoint {
    url: Url,
    client_id: String,
    client_secret: Option<String>,
    form: Vec<(&'static str, String)>,
    ca_certificates: Vec<Certificate>,
    /// How long before it expires a token is renewed.
    margin: Duration,
}

struct Token {
    value: String,
    expires: SystemTime,
}

/// RFC 6749 wants the client's id and secret encoded before they go into the Basic header.
fn percent_encoded(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    utf8_percent_encode(text, RESERVED).to_string()
}

impl Endpoint {
    pub fn from_env(env: &Env, user: Option<(String, String)>, ca_file: Option<&PemFile>) -> Result<Self> {
        let needs = |what: &str| VARIABLE_INVALID.error(format_args!("OAUTHBEARER needs {what}"));
        let base = env.text("KAFKA_SASL_OAUTH_BASE_URL").unwrap_or_default();
        let url = match env.text("KAFKA_SASL_OAUTH_PATH") {
            Some(path) if !base.is_empty() => {
                format!("{}/{}", base.trim_end_matches('/'), path.trim_start_matches('/'))
            }
            _ => base.to_owned(),
        };
        let url = Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| needs("an https:// or http:// URL in KAFKA_SASL_OAUTH_BASE_URL"))?;
        let client_id = env.secret("KAFKA_SASL_OAUTH_CLIENT_ID")?.ok_or_else(|| needs("KAFKA_SASL_OAUTH_CLIENT_ID"))?;
        let client_secret = env.secret("KAFKA_SASL_OAUTH_CLIENT_SECRET")?;

        let implied = if user.is_some() { "password" } else { "client_credentials" };
        let grant = choice(env, "KAFKA_SASL_OAUTH_GRANT_TYPE", &["client_credentials", "password"])?.unwrap_or(implied);
        let mut form = vec![("grant_type", grant.to_owned())];
        if grant == "password" {
            let (name, password) = user.ok_or_else(|| needs("KAFKA_SASL_USERNAME for the password grant"))?;
            form.extend([("username", name), ("password", password)]);
        } else if client_secret.is_none() {
            return Err(needs("KAFKA_SASL_OAUTH_CLIENT_SECRET"));
        }
        form.extend(client_secret.is_none().then(|| ("client_id", client_id.clone())));
        form.extend(env.text("KAFKA_SASL_OAUTH_SCOPE").map(|scope| ("scope", scope.to_owned())));

        let ca_certificates = ca_file.map(|file| Certificate::from_pem_bundle(file.text.as_bytes())).transpose();
        let ca_certificates =
            ca_certificates.map_err(|_| VARIABLE_INVALID.error("CA_CERT_PATH holds a damaged certificate"))?;
        let margin = env.number("KAFKA_SASL_OAUTH_TOKEN_EXPIRATION_MARGIN_MS", 60_000, 0..=86_400_000)?;
        let margin = Duration::from_millis(margin).max(MIN_MARGIN);
        Ok(Self { url, client_id, client_secret, form, ca_certificates: ca_certificates.unwrap_or_default(), margin })
    }

    fn fetch(&self) -> Result<Token> {
        // A redirect would send the credentials to a host that the user did not configure.
        let client = Client::builder().timeout(TIMEOUT).redirect(Policy::none());
        let client = client.tls_certs_merge(self.ca_certificates.clone()).build().map_err(request_error)?;
        let mut request = client.post(self.url.clone()).header("Accept", "application/json").form(&self.form);
        if let Some(secret) = &self.client_secret {
            request = request.basic_auth(percent_encoded(&self.client_id), Some(percent_encoded(secret)));
        }
        let asked = SystemTime::now();
        let response = request.send().map_err(request_error)?;
        let status = response.status().as_u16();
        let mut body = Vec::new();
        // A read error can be ignored: the truncated body then fails to parse as JSON.
        let _ = response.take(MAX_ANSWER_BYTES).read_to_end(&mut body);
        read_answer(status, &serde_json::from_slice(&body).unwrap_or_default(), asked)
    }
}

fn request_error(error: reqwest::Error) -> Error {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    let causes: Vec<_> = causes.map(ToString::to_string).collect();
    match causes.iter().rfind(|cause| RejectedCertificate::find(cause) == Some(RejectedCertificate::Server)) {
        Some(cause) => ACCESS_DENIED
            .error(format_args!("the OAuth token endpoint's certificate is not trusted (see CA_CERT_PATH): {cause}")),
        None => KAFKA_UNREACHABLE
            .error(format_args!("the OAuth token endpoint does not answer: {}", causes.last().map_or("", |c| c))),
    }
}

fn read_answer(status: u16, answer: &Value, asked: SystemTime) -> Result<Token> {
    let refusal = REFUSALS.into_iter().find(|known| answer["error"] == *known);
    let is_bearer = |text: &&str| {
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~+/=".contains(&byte))
    };
    if status == 401 || matches!(status, 400 | 403) && (refusal.is_some() || answer["error"] == "access_denied") {
        let why = refusal.unwrap_or("denied");
        let message = format!("the OAuth token endpoint refused the credentials: {why} (HTTP {status})");
        return Err(ACCESS_DENIED.error(message));
    }
    let (200, Some(value)) = (status, answer["access_token"].as_str().filter(is_bearer)) else {
        let message = format!("the OAuth token endpoint answered HTTP {status}, with no usable token");
        return Err(KAFKA_UNREACHABLE.error(message));
    };
    let seconds =
        |value: &Value| Duration::try_from_secs_f64(value.as_f64().or_else(|| value.as_str()?.parse().ok())?).ok();
    let claimed = || {
        let claims: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(value.split('.').nth(1)?).ok()?).ok()?;
        seconds(&claims["exp"])?.checked_sub(asked.duration_since(UNIX_EPOCH).ok()?)
    };
    let lifetime = seconds(&answer["expires_in"]).filter(|left| !left.is_zero()).or_else(claimed);
    Ok(Token { value: value.to_owned(), expires: asked + lifetime.unwrap_or(ASSUMED_LIFETIME).min(MAX_LIFETIME) })
}

#[derive(Default)]
struct State {
    token: Option<Token>,
    /// Why the latest attempt failed.
    failure: Option<Error>,
    /// When a renewal attempt last found that the token had expired.
    expired_at: Option<Instant>,
}

impl State {
    fn valid(&self) -> Option<&Token> {
        self.token.as_ref().filter(|token| token.expires > SystemTime::now())
    }
}

#[derive(Default)]
pub struct Tokens {
    state: Mutex<State>,
    attempted: Condvar,
}

impl Tokens {
    /// Starts the renewal thread. The thread ends when it wakes and finds that every client has been dropped.
    pub fn start(endpoint: Endpoint) -> Arc<Self> {
        let tokens = Arc::<Self>::default();
        let wanted = Arc::downgrade(&tokens);
        std::thread::spawn(move || {
            while let Some(wait) = wanted.upgrade().map(|tokens| tokens.renew(&endpoint)) {
                std::thread::sleep(wait);
            }
        });
        tokens
    }

    /// Returns the time until the next attempt.
    fn renew(&self, endpoint: &Endpoint) -> Duration {
        let fetched = endpoint.fetch();
        let mut state = self.state.lock();
        if state.token.is_some() && state.valid().is_none() {
            state.expired_at = Some(Instant::now());
        }
        self.attempted.notify_all();
        match fetched {
            Ok(token) => {
                let left = token.expires.duration_since(SystemTime::now()).unwrap_or_default();
                tracing::debug!(seconds = left.as_secs(), "fetched an OAuth token");
                (state.token, state.failure) = (Some(token), None);
                left.saturating_sub(endpoint.margin).max(left / 2).max(RETRY / 2)
            }
            Err(error) => {
                // Open connections may outlive their token, so perhaps no request will fail. Report the error here.
                if state.token.is_some() {
                    telemetry::report(&KAFKA_UNREACHABLE.error(&error.message).within("renewing the token"), None);
                }
                state.failure = Some(error);
                RETRY
            }
        }
    }

    /// The token, if it is still valid. Blocks only until the first attempt to fetch a token has ended.
    pub fn current(&self) -> Option<OAuthToken> {
        let untried = |state: &mut State| state.token.is_none() && state.failure.is_none();
        let mut state = self.state.lock();
        self.attempted.wait_while_for(&mut state, untried, TIMEOUT);
        let token = state.valid()?;
        Some(OAuthToken {
            token: token.value.clone(),
            // Only librdkafka's own logs use it; the broker reads the token.
            principal_name: "viewkeeper".to_owned(),
            lifetime_ms: token.expires.duration_since(UNIX_EPOCH).ok()?.as_millis() as i64,
        })
    }

    /// The error of the latest attempt, if there is no valid token.
    pub fn failure(&self) -> Option<Error> {
        let state = self.state.lock();
        state.failure.clone().filter(|_| state.valid().is_none())
    }

    /// Whether a client may still be sending the broker an expired token.
    pub fn may_be_stale(&self) -> bool {
        let state = self.state.lock();
        state.valid().is_none() || state.expired_at.is_some_and(|at| at.elapsed() < STALE_TOKEN_WINDOW)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn answers_are_tokens_refusals_or_outages() {
        let jwt = format!("e30.{}.", URL_SAFE_NO_PAD.encode(r#"{"exp":1090}"#));
        for (status, answer, expected) in [
            (200, json!({"access_token": "t", "expires_in": 60}), Ok(1060)),
            (200, json!({"access_token": "t", "expires_in": "70"}), Ok(1070)),
            (200, json!({"access_token": jwt}), Ok(1090)),
            (200, json!({"access_token": "t", "expires_in": -1}), Ok(1300)),
            (200, json!({"access_token": "t", "expires_in": 1e18}), Ok(87_400)),
            (200, json!({"access_token": "hunter2\u{0}"}), Err(KAFKA_UNREACHABLE.id)),
            (200, json!([]), Err(KAFKA_UNREACHABLE.id)),
            (400, json!({"error": "invalid_client", "error_description": "hunter2"}), Err(ACCESS_DENIED.id)),
            (401, json!({"error": "hunter2"}), Err(ACCESS_DENIED.id)),
            (400, json!({"error": "temporarily_unavailable"}), Err(KAFKA_UNREACHABLE.id)),
            // What a proxy answers while the endpoint behind it is unreachable.
            (404, Value::Null, Err(KAFKA_UNREACHABLE.id)),
            (503, json!({"error": "invalid_request"}), Err(KAFKA_UNREACHABLE.id)),
        ] {
            let read = read_answer(status, &answer, UNIX_EPOCH + Duration::from_secs(1000));
            assert!(!read.as_ref().is_err_and(|error| error.message.contains("hunter2")));
            let expiry = read.map(|token| token.expires.duration_since(UNIX_EPOCH).unwrap().as_secs());
            assert_eq!(expiry.map_err(|error| error.code.id), expected, "{status} {answer}");
        }
    }
}
