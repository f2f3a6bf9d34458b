//! Draws views from a seed, each as the pipeline has it and as a query. It uses nothing of the product.
//!
//! Each level of a view is one `SELECT`, and each embed a `LEFT JOIN LATERAL` in it.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde_json::{Value, json};

use super::field::{Field, Kind, Table, aliased, id, object};
use super::shop;
use super::terms::{Dice, Pair};

const VIEWS: usize = 5;
/// Of views over views, and of embeds in embeds.
const MAX_DEPTH: usize = 3;
const MAX_NESTING: usize = 2;

pub struct View {
    pub name: String,
    pub spec: Value,
    /// Creates a table of the view's name, with its fields as columns and the whole document as `document`.
    pub sql: String,
    pub features: BTreeSet<String>,
}

/// Each view may read those before it.
pub fn views(seed: u64) -> Vec<View> {
    let mut draw = Draw { dice: Dice::new(seed), tables: shop::tables(), embeds: Vec::new(), depth: 0 };
    (0..VIEWS).map(|number| draw.view(format!("seed{seed}_{number}"))).collect()
}

struct Draw {
    dice: Dice,
    tables: Vec<Table>,
    /// The embeds and the depth of the view that is being drawn.
    embeds: Vec<Value>,
    depth: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Many,
    Grouped,
    One,
    Flattened,
}

/// The root or an embed.
#[derive(Default)]
struct Level {
    spec: Value,
    /// The SQL from `FROM` to `GROUP BY`.
    rows: String,
    key: Vec<Field>,
    /// The fields of its objects, and those that `omit` takes out of them.
    shown: Vec<Field>,
    omitted: Vec<Field>,
    /// What `sort`, `group` and aggregates can name.
    picks: Vec<Field>,
    /// What expressions can read.
    readable: Vec<Field>,
    /// Conditions on its embeds, for `having`.
    tests: Vec<(&'static str, Pair)>,
}

fn select(fields: &[Field]) -> String {
    fields.iter().map(|field| format!(", {} AS {}", field.sql, field.name)).join("")
}

impl Draw {
    fn table(&mut self, role: &str) -> Table {
        let wants_view = self.dice.chance(45);
        let tables = self.tables.iter().filter(|table| table.depth < MAX_DEPTH && (table.depth > 0) == wants_view);
        let table = self.dice.random.choice(tables.collect_vec()).unwrap_or(&self.tables[4]).clone();
        self.dice.note(format!("{role} at depth {}", table.depth));
        self.depth = self.depth.max(table.depth + 1);
        table
    }

    fn view(&mut self, name: String) -> View {
        self.depth = 0;
        let (table, alias) = (self.table("a root"), self.dice.name("r"));
        let shape = if self.dice.chance(40) { Shape::Grouped } else { Shape::Many };
        let start = Level { spec: json!({"name": name, "from": table.name}), ..Level::default() };
        let Level { mut spec, rows, key, shown, .. } = self.level(start, (&table, &alias), shape, Vec::new(), &[]);
        spec["embed"] = std::mem::take(&mut self.embeds).into();

        // A reader's ties go by `_id`, which holds an enum as text.
        let text = |field: &Field| if field.kind == Kind::Enum { "::text" } else { "" };
        let keys = key.iter().enumerate().map(|(at, it)| format!(", {}{} AS key{at}", it.sql, text(it))).join("");
        let document = format!("jsonb_build_object('_id', {}) || {}", id(&key), object(&shown));
        let sql =
            format!("CREATE TEMP TABLE {name} AS SELECT {document} AS document{keys}{}\n{rows};\n", select(&shown));

        let mut columns = shown.iter().map(|field| Field::column(&field.name, field.kind)).collect_vec();
        if let [Field { kind: kind @ (Kind::Id | Kind::Login), .. }] = key[..] {
            columns.push(Field::new("_id", "@.key0", kind, "a view's _id"));
        }
        let key = key.into_iter().enumerate().map(|(at, field)| Field { sql: format!("@.key{at}"), ..field }).collect();
        self.tables.push(Table { name: name.clone(), columns, key, depth: self.depth });
        View { name, spec, sql, features: std::mem::take(&mut self.dice.features) }
    }

