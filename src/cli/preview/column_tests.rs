//! Tests of the checks on column names and types, and of sort order, run through `preview`.

use bson::Bson;
use serde_json::{Value, json};

use super::build;
use crate::base::value::relaxed;
use crate::decode::Decoder;
use crate::kafka::Message;
use crate::kafka::events_file::Entry;

/// A topic, a key and a value.
pub(super) type Record = (String, Value, Value);
/// The documents of the view `v` and the warnings, or the error.
pub(super) type Outcome = Result<(Value, Vec<String>), String>;

/// A Debezium change event from PostgreSQL. The Kafka key is null.
pub(super) fn change(topic: &str, operation: &str, row: Value) -> Record {
    let source = json!({"connector": "postgresql", "table": topic});
    let (before, after) = if operation == "d" { (&row, &Value::Null) } else { (&Value::Null, &row) };
    let value = json!({"op": operation, "before": before, "after": after, "source": source});
    (topic.to_owned(), Value::Null, value)
}

pub(super) fn row(topic: &str, row: Value) -> Record {
    change(topic, "u", row)
}

/// An update with a schema, in which `column` has the type `of`.
pub(super) fn typed(topic: &str, column: &str, mut of: Value, values: Value) -> Record {
    of["field"] = column.into();
    let (topic, key, payload) = row(topic, values);
    let schema = json!({"type": "struct", "fields": [{"type": "struct", "field": "after", "fields": [of]}]});
    (topic, key, json!({"schema": schema, "payload": payload}))
}

pub(super) fn enumerated(labels: &str) -> Value {
    json!({"type": "string", "name": "io.debezium.data.Enum", "parameters": {"allowed": labels}})
}

pub(super) fn micros() -> Value {
    json!({"type": "int64", "name": "io.debezium.time.MicroTimestamp"})
}

/// `settings` are those of the projections `a` and `b`.
pub(super) fn run(settings: [&str; 2], view: &str, records: impl IntoIterator<Item = Record>) -> Outcome {
    run_views(settings, &format!("{{name: v, from: a, {view}}}"), records)
}

/// `views` are the items of the pipeline's list of views.
pub(super) fn run_views(settings: [&str; 2], views: &str, records: impl IntoIterator<Item = Record>) -> Outcome {
    let [a, b] =
        settings.map(|more| if more.contains("key:") { more.to_owned() } else { format!("key: [id], {more}") });
    let text = format!(
        "{{apiVersion: viewkeeper.dev/v1alpha1, kind: Pipeline, metadata: {{name: p}}, spec: {{
          projections: [{{name: a, topic: a, {a}}}, {{name: b, topic: b, {b}}}], views: [{views}]}}}}"
    );
    let pipeline = crate::pipeline::parse(&text).map_err(|error| error.to_string())?;
    let bytes = |json: Value| (!json.is_null()).then(|| json.to_string().into_bytes());
    let entry = |(topic, key, value)| {
        let message = Message { key: bytes(key), value: bytes(value), headers: Vec::new() };
        Ok(Entry { line: 1, topic, message, ..Entry::default() })
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let found =
        runtime.block_on(build(pipeline.into(), Decoder::default(), records.into_iter().map(entry), &["v".to_owned()]));
    let found = found.map_err(|fault| fault.into_error().to_string())?;
    let document = |raw: bson::RawDocumentBuf| {
        let mut document = bson::Document::try_from(raw).unwrap();
        document.remove("_meta");
        relaxed(Bson::Document(document))
    };
    Ok((
        found.collections.into_iter().flatten().map(document).collect(),
        found.warnings.iter().map(ToString::to_string).collect(),
    ))
}

#[track_caller]
pub(super) fn silent(outcome: Outcome) -> Value {
    let (documents, warnings) = outcome.unwrap();
    assert_eq!(warnings, [""; 0]);
    documents
}

#[track_caller]
fn mentions(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}

#[track_caller]
pub(super) fn halts(outcome: Outcome, words: &[&str]) {
    mentions(&outcome.unwrap_err(), words);
}

#[track_caller]
pub(super) fn warns(outcome: Outcome, words: &[&str]) -> Value {
    let (documents, warnings) = outcome.unwrap();
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    mentions(&warnings[0], words);
    documents
}

