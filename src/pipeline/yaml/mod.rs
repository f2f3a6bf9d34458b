//! Parses YAML or JSON into a tree that keeps the line and column of each key and item, for error messages.

mod bare;

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{Location, Spanned, UserMessageFormatter};

use super::problem::{Place, Step};
use crate::base::error::{Error, PIPELINE_INVALID, Result};
pub use bare::{reject_tags, require_quotes};

pub enum Node {
    Scalar(Value),
    List(Vec<Spanned<Node>>),
    Map(Vec<(Spanned<String>, Spanned<Node>)>),
}

/// Parses the file's non-empty documents. serde-saphyr limits their depth and the expansion of aliases.
pub fn documents(text: &str) -> Result<Vec<Spanned<Node>>> {
    let options = serde_saphyr::options! {
        // A column may be called `no` or `y`.
        strict_booleans: true,
        with_snippet: false,
        // Allow many aliases for one anchor, since every projection may use the same anchor.
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    let mut documents: Vec<Spanned<Node>> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| syntax_error(&error, text))?;
    documents.retain(|document| !matches!(document.value, Node::Scalar(Value::Null)));
    Ok(documents)
}

fn syntax_error(error: &serde_saphyr::Error, text: &str) -> Error {
    let why = error.render_with_formatter(&UserMessageFormatter);
    let tabbed = text.lines().position(|line| line.trim_start_matches(' ').starts_with('\t'));
    // JSON may be indented with tabs.
    let tabbed = tabbed.filter(|_| !text.trim_start().starts_with('{'));
    let advice = tabbed.map(|index| format!("; line {} is indented with a tab: use spaces", index + 1));
    let pasted = text.lines().position(|line| line.contains('\u{a0}'));
    let advice = advice.or(pasted.map(|index| format!("; line {} has a no-break space: use a plain one", index + 1)));
    PIPELINE_INVALID.error(format_args!("not valid YAML: {why}{}", advice.unwrap_or_default()))
}

pub fn position(location: &Location) -> (u64, u64) {
    (location.line(), location.column())
}

impl Node {
    pub fn to_json(&self) -> Value {
        match self {
            Self::Scalar(value) => value.clone(),
            Self::List(items) => items.iter().map(|item| item.value.to_json()).collect(),
            Self::Map(entries) => {
                entries.iter().map(|(key, value)| (key.value.clone(), value.value.to_json())).collect()
            }
        }
    }

    fn entry(&self, name: &str) -> Option<&(Spanned<String>, Spanned<Self>)> {
        let Self::Map(entries) = self else { return None };
        entries.iter().find(|(key, _)| key.value == name)
    }

    /// The items of a Kubernetes list, such as `kubectl get` prints. `None` for any other resource.
    pub fn listed(&self) -> Option<&[Spanned<Self>]> {
        let get = |name| self.entry(name).map(|(_, value)| &value.value);
        match (get("kind")?, get("items")?) {
            (Self::Scalar(Value::String(kind)), Self::List(items)) if kind.ends_with("List") => Some(items),
            _ => None,
        }
    }

    /// The line and column of `place`, or of its nearest ancestor that exists in the file.
    pub fn locate(&self, place: &Place) -> Option<(u64, u64)> {
        let mut node = self;
        let found = place.0.iter().map_while(|step| {
            let (location, inner) = match (node, step) {
                (Self::List(items), Step::Item(index)) => items.get(*index).map(|item| (&item.referenced, item))?,
                (_, Step::Key(name)) => node.entry(name).map(|(key, value)| (&key.referenced, value))?,
                _ => return None,
            };
            node = &inner.value;
            Some(position(location))
        });
        found.last()
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyNode)
    }
}

struct AnyNode;

impl<'de> Visitor<'de> for AnyNode {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a list or a mapping")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_none<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        Ok(Node::Scalar(value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        Ok(Node::Scalar(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        Ok(Node::Scalar(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        Ok(Node::Scalar(value.into()))
    }

    fn visit_str<E>(self, value: &str) -> Result<Node, E> {
        Ok(Node::Scalar(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Node::Map)
    }
}