    /// Draws a level in the order in which it is evaluated, up to `group`.
    fn level(
        &mut self,
        mut level: Level,
        (table, alias): (&Table, &str),
        shape: Shape,
        mut conditions: Vec<String>,
        parent: &[Field],
    ) -> Level {
        let (columns, path) = (aliased(&table.columns, alias), level.spec["as"].as_str().map(str::to_owned));
        let whose = if path.is_some() { "an embed" } else { "a view" };
        (level.rows, level.key) = (format!("FROM {} {alias}", table.name), aliased(&table.key, alias));
        (level.picks, level.readable) = (columns.clone(), columns.clone());
        self.show_columns(&mut level, &columns, shape);

        if let Some((cel, sql)) = self.dice.filter(&columns, parent).filter(|_| self.dice.chance(25)) {
            level.spec["where"] = cel.into();
            conditions.push(sql);
        }
        let nesting = path.as_ref().map_or(0, |path| path.split('.').count());
        let embeds = if nesting < MAX_NESTING { self.dice.random.usize(..4 - nesting) } else { 0 };
        (0..embeds).for_each(|_| self.embed(&mut level, path.as_deref(), &columns));

        let computed = (0..self.dice.random.u8(..3)).filter_map(|_| self.dice.computed(&level.readable)).collect_vec();
        for (field, cel) in computed {
            level.spec["computed"][&field.name] = cel.into();
            level.tests.push(("a computed field", self.dice.test(&field)));
            level.picks.push(field.clone());
            level.shown.push(field);
        }
        if let Some((on, (cel, sql))) = self.dice.random.choice(&level.tests).filter(|_| self.dice.chance(40)) {
            self.dice.note(format!("having of {whose} on {on}"));
            level.spec["having"] = cel.as_str().into();
            conditions.push(sql.clone());
        }
        if !conditions.is_empty() {
            level.rows += &format!("\nWHERE {}", conditions.join(" AND "));
        }
        if shape == Shape::Grouped {
            self.group(&mut level, whose);
        }
        if level.shown.len() > 1 && self.dice.chance(25) {
            let omitted = level.shown.remove(self.dice.random.usize(..level.shown.len()));
            self.dice.note(format!("omit on {whose}"));
            level.spec["omit"] = json!([omitted.name]);
            level.omitted.push(omitted);
        }
        level
    }

    /// A flattened embed renames its columns, since its parent may have the same.
    fn show_columns(&mut self, level: &mut Level, columns: &[Field], shape: Shape) {
        level.shown = columns.iter().filter(|column| column.name != "_id").cloned().collect();
        if shape == Shape::Flattened || shape != Shape::Grouped && self.dice.chance(60) {
            level.shown.retain(|column| self.dice.chance(if column.kind == Kind::Nested { 20 } else { 70 }));
            level.spec["fields"] = level.shown.iter().map(|column| column.name.as_str()).collect();
        }
        for column in level.shown.iter_mut().filter(|_| shape == Shape::Flattened) {
            let name = self.dice.name("f");
            level.spec["rename"][&column.name] = name.as_str().into();
            column.name = name;
        }
    }

    fn group(&mut self, level: &mut Level, whose: &str) {
        let fits =
            |it: &Field| !matches!(it.kind, Kind::Ids | Kind::Nested) && !it.name.contains('.') && it.name != "_id";
        let count = self.dice.random.choice([0, 1, 1, 1, 1, 2, 2, 2]).unwrap();
        let by =
            (0..count).filter_map(|_| self.dice.pick(&level.picks, fits)).unique_by(|it| it.name.clone()).collect_vec();
        self.dice.note(format!("{whose} grouped by {} keys", by.len()));
        by.iter().for_each(|key| self.dice.note(format!("{whose} grouped by {}", key.origin)));
        let (totals, aggregates) = self.dice.aggregates(&level.picks);
        level.spec["group"] = json!({"by": by.iter().map(|key| &key.name).collect_vec(), "aggregates": aggregates});
        level.rows += &format!("\nGROUP BY ({}) HAVING count(*) > 0", by.iter().map(|key| &key.sql).join(", "));
        level.shown = [by.clone(), totals].concat();
        (level.picks, level.key) = (level.shown.clone(), by);
    }

