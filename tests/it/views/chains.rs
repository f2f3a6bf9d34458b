//! Views that read views, in a running service: freshness, halts and the commands follow the chain. The documents are
//! compared with PostgreSQL's answers in `sql`.

use bson::doc;
use serde_json::{Value, json};

use crate::support::{Fixture, Record, eventually};

const PROJECTIONS: &str = "projections: [{name: item, topic: item, key: [id]}]";
const PRICED: &str = "{name: priced, from: item, fields: [kind], computed: {unit: price / pack}, timestamps: true}";
const READERS: &str = "{name: dearest, from: kinds, fields: [top]},
  {name: kinds, from: priced, group: {by: [kind], aggregates: {top: max(unit)}}}";

fn item(id: i64, price: i64, pack: i64) -> Record {
    Record::row("item", json!({"id": id, "kind": id % 2, "price": price, "pack": pack}))
}

fn chained(label: &str) -> Fixture {
    let fixture = Fixture::new(label).pausing();
    fixture.set_pipeline(&format!("{PROJECTIONS}\nviews: [{READERS}, {PRICED}]"));
    fixture.create_topics(&["item"], 2);
    fixture.send([item(1, 10, 1), item(2, 20, 1), item(3, 60, 2)]);
    fixture
}

fn tops(even: i64, odd: i64) -> Value {
    json!([{"_id": 0, "top": even}, {"_id": 1, "top": odd}])
}

#[test]
fn a_view_is_as_stale_as_what_it_reads() {
    let fixture = chained("chain");
    let replica = fixture.start();
    fixture.await_up_to_date("dearest");
    assert_eq!(Value::from(fixture.mongo.documents("dearest")), tops(20, 30));
    let status = replica.status();
    let reads = |view: &Value| json!([view["view"], view["projections"], view["views"]]);
    let reads = Vec::from_iter(status["views"].as_array().unwrap().iter().map(reads));
    assert_eq!(
        reads,
        [json!(["priced", ["item"], null]), json!(["kinds", [], ["priced"]]), json!(["dearest", [], ["kinds"]])]
    );

    fixture.cli(&["pause", "--view", "kinds"]).success();
    fixture.await_stale("dearest", "the view kinds, which it reads, is paused");
    fixture.send([item(3, 8, 2)]);
    fixture.await_up_to_date("priced");
    assert_eq!(Value::from(fixture.mongo.documents("dearest")), tops(20, 30));
    fixture.cli(&["resume", "--view", "kinds"]).success();
    fixture.await_up_to_date("dearest");
    assert_eq!(Value::from(fixture.mongo.documents("dearest")), tops(20, 10));

    fixture.send([item(2, 20, 0)]);
    let reason = fixture.await_doubt(&replica, "dearest", "FD_RTVU_E6004");
    assert!(reason.starts_with("the view priced, which it reads, is halted"), "{reason}");
    fixture.send([item(2, 20, 4)]);
    fixture.await_up_to_date("dearest");
    assert_eq!(Value::from(fixture.mongo.documents("dearest")), tops(5, 10));
}

#[test]
fn verify_and_rebuild_follow_the_chain() {
    let fixture = chained("mend");
    let _replica = fixture.start();
    fixture.await_up_to_date("dearest");
    let spoil = || {
        fixture.mongo.command(doc! {"update": "priced", "updates": [{"q": {"_id": 2}, "u": {"$set": {"unit": 99}}}]});
        let found = fixture.cli(&["verify", "--view", "dearest"]);
        assert!(found.stdout.contains("priced: 3 expected, 0 missing, 0 extra, 1 different"), "{}", found.stdout);
        found.failure("FD_RTVU_E6003");
    };
    for command in [&["verify", "--view", "dearest", "--repair"][..], &["rebuild", "--view", "dearest"]] {
        spoil();
        fixture.cli(command);
        fixture.await_up_to_date("dearest");
        fixture.cli(&["verify"]).success();
        assert_eq!(Value::from(fixture.mongo.documents("dearest")), tops(20, 30));
    }

    // The dropped document of item 3 leaves no key behind.
    fixture.cli(&["pause", "--view", "priced"]).success();
    fixture.mongo.command(doc! {"drop": "priced"});
    fixture.send([Record::delete("item", 3)]);
    fixture.cli(&["resume", "--view", "priced"]).success();
    fixture.await_documents("dearest", tops(20, 10));
}

#[test]
fn a_reader_is_added_and_removed_while_the_view_shows_no_change() {
    let fixture = chained("reader");
    let parts = || {
        let all = crate::support::block_on(fixture.mongo.database.list_collection_names()).unwrap();
        all.iter().filter(|name| name.starts_with("_viewkeeper_part.")).count()
    };
    let deploy = |views: &str, last: &str| {
        fixture.set_pipeline(&format!("{PROJECTIONS}\nviews: [{views}]"));
        let replica = fixture.start();
        fixture.await_up_to_date(last);
        replica
    };
    deploy(PRICED, "priced").stop();
    let before = fixture.mongo.documents("priced");

    let first = "{name: first, from: item, fields: [], embed: [
        {as: same, many: priced, match: {kind: kind}, sort: [-unit], limit: 1, value: _id}]}";
    deploy(&format!("{PRICED}, {READERS}, {first}"), "first").stop();
    assert_eq!(fixture.mongo.document("first", 1), json!({"_id": 1, "same": [3]}));
    assert_eq!((fixture.mongo.documents("priced"), parts()), (before.clone(), 1));

    let _replica = deploy(PRICED, "priced");
    eventually("the part is dropped", || parts() == 0);
    assert_eq!(fixture.mongo.documents("priced"), before);
}
