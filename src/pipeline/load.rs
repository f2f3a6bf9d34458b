//! Reads a pipeline file.

use std::path::Path;

use serde::Deserialize;

use super::Pipeline;
use super::spec::Spec;
use crate::error::{FILE_UNREADABLE, PIPELINE_INVALID, Result};

#[derive(Deserialize)]
struct Resource {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
}

pub fn load(path: &Path) -> Result<Pipeline> {
    let text = std::fs::read_to_string(path).map_err(|error| FILE_UNREADABLE.error(error).within(path.display()))?;
    parse(&text).map_err(|error| error.within(path.display()))
}

pub fn parse(text: &str) -> Result<Pipeline> {
    let resource: Resource = serde_saphyr::from_str(text).map_err(|error| PIPELINE_INVALID.error(error))?;
    from_spec(resource.metadata.name, resource.spec)
}

pub fn from_spec(name: String, spec: Spec) -> Result<Pipeline> {
    Pipeline::plan(name, spec)
}
