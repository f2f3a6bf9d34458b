//! `init` drafts a pipeline that passes `check` and runs, from an events file and from Kafka.

use std::cmp::Reverse;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::{
    Fixture, Outcome, Record, corpus, difference, read_events, read_lines, repository, run, run_with_input, viewkeeper,
};

fn init(events: &Path) -> Outcome {
    run(viewkeeper().args(["init", "--events"]).arg(events))
}

fn init_from(events: &[Value]) -> Outcome {
    let lines: String = events.iter().map(|event| format!("{event}\n")).collect();
    run_with_input(viewkeeper().args(["init", "--events", "-"]), lines.as_bytes())
}

fn preview(pipeline: &str, events: &Path, view: &str) -> Vec<Value> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, pipeline).unwrap();
    run(viewkeeper().args(["check", "-f"]).arg(file.path())).success();
    run(viewkeeper().args(["preview", "--view", view, "--events"]).arg(events).arg("-f").arg(file.path())).documents()
}

/// Drafts from Kafka, runs the draft as it was printed, and gives the documents of a view.
fn through_kafka(label: &str, events: &Path, view: &str) -> Vec<Value> {
    let mut fixture = Fixture::new(label);
    let records = read_events(events);
    let mut topics: Vec<_> = records.iter().map(|record| record.topic.clone()).chain(["empty".to_owned()]).collect();
    topics.sort();
    topics.dedup();
    fixture.create_topics(&topics.iter().map(String::as_str).collect::<Vec<_>>(), 3);
    fixture.send(records);
    let name = fixture.name.clone();
    let mut init = viewkeeper();
    init.args(["init", "--topics", &format!(r"{name}\..*")]);
    let outcome = run(init.env("KAFKA_BROKERS", &fixture.kafka.brokers).env("KAFKA_GROUP_ID", &name));
    assert!(outcome.stderr.contains(".empty is left out: it holds no rows yet"), "{}", outcome.stderr);
    fixture.write("pipeline.yaml", outcome.success());
    assert_eq!(fixture.kafka.group(&name), ("Dead".to_owned(), 0));
    assert!(topics.iter().all(|topic| (0..3).all(|partition| fixture.committed(topic, partition).is_none())));

    fixture.set_env("KAFKA_GROUP_ID", &name);
    fixture.cli(&["check"]).success();
    let _replica = fixture.start();
    fixture.await_fresh(&[view]);
    fixture.mongo.documents(view)
}

fn assert_shop(customers: &[Value]) {
    let tea = json!({"id": 1, "name": "Green tea", "price": {"$numberDecimal": "4.80"}});
    let line = json!({"order_id": 101, "product_id": 1, "quantity": 12, "product": tea});
    let order = json!({"id": 101, "customer_id": 2, "status": "shipped", "lines": [line]});
    let expected = json!({
        "_id": 2, "id": 2, "name": "Harbour Hotel", "city": "Bergen", "order_count": 1, "latest_orders": [order],
    });
    assert_eq!((customers.len(), difference(&expected, &customers[1])), (3, None));
}

#[test]
fn the_shop_from_a_file() {
    let events = repository("examples/shop/events.jsonl");
    let pipeline = init(&events).success();
    assert!(!pipeline.contains("Harbour"), "{pipeline}");
    assert_shop(&preview(&pipeline, &events, "customer_view"));
}

#[test]
fn the_shop_from_kafka() {
    assert_shop(&through_kafka("init", &repository("examples/shop/events.jsonl"), "customer_view"));
}

/// The customers' counts, latest invoices and lines are those that PostgreSQL has.
fn assert_chinook(customers: &[Value]) {
    let outline = |customer: &Value| {
        let each =
            |list: &Value, of: &dyn Fn(&Value) -> Value| list.as_array().unwrap().iter().map(of).collect::<Value>();
        let line =
            |line: &Value| json!([line["invoice_line_id"], line["track"]["name"], line["track"]["genre"]["name"]]);
        let invoice = |invoice: &Value| json!([invoice["invoice_id"], each(&invoice["lines"], &line)]);
        (
            customer["customer_id"].to_string(),
            json!([customer["email"], customer["invoice_count"], each(&customer["latest_invoices"], &invoice)]),
        )
    };
    let as_drafted = |mut customer: Value| {
        let mut invoices = customer["invoices"].as_array().unwrap().clone();
        invoices
            .sort_by_key(|it| Reverse((it["invoice_date"].as_str().unwrap().to_owned(), it["invoice_id"].as_i64())));
        customer["invoice_count"] = invoices.len().into();
        customer["latest_invoices"] = invoices.into_iter().take(10).collect();
        customer
    };
    let expected = read_lines(&corpus("chinook/expected/customer_view.jsonl.gz"));
    let expected: Value = expected.map(|line| outline(&as_drafted(serde_json::from_str(&line).unwrap()))).collect();
    assert!(expected.as_object().unwrap().len() > 50);
    assert_eq!(difference(&expected, &customers.iter().map(outline).collect()), None);
}

