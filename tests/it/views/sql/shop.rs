//! The source's tables, their projections, and random changes to them.

use fastrand::Rng;
use itertools::Itertools;

use super::field::Kind::{self, *};
use super::field::{FUNCTIONS, Field, Table};

pub const PROJECTIONS: &str = "
projections:
  - {name: store, topic: public.store, key: [id], onTruncate: apply}
  - {name: customer, topic: public.customer, key: [id], onTruncate: apply,
     computed: {login: email.lower()}, omit: [email]}
  - {name: product, topic: public.product, key: [id], onTruncate: apply}
  - {name: stock, topic: public.stock, key: [store_id, product_id], onTruncate: apply}
  - {name: sale, topic: public.sale, key: [id], onTruncate: apply, computed: {login: payer.lower()}}";

struct Source {
    name: &'static str,
    /// Each key column, and how many values it takes.
    key: &'static [(&'static str, u32)],
    columns: &'static [(&'static str, Kind)],
}

const SOURCES: [Source; 5] = [
    Source { name: "store", key: &[("id", 8)], columns: &[("city", Text), ("tier", Enum), ("featured", Ids)] },
    Source {
        name: "customer",
        key: &[("id", 12)],
        columns: &[("store_id", Id), ("email", Login), ("tier", Enum), ("joined", Time), ("credit", Decimal)],
    },
    Source {
        name: "product",
        key: &[("id", 12)],
        columns: &[("title", Text), ("price", Decimal), ("weight", Integer), ("sellers", Ids)],
    },
    Source {
        name: "stock",
        key: &[("store_id", 5), ("product_id", 6)],
        columns: &[("copies", Integer), ("counted", Time)],
    },
    Source {
        name: "sale",
        key: &[("id", 50)],
        columns: &[
            ("customer_id", Id),
            ("product_id", Id),
            ("payer", Login),
            ("note", Text),
            ("tier", Enum),
            ("paid", Time),
            ("amount", Decimal),
            ("quantity", Integer),
            ("extras", Ids),
        ],
    },
];

pub fn names() -> [&'static str; 5] {
    SOURCES.map(|source| source.name)
}

/// The projections, as views read them.
pub fn tables() -> Vec<Table> {
    let table = |source: Source| {
        let key = source.key.iter().map(|(name, _)| Field::column(name, Id)).collect_vec();
        let mut columns = key.clone();
        for &(name, kind) in source.columns {
            if kind == Login {
                columns.push(Field::new("login", format!("fold(@.{name})"), Login, "a projection's computed column"));
            }
            if name != "email" {
                columns.push(Field::column(name, if kind == Login { Text } else { kind }));
            }
        }
        Table { name: source.name.to_owned(), columns, key, depth: 0 }
    };
    SOURCES.map(table).into()
}

/// The tables, with their first rows.
pub fn schema(random: &mut Rng) -> String {
    let sql_type = |kind| match kind {
        Id | Integer => "int",
        Ids => "int[]",
        Decimal => "numeric(20,2)",
        Time => "timestamptz",
        Enum => "tier",
        _ => "text",
    };
    let tables = SOURCES.map(|source| {
        let (name, key) = (source.name, source.key.iter().map(|(name, _)| name));
        let columns = source.columns.iter().map(|(name, kind)| format!("{name} {}", sql_type(*kind)));
        let columns = key.clone().map(|name| format!("{name} int")).chain(columns).join(", ");
        let create = format!("CREATE TABLE {name} ({columns}, PRIMARY KEY ({}));", key.format(", "));
        format!("{create} ALTER TABLE {name} REPLICA IDENTITY FULL;\n{}", source.fill(random))
    });
    // The labels are not in alphabetical order.
    format!("CREATE TYPE tier AS ENUM ('low', 'mid', 'high', 'best');{FUNCTIONS}{}", tables.concat())
}

/// Few values, so that groups have several rows and sorts have ties. Some times differ only in their microseconds.
fn value(random: &mut Rng, kind: Kind) -> String {
    let mut one_of = |values: &[&str]| format!("'{}'", random.choice(values).unwrap());
    let value = match kind {
        Text => one_of(&["", "Oslo", "oslo", "Zürich", "ärm"]),
        Login => one_of(&["ann@x", "Ann@X", "éva@x", "ÉVA@x", "bo@x", "BO@X", "Cy@x"]),
        Enum => one_of(&["low", "mid", "high", "best"]),
        Decimal => one_of(&["0", "0.10", "2.50", "-3.33", "7", "19.99", "19.99", "90071992547409.93"]),
        Integer => one_of(&["-2", "0", "1", "3", "3", "10", "2147483647"]),
        Time => format!("'2030-01-0{} 10:00:00.00{}00{}Z'", random.u8(1..3), random.u8(1..3), random.u8(..3)),
        Ids => format!("'{{{}}}'", (0..random.u8(..5)).map(|_| value(random, Id)).join(",")),
        _ => random.u8(..11).saturating_sub(2).to_string(),
    };
    if random.u8(..8) == 0 { "NULL".to_owned() } else { value }
}

impl Source {
    fn rows(&self) -> u32 {
        self.key.iter().map(|(_, values)| values).product()
    }

    fn any_key(&self, random: &mut Rng) -> String {
        self.key.iter().map(|(_, values)| random.u32(..values)).join(", ")
    }

    fn insert(&self, random: &mut Rng) -> String {
        let values = self.columns.iter().map(|(_, kind)| value(random, *kind)).join(", ");
        format!("INSERT INTO {} VALUES ({}, {values}) ON CONFLICT DO NOTHING;\n", self.name, self.any_key(random))
    }

    fn fill(&self, random: &mut Rng) -> String {
        (0..self.rows() * 3 / 2).map(|_| self.insert(random)).collect()
    }

    fn change(&self, random: &mut Rng) -> String {
        let (name, key) = (self.name, self.key.iter().map(|(name, _)| name).join(", "));
        let (row, other) = (format!("({key}) = ({})", self.any_key(random)), self.any_key(random));
        let [(column, new), (filter, old)] = [(); 2].map(|()| {
            let (column, kind) = random.choice(self.columns).unwrap();
            (column, value(random, *kind))
        });
        match random.u8(..20) {
            0..7 => self.insert(random),
            7..14 => format!("UPDATE {name} SET {column} = {new} WHERE {row};\n"),
            14 => format!("UPDATE {name} SET {column} = {new} WHERE {filter} = {old};\n"),
            15..17 => format!("DELETE FROM {name} WHERE {row};\n"),
            _ => {
                let is_free = format!("NOT EXISTS (SELECT FROM {name} WHERE ({key}) = ({other}))");
                format!("UPDATE {name} SET ({key}) = ROW({other}) WHERE {row} AND {is_free};\n")
            }
        }
    }
}

/// Inserts, deletes, and updates of any column, the key included.
pub fn changes(random: &mut Rng, count: usize) -> String {
    (0..count).map(|_| SOURCES[random.usize(..7).min(4)].change(random)).collect()
}

/// Truncates a table and fills it again.
pub fn truncate(random: &mut Rng) -> String {
    let source = &SOURCES[random.usize(..SOURCES.len())];
    format!("TRUNCATE {};\n{}", source.name, source.fill(random))
}
