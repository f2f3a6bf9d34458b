//! The pipeline as users write it. Doc comments here become the descriptions in the Kubernetes resource.
//!
//! Defaults are left out when serialising: the serialised text tells whether a pipeline or view has changed, and a
//! field added in a later release must not make it look so.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use super::cast::{Cast, Target, Unit};

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Which topics to keep as projections, and which views to join from them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Spec {
    /// Each projection keeps the latest state of one topic's rows in one collection.
    pub projections: Vec<Projection>,
    /// Each view keeps one nested document for each row of a projection.
    #[serde(default, skip_serializing_if = "is_default")]
    pub views: Vec<View>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Projection {
    /// The name of the projection and of its collection.
    pub name: String,
    /// The Kafka topic to read.
    pub topic: String,
    /// The columns that identify a row. They cannot be changed later.
    pub key: Vec<String>,
    /// The shape of the topic's records.
    #[serde(default, skip_serializing_if = "is_default")]
    pub format: Format,
    /// How values are written. Avro needs a schema registry.
    #[serde(default, skip_serializing_if = "is_default")]
    pub encoding: Encoding,
    /// How keys are written. Omitted: like the values.
    #[serde(default, skip_serializing_if = "is_default")]
    pub key_encoding: Option<Encoding>,
    /// The only columns to store, the key's among them. Omitted: all of them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub columns: Option<Vec<String>>,
    /// Casts, as column: type. Records that carry a schema need none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub types: BTreeMap<String, Cast>,
    /// The connector's unavailable.value.placeholder, if it is not Debezium's default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unavailable_value_placeholder: Option<String>,
    /// What a truncate does: halt the topic, or remove the rows older than it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_truncate: OnTruncate,
    /// Indexes for your own queries. Those that joins need are made without asking.
    #[serde(default, skip_serializing_if = "is_default")]
    pub indexes: Vec<ProjectionIndex>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    #[default]
    Debezium,
    DebeziumFlat,
    GoldenGate,
    Basic,
    // Another name for `Basic`. A serde alias would be missing from the Kubernetes resource's schema.
    Db2,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Encoding {
    #[default]
    Json,
    Avro,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum OnTruncate {
    #[default]
    Halt,
    Apply,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ProjectionIndex {
    /// The columns, in order. "-column" descends.
    pub columns: Vec<String>,
    /// Halt when two rows have the same values. As in SQL, rows with a null are exempt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unique: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct View {
    /// The name of the view and of its collection.
    pub name: String,
    /// The projection whose rows are the roots: one document each.
    pub from: String,
    /// The root's columns to keep. Omitted: all of them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fields: Option<Vec<String>>,
    /// Output names for columns, as column: name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rename: BTreeMap<String, String>,
    /// The rows to nest, as a flat list with dotted paths.
    #[serde(default, skip_serializing_if = "is_default")]
    pub embed: Vec<Embed>,
    /// Indexes for your own queries.
    #[serde(default, skip_serializing_if = "is_default")]
    pub indexes: Vec<ViewIndex>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Embed {
    /// Where the rows go. "invoices.lines" is the field "lines" of each element of the embed "invoices".
    #[serde(rename = "as")]
    pub path: String,
    /// The projection to take one row from: an object, or null when nothing matches.
    #[serde(default, skip_serializing_if = "is_default")]
    pub one: Option<String>,
    /// The projection to take all matching rows from: an array.
    #[serde(default, skip_serializing_if = "is_default")]
    pub many: Option<String>,
    /// The join, as embedded row's column: parent's column. Null matches nothing.
    #[serde(rename = "match")]
    pub matches: BTreeMap<String, String>,
    /// The columns to keep. Omitted: all of them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fields: Option<Vec<String>>,
    /// Output names for columns, as column: name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rename: BTreeMap<String, String>,
    /// The columns to order by. "-column" descends, and the key breaks ties.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sort: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ViewIndex {
    /// Dotted paths in the document, in order. "-path" descends.
    pub fields: Vec<String>,
    /// Halt when two documents have the same values. As in SQL, documents with a null are exempt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unique: bool,
}

/// Splits "-name" into the name and whether it descends.
pub fn direction(term: &str) -> (&str, bool) {
    term.strip_prefix('-').map_or((term, false), |name| (name, true))
}

/// The bytes of `unavailableValuePlaceholder`: text, or "hex:" and digits. `None` if they are bad or there are none.
pub fn placeholder_bytes(setting: &str) -> Option<Vec<u8>> {
    let Some(hex) = setting.strip_prefix("hex:") else { return (!setting.is_empty()).then(|| setting.into()) };
    let digits: Vec<u32> = hex.chars().map(|digit| digit.to_digit(16)).collect::<Option<_>>()?;
    let (pairs, rest) = digits.as_chunks::<2>();
    (!pairs.is_empty() && rest.is_empty()).then(|| pairs.iter().map(|[high, low]| (high * 16 + low) as u8).collect())
}
