//! Applies an operator, function or method to values: by viewkeeper's rule if there is one, or else by the cel crate's.

use std::cmp::Ordering;
use std::sync::Arc;

use bson::RawBson;
use cel::Value;
use cel::common::ast::operators as op;
use cel::objects::{Key, OptionalValue};
use sha2::{Digest, Sha256};

use super::budget::{Budget, HEAP_BYTES, SLOT_BYTES};
use super::convert::{self, OpaqueBson, plain};
use super::patterns::Patterns;
use super::{decimals, library, lists, order, time};

/// These calls return a value unchanged, so their arguments are not made plain: an enum stays an enum.
const PASS_THROUGH: [&str; 6] = [op::OPT_SELECT, "dyn", "optional.of", "value", "or", "orValue"];
/// For these calls, a null inside a list argument counts as a null argument.
const LIST_AS_ARGUMENTS: [&str; 2] = ["join", "format"];

/// For a method, the target is the first of `values`.
///
/// A call that fails on a null argument gives null. A call that accepts null, such as `==`, `type()` or `orValue()`,
/// keeps its meaning.
pub fn apply(
    name: &str,
    is_method: bool,
    values: &[Value],
    budget: &mut Budget,
    patterns: &mut Patterns,
) -> Result<Value, String> {
    if let Some(outcome) = without_copying(name, values, budget) {
        return outcome;
    }
    if let ("matches", [text @ (Value::String(_) | Value::Opaque(_)), pattern @ Value::String(_)]) = (name, values) {
        budget.read(values)?;
        if let (Value::String(text), Value::String(pattern)) = (plain(text), pattern) {
            return patterns.matches(&text, pattern, budget).map(Value::Bool);
        }
    }
    budget.call(name, values)?;
    let is_null = |value: &Value| matches!(value, Value::Null);
    let holds_null = |value: &Value| match value {
        Value::List(items) => LIST_AS_ARGUMENTS.contains(&name) && items.iter().any(is_null),
        _ => is_null(value),
    };
    let outcome = on_typed(name, is_method, values).unwrap_or_else(|| {
        let values: Vec<_> = values.iter().map(plain).collect();
        on_plain(name, &values).unwrap_or_else(|| library::call(name, is_method, &values))
    });
    let value = outcome.or_else(|why| if values.iter().any(holds_null) { Ok(Value::Null) } else { Err(why) })?;
    budget.hold_new(&value).map(|()| value)
}

/// Handles calls for which the cel crate would needlessly copy a whole list or map, and in a macro do so for each item.
fn without_copying(name: &str, values: &[Value], budget: &mut Budget) -> Option<Result<Value, String>> {
    fn text(value: &Value) -> Option<&str> {
        if let Value::String(text) = value { Some(text) } else { None }
    }
    let optional = |value| convert::opaque::<OptionalValue>(value).map(|optional| optional.value());
    Some(match (name, values) {
        ("size", [Value::List(items)]) => Ok(Value::Int(items.len() as i64)),
        ("size", [Value::Map(map)]) => Ok(Value::Int(map.map.len() as i64)),
        (op::INDEX, [Value::List(items), Value::Int(place)]) => {
            Ok(usize::try_from(*place).ok().and_then(|place| items.get(place)).cloned().into())
        }
        (op::INDEX, [Value::Map(map), Value::String(key)]) => {
            budget.borrow(key.len()).map(|()| map.map.get(&Key::from(key.clone())).cloned().into())
        }
        (op::IN, [Value::String(key), Value::Map(map)]) => {
            budget.borrow(key.len()).map(|()| map.map.contains_key(&Key::from(key.clone())).into())
        }
        (op::ADD, [Value::List(a), Value::List(b)]) => budget
            .hold(HEAP_BYTES + (a.len() + b.len()) * SLOT_BYTES)
            .map(|()| Value::List(Arc::new([&a[..], &b[..]].concat()))),
        ("join", [Value::List(items), separator @ ..]) => {
            let separator = separator.first().map_or(Some(""), text)?;
            let texts: Vec<_> = items.iter().map(text).collect::<Option<_>>()?;
            let bytes: usize = texts.iter().map(|text| text.len() + separator.len()).sum();
            budget
                .step(texts.len())
                .and_then(|()| budget.hold(HEAP_BYTES + bytes))
                .map(|()| texts.join(separator).into())
        }
        // `has(row.x)` and `row.?x.orValue(y)` are made of the next three.
        (op::EQUALS | op::NOT_EQUALS, [Value::List(_) | Value::Map(_), Value::Null]) => Ok((name != op::EQUALS).into()),
        ("optional.of", [value]) => {
            budget.hold(HEAP_BYTES).map(|()| Value::Opaque(Arc::new(OptionalValue::of(value.clone()))))
        }
        ("orValue", [value, default]) => Ok(optional(value)?.unwrap_or(default).clone()),
        (_, [Value::List(items), arguments @ ..]) => lists::call(name, items, arguments, budget)?,
        _ => return None,
    })
}

/// Handles the calls that depend on a value's column type, such as an enum's order, or that must preserve the type.
fn on_typed(name: &str, is_method: bool, values: &[Value]) -> Option<Result<Value, String>> {
    Some(match (name, values) {
        (op::INDEX | op::OPT_INDEX, [holder, index]) => library::call(name, false, &[holder.clone(), plain(index)]),
        ("math.@max", _) => order::extreme(op::GREATER, values),
        ("math.@min", _) => order::extreme(op::LESS, values),
        _ if PASS_THROUGH.contains(&name) => library::call(name, is_method, values),
        (_, [a, b]) => order::comparison(name, a, b)?,
        _ => return None,
    })
}

/// viewkeeper's rules for values that `plain` has converted. `None` if CEL's own rule applies.
fn on_plain(name: &str, values: &[Value]) -> Option<Result<Value, String>> {
    let is_same = |a, b| order::compare_opaque(a, b).map(Ordering::is_eq);
    let sha256 = |bytes: &[u8]| Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    match (name, values) {
        ("decimal", _) => Some(decimals::decimal(values)),
        ("lower", [Value::String(text)]) => Some(Ok(text.to_lowercase().into())),
        ("upper", [Value::String(text)]) => Some(Ok(text.to_uppercase().into())),
        ("sha256", [Value::String(text)]) => Some(Ok(sha256(text.as_bytes()).into())),
        ("sha256", [Value::Bytes(bytes)]) => Some(Ok(sha256(bytes).into())),
        (op::EQUALS | op::NOT_EQUALS, [a, b]) => Some(Ok((is_same(a, b)? == (name == op::EQUALS)).into())),
        // The cel crate would append the map's keys, in an order that differs from run to run.
        (op::ADD, [Value::List(_), Value::Map(_)]) => Some(Err("`+` cannot take list and map".to_owned())),
        (op::IN, [needle, Value::List(items)]) => {
            items.iter().any(|item| is_same(needle, item) == Some(true)).then_some(Ok(true.into()))
        }
        (_, [only]) => match convert::opaque(only) {
            Some(OpaqueBson(RawBson::ObjectId(id))) if name == "string" => Some(Ok(id.to_hex().into())),
            _ => decimals::unary(name, only).or_else(|| time::call_on_infinity(name, only)),
        },
        (_, [a, b]) => time::arithmetic(name, a, b)
            .or_else(|| decimals::arithmetic(name, a, b))
            .or_else(|| time::call_on_infinity(name, a)),
        _ => None,
    }
}
