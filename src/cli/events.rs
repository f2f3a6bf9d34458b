//! Opens an events file for a command, and gives the decoder the schemas that the file holds.

use std::path::Path;
use std::sync::Arc;

use crate::base::error::{FILE_UNREADABLE, Result};
use crate::base::text;
use crate::decode::Decoder;
use crate::decode::registry::{FetchedSchema, SchemaId};
use crate::kafka::events_file::{self, Entry, Item, Schema};
use crate::pipeline::{self, Pipeline};

/// The file's records. `decoder` and its clones know all of the file's schemas once the iterator has ended.
pub fn records(path: &Path, decoder: &Decoder) -> Result<impl Iterator<Item = Result<Entry>> + use<>> {
    let (decoder, name) = (decoder.clone(), text::name(path));
    Ok(events_file::read(path)?.filter_map(move |item| match item {
        Ok(Item::Record(entry)) => Some(Ok(entry)),
        Ok(Item::Schema(schema)) => provide(&decoder, schema).err().map(|error| Err(error.within(&name))),
        Err(error) => Some(Err(error)),
    }))
}

/// The pipeline to replay the file with, and the file's records. If the file has no record of a transaction topic, as
/// when a person wrote it, that source's changes are applied without waiting for their transactions.
pub fn replay(
    pipeline: Arc<Pipeline>,
    path: &Path,
    decoder: &Decoder,
) -> Result<(Arc<Pipeline>, impl Iterator<Item = Result<Entry>> + use<>)> {
    let (mut records, mut read) = (records(path, decoder)?.fuse(), Vec::new());
    let mut absent = Vec::from_iter(pipeline.spec.sources.iter().filter_map(|it| it.transaction_topic.clone()));
    while !absent.is_empty()
        && let Some(entry) = records.next().transpose()?
    {
        absent.retain(|topic| *topic != entry.topic);
        read.push(Ok(entry));
    }
    let records = read.into_iter().chain(records);
    if absent.is_empty() {
        return Ok((pipeline, records));
    }
    let mut spec = pipeline.spec.clone();
    for source in &mut spec.sources {
        if source.transaction_topic.take_if(|topic| absent.contains(topic)).is_some() {
            source.max_silence_seconds = None;
        }
    }
    Ok((pipeline::from_spec(pipeline.name.clone(), spec)?.into(), records))
}

fn provide(decoder: &Decoder, Schema { schema_id, schema_type, schema, references }: Schema) -> Result<()> {
    let id = schema_id.parse().map(SchemaId::Number).or_else(|_| bson::Uuid::parse_str(&schema_id).map(SchemaId::Guid));
    let id = id.map_err(|_| FILE_UNREADABLE.error(format_args!("the schemaId {schema_id:?} is no number or GUID")))?;
    if decoder.provide_schema(id, FetchedSchema { kind: schema_type, schema, references }) {
        return Ok(());
    }
    Err(FILE_UNREADABLE.error(format_args!("two schemas have the id {id}; were two registries' recordings joined?")))
}
