//! A deterministic simulation: the real workers, monitor and commands run against an in-memory Kafka and MongoDB while
//! faults (hazards) are injected. Time is virtual and every choice comes from a seed, so a failure replays exactly.
//!
//! Read `run` first: it plays one seed. `hazard` lists what can go wrong, `promises` checks each commit, and `rest`
//! checks the final state. The tests are in `seeds` and `rules`.

// The source data, random pipelines, and the documents that they should produce.
mod connector;
mod oracle;
mod pipelines;
mod source;

// The service's processes, and the simulated servers and operator around them.
mod broker;
mod group;
mod keys;
mod operator;
mod process;
mod store;
mod world;

// Fault injection.
mod chaos;
mod damage;
mod dice;
mod faults;
mod hazard;

// The checks and the tests.
mod events;
mod promises;
mod rest;
mod rules;
mod run;
mod scripts;
mod second_day;
mod seeds;
mod whole;

/// The service's allocator, with which the seeds run faster.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
