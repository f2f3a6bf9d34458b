//! Finds problems with the topics of a projection that has several: a topic that is removed, missing or not yet read,
//! or that two projections' patterns match.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::missing;
use crate::base::error::{Error, TOPIC_AMBIGUOUS, TOPIC_REMOVED};
use crate::engine::monitor::sample::Sample;
use crate::kafka::slot_of;
use crate::projection::stage::{Context, Feeds, Stream};
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::registration::MemberState;

/// A topic that has fed the projection and no longer does, and whose rows an operator has yet to remove or keep.
#[derive(Debug, Clone, PartialEq)]
pub struct RemovedTopic {
    pub slot: i32,
    pub topic: String,
    pub cause: Cause,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// The projection's settings no longer list or match the topic.
    Dropped,
    Deleted,
    /// A `prune` of the topic's rows was interrupted.
    HalfPruned,
}

impl RemovedTopic {
    pub fn error(&self, stream: &Stream) -> Error {
        let (topic, name) = (&self.topic, &stream.name);
        TOPIC_REMOVED.error(match self.cause {
            Cause::Dropped => format!("the topic {topic} no longer feeds {name}, which may still hold its rows"),
            Cause::Deleted => format!("the topic {topic} has been deleted, and {name} may still hold its rows"),
            Cause::HalfPruned => format!("the rows of the topic {topic} have only partly been pruned from {name}"),
        })
    }
}

pub fn removed_topics(sample: &Sample, stream: &Stream) -> Vec<RemovedTopic> {
    let Some(members) = &stream.members else { return Vec::new() };
    let started = BTreeSet::from_iter(sample.stored.of(stream).iter().map(|checkpoint| slot_of(checkpoint.partition)));
    let exists = |slot| sample.kafka.is_none() || sample.topic(stream).is_some_and(|topic| topic.has_slot(slot));
    let mut removed_topics = Vec::new();
    for (slot, member) in (0..).zip(&members.topic_list().members) {
        let cause = match member.standing {
            MemberState::Pruning => Cause::HalfPruned,
            MemberState::Open if started.contains(&slot) && !members.wants(&member.topic) => Cause::Dropped,
            MemberState::Open
                if started.contains(&slot) && !exists(slot) && sample.projections_matching(&member.topic).len() < 2 =>
            {
                Cause::Deleted
            }
            _ => continue,
        };
        removed_topics.push(RemovedTopic { slot, topic: member.topic.clone(), cause });
    }
    removed_topics
}

/// The problem that an operator must fix before the projection can be reloaded or compared with a snapshot.
pub fn obstacle(context: &Context, sample: &Sample, stream: &Stream) -> Option<Error> {
    let removed = || Some(removed_topics(sample, stream).first()?.error(stream));
    pattern_conflict(context, sample, stream).or_else(removed)
}

/// The error for a topic that the patterns of this projection and of another both match.
pub fn pattern_conflict(context: &Context, sample: &Sample, stream: &Stream) -> Option<Error> {
    let Feeds::Projection(index) = stream.feeds else { return None };
    let mut topics = sample.kafka.as_ref()?.listing.as_ref()?.topics.iter();
    let (topic, claimants) = topics.find(|(_, claimants)| claimants.len() > 1 && claimants.contains(&index))?;
    let names = claimants.iter().map(|&index| &context.streams[index].name).join(" and ");
    Some(TOPIC_AMBIGUOUS.error(format_args!("the topic {topic} matches the patterns of {names}")))
}

/// The listed topics that do not exist.
pub fn missing_topics<'a>(sample: &'a Sample, stream: &'a Stream) -> impl Iterator<Item = &'a String> {
    let listed = stream.members.iter().flat_map(|members| members.listed());
    listed.filter(|topic| sample.kafka.as_ref().is_some_and(|kafka| !kafka.topics.contains_key(*topic)))
}

/// The error for a listed topic that does not exist. The other topics are still read and reloaded.
pub fn absence(sample: &Sample, stream: &Stream) -> Option<Error> {
    missing_topics(sample, stream).next().map(|topic| missing(sample, topic))
}

/// A topic of the union that has not yet been read up to the end offsets that it had when it was found.
pub fn unread(sample: &Sample, stream: &Stream) -> Option<String> {
    let kafka = sample.kafka.as_ref().filter(|_| stream.members.is_some())?;
    let is_unread = |partition: &i32| sample.checkpoint(stream, *partition).is_none_or(Checkpoint::is_on_first_load);
    let enrolled = || kafka.bounds_of(stream).map(|(partition, _)| partition).find(is_unread);
    kafka.new_topics_of(stream).first().cloned().or_else(|| Some(stream.in_kafka(enrolled()?).topic))
}
