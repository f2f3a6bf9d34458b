//! Checks a view: its embeds must form a tree over known projections and views, with valid options and expressions.

use itertools::Itertools;

use super::columns::Columns;
use super::names::{self, Level, RESERVED_AT_ROOT, is_plain, split};
use super::{at_most, index_width};
use crate::pipeline::expression::{Expression, Input};
use crate::pipeline::limits::{MAX_EMBED_DEPTH, MAX_EMBEDS, MAX_INDEXES};
use crate::pipeline::problem::{Place, Problems, nearest, suggestion};
use crate::pipeline::spec::{Deletes, Embed, Rollout, Spec, View, direction, sort_term};
use crate::pipeline::tree::head;
use crate::pipeline::{Clause, chain};

/// `place` is the list of views.
pub fn check_circles(spec: &Spec, place: &Place, problems: &mut Problems) {
    let Err(circle) = chain::order(spec) else { return };
    let names = circle.iter().chain(&circle[..1]).map(|&view| &spec.views[view].name).join(" reads ");
    problems
        .add(&place.item(circle[0]), format_args!("a view cannot read itself, but {names}; read a projection instead"));
}

pub fn check(view: &View, spec: &Spec, place: &Place, problems: &mut Problems) {
    if !at_most(view.embed.len(), MAX_EMBEDS, &place.key("embed"), problems) {
        return;
    }
    if view.rollout == Rollout::Swap && view.publish.is_some() {
        let why = "a swap changes every document at once and publishes no events; remove `rollout` or `publish`";
        problems.add(&place.key("rollout"), why);
    }
    let columns = table(&view.from, spec, &place.key("from"), problems);
    let mut levels = vec![Level::root(view, place.clone(), columns)];
    for (index, embed) in view.embed.iter().enumerate() {
        let place = place.key("embed").item(index);
        let columns = match (&embed.one, &embed.many) {
            (Some(name), None) => table(name, spec, &place.key("one"), problems),
            (None, Some(name)) => table(name, spec, &place.key("many"), problems),
            _ => {
                problems.add(
                    &place,
                    "name the projection or view in exactly one of `one` (an object) and `many` (an array)",
                );
                Columns::of(None)
            }
        };
        check_options(embed, spec, &place, problems);
        levels.push(Level::embed(embed, place, columns));
    }
    for (index, embed) in view.embed.iter().enumerate() {
        check_embed(embed, index + 1, &levels, problems);
    }
    for level in &levels {
        names::check(level, &levels, problems);
        check_expressions(level, &levels, problems);
    }
    at_most(view.indexes.len(), MAX_INDEXES, &place.key("indexes"), problems);
    for (number, index) in view.indexes.iter().enumerate() {
        let place = place.key("indexes").item(number).key("fields");
        index_width(index.fields.len(), &place, problems);
        let paths = index.fields.iter().map(|term| direction(term).0);
        Columns::of(None).list(paths.clone(), &place, problems);
        for (number, path) in paths.enumerate().filter(|(_, path)| !path.is_empty()) {
            names::check_indexed(path, &levels, &place.item(number), problems);
        }
    }
}

/// Only a projection's columns are known here. The plan checks the fields that are read from a view.
fn table<'a>(name: &str, spec: &'a Spec, place: &Place, problems: &mut Problems) -> Columns<'a> {
    let names =
        || spec.projections.iter().map(|it| it.name.as_str()).chain(spec.views.iter().map(|it| it.name.as_str()));
    if !names().contains(&name) && !problems.is_full() {
        let advice = suggestion(name, &names().collect_vec());
        problems.add(place, format_args!("{name:?} is not a projection or a view; {advice}"));
    }
    Columns::of(spec.projections.iter().find(|projection| projection.name == name))
}

fn check_embed<'a>(embed: &Embed, index: usize, levels: &'a [Level<'a>], problems: &mut Problems) {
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
    } else if RESERVED_AT_ROOT.contains(path) && embed.into.is_none() {
        problems.add(&named, format_args!("{path:?} is reserved at a document's root; choose another name"));
    } else if parent.is_none() {
        let others: Vec<_> = levels[1..].iter().map(|level| level.path).filter(|other| other != path).collect();
        let advice = nearest(above, &others).map_or("add it".to_owned(), |near| format!("did you mean {near:?}?"));
        problems.add(&named, format_args!("there is no embed {above:?} to put this in; {advice}"));
    }

    match embed.matches.len() + embed.match_any.len() {
        0 => problems.add(place, "`match` is missing or empty; add it, as in `match: {customer_id: id}`"),
        pairs => index_width(pairs, &place.key("match"), problems),
    }
    if embed.match_any.len() > 1 {
        problems
            .add(&place.key("matchAny"), "it takes one pair, as an index can hold one array; put the rest in `match`");
    } else if let Some(own) = embed.match_any.keys().find(|own| embed.matches.contains_key(*own)) {
        problems.add(&place.key("matchAny").key(own), "`match` has this column too; remove one of the two");
    }
    for (key, pairs) in [("match", &embed.matches), ("matchAny", &embed.match_any)] {
        for (own, parents) in pairs {
            let place = place.key(key).key(own);
            columns.one(own, &place, problems);
            parent.map_or(&Columns::of(None), |parent| &parent.columns).one(parents, &place, problems);
        }
    }
    let sorted = embed.sort.iter().map(|term| sort_term(term).0);
    Columns::of(None).list(sorted.clone(), &place.key("sort"), problems);
    for (number, name) in sorted.enumerate().filter(|(_, name)| !name.is_empty()) {
        levels[index].check_shown(name, levels, &place.key("sort").item(number), problems);
    }
}

