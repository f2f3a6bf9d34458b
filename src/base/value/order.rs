//! The sort order of values. Types sort in MongoDB's order, and text sorts by code point. A `Typed` value sorts as its
//! column's type does: an enum, for example, by the declared order of its labels.

use std::cmp::Ordering;

use bson::RawBsonRef;

use super::{Typed, fields, is_nan, number, shown};

const NUMBER: u8 = 1;

pub(super) fn type_order(value: RawBsonRef<'_>) -> u8 {
    match value {
        RawBsonRef::Null => 0,
        RawBsonRef::Int32(_) | RawBsonRef::Int64(_) | RawBsonRef::Double(_) | RawBsonRef::Decimal128(_) => NUMBER,
        RawBsonRef::String(_) => 2,
        RawBsonRef::Document(_) => 3,
        RawBsonRef::Array(_) => 4,
        RawBsonRef::Binary(_) => 5,
        RawBsonRef::ObjectId(_) => 6,
        RawBsonRef::Boolean(_) => 7,
        RawBsonRef::DateTime(_) => 8,
        RawBsonRef::Timestamp(_) => 9,
        _ => 10,
    }
}

pub fn is_number(value: RawBsonRef<'_>) -> bool {
    type_order(value) == NUMBER
}

/// The order of `sort`, `min` and `max`. As in PostgreSQL, NaN is above every other number.
pub fn compare(a: RawBsonRef<'_>, b: RawBsonRef<'_>) -> Ordering {
    let by_type = |a, b| Typed::of(a)?.compare(b);
    by_type(a, b).or_else(|| by_type(b, a).map(Ordering::reverse)).unwrap_or_else(|| {
        let order = index_order(shown(a), shown(b));
        if is_number(a) && is_number(b) { is_nan(a).cmp(&is_nan(b)).then(order) } else { order }
    })
}

/// The order in which MongoDB sorts stored values. Unlike `compare`, it puts NaN first and does not interpret `Typed`.
pub fn index_order(a: RawBsonRef<'_>, b: RawBsonRef<'_>) -> Ordering {
    use RawBsonRef as V;
    match (a, b) {
        _ if is_number(a) && is_number(b) => number::compare(a, b),
        (V::String(a), V::String(b)) => a.cmp(b),
        (V::Boolean(a), V::Boolean(b)) => a.cmp(&b),
        (V::DateTime(a), V::DateTime(b)) => a.cmp(&b),
        (V::Timestamp(a), V::Timestamp(b)) => a.cmp(&b),
        (V::ObjectId(a), V::ObjectId(b)) => a.cmp(&b),
        (V::Binary(a), V::Binary(b)) => {
            (a.bytes.len(), u8::from(a.subtype), a.bytes).cmp(&(b.bytes.len(), u8::from(b.subtype), b.bytes))
        }
        (V::Document(a), V::Document(b)) => lexicographic(fields(a).map(|(_, v)| v), fields(b).map(|(_, v)| v)),
        (V::Array(a), V::Array(b)) => {
            lexicographic(a.into_iter().map_while(Result::ok), b.into_iter().map_while(Result::ok))
        }
        _ => type_order(a).cmp(&type_order(b)),
    }
}

fn lexicographic<'a>(
    mut a: impl Iterator<Item = RawBsonRef<'a>>,
    mut b: impl Iterator<Item = RawBsonRef<'a>>,
) -> Ordering {
    loop {
        match (a.next(), b.next()) {
            (Some(x), Some(y)) => match index_order(x, y) {
                Ordering::Equal => {}
                order => return order,
            },
            (x, y) => return x.is_some().cmp(&y.is_some()),
        }
    }
}
