//! A seeded shop: a simulated database that emits Debezium changes, and the expected views, computed by a naive join.
//!
//! The join shares no code with the service. Foreign keys are not enforced, so orphans and late parents are common.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{Fixture, Record, difference};

type Key = Vec<i64>;

pub struct Shop {
    random: fastrand::Rng,
    /// Ids of customers and products run up to this; there are about three orders to a customer.
    size: i64,
    /// Counts writes. Each row carries the count at its last write, so a row that moves backwards shows.
    revision: i64,
    tables: BTreeMap<&'static str, BTreeMap<Key, Value>>,
    deleted: BTreeSet<(&'static str, Key)>,
    log: Vec<Record>,
}

impl Shop {
    /// Parents first. A payment is written once and never again, so no later change can hide a skipped one.
    pub const TABLES: [&str; 5] = ["product", "customer", "payment", "orders", "line"];
    pub const VIEWS: [&str; 2] = ["customer_view", "product_view"];
    pub const PIPELINE: &str = "
projections:
  - {name: product, topic: product, key: [id]}
  - {name: customer, topic: customer, key: [id]}
  - {name: payment, topic: payment, key: [id]}
  - {name: orders, topic: orders, key: [id]}
  - {name: line, topic: line, key: [order_id, number]}
views:
  - name: customer_view
    from: customer
    fields: [id, name, revision]
    rename: {name: fullName}
    embed:
      - {as: referrer, one: customer, match: {id: referrer_id}, fields: [id, name]}
      - {as: payments, many: payment, match: {customer_id: id}, fields: [id]}
      - {as: orders, many: orders, match: {customer_id: id}, fields: [id, revision], sort: [-revision]}
      - {as: orders.lines, many: line, match: {order_id: id}, fields: [number, quantity], sort: [quantity]}
      - {as: orders.lines.product, one: product, match: {id: product_id}, fields: [id, name]}
  - name: product_view
    from: product
    embed:
      - {as: latest_sale, one: line, match: {product_id: id}, fields: [order_id, number], sort: [-revision]}
      - {as: latest_sale.order, one: orders, match: {id: order_id}, fields: [customer_id]}
";

    pub fn new(seed: u64, size: i64) -> Self {
        let tables = Self::TABLES.map(|table| (table, BTreeMap::new())).into();
        Self {
            random: fastrand::Rng::with_seed(seed),
            size,
            revision: 0,
            tables,
            deleted: BTreeSet::new(),
            log: Vec::new(),
        }
    }

    /// Writes the pipeline file and creates its topics, of three partitions each.
    pub fn install(fixture: &Fixture) {
        fixture.set_pipeline(Self::PIPELINE);
        fixture.create_topics(&Self::TABLES, 3);
    }

    /// What mends a table after some of its records were lost: a snapshot, and a delete for each row that is gone.
    pub fn reload(&self, table: &str) -> Vec<Record> {
        let rows = &self.tables[table];
        let gone = self.deleted.iter().filter(|(from, key)| *from == table && !rows.contains_key(key));
        let snapshot = rows.iter().map(|(key, row)| Record::change(table, "r", &key_columns(table, key), row));
        let marker = |place| {
            if place + 1 == rows.len() {
                "last"
            } else if place == 0 {
                "first"
            } else {
                "true"
            }
        };
        let snapshot = snapshot.enumerate().map(|(place, row)| row.source(json!({"snapshot": marker(place)})));
        snapshot.chain(gone.map(|(_, key)| Record::tombstone(table, &key_columns(table, key)))).collect()
    }

    /// Changes the tables at random, and gives the records of that: at least `count`, and at most two more.
    pub fn changes(&mut self, count: usize) -> Vec<Record> {
        while self.log.len() < count {
            self.change();
        }
        std::mem::take(&mut self.log)
    }

    fn change(&mut self) {
        let table =
            ["product", "customer", "payment", "orders", "orders", "line", "line", "line"][self.random.usize(..8)];
        let key = self.key(table);
        let Some(mut row) = self.tables[table].get(&key).cloned() else {
            let row = self.invent(table);
            return self.put(table, key, row);
        };
        match self.random.u8(..10) {
            0 | 1 => self.delete(table, &key),
            // A key update is a delete, a tombstone and a create, the last perhaps on another partition.
            2 => {
                let new_key = self.key(table);
                self.delete(table, &key);
                self.put(table, new_key, row);
            }
            // One column changes. When it is a foreign key, the row moves to another parent or to none.
            _ => {
                let invented = self.invent(table);
                let (column, value) = self.random.choice(invented.as_object().unwrap()).unwrap();
                row[column] = value.clone();
                self.put(table, key, row);
            }
        }
    }

    fn key(&mut self, table: &str) -> Key {
        match table {
            "payment" => vec![self.revision + 1],
            "orders" => vec![self.random.i64(1..=self.size * 3)],
            "line" => vec![self.random.i64(1..=self.size * 3), self.random.i64(1..=3)],
            _ => vec![self.random.i64(1..=self.size)],
        }
    }

    fn invent(&mut self, table: &str) -> Value {
        let name = format!("{} {}", self.random.choice(["Oak", "Żubr", "雲", "\"Elm\""]).unwrap(), self.random.u16(..));
        let parent = (self.random.u8(..12) > 0).then(|| self.random.i64(1..=self.size));
        match table {
            "product" => json!({"name": name, "stock": self.random.i64(0..50)}),
            "customer" => json!({"name": name, "referrer_id": parent, "note": self.random.u32(..)}),
            "line" => json!({"product_id": parent, "quantity": self.random.i64(1..5)}),
            _ => json!({"customer_id": parent, "note": name}),
        }
    }

