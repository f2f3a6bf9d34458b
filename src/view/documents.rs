//! Builds one view's documents, inside the build transaction: reads the rows node by node from the root down, assembles
//! each document, and writes only those that differ from the stored ones. `verify` calls `compare` alone.

use std::collections::{BTreeMap, BTreeSet};

use bson::{RawBson, RawDocumentBuf};

use super::assemble::{self, AssemblyError};
use super::lookups::LookupCache;
use super::order::Order;
use super::read::Rows;
use super::select::Scope;
use super::timestamps;
use crate::base::clock;
use crate::base::error::{Attempt, DOCUMENT_TOO_LARGE, Fault};
use crate::base::value::{Key, MAX_DOCUMENT_BYTES, field};
use crate::pipeline::{Node, Pipeline, paths};
use crate::projection::columns;
use crate::projection::publish::Events;
use crate::store::formats::check_format;
use crate::store::formats::columns::Catalogue;
use crate::store::formats::pending::Times;
use crate::store::{self, Query, Session, Writes};

/// If a view's rows, its stored documents or its new documents take more than this, the batch is halved.
const MAX_BYTES: usize = 2 * MAX_DOCUMENT_BYTES;
/// The limit for a batch that cannot be halved. It is generous, as rows carry columns that the document does not show.
const MAX_BYTES_UNSPLITTABLE: usize = 16 * MAX_DOCUMENT_BYTES;

/// The roots to build, each with the times of the oldest change that triggered it, for the latency metrics.
pub type Roots = BTreeMap<Key, Times>;

#[derive(Default)]
pub struct Built {
    /// The `Times` of each document that changed.
    pub written: Vec<Times>,
    pub largest_bytes: usize,
}

/// A root's document as it is stored and as it should be. `None` means no document.
pub struct Comparison {
    pub stored: Option<RawDocumentBuf>,
    pub wanted: Option<RawDocumentBuf>,
}

/// Rebuilds the roots' documents in the view at `index`, and stores an event for each change if the view publishes.
/// `is_unsplittable` means that the batch cannot be halved, so too much data is an error.
pub async fn build(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    index: usize,
    roots: &Roots,
    lookups: &mut LookupCache,
    is_unsplittable: bool,
) -> Attempt<Built> {
    let (view, mut events) = (&pipeline.spec.views[index], Events::of_view(pipeline, index));
    let (mut writes, mut built) = (Writes::default(), Built::default());
    let comparisons = compare(session, pipeline, index, roots, lookups, is_unsplittable).await?;
    for (Comparison { stored, wanted }, time) in comparisons.into_iter().zip(roots.values()) {
        built.largest_bytes = built.largest_bytes.max(wanted.as_ref().map_or(0, |document| document.as_bytes().len()));
        if stored != wanted {
            let wanted =
                wanted.map(|wanted| if view.timestamps { timestamps::stamp(&wanted, clock::now()) } else { wanted });
            events.document(stored.as_deref(), wanted.as_deref())?;
            writes.change(stored.as_deref(), wanted);
            built.written.push(*time);
        }
    }
    events.store(session).await?;
    // Two documents can swap a unique value only if both are deleted and inserted again.
    if roots.len() > 1 && (is_unsplittable || view.indexes.iter().any(|index| index.unique)) {
        writes.reinsert(|_| true);
    }
    session.write(&view.name, writes).await?;
    Ok(built)
}

/// Deletes documents that have no root row.
pub async fn remove(session: &mut dyn Session, pipeline: &Pipeline, index: usize, ids: Vec<RawBson>) -> Attempt<()> {
    let (view, mut events) = (&pipeline.spec.views[index], Events::of_view(pipeline, index));
    if view.publish.is_some() {
        for stored in session.find(Query::by_id(&view.name, ids.clone()), MAX_BYTES).await? {
            events.document(Some(&stored), None)?;
        }
    }
    events.store(session).await?;
    session.write(&view.name, Writes { delete: ids, ..Writes::default() }).await
}

/// Assembles each root's document and reads the stored one, in the order of `roots`. Writes nothing.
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
    let catalogues = Catalogue::load(session, pipeline.projections(), view.sources()).await?;
    columns::check_view(pipeline, view, &catalogues)?;
    let order = |node: &Node| (node.path.clone(), Order::of(view, node, &catalogues[&node.projection]));
    let orders = &view.nodes.iter().map(order).collect();
    let (scope, key_columns) = (Scope { pipeline, view, orders }, &view.root().columns);
    let max_bytes = if is_unsplittable { MAX_BYTES_UNSPLITTABLE } else { MAX_BYTES };
    let oversize = |root: &Key, node_index: usize| -> Fault {
        let culprit = match view.nodes[node_index].path.as_str() {
            "" => "its own columns take the most room".to_owned(),
            path => format!("the embed {path} takes the most room"),
        };
        Fault::Failed(DOCUMENT_TOO_LARGE.for_row(root, |root| {
            format!("in the view {}, the document of the root{root} is over 16 MiB; {culprit}", view.name)
        }))
    };

    let (mut rows, mut room) = (Vec::<Rows>::new(), max_bytes);
    for (node_index, node) in view.nodes.iter().enumerate() {
        let keys: BTreeSet<Key> = match node.parent {
            None => roots.keys().cloned().collect(),
            Some(parent) => {
                rows[parent].values().flatten().filter_map(|row| Key::of(row, &node.parent_columns)).collect()
            }
        };
        let found = lookups.read_node(session, scope, node, keys, &mut room).await;
        rows.push(found.map_err(|fault| match (fault, roots.keys().next()) {
            (Fault::TooLarge, Some(root)) if is_unsplittable => oversize(root, node_index),
            (fault, _) => fault,
        })?);
    }

    let ids = roots.keys().map(|root| root.to_id(key_columns)).collect();
    let mut stored = BTreeMap::new();
    for document in session.find(Query::by_id(&view.name, ids), max_bytes).await? {
        field(&document, paths::META)
            .and_then(|meta| meta.as_document())
            .map_or(Ok(()), |meta| check_format(meta, "a view document"))?;
        stored.insert(Key::from_id(store::id(&document), key_columns.len()), document);
    }

    let (mut comparisons, mut total) = (Vec::new(), 0);
    for root in roots.keys() {
        let row = rows[0].get(root).and_then(|group| group.first());
        let wanted = row.map(|row| assemble::document(scope, &rows, root.to_id(key_columns), row));
        let mut wanted = wanted.transpose().map_err(|cause| match cause {
            AssemblyError::Oversize(node_index) => oversize(root, node_index),
            AssemblyError::Failed(error) => error.into(),
        })?;
        let stored = stored.remove(&Some(root.clone()));
        if let Some(wanted) = wanted.as_mut().filter(|_| pipeline.spec.views[index].timestamps) {
            timestamps::carry_over(stored.as_deref(), wanted);
        }
        total += wanted.as_ref().map_or(0, |document| document.as_bytes().len());
        if total > max_bytes {
            return Err(Fault::TooLarge);
        }
        comparisons.push(Comparison { stored, wanted });
    }
    Ok(comparisons)
}
