//! `verify` finds and repairs wrong documents, and reports none while valid changes are flowing.

use bson::doc;

use crate::support::{Fixture, Record, Shop, item, items};

#[test]
fn verify_finds_nothing_while_changes_flow() {
    let (fixture, mut shop) = (Fixture::new("verify"), Shop::new(6, 40));
    Shop::install(&fixture);
    fixture.send(shop.changes(1_000));
    let _replica = fixture.start();
    shop.assert_converges(&fixture);
    std::thread::scope(|scope| {
        let verification = scope.spawn(|| fixture.cli(&["verify"]));
        while !verification.is_finished() {
            fixture.send(shop.changes(3));
        }
        let report = verification.join().unwrap().success();
        assert_eq!(report.matches("0 missing, 0 extra, 0 different").count(), 2, "{report}");
    });
}

#[test]
fn verify_names_each_kind_of_flaw_and_repairs_them() {
    let fixture = Fixture::new("repair").with_items(3);
    fixture.send(items(1..=6).into_iter().chain([Record::delete("item", 6)]));
    let _replica = fixture.start();
    fixture.await_fresh(&["item_view"]);
    let right = fixture.mongo.documents("item_view");
    fixture.mongo.command(doc! {"delete": "item_view", "deletes": [{"q": {"_id": 1}, "limit": 1}]});
    fixture.mongo.command(doc! {"update": "item_view", "updates": [{"q": {"_id": 2}, "u": {"$set": {"name": "x"}}}]});
    fixture.mongo.command(doc! {"insert": "item_view", "documents": [{"_id": 6}, {"_id": "stranger"}]});

    let view = [("VIEW", "item_view")];
    let found = fixture.runbook(&view, "viewkeeper verify -f pipeline.yaml --view $VIEW");
    for line in
        ["item_view: 5 expected, 1 missing, 2 extra, 1 different", "missing: 1", "different: 2", "extra: \"stranger\""]
    {
        assert!(found.stdout.contains(line), "{}", found.stdout);
    }
    assert_eq!(found.code, Some(1));
    assert_ne!(fixture.mongo.documents("item_view"), right);

    fixture.runbook(&view, "viewkeeper verify -f pipeline.yaml --view $VIEW --repair").failure("FD_RTVU_E6003");
    fixture.await_documents("item_view", right);
    fixture.cli(&["verify"]).success();
}

#[test]
fn verify_says_why_it_cannot_judge_a_paused_view() {
    let fixture = Fixture::new("unjudged").with_items(1);
    let _replica = fixture.start();
    fixture.await_fresh(&["item_view"]);
    fixture.cli(&["pause", "--view", "item_view"]).success();
    fixture.send([item(1)]);
    fixture.await_ids("item", [1]);
    assert!(fixture.cli(&["verify"]).failure("FD_RTVU_E6003").contains("paused by an operator"));
}
