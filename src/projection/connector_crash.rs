//! Decides whether a change that is missing from the whole topic may have been lost in a connector crash.
//!
//! The connector will re-send such a change, so the record that needs it waits instead of halting the topic.

use std::cmp::Ordering::Less;

use super::fold::{Item, Origin};
use super::order::{by_source, reflects};
use super::rows::versions;
use crate::base::error::{Attempt, Error, VALUE_UNAVAILABLE};
use crate::decode::Kind;
use crate::pipeline::Projection;
use crate::projection::stage::{Context, GracePeriod, PartitionBatch};
use crate::store::Session;
use crate::store::formats::row::Version;

/// What `look_ahead` found by reading to the end of the topic.
#[derive(Default)]
pub struct ReadAhead {
    /// The failing record's changes, and the unapplied changes of the rows involved.
    pub items: Vec<Item>,
    /// The last streamed change of each partition.
    pub last_streamed: Vec<Option<Version>>,
}

/// Whether the batch's only record, which failed with `error`, should wait for the connector to re-send a change.
pub async fn awaits_resend(
    context: &Context,
    session: &mut dyn Session,
    part: &mut PartitionBatch,
    error: &Error,
    seen: &ReadAhead,
) -> Attempt<bool> {
    let Some(record) = seen.items.iter().find(|item| item.origin == Origin::Batch) else { return Ok(false) };
    let is_of_values = error.is(VALUE_UNAVAILABLE);
    if is_of_values && !lacks_a_delete(session, &context.pipeline.projections()[part.stream], seen).await? {
        return Ok(false);
    }
    let in_flight_until = GracePeriod::in_flight_until(context, part);
    let later: Vec<_> = seen.last_streamed.iter().flatten().filter(|last| last.time >= in_flight_until).collect();
    // The connector has restarted, and is still re-sending changes from before this record.
    if !later.is_empty() && later.iter().all(|last| by_source(&last.source, &record.version.source) == Some(Less)) {
        return Ok(true);
    }
    // Without heartbeats, a real duplicate in a quiet table would never halt.
    let heartbeats = context.pipeline.heartbeat_topic(part.stream);
    let topics = heartbeats.into_iter().chain([&context.streams[part.stream].topic]).cloned().collect();
    Ok((is_of_values || heartbeats.is_some()) && GracePeriod::is_silent(context, part, topics).await?)
}

/// Whether some key update's create is in the topic while its delete may be missing. The delete is sent first, so it
/// has arrived if the old key, or every partition, has reached the create's source position.
async fn lacks_a_delete(session: &mut dyn Session, projection: &Projection, seen: &ReadAhead) -> Attempt<bool> {
    if seen.last_streamed.len() < 2 {
        return Ok(false);
    }
    let new_rows = seen.items.iter().filter(|item| item.change.kind != Kind::Delete);
    let moves: Vec<_> = new_rows.filter_map(|item| Some((item.change.moved.clone()?, item.change.source))).collect();
    let old_keys: Vec<_> = moves.iter().map(|(old, _)| old.clone()).collect();
    let stored = versions(session, projection, old_keys.into_iter()).await?;
    Ok(moves.iter().any(|(old, source)| {
        let is_as_far = |version: &Version| reflects(&version.source, source);
        !stored.get(old).is_some_and(|row| is_as_far(&row.version))
            && !seen.items.iter().any(|item| item.change.key == *old && is_as_far(&item.version))
            && !seen.last_streamed.iter().all(|last| last.as_ref().is_some_and(is_as_far))
    }))
}
