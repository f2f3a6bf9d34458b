//! Nests the rows that were read into a view document, and evaluates what follows `where` at each level: aggregates,
//! computed fields, `having`, and a `group`, `sort` or `limit` that needs those. Does no I/O, and the same rows always
//! give the same bytes, so an unchanged document is recognised and not written.

use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};

use super::aggregate::{self, Element, field_or_column};
use super::object::{Object, without};
use super::read::Rows;
use super::select::{Scope, column};
use super::{order, tally};
use crate::base::error::Error;
use crate::base::value::{self, Key, Lookup, MAX_DOCUMENT_BYTES, field, fields};
use crate::pipeline::expression::Input;
use crate::pipeline::{Aggregate, Node, Placement, Table};
use crate::store::MAX_READ_BYTES;
use crate::store::formats::document;

/// An element begins with room for its row, up to this size: it may show only a few of the columns.
const USUAL_ELEMENT_BYTES: usize = 512;

pub enum AssemblyError {
    /// The document is too large. Holds the index of the node to blame.
    Oversize(usize),
    Failed(Error),
}

type Result<T> = std::result::Result<T, AssemblyError>;

impl From<Error> for AssemblyError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Assembles the document of one root row, if the row gets one. `rows` is indexed by node. `max_bytes` limits the work
/// in progress, in which hidden embeds and enums' label lists take room that the document does not.
pub fn document(
    scope: Scope<'_>,
    rows: &[Rows],
    id: RawBson,
    root: &RawDocument,
    max_bytes: usize,
) -> Result<Option<RawDocumentBuf>> {
    let view = scope.view;
    let is_typed = scope.orders.values().any(|order| !order.is_plain());
    let bytes_left = if is_typed || view.hides() { max_bytes } else { max_bytes.min(MAX_DOCUMENT_BYTES) };
    let mut assembly = Assembly::new(scope, rows, bytes_left);
    let mut object = if view.tally.is_some() { Object::default() } else { Object::root(id.clone()) };
    if !assembly.fill(0, 0, Some(root), None, &mut object)? {
        return Ok(None);
    }
    let (mut exact, mut reserved) = object.finish();
    if !view.omitted.is_empty() {
        let omitted = Vec::from_iter(view.omitted.iter().map(String::as_str));
        (exact, reserved) = (without(&exact, &omitted), without(&reserved, &omitted));
    }
    let stored = match &view.tally {
        Some(tally) => tally::member::of(scope, tally, id, &(root, exact))?,
        None => Some(document::stored(view, exact, reserved)),
    };
    let is_too_large = stored.as_ref().is_some_and(|stored| stored.as_bytes().len() > MAX_DOCUMENT_BYTES);
    if is_too_large { Err(assembly.oversize()) } else { Ok(stored) }
}

/// What a parent with this join key shows for the embed at `node_index`, as the only field of a document. The embed's
/// expressions must not read the parent.
pub fn embed(scope: Scope<'_>, rows: &[Rows], node_index: usize, key: &Key) -> Result<RawDocumentBuf> {
    let mut assembly = Assembly::new(scope, rows, MAX_DOCUMENT_BYTES);
    let own = rows[node_index].get(key).into_iter().flatten().map(|row| &**row);
    let elements = assembly.elements(node_index, own.collect(), None)?;
    Ok(value::shown_document(rawdoc! {"": embedded(&scope.view.nodes[node_index], elements)}))
}

/// For `trace`: the elements that a parent row gets at the node, in order.
pub fn elements<'a>(
    scope: Scope<'a>,
    rows: &'a [Rows],
    node_index: usize,
    parent: &'a RawDocument,
) -> Result<Vec<Element<'a>>> {
    let mut assembly = Assembly::new(scope, rows, MAX_READ_BYTES);
    let own = assembly.matches(node_index, Some(parent))?;
    assembly.elements(node_index, own, Some(parent))
}

