//! Arithmetic on decimals and mixed numbers. CEL has no decimals and does not mix integers with doubles, but one column
//! can hold all three.

use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive, Zero};
use cel::Value;
use cel::common::ast::operators as op;

use super::convert::{self, Decimal};
use super::{library, numbers};

const MAX_SCALE: i64 = 34;

/// Converts or negates a decimal. `None` for any other call or value.
pub fn unary(name: &str, value: &Value) -> Option<Result<Value, String>> {
    let Decimal(number) = convert::opaque(value)?;
    let converted = match name {
        "int" => number.to_i64().map(Value::Int),
        "double" => number.to_string().parse().ok().map(Value::Float),
        "string" => Some(number.to_plain_string().into()),
        op::NEGATE => Some(Decimal(-number).into()),
        _ => return None,
    };
    Some(converted.ok_or_else(|| library::bad_argument(name)))
}

/// Converts a number to a decimal. A double is read as its shortest printed digits, so `price * 1.1` is exact.
fn exact(value: &Value) -> Option<BigDecimal> {
    match value {
        Value::Int(number) => Some((*number).into()),
        Value::UInt(number) => Some((*number).into()),
        Value::Float(number) => number.to_string().parse().ok(),
        _ => convert::opaque(value).map(|Decimal(number)| number.clone()),
    }
}

pub fn both_exact(a: &Value, b: &Value) -> Option<(BigDecimal, BigDecimal)> {
    [a, b].into_iter().find_map(convert::opaque::<Decimal>).and_then(|_| exact(a).zip(exact(b)))
}

/// Arithmetic in which an operand is a decimal or a double. `None` if CEL's own rule applies.
pub fn arithmetic(name: &str, a: &Value, b: &Value) -> Option<Result<Value, String>> {
    [op::ADD, op::SUBSTRACT, op::MULTIPLY, op::DIVIDE, op::MODULO].iter().find(|known| **known == name)?;
    let Some((x, y)) = both_exact(a, b) else {
        let double = |value: &Value| match value {
            Value::Int(number) => Some(Value::Float(*number as f64)),
            Value::Float(_) => Some(value.clone()),
            _ => unary("double", value)?.ok(),
        };
        [a, b].into_iter().find(|value| matches!(value, Value::Float(_)))?;
        return Some(library::call(name, false, &[double(a)?, double(b)?]));
    };
    // Set the scale explicitly, because bigdecimal's operators may drop trailing zeros.
    let (x_scale, y_scale) = (x.fractional_digit_count(), y.fractional_digit_count());
    let result = match name {
        op::ADD => (x + y).with_scale(x_scale.max(y_scale)),
        op::SUBSTRACT => (x - y).with_scale(x_scale.max(y_scale)),
        op::MULTIPLY => (x * y).with_scale(x_scale + y_scale),
        _ if y.is_zero() => return Some(Err(library::DIVISION_BY_ZERO.to_owned())),
        op::DIVIDE => numbers::rounded(x / y),
        _ => x % y,
    };
    Some(Ok(Decimal(result).into()))
}

/// `decimal(x)` and `decimal(x, places)`, which rounds halves away from zero as SQL does.
pub fn decimal(values: &[Value]) -> Result<Value, String> {
    // In expressions, NaN and the infinities are doubles, even if their column holds decimals.
    if let [special @ Value::Float(number), ..] = values
        && !number.is_finite()
    {
        return Ok(special.clone());
    }
    let number = values.first().and_then(|value| match value {
        // Text with an exponent is accepted only through Decimal128, which limits the exponent's size.
        Value::String(text) => match text.parse::<bson::Decimal128>() {
            Ok(number) => number.to_string().parse().ok(),
            Err(_) => text.parse().ok().filter(|_| !text.contains(['e', 'E', '_'])),
        },
        _ => exact(value),
    });
    match (number, values.get(1..)) {
        (Some(number), Some([])) => Ok(Decimal(number).into()),
        (Some(number), Some([Value::Int(places @ 0..=MAX_SCALE)])) => {
            Ok(Decimal(number.with_scale_round(*places, RoundingMode::HalfUp)).into())
        }
        _ => Err(library::bad_argument("decimal")),
    }
}
