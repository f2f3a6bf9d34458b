//! Rehearses the new and changed projections: copies their rows, and runs the service's worker, monitor and
//! housekeeping on the copy until the loads, reloads and counts have ended. The monitor's last finding says whether the
//! topics sufficed.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bson::RawDocument;
use itertools::Itertools;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::report::{Change, RecordFailure, Rows};
use super::{BY_ROW, Rehearsal, within_limits};
use crate::base::error::{Attempt, Error, PLAN_STALLED, RELOADING, SNAPSHOT_OPEN};
use crate::base::pulse::Pulse;
use crate::engine::housekeeping::Housekeeping;
use crate::engine::monitor::Monitor;
use crate::engine::monitor::sample::Sample;
use crate::engine::operations::reset::{Reset, Target, reset};
use crate::engine::worker::Worker;
use crate::engine::worker::start_offset::is_about_topic;
use crate::kafka::{Group, Partition};
use crate::pipeline::Pipeline;
use crate::pipeline::paths::STATE;
use crate::pipeline::spec::Spec;
use crate::projection::columns::{self, Catalogues};
use crate::projection::stage::{Context, Stream};
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::{indexes, row, scope_of};
use crate::store::overlay::Pager;
use crate::store::{self, Fields, Store};

const TICK: Duration = Duration::from_millis(100);
const STALLED_AFTER: Duration = Duration::from_secs(60);
/// A snapshot without an end marker can end by the passing of time, or with the connector's next heartbeat.
const SNAPSHOT_PATIENCE: Duration = Duration::from_secs(15);
/// A projection is given up after this many failing records.
const MAX_FAILURES: usize = 10;

/// A consumer group whose only member owns these partitions, and commits nothing.
#[derive(Default)]
struct Owned(Mutex<BTreeSet<Partition>>);

#[async_trait]
impl Group for Owned {
    fn owned(&self) -> BTreeSet<Partition> {
        self.0.lock().clone()
    }

    fn commit(&self, _: &Partition, _: i64) {}

    async fn flush(&self) {}
}

/// One projection's rehearsal.
#[derive(Default)]
struct Run {
    rows_before: usize,
    /// Each partition's end when it was first seen, which was after the rows were copied.
    ends: BTreeMap<i32, i64>,
    failures: Vec<RecordFailure>,
    /// Set once a failure cannot be passed, or there have been too many.
    is_stopped: bool,
}

impl Run {
    /// How many of the offsets up to `ends` have been read, and how many there are.
    fn progress(&mut self, sample: &Sample, stream: &Stream) -> (i64, i64) {
        let (mut done, mut total) = (0, 0);
        for (partition, bounds) in sample.kafka.iter().flat_map(|kafka| kafka.bounds_of(stream)) {
            let (start, end) = (bounds.start, bounds.start.max(*self.ends.entry(partition).or_insert(bounds.end)));
            done += sample.checkpoint(stream, partition).map_or(0, |at| at.position.clamp(start, end) - start);
            total += end - start;
        }
        (done, total)
    }

    /// Whether the worker and the monitor have no more to do, as things are.
    fn has_ended(&self, sample: &Sample, index: usize, stream: &Stream) -> bool {
        let is_read = |(partition, end): (&i32, &i64)| {
            sample.checkpoint(stream, *partition).is_some_and(|at| at.position >= *end)
        };
        let is_settled = sample.findings[index].step.is_none()
            && !sample.problem(index).is_some_and(|problem| problem.is(RELOADING))
            && !sample.stored.has_uncounted_skips(stream)
            && sample.stored.of(stream).iter().all(|at| !at.has_background());
        let has_all_topics = sample.kafka.as_ref().is_some_and(|kafka| kafka.new_topics_of(stream).is_empty());
        self.is_stopped || has_all_topics && self.ends.iter().all(is_read) && (is_settled || !self.failures.is_empty())
    }

    /// Notes a halt. To find the next one, it then skips the record in the copy, as an operator could.
    async fn note_halt(&mut self, context: &Context, stream: &Stream, checkpoints: &[Checkpoint]) -> Attempt<()> {
        let halted = checkpoints.iter().find_map(|at| Some((at.partition, at.halt.as_ref()?)));
        let Some((partition, halt)) = halted.filter(|_| !self.is_stopped) else { return Ok(()) };
        let Partition { topic, number } = stream.in_kafka(partition);
        let (offset, problem) = (halt.offset.filter(|_| !is_about_topic(halt)), (&halt.error()).into());
        self.failures.push(RecordFailure { topic: Some(topic.clone()), partition: Some(number), offset, problem });
        let Some(offset) = offset.filter(|_| self.failures.len() < MAX_FAILURES) else {
            self.is_stopped = true;
            return Ok(());
        };
        let request = Reset { partition: Some(number), target: Target::Offset(offset + 1), execute: true };
        reset(context, &Stream { named: Some(topic), ..stream.clone() }, request).await.map(drop)
    }
}

