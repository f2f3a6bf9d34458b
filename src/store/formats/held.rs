//! The roots whose documents a view with `onError: holdDocument` cannot build. Their trigger partition's owner writes
//! them in the transaction that passes the trigger, and counts them in the checkpoint.

use bson::DateTime;
use serde::{Deserialize, Serialize};

use super::checkpoint::Checkpoint;
use super::{Bytes, by_streams, scoped_id};
use crate::base::error::{Attempt, Error};
use crate::base::value::Key;
use crate::store::{Session, Writes};

pub const COLLECTION: &str = "_viewkeeper_held";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Held {
    #[serde(rename = "_id")]
    id: bson::RawBson,
    pipeline: String,
    pub stream: String,
    pub partition: i32,
    root: Bytes,
    /// The last attempt's error. Its message may have a row's key.
    pub code: String,
    pub message: String,
    /// When the first attempt failed.
    pub since: DateTime,
}

impl Held {
    pub fn new(checkpoint: &Checkpoint, root: &Key, error: &Error, since: DateTime) -> Self {
        Self {
            id: scoped_id(&checkpoint.stream, &[root.as_bytes()]),
            pipeline: checkpoint.pipeline.clone(),
            stream: checkpoint.stream.clone(),
            partition: checkpoint.partition,
            root: root.as_bytes().to_vec().into(),
            code: error.code.id.to_owned(),
            message: error.detailed().to_owned(),
            since,
        }
    }

    pub fn root(&self) -> Option<Key> {
        Key::from_bytes(&self.root)
    }

    /// Call in a transaction.
    pub async fn save(&self, session: &mut dyn Session) -> Attempt<()> {
        let writes = Writes { delete: vec![self.id.clone()], insert: vec![super::write(self)?], ..Writes::default() };
        session.write(COLLECTION, writes).await
    }
}

pub async fn load(session: &mut dyn Session, pipeline: &str, views: &[&str]) -> Attempt<Vec<Held>> {
    super::find(session, by_streams(COLLECTION, pipeline, views)).await
}

pub async fn release(session: &mut dyn Session, view: &str, root: &Key) -> Attempt<()> {
    session.write(COLLECTION, Writes { delete: vec![scoped_id(view, &[root.as_bytes()])], ..Writes::default() }).await
}
