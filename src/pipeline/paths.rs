//! Maps a projection's column to its field path in a MongoDB query or index. Most columns are their own path, but the
//! column `a.b` is found at `_meta.columns.a%2Eb`.

use super::{Node, Table};

pub const STATE: &str = "__STATE__";
pub const META: &str = "_meta";
/// Among a row's columns in memory, and in its stored document: the fingerprint of each computed column.
pub const COMPUTED: &str = "_meta.computed";

pub fn is_reserved(column: &str) -> bool {
    matches!(column, "_id" | META | STATE)
}

/// Whether a query would misread the name as a path, an operator or one of viewkeeper's fields. Such a column is also
/// stored in `_meta.columns` under an escaped name that can be indexed. A reserved column is stored only there.
pub fn needs_escape(column: &str) -> bool {
    is_reserved(column) || column.is_empty() || column.starts_with('$') || column.contains('.')
}

pub fn escape(column: &str) -> String {
    match column {
        "" => "%".to_owned(),
        _ => column.replace('%', "%25").replace('.', "%2E").replace('$', "%24"),
    }
}

/// Where a query or an index finds a column.
pub fn path(column: &str) -> String {
    if needs_escape(column) { format!("{META}.columns.{}", escape(column)) } else { column.to_owned() }
}

/// The sort order of the rows that one parent embeds, as (path, descending) pairs for a query or an index.
pub fn order(node: &Node) -> Vec<(String, bool)> {
    match node.is_ranked() {
        true => vec![(format!("{META}.ranks.{}", node.rank_name()), false)],
        false => node.order().map(|term| (path(&term.name), term.descends)).collect(),
    }
}

/// Like `path`, for any table. A view's column is a top-level field of its documents.
pub fn path_in(table: Table, column: &str) -> String {
    if matches!(table, Table::Projection(_)) { path(column) } else { column.to_owned() }
}

/// In a tally's collection: a total's group key, and the `_id`s of the totals that a member counts in.
pub const GROUP: &str = "group";
pub const TOTALS: &str = "totals";

/// In a tally's collection: a member's rank for the `min` or `max` at this place.
pub fn extreme(place: usize) -> String {
    format!("rank{place}")
}
