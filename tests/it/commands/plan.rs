//! `plan` writes nothing, and what it predicts is what the service then does.

use std::collections::{BTreeMap, BTreeSet};

use bson::doc;
use serde_json::{Value, json};

use crate::support::{Fixture, Outcome, Record, block_on, eventually, snapshot};

const BEFORE: &str = "
projections:
  - {name: customer, topic: customer, key: [id]}
  - {name: orders, topic: orders, key: [id], columns: [id, customer_id, total]}
  - {name: note, topic: note, key: [id]}
views:
  - {name: note_view, from: note}
  - {name: old_view, from: note}
  - {name: spend, from: orders, group: {by: [customer_id], aggregates: {total: sum(total)}}}
  - name: page
    from: customer
    fields: [name]
    indexes: [{fields: [name]}]
    embed: [{as: spend, one: spend, match: {customer_id: id}, fields: [total]}]
";

/// `orders` is reloaded for its `status`, `customer` is converted, and `region` is new.
const AFTER: &str = "
projections:
  - {name: customer, topic: customer, key: [id], computed: {shout: name.upperAscii()}}
  - {name: orders, topic: orders, key: [id]}
  - {name: note, topic: note, key: [id]}
  - {name: region, topic: region, key: [id]}
views:
  - {name: note_view, from: note}
  - {name: spend, from: orders, where: status == 'paid', group: {by: [customer_id], aggregates: {total: sum(total)}}}
  - name: page
    from: customer
    fields: [name]
    embed: [{as: spend, one: spend, match: {customer_id: id}, fields: [total]}]
  - name: region_page
    from: region
    embed: [{as: people, many: customer, match: {region_id: id}, fields: [shout], sort: [-id], limit: 2}]
  - {name: note_pairs, from: note, embed: [{as: alike, many: note, match: {kind: kind}, value: id}]}
";

fn customer(id: i64, name: &str) -> Record {
    Record::row("customer", json!({"id": id, "name": name, "region_id": id % 3}))
}

fn order(id: i64, total: Value) -> Record {
    let status = if id % 20 < 3 || id % 7 == 0 { "open" } else { "paid" };
    Record::row("orders", json!({"id": id, "customer_id": id % 20, "total": total, "status": status}))
}

fn shop(label: &str) -> Fixture {
    let fixture = Fixture::new(label).pausing();
    fixture.set_pipeline(BEFORE);
    fixture.create_topics(&["customer", "orders", "note", "region"], 2);
    fixture.send((0..25).map(|id| customer(id, &format!("name {id}"))));
    fixture.send(
        (1..=60).map(|id| order(id, id.into())).chain([Record::delete("orders", 5), Record::delete("customer", 4)]),
    );
    fixture.send((1..=6).map(|id| Record::row("note", json!({"id": id, "kind": id % 2}))));
    fixture.send((0..3).map(|id| Record::row("region", json!({"id": id}))));
    fixture
}

fn named<'a>(plan: &'a Value, list: &str, name: &str) -> &'a Value {
    plan[list].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap_or_else(|| panic!("no {name}: {plan:#}"))
}

fn each(list: &Value, name: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|it| it[name].clone()).collect()
}

#[track_caller]
fn failed(outcome: Outcome, code: &str) -> Value {
    let plan = serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:#?}"));
    assert_eq!(outcome.code, Some(1), "{outcome:#?}");
    outcome.failure(code);
    plan
}

fn by_id(fixture: &Fixture, view: &str) -> BTreeMap<String, Value> {
    fixture.mongo.documents(view).into_iter().map(|document| (document["_id"].to_string(), document)).collect()
}

fn collections(fixture: &Fixture) -> Vec<String> {
    let listed = fixture.mongo.command(doc! {"listCollections": 1, "nameOnly": true});
    let batch = listed.get_document("cursor").unwrap().get_array("firstBatch").unwrap();
    batch.iter().map(|it| it.as_document().unwrap().get_str("name").unwrap().to_owned()).collect()
}

