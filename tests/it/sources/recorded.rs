//! Recorded streams with every PostgreSQL and MySQL type reproduce the source's final tables, except for the cells and
//! rows that each recording lists as lost before they reached Kafka.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::{Fixture, corpus, eventually_equal, read_events, read_lines};

const POSTGRES: [(&str, &[&str]); 9] = [
    ("all_types", &["id"]),
    ("composite_pk", &["tenant", "day", "seq"]),
    ("evolving", &["id"]),
    ("numeric_pk", &["id"]),
    ("toasted", &["id"]),
    ("toasted_full", &["id"]),
    ("truncated", &["id"]),
    ("uuid_pk", &["id"]),
    ("varnumeric_pk", &["id"]),
];

const MYSQL: [(&str, &[&str]); 4] =
    [("all_types", &["id"]), ("text_pk", &["code"]), ("unsigned_pk", &["id"]), ("zero_not_null", &["id"])];

/// The database and Debezium spell these differently, and the recordings' own check leaves them out too.
const NOT_COMPARED: [&str; 3] = ["c_interval", "c_timetz", "c_point"];

/// What a user declares for a stream with no schemas. Base64 decimals need their scale.
fn casts(table: &str, base64: bool) -> Value {
    let decimal = |scale| if base64 { format!("decimal({scale})") } else { "decimal".to_owned() };
    match table {
        "all_types" => json!({
            "c_numeric_10_2": decimal(2), "c_numeric_38_10": decimal(10), "c_numeric_20_0": decimal(0),
            "c_numeric": "decimal", "c_money": decimal(2), "c_numeric_arr": decimal(2), "c_real": "double",
            "c_double": "double", "c_bytea": "binary", "c_date": "date", "c_time": "time(us)", "c_time3": "time(ms)",
            "c_ts3": "timestamp(ms)", "c_ts6": "timestamp(us)", "c_ts_arr": "timestamp(us)", "c_tstz": "timestamp",
            "c_json": "json", "c_jsonb": "json", "c_bit10": "bits", "c_varbit": "bits",
        }),
        "composite_pk" => json!({"day": "date"}),
        "evolving" => json!({"price": decimal(4), "at": "timestamp(us)"}),
        "numeric_pk" => json!({"id": decimal(2)}),
        "toasted" | "toasted_full" => json!({"big_bytea": "binary", "big_jsonb": "json"}),
        "uuid_pk" => json!({"amount": decimal(2), "at": "timestamp"}),
        "varnumeric_pk" => json!({"id": "decimal"}),
        _ => json!({}),
    }
}

struct Recording {
    folder: &'static str,
    prefix: &'static str,
    tables: &'static [(&'static str, &'static [&'static str])],
    format: &'static str,
    types: fn(&str) -> Value,
}

const DEFAULTS: Recording = Recording {
    folder: "pg-types/defaults",
    prefix: "types.public",
    tables: &POSTGRES,
    format: "debezium",
    types: |_| json!({}),
};

impl Recording {
    /// `topic` gives a recorded topic's name in this run.
    fn fixture(&self, topic: impl Fn(&Fixture, String) -> String) -> Fixture {
        let fixture = Fixture::new("types");
        let projections = self.tables.iter().map(|(name, key)| {
            json!({
                "name": name, "topic": topic(&fixture, format!("{}.{name}", self.prefix)), "key": key,
                "format": self.format, "types": (self.types)(name), "onTruncate": "apply",
            })
        });
        let pipeline = json!({
            "apiVersion": "viewkeeper.dev/v1alpha1", "kind": "Pipeline", "metadata": {"name": fixture.name},
            "spec": {"projections": projections.collect::<Vec<_>>()},
        });
        fixture.write("pipeline.yaml", pipeline.to_string());
        fixture
    }

    fn preview(&self) {
        let fixture = self.fixture(|_, topic| topic);
        let events = corpus(self.folder).join("events.jsonl.gz");
        let rows =
            |table: &str| fixture.cli(&["preview", "--events", events.to_str().unwrap(), "--view", table]).json_lines();
        assert_eq!(self.differences(rows), [""; 0]);
    }

    fn differences(&self, rows_of: impl Fn(&str) -> Vec<Value>) -> Vec<String> {
        let lost: Vec<_> = read_lines(&corpus(self.folder).join("replay-differences.txt")).collect();
        let is_lost = |start: String| lost.iter().any(|line| line.starts_with(&start));
        let mut found = Vec::new();
        for (table, key) in self.tables {
            let name = |row: &Value| format!("[{}]", row[key[0]]).replace('"', "'");
            let mut rows = rows_of(table);
            for line in read_lines(&corpus(self.folder).join(format!("tables/{table}.jsonl.gz"))) {
                let expected: Value = line.parse().unwrap();
                let id = name(&expected);
                let Some(at) =
                    rows.iter().position(|row| key.iter().all(|column| same(&row[column], &expected[column])))
                else {
                    found.extend(
                        (!is_lost(format!("{table}: key only in database: {id}")))
                            .then(|| format!("{table} lacks {id}")),
                    );
                    continue;
                };
                let row = rows.remove(at);
                let columns: BTreeMap<_, _> =
                    [&row, &expected].into_iter().flat_map(|it| it.as_object().unwrap()).collect();
                for column in columns.into_keys().filter(|name| !["_id", "_meta", "__STATE__"].contains(&name.as_str()))
                {
                    let excused = NOT_COMPARED.contains(&column.as_str()) || is_lost(format!("{table} {id} {column}:"));
                    if !excused && !row.get(column).zip(expected.get(column)).is_some_and(|(a, b)| same(a, b)) {
                        found.push(format!(
                            "{table} {id} {column}: {:.200}",
                            format!("{} is not {}", row[column], expected[column])
                        ));
                    }
                }
            }
            let extra = rows.iter().map(name).filter(|id| !is_lost(format!("{table}: key only in events: {id}")));
            found.extend(extra.map(|id| format!("{table} has the extra row {id}")));
        }
        found
    }
}

