//! Builds one view's documents, inside a transaction: `compare` reads the rows node by node from the root down and
//! assembles each document, and `write` stores those that differ. `verify` calls `compare` alone.

use std::collections::{BTreeMap, BTreeSet};

use bson::{RawBson, RawDocumentBuf};

use super::assemble::{self, AssemblyError};
use super::lookups::LookupCache;
use super::order::Order;
use super::patch::{self, Changed};
use super::read::{Room, Rows};
use super::select::Scope;
use super::timestamps;
use crate::base::clock;
use crate::base::error::{Attempt, DOCUMENT_TOO_LARGE, Fault};
use crate::base::telemetry::metrics;
use crate::base::value::{Key, field};
use crate::pipeline::{Node, Pipeline, View, paths};
use crate::projection::columns;
use crate::projection::publish::Events;
use crate::store::formats::check_format;
use crate::store::formats::columns::Catalogue;
use crate::store::formats::pending::Times;
use crate::store::{self, MAX_BATCH_READ_BYTES, MAX_READ_BYTES, Query, Session, Writes};

/// The roots to build, each with the times of the oldest change that triggered it, for the latency metrics.
pub type Roots = BTreeMap<Key, Times>;

#[derive(Default)]
pub struct Built {
    /// The `Times` of each document that changed.
    written: Vec<Times>,
    largest_bytes: usize,
}

impl Built {
    /// Updates the metrics. Call after the commit.
    pub fn report(&self, view: &str) {
        let times: Vec<_> = self.written.iter().map(|times| (times.record, times.commit)).collect();
        metrics::built(view, &times, self.largest_bytes);
    }
}

/// A root's document as it is stored and as it should be. `None` means no document.
pub struct Comparison {
    pub stored: Option<RawDocumentBuf>,
    pub wanted: Option<RawDocumentBuf>,
}

/// Writes the documents that differ to the view at `index`, and an event for each if the view publishes.
pub async fn write(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    index: usize,
    roots: &Roots,
    comparisons: Vec<Comparison>,
    is_unsplittable: bool,
) -> Attempt<Built> {
    let (view, mut events) = (&pipeline.spec.views[index], Events::of_view(pipeline, index));
    let reinserts = roots.len() > 1 && (is_unsplittable || view.indexes.iter().any(|index| index.unique));
    let (mut writes, mut built) = (Writes { reinserts, ..Writes::default() }, Built::default());
    for (Comparison { stored, wanted }, time) in comparisons.into_iter().zip(roots.values()) {
        built.largest_bytes = built.largest_bytes.max(wanted.as_ref().map_or(0, |document| document.as_bytes().len()));
        if stored != wanted {
            let wanted =
                wanted.map(|wanted| if view.timestamps { timestamps::stamp(&wanted, clock::now()) } else { wanted });
            events.document(stored.as_deref(), wanted.as_deref())?;
            writes.change(stored, wanted);
            built.written.push(*time);
        }
    }
    events.store(session).await?;
    session.write(&view.name, writes).await?;
    Ok(built)
}

/// Deletes documents that have no root row.
pub async fn remove(session: &mut dyn Session, pipeline: &Pipeline, index: usize, ids: Vec<RawBson>) -> Attempt<()> {
    let (view, mut events) = (&pipeline.spec.views[index], Events::of_view(pipeline, index));
    if view.publish.is_some() {
        for stored in session.find(Query::by_id(&view.name, ids.clone()), MAX_READ_BYTES).await? {
            events.document(Some(&stored), None)?;
        }
    }
    events.store(session).await?;
    session.write(&view.name, Writes { delete: ids, ..Writes::default() }).await
}

/// Checks the view against its projections' column types, and returns each node's sort order, by its path.
pub(super) async fn orders(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    view: &View,
) -> Attempt<BTreeMap<String, Order>> {
    let catalogues = Catalogue::load(session, pipeline.projections(), view.sources()).await?;
    columns::check_view(pipeline, view, &catalogues)?;
    let order = |node: &Node| (node.path.clone(), Order::of(view, node, &catalogues[&node.projection]));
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
        keys.extend(parents.filter_map(|row| Key::of(row, &node.parent_columns)));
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
) -> Attempt<Vec<Option<RawDocumentBuf>>> {
    let (key_columns, mut found) = (&view.root().columns, BTreeMap::new());
    let ids = roots.keys().map(|root| root.to_id(key_columns)).collect();
    for document in session.find(Query::by_id(&view.name, ids), max_bytes).await? {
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
    let (scope, key_columns) = (Scope { pipeline, view, orders }, &view.root().columns);
    let max_bytes = if is_unsplittable { MAX_READ_BYTES } else { MAX_BATCH_READ_BYTES };
    let oversize = |root: &Key, node_index: usize, what: &str| -> Fault {
        let culprit = match view.nodes[node_index].path.as_str() {
            "" => "its own columns take the most room".to_owned(),
            path => format!("the embed {path} takes the most room"),
        };
        let message =
            |root: &str| format!("in the view {}, the document of the root{root} {what}; {culprit}", view.name);
        if is_unsplittable { DOCUMENT_TOO_LARGE.for_row(root, message).into() } else { Fault::TooLarge }
    };

    let mut keys = vec![BTreeSet::new(); view.nodes.len()];
    keys[0].extend(roots.keys().cloned());
    let rows = read_rows(session, scope, keys, lookups, max_bytes).await;
    let rows = rows.map_err(|(node_index, fault)| match (fault, roots.keys().next()) {
        (Fault::TooLarge, Some(root)) => oversize(root, node_index, "needs over 48 MiB of rows"),
        (fault, _) => fault,
    })?;

    let (mut wanted, mut total) = (Vec::new(), 0);
    for root in roots.keys() {
        let row = rows[0].get(root).and_then(|group| group.first());
        let document = row.map(|row| assemble::document(scope, &rows, root.to_id(key_columns), row, max_bytes));
        let document = document.transpose().map_err(|cause| match cause {
            AssemblyError::Oversize(node_index) => oversize(root, node_index, "is over 16 MiB"),
            AssemblyError::Failed(error) => error.into(),
        })?;
        total += document.as_ref().map_or(0, |document| document.as_bytes().len());
        if total > max_bytes {
            return Err(Fault::TooLarge);
        }
        wanted.push(document);
    }
    drop(rows);

    let compare = |(stored, mut wanted): (Option<RawDocumentBuf>, Option<RawDocumentBuf>)| {
        if let Some(wanted) = wanted.as_mut().filter(|_| pipeline.spec.views[index].timestamps) {
            timestamps::carry_over(stored.as_deref(), wanted);
        }
        Comparison { stored, wanted }
    };
    Ok(stored(session, view, roots, max_bytes).await?.into_iter().zip(wanted).map(compare).collect())
}
