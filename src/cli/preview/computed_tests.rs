//! Tests of a projection's `computed` and `omit`, run through `preview`.

use serde_json::{Value, json};

use super::column_tests::*;

const UNCHANGED: &str = "__debezium_unavailable_value";

/// The documents of a view of `a`, after these updates.
fn after(settings: &str, rows: Value) -> Outcome {
    run([settings, ""], "", rows.as_array().unwrap().iter().map(|values| row("a", values.clone())))
}

/// An update that has its old row.
fn update(before: Value, after: Value) -> Record {
    let (topic, key, mut value) = row("a", after);
    value["before"] = before;
    (topic, key, value)
}

#[test]
fn a_join_uses_computed_columns_and_checks_their_types() {
    let join = "fields: [], embed: [{as: b, one: b, match: {z: x}, value: id}]";
    let settings = ["computed: {x: ref.lowerAscii()}", "computed: {z: code.trim().lowerAscii()}, omit: [code]"];
    assert_eq!(silent(run(settings, join, joined(json!("Ab"), json!("aB  ")))), json!([{"_id": 1, "b": 7}]));
    let records = || joined(json!({"k": 40}), json!("40"));
    halts(run(["computed: {x: ref.k}", "computed: {z: code}"], join, records()), &["E6005", "a.x", "b.z"]);
    let cast = run(["computed: {x: ref.k}", "computed: {z: int(code)}"], join, records());
    assert_eq!(silent(cast), json!([{"_id": 1, "b": 7}]));
}

#[test]
fn an_expression_sees_the_completed_row_after_casts_and_aliases() {
    let settings = "types: {k: int}, aliases: {note: [remark]}, computed: {x: size(note) + k}";
    let rows = json!([{"id": 1, "remark": "abc", "k": "1"}, {"id": 1, "note": UNCHANGED, "k": "2"}]);
    assert_eq!(silent(after(settings, rows)), json!([{"_id": 1, "id": 1, "note": "abc", "k": 2, "x": 5}]));
    let rows = json!([{"id": 1, "p": 1, "q": 2}, {"id": 1, "q": 5}]);
    let settings = "format: debezium, updates: partial, columns: [id, p, q], computed: {x: p + q}";
    assert_eq!(silent(after(settings, rows))[0]["x"], 6);
}

#[test]
fn a_computed_column_takes_the_place_of_the_column_that_it_masks() {
    let settings = "computed: {mail: mail + '!', length: size(mail)}";
    let rows = json!([{"id": 1, "mail": "ab"}, {"id": 1, "mail": UNCHANGED}, {"id": 1, "mail": UNCHANGED}]);
    assert_eq!(silent(after(settings, rows)), json!([{"_id": 1, "id": 1, "length": 2, "mail": "ab!"}]));
    halts(
        after("computed: {mail: mail == null}", json!([{"id": 1, "Mail": "ab"}])),
        &["E5031", "`computed`", "`Mail`"],
    );
}

#[test]
fn an_unstored_input_that_is_unchanged_keeps_the_result_unless_another_input_changes() {
    for hidden in ["omit: [note]", "columns: [id, k, m]"] {
        let settings = format!("{hidden}, computed: {{x: size(note) + k}}");
        let then = |next| after(&settings, json!([{"id": 1, "note": "abc", "k": 1, "m": 1}, next]));
        let kept = then(json!({"id": 1, "note": UNCHANGED, "k": 1, "m": 2}));
        assert_eq!(silent(kept), json!([{"_id": 1, "id": 1, "k": 1, "m": 2, "x": 4}]));
        assert_eq!(silent(then(json!({"id": 1, "note": "a", "k": UNCHANGED, "m": 2})))[0]["x"], 2);
        halts(then(json!({"id": 1, "note": UNCHANGED, "k": 2, "m": 1})), &["E5004", "a.x", "\"note\"", "\"k\""]);
        halts(then(json!({"id": 2, "note": UNCHANGED, "k": 1, "m": 1})), &["E5004", "no earlier value"]);
    }
    let settings = "updates: partial, omit: [note], computed: {x: size(note)}";
    let records = [change("a", "c", json!({"id": 1, "note": "abc"})), row("a", json!({"id": 1, "k": 2}))];
    assert_eq!(silent(run([settings, ""], "", records)), json!([{"_id": 1, "id": 1, "k": 2, "x": 3}]));
}

