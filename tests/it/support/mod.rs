//! Shared helpers for the integration tests. Start with [`Fixture`].
//!
//! Everything here blocks, so that a test reads top to bottom and cleans up in `Drop`: write plain `#[test]`
//! functions and wrap any future in [`block_on`]. A missing server is a failure, never a skip.

mod cluster;
mod command;
mod fixture;
mod items;
mod kafka;
mod mongo;
mod operator;
mod prometheus;
mod record;
mod replica;
mod servers;
mod shop;
mod transactions;
mod wait;

pub use cluster::{Cluster, helm};
pub use command::{
    Outcome, Process, code_blocks, corpus, example, files_below, free_port, free_ports, preview, repository, run,
    run_with_input, script, tail, tool, viewkeeper,
};
pub use fixture::Fixture;
pub use items::{ITEMS, item, items, note};
pub use kafka::{Kafka, Position};
pub use mongo::{Mongo, relaxed};
pub use prometheus::Prometheus;
pub use record::{Record, read_events, read_lines, snapshot};
pub use replica::Replica;
pub use servers::{KafkaServer, MongoSet, Mongod, ShardedCluster};
pub use shop::Shop;
pub use transactions::*;
pub use wait::{block_on, difference, eventually, eventually_equal, eventually_some, now_ms, patience};
