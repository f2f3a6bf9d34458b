//! Decides where reading starts, by comparing a topic's checkpoints with the consumer group's offsets. `save_start`
//! stores the result. Kafka's own reset tool must work, yet no stray group offset may cause a skip.
//!
//! The service marks its commits in their metadata, and never follows a marked offset, since the checkpoint is at least
//! as recent. An unmarked offset is considered once. With the checkpoint at 100, an unmarked 80 is a rewind, and an
//! unmarked 120 is an operator's reset if the topic has halted. Otherwise the 120 is ignored.

use std::collections::BTreeMap;
use std::ops::Range;

use bson::DateTime;

use crate::base::error::{
    Attempt, CHANGES_MISSING, Error, GROUP_OFFSET_AHEAD, RECORDS_LOST, RECORDS_SKIPPED, TOPIC_RECREATED, TRIGGERS_LOST,
};
use crate::kafka::{Commit, Partition, Topic, slot_of};
use crate::projection::stage::{Context, Feeds, Stream};
use crate::store::formats::audit::Entry;
use crate::store::formats::checkpoint::{Checkpoint, Halt};
use crate::store::formats::evidence::After;
use crate::store::formats::reload::Reload;
use crate::store::formats::transactions::Admission;

/// Replaces a checkpoint's topic id once the partition was seen to end before the checkpoint, or to hold a different
/// record at the last offset applied. The mismatch then stays known even if the partition grows again.
pub const DIVERGED: &str = "cut short";

/// A topic's state in Kafka. Read it after the checkpoints, or an offset commit made in between would mislead.
pub struct TopicOffsets {
    pub topic: Topic,
    pub bounds: BTreeMap<i32, Range<i64>>,
    /// Only for the tables of a source with a transaction topic.
    pub high_watermarks: BTreeMap<i32, i64>,
    pub commits: BTreeMap<i32, Commit>,
    /// When this was read, by MongoDB's clock.
    pub at: DateTime,
}

fn by_number<T>(all: BTreeMap<Partition, T>) -> BTreeMap<i32, T> {
    all.into_iter().map(|(partition, value)| (partition.number, value)).collect()
}

impl TopicOffsets {
    /// `None` while the topic does not exist.
    pub async fn read(context: &Context, stream: &Stream) -> Attempt<Option<Self>> {
        let Some(topic) = context.describe(stream).await? else { return Ok(None) };
        let (broker, partitions) = (&context.deps.broker, stream.partitions(&topic));
        let commits = by_number(broker.committed(partitions.clone()).await?);
        let bounds = by_number(broker.bounds(partitions.clone()).await?);
        let high_watermarks = match stream.feeds {
            Feeds::Projection(index) if context.transactions_of(index).is_some() => {
                by_number(broker.high_watermarks(partitions).await?)
            }
            _ => BTreeMap::new(),
        };
        Ok(Some(Self { topic, bounds, high_watermarks, commits, at: context.deps.store.now().await? }))
    }

    /// The group's offset, if something other than the service committed it.
    pub fn external_offset(&self, partition: i32) -> Option<i64> {
        self.commits.get(&partition).filter(|commit| !commit.ours).map(|commit| commit.offset)
    }

    pub fn id_of(&self, partition: i32) -> &str {
        self.topic.id_of(partition).unwrap_or_default()
    }

    pub fn is_topic_of(&self, checkpoint: &Checkpoint) -> bool {
        self.topic.id_of(checkpoint.partition) == Some(&checkpoint.topic_id)
    }

    /// Whether a topic's id differs from its checkpoints'. A topic that has left its union does not count.
    pub fn is_another_topic(&self, checkpoints: &[Checkpoint]) -> bool {
        checkpoints.iter().any(|at| self.topic.id_of(at.partition).is_some_and(|id| id != at.topic_id))
    }

    /// Why a source partition cannot be read from its checkpoint, if it cannot.
    pub fn obstacle(&self, checkpoint: &Checkpoint) -> Option<Error> {
        let bounds = self.bounds.get(&checkpoint.partition).filter(|_| self.is_topic_of(checkpoint));
        let Some(Range { start, .. }) = bounds else {
            let is_diverged = checkpoint.topic_id == DIVERGED;
            let what = if is_diverged { "was cut short or restored from a backup" } else { "has another id now" };
            let message = format!("the topic {what}; the checkpoint is at offset {}", checkpoint.offset);
            return Some(TOPIC_RECREATED.error(message));
        };
        let (first, last) = (checkpoint.offset, start - 1);
        (first <= last).then(|| {
            RECORDS_LOST
                .error(format_args!("offsets {first} to {last} were deleted unread; a new initial load is needed"))
        })
    }
}

