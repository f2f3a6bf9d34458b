//! Generates random pipelines. All tables have the same columns, with so few values that most joins find a match.
//! A view that shows all those columns can be read by later views, like a table.

use std::collections::BTreeMap;

use super::dice::{one_in, pick, some_of};
use super::hazard::{Hazard, is_lossy};
use crate::pipeline::spec::{
    Constant, Deletes, Embed, EventVersion, Group, OnTruncate, Projection, ProjectionIndex, Publish, Spec, View,
    ViewIndex,
};

/// `id`, and in some tables `part`, are the key. `a` and `b` refer to other rows. No two rows share a `code`, `text` is
/// large, and nothing joins on `note`.
const COLUMNS: [&str; 7] = ["id", "part", "a", "b", "code", "text", "note"];
const JOINED: [&str; 4] = ["id", "part", "a", "b"];
const MAX_VIEWS: usize = 3;

pub fn table(number: usize, key: &[&str]) -> Projection {
    Projection {
        name: format!("t{number}"),
        topic: format!("source.t{number}"),
        key: key.iter().map(|column| (*column).to_owned()).collect(),
        on_truncate: OnTruncate::Apply,
        ..Projection::default()
    }
}

/// The topic of every `publish`.
pub const EVENTS: &str = "events";
/// `oracle` reimplements each of these in Rust, by index. The last is for embeds only.
pub const FILTERS: [&str; 4] =
    ["row.a != 1", "row.b != null && row.b > 1", "row.note % 2 == 0 || row.code == null", "row.a != parent.b"];
pub const FORMULA: &str = "row.a == null ? row.id : row.a * 10 + row.id";
/// 1, or an error for a third of the rows.
pub const RISKY: &str = "row.note % 3 == 0 ? 1 / (row.note % 3) : 1";
/// The computed field that holds an array, for `matchAny`. Every ungrouped view that can be read has it.
const BOTH: &str = "both";

fn publish() -> Publish {
    Publish { topic: EVENTS.into(), version: EventVersion::V2, ..Publish::default() }
}

pub fn draw(hazards: &[Hazard]) -> Spec {
    let unique = hazards.contains(&Hazard::Unique);
    // No events with restores, which undo writes whose events are already published.
    let publishes = !hazards.contains(&Hazard::Restore) && !hazards.contains(&Hazard::ReplacedCollection) && one_in(3);
    let projection = |number| {
        let mut projection = table(number, if one_in(4) { &["part", "id"] } else { &["id"] });
        if unique && !one_in(3) {
            projection.indexes.push(ProjectionIndex { columns: vec!["code".into()], unique: true });
        }
        // Soft deletes cannot be checked after lost changes, because no snapshot restores a deleted row's columns. Nor
        // if a row can move into a table that is then truncated: the row may or may not keep its columns.
        let is_ambiguous = hazards.contains(&Hazard::Move) && hazards.contains(&Hazard::Truncate);
        projection.deletes =
            if one_in(3) && !is_lossy(hazards) && !is_ambiguous { Deletes::Soft } else { Deletes::Hard };
        projection.publish = publishes.then(publish);
        projection
    };
    let projections: Vec<_> = (0..fastrand::usize(1..=3)).map(projection).collect();
    let mut spec = Spec { projections, ..Spec::default() };
    for number in 0..pick(&[1, 1, 2, 2, MAX_VIEWS]) {
        spec.views.push(view(number, &spec, unique));
    }
    spec
}

/// The pipeline's next version, with a view added, changed or removed.
pub fn revise(spec: &Spec, unique: bool) -> Spec {
    let (mut next, number) = (spec.clone(), fastrand::usize(..MAX_VIEWS));
    let revised = view(number, spec, unique);
    next.views.retain(|view| view.name != revised.name);
    if next.views.is_empty() || next.views.len() == spec.views.len() || !one_in(4) {
        next.views.insert(fastrand::usize(..=next.views.len()), revised);
    }
    // A later view may have read what this one no longer shows.
    for later in number + 1..MAX_VIEWS {
        let Some(place) = next.views.iter().position(|view| view.name == format!("v{later}")) else { continue };
        let (tables, view) = (tables(later, &next), &next.views[place]);
        let find = |name| tables.iter().find(|table| table.name == name);
        let has_arrays = view.tables().all(|name| find(name).is_some_and(|table| table.has_array));
        if !has_arrays && view.embed.iter().any(|embed| !embed.match_any.is_empty())
            || !view.tables().all(|name| find(name).is_some())
        {
            next.views[place] = self::view(later, &next, unique);
        }
    }
    next
}

