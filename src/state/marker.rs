//! What tells readers and operators that work goes on: each view's freshness marker, and the pipeline's heartbeat.

use bson::DateTime;
use serde::{Deserialize, Serialize};

use super::{find_named, new_token, put};
use crate::clock;
use crate::error::Attempt;
use crate::store::Session;

pub const VIEWS: &str = "_viewkeeper_views";
pub const HEARTBEATS: &str = "_viewkeeper_heartbeats";
pub const REBUILDING: &str = "the view is being built from the projections";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Marker {
    #[serde(rename = "_id")]
    pub view: String,
    pub up_to_date: bool,
    pub reason: Option<String>,
    /// The view holds every change that was in Kafka at this time. `None` until it first catches up.
    pub fresh_as_of: Option<DateTime>,
    pub checked_at: DateTime,
    pub token: i64,
}

pub async fn load(session: &mut dyn Session, views: &[&str]) -> Attempt<Vec<Marker>> {
    find_named(session, VIEWS, views).await
}

/// `stored` is the marker that the new one was worked out from.
pub async fn save(session: &mut dyn Session, stored: Option<&Marker>, marker: &Marker) -> Attempt<()> {
    put(session, VIEWS, stored.map(|stored| stored.token), marker).await
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    #[serde(rename = "_id")]
    pipeline: String,
    pub at: DateTime,
    token: i64,
}

/// When a replica of the current generation was last seen.
pub async fn heartbeat(session: &mut dyn Session, pipeline: &str) -> Attempt<Option<Heartbeat>> {
    Ok(find_named(session, HEARTBEATS, &[pipeline]).await?.pop())
}

pub async fn beat(session: &mut dyn Session, pipeline: &str) -> Attempt<()> {
    let stored = heartbeat(session, pipeline).await?;
    let beat = Heartbeat { pipeline: pipeline.to_owned(), at: clock::now(), token: new_token() };
    put(session, HEARTBEATS, stored.map(|stored| stored.token), &beat).await
}
