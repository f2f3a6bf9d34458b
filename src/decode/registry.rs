//! Fetches schemas from a Confluent-compatible schema registry.
//!
//! A schema counts as missing only if the registry's own error code says so. A proxy's 404, for example, is an outage.

use std::collections::HashSet;
use std::time::Duration;

use reqwest::{Certificate, Client, StatusCode, Url};
use serde::Deserialize;

use crate::base::error::{ACCESS_DENIED, Error, REGISTRY_UNREACHABLE, Result, SCHEMA_UNUSABLE, VARIABLE_INVALID};
use crate::base::settings::Env;
use crate::base::telemetry::metrics;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 8 * 1024 * 1024;
const MAX_REFERENCES: usize = 1000;
/// The registry's codes for a subject, a version and a schema that it does not have.
const NOT_FOUND: [u32; 3] = [40401, 40402, 40403];

/// No `Debug`: it holds a password.
pub struct Registry {
    client: Client,
    url: Url,
    login: Option<(String, Option<String>)>,
    /// The last request's error, if that was an outage.
    outage: parking_lot::Mutex<Option<Error>>,
    /// Held by one of the requests in progress.
    probe: tokio::sync::Mutex<()>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display)]
pub enum SchemaId {
    #[strum(transparent)]
    Number(u32),
    /// Only a record's header can name a schema by GUID.
    #[strum(transparent)]
    Guid(bson::Uuid),
}

/// A schema's text, and the texts of all the schemas that it refers to, directly or indirectly.
#[derive(Clone, PartialEq)]
pub struct FetchedSchema {
    /// `AVRO`, `JSON` or `PROTOBUF`.
    pub kind: String,
    pub schema: String,
    pub references: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SchemaResponse {
    schema: String,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Deserialize, Clone, PartialEq, Eq, Hash)]
struct Reference {
    subject: String,
    version: i64,
}

#[derive(Deserialize)]
struct ErrorResponse {
    error_code: u32,
}

impl Registry {
    pub fn from_env(env: &Env) -> Result<Option<Self>> {
        let Some(url) = env.text("SCHEMA_REGISTRY_URL") else { return Ok(None) };
        // The value is not quoted back: it may hold a password.
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url =
            url.ok_or_else(|| VARIABLE_INVALID.error("SCHEMA_REGISTRY_URL is not one http:// or https:// URL"))?;
        let login = match (env.secret("SCHEMA_REGISTRY_USERNAME")?, env.secret("SCHEMA_REGISTRY_PASSWORD")?) {
            (None, Some(_)) => {
                return Err(VARIABLE_INVALID.error("SCHEMA_REGISTRY_PASSWORD needs SCHEMA_REGISTRY_USERNAME"));
            }
            (name, password) => name.map(|name| (name, password)),
        };
        let mut client = Client::builder().timeout(TIMEOUT);
        if let Some(path) = env.text("SCHEMA_REGISTRY_CA_FILE") {
            let bad = |why: &dyn std::fmt::Display| {
                VARIABLE_INVALID.error(format_args!("SCHEMA_REGISTRY_CA_FILE: cannot read {path}: {why}"))
            };
            let pem = std::fs::read(path).map_err(|error| bad(&error))?;
            let certificates = Certificate::from_pem_bundle(&pem).ok().filter(|all| !all.is_empty());
            client = client.tls_certs_merge(certificates.ok_or_else(|| bad(&"it holds no PEM certificate"))?);
        }
        let client = client.build().map_err(|error| VARIABLE_INVALID.error(error).within("SCHEMA_REGISTRY_URL"))?;
        Ok(Some(Self { client, url, login, outage: Default::default(), probe: Default::default() }))
    }

    /// During an outage only one caller at a time waits for the registry. The others fail at once, and do other work.
    pub async fn schema(&self, id: SchemaId) -> Result<FetchedSchema> {
        let (probe, outage) = (self.probe.try_lock(), self.outage.lock().clone());
        let found = match outage.filter(|_| probe.is_err()) {
            Some(outage) => Err(outage),
            None => self.with_references(id).await,
        };
        let outage = found.as_ref().err().filter(|error| error.is(REGISTRY_UNREACHABLE));
        metrics::dependency("schema-registry", outage.is_none());
        *self.outage.lock() = outage.cloned();
        found.map_err(|error| error.within(format_args!("schema {id}")))
    }

    async fn with_references(&self, id: SchemaId) -> Result<FetchedSchema> {
        let by = if matches!(id, SchemaId::Guid(_)) { "guids" } else { "ids" };
        let answer = self.get(&["schemas", by, &id.to_string()], None).await?;
        let kind = answer.schema_type.unwrap_or_else(|| "AVRO".to_owned());
        let mut found = FetchedSchema { kind, schema: answer.schema, references: Vec::new() };
        let (mut wanted, mut seen) = (answer.references.unwrap_or_default(), HashSet::new());
        while let Some(reference) = wanted.pop() {
            if !seen.insert(reference.clone()) {
                continue;
            }
            if seen.len() > MAX_REFERENCES {
                return Err(SCHEMA_UNUSABLE.error(format_args!("it has over {MAX_REFERENCES} references")));
            }
            let Reference { subject, version } = reference;
            // Old records may refer to a version that has since been soft-deleted.
            let answer =
                self.get(&["subjects", &subject, "versions", &version.to_string()], Some("deleted=true")).await;
            let answer =
                answer.map_err(|error| error.within(format_args!("reference {subject:?}, version {version}")))?;
            found.references.push(answer.schema);
            wanted.extend(answer.references.unwrap_or_default());
        }
        Ok(found)
    }

    async fn get(&self, path: &[&str], query: Option<&str>) -> Result<SchemaResponse> {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        url.set_query(query);
        let mut request =
            self.client.get(url).header("Accept", "application/vnd.schemaregistry.v1+json, application/json");
        if let Some((name, password)) = &self.login {
            request = request.basic_auth(name, password.as_ref());
        }
        let mut response = request.send().await.map_err(failure)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(failure)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_ANSWER_BYTES {
                let why = format!("the registry's answer has over {MAX_ANSWER_BYTES} bytes");
                return Err(SCHEMA_UNUSABLE.error(why));
            }
        }
        let status = response.status();
        let answered = format!("the schema registry answered {status}");
        let absent =
            serde_json::from_slice(&body).is_ok_and(|ErrorResponse { error_code }| NOT_FOUND.contains(&error_code));
        match status {
            StatusCode::OK => serde_json::from_slice(&body)
                .map_err(|_| REGISTRY_UNREACHABLE.error(format_args!("{answered}, but not with a schema"))),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(ACCESS_DENIED
                .error(format_args!("{answered}; check SCHEMA_REGISTRY_USERNAME and SCHEMA_REGISTRY_PASSWORD"))),
            StatusCode::NOT_FOUND if absent => Err(SCHEMA_UNUSABLE.error("the schema registry does not have it")),
            _ => Err(REGISTRY_UNREACHABLE.error(answered)),
        }
    }
}

fn failure(error: reqwest::Error) -> Error {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    // The TLS library's errors have no kinds to match on.
    if cause.contains("certificate verify failed") {
        return ACCESS_DENIED.error(format_args!(
            "the schema registry's certificate is not trusted (see SCHEMA_REGISTRY_CA_FILE): {cause}"
        ));
    }
    REGISTRY_UNREACHABLE.error(format_args!("the schema registry does not answer: {cause}"))
}
