//! The kinds of line in an events file: a record with its place in Kafka, a schema from the registry, and the mark of
//! a recording that failed.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::line::{self, Fields};
use super::reader;
use crate::base::error::{Error, Result};
use crate::kafka::{Message, Partition, Record};

/// `preview` creates every partition up to the highest that a file names.
const MAX_PARTITIONS: i32 = 10_000;
const A_RECORD: &str = r#"a record such as {"topic": "...", "key": "...", "value": "..."}"#;

#[derive(Debug, Clone, PartialEq)]
pub enum Item {
    Record(Entry),
    Schema(Schema),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Entry {
    /// The line on which the record starts, counted from 1.
    pub line: usize,
    pub topic: String,
    pub partition: Option<i32>,
    /// Kafka's timestamp, in milliseconds since 1970.
    pub time: Option<i64>,
    pub message: Message,
}

/// A schema registry's answer, so that the file's records can be read without the registry.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Schema {
    /// A number or a GUID.
    pub schema_id: String,
    /// `AVRO`, `JSON` or `PROTOBUF`.
    pub schema_type: String,
    pub schema: String,
    /// The texts of the schemas that this one refers to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub references: Vec<String>,
}

/// The path `-` is standard input. The iterator ends after the first error.
pub fn read(path: &Path) -> Result<impl Iterator<Item = Result<Item>> + use<>> {
    reader::objects(path, A_RECORD, item)
}

/// The line for a record. Its offset is only for people: readers go by the order of the lines.
pub fn record_line(partition: &Partition, record: &Record) -> Value {
    let mut line = json!({
        "topic": partition.topic, "partition": partition.number, "offset": record.offset, "timestamp": record.time,
    });
    if let (Value::Object(line), Value::Object(content)) = (&mut line, line::to_json(&partition.topic, &record.message))
    {
        line.extend(content);
    }
    line
}

/// The last line of a recording that failed. Readers reject it, so that half a recording is not taken for a whole one.
pub fn incomplete_line(error: &Error) -> Value {
    json!({"incomplete": error.code.id})
}

fn item(fields: &Fields<'_>, line: usize) -> Result<Item, String> {
    if !fields.contains_key("topic") {
        if fields.contains_key("incomplete") {
            return Err("`record` failed here, so the file lacks records; record it again".to_owned());
        }
        if fields.contains_key("schemaId") {
            let schema = serde_json::to_value(fields).and_then(serde_json::from_value);
            return schema.map(Item::Schema).map_err(|error| format!("the schema's line is not valid: {error}"));
        }
    }
    let (topic, message) = line::from_json(fields)?;
    let given = |name| fields.get(name).map(|raw| raw.get()).filter(|text| *text != "null");
    let partition = given("partition").map(|text| {
        let number = text.trim_matches('"').parse().ok().filter(|number| (0..MAX_PARTITIONS).contains(number));
        number.ok_or_else(|| format!("`partition` is not a whole number from 0 to {}", MAX_PARTITIONS - 1))
    });
    let time = given("timestamp").map(|text| {
        let text = text.trim_matches('"');
        let time = text.parse().or_else(|_| text.parse().map(jiff::Timestamp::as_millisecond));
        time.map_err(|_| "`timestamp` is neither milliseconds since 1970 nor a time such as 2030-01-31T09:00:00Z")
    });
    Ok(Item::Record(Entry { line, topic, partition: partition.transpose()?, time: time.transpose()?, message }))
}
