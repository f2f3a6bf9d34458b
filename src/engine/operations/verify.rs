//! `verify`: recomputes a view from its projections, and compares the result with the stored documents.
//!
//! On a live system some documents are always about to be rebuilt, so a document that differs is only a suspect. It is
//! compared again once the view has caught up, and is reported if neither the stored nor the expected document has
//! changed in the meantime.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use bson::RawBson;
use tokio::time::Instant;

use crate::base::error::{Attempt, Fault, VIEW_DIFFERS};
use crate::base::value::Key;
use crate::engine::monitor::freshness::{Probes, stop_reason};
use crate::engine::monitor::sample::Sample;
use crate::kafka::Partition;
use crate::projection::stage::Context;
use crate::store::formats::owner;
use crate::store::formats::pending::Times;
use crate::store::formats::trigger::{self, Trigger};
use crate::store::retry::retry_on_conflict;
use crate::store::{self, Fields, Query, Session};
use crate::view::backfill::root_of;
use crate::view::documents::{Comparison, Roots, compare};
use crate::view::lookups::LookupCache;

const PAGE: usize = 500;
/// Once there are this many suspects, they are confirmed before the scan continues.
const MAX_SUSPECTS: usize = 20_000;
const MAX_EXAMPLES: usize = 20;
/// How long the view may take to catch up.
const CATCH_UP: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mismatch {
    Missing,
    Extra,
    Different,
}

#[derive(Debug, Default)]
pub struct Report {
    /// How many documents the view should have.
    pub expected: usize,
    pub mismatches: BTreeMap<Mismatch, usize>,
    /// The first few wrong documents, each with its root's key.
    pub examples: Vec<(Mismatch, Key)>,
}

/// By root: what is wrong, and a hash of the stored and the expected document.
type Suspects = BTreeMap<Key, (Mismatch, u64)>;

struct Verification<'a> {
    context: &'a Context,
    view: usize,
    repair: bool,
    session: Box<dyn Session>,
    report: Report,
}

/// With `repair`, sends a trigger for each wrong document, so that its owner builds it again.
pub async fn verify(context: &Context, view: usize, repair: bool) -> Attempt<Report> {
    let session = context.deps.store.session().await?;
    let mut verification = Verification { context, view, repair, session, report: Report::default() };
    let planned = &context.pipeline.views[view];
    let source = context.pipeline.source(planned.root());
    let (mut suspects, mut has_strays) = (Suspects::new(), false);

    for collection in [&source.name, &planned.name] {
        let mut after = None::<RawBson>;
        loop {
            let page = verification.session.page(collection, after, PAGE, Fields::Only(Vec::new())).await?;
            let mut roots = Roots::new();
            for document in &page {
                if let Some(root) = root_of(document, &source.key) {
                    roots.insert(root, Times::default());
                } else if let Some(id) = Key::new([store::id(document)]) {
                    has_strays = true;
                    verification.note(Mismatch::Extra, id);
                }
            }
            if *collection == planned.name {
                // Documents whose root has a row or a delete marker were compared in the scan of the projection.
                let ids = roots.keys().map(|root| root.to_id(&source.key)).collect();
                let query = Query::by_id(&source.name, ids).fields(Fields::Only(Vec::new()));
                let known = verification.session.find(query, usize::MAX).await?;
                for root in known.iter().filter_map(|row| root_of(row, &source.key)) {
                    roots.remove(&root);
                }
            }
            let (found, expected) = verification.examine(roots).await?;
            verification.report.expected += expected;
            suspects.extend(found);
            if suspects.len() >= MAX_SUSPECTS {
                verification.confirm(std::mem::take(&mut suspects)).await?;
            }
            let Some(last) = page.last() else { break };
            after = Some(store::id(last).into());
        }
    }
    verification.confirm(suspects).await?;
    if repair && has_strays {
        // No trigger can name a document whose `_id` is not a root's key, but a backfill removes it.
        super::rebuild(context, &context.streams[context.triggers_of(view)]).await?;
    }
    Ok(verification.report)
}

