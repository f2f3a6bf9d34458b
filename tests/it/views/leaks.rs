//! A row's key and values never appear where no login is needed, and are deleted with the row.

use bson::doc;
use serde_json::json;

use crate::support::{Fixture, Record, eventually};

const ADDRESS: &str = "ada@example.org";

#[test]
fn a_rows_key_is_in_the_status_command_and_in_nothing_that_the_port_serves() {
    let fixture = Fixture::new("leak").pausing();
    fixture.set_pipeline(
        "projections: [{name: person, topic: person, key: [id]}]
views: [{name: people, from: person, computed: {next: age + 1}}]",
    );
    fixture.create_topics(&["person"], 1);
    fixture.send([Record::row("person", json!({"id": ADDRESS, "age": "old"}))]);
    let replica = fixture.start();
    let halt = fixture.await_halt(&fixture.trigger_topic("people"), "FD_RTVU_E6004");
    assert!(halt["message"].as_str().unwrap().contains(ADDRESS), "{halt}");
    eventually("the replica knows of the halt", || replica.get("/-/check-up").1.contains("FD_RTVU_E6004"));
    for route in ["/", "/-/status", "/-/check-up", "/-/ready", "/-/healthz", "/-/metrics"] {
        assert!(!replica.get(route).1.contains(ADDRESS), "{route}");
    }
    assert!(!fixture.marker("people").to_string().contains(ADDRESS));
}

#[test]
fn the_values_of_a_key_update_go_with_the_row() {
    let fixture = Fixture::new("handoff");
    fixture.set_pipeline("projections: [{name: person, topic: person, key: [id]}]");
    fixture.create_topics(&["person"], 2);
    let _replica = fixture.start();
    let half = |record: Record, name: &str, id: i64| {
        let headers = [(format!("__debezium.{name}"), Some(json!({"id": id}).to_string()))].into();
        Record { headers, ..record.committed(2) }
    };
    let person = |id| Record::row("person", json!({"id": id, "mail": ADDRESS}));
    let delete = half(Record::delete("person", 1), "newkey", 2).on(0);
    let copies = || fixture.mongo.find("_viewkeeper_handoffs", doc! {"columns.mail": ADDRESS}).len();
    fixture.send([person(1).committed(1).on(0), delete]);
    eventually("the values wait for their new key", || copies() == 1);
    // The new row's own record is lost, so nothing comes for them.
    fixture.send([person(2).committed(3).on(1), Record::delete("person", 2).committed(4).on(1)]);
    fixture.await_documents("_viewkeeper_handoffs", json!([]));
    let markers = [1, 2].map(|id| json!({"_id": id, "__STATE__": "DELETED"}));
    fixture.await_documents("person", markers.to_vec());
}
