//! CEL has no decimals, and does not mix integers with doubles, yet one column can hold all three. These stand in for
//! its operators and conversions, and hand every other case back to it.

use std::cmp::Ordering;
use std::sync::Arc;

use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive, Zero};
use bson::RawBson;
use cel::common::ast::operators as op;
use cel::extractors::Arguments;
use cel::{Context, ExecutionError, ResolveResult, Value};

use super::convert::{self, Decimal, Stored};
use super::{CONTEXT, numbers, rewrite, variable};
use crate::value;

/// Gives a map's keys sorted, since the library would go through them in an order that differs from run to run.
pub const IN_ORDER: &str = "@in_order";
const MAX_SCALE: i64 = 34;

const REPLACED: [(&str, usize); 16] = [
    (op::ADD, 2),
    (op::SUBSTRACT, 2),
    (op::MULTIPLY, 2),
    (op::DIVIDE, 2),
    (op::MODULO, 2),
    (op::EQUALS, 2),
    (op::NOT_EQUALS, 2),
    (op::LESS, 2),
    (op::LESS_EQUALS, 2),
    (op::GREATER, 2),
    (op::GREATER_EQUALS, 2),
    (op::IN, 2),
    (op::NEGATE, 1),
    ("int", 1),
    ("double", 1),
    ("string", 1),
];

type Function = Box<dyn Fn(&[Value]) -> ResolveResult + Send + Sync>;

/// The function to call in this one's place.
pub fn replacement(name: &str, arguments: usize) -> String {
    if REPLACED.contains(&(name, arguments)) { format!("@own{name}") } else { name.to_owned() }
}

pub fn register(context: &mut Context<'_, '_>) {
    let mut add = |name: &str, function: Function| {
        let added = context.add_function(name, move |Arguments(values): Arguments| function(&values));
        added.expect("the library has no function of these names");
    };
    for (name, arguments) in REPLACED {
        add(
            &replacement(name, arguments),
            Box::new(move |values| own(name, values).unwrap_or_else(|| standard(name, values))),
        );
    }
    add("decimal", Box::new(decimal));
    add(
        IN_ORDER,
        Box::new(|values| match values {
            [Value::Map(map)] => {
                let mut keys: Vec<_> = map.map.keys().collect();
                keys.sort();
                Ok(Value::List(Arc::new(keys.into_iter().map(Value::from).collect())))
            }
            _ => Ok(values.first().cloned().unwrap_or(Value::Null)),
        }),
    );
}

fn standard(name: &str, values: &[Value]) -> ResolveResult {
    let mut scope = CONTEXT.new_inner_scope();
    for (place, value) in values.iter().enumerate() {
        scope.add_variable_from_value(variable(place), value.clone());
    }
    scope.resolve(&rewrite::call(name, (0..values.len()).map(|place| rewrite::name(variable(place))).collect()))
}

/// `None` where CEL's own rule holds.
fn own(name: &str, values: &[Value]) -> Option<ResolveResult> {
    match values {
        [only] => unary(name, only),
        [needle, Value::List(list)] if name == op::IN => {
            list.iter().any(|item| order(needle, item) == Some(Ordering::Equal)).then_some(Ok(Value::Bool(true)))
        }
        [a, b] => comparison(name, a, b).map(|holds| Ok(Value::Bool(holds))).or_else(|| arithmetic(name, a, b)),
        _ => None,
    }
}

fn unary(name: &str, value: &Value) -> Option<ResolveResult> {
    if let (Some(Stored(RawBson::ObjectId(id))), "string") = (convert::opaque(value), name) {
        return Some(Ok(id.to_hex().into()));
    }
    let Decimal(number) = convert::opaque(value)?;
    let converted = match name {
        "int" => number.to_i64().map(Value::Int),
        "double" => number.to_string().parse().ok().map(Value::Float),
        "string" => Some(number.to_plain_string().into()),
        _ => Some(Decimal(-number).into()),
    };
    Some(converted.ok_or(ExecutionError::Overflow("conversion", Value::Null, Value::Null)))
}