#[test]
#[ignore = "needs VIEWKEEPER_CORPUS"]
fn chinook_from_a_file() {
    let events = corpus("chinook/events.jsonl.gz");
    assert_chinook(&preview(&init(&events).success(), &events, "customer_view"));
}

#[test]
#[ignore = "needs VIEWKEEPER_CORPUS"]
fn chinook_from_kafka() {
    assert_chinook(&through_kafka("init-chinook", &corpus("chinook/events.jsonl.gz"), "customer_view"));
}

fn event(topic: &str, key: Value, value: Value) -> Value {
    json!({"topic": topic, "key": key, "value": value})
}

#[track_caller]
fn assert_holds(text: &str, parts: &[&str]) {
    let text = text.split_whitespace().filter(|word| *word != "#").collect::<Vec<_>>().join(" ");
    parts.iter().for_each(|part| assert!(text.contains(part), "{part} in {text}"));
}

#[test]
fn each_format_and_form_of_key_is_recognised() {
    let day = json!({"field": "day", "type": "int32", "name": "io.debezium.time.Date"});
    let typed = json!({"schema": {"type": "struct", "fields": [day]}, "payload": {"day": 19000}});
    let outcome = init_from(&[
        event("a.flat", json!({"k": 1}), json!({"k": 1})),
        event("a.flat", json!({"k": 1}), json!({"k": 1, "__deleted": "true"})),
        event("a.plain", json!("k7"), json!({"QTY": 4, "SKU": "k7", "op": "c"})),
        event("a.gate", json!("7_n_w"), json!({"op_type": "I", "pos": "1", "after": {"Z": "n_w", "Q": 1, "N": 7}})),
        event("a.text", json!("Struct{b=1,c=x}"), json!({"op": "c", "after": {"b": 1, "c": "x"}})),
        event("a.text", Value::Null, json!({"op": "t", "source": {}})),
        event("a.mongo", json!({"id": "1"}), json!({"op": "c", "after": "{\"_id\": 1}"})),
        event("a.typed", json!({"day": 19000}), typed),
        event("a.unkeyed", Value::Null, json!({"id": 1})),
        event("a.hopeless", Value::Null, json!({"n": 1})),
        event("not a topic", json!({"id": 1}), json!({"id": 1})),
        event("a.beat", json!({"serverName": "a"}), json!({"ts_ms": 1})),
        event("a.garbage", Value::Null, json!("a private value")),
        event("a.plain", json!("k8"), json!("{a private value")),
    ]);
    let notes = ["a.hopeless is left out", "heartbeat records", "a.garbage is left out", "`key: [id]` is a guess"];
    assert_holds(&outcome.stderr, &notes);
    assert_holds(
        &outcome.stderr,
        &["not a topic is left out: its topic", "a.plain: 1 of its first 2 records would halt it"],
    );
    assert!(outcome.stderr.matches("would halt").count() == 1 && !format!("{outcome:?}").contains("private"));
    let projections = [
        "a.flat key: [k] format: debezium-flat",
        "a.plain key: [SKU] format: basic",
        "a.gate key: [\"N\", Z] format: golden-gate",
        "a.text key: [b, c] onTruncate: apply",
        "a.mongo key: [_id]",
        "a.typed key: [day] format: basic types: {day: date}",
    ];
    assert_holds(&outcome.success(), &projections);
}

#[test]
fn only_evident_types_are_cast() {
    let row = json!({
        "id": "2030-01-01T00:00:00.000001Z", "born": "1990-02-03", "seen": "2030-01-01T09:00:00Z", "price": "9.90",
        "ratio": {"scale": 1, "value": "GQ=="}, "version": "1.10", "zip": "01581", "due_date": 19782,
        "created_at": 1709210096789012_i64, "total": "A94=",
    });
    let pipeline = init_from(&[event("t", json!({"id": row["id"]}), row)]).success();
    let suggested =
        "{id: timestamp, version: decimal, due_date: date, created_at: timestamp(us), total: decimal(SCALE)}";
    assert_holds(&pipeline, &["types: {born: date, price: decimal, ratio: decimal, seen: timestamp}", suggested]);
}