pub(super) const JOIN: &str = "fields: [], embed: [{as: b, one: b, match: {code: ref}, value: id}]";

pub(super) fn joined(reference: Value, code: Value) -> [Record; 2] {
    [row("a", json!({"id": 1, "ref": reference})), row("b", json!({"id": 7, "code": code}))]
}

/// Embeds `rows` of `b`, ordered by `sort`. Returns their ids in that order, and the least and the greatest `x`.
pub(super) fn ordered(settings: &str, sort: &str, rows: Vec<Record>) -> Outcome {
    let view = format!(
        "fields: [], embed: [{{as: ids, many: b, match: {{a: id}}, sort: [{sort}], value: id,
         aggregates: {{least: min(x), most: max(x)}}}}]"
    );
    let (documents, warnings) = run(["", settings], &view, [row("a", json!({"id": 1}))].into_iter().chain(rows))?;
    Ok((json!([documents[0]["ids"], documents[0]["least"], documents[0]["most"]]), warnings))
}

pub(super) fn column(of: Value, values: Value) -> Vec<Record> {
    let with = |(id, x): (usize, &Value)| typed("b", "x", of.clone(), json!({"id": id, "a": 1, "x": x}));
    values.as_array().unwrap().iter().enumerate().map(with).collect()
}

#[test]
fn a_join_of_different_kinds_halts_until_a_cast_mends_it() {
    for (code, holds) in [(json!("40"), "text"), (json!({"scale": 0, "value": "KA=="}), "objects")] {
        let records = || joined(json!(40), code.clone());
        let column = format!("b.code, which holds {holds}");
        halts(run(["", ""], JOIN, records()), &["E6005", &column, "a.ref", "`decimal`"]);
        assert_eq!(silent(run(["", "types: {code: decimal}"], JOIN, records())), json!([{"_id": 1, "b": 7}]));
    }
    halts(run(["", ""], JOIN, joined(json!([40]), json!(40))), &["E6005", "a.ref, which holds arrays"]);
    halts(run(["", ""], JOIN, joined(json!([40]), json!([40]))), &["E6005", "arrays"]);
    assert_eq!(silent(run(["", ""], JOIN, joined(json!(40), json!(40.0)))), json!([{"_id": 1, "b": 7}]));
    assert_eq!(silent(run(["", ""], JOIN, joined(json!(null), json!("40")))), json!([{"_id": 1, "b": null}]));
}

#[test]
fn in_a_schemaless_source_it_is_a_warning() {
    let bare = |topic: &str, row| (topic.to_owned(), Value::Null, row);
    let records = [bare("a", json!({"id": 1, "ref": 40})), bare("b", json!({"id": 7, "code": "40"}))];
    let documents = warns(run(["format: basic"; 2], JOIN, records), &["W6001", "b.code", "a.ref"]);
    assert_eq!(documents, json!([{"_id": 1, "b": null}]));
    let sparse = [bare("a", json!({"id": 1, "x": 1})), bare("a", json!({"id": 1, "y": "z"}))];
    silent(run(["format: basic", ""], "fields: [x, 'y']", sparse));
}

#[test]
fn padded_text_is_not_joined_in_silence() {
    let from = |connector: &str| {
        joined(json!("AB"), json!("AB  ")).map(|(topic, key, mut value)| {
            value["source"]["connector"] = connector.into();
            (topic, key, value)
        })
    };
    halts(run(["", ""], JOIN, from("sqlserver")), &["E6005", "b.code, which is padded", "`char`"]);
    warns(run(["", ""], JOIN, from("oracle")), &["W6001", "padded"]);
    let casts = ["types: {ref: char}", "types: {code: char}"];
    assert_eq!(silent(run(casts, JOIN, from("sqlserver"))), json!([{"_id": 1, "b": 7}]));
    assert_eq!(silent(run(["", ""], JOIN, joined(json!("AB  "), json!("AB  ")))), json!([{"_id": 1, "b": 7}]));
}

