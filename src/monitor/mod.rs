//! Watches the whole pipeline from every replica, apart from the workers: lag, halts and freshness stay current while
//! a topic is paused or a server is away.

pub mod freshness;
pub mod load;
pub mod status;
pub mod survey;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::clock;
use crate::deployment::Deployment;
use crate::error::{
    Action, Attempt, Error, Fault, KAFKA_UNREACHABLE, MONGODB_UNREACHABLE, Result, SUPERSEDED, TOPIC_MISSING,
};
use crate::state::marker::{self, Marker};
use crate::state::new_token;
use crate::telemetry::{self, Place, metrics};
use freshness::Probes;
use status::{Status, TopicState};
use survey::{Logs, Stored, Survey};

const KAFKA_AWAY: &str = "Kafka is unreachable";
/// A server that takes longer than this to answer counts as away.
const PATIENCE: Duration = Duration::from_secs(12);
const LOAD_ATTEMPTS: usize = 10;
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// An unchanged marker is written again after this many milliseconds, to show that it is still being checked.
const RECHECK_AFTER: i64 = 5_000;

pub struct Monitor {
    deployment: Arc<Deployment>,
    /// The latest of each side.
    survey: Survey,
    probes: Vec<Probes>,
    /// By view: whether it was being built at the last look.
    building: Vec<bool>,
    /// Why each server did not answer last time: MongoDB, Kafka.
    outages: [Option<Error>; 2],
    beat_due: Instant,
}

/// Gives up waiting without dropping the future, which the MongoDB driver does not allow.
async fn within_patience<T: Send + 'static>(
    work: impl Future<Output = Attempt<T>> + Send + 'static,
    silence: Error,
) -> Attempt<T> {
    tokio::time::timeout(PATIENCE, tokio::spawn(work)).await.ok().and_then(Result::ok).unwrap_or(Err(silence.into()))
}

impl Monitor {
    pub fn new(deployment: Arc<Deployment>) -> Self {
        let probes = deployment.pipeline.views.iter().map(|_| Probes::default()).collect();
        let building = vec![false; deployment.pipeline.views.len()];
        Self {
            deployment,
            survey: Survey::default(),
            probes,
            building,
            outages: [None, None],
            beat_due: Instant::now(),
        }
    }

    pub fn status(&self) -> Status {
        Status::new(&self.deployment, &self.survey, clock::now())
    }

    pub fn outages(&self) -> impl Iterator<Item = &Error> {
        self.outages.iter().flatten()
    }

    /// Whether Kafka has been seen with every trigger topic in place.
    pub fn has_seen_kafka(&self) -> bool {
        self.survey.logs.is_some()
    }

    /// Looks once, and updates the markers. It fails for nothing that can be waited out.
    pub async fn tick(&mut self) -> Result<()> {
        let (deployment, beat) = (self.deployment.clone(), Instant::now() >= self.beat_due);
        let stored =
            within_patience(read_store(deployment.clone(), beat), MONGODB_UNREACHABLE.error("MongoDB does not answer"))
                .await;
        let logs = within_patience(
            async move { Logs::read_and_mend(&deployment).await },
            KAFKA_UNREACHABLE.error("Kafka does not answer"),
        )
        .await;
        let (stored, logs) = (self.note(0, "mongodb", stored)?, self.note(1, "kafka", logs)?);
        let has_logs = logs.is_some();
        self.survey.logs = logs.or(self.survey.logs.take());
        let Some(stored) = stored else { return Ok(()) };
        self.survey.stored = stored;
        if beat {
            self.beat_due = Instant::now() + HEARTBEAT_INTERVAL;
        }
        for topic in self.status().topics.iter().filter(|topic| topic.state == TopicState::Waiting) {
            telemetry::report(
                &TOPIC_MISSING.error(format_args!("waiting for the topic {} to be created", topic.topic)),
                Place::topic(&topic.topic),
            );
        }
        if has_logs {
            self.report_builds();
        }

        let step = |view| Some((view, load::next_step(&self.deployment, view, &self.survey).filter(|_| has_logs)?));
        let steps = (0..self.probes.len()).filter_map(step).collect();
        let write = write_store(self.deployment.clone(), self.mark(has_logs), steps);
        let written = within_patience(write, MONGODB_UNREACHABLE.error("MongoDB does not confirm writes")).await;
        self.note(0, "mongodb", written).map(drop)
    }

