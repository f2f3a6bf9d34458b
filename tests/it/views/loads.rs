//! Initial loads, rebuilds and wide fan-outs: they need no operator, build each document about once, and yield to
//! live changes.

use bson::doc;
use serde_json::json;

use crate::support::{Fixture, KafkaServer, Record, Replica, eventually, eventually_some, now_ms, relaxed};

const VIEW: [(&str, &str); 1] = [("view", "town_view")];
const WRITTEN: &str = "viewkeeper_view_documents_written_total";
const TOWNS: &str = "
projections:
  - {name: land, topic: land, key: [id]}
  - {name: town, topic: town, key: [id]}
  - {name: street, topic: street, key: [id]}
views:
  - name: town_view
    from: town
    embed:
      - {as: land, one: land, match: {id: land_id}}
      - {as: streets, many: street, match: {town_id: id}, fields: [id]}
";

fn towns(label: &str) -> Fixture {
    let fixture = Fixture::new(label).pausing();
    fixture.set_pipeline(TOWNS);
    fixture.create_topics(&["land", "town", "street"], 3);
    fixture
}

fn land(name: &str) -> Record {
    Record::row("land", json!({"id": 1, "name": name}))
}

fn town(id: i64, name: &str) -> Record {
    Record::row("town", json!({"id": id, "land_id": 1, "name": name}))
}

/// Each town's streets are spread over the whole topic, so that building as they come would build it many times.
fn load(fixture: &Fixture, towns: i64, streets_each: i64) {
    fixture.send((0..towns * streets_each).map(|id| Record::row("street", json!({"id": id, "town_id": id % towns}))));
    fixture.send((0..towns).map(|id| town(id, "old")).chain([land("old")]));
}

/// A built view of so many towns, whose land has just been renamed, under a limit on background work.
fn slow_fan_out(label: &str, size: i64, documents_per_second: &str) -> (Fixture, Replica) {
    let mut fixture = towns(label);
    load(&fixture, size, 0);
    let replica = fixture.start();
    fixture.await_fresh(&["town_view"]);
    replica.stop();

    fixture.set_env("BACKGROUND_MAX_DOCUMENTS_PER_SECOND", documents_per_second);
    let replica = fixture.start();
    fixture.send([land("new")]);
    (fixture, replica)
}

fn count(fixture: &Fixture, filter: bson::Document) -> usize {
    fixture.mongo.find("town_view", filter).len()
}

#[test]
fn an_initial_load_on_two_replicas_builds_each_document_once_and_sends_few_triggers() {
    let mut fixture = towns("load");
    fixture.set_env("BATCH_MAX_RECORDS", "200");
    load(&fixture, 2_000, 20);
    let replicas = [fixture.start(), fixture.start()];
    fixture.await_fresh(&["town_view"]);

    assert_eq!(count(&fixture, doc! {"streets": {"$size": 20}, "land.name": "old"}), 2_000);
    let written: f64 = replicas.iter().filter_map(|replica| replica.metrics().sum(WRITTEN, &VIEW)).sum();
    assert_eq!(written, 2_000.0);
    let triggers = fixture.topic_status(&fixture.trigger_topic("town_view"));
    let sent: i64 = triggers["partitions"].as_array().unwrap().iter().map(|each| each["end"].as_i64().unwrap()).sum();
    assert!(sent < 21_000, "{sent} triggers for 42,001 records");
}

#[test]
fn a_backlog_is_ingested_before_its_documents_are_built() {
    let mut fixture = towns("backlog");
    load(&fixture, 200, 100);
    let replica = fixture.start();
    fixture.await_fresh(&["town_view"]);
    replica.stop();

    // Fewer records than have been applied, so this is no load. Each of its 80 batches changes most towns.
    fixture.send((20_000..36_000).map(|id| Record::row("street", json!({"id": id, "town_id": id % 200}))));
    fixture.set_env("BATCH_MAX_RECORDS", "200");
    let replica = fixture.start();
    eventually("every town has its new streets", || count(&fixture, doc! {"streets": {"$size": 180}}) == 200);
    let written = replica.metrics().sum(WRITTEN, &VIEW).unwrap();
    assert!(written <= 1_600.0, "200 documents were written {written} times");
}

#[test]
fn a_run_of_inserts_is_not_read_first_and_a_repeated_insert_still_loses() {
    let mut fixture = Fixture::new("inserts");
    fixture.set_pipeline("projections: [{name: item, topic: item, key: [id]}]");
    fixture.create_topics(&["item"], 1);
    fixture.set_env("BATCH_MAX_RECORDS", "10");
    let insert = |id: i64| Record::change("item", "c", &json!({"id": id}), &json!({"id": id})).committed(id);
    let update = Record::row("item", json!({"id": 5, "name": "new"})).committed(501);
    fixture.send((1..=500).map(insert).chain([update]).chain((502..=800).chain([5]).chain(801..=1_000).map(insert)));
    let _replica = fixture.start();
    fixture.await_committed("item", 0, 1_001);

    let top = fixture.mongo.admin_command(doc! {"top": 1});
    let reads = relaxed(top)["totals"][format!("{}.item", fixture.name)]["queries"]["count"].as_i64().unwrap();
    assert!(reads < 30, "{reads} reads for 100 batches");
    assert_eq!(fixture.mongo.ids("item").len(), 999);
    assert_eq!(fixture.mongo.document("item", 5)["name"], "new");
}

