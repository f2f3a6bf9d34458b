//! Reads and writes files of expected documents, and brings documents into the form in which they are compared.

use std::path::Path;

use bson::{Bson, Document, RawDocumentBuf};
use itertools::Itertools;
use serde_json::{Map, Value};

use super::duplicates;
use crate::base::error::{CASE_INVALID, FILE_UNREADABLE, INTERNAL, Result};
use crate::base::text;
use crate::base::value::relaxed;
use crate::kafka::events_file;
use crate::pipeline::paths::{META, STATE};
use crate::pipeline::{Pipeline, TIMESTAMPS};

/// Stands for the value of `createdAt` or `updatedAt`, which differs in every run.
const ANY_TIME: &str = "<time>";
const MAX_FILE_BYTES: usize = 1 << 30;
const A_DOCUMENT: &str = r#"a document such as {"_id": 1, "name": "..."}"#;

pub struct Collection {
    is_projection: bool,
    has_timestamps: bool,
}

impl Collection {
    pub fn new(pipeline: &Pipeline, name: &str) -> Self {
        let view = pipeline.spec.views.iter().find(|view| view.name == name);
        Self { is_projection: view.is_none(), has_timestamps: view.is_some_and(|view| view.timestamps) }
    }

    /// The documents as a file of expected documents shows them.
    pub fn shown(&self, documents: Vec<RawDocumentBuf>) -> Result<Vec<Value>> {
        let shown = |raw| Document::try_from(raw).map(|document| self.steady(relaxed(Bson::Document(document))));
        documents.into_iter().map(shown).try_collect().map_err(|error| INTERNAL.error(error))
    }

    pub fn comparable(&self, documents: &[Value]) -> Vec<Value> {
        documents.iter().map(|document| normal(self.steady(document.clone()))).collect()
    }

    /// Removes what the service adds for itself, and what depends on the clock. So `preview`'s output can be pasted.
    fn steady(&self, mut document: Value) -> Value {
        let Some(fields) = document.as_object_mut() else { return document };
        fields.retain(|name, _| name != META && !(self.is_projection && name == STATE));
        for (name, value) in fields.iter_mut().filter(|_| self.has_timestamps) {
            if TIMESTAMPS.contains(&name.as_str()) && value.get("$date").is_some() {
                *value = ANY_TIME.into();
            }
        }
        document
    }

    /// The file's documents, ready to be compared.
    pub fn read(&self, file: &Path) -> Result<Vec<Value>> {
        let text = text::read(text::open(file), MAX_FILE_BYTES);
        let text = text.map_err(|error| FILE_UNREADABLE.error(error).within(file.display()))?;
        let documents = events_file::objects(file, A_DOCUMENT, |fields, _| match fields.contains_key("_id") {
            true => serde_json::to_value(fields).map_err(|error| error.to_string()),
            false => Err("the document has no `_id`".to_owned()),
        });
        let documents: Vec<_> = documents?.try_collect()?;
        if let Some((line, name)) = duplicates::first(&text) {
            let why = format!("{}, line {line}: the field {name:?} is there twice; keep one", file.display());
            return Err(CASE_INVALID.error(why));
        }
        if documents.is_empty() && !text.contains('[') {
            let why = "the file is empty; write [] to expect no documents, or let `test --update` fill it";
            return Err(CASE_INVALID.error(why).within(file.display()));
        }
        Ok(self.comparable(&documents))
    }
}

/// Gives each value one spelling. Plain numbers are compared by value, because formatters rewrite 2.0 as 2. A decimal
/// equals only a decimal with the same digits.
fn normal(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(normal).collect(),
        Value::Number(number) => match number.as_f64().filter(|_| number.is_f64()) {
            Some(double) if double.fract() == 0.0 && double.abs() < i64::MAX as f64 => (double as i64).into(),
            _ => number.into(),
        },
        Value::Object(fields) => {
            let is_extended = !fields.is_empty() && fields.keys().all(|name| name.starts_with('$'));
            match is_extended.then(|| Bson::try_from(Value::Object(fields.clone()))) {
                Some(Ok(Bson::Document(_)) | Err(_)) | None => {
                    Value::Object(Map::from_iter(fields.into_iter().map(|(name, value)| (name, normal(value)))))
                }
                Some(Ok(typed)) => match relaxed(typed) {
                    number @ Value::Number(_) => normal(number),
                    other => other,
                },
            }
        }
        other => other,
    }
}

/// Writes an indented array, or a document on each line if the file's name ends with `.jsonl`.
pub fn write(file: &Path, documents: &[Value]) -> Result<()> {
    let text = match file.extension().is_some_and(|extension| extension == "jsonl") && !documents.is_empty() {
        true => documents.iter().join("\n"),
        false => format!("{:#}", Value::from(documents)),
    };
    let written =
        file.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(file, text + "\n"));
    written.map_err(|error| FILE_UNREADABLE.error(format_args!("{} cannot be written: {error}", file.display())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<Vec<Value>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Collection { is_projection: false, has_timestamps: false }.read(file.path())
    }

    #[test]
    fn a_field_that_is_there_twice_is_an_error_at_any_depth() {
        for fields in [
            r#""name": "WRONG", "name": "Right""#,
            r#""name": {"a": 1}, "n\u0061me" : 2"#,
            r#""list": [{"name": 1}, {"name": "}", "name": 1}]"#,
        ] {
            let error = read(format!("# \"a {{\n[{{\"_id\": 1,\n{fields}}}]").as_bytes()).unwrap_err();
            assert!(error.is(CASE_INVALID) && error.to_string().contains("line 3: the field \"name\""), "{error}");
        }
        let distinct = br#"{"_id": 1, "a": {"a": "a", "b": "\"a\": //"}, "b": 1} // "a": 1
            {"_id": 2, "a": 1}"#;
        assert_eq!(read(distinct).unwrap().len(), 2);
    }

    #[test]
    fn another_encoding_is_named_with_its_line() {
        let error = read(b"[\n{\"_id\": 1,\n\"name\": \"Ren\xe9\"}]").unwrap_err().to_string();
        assert!(error.ends_with("line 3 is not UTF-8; save the file as UTF-8"), "{error}");
        assert_eq!(error.matches("line ").count(), 1, "{error}");
    }
}
