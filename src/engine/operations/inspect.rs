//! `inspect`: one view document, a fresh build of it and the rows behind it, all from one snapshot, and what may
//! explain a difference. The result is also the shape of `inspect --json`, which docs/inspect.md describes.
//!
//! No record is read from Kafka, so nothing is shown that the service does not store.

use bson::RawDocumentBuf;
use serde::Serialize;
use serde_json::Value;

use crate::base::error::{Action, Attempt, Error, Fault};
use crate::base::value::{Difference, Key, differences, json};
use crate::engine::monitor::freshness;
use crate::engine::monitor::sample::{BrokerState, Sample, StoreState};
use crate::engine::monitor::sources::SourceFacts;
use crate::engine::monitor::status::{Status, TopicState};
use crate::engine::plan::report::Problem;
use crate::kafka::Partition;
use crate::pipeline::Table;
use crate::projection::stage::Context;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::pending::Times;
use crate::store::formats::row::{Row, Version};
use crate::store::formats::{held, skipped};
use crate::store::retry::retry_on_conflict;
use crate::store::{MAX_READ_BYTES, Query, Session};
use crate::view::documents::{Roots, compare};
use crate::view::lookups::LookupCache;
use crate::view::trace::{Fate, Place, Trace, Verdict, caught};

const FORMAT: u32 = 1;
const MAX_DIFFERENCES: usize = 50;
/// How often a document that keeps changing is compared.
const MAX_ATTEMPTS: usize = 5;

pub struct Request {
    pub view: usize,
    pub root: Key,
    /// The rows to ask about, each by its table's key.
    pub rows: Vec<(Table, Key)>,
    pub max_rows: usize,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Inspection {
    pub format: u32,
    pub view: String,
    pub id: Value,
    pub state: State,
    pub stored: Option<Value>,
    pub fresh: Option<Value>,
    /// Why there is no fresh build.
    pub error: Option<Problem>,
    pub differences: Vec<Mismatch>,
    /// `None` if the stored and the fresh document agree.
    pub cause: Option<Cause>,
    pub rows: Vec<TracedRow>,
    /// Whether the document has more rows than `rows` lists.
    pub rows_cut: bool,
    /// The embeds that may leave out more rows than `rows` lists.
    pub more_left_out: Vec<String>,
    pub asked: Vec<TracedRow>,
    pub up_to_date: bool,
    pub reason: Option<String>,
    /// The view's topics, and those of all that it reads, that have a lag or are not running.
    pub behind: Vec<Behind>,
    pub skipped_rows: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    Equal,
    /// There is no document, and there should be none.
    Absent,
    Different,
    Missing,
    Extra,
    Unbuildable,
}

/// What explains that the stored document is not the fresh one.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Cause {
    /// `onError: holdDocument` holds this document.
    Held,
    Halted,
    Paused,
    Rebuilding,
    /// Triggers are waiting, and one of them may be this document's.
    Lag,
    /// Kafka did not answer.
    Unknown,
    Unexplained,
}

/// A side is left out if it has no value at the path.
#[derive(Debug, Serialize)]
pub struct Mismatch {
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stored: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fresh: Option<Value>,
}

