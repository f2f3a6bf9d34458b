//! The ingest stage: source records become projection rows, and triggers for the views that show them.
//!
//! Rows, checkpoints and the pending join keys are written in one transaction. The triggers follow, and until they are
//! acknowledged the keys stay in the checkpoint, for the next owner to finish.

mod ahead;
mod fold;
mod repartition;
mod rows;
mod truncate;
pub mod walk;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;

use crate::decode::{Decoder, Event};
use crate::deployment::Deployment;
use crate::error::{Attempt, Fault, ROW_TOO_LARGE, TRUNCATE};
use crate::log::Record;
use crate::pipeline::View;
use crate::pipeline::spec::OnTruncate;
use crate::rules::Rule;
use crate::state::checkpoint::{self, Checkpoint};
use crate::state::pending::Pending;
use crate::state::row::Version;
use crate::store::{Session, finish};
use crate::telemetry::metrics;
use crate::worker::{Part, Stage};
use fold::{Item, Origin};
use repartition::Backlog;
use rows::{Changes, Findings};

pub struct Ingest {
    deployment: Arc<Deployment>,
    decoder: Decoder,
    /// By stream.
    backlogs: BTreeMap<usize, Backlog>,
}

fn version(epoch: i32, partition: i32, record: &Record, source: Option<i64>, event: Option<i64>) -> Version {
    Version { epoch, partition, offset: record.offset, time: record.time, source, event }
}

/// A batch, decoded. A source stream has the same index as its projection.
#[derive(Default)]
struct Decoded {
    changes: BTreeMap<usize, Changes>,
    not_rows: BTreeMap<(usize, &'static str), usize>,
    truncate: Option<Version>,
}

impl Ingest {
    pub fn new(deployment: Arc<Deployment>) -> Self {
        Self { decoder: deployment.site.decoder.clone(), deployment, backlogs: BTreeMap::new() }
    }

    async fn decode(&mut self, parts: &[Part]) -> Attempt<Decoded> {
        let mut decoded = Decoded::default();
        for (place, part) in parts.iter().enumerate() {
            let projection = &self.deployment.pipeline.projections()[part.stream];
            let changes = decoded.changes.entry(part.stream).or_default();
            changes.truncated = changes.truncated.or(part.checkpoint.truncated);
            for record in &part.records {
                let version =
                    |source, event| version(part.checkpoint.epoch, part.checkpoint.partition, record, source, event);
                match self.decoder.decode(projection, &record.message).await? {
                    Event::Changes(found) => changes.items.extend(found.into_iter().map(|change| Item {
                        version: version(change.source, change.event),
                        change,
                        part: place,
                        origin: Origin::Batch,
                    })),
                    Event::NotARow(reason) => *decoded.not_rows.entry((part.stream, reason)).or_default() += 1,
                    Event::Truncate { source } if projection.on_truncate == OnTruncate::Apply => {
                        decoded.truncate = Some(version(source, None))
                    }
                    Event::Truncate { .. } => {
                        return Err(TRUNCATE
                            .error(format_args!("the table behind {} was truncated", projection.name))
                            .into());
                    }
                }
            }
        }
        Ok(decoded)
    }

