//! The field path under which MongoDB finds a projection's column, in a query or an index.

use super::Node;

pub const STATE: &str = "__STATE__";
pub const META: &str = "_meta";

pub fn is_reserved(column: &str) -> bool {
    matches!(column, "_id" | META | STATE)
}

/// Whether a query would take the name for a path, an operator or one of our own fields. Such a column is also kept
/// in `_meta.columns`, under a name that can be indexed; a reserved one only there.
pub fn is_awkward(column: &str) -> bool {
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
    if is_awkward(column) { format!("{META}.columns.{}", escape(column)) } else { column.to_owned() }
}

/// A node's order within a group, as paths for a query or an index.
pub fn order(node: &Node) -> Vec<(String, bool)> {
    node.order().map(|(column, descends)| (path(column), descends)).collect()
}
