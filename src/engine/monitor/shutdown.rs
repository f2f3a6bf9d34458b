//! The last replica to stop must not leave its views marked as up to date.

use std::time::Duration;

use super::{Monitor, freshness};
use crate::base::error::{Fault, Result, SERVICE_STOPPED};
use crate::store::formats::marker::{self, Reason};

/// A replica that has not seen another write a marker for this long takes itself to be the last.
const ALONE_AFTER: Duration = Duration::from_secs(5);
/// How often it looks for the others' writes before it gives up on them. A replica writes twice a second.
const LOOKS: usize = 20;
const LOOK_INTERVAL: Duration = Duration::from_millis(200);
const ATTEMPTS: usize = 5;

impl Monitor {
    /// Clears the markers, unless another replica goes on writing them.
    pub async fn farewell(&mut self) -> Result<()> {
        if self.company.is_some_and(|seen| seen.elapsed() < ALONE_AFTER) {
            // One write may be the last of a replica that is stopping too, and one this replica's own.
            let mut writes = 0;
            for _ in 0..LOOKS {
                self.company = None;
                if !self.look_at_store().await? {
                    return Ok(());
                }
                writes += usize::from(self.company.is_some());
                if writes > 2 {
                    return Ok(());
                }
                tokio::time::sleep(LOOK_INTERVAL).await;
            }
        }
        for _ in 0..ATTEMPTS {
            if !self.look_at_store().await? || !self.clear().await.is_err_and(|fault| fault.is_retryable()) {
                break;
            }
        }
        Ok(())
    }

    /// A halt stays the reason, since nobody may be left to tell readers of it.
    async fn clear(&mut self) -> Result<(), Fault> {
        let mut session = self.context.deps.store.session().await?;
        for (index, view) in self.context.pipeline.views.iter().enumerate() {
            let Some(stored) = self.sample.stored.markers.get(&view.name) else { continue };
            let stopped = || Reason::from(&SERVICE_STOPPED.error("the service has stopped"));
            let cleared = stored
                .clone()
                .with(Some(freshness::stoppage(&self.context, index, &self.sample).unwrap_or_else(stopped)));
            marker::save(session.as_mut(), Some(stored), &cleared).await?;
            self.sample.stored.markers.insert(view.name.clone(), cleared);
        }
        Ok(())
    }
}
