//! A commented pipeline that `init` or `import` writes for a person to finish. The YAML is parsed again before it is
//! printed, so a draft is always valid and means what was intended.

mod yaml;

use std::collections::BTreeMap;

use serde_json::Value;

use crate::base::error::{INTERNAL, Result};
use crate::pipeline;
use crate::pipeline::spec::Spec;
use yaml::Writer;

/// The part of the file that a comment is written above.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    File,
    /// A projection or a view.
    Collection(String),
    /// A view, and the `as` of one of its embeds.
    Embed(String, String),
}

pub struct Draft {
    pub name: String,
    pub spec: Spec,
    comments: BTreeMap<Subject, Vec<String>>,
}

impl Draft {
    /// Converts `name` to a valid Kubernetes name: `My Shop!` becomes `my-shop`.
    pub fn new(name: &str) -> Self {
        let words = name.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let name = format!("{:.63}", words.collect::<Vec<_>>().join("-").to_ascii_lowercase());
        let name = if name.is_empty() { "pipeline" } else { name.trim_end_matches('-') }.to_owned();
        Self { name, spec: Spec::default(), comments: BTreeMap::new() }
    }

    pub fn comment(&mut self, subject: Subject, text: impl Into<String>) {
        self.comments.entry(subject).or_default().push(text.into());
    }

    /// Fails if the draft is not a valid pipeline.
    pub fn to_yaml(&self) -> Result<String> {
        let spec = serde_json::to_value(&self.spec).map_err(|error| INTERNAL.error(error))?;
        let mut out = Writer::default();
        self.write_comments(&mut out, 0, Subject::File);
        out.line(0, "apiVersion: viewkeeper.dev/v1alpha1\nkind: Pipeline\nmetadata:");
        out.entry(2, "name", &self.name.as_str().into());
        out.line(0, "spec:");
        for (list, items) in spec.as_object().into_iter().flatten() {
            out.line(2, &format!("{list}:"));
            for item in items.as_array().into_iter().flatten() {
                if list == "sources" { out.item(4, item) } else { self.write_collection(&mut out, item) }
            }
        }
        if pipeline::parse(&out.text)?.spec != self.spec {
            return Err(INTERNAL.error("the drafted pipeline does not read back as it was written"));
        }
        Ok(out.text)
    }

    fn write_collection(&self, out: &mut Writer, item: &Value) {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let mut own = item.clone();
        let embeds = own.as_object_mut().and_then(|entries| entries.shift_remove("embed"));
        self.write_comments(out, 4, Subject::Collection(text(&item["name"])));
        out.item(4, &own);
        let Some(Value::Array(embeds)) = embeds else { return };
        out.line(6, "embed:");
        for embed in &embeds {
            self.write_comments(out, 8, Subject::Embed(text(&item["name"]), text(&embed["as"])));
            out.item(8, embed);
        }
    }

    fn write_comments(&self, out: &mut Writer, indent: usize, subject: Subject) {
        self.comments.get(&subject).into_iter().flatten().for_each(|text| out.comment(indent, text));
    }
}

/// `wanted`, or the first of `wanted_2`, `wanted_3` and so on that is free.
pub fn free_name(wanted: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let numbered = (2..).map(|number| format!("{wanted}_{number}"));
    std::iter::once(wanted.to_owned()).chain(numbered).find(|name| !is_taken(name)).unwrap_or_default()
}

/// Converts `text` to a valid name for a projection or view, with room for a suffix.
pub fn collection_name(text: &str) -> String {
    let plain = text.replace(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-', "_");
    let plain = plain.trim_start_matches('_');
    format!("{:.100}", if plain.is_empty() { "unnamed" } else { plain })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::Projection;

    #[test]
    fn any_name_and_any_comment_reads_back() {
        let names = "no|Y|null|~|1|1e3|0x1F|.inf|-a|a: b|a #b|a, b|[a]|it's|\"a\"|<<|*a| a |a\nb|a\tb|a\\b|東京|a?b|\
            a\u{85}b|a\u{2028}b|\u{feff}a|a\u{7f}|🎸";
        let mut draft = Draft::new("My Shop!");
        for (number, name) in names.split('|').enumerate() {
            let (collection, key) = (format!("p{number}"), vec![name.to_owned()]);
            let types = [(name.to_owned(), "decimal(2) or null".parse().unwrap())].into();
            draft.comment(Subject::Collection(collection.clone()), format!("{name}\r\nkind: x {}", name.repeat(200)));
            let topic = number.to_string();
            draft.spec.projections.push(Projection { name: collection, topic, key, types, ..Projection::default() });
        }
        let text = draft.to_yaml().unwrap();
        // kubectl reads YAML 1.1, where these are booleans.
        assert!(text.contains("name: my-shop\n") && text.contains("[\"no\"]") && text.contains("[\"Y\"]"), "{text}");
        assert!(text.contains("[\"a?b\"]"), "{text}");
    }
}