/// Every index but those on `_id`, as (collection, name).
fn indexes(fixture: &Fixture) -> BTreeSet<(String, String)> {
    let mut all = BTreeSet::new();
    for collection in collections(fixture) {
        let names = block_on(fixture.mongo.collection(&collection).list_index_names()).unwrap();
        all.extend(names.into_iter().filter(|name| name != "_id_").map(|name| (collection.clone(), name)));
    }
    all
}

/// All that MongoDB and Kafka hold of a stopped pipeline.
fn state(fixture: &Fixture) -> String {
    let documents =
        BTreeMap::from_iter(collections(fixture).into_iter().map(|it| (it.clone(), fixture.mongo.find(&it, doc! {}))));
    let triggers = ["spend", "page"]
        .map(|view| (0..4).map(|at| fixture.kafka.end_offset(&fixture.trigger_topic(view), at)).sum::<i64>());
    let offsets = ["orders", "region"].map(|topic| [0, 1].map(|partition| fixture.committed(topic, partition)));
    let new_topic = fixture.kafka.partitions(&fixture.trigger_topic("region_page"));
    format!("{documents:?} {:?} {triggers:?} {offsets:?} {new_topic:?}", indexes(fixture))
}

/// Runs the service with the planned pipeline, and compares what it does to these views with the plan.
#[track_caller]
fn assert_comes_true(fixture: &Fixture, plan: &Value, views: &[&str]) {
    let (before, old_indexes) = (Vec::from_iter(views.iter().map(|view| by_id(fixture, view))), indexes(fixture));
    let replica = fixture.start();
    if each(&plan["views"], "rollout").contains(&json!("swap")) {
        replica.await_ready();
        eventually("the swap has ended", || collections(fixture).iter().all(|it| !it.contains("_viewkeeper_next")));
    }
    views.iter().for_each(|view| fixture.await_up_to_date(view));
    replica.stop();

    for (view, before) in views.iter().zip(before) {
        let (planned, after) = (named(plan, "views", view), by_id(fixture, view));
        let changed = after.iter().filter(|(id, new)| before.get(*id).is_some_and(|old| old != *new)).count();
        let lacking =
            |these: &BTreeMap<_, _>, those: &BTreeMap<_, _>| these.keys().filter(|id| !those.contains_key(*id)).count();
        let (added, removed) = (lacking(&after, &before), lacking(&before, &after));
        let counts = json!({
            "now": before.len(), "after": after.len(), "added": added, "changed": changed, "removed": removed, "failing": 0,
        });
        assert_eq!(planned["documents"], counts, "{view}");
        let examples = planned["examples"].as_array().unwrap();
        assert_eq!(examples.len(), (added + changed + removed).min(3), "{view}");
        for example in examples {
            let of = |documents: &BTreeMap<String, Value>| json!(documents.get(&example["id"].to_string()));
            assert_eq!((&example["before"], &example["after"]), (&of(&before), &of(&after)));
        }
    }
    for projection in plan["projections"].as_array().unwrap().iter().filter(|it| !it["rows"].is_null()) {
        assert_eq!(projection["rows"]["after"], fixture.mongo.ids(projection["name"].as_str().unwrap()).len());
    }
    let new_indexes = indexes(fixture);
    let created = new_indexes.difference(&old_indexes).map(|index| ("create", index));
    let done = created.chain(old_indexes.difference(&new_indexes).map(|index| ("drop", index)));
    let done = done.filter(|(_, (collection, _))| !collection.starts_with("_viewkeeper"));
    let done = done.map(|(action, (on, name))| json!({"action": action, "collection": on, "name": name}).to_string());
    let planned = plan["indexes"].as_array().unwrap().iter().map(Value::to_string);
    assert_eq!(BTreeSet::from_iter(planned), BTreeSet::from_iter(done));
}

