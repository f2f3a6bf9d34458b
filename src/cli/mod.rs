//! From the command line to an exit code: 0, 1 for a coded error, 2 for bad usage.

mod args;
pub mod draft;
mod first_pipeline;
pub mod import;
pub mod init;
mod maintain;
mod offline;
mod operate;
pub mod preview;
mod tables;

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;
use tokio::sync::watch;

use crate::base::error::{Action, Attempt, FILE_UNREADABLE, Fault, INTERNAL, Result};
use crate::base::settings::Env;
use crate::base::telemetry;
use crate::service::{self, kubernetes};
use args::{Cli, Command, Offsets, Source};

/// Writes to standard output. When its reader has gone, as `head` does, the command is over.
fn print(text: impl Display) -> Result<()> {
    match write!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        written => written.map_err(|error| FILE_UNREADABLE.error(error).within("standard output")),
    }
}

async fn run(env: &Env, source: Source) -> Result<()> {
    telemetry::start_logging(env)?;
    crate::cli::import::warn_of_variables(env);
    if let Some(name) = &source.pipeline {
        return kubernetes::run(env, name).await;
    }
    let pipeline = source.load().await?;
    service::run(
        env,
        (&pipeline.name, source.arguments()),
        watch::channel(Some(pipeline.clone())).1,
        watch::Sender::default(),
    )
    .await
}

async fn gateway(env: &Env, source: Source) -> Result<()> {
    telemetry::start_logging(env)?;
    crate::service::gateway::run(env, source.load().await?).await
}

async fn execute(env: &Env, command: Command) -> Attempt<()> {
    match command {
        Command::Run(source) => Ok(run(env, source).await?),
        Command::Gateway(source) => Ok(gateway(env, source).await?),
        Command::Init(args) => first_pipeline::init(env, args).await,
        Command::Import(args) => Ok(first_pipeline::import(args)?),
        Command::Check(args) => Ok(offline::check(&args.file)?),
        Command::Explain { code } => Ok(offline::explain(&code)?),
        Command::Crd => Ok(print(kubernetes::definition()?)?),
        Command::Preview(args) => offline::preview(env, args).await,
        Command::Status(args) => operate::status(env, args).await,
        Command::Rebuild(args) => maintain::rebuild(env, args).await,
        Command::Verify(args) => maintain::verify(env, args).await,
        Command::Prune(args) => maintain::prune(env, args).await,
        Command::Reload(args) => maintain::reload(env, args).await,
        Command::Accept(args) => maintain::accept(env, args).await,
        Command::Pause(args) => operate::pause(env, args).await,
        Command::Resume(args) => operate::resume(env, args).await,
        Command::Offsets(Offsets::Reset(args)) => operate::reset(env, args).await,
    }
}

pub fn main() -> ExitCode {
    // Set up by librdkafka instead, OpenSSL would free its state at exit, under threads that still use it.
    openssl::init();
    let command = Cli::parse().command;
    let is_service = matches!(command, Command::Run(_) | Command::Gateway(_));
    // An expression is evaluated by recursion, which the default stack does not leave room for.
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(16 << 20).build();
    let runtime = runtime.map_err(|error| Fault::Failed(INTERNAL.error(error)));
    let outcome = runtime.and_then(|runtime| {
        let outcome = runtime.block_on(execute(&Env::of_process(), command));
        // Its tasks end with the process. A call that is waiting for Kafka must not hold up the exit, and the MongoDB
        // driver panics in one task if another has been stopped first.
        std::mem::forget(runtime);
        outcome
    });
    let Err(error) = outcome.map_err(Fault::into_error) else { return ExitCode::SUCCESS };
    match error.code.action {
        // The worker has logged the line that has the code and the place.
        Action::Halt if is_service => tracing::error!("exiting after {error}"),
        _ if is_service => telemetry::report(&error, None),
        _ => eprintln!("error: {error}\nhint: {}", error.code.hint),
    }
    ExitCode::FAILURE
}
