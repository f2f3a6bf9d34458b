//! Splits an Avro schema into its binary layout, for the Avro library, and its meaning, as a [`Type`].
//!
//! The library drops `connect.name` from primitive types, and that is where Debezium says what a number means. The
//! layout has its references inlined, and omits defaults and logical types, which the library might reject.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;
use serde_json::{Value, json};

use super::types::{Fields, Type, parameter};
use crate::pipeline::spec::Unit;

type Result<T> = std::result::Result<T, String>;

/// References can chain without nesting in the text, so serde_json's own limit is not enough.
const MAX_DEPTH: usize = 128;

pub fn read(text: &str, references: &[String]) -> Result<(Value, Type)> {
    let parse = |text: &str| serde_json::from_str::<Value>(text).map_err(|error| error.to_string());
    let references: Vec<_> = references.iter().map(|text| parse(text)).try_collect()?;
    let mut reader = Reader::default();
    references.iter().for_each(|schema| reader.collect_named(schema, ""));
    reader.read(&parse(text)?, "", MAX_DEPTH)
}

#[derive(Default)]
struct Reader<'a> {
    /// Named types that the references define, each with the namespace around it.
    referenced: HashMap<String, (&'a Value, String)>,
    /// The named types read so far, each with its name in the layout.
    defined: HashMap<String, (String, Type)>,
}

/// A named type's full name, and its namespace.
fn full_name(name: &str, namespace: &str) -> (String, String) {
    match name.rsplit_once('.') {
        Some((own, _)) => (name.to_owned(), own.to_owned()),
        None if namespace.is_empty() => (name.to_owned(), String::new()),
        None => (format!("{namespace}.{name}"), namespace.to_owned()),
    }
}

fn declared_name(schema: &Value, outer_namespace: &str) -> Option<(String, String)> {
    Some(full_name(schema["name"].as_str()?, schema["namespace"].as_str().unwrap_or(outer_namespace)))
}

impl<'a> Reader<'a> {
    fn collect_named(&mut self, schema: &'a Value, outer_namespace: &str) {
        let mut namespace = outer_namespace.to_owned();
        if let Some((name, own)) = declared_name(schema, outer_namespace) {
            self.referenced.insert(name, (schema, std::mem::replace(&mut namespace, own)));
        }
        let fields = schema["fields"].as_array().into_iter().flatten().map(|field| &field["type"]);
        let inner = ["items", "values"].into_iter().filter_map(|name| schema.get(name));
        for schema in fields.chain(inner).chain(schema.as_array().into_iter().flatten()) {
            self.collect_named(schema, &namespace);
        }
    }

    fn read(&mut self, schema: &Value, outer_namespace: &str, depth: usize) -> Result<(Value, Type)> {
        let depth = depth.checked_sub(1).ok_or("it is nested too deeply")?;
        let (layout, plain) = match (schema, schema["type"].as_str()) {
            (Value::String(name), _) => return self.by_name(name, outer_namespace, depth),
            (Value::Array(branches), _) => return self.union(branches, outer_namespace, depth),
            (_, Some("record" | "error" | "enum" | "fixed")) => return self.define(schema, outer_namespace, depth),
            (_, Some("array")) => {
                let (items, of) = self.read(&schema["items"], outer_namespace, depth)?;
                (json!({"type": "array", "items": items}), Type::Array(Arc::new(of)))
            }
            (_, Some("map")) => {
                let (values, of) = self.read(&schema["values"], outer_namespace, depth)?;
                (json!({"type": "map", "values": values}), Type::Map(Arc::new((Type::Text, of))))
            }
            _ => self.read(schema.get("type").ok_or("a type is missing")?, outer_namespace, depth)?,
        };
        Ok((layout, logical(plain, schema)?))
    }

