//! A simulated operator, who follows the runbook to fix halts, pauses and incomplete projections. It runs the real
//! commands one at a time, each in a process that gets faults like any other.

use std::time::Duration;

use itertools::Itertools;
use tokio::time::Instant;

use super::connector::Poison;
use super::dice::one_in;
use super::whole::STREAM;
use super::world::{NAME, State, Symptom, World};
use crate::base::clock;
use crate::base::error::{
    Attempt, Fault, OUT_OF_ORDER, RECORDS_LOST, TOPIC_RECREATED, TRANSACTION_INCOMPLETE, VALUE_UNAVAILABLE,
};
use crate::engine::operations::prune::{Prune, prune};
use crate::engine::operations::release::{Release, release};
use crate::engine::operations::reload::reload;
use crate::engine::operations::reset::{Reset, Target, reset};
use crate::engine::operations::{rebuild, replace_value, set_paused};
use crate::kafka::{Commit, Partition};
use crate::projection::stage::{Context, Feeds};
use crate::store::formats::audit::AuditAction;
use crate::store::formats::basis::{self, Basis};
use crate::store::formats::checkpoint::{Checkpoint, Halt};
use crate::store::formats::evidence::{After, Doubt};
use crate::store::formats::marker::{self, Marker};
use crate::store::formats::registration::{PIPELINES, Registration};

/// How long the operator waits to see what a snapshot does.
const SNAPSHOT_WAIT: Duration = Duration::from_secs(3);
/// How long a record waits for a silent connector before the operator steps in, in milliseconds.
const SILENCE_MS: i64 = 20_000;

#[derive(Debug, Clone)]
pub enum Command {
    Pause(bool),
    Rebuild,
    Reload,
    Prune,
    Release,
    Reset(Option<i32>, Target),
    Replace(i32, Vec<u8>),
}

impl State {
    pub fn is_operating(&self) -> bool {
        self.processes.iter().any(|process| process.alive && process.pipeline.is_none())
    }

    /// Whether a source partition's group offset was last committed by Kafka's tool, not by the service.
    pub fn has_external_offset(&self) -> bool {
        let broker = self.broker.0.lock();
        let mut sources = broker.segments.iter().filter(|(partition, _)| partition.topic.starts_with("source."));
        sources.any(|(_, segment)| segment.commit.is_some_and(|commit| !commit.ours))
    }

    /// Sets an offset as `kafka-consumer-groups` does. That needs an empty group, so every process is killed first.
    pub fn set_group_offset(&mut self, partition: &Partition, offset: i64) {
        self.note(format_args!("the group is set to {offset} in {partition:?}"));
        for process in &mut self.processes {
            (process.alive, process.member) = (false, None);
        }
        self.store.step_down();
        if let Some(segment) = self.broker.0.lock().segments.get_mut(partition) {
            segment.commit = Some(Commit { offset, ours: false });
        }
    }

    /// Picks a halt, pause or incomplete projection. Returns the stream and the command for it, if a command is needed.
    fn next_command(&mut self) -> Option<(String, Command)> {
        let (pipeline, registration) = (self.pipeline(), self.document::<Registration>(PIPELINES, NAME));
        let outgoing = registration.filter(|it| it.is_of(&pipeline.spec)).map(|it| it.outgoing().unwrap());
        let pipeline = pipeline.with_outgoing(outgoing.unwrap_or_default()).unwrap();
        let mut stopped = self.checkpoints();
        stopped.retain(|at| {
            self.table_of(&at.stream).is_some()
                || pipeline.views.iter().any(|view| view.name == at.stream)
                || at.stream == STREAM && !pipeline.spec.sources.is_empty()
        });
        let candidates = stopped.iter().filter(|at| at.paused || at.halt.is_some()).collect_vec();
        let Some(at) = fastrand::choice(candidates).cloned() else {
            return self.repair_incomplete(&stopped);
        };
        match at.halt.as_ref().filter(|_| !at.paused).map(|halt| halt.error()) {
            Some(halt) if halt.is(RECORDS_LOST) => {
                return Some((at.stream, Command::Reset(Some(at.partition), Target::Earliest)));
            }
            Some(halt) if halt.is(TRANSACTION_INCOMPLETE) => {
                let is_lost = self.may_need_release() && self.connector.is_done(&self.source);
                return is_lost.then_some((at.stream, Command::Release));
            }
            Some(halt) if halt.is(TOPIC_RECREATED) => return Some((at.stream, Command::Reset(None, Target::Earliest))),
            // A snapshot ends this halt only if it has a row in the halted partition. If the halt persists, skip.
            Some(halt)
                if halt.is(VALUE_UNAVAILABLE)
                    && self.snapshot_requested_at.is_some_and(|at| at.elapsed() > SNAPSHOT_WAIT)
                    && one_in(4) =>
            {
                self.skipped.insert(at.stream.clone());
                self.extend_faults(Instant::now());
                return Some((at.stream, Command::Reset(Some(at.partition), Target::Offset(at.position + 1))));
            }
            Some(halt) if halt.is(VALUE_UNAVAILABLE) => return self.request_snapshot(&at.stream),
            _ => {}
        }
        let Some(offset) = at.halt.as_ref().and_then(|halt| halt.offset).filter(|_| !at.paused) else {
            return Some((at.stream, Command::Pause(false)));
        };
        let place = (self.table_of(&at.stream)?, at.partition, offset);
        let is_replaced = self.audited(place.0, (at.partition, offset), AuditAction::Replace).contains(&at.epoch);
        let command = match self.connector.sent.get(&place)?.poison.clone()? {
            // Replacing again could hit the next bad record instead.
            Poison::Garbled(_) if is_replaced => return None,
            Poison::Garbled(value) => Command::Replace(at.partition, value),
            Poison::Junk if one_in(3) => {
                self.set_group_offset(&self.partition_of(&at), offset + 1);
                return None;
            }
            Poison::Junk => Command::Reset(Some(at.partition), Target::Offset(offset + 1)),
        };
        Some((at.stream, command))
    }

