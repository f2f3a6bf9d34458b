//! Reads and writes files of expected documents, and brings documents into the form in which they are compared.

use std::path::Path;

use bson::{Bson, Document, RawDocumentBuf};
use itertools::Itertools;
use serde_json::{Map, Value};

use crate::base::error::{CASE_INVALID, FILE_UNREADABLE, INTERNAL, Result};
use crate::base::text;
use crate::base::value::relaxed;
use crate::kafka::events_file;
use crate::pipeline::paths::{META, STATE};
use crate::pipeline::{Pipeline, TIMESTAMPS};

/// Stands for the value of `createdAt` or `updatedAt`, which differs in every run.
const ANY_TIME: &str = "<time>";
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
        let documents = events_file::objects(file, A_DOCUMENT, |fields, _| match fields.contains_key("_id") {
            true => serde_json::to_value(fields).map_err(|error| error.to_string()),
            false => Err("the document has no `_id`".to_owned()),
        });
        let documents: Vec<_> = documents?.try_collect()?;
        if documents.is_empty() && !text::read_file(file).is_ok_and(|text| text.contains('[')) {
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