#[test]
fn a_plan_writes_nothing_and_comes_true() {
    let fixture = shop("plan");
    let first = fixture.cli(&["plan", "--json"]).json();
    assert_eq!((&first["runningGeneration"], &first["outcome"]), (&Value::Null, &json!("works")));
    assert_eq!(collections(&fixture), [""; 0]);
    assert_comes_true(&fixture, &first, &["note_view", "spend", "page"]);
    assert!(fixture.cli(&["plan"]).success().starts_with("No change"));

    fixture.set_pipeline(AFTER);
    // The service is stopped, so these changes are only in the topic.
    fixture.send([order(61, 7.into()), order(8, 100.into())]);
    let untouched = state(&fixture);
    let text = fixture.runbook(&[], "viewkeeper plan -f pipeline.yaml");
    assert!(text.stderr.contains("building spend"), "{}", text.stderr);
    let text = text.success();
    for line in
        ["projection orders: reloaded", "view page: rebuilt in place", "it reads the view spend, which is rebuilt"]
    {
        assert!(text.contains(line), "{text}");
    }
    let plan = fixture.cli(&["plan", "--json"]).json();
    let outline = fixture.cli(&["plan", "--json", "--outline"]).json();
    assert_eq!(state(&fixture), untouched);

    for plan in [&plan, &outline] {
        assert_eq!(each(&plan["projections"], "action"), ["converted", "reloaded", "unchanged", "added"]);
        assert_eq!(
            each(&plan["views"], "name"),
            ["note_view", "spend", "page", "region_page", "note_pairs", "old_view"]
        );
        assert_eq!(each(&plan["views"], "action"), ["unchanged", "rebuilt", "rebuilt", "added", "added", "removed"]);
    }
    assert_eq!((&plan["outcome"], &plan["notChecked"]), (&json!("works"), &json!([])));
    assert_eq!(
        (&outline["outcome"], &named(&outline, "views", "page")["documents"]),
        (&json!("unknown"), &Value::Null)
    );
    assert_eq!(named(&plan, "projections", "orders")["rows"], json!({"now": 59, "after": 60}));
    assert_eq!(named(&plan, "views", "spend")["documents"]["removed"], 3);
    assert_comes_true(&fixture, &plan, &["spend", "page", "region_page", "note_pairs"]);
}