/// For `trace`: the object that one row gives at the node, unless the row fails `having`.
pub fn element<'a>(
    scope: Scope<'a>,
    rows: &'a [Rows],
    node_index: usize,
    row: &'a RawDocument,
    parent: Option<&'a RawDocument>,
) -> Result<Option<RawDocumentBuf>> {
    let mut object = Object::default();
    let passes =
        Assembly::new(scope, rows, MAX_READ_BYTES).fill(node_index, node_index, Some(row), parent, &mut object)?;
    Ok(passes.then(|| object.finish().0))
}

struct Assembly<'a> {
    scope: Scope<'a>,
    rows: &'a [Rows],
    /// By node: the bytes that its own fields have taken so far.
    bytes: Vec<usize>,
    /// The bytes left. The budget stops a runaway join early.
    bytes_left: usize,
}

/// The embed's value in its parent: an array for a `many`, and one element or null for a `one`.
fn embedded(node: &Node, elements: Vec<Element<'_>>) -> RawBson {
    let mut values = elements.into_iter().map(|element| match &node.value {
        Some(name) => field_or_column(&element, name).into(),
        None => RawBson::Document(element.1),
    });
    if node.many { RawBson::Array(values.collect()) } else { values.next().unwrap_or(RawBson::Null) }
}

/// The values that a node's expressions can read by name, besides columns.
type Known<'a> = Vec<(&'a str, RawBson)>;

fn read<'v>(
    known: &'v [(&str, RawBson)],
    input: &Input,
    (row, parent): (&'v RawDocument, Option<&'v RawDocument>),
) -> Option<RawBsonRef<'v>> {
    let own = known.iter().find(|(known, _)| matches!(input, Input::Name(name) if name == known));
    own.map(|(_, value)| value.as_raw_bson_ref()).or_else(|| column(input, row, parent))
}

impl<'a> Assembly<'a> {
    fn new(scope: Scope<'a>, rows: &'a [Rows], bytes_left: usize) -> Self {
        Self { scope, rows, bytes: vec![0; scope.view.nodes.len()], bytes_left }
    }

    /// Adds to `object` the fields of the node at `node_index`: columns, embeds and aggregates, computed fields,
    /// constants. Returns whether the row passes the node's `having`.
    ///
    /// `object` belongs to the node `host`: an ancestor if this node is flattened, and only then can `row` be `None`.
    fn fill(
        &mut self,
        node_index: usize,
        host: usize,
        row: Option<&'a RawDocument>,
        parent: Option<&'a RawDocument>,
        object: &mut Object<'a>,
    ) -> Result<bool> {
        let (scope, node) = (self.scope, &self.scope.view.nodes[node_index]);
        let before = object.bytes();
        self.add_columns(node_index, host, row, object);
        self.count_bytes(node_index, object.bytes() - before)?;

        let (mut known, mut computed) = (Known::new(), Known::new());
        for &below in &node.children {
            known.extend(self.add_embed(below, (node, host), row, object)?);
        }

        let before = object.bytes();
        for (name, expression) in &node.computed {
            let compute = |row: &RawDocument| {
                let value = expression.evaluate(|input| read(&known, input, (row, parent)));
                value.map_err(|why| scope.failure(node, row, &format!("the computed field {name}"), &why))
            };
            let value = row.map_or(Ok(RawBson::Null), compute)?;
            object.named(name, value.as_raw_bson_ref());
            computed.extend(node.having.is_some().then_some((name.as_str(), value)));
        }
        for (name, value) in &node.constants {
            object.named(name, row.map_or(RawBsonRef::Null, |_| value.as_raw_bson_ref()));
        }
        self.count_bytes(node_index, object.bytes() - before)?;

        let Some((having, row)) = node.having.as_ref().zip(row) else { return Ok(true) };
        computed.extend(known);
        let holds = having.holds(|input| read(&computed, input, (row, parent)));
        Ok(holds.map_err(|why| scope.failure(node, row, "`having`", &why))?)
    }

