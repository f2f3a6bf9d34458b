//! Source transactions as Debezium's PostgreSQL connector writes them with `provide.transaction.metadata=true`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::Record;

pub const TRANSACTIONS: &str = "transaction";

/// BEGIN, the changes and END of the transaction with this number. A higher number is a later commit.
pub fn transaction(number: i64, changes: impl IntoIterator<Item = Record>) -> Vec<Record> {
    let (mut counts, mut records) = (BTreeMap::<String, i64>::new(), Vec::new());
    let (start, time) = (number * 10_000_000, 1_700_000_000_000 + number * 1_000);
    for (change, lsn) in changes.into_iter().zip(start + 1..) {
        if change.value.is_none() {
            records.push(change);
            continue;
        }
        let ordinal = *counts.entry(change.topic.clone()).and_modify(|count| *count += 1).or_insert(1);
        let block =
            json!({"id": format!("{number}:{lsn}"), "total_order": lsn - start, "data_collection_order": ordinal});
        let source = json!({"lsn": lsn, "sequence": format!(r#"["{start}","{lsn}"]"#), "txId": number, "ts_ms": time});
        records.push(change.with(|value| {
            value["source"].as_object_mut().unwrap().extend(source.as_object().unwrap().clone());
            value["transaction"] = block;
        }));
    }
    let boundary = |status, lsn: i64, counts: Value| {
        let id = format!("{number}:{lsn}");
        let value = json!({"status": status, "id": id, "data_collections": counts, "ts_ms": time});
        Record::raw(TRANSACTIONS, json!({"id": id}).to_string(), value.to_string()).on(0)
    };
    let count = |(table, count)| json!({"data_collection": format!("public.{table}"), "event_count": count});
    records.insert(0, boundary("BEGIN", start, Value::Null));
    records.push(boundary("END", start + 10_000_000, counts.into_iter().map(count).collect()));
    records
}
