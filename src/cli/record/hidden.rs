//! Decides which source columns a recording must not show: those that a projection does not store, those that a
//! view omits or masks, and those that are joined to either.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::Choice;
use super::joins::{self, sources, spread};
use super::view_columns::{self, Columns};
use crate::base::error::{BAD_REQUEST, CANNOT_HIDE, Result};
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
    /// What views omit or mask, and what is joined to a hidden column. The rows need not have these.
    implied: BTreeSet<String>,
    kept: BTreeSet<String>,
}

/// A column's name without what a slip commonly changes: case, and `_` between words.
fn loosely(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|letter| *letter != '_').flat_map(char::to_lowercase)
}

impl<'a> Hidden<'a> {
    /// One for each projection. `notes` gets the columns that cannot be hidden, and the joins that hiding breaks.
    pub fn of(pipeline: &'a Pipeline, choice: &Choice, notes: &mut Vec<String>) -> Result<Vec<Self>> {
        let spec = &pipeline.spec;
        let (hide, keep) = (parse(spec, "--hide", &choice.hide)?, parse(spec, "--keep", &choice.keep)?);
        let optional = parse(spec, "--allow-missing", &choice.allow_missing)?;
        let implied = if choice.raw { Columns::new() } else { everywhere(spec, &hide, &keep, notes)? };
        let one = |projection: &'a Projection| {
            let own = |all: &Columns| {
                BTreeSet::from_iter(all.iter().filter(|it| it.0 == projection.name).map(|(_, column)| column.clone()))
            };
            let (kept, mut implied) = (own(&keep), own(&implied));
            // The rows do not have a computed column. Its inputs are among `implied`.
            let (computed, hide): (BTreeSet<_>, _) =
                own(&hide).into_iter().partition(|name| projection.computed.contains_key(name));
            implied.extend(computed);
            let named = &(&projection.withheld().map(str::to_owned).collect() | &hide) - &kept;
            Self { projection, required: &named - &own(&optional), named, implied, kept }
        };
        Ok(spec.projections.iter().map(one).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.named.is_empty() && self.implied.is_empty() && self.projection.columns.is_none()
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
        (is_unlisted || self.named.iter().chain(&self.implied).any(is_meant)).then(|| column.to_owned())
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

fn listed<'a>(columns: impl IntoIterator<Item = &'a (String, String)>, separator: &str) -> String {
    columns.into_iter().map(|(projection, column)| format!("{projection}.{column}")).join(separator)
}

/// Follows what projections, views and `--hide` conceal through the joins. A join finds its rows, and keeps its secret,
/// only if both sides are real or both are made up.
fn everywhere(spec: &Spec, hide: &Columns, keep: &Columns, notes: &mut Vec<String>) -> Result<Columns> {
    let (mut keys, mut unstored) = (Columns::new(), Columns::new());
    for projection in &spec.projections {
        let own = |column: &str| (projection.name.clone(), column.to_owned());
        keys.extend(projection.key.iter().map(|column| own(column)));
        unstored.extend(projection.inputs().filter(|column| !projection.stores(column)).map(own));
    }
    let fixed = &keys | keep;
    if let Some(column) = hide.intersection(&fixed).next() {
        let column = listed([column], "");
        return Err(BAD_REQUEST.error(format_args!("--hide: {column} is a key column, or is in --keep")));
    }
    let joins = joins::all(spec);
    let secret = &(&unstored - &keys) | &sources(spec, hide);
    for column in &secret {
        let reached = spread(&[column.clone()].into(), joins.iter(), keep);
        if !reached.is_disjoint(&keys) {
            let (column, keys) = (listed([column], ""), &reached & &keys);
            return Err(CANNOT_HIDE.error(format_args!(
                "{column} is hidden, but is joined to a key, which keeps its real values: {}. If the values are not \
                 secret, add --keep {column}. To record the key as it is and lose the join, add --keep {}",
                listed(&keys, ", "),
                listed(&keys, " --keep ")
            )));
        }
    }
    let secret = spread(&secret, joins.iter(), keep);
    // A key shows all of a column that is joined to it as it is, but not of one that the join only computes from.
    let real = spread(&fixed, joins.iter().filter(|join| join.is_plain), &secret);
    let concealed = view_columns::concealed(spec);
    let inputs = sources(spec, &concealed);
    let shown = &(&inputs & &real) - keep;
    if !shown.is_empty() {
        let shown = listed(&shown, ", ");
        notes.push(format!("a view omits or masks {shown}, but keys and what joins them keep their real values"));
    }
    let hidden = &secret | &spread(&inputs, joins.iter(), &real);
    for columns in joins.iter().map(|join| &join.columns).unique() {
        let (made_up, real) = (columns & &hidden, columns - &hidden);
        if !made_up.is_empty() && !real.is_empty() {
            let (made_up, real) = (listed(&made_up, ", "), listed(&real, ", "));
            notes.push(format!("the join of {made_up} (made up) with {real} (real) will not match"));
        }
    }
    // A source column can have the name of a computed one.
    Ok(&hidden | &(&concealed - &real))
}
