//! Runs one generation of a pipeline. The monitor starts first. Once the trigger topics exist and `group::guard` allows
//! it, the replica joins the consumer group and starts the worker, the event publisher, the switcher and
//! housekeeping.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet};
use tokio_util::sync::CancellationToken;

use super::Health;
use crate::base::error::{Error, INTERNAL, Result};
use crate::base::pulse::Pulse;
use crate::engine::housekeeping::Housekeeping;
use crate::engine::monitor::Monitor;
use crate::engine::publisher::Sender;
use crate::engine::switcher::Switcher;
use crate::engine::worker::Worker;
use crate::kafka::Group;
use crate::kafka::client::{KafkaBroker, KafkaGroup, Standby};
use crate::projection::stage::Context;

const LIVENESS_INTERVAL: Duration = Duration::from_secs(1);
/// The worker may wait this long for one call before the time counts against the liveness limit.
const WORKER_ALLOWANCE: Duration = Duration::from_secs(60);

fn joined(outcome: Result<Result<()>, JoinError>) -> Result<()> {
    outcome.map_err(|error| INTERNAL.error(error))?
}

fn publish(monitor: &Monitor, health: &watch::Sender<Health>, stop: &CancellationToken) {
    let status = monitor.status();
    let mut problems: Vec<_> =
        monitor.outages().map(|outage| outage.clone().within(outage.code.title).to_string()).collect();
    if stop.is_cancelled() {
        problems.push("stopping".to_owned());
    } else if problems.is_empty() && !monitor.has_seen_kafka() {
        problems.push("starting".to_owned());
    }
    let ready = problems.is_empty();
    problems.extend(status.problems());
    health.send_modify(|health| (health.ready, health.problems, health.status) = (ready, problems, Some(status)));
}

/// Runs the monitor and copies its findings into `health`. Cancels `topics_ready`, as a signal, once the trigger topics
/// exist. `obstacle` holds an error while a deployment with another database is in the consumer group.
async fn run_monitor(
    mut monitor: Monitor,
    health: watch::Sender<Health>,
    obstacle: watch::Receiver<Option<Error>>,
    topics_ready: CancellationToken,
    stop: CancellationToken,
) -> Result<()> {
    let mut outcome = Ok(());
    while outcome.is_ok() {
        monitor.set_obstacle(obstacle.borrow().clone());
        let Some(ticked) = stop.run_until_cancelled(monitor.tick()).await else { break };
        outcome = ticked;
        if outcome.is_ok() {
            publish(&monitor, &health, &stop);
            if monitor.has_seen_kafka() {
                topics_ready.cancel();
            }
            stop.run_until_cancelled(tokio::time::sleep(monitor.interval())).await;
        }
    }
    if monitor.shut_down().await.is_ok() && outcome.is_ok() {
        publish(&monitor, &health, &stop);
    }
    outcome
}

/// Runs until `stop` is cancelled or a task fails, then drains: stops fetching, finishes the batches, commits the
/// offsets and leaves the group. The shutdown timeout limits the drain.
pub async fn run(
    context: Arc<Context>,
    kafka: Arc<KafkaBroker>,
    health: watch::Sender<Health>,
    stop: CancellationToken,
) -> Result<()> {
    let (mut tasks, topics_ready, mut group) = (JoinSet::new(), CancellationToken::new(), None::<Arc<KafkaGroup>>);
    let (may_join, (report_conflict, obstacle)) = (CancellationToken::new(), watch::channel(None));
    let monitor = Monitor::new(context.clone());
    tasks.spawn(run_monitor(monitor, health.clone(), obstacle, topics_ready.clone(), stop.clone()));
    let (standby, worker_ended) = (context.deps.tuning.is_standby.then(Standby::default), CancellationToken::new());
    let signals = (topics_ready, may_join.clone());
    let guard = super::group::guard(context.clone(), kafka.clone(), signals, report_conflict, standby.clone());
    tasks.spawn(stop.clone().run_until_cancelled_owned(guard).map(|ended| ended.unwrap_or(Ok(()))));
    let (mut outcome, pulse) = (Ok(()), Pulse::default());
    while outcome.is_ok() && !stop.is_cancelled() {
        outcome = tokio::select! {
            () = stop.cancelled() => Ok(()),
            Some(ended) = tasks.join_next() => joined(ended),
            () = may_join.cancelled(), if group.is_none() => kafka.join(&context.subscriptions(), &context.database, standby.clone()).map(|member| {
                let member: Arc<dyn Group> = group.insert(Arc::new(member)).clone();
                let (worker, ended) = (Worker::new(context.clone(), member, pulse.clone()), worker_ended.clone().drop_guard());
                tasks.spawn(worker.run(stop.clone()).inspect(|_| drop(ended)));
                tasks.spawn(Sender::new(context.clone()).run(stop.clone()));
                tasks.spawn(Switcher::new(context.clone()).run(stop.clone()));
                tasks.spawn(Housekeeping::new(context.clone()).run(stop.clone()));
            }),
            () = tokio::time::sleep(LIVENESS_INTERVAL) => {
                let since_last_poll = group.as_ref().map_or(Duration::ZERO, |group| group.since_last_poll());
                let silence = since_last_poll.max(pulse.silence().saturating_sub(WORKER_ALLOWANCE));
                health.send_modify(|health| health.last_progress = Instant::now().checked_sub(silence));
                group.iter().for_each(|group| group.subscribe(context.subscriptions()));
                group.as_ref().map_or(Ok(()), |group| group.check())
            }
        };
    }

    stop.cancel();
    health.send_modify(|health| health.set_unready("stopping"));
    let timeout = context.deps.tuning.shutdown_timeout;
    let deadline = tokio::time::Instant::now() + timeout;
    // Batches get half of the timeout: an unfinished batch is just rolled back. The rest is to commit and leave.
    let drain = async {
        let _ = tokio::time::timeout(timeout / 2, async { while tasks.join_next().await.is_some() {} }).await;
        tasks.abort_all();
    };
    // The partitions move on without waiting for the monitor, which may watch for other replicas for seconds.
    let leave = async {
        if let Some(group) = &group {
            let _ = tokio::time::timeout_at(deadline, worker_ended.cancelled().then(|()| group.leave())).await;
        }
    };
    tokio::join!(drain, leave);
    outcome
}
