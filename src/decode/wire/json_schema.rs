//! Reads the column types from a JSON Schema that Confluent's JsonSchemaConverter wrote. Anything that the converter
//! would not write, such as a `$ref`, is treated as having no schema.

use std::sync::Arc;

use itertools::Itertools;
use serde_json::Value;

use super::types::Type;

/// serde_json has already bounded the depth.
pub fn read(schema: &Value) -> Result<Type, String> {
    if let Some(branches) = schema["oneOf"].as_array() {
        return branches.iter().filter(|branch| branch["type"] != "null").exactly_one().map_or(Ok(Type::Any), read);
    }
    let plain = match (schema["connect.type"].as_str(), schema["type"].as_str()) {
        (Some("int8" | "int16" | "int32"), _) => Type::Int,
        (Some("int64"), _) => Type::Long,
        (Some("float32" | "float64"), _) => Type::Double,
        (Some("bytes"), _) => Type::Bytes,
        (Some("map"), Some("object")) => Type::Map(Arc::new((Type::Text, read(&schema["additionalProperties"])?))),
        (_, Some("boolean")) => Type::Bool,
        (_, Some("string")) => Type::Text,
        (_, Some("array")) => Type::Array(Arc::new(read(&schema["items"])?)),
        (_, Some("object")) => {
            let fields = schema["properties"].as_object().into_iter().flatten();
            // Put the fields in column order, so that `Type::member` finds each without a search.
            let fields = fields.sorted_by_key(|(_, field)| field["connect.index"].as_u64());
            let fields = fields.map(|(name, field)| Ok((name.clone(), read(field)?.with_default_of(field))));
            Type::Struct(Arc::new(fields.collect::<Result<_, String>>()?))
        }
        _ => Type::Any,
    };
    plain.with_logical_type(schema["title"].as_str().unwrap_or_default(), &schema["connect.parameters"])
}
