//! A simulated process. A replica starts as in `service`: register, monitor, join the group, run the worker.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::faults::Trap;
use super::group::Member;
use super::world::{NAME, State, Symptom, World};
use crate::base::error::{Action, Fault, Result, SUPERSEDED};
use crate::base::pulse::Pulse;
use crate::base::settings::Tuning;
use crate::decode::Decoder;
use crate::engine::housekeeping::Housekeeping;
use crate::engine::monitor::Monitor;
use crate::engine::publisher::Sender;
use crate::engine::switcher::Switcher;
use crate::engine::worker::Worker;
use crate::kafka::Group;
use crate::pipeline::Pipeline;
use crate::projection::stage::{Context, Dependencies};

const MONITOR_INTERVAL: Duration = Duration::from_millis(500);
/// Shorter than the service's retry delay, so that start-up does not use up the run.
const START_RETRY: Duration = Duration::from_millis(50);

pub struct Process {
    /// The pipeline of a replica; `None` for an operator's command.
    pub pipeline: Option<Arc<Pipeline>>,
    /// A crashed process's tasks are not dropped: they hang at their next call, and keep their MongoDB sessions open.
    pub alive: bool,
    /// `Tuning::is_standby` when the process started.
    pub is_standby: bool,
    pub stalled_until: Instant,
    pub stop: CancellationToken,
    pub member: Option<Member>,
    pub trap: Option<Trap>,
}

impl Process {
    pub fn is_awake(&self) -> bool {
        self.alive && Instant::now() >= self.stalled_until
    }
}

/// A process's connection to the servers. It implements `Store`, `Broker` and `Group`, and injects faults.
#[derive(Clone)]
pub struct Handle {
    pub world: World,
    pub id: usize,
}

impl State {
    /// The ids of the live replicas that have not been told to stop.
    pub fn replicas(&self) -> Vec<usize> {
        let runs = |process: &Process| process.alive && process.pipeline.is_some() && !process.stop.is_cancelled();
        (0..self.processes.len()).filter(|id| runs(&self.processes[*id])).collect()
    }
}

impl World {
    pub fn process(&self, pipeline: Option<Arc<Pipeline>>) -> Handle {
        let (mut state, stop) = (self.state(), CancellationToken::new());
        let (is_standby, stalled_until) = (state.tuning.is_standby, Instant::now());
        let process = Process { pipeline, alive: true, is_standby, stalled_until, stop, member: None, trap: None };
        state.processes.push(process);
        Handle { world: self.clone(), id: state.processes.len() - 1 }
    }

    pub fn start_replica(&self, pipeline: Arc<Pipeline>) -> usize {
        let handle = self.process(Some(pipeline.clone()));
        let id = handle.id;
        self.state().note(format_args!("p{id} starts"));
        tokio::spawn(async move {
            let outcome = handle.serve(pipeline).await;
            let mut state = handle.world.state();
            state.note(format_args!("p{id} exits with {outcome:?}"));
            (state.processes[id].alive, state.processes[id].member) = (false, None);
            // `check_checkpoint` checks halts, when they are stored.
            if let Some(error) = outcome.err().filter(|e| e.code.action != Action::Halt && !e.is(SUPERSEDED)) {
                state.fail(Symptom::Halted, format_args!("p{id} exited with {error}"));
            }
        });
        id
    }
}

impl Handle {
    pub fn deps(&self) -> Dependencies {
        let (store, broker) = (Arc::new(self.clone()), Arc::new(self.clone()));
        let state = self.world.state();
        let (group, tuning) =
            (NAME.to_owned(), Tuning { is_standby: state.processes[self.id].is_standby, ..state.tuning.clone() });
        Dependencies { store, broker, group, decoder: Decoder::default(), tuning, arguments: String::new() }
    }

    async fn serve(&self, pipeline: Arc<Pipeline>) -> Result<()> {
        let stop = self.world.state().processes[self.id].stop.clone();
        let context = loop {
            match Context::register(self.deps(), pipeline.clone()).await {
                Ok(context) => break Arc::new(context),
                Err(Fault::Failed(error)) if error.code.action != Action::Wait => return Err(error),
                Err(_) if stop.is_cancelled() => return Ok(()),
                Err(_) => sleep(START_RETRY).await,
            }
        };
        let mut monitor = Monitor::new(context.clone());
        while !monitor.has_seen_kafka() {
            monitor.tick().await?;
            sleep(START_RETRY).await;
        }

        self.world.state().processes[self.id].member = Some(Member::new(context.subscriptions()));
        let mut tasks = JoinSet::new();
        tasks.spawn(Worker::new(context.clone(), Arc::new(self.clone()), Pulse::default()).run(stop.clone()));
        tasks.spawn(Housekeeping::new(context.clone()).run(stop.clone()));
        tasks.spawn(Switcher::new(context.clone()).run(stop.clone()));
        let (sender, stopped) = (Sender::new(context.clone()), stop.clone());
        // The sender returns at once if nothing is published, and that must not stop the process.
        tasks.spawn(async move {
            sender.run(stopped.clone()).await?;
            stopped.cancelled().await;
            Ok(())
        });
        let stopped = stop.clone();
        tasks.spawn(async move {
            while stopped.run_until_cancelled(sleep(MONITOR_INTERVAL)).await.is_some() {
                monitor.tick().await?;
            }
            monitor.shut_down().await
        });
        let mut outcome = Ok(());
        while let Some(ended) = tasks.join_next().await {
            stop.cancel();
            let ended = ended.unwrap_or_else(|panic| Err(crate::base::error::INTERNAL.error(panic)));
            outcome = outcome.and(ended);
        }
        self.flush().await;
        outcome
    }
}
