//! `rollout: swap`: a changed view is built beside the old one, and replaces it at once.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use bson::doc;
use serde_json::{Value, json};

use crate::support::{Fixture, Record, block_on, eventually, eventually_equal};

const ROWS: i64 = 300;
const OLD: &str = "
projections: [{name: item, topic: item, key: [id]}]
views:
  - {name: items, from: item, rollout: swap, timestamps: true, fields: [size, kind], constants: {shape: old}}
  - {name: kinds, from: items, group: {by: [kind, shape], aggregates: {size: sum(size)}}}
";

fn new() -> String {
    OLD.replace("{shape: old}", "{shape: new}, computed: {share: 1000 / size}")
}

fn item(id: i64, size: i64) -> Record {
    Record::row("item", json!({"id": id, "size": size, "kind": id % 2}))
}

fn filled(fixture: Fixture) -> Fixture {
    fixture.set_pipeline(OLD);
    fixture.create_topics(&["item"], 2);
    fixture.send((1..=ROWS).map(|id| item(id, 1)));
    fixture
}

impl Fixture {
    /// Waits until `status` gives this state for a view's swap. Null means that there is none.
    #[track_caller]
    pub fn await_swap(&self, view: &str, state: impl Into<Value>) -> Value {
        let mut swap = Value::Null;
        eventually_equal("the swap's state", state, || {
            let status = self.status();
            swap = status["views"].as_array().unwrap().iter().find(|it| it["view"] == view).unwrap()["swap"].clone();
            swap["state"].clone()
        });
        swap
    }

    fn shapes(&self, view: &str) -> Vec<Value> {
        let shapes =
            self.mongo.documents(view).into_iter().map(|document| document["shape"].as_str().unwrap().to_owned());
        BTreeSet::from_iter(shapes).into_iter().map(Value::from).collect()
    }

    fn staged_collections(&self) -> Vec<String> {
        let names = block_on(self.mongo.database.list_collection_names()).unwrap();
        names.into_iter().filter(|name| name.contains("_viewkeeper_next")).collect()
    }
}

/// Ends the test's threads even if it fails.
struct Raise<'a>(&'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn under_load_a_reader_sees_all_old_or_all_new_through_a_rolling_update_and_a_kill() {
    let fixture = filled(Fixture::new("swap"));
    let old = fixture.start();
    fixture.await_up_to_date("kinds");
    fixture.mongo.command(doc! {"createIndexes": "items", "indexes": [{"name": "mine", "key": {"size": -1}}]});
    fixture.mongo.command(doc! {"collMod": "items", "changeStreamPreAndPostImages": {"enabled": true}});
    let created = fixture.mongo.document("items", 7)["createdAt"].clone();
    fixture.set_pipeline(&new());
    // This row keeps the swap from ending before the kill.
    fixture.send([item(200, 0)]);

