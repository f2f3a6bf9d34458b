//! What the service says about itself, to probes and to Kubernetes.

use std::sync::Arc;
use std::time::Instant;

use crate::base::error::Error;
use crate::engine::monitor::status::Status;
use crate::pipeline::Pipeline;

#[derive(Debug, Clone, Default)]
pub struct Health {
    /// Started, not draining, and both servers answer.
    pub ready: bool,
    /// Why it is not ready, then what is paused.
    pub problems: Vec<String>,
    pub running: Option<Arc<Pipeline>>,
    /// A later pipeline that the stored state does not allow.
    pub refused: Option<(Arc<Pipeline>, Error)>,
    pub status: Option<Status>,
    /// When the service's own loops were last seen to turn.
    pub turned: Option<Instant>,
}

impl Health {
    pub fn unready(&mut self, why: impl ToString) {
        (self.ready, self.problems) = (false, vec![why.to_string()]);
    }
}
