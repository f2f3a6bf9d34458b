//! Applies a node's `sort`, `where` and `limit` to the rows that match one parent. Does no I/O.

use std::collections::BTreeMap;

use bson::{RawBsonRef, RawDocument, RawDocumentBuf};

use super::order::{self, Order};
use crate::base::error::{EXPRESSION_FAILED, Error, Result};
use crate::base::value::{Key, field};
use crate::pipeline::expression::Input;
use crate::pipeline::{Node, Pipeline, View};
use crate::store::formats::document;

/// The view being built, with its nodes' sort orders, and the pipeline for looking up their projections.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub pipeline: &'a Pipeline,
    pub view: &'a View,
    /// By node path.
    pub orders: &'a BTreeMap<String, Order>,
}

pub fn column<'a>(input: &Input, row: &'a RawDocument, parent: Option<&'a RawDocument>) -> Option<RawBsonRef<'a>> {
    match input {
        Input::Name(name) | Input::Column(name) => field(row, name),
        Input::Parent(name) => field(parent?, name),
    }
}

impl<'a> Scope<'a> {
    pub fn order(self, node: &Node) -> &'a Order {
        &self.orders[&node.path]
    }

    /// The node's `limit`, if it can be applied to the rows. Otherwise `assemble` applies it to the elements.
    pub fn row_limit(self, node: &Node) -> Option<usize> {
        node.limit.filter(|_| !self.order(node).is_of_elements)
    }

    pub fn failure(self, node: &Node, row: &RawDocument, what: &str, why: &str) -> Error {
        let key = Key::of(row, &node.key).map_or(String::new(), |key| key.to_string());
        let read_node = if node.path.is_empty() { String::new() } else { format!(" of the embed {}", node.path) };
        let (view, source) = (&self.view.owner, self.pipeline.collection(node.table));
        EXPRESSION_FAILED.for_row(key, |key| {
            format!("in the view {view}, {what}{read_node} fails on the row{key} of {source}: {why}")
        })
    }

    /// Applies `where` and `limit`. Stops at the limit, so a later row that happened to be read cannot fail the build.
    pub fn filter_and_limit<Row: AsRef<RawDocument>>(
        self,
        node: &Node,
        sorted: impl IntoIterator<Item = Row>,
        parent: Option<&RawDocument>,
    ) -> Result<Vec<Row>> {
        let passes = |row: &RawDocument| {
            let holds =
                node.filter.as_ref().map_or(Ok(true), |filter| filter.holds(|input| column(input, row, parent)));
            holds.map_err(|why| self.failure(node, row, "`where`", &why))
        };
        let chosen =
            sorted.into_iter().filter_map(|row| passes(row.as_ref()).map(|passes| passes.then_some(row)).transpose());
        chosen.take(self.row_limit(node).unwrap_or(usize::MAX)).collect()
    }

    /// Sorts a group and applies `where` and `limit`. If `where` reads `parent`, only sorts: `assemble` does the rest.
    pub fn sort_and_select(self, node: &Node, mut group: Vec<RawDocumentBuf>) -> Result<Vec<RawDocumentBuf>> {
        match node.is_ranked() {
            true => group.sort_by_cached_key(|row| document::rank(node, row)),
            false => group.sort_by(|a, b| order::compare(node, a, b)),
        }
        // A query for several items of an array can return its row for each of them.
        group.dedup_by(|a, b| node.any.is_some() && a == b);
        let is_whole = node.filter.is_none() && self.row_limit(node).is_none_or(|limit| group.len() <= limit);
        if is_whole || node.is_filtered_by_parent() { Ok(group) } else { self.filter_and_limit(node, group, None) }
    }
}
