//! Settings that other clients accept work here too, and invalid ones are rejected before any server is contacted.

use bson::doc;
use serde_json::json;

use crate::support::{Fixture, ITEMS, Record, eventually, item, relaxed, repository, run, run_with_input, viewkeeper};

fn with_options(fixture: &Fixture, options: &str) -> String {
    let url = &fixture.mongo.url;
    format!("{url}{}{options}", if url.contains('?') { '&' } else { '?' })
}

#[test]
fn a_url_from_another_driver_works_and_its_compressor_is_used() {
    for compressor in ["zstd", "snappy", "zlib"] {
        let mut fixture = Fixture::new("url").with_items(1);
        let unpacked = |fixture: &Fixture| {
            let status = relaxed(fixture.mongo.admin_command(doc! {"serverStatus": 1}));
            status["network"]["compression"][compressor]["decompressor"]["bytesOut"].as_i64().unwrap()
        };
        let before = unpacked(&fixture);
        let options = format!("compressors={compressor}&socketTimeoutMS=30000&timeoutMS=0&uuidRepresentation=standard");
        fixture.set_env("MONGODB_URL", &with_options(&fixture, &options));
        fixture.send([Record::row("item", json!({"id": 1, "name": "x".repeat(100_000)}))]);
        let _replica = fixture.start();
        fixture.await_ids("item_view", [1]);
        assert!(unpacked(&fixture) > before + 200_000, "{compressor}");
    }
}

#[test]
fn a_misspelt_option_and_a_mechanism_without_a_user_are_refused() {
    let fixture = Fixture::new("refused");
    fixture.set_pipeline(ITEMS);
    for (name, value, cause) in [
        ("MONGODB_URL", with_options(&fixture, "tsl=true"), "the option tsl "),
        ("KAFKA_SASL_MECHANISM", "scram-sha-512".to_owned(), "needs KAFKA_SASL_USERNAME"),
    ] {
        let message = run(fixture.command(&["status"]).env(name, value)).failure("FD_RTVU_E0003");
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn records_and_events_above_a_mebibyte_pass_with_a_raised_limit() {
    let mut fixture = Fixture::new("large");
    fixture.set_env("KAFKA_PROPERTIES", "message.max.bytes=20971520");
    fixture.set_pipeline(
        "projections: [{name: item, topic: item, key: [id]}]\nviews: [{name: items, from: item, publish: {topic: out}}]",
    );
    let topics = [fixture.topic("item"), fixture.topic("out")];
    fixture.kafka.create_topics(&topics, 1, &[("max.message.bytes", "20971520")]);
    let name: String = std::iter::repeat_with(fastrand::alphanumeric).take(3 << 20).collect();
    fixture.send([Record::row("item", json!({"id": 1, "name": name})), item(2)]);
    let _replica = fixture.start();
    fixture.await_ids("items", [1, 2]);
    assert!(fixture.mongo.document("items", 1)["name"] == name);
    let is_large = |event: &Record| event.value.as_ref().is_some_and(|value| value.len() > 3 << 20);
    eventually("the large event", || fixture.kafka.read_all(&topics[1]).iter().any(is_large));
}

#[test]
fn check_and_preview_read_standard_input() {
    let pipeline = std::fs::read(repository("examples/shop/pipeline.yaml")).unwrap();
    let piped =
        |arguments: &[&str], input: &[u8]| run_with_input(viewkeeper().args(arguments).args(["-f", "-"]), input);
    assert!(piped(&["check"], &pipeline).success().starts_with("standard input: the pipeline "));
    assert!(piped(&["check"], b"").failure("FD_RTVU_E0002").contains("standard input: it is empty"));
    let events = repository("examples/shop/events.jsonl");
    let preview = |events| piped(&["preview", "--view", "customer", "--events", events], &pipeline);
    assert_eq!(preview(events.to_str().unwrap()).documents().len(), 3);
    preview("-").failure("FD_RTVU_E0006");
}

#[test]
fn check_and_preview_ask_for_quotes_where_the_service_goes_on() {
    let fixture = Fixture::new("quotes");
    fixture.set_pipeline(
        "projections: [{name: item, topic: item, key: [id]}]
views: [{name: items, from: item, fields: [y], constants: {country: NO}}]",
    );
    let events = fixture.write("events.jsonl", "");
    for arguments in [&["check"][..], &["preview", "--view", "items", "--events", events.to_str().unwrap()]] {
        let message = fixture.cli(arguments).failure("FD_RTVU_E0002");
        assert!(message.contains("as \"y\"") && message.contains("as \"NO\""), "{message}");
    }
    fixture.create_topics(&["item"], 1);
    fixture.send([Record::row("item", json!({"id": 1, "y": 2}))]);
    let _replica = fixture.start();
    fixture.await_documents("items", json!([{"_id": 1, "y": 2, "country": "NO"}]));
    fixture.cli(&["status"]).success();
}