    fn put(&mut self, table: &'static str, key: Key, mut row: Value) {
        self.revision += 1;
        row["revision"] = self.revision.into();
        let columns = key_columns(table, &key);
        row.as_object_mut().unwrap().extend(columns.as_object().unwrap().clone());
        let existed = self.tables.get_mut(table).unwrap().insert(key, row.clone()).is_some();
        self.log.push(Record::change(table, if existed { "u" } else { "c" }, &columns, &row));
    }

    fn delete(&mut self, table: &'static str, key: &Key) {
        self.tables.get_mut(table).unwrap().remove(key);
        self.deleted.insert((table, key.clone()));
        let columns = key_columns(table, key);
        self.log.extend([Record::change(table, "d", &columns, &Value::Null), Record::tombstone(table, &columns)]);
    }

    /// What a view must hold, in the order of `_id`.
    pub fn view(&self, name: &str) -> Vec<Value> {
        let by_id = |table: &str, id: &Value| self.tables[table].get(&vec![id.as_i64()?]);
        let (payments, orders) = (self.grouped("payment", "customer_id"), self.grouped("orders", "customer_id"));
        let (lines, sales) = (self.grouped("line", "order_id"), self.grouped("line", "product_id"));
        let line = |line: &Value| {
            let product =
                by_id("product", &line["product_id"]).map(|row| json!({"id": row["id"], "name": row["name"]}));
            json!({"number": line["number"], "quantity": line["quantity"], "product": product})
        };
        let order = |order: &Value| {
            let lines: Vec<_> = children(&lines, order, |row| int(row, "quantity")).map(line).collect();
            json!({"id": order["id"], "revision": order["revision"], "lines": lines})
        };
        let customer = |row: &Value| {
            json!({
                "_id": row["id"], "id": row["id"], "fullName": row["name"], "revision": row["revision"],
                "referrer": by_id("customer", &row["referrer_id"]).map(|row| json!({"id": row["id"], "name": row["name"]})),
                "payments": children(&payments, row, |_| 0).map(|row| json!({"id": row["id"]})).collect::<Vec<_>>(),
                "orders": children(&orders, row, |row| -int(row, "revision")).map(order).collect::<Vec<_>>(),
            })
        };
        let product = |row: &Value| {
            let sale = children(&sales, row, |row| -int(row, "revision")).next().map(|line| {
                let order = by_id("orders", &line["order_id"]).map(|row| json!({"customer_id": row["customer_id"]}));
                json!({"order_id": line["order_id"], "number": line["number"], "order": order})
            });
            json!({
                "_id": row["id"], "id": row["id"], "name": row["name"], "stock": row["stock"],
                "revision": row["revision"], "latest_sale": sale,
            })
        };
        match name {
            "customer_view" => self.tables["customer"].values().map(customer).collect(),
            "product_view" => self.tables["product"].values().map(product).collect(),
            _ => panic!("the shop has no view named {name}"),
        }
    }

    /// The rows of a table by the value of a column, each group in the order of its keys.
    fn grouped(&self, table: &str, column: &str) -> BTreeMap<i64, Vec<&Value>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for row in self.tables[table].values() {
            if let Some(parent) = row[column].as_i64() {
                groups.entry(parent).or_default().push(row);
            }
        }
        groups
    }

    /// What a projection must hold besides its delete markers, in the order of `_id`.
    pub fn projection(&self, table: &str) -> Vec<Value> {
        let document = |(key, row): (&Key, &Value)| {
            let mut document = row.clone();
            document["_id"] = if key.len() == 1 { key[0].into() } else { key_columns(table, key) };
            document["__STATE__"] = "PUBLIC".into();
            document
        };
        self.tables[table].iter().map(document).collect()
    }

    /// Waits until the service calls its views fresh. By then every view and projection must be exactly right.
    #[track_caller]
    pub fn assert_converges(&self, fixture: &Fixture) {
        fixture.await_fresh(&Self::VIEWS);
        for table in Self::TABLES {
            let mut rows = fixture.mongo.documents(table);
            rows.retain(|row| row["__STATE__"] != "DELETED");
            assert_eq!(difference(&self.projection(table).into(), &rows.into()), None, "projection {table}");
        }
        for view in Self::VIEWS {
            assert_eq!(difference(&self.view(view).into(), &fixture.mongo.documents(view).into()), None, "{view}");
        }
    }

    /// Waits until the views are right, without asking the service whether they are.
    #[track_caller]
    pub fn await_views(&self, fixture: &Fixture) {
        for view in Self::VIEWS {
            fixture.await_documents(view, self.view(view));
        }
    }
}

fn key_columns(table: &str, key: &Key) -> Value {
    match table {
        "line" => json!({"order_id": key[0], "number": key[1]}),
        _ => json!({"id": key[0]}),
    }
}

fn int(row: &Value, column: &str) -> i64 {
    row[column].as_i64().unwrap()
}

/// The sort is stable, so the key breaks ties.
fn children<'a>(
    groups: &BTreeMap<i64, Vec<&'a Value>>,
    parent: &Value,
    order: fn(&Value) -> i64,
) -> std::vec::IntoIter<&'a Value> {
    let mut rows = groups.get(&int(parent, "id")).cloned().unwrap_or_default();
    rows.sort_by_key(|row| order(row));
    rows.into_iter()
}
