//! Whether a key, a join, a group, a comparison or a sort can work on the types that its columns have.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::Subject;
use crate::base::error::{Error, KEY_RETYPED, ORDER_UNSURE, TYPES_CONFLICT, TYPES_MAY_CONFLICT};
use crate::base::value::Kind;
use crate::decode::Traits;
use crate::pipeline::expression::{Expression, Input, Operand};
use crate::pipeline::origin::{self, Origin};
use crate::pipeline::{Aggregate, Clause, Names, Node, Projection};
use crate::store::formats::columns::{Catalogue, Column, Width};

/// A column in which values have been seen, or a field that a view makes: one side of a join or a comparison.
#[derive(Clone)]
struct Side<'a> {
    path: String,
    /// `None` for a field that a view makes.
    stored: Option<(&'a Projection, &'a Catalogue)>,
    column: Cow<'a, Column>,
}

fn listed(kinds: &BTreeSet<Kind>) -> String {
    Vec::from_iter(kinds.iter().map(|kind| kind.plural())).join(" and ")
}

/// Advice on how to give these columns one type. `kinds` includes the types of any literals.
fn cast_advice(sides: &[&Side<'_>], kinds: &BTreeSet<Kind>) -> String {
    let has = |kind| kinds.contains(&kind);
    let (kind, cast) = match () {
        () if has(Kind::Array) => {
            return "if the arrays were a mistake, correct those rows, and give the column its real type under `types`"
                .to_owned();
        }
        () if has(Kind::Bool) => (Kind::Bool, "`bool`"),
        () if has(Kind::Date) && has(Kind::Number) => (Kind::Date, "`date` or `timestamp(UNIT)`"),
        () if has(Kind::Date) => (Kind::Date, "`timestamp`"),
        // As `string`, 41 would not equal "41.00".
        () if has(Kind::Number) => {
            (Kind::Number, "`decimal` (or `string`, only if the text has the numbers' very digits)")
        }
        () => (Kind::Text, "`string`"),
    };
    let odd = sides.iter().filter(|side| side.takes_cast() && side.column.kinds.iter().any(|own| *own != kind));
    match Vec::from_iter(odd.map(|side| side.path.as_str())).join(" and ") {
        odd if !odd.is_empty() => format!("under `types`, give {odd} the cast {cast}"),
        _ if sides.iter().any(|side| !side.takes_cast()) => "convert the value, as with int(x) or string(x)".to_owned(),
        _ if kind == Kind::Date => "write the other side as timestamp('2030-01-31T00:00:00Z')".to_owned(),
        _ if kind == Kind::Bool => "write the other side as true or false".to_owned(),
        _ => "write the other side as a value of that type".to_owned(),
    }
}

impl<'a> Side<'a> {
    fn of(projection: &'a Projection, catalogue: &'a Catalogue, name: &'a str) -> Option<Self> {
        let column = catalogue.columns.get(name).filter(|column| !column.kinds.is_empty())?;
        let path = format!("{}.{name}", projection.name);
        Some(Self { path, stored: Some((projection, catalogue)), column: Cow::Borrowed(column) })
    }

    /// `name` is what the view calls it.
    fn find(subject: Subject<'a>, name: &str, origins: Vec<Origin<'a>>) -> Option<Self> {
        match subject.resolve(origins)? {
            Origin::Column(index, name) => {
                Self::of(&subject.pipeline.projections()[index], &subject.catalogues[&index], name)
            }
            Origin::Made(kind) => {
                let column = Column { kinds: [kind?].into(), traits: Traits::WORDS, ..Column::default() };
                Some(Self { path: name.to_owned(), stored: None, column: Cow::Owned(column) })
            }
        }
    }

    /// The side as `matchAny` sees it: an array stands for its items.
    fn items(mut self) -> Self {
        if self.column.kinds.contains(&Kind::Array) {
            let column = self.column.to_mut();
            column.kinds.remove(&Kind::Array);
            column.kinds.append(&mut column.items);
            (column.width, self.path) = (None, format!("an item of {}", self.path));
        }
        self
    }

    /// Whether `types` can change the values. A computed column or field needs a conversion in its expression.
    fn takes_cast(&self) -> bool {
        self.stored.is_some() && self.column.fingerprint.is_none()
    }

    /// Whether the column may validly hold values of several types.
    fn allows_mixed_types(&self) -> bool {
        self.stored.is_some_and(|(projection, _)| projection.is_schemaless())
            || self.column.traits.contains(Traits::JSON)
    }

    fn described(&self) -> String {
        format!("{}, which holds {}", self.path, listed(&self.column.kinds))
    }
}

fn conflict(sides: &[&Side<'_>], what: std::fmt::Arguments<'_>, advice: &str) -> Error {
    let code = if sides.iter().any(|side| side.allows_mixed_types()) { TYPES_MAY_CONFLICT } else { TYPES_CONFLICT };
    code.error(format_args!("{what}; {advice}"))
}

pub fn key(projection: &Projection, catalogue: &Catalogue) -> Option<Error> {
    // In MongoDB, 1 and "1" are two documents.
    let sides = projection.key.iter().filter(|name| *name != "_id");
    let side =
        sides.filter_map(|name| Side::of(projection, catalogue, name)).find(|side| side.column.kinds.len() > 1)?;
    Some(if side.allows_mixed_types() { TYPES_MAY_CONFLICT } else { KEY_RETYPED }.error(format_args!(
        "the key column {} has changed its type: it holds {}, so one row may have two keys; {}",
        side.path,
        listed(&side.column.kinds),
        cast_advice(&[&side], &side.column.kinds)
    )))
}

/// The errors and warnings of one node of a view.
pub fn level(subject: Subject<'_>, place: usize) -> Vec<Error> {
    let (nodes, node, mut found) = (subject.nodes, &subject.nodes[place], Vec::new());
    let column = |place: usize, name| Side::find(subject, name, vec![Origin::Column(place, name)]);
    for (pair, (own, parents)) in node.columns.iter().zip(&node.parent_columns).enumerate() {
        let Some((own, parents)) = column(place, own).zip(node.parent.and_then(|it| column(it, parents))) else {
            continue;
        };
        let (own, parents) = if node.any == Some(pair) { (own.items(), parents.items()) } else { (own, parents) };
        found.extend(join(&own, &parents).or_else(|| check_padding(&own, &parents)));
    }
    for (name, origins) in ordered(nodes, place) {
        found.extend(Side::find(subject, name, origins).and_then(|side| order(&side, node.limits_by_index)));
    }
    for name in node.group.iter().flat_map(|group| &group.by) {
        let side = Side::find(subject, name, origin::picked(nodes, place, name));
        found.extend(side.filter(|side| side.column.kinds.len() > 1 || side.column.kinds.contains(&Kind::Array)).map(
            |side| {
                conflict(
                    &[&side],
                    format_args!("it groups by {}", side.described()),
                    &cast_advice(&[&side], &side.column.kinds),
                )
            },
        ));
    }
    for (expression, clause) in node.expressions() {
        let side = |operand| source(nodes, place, operand, clause).and_then(|(name, of)| Side::find(subject, name, of));
        found.extend(comparisons(expression, side));
    }
    found
}

/// What a node sorts by, or takes the `min` or `max` of.
fn ordered(nodes: &[Node], place: usize) -> Vec<(&str, Vec<Origin<'_>>)> {
    let (node, mut found) = (&nodes[place], Vec::new());
    for term in &node.sort {
        found.extend(match term.names {
            Names::Key => None,
            Names::Column => Some((&*term.name, vec![Origin::Column(place, &term.name)])),
            Names::Field | Names::ColumnOrField => Some((&*term.name, origin::picked_last(nodes, place, &term.name))),
        });
    }
    let of_rows =
        node.group.iter().flat_map(|group| &group.aggregates).map(|(_, it)| (it, origin::picked as fn(_, _, _) -> _));
    let of_elements = node.aggregates.iter().map(|(_, it)| (it, origin::picked_last as fn(_, _, _) -> _));
    for (aggregate, origins) in of_rows.chain(of_elements) {
        if let Aggregate::Min(name) | Aggregate::Max(name) = aggregate {
            found.push((name, origins(nodes, place, name.as_str())));
        }
    }
    found
}

/// The name that an operand reads, if any, and where its values come from.
fn source<'a>(
    nodes: &'a [Node],
    place: usize,
    operand: &'a Operand,
    clause: Clause,
) -> Option<(&'a str, Vec<Origin<'a>>)> {
    match operand {
        Operand::Input(input @ (Input::Name(name) | Input::Column(name) | Input::Parent(name))) => {
            Some((name, origin::input(nodes, place, clause, input)))
        }
        Operand::Field(Input::Name(embed), name) if clause > Clause::Where => {
            let is_embed = |child: &&usize| nodes[**child].name() == embed && nodes[**child].value.is_none();
            Some((name, origin::shown(nodes, *nodes[place].children.iter().find(is_embed)?, name)))
        }
        Operand::Field(..) | Operand::Known(_) => None,
    }
}

/// What a node joins on, groups by, sorts by or compares.
pub fn compared(nodes: &[Node], place: usize) -> Vec<Origin<'_>> {
    let node = &nodes[place];
    let own = node.columns.iter().chain(&node.key).map(|name| Origin::Column(place, name));
    let parents = node.parent_columns.iter().filter_map(|name| Some(Origin::Column(node.parent?, name)));
    let mut found = Vec::from_iter(own.chain(parents).chain(ordered(nodes, place).into_iter().flat_map(|(_, of)| of)));
    found.extend(node.group.iter().flat_map(|group| &group.by).flat_map(|name| origin::picked(nodes, place, name)));
    for (expression, clause) in node.expressions() {
        let operands = expression.comparisons().iter().flatten();
        found.extend(operands.filter_map(|operand| source(nodes, place, operand, clause)).flat_map(|(_, of)| of));
    }
    found
}

