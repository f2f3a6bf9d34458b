//! The first step of decoding: turns the bytes of a key or a value into a `Payload`. Chooses between plain JSON, framed
//! JSON and Avro, and fetches the schema from the registry if the record has a schema id.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::EVENT_TIME_HEADER;
use super::wire::framing::{self, Frame};
use super::wire::registered::{self, Schema};
use super::wire::{self, Object, Part, Payload, connect};
use crate::base::error::{Action, Result, VARIABLE_INVALID};
use crate::base::settings::Env;
use crate::decode::registry::{FetchedSchema, Registry, SchemaId};
use crate::pipeline::Projection;
use crate::pipeline::spec::{Encoding, Format};

#[derive(Clone, Default)]
pub struct Unpacker {
    registry: Option<Arc<Registry>>,
    /// The schemas from an events file, shared by all clones. They take the place of the registry's.
    pub provided: Arc<Mutex<HashMap<SchemaId, FetchedSchema>>>,
    pub registered: registered::Cache,
    inline: connect::Cache,
}

impl Unpacker {
    pub fn from_env(env: &Env) -> Result<Self> {
        Ok(Self { registry: Registry::from_env(env)?.map(Arc::new), ..Self::default() })
    }

    /// `text` holds the JSON that Avro is turned into, for the payload to borrow from.
    pub async fn unpack<'a>(
        &mut self,
        part: Part,
        encoding: Encoding,
        bytes: &'a [u8],
        headers: &[(String, Vec<u8>)],
        text: &'a mut String,
    ) -> Result<Payload<'a>> {
        if framing::has_apicurio_header(part, bytes, headers) {
            return Err(framing::apicurio(part, "in a header"));
        }
        let frame = framing::frame(part, bytes, headers);
        let read = match (&frame, encoding) {
            (None, _) => wire::unpack_json(part, encoding, bytes, &mut self.inline),
            (Some(frame), Encoding::Avro) => self.framed_avro(part, frame, text).await,
            (Some(frame), Encoding::Json) => self.framed_json(part, frame).await,
        };
        // Guess a better error from the bytes, but not for Avro with a real schema id: the registry's answer says more.
        let is_guessable = encoding == Encoding::Json || frame.as_ref().is_none_or(|it| it.id == SchemaId::Number(0));
        read.map_err(|error| match error.code.action != Action::Wait && is_guessable {
            true => framing::diagnose(part, bytes, frame.as_ref()).unwrap_or(error),
            false => error,
        })
    }

    async fn framed_avro<'a>(&mut self, part: Part, frame: &Frame<'a>, text: &'a mut String) -> Result<Payload<'a>> {
        // A value that an operator replaced with JSON still has the original record's schema id header.
        if frame.is_in_header
            && frame.body.trim_ascii_start().starts_with(b"{")
            && let Ok(replacement) = wire::unpack_json(part, Encoding::Avro, frame.body, &mut self.inline)
        {
            return Ok(replacement);
        }
        let unset = || VARIABLE_INVALID.error("SCHEMA_REGISTRY_URL is not set, and the projection reads Avro");
        match &*self.schema(frame.id).await?.ok_or_else(unset)? {
            Schema::Avro(schema) => schema.unpack(part, frame.body, text),
            Schema::Json(_) => Err(part.mismatch(&format!("not Avro: schema {} is a JSON Schema", frame.id), "json")),
            Schema::Protobuf => Err(framing::protobuf(part, "is")),
        }
    }

    async fn framed_json<'a>(&mut self, part: Part, frame: &Frame<'a>) -> Result<Payload<'a>> {
        let is_avro =
            || part.mismatch(&format!("not JSON: it starts like Avro with the registry's schema {}", frame.id), "avro");
        // A short Avro datum can look like a JSON number, but hardly like an object or quoted text.
        let is_certain = matches!(frame.body.trim_ascii_start(), [b'{', .., b'}' | b'\n'] | [b'"', .., b'"']);
        if !is_certain && !framing::is_json(frame.body) {
            return Err(is_avro());
        }
        let schema = self.schema(frame.id).await?;
        let payload = wire::unpack_json(part, Encoding::Json, frame.body, &mut self.inline);
        match schema.as_deref() {
            Some(Schema::Json(of)) => Ok(payload?.typed(of)),
            // A stream processor copies headers, even to a record that it writes in another encoding.
            _ if is_certain && frame.is_in_header => payload,
            None if is_certain => payload,
            Some(Schema::Protobuf) => Err(framing::protobuf(part, "is")),
            _ => Err(is_avro()),
        }
    }

    pub async fn fetch(&self, id: SchemaId) -> Result<Option<FetchedSchema>> {
        let provided = self.provided.lock().get(&id).cloned();
        let (None, Some(registry)) = (&provided, &self.registry) else { return Ok(provided) };
        registry.schema(id).await.map(Some)
    }

    /// `None` if there is no registry to ask.
    pub async fn schema(&self, id: SchemaId) -> Result<Option<Arc<Schema>>> {
        if let Some(known) = self.registered.get(id) {
            return Ok(Some(known));
        }
        let Some(fetched) = self.fetch(id).await? else { return Ok(None) };
        let schema = Schema::parse(&fetched);
        Ok(Some(self.registered.insert(id, schema.map_err(|error| error.within(format_args!("schema {id}")))?)))
    }
}

/// Unwraps `{"payload": …}`, Kafka Connect's wrapper without its schema, unless `payload` is a real column.
pub fn without_wrappers<'a>(
    projection: &Projection,
    headers: &[(String, Vec<u8>)],
    key: Result<Payload<'a>>,
    value: Payload<'a>,
) -> (Result<Payload<'a>>, Payload<'a>) {
    let inner_key = key.as_ref().ok().and_then(Payload::unwrapped).filter(|_| projection.key != ["payload"]);
    // A `basic` row may omit its key columns, as the gateway's senders may do, so `payload` can be its only column.
    let is_column = || {
        projection.key.iter().chain(projection.columns.iter().flatten()).any(|column| column == "payload")
            || projection.inputs().chain(projection.withheld()).any(|column| column == "payload")
            || projection.types.contains_key("payload")
            || headers.iter().any(|(name, _)| name == EVENT_TIME_HEADER)
    };
    let is_of_this_key = |row: &Object<'_>, column: &String| match &key {
        Ok(Payload::Object(key)) => row.has(column) && row.get(column) == key.members.get(column),
        _ => row.has(column),
    };
    let is_wrapper = |inner: &Payload<'_>| match (projection.format, inner) {
        (Format::Debezium | Format::GoldenGate, _) => true,
        _ if inner_key.is_some() => true,
        (Format::DebeziumFlat, Payload::Nothing) => !is_column(),
        (_, Payload::Object(row)) => !is_column() && projection.key.iter().all(|it| is_of_this_key(&row.members, it)),
        _ => false,
    };
    let value = value.unwrapped().filter(is_wrapper).unwrap_or(value);
    (inner_key.map_or(key, Ok), value)
}
