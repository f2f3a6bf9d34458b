//! Encodes values as text that sorts as they do. A MongoDB index on such a *rank* follows viewkeeper's order even where
//! MongoDB's own differs, as for enums, microseconds and NaN. Ranks are stored, so the encoding must never change.

use std::fmt::Write;

use bson::RawBsonRef;

use super::order::type_order;
use super::typed::length;
use super::{Typed, fields, is_number, number, shown};

/// The rank of a list of values. No value's encoding is the start of another's, so they can follow each other.
#[derive(Default)]
pub struct Rank(Vec<u8>);

pub(super) fn signed(number: i64) -> [u8; 8] {
    (number ^ i64::MIN).to_be_bytes()
}

impl Rank {
    /// Adds the next value to sort by.
    pub fn then(mut self, value: RawBsonRef<'_>, descends: bool, nulls_greatest: bool) -> Self {
        let start = self.0.len();
        if nulls_greatest && value == RawBsonRef::Null {
            self.0.push(u8::MAX);
        } else {
            self.push(value);
        }
        self.0[start..].iter_mut().filter(|_| descends).for_each(|byte| *byte = !*byte);
        self
    }

    /// As hexadecimal text, because MongoDB sorts binaries by their length first.
    pub fn text(self) -> String {
        let mut text = String::with_capacity(self.0.len() * 2);
        self.0.iter().for_each(|byte| _ = write!(text, "{byte:02x}"));
        text
    }

    fn push(&mut self, value: RawBsonRef<'_>) {
        let (typed, plain) = (Typed::of(value), shown(value));
        if let Some(Typed::Decimal(text)) = typed {
            self.0.push(type_order(RawBsonRef::Int32(0)));
            return self.0.extend(number::rank(value, Some(text)));
        }
        self.0.push(type_order(plain));
        match plain {
            _ if is_number(plain) => self.0.extend(number::rank(plain, None)),
            RawBsonRef::String(text) => self.push_text(text, typed),
            RawBsonRef::Document(document) => self.push_all(fields(document).map(|(_, value)| value)),
            RawBsonRef::Array(items) => self.push_all(items.into_iter().flatten()),
            RawBsonRef::Binary(binary) => {
                self.0.extend((binary.bytes.len() as u32).to_be_bytes());
                self.0.push(binary.subtype.into());
                self.0.extend(binary.bytes);
            }
            RawBsonRef::ObjectId(id) => self.0.extend(id.bytes()),
            RawBsonRef::Boolean(truth) => self.0.push(truth.into()),
            RawBsonRef::DateTime(date) => {
                let nanos = if let Some(Typed::Instant { nanos, .. }) = typed { nanos } else { 0 };
                self.0.extend(signed(date.timestamp_millis()).into_iter().chain(nanos.to_be_bytes()));
            }
            RawBsonRef::Timestamp(at) => self.0.extend([at.time, at.increment].map(u32::to_be_bytes).concat()),
            _ => {}
        }
    }

    fn push_text(&mut self, text: &str, typed: Option<Typed<'_>>) {
        let place = match typed {
            Some(Typed::Enum { labels, .. }) => labels.split('\0').position(|label| label == text).map(|at| at as i128),
            Some(Typed::Time(_)) => length(text),
            _ => None,
        };
        self.0.push(place.is_none().into());
        match place {
            Some(place) => self.0.extend((place ^ i128::MIN).to_be_bytes()),
            // UTF-8 has no byte above 0xf4, so adding 1 frees 0 to end the text.
            None => self.0.extend(text.bytes().map(|byte| byte + 1).chain([0])),
        }
    }

    fn push_all<'a>(&mut self, values: impl Iterator<Item = RawBsonRef<'a>>) {
        for value in values {
            self.0.push(1);
            self.push(value);
        }
        self.0.push(0);
    }
}

#[cfg(test)]
mod tests {
    use bson::{DateTime, RawBson, rawbson};

    use super::super::compare;
    use super::*;

    #[test]
    fn ranks_sort_as_values_do_in_both_directions() {
        let decimal = |text: &str| RawBson::Decimal128(text.parse().unwrap());
        let long = format!("1{}.5", "0".repeat(40));
        let label = |label| Typed::Enum { label, labels: "low\0high\0a" }.to_bson();
        let columns = [
            vec![
                RawBson::Null,
                f64::NEG_INFINITY.into(),
                decimal("-10.5"),
                (-10).into(),
                decimal("-0.01"),
                0.into(),
                (-0.0).into(),
                decimal("0.1"),
                0.1.into(),
                1_i64.into(),
                decimal("1.00"),
                decimal("1.01"),
                12.into(),
                1e300.into(),
                decimal("Infinity"),
                f64::NAN.into(),
                "".into(),
                "a".into(),
                "a\0".into(),
                "ab".into(),
                "é".into(),
                rawbson!({"a": 1}),
                rawbson!([]),
                rawbson!([1]),
                rawbson!([1, "a"]),
                rawbson!([2]),
                false.into(),
                true.into(),
                DateTime::from_millis(-1).into(),
                Typed::instant(-1, 5),
                DateTime::from_millis(0).into(),
            ],
            vec![Typed::Decimal(&format!("-{long}")).to_bson(), 7.into(), Typed::Decimal(&long).to_bson()],
            vec![RawBson::Null, label("low"), label("high"), label("a")],
            ["-104:00:00", "09:30", "10:00:00.5", "100:00"].map(|text| Typed::Time(text).to_bson()).into(),
        ];
        for values in &columns {
            for (a, b) in itertools::iproduct!(values, values).map(|(a, b)| (a.as_raw_bson_ref(), b.as_raw_bson_ref()))
            {
                // The second value must matter only in a tie.
                let rank = |value, descends, next: i32| {
                    Rank::default().then(value, descends, false).then(next.into(), false, false).text()
                };
                let expected = compare(a, b);
                assert_eq!(rank(a, false, 2).cmp(&rank(b, false, 1)), expected.then(2.cmp(&1)), "{a:?}, {b:?}");
                assert_eq!(rank(a, true, 1).cmp(&rank(b, true, 2)), expected.reverse().then(1.cmp(&2)), "{a:?}, {b:?}");
            }
        }
    }
}
