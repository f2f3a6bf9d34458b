//! The live path of a sole owner: one transaction for rows and documents, a cache, patches and partial writes.

use bson::doc;
use serde_json::json;

use crate::support::{Fixture, ITEMS, Mongo, Record, Replica, eventually, eventually_equal, now_ms};

const CARTS: &str = "
projections:
  - {name: cart, topic: cart, key: [id]}
  - {name: line, topic: line, key: [id], onTruncate: apply}
  - {name: product, topic: product, key: [id]}
views:
  - name: carts
    from: cart
    embed:
      - {as: lines, many: line, match: {cart_id: id}}
      - {as: lines.product, one: product, match: {id: product_id}, value: name}
";

fn cart(id: i64, owner: &str) -> Record {
    Record::row("cart", json!({"id": id, "owner": owner}))
}

fn line(id: i64, cart: i64, note: &str) -> Record {
    Record::row("line", json!({"id": id, "cart_id": cart, "product_id": 7, "note": note}))
}

fn product(name: &str) -> Record {
    Record::row("product", json!({"id": 7, "name": name}))
}

/// A sole owner that has applied these records.
fn running(mut fixture: Fixture, records: impl IntoIterator<Item = Record>) -> (Fixture, Replica) {
    fixture.set_env("TRIGGER_TOPIC_PARTITIONS", "1");
    fixture.set_pipeline(CARTS);
    fixture.create_topics(&["cart", "line", "product"], 2);
    fixture.send(records);
    let replica = fixture.start();
    fixture.await_up_to_date("carts");
    replica.await_metric("viewkeeper_sole_owner", &[], 1.0);
    (fixture, replica)
}

fn triggers(fixture: &Fixture) -> i64 {
    fixture.kafka.end_offset(&fixture.trigger_topic("carts"), 0)
}

#[test]
fn rows_and_documents_share_a_transaction_and_only_a_fan_out_needs_a_trigger() {
    let many = (100..700).flat_map(|id| [cart(id, "old"), line(id, id, "")]);
    let (fixture, replica) = running(Fixture::new("step"), many.chain([product("tea")]));
    let sent = triggers(&fixture);
    fixture.send([cart(1, "Ann"), line(1, 1, "first")]);
    fixture.await_fresh(&["carts"]);
    fixture.send([line(1, 100, "moved")]);
    fixture.await_fresh(&["carts"]);
    assert_eq!(fixture.mongo.document("carts", 1)["lines"], json!([]));
    assert_eq!(fixture.mongo.document("carts", 100)["lines"][0]["note"], "moved");
    assert_eq!(triggers(&fixture), sent);
    let oplog = Mongo::connect(&fixture.mongo.url, "local").collection("oplog.rs");
    let both = doc! {"o.applyOps.ns": {"$all": [format!("{}.line", fixture.name), format!("{}.carts", fixture.name)]}};
    assert!(crate::support::block_on(oplog.count_documents(both)).unwrap() > 0);

    fixture.send([product("coffee")]);
    fixture.await_fresh(&["carts"]);
    assert_eq!(fixture.mongo.find("carts", doc! {"lines.product": "coffee"}).len(), 600);
    assert_eq!(triggers(&fixture), sent + 1);
    replica.await_metric_above("viewkeeper_batch_duration_seconds_count", &[("stage", "step")], 0.0);
}

#[test]
fn a_changed_lookup_row_is_patched_in_without_reading_the_other_rows() {
    let (fixture, replica) = running(Fixture::new("patch"), [cart(1, "Ann"), line(1, 1, ""), product("tea")]);
    // A whole build would show this, once the cache is gone.
    replica.stop();
    fixture.mongo.command(doc! {"update": "cart", "updates": [{"q": {}, "u": {"$set": {"owner": "reread"}}}]});
    let replica = fixture.start();
    replica.await_metric("viewkeeper_sole_owner", &[], 1.0);
    for (change, shown) in [(product("coffee"), json!("coffee")), (Record::delete("product", 7), json!(null))] {
        fixture.send([change]);
        eventually_equal("the product", shown, || fixture.mongo.document("carts", 1)["lines"][0]["product"].clone());
    }
    assert_eq!(fixture.mongo.document("carts", 1)["owner"], "Ann");
}

