//! `erase` leaves a row's values nowhere in the database, and only a later change at the source brings the row back.
//!
//! Every value to erase contains `SECRET`, and the tests search the bytes of every document of every collection.

use bson::doc;
use serde_json::{Value, json};

use crate::support::{Fixture, Outcome, Record, block_on, eventually, eventually_equal};

const SECRET: &str = "SECRET";
const UNCHANGED: &str = "__debezium_unavailable_value";
const DRY_RUN: &str = "viewkeeper erase -f pipeline.yaml --projection $PROJECTION --key $KEY";
const EXECUTE: &str = "viewkeeper erase -f pipeline.yaml --projection $PROJECTION --key $KEY --execute";

const PIPELINE: &str = "
projections:
  - {name: team, topic: team, key: [id]}
  - {name: person, topic: person, key: [id], deletes: soft, computed: {login: name + '!'}}
views:
  - {name: person_view, from: person}
  - name: team_view
    from: team
    embed: [{as: people, many: person, match: {team: id}, includeDeleted: true, fields: [name]}]
  - {name: team_page, from: team_view}
  - {name: by_name, from: person, group: {by: [name], aggregates: {people: count, last: max(bio)}}}
";

fn person(id: i64, name: &str, bio: &str) -> Record {
    Record::row("person", json!({"id": id, "team": 1, "name": name, "bio": bio}))
}

fn secret(id: i64) -> Record {
    person(id, "SECRET name", "SECRET bio")
}

/// The delete, the tombstone and the create of a key update that leaves `bio` unchanged.
fn key_update(from: i64, to: i64, name: &str, number: i64) -> [Record; 3] {
    let header = |record: Record, name: &str, id| Record {
        headers: [(name.to_owned(), Some(json!({"id": id}).to_string()))].into(),
        ..record.committed(number)
    };
    let create = person(to, name, UNCHANGED).with(|value| value["op"] = "c".into());
    let delete = header(Record::delete("person", from), "__debezium.newkey", to);
    [delete.clone(), Record { value: None, ..delete }, header(create, "__debezium.oldkey", from)]
}

impl Fixture {
    fn with_people(self, pipeline: &str) -> Self {
        self.set_pipeline(pipeline);
        self.create_topics(&["team", "person"], 2);
        self.send([Record::row("team", json!({"id": 1})), person(9, "Bo", "stays").committed(1)]);
        self
    }

    fn erase(&self, key: &str, more: &[&str]) -> Outcome {
        self.cli(&[&["erase", "--projection", "person", "--key", key, "--execute"], more].concat())
    }

    fn collections_with_secrets(&self) -> Vec<String> {
        let mut names = block_on(self.mongo.database.list_collection_names()).unwrap();
        names.retain(|name| {
            let mut documents = self.mongo.find(name, doc! {}).into_iter().map(|document| document.to_vec().unwrap());
            documents.any(|bytes| bytes.windows(SECRET.len()).any(|it| it == SECRET.as_bytes()))
        });
        names.sort();
        names
    }

    #[track_caller]
    fn assert_no_secrets(&self) {
        assert_eq!(self.collections_with_secrets(), [""; 0]);
    }

    #[track_caller]
    fn assert_stays_erased(&self) {
        ["person_view", "team_page", "by_name"].into_iter().for_each(|view| self.await_up_to_date(view));
        self.assert_no_secrets();
    }

    /// Waits until a reload of `person` has written the row with the key 9.
    fn await_reload_after(&self, cause: impl FnOnce()) {
        let pass = || {
            let row = self.mongo.find("person", doc! {"_id": {"$in": [9, "9"]}, "__STATE__": "PUBLIC"}).pop();
            row.and_then(|row| row.get_document("_meta").unwrap().get_i32("pass").ok())
        };
        let before = pass();
        cause();
        eventually("the projection is reloaded", || pass().is_some_and(|pass| Some(pass) != before));
    }
}

#[test]
fn only_a_later_change_brings_an_erased_row_back() {
    let fixture = Fixture::new("erase").with_people(PIPELINE);
    // Key 1 was first Al's, who lives on under key 5. The row to erase had key 2 before it took key 1.
    fixture.send([person(1, "Al", "long").committed(2), secret(2).committed(3)]);
    fixture.send(key_update(1, 5, "Al", 4).into_iter().chain(key_update(2, 1, "SECRET name", 5)));
    let _replica = fixture.start();
    fixture.await_fresh(&["person_view", "team_page", "by_name"]);
    let (variables, holding) = ([("PROJECTION", "person"), ("KEY", "1")], fixture.collections_with_secrets());
    assert_eq!(holding.len(), 6, "{holding:?}");

    let report = fixture.runbook(&variables, DRY_RUN).success();
    for line in
        ["has also had: 2", "  rows of person: 1", "soft-deleted rows of person: 1", "documents of team_page: 1"]
    {
        assert!(report.contains(line), "{report}");
    }
    assert_eq!((fixture.collections_with_secrets(), fixture.audit().len()), (holding, 0));
    assert!(fixture.erase("77", &[]).failure("FD_RTVU_E0006").contains("nothing was erased"));
    assert!(fixture.runbook(&variables, EXECUTE).success().contains("Done"));
    fixture.assert_no_secrets();
    assert_eq!(fixture.audit_summary(), ["erase 0 0..0"]);

    fixture.cli(&["offsets", "reset", "--topic", &fixture.topic("person"), "--to-earliest", "--execute"]).success();
    fixture.send(key_update(2, 1, "SECRET name", 5));
    fixture.assert_stays_erased();
    fixture.await_reload_after(|| drop(fixture.mongo.command(doc! {"drop": "person"})));
    fixture.assert_stays_erased();
    assert_eq!(fixture.mongo.ids("person_view"), [5, 9]);
    assert_eq!(fixture.mongo.document("person_view", 5)["bio"], "long");

    // The unchanged value was erased, so it is null, and stays so through a key update and a reload.
    fixture.send([person(1, "Cy", UNCHANGED).committed(6)].into_iter().chain(key_update(1, 3, "Cy", 7)));
    let back = json!({"_id": 3, "id": 3, "team": 1, "name": "Cy", "bio": null, "login": "Cy!"});
    eventually_equal("the row", back.clone(), || fixture.mongo.document("person_view", 3));
    let reload = ["reload", "--topic", &fixture.topic("person"), "--execute"];
    fixture.await_reload_after(|| drop(fixture.cli(&reload).success()));
    fixture.assert_stays_erased();
    assert_eq!(fixture.mongo.document("person_view", 3), back);
    fixture.cli(&["verify"]).success();
}

