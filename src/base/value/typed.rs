//! Values that mean more than their BSON type can hold, such as a timestamp's microseconds or an enum's order.
//!
//! Between the decoder and a finished document, such a value is a binary with a private subtype. It can then go through
//! partial updates, expressions and aggregates like any other value. Applications see only its *shown* form, which is a
//! plain date or string.

use std::cmp::Ordering;

use bigdecimal::BigDecimal;
use bson::spec::BinarySubtype;
use bson::{Binary, DateTime, RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use super::{fields, is_number};

const SUBTYPE: BinarySubtype = BinarySubtype::UserDefined(0xf7);
/// A prefix that keeps a source's own binary with the same subtype from being mistaken for a `Typed` value.
const MARK: &[u8] = b"\xff\0typed";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Typed<'a> {
    /// Shown as a date. `nanos` is the part below the millisecond, from 1 to 999,999.
    Instant { millis: i64, nanos: i32 },
    /// A time of day or a duration, shown as text such as `-104:12:00.5`.
    Time(&'a str),
    /// A number that Decimal128 cannot hold, shown as text.
    Decimal(&'a str),
    /// Shown as its label. `labels` lists all the enum's labels in declared order, separated by NUL.
    Enum { label: &'a str, labels: &'a str },
}

impl<'a> Typed<'a> {
    pub fn of(value: RawBsonRef<'a>) -> Option<Self> {
        let binary = value.as_binary().filter(|binary| binary.subtype == SUBTYPE)?;
        let (tag, rest) = binary.bytes.strip_prefix(MARK)?.split_first()?;
        let text = || str::from_utf8(rest).ok();
        match tag {
            b'i' => {
                let (millis, nanos) = rest.split_first_chunk()?;
                let nanos = i32::from_le_bytes(nanos.try_into().ok()?);
                Some(Self::Instant { millis: i64::from_le_bytes(*millis), nanos })
            }
            b't' => text().map(Self::Time),
            b'd' => text().map(Self::Decimal),
            b'e' => text()?.split_once('\0').map(|(label, labels)| Self::Enum { label, labels }),
            _ => None,
        }
    }

    /// A plain date if `nanos` is 0.
    pub fn instant(millis: i64, nanos: i32) -> RawBson {
        if nanos == 0 { DateTime::from_millis(millis).into() } else { Self::Instant { millis, nanos }.to_bson() }
    }

    pub fn to_bson(self) -> RawBson {
        let bytes = match self {
            Self::Instant { millis, nanos } => [MARK, b"i", &millis.to_le_bytes(), &nanos.to_le_bytes()].concat(),
            Self::Time(text) => [MARK, b"t", text.as_bytes()].concat(),
            Self::Decimal(text) => [MARK, b"d", text.as_bytes()].concat(),
            Self::Enum { label, labels } => [MARK, b"e", label.as_bytes(), b"\0", labels.as_bytes()].concat(),
        };
        RawBson::Binary(Binary { subtype: SUBTYPE, bytes })
    }

    fn shown(self) -> RawBsonRef<'a> {
        match self {
            Self::Instant { millis, .. } => RawBsonRef::DateTime(DateTime::from_millis(millis)),
            Self::Time(text) | Self::Decimal(text) | Self::Enum { label: text, .. } => RawBsonRef::String(text),
        }
    }

    /// Compares by the rules of this value's type. `None` if `other` cannot be read as a value of that type.
    pub fn compare(self, other: RawBsonRef<'_>) -> Option<Ordering> {
        let (typed, text) = (Typed::of(other), shown(other).as_str());
        Some(match self {
            Self::Instant { millis, nanos } => {
                let rest = if let Some(Typed::Instant { nanos, .. }) = typed { nanos } else { 0 };
                (millis, nanos).cmp(&(shown(other).as_datetime()?.timestamp_millis(), rest))
            }
            Self::Time(own) => length(own)?.cmp(&length(text?)?),
            Self::Enum { label, labels } => {
                let place = |label| labels.split('\0').position(|known| known == label);
                place(label)?.cmp(&place(text?)?)
            }
            Self::Decimal(own) => {
                let digits = match (typed, other) {
                    (Some(Typed::Decimal(digits)), _) => digits.to_owned(),
                    (_, RawBsonRef::Decimal128(number)) => number.to_string(),
                    _ if is_number(other) => bson::Bson::try_from(other).ok()?.to_string(),
                    _ => return None,
                };
                match digits.parse::<BigDecimal>() {
                    Ok(number) => own.parse::<BigDecimal>().ok()?.cmp(&number),
                    // NaN and the infinities.
                    Err(_) if digits.starts_with('-') => Ordering::Greater,
                    Err(_) => Ordering::Less,
                }
            }
        })
    }
}

/// Converts text such as `-104:12:00.5` or `08:30` to nanoseconds.
pub(super) fn length(text: &str) -> Option<i128> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (clock, fraction) = text.split_once('.').unwrap_or((text, ""));
    let mut parts = clock.splitn(3, ':').map(|part| part.parse::<u64>().ok().map(i128::from));
    let seconds = parts.next()?? * 3600 + parts.next()?? * 60 + parts.next().unwrap_or(Some(0))?;
    Some(sign * (seconds * 1_000_000_000 + i128::from(format!("{fraction:0<9.9}").parse::<u32>().ok()?)))
}

/// Converts a `Typed` value to the plain form that applications see. Does not look inside arrays and objects.
pub fn shown(value: RawBsonRef<'_>) -> RawBsonRef<'_> {
    Typed::of(value).map_or(value, Typed::shown)
}

/// Applies [`shown`] to every value of a document, at every depth.
pub fn shown_document(document: RawDocumentBuf) -> RawDocumentBuf {
    fn within(document: &RawDocument) -> RawDocumentBuf {
        fields(document).map(|(name, value)| (name, deep(value))).collect()
    }
    fn deep(value: RawBsonRef<'_>) -> RawBson {
        match value {
            RawBsonRef::Document(document) => RawBson::Document(within(document)),
            RawBsonRef::Array(items) => RawBson::Array(items.into_iter().flatten().map(deep).collect()),
            _ => shown(value).into(),
        }
    }
    if may_be_typed(&document) { within(&document) } else { document }
}

/// A quick test. If it is false, the document holds no `Typed` value at any depth.
pub fn may_be_typed(document: &RawDocument) -> bool {
    let bytes = document.as_bytes();
    bytes.contains(&MARK[0]) && bytes.windows(MARK.len()).any(|window| window == MARK)
}
