//! The command line. Doc comments here are the help text.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

/// Keeps projections and nested views in MongoDB from Kafka change streams, and never skips a message.
///
/// Commands that reach servers read KAFKA_BROKERS, MONGODB_URL and the service's other variables.
#[derive(Parser)]
#[command(name = "viewkeeper", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the service
    Run(Source),
    /// Validate a pipeline file
    Check(File),
    /// Print the documents that recorded events give, with no servers
    Preview(Preview),
    /// Show each topic's and view's lag, staleness and halt
    Status(Status),
    /// Stop reading a topic or building a view, on every replica and across restarts
    Pause(Pause),
    /// End a pause, and try a halted record again now
    Resume(Resume),
    /// Move a topic's offsets
    #[command(subcommand)]
    Offsets(Offsets),
    /// Build all of a view's documents again, in place and behind live changes
    Rebuild(Rebuild),
    /// Compare views with what their projections give. Safe while the service runs
    Verify(Verify),
    /// After a fresh snapshot, remove the rows that it did not carry. A dry run unless --execute is given
    Prune(Prune),
    /// Make a projection equal to what its topic holds. A dry run unless --execute is given
    Reload(Reload),
    /// Take an incomplete projection's rows as they are. A dry run unless --execute is given
    Accept(Accept),
    /// Print a first pipeline, from the records in Kafka or in an events file
    Init(super::first_pipeline::Init),
    /// Print the pipeline for another product's configuration
    #[command(subcommand)]
    Import(super::first_pipeline::Import),
    /// Take records over HTTP, and see them into Kafka even across its outages
    Gateway(Source),
    /// Say what an error code means and what to do
    Explain {
        /// Such as FD_RTVU_E5002, or just E5002
        code: String,
    },
    /// Print the Kubernetes CustomResourceDefinition of Pipeline
    Crd,
}

#[derive(Args)]
pub struct File {
    /// The pipeline file, or - for standard input
    #[arg(short, long)]
    pub file: PathBuf,
}

/// Where a command that reaches servers finds its pipeline.
#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Source {
    /// The pipeline file
    #[arg(short, long)]
    pub file: Option<PathBuf>,
    /// The Pipeline resource, in the pod's namespace or that of the kubeconfig's context
    #[arg(long, value_name = "NAME")]
    pub pipeline: Option<String>,
}

#[derive(Args)]
pub struct Preview {
    #[command(flatten)]
    pub pipeline: File,
    /// One Kafka record on each line, as JSON: a plain or gzip file, or - for standard input
    #[arg(long, value_name = "FILE")]
    pub events: PathBuf,
    /// The view to print. A projection's name prints its rows
    #[arg(long, value_name = "NAME")]
    pub view: String,
    /// Exit with 1 on a warning too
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
    /// Print it again every second, until interrupted
    #[arg(long, conflicts_with = "record")]
    pub watch: bool,
    /// Print the record that has halted --topic, as a line of an events file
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
    /// A topic of the pipeline. The other topics of its projection go with it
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
    /// Apply this file's content (- for standard input) as the value of the record that has halted the topic.
    /// It holds the value alone, or the line of `status --record` with the value mended
    #[arg(long, value_name = "FILE", conflicts_with = "view")]
    pub replace_value: Option<PathBuf>,
    /// With --replace-value: the partition, if several have halted
    #[arg(long, requires = "replace_value")]
    pub partition: Option<i32>,
}

#[derive(Subcommand)]
pub enum Offsets {
    /// Pass records or read them again. A dry run unless --execute is given
    Reset(Reset),
}

#[derive(Args)]
pub struct Reset {
    #[command(flatten)]
    pub source: Source,
    /// A topic of the pipeline
    #[arg(long)]
    pub topic: String,
    /// Only this partition, rather than all
    #[arg(long)]
    pub partition: Option<i32>,
    #[command(flatten)]
    pub to: ResetTarget,
    /// Make the change, and keep a record of it in _viewkeeper_audit
    #[arg(long)]
    pub execute: bool,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct ResetTarget {
    /// The next offset to read
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(0..))]
    pub to_offset: Option<i64>,
    /// The first record that Kafka still holds
    #[arg(long)]
    pub to_earliest: bool,
    /// The end of the log, which passes every unread record
    #[arg(long)]
    pub to_latest: bool,
    /// The first record at or after a time, such as 2030-01-31T09:00:00Z. Without a zone it is UTC
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    pub to_datetime: Option<i64>,
    /// Forwards by N offsets, or backwards if negative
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
    /// Only this view, rather than all
    #[arg(long)]
    pub view: Option<String>,
    /// Have the service build the documents that differ
    #[arg(long)]
    pub repair: bool,
}

#[derive(Args)]
pub struct Prune {
    #[command(flatten)]
    pub source: Source,
    /// The topic that has had the snapshot, or one that has left its projection
    #[arg(long)]
    pub topic: String,
    /// Refuse a snapshot from before this time, such as 2030-01-31T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    pub before: Option<i64>,
    /// For a stream without snapshot markers: you vouch that every row has been sent since --before.
    /// Rows whose last record is older are removed
    #[arg(long, requires = "before")]
    pub assume_whole: bool,
    /// Remove them, and keep a record of it in _viewkeeper_audit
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
    /// Take back the topic's earlier skips, and apply those records too
    #[arg(long)]
    pub with_skipped: bool,
    /// Have the service reload it, and keep a record of it in _viewkeeper_audit
    #[arg(long)]
    pub execute: bool,
}

#[derive(Args)]
pub struct Accept {
    #[command(flatten)]
    pub source: Source,
    /// The projection's topic, any one of its topics, or one that has left it
    #[arg(long)]
    pub topic: String,
    /// Accept the rows, and keep a record of it in _viewkeeper_audit
    #[arg(long)]
    pub execute: bool,
}

fn milliseconds(text: &str) -> Result<i64, jiff::Error> {
    let in_utc = || text.parse::<jiff::civil::DateTime>().and_then(|time| jiff::tz::Offset::UTC.to_timestamp(time));
    text.parse::<jiff::Timestamp>().or_else(|_| in_utc()).map(jiff::Timestamp::as_millisecond)
}
