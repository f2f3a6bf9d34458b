//! The command line: offline checks, ways to a first pipeline, and an operator's commands.

mod cases;
mod erase;
mod import;
mod init;
mod init_shapes;
mod inspect;
mod offline;
mod operations;
mod plan;
mod record;
mod runbook;
mod schema;
mod tutorial;
mod unused;
mod verify;
pub mod wait;
