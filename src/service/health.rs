//! The updater's state, shared through a watch channel with the HTTP routes and the Kubernetes status writer.

use std::sync::Arc;
use std::time::Instant;

use crate::base::error::Error;
use crate::engine::monitor::status::Status;
use crate::engine::wait::Waits;
use crate::pipeline::Pipeline;

#[derive(Debug, Clone, Default)]
pub struct Health {
    /// The service has started and is not draining, and Kafka and MongoDB are reachable.
    pub ready: bool,
    /// Why the service is not ready, followed by any halts, pauses and other problems of the pipeline.
    pub problems: Vec<String>,
    pub running: Option<Arc<Pipeline>>,
    /// A newer pipeline that was rejected, for example because it conflicts with the stored state.
    pub refused: Option<(Arc<Pipeline>, Error)>,
    /// Why the Pipeline resource is not what runs: its spec is invalid or rejected, or it has been deleted.
    pub unapplied: Option<Error>,
    pub status: Option<Status>,
    /// Serves `/-/wait`. Once its generation has ended, it refuses every wait.
    pub waits: Option<Arc<Waits>>,
    /// When the service's loops last made progress. The liveness probe fails if this is too long ago.
    pub last_progress: Option<Instant>,
}

impl Health {
    /// `problems`, and `unapplied`, which does not make a replica unready.
    pub fn all_problems(&self) -> Vec<String> {
        let unapplied = self.unapplied.iter().map(|error| error.clone().within("the Pipeline is not applied"));
        self.problems.iter().cloned().chain(unapplied.map(|error| error.to_string())).collect()
    }

    pub fn set_unready(&mut self, why: impl ToString) {
        (self.ready, self.problems) = (false, vec![why.to_string()]);
    }
}
