//! Rejects a name that is known to lead to nothing, through any embeds and views. It would always read as null.

use super::origin::{self, Origin};
use super::tree::{self, head};
use super::{Node, Pipeline, Table, View, paths, suggestion};

impl Pipeline {
    /// Checks the names that one node of a tree reads. The views that the tree reads must have been planned.
    pub(super) fn check_read_fields(&self, tree: &[Node], index: usize) -> Result<(), String> {
        let (columns, paths) = (tree::named_columns(tree, index), tree::inner_paths(tree, index));
        let view = if let Table::View(read) = tree[index].table { Some(&self.views[read]) } else { None };
        view.map_or(Ok(()), |view| check_top_level(view, tree, index, &columns))?;
        for name in columns.into_iter().chain(paths.iter().map(String::as_str)) {
            let traced = self.trace(tree, origin::named(tree, index, name));
            let lacks: Option<Vec<_>> = traced.iter().map(|origin| self.not_stored(*origin)).collect();
            let Some(lacks) = lacks else { continue };
            let why = lacks.into_iter().next().or_else(|| view.map(|view| not_shown(view, name)));
            return Err(why.unwrap_or_else(|| format!("the embedded view shows no field for {name:?}")));
        }
        Ok(())
    }

    /// Why a projection's column is in no row, if its settings keep it out.
    fn not_stored(&self, origin: Origin<'_>) -> Option<String> {
        let Origin::Column(index, name) = origin else { return None };
        let projection = &self.projections()[index];
        let has = |name: &str| projection.stores(name) || projection.computed.contains_key(name);
        (!has(name) && !has(head(name)) && name != paths::STATE).then(|| {
            format!("the projection {:?} does not store {name:?}; see its `omit` and `columns`", projection.name)
        })
    }
}

/// A view's columns are the top-level fields of its documents, and a join needs one that an index can reach.
fn check_top_level(view: &View, tree: &[Node], index: usize, columns: &[&str]) -> Result<(), String> {
    let (node, shown) = (&tree[index], tree::shown_names(&view.written[0]));
    let joined = node.children.iter().flat_map(|&child| &tree[child].parent_columns).chain(&node.columns);
    let escaped = joined.map(String::as_str).filter(|name| *name != "_id").find(|name| paths::needs_escape(name));
    let is_path = |name: &&str| {
        name.contains('.') && (shown.contains(&head(name)) || head(name) == "_id") && !shown.contains(name)
    };
    let path = columns.iter().copied().filter(is_path).find(|name| !origin::is_only_picked(tree, index, name));
    escaped.or(path).map_or(Ok(()), |name| {
        let advice = format!("give {} a field with a plain name for it", view.name);
        Err(format!("a join, `fields` or `rename` cannot use {name:?} of the view {}; {advice}", view.name))
    })
}

fn not_shown(view: &View, name: &str) -> String {
    let advice = match () {
        () if view.omitted.iter().any(|omitted| omitted == name) => "it is in that view's `omit`".to_owned(),
        () if view.key == [name] => "its key is _id".to_owned(),
        () => suggestion(name, &tree::shown_names(&view.written[0])),
    };
    format!("the view {} shows no field {name:?}; {advice}", view.name)
}
