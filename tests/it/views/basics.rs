//! The main path, on the project's own data: topics become projections, and projections become views.

use bson::doc;
use serde_json::{Value, json};

use crate::support::{Fixture, Record, Shop, block_on, difference, read_events, repository, run, viewkeeper};

fn load_table_by_table(replicas: usize, tables: impl Iterator<Item = &'static str>) {
    let fixture = Fixture::new("views");
    Shop::install(&fixture);
    let _replicas: Vec<_> = (0..replicas).map(|_| fixture.start()).collect();
    fixture.await_members(replicas);
    let mut shop = Shop::new(1, 60);
    let mut changes = shop.changes(4000);
    for table in tables {
        fixture.send(changes.extract_if(.., |record| record.topic == table));
        fixture.await_fresh(&Shop::VIEWS);
    }
    shop.assert_converges(&fixture);

    // Small steps, in which no other change of the same root can hide a trigger that was never sent.
    for _ in 0..5 {
        fixture.send(shop.changes(12));
        shop.await_views(&fixture);
    }
}

#[test]
fn one_replica_parents_first() {
    load_table_by_table(1, Shop::TABLES.into_iter());
}

#[test]
fn two_replicas_children_first() {
    load_table_by_table(2, Shop::TABLES.into_iter().rev());
}

#[test]
fn preview_gives_the_same_join() {
    let fixture = Fixture::new("preview");
    fixture.set_pipeline(Shop::PIPELINE);
    let mut shop = Shop::new(2, 60);
    let events = fixture.addressed(shop.changes(4000)).map(|record| record.event_line());
    fixture.write("events.jsonl", events.collect::<String>());
    for view in Shop::VIEWS {
        let mut documents = fixture.cli(&["preview", "--events", "events.jsonl", "--view", view]).documents();
        documents.sort_by_key(|document| document["_id"].as_i64());
        assert_eq!(difference(&shop.view(view).into(), &documents.into()), None, "{view}");
    }
}

#[test]
fn the_example_shop_gives_the_same_documents_in_preview_and_in_mongodb() {
    let line = |quantity, name, price| json!({"quantity": quantity, "product": {"name": name, "price": {"$numberDecimal": price}}});
    let expected = json!([
        {"_id": 1, "name": "Corner Café", "city": "Leeds", "orders": []},
        {"_id": 2, "name": "Harbour Hotel", "city": "Bergen",
         "orders": [{"id": 101, "status": "shipped", "lines": [line(12, "Green tea", "4.80")]}]},
        {"_id": 3, "name": "Night Bakery", "city": "Turin",
         "orders": [{"id": 102, "status": "placed", "lines": [line(2, "Honey", "6.20")]}]},
    ]);
    let mut preview = viewkeeper();
    preview.current_dir(repository("examples/shop"));
    preview.args(["preview", "-f", "pipeline.yaml", "--events", "events.jsonl", "--view", "customer_view"]);
    assert_eq!(Value::from(run(&mut preview).documents()), expected);

    let fixture = Fixture::new("example");
    fixture.set_pipeline(&std::fs::read_to_string(repository("examples/shop/pipeline.yaml")).unwrap());
    let topics = ["shop.public.customer", "shop.public.orders", "shop.public.order_line", "shop.public.product"];
    fixture.create_topics(&topics, 3);
    fixture.send(read_events(&repository("examples/shop/events.jsonl")));
    let _replica = fixture.start();
    fixture.await_documents("customer_view", expected);
}

#[test]
fn an_orphan_is_kept_without_a_shell_and_a_deleted_root_leaves_only_a_marker() {
    let fixture = Fixture::new("orphan");
    fixture.set_pipeline(
        "
projections:
  - {name: shelf, topic: shelf, key: [id]}
  - {name: book, topic: book, key: [id], indexes: [{columns: [title, -id]}]}
views:
  - name: shelves
    from: shelf
    embed: [{as: books, many: book, match: {shelf_id: id}, fields: [title]}]
    indexes: [{fields: [books.title]}]",
    );
    fixture.create_topics(&["shelf", "book"], 1);
    let _replica = fixture.start();
    fixture.send([Record::row("book", json!({"id": 7, "shelf_id": 1, "title": "Tides"}))]);
    fixture.await_fresh(&["shelves"]);
    assert_eq!(fixture.mongo.ids("book"), [7]);
    assert!(fixture.mongo.ids("shelves").is_empty());

    fixture.send([Record::row("shelf", json!({"id": 1, "room": "attic"}))]);
    fixture.await_documents("shelves", json!([{"_id": 1, "id": 1, "room": "attic", "books": [{"title": "Tides"}]}]));

    fixture.send([Record::delete("shelf", 1)]);
    fixture.await_documents("shelves", json!([]));
    let marker = fixture.mongo.document("shelf", 1);
    assert_eq!((&marker["__STATE__"], marker.get("room")), (&json!("DELETED"), None));

    let has_index = |collection: &str, key: Value| {
        let listed = bson::Bson::from(fixture.mongo.command(doc! {"listIndexes": collection})).into_relaxed_extjson();
        listed["cursor"]["firstBatch"].as_array().unwrap().iter().any(|index| index["key"] == key)
    };
    assert!(has_index("book", json!({"shelf_id": 1})), "the join has no index");
    assert!(has_index("book", json!({"title": 1, "id": -1})));
    assert!(has_index("shelves", json!({"books.title": 1})));

    // A document is whole again at its next change, whatever happened to it meanwhile.
    block_on(fixture.mongo.collection("shelves").insert_one(doc! {"_id": 1, "stray": true})).unwrap();
    fixture.send([Record::row("shelf", json!({"id": 1}))]);
    fixture.await_documents("shelves", json!([{"_id": 1, "id": 1, "books": [{"title": "Tides"}]}]));
}

#[test]
fn a_schema_gives_types_and_an_unchanged_value_is_kept() {
    let fixture = Fixture::new("schema").with_items(1);
    let change = |op: &str, after: Value| {
        let columns = json!([
            {"field": "id", "type": "int64"},
            {"field": "price", "type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}},
            {"field": "day", "type": "int32", "name": "io.debezium.time.Date"},
            {"field": "at", "type": "int64", "name": "io.debezium.time.MicroTimestamp"},
            {"field": "text", "type": "string"},
        ]);
        let row = |field| json!({"field": field, "type": "struct", "optional": true, "fields": columns});
        let schema =
            json!({"type": "struct", "fields": [row("before"), row("after"), {"field": "op", "type": "string"}]});
        let key = json!({"schema": {"type": "struct", "fields": [columns[0]]}, "payload": {"id": 1}});
        let value = json!({"schema": schema, "payload": {"before": null, "after": after, "op": op}});
        Record::raw("item", key.to_string(), value.to_string())
    };
    let row =
        |price, text| json!({"id": 1, "price": price, "day": 20454, "at": 1_767_261_600_123_456_i64, "text": text});
    let document = |price| {
        json!([{"_id": 1, "id": 1, "price": {"$numberDecimal": price}, "day": {"$date": "2026-01-01T00:00:00Z"},
                "at": {"$date": "2026-01-01T10:00:00.123Z"}, "text": "long"}])
    };
    let _replica = fixture.start();
    fixture.send([change("r", row("AcI=", "long"))]);
    fixture.await_documents("item_view", document("4.50"));
    fixture.send([change("u", row("/w==", "__debezium_unavailable_value"))]);
    fixture.await_documents("item_view", document("-0.01"));
}
