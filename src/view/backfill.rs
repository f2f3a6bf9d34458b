//! Rebuilds all of a trigger partition's documents, a page at a time between live batches: for a new or changed view,
//! after a load, and when triggers were lost. The partition's owner does the work, so each document keeps one writer.
//!
//! A first pass over the root's table replaces documents in place. Only then does a second pass (`sweeping`), over
//! the view, delete those with no root row. So readers never see an emptied collection.
//! In a tally, the second pass also deletes what is left of the totals from before the backfill.
//!
//! For changed lookup rows that much of the view shows, one pass over the view patches the documents instead.

use std::collections::BTreeSet;

use bson::{RawDocument, RawDocumentBuf};

use super::documents::Roots;
use super::write;
use crate::base::clock;
use crate::base::error::Attempt;
use crate::base::value::Key;
use crate::pipeline::paths::GROUP;
use crate::pipeline::{Table, View};
use crate::projection::stage::{Context, Feeds};
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::{self, Backfill, Checkpoint, Cursor};
use crate::store::formats::pending::{Pending, Times};
use crate::store::formats::totals::{self, Writer};
use crate::store::formats::{Bytes, marker, row, table, trigger};
use crate::store::{self, Fields, Session};

/// The root key in the `_id` of a projection's or a view's document. `None` if the `_id` does not fit the `key`
/// columns, as in a document left from an earlier definition of the view.
pub fn root_of(document: &RawDocument, key: &[String]) -> Option<Key> {
    let id = store::id(document);
    Key::from_id(id, key.len()).filter(|root| Key::whole_id(root.to_id(key).as_raw_bson_ref()) == Key::whole_id(id))
}

/// The root that a document of the root's table stands for. `root_fields` selects what this needs.
pub fn root_of_row(view: &View, document: &RawDocument) -> Option<Key> {
    if let Table::Totals(_) = view.root().table {
        totals::group_of(document)
    } else {
        root_of(document, &view.root().key)
    }
}

pub fn root_fields(is_of_tally: bool) -> Fields {
    Fields::Only(Vec::from_iter(is_of_tally.then(|| GROUP.to_owned())))
}

/// Whether a view's backfill must not begin yet, because its projections are being loaded or reloaded, or a view that
/// it reads is being backfilled.
///
/// While ingest sends no triggers for the view, a backfill would miss changes. While a new projection is on its first
/// load, a backfill would replace complete documents with partial ones. But a view that has never been fresh does not
/// wait for a first load that is halted or paused.
pub async fn must_wait(session: &mut dyn Session, context: &Context, index: usize) -> Attempt<bool> {
    let view = &context.pipeline.views[index];
    if reads_unbuilt_view(session, context, view).await? {
        return Ok(true);
    }
    let streams: Vec<_> = view.projections.iter().map(|&source| &context.streams[source]).collect();
    let names: Vec<_> = streams.iter().map(|stream| stream.name.as_str()).collect();
    let is_reload_due = Basis::load(session, &names).await?.iter().any(|basis| basis.wanted.is_some());
    let stored = checkpoint::load_without_pending(session, context.name(), &names).await?;
    if stored.iter().any(|checkpoint| checkpoint.holds_back(&view.name)) || is_reload_due {
        return Ok(true);
    }
    let is_in_use = marker::load(session, &[&view.name]).await?.iter().any(|marker| marker.fresh_as_of.is_some());
    // Any stopped topic of a transactional source stops all its others.
    let mut held_up = BTreeSet::new();
    for log in context.transactions_of_view(index).into_iter().filter(|_| !is_in_use) {
        let own = (0..context.triggers_of(0)).filter(|&source| context.transactions_of(source) == Some(log));
        let names = Vec::from_iter(own.chain([log]).map(|stream| context.streams[stream].name.as_str()));
        if checkpoint::load_without_pending(session, context.name(), &names).await?.iter().any(Checkpoint::is_stopped) {
            held_up.extend(names);
        }
    }
    let loading = streams.into_iter().filter(|stream| !held_up.contains(&*stream.name)).filter(|stream| {
        let own = || stored.iter().filter(|checkpoint| checkpoint.stream == stream.name);
        (own().next().is_none() || own().any(Checkpoint::is_on_first_load))
            && (is_in_use || !own().any(Checkpoint::is_stopped))
    });
    Ok(!context.deps.broker.describe(loading.map(|stream| stream.topic.clone()).collect()).await?.is_empty())
}

async fn reads_unbuilt_view(session: &mut dyn Session, context: &Context, view: &View) -> Attempt<bool> {
    let streams =
        Vec::from_iter(view.source_views().into_iter().map(|read| &context.streams[context.triggers_of(read)]));
    if streams.is_empty() {
        return Ok(false);
    }
    let names = Vec::from_iter(streams.iter().map(|stream| stream.name.as_str()));
    let stored = checkpoint::load_without_pending(session, context.name(), &names).await?;
    Ok(streams.into_iter().any(|stream| {
        let Feeds::View { partitions, since, .. } = stream.feeds else { return false };
        stored.iter().filter(|it| it.stream == stream.name && it.is_built(since)).count() < partitions as usize
    }))
}

