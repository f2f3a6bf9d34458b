//! Blanks the values of a projection's withheld columns in a JSON record, so that the record can be stored.

use std::collections::BTreeSet;

use serde_json::Value;

use super::edit::column_of;
use super::placeholder::Placeholder;
use super::wire::{Json, Object};
use crate::base::text::BYTE_ORDER_MARK;
use crate::pipeline::Projection;
use crate::pipeline::spec::Format;

/// The part of a record that an object is.
#[derive(Clone, Copy, PartialEq)]
enum Level {
    /// The whole value, or what Kafka Connect's wrapper holds.
    Record,
    Envelope,
    /// `source`, which may quote the statement that made the change.
    Origin,
    /// MongoDB's `updateDescription`.
    Update,
    Before,
    After,
}

/// Which columns lose their values, and what they get instead.
pub struct Replacement<'a> {
    /// The column that a row's member holds, if that column is to be replaced.
    pub column: &'a dyn Fn(&str) -> Option<String>,
    /// Given such a column and its value, the new value. Both values are JSON text.
    pub value: &'a dyn Fn(&str, &str) -> String,
}

struct Redactor<'a> {
    projection: &'a Projection,
    replacement: Replacement<'a>,
    placeholder: Placeholder,
    blanked: BTreeSet<String>,
}

/// The value with null for each withheld column, and the columns of its new row that lost a value. `None` if the value
/// is not a plain JSON object.
pub fn redact(projection: &Projection, value: &[u8]) -> Option<(Vec<u8>, BTreeSet<String>)> {
    let replacement = Replacement { column: &|name| withheld(projection, name), value: &|_, _| "null".to_owned() };
    let (text, blanked) = Redactor::run(projection, str::from_utf8(value).ok()?, replacement)?;
    Some((text.into_bytes(), blanked))
}

/// Like `redact`, for other columns or with other values than null.
pub fn replace_columns(projection: &Projection, value: &str, replacement: Replacement<'_>) -> Option<String> {
    Redactor::run(projection, value, replacement).map(|(text, _)| text)
}

/// The withheld column that a name, a former name or a dotted path refers to.
fn withheld(projection: &Projection, name: &str) -> Option<String> {
    let names = [name, column_of(name)].map(|name| projection.current_name(name));
    projection.withheld().find(|withheld| names.contains(withheld)).map(str::to_owned)
}

impl Redactor<'_> {
    fn run(projection: &Projection, text: &str, replacement: Replacement<'_>) -> Option<(String, BTreeSet<String>)> {
        let (placeholder, blanked) = Default::default();
        let mut redactor = Redactor { projection, replacement, placeholder, blanked };
        redactor.placeholder.configure(projection);
        let text = redactor.object(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text), Level::Record)?;
        Some((text, redactor.blanked))
    }

    fn object(&mut self, text: &str, level: Level) -> Option<String> {
        let object = Object::parse(text).ok().filter(|object| !object.has_duplicates)?;
        let has_envelope = matches!(self.projection.format, Format::Debezium | Format::GoldenGate);
        let is_wrapper = object.has("payload") && object.iter().all(|(name, _)| name == "schema" || name == "payload");
        let level = match level {
            Level::Record if is_wrapper => Level::Record,
            Level::Record if has_envelope => Level::Envelope,
            Level::Record => Level::After,
            other => other,
        };
        let mut members = Vec::new();
        for (name, raw) in object.iter() {
            let value = match (level, name) {
                // In a bare row, the wrapper's names may be columns.
                (Level::Record, _) if !has_envelope && withheld(self.projection, name).is_some() => return None,
                (Level::Record, "payload") => self.inner(raw, Level::Record)?,
                (Level::Envelope, "before") => self.inner(raw, Level::Before)?,
                (Level::Envelope, "after") | (Level::Update, "updatedFields") => self.inner(raw, Level::After)?,
                (Level::Envelope, "updateDescription") => self.inner(raw, Level::Update)?,
                (Level::Envelope, "source") if raw.starts_with('{') => self.inner(raw, Level::Origin)?,
                (Level::Envelope, "patch" | "filter") | (Level::Origin, "query" | "redo_sql") => "null".to_owned(),
                (Level::Before | Level::After, _) => self.column(name, raw, level),
                _ => raw.to_owned(),
            };
            members.push(format!("{}:{value}", Value::from(name)));
        }
        Some(format!("{{{}}}", members.join(",")))
    }

    /// MongoDB's connector sends a document as text.
    fn inner(&mut self, raw: &str, level: Level) -> Option<String> {
        match Json::of(raw).ok()? {
            Json::Null => Some(raw.to_owned()),
            Json::Text(text) => Some(Value::from(self.object(&text, level)?).to_string()),
            _ => self.object(raw, level),
        }
    }

    fn column(&mut self, name: &str, raw: &str, level: Level) -> String {
        let has_value = || !Json::of(raw).is_ok_and(|json| matches!(json, Json::Null) || self.placeholder.is(&json));
        let Some(column) = (self.replacement.column)(name).filter(|_| has_value()) else { return raw.to_owned() };
        let value = (self.replacement.value)(&column, raw);
        self.blanked.extend((level == Level::After).then_some(column));
        value
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn redacted(format: &str, value: &Value) -> Option<(Value, Vec<String>)> {
        let settings =
            json!({"name": "p", "key": ["id"], "format": format, "omit": ["name"], "aliases": {"name": ["old"]}});
        let (bytes, columns) = redact(&serde_json::from_value(settings).unwrap(), value.to_string().as_bytes())?;
        Some((serde_json::from_slice(&bytes).unwrap(), Vec::from_iter(columns)))
    }

    #[test]
    fn only_the_column_is_blanked_in_each_format() {
        let records = |secret: Value| {
            let row = json!({"id": 1, "name": secret, "inner": {"name": "kept"}});
            let source = json!({"name": "kept", "query": secret});
            let envelope = json!({"op": "u", "before": {"old": secret}, "after": row, "source": source});
            let update = json!({"updatedFields": json!({"name.first": secret}).to_string()});
            [
                ("debezium", json!({"schema": {"name": "kept"}, "payload": envelope})),
                ("debezium", json!({"schema": null, "payload": {"payload": envelope}})),
                ("debezium", json!({"op": "c", "after": row.to_string()})),
                ("debezium", json!({"op": "u", "after": null, "updateDescription": update})),
                ("golden-gate", json!({"op_type": "I", "after": row})),
                ("debezium-flat", json!({"schema": null, "payload": row})),
                ("basic", row),
            ]
        };
        for ((format, value), (_, blanked)) in records("hush".into()).into_iter().zip(records(Value::Null)) {
            assert_eq!(redacted(format, &value), Some((blanked, vec!["name".to_owned()])));
        }
        let unchanged = json!({"name": "__debezium_unavailable_value"});
        assert_eq!(redacted("basic", &unchanged), Some((unchanged, Vec::new())));
        assert_eq!(redacted("debezium", &json!({"after": "{\"name\": \"hush"})), None);
        assert_eq!(redact(&Projection::default(), b"\0\0\0\0\x01hush"), None);
    }
}
