//! One test's pipeline, with a unique name: its file, topics, consumer group and database.
//!
//! Tests use short topic names, in both pipeline files and records, and the fixture prefixes them with its name.
//! Everything with that name is deleted afterwards.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use bson::doc;
use serde_json::Value;
use tempfile::TempDir;

use super::wait::retry;
use super::{Kafka, Mongo, Outcome, Position, Record, Replica, eventually_equal, now_ms, run, script, viewkeeper};

/// Brokers and MongoDB URL of `scripts/stack`. The caller's own variables are never used: they may name production.
static STACK: LazyLock<(String, String)> = LazyLock::new(|| {
    let exports = run(script("stack").arg("env")).success();
    let value =
        |name| exports.lines().find_map(|line| line.strip_prefix(&format!("export {name}="))).unwrap().to_owned();
    (value("KAFKA_BROKERS"), value("MONGODB_URL"))
});

pub struct Fixture {
    /// Names the pipeline, the consumer group and the database.
    pub name: String,
    pub kafka: Kafka,
    pub mongo: Mongo,
    /// The environment of every replica and command. Later entries win.
    pub env: Vec<(String, String)>,
    folder: TempDir,
}

impl Fixture {
    /// On the shared stack. `label` is a few lower-case letters or dashes that tell whose topics these are.
    pub fn new(label: &str) -> Self {
        Self::on(label, None, None)
    }

    /// On private servers, where given.
    pub fn on(label: &str, brokers: Option<&str>, mongodb_url: Option<&str>) -> Self {
        let name = format!("{label}-{:08x}", fastrand::u32(..));
        let kafka = Kafka::connect(brokers.unwrap_or_else(|| &STACK.0));
        let mongo = Mongo::connect(mongodb_url.unwrap_or_else(|| &STACK.1), &name);
        let env = [
            ("KAFKA_BROKERS", kafka.brokers.as_str()),
            ("MONGODB_URL", &mongo.url),
            ("HTTP_HOST", "127.0.0.1"),
            // Shorter than the defaults, so that tests wait less for a rebalance or a retry.
            ("KAFKA_SESSION_TIMEOUT_MS", "6000"),
            ("KAFKA_HEARTBEAT_INTERVAL_MS", "300"),
            ("RETRY_BACKOFF_MIN_MS", "200"),
            ("RETRY_BACKOFF_MAX_MS", "1000"),
        ];
        let env = env.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        Self { name, kafka, mongo, env, folder: TempDir::new().unwrap() }
    }

    pub fn set_env(&mut self, name: &str, value: &str) {
        self.env.push((name.to_owned(), value.to_owned()));
    }

    /// Makes a processing error pause its topic, where by default it ends the process.
    pub fn pausing(mut self) -> Self {
        self.set_env("PAUSE_TOPIC_CONSUMPTION_ON_ERROR", "true");
        self
    }

    /// The real name of a topic.
    pub fn topic(&self, short: &str) -> String {
        format!("{}.{short}", self.name)
    }

    pub fn trigger_topic(&self, view: &str) -> String {
        format!("viewkeeper.{}.{view}", self.name)
    }

    /// Writes a file in the test's own folder.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        std::fs::write(&path, contents).unwrap();
        path
    }

    pub fn pipeline_file(&self) -> PathBuf {
        self.folder.path().join("pipeline.yaml")
    }

    /// Writes the pipeline file, given a whole one or only what stands under `spec:`.
    pub fn set_pipeline(&self, yaml: &str) {
        let spec = yaml.split_once("\nspec:").map_or(yaml, |(_, spec)| spec);
        let spec = spec.replace("topic: ", &format!("topic: {}.", self.name)).replace('\n', "\n  ");
        let head = format!("apiVersion: viewkeeper.dev/v1alpha1\nkind: Pipeline\nmetadata:\n  name: {}", self.name);
        self.write("pipeline.yaml", format!("{head}\nspec:\n  {spec}\n"));
    }

    pub fn create_topics(&self, short: &[&str], partitions: i32) {
        self.kafka.create_topics(&short.iter().map(|short| self.topic(short)).collect::<Vec<_>>(), partitions, &[]);
    }

    /// The records, addressed to this test's topics.
    pub fn addressed(&self, records: impl IntoIterator<Item = Record>) -> impl Iterator<Item = Record> {
        records.into_iter().map(|record| Record { topic: self.topic(&record.topic), ..record })
    }

    /// Produces, and waits for the acknowledgements.
    pub fn send(&self, records: impl IntoIterator<Item = Record>) -> Vec<Position> {
        self.kafka.send(self.addressed(records))
    }

    pub fn committed(&self, short: &str, partition: i32) -> Option<i64> {
        self.kafka.committed(&self.name, &self.topic(short), partition)
    }

    /// `viewkeeper ARGUMENTS -f FILE` in the service's environment, not yet started.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = viewkeeper();
        command.args(arguments).arg("-f").arg(self.pipeline_file());
        command.envs(self.env.iter().cloned()).current_dir(&self.folder);
        command
    }

    /// Runs `viewkeeper ARGUMENTS -f FILE` to its end.
    #[track_caller]
    pub fn cli(&self, arguments: &[&str]) -> Outcome {
        run(&mut self.command(arguments))
    }

    /// Writes the records to `events.jsonl`, and previews a view or a projection from that.
    pub fn preview(&self, view: &str, records: impl IntoIterator<Item = Record>) -> Outcome {
        self.write("events.jsonl", String::from_iter(self.addressed(records).map(|record| record.event_line())));
        self.cli(&["preview", "--events", "events.jsonl", "--view", view])
    }

    /// Starts a replica, without waiting for it.
    pub fn start(&self) -> Replica {
        Replica::spawn(&mut self.command(&["run"]))
    }

    /// Waits until the group is stable with this many replicas in it.
    #[track_caller]
    pub fn await_members(&self, count: usize) {
        let state = if count == 0 { "Empty" } else { "Stable" };
        eventually_equal("the group", format!("{:?}", (state, count)), || {
            format!("{:?}", self.kafka.group(&self.name))
        });
    }

    /// Waits until the service says that these views hold everything produced so far.
    #[track_caller]
    pub fn await_fresh(&self, views: &[&str]) {
        let now = bson::DateTime::from_millis(now_ms());
        for view in views {
            retry(&format!("{view} is fresh"), || {
                let fresh = self.mongo.find("_viewkeeper_views", doc! {"_id": view, "freshAsOf": {"$gt": now}});
                fresh.first().map(drop).ok_or_else(|| self.mongo.document("_viewkeeper_views", *view).to_string())
            });
        }
    }

    /// Waits until a collection holds exactly these documents, in the order of `_id`.
    #[track_caller]
    pub fn await_documents(&self, collection: &str, expected: impl Into<Value>) {
        eventually_equal(collection, expected, || self.mongo.documents(collection));
    }

    /// Waits until a view or projection holds exactly these keys.
    #[track_caller]
    pub fn await_ids(&self, collection: &str, expected: impl IntoIterator<Item = i64>) {
        eventually_equal(collection, expected.into_iter().collect::<Vec<_>>(), || self.mongo.ids(collection));
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        // A private server takes its data with it, and may be stopped by now.
        let Some((brokers, url)) = LazyLock::get(&STACK) else { return };
        if self.kafka.brokers == *brokers {
            self.kafka.clean(&self.name);
        }
        if url.rsplit_once('/').is_some_and(|(server, _)| self.mongo.url.starts_with(server)) {
            self.mongo.clean();
        }
    }
}
