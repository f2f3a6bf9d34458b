//! Compares and normalises numbers by exact value, whatever their BSON type: int32, int64, double or Decimal128.

use std::cmp::Ordering;

use bson::{Decimal128, RawBson, RawBsonRef};

const DECIMAL_DIGITS: usize = 34;

/// A finite number as `0.digits × 10^exponent`. `digits` has no zero at either end, and is empty for zero.
struct Exact {
    negative: bool,
    digits: String,
    exponent: i64,
}

impl Exact {
    /// `None` for NaN, the infinities and values that are not numbers.
    fn of(value: RawBsonRef<'_>) -> Option<Self> {
        match value {
            RawBsonRef::Int32(n) => Self::parse(&n.to_string()),
            RawBsonRef::Int64(n) => Self::parse(&n.to_string()),
            // No double has more than 767 significant digits, so the text is exact.
            RawBsonRef::Double(n) => Self::parse(&format!("{n:.767E}")),
            RawBsonRef::Decimal128(n) => Self::parse(&n.to_string()),
            _ => None,
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let (mantissa, power) = text.split_once('E').unwrap_or((text, "0"));
        let unsigned = mantissa.trim_start_matches('-');
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let all = format!("{whole}{fraction}");
        if !all.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let significant = all.trim_start_matches('0');
        let exponent = power.parse::<i64>().ok()? + significant.len() as i64 - fraction.len() as i64;
        let digits = significant.trim_end_matches('0').to_owned();
        Some(Self { negative: mantissa.starts_with('-'), digits, exponent })
    }

    fn sign(&self) -> i8 {
        match (self.digits.is_empty(), self.negative) {
            (true, _) => 0,
            (false, true) => -1,
            (false, false) => 1,
        }
    }

    /// The smallest of int32, int64 and Decimal128 that holds the number exactly, if any does.
    fn narrowest(&self) -> Option<RawBson> {
        if self.digits.is_empty() {
            return Some(RawBson::Int32(0));
        }
        let sign = if self.negative { "-" } else { "" };
        let zeros = self.exponent - self.digits.len() as i64;
        if (0..19).contains(&zeros)
            && let Ok(whole) = format!("{sign}{}{}", self.digits, "0".repeat(zeros as usize)).parse()
        {
            return Some(integer(whole));
        }
        if self.digits.len() > DECIMAL_DIGITS {
            return None;
        }
        format!("{sign}{}E{zeros}", self.digits).parse::<Decimal128>().ok().map(RawBson::Decimal128)
    }

    fn compare(&self, other: &Self) -> Ordering {
        let size = || (self.exponent, &self.digits).cmp(&(other.exponent, &other.digits));
        match self.sign().cmp(&other.sign()) {
            Ordering::Equal if self.sign() > 0 => size(),
            Ordering::Equal if self.sign() < 0 => size().reverse(),
            by_sign => by_sign,
        }
    }
}

fn integer(n: i64) -> RawBson {
    i32::try_from(n).map_or(RawBson::Int64(n), RawBson::Int32)
}

/// The nearest double. Used only where that is exact: for NaN, the infinities and values that are doubles already.
fn double(value: RawBsonRef<'_>) -> f64 {
    match value {
        RawBsonRef::Double(n) => n,
        RawBsonRef::Decimal128(n) => n.to_string().parse().unwrap_or(f64::NAN),
        _ => f64::NAN,
    }
}

pub fn is_nan(value: RawBsonRef<'_>) -> bool {
    match value {
        RawBsonRef::Double(n) => n.is_nan(),
        // IEEE 754 marks a NaN by setting the five bits after the sign.
        RawBsonRef::Decimal128(n) => n.bytes()[15] & 0x7c == 0x7c,
        _ => false,
    }
}

/// The one form shared by all numbers of this value: the narrowest integer, else a decimal, else a double.
pub fn canonical(value: RawBsonRef<'_>) -> RawBson {
    match value {
        RawBsonRef::Int32(n) => RawBson::Int32(n),
        RawBsonRef::Int64(n) => integer(n),
        _ => Exact::of(value).and_then(|exact| exact.narrowest()).unwrap_or_else(|| {
            let n = double(value);
            RawBson::Double(if n.is_nan() { f64::NAN } else { n })
        }),
    }
}

/// Orders two numbers as MongoDB does, NaN first.
pub fn compare(a: RawBsonRef<'_>, b: RawBsonRef<'_>) -> Ordering {
    let whole = |value: RawBsonRef<'_>| value.as_i64().or(value.as_i32().map(i64::from));
    if let (Some(a), Some(b)) = (whole(a), whole(b)) {
        return a.cmp(&b);
    }
    if let (Some(a), Some(b)) = (a.as_f64(), b.as_f64())
        && let Some(order) = a.partial_cmp(&b)
    {
        return order;
    }
    let class = |value: RawBsonRef<'_>, exact: &Option<Exact>| match exact {
        Some(_) => 2,
        None if double(value).is_nan() => 0,
        None if double(value) < 0.0 => 1,
        None => 3,
    };
    match (Exact::of(a), Exact::of(b)) {
        (Some(a), Some(b)) => a.compare(&b),
        (x, y) => class(a, &x).cmp(&class(b, &y)),
    }
}

