//! What one record shows of its table's columns: their names, and what kind of value each holds.

use std::sync::Arc;

use bitflags::bitflags;
use bson::RawBsonRef;
use serde::{Deserialize, Serialize};

use super::wire::{Image, Json, Object, Payload, Type};
use crate::base::value::{Kind, Typed, is_nan};
use crate::pipeline::spec::{Cast, Target};

bitflags! {
    /// What a column's type or one of its values says, beyond its kind. Stored by these names.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
    #[serde(transparent)]
    pub struct Traits: u16 {
        /// Its values may be of any kind.
        const JSON = 1;
        /// Its text is a time of day or a length of time.
        const TIME = 1 << 1;
        /// It holds numbers, so its text is a number that Decimal128 cannot hold.
        const DECIMAL = 1 << 2;
        /// Its type allows for values that are `UNRULY`.
        const WIDE = 1 << 3;
        /// A value sorts elsewhere than an index has it: NaN, a long decimal, or a time below 0 or from 100 hours.
        const UNRULY = 1 << 4;
        /// A timestamp has digits below the millisecond.
        const FINE = 1 << 5;
        /// The schema says that its text is a number at the source.
        const NUMERIC_TEXT = 1 << 6;
        /// Some text is not a number with a decimal point.
        const WORDS = 1 << 7;
        /// Some text ends with a space.
        const PADDED = 1 << 8;
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct SeenColumn {
    /// `None` for null, and for a value that was not sent or is not stored.
    pub kind: Option<Kind>,
    pub traits: Traits,
    /// Whether the schema gives the column a default.
    pub has_default: bool,
    /// Of text that may be padded: its number of characters.
    pub width: Option<u32>,
    /// Of an enum: its labels in their order, with a NUL between them.
    pub labels: Option<Arc<str>>,
    /// Of an enum: the value, if it is not among the labels.
    pub unlisted: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Shape {
    /// Each followed by a NUL.
    pub names: String,
    pub columns: Vec<SeenColumn>,
    /// Whether the record has every column of its row.
    pub is_whole: bool,
    /// Whether the source compares text as if it had no trailing spaces, as SQL Server does.
    pub ignores_padding: bool,
    /// Whether it is an update from PostgreSQL without the old row, in which an unchanged value may arrive as null.
    pub may_null_unchanged: bool,
}

impl Shape {
    /// Empty, for the next record. `origin` is the `source` member of Debezium's envelope.
    pub(super) fn renewed(mut self, value: &Payload<'_>, origin: &Object<'_>) -> Self {
        self.names.clear();
        self.columns.clear();
        let connector = origin.raw("connector");
        self.ignores_padding = connector == Some(r#""sqlserver""#);
        self.may_null_unchanged = connector == Some(r#""postgresql""#)
            && matches!(value, Payload::Object(Image { members, .. })
                if members.raw("op") == Some(r#""u""#) && members.raw("before").is_none_or(|raw| raw == "null"));
        Self { is_whole: false, ..self }
    }

    pub fn push(&mut self, name: &str, sighting: SeenColumn) {
        self.names.extend([name, "\0"]);
        self.columns.push(sighting);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &SeenColumn)> {
        self.names.split('\0').zip(&self.columns)
    }
}

fn is_decimal_text(text: &str) -> bool {
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    unsigned.starts_with(|first: char| first.is_ascii_digit())
        && unsigned.split_once('.').is_some_and(|(whole, fraction)| is_digits(whole) && is_digits(fraction))
}

impl SeenColumn {
    /// `value` is what `json` has become under its type and its cast.
    pub(super) fn of(value: RawBsonRef<'_>, json: &Json<'_>, of: &Type, cast: Option<&Cast>) -> Self {
        let mut traits = match (cast.map(|cast| cast.target), of) {
            (Some(Target::Json), _) | (None, Type::Json | Type::Union(_)) => Traits::JSON,
            (Some(Target::Time(_)), _) | (None, Type::Time(_)) => Traits::TIME | Traits::WIDE,
            (Some(Target::Decimal(None)), _) | (None, Type::VariableDecimal) => Traits::DECIMAL | Traits::WIDE,
            (Some(Target::Decimal(_)), _) | (None, Type::Decimal(_)) => Traits::DECIMAL,
            (None, Type::Structured) if value.as_str().is_some() => Traits::TIME | Traits::WIDE,
            (None, Type::NumericText) => Traits::NUMERIC_TEXT,
            _ => Traits::empty(),
        };
        let mut sighting = Self { kind: Kind::of(value), ..Self::default() };
        match value {
            RawBsonRef::String(text) if traits.contains(Traits::TIME) => {
                traits.set(Traits::UNRULY, text.find(':') != Some(2))
            }
            RawBsonRef::String(_)
                if traits.contains(Traits::DECIMAL) || cast.is_none() && matches!(json, Json::Number(_)) =>
            {
                sighting.kind = Some(Kind::Number);
                traits |= Traits::DECIMAL | Traits::UNRULY;
            }
            RawBsonRef::String(text) => {
                traits.set(Traits::WORDS, cast.is_some() || !is_decimal_text(text));
                // Only in a key does the cast `string` give more than milliseconds.
                traits.set(
                    Traits::FINE,
                    matches!(of, Type::Timestamp(_)) && text.len() > "1970-01-01T00:00:00.001Z".len(),
                );
                traits.set(Traits::PADDED, text.ends_with(' '));
                sighting.width = Some(text.chars().count() as u32);
                if let (Type::Enum(labels), None) = (of, cast) {
                    sighting.labels = Some(labels.clone());
                    sighting.unlisted = (!labels.split('\0').any(|label| label == text)).then(|| text.to_owned());
                }
            }
            RawBsonRef::Double(_) | RawBsonRef::Decimal128(_) => {
                traits.set(Traits::UNRULY, is_nan(value));
                traits |= if value.as_f64().is_some() { Traits::WIDE } else { Traits::empty() };
            }
            _ => traits.set(Traits::FINE, matches!(Typed::of(value), Some(Typed::Instant { .. }))),
        }
        Self { traits, ..sighting }
    }
}
