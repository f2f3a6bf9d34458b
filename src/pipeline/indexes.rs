//! The MongoDB indexes of each projection and view: those that joins need, and those that the pipeline declares.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::pipeline::spec::direction;
use crate::pipeline::{Pipeline, Place, Table, Tally, paths};

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Index {
    /// Dotted paths, each with whether it is descending.
    pub paths: Vec<(String, bool)>,
    /// Entries that contain a null are exempt. A document has one entry for each element of an array on the paths.
    pub unique: bool,
    /// For a unique index: deleted rows are exempt too.
    pub live_only: bool,
    /// A TTL, as (flag, seconds). MongoDB deletes a document whose flag field is true that long after the indexed date.
    pub expiry: Option<(&'static str, u32)>,
}

/// MongoDB's limit for one collection. The index on `_id` counts.
pub const MAX_INDEXES: usize = 64;

impl Index {
    pub fn names(&self) -> Vec<String> {
        self.paths.iter().map(|(path, _)| path.clone()).collect()
    }
}

pub fn ascending(paths: impl Iterator<Item = String>) -> Index {
    Index { paths: paths.map(|path| (path, false)).collect(), ..Index::default() }
}

/// A unique index omits nulls, so MongoDB does not use it for ordinary queries, and it needs a plain index beside it.
/// Without `unique`, the two returned indexes are equal.
fn declared(terms: &[String], unique: bool, of_rows: bool) -> [Index; 2] {
    let path = if of_rows { paths::path } else { str::to_owned };
    let paths = terms.iter().map(|term| direction(term)).map(|(name, descends)| (path(name), descends)).collect_vec();
    let plain = Index { paths, ..Index::default() };
    [plain.clone(), Index { unique, live_only: unique && of_rows, ..plain }]
}

/// A build finds totals by their group. The members of one total are found by its `_id`, in the order of each extreme.
fn of_tally(tally: &Tally) -> Vec<Index> {
    let by = |paths: &[&str]| ascending(paths.iter().map(|path| (*path).to_owned()));
    let ranked = (0..tally.extremes.len()).map(|place| by(&[paths::TOTALS, &paths::extreme(place)]));
    ranked.chain(tally.extremes.is_empty().then(|| by(&[paths::TOTALS]))).chain([by(&[paths::GROUP])]).collect()
}

/// The indexes that each collection should have, by the name of its projection or view.
pub fn wanted(pipeline: &Pipeline) -> BTreeMap<String, Vec<Index>> {
    let mut all = BTreeMap::<&str, BTreeSet<Index>>::new();
    for projection in pipeline.projections() {
        let indexes = projection.indexes.iter().flat_map(|index| declared(&index.columns, index.unique, true));
        all.entry(&projection.name).or_default().extend(indexes);
    }
    for view in &pipeline.views {
        let indexes = view.spec.indexes.iter().flat_map(|index| declared(&index.fields, index.unique, false));
        all.entry(&view.name).or_default().extend(indexes.chain(view.tally.iter().flat_map(of_tally)));
        for node in &view.nodes {
            let Some(parent) = node.parent.map(|parent| &view.nodes[parent]) else { continue };
            // The build stage finds a node's rows by the node's join columns. The walk finds parents by the parent's.
            let upward = (!node.passes_keys_to(parent)).then_some((parent, &node.parent_columns));
            for (holder, columns) in [(node, &node.columns)].into_iter().chain(upward) {
                if *columns != holder.key && !matches!(holder.table, Table::Totals(_)) {
                    let mut index = ascending(columns.iter().unique().map(|it| paths::path_in(holder.table, it)));
                    if std::ptr::eq(holder, node) && node.limits_by_index {
                        index.paths.extend(paths::order(node));
                    }
                    all.entry(pipeline.collection(holder.table)).or_default().insert(index);
                }
            }
        }
    }
    all.into_iter().map(|(collection, indexes)| (collection.to_owned(), indexes.into_iter().collect())).collect()
}

/// A problem for each projection or view that needs more indexes than MongoDB allows. The message itemises the count.
pub fn over_limit(pipeline: &Pipeline) -> Vec<(Place, String)> {
    let (wanted, spec) = (wanted(pipeline), Place::default().key("spec"));
    let projections = pipeline.projections().iter().map(|projection| (&projection.name, projection.indexes.len()));
    let views = pipeline.spec.views.iter().map(|view| (&view.name, view.indexes.len()));
    let projections = projections.enumerate().map(|(number, own)| (spec.key("projections").item(number), own));
    let views = views.enumerate().map(|(number, own)| (spec.key("views").item(number), own));
    let excess = |(place, (name, declared)): (Place, (&String, usize))| {
        let indexes = wanted.get(name).filter(|indexes| indexes.len() >= MAX_INDEXES)?;
        let (total, twins) = (indexes.len() + 1, indexes.iter().filter(|index| index.unique).count());
        let joins = indexes.len().saturating_sub(declared + twins);
        let sum =
            format!("{declared} in `indexes`, {twins} more as a unique one takes two, {joins} for joins and 1 on _id");
        Some((place, format!("{name} needs {total} indexes, and MongoDB allows {MAX_INDEXES}: {sum}; remove some")))
    };
    projections.chain(views).filter_map(excess).collect()
}
