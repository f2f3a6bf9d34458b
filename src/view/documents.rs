//! Builds one view's documents, inside a transaction: `compare` reads the rows node by node from the root down,
//! assembles each document, and reads the stored one. `write` then stores those that differ, and `verify` reports them.

use std::collections::{BTreeMap, BTreeSet};

use bson::RawDocumentBuf;

use super::assemble::{self, AssemblyError};
use super::lookups::LookupCache;
use super::order::Order;
use super::patch::{self, Changed};
use super::read::{Room, Rows};
use super::select::Scope;
use super::{tally, timestamps};
use crate::base::error::{Attempt, DOCUMENT_TOO_LARGE, EXPRESSION_FAILED, Fault};
use crate::base::value::{Key, field};
use crate::pipeline::{Node, Pipeline, TIMESTAMPS, Table, View, paths};
use crate::projection::columns;
use crate::store::formats::columns::Catalogue;
use crate::store::formats::pending::Times;
use crate::store::formats::{check_format, table};
use crate::store::{self, Fields, MAX_BATCH_READ_BYTES, MAX_READ_BYTES, Query, Session};

/// The roots to build, each with the times of the oldest change that triggered it, for the latency metrics.
pub type Roots = BTreeMap<Key, Times>;

/// A root's document as it is stored and as it should be. `None` means no document.
pub struct Comparison {
    pub stored: Option<RawDocumentBuf>,
    pub wanted: Option<RawDocumentBuf>,
}

/// Checks the view against its projections' column types, and returns each node's sort order, by its path.
pub(super) async fn orders(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    view: &View,
) -> Attempt<BTreeMap<String, Order>> {
    let catalogues = Catalogue::load(session, pipeline.projections(), view.projections.clone()).await?;
    columns::check_view(pipeline, view, &catalogues)?;
    let catalogue = |node: &Node| if let Table::Projection(index) = node.table { catalogues.get(&index) } else { None };
    let order = |node: &Node| (node.path.clone(), Order::of(view, node, catalogue(node)));
    Ok(view.nodes.iter().map(order).collect())
}

/// Reads the rows that each node's `keys` find, and all the rows below them. A fault comes with the node being read.
pub(super) async fn read_rows(
    session: &mut dyn Session,
    scope: Scope<'_>,
    keys: Vec<BTreeSet<Key>>,
    lookups: &mut LookupCache,
    max_bytes: usize,
) -> Result<Vec<Rows>, (usize, Fault)> {
    let (mut rows, mut room) = (Vec::<Rows>::new(), Room::new(max_bytes));
    for (index, (node, mut keys)) in scope.view.nodes.iter().zip(keys).enumerate() {
        let parents = node.parent.into_iter().flat_map(|parent| rows[parent].values().flatten());
        keys.extend(parents.flat_map(|row| node.parent_keys(row)));
        rows.push(lookups.read_node(session, scope, node, keys, &mut room).await.map_err(|fault| (index, fault))?);
    }
    Ok(rows)
}

/// The stored documents, in the order of `roots`.
pub(super) async fn stored(
    session: &mut dyn Session,
    view: &View,
    roots: &Roots,
    max_bytes: usize,
    fields: Fields,
) -> Attempt<Vec<Option<RawDocumentBuf>>> {
    let (key_columns, mut found) = (&view.key, BTreeMap::new());
    let ids = roots.keys().map(|root| root.to_id(key_columns)).collect();
    for document in session.find(Query::by_id(&view.name, ids).fields(fields), max_bytes).await? {
        field(&document, paths::META)
            .and_then(|meta| meta.as_document())
            .map_or(Ok(()), |meta| check_format(meta, "a view document"))?;
        found.extend(Key::from_id(store::id(&document), key_columns.len()).map(|root| (root, document)));
    }
    Ok(roots.keys().map(|root| found.remove(root)).collect())
}

/// Like `compare`, but only patches the stored documents if the `changed` lookup rows are given.
pub async fn patch_or_compare(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    index: usize,
    roots: &Roots,
    changed: Option<&Changed>,
    lookups: &mut LookupCache,
    is_unsplittable: bool,
) -> Attempt<Vec<Comparison>> {
    if let Some(changed) = changed.filter(|_| !roots.is_empty())
        && let Some(patched) = patch::compare(session, pipeline, index, roots, changed).await?
    {
        return Ok(patched);
    }
    compare(session, pipeline, index, roots, lookups, is_unsplittable).await
}

