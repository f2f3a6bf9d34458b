//! The commands and their options. Doc comments here are the `--help` text.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

/// Keeps projections and nested views in MongoDB from Kafka change streams, and never skips a record by itself.
///
/// Commands that connect to servers read KAFKA_BROKERS, MONGODB_URL and the service's other environment variables.
#[derive(Parser)]
#[command(name = "viewkeeper", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the service
    #[command(after_help = "Examples:
  viewkeeper run -f pipeline.yaml
  viewkeeper run --pipeline shop")]
    Run(Source),
    /// Validate a pipeline file
    #[command(after_help = "Example:\n  viewkeeper check -f pipeline.yaml")]
    Check(File),
    /// Build a view or a projection from recorded events and print it. Needs no servers
    #[command(after_help = "Example:
  viewkeeper preview -f pipeline.yaml --events events.jsonl --view customer_view")]
    Preview(Preview),
    /// Print the pipeline's topics, up to their present ends, as an events file. Needs no MongoDB
    ///
    /// The values of the columns that the pipeline omits or masks are left out or made up. The rest is real data.
    #[command(after_help = "Examples:
  viewkeeper record -f pipeline.yaml > events.jsonl
  viewkeeper record -f pipeline.yaml --view customer_view --limit 100 --hide customer.phone > events.jsonl")]
    Record(super::record::Options),
    /// Run cases, each with events and the documents, warnings or halt that they must give. Needs no servers
    ///
    /// A case is a folder with events.jsonl, and with expected/VIEW.json or case.yaml. Exits with 1 if a case fails.
    #[command(after_help = "Examples:
  viewkeeper test -f pipeline.yaml cases
  viewkeeper test -f pipeline.yaml cases/refund --update")]
    Test(super::cases::Options),
    /// Print the JSON Schema of a pipeline file, for editors
    #[command(after_help = "Example:\n  viewkeeper schema > pipeline.schema.json")]
    Schema,
    /// Say what a changed pipeline would do to the running one, and where it would fail. Writes nothing
    Plan(super::plan::Plan),
    /// Show the lag, staleness and halts of the topics and views
    #[command(after_help = "Examples:
  viewkeeper status -f pipeline.yaml --watch
  viewkeeper status -f pipeline.yaml --record --topic shop.public.orders")]
    Status(Status),
    /// Pause a topic or a view on every replica. The pause survives restarts
    #[command(after_help = "Example:\n  viewkeeper pause -f pipeline.yaml --topic shop.public.orders")]
    Pause(Pause),
    /// Resume a paused topic or view, and retry a halted record immediately
    #[command(after_help = "Examples:
  viewkeeper resume -f pipeline.yaml --view customer_view
  viewkeeper resume -f pipeline.yaml --topic shop.public.orders --replace-value fixed.json")]
    Resume(Resume),
    /// Move a topic's offsets
    #[command(subcommand)]
    #[command(after_help = "Example:
  viewkeeper offsets reset -f pipeline.yaml --topic shop.public.orders --to-earliest")]
    Offsets(Offsets),
    /// Rebuild a view in place, with the views that it reads and that read it, at a lower priority than live changes
    #[command(after_help = "Example:\n  viewkeeper rebuild -f pipeline.yaml --view customer_view")]
    Rebuild(Rebuild),
    /// Recompute views from their projections and list the documents that differ. Safe while the service runs
    #[command(after_help = "Example:\n  viewkeeper verify -f pipeline.yaml --view customer_view --repair")]
    Verify(Verify),
    /// Show one document, where each of its rows came from, and why a row or the document is missing
    Inspect(super::inspect::Inspect),
    /// Remove the rows that were not in the last whole snapshot. A dry run unless you add --execute
    #[command(after_help = "Example:\n  viewkeeper prune -f pipeline.yaml --topic shop.public.orders --execute")]
    Prune(Prune),
    /// Read a topic again and make its projection match it. A dry run unless you add --execute
    #[command(after_help = "Example:\n  viewkeeper reload -f pipeline.yaml --topic shop.public.orders --execute")]
    Reload(Reload),
    /// Declare that an incomplete projection's rows are right as they are. A dry run unless you add --execute
    #[command(after_help = "Example:\n  viewkeeper accept -f pipeline.yaml --topic shop.public.orders --execute")]
    Accept(Accept),
    /// Let an incomplete source transaction through, as far as it has arrived. A dry run unless you add --execute
    #[command(after_help = "Example:\n  viewkeeper release -f pipeline.yaml --topic shop.transaction --execute")]
    Release(Release),
    /// Drop the collections and topics of removed views and projections. A dry run unless you add --execute
    DropUnused(super::unused::DropUnused),
    /// Remove one row's values from all that the service stores. A dry run unless you add --execute
    Erase(super::erase::Erase),
    /// Print a first pipeline, drafted from the records in Kafka or in an events file
    #[command(after_help = "Examples:
  viewkeeper init --topics 'shop\\..*' --root customer > pipeline.yaml
  viewkeeper init --events events.jsonl > pipeline.yaml")]
    Init(super::first_pipeline::Init),
    /// Convert another product's configuration and print the pipeline
    #[command(subcommand)]
    #[command(after_help = "Example:\n  viewkeeper import fast-data ./config > pipeline.yaml")]
    Import(super::first_pipeline::Import),
    /// Run the HTTP gateway, which accepts records and forwards them to Kafka, even after an outage
    #[command(after_help = "Example:\n  viewkeeper gateway -f pipeline.yaml")]
    Gateway(Source),
    /// Describe an error code and what to do about it
    #[command(after_help = "Example:\n  viewkeeper explain E5002")]
    Explain {
        /// The code, such as FD_RTVU_E5002 or just E5002
        code: String,
    },
    /// Wait until the pods run a Pipeline resource's current spec. Exits with 1, and the reason, if they refuse it
    #[command(after_help = "Example:\n  viewkeeper await-spec --pipeline shop --expect pipeline.yaml --timeout 600")]
    AwaitSpec(AwaitSpec),
    /// Print the Kubernetes CustomResourceDefinition for Pipeline
    #[command(after_help = "Example:\n  viewkeeper crd > crd.yaml")]
    Crd,
}

