//! Puts changed lookup rows into the stored documents, without reading the documents' other rows. For example, a
//! renamed product is replaced in each order line that shows its `product_id`.
//!
//! Whatever else is outdated in such a document has a trigger of its own, which builds the whole document.

use std::collections::BTreeSet;

use bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use super::assemble;
use super::documents::{self, Comparison, Roots};
use super::lookups::{LookupCache, is_lookup};
use super::select::Scope;
use crate::base::error::{Action, Attempt, Fault};
use crate::base::value::{Key, MAX_DOCUMENT_BYTES, field, replaced};
use crate::pipeline::paths::META;
use crate::pipeline::tree::head;
use crate::pipeline::{Node, Pipeline, Placement, View};
use crate::store::{Fields, MAX_BATCH_READ_BYTES, Session};

/// By node: the join keys of its changed rows.
pub type Changed = Vec<BTreeSet<Key>>;

/// The field that holds an embed in its parent's object, unless the field is nested or there is none.
fn field_name(node: &Node) -> Option<&str> {
    match &node.placement {
        Placement::Field(name) if !name.contains('.') => Some(name),
        _ => None,
    }
}

/// Whether changes to the rows that these keys find can be patched in. The stored document must show the parent's join
/// columns as they are, and nothing outside the embed may depend on it.
pub fn is_patchable(view: &View, index: usize, keys: &BTreeSet<Key>) -> bool {
    let (nodes, node) = (&view.nodes, &view.nodes[index]);
    let Some(parent) = node.parent.map(|parent| &nodes[parent]) else { return false };
    let is_shown = |column: &String| {
        let is_listed = parent.fields.as_ref().map_or(!parent.taken.contains(column), |listed| listed.contains(column));
        is_listed && !parent.rename.contains_key(column) && column != "_id" && column != META
    };
    // A flattened embed's column could stand in for a missing join column.
    let has_flattened = parent.children.iter().any(|&child| nodes[child].placement == Placement::Flattened);
    let mut chain = std::iter::successors(Some(node), |node| Some(&nodes[node.parent?]));
    let is_contained = chain.all(|inner| {
        let Some(outer) = inner.parent.map(|outer| &nodes[outer]) else { return true };
        let Some(name) = field_name(inner) else { return false };
        outer.value.is_none()
            && outer.group.is_none()
            && !outer.computes_from(inner.name())
            && !outer.picked().into_iter().any(|field| head(field) == name)
    });
    // A document shows a timestamp only to the millisecond.
    let is_exact = |value: RawBsonRef<'_>| !matches!(value, RawBsonRef::DateTime(_) | RawBsonRef::Document(_));
    is_lookup(view, node)
        && !view.stores_types()
        && view.omitted.is_empty()
        && node.any.is_none()
        && !node.reads_parent()
        && node.parent_columns.iter().all(is_shown)
        && !has_flattened
        && is_contained
        && keys.iter().flat_map(Key::values).all(is_exact)
}

/// Whether all of the changes can be patched in.
pub fn covers(view: &View, changed: &Changed) -> bool {
    changed.iter().enumerate().all(|(node, keys)| keys.is_empty() || is_patchable(view, node, keys))
}

struct Patch<'a> {
    view: &'a View,
    changed: &'a Changed,
    /// By node: whether it or a node below it has changed.
    is_affected: Vec<bool>,
}

impl<'a> Patch<'a> {
    fn new(view: &'a View, changed: &'a Changed) -> Self {
        let mut is_affected = Vec::from_iter(changed.iter().map(|keys| !keys.is_empty()));
        for (index, node) in view.nodes.iter().enumerate().rev() {
            is_affected[index] |= node.children.iter().any(|&child| is_affected[child]);
        }
        Self { view, changed, is_affected }
    }

