//! Rebuilds all of a trigger partition's documents, a page at a time between live batches: for a new or changed view,
//! after a load, and when triggers were lost. The partition's owner does the work, so each document keeps one writer.
//!
//! A first pass over the root projection replaces documents in place. Only then does a second pass (`sweeping`), over
//! the view, delete those with no root row. So readers never see an emptied collection.
//!
//! For changed lookup rows that much of the view shows, one pass over the view patches the documents instead.

use std::collections::BTreeSet;

use bson::RawDocument;

use super::documents::{self, Roots};
use crate::base::clock;
use crate::base::error::Attempt;
use crate::base::value::Key;
use crate::projection::stage::Context;
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::{self, Backfill, Checkpoint, Cursor};
use crate::store::formats::pending::Times;
use crate::store::formats::{Bytes, marker, row, trigger};
use crate::store::{self, Fields, Session};

/// The root key in the `_id` of a projection's or a view's document. `None` if the `_id` does not fit the `key`
/// columns, as in a document left from an earlier definition of the view.
pub fn root_of(document: &RawDocument, key: &[String]) -> Option<Key> {
    let id = store::id(document);
    Key::from_id(id, key.len()).filter(|root| Key::new([root.to_id(key).as_raw_bson_ref()]) == Key::new([id]))
}

/// Whether a view's backfill must not begin yet, because its projections are being loaded or reloaded.
///
/// While ingest sends no triggers for the view, a backfill would miss changes. While a new projection is on its first
/// load, a backfill would replace complete documents with partial ones. But a view that has never been fresh does not
/// wait for a first load that is halted or paused.
pub async fn must_wait(session: &mut dyn Session, context: &Context, index: usize) -> Attempt<bool> {
    let view = &context.pipeline.views[index];
    let streams: Vec<_> = view.sources().into_iter().map(|source| &context.streams[source]).collect();
    let names: Vec<_> = streams.iter().map(|stream| stream.name.as_str()).collect();
    let is_reload_due = Basis::load(session, &names).await?.iter().any(|basis| basis.wanted.is_some());
    let stored = checkpoint::load_without_pending(session, context.name(), &names).await?;
    if stored.iter().any(|checkpoint| checkpoint.holds_back(&view.name)) || is_reload_due {
        return Ok(true);
    }
    let is_in_use = marker::load(session, &[&view.name]).await?.iter().any(|marker| marker.fresh_as_of.is_some());
    let loading = streams.into_iter().filter(|stream| {
        let own = || stored.iter().filter(|checkpoint| checkpoint.stream == stream.name);
        (own().next().is_none() || own().any(Checkpoint::is_on_first_load))
            && (is_in_use || !own().any(Checkpoint::is_stopped))
    });
    Ok(!context.deps.broker.describe(loading.map(|stream| stream.topic.clone()).collect()).await?.is_empty())
}

/// An estimate of how many roots the view has, in all partitions.
pub async fn size(context: &Context, index: usize) -> Attempt<i64> {
    let source = context.pipeline.source(context.pipeline.views[index].root());
    context.deps.store.count(&source.name).await
}

/// Sets the cursor at the start. The backfill covers every earlier trigger, so a pending fan-out is dropped.
pub async fn begin(context: &Context, index: usize, checkpoint: &mut Checkpoint, patch: Option<Bytes>) -> Attempt<()> {
    let cursor = Cursor { total: size(context, index).await?, patch, ..Cursor::default() };
    checkpoint.backfill = Some(Backfill { since: clock::now(), baseline: 0, cursor: Some(cursor) });
    (checkpoint.pending, checkpoint.pending_from) = (None, None);
    Ok(())
}

/// Reads the next page of ids, moves the checkpoint's cursor, and returns this partition's roots to build. The second
/// pass returns none, and deletes the page's documents that have no live root row.
pub async fn next_page(
    session: &mut dyn Session,
    context: &Context,
    index: usize,
    checkpoint: &mut Checkpoint,
    limit: usize,
) -> Attempt<Roots> {
    let Some(cursor) = checkpoint.backfill.as_mut().and_then(|backfill| backfill.cursor.as_mut()) else {
        return Ok(Roots::new());
    };
    let view = &context.pipeline.views[index];
    let (source, sweeping) = (context.pipeline.source(view.root()), cursor.sweeping);
    let after = cursor.after.as_deref().and_then(Key::from_bytes).and_then(|key| key.values().next().map(Into::into));
    let is_over_view = sweeping || cursor.patch.is_some();
    let collection = if is_over_view { &view.name } else { &source.name };
    let page = session.page(collection, after, limit, Fields::Only(Vec::new())).await?;

    let last = page.last().filter(|_| page.len() == limit);
    cursor.after = last.and_then(|last| Key::new([store::id(last)])).map(|key| key.as_bytes().to_vec().into());
    cursor.sweeping |= last.is_none();
    cursor.done += page.len() as i64;
    checkpoint.backfill.take_if(|_| is_over_view && last.is_none());
    checkpoint.halt.take_if(|halt| halt.offset.is_none());

    // An `_id` that is not a valid root key belongs to partition 0.
    let partitions = context.trigger_partitions(index);
    let is_mine = |root: &Option<Key>| {
        root.as_ref().map_or(0, |root| trigger::partition(root, partitions)) == checkpoint.partition
    };
    let ids = page.iter().map(|document| (root_of(document, &source.key), store::id(document)));
    let mine: Vec<_> = ids.filter(|(root, _)| is_mine(root)).collect();
    let roots = mine.iter().filter_map(|(root, _)| root.clone());
    if !sweeping {
        return Ok(roots.map(|root| (root, Times::default())).collect());
    }
    let rows = session.find(row::query(source, &source.key, roots.collect(), Some(&[])), usize::MAX).await?;
    let live: BTreeSet<_> =
        rows.iter().filter(|row| row::columns(row).is_some()).filter_map(|row| root_of(row, &source.key)).collect();
    let rootless = mine.iter().filter(|(root, _)| !root.as_ref().is_some_and(|root| live.contains(root)));
    documents::remove(session, &context.pipeline, index, rootless.map(|(_, id)| (*id).into()).collect()).await?;
    Ok(Roots::new())
}
