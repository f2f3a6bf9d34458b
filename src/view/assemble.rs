//! Nests rows into view documents. Pure, and deterministic: the same rows give the same bytes.

use bson::raw::cstr;
use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};

use super::object::{Object, pick};
use super::read::Rows;
use super::select::{Scope, column};
use crate::base::error::Error;
use crate::base::value::{self, Key, MAX_DOCUMENT_BYTES, field, fields, put};
use crate::pipeline::expression::{self, Input};
use crate::pipeline::paths::META;
use crate::pipeline::{Aggregate, Node, Placement};
use crate::store::formats::VIEW_FORMAT;

pub enum Unbuildable {
    /// The document has outgrown the limit. The node is the embed that takes the most room.
    Oversize(usize),
    Failed(Error),
}

type Result<T> = std::result::Result<T, Unbuildable>;

/// What a document may take while it is put together. Hidden embeds and enums' labels count, and are not stored.
const MAX_HIDDEN_BYTES: usize = 16 * MAX_DOCUMENT_BYTES;

/// The document of one root. `rows` is by node.
pub fn document(scope: Scope<'_>, rows: &[Rows], id: RawBson, root: &RawDocument) -> Result<RawDocumentBuf> {
    let nodes = &scope.view.nodes;
    let hides = nodes[1..].iter().any(|node| node.placement == Placement::Hidden || node.value.is_some());
    let is_typed = scope.orders.values().any(|order| !order.is_plain());
    let room = if hides || is_typed { MAX_HIDDEN_BYTES } else { MAX_DOCUMENT_BYTES };
    let (mut assembly, mut object) = (Assembly { scope, rows, bytes: vec![0; nodes.len()], room }, Object::root(id));
    assembly.fill(0, 0, Some(root), None, &mut object)?;
    let ((mut document, aside), mut meta) = (object.finish(), rawdoc! {"format": VIEW_FORMAT});
    if !aside.is_empty() {
        meta.append(cstr!("columns"), aside);
    }
    put(&mut document, META, RawBsonRef::Document(&meta));
    let document = value::shown_document(document);
    if document.as_bytes().len() > MAX_DOCUMENT_BYTES { Err(assembly.oversize()) } else { Ok(document) }
}

struct Assembly<'a> {
    scope: Scope<'a>,
    rows: &'a [Rows],
    /// By node: the bytes of its own columns so far.
    bytes: Vec<usize>,
    /// Running out of it stops a runaway join early.
    room: usize,
}

/// An embedded row, and the object made of it.
type Element<'a> = (&'a RawDocument, RawDocumentBuf);

/// A field of the object, or else a column of the row.
fn picked<'a>((row, object): &'a Element<'_>, name: &str) -> RawBsonRef<'a> {
    pick(object, name).or_else(|| field(row, name)).unwrap_or(RawBsonRef::Null)
}

fn aggregate(aggregate: &Aggregate, elements: &[Element<'_>]) -> std::result::Result<RawBson, String> {
    let values =
        |name| elements.iter().map(move |element| picked(element, name)).filter(|value| *value != RawBsonRef::Null);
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

/// The embed as its parent holds it.
fn embedded(node: &Node, elements: Vec<Element<'_>>) -> RawBson {
    let mut values = elements.into_iter().map(|element| match &node.value {
        Some(name) => picked(&element, name).into(),
        None => RawBson::Document(element.1),
    });
    if node.many { RawBson::Array(values.collect()) } else { values.next().unwrap_or(RawBson::Null) }
}

impl<'a> Assembly<'a> {
    /// Puts a node's fields in the object of `host`: its own, unless it is flattened. Only then can it have no row.
    fn fill(
        &mut self,
        place: usize,
        host: usize,
        row: Option<&'a RawDocument>,
        parent: Option<&'a RawDocument>,
        object: &mut Object<'a>,
    ) -> Result<()> {
        let (scope, node) = (self.scope, &self.scope.view.nodes[place]);
        let before = object.bytes();
        self.show_columns(place, host, row, object);
        self.spend(place, object.bytes() - before)?;

        // What the computed fields read, other than columns.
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
            let mut elements = Vec::with_capacity(rows.len());
            for own in rows {
                let mut element = Object::default();
                self.fill(below, below, Some(own), row, &mut element)?;
                elements.push((own, element.finish().0));
            }
            let mut totals = Vec::new();
            for (name, function) in &child.aggregates {
                let failed = |why: String| {
                    scope.failure(node, row.unwrap_or(&RawDocumentBuf::new()), &format!("the aggregate {name}"), &why)
                };
                totals.push((
                    name.as_str(),
                    aggregate(function, &elements).map_err(failed).map_err(Unbuildable::Failed)?,
                ));
            }
            let value = embedded(child, elements);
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
                    Unbuildable::Failed(scope.failure(node, row, &format!("the computed field {name}"), &why))
                })
            };
            object.named(name, row.map_or(Ok(RawBson::Null), compute)?.as_raw_bson_ref());
        }
        for (name, value) in &node.constants {
            object.named(name, row.map_or(RawBsonRef::Null, |_| value.as_raw_bson_ref()));
        }
        self.spend(place, object.bytes() - before)
    }

    fn show_columns(&self, place: usize, host: usize, row: Option<&RawDocument>, object: &mut Object<'a>) {
        let (node, taken) = (&self.scope.view.nodes[place], &self.scope.view.nodes[host].taken);
        let value = |column: &str| row.and_then(|row| field(row, column)).unwrap_or(RawBsonRef::Null);
        match (&node.fields, row) {
            (Some(listed), _) => listed.iter().for_each(|column| match node.rename.get(column) {
                Some(name) => object.named(name, value(column)),
                None => object.column(column, value(column)),
            }),
            (None, None) => node.rename.values().for_each(|name| object.named(name, RawBsonRef::Null)),
            (None, Some(row)) => {
                for (column, value) in fields(row).map(|(column, value)| (column.as_str(), value)) {
                    match node.rename.get(column) {
                        Some(name) => object.named(name, value),
                        None if taken.contains(column) || place != host && object.has(column) => {}
                        None => object.column(column, value),
                    }
                }
            }
        }
    }

    fn matches(&self, place: usize, parent: Option<&'a RawDocument>) -> Result<Vec<&'a RawDocument>> {
        let node = &self.scope.view.nodes[place];
        let key = parent.and_then(|parent| Key::of(parent, &node.parent_columns));
        let group = key.and_then(|key| self.rows[place].get(&key)).into_iter().flatten().map(|row| &**row);
        if node.is_filtered_by_parent() {
            return self.scope.choose(node, group, parent).map_err(Unbuildable::Failed);
        }
        Ok(group.collect())
    }

    fn spend(&mut self, place: usize, bytes: usize) -> Result<()> {
        // Even an empty object takes room.
        let bytes = bytes + 4;
        self.bytes[place] += bytes;
        self.room = self.room.checked_sub(bytes).ok_or_else(|| self.oversize())?;
        Ok(())
    }

    /// Blames the array that holds the heaviest node, or that node itself if it is in none.
    fn oversize(&self) -> Unbuildable {
        let nodes = &self.scope.view.nodes;
        let heaviest = (0..nodes.len()).max_by_key(|&place| self.bytes[place]).unwrap_or_default();
        let mut upwards = std::iter::successors(Some(heaviest), |&place| nodes[place].parent);
        Unbuildable::Oversize(upwards.find(|&place| nodes[place].many).unwrap_or(heaviest))
    }
}
