//! Parses and caches the schemas fetched from the registry.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Type, avro, json_schema};
use crate::base::error::{Result, SCHEMA_UNUSABLE};
use crate::decode::registry::{FetchedSchema, SchemaId};

const CACHE_ENTRIES: usize = 4096;

pub enum Schema {
    Avro(Box<avro::Schema>),
    Json(Type),
    Protobuf,
}

impl Schema {
    pub fn parse(found: &FetchedSchema) -> Result<Self> {
        match &*found.kind {
            "AVRO" => Ok(Self::Avro(avro::Schema::parse(&found.schema, &found.references)?.into())),
            "JSON" => {
                let schema = serde_json::from_str(&found.schema).map_err(|error| error.to_string());
                let invalid = |why| SCHEMA_UNUSABLE.error(format_args!("it is not a valid JSON Schema: {why}"));
                schema.and_then(|schema| json_schema::read(&schema)).map(Self::Json).map_err(invalid)
            }
            "PROTOBUF" => Ok(Self::Protobuf),
            kind => Err(SCHEMA_UNUSABLE.error(format_args!("it is of the unknown type {kind:.32}"))),
        }
    }
}

/// Schemas by id, shared by all clones. Failed lookups are not cached.
#[derive(Clone, Default)]
pub struct Cache(Arc<Mutex<HashMap<SchemaId, Arc<Schema>>>>);

impl Cache {
    pub fn get(&self, id: SchemaId) -> Option<Arc<Schema>> {
        self.0.lock().get(&id).cloned()
    }

    pub fn insert(&self, id: SchemaId, schema: Schema) -> Arc<Schema> {
        let mut schemas = self.0.lock();
        if schemas.len() >= CACHE_ENTRIES {
            schemas.clear();
        }
        schemas.entry(id).or_insert(Arc::new(schema)).clone()
    }
}