    let (fixture, is_over) = (&fixture, &AtomicBool::new(false));
    let (size, replicas) = std::thread::scope(|scope| {
        let over = Raise(is_over);
        let writer = scope.spawn(|| {
            let producer = fixture.kafka.producer(&[]);
            let sizes = (2..).take_while(|_| !is_over.load(Ordering::Relaxed));
            let write = |&size: &i64| {
                producer.send(fixture.addressed([item(1, size)]));
                std::thread::sleep(std::time::Duration::from_millis(10));
            };
            sizes.inspect(write).last().unwrap()
        });
        scope.spawn(|| {
            let (mut shape, mut size) = ("old".to_owned(), 1);
            while !is_over.load(Ordering::Relaxed) {
                let documents = fixture.mongo.documents("items");
                assert_eq!(documents.len() as i64, ROWS);
                assert!(documents.iter().all(|document| document["shape"] == documents[0]["shape"]));
                assert!(shape == "old" || documents[0]["shape"] == "new");
                assert!(documents[0]["size"].as_i64() >= Some(size), "the size went back from {size}");
                (shape, size) =
                    (documents[0]["shape"].as_str().unwrap().into(), documents[0]["size"].as_i64().unwrap());
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
        });
        let first = fixture.start();
        old.await_log("FD_RTVU_E1004");
        old.stop();
        fixture.await_swap("items", "failed");
        fixture.await_fresh(&["kinds"]);
        first.kill();
        let replicas = [fixture.start(), fixture.start()];
        fixture.send([item(200, 1)]);
        eventually_equal("the shapes", json!(["new"]), || fixture.shapes("items"));
        fixture.await_fresh(&["items"]);
        drop(over);
        (writer.join().unwrap(), replicas)
    });

    fixture.await_up_to_date("kinds");
    let sizes = Vec::from_iter(fixture.mongo.documents("kinds").iter().map(|it| json!([it["shape"], it["size"]])));
    assert_eq!(sizes, [json!(["new", ROWS / 2]), json!(["new", ROWS / 2 - 1 + size])]);
    fixture.cli(&["verify"]).success();
    assert_eq!(fixture.mongo.document("items", 7)["createdAt"], created);
    assert!(fixture.mongo.command(doc! {"listIndexes": "items"}).to_string().contains("mine"));
    let options = fixture.mongo.command(doc! {"listCollections": 1, "filter": {"name": "items"}}).to_string();
    assert!(options.contains("changeStreamPreAndPostImages"), "{options}");
    assert_eq!(fixture.staged_collections(), [""; 0]);
    // The new view was taken over as it was, and not built a second time.
    assert!(replicas.iter().all(|replica| replica.logged("FD_RTVU_E4006").is_empty()));
}

#[test]
fn a_swap_waits_for_a_paused_view_but_not_for_one_that_was_removed() {
    let fixture = filled(Fixture::new("swap-paused"));
    let replica = fixture.start();
    fixture.await_up_to_date("kinds");
    fixture.cli(&["pause", "--view", "kinds"]).success();
    fixture.cli(&["pause", "--view", "items"]).success();
    replica.stop();

    fixture.set_pipeline(OLD.split("  - {name: kinds").next().unwrap().replace("rollout: swap, ", "").as_str());
    let replica = fixture.start();
    replica.await_ready();
    replica.stop();

    fixture.set_pipeline(&new());
    let replica = fixture.start();
    let blocked = replica.await_log("FD_RTVU_E6008").to_string();
    assert!(blocked.contains("items is paused by an operator"), "{blocked}");
    assert_eq!(fixture.shapes("items"), ["old"]);
    fixture.cli(&["resume", "--view", "items"]).success();
    eventually_equal("the shapes", json!(["new"]), || fixture.shapes("items"));
}

/// In crash mode, where any other halt would end the process.
#[test]
fn a_new_view_that_fails_leaves_the_old_one_serving() {
    let fixture = filled(Fixture::new("swap-fails"));
    fixture.send([item(200, 0)]);
    let replica = fixture.start();
    fixture.await_up_to_date("kinds");
    replica.stop();

    fixture.set_pipeline(&new());
    let replica = fixture.start();
    assert_eq!(fixture.await_swap("items", "failed")["code"], "FD_RTVU_E6004");
    replica.await_metric("viewkeeper_view_swap", &[("view", "items"), ("state", "failed")], 1.0);
    let status = fixture.cli(&["status"]).success();
    assert!(status.contains("The old view is still served") && status.contains("200"), "{status}");
    let inspected = fixture.cli(&["inspect", "--json", "--view", "_viewkeeper_next.items", "--id", "200"]).json();
    assert_eq!(json!([inspected["state"], inspected["upToDate"]]), json!(["unbuildable", false]));
    fixture.send([Record::delete("item", 1)]);
    fixture.await_up_to_date("kinds");
    assert_eq!((fixture.mongo.ids("items").len() as i64, fixture.shapes("items")), (ROWS - 1, vec![json!("old")]));

    // The old spec cancels the swap.
    replica.stop();
    fixture.set_pipeline(OLD);
    let replica = fixture.start();
    fixture.await_swap("items", Value::Null);
    fixture.await_up_to_date("kinds");
    assert_eq!((fixture.staged_collections(), fixture.shapes("items")), (vec![], vec![json!("old")]));
    assert!(!replica.log_text().contains("every document of the view is built"));

    // A mend at the source lets the next attempt go on, as far as an index of the user's that it breaks.
    replica.stop();
    let index = doc! {"name": "one_share", "key": {"share": 1}, "unique": true, "sparse": true};
    fixture.mongo.command(doc! {"createIndexes": "items", "indexes": [index]});
    fixture.set_pipeline(&new());
    let _replica = fixture.start();
    fixture.await_swap("items", "failed");
    fixture.send([item(200, 1)]);
    eventually("the index blocks the swap", || fixture.await_swap("items", "failed")["code"] == "FD_RTVU_E6008");
    assert!(fixture.await_swap("items", "failed")["reason"].as_str().unwrap().contains("one_share"));
    assert_eq!(fixture.shapes("items"), ["old"]);
    fixture.mongo.command(doc! {"collMod": "items", "validator": {"shape": "old"}});
    fixture.mongo.command(doc! {"dropIndexes": "items", "index": "one_share"});
    eventually("the validator blocks the swap", || {
        fixture.await_swap("items", "failed")["reason"].as_str().unwrap().contains("validator")
    });
    fixture.mongo.command(doc! {"collMod": "items", "validator": {"size": {"$gt": 0}}});
    fixture.await_swap("items", Value::Null);
    fixture.await_up_to_date("kinds");
    assert_eq!([fixture.shapes("items"), fixture.shapes("kinds")], [["new"], ["new"]]);
    assert!(
        fixture.mongo.command(doc! {"listCollections": 1, "filter": {"name": "items"}}).to_string().contains("$gt")
    );
}
