//! Reads an Avro datum by rewriting it as the JSON that Kafka Connect would have sent, so that both encodings share
//! every rule about formats and values.
//!
//! Each record is read with its writer's schema, so schema evolution needs no special handling.

use apache_avro::AvroResult;
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::types::Value;
use apache_avro::validator::{self, EnumSymbolNameValidator, RecordFieldNameValidator};
use apache_avro::writer::datum::GenericDatumWriter;
use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;

use super::{Part, Payload, Type, avro_patch, avro_schema};
use crate::base::error::{Error, Result, SCHEMA_UNUSABLE};
use crate::decode::column::MAX_DEPTH;
use crate::kafka::MAX_MESSAGE_BYTES;

/// Accepts any name. Java's library allows names such as `größe`, and names do not affect the binary layout.
struct AnyName;

impl RecordFieldNameValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

impl EnumSymbolNameValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

pub struct Schema {
    layout: apache_avro::Schema,
    of: Type,
}

impl Schema {
    pub fn parse(text: &str, references: &[String]) -> Result<Self> {
        // These are process-wide, and the first call sets them. The library counts a union as a level.
        apache_avro::util::max_allocation_bytes(MAX_MESSAGE_BYTES);
        apache_avro::util::max_decode_recursion_depth(MAX_DEPTH);
        let _ = validator::set_record_field_name_validator(Box::new(AnyName));
        let _ = validator::set_enum_symbol_name_validator(Box::new(AnyName));
        let invalid = |why: String| SCHEMA_UNUSABLE.error(format_args!("it is not valid Avro: {why}"));
        let (layout, of) = avro_schema::read(text, references).map_err(invalid)?;
        Ok(Self { layout: apache_avro::Schema::parse(layout).map_err(|error| invalid(error.to_string()))?, of })
    }

    pub fn unpack<'a>(&self, part: Part, datum: &[u8], text: &'a mut String) -> Result<Payload<'a>> {
        self.read(part, datum, text)?;
        Payload::parse(text, self.of.clone()).map_err(|_| mismatch(part))
    }

    /// The datum after `edit` has replaced values in its JSON form. `None` if the datum or the result does not fit.
    pub fn rewrite(&self, part: Part, datum: &[u8], edit: impl FnOnce(&str) -> Option<String>) -> Option<Vec<u8>> {
        let mut text = String::new();
        let mut value = self.read(part, datum, &mut text).ok()?;
        avro_patch::patch(&mut value, &self.of, &text, &edit(&text)?)?;
        GenericDatumWriter::builder(&self.layout).build().ok()?.write_value_to_vec(value).ok()
    }

    /// Also writes the datum to `text`, as JSON.
    fn read(&self, part: Part, datum: &[u8], text: &mut String) -> Result<Value> {
        let reader = GenericDatumReader::builder(&self.layout).build().map_err(|error| SCHEMA_UNUSABLE.error(error))?;
        let mut source = Source { rest: datum, overrun: false };
        // The library's own messages may quote the data.
        let value = reader.read_value(&mut source).ok().filter(|_| source.rest.is_empty() && !source.overrun);
        value.filter(|value| write(value, &self.of, text).is_some()).ok_or_else(|| mismatch(part))
    }
}

fn mismatch(part: Part) -> Error {
    part.malformed("does not fit its Avro schema: it is cut short, damaged or nested too deeply")
}

/// A reader that notes a read past the end, so that a truncated datum is never mistaken for a null.
struct Source<'a> {
    rest: &'a [u8],
    overrun: bool,
}

impl std::io::Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.overrun |= self.rest.is_empty() && !buffer.is_empty();
        self.rest.read(buffer)
    }
}

fn write(value: &Value, of: &Type, out: &mut String) -> Option<()> {
    match (value, of) {
        (_, Type::Enclosing(fields)) => write(value, &Type::Struct(fields.upgrade()?), out)?,
        (Value::Union(branch, value), Type::Union(branches)) if **value != Value::Null => {
            out.push_str(&format!("[{branch},"));
            write(value, branches.get(*branch as usize)?, out)?;
            out.push(']');
        }
        (Value::Union(_, value), _) => write(value, of, out)?,
        (Value::Null, _) => out.push_str("null"),
        (Value::Boolean(flag), _) => out.push_str(&flag.to_string()),
        (Value::Int(number), _) => out.push_str(&number.to_string()),
        (Value::Long(number), _) => out.push_str(&number.to_string()),
        // The shortest digits of the float itself, so that 1.1 does not become 1.100000023841858.
        (Value::Float(number), _) if number.is_finite() => out.push_str(&format!("{number:?}")),
        (Value::Double(number), _) if number.is_finite() => out.push_str(&format!("{number:?}")),
        (Value::Float(number), _) => out.push_str(&format!("\"{number}\"")),
        (Value::Double(number), _) => out.push_str(&format!("\"{number}\"")),
        (Value::String(text) | Value::Enum(_, text), _) => out.push_str(&serde_json::to_string(text).ok()?),
        (Value::Bytes(bytes) | Value::Fixed(_, bytes), _) => {
            out.push('"');
            BASE64_STANDARD.encode_string(bytes, out);
            out.push('"');
        }
        (Value::Array(items), Type::Array(of)) => {
            out.push('[');
            for (place, item) in items.iter().enumerate() {
                out.push_str(if place == 0 { "" } else { "," });
                write(item, of, out)?;
            }
            out.push(']');
        }
        (Value::Record(fields), _) => write_object(fields.iter().map(|(name, value)| (name, value)), of, out)?,
        // The library's order is random, and a replay must give the same document.
        (Value::Map(entries), _) => write_object(entries.iter().sorted_by_key(|(name, _)| *name), of, out)?,
        _ => return None,
    }
    Some(())
}

fn write_object<'a>(members: impl Iterator<Item = (&'a String, &'a Value)>, of: &Type, out: &mut String) -> Option<()> {
    out.push('{');
    for (place, (name, value)) in members.enumerate() {
        out.push_str(if place == 0 { "" } else { "," });
        out.push_str(&serde_json::to_string(name).ok()?);
        out.push(':');
        write(value, of.member(name, place), out)?;
    }
    out.push('}');
    Some(())
}
