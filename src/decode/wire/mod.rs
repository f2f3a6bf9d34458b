//! Parses bytes into a `Payload`: JSON as Kafka Connect writes it, and its `Type` if the record has a schema. This
//! file, `json` and `connect` read plain JSON. `framing`, `registered`, `json_schema` and the Avro files serve records
//! that have a schema id.

pub mod avro;
mod avro_patch;
mod avro_schema;
pub mod connect;
pub mod framing;
mod json;
mod json_schema;
pub mod registered;
mod types;

use crate::base::error::{BAD_KEY, BAD_VALUE, Error, Result, WRONG_ENCODING};
use crate::base::text::BYTE_ORDER_MARK;
use crate::pipeline::spec::Encoding;
pub use json::{Json, Object};
pub use types::Type;

#[derive(Debug, Clone, Copy, PartialEq, strum::AsRefStr, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Part {
    Key,
    Value,
}

impl Part {
    fn malformed(self, why: impl std::fmt::Display) -> Error {
        let code = if self == Self::Key { BAD_KEY } else { BAD_VALUE };
        code.error(format_args!("the {self} {why}"))
    }

    pub fn mismatch(self, is: &str, wanted: &str) -> Error {
        let field = if self == Self::Key { "keyEncoding" } else { "encoding" };
        WRONG_ENCODING.error(format_args!("the {self} is {is}; set `{field}: {wanted}` on the projection"))
    }
}

pub enum Payload<'a> {
    /// No bytes, or JSON's null.
    Nothing,
    Object(Image<'a>),
    Other(Json<'a>, Type),
}

/// A JSON object and its type: an envelope, a key, or a row image such as `after`.
pub struct Image<'a> {
    pub members: Object<'a>,
    pub of: Type,
}

impl<'a> Payload<'a> {
    fn parse(text: &'a str, of: Type) -> serde_json::Result<Self> {
        if text.trim_ascii_start().starts_with('{') {
            return Ok(Self::Object(Image { members: Object::parse(text)?, of }));
        }
        Ok(match Json::parse(text)? {
            Json::Null => Self::Nothing,
            other => Self::Other(other, of),
        })
    }

    /// Gives the registry's schema to a payload that has none of its own.
    pub fn typed(mut self, schema: &Type) -> Self {
        if let Self::Object(Image { of: of @ Type::Any, .. }) | Self::Other(_, of @ Type::Any) = &mut self {
            *of = schema.clone();
        }
        self
    }

    /// The inner value, if this is exactly `{"payload": …}` and has no schema.
    pub fn unwrapped(&self) -> Option<Self> {
        match self {
            Self::Object(Image { members, of: Type::Any }) if members.len() == 1 => {
                Self::parse(members.raw("payload")?, Type::Any).ok()
            }
            _ => None,
        }
    }
}

/// Parses JSON, with or without Kafka Connect's `{"schema", "payload"}` wrapper. It never asks the registry.
pub fn unpack_json<'a>(
    part: Part,
    encoding: Encoding,
    bytes: &'a [u8],
    schemas: &mut connect::Cache,
) -> Result<Payload<'a>> {
    if bytes.is_empty() {
        return Ok(Payload::Nothing);
    }
    let read = read_json(part, bytes, schemas);
    // An Avro projection also accepts JSON with a schema, which loses no types. Operators replace bad records that way.
    let typed = matches!(&read, Ok(Payload::Object(image)) if !matches!(image.of, Type::Any));
    if encoding == Encoding::Avro && !typed {
        return Err(part.mismatch("not Avro: it does not start with a zero byte and a schema id", "json"));
    }
    read
}

fn read_json<'a>(part: Part, bytes: &'a [u8], schemas: &mut connect::Cache) -> Result<Payload<'a>> {
    let text = str::from_utf8(bytes).map_err(|error| part.malformed(format_args!("is not UTF-8: {error}")))?;
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    if let Some((of, payload)) = schemas.known(text)
        && let Ok(payload) = Payload::parse(payload, of)
    {
        return Ok(payload);
    }
    let not_json = |error| part.malformed(format_args!("is not valid JSON: {error}"));
    let payload = match Payload::parse(text, Type::Any) {
        // StringConverter writes a text key without quotes.
        Err(_) if part == Part::Key && !text.trim_ascii_start().starts_with('{') => {
            return Ok(Payload::Other(Json::Text(text.into()), Type::Any));
        }
        other => other.map_err(not_json)?,
    };
    if let Payload::Object(Image { members, .. }) = &payload
        && let (2, Some(schema), Some(inner)) = (members.len(), members.raw("schema"), members.raw("payload"))
        && (schema == "null" || schema.starts_with('{'))
    {
        let of = schemas.parse(schema).map_err(|why| part.malformed(format_args!("has a bad schema: {why}")))?;
        return Payload::parse(inner, of).map_err(not_json);
    }
    Ok(payload)
}
