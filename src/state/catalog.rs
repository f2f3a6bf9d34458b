//! Which version of a pipeline is the current one, and which collections are whose.

use bson::DateTime;
use serde::{Deserialize, Serialize};

use super::{find_named, insert, new_token, put};
use crate::error::{Attempt, Fault, SUPERSEDED};
use crate::store::{Fields, Query, Session};

pub const PIPELINES: &str = "_viewkeeper_pipelines";
pub const CLAIMS: &str = "_viewkeeper_collections";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Catalog {
    #[serde(rename = "_id")]
    pub pipeline: String,
    pub token: i64,
    /// Goes up with every change of the spec.
    pub generation: i64,
    /// Random for each generation, since a restore can make a number come round again.
    pub stamp: i64,
    /// As JSON.
    pub spec: String,
    /// Removed views stay, so that one that comes back finds its trigger topic.
    pub views: Vec<ViewEntry>,
    /// That of the release that stored it.
    #[serde(skip_serializing)]
    pub format: i32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ViewEntry {
    pub name: String,
    pub topic: String,
    /// Fixed for good: it decides which partition's owner writes each document.
    pub partitions: i32,
    /// `None` once the view has left the pipeline.
    pub definition: Option<String>,
    /// The generation that brought this definition.
    pub since: i64,
    pub created_at: DateTime,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    #[serde(rename = "_id")]
    pub collection: String,
    pub pipeline: String,
    /// A projection's key; `None` for a view.
    pub key: Option<Vec<String>>,
}

impl Catalog {
    pub async fn load(session: &mut dyn Session, pipeline: &str) -> Attempt<Option<Self>> {
        Ok(find_named(session, PIPELINES, &[pipeline]).await?.pop())
    }

    /// `stored` is what this one replaces.
    pub async fn save(&self, session: &mut dyn Session, stored: Option<&Self>) -> Attempt<()> {
        put(session, PIPELINES, stored.map(|stored| stored.token), self).await
    }

    fn superseded(&self) -> Fault {
        SUPERSEDED.error(format_args!("generation {} is no longer the pipeline's current one", self.generation)).into()
    }

    /// Fails with `SUPERSEDED` unless this is still the stored generation.
    pub async fn check_current(&self, session: &mut dyn Session) -> Attempt<()> {
        let query =
            Query::by_id(PIPELINES, vec![self.pipeline.as_str().into()]).fields(Fields::Only(vec!["stamp".into()]));
        let stored = session.find(query, usize::MAX).await?.pop();
        if stored.is_some_and(|stored| stored.get_i64("stamp").is_ok_and(|stamp| stamp == self.stamp)) {
            Ok(())
        } else {
            Err(self.superseded())
        }
    }

    /// The same, as a write: the transaction then cannot commit alongside one that starts a new generation.
    pub async fn hold_current(&self, session: &mut dyn Session) -> Attempt<()> {
        let stored = Self::load(session, &self.pipeline).await?.filter(|stored| stored.stamp == self.stamp);
        let stored = stored.ok_or_else(|| self.superseded())?;
        Self { token: new_token(), ..stored.clone() }.save(session, Some(&stored)).await
    }

    pub fn view(&self, name: &str) -> Option<&ViewEntry> {
        self.views.iter().find(|view| view.name == name)
    }
}

pub async fn claims(session: &mut dyn Session, collections: &[&str]) -> Attempt<Vec<Claim>> {
    find_named(session, CLAIMS, collections).await
}

pub async fn claim(session: &mut dyn Session, claims: &[Claim]) -> Attempt<()> {
    insert(session, CLAIMS, claims).await
}
