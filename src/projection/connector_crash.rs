//! Whether a change that the whole topic lacks may have died with its connector, which will then send it again.

use std::cmp::Ordering::Less;

use super::fold::{Item, Origin};
use super::order::{by_source, shows};
use super::rows::versions;
use crate::base::error::{Attempt, Error, VALUE_UNAVAILABLE};
use crate::decode::Kind;
use crate::pipeline::Projection;
use crate::projection::stage::{Context, GracePeriod, PartitionBatch};
use crate::store::Session;
use crate::store::formats::row::Version;

/// What a look to the end of the topic has found.
#[derive(Default)]
pub struct Seen {
    /// The part's own change, and the unread ones of the rows involved.
    pub items: Vec<Item>,
    /// For each partition: its last streamed change.
    pub lasts: Vec<Option<Version>>,
}

/// For a part's only record, which fails with `error` for want of that change.
pub async fn may_be_cut(
    context: &Context,
    session: &mut dyn Session,
    part: &mut PartitionBatch,
    error: &Error,
    seen: &Seen,
) -> Attempt<bool> {
    let Some(record) = seen.items.iter().find(|item| item.origin == Origin::Batch) else { return Ok(false) };
    let is_of_values = error.is(VALUE_UNAVAILABLE);
    if is_of_values && !lacks_a_delete(session, &context.pipeline.projections()[part.stream], seen).await? {
        return Ok(false);
    }
    let landed = GracePeriod::landed(context, part);
    let later: Vec<_> = seen.lasts.iter().flatten().filter(|last| last.time >= landed).collect();
    // It is back, and has yet to get as far again.
    if !later.is_empty() && later.iter().all(|last| by_source(&last.source, &record.version.source) == Some(Less)) {
        return Ok(true);
    }
    // Without heartbeats, a real duplicate in a quiet table would never halt.
    let heartbeats = context.pipeline.heartbeat_topic(part.stream);
    let topics = heartbeats.into_iter().chain([&context.streams[part.stream].topic]).cloned().collect();
    Ok((is_of_values || heartbeats.is_some()) && GracePeriod::is_silent(context, part, topics).await?)
}

/// Whether some key update's new row is in the log, and its delete may not be. The delete is sent first, so it has
/// come if the old key, or every partition, has got as far.
async fn lacks_a_delete(session: &mut dyn Session, projection: &Projection, seen: &Seen) -> Attempt<bool> {
    if seen.lasts.len() < 2 {
        return Ok(false);
    }
    let new_rows = seen.items.iter().filter(|item| item.change.kind != Kind::Delete);
    let moves: Vec<_> = new_rows.filter_map(|item| Some((item.change.moved.clone()?, item.change.source))).collect();
    let old_keys: Vec<_> = moves.iter().map(|(old, _)| old.clone()).collect();
    let stored = versions(session, projection, old_keys.into_iter()).await?;
    Ok(moves.iter().any(|(old, source)| {
        let is_as_far = |version: &Version| shows(&version.source, source);
        !stored.get(old).is_some_and(|row| is_as_far(&row.version))
            && !seen.items.iter().any(|item| item.change.key == *old && is_as_far(&item.version))
            && !seen.lasts.iter().all(|last| last.as_ref().is_some_and(is_as_far))
    }))
}