    /// One of a node's objects, with what `new` gives in place of each changed embed. `None` if it gives nothing.
    fn object(
        &self,
        node: usize,
        object: &RawDocument,
        new: &mut impl FnMut(usize, Key) -> Option<RawBson>,
    ) -> Option<RawDocumentBuf> {
        let mut values = Vec::new();
        for &index in self.view.nodes[node].children.iter().filter(|&&child| self.is_affected[child]) {
            let child = &self.view.nodes[index];
            let Some(name) = field_name(child) else { continue };
            let value = match Key::of(object, &child.parent_columns).filter(|key| self.changed[index].contains(key)) {
                Some(key) => new(index, key),
                None => field(object, name).and_then(|value| self.value(index, value, new)),
            };
            values.extend(value.map(|value| (name, value)));
        }
        let new_value = |name: &str, _: RawBsonRef<'_>| Some(values.iter().find(|(own, _)| *own == name)?.1.clone());
        (!values.is_empty()).then(|| replaced(object, new_value))
    }

    /// Like `object`, for a node's field in its parent: one object, or an array of them.
    fn value(
        &self,
        node: usize,
        value: RawBsonRef<'_>,
        new: &mut impl FnMut(usize, Key) -> Option<RawBson>,
    ) -> Option<RawBson> {
        let RawBsonRef::Array(items) = value else {
            return self.object(node, value.as_document()?, new).map(Into::into);
        };
        let patched = |item: RawBsonRef<'_>| self.object(node, item.as_document()?, new);
        let patched = Vec::from_iter(items.into_iter().flatten().map(patched));
        patched.iter().any(Option::is_some).then(|| {
            let mut array = RawArrayBuf::new();
            for (old, new) in items.into_iter().flatten().zip(&patched) {
                array.push(new.as_ref().map_or(old, Into::into));
            }
            array.into()
        })
    }
}

/// Like `documents::compare`, but by patching. `None` if that meets an error, which a whole build then reports.
pub async fn compare(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    index: usize,
    roots: &Roots,
    changed: &Changed,
) -> Attempt<Option<Vec<Comparison>>> {
    match patched(session, pipeline, &pipeline.views[index], roots, changed).await {
        Err(Fault::Failed(error)) if error.code.action == Action::Halt => Ok(None),
        Err(Fault::TooLarge) if roots.len() == 1 => Ok(None),
        outcome => outcome,
    }
}

async fn patched(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    view: &View,
    roots: &Roots,
    changed: &Changed,
) -> Attempt<Option<Vec<Comparison>>> {
    let orders = &documents::orders(session, pipeline, view).await?;
    let (scope, patch) = (Scope { pipeline, view, orders }, Patch::new(view, changed));
    let stored = documents::stored(session, view, roots, MAX_BATCH_READ_BYTES, Fields::All).await?;
    let mut shown = vec![BTreeSet::new(); view.nodes.len()];
    for document in stored.iter().flatten() {
        patch.object(0, document, &mut |node, key| {
            shown[node].insert(key);
            None
        });
    }
    let rows =
        documents::read_rows(session, scope, shown.clone(), &mut LookupCache::none(), MAX_BATCH_READ_BYTES).await;
    let rows = rows.map_err(|(_, fault)| fault)?;
    let mut values = std::collections::HashMap::new();
    for (node, key) in
        shown.into_iter().enumerate().flat_map(|(node, keys)| keys.into_iter().map(move |key| (node, key)))
    {
        let Ok(value) = assemble::embed(scope, &rows, node, &key) else { return Ok(None) };
        values.insert((node, key), value);
    }

    let (mut comparisons, mut total) = (Vec::new(), 0);
    for stored in stored {
        // A value that is shown many times could make a document of any size, so stop giving it at the limit.
        let mut added = 0;
        let mut new = |node, key| {
            let value: &RawDocumentBuf = values.get(&(node, key))?;
            added += value.as_bytes().len();
            field(value, "").filter(|_| added <= MAX_DOCUMENT_BYTES).map(Into::into)
        };
        let wanted = stored.as_ref().map(|stored| patch.object(0, stored, &mut new).unwrap_or_else(|| stored.clone()));
        let bytes = wanted.as_ref().map_or(0, |wanted| wanted.as_bytes().len());
        total += bytes.max(added);
        if total > MAX_BATCH_READ_BYTES {
            return Err(Fault::TooLarge);
        }
        comparisons.push(Comparison { stored, wanted });
    }
    Ok(Some(comparisons))
}
