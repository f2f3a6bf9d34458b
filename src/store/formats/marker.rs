//! Each view's freshness marker, which applications read, and the heartbeat that shows that a replica is running.

use std::collections::BTreeMap;

use bson::DateTime;
use serde::{Deserialize, Serialize};

use super::{find_named, new_token, put};
use crate::base::error::{Attempt, Error, RELOADING};
use crate::pipeline::Pipeline;
use crate::store::{Replace, Session, Writes};

pub const VIEWS: &str = "_viewkeeper_views";
pub const HEARTBEATS: &str = "_viewkeeper_heartbeats";
/// The TTL of a marker that says `upToDate`, from its last write. MongoDB removes expired documents once a minute.
pub const EXPIRES_AFTER_SECONDS: u32 = 30;
pub const REBUILDING: &str = "the view is being built from the projections";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Marker {
    #[serde(rename = "_id")]
    pub view: String,
    pub up_to_date: bool,
    pub reason: Option<String>,
    /// The reason's code, if it has one.
    #[serde(default)]
    pub code: Option<String>,
    /// How many rows of the view's projections had their last change skipped by an operator.
    #[serde(default)]
    pub skipped_rows: i64,
    /// The view holds every change that was in Kafka at this time. `None` until it first catches up.
    pub fresh_as_of: Option<DateTime>,
    /// By source: the last transaction that the view was seen to hold, copied from its `TransactionMarker`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub transactions: BTreeMap<String, String>,
    pub checked_at: DateTime,
    pub token: i64,
}

/// Why a view is not up to date.
#[derive(Debug, Clone, PartialEq)]
pub struct Reason {
    pub text: String,
    pub code: Option<String>,
}

impl From<&str> for Reason {
    fn from(text: &str) -> Self {
        Self { text: text.to_owned(), code: None }
    }
}

impl From<&Error> for Reason {
    fn from(error: &Error) -> Self {
        Self { text: format!("{}: {}", error.code.id, error.message), code: Some(error.code.id.to_owned()) }
    }
}

impl Marker {
    pub fn new(
        view: &str,
        reason: Option<Reason>,
        fresh_as_of: Option<DateTime>,
        skipped_rows: i64,
        checked_at: DateTime,
    ) -> Self {
        let (view, transactions) = (view.to_owned(), BTreeMap::new());
        Self {
            view,
            up_to_date: false,
            reason: None,
            code: None,
            skipped_rows,
            fresh_as_of,
            transactions,
            checked_at,
            token: 0,
        }
        .with(reason)
    }

    pub fn why(&self) -> Option<Reason> {
        Some(Reason { text: self.reason.clone()?, code: self.code.clone() })
    }

    /// The same marker with a new token. It says "up to date" if `reason` is `None`.
    pub fn with(self, reason: Option<Reason>) -> Self {
        let (reason, code) = reason.map_or((None, None), |reason| (Some(reason.text), reason.code));
        Self { up_to_date: reason.is_none(), reason, code, token: new_token(), ..self }
    }
}

/// Marks views as not up to date, in the transaction that causes it. The new token fences a monitor that has not yet
/// seen the cause.
pub async fn mark_not_up_to_date(session: &mut dyn Session, views: &[&str], reason: Reason) -> Attempt<()> {
    let outdate = |stored: Marker| (Some(stored.clone()), stored.with(Some(reason.clone())));
    let markers = Vec::from_iter(load(session, views).await?.into_iter().map(outdate));
    save(session, &markers).await
}

/// Calls `mark_not_up_to_date` for the views of a projection whose reload has been requested.
pub async fn outdate_for_reload(session: &mut dyn Session, pipeline: &Pipeline, projection: usize) -> Attempt<()> {
    let name = &pipeline.projections()[projection].name;
    let reason = RELOADING.error(format_args!("the projection {name} is to be reloaded"));
    mark_not_up_to_date(session, &pipeline.readers(projection), (&reason).into()).await
}

pub async fn load(session: &mut dyn Session, views: &[&str]) -> Attempt<Vec<Marker>> {
    find_named(session, VIEWS, views).await
}

/// Takes pairs of the stored marker and the new one. Fails if a stored marker has changed, but may save the others.
pub async fn save(session: &mut dyn Session, markers: &[(Option<Marker>, Marker)]) -> Attempt<()> {
    let mut writes = Writes::default();
    for (stored, marker) in markers {
        match (stored, super::write(marker)?) {
            (Some(stored), new) => writes.replace.push(Replace { token: Some(stored.token), ..new.into() }),
            (None, new) => writes.insert.push(new),
        }
    }
    session.write(VIEWS, writes).await
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    #[serde(rename = "_id")]
    pipeline: String,
    pub at: DateTime,
    token: i64,
    /// For each projection, when its topic was last read to its end. For each view, a copy of its `freshAsOf`, which
    /// would otherwise be lost when the marker expires.
    #[serde(default)]
    pub reached: Vec<(String, DateTime)>,
}

impl Heartbeat {
    pub fn reached(&self, stream: &str) -> Option<DateTime> {
        self.reached.iter().find(|(name, _)| name == stream).map(|(_, time)| *time)
    }
}

/// When a replica of the current generation was last seen.
pub async fn heartbeat(session: &mut dyn Session, pipeline: &str) -> Attempt<Option<Heartbeat>> {
    Ok(find_named(session, HEARTBEATS, &[pipeline]).await?.pop())
}

/// Writes the heartbeat. Fails unless the stored one is still `stored`.
pub async fn beat(
    session: &mut dyn Session,
    pipeline: &str,
    stored: Option<&Heartbeat>,
    at: DateTime,
    reached: Vec<(String, DateTime)>,
) -> Attempt<()> {
    let beat = Heartbeat { pipeline: pipeline.to_owned(), at, token: new_token(), reached };
    put(session, HEARTBEATS, stored.map(|stored| stored.token), &beat).await
}

/// Removes these views' markers, and the heartbeat's copies of their times.
pub async fn forget(session: &mut dyn Session, pipeline: &str, views: &[&str]) -> Attempt<()> {
    let has_copy = |stored: &Heartbeat| views.iter().any(|view| stored.reached(view).is_some());
    if let Some(stored) = heartbeat(session, pipeline).await?.filter(has_copy) {
        let others = stored.reached.iter().filter(|(name, _)| !views.contains(&name.as_str())).cloned().collect();
        beat(session, pipeline, Some(&stored), stored.at, others).await?;
    }
    super::remove_named(session, VIEWS, views).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Store;
    use crate::store::memory::MemoryStore;

    #[tokio::test]
    async fn a_forgotten_view_leaves_no_time_for_the_next_of_its_name() {
        let (mut session, time) = (MemoryStore::default().session().await.unwrap(), DateTime::from_millis(7));
        let reached = vec![("gone".to_owned(), time), ("kept".to_owned(), time)];
        beat(session.as_mut(), "shop", None, time, reached).await.unwrap();
        forget(session.as_mut(), "shop", &["gone"]).await.unwrap();
        let stored = heartbeat(session.as_mut(), "shop").await.unwrap().unwrap();
        assert_eq!((stored.at, stored.reached("gone"), stored.reached("kept")), (time, None, Some(time)));
    }
}