/// A double stands for the digits that it is written with, so `price * 1.1` is exact.
fn exact(value: &Value) -> Option<BigDecimal> {
    match value {
        Value::Int(number) => Some((*number).into()),
        Value::UInt(number) => Some((*number).into()),
        Value::Float(number) => number.to_string().parse().ok(),
        _ => convert::opaque(value).map(|Decimal(number)| number.clone()),
    }
}

fn both_exact(a: &Value, b: &Value) -> Option<(BigDecimal, BigDecimal)> {
    [a, b].into_iter().find_map(convert::opaque::<Decimal>).and_then(|_| exact(a).zip(exact(b)))
}

/// The order of two values of which CEL does not know at least one.
fn order(a: &Value, b: &Value) -> Option<Ordering> {
    if let Some((a, b)) = both_exact(a, b) {
        return Some(a.cmp(&b));
    }
    [a, b].into_iter().find(|value| matches!(value, Value::Opaque(_)))?;
    let (a, b) = (convert::to_bson(a).ok()?, convert::to_bson(b).ok()?);
    let (a, b) = (a.as_raw_bson_ref(), b.as_raw_bson_ref());
    (a.element_type() == b.element_type() || value::is_number(a) && value::is_number(b)).then(|| value::compare(a, b))
}

fn comparison(name: &str, a: &Value, b: &Value) -> Option<bool> {
    let test = match name {
        op::EQUALS => Ordering::is_eq,
        op::NOT_EQUALS => Ordering::is_ne,
        op::LESS => Ordering::is_lt,
        op::LESS_EQUALS => Ordering::is_le,
        op::GREATER => Ordering::is_gt,
        op::GREATER_EQUALS => Ordering::is_ge,
        _ => return None,
    };
    order(a, b).map(test)
}

fn arithmetic(name: &str, a: &Value, b: &Value) -> Option<ResolveResult> {
    [op::ADD, op::SUBSTRACT, op::MULTIPLY, op::DIVIDE, op::MODULO].iter().find(|known| **known == name)?;
    let Some((x, y)) = both_exact(a, b) else {
        let double = |value: &Value| match value {
            Value::Int(number) => Some(Value::Float(*number as f64)),
            Value::Float(_) => Some(value.clone()),
            _ => unary("double", value)?.ok(),
        };
        [a, b].into_iter().find(|value| matches!(value, Value::Float(_)))?;
        return Some(standard(name, &[double(a)?, double(b)?]));
    };
    // The library's own operators may drop trailing zeros.
    let (wider, total) = (
        x.fractional_digit_count().max(y.fractional_digit_count()),
        x.fractional_digit_count() + y.fractional_digit_count(),
    );
    let result = match name {
        op::ADD => (x + y).with_scale(wider),
        op::SUBSTRACT => (x - y).with_scale(wider),
        op::MULTIPLY => (x * y).with_scale(total),
        _ if y.is_zero() => return Some(Err(ExecutionError::DivisionByZero(Value::Null))),
        op::DIVIDE => numbers::rounded(x / y),
        _ => x % y,
    };
    Some(Ok(Decimal(result).into()))
}

/// `decimal(x)` and `decimal(x, places)`, which rounds halves away from zero as SQL does.
fn decimal(values: &[Value]) -> ResolveResult {
    let number = values.first().and_then(|value| match value {
        // By way of Decimal128, which bounds the exponent.
        Value::String(text) => text.parse::<bson::Decimal128>().ok()?.to_string().parse().ok(),
        _ => exact(value),
    });
    match (number, values.get(1..)) {
        (Some(number), Some([])) => Ok(Decimal(number).into()),
        (Some(number), Some([Value::Int(places @ 0..=MAX_SCALE)])) => {
            Ok(Decimal(number.with_scale_round(*places, RoundingMode::HalfUp)).into())
        }
        _ => Err(ExecutionError::function_error("decimal", "")),
    }
}
