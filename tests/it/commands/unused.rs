//! What removed views and projections leave behind, and `drop-unused`.

use serde_json::json;

use crate::support::{Fixture, ITEMS, block_on, eventually, item, note};

#[test]
fn status_lists_what_was_removed_and_one_command_drops_it() {
    let fixture = Fixture::new("unused").with_items(1);
    let whole = ITEMS.replace("from: note}", "from: note, group: {aggregates: {notes: count}}}");
    fixture.set_pipeline(&whole);
    fixture.send([item(1), note(1), note(2)]);
    let replica = fixture.start();
    fixture.await_fresh(&["item_view", "note_view"]);
    assert_eq!(fixture.status()["unused"], json!({"collections": [], "topics": []}));
    replica.stop();

    fixture.set_pipeline(&Vec::from_iter(ITEMS.lines().filter(|line| !line.contains("note"))).join("\n"));
    let replica = fixture.start();
    replica.await_ready();
    let unused = fixture.status()["unused"].take();
    assert_eq!(unused["collections"], json!([{"name": "note", "documents": 2}, {"name": "note_view", "documents": 1}]));
    let topics = Vec::from_iter(unused["topics"].as_array().unwrap().iter().map(|topic| topic.as_str().unwrap()));
    assert!(topics[0].contains("_viewkeeper_part.note_view."), "{topics:?}");
    assert_eq!(topics[1..], [fixture.trigger_topic("note_view")]);
    assert!(fixture.cli(&["status"]).success().contains("viewkeeper drop-unused -f"));

    let dry_run = fixture.runbook(&[], "viewkeeper drop-unused -f pipeline.yaml").success();
    assert!(dry_run.contains("collection note, documents: 2") && dry_run.contains("dry run"), "{dry_run}");
    assert_eq!(fixture.mongo.ids("note"), [1, 2]);
    fixture.runbook(&[], "viewkeeper drop-unused -f pipeline.yaml --execute").success();
    let names = block_on(fixture.mongo.database.list_collection_names()).unwrap();
    assert!(names.iter().all(|name| !name.contains("note")), "{names:?}");
    eventually("the topics are gone", || fixture.cli(&["drop-unused"]).success() == "Nothing is unused.\n");
    assert_eq!(fixture.audit_summary(), ["drop 0 0..0"; 2]);
    assert_eq!(
        (fixture.mongo.ids("item_view"), fixture.kafka.partitions(&fixture.topic("note"))),
        (vec![json!(1)], Some(1))
    );

    // What comes back is filled again.
    replica.stop();
    fixture.set_pipeline(&whole);
    fixture.send([note(3)]);
    let _replica = fixture.start();
    fixture.await_up_to_date("note_view");
    assert_eq!(fixture.mongo.documents("note_view")[0]["notes"], 3);
}
