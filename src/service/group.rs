//! Keeps this replica out of a consumer group whose members write to another database. Each of the two deployments
//! would own partitions that the other needs, and both would stall. Also tells a standby when to give way.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::base::error::{Error, GROUP_SHARED, Result};
use crate::base::telemetry;
use crate::kafka::client::{KafkaBroker, Standby};
use crate::projection::stage::Context;

/// Time between checks: during a conflict or in standby mode, and otherwise. Each check makes the brokers list their groups.
const INTERVALS: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(15)];

/// Waits for `topics_ready`, then cancels `may_join` to signal that the replica may join. If two deployments have
/// joined at the same moment, returns an error in the one whose database identifier sorts later.
pub async fn guard(
    context: Arc<Context>,
    kafka: Arc<KafkaBroker>,
    (topics_ready, may_join): (CancellationToken, CancellationToken),
    obstacle: watch::Sender<Option<Error>>,
    standby: Option<Standby>,
) -> Result<()> {
    topics_ready.cancelled().await;
    loop {
        // If the group cannot be described, joining it fails too, and reports the cause.
        let members = kafka.members().await.unwrap_or_default();
        standby.iter().for_each(|standby| standby.give_way(members.contains(&(context.database.clone(), false))));
        let others = BTreeSet::from_iter(members.into_iter().map(|(it, _)| it).filter(|it| *it != context.database));
        let group = &context.deps.group;
        let shared =
            GROUP_SHARED.error(format_args!("the consumer group {group} has members that write to another database"));
        match others.first() {
            Some(other) if may_join.is_cancelled() && *other < context.database => return Err(shared),
            Some(_) if obstacle.borrow().is_none() => telemetry::report(&shared, None),
            Some(_) => {}
            None => may_join.cancel(),
        }
        obstacle.send_replace(others.first().map(|_| shared));
        let is_settled = may_join.is_cancelled() && others.is_empty() && standby.is_none();
        tokio::time::sleep(INTERVALS[usize::from(is_settled)]).await;
    }
}
