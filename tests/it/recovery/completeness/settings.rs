//! A projection whose settings change is reloaded.

use bson::doc;
use serde_json::{Value, json};

use super::{LEFT_OUT, RELOADING, UNCHANGED, UNCONFIRMED, deploy, fixture, row};
use crate::support::{Fixture, Record, Replica, eventually, items, snapshot};

/// Runs the service with these settings until it calls the view up to date, and gives the view.
#[track_caller]
fn view_under(fixture: &Fixture, settings: &str) -> Value {
    deploy(fixture, settings);
    let replica = fixture.start();
    replica.await_ready();
    fixture.await_up_to_date("item_view");
    let documents = fixture.mongo.documents("item_view").into();
    replica.stop();
    documents
}

#[test]
fn columns_and_casts_reach_every_row_even_one_whose_last_record_is_partial() {
    let fixture = fixture("settings", 2);
    let person = |age: &str, notes: &str| row(json!({"id": "1", "ssn": "123", "age": age, "notes": notes}));
    fixture.send([person("40", "17"), person("41", UNCHANGED)]);
    assert_eq!(view_under(&fixture, "columns: [id, ssn]"), json!([{"_id": "1", "id": "1", "ssn": "123"}]));
    let wider = "columns: [id, age, notes]";
    assert_eq!(view_under(&fixture, wider), json!([{"_id": "1", "id": "1", "age": "41", "notes": "17"}]));
    assert!(fixture.mongo.find("item", doc! {"ssn": {"$exists": true}}).is_empty());
    let cast = format!("{wider}, types: {{id: int, age: int, notes: int}}");
    assert_eq!(view_under(&fixture, &cast), json!([{"_id": 1, "id": 1, "age": 41, "notes": 17}]));
    assert_eq!(fixture.mongo.ids("item"), [1]);
    assert!(fixture.audit().is_empty());
}

#[test]
fn a_cast_on_the_key_can_come_and_go() {
    let fixture = fixture("rekeyed", 2);
    fixture.send((1..=2).map(|id| row(json!({"id": id}))));
    for _ in 0..2 {
        assert_eq!(view_under(&fixture, ""), json!([{"_id": 1, "id": 1}, {"_id": 2, "id": 2}]));
        let cast = view_under(&fixture, "types: {id: string}");
        assert_eq!(cast, json!([{"_id": "1", "id": "1"}, {"_id": "2", "id": "2"}]));
    }
}

#[test]
fn casts_reach_rows_that_were_softly_deleted_or_pruned() {
    let fixture = fixture("remains", 1);
    fixture.create_topics(&["part"], 1);
    let topic = fixture.topic("part");
    let part = |id| Record::row("part", json!({"id": id, "of": 1, "size": "5"}));
    fixture.send(items([1]).into_iter().chain([part(7), part(8), Record::delete("part", 8)]));
    let start = |types: &str| {
        fixture.set_pipeline(&format!(
            "projections:
  - {{name: item, topic: item, key: [id]}}
  - {{name: part, topic: part, key: [id], deletes: soft, types: {types}}}
views:
  - name: item_view
    from: item
    embed: [{{as: parts, many: part, match: {{of: id}}, fields: [id, size], includeDeleted: true}}]"
        ));
        let replica = fixture.start();
        replica.await_ready();
        replica
    };
    let assert_parts = |replica: Replica, ids: [Value; 2], size: Value| {
        fixture.await_up_to_date("item_view");
        let parts = ids.map(|id| json!({"id": id, "size": size}));
        assert_eq!(fixture.mongo.document("item_view", 1)["parts"], json!(parts));
        replica.stop();
    };
    assert_parts(start("{}"), [json!(7), json!(8)], json!("5"));
    assert_parts(start("{id: string}"), [json!("7"), json!("8")], json!("5"));

    let replica = start("{}");
    fixture.await_up_to_date("item_view");
    fixture.send(snapshot(1, [part(9)]));
    fixture.await_doubt(&replica, "item_view", LEFT_OUT);
    fixture.cli(&["prune", "--topic", &topic, "--execute"]).success();
    fixture.send([Record::row("part", json!({"id": 9, "of": 2, "size": "5"}))]);
    assert_parts(replica, [json!(7), json!(8)], json!("5"));
    assert_parts(start("{size: int}"), [json!(7), json!(8)], json!(5));

    // Only the deleted rows' records are gone.
    fixture.kafka.delete_records(&topic, 0, 3);
    fixture.await_doubt(&start("{size: string}"), "item_view", UNCONFIRMED);
}

