//! `verify`: recomputes a view from the tables that it reads, and compares the result with the stored documents. A
//! tally's totals are also recounted from its members.
//!
//! On a live system some documents are always about to be rebuilt, so a document that differs is only a suspect. It is
//! compared again once the view has caught up, and is reported if neither the stored nor the expected document has
//! changed in the meantime.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use bson::{RawBson, RawDocumentBuf};
use itertools::Itertools;
use tokio::time::Instant;

use crate::base::error::{Attempt, Fault, VIEW_DIFFERS};
use crate::base::value::Key;
use crate::engine::monitor::freshness::{Probes, stop_reason};
use crate::engine::monitor::sample::Sample;
use crate::kafka::Partition;
use crate::pipeline::paths::{GROUP, TOTALS};
use crate::pipeline::{Table, Tally};
use crate::projection::stage::Context;
use crate::store::formats::held;
use crate::store::formats::owner;
use crate::store::formats::pending::Times;
use crate::store::formats::totals::{Member, group_of};
use crate::store::formats::trigger::{self, Trigger};
use crate::store::retry::retry_on_conflict;
use crate::store::{self, Fields, Query, Session};
use crate::view::backfill::{root_fields, root_of, root_of_row};
use crate::view::documents::{Comparison, Roots, compare};
use crate::view::lookups::LookupCache;
use crate::view::tally::recount;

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
    /// The document cannot be built, and `onError: holdDocument` holds it.
    Held,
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
    /// Set while a tally's totals are compared. A root is then a total's `_id`.
    recounts: Option<&'a Tally>,
    repair: bool,
    /// Whether something is wrong that no trigger can name, and that a backfill mends.
    needs_backfill: bool,
    held: BTreeSet<Key>,
    session: Box<dyn Session>,
    report: Report,
}

/// With `repair`, sends a trigger for each wrong document, so that its owner builds it again.
pub async fn verify(context: &Context, view: usize, repair: bool) -> Attempt<Report> {
    let mut session = context.deps.store.session().await?;
    let (planned, report) = (&context.pipeline.views[view], Report::default());
    let held = held::load(session.as_mut(), context.name(), &[&planned.name]).await?;
    let held = held.iter().filter_map(held::Held::root).collect();
    let mut verification =
        Verification { context, view, recounts: None, repair, needs_backfill: false, held, session, report };
    verification.held.clone().into_iter().for_each(|root| verification.note(Mismatch::Held, root));
    verification.scan().await?;
    verification.recounts = planned.tally.as_ref();
    if verification.recounts.is_some() {
        verification.scan().await?;
    }
    if repair && verification.needs_backfill {
        super::rebuild(context, view).await?;
    }
    if repair && planned.stores_types() && !verification.report.mismatches.is_empty() {
        // The views that read this one are compared next, with the mended documents if the service is running.
        let _ = verification.catch_up(0).await;
    }
    Ok(verification.report)
}

impl Verification<'_> {
    /// Compares the stored documents, and then those that should be there and are not.
    async fn scan(&mut self) -> Attempt<()> {
        let (pipeline, view) = (&self.context.pipeline, &self.context.pipeline.views[self.view]);
        let source = if self.recounts.is_some() { &view.name } else { pipeline.collection(view.root().table) };
        let is_of_totals = matches!(view.root().table, Table::Totals(_));
        let own_fields =
            Fields::Only(Vec::from_iter(view.tally.iter().flat_map(|_| [GROUP, TOTALS]).map(str::to_owned)));
        let source_fields = if self.recounts.is_some() { own_fields.clone() } else { root_fields(is_of_totals) };
        let mut suspects = Suspects::new();
        for (is_own, collection, fields) in [(true, view.name.as_str(), own_fields), (false, source, source_fields)] {
            let mut after = None::<RawBson>;
            loop {
                let page = self.session.page(collection, after, PAGE, fields.clone()).await?;
                let mut roots = if is_own { self.stored_roots(&page) } else { self.absent_roots(&page).await? };
                roots.retain(|root, _| !suspects.contains_key(root) && !self.held.contains(root));
                let (found, expected) = self.examine(roots).await?;
                self.report.expected += expected;
                suspects.extend(found);
                if suspects.len() >= MAX_SUSPECTS {
                    self.confirm(std::mem::take(&mut suspects)).await?;
                }
                let Some(last) = page.last() else { break };
                after = Some(store::id(last).into());
            }
        }
        self.confirm(suspects).await
    }

    /// The roots of a page of the view's own documents. Reports a document whose `_id` is no root's.
    fn stored_roots(&mut self, page: &[RawDocumentBuf]) -> Roots {
        let (view, mut roots) = (&self.context.pipeline.views[self.view], Roots::new());
        let is_total = |document| view.tally.is_some() && group_of(document).is_some();
        for document in page.iter().filter(|document| is_total(document) == self.recounts.is_some()).collect_vec() {
            let id = Key::whole_id(store::id(document));
            match if self.recounts.is_some() { id.clone() } else { root_of(document, &view.key) } {
                Some(root) => drop(roots.insert(root, Times::default())),
                None => {
                    self.needs_backfill = true;
                    id.into_iter().for_each(|id| self.note(Mismatch::Extra, id));
                }
            }
        }
        roots
    }

    /// The roots that a page of the view's source stands for, and that have no document.
    async fn absent_roots(&mut self, page: &[RawDocumentBuf]) -> Attempt<Roots> {
        let (view, total_key) = (&self.context.pipeline.views[self.view], [String::new()]);
        let (mut roots, key): (BTreeSet<_>, _) = match self.recounts {
            Some(_) => (page.iter().flat_map(|member| Member(member).total_ids()).collect(), &total_key[..]),
            None => (page.iter().filter_map(|row| root_of_row(view, row)).collect(), &view.key[..]),
        };
        let query = Query::by_id(&view.name, roots.iter().map(|root| root.to_id(key)).collect());
        for stored in self.session.find(query.fields(Fields::Only(Vec::new())), usize::MAX).await? {
            root_of(&stored, key).map(|root| roots.remove(&root));
        }
        Ok(roots.into_iter().map(|root| (root, Times::default())).collect())
    }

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
        let view = &pipeline.views[self.view];
        let mut compared = match self.recounts {
            Some(tally) => recount(session, &view.name, tally, roots.keys().cloned().collect()).await,
            None => compare(session, pipeline, self.view, roots, &mut LookupCache::none(), roots.len() == 1).await,
        };
        session.abort().await;
        let members = compared.iter_mut().flatten().flat_map(|comparison| &mut comparison.stored);
        members.filter(|_| view.tally.is_some()).for_each(|stored| *stored = Member(stored).uncounted());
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
        // A member that was changed by hand no longer says what it added to its total.
        if self.context.pipeline.views[self.view].tally.is_some() {
            self.needs_backfill |= !suspects.is_empty();
        } else if self.repair {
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
                let view = &self.context.pipeline.views[self.view].owner;
                let message =
                    format!("cannot tell whether the differences in {view} ({suspects}) are only waiting: {why}");
                return Err(VIEW_DIFFERS.error(message).into());
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}
