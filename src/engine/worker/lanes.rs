//! Runs jobs, each in a task and with a MongoDB session of its own. A lane makes one attempt, and reports the outcome.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{self, JoinSet};
use tokio::time::Instant;

use super::bulk_load;
use super::partitions::Claim;
use super::scheduler::{Offer, Running};
use super::whole::Commit;
use crate::base::error::{Attempt, Fault, INTERNAL};
use crate::base::pulse::Pulse;
use crate::base::telemetry::metrics;
use crate::kafka::Partition;
use crate::projection::Ingest;
use crate::projection::stage::{Context, PartitionBatch};
use crate::store::Session;
use crate::store::sole::{SoleSession, Tenure};
use crate::view::{Build, Buildable, PartitionState, Step};

/// After this many write conflicts in a row the partitions restart, which aborts a former owner's open transaction.
const MAX_CONFLICTS: u64 = 8;

/// One transaction's work: records of one stage from any partitions, or a page of one partition's background work.
#[derive(Default)]
pub struct Job {
    pub shares: Vec<(Partition, Box<Claim>)>,
    /// Present if the job runs alone.
    pub tenure: Option<Tenure>,
    /// The views that such a job builds along with its rows. See `Step`.
    pub views: BTreeMap<usize, Buildable>,
    /// For a source's backlog: the views that may be better off with a bulk load, each with its waiting records.
    pub far_behind: Vec<(usize, i64)>,
    /// Set by the lane once it has begun such a load, which writes the view's checkpoints.
    pub has_begun_load: bool,
    /// Present if the job is a transactional source's. It may then have no shares.
    pub whole: Option<Commit>,
}

pub struct Done {
    pub job: Job,
    pub running: Running,
    pub outcome: Attempt<()>,
}

struct Lane {
    context: Arc<Context>,
    session: Box<dyn Session>,
    ingest: Ingest,
    build: Build,
    /// The value of `Lanes::take_overs` that the stages' caches are from.
    take_overs: u64,
}

impl Lane {
    async fn run(&mut self, job: &mut Job) -> Attempt<()> {
        let take =
            |(_, claim): &mut (_, Box<Claim>)| (std::mem::take(&mut claim.part), std::mem::take(&mut claim.build));
        let (mut parts, mut states): (Vec<_>, Vec<_>) = job.shares.iter_mut().map(take).unzip();
        let mut conflicts = 0;
        let outcome = loop {
            match self.attempt(job, &mut parts, &mut states).await {
                Err(Fault::Conflict) if job.tenure.is_none() && conflicts < MAX_CONFLICTS => conflicts += 1,
                outcome => break outcome,
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(1..=conflicts * 10))).await;
        };
        for ((_, claim), returned) in job.shares.iter_mut().zip(parts.into_iter().zip(states)) {
            (claim.part, claim.build) = returned;
        }
        outcome
    }

    async fn attempt(
        &mut self,
        job: &mut Job,
        parts: &mut [PartitionBatch],
        states: &mut [PartitionState],
    ) -> Attempt<()> {
        let (context, began) = (&*self.context, Instant::now());
        for &(view, waiting) in &job.far_behind {
            let loads = parts[0].checkpoint.loads.len();
            bulk_load::begin_if_cheaper(self.session.as_mut(), context, view, waiting, &mut parts[0]).await?;
            job.has_begun_load |= parts[0].checkpoint.loads.len() > loads;
        }
        let (is_alone, mut sole) = (job.tenure.is_some(), None);
        let session: &mut dyn Session = match &mut job.tenure {
            Some(tenure) => sole.insert(SoleSession::new(self.session.as_mut(), tenure)),
            None => self.session.as_mut(),
        };
        if let Some(commit) = &job.whole {
            commit.run(context, (session, &mut self.ingest), &job.views, parts).await?;
            metrics::batch("step", began.elapsed());
            return Ok(());
        }
        let stage = if !context.streams[parts[0].stream].is_source() {
            self.build.apply(session, parts, states).await?;
            "build"
        } else if is_alone {
            let mut step = Step::new(context, &job.views);
            self.ingest.apply(session, parts, Some(&mut step)).await?;
            step.committed();
            "step"
        } else {
            self.ingest.apply(session, parts, None).await?;
            "ingest"
        };
        if !parts[0].is_background || parts[0].built.is_some() {
            metrics::batch(stage, began.elapsed());
        }
        Ok(())
    }
}

pub struct Lanes {
    idle: Vec<Lane>,
    tasks: JoinSet<(Lane, Job, Attempt<()>)>,
    /// `running` has an entry for each id in `ids`, in the same order.
    ids: Vec<task::Id>,
    pub running: Vec<Running>,
    /// Counts the times that partitions were taken over. What a lane has cached from before may then be outdated.
    pub take_overs: u64,
    pulse: Pulse,
}

impl Lanes {
    pub async fn open(context: &Arc<Context>, pulse: Pulse) -> Attempt<Self> {
        let mut idle = Vec::new();
        for _ in 0..context.deps.tuning.lanes {
            let (ingest, build) = (Ingest::new(context.clone()), Build::new(context.clone()));
            let session = context.deps.store.session().await?;
            idle.push(Lane { context: context.clone(), session, ingest, build, take_overs: 0 });
        }
        Ok(Self { idle, tasks: JoinSet::new(), ids: Vec::new(), running: Vec::new(), take_overs: 0, pulse })
    }

    /// The ids of the sessions that are not in use.
    pub fn session_ids(&self) -> impl Iterator<Item = u8> {
        self.idle.iter().flat_map(|lane| lane.session.id())
    }

    pub fn has_job_alone(&self) -> bool {
        self.running.iter().any(|job| job.is_alone)
    }

    /// The scheduler must have seen that a lane is free.
    pub fn start(&mut self, offer: Offer, mut job: Job) {
        let mut lane = self.idle.pop().expect("no more jobs are chosen than there are lanes");
        if std::mem::replace(&mut lane.take_overs, self.take_overs) != self.take_overs {
            lane.ingest.forget_catalogues();
            lane.build = Build::new(lane.context.clone());
        }
        self.running.push(Running { offer, is_alone: job.tenure.is_some(), began: Instant::now() });
        let run = async move {
            let outcome = lane.run(&mut job).await;
            (lane, job, outcome)
        };
        self.ids.push(self.tasks.spawn(self.pulse.clone().watch(run)).id());
    }

    /// Waits for a job to end. `None` if none is running. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<Attempt<Done>> {
        Some(self.tasks.join_next_with_id().await?.map_err(|panic| INTERNAL.error(panic).into()).map(|ended| {
            let (id, (lane, job, outcome)) = ended;
            let place = self.ids.iter().position(|own| *own == id).expect("each task has an id");
            self.ids.remove(place);
            self.idle.push(lane);
            Done { job, running: self.running.remove(place), outcome }
        }))
    }

    /// Lets the running jobs end on their own, as a former owner's would. Taking their partitions over fences them.
    pub fn abandon(mut self) {
        self.tasks.detach_all();
    }
}
