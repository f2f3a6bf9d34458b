//! Stores the documents of a view that differ, with their events. If other views read this one, the documents' old and
//! new join keys become pending keys, just as a projection's rows' do.

use std::collections::BTreeMap;

use bson::RawBson;

use super::documents::{Comparison, Roots};
use super::{tally, timestamps};
use crate::base::clock;
use crate::base::error::{Attempt, INTERNAL};
use crate::base::telemetry::metrics;
use crate::base::value::Key;
use crate::pipeline::{Pipeline, Table, View};
use crate::projection::publish::Events;
use crate::projection::readers::Readers;
use crate::projection::stage::Context;
use crate::store::formats::pending::{Pending, Times};
use crate::store::formats::totals::{Member, Writer};
use crate::store::formats::{document, trigger};
use crate::store::{MAX_READ_BYTES, Query, Session, Writes};

/// By trigger partition: its checkpoint's `pass`.
pub type Passes = BTreeMap<i32, i32>;

#[derive(Default)]
pub struct Built {
    /// The `Times` of each document that changed.
    written: Vec<Times>,
    largest_bytes: usize,
    /// The keys for the views that read this one, by the trigger partition whose roots gave them.
    pub pending: BTreeMap<i32, Pending>,
}

impl Built {
    /// How many documents changed.
    pub fn count(&self) -> usize {
        self.written.len()
    }

    /// Updates the metrics. Call after the commit.
    pub fn report(&self, view: &View) {
        if !view.is_part() {
            let times: Vec<_> = self.written.iter().map(|times| (times.record, times.commit)).collect();
            metrics::built(&view.name, &times, self.largest_bytes);
        }
    }
}

/// Writes to the view at `index`. For a tally, `passes` must have the partitions of all the roots.
pub async fn write(
    session: &mut dyn Session,
    context: &Context,
    (index, passes): (usize, &Passes),
    (roots, comparisons): (&Roots, Vec<Comparison>),
    is_unsplittable: bool,
) -> Attempt<Built> {
    let (pipeline, partitions) = (&*context.pipeline, context.trigger_partitions(index));
    let (view, mut events) = (&pipeline.views[index], Events::of_view(pipeline, index));
    let readers =
        Readers::of(pipeline, if view.tally.is_some() { Table::Totals(index) } else { Table::View(index) }, |_| true);
    let reinserts = roots.len() > 1 && (is_unsplittable || view.spec.indexes.iter().any(|index| index.unique));
    let (mut writes, mut built) = (Writes { reinserts, ..Writes::default() }, Built::default());
    for (Comparison { stored, mut wanted }, (root, time)) in comparisons.into_iter().zip(roots) {
        let partition = trigger::partition(root, partitions);
        if let Some(member) = wanted.as_mut().filter(|_| view.tally.is_some()) {
            let pass = *passes.get(&partition).ok_or_else(|| INTERNAL.error("a member has no writer"))?;
            *member = Member(member).counted_by(Writer { partition, pass });
        }
        built.largest_bytes = built.largest_bytes.max(wanted.as_ref().map_or(0, |document| document.as_bytes().len()));
        if stored == wanted {
            continue;
        }
        let is_watched = view.spec.timestamps || view.spec.publish.is_some();
        if is_watched && !stored.as_ref().zip(wanted.as_ref()).is_some_and(|(a, b)| document::shows_the_same(a, b)) {
            wanted = wanted.map(|it| if view.spec.timestamps { timestamps::stamp(&it, clock::now()) } else { it });
            events.document(stored.as_deref(), wanted.as_deref())?;
        }
        if view.is_read {
            readers.note(stored.as_deref(), wanted.as_deref(), *time, built.pending.entry(partition).or_default());
        }
        writes.change(stored, wanted);
        built.written.push(*time);
    }
    events.store(session).await?;
    let Some(tally) = &view.tally else { return session.write(&view.name, writes).await.map(|()| built) };
    let time = built.written.iter().copied().fold(Times::default(), Times::earliest);
    for (id, group) in tally::adjust(session, &view.name, tally, writes).await? {
        let partition = id.values().next().and_then(Writer::of).map_or(0, |writer| writer.partition);
        readers.note_group(&group, time, built.pending.entry(partition).or_default());
    }
    Ok(built)
}

/// Deletes documents whose `_id` is no root's. They are from an earlier definition of the view, so the views that read
/// it are waiting for a backfill and need no keys.
pub async fn remove_strays(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    index: usize,
    ids: Vec<RawBson>,
) -> Attempt<()> {
    let (view, mut events) = (&pipeline.views[index], Events::of_view(pipeline, index));
    if view.spec.publish.is_some() {
        for stored in session.find(Query::by_id(&view.name, ids.clone()), MAX_READ_BYTES).await? {
            events.document(Some(&stored), None)?;
        }
    }
    events.store(session).await?;
    session.write(&view.name, Writes { delete: ids, ..Writes::default() }).await
}

/// Deletes totals, each given with its group, and returns the keys for the views that read them.
pub async fn remove_totals(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    index: usize,
    totals: Vec<(RawBson, Key)>,
) -> Attempt<Pending> {
    let (readers, mut pending) = (Readers::of(pipeline, Table::Totals(index), |_| true), Pending::default());
    totals.iter().for_each(|(_, group)| readers.note_group(group, Times::default(), &mut pending));
    let delete = totals.into_iter().map(|(id, _)| id).collect();
    session.write(&pipeline.views[index].name, Writes { delete, ..Writes::default() }).await.map(|()| pending)
}
