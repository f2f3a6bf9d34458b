//! Reads a row's or a document's key as it is typed on the command line.
//!
//! A shell takes quotes away, so `42` may mean the number or the text. An unquoted value therefore has several
//! *readings*, the most literal first, and `stored` picks the one that a collection has. A key that an error message
//! prints, such as `7, "north"`, can be pasted as it is.

use std::collections::BTreeMap;

use bson::{Bson, Decimal128, RawBson};
use itertools::Itertools;
use serde_json::value::RawValue;

use crate::base::error::{Attempt, BAD_REQUEST, Result};
use crate::base::value::{Key, Typed};
use crate::store::{self, Fields, Query, Session};

/// The readings of a composite key multiply, so only this many are kept.
const MAX_READINGS: usize = 4096;

/// The keys that `text` may stand for, the most literal first. There is at least one.
///
/// A key of several `columns` is their values with commas between, or a JSON object by column name.
pub fn readings(text: &str, columns: &[String]) -> Result<Vec<Key>> {
    let refuse =
        |why: &str| BAD_REQUEST.error(format_args!("{text:?} is not a key of ({}): {why}", columns.join(", ")));
    let mut keys = Vec::new();
    for parts in splits(text.trim(), columns).map_err(|why| refuse(&why))? {
        let values: Vec<_> = parts.iter().map(|part| values(part)).try_collect().map_err(|why: String| refuse(&why))?;
        let tuples = values.iter().multi_cartesian_product().take(MAX_READINGS);
        keys.extend(tuples.filter_map(|tuple| Key::nullable(tuple.into_iter().map(RawBson::as_raw_bson_ref))));
    }
    let keys = keys.into_iter().unique().collect_vec();
    if keys.is_empty() { Err(refuse("no key can hold such a value")) } else { Ok(keys) }
}

/// The first of the readings that is the `_id` of a document in the collection. A delete marker counts.
pub async fn stored(
    session: &mut dyn Session,
    collection: &str,
    columns: &[String],
    readings: &[Key],
) -> Attempt<Option<Key>> {
    let query = Query::by_id(collection, readings.iter().map(|key| key.to_id(columns)).collect());
    let found = session.find(query.fields(Fields::Only(Vec::new())), usize::MAX).await?;
    let found = found.iter().filter_map(|document| Key::from_id(store::id(document), columns.len())).collect_vec();
    Ok(readings.iter().find(|key| found.contains(key)).cloned())
}

/// The ways to divide the text into one part for each column.
fn splits<'a>(text: &'a str, columns: &[String]) -> Result<Vec<Vec<&'a str>>, String> {
    let object = serde_json::from_str::<BTreeMap<String, &RawValue>>(text).ok();
    let named = object.as_ref().filter(|object| object.len() == columns.len());
    let named: Option<Vec<_>> =
        named.and_then(|object| columns.iter().map(|column| Some(object.get(column)?.get())).collect());
    match (columns.len(), named) {
        // A lone column may itself hold an object.
        (1, named) => Ok(named.into_iter().chain([vec![text]]).collect()),
        (_, Some(named)) => Ok(vec![named]),
        (0, None) if text.is_empty() => Ok(vec![Vec::new()]),
        (0, None) => Err("there is only one, which is written {}".to_owned()),
        (count, None) => match at_commas(text) {
            parts if parts.len() == count => Ok(vec![parts]),
            _ => Err(format!("give {count} values with commas between, or a JSON object with those names")),
        },
    }
}

/// Splits at each comma that is outside JSON's quotes and braces.
fn at_commas(mut rest: &str) -> Vec<&str> {
    let mut parts = Vec::new();
    loop {
        rest = rest.trim_start();
        let mut json = serde_json::Deserializer::from_str(rest).into_iter::<&RawValue>();
        let is_json = rest.starts_with(['"', '{']) && json.next().is_some_and(|value| value.is_ok());
        let from = if is_json { json.byte_offset() } else { 0 };
        let Some(comma) = rest[from..].find(',') else {
            parts.push(rest);
            return parts;
        };
        parts.push(rest[..from + comma].trim_end());
        rest = &rest[from + comma + 1..];
    }
}

