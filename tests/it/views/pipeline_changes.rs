//! A pipeline that changes between starts, and pipelines that share a database.

use bson::doc;
use serde_json::json;

use crate::support::{Fixture, ITEMS, Record, Shop, block_on, item, items};

#[test]
fn new_and_changed_views_are_backfilled() {
    let fixture = Fixture::new("backfill");
    Shop::install(&fixture);
    // At first the customers have less in them, the products have no view, and payments are not read at all.
    let (before, _) = Shop::PIPELINE.split_once("  - name: product_view").unwrap();
    let before: Vec<_> =
        before.lines().filter(|line| !line.contains("payment") && !line.contains("referrer")).collect();
    fixture.set_pipeline(&before.join("\n"));
    let mut shop = Shop::new(3, 50);
    fixture.send(shop.changes(2000));
    let replica = fixture.start();
    fixture.await_fresh(&["customer_view"]);
    assert_eq!(fixture.mongo.documents("customer_view")[0].get("payments"), None);
    replica.stop();

    fixture.set_pipeline(Shop::PIPELINE);
    let _replica = fixture.start();
    shop.assert_converges(&fixture);
}

#[test]
fn in_a_rolling_update_the_old_replica_stops_writing() {
    let fixture = Fixture::new("rolling").with_items(3);
    let old = fixture.start();
    fixture.send(items(1..=10));
    fixture.await_ids("item_view", 1..=10);

    fixture.set_pipeline(&ITEMS.replace("from: item", "from: item, fields: [name], rename: {name: title}"));
    let _new = fixture.start();
    fixture.send(items(11..=20));
    old.await_log("FD_RTVU_E1004");
    fixture.send(items(21..=30));
    fixture.await_fresh(&["item_view"]);
    let expected: Vec<_> = (1..=30).map(|id| json!({"_id": id, "title": format!("item {id}")})).collect();
    assert_eq!(fixture.mongo.documents("item_view"), expected);
    old.stop();
}

#[test]
fn a_changed_key_is_refused_and_a_new_name_is_the_way() {
    let fixture = Fixture::new("rekey").with_items(1);
    let row = json!({"id": 1, "shop": 2});
    fixture.send([Record::change("item", "c", &row, &row)]);
    let replica = fixture.start();
    fixture.await_ids("item_view", [1]);
    replica.stop();

    let rekeyed = ITEMS.replace("topic: item, key: [id]", "topic: item, key: [shop, id]");
    fixture.set_pipeline(&rekeyed);
    let refused = fixture.start();
    assert_eq!(refused.exit_code(), Some(1));
    assert!(refused.await_log("FD_RTVU_E0004")["hint"].as_str().unwrap().contains("new name"));
    assert_eq!(fixture.mongo.ids("item"), [1]);

    fixture.set_pipeline(&rekeyed.replace("name: item,", "name: shop_item,").replace("from: item", "from: shop_item"));
    let _replica = fixture.start();
    fixture.await_documents("item_view", json!([{"_id": {"shop": 2, "id": 1}, "id": 1, "shop": 2}]));
}

#[test]
fn pipelines_share_a_database_but_not_a_collection() {
    let first = Fixture::new("first").with_items(1);
    let _first = first.start();
    first.send([item(1)]);
    first.await_ids("item_view", [1]);
    block_on(first.mongo.collection("accounts").insert_one(doc! {"_id": 1})).unwrap();

    let mut second = Fixture::new("second");
    second.set_env("MONGODB_URL", &first.mongo.url);
    second.create_topics(&["item"], 1);
    second.send([item(2)]);
    let pipeline = |projection: &str, view: &str| {
        format!(
            "projections: [{{name: {projection}, topic: item, key: [id]}}]\nviews: [{{name: {view}, from: {projection}}}]"
        )
    };
    for (projection, view, taken) in
        [("item", "mine", "item"), ("rows", "item_view", "item_view"), ("rows", "accounts", "accounts")]
    {
        second.set_pipeline(&pipeline(projection, view));
        let refused = second.start();
        assert_eq!(refused.exit_code(), Some(1));
        assert!(refused.await_log("FD_RTVU_E0005")["message"].as_str().unwrap().contains(taken));
    }

    second.set_pipeline(&pipeline("rows", "mine"));
    let _second = second.start();
    first.await_ids("mine", [2]);
    first.send([item(3)]);
    first.await_ids("item_view", [1, 3]);
    assert_eq!(first.mongo.ids("accounts"), [1]);
}
