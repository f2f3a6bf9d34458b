//! Totals are adjusted and not recounted, and a backfill mends them.

use bson::{Document, doc};
use serde_json::{Value, json};

use crate::support::{Fixture, Record, block_on, eventually_equal, item, relaxed};

const AGGREGATES: &str = "{rows: count, total: sum(amount), mean: avg(amount), low: min(amount), top: max(amount), amounts: countDistinct(amount)}";

fn with_totals(label: &str) -> Fixture {
    let fixture = Fixture::new(label);
    fixture.set_pipeline(&format!(
        "projections: [{{name: item, topic: item, key: [id]}}, {{name: note, topic: note, key: [id]}}]
views:
  - {{name: hidden, from: item, fields: [], embed: [{{as: all, many: note, match: {{item_id: id}}, hidden: true, aggregates: {AGGREGATES}}}]}}
  - {{name: grouped, from: note, group: {{by: [item_id], aggregates: {{total: sum(amount), top: max(amount)}}}}}}
  - name: embedded
    from: item
    fields: []
    embed: [{{as: kinds, many: note, match: {{item_id: id}}, group: {{by: [kind], aggregates: {{top: max(amount)}}}}, value: top}}]"
    ));
    fixture.create_topics(&["item", "note"], 2);
    fixture
}

fn note(id: i64, amount: i64) -> Record {
    Record::row("note", json!({"id": id, "item_id": 1, "kind": id % 3, "amount": amount}))
}

/// The rows, documents, members and totals that MongoDB has examined since the profile began, without the service's own
/// state, which it reads all the time.
fn examined(fixture: &Fixture) -> i64 {
    let profile = fixture.mongo.collection("system.profile");
    let own = doc! {"command.find": {"$exists": true}, "ns": {"$not": {"$regex": r"\.(_viewkeeper_[a-z]+|system\.profile)$"}}};
    let reads: Vec<Document> =
        block_on(async { futures::TryStreamExt::try_collect(profile.find(own).await.unwrap()).await }).unwrap();
    let count = |read: Value| read["docsExamined"].as_i64().max(read["keysExamined"].as_i64()).unwrap_or(0);
    reads.into_iter().map(relaxed).map(count).sum()
}

#[test]
fn a_change_in_a_large_group_reads_few_documents() {
    const NOTES: i64 = 3_000;
    let mut fixture = with_totals("totals");
    // Without the cache, every read reaches MongoDB.
    fixture.set_env("CACHE_MAX_BYTES", "0");
    fixture.send([item(1)].into_iter().chain((1..=NOTES).map(|id| note(id, id))));
    let _replica = fixture.start();
    let views = ["hidden", "grouped", "embedded"];
    fixture.await_fresh(&views);

    let (sum, mut before) = (NOTES * (NOTES + 1) / 2, 0);
    fixture.mongo.command(doc! {"create": "system.profile", "capped": true, "size": 16 << 20});
    fixture.mongo.command(doc! {"profile": 2});
    // A new row, the greatest value taken away, and the least value changed.
    for (change, expected) in [
        (note(0, 7), json!([NOTES + 1, sum + 7, 1, NOTES, NOTES])),
        (Record::delete("note", NOTES), json!([NOTES, sum + 7 - NOTES, 1, NOTES - 1, NOTES - 1])),
        (note(1, 5), json!([NOTES, sum + 11 - NOTES, 2, NOTES - 1, NOTES - 2])),
    ] {
        fixture.send([change]);
        fixture.await_fresh(&views);
        let read = examined(&fixture) - before;
        assert!((3..200).contains(&read), "the three views read {read} documents");
        let hidden = fixture.mongo.document("hidden", 1);
        assert_eq!(
            Value::from_iter(["rows", "total", "low", "top", "amounts"].map(|name| hidden[name].clone())),
            expected
        );
        assert_eq!(
            fixture.mongo.document("grouped", 1),
            json!({"_id": 1, "item_id": 1, "total": expected[1], "top": expected[3]})
        );
        before = examined(&fixture);
    }
    assert_eq!(fixture.mongo.document("embedded", 1)["kinds"], json!([NOTES - 3, NOTES - 2, NOTES - 1]));
    fixture.cli(&["verify"]).success();
}

#[test]
fn verify_recounts_the_totals_and_a_repair_mends_them() {
    let fixture = with_totals("recount");
    fixture.send([item(1)].into_iter().chain((1..=20).map(|id| note(id, id))));
    let _replica = fixture.start();
    fixture.await_fresh(&["grouped"]);
    let names = block_on(fixture.mongo.database.list_collection_names()).unwrap();
    let part = names.iter().find(|name| name.starts_with("_viewkeeper_part.grouped.")).unwrap();
    let right = json!([{"_id": 1, "item_id": 1, "total": 210, "top": 20}]);

    let total = doc! {"group": {"$exists": true}};
    for damage in [
        doc! {"update": part, "updates": [{"q": &total, "u": {"$set": {"sums.0.exact": "1e3"}}}]},
        doc! {"delete": part, "deletes": [{"q": &total, "limit": 1}]},
        doc! {"delete": part, "deletes": [{"q": {"_id": 20}, "limit": 1}]},
    ] {
        fixture.mongo.command(damage);
        let found = fixture.cli(&["verify", "--view", "grouped", "--repair"]);
        assert!(found.stdout.contains("wrong among the totals"), "{}", found.stdout);
        fixture.await_up_to_date("grouped");
        eventually_equal("the view", right.clone(), || fixture.mongo.documents("grouped"));
        fixture.cli(&["verify", "--view", "grouped"]).success();
    }
    fixture.send((1..=20).map(|id| Record::delete("note", id)));
    fixture.await_documents("grouped", json!([]));
    assert_eq!(fixture.mongo.documents(part), [Value::Null; 0]);
}