/// Whether a stored value, in Extended JSON, is the one that the database printed.
fn same(stored: &Value, printed: &Value) -> bool {
    let wrapped = |name| stored.get(name).filter(|_| stored.as_object().is_some_and(|it| it.len() == 1));
    if let Some(decimal) = wrapped("$numberDecimal").and_then(Value::as_str) {
        return match printed {
            Value::String(text) => exact(decimal) == exact(&text.replace(['$', ','], "")),
            number => decimal.parse().ok() == number.as_f64(),
        };
    }
    if let (Some(_), Some(text)) = (wrapped("$date"), printed.as_str()) {
        let Ok(bson::Bson::DateTime(date)) = stored.clone().try_into() else { return false };
        if text.ends_with("infinity") {
            return date == if text == "infinity" { bson::DateTime::MAX } else { bson::DateTime::MIN };
        }
        let civil = text.parse::<jiff::civil::DateTime>();
        let since_epoch = civil.map(|civil| civil.duration_since(jiff::civil::date(1970, 1, 1).into()).as_micros());
        return since_epoch.is_ok_and(|micros| micros.div_euclid(1000) == i128::from(date.timestamp_millis()));
    }
    if let (Some(binary), Some(text)) = (wrapped("$binary"), printed.as_str()) {
        let bytes = BASE64_STANDARD.decode(binary["base64"].as_str().unwrap()).unwrap();
        return bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>() == text.trim_start_matches("\\x");
    }
    if let Some(special) = wrapped("$numberDouble") {
        return special == printed || special == "-0.0" && printed.as_f64() == Some(0.0);
    }
    match (stored, printed) {
        _ if stored == printed => true,
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(name, a)| b.get(name).is_some_and(|b| same(a, b)))
        }
        // A float has the same 32 bits, however many digits each side prints.
        (Value::Number(a), Value::Number(b)) if a.is_f64() => a.as_f64().zip(b.as_f64()).is_some_and(|(a, b)| {
            a == b || (a as f32 == b as f32 && (f64::from(b as f32) == b || b.abs() < 1e-44 && b as f32 != 0.0))
        }),
        // Bit strings.
        (Value::Number(bits), Value::String(text)) => i64::from_str_radix(&format!("0{text}"), 2).ok() == bits.as_i64(),
        (Value::Bool(bit), _) => printed.to_string().trim_matches('"') == u8::from(*bit).to_string(),
        // Times of day, and decimals too long for Decimal128, may differ in the zeros that end a fraction.
        (Value::String(a), Value::String(b)) => b.contains('.') && trimmed(a) == trimmed(b),
        _ => false,
    }
}

/// Dates are in canonical form, because the library's relaxed form stops at the year 9999.
fn extended_json(value: bson::Bson) -> Value {
    match value {
        bson::Bson::Document(row) => row.into_iter().map(|(name, value)| (name, extended_json(value))).collect(),
        bson::Bson::DateTime(_) => value.into_canonical_extjson(),
        _ => value.into_relaxed_extjson(),
    }
}

fn trimmed(number: &str) -> &str {
    if number.contains('.') { number.trim_end_matches('0').trim_end_matches('.') } else { number }
}

/// A decimal's sign, significant digits and their power of ten.
fn exact(text: &str) -> (bool, String, i32) {
    let (mantissa, power) = text.split_once('E').unwrap_or((text, "0"));
    let fraction = mantissa.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let digits = mantissa.replace(['-', '.'], "");
    let zeros = digits.len() - digits.trim_end_matches('0').len();
    let digits = digits.trim_matches('0').to_owned();
    let power = if digits.is_empty() { 0 } else { power.parse::<i32>().unwrap() + zeros as i32 - fraction as i32 };
    (text.starts_with('-'), digits, power)
}

#[test]
#[ignore = "needs VIEWKEEPER_CORPUS"]
fn postgres_with_schemas() {
    DEFAULTS.preview();
}

#[test]
#[ignore = "needs VIEWKEEPER_CORPUS"]
fn postgres_without_schemas() {
    Recording { folder: "pg-types/schemaless", types: |table| casts(table, false), ..DEFAULTS }.preview();
}

#[test]
#[ignore = "needs VIEWKEEPER_CORPUS"]
fn postgres_flattened() {
    let types = |table: &str| casts(table, true);
    Recording { folder: "pg-types/unwrapped", format: "debezium-flat", types, ..DEFAULTS }.preview();
}

#[test]
#[ignore = "needs VIEWKEEPER_CORPUS"]
fn mysql() {
    Recording { folder: "mysql-types", prefix: "mytypes.shop", tables: &MYSQL, ..DEFAULTS }.preview();
}

#[test]
#[ignore = "needs VIEWKEEPER_CORPUS"]
fn postgres_through_three_partitions_into_mongodb() {
    let fixture = DEFAULTS.fixture(|fixture, topic| fixture.topic(&topic));
    let topics = POSTGRES.map(|(name, _)| format!("types.public.{name}"));
    fixture.create_topics(&topics.each_ref().map(String::as_str), 3);
    let events = read_events(&corpus("pg-types/defaults/events.jsonl.gz"));
    fixture.send(events.into_iter().filter(|record| topics.contains(&record.topic)));
    let _replica = fixture.start();
    let rows = |table: &str| {
        let rows = fixture.mongo.find(table, bson::doc! {"__STATE__": "PUBLIC"});
        rows.into_iter().map(|row| extended_json(row.into())).collect()
    };
    eventually_equal("the differences", json!([]), || DEFAULTS.differences(rows));
}
