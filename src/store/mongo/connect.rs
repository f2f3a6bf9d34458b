//! Reads the MongoDB variables, opens the client, and checks that the server can run transactions.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use bson::{Document, doc};
use mongodb::error::ErrorKind;
use mongodb::options::{ClientOptions, ReadPreference, SelectionCriteria, Tls, TlsOptions};
use mongodb::{Client, Database};

use super::access;
use super::deadline::{DEADLINE, in_time};
use super::faults::classify;
use super::url::Url;
use crate::base::error::{Attempt, Error, Fault, MONGODB_UNREACHABLE, NOT_REPLICA_SET, Result, VARIABLE_INVALID};
use crate::base::settings::Env;
use crate::base::tls::{CERTIFICATE, PRIVATE_KEY, PemFile};

/// MongoDB 6.0.
const MIN_WIRE_VERSION: i32 = 17;
/// MongoDB 8.0.
const BULK_WRITE_WIRE_VERSION: i32 = 25;

/// No `Debug`: the URL may hold a password.
#[derive(Clone)]
pub struct MongoSettings {
    url: Url,
    database: Option<String>,
    ca_file: Option<PemFile>,
    client_certificate: Option<PemFile>,
}

impl MongoSettings {
    pub fn from_env(env: &Env) -> Result<Self> {
        let missing = || VARIABLE_INVALID.error("MONGODB_URL is not set; it looks like mongodb://host:27017/database");
        let url = env.secret("MONGODB_URL")?.ok_or_else(missing)?;
        let client_certificate = PemFile::from_env(env, "MONGODB_CLIENT_CERT_PATH", &[CERTIFICATE, PRIVATE_KEY])?;
        // OpenSSL would ask the terminal for the password.
        if client_certificate.as_ref().is_some_and(PemFile::is_encrypted) {
            return Err(VARIABLE_INVALID.error("MONGODB_CLIENT_CERT_PATH: the key must not be encrypted"));
        }
        Ok(Self {
            url: Url::parse(url.trim())?,
            database: env.text("PROJECTIONS_DATABASE_NAME").map(str::to_owned),
            ca_file: PemFile::from_env(env, "MONGODB_CA_CERT_PATH", &[CERTIFICATE])?,
            client_certificate,
        })
    }

    /// A certificate path in a variable turns TLS on, and overrides the path in the URL.
    fn tls(&self, of_url: Option<Tls>) -> Result<Option<Tls>> {
        let mut tls = match of_url {
            _ if self.ca_file.is_none() && self.client_certificate.is_none() => return Ok(of_url),
            Some(Tls::Disabled) => {
                return Err(VARIABLE_INVALID
                    .error("MONGODB_URL turns TLS off, yet MONGODB_CA_CERT_PATH or MONGODB_CLIENT_CERT_PATH is set"));
            }
            Some(Tls::Enabled(tls)) => tls,
            None => TlsOptions::default(),
        };
        let path = |file: &Option<PemFile>| file.as_ref().map(|file| file.path.clone().into());
        tls.ca_file_path = path(&self.ca_file).or(tls.ca_file_path);
        tls.cert_key_file_path = path(&self.client_certificate).or(tls.cert_key_file_path);
        Ok(Some(Tls::Enabled(tls)))
    }

    async fn options(&self) -> Result<ClientOptions> {
        let mut options = ClientOptions::parse(&self.url.text).await.map_err(|error| match error.kind.as_ref() {
            ErrorKind::DnsResolve { message, .. } => MONGODB_UNREACHABLE.error(message),
            // The driver's message may quote the password.
            _ => VARIABLE_INVALID.error("MONGODB_URL has options that contradict each other, or its DNS records"),
        })?;
        options.tls = self.tls(options.tls.take())?;
        if let (Some(Tls::Enabled(tls)), true) = (&mut options.tls, self.url.allows_any_host_name) {
            tls.allow_invalid_hostnames = Some(true);
        }
        // A secondary may not have the rows that were just committed.
        options.selection_criteria = Some(SelectionCriteria::ReadPreference(ReadPreference::Primary));
        // The defaults would take half a minute to notice an outage or its end.
        options.server_selection_timeout.get_or_insert(Duration::from_secs(5));
        options.connect_timeout.get_or_insert(Duration::from_secs(5));
        options.heartbeat_freq.get_or_insert(Duration::from_secs(2));
        // What silences one connection often silences the idle ones too. They must not each cost another deadline.
        options.max_idle_time.get_or_insert(DEADLINE - Duration::from_secs(5));
        options.app_name.get_or_insert_with(|| "viewkeeper".to_owned());
        Ok(options)
    }

    pub(super) async fn open(&self) -> Attempt<Database> {
        let options = self.options().await?;
        let name = self.database.clone().or(options.default_database.clone()).ok_or_else(|| {
            VARIABLE_INVALID
                .error("no database is named: end MONGODB_URL's path with one, or set PROJECTIONS_DATABASE_NAME")
        })?;
        if name.len() > 63 || name.contains(['/', '\\', '.', ' ', '"', '$', '\0']) {
            let message = format!("MongoDB does not allow the database name {name:?}");
            return Err(VARIABLE_INVALID.error(message).into());
        }
        let client = Client::with_options(options.clone()).map_err(|error| {
            VARIABLE_INVALID.error(format_args!("the MongoDB settings are not usable: {}", error.kind))
        })?;
        let database = client.database(&name);
        let delays = ConstantBuilder::new().with_delay(access::CONFIRM_AFTER / 2).without_max_times();
        match (|| check(&database)).retry(delays).when(access::is_unconfirmed_refusal).await {
            // With `replicaSet` in the URL the driver drops a standalone server, which then looks like an outage.
            Err(Fault::Failed(outage)) if outage.is(MONGODB_UNREACHABLE) && is_standalone(options).await => {
                Err(standalone().into())
            }
            checked => checked.map(|()| database),
        }
    }
}

fn standalone() -> Error {
    NOT_REPLICA_SET.error("MongoDB is a standalone server, not a replica set")
}

pub(super) async fn hello(database: &Database) -> Attempt<Document> {
    in_time(database.run_command(doc! {"isMaster": 1})).await.map_err(classify)
}

pub(super) fn is_router(hello: &Document) -> bool {
    hello.get_str("msg").ok() == Some("isdbgrid")
}

pub(super) fn has_bulk_write(hello: &Document) -> bool {
    hello.get_i32("maxWireVersion").is_ok_and(|version| version >= BULK_WRITE_WIRE_VERSION)
}

async fn check(database: &Database) -> Attempt<()> {
    let hello = hello(database).await?;
    if !hello.contains_key("setName") && !hello.contains_key("isreplicaset") && !is_router(&hello) {
        return Err(standalone().into());
    }
    if hello.get_i32("maxWireVersion").is_ok_and(|version| version < MIN_WIRE_VERSION) {
        return Err(NOT_REPLICA_SET.error("MongoDB is older than 6.0").into());
    }
    Ok(())
}

async fn is_standalone(mut options: ClientOptions) -> bool {
    if options.repl_set_name.take().is_none() {
        return false;
    }
    options.hosts.truncate(1);
    options.direct_connection = Some(true);
    options.server_selection_timeout = Some(Duration::from_secs(1));
    let Ok(client) = Client::with_options(options) else { return false };
    check(&client.database("admin")).await == Err(standalone().into())
}
