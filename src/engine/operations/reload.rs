//! `reload`: asks the service to make a projection equal to its topic, and first counts the rows that this will remove.

use std::collections::BTreeMap;

use crate::base::error::{Attempt, BAD_REQUEST};
use crate::engine::worker::save_start::StartPlan;
use crate::kafka::{Compaction, Partition, read_ranges};
use crate::projection::stage::{Context, Stream};
use crate::store::formats::audit::{self, AuditAction, Entry};
use crate::store::formats::marker;
use crate::store::formats::reload::Request;
use crate::store::formats::row::{self, Row};
use crate::store::retry::retry_on_conflict;
use crate::store::{self, Session, transaction};

const PAGE: usize = 2_000;

#[derive(Debug, Default)]
pub struct ReloadEstimate {
    /// `held` counts the live rows whose last record is still in the topic, and `lost` the other live rows.
    pub held: usize,
    pub lost: usize,
    /// Whether retention has deleted any of the topic's records.
    pub is_trimmed: bool,
    /// Whether rows have been pruned. A pruned row comes back if the topic still holds it.
    pub is_pruned: bool,
}

/// With `with_skipped`, the records that operators have skipped are applied after all.
pub async fn reload(context: &Context, stream: &Stream, with_skipped: bool, execute: bool) -> Attempt<ReloadEstimate> {
    let index = super::projection_of(stream)?;
    let mut session = context.deps.store.session().await?;
    let session = session.as_mut();
    let start_plan = retry_on_conflict!(super::draft(context, stream, session))?;
    super::reject_removed_topics(stream, &start_plan)?;
    let mut checkpoints = start_plan.wanted.checkpoints.iter();
    if let Some((at, obstacle)) = checkpoints.find_map(|at| Some((at, start_plan.observed.obstacle(at)?))) {
        let topic = stream.in_kafka(at.partition).topic;
        let message = format!("{topic} needs `offsets reset --to-earliest` first: {obstacle}");
        return Err(BAD_REQUEST.error(message).into());
    }
    let forecast = forecast(context, stream, session, &start_plan).await?;
    if execute {
        retry_on_conflict!(request(context, stream, index, session, with_skipped))?;
    }
    Ok(forecast)
}

async fn forecast(
    context: &Context,
    stream: &Stream,
    session: &mut dyn Session,
    start_plan: &StartPlan,
) -> Attempt<ReloadEstimate> {
    let (bounds, broker) = (&start_plan.observed.bounds, &context.deps.broker);
    // For a compacted topic: the offsets that still hold a record.
    let mut offsets = BTreeMap::<i32, Vec<i64>>::new();
    if broker.compaction(&stream.topic).await? != Compaction::Off {
        offsets.extend(bounds.keys().map(|&partition| (partition, Vec::new())));
        let ranges = bounds.iter().map(|(&number, bounds)| (Partition::new(&stream.topic, number), bounds.clone()));
        read_ranges(broker.as_ref(), ranges.collect(), context.deps.tuning.batch, |partition, record| {
            offsets.entry(partition.number).or_default().push(record.offset)
        })
        .await?;
    }
    let epoch = start_plan.wanted.checkpoints.first().map(|checkpoint| checkpoint.epoch);
    let is_held = |Row { version, .. }: &Row| {
        let Some(bounds) = bounds.get(&version.partition).filter(|_| Some(version.epoch) == epoch) else {
            return false;
        };
        let is_there = offsets.get(&version.partition).is_none_or(|own| own.binary_search(&version.offset).is_ok());
        version.offset >= bounds.end || version.offset >= bounds.start && is_there
    };

    let history = audit::history(session, context.name(), &[&stream.name]).await?;
    let mut forecast = ReloadEstimate {
        is_trimmed: bounds.values().any(|bounds| bounds.start > 0),
        is_pruned: history.iter().any(|entry| entry.action == AuditAction::Prune),
        ..ReloadEstimate::default()
    };
    let mut after = None;
    loop {
        let page = session.page(&stream.name, after, PAGE, row::meta_fields()).await?;
        for document in &page {
            match Row::from_document_if_ours(document)? {
                Some(Row { columns: None, .. }) => {}
                Some(row) if is_held(&row) => forecast.held += 1,
                _ => forecast.lost += 1,
            }
        }
        let Some(last) = page.last() else { return Ok(forecast) };
        after = Some(store::id(last).into());
    }
}

async fn request(
    context: &Context,
    stream: &Stream,
    index: usize,
    session: &mut dyn Session,
    with_skipped: bool,
) -> Attempt<()> {
    transaction!(session, async {
        let (mut basis, checkpoints) = super::stored(context, stream, session).await?;
        basis.request_reload(Request { exact: true, lost: true, ..Request::reading("an operator asked") });
        basis.save(session).await?;
        marker::outdate_for_reload(session, &context.pipeline, index).await?;
        let entry = Entry { with_skipped, ..super::entry(AuditAction::Reload, stream, &checkpoints)? };
        audit::record(context.deps.store.as_ref(), session, &[entry]).await
    })
}
