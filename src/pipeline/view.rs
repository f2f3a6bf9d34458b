//! A planned view: a collection that the build stage maintains, with a trigger topic of its own. It is one of the
//! user's views, or a *part* that the service adds to keep such a view's totals.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Names, Node, Placement, Table, Tally, spec};

/// The fields that `timestamps: true` adds to a view's documents.
pub const TIMESTAMPS: [&str; 2] = ["createdAt", "updatedAt"];
/// How the names of parts begin. No name of a user's may.
pub const PART_PREFIX: &str = "_viewkeeper_part.";

#[derive(Debug, Default)]
pub struct View {
    pub name: String,
    /// The name of the user's view that this is, or is a part of.
    pub owner: String,
    /// The view in the pipeline file. For a part, it has only `on_error`.
    pub spec: spec::View,
    /// The tree that is built. The root comes first, and every parent before its children.
    pub nodes: Vec<Node>,
    /// The owner's tree as the user wrote it, before parts were split off. Names and types are checked on this one.
    pub written: Arc<[Node]>,
    /// The names of the values in a document's `_id`.
    pub key: Vec<String>,
    /// The dotted paths that `omit` removes from a finished document.
    pub omitted: Vec<String>,
    /// If set, the documents are members of groups, whose totals the view keeps.
    pub tally: Option<Tally>,
    /// Everything that determines the documents' content, serialised. The view is rebuilt when this text changes.
    pub definition: String,

    /// The views and the projections that this one reads, directly or through other views.
    pub upstream: BTreeSet<usize>,
    pub projections: BTreeSet<usize>,
    /// 1 for a view that reads only projections. Otherwise one more than the deepest view that it reads.
    pub depth: usize,
    /// Whether another view reads the documents as rows.
    pub is_read: bool,
    /// One reading node for each order in which other views read the first rows. See `Node::is_ranked`.
    pub rankings: Vec<Node>,
}

impl View {
    pub fn root(&self) -> &Node {
        &self.nodes[0]
    }

    pub fn is_part(&self) -> bool {
        self.name != self.owner
    }

    /// The projections that the view's own nodes read.
    pub fn sources(&self) -> BTreeSet<usize> {
        let projection = |node: &Node| if let Table::Projection(index) = node.table { Some(index) } else { None };
        self.nodes.iter().filter_map(projection).collect()
    }

    /// The views that the view's own nodes read.
    pub fn source_views(&self) -> BTreeSet<usize> {
        let view =
            |node: &Node| if let Table::View(index) | Table::Totals(index) = node.table { Some(index) } else { None };
        self.nodes.iter().filter_map(view).collect()
    }

    /// Whether the stored documents say what type each value has, such as its place in an enum.
    pub fn stores_types(&self) -> bool {
        self.is_read || self.tally.is_some()
    }

    /// Whether the view may compare values of any column, and not only those that it sorts by.
    pub fn compares_any(&self) -> bool {
        let compares = |node: &Node| {
            node.expressions().next().is_some()
                || !node.aggregates.is_empty()
                || node.group.is_some()
                || node.sort.iter().any(|term| term.names >= Names::Field)
        };
        self.stores_types() || self.nodes.iter().any(compares)
    }

    /// Whether the documents depend on the order of any column's values.
    pub fn compares(&self) -> bool {
        self.compares_any() || self.nodes[1..].iter().any(|node| node.order().next().is_some())
    }

    /// Whether assembling a document takes room for values that it does not show.
    pub fn hides(&self) -> bool {
        let hides = |node: &Node| {
            let is_hidden = node.parent.is_some() && node.placement == Placement::Hidden;
            is_hidden || node.value.is_some() || node.selects_elements() || !node.omit.is_empty()
        };
        self.depth > 1 || self.tally.is_some() || self.nodes.iter().any(hides)
    }
}
