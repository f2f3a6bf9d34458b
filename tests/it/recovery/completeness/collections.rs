//! Collections and indexes that someone other than the service drops or replaces.

use bson::doc;

use super::{TRIMMED, deploy, fixture};
use crate::support::{Fixture, Record, eventually, item, items};

fn drop(fixture: &Fixture, collection: &str) {
    fixture.mongo.command(doc! {"drop": collection});
}

#[test]
fn a_dropped_or_restored_collection_is_made_again() {
    let fixture = fixture("dropped", 2);
    fixture.send(items(1..=5));
    let replica = fixture.start();
    fixture.assert_settles_on(1..=5);
    for collection in ["item_view", "item"] {
        drop(&fixture, collection);
        fixture.assert_settles_on(1..=5);
        assert_eq!(fixture.mongo.ids("item").len(), 5);
    }
    replica.await_log("FD_RTVU_E4006");

    // As `mongorestore --drop` would.
    let backups = ["item", "item_view"].map(|collection| (collection, fixture.mongo.find(collection, doc! {})));
    fixture.send([Record::delete("item", 1), item(6)]);
    fixture.assert_settles_on(2..=6);
    for (collection, documents) in backups {
        fixture.mongo.command(doc! {"insert": "restored", "documents": documents});
        let [from, to] = ["restored", collection].map(|name| format!("{}.{name}", fixture.name));
        fixture.mongo.admin_command(doc! {"renameCollection": from, "to": to, "dropTarget": true});
        fixture.assert_settles_on(2..=6);
        assert_eq!(fixture.mongo.ids("item"), [2, 3, 4, 5, 6]);
    }

    fixture.kafka.delete_records(&fixture.topic("item"), 0, 1);
    drop(&fixture, "item");
    fixture.await_doubt(&replica, "item_view", TRIMMED);
}

#[test]
fn a_projection_that_is_removed_dropped_and_added_again_is_reloaded() {
    let fixture = fixture("readded", 1);
    fixture.send(items(1..=20));
    let replica = fixture.start();
    fixture.assert_settles_on(1..=20);
    replica.stop();

    fixture.create_topics(&["note"], 1);
    fixture.set_pipeline("projections: [{name: note, topic: note, key: [id]}]\nviews: [{name: notes, from: note}]");
    let replica = fixture.start();
    fixture.await_up_to_date("notes");
    replica.stop();
    ["item", "item_view"].iter().for_each(|collection| drop(&fixture, collection));
    deploy(&fixture, "");
    let _replica = fixture.start();
    fixture.assert_settles_on(1..=20);
}

#[test]
fn a_dropped_join_index_comes_back() {
    let fixture = fixture("index", 1);
    fixture.set_pipeline(
        "projections: [{name: item, topic: item, key: [id]}]
views: [{name: item_view, from: item, embed: [{as: namesakes, many: item, match: {name: name}}]}]",
    );
    let replica = fixture.start();
    fixture.assert_settles_on([]);
    let indexes = || fixture.mongo.command(doc! {"listIndexes": "item"}).remove("cursor");
    let before = indexes();
    assert!(fixture.mongo.command(doc! {"dropIndexes": "item", "index": "*"}).get_i32("nIndexesWas").unwrap() > 1);
    eventually("the index is back", || indexes() == before);
    replica.await_log("FD_RTVU_E4007");
}