#[test]
fn a_goldengate_row_is_folded_again_from_its_insert() {
    let fixture = fixture("folded", 1);
    let change = |op, after| Record::raw("item", "", json!({"op_type": op, "after": after}).to_string());
    fixture.send([change("I", json!({"id": 1, "size": "7", "name": "a"})), change("U", json!({"id": 1, "name": "b"}))]);
    assert_eq!(view_under(&fixture, "format: golden-gate")[0]["size"], "7");
    let cast = view_under(&fixture, "format: golden-gate, types: {size: int}");
    assert_eq!(cast, json!([{"_id": 1, "id": 1, "size": 7, "name": "b"}]));
}

#[test]
fn on_a_trimmed_topic_a_column_can_go_but_not_come() {
    let fixture = fixture("narrowed", 1);
    let people = || (1..=2).map(|id| row(json!({"id": id, "ssn": "123"})));
    fixture.send(snapshot(1, people()));
    assert_eq!(view_under(&fixture, "")[0]["ssn"], "123");
    fixture.kafka.delete_records(&fixture.topic("item"), 0, 2);
    assert_eq!(view_under(&fixture, "columns: [id]"), json!([{"_id": 1, "id": 1}, {"_id": 2, "id": 2}]));
    assert!(fixture.mongo.find("item", doc! {"ssn": {"$exists": true}}).is_empty());

    deploy(&fixture, "");
    let replica = fixture.start();
    fixture.await_doubt(&replica, "item_view", UNCONFIRMED);
    assert_eq!(fixture.mongo.ids("item_view"), [1, 2]);
    fixture.send(snapshot(2, people()));
    fixture.assert_settles_on(1..=2);
    assert_eq!(fixture.mongo.document("item_view", 2)["ssn"], "123");
}

#[test]
fn a_reload_shows_no_old_state_and_goes_on_after_a_kill() {
    let fixture = fixture("reload", 2);
    let topic = fixture.topic("item");
    fixture.send((0..=60).flat_map(|round| (1..=5).map(move |id| row(json!({"id": id, "round": round})))));
    let replica = fixture.start();
    fixture.assert_settles_on(1..=5);
    replica.stop();
    // MongoDB now refuses any earlier state, so writing one would halt.
    for collection in ["item", "item_view"] {
        fixture.mongo.command(doc! {"collMod": collection, "validator": {"round": {"$not": {"$lt": 60}}}});
    }
    let mut stranger = fixture.mongo.find("item", doc! {"_id": 1}).remove(0);
    stranger.extend(doc! {"_id": 99, "id": 99, "_meta": null});
    fixture.mongo.command(doc! {"insert": "item", "documents": [stranger]});

    let variables = [("TOPIC", topic.as_str())];
    let forecast = fixture.runbook(&variables, "viewkeeper reload -f pipeline.yaml --topic $TOPIC").success();
    assert!(forecast.contains("holds: 5.") && forecast.contains("lost: 1."), "{forecast}");
    assert!(fixture.audit().is_empty());
    fixture.runbook(&variables, "viewkeeper reload -f pipeline.yaml --topic $TOPIC --execute").success();
    fixture.await_stale("item_view", RELOADING);
    let slow = Replica::spawn(fixture.command(&["run"]).env("BATCH_MAX_RECORDS", "1"));
    eventually("the reload is under way", || !fixture.mongo.find("_viewkeeper_drafts", doc! {}).is_empty());
    slow.kill();
    let replica = fixture.start();
    fixture.assert_settles_on(1..=5);
    assert_eq!(fixture.mongo.ids("item"), [1, 2, 3, 4, 5]);
    assert!(replica.logged("FD_RTVU_E4002").is_empty());
    assert_eq!(fixture.actions(), ["reload"]);
    fixture.await_documents("_viewkeeper_drafts", json!([]));
}