#[test]
fn a_comparison_that_can_never_hold_halts() {
    let flags = || [row("a", json!({"id": 1, "open": 1})), row("a", json!({"id": 2, "open": true}))];
    let both = json!([{"_id": 1}, {"_id": 2}]);
    for filter in [
        "row.?open.orValue(false) != true",
        "open == true",
        "open != 0",
        "open in [true]",
        "open && id > 0",
        "open == id",
    ] {
        halts(run(["", ""], &format!("fields: [], where: '{filter}'"), flags()), &["E6005", "a.open", "`bool`"]);
    }
    assert_eq!(silent(run(["types: {open: bool}", ""], "fields: [], where: open == true", flags())), both);
    assert_eq!(silent(run(["", ""], "fields: [], where: open == true || open == 1", flags())), both);
    assert_eq!(silent(run(["", ""], "fields: [], where: open != null", flags())), both);

    let day =
        || [typed("a", "due", json!({"type": "int32", "name": "io.debezium.time.Date"}), json!({"id": 1, "due": 1}))];
    halts(run(["", ""], "where: due == '1970-01-02'", day()), &["E6005", "a.due, which holds dates", "timestamp("]);
    let view = "fields: [], where: due == timestamp('1970-01-02T00:00:00Z')";
    assert_eq!(silent(run(["", ""], view, day())), json!([{"_id": 1}]));
}

#[test]
fn an_embeds_fields_are_checked_like_its_columns() {
    let outcome = |embed: &str, expression: &str| {
        let view = format!(
            "fields: [], computed: {{x: '{expression}'}}, embed: [{{as: e, hidden: true, match: {{id: id}}, {embed}}}]"
        );
        run(["", ""], &view, [row("a", json!({"id": 1})), row("b", json!({"id": 1, "open": 1}))])
    };
    for (embed, read) in [("one: b", "e.FIELD"), ("many: b", "e.all(it, it.FIELD)")] {
        let reading = |field: &str| read.replace("FIELD", field);
        assert_eq!(silent(outcome(embed, &reading("open == 1"))), json!([{"_id": 1, "x": true}]));
        halts(outcome(embed, &reading("open == true")), &["E6005", "b.open"]);
        halts(outcome(embed, &reading("Open == 1")), &["E5031", "b.Open"]);
        warns(outcome(embed, &reading("opne == 1")), &["W5001", "b.opne"]);
        halts(outcome(&format!("{embed}, fields: [id]"), &reading("open == 1")), &["E0002", "shows no field \"open\""]);
        halts(outcome(&format!("{embed}, rename: {{open: up}}"), &reading("up == true")), &["E6005", "b.open"]);
    }
    silent(outcome("one: b, fields: [id]", "has(e.open)"));
}

#[test]
fn a_key_that_changes_type_halts_even_at_a_delete() {
    for later in ["u", "d"] {
        let records = || [row("a", json!({"id": 5})), change("a", later, json!({"id": "5"}))];
        halts(run(["", ""], "", records()), &["E5032", "a.id", "numbers and text"]);
        let left = if later == "u" { json!([{"_id": "5", "id": "5"}]) } else { json!([]) };
        assert_eq!(silent(run(["types: {id: string}", ""], "", records())), left);
    }
}

#[test]
fn a_name_in_another_case_halts_and_an_absent_one_warns() {
    let records = || [row("a", json!({"id": 1, "phone": "7"}))];
    for (settings, view) in [
        ("columns: [id, Phone]", ""),
        ("types: {PHONE: int}", ""),
        ("indexes: [{columns: [-Phone]}]", ""),
        ("", "fields: [Phone]"),
        ("", "where: Phone == null"),
    ] {
        halts(run([settings, ""], view, records()), &["E5031", "`phone`"]);
    }
    warns(run(["", ""], "fields: [phon]", records()), &["W5001", "a.phon", "`phone`"]);
    warns(run(["types: {fax: int}", ""], "", records()), &["W5001", "`types` names a.fax"]);
    silent(run(["", ""], "fields: [phone]", [change("a", "d", json!({"id": 1}))]));
}

