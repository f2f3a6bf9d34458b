//! The pipeline as users write it. The doc comments on its fields become the descriptions in the Kubernetes CRD.
//!
//! Defaults are omitted when serialising. The service compares the serialised text to detect a changed pipeline or
//! view, so a field added in a later release must not change that text. In a struct with `serde_with::apply`, every
//! field is optional and omitted in this way, except the required ones, which are marked `skip_apply`.

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::Formula;
pub use super::cast::{Cast, Target, Unit};

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The Kafka topics to store as projections, and the views to build from those projections.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Spec {
    /// The connectors that write the topics. While a connector's heartbeats are missing, its views are not up to date.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sources: Vec<Source>,
    /// A projection is a MongoDB collection with the latest state of each row of a topic.
    pub projections: Vec<Projection>,
    /// A view is a MongoDB collection with one nested document for each of its root rows, or for each group of them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub views: Vec<View>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Source {
    /// The name that projections give in their source field.
    pub name: String,
    /// The connector's heartbeat topic, such as __debezium-heartbeat.shop. If omitted, the connector is not monitored.
    #[serde(default, skip_serializing_if = "is_default")]
    pub heartbeat_topic: Option<String>,
    /// The connector's transaction topic, such as shop.transaction. If set, the views show only whole transactions.
    #[serde(default, skip_serializing_if = "is_default")]
    pub transaction_topic: Option<String>,
    /// How long to wait for a heartbeat, or for the rest of a transaction, before that is an error. Default: 60.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_silence_seconds: Option<u32>,
}

impl Source {
    pub fn max_silence(&self) -> u32 {
        self.max_silence_seconds.unwrap_or(60)
    }
}

