//! Checks the field names in a view's documents: a MongoDB query must be able to reach each name that the view defines,
//! and no two fields may share a name.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::columns::Columns;
use crate::pipeline::paths::STATE;
use crate::pipeline::problem::{Place, Problems, suggestion};
use crate::pipeline::spec::{Constant, Embed, View};
use crate::pipeline::{Aggregate, TIMESTAMPS};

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

pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('.').unwrap_or(("", path))
}

/// Whether MongoDB's queries can reach a field of this name.
pub fn is_plain(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('$') && !name.contains(['.', '\0'])
}

impl<'a> Level<'a> {
    pub fn root(view: &'a View, place: Place, columns: Columns<'a>) -> Self {
        let View { fields, rename, filter, computed, constants, .. } = view;
        let (fields, filter) = (fields.as_deref(), filter.as_deref());
        let timestamps = view.timestamps;
        Self { path: "", embed: None, place, columns, fields, rename, filter, computed, constants, timestamps }
    }

    pub fn embed(embed: &'a Embed, place: Place, columns: Columns<'a>) -> Self {
        let Embed { path, fields, rename, filter, computed, constants, .. } = embed;
        let (fields, filter) = (fields.as_deref(), filter.as_deref());
        let timestamps = false;
        Self { path, embed: Some(embed), place, columns, fields, rename, filter, computed, constants, timestamps }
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
        let matched = self.embed.is_some_and(|embed| embed.matches.contains_key(name));
        let mut listed = self.fields.into_iter().chain(self.columns.all()).flatten().chain(self.rename.keys());
        if matched || listed.any(|column| column == name) {
            return None;
        }
        self.names(levels).into_iter().find(|given| given.parts[0] == name).map(|given| given.place)
    }

    fn is_flattened(&self) -> bool {
        self.embed.is_some_and(|embed| embed.flatten)
    }

    /// The fields that the view names at this level, including those of flattened embeds.
    fn names(&'a self, levels: &'a [Level<'a>]) -> Vec<Name<'a>> {
        let given =
            |name: &'a str, place| Name { parts: name.split('.').collect(), place, is_column: false, holds: None };
        let under = |key: &str, name: &str| self.place.key(key).key(name);
        let timestamps = TIMESTAMPS.into_iter().filter(|_| self.timestamps);
        let mut names = timestamps.map(|name| given(name, self.place.key("timestamps"))).collect_vec();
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
    if level.is_flattened() {
        return;
    }
    let names = level.names(levels);
    for (index, Name { parts, place, is_column, .. }) in names.iter().enumerate() {
        if problems.is_full() {
            return;
        }
        let overlaps = |other: &&Name<'_>| parts.iter().zip(&other.parts).all(|(a, b)| a == b);
        if !is_column && (parts.len() > MAX_NAME_DEPTH || !parts.iter().all(|part| is_plain(part))) {
            problems.add(place, format_args!("a name has up to {MAX_NAME_DEPTH} parts between dots, and none may be empty, start with \"$\" or hold NUL; choose another"));
        } else if level.embed.is_none() && RESERVED_AT_ROOT.contains(&parts[0]) {
            let advice = if *is_column { "rename it or leave it out" } else { "choose another name" };
            problems.add(place, format_args!("{:?} is reserved at a document's root; {advice}", parts[0]));
        } else if let Some(other) = names[..index].iter().find(overlaps) {
            let shown = other.parts.join(".");
            problems.add(place, format_args!("{} is already shown as {shown:?}; rename one of the two", other.place));
        }
    }
    let Some(embed) = level.embed else { return };
    let fields = embed.aggregates.iter().filter_map(|(name, text)| {
        Some((text.parse::<Aggregate>().ok()?.field()?.clone(), place.key("aggregates").key(name)))
    });
    for (field, place) in fields.chain(embed.value.clone().map(|value| (value, place.key("value")))) {
        let is_shown = names.iter().any(|name| name.parts.iter().zip(field.split('.')).all(|(a, b)| *a == b));
        if !is_shown && !level.children(levels).any(Level::is_flattened) {
            level.check_column(&field, &place, problems);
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
        let names = level.names(levels);
        if let Some(name) = names.iter().find(|name| name.parts.iter().zip(rest).all(|(a, b)| a == b)) {
            let Some(inner) = name.holds.filter(|inner| inner.embed.is_some_and(|embed| embed.value.is_none())) else {
                return;
            };
            (level, rest) = (inner, rest.get(name.parts.len()..).unwrap_or_default());
            continue;
        }
        let Some(implicit_columns) = level.implicit_columns(levels).filter(|_| !problems.is_full()) else { return };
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
