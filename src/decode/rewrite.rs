//! Changes the content of a key or a value and keeps its encoding, and finds the schemas that a record needs. `record`
//! uses both to write a file that can be read without a schema registry and that lacks the hidden columns.

use super::Decoder;
use super::registry::{FetchedSchema, SchemaId};
use super::wire::Part;
use super::wire::framing;
use super::wire::registered::Schema;
use crate::base::error::{Action, Result};
use crate::kafka::Message;

/// The ids of the schemas that a record's key and value name.
pub fn schema_ids(message: &Message) -> impl Iterator<Item = SchemaId> {
    let parts = [(Part::Key, &message.key), (Part::Value, &message.value)];
    parts.into_iter().filter_map(|(part, bytes)| Some(framing::frame(part, bytes.as_deref()?, &message.headers)?.id))
}

impl Decoder {
    /// Gives a schema to this decoder and its clones, which then do not ask the registry for it. Returns false, and
    /// changes nothing, if they were given another schema with that id.
    pub fn provide_schema(&self, id: SchemaId, schema: FetchedSchema) -> bool {
        *self.unpacker.provided.lock().entry(id).or_insert_with(|| schema.clone()) == schema
    }

    /// A schema as the registry gives it. `None` if there is no registry, and the schema was not provided.
    pub async fn fetch_schema(&self, id: SchemaId) -> Result<Option<FetchedSchema>> {
        self.unpacker.fetch(id).await
    }

    /// Passes a key or a value to `edit` as JSON, and encodes the result as the original was. `edit` may replace values
    /// but not add or remove members. `None` if the bytes cannot be read or `edit` gives up. Fails only in an outage.
    pub async fn rewrite(
        &self,
        part: Part,
        bytes: &[u8],
        headers: &[(String, Vec<u8>)],
        edit: impl FnOnce(&str) -> Option<String>,
    ) -> Result<Option<Vec<u8>>> {
        let frame = framing::frame(part, bytes, headers);
        let schema = match &frame {
            Some(frame) => match self.unpacker.schema(frame.id).await {
                Err(error) if error.code.action == Action::Halt => return Ok(None),
                schema => schema?,
            },
            None => None,
        };
        let body = frame.map_or(bytes, |frame| frame.body);
        let edited = match schema.as_deref() {
            Some(Schema::Avro(schema)) if !(body.starts_with(b"{") && framing::is_json(body)) => {
                schema.rewrite(part, body, edit)
            }
            _ => str::from_utf8(body).ok().and_then(edit).map(String::into_bytes),
        };
        Ok(edited.map(|edited| [&bytes[..bytes.len() - body.len()], &edited].concat()))
    }
}