#[derive(Args)]
pub struct File {
    /// The pipeline file, or - for standard input
    #[arg(short, long)]
    pub file: PathBuf,
}

/// Where the pipeline comes from: a file or a Kubernetes resource.
#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Source {
    /// The pipeline file
    #[arg(short, long)]
    pub file: Option<PathBuf>,
    /// The Pipeline resource, in the namespace of the pod or of the current kubeconfig context
    #[arg(long, value_name = "NAME")]
    pub pipeline: Option<String>,
}

#[derive(Args)]
pub struct AwaitSpec {
    /// The Pipeline resource, in the namespace of the pod or of the current kubeconfig context
    #[arg(long, value_name = "NAME")]
    pub pipeline: String,
    /// Fail unless the resource has the spec of this pipeline file
    #[arg(long, value_name = "FILE")]
    pub expect: Option<PathBuf>,
    /// Wait for a pod with this ROLLOUT_ID, and not for the one in the resource's annotation
    #[arg(long, value_name = "ID")]
    pub rollout: Option<String>,
    /// Give up after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    pub timeout: u64,
}

#[derive(Args)]
pub struct Preview {
    #[command(flatten)]
    pub pipeline: File,
    /// The events file, with one Kafka record on each line as JSON. Plain or gzip, or - for standard input
    #[arg(long, value_name = "FILE")]
    pub events: PathBuf,
    /// The view to print, or a projection to print its rows
    #[arg(long, value_name = "NAME")]
    pub view: String,
    /// Exit with 1 if there is a warning
    #[arg(long)]
    pub strict: bool,
}

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    pub source: Source,
    /// Print JSON instead of tables
    #[arg(long)]
    pub json: bool,
    /// Refresh every second, until interrupted
    #[arg(long, conflicts_with = "record")]
    pub watch: bool,
    /// Print the record that halted --topic, as a line of an events file
    #[arg(long, requires = "topic")]
    pub record: bool,
    /// With --record: the halted topic
    #[arg(long, requires = "record")]
    pub topic: Option<String>,
    /// With --record: the partition, if several have halted
    #[arg(long, requires = "record")]
    pub partition: Option<i32>,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Subject {
    /// A topic of the pipeline. The command also applies to the other topics of its projection
    #[arg(long)]
    pub topic: Option<String>,
    /// A view of the pipeline. Its projections are not affected
    #[arg(long)]
    pub view: Option<String>,
}

#[derive(Args)]
pub struct Pause {
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    pub subject: Subject,
}

#[derive(Args)]
pub struct Resume {
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    pub subject: Subject,
    /// Apply a corrected value in place of the record that halted the topic. FILE (- for standard input) holds the
    /// value alone, or the output of `status --record` with the value fixed
    #[arg(long, value_name = "FILE", conflicts_with = "view")]
    pub replace_value: Option<PathBuf>,
    /// With --replace-value: the partition, if several have halted
    #[arg(long, requires = "replace_value")]
    pub partition: Option<i32>,
}

#[derive(Subcommand)]
pub enum Offsets {
    /// Move forward to skip records, or back to replay them. A dry run unless you add --execute
    #[command(after_help = "Examples:
  viewkeeper offsets reset -f pipeline.yaml --topic shop.public.orders --partition 0 --shift-by 1
  viewkeeper offsets reset -f pipeline.yaml --topic shop.public.orders --to-earliest --execute")]
    Reset(Reset),
}