#[test]
fn a_load_shows_its_progress_and_resumes_after_a_crash() {
    let mut fixture = towns("resume");
    fixture.set_env("BACKGROUND_MAX_DOCUMENTS_PER_SECOND", "20");
    load(&fixture, 2_000, 6);
    let replica = fixture.start();
    let progress = eventually_some("the view is partly built", || {
        let progress = replica.status()["views"][0]["progress"].clone();
        (progress["phase"] == "building" && progress["ratio"].as_f64() > Some(0.02)).then_some(progress)
    });
    assert!(progress["remainingSeconds"].as_f64().unwrap() > 0.0, "{progress}");
    assert!(replica.metrics().sum("viewkeeper_view_progress_ratio", &VIEW).unwrap() < 1.0);
    let table = fixture.cli(&["status"]).success();
    assert!(table.contains("town_view  building [") && table.contains(" left"), "{table}");
    replica.kill();

    let built = count(&fixture, doc! {});
    assert!((1..2_000).contains(&built), "{built}");
    // A document that was built before the crash is not visited again, so this stays.
    let first = fixture.mongo.ids("town_view")[0].as_i64().unwrap();
    fixture.mongo.command(doc! {"update": "town_view", "updates": [{"q": {"_id": first}, "u": {"$set": {"seen": 1}}}]});
    fixture.set_env("BACKGROUND_MAX_DOCUMENTS_PER_SECOND", "0");
    let _replica = fixture.start();
    fixture.await_fresh(&["town_view"]);
    assert_eq!(count(&fixture, doc! {"streets": {"$size": 6}}), 2_000);
    assert_eq!(count(&fixture, doc! {"seen": 1}), 1);
}

#[test]
fn a_halt_during_a_load_does_not_keep_the_view_from_being_built() {
    let fixture = towns("loadhalt");
    fixture.send([Record::malformed("street", -1)]);
    load(&fixture, 1_000, 12);
    let _replica = fixture.start();
    fixture.await_halt(&fixture.topic("street"), "FD_RTVU_E5002");
    eventually("every town has a document", || count(&fixture, doc! {"land.name": "old"}) == 1_000);
    fixture.await_stale("town_view", "FD_RTVU_E5002");
}

#[test]
fn a_live_change_overtakes_a_wide_fan_out_which_outlasts_a_crash() {
    let (mut fixture, replica) = slow_fan_out("fanout", 1_000, "4");
    eventually("the fan-out has begun", || count(&fixture, doc! {"land.name": "new"}) > 0);
    fixture.send([town(999, "renamed")]);
    eventually("the live change shows", || fixture.mongo.document("town_view", 999)["name"] == "renamed");
    assert!(count(&fixture, doc! {"land.name": "old"}) > 0, "the live change waited for the fan-out");
    fixture.await_stale("town_view", "behind");
    replica.kill();

    fixture.set_env("BACKGROUND_MAX_DOCUMENTS_PER_SECOND", "0");
    let _replica = fixture.start();
    fixture.await_fresh(&["town_view"]);
    assert_eq!(count(&fixture, doc! {"land.name": "new"}), 1_000);
}

#[test]
fn a_fan_out_over_much_of_the_view_becomes_a_backfill() {
    let (mut fixture, replica) = slow_fan_out("vast", 20_000, "40");
    fixture.await_stale("town_view", "being built");
    eventually("it shows its progress", || replica.status()["views"][0]["progress"]["phase"] == "building");
    // Some documents are already past, and must get this one too.
    eventually("it has begun", || count(&fixture, doc! {"land.name": "new"}) > 0);
    fixture.send([land("newer")]);
    replica.kill();

    fixture.set_env("BACKGROUND_MAX_DOCUMENTS_PER_SECOND", "0");
    let _replica = fixture.start();
    fixture.await_fresh(&["town_view"]);
    assert_eq!(count(&fixture, doc! {"land.name": "newer"}), 20_000);
}

