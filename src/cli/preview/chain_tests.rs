//! Tests of views that read views, and of `group`, `having`, `matchAny` and `omit`, run through `preview`.

use serde_json::{Value, json};

use super::column_tests::*;

fn rows(topic: &str, all: Value) -> Vec<Record> {
    all.as_array().unwrap().iter().map(|values| row(topic, values.clone())).collect()
}

/// Runs the views on these rows of `a` and `b`.
fn on(views: &str, a: Value, b: Value) -> Outcome {
    run_views(["", ""], views, [rows("a", a), rows("b", b)].concat())
}

#[test]
fn a_groups_id_is_its_keys_and_null_is_a_key() {
    let a = json!([{"id": 1, "k": "x", "m": 1}, {"id": 2, "k": null, "m": 1}, {"id": 3, "k": "x", "m": 1.0}]);
    let grouped = |by: &str| {
        let views =
            format!("{{name: g, from: a, group: {{by: [{by}], aggregates: {{ms: countDistinct(m), s: sum(id)}}}}}}");
        silent(on(&format!("{{name: v, from: g, fields: [ms, s]}}, {views}"), a.clone(), json!([])))
    };
    assert_eq!(grouped("k"), json!([{"_id": null, "ms": 1, "s": 2}, {"_id": "x", "ms": 1, "s": 4}]));
    assert_eq!(grouped("k, m")[0], json!({"_id": {"k": null, "m": 1}, "ms": 1, "s": 2}));
    assert_eq!(grouped(""), json!([{"_id": {}, "ms": 1, "s": 6}]));
}

#[test]
fn types_survive_a_view_and_a_group() {
    let levels = [(1, "high"), (2, "low"), (3, "medium"), (4, "low")];
    let level = |(id, level)| typed("b", "x", enumerated("low,medium,high"), json!({"id": id, "a": 1, "x": level}));
    let times = [(1, 7_003), (2, 7_001), (3, 7_002), (4, 7_001)];
    let time = |(id, at)| typed("b", "x", micros(), json!({"id": id, "a": 1, "x": at}));
    let views = "{name: u, from: b, computed: {copy: x}}, {name: v, from: a, fields: [], embed: [
        {as: first, many: u, match: {a: id}, sort: [-copy], limit: 2, value: id},
        {as: groups, many: u, match: {a: id}, group: {by: [x], aggregates: {ids: sum(id)}}, value: ids}]}";
    for records in [levels.map(level), times.map(time)] {
        let found = run_views(["", ""], views, records.into_iter().chain(rows("a", json!([{"id": 1}]))));
        assert_eq!(silent(found), json!([{"_id": 1, "first": [1, 3], "groups": [6, 3, 1]}]));
    }
}

#[test]
fn names_and_types_are_checked_through_a_view() {
    let (a, b) = (json!([{"id": 1, "code": 7}]), json!([{"id": 1, "code": "7", "other": 1}]));
    let joined = |upstream: &str, column: &str| {
        let reader = format!("{{name: v, from: a, embed: [{{as: u, one: u, match: {{{column}: code}}}}]}}");
        on(&format!("{{name: u, from: b, {upstream}}}, {reader}"), a.clone(), b.clone())
    };
    halts(joined("rename: {code: text}", "text"), &["E6005", "b.code, which holds text", "a.code"]);
    halts(joined("computed: {text: string(other)}", "text"), &["E6005", "text, which holds text", "int(x)"]);
    halts(joined("fields: [other]", "id"), &["E0002", "the view u shows no field \"id\"", "_id"]);
    halts(joined("omit: [code]", "code"), &["E0002", "the view u shows no field \"code\""]);
    halts(joined("group: {by: [other]}", "othre"), &["E0002", "did you mean \"other\"?"]);
    halts(joined("", "Other"), &["E5031", "b.Other"]);
    warns(joined("", "absent"), &["W5001", "b.absent"]);
    halts(on("{name: v, from: u}, {name: u, from: v}", a.clone(), b.clone()), &["E0002", "v reads u reads v"]);
}

