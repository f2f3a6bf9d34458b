//! Whether a key, a join, a comparison or a sort can work on the types that its columns have.

use std::collections::BTreeSet;

use super::Catalogues;
use crate::base::error::{Error, KEY_RETYPED, ORDER_UNSURE, TYPES_CONFLICT, TYPES_MAY_CONFLICT};
use crate::base::value::Kind;
use crate::decode::Traits;
use crate::pipeline::expression::{Expression, Input, Operand};
use crate::pipeline::{Aggregate, Pipeline, Projection, View};
use crate::store::formats::columns::{Catalogue, Column, Width};

/// A column in which values have been seen, such as one side of a join or a comparison.
#[derive(Clone, Copy)]
struct Side<'a> {
    projection: &'a Projection,
    catalogue: &'a Catalogue,
    name: &'a str,
    column: &'a Column,
}

fn listed(kinds: &BTreeSet<Kind>) -> String {
    Vec::from_iter(kinds.iter().map(|kind| kind.plural())).join(" and ")
}

/// Advice on how to give these columns one type. `kinds` includes the types of any literals.
fn cast_advice(sides: &[Side<'_>], kinds: &BTreeSet<Kind>) -> String {
    let has = |kind| kinds.contains(&kind);
    let (kind, cast) = match () {
        () if has(Kind::Array) => return "no cast makes one value of an array".to_owned(),
        () if has(Kind::Bool) => (Kind::Bool, "`bool`"),
        () if has(Kind::Date) && has(Kind::Number) => (Kind::Date, "`date` or `timestamp(UNIT)`"),
        () if has(Kind::Date) => (Kind::Date, "`timestamp`"),
        // As `string`, 41 would not equal "41.00".
        () if has(Kind::Number) => {
            (Kind::Number, "`decimal` (or `string`, only if the text has the numbers' very digits)")
        }
        () => (Kind::Text, "`string`"),
    };
    let odd = sides.iter().filter(|side| side.column.kinds.iter().any(|own| *own != kind));
    match Vec::from_iter(odd.map(|side| side.path())).join(" and ") {
        odd if !odd.is_empty() => format!("under `types`, give {odd} the cast {cast}"),
        _ if kind == Kind::Date => "write the other side as timestamp('2030-01-31T00:00:00Z')".to_owned(),
        _ if kind == Kind::Bool => "write the other side as true or false".to_owned(),
        _ => "write the other side as a value of that type".to_owned(),
    }
}

impl<'a> Side<'a> {
    fn of(projection: &'a Projection, catalogue: &'a Catalogue, name: &'a str) -> Option<Self> {
        let column = catalogue.columns.get(name).filter(|column| !column.kinds.is_empty())?;
        Some(Self { projection, catalogue, name, column })
    }

    /// Whether the column may validly hold values of several types.
    fn allows_mixed_types(self) -> bool {
        self.projection.is_schemaless() || self.column.traits.contains(Traits::JSON)
    }

    fn path(self) -> String {
        format!("{}.{}", self.projection.name, self.name)
    }

    fn described(self) -> String {
        format!("{}, which holds {}", self.path(), listed(&self.column.kinds))
    }
}

fn conflict(sides: &[Side<'_>], what: std::fmt::Arguments<'_>, kinds: &BTreeSet<Kind>) -> Error {
    let code = if sides.iter().any(|side| side.allows_mixed_types()) { TYPES_MAY_CONFLICT } else { TYPES_CONFLICT };
    code.error(format_args!("{what}; {}", cast_advice(sides, kinds)))
}

pub fn key(projection: &Projection, catalogue: &Catalogue) -> Option<Error> {
    // In MongoDB, 1 and "1" are two documents.
    let sides = projection.key.iter().filter(|name| *name != "_id");
    let side =
        sides.filter_map(|name| Side::of(projection, catalogue, name)).find(|side| side.column.kinds.len() > 1)?;
    Some(if side.allows_mixed_types() { TYPES_MAY_CONFLICT } else { KEY_RETYPED }.error(format_args!(
        "the key column {} has changed its type: it holds {}, so one row may have two keys; {}",
        side.path(),
        listed(&side.column.kinds),
        cast_advice(&[side], &side.column.kinds)
    )))
}

/// The errors and warnings of one node of a view.
pub fn level(pipeline: &Pipeline, view: &View, place: usize, catalogues: &Catalogues) -> Vec<Error> {
    let node = &view.nodes[place];
    let side = |place: usize, name| {
        let node = &view.nodes[place];
        Side::of(pipeline.source(node), catalogues.get(&node.projection)?, name)
    };
    let mut found = Vec::new();
    for (own, parents) in node.columns.iter().zip(&node.parent_columns) {
        let sides = side(place, own).zip(node.parent.and_then(|parent| side(parent, parents)));
        found.extend(sides.and_then(|(own, parents)| join(own, parents).or_else(|| check_padding(own, parents))));
    }
    let key = &pipeline.source(node).key;
    let declared = node.sort.iter().take(node.sort.len().saturating_sub(key.len())).map(|(name, _)| name.as_str());
    for name in declared.chain(extremes(view, place).map(|(_, column)| column)) {
        found.extend(side(place, name).and_then(|side| order(side, node.limits_by_index)));
    }
    for (expression, is_filter) in node.expressions() {
        let side = |operand| source(view, place, operand, is_filter).and_then(|(place, name)| side(place, name));
        found.extend(comparisons(expression, side));
    }
    found
}

/// The names of a node's `min` and `max` aggregates, each with the column that it aggregates.
fn extremes(view: &View, place: usize) -> impl Iterator<Item = (&String, &str)> {
    let node = &view.nodes[place];
    node.aggregates.iter().filter_map(move |(name, aggregate)| {
        let (Aggregate::Min(field) | Aggregate::Max(field)) = aggregate else { return None };
        let is_output = node.taken.contains(field);
        Some((name, if is_output { View::column_shown_as(&view.nodes, place, field)? } else { field }))
    })
}

/// The node and the column that an operand reads, if any.
fn source<'a>(view: &'a View, place: usize, operand: &'a Operand, is_filter: bool) -> Option<(usize, &'a str)> {
    let (nodes, node) = (&view.nodes, &view.nodes[place]);
    match operand {
        // A `min` or a `max` is one of its column's values.
        Operand::Input(Input::Name(name)) if !is_filter && View::is_embed_or_aggregate(nodes, place, name) => {
            let extreme =
                |&child: &usize| extremes(view, child).find(|(own, _)| *own == name).map(|(_, of)| (child, of));
            node.children.iter().find_map(extreme)
        }
        Operand::Input(Input::Name(name) | Input::Column(name)) => Some((place, name)),
        Operand::Input(Input::Parent(name)) => Some((node.parent?, name)),
        Operand::Field(Input::Name(embed), name) if !is_filter => {
            let child =
                *node.children.iter().find(|&&child| nodes[child].name() == embed && nodes[child].value.is_none())?;
            Some((child, View::column_shown_as(nodes, child, name)?))
        }
        Operand::Field(..) | Operand::Known(_) => None,
    }
}

/// The columns of a node that the view joins on, sorts by or compares.
pub fn compared(view: &View, place: usize) -> Vec<String> {
    let node = &view.nodes[place];
    let below = node.children.iter().flat_map(|&child| &view.nodes[child].parent_columns);
    let own = node.columns.iter().chain(node.sort.iter().map(|(name, _)| name));
    let mut names: Vec<_> =
        own.chain(below).cloned().chain(extremes(view, place).map(|(_, column)| column.to_owned())).collect();
    for &reader in node.children.iter().chain([&place]).chain(&node.parent) {
        for (expression, is_filter) in view.nodes[reader].expressions() {
            for operand in expression.comparisons().iter().flatten() {
                let read = source(view, reader, operand, is_filter).filter(|(level, _)| *level == place);
                names.extend(read.map(|(_, name)| name.to_owned()));
            }
        }
    }
    names
}

fn join(own: Side<'_>, parents: Side<'_>) -> Option<Error> {
    let (kinds, allows_mixed_types) =
        (&own.column.kinds | &parents.column.kinds, own.allows_mixed_types() || parents.allows_mixed_types());
    let is_alike = if allows_mixed_types { own.column.kinds == parents.column.kinds } else { kinds.len() == 1 };
    (!is_alike || kinds.contains(&Kind::Array)).then(|| {
        conflict(&[own, parents], format_args!("it joins {}, to {}", own.described(), parents.described()), &kinds)
    })
}

/// Checks a join for padding: a `char(6)` has `'NW1   '` where the other side has `'NW1'`.
fn check_padding(a: Side<'_>, b: Side<'_>) -> Option<Error> {
    let is_padded = |side: Side<'_>| {
        side.column.traits.contains(Traits::PADDED) && matches!(side.column.width, Some(Width::Fixed(_)))
    };
    let (padded, other) = [(a, b), (b, a)].into_iter().find(|(padded, _)| is_padded(*padded))?;
    let is_certain = a.catalogue.ignores_padding && b.catalogue.ignores_padding;
    (other.column.width != padded.column.width).then(|| {
        if is_certain { TYPES_CONFLICT } else { TYPES_MAY_CONFLICT }.error(format_args!(
            "it joins {}, which is padded with spaces, to {}, which is not padded alike; give both the cast `char` \
             under `types`",
            padded.path(),
            other.path()
        ))
    })
}

