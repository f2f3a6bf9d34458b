//! A view document that outgrows MongoDB's 16 MiB.

use serde_json::json;

use crate::support::{Fixture, Record, eventually_equal};

const ALBUMS: &str = "
projections:
  - {name: album, topic: album, key: [id]}
  - {name: photo, topic: photo, key: [id]}
views:
  - name: albums
    from: album
    embed:
      - {as: cover, one: photo, match: {album_id: id}, fields: [id]}
      - {as: photos, many: photo, match: {album_id: id}, fields: [id, pixels]}";

#[test]
fn a_metric_warns_first_and_the_halt_names_the_view_the_root_and_the_array() {
    let fixture = Fixture::new("large").pausing();
    fixture.set_pipeline(ALBUMS);
    fixture.create_topics(&["album", "photo"], 1);
    let (replica, triggers) = (fixture.start(), fixture.trigger_topic("albums"));
    let photo = |id| Record::row("photo", json!({"id": id, "album_id": 4711, "pixels": "x".repeat(900_000)}));
    let photos = || fixture.mongo.document("albums", 4711)["photos"].as_array().map(Vec::len);
    fixture.send([Record::row("album", json!({"id": 4711}))].into_iter().chain((1..=10).map(photo)));
    replica.await_metric_above("viewkeeper_view_document_max_bytes", &[("view", "albums")], 9e6);
    replica.await_route("/-/check-up", 200);

    fixture.send((11..=19).map(photo));
    let line = replica.await_log("FD_RTVU_E6001");
    let message = line["message"].as_str().unwrap();
    assert!(["albums", "4711", "photos"].iter().all(|part| message.contains(part)), "{message}");
    fixture.await_halt(&triggers, "FD_RTVU_E6001");
    fixture.await_stale("albums", "FD_RTVU_E6001");

    // The projections flow on, so removing rows at the source heals the view.
    fixture.send((3..=19).map(|id| Record::delete("photo", id)));
    eventually_equal("the number of photos", 2, photos);
    replica.await_route("/-/check-up", 200);

    // So does a pipeline that embeds less.
    fixture.send((3..=19).map(photo));
    fixture.await_halt(&triggers, "FD_RTVU_E6001");
    replica.stop();
    fixture.set_pipeline(&ALBUMS.replace("[id, pixels]", "[id]"));
    fixture.runbook(&[], "viewkeeper check -f pipeline.yaml").success();
    let _replica = fixture.start();
    eventually_equal("the number of photos", 19, photos);
}
