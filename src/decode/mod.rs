//! Turns a Kafka record into a change to one row, for the ingest stage. It never guesses: a record that it cannot read
//! is an error with a code.
//!
//! Start at `Decoder::decode`. `unpack` and `wire` turn bytes into JSON and its schema, and `format` finds the
//! operation and the row images. `row` makes a `Change` (see `event`) from the `key` and an `image`, and `column`
//! converts each value to BSON. The only I/O is in `registry`, which `unpack` calls to fetch a schema. `redact`
//! removes columns from a record that is to be stored, and `transaction` reads transaction metadata.

mod alias;
mod column;
pub mod edit;
mod event;
mod event_time;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod identity;
mod image;
mod key;
mod kind;
mod placeholder;
mod redact;
pub mod registry;
mod rewrite;
mod row;
mod shape;
mod source;
#[cfg(test)]
mod tests;
mod transaction;
mod unpack;
mod wire;

use std::cell::RefCell;

use crate::base::error::{Action, OVER_LIMIT, Result};
use crate::base::settings::Env;
use crate::kafka::{MAX_MESSAGE_BYTES, Message};
use crate::pipeline::Projection;
use crate::pipeline::spec::Format;
pub use event::{Change, Event};
pub use identity::{Before, SHARD_COLUMN};
pub use key::MAX_KEY_BYTES;
pub use kind::{Edit, Kind, Unchanged};
use placeholder::Placeholder;
pub use placeholder::has_placeholder;
pub use redact::{Replacement, redact, replace_columns};
pub use rewrite::schema_ids;
pub use row::NEW_KEY;
use row::Record;
pub use shape::{SeenColumn, Shape, Traits};
pub use source::{Operation, Snapshot, Source};
pub use transaction::{Boundary, Membership, stable_id};
use unpack::Unpacker;
pub use wire::Part;
use wire::{Object, Payload};

/// The header in which the gateway sends a record's event time, as RFC 3339 text.
pub const EVENT_TIME_HEADER: &str = "viewkeeper.eventTime";

/// Each worker has its own clone.
#[derive(Clone, Default)]
pub struct Decoder {
    unpacker: Unpacker,
    placeholder: Placeholder,
    /// The columns of the last record decoded. Empty unless that record was an upsert.
    pub shape: Shape,
}

/// The `source` member of Debezium's envelope.
fn origin<'a>(projection: &Projection, value: &Payload<'a>) -> Object<'a> {
    match value {
        Payload::Object(envelope) if projection.format == Format::Debezium => {
            envelope.members.object("source").unwrap_or_default()
        }
        _ => Object::default(),
    }
}

impl Decoder {
    pub fn from_env(env: &Env) -> Result<Self> {
        Ok(Self { unpacker: Unpacker::from_env(env)?, ..Self::default() })
    }

    /// An error whose action is `Wait` is an outage, not a bad record: the caller should retry the record.
    pub async fn decode(&mut self, projection: &Projection, message: &Message) -> Result<Event> {
        let (key, value) = (message.key.as_deref().unwrap_or_default(), message.value.as_deref().unwrap_or_default());
        let size = key.len() + value.len();
        if size > MAX_MESSAGE_BYTES {
            return Err(OVER_LIMIT.error(format_args!("the record has {size} bytes; the limit is {MAX_MESSAGE_BYTES}")));
        }
        // GoldenGate joins the key's values with "_", which cannot be undone, so its keys are read from the rows.
        let key = if projection.format == Format::GoldenGate { &[] } else { key };
        let (mut key_text, mut value_text) = (String::new(), String::new());
        let headers = &message.headers;
        let value = self.unpacker.unpack(Part::Value, projection.encoding, value, headers, &mut value_text).await?;
        let key_encoding = projection.key_encoding.unwrap_or(projection.encoding);
        let key = self.unpacker.unpack(Part::Key, key_encoding, key, headers, &mut key_text).await;
        let (key, value) = unpack::without_wrappers(projection, headers, key, value);
        let key = key.map(|key| match key {
            Payload::Object(image) => Payload::Object(image.renamed(projection).unwrap_or(image)),
            other => other,
        });
        self.placeholder.configure(projection);
        let (placeholder, origin) = (&self.placeholder, origin(projection, &value));
        let source = Source::of(projection.format, &value, &origin);
        let connector = origin.raw("connector");
        let shape = &RefCell::new(std::mem::take(&mut self.shape).reset(&value, connector));
        let record = Record { projection, placeholder, headers: &message.headers, key, source, connector, shape };
        let event = format::read(&record, value, &origin);
        self.shape = shape.take();
        event
    }

    /// A record's source metadata, even if its row cannot be read. Fails only in an outage.
    pub async fn source(&mut self, projection: &Projection, message: &Message) -> Result<Source> {
        self.read_metadata(projection, message, Source::of).await
    }

    /// The name of a record's table, for error messages. Fails only in an outage.
    pub async fn table(&mut self, projection: &Projection, message: &Message) -> Result<String> {
        self.read_metadata(projection, message, source::table_name).await
    }

    async fn read_metadata<T: Default>(
        &mut self,
        projection: &Projection,
        message: &Message,
        read: impl Fn(Format, &Payload<'_>, &Object<'_>) -> T,
    ) -> Result<T> {
        let (bytes, mut text) = (message.value.as_deref().unwrap_or_default(), String::new());
        match self.unpacker.unpack(Part::Value, projection.encoding, bytes, &message.headers, &mut text).await {
            Ok(value) => {
                let value = value.unwrapped().unwrap_or(value);
                Ok(read(projection.format, &value, &origin(projection, &value)))
            }
            Err(error) if error.code.action == Action::Halt => Ok(T::default()),
            Err(error) => Err(error),
        }
    }
}
