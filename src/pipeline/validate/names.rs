//! Checks the field names in a view's documents: a MongoDB query must be able to reach each name that the view defines,
//! and no two fields may share a name.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::columns::Columns;
use crate::pipeline::paths::STATE;
use crate::pipeline::problem::{Place, Problems, suggestion};
use crate::pipeline::spec::{Constant, Embed, Group, View};
use crate::pipeline::tree::head;
use crate::pipeline::{Aggregate, Clause, TIMESTAMPS};

pub const RESERVED_AT_ROOT: [&str; 2] = ["_id", "_meta"];
const MAX_NAME_DEPTH: usize = 8;

/// The root or an embed as the spec has it, before it is planned into a `Node`.
pub struct Level<'a> {
    /// Empty for the root.
    pub path: &'a str,
    pub embed: Option<&'a Embed>,
    pub place: Place,
    pub columns: Columns<'a>,
    fields: Option<&'a [String]>,
    rename: &'a BTreeMap<String, String>,
    pub filter: Option<&'a str>,
    pub having: Option<&'a str>,
    group: Option<&'a Group>,
    omit: &'a [String],
    pub computed: &'a BTreeMap<String, String>,
    pub constants: &'a BTreeMap<String, Constant>,
    timestamps: bool,
}

/// A field that the view names.
struct Name<'a> {
    /// The name split at its dots. A nested field has several parts.
    parts: Vec<&'a str>,
    place: Place,
    /// Whether the field is a column under its own name, which may be any text.
    is_column: bool,
    /// The embed that the field contains, if any.
    holds: Option<&'a Level<'a>>,
}

impl<'a> Name<'a> {
    /// A name that the view gives, in which dots nest.
    fn given(name: &'a str, place: Place) -> Self {
        Self { parts: name.split('.').collect(), place, is_column: false, holds: None }
    }
}

pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('.').unwrap_or(("", path))
}

/// Whether MongoDB's queries can reach a field of this name.
pub fn is_plain(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('$') && !name.contains(['.', '\0'])
}

impl<'a> Level<'a> {
    pub fn root(view: &'a View, place: Place, columns: Columns<'a>) -> Self {
        let View { fields, rename, filter, having, group, omit, computed, constants, .. } = view;
        let (fields, filter, having, group) = (fields.as_deref(), filter.as_deref(), having.as_deref(), group.as_ref());
        let (path, embed, timestamps) = ("", None, view.timestamps);
        Self {
            path,
            embed,
            place,
            columns,
            fields,
            rename,
            filter,
            having,
            group,
            omit,
            computed,
            constants,
            timestamps,
        }
    }

    pub fn embed(own: &'a Embed, place: Place, columns: Columns<'a>) -> Self {
        let Embed { path, fields, rename, filter, having, group, omit, computed, constants, .. } = own;
        let (fields, filter, having, group) = (fields.as_deref(), filter.as_deref(), having.as_deref(), group.as_ref());
        let (embed, timestamps) = (Some(own), false);
        Self {
            path,
            embed,
            place,
            columns,
            fields,
            rename,
            filter,
            having,
            group,
            omit,
            computed,
            constants,
            timestamps,
        }
    }

    pub fn children<'l>(&self, levels: &'l [Level<'a>]) -> impl Iterator<Item = &'l Level<'a>> {
        levels[1..].iter().filter(|level| split(level.path).0 == self.path && level.path.len() > self.path.len())
    }

    pub fn check_column(&self, name: &str, place: &Place, problems: &mut Problems) {
        if name != STATE || !self.embed.is_some_and(|embed| embed.include_deleted) {
            self.columns.one(name, place, problems);
        }
    }

