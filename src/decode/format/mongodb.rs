//! Reads the envelope of Debezium's MongoDB connector, in which a document is a string of Extended JSON.

use std::borrow::Cow;

use itertools::Itertools;
use serde_json::Value;

use super::no_row;
use crate::base::error::{BAD_KEY, BAD_VALUE, Result, UNKNOWN_SHAPE};
use crate::decode::edit::{FIX_CAPTURE, column_of};
use crate::decode::image::Extent;
use crate::decode::row::Record;
use crate::decode::wire::{Image, Json, Object, Payload, Type};
use crate::decode::{Change, Edit, Event, Kind, Unchanged};
use crate::pipeline::spec::Format;

/// Whether the envelope is the MongoDB connector's, with its documents as strings.
pub fn is_mongodb(envelope: &Object<'_>, source: &Object<'_>) -> bool {
    let in_text = |name| envelope.raw(name).is_some_and(|raw| raw.starts_with("\"{"));
    match source.text("connector") {
        Some(connector) => connector == "mongodb" && !envelope.raw("after").is_some_and(|raw| raw.starts_with('{')),
        None => in_text("after") || in_text("before"),
    }
}

/// The `_id` as Extended JSON, if StringConverter or ExtractField has replaced the connector's `{"id": …}` key.
pub fn id_in_key(record: &Record<'_>, value: &Payload<'_>, source: &Object<'_>) -> Option<String> {
    if record.projection.format != Format::Debezium || record.projection.key != ["_id"] {
        return None;
    }
    // A tombstone does not name its connector. That is harmless, as it only follows a delete.
    let is_ours = || matches!(value, Payload::Object(envelope) if is_mongodb(&envelope.members, source));
    let id = match record.key.as_ref().ok()? {
        Payload::Object(Image { members, .. }) if members.iter().next()?.0.starts_with('$') => {
            format!("{{{}}}", members.iter().map(|(name, raw)| format!("{}:{raw}", Value::from(name))).format(","))
        }
        Payload::Other(Json::Text(text), _) if text.starts_with("Struct{") => {
            text.strip_prefix("Struct{id=")?.strip_suffix('}')?.to_owned()
        }
        Payload::Other(Json::Number(digits), _) if is_ours() => (*digits).to_owned(),
        Payload::Other(Json::Text(text), _) if is_ours() && !text.is_empty() => match Json::parse(text) {
            Ok(Json::Object(_) | Json::Text(_)) => text.to_string(),
            // Ambiguous: "7" is the number 7 from one converter, and the text "7" from the other.
            Ok(_) => return None,
            Err(_) => Value::from(&**text).to_string(),
        },
        _ => return None,
    };
    Json::parse(&id).is_ok().then(|| id.trim_ascii().to_owned())
}

pub fn key(id: &str) -> Payload<'_> {
    let mut members = Object::default();
    members.insert_if_absent("_id", id);
    Payload::Object(Image { members, of: Type::Extended })
}

pub fn read(record: &Record<'_>, envelope: &Object<'_>, operation: &str) -> Result<Event> {
    if record.projection.key != ["_id"] {
        return Err(BAD_KEY.error("the record comes from MongoDB, so the projection needs `key: [_id]`"));
    }
    if operation == "d" {
        return record.delete(text(envelope, "before").as_deref().map(document).transpose()?.as_ref());
    }
    if let Some(after) = text(envelope, "after") {
        return record.upsert(&document(&after)?, None, Extent::Whole);
    }
    let update = envelope.object("updateDescription").filter(|_| operation == "u").ok_or_else(|| no_row(operation))?;
    let updated = text(&update, "updatedFields").unwrap_or("{}".into());
    let mut changed = document(&updated)?;
    let edits = take_edits(record, &update, &mut changed)?;
    let mut event = record.upsert(&changed, None, Extent::Changed)?;
    if let Event::Changes(changes) = &mut event
        && let [Change { kind: Kind::Upsert { unchanged: unchanged @ Unchanged::Absent, .. }, .. }] = &mut changes[..]
    {
        *unchanged = Unchanged::Edited(edits);
    }
    Ok(event)
}