#[test]
fn a_picked_field_need_not_be_a_column() {
    let records = || [row("a", json!({"id": 1, "label": "x"})), row("b", json!({"id": 1, "size": {"width": 3}}))];
    let path = "fields: [], embed: [{as: e, one: b, match: {id: id}, value: size.width}]";
    assert_eq!(silent(run(["", ""], path, records())), json!([{"_id": 1, "e": 3}]));
    let guest = "fields: [], embed: [{as: e, one: b, match: {id: id}, value: label},
      {as: e.f, one: a, match: {id: id}, flatten: true}]";
    assert_eq!(silent(run(["", ""], guest, records())), json!([{"_id": 1, "e": "x"}]));
}

#[test]
fn a_renamed_column_halts_until_it_has_an_alias() {
    let records = || {
        let closed = |id, name: &str| row("a", json!({"id": id, name: "2030-01-01"}));
        [closed(1, "closed_on"), closed(2, "ended_on"), row("a", json!({"id": 3, "ended_on": null}))]
    };
    let open = |name| format!("fields: [], where: {name} == null");
    halts(run(["", ""], &open("closed_on"), records()), &["E5030", "a.closed_on", "aliases"]);
    halts(run(["", ""], &open("ended_on"), records()), &["E5030", "aliases: {ended_on: [closed_on]}"]);
    for (name, other) in [("ended_on", "closed_on"), ("closed_on", "ended_on")] {
        let settings = format!("aliases: {{{name}: [{other}]}}, columns: [id, {name}], types: {{{name}: date}}");
        assert_eq!(silent(run([&settings, ""], &open(name), records())), json!([{"_id": 3}]));
    }
    warns(run(["", ""], "fields: [id]", records()), &["W5002", "a.closed_on"]);
    halts(run(["aliases: {x: [id]}", ""], "", records()), &["aliases.x[0]", "also names"]);
    halts(run(["aliases: {x: [z], w: [z]}", ""], "", records()), &["an alias of \"w\" too"]);
}

#[test]
fn an_alias_reaches_keys_and_unchanged_values() {
    let keyed = |key: Value, (topic, _, value)| (topic, key, value);
    let records = [
        keyed(json!({"id": 1}), row("a", json!({"id": 1, "body": "long"}))),
        keyed(json!({"id": 2}), row("a", json!({"id": 2, "body": "short"}))),
        keyed(json!({"nr": 1}), row("a", json!({"nr": 1, "text": "__debezium_unavailable_value"}))),
        keyed(json!({"nr": 2}), change("a", "d", json!({"nr": 2}))),
    ];
    let documents = silent(run(["aliases: {id: [nr], text: [body]}", ""], "", records));
    assert_eq!(documents, json!([{"_id": 1, "id": 1, "text": "long"}]));
}

#[test]
fn a_change_that_is_sent_again_does_not_lose_a_column_that_was_added_since() {
    let at = |lsn: i64, values| {
        let (topic, key, mut value) = row("a", values);
        (value["source"]["lsn"], value["source"]["ts_ms"]) = (lsn.into(), lsn.into());
        (topic, key, value)
    };
    let (old, new) = (at(1, json!({"id": 1})), at(2, json!({"id": 1, "x": 2})));
    assert_eq!(silent(run(["", ""], "fields: [x]", [old.clone(), new, old])), json!([{"_id": 1, "x": 2}]));
}

#[test]
fn a_snapshot_ends_the_warning_about_a_dropped_column() {
    let (topic, key, mut last) = change("a", "r", json!({"id": 1}));
    last["source"]["snapshot"] = "last".into();
    let dropped = vec![row("a", json!({"id": 1, "x": 1})), row("a", json!({"id": 2}))];
    warns(run(["", ""], "", dropped.clone()), &["W5002", "a.x"]);
    silent(run(["columns: [id]", ""], "", dropped.clone()));
    silent(run(["", ""], "", [dropped, vec![(topic, key, last)]].concat()));
}

#[test]
fn a_large_value_that_turns_null_warns_unless_the_old_row_is_sent() {
    let with = |numbers: Value| row("a", json!({"id": 1, "numbers": numbers}));
    let large = with(json!(vec![0.5; 400]));
    warns(run(["", ""], "", [large.clone(), with(json!(null))]), &["W5003", "a.numbers", "REPLICA IDENTITY FULL"]);
    silent(run(["", ""], "", [with(json!([0.5])), with(json!(null))]));
    silent(run(["", ""], "", [large.clone(), with(json!([0.5])), with(json!(null))]));
    let mut full = with(json!(null));
    full.2["before"] = large.2["after"].clone();
    silent(run(["", ""], "", [large, full]));
}

