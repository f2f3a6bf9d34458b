//! A PostgreSQL whose tables Debezium streams to a fixture's topics.

use crate::sources::connect::Connect;
use crate::sources::postgres::Postgres;
use crate::support::{Fixture, Record, eventually};

pub struct Source {
    _connect: Connect,
    pub postgres: Postgres,
    topics: Vec<String>,
}

impl Source {
    /// `schema` creates the tables, and the rows for the snapshot.
    pub fn start(fixture: &Fixture, schema: &str, tables: &[&str], partitions: i32) -> Self {
        let topics = Vec::from_iter(tables.iter().map(|table| format!("public.{table}")));
        fixture.create_topics(&Vec::from_iter(topics.iter().map(String::as_str)), partitions);
        let postgres = Postgres::start();
        postgres.sql(&format!("CREATE TABLE tick (id serial PRIMARY KEY);\n{schema}"));
        Self { _connect: Connect::start(fixture, &postgres), postgres, topics }
    }

    /// Waits until Kafka has every change so far. The connector confirms its position only as changes arrive.
    pub fn await_sent(&self) {
        let end = self.postgres.sql("SELECT pg_current_wal_lsn()");
        let is_sent = format!("SELECT confirmed_flush_lsn > '{}' FROM pg_replication_slots", end.trim());
        eventually("Debezium has sent every change", || {
            self.postgres.sql(&format!("INSERT INTO tick DEFAULT VALUES; {is_sent}")).trim() == "t"
        });
    }

    /// Stops the connector, and gives all that it has sent.
    pub fn record(self, fixture: &Fixture) -> (Postgres, Vec<Record>) {
        self.await_sent();
        let read = |topic: &String| {
            let records = fixture.kafka.read_all(&fixture.topic(topic)).into_iter();
            Vec::from_iter(records.map(|record| Record { topic: topic.clone(), ..record }))
        };
        (self.postgres, self.topics.iter().flat_map(read).collect())
    }
}
