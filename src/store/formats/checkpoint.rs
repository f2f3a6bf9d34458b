//! One checkpoint for each partition: how far the partition is applied, and the work that its next owner must finish.
//!
//! Every write replaces the random token, provided that the token is still the one last read. So a write fences
//! everybody who read the checkpoint earlier: a former owner, or the present owner when an operator intervenes.

use std::ops::Range;

use bson::{DateTime, RawDocumentBuf};
use serde::{Deserialize, Serialize};

use super::evidence::{After, Evidence, Fingerprint};
use super::reload::Reload;
use super::snapshot::Sweep;
use super::tables::{Tables, Truncates};
use super::transactions::{Admission, Sequence};
use super::{Bytes, by_streams, is_default, new_token};
use crate::base::clock;
use crate::base::error::{
    Attempt, DELETE_FROM_OTHER_TABLE, DOCUMENT_NOT_UNIQUE, DOCUMENT_TOO_LARGE, EVENT_TOO_LARGE, EXPRESSION_FAILED,
    Error, INTERNAL, Result, TOPIC_TRIMMED,
};
use crate::base::value::Key;
use crate::store::{Fields, Query, Session, Writes, transaction};

pub const COLLECTION: &str = "_viewkeeper_checkpoints";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    #[serde(rename = "_id")]
    pub id: String,
    pub token: i64,
    pub pipeline: String,
    /// The name of the projection or view that this partition feeds.
    pub stream: String,
    pub partition: i32,
    pub generation: i64,
    pub topic_id: String,
    /// Increases when the topic has been recreated or restored.
    pub epoch: i32,
    /// Every record before this offset is applied, or was skipped by an operator. Never decreases within an epoch.
    pub offset: i64,
    /// The next record to read. Below `offset` during a replay.
    pub position: i64,
    /// The last owner's MongoDB sessions, which the next owner ends so that no open transaction blocks it.
    pub owner: Option<Bytes>,
    /// A group offset that the service did not commit, and has already handled. Cleared after its own next commit.
    pub stray: Option<i64>,
    /// Whether an operator has paused the partition.
    pub paused: bool,
    pub halt: Option<Halt>,
    /// The partition's start and end offsets when reading began in this epoch.
    pub first_seen: Range<i64>,
    /// For a source partition: the views that get no triggers for now, because a backfill will follow.
    #[serde(rename = "silences")]
    pub loads: Vec<Load>,
    /// The offset of the first record whose keys are still in `pending`.
    pub pending_from: Option<i64>,
    /// The join keys of the rows or documents that the last batch changed, as `Pending::to_bytes` writes them. They stay
    /// until their triggers are sent.
    pub pending: Option<Bytes>,
    /// The views whose pending keys may also stand for changes from other partitions, so that `pending_from` does not
    /// bound them. That is so for documents that a step has built.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pending_for: Vec<String>,
    /// For a trigger partition: the keys of fan-outs whose roots are not all built, and the offset of the first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fan_out: Option<Bytes>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub fan_out_from: Option<i64>,
    /// No record that is older than its table's truncate is applied.
    pub truncated: Truncates,
    /// The source tables that this partition's records came from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tables: Tables,
    /// For a trigger partition: the generation whose definition of the view is being built.
    pub view_since: Option<i64>,
    pub backfill: Option<Backfill>,
    /// For a trigger partition: how many of its roots are `held`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub held: u32,
    /// The furthest record that was applied.
    #[serde(default, skip_serializing_if = "is_default")]
    pub last: Option<Fingerprint>,
    /// Identifies this reading of the topic: 0 for the first, and a random number for each reload. In a trigger
    /// partition it changes with each backfill.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pass: i32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reload: Option<Reload>,
    /// Set only in a projection's first partition.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sweep: Option<Sweep>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub evidence: Evidence,
    /// Set by `erase`, so that a skip or a replacement looks for erasures before it stores a copy of its record.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_erasures: bool,
    /// Set if the source has a `transactionTopic`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub admission: Option<Admission>,
    /// Set only for a transaction topic.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sequence: Option<Box<Sequence>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Halt {
    pub code: String,
    pub message: String,
    /// The message, including the row's key. Format 1 has that text in `message`.
    #[serde(default)]
    pub detail: Option<String>,
    /// The record that cannot be applied or read. `None` when a backfill halted.
    pub offset: Option<i64>,
    pub since: DateTime,
    /// The consumer group at the time of the halt. Only an offset reset in this group can end the halt.
    pub group: String,
}

