//! Builds a view's tree of joins as the user wrote it, and works out which names mean columns and which mean fields.

use itertools::Itertools;

use super::{Clause, Names, Node, Placement, TIMESTAMPS, Table, origin, spec, suggestion};
use crate::pipeline::expression::Input;

/// The part of a dotted name that is a top-level field.
pub fn head(name: &str) -> &str {
    name.split('.').next().unwrap_or_default()
}

/// The root first, and every parent before its children. `reading` starts a node for the table of that name.
pub fn build(view: &spec::View, reading: impl Fn(&str) -> Option<Node>) -> Result<Vec<Node>, String> {
    let unknown = |what: &str| format!("nothing is named {what:?}");
    let reading = |name: &str| reading(name).ok_or_else(|| unknown(name));
    let mut nodes = vec![Node::root(view, reading(&view.from)?)?];
    for embed in view.embed.iter().sorted_by_key(|embed| embed.path.matches('.').count()) {
        let above = embed.path.rsplit_once('.').map_or("", |(above, _)| above);
        let parent = nodes.iter().position(|node| node.path == above).ok_or_else(|| unknown(above))?;
        let mut node = Node::embed(embed, parent, reading(embed.table())?)?;
        let index = nodes.len();
        reveal(&mut nodes[parent], &mut node);
        nodes[parent].children.push(index);
        nodes.push(node);
    }

    nodes[0]
        .taken
        .extend(TIMESTAMPS.into_iter().filter(|_| view.timestamps && view.group.is_none()).map(str::to_owned));
    for index in (0..nodes.len()).rev() {
        let taken = taken(&nodes, index);
        nodes[index].taken.extend(taken);
        resolve_sort(&mut nodes, index);
        // Reject an expression that reads a field which this embed does not show: it would always be null.
        if let Some(name) = read_by_parent(&nodes, index).find(|name| origin::shown(&nodes, index, name).is_empty()) {
            return Err(not_shown(&nodes[index], name));
        }
        nodes[index].picked().into_iter().try_for_each(|name| check_path(&nodes, index, name, true))?;
        nodes[index].omit.iter().try_for_each(|name| check_path(&nodes, index, name, false))?;
        // An embed that shows no columns reads only those that the view names, and ignores changes to the others.
        let node = &nodes[index];
        let is_read_whole = node.parent.is_none_or(|parent| nodes[parent].computes_from(node.name()));
        let shows_none =
            node.value.is_some() || node.group.is_some() || node.placement == Placement::Hidden && !is_read_whole;
        if node.fields.is_some() || shows_none {
            let named = named_columns(&nodes, index);
            let outer = node.picked().into_iter().map(|name| head(name)).filter(|name| !node.taken.contains(*name));
            nodes[index].used = Some(named.into_iter().chain(outer).sorted().dedup().map_into().collect());
        }
    }
    Ok(nodes)
}

/// Rejects a path that leads into an embed and to nothing there. `is_one_value` if it may not go through an array.
fn check_path(nodes: &[Node], index: usize, name: &str, is_one_value: bool) -> Result<(), String> {
    for &child in &nodes[index].children {
        let (embed, path) = (&nodes[child], &nodes[child].path);
        let own = if let Placement::Field(own) = &embed.placement { own } else { embed.name() };
        let rest = name.strip_prefix(own).and_then(|rest| rest.strip_prefix('.'));
        let is_flattened = embed.placement == Placement::Flattened;
        match rest {
            None if is_flattened => check_path(nodes, child, name, is_one_value)?,
            None => {}
            // Another field has the name that this embed would have had.
            Some(_) if !matches!(embed.placement, Placement::Field(_)) && nodes[index].taken.contains(own) => {}
            Some(rest) if is_flattened => {
                return Err(format!("the embed {path} is flattened, so write {rest:?}, not {name:?}"));
            }
            Some(_) if embed.many && is_one_value => {
                let advice = "give that embed `aggregates`, and use those";
                return Err(format!("{name:?} goes through the array {path}, so it is not one value; {advice}"));
            }
            Some(_) if embed.value.is_some() => {}
            Some(rest) if origin::shown(nodes, child, rest).is_empty() => return Err(not_shown(embed, rest)),
            Some(rest) => check_path(nodes, child, rest, is_one_value)?,
        }
    }
    Ok(())
}

