//! `offsets reset`: moves a topic's checkpoints, and keeps a record of every move.

use std::collections::BTreeMap;

use crate::deployment::{Deployment, Stream, contend};
use crate::error::{Attempt, BAD_REQUEST, Fault};
use crate::log::Partition;
use crate::state::audit::{Entry, Intervention};
use crate::state::checkpoint::Checkpoint;
use crate::state::pending::Pending;
use crate::store::Session;
use crate::worker::reconcile::{first, move_to};
use crate::worker::settle::Settlement;

#[derive(Debug, Clone, Copy)]
pub enum Target {
    Offset(i64),
    Earliest,
    Latest,
    /// Milliseconds since 1970.
    Time(i64),
    Shift(i64),
}

#[derive(Debug, Clone, Copy)]
pub struct Reset {
    /// `None` for all of them.
    pub partition: Option<i32>,
    pub target: Target,
    /// Otherwise it is a dry run.
    pub execute: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Move {
    pub partition: i32,
    pub from: i64,
    pub to: i64,
    /// `None` when the partition stays where it is.
    pub action: Option<Intervention>,
}

pub async fn reset(deployment: &Deployment, stream: &Stream, request: Reset) -> Attempt<Vec<Move>> {
    let mut session = deployment.site.store.session().await?;
    contend!(attempt(deployment, stream, session.as_mut(), request))
}

async fn attempt(
    deployment: &Deployment,
    stream: &Stream,
    session: &mut dyn Session,
    request: Reset,
) -> Attempt<Vec<Move>> {
    let mut settlement = super::draft(deployment, stream, session).await?;
    let count = settlement.observed.bounds.len();
    if let Some(partition) = request.partition.filter(|partition| !settlement.observed.bounds.contains_key(partition)) {
        return Err(BAD_REQUEST
            .error(format_args!("{} has no partition {partition}: it has {count}", stream.topic))
            .into());
    }
    let at_time = match request.target {
        Target::Time(time) => deployment.site.log.offsets_at(Partition::all(&stream.topic, count as i32), time).await?,
        _ => BTreeMap::new(),
    };
    let before = settlement.wanted.checkpoints.clone();
    let is_new_log = settlement.observed.is_another_log(&before);
    if is_new_log {
        if let Target::Shift(_) = request.target {
            return Err(BAD_REQUEST
                .error("the topic was recreated, so there is no offset to shift from; use --to-earliest")
                .into());
        }
        begin_epoch(deployment, stream, &mut settlement)?;
    }

    let mut moves = Vec::new();
    for checkpoint in &mut settlement.wanted.checkpoints {
        let (partition, from) = (checkpoint.partition, checkpoint.position);
        let bounds = settlement.observed.bounds.get(&partition).ok_or(Fault::Stale)?;
        let is_chosen = request.partition.is_none_or(|chosen| chosen == partition);
        let to = match request.target {
            _ if !is_chosen && !is_new_log => continue,
            Target::Offset(offset) if is_chosen => offset,
            Target::Latest if is_chosen => bounds.end,
            Target::Time(_) if is_chosen => {
                at_time.get(&Partition::new(&stream.topic, partition)).copied().unwrap_or(bounds.end)
            }
            Target::Shift(by) => from.saturating_add(by),
            _ => bounds.start,
        };
        // As Kafka's own tool does.
        let to = to.clamp(bounds.start, bounds.end.max(bounds.start));
        let entry = if is_new_log {
            let old = before.iter().find(|old| old.partition == partition);
            let code = old.and_then(|old| Some(old.halt.as_ref()?.code.clone()));
            Some(Entry {
                code,
                ..Entry::new(Intervention::NewEpoch, &stream.topic, checkpoint, old.map_or(0, |old| old.position)..to)
            })
        } else {
            (to != from).then(|| Entry::of_move(&stream.topic, checkpoint, to))
        };
        moves.push(Move {
            partition,
            from: entry.as_ref().map_or(from, |entry| entry.from),
            to,
            action: entry.as_ref().map(|entry| entry.action),
        });
        if let Some(entry) = entry {
            settlement.wanted.audit.push((entry, checkpoint.halted_before(to)));
            move_to(stream, checkpoint, to);
        }
    }
    if request.execute {
        settlement.commit(deployment, stream, session).await?;
    }
    Ok(moves)
}

/// Puts every partition at the start of the new log, in an epoch whose records are newer than all stored rows.
fn begin_epoch(deployment: &Deployment, stream: &Stream, settlement: &mut Settlement) -> Attempt<()> {
    let (old, observed) = (std::mem::take(&mut settlement.wanted.checkpoints), &settlement.observed);
    let epoch = old.iter().map(|checkpoint| checkpoint.epoch + 1).max().unwrap_or_default();
    // The new topic may have fewer partitions, so the first takes over all that is pending.
    let mut pending = Pending::default();
    for bytes in old.iter().flat_map(|checkpoint| &checkpoint.pending) {
        pending.merge(Pending::from_bytes(bytes, &deployment.pipeline)?);
    }
    let mut pending = pending.to_bytes(&deployment.pipeline)?;
    for (&partition, bounds) in &observed.bounds {
        let known = old.iter().find(|checkpoint| checkpoint.partition == partition).cloned();
        let base = known.unwrap_or_else(|| first(deployment, stream, old.first(), partition, observed));
        let pending = pending.take();
        let mut checkpoint = Checkpoint {
            pending_from: pending.as_ref().map(|_| 0),
            pending,
            stray: observed.unmarked(partition),
            ..base
        };
        checkpoint.begin_epoch(epoch, &observed.topic_id, bounds.clone());
        settlement.wanted.checkpoints.push(checkpoint);
    }
    Ok(())
}