/// The pipeline's next version, in which one projection starts or stops storing `extra`, a column that no view names.
pub fn change_settings(spec: &Spec) -> Spec {
    let mut next = spec.clone();
    let columns = &mut next.projections[fastrand::usize(..spec.projections.len())].columns;
    *columns = columns.is_none().then(|| COLUMNS.map(str::to_owned).into());
    next
}

/// A projection, or a view that can be read.
#[derive(Clone)]
struct Table<'a> {
    name: &'a str,
    projection: Option<&'a Projection>,
    has_array: bool,
}

/// What the view with this number may read. A view counts twice, so that chains are common.
fn tables(number: usize, spec: &Spec) -> Vec<Table<'_>> {
    let shows_all = |view: &&View| match &view.group {
        Some(group) => COLUMNS.iter().all(|&it| group.by.iter().chain(group.aggregates.keys()).any(|name| name == it)),
        None => view.computed.contains_key(BOTH),
    };
    let views = spec.views.iter().filter(|view| view.name < format!("v{number}")).filter(shows_all);
    let views = views.map(|view| Table { name: &view.name, projection: None, has_array: view.group.is_none() });
    let projections =
        spec.projections.iter().map(|it| Table { name: &it.name, projection: Some(it), has_array: false });
    projections.chain(views.clone()).chain(views).collect()
}

/// Random values for the `fields` and `rename` of a view or an embed. `inner` names an object to nest columns in.
fn output(inner: &str) -> (Option<Vec<String>>, BTreeMap<String, String>) {
    let fields = one_in(2).then(|| some_of(&COLUMNS, 1, 4));
    let shown = fields.clone().unwrap_or_else(|| some_of(&COLUMNS, 3, 3));
    let renamed = shown.into_iter().filter(|column| column != "code" && one_in(4));
    let name = |column: &str| format!("{}{}", pick(&["", "", inner]), column.to_uppercase());
    (fields, renamed.map(|column| (column.clone(), name(&column))).collect())
}

fn computed() -> BTreeMap<String, String> {
    one_in(5).then(|| ("formula".to_owned(), FORMULA.to_owned())).into_iter().collect()
}

fn directed(names: Vec<String>) -> Vec<String> {
    names.into_iter().map(|name| if one_in(2) { format!("-{name}") } else { name }).collect()
}

fn embed(path: String, inner: &str, source: &Table<'_>, parent: &Table<'_>) -> Embed {
    let (many, width) = (one_in(2), pick(&[1, 1, 1, 2]));
    let ((fields, rename), name) = (output(inner), path.replace('.', "_"));
    let is_hidden = one_in(if many { 4 } else { 12 });
    let aggregates = ["count", "sum(a)", "min(note)", "max(b)", "countDistinct(b)"].into_iter().enumerate();
    let aggregates = aggregates.filter(|_| many && one_in(if is_hidden { 3 } else { 6 }));
    let mut embed = Embed {
        path,
        one: (!many).then(|| source.name.to_owned()),
        many: many.then(|| source.name.to_owned()),
        matches: some_of(&JOINED, width, width).into_iter().zip(some_of(&JOINED, width, width)).collect(),
        fields,
        rename,
        sort: directed(some_of(&["a", "b", "code", "note"], 0, 2)),
        filter: one_in(4).then(|| pick(&FILTERS).to_owned()),
        computed: computed(),
        limit: (many && one_in(3)).then(|| pick(&[1, 2])),
        aggregates: aggregates.map(|(number, text)| (format!("{name}_{number}"), text.to_owned())).collect(),
        include_deleted: source.projection.is_some_and(|it| it.deletes == Deletes::Soft) && one_in(2),
        ..Embed::default()
    };
    if (source.has_array || parent.has_array) && one_in(2) {
        let side = |table: &Table<'_>, column| if table.has_array && !one_in(4) { BOTH.to_owned() } else { column };
        embed.match_any.extend(embed.matches.pop_first().map(|(own, its)| (side(source, own), side(parent, its))));
    }
    match fastrand::u8(..12) {
        _ if is_hidden => Embed { hidden: true, ..embed },
        0 if !embed.computed.is_empty() => {
            Embed { sort: directed(vec!["formula".into()]), omit: vec!["formula".into()], ..embed }
        }
        1 => Embed { value: Some("note".into()), ..embed },
        2 => Embed { into: Some(format!("{inner}{name}")), ..embed },
        3 | 4 if !many => {
            let (fields, rename) = (Some(vec!["note".into()]), [("note".into(), format!("{name}_note"))].into());
            Embed { flatten: true, fields, rename, computed: BTreeMap::new(), ..embed }
        }
        _ => embed,
    }
}

/// The embeds directly under a path.
fn children<'a>(embeds: &'a [Embed], path: &'a str) -> impl Iterator<Item = &'a Embed> {
    embeds.iter().filter(move |embed| embed.path.rsplit_once('.').map_or("", |(above, _)| above) == path)
}