fn not_shown(embed: &Node, name: &str) -> String {
    format!("the embed {} shows no field {name:?}; {}", embed.path, suggestion(name, &shown_names(embed)))
}

/// If a path such as `actor.name` is picked from a hidden `one`, makes that embed a field that is omitted in the end.
fn reveal(parent: &mut Node, node: &mut Node) {
    let mut names = parent.picked().into_iter().chain(parent.sort.iter().map(|term| &term.name));
    let is_picked = names.any(|name| name.split_once('.').is_some_and(|(outer, _)| outer == node.name()));
    if is_picked && !node.many && node.placement == Placement::Hidden {
        parent.omit.push(node.name().to_owned());
        node.placement = Placement::Field(node.name().to_owned());
    }
}

/// Computes `Node::taken` for a node. The node's flattened children must have been computed already.
fn taken(nodes: &[Node], index: usize) -> Vec<String> {
    let node = &nodes[index];
    let mut names: Vec<_> = node.rename.values().collect();
    names.extend(node.computed.iter().map(|(name, _)| name).chain(node.constants.iter().map(|(name, _)| name)));
    for child in node.children.iter().map(|&child| &nodes[child]) {
        names.extend(child.aggregates.iter().map(|(name, _)| name));
        match &child.placement {
            Placement::Field(name) => names.push(name),
            Placement::Flattened => names.extend(&child.taken),
            Placement::Hidden => {}
        }
    }
    let listed = node.fields.iter().flatten().filter(|column| !node.rename.contains_key(*column)).cloned();
    names.into_iter().map(|name| head(name).to_owned()).chain(listed).collect()
}

/// Decides what each term of `sort` names. A name that the node also uses for a column means that column.
fn resolve_sort(nodes: &mut [Node], index: usize) {
    let node = &nodes[index];
    let is_column = |name: &String| {
        let own = node.computed.iter().filter(|(field, _)| head(field) == name).flat_map(|(_, it)| &it.inputs);
        let read =
            own.filter_map(|input| if let Input::Name(it) | Input::Column(it) = input { Some(it) } else { None });
        node.fields.iter().flatten().chain(node.rename.keys()).chain(&node.columns).chain(read).contains(name)
    };
    let mut sort = node.sort.clone();
    for term in sort.iter_mut().filter(|term| term.names == Names::Column && !is_column(&term.name)) {
        let renamed = node.rename.iter().find(|(_, shown)| **shown == term.name);
        let may_be_field = term.name.contains('.') || has_unlisted_flattened_columns(nodes, index);
        match renamed {
            Some((column, _)) => term.name.clone_from(column),
            None if node.taken.contains(head(&term.name)) => term.names = Names::Field,
            None if may_be_field => term.names = Names::ColumnOrField,
            None => {}
        }
    }
    let node = &mut nodes[index];
    node.sort = sort;
    let is_sorted = node.sort.iter().any(|term| term.names != Names::Key);
    // Only a projection has a catalogue, which tells whether such a term is a column.
    let is_unsure =
        matches!(node.table, Table::View(_)) && node.sort.iter().any(|term| term.names == Names::ColumnOrField);
    node.limits_by_index = node.limit.is_some()
        && (node.many || is_sorted)
        && node.columns != node.key
        && !(node.is_filtered_by_parent() || node.selects_elements() || is_unsure);
}

/// The names that a node's objects are known to have, for a suggestion.
pub fn shown_names(node: &Node) -> Vec<&str> {
    match &node.group {
        Some(group) => group.names().map(|name| head(name)).collect(),
        None => node.taken.iter().map(String::as_str).collect(),
    }
}