/// Whether a halt comes from `TopicOffsets::obstacle`, and so concerns the topic rather than one record.
pub fn is_about_topic(halt: &Halt) -> bool {
    [RECORDS_LOST.id, TOPIC_RECREATED.id].contains(&halt.code.as_str())
}

/// What a stream's checkpoints should become, and the audit entries and warnings that go with the change.
#[derive(Debug, Default)]
pub struct Reconciled {
    /// One for every partition, in order.
    pub checkpoints: Vec<Checkpoint>,
    /// Each entry comes with the offset of the record that had halted its partition, if that record is now skipped.
    pub audit: Vec<(Entry, Option<i64>)>,
    pub notices: Vec<(i32, Error)>,
}

pub fn reconcile(context: &Context, stream: &Stream, stored: &[Checkpoint], observed: &TopicOffsets) -> Reconciled {
    let mut result = Reconciled { checkpoints: stored.to_vec(), ..Reconciled::default() };
    if stream.is_source() && observed.is_another_topic(stored) {
        return result;
    }
    let group = &context.deps.group;
    let has_halted = stored.iter().flat_map(|checkpoint| &checkpoint.halt).any(|halt| halt.group == *group);
    for (&partition, bounds) in &observed.bounds {
        let external_offset = observed.external_offset(partition);
        let known = stored.iter().find(|checkpoint| checkpoint.partition == partition);
        let mut checkpoint = known.cloned().unwrap_or_else(|| first(context, stream, stored, partition, observed));
        let mut notices = Vec::new();

        match external_offset
            .filter(|_| known.is_some() && observed.is_topic_of(&checkpoint) && external_offset != checkpoint.stray)
        {
            Some(offset) if offset <= checkpoint.offset || has_halted && offset <= bounds.end => {
                let target = offset.max(bounds.start.min(checkpoint.offset));
                if target != checkpoint.position {
                    let passed = checkpoint.halted_before(target);
                    result.audit.push((Entry::of_move(&stream.in_kafka(partition).topic, &checkpoint, target), passed));
                    if target > checkpoint.offset {
                        let message = format!("offsets {} to {} were passed", checkpoint.offset, target - 1);
                        notices.push(RECORDS_SKIPPED.error(message));
                    }
                    move_to(stream, &mut checkpoint, target, observed);
                }
            }
            _ => {}
        }
        checkpoint.stray = external_offset;

        let in_log = observed.is_topic_of(&checkpoint) && (bounds.start..=bounds.end).contains(&checkpoint.offset);
        match stream.feeds {
            Feeds::View { since, .. } => {
                if !in_log {
                    let message = format!("the triggers from offset {} on are gone", checkpoint.offset);
                    notices.push(TRIGGERS_LOST.error(message));
                    checkpoint.begin_epoch(checkpoint.epoch + 1, observed.id_of(partition), bounds.end..bounds.end);
                }
                if !in_log || checkpoint.view_since != Some(since) {
                    checkpoint.view_since = Some(since);
                    checkpoint.start_backfill();
                }
            }
            Feeds::Projection(_) if checkpoint.offset > bounds.end => checkpoint.topic_id = DIVERGED.to_owned(),
            Feeds::Projection(_) => {}
            // No change is lost with a transaction topic's records, so reading just goes on from a later transaction.
            Feeds::Transactions(_) if !in_log => {
                checkpoint.begin_epoch(checkpoint.epoch + 1, observed.id_of(partition), bounds.clone());
                let sequence = checkpoint.sequence.get_or_insert_default();
                (sequence.is_realigning, sequence.begun, sequence.last) = (true, None, None);
            }
            Feeds::Transactions(_) => {}
        }
        let is_sequenced = match stream.feeds {
            Feeds::Projection(index) => context.transactions_of(index).is_some(),
            _ => stream.is_of_transactions(),
        };
        let unlabelled_until = observed.high_watermarks.get(&partition).copied().unwrap_or(0);
        let first_admission = Admission { unlabelled_until, ..Admission::default() };
        checkpoint.admission = is_sequenced.then(|| checkpoint.admission.take().unwrap_or(first_admission));
        // Retention may delete records ahead of a replay. That loses nothing, unless the rows are being reloaded.
        let position = checkpoint.position.max(bounds.start.min(checkpoint.offset));
        if position > std::mem::replace(&mut checkpoint.position, position)
            && let Some(reload) = checkpoint.reload.as_mut().filter(|reload| reload.request.reads)
        {
            reload.is_overtaken = true;
        }
        checkpoint.last.take_if(|last| last.offset < bounds.start);

        result.notices.extend(notices.into_iter().map(|notice| (partition, notice)));
        result.checkpoints.retain(|other| other.partition != partition);
        result.checkpoints.push(checkpoint);
    }
    // A transaction topic may have been created again with fewer partitions.
    result.checkpoints.retain(|it| !stream.is_of_transactions() || observed.bounds.contains_key(&it.partition));
    result.checkpoints.sort_by_key(|checkpoint| checkpoint.partition);
    record_ends_after_loss(stored, &mut result.checkpoints, observed);
    result
}

