//! The service's own workers, monitor and commands, run against a store and a log in memory under every fault that we
//! can think of. Time is virtual and every choice comes from a seed, so a failure replays exactly.

// The data, and what should become of it.
mod connector;
mod oracle;
mod pipelines;
mod source;

// The service's surroundings.
mod broker;
mod group;
mod keys;
mod operator;
mod process;
mod store;
mod world;

// What goes wrong.
mod chaos;
mod damage;
mod dice;
mod faults;
mod hazard;

// What is checked, and the tests.
mod events;
mod promises;
mod rest;
mod rules;
mod run;
mod scripts;
mod seeds;
