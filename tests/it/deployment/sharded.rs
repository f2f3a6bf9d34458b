//! A MongoDB cluster of two shards, with two viewkeeper replicas that each use their own `mongos`.

use bson::doc;
use serde_json::{Value, json};

use crate::support::{Fixture, ITEMS, Mongo, Replica, ShardedCluster, Shop, difference, item, items};

#[test]
fn every_commit_reaches_the_views_through_either_router() {
    let cluster = ShardedCluster::running();
    for is_sharded in [false, true] {
        let (fixture, mut shop) = (Fixture::on("sharded", None, Some(&cluster.routers[0])), Shop::new(3, 30));
        Shop::install(&fixture);
        let views = Shop::VIEWS;
        for collection in Shop::TABLES.iter().chain(&views).filter(|_| is_sharded) {
            let name = format!("{}.{collection}", fixture.name);
            fixture.mongo.admin_command(doc! {"shardCollection": name, "key": {"_id": "hashed"}});
        }
        let start = |router: &String| {
            Replica::spawn(fixture.command(&["run"]).env("MONGODB_URL", Mongo::connect(router, &fixture.name).url))
        };
        let _replicas = cluster.routers.each_ref().map(start);
        fixture.await_members(2);
        // Each round ends in quiet, so that no later change mends a build that read too early.
        for _ in 0..12 {
            fixture.send(shop.changes(25));
            fixture.await_fresh(&views);
            for view in views {
                assert_eq!(difference(&shop.view(view).into(), &fixture.mongo.documents(view).into()), None, "{view}");
            }
        }
        shop.assert_converges(&fixture);
    }
    a_swap_keeps_a_view_sharded(&cluster.routers[0]);
}

/// Part of the test above, because a cluster is slow to start.
fn a_swap_keeps_a_view_sharded(router: &str) {
    let fixture = Fixture::on("sharded-swap", None, Some(router)).with_items(1);
    let shard = |collection: &str| {
        let name = format!("{}.{collection}", fixture.name);
        fixture.mongo.admin_command(doc! {"shardCollection": name, "key": {"_id": "hashed"}})
    };
    shard("item_view");
    fixture.send(items(1..=20));
    let replica = fixture.start();
    fixture.await_up_to_date("item_view");
    replica.stop();

    fixture.set_pipeline(&ITEMS.replace("from: item", "from: item, fields: [], rollout: swap"));
    let _replica = fixture.start();
    let swap = fixture.await_swap("item_view", "failed");
    assert!(swap["reason"].as_str().unwrap().contains("sh.shardCollection"), "{swap}");
    shard("_viewkeeper_next.item_view");
    fixture.await_swap("item_view", Value::Null);
    fixture.send([item(21)]);
    fixture.await_documents("item_view", Vec::from_iter((1..=21).map(|id| json!({"_id": id}))));
    assert_eq!(fixture.mongo.command(doc! {"collStats": "item_view"}).get_bool("sharded").ok(), Some(true));
}
