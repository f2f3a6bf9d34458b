//! The commands that need neither Kafka nor MongoDB: `check`, `explain`, `preview` and `schema`.

use std::path::Path;

use bson::{Bson, Document};

use super::{args, events, print};
use crate::base::error::{self, Attempt, BAD_REQUEST, INTERNAL, Result};
use crate::base::settings::Env;
use crate::base::text;
use crate::base::value::relaxed;
use crate::decode::Decoder;
use crate::pipeline::{self, Pipeline};

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn check(file: &Path) -> Result<()> {
    let pipeline = Pipeline::load_strict(file)?;
    let (projections, views) =
        (count(pipeline.projections().len(), "projection"), count(pipeline.spec.views.len(), "view"));
    let (file, name) = (text::name(file), &pipeline.name);
    print(format_args!("{file}: the pipeline {name} is valid, with {projections} and {views}\n"))
}

pub fn schema() -> Result<()> {
    print(format_args!("{:#}\n", pipeline::schema::for_editors()))
}

pub fn explain(name: &str) -> Result<()> {
    let code = error::find(name)
        .ok_or_else(|| BAD_REQUEST.error(format_args!("there is no code {name:?}; docs/errors.md lists them all")))?;
    print(error::manual::explain(code))
}

pub async fn preview(env: &Env, args: args::Preview) -> Attempt<()> {
    if text::is_standard_input(&args.pipeline.file) && text::is_standard_input(&args.events) {
        return Err(BAD_REQUEST.error("only one of --file and --events can be standard input").into());
    }
    let (pipeline, decoder) = (Pipeline::load_strict(&args.pipeline.file)?, Decoder::from_env(env)?);
    let (pipeline, records) = events::replay(pipeline.into(), &args.events, &decoder)?;
    let preview = super::preview::build(pipeline, decoder, records, &[args.view]).await?;
    for document in preview.collections.into_iter().flatten() {
        let document = Document::try_from(document).map_err(|error| INTERNAL.error(error))?;
        print(format_args!("{}\n", relaxed(Bson::Document(document))))?;
    }
    for warning in &preview.warnings {
        eprintln!("warning: {warning}\n  hint: {}", warning.code.hint);
    }
    if !preview.topics_without_events.is_empty() {
        eprintln!("note: the events hold nothing for {}", preview.topics_without_events.join(", "));
    }
    preview.warnings.into_iter().find(|_| args.strict).map_or(Ok(()), |first| Err(first.within("--strict").into()))
}
