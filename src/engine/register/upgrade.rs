//! Examines projections of stored format 1, which did not record whether a projection is complete. Each counts as
//! complete, unless its checkpoints, audit entries or last applied records suggest otherwise. Then it is reloaded.

use std::collections::BTreeMap;

use super::columns;
use crate::base::error::{Attempt, RECORDS_LOST};
use crate::decode::Snapshot::{First, FirstOfTable, Row};
use crate::kafka::{Record, read_ranges};
use crate::pipeline::{Pipeline, Projection};
use crate::projection::order::across_partitions;
use crate::projection::stage::Dependencies;
use crate::store::Session;
use crate::store::formats::audit::{self, AuditAction, Entry};
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::columns::Catalogue;
use crate::store::formats::reload::Request;
use crate::store::formats::row::Version;

/// What the data of format 1 yields, by projection: the reloads to request and the first column catalogues.
#[derive(Default)]
pub struct Format1Data {
    pub reloads: BTreeMap<String, Request>,
    pub samples: BTreeMap<String, Catalogue>,
}

pub async fn examine_format_1(
    deps: &Dependencies,
    session: &mut dyn Session,
    pipeline: &Pipeline,
) -> Attempt<Format1Data> {
    let mut names: Vec<_> = pipeline.projections().iter().map(|projection| projection.name.as_str()).collect();
    let bases = Basis::load(session, &names).await?;
    names.retain(|name| bases.iter().all(|basis| basis.collection != *name));
    let checkpoints = checkpoint::load_without_pending(session, &pipeline.name, &names).await?;
    let history = audit::history(session, &pipeline.name, &names).await?;
    let mut found = Format1Data::default();
    for own in checkpoints.chunk_by(|a, b| a.stream == b.stream) {
        let name = &own[0].stream;
        let mut request = after_loss(own, &Vec::from_iter(history.iter().filter(|entry| entry.stream == *name)));
        if let Some(projection) = pipeline.projections().iter().find(|projection| projection.name == *name) {
            // Read two offsets, because the last may be a Kafka transaction marker.
            if is_within_snapshot(deps, projection, last_records(deps, projection, own, 2).await?).await? {
                request = Some(Request::reading("the earlier release stopped within a snapshot").and(request));
            }
            let records = last_records(deps, projection, own, columns::SAMPLE).await?;
            let (sample, reload) = columns::sample(deps, session, projection, &records).await?;
            found.samples.insert(name.clone(), sample);
            request = reload.map(|reload| reload.and(request.clone())).or(request);
        }
        found.reloads.extend(request.map(|request| (name.clone(), request)));
    }
    Ok(found)
}

/// Requests a reload if records were lost or the topic was recreated. A loss before the last `prune` does not count,
/// because `prune` was the last step after a new snapshot.
fn after_loss(checkpoints: &[Checkpoint], history: &[&Entry]) -> Option<Request> {
    let since_prune = history.rsplit(|entry| entry.action == AuditAction::Prune).next().unwrap_or_default();
    let lost = since_prune.iter().any(|entry| entry.code.as_deref() == Some(RECORDS_LOST.id))
        || since_prune.len() == history.len() && checkpoints.iter().any(|at| at.first_seen.start > 0);
    let new_log = checkpoints.iter().any(|at| at.epoch > 0);
    let cause = if lost { "retention took some of its records unread" } else { "its topic was once recreated" };
    (lost || new_log).then(|| Request { lost, new_log, ..Request::reading(cause) })
}

/// Reads the records at the last `offsets` offsets that each partition has applied.
async fn last_records(
    deps: &Dependencies,
    projection: &Projection,
    checkpoints: &[Checkpoint],
    offsets: i64,
) -> Attempt<Vec<Record>> {
    let names = match projection.topic_pattern {
        Some(_) => deps.broker.topic_names().await?,
        None => projection.listed_topics().to_vec(),
    };
    let mut topics = deps.broker.describe(names).await?.into_iter();
    let Some((name, topic)) = topics.find(|(_, topic)| topic.id_of(0) == Some(&checkpoints[0].topic_id)) else {
        return Ok(Vec::new());
    };
    let mut last_records = BTreeMap::new();
    for (partition, bounds) in deps.broker.bounds(topic.partitions(&name)).await? {
        let own = checkpoints.iter().find(|at| at.partition == partition.number);
        if let Some(end) = own.map(|at| at.offset).filter(|end| bounds.contains(&(end - 1))) {
            last_records.insert(partition, bounds.start.max(end - offsets)..end);
        }
    }
    let mut last = Vec::new();
    read_ranges(deps.broker.as_ref(), last_records, deps.tuning.batch, |_, record| last.push(record)).await?;
    Ok(last)
}

/// Whether the latest of these records is a snapshot row other than the snapshot's last.
async fn is_within_snapshot(deps: &Dependencies, projection: &Projection, last: Vec<Record>) -> Attempt<bool> {
    let (mut decoder, mut records) = (deps.decoder.clone(), Vec::new());
    for record in last {
        let source = decoder.source(projection, &record.message).await?;
        records.push(Version { time: record.time, source, ..Version::default() });
    }
    let is_inner = |record: &Version| matches!(record.source.snapshot, Some(First | FirstOfTable | Row));
    let latest = records.iter().max_by(|a, b| across_partitions(a, b).then(is_inner(b).cmp(&is_inner(a))));
    Ok(latest.is_some_and(is_inner))
}
