//! Traces the names that views omit, mask and join on back to the projections' columns. Where a name could mean
//! several columns, it gives all of them.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::pipeline::expression::{Expression, Input};
use crate::pipeline::spec::{Embed, Group, Spec, View};
use crate::pipeline::{Aggregate, Formula};

/// Each is a projection and a column's name.
pub type Columns = BTreeSet<(String, String)>;

/// The projections' columns, computed ones included, that a name in a view stands for.
#[derive(Default)]
pub struct Traced {
    pub columns: Columns,
    /// Whether a view computes the value from the columns, rather than copies it.
    pub is_computed: bool,
}

/// The columns that a view or an embed omits, or replaces with a field that is computed from them.
pub fn concealed(spec: &Spec) -> Columns {
    let mut found = Traced::default();
    for (view, level) in levels(spec) {
        let masks = level.computed.iter().filter(|(name, text)| words(text).contains(name.as_str()));
        level.omit.iter().for_each(|name| trace(spec, view, &level, name, &mut found));
        masks.for_each(|(name, _)| trace_column(spec, level.table, name, &mut found));
    }
    found.columns
}

/// The two sides of each pair in a `match`, and of each condition such as `mail == parent.email`.
pub fn joins(spec: &Spec) -> Vec<[Traced; 2]> {
    let mut joins = Vec::new();
    for (view, level) in levels(spec) {
        for embed in children(view, &level) {
            let inner = Level::of(embed);
            for (own, parents) in embed.matches.iter().chain(&embed.match_any) {
                let mut sides = <[Traced; 2]>::default();
                trace_column(spec, inner.table, own, &mut sides[0]);
                trace_column(spec, level.table, parents, &mut sides[1]);
                joins.push(sides);
            }
            for text in embed.filter.iter().chain(&embed.having) {
                let inputs = Expression::compile(text, true).map(|it| it.inputs).unwrap_or_default();
                let equates = |term: &&str| term.contains("==") || term.contains("!=") || words(term).contains("in");
                for term in text.split(['&', '|']).filter(equates).filter(|term| words(term).contains("parent")) {
                    let mut sides = [(); 2].map(|()| Traced { is_computed: true, ..Traced::default() });
                    for input in inputs.iter().filter(|input| words(term).contains(Formula::column(input))) {
                        match input {
                            Input::Parent(name) => trace_column(spec, level.table, name, &mut sides[1]),
                            Input::Name(name) | Input::Column(name) => trace(spec, view, &inner, name, &mut sides[0]),
                        }
                    }
                    joins.push(sides);
                }
            }
        }
    }
    joins
}

/// The names and numbers in an expression.
pub fn words(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|word| !word.is_empty())
}

/// A view's root, or one of its embeds.
struct Level<'a> {
    path: &'a str,
    table: &'a str,
    rename: &'a BTreeMap<String, String>,
    computed: &'a BTreeMap<String, String>,
    omit: &'a [String],
    group: Option<&'a Group>,
}

impl<'a> Level<'a> {
    fn root(View { from, rename, computed, omit, group, .. }: &'a View) -> Self {
        Self { path: "", table: from, rename, computed, omit, group: group.as_ref() }
    }

    fn of(Embed { path, one, many, rename, computed, omit, group, .. }: &'a Embed) -> Self {
        let table = one.as_deref().or(many.as_deref()).unwrap_or_default();
        Self { path, table, rename, computed, omit, group: group.as_ref() }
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

fn overlaps(a: &str, b: &str) -> bool {
    below(a, b).or(below(b, a)).is_some()
}

/// The field whose values the aggregate of this name takes, as `max(email)` does. A count or a sum shows none of them.
fn picked(aggregates: &BTreeMap<String, String>, name: &str) -> Option<String> {
    match aggregates.get(name)?.parse() {
        Ok(Aggregate::Min(field) | Aggregate::Max(field)) => Some(field),
        _ => None,
    }
}

/// Adds the columns that a level can show under this name or path, or computes it from.
fn trace(spec: &Spec, view: &View, level: &Level<'_>, name: &str, found: &mut Traced) {
    let mut fields = vec![name.to_owned()];
    if let Some(group) = level.group {
        fields.extend(picked(&group.aggregates, name));
        fields.extend(group.by.iter().filter(|_| name == "_id").cloned());
    }
    for name in fields.iter().filter(|name| level.group.is_none() || *name != "_id") {
        trace_copied(spec, view, level, name, found);
        let texts = level.computed.iter().filter(|(field, _)| overlaps(name, field));
        for expression in texts.filter_map(|(_, text)| Expression::compile(text, !level.path.is_empty()).ok()) {
            found.is_computed = true;
            trace_inputs(spec, view, level, &expression, found);
        }
    }
}

fn trace_inputs(spec: &Spec, view: &View, level: &Level<'_>, expression: &Expression, found: &mut Traced) {
    for input in &expression.inputs {
        match input {
            Input::Column(name) => trace_column(spec, level.table, name, found),
            Input::Parent(name) => {
                let above = level.path.rsplit_once('.').map_or("", |(parent, _)| parent);
                let parent = view.embed.iter().find(|embed| embed.path == above);
                trace_column(spec, parent.map_or(&view.from, |embed| Level::of(embed).table), name, found);
            }
            Input::Name(name) => {
                trace_copied(spec, view, level, name, found);
                // The name may be an embed's, as in `shop.name`.
                for embed in children(view, level).filter(|embed| embed.path.rsplit('.').next() == Some(name)) {
                    let selected = expression.fields.iter().filter(|(of, _)| of == input).map(|(_, field)| field);
                    selected.chain(&embed.value).for_each(|field| trace(spec, view, &Level::of(embed), field, found));
                }
            }
        }
    }
}

/// Like `trace`, without the level's own computed fields and groups.
fn trace_copied(spec: &Spec, view: &View, level: &Level<'_>, name: &str, found: &mut Traced) {
    let renamed = level.rename.iter().filter(|(_, shown)| overlaps(name, shown));
    for column in renamed.map(|(column, _)| column.as_str()).chain([name]) {
        trace_column(spec, level.table, column, found);
    }
    for embed in children(view, level) {
        let own = embed.into.as_deref().or(embed.path.rsplit('.').next()).unwrap_or_default();
        let inner = match below(name, own) {
            _ if embed.flatten => Some(name).filter(|name| *name != "_id"),
            Some("") => embed.value.as_deref(),
            rest => rest,
        };
        for inner in inner.into_iter().chain(picked(&embed.aggregates, name).as_deref()) {
            trace(spec, view, &Level::of(embed), inner, found);
        }
    }
}

/// The pipeline is valid, so its views read each other in no circle.
fn trace_column(spec: &Spec, table: &str, name: &str, found: &mut Traced) {
    if let Some(view) = spec.views.iter().find(|view| view.name == table) {
        return trace(spec, view, &Level::root(view), name, found);
    }
    let projection = spec.projections.iter().find(|projection| projection.name == table && name == "_id");
    let columns = projection.map_or_else(|| vec![name.to_owned()], |projection| projection.key.clone());
    found.columns.extend(columns.into_iter().map(|column| (table.to_owned(), column)));
}