/// A bulk load: a stretch of records for which ingest sends a view no triggers, because a backfill will follow.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub view: String,
    /// The load ends with the batch that reaches this offset.
    pub until: i64,
}

/// A trigger partition's task of building all its documents again.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Backfill {
    /// When the backfill was requested or, once there is a cursor, when it began.
    pub since: DateTime,
    /// How many source records had been applied at the request. A load's progress is measured from here.
    pub baseline: i64,
    /// `None` until it begins.
    pub cursor: Option<Cursor>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// True in the second phase: every root is built, and view documents without a root are being removed.
    pub sweeping: bool,
    /// A one-value key holding the last `_id` done.
    pub after: Option<Bytes>,
    /// How many ids are done, and about how many roots there are.
    pub done: i64,
    pub total: i64,
    /// If set, the documents are only patched for these changed lookup rows, given as `Pending::to_bytes` writes them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub patch: Option<Bytes>,
}

impl Halt {
    pub fn error(&self) -> Error {
        let code = crate::base::error::find(&self.code).unwrap_or(INTERNAL);
        let names_a_row = [DOCUMENT_TOO_LARGE, DOCUMENT_NOT_UNIQUE, EXPRESSION_FAILED, EVENT_TOO_LARGE].contains(&code);
        let message = if names_a_row && self.detail.is_none() { code.title } else { &self.message };
        Error { detail: self.detail.clone().or_else(|| Some(self.message.clone())), ..code.error(message) }
    }
}

impl Checkpoint {
    pub fn new(pipeline: &str, stream: &str, partition: i32) -> Self {
        let id = format!("{pipeline}/{stream}/{partition}");
        let (pipeline, stream) = (pipeline.to_owned(), stream.to_owned());
        Self { id, token: new_token(), pipeline, stream, partition, ..Self::default() }
    }

    /// The position up to which records are applied and their triggers sent.
    pub fn settled(&self) -> i64 {
        self.pending_from.into_iter().chain(self.fan_out_from).fold(self.position, i64::min)
    }

    /// Keeps the keys of a batch that began with this partition settled at `from`.
    pub fn set_pending(&mut self, keys: Option<Bytes>, from: i64) {
        (self.pending_from, self.pending) = (keys.as_ref().map(|_| from), keys);
    }

    /// Call once the triggers for the pending keys are in Kafka.
    pub fn drop_pending(&mut self) {
        (self.pending, self.pending_from, self.pending_for) = (None, None, Vec::new());
    }

    /// The offset up to which the rows show the records. A reload starts over, and a replay does not.
    pub fn applied(&self) -> i64 {
        if self.reload.is_some() { self.position } else { self.offset }
    }

    /// The offset below which ordinary batches may apply records. The rest must wait for their source transactions.
    pub fn admitted(&self) -> i64 {
        self.admission.as_ref().map_or(i64::MAX, |admission| admission.until.max(self.offset))
    }

    /// For a transactional source: whether records were passed that had not been matched with their transactions.
    pub fn has_left_admission(&self) -> bool {
        self.offset > self.admission.as_ref().map_or(0, |admission| admission.until)
    }

    pub fn admit(&mut self, until: i64) {
        self.admission.iter_mut().for_each(|admission| admission.until = until);
    }

    /// For a transaction topic: whether the source's rows may be in the middle of a transaction.
    pub fn is_open(&self) -> bool {
        self.sequence.as_ref().is_some_and(|sequence| sequence.is_open)
    }

    /// Moves past applied records. A halt at one of those records ends.
    pub fn advance(&mut self, next: i64) {
        self.halt.take_if(|halt| halt.offset.is_some_and(|offset| offset < next));
        self.loads.retain(|load| load.until > next);
        self.position = next;
        self.offset = self.offset.max(next);
    }

    /// Moves to the position that an operator asked for, in either direction.
    pub fn reset(&mut self, position: i64) {
        self.halt = None;
        self.loads.clear();
        self.position = position;
        self.offset = self.offset.max(position);
    }

    /// Starts on a new or restored topic, to which the old offsets do not apply.
    pub fn begin_epoch(&mut self, epoch: i32, topic_id: &str, unread: Range<i64>) {
        let start = unread.start;
        (self.first_seen, self.loads) = (unread, Vec::new());
        (self.epoch, self.offset, self.position, self.halt) = (epoch, start, start, None);
        self.pending_from = self.pending_from.map(|_| start - 1);
        self.fan_out_from = self.fan_out_from.map(|_| start - 1);
        (self.tables, self.admission) = (Tables::default(), None);
        (self.topic_id, self.last, self.evidence) = (topic_id.to_owned(), None, Evidence::default());
    }

