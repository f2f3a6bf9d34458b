//! Finds a record's schema id in Confluent's framing. Also recognises Apicurio's framing and Protobuf, which are not
//! supported, so that the error can say what to change.

use bson::Uuid;

use super::Part;
use crate::base::error::{Error, FOREIGN_ENCODING};
use crate::decode::registry::SchemaId;

pub struct Frame<'a> {
    pub id: SchemaId,
    pub body: &'a [u8],
    pub is_in_header: bool,
}

/// Splits off a version byte and a schema's number or GUID.
fn split(bytes: &[u8]) -> Option<(SchemaId, &[u8])> {
    match bytes.split_first()? {
        (0, rest) => rest.split_first_chunk().map(|(id, rest)| (SchemaId::Number(u32::from_be_bytes(*id)), rest)),
        (1, rest) => rest.split_first_chunk().map(|(id, rest)| (SchemaId::Guid(Uuid::from_bytes(*id)), rest)),
        _ => None,
    }
}

/// As in Confluent's deserializer, an id in a header takes precedence over an id at the start of the bytes.
pub fn frame<'a>(part: Part, bytes: &'a [u8], headers: &[(String, Vec<u8>)]) -> Option<Frame<'a>> {
    let name = if part == Part::Key { "__key_schema_id" } else { "__value_schema_id" };
    match headers.iter().rfind(|(header, _)| header == name).and_then(|(_, id)| split(id)) {
        Some((id, _)) => (!bytes.is_empty()).then_some(Frame { id, body: bytes, is_in_header: true }),
        None => split(bytes).filter(|_| bytes[0] == 0).map(|(id, body)| Frame { id, body, is_in_header: false }),
    }
}

/// Whether a header says that Apicurio wrote these bytes, and they are not JSON, which needs no schema.
pub fn has_apicurio_header(part: Part, bytes: &[u8], headers: &[(String, Vec<u8>)]) -> bool {
    let names_schema = |name: &str| {
        let id = name.strip_prefix("apicurio.").and_then(|rest| rest.strip_prefix(part.as_ref()));
        matches!(id, Some(".globalId" | ".contentId"))
    };
    !bytes.is_empty() && headers.iter().any(|(name, _)| names_schema(name)) && !is_json(bytes)
}

pub fn is_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<&serde_json::value::RawValue>(bytes).is_ok()
}

pub fn apicurio(part: Part, place: &str) -> Error {
    FOREIGN_ENCODING.error(format_args!(
        "the {part} has Apicurio's framing, with its schema's id {place}; for Confluent's, set the converter's \
         apicurio.registry.headers.enabled=false, apicurio.registry.use-id=contentId and, before Apicurio 3, \
         apicurio.registry.as-confluent=true, and point SCHEMA_REGISTRY_URL at /apis/ccompat/v7"
    ))
}

pub fn protobuf(part: Part, is: &str) -> Error {
    FOREIGN_ENCODING.error(format_args!(
        "the {part} {is} Protobuf, which is not read; set the connector's {part}.converter to AvroConverter or \
         JsonConverter"
    ))
}

/// A more helpful error for unreadable bytes, if they look like Apicurio's framing or Protobuf.
pub fn diagnose(part: Part, bytes: &[u8], frame: Option<&Frame<'_>>) -> Option<Error> {
    let message = match frame {
        // Confluent's ids begin at 1, so 0 is the upper half of one of Apicurio's eight-byte ids.
        Some(Frame { id: SchemaId::Number(0), body: [_, _, _, _, ..], is_in_header: false }) => {
            return Some(apicurio(part, "in eight bytes"));
        }
        // In Confluent's Protobuf framing, a zero after the id means the schema's first message type.
        Some(Frame { body, is_in_header: false, .. }) => body.strip_prefix(&[0])?,
        _ => bytes,
    };
    is_protobuf(message).then(|| protobuf(part, "looks like"))
}

/// Whether all the bytes parse as Protobuf fields, the first with a low field number. Text seldom starts that way.
fn is_protobuf(mut bytes: &[u8]) -> bool {
    fn varint(bytes: &mut &[u8]) -> Option<u64> {
        let digits = bytes.split_off(..=bytes.iter().take(10).position(|byte| *byte < 0x80)?)?;
        Some(digits.iter().rev().fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f)))
    }
    fn field(bytes: &mut &[u8]) -> Option<()> {
        let length = match varint(bytes).filter(|tag| *tag >= 8)? & 7 {
            0 => varint(bytes).map(|_| 0)?,
            1 => 8,
            2 => varint(bytes)?.try_into().ok()?,
            5 => 4,
            _ => return None,
        };
        bytes.split_off(..length).map(drop)
    }
    if !matches!(bytes.first(), Some(0x08..0x20)) {
        return false;
    }
    while !bytes.is_empty() {
        if field(&mut bytes).is_none() {
            return false;
        }
    }
    true
}
