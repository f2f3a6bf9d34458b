//! Generates random pipelines. All tables have the same columns, with so few values that most joins find a match.

use std::collections::BTreeMap;

use super::dice::{one_in, pick, some_of};
use super::hazard::{Hazard, is_lossy};
use crate::pipeline::spec::{
    Constant, Deletes, Embed, EventVersion, OnTruncate, Projection, ProjectionIndex, Publish, Spec, View, ViewIndex,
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
pub const FILTERS: [&str; 4] = ["a != 1", "b != null && b > 1", "note % 2 == 0 || code == null", "a != parent.b"];
pub const FORMULA: &str = "a == null ? id : a * 10 + id";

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
    let views = (0..pick(&[1, 1, 2])).map(|number| view(number, &projections, unique)).collect();
    Spec { projections, views, ..Spec::default() }
}

/// The pipeline's next version, with a view added, changed or removed.
pub fn revise(spec: &Spec, unique: bool) -> Spec {
    let (mut next, number) = (spec.clone(), fastrand::usize(..MAX_VIEWS));
    let revised = view(number, &spec.projections, unique);
    next.views.retain(|view| view.name != revised.name);
    if next.views.is_empty() || next.views.len() == spec.views.len() || !one_in(4) {
        next.views.insert(fastrand::usize(..=next.views.len()), revised);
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

/// Random values for the `fields` and `rename` of a view or an embed.
fn output() -> (Option<Vec<String>>, BTreeMap<String, String>) {
    let fields = one_in(2).then(|| some_of(&COLUMNS, 1, 4));
    let shown = fields.clone().unwrap_or_else(|| some_of(&COLUMNS, 3, 3));
    let renamed = shown.into_iter().filter(|column| column != "code" && one_in(4));
    let name = |column: &str| format!("{}{}", pick(&["", "", "inner."]), column.to_uppercase());
    (fields, renamed.map(|column| (column.clone(), name(&column))).collect())
}

fn computed() -> BTreeMap<String, String> {
    one_in(5).then(|| ("formula".to_owned(), FORMULA.to_owned())).into_iter().collect()
}

fn embed(path: String, projections: &[Projection]) -> Embed {
    let (source, many, width) = (pick(projections), one_in(2), pick(&[1, 1, 1, 2]));
    let ((fields, rename), name) = (output(), path.replace('.', "_"));
    let direct = |column| if one_in(2) { format!("-{column}") } else { column };
    let aggregates = ["count", "sum(a)", "min(note)", "max(b)"].into_iter().filter(|_| many && one_in(6));
    let embed = Embed {
        path,
        one: (!many).then(|| source.name.clone()),
        many: many.then_some(source.name),
        matches: some_of(&JOINED, width, width).into_iter().zip(some_of(&JOINED, width, width)).collect(),
        fields,
        rename,
        sort: some_of(&["a", "b", "code", "note"], 0, 2).into_iter().map(direct).collect(),
        filter: one_in(4).then(|| pick(&FILTERS).to_owned()),
        computed: computed(),
        limit: (many && one_in(3)).then(|| pick(&[1, 2])),
        aggregates: aggregates.map(|text| (format!("{name}_{}", &text[..3]), text.to_owned())).collect(),
        include_deleted: source.deletes == Deletes::Soft && one_in(2),
        ..Embed::default()
    };
    match fastrand::u8(..12) {
        0 => Embed { hidden: true, ..embed },
        1 => Embed { value: Some("note".into()), ..embed },
        2 => Embed { into: Some(format!("inner.{name}")), ..embed },
        3 | 4 if !many => {
            let (fields, rename) = (Some(vec!["note".into()]), [("note".into(), format!("{name}_note"))].into());
            Embed { flatten: true, fields, rename, computed: BTreeMap::new(), ..embed }
        }
        _ => embed,
    }
}

fn view(number: usize, projections: &[Projection], unique: bool) -> View {
    let (root, (fields, rename)) = (pick(projections), output());
    let mut view = View { name: format!("v{number}"), from: root.name, fields, rename, ..View::default() };
    (view.filter, view.computed) = (one_in(5).then(|| pick(&FILTERS[..3]).to_owned()), computed());
    view.constants.extend(one_in(8).then(|| ("kind".to_owned(), Constant("fixed".into()))));
    (view.timestamps, view.publish) = (one_in(6), root.publish);
    for number in 0..fastrand::usize(0..=3) {
        let above = fastrand::choice(&view.embed).filter(|_| !one_in(3));
        let path = above.map_or(format!("e{number}"), |above| format!("{}.e{number}", above.path));
        view.embed.push(embed(path, projections));
    }
    let index = |path: &str| ViewIndex { fields: vec![path.to_owned()], unique: true };
    if unique && one_in(2) && view.fields.as_ref().is_none_or(|fields| fields.iter().any(|column| column == "code")) {
        view.indexes.push(index("code"));
    }
    // A row joined on the root's whole key appears in one document at most, so its `code` is unique in the view too.
    if unique && one_in(3) {
        let matches = root.key.iter().map(|column| (column.clone(), column.clone())).collect();
        view.embed.push(Embed { path: "twin".into(), one: Some(pick(projections).name), matches, ..Embed::default() });
        view.indexes.push(index("twin.code"));
    }
    view
}
