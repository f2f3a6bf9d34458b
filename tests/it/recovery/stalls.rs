//! Nothing hangs, and nothing is retried for ever while MongoDB answers.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bson::doc;
use serde_json::json;

use crate::support::{Fixture, MongoSet, Record, item, items, note};

/// A proxy that passes everything on, except that the first connection to send `mark` goes silent. Gives its port.
fn proxy(server: String, mark: &'static [u8]) -> u16 {
    let (listener, has_struck) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicBool::new(false)));
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut near in listener.incoming().flatten() {
            let (mut far, has_struck) = (TcpStream::connect(&server).unwrap(), has_struck.clone());
            let (mut from, mut to) = (far.try_clone().unwrap(), near.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            std::thread::spawn(move || {
                let (mut buffer, mut is_silent) = (vec![0; 1 << 16], false);
                while let Ok(length @ 1..) = near.read(&mut buffer) {
                    let bytes = &buffer[..length];
                    is_silent |=
                        bytes.windows(mark.len()).any(|it| it == mark) && !has_struck.swap(true, Ordering::SeqCst);
                    if !is_silent && far.write_all(bytes).is_err() {
                        return;
                    }
                }
            });
        }
    });
    port
}

#[test]
fn a_silent_connection_is_given_up() {
    let mut fixture = Fixture::new("silent").with_items(1);
    let port = proxy(fixture.mongo.url.split('/').nth(2).unwrap().to_owned(), b"item 2");
    fixture.set_env("MONGODB_URL", &format!("mongodb://127.0.0.1:{port}/{}?directConnection=true", fixture.name));
    let replica = fixture.start();
    fixture.send([item(1)]);
    fixture.await_ids("item_view", [1]);
    fixture.send(items(2..=3));
    replica.await_log("FD_RTVU_E4008");
    fixture.await_ids("item_view", 1..=3);
    replica.await_route("/-/check-up", 200);
}

#[test]
fn a_capped_collection_halts_only_its_own_topic() {
    let fixture = Fixture::new("capped").pausing().with_items(1);
    fixture.mongo.command(doc! {"create": "item", "capped": true, "size": 1 << 20});
    let _replica = fixture.start();
    fixture.send([item(1), note(1)]);
    let halt = fixture.await_halt(&fixture.topic("item"), "FD_RTVU_E4002");
    assert!(halt["message"].as_str().unwrap().contains("capped"), "{halt}");
    fixture.await_ids("note_view", [1]);
}

#[test]
fn a_default_collation_changes_no_order_and_halts_where_it_merges_two_keys() {
    let fixture = Fixture::new("collation").pausing();
    fixture.set_pipeline(
        "
projections:
  - {name: shelf, topic: shelf, key: [id]}
  - {name: book, topic: book, key: [id]}
views:
  - {name: shelves, from: shelf, embed: [{as: first, one: book, match: {shelf_id: id}, sort: [id], value: id}]}",
    );
    fixture.create_topics(&["shelf", "book"], 1);
    fixture.mongo.command(doc! {"create": "book", "collation": {"locale": "en", "strength": 2}});
    let (_replica, book) = (fixture.start(), |id| Record::row("book", json!({"id": id, "shelf_id": 1})));
    fixture.send([book("a"), book("B"), Record::row("shelf", json!({"id": 1}))]);
    fixture.await_fresh(&["shelves"]);
    assert_eq!(fixture.mongo.document("shelves", 1)["first"], "B");

    fixture.send([book("A")]);
    let halt = fixture.await_halt(&fixture.topic("book"), "FD_RTVU_E4002");
    assert!(halt["message"].as_str().unwrap().contains("collation") && halt["offset"] == 2, "{halt}");
}

#[test]
fn an_unknown_error_is_retried_and_then_halts_until_it_has_passed() {
    let set = MongoSet::running(1);
    let fixture = Fixture::on("unknown", None, Some(&set.url())).pausing().with_items(1);
    let replica = fixture.start();
    fixture.await_fresh(&["item_view"]);
    let data = doc! {"failCommands": ["find"], "namespace": format!("{}.item", fixture.name), "errorCode": 987_654};
    fixture.mongo.admin_command(doc! {"configureFailPoint": "failCommand", "mode": "alwaysOn", "data": data});
    fixture.send(items(1..=3));
    replica.await_log("FD_RTVU_E4009");
    let halt = fixture.await_halt(&fixture.topic("item"), "FD_RTVU_E4010");
    assert!(halt["message"].as_str().unwrap().contains("987654") && halt["offset"] == 0, "{halt}");
    fixture.send([note(1)]);
    fixture.await_ids("note_view", [1]);

    fixture.mongo.admin_command(doc! {"configureFailPoint": "failCommand", "mode": "off"});
    fixture.await_ids("item_view", 1..=3);
}

const INDEXED: &str = "
projections: [{name: item, topic: item, key: [id], indexes: [{columns: [name]}]}]
views: [{name: item_view, from: item}]";

#[test]
fn an_index_is_built_while_a_secondary_is_down() {
    let mut set = MongoSet::running(3);
    let fixture = Fixture::on("quorum", None, Some(&set.url())).with_items(1);
    fixture.send([item(1)]);
    let replica = fixture.start();
    fixture.await_ids("item_view", [1]);
    replica.stop();

    let secondary = (set.primary() + 1) % 3;
    set.members[secondary].kill();
    fixture.set_pipeline(INDEXED);
    fixture.send([item(2)]);
    let _replica = fixture.start();
    fixture.await_ids("item_view", 1..=2);
    assert!(fixture.mongo.command(doc! {"listIndexes": "item"}).to_string().contains("viewkeeper_by:name"));
}

#[test]
fn a_users_index_stands_in_for_the_services_unless_it_is_hidden() {
    let fixture = Fixture::new("hidden").with_items(1);
    fixture.set_pipeline(INDEXED);
    let index = doc! {"name": "mine", "key": {"name": 1.0}, "hidden": true};
    fixture.mongo.command(doc! {"createIndexes": "item", "indexes": [index]});
    let replica = fixture.start();
    let message = replica.await_log("FD_RTVU_E4005")["message"].to_string();
    assert!(message.contains("mine") && message.contains("hidden"), "{message}");
    assert_eq!(replica.exit_code(), Some(1));

    fixture.mongo.command(doc! {"collMod": "item", "index": {"name": "mine", "hidden": false}});
    fixture.send([item(1)]);
    let _replica = fixture.start();
    fixture.await_ids("item_view", [1]);
}

#[test]
fn a_schema_registry_that_does_not_answer_holds_up_only_the_topics_that_need_it() {
    let (mut fixture, registry) = (Fixture::new("mute"), TcpListener::bind("127.0.0.1:0").unwrap());
    fixture.set_env("SCHEMA_REGISTRY_URL", &format!("http://{}", registry.local_addr().unwrap()));
    fixture.set_pipeline(&crate::support::ITEMS.replacen("key: [id]", "key: [id], encoding: avro", 1));
    fixture.create_topics(&["item", "note"], 6);
    let avro = |partition| Record::raw("item", [0, 0, 0, 0, 1, 2], [0, 0, 0, 0, 2, 2]).on(partition);
    fixture.send((0..6).map(avro).chain((1..=20).map(note)));
    let replica = fixture.start();
    fixture.await_ids("note_view", 1..=20);
    replica.await_log("FD_RTVU_E5010");
    fixture.send((21..=40).map(note));
    fixture.await_ids("note_view", 1..=40);
    fixture.await_up_to_date("note_view");
    assert_eq!(fixture.marker("item_view")["upToDate"], false);
}