    /// Begins this partition's share of a reload. `bounds` are the partition's start and end offsets.
    pub fn begin_reload(&mut self, pass: i32, mut reload: Reload, bounds: &Range<i64>) {
        self.sweep = None;
        reload.until = 0;
        if reload.request.reads {
            self.reset(bounds.start);
            (self.pass, reload.until) = (pass, bounds.end);
            self.evidence.layouts.clear();
            (self.evidence.gaps, self.evidence.superseded, self.evidence.noticed) = (None, 0, bounds.end);
            if !reload.trimmed {
                // The reload reports this again if it is still true.
                self.evidence.clear_doubt(DELETE_FROM_OTHER_TABLE);
            }
            if reload.request.lost {
                // The rows that an operator accepted are now lost, so the acceptance no longer counts.
                self.evidence.doubts.iter_mut().for_each(|doubt| doubt.accepted = false);
                self.note_trimmed_start(bounds.start, reload.since);
            }
        }
        self.reload = Some(reload);
    }

    /// Marks the projection incomplete if reading began at `start` > 0, with no rows stored from earlier records.
    pub fn note_trimmed_start(&mut self, start: i64, now: DateTime) {
        if start > 0 {
            let message =
                format!("partition {} starts at offset {start}, and no whole snapshot follows", self.partition);
            self.evidence.doubt(TOPIC_TRIMMED.error(message), After::hole(start, now));
        }
    }

    /// Where the reader starts: at the last applied record, to verify that the topic still has that record.
    pub fn reads_from(&self) -> i64 {
        self.last.map_or(self.position, |last| last.offset.min(self.position))
    }

    /// Whether the partition's owner has background work to do between batches.
    pub fn has_background(&self) -> bool {
        self.backfill.is_some() || self.fan_out.is_some() || self.sweep.as_ref().is_some_and(|sweep| !sweep.is_done)
    }

    /// Whether that work may go on now. While the partition is halted at a record, it waits too.
    pub fn has_pages(&self) -> bool {
        self.has_background() && self.halt.as_ref().is_none_or(|halt| halt.offset.is_none())
    }

    /// The offset at which the partition has halted, if a move to `target` skips that offset.
    pub fn halted_before(&self, target: i64) -> Option<i64> {
        self.halt.as_ref()?.offset.filter(|offset| *offset < target)
    }

    pub fn start_backfill(&mut self) {
        self.backfill = Some(Backfill { since: clock::now(), baseline: 0, cursor: None });
    }

    /// About how many of the partition's records have been applied.
    pub fn applied_count(&self) -> i64 {
        self.applied() - self.first_seen.start
    }

    /// Whether a backfill has been asked for, and has not begun.
    pub fn awaits_backfill(&self) -> bool {
        self.backfill.as_ref().is_some_and(|backfill| backfill.cursor.is_none())
    }

    /// For a trigger partition: whether its documents are all built, under the definition from the generation `since`.
    pub fn is_built(&self, since: i64) -> bool {
        self.view_since == Some(since) && self.backfill.is_none()
    }

    pub fn is_stopped(&self) -> bool {
        self.paused || self.halt.is_some()
    }

    /// Whether records that were in the partition when it was first seen are still unread.
    pub fn is_on_first_load(&self) -> bool {
        self.offset < self.first_seen.end
    }

    /// The reload under way, if it reads the topic again.
    pub fn reading_reload(&self) -> Option<&Reload> {
        self.reload.as_ref().filter(|reload| reload.request.reads)
    }

    pub fn is_loading_for(&self, view: &str) -> bool {
        self.loads.iter().any(|load| load.view == view)
    }

    /// Whether a view of this projection gets no triggers and must not be built yet, because of a reload or a load.
    pub fn holds_back(&self, view: &str) -> bool {
        self.reload.is_some() || self.is_loading_for(view)
    }
}

async fn find(session: &mut dyn Session, query: Query) -> Attempt<Vec<Checkpoint>> {
    let read = |document: &RawDocumentBuf| {
        let mut found: Checkpoint = super::read(document, "a checkpoint")?;
        // Format 1 keeps a trigger partition's fan-outs as its pending keys.
        if document.get_i32("format").is_ok_and(|format| format == 1) && found.view_since.is_some() {
            (found.fan_out, found.fan_out_from) = (found.pending.take(), found.pending_from.take());
        }
        Ok(found)
    };
    session.find(query, usize::MAX).await?.iter().map(read).collect()
}

