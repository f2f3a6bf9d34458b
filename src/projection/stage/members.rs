//! Tracks which topics feed a projection that has `topics` or `topicPattern`.
//!
//! The projection's `TopicList`, in the registration, gives each topic a slot once it exists. Any replica's monitor
//! adds new topics. Each replica refreshes its cached copy after reading checkpoints, so the copy has all their slots.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bson::DateTime;
use parking_lot::Mutex;

use super::{Context, Stream};
use crate::base::clock::millis_between;
use crate::base::error::{Attempt, SUPERSEDED};
use crate::kafka::union::Slots;
use crate::pipeline::Pipeline;
use crate::store::formats::registration::{MemberState, Registration, TopicList};
use crate::store::{Session, transaction};

/// In milliseconds: how often the cluster's topics are listed for a pattern. The list can be long.
const LIST_INTERVAL_MS: i64 = 2_000;

#[derive(Debug)]
pub struct Members {
    pipeline: Arc<Pipeline>,
    projection: usize,
    /// The pipeline's trigger topics, which no pattern matches.
    triggers: Vec<String>,
    known: Mutex<Cached>,
}

#[derive(Debug, Default)]
struct Cached {
    topic_list: Arc<TopicList>,
    /// The topics that are being read, by slot.
    read: BTreeMap<i32, String>,
}

/// The topics that some projection's pattern matches.
#[derive(Debug, Clone)]
pub struct MatchedTopics {
    /// When the list was made, by MongoDB's clock. It includes every matching topic that existed then.
    pub at: DateTime,
    /// Each topic, with the projections that would read it.
    pub topics: Arc<BTreeMap<String, Vec<usize>>>,
}

impl Slots for Members {
    fn read(&self) -> BTreeMap<i32, String> {
        self.known.lock().read.clone()
    }

    fn topic(&self, slot: i32) -> Option<String> {
        Some(self.topic_list().members.get(usize::try_from(slot).ok()?)?.topic.clone())
    }
}

impl Members {
    pub fn new(
        pipeline: &Arc<Pipeline>,
        projection: usize,
        registration: &Registration,
        topic_list: &TopicList,
    ) -> Self {
        let triggers = registration.views.iter().map(|view| view.topic.clone()).collect();
        let members = Self { pipeline: pipeline.clone(), projection, triggers, known: Mutex::default() };
        *members.known.lock() = members.cache_of(topic_list);
        members
    }

    fn cache_of(&self, topic_list: &TopicList) -> Cached {
        let is_read = |topic: &str| self.claimants(topic) == [self.projection];
        let read = topic_list.open().filter(|(_, topic)| is_read(topic)).map(|(slot, topic)| (slot, topic.to_owned()));
        Cached { read: read.collect(), topic_list: Arc::new(topic_list.clone()) }
    }

    fn claimants(&self, topic: &str) -> Vec<usize> {
        if self.triggers.iter().any(|own| own == topic) { Vec::new() } else { self.pipeline.claimants(topic) }
    }

    pub fn topic_list(&self) -> Arc<TopicList> {
        self.known.lock().topic_list.clone()
    }

    /// Whether the projection's settings name or match a topic.
    pub fn wants(&self, topic: &str) -> bool {
        self.claimants(topic).contains(&self.projection)
    }

    /// The state of a topic that has a slot, if the settings no longer include that topic.
    pub fn dropped(&self, topic: &str) -> Option<MemberState> {
        let last = self.topic_list().members.iter().rfind(|member| member.topic == topic)?.standing.clone();
        (!self.wants(topic)).then_some(last)
    }

    /// The topics that the settings name, whether or not they exist.
    pub fn listed(&self) -> &[String] {
        self.pipeline.projections()[self.projection].listed_topics()
    }

    /// The topics that should be read and are not yet. Those that the settings name may not exist.
    pub fn new_topics(&self, listing: Option<&MatchedTopics>) -> Vec<String> {
        let matched = listing.iter().flat_map(|listing| listing.topics.iter());
        let matched = matched.filter(|(_, claimants)| **claimants == [self.projection]).map(|(topic, _)| topic);
        let read = BTreeSet::from_iter(self.read().into_values());
        self.listed().iter().chain(matched).filter(|topic| !read.contains(*topic)).cloned().collect()
    }
}

impl Context {
    fn with_members(&self) -> impl Iterator<Item = (&Stream, &Members)> {
        self.streams.iter().filter_map(|stream| Some((stream, stream.members.as_deref()?)))
    }

    /// Refreshes this replica's cached topic lists from MongoDB.
    pub async fn refresh_members(&self, session: &mut dyn Session) -> Attempt<()> {
        let before: Vec<_> = self.with_members().map(|(_, members)| members.topic_list()).collect();
        if before.is_empty() {
            return Ok(());
        }
        let stored = TopicList::load(session, self.name()).await?;
        for ((stream, members), before) in self.with_members().zip(before) {
            let restored = || SUPERSEDED.error("the database has been restored, so this replica starts afresh");
            let topic_list = stored.iter().find(|topic_list| topic_list.projection == stream.name);
            let topic_list = topic_list.filter(|topic_list| topic_list.continues(&before)).ok_or_else(restored)?;
            let mut known = members.known.lock();
            if topic_list.revision > known.topic_list.revision {
                *known = members.cache_of(topic_list);
            }
        }
        Ok(())
    }

