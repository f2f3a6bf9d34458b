//! `plan`: finds out what a changed pipeline would do by rehearsing it. The service's own registration, monitor, worker
//! and build run on an `Overlay`, which reads MongoDB and writes to memory, and on a broker that only reads.
//!
//! Start at `plan`. After the registration, `outline` reads off what it decided, and `indexes` compares the indexes.
//! Then `projections` runs the loads and reloads, and `views` builds the documents. `report` is the result.

mod indexes;
mod outline;
mod projections;
pub mod report;
mod views;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crate::base::error::{
    Attempt, COLLECTION_TAKEN, Error, Fault, INTERNAL, KEY_CHANGED, PIPELINE_INVALID, PLAN_STALLED, PLAN_TOO_LARGE,
    TRANSACTION_PARTITIONS,
};
use crate::base::settings::Tuning;
use crate::engine::monitor::sample::Sample;
use crate::engine::monitor::sources::SourceFacts;
use crate::engine::register::spec_text;
use crate::kafka::read_only::ReadOnlyBroker;
use crate::pipeline::{PART_PREFIX, Pipeline, STAGED_PREFIX};
use crate::projection::columns::{self, Catalogues};
use crate::projection::stage::{Context, Dependencies};
use crate::store::formats::columns::Catalogue;
use crate::store::formats::registration::Registration;
use crate::store::formats::{handoff, outbox, reload, skipped};
use crate::store::mongo::MongoStore;
use crate::store::overlay::Overlay;
use crate::store::retry::retry_on_conflict;
use crate::store::{Session, Store};
use report::Report;

/// How the names of the service's own collections begin.
const OWN_PREFIX: &str = "_viewkeeper_";
/// The service's collections that grow with the rows. They are copied only for the projections that are rehearsed.
const BY_ROW: [&str; 3] = [handoff::COLLECTION, reload::DRAFTS, skipped::COLLECTION];
/// A halted record is not retried while the rehearsal lasts.
const NO_RETRY: Duration = Duration::from_secs(86_400);

/// Gets what is being done, how much of it is done, and about how much there is.
pub type Progress<'a> = &'a (dyn Fn(&str, i64, i64) + Sync);

pub struct Options<'a> {
    pub max_bytes: usize,
    /// How many documents to show of each view.
    pub examples: usize,
    /// If set, no row or document is read.
    pub is_outline: bool,
    pub progress: Progress<'a>,
}

struct Rehearsal<'a> {
    options: Options<'a>,
    overlay: Overlay,
    /// The dependencies as they were before `context` wrapped the broker for its unions.
    deps: Dependencies,
    /// The new generation, as registered in the overlay. For a swap it has the outgoing views too.
    context: Context,
    running: Option<Context>,
    /// The state just after the registration.
    sample: Sample,
    /// The streams whose collections change, or must be worked out again for a view that reads them.
    chosen: BTreeSet<usize>,
    /// Those of them whose outcome is not known, so that nothing can be said of the views that read them.
    unknown: BTreeSet<usize>,
    report: Report,
}

/// `mongo` is the store in `real`. Writes nothing to either server.
pub async fn plan(
    real: Dependencies,
    mongo: &MongoStore,
    pipeline: Arc<Pipeline>,
    options: Options<'_>,
) -> Attempt<Report> {
    let running = running(&real, &pipeline.name).await?;
    let running_generation = running.as_ref().map(|running| running.registration.generation);
    let mut report =
        Report { format: report::FORMAT, pipeline: pipeline.name.clone(), running_generation, ..Report::default() };
    if running.as_ref().map(|running| &running.registration.spec) == Some(&spec_text(&pipeline)?) {
        return Ok(report);
    }

    (options.progress)("registering the pipeline in memory", 0, 0);
    let overlay = retry_on_conflict!(with_state(&real, options.max_bytes))?;
    let tuning = Tuning {
        pause_on_error: true,
        is_standby: false,
        cache_bytes: None,
        retry: (NO_RETRY, NO_RETRY),
        grace: Duration::ZERO,
        background_rate: None,
        ..real.tuning.clone()
    };
    let (store, broker) = (Arc::new(overlay.clone()), Arc::new(ReadOnlyBroker(real.broker.clone())));
    let deps = Dependencies { store, broker, tuning, ..real };
    let context = match Context::register(deps.clone(), pipeline.clone()).await {
        Err(Fault::Failed(error)) if [KEY_CHANGED, COLLECTION_TAKEN, PIPELINE_INVALID].contains(&error.code) => {
            report.refusals.push((&error).into());
            report.skip("the rest of the change", "the service stops at this refusal");
            report.conclude();
            return Ok(report);
        }
        registered => registered?,
    };
    let mut sample = retry_on_conflict!(Sample::read(&context))?;
    sample.source_facts = SourceFacts::default().fetch_missing(&context, &sample).await?;
    sample.judge(&context);

    let (chosen, unknown) = Default::default();
    let mut rehearsal = Rehearsal { options, overlay, deps, context, running, sample, chosen, unknown, report };
    rehearsal.outline();
    rehearsal.check_transaction_topics().await?;
    let existing = rehearsal.compare_indexes(mongo, &pipeline).await?;
    rehearsal.run_projections().await?;
    let catalogues = rehearsal.catalogues().await?;
    rehearsal.check_projections(&catalogues);
    rehearsal.note_doubtful_inputs();
    rehearsal.run_views(&catalogues, &existing).await?;

    let mut report = rehearsal.report;
    report.warnings.extend(columns::warnings(&rehearsal.context.pipeline, &catalogues).iter().map(Into::into));
    report.conclude();
    Ok(report)
}

