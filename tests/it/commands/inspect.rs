//! `inspect` traces a document to its records, and says why a row or the document is missing.

use bson::doc;
use serde_json::{Value, json};

use crate::support::{Fixture, Record, eventually_equal};

const PIPELINE: &str = "
projections:
  - {name: customer, topic: customer, key: [id], computed: {email: sha256(email)}, omit: [phone]}
  - {name: orders, topic: orders, key: [id]}
  - {name: line, topic: line, key: [order_id, number]}
  - {name: tag, topic: tag, key: [id]}
views:
  - name: page
    from: customer
    where: name != 'hidden'
    embed:
      - {as: orders, many: orders, match: {customer_id: id}, where: status != 'void', having: total < 1000, sort: [-id], limit: 2}
      - {as: orders.lines, many: line, match: {order_id: id}, fields: [quantity]}
      - {as: tag, one: tag, match: {id: tag_id}}
  - {name: spend, from: orders, where: status != 'void', group: {by: [customer_id, status], aggregates: {total: sum(total)}}}
  - {name: big_spend, from: spend, where: total > 100}
  - name: summary
    from: customer
    fields: [name]
    embed:
      - {as: all, many: orders, match: {customer_id: id}, hidden: true, aggregates: {count: count}}
      - {as: kinds, many: orders, match: {customer_id: id}, group: {by: [status], aggregates: {n: count}}, limit: 1}
      - {as: spend, many: spend, match: {customer_id: id}}
  - {name: line_view, from: line, computed: {each: 100 / quantity}}
  - {name: held_view, from: line, computed: {each: 100 / quantity}, onError: holdDocument}
  - {name: tag_view, from: tag}
  - name: two_ways
    from: orders
    onError: holdDocument
    embed:
      - {as: first, many: line, match: {order_id: id}, sort: [number], limit: 1}
      - {as: each, many: line, match: {order_id: id}, computed: {each: 100 / quantity}}
  - {name: over_two_ways, from: two_ways}
";

fn customer(id: i64, name: &str, tag: Value) -> Record {
    Record::row("customer", json!({"id": id, "name": name, "tag_id": tag, "email": "secret@x", "phone": "secret-5"}))
}

fn order(id: i64, customer: Value, status: &str, total: i64) -> Record {
    Record::row("orders", json!({"id": id, "customer_id": customer, "status": status, "total": total}))
}

fn line(order: i64, number: i64, quantity: i64) -> Record {
    let row = json!({"order_id": order, "number": number, "quantity": quantity});
    Record::change("line", "c", &json!({"order_id": order, "number": number}), &row)
}

#[track_caller]
fn inspect(fixture: &Fixture, view: &str, id: &str, rows: &[&str]) -> Value {
    let rows = rows.iter().flat_map(|row| ["--row", row]);
    let found =
        fixture.cli(&Vec::from_iter(["inspect", "--json", "--view", view, "--id", id].into_iter().chain(rows))).json();
    assert!(!found.to_string().contains("secret"), "{found:#}");
    found
}

/// Each row as `table key verdict`.
fn verdicts(rows: &Value) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| format!("{} {} {}", text(&row["table"]), row["key"], text(&row["verdict"])))
        .collect()
}

fn shop(label: &str) -> Fixture {
    let fixture = Fixture::new(label).pausing();
    fixture.set_pipeline(PIPELINE);
    fixture.create_topics(&["customer", "orders", "line", "tag"], 2);
    fixture.send([customer(1, "Ann", json!("7")), customer(2, "hidden", Value::Null), customer(3, "Cy", json!("9"))]);
    fixture.send([
        customer(4, "Di", Value::Null),
        Record::delete("customer", 4),
        Record::row("tag", json!({"id": "7"})),
    ]);
    fixture.send([line(12, 1, 2), line(10, 1, 2), line(99, 1, 2)]);
    fixture
}

