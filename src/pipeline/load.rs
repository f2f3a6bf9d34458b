//! From a file to a plan: YAML, then its shape, then its rules. No pipeline is planned without passing all three.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::problem::{Place, Problems};
use super::spec::Spec;
use super::{Pipeline, shape, validate, yaml};
use crate::error::{FILE_UNREADABLE, PIPELINE_INVALID, Result};
use crate::text;

/// Kubernetes stores no resource much larger.
const MAX_FILE_BYTES: usize = 1024 * 1024;

pub fn load(path: &Path) -> Result<Pipeline> {
    read(path).and_then(|text| parse(&text)).map_err(|error| error.within(path.display()))
}

fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    within_limit(read.map_err(|error| FILE_UNREADABLE.error(error))?)?;
    text::decode(bytes).map_err(|why| FILE_UNREADABLE.error(why))
}

fn within_limit(bytes: usize) -> Result<()> {
    if bytes > MAX_FILE_BYTES {
        return Err(
            PIPELINE_INVALID.error(format_args!("it has over {MAX_FILE_BYTES} bytes; split it into several pipelines"))
        );
    }
    Ok(())
}

pub fn parse(text: &str) -> Result<Pipeline> {
    within_limit(text.len())?;
    let documents = yaml::documents(text.strip_prefix('\u{feff}').unwrap_or(text))?;
    let mut resources: Vec<_> = documents.iter().map(|document| (document, document.value.to_json())).collect();
    // A manifest may hold other resources beside the pipeline.
    if resources.iter().any(|(_, resource)| resource["kind"] == shape::KIND) {
        resources.retain(|(_, resource)| resource["kind"] == shape::KIND || !resource["kind"].is_string());
    }
    let (document, resource) = match &mut resources[..] {
        [] => return Err(PIPELINE_INVALID.error("it is empty; a pipeline has apiVersion, kind, metadata and spec")),
        [only] => only,
        [_, (second, _), ..] => {
            let line = second.referenced.line();
            return Err(
                PIPELINE_INVALID.error(format_args!("line {line}: a second document; keep one pipeline in a file"))
            );
        }
    };
    let locate = |place: &Place| document.value.locate(place).or(Some(yaml::position(&document.referenced)));

    let mut problems = Problems::default();
    shape::check(resource, &mut problems);
    problems.finish(locate)?;

    let name = resource["metadata"]["name"].as_str().unwrap_or_default().to_owned();
    let spec = serde_json::from_value(resource["spec"].take())
        .map_err(|error| PIPELINE_INVALID.error(error).within("spec"))?;
    validate::check(&name, &spec).finish(locate)?;
    Pipeline::plan(name, spec)
}

/// For a spec that did not come from a file. Problems have a path but no line.
pub fn from_spec(name: String, spec: Spec) -> Result<Pipeline> {
    validate::check(&name, &spec).finish(|_| None)?;
    Pipeline::plan(name, spec)
}
