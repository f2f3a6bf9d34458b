//! A test's client for one MongoDB database. It returns documents as relaxed Extended JSON.

use bson::{Bson, Document, doc};
use futures::TryStreamExt;
use mongodb::{Client, Collection, Database};
use serde_json::Value;

use super::block_on;
use super::wait::retry;

pub struct Mongo {
    /// Names the database, as `MONGODB_URL` does.
    pub url: String,
    pub database: Database,
}

/// A document as an application would use it: without `_meta`.
pub fn relaxed(mut document: Document) -> Value {
    document.remove("_meta");
    Bson::Document(document).into_relaxed_extjson()
}

impl Mongo {
    /// Connects to the servers that `url` names, with `database` in place of its path.
    pub fn connect(url: &str, database: &str) -> Self {
        let (scheme, rest) = url.split_once("://").expect("a MongoDB URL");
        let hosts = rest.split(['/', '?']).next().unwrap();
        let query = rest.find('?').map_or("", |at| &rest[at..]);
        let url = format!("{scheme}://{hosts}/{database}{query}");
        let client = block_on(Client::with_uri_str(&url)).unwrap();
        Self { url, database: client.database(database) }
    }

    pub fn collection(&self, name: &str) -> Collection<Document> {
        self.database.collection(name)
    }

    /// The matching documents, whole and ordered by `_id`. Waits out an election or a restart.
    pub fn find(&self, collection: &str, filter: Document) -> Vec<Document> {
        retry("MongoDB answers", || {
            let found = block_on(async {
                // Read raw: serde would take a field called `$oid` for Extended JSON.
                let raw = self.database.collection::<bson::RawDocumentBuf>(collection);
                let found = raw.find(filter.clone()).sort(doc! {"_id": 1}).await?;
                found.map_ok(|document| Document::try_from(document).unwrap()).try_collect().await
            });
            found.map_err(|error: mongodb::error::Error| error.to_string())
        })
    }

    /// Every document, ordered by `_id`.
    pub fn documents(&self, collection: &str) -> Vec<Value> {
        self.find(collection, doc! {}).into_iter().map(relaxed).collect()
    }

    /// One document, or null.
    pub fn document(&self, collection: &str, id: impl Into<Bson>) -> Value {
        self.find(collection, doc! {"_id": id.into()}).pop().map_or(Value::Null, relaxed)
    }

    /// The `_id`s of the documents, less those that mark a deleted row.
    pub fn ids(&self, collection: &str) -> Vec<Value> {
        let live = self.find(collection, doc! {"__STATE__": {"$ne": "DELETED"}});
        live.into_iter().map(|document| relaxed(document)["_id"].take()).collect()
    }

    /// Runs a command on this database.
    pub fn command(&self, command: Document) -> Document {
        block_on(self.database.run_command(command)).unwrap()
    }

    pub fn admin_command(&self, command: Document) -> Document {
        block_on(self.database.client().database("admin").run_command(command)).unwrap()
    }

    pub(super) fn clean(&self) {
        let _ = block_on(async { tokio::time::timeout(std::time::Duration::from_secs(5), self.database.drop()).await });
    }
}
