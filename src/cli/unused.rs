//! The `drop-unused` command, and the list of unused collections and topics that `status` prints too.

use clap::Args;

use super::args::Source;
use super::print;
use crate::base::error::Attempt;
use crate::base::settings::Env;
use crate::engine::operations::unused::{self, Collection, Unused};

#[derive(Args)]
#[command(after_help = "Example:
  viewkeeper drop-unused -f pipeline.yaml
  viewkeeper drop-unused -f pipeline.yaml --execute")]
pub struct DropUnused {
    #[command(flatten)]
    source: Source,
    /// Drop them, and record it in _viewkeeper_audit
    #[arg(long)]
    execute: bool,
}

pub fn list(unused: &Unused) -> String {
    let collection =
        |Collection { name, documents }: &Collection| format!("  collection {name}, documents: {documents}\n");
    let topics = unused.topics.iter().map(|topic| format!("  topic {topic}\n"));
    let lines = String::from_iter(unused.collections.iter().map(collection).chain(topics));
    format!("No longer in the pipeline, and not kept up to date:\n{lines}")
}

pub async fn drop_unused(env: &Env, args: DropUnused) -> Attempt<()> {
    let unused = unused::drop_unused(&args.source.attach(env).await?, args.execute).await?;
    Ok(match args.execute {
        _ if unused.is_empty() => print("Nothing is unused.\n"),
        true => print(list(&unused) + "They have been dropped.\n"),
        false => print(list(&unused) + "This was a dry run. Add --execute to drop them.\n"),
    }?)
}
