//! Says how documents differ from the expected ones, by document and path. Documents are paired by `_id`. The order of
//! documents and of fields does not matter, and the order of an array's items does.

use std::collections::HashMap;

use itertools::{EitherOrBoth, Itertools};
use serde_json::Value;

const MAX_DOCUMENTS: usize = 20;
const MAX_LINES_PER_DOCUMENT: usize = 10;
const MAX_VALUE_CHARS: usize = 160;

/// Lines for a person. Empty only if the two hold the same documents.
pub fn documents(expected: &[Value], actual: &[Value]) -> Vec<String> {
    let (wanted, found) = without_common(expected, actual);
    let mut found_by_id = found.iter().rev().into_group_map_by(|(_, document)| &document["_id"]);
    let times_expected = expected.iter().counts_by(|document| &document["_id"]);
    let mut reports = Vec::new();
    for (_, document) in wanted {
        let (id, mut lines) = (&document["_id"], Vec::new());
        let title = match found_by_id.get_mut(id).and_then(Vec::pop) {
            Some((_, other)) => {
                compare("", document, other, &mut lines);
                "differs".to_owned()
            }
            None if times_expected[id] > 1 => "is expected more than once".to_owned(),
            None => format!("is missing: expected {}", show(document)),
        };
        reports.push((format!("_id {} {title}", show(id)), lines));
    }
    for (_, document) in found_by_id.into_values().flatten().sorted_by_key(|(place, _)| *place) {
        reports.push((format!("_id {} is unexpected: got {}", show(&document["_id"]), show(document)), Vec::new()));
    }
    let more =
        |count: usize, most: usize, what: &str| (count > most).then(|| format!("and {} more {what}", count - most));
    let mut text = Vec::new();
    for (title, lines) in reports.iter().take(MAX_DOCUMENTS) {
        text.push(title.clone());
        let rest = more(lines.len(), MAX_LINES_PER_DOCUMENT, "differences");
        text.extend(lines.iter().take(MAX_LINES_PER_DOCUMENT).chain(&rest).map(|line| format!("  {line}")));
    }
    text.extend(more(reports.len(), MAX_DOCUMENTS, "documents"));
    text
}

type Placed<'a> = Vec<(usize, &'a Value)>;

/// Each side's values that the other side lacks, with their places.
fn without_common<'a>(expected: &'a [Value], actual: &'a [Value]) -> (Placed<'a>, Placed<'a>) {
    let only_in = |own: &'a [Value], other: &'a [Value]| {
        let mut left: HashMap<_, _> = other.iter().counts();
        let is_own = |(_, value): &(usize, &'a Value)| match left.get_mut(value) {
            Some(count @ 1..) => {
                *count -= 1;
                false
            }
            _ => true,
        };
        own.iter().enumerate().filter(is_own).collect()
    };
    (only_in(expected, actual), only_in(actual, expected))
}

fn compare(path: &str, expected: &Value, actual: &Value, lines: &mut Vec<String>) {
    let is_plain = |value: &Value| value.as_object().is_some_and(|it| !it.keys().any(|name| name.starts_with('$')));
    match (expected, actual) {
        _ if expected == actual => {}
        (Value::Object(wanted), Value::Object(found)) if path.is_empty() || is_plain(expected) && is_plain(actual) => {
            for name in wanted.keys().chain(found.keys().filter(|name| !wanted.contains_key(*name))) {
                let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
                one(&path, wanted.get(name), found.get(name), lines);
            }
        }
        (Value::Array(wanted), Value::Array(found)) => items(path, wanted, found, lines),
        (Value::String(wanted), Value::String(found)) if wanted.len().max(found.len()) > MAX_VALUE_CHARS => {
            let same = wanted.chars().zip(found.chars()).take_while(|(a, b)| a == b).count();
            let [wanted, found] = [wanted, found].map(|text| show(&text.chars().skip(same).collect::<String>().into()));
            lines.push(format!("{path}: after {same} equal characters, expected {wanted}, got {found}"));
        }
        _ => {
            lines.push(format!("{path}: expected {}, got {}{}", show(expected), show(actual), unseen(expected, actual)))
        }
    }
}

/// Names the first characters in which two texts differ, unless both are ASCII. An é can be one character or two.
fn unseen(expected: &Value, actual: &Value) -> String {
    let [wanted, found] = [expected, actual].map(|value| value.as_str().unwrap_or_default().chars());
    let first = wanted.zip(found).find(|(a, b)| a != b).filter(|(a, b)| !a.is_ascii() || !b.is_ascii());
    first.map_or(String::new(), |(a, b)| format!(" (U+{:04X} against U+{:04X})", u32::from(a), u32::from(b)))
}

