//! The commands that write a first pipeline.

use clap::{Args, Subcommand};

use crate::error::{Attempt, Result};
use crate::settings::Env;

#[derive(Args)]
pub struct Init {}

#[derive(Subcommand)]
pub enum Import {}

pub async fn init(_env: &Env, _args: Init) -> Attempt<()> {
    Ok(())
}

pub fn import(args: Import) -> Result<()> {
    match args {}
}
