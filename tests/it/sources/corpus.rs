//! Recorded Debezium streams give exactly the documents that PostgreSQL computed from the same tables.

use bson::{Bson, DateTime};
use serde_json::{Value, json};

use crate::support::{Fixture, corpus, difference, read_events, read_lines, run, viewkeeper};

struct Recording {
    name: &'static str,
    /// Parents first.
    tables: &'static [&'static str],
    prefix: &'static str,
    /// Each with its key.
    views: &'static [(&'static str, &'static str)],
}

const CHINOOK: Recording = Recording {
    name: "chinook",
    tables: &["employee", "genre", "artist", "album", "customer", "track", "invoice", "playlist_track", "invoice_line"],
    prefix: "chinook.public",
    views: &[("customer_view", "customer_id"), ("album_view", "album_id")],
};

const NORTHWIND: Recording = Recording {
    name: "northwind",
    tables: &["categories", "shippers", "customers", "products", "orders", "order_details"],
    prefix: "nw.public",
    views: &[("customer_view", "customer_id")],
};

/// Gives the expected text the BSON types that a view must use, so that types are compared too.
fn typed(name: &str, value: Value) -> Value {
    match (name, value) {
        ("total" | "unit_price", Value::String(text)) => json!({"$numberDecimal": text}),
        ("invoice_date", Value::String(text)) => {
            let time: jiff::Timestamp = format!("{text}Z").parse().unwrap();
            Bson::DateTime(DateTime::from_millis(time.as_millisecond())).into_relaxed_extjson()
        }
        (_, Value::Array(items)) => items.into_iter().map(|item| typed("", item)).collect(),
        (_, Value::Object(fields)) => {
            fields.into_iter().map(|(name, value)| (name.clone(), typed(&name, value))).collect()
        }
        (_, value) => value,
    }
}

impl Recording {
    fn assert_view(&self, (view, key): (&str, &str), mut actual: Vec<Value>) {
        let lines = read_lines(&corpus(&format!("{}/expected/{view}.jsonl.gz", self.name)));
        let mut expected: Vec<_> = lines.map(|line| typed("", serde_json::from_str(&line).unwrap())).collect();
        assert!(!expected.is_empty());
        for document in &mut expected {
            document["_id"] = document[key].clone();
        }
        for documents in [&mut expected, &mut actual] {
            documents.sort_by_key(|document| document["_id"].to_string());
        }
        assert_eq!(difference(&expected.into(), &actual.into()), None, "{view}");
    }

    fn preview(&self) {
        for &view in self.views {
            let mut preview = viewkeeper();
            preview.current_dir(corpus(self.name));
            preview.args(["preview", "-f", "pipeline.yaml", "--events", "events.jsonl.gz", "--view", view.0]);
            self.assert_view(view, run(&mut preview).documents());
        }
    }

    /// Each table is applied in full before the next is produced, so that the order is the service's too.
    fn stream(&self, replicas: usize, children_first: bool) {
        let fixture = Fixture::new(self.name);
        fixture.set_pipeline(&std::fs::read_to_string(corpus(self.name).join("pipeline.yaml")).unwrap());
        let mut topics: Vec<_> = self.tables.iter().map(|table| format!("{}.{table}", self.prefix)).collect();
        if children_first {
            topics.reverse();
        }
        fixture.create_topics(&topics.iter().map(String::as_str).collect::<Vec<_>>(), 3);
        let replicas: Vec<_> = (0..replicas).map(|_| fixture.start()).collect();
        let mut events = read_events(&corpus(self.name).join("events.jsonl.gz"));
        fixture.await_members(replicas.len());

        let views: Vec<_> = self.views.iter().map(|view| view.0).collect();
        for topic in &topics {
            let positions = fixture.send(events.extract_if(.., |event| event.topic == *topic));
            for partition in 0..3 {
                if let Some(last) = positions.iter().rfind(|position| position.partition == partition) {
                    fixture.await_committed(topic, partition, last.offset + 1);
                }
            }
        }
        fixture.await_fresh(&views);
        for &view in self.views {
            self.assert_view(view, fixture.mongo.documents(view.0));
        }
        for replica in replicas {
            assert!(replica.metrics().sum("viewkeeper_records_applied_total", &[]) > Some(0.0), "a replica sat idle");
        }
    }
}

macro_rules! recording {
    ($module:ident, $recording:ident) => {
        mod $module {
            recording!(@test through_preview, super::$recording.preview());
            recording!(@test one_replica_parents_first, super::$recording.stream(1, false));
            recording!(@test one_replica_children_first, super::$recording.stream(1, true));
            recording!(@test two_replicas_parents_first, super::$recording.stream(2, false));
            recording!(@test two_replicas_children_first, super::$recording.stream(2, true));
        }
    };
    (@test $name:ident, $body:expr) => {
        #[test]
        #[ignore = "needs VIEWKEEPER_CORPUS"]
        fn $name() {
            $body
        }
    };
}

recording!(chinook, CHINOOK);
recording!(northwind, NORTHWIND);
