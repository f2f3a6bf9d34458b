//! Converts one record to and from JSON. Bytes that are not text go in base64, as in `valueBase64` for `value`.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::kafka::Message;

pub type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// Bytes with a NUL are not text: Avro can be valid UTF-8 by chance, but NULs would not survive an editor or a shell.
fn as_text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

fn field(name: &str, bytes: Option<&[u8]>) -> (String, Value) {
    match bytes.map(|bytes| as_text(bytes).ok_or(bytes)).transpose() {
        Ok(text) => (name.to_owned(), text.into()),
        Err(bytes) => (format!("{name}Base64"), BASE64_STANDARD.encode(bytes).into()),
    }
}

/// Headers are an object, or a list if a name is repeated.
pub fn to_json(topic: &str, message: &Message) -> Value {
    let mut line = Map::from_iter([("topic".to_owned(), topic.into())]);
    line.extend([field("key", message.key.as_deref()), field("value", message.value.as_deref())]);
    if !message.headers.iter().map(|(name, _)| name).all_unique() {
        let header = |(name, bytes): &(String, Vec<u8>)| {
            Value::from_iter([("name".to_owned(), name.as_str().into()), field("value", Some(bytes))])
        };
        line.insert("headers".to_owned(), message.headers.iter().map(header).collect());
        return line.into();
    }
    for (name, bytes) in &message.headers {
        let (field, text) = match as_text(bytes) {
            Some(text) => ("headers", text.to_owned()),
            None => ("headersBase64", BASE64_STANDARD.encode(bytes)),
        };
        line.entry(field).or_insert(Value::Null)[name] = text.into();
    }
    line.into()
}

/// Parses the bytes only if they are an object with no fields but those that `to_json` writes. This tells a line of an
/// events file from a bare record value.
pub fn parse_line(bytes: &[u8]) -> Option<(String, Message)> {
    const NAMES: [&str; 7] = ["topic", "key", "keyBase64", "value", "valueBase64", "headers", "headersBase64"];
    let fields: Fields<'_> = serde_json::from_slice(bytes).ok()?;
    fields.keys().all(|name| NAMES.contains(&name.as_str())).then(|| from_json(&fields).ok()).flatten()
}

/// Returns the topic and the message. Other fields, such as an offset, are ignored.
pub fn from_json(fields: &Fields<'_>) -> Result<(String, Message), String> {
    let topic = fields.get("topic").and_then(|topic| serde_json::from_str(topic.get()).ok());
    let topic = topic.ok_or("the record needs a `topic`, as text")?;
    let mut message = Message { key: part(fields, "key")?, value: part(fields, "value")?, headers: Vec::new() };
    for (field, read) in [("headers", plain as fn(&RawValue) -> _), ("headersBase64", encoded)] {
        let Some(raw) = fields.get(field) else { continue };
        if let Ok(list) = serde_json::from_str::<Vec<Fields>>(raw.get()) {
            for header in list {
                let name = header.get("name").and_then(|name| serde_json::from_str(name.get()).ok());
                let name = name.ok_or("a header in a list needs a `name`, as text")?;
                message.headers.push((name, part(&header, "value")?.unwrap_or_default()));
            }
            continue;
        }
        let headers: Option<Fields> =
            serde_json::from_str(raw.get()).map_err(|_| format!("`{field}` is not an object"))?;
        for (name, raw) in headers.unwrap_or_default() {
            let bytes = read(raw).map_err(|why| format!("the header {name:?} {why}"))?;
            message.headers.push((name, bytes.unwrap_or_default()));
        }
    }
    Ok((topic, message))
}

fn part(fields: &Fields<'_>, name: &str) -> Result<Option<Vec<u8>>, String> {
    match (fields.get(name), fields.get(&format!("{name}Base64"))) {
        (Some(_), Some(_)) => Err(format!("the record has both `{name}` and `{name}Base64`")),
        (Some(raw), None) => plain(raw).map_err(|why| format!("`{name}` {why}")),
        (None, Some(raw)) => encoded(raw).map_err(|why| format!("`{name}Base64` {why}")),
        // A misspelt name must not turn a row into a tombstone.
        (None, None) if name == "value" => Err("the record has no `value`; a tombstone has \"value\": null".to_owned()),
        (None, None) => Ok(None),
    }
}

/// A JSON string gives its content. An object or other value gives its own JSON text, so authors need not escape it.
fn plain(raw: &RawValue) -> Result<Option<Vec<u8>>, &'static str> {
    match raw.get() {
        "null" => Ok(None),
        text if text.starts_with('"') => {
            serde_json::from_str::<String>(text).map(|text| Some(text.into())).map_err(|_| "is not valid Unicode")
        }
        json => Ok(Some(json.into())),
    }
}

fn encoded(raw: &RawValue) -> Result<Option<Vec<u8>>, &'static str> {
    plain(raw)?.map(|text| BASE64_STANDARD.decode(text).map_err(|_| "is not base64")).transpose()
}
