//! Projections with `topics` or `topicPattern`. Each test splits the table `sale` over the topics `p1`, `p2` and so on.

mod changes;
mod offline;
mod running;

use serde_json::json;

use crate::support::{Fixture, Record};

const VIEW: &str = "sale_view";

fn sale(topic: &str, id: i64) -> Record {
    Record::row(topic, json!({"id": id}))
}

fn sales(topic: &str, ids: impl IntoIterator<Item = i64>) -> Vec<Record> {
    ids.into_iter().map(|id| sale(topic, id)).collect()
}

impl Fixture {
    fn set_sales(&self, settings: &str) {
        self.set_pipeline(&format!(
            "projections: [{{name: sale, key: [id], {settings}}}]\nviews: [{{name: {VIEW}, from: sale}}]"
        ));
    }

    fn listing(&self, topics: &[&str]) -> String {
        format!("topics: {}", json!(Vec::from_iter(topics.iter().map(|topic| self.topic(topic)))))
    }

    fn matching(&self, pattern: &str) -> String {
        format!(r"topicPattern: '{}\.{pattern}'", self.name)
    }

    /// Runs a command about a topic, which must succeed.
    #[track_caller]
    fn on_topic(&self, topic: &str, command: &str) -> String {
        let topic = self.topic(topic);
        self.cli(&Vec::from_iter(command.split(' ').chain(["--topic", &topic]))).success()
    }

    /// Waits until the view is up to date, and holds it to these rows.
    #[track_caller]
    fn expect_sales(&self, ids: impl IntoIterator<Item = i64>) {
        self.await_up_to_date(VIEW);
        assert_eq!(self.mongo.ids(VIEW), Vec::from_iter(ids));
    }

    /// The audit trail as `action topic partition from..to`.
    fn audit_by_topic(&self) -> Vec<String> {
        let named = |(entry, summary): (bson::Document, String)| {
            let topic = entry.get_str("topic").unwrap().rsplit('.').next().unwrap();
            summary.replacen(' ', &format!(" {topic} "), 1)
        };
        self.audit().into_iter().zip(self.audit_summary()).map(named).collect()
    }
}
