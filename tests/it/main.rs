//! The integration tests: one binary, so that it links once. Each module drives the real `viewkeeper`.
//! `make test` starts the servers they need; docs/testing.md says how to run a few.

mod completeness;
mod corpus;
mod event_time;
mod events_out;
mod faults;
mod freshness;
mod gateway;
mod halts;
mod import;
mod init;
mod kubernetes;
mod large_documents;
mod leaks;
mod loads;
mod maintenance;
mod operations;
mod order;
mod outages;
mod pipeline_changes;
mod positions;
mod rich_views;
mod routes;
mod runbook;
mod security;
mod sharded;
mod skips;
mod sources;
mod stack;
mod startup;
mod status_page;
mod support;
mod topics;
mod unique;
mod upgrade;
mod views;
