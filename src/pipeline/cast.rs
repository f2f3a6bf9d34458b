//! Parses and prints a cast: an entry of `types`, such as `decimal(2)` or `timestamp(us) or null`.
//!
//! A cast is a single string because a Kubernetes schema cannot allow "a string or a mapping".

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_with::SerializeDisplay;

use super::problem::nearest;

#[derive(Debug, Clone, Copy, PartialEq, SerializeDisplay, Deserialize)]
#[serde(try_from = "String")]
pub struct Cast {
    pub target: Target,
    /// Store null, and do not halt, when a value cannot be cast.
    pub or_null: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Target {
    String,
    /// Text without its trailing spaces.
    Char,
    Int,
    Long,
    Double,
    /// With a scale, a string is read as the unscaled value in base64, as Debezium's `precise` mode writes it.
    Decimal(Option<i16>),
    Bool,
    Date,
    /// Without a unit, only text is read.
    Timestamp(Option<Unit>),
    Time(Unit),
    Json,
    Binary,
    Bits,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Unit {
    Seconds,
    Millis,
    Micros,
    Nanos,
}

const UNITS: [(&str, Unit); 4] =
    [("s", Unit::Seconds), ("ms", Unit::Millis), ("us", Unit::Micros), ("ns", Unit::Nanos)];

const BARE: [(&str, Target); 12] = [
    ("string", Target::String),
    ("char", Target::Char),
    ("int", Target::Int),
    ("long", Target::Long),
    ("double", Target::Double),
    ("decimal", Target::Decimal(None)),
    ("bool", Target::Bool),
    ("date", Target::Date),
    ("timestamp", Target::Timestamp(None)),
    ("json", Target::Json),
    ("binary", Target::Binary),
    ("bits", Target::Bits),
];

const GRAMMAR: &str = "use string, char, int, long, double, decimal, decimal(SCALE), bool, date, timestamp, timestamp(UNIT), \
    time(UNIT), json, binary or bits, where UNIT is s, ms, us or ns; \"or null\" may follow";

fn named<T: Copy>(table: &[(&str, T)], name: &str) -> Option<T> {
    table.iter().find(|(known, _)| *known == name).map(|&(_, value)| value)
}

fn name_of<T: PartialEq>(table: &[(&'static str, T)], value: T) -> &'static str {
    table.iter().find(|(_, known)| *known == value).map_or("", |(name, _)| name)
}

impl FromStr for Cast {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (word, or_null) = text.strip_suffix(" or null").map_or((text, false), |word| (word, true));
        let target = match word.strip_suffix(')').and_then(|call| call.split_once('(')) {
            Some(("decimal", scale)) => scale.parse().ok().map(|scale| Target::Decimal(Some(scale))),
            Some(("timestamp", unit)) => named(&UNITS, unit).map(|unit| Target::Timestamp(Some(unit))),
            Some(("time", unit)) => named(&UNITS, unit).map(Target::Time),
            _ => named(&BARE, word),
        };
        target.map(|target| Self { target, or_null }).ok_or_else(|| {
            let near = nearest(word, &BARE.map(|(name, _)| name)).map(|name| format!(" (did you mean {name:?}?)"));
            format!("{text:?} is not a type{}; {GRAMMAR}", near.unwrap_or_default())
        })
    }
}

impl fmt::Display for Cast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.target {
            Target::Decimal(Some(scale)) => write!(f, "decimal({scale})"),
            Target::Timestamp(Some(unit)) => write!(f, "timestamp({})", name_of(&UNITS, unit)),
            Target::Time(unit) => write!(f, "time({})", name_of(&UNITS, unit)),
            bare => f.write_str(name_of(&BARE, bare)),
        }?;
        f.write_str(if self.or_null { " or null" } else { "" })
    }
}

impl TryFrom<String> for Cast {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl JsonSchema for Cast {
    fn schema_name() -> Cow<'static, str> {
        "Cast".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let bare = BARE.map(|(name, _)| name).join("|");
        let pattern = format!(r"^({bare}|decimal\([-+]?[0-9]{{1,5}}\)|(timestamp|time)\((s|ms|us|ns)\))( or null)?$");
        json_schema!({"type": "string", "pattern": pattern})
    }
}