#[test]
fn a_plan_names_what_would_be_refused_and_what_would_fail() {
    let fixture = shop("plan-fails");
    fixture.send([customer(30, "name 1"), order(70, json!(1.5)), order(71, json!(2.5))]);
    let replica = fixture.start();
    fixture.await_up_to_date("page");
    let plan_of = |old: &str, new: &str| {
        assert!(BEFORE.contains(old));
        fixture.set_pipeline(&BEFORE.replace(old, new));
        failed(fixture.cli(&["plan", "--json"]), "FD_RTVU_E0010")
    };

    fixture.mongo.command(doc! {"insert": "accounts", "documents": [{"_id": 1}]});
    for (old, new, code, cause) in [
        ("topic: note, key: [id]", "topic: note, key: [id, kind]", "FD_RTVU_E0004", "note"),
        ("old_view", "accounts", "FD_RTVU_E0005", "accounts"),
        ("{fields: [name]}", "{fields: [name], unique: true}", "FD_RTVU_E4005", "1 and 30"),
    ] {
        let refusal = &plan_of(old, new)["refusals"][0];
        assert!(refusal["code"] == code && refusal["message"].as_str().unwrap().contains(cause), "{refusal}");
    }
    let mistyped = plan_of(
        "{name: old_view, from: note}",
        "{name: old_view, from: note, embed: [{as: c, one: customer, match: {name: id}}]}",
    );
    assert_eq!(each(&named(&mistyped, "views", "old_view")["failures"], "code"), ["FD_RTVU_E6005"]);
    let not_unique = plan_of("old_view, from: note", "kinds, from: note, indexes: [{fields: [kind], unique: true}]");
    assert_eq!(each(&named(&not_unique, "views", "kinds")["failures"], "code"), ["FD_RTVU_E6002"; 4]);

    // Two records do not fit the cast. Nothing can then be said of the views that depend on them.
    let miscast =
        plan_of("columns: [id, customer_id, total]", "columns: [id, customer_id, total], types: {total: int}");
    let failures = named(&miscast, "projections", "orders")["failures"].as_array().unwrap();
    let key = |failure: &Value| {
        let records = fixture.kafka.read_all(failure["topic"].as_str().unwrap()).into_iter();
        let mut own = records.filter(|record| json!(record.partition) == failure["partition"]);
        String::from_utf8(own.nth(failure["offset"].as_u64().unwrap() as usize).unwrap().key.unwrap()).unwrap()
    };
    assert_eq!(BTreeSet::from_iter(failures.iter().map(key)), [r#"{"id":70}"#.into(), r#"{"id":71}"#.into()].into());
    assert_eq!(
        each(&miscast["notChecked"], "subject"),
        ["the rows of orders", "the documents of spend", "the documents of page"]
    );

    let divided = "fields: [name]\n    computed: {share: 100 / (id % 12)}\n";
    let held = plan_of("fields: [name]\n", &format!("{divided}    onError: holdDocument\n    rollout: swap\n"));
    let held = named(&held, "views", "page");
    assert_eq!((&held["rollout"], each(&held["failures"], "effect")), (&json!("swap"), vec![json!("hold"); 3]));
    let halting = plan_of("fields: [name]\n", divided);
    let page = named(&halting, "views", "page");
    assert_eq!(each(&page["failures"], "id"), [0, 12, 24]);
    assert_eq!(
        page["documents"],
        json!({"now": 25, "after": 22, "added": 0, "changed": 22, "removed": 0, "failing": 3})
    );
    let text = fixture.cli(&["plan"]);
    assert!(text.stdout.contains("HALTS at the document 12: FD_RTVU_E6004"), "{text:#?}");

    // The replica has run throughout, undisturbed.
    fixture.await_up_to_date("page");
    replica.stop();
    let replica = fixture.start();
    replica.await_log("FD_RTVU_E6004");
    let halt = fixture.await_halt(&fixture.trigger_topic("page"), "FD_RTVU_E6004");
    assert!(each(&page["failures"], "message").contains(&halt["message"]), "{halt}");
}

#[test]
fn a_plan_knows_a_trimmed_topic_and_its_own_limit() {
    let fixture = Fixture::new("plan-limits").with_items(1);
    let pipeline = |settings: &str, view: &str| {
        fixture.set_pipeline(&format!(
            "projections: [{{name: item, topic: item, key: [id]{settings}}}]\nviews: [{{name: item_view, from: item{view}}}]"
        ))
    };
    pipeline(", omit: [size]", "");
    fixture.send((1..=300).map(|id| Record::row("item", json!({"id": id, "size": id, "text": "x".repeat(5_000)}))));
    let replica = fixture.start();
    fixture.await_up_to_date("item_view");
    replica.stop();

    // A view that nothing reads is not kept, so its size does not count.
    pipeline(", omit: [size]", ", where: id > 100");
    let streamed = fixture.cli(&["plan", "--json", "--max-memory", "1", "--examples", "0"]).json();
    assert_eq!(
        (&streamed["views"][0]["documents"]["after"], &streamed["views"][0]["examples"]),
        (&json!(200), &json!([]))
    );

    pipeline("", "");
    let too_large = failed(fixture.cli(&["plan", "--json", "--max-memory", "1"]), "FD_RTVU_E0011");
    assert_eq!(too_large["outcome"], "unknown");
    assert_eq!(each(&too_large["notChecked"], "subject"), ["the rows of item", "the documents of item_view"]);

    fixture.kafka.delete_records(&fixture.topic("item"), 0, 10);
    let plan = failed(fixture.cli(&["plan", "--json"]), "FD_RTVU_E0010");
    let incomplete = &plan["projections"][0]["incomplete"];
    assert_eq!(plan["views"][0]["documents"]["changed"], 290);
    let replica = fixture.start();
    let reason = fixture.await_doubt(&replica, "item_view", incomplete["code"].as_str().unwrap());
    assert!(reason.contains(incomplete["message"].as_str().unwrap()), "{reason}");
}

#[test]
fn a_plan_follows_snapshots_skips_and_several_topics() {
    let fixture = Fixture::new("plan-topics").pausing();
    fixture.create_topics(&["north", "south"], 2);
    let pipeline = |settings: &str, view: &str| {
        let projection = format!("{{name: item, key: [id], {settings}}}");
        fixture.set_pipeline(&format!("projections: [{projection}]\nviews: [{{name: item_view, from: item{view}}}]"))
    };
    let row = |topic: &str, id: i64| Record::row(topic, json!({"id": id, "size": id}));
    pipeline("topic: north, omit: [size]", "");
    fixture.send(snapshot(1, (1..=8).map(|id| row("north", id))));
    fixture.send(snapshot(2, (11..=14).map(|id| row("south", id))));
    let replica = fixture.start();
    fixture.await_up_to_date("item_view");
    fixture.send([Record::malformed("north", 9)]);
    fixture.await_halt(&fixture.topic("north"), "FD_RTVU_E5002");

    pipeline("topic: north, omit: [size]", ", where: id > 1");
    let behind_halt = fixture.cli(&["plan", "--json"]).json();
    assert_eq!(each(&behind_halt["notChecked"], "subject"), ["the latest records of item"]);
    pipeline("topic: north, omit: [size]", "");
    fixture.cli(&["offsets", "reset", "--topic", &fixture.topic("north"), "--to-latest", "--execute"]).success();
    fixture.await_up_to_date("item_view");
    replica.stop();

    pipeline("topic: south, omit: [size]", "");
    let moved = failed(fixture.cli(&["plan", "--json"]), "FD_RTVU_E0010");
    assert_eq!(each(&moved["projections"][0]["failures"], "code"), ["FD_RTVU_E2004"]);

    // The reload passes the skipped record again, and the second topic joins.
    pipeline(&format!("topics: [{}, {}]", fixture.topic("north"), fixture.topic("south")), "");
    let plan = fixture.cli(&["plan", "--json"]).json();
    assert_eq!(plan["projections"][0]["rows"], json!({"now": 8, "after": 12}));
    assert_comes_true(&fixture, &plan, &["item_view"]);
    let found = fixture.cli(&["inspect", "--json", "--view", "item_view", "--id", "12"]).json();
    assert_eq!(found["rows"][0]["record"]["topic"], fixture.topic("south"));
    assert!(found["rows"][0]["record"]["partition"].as_i64() < Some(2));
}

#[test]
fn a_plan_covers_a_swap_with_the_views_that_go_with_it() {
    let fixture = shop("plan-swap");
    let replica = fixture.start();
    fixture.await_up_to_date("page");
    replica.stop();

    // The old documents break this unique index, but it is built only on the new ones.
    let swapped = "spend, from: orders, rollout: swap, where: id < 9, indexes: [{fields: [total], unique: true}],";
    fixture
        .mongo
        .command(doc! {"update": "spend", "updates": [{"q": {}, "u": {"$set": {"total": -1}}, "multi": true}]});
    fixture.set_pipeline(&BEFORE.replace("spend, from: orders,", swapped));
    let plan = fixture.cli(&["plan", "--json"]).json();
    assert_eq!(each(&plan["views"], "name"), ["note_view", "old_view", "spend", "page"]);
    assert_eq!(json!(each(&plan["views"], "rollout")), json!([null, null, "swap", "swap"]));
    assert_comes_true(&fixture, &plan, &["spend", "page"]);
}