    /// Writes the changes and moves the parts' checkpoints in one transaction, then sends the triggers.
    async fn commit(
        &self,
        session: &mut dyn Session,
        parts: &mut [Part],
        changes: &BTreeMap<usize, Changes>,
        findings: &mut Findings,
    ) -> Attempt<()> {
        let pipeline = &self.deployment.pipeline;
        // While any of these parts is silent for a view, its backfill cannot begin before this transaction commits.
        let is_silenced = |view: &View| {
            parts.iter().any(|part| part.checkpoint.is_silent_for(&view.name) && view.sources().contains(&part.stream))
        };
        let listening: Vec<_> = (0..pipeline.views.len()).filter(|&view| !is_silenced(&pipeline.views[view])).collect();
        session.begin().await?;
        let body = async {
            for (&projection, changes) in changes {
                rows::apply(session, pipeline, projection, changes, &listening, findings).await?;
            }
            let mut checkpoints = Vec::new();
            for (place, part) in parts.iter().enumerate() {
                let (mut checkpoint, pending) = (part.checkpoint.clone(), findings.pending.entry(place).or_default());
                if !Rule::WalkAfterCommit.holds() {
                    walk::too_early(&self.deployment, session, pending).await?;
                }
                checkpoint.pending = pending.to_bytes(pipeline)?.filter(|_| Rule::PendingIsStored.holds());
                checkpoint.pending_from = checkpoint.pending.as_ref().map(|_| checkpoint.position);
                checkpoint.advance(part.next);
                checkpoints.push(checkpoint);
            }
            // Last, so that an operator's write to a checkpoint seldom has to wait for ours.
            checkpoint::save(session, &mut checkpoints).await?;
            Ok(checkpoints)
        };
        let body = body.await;
        let checkpoints = finish(session, body).await?;

        let mut pending = Pending::default();
        std::mem::take(&mut findings.pending).into_values().for_each(|each| pending.merge(each));
        // The batch is in, so it must not be tried again or halved: only a fresh start can finish it.
        walk::send_triggers(&self.deployment, &pending).await.map_err(|fault| match fault {
            Fault::Failed(error) if error.code.action != crate::error::Action::Halt => Fault::Failed(error),
            _ => Fault::Stale,
        })?;
        for (part, checkpoint) in parts.iter_mut().zip(checkpoints) {
            part.unsaved = checkpoint.pending.is_some();
            part.checkpoint = Checkpoint { pending: None, pending_from: None, ..checkpoint };
        }
        Ok(())
    }
}

#[async_trait]
impl Stage for Ingest {
    fn name(&self) -> &'static str {
        "ingest"
    }

    async fn resume(&mut self, checkpoint: &mut Checkpoint) -> Attempt<()> {
        let Some(bytes) = &checkpoint.pending else { return Ok(()) };
        walk::send_triggers(&self.deployment, &Pending::from_bytes(bytes, &self.deployment.pipeline)?).await?;
        (checkpoint.pending, checkpoint.pending_from) = (None, None);
        Ok(())
    }

    async fn apply(&mut self, session: &mut dyn Session, parts: &mut [Part]) -> Attempt<()> {
        let Decoded { mut changes, not_rows, truncate } = self.decode(parts).await?;
        let mut findings = Findings::default();
        match (Part::only(parts), truncate) {
            (Some(part), Some(at)) => return self.truncate(session, part, at).await,
            // A truncate goes alone.
            (None, Some(_)) => return Err(Fault::TooLarge),
            (_, None) => {}
        }
        for (&stream, changes) in &mut changes {
            changes.complete_until = self.is_past_backlog(session, stream).await?.then_some(i64::MAX);
        }
        match (self.commit(session, parts, &changes, &mut findings).await, Part::only(parts)) {
            (Ok(()), _) => {}
            (Err(fault), None) => return Err(fault),
            (Err(Fault::TooLarge), Some(_)) => {
                return Err(ROW_TOO_LARGE.error("the row does not fit in a transaction").into());
            }
            (Err(fault), Some(part)) => {
                let own = changes.remove(&part.stream).unwrap_or_default();
                if own.items.iter().any(|item| findings.awaited.contains(&item.change.key)) {
                    self.note_backlog(part.stream).await?;
                }
                return self.look_ahead(session, part, own, (fault, findings)).await;
            }
        }
        let stale = findings.stale.into_iter().map(|(stream, count)| ((stream, "stale"), count));
        for ((stream, reason), count) in not_rows.into_iter().chain(stale) {
            metrics::ignored(&self.deployment.streams[stream].topic, reason, count);
        }
        Ok(())
    }
}