fn join(own: &Side<'_>, parents: &Side<'_>) -> Option<Error> {
    let (kinds, sides) = (&own.column.kinds | &parents.column.kinds, [own, parents]);
    let is_alike = match sides.iter().any(|side| side.allows_mixed_types()) {
        _ if sides.iter().any(|side| side.column.kinds.is_empty()) => true,
        true => own.column.kinds == parents.column.kinds,
        false => kinds.len() == 1,
    };
    (!is_alike || kinds.contains(&Kind::Array)).then(|| {
        let advice = match kinds.contains(&Kind::Array) {
            true => "to join on an array's items, use `matchAny`".to_owned(),
            false => cast_advice(&sides, &kinds) + ", or join on a projection's `computed` column",
        };
        conflict(&sides, format_args!("it joins {}, to {}", own.described(), parents.described()), &advice)
    })
}

/// Checks a join for padding: a `char(6)` has `'NW1   '` where the other side has `'NW1'`.
fn check_padding(a: &Side<'_>, b: &Side<'_>) -> Option<Error> {
    let is_padded = |side: &Side<'_>| {
        side.column.traits.contains(Traits::PADDED) && matches!(side.column.width, Some(Width::Fixed(_)))
    };
    let (padded, other) = [(a, b), (b, a)].into_iter().find(|(padded, _)| is_padded(padded))?;
    let is_certain = [a, b].iter().all(|side| side.stored.is_some_and(|(_, catalogue)| catalogue.ignores_padding));
    (other.column.width != padded.column.width).then(|| {
        if is_certain { TYPES_CONFLICT } else { TYPES_MAY_CONFLICT }.error(format_args!(
            "it joins {}, which is padded with spaces, to {}, which is not padded alike; give both the cast `char` \
             under `types`, or join on `computed` columns that trim them",
            padded.path, other.path
        ))
    })
}