#[test]
fn keys_and_joins_within_a_millisecond_stay_apart() {
    let at = |topic, id, micro: i64| typed(topic, "at", micros(), json!({"id": id, "at": 1_000_000 + micro}));
    let records = [at("a", 1, 0), at("a", 2, 1), at("a", 3, 999), at("b", 7, 1), at("b", 8, 0), at("b", 9, 2)];
    let view = "fields: [at], embed: [{as: b, many: b, match: {at: at}, value: id}]";
    let date = json!({"$date": "1970-01-01T00:00:01Z"});
    let expected = json!([
        {"_id": {"date": date, "extraNanos": 1000}, "at": date, "b": [7]},
        {"_id": {"date": date, "extraNanos": 999_000}, "at": date, "b": []},
        {"_id": date, "at": date, "b": [8]},
    ]);
    assert_eq!(silent(run(["key: [at]", ""], view, records.clone())), expected);
    let texts = ["1970-01-01T00:00:01.000001Z", "1970-01-01T00:00:01.000999Z", "1970-01-01T00:00:01Z"];
    let documents = silent(run(["key: [at], types: {at: string}", ""], "fields: []", records));
    assert_eq!(documents, json!(texts.map(|text| json!({"_id": text}))));
}

#[test]
fn each_type_brings_its_order() {
    let date = json!({"$date": "1970-01-01T00:00:00Z"});
    let zoned = json!({"type": "string", "name": "io.debezium.time.ZonedTimestamp"});
    let time = json!({"type": "int64", "name": "io.debezium.time.MicroTime"});
    let (hour, long) = (3_600_000_000_i64, format!("0.{}", "3".repeat(40)));
    for (settings, of, values, least, most) in [
        ("", micros(), json!([20, 300, 7]), date.clone(), date.clone()),
        (
            "",
            zoned,
            json!(["1970-01-01T00:00:00.00002Z", "1970-01-01T01:00:00.0003+01:00", "1970-01-01T00:00:00Z"]),
            date.clone(),
            date,
        ),
        ("", enumerated("some\\, few,many,all"), json!(["many", "all", "some, few"]), json!("some, few"), json!("all")),
        ("", time, json!([99 * hour, 100 * hour, -hour]), json!("-01:00:00"), json!("100:00:00")),
        (
            "types: {x: decimal}",
            json!({"type": "string"}),
            json!(["2", "NaN", long]),
            json!(long),
            json!({"$numberDecimal": "NaN"}),
        ),
    ] {
        let rows = column(of, values);
        assert_eq!(silent(ordered(settings, "x", rows.clone())), json!([[2, 0, 1], least, most]));
        assert_eq!(silent(ordered(settings, "-x", rows))[0], json!([1, 0, 2]));
    }
}

#[test]
fn nulls_go_where_sort_says() {
    let rows = || column(json!({"type": "int32"}), json!([2, null, 1]));
    for (sort, ids) in [
        ("x", [1, 2, 0]),
        ("x nulls first", [1, 2, 0]),
        ("x NULLS LAST", [2, 0, 1]),
        ("-x", [0, 2, 1]),
        ("-x nulls last", [0, 2, 1]),
        ("-x nulls first", [1, 0, 2]),
    ] {
        assert_eq!(silent(ordered("", sort, rows()))[0], json!(ids), "{sort}");
    }
}

#[test]
fn an_enum_follows_its_latest_labels() {
    let at = |id, labels, x| typed("b", "x", enumerated(labels), json!({"id": id, "a": 1, "x": x}));
    let grown = vec![at(0, "s,l", "l"), at(1, "s,l", "s"), at(2, "s,m,l", "m"), at(3, "s,l", "s")];
    assert_eq!(silent(ordered("", "x", grown.clone()))[0], json!([1, 3, 2, 0]));
    assert_eq!(silent(ordered("types: {x: string}", "x", grown))[0], json!([0, 2, 1, 3]));
    let unlisted = vec![at(0, "s,l", "huge"), at(1, "s,l", "l")];
    assert_eq!(warns(ordered("", "x", unlisted), &["W6002", "b.x"])[0], json!([1, 0]));
}

