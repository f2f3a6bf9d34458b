//! Converts BSON values to relaxed Extended JSON.

use bson::{Bson, RawBsonRef};
use serde_json::Value;

/// The last millisecond of the year 9999.
const LAST_ISO_DATE: i64 = 253_402_300_799_999;

/// `relaxed`, for a value in a stored document.
pub fn json(value: RawBsonRef<'_>) -> Value {
    relaxed(Bson::try_from(value).unwrap_or_default())
}

/// Prints a date after the year 9999, such as PostgreSQL's `infinity`, as milliseconds. The bson crate's own conversion
/// would print `LAST_ISO_DATE` instead.
pub fn relaxed(value: Bson) -> Value {
    match value {
        Bson::Document(document) => document.into_iter().map(|(name, value)| (name, relaxed(value))).collect(),
        Bson::Array(items) => items.into_iter().map(relaxed).collect(),
        Bson::DateTime(date) if date.timestamp_millis() > LAST_ISO_DATE => value.into_canonical_extjson(),
        _ => value.into_relaxed_extjson(),
    }
}
