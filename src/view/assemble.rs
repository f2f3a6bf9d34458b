//! Nests the rows that were read into a view document, and evaluates its aggregates, computed fields and constants.
//! Does no I/O, and the same rows always give the same bytes, so an unchanged document is recognised and not written.

use bson::raw::cstr;
use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};

use super::object::{Object, pick};
use super::read::Rows;
use super::select::{Scope, column};
use crate::base::error::Error;
use crate::base::value::{self, Key, Lookup, MAX_DOCUMENT_BYTES, field, fields, put};
use crate::pipeline::expression::{self, Input};
use crate::pipeline::paths::META;
use crate::pipeline::{Aggregate, Node, Placement};
use crate::store::formats::VIEW_FORMAT;

/// An element begins with room for its row, up to this size: it may show only a few of the columns.
const USUAL_ELEMENT_BYTES: usize = 512;

pub enum AssemblyError {
    /// The document is too large. Holds the index of the node to blame.
    Oversize(usize),
    Failed(Error),
}

type Result<T> = std::result::Result<T, AssemblyError>;

/// Assembles the document of one root row. `rows` is indexed by node. `max_bytes` limits the work in progress, in which
/// hidden embeds and enums' label lists take room that the document does not.
pub fn document(
    scope: Scope<'_>,
    rows: &[Rows],
    id: RawBson,
    root: &RawDocument,
    max_bytes: usize,
) -> Result<RawDocumentBuf> {
    let nodes = &scope.view.nodes;
    let hides = nodes[1..].iter().any(|node| node.placement == Placement::Hidden || node.value.is_some());
    let is_typed = scope.orders.values().any(|order| !order.is_plain());
    let bytes_left = if hides || is_typed { max_bytes } else { max_bytes.min(MAX_DOCUMENT_BYTES) };
    let (mut assembly, mut object) =
        (Assembly { scope, rows, bytes: vec![0; nodes.len()], bytes_left }, Object::root(id));
    assembly.fill(0, 0, Some(root), None, &mut object)?;
    let ((mut document, reserved), mut meta) = (object.finish(), rawdoc! {"format": VIEW_FORMAT});
    if !reserved.is_empty() {
        meta.append(cstr!("columns"), reserved);
    }
    put(&mut document, META, RawBsonRef::Document(&meta));
    let document = value::shown_document(document);
    if document.as_bytes().len() > MAX_DOCUMENT_BYTES { Err(assembly.oversize()) } else { Ok(document) }
}

/// What a parent with this join key shows for the embed at `node_index`, as the only field of a document. The embed's
/// expressions must not read the parent.
pub fn embed(scope: Scope<'_>, rows: &[Rows], node_index: usize, key: &Key) -> Result<RawDocumentBuf> {
    let mut assembly = Assembly { scope, rows, bytes: vec![0; rows.len()], bytes_left: MAX_DOCUMENT_BYTES };
    let own = rows[node_index].get(key).into_iter().flatten().map(|row| &**row);
    let elements = assembly.elements(node_index, own.collect(), None)?;
    Ok(value::shown_document(rawdoc! {"": embedded(&scope.view.nodes[node_index], elements)}))
}

struct Assembly<'a> {
    scope: Scope<'a>,
    rows: &'a [Rows],
    /// By node: the bytes that its own fields have taken so far.
    bytes: Vec<usize>,
    /// The bytes left. The budget stops a runaway join early.
    bytes_left: usize,
}

/// An embedded row, and the object that the document shows for it.
type Element<'a> = (&'a RawDocument, RawDocumentBuf);

/// What `name` means in an aggregate or a `value`: the element's field if it has one, or else the row's column.
fn field_or_column<'a>((row, object): &'a Element<'_>, name: &str) -> RawBsonRef<'a> {
    pick(object, name).or_else(|| field(row, name)).unwrap_or(RawBsonRef::Null)
}

