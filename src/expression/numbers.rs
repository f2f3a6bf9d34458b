//! Decimal arithmetic's way in and out of BSON.

use std::num::NonZeroU64;

use bigdecimal::{BigDecimal, RoundingMode};
use bson::{RawBson, RawBsonRef};

const DECIMAL_DIGITS: NonZeroU64 = NonZeroU64::new(34).expect("it is not zero");

pub fn rounded(number: BigDecimal) -> BigDecimal {
    if number.digits() <= DECIMAL_DIGITS.get() {
        return number;
    }
    number.with_precision_round(DECIMAL_DIGITS, RoundingMode::HalfEven)
}

/// Fails rather than rounds.
pub fn stored(number: &BigDecimal) -> Result<RawBson, String> {
    let (digits, scale) = number.as_bigint_and_scale();
    let parsed = format!("{digits}E{}", -scale).parse().map(RawBson::Decimal128);
    parsed.map_err(|_| "the result does not fit in a decimal of 34 digits".to_owned())
}

/// As in SQL, nulls are left out and the sum of nothing is null. Integers and decimals add up exactly; a double among
/// them makes the sum a double.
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
            _ => return Err("a value is not a number; give its column a type under `types`".to_owned()),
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
        (Some(exact), None) => stored(&exact),
        (None, None) => Ok(RawBson::Null),
    }
}

/// With the larger of the two scales, whatever the values.
fn plus(sum: Option<BigDecimal>, number: BigDecimal) -> BigDecimal {
    let Some(sum) = sum else { return number };
    let scale = sum.fractional_digit_count().max(number.fractional_digit_count());
    (sum + number).with_scale(scale)
}
