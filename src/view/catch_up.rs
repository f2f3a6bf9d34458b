//! Waits for a view's inputs before a failed build counts as an error. Partitions and views advance independently, so
//! for a moment a build can see rows that never existed together, such as an order beside a total that lacks it.

use std::collections::BTreeMap;

use super::view_of;
use crate::base::error::Attempt;
use crate::kafka::{Partition, partitions_of};
use crate::projection::stage::{Context, GracePeriod, PartitionBatch};
use crate::store::Session;
use crate::store::formats::checkpoint::{self, Checkpoint};

/// How far the projections must get.
#[derive(Clone, Copy, PartialEq)]
pub enum Until {
    /// They have sent the triggers for the rows that they had.
    RowsStored,
    /// They have applied every record that was in their topics.
    RecordsInKafka,
}

/// Whether the view's projections have got that far since the wait began, and then each view between them and this one.
/// True only from the call after the one that saw this, so that the build has been retried meanwhile.
pub async fn has_caught_up(
    session: &mut dyn Session,
    context: &Context,
    part: &mut PartitionBatch,
    until: Until,
) -> Attempt<bool> {
    let (mut levels, broker) = (context.levels(view_of(context, part)), context.deps.broker.as_ref());
    levels.pop();
    // Whole transactions leave the rows as the source had them, and the next one waits for this view.
    levels[0].retain(|&source| context.transactions_of(source).is_none());
    let (passed, awaited) = GracePeriod::of(part).awaited.get_or_insert_default();
    let was_done = *passed >= levels.len();
    while let Some(level) = levels.get(*passed) {
        let streams = Vec::from_iter(level.iter().map(|&stream| &context.streams[stream]));
        let names = Vec::from_iter(streams.iter().map(|stream| stream.name.as_str()));
        let stored = checkpoint::load_without_pending(session, context.name(), &names).await?;
        let with_partition = |checkpoint: Checkpoint| {
            let stream = streams.iter().find(|stream| stream.name == checkpoint.stream)?;
            Some((Partition::new(&stream.topic, checkpoint.partition), checkpoint))
        };
        let stored: BTreeMap<_, _> = stored.into_iter().filter_map(with_partition).collect();
        if awaited.is_empty() && *passed == 0 && until == Until::RowsStored {
            awaited.extend(stored.iter().map(|(partition, checkpoint)| (partition.clone(), checkpoint.position)));
        } else if awaited.is_empty() {
            let partitions = partitions_of(broker, streams.iter().map(|stream| stream.topic.clone()).collect()).await?;
            *awaited = broker.high_watermarks(partitions).await?;
        }
        // A reload moves a checkpoint back, but then starts this view's backfill, which ends the wait.
        awaited.retain(|partition, end| match stored.get(partition) {
            Some(at) => at.backfill.is_some() || at.settled() < *end,
            None => *end > 0,
        });
        if !awaited.is_empty() {
            break;
        }
        *passed += 1;
    }
    Ok(was_done)
}
