//! `onError: holdDocument`: one row that fails holds only the documents that show it.

use bson::doc;
use serde_json::{Value, json};

use crate::support::{Fixture, Record, block_on, eventually_equal};

const HELD: &str = "FD_RTVU_E6006";
const TENANTS: &str = "
projections: [{name: tenant, topic: tenant, key: [id]}]
views:
  - name: shares
    from: tenant
    onError: holdDocument
    fields: [code]
    computed: {share: 100 / seats}
    indexes: [{fields: [code], unique: true}]
  - {name: total, from: shares, group: {aggregates: {share: sum(share)}}}
";

fn tenant(id: i64, seats: i64, code: i64) -> Record {
    Record::row("tenant", json!({"id": id, "seats": seats, "code": code}))
}

fn share(id: i64, share: i64, code: i64) -> Value {
    json!({"_id": id, "code": code, "share": share})
}

fn tenants(fixture: Fixture) -> Fixture {
    fixture.set_pipeline(TENANTS);
    fixture.create_topics(&["tenant"], 1);
    fixture
}

#[track_caller]
fn await_held(fixture: &Fixture, expected: Value) {
    eventually_equal("the held documents", expected, || {
        let status = fixture.status();
        let held = status["heldDocuments"].as_array().unwrap().iter();
        Value::from_iter(held.map(|held| (held["root"].as_str().unwrap(), held["code"].clone())))
    });
}

/// In crash mode, where a halt would end the process.
#[test]
fn the_other_documents_flow_and_a_mend_heals() {
    let fixture = tenants(Fixture::new("held"));
    fixture.preview("shares", [tenant(1, 1, 1), tenant(2, 0, 2)]).failure("FD_RTVU_E6004");
    fixture.send([tenant(1, 1, 1), tenant(2, 0, 2), tenant(3, 4, 3), tenant(4, 5, 4)]);
    let replica = fixture.start();
    fixture.await_ids("shares", [1, 3, 4]);
    fixture.mongo.command(doc! {"collMod": "shares", "validator": {"code": {"$ne": 13}}});

    fixture.send([tenant(3, 0, 3), Record::delete("tenant", 1), tenant(5, 1, 4), tenant(6, 1, 13), tenant(7, 2, 7)]);
    let codes = json!({"2": "FD_RTVU_E6004", "3": "FD_RTVU_E6004", "5": "FD_RTVU_E6002", "6": "FD_RTVU_E4002"});
    await_held(&fixture, codes.clone());
    fixture.await_documents("shares", json!([share(3, 25, 3), share(4, 20, 4), share(7, 50, 7)]));
    for view in ["shares", "total"] {
        fixture.await_doubt(&replica, view, HELD);
    }
    replica.await_metric("viewkeeper_view_held_documents", &[("view", "shares")], 4.0);
    let status = fixture.runbook(&[], "viewkeeper status -f pipeline.yaml").success();
    assert!(status.contains("Held documents of shares: 4") && status.contains("  3, since"), "{status}");
    let verified = fixture.cli(&["verify", "--view", "shares"]);
    assert!(verified.stdout.contains("0 different, 4 held"), "{}", verified.stdout);
    verified.failure(HELD);

    // Without the setting, what is held would halt the view.
    fixture.set_pipeline(&TENANTS.replace("holdDocument", "halt"));
    let planned = fixture.cli(&["plan"]);
    assert!(planned.stdout.contains("HALTS at the document 2"), "{}", planned.stdout);
    planned.failure("FD_RTVU_E0010");
    fixture.set_pipeline(&format!("{TENANTS}  - {{name: other, from: tenant}}"));
    assert!(fixture.cli(&["plan"]).success().contains("shares fails now, apart from this change"));
    fixture.set_pipeline(TENANTS);

    let erased = fixture.cli(&["erase", "--projection", "tenant", "--key", "1", "--execute"]);
    assert!(format!("{}{}", erased.stdout, erased.stderr).contains("holds documents"), "{}", erased.stdout);
    erased.failure("FD_RTVU_E0020");

    replica.kill();
    let replica = fixture.start();
    fixture.send([tenant(8, 1, 8)]);
    fixture.await_ids("shares", [3, 4, 7, 8]);
    await_held(&fixture, codes);

    // Nothing triggers the root 5 or 6, so only the retries can heal them.
    fixture.mongo.command(doc! {"collMod": "shares", "validator": {}});
    fixture.send([tenant(2, 2, 2), Record::delete("tenant", 3), tenant(4, 5, 40)]);
    fixture.await_up_to_date("total");
    let expected = [(2, 50, 2), (4, 20, 40), (5, 100, 4), (6, 100, 13), (7, 50, 7), (8, 100, 8)];
    assert_eq!(fixture.mongo.documents("shares"), expected.map(|(id, value, code)| share(id, value, code)));
    assert_eq!(fixture.mongo.documents("total")[0]["share"], 420);
    await_held(&fixture, json!({}));
    replica.await_route("/-/check-up", 200);
}

#[test]
fn past_the_limit_the_view_halts_until_there_is_room() {
    let mut fixture = tenants(Fixture::new("held-limit").pausing());
    fixture.set_env("MAX_HELD_DOCUMENTS", "2");
    fixture.set_env("TRIGGER_TOPIC_PARTITIONS", "1");
    let (replica, triggers) = (fixture.start(), fixture.trigger_topic("shares"));
    fixture.send([tenant(9, 1, 9)]);
    fixture.await_up_to_date("shares");
    fixture.send((1..=3).map(|id| tenant(id, 0, id)));
    let halt = fixture.await_halt(&triggers, "FD_RTVU_E6007");
    assert!(halt["message"].as_str().unwrap().contains("2 documents are held already"), "{halt}");

    let passed = fixture.cli(&["offsets", "reset", "--topic", &triggers, "--shift-by", "1"]).success();
    assert!(passed.contains("mends no document") && passed.contains("onError: holdDocument"), "{passed}");

    // The root at which the view has halted stays broken.
    fixture.send([tenant(1, 1, 1), tenant(2, 1, 2), tenant(4, 1, 4)]);
    fixture.await_ids("shares", [1, 2, 4, 9]);
    await_held(&fixture, json!({"3": "FD_RTVU_E6004"}));

    // A list that is lost is found again, and a view that no longer holds halts at what it held.
    replica.stop();
    block_on(fixture.mongo.collection("_viewkeeper_held").drop()).unwrap();
    let replica = fixture.start();
    await_held(&fixture, json!({"3": "FD_RTVU_E6004"}));
    replica.stop();
    fixture.set_pipeline(&TENANTS.replace("holdDocument", "halt"));
    let replica = fixture.start();
    fixture.await_halt(&triggers, "FD_RTVU_E6004");
    fixture.send([tenant(3, 1, 3)]);
    fixture.await_up_to_date("shares");
    assert_eq!(fixture.mongo.ids("shares"), [1, 2, 3, 4, 9]);

    // A view that is removed holds nothing any more.
    replica.stop();
    fixture.set_pipeline(TENANTS);
    let _holding = fixture.start();
    fixture.send([tenant(3, 0, 3)]);
    await_held(&fixture, json!({"3": "FD_RTVU_E6004"}));
    fixture.set_pipeline(TENANTS.split_once("views:").unwrap().0);
    let _without_views = fixture.start();
    fixture.await_documents("_viewkeeper_held", json!([]));
}
