//! Makes changes from a record's key and row images, in the same way for every format.
//!
//! An upsert's key always equals its row's key columns, and a delete of that row gives the same key.

use bson::{RawBson, RawBsonRef, RawDocumentBuf};

use super::column::{self, MAX_DEPTH, Misfit};
use super::placeholder::Placeholder;
use super::wire::{self, Image, Json, Part, Payload, Type};
use super::{Change, Event, Kind, Source, Unchanged};
use crate::error::{BAD_KEY, BAD_VALUE, CAST_FAILED, Error, OVER_LIMIT, ROW_TOO_LARGE, Result};
use crate::pipeline::Projection;
use crate::pipeline::spec::{Encoding, Format};
use crate::value::{Key, field, put};

/// Keys travel in trigger records and index entries.
pub const MAX_KEY_BYTES: usize = 64 * 1024;

const MEND_KEYLESS: &str = "give the table a primary key, or set the connector's message.key.columns and, on \
    PostgreSQL, REPLICA IDENTITY FULL";

/// All of a record but its value.
pub struct Record<'a> {
    pub projection: &'a Projection,
    pub placeholder: &'a Placeholder,
    pub headers: &'a [(String, Vec<u8>)],
    /// An error here counts only if the record turns out to be a row.
    pub key: Result<Payload<'a>>,
    pub source: Source,
}

/// Whether an image has all of its row's columns.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Whole,
    Changed,
}

