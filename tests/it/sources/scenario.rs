//! What the live tests do with every source, and how they compare the views with the source's own answer.

use std::collections::HashSet;

use bson::{Bson, Document, doc};
use fastrand::Rng;
use serde_json::{Value, json};

use super::connect::{Connect, Source};
use crate::support::{Fixture, Replica, difference, eventually, eventually_equal, now_ms};

pub fn heartbeat_topic(fixture: &Fixture) -> String {
    format!("__debezium-heartbeat.{}", fixture.name)
}

/// Waits for another heartbeat, when the views have caught up and the database is idle.
pub fn await_idle_heartbeat(fixture: &Fixture) {
    let beats = || (0..3).map(|partition| fixture.kafka.end_offset(&heartbeat_topic(fixture), partition)).sum::<i64>();
    let before = beats();
    eventually("heartbeats keep coming", || beats() > before);
}

/// Starts the service on a pipeline whose source has the connector's heartbeats.
pub fn serve(fixture: &Fixture, pipeline: &str) -> Replica {
    let heartbeats = heartbeat_topic(fixture);
    fixture.set_pipeline(&format!("sources: [{{name: shop, heartbeatTopic: {heartbeats}}}]{pipeline}"));
    fixture.start()
}

/// Canonical Extended JSON, in which a number keeps its BSON type and a double every bit. It leaves out `_id`, where
/// a number has the narrowest type that holds it.
fn canonical(documents: impl IntoIterator<Item = Document>) -> Value {
    let convert = |mut document: Document| {
        document.remove("_id");
        document.remove("_meta");
        Bson::Document(document).into_canonical_extjson()
    };
    documents.into_iter().map(convert).collect()
}

/// Waits until a view has exactly these documents and is called up to date. It must still have them then.
#[track_caller]
fn await_view(fixture: &Fixture, replica: &Replica, view: &str, expected: Value, actual: impl Fn() -> Value) {
    assert_ne!(expected, Value::Array(Vec::new()));
    eventually_equal(view, expected.clone(), || {
        assert!(replica.is_running(), "the replica exited");
        actual()
    });
    fixture.await_up_to_date(view);
    assert_eq!(difference(&expected, &actual()), None, "{view} is called up to date");
}

/// Compares values, so that an int32 equals an int64.
#[track_caller]
pub fn await_values(fixture: &Fixture, replica: &Replica, view: &str, expected: Value) {
    await_view(fixture, replica, view, expected, || fixture.mongo.documents(view).into());
}

/// Compares BSON types too. The documents must show their key in another field than `_id`.
#[track_caller]
pub fn await_types(fixture: &Fixture, replica: &Replica, view: &str, expected: Vec<Document>) {
    await_view(fixture, replica, view, canonical(expected), || canonical(fixture.mongo.find(view, doc! {})));
}

/// The runbook's repair, for a table of `shop` that has lost rows without the connector knowing.
pub fn snapshot_and_prune(fixture: &Fixture, replica: &Replica, source: &impl Source, table: &str) {
    source.signal(&json!({"type": "blocking", "data-collections": [format!("shop.{table}")]}));
    fixture.await_doubt(replica, &format!("{table}_view"), "FD_RTVU_E2010");
    fixture.cli(&["prune", "--topic", &fixture.topic(&format!("shop.{table}")), "--execute"]).success();
}

/// A column's type, the SQL that turns its value `@` into Extended JSON, and the values to try.
pub type Column = (&'static str, &'static str, &'static [&'static str]);

/// A table with a column for each type. The rows take each column's values in turn, and then null.
pub struct EveryType(pub &'static [Column]);

impl EveryType {
    /// The longest list of values, and a null.
    pub fn rows(&self) -> usize {
        self.0.iter().map(|(_, _, values)| values.len() + 1).max().unwrap()
    }

    /// Joins something for each column. A column's name tells its type, for a failure's message.
    fn list(&self, each: impl Fn(&str, &Column) -> String) -> String {
        let named = self.0.iter().enumerate().map(|(place, column)| {
            let word = column.0.split(|letter: char| !letter.is_ascii_alphanumeric()).next().unwrap();
            each(&format!("{}_{place}", word.to_lowercase()), column)
        });
        Vec::from_iter(named).join(", ")
    }

    fn value((_, _, values): &Column, row: usize) -> &'static str {
        values.get(row % (values.len() + 1)).unwrap_or(&"NULL")
    }

    pub fn create(&self, table: &str) -> String {
        format!("CREATE TABLE {table} (id int PRIMARY KEY, {});", self.list(|name, (of, ..)| format!("{name} {of}")))
    }

    /// Inserts the rows, with ids from `first`.
    pub fn insert(&self, table: &str, first: usize) -> String {
        let values = |row| self.list(|_, column| Self::value(column, row).to_owned());
        (0..self.rows())
            .map(|row| format!("INSERT INTO {table} VALUES ({}, {});\n", first + row, values(row)))
            .collect()
    }

    /// Gives each of the rows from `first` the values of the next one.
    pub fn update(&self, table: &str, first: usize) -> String {
        let values = |row| self.list(|name, column| format!("{name} = {}", Self::value(column, row + 1)));
        (0..self.rows())
            .map(|row| format!("UPDATE {table} SET {} WHERE id = {};\n", values(row), first + row))
            .collect()
    }

    /// Each column's name and its Extended JSON, as `pair` joins them.
    pub fn select(&self, pair: impl Fn(&str, &str) -> String) -> String {
        self.list(|name, (_, json, _)| pair(name, &json.replace('@', name)))
    }
}