    /// The topics that match a pattern. `None` if there is no pattern. `now` is a past time by MongoDB's clock.
    pub async fn list_topics(&self, now: DateTime) -> Attempt<Option<MatchedTopics>> {
        let has_pattern = self.pipeline.projections().iter().any(|projection| projection.topic_pattern.is_some());
        let Some((_, any)) = self.with_members().next().filter(|_| has_pattern) else { return Ok(None) };
        let last = self.listing.lock().clone();
        if let Some(recent) = last.filter(|last| (0..LIST_INTERVAL_MS).contains(&millis_between(last.at, now))) {
            return Ok(Some(recent));
        }
        let is_by_pattern = |index: &usize| self.pipeline.projections()[*index].topic_pattern.is_some();
        let claimed = self.deps.broker.topic_names().await?.into_iter().map(|topic| (any.claimants(&topic), topic));
        let matched = claimed.filter(|(claimants, _)| claimants.iter().any(is_by_pattern));
        let listing =
            MatchedTopics { at: now, topics: Arc::new(matched.map(|(claimants, topic)| (topic, claimants)).collect()) };
        *self.listing.lock() = Some(listing.clone());
        Ok(Some(listing))
    }

    /// Makes the next `list_topics` ask Kafka.
    pub fn expire_listing(&self) {
        *self.listing.lock() = None;
    }

    /// Gives a slot to each of these topics that exists. Fails with `Conflict` or `Fenced` if it loses a race.
    pub async fn add_to_union(&self, stream: &Stream, topics: Vec<String>) -> Attempt<()> {
        let topics = self.deps.broker.describe(topics).await?;
        let mut session = self.deps.store.session().await?;
        let mut enrolled = Vec::new();
        transaction!(
            session.as_mut(),
            self.registration.change_topic_list(session.as_mut(), &stream.name, |topic_list| {
                enrolled.extend(topics.iter().filter(|(name, topic)| topic_list.add_to_union(name, topic.id_of(0))));
            })
        )?;
        for (topic, _) in enrolled {
            tracing::info!(topic, projection = stream.name, "the topic now feeds the projection");
        }
        self.refresh_members(session.as_mut()).await
    }
}

impl TopicList {
    /// Whether this list equals `earlier` or is a later revision of it. If not, the database has been restored.
    fn continues(&self, earlier: &Self) -> bool {
        let is_same_slots = self.members.iter().zip(&earlier.members).all(|(now, then)| now.topic == then.topic);
        self == earlier
            || self.revision > earlier.revision && self.members.len() >= earlier.members.len() && is_same_slots
    }

    /// Returns whether the topic was added. A topic whose rows were kept gets its slot back if its id is the same, so
    /// that its records are recognised as the source of those rows.
    fn add_to_union(&mut self, topic: &str, id: Option<&str>) -> bool {
        // Not during a prune: the new topic's records could lose to rows that are about to be removed.
        if self.members.iter().any(|member| member.standing == MemberState::Pruning) {
            return false;
        }
        let last = self.members.iter_mut().rfind(|member| member.topic == topic).map(|member| &mut member.standing);
        match last {
            Some(MemberState::Open) => return false,
            Some(standing) if id.is_some_and(|id| *standing == MemberState::Kept(id.to_owned())) => {
                *standing = MemberState::Open
            }
            _ => return self.add(topic),
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn topic_list(topics: &[&str]) -> TopicList {
        let mut topic_list = TopicList { revision: topics.len() as i64, ..TopicList::default() };
        topics.iter().for_each(|topic| assert!(topic_list.add_to_union(topic, Some("first"))));
        topic_list
    }

    #[test]
    fn only_the_same_log_gets_its_slot_back() {
        let mut topic_list = topic_list(&["a", "b", "c", "d"]);
        topic_list.members[0].standing = MemberState::Kept("first".into());
        topic_list.members[1].standing = MemberState::Kept("another".into());
        topic_list.members[2].standing = MemberState::Pruned;
        let added = ["a", "b", "c", "d"].map(|topic| topic_list.add_to_union(topic, Some("first")));
        assert_eq!(added, [true, true, true, false]);
        assert_eq!(Vec::from_iter(topic_list.open()), [(0, "a"), (3, "d"), (4, "b"), (5, "c")]);
    }

    #[test]
    fn a_restored_roster_does_not_continue_a_later_one() {
        let known = topic_list(&["a", "b"]);
        let stored = [&["a", "b"][..], &["a", "b", "c"], &["a"], &["a", "c"], &["a", "c", "b"]];
        assert_eq!(stored.map(|topics| topic_list(topics).continues(&known)), [true, true, false, false, false]);
    }
}