    /// Repairs an incomplete projection as the runbook says: with `prune`, or with a snapshot under a correct clock.
    fn repair_incomplete(&mut self, checkpoints: &[Checkpoint]) -> Option<(String, Command)> {
        let bases: Vec<Basis> = self.documents(basis::COLLECTION);
        let is_left_out =
            |basis: &&Basis| basis.census.as_ref().is_some_and(|census| census.left_out > 0 && !census.is_outdated);
        if let Some(basis) = bases.iter().find(is_left_out).filter(|_| !one_in(8)) {
            return Some((basis.collection.clone(), Command::Prune));
        }
        // Another snapshot is also needed if the last one's final record was lost or is in a table that is not read:
        // that snapshot then never ends, or does not prove the projection complete.
        let markers: Vec<Marker> = self.documents(marker::VIEWS);
        let is_named = |at: &&Checkpoint| {
            let is_open = |marker: &Marker| {
                marker.reason.as_ref().is_some_and(|reason| reason.contains(&format!("source.{} has begun", at.stream)))
            };
            self.is_lossy && markers.iter().any(is_open)
                || bases.iter().filter(is_left_out).any(|basis| basis.collection == at.stream)
        };
        let needs_snapshot =
            |at: &&Checkpoint| !at.evidence.doubts.is_empty() || is_named(at) || self.skipped.contains(&at.stream);
        let at = fastrand::choice(checkpoints.iter().filter(needs_snapshot).collect_vec())?;
        // Otherwise the snapshot's rows lose on their timestamps too, or seem older than a tombstone, which has no position.
        let goes_by_time = |doubt: &Doubt| {
            doubt.code == OUT_OF_ORDER.id || matches!(doubt.after, After::Record(at) if at.source.is_blank())
        };
        if at.evidence.doubts.iter().any(goes_by_time) {
            self.connector.skew = 0;
        }
        self.request_snapshot(&at.stream)
    }

    /// A key update whose old values are gone looks like one that a connector crash has cut in half, so it waits while
    /// its topic is silent. As the runbook says, the table's next change turns that wait into a halt. This makes such a
    /// change, but only where the halt would be no failure.
    pub fn end_silence(&mut self) {
        let silent_since = clock::exact().timestamp_millis() - SILENCE_MS;
        let is_silent =
            |table: &usize| self.connector.sent.iter().all(|((of, ..), sent)| of != table || sent.at <= silent_since);
        let waiting_table = |at: &Checkpoint| {
            let table = self.table_of(&at.stream).filter(|_| at.halt.is_none() && !at.paused).filter(is_silent)?;
            let unread = self.connector.sent.range((table, at.partition, at.position)..(table, at.partition, i64::MAX));
            let mut headers = unread.flat_map(|(_, sent)| &sent.event.message.headers);
            let may_halt = self.is_lossy || self.is_known_limit(table, VALUE_UNAVAILABLE.id);
            (may_halt && headers.any(|(name, _)| name == "__debezium.oldkey")).then_some(table)
        };
        for table in self.checkpoints().iter().filter_map(waiting_table).unique().collect_vec() {
            self.note(format_args!("t{table} is changed, to end a wait for the connector"));
            match self.source.tables[table].rows.first().cloned() {
                Some(row) => self.source.update(table, row, false),
                None => self.source.fill(table),
            }
        }
    }

