//! Checks a pipeline against the column catalogue. The checks do no I/O, and `preview` runs the same ones.
//!
//! A relational column has one type, so a join of numbers to text, say, is an error. In a schemaless source or a JSON
//! column such data may be valid, so the same finding is a warning.
//!
//! `names` and `types` hold the checks. `observe` collects columns from records, and `save` stores them.

mod names;
pub mod observe;
pub mod save;
mod types;

use std::collections::{BTreeMap, BTreeSet};

use crate::base::error::{Action, Error, Result};
use crate::decode::Traits;
use crate::pipeline::{Pipeline, Projection, View};
use crate::store::formats::columns::Catalogue;
pub use names::{gone, is_named};

/// By projection.
pub type Catalogues = BTreeMap<usize, Catalogue>;

/// The errors and warnings about a projection's own settings and records.
pub fn of_projection(projection: &Projection, catalogue: &Catalogue) -> Vec<Error> {
    let mut found = Vec::from_iter(types::key(projection, catalogue));
    for (setting, column) in projection.named_columns() {
        found.extend(names::check(&format!("`{setting}`"), projection, catalogue, column));
    }
    found.extend(names::mishaps(projection, catalogue));
    found
}

/// The errors and warnings about the columns that a view uses.
pub fn of_view(pipeline: &Pipeline, view: &View, catalogues: &Catalogues) -> Vec<Error> {
    let (subject, mut found) = (format!("the view {}", view.name), Vec::new());
    for (place, node) in view.nodes.iter().enumerate() {
        let Some(catalogue) = catalogues.get(&node.projection) else { continue };
        // `value` and aggregates may also name a flattened embed's column, or a path inside a column of the row.
        let is_elsewhere = |name: &String| {
            let mut picked = node.aggregates.iter().filter_map(|(_, aggregate)| aggregate.field()).chain(&node.value);
            let is_path = name.split_once('.').is_some_and(|(column, _)| catalogue.columns.contains_key(column));
            picked.any(|it| it == name) && (is_path || View::has_unlisted_flattened_columns(&view.nodes, place))
        };
        for column in View::named_columns(&view.nodes, place).iter().filter(|name| !is_elsewhere(name)) {
            found.extend(names::check(&subject, pipeline.source(node), catalogue, column));
        }
    }
    let conflicts = (0..view.nodes.len()).flat_map(|place| types::level(pipeline, view, place, catalogues));
    found.extend(conflicts.map(|conflict| conflict.within(&subject)));
    found
}

pub fn first_error(found: impl IntoIterator<Item = Error>) -> Result<()> {
    found.into_iter().find(|finding| finding.code.action == Action::Halt).map_or(Ok(()), Err)
}

/// Fails if a view's documents cannot be right.
pub fn check_view(pipeline: &Pipeline, view: &View, catalogues: &Catalogues) -> Result<()> {
    let of_source = |index| Some(of_projection(&pipeline.projections()[index], catalogues.get(&index)?));
    first_error(view.sources().into_iter().filter_map(of_source).flatten().chain(of_view(pipeline, view, catalogues)))
}

/// All of a pipeline's warnings, each once.
pub fn warnings(pipeline: &Pipeline, catalogues: &Catalogues) -> Vec<Error> {
    let own =
        catalogues.iter().flat_map(|(&index, catalogue)| of_projection(&pipeline.projections()[index], catalogue));
    let all = own.chain(pipeline.views.iter().flat_map(|view| of_view(pipeline, view, catalogues)));
    let mut told = BTreeSet::new();
    all.filter(|found| found.code.is_warning() && told.insert(found.message.clone())).collect()
}

/// For a projection with format 1 rows, whose timestamps were cut to milliseconds: marks and returns the columns that
/// the pipeline compares and that need a reload to get their finer digits.
pub fn mark_coarse_timestamps(pipeline: &Pipeline, index: usize, catalogue: &mut Catalogue) -> BTreeSet<String> {
    if !catalogue.is_inherited {
        return BTreeSet::new();
    }
    let mut compared = BTreeSet::from_iter(pipeline.projections()[index].key.iter().cloned());
    for view in &pipeline.views {
        let places = (0..view.nodes.len()).filter(|&place| view.nodes[place].projection == index);
        compared.extend(places.flat_map(|place| types::compared(view, place)));
    }
    compared.retain(|name| {
        let fine = catalogue.columns.get_mut(name).filter(|column| column.traits.contains(Traits::FINE));
        fine.is_some_and(|column| !std::mem::replace(&mut column.is_refined, true))
    });
    compared
}
