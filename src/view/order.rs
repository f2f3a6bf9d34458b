//! The order that the columns' types give a node's rows, and how much of it an index has. Pure.

use std::cmp::Ordering;

use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use crate::base::value::{self, Kind, Typed, field, replaced, shown};
use crate::decode::Traits;
use crate::pipeline::{Node, View};
use crate::store::formats::columns::{Catalogue, Column};

#[derive(Debug)]
enum Meaning {
    Time,
    Decimal,
    /// With its labels.
    Enum(String),
}

/// How an index on a sort column stands to that column's order.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fit {
    Exact,
    /// Right down to the millisecond.
    Coarse,
    /// The same, once its nulls have been passed: they come last, and the index has them first.
    PastNulls,
    None,
}

#[derive(Debug, Default)]
pub struct Order {
    /// The columns whose text means more than text.
    meanings: Vec<(String, Meaning)>,
    /// For each term of `Node::order`.
    fits: Vec<Fit>,
    /// If the first term is an enum: every value that it holds, in the term's direction.
    pub labels: Vec<String>,
}

fn meaning(column: &Column) -> Option<Meaning> {
    match &column.labels {
        Some(labels) => Some(Meaning::Enum(Vec::from_iter(labels.in_order()).join("\0"))),
        None if column.traits.contains(Traits::TIME) => Some(Meaning::Time),
        None => {
            (column.traits.contains(Traits::DECIMAL) && !column.kinds.contains(&Kind::Text)).then_some(Meaning::Decimal)
        }
    }
}

fn cell<'a>(row: &'a RawDocument, column: &str) -> RawBsonRef<'a> {
    field(row, column).unwrap_or(RawBsonRef::Null)
}

/// The order of two values under one term of a node's `sort`.
fn by_term(node: &Node, (column, descends): (&String, bool), a: RawBsonRef<'_>, b: RawBsonRef<'_>) -> Ordering {
    let is_null = [a, b].contains(&RawBsonRef::Null);
    let order = value::compare(a, b);
    if descends != (is_null && node.nulls_high.contains(column)) { order.reverse() } else { order }
}

pub fn compare(node: &Node, a: &RawDocument, b: &RawDocument) -> Ordering {
    let by = |(column, descends): &(String, bool)| by_term(node, (column, *descends), cell(a, column), cell(b, column));
    node.sort.iter().map(by).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

impl Order {
    pub fn of(view: &View, node: &Node, catalogue: &Catalogue) -> Self {
        let is_compared = |name: &String| view.evaluates || node.sort.iter().any(|(column, _)| column == name);
        let compared = catalogue.columns.iter().filter(|(name, _)| is_compared(name));
        let meanings = compared.filter_map(|(name, column)| Some((name.clone(), meaning(column)?))).collect();

        // Nothing is known of an inherited row's values but their type.
        let odd = if catalogue.is_inherited { Traits::UNRULY | Traits::WIDE } else { Traits::UNRULY };
        let fit = |(name, descends): (&String, bool)| {
            let column = catalogue.columns.get(name);
            let has = |traits| column.is_some_and(|column| column.traits.intersects(traits));
            match node.nulls_high.contains(name) {
                _ if has(odd) || column.map_or(catalogue.is_full, |column| column.labels.is_some()) => Fit::None,
                true if descends => Fit::None,
                true => Fit::PastNulls,
                false if has(Traits::FINE) => Fit::Coarse,
                false => Fit::Exact,
            }
        };
        let mut labels = Vec::new();
        if let Some((first, descends)) = node.order().next().filter(|_| !catalogue.is_inherited)
            && let Some(known) = catalogue.columns.get(first).and_then(|column| column.labels.as_ref())
            && catalogue.columns[first].kinds.iter().all(|kind| *kind == Kind::Text)
        {
            labels.extend(known.in_order().map(str::to_owned));
            if descends {
                labels.reverse();
            }
        }
        Self { meanings, fits: node.order().map(fit).collect(), labels }
    }

    pub fn is_plain(&self) -> bool {
        self.meanings.is_empty()
    }

    /// A row whose values carry their types' order.
    pub fn typed(&self, row: RawDocumentBuf) -> RawDocumentBuf {
        if self.is_plain() {
            return row;
        }
        replaced(&row, |name, value| -> Option<RawBson> {
            let text = value.as_str()?;
            Some(match &self.meanings.iter().find(|(column, _)| column == name)?.1 {
                Meaning::Time => Typed::Time(text).to_bson(),
                Meaning::Decimal => Typed::Decimal(text).to_bson(),
                Meaning::Enum(labels) if labels.split('\0').any(|label| label == text) => {
                    Typed::Enum { label: text, labels }.to_bson()
                }
                Meaning::Enum(labels) => Typed::Enum { label: text, labels: &format!("{labels}\0{text}") }.to_bson(),
            })
        })
    }

    /// Whether reading an index from its front can stop short of the whole group, once `fixed` terms are given.
    pub fn has_front(&self, fixed: usize) -> bool {
        self.fits.get(fixed) != Some(&Fit::None)
    }

    pub fn is_exact(&self) -> bool {
        self.fits.iter().all(|fit| *fit == Fit::Exact)
    }

    /// Whether every row that an index has after `read` comes after `chosen`, which it has no later than `read`.
    pub fn is_settled(&self, node: &Node, chosen: &RawDocument, read: &RawDocument, fixed: usize) -> bool {
        for (term, fit) in node.order().zip(&self.fits).skip(fixed) {
            let (own, other) = (shown(cell(chosen, term.0)), shown(cell(read, term.0)));
            if *fit == Fit::None || *fit == Fit::PastNulls && other == RawBsonRef::Null {
                return false;
            }
            match by_term(node, term, own, other) {
                Ordering::Equal if *fit == Fit::Exact => {}
                order => return order.is_lt(),
            }
        }
        true
    }
}
