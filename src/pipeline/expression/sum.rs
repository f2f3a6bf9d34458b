//! An exact running sum, for `sum` and `avg`. Values can be added and taken out in any order with the same result: in
//! doubles, 1e16 + 1 - 1e16 would be 0, and a NaN would never leave. Only the result is rounded.

use std::collections::BTreeMap;

use bigdecimal::{BigDecimal, Zero};
use bson::{RawBson, RawBsonRef};
use serde::{Deserialize, Serialize};

use super::numbers::{OUT_OF_RANGE, stored};
use crate::base::value::{Kind, Typed};

/// Adding writes out the zeros that an exponent stands for. PostgreSQL's longest number has 147,455 digits.
const MAX_SUMMED_SCALE: u64 = 1_000_000;

/// What a value contributes to the type of the result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Class {
    Integer,
    /// With this many digits after the point.
    Decimal(i64),
    Double,
    Infinity,
    MinusInfinity,
    Nan,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(into = "Stored", try_from = "Stored")]
pub struct Sum {
    /// The finite values add up to `whole` plus `rest`. Integers go to `whole`, which is faster.
    whole: i128,
    rest: BigDecimal,
    /// How many values of each class there are. Never zero.
    counts: BTreeMap<Class, i64>,
}

/// The stored form, which is the same for the same values however they came together.
#[derive(Serialize, Deserialize)]
struct Stored {
    exact: String,
    counts: Vec<(Class, i64)>,
}

impl From<Sum> for Stored {
    fn from(sum: Sum) -> Self {
        Self { exact: sum.exact().normalized().to_scientific_notation(), counts: sum.counts.into_iter().collect() }
    }
}

impl TryFrom<Stored> for Sum {
    type Error = bigdecimal::ParseBigDecimalError;

    fn try_from(stored: Stored) -> Result<Self, Self::Error> {
        Ok(Self { whole: 0, rest: stored.exact.parse()?, counts: stored.counts.into_iter().collect() })
    }
}

fn special(number: f64) -> Class {
    match number {
        f64::INFINITY => Class::Infinity,
        f64::NEG_INFINITY => Class::MinusInfinity,
        _ => Class::Nan,
    }
}