/// Bytes that sort as the numbers do, with NaN last. `long` is the text of a number that Decimal128 cannot hold.
pub fn rank(value: RawBsonRef<'_>, long: Option<&str>) -> Vec<u8> {
    let Some(exact) = long.map_or_else(|| Exact::of(value), |text| Exact::parse(&text.to_ascii_uppercase())) else {
        let special = double(value);
        return vec![if special.is_nan() { 5 } else { 4 * u8::from(special > 0.0) }];
    };
    let size = [&super::rank::signed(exact.exponent)[..], exact.digits.as_bytes(), &[0]].concat();
    match exact.sign() {
        0 => vec![2],
        1 => [3].into_iter().chain(size).collect(),
        _ => [1].into_iter().chain(size.into_iter().map(|byte| !byte)).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decimal(text: &str) -> RawBsonRef<'static> {
        RawBsonRef::Decimal128(text.parse().unwrap())
    }

    #[test]
    fn equal_values_share_one_form() {
        for one in [RawBsonRef::Int64(1), RawBsonRef::Double(1.0), decimal("1.00"), decimal("0.1E+1")] {
            assert_eq!(canonical(one), RawBson::Int32(1));
        }
        assert_eq!(canonical(RawBsonRef::Double(-0.0)), RawBson::Int32(0));
        assert_eq!(canonical(decimal("-0.500")), canonical(RawBsonRef::Double(-0.5)));
        assert_eq!(canonical(decimal("9223372036854775807.0")), RawBson::Int64(i64::MAX));
        assert_eq!(canonical(decimal("10000000000000000000")), canonical(RawBsonRef::Double(1e19)));
        assert_ne!(canonical(decimal("0.1")), canonical(RawBsonRef::Double(0.1)));
    }

    #[test]
    fn numbers_sort_by_value_across_widths() {
        let ascending = [
            decimal("NaN"),
            RawBsonRef::Double(f64::NEG_INFINITY),
            decimal("-10.5"),
            RawBsonRef::Int32(-2),
            decimal("0.00"),
            decimal("0.1"),
            RawBsonRef::Double(0.1),
            RawBsonRef::Double(9007199254740992.0),
            RawBsonRef::Int64(9007199254740993),
            decimal("1E+400"),
            decimal("Infinity"),
        ];
        for (i, a) in ascending.iter().enumerate() {
            for (j, b) in ascending.iter().enumerate() {
                assert_eq!(compare(*a, *b), i.cmp(&j), "{a:?} against {b:?}");
            }
        }
    }
}
