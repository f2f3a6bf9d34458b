//! Rounds exact decimals to fit BSON's Decimal128, and computes the `sum` aggregate.

use std::num::NonZeroU64;

use bigdecimal::{BigDecimal, RoundingMode};
use bson::{RawBson, RawBsonRef};

use crate::base::value::{Kind, Typed};

const DECIMAL_DIGITS: NonZeroU64 = NonZeroU64::new(34).expect("it is not zero");
/// Adding writes out the zeros that an exponent stands for. PostgreSQL's longest number has 147,455 digits.
const MAX_SUMMED_SCALE: u64 = 1_000_000;
const OUT_OF_RANGE: &str = "the result is too large or too small for a decimal";

pub fn rounded(number: BigDecimal) -> BigDecimal {
    if number.digits() <= DECIMAL_DIGITS.get() {
        return number;
    }
    number.with_precision_round(DECIMAL_DIGITS, RoundingMode::HalfEven)
}

/// Converts to a Decimal128, rounded to 34 digits.
pub fn stored(number: BigDecimal) -> Result<RawBson, String> {
    // Rounding up can add a digit, as from 99.9 to 100.0. The second rounding removes that digit.
    let (digits, scale) = rounded(rounded(number)).into_bigint_and_scale();
    let parsed = format!("{digits}E{}", -scale).parse().map(RawBson::Decimal128);
    parsed.map_err(|_| OUT_OF_RANGE.to_owned())
}

/// As in SQL, nulls are ignored and the sum of no values is null. Integers and decimals are added exactly and only the
/// total is rounded, so their order does not matter. If any value is a double, the sum is a double.
pub fn sum<'a>(values: impl Iterator<Item = RawBsonRef<'a>>) -> Result<RawBson, String> {
    let (mut whole, mut decimal, mut double) = (None::<i128>, None::<BigDecimal>, None::<f64>);
    for value in values {
        match value {
            RawBsonRef::Null => {}
            RawBsonRef::Int32(number) => *whole.get_or_insert_default() += i128::from(number),
            RawBsonRef::Int64(number) => *whole.get_or_insert_default() += i128::from(number),
            RawBsonRef::Double(number) => *double.get_or_insert_default() += number,
            RawBsonRef::Decimal128(number) => match number.to_string().parse::<BigDecimal>() {
                Ok(number) => decimal = Some(plus(decimal, number)),
                // NaN and the infinities.
                Err(_) => *double.get_or_insert_default() += number.to_string().parse().unwrap_or(f64::NAN),
            },
            _ => {
                let long = if let Some(Typed::Decimal(text)) = Typed::of(value) { text.parse().ok() } else { None };
                let why = || {
                    let kind = Kind::of(value).unwrap_or(Kind::Other).plural();
                    format!("sum() needs numbers, not {kind}; give the column a type under `types`")
                };
                let long: BigDecimal = long.ok_or_else(why)?;
                if long.fractional_digit_count().unsigned_abs() > MAX_SUMMED_SCALE {
                    return Err(OUT_OF_RANGE.to_owned());
                }
                decimal = Some(plus(decimal, long));
            }
        }
    }
    if let (Some(Ok(whole)), None, None) = (whole.map(i64::try_from), &decimal, double) {
        return Ok(RawBson::Int64(whole));
    }
    let exact = whole.map(|whole| plus(decimal.clone(), whole.into())).or(decimal);
    match (exact, double) {
        (exact, Some(double)) => {
            Ok(RawBson::Double(double + exact.and_then(|exact| exact.to_string().parse::<f64>().ok()).unwrap_or(0.0)))
        }
        (Some(exact), None) => stored(exact),
        (None, None) => Ok(RawBson::Null),
    }
}

/// Adds two decimals. The result always has the larger of the two scales: 1.50 + 0 is 1.50.
fn plus(sum: Option<BigDecimal>, number: BigDecimal) -> BigDecimal {
    let Some(sum) = sum else { return number };
    let scale = sum.fractional_digit_count().max(number.fractional_digit_count());
    (sum + number).with_scale(scale)
}