fn one(path: &str, expected: Option<&Value>, actual: Option<&Value>, lines: &mut Vec<String>) {
    match (expected, actual) {
        (Some(expected), Some(actual)) => compare(path, expected, actual, lines),
        (Some(expected), None) => lines.push(format!("{path}: missing, expected {}", show(expected))),
        (None, Some(actual)) => lines.push(format!("{path}: unexpected, got {}", show(actual))),
        (None, None) => {}
    }
}

/// Leaves out the items that both arrays have, so that one new item is not reported as a change to all after it.
fn items(path: &str, expected: &[Value], actual: &[Value], lines: &mut Vec<String>) {
    let (wanted, found) = without_common(expected, actual);
    if wanted.is_empty() && found.is_empty() {
        let place = expected.iter().zip(actual).take_while(|(a, b)| a == b).count();
        let (wanted, found) = (show(&expected[place]), show(&actual[place]));
        return lines
            .push(format!("{path}: the same items in another order; at [{place}] expected {wanted}, got {found}"));
    }
    for pair in wanted.into_iter().zip_longest(found) {
        let (EitherOrBoth::Both((place, _), _) | EitherOrBoth::Left((place, _)) | EitherOrBoth::Right((place, _))) =
            pair;
        let (wanted, found) = pair.map_any(|(_, value)| value, |(_, value)| value).left_and_right();
        one(&format!("{path}[{place}]"), wanted, found, lines);
    }
}

fn show(value: &Value) -> String {
    let text = value.to_string();
    text.char_indices().nth(MAX_VALUE_CHARS).map_or_else(|| text.clone(), |(end, _)| format!("{}...", &text[..end]))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_difference_is_named_by_document_and_path() {
        let price = |text: &str| json!({"$numberDecimal": text});
        let expected = [
            json!({"_id": 1, "tags": ["a", "b"], "lines": [{"n": 1}, {"n": 2, "price": price("4.5")}], "gone": null}),
            json!({"_id": {"a": 1, "b": 2}, "list": [1, 2, 3]}),
            json!({"_id": 3}),
            json!({"_id": 5}),
            json!({"_id": 5}),
        ];
        let actual = [
            json!({"_id": 5}),
            json!({"_id": {"b": 2, "a": 1}, "list": [0, 1, 2, 3]}),
            json!({"_id": "3"}),
            json!({"new": 1, "lines": [{"n": 1}, {"price": price("4.8"), "n": 2}], "tags": ["b", "a"], "_id": 1}),
        ];
        let lines = [
            "_id 1 differs",
            r#"  tags: the same items in another order; at [0] expected "a", got "b""#,
            r#"  lines[1].price: expected {"$numberDecimal":"4.5"}, got {"$numberDecimal":"4.8"}"#,
            "  gone: missing, expected null",
            "  new: unexpected, got 1",
            r#"_id {"a":1,"b":2} differs"#,
            "  list[0]: unexpected, got 0",
            r#"_id 3 is missing: expected {"_id":3}"#,
            "_id 5 is expected more than once",
            r#"_id "3" is unexpected: got {"_id":"3"}"#,
        ];
        assert_eq!(documents(&expected, &actual), lines);
        let [wanted, found] = ["e\u{301}", "é"].map(|text| [json!({"_id": 1, "name": text})]);
        assert!(documents(&wanted, &found)[1].ends_with("(U+0065 against U+00E9)"));
    }

    #[test]
    fn any_difference_is_reported_and_the_report_is_bounded() {
        fn draw(random: &mut fastrand::Rng, depth: u8) -> Value {
            match random.u8(..if depth == 0 { 2 } else { 4 }) {
                0 => Value::Null,
                1 => random.u8(..2).into(),
                2 => (0..random.u8(..3)).map(|_| draw(random, depth - 1)).collect(),
                _ => {
                    (0..random.u8(..3)).map(|_| (random.char('a'..='b').to_string(), draw(random, depth - 1))).collect()
                }
            }
        }
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let [a, b] = [(); 2].map(|()| [json!({"_id": 1, "x": draw(&mut random, 2)})]);
            assert_eq!(documents(&a, &b).len() < 2, a == b, "{a:?} {b:?}");
        }
        let many = Vec::from_iter((0..25).map(|id| json!({"_id": id, "text": "é".repeat(500)})));
        let lines = documents(&many, &[]);
        assert_eq!((lines.len(), lines[20].as_str()), (21, "and 5 more documents"));
        assert!(lines[0].chars().count() < 200);
    }
}