/// The numbers that a level gets from its embeds: aggregates, and flattened columns.
fn joined_fields(embeds: &[Embed], path: &str) -> Vec<String> {
    let of = |embed: &Embed| {
        Vec::from_iter(embed.aggregates.keys().chain(embed.rename.values().filter(|_| embed.flatten)).cloned())
    };
    children(embeds, path).flat_map(of).collect()
}

fn having(embeds: &[Embed], path: &str, computed: &BTreeMap<String, String>) -> Option<String> {
    let mut tests = Vec::from_iter(computed.contains_key("formula").then(|| "formula > 10".to_owned()));
    for embed in children(embeds, path) {
        tests.extend(embed.aggregates.keys().map(|name| format!("{name} > 1")));
        tests.extend(
            embed
                .one
                .iter()
                .filter(|_| embed.value.is_none())
                .map(|_| embed.path.rsplit('.').next().unwrap().to_owned() + " != null"),
        );
    }
    fastrand::choice(tests).filter(|_| one_in(4))
}

/// A group whose keys and totals may depend on a join. A `readable` one has all of `COLUMNS`.
fn group(joined: Vec<String>, readable: bool) -> Group {
    let (mut by, joined) = (some_of(&["a", "b", "code"], 0, 2), fastrand::choice(joined));
    by.extend(joined.clone().filter(|_| one_in(2)));
    let total = format!("sum({})", joined.as_deref().unwrap_or("b"));
    let all = [("id", "count"), ("a", "min(a)"), ("b", &total), ("part", "countDistinct(a)"), ("note", "sum(note)")];
    let all = all.into_iter().chain([("code", "min(code)"), ("text", "max(text)")]);
    let chosen = all.filter(|(name, _)| !by.iter().any(|key| key == name) && (readable || *name == "id" || one_in(3)));
    Group { aggregates: chosen.map(|(name, text)| (name.to_owned(), text.to_owned())).collect(), by }
}

fn view(number: usize, spec: &Spec, unique: bool) -> View {
    let (tables, inner, readable) =
        (tables(number, spec), format!("inner{number}."), number + 1 < MAX_VIEWS && one_in(2));
    let (root, (fields, rename)) = (pick(&tables), if readable { Default::default() } else { output(&inner) });
    let mut view = View { name: format!("v{number}"), from: root.name.into(), fields, rename, ..View::default() };
    (view.filter, view.computed) = (one_in(5).then(|| pick(&FILTERS[..3]).to_owned()), computed());
    view.computed.extend(readable.then(|| (BOTH.to_owned(), "[row.a, row.b]".to_owned())));
    view.constants.extend(one_in(8).then(|| ("kind".to_owned(), Constant("fixed".into()))));
    (view.timestamps, view.publish) = (one_in(6), spec.projections[0].publish.clone());
    for place in 0..fastrand::usize(0..=3) {
        let above = fastrand::choice(&view.embed).filter(|_| !one_in(3));
        let parent = above.and_then(|above| tables.iter().find(|table| table.name == above.table())).unwrap_or(&root);
        let path = above.map_or(String::new(), |above| format!("{}.", above.path)) + &format!("e{number}{place}");
        view.embed.push(embed(path, &inner, &pick(&tables), parent));
    }
    for place in (0..view.embed.len()).rev() {
        let (embeds, mut embed) = (&view.embed, view.embed[place].clone());
        embed.having = having(embeds, &embed.path, &embed.computed);
        if embed.many.is_some() && embed.value.is_none() && embed.omit.is_empty() && one_in(6) {
            embed.group = Some(group(joined_fields(embeds, &embed.path), false));
            embed.sort = directed(some_of(&["id"], 0, 1));
            embed.aggregates.values_mut().for_each(|text| *text = "max(id)".to_owned());
        }
        view.embed[place] = embed;
    }
    view.having = having(&view.embed, "", &view.computed);
    if one_in(5) {
        return View { group: Some(group(joined_fields(&view.embed, ""), readable)), ..view };
    }
    let index = |path: &str| ViewIndex { fields: vec![path.to_owned()], unique: true };
    if unique && one_in(2) && view.fields.as_ref().is_none_or(|fields| fields.iter().any(|column| column == "code")) {
        view.indexes.push(index("code"));
    }
    // A row joined on the root's whole key appears in one document at most, so its `code` is unique in the view too.
    if let Some(root) = root.projection.filter(|_| unique && one_in(3)) {
        let matches = root.key.iter().map(|column| (column.clone(), column.clone())).collect();
        let one = Some(pick(&spec.projections).name);
        view.embed.push(Embed { path: "twin".into(), one, matches, ..Embed::default() });
        view.indexes.push(index("twin.code"));
    }
    view
}
