//! Advises `REPLICA IDENTITY FULL` for PostgreSQL tables whose large values Debezium could lose.
//!
//! PostgreSQL leaves an unchanged TOAST value out of an update. For text, JSON and arrays of text or integers, Debezium
//! sends a placeholder. For a vector or a `float8[]` some versions send null, which looks like a real null.

use bson::{RawBsonRef, RawDocument};
use serde_json::Value;

use super::table::Column;
use crate::base::value::{field, is_number};
use crate::decode::has_placeholder;

/// Added to every draft with a PostgreSQL table, because such a column may be null throughout the sample.
pub const ADVICE: &str = "- Give REPLICA IDENTITY FULL to every PostgreSQL table that has, or gets, a vector or an \
                          array such as float8[]. Otherwise Debezium can send null for a large one that an update did not \
                          change.";

/// The kind of database that a change event comes from.
#[derive(Clone)]
pub enum Origin {
    /// With the table's name as SQL spells it.
    Postgres(Option<String>),
    Other,
    /// The event is flattened, or names no connector.
    Unknown,
}

impl Origin {
    pub fn of(envelope: &RawDocument) -> Self {
        let text = |name| field(field(envelope, "source")?.as_document()?, name)?.as_str();
        let quoted = |name| text(name).map(|text| format!("\"{}\"", text.replace('"', "\"\"")));
        let table = || Some(quoted("schema").into_iter().chain([quoted("table")?]).collect::<Vec<_>>().join("."));
        match text("connector") {
            Some("postgresql") => Self::Postgres(table()),
            Some(_) => Self::Other,
            None => Self::Unknown,
        }
    }
}

fn has_no_placeholder(value: RawBsonRef<'_>) -> bool {
    match value {
        RawBsonRef::Array(items) => !has_placeholder(items),
        // A sparse vector.
        RawBsonRef::Document(object) => {
            field(object, "dimensions").is_some_and(is_number) && field(object, "vector").is_some()
        }
        _ => false,
    }
}

/// The columns whose type has no placeholder, according to the schema in a record from Kafka Connect's JsonConverter.
fn declared(record: &[u8]) -> Vec<String> {
    let record: Value = serde_json::from_slice(record).unwrap_or_default();
    let members = |of: &Value| of["fields"].as_array().cloned().unwrap_or_default();
    let top = members(&record["schema"]);
    let row = top.iter().find(|member| member["field"] == "after" && member["type"] == "struct").map(members);
    let is_at_risk = |column: &Value| {
        column["name"].as_str().is_some_and(|name| name.starts_with("io.debezium.") && name.ends_with("Vector"))
            || column["items"]["type"].as_str().is_some_and(|item| !["string", "int32", "int64"].contains(&item))
    };
    let columns = row.unwrap_or(top).into_iter().filter(is_at_risk);
    columns.filter_map(|column| column["field"].as_str().map(str::to_owned)).collect()
}

/// `record` is the value of one of the table's records.
pub fn warning(origin: &Origin, columns: &[Column], record: &[u8]) -> Option<String> {
    let fix = match origin {
        Origin::Postgres(Some(table)) => format!("run ALTER TABLE {table} REPLICA IDENTITY FULL, unless it is set"),
        Origin::Postgres(None) => "give the table REPLICA IDENTITY FULL".to_owned(),
        Origin::Unknown => "if the table is PostgreSQL's, give it REPLICA IDENTITY FULL".to_owned(),
        Origin::Other => return None,
    };
    let declared = declared(record);
    let is_at_risk = |column: &&Column| {
        declared.contains(&column.name) || column.values.iter().any(|value| has_no_placeholder(value.as_raw_bson_ref()))
    };
    let names: Vec<_> = columns.iter().filter(is_at_risk).map(|column| column.name.as_str()).collect();
    (!names.is_empty()).then(|| {
        format!("Debezium can send null for a large value of {} that an update did not change; {fix}", names.join(", "))
    })
}
