//! Builds the text of CEL expressions. A comparison such as `null < 1` just gives a result in MongoDB and JavaScript,
//! but in CEL it fails and halts the view, so comparisons get null and type guards.

use serde_json::Value;

const RESERVED: &str = "as break const continue else false for function if import in let loop namespace null package \
    return true var void while";

/// The type of a value when it is not null, as far as it is known.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Number,
    Text,
    /// A date in the projection, which Fast Data stores as ISO text.
    DateAsText,
    /// A column that may also hold an array.
    Anything,
    Unknown,
}

/// A CEL expression that can be used as an operand without more parentheses.
pub struct Term {
    pub text: String,
    pub kind: Kind,
    pub may_be_null: bool,
}

impl Term {
    pub fn constant(value: &Value) -> Self {
        let kind = match value {
            Value::Number(_) => Kind::Number,
            Value::String(_) => Kind::Text,
            _ => Kind::Unknown,
        };
        Self { text: value.as_str().map_or_else(|| value.to_string(), quote), kind, may_be_null: value.is_null() }
    }

    pub fn unknown(text: String) -> Self {
        Self { text, kind: Kind::Unknown, may_be_null: true }
    }

    /// A column's value as Fast Data stores it.
    pub fn stored(text: String, kind: Kind) -> Self {
        match kind {
            Kind::DateAsText => Self { text: iso_text(&text), kind: Kind::Text, may_be_null: true },
            Kind::Anything => Self::unknown(text),
            _ => Self { text, kind, may_be_null: true },
        }
    }

    /// The value at a path of object keys, or null.
    pub fn inside(self, path: &[impl AsRef<str>]) -> Self {
        path.iter().fold(self, |outer, name| {
            let (outer, name) = (outer.text, quote(name.as_ref()));
            Self::unknown(format!("[{outer}].map(v, type(v) == map ? v[{name}] : null)[0]"))
        })
    }
}

/// CEL that formats a date like JavaScript's `toISOString`. CEL's own `string` leaves out a fraction of zero.
fn iso_text(date: &str) -> String {
    let two = "[t.getMonth() + 1, t.getDate(), t.getHours(), t.getMinutes(), t.getSeconds(), t.getMilliseconds() / 10]\
        .map(n, (n < 10 ? '0' : '') + string(n))";
    let text = "string(t.getFullYear()) + '-' + p[0] + '-' + p[1] + 'T' + p[2] + ':' + p[3] + ':' + p[4] + '.' + p[5] \
        + string(t.getMilliseconds() % 10) + 'Z'";
    format!("[{date}].map(t, t == null ? null : [{two}].map(p, {text})[0])[0]")
}

pub fn quote(text: &str) -> String {
    let escaped = text.chars().map(|letter| match letter {
        '\'' | '\\' => format!("\\{letter}"),
        _ if letter.is_control() => format!("\\u{:04x}", u32::from(letter)),
        _ => letter.to_string(),
    });
    format!("'{}'", escaped.collect::<String>())
}

pub fn is_identifier(name: &str) -> bool {
    name.starts_with(|letter: char| !letter.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
        && !RESERVED.split(' ').any(|word| word == name)
}

pub fn member(object: &str, name: &str) -> String {
    if is_identifier(name) { format!("{object}.{name}") } else { format!("{object}[{}]", quote(name)) }
}

/// A comparison in which `<`, `<=`, `>` and `>=` are false for null or mixed types. The result may contain `&&`.
pub fn compare(left: &Term, operator: &str, right: &Term) -> String {
    let mut parts = Vec::new();
    if !matches!(operator, "==" | "!=") {
        for (own, other) in [(left, right), (right, left)] {
            let text = &own.text;
            match (own.kind, other.kind) {
                _ if text == "null" => return "false".to_owned(),
                (Kind::Number, Kind::Text) => return "false".to_owned(),
                (Kind::Unknown, Kind::Text) => parts.push(format!("type({text}) == string")),
                (Kind::Unknown, Kind::Number) => parts.push(is_number(text)),
                _ => parts.extend(own.may_be_null.then(|| format!("{text} != null"))),
            }
        }
        if (left.kind, right.kind) == (Kind::Unknown, Kind::Unknown) {
            let (left, right) = (&left.text, &right.text);
            parts.push(format!("(type({left}) == type({right}) || {} && {})", is_number(left), is_number(right)));
        }
    }
    parts.push(format!("{} {operator} {}", left.text, right.text));
    parts.join(" && ")
}

fn is_number(value: &str) -> String {
    format!("type({value}) in [int, double, type(decimal(0))]")
}