#[test]
fn inspect_traces_rows_and_says_why_one_is_left_out() {
    let fixture = shop("inspect");
    let own = [(10, "paid", 5), (11, "paid", 6), (12, "open", 500), (13, "void", 1), (14, "open", 5_000)];
    let sent = fixture.send(own.map(|(id, status, total)| order(id, 1.into(), status, total)));
    fixture.send([order(15, Value::Null, "paid", 1), order(16, 3.into(), "paid", 1), Record::delete("orders", 17)]);
    let _replica = fixture.start();
    ["page", "big_spend", "summary", "line_view", "tag_view"]
        .into_iter()
        .for_each(|view| fixture.await_up_to_date(view));

    let asked =
        (11..=18).map(|id| format!("orders={id}")).chain(["line=10,1".into(), "line=99,1".into(), "tag=7".into()]);
    let page =
        inspect(&fixture, "page", "1", &asked.collect::<Vec<_>>().iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(
        (&page["state"], &page["cause"], &page["stored"]["name"]),
        (&json!("equal"), &Value::Null, &json!("Ann"))
    );
    let listed = [
        "customer 1 included",
        "orders 12 included",
        r#"line {"order_id":12,"number":1} included"#,
        "orders 11 included",
        "orders 10 limit",
        "orders 13 where",
        "orders 14 having",
        r#"tag "7" included"#,
    ];
    assert_eq!(verdicts(&page["rows"]), listed);
    let record = &page["rows"][1]["record"];
    let expected = json!([fixture.topic("orders"), sent[2].partition, sent[2].offset, false]);
    assert_eq!(json!([record["topic"], record["partition"], record["offset"], record["earlierLog"]]), expected);
    let answers = verdicts(&page["asked"]).into_iter().map(|row| row.rsplit(' ').next().unwrap().to_owned());
    let expected =
        "included included where having nullJoin otherJoin deleted noSuchRow parentLeftOut otherJoin included";
    assert_eq!(answers.collect::<Vec<_>>().join(" "), expected, "{:#}", page["asked"]);

    let variables = [("VIEW", "page"), ("ID", "1"), ("PROJECTION", "orders"), ("KEY", "16")];
    let text = fixture.runbook(&variables, "viewkeeper inspect -f pipeline.yaml --view $VIEW --id $ID").success();
    assert!(text.contains("LEFT OUT: `where: status != 'void'` is not true") && !text.contains("secret"), "{text}");
    let line = "viewkeeper inspect -f pipeline.yaml --view $VIEW --id $ID --row $PROJECTION=$KEY";
    let text = fixture.runbook(&variables, line).success();
    assert!(text.contains("by customer_id, the row leads to the document 3 instead"), "{text}");

    for (id, state, rows) in [
        ("2", "absent", &["customer 2 where"][..]),
        ("3", "equal", &["customer 3 included", "orders 16 included", r#"tag "9" noSuchRow"#]),
        ("4", "absent", &["customer 4 deleted"]),
        ("5", "absent", &["customer 5 noSuchRow"]),
    ] {
        let found = inspect(&fixture, "page", id, &[]);
        assert_eq!(found["state"], state);
        assert_eq!(verdicts(&found["rows"]), rows);
    }
    assert_eq!(inspect(&fixture, "tag_view", "7", &[])["stored"]["_id"], "7");

    // Groups, and a view over them.
    let group = inspect(&fixture, "spend", "1,paid", &["orders=12", "orders=13"]);
    assert_eq!(verdicts(&group["rows"]), ["orders 10 included", "orders 11 included"]);
    assert_eq!(verdicts(&group["asked"]), ["orders 12 otherGroup", "orders 13 where"]);
    assert_eq!(inspect(&fixture, "spend", "null,paid", &[])["stored"]["total"], 1);
    let small = inspect(&fixture, "big_spend", r#"{"status": "paid", "customer_id": 1}"#, &["orders=10"]);
    assert_eq!(verdicts(&small["rows"]), [r#"spend {"customer_id":1,"status":"paid"} where"#]);
    assert_eq!(verdicts(&small["asked"]), ["orders 10 parentLeftOut"]);
    let big = inspect(&fixture, "big_spend", "1,open", &["orders=14"]);
    assert_eq!(verdicts(&big["rows"])[1..], ["orders 12 included", "orders 14 included"]);
    assert_eq!(verdicts(&big["asked"]), ["orders 14 included"]);
    let summary = inspect(&fixture, "summary", "1", &["orders=10", "orders=13"]);
    let expected = [(10, "included"), (10, "limit"), (10, "included"), (13, "included"), (13, "limit"), (13, "where")];
    assert_eq!(verdicts(&summary["asked"]), expected.map(|(id, verdict)| format!("orders {id} {verdict}")));
    let under = |embed: &str| summary["rows"].as_array().unwrap().iter().filter(|row| row["embed"] == embed).count();
    assert_eq!([under("all"), under("kinds"), under("spend")], [5, 2, 2], "{:#}", summary["rows"]);

    let cut = fixture
        .cli(&["inspect", "--json", "--view", "page", "--id", "1", "--max-rows", "2", "--row", "line=12,1"])
        .json();
    assert_eq!(
        (verdicts(&cut["rows"]).len(), &cut["rowsCut"], &cut["asked"][0]["verdict"]),
        (2, &json!(true), &json!("included"))
    );
    for wrong in [&["--view", "spend", "--id", "1"][..], &["--view", "spend", "--id", "1,x", "--row", "tag=7"]] {
        fixture.cli(&[&["inspect"], wrong].concat()).failure("FD_RTVU_E0006");
    }
}

#[test]
fn inspect_says_what_explains_a_wrong_document() {
    let fixture = shop("inspect-wrong");
    fixture.send([order(10, Value::Null, "paid", 1)]);
    let replica = fixture.start();
    ["page", "line_view", "tag_view", "over_two_ways"].into_iter().for_each(|view| fixture.await_up_to_date(view));
    let summary = |view, id| {
        let found = inspect(&fixture, view, id, &[]);
        json!([found["state"], found["cause"]])
    };

    fixture.mongo.command(doc! {"update": "page", "updates": [{"q": {"_id": 1}, "u": {"$set": {"tag.id": "x"}}}]});
    eventually_equal("the edit", json!(["different", "unexplained"]), || summary("page", "1"));
    assert_eq!(
        inspect(&fixture, "page", "1", &[])["differences"],
        json!([{"path": "tag.id", "stored": "x", "fresh": "7"}])
    );

    fixture.cli(&["pause", "--view", "page"]).success();
    fixture.send([customer(5, "Ed", Value::Null), Record::delete("customer", 3), line(10, 2, 0)]);
    eventually_equal("the new row", json!(["missing", "paused"]), || summary("page", "5"));
    eventually_equal("the deleted row", json!(["extra", "paused"]), || summary("page", "3"));

    fixture.await_halt(&fixture.trigger_topic("line_view"), "FD_RTVU_E6004");
    let failing = inspect(&fixture, "line_view", "10, 2", &[]);
    assert_eq!(
        json!([failing["state"], failing["cause"], failing["error"]["code"]]),
        json!(["unbuildable", "halted", "FD_RTVU_E6004"])
    );
    assert_eq!(verdicts(&failing["rows"]), [r#"line {"order_id":10,"number":2} fails"#]);
    eventually_equal("the held document", json!(["unbuildable", "held"]), || summary("held_view", "10,2"));

    // One embed cuts the row, but the other would have it.
    let found = inspect(&fixture, "over_two_ways", "10", &["line=10,2"]);
    assert_eq!(found["asked"][0]["verdict"], "fails", "{found:#}");

    // A row whose only record halts its topic, and is then skipped.
    let (topic, bad) = (fixture.topic("orders"), fixture.send([Record::malformed("orders", 20)])[0]);
    fixture.await_halt(&topic, "FD_RTVU_E5002");
    let behind = inspect(&fixture, "spend", "1,paid", &[])["behind"].take();
    assert_eq!(json!([behind[0]["topic"], behind[0]["state"], behind[0]["lag"]]), json!([topic, "halted", 1]));
    fixture.cli(&["offsets", "reset", "--topic", &topic, "--to-latest", "--execute"]).success();
    eventually_equal("the skipped record", json!(["noSuchRow", bad.partition, bad.offset]), || {
        let asked = inspect(&fixture, "page", "1", &["orders=20"])["asked"][0].take();
        json!([asked["verdict"], asked["skipped"]["partition"], asked["skipped"]["offset"]])
    });

    replica.stop();
    fixture.cli(&["resume", "--view", "page"]).success();
    assert_eq!(summary("page", "5"), json!(["missing", "lag"]));
}
