//! Rows and expressions of extreme sizes, through `preview`. Each case is so large that it would not end if some step
//! took quadratic time.

use serde_json::{Map, Value, json};

use crate::support::{self, Outcome};

const WIDTH: usize = 100_000;
const UNCHANGED: &str = "__debezium_unavailable_value";

/// The view `v` of the projections `a` and `b`. `settings` are those of `a`.
fn preview(settings: &str, view: &str, events: &[Value]) -> Outcome {
    let spec = format!(
        "
  projections:
    - {{name: a, topic: a, {settings}}}
    - {{name: b, topic: b, key: [id], format: basic}}
  views:
    - {{name: v, from: a, {view}}}"
    );
    support::preview(&spec, "v", events.iter().cloned())
}

/// Asserts that the only document has these fields, besides its `_id`, `id` and `_meta`.
#[track_caller]
fn assert_fields(outcome: Outcome, expected: &Map<String, Value>) {
    let [Value::Object(mut document)] = <[Value; 1]>::try_from(outcome.documents()).unwrap() else { panic!() };
    document.retain(|name, _| !["_id", "id", "_meta"].contains(&name.as_str()));
    assert_eq!(document.len(), expected.len());
    expected.iter().for_each(|(name, value)| assert_eq!(document.get(name), Some(value), "{name}"));
}

/// The columns `c0`, `c1` and so on for which `value` gives something.
fn columns(value: impl Fn(usize) -> Option<Value>) -> Map<String, Value> {
    (0..WIDTH).filter_map(|place| Some((format!("c{place}"), value(place)?))).collect()
}

fn row(mut columns: Map<String, Value>) -> Value {
    columns.insert("id".into(), 1.into());
    columns.into()
}

fn change(operation: &str, lsn: i64, after: Value) -> Value {
    let source = json!({"connector": "postgresql", "table": "a", "lsn": lsn});
    json!({"topic": "a", "key": {"id": 1}, "value": {"op": operation, "after": after, "source": source}})
}

fn compute(expression: &str, length: usize) -> Outcome {
    let row = json!({"id": 1, "xs": Vec::from_iter(0..length), "text": "x".repeat(length)});
    let view = format!(r#"fields: [], computed: {{result: "{expression}"}}"#);
    preview("key: [id], format: basic", &view, &[json!({"topic": "a", "value": row})])
}

#[test]
fn an_expression_that_costs_too_much_halts_its_view() {
    for (expression, limit) in [
        ("xs.all(x, size(text + string(x)) > 0)", "the limit of 30000000 steps; see the values of xs and text"),
        ("xs.map(x, xs + [x])", "the limit of 128 MiB of memory; see the value of xs"),
        ("text.replace('x', text)", "the limit of 128 MiB of memory; see the value of text"),
    ] {
        let message = compute(expression, 30_000).failure("FD_RTVU_E6004");
        assert!(message.contains("the computed field result") && message.contains(limit), "{message}");
    }
}

#[test]
fn a_linear_expression_works_on_a_long_list() {
    let outcome = compute("[size(xs.filter(x, x < 7).map(x, x * 2) + xs), xs.map(x, x)[449999]]", 450_000);
    assert_eq!(outcome.documents()[0]["result"], json!([450_007, 449_999]));
}

#[test]
fn a_wide_row_keeps_its_unchanged_values_and_follows_its_aliases() {
    let toasted = |step: usize, new: &str| row(columns(|at| Some(if at % step == 0 { new } else { UNCHANGED }.into())));
    let mut events = [
        change("c", 1, json!({"id": 1})),
        change("u", 2, row(columns(|at| Some(at.to_string().into())))),
        change("u", 3, toasted(2, "second")),
        change("u", 4, toasted(3, "third")),
    ];
    events[3]["value"]["after"]["added"] = true.into();
    let last = |at: usize| match (at % 3, at % 2) {
        (0, _) => "third".to_owned(),
        (_, 0) => "second".to_owned(),
        _ => at.to_string(),
    };
    let mut expected = columns(|at| Some(last(at).into()));
    let renamed = expected.remove("c1").unwrap();
    expected.extend([("renamed".into(), renamed), ("added".into(), true.into())]);
    assert_fields(preview("key: [id], aliases: {renamed: [c1]}", "", &events), &expected);
}

#[test]
fn a_wide_row_takes_a_partial_update_and_a_wide_flattened_embed() {
    let events = [
        change("c", 1, row(columns(|at| (at % 4 < 2).then_some("old".into())))),
        change("u", 2, row(columns(|at| matches!(at % 4, 1 | 2).then_some("new".into())))),
        json!({"topic": "b", "value": row(columns(|_| Some("embedded".into())))}),
    ];
    let outcome =
        preview("key: [id], updates: partial", "embed: [{as: b, one: b, match: {id: id}, flatten: true}]", &events);
    assert_fields(outcome, &columns(|at| Some(["old", "new", "new", "embedded"][at % 4].into())));
}

#[test]
fn a_wide_row_finds_its_types_in_a_schema_of_another_order() {
    let field = |at| json!({"field": format!("c{at}"), "type": "int64", "name": "io.debezium.time.MicroTimestamp"});
    // With these names, more fields would pass the limit on a schema's size.
    let (count, date) = (WIDTH * 9 / 10, json!({"$date": "1970-01-01T00:00:01Z"}));
    let schema = json!({"type": "struct", "fields": Vec::from_iter((0..count).rev().map(field))});
    let payload = row(columns(|at| (at < count).then_some(1_000_001.into())));
    let event = json!({"topic": "a", "value": json!({"schema": schema, "payload": payload}).to_string()});
    let outcome = preview("key: [id], format: basic", "", &[event]);
    assert_fields(outcome, &columns(|at| (at < count).then(|| date.clone())));
}

#[test]
fn a_wide_document_takes_an_update_description() {
    let event = |mut value: Value, ord: i64| {
        value["source"] = json!({"connector": "mongodb", "collection": "a", "ts_ms": 1000, "ord": ord});
        json!({"topic": "a", "key": {"id": "1"}, "value": value})
    };
    let mut document = columns(|_| Some(json!({"n": 0})));
    document.insert("_id".into(), 1.into());
    let set: Map<_, _> = (0..WIDTH).step_by(2).map(|at| (format!("c{at}.n"), at.into())).collect();
    let removed = Vec::from_iter((1..WIDTH).step_by(2).map(|at| format!("c{at}")));
    let description = json!({"updatedFields": Value::from(set).to_string(), "removedFields": removed});
    let events = [
        event(json!({"op": "c", "after": Value::from(document).to_string()}), 1),
        event(json!({"op": "u", "updateDescription": description}), 2),
    ];
    let expected = columns(|at| Some(if at % 2 == 0 { json!({"n": at}) } else { Value::Null }));
    assert_fields(preview("key: [_id]", "", &events), &expected);
}
