//! One run: a few virtual seconds of source changes and hazards, then no more of either until the service has caught up
//! and passes the final checks.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::chaos::Chaos;
use super::damage::DELETE_RETENTION_MS;
use super::dice::{millis, one_in, pick};
use super::hazard::{self, Hazard};
use super::keys::Layout;
use super::pipelines;
use super::world::{Failure, World};
use crate::base::clock;
use crate::base::settings::{BatchLimit, Env, Tuning};
use crate::kafka::Compaction;
use crate::pipeline::spec::Spec;

const TICK: Duration = Duration::from_millis(25);
/// How long the service may take to catch up once the hazards have ended, or the operator has skipped a change.
/// With one record in a batch it is twice as long.
/// Under a rate limit each split transaction takes seconds, so the time starts again with each new transaction.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, Default)]
pub struct RunOptions<'a> {
    /// With `None`, the seed chooses the hazards.
    pub hazards: Option<&'a [Hazard]>,
    /// Ignores `Symptom::BrokenPromise`, so that a run fails only on what a user would see, such as wrong data.
    pub lenient: bool,
    pub traced: bool,
}

pub struct Outcome {
    pub failure: Option<Failure>,
    pub happened: BTreeSet<Hazard>,
    pub swaps: usize,
    pub whole_states: usize,
    pub trace: Vec<String>,
}

/// Runs one scenario with one seed, on a new single-threaded runtime with a virtual clock.
pub fn play(seed: u64, options: RunOptions<'_>, scenario: impl AsyncFnOnce(RunOptions<'_>) -> World) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    fastrand::seed(seed);
    let world = runtime.block_on(async {
        clock::EPOCH.set(Some(Instant::now()));
        scenario(options).await
    });
    drop(runtime);
    clock::EPOCH.set(None);
    clock::SKEW.set(0);
    let mut state = world.state();
    let trace = state.trace.take().unwrap_or_default();
    Outcome {
        failure: state.failure.take(),
        happened: state.happened.clone(),
        swaps: state.swaps,
        whole_states: state.whole_states,
        trace,
    }
}

pub fn tuning() -> Tuning {
    let retry = (Duration::from_millis(300), Duration::from_secs(1));
    Tuning {
        lanes: 2,
        trigger_partitions: 1,
        pause_on_error: true,
        sender_lease: Duration::from_millis(400),
        retry,
        ..Tuning::from_env(&Env::default()).unwrap()
    }
}

impl World {
    /// `partitions` is called once per source topic, and returns its partition count.
    pub fn create(options: RunOptions<'_>, spec: Spec, tuning: Tuning, partitions: fn() -> i32) -> Self {
        let world = Self::new(spec.clone(), tuning.clone());
        let mut state = world.state();
        (state.strict, state.trace) = (!options.lenient, options.traced.then(Vec::new));
        state.note(format_args!("{tuning:?}\n{}", serde_json::to_string(&spec).unwrap()));
        spec.projections.iter().for_each(|source| state.broker.0.lock().create_topic(&source.topic, partitions()));
        state.broker.0.lock().create_topic(pipelines::EVENTS, 1);
        drop(state);
        world
    }

    /// Waits one tick, then expires old transactions and runs a round of consumer group heartbeats.
    pub async fn tick(&self) {
        sleep(TICK).await;
        let mut state = self.state();
        state.expire_transactions();
        state.heartbeat();
    }

    pub async fn ticks(&self, count: usize) {
        for _ in 0..count {
            self.tick().await;
        }
    }

    /// One step of a Kubernetes rollout: starts a missing replica of the current pipeline, or may stop a surplus one.
    pub fn supervise(&self, wanted: usize) {
        let state = self.state();
        let pipeline = state.pipeline();
        let is_current = |id: &usize| {
            state.processes[*id].pipeline.as_ref().is_some_and(|own| Arc::ptr_eq(own, &pipeline))
                && state.processes[*id].is_standby == state.tuning.is_standby
        };
        let (current, old): (Vec<_>, Vec<_>) = state.replicas().into_iter().partition(is_current);
        if current.len() < wanted {
            drop(state);
            self.start_replica(pipeline);
        } else if let Some(id) = old.iter().chain(&current[wanted..]).next().filter(|_| one_in(4)) {
            state.processes[*id].stop.cancel();
        }
    }

    pub fn end_hazards(&self) {
        self.state().hazards.clear();
        self.state().broker.0.lock().segments.values_mut().for_each(|segment| segment.open = None);
    }

    /// Gives Kubernetes, the operator, the service and the connector a turn each.
    pub async fn recover(&self, replicas: usize) {
        self.supervise(replicas);
        self.run_operator();
        self.ticks(6).await;
        let mut state = self.state();
        state.end_silence();
        state.send_all();
    }