impl Record<'_> {
    /// `before` only tells whether the key changed: its other columns may be made up.
    pub fn upsert(&self, after: &Image<'_>, before: Option<&Image<'_>>, extent: Extent) -> Result<Event> {
        if after.members.repeats {
            return Err(BAD_VALUE.error("the row names a column twice"));
        }
        let old = before.and_then(|before| self.key_in(before).ok().flatten());
        let key = match (self.stated_key()?, self.key_in(after)?) {
            (Some(stated), Some(own)) if stated != own && old.as_ref() != Some(&stated) => {
                return Err(BAD_KEY.error(format_args!(
                    "the record's key and its row disagree on {:?}; if only the value has a schema, give the key's \
                     columns their `types`",
                    self.projection.key
                )));
            }
            (stated, own) => own.or(stated).ok_or_else(|| self.keyless())?,
        };
        let kind = self.columns(after, &key, extent)?;
        let (source, event) = (self.source, self.event_time(Some(after), false)?);
        Ok(Event::Changes(match old.filter(|old| *old != key) {
            Some(old) => vec![
                Change { key: old.clone(), source, event, moved: Some(key.clone()), kind: Kind::Delete },
                Change { key, source, event, moved: Some(old), kind },
            ],
            None => {
                let moved = self.header_key("__debezium.oldkey", &key).filter(|old| *old != key);
                vec![Change { key, source, event, moved, kind }]
            }
        }))
    }

    pub fn delete(&self, before: Option<&Image<'_>>) -> Result<Event> {
        let key = match (self.stated_key()?, before) {
            (None, Some(before)) => self.key_in(before)?,
            (stated, _) => stated,
        };
        let key = key.ok_or_else(|| self.keyless())?;
        let moved = self.header_key("__debezium.newkey", &key);
        // From 1.0 to 1.00 is a new key to Debezium but not here, and this half might overtake the other.
        if moved.as_ref() == Some(&key) {
            return Ok(Event::NotARow("same-key"));
        }
        let (source, event) = (self.source, self.event_time(before, true)?);
        Ok(Event::Changes(vec![Change { key, source, event, moved, kind: Kind::Delete }]))
    }

    /// The key that the record's own key states, if it states one.
    pub fn stated_key(&self) -> Result<Option<Key>> {
        let columns = &self.projection.key[..];
        let enveloped = self.projection.format == Format::Debezium;
        match (self.key.as_ref().map_err(Error::clone)?, columns) {
            (Payload::Object(image), _) if image.members.len() > 0 => self.key_from_object(image).map(Some),
            // StringConverter's form of a struct has no quotes or types, so it cannot be read back.
            (Payload::Other(Json::Text(text), _), _) if text.is_empty() || text.starts_with("Struct{") => Ok(None),
            // A bare value does not say which column it is. Envelopes do without it; bare rows need it for deletes.
            (Payload::Other(json, of), [column]) if !enveloped => {
                self.key_of([self.value(column, json, of)?]).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn key_from_object(&self, image: &Image<'_>) -> Result<Key> {
        if image.members.repeats {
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
        // Taking such a key from the row would miss deletes, whose other columns are made up.
        let names: Vec<_> = image.members.iter().take(16).map(|(name, _)| format!("{name:.64}")).collect();
        Err(BAD_KEY.error(format_args!(
            "the projection's key is {:?} but the record's key has {names:?}; correct `key`, or set the connector's \
             message.key.columns",
            self.projection.key
        )))
    }

    /// `None` if the image lacks one of the key's columns.
    fn key_in(&self, image: &Image<'_>) -> Result<Option<Key>> {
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
                "the key {columns:?} holds null, an array or another value that cannot identify a row; {MEND_KEYLESS}"
            ))),
        }
    }

    fn keyless(&self) -> Error {
        let columns = &self.projection.key;
        BAD_KEY.error(format_args!("neither the record's key nor its row has {columns:?}; {MEND_KEYLESS}"))
    }

    /// The other key of a key update. It only helps to find unchanged values, so one that cannot be read is no error:
    /// the record halts later if such a value is needed.
    fn header_key(&self, name: &str, own: &Key) -> Option<Key> {
        let (_, bytes) = self.headers.iter().rfind(|(header, _)| header == name)?;
        let header = wire::unpack_json(Part::Key, Encoding::Json, bytes, &mut Default::default());
        let Ok(Payload::Object(image)) = header else { return None };
        // A header spells decimals as numbers, where a key with no schema has base64.
        let is_text = |value: RawBsonRef<'_>| value.as_str().is_some();
        self.key_in(&image).ok()?.filter(|key| key.values().map(is_text).eq(own.values().map(is_text)))
    }

    /// An image with no schema takes its key columns' types from the record's key, which may have one.
    pub fn type_of<'t>(&'t self, image: &'t Image<'_>, column: &str, place: usize) -> &'t Type {
        match (&image.of, &self.key) {
            (Type::Any, Ok(Payload::Object(key))) => key.of.member(column, 0),
            (Type::Any, Ok(Payload::Other(_, of))) if self.projection.key == [column] => of,
            (of, _) => of.member(column, place),
        }
    }

    fn columns(&self, image: &Image<'_>, key: &Key, extent: Extent) -> Result<Kind> {
        let Projection { key: key_columns, columns: wanted, types, .. } = self.projection;
        let (mut row, mut unavailable) = (RawDocumentBuf::new(), Vec::new());
        let mut keys_found = 0;
        for (place, (column, raw)) in image.members.iter().enumerate() {
            if wanted.as_ref().is_some_and(|wanted| !wanted.iter().any(|name| name == column)) {
                continue;
            }
            let name = column::field_name(column).map_err(|misfit| refusal(column, misfit))?;
            let json = Json::of(raw).map_err(|_| refusal(column, Misfit::Not("valid Unicode")))?;
            let in_key = key_columns.iter().any(|name| name == column);
            if self.placeholder.is(&json) {
                if !in_key && extent == Extent::Whole {
                    unavailable.push(column.to_owned());
                    row.append(name, RawBsonRef::Null);
                }
                continue;
            }
            keys_found += usize::from(in_key);
            match (self.type_of(image, column, place), &json) {
                (Type::Any | Type::Text, Json::Text(text)) if !types.contains_key(column) => row.append(name, &**text),
                (of, _) => row.append(name, self.value(column, &json, of)?),
            }
            column::fits(row.as_bytes()).map_err(|misfit| refusal(column, misfit))?;
        }
        if keys_found < key_columns.len() {
            for (column, value) in key_columns.iter().zip(key.values()) {
                if field(&row, column).is_none() {
                    put(&mut row, column, value);
                }
            }
        }
        let unchanged = if extent == Extent::Whole { Unchanged::Named(unavailable) } else { Unchanged::Absent };
        Ok(Kind::Upsert { columns: row, unchanged })
    }

    pub fn value(&self, column: &str, json: &Json<'_>, of: &Type) -> Result<RawBson> {
        let Some(cast) = self.projection.types.get(column) else {
            return column::convert(json, of, MAX_DEPTH).map_err(|misfit| refusal(column, misfit));
        };
        match column::cast(json, of, cast.target, MAX_DEPTH) {
            Ok(value) => Ok(value),
            Err(_) if cast.or_null => Ok(RawBson::Null),
            Err(Misfit::Not(what)) => Err(CAST_FAILED.error(format_args!(
                "column {column:?} cannot be cast to {cast}: it holds {} that is not {what}",
                json.kind()
            ))),
            Err(misfit) => Err(refusal(column, misfit)),
        }
    }
}

fn refusal(column: &str, misfit: Misfit) -> Error {
    let column: String = column.chars().take(128).collect();
    match misfit {
        Misfit::Not(what) => BAD_VALUE.error(format_args!("column {column:?} is not {what}, as its type requires")),
        Misfit::TooDeep => OVER_LIMIT.error(format_args!("column {column:?} is nested over {MAX_DEPTH} levels deep")),
        Misfit::TooLarge => ROW_TOO_LARGE.error(format_args!("column {column:?} takes the row over 16 MiB")),
        Misfit::NulInName => OVER_LIMIT.error(format_args!("column {column:?} has a NUL in a field's name")),
    }
}