/// Documents from lines of Extended JSON.
pub fn documents(lines: &str) -> Vec<Document> {
    let parse = |line: &str| Bson::try_from(line.parse::<Value>().unwrap()).unwrap().as_document().unwrap().clone();
    lines.lines().map(parse).collect()
}

/// A source whose database `shop` has customers, their purchases, the lines of those, and products.
pub trait Shop: Source {
    /// The tables that an incremental snapshot can read.
    const TABLES: &[&str];
    /// It has the views `customers` and `products`.
    const PIPELINE: &str;
    /// The member of the connector's offset that has the time of the last change, in seconds.
    const OFFSET_TIME: &str;

    /// Runs random transactions. Some are rolled back.
    fn work(&self, random: &mut Rng, transactions: usize);

    /// Removes every line.
    fn empty_lines(&self);

    /// Changes rows in a way that sends no records, so that only a snapshot brings them to the views.
    fn alter_silently(&self);

    /// Changes the shape of the purchases. The pipeline names the new column.
    fn alter_purchases(&self);

    /// The source's own answer.
    fn view(&self, name: &str) -> Value;
}

/// A snapshot, changes, an `ALTER`, an incremental snapshot among writes, and a crash of the connector.
pub fn views_follow<S: Shop>(fixture: &Fixture, shop: &S) {
    let random = &mut super::seeded();
    // For the writes that go on during a wait. How many there are depends on timing.
    let background = &mut random.fork();
    let replica = serve(fixture, S::PIPELINE);
    let converge = || {
        ["customers", "products"].into_iter().for_each(|view| await_values(fixture, &replica, view, shop.view(view)));
    };

    shop.work(random, 100);
    let connect = Connect::start(fixture, shop);
    converge();
    shop.work(random, 80);
    shop.empty_lines();
    shop.work(random, 80);
    converge();

    shop.alter_silently();
    connect.snapshot_incrementally(shop, S::TABLES, || shop.work(background, 3));
    converge();

    // From an earlier offset the connector would repeat a snapshot, which could hide a fault or lose a delete.
    let now = now_ms() / 1000;
    let is_later = |offset: &Value| offset[S::OFFSET_TIME].as_i64() > Some(now);
    let offsets = connect.await_offsets(is_later, || shop.work(background, 1));
    shop.work(random, 50);
    shop.empty_lines();
    shop.work(random, 50);
    shop.alter_purchases();
    shop.work(random, 50);
    converge();

    // The worker dies among changes, of which some partitions may have more than others.
    let topic = fixture.topic("shop.purchase");
    let sent = || (0..3).map(|partition| fixture.kafka.end_offset(&topic, partition)).sum::<i64>();
    let before = sent();
    eventually("more changes reach Kafka", || {
        shop.work(background, 20);
        sent() > before
    });
    connect.crash_back_to(&offsets);
    shop.work(random, 50);

    let _connect = Connect::start(fixture, shop);
    shop.work(random, 50);
    converge();
    assert!(repeated(fixture, &topic) > 0, "the connector sent nothing twice");
    fixture.cli(&["verify"]).success();
}

/// How many streamed changes a topic has more than once.
pub fn repeated(fixture: &Fixture, topic: &str) -> usize {
    let values = fixture.kafka.read_all(topic).into_iter().filter_map(|record| Some((record.key, record.value?)));
    let changes = values.map(|(key, value)| (key, serde_json::from_slice::<Value>(&value).unwrap()["payload"].take()));
    let mut seen = HashSet::new();
    let streamed = changes.filter(|(_, change)| change["op"] != "r");
    streamed
        .filter(|(key, change)| !seen.insert((key.clone(), ["op", "source", "after"].map(|it| change[it].to_string()))))
        .count()
}