#[test]
fn an_array_joins_by_its_items_from_either_side() {
    let (a, b) = (
        json!([{"id": 1, "bs": [3, null, 2, 3, 9]}, {"id": 2, "bs": []}]),
        json!([{"id": 2, "as": [1, 1, 2]}, {"id": 3, "as": null}]),
    );
    let joined = |join: &str| {
        on(&format!("{{name: v, from: a, fields: [], embed: [{{as: b, many: b, {join}}}]}}"), a.clone(), b.clone())
    };
    assert_eq!(silent(joined("matchAny: {id: bs}, value: id")), json!([{"_id": 1, "b": [2, 3]}, {"_id": 2, "b": []}]));
    assert_eq!(silent(joined("matchAny: {id: bs}, value: id, sort: [-id], limit: 1"))[0]["b"], json!([3]));
    assert_eq!(silent(joined("matchAny: {as: id}, value: id")), json!([{"_id": 1, "b": [2]}, {"_id": 2, "b": [2]}]));
    let counted = joined("matchAny: {as: id}, hidden: true, aggregates: {rows: count}");
    assert_eq!(silent(counted), json!([{"_id": 1, "rows": 1}, {"_id": 2, "rows": 1}]));
    halts(joined("match: {id: bs}"), &["E6005", "a.bs, which holds arrays", "`matchAny`"]);
    let texts = on(
        "{name: v, from: a, embed: [{as: b, many: b, matchAny: {id: bs}}]}",
        json!([{"id": 1, "bs": ["2"]}]),
        b.clone(),
    );
    halts(texts, &["E6005", "an item of a.bs, which holds text"]);
}

#[test]
fn a_link_is_sorted_and_filtered_by_its_other_side() {
    let a = json!([{"id": 1, "name": "Zeta"}, {"id": 2, "name": "Alpha"}]);
    let b = json!([{"id": 1, "from": 1, "to": 1}, {"id": 2, "from": 1, "to": 7}, {"id": 3, "from": 1, "to": 2}]);
    for (other, sort) in
        [("flatten: true", "name"), ("flatten: true, fields: [name]", "name"), ("hidden: true", "other.name")]
    {
        let views = format!(
            "{{name: v, from: a, fields: [], having: size(links) > 0, embed: [
                {{as: links, many: b, match: {{from: id}}, having: other != null, sort: [{sort}], limit: 2, value: to}},
                {{as: links.other, one: a, match: {{id: to}}, {other}}}]}}"
        );
        assert_eq!(silent(on(&views, a.clone(), b.clone())), json!([{"_id": 1, "links": [2, 1]}]), "{other}");
    }
}

#[test]
fn omitted_fields_are_read_but_not_shown() {
    let (a, b) =
        (json!([{"id": 1, "mail": "m", "json": {"p": 1, "q": 2}}]), json!([{"id": 5, "a": 1, "cost": 3, "mail": "n"}]));
    let view = |omit: &str| {
        let embeds = "{as: b, many: b, match: {a: id}, omit: [cost, mail, a]}, {as: f, one: b, match: {a: id}, flatten: true, omit: [id, mail, cost]}";
        on(
            &format!("{{name: v, from: a, computed: {{c: 'b[0].cost'}}, omit: [{omit}], embed: [{embeds}]}}"),
            a.clone(),
            b.clone(),
        )
    };
    assert_eq!(
        silent(view("json.p")),
        json!([{"_id": 1, "id": 1, "mail": "m", "json": {"q": 2}, "b": [{"id": 5}], "a": 1, "c": 3}])
    );
    halts(view("meil"), &["E5033", "a.meil", "`mail`"]);
}

#[test]
fn a_failing_row_under_a_hidden_embed_halts_only_a_document_that_counts_it() {
    let views = "{name: v, from: a, fields: [], embed: [
        {as: b, many: b, match: {a: id}, hidden: true, computed: {share: 6 / parts}, aggregates: {shares: sum(share)}}]}";
    let b = json!([{"id": 1, "a": 1, "parts": 2}, {"id": 2, "a": 2, "parts": 0}, {"id": 3, "a": 1, "parts": 3}]);
    assert_eq!(silent(on(views, json!([{"id": 1}]), b.clone())), json!([{"_id": 1, "shares": 5}]));
    halts(
        on(views, json!([{"id": 1}, {"id": 2}]), b),
        &["E6004", "in the view v, the computed field share", "row 2 of b"],
    );
    halts(
        on("{name: v, from: a, group: {by: [k]}}", json!([{"id": 1, "k": [1]}]), json!([])),
        &["E6005", "groups by a.k"],
    );
}

fn people() -> (Value, Value) {
    let a = json!([{"id": 1, "b": 7, "amount": 5, "info": {"b": 7}}, {"id": 2, "b": 7, "amount": 7, "info": null}]);
    (a, json!([{"id": 7, "name": "Ann", "mail": "m"}]))
}

