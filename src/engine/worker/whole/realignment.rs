//! Finds the offsets up to which a realignment applies records without counting them.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::settling;
use crate::base::error::Attempt;
use crate::kafka::Partition;
use crate::projection::stage::Context;

/// A realignment whose admission has been committed.
pub struct Realignment {
    /// When that was, and then when the transaction topic's end was noted.
    since: Instant,
    log_end: Option<i64>,
    ends: Option<BTreeMap<Partition, i64>>,
}

impl Realignment {
    pub fn new() -> Self {
        Self { since: Instant::now(), log_end: None, ends: None }
    }

    /// The high watermarks of the transaction topic and the tables' partitions, or `None` if it is too early.
    ///
    /// A moment after the admission, the BEGIN of every event that was admitted unseen is in `log`. Another moment
    /// later, the events of all those transactions are in `inputs`.
    pub async fn ends(
        &mut self,
        context: &Context,
        log: &Partition,
        inputs: &[Partition],
    ) -> Attempt<Option<&BTreeMap<Partition, i64>>> {
        while self.ends.is_none() && self.since.elapsed() >= settling(context) {
            let mut ends = context.deps.broker.high_watermarks(inputs.iter().chain([log]).cloned().collect()).await?;
            let end = ends.entry(log.clone()).or_default();
            if let Some(noted) = self.log_end {
                *end = noted;
                self.ends = Some(ends);
            } else {
                (self.since, self.log_end) = (Instant::now(), Some(*end));
            }
        }
        Ok(self.ends.as_ref())
    }
}