fn aggregate(aggregate: &Aggregate, elements: &[Element<'_>]) -> std::result::Result<RawBson, String> {
    let values = |name| {
        elements.iter().map(move |element| field_or_column(element, name)).filter(|value| *value != RawBsonRef::Null)
    };
    let order = |a: &RawBsonRef<'_>, b: &RawBsonRef<'_>| value::compare(*a, *b);
    Ok(match aggregate {
        Aggregate::Count => RawBson::Int64(elements.len() as i64),
        Aggregate::Sum(name) => {
            expression::sum(values(name)).map_err(|why| format!("{why}; see the values of {name}"))?
        }
        Aggregate::Min(name) => values(name).min_by(order).map_or(RawBson::Null, Into::into),
        Aggregate::Max(name) => values(name).max_by(order).map_or(RawBson::Null, Into::into),
    })
}

/// The embed's value in its parent: an array for a `many`, and one element or null for a `one`.
fn embedded(node: &Node, elements: Vec<Element<'_>>) -> RawBson {
    let mut values = elements.into_iter().map(|element| match &node.value {
        Some(name) => field_or_column(&element, name).into(),
        None => RawBson::Document(element.1),
    });
    if node.many { RawBson::Array(values.collect()) } else { values.next().unwrap_or(RawBson::Null) }
}

impl<'a> Assembly<'a> {
    /// Adds to `object` the fields of the node at `node_index`: columns, embeds and aggregates, computed fields,
    /// constants. `object` belongs to the node `host`: an ancestor if this node is flattened, and only then can `row`
    /// be `None`.
    fn fill(
        &mut self,
        node_index: usize,
        host: usize,
        row: Option<&'a RawDocument>,
        parent: Option<&'a RawDocument>,
        object: &mut Object<'a>,
    ) -> Result<()> {
        let (scope, node) = (self.scope, &self.scope.view.nodes[node_index]);
        let before = object.bytes();
        self.add_columns(node_index, host, row, object);
        self.count_bytes(node_index, object.bytes() - before)?;

        // The aggregates and embeds that this node's computed fields can read, by name.
        let mut known = Vec::new();
        for &below in &node.children {
            let child = &scope.view.nodes[below];
            let (rows, is_read) = (self.matches(below, row)?, node.computes_from(child.name()));
            if child.placement == Placement::Flattened {
                self.fill(below, host, rows.first().copied(), row, object)?;
                if !is_read {
                    continue;
                }
            }
            let elements = self.elements(below, rows, row)?;
            let mut totals = Vec::new();
            for (name, function) in &child.aggregates {
                let failed = |why: String| {
                    scope.failure(node, row.unwrap_or(&RawDocumentBuf::new()), &format!("the aggregate {name}"), &why)
                };
                let total = aggregate(function, &elements).map_err(failed).map_err(AssemblyError::Failed)?;
                totals.push((name.as_str(), total));
            }
            let is_needed = is_read || matches!(child.placement, Placement::Field(_));
            let value = if is_needed { embedded(child, elements) } else { RawBson::Null };
            if let Placement::Field(name) = &child.placement {
                object.named(name, value.as_raw_bson_ref());
            }
            totals.iter().for_each(|(name, total)| object.named(name, total.as_raw_bson_ref()));
            known.extend(totals.into_iter().chain(is_read.then_some((child.name(), value))));
        }

        let before = object.bytes();
        for (name, expression) in &node.computed {
            let compute = |row: &RawDocument| {
                let value = expression.evaluate(|input| {
                    let own = known.iter().find(|(known, _)| matches!(input, Input::Name(name) if name == known));
                    own.map(|(_, value)| value.as_raw_bson_ref()).or_else(|| column(input, row, parent))
                });
                value.map_err(|why| {
                    AssemblyError::Failed(scope.failure(node, row, &format!("the computed field {name}"), &why))
                })
            };
            object.named(name, row.map_or(Ok(RawBson::Null), compute)?.as_raw_bson_ref());
        }
        for (name, value) in &node.constants {
            object.named(name, row.map_or(RawBsonRef::Null, |_| value.as_raw_bson_ref()));
        }
        self.count_bytes(node_index, object.bytes() - before)
    }

    fn elements(
        &mut self,
        node_index: usize,
        rows: Vec<&'a RawDocument>,
        parent: Option<&'a RawDocument>,
    ) -> Result<Vec<Element<'a>>> {
        let element = |row: &'a RawDocument| {
            let mut element = Object::element(row.as_bytes().len().min(USUAL_ELEMENT_BYTES));
            self.fill(node_index, node_index, Some(row), parent, &mut element)?;
            Ok((row, element.finish().0))
        };
        rows.into_iter().map(element).collect()
    }

    fn add_columns(&self, node_index: usize, host: usize, row: Option<&RawDocument>, object: &mut Object<'a>) {
        let (node, taken) = (&self.scope.view.nodes[node_index], &self.scope.view.nodes[host].taken);
        match (&node.fields, row) {
            (Some(listed), _) => {
                let columns = row.map(Lookup::fields);
                for column in listed {
                    let value = columns.as_ref().and_then(|columns| columns.get(column)).unwrap_or(RawBsonRef::Null);
                    match node.rename.get(column) {
                        Some(name) => object.named(name, value),
                        None => object.column(column, value),
                    }
                }
            }
            (None, None) => node.rename.values().for_each(|name| object.named(name, RawBsonRef::Null)),
            (None, Some(row)) => {
                for (column, value) in fields(row).map(|(column, value)| (column.as_str(), value)) {
                    match node.rename.get(column) {
                        Some(name) => object.named(name, value),
                        None if taken.contains(column) || node_index != host && object.has(column) => {}
                        None => object.column(column, value),
                    }
                }
            }
        }
    }

    /// The rows that the node at `node_index` embeds in this parent row.
    fn matches(&self, node_index: usize, parent: Option<&'a RawDocument>) -> Result<Vec<&'a RawDocument>> {
        let node = &self.scope.view.nodes[node_index];
        let key = parent.and_then(|parent| Key::of(parent, &node.parent_columns));
        let group = key.and_then(|key| self.rows[node_index].get(&key)).into_iter().flatten().map(|row| &**row);
        if node.is_filtered_by_parent() {
            return self.scope.filter_and_limit(node, group, parent).map_err(AssemblyError::Failed);
        }
        Ok(group.collect())
    }

    fn count_bytes(&mut self, node_index: usize, bytes: usize) -> Result<()> {
        // Even an empty object takes room.
        let bytes = bytes + 4;
        self.bytes[node_index] += bytes;
        self.bytes_left = self.bytes_left.checked_sub(bytes).ok_or_else(|| self.oversize())?;
        Ok(())
    }

    /// Blames the nearest `many` at or above the node with the most bytes, or that node itself if there is none.
    fn oversize(&self) -> AssemblyError {
        let nodes = &self.scope.view.nodes;
        let heaviest = (0..nodes.len()).max_by_key(|&node_index| self.bytes[node_index]).unwrap_or_default();
        let mut upwards = std::iter::successors(Some(heaviest), |&node_index| nodes[node_index].parent);
        AssemblyError::Oversize(upwards.find(|&node_index| nodes[node_index].many).unwrap_or(heaviest))
    }
}
