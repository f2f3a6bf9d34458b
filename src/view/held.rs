//! `onError: holdDocument`: a root that cannot be built is stored as *held*, so that its trigger can be passed.
//!
//! Batches leave a held root out, or it would fail them again. It is retried alone, as background work: at once when
//! something triggers it, and otherwise with backoff. Only such a retry releases it.

use std::collections::BTreeMap;
use std::time::Duration;

use bson::DateTime;
use tokio::time::Instant;

use super::documents::Roots;
use crate::base::error::{
    Attempt, DOCUMENT_NOT_UNIQUE, DOCUMENT_TOO_LARGE, DOCUMENTS_HELD, EVENT_TOO_LARGE, EXPRESSION_FAILED, Error, Fault,
    TOO_MANY_HELD, WRITE_REFUSED,
};
use crate::base::value::Key;
use crate::base::{clock, telemetry};
use crate::projection::stage::{Context, PartitionBatch};
use crate::store::Session;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::held::{self, Held};

/// Whether the error is one document's. Others, such as a join of text to a number, would fail every document.
pub fn is_about_one_document(error: &Error) -> bool {
    [EXPRESSION_FAILED, DOCUMENT_TOO_LARGE, DOCUMENT_NOT_UNIQUE, WRITE_REFUSED, EVENT_TOO_LARGE].contains(&error.code)
}

struct Retry {
    since: DateTime,
    due: Instant,
    /// The last delay. `None` until this owner of the partition has tried the root.
    backoff: Option<Duration>,
}

/// What a transaction does to one root's hold.
pub enum Change {
    Hold(Key, Error),
    Release(Key),
}

/// A trigger partition's held roots. Only the partition's owner changes them, so it reads them once.
#[derive(Default)]
pub struct HeldRoots {
    roots: BTreeMap<Key, Retry>,
}

impl HeldRoots {
    pub async fn load(&mut self, session: &mut dyn Session, checkpoint: &Checkpoint) -> Attempt<()> {
        if self.is_loaded(checkpoint) {
            return Ok(());
        }
        let stored = held::load(session, &checkpoint.pipeline, &[&checkpoint.stream]).await?;
        let own = stored.iter().filter(|held| held.partition == checkpoint.partition);
        let retry = |held: &Held| Some((held.root()?, Retry { since: held.since, due: Instant::now(), backoff: None }));
        self.roots = own.filter_map(retry).collect();
        Ok(())
    }

    fn is_loaded(&self, checkpoint: &Checkpoint) -> bool {
        self.roots.len() == checkpoint.held as usize
    }

    /// Whether the count in the checkpoint is more than the stored roots, as when somebody has deleted them.
    pub fn are_lost(&self, checkpoint: &Checkpoint) -> bool {
        !self.is_loaded(checkpoint)
    }

    pub fn count(&self) -> u32 {
        self.roots.len() as u32
    }

    pub fn is_due(&self, checkpoint: &Checkpoint) -> bool {
        !self.is_loaded(checkpoint) || self.longest_due().is_some()
    }

    fn longest_due(&self) -> Option<&Key> {
        let (root, retry) = self.roots.iter().min_by_key(|(_, retry)| retry.due)?;
        (retry.due <= Instant::now()).then_some(root)
    }

    fn has_untried(&self) -> bool {
        self.roots.values().any(|retry| retry.backoff.is_none())
    }

    /// The root to retry in place of a page of other background work. A page that is being halved goes first.
    pub fn next_retry(&self, part: &PartitionBatch) -> Option<Key> {
        let is_halving = part.is_retry && part.checkpoint.has_pages() && !self.has_untried();
        self.longest_due().filter(|_| part.is_background && !is_halving).cloned()
    }

    /// Takes the held roots out of a batch, and has them retried next.
    pub fn defer(&mut self, roots: &mut Roots) {
        let now = Instant::now();
        roots.retain(|root, _| self.roots.get_mut(root).map(|retry| retry.due = retry.due.min(now)).is_none());
    }

    /// Stores a change, and counts it in the checkpoint. Fails if the partition may hold no more.
    pub async fn write(
        &self,
        session: &mut dyn Session,
        context: &Context,
        change: &Change,
        checkpoint: &mut Checkpoint,
    ) -> Attempt<()> {
        let (root, error) = match change {
            Change::Hold(root, error) => (root, error),
            Change::Release(root) => {
                checkpoint.held -= 1;
                return held::release(session, &checkpoint.stream, root).await;
            }
        };
        let since = self.roots.get(root).map(|retry| retry.since);
        if since.is_none() && checkpoint.held >= context.deps.tuning.max_held {
            // After a halt, the held roots are tried first: a mend at the source may have made room.
            let place = format!("{} documents are held already, and {}", checkpoint.held, error.code.id);
            let error = Error { code: TOO_MANY_HELD, ..error.clone().within(place) };
            return Err(if self.has_untried() { Fault::RetryLater } else { error.into() });
        }
        checkpoint.held += u32::from(since.is_none());
        Held::new(checkpoint, root, error, since.unwrap_or_else(clock::now)).save(session).await
    }

    pub fn committed(&mut self, context: &Context, change: Change) {
        let (root, error) = match change {
            Change::Hold(root, error) => (root, error),
            Change::Release(root) => {
                self.roots.remove(&root);
                return;
            }
        };
        let retry = self.roots.entry(root).or_insert_with(|| {
            let code = error.code.id;
            telemetry::report(&Error { code: DOCUMENTS_HELD, ..error.within(code) }, None);
            Retry { since: clock::now(), due: Instant::now(), backoff: None }
        });
        retry.due = Instant::now() + context.deps.tuning.next_backoff(&mut retry.backoff);
    }
}
