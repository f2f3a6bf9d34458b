//! A collection's *basis*: its UUID and, for a projection, the settings and topic that produced its rows.
//!
//! Comparing the basis with the present state reveals a dropped collection or a changed setting.

use serde::{Deserialize, Serialize};

use super::reload::Request;
use super::snapshot::{Census, SnapshotSpan};
use super::{find_named, insert, new_token, put};
use crate::base::error::Attempt;
use crate::store::Session;

pub const COLLECTION: &str = "_viewkeeper_bases";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Basis {
    #[serde(rename = "_id")]
    pub collection: String,
    pub pipeline: String,
    /// `None` until it is stored.
    pub token: Option<i64>,
    /// The collection's UUID.
    pub identity: String,
    /// The UUID of `_viewkeeper_pipelines`. It changes too when the whole database is restored from a dump.
    pub database: String,
    /// For a projection: its part of the spec, as JSON. Kept when the projection is removed from the pipeline.
    pub settings: Option<String>,
    /// The topic that the rows came from.
    pub topic: String,
    /// A reload that was requested and has not begun.
    pub wanted: Option<Request>,
    pub census: Option<Census>,
    /// The snapshots, open or ended, for which an operator has accepted the rows as they are.
    pub accepted: Vec<SnapshotSpan>,
    /// For a staged view: why its collection cannot replace the outgoing view's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<String>,
}

impl Basis {
    pub fn new(pipeline: &str, collection: &str) -> Self {
        Self { collection: collection.to_owned(), pipeline: pipeline.to_owned(), ..Self::default() }
    }

    pub async fn load(session: &mut dyn Session, collections: &[&str]) -> Attempt<Vec<Self>> {
        find_named(session, COLLECTION, collections).await
    }

    /// Fails if the basis has been written since it was read.
    pub async fn save(self, session: &mut dyn Session) -> Attempt<()> {
        put(session, COLLECTION, self.token, &Self { token: Some(new_token()), ..self }).await
    }

    pub async fn save_all(session: &mut dyn Session, bases: Vec<Self>) -> Attempt<()> {
        let (new, known): (Vec<_>, Vec<_>) = bases.into_iter().partition(|basis| basis.token.is_none());
        for basis in known {
            basis.save(session).await?;
        }
        let new = Vec::from_iter(new.into_iter().map(|basis| Self { token: Some(new_token()), ..basis }));
        insert(session, COLLECTION, &new).await
    }

    pub fn outdate_census(&mut self) {
        self.census.iter_mut().for_each(|census| census.is_outdated = true);
    }

    pub fn request_reload(&mut self, request: Request) {
        self.wanted = Some(request.and(self.wanted.take()));
    }
}
