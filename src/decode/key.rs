//! Reads the projection's key from the Kafka record's key or from a row image.

use bson::RawBson;

use super::row::Record;
use super::wire::{Image, Json, Payload, Type};
use crate::base::error::{BAD_KEY, BAD_VALUE, Error, OVER_LIMIT, Result};
use crate::base::value::Key;
use crate::pipeline::spec::Format;

/// Keys are limited because they are copied into trigger records and index entries.
pub const MAX_KEY_BYTES: usize = 64 * 1024;

const FIX_NO_KEY: &str = "give the table a primary key, or set the connector's message.key.columns and, on \
    PostgreSQL, REPLICA IDENTITY FULL";

impl Record<'_> {
    /// The same record with `key` in place of its key.
    pub fn with_key<'k>(&'k self, key: Payload<'k>) -> Record<'k> {
        Record { key: Ok(key), ..*self }
    }

    pub fn with_text_key<'k>(&'k self, text: &'k str) -> Record<'k> {
        self.with_key(Payload::Other(Json::Text(text.into()), Type::Any))
    }

    /// A bare key such as 4711, which parses as JSON but may be text that StringConverter wrote without quotes.
    pub fn unquoted_key(&self) -> Option<&str> {
        let is_bare_format = !matches!(self.projection.format, Format::Debezium | Format::GoldenGate);
        match self.key.as_ref().ok().filter(|_| is_bare_format && self.projection.key.len() == 1)? {
            Payload::Other(Json::Number(digits), Type::Any) => Some(digits),
            Payload::Other(Json::Bool(flag), Type::Any) => Some(if *flag { "true" } else { "false" }),
            _ => None,
        }
    }

    /// The row's key according to the Kafka record's key. `None` if the record has no usable key.
    pub fn record_key(&self) -> Result<Option<Key>> {
        let columns = &self.projection.key[..];
        let enveloped = self.projection.format == Format::Debezium;
        match (self.key.as_ref().map_err(Error::clone)?, columns) {
            (Payload::Object(image), _) if image.members.len() > 0 => self.key_from_object(image).map(Some),
            // StringConverter's form of a struct has no quotes or types, so it cannot be read back.
            (Payload::Other(Json::Text(text), _), _) if text.is_empty() || text.starts_with("Struct{") => Ok(None),
            // A bare value does not name its column. Debezium's envelope has the key in its row, so the value is
            // ignored there. Flat formats need it for tombstones.
            (Payload::Other(json, of), [column]) if !enveloped => {
                self.key_of([self.value(column, json, of)?]).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn key_from_object(&self, image: &Image<'_>) -> Result<Key> {
        if image.members.has_duplicates {
            return Err(BAD_KEY.error("the key names a column twice"));
        }
        if let Some(key) = self.key_in(image)? {
            return Ok(key);
        }
        // Debezium's MongoDB connector sends `_id` as `id`: as Extended JSON in text, unless it is flattened.
        if self.projection.key == ["_id"]
            && let Some(id) = image.members.get("id")
        {
            let value = match (&id, self.projection.format) {
                (Json::Text(text), Format::Debezium) => {
                    let id = Json::parse(text).map_err(|_| BAD_KEY.error("the key's id is not Extended JSON"))?;
                    self.value("_id", &id, &Type::Extended)
                }
                _ => self.value("_id", &id, image.of.member("id", 0)),
            };
            return self.key_of([value?]);
        }
        // Do not fall back on the row: a delete's non-key columns are made up, so deletes would be missed.
        let names: Vec<_> = image.members.iter().take(16).map(|(name, _)| format!("{name:.64}")).collect();
        Err(BAD_KEY.error(format_args!(
            "the projection's key is {:?} but the record's key has {names:?}; correct `key`, or set the connector's \
             message.key.columns; if the column was renamed, keep `key` and add `aliases: {{OLD_NAME: [NEW_NAME]}}`",
            self.projection.key
        )))
    }

    /// `None` if the image lacks one of the key's columns.
    pub fn key_in(&self, image: &Image<'_>) -> Result<Option<Key>> {
        let mut values = Vec::with_capacity(self.projection.key.len());
        for (place, column) in self.projection.key.iter().enumerate() {
            let Some(json) = image.members.get(column).filter(|json| !self.placeholder.is(json)) else {
                return Ok(None);
            };
            let value = self.value(column, &json, self.type_of(image, column, place));
            values.push(value.map_err(|error| if error.is(BAD_VALUE) { BAD_KEY.error(error.message) } else { error })?);
        }
        self.key_of(values).map(Some)
    }

    fn key_of(&self, values: impl AsRef<[RawBson]>) -> Result<Key> {
        let columns = &self.projection.key;
        match Key::new(values.as_ref().iter().map(RawBson::as_raw_bson_ref)) {
            Some(key) if key.as_bytes().len() <= MAX_KEY_BYTES => Ok(key),
            Some(_) => Err(OVER_LIMIT.error(format_args!("the key {columns:?} has over {MAX_KEY_BYTES} bytes"))),
            None => Err(BAD_KEY.error(format_args!(
                "the key {columns:?} holds null, an array or another value that cannot identify a row; {FIX_NO_KEY}"
            ))),
        }
    }

    pub fn no_key_error(&self) -> Error {
        let columns = &self.projection.key;
        BAD_KEY.error(format_args!("neither the record's key nor its row has {columns:?}; {FIX_NO_KEY}"))
    }
}
