//! The audit trail: one entry for each operator action, such as a skip, a replaced record or a reload.
//!
//! Skips and replacements are applied from here whenever their offsets are read, so a replay gives the same rows.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use bson::DateTime;
use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};

use super::checkpoint::Checkpoint;
use super::{Bytes, FORMAT, by_streams, is_default};
use crate::base::error::Attempt;
use crate::base::value::replaced;
use crate::decode::Source;
use crate::kafka::{Message, Record, number_in_kafka, number_in_union, slot_of};
use crate::store::{Fields, Query, Session, Store, Writes};

pub const COLLECTION: &str = "_viewkeeper_audit";
pub const HEADS: &str = "_viewkeeper_audit_heads";
/// The most bytes kept of a record's value. The entry must fit in one document together with a replacement value.
pub const MAX_BYTES: usize = 7 * 1024 * 1024;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum AuditAction {
    Skip,
    Replace,
    Rewind,
    NewEpoch,
    Prune,
    Reload,
    Drop,
    Accept,
    Erase,
    Release,
}

impl AuditAction {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(rename = "_id")]
    pub id: ObjectId,
    pub pipeline: String,
    pub stream: String,
    pub action: AuditAction,
    /// The real Kafka topic and partition, not those of a union.
    pub topic: String,
    pub partition: i32,
    /// The topic's slot in a projection that has several topics.
    #[serde(default, skip_serializing_if = "is_default")]
    pub slot: i32,
    pub epoch: i32,
    pub from: i64,
    pub to: i64,
    /// Set by `record`, from MongoDB's clock.
    pub at: DateTime,
    /// The error code that this action resolved.
    pub code: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub record: Option<FailedRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replacement: Option<Bytes>,
    /// The withheld columns whose values have been removed from `replacement`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub redacted: BTreeSet<String>,
    /// The computed columns that read those values, as a BSON document.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub computed: Option<Bytes>,
    /// For `prune --assume-whole`: its `--before` time. For an accept: that time, if it kept the pruned rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before: Option<DateTime>,
    /// For a skip: the first offset that had not been applied. A skip during a replay also covers applied offsets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unapplied: Option<i64>,
    /// For a reload: whether it cancelled the earlier skips.
    #[serde(default, rename = "withSkipped", skip_serializing_if = "is_default")]
    pub with_skipped: bool,
    /// For an erase: the keys that the row has had, as errors print them. For a release: the transaction's id.
    #[serde(default, skip_serializing_if = "is_default")]
    pub keys: Vec<String>,
    /// What is left of `replacement` once its row has been erased.
    #[serde(default, skip_serializing_if = "is_default")]
    pub erased: Vec<ErasedChange>,
    #[serde(skip_serializing)]
    pub format: i32,
}

/// A change without its values.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ErasedChange {
    pub key: Bytes,
    pub source: Source,
    pub event: Option<i64>,
}

/// A copy of the record that failed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FailedRecord {
    pub offset: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<(String, Bytes)>,
    /// Whether only the first bytes of the key or value are kept.
    pub cut: bool,
}

impl FailedRecord {
    pub fn message(&self) -> Message {
        let headers = self.headers.iter().map(|(name, value)| (name.clone(), value.to_vec())).collect();
        Message { key: self.key.as_deref().map(Into::into), value: self.value.as_deref().map(Into::into), headers }
    }
}

impl From<Record> for FailedRecord {
    fn from(record: Record) -> Self {
        let mut cut = false;
        let mut keep = |mut bytes: Vec<u8>, most: usize| {
            cut |= bytes.len() > most;
            bytes.truncate(most);
            Bytes::from(bytes)
        };
        let message = record.message;
        let (key, value) =
            (message.key.map(|key| keep(key, MAX_BYTES / 8)), message.value.map(|value| keep(value, MAX_BYTES)));
        let headers = message.headers.into_iter().take(64).map(|(name, value)| (name, keep(value, 4096))).collect();
        Self { offset: record.offset, key, value, headers, cut }
    }
}

