//! Parses and caches the schemas that Kafka Connect's JsonConverter puts in every record.
//!
//! A schema is most of its record and seldom changes, so a cached one is matched as bytes and not parsed again.

use std::sync::Arc;

use serde_json::Value;

use super::types::Type;

const CACHE_ENTRIES: usize = 256;
const CACHE_BYTES: usize = 8 * 1024 * 1024;

/// Schemas by their text, the most recently used first.
#[derive(Clone, Default)]
pub struct Cache(Vec<(Arc<str>, Type)>);

impl Cache {
    /// The type and the payload's text, if the schema is cached and the record has the converter's exact layout.
    pub fn known<'a>(&mut self, record: &'a str) -> Option<(Type, &'a str)> {
        let rest = record.strip_prefix(r#"{"schema":"#)?;
        let (schema, of) = self.find(|schema| rest.starts_with(schema))?;
        Some((of.clone(), rest[schema.len()..].strip_prefix(r#","payload":"#)?.strip_suffix('}')?))
    }

    pub fn parse(&mut self, text: &str) -> Result<Type, String> {
        if let Some((_, of)) = self.find(|schema| schema == text) {
            return Ok(of.clone());
        }
        if text.len() > CACHE_BYTES {
            return Err(format!("it has over {CACHE_BYTES} bytes"));
        }
        let of = match serde_json::from_str(text).map_err(|error| error.to_string())? {
            Value::Null => Type::Any,
            schema => read(&schema)?,
        };
        self.0.insert(0, (text.into(), of.clone()));
        self.0.truncate(CACHE_ENTRIES);
        let mut bytes = 0;
        self.0.retain(|(schema, _)| {
            bytes += schema.len();
            bytes <= CACHE_BYTES
        });
        Ok(of)
    }

    fn find(&mut self, wanted: impl Fn(&str) -> bool) -> Option<&(Arc<str>, Type)> {
        let place = self.0.iter().position(|(schema, _)| wanted(schema))?;
        self.0[..=place].rotate_right(1);
        self.0.first()
    }
}

/// serde_json has already bounded the depth.
fn read(schema: &Value) -> Result<Type, String> {
    let plain = match schema["type"].as_str().ok_or("a type is missing")? {
        "boolean" => Type::Bool,
        "int8" | "int16" | "int32" => Type::Int,
        "int64" => Type::Long,
        "float" | "double" | "float32" | "float64" => Type::Double,
        "string" => Type::Text,
        "bytes" => Type::Bytes,
        "array" => Type::Array(Arc::new(read(&schema["items"])?)),
        "map" => Type::Map(Arc::new((read(&schema["keys"])?, read(&schema["values"])?))),
        "struct" => {
            let fields = schema["fields"].as_array().into_iter().flatten().map(|field| {
                let name = field["field"].as_str().ok_or("a field has no name")?;
                Ok((name.to_owned(), read(field)?.with_default_of(field)))
            });
            Type::Struct(Arc::new(fields.collect::<Result<_, String>>()?))
        }
        other => return Err(format!("\"{other:.32}\" is not a type of Kafka Connect")),
    };
    plain.with_logical_type(schema["name"].as_str().unwrap_or_default(), &schema["parameters"])
}
