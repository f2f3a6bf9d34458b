//! Recognises the placeholder that Debezium sends for a large (TOASTed) value that an update did not change. Its form
//! depends on the column's type: text, encoded bytes, a map, a UUID or an array.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use bson::{RawArray, RawBsonRef};
use md5::{Digest, Md5};
use num_bigint::BigInt;

use super::wire::{Json, Object};
use crate::pipeline::Projection;
use crate::pipeline::spec::placeholder_bytes;

const DEFAULT: &str = "__debezium_unavailable_value";

/// Whether Debezium has a placeholder for an array of such items. For other unchanged arrays it may send null.
pub fn has_placeholder(items: &RawArray) -> bool {
    items.into_iter().flatten().all(|item| {
        matches!(item, RawBsonRef::Null | RawBsonRef::String(_) | RawBsonRef::Int32(_) | RawBsonRef::Int64(_))
    })
}

#[derive(Clone, Default)]
pub struct Placeholder {
    setting: String,
    bytes: Vec<u8>,
    /// As text, as binary in each `binary.handling.mode`, as an hstore in JSON, and as a UUID.
    texts: Vec<String>,
}

impl Placeholder {
    /// Switches to this projection's `unavailableValuePlaceholder`, if that differs from the current one.
    pub fn configure(&mut self, projection: &Projection) {
        let setting = projection.unavailable_value_placeholder.as_deref().unwrap_or(DEFAULT);
        if self.setting == setting {
            return;
        }
        let bytes = placeholder_bytes(setting).unwrap_or_else(|| setting.into());
        let text = String::from_utf8_lossy(&bytes).into_owned();
        let hstore = serde_json::json!({&text: &text}).to_string();
        let uuid = bson::Uuid::from_bytes(name_uuid(&bytes)).to_string();
        let hex = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let texts = vec![text, BASE64_STANDARD.encode(&bytes), BASE64_URL_SAFE.encode(&bytes), hex, hstore, uuid];
        *self = Self { setting: setting.to_owned(), bytes, texts };
    }

    pub fn is(&self, json: &Json<'_>) -> bool {
        // No form of the placeholder is longer than this, so large values need not be parsed here.
        let small = |raw: &str| raw.len() <= 128 * (self.bytes.len() + 1);
        match json {
            Json::Text(text) => self.is_text(text),
            Json::Array(raw) if small(raw) => match &Json::items(raw).unwrap_or_default()[..] {
                [Json::Text(text)] if self.is_text(text) => true,
                items => {
                    items.len() == self.bytes.len()
                        && items.iter().zip(&self.bytes).all(|(item, byte)| is_number(item, byte.cast_signed()))
                }
            },
            Json::Object(raw) if small(raw) => Object::parse(raw).is_ok_and(|map| {
                map.len() == 1 && self.texts.first().is_some_and(|text| map.text(text).is_some_and(|v| v == *text))
            }),
            _ => false,
        }
    }

    /// Whether the value is the placeholder's plain text, the only form that a person might type.
    pub fn is_plain_text(&self, json: &Json<'_>) -> bool {
        matches!(json, Json::Text(text) if self.texts.first().is_some_and(|spelt| spelt == text))
    }

    fn is_text(&self, text: &str) -> bool {
        self.texts.iter().any(|form| form == text)
    }
}

/// Java's `UUID.nameUUIDFromBytes`.
fn name_uuid(bytes: &[u8]) -> [u8; 16] {
    let mut uuid: [u8; 16] = Md5::digest(bytes).into();
    uuid[6] = uuid[6] & 0x0f | 0x30;
    uuid[8] = uuid[8] & 0x3f | 0x80;
    uuid
}

/// In an array of numbers, the placeholder has one item per byte. A decimal item is scaled by some power of ten.
fn is_number(item: &Json<'_>, byte: i8) -> bool {
    let scaled = |base64: &str| {
        let unscaled = BASE64_STANDARD.decode(base64).map(|bytes| BigInt::from_signed_bytes_be(&bytes).to_string());
        unscaled.is_ok_and(|digits| digits.trim_end_matches('0') == byte.to_string().trim_end_matches('0'))
    };
    match item {
        Json::Number(digits) => digits.parse() == Ok(f64::from(byte)),
        Json::Text(base64) => scaled(base64),
        Json::Object(raw) => Object::parse(raw).is_ok_and(|parts| parts.text("value").is_some_and(|v| scaled(&v))),
        _ => false,
    }
}