impl Entry {
    /// `checkpoint` is the state before the action. `moved` goes from the old position to the new one.
    pub fn new(action: AuditAction, topic: &str, checkpoint: &Checkpoint, moved: Range<i64>) -> Self {
        Self {
            id: ObjectId::new(),
            pipeline: checkpoint.pipeline.clone(),
            stream: checkpoint.stream.clone(),
            action,
            topic: topic.to_owned(),
            partition: number_in_kafka(checkpoint.partition),
            slot: slot_of(checkpoint.partition),
            epoch: checkpoint.epoch,
            from: moved.start,
            to: moved.end,
            at: DateTime::MIN,
            code: checkpoint.halt.as_ref().map(|halt| halt.code.clone()),
            record: None,
            replacement: None,
            redacted: BTreeSet::new(),
            computed: None,
            before: None,
            unapplied: None,
            with_skipped: false,
            keys: Vec::new(),
            erased: Vec::new(),
            format: FORMAT,
        }
    }

    /// The partition's number in checkpoints and rows.
    pub fn number(&self) -> i32 {
        number_in_union(self.slot, self.partition)
    }

    /// The entry for a move to `target` within the epoch: a skip if it goes forwards, otherwise a rewind.
    pub fn of_move(topic: &str, checkpoint: &Checkpoint, target: i64) -> Self {
        let moved = checkpoint.position..target;
        if moved.is_empty() {
            return Self::new(AuditAction::Rewind, topic, checkpoint, moved);
        }
        let unapplied = Some(if checkpoint.halt.is_none() { checkpoint.offset.min(target) } else { moved.start });
        Self { unapplied, ..Self::new(AuditAction::Skip, topic, checkpoint, moved) }
    }
}

/// A range of records that an operator has skipped. Replays skip them too.
#[derive(Debug, Clone, PartialEq)]
pub struct Skip {
    pub entry: ObjectId,
    pub at: DateTime,
    pub partition: i32,
    pub offsets: Range<i64>,
}

/// The skips in force in an epoch, given one topic's entries, oldest first.
pub fn skips(history: &[Entry], epoch: i32) -> Vec<Skip> {
    let mut skips = Vec::<Skip>::new();
    let mut replayed = BTreeMap::new();
    for entry in history.iter().filter(|entry| entry.epoch == epoch) {
        let replayed = replayed.entry(entry.number()).or_insert(0);
        match entry.action {
            AuditAction::Skip => {
                // Format 1 has no `unapplied`, but its earlier rewinds show how far records had been applied.
                let inferred = if entry.code.is_some() { entry.from } else { entry.from.max(*replayed) };
                let start = entry.unapplied.unwrap_or(inferred);
                skips.push(Skip { entry: entry.id, at: entry.at, partition: entry.number(), offsets: start..entry.to });
            }
            AuditAction::Rewind => {
                *replayed = entry.from.max(*replayed);
                // In format 1, a rewind applied the skipped records after all, unless they halted the topic again.
                for skip in skips.iter_mut().filter(|skip| entry.format == 1 && skip.partition == entry.number()) {
                    skip.offsets.end = skip.offsets.end.min(entry.to);
                }
            }
            AuditAction::Reload if entry.with_skipped => skips.clear(),
            _ => {}
        }
    }
    skips.retain(|skip| !skip.offsets.is_empty());
    skips
}

/// The latest `--before` time of the prunes that no accept has undone, given one topic's entries, oldest first. The
/// operator has asserted that no live row is older.
pub fn pruned_before(history: &[Entry]) -> Option<DateTime> {
    let timed = history.iter().rev().filter(|entry| entry.before.is_some());
    timed.take_while(|entry| entry.action == AuditAction::Prune).filter_map(|entry| entry.before).max()
}

/// Stores entries with MongoDB's time, not the operator's, because their order decides which skips are in force.
pub async fn record(store: &dyn Store, session: &mut dyn Session, entries: &[Entry]) -> Attempt<()> {
    let Some(last) = entries.last() else { return Ok(()) };
    super::overwrite(session, HEADS, &last.pipeline, &Head { pipeline: last.pipeline.clone(), entry: last.id }).await?;
    let at = store.now().await?;
    super::insert(session, COLLECTION, &Vec::from_iter(entries.iter().map(|entry| Entry { at, ..entry.clone() }))).await
}

/// An entry with its stored record and replacement value.
pub async fn whole_entry(session: &mut dyn Session, id: ObjectId) -> Attempt<Option<Entry>> {
    Ok(super::find(session, Query::by_id(COLLECTION, vec![id.into()])).await?.pop())
}

