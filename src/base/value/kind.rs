//! Groups BSON types into kinds whose values can be compared with each other. An int32 and a decimal are both numbers.

use bson::RawBsonRef;
use serde::{Deserialize, Serialize};

use super::{Typed, is_number};

/// Values of different kinds are never equal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    Bool,
    Number,
    Text,
    Date,
    Binary,
    ObjectId,
    Object,
    Array,
    Other,
}

impl Kind {
    /// `None` for null.
    pub fn of(value: RawBsonRef<'_>) -> Option<Self> {
        Some(match (value, Typed::of(value)) {
            (_, Some(Typed::Instant { .. })) | (RawBsonRef::DateTime(_), _) => Self::Date,
            (_, Some(Typed::Decimal(_))) => Self::Number,
            (_, Some(Typed::Time(_) | Typed::Enum { .. })) | (RawBsonRef::String(_), _) => Self::Text,
            (RawBsonRef::Null | RawBsonRef::Undefined, _) => return None,
            (RawBsonRef::Boolean(_), _) => Self::Bool,
            (RawBsonRef::Binary(_), _) => Self::Binary,
            (RawBsonRef::ObjectId(_), _) => Self::ObjectId,
            (RawBsonRef::Document(_), _) => Self::Object,
            (RawBsonRef::Array(_), _) => Self::Array,
            _ if is_number(value) => Self::Number,
            _ => Self::Other,
        })
    }

    /// The kind's name for a message, as in "the column holds numbers".
    pub fn plural(self) -> &'static str {
        match self {
            Self::Bool => "booleans",
            Self::Number => "numbers",
            Self::Text => "text",
            Self::Date => "dates",
            Self::Binary => "bytes",
            Self::ObjectId => "ObjectIds",
            Self::Object => "objects",
            Self::Array => "arrays",
            Self::Other => "special BSON values",
        }
    }
}
