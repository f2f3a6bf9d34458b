//! Decides which source columns a recording must not show: those that a projection does not store, and those that a
//! view omits or masks. Where a name could mean several columns, all of them are hidden.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::Choice;
use crate::base::error::{BAD_REQUEST, Result};
use crate::decode::edit::column_of;
use crate::pipeline::spec::{Embed, Format, Spec, View};
use crate::pipeline::{Pipeline, Projection, suggestion};

/// The hidden columns of one projection.
pub struct Hidden<'a> {
    pub projection: &'a Projection,
    /// The columns that the projection's `omit`, its masks or `--hide` name.
    named: BTreeSet<String>,
    /// Those of `named` that the rows must have. If they do not, the column may be there under another name.
    pub required: BTreeSet<String>,
    /// What views omit or mask. These may be computed fields too.
    by_views: BTreeSet<String>,
    kept: BTreeSet<String>,
}

/// A column's name without what a slip commonly changes: case, and `_` between words.
fn loosely(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|letter| *letter != '_').flat_map(char::to_lowercase)
}

impl<'a> Hidden<'a> {
    /// One for each projection.
    pub fn of(pipeline: &'a Pipeline, choice: &Choice) -> Result<Vec<Self>> {
        let spec = &pipeline.spec;
        let (mut concealed, mut joined) = (Columns::new(), Columns::new());
        for view in &spec.views {
            for level in levels(view) {
                let masks = level.computed.iter().filter(|(name, text)| reads(text, name)).map(|(name, _)| name);
                level.omit.iter().for_each(|name| trace(spec, view, &level, name, &mut concealed));
                masks.for_each(|name| trace_column(spec, level.table, name, &mut concealed));
                for embed in children(view, &level) {
                    for (own, parents) in embed.matches.iter().chain(&embed.match_any) {
                        trace_column(spec, Level::of(embed).table, own, &mut joined);
                        trace_column(spec, level.table, parents, &mut joined);
                    }
                }
            }
        }
        let (hide, keep) = (parse(spec, "--hide", &choice.hide)?, parse(spec, "--keep", &choice.keep)?);
        let optional = parse(spec, "--allow-missing", &choice.allow_missing)?;
        let one = |projection: &'a Projection| {
            let own = |all: &Columns| all.get(&projection.name).cloned().unwrap_or_default();
            let (requested, kept) = (own(&hide), own(&keep));
            if let Some(column) = requested.iter().find(|it| projection.key.contains(it) || kept.contains(*it)) {
                let why = if kept.contains(column) { "is in --keep too" } else { "is a key column" };
                return Err(BAD_REQUEST.error(format_args!("--hide: {}.{column} {why}", projection.name)));
            }
            let mut named = BTreeSet::from_iter(projection.withheld().map(str::to_owned));
            named.extend(requested.iter().cloned());
            named.retain(|column| !kept.contains(column));
            // A view omits a join column to be tidy. With other values in it, the join would find nothing.
            let mut by_views = &own(&concealed) - &own(&joined);
            // What is computed from a column can show it.
            let computed = by_views.iter().filter_map(|name| projection.computed.get(name));
            by_views.extend(computed.flat_map(|formula| formula.inputs()).map(str::to_owned).collect_vec());
            by_views.retain(|column| !projection.key.contains(column) && !kept.contains(column));
            Ok(Self { projection, required: &named - &own(&optional), named, by_views, kept })
        };
        spec.projections.iter().map(one).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.named.is_empty() && self.by_views.is_empty() && self.projection.columns.is_none()
    }

    /// The hidden column that a member of a row holds, if any. The member may have a former name, or be a path.
    pub fn column(&self, member: &str) -> Option<String> {
        let projection = self.projection;
        let names = [member, column_of(member)].map(|name| projection.current_name(name));
        if names.iter().any(|name| self.kept.contains(*name)) || projection.key.iter().any(|key| key == names[0]) {
            return None;
        }
        // ExtractNewRecordState adds fields such as `__op`, and on request `__before_email` and `__source_query`.
        if let Some(added) = member.strip_prefix("__").filter(|_| projection.format == Format::DebeziumFlat) {
            if let Some(column) = added.strip_prefix("before_").or(added.strip_prefix("after_")) {
                return self.column(column);
            }
            let quotes_rows = ["before", "after", "query", "redo_sql"].iter().any(|end| added.ends_with(end));
            return (quotes_rows || self.named.contains(member)).then(|| member.to_owned());
        }
        let is_meant = |hidden: &String| {
            [hidden, column_of(hidden)].iter().any(|it| names.iter().any(|name| loosely(it).eq(loosely(name))))
        };
        let is_listed = |listed: &Vec<String>| listed.iter().any(|column| names.contains(&column.as_str()));
        let is_time = projection.event_time.iter().flat_map(|time| &time.column).any(|column| column == names[0]);
        let is_unlisted = projection.columns.as_ref().is_some_and(|listed| !is_listed(listed)) && !is_time;
        let column = if self.named.contains(names[0]) { names[0] } else { names[1] };
        (is_unlisted || self.named.iter().chain(&self.by_views).any(is_meant)).then(|| column.to_owned())
    }
}

/// Column names, by projection.
type Columns = BTreeMap<String, BTreeSet<String>>;

fn parse(spec: &Spec, option: &str, given: &[String]) -> Result<Columns> {
    let mut columns = Columns::new();
    let names = spec.projections.iter().map(|projection| projection.name.as_str()).collect_vec();
    for text in given {
        let split = |name: &&str| Some((name.to_string(), text.strip_prefix(*name)?.strip_prefix('.')?));
        let Some((name, column)) = names.iter().filter_map(split).max().filter(|(_, it)| !it.is_empty()) else {
            let advice = suggestion(column_of(text), &names);
            return Err(BAD_REQUEST.error(format_args!("{option} {text}: give PROJECTION.COLUMN; {advice}")));
        };
        columns.entry(name).or_default().insert(column.to_owned());
    }
    Ok(columns)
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

fn levels(view: &View) -> impl Iterator<Item = Level<'_>> {
    std::iter::once(Level::root(view)).chain(view.embed.iter().map(Level::of))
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
        None => drop(found.entry(table.to_owned()).or_default().insert(name.to_owned())),
    }
}
