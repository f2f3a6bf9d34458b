//! What kind of record a value is, a file for each format. A record is passed over only when it is positively known
//! not to be a row.

mod debezium;
mod flat;
mod golden_gate;
mod mongodb;

use super::Event;
use super::row::Record;
use super::wire::{Image, Json, Object, Payload};
use crate::error::{BAD_VALUE, Error, Result, UNKNOWN_SHAPE};
use crate::pipeline::spec::Format;

/// `origin` is the `source` member of Debezium's envelope.
pub fn read(record: &Record<'_>, value: Payload<'_>, origin: &Object<'_>) -> Result<Event> {
    let format = record.projection.format;
    let value = match value {
        Payload::Object(value) if value.members.repeats => return Err(BAD_VALUE.error("the value names a field twice")),
        Payload::Object(value) => value,
        Payload::Other(json, _) => {
            return Err(UNKNOWN_SHAPE.error(format_args!("the value is {}, not an object", json.kind())));
        }
        // In these formats a tombstone only repeats the delete before it, which named the row and had the time.
        Payload::Nothing
            if matches!(format, Format::Debezium | Format::GoldenGate)
                && (record.projection.event_time.is_some() || record.stated_key()?.is_none()) =>
        {
            return Ok(Event::NotARow("tombstone"));
        }
        Payload::Nothing => return record.delete(None),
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

fn no_row(operation: &str) -> Error {
    UNKNOWN_SHAPE.error(format_args!("the operation {operation:?} has no row in `after`"))
}

fn unknown_operation(operation: &str) -> Error {
    UNKNOWN_SHAPE.error(format_args!("the operation {:?} is unknown", format!("{operation:.16}")))
}

/// The format of an envelope, judged by its fields alone.
fn envelope_format(value: &Object<'_>) -> Option<&'static str> {
    let images = value.has("before") || value.has("after");
    let formats = [("op", "debezium"), ("op_type", "golden-gate")];
    formats.into_iter().find(|(operation, _)| images && value.text(operation).is_some()).map(|(_, format)| format)
}

fn wrong_format(value: &Object<'_>, problem: &str) -> Error {
    let advice = match envelope_format(value) {
        Some(format) => format!("it looks like `format: {format}`"),
        None if value.has("__deleted") => "it looks like `format: debezium-flat`".to_owned(),
        None => "if it is a bare row, set `format: debezium-flat` or `format: basic`".to_owned(),
    };
    UNKNOWN_SHAPE.error(format_args!("the value {problem}; {advice}"))
}
