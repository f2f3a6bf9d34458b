//! Turns a changed row or view document into pending keys for the views that read its table. Does no I/O.

use bson::RawDocument;

use crate::base::value::{Key, Lookup, is_identical};
use crate::pipeline::{Node, Pipeline, Table};
use crate::store::formats::pending::{Pending, Times};
use crate::store::formats::table;

/// The nodes that read one table, as (view index, node index, node).
pub struct Readers<'a>(Vec<(usize, usize, &'a Node)>);

impl<'a> Readers<'a> {
    /// Takes only the views for which `is_wanted` holds.
    pub fn of(pipeline: &'a Pipeline, table: Table, is_wanted: impl Fn(usize) -> bool) -> Self {
        let views = pipeline.views.iter().enumerate().filter(|(index, _)| is_wanted(*index));
        let nodes = views
            .flat_map(|(index, view)| view.nodes.iter().enumerate().map(move |(place, node)| (index, place, node)));
        Self(nodes.filter(|(_, _, node)| node.table == table).collect())
    }

    /// For a tally: adds the key of a group whose totals have changed.
    pub fn note_group(&self, group: &Key, time: Times, pending: &mut Pending) {
        self.0.iter().for_each(|&(view, place, _)| pending.add(view, place, group.clone(), time));
    }

    /// Adds a stored document's old and new join keys, for each node that uses a column which has changed. The old key
    /// comes from the stored document, because a message's `before` is often null or holds dummy values.
    pub fn note(&self, before: Option<&RawDocument>, after: Option<&RawDocument>, time: Times, pending: &mut Pending) {
        for &(view, place, node) in &self.0 {
            let [before, after] = [before, after].map(|document| table::seen_by(node, document?));
            let is_same = match (&before, &after, &node.used) {
                (Some(before), Some(after), Some(used)) => {
                    let (before, after) = (Lookup::fields(before), Lookup::fields(after));
                    used.iter().all(|column| is_identical(before.get(column), after.get(column)))
                }
                _ => before == after,
            };
            let rows = [before, after].into_iter().flatten().filter(|_| !is_same);
            rows.flat_map(|row| node.keys(&row)).for_each(|key| pending.add(view, place, key, time));
        }
    }
}