fn check_options(embed: &Embed, spec: &Spec, place: &Place, problems: &mut Problems) {
    let (is_one, is_many) = (embed.one.is_some(), embed.many.is_some());
    let source = spec.projections.iter().find(|source| source.name == embed.table());
    let keeps_nothing = source.is_some_and(|source| source.deletes == Deletes::Hard);
    let mut reject = |key, why| problems.add(&place.key(key), why);
    if embed.limit.is_some() && is_one {
        reject("limit", "a `one` takes only the first row anyway; remove it, or use `many`");
    }
    if embed.limit == Some(0) {
        reject("limit", "it must be at least 1");
    }
    if !embed.aggregates.is_empty() && is_one {
        reject("aggregates", "they go over an array; use `many`");
    }
    if embed.group.is_some() && is_one {
        reject("group", "it gives an array of groups; use `many`");
    }
    if embed.include_deleted && spec.views.iter().any(|view| view.name == embed.table()) {
        reject("includeDeleted", "a view keeps nothing of a deleted row; embed the projection instead");
    }
    if embed.flatten && is_many {
        reject("flatten", "only a `one` can be flattened; for an array of plain values use `value`");
    }
    if embed.flatten && embed.hidden {
        reject("flatten", "a hidden embed shows nothing; remove one of the two");
    }
    if embed.flatten && embed.value.is_some() {
        reject("value", "a plain value has no fields to flatten; remove one of the two");
    }
    if embed.into.is_some() && (embed.flatten || embed.hidden) {
        reject("into", "a hidden or flattened embed has no name in its parent");
    }
    if embed.include_deleted && keeps_nothing {
        reject("includeDeleted", "the projection keeps nothing of a deleted row; give it `deletes: soft`");
    }
}

/// Whether a computed field is made from the column of its own name, as in `price: price * 2`.
fn reads_itself(level: &Level<'_>, name: &str) -> bool {
    let own = level.computed.iter().filter(|(field, _)| head(field) == name);
    let mut inputs =
        own.filter_map(|(_, text)| Expression::compile(text, true).ok()).flat_map(|expression| expression.inputs);
    inputs.any(|input| matches!(input, Input::Name(read) | Input::Column(read) if read == name))
}

fn check_expressions<'a>(level: &'a Level<'a>, levels: &'a [Level<'a>], problems: &mut Problems) {
    let parent = level.embed.and_then(|_| levels.iter().find(|parent| parent.path == split(level.path).0));
    let is_embed_or_aggregate = |name: &str| {
        let mut embeds = level.children(levels).filter_map(|child| child.embed);
        embeds.any(|embed| split(&embed.path).1 == name || embed.aggregates.contains_key(name))
    };
    let filter = level.filter.map(|text| (text, level.place.key("where"), Clause::Where));
    let having = level.having.map(|text| (text, level.place.key("having"), Clause::Having));
    let computed =
        level.computed.iter().map(|(name, text)| (&**text, level.place.key("computed").key(name), Clause::Computed));
    for (text, place, clause) in filter.into_iter().chain(computed).chain(having) {
        let expression = match Expression::compile(text, level.embed.is_some()) {
            Ok(expression) => expression,
            Err(why) => {
                problems.add(&place, why);
                continue;
            }
        };
        for input in &expression.inputs {
            match input {
                Input::Name(name)
                    if level.is_group_total(name, clause)
                        && (clause == Clause::Having || !is_embed_or_aggregate(name)) =>
                {
                    let advice = format!(
                        "to use a total, read this grouped view from a second view, or for a column, write row.{name}"
                    );
                    problems.add(&place, format_args!("{name:?} comes from `group`, which is applied later; {advice}"))
                }
                Input::Name(name) if clause == Clause::Having && level.computed.contains_key(name) => {}
                Input::Name(name) if is_embed_or_aggregate(name) && clause == Clause::Where => {
                    let advice = format!("use `having`, or if {name:?} is also a column, write row.{name}");
                    problems.add(&place, format_args!("`where` sees no embeds or aggregates; {advice}"))
                }
                Input::Name(name) if is_embed_or_aggregate(name) => {}
                // At run time, this name would be read as a missing column, which is null.
                Input::Name(name)
                    if !reads_itself(level, name)
                        && let Some(given) = level.given(name, levels) =>
                {
                    let is_for_having = clause == Clause::Where && level.computed.contains_key(name);
                    let reader = if is_for_having { "only `having` can" } else { "an expression cannot" };
                    let why = format!("{name:?} comes from {given}, which {reader} read");
                    problems.add(&place, format_args!("{why}; if it is also a column, write row.{name}"))
                }
                Input::Name(name) | Input::Column(name) => level.check_column(name, &place, problems),
                Input::Parent(name) => {
                    parent.into_iter().for_each(|parent| parent.check_column(name, &place, problems))
                }
            }
        }
        // An expression without inputs always has the same result, so evaluate it now to catch a failure.
        if expression.inputs.is_empty() {
            let outcome = if clause != Clause::Computed {
                expression.holds(|_| None).map(drop)
            } else {
                expression.evaluate(|_| None).map(drop)
            };
            outcome.err().into_iter().for_each(|why| problems.add(&place, why));
        }
    }
    for (name, constant) in level.constants {
        constant.to_bson().err().into_iter().for_each(|why| problems.add(&level.place.key("constants").key(name), why));
    }
}
