//! A view's rules: its embeds form a tree over known projections, and no two things share a name in a document.

use std::collections::{BTreeMap, HashSet};

use super::columns::Columns;
use super::{MAX_INDEXES, at_most, index_width};
use crate::pipeline::problem::{Place, Problems, nearest, suggestion};
use crate::pipeline::spec::{Embed, Spec, View, direction};

const MAX_EMBEDS: usize = 200;
/// An array of objects is two of MongoDB's 100 levels, and a value may need 64 more.
const MAX_EMBED_DEPTH: usize = 16;
const RESERVED_AT_ROOT: [&str; 2] = ["_id", "_meta"];

/// The root or an embed.
struct Level<'a> {
    /// Empty for the root.
    path: &'a str,
    place: Place,
    columns: Columns<'a>,
    fields: Option<&'a [String]>,
    rename: &'a BTreeMap<String, String>,
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('.').unwrap_or(("", path))
}

pub fn check(view: &View, spec: &Spec, place: &Place, problems: &mut Problems) {
    if !at_most(view.embed.len(), MAX_EMBEDS, &place.key("embed"), problems) {
        return;
    }
    let columns = projection(&view.from, spec, &place.key("from"), problems);
    let mut levels =
        vec![Level { path: "", place: place.clone(), columns, fields: view.fields.as_deref(), rename: &view.rename }];
    for (index, embed) in view.embed.iter().enumerate() {
        let place = place.key("embed").item(index);
        let columns = match (&embed.one, &embed.many) {
            (Some(name), None) => projection(name, spec, &place.key("one"), problems),
            (None, Some(name)) => projection(name, spec, &place.key("many"), problems),
            _ => {
                problems.add(&place, "name the projection in exactly one of `one` (an object) and `many` (an array)");
                Columns::of(None)
            }
        };
        levels.push(Level {
            path: &embed.path,
            place,
            columns,
            fields: embed.fields.as_deref(),
            rename: &embed.rename,
        });
    }
    for (index, embed) in view.embed.iter().enumerate() {
        check_embed(embed, index + 1, &levels, problems);
    }
    for level in &levels {
        check_output(level, &levels, problems);
    }
    at_most(view.indexes.len(), MAX_INDEXES, &place.key("indexes"), problems);
    for (number, index) in view.indexes.iter().enumerate() {
        let place = place.key("indexes").item(number).key("fields");
        index_width(index.fields.len(), &place, problems);
        let paths = index.fields.iter().map(|term| direction(term).0);
        Columns::of(None).list(paths.clone(), &place, problems);
        for (number, path) in paths.enumerate().filter(|(_, path)| !path.is_empty()) {
            check_indexed(path, &levels, &place.item(number), problems);
        }
    }
}

fn projection<'a>(name: &str, spec: &'a Spec, place: &Place, problems: &mut Problems) -> Columns<'a> {
    let found = spec.projections.iter().find(|projection| projection.name == name);
    if found.is_none() && !problems.is_full() {
        let names: Vec<_> = spec.projections.iter().map(|projection| projection.name.as_str()).collect();
        let is_view = spec.views.iter().any(|view| view.name == name);
        let what = if is_view { "is a view, and views are built from projections" } else { "is not a projection" };
        problems.add(place, format_args!("{name:?} {what}; {}", suggestion(name, &names)));
    }
    Columns::of(found)
}

/// Whether MongoDB's queries can reach a field of this name.
fn is_plain(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('$') && !name.contains(['.', '\0'])
}