/// Runs the worker until it fails. The service would wait out an outage, but a command reports it.
async fn work(mut worker: Worker) -> Attempt<Infallible> {
    loop {
        match worker.turn().await {
            Err(fault) if fault.is_retryable() => tokio::time::sleep(TICK).await,
            turned => turned?.map_or(Ok(()), Err)?,
        }
    }
}

impl Rehearsal<'_> {
    pub(super) async fn run_projections(&mut self) -> Attempt<()> {
        let mut runs = BTreeMap::new();
        for index in self.chosen.range(..self.context.triggers_of(0)).copied().collect_vec() {
            if self.options.is_outline {
                self.leave_unknown(index, "--outline reads no records");
                continue;
            }
            match within_limits(self.prepare(index).await)? {
                Ok(run) => drop(runs.insert(index, run)),
                Err(limit) => self.give_up(index, limit),
            }
        }
        if runs.is_empty() {
            return Ok(());
        }
        let outcome = within_limits(self.rehearse(&mut runs).await)?;
        for (index, run) in runs {
            self.conclude(index, run, outcome.as_ref()).await?;
        }
        for collection in BY_ROW {
            self.overlay.discard(collection).await?;
        }
        Ok(())
    }

    /// Copies a projection's rows, and lets its checkpoints in the copy run.
    async fn prepare(&mut self, index: usize) -> Attempt<Run> {
        let (name, mut session) = (&self.context.streams[index].name, self.overlay.open().await?);
        self.take_over(session.real().await?, name).await?;
        let wanted = indexes::wanted(&self.context.pipeline).remove(name).unwrap_or_default();
        self.overlay.create_indexes(name, &wanted).await?;

        let mut checkpoints = checkpoint::load(&mut session, self.context.name(), &[name]).await?;
        if checkpoints.iter().any(|at| at.paused) {
            let because = "it is paused, so all this waits until it is resumed".to_owned();
            self.report.projections[index].because.push(because);
        }
        for checkpoint in &mut checkpoints {
            (checkpoint.paused, checkpoint.halt) = (false, None);
            checkpoint.drop_pending();
        }
        checkpoint::save(&mut session, &mut checkpoints).await?;
        Ok(Run { rows_before: self.live_rows(index).await?, ..Run::default() })
    }

    async fn live_rows(&self, index: usize) -> Attempt<usize> {
        let (mut session, mut pager, mut count) = (self.overlay.open().await?, Pager::default(), 0);
        let (name, state) = (&self.context.streams[index].name, Fields::Only(vec![STATE.to_owned()]));
        while let Some(page) = pager.next(&mut session, name, state.clone()).await? {
            count += page.iter().filter_map(|document| row::columns(document)).count();
        }
        Ok(count)
    }

    /// Returns the monitor's last sample.
    async fn rehearse(&self, runs: &mut BTreeMap<usize, Run>) -> Attempt<Sample> {
        let names = runs.keys().map(|&index| self.context.streams[index].name.as_str()).collect_vec();
        let is_needed =
            |document: &RawDocument| scope_of(store::id(document)).is_none_or(|(of, _)| names.contains(&of));
        let mut session = self.overlay.open().await?;
        for collection in BY_ROW.into_iter().filter(|collection| !self.overlay.is_taken(collection)) {
            self.overlay.copy(session.real().await?, collection, Some(&is_needed), &|_, _| {}).await?;
        }

        // Without views, ingest walks to no roots. The views are built whole afterwards.
        let spec = Spec { views: Vec::new(), ..self.context.pipeline.spec.clone() };
        let pipeline = Arc::new(Pipeline::plan(self.context.name().to_owned(), spec)?);
        let (context, group) =
            (Arc::new(Context::attach(self.deps.clone(), pipeline).await?), Arc::new(Owned::default()));
        tokio::select! {
            failed = work(Worker::new(context.clone(), group.clone(), Pulse::default())) => match failed? {},
            // It counts skipped records, without which a snapshot is never compared with the rows.
            Err(error) = Housekeeping::new(context.clone()).run(CancellationToken::new()) => Err(error.into()),
            sample = self.watch(&context, &group, runs) => sample,
        }
    }

    async fn watch(&self, context: &Arc<Context>, group: &Owned, runs: &mut BTreeMap<usize, Run>) -> Attempt<Sample> {
        let names = runs.keys().map(|&index| &context.streams[index].name).join(", ");
        let (mut monitor, stage) = (Monitor::new(context.clone()), format!("reading the topics of {names}"));
        let (mut moved_at, mut last_state, mut ended_at) = (Instant::now(), Vec::new(), None);
        loop {
            monitor.tick().await?;
            monitor.outages().next().cloned().map_or(Ok(()), Err)?;
            self.overlay.check_room(&stage, 0)?;
            let (sample, mut state, mut owned) = (monitor.sample(), Vec::new(), BTreeSet::new());
            let (mut done, mut total, mut has_ended) = (0, 0, !sample.findings.is_empty());
            for (&index, run) in runs.iter_mut() {
                let (stream, checkpoints) = (&context.streams[index], sample.stored.of(&context.streams[index]));
                let (read, all) = run.progress(sample, stream);
                (done, total) = (done + read, total + all);
                run.note_halt(context, stream, checkpoints).await?;
                has_ended = has_ended && run.has_ended(sample, index, stream);
                state.extend(checkpoints.iter().map(|at| (at.position, at.sweep.clone())));
                let partitions = run.ends.keys().filter(|_| !run.is_stopped);
                owned.extend(partitions.map(|&partition| stream.in_kafka(partition)));
            }
            *group.0.lock() = owned;
            (self.options.progress)(&stage, done, total);

            let is_open = |(index, run): (&usize, &Run)| {
                run.failures.is_empty() && sample.problem(*index).is_some_and(|problem| problem.is(SNAPSHOT_OPEN))
            };
            let has_waited = has_ended && ended_at.get_or_insert_with(Instant::now).elapsed() > SNAPSHOT_PATIENCE;
            if has_waited || has_ended && !runs.iter().any(is_open) {
                return Ok(sample.clone());
            }
            if std::mem::replace(&mut last_state, state) != last_state {
                moved_at = Instant::now();
            } else if moved_at.elapsed() > STALLED_AFTER {
                return Err(PLAN_STALLED
                    .error(format_args!("{stage} has stopped at {done} of {total} offsets"))
                    .into());
            }
            tokio::time::sleep(TICK).await;
        }
    }

    async fn conclude(&mut self, index: usize, run: Run, outcome: Result<&Sample, &Error>) -> Attempt<()> {
        let (stream, has_failed) = (self.context.streams[index].clone(), !run.failures.is_empty());
        self.report.projections[index].failures = run.failures;
        let sample = match outcome {
            Err(limit) => {
                self.give_up(index, limit.clone());
                return self.overlay.discard(&stream.name).await;
            }
            Ok(_) if has_failed => {
                let rest = if run.is_stopped { ", and the records after the last failure were not read" } else { "" };
                self.leave_unknown(index, format_args!("its topic would halt{rest}"));
                return Ok(());
            }
            Ok(sample) => sample,
        };
        self.report.projections[index].incomplete = sample.problem(index).map(Into::into);
        let is_wanted = sample.stored.bases.get(&stream.name).is_some_and(|basis| basis.wanted.is_some());
        if is_wanted || sample.stored.of(&stream).iter().any(|at| at.reload.is_some()) {
            self.leave_unknown(index, "its reload would not end");
        } else {
            self.report.projections[index].rows =
                Some(Rows { now: run.rows_before, after: self.live_rows(index).await? });
        }
        Ok(())
    }

    /// Checks the changed projections' settings against their columns.
    pub(super) fn check_projections(&mut self, catalogues: &Catalogues) {
        for (&index, catalogue) in catalogues {
            let (plan, projection) = (&mut self.report.projections[index], &self.context.pipeline.projections()[index]);
            if let Err(error) = columns::first_error(columns::of_projection(projection, catalogue))
                && plan.action != Change::Unchanged
                && plan.failures.is_empty()
            {
                plan.failures.push(RecordFailure {
                    topic: None,
                    partition: None,
                    offset: None,
                    problem: (&error).into(),
                });
            }
        }
    }

    /// A changed view is built from an unchanged projection's rows as they are. Says so if those are not all there is.
    pub(super) fn note_doubtful_inputs(&mut self) {
        let (context, sample, first_view) = (&self.context, &self.sample, self.context.triggers_of(0));
        let views = self.chosen.range(first_view..).map(|stream| &context.pipeline.views[stream - first_view]);
        for &index in BTreeSet::from_iter(views.flat_map(|view| &view.projections)) {
            let (stream, mut unread) = (&context.streams[index], Run::default());
            if self.chosen.contains(&index) {
                continue;
            }
            let ((done, total), checkpoints) = (unread.progress(sample, stream), sample.stored.of(stream));
            let is_standing = checkpoints.is_empty()
                || checkpoints.iter().any(|at| at.is_stopped() || at.is_on_first_load())
                || sample.stored.seconds_without_replica().is_some();
            if total - done >= if is_standing { 1 } else { context.deps.tuning.backlog_threshold } {
                let reason = format!("the service has yet to apply them, and the lag is {}", total - done);
                self.report.skip(format_args!("the latest records of {}", stream.name), reason);
            }
            let place = format!("the plan uses the rows of {} as they are, although", stream.name);
            self.report.warnings.extend(sample.problem(index).map(|problem| (&problem.clone().within(place)).into()));
        }
    }
}