    /// Requests a blocking snapshot of one table, unless a snapshot was requested recently. Always returns `None`.
    fn request_snapshot(&mut self, stream: &str) -> Option<(String, Command)> {
        if self.snapshot_requested_at.is_none_or(|at| at.elapsed() > SNAPSHOT_WAIT + Duration::from_secs(2)) {
            let table = self.table_of(stream)?;
            self.note(format_args!("a snapshot of {stream} is asked for"));
            self.source.fill(table);
            self.source.snapshot(&[table]);
            self.snapshot_requested_at = Some(Instant::now());
            self.skipped.remove(stream);
        }
        None
    }
}

impl World {
    pub fn run_command(&self, stream: String, command: Command) {
        let (handle, pipeline) = (self.process(None), self.state().pipeline());
        self.state().note(format_args!("p{} runs {command:?} on {stream}", handle.id));
        tokio::spawn(async move {
            let outcome: Attempt<()> = async {
                let context = Context::attach(handle.deps(), pipeline).await?;
                let Some(stream) = context.streams.iter().find(|known| known.name == stream) else { return Ok(()) };
                match command {
                    Command::Pause(paused) => set_paused(&context, stream, paused).await.map(drop),
                    Command::Reload => reload(&context, stream, false, true).await.map(drop),
                    Command::Prune => {
                        prune(&context, stream, Prune { execute: true, ..Prune::default() }).await.map(drop)
                    }
                    Command::Release => {
                        release(&context, stream, Release { all: one_in(2), execute: true }).await.map(drop)
                    }
                    Command::Rebuild => match stream.feeds {
                        Feeds::View { index, .. } => rebuild(&context, index).await,
                        _ => Ok(()),
                    },
                    Command::Reset(partition, target) => {
                        reset(&context, stream, Reset { partition, target, execute: true }).await.map(drop)
                    }
                    Command::Replace(partition, value) => {
                        let replaced = replace_value(&context, stream, Some(partition), &value).await.map(drop);
                        let is_lossy = handle.world.state().is_lossy;
                        let Feeds::Projection(table) = stream.feeds else { return replaced };
                        let may_overtake = handle.world.state().may_overtake_values(table);
                        match replaced {
                            // The record's unchanged values are lost, so skip it. Only a snapshot can repair the row.
                            Err(Fault::Failed(error)) if error.is(VALUE_UNAVAILABLE) && is_lossy => {
                                handle.world.state().skipped.insert(stream.name.clone());
                                let skip =
                                    Reset { partition: Some(partition), target: Target::Shift(1), execute: true };
                                reset(&context, stream, skip).await.map(drop)
                            }
                            Err(Fault::Failed(error)) if error.is(VALUE_UNAVAILABLE) && may_overtake => {
                                let what = format!("a valid replacement in {} is refused: {error}", stream.name);
                                handle.world.state().fail(Symptom::KnownLimit, what);
                                Ok(())
                            }
                            replaced => replaced,
                        }
                    }
                }
            }
            .await;
            let mut state = handle.world.state();
            state.note(format_args!("p{} ends with {outcome:?}", handle.id));
            state.processes[handle.id].alive = false;
        });
    }

    /// Deals with one halt, pause or incomplete projection, if the operator is free.
    pub fn run_operator(&self) {
        let next_command = {
            let mut state = self.state();
            // The operator waits until the service has seen an offset set by Kafka's tool, with some exceptions. The
            // service may never see the offset while a topic has lost records or was recreated.
            let is_unreadable = |halt: &Halt| [RECORDS_LOST.id, TOPIC_RECREATED.id].contains(&halt.code.as_str());
            let is_lost = state.checkpoints().iter().flat_map(|at| &at.halt).any(is_unreadable);
            // Nor does the service see the offset while the topic is paused.
            let checkpoints = state.checkpoints();
            let is_paused = checkpoints.iter().any(|at| at.paused) && checkpoints.iter().all(|at| at.halt.is_none());
            // In crash mode, the service may see the offset and exit at another bad record before its own commit.
            let has_crashed = !state.tuning.pause_on_error
                && checkpoints.iter().any(|at| at.halt.is_some())
                && state.faults_until.elapsed().as_millis() as i64 > SILENCE_MS;
            let is_ready =
                !state.is_operating() && (is_lost || is_paused || has_crashed || !state.has_external_offset());
            is_ready.then(|| state.next_command()).flatten()
        };
        if let Some((stream, command)) = next_command {
            self.run_command(stream, command);
        }
    }
}
