//! Runs each pair of docs/cookbook.md: the query on PostgreSQL, and the views through `preview`.

use itertools::Itertools;
use serde_json::Value;

use super::source::Source;
use crate::support::{Fixture, code_blocks, difference, repository};

/// Some rows of each table have no partner, and some values are null.
const ROWS: &str = r#"
INSERT INTO customer SELECT n, 'Customer ' || n, nullif('User' || n || '@Example.com', 'User3@Example.com'),
  '555-010' || nullif(n, 4), ARRAY[n % 4, 9 - n, n % 4] FROM generate_series(1, 9) n;
INSERT INTO film SELECT n, 'Film ' || n, CASE WHEN n < 6 THEN jsonb_build_object('director', n * 2) ELSE '{}' END
  FROM generate_series(1, 7) n;
INSERT INTO actor SELECT n, (ARRAY['Young', 'Adams', 'Moore', 'Adams', 'Baker', 'Ito'])[n] FROM generate_series(1, 6) n;
INSERT INTO film_actor SELECT f, a FROM generate_series(1, 6) f, generate_series(1, 8) a WHERE (f + a) % 3 > 0;
INSERT INTO rental SELECT n, n * n % 11 + n % 3, n % 8 + 1, n % 2 + 1, n * 37 % 1000 / 100.0,
  timestamptz '2030-01-29 00:00Z' + n * 7 % 50 * interval '3 hours', n % 5 > 0 FROM generate_series(1, 60) n;
INSERT INTO ticket VALUES (1, 'user1@example.com'), (2, 'USER2@EXAMPLE.COM'), (3, 'nobody@example.com'), (4, NULL);
"#;

/// A value in the form that both sides share: a number has nine places, and a date is text as PostgreSQL writes it.
fn plain(value: &Value) -> Value {
    let number = |number: f64| format!("{number:.9}").parse().unwrap();
    match (value, value["$numberDecimal"].as_str(), value["$date"].as_str()) {
        (_, Some(decimal), _) => number(decimal.parse().unwrap()),
        (_, _, Some(date)) => date.replace('Z', "+00:00").into(),
        (Value::Number(own), ..) => number(own.as_f64().unwrap()),
        (Value::Array(items), ..) => items.iter().map(plain).collect(),
        (Value::Object(fields), ..) => {
            let shown = fields.iter().filter(|(name, _)| *name != "_id").sorted_by_key(|(name, _)| *name);
            shown.map(|(name, field)| (name.clone(), plain(field))).collect()
        }
        _ => value.clone(),
    }
}

fn in_any_order(rows: impl IntoIterator<Item = Value>) -> Value {
    rows.into_iter().map(|row| plain(&row)).sorted_by_key(Value::to_string).collect()
}

#[test]
fn each_pipeline_of_the_cookbook_equals_its_query() {
    let page = std::fs::read_to_string(repository("docs/cookbook.md")).unwrap();
    let mut pairs = code_blocks(&page, "sql").into_iter().zip_eq(code_blocks(&page, "yaml"));
    let (schema, projections) = pairs.next().unwrap();
    let tables = schema.split("CREATE TABLE ").filter_map(|rest| Some(rest.split_once(' ')?.0)).collect_vec();
    let fixture = Fixture::new("cookbook");
    let (postgres, records) = Source::start(&fixture, &format!("{schema}{ROWS}"), &tables, 1).record(&fixture);

    for (query, views) in pairs {
        let rows = postgres.sql(&format!("SET timezone = UTC; SELECT to_jsonb(answer) FROM ({query}) answer"));
        assert!(!rows.is_empty(), "no rows for {query}");
        let expected = in_any_order(rows.lines().map(|row| row.parse().unwrap()));
        let last = views.lines().filter_map(|line| line.strip_prefix("- name: ")).next_back().unwrap();
        fixture.set_pipeline(&format!("{}views:\n{views}", projections.replace("topic: shop.", "topic: ")));
        let found = in_any_order(fixture.preview(last, records.iter().cloned()).documents());
        assert_eq!(difference(&expected, &found), None, "{query}\n{views}");
    }
}
