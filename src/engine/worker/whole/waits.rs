//! Decides when a source has waited long enough for the rest of a transaction, and words the halt.

use std::time::Duration;

use tokio::time::Instant;

use super::staging::Staging;
use crate::base::error::{Attempt, Error, TRANSACTION_INCOMPLETE, TRANSACTIONS_MISSING};
use crate::engine::transactions::{Head, Lack};
use crate::kafka::Partition;
use crate::projection::stage::Context;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// One wait for the same thing.
pub struct Wait {
    pub lack: Option<Lack>,
    pub since: Instant,
    /// When the partitions' ends were last asked for, and their sum.
    checked: (Instant, Option<i64>),
}

impl Wait {
    pub fn new(lack: Option<Lack>) -> Self {
        Self { lack, since: Instant::now(), checked: (Instant::now(), None) }
    }

    /// Whether the wait has lasted for `patience` with nothing on its way. Asking Kafka also rules out an outage.
    pub async fn is_in_vain(&mut self, context: &Context, staging: &Staging, patience: Duration) -> Attempt<bool> {
        if self.lack.is_none() || self.checked.0.elapsed() < CHECK_INTERVAL.min(patience) {
            return Ok(false);
        }
        let inputs = || [&staging.log].into_iter().chain(&staging.inputs);
        let ends = context.deps.broker.bounds(inputs().map(|input| input.partition.clone()).collect()).await?;
        let are_empty =
            [staging.boundary == Head::Empty].into_iter().chain(staging.heads.iter().map(|it| *it == Head::Empty));
        let has_unfetched = inputs().zip(are_empty).any(|(input, is_empty)| {
            is_empty && ends.get(&input.partition).is_some_and(|bounds| bounds.end > input.next)
        });
        // The connector needs a long time to send a large transaction, and END comes last.
        let sum = ends.values().map(|bounds| bounds.end).sum();
        let is_growing = matches!(self.lack, Some(Lack::End { .. }))
            && staging.boundary == Head::Empty
            && self.checked.1.is_some_and(|before| sum > before);
        self.checked = (Instant::now(), Some(sum));
        if is_growing {
            self.since = Instant::now();
        }
        Ok(!has_unfetched && self.since.elapsed() >= patience)
    }
}

/// The error to halt with, and the transaction that `release` would let through, with how many events it lacks.
pub fn describe(context: &Context, staging: &Staging, lack: Lack) -> (Error, Option<(String, i64)>) {
    match lack {
        Lack::Events { id, table, taken, count } => {
            let missing = count - taken;
            let message = format!("the transaction {id} lacks {missing} of its {count} events of the table {table}");
            (TRANSACTION_INCOMPLETE.error(message), Some((id, missing)))
        }
        Lack::End { id, table } => {
            let events = table.map(|table| format!(", though it has events of the table {table}")).unwrap_or_default();
            let message = format!("the transaction {id} has no END in {}{events}", staging.log.partition.topic);
            (TRANSACTION_INCOMPLETE.error(message), Some((id, 0)))
        }
        Lack::Metadata(index) => {
            let input = &staging.inputs[index];
            let Partition { topic, number } = context.streams[input.stream].in_kafka(input.partition.number);
            let message = format!("offset {} of partition {number} of {topic} names no transaction", input.next);
            (TRANSACTIONS_MISSING.error(message), None)
        }
    }
}
