//! `offsets reset`: moves a topic's checkpoints, and keeps a record of every move.

use std::collections::BTreeMap;

use crate::deployment::{Deployment, Stream, contend};
use crate::error::{Attempt, BAD_REQUEST, CHANGES_MISSING, Fault};
use crate::log::Partition;
use crate::state::audit::{Entry, Intervention};
use crate::state::basis::Basis;
use crate::state::checkpoint::{self, Checkpoint};
use crate::state::evidence::After;
use crate::state::pending::Pending;
use crate::state::reload::{Reload, Request};
use crate::store::Session;
use crate::worker::reconcile::{DIVERGED, first, move_to, notice_holes};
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
    let is_new_log = stream.is_source() && settlement.observed.is_another_log(&before);
    if is_new_log {
        if let Target::Shift(_) = request.target {
            return Err(BAD_REQUEST
                .error("the topic is another log, so there is no offset to shift from; use --to-earliest")
                .into());
        }
        let basis = Basis::load(session, &[&stream.name]).await?.pop();
        begin_epoch(deployment, stream, &mut settlement, basis.is_some_and(|basis| basis.topic != stream.topic))?;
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
            move_to(stream, checkpoint, to, &settlement.observed);
        }
    }
    notice_holes(&before, &mut settlement.wanted.checkpoints, &settlement.observed);
    if request.execute {
        settlement.commit(deployment, stream, session).await?;
    }
    Ok(moves)
}

/// Puts every partition at the start of the new log, in a new epoch, and reloads the projection from it.
fn begin_epoch(deployment: &Deployment, stream: &Stream, settlement: &mut Settlement, renamed: bool) -> Attempt<()> {
    let (old, observed) = (std::mem::take(&mut settlement.wanted.checkpoints), &settlement.observed);
    let epoch = old.iter().map(|checkpoint| checkpoint.epoch + 1).max().unwrap_or_default();
    // The new topic may have fewer partitions, so the first takes over all that is pending.
    let mut pending = Pending::default();
    for bytes in old.iter().flat_map(|checkpoint| &checkpoint.pending) {
        pending.merge(Pending::from_bytes(bytes, &deployment.pipeline)?);
    }
    let mut pending = pending.to_bytes(&deployment.pipeline)?;
    let request = Request { new_log: true, renamed, ..Request::reading("its topic is another log now") };
    let reload = Reload {
        request: request.and(old.iter().find_map(|checkpoint| Some(checkpoint.reload.as_ref()?.request.clone()))),
        since: observed.at,
        until: 0,
        trimmed: observed.bounds.values().any(|bounds| bounds.start > 0),
        compacted: false,
        is_overtaken: false,
    };
    // A snapshot in a restored log may lack rows itself, or be older than what was lost. Only a new one counts.
    let is_restored = old.iter().any(|checkpoint| checkpoint.topic_id == DIVERGED);
    let pass = checkpoint::new_pass();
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
        checkpoint.begin_reload(pass, reload.clone(), bounds);
        let what = if is_restored { "restored or cut short" } else { "recreated or changed" };
        let doubt = CHANGES_MISSING.error(format_args!("the topic was {what}, and no whole snapshot has followed"));
        checkpoint
            .evidence
            .doubt(doubt, if is_restored { After::Restore } else { After::hole(bounds.start, observed.at) });
        settlement.wanted.checkpoints.push(checkpoint);
    }
    Ok(())
}
