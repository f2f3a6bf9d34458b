//! Parses two kinds of value in a view's spec: aggregates such as `sum(total)`, and constants.

use std::str::FromStr;

use bson::{Bson, RawBson};

use super::spec::Constant;

const GRAMMAR: &str = "write count, or sum, avg, min, max or countDistinct of a field, as in sum(total); for a formula, \
                       name a computed field";

/// An entry of `aggregates`. The argument names a field of the embed's objects, or else a column of the embedded rows.
#[derive(Debug, Clone, PartialEq)]
pub enum Aggregate {
    Count,
    CountDistinct(String),
    Sum(String),
    Avg(String),
    Min(String),
    Max(String),
}

impl Aggregate {
    pub fn field(&self) -> Option<&String> {
        match self {
            Self::Count => None,
            Self::CountDistinct(field) | Self::Sum(field) | Self::Avg(field) | Self::Min(field) | Self::Max(field) => {
                Some(field)
            }
        }
    }
}

impl FromStr for Aggregate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let call = text.trim().strip_suffix(')').and_then(|call| call.split_once('('));
        let (function, field) = call.map_or((text.trim(), ""), |(function, field)| (function.trim(), field.trim()));
        match (function.to_ascii_lowercase().as_str(), field) {
            ("count", "" | "*") => Ok(Self::Count),
            (_, _) if field.is_empty() || field.contains(['*', '+', '/', '(', '\0']) => Err(GRAMMAR.to_owned()),
            ("sum", _) => Ok(Self::Sum(field.to_owned())),
            ("avg", _) => Ok(Self::Avg(field.to_owned())),
            ("countdistinct", _) => Ok(Self::CountDistinct(field.to_owned())),
            ("min", _) => Ok(Self::Min(field.to_owned())),
            ("max", _) => Ok(Self::Max(field.to_owned())),
            _ => Err(GRAMMAR.to_owned()),
        }
    }
}

impl Constant {
    /// Reads the constant as Extended JSON, so that `{$date: ...}` becomes a date.
    pub fn to_bson(&self) -> Result<RawBson, String> {
        let unstorable = |_| "it is not valid Extended JSON; a date reads {$date: \"2030-01-31T09:00:00Z\"}".to_owned();
        RawBson::try_from(Bson::try_from(self.0.clone()).map_err(unstorable)?).map_err(unstorable)
    }
}
