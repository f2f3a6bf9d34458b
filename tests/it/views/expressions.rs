//! Expressions in a running view, on everyday cases such as nulls, missing keys and division.

use serde_json::{Value, json};

use crate::support::{self, Fixture, Record};

/// The documents that a view gives of rows of `loan` and `payment`.
fn preview(view: &str, rows: &[(&str, Value)]) -> Vec<Value> {
    let spec = format!(
        "
  projections:
    - {{name: loan, topic: loan, key: [id], format: basic, types: {{opened: timestamp, due: timestamp}}}}
    - {{name: payment, topic: payment, key: [id], format: basic, types: {{amount: decimal}}}}
  views:
    - {{name: loans, from: loan, fields: [], {view}}}"
    );
    support::preview(&spec, "loans", rows.iter().map(|(topic, row)| json!({"topic": topic, "value": row}))).documents()
}

#[test]
fn a_null_a_missing_key_and_a_row_that_is_late_do_not_halt_a_view() {
    let fixture = Fixture::new("nulls");
    fixture.set_pipeline(
        "projections: [{name: item, topic: item, key: [id]}, {name: shop, topic: shop, key: [id]}]
views:
  - name: items
    from: item
    where: stock > 0
    fields: []
    computed: {seller: shop.name.upperAscii(), girth: box.width * 4}
    embed: [{as: shop, one: shop, match: {id: shop_id}, hidden: true}]",
    );
    fixture.create_topics(&["item", "shop"], 1);
    let item = |id: i64, stock: Value, size: Value| {
        Record::row("item", json!({"id": id, "shop_id": 9, "stock": stock, "box": size}))
    };
    let replica = fixture.start();
    fixture.send([
        item(1, Value::Null, Value::Null),
        item(2, json!(1), json!({})),
        item(3, json!(1), json!({"width": 2})),
    ]);
    let documents =
        |seller: Value| json!([{"_id": 2, "seller": seller, "girth": null}, {"_id": 3, "seller": seller, "girth": 8}]);
    fixture.await_documents("items", documents(Value::Null));
    fixture.send([Record::row("shop", json!({"id": 9, "name": "Quay"}))]);
    fixture.await_documents("items", documents(json!("QUAY")));
    replica.await_route("/-/check-up", 200);
}

#[test]
fn a_loan_without_an_end_is_a_long_one() {
    let loan = |id: i64, due: &str| ("loan", json!({"id": id, "opened": "2030-01-01T00:00:00Z", "due": due}));
    let loans = [loan(1, "2030-01-08T00:00:00Z"), loan(2, "9999-12-31T00:00:00Z"), loan(3, "infinity")];
    assert_eq!(
        preview("where: due - opened > duration('8760h'), computed: {days: (due - opened).getHours() / 24}", &loans),
        [json!({"_id": 2, "days": 2_910_981}), json!({"_id": 3, "days": {"$numberDouble": "Infinity"}})]
    );
}

#[test]
fn a_sum_of_quotients_is_rounded() {
    let embed = "embed: [{as: paid, many: payment, match: {loan_id: id}, hidden: true, computed: {part: amount / 7}, \
        aggregates: {daily: sum(part)}}]";
    let payment = |id: i64, amount: &str| ("payment", json!({"id": id, "loan_id": 1, "amount": amount}));
    assert_eq!(
        preview(embed, &[("loan", json!({"id": 1})), payment(1, "100"), payment(2, "1")]),
        [json!({"_id": 1, "daily": {"$numberDecimal": "14.42857142857142857142857142857143"}})]
    );
}