impl Spec {
    /// The source that writes a projection's topics. A projection may omit `source` if the pipeline has only one.
    pub fn source_of(&self, projection: &Projection) -> Option<&Source> {
        match (&projection.source, &self.sources[..]) {
            (None, [only]) => Some(only),
            (name, all) => all.iter().find(|source| Some(&source.name) == name.as_ref()),
        }
    }
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Projection {
    /// The name of the projection and of its collection.
    #[serde_with(skip_apply)]
    pub name: String,
    /// The Kafka topic to read. Set exactly one of topic, topics and topicPattern.
    pub topic: String,
    /// Several topics that feed this projection, such as one for each partition or shard of a table.
    pub topics: Vec<String>,
    /// A regular expression that matches whole topic names. New topics are picked up while the service runs.
    pub topic_pattern: Option<String>,
    /// The name of the source that writes the topic. Required if the pipeline has several sources.
    pub source: Option<String>,
    /// Treat the table as empty while its topic does not exist. Debezium creates no topic for an empty table.
    pub allow_missing_topic: bool,
    /// The columns that identify a row. To change the key later, give the projection a new name.
    #[serde_with(skip_apply)]
    pub key: Vec<String>,
    /// The format of the topic's records. Default: debezium.
    pub format: Format,
    /// The encoding of the records' values. Avro needs a schema registry. Default: json.
    pub encoding: Encoding,
    /// The encoding of the records' keys. Default: the same as encoding.
    pub key_encoding: Option<Encoding>,
    /// The columns to store, which must include the key. Default: all columns.
    pub columns: Option<Vec<String>>,
    /// Extra columns, as name: CEL expression over the row's columns. Joins, sorts and indexes can use them.
    pub computed: BTreeMap<String, Formula>,
    /// Columns that are never stored. The projection's computed columns can still read them.
    pub omit: Vec<String>,
    /// Renamed columns, as column: [former names]. A value with a former name is stored under the current name.
    pub aliases: BTreeMap<String, Vec<String>>,
    /// With whole (the default), an update has the whole row. With partial, an omitted column keeps its value.
    pub updates: Updates,
    /// What to do with a record that is another tool's change event: halt (the default), or store it as a row.
    pub on_envelope: OnEnvelope,
    /// Casts, as column: type, such as total: decimal(2). Records that carry a schema need no casts.
    pub types: BTreeMap<String, Cast>,
    /// The connector's unavailable.value.placeholder, if it is not Debezium's default.
    pub unavailable_value_placeholder: Option<String>,
    /// What a truncate does: halt the topic (the default), or apply it, which removes the table's older rows.
    pub on_truncate: OnTruncate,
    /// Indexes for your own queries. The service creates the indexes that joins need automatically.
    pub indexes: Vec<ProjectionIndex>,
    /// What a deleted row keeps: only its key (hard, the default), or also its last column values (soft).
    pub deletes: Deletes,
    /// Which record wins for a key: the last in Kafka (offset, the default), or the one with the latest eventTime.
    pub order_by: OrderBy,
    /// Where orderBy: eventTime finds the time. Default: the viewkeeper.eventTime header, which the gateway adds.
    pub event_time: Option<EventTime>,
    /// Publish a pr-update event to Kafka for each change of a row.
    pub publish: Option<Publish>,
}

impl Projection {
    /// The topics in `topic` or `topics`. Empty if the projection has a `topicPattern`.
    pub fn listed_topics(&self) -> &[String] {
        if self.topic.is_empty() { &self.topics } else { std::slice::from_ref(&self.topic) }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Updates {
    #[default]
    Whole,
    Partial,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum OnEnvelope {
    #[default]
    Halt,
    Store,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Deletes {
    #[default]
    Hard,
    Soft,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum OrderBy {
    #[default]
    Offset,
    EventTime,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct EventTime {
    /// A column that holds a timestamp, RFC 3339 text, or milliseconds since 1970.
    #[serde(default, skip_serializing_if = "is_default")]
    pub column: Option<String>,
    /// Use the connector's metadata: the time of the change (timestamp), or its place in the database's log (position).
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: Option<SourceOrder>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum SourceOrder {
    Timestamp,
    Position,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Publish {
    /// The Kafka topic for the events. The topic must already exist.
    pub topic: String,
    /// The version of Fast Data's event format. Default: v1.0.0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub version: EventVersion,
    /// The value of the "source" field in each event. Default: the pipeline's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: Option<String>,
    /// Omit "before" and "after", so that an event says only which row or document changed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub keys_only: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum EventVersion {
    #[default]
    #[serde(rename = "v1.0.0")]
    V1,
    #[serde(rename = "v2.0.0")]
    V2,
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
    /// The columns to index, in order. A leading "-" means descending.
    pub columns: Vec<String>,
    /// Halt when two rows have the same values. As in SQL, rows with a null are exempt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unique: bool,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct View {
    /// The name of the view and of its collection.
    #[serde_with(skip_apply)]
    pub name: String,
    /// The projection or view whose rows are the roots. The view has one document for each root.
    #[serde_with(skip_apply)]
    pub from: String,
    /// The root's columns to show. Default: all columns.
    pub fields: Option<Vec<String>>,
    /// Output names for columns, as column: name. Dots nest the field, as in city: address.city.
    pub rename: BTreeMap<String, String>,
    /// A CEL expression over the root row's columns. Only rows for which it is true get a document.
    #[serde(rename = "where")]
    pub filter: Option<String>,
    /// Computed fields, as name: CEL expression. An expression can read this level's columns, embeds and aggregates.
    pub computed: BTreeMap<String, String>,
    /// Fields with a fixed value, as name: value.
    pub constants: BTreeMap<String, Constant>,
    /// The rows to nest in each document. The list is flat: the dots in "as" give the nesting.
    pub embed: Vec<Embed>,
    /// A CEL expression that can also read embeds, aggregates and computed fields. Rows for which it is not true go.
    pub having: Option<String>,
    /// Make one document for each group of rows, instead of one for each row.
    pub group: Option<Group>,
    /// Fields to leave out of the documents. Expressions, groups and sorts can still read them.
    pub omit: Vec<String>,
    /// Indexes for your own queries.
    pub indexes: Vec<ViewIndex>,
    /// Add createdAt and updatedAt to each document: when it was first written, and when it last changed.
    pub timestamps: bool,
    /// Publish an sv-update event to Kafka for each change of a document.
    pub publish: Option<Publish>,
    /// How a changed view replaces the old one. "swap" builds it beside the old one, and switches when it is complete.
    pub rollout: Rollout,
    /// What a document that cannot be built does. "holdDocument" retries it alone, while the others go on.
    pub on_error: OnError,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Rollout {
    #[default]
    InPlace,
    Swap,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum OnError {
    #[default]
    Halt,
    HoldDocument,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Group {
    /// The fields whose values form a group. Null is a value like any other. Default: all rows are one group.
    pub by: Vec<String>,
    /// The group's other fields, as name: count, or sum, avg, min, max or countDistinct of a field, as in sum(total).
    pub aggregates: BTreeMap<String, String>,
}

/// Any value.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Constant(pub serde_json::Value);

impl JsonSchema for Constant {
    fn schema_name() -> Cow<'static, str> {
        "Constant".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"x-kubernetes-preserve-unknown-fields": true, "nullable": true})
    }
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Embed {
    /// Where the rows go. "invoices.lines" is the field "lines" in each row of the embed "invoices".
    #[serde(rename = "as")]
    #[serde_with(skip_apply)]
    pub path: String,
    /// A projection or view. Embeds its first matching row as an object, or else null. Set either one or many.
    pub one: Option<String>,
    /// A projection or view. Embeds all its matching rows as an array. Set either one or many.
    pub many: Option<String>,
    /// The join, as embedded row's column: parent's column. All pairs must be equal, and null matches nothing.
    #[serde(rename = "match")]
    pub matches: BTreeMap<String, String>,
    /// One more pair for the join, in which either column may be an array. An array matches by any of its items.
    pub match_any: BTreeMap<String, String>,
    /// The columns to show. Default: all columns.
    pub fields: Option<Vec<String>>,
    /// Output names for columns, as column: name. Dots nest the field, as in city: address.city.
    pub rename: BTreeMap<String, String>,
    /// A CEL expression that must be true for a row to be embedded. It can read the row's columns and parent.COLUMN.
    #[serde(rename = "where")]
    pub filter: Option<String>,
    /// Computed fields, as name: CEL expression. An expression can read this level's columns, embeds and aggregates.
    pub computed: BTreeMap<String, String>,
    /// Fields with a fixed value, as name: value.
    pub constants: BTreeMap<String, Constant>,
    /// A CEL expression that can also read embeds, aggregates and computed fields. Rows for which it is not true go.
    pub having: Option<String>,
    /// With many: embed one object for each group of rows, instead of one for each row.
    pub group: Option<Group>,
    /// Fields to leave out of the embedded objects. Expressions, groups and sorts can still read them.
    pub omit: Vec<String>,
    /// The fields to sort by. "-field" sorts descending, "field nulls last" moves nulls, and the key breaks ties.
    pub sort: Vec<String>,
    /// With many: the most rows to embed. The first rows in sort order are kept.
    pub limit: Option<u32>,
    /// With many: fields to add to the parent, as name: count, or sum, avg, min, max or countDistinct of a field.
    pub aggregates: BTreeMap<String, String>,
    /// Leave the embed out of the document. Aggregates and computed fields can still read it.
    pub hidden: bool,
    /// With one: put the row's fields directly in the parent, instead of in a nested object.
    pub flatten: bool,
    /// Show only this field of each row, as a plain value.
    pub value: Option<String>,
    /// The embed's field name in its parent. Dots nest it, as in "address.country". Default: the last part of "as".
    pub into: Option<String>,
    /// Also embed deleted rows, with their last values. The projection must have deletes: soft.
    pub include_deleted: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ViewIndex {
    /// The dotted paths to index, in order. A leading "-" means descending.
    pub fields: Vec<String>,
    /// Halt when two documents have the same values. As in SQL, documents with a null are exempt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unique: bool,
}

/// Splits "-name" into the name and whether the order is descending.
pub fn direction(term: &str) -> (&str, bool) {
    term.strip_prefix('-').map_or((term, false), |name| (name, true))
}

/// Splits a term of `sort`, such as "-due nulls first", into its column, whether the order is descending, and whether
/// null counts as greater than every value.
pub fn sort_term(term: &str) -> (&str, bool, bool) {
    let (term, descends) = direction(term);
    let before = |words: &str| {
        let (column, rest) = term.split_at_checked(term.len().checked_sub(words.len())?)?;
        rest.eq_ignore_ascii_case(words).then(|| column.trim_end())
    };
    match (before(" nulls last"), before(" nulls first")) {
        (Some(column), _) => (column, descends, !descends),
        (_, Some(column)) => (column, descends, descends),
        _ => (term, descends, false),
    }
}

/// Decodes `unavailableValuePlaceholder`: text, or "hex:" and digits. `None` if it is empty or the digits are invalid.
pub fn placeholder_bytes(setting: &str) -> Option<Vec<u8>> {
    let Some(hex) = setting.strip_prefix("hex:") else { return (!setting.is_empty()).then(|| setting.into()) };
    let digits: Vec<u32> = hex.chars().map(|digit| digit.to_digit(16)).collect::<Option<_>>()?;
    let (pairs, rest) = digits.as_chunks::<2>();
    (!pairs.is_empty() && rest.is_empty()).then(|| pairs.iter().map(|[high, low]| (high * 16 + low) as u8).collect())
}