    /// Where the view defines a field with this name. `None` if it does not, or if the name is also a known column.
    pub fn given(&'a self, name: &str, levels: &'a [Level<'a>]) -> Option<Place> {
        let matched =
            self.embed.is_some_and(|embed| embed.matches.contains_key(name) || embed.match_any.contains_key(name));
        let mut listed = self.fields.into_iter().chain(self.columns.all()).flatten().chain(self.rename.keys());
        if matched || listed.any(|column| column == name) {
            return None;
        }
        self.names(levels).into_iter().find(|given| given.parts[0] == name).map(|given| given.place)
    }

    /// Whether a name in an expression may be meant as one of the group's aggregates. In `having` it always may, as in
    /// SQL. Elsewhere it is not if it is also a column that is aggregated or known.
    pub fn is_group_total(&self, name: &str, clause: Clause) -> bool {
        let Some(group) = self.group.filter(|group| group.aggregates.contains_key(name)) else { return false };
        let aggregated = group.aggregates.values().filter_map(|text| text.parse::<Aggregate>().ok()?.field().cloned());
        clause == Clause::Having
            || !aggregated.chain(self.fields.into_iter().chain(self.columns.all()).flatten().cloned()).contains(name)
    }

    /// Checks a `FIELD` of this level's elements, before any grouping.
    fn check_field(&'a self, field: &str, levels: &'a [Level<'a>], place: &Place, problems: &mut Problems) {
        let is_named =
            self.names(levels).iter().any(|name| name.parts.iter().zip(field.split('.')).all(|(a, b)| *a == b));
        let is_below = |child: &Level<'_>| {
            child.is_flattened() || field.split_once('.').is_some_and(|(outer, _)| outer == split(child.path).1)
        };
        let is_path =
            field.contains('.') && self.columns.all().is_some_and(|all| all.iter().any(|it| it == head(field)));
        if field.contains('\0') || !is_named && !is_path && !self.children(levels).any(is_below) {
            self.check_column(field, place, problems);
        }
    }

    /// Checks a `FIELD` of what this level shows, which are its groups if it has any.
    pub fn check_shown(&'a self, field: &str, levels: &'a [Level<'a>], place: &Place, problems: &mut Problems) {
        let Some(group) = self.group else { return self.check_field(field, levels, place, problems) };
        let names = group.by.iter().chain(group.aggregates.keys()).map(String::as_str).collect_vec();
        if !names.contains(&field) {
            let advice = suggestion(field, &names);
            problems
                .add(place, format_args!("a group shows only its keys and its aggregates, not {field:?}; {advice}"));
        }
    }

    /// The fields of this level's groups, if it has any.
    fn group_names(&'a self) -> Option<Vec<Name<'a>>> {
        let (group, place) = (self.group?, self.place.key("group"));
        let keys = group.by.iter().enumerate().map(|(number, name)| Name::given(name, place.key("by").item(number)));
        let totals = group.aggregates.keys().map(|name| Name::given(name, place.key("aggregates").key(name)));
        Some(self.timestamp_names().chain(keys).chain(totals).collect())
    }

    fn timestamp_names(&self) -> impl Iterator<Item = Name<'a>> {
        TIMESTAMPS.into_iter().filter(|_| self.timestamps).map(|name| Name::given(name, self.place.key("timestamps")))
    }

    fn is_flattened(&self) -> bool {
        self.embed.is_some_and(|embed| embed.flatten)
    }

    /// The fields that the view names at this level, including those of flattened embeds.
    fn names(&'a self, levels: &'a [Level<'a>]) -> Vec<Name<'a>> {
        let given = Name::given;
        let under = |key: &str, name: &str| self.place.key(key).key(name);
        let mut names = self.timestamp_names().filter(|_| self.group.is_none()).collect_vec();
        let listed = self.fields.unwrap_or_default();
        for (index, column) in listed.iter().enumerate() {
            if !self.rename.contains_key(column) && !listed[..index].contains(column) {
                let place = self.place.key("fields").item(index);
                names.push(Name { parts: vec![column], place, is_column: true, holds: None });
            }
        }
        names.extend(self.rename.iter().map(|(column, name)| given(name, under("rename", column))));
        names.extend(self.computed.keys().map(|name| given(name, under("computed", name))));
        names.extend(self.constants.keys().map(|name| given(name, under("constants", name))));
        // `check_embed` already reports a second embed with the same path.
        let children = self.children(levels).unique_by(|child| child.path);
        for (child, embed) in children.filter_map(|child| Some((child, child.embed?))) {
            match &embed.into {
                _ if embed.hidden => {}
                _ if embed.flatten => names.extend(child.names(levels)),
                Some(into) => names.push(Name { holds: Some(child), ..given(into, child.place.key("into")) }),
                // `check_embed` already reports an invalid or reserved path.
                None if !is_plain(split(child.path).1) || RESERVED_AT_ROOT.contains(&child.path) => {}
                None => names.push(Name { holds: Some(child), ..given(split(child.path).1, child.place.key("as")) }),
            }
            names.extend(embed.aggregates.keys().map(|name| given(name, child.place.key("aggregates").key(name))));
        }
        names
    }

    /// The columns that this level shows because `fields` is omitted. `None` if the projection's columns are unknown.
    fn implicit_columns(&'a self, levels: &'a [Level<'a>]) -> Option<Vec<&'a str>> {
        let own = if self.fields.is_some() { &[] } else { self.columns.all()? };
        let mut all: Vec<_> =
            own.iter().filter(|column| !self.rename.contains_key(*column)).map(String::as_str).collect();
        for child in self.children(levels).filter(|child| child.is_flattened()) {
            all.extend(child.implicit_columns(levels)?);
        }
        Some(all)
    }
}

/// Checks one level's names. If `fields` is omitted, a field that the view defines replaces the column of the same
/// name, so the two do not conflict.
pub fn check<'a>(level: &'a Level<'a>, levels: &'a [Level<'a>], problems: &mut Problems) {
    let Level { place, fields, rename, .. } = level;
    let listed: Vec<_> = fields.unwrap_or_default().iter().map(String::as_str).collect();
    for (index, column) in listed.iter().enumerate() {
        let place = place.key("fields").item(index);
        match listed[..index].contains(column) {
            true => problems.add(&place, format_args!("{column:?} is listed twice; remove one")),
            false => level.check_column(column, &place, problems),
        }
    }
    for column in rename.keys() {
        let place = place.key("rename").key(column);
        if fields.is_none() {
            level.check_column(column, &place, problems);
        } else if !problems.is_full() && !listed.contains(&column.as_str()) {
            problems.add(&place, format_args!("{column:?} is not in `fields`; {}", suggestion(column, &listed)));
        }
    }
    // A flattened embed's names are checked together with its parent's.
    if !level.is_flattened() {
        check_names(&level.names(levels), level.embed.is_none() && level.group.is_none(), problems);
        check_names(&level.group_names().unwrap_or_default(), level.embed.is_none(), problems);
    }
    check_picks(level, levels, problems);
}

fn check_names(names: &[Name<'_>], is_at_root: bool, problems: &mut Problems) {
    for (index, Name { parts, place, is_column, .. }) in names.iter().enumerate() {
        if problems.is_full() {
            return;
        }
        let overlaps = |other: &&Name<'_>| parts.iter().zip(&other.parts).all(|(a, b)| a == b);
        if !is_column && (parts.len() > MAX_NAME_DEPTH || !parts.iter().all(|part| is_plain(part))) {
            problems.add(place, format_args!("a name has up to {MAX_NAME_DEPTH} parts between dots, and none may be empty, start with \"$\" or hold NUL; choose another"));
        } else if is_at_root && RESERVED_AT_ROOT.contains(&parts[0]) {
            let advice = if *is_column { "rename it or leave it out" } else { "choose another name" };
            problems.add(place, format_args!("{:?} is reserved at a document's root; {advice}", parts[0]));
        } else if let Some(other) = names[..index].iter().find(overlaps) {
            let shown = other.parts.join(".");
            problems.add(place, format_args!("{} is already shown as {shown:?}; rename one of the two", other.place));
        }
    }
}

/// Checks the fields that a level's `group`, `aggregates`, `value` and `omit` name.
fn check_picks<'a>(level: &'a Level<'a>, levels: &'a [Level<'a>], problems: &mut Problems) {
    let place = &level.place;
    let fields = |aggregates: &BTreeMap<String, String>, place: Place, problems: &mut Problems| {
        let field = |(name, text): (&String, &String)| {
            let aggregate = text.parse::<Aggregate>().map_err(|why| problems.add(&place.key(name), why)).ok()?;
            Some((aggregate.field()?.clone(), place.key(name)))
        };
        aggregates.iter().filter_map(field).collect_vec()
    };
    if let Some(Group { by, aggregates }) = level.group {
        let place = place.key("group");
        if by.is_empty() && aggregates.is_empty() {
            problems.add(&place, "it is empty; give it `by`, `aggregates` or both");
        }
        let keys = by.iter().enumerate().map(|(number, name)| (name.clone(), place.key("by").item(number)));
        for (field, place) in keys.chain(fields(aggregates, place.key("aggregates"), problems)) {
            level.check_field(&field, levels, &place, problems);
        }
    }
    if let Some(embed) = level.embed {
        let value = embed.value.clone().map(|value| (value, place.key("value")));
        for (field, place) in fields(&embed.aggregates, place.key("aggregates"), problems).into_iter().chain(value) {
            level.check_shown(&field, levels, &place, problems);
        }
    }
    Columns::of(None).list(level.omit.iter().map(String::as_str), &place.key("omit"), problems);
    for (number, field) in level.omit.iter().enumerate() {
        let (place, names) = (place.key("omit").item(number), level.names(levels));
        let is_closed = level.group.is_none() && level.implicit_columns(levels).is_some_and(|all| all.is_empty());
        let shown = names.iter().map(|name| name.parts[0]).collect_vec();
        if level.embed.is_none() && RESERVED_AT_ROOT.contains(&head(field))
            || level.timestamp_names().any(|it| it.parts == [field])
        {
            problems.add(&place, format_args!("the service adds {field:?}, so it cannot be omitted"));
        } else if let Some(shown) = level.rename.get(field).filter(|_| !shown.contains(&field.as_str())) {
            problems.add(&place, format_args!("`omit` takes the name that is shown; write {shown:?}"));
        } else if is_closed && !shown.contains(&head(field)) && !shown.contains(&field.as_str()) {
            problems.add(&place, format_args!("there is no field {field:?} to omit; {}", suggestion(field, &shown)));
        } else {
            level.check_shown(field, levels, &place, problems);
        }
    }
}

/// Checks that an indexed path exists, by following it through the embeds. The fields inside a column are not known.
pub fn check_indexed<'a>(path: &str, levels: &'a [Level<'a>], place: &Place, problems: &mut Problems) {
    let parts: Vec<_> = path.split('.').collect();
    if !parts.iter().all(|part| is_plain(part)) {
        return problems.add(place, "no part of an indexed path may be empty or start with \"$\"; rename the column");
    }
    let (mut level, mut rest) = (&levels[0], &parts[..]);
    while let [first, ..] = rest {
        if level.omit.iter().any(|omitted| rest.starts_with(&omitted.split('.').collect_vec())) {
            return problems.add(place, "`omit` removes this field from the documents");
        }
        let names = level.group_names().unwrap_or_else(|| level.names(levels));
        if let Some(name) = names.iter().find(|name| name.parts.iter().zip(rest).all(|(a, b)| a == b)) {
            let Some(inner) = name.holds.filter(|inner| inner.embed.is_some_and(|embed| embed.value.is_none())) else {
                return;
            };
            (level, rest) = (inner, rest.get(name.parts.len()..).unwrap_or_default());
            continue;
        }
        let implicit_columns = if level.group.is_some() { Some(Vec::new()) } else { level.implicit_columns(levels) };
        let Some(implicit_columns) = implicit_columns.filter(|_| !problems.is_full()) else { return };
        let named: Vec<_> = names.iter().map(|name| name.parts.join(".")).collect();
        let id = level.embed.is_none().then_some("_id");
        let all: Vec<_> = named.iter().map(String::as_str).chain(implicit_columns).chain(id).collect();
        if !all.contains(first) {
            problems
                .add(place, format_args!("the documents have no field {first:?} there; {}", suggestion(first, &all)));
        }
        return;
    }
}