impl Sum {
    pub fn of<'a>(mut values: impl Iterator<Item = RawBsonRef<'a>>) -> Result<Self, String> {
        let mut sum = Self::default();
        values.try_for_each(|value| sum.add(value, 1)).map(|()| sum)
    }

    /// Adds a value `times` times: -1 takes it out. As in SQL, null is ignored.
    pub fn add(&mut self, value: RawBsonRef<'_>, times: i64) -> Result<(), String> {
        let decimal = |number: BigDecimal| (Class::Decimal(number.fractional_digit_count()), Some(number));
        let (class, number) = match (value, Typed::of(value)) {
            (RawBsonRef::Null, _) => return Ok(()),
            (RawBsonRef::Int32(_) | RawBsonRef::Int64(_), _) => {
                let number = value.as_i64().or(value.as_i32().map(i64::from)).unwrap_or_default();
                self.whole += i128::from(number) * i128::from(times);
                (Class::Integer, None)
            }
            (RawBsonRef::Double(number), _) => {
                BigDecimal::try_from(number).map_or((special(number), None), |exact| (Class::Double, Some(exact)))
            }
            (RawBsonRef::Decimal128(number), _) => {
                let text = number.to_string();
                text.parse().map_or_else(|_| (special(text.parse().unwrap_or(f64::NAN)), None), decimal)
            }
            (_, Some(Typed::Decimal(text))) => {
                let is_in_range = |long: &BigDecimal| long.fractional_digit_count().unsigned_abs() <= MAX_SUMMED_SCALE;
                decimal(text.parse().ok().filter(is_in_range).ok_or(OUT_OF_RANGE)?)
            }
            _ => {
                let kind = Kind::of(value).unwrap_or(Kind::Other).plural();
                return Err(format!("sum() and avg() need numbers, not {kind}; give the column a type under `types`"));
            }
        };
        number.into_iter().for_each(|number| self.rest += number * BigDecimal::from(times));
        self.count(class, times);
        Ok(())
    }

    pub fn merge(&mut self, other: &Self) {
        self.whole += other.whole;
        self.rest += &other.rest;
        other.counts.iter().for_each(|(class, times)| self.count(*class, *times));
    }

    fn count(&mut self, class: Class, times: i64) {
        let count = self.counts.entry(class).or_default();
        *count += times;
        if *count == 0 {
            self.counts.remove(&class);
        }
    }

    fn exact(&self) -> BigDecimal {
        &self.rest + BigDecimal::from(self.whole)
    }

    /// The result as a double, if any value is a double, NaN or infinite.
    fn double(&self, exact: &BigDecimal) -> Option<RawBson> {
        let has = |class| self.counts.contains_key(&class);
        Some(RawBson::Double(match (has(Class::Infinity), has(Class::MinusInfinity)) {
            (plus, minus) if has(Class::Nan) || plus && minus => f64::NAN,
            (true, _) => f64::INFINITY,
            (_, true) => f64::NEG_INFINITY,
            _ => has(Class::Double).then(|| exact.to_scientific_notation().parse().ok())??,
        }))
    }

    /// The most digits after the point that any value has: 1.50 + 0 is 1.50.
    fn scale(&self) -> i64 {
        let scale = |class: &Class| if let Class::Decimal(scale) = class { *scale } else { 0 };
        self.counts.keys().map(scale).max().unwrap_or_default()
    }

    /// Null for no values. An int64 for integers whose sum fits one.
    pub fn total(&self) -> Result<RawBson, String> {
        let exact = self.exact();
        let whole = bigdecimal::ToPrimitive::to_i64(&exact).filter(|_| self.counts.keys().eq([&Class::Integer]));
        match self.double(&exact).or(whole.map(RawBson::Int64)) {
            _ if self.counts.is_empty() => Ok(RawBson::Null),
            Some(total) => Ok(total),
            None => stored(exact.with_scale(self.scale())),
        }
    }

    /// Null for no values. A decimal has at least as many digits after the point as the values, and up to 34 in all.
    pub fn average(&self) -> Result<RawBson, String> {
        let count = BigDecimal::from(self.counts.values().sum::<i64>());
        if count.is_zero() {
            return Ok(RawBson::Null);
        }
        let average = (self.exact().normalized() / count).normalized();
        let scale = self.scale().max(average.fractional_digit_count()).max(0);
        self.double(&average).map_or_else(|| stored(average.with_scale(scale)), Ok)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decimal(text: &str) -> RawBson {
        RawBson::Decimal128(text.parse().unwrap())
    }

    fn of(values: &[RawBson]) -> Sum {
        Sum::of(values.iter().map(RawBson::as_raw_bson_ref)).unwrap()
    }

    #[test]
    fn a_value_that_is_taken_out_leaves_no_trace() {
        let stored = |sum: &Sum| bson::serialize_to_vec(sum).unwrap();
        for passing in
            [1e16.into(), f64::NAN.into(), f64::INFINITY.into(), decimal("0.001"), i64::MAX.into(), 0.1.into()]
        {
            let mut sum: Sum =
                bson::deserialize_from_slice(&stored(&of(&[RawBson::clone(&passing), 1.into()]))).unwrap();
            sum.add(passing.as_raw_bson_ref(), -1).unwrap();
            assert_eq!((sum.total(), stored(&sum)), (Ok(RawBson::Int64(1)), stored(&of(&[1.into()]))), "{passing:?}");
        }
        assert_eq!(of(&[1e16.into(), 1.0.into(), (-1e16).into()]).total(), Ok(1.0.into()));
        assert!(of(&[f64::INFINITY.into(), decimal("-Infinity")]).total().unwrap().as_f64().unwrap().is_nan());
    }

    #[test]
    fn an_average_is_a_decimal_unless_a_value_is_a_double() {
        assert_eq!(of(&[RawBson::Null]).average(), Ok(RawBson::Null));
        assert_eq!(of(&[1.into(), RawBson::Null, 2.into()]).average(), Ok(decimal("1.5")));
        assert_eq!(of(&[50.into(), 150.into()]).average(), Ok(decimal("100")));
        assert_eq!(of(&[decimal("4.00"), 6.into()]).average(), Ok(decimal("5.00")));
        assert_eq!(of(&[1.into(), 1.into(), 0.into()]).average(), Ok(decimal("0.6666666666666666666666666666666667")));
        assert_eq!(of(&[1e308.into(), 1e308.into()]).average(), Ok(1e308.into()));
    }
}
