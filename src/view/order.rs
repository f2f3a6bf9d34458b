//! Sorts a node's rows by their columns' types: for example, an enum sorts in declared order, not as text. Also tells
//! `read` how far a MongoDB index agrees with that order, and so when it may stop reading a group. Does no I/O.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use crate::base::value::{self, Kind, Typed, field, replaced, shown};
use crate::decode::Traits;
use crate::pipeline::{Node, View};
use crate::store::formats::columns::{Catalogue, Column};

/// The real type of a column's values that are stored as text.
#[derive(Debug)]
enum TextType {
    Time,
    Decimal,
    /// The labels in declared order, separated by NUL.
    Enum(String),
}

/// How well an index on a sort column agrees with the column's real order.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum IndexOrder {
    Exact,
    /// Agrees only to the millisecond, and the column has timestamps with finer digits.
    ToTheMillisecond,
    /// Like `ToTheMillisecond`, except for nulls: the sort puts them last, and the index has them first.
    ExceptNulls,
    None,
}

#[derive(Debug, Default)]
pub struct Order {
    /// The columns whose text must be compared as another type.
    text_types: BTreeMap<String, TextType>,
    /// For each term of `Node::order`.
    fits: Vec<IndexOrder>,
    /// If the first sort column is an enum: all its labels, in the sort's direction.
    pub labels: Vec<String>,
}

fn text_type(column: &Column) -> Option<TextType> {
    match &column.labels {
        Some(labels) => Some(TextType::Enum(Vec::from_iter(labels.in_order()).join("\0"))),
        None if column.traits.contains(Traits::TIME) => Some(TextType::Time),
        None => (column.traits.contains(Traits::DECIMAL) && !column.kinds.contains(&Kind::Text))
            .then_some(TextType::Decimal),
    }
}

fn cell<'a>(row: &'a RawDocument, column: &str) -> RawBsonRef<'a> {
    field(row, column).unwrap_or(RawBsonRef::Null)
}

/// The order of two values under one term of a node's `sort`.
fn by_term(node: &Node, (column, descends): (&String, bool), a: RawBsonRef<'_>, b: RawBsonRef<'_>) -> Ordering {
    let is_null = [a, b].contains(&RawBsonRef::Null);
    let order = value::compare(a, b);
    if descends != (is_null && node.nulls_greatest.contains(column)) { order.reverse() } else { order }
}

pub fn compare(node: &Node, a: &RawDocument, b: &RawDocument) -> Ordering {
    let by = |(column, descends): &(String, bool)| by_term(node, (column, *descends), cell(a, column), cell(b, column));
    node.sort.iter().map(by).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

impl Order {
    pub fn of(view: &View, node: &Node, catalogue: &Catalogue) -> Self {
        let is_compared = |name: &String| view.has_expressions || node.sort.iter().any(|(column, _)| column == name);
        let compared = catalogue.columns.iter().filter(|(name, _)| is_compared(name));
        let text_types = compared.filter_map(|(name, column)| Some((name.clone(), text_type(column)?))).collect();

        // For rows from stored format 1 only the type is known, so assume the worst values that the type allows.
        let odd = if catalogue.is_inherited { Traits::UNRULY | Traits::WIDE } else { Traits::UNRULY };
        let fit = |(name, descends): (&String, bool)| {
            let column = catalogue.columns.get(name);
            let has = |traits| column.is_some_and(|column| column.traits.intersects(traits));
            match node.nulls_greatest.contains(name) {
                _ if has(odd) || column.map_or(catalogue.is_full, |column| column.labels.is_some()) => IndexOrder::None,
                true if descends => IndexOrder::None,
                true => IndexOrder::ExceptNulls,
                false if has(Traits::FINE) => IndexOrder::ToTheMillisecond,
                false => IndexOrder::Exact,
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
        Self { text_types, fits: node.order().map(fit).collect(), labels }
    }

    pub fn is_plain(&self) -> bool {
        self.text_types.is_empty()
    }

    /// Wraps the row's enums, times and long decimals in `Typed`, so that they compare as their real types.
    pub fn typed(&self, row: RawDocumentBuf) -> RawDocumentBuf {
        if self.is_plain() {
            return row;
        }
        replaced(&row, |name, value| -> Option<RawBson> {
            let text = value.as_str()?;
            Some(match self.text_types.get(name)? {
                TextType::Time => Typed::Time(text).to_bson(),
                TextType::Decimal => Typed::Decimal(text).to_bson(),
                TextType::Enum(labels) if labels.split('\0').any(|label| label == text) => {
                    Typed::Enum { label: text, labels }.to_bson()
                }
                TextType::Enum(labels) => Typed::Enum { label: text, labels: &format!("{labels}\0{text}") }.to_bson(),
            })
        })
    }

    /// Whether the index can give a group's first rows, when the query pins the first `fixed` sort columns to a value.
    pub fn can_read_by_index(&self, fixed: usize) -> bool {
        self.fits.get(fixed) != Some(&IndexOrder::None)
    }

    pub fn is_exact(&self) -> bool {
        self.fits.iter().all(|fit| *fit == IndexOrder::Exact)
    }

    /// Whether reading can stop: no unread row can sort before `chosen`, the last row kept. `read` is the last row that
    /// the index returned.
    pub fn can_stop_reading(&self, node: &Node, chosen: &RawDocument, read: &RawDocument, fixed: usize) -> bool {
        for (term, fit) in node.order().zip(&self.fits).skip(fixed) {
            let (own, other) = (shown(cell(chosen, term.0)), shown(cell(read, term.0)));
            if *fit == IndexOrder::None || *fit == IndexOrder::ExceptNulls && other == RawBsonRef::Null {
                return false;
            }
            match by_term(node, term, own, other) {
                Ordering::Equal if *fit == IndexOrder::Exact => {}
                order => return order.is_lt(),
            }
        }
        true
    }
}
