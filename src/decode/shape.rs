//! A record's *shape*: the names of its columns, and the kind of value in each. Ingest merges shapes into the
//! projection's column catalogue, against which the pipeline is checked.

use std::collections::BTreeSet;
use std::sync::Arc;

use bitflags::bitflags;
use bson::RawBsonRef;
use serde::{Deserialize, Serialize};

use super::wire::{Image, Json, Payload, Type};
use crate::base::value::{Kind, Typed, is_nan};
use crate::pipeline::spec::{Cast, Target};

bitflags! {
    /// Facts about a column beyond its kind, from its type or from a value. The catalogue stores these flags by name.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
    #[serde(transparent)]
    pub struct Traits: u16 {
        /// The column's values may be of any kind.
        const JSON = 1;
        /// The column's text is a time of day or a duration.
        const TIME = 1 << 1;
        /// The column holds numbers, so any text in it is a number that Decimal128 cannot hold.
        const DECIMAL = 1 << 2;
        /// The column's type allows `UNRULY` values, whether or not one has been seen.
        const WIDE = 1 << 3;
        /// An index misorders some value: NaN, a decimal kept as text, or a time below 0 or of 100 hours or more.
        const UNRULY = 1 << 4;
        /// A timestamp has digits below the millisecond.
        const FINE = 1 << 5;
        /// The schema says that the column's text is a number in the source database.
        const NUMERIC_TEXT = 1 << 6;
        /// Some text is not a number with a decimal point, such as "9.90", or was cast to text.
        const WORDS = 1 << 7;
        /// Some text ends with a space.
        const PADDED = 1 << 8;
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct SeenColumn {
    /// `None` for null, and for a value that was not sent or is not stored.
    pub kind: Option<Kind>,
    /// For an array: the kinds of its items.
    pub items: BTreeSet<Kind>,
    pub traits: Traits,
    /// Whether the schema gives the column a default.
    pub has_default: bool,
    /// For text, which may be padded: its number of characters.
    pub width: Option<u32>,
    /// For an enum: its labels in declared order, separated by NUL.
    pub labels: Option<Arc<str>>,
    /// For an enum: the value, if it is not among the labels.
    pub unlisted: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Shape {
    /// The names of `columns`, each followed by a NUL.
    pub names: String,
    pub columns: Vec<SeenColumn>,
    /// Whether the record has every column of its row.
    pub is_whole: bool,
    /// Whether the source compares text as if it had no trailing spaces, as SQL Server does.
    pub ignores_padding: bool,
    /// Whether the record is a PostgreSQL update without `before`, in which an unchanged value may arrive as null.
    pub may_null_unchanged: bool,
}

impl Shape {
    /// Empties the shape for the next record, keeping its buffers. `connector` is as in `Record`.
    pub(super) fn reset(mut self, value: &Payload<'_>, connector: Option<&str>) -> Self {
        self.names.clear();
        self.columns.clear();
        self.ignores_padding = connector == Some(r#""sqlserver""#);
        self.may_null_unchanged = connector == Some(r#""postgresql""#)
            && matches!(value, Payload::Object(Image { members, .. })
                if members.raw("op") == Some(r#""u""#) && members.raw("before").is_none_or(|raw| raw == "null"));
        Self { is_whole: false, ..self }
    }

    pub fn push(&mut self, name: &str, seen: SeenColumn) {
        self.names.extend([name, "\0"]);
        self.columns.push(seen);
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
    /// For a computed column's value. Its text is meant as text, as under the cast `string`.
    pub fn of_computed(value: RawBsonRef<'_>) -> Self {
        let mut seen = Self::of(value, &Json::Null, &Type::Any, None);
        seen.traits.set(Traits::WORDS, value.as_str().is_some());
        seen
    }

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
        let mut seen = Self { kind: Kind::of(value), ..Self::default() };
        match value {
            RawBsonRef::String(text) if traits.contains(Traits::TIME) => {
                traits.set(Traits::UNRULY, text.find(':') != Some(2))
            }
            RawBsonRef::String(_)
                if traits.contains(Traits::DECIMAL) || cast.is_none() && matches!(json, Json::Number(_)) =>
            {
                seen.kind = Some(Kind::Number);
                traits |= Traits::DECIMAL | Traits::UNRULY;
            }
            RawBsonRef::String(text) => {
                traits.set(Traits::WORDS, cast.is_some() || !is_decimal_text(text));
                // The cast `string` keeps digits below the millisecond only in a key column.
                let is_long = text.len() > "1970-01-01T00:00:00.001Z".len();
                traits.set(Traits::FINE, matches!(of, Type::Timestamp(_)) && is_long);
                traits.set(Traits::PADDED, text.ends_with(' '));
                seen.width = Some(text.chars().count() as u32);
                if let (Type::Enum(labels), None) = (of, cast) {
                    seen.labels = Some(labels.clone());
                    seen.unlisted = (!labels.split('\0').any(|label| label == text)).then(|| text.to_owned());
                }
            }
            RawBsonRef::Array(items) => seen.items.extend(items.into_iter().flatten().filter_map(Kind::of)),
            RawBsonRef::Double(_) | RawBsonRef::Decimal128(_) => {
                traits.set(Traits::UNRULY, is_nan(value));
                traits |= if value.as_f64().is_some() { Traits::WIDE } else { Traits::empty() };
            }
            _ => traits.set(Traits::FINE, matches!(Typed::of(value), Some(Typed::Instant { .. }))),
        }
        Self { traits, ..seen }
    }
}