#[derive(Args)]
pub struct Reset {
    #[command(flatten)]
    pub source: Source,
    /// A topic of the pipeline
    #[arg(long)]
    pub topic: String,
    /// Reset only this partition, instead of all
    #[arg(long)]
    pub partition: Option<i32>,
    #[command(flatten)]
    pub to: ResetTarget,
    /// Make the change, and record it in _viewkeeper_audit
    #[arg(long)]
    pub execute: bool,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct ResetTarget {
    /// Move to this offset, which is read next
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(0..))]
    pub to_offset: Option<i64>,
    /// Move to the first record that Kafka still holds
    #[arg(long)]
    pub to_earliest: bool,
    /// Move to the end of the partition, skipping every unread record
    #[arg(long)]
    pub to_latest: bool,
    /// Move to the first record at or after a time, such as 2030-01-31T09:00:00Z. The default time zone is UTC
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    pub to_datetime: Option<i64>,
    /// Move forward by N offsets, or back if N is negative
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub shift_by: Option<i64>,
}

#[derive(Args)]
pub struct Rebuild {
    #[command(flatten)]
    pub source: Source,
    /// A view of the pipeline
    #[arg(long)]
    pub view: String,
}

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    pub source: Source,
    /// Verify only this view, instead of all
    #[arg(long)]
    pub view: Option<String>,
    /// Ask the service to rebuild the documents that differ
    #[arg(long)]
    pub repair: bool,
}

#[derive(Args)]
pub struct Prune {
    #[command(flatten)]
    pub source: Source,
    /// The topic that received the snapshot, or a topic that was deleted or removed from its projection
    #[arg(long)]
    pub topic: String,
    /// Reject a snapshot older than this time, such as 2030-01-31T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    pub before: Option<i64>,
    /// For a topic without snapshot markers: declare that every row has been sent since --before. Rows whose last
    /// record is older are removed
    #[arg(long, requires = "before")]
    pub assume_whole: bool,
    /// Remove the rows, and record it in _viewkeeper_audit
    #[arg(long)]
    pub execute: bool,
}

#[derive(Args)]
pub struct Reload {
    #[command(flatten)]
    pub source: Source,
    /// The projection's topic, or any one of its topics
    #[arg(long)]
    pub topic: String,
    /// Also cancel the topic's earlier skips. Each skipped record is applied, or halts the topic again
    #[arg(long)]
    pub with_skipped: bool,
    /// Ask the service to reload the projection, and record it in _viewkeeper_audit
    #[arg(long)]
    pub execute: bool,
}

#[derive(Args)]
pub struct Accept {
    #[command(flatten)]
    pub source: Source,
    /// Any topic of the projection, including one that was deleted or removed from it
    #[arg(long)]
    pub topic: String,
    /// Accept the rows, and record it in _viewkeeper_audit
    #[arg(long)]
    pub execute: bool,
}

#[derive(Args)]
pub struct Release {
    #[command(flatten)]
    pub source: Source,
    /// The source's transaction topic
    #[arg(long)]
    pub topic: String,
    /// Release every transaction that is in Kafka now, not only the one that has halted the topic
    #[arg(long)]
    pub all: bool,
    /// Release it, and record that in _viewkeeper_audit
    #[arg(long)]
    pub execute: bool,
}

fn milliseconds(text: &str) -> Result<i64, jiff::Error> {
    timestamp(text).map(jiff::Timestamp::as_millisecond)
}

pub fn timestamp(text: &str) -> Result<jiff::Timestamp, jiff::Error> {
    let in_utc = || text.parse::<jiff::civil::DateTime>().and_then(|time| jiff::tz::Offset::UTC.to_timestamp(time));
    text.parse::<jiff::Timestamp>().or_else(|_| in_utc())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    /// `path` is the words that call the command.
    fn check_examples(command: &clap::Command, path: &str) {
        let help = command.get_after_help().unwrap_or_else(|| panic!("`{path}` has no example")).to_string();
        let after_title = help.lines().skip_while(|line| !["Example:", "Examples:"].contains(&line.trim()));
        let examples = Vec::from_iter(after_title.map(str::trim).filter(|line| line.starts_with("viewkeeper ")));
        assert!(examples.iter().any(|example| example.starts_with(path)), "`{path}` has no example: {help}");
        for example in examples {
            let words = shlex::split(example).unwrap();
            let own = words.into_iter().take_while(|word| ![">", "|"].contains(&word.as_str()));
            Cli::try_parse_from(own).unwrap_or_else(|error| panic!("{example}: {error}"));
        }
        command.get_subcommands().for_each(|inner| check_examples(inner, &format!("{path} {}", inner.get_name())));
    }

    #[test]
    fn every_command_has_an_example_that_parses() {
        Cli::command().get_subcommands().for_each(|it| check_examples(it, &format!("viewkeeper {}", it.get_name())));
    }
}
