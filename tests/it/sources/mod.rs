//! Realistic change streams: recorded, in Avro, live from PostgreSQL, MySQL and MongoDB, and with unusual rows.

mod alter;
mod avro;
mod bank;
mod columns;
mod computed;
pub mod connect;
mod corpus;
pub mod event_time;
mod framings;
mod keys;
mod live;
mod many_topics;
mod mongodb;
mod mysql;
mod order;
mod partial;
pub mod postgres;
mod recorded;
pub mod registry;
mod rich;
mod rows;
mod scenario;
mod signals;
mod topics;

use std::path::PathBuf;

use crate::support::tool;

/// The random numbers of a live workload.
pub fn seeded() -> fastrand::Rng {
    fastrand::Rng::with_seed(std::env::var("VIEWKEEPER_TEST_SEED").map_or(1, |seed| seed.parse().unwrap()))
}

/// A JDK: the one on PATH if it will do, else the pinned one.
fn java() -> PathBuf {
    let version = std::process::Command::new("javac").arg("-version").output().ok();
    let major = version
        .and_then(|output| String::from_utf8(output.stdout).ok()?.split([' ', '.', '\n']).nth(1)?.parse::<u32>().ok());
    if major >= Some(17) { "java".into() } else { tool("java") }
}
