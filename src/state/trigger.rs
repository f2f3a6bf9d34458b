//! A trigger record: "build this root again". Its key is the root's key, and its value a small BSON document.

use bson::{RawBsonRef, RawDocument, rawdoc};

use super::{FORMAT, check_format};
use crate::decode::Message;
use crate::error::{BAD_VALUE, Result};
use crate::value::{Key, field};

pub struct Trigger {
    pub root: Key,
    /// The time of the source record that caused it.
    pub time: Option<i64>,
}

/// The partition whose owner alone writes this root's document. Part of the stored format.
pub fn partition(root: &Key, partitions: i32) -> i32 {
    (crc32fast::hash(root.as_bytes()) % partitions.unsigned_abs().max(1)) as i32
}

impl Trigger {
    pub fn to_message(&self) -> Message {
        let value = rawdoc! {"format": FORMAT, "time": self.time.map_or(bson::RawBson::Null, Into::into)};
        Message { key: Some(self.root.as_bytes().to_vec()), value: Some(value.into_bytes()), headers: Vec::new() }
    }

    pub fn from_message(message: &Message) -> Result<Self> {
        let foreign = || BAD_VALUE.error("the record is not a trigger: something else writes to this topic");
        let value =
            message.value.as_deref().and_then(|value| RawDocument::from_bytes(value).ok()).ok_or_else(foreign)?;
        check_format(value, "a trigger")?;
        let root = message.key.as_deref().and_then(Key::from_bytes).ok_or_else(foreign)?;
        Ok(Self { root, time: field(value, "time").and_then(RawBsonRef::as_i64) })
    }
}
