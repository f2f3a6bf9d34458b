//! Checks a pipeline against the column catalogue. The checks do no I/O, and `preview` runs the same ones.
//!
//! A relational column has one type, so a join of numbers to text, say, is an error. In a schemaless source or a JSON
//! column such data may be valid, so the same finding is a warning.
//!
//! `names`, `types` and `inputs` hold the checks. `observe` collects columns from records, and `save` stores them.

mod inputs;
mod names;
pub mod observe;
pub mod save;
mod types;

use std::collections::{BTreeMap, BTreeSet};

use crate::base::error::{Action, COLUMN_UNSEEN, Error, OMITTED_RENAMED, Result};
use crate::decode::Traits;
use crate::pipeline::origin::{self, Origin};
use crate::pipeline::tree::{self, head};
use crate::pipeline::{Node, Pipeline, Placement, Projection, View};
use crate::store::formats::columns::Catalogue;
pub use names::{gone, is_named};

/// By projection.
pub type Catalogues = BTreeMap<usize, Catalogue>;

/// The errors and warnings about a projection's own settings and records.
pub fn of_projection(projection: &Projection, catalogue: &Catalogue) -> Vec<Error> {
    let mut found = Vec::from_iter(types::key(projection, catalogue));
    found.extend(names::of_settings(projection, catalogue).chain(inputs::check(projection, catalogue)));
    found.extend(names::mishaps(projection, catalogue));
    found
}

/// A view as the user wrote it, with what is known of its projections' columns.
#[derive(Clone, Copy)]
struct Subject<'a> {
    pipeline: &'a Pipeline,
    nodes: &'a [Node],
    catalogues: &'a Catalogues,
}

impl<'a> Subject<'a> {
    /// Follows a name to a projection's column, or to a value that a view makes. Of several candidates it takes the
    /// first that exists. `None` if that cannot be told yet.
    fn resolve(self, origins: Vec<Origin<'a>>) -> Option<Origin<'a>> {
        let traced = self.pipeline.trace(self.nodes, origins);
        for origin in &traced {
            let Origin::Column(projection, name) = origin else { return Some(*origin) };
            let catalogue = self.catalogues.get(projection)?;
            if catalogue.columns.contains_key(*name) || traced.len() == 1 && !name.contains('.') {
                return Some(*origin);
            }
            // A dotted name may be a path inside a column.
            catalogue.has_rows.then_some(()).filter(|()| !catalogue.columns.contains_key(head(name)))?;
        }
        traced.first().copied()
    }

    fn column(self, origins: Vec<Origin<'a>>) -> Option<(&'a Projection, &'a Catalogue, &'a str)> {
        let Origin::Column(projection, name) = self.resolve(origins)? else { return None };
        Some((&self.pipeline.projections()[projection], &self.catalogues[&projection], name))
    }

    /// The path of an embed, at any depth below a node, that shows a column of this name.
    fn embed_that_shows(self, place: usize, name: &'a str) -> Option<&'a str> {
        let visible =
            self.nodes[place].children.iter().filter(|&&child| self.nodes[child].placement != Placement::Hidden);
        visible.copied().find_map(|child| {
            let (node, column) = (&self.nodes[child], self.column(origin::shown(self.nodes, child, name)));
            let has =
                column.is_some_and(|(projection, it, name)| projection.stores(name) && it.columns.contains_key(name));
            let shows = has && node.value.is_none() && !node.omit.iter().any(|omitted| omitted == name);
            shows.then_some(node.path.as_str()).or_else(|| self.embed_that_shows(child, name))
        })
    }
}

/// The errors and warnings about the columns that a view uses. A part is checked as its owner.
pub fn of_view(pipeline: &Pipeline, view: &View, catalogues: &Catalogues) -> Vec<Error> {
    let (name, nodes, mut found) = (format!("the view {}", view.owner), &view.written[..], Vec::new());
    let subject = Subject { pipeline, nodes, catalogues };
    for (place, node) in nodes.iter().enumerate() {
        for path in &tree::inner_paths(nodes, place) {
            let column = subject.column(origin::named(nodes, place, path)).filter(|(.., column)| column != path);
            found.extend(column.and_then(|(projection, catalogue, it)| names::check(&name, projection, catalogue, it)));
        }
        for column in tree::named_columns(nodes, place) {
            if !origin::is_only_picked(nodes, place, column)
                && let [Origin::Column(index, stored), ..] =
                    pipeline.trace(nodes, vec![Origin::Column(place, column)])[..]
                && let Some(catalogue) = catalogues.get(&index)
            {
                let advice = format_args!("give the projection `computed: {{NAME: {stored}}}`, and use that");
                found.extend(names::check_path(&name, &pipeline.projections()[index], catalogue, stored, advice));
            }
            let Some((projection, catalogue, stored)) = subject.column(origin::named(nodes, place, column)) else {
                continue;
            };
            let mut finding = names::check(&name, projection, catalogue, stored);
            if let Some(finding) = finding.as_mut().filter(|_| node.computed.iter().any(|(own, _)| own == column)) {
                finding.message += "; a join cannot use a view's own computed field, so compute it in the projection";
            }
            found.extend(finding);
        }
        for field in node.omit.iter().filter(|_| node.group.is_none()) {
            let Some((projection, catalogue, column)) = subject.column(origin::picked(nodes, place, field)) else {
                continue;
            };
            let finding = names::check_omitted(&format!("`omit` in {name}"), projection, catalogue, column, &node.omit);
            let finding = finding.filter(|_| !projection.computed.contains_key(column));
            found.extend(finding.map(|finding| match subject.embed_that_shows(place, field) {
                Some(path) if finding.is(COLUMN_UNSEEN) => {
                    let code = if projection.is_schemaless() { COLUMN_UNSEEN } else { OMITTED_RENAMED };
                    code.error(format_args!("{}; the embed {path} shows it, so omit it there", finding.message))
                }
                _ => finding,
            }));
        }
    }
    found.extend((0..nodes.len()).flat_map(|place| types::level(subject, place)).map(|it| it.within(&name)));
    found
}

pub fn first_error(found: impl IntoIterator<Item = Error>) -> Result<()> {
    found.into_iter().find(|finding| finding.code.action == Action::Halt).map_or(Ok(()), Err)
}

/// Fails if a view's documents cannot be right.
pub fn check_view(pipeline: &Pipeline, view: &View, catalogues: &Catalogues) -> Result<()> {
    let of_source = |index| Some(of_projection(&pipeline.projections()[index], catalogues.get(&index)?));
    first_error(
        view.projections.iter().copied().filter_map(of_source).flatten().chain(of_view(pipeline, view, catalogues)),
    )
}

/// All of a pipeline's warnings, each once.
pub fn warnings(pipeline: &Pipeline, catalogues: &Catalogues) -> Vec<Error> {
    let own =
        catalogues.iter().flat_map(|(&index, catalogue)| of_projection(&pipeline.projections()[index], catalogue));
    let all = own.chain(pipeline.whole_views().flat_map(|(_, view)| of_view(pipeline, view, catalogues)));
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
    for nodes in pipeline.whole_views().map(|(_, view)| &view.written) {
        let origins = (0..nodes.len()).flat_map(|place| types::compared(nodes, place)).collect();
        for origin in pipeline.trace(nodes, origins) {
            compared.extend(origin.column_of(index).map(str::to_owned));
        }
    }
    compared.retain(|name| {
        let fine = catalogue.columns.get_mut(name).filter(|column| column.traits.contains(Traits::FINE));
        fine.is_some_and(|column| !std::mem::replace(&mut column.is_refined, true))
    });
    compared
}
