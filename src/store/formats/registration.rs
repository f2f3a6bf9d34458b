//! A pipeline's registration (its current generation, trigger topics and slots), and its claims on collections.

use std::collections::BTreeMap;

use bson::DateTime;
use serde::{Deserialize, Serialize};

use super::{find_named, insert, new_token, put};
use crate::base::error::{Attempt, Fault, INTERNAL, Result, SUPERSEDED};
use crate::base::value::Key;
use crate::kafka::slot_of;
use crate::pipeline::spec::{self, Spec};
use crate::store::{Fields, Query, Session};

pub const PIPELINES: &str = "_viewkeeper_pipelines";
pub const CLAIMS: &str = "_viewkeeper_collections";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Registration {
    #[serde(rename = "_id")]
    pub pipeline: String,
    pub token: i64,
    /// Goes up with every change of the spec.
    pub generation: i64,
    /// Random for each generation, because a generation number can recur after a restore.
    pub stamp: i64,
    /// As JSON.
    pub spec: String,
    /// Removed views stay, so that one that comes back finds its trigger topic.
    pub views: Vec<ViewEntry>,
    /// One for each projection that has or had `topics` or `topicPattern`. Can change within a generation.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rosters: Vec<TopicList>,
    /// During a swap: the old definitions that are still served, as JSON.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outgoing: Option<String>,
    /// During a swap: changes with each request for a lull. See `engine::switcher`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lull: Option<i64>,
    /// In the generation that ends a swap: what must be renamed before anybody works.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub renames: Vec<Rename>,
    /// The format of the release that stored this document.
    #[serde(skip_serializing)]
    pub format: i32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ViewEntry {
    pub name: String,
    pub topic: String,
    /// The trigger partition count. Never changes, because it decides which partition's owner writes each document.
    pub partitions: i32,
    /// `None` once the view has been removed from the pipeline.
    pub definition: Option<String>,
    /// The generation that introduced this definition.
    pub since: i64,
    pub created_at: DateTime,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rename {
    pub from: String,
    pub to: String,
    /// The UUID of the collection `from`.
    pub identity: String,
}

impl Rename {
    /// `identities` are the collections' UUIDs.
    pub fn is_due(&self, identities: &BTreeMap<String, String>) -> bool {
        identities.get(&self.from) == Some(&self.identity)
    }
}

/// Every topic that has fed a projection. A topic's index in `members` is its slot, which rows and checkpoints use.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicList {
    pub projection: String,
    /// Goes up with every change.
    pub revision: i64,
    pub members: Vec<Member>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub topic: String,
    pub standing: MemberState,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum MemberState {
    /// The topic is read, as long as it exists and the projection's settings include it.
    Open,
    /// The topic has left the projection, and an operator has kept its rows. Holds the topic's id.
    Kept(String),
    /// The topic has left the projection, and its rows are being removed.
    Pruning,
    Pruned,
}

/// Records which pipeline owns a collection.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    #[serde(rename = "_id")]
    pub collection: String,
    pub pipeline: String,
    /// A projection's key; `None` for a view.
    pub key: Option<Vec<String>>,
}

impl TopicList {
    pub async fn load(session: &mut dyn Session, pipeline: &str) -> Attempt<Vec<Self>> {
        #[derive(Deserialize)]
        struct Part {
            #[serde(default)]
            rosters: Vec<TopicList>,
        }
        let query = Query::by_id(PIPELINES, vec![pipeline.into()]).fields(Fields::Only(vec!["rosters".into()]));
        Ok(super::find::<Part>(session, query).await?.pop().map(|part| part.rosters).unwrap_or_default())
    }

    /// The topics that are `Open`, each with its slot.
    pub fn open(&self) -> impl Iterator<Item = (i32, &str)> {
        let open = (0..).zip(&self.members).filter(|(_, member)| member.standing == MemberState::Open);
        open.map(|(slot, member)| (slot, member.topic.as_str()))
    }

    /// Returns false if there is no slot left.
    pub fn add(&mut self, topic: &str) -> bool {
        let has_room = self.members.len() <= slot_of(i32::MAX) as usize;
        self.members.extend(has_room.then(|| Member { topic: topic.to_owned(), standing: MemberState::Open }));
        has_room
    }

    /// The topic that a union's partition belongs to.
    pub fn member(&self, partition: i32) -> Option<&Member> {
        self.members.get(usize::try_from(slot_of(partition)).ok()?)
    }

    pub fn set(&mut self, slot: i32, standing: MemberState) {
        if let Some(member) = self.members.get_mut(slot as usize) {
            member.standing = standing;
        }
    }
}

impl Registration {
    pub async fn load(session: &mut dyn Session, pipeline: &str) -> Attempt<Option<Self>> {
        Ok(find_named(session, PIPELINES, &[pipeline]).await?.pop())
    }

    /// Fails unless the stored registration is still `stored`.
    pub async fn save(&self, session: &mut dyn Session, stored: Option<&Self>) -> Attempt<()> {
        put(session, PIPELINES, stored.map(|stored| stored.token), self).await
    }

    fn superseded(&self) -> Fault {
        SUPERSEDED.error(format_args!("generation {} is no longer the pipeline's current one", self.generation)).into()
    }

    /// Fails with `SUPERSEDED` unless this is still the stored generation.
    pub async fn check_current(&self, session: &mut dyn Session) -> Attempt<()> {
        self.lull_if_current(session).await.map(drop)
    }

    /// Like `check_current`, and returns the stored `lull`.
    pub async fn lull_if_current(&self, session: &mut dyn Session) -> Attempt<Option<i64>> {
        let query = Query::by_id(PIPELINES, vec![self.pipeline.as_str().into()]);
        let stored = session.find(query.fields(Fields::Only(vec!["stamp".into(), "lull".into()])), usize::MAX).await?;
        let current = stored.first().filter(|stored| stored.get_i64("stamp").is_ok_and(|stamp| stamp == self.stamp));
        Ok(current.ok_or_else(|| self.superseded())?.get_i64("lull").ok())
    }

    /// Returns the new value of `lull`.
    pub async fn request_lull(&self, session: &mut dyn Session) -> Attempt<i64> {
        let lull = new_token();
        self.rewrite(session, |stored| stored.lull = Some(lull)).await.map(|()| lull)
    }

    /// This generation as it is stored now. Fails if it is superseded.
    pub async fn load_current(&self, session: &mut dyn Session) -> Attempt<Self> {
        let stored = Self::load(session, &self.pipeline).await?.filter(|stored| stored.stamp == self.stamp);
        stored.ok_or_else(|| self.superseded())
    }

    pub fn is_of(&self, spec: &Spec) -> bool {
        serde_json::to_string(spec).is_ok_and(|text| text == self.spec)
    }

    pub fn outgoing(&self) -> Result<Vec<spec::View>> {
        let views = serde_json::from_str(self.outgoing.as_deref().unwrap_or("[]"));
        views.map_err(|error| INTERNAL.error(format_args!("the stored outgoing views are damaged: {error}")))
    }

    /// The views that stay in service if `spec` is the next to be registered.
    pub fn outgoing_under(&self, spec: &Spec) -> Result<Vec<spec::View>> {
        if self.is_of(spec) {
            return self.outgoing();
        }
        let former = serde_json::from_str::<Spec>(&self.spec).unwrap_or_default();
        Ok(spec.outgoing(&former.served(&self.outgoing()?)))
    }

    /// Like `check_current`, but writes, so the transaction conflicts with one that starts a new generation.
    pub async fn lock_current(&self, session: &mut dyn Session) -> Attempt<()> {
        self.rewrite(session, |_| {}).await
    }

    /// Changes a projection's stored topic list. Needs a transaction, and fails if this generation is superseded.
    pub async fn change_topic_list(
        &self,
        session: &mut dyn Session,
        projection: &str,
        change: impl FnOnce(&mut TopicList) + Send,
    ) -> Attempt<()> {
        let change = |stored: &mut Self| {
            if let Some(topic_list) = stored.rosters.iter_mut().find(|topic_list| topic_list.projection == projection) {
                let before = topic_list.members.clone();
                change(topic_list);
                topic_list.revision += i64::from(topic_list.members != before);
            }
        };
        self.rewrite(session, change).await
    }

    async fn rewrite(&self, session: &mut dyn Session, change: impl FnOnce(&mut Self) + Send) -> Attempt<()> {
        let stored = self.load_current(session).await?;
        let mut changed = Self { token: new_token(), ..stored.clone() };
        change(&mut changed);
        changed.save(session, Some(&stored)).await
    }

    pub fn view(&self, name: &str) -> Option<&ViewEntry> {
        self.views.iter().find(|view| view.name == name)
    }
}

pub async fn claims(session: &mut dyn Session, collections: &[&str]) -> Attempt<Vec<Claim>> {
    find_named(session, CLAIMS, collections).await
}

pub async fn claims_of(session: &mut dyn Session, pipeline: &str) -> Attempt<Vec<Claim>> {
    let query = Query::by_keys(CLAIMS, &["pipeline"], Key::new([pipeline.into()]).into_iter().collect());
    let mut claims: Vec<Claim> = super::find(session, query).await?;
    claims.sort_by(|a, b| a.collection.cmp(&b.collection));
    Ok(claims)
}

pub async fn claim(session: &mut dyn Session, claims: &[Claim]) -> Attempt<()> {
    insert(session, CLAIMS, claims).await
}