    /// Logs the end of each load, rebuild or other backfill that lasted long enough to be seen.
    fn report_builds(&mut self) {
        for (index, building) in self.building.iter_mut().enumerate() {
            let stream = &self.deployment.streams[self.deployment.triggers_of(index)];
            if std::mem::replace(building, self.survey.is_backfilling(stream)) && !*building {
                tracing::info!(view = stream.name, "every document of the view is built");
            }
        }
    }

    /// Records whether a server answered.
    fn note<T>(&mut self, index: usize, server: &str, outcome: Attempt<T>) -> Result<Option<T>> {
        let (value, outage) = match outcome {
            Ok(value) => (Some(value), None),
            Err(Fault::Failed(error)) if error.code.action != Action::Wait || error.is(SUPERSEDED) => {
                return Err(error);
            }
            Err(Fault::Failed(outage)) => (None, Some(outage)),
            // A topic came or went while we looked.
            Err(_) => (None, None),
        };
        match (&outage, &self.outages[index]) {
            (Some(outage), _) => telemetry::report(outage, None),
            (None, Some(_)) => tracing::info!(server, "the server is back"),
            (None, None) => {}
        }
        metrics::dependency(server, outage.is_none());
        self.outages[index] = outage;
        Ok(value)
    }

    /// Works out each view's marker, and returns those to write, each with the one that it replaces.
    fn mark(&mut self, has_logs: bool) -> Vec<(Option<Marker>, Marker)> {
        let (deployment, now, mut changed) = (&self.deployment, clock::now(), Vec::new());
        for (index, view) in deployment.pipeline.views.iter().enumerate() {
            let proven = has_logs.then(|| self.probes[index].advance(deployment, index, &self.survey)).flatten();
            let stored = self.survey.stored.markers.get(&view.name).cloned();
            let fresh_as_of = proven.max(stored.as_ref().and_then(|stored| stored.fresh_as_of));
            let reason = match self.outages[1] {
                Some(_) => Some(KAFKA_AWAY.to_owned()),
                None => freshness::reason(deployment, index, &self.survey, fresh_as_of, now),
            };
            let is_known = |stored: &Marker| {
                (&stored.reason, stored.fresh_as_of) == (&reason, fresh_as_of)
                    && now.timestamp_millis() - stored.checked_at.timestamp_millis() < RECHECK_AFTER
            };
            if !stored.as_ref().is_some_and(is_known) {
                let marker = Marker {
                    view: view.name.clone(),
                    up_to_date: reason.is_none(),
                    reason,
                    fresh_as_of,
                    checked_at: now,
                    token: new_token(),
                };
                self.survey.stored.markers.insert(view.name.clone(), marker.clone());
                changed.push((stored, marker));
            }
        }
        changed
    }
}

async fn read_store(deployment: Arc<Deployment>, beat: bool) -> Attempt<Stored> {
    let stored = Stored::read(&deployment).await?;
    // After the markers: a newer generation changes their tokens in the commit that makes it current.
    let mut session = deployment.site.store.session().await?;
    deployment.catalog.check_current(session.as_mut()).await?;
    if beat {
        unless_beaten(marker::beat(session.as_mut(), deployment.name()).await)?;
    }
    Ok(stored)
}

async fn write_store(
    deployment: Arc<Deployment>,
    markers: Vec<(Option<Marker>, Marker)>,
    steps: Vec<(usize, load::Step)>,
) -> Attempt<()> {
    for (view, step) in steps {
        // It races with busy workers. If it loses every time, the next tick tries again.
        for _ in 0..LOAD_ATTEMPTS {
            match load::take_step(&deployment, view, step.clone()).await {
                Err(Fault::Stale | Fault::Conflict) => tokio::time::sleep(Duration::from_millis(10)).await,
                taken => {
                    taken?;
                    break;
                }
            }
        }
    }
    let mut session = deployment.site.store.session().await?;
    for (stored, marker) in markers {
        unless_beaten(marker::save(session.as_mut(), stored.as_ref(), &marker).await)?;
    }
    Ok(())
}

/// Losing to another replica's write is as good as winning.
fn unless_beaten(outcome: Attempt<()>) -> Attempt<()> {
    if matches!(outcome, Err(Fault::Stale | Fault::Conflict)) { Ok(()) } else { outcome }
}
