//! Normalises a record's key: `{"b": 1.0, "a": "x"}` and `{"a":"x","b":1}` become the same bytes. Kafka partitions by
//! the key's bytes, so two spellings could put one row in two partitions.

use base64::prelude::{BASE64_STANDARD, Engine};
use bson::RawBsonRef;
use serde_json::{Map, Value};

use crate::base::value::{Key, fields};

/// The decoded key as compact JSON, with the projection's casts applied and the columns in declared order.
pub fn canonical(columns: &[String], key: &Key) -> Option<String> {
    object(columns.iter().map(String::as_str).zip(key.values()))
}

fn object<'a>(members: impl Iterator<Item = (&'a str, RawBsonRef<'a>)>) -> Option<String> {
    let members = members.map(|(name, value)| Some(format!("{}:{}", Value::from(name), json(value)?)));
    Some(format!("{{{}}}", members.collect::<Option<Vec<_>>>()?.join(",")))
}

fn json(value: RawBsonRef<'_>) -> Option<String> {
    let value: Value = match value {
        RawBsonRef::Null => Value::Null,
        RawBsonRef::Boolean(flag) => flag.into(),
        RawBsonRef::Int32(number) => number.into(),
        RawBsonRef::Int64(number) => number.into(),
        RawBsonRef::Double(number) => number.into(),
        RawBsonRef::Decimal128(number) => return Some(number.to_string()),
        RawBsonRef::String(text) => text.into(),
        RawBsonRef::DateTime(time) => time.try_to_rfc3339_string().ok()?.into(),
        RawBsonRef::Binary(binary) => BASE64_STANDARD.encode(binary.bytes).into(),
        RawBsonRef::Document(document) => return object(fields(document).map(|(name, value)| (name.as_str(), value))),
        RawBsonRef::Array(items) => {
            let items: Option<Vec<_>> = items.into_iter().map(|item| json(item.ok()?)).collect();
            return Some(format!("[{}]", items?.join(",")));
        }
        _ => return None,
    };
    Some(value.to_string())
}

/// The posted key as compact JSON, with sorted names and whole numbers as integers. This is the fallback for casts that
/// cannot read their own output, such as `time` and `bits`.
pub fn compact_json(posted: &str) -> Option<String> {
    let mut members: Map<String, Value> = serde_json::from_str(posted).ok()?;
    members.sort_keys();
    for value in members.values_mut().filter(|value| value.is_f64()) {
        if let Some(whole) = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 2f64.powi(53)) {
            *value = (whole as i64).into();
        }
    }
    Some(Value::Object(members).to_string())
}