#[test]
fn a_key_update_computes_from_the_old_rows_values() {
    let settings = "omit: [secret], computed: {x: size(note) + id, z: size(secret)}";
    let moved = update(json!({"id": 1}), json!({"id": 2, "note": UNCHANGED, "secret": UNCHANGED}));
    let found = run([settings, ""], "", [row("a", json!({"id": 1, "note": "abc", "secret": "s"})), moved]);
    assert_eq!(silent(found), json!([{"_id": 2, "id": 2, "note": "abc", "x": 5, "z": 1}]));
}

#[test]
fn a_key_shift_tells_its_rows_apart_by_their_source_values() {
    let values = |id, name| json!({"id": id, "name": name, "mail": name});
    let at = |lsn: i64, (topic, key, mut value): Record| {
        (value["source"]["lsn"], value["source"]["txId"]) = (lsn.into(), (lsn / 10).into());
        (topic, key, value)
    };
    let records = [
        at(1, change("a", "c", values(1, "p"))),
        at(2, change("a", "c", values(2, "q"))),
        at(11, update(values(1, "p"), values(2, "p"))),
        at(12, update(values(2, "q"), values(3, "q"))),
    ];
    let found = run(["computed: {x: name + string(id), mail: mail + '!'}", ""], "fields: [x, mail]", records);
    assert_eq!(silent(found), json!([{"_id": 2, "x": "p2", "mail": "p!"}, {"_id": 3, "x": "q3", "mail": "q!"}]));
}

#[test]
fn a_failure_names_the_column_and_no_value() {
    let error = after("computed: {x: int(code)}", json!([{"id": 1, "code": "hush"}])).unwrap_err();
    assert!(error.contains("E5016") && error.contains("a.x") && !error.contains("hush"), "{error}");
}

#[test]
fn an_omitted_column_may_be_dropped_but_not_misspelt_or_renamed() {
    let first = json!({"id": 1, "mail": "m", "k": 1});
    let dropped = after("omit: [mail]", json!([first, {"id": 2, "k": 2}]));
    assert_eq!(silent(dropped), json!([{"_id": 1, "id": 1, "k": 1}, {"_id": 2, "id": 2, "k": 2}]));
    halts(after("omit: [Mail]", json!([first])), &["E5031", "`omit`"]);
    halts(after("omit: [meil]", json!([first])), &["E5033", "`omit`", "`mail`"]);
    warns(after("omit: [password]", json!([first])), &["W5001", "`omit`", "a.password"]);
    let renamed = json!([first, {"id": 2, "address": "m", "k": 2}]);
    halts(after("omit: [mail]", renamed.clone()), &["E5033", "a.mail", "`address`"]);
    assert_eq!(
        silent(after("omit: [address], aliases: {address: [mail]}", renamed))[0],
        json!({"_id": 1, "id": 1, "k": 1})
    );
    halts(after("omit: [mail], computed: {x: mail}", json!([first, {"id": 2, "k": 2}])), &["E5030", "a.mail"]);
}

#[test]
fn settings_that_cannot_work_are_rejected() {
    for (settings, view, words) in [
        ("omit: [id]", "", "key column"),
        ("computed: {id: k}", "", "key column cannot be computed"),
        ("computed: {_meta: k}", "", "reserved"),
        ("computed: {x: 'k +'}", "", "not CEL"),
        ("computed: {x: k, z: x}", "", "cannot read the computed column"),
        ("omit: [t], orderBy: eventTime, eventTime: {column: t}", "", "`eventTime`"),
        ("omit: [mail], indexes: [{columns: [mail]}]", "", "omits \"mail\""),
        ("omit: [mail]", "fields: [mail]", "omits \"mail\""),
        ("omit: [mail]", "where: mail != null", "omits \"mail\""),
        ("columns: [id], computed: {x: k}", "fields: [k]", "not among"),
    ] {
        halts(run([settings, ""], view, []), &[words]);
    }
    silent(run(["columns: [id], types: {k: int}, computed: {x: k}, indexes: [{columns: [x]}]", ""], "fields: [x]", []));
}

#[test]
fn microseconds_order_a_computed_column_and_an_enum_is_its_label() {
    let times = column(micros(), json!([1_000_900, 1_000_100, 1_000_500]));
    assert_eq!(silent(ordered("computed: {z: x + duration('1s')}", "z", times))[0], json!([1, 2, 0]));
    let levels = || column(enumerated("low,high"), json!(["high", "low"]));
    assert_eq!(silent(ordered("computed: {z: \"x == 'high'\"}", "z", levels()))[0], json!([1, 0]));
    halts(ordered("computed: {z: \"x < 'high'\"}", "z", levels()), &["E6005", "b.z", "an enum"]);
    halts(run(["", "computed: {x: \"x < 'high'\"}"], "", levels()), &["E6005", "b.x", "an enum"]);
}