    /// Adds an embed to `parent`, whose table has these columns.
    fn embed(&mut self, parent: &mut Level, above: Option<&str>, columns: &[Field]) {
        let (table, alias, name) = (self.table("an embed"), self.dice.name("r"), self.dice.name("e"));
        let Some((mut spec, conditions)) = self.dice.join(&aliased(&table.columns, &alias), columns) else { return };
        let shapes =
            [Shape::Many, Shape::Many, Shape::Many, Shape::Grouped, Shape::One, Shape::Flattened, Shape::Flattened];
        let shape = self.dice.random.choice(shapes).unwrap();
        let is_many = matches!(shape, Shape::Many | Shape::Grouped);
        spec["as"] = above.into_iter().chain([name.as_str()]).join(".").into();
        spec[if is_many { "many" } else { "one" }] = table.name.as_str().into();
        let mut own = self.level(Level { spec, ..Level::default() }, (&table, &alias), shape, conditions, columns);

        let is_hidden = shape != Shape::Flattened && self.dice.chance(if shape == Shape::Many { 50 } else { 20 });
        let limit = (is_many && self.dice.chance(if is_hidden { 15 } else { 60 })).then(|| self.dice.random.u8(1..4));
        let (sort, terms): (Vec<_>, Vec<_>) = self.dice.sort(&own.picks, limit.is_some()).into_iter().unzip();
        let order = terms.into_iter().chain(own.key.iter().map(|key| format!("{} NULLS FIRST", key.sql))).join(", ");
        let order = if order.is_empty() { order } else { format!("ORDER BY {order}") };
        (own.spec["sort"], own.spec["hidden"]) = (sort.into(), is_hidden.into());
        limit.into_iter().for_each(|limit| own.spec["limit"] = limit.into());

        let query = match is_many {
            true => self.many(parent, &mut own, &name, &order),
            false => self.one(parent, &mut own, &name, &order, shape),
        };
        parent.rows += &format!("\nLEFT JOIN LATERAL ({}) {name} ON true", query.replace('\n', "\n  "));
        if !is_hidden && shape != Shape::Flattened {
            let whole = Field::new(&name, format!("{name}.shown"), Kind::Nested, "an embed");
            parent.shown.push(Field { absent: if is_many { "'[]'" } else { "NULL" }, ..whole });
        }
        self.embeds.push(own.spec);
    }

    /// The query for a `many`, which gives one row: the array and its aggregates.
    fn many(&mut self, parent: &mut Level, own: &mut Level, name: &str, order: &str) -> String {
        let is_hidden = own.spec["hidden"] == true;
        let value = self.dice.pick(&own.shown, |_| own.omitted.is_empty()).filter(|_| self.dice.chance(15));
        value.iter().for_each(|value| own.spec["value"] = value.name.as_str().into());
        let element = value.map_or(object(&own.shown), |value| value.json());

        let numbered = own.picks.iter().enumerate();
        let picks = numbered.map(|(at, pick)| Field { sql: format!("{name}_{at}"), ..pick.clone() }).collect_vec();
        let mut totals = Vec::new();
        if is_hidden || self.dice.chance(30) {
            (totals, own.spec["aggregates"]) = self.dice.aggregates(&picks);
            let nested = if own.spec["as"] == name { "" } else { " in an embed" };
            self.dice.note(format!("aggregates of a {} embed{nested}", if is_hidden { "hidden" } else { "shown" }));
        }
        for total in &totals {
            let total = Field { sql: format!("{name}.{}", total.name), ..total.clone() };
            parent.tests.push(("an aggregate", self.dice.test(&total)));
            for fields in [&mut parent.shown, &mut parent.picks, &mut parent.readable] {
                fields.push(total.clone());
            }
        }
        parent.tests.push(("an array", (format!("size({name}) > 0"), format!("{name}.shown <> '[]'"))));

        let inputs = own.picks.iter().zip(&picks).filter(|_| !totals.is_empty());
        let inputs = inputs.map(|(pick, column)| format!(", {} AS {}", pick.sql, column.sql)).join("");
        let elements =
            format!("SELECT {element} AS element, row_number() OVER ({order}) AS place{inputs}\n{}", own.rows);
        let array = "coalesce(jsonb_agg(element ORDER BY place), '[]') AS shown";
        format!(
            "SELECT {array}{} FROM (\n{elements}\nORDER BY place LIMIT {}) t",
            select(&totals),
            own.spec.get("limit").unwrap_or(&Value::Null)
        )
    }

    /// The query for a `one`, which gives at most one row: the object and its fields.
    fn one(&mut self, parent: &mut Level, own: &mut Level, name: &str, order: &str, shape: Shape) -> String {
        let fields = [own.shown.clone(), own.omitted.clone()].concat();
        for field in fields.iter().filter(|field| field.kind != Kind::Nested) {
            let path = format!("{name}.{}", field.name);
            let path = Field::new(&path, &path, field.kind, "a path into an embed");
            parent.picks.extend((shape == Shape::One).then(|| path.clone()));
            parent.readable.push(path);
        }
        for field in own.shown.iter().filter(|_| shape == Shape::Flattened) {
            let sql = format!("coalesce({name}.{}, {})", field.name, field.absent);
            let field = Field { sql, origin: "a flattened field", ..field.clone() };
            parent.picks.push(field.clone());
            parent.shown.push(field);
        }
        own.spec["flatten"] = (shape == Shape::Flattened).into();
        let inner_join = ("a missing row", (format!("{name} != null"), format!("{name}.shown IS NOT NULL")));
        parent.tests.extend([inner_join.clone(), inner_join]);
        format!("SELECT {} AS shown{}\n{}\n{order} LIMIT 1", object(&own.shown), select(&fields), own.rows)
    }
}
