//! Converts BSON values to CEL values and back.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use bigdecimal::BigDecimal;
use bson::raw::CStr;
use bson::spec::BinarySubtype;
use bson::{Binary, RawBson, RawBsonRef, RawDocumentBuf};
use cel::Value;
use cel::objects::{Key, Opaque, OptionalValue};
use itertools::Itertools;

use super::budget::{Budget, HEAP_BYTES, SLOT_BYTES, map_bytes};
use super::numbers;
use super::time::Infinite;
use crate::base::value::{Typed, fields};

/// The milliseconds that fit in a CEL timestamp, with room for any time zone: about 250,000 years either side of 1970.
const TIMES: std::ops::RangeInclusive<i64> = -7_900_000_000_000_000..=7_900_000_000_000_000;

#[derive(Debug, PartialEq, Eq)]
pub struct Decimal(pub BigDecimal);

/// A BSON value that CEL has no type for, such as an ObjectId. It can be compared and passed on. Enums, times and
/// decimals too long for Decimal128 are also held this way, until `plain` converts them.
#[derive(Debug, PartialEq)]
pub struct OpaqueBson(pub RawBson);

impl Eq for OpaqueBson {}

impl Opaque for Decimal {
    fn runtime_type_name(&self) -> &str {
        "decimal"
    }
}

impl Opaque for OpaqueBson {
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
    match if opaque::<OpaqueBson>(value).is_some() { plain(value) } else { value.clone() } {
        Value::Opaque(opaque) => opaque.runtime_type_name().to_owned(),
        other => other.type_of().to_string(),
    }
}

/// The value inside an optional, or null if the optional is empty. Any other value is returned unchanged.
pub fn unwrapped(value: &Value) -> &Value {
    opaque::<OptionalValue>(value).map_or(value, |optional| optional.value().unwrap_or(&Value::Null))
}

/// Converts enums and times to text, and decimals too long for Decimal128 to `Decimal`, at every depth.
pub fn plain(value: &Value) -> Value {
    fn is_plain(value: &Value) -> bool {
        match value {
            Value::List(items) => items.iter().all(is_plain),
            Value::Map(map) => map.map.values().all(is_plain),
            _ => !matches!(value, Value::Opaque(_)),
        }
    }
    let typed = opaque(value).and_then(|OpaqueBson(stored)| Typed::of(stored.as_raw_bson_ref()));
    match (value, typed, opaque(value).and_then(OptionalValue::value)) {
        _ if is_plain(value) => value.clone(),
        (Value::List(items), ..) => Value::List(Arc::new(items.iter().map(plain).collect())),
        (Value::Map(map), ..) => {
            map.map.iter().map(|(key, value)| (key.clone(), plain(value))).collect::<HashMap<_, _>>().into()
        }
        (_, Some(Typed::Time(text) | Typed::Enum { label: text, .. }), _) => text.into(),
        (_, Some(Typed::Decimal(text)), _) => decimal(text),
        (.., Some(held)) => Value::Opaque(Arc::new(OptionalValue::of(plain(held)))),
        _ => value.clone(),
    }
}

/// NaN and the infinities become doubles.
fn decimal(text: &str) -> Value {
    text.parse().map_or_else(|_| Value::Float(text.parse().unwrap_or(f64::NAN)), |exact| Decimal(exact).into())
}

fn timestamp(millis: i64, nanos: i32) -> Option<Value> {
    let time = chrono::DateTime::from_timestamp_millis(millis).filter(|_| TIMES.contains(&millis))?;
    Some(Value::Timestamp((time + chrono::TimeDelta::nanoseconds(nanos.into())).fixed_offset()))
}

/// Converts an expression's inputs, and pays for their memory as it goes.
pub fn inputs<'a>(values: impl Iterator<Item = RawBsonRef<'a>>, budget: &mut Budget) -> Result<Vec<Value>, String> {
    let mut names = HashMap::new();
    values.map(|value| input(value, &mut names, budget)).collect()
}

