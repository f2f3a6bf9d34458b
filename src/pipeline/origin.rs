//! Traces a field back to where its values come from, through embeds, aggregates, groups and other views. So a join on
//! a view's field can be checked against the type of the projection's column that the field shows.

use std::collections::BTreeSet;

use super::expression::{Expression, Input};
use super::tree::{head, is_made};
use super::{Aggregate, Clause, Node, Pipeline, Placement, TIMESTAMPS, Table};
use crate::base::value::Kind;

/// Where a field's values come from. The functions here return the candidates in order of precedence: there are several
/// if flattened embeds do not list their `fields`, and none if there is no such field.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin<'a> {
    /// A column of the node at this index or, after `Pipeline::trace`, of the projection at this index.
    Column(usize, &'a str),
    /// The view makes the value, which is of this kind if that is known.
    Made(Option<Kind>),
}

impl<'a> Origin<'a> {
    /// The column's name, if it is a column of the node or the projection at `index`.
    pub fn column_of(self, index: usize) -> Option<&'a str> {
        if let Self::Column(own, name) = self { (own == index).then_some(name) } else { None }
    }
}

fn made<'a>(kind: impl Into<Option<Kind>>) -> Vec<Origin<'a>> {
    vec![Origin::Made(kind.into())]
}

/// A field of a node's objects, as its parent sees them.
pub fn shown<'a>(nodes: &'a [Node], index: usize, name: &'a str) -> Vec<Origin<'a>> {
    let Some(group) = &nodes[index].group else { return field(nodes, index, name) };
    match group.aggregates.iter().find(|(own, _)| own == name) {
        Some((_, aggregate)) => aggregated(aggregate, |name| picked(nodes, index, name)),
        None if group.by.iter().any(|key| key == name) => picked(nodes, index, name),
        None if group.names().any(|own| head(own) == head(name)) => made(None),
        None => Vec::new(),
    }
}

/// A field of a node's elements before any grouping, or else a column of its rows.
pub fn picked<'a>(nodes: &'a [Node], index: usize, name: &'a str) -> Vec<Origin<'a>> {
    let mut origins = field(nodes, index, name);
    if !nodes[index].taken.contains(head(name)) {
        origins.push(Origin::Column(index, name));
    } else if origins.is_empty() {
        origins.push(Origin::Made(None));
    }
    origins
}

/// One of a node's `tree::named_columns`.
pub fn named<'a>(nodes: &'a [Node], index: usize, name: &'a str) -> Vec<Origin<'a>> {
    if is_only_picked(nodes, index, name) { picked(nodes, index, name) } else { vec![Origin::Column(index, name)] }
}

/// Whether a node uses a name as a field, which may be a path, and not also as a column, which never is.
pub fn is_only_picked(nodes: &[Node], index: usize, name: &str) -> bool {
    let node = &nodes[index];
    let joined = node.children.iter().flat_map(|&child| &nodes[child].parent_columns).chain(&node.columns);
    node.picked().into_iter().any(|own| own == name)
        && !node.fields.iter().flatten().chain(node.rename.keys()).chain(joined).any(|own| own == name)
}

/// What `value` and the embed's own `aggregates` pick, which is from the groups if there are any.
pub fn picked_last<'a>(nodes: &'a [Node], index: usize, name: &'a str) -> Vec<Origin<'a>> {
    if nodes[index].group.is_some() { shown(nodes, index, name) } else { picked(nodes, index, name) }
}

/// An input of one of a node's expressions.
pub fn input<'a>(nodes: &'a [Node], index: usize, clause: Clause, input: &'a Input) -> Vec<Origin<'a>> {
    let node = &nodes[index];
    match input {
        Input::Name(name) if is_made(nodes, index, clause, name) => {
            match node.computed.iter().find(|(own, _)| own == name && clause == Clause::Having) {
                Some((_, expression)) => computed(nodes, index, expression),
                None => aggregate(nodes, index, name).unwrap_or_else(|| made(None)),
            }
        }
        Input::Name(name) | Input::Column(name) => vec![Origin::Column(index, name)],
        Input::Parent(name) => Vec::from_iter(node.parent.map(|parent| Origin::Column(parent, name))),
    }
}

fn computed<'a>(nodes: &'a [Node], index: usize, expression: &'a Expression) -> Vec<Origin<'a>> {
    expression.lone_input().map_or_else(|| made(expression.kind()), |only| input(nodes, index, Clause::Computed, only))
}

