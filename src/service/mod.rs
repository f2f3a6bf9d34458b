//! The two long-running processes: the updater (`viewkeeper run`) and the HTTP `gateway`.
//!
//! Start with `run` below, the updater's main loop. `connect` opens the servers, `prepare` registers a pipeline in
//! MongoDB, and `generation` runs it once `group` allows. `http` and `page` serve its `health`, and `wait` is the
//! route that waits for a view. `kubernetes` supplies the pipeline from a Pipeline resource, and writes that
//! resource's status.

mod connect;
pub mod gateway;
mod generation;
mod group;
mod health;
mod http;
pub mod kubernetes;
mod page;
mod prepare;
mod wait;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, Fuse, FusedFuture};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::base::error::{GROUP_SHARED, INTERNAL, Result, SUPERSEDED};
use crate::base::settings::Env;
use crate::base::telemetry::{self, metrics};
use crate::engine::wait::Waits;
use crate::pipeline::Pipeline;
use crate::projection::stage::Context;
pub use connect::Servers;
pub use health::Health;
pub use http::{listen, probe_response};
use prepare::Preparer;

struct Running {
    context: Arc<Context>,
    stop: CancellationToken,
    task: JoinHandle<Result<()>>,
}

impl Running {
    fn start(context: Context, servers: &Servers, health: &watch::Sender<Health>) -> Self {
        let (context, stop) = (Arc::new(context), CancellationToken::new());
        tracing::info!(pipeline = context.name(), generation = context.registration.generation, "running");
        health.send_modify(|health| {
            (health.running, health.refused, health.status) = (Some(context.pipeline.clone()), None, None);
            health.waits = Some(Waits::start(context.clone(), &stop));
            health.set_unready("starting");
        });
        let task = tokio::spawn(generation::run(context.clone(), servers.kafka.clone(), health.clone(), stop.clone()));
        Self { context, stop, task }
    }

    /// Waits for the running generation to end, and sets `running` to `None`. Never returns if nothing is running.
    async fn end(running: &mut Option<Self>) -> (Arc<Context>, Result<()>) {
        let Some(Self { context, task, .. }) = running else { return std::future::pending().await };
        let ended = (context.clone(), task.await.unwrap_or_else(|error| Err(INTERNAL.error(error))));
        *running = None;
        ended
    }

    async fn drain(running: &mut Option<Self>) -> Result<()> {
        let Some(Self { stop, .. }) = running else { return Ok(()) };
        stop.cancel();
        let (_, outcome) = Self::end(running).await;
        outcome.or_else(|error| if error.is(SUPERSEDED) || error.is(GROUP_SHARED) { Ok(()) } else { Err(error) })
    }
}

/// Installs handlers for SIGTERM and SIGINT. Each call of the result waits for the next of either.
fn handle_signals() -> Result<impl AsyncFnMut()> {
    let listen = |kind| signal(kind).map_err(|error| INTERNAL.error(format_args!("cannot handle signals: {error}")));
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    Ok(async move || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Runs the pipeline in `pipelines`, and switches whenever that changes. If a new pipeline conflicts with the stored
/// state, the previous one keeps running. Returns after SIGTERM or SIGINT, or with a fatal error. If that error is a
/// halt, the worker has already logged it with its partition and offset.
pub async fn run(
    env: &Env,
    (name, arguments): (&str, String),
    mut pipelines: watch::Receiver<Option<Arc<Pipeline>>>,
    health: watch::Sender<Health>,
) -> Result<()> {
    metrics::start();
    let mut signalled = handle_signals()?;
    let preparer = Preparer::new(Servers::from_env(env, name, arguments)?, health.clone());
    health.send_modify(|health| health.set_unready("starting"));
    tokio::spawn(http::serve(http::listen(env).await?, wait::route(env)?, health.subscribe()));

    let prepare = |pipeline: Arc<Pipeline>, superseded| {
        preparer.prepare(pipeline.clone(), superseded).map(|outcome| (pipeline, outcome)).boxed().fuse()
    };
    let (mut running, mut preparing) = (None, Fuse::<BoxFuture<'_, _>>::terminated());
    // A pipeline from a file comes in a channel whose sender is already dropped, so read the current value first.
    let mut wanted = pipelines.borrow_and_update().clone();
    loop {
        if let Some(pipeline) = wanted.take() {
            preparing = prepare(pipeline, None);
        }
        tokio::select! {
            () = signalled() => break,
            Ok(()) = pipelines.changed() => wanted = pipelines.borrow_and_update().clone(),
            (pipeline, outcome) = &mut preparing => match outcome {
                Ok(context) => {
                    Running::drain(&mut running).await?;
                    running = Some(Running::start(context, &preparer.servers, &health));
                }
                Err(error) if running.is_none() => return Err(error),
                Err(error) => {
                    telemetry::report(&error, None);
                    health.send_modify(|health| health.refused = Some((pipeline, error)));
                }
            },
            (context, outcome) = Running::end(&mut running) => match outcome {
                // This replica is already preparing its next pipeline, which may be what superseded this generation.
                Err(error) if (error.is(SUPERSEDED) || error.is(GROUP_SHARED)) && !preparing.is_terminated() => {}
                // The replica has left the shared consumer group. The restarted generation waits before it joins.
                Err(error) if error.is(GROUP_SHARED) => preparing = prepare(context.pipeline.clone(), Some(context.registration.clone())),
                Err(error) if error.is(SUPERSEDED) => {
                    telemetry::report(&error, None);
                    health.send_modify(|health| {
                        health.set_unready(error);
                        health.status = None;
                    });
                    preparing = prepare(context.pipeline.clone(), Some(context.registration.clone()));
                }
                outcome => return outcome,
            },
            () = tokio::time::sleep(Duration::from_secs(1)), if running.is_none() => health.send_modify(|health| health.last_progress = Some(Instant::now())),
        }
    }

    tracing::info!("stopping");
    tokio::select! {
        drained = Running::drain(&mut running) => drained,
        () = signalled() => Ok(()),
    }
}
