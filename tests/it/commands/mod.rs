//! The command line: offline checks, ways to a first pipeline, and an operator's commands.

mod import;
mod init;
mod inspect;
mod offline;
mod operations;
mod plan;
mod runbook;
mod tutorial;
mod unused;
mod verify;
