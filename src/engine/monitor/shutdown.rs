//! Marks the views as not up to date when the last replica stops.

use std::time::Duration;

use super::{Monitor, freshness};
use crate::base::error::{Fault, Result, SERVICE_STOPPED};
use crate::store::formats::marker::{self, Reason};

/// A replica that has not seen another replica write a marker for this long assumes that it is the last.
const ALONE_AFTER: Duration = Duration::from_secs(5);
/// How many times a stopping replica checks for other replicas' writes. A replica writes twice a second.
const PEER_CHECKS: usize = 20;
const PEER_CHECK_INTERVAL: Duration = Duration::from_millis(200);
const ATTEMPTS: usize = 5;

impl Monitor {
    /// Marks the views as not up to date, unless another replica keeps writing their markers.
    pub async fn shut_down(&mut self) -> Result<()> {
        if self.peer_seen_at.is_some_and(|seen| seen.elapsed() < ALONE_AFTER) {
            // Wait for three writes: one may be this replica's own, and one the last of a replica that is stopping too.
            let mut writes = 0;
            for _ in 0..PEER_CHECKS {
                self.peer_seen_at = None;
                if !self.refresh_store_state().await? {
                    return Ok(());
                }
                writes += usize::from(self.peer_seen_at.is_some());
                if writes > 2 {
                    return Ok(());
                }
                tokio::time::sleep(PEER_CHECK_INTERVAL).await;
            }
        }
        for _ in 0..ATTEMPTS {
            if !self.refresh_store_state().await? || !self.clear().await.is_err_and(|fault| fault.is_retryable()) {
                break;
            }
        }
        Ok(())
    }

    /// A halt or a pause stays the marker's reason, since no replica may be left to report it.
    async fn clear(&mut self) -> Result<(), Fault> {
        let mut session = self.context.deps.store.session().await?;
        for (index, view) in self.context.pipeline.views.iter().enumerate() {
            let Some(stored) = self.sample.stored.markers.get(&view.name) else { continue };
            let stopped = || Reason::from(&SERVICE_STOPPED.error("the service has stopped"));
            let reason = freshness::stop_reason(&self.context, index, &self.sample).unwrap_or_else(stopped);
            let cleared = stored.clone().with(Some(reason));
            marker::save(session.as_mut(), Some(stored), &cleared).await?;
            self.sample.stored.markers.insert(view.name.clone(), cleared);
        }
        Ok(())
    }
}