#[test]
fn an_expression_on_numbers_in_text_or_on_a_total_is_checked_too() {
    let stated = json!({"type": "string", "parameters": {"__debezium.source.column.type": "NUMERIC"}});
    let prices = json!({"id": 1, "net": "95.00", "tax": "120.00"});
    for view in ["where: net < tax", "computed: {x: net + tax}"] {
        halts(run(["", ""], view, [typed("a", "net", stated.clone(), prices.clone())]), &["E6005", "a.net"]);
        warns(run(["types: {tax: string}", ""], view, [row("a", prices.clone())]), &["W6002", "a.net"]);
    }
    silent(run(["", ""], "where: net == '95.00', computed: {x: net + ' EUR'}", [typed("a", "net", stated, prices)]));

    let view =
        "computed: {any: most == true}, embed: [{as: e, many: b, match: {id: id}, aggregates: {most: max(open)}}]";
    let records = [row("a", json!({"id": 1})), row("b", json!({"id": 1, "open": 1}))];
    halts(run(["", ""], view, records), &["E6005", "give b.open the cast `bool`"]);
    let time = json!({"type": "int32", "name": "io.debezium.time.Time"});
    let opens = [typed("a", "at", time, json!({"id": 1, "at": 34_200_000}))];
    assert_eq!(silent(run(["", ""], "fields: [], where: at == '09:30'", opens)), json!([{"_id": 1}]));
}

#[test]
fn a_cast_does_not_make_two_keys_one_in_silence() {
    let keyed = |operation, id: Value| {
        let (topic, _, value) = change("a", operation, json!({"id": id}));
        (topic, json!({"id": id}), value)
    };
    let long = 1_i64 << 53;
    for (cast, one, other) in [("int", json!("01"), json!("1")), ("double", json!(long), json!(long + 1))] {
        let settings = format!("types: {{id: {cast}}}");
        let both = [keyed("c", one.clone()), keyed("c", other)];
        halts(run([&settings, ""], "", both), &["E5020", "`id` until it is cast"]);
        assert_eq!(silent(run([&settings, ""], "", [keyed("c", one.clone()), keyed("d", one)])), json!([]));
    }
    let retyped = [keyed("c", json!(41)), keyed("u", json!("41.00"))];
    halts(run(["", ""], "", retyped.clone()), &["E5032", "give a.id the cast `decimal`"]);
    assert_eq!(silent(run(["types: {id: decimal}", ""], "fields: []", retyped)), json!([{"_id": 41}]));
}

#[test]
fn a_negation_that_yaml_takes_for_a_tag_is_refused() {
    for filter in ["!gone ", "! gone", "!gone && id > 0", "!(gone) "] {
        halts(run(["", ""], &format!("where: {filter}"), []), &["E0002", "quotes"]);
    }
    let records = [row("a", json!({"id": 1, "gone": true})), row("a", json!({"id": 2, "gone": false}))];
    assert_eq!(silent(run(["", ""], "fields: [], where: !!str '!gone'", records)), json!([{"_id": 2}]));
}

#[test]
fn numbers_in_text_are_not_ordered_in_silence() {
    let stated = json!({"type": "string", "parameters": {"__debezium.source.column.type": "NUMERIC"}});
    let (text, prices) = (json!({"type": "string"}), json!(["10.50", "9.50"]));
    halts(ordered("", "x", column(stated.clone(), prices.clone())), &["E6005", "b.x", "`decimal`"]);
    assert_eq!(silent(ordered("types: {x: decimal}", "x", column(stated, prices.clone())))[0], json!([1, 0]));
    warns(ordered("", "x", column(text.clone(), prices.clone())), &["W6002", "b.x"]);
    silent(ordered("types: {x: string}", "x", column(text.clone(), prices)));
    silent(ordered("", "x", column(text, json!(["10115", "9000"]))));
    let retyped = vec![row("b", json!({"id": 0, "a": 1, "x": 10})), row("b", json!({"id": 1, "a": 1, "x": "9"}))];
    halts(ordered("", "x", retyped), &["E6005", "orders by b.x, which holds numbers and text"]);
}
