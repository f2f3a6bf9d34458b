//! Checks a Pipeline resource's keys and value types against the JSON schema generated from `Spec`.
//!
//! This runs before serde, which would stop at the first mistake and could not suggest the key that was meant.

use serde_json::{Map, Value};

use super::problem::{Place, Problems, nearest, suggestion};
use super::spec::Cast;

/// Checks the resource. Also removes optional keys that have no value, as Kubernetes does.
pub fn check(resource: &mut Value, problems: &mut Problems) {
    // As in Compose files, top-level `x-` keys are ignored, so that they can hold YAML anchors.
    if let Some(resource) = resource.as_object_mut() {
        resource.retain(|name, _| !name.starts_with("x-"));
    }
    value(resource, super::schema::resource().as_value(), &Place::default(), problems);
}

/// Reads a schema keyword, such as `type`, whose value is a string or a list of strings.
fn texts(entry: &Value) -> Vec<&str> {
    entry.as_array().map_or(std::slice::from_ref(entry), Vec::as_slice).iter().filter_map(Value::as_str).collect()
}

fn value(found: &mut Value, schema: &Value, place: &Place, problems: &mut Problems) {
    // An optional value's schema may be `anyOf: [the value, null]`.
    let schema = schema["anyOf"].get(0).unwrap_or(schema);
    let Some(&wanted) = texts(&schema["type"]).first().filter(|_| !problems.is_full()) else { return };
    match (wanted, found) {
        ("object", Value::Object(entries)) => mapping(entries, schema, place, problems),
        ("array", Value::Array(items)) => {
            for (index, item) in items.iter_mut().enumerate() {
                value(item, &schema["items"], &place.item(index), problems);
            }
        }
        ("string", Value::String(text)) => {
            let valid = texts(&schema["enum"]);
            if !valid.is_empty() && !valid.contains(&text.as_str()) {
                problems.add(place, format_args!("{text:?} is not known here; {}", suggestion(text, &valid)));
            }
            // Casts are the only strings whose schema has a `pattern`.
            if let (Some(_), Err(why)) = (schema.get("pattern"), text.parse::<Cast>()) {
                problems.add(place, why);
            }
        }
        ("integer", Value::Number(number)) if number.as_u64().is_none_or(|whole| whole > u32::MAX.into()) => {
            problems.add(place, "expected a whole number, from 1 to 4294967295");
        }
        ("boolean", Value::Bool(_)) | ("integer" | "number", Value::Number(_)) => {}
        (wanted, found) => problems.add(place, mismatch(wanted, found)),
    }
}

fn mapping(entries: &mut Map<String, Value>, schema: &Value, place: &Place, problems: &mut Problems) {
    let Some(properties) = schema["properties"].as_object() else {
        for (name, entry) in entries {
            value(entry, &schema["additionalProperties"], &place.key(name), problems);
        }
        return;
    };
    let valid: Vec<&str> = properties.keys().map(String::as_str).collect();
    let mut missing = texts(&schema["required"]);
    entries
        .retain(|name, entry| !entry.is_null() || missing.contains(&name.as_str()) || !properties.contains_key(name));
    for (name, entry) in entries.iter_mut() {
        let meant = properties.contains_key(name).then_some(name.as_str()).or_else(|| nearest(name, &valid));
        missing.retain(|required| Some(*required) != meant);
        match properties.get(name) {
            Some(schema) => value(entry, schema, &place.key(name), problems),
            None => problems.add(&place.key(name), format_args!("unknown key; {}", suggestion(name, &valid))),
        }
    }
    for name in missing {
        match texts(&properties[name]["enum"])[..] {
            [only] => problems.add(place, format_args!("`{name}` is missing; add `{name}: {only}`")),
            _ => problems.add(place, format_args!("`{name}` is missing; add it")),
        }
    }
}

fn mismatch(wanted: &str, found: &Value) -> String {
    let kind = match found {
        Value::Null => "nothing",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "text",
        Value::Array(_) => "a list",
        Value::Object(_) => "a mapping",
    };
    match (wanted, found) {
        ("string", Value::Bool(_) | Value::Number(_)) => format!("expected text, found {kind}; put it in quotes"),
        ("string", _) => format!("expected text, found {kind}"),
        ("array", Value::String(text)) => format!("expected a list, found text; write [{}]", text.escape_debug()),
        ("array", _) => format!("expected a list, found {kind}; start each item with \"- \""),
        ("object", _) => format!("expected a mapping, found {kind}; write it as `name: value`"),
        ("boolean", _) => format!("expected true or false, found {kind}"),
        _ => format!("expected a number, found {kind}"),
    }
}
