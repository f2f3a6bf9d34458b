//! Opens the MongoDB client, and checks that the server can run transactions.

use std::time::Duration;

use bson::doc;
use mongodb::error::ErrorKind;
use mongodb::options::{ClientOptions, ReadPreference, SelectionCriteria};
use mongodb::{Client, Database};

use super::faults::classify;
use crate::error::{Attempt, MONGODB_UNREACHABLE, NOT_REPLICA_SET, Result, VARIABLE_INVALID};
use crate::settings::Env;

/// MongoDB 6.0.
const LEAST_WIRE_VERSION: i32 = 17;

/// No `Debug`: the URL may hold a password.
#[derive(Clone)]
pub struct MongoSettings {
    url: String,
    database: Option<String>,
}

impl MongoSettings {
    pub fn from_env(env: &Env) -> Result<Self> {
        let missing = || VARIABLE_INVALID.error("MONGODB_URL is not set; it looks like mongodb://host:27017/database");
        let url = env.secret("MONGODB_URL")?.ok_or_else(missing)?;
        Ok(Self { url: url.trim().to_owned(), database: env.text("PROJECTIONS_DATABASE_NAME").map(str::to_owned) })
    }

    async fn options(&self) -> Result<ClientOptions> {
        let mut options = ClientOptions::parse(&self.url).await.map_err(|error| match error.kind.as_ref() {
            ErrorKind::DnsResolve { message, .. } => MONGODB_UNREACHABLE.error(message),
            // The driver's message may quote the password.
            _ => VARIABLE_INVALID.error(
                "MONGODB_URL is not a MongoDB connection string, such as mongodb://host:27017/database; \
                 check its options, and percent-encode special characters in the password",
            ),
        })?;
        // A secondary may not have the rows that were just committed.
        options.selection_criteria = Some(SelectionCriteria::ReadPreference(ReadPreference::Primary));
        // The defaults would take half a minute to notice an outage or its end.
        options.server_selection_timeout.get_or_insert(Duration::from_secs(5));
        options.connect_timeout.get_or_insert(Duration::from_secs(5));
        options.heartbeat_freq.get_or_insert(Duration::from_secs(2));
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
            return Err(VARIABLE_INVALID
                .error(format_args!("MongoDB does not allow the database name {name:?}"))
                .into());
        }
        let client = Client::with_options(options.clone())
            .map_err(|error| VARIABLE_INVALID.error(format_args!("MONGODB_URL: {}", error.kind)))?;
        let database = client.database(&name);
        match check(&database).await {
            // With `replicaSet` in the URL the driver drops a standalone server, which then looks like an outage.
            Err(crate::error::Fault::Failed(outage))
                if outage.is(MONGODB_UNREACHABLE) && is_standalone(options).await =>
            {
                Err(standalone().into())
            }
            checked => checked.map(|()| database),
        }
    }
}

fn standalone() -> crate::error::Error {
    NOT_REPLICA_SET.error("MongoDB is a standalone server, not a replica set")
}

async fn check(database: &Database) -> Attempt<()> {
    let hello = database.run_command(doc! {"isMaster": 1}).await.map_err(classify)?;
    if !hello.contains_key("setName")
        && !hello.contains_key("isreplicaset")
        && hello.get_str("msg").ok() != Some("isdbgrid")
    {
        return Err(standalone().into());
    }
    if hello.get_i32("maxWireVersion").is_ok_and(|version| version < LEAST_WIRE_VERSION) {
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