/// The generation that is registered in MongoDB, if there is one.
async fn running(real: &Dependencies, name: &str) -> Attempt<Option<Context>> {
    let Some(stored) = Registration::load(real.store.session().await?.as_mut(), name).await? else { return Ok(None) };
    let spec =
        serde_json::from_str(&stored.spec).map_err(|error| INTERNAL.error(error).within("the registered spec"))?;
    Context::attach(real.clone(), Arc::new(Pipeline::plan(name.to_owned(), spec)?)).await.map(Some)
}

/// An overlay with a copy of the service's own state, from one snapshot.
async fn with_state(real: &Dependencies, max_bytes: usize) -> Attempt<Overlay> {
    let (overlay, mut session) = (Overlay::new(real.store.clone(), max_bytes).await?, real.store.session().await?);
    overlay.discard(outbox::COLLECTION).await?;
    let is_state = |name: &&String| {
        let is_view = name.starts_with(PART_PREFIX) || name.starts_with(STAGED_PREFIX);
        name.starts_with(OWN_PREFIX) && !is_view && !BY_ROW.contains(&name.as_str())
    };
    session.begin().await?;
    let copied = async {
        for name in overlay.collections().filter(is_state).filter(|name| !overlay.is_taken(name)) {
            overlay.copy(session.as_mut(), name, None, &|_, _| {}).await?;
        }
        Attempt::Ok(())
    };
    let copied = copied.await;
    session.abort().await;
    copied.map(|()| overlay)
}

/// Separates a limit of the rehearsal, after which the rest of the plan can still be made, from any other fault.
fn within_limits<T>(outcome: Attempt<T>) -> Attempt<Result<T, Error>> {
    match outcome {
        Err(Fault::Failed(error)) if error.is(PLAN_TOO_LARGE) || error.is(PLAN_STALLED) => Ok(Err(error)),
        outcome => outcome.map(Ok),
    }
}

impl Rehearsal<'_> {
    async fn catalogues(&self) -> Attempt<Catalogues> {
        let (projections, mut session) = (self.context.pipeline.projections(), self.overlay.session().await?);
        Catalogue::load(session.as_mut(), projections, (0..projections.len()).collect()).await
    }

    /// The rehearsal does not read transaction topics, so it can only check that they exist and have one partition.
    async fn check_transaction_topics(&mut self) -> Attempt<()> {
        for name in self.context.pipeline.spec.sources.iter().filter_map(|source| source.transaction_topic.as_ref()) {
            match self.deps.broker.describe(vec![name.clone()]).await?.get(name).map(|topic| topic.partitions) {
                Some(1) => {}
                Some(count) => {
                    let error = TRANSACTION_PARTITIONS.error(format_args!("{name} has {count} partitions"));
                    self.report.refusals.push((&error).into());
                }
                None => self.report.skip(
                    format_args!("the transaction topic {name}"),
                    "it does not exist: check its name, and that the connector has provide.transaction.metadata=true",
                ),
            }
        }
        Ok(())
    }

    /// Copies a collection from MongoDB into memory, unless it is there.
    async fn take_over(&self, from: &mut dyn Session, collection: &str) -> Attempt<()> {
        if self.overlay.is_taken(collection) {
            return Ok(());
        }
        let stage = format!("copying {collection}");
        self.overlay.copy(from, collection, None, &|done, total| (self.options.progress)(&stage, done, total)).await
    }

    /// Notes that a stream's outcome stays unknown, and why.
    fn leave_unknown(&mut self, stream: usize, reason: impl ToString) {
        let stream_of = &self.context.streams[stream];
        let subject = match self.context.owner(stream_of) {
            Some(view) => format!("the documents of {view}"),
            None => format!("the rows of {}", stream_of.name),
        };
        self.unknown.insert(stream);
        // A view and its parts are one subject.
        if self.report.not_checked.iter().all(|known| known.subject != subject) {
            self.report.skip(subject, reason);
        }
    }

    fn give_up(&mut self, stream: usize, limit: Error) {
        self.leave_unknown(stream, &limit);
        self.report.limit.get_or_insert(limit);
    }
}
