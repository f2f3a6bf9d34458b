//! Rehearses the views: builds every document with the service's build, a page of roots at a time, and compares it with
//! the one in MongoDB. A page that fails is halved until each failing root is alone.
//!
//! Documents are kept only if something needs them: another view, totals, or a unique index.

use std::collections::{BTreeMap, BTreeSet};

use bson::{RawDocument, RawDocumentBuf};
use itertools::Itertools;
use serde_json::Value;

use super::indexes::Existing;
use super::report::{Change, DocumentFailure, Documents, Effect, Example};
use super::{Rehearsal, within_limits};
use crate::base::clock;
use crate::base::error::{Action, Attempt, DOCUMENT_NOT_UNIQUE, DOCUMENT_TOO_LARGE, Duplicate, Error, Fault};
use crate::base::value::{Key, differences, field, fields, json, replaced};
use crate::pipeline::paths::{self, META};
use crate::pipeline::spec::OnError;
use crate::pipeline::{TIMESTAMPS, Table, View, indexes};
use crate::projection::columns::{self, Catalogues};
use crate::store::formats::pending::Times;
use crate::store::formats::{document, table, trigger};
use crate::store::overlay::{OverlaySession, Pager};
use crate::store::retry::retry_on_conflict;
use crate::store::{self, Fields, MAX_READ_BYTES, Query, Session, Store, transaction};
use crate::view::backfill::{root_fields, root_of, root_of_row};
use crate::view::documents::{Roots, compare};
use crate::view::lookups::LookupCache;
use crate::view::{is_about_one_document, timestamps, write};

/// The most roots that are built in one transaction.
const PAGE: usize = 500;
/// A view is given up after this many failing roots, since each costs several queries.
const MAX_FAILURES: usize = 1_000;
const MAX_PATHS: usize = 20;

/// A document before and after the change.
type Versions = [Option<RawDocumentBuf>; 2];

/// One view's or part's build.
struct Trial<'a> {
    rehearsal: &'a Rehearsal<'a>,
    index: usize,
    view: &'a View,
    /// The collection in MongoDB that readers see now. `None` for a part, whose documents are nobody's concern.
    current: Option<&'a str>,
    session: OverlaySession,
    found: Found,
}

#[derive(Default)]
struct Found {
    counts: Documents,
    /// By whether there is a document before, and after.
    examples: BTreeMap<[bool; 2], Vec<Example>>,
    failures: Vec<(Key, Error)>,
}

