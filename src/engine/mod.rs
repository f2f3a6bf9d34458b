//! Drives the two stages. `register` makes a pipeline the current one, `worker` applies batches, and `monitor` decides
//! whether each view is up to date. Every replica runs all three, and they coordinate only through MongoDB.

pub mod completeness;
pub mod housekeeping;
pub mod monitor;
pub mod operations;
pub mod publisher;
pub mod register;
#[cfg(test)]
mod simulation;
pub mod worker;
