//! Writes YAML with comments, which the YAML libraries cannot. The output means the same in YAML 1.2 and in YAML 1.1,
//! which kubectl reads.

use itertools::Itertools;
use serde_json::Value;
use serde_saphyr::{DoubleQuoted, FlowSeq, to_string};

const WIDTH: usize = 116;

#[derive(Default)]
pub struct Writer {
    pub text: String,
}

impl Writer {
    pub fn line(&mut self, indent: usize, text: &str) {
        self.text += &format!("{:indent$}{text}\n", "");
    }

    /// Writes a wrapped comment. If `text` starts with "- ", its later lines are indented.
    pub fn comment(&mut self, indent: usize, text: &str) {
        let mut line = "#".to_owned();
        for word in text.split(|letter| letter == ' ' || is_unprintable(letter)).filter(|word| !word.is_empty()) {
            if line.len() > 3 && indent + line.len() + word.len() >= WIDTH {
                self.line(indent, &line);
                line = if text.starts_with("- ") { "#  " } else { "#" }.to_owned();
            }
            line = format!("{line} {word}");
        }
        self.line(indent, &line);
    }

    /// Writes a list item. An item that is a mapping gets a line for each entry.
    pub fn item(&mut self, indent: usize, value: &Value) {
        let Some(entries) = value.as_object().filter(|entries| !entries.is_empty()) else {
            return self.line(indent, &format!("- {}", flow(value)));
        };
        let dash = self.text.len() + indent;
        entries.iter().for_each(|(key, value)| self.entry(indent + 2, key, value));
        self.text.replace_range(dash..=dash, "-");
    }

    /// An entry of a mapping, on one line if it fits.
    pub fn entry(&mut self, indent: usize, key: &str, value: &Value) {
        let (key, inline) = (scalar(key), flow(value));
        let fits = indent + key.len() + inline.len() + 2 <= WIDTH;
        match value {
            Value::Object(entries) if !fits && !entries.is_empty() => {
                self.line(indent, &format!("{key}:"));
                entries.iter().for_each(|(key, value)| self.entry(indent + 2, key, value));
            }
            Value::Array(items) if !fits && !items.is_empty() => {
                self.line(indent, &format!("{key}:"));
                items.iter().for_each(|item| self.item(indent + 2, item));
            }
            _ => self.line(indent, &format!("{key}: {inline}")),
        }
    }
}

/// The value in flow style, on one line.
fn flow(value: &Value) -> String {
    match value {
        Value::String(text) => scalar(text),
        Value::Array(items) => format!("[{}]", items.iter().map(flow).join(", ")),
        Value::Object(entries) => {
            format!("{{{}}}", entries.iter().map(|(key, value)| format!("{}: {}", scalar(key), flow(value))).join(", "))
        }
        other => other.to_string(),
    }
}

/// The library quotes words such as `no`. Other punctuation is always quoted: in a flow list, kubectl stumbles over a
/// `?`.
fn scalar(text: &str) -> String {
    let is_simple = text.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-.() ".contains(letter));
    let list = if is_simple { to_string(&FlowSeq([text])) } else { to_string(&FlowSeq([DoubleQuoted(text)])) };
    list.ok()
        .and_then(|list| Some(list.trim_end().strip_prefix('[')?.strip_suffix(']')?.to_owned()))
        .unwrap_or_default()
}

/// Whether YAML forbids the character, or some version of YAML reads it as a line break.
fn is_unprintable(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}
