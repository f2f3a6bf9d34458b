//! `orderBy: eventTime`: a key's latest change wins, regardless of the order in which its records arrive.

use serde_json::{Value, json};

use crate::support::{Outcome, Record, run_with_input, viewkeeper};

/// A create, two updates and a delete, then a second life: each a second after the last, with its name or none.
pub const LIFE: [Option<&str>; 5] = [Some("created"), Some("updated"), Some("again"), None, Some("back")];

pub fn time(second: usize) -> String {
    format!("2020-01-01T00:00:0{second}Z")
}

/// Every order of the first so many changes.
pub fn shuffles(count: usize) -> Vec<Vec<usize>> {
    let grow = |orders: Vec<Vec<usize>>, next| {
        let insert = |order: &Vec<usize>| {
            (0..=next).map(|at| [&order[..at], &[next], &order[at..]].concat()).collect::<Vec<_>>()
        };
        orders.iter().flat_map(insert).collect()
    };
    (0..count).fold(vec![Vec::new()], grow)
}

fn preview(settings: &str, records: &[Record]) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    let pipeline = format!(
        "apiVersion: viewkeeper.dev/v1alpha1\nkind: Pipeline\nmetadata: {{name: timed}}\nspec:
  projections:
    - {{name: item, topic: item, key: [id], deletes: soft, orderBy: eventTime, {settings}}}
    - {{name: shelf, topic: shelf, key: [id]}}
  views:
    - name: shelves
      from: shelf
      fields: []
      embed: [{{as: item, one: item, match: {{id: id}}, includeDeleted: true, flatten: true, fields: [name, __STATE__]}}]"
    );
    std::fs::write(&file, pipeline).unwrap();
    let mut command = viewkeeper();
    command.args(["preview", "--events", "-", "--view", "shelves", "-f"]).arg(file.path());
    run_with_input(&mut command, records.iter().map(Record::event_line).collect::<String>().as_bytes())
}

fn record(id: usize, value: Value) -> Record {
    Record::raw("item", json!({"id": id}).to_string(), value.to_string())
}

/// Each shuffle gets a key of its own. `change` is given the key, the second and the row, unless it is a delete.
fn any_shuffle_gives_the_same(settings: &str, change: impl Fn(usize, usize, Option<Value>) -> Vec<Record>) {
    let (mut records, mut expected) = (Vec::new(), Vec::new());
    for (count, name, state) in [(3, "again", "PUBLIC"), (4, "again", "DELETED"), (5, "back", "PUBLIC")] {
        for order in shuffles(count) {
            let id = expected.len();
            let row = |second: usize| LIFE[second].map(|name| json!({"id": id, "name": name, "at": time(second)}));
            records.extend(order.into_iter().flat_map(|second| change(id, second, row(second))));
            records.push(Record::row("shelf", json!({"id": id})));
            expected.push(json!({"_id": id, "name": name, "__STATE__": state}));
        }
    }
    assert_eq!(preview(settings, &records).documents(), expected, "{settings}");
}

#[test]
fn by_a_column() {
    any_shuffle_gives_the_same("format: debezium-flat, eventTime: {column: at}", |id, second, row| {
        vec![record(id, row.unwrap_or(json!({"id": id, "at": time(second), "__deleted": "true"})))]
    });
}

#[test]
fn by_the_sources_timestamp_or_position() {
    for by in ["timestamp", "position"] {
        any_shuffle_gives_the_same(&format!("eventTime: {{source: {by}}}"), |id, second, row| {
            // The other one does not help. A later time with a lower position would be a failover.
            let [ts_ms, lsn] = if by == "timestamp" { [second, 9 - second] } else { [0, second] };
            let op = if row.is_some() { "u" } else { "d" };
            let change = record(id, json!({"op": op, "after": row, "source": {"ts_ms": ts_ms, "lsn": lsn}}));
            [change].into_iter().chain(row.is_none().then(|| Record::tombstone("item", &json!({"id": id})))).collect()
        });
    }
    any_shuffle_gives_the_same("format: golden-gate, eventTime: {source: timestamp}", |id, second, row| {
        let (op, at) = (if row.is_some() { "I" } else { "D" }, format!("2020-01-01 00:00:00.00000{second}"));
        vec![record(id, json!({"op_type": op, "op_ts": at, "before": {"id": id}, "after": row}))]
    });
}

#[test]
fn ties_go_by_offset_and_a_delete_without_a_time_keeps_older_changes_out() {
    let row = |id, name, second| record(id, json!({"id": id, "name": name, "at": time(second)}));
    let shelves = [1, 2].map(|id| Record::row("shelf", json!({"id": id})));
    let changes = [
        row(1, "first", 5),
        row(1, "second", 5),
        row(2, "new", 5),
        Record::tombstone("item", &json!({"id": 2})),
        row(2, "late", 4),
    ];
    assert_eq!(
        preview("format: basic, eventTime: {column: at}", &[&shelves[..], &changes].concat()).documents(),
        [
            json!({"_id": 1, "name": "second", "__STATE__": "PUBLIC"}),
            json!({"_id": 2, "name": "new", "__STATE__": "DELETED"})
        ]
    );
}

#[test]
fn a_missing_time_and_one_far_ahead_are_refused() {
    let refusal = |at: Value, code| {
        preview("format: basic, eventTime: {column: at}", &[record(1, json!({"id": 1, "at": at}))]).failure(code)
    };
    assert!(refusal(json!(null), "FD_RTVU_E5012").contains("the column \"at\""));
    refusal(json!("yesterday"), "FD_RTVU_E5012");
    refusal(json!("2999-01-01T00:00:00Z"), "FD_RTVU_E5013");
    refusal(json!(i64::MAX), "FD_RTVU_E5013");
    assert!(preview("format: basic", &[record(1, json!({"id": 1}))]).failure("FD_RTVU_E5012").contains("header"));
}

#[test]
fn a_typed_column_counts_to_the_microsecond() {
    for (cast, [newer, older]) in [
        ("timestamp(us)", [json!(1_704_067_200_000_900_i64), json!(1_704_067_200_000_100_i64)]),
        ("timestamp(ns)", [json!(1_704_067_200_000_900_000_i64), json!(1_704_067_200_000_100_000_i64)]),
        ("timestamp", [json!("2024-01-01T00:00:00.0009Z"), json!("2024-01-01 00:00:00.0001")]),
    ] {
        let row = |name, at| record(1, json!({"id": 1, "name": name, "at": at}));
        let records = [row("newer", newer), row("older", older), Record::row("shelf", json!({"id": 1}))];
        let settings = format!("format: basic, eventTime: {{column: at}}, types: {{at: {cast}}}");
        assert_eq!(preview(&settings, &records).documents()[0]["name"], "newer", "{cast}");
    }
}

#[test]
fn a_delete_whose_time_cannot_be_read_is_refused() {
    let headers = [("viewkeeper.eventTime".to_owned(), Some("yesterday".to_owned()))].into();
    preview("format: basic", &[Record { headers, ..Record::tombstone("item", &json!({"id": 1})) }])
        .failure("FD_RTVU_E5012");
    preview("eventTime: {column: at}", &[record(1, json!({"op": "d", "before": {"id": 1, "at": "yesterday"}}))])
        .failure("FD_RTVU_E5012");
}
