//! A value's type according to its schema, in one form for Kafka Connect's JSON, JSON Schema and Avro.

use std::sync::{Arc, Weak};

use serde_json::Value;

use crate::pipeline::spec::Unit;

/// A struct's fields.
#[derive(Debug)]
pub struct Fields {
    in_order: Vec<(String, Type)>,
    /// Indexes into `in_order`, sorted by name.
    by_name: Vec<usize>,
}

impl FromIterator<(String, Type)> for Fields {
    fn from_iter<I: IntoIterator<Item = (String, Type)>>(fields: I) -> Self {
        let in_order = Vec::from_iter(fields);
        let mut by_name = Vec::from_iter(0..in_order.len());
        by_name.sort_by_key(|&place| &in_order[place].0);
        Self { in_order, by_name }
    }
}

impl Fields {
    pub fn iter(&self) -> impl Iterator<Item = &(String, Type)> {
        self.in_order.iter()
    }

    fn get(&self, name: &str, place: usize) -> Option<&Type> {
        let at = |place: usize| self.in_order.get(place).filter(|field| field.0 == name).map(|field| &field.1);
        let sorted = || self.by_name.partition_point(|&place| self.in_order[place].0.as_str() < name);
        at(place).or_else(|| at(*self.by_name.get(sorted())?))
    }
}

const STRUCTURED: [&str; 3] = ["StructuredDate", "StructuredTime", "StructuredZonedTime"];

#[derive(Debug, Clone)]
pub enum Type {
    /// There is no schema.
    Any,
    /// MongoDB's Extended JSON.
    Extended,
    Bool,
    Int,
    Long,
    Double,
    Text,
    /// The labels in declared order, separated by NUL.
    Enum(Arc<str>),
    /// Text that is a number at the source, as under `decimal.handling.mode=string`.
    NumericText,
    Bytes,
    Decimal(i32),
    VariableDecimal,
    Date,
    Timestamp(Unit),
    /// A date or a timestamp as ISO 8601 text.
    IsoTimestamp,
    Time(Unit),
    /// A date, a timestamp or a time of day, as a struct of its parts.
    Structured,
    /// A bit string of at most 64 bits.
    Bits,
    Json,
    Array(Arc<Type>),
    /// Keys and values.
    Map(Arc<(Type, Type)>),
    Struct(Arc<Fields>),
    /// A struct's field whose default is not null. `member` returns the inner type.
    Defaulted(Arc<Type>),
    /// A recursive Avro record's reference to itself.
    Enclosing(Weak<Fields>),
    /// An Avro union of several types, whose value is `[branch, value]`.
    Union(Arc<[Type]>),
}

impl Type {
    /// The type of a member. Tries the index `place` first, since rows list their columns in the schema's order.
    pub fn member(&self, name: &str, place: usize) -> &Self {
        match self.field(name, place) {
            Self::Defaulted(of) => of,
            of => of,
        }
    }

    pub fn has_default(&self, name: &str, place: usize) -> bool {
        matches!(self.field(name, place), Self::Defaulted(_))
    }

    /// Wraps the type in `Defaulted` if the field's schema has a default other than null.
    pub fn with_default_of(self, field: &Value) -> Self {
        if field["default"].is_null() { self } else { Self::Defaulted(Arc::new(self)) }
    }

    fn field(&self, name: &str, place: usize) -> &Self {
        match self {
            Self::Struct(fields) => fields.get(name, place).unwrap_or(&Self::Any),
            Self::Map(entry) => &entry.1,
            Self::Extended => self,
            _ => &Self::Any,
        }
    }

    /// Applies a logical type of Kafka Connect or Debezium. One that is not known here keeps its plain type.
    pub fn with_logical_type(self, name: &str, parameters: &Value) -> Result<Self, String> {
        let parameter = |name| parameter(&parameters[name]);
        let at_source = parameters["__debezium.source.column.type"].as_str().unwrap_or_default().to_ascii_uppercase();
        if matches!(self, Self::Text) && ["NUMERIC", "DECIMAL", "NUMBER"].iter().any(|it| at_source.starts_with(it)) {
            return Ok(Self::NumericText);
        }
        let prefixes = ["org.apache.kafka.connect.data.", "io.debezium.time.", "io.debezium.data."];
        let Some(name) = prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)) else { return Ok(self) };
        Ok(match (name, &self) {
            ("Decimal", Self::Bytes) => Self::Decimal(parameter("scale").ok_or("a decimal has no scale")?),
            ("VariableScaleDecimal", Self::Struct(_)) => Self::VariableDecimal,
            ("Date", Self::Int | Self::Long) => Self::Date,
            ("Timestamp", Self::Long) => Self::Timestamp(Unit::Millis),
            ("MicroTimestamp", Self::Long) => Self::Timestamp(Unit::Micros),
            ("NanoTimestamp", Self::Long) => Self::Timestamp(Unit::Nanos),
            ("ZonedTimestamp" | "IsoTimestamp" | "IsoDate", Self::Text) => Self::IsoTimestamp,
            ("Time", Self::Int | Self::Long) => Self::Time(Unit::Millis),
            ("MicroTime", Self::Long) => Self::Time(Unit::Micros),
            ("NanoTime", Self::Long) => Self::Time(Unit::Nanos),
            ("Bits", Self::Bytes) if parameter("length").is_some_and(|length| length <= 64) => Self::Bits,
            // Debezium puts a backslash before a comma in one of MySQL's labels.
            ("Enum", Self::Text) => parameters["allowed"]
                .as_str()
                .map_or(self, |allowed| Self::Enum(allowed.replace(',', "\0").replace("\\\0", ",").into())),
            ("Json", Self::Text) => Self::Json,
            // Match by prefix, as these names may continue with a precision and a column's name.
            (_, Self::Struct(_)) if STRUCTURED.iter().any(|start| name.starts_with(start)) => Self::Structured,
            _ => self,
        })
    }
}

/// A schema's parameter, which converters write as text or as a number.
pub fn parameter(value: &Value) -> Option<i32> {
    value.as_str().map_or_else(|| value.as_i64()?.try_into().ok(), |text| text.parse().ok())
}