/// What one column's part may stand for. Quoted text and Extended JSON stand only for themselves.
fn values(part: &str) -> Result<Vec<RawBson>, String> {
    let extended = |json| Bson::try_from(json).ok().and_then(|value: Bson| RawBson::try_from(value).ok());
    let text = RawBson::from(part);
    Ok(match serde_json::from_str::<serde_json::Value>(part) {
        Ok(serde_json::Value::Number(number)) => {
            let exact = number.as_i64().map(RawBson::Int64);
            let decimal = part.parse::<Decimal128>().ok().map(RawBson::Decimal128);
            // A large integer's nearest double is another number.
            let double = number.as_f64().filter(|_| part.contains(['.', 'e', 'E'])).map(RawBson::Double);
            exact.or(decimal).into_iter().chain(double).chain([text]).collect()
        }
        Ok(json @ (serde_json::Value::String(_) | serde_json::Value::Object(_))) => {
            vec![extended(json).ok_or("it is not valid Extended JSON")?]
        }
        Ok(json) => extended(json).into_iter().chain([text]).collect(),
        Err(_) => {
            let object_id = bson::oid::ObjectId::parse_str(part).ok().map(RawBson::ObjectId);
            let uuid = bson::Uuid::parse_str(part).ok().map(|uuid| RawBson::Binary(uuid.into()));
            [Some(text), object_id, uuid, instant(part)].into_iter().flatten().collect()
        }
    })
}

/// A date, or a date and time. The default time zone is UTC.
fn instant(text: &str) -> Option<RawBson> {
    let nanos = super::args::timestamp(text).ok()?.as_nanosecond();
    let (millis, rest) = (nanos.div_euclid(1_000_000).try_into().ok()?, nanos.rem_euclid(1_000_000) as i32);
    Some(if rest == 0 { bson::DateTime::from_millis(millis).into() } else { Typed::instant(millis, rest) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, columns: &[&str]) -> Result<Vec<String>> {
        let columns = columns.iter().map(|column| (*column).to_owned()).collect_vec();
        Ok(readings(text, &columns)?.iter().map(Key::to_string).collect())
    }

    #[test]
    fn an_unquoted_value_has_several_readings_and_a_quoted_one_is_text() {
        assert_eq!(read("42", &["id"]).unwrap(), ["42", r#""42""#]);
        assert_eq!(read(r#""42""#, &["id"]).unwrap(), [r#""42""#]);
        assert_eq!(read("007", &["id"]).unwrap(), [r#""007""#]);
        assert_eq!(read("Smith, Jo", &["name"]).unwrap(), [r#""Smith, Jo""#]);
        assert_eq!(read("null", &["city"]).unwrap(), ["null", r#""null""#]);
        assert_eq!(read("9007199254740993", &["id"]).unwrap(), ["9007199254740993", r#""9007199254740993""#]);
        assert_eq!(read("2030-01-31", &["day"]).unwrap()[1], r#"{"$date":"2030-01-31T00:00:00Z"}"#);
        assert!(read("2030-01-31T09:00:00.000001Z", &["at"]).unwrap()[1].contains(r#""extraNanos":1000"#));
        assert_eq!(read("65f000000000000000000001", &["_id"]).unwrap()[1], r#"{"$oid":"65f000000000000000000001"}"#);
    }

    #[test]
    fn a_composite_key_is_a_list_or_an_object_and_a_printed_key_reads_back() {
        for text in [r#"7, "a, b""#, r#"7,"a, b""#, r#"{"shop": "a, b", "id": 7}"#] {
            assert_eq!(read(text, &["id", "shop"]).unwrap()[0], r#"7, "a, b""#, "{text}");
        }
        let printed = r#"{"$date":"2030-01-31T00:00:00Z"}, null"#;
        assert_eq!(read(printed, &["day", "shop"]).unwrap()[0], printed);
        assert_eq!(read("{}", &[]).unwrap(), [""]);
    }

    #[test]
    fn a_key_that_does_not_fit_its_columns_is_refused() {
        let two = &["id", "shop"][..];
        for (text, columns) in [("7", two), ("1,2,3", two), (r#"{"id":1,"x":2}"#, two), (r#"{"$oid":1}"#, &["id"])] {
            assert!(read(text, columns).unwrap_err().is(BAD_REQUEST), "{text}");
        }
    }
}