#[test]
fn references_are_found_in_any_style_and_cycles_end() {
    let row = |topic: &str, key: &str, row: Value| event(topic, json!({key: row[key]}), row);
    let pipeline = init_from(&[
        row("Teams", "TeamID", json!({"TeamID": 1, "Name": "a", "CaptainPlayerID": 2, "StatusCode": "x"})),
        row("Players", "ID", json!({"ID": 2, "TeamID": 1, "ParentID": 2, "coach_id": 2, "status": "x"})),
        row("Statuses", "Code", json!({"Code": "x", "Text": "a", "Order": 1})),
        row("PlayerProfiles", "PlayerID", json!({"PlayerID": 2, "status_id": 5})),
    ])
    .success();
    let expected = [
        "as: players.parent one: Players match: {ID: ParentID}",
        "as: players.profile one: PlayerProfiles match: {PlayerID: ID}",
        "as: players.status_row one: Statuses match: {Code: status}",
        "as: players many: Players match: {TeamID: TeamID}",
        "as: captain_player one: Players match: {ID: CaptainPlayerID}",
        "coach_id looks like a reference, but its name does not say to what. Its values fit",
        "status_id looks like a reference",
    ];
    assert_eq!(pipeline.matches("from: ").count(), 1, "{pipeline}");
    assert_holds(&pipeline, &expected);
}

#[test]
fn a_key_column_that_refers_to_another_table_keeps_its_cast() {
    let row = |topic: &str, day: &str, row: Value| {
        let date = json!({"field": day, "type": "int32", "name": "io.debezium.time.Date"});
        let after = json!({"field": "after", "type": "struct", "fields": [date, {"field": "n", "type": "int32"}]});
        let schema = json!({"type": "struct", "fields": [after, {"field": "op", "type": "string"}]});
        let key = if topic == "day" { json!({day: row[day]}) } else { row.clone() };
        event(topic, key, json!({"schema": schema, "payload": {"op": "c", "after": row}}))
    };
    let events =
        [row("day", "id", json!({"id": 19000, "n": 0})), row("sale", "day_id", json!({"day_id": 19000, "n": 1}))];
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!(events).to_string()).unwrap();
    let days = preview(&init(file.path()).success(), file.path(), "day_view");
    assert_eq!(days[0]["latest_sales"], json!([{"day_id": {"$date": "2022-01-08T00:00:00Z"}, "n": 1}]));
}

#[test]
fn avro_is_read_through_the_registry() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let schema = json!({"type": "record", "name": "Row", "fields": [{"name": "sku", "type": "int"}]});
        let body = json!({"schema": schema.to_string()}).to_string();
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())
                .unwrap();
        }
    });
    let avro = BASE64_STANDARD.encode([0, 0, 0, 0, 1, 14]);
    let both = json!({"topic": "both", "keyBase64": avro, "valueBase64": avro});
    let events = format!("{both}\n{}", json!({"topic": "mixed", "key": {"sku": 7}, "valueBase64": avro}));
    let init = |url| {
        run_with_input(viewkeeper().args(["init", "--events", "-"]).env("SCHEMA_REGISTRY_URL", url), events.as_bytes())
    };
    assert!(init("").failure("FD_RTVU_E0003").contains("SCHEMA_REGISTRY_URL"));
    let expected = ["both key: [sku] format: basic encoding: avro Columns", "encoding: avro keyEncoding: json"];
    assert_holds(&init(&url).success(), &expected);
}

#[test]
fn nothing_to_draft_from_is_an_error() {
    let events = repository("examples/shop/events.jsonl");
    let matching = |pattern| run(viewkeeper().args(["init", "--topics", pattern, "--events"]).arg(&events));
    assert!(matching("customer").failure("FD_RTVU_E0104").contains("there are shop.public.customer, "));
    assert_eq!((matching("*.customer").code, run(viewkeeper().arg("init")).code), (Some(2), Some(2)));
    assert_eq!(matching(".*customer").success().matches("topic: ").count(), 1);
    init_from(&[]).failure("FD_RTVU_E0104");
    let many: Vec<_> = (0..501).map(|number| event(&format!("t{number}"), Value::Null, json!({"id": 1}))).collect();
    assert!(init_from(&many).failure("FD_RTVU_E0104").contains("501 topics match"));
    init_from(&[event("t", Value::Null, json!({"n": 1}))]).failure("FD_RTVU_E0104");
    run(viewkeeper().args(["init", "--topics", ".*"])).failure("FD_RTVU_E0003");
}

