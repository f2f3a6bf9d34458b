//! Sorts a node's rows by their columns' types: for example, an enum sorts in declared order, not as text. Also tells
//! `read` how far a MongoDB index agrees with that order, and so when it may stop reading a group. Does no I/O.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use super::aggregate::Element;
use crate::base::value::{self, Kind, Typed, field, pick, replaced, shown};
use crate::decode::Traits;
use crate::pipeline::{Names, Node, Term, View};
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
    /// For each term of `Node::order`. Empty if the index is on a rank, which is exact.
    fits: Vec<IndexOrder>,
    /// If the first sort column is an enum: all its labels, in the sort's direction.
    pub labels: Vec<String>,
    /// Whether `sort` and `limit` must wait until the elements are assembled, as with a `having`.
    pub is_of_elements: bool,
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
fn by_term(term: &Term, a: RawBsonRef<'_>, b: RawBsonRef<'_>) -> Ordering {
    let is_null = [a, b].contains(&RawBsonRef::Null);
    let order = value::compare(a, b);
    if term.descends != (is_null && term.nulls_greatest) { order.reverse() } else { order }
}

fn by_terms<'a, T: Copy>(node: &Node, a: T, b: T, value: impl Fn(T, &Term) -> RawBsonRef<'a>) -> Ordering {
    let mut orders = node.sort.iter().map(|term| by_term(term, value(a, term), value(b, term)));
    orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

/// Only a row and itself are equal. A grouped node's `sort` is for its groups, so its rows go by their key.
pub fn compare(node: &Node, a: &RawDocument, b: &RawDocument) -> Ordering {
    if node.group.is_none() {
        return by_terms(node, a, b, |row, term| cell(row, &term.name));
    }
    let mut orders = node.key.iter().map(|column| value::compare(cell(a, column), cell(b, column)));
    orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

pub fn compare_elements<'a>(node: &Node, a: &'a Element<'_>, b: &'a Element<'_>) -> Ordering {
    by_terms(node, a, b, |(row, object), Term { name, names, .. }| {
        let found = match names {
            Names::Key | Names::Column => field(row, name),
            Names::Field => pick(object, name),
            Names::ColumnOrField => field(row, name).or_else(|| pick(object, name)).or_else(|| pick(row, name)),
        };
        found.unwrap_or(RawBsonRef::Null)
    })
}

impl Order {
    /// Only a projection has a catalogue. A view's rows come with their types, and its indexes are on ranks.
    pub fn of(view: &View, node: &Node, catalogue: Option<&Catalogue>) -> Self {
        let is_column = |name| catalogue.is_some_and(|catalogue| catalogue.columns.contains_key(name));
        let is_of_elements = node.selects_elements()
            || node.sort.iter().any(|term| term.names == Names::ColumnOrField && !is_column(&term.name));
        let Some(catalogue) = catalogue else { return Self { is_of_elements, ..Self::default() } };
        let compares_any = view.compares_any();
        let is_compared = |name: &String| compares_any || node.sort.iter().any(|term| term.name == *name);
        let compared = catalogue.columns.iter().filter(|(name, _)| is_compared(name));
        let text_types = compared.filter_map(|(name, column)| Some((name.clone(), text_type(column)?))).collect();

        // For rows from stored format 1 only the type is known, so assume the worst values that the type allows.
        let odd = if catalogue.is_inherited { Traits::UNRULY | Traits::WIDE } else { Traits::UNRULY };
        let fit = |Term { name, descends, nulls_greatest, .. }: &Term| {
            let column = catalogue.columns.get(name);
            let has = |traits| column.is_some_and(|column| column.traits.intersects(traits));
            match nulls_greatest {
                _ if has(odd) || column.map_or(catalogue.is_full, |column| column.labels.is_some()) => IndexOrder::None,
                true if *descends => IndexOrder::None,
                true => IndexOrder::ExceptNulls,
                false if has(Traits::FINE) => IndexOrder::ToTheMillisecond,
                false => IndexOrder::Exact,
            }
        };
        let mut labels = Vec::new();
        if let Some(Term { name: first, descends, .. }) = node.order().next().filter(|_| !catalogue.is_inherited)
            && let Some(known) = catalogue.columns.get(first).and_then(|column| column.labels.as_ref())
            && catalogue.columns[first].kinds.iter().all(|kind| *kind == Kind::Text)
        {
            labels.extend(known.in_order().map(str::to_owned));
            if *descends {
                labels.reverse();
            }
        }
        Self { text_types, fits: node.order().map(fit).collect(), labels, is_of_elements }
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
            let (own, other) = (shown(cell(chosen, &term.name)), shown(cell(read, &term.name)));
            if *fit == IndexOrder::None || *fit == IndexOrder::ExceptNulls && other == RawBsonRef::Null {
                return false;
            }
            match by_term(term, own, other) {
                Ordering::Equal if *fit == IndexOrder::Exact => {}
                order => return order.is_lt(),
            }
        }
        true
    }
}
