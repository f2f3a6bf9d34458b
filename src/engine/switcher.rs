//! Decides when staged views replace the outgoing ones (`rollout: swap`). Any replica may do it. See `pipeline::swap`
//! for those terms, and `register::swap` for the switch itself.
//!
//! The switch needs a moment when the staged views have no work left, which a busy pipeline never has. So the switcher
//! asks all workers for a *lull*: they leave the sources alone for a few seconds. A lull is only a matter of scheduling,
//! and ends by itself.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::register::swap;
use crate::base::error::{Action, Attempt, Fault, Result, SUPERSEDED, SWAP_BLOCKED};
use crate::base::telemetry;
use crate::projection::stage::Context;
use crate::store::formats::basis::Basis;
use crate::store::formats::{checkpoint, marker};
use crate::store::retry::retry_on_conflict;
use crate::store::{Session, transaction};

/// The longest lull. It is half of the time for which a view stays up to date.
pub const LULL: Duration = Duration::from_secs(5);
/// The time from one lull to the next, and from a failed preparation to the next.
const RETRY: Duration = Duration::from_secs(15);
const INTERVAL: Duration = Duration::from_millis(500);
const INTERVAL_IN_LULL: Duration = Duration::from_millis(100);

pub struct Switcher {
    context: Arc<Context>,
    /// The last request for a lull that was seen, whichever replica made it, and when to make another.
    lull: (Option<i64>, Instant),
}

impl Switcher {
    pub fn new(context: Arc<Context>) -> Self {
        Self { lull: (context.registration.lull, Instant::now()), context }
    }

    /// Runs until `stop`, or fails with `SUPERSEDED` once the switch is made. Outages are the monitor's to report.
    pub async fn run(mut self, stop: CancellationToken) -> Result<()> {
        let work = async {
            if self.context.pipeline.outgoing.is_empty() {
                return std::future::pending().await;
            }
            loop {
                sleep(INTERVAL).await;
                match self.round().await {
                    Err(Fault::Failed(error)) if error.code.action == Action::Exit || error.is(SUPERSEDED) => {
                        return Err(error);
                    }
                    _ => {}
                }
            }
        };
        stop.run_until_cancelled(work).await.unwrap_or(Ok(()))
    }

    async fn round(&mut self) -> Attempt<()> {
        let (context, mut session) = (self.context.clone(), self.context.deps.store.session().await?);
        let session = session.as_mut();
        let staged = context.pipeline.staged_views().filter(|(_, view)| !view.is_part());
        let names = Vec::from_iter(staged.map(|(_, view)| view.name.as_str()));
        if marker::load(session, &names).await?.iter().filter(|marker| marker.up_to_date).count() < names.len() {
            return Ok(());
        }
        if !prepare(&context, session).await? {
            sleep(RETRY).await;
            return Ok(());
        }
        switch(&context).await?;

        let seen = context.registration.lull_if_current(session).await?;
        if seen != self.lull.0 {
            self.lull = (seen, Instant::now() + RETRY);
        } else if Instant::now() >= self.lull.1 {
            let request = async { transaction!(session, context.registration.request_lull(session)) };
            self.lull = (Some(request.await?), Instant::now() + RETRY);
            let end = Instant::now() + LULL;
            while Instant::now() < end {
                sleep(INTERVAL_IN_LULL).await;
                switch(&context).await?;
            }
        }
        Ok(())
    }
}

/// Fails with `SUPERSEDED` if the switch was made.
async fn switch(context: &Context) -> Attempt<()> {
    match swap::commit(context).await {
        Ok(true) => {
            Err(SUPERSEDED.error("the swapped views are complete, and take over in the next generation").into())
        }
        Err(fault) if !fault.is_retryable() => Err(fault),
        _ => Ok(()),
    }
}

/// Gives the staged collections what users have added to the outgoing ones. Returns whether all have it, and otherwise
/// stores the reason for `status`.
async fn prepare(context: &Context, session: &mut dyn Session) -> Attempt<bool> {
    let mut is_ready = true;
    for (_, view) in context.pipeline.staged_views() {
        let name = view.final_name();
        // A view that was removed while paused has left its checkpoints, and no command can resume it.
        let is_paused = context.pipeline.views.iter().any(|view| view.name == name)
            && checkpoint::load_without_pending(session, context.name(), &[&name]).await?.iter().any(|at| at.paused);
        let obstacle = match context.deps.store.prepare_rename(&view.name, &name).await {
            Ok(()) if is_paused => {
                Some(SWAP_BLOCKED.error(format_args!("{} is paused by an operator; resume it", view.declared_name())))
            }
            Err(Fault::Failed(error)) if error.is(SWAP_BLOCKED) => Some(error),
            outcome => outcome.map(|()| None)?,
        };
        obstacle.iter().for_each(|error| telemetry::report(error, None));
        is_ready &= obstacle.is_none();
        let obstacle = obstacle.map(|error| error.message);
        retry_on_conflict!(note_obstacle(session, &view.name, &obstacle))?;
    }
    Ok(is_ready)
}

async fn note_obstacle(session: &mut dyn Session, view: &str, obstacle: &Option<String>) -> Attempt<()> {
    match Basis::load(session, &[view]).await?.pop().filter(|basis| basis.obstacle != *obstacle) {
        Some(basis) => Basis { obstacle: obstacle.clone(), ..basis }.save(session).await,
        None => Ok(()),
    }
}
