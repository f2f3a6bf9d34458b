//! Reads the formats whose value is the row itself: `basic`, `db2`, and Debezium after ExtractNewRecordState.

use super::{debezium, envelope, extent, wrong_format};
use crate::base::error::{Result, UNKNOWN_SHAPE};
use crate::decode::Event;
use crate::decode::row::Record;
use crate::decode::wire::{Image, Json};
use crate::pipeline::spec::{Format, OnEnvelope};

pub fn read(record: &Record<'_>, row: Image<'_>) -> Result<Event> {
    let is_text = |bare: &&str| row.members.text(&record.projection.key[0]).is_some_and(|own| own == *bare);
    match record.unquoted_key().filter(is_text) {
        Some(bare) => read_row(&record.with_text_key(bare), row),
        None => read_row(record, row),
    }
}

/// A tombstone has no row to say whether the bare key 4711 is a number or text, so it deletes both 4711 and "4711".
pub fn tombstone(record: &Record<'_>) -> Result<Event> {
    let mut event = record.delete(None)?;
    if let (Event::Changes(changes), Some(bare)) = (&mut event, record.unquoted_key())
        && let Ok(Event::Changes(as_text)) = record.with_text_key(bare).delete(None)
        && as_text != *changes
    {
        changes.extend(as_text);
    }
    Ok(event)
}

fn read_row(record: &Record<'_>, mut row: Image<'_>) -> Result<Event> {
    let members = &row.members;
    // A row may have any columns, so only a value without the key columns can be a heartbeat or the like. The exception
    // is a transaction marker, which has an `id`.
    let keyed = record.projection.key.iter().all(|column| members.has(column));
    if (!keyed || debezium::is_transaction_marker(members))
        && let Some(event) = debezium::not_a_row(members)
    {
        return Ok(event);
    }
    if record.projection.on_envelope == OnEnvelope::Halt
        && let Some(error) = envelope::foreign(record, members)
    {
        return Err(error);
    }
    envelope::reject_wrapped_values(record, &row)?;
    let flagged = match members.get("__deleted") {
        None | Some(Json::Null) => Some(false),
        Some(Json::Bool(flag)) => Some(flag),
        Some(Json::Text(text)) => text.to_ascii_lowercase().parse().ok(),
        Some(_) => None,
    };
    if record.projection.format != Format::DebeziumFlat {
        // Storing this record would bring a deleted row back.
        if flagged == Some(true) {
            return Err(wrong_format(record, members, "is marked as deleted"));
        }
        return record.upsert(&row, None, extent(record, None));
    }
    let flagged = flagged.ok_or_else(|| UNKNOWN_SHAPE.error("`__deleted` is neither true nor false"))?;
    match members.text("__op").as_deref() {
        Some("t") => Ok(Event::Truncate { source: record.source }),
        operation if flagged || operation == Some("d") => record.delete(Some(&row)),
        operation => {
            row.members.retain(|name| name != "__deleted");
            record.upsert(&row, None, extent(record, operation))
        }
    }
}