/// An estimate of how many roots the view has, in all partitions.
pub async fn size(context: &Context, index: usize) -> Attempt<i64> {
    context.deps.store.count(context.pipeline.collection(context.pipeline.views[index].root().table)).await
}

/// Sets the cursor at the start. The backfill covers every earlier trigger, so a pending fan-out is dropped.
pub async fn begin(context: &Context, index: usize, checkpoint: &mut Checkpoint, patch: Option<Bytes>) -> Attempt<()> {
    let cursor = Cursor { total: size(context, index).await?, patch, ..Cursor::default() };
    checkpoint.backfill = Some(Backfill { since: clock::now(), baseline: 0, cursor: Some(cursor) });
    (checkpoint.fan_out, checkpoint.fan_out_from) = (None, None);
    if context.pipeline.views[index].tally.is_some() {
        checkpoint.pass = checkpoint::new_pass();
    }
    Ok(())
}

/// Reads the next page of ids, moves the checkpoint's cursor, and returns this partition's roots to build. In the second
/// pass those are the documents that have no live root row. Also returns the keys of any totals that it deletes.
pub async fn next_page(
    session: &mut dyn Session,
    context: &Context,
    index: usize,
    checkpoint: &mut Checkpoint,
    limit: usize,
) -> Attempt<(Roots, Pending)> {
    let Some(cursor) = checkpoint.backfill.as_mut().and_then(|backfill| backfill.cursor.as_mut()) else {
        return Ok(Default::default());
    };
    let (pipeline, view, sweeping) = (&*context.pipeline, &context.pipeline.views[index], cursor.sweeping);
    let after = cursor.after.as_deref().and_then(Key::from_bytes).and_then(|key| key.values().next().map(Into::into));
    let (is_over_view, root) = (sweeping || cursor.patch.is_some(), view.root());
    let (collection, is_of_tally) = match is_over_view {
        true => (view.name.as_str(), view.tally.is_some()),
        false => (pipeline.collection(root.table), matches!(root.table, Table::Totals(_))),
    };
    let mut page = session.page(collection, after, limit, root_fields(is_of_tally)).await?;

    // No offset tells which changes a page's pending keys stand for. So a backfill that can have some ends with an empty
    // page, when they have all been sent.
    let last = page.last().filter(|_| page.len() == limit || is_over_view && view.stores_types());
    cursor.after = last.and_then(|last| Key::whole_id(store::id(last))).map(|key| key.as_bytes().to_vec().into());
    cursor.sweeping |= last.is_none();
    cursor.done += page.len() as i64;
    checkpoint.backfill.take_if(|_| is_over_view && last.is_none());
    checkpoint.halt.take_if(|halt| halt.offset.is_none());

    let (partitions, partition, pass) = (context.trigger_partitions(index), checkpoint.partition, checkpoint.pass);
    let is_mine = |root: &Key| trigger::partition(root, partitions) == partition;
    let to_build = |root: Key| (root, Times::default());
    if !sweeping {
        let root = |document| if is_over_view { root_of(document, &view.key) } else { root_of_row(view, document) };
        let roots = page.iter().filter_map(|document| root(document)).filter(is_mine);
        return Ok((roots.map(to_build).collect(), Pending::default()));
    }

    let mut outdated = Vec::new();
    for total in page.extract_if(.., |document| is_of_tally && totals::group_of(document).is_some()) {
        let is_outdated = Writer::of(store::id(&total)).is_none_or(|it| it.partition == partition && it.pass != pass);
        outdated
            .extend(totals::group_of(&total).filter(|_| is_outdated).map(|group| (store::id(&total).into(), group)));
    }
    let pending = write::remove_totals(session, pipeline, index, outdated).await?;
    // An `_id` that is not a valid root key belongs to partition 0.
    let strays = page.iter().filter(|document| partition == 0 && root_of(document, &view.key).is_none());
    write::remove_strays(session, pipeline, index, strays.map(|stray| store::id(stray).into()).collect()).await?;

    let mut rootless = BTreeSet::from_iter(page.iter().filter_map(|it| root_of(it, &view.key)).filter(is_mine));
    let query = table::query(pipeline, root, &root.key, rootless.iter().cloned().collect(), Some(&[]));
    let is_live =
        |stored: &&RawDocumentBuf| !matches!(root.table, Table::Projection(_)) || row::columns(stored).is_some();
    for live in session.find(query, usize::MAX).await?.iter().filter(is_live).filter_map(|it| root_of_row(view, it)) {
        rootless.remove(&live);
    }
    Ok((rootless.into_iter().map(to_build).collect(), pending))
}
