//! Marks the views as not up to date when the last replica stops.

use std::time::Duration;

use tokio::time::Instant;

use super::{Monitor, freshness};
use crate::base::error::{Fault, Result, SERVICE_STOPPED};
use crate::store::formats::marker::{self, Reason};

/// A replica that has not seen another replica write a marker for this many ticks assumes that it is the last.
const ALONE_AFTER_TICKS: u32 = 10;
/// A stopping replica watches for other replicas' writes this long, and for another two ticks.
const PEER_PATIENCE: Duration = Duration::from_secs(3);
const PEER_CHECK_INTERVAL: Duration = Duration::from_millis(200);
const ATTEMPTS: usize = 5;

impl Monitor {
    /// Marks the views as not up to date, unless another replica keeps writing their markers.
    pub async fn shut_down(&mut self) -> Result<()> {
        if self.peer_seen_at.is_some_and(|seen| seen.elapsed() < self.interval() * ALONE_AFTER_TICKS) {
            // Wait for three writes: one may be this replica's own, and one the last of a replica that is stopping too.
            let (mut writes, deadline) = (0, Instant::now() + PEER_PATIENCE + self.interval() * 2);
            while Instant::now() < deadline {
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
        let mut markers = Vec::new();
        for (index, view) in self.context.pipeline.views.iter().enumerate() {
            let Some(stored) = self.sample.stored.markers.get(&view.name) else { continue };
            let stopped = || Reason::from(&SERVICE_STOPPED.error("the service has stopped"));
            let reason = freshness::stop_reason(&self.context, index, &self.sample).unwrap_or_else(stopped);
            markers.push((Some(stored.clone()), stored.clone().with(Some(reason))));
        }
        marker::save(self.context.deps.store.session().await?.as_mut(), &markers).await?;
        self.sample.stored.markers.extend(markers.into_iter().map(|(_, cleared)| (cleared.view.clone(), cleared)));
        Ok(())
    }
}
