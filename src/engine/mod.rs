//! Runs the ingest and build stages. Every replica runs the same tasks, which coordinate through MongoDB.
//!
//! - `worker` fetches records and schedules the stages that apply them. Read it first.
//! - `transactions` tells the worker the order of a source's transactions.
//! - `register` makes the pipeline the current generation, before the worker starts.
//! - `monitor` decides whether each view is up to date, and asks `completeness` whether each projection is complete.
//! - `publisher` sends the outbox's events to Kafka, and `housekeeping` cleans up in the background.
//! - `switcher` puts a changed view that was built beside the old one in its place.
//! - `wait` tells an application when a view holds its write.
//! - `plan` rehearses a changed pipeline with all of these, and writes nothing.
//! - `operations` carries out an operator's commands, and `simulation` tests the whole engine in memory.

pub mod completeness;
pub mod housekeeping;
pub mod monitor;
pub mod operations;
pub mod plan;
pub mod publisher;
pub mod register;
#[cfg(test)]
mod simulation;
pub mod switcher;
pub mod transactions;
pub mod wait;
pub mod worker;