#[test]
fn each_connector_with_heartbeats_becomes_a_source() {
    let row = |topic: &str| json!({"topic": topic, "key": {"id": 1}, "value": {"op": "c", "after": {"id": 1}}});
    let beat = json!({"topic": "__debezium-heartbeat.shop", "key": {"serverName": "shop"}, "value": {"ts_ms": 1}});
    let spec = |outcome: Outcome| serde_saphyr::from_str::<Value>(&outcome.success()).unwrap()["spec"].take();
    let shop = json!({"name": "shop", "heartbeatTopic": "__debezium-heartbeat.shop"});

    let one = spec(init_from(&[row("shop.public.item"), row("shop.public.debezium_signal"), beat.clone()]));
    assert_eq!((&one["sources"], one["projections"].as_array().unwrap().len()), (&json!([shop]), 1));
    let two = spec(init_from(&[row("shop.public.item"), row("shopping.public.list"), beat]));
    assert_eq!(two["sources"], json!([{"name": "unwatched"}, shop]));
    assert_eq!([&two["projections"][0]["source"], &two["projections"][1]["source"]], ["shop", "unwatched"]);

    let none = init_from(&[row("shop.public.item")]);
    assert!(none.stderr.contains("no heartbeats") && none.stdout.contains("heartbeat.interval.ms"), "{none:?}");
    assert!(spec(none)["sources"].is_null());
}

