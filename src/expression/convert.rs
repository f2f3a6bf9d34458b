//! BSON values as CEL's, and back.

use std::collections::HashMap;
use std::sync::Arc;

use bigdecimal::BigDecimal;
use bson::raw::CStr;
use bson::spec::BinarySubtype;
use bson::{Binary, DateTime, RawBson, RawBsonRef, RawDocumentBuf};
use cel::Value;
use cel::objects::{Opaque, OptionalValue};

use super::numbers;
use crate::value::fields;

/// The years 1 to 9999, in milliseconds since 1970.
const CEL_TIMES: std::ops::RangeInclusive<i64> = -62_135_596_800_000..=253_402_300_799_999;

#[derive(Debug, PartialEq, Eq)]
pub struct Decimal(pub BigDecimal);

/// A value that CEL has no type for. It can be compared and passed on.
#[derive(Debug, PartialEq)]
pub struct Stored(pub RawBson);

impl Eq for Stored {}

impl Opaque for Decimal {
    fn runtime_type_name(&self) -> &str {
        "decimal"
    }
}

impl Opaque for Stored {
    fn runtime_type_name(&self) -> &str {
        "bson"
    }
}

impl From<Decimal> for Value {
    fn from(decimal: Decimal) -> Self {
        Self::Opaque(Arc::new(decimal))
    }
}

pub fn opaque<T: Opaque>(value: &Value) -> Option<&T> {
    if let Value::Opaque(opaque) = value { opaque.downcast_ref() } else { None }
}

/// The name of a value's type.
pub fn kind(value: &Value) -> String {
    if let Value::Opaque(opaque) = value { opaque.runtime_type_name().to_owned() } else { value.type_of().to_string() }
}

pub fn to_cel(value: RawBsonRef<'_>) -> Value {
    let as_it_is = || Value::Opaque(Arc::new(Stored(value.into())));
    match value {
        RawBsonRef::Null => Value::Null,
        RawBsonRef::Boolean(flag) => Value::Bool(flag),
        RawBsonRef::Int32(number) => Value::Int(number.into()),
        RawBsonRef::Int64(number) => Value::Int(number),
        RawBsonRef::Double(number) => Value::Float(number),
        RawBsonRef::Decimal128(number) => {
            let text = number.to_string();
            text.parse().map_or_else(|_| Value::Float(text.parse().unwrap_or(f64::NAN)), |exact| Decimal(exact).into())
        }
        RawBsonRef::String(text) => text.into(),
        RawBsonRef::Binary(binary) if binary.subtype == BinarySubtype::Generic => {
            Value::Bytes(Arc::new(binary.bytes.to_vec()))
        }
        RawBsonRef::DateTime(time) if CEL_TIMES.contains(&time.timestamp_millis()) => {
            let time = chrono::DateTime::from_timestamp_millis(time.timestamp_millis());
            time.map_or_else(as_it_is, |time| Value::Timestamp(time.fixed_offset()))
        }
        RawBsonRef::Array(items) => Value::List(Arc::new(items.into_iter().flatten().map(to_cel).collect())),
        RawBsonRef::Document(document) => {
            fields(document).map(|(name, value)| (name.as_str(), to_cel(value))).collect::<HashMap<_, _>>().into()
        }
        _ => as_it_is(),
    }
}

pub fn to_bson(value: &Value) -> Result<RawBson, String> {
    Ok(match value {
        Value::Null => RawBson::Null,
        Value::Bool(flag) => RawBson::Boolean(*flag),
        Value::Int(number) => RawBson::Int64(*number),
        Value::UInt(number) => {
            i64::try_from(*number).map(RawBson::Int64).or_else(|_| numbers::stored(&(*number).into()))?
        }
        Value::Float(number) => RawBson::Double(*number),
        Value::String(text) => RawBson::String(text.to_string()),
        Value::Bytes(bytes) => RawBson::Binary(Binary { subtype: BinarySubtype::Generic, bytes: bytes.to_vec() }),
        Value::Timestamp(time) => RawBson::DateTime(DateTime::from_millis(time.timestamp_millis())),
        Value::Duration(duration) => RawBson::Int64(duration.num_milliseconds()),
        Value::List(items) => RawBson::Array(items.iter().map(to_bson).collect::<Result<_, _>>()?),
        Value::Map(map) => {
            let mut entries: Vec<_> = map.map.iter().collect();
            entries.sort_by_key(|(key, _)| *key);
            let mut document = RawDocumentBuf::new();
            for (key, value) in entries {
                let key = key.to_string();
                document.append(<&CStr>::try_from(key.as_str()).map_err(|_| "a map's key holds NUL")?, to_bson(value)?);
            }
            RawBson::Document(document)
        }
        _ => match (opaque(value), opaque(value), opaque::<OptionalValue>(value)) {
            (Some(Decimal(number)), ..) => numbers::stored(&numbers::rounded(number.clone()))?,
            (_, Some(Stored(stored)), _) => stored.clone(),
            (.., Some(optional)) => optional.value().map_or(Ok(RawBson::Null), to_bson)?,
            _ => return Err(format!("a {} cannot be stored", kind(value))),
        },
    })
}