fn order(side: Side<'_>, uses_index: bool) -> Option<Error> {
    let Column { kinds, labels, .. } = side.column;
    if kinds.len() > 1 || uses_index && kinds.contains(&Kind::Array) {
        return Some(conflict(&[side], format_args!("it orders by {}", side.described()), kinds));
    }
    let unlisted = labels.as_ref().filter(|labels| !labels.unlisted.is_empty()).map(|_| {
        ORDER_UNSURE.error(format_args!(
            "it orders by the enum {}, which has a value that its schema does not list and that is put last; restart \
             the connector, so that it reads the type again",
            side.path()
        ))
    });
    unlisted.or_else(|| check_numeric_text(side))
}

/// Checks that a column that is sorted or added up does not hold numbers as text.
fn check_numeric_text(side: Side<'_>) -> Option<Error> {
    let (Column { kinds, traits, labels, .. }, path) = (side.column, side.path());
    let advice = "so 95.00 would outrank 120.00; give it the cast `decimal` under `types`";
    if traits.contains(Traits::NUMERIC_TEXT) {
        let message = format!("it orders or adds {path}, a number that arrives as text, {advice}");
        return Some(TYPES_CONFLICT.error(message));
    }
    (kinds.contains(&Kind::Text) && labels.is_none() && !traits.intersects(Traits::WORDS | Traits::TIME)).then(|| {
        ORDER_UNSURE.error(format_args!(
            "it orders or adds {path}, whose text looks like numbers, {advice}, or `string` if it is meant as text"
        ))
    })
}

