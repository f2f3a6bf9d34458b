//! The `init` and `import` commands. The pipeline goes to standard output, and notes and errors to standard error.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};
use regex::Regex;

use super::{events, print};
use crate::base::error::{Attempt, Result};
use crate::base::settings::Env;
use crate::cli::import;
use crate::cli::init::{self, sample};
use crate::decode::Decoder;
use crate::kafka::client::{KafkaBroker, KafkaSettings};

#[derive(Args)]
#[command(group = ArgGroup::new("records").args(["topics", "events"]).required(true).multiple(true))]
pub struct Init {
    /// The topics to sample: a regular expression that must match the whole name, such as 'shop\..*'
    #[arg(long, value_name = "PATTERN", value_parser = whole_name)]
    topics: Option<Regex>,
    /// An events file to read instead of Kafka. Plain or gzip, or - for standard input
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,
    /// Draft a view with a document for each row of this table, and only the projections that it needs. May be repeated
    #[arg(long, value_name = "TABLE")]
    root: Vec<String>,
}

#[derive(Subcommand)]
pub enum Import {
    /// Convert Mia-Platform Fast Data's erSchema.json, aggregation.json and related files
    #[command(after_help = "Example:\n  viewkeeper import fast-data ./config > pipeline.yaml")]
    FastData {
        /// The folder that holds the files. Its subfolders are searched too
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

fn whole_name(pattern: &str) -> Result<Regex, String> {
    let whole = Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
    whole.map_err(|error| format!("{error}\nany text is .* and a dot is \\."))
}

fn print_draft(yaml: &str, notes: &[String]) -> Result<()> {
    print(yaml)?;
    notes.iter().for_each(|note| eprintln!("note: {note}"));
    Ok(())
}

pub async fn init(env: &Env, args: Init) -> Attempt<()> {
    let decoder = Decoder::from_env(env)?;
    let wanted = |topic: &str| args.topics.as_ref().is_none_or(|pattern| pattern.is_match(topic));
    let samples = match &args.events {
        Some(file) => sample::of_events(events::records(file, &decoder)?, wanted)?,
        // The Kafka client requires a group name, although `init` never joins the group.
        None => sample::of_kafka(&KafkaBroker::new(KafkaSettings::from_env(env, "viewkeeper-init")?)?, wanted).await?,
    };
    let drafted = init::draft(samples, &args.root, decoder).await?;
    Ok(print_draft(&drafted.yaml, &drafted.notes)?)
}

pub fn import(Import::FastData { folder }: Import) -> Result<()> {
    let imported = import::fast_data(&folder)?;
    print_draft(&imported.yaml, &imported.notes)?;
    imported.incomplete.map_or(Ok(()), Err)
}
