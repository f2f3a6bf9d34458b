//! Values as relaxed Extended JSON.

use bson::Bson;
use serde_json::Value;

/// The last millisecond of the year 9999.
const LAST_ISO_DATE: i64 = 253_402_300_799_999;

/// The library's own conversion prints every later date, PostgreSQL's `infinity` among them, as that one.
pub fn relaxed(value: Bson) -> Value {
    match value {
        Bson::Document(document) => document.into_iter().map(|(name, value)| (name, relaxed(value))).collect(),
        Bson::Array(items) => items.into_iter().map(relaxed).collect(),
        Bson::DateTime(date) if date.timestamp_millis() > LAST_ISO_DATE => value.into_canonical_extjson(),
        _ => value.into_relaxed_extjson(),
    }
}
