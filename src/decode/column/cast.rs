//! Applies the casts in a projection's `types`. If the record has a schema, the schema says what the value is, and the
//! cast only what it becomes. For example, `decimal(2)` does not misread a decimal whose schema has the scale 4.

use bson::RawBson;

use super::{Mismatch, Result, array, binary, branch, convert, number, structured, temporal};
use crate::base::value::{Typed, shown};
use crate::decode::wire::{Json, Type};
use crate::pipeline::spec::Target;

pub fn cast(json: &Json<'_>, of: &Type, target: Target, depth: usize) -> Result {
    let temporal = matches!(of, Type::Date | Type::Timestamp(_) | Type::IsoTimestamp);
    match (of, json, target) {
        (_, Json::Null, _) => Ok(RawBson::Null),
        (Type::Union(branches), ..) => {
            let (value, of) = branch(json, branches)?;
            cast(&value, of, target, depth)
        }
        (Type::Structured, _, Target::Json) => convert(json, &Type::Any, depth),
        (Type::Structured, ..)
        | (Type::Any, Json::Object(_), Target::Date | Target::Timestamp(_) | Target::Time(_)) => {
            structured::read(json, |plain, of| cast(plain, of, target, depth))
        }
        (Type::Decimal(_) | Type::VariableDecimal, _, Target::Decimal(_)) => convert(json, of, depth),
        (Type::Decimal(scale), ..) => plain(&Json::Number(&number::decimal_text(json, Some(*scale))?), target, depth),
        (Type::VariableDecimal, ..) => plain(&Json::Number(&number::decimal_text(json, None)?), target, depth),
        (_, _, Target::Date | Target::Timestamp(_)) if temporal => convert(json, of, depth),
        (Type::Time(_), _, Target::Time(_) | Target::String) => convert(json, of, depth),
        (Type::Date | Type::Timestamp(_), _, Target::String)
        | (Type::Extended, Json::Object(_), _)
        | (Type::Bits, _, Target::Int | Target::Long | Target::Decimal(_) | Target::String) => {
            recast(convert(json, of, depth)?, json, target, depth)
        }
        (Type::Json, _, Target::Json) | (_, Json::Array(_) | Json::Object(_), Target::Json) => convert(json, of, depth),
        (_, Json::Array(raw), _) if target != Target::String => {
            let of = if let Type::Array(items) = of { items } else { of };
            array(raw, depth, |item, depth| cast(item, of, target, depth))
        }
        _ => plain(json, target, depth),
    }
}

/// A timestamp as text, if it has digits below the millisecond. Dropping them could make two keys equal.
pub fn precise_timestamp_text(json: &Json<'_>, of: &Type) -> Option<String> {
    let value = matches!(of, Type::Timestamp(_) | Type::Structured).then(|| convert(json, of, 1).ok())??;
    let Typed::Instant { millis, nanos } = Typed::of(value.as_raw_bson_ref())? else { return None };
    let nanoseconds = i128::from(millis) * 1_000_000 + i128::from(nanos);
    Some(jiff::Timestamp::from_nanosecond(nanoseconds).ok()?.to_string())
}

/// Casts a value that its schema has already given a BSON type.
fn recast(value: RawBson, json: &Json<'_>, target: Target, depth: usize) -> Result {
    let value = RawBson::from(shown(value.as_raw_bson_ref()));
    let number = |digits: String| plain(&Json::Number(&digits), target, depth);
    match (&value, target) {
        (_, Target::Json) | (RawBson::Binary(_), Target::Binary) => Ok(value),
        (RawBson::DateTime(_), Target::Date | Target::Timestamp(_)) => Ok(value),
        (RawBson::DateTime(date), Target::String) => {
            date.try_to_rfc3339_string().map(RawBson::String).map_err(|_| Mismatch::Not("within the years 0 to 9999"))
        }
        (RawBson::DateTime(date), _) => number(date.timestamp_millis().to_string()),
        (RawBson::ObjectId(id), Target::String) => Ok(RawBson::String(id.to_hex())),
        (RawBson::Int32(whole), _) => number(whole.to_string()),
        (RawBson::Int64(whole), _) => number(whole.to_string()),
        (RawBson::Double(double), _) => number(double.to_string()),
        (RawBson::Decimal128(decimal), _) => number(decimal.to_string()),
        _ => plain(json, target, depth),
    }
}

fn plain(json: &Json<'_>, target: Target, depth: usize) -> Result {
    let whole = |what| number::whole(json).ok_or(Mismatch::Not(what));
    match (target, json) {
        (Target::String, Json::Text(text)) => Ok(RawBson::String(text.to_string())),
        (Target::String, Json::Number(raw) | Json::Array(raw) | Json::Object(raw)) => Ok(RawBson::from(*raw)),
        (Target::String, Json::Bool(flag)) => Ok(RawBson::String(flag.to_string())),
        (Target::String, Json::Null) => Ok(RawBson::Null),
        (Target::Char, Json::Text(text)) => Ok(text.trim_end_matches(' ').into()),
        (Target::Char, _) => Err(Mismatch::Not("text")),
        (Target::Int, _) => {
            let what = "a whole number of 32 bits";
            whole(what)?.try_into().map(RawBson::Int32).map_err(|_| Mismatch::Not(what))
        }
        (Target::Long, _) => whole("a whole number of 64 bits").map(RawBson::Int64),
        (Target::Double, _) => number::double(json),
        (Target::Decimal(scale), _) => number::decimal(json, scale.map(i32::from)),
        (Target::Bool, _) => boolean(json).map(RawBson::Boolean).ok_or(Mismatch::Not("true, false, 1 or 0")),
        (Target::Date, Json::Text(text)) => temporal::iso(text),
        (Target::Date, _) => temporal::date(whole("a date")?),
        (Target::Timestamp(unit), Json::Text(text)) if unit.is_none() || json.integer().is_none() => {
            temporal::iso(text)
        }
        (Target::Timestamp(Some(unit)), _) => temporal::timestamp(whole("a whole number")?, unit),
        (Target::Timestamp(None), _) => Err(Mismatch::Not("text; a number needs timestamp(UNIT)")),
        (Target::Time(unit), _) => Ok(RawBson::String(temporal::time(whole("a whole number")?, unit))),
        (Target::Json, Json::Text(text)) => convert(&Json::parse(text)?, &Type::Any, depth),
        (Target::Json, _) => convert(json, &Type::Any, depth),
        (Target::Binary, _) => binary(json),
        (Target::Bits, _) => number::bits(json),
    }
}

fn boolean(json: &Json<'_>) -> Option<bool> {
    match json {
        Json::Bool(flag) => Some(*flag),
        Json::Text(text) if json.integer().is_none() => text.trim_ascii().to_ascii_lowercase().parse().ok(),
        _ => number::whole(json).filter(|number| matches!(number, 0 | 1)).map(|number| number == 1),
    }
}