#[test]
fn a_large_document_gets_only_its_differences_written() {
    let lines = (0..200).map(|id| line(id, 1, &"x".repeat(500)));
    let (fixture, _replica) = running(Fixture::new("diff"), lines.chain([cart(1, "Ann")]));
    fixture.send([line(150, 1, "short")]);
    fixture.await_fresh(&["carts"]);
    let oplog = Mongo::connect(&fixture.mongo.url, "local").collection("oplog.rs");
    let last = oplog.find_one(doc! {"o.applyOps.ns": format!("{}.carts", fixture.name)}).sort(doc! {"$natural": -1});
    let last = crate::support::block_on(last).unwrap().unwrap().to_vec().unwrap();
    assert!(last.len() < 10_000, "{} bytes for a document of 100 kB", last.len());
    assert_eq!(fixture.mongo.document("carts", 1)["lines"][150]["note"], "short");
    fixture.cli(&["verify"]).success();
}

#[test]
fn a_zero_that_changes_only_its_sign_reaches_the_view() {
    let fixture = Fixture::new("zero").with_items(1);
    fixture.set_pipeline(&ITEMS.replace("from: item", "from: item, fields: [level]"));
    let _replica = fixture.start();
    for level in [0.0_f64, -0.0] {
        fixture.send([Record::row("item", json!({"id": 1, "level": level}))]);
        fixture.await_fresh(&["item_view"]);
        let shown = fixture.mongo.find("item_view", doc! {})[0].get_f64("level").unwrap();
        assert_eq!(shown.to_bits(), level.to_bits());
    }
}

#[test]
fn a_pruned_row_loses_its_columns_even_if_its_delete_marker_is_large() {
    let (fixture, began) = (Fixture::new("longkey").with_items(1), now_ms() - 60_000);
    let old = Record::row("item", json!({"id": "k".repeat(2_000), "secret": "s"})).at(began - 1);
    fixture.send([old, Record::row("item", json!({"id": "kept"}))]);
    let _replica = fixture.start();
    fixture.await_fresh(&["item_view"]);
    let (time, topic) = (bson::DateTime::from_millis(began).try_to_rfc3339_string().unwrap(), fixture.topic("item"));
    fixture.cli(&["prune", "--topic", &topic, "--before", &time, "--assume-whole", "--execute"]).success();
    eventually_equal("the documents", 1, || fixture.mongo.find("item_view", doc! {}).len());
    let markers = fixture.mongo.find("item", doc! {"__STATE__": "DELETED"});
    assert_eq!(Vec::from_iter(markers.iter().map(|marker| marker.get("secret"))), [None]);
}

#[test]
fn the_cache_outlasts_neither_a_repair_nor_a_prune_nor_a_deleted_document() {
    let began = now_ms() - 60_000;
    let (fixture, _replica) = running(Fixture::new("fences"), [product("tea").at(began - 1)]);
    let touch = |note: &str| {
        fixture.send([cart(1, "Ann"), line(1, 1, note)]);
        eventually_equal("the line", note, || fixture.mongo.document("carts", 1)["lines"][0]["note"].clone());
        fixture.mongo.document("carts", 1)
    };
    let right = touch("first");
    fixture.mongo.command(doc! {"update": "carts", "updates": [{"q": {}, "u": {"$set": {"owner": "spoilt"}}}]});
    fixture.cli(&["verify", "--repair"]).failure("FD_RTVU_E6003");
    fixture.await_documents("carts", json!([right]));

    touch("second");
    fixture.mongo.command(doc! {"delete": "carts", "deletes": [{"q": {}, "limit": 1}]});
    assert_eq!(touch("third")["lines"][0]["product"], "tea");

    fixture.send([Record::row("product", json!({"id": 8}))]);
    let time = bson::DateTime::from_millis(began).try_to_rfc3339_string().unwrap();
    let topic = fixture.topic("product");
    fixture.cli(&["prune", "--topic", &topic, "--before", &time, "--assume-whole", "--execute"]).success();
    assert_eq!(touch("fourth")["lines"][0]["product"], json!(null));
}

#[test]
fn a_live_change_overtakes_a_long_truncate() {
    let mut fixture = Fixture::new("overtake");
    fixture.set_env("WORKERS", "1");
    let (mut fixture, replica) = running(fixture, (0..3_000).map(|id| line(id, 2, "").committed(1)));
    replica.stop();
    fixture.set_env("BATCH_MAX_RECORDS", "1");
    fixture.send([Record { key: None, ..Record::raw("line", "", r#"{"op":"t","source":{}}"#) }.committed(2).on(0)]);
    let _replica = fixture.start();
    eventually("the truncate has begun", || fixture.mongo.ids("line").len() < 3_000);
    fixture.send([cart(1, "Ann")]);
    fixture.await_ids("carts", [1]);
    assert!(!fixture.mongo.ids("line").is_empty(), "the live change waited for the truncate");
}
