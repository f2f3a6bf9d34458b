//! A projection's computed and omitted columns, as the settings change and as operators intervene.

use bson::doc;
use serde_json::{Value, json};

use super::registry::Registry;
use crate::support::{Fixture, Record, Replica, eventually_equal, snapshot};

const SECRET: &str = "hush-hush";
const UNCHANGED: &str = "__debezium_unavailable_value";

fn fixture(label: &str) -> Fixture {
    let fixture = Fixture::new(label).pausing();
    fixture.create_topics(&["item", "events"], 1);
    fixture
}

fn start(fixture: &Fixture, settings: &str) -> Replica {
    fixture.set_pipeline(&format!(
        "projections: [{{name: item, topic: item, key: [id], {settings}}}]\nviews: [{{name: item_view, from: item}}]"
    ));
    let replica = fixture.start();
    replica.await_ready();
    replica
}

/// The view's documents at the moment when it is called up to date.
#[track_caller]
fn view(fixture: &Fixture) -> Value {
    fixture.await_up_to_date("item_view");
    fixture.mongo.documents("item_view").into()
}

fn person(id: i64, mail: &str) -> Record {
    Record::row("item", json!({"id": id, "mail": mail}))
}

/// One half of a key update.
fn half(mut record: Record, header: &str, other: i64) -> Record {
    record.headers.insert(format!("__debezium.{header}"), Some(json!({"id": other}).to_string()));
    record
}

fn has_secret(bytes: &[u8]) -> bool {
    bytes.windows(SECRET.len()).any(|window| window == SECRET.as_bytes())
}

fn collections_with_secret(fixture: &Fixture) -> Vec<String> {
    let listed = fixture.mongo.command(doc! {"listCollections": 1, "nameOnly": true});
    let listed = listed.get_document("cursor").unwrap().get_array("firstBatch").unwrap();
    let mut names =
        Vec::from_iter(listed.iter().map(|it| it.as_document().unwrap().get_str("name").unwrap().to_owned()));
    names.retain(|name| fixture.mongo.find(name, doc! {}).iter().any(|it| has_secret(&it.to_vec().unwrap())));
    names.sort();
    names
}

fn execute(fixture: &Fixture, command: &[&str]) {
    fixture.cli(&[command, &["--topic", &fixture.topic("item"), "--execute"]].concat()).success();
}

fn replace(fixture: &Fixture, code: &str, record: Record) {
    let (topic, file) = (fixture.topic("item"), fixture.write("value.json", record.value.unwrap()));
    fixture.await_halt(&topic, code);
    fixture.cli(&["resume", "--topic", &topic, "--replace-value", file.to_str().unwrap()]).success();
}

/// Leaves a skipped record, a replaced one (row 2), a moved row (4), a soft-deleted row, and half of a key update.
fn intervene(fixture: &Fixture) {
    let broken = |id: i64| Record::raw("item", json!({"id": id}).to_string(), format!("{{\"mail\": \"{SECRET}"));
    fixture.send([broken(1)]);
    fixture.await_halt(&fixture.topic("item"), "FD_RTVU_E5002");
    execute(fixture, &["offsets", "reset", "--partition", "0", "--shift-by", "1"]);
    fixture.await_up_to_date("item_view");
    fixture.send([broken(2)]);
    replace(fixture, "FD_RTVU_E5002", person(2, SECRET));
    let delete = |id| Record::delete("item", id);
    fixture.send([person(3, SECRET), half(delete(3), "newkey", 4), half(person(4, UNCHANGED), "oldkey", 3)]);
    fixture.send([person(5, SECRET), delete(5), person(6, SECRET), half(delete(6), "newkey", 7)]);
}

#[test]
fn stored_rows_are_computed_again_without_the_topic() {
    let fixture = fixture("recomputed");
    fixture.send(snapshot(1, [person(1, "Ab")]));
    let under = |settings: &str| {
        let replica = start(&fixture, settings);
        let document = view(&fixture)[0].take();
        assert_eq!(replica.logged("FD_RTVU_W5001"), [Value::Null; 0]);
        replica.stop();
        document
    };
    under("");
    fixture.kafka.delete_records(&fixture.topic("item"), 0, 1);
    assert_eq!(under("computed: {x: mail.lowerAscii()}"), json!({"_id": 1, "id": 1, "mail": "Ab", "x": "ab"}));

    // An expression that fails on a stored row stops the view until it is changed.
    let replica = start(&fixture, "computed: {x: int(mail)}");
    fixture.await_halt(&fixture.topic("item"), "FD_RTVU_E5016");
    assert_eq!(fixture.marker("item_view")["upToDate"], false);
    replica.stop();
    assert_eq!(under("computed: {x: '[size(mail)]'}")["x"], json!([2]));
    let column = fixture.mongo.document("_viewkeeper_columns", "item")["columns"]["x"].take();
    assert_eq!((&column["kinds"], &column["items"]), (&json!(["array"]), &json!(["number"])));

    assert_eq!(under("computed: {mail: mail + '!'}"), json!({"_id": 1, "id": 1, "mail": "Ab!"}));
    assert_eq!(under("computed: {mail: mail + '!', z: id}"), json!({"_id": 1, "id": 1, "mail": "Ab!", "z": 1}));
    let replica = start(&fixture, "computed: {mail: mail + '?'}");
    fixture.await_doubt(&replica, "item_view", "FD_RTVU_E2011");
    fixture.send(snapshot(2, [person(1, "Ab")]));
    assert_eq!(view(&fixture), json!([{"_id": 1, "id": 1, "mail": "Ab?"}]));
}