async fn load_with(
    session: &mut dyn Session,
    pipeline: &str,
    streams: &[&str],
    fields: Fields,
) -> Attempt<Vec<Checkpoint>> {
    let mut found = find(session, by_streams(COLLECTION, pipeline, streams).fields(fields)).await?;
    found.sort_by(|a, b| (&a.stream, a.partition).cmp(&(&b.stream, b.partition)));
    Ok(found)
}

/// The streams' checkpoints, in order.
pub async fn load(session: &mut dyn Session, pipeline: &str, streams: &[&str]) -> Attempt<Vec<Checkpoint>> {
    load_with(session, pipeline, streams, Fields::All).await
}

/// All of a pipeline's checkpoints, including those of removed projections and views.
pub async fn load_all(session: &mut dyn Session, pipeline: &str) -> Attempt<Vec<Checkpoint>> {
    let key = Key::new([bson::RawBsonRef::String(pipeline)]);
    find(session, Query::by_keys(COLLECTION, &["pipeline"], key.into_iter().collect())).await
}

/// Like `load`, but without the keys in `pending` and `fan_out`. The results must not be written back.
pub async fn load_without_pending(
    session: &mut dyn Session,
    pipeline: &str,
    streams: &[&str],
) -> Attempt<Vec<Checkpoint>> {
    load_with(session, pipeline, streams, Fields::Without(&["pending", "fanOut"])).await
}

/// Starts a backfill in every trigger partition of these views.
pub async fn start_backfills(session: &mut dyn Session, pipeline: &str, views: &[&str]) -> Attempt<()> {
    let mut triggers = load(session, pipeline, views).await?;
    triggers.iter_mut().for_each(Checkpoint::start_backfill);
    save(session, &mut triggers).await
}

pub fn new_pass() -> i32 {
    fastrand::i32(1..)
}

pub async fn create(session: &mut dyn Session, checkpoints: &[Checkpoint]) -> Attempt<()> {
    super::insert(session, COLLECTION, checkpoints).await
}

pub async fn remove(session: &mut dyn Session, checkpoints: &[Checkpoint]) -> Attempt<()> {
    let delete = checkpoints.iter().map(|checkpoint| checkpoint.id.as_str().into()).collect();
    session.write(COLLECTION, Writes { delete, ..Writes::default() }).await
}

/// Gives the checkpoints new tokens and writes them. After a failure the checkpoints must not be used again.
pub async fn save(session: &mut dyn Session, checkpoints: &mut [Checkpoint]) -> Attempt<()> {
    let renew = |checkpoint: &mut Checkpoint| {
        if checkpoint.pending_from.is_some() != checkpoint.pending.is_some()
            || checkpoint.fan_out_from.is_some() != checkpoint.fan_out.is_some()
        {
            return Err(INTERNAL.error("a checkpoint was about to lose its pending keys"));
        }
        let seen = std::mem::replace(&mut checkpoint.token, new_token());
        Ok((seen, super::write(checkpoint)?))
    };
    let documents: Vec<_> = checkpoints.iter_mut().map(renew).collect::<Result<_>>()?;
    session.write(COLLECTION, Writes::swaps(documents)).await
}

/// Writes checkpoints whose pending keys were dropped once their triggers had been sent.
pub async fn clear_pending(session: &mut dyn Session, checkpoints: &mut [Checkpoint]) -> Attempt<()> {
    transaction!(session, save(session, checkpoints))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::value::replaced;
    use crate::store::Store;
    use crate::store::memory::MemoryStore;

    #[tokio::test]
    async fn format_1_has_a_trigger_partitions_fan_outs_as_its_pending_keys() {
        let (mut session, keys) = (MemoryStore::default().session().await.unwrap(), Some(Bytes::from(vec![1])));
        for (stream, view_since) in [("projection", None), ("view", Some(1))] {
            let mut checkpoint = Checkpoint { view_since, position: 9, ..Checkpoint::new("shop", stream, 0) };
            checkpoint.set_pending(keys.clone(), 7);
            let stored =
                replaced(&super::super::write(&checkpoint).unwrap(), |name, _| (name == "format").then_some(1.into()));
            session.write(COLLECTION, Writes { insert: vec![stored], ..Writes::default() }).await.unwrap();
        }
        let found = load(session.as_mut(), "shop", &["projection", "view"]).await.unwrap();
        let found = Vec::from_iter(found.into_iter().map(|it| (it.settled(), it.pending, it.fan_out)));
        assert_eq!(found, [(7, keys.clone(), None), (7, None, keys)]);
    }
}
