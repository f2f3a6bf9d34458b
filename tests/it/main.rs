//! The integration tests: one binary, so that it links once. Each module drives the real `viewkeeper`.
//! `make test` starts the servers they need; docs/testing.md says how to run a few.

mod commands;
mod deployment;
mod gateway;
mod imports;
mod recovery;
mod sources;
mod support;
mod views;
