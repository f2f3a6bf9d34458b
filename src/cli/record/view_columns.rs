//! Traces the names that views omit, mask and join on back to the projections' columns. Where a name could mean
//! several columns, it gives all of them.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::pipeline::spec::{Embed, Spec, View};

/// Each is a projection and a column's name.
pub type Columns = BTreeSet<(String, String)>;

/// The columns that a view or an embed omits, or replaces with a field that is computed from them.
pub fn concealed(spec: &Spec) -> Columns {
    let mut found = Columns::new();
    for (view, level) in levels(spec) {
        let masks = level.computed.iter().filter(|(name, text)| reads(text, name)).map(|(name, _)| name);
        level.omit.iter().for_each(|name| trace(spec, view, &level, name, &mut found));
        masks.for_each(|name| trace_column(spec, level.table, name, &mut found));
    }
    found
}

/// For each pair in a join, the columns on its two sides.
pub fn joins(spec: &Spec) -> Vec<Columns> {
    let mut joins = Vec::new();
    for (view, level) in levels(spec) {
        for embed in children(view, &level) {
            for (own, parents) in embed.matches.iter().chain(&embed.match_any) {
                let mut sides = Columns::new();
                trace_column(spec, Level::of(embed).table, own, &mut sides);
                trace_column(spec, level.table, parents, &mut sides);
                joins.push(sides);
            }
        }
    }
    joins
}

/// Whether an expression has the name as a word.
fn reads(expression: &str, name: &str) -> bool {
    expression.split(|letter: char| !letter.is_alphanumeric() && letter != '_').contains(name)
}

/// A view's root, or one of its embeds.
struct Level<'a> {
    path: &'a str,
    table: &'a str,
    rename: &'a BTreeMap<String, String>,
    computed: &'a BTreeMap<String, String>,
    omit: &'a [String],
}

impl<'a> Level<'a> {
    fn root(View { from, rename, computed, omit, .. }: &'a View) -> Self {
        Self { path: "", table: from, rename, computed, omit }
    }

    fn of(Embed { path, one, many, rename, computed, omit, .. }: &'a Embed) -> Self {
        Self { path, table: one.as_deref().or(many.as_deref()).unwrap_or_default(), rename, computed, omit }
    }
}

fn levels(spec: &Spec) -> impl Iterator<Item = (&View, Level<'_>)> {
    spec.views.iter().flat_map(|view| {
        std::iter::once(Level::root(view)).chain(view.embed.iter().map(Level::of)).map(move |level| (view, level))
    })
}

fn children<'a>(view: &'a View, level: &Level<'_>) -> impl Iterator<Item = &'a Embed> {
    view.embed.iter().filter(|embed| embed.path.rsplit_once('.').map_or("", |(parent, _)| parent) == level.path)
}

/// Whether `path` is `name`, or leads into it. Gives the rest of the path.
fn below<'a>(path: &'a str, name: &str) -> Option<&'a str> {
    path.strip_prefix(name).and_then(|rest| if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') })
}

/// Adds the columns that a level can show under this name or path.
fn trace(spec: &Spec, view: &View, level: &Level<'_>, name: &str, found: &mut Columns) {
    let renamed = level.rename.iter().filter(|(_, shown)| below(name, shown).or(below(shown, name)).is_some());
    for column in renamed.map(|(column, _)| column.as_str()).chain([name]) {
        trace_column(spec, level.table, column, found);
    }
    for embed in children(view, level) {
        let own = embed.into.as_deref().or(embed.path.rsplit('.').next()).unwrap_or_default();
        if let Some(inner) = if embed.flatten { Some(name) } else { below(name, own).filter(|it| !it.is_empty()) } {
            trace(spec, view, &Level::of(embed), inner, found);
        }
    }
}

/// The pipeline is valid, so its views read each other in no circle.
fn trace_column(spec: &Spec, table: &str, name: &str, found: &mut Columns) {
    match spec.views.iter().find(|view| view.name == table) {
        Some(view) => trace(spec, view, &Level::root(view), name, found),
        None => drop(found.insert((table.to_owned(), name.to_owned()))),
    }
}
