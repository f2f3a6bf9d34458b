//! Finds the unquoted (bare) scalars that kubectl and Helm would read differently from viewkeeper.
//!
//! Both tools use go-yaml 2, which follows YAML 1.1: `no` is false and `01234` is octal. They then turn every key into
//! text.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;
use serde_saphyr::Spanned;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use super::{Node, position};
use crate::base::error::{PIPELINE_INVALID, Result};
use crate::pipeline::problem::{Place, Problems};

const TRUE: [&str; 11] = ["y", "Y", "yes", "Yes", "YES", "on", "On", "ON", "true", "True", "TRUE"];
const FALSE: [&str; 11] = ["n", "N", "no", "No", "NO", "off", "Off", "OFF", "false", "False", "FALSE"];
const NULL: [&str; 5] = ["", "~", "null", "Null", "NULL"];

static FLOAT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?$").expect("a constant pattern"));

/// The scalars with neither quotes nor a tag, by line and column.
struct UnquotedScalars(HashMap<(u64, u64), String>);

/// Rejects custom tags. Every YAML parser reads `where: !deleted` as a tag with no value, which would drop the filter.
pub fn reject_tags(text: &str) -> Result<()> {
    let tagged = Parser::new_from_str(text).map_while(Result::ok).find_map(|(event, span)| match event {
        Event::Scalar { tag: Some(tag), .. } if !tag.is_yaml_core_schema() => Some(span.start.line()),
        _ => None,
    });
    tagged.map_or(Ok(()), |line| {
        Err(PIPELINE_INVALID.error(format_args!(
            "line {line}: YAML takes a leading ! for a tag and drops it; put the value in quotes, as in \"!deleted\""
        )))
    })
}

/// Adds a problem for each scalar in `resource` that needs quotes. `text` is the whole file that contains `resource`.
pub fn require_quotes(text: &str, resource: &Spanned<Node>, problems: &mut Problems) {
    let bare = Parser::new_from_str(text).map_while(Result::ok).filter_map(|(event, span)| match event {
        Event::Scalar { value, style: ScalarStyle::Plain { .. }, tag: None, .. } if !value.is_empty() => {
            Some(((span.start.line() as u64, span.start.col() as u64 + 1), value.into_owned()))
        }
        _ => None,
    });
    UnquotedScalars(bare.collect()).check(resource, &Place::default(), problems);
}

impl UnquotedScalars {
    fn check(&self, node: &Spanned<Node>, place: &Place, problems: &mut Problems) {
        match &node.value {
            Node::Scalar(ours) => {
                let Some(text) = self.0.get(&position(&node.defined)) else { return };
                let theirs = resolve(text);
                let is_same = *ours == theirs || ours.is_number() && ours.as_f64() == theirs.as_f64();
                // Both parsers may read 01289 as the same number, but they drop a leading zero that the author meant.
                if !is_same || theirs.is_number() && matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..]) {
                    problems.add(place, advice(text, &theirs));
                }
            }
            Node::List(items) => {
                items.iter().enumerate().for_each(|(index, item)| self.check(item, &place.item(index), problems));
            }
            Node::Map(entries) => {
                // A value under a top-level `x-` key is checked where an alias uses it.
                let is_checked = |key: &str| !place.0.is_empty() || !key.starts_with("x-");
                for (key, value) in entries.iter().filter(|(key, _)| is_checked(&key.value)) {
                    let place = place.key(&key.value);
                    if let Some(text) = self.0.get(&position(&key.defined)) {
                        let theirs = resolve(text);
                        if as_key(&theirs).as_ref() != Some(text) {
                            problems.add(&place, advice(text, &theirs));
                        }
                    }
                    self.check(value, &place, problems);
                }
            }
        }
    }
}

fn advice(text: &str, theirs: &Value) -> String {
    let or_else = if theirs.is_string() { String::new() } else { format!(", or write {theirs}") };
    format!("kubectl and Helm read a bare {text} as {theirs}; put it in quotes, as \"{text}\"{or_else}")
}

/// The value that go-yaml 2 reads from an unquoted scalar. Dates and times stay text.
fn resolve(text: &str) -> Value {
    match text {
        _ if TRUE.contains(&text) => true.into(),
        _ if FALSE.contains(&text) => false.into(),
        _ if NULL.contains(&text) => Value::Null,
        _ => number(text).unwrap_or_else(|| text.into()),
    }
}

fn number(text: &str) -> Option<Value> {
    if !text.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)) {
        return None;
    }
    let plain = text.replace('_', "").to_ascii_lowercase();
    let (sign, digits) = plain.split_at(plain.starts_with(['+', '-']).into());
    let prefixed = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8), ("", 10)];
    let (digits, radix) = prefixed.iter().find_map(|(prefix, radix)| Some((digits.strip_prefix(prefix)?, *radix)))?;
    let whole =
        i128::from_str_radix(&format!("{sign}{digits}"), radix).ok().filter(|_| !digits.starts_with(['+', '-']));
    whole.and_then(serde_json::Number::from_i128).map(Value::Number).or_else(|| {
        let float = plain.parse::<f64>().ok().filter(|float| float.is_finite() && FLOAT.is_match(&plain))?;
        Some(if float.fract() == 0.0 && float.abs() < 1e15 { (float as i64).into() } else { float.into() })
    })
}

/// The text that kubectl and Helm turn a key into. `None` for null, which they reject as a key.
fn as_key(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        Value::Number(number) if number.is_f64() => number.as_f64().map(|float| (float as f32).to_string()),
        other => Some(other.to_string()),
    }
}