    /// Ends all hazards, and waits until the final checks pass. Fails the run if they still do not at the deadline.
    pub async fn run_until_caught_up(&self, replicas: usize) {
        self.end_hazards();
        let (mut ended, mut furthest) = (Instant::now(), None);
        while self.state().failure.is_none() {
            self.recover(replicas).await;
            let mut state = self.state();
            let reached = state.checkpoints().iter().find(|at| at.stream == super::whole::STREAM).map(|at| at.offset);
            if reached > furthest && state.tuning.background_rate.is_some() {
                (ended, furthest) = (Instant::now(), reached);
            }
            let timeout = CATCH_UP_TIMEOUT * if state.tuning.batch.records == 1 { 2 } else { 1 };
            let is_overdue = Instant::now() > ended.max(state.faults_until) + timeout;
            // Stalled processes and late writes must have had time to take effect before the checks run.
            let faults_are_over = Instant::now() > state.faults_until + 8 * TICK
                && !state.is_operating()
                && state.processes.iter().filter(|process| process.alive).count() == replicas;
            match (faults_are_over || is_overdue).then(|| state.failed_final_check()) {
                Some(None) => return,
                Some(Some(failure)) if is_overdue => state.fail(failure.symptom, failure.what),
                _ => {}
            }
        }
    }
}

/// The random scenario: the seed chooses the pipeline, the settings, the changes and the hazards.
pub async fn random(options: RunOptions<'_>) -> World {
    let hazards = options.hazards.map_or_else(hazard::draw, <[Hazard]>::to_vec);
    let (world, mut chaos) = random_world(options, &hazards, |_| {});
    world.shake(&mut chaos, &hazards).await;
    world.run_until_caught_up(chaos.replicas).await;
    world
}

/// `adapt` is applied to each version of the pipeline.
pub fn random_world(options: RunOptions<'_>, hazards: &[Hazard], adapt: fn(&mut Spec)) -> (World, Chaos) {
    let tuning = Tuning {
        is_standby: one_in(4),
        lanes: pick(&[2, 2, 4]),
        // From a cache that holds nothing to one that holds everything.
        cache_bytes: Some(pick(&[0, 2_000, 10_000, 1 << 20, 1 << 20])),
        trigger_partitions: pick(&[1, 2, 2, 3]),
        batch: BatchLimit { records: pick(&[1, 2, 3, 8, 100, 100]), bytes: usize::MAX },
        pause_on_error: !one_in(3),
        // Low thresholds, so that even these few rows cause background fan-outs and bulk loads.
        fan_out_threshold: pick(&[0, 0, 1, 500]),
        backlog_threshold: pick(&[1, 4, 10_000]),
        background_rate: pick(&[None, None, Some(20)]),
        ..tuning()
    };
    let mut spec = pipelines::draw(hazards);
    adapt(&mut spec);
    let world = World::create(options, spec, tuning, || pick(&[1, 2, 2, 3]));
    let chaos = Chaos::new(pick(&[1, 1, 2, 2, 3]));
    {
        let mut state = world.state();
        state.note(format_args!("{hazards:?}"));
        (state.hazards, state.fault_rarity, state.adapt) = (hazards.to_vec(), pick(&[20, 50, 150]), adapt);
        state.is_lossy = hazard::is_lossy(hazards);
        if hazards.contains(&Hazard::Compaction) {
            let topics = state.source.tables.iter().map(|table| table.projection.topic.clone());
            state.broker.0.lock().compaction.extend(topics.map(|topic| (topic, Compaction::On(DELETE_RETENTION_MS))));
        }
        for table in state.source.tables.iter_mut().filter(|_| hazards.contains(&Hazard::Move)) {
            table.layout = pick(&[Layout::Tables, Layout::Routed, Layout::Routed, Layout::WideKey]);
        }
        (0..fastrand::usize(..8)).for_each(|_| _ = state.source.change(&[]));
    }
    (world, chaos)
}

impl World {
    /// A few seconds of source changes and hazards.
    pub async fn shake(&self, chaos: &mut Chaos, hazards: &[Hazard]) {
        // Hazards continue after the last change, because a later change to a row would hide the damage to it.
        let changes_end = Instant::now() + millis(800, 2_500);
        let hazards_end = changes_end + millis(0, 800);
        let (change_rarity, strike_rarity) = (pick(&[2, 4, 8]), pick(&[25, 50]));
        while Instant::now() < hazards_end && self.state().failure.is_none() {
            {
                let mut state = self.state();
                for _ in 0..pick(&[1, 1, 2, 4]) * u8::from(Instant::now() < changes_end && one_in(change_rarity)) {
                    let hazard = state.source.change(hazards);
                    state.happened.extend(hazard);
                }
                (0..pick(&[0, 1, 3, 8])).for_each(|_| state.send(false));
            }
            for &hazard in hazards.iter().filter(|_| one_in(strike_rarity)) {
                chaos.strike(self, hazard);
            }
            if one_in(3) {
                self.supervise(chaos.replicas);
            }
            if one_in(10) {
                self.run_operator();
            }
            self.tick().await;
        }
    }
}