/// Replaces a stored entry. It keeps its format, which decides what a rewind means.
pub async fn rewrite(session: &mut dyn Session, entry: &Entry) -> Attempt<()> {
    let document = replaced(&super::write(entry)?, |name, _| (name == "format").then_some(entry.format.into()));
    session.write(COLLECTION, Writes { replace: vec![document.into()], ..Writes::default() }).await
}

async fn oldest_first(session: &mut dyn Session, query: Query) -> Attempt<Vec<Entry>> {
    let mut entries: Vec<Entry> = super::find(session, query).await?;
    entries.sort_by_key(|entry| (entry.at, entry.id));
    Ok(entries)
}

/// Names a pipeline's latest entry, so that a reader can tell whether the trail has grown without reading it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Head {
    #[serde(rename = "_id")]
    pipeline: String,
    entry: ObjectId,
}

/// A pipeline's `history`, by stream.
#[derive(Debug, Clone, Default)]
pub struct Trail {
    /// `None` until the trail has been read.
    head: Option<Option<Head>>,
    pub entries: Arc<BTreeMap<String, Vec<Entry>>>,
}

impl Trail {
    /// Reads the entries again if there are new ones.
    pub async fn refresh(self, session: &mut dyn Session, pipeline: &str, streams: &[&str]) -> Attempt<Self> {
        let head = Some(super::find_named(session, HEADS, &[pipeline]).await?.pop());
        if head == self.head {
            return Ok(self);
        }
        let mut entries = BTreeMap::<String, Vec<Entry>>::new();
        for entry in history(session, pipeline, streams).await? {
            entries.entry(entry.stream.clone()).or_default().push(entry);
        }
        Ok(Self { head, entries: Arc::new(entries) })
    }
}

/// The streams' entries, oldest first, without the stored records and replacement values.
pub async fn history(session: &mut dyn Session, pipeline: &str, streams: &[&str]) -> Attempt<Vec<Entry>> {
    let fields =
        "format pipeline stream action topic partition slot epoch from to at code before unapplied withSkipped";
    let fields = Fields::Only(fields.split(' ').map(str::to_owned).collect());
    oldest_first(session, by_streams(COLLECTION, pipeline, streams).fields(fields)).await
}

/// The skips and replacement values that operators have set for one stream's records.
#[derive(Debug, Default)]
pub struct Overrides {
    /// By partition and offset.
    replacements: BTreeMap<(i32, i64), Entry>,
    skips: Vec<Skip>,
    /// Whether any row of the stream has been erased. Only then does ingest look for erasures.
    pub has_erasures: bool,
}

impl Overrides {
    /// No skips or replacements.
    pub fn only_erasures(has_erasures: bool) -> Self {
        Self { has_erasures, ..Self::default() }
    }

    pub async fn load(session: &mut dyn Session, of: &Checkpoint) -> Attempt<Self> {
        let query = by_streams(COLLECTION, &of.pipeline, &[&of.stream]).fields(Fields::Without(&["record"]));
        let entries = oldest_first(session, query).await?;
        let skips = skips(&entries, of.epoch);
        let has_erasures = entries.iter().any(|entry| entry.action == AuditAction::Erase);
        let current =
            entries.into_iter().filter(|entry| entry.epoch == of.epoch && entry.action == AuditAction::Replace);
        Ok(Self {
            replacements: current.map(|entry| ((entry.number(), entry.from), entry)).collect(),
            skips,
            has_erasures,
        })
    }

    /// The latest entry that replaces a record.
    pub fn replacement(&self, partition: i32, record: &Record) -> Option<&Entry> {
        self.replacements.get(&(partition, record.offset))
    }

    /// The message to apply for a record, with any replacement value. `None` if the record was skipped.
    pub fn message<'a>(&self, partition: i32, record: &'a Record) -> Option<Cow<'a, Message>> {
        if self.skips.iter().any(|skip| skip.partition == partition && skip.offsets.contains(&record.offset)) {
            return None;
        }
        Some(match self.replacement(partition, record).and_then(|entry| entry.replacement.as_ref()) {
            Some(value) => Cow::Owned(Message { value: Some(value.to_vec()), ..record.message.clone() }),
            None => Cow::Borrowed(&record.message),
        })
    }
}
