//! Loads a pipeline: parses the YAML, checks its keys and types (`shape`), checks its rules (`validate`), and plans it.
//! A pipeline is planned only if it passes every check.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde_json::Value;
use serde_saphyr::Spanned;

use super::problem::{Place, Problems};
use super::spec::Spec;
use super::{Pipeline, indexes, schema, shape, validate, yaml};
use crate::base::error::{Error, FILE_UNREADABLE, PIPELINE_INVALID, Result};
use crate::base::text;

/// Kubernetes cannot store a resource that is much larger.
const MAX_FILE_BYTES: usize = 1024 * 1024;

/// Which programs must agree on the file's meaning.
#[derive(PartialEq)]
enum Readers {
    /// An unquoted `no` is text, as in YAML 1.2.
    ViewkeeperOnly,
    /// An unquoted `no` is rejected, because kubectl and Helm would read it as false.
    AlsoKubectl,
}

/// Loads a file for the commands that run or operate a pipeline. It allows scalars that kubectl would misread.
pub fn load(path: &Path) -> Result<Pipeline> {
    let text = read(File::open(path));
    text.and_then(|text| parse_for(Readers::ViewkeeperOnly, &text)).map_err(|error| error.within(path.display()))
}

/// Parses a pipeline, and rejects text that kubectl or Helm would read differently.
pub fn parse(text: &str) -> Result<Pipeline> {
    parse_for(Readers::AlsoKubectl, text)
}

impl Pipeline {
    /// Loads a file for `check` and `preview`. As strict as [`parse`]. The path `-` means standard input.
    pub fn load_strict(path: &Path) -> Result<Self> {
        let text = read(text::open(path));
        text.and_then(|text| parse(&text)).map_err(|error| error.within(text::name(path)))
    }
}

fn read(input: io::Result<impl Read>) -> Result<String> {
    text::read(input, MAX_FILE_BYTES).map_err(|error| match error.kind() {
        io::ErrorKind::FileTooLarge => too_large(),
        _ => FILE_UNREADABLE.error(error),
    })
}

fn too_large() -> Error {
    PIPELINE_INVALID.error(format_args!("it has over {MAX_FILE_BYTES} bytes; split it into several pipelines"))
}

/// The one pipeline among a file's documents and the items of its lists.
fn only_pipeline(documents: &[Spanned<yaml::Node>]) -> Result<(&Spanned<yaml::Node>, Value)> {
    let nodes = documents.iter().flat_map(|document| document.value.listed().unwrap_or(std::slice::from_ref(document)));
    let mut resources: Vec<_> = nodes.map(|node| (node, node.value.to_json())).collect();
    // A manifest may hold other resources beside the pipeline.
    if resources.iter().any(|(_, resource)| resource["kind"] == schema::KIND) {
        resources.retain(|(_, resource)| resource["kind"] == schema::KIND || !resource["kind"].is_string());
    }
    if let Some((second, _)) = resources.get(1) {
        let line = second.referenced.line();
        let is_document = documents.iter().any(|document| std::ptr::eq(document, *second));
        return Err(PIPELINE_INVALID.error(match is_document {
            true => format!("line {line}: a second document; keep one pipeline in a file"),
            false => format!("line {line}: a second resource, in a list; give `kubectl get` the name of one pipeline"),
        }));
    }
    resources
        .pop()
        .ok_or_else(|| PIPELINE_INVALID.error("it is empty; a pipeline has apiVersion, kind, metadata and spec"))
}

fn parse_for(readers: Readers, text: &str) -> Result<Pipeline> {
    if text.len() > MAX_FILE_BYTES {
        return Err(too_large());
    }
    let documents = yaml::documents(text)?;
    yaml::reject_tags(text)?;
    let (document, mut resource) = only_pipeline(&documents)?;
    let locate = |place: &Place| document.value.locate(place).or(Some(yaml::position(&document.referenced)));

    let mut problems = Problems::default();
    shape::check(&mut resource, &mut problems);
    problems.finish(locate)?;

    let name = resource["metadata"]["name"].as_str().unwrap_or_default().to_owned();
    let spec = serde_json::from_value(resource["spec"].take())
        .map_err(|error| PIPELINE_INVALID.error(error).within("spec"))?;
    let mut problems = validate::check(&name, &spec);
    if readers == Readers::AlsoKubectl {
        yaml::require_quotes(text, document, &mut problems);
    }
    problems.finish(locate)?;
    plan(name, spec, locate)
}

/// For a spec that did not come from a file. Problems have a path but no line.
pub fn from_spec(name: String, spec: Spec) -> Result<Pipeline> {
    validate::check(&name, &spec).finish(|_| None)?;
    plan(name, spec, |_| None)
}

/// Plans the spec and then checks the number of indexes, because only the plan shows which indexes the joins need.
fn plan(name: String, spec: Spec, locate: impl Fn(&Place) -> Option<(u64, u64)>) -> Result<Pipeline> {
    let (pipeline, mut problems) = (Pipeline::plan(name, spec)?, Problems::default());
    indexes::over_limit(&pipeline).iter().for_each(|(place, why)| problems.add(place, why));
    problems.finish(locate).map(|()| pipeline)
}
