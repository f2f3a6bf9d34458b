//! If a projection may not match its topic, its views are marked as not up to date, with the reason.

mod collections;
mod logs;
mod settings;
mod snapshots;

use serde_json::{Value, json};

use crate::support::{Fixture, Record};

const TRIMMED: &str = "FD_RTVU_E2006";
const CHANGES_MISSING: &str = "FD_RTVU_E2008";
const SNAPSHOT_OPEN: &str = "FD_RTVU_E2009";
const LEFT_OUT: &str = "FD_RTVU_E2010";
const UNCONFIRMED: &str = "FD_RTVU_E2011";
const RELOADING: &str = "FD_RTVU_E2013";
const UNCHANGED: &str = "__debezium_unavailable_value";

/// The projection `item`, with these settings, and a view of it.
fn deploy(fixture: &Fixture, settings: &str) {
    fixture.set_pipeline(&format!(
        "projections: [{{name: item, topic: item, key: [id], {settings}}}]\nviews: [{{name: item_view, from: item}}]"
    ));
}

fn fixture(label: &str, partitions: i32) -> Fixture {
    let fixture = Fixture::new(label).pausing();
    deploy(&fixture, "");
    fixture.create_topics(&["item"], partitions);
    fixture
}

fn row(columns: Value) -> Record {
    Record::row("item", columns)
}

impl Fixture {
    /// Runs a command on the topic of `item`.
    #[track_caller]
    fn execute(&self, command: &[&str]) -> String {
        self.cli(&[command, &["--topic", &self.topic("item"), "--execute"]].concat()).success()
    }

    /// The view's ids at the moment when it is called up to date.
    #[track_caller]
    fn assert_settles_on(&self, ids: impl IntoIterator<Item = i64>) {
        self.await_up_to_date("item_view");
        assert_eq!(json!(self.mongo.ids("item_view")), json!(Vec::from_iter(ids)));
    }

    fn actions(&self) -> Vec<String> {
        self.audit().iter().map(|entry| entry.get_str("action").unwrap().to_owned()).collect()
    }
}
