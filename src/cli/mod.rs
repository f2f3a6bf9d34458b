//! Parses the command line and runs the command. The exit code is 0, 1 after a coded error, or 2 for bad usage.
//!
//! `args` declares the commands. `operate` and `maintain` act on a deployed pipeline, `offline` and `preview` need no
//! servers, and `first_pipeline` calls `init` or `import`, which both write a `draft`. `record` writes the
//! `events` that `cases` tests a pipeline with.

mod args;
mod cases;
pub mod draft;
mod erase;
mod events;
mod first_pipeline;
pub mod import;
pub mod init;
mod inspect;
mod key;
mod maintain;
mod offline;
mod operate;
mod plan;
pub mod preview;
mod record;
mod tables;
mod unused;

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use tokio::sync::watch;

use crate::base::error::{Action, Attempt, FILE_UNREADABLE, Fault, INTERNAL, Result};
use crate::base::settings::Env;
use crate::base::telemetry;
use crate::pipeline;
use crate::service::kubernetes::Expected;
use crate::service::{self, kubernetes};
use args::{AwaitSpec, Cli, Command, Offsets, Source};

/// Writes to standard output. Exits with 0 if the reader has closed the pipe, as `head` does.
fn print(text: impl Display) -> Result<()> {
    if print_or_drop(text)? { Ok(()) } else { std::process::exit(0) }
}

/// Writes to standard output. Returns false if the reader has closed the pipe.
fn print_or_drop(text: impl Display) -> Result<bool> {
    match write!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).map_err(|error| FILE_UNREADABLE.error(error).within("standard output")),
    }
}

async fn run(env: &Env, source: Source) -> Result<()> {
    telemetry::start_logging(env)?;
    import::warn_of_variables(env);
    if let Some(name) = &source.pipeline {
        return kubernetes::run(env, name).await;
    }
    let pipeline = source.load().await?;
    let (_, pipelines) = watch::channel(Some(pipeline.clone()));
    service::run(env, (&pipeline.name, source.arguments()), pipelines, watch::Sender::default()).await
}

async fn gateway(env: &Env, source: Source) -> Result<()> {
    telemetry::start_logging(env)?;
    service::gateway::run(env, source.load().await?).await
}

async fn await_spec(args: AwaitSpec) -> Result<()> {
    let progress = |why: &str| eprintln!("waiting: {why}");
    let expected =
        Expected { pipeline: args.expect.as_deref().map(pipeline::load).transpose()?, rollout: args.rollout };
    let timeout = Duration::from_secs(args.timeout);
    let generation = kubernetes::await_spec(&args.pipeline, expected, timeout, progress).await?;
    print(format_args!("Generation {generation} of the Pipeline {} is running\n", args.pipeline))
}

async fn execute(env: &Env, command: Command) -> Attempt<()> {
    match command {
        Command::Run(source) => Ok(run(env, source).await?),
        Command::Gateway(source) => Ok(gateway(env, source).await?),
        Command::Init(args) => first_pipeline::init(env, args).await,
        Command::Import(args) => Ok(first_pipeline::import(args)?),
        Command::Check(args) => Ok(offline::check(&args.file)?),
        Command::Explain { code } => Ok(offline::explain(&code)?),
        Command::Schema => Ok(offline::schema()?),
        Command::Record(args) => record::record(env, args).await,
        Command::Test(args) => Ok(cases::test(args).await?),
        Command::Crd => Ok(print(kubernetes::definition()?)?),
        Command::AwaitSpec(args) => Ok(await_spec(args).await?),
        Command::Preview(args) => offline::preview(env, args).await,
        Command::Plan(args) => plan::plan(env, args).await,
        Command::Status(args) => operate::status(env, args).await,
        Command::Rebuild(args) => maintain::rebuild(env, args).await,
        Command::Verify(args) => maintain::verify(env, args).await,
        Command::Inspect(args) => inspect::inspect(env, args).await,
        Command::Prune(args) => maintain::prune(env, args).await,
        Command::Reload(args) => maintain::reload(env, args).await,
        Command::Accept(args) => maintain::accept(env, args).await,
        Command::Release(args) => maintain::release(env, args).await,
        Command::DropUnused(args) => unused::drop_unused(env, args).await,
        Command::Erase(args) => erase::erase(env, args).await,
        Command::Pause(args) => operate::pause(env, args).await,
        Command::Resume(args) => operate::resume(env, args).await,
        Command::Offsets(Offsets::Reset(args)) => operate::reset(env, args).await,
    }
}

pub fn main() -> ExitCode {
    // If librdkafka initialised OpenSSL instead, OpenSSL would free its state at exit, while threads still use it.
    openssl::init();
    let command = Cli::parse().command;
    let is_service = matches!(command, Command::Run(_) | Command::Gateway(_));
    // Expressions are evaluated recursively, and need more than the default stack.
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    // More threads than the default lanes, so that batches that compute leave one for the probes and for live changes.
    let threads = std::thread::available_parallelism().map_or(1, usize::from).max(5);
    let runtime = runtime.enable_all().worker_threads(threads).thread_stack_size(16 << 20).build();
    let runtime = runtime.map_err(|error| Fault::Failed(INTERNAL.error(error)));
    let outcome = runtime.and_then(|runtime| {
        let outcome = runtime.block_on(execute(&Env::of_process(), command));
        // Leak the runtime, so that its tasks end with the process. A call that is waiting for Kafka must not delay the
        // exit, and one of the MongoDB driver's tasks panics if another is stopped first.
        std::mem::forget(runtime);
        outcome
    });
    let Err(error) = outcome.map_err(Fault::into_error) else { return ExitCode::SUCCESS };
    match error.code.action {
        // The worker has already logged this error with its code, topic, partition and offset.
        Action::Halt if is_service => tracing::error!("exiting after {error}"),
        _ if is_service => telemetry::report(&error, None),
        _ => eprintln!("error: {error}\nhint: {}", error.code.hint),
    }
    ExitCode::FAILURE
}
