//! Reads a record's value according to the projection's `format`: finds the operation and the row images, for `row`.
//! Read `debezium` first. `mongodb`, `golden_gate` and `flat` are the other formats; `envelope` rejects foreign ones.
//!
//! A record is ignored only if it is known not to be a row, as a heartbeat is. Anything unrecognised is an error.

mod debezium;
mod envelope;
mod flat;
mod golden_gate;
mod mongodb;

use super::Event;
use super::image::Extent;
use super::row::{OLD_KEY, Record};
use super::wire::{Image, Json, Object, Payload};
use crate::base::error::{BAD_VALUE, Error, Result, UNKNOWN_SHAPE};
use crate::pipeline::spec::{Format, Updates};

/// `origin` is the `source` member of Debezium's envelope.
pub fn read(record: &Record<'_>, value: Payload<'_>, origin: &Object<'_>) -> Result<Event> {
    match mongodb::id_in_key(record, &value, origin) {
        Some(id) => read_keyed(&record.with_key(mongodb::key(&id)), value, origin),
        None => read_keyed(record, value, origin),
    }
}

fn read_keyed(record: &Record<'_>, value: Payload<'_>, origin: &Object<'_>) -> Result<Event> {
    let format = record.projection.format;
    let value = match value {
        Payload::Object(value) if value.members.has_duplicates => {
            return Err(BAD_VALUE.error("the value names a field twice"));
        }
        Payload::Object(value) => value,
        Payload::Other(json, _) => {
            return Err(UNKNOWN_SHAPE.error(format_args!("the value is {}, not an object", json.kind())));
        }
        // In these formats a tombstone only follows a delete, which had the key and the event time. So ignore the
        // tombstone if it has no usable key, or if the projection needs an event time.
        Payload::Nothing
            if matches!(format, Format::Debezium | Format::GoldenGate)
                && (record.projection.event_time.is_some() || record.record_key()?.is_none()) =>
        {
            return Ok(Event::NotARow("tombstone"));
        }
        Payload::Nothing => return flat::tombstone(record),
    };
    match format {
        Format::Debezium => debezium::read(record, &value, origin),
        Format::GoldenGate => golden_gate::read(record, &value),
        Format::DebeziumFlat | Format::Basic | Format::Db2 => flat::read(record, value),
    }
}

/// An envelope's `before` or `after`.
fn image<'a>(envelope: &Image<'a>, name: &str) -> Result<Option<Image<'a>>> {
    match envelope.members.raw(name).map(Json::of) {
        None | Some(Ok(Json::Null)) => Ok(None),
        Some(Ok(Json::Object(raw))) => {
            let members = Object::parse(raw).map_err(|error| BAD_VALUE.error(format_args!("`{name}`: {error}")))?;
            Ok(Some(Image { members, of: envelope.of.member(name, 0).clone() }))
        }
        Some(_) => Err(UNKNOWN_SHAPE.error(format_args!("`{name}` is not an object"))),
    }
}

/// How much of its row a record carries, going by Debezium's letter for the operation, if it has one.
fn extent(record: &Record<'_>, operation: Option<&str>) -> Extent {
    // A key update's new row is sent as a create.
    let is_moved = || record.headers.iter().any(|(name, _)| name == OLD_KEY);
    match (operation, record.projection.updates) {
        (Some("c" | "r"), _) if !is_moved() => Extent::Inserted,
        (_, Updates::Whole) => Extent::Whole,
        (_, Updates::Partial) if operation == Some("u") || is_moved() => Extent::Changed,
        (_, Updates::Partial) => Extent::ChangedOrInserted,
    }
}

fn no_row(operation: &str) -> Error {
    UNKNOWN_SHAPE.error(format_args!("the operation {operation:?} has no row in `after`"))
}

fn unknown_operation(operation: &str) -> Error {
    UNKNOWN_SHAPE.error(format_args!("the operation {:?} is unknown", format!("{operation:.16}")))
}

fn wrong_format(record: &Record<'_>, value: &Object<'_>, problem: &str) -> Error {
    envelope::foreign(record, value).unwrap_or_else(|| {
        let is_envelope = |operation| value.text(operation).is_some() && (value.has("before") || value.has("after"));
        let advice = match value.has("__deleted") {
            true => "it looks like `format: debezium-flat`",
            false if is_envelope("op") => "it looks like `format: debezium`",
            false if is_envelope("op_type") => "it looks like `format: golden-gate`",
            false => "if it is a bare row, set `format: debezium-flat` or `format: basic`",
        };
        UNKNOWN_SHAPE.error(format_args!("the value {problem}; {advice}"))
    })
}