/// A `min` or a `max` is one of its field's values.
fn aggregated<'a>(aggregate: &'a Aggregate, of: impl Fn(&'a str) -> Vec<Origin<'a>>) -> Vec<Origin<'a>> {
    if let Aggregate::Min(field) | Aggregate::Max(field) = aggregate { of(field) } else { made(Kind::Number) }
}

/// The aggregate of this name that one of a node's embeds gives it.
fn aggregate<'a>(nodes: &'a [Node], index: usize, name: &str) -> Option<Vec<Origin<'a>>> {
    nodes[index].children.iter().find_map(|&child| {
        let (_, aggregate) = nodes[child].aggregates.iter().find(|(own, _)| own == name)?;
        Some(aggregated(aggregate, |name| picked_last(nodes, child, name)))
    })
}

fn field<'a>(nodes: &'a [Node], index: usize, name: &'a str) -> Vec<Origin<'a>> {
    let node = &nodes[index];
    let is_own = !node.rename.contains_key(name)
        && node.fields.as_ref().map_or(!node.taken.contains(head(name)), |listed| listed.iter().any(|it| it == name));
    let own = is_own.then_some(name).or(node.rename.iter().find(|(_, to)| *to == name).map(|(from, _)| from.as_str()));
    let flattened = node.children.iter().copied().filter(|&child| nodes[child].placement == Placement::Flattened);
    let embed = |child: usize| match (&nodes[child].placement, &nodes[child].value) {
        (Placement::Field(own), _) if own == name && nodes[child].many => Some(made(Kind::Array)),
        (Placement::Field(own), Some(value)) if own == name => Some(picked(nodes, child, value)),
        (Placement::Field(own), _) if own == name => Some(made(Kind::Object)),
        (Placement::Field(own), None) if !nodes[child].many => {
            Some(shown(nodes, child, name.strip_prefix(own.as_str())?.strip_prefix('.')?))
        }
        (Placement::Flattened, _) if nodes[child].taken.contains(head(name)) => Some(field(nodes, child, name)),
        _ => None,
    };
    let named = || {
        let expression = node.computed.iter().find(|(own, _)| own == name).map(|(_, it)| computed(nodes, index, it));
        let constant = node.constants.iter().find(|(own, _)| own == name);
        (expression.or(constant.map(|(_, value)| made(Kind::of(value.as_raw_bson_ref())))))
            .or_else(|| aggregate(nodes, index, name))
            .or_else(|| node.children.iter().copied().find_map(embed))
    };
    match own {
        Some(column) if column != name || node.fields.is_some() => vec![Origin::Column(index, column)],
        _ if node.taken.contains(head(name)) => named().unwrap_or_else(|| made(None)),
        _ => {
            let below = flattened.filter(|&child| !nodes[child].omit.iter().any(|omitted| omitted == name));
            let below = below.flat_map(|child| field(nodes, child, name));
            own.map(|column| Origin::Column(index, column)).into_iter().chain(below).collect()
        }
    }
}

impl Pipeline {
    /// Follows origins in `nodes` through other views. Each `Column` in the result is a projection's.
    pub fn trace<'a>(&'a self, nodes: &'a [Node], origins: Vec<Origin<'a>>) -> Vec<Origin<'a>> {
        let (mut traced, mut seen) = (Vec::new(), BTreeSet::new());
        let mut rest = Vec::from_iter(origins.into_iter().rev().map(|origin| (nodes, origin)));
        while let Some((nodes, origin)) = rest.pop() {
            let Origin::Column(index, name) = origin else {
                traced.push(origin);
                continue;
            };
            match nodes[index].table {
                table if !seen.insert((table, name)) => {}
                Table::Projection(projection) => traced.push(Origin::Column(projection, name)),
                Table::View(view) | Table::Totals(view) => {
                    let (view, tree) = (&self.views[view], &self.views[view].written[..]);
                    let is_left_out = view.omitted.iter().any(|omitted| omitted == name)
                        || view.spec.timestamps && TIMESTAMPS.contains(&name);
                    let origins = match (name, &view.key[..]) {
                        ("_id", [only]) if tree[0].group.is_some() => shown(tree, 0, only),
                        ("_id", [only]) => vec![Origin::Column(0, only)],
                        ("_id", _) => made(Kind::Object),
                        _ if is_left_out => Vec::new(),
                        _ => shown(tree, 0, name),
                    };
                    rest.extend(origins.into_iter().rev().map(|origin| (tree, origin)));
                }
            }
        }
        traced
    }
}