#[derive(Debug, Serialize)]
pub struct TracedRow {
    pub view: String,
    /// The embed's `as`; empty for the root.
    pub embed: String,
    pub depth: usize,
    pub table: String,
    /// The row's `_id`. `None` if the entry is about no row in particular.
    pub key: Option<Value>,
    pub verdict: Verdict,
    pub detail: String,
    /// The last record that was applied to the row, and a later one that an operator has skipped.
    pub record: Option<Position>,
    pub skipped: Option<Position>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Position {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    pub time: Option<String>,
    /// Whether the topic has been recreated or restored since, so that the offset no longer leads to the record.
    pub earlier_log: bool,
}

#[derive(Debug, Serialize)]
pub struct Behind {
    pub topic: String,
    pub state: TopicState,
    pub lag: i64,
    pub halt: Option<String>,
}

/// What one snapshot shows.
struct Seen {
    stored: Option<RawDocumentBuf>,
    fresh: Result<Option<RawDocumentBuf>, Error>,
    rows: Vec<Found>,
    asked: Vec<Found>,
    is_held: bool,
    is_cut: bool,
    more_left_out: Vec<Place>,
}

struct Found {
    place: Place,
    depth: usize,
    table: Table,
    key: Option<Key>,
    fate: Fate,
    version: Option<Version>,
    skipped: Option<Version>,
}

impl Seen {
    fn state(&self) -> State {
        match (&self.stored, &self.fresh) {
            (_, Err(_)) => State::Unbuildable,
            (None, Ok(None)) => State::Absent,
            (None, Ok(Some(_))) => State::Missing,
            (Some(_), Ok(None)) => State::Extra,
            (Some(stored), Ok(Some(fresh))) if stored == fresh => State::Equal,
            _ => State::Different,
        }
    }
}

pub async fn inspect(context: &Context, request: &Request) -> Attempt<Inspection> {
    let mut session = context.deps.store.session().await?;
    let mut seen = retry_on_conflict!(in_one_snapshot(context, session.as_mut(), request))?;
    let mut attempts = 1;
    loop {
        let sample = sample(context).await?;
        let cause = match seen.state() {
            State::Equal | State::Absent => None,
            _ if seen.is_held => Some(Cause::Held),
            _ => Some(cause(context, request.view, &sample)),
        };
        if cause != Some(Cause::Unexplained) {
            return Ok(report(context, request, seen, cause, &sample));
        }
        // Nothing is waiting now. If something was at the time of the snapshot, then the documents have changed since.
        let again = retry_on_conflict!(in_one_snapshot(context, session.as_mut(), request))?;
        let is_same = (&again.stored, &again.fresh) == (&seen.stored, &seen.fresh);
        if is_same || attempts == MAX_ATTEMPTS {
            return Ok(report(context, request, seen, if is_same { cause } else { Some(Cause::Lag) }, &sample));
        }
        (seen, attempts) = (again, attempts + 1);
    }
}

/// Without Kafka, the sample has only what MongoDB knows.
async fn sample(context: &Context) -> Attempt<Sample> {
    let mut sample = Sample { stored: StoreState::read(context, Default::default()).await?, ..Sample::default() };
    match retry_on_conflict!(BrokerState::read(context, sample.stored.now)) {
        Err(Fault::Failed(outage)) if outage.code.action == Action::Wait => {}
        kafka => {
            sample.kafka = Some(kafka?);
            sample.source_facts = SourceFacts::default().fetch_missing(context, &sample).await?;
        }
    }
    sample.judge(context);
    Ok(sample)
}

/// A fresh build reads the same tables as the service's. So a source's lag or halt explains no difference.
fn cause(context: &Context, view: usize, sample: &Sample) -> Cause {
    let (index, name) = (context.triggers_of(view), &context.pipeline.views[view].name);
    let (stream, inputs) = (&context.streams[index], context.levels(view).concat());
    let (own, inputs) =
        (sample.stored.of(stream), inputs.iter().map(|&input| sample.stored.of(&context.streams[input])));
    let has_input = |holds: &dyn Fn(&Checkpoint) -> bool| inputs.clone().flatten().any(holds);
    let mut ends = sample.kafka.iter().flat_map(|kafka| kafka.ends_of(stream));
    match () {
        () if own.iter().any(|at| at.halt.is_some()) => Cause::Halted,
        () if own.iter().any(|at| at.paused) => Cause::Paused,
        () if own.iter().any(|at| at.backfill.is_some()) || has_input(&|at| at.holds_back(name)) => Cause::Rebuilding,
        () if sample.kafka.is_none() => Cause::Unknown,
        () if sample.is_backfilling(stream) || sample.findings[index].step.is_some() => Cause::Rebuilding,
        () if has_input(&|at| at.pending_from.is_some()) => Cause::Lag,
        () if ends.any(|(number, end)| sample.checkpoint(stream, number).is_none_or(|at| at.settled() < end)) => {
            Cause::Lag
        }
        () => Cause::Unexplained,
    }
}

async fn in_one_snapshot(context: &Context, session: &mut dyn Session, request: &Request) -> Attempt<Seen> {
    session.begin().await?;
    let seen = look(context, session, request).await;
    session.abort().await;
    seen
}

async fn look(context: &Context, session: &mut dyn Session, request: &Request) -> Attempt<Seen> {
    let (pipeline, Request { view, root, .. }) = (&*context.pipeline, request);
    let (planned, roots) = (&pipeline.views[*view], Roots::from([(root.clone(), Times::default())]));
    let stored = session.find(Query::by_id(&planned.name, vec![root.to_id(&planned.key)]), MAX_READ_BYTES).await?.pop();
    let compared = caught(compare(session, pipeline, *view, &roots, &mut LookupCache::none(), true).await)?;
    let fresh = compared.map(|mut compared| compared.pop().and_then(|comparison| comparison.wanted));
    let held = held::load(session, context.name(), &[&planned.name]).await?;
    let is_held = held.iter().any(|held| held.root().as_ref() == Some(root));

    let (mut trace, mut asked) = (Trace::new(session, pipeline, request.max_rows), Vec::new());
    trace.list(*view, root, 0).await?;
    for (table, key) in &request.rows {
        for (place, fate) in trace.locate((*view, root), (*table, key)).await? {
            asked.push(Found {
                place,
                depth: 0,
                table: *table,
                key: Some(key.clone()),
                fate,
                version: None,
                skipped: None,
            });
        }
    }
    let Trace { entries, is_cut, more_left_out, .. } = trace;
    let mut rows = Vec::from_iter(entries.into_iter().map(|it| {
        let table = pipeline.views[it.place.view].written[it.place.node].table;
        Found {
            place: it.place,
            depth: it.depth,
            table,
            key: it.key,
            fate: it.fate,
            version: it.version,
            skipped: None,
        }
    }));
    for found in rows.iter_mut().chain(&mut asked) {
        let (Table::Projection(index), Some(key)) = (found.table, &found.key) else { continue };
        let projection = &pipeline.projections()[index];
        if found.version.is_none() {
            let row = session.find(Query::by_id(&projection.name, vec![key.to_id(&projection.key)]), MAX_READ_BYTES);
            found.version = row
                .await?
                .pop()
                .map(|row| Row::from_document_if_ours(&row))
                .transpose()?
                .flatten()
                .map(|it| it.version);
        }
        found.skipped = skipped::records(session, &projection.name, [key].into_iter()).await?.remove(key);
    }
    Ok(Seen { stored, fresh, rows, asked, is_held, is_cut, more_left_out })
}

fn traced(context: &Context, sample: &Sample, found: Found) -> TracedRow {
    let (pipeline, Found { place, depth, table, key, fate, version, skipped }) = (&context.pipeline, found);
    let position = |version: Option<Version>| {
        let (Table::Projection(index), Some(version)) = (table, version) else { return None };
        let stream = &context.streams[index];
        let Partition { topic, number } = stream.in_kafka(version.partition);
        let own = sample.stored.of(stream).iter().find(|at| at.partition == version.partition);
        let is_replaced = |at: &Checkpoint| {
            at.epoch != version.epoch || sample.kafka.is_some() && sample.checkpoint(stream, at.partition).is_none()
        };
        let time = bson::DateTime::from_millis(version.time).try_to_rfc3339_string().ok();
        Some(Position {
            topic,
            partition: number,
            offset: version.offset,
            time,
            earlier_log: own.is_none_or(is_replaced),
        })
    };
    let id = |key: Key| match table {
        Table::Projection(index) => json(key.to_id(&pipeline.projections()[index].key).as_raw_bson_ref()),
        _ => json(key.to_id(&[String::new()]).as_raw_bson_ref()),
    };
    let view = &pipeline.views[place.view];
    TracedRow {
        view: view.name.clone(),
        embed: view.written[place.node].path.clone(),
        depth,
        table: pipeline.collection(table).to_owned(),
        key: key.map(id),
        verdict: fate.verdict,
        detail: fate.detail,
        record: position(version),
        skipped: position(skipped),
    }
}

fn report(context: &Context, request: &Request, seen: Seen, cause: Option<Cause>, sample: &Sample) -> Inspection {
    let (pipeline, state) = (&context.pipeline, seen.state());
    let (view, status) = (&pipeline.views[request.view], Status::new(context, sample).with_keys());
    let own = status.views.iter().find(|it| it.view == view.name);
    let topics = freshness::awaited(context, request.view).flat_map(|input| context.streams[input].topics());
    let topics = Vec::from_iter(topics);
    let behind =
        status.topics.iter().filter(|it| topics.contains(&it.topic) && (it.lag > 0 || it.state != TopicState::Running));
    let behind = behind.map(|it| {
        let halt = it.halt.as_ref().map(|halt| format!("{}{}: {}", halt.code, halt.place(), halt.message));
        Behind { topic: it.topic.clone(), state: it.state, lag: it.lag, halt }
    });
    let (fresh, error) = seen.fresh.map_or_else(|error| (None, Some(error)), |fresh| (fresh, None));
    let differing = seen.stored.iter().zip(&fresh).flat_map(|(stored, fresh)| differences(stored, fresh));
    let mismatch = |Difference { path, sides: [stored, fresh] }| Mismatch { path, stored, fresh };
    let embed = |place: &Place| {
        let view = &pipeline.views[place.view];
        format!("{} in {}", view.written[place.node].path, view.name)
    };
    Inspection {
        format: FORMAT,
        view: view.name.clone(),
        id: json(request.root.to_id(&view.key).as_raw_bson_ref()),
        state,
        differences: differing.take(MAX_DIFFERENCES).map(mismatch).collect(),
        stored: seen.stored.map(|stored| json((&stored).into())),
        fresh: fresh.map(|fresh| json((&fresh).into())),
        error: error.as_ref().map(Into::into),
        cause,
        rows: seen.rows.into_iter().map(|found| traced(context, sample, found)).collect(),
        rows_cut: seen.is_cut,
        more_left_out: seen.more_left_out.iter().map(embed).collect(),
        asked: seen.asked.into_iter().map(|found| traced(context, sample, found)).collect(),
        up_to_date: own.is_some_and(|own| own.up_to_date) && sample.kafka.is_some(),
        reason: own
            .map_or_else(|| Some("it is not served until its swap ends".to_owned()), |own| own.reason.clone())
            .or(sample.kafka.is_none().then(|| "Kafka does not answer".into())),
        behind: behind.collect(),
        skipped_rows: own.map_or(0, |own| own.skipped_rows),
    }
}
