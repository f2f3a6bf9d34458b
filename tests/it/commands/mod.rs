//! The command line: offline checks, ways to a first pipeline, and an operator's commands.

mod erase;
mod import;
mod init;
mod offline;
mod operations;
mod runbook;
mod tutorial;
mod verify;