#[test]
fn a_path_is_never_taken_for_a_column() {
    let (a, b) = people();
    let view = |view: &str| on(view, a.clone(), b.clone());
    for uses in ["embed: [{as: x, one: b, match: {id: info.b}}]", "fields: [info.b]"] {
        halts(view(&format!("{{name: v, from: a, {uses}}}")), &["E5031", "a.info.b", "computed: {NAME: info.b}"]);
    }
    halts(view("{name: v, from: b, embed: [{as: x, many: a, matchAny: {info.b: id}}]}"), &["E5031", "a.info.b"]);
    let nested = "{name: u, from: a, embed: [{as: x, one: b, match: {id: b}}]}";
    halts(view(&format!("{nested}, {{name: v, from: u, fields: [x.name]}}")), &["E0002", "\"x.name\" of the view u"]);
    halts(run(["omit: [info.b]", ""], "", rows("a", a.clone())), &["E5031", "omit the whole column"]);
    assert_eq!(silent(view("{name: v, from: a, group: {by: [info.b]}}"))[1], json!({"_id": 7, "info": {"b": 7}}));
}

#[test]
fn a_path_through_an_embed_must_lead_to_one_value() {
    let (a, b) = people();
    let view = |embed: &str, rest: &str| {
        on(
            &format!("{{name: v, from: a, embed: [{{as: x, match: {{id: b}}, {embed}}}], {rest}}}"),
            a.clone(),
            b.clone(),
        )
    };
    let by = |path: &str| format!("group: {{by: [{path}], aggregates: {{rows: count}}}}");
    assert_eq!(silent(view("one: b", &by("x.name"))), json!([{"_id": "Ann", "x": {"name": "Ann"}, "rows": 2}]));
    halts(view("one: b, fields: [mail]", &by("x.name")), &["E0002", "the embed x shows no field \"name\""]);
    warns(view("one: b", &by("x.nmae")), &["W5001", "b.nmae", "`name`"]);
    halts(view("one: b, flatten: true", &by("x.name")), &["E0002", "write \"name\""]);
    halts(view("one: b, flatten: true", "omit: [x.mail]"), &["E0002", "write \"mail\""]);
    halts(view("one: b", "omit: [mail]"), &["E5033", "the embed x shows it"]);
    for many in ["many: b", "many: b, hidden: true"] {
        halts(view(many, "group: {aggregates: {ids: sum(x.id)}}"), &["E0002", "the array x", "`aggregates`"]);
    }
    let read = |fields: &str| {
        let views = format!(
            "{{name: u, from: a, embed: [{{as: x, one: b, match: {{id: b}}, {fields}}}]}},
             {{name: v, from: u, where: x.nmae == 'Ann'}}"
        );
        on(&views, a.clone(), b.clone())
    };
    warns(read(""), &["W5001", "b.nmae"]);
    halts(read("fields: [name]"), &["E0002", "the view u shows no field \"x.nmae\""]);
}

#[test]
fn an_omitted_column_cannot_be_read_through_a_view_or_an_embed() {
    for views in [
        "{name: u, from: b}, {name: v, from: u, where: mail == null}",
        "{name: u, from: b}, {name: v, from: a, embed: [{as: x, one: u, match: {mail: b}}]}",
        "{name: v, from: a, embed: [{as: x, one: b, match: {id: b}}], having: x.mail == null}",
        "{name: v, from: a, embed: [{as: x, one: b, match: {id: b}}], group: {by: [x.mail]}}",
    ] {
        halts(run_views(["", "omit: [mail]"], views, []), &["E0002", "\"b\" does not store \"mail\""]);
    }
    for name in ["Mail", "mial"] {
        halts(run([&format!("computed: {{{name}: sha256(mail)}}"), ""], "", []), &["E0002", "beside its hash"]);
    }
    silent(run(["computed: {mail_hash: sha256(mail)}", ""], "", rows("a", people().1)));
}

#[test]
fn an_expression_cannot_read_the_totals_of_its_own_group() {
    let view = |rest: &str| {
        let group = "group: {aggregates: {amount: sum(amount), rows: count}}";
        on(&format!("{{name: v, from: a, {group}, {rest}}}"), people().0, json!([]))
    };
    for rest in ["having: amount > 6", "where: rows > 1", "computed: {mean: amount / rows}"] {
        halts(view(rest), &["E0002", "comes from `group`", "a second view"]);
    }
    for rest in ["where: amount > 6", "having: row.amount > 6"] {
        assert_eq!(silent(view(rest)), json!([{"_id": {}, "amount": 7, "rows": 1}]));
    }
}
