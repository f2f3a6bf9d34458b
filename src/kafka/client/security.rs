//! Turns the TLS and SASL variables into librdkafka settings. Credentials are sent unencrypted only if
//! `KAFKA_SECURITY_PROTOCOL` says so. A protocol that would ignore other variables, such as `SSL` with a SASL password,
//! is rejected.

use super::oauth::Endpoint;
use crate::base::error::{Error, Result, VARIABLE_INVALID};
use crate::base::settings::Env;
use crate::base::tls::{CERTIFICATE, PRIVATE_KEY, PemFile};

const PROTOCOLS: [&str; 4] = ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"];
const MECHANISMS: [&str; 4] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", OAUTHBEARER];
const OAUTHBEARER: &str = "OAUTHBEARER";

type Properties = Vec<(&'static str, String)>;

/// No `Debug`: it holds secrets.
#[derive(Clone)]
pub struct Security {
    /// Settings for librdkafka.
    pub properties: Properties,
    pub oauth: Option<Endpoint>,
}

fn invalid(why: impl std::fmt::Display) -> Error {
    VARIABLE_INVALID.error(why)
}

pub fn choice(env: &Env, name: &str, choices: &[&'static str]) -> Result<Option<&'static str>> {
    let Some(text) = env.text(name) else { return Ok(None) };
    let found = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text));
    found.map(|found| Some(*found)).ok_or_else(|| invalid(format!("{name} takes one of {}", choices.join(", "))))
}

fn client_certificate(env: &Env) -> Result<Properties> {
    let certificate = PemFile::from_env(env, "KAFKA_CLIENT_CERT_PATH", &[CERTIFICATE])?;
    let key = PemFile::from_env(env, "KAFKA_CLIENT_KEY_PATH", &[PRIVATE_KEY])?;
    match (certificate, key, env.secret("KAFKA_CLIENT_KEY_PASSWORD")?) {
        (None, None, None) => Ok(Vec::new()),
        (Some(_), Some(key), None) if key.is_encrypted() => {
            Err(invalid("the key in KAFKA_CLIENT_KEY_PATH is encrypted, and KAFKA_CLIENT_KEY_PASSWORD is not set"))
        }
        (Some(certificate), Some(key), password) => {
            let files = [("ssl.certificate.location", certificate.path), ("ssl.key.location", key.path)];
            Ok(files.into_iter().chain(password.map(|password| ("ssl.key.password", password))).collect())
        }
        _ => Err(invalid("mutual TLS needs both KAFKA_CLIENT_CERT_PATH and KAFKA_CLIENT_KEY_PATH")),
    }
}

fn login(env: &Env, ca_file: Option<&PemFile>) -> Result<(Properties, Option<Endpoint>)> {
    let given = |name| env.secret(name).map(|value| value.filter(|value| !value.is_empty()));
    let user = match (given("KAFKA_SASL_USERNAME")?, given("KAFKA_SASL_PASSWORD")?) {
        (Some(name), Some(password)) => Some((name, password)),
        (None, None) => None,
        _ => return Err(invalid("set both KAFKA_SASL_USERNAME and KAFKA_SASL_PASSWORD, or neither")),
    };
    let implied = if env.text("KAFKA_SASL_OAUTH_BASE_URL").is_some() { OAUTHBEARER } else { "PLAIN" };
    let chosen = choice(env, "KAFKA_SASL_MECHANISM", &MECHANISMS)?;
    let mechanism = chosen.unwrap_or(implied);
    let named = ("sasl.mechanisms", mechanism.to_owned());
    Ok(match user {
        user if mechanism == OAUTHBEARER => (vec![named], Some(Endpoint::from_env(env, user, ca_file)?)),
        Some((name, password)) => (vec![named, ("sasl.username", name), ("sasl.password", password)], None),
        // A missing Kubernetes Secret must not result in a connection with neither a login nor TLS.
        None if chosen.is_some() => {
            return Err(invalid(format!(
                "KAFKA_SASL_MECHANISM is {mechanism}, which needs KAFKA_SASL_USERNAME and KAFKA_SASL_PASSWORD; \
                 for no login, unset it"
            )));
        }
        None => (Vec::new(), None),
    })
}

impl Security {
    /// `has_tls_properties` is true if `KAFKA_PROPERTIES` has any `ssl.` setting.
    pub fn from_env(env: &Env, has_tls_properties: bool) -> Result<Self> {
        let ca_file = PemFile::from_env(env, "CA_CERT_PATH", &[CERTIFICATE])?;
        let (certificate, (login, oauth)) = (client_certificate(env)?, login(env, ca_file.as_ref())?);
        // With OAUTHBEARER, the CA certificate may be meant only for the token endpoint.
        let wants_tls = has_tls_properties || !certificate.is_empty() || ca_file.is_some() && oauth.is_none();
        let implied = match (login.is_empty(), wants_tls) {
            (false, _) => "SASL_SSL",
            (true, true) => "SSL",
            (true, false) => "PLAINTEXT",
        };
        let protocol = choice(env, "KAFKA_SECURITY_PROTOCOL", &PROTOCOLS)?.unwrap_or(implied);
        let conflict = |why| Err(invalid(format!("KAFKA_SECURITY_PROTOCOL is {protocol}, {why}")));
        match (protocol.starts_with("SASL"), login.is_empty()) {
            (true, true) => return conflict("which needs KAFKA_SASL_USERNAME and KAFKA_SASL_PASSWORD, or OAUTHBEARER"),
            (false, false) => return conflict("which would ignore the KAFKA_SASL_ variables; use SASL_SSL"),
            _ if wants_tls && !protocol.ends_with("SSL") => return conflict("which would ignore the TLS settings"),
            _ => {}
        }
        let mut properties = [vec![("security.protocol", protocol.to_owned())], certificate, login].concat();
        properties.extend(ca_file.map(|file| ("ssl.ca.location", file.path)));
        Ok(Self { properties, oauth })
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    const USER: &str = "KAFKA_SASL_USERNAME=u KAFKA_SASL_PASSWORD=hunter2";
    const OAUTH: &str = "KAFKA_SASL_OAUTH_BASE_URL=https://127.0.0.1 KAFKA_SASL_OAUTH_CLIENT_ID=c \
                         KAFKA_SASL_OAUTH_CLIENT_SECRET=hunter2";

    /// The protocol and mechanism, or the error. `PEM` stands for a file with a certificate and an encrypted key.
    fn chosen(variables: &str) -> String {
        let pem = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&pem, "-----BEGIN CERTIFICATE-----\n-----BEGIN ENCRYPTED PRIVATE KEY-----\n").unwrap();
        let variables = variables.replace("PEM", pem.path().to_str().unwrap());
        let env = variables.split_whitespace().filter_map(|pair| pair.split_once('=')).collect();
        let is_shown = |(name, _): &(&str, String)| ["security.protocol", "sasl.mechanisms"].contains(name);
        match Security::from_env(&env, false) {
            Ok(security) => security.properties.into_iter().filter(is_shown).map(|(_, value)| value).join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn credentials_go_in_clear_only_when_asked() {
        for (variables, expected) in [
            ("", "PLAINTEXT"),
            ("KAFKA_SASL_MECHANISM= KAFKA_SASL_USERNAME= KAFKA_SASL_PASSWORD=", "PLAINTEXT"),
            ("CA_CERT_PATH=PEM", "SSL"),
            (USER, "SASL_SSL PLAIN"),
            (&format!("{USER} KAFKA_SASL_MECHANISM=scram-sha-512"), "SASL_SSL SCRAM-SHA-512"),
            (&format!("{USER} KAFKA_SECURITY_PROTOCOL=sasl_plaintext"), "SASL_PLAINTEXT PLAIN"),
            (OAUTH, "SASL_SSL OAUTHBEARER"),
        ] {
            assert_eq!(chosen(variables), expected, "{variables}");
        }
    }

    #[test]
    fn contradictions_are_refused_without_quoting_secrets() {
        for (variables, expected) in [
            ("KAFKA_SASL_PASSWORD=hunter2", "set both"),
            ("KAFKA_SASL_MECHANISM=scram-sha-512", "SCRAM-SHA-512, which needs KAFKA_SASL_USERNAME"),
            ("KAFKA_SASL_MECHANISM=plain KAFKA_SASL_USERNAME= KAFKA_SASL_PASSWORD=", "needs KAFKA_SASL_USERNAME"),
            ("KAFKA_SASL_MECHANISM=gssapi", "takes one of"),
            ("KAFKA_SECURITY_PROTOCOL=SASL_SSL", "needs KAFKA_SASL_USERNAME"),
            (&format!("{USER} KAFKA_SECURITY_PROTOCOL=SSL"), "would ignore the KAFKA_SASL_"),
            ("CA_CERT_PATH=PEM KAFKA_SECURITY_PROTOCOL=PLAINTEXT", "would ignore the TLS"),
            ("CA_CERT_PATH=PEM.absent", "cannot read"),
            ("CA_CERT_PATH=Cargo.toml", "holds no certificate"),
            ("KAFKA_CLIENT_KEY_PATH=-----BEGIN-hunter2", "not its content"),
            ("KAFKA_CLIENT_CERT_PATH=PEM", "needs both"),
            ("KAFKA_CLIENT_CERT_PATH=PEM KAFKA_CLIENT_KEY_PATH=PEM", "KAFKA_CLIENT_KEY_PASSWORD is not set"),
            ("KAFKA_SASL_MECHANISM=oauthbearer", "KAFKA_SASL_OAUTH_BASE_URL"),
            (&format!("{OAUTH} KAFKA_SASL_OAUTH_BASE_URL=c:hunter2@host"), "https://"),
            (&format!("{OAUTH} KAFKA_SASL_OAUTH_GRANT_TYPE=password"), "needs KAFKA_SASL_USERNAME"),
        ] {
            let refusal = chosen(variables);
            assert!(refusal.contains("E0003") && refusal.contains(expected), "{variables}: {refusal}");
            assert!(!refusal.contains("hunter2"), "{refusal}");
        }
    }
}
