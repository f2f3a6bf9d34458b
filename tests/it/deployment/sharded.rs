//! A MongoDB cluster of two shards, with two viewkeeper replicas that each use their own `mongos`.

use bson::doc;

use crate::support::{Fixture, Mongo, Replica, ShardedCluster, Shop, difference};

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
}