impl Trial<'_> {
    async fn run(&mut self) -> Attempt<()> {
        let (Rehearsal { overlay, context, options, .. }, view) = (self.rehearsal, self.view);
        let (source, stage) =
            (context.pipeline.collection(view.root().table), format!("building {}", view.declared_name()));
        let is_of_totals = matches!(view.root().table, Table::Totals(_));
        let (mut pager, mut done, total) = (Pager::default(), 0, overlay.count(source).await?);
        // A group has several totals, which may be in different pages.
        let (mut groups, mut bytes) = (BTreeSet::new(), 0);
        while let Some(page) = pager.next(&mut self.session, source, root_fields(is_of_totals)).await? {
            let roots = page.iter().filter_map(|row| root_of_row(view, row));
            let roots = roots.filter(|root| !is_of_totals || groups.insert(root.clone())).collect_vec();
            bytes += roots.iter().filter(|_| is_of_totals).map(|root| root.as_bytes().len() + 64).sum::<usize>();
            for roots in roots.chunks(PAGE) {
                self.build(roots).await?;
                overlay.check_room(&stage, bytes)?;
                if self.found.failures.len() >= MAX_FAILURES {
                    return Ok(());
                }
            }
            done += page.len() as i64;
            (options.progress)(&stage, done, total);
        }
        self.count_rootless().await
    }

    async fn build(&mut self, roots: &[Key]) -> Attempt<()> {
        let mut batches = vec![roots];
        while let Some(batch) = batches.pop().filter(|_| self.found.failures.len() < MAX_FAILURES) {
            let roots: Roots = batch.iter().map(|root| (root.clone(), Times::default())).collect();
            let error = match retry_on_conflict!(self.in_one_snapshot(&roots)) {
                Ok(all) => {
                    all.into_iter().for_each(|versions| self.count(versions));
                    continue;
                }
                Err(Fault::Failed(error)) if error.code.action != Action::Halt => return Err(error.into()),
                Err(_) if batch.len() > 1 => {
                    let (first, second) = batch.split_at(batch.len() / 2);
                    batches.extend([second, first]);
                    continue;
                }
                Err(Fault::Duplicate(duplicate)) => self.not_unique(duplicate).await?,
                Err(Fault::TooLarge) => DOCUMENT_TOO_LARGE.error("the document does not fit in a transaction"),
                Err(fault) => fault.into_error(),
            };
            self.found.counts.now += self.before(&roots).await?.len();
            self.found.failures.push((batch[0].clone(), error));
        }
        Ok(())
    }

    async fn in_one_snapshot(&mut self, roots: &Roots) -> Attempt<Vec<Versions>> {
        let (context, index, is_alone) = (&self.rehearsal.context, self.index, roots.len() == 1);
        let passes = (0..context.trigger_partitions(index)).map(|partition| (partition, 1)).collect();
        transaction!(&mut self.session, async {
            let built =
                compare(&mut self.session, &context.pipeline, index, roots, &mut LookupCache::none(), is_alone).await?;
            let mut before = self.before(roots).await?;
            let versions =
                roots.keys().zip(&built).map(|(root, it)| [before.remove(root), it.wanted.clone()]).collect();
            write::write(&mut self.session, context, (index, &passes), (roots, built), is_alone).await?;
            Ok(versions)
        })
    }

    /// The roots' documents in MongoDB.
    async fn before(&mut self, roots: &Roots) -> Attempt<BTreeMap<Key, RawDocumentBuf>> {
        let (Some(current), key) = (self.current, &self.view.key) else { return Ok(BTreeMap::new()) };
        let query = Query::by_id(current, roots.keys().map(|root| root.to_id(key)).collect());
        let found = self.session.real().await?.find(query, MAX_READ_BYTES).await?;
        Ok(found.into_iter().filter_map(|document| Some((root_of(&document, key)?, document))).collect())
    }

    async fn not_unique(&mut self, Duplicate { paths, values }: Duplicate) -> Attempt<Error> {
        let query = Query::by_keys(&self.view.name, &paths, values.into_iter().collect());
        let holders = self.session.find(query.fields(Fields::Only(Vec::new())), usize::MAX).await?;
        let holders = holders.iter().filter_map(|it| root_of(it, &self.view.key)).join("; ");
        Ok(DOCUMENT_NOT_UNIQUE.error(format_args!("it has the same {} as the document {holders}", paths.join(", "))))
    }

    /// Counts the stored documents that no row of the root's table stands for, which a backfill removes.
    async fn count_rootless(&mut self) -> Attempt<()> {
        let (Some(current), view, mut pager) = (self.current, self.view, Pager::default()) else { return Ok(()) };
        let (pipeline, root) = (&self.rehearsal.context.pipeline, view.root());
        while let Some(page) = pager.next(self.session.real().await?, current, Fields::Only(Vec::new())).await? {
            let roots = page.iter().filter_map(|stored| root_of(stored, &view.key)).collect();
            let rows = self.session.find(table::query(pipeline, root, &root.key, roots, Some(&[])), usize::MAX).await?;
            let built = BTreeSet::from_iter(rows.iter().filter_map(|row| root_of_row(view, row)));
            for mut stored in page.into_iter().filter(|it| root_of(it, &view.key).is_none_or(|it| !built.contains(&it)))
            {
                if self.wants_example([true, false]) {
                    let whole = Query::by_id(current, vec![store::id(&stored).into()]);
                    stored = self.session.real().await?.find(whole, MAX_READ_BYTES).await?.pop().unwrap_or(stored);
                }
                self.count([Some(stored), None]);
            }
        }
        Ok(())
    }

    fn wants_example(&self, kind: [bool; 2]) -> bool {
        self.current.is_some() && self.found.examples.get(&kind).map_or(0, Vec::len) < self.rehearsal.options.examples
    }

    fn count(&mut self, [before, mut after]: Versions) {
        let (kind, counts) = ([before.is_some(), after.is_some()], &mut self.found.counts);
        (counts.now, counts.after) = (counts.now + usize::from(kind[0]), counts.after + usize::from(kind[1]));
        // The build saw no stored document, so it had no times to carry over.
        if let Some((before, after)) = before.as_ref().zip(after.as_mut()).filter(|_| self.view.spec.timestamps) {
            *after =
                replaced(after, |name, _| field(before, name).filter(|_| TIMESTAMPS.contains(&name)).map(Into::into));
        }
        match (&before, &after) {
            (Some(before), Some(after)) if !document::shows_the_same(before, after) => counts.changed += 1,
            (None, Some(_)) => counts.added += 1,
            (Some(_), None) => counts.removed += 1,
            _ => return,
        }
        if !self.wants_example(kind) {
            return;
        }
        let after = after.map(|it| if self.view.spec.timestamps { timestamps::stamp(&it, clock::now()) } else { it });
        let shown = |it: &RawDocument| RawDocumentBuf::from_iter(fields(it).filter(|(name, _)| name.as_str() != META));
        let [before, after] = [before, after].map(|version| version.as_deref().map(shown));
        let differing = before.iter().zip(&after).flat_map(|(before, after)| differences(before, after));
        let paths = differing.map(|it| it.path).take(MAX_PATHS).collect();
        let id = before.as_ref().or(after.as_ref()).map_or(Value::Null, |it| json(store::id(it)));
        let [before, after] = [before, after].map(|version| version.map(|it| json((&it).into())));
        self.found.examples.entry(kind).or_default().push(Example { id, before, after, paths });
    }
}