/// Assembles each root's document and reads the stored one, in the order of `roots`. Writes nothing. `is_unsplittable`
/// allows more memory, and means that too much data is an error.
pub async fn compare(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    index: usize,
    roots: &Roots,
    lookups: &mut LookupCache,
    is_unsplittable: bool,
) -> Attempt<Vec<Comparison>> {
    let view = &pipeline.views[index];
    if roots.is_empty() {
        return Ok(Vec::new());
    }
    let orders = &orders(session, pipeline, view).await?;
    let (scope, max_bytes) = (Scope { pipeline, view, orders }, max_bytes(is_unsplittable));
    let (mut wanted, mut batches) = (Vec::new(), vec![Vec::from_iter(roots.keys().cloned())]);
    while let Some(mut batch) = batches.pop() {
        // A row that fails under a hidden embed halts only a document that shows its group. There may be none.
        let keeps_errors = view.tally.as_ref().filter(|tally| tally.by.is_empty());
        match (assemble_all(session, scope, &batch, lookups, is_unsplittable).await, keeps_errors) {
            (Err(Fault::Failed(error)), Some(_)) if error.is(EXPRESSION_FAILED) && batch.len() > 1 => {
                batches.extend([batch.split_off(batch.len() / 2), batch])
            }
            (Err(Fault::Failed(error)), Some(tally)) if error.is(EXPRESSION_FAILED) => {
                let (root, id) = (view.root(), batch[0].to_id(&view.key));
                let found = session.find(table::query(pipeline, root, &root.key, batch, None), max_bytes).await?;
                let row = found.first().and_then(|document| table::seen_by(root, document));
                wanted.push(row.and_then(|row| tally::member::failed(tally, id, &row, &error)));
            }
            (documents, _) => wanted.extend(documents?),
        }
    }

    // A staged view's first document for a root takes `createdAt` from the one that it will replace.
    let outgoing =
        pipeline.views.iter().find(|old| view.spec.timestamps && view.is_staged() && old.name == view.final_name());
    let mut replaced = match outgoing.filter(|old| old.key == view.key) {
        Some(old) => stored(session, old, roots, usize::MAX, Fields::Only(TIMESTAMPS.map(Into::into).into())).await?,
        None => Vec::new(),
    }
    .into_iter();
    let compare = |(stored, mut wanted): (Option<RawDocumentBuf>, Option<RawDocumentBuf>)| {
        let replaced = replaced.next().flatten();
        if let Some(wanted) = wanted.as_mut().filter(|_| view.spec.timestamps) {
            timestamps::carry_over(stored.as_deref().or(replaced.as_deref()), wanted);
        }
        Comparison { stored, wanted }
    };
    Ok(stored(session, view, roots, max_bytes, Fields::All).await?.into_iter().zip(wanted).map(compare).collect())
}

fn max_bytes(is_unsplittable: bool) -> usize {
    if is_unsplittable { MAX_READ_BYTES } else { MAX_BATCH_READ_BYTES }
}

/// Each root's document, or `None` if it should have none.
async fn assemble_all(
    session: &mut dyn Session,
    scope: Scope<'_>,
    roots: &[Key],
    lookups: &mut LookupCache,
    is_unsplittable: bool,
) -> Attempt<Vec<Option<RawDocumentBuf>>> {
    let (view, max_bytes) = (scope.view, max_bytes(is_unsplittable));
    let oversize = |root: &Key, node_index: usize, what: &str| -> Fault {
        let culprit = match view.nodes[node_index].path.as_str() {
            path if path.is_empty() || path.starts_with('$') => "its own columns take the most room".to_owned(),
            path => format!("the embed {path} takes the most room"),
        };
        let message =
            |root: &str| format!("in the view {}, the document of the root{root} {what}; {culprit}", view.owner);
        if is_unsplittable { DOCUMENT_TOO_LARGE.for_row(root, message).into() } else { Fault::TooLarge }
    };

    let mut keys = vec![BTreeSet::new(); view.nodes.len()];
    keys[0].extend(roots.iter().cloned());
    let rows = read_rows(session, scope, keys, lookups, max_bytes).await;
    let rows = rows.map_err(|(node_index, fault)| match (fault, roots.first()) {
        (Fault::TooLarge, Some(root)) => oversize(root, node_index, "needs over 48 MiB of rows"),
        (fault, _) => fault,
    })?;

    let (mut wanted, mut total) = (Vec::new(), 0);
    for root in roots {
        let row = rows[0].get(root).and_then(|group| group.first());
        let document = row.map(|row| assemble::document(scope, &rows, root.to_id(&view.key), row, max_bytes));
        let document = document.unwrap_or(Ok(None)).map_err(|cause| match cause {
            AssemblyError::Oversize(node_index) => oversize(root, node_index, "is over 16 MiB"),
            AssemblyError::Failed(error) => error.into(),
        })?;
        total += document.as_ref().map_or(0, |document| document.as_bytes().len());
        if total > max_bytes {
            return Err(Fault::TooLarge);
        }
        wanted.push(document);
    }
    Ok(wanted)
}