    fn by_name(&mut self, name: &str, outer_namespace: &str, depth: usize) -> Result<(Value, Type)> {
        let primitive = match name {
            "null" => Type::Any,
            "boolean" => Type::Bool,
            "int" => Type::Int,
            "long" => Type::Long,
            "float" | "double" => Type::Double,
            "string" => Type::Text,
            "bytes" => Type::Bytes,
            _ => {
                for name in [&full_name(name, outer_namespace).0, name] {
                    if let Some((alias, of)) = self.defined.get(name) {
                        return Ok((json!(alias), of.clone()));
                    }
                    if let Some((schema, outer_namespace)) = self.referenced.remove(name) {
                        return self.read(schema, &outer_namespace, depth);
                    }
                }
                return Err(format!("the type {name:?} is not defined"));
            }
        };
        Ok((json!(name), primitive))
    }

    fn union(&mut self, branches: &[Value], outer_namespace: &str, depth: usize) -> Result<(Value, Type)> {
        let read = branches.iter().map(|branch| self.read(branch, outer_namespace, depth));
        let (layout, types): (Vec<Value>, Vec<Type>) = read.collect::<Result<_>>()?;
        let only = layout.iter().positions(|branch| branch != "null").exactly_one().ok();
        let of = only.map(|place| types[place].clone()).unwrap_or_else(|| Type::Union(types.into()));
        Ok((layout.into(), of))
    }

    fn define(&mut self, schema: &Value, outer_namespace: &str, depth: usize) -> Result<(Value, Type)> {
        let (name, namespace) = declared_name(schema, outer_namespace).ok_or("a named type has no name")?;
        if let Some((alias, of)) = self.defined.get(&name) {
            return Ok((json!(alias), of.clone()));
        }
        // Debezium makes names from topics, and they are not always ones that the library accepts.
        let alias = format!("t{}", self.defined.len());
        let (layout, plain) = match schema["type"].as_str() {
            Some("enum") => {
                let labels = schema["symbols"].as_array().into_iter().flatten().filter_map(Value::as_str).join("\0");
                (json!({"type": "enum", "name": alias, "symbols": schema["symbols"]}), Type::Enum(labels.into()))
            }
            Some("fixed") => (json!({"type": "fixed", "name": alias, "size": schema["size"]}), Type::Bytes),
            _ => {
                let mut layout = Ok(Vec::new());
                let fields = Arc::new_cyclic(|own| {
                    self.defined.insert(name.clone(), (alias.clone(), Type::Enclosing(own.clone())));
                    let mut fields = Vec::new();
                    layout = self.fields(schema, &namespace, depth, &mut fields);
                    Fields::from_iter(fields)
                });
                (json!({"type": "record", "name": alias, "fields": layout?}), Type::Struct(fields))
            }
        };
        let of = logical(plain.with_logical_type(&name, &Value::Null)?, schema)?;
        self.defined.insert(name, (alias, of.clone()));
        Ok((layout, of))
    }

    fn fields(
        &mut self,
        record: &Value,
        namespace: &str,
        depth: usize,
        types: &mut Vec<(String, Type)>,
    ) -> Result<Vec<Value>> {
        let read = |field: &Value| {
            let name = field["name"].as_str().ok_or("a field has no name")?;
            let (layout, of) = self.read(&field["type"], namespace, depth)?;
            types.push((name.to_owned(), of.with_default_of(field)));
            Ok(json!({"name": name, "type": layout}))
        };
        record["fields"].as_array().ok_or("a record has no fields")?.iter().map(read).collect()
    }
}

fn logical(plain: Type, schema: &Value) -> Result<Type> {
    let kind = schema["logicalType"].as_str().unwrap_or_default();
    Ok(match (kind.trim_start_matches("local-"), &plain) {
        ("decimal", Type::Bytes) => Type::Decimal(parameter(&schema["scale"]).unwrap_or(0)),
        ("date", Type::Int) => Type::Date,
        ("time-millis", Type::Int) => Type::Time(Unit::Millis),
        ("time-micros", Type::Long) => Type::Time(Unit::Micros),
        ("timestamp-millis", Type::Long) => Type::Timestamp(Unit::Millis),
        ("timestamp-micros", Type::Long) => Type::Timestamp(Unit::Micros),
        ("timestamp-nanos", Type::Long) => Type::Timestamp(Unit::Nanos),
        _ => {
            let name = schema["connect.name"].as_str().unwrap_or_default();
            plain.with_logical_type(name, &schema["connect.parameters"])?
        }
    })
}
