//! Says which source columns hold the same values because views join them, also through the projections' computed
//! columns. A value is hidden only if it is hidden in all of them.

use itertools::Itertools;

use super::view_columns::{self, Columns, Traced, words};
use crate::decode::edit::column_of;
use crate::pipeline::Formula;
use crate::pipeline::spec::Spec;

pub struct Join {
    /// The source columns of both sides.
    pub columns: Columns,
    /// Whether the columns are compared whole and unchanged. Otherwise one may hold more than the other shows.
    pub is_plain: bool,
}

fn formula<'a>(spec: &'a Spec, (projection, name): &(String, String)) -> Option<&'a Formula> {
    let computed = &spec.projections.iter().find(|it| it.name == *projection)?.computed;
    computed.get(name).or(computed.get(column_of(name)))
}

/// The same columns in the source's terms: a computed column's inputs, and the column that a path leads into.
pub fn sources<'a>(spec: &Spec, columns: impl IntoIterator<Item = &'a (String, String)>) -> Columns {
    let one = |column: &(String, String)| {
        let names = formula(spec, column).map_or_else(|| vec![column_of(&column.1)], |it| it.inputs().collect());
        names.into_iter().map(|name| (column.0.clone(), name.to_owned())).collect_vec()
    };
    columns.into_iter().flat_map(one).collect()
}

pub fn all(spec: &Spec) -> Vec<Join> {
    let one = |sides: [Traced; 2]| {
        let stored = &sides[0].columns | &sides[1].columns;
        let is_copy = |column: &(String, String)| formula(spec, column).is_none() && !column.1.contains('.');
        let is_plain = stored.iter().all(is_copy) && !sides.iter().any(|side| side.is_computed);
        let groups = paired_inputs(spec, &sides).unwrap_or_else(|| vec![sources(spec, &stored)]);
        groups.into_iter().map(move |columns| Join { columns, is_plain })
    };
    view_columns::joins(spec).into_iter().flat_map(one).collect()
}

/// If both sides have the same expression but for its columns, as `shop + email` and `store + mail` do, each column is
/// joined only to its counterpart.
fn paired_inputs(spec: &Spec, sides: &[Traced; 2]) -> Option<Vec<Columns>> {
    let [a, b] = sides.each_ref().map(|side| side.columns.iter().exactly_one().ok().filter(|_| !side.is_computed));
    let (a, b) = (a?, b?);
    let (left, right) = (formula(spec, a)?, formula(spec, b)?);
    let mut pairs = Vec::new();
    for both in words(&left.text).zip_longest(words(&right.text)) {
        let (x, y) = both.both()?;
        match (left.inputs().contains(&x), right.inputs().contains(&y)) {
            (true, true) => pairs.push(Columns::from([(a.0.clone(), x.to_owned()), (b.0.clone(), y.to_owned())])),
            (false, false) if x == y => {}
            _ => return None,
        }
    }
    // A name such as `row['e-mail']` is no word.
    sources(spec, [a, b]).iter().all(|column| pairs.iter().any(|pair| pair.contains(column))).then_some(pairs)
}

/// `columns`, and every column that is joined to one of them, directly or through others. It stops at `barrier`.
pub fn spread<'a>(columns: &Columns, joins: impl Iterator<Item = &'a Join>, barrier: &Columns) -> Columns {
    let (mut columns, groups) = (columns - barrier, joins.map(|join| &join.columns - barrier).collect_vec());
    while let Some(group) = groups.iter().find(|group| !group.is_disjoint(&columns) && !group.is_subset(&columns)) {
        columns.extend(group.iter().cloned());
    }
    columns
}
