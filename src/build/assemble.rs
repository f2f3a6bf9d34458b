//! Nests rows into view documents. Pure, and deterministic: the same rows give the same bytes.

use std::cmp::Ordering;
use std::collections::HashMap;

use bson::raw::cstr;
use bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};

use crate::pipeline::{Node, View};
use crate::state::FORMAT;
use crate::state::row::META;
use crate::value::{self, Key, MAX_DOCUMENT_BYTES, field, fields, put};

/// The live rows of one node, by the value of its `columns`.
pub type Rows = HashMap<Key, Vec<RawDocumentBuf>>;

/// A document has outgrown the limit. The node is the embed that takes the most room.
#[derive(Debug, PartialEq)]
pub struct Oversize(pub usize);

/// Puts each group in the node's order, and keeps only the first row of a `one`.
pub fn arrange(node: &Node, rows: &mut Rows) {
    let compare = |a: &RawDocumentBuf, b: &RawDocumentBuf| {
        let by = |(column, descends): &(String, bool)| {
            let order = value::compare(
                field(a, column).unwrap_or(RawBsonRef::Null),
                field(b, column).unwrap_or(RawBsonRef::Null),
            );
            if *descends { order.reverse() } else { order }
        };
        node.sort.iter().map(by).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };
    for group in rows.values_mut() {
        group.sort_by(compare);
        if !node.many {
            group.truncate(1);
        }
    }
}

/// The document of one root. `rows` is by node, and arranged.
pub fn document(view: &View, rows: &[Rows], id: RawBson, root: &RawDocument) -> Result<RawDocumentBuf, Oversize> {
    let mut assembly =
        Assembly { view, rows, bytes: vec![0; view.nodes.len()], total: 0, aside: RawDocumentBuf::new() };
    let mut document = assembly.element(0, root, rawdoc! {"_id": id})?;
    let mut meta = rawdoc! {"format": FORMAT};
    if !assembly.aside.is_empty() {
        meta.append(cstr!("columns"), RawBsonRef::Document(&assembly.aside));
    }
    put(&mut document, META, RawBsonRef::Document(&meta));
    if document.as_bytes().len() > MAX_DOCUMENT_BYTES { Err(assembly.oversize()) } else { Ok(document) }
}

struct Assembly<'a> {
    view: &'a View,
    rows: &'a [Rows],
    /// By node: the bytes of its own columns so far. Their total stops a runaway join early.
    bytes: Vec<usize>,
    total: usize,
    /// The root's columns that are named like the document's own fields.
    aside: RawDocumentBuf,
}

impl Assembly<'_> {
    fn element(
        &mut self,
        place: usize,
        row: &RawDocument,
        mut out: RawDocumentBuf,
    ) -> Result<RawDocumentBuf, Oversize> {
        let (view, rows) = (self.view, self.rows);
        let node = &view.nodes[place];
        let mut show = |name: &str, value: RawBsonRef<'_>| {
            let is_ours = place == 0 && (name == "_id" || name == META);
            put(if is_ours { &mut self.aside } else { &mut out }, name, value);
        };
        match &node.fields {
            Some(listed) => {
                for column in listed {
                    show(node.rename.get(column).unwrap_or(column), field(row, column).unwrap_or(RawBsonRef::Null));
                }
            }
            None => {
                let is_embed = |name: &str| node.children.iter().any(|&child| view.nodes[child].name() == name);
                for (column, value) in fields(row).map(|(column, value)| (column.as_str(), value)) {
                    match node.rename.get(column) {
                        Some(renamed) => show(renamed, value),
                        None if is_embed(column) || node.rename.values().any(|renamed| renamed == column) => {}
                        None => show(column, value),
                    }
                }
            }
        }
        self.bytes[place] += out.as_bytes().len();
        self.total += out.as_bytes().len();
        if self.total > MAX_DOCUMENT_BYTES {
            return Err(self.oversize());
        }

        for &place in &node.children {
            let child = &view.nodes[place];
            let matches = Key::of(row, &child.parent_columns)
                .and_then(|key| rows[place].get(&key))
                .map_or(&[][..], Vec::as_slice);
            let mut elements = matches.iter().map(|row| self.element(place, row, RawDocumentBuf::new()));
            let embedded = match child.many {
                true => RawBson::Array(elements.collect::<Result<RawArrayBuf, _>>()?),
                false => elements.next().transpose()?.map_or(RawBson::Null, RawBson::Document),
            };
            put(&mut out, child.name(), embedded.as_raw_bson_ref());
        }
        Ok(out)
    }

    /// Blames the array that holds the heaviest node, or that node itself if it is in none.
    fn oversize(&self) -> Oversize {
        let nodes = &self.view.nodes;
        let heaviest = (0..nodes.len()).max_by_key(|&place| self.bytes[place]).unwrap_or_default();
        let mut upwards = std::iter::successors(Some(heaviest), |&place| nodes[place].parent);
        Oversize(upwards.find(|&place| nodes[place].many).unwrap_or(heaviest))
    }
}