fn order(side: &Side<'_>, uses_index: bool) -> Option<Error> {
    let Column { kinds, labels, .. } = &*side.column;
    if kinds.len() > 1 || uses_index && kinds.contains(&Kind::Array) {
        return Some(conflict(
            &[side],
            format_args!("it orders by {}", side.described()),
            &cast_advice(&[side], kinds),
        ));
    }
    let unlisted = labels.as_ref().filter(|labels| !labels.unlisted.is_empty()).map(|_| {
        ORDER_UNSURE.error(format_args!(
            "it orders by the enum {}, which has a value that its schema does not list and that is put last; restart \
             the connector, so that it reads the type again",
            side.path
        ))
    });
    unlisted.or_else(|| check_numeric_text(side))
}

/// Checks that a column that is sorted or added up does not hold numbers as text.
fn check_numeric_text(side: &Side<'_>) -> Option<Error> {
    let (Column { kinds, traits, labels, .. }, path) = (&*side.column, &side.path);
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
        let other_side = side(other);
        let (sides, kinds, words) = match (other, &other_side) {
            (_, Some(other)) => (vec![&own_side, other], other.column.kinds.clone(), other.described()),
            // `active == true || active == 1` allows for both.
            (Operand::Known(_), _) => {
                let known = |(a, b): (&Operand, &Operand)| match b {
                    Operand::Known(kind) if a == own => Some(*kind),
                    _ => None,
                };
                let kinds = ways().filter_map(known).collect();
                let words = listed(&kinds);
                (vec![&own_side], kinds, words)
            }
            _ => continue,
        };
        let (held, allows_mixed_types) = (&own_side.column.kinds, sides.iter().any(|side| side.allows_mixed_types()));
        if if allows_mixed_types { held.is_disjoint(&kinds) } else { !held.is_subset(&kinds) } {
            let what = format_args!("it compares {}, with {words}", own_side.described());
            found.push(conflict(&sides, what, &cast_advice(&sides, &(held | &kinds))));
        }
    }
    found.extend(expression.ordered.iter().filter_map(&side).filter_map(|side| check_numeric_text(&side)));
    found
}