/// The columns of a node's rows that the view names, each once. Some of them may be `Node::picked` from elsewhere.
pub fn named_columns(nodes: &[Node], index: usize) -> Vec<&str> {
    let node = &nodes[index];
    let children = || node.children.iter().map(|&child| &nodes[child]);
    let mut named = node.fields.iter().flatten().chain(node.rename.keys()).chain(&node.columns).collect_vec();
    named.extend(node.sort.iter().filter(|term| term.names == Names::Column).map(|term| &term.name));
    named.extend(&node.key);
    named.extend(children().flat_map(|child| &child.parent_columns));
    named.extend(node.picked().into_iter().filter(|name| !node.taken.contains(head(name))));
    for (expression, clause) in node.expressions() {
        named.extend(expression.inputs.iter().filter_map(|input| match input {
            Input::Name(name) if is_made(nodes, index, clause, name) => None,
            Input::Name(name) | Input::Column(name) => Some(name),
            Input::Parent(_) => None,
        }));
    }
    let from_below = children().flat_map(Node::inputs);
    named.extend(from_below.filter_map(|input| if let Input::Parent(name) = input { Some(name) } else { None }));
    let own = |name| origin::shown(nodes, index, name).first()?.column_of(index);
    let read_by_parent = read_by_parent(nodes, index).filter_map(own);
    named.into_iter().map(String::as_str).chain(read_by_parent).sorted().dedup().collect()
}

/// The paths that a node reads below its embeds, or inside the fields of a view, such as `customer.name`.
pub fn inner_paths(nodes: &[Node], index: usize) -> Vec<String> {
    let node = &nodes[index];
    let mut paths = Vec::from_iter(node.picked().into_iter().filter(|name| node.taken.contains(head(name))).cloned());
    for (expression, clause) in node.expressions().filter(|_| matches!(node.table, Table::View(_))) {
        paths.extend(expression.fields.iter().filter_map(|(of, field)| match of {
            Input::Name(name) if !is_made(nodes, index, clause, name) => Some(format!("{name}.{field}")),
            _ => None,
        }));
    }
    paths
}

/// The fields of a node's objects that its parent's expressions read.
fn read_by_parent(nodes: &[Node], index: usize) -> impl Iterator<Item = &str> {
    let (node, parent) = (&nodes[index], nodes[index].parent.filter(|_| nodes[index].value.is_none()));
    let expressions = parent.into_iter().flat_map(|parent| nodes[parent].expressions());
    let fields = expressions.filter(|(_, clause)| *clause > Clause::Where).flat_map(|(it, _)| &it.fields);
    fields.filter(|(of, _)| matches!(of, Input::Name(name) if name == node.name())).map(|(_, name)| name.as_str())
}

/// Whether a flattened embed without `fields` adds columns to a node's objects, so that their names are unknown.
fn has_unlisted_flattened_columns(nodes: &[Node], index: usize) -> bool {
    let mut flattened = nodes[index].children.iter().filter(|&&child| nodes[child].placement == Placement::Flattened);
    flattened.any(|&child| nodes[child].fields.is_none() || has_unlisted_flattened_columns(nodes, child))
}

/// Whether a name in one of a node's expressions means an embed, an aggregate or a computed field, and not a column.
pub fn is_made(nodes: &[Node], index: usize, clause: Clause, name: &str) -> bool {
    let node = &nodes[index];
    let gives = |child: &Node| child.name() == name || child.aggregates.iter().any(|(own, _)| own == name);
    clause >= Clause::Computed && node.children.iter().any(|&child| gives(&nodes[child]))
        || clause == Clause::Having && node.computed.iter().any(|(own, _)| own == name)
}

/// The dotted paths to remove from a node's finished objects: its own `omit`, and those of the embeds in it.
pub fn omitted(nodes: &[Node], index: usize) -> Vec<String> {
    let (node, mut paths) = (&nodes[index], Vec::new());
    for &below in &node.children {
        match &nodes[below].placement {
            Placement::Field(name) => paths.extend(omitted(nodes, below).iter().map(|path| format!("{name}.{path}"))),
            Placement::Flattened => paths.extend(omitted(nodes, below)),
            Placement::Hidden => {}
        }
    }
    // A group shows nothing of its rows but its keys.
    paths.retain(|path| node.group.iter().all(|group| group.by.iter().any(|key| head(key) == head(path))));
    // A flattened embed's unlisted column is left out earlier, as the parent may have a column of the same name.
    let is_own =
        |name: &&String| node.placement != Placement::Flattened || node.taken.contains(*name) || name.contains('.');
    paths.extend(node.omit.iter().filter(is_own).cloned());
    let Some(value) = &node.value else { return paths };
    paths.iter().filter_map(|path| Some(path.strip_prefix(value)?.strip_prefix('.')?.to_owned())).collect()
}