#[test]
fn what_looks_secret_is_neither_stored_nor_shown() {
    let row = |topic: &str, key: &str, row: Value| event(topic, json!({key: row[key]}), row);
    let account = json!({
        "id": 1, "name": "Ada", "PasswordHash": "hunter2", "reset_token": null, "has_password": true,
        "digest": format!("$2b$12${}", "hunter2".repeat(7)), "mail": {"smtp": {"password": "hunter2"}},
    });
    let events = [
        row("account", "id", account),
        row("order", "id", json!({"id": 5, "account_id": 1, "card_cvv": 123})),
        row("session", "token", json!({"token": "hunter2", "account_id": 1})),
    ];
    let outcome = init_from(&events);
    let notes = ["left out: PasswordHash, reset_token, digest, mail.", "left out: card_cvv.", "key token looks secret"];
    assert_holds(&outcome.stderr, &notes);
    assert_holds(&outcome.stdout, &notes);
    assert!(!format!("{outcome:?}").contains("hunter2"));

    let (pipeline, file) = (outcome.success(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, events.map(|event| format!("{event}\n")).concat()).unwrap();
    let orders = json!([{"id": 5, "account_id": 1}]);
    let view =
        json!({"_id": 1, "id": 1, "name": "Ada", "has_password": true, "order_count": 1, "latest_orders": orders});
    assert_eq!(preview(&pipeline, file.path(), "account_view"), [view]);
    let stored = json!({"_id": 1, "id": 1, "name": "Ada", "has_password": true, "__STATE__": "PUBLIC"});
    assert_eq!(preview(&pipeline, file.path(), "account"), [stored]);
}

#[test]
fn a_postgresql_table_with_a_vector_or_float_array_is_told_its_replica_identity() {
    let change = |connector: &str, after: Value| json!({"op": "c", "after": after, "source": {"connector": connector, "schema": "public", "table": "Doc"}});
    let notes = |value: Value| init_from(&[event("t", json!({"id": 1}), value)]).stderr;
    let row = json!({"id": 1, "tags": ["a"], "readings": [0.5], "sparse": {"dimensions": 3, "vector": {"1": 0.5}}});
    let mend = r#"ALTER TABLE "public"."Doc" REPLICA IDENTITY FULL"#;
    assert_holds(&notes(change("postgresql", row.clone())), &["value of readings, sparse that", mend]);
    assert!(!notes(change("mysql", row)).contains("REPLICA"));
    assert_holds(&notes(json!({"id": 1, "v": [0.5], "__deleted": "false"})), &["if the table is PostgreSQL's"]);

    // Only the schema tells of a column that is null so far.
    let vector = json!({"field": "v", "type": "array", "items": {"type": "double"}, "optional": true});
    let after = json!({"field": "after", "type": "struct", "fields": [{"field": "id", "type": "int32"}, vector]});
    let payload = change("postgresql", json!({"id": 1, "v": null}));
    let typed = json!({"schema": {"type": "struct", "fields": [after]}, "payload": payload});
    assert_holds(&notes(typed), &["value of v that", mend]);
    let untyped = init_from(&[event("t", json!({"id": 1}), payload)]);
    assert!(!untyped.stderr.contains("REPLICA") && untyped.stdout.contains("REPLICA IDENTITY FULL"), "{untyped:?}");
}

#[test]
fn a_column_that_the_table_lost_within_the_sample_is_noted() {
    let change =
        |id, name: &str| event("shop.pet", json!({"id": id}), json!({"op": "c", "after": {"id": id, name: "Rex"}}));
    let draft = init_from(&[change(1, "nick"), change(2, "name")]).success();
    assert_holds(&draft, &["lacks nick", "aliases"]);
}

/// A transaction that inserts one row into `PREFIX.public.TABLE`, at this time of the source.
fn transaction(prefix: &str, table: &str, time: i64) -> [Value; 3] {
    let boundary = |status: &str, counts: Value| {
        let value = json!({"status": status, "id": "7:1", "ts_ms": time, "data_collections": counts});
        event(&format!("{prefix}.transaction"), json!({"id": "7:1"}), value)
    };
    let source = json!({"connector": "postgresql", "schema": "public", "table": table, "ts_ms": time});
    let block = json!({"id": "7:1", "data_collection_order": 1});
    let change = json!({"op": "c", "after": {"id": 1}, "source": source, "transaction": block});
    [
        boundary("BEGIN", Value::Null),
        event(&format!("{prefix}.public.{table}"), json!({"id": 1}), change),
        boundary("END", json!([{"data_collection": format!("public.{table}"), "event_count": 1}])),
    ]
}

fn sources(outcome: Outcome) -> Value {
    serde_saphyr::from_str::<Value>(&outcome.success()).unwrap()["spec"]["sources"].take()
}

#[test]
fn a_transaction_topic_is_used_unless_the_pipeline_could_not_run_with_it() {
    // This table's topic is named like a transaction topic.
    let shop = transaction("shop", "transaction", 5_000);
    let with = |more: &[Value]| init_from(&[&shop, more].concat());
    let source = json!({"name": "shop", "transactionTopic": "shop.transaction"});
    assert_eq!(sources(with(&[])), json!([source]));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!(shop).to_string()).unwrap();
    assert_eq!(preview(&with(&[]).success(), file.path(), "transaction").len(), 1);

    let beat = event("__debezium-heartbeat.crm", Value::Null, json!({"ts_ms": 1}));
    let crm = json!({"name": "crm", "heartbeatTopic": beat["topic"], "transactionTopic": "crm.transaction"});
    assert_eq!(sources(with(&[&transaction("crm", "lead", 1)[..], &[beat]].concat())), json!([crm, source]));

    let unlabelled = |time| {
        let [_, mut change, _] = transaction("shop", "old", time);
        change["value"]["transaction"].take();
        change
    };
    assert_eq!(sources(with(&[unlabelled(4_000)])), json!([source]));
    let mut elsewhere = shop[2].clone();
    elsewhere["partition"] = 1.into();
    for (obstacle, why) in [
        (unlabelled(6_000), "shop.public.old has a later change that names no transaction"),
        (event("shop.public.flat", json!({"id": 1}), json!({"id": 1})), "shop.public.flat does not have Debezium's"),
        (elsewhere, "it has several partitions"),
    ] {
        let (outcome, note) = (with(&[obstacle]), format!("shop.transaction is not used as transactionTopic: {why}"));
        [&outcome.stdout, &outcome.stderr].into_iter().for_each(|text| assert_holds(text, &[&note]));
        assert_eq!(sources(outcome), Value::Null);
    }
}

#[test]
fn a_transaction_topic_in_kafka_need_not_match_the_pattern() {
    let fixture = Fixture::new("init-whole");
    fixture.create_topics(&["shop.transaction", "shop.public.item"], 1);
    let record = |event: Value| {
        Record::raw(event["topic"].as_str().unwrap(), event["key"].to_string(), event["value"].to_string())
    };
    fixture.send(transaction("shop", "item", 1).map(record));
    let init = || {
        let pattern = format!(r"{}\.shop\.public\..*", fixture.name);
        run(viewkeeper().args(["init", "--topics", &pattern]).env("KAFKA_BROKERS", &fixture.kafka.brokers))
    };
    assert_eq!(sources(init())[0]["transactionTopic"], fixture.topic("shop.transaction"));
    fixture.kafka.grow_topic(&fixture.topic("shop.transaction"), 2);
    assert_holds(&init().stderr, &["it has several partitions"]);
}
