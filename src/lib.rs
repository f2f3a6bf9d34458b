//! viewkeeper keeps projections and nested views in MongoDB from Kafka change streams.
//!
//! The product is the `viewkeeper` binary. This library offers nothing but its entry point.
//!
//! Each module below imports only from the ones above it, so reading downwards follows a record from its topic to a
//! view's document. `docs/architecture.md` names the file at each step.

// Values, errors and their codes, the clock, settings, logs and metrics.
mod base;

// The pipeline file: its fields, checks and expressions, and the join trees planned from it.
mod pipeline;

// The broker behind a trait, with a real and an in-memory implementation.
mod kafka;

// A record's bytes become a change to one row.
mod decode;

// MongoDB behind a trait, with a real and an in-memory implementation, and every stored format.
mod store;

// The ingest stage: changes become projection rows, and triggers for the documents that show those rows.
mod projection;

// The build stage: triggers and rows become view documents.
mod view;

// What drives both stages: workers, the monitor of lag and freshness, and an operator's requests.
mod engine;

// The long-running processes: the updater, with its HTTP routes and Kubernetes resource, and the gateway.
mod service;

// The commands and their output.
mod cli;

pub use cli::main;
#[cfg(fuzzing)]
pub use decode::fuzz;
