//! The records of a view's trigger topic, by which ingest asks the build stage for documents. Values are BSON.

use bson::{RawBson, RawBsonRef, RawDocument, rawdoc};

use super::pending::Times;
use super::{Bytes, FORMAT, check_format};
use crate::base::error::{BAD_VALUE, Result};
use crate::base::value::{Key, field};
use crate::kafka::Message;

pub enum Trigger {
    /// Build this root's document again. The root's key is the Kafka key, and the times are for metrics.
    Root(Key, Times),
    /// Walk on from these pending keys, and build the roots that belong to this partition. Sent to every partition.
    FanOut(Bytes),
}

/// The trigger partition of a root. Only its owner writes the root's document, so this hash must never change.
pub fn partition(root: &Key, partitions: i32) -> i32 {
    (crc32fast::hash(root.as_bytes()) % partitions.unsigned_abs().max(1)) as i32
}

impl Trigger {
    pub fn to_message(&self) -> Message {
        let (key, value) = match self {
            Self::Root(root, time) => (
                Some(root.as_bytes().to_vec()),
                rawdoc! {"format": FORMAT, "time": time.record.map_or(RawBson::Null, Into::into), "commit": time.commit.map_or(RawBson::Null, Into::into)},
            ),
            Self::FanOut(keys) => (None, rawdoc! {"format": FORMAT, "pending": keys.0.clone()}),
        };
        Message { key, value: Some(value.into_bytes()), headers: Vec::new() }
    }

    pub fn from_message(message: &Message) -> Result<Self> {
        let foreign = || BAD_VALUE.error("the record is not a trigger: something else writes to this topic");
        let value =
            message.value.as_deref().and_then(|value| RawDocument::from_bytes(value).ok()).ok_or_else(foreign)?;
        check_format(value, "a trigger")?;
        if let Some(keys) = field(value, "pending").and_then(RawBsonRef::as_binary) {
            return Ok(Self::FanOut(keys.bytes.to_vec().into()));
        }
        let root = message.key.as_deref().and_then(Key::from_bytes).ok_or_else(foreign)?;
        let [record, commit] = ["time", "commit"].map(|name| field(value, name).and_then(RawBsonRef::as_i64));
        Ok(Self::Root(root, Times { record, commit }))
    }
}
