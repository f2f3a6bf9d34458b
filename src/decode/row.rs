//! Makes `Change`s from a record's key and row images, in the same way for every format. The files in `format` call it.
//!
//! An upsert's key always equals its row's key columns, and a delete of that row gives the same key.

use std::cell::RefCell;

use super::image::Extent;
use super::placeholder::Placeholder;
use super::wire::{Image, Payload};
use super::{Change, Event, Kind, Operation, Shape, Source};
use crate::base::error::{BAD_KEY, BAD_VALUE, Result};
use crate::pipeline::Projection;

/// Debezium sends a key update as a delete and a create. These headers give each half the other's key.
pub const OLD_KEY: &str = "__debezium.oldkey";
pub const NEW_KEY: &str = "__debezium.newkey";

/// Everything needed to decode one record, except its value. `key`, `image`, `identity` and `event_time` add methods.
pub struct Record<'a> {
    pub projection: &'a Projection,
    pub placeholder: &'a Placeholder,
    pub headers: &'a [(String, Vec<u8>)],
    /// An unreadable key is an error only if the record turns out to be a row change.
    pub key: Result<Payload<'a>>,
    pub source: Source,
    /// Debezium's `source.connector`, as JSON text.
    pub connector: Option<&'a str>,
    /// Filled in when a row's columns are read.
    pub shape: &'a RefCell<Shape>,
}

impl Record<'_> {
    /// The change that sets a row, preceded by a delete if `before` has another key. The row takes no values from
    /// `before`, because its non-key columns may be made up.
    pub fn upsert(&self, after: &Image<'_>, before: Option<&Image<'_>>, extent: Extent) -> Result<Event> {
        let renamed = [Some(after), before].map(|image| image?.renamed(self.projection));
        let (after, before) = (renamed[0].as_ref().unwrap_or(after), renamed[1].as_ref().or(before));
        if after.members.has_duplicates {
            return Err(BAD_VALUE.error("the row names a column twice"));
        }
        let old = before.and_then(|before| self.key_in(before).ok().flatten());
        let key = match (self.record_key()?, self.key_in(after)?) {
            (Some(stated), Some(own)) if stated != own && old.as_ref() != Some(&stated) => {
                return Err(BAD_KEY.error(format_args!(
                    "the record's key and its row disagree on {:?}; if only the value has a schema, give the key's \
                     columns their `types`",
                    self.projection.key
                )));
            }
            (stated, own) => own.or(stated).ok_or_else(|| self.no_key_error())?,
        };
        let kind = self.columns(after, &key, extent)?;
        let event = self.event_time(Some(after), false)?;
        let before = before.map(|before| self.before(before, Some(after)));
        let mut change = self.change(key.clone(), event, kind);
        Ok(Event::Changes(match old.filter(|old| *old != key) {
            Some(old) => {
                let before = before.map(|before| before.whole(&change.kind));
                let delete = Change { moved: Some(key), before, ..self.change(old.clone(), event, Kind::Delete) };
                (change.moved, change.operation) = (Some(old), Some(Operation::Create));
                vec![delete, change]
            }
            None => {
                change.moved = self.other_key(OLD_KEY, &key);
                if change.moved.take_if(|old| *old == key && self.is_respelled(OLD_KEY)).is_some() {
                    change.operation = Some(Operation::Update);
                }
                vec![Change { before, ..change }]
            }
        }))
    }

    pub fn delete(&self, before: Option<&Image<'_>>) -> Result<Event> {
        let renamed = before.and_then(|before| before.renamed(self.projection));
        let before = renamed.as_ref().or(before);
        let key = match (self.record_key()?, before) {
            (None, Some(before)) => self.key_in(before)?,
            (stated, _) => stated,
        };
        let key = key.ok_or_else(|| self.no_key_error())?;
        let moved = self.other_key(NEW_KEY, &key);
        // 1.0 and 1.00 are two keys to Debezium but one here. Ignore the delete, which might arrive after the create.
        if moved.as_ref() == Some(&key) && self.is_respelled(NEW_KEY) {
            return Ok(Event::NotARow("same-key"));
        }
        let (event, before) = (self.event_time(before, true)?, before.map(|before| self.before(before, None)));
        Ok(Event::Changes(vec![Change { moved, before, ..self.change(key, event, Kind::Delete) }]))
    }
}
