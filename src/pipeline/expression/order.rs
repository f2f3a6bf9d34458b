//! Equality and order for the values that CEL lacks or does not order, such as decimals, enums, times and NaN.

use std::cmp::Ordering;

use cel::Value;
use cel::common::ast::operators as op;

use super::convert::{self, Decimal, OpaqueBson, plain};
use super::{decimals, library};
use crate::base::value::{self, Typed};

/// Compares two results of `plain`, if CEL has no type for at least one of them, such as a decimal or an ObjectId.
pub fn compare_opaque(a: &Value, b: &Value) -> Option<Ordering> {
    if let Some((a, b)) = decimals::both_exact(a, b) {
        return Some(a.cmp(&b));
    }
    [a, b].into_iter().find(|value| matches!(value, Value::Opaque(_)))?;
    let (a, b) = (convert::to_bson(a).ok()?, convert::to_bson(b).ok()?);
    let (a, b) = (a.as_raw_bson_ref(), b.as_raw_bson_ref());
    let is_one_type = value::shown(a).element_type() == value::shown(b).element_type();
    (is_one_type || value::is_number(a) && value::is_number(b)).then(|| value::compare(a, b))
}

/// Compares an enum or a time with text, or with another such value, in the order of its type. `None` for other pairs.
fn by_type(a: &Value, b: &Value) -> Option<Result<Ordering, String>> {
    let [a, b] = [a, b].map(convert::unwrapped);
    let why = [a, b].into_iter().find_map(|value| {
        match Typed::of(convert::opaque::<OpaqueBson>(value)?.0.as_raw_bson_ref())? {
            Typed::Enum { .. } => Some("an enum is ordered against text that is none of its labels"),
            Typed::Time(_) => Some("a time is ordered against text that is no time such as 08:30:00"),
            _ => None,
        }
    })?;
    let (a, b) = (convert::to_bson(a).ok()?, convert::to_bson(b).ok()?);
    let (a, b) = (a.as_raw_bson_ref(), b.as_raw_bson_ref());
    let (x, y) = (value::shown(a).as_str()?, value::shown(b).as_str()?);
    let typed = |a, b| Typed::of(a)?.compare(b);
    // MySQL stores an invalid enum value as empty text, which sorts before every label.
    let empty = || (x.is_empty() || y.is_empty()).then(|| x.cmp(y));
    Some(typed(a, b).or_else(|| typed(b, a).map(Ordering::reverse)).or_else(empty).ok_or_else(|| why.to_owned()))
}

/// As in PostgreSQL, NaN is above every other number.
fn with_nan(a: &Value, b: &Value) -> Option<Ordering> {
    let is_nan = |value| match convert::unwrapped(value) {
        Value::Float(number) => Some(number.is_nan()),
        Value::Int(_) | Value::UInt(_) => Some(false),
        other => convert::opaque::<Decimal>(other).map(|_| false),
    };
    let (a, b) = (is_nan(a)?, is_nan(b)?);
    (a || b).then(|| a.cmp(&b))
}

/// Evaluates `<`, `<=`, `>` and `>=`, and equality on a time or enum (09:30 equals 09:30:00). `None` for other calls.
pub fn comparison(name: &str, a: &Value, b: &Value) -> Option<Result<Value, String>> {
    let test = match name {
        op::LESS => Ordering::is_lt,
        op::LESS_EQUALS => Ordering::is_le,
        op::GREATER => Ordering::is_gt,
        op::GREATER_EQUALS => Ordering::is_ge,
        op::EQUALS | op::NOT_EQUALS => {
            return by_type(a, b)?.ok().map(|order| Ok((order.is_eq() == (name == op::EQUALS)).into()));
        }
        _ => return None,
    };
    let typed = by_type(a, b);
    let (a, b) = (plain(a), plain(b));
    Some(match typed.or_else(|| with_nan(&a, &b).or_else(|| compare_opaque(&a, &b)).map(Ok)) {
        Some(order) => order.map(|order| test(order).into()),
        None if [&a, &b].into_iter().any(|value| matches!(convert::unwrapped(value), Value::Null)) => Ok(Value::Null),
        None => library::call(name, false, &[a, b]),
    })
}

/// `math.greatest` if `beats` is `>`, and `math.least` if it is `<`. The first of several equal values wins.
pub fn extreme(beats: &str, values: &[Value]) -> Result<Value, String> {
    let values = if let [Value::List(items)] = values { items } else { values };
    let mut best = values.first().unwrap_or(&Value::Null);
    for value in values.iter().skip(1) {
        match comparison(beats, value, best).transpose()? {
            Some(Value::Bool(true)) => best = value,
            Some(Value::Bool(false)) => {}
            _ => return Ok(Value::Null),
        }
    }
    Ok(best.clone())
}