/// Leaves in `changed` the top-level fields that the update sets or removes, and returns its edits to nested values.
fn take_edits(record: &Record<'_>, update: &Object<'_>, changed: &mut Image<'_>) -> Result<Vec<(String, Edit)>> {
    let list = |name| match update.get(name) {
        Some(Json::Array(raw)) => Json::items(raw).map_err(|error| BAD_VALUE.error(format_args!("`{name}`: {error}"))),
        _ => Ok(Vec::new()),
    };
    let projection = record.projection;
    let (needed, current) = (projection.needed(), projection.current_names());
    let is_needed = |path: &str| needed(current.get(column_of(path)).unwrap_or(column_of(path)));
    let mut edits = Vec::new();
    for truncated in list("truncatedArrays")? {
        let parts = if let Json::Object(raw) = truncated { Object::parse(raw).ok() } else { None }.unwrap_or_default();
        let length =
            parts.get("size").or_else(|| parts.get("newSize")).and_then(|size| size.integer()?.try_into().ok());
        let lacking = || BAD_VALUE.error("an entry of `truncatedArrays` lacks its field or size");
        let (path, length) = parts.text("field").zip(length).ok_or_else(lacking)?;
        edits.push((path.into_owned(), Edit::Truncate(length)));
    }
    for (path, raw) in changed.members.iter().filter(|(path, _)| path.contains('.') && is_needed(path)) {
        let json = Json::of(raw).map_err(|_| BAD_VALUE.error("`updatedFields` is not valid Unicode"))?;
        edits.push((path.to_owned(), Edit::Set(record.inner_value(path, &json)?)));
    }
    changed.members.retain(|path| !path.contains('.'));
    let mut nulled = Vec::new();
    for removed in list("removedFields")? {
        match removed {
            Json::Text(path) if path.contains('.') => edits.push((path.into_owned(), Edit::Remove)),
            Json::Text(name) => nulled.push(name),
            _ => return Err(BAD_VALUE.error("`removedFields` holds more than names")),
        }
    }
    changed.members.extend_if_absent(nulled.iter().map(|name| (&**name, "null")));
    edits.retain(|(path, _)| is_needed(path));
    for (path, _) in &mut edits {
        let column = column_of(path);
        *path = [current.get(column).unwrap_or(column), &path[column.len()..]].concat();
    }
    // A cast changes the stored value, so a path into the source's value cannot be applied to it.
    let prefixes =
        edits.iter().flat_map(|(path, _)| path.match_indices('.').map(|(end, _)| &path[..end]).chain([&**path]));
    match prefixes.filter(|column| projection.types.contains_key(*column)).min() {
        Some(column) => Err(UNKNOWN_SHAPE.error(format_args!(
            "the update has no `after`, and changes part of {column:?}, which has a cast; {FIX_CAPTURE}"
        ))),
        None => Ok(edits),
    }
}

/// The text of a member that holds a document. Wraps the connector's bare NaN and Infinity in `$numberDouble`.
fn text<'a>(parent: &Object<'a>, name: &str) -> Option<Cow<'a, str>> {
    let text = parent.text(name)?;
    if !text.contains("NaN") && !text.contains("Infinity") {
        return Some(text);
    }
    let (mut out, mut rest, mut is_quoted) = (String::new(), &*text, false);
    while let Some(first) = rest.chars().next() {
        let word = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| !is_quoted && rest.starts_with(word));
        let escaped = rest.strip_prefix('\\').and_then(|rest| rest.chars().next()).map_or(0, char::len_utf8);
        let taken;
        (taken, rest) = rest.split_at(word.map_or(first.len_utf8() + escaped, str::len));
        out.extend(if word.is_some() { [r#"{"$numberDouble":""#, taken, r#""}"#] } else { ["", taken, ""] });
        is_quoted ^= first == '"';
    }
    Some(out.into())
}

fn document(text: &str) -> Result<Image<'_>> {
    let members = Object::parse(text).map_err(|_| BAD_VALUE.error("the document is not an Extended JSON object"))?;
    Ok(Image { members, of: Type::Extended })
}
