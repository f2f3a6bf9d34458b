//! Stored values as the plain JSON that Fast Data's consumers expect.

use base64::prelude::{BASE64_STANDARD, Engine};
use bson::{Bson, DateTime, RawBsonRef};
use serde_json::Value;

use crate::base::value::{fields, relaxed};

/// An ISO 8601 string or, beyond the year 9999, a number of milliseconds.
pub fn time(time: DateTime) -> Value {
    let millis = time.timestamp_millis();
    jiff::Timestamp::from_millisecond(millis).map_or(millis.into(), |time| format!("{time:.3}").into())
}

/// Types that JSON lacks become text. So does a decimal, which most parsers would round.
pub fn plain(value: RawBsonRef<'_>) -> Value {
    match value {
        RawBsonRef::Document(document) => fields(document).map(|(name, value)| (name.as_str(), plain(value))).collect(),
        RawBsonRef::Array(items) => items.into_iter().flatten().map(plain).collect(),
        RawBsonRef::DateTime(at) => time(at),
        RawBsonRef::Decimal128(number) => number.to_string().into(),
        RawBsonRef::Double(number) if !number.is_finite() => number.to_string().into(),
        RawBsonRef::ObjectId(id) => id.to_hex().into(),
        RawBsonRef::Binary(binary) => BASE64_STANDARD.encode(binary.bytes).into(),
        other => relaxed(Bson::try_from(other).unwrap_or_default()),
    }
}
