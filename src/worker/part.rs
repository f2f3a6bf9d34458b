//! A partition's share of a batch, and what a stage does with a batch.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use crate::error::{Attempt, Error, Fault};
use crate::log::{Partition, Record};
use crate::state::checkpoint::Checkpoint;
use crate::store::Session;

#[async_trait]
pub trait Stage: Send {
    fn name(&self) -> &'static str;

    /// Takes up a partition afresh, and drops from its checkpoint the pending keys that it has finished.
    async fn resume(&mut self, checkpoint: &mut Checkpoint) -> Attempt<()>;

    /// Names, by id, the checkpoints that the worker is still working on.
    fn retain(&mut self, _checkpoints: &BTreeSet<&str>) {}

    /// Applies the parts and moves their checkpoints, all or nothing. After a fault that calls for the batch to be
    /// tried again or halved, the parts' checkpoints are still good. A processing error is precise only for a batch of
    /// one record; the worker halves others until it is.
    async fn apply(&mut self, session: &mut dyn Session, parts: &mut [Part]) -> Attempt<()>;
}

#[derive(Debug, Clone)]
pub struct Part {
    /// An index into the deployment's streams.
    pub stream: usize,
    pub checkpoint: Checkpoint,
    /// The stored checkpoint still holds pending keys that this one has dropped.
    pub unsaved: bool,
    pub records: Vec<Record>,
    /// The position after this part.
    pub next: i64,
    /// How many ids of the partition's backfill or fan-out to go through. A part has these or records.
    pub background: usize,
    /// Set by the build stage: how many roots it built. `None` if the background work was held back.
    pub built: Option<usize>,
    pub patience: Option<Patience>,
}

impl Part {
    /// The batch's only part, if the batch cannot be split.
    pub fn only(parts: &mut [Self]) -> Option<&mut Self> {
        match parts {
            [part] if part.records.len() + part.background <= 1 => Some(part),
            _ => None,
        }
    }

    /// The offset of the first record; `None` for background work.
    pub fn offset(&self) -> Option<i64> {
        self.records.first().map(|record| record.offset)
    }
}

/// The wait of a record that fails now, but may be valid once other records have arrived.
#[derive(Debug, Clone)]
pub struct Patience {
    offset: Option<i64>,
    since: Instant,
    /// The source offsets that have yet to be reached, once they are known.
    pub awaited: Option<BTreeMap<Partition, i64>>,
}

impl Patience {
    pub fn of(part: &mut Part) -> &mut Self {
        let offset = part.offset();
        part.patience.take_if(|patience| patience.offset != offset);
        part.patience.get_or_insert_with(|| Self { offset, since: Instant::now(), awaited: None })
    }

    pub fn is_about_background(&self) -> bool {
        self.offset.is_none()
    }

    /// The error, once the record has been failing for `grace` or has halted before. The rest of a source
    /// transaction may still be on its way to Kafka until then.
    pub fn verdict(part: &mut Part, grace: Duration, error: Error) -> Fault {
        let has_halted = part.checkpoint.halt.as_ref().is_some_and(|halt| halt.offset == part.offset());
        if has_halted || Self::of(part).since.elapsed() >= grace { error.into() } else { Fault::NotYet }
    }
}
