//! Arithmetic on timestamps and durations. CEL's own stops at the year 9999 and at durations of 292 years, but tables
//! say "no end" with 9999-12-31 or with PostgreSQL's `infinity`, which is stored as the latest BSON date.

use std::sync::Arc;

use bson::{DateTime, RawBson};
use cel::Value;
use cel::common::ast::operators as op;
use cel::objects::Opaque;
use chrono::TimeDelta;

use super::convert::{self, OpaqueBson};
use crate::base::value::Typed;

const NANOS_PER_MILLI: i128 = 1_000_000;

/// An infinite duration, such as the time from a date to `infinity`. The field is the sign, 1 or -1.
#[derive(Debug, PartialEq, Eq)]
pub struct Infinite(i8);

impl Opaque for Infinite {
    fn runtime_type_name(&self) -> &str {
        "google.protobuf.Duration"
    }
}

impl Infinite {
    /// Positive or negative infinity, which is the length in any unit.
    pub fn length(&self) -> f64 {
        f64::from(self.0) * f64::INFINITY
    }
}

/// A duration, or a date's distance from 1970.
#[derive(Clone, Copy)]
enum Span {
    Nanos(i128),
    Infinite(i8),
}

fn date(value: &Value) -> Option<Span> {
    let (millis, rest) = match (value, convert::opaque(value)) {
        (Value::Timestamp(time), _) => (time.timestamp_millis(), time.timestamp_subsec_nanos() % 1_000_000),
        (_, Some(OpaqueBson(RawBson::DateTime(time)))) => (time.timestamp_millis(), 0),
        _ => return None,
    };
    Some(match millis {
        i64::MAX => Span::Infinite(1),
        i64::MIN => Span::Infinite(-1),
        _ => Span::Nanos(i128::from(millis) * NANOS_PER_MILLI + i128::from(rest)),
    })
}

fn duration(value: &Value) -> Option<Span> {
    match value {
        Value::Duration(span) => {
            Some(Span::Nanos(i128::from(span.num_seconds()) * 1_000_000_000 + i128::from(span.subsec_nanos())))
        }
        _ => convert::opaque(value).map(|Infinite(sign)| Span::Infinite(*sign)),
    }
}

/// Splits nanoseconds into whole milliseconds and the remaining nanoseconds.
fn split(nanos: i128) -> Option<(i64, i32)> {
    Some((nanos.div_euclid(NANOS_PER_MILLI).try_into().ok()?, nanos.rem_euclid(NANOS_PER_MILLI).try_into().ok()?))
}

fn to_date(span: Span) -> Option<Value> {
    let stored = match span {
        Span::Nanos(nanos) => split(nanos).map(|(millis, rest)| Typed::instant(millis, rest))?,
        Span::Infinite(sign) => if sign > 0 { DateTime::MAX } else { DateTime::MIN }.into(),
    };
    Some(convert::scalar(stored.as_raw_bson_ref()))
}

fn to_duration(span: Span) -> Option<Value> {
    match span {
        Span::Nanos(nanos) => {
            let (millis, rest) = split(nanos)?;
            TimeDelta::try_milliseconds(millis)?.checked_add(&TimeDelta::nanoseconds(rest.into())).map(Value::Duration)
        }
        Span::Infinite(sign) => Some(Value::Opaque(Arc::new(Infinite(sign)))),
    }
}

/// Adds or subtracts timestamps and durations. `None` for any other operation.
pub fn arithmetic(name: &str, a: &Value, b: &Value) -> Option<Result<Value, String>> {
    let sign = [(op::ADD, 1), (op::SUBSTRACT, -1)].into_iter().find(|(known, _)| *known == name)?.1;
    let (x, y, is_date) = match (date(a), duration(a), date(b), duration(b)) {
        (Some(x), _, _, Some(y)) => (x, y, true),
        (_, Some(x), Some(y), _) if sign > 0 => (x, y, true),
        (Some(x), _, Some(y), _) if sign < 0 => (x, y, false),
        (_, Some(x), _, Some(y)) => (x, y, false),
        _ => return None,
    };
    let span = match (x, y) {
        (Span::Nanos(x), Span::Nanos(y)) => Span::Nanos(x + i128::from(sign) * y),
        (Span::Infinite(x), Span::Infinite(y)) if x != sign * y => {
            return Some(Err("infinity less infinity has no value".to_owned()));
        }
        (Span::Infinite(x), _) => Span::Infinite(x),
        (_, Span::Infinite(y)) => Span::Infinite(sign * y),
    };
    let value = if is_date { to_date(span) } else { to_duration(span) };
    Some(value.ok_or_else(|| "a time is out of range".to_owned()))
}

/// Applies a function or method to an infinite date or duration. As in PostgreSQL, a part that only grows, such as the
/// year, is infinite, and a cyclic part, such as the month, is null.
pub fn call_on_infinity(name: &str, value: &Value) -> Option<Result<Value, String>> {
    if let (Value::String(text), "timestamp") = (value, name) {
        let (_, sign) = [("infinity", 1), ("-infinity", -1)].into_iter().find(|(known, _)| *known == **text)?;
        return to_date(Span::Infinite(sign)).map(Ok);
    }
    let is_date = date(value).is_some();
    let Span::Infinite(sign) = date(value).or_else(|| duration(value))? else { return None };
    Some(Ok(match (name, is_date) {
        ("string", _) => if sign > 0 { "infinity" } else { "-infinity" }.into(),
        ("timestamp", true) | ("duration", false) => value.clone(),
        ("int", true) => return Some(Err("an infinite date has no int()".to_owned())),
        ("getFullYear", true) | ("getHours" | "getMinutes" | "getSeconds" | "getMilliseconds", false) => {
            Value::Float(Infinite(sign).length())
        }
        (_, true) if name.starts_with("get") => Value::Null,
        _ => return None,
    }))
}