/// The objects in a list mostly have the same field names, so they share them through `names`.
fn input<'a>(value: RawBsonRef<'a>, names: &mut HashMap<&'a str, Key>, budget: &mut Budget) -> Result<Value, String> {
    match value {
        RawBsonRef::Array(items) => {
            let count = items.iter_elements().count();
            budget.hold(HEAP_BYTES + count * SLOT_BYTES)?;
            let mut list = Vec::with_capacity(count);
            for item in items.into_iter().flatten() {
                list.push(input(item, names, budget)?);
            }
            Ok(Value::List(Arc::new(list)))
        }
        RawBsonRef::Document(document) => {
            let count = document.iter_elements().count();
            budget.hold(map_bytes(count))?;
            let mut map = HashMap::with_capacity(count);
            for (name, value) in fields(document).map(|(name, value)| (name.as_str(), value)) {
                let key = match names.entry(name) {
                    Entry::Occupied(known) => known.get().clone(),
                    Entry::Vacant(new) => {
                        budget.hold(2 * HEAP_BYTES + name.len())?;
                        new.insert(name.into()).clone()
                    }
                };
                map.insert(key, input(value, names, budget)?);
            }
            Ok(map.into())
        }
        _ => {
            let value = scalar(value);
            budget.hold_new(&value).map(|()| value)
        }
    }
}

/// Converts a value that is neither an array nor an object.
pub fn scalar(value: RawBsonRef<'_>) -> Value {
    let as_it_is = || Value::Opaque(Arc::new(OpaqueBson(value.into())));
    match value {
        RawBsonRef::Null => Value::Null,
        RawBsonRef::Boolean(flag) => Value::Bool(flag),
        RawBsonRef::Int32(number) => Value::Int(number.into()),
        RawBsonRef::Int64(number) => Value::Int(number),
        RawBsonRef::Double(number) => Value::Float(number),
        RawBsonRef::Decimal128(number) => decimal(&number.to_string()),
        RawBsonRef::String(text) => text.into(),
        RawBsonRef::Binary(binary) if binary.subtype == BinarySubtype::Generic => {
            Value::Bytes(Arc::new(binary.bytes.to_vec()))
        }
        RawBsonRef::DateTime(time) => timestamp(time.timestamp_millis(), 0).unwrap_or_else(as_it_is),
        _ => match Typed::of(value) {
            Some(Typed::Instant { millis, nanos }) => timestamp(millis, nanos).unwrap_or_else(as_it_is),
            _ => as_it_is(),
        },
    }
}

pub fn to_bson(value: &Value) -> Result<RawBson, String> {
    Ok(match value {
        Value::Null => RawBson::Null,
        Value::Bool(flag) => RawBson::Boolean(*flag),
        Value::Int(number) => RawBson::Int64(*number),
        Value::UInt(number) => {
            i64::try_from(*number).map(RawBson::Int64).or_else(|_| numbers::stored((*number).into()))?
        }
        Value::Float(number) => RawBson::Double(*number),
        Value::String(text) => RawBson::String(text.to_string()),
        Value::Bytes(bytes) => RawBson::Binary(Binary { subtype: BinarySubtype::Generic, bytes: bytes.to_vec() }),
        Value::Timestamp(time) => {
            Typed::instant(time.timestamp_millis(), (time.timestamp_subsec_nanos() % 1_000_000) as i32)
        }
        Value::Duration(duration) => RawBson::Int64(duration.num_milliseconds()),
        Value::List(items) => RawBson::Array(items.iter().map(to_bson).collect::<Result<_, _>>()?),
        Value::Map(map) => {
            let mut document = RawDocumentBuf::new();
            for (key, value) in map.map.iter().sorted_by_key(|(key, _)| *key) {
                let key = key.to_string();
                document.append(<&CStr>::try_from(key.as_str()).map_err(|_| "a map's key holds NUL")?, to_bson(value)?);
            }
            RawBson::Document(document)
        }
        _ => match (opaque(value), opaque(value), opaque::<OptionalValue>(value)) {
            (Some(Decimal(number)), ..) => numbers::stored(number.clone())?,
            (_, Some(OpaqueBson(stored)), _) => stored.clone(),
            (.., Some(optional)) => optional.value().map_or(Ok(RawBson::Null), to_bson)?,
            _ => {
                let endless = opaque(value).map(Infinite::length);
                RawBson::Double(endless.ok_or_else(|| format!("a {} cannot be stored", kind(value)))?)
            }
        },
    })
}
