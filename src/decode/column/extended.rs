//! Converts MongoDB's Extended JSON: the legacy form that Debezium writes, and the canonical and relaxed forms.

use bson::{Bson, RawBson};
use serde_json::{Value, json};

use super::{Mismatch, Result, document};
use crate::decode::wire::{Object, Type};

const WRAPPERS: [&str; 17] = [
    "$oid",
    "$date",
    "$numberInt",
    "$numberLong",
    "$numberDouble",
    "$numberDecimal",
    "$binary",
    "$uuid",
    "$timestamp",
    "$regex",
    "$regularExpression",
    "$symbol",
    "$code",
    "$dbPointer",
    "$minKey",
    "$maxKey",
    "$undefined",
];

pub fn convert(raw: &str, depth: usize) -> Result {
    let members = Object::parse(raw)?;
    if members.len() > 2 || !members.iter().any(|(name, _)| WRAPPERS.contains(&name)) {
        return document(&members, &Type::Extended, depth);
    }
    let value: Value = serde_json::from_str(raw)?;
    let modern = if let Some(millis) = value["$date"].as_i64() {
        json!({"$date": {"$numberLong": millis.to_string()}})
    } else if value["$binary"].is_string() {
        json!({"$binary": {"base64": value["$binary"], "subType": value["$type"]}})
    } else if value["$regex"].is_string() && value["$options"].is_string() {
        json!({"$regularExpression": {"pattern": value["$regex"], "options": value["$options"]}})
    } else {
        value
    };
    match Bson::try_from(modern).ok() {
        // An ordinary document, with a field that happens to be named like a wrapper.
        Some(Bson::Document(_)) => document(&members, &Type::Extended, depth),
        value => value.and_then(|value| RawBson::try_from(value).ok()).ok_or(Mismatch::Not("valid Extended JSON")),
    }
}