#[test]
fn lookup_rows_kept_between_builds_outlast_neither_a_change_nor_a_prune() {
    let mut fixture = towns("kept");
    // With batches this small, every build keeps its lookup rows.
    fixture.set_env("BATCH_MAX_RECORDS", "8");
    let began = now_ms() - 60_000;
    load(&fixture, 30, 0);
    fixture.send([Record::row("land", json!({"id": 2})).at(began - 1)]);
    fixture.send([Record::row("town", json!({"id": 30, "land_id": 2}))]);
    let _replica = fixture.start();
    fixture.await_fresh(&["town_view"]);

    fixture.send([land("new")]);
    fixture.await_fresh(&["town_view"]);
    assert_eq!(count(&fixture, doc! {"land.name": "new"}), 30);

    fixture.send([Record::row("town", json!({"id": 30, "land_id": 2, "name": "last"}))]);
    eventually("the second land is kept too", || count(&fixture, doc! {"name": "last", "land.id": 2}) == 1);
    let time = bson::DateTime::from_millis(began).try_to_rfc3339_string().unwrap();
    fixture
        .cli(&["prune", "--topic", &fixture.topic("land"), "--before", &time, "--assume-whole", "--execute"])
        .success();
    eventually("the pruned land is gone", || count(&fixture, doc! {"name": "last", "land": null}) == 1);
}

#[test]
fn a_rebuild_keeps_every_document_in_place_and_loses_no_live_change() {
    let mut fixture = towns("rebuild");
    fixture.set_env("BACKGROUND_MAX_DOCUMENTS_PER_SECOND", "100");
    load(&fixture, 400, 1);
    let replica = fixture.start();
    fixture.await_fresh(&["town_view"]);
    let spoil = doc! {"q": {}, "u": {"$set": {"spoilt": true}}, "multi": true};
    fixture.mongo.command(doc! {"update": "town_view", "updates": [spoil]});

    fixture.cli(&["rebuild", "--view", "nothing"]).failure("FD_RTVU_E0006");
    let said = fixture.runbook(&[("VIEW", "town_view")], "viewkeeper rebuild -f pipeline.yaml --view $VIEW").success();
    assert!(said.contains(&format!("`viewkeeper status --watch -f {}`", fixture.pipeline_file().display())), "{said}");
    let mut renamed = 0;
    eventually("the rebuild ends", || {
        fixture.send([town(renamed % 10, "renamed")]);
        renamed += 1;
        let documents = fixture.mongo.documents("town_view");
        assert_eq!(documents.len(), 400);
        renamed >= 10 && documents.iter().all(|document| document.get("spoilt").is_none())
    });
    fixture.await_fresh(&["town_view"]);
    assert_eq!(count(&fixture, doc! {"name": "renamed"}), 10);
    assert!(replica.log_text().contains("every document of the view is built"));
}

#[test]
fn a_view_in_use_keeps_its_documents_until_a_new_projection_is_loaded() {
    let fixture = towns("guard");
    load(&fixture, 20, 1);
    let replica = fixture.start();
    fixture.await_fresh(&["town_view"]);
    let before = fixture.mongo.documents("town_view");
    replica.stop();

    // The view's roots now come from a projection whose load cannot get past its first record.
    fixture.create_topics(&["city"], 1);
    fixture.send(
        [Record::malformed("city", 0)].into_iter().chain((10..30).map(|id| Record::row("city", json!({"id": id})))),
    );
    fixture.set_pipeline(
        &TOWNS
            .replace("from: town", "from: city")
            .replace("views:", "  - {name: city, topic: city, key: [id]}\nviews:"),
    );
    let replica = fixture.start();
    replica.await_ready();
    fixture.await_halt(&fixture.topic("city"), "FD_RTVU_E5002");
    fixture.send([Record::row("street", json!({"id": 99, "town_id": 1}))]);
    eventually("the street's trigger is consumed", || {
        let applied = replica
            .metrics()
            .sum("viewkeeper_records_applied_total", &[("topic", &fixture.trigger_topic("town_view"))]);
        applied > Some(0.0)
    });
    assert_eq!(fixture.mongo.documents("town_view"), before);

    fixture.cli(&["offsets", "reset", "--topic", &fixture.topic("city"), "--shift-by", "1", "--execute"]).success();
    fixture.await_ids("town_view", 10..30);
}

#[test]
fn a_pipeline_of_500_projections_loads_them_all() {
    // Creating and deleting so many topics keeps a broker from opening other tests' topics for seconds.
    let kafka = KafkaServer::running();
    let fixture = Fixture::on("wide", Some(&kafka.brokers()), None);
    let names = Vec::from_iter((0..500).map(|number| format!("t{number}")));
    let projections: String =
        names.iter().map(|name| format!("  - {{name: {name}, topic: {name}, key: [id]}}\n")).collect();
    fixture.set_pipeline(&format!("projections:\n{projections}views: [{{name: last, from: t499}}]"));
    fixture.create_topics(&Vec::from_iter(names.iter().map(String::as_str)), 1);
    fixture.send(names.iter().map(|name| Record::row(name, json!({"id": 1}))));
    let replica = fixture.start();
    fixture.await_ids("last", [1]);
    replica.await_metric("viewkeeper_consumer_lag", &[], 0.0);
    names.iter().for_each(|name| assert_eq!(fixture.mongo.ids(name), [1], "{name}"));
    replica.await_route("/-/check-up", 200);
}
