//! Finds a topic's key columns: from the names in the record keys, from the values in them, or by a guess.

use bson::{RawBsonRef, RawDocument};

use super::names;
use crate::base::value::{field, fields};

/// The most columns to look for in a joined key, such as GoldenGate's `7_north`.
const MAX_JOINED: usize = 8;
/// Limits the search: columns with equal values multiply the ways to split a joined key.
const MAX_SPLITS: usize = 256;

/// The columns that a record's key names: as an object's members, or in StringConverter's `Struct{a=1,b=2}`.
pub fn named(bytes: &[u8], object: Option<&RawDocument>, row: Option<&RawDocument>) -> Option<Vec<String>> {
    let has = |column: &str| row.is_some_and(|row| field(row, column).is_some());
    let columns: Vec<String> = match object {
        Some(object) => fields(object).map(|(name, _)| name.as_str().to_owned()).collect(),
        None => {
            let pairs = str::from_utf8(bytes).ok()?.trim_matches('"').strip_prefix("Struct{")?.split(',');
            pairs.filter_map(|pair| Some(pair.split_once('=')?.0)).filter(|name| has(name)).map(Into::into).collect()
        }
    };
    // Debezium's MongoDB connector names `_id` as `id` in its keys.
    if columns == ["id"] && has("_id") && !has("id") {
        return Some(vec!["_id".to_owned()]);
    }
    Some(columns).filter(|columns| !columns.is_empty())
}

fn as_text(value: RawBsonRef<'_>) -> Option<String> {
    match value {
        RawBsonRef::String(text) => Some(text.to_owned()),
        RawBsonRef::Int32(number) => Some(number.to_string()),
        RawBsonRef::Int64(number) => Some(number.to_string()),
        _ => None,
    }
}

/// The text of a key that is not an object, without its quotes or its schema wrapper.
fn bare(bytes: &[u8]) -> String {
    let json = serde_json::from_slice::<serde_json::Value>(bytes).unwrap_or_default();
    match json.get("payload").unwrap_or(&json) {
        serde_json::Value::String(text) => text.clone(),
        number if number.is_i64() => number.to_string(),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    }
}

fn find_splits(key: &str, row: &RawDocument, so_far: &[String], tries: &mut usize, found: &mut Vec<Vec<String>>) {
    for (name, value) in fields(row).filter(|(name, _)| !so_far.iter().any(|taken| taken == name.as_str())) {
        let Some(rest) = as_text(value).and_then(|value| key.strip_prefix(&value)) else { continue };
        let Some(left) = tries.checked_sub(1) else { return };
        *tries = left;
        let columns = [so_far, &[name.as_str().to_owned()]].concat();
        match rest.strip_prefix('_') {
            Some(rest) if columns.len() < MAX_JOINED => find_splits(rest, row, &columns, tries, found),
            None if rest.is_empty() => found.push(columns),
            _ => {}
        }
    }
}

/// The columns whose values, joined with "_", reproduce the most record keys. They must reproduce over half.
pub fn from_joined_values(records: &[(&[u8], &RawDocument)]) -> Option<Vec<String>> {
    let mut found = Vec::new();
    for (key, row) in records {
        find_splits(&bare(key), row, &[], &mut MAX_SPLITS.clone(), &mut found);
    }
    commonest(found).filter(|(_, count)| count * 2 > records.len()).map(|(columns, _)| columns)
}

/// A column that is named `id` or after the table, as in `order_id`, and that has a value in every row.
pub fn guessed(topic: &str, rows: &[&RawDocument]) -> Option<Vec<String>> {
    let table = names::words(&names::projections(&[topic])[0]);
    let is_id = |name: &str| names::words(name) == ["id"] || names::stem(name) == Some(table.clone());
    let is_filled = |name: &str| rows.iter().all(|row| field(row, name).and_then(as_text).is_some());
    let name = fields(rows.first()?).map(|(name, _)| name.as_str()).find(|name| is_id(name) && is_filled(name))?;
    Some(vec![name.to_owned()])
}

/// The most common item and its count. In a tie, the first item wins.
pub fn commonest<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Option<(T, usize)> {
    let mut counts = Vec::<(T, usize)>::new();
    for item in items {
        match counts.iter_mut().find(|(known, _)| *known == item) {
            Some((_, count)) => *count += 1,
            None => counts.push((item, 1)),
        }
    }
    counts.into_iter().rev().max_by_key(|(_, count)| *count)
}