#[test]
fn an_omitted_value_is_stored_nowhere_and_a_replacement_still_holds() {
    let fixture = fixture("omitted");
    let replica = start(&fixture, "deletes: soft, omit: [mail], computed: {x: size(mail)}");
    intervene(&fixture);
    let expected = json!([{"_id": 2, "id": 2, "x": 9}, {"_id": 4, "id": 4, "x": 9}]);
    assert_eq!(view(&fixture), expected);
    assert_eq!(collections_with_secret(&fixture), [""; 0]);
    execute(&fixture, &["reload"]);
    assert_eq!(view(&fixture), expected);
    assert_eq!(collections_with_secret(&fixture), [""; 0]);
    assert!(!replica.log_text().contains(SECRET));
    replica.stop();

    // The stored replacement cannot give the column back.
    let _replica = start(&fixture, "deletes: soft");
    replace(&fixture, "FD_RTVU_E5017", person(2, "again"));
    assert_eq!(view(&fixture), json!([{"_id": 2, "id": 2, "mail": "again"}, {"_id": 4, "id": 4, "mail": SECRET}]));
}

#[test]
fn a_column_that_is_masked_or_omitted_later_leaves_all_that_is_stored() {
    for (label, settings, shown) in [
        ("masked-later", "computed: {mail: size(mail)}", "mail"),
        ("omitted-later", "omit: [mail], computed: {x: size(mail)}", "x"),
    ] {
        let fixture = fixture(label);
        let replica = start(&fixture, "deletes: soft");
        intervene(&fixture);
        view(&fixture);
        assert_eq!(
            collections_with_secret(&fixture),
            ["_viewkeeper_audit", "_viewkeeper_handoffs", "item", "item_view"]
        );
        replica.stop();

        let events = fixture.topic("events");
        let _replica = start(&fixture, &format!("deletes: soft, {settings}, publish: {{topic: events}}"));
        let documents =
            |ids: &[i64]| json!(Vec::from_iter(ids.iter().map(|id| json!({"_id": id, "id": id, shown: 9}))));
        assert_eq!(view(&fixture), documents(&[2, 4]));
        eventually_equal("the collections with the value", json!([]), || collections_with_secret(&fixture));
        fixture.send([half(person(7, UNCHANGED), "oldkey", 6)]);
        assert_eq!(view(&fixture), documents(&[2, 4, 7]));
        execute(&fixture, &["reload"]);
        assert_eq!(view(&fixture), documents(&[2, 4, 7]));
        eventually_equal("the number of events", 3, || fixture.kafka.read_all(&events).len());
        assert!(!fixture.kafka.read_all(&events).iter().any(|event| has_secret(event.value.as_ref().unwrap())));
    }
}

#[test]
fn an_avro_record_is_replaced_only_by_json_that_can_be_redacted() {
    let fields = json!([{"name": "id", "type": "int"}, {"name": "mail", "type": "string"}]);
    let schema = json!({"type": "record", "name": "item", "fields": fields}).to_string();
    let mut fixture = fixture("omitted-avro");
    Registry::start([("/schemas/ids/1".to_owned(), json!({"schema": schema}))].into()).configure(&mut fixture);
    let settings = "format: debezium-flat, encoding: avro, keyEncoding: json, omit: [mail], computed: {x: size(mail)}";
    let _replica = start(&fixture, settings);
    let avro = |id: u8| [&[0, 0, 0, 0, 1, 2 * id, 2 * SECRET.len() as u8], SECRET.as_bytes()].concat();
    let record = |id: u8, value: Vec<u8>| Record::raw("item", json!({"id": id}).to_string(), value);
    fixture.send([record(1, avro(1)), record(2, [avro(2), vec![0]].concat())]);

    let (topic, file) = (fixture.topic("item"), fixture.write("value.avro", avro(2)));
    fixture.await_halt(&topic, "FD_RTVU_E5002");
    fixture.cli(&["resume", "--topic", &topic, "--replace-value", file.to_str().unwrap()]).failure("E5017");
    let fields = json!([{"field": "id", "type": "int32"}, {"field": "mail", "type": "string"}]);
    let value = json!({"schema": {"type": "struct", "fields": fields}, "payload": {"id": 2, "mail": SECRET}});
    replace(&fixture, "FD_RTVU_E5002", record(2, value.to_string().into()));
    assert_eq!(view(&fixture), json!([{"_id": 1, "id": 1, "x": 9}, {"_id": 2, "id": 2, "x": 9}]));
    assert_eq!(collections_with_secret(&fixture), [""; 0]);
}
