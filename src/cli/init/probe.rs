//! Detects the format of a record. It uses the service's own decoder, so that `init` and the service cannot disagree.
//! To see a record's raw fields, it decodes with a `basic` projection without a key, for which any object is a row.

use std::collections::BTreeMap;

use bson::{RawBsonRef, RawDocumentBuf};
use serde_json::value::RawValue;

use super::toast::Origin;
use crate::base::error::{Action, Error, Result};
use crate::base::value::{field, shown_document};
use crate::decode::{Change, Decoder, Event, Kind};
use crate::kafka::Message;
use crate::pipeline::Projection;
use crate::pipeline::spec::{Encoding, Format, OnEnvelope};

/// What a record's value is.
pub enum Probed {
    Tombstone,
    /// Holds the decoder's name for this kind of record, such as "heartbeat".
    NotARow(&'static str),
    Unreadable(Error),
    Change(Box<Found>),
}

pub struct Found {
    pub format: Format,
    pub encoding: Encoding,
    pub has_schema: bool,
    /// None for a delete or a truncate.
    pub row: Option<RawDocumentBuf>,
    /// The key columns, if the record's value states them.
    pub key: Option<Vec<String>>,
    pub origin: Origin,
}

pub fn encoding(bytes: &[u8]) -> Encoding {
    match bytes {
        [0, _, _, _, _, b'{', .., b'}'] => Encoding::Json,
        [0, _, _, _, _, ..] => Encoding::Avro,
        _ => Encoding::Json,
    }
}

fn has_schema(bytes: &[u8]) -> bool {
    let members = || serde_json::from_slice::<BTreeMap<String, &RawValue>>(bytes).unwrap_or_default();
    let is_wrapper = |members: BTreeMap<String, &RawValue>| {
        members.keys().eq(["payload", "schema"]) && members["schema"].get().starts_with('{')
    };
    encoding(bytes) == Encoding::Avro || is_wrapper(members())
}

/// The inner error is the record's fault. The outer error is not, as when the schema registry is unreachable.
pub async fn decode(decoder: &mut Decoder, projection: &Projection, message: &Message) -> Result<Result<Event>> {
    match decoder.decode(projection, message).await {
        Err(error) if error.code.action != Action::Halt => Err(error),
        decoded => Ok(decoded),
    }
}

async fn read_as(decoder: &mut Decoder, format: Format, key: &[String], bytes: &[u8]) -> Result<Result<Event>> {
    // Read a change envelope as a plain row too, instead of rejecting it.
    let (encoding, on_envelope) = (encoding(bytes), OnEnvelope::Store);
    let projection = Projection { format, encoding, on_envelope, key: key.to_vec(), ..Projection::default() };
    decode(decoder, &projection, &Message { value: Some(bytes.to_vec()), ..Message::default() }).await
}

fn row(decoded: Result<Event>) -> Option<RawDocumentBuf> {
    let Ok(Event::Changes(mut changes)) = decoded else { return None };
    match changes.pop()? {
        Change { kind: Kind::Upsert { columns, .. }, .. } => Some(shown_document(columns)),
        _ => None,
    }
}

/// Decodes a key or a value as a plain object, in any encoding.
pub async fn object(decoder: &mut Decoder, bytes: &[u8]) -> Result<Option<RawDocumentBuf>> {
    Ok(row(read_as(decoder, Format::Basic, &[], bytes).await?))
}

pub async fn value(decoder: &mut Decoder, bytes: &[u8]) -> Result<Probed> {
    let enveloped = read_as(decoder, Format::Debezium, &[], bytes).await?;
    match enveloped {
        Ok(Event::NotARow("tombstone")) => return Ok(Probed::Tombstone),
        Ok(Event::NotARow(what)) => return Ok(Probed::NotARow(what)),
        _ => {}
    }
    let whole = object(decoder, bytes).await?;
    let origin = whole.as_deref().map_or(Origin::Unknown, Origin::of);
    let found = |format, row, key| {
        let is_debeziums = matches!(format, Format::Debezium | Format::DebeziumFlat);
        let origin = if is_debeziums { origin } else { Origin::Other };
        let (encoding, has_schema) = (encoding(bytes), has_schema(bytes));
        Probed::Change(Box::new(Found { format, encoding, has_schema, row, key, origin }))
    };
    let Some(whole) = whole else {
        // `basic` rejects a row that is marked as deleted, so try the flattened Debezium format.
        return Ok(match read_as(decoder, Format::DebeziumFlat, &[], bytes).await? {
            Ok(_) => found(Format::DebeziumFlat, None, None),
            Err(error) => Probed::Unreadable(error),
        });
    };
    let has = |names: &[&str]| names.iter().any(|name| field(&whole, name).is_some());
    let text = |name| field(&whole, name).and_then(RawBsonRef::as_str);
    let is_truncate =
        |operation, place| text(operation).is_some_and(|op| op.eq_ignore_ascii_case("t")) && has(&[place]);
    Ok(if text("op").is_some() && has(&["before", "after"]) || is_truncate("op", "source") {
        // Only the MongoDB connector sends a row as text.
        if text("after").or(text("before")).is_some() {
            let key = vec!["_id".to_owned()];
            return Ok(found(Format::Debezium, row(read_as(decoder, Format::Debezium, &key, bytes).await?), Some(key)));
        }
        found(Format::Debezium, row(enveloped), None)
    } else if text("op_type").is_some() && has(&["before", "after"]) || is_truncate("op_type", "pos") {
        let listed = field(&whole, "primary_keys").and_then(RawBsonRef::as_array);
        let key =
            listed.map(|names| names.into_iter().filter_map(|name| Some(name.ok()?.as_str()?.to_owned())).collect());
        found(Format::GoldenGate, row(read_as(decoder, Format::GoldenGate, &[], bytes).await?), key)
    } else if has(&["__deleted", "__op"]) {
        found(Format::DebeziumFlat, row(read_as(decoder, Format::DebeziumFlat, &[], bytes).await?), None)
    } else {
        found(Format::Basic, Some(whole), None)
    })
}
