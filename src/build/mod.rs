//! The build stage: triggers become view documents.
//!
//! A root's triggers all go to one partition, so each document has one writer, and a backlog collapses into one build
//! for each root. Rows are read and documents written in one snapshot transaction.

mod assemble;
mod backfill;
mod documents;
mod unique;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;

use crate::deployment::Deployment;
use crate::error::{Attempt, DOCUMENT_TOO_LARGE, Fault};
use crate::rules::Rule;
use crate::state::checkpoint::{self, Checkpoint};
use crate::state::trigger::{self, Trigger};
use crate::store::{Session, finish};
use crate::telemetry::metrics;
use crate::value::Key;
use crate::worker::{Part, Stage};
use documents::Roots;

pub struct Build {
    deployment: Arc<Deployment>,
}

impl Build {
    pub fn new(deployment: Arc<Deployment>) -> Self {
        Self { deployment }
    }

    fn view_of(&self, part: &Part) -> usize {
        part.stream - self.deployment.triggers_of(0)
    }

    /// The roots that the parts' triggers name, by view.
    async fn triggered(&self, parts: &[Part]) -> Attempt<BTreeMap<usize, Roots>> {
        let mut views = BTreeMap::<usize, Roots>::new();
        for part in parts {
            let view = self.view_of(part);
            let columns = self.deployment.pipeline.views[view].root().columns.len();
            let partitions = self.deployment.trigger_partitions(view).await?;
            let roots = views.entry(view).or_default();
            for record in &part.records {
                let Trigger { root, time } = Trigger::from_message(&record.message)?;
                // One that does not fit was sent for an earlier definition, which the backfill has replaced.
                let is_mine = trigger::partition(&root, partitions) == part.checkpoint.partition
                    || !Rule::TriggerPartitionsFixed.holds();
                if is_mine && root.values().count() == columns {
                    roots.entry(root).or_insert(time);
                }
            }
        }
        Ok(views)
    }

    /// One transaction. `holders` are further roots of the first part's view, from any of its partitions.
    async fn commit(&self, session: &mut dyn Session, parts: &mut [Part], holders: &BTreeSet<Key>) -> Attempt<()> {
        let (deployment, alone) = (&self.deployment, Part::only(parts).is_some());
        let mut views = self.triggered(parts).await?;
        session.begin().await?;
        let body = async {
            let mut checkpoints: Vec<Checkpoint> = parts.iter().map(|part| part.checkpoint.clone()).collect();
            for (part, checkpoint) in parts.iter().zip(&mut checkpoints) {
                let (view, roots) = (self.view_of(part), views.entry(self.view_of(part)).or_default());
                checkpoint.advance(part.next);
                if part.backfill > 0 {
                    roots.extend(backfill::next_page(session, deployment, view, checkpoint, part.backfill).await?);
                }
                for holder in holders {
                    roots.entry(holder.clone()).or_default();
                }
            }
            let mut built = Vec::new();
            for (&view, roots) in &views {
                built.push((view, documents::build(session, &deployment.pipeline, view, roots, alone).await?));
            }
            self.fence_owners(session, &parts[0], holders).await?;
            // Also when no document differs: a former owner may be about to write one from an older snapshot.
            if Rule::BuildAlwaysFences.holds()
                || parts[0].backfill > 0
                || built.iter().any(|(_, built)| !built.written.is_empty())
            {
                checkpoint::save(session, &mut checkpoints).await?;
            }
            Ok((checkpoints, built))
        };
        let body = body.await;
        let (checkpoints, built) = finish(session, body).await?;
        parts.iter_mut().zip(checkpoints).for_each(|(part, checkpoint)| part.checkpoint = checkpoint);
        for (view, built) in built {
            metrics::built(&deployment.pipeline.views[view].name, &built.written, built.largest_bytes);
        }
        Ok(())
    }
}

#[async_trait]
impl Stage for Build {
    fn name(&self) -> &'static str {
        "build"
    }

    async fn resume(&mut self, _: &Checkpoint) -> Attempt<()> {
        Ok(())
    }

    async fn apply(&mut self, session: &mut dyn Session, parts: &mut [Part]) -> Attempt<()> {
        let mut holders = BTreeSet::new();
        loop {
            match (self.commit(session, parts, &holders).await, Part::only(parts)) {
                (Err(Fault::Duplicate(duplicate)), Some(part)) => {
                    self.involve_holder(session, part, duplicate, &mut holders).await?
                }
                (Err(Fault::TooLarge), Some(part)) => {
                    let view = &part.checkpoint.stream;
                    return Err(DOCUMENT_TOO_LARGE
                        .error(format_args!("a document of {view} does not fit in a transaction"))
                        .into());
                }
                (outcome, _) => return outcome,
            }
        }
    }
}