#[test]
fn a_stopped_service_s_views_audit_trail_outbox_and_unread_records_are_erased() {
    // The topic of the events does not exist yet, so they stay in the outbox.
    let pipeline = PIPELINE.replace("deletes: soft", "deletes: soft, publish: {topic: events}");
    let pipeline = pipeline.replace("from: person}", "from: person, publish: {topic: events, version: v2.0.0}}");
    let fixture = Fixture::new("erase-stopped").pausing().with_people(&pipeline);
    let (replica, topic) = (fixture.start(), fixture.topic("person"));
    let broken = |id: i64| Record::raw("person", json!({"id": id}).to_string(), r#"{"op":"u","after":{"name":"SECRET"#);
    fixture.send([broken(1)]);
    fixture.await_halt(&topic, "FD_RTVU_E5002");
    fixture.write("fixed.json", secret(1).committed(2).value.unwrap());
    fixture.cli(&["resume", "--topic", &topic, "--replace-value", "fixed.json"]).success();
    // The delete of a key update whose create the connector has not sent yet.
    let [delete, tombstone, create] = key_update(1, 2, "SECRET name", 3);
    fixture.send([delete, tombstone, secret(3).committed(4)]);
    fixture.await_fresh(&["person_view", "team_page", "by_name"]);
    replica.stop();
    fixture.send([secret(3).committed(5), secret(4).committed(6), broken(4)]);

    let report = fixture.erase("1", &[]).success();
    for line in ["handoffs of key updates: 1", "audit entries: 1", "unsent events: ", "documents of team_view: 1"] {
        assert!(report.contains(line), "{report}");
    }
    for key in ["3", "4", "3"] {
        fixture.erase(key, &[]).success();
    }
    fixture.assert_no_secrets();

    fixture.send([create]);
    fixture.create_topics(&["events"], 1);
    let replica = fixture.start();
    fixture.await_halt(&topic, "FD_RTVU_E5002");
    let partition = fixture.topic_status(&topic)["halt"]["partition"].to_string();
    fixture
        .cli(&["offsets", "reset", "--topic", &topic, "--partition", &partition, "--shift-by", "1", "--execute"])
        .success();
    fixture.assert_stays_erased();
    // A new cast gives every row another key.
    replica.stop();
    fixture.set_pipeline(&pipeline.replace("deletes: soft", "deletes: soft, types: {id: string}"));
    let mut replica = None;
    fixture.await_reload_after(|| replica = Some(fixture.start()));
    fixture.assert_stays_erased();
    assert_eq!(fixture.mongo.ids("person_view"), ["9"]);

    eventually("the events are sent", || fixture.mongo.documents("_viewkeeper_outbox").is_empty());
    let events = fixture.kafka.read_all(&fixture.topic("events")).into_iter();
    let events = Vec::from_iter(events.map(|event| serde_json::from_slice::<Value>(&event.value.unwrap()).unwrap()));
    assert!(events.iter().any(|event| event["operationType"] == "DELETE" && event["before"] == json!({"_id": 3})));
    assert!(events.iter().all(|event| !event.to_string().contains(SECRET)), "{events:?}");
}

#[test]
fn erase_fails_while_a_view_or_an_unused_collection_may_show_the_row() {
    let fixture = Fixture::new("erase-remains").with_people(PIPELINE);
    fixture.send([secret(1).committed(2)]);
    let replica = fixture.start();
    fixture.await_fresh(&["person_view", "team_page", "by_name"]);
    // The row leaves its team while the view is paused, so its old document is not among those that show it now.
    fixture.cli(&["pause", "--view", "team_view"]).success();
    fixture.send([secret(1).with(|value| value["after"]["team"] = 2.into()).committed(3)]);
    fixture.await_fresh(&["person_view"]);
    let message = fixture.erase("1", &[]).failure("FD_RTVU_E0020");
    assert!(
        message.contains("team_page: the view team_view, which it reads, is paused; the view team_view: it is paused"),
        "{message}"
    );
    assert_eq!(fixture.collections_with_secrets(), ["team_page", "team_view"]);

    replica.stop();
    fixture.cli(&["resume", "--view", "team_view"]).success();
    assert!(fixture.erase("1", &[]).failure("FD_RTVU_E0020").contains("the service is not running"));
    fixture.set_pipeline(&PIPELINE.replace("  - {name: team_page, from: team_view}\n", ""));
    let _replica = fixture.start();
    fixture.await_fresh(&["team_view"]);
    let message = fixture.erase("1", &[]).failure("FD_RTVU_E0020");
    assert!(message.contains("the collection team_page") && !message.contains("the view "), "{message}");
    assert_eq!(fixture.collections_with_secrets(), ["team_page"]);
    fixture.mongo.command(doc! {"drop": "team_page"});
    fixture.erase("1", &[]).success();
}
