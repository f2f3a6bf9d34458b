//! Decides which source columns a recording must not show: those that a projection does not store, and those that a
//! view omits or masks.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::Choice;
use super::view_columns::{self, Columns};
use crate::base::error::{BAD_REQUEST, Result};
use crate::decode::edit::column_of;
use crate::pipeline::spec::{Format, Spec};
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
    /// One for each projection. `notes` gets the columns that a view conceals and that cannot be hidden.
    pub fn of(pipeline: &'a Pipeline, choice: &Choice, notes: &mut Vec<String>) -> Result<Vec<Self>> {
        let spec = &pipeline.spec;
        let (hide, keep) = (parse(spec, "--hide", &choice.hide)?, parse(spec, "--keep", &choice.keep)?);
        let optional = parse(spec, "--allow-missing", &choice.allow_missing)?;
        let keys = spec.projections.iter().flat_map(|it| it.key.iter().map(|key| (it.name.clone(), key.clone())));
        let real = &Columns::from_iter(keys) | &keep;
        if let Some((projection, column)) = hide.intersection(&real).next() {
            return Err(
                BAD_REQUEST.error(format_args!("--hide: {projection}.{column} is a key column, or is in --keep"))
            );
        }
        // A join finds its rows only if both sides are real, or both are made up.
        let (concealed, joins) = (view_columns::concealed(spec), view_columns::joins(spec));
        let real = with_joined(real, &joins);
        let shown = concealed.iter().filter(|it| real.contains(it) && !keep.contains(it) && !hide.contains(it));
        let shown = shown.map(|(projection, column)| format!("{projection}.{column}")).join(", ");
        if !shown.is_empty() && !choice.raw {
            notes.push(format!("a view omits or masks {shown}, but keys and what joins them keep their real values"));
        }
        let by_views = &with_joined(&concealed | &hide, &joins) - &real;
        let one = |projection: &'a Projection| {
            let own = |all: &Columns| {
                BTreeSet::from_iter(all.iter().filter(|it| it.0 == projection.name).map(|(_, column)| column.clone()))
            };
            let (kept, mut by_views) = (own(&keep), own(&by_views));
            let named = &(&projection.withheld().map(str::to_owned).collect() | &own(&hide)) - &kept;
            // A computed column is made of its inputs.
            let computed = by_views.iter().filter_map(|name| projection.computed.get(name));
            by_views.extend(computed.flat_map(|formula| formula.inputs()).map(str::to_owned).collect_vec());
            Self { projection, required: &named - &own(&optional), named, by_views, kept }
        };
        Ok(spec.projections.iter().map(one).collect())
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

fn parse(spec: &Spec, option: &str, given: &[String]) -> Result<Columns> {
    let mut columns = Columns::new();
    let names = spec.projections.iter().map(|projection| projection.name.as_str()).collect_vec();
    for text in given {
        let split = |name: &&str| Some((name.to_string(), text.strip_prefix(*name)?.strip_prefix('.')?));
        let Some((name, column)) = names.iter().filter_map(split).max().filter(|(_, it)| !it.is_empty()) else {
            let advice = suggestion(column_of(text), &names);
            return Err(BAD_REQUEST.error(format_args!("{option} {text}: give PROJECTION.COLUMN; {advice}")));
        };
        columns.insert((name, column.to_owned()));
    }
    Ok(columns)
}

/// Adds every column that is joined to one of `columns`, directly or through others.
fn with_joined(mut columns: Columns, joins: &[Columns]) -> Columns {
    while let Some(join) = joins.iter().find(|join| !join.is_disjoint(&columns) && !join.is_subset(&columns)) {
        columns.extend(join.iter().cloned());
    }
    columns
}