impl Rehearsal<'_> {
    pub(super) async fn run_views(&mut self, catalogues: &Catalogues, existing: &Existing) -> Attempt<()> {
        let pipeline = self.context.pipeline.clone();
        let mut mistyped = BTreeSet::new();
        for (_, view) in pipeline.whole_views() {
            let Err(error) = columns::check_view(&pipeline, view, catalogues) else { continue };
            if pipeline.is_outgoing(view) {
                self.report.warnings.push((&error.within("the old definition would halt before the swap")).into());
            } else if let Some(plan) =
                self.report.view(view.declared_name()).filter(|it| it.action != Change::Unchanged)
            {
                plan.failures.push(DocumentFailure { id: None, effect: Effect::Halt, problem: (&error).into() });
                mistyped.insert(&view.name);
            }
        }
        for (index, view) in pipeline.views.iter().enumerate() {
            let stream = self.context.triggers_of(index);
            let mut inputs = self.context.levels(index).into_iter().flatten();
            match inputs.find(|input| self.unknown.contains(input)).map(|input| &self.context.streams[input]) {
                _ if !self.chosen.contains(&stream) => {}
                _ if mistyped.contains(&view.owner) => self.leave_unknown(stream, "it does not fit its columns"),
                _ if self.options.is_outline => self.leave_unknown(stream, "--outline reads no rows"),
                Some(input) => {
                    let name = self.context.owner(input).unwrap_or(&input.name).to_owned();
                    self.leave_unknown(stream, format_args!("it depends on {name}, which fails or was not checked"));
                }
                None => match within_limits(self.try_view(index, existing).await)? {
                    Ok(found) => self.report_view(index, found),
                    Err(limit) => {
                        self.overlay.discard(&view.name).await?;
                        self.give_up(stream, limit);
                    }
                },
            }
        }
        Ok(())
    }

    async fn try_view(&self, index: usize, existing: &Existing) -> Attempt<Found> {
        let (pipeline, mut session) = (&self.context.pipeline, self.overlay.open().await?);
        let view = &pipeline.views[index];
        // Until the service has created a join's index, each page would scan the whole collection in MongoDB.
        for node in view.nodes.iter().filter(|node| node.columns != node.key) {
            let collection = pipeline.collection(node.table);
            let leads = |path: &String| node.columns.iter().any(|column| paths::path_in(node.table, column) == *path);
            if !existing.get(collection).into_iter().flatten().any(leads) {
                self.take_over(session.real().await?, collection).await?;
            }
        }
        let wanted = indexes::wanted(pipeline).remove(&view.name).unwrap_or_default();
        match view.stores_types() || wanted.iter().any(|index| index.unique) {
            true => self.overlay.begin_empty(&view.name, &wanted).await?,
            false => self.overlay.discard(&view.name).await?,
        }
        let current = (!view.is_part()).then(|| view.final_name());
        let current = current.as_deref();
        let mut trial = Trial { rehearsal: self, index, view, current, session, found: Found::default() };
        trial.run().await?;
        if !view.stores_types() {
            self.overlay.discard(&view.name).await?;
        }
        Ok(trial.found)
    }

    fn report_view(&mut self, index: usize, Found { counts, examples, failures }: Found) {
        let (pipeline, stream) = (self.context.pipeline.clone(), self.context.triggers_of(index));
        let (view, failing, most) = (&pipeline.views[index], failures.len(), self.options.examples);
        match failing {
            0 => {}
            MAX_FAILURES.. => self.leave_unknown(stream, format_args!("the build stopped after {failing} failures")),
            _ if view.is_part() => self.leave_unknown(stream, "rows that go into its totals fail"),
            _ => drop(self.unknown.insert(stream)),
        }
        let Some(plan) = self.report.view(view.declared_name()) else { return };
        let (partitions, mut held) = (self.context.trigger_partitions(index), BTreeMap::<i32, u32>::new());
        for (root, error) in failures {
            let held = held.entry(trigger::partition(&root, partitions)).or_default();
            let may_hold = view.spec.on_error == OnError::HoldDocument && is_about_one_document(&error);
            let effect =
                if may_hold && *held < self.context.deps.tuning.max_held { Effect::Hold } else { Effect::Halt };
            *held += u32::from(effect == Effect::Hold);
            let id = (!view.is_part()).then(|| json(root.to_id(&view.key).as_raw_bson_ref()));
            plan.failures.push(DocumentFailure { id, effect, problem: (&error).into() });
        }
        if !view.is_part() {
            plan.documents = (failing < MAX_FAILURES).then_some(Documents { failing, ..counts });
            // One of each kind comes before the second of any.
            let numbered = examples.into_values().rev().flat_map(|of_kind| of_kind.into_iter().enumerate());
            plan.examples = numbered.sorted_by_key(|(place, _)| *place).map(|(_, it)| it).take(most).collect();
        }
    }
}
