//! `prune`: removes the rows that a fresh snapshot did not carry. A snapshot has no deletes, so a row that was deleted
//! while the connector was away would otherwise stay for good.
//!
//! Each page of rows is removed in one transaction with a backfill of the views that show them, so the command can be
//! interrupted and run again.

use std::time::Duration;

use bson::{DateTime, RawBson};

use crate::deployment::{Deployment, Feeds, Stream, contend};
use crate::error::{Attempt, BAD_REQUEST, Fault};
use crate::log::Partition;
use crate::monitor::survey::Survey;
use crate::pipeline::Projection;
use crate::pipeline::spec::Deletes;
use crate::publish::Events;
use crate::state::audit::{self, Entry, Intervention};
use crate::state::checkpoint::{self, Checkpoint};
use crate::state::row::{self, Row, Version};
use crate::store::{self, Fields, Query, Session, Writes, finish};
use crate::value::Key;

const PAGE: usize = 2_000;
/// How many times the topic is given a fifth of a second to be read up to its end.
const CATCH_UP_ROUNDS: usize = 50;

#[derive(Debug, Default, PartialEq)]
pub struct Pruned {
    pub removed: usize,
    pub kept: usize,
}

/// `before` is in milliseconds since 1970. Without `execute` the rows are only counted.
pub async fn prune(deployment: &Deployment, stream: &Stream, before: i64, execute: bool) -> Attempt<Pruned> {
    let Feeds::Projection(index) = stream.feeds else {
        return Err(BAD_REQUEST.error("only a projection's topic can be pruned").into());
    };
    let witness = check_snapshot_is_in(deployment, stream, before).await?;
    let mut session = deployment.site.store.session().await?;
    let (session, projection) = (session.as_mut(), &deployment.pipeline.projections()[index]);
    let readers = deployment.pipeline.views.iter().filter(|view| view.sources().contains(&index));
    let entry = Entry {
        before: Some(DateTime::from_millis(before)),
        ..Entry::new(Intervention::Prune, &stream.topic, &witness, 0..0)
    };
    let mut removal = Removal {
        deployment,
        projection,
        index,
        views: readers.map(|view| view.name.as_str()).collect(),
        before,
        entry: Some(entry),
    };

    let limit = if needs_columns(projection) { PAGE / 20 } else { PAGE };
    let (mut pruned, mut after) = (Pruned::default(), None::<RawBson>);
    loop {
        let page = session.page(&projection.name, after, limit, bookkeeping()).await?;
        let mut old = Vec::new();
        for document in &page {
            let row = Row::from_document(document, projection)?;
            match row.columns {
                Some(_) if row.version.time < before => old.push(RawBson::from(store::id(document))),
                Some(_) => pruned.kept += 1,
                None => {}
            }
        }
        pruned.removed += if execute && !old.is_empty() { contend!(removal.remove(session, &old))? } else { old.len() };
        let Some(last) = page.last() else { return Ok(pruned) };
        after = Some(store::id(last).into());
    }
}

fn needs_columns(projection: &Projection) -> bool {
    projection.deletes == Deletes::Soft || projection.publish.is_some()
}

fn bookkeeping() -> Fields {
    Fields::Only(vec![row::META.to_owned(), row::STATE.to_owned()])
}

/// Refuses a time after every record, and a topic that is not read to its end: either would remove rows that the
/// snapshot does carry. Returns one of the topic's checkpoints.
async fn check_snapshot_is_in(deployment: &Deployment, stream: &Stream, before: i64) -> Attempt<Checkpoint> {
    let refuse = |why: &str| Fault::from(BAD_REQUEST.error(format_args!("{} {why}", stream.topic)));
    let mut survey = contend!(Survey::read(deployment))?;
    let ends: Vec<_> = survey
        .logs
        .iter()
        .flat_map(|logs| logs.bounds_of(stream))
        .map(|(partition, bounds)| (partition, bounds.end))
        .collect();
    if deployment.site.log.offsets_at(Partition::all(&stream.topic, ends.len() as i32), before).await?.is_empty() {
        return Err(refuse("has no record at or after that time, so no snapshot"));
    }
    for _ in 0..CATCH_UP_ROUNDS {
        let read = ends.iter().map(|&(partition, end)| {
            survey.checkpoint(stream, partition).filter(|checkpoint| checkpoint.position >= end)
        });
        if let Some(witness) = read.collect::<Option<Vec<_>>>().and_then(|all| all.first().copied()) {
            return Ok(witness.clone());
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
        survey = contend!(Survey::read(deployment))?;
    }
    Err(refuse("has not been read to its end; wait until its lag is 0"))
}

struct Removal<'a> {
    deployment: &'a Deployment,
    projection: &'a Projection,
    index: usize,
    views: Vec<&'a str>,
    before: i64,
    /// Stored with the first page.
    entry: Option<Entry>,
}

impl Removal<'_> {
    /// Returns how many of the rows were still old.
    async fn remove(&mut self, session: &mut dyn Session, ids: &[RawBson]) -> Attempt<usize> {
        let projection = self.projection;
        session.begin().await?;
        let body = async {
            self.deployment.catalog.hold_current(session).await?;
            // First, or busy owners would always have written these by the time that the rows are.
            let mut triggers = checkpoint::load(session, self.deployment.name(), &self.views).await?;
            triggers.iter_mut().for_each(Checkpoint::start_backfill);
            checkpoint::save(session, &mut triggers).await?;

            let (mut writes, mut events) =
                (Writes::default(), Events::of_projection(&self.deployment.pipeline, self.index));
            let fields = if needs_columns(projection) { Fields::All } else { bookkeeping() };
            for document in
                session.find(Query::by_id(&projection.name, ids.to_vec()).fields(fields), usize::MAX).await?
            {
                let row = Row::from_document(&document, projection)?;
                let key = Key::from_id(store::id(&document), projection.key.len());
                let Some(key) = key.filter(|_| row.columns.is_some() && row.version.time < self.before) else {
                    continue;
                };
                // Just after its last record: a replay of that does not revive the row, and any later record does.
                let version = Version { offset: row.version.offset + 1, ..row.version };
                let remains = row.last().filter(|_| projection.deletes == Deletes::Soft);
                let marker = Row { version, columns: None, remains }.to_document(&key, projection);
                events.row(Some(&document), &marker, &row.version)?;
                writes.replace.push(marker);
            }
            events.store(session).await?;
            let removed = writes.replace.len();
            session.write(&projection.name, writes).await?;
            audit::record(session, self.entry.as_slice()).await?;
            Ok(removed)
        };
        let body = body.await;
        let removed = finish(session, body).await?;
        self.entry = None;
        Ok(removed)
    }
}