fn check_embed(embed: &Embed, index: usize, levels: &[Level<'_>], problems: &mut Problems) {
    let Level { path, place, columns, .. } = &levels[index];
    let (above, _) = split(path);
    let parent = levels.iter().find(|level| level.path == above);
    let named = place.key("as");
    if !path.split('.').all(is_plain) {
        problems
            .add(&named, "no part of the path may be empty, start with \"$\" or hold NUL; write it like orders.lines");
    } else if path.split('.').count() > MAX_EMBED_DEPTH {
        problems
            .add(&named, format_args!("embeds nest at most {MAX_EMBED_DEPTH} deep; make a second view for the rest"));
    } else if let Some(first) = levels[..index].iter().find(|level| level.path == *path) {
        problems.add(&named, format_args!("{} is also embedded as {path:?}; rename one", first.place));
    } else if RESERVED_AT_ROOT.contains(path) {
        problems.add(&named, format_args!("{path:?} is reserved at a document's root; choose another name"));
    } else if parent.is_none() {
        let others: Vec<_> = levels[1..].iter().map(|level| level.path).filter(|other| other != path).collect();
        let advice = nearest(above, &others).map_or("add it".to_owned(), |near| format!("did you mean {near:?}?"));
        problems.add(&named, format_args!("there is no embed {above:?} to put this in; {advice}"));
    }

    index_width(embed.matches.len(), &place.key("match"), problems);
    for (own, parents) in &embed.matches {
        let place = place.key("match").key(own);
        columns.one(own, &place, problems);
        parent.map_or(&Columns::of(None), |parent| &parent.columns).one(parents, &place, problems);
    }
    columns.list(embed.sort.iter().map(|term| direction(term).0), &place.key("sort"), problems);
}

impl<'a> Level<'a> {
    fn output(&self, column: &'a String) -> &'a str {
        self.rename.get(column).unwrap_or(column)
    }

    fn embeds<'l>(&self, levels: &'l [Level<'a>]) -> impl Iterator<Item = (&'a str, &'l Place)> {
        levels[1..]
            .iter()
            .filter(|level| split(level.path).0 == self.path)
            .map(|level| (split(level.path).1, &level.place))
    }
}

/// With `fields` omitted, an embed or a renamed column wins over a column of its name, so those do not collide.
fn check_output<'a>(level: &Level<'a>, levels: &[Level<'a>], problems: &mut Problems) {
    let Level { place, columns, fields, rename, .. } = level;
    let reserved = |name: &str| level.path.is_empty() && RESERVED_AT_ROOT.contains(&name);
    let listed = fields.unwrap_or_default();
    columns.list(listed.iter().map(String::as_str), &place.key("fields"), problems);
    let mut taken = HashSet::new();
    for (index, column) in listed.iter().enumerate().filter(|(_, column)| !rename.contains_key(*column)) {
        if reserved(column) {
            let place = place.key("fields").item(index);
            problems
                .add(&place, format_args!("{column:?} is reserved at a document's root; rename it or leave it out"));
        }
        taken.insert(column.as_str());
    }
    for (column, name) in *rename {
        let place = place.key("rename").key(column);
        if fields.is_none() {
            columns.one(column, &place, problems);
        } else if !problems.is_full() && !listed.contains(column) {
            let listed: Vec<_> = listed.iter().map(String::as_str).collect();
            problems.add(&place, format_args!("{column:?} is not in `fields`; {}", suggestion(column, &listed)));
            continue;
        }
        if !is_plain(name) {
            problems.add(&place, "a new name cannot be empty, start with \"$\", or hold a dot or NUL; choose another");
        } else if reserved(name) {
            problems.add(&place, format_args!("{name:?} is reserved at a document's root; choose another name"));
        } else if !taken.insert(name) {
            problems.add(&place, format_args!("another column is already shown as {name:?}; choose another name"));
        }
    }
    for (name, place) in level.embeds(levels).filter(|(name, _)| taken.contains(name)) {
        problems.add(
            &place.key("as"),
            format_args!("a column is already shown as {name:?}; rename it or leave it out of `fields`"),
        );
    }
}

/// Follows the path through the embeds. What lies inside a column cannot be known.
fn check_indexed(path: &str, levels: &[Level<'_>], place: &Place, problems: &mut Problems) {
    if !path.split('.').all(is_plain) {
        return problems.add(place, "no part of an indexed path may be empty or start with \"$\"; rename the column");
    }
    let mut level = &levels[0];
    for name in path.split('.') {
        if let Some(embed) = levels[1..].iter().find(|embed| split(embed.path) == (level.path, name)) {
            level = embed;
            continue;
        }
        let Some(shown) = level.fields.or(level.columns.all()).filter(|_| !problems.is_full()) else { return };
        let mut names: Vec<_> = shown.iter().map(|column| level.output(column)).collect();
        names.extend(level.embeds(levels).map(|(name, _)| name).chain(level.path.is_empty().then_some("_id")));
        if !names.contains(&name) {
            problems
                .add(place, format_args!("the documents have no field {name:?} there; {}", suggestion(name, &names)));
        }
        return;
    }
}