impl Verification<'_> {
    fn note(&mut self, flaw: Mismatch, root: Key) {
        *self.report.mismatches.entry(flaw).or_default() += 1;
        if self.report.examples.len() < MAX_EXAMPLES {
            self.report.examples.push((flaw, root));
        }
    }

    /// Returns the roots whose documents differ now, and how many of `roots` should have a document.
    async fn examine(&mut self, roots: Roots) -> Attempt<(Suspects, usize)> {
        let (mut batches, mut suspects, mut expected) = (vec![roots], Suspects::new(), 0);
        while let Some(mut roots) = batches.pop() {
            let comparisons =
                match (retry_on_conflict!(self.in_one_snapshot(&roots)), roots.keys().nth(roots.len() / 2).cloned()) {
                    (Err(Fault::TooLarge), Some(middle)) if roots.len() > 1 => {
                        batches.extend([roots.split_off(&middle), roots]);
                        continue;
                    }
                    (compared, _) => compared?,
                };
            for (root, Comparison { stored, wanted }) in roots.into_keys().zip(comparisons) {
                expected += usize::from(wanted.is_some());
                let flaw = match (&stored, &wanted) {
                    _ if stored == wanted => continue,
                    (None, _) => Mismatch::Missing,
                    (_, None) => Mismatch::Extra,
                    _ => Mismatch::Different,
                };
                let mut hasher = DefaultHasher::new();
                [stored, wanted].map(|document| document.map(bson::RawDocumentBuf::into_bytes)).hash(&mut hasher);
                suspects.insert(root, (flaw, hasher.finish()));
            }
        }
        Ok((suspects, expected))
    }

    async fn in_one_snapshot(&mut self, roots: &Roots) -> Attempt<Vec<Comparison>> {
        let (session, pipeline) = (self.session.as_mut(), &self.context.pipeline);
        session.begin().await?;
        let compared = compare(session, pipeline, self.view, roots, &mut LookupCache::none(), roots.len() == 1).await;
        session.abort().await;
        compared
    }

    async fn confirm(&mut self, mut suspects: Suspects) -> Attempt<()> {
        // Twice, since a row that changes back and forth can look the same at two moments.
        for _ in 0..2 {
            if suspects.is_empty() {
                return Ok(());
            }
            self.catch_up(suspects.len()).await?;
            let (roots, mut again) = (Vec::from_iter(suspects.keys().cloned()), Suspects::new());
            for page in roots.chunks(PAGE) {
                again.extend(self.examine(page.iter().map(|root| (root.clone(), Times::default())).collect()).await?.0);
            }
            suspects.retain(|root, found| again.get(root) == Some(found));
        }
        if self.repair {
            let context = self.context;
            // A sole owner would compare with the documents in its cache, and find nothing to repair.
            owner::depose(self.session.as_mut(), context.name()).await?;
            let (topic, partitions) =
                (&context.streams[context.triggers_of(self.view)].topic, context.trigger_partitions(self.view));
            let trigger = |root: &Key| {
                let partition = Partition::new(topic, trigger::partition(root, partitions));
                (partition, Trigger::Root(root.clone(), Times::default()).to_message())
            };
            context.deps.broker.produce(suspects.keys().map(trigger).collect()).await?;
        }
        suspects.into_iter().for_each(|(root, (flaw, _))| self.note(flaw, root));
        Ok(())
    }

    /// Waits until the view holds every change that is in Kafka now.
    async fn catch_up(&mut self, suspects: usize) -> Attempt<()> {
        let (mut probes, now, deadline) =
            (Probes::default(), self.context.deps.store.now().await?, Instant::now() + CATCH_UP);
        loop {
            let sample = retry_on_conflict!(Sample::read(self.context))?;
            if probes.advance(self.context, self.view, &sample).is_some_and(|fresh| fresh >= now) {
                return Ok(());
            }
            let late = || (Instant::now() >= deadline).then(|| "the view has not caught up in a minute".to_owned());
            // A halted or paused view cannot catch up. If it had nothing waiting, the check above has returned.
            if let Some(why) = stop_reason(self.context, self.view, &sample).map(|reason| reason.text).or_else(late) {
                let view = &self.context.pipeline.views[self.view].name;
                let message =
                    format!("cannot tell whether the differences in {view} ({suspects}) are only waiting: {why}");
                return Err(VIEW_DIFFERS.error(message).into());
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}