    /// Adds the embed at `below` and its aggregates to its parent's object. Returns what the parent's expressions read.
    fn add_embed(
        &mut self,
        below: usize,
        (node, host): (&Node, usize),
        row: Option<&'a RawDocument>,
        object: &mut Object<'a>,
    ) -> Result<Known<'a>> {
        let (scope, child, mut known) = (self.scope, &self.scope.view.nodes[below], Known::new());
        let (rows, is_read) = (self.matches(below, row)?, node.computes_from(child.name()));
        if let Table::Totals(_) = child.table {
            for (name, function) in &child.aggregates {
                let of_no_rows = if *function == Aggregate::Count { RawBsonRef::Int64(0) } else { RawBsonRef::Null };
                let total = rows.first().and_then(|totals| field(totals, name)).unwrap_or(of_no_rows);
                object.named(name, total);
                known.push((name, total.into()));
            }
            return Ok(known);
        }
        let is_flattened = child.placement == Placement::Flattened;
        if is_flattened && !is_read && !scope.order(child).is_of_elements {
            return self.fill(below, host, rows.first().copied(), row, object).map(|_| known);
        }
        let elements = self.elements(below, rows, row)?;
        if is_flattened {
            self.fill(below, host, elements.first().map(|(chosen, _)| *chosen), row, object)?;
        }
        for (name, function) in &child.aggregates {
            let failed = |why: String| {
                scope.failure(node, row.unwrap_or(value::empty()), &format!("the aggregate {name}"), &why)
            };
            known.push((name, aggregate::aggregate(function, &elements).map_err(failed)?));
        }
        let is_needed = is_read || matches!(child.placement, Placement::Field(_));
        let value = if is_needed { embedded(child, elements) } else { RawBson::Null };
        if let Placement::Field(name) = &child.placement {
            object.named(name, value.as_raw_bson_ref());
        }
        known.iter().for_each(|(name, total)| object.named(name, total.as_raw_bson_ref()));
        known.extend(is_read.then_some((child.name(), value)));
        Ok(known)
    }

    fn elements(
        &mut self,
        node_index: usize,
        rows: Vec<&'a RawDocument>,
        parent: Option<&'a RawDocument>,
    ) -> Result<Vec<Element<'a>>> {
        let (scope, node, mut elements) = (self.scope, &self.scope.view.nodes[node_index], Vec::new());
        for row in rows {
            let mut element = Object::element(row.as_bytes().len().min(USUAL_ELEMENT_BYTES));
            if self.fill(node_index, node_index, Some(row), parent, &mut element)? {
                elements.push((row, element.finish().0));
            }
        }
        if let Some(group) = &node.group {
            elements =
                aggregate::groups(group, elements).map_err(|(row, why)| scope.failure(node, row, "`group`", &why))?;
        }
        if scope.order(node).is_of_elements {
            elements.sort_by(|a, b| order::compare_elements(node, a, b));
            elements.truncate(node.limit.unwrap_or(usize::MAX));
        }
        Ok(elements)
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
                        None if taken.contains(column) || column == "_id" && matches!(node.table, Table::View(_)) => {}
                        None if node_index != host
                            && (object.has(column) || node.omit.iter().any(|it| it == column)) => {}
                        None => object.column(column, value),
                    }
                }
            }
        }
    }

    /// The rows that the node at `node_index` embeds in this parent row.
    fn matches(&self, node_index: usize, parent: Option<&'a RawDocument>) -> Result<Vec<&'a RawDocument>> {
        let node = &self.scope.view.nodes[node_index];
        let keys = parent.map(|parent| node.parent_keys(parent)).unwrap_or_default();
        let mut rows =
            Vec::from_iter(keys.iter().filter_map(|key| self.rows[node_index].get(key)).flatten().map(|row| &**row));
        if keys.len() > 1 {
            rows.sort_by(|a, b| order::compare(node, a, b));
            rows.dedup();
        }
        if node.is_filtered_by_parent() {
            return Ok(self.scope.filter_and_limit(node, rows, parent)?);
        }
        rows.truncate(self.scope.row_limit(node).unwrap_or(usize::MAX));
        Ok(rows)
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
