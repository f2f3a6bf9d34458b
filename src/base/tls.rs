//! Helpers for TLS clients: check PEM files before connecting, and tell a rejected certificate from a lost connection.

use crate::base::error::{Result, VARIABLE_INVALID};
use crate::base::settings::Env;

pub const CERTIFICATE: &str = "CERTIFICATE";
pub const PRIVATE_KEY: &str = "PRIVATE KEY";

/// Does not derive `Debug`, because the text may be a private key.
#[derive(Clone)]
pub struct PemFile {
    pub path: String,
    pub text: String,
}

impl PemFile {
    /// Reads the file that the variable `name` points to. The file must contain a PEM block of each of the `kinds`.
    pub fn from_env(env: &Env, name: &str, kinds: &[&str]) -> Result<Option<Self>> {
        let Some(path) = env.text(name) else { return Ok(None) };
        let refuse = |why: String| VARIABLE_INVALID.error(why).within(name);
        // The variable holds PEM text instead of a path. Quoting it in an error could put a private key in the log.
        if path.contains("-----") || path.contains('\n') || path.len() > 200 && !path.starts_with('/') {
            return Err(refuse("it takes the path of a PEM file, not its content".to_owned()));
        }
        let bytes = std::fs::read(path).map_err(|error| refuse(format!("cannot read {path}: {error}")))?;
        let text = String::from_utf8_lossy(&bytes).into_owned();
        match kinds.iter().find(|kind| !text.contains(&format!("{kind}-----"))) {
            Some(kind) => Err(refuse(format!("{path} holds no {} in PEM format", kind.to_lowercase()))),
            None => Ok(Some(Self { path: path.to_owned(), text })),
        }
    }

    pub fn is_encrypted(&self) -> bool {
        self.text.contains("BEGIN ENCRYPTED") || self.text.contains("Proc-Type: 4,ENCRYPTED")
    }
}

/// Whose certificate was rejected in a TLS handshake.
#[derive(Debug, PartialEq, Eq)]
pub enum RejectedCertificate {
    Server,
    Client,
}

impl RejectedCertificate {
    /// Matches on an error's text, because the client libraries pass on OpenSSL's errors only as text.
    pub fn find(error: &str) -> Option<Self> {
        const ALERTS: [&str; 4] =
            ["alert bad certificate", "alert unsupported certificate", "alert certificate ", "alert unknown ca"];
        match () {
            () if error.contains("certificate verify failed") => Some(Self::Server),
            () if ALERTS.iter().any(|alert| error.contains(alert)) => Some(Self::Client),
            () => None,
        }
    }
}
