//! Rounds exact decimals to fit BSON's Decimal128.

use std::num::NonZeroU64;

use bigdecimal::{BigDecimal, RoundingMode};
use bson::RawBson;

const DECIMAL_DIGITS: NonZeroU64 = NonZeroU64::new(34).expect("it is not zero");
pub const OUT_OF_RANGE: &str = "the result is too large or too small for a decimal";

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
