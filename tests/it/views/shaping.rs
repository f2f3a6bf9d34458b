//! What filters, limits and timestamps do in a running service. Their results are compared with PostgreSQL's in
//! `sources::rich`.

use bson::doc;
use serde_json::{Value, json};

use crate::support::{Fixture, Record, eventually_equal, example, item, relaxed, run_with_input, viewkeeper};

fn with_view(label: &str, view: &str) -> Fixture {
    let fixture = Fixture::new(label).pausing();
    let projections = "[{name: item, topic: item, key: [id]}, {name: note, topic: note, key: [id]}]";
    fixture.set_pipeline(&format!("projections: {projections}\nviews: [{{name: items, from: item, {view}}}]"));
    fixture.create_topics(&["item", "note"], 2);
    fixture
}

#[test]
fn the_manuals_example_gives_its_document() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, example("views.md", "yaml")).unwrap();
    let mut command = viewkeeper();
    command.args(["preview", "--events", "-", "--view", "customer_view", "-f"]).arg(file.path());
    let outcome = run_with_input(&mut command, example("views.md", "jsonl").as_bytes());
    assert_eq!(outcome.stderr, "");
    assert_eq!(outcome.documents(), [example("views.md", "json").parse::<Value>().unwrap()]);
}

#[test]
fn a_limit_reads_little_more_than_it_keeps() {
    let embed = "{as: notes, many: note, match: {item_id: id}, where: id % 2 == 0, sort: [-rank], limit: 3, value: id}";
    let fixture = with_view("limit", &format!("fields: [], embed: [{embed}]"));
    let note = |id: i64| Record::row("note", json!({"id": id, "item_id": 1 + id / 5000, "rank": id}));
    fixture.send([item(1), item(2)].into_iter().chain((0..5003).map(note)));
    let _replica = fixture.start();
    fixture
        .await_documents("items", json!([{"_id": 1, "notes": [4998, 4996, 4994]}, {"_id": 2, "notes": [5002, 5000]}]));
    fixture.await_fresh(&["items"]);

    fixture.mongo.command(doc! {"profile": 2, "filter": {"command.find": "note"}});
    fixture.mongo.command(doc! {"profile": 1});
    fixture.send([Record::delete("note", 4998), Record::delete("note", 5000)]);
    fixture.await_documents("items", json!([{"_id": 1, "notes": [4996, 4994, 4992]}, {"_id": 2, "notes": [5002]}]));
    let reads = fixture.mongo.collection("system.profile");
    let reads = crate::support::block_on(async {
        futures::TryStreamExt::try_collect::<Vec<_>>(reads.find(doc! {"command.find": "note"}).await.unwrap()).await
    });
    let examined: i64 = reads.unwrap().into_iter().filter_map(|read| relaxed(read)["keysExamined"].as_i64()).sum();
    assert!((3..300).contains(&examined), "{examined} index entries were read");
}

#[test]
fn a_failing_expression_halts_its_view_until_the_row_is_mended() {
    let fixture = with_view("formula", "fields: [], computed: {half: size / 2}");
    let sized = |id: i64, size: Value| Record::row("item", json!({"id": id, "size": size}));
    let replica = fixture.start();
    fixture.send([sized(1, json!("row-content"))]);
    let line = replica.await_log("FD_RTVU_E6004").to_string();
    assert!(line.contains("computed field half fails on the row 1 of item") && !line.contains("row-content"), "{line}");
    assert!(line.contains("`/` cannot take string and int; see the value of size"), "{line}");
    fixture.await_stale("items", "FD_RTVU_E6004");
    fixture.send([sized(2, json!(4)), sized(1, json!(3.0))]);
    fixture.await_documents("items", json!([{"_id": 1, "half": 1.5}, {"_id": 2, "half": 2}]));
    replica.await_route("/-/check-up", 200);
}

#[test]
fn timestamps_move_only_when_the_document_does() {
    let fixture = with_view("times", "fields: [name], timestamps: true");
    let times = || {
        let document = fixture.mongo.find("items", doc! {"_id": 1}).remove(0);
        ["createdAt", "updatedAt"].map(|name| *document.get_datetime(name).unwrap())
    };
    let _replica = fixture.start();
    fixture.send([item(1)]);
    fixture.await_fresh(&["items"]);
    let [created, updated] = times();
    assert_eq!(created, updated);

    fixture.cli(&["rebuild", "--view", "items"]).success();
    fixture.await_fresh(&["items"]);
    assert_eq!(times(), [created, updated]);
    fixture.send([Record::row("item", json!({"id": 1, "name": "new"}))]);
    eventually_equal("the name", "new", || fixture.mongo.document("items", 1)["name"].take());
    assert!(times()[0] == created && times()[1] > updated);
    fixture.cli(&["verify"]).success();
}