/// If any partition has a new doubt, such as lost records, stores each partition's end offset in its checkpoint. A
/// snapshot that begins after those offsets is known to be read whole.
pub fn record_ends_after_loss(before: &[Checkpoint], after: &mut [Checkpoint], observed: &TopicOffsets) {
    let is_known = |checkpoint: &Checkpoint| {
        let earlier = before.iter().filter(|old| old.id == checkpoint.id).flat_map(|old| &old.evidence.doubts);
        checkpoint.evidence.doubts.iter().all(|doubt| earlier.clone().any(|old| old == doubt))
    };
    if !after.iter().all(is_known) {
        for checkpoint in after {
            checkpoint.evidence.noticed = observed.bounds.get(&checkpoint.partition).map_or(0, |bounds| bounds.end);
        }
    }
}

/// Moves a checkpoint for an operator. Skipping triggers would leave documents stale, so that starts a backfill.
pub fn move_to(stream: &Stream, checkpoint: &mut Checkpoint, target: i64, observed: &TopicOffsets) {
    let partition = checkpoint.partition;
    let lost = checkpoint.offset..observed.bounds.get(&partition).map_or(0, |bounds| bounds.start);
    if target > checkpoint.offset && matches!(stream.feeds, Feeds::View { .. }) {
        checkpoint.start_backfill();
    } else if stream.is_of_transactions() {
        let sequence = checkpoint.sequence.get_or_insert_default();
        (sequence.is_realigning, sequence.begun) = (true, None);
    } else if target > checkpoint.offset && !lost.is_empty() {
        let message =
            format!("offsets {} to {} of partition {partition} were deleted unread", lost.start, lost.end - 1);
        let found = checkpoint.halt.as_ref().map_or(observed.at, |halt| halt.since.min(observed.at));
        checkpoint.evidence.doubt(CHANGES_MISSING.error(message), After::hole(lost.end, found));
    }
    // A reload must read every record, so it does not jump ahead. It omits the skipped records when it reaches them.
    let reloaded = Some(checkpoint.position).filter(|_| checkpoint.reload.is_some() && checkpoint.halt.is_none());
    checkpoint.reset(target);
    checkpoint.position = reloaded.map_or(target, |position| position.min(target));
}

/// The warning for a group offset that is ahead of the checkpoint, and is ignored.
pub fn ignored_offset(checkpoint: &Checkpoint, observed: &TopicOffsets) -> Option<Error> {
    let (group, own) = (observed.commits.get(&checkpoint.partition)?.offset, checkpoint.offset);
    (group > own).then(|| {
        GROUP_OFFSET_AHEAD
            .error(format_args!("the group is at offset {group}, but reading starts at the checkpoint, {own}"))
    })
}

/// Creates a partition's first checkpoint. `siblings` are the stream's existing checkpoints.
pub fn first(
    context: &Context,
    stream: &Stream,
    siblings: &[Checkpoint],
    partition: i32,
    observed: &TopicOffsets,
) -> Checkpoint {
    let bounds = observed.bounds.get(&partition).cloned().unwrap_or_default();
    let sibling = siblings.first();
    let start = match (stream.feeds, siblings.iter().find(|other| slot_of(other.partition) == slot_of(partition))) {
        // The backfill covers all earlier triggers.
        (Feeds::View { .. }, _) => bounds.end,
        // A partition that was added to a topic already being read must be read from offset 0.
        (Feeds::Projection(_), Some(_)) => 0,
        _ => bounds.start,
    };
    let mut checkpoint = Checkpoint::new(context.name(), &stream.name, partition);
    checkpoint.begin_epoch(sibling.map_or(0, |sibling| sibling.epoch), observed.id_of(partition), start..bounds.end);
    checkpoint.generation = context.registration.generation;
    checkpoint.paused = sibling.is_some_and(|sibling| sibling.paused);
    checkpoint.truncated = sibling.map(|sibling| sibling.truncated.clone()).unwrap_or_default();
    checkpoint.pass = sibling.map_or(0, |sibling| sibling.pass);
    checkpoint.reload = sibling.and_then(|sibling| sibling.reload.clone()).map(|reload| Reload { until: 0, ..reload });
    if stream.is_source() {
        checkpoint.note_trimmed_start(start, observed.at);
    }
    checkpoint
}