fn comparisons<'a>(expression: &'a Expression, side: impl Fn(&'a Operand) -> Option<Side<'a>>) -> Vec<Error> {
    let (pairs, mut found) = (expression.comparisons(), Vec::new());
    let ways = || pairs.iter().flat_map(|[a, b]| [(a, b), (b, a)]);
    for (own, other) in ways() {
        let Some(own_side) = side(own) else { continue };
        let (sides, kinds, words) = match (other, side(other)) {
            (_, Some(other)) => (vec![own_side, other], other.column.kinds.clone(), other.described()),
            // `active == true || active == 1` allows for both.
            (Operand::Known(_), _) => {
                let known = |(a, b): (&Operand, &Operand)| match b {
                    Operand::Known(kind) if a == own => Some(*kind),
                    _ => None,
                };
                let kinds = ways().filter_map(known).collect();
                let words = listed(&kinds);
                (vec![own_side], kinds, words)
            }
            _ => continue,
        };
        let (held, allows_mixed_types) = (&own_side.column.kinds, sides.iter().any(|side| side.allows_mixed_types()));
        if if allows_mixed_types { held.is_disjoint(&kinds) } else { !held.is_subset(&kinds) } {
            let what = format_args!("it compares {}, with {words}", own_side.described());
            found.push(conflict(&sides, what, &(held | &kinds)));
        }
    }
    found.extend(expression.ordered.iter().filter_map(&side).filter_map(check_numeric_text));
    found
}
