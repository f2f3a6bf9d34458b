//! The expected contents of projections and views, computed with naive nested loops over the source's tables. It works
//! from the pipeline as the user wrote it, and shares no logic with the service, so a bug cannot hide in both.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::pipelines::{FILTERS, FORMULA, RISKY};
use super::source::{Row, Table, with};
use crate::pipeline::spec::{Deletes, Embed, Group, Spec, View};

/// Documents by their `_id` as JSON text. The documents themselves have no `_id` field.
pub type Documents = BTreeMap<String, Row>;

/// A row, and what a document shows for it.
type Element = (Row, Row);

pub fn projection(table: &Table) -> Documents {
    let deleted = table.deleted.iter().filter(|_| table.projection.deletes == Deletes::Soft);
    let rows = deleted.map(|row| with(row, json!({"__STATE__": "DELETED"}))).chain(table.rows.iter().cloned());
    rows.map(|row| (table.id(&row).to_string(), row)).collect()
}

pub fn view(spec: &Spec, view: &View, tables: &[Table]) -> Documents {
    let documents = Oracle { spec, tables, view }.documents().into_iter();
    documents.map(|mut document| (document.shift_remove("_id").unwrap().to_string(), document)).collect()
}

/// The indexes of the source tables that a view reads, directly or through other views.
pub fn sources(spec: &Spec, name: &str) -> BTreeSet<usize> {
    match spec.views.iter().find(|view| view.name == name) {
        Some(view) => view.tables().flat_map(|table| sources(spec, table)).collect(),
        None => spec.projections.iter().position(|projection| projection.name == name).into_iter().collect(),
    }
}

#[derive(Clone, Copy)]
struct Oracle<'a> {
    spec: &'a Spec,
    tables: &'a [Table],
    view: &'a View,
}

fn passes(filter: &Option<String>, row: &Row, parent: &Row) -> bool {
    match filter.as_ref().map(|text| FILTERS.iter().position(|known| known == text).unwrap()) {
        None => true,
        Some(0) => row["a"] != 1,
        Some(1) => row["b"].as_i64() > Some(1),
        Some(2) => row["note"].as_i64().unwrap() % 2 == 0 || row["code"].is_null(),
        Some(_) => row["a"] != parent["b"],
    }
}

/// A `having` is `FIELD > NUMBER`, or `EMBED != null`. `matched` has the embeds that found a row.
fn has(having: &Option<String>, shown: &Row, matched: &[&str]) -> bool {
    having.as_ref().is_none_or(|text| match text.split_once(" > ") {
        Some((field, least)) => shown[field].as_i64() > least.parse().ok(),
        None => matched.contains(&text.trim_end_matches(" != null")),
    })
}

fn set(shown: &mut Row, name: &str, value: Value) {
    match name.split_once('.') {
        Some((outer, inner)) => shown.entry(outer).or_insert(json!({}))[inner] = value,
        None => drop(shown.insert(name.to_owned(), value)),
    }
}

fn show(
    row: &Row,
    fields: &Option<Vec<String>>,
    rename: &BTreeMap<String, String>,
    computed: &BTreeMap<String, String>,
) -> Row {
    let mut shown = Row::new();
    let is_shown = |column: &String| fields.as_ref().map_or(column != "_id", |fields| fields.contains(column));
    for (column, value) in row.iter().filter(|(column, _)| is_shown(column)) {
        set(&mut shown, rename.get(column).unwrap_or(column), value.clone());
    }
    let formula = row["a"].as_i64().unwrap_or(0) * 10 + row["id"].as_i64().unwrap();
    let value = |text: &str| match text {
        FORMULA => formula.into(),
        RISKY => 1.into(),
        _ => json!([row["a"], row["b"]]),
    };
    shown.extend(computed.iter().map(|(name, text)| (name.clone(), value(text))));
    shown
}

fn field<'a>((row, shown): &'a Element, name: &str) -> &'a Value {
    shown.get(name).unwrap_or_else(|| &row[name])
}

fn aggregate(text: &str, elements: &[Element]) -> Value {
    let Some((function, name)) = text.trim_end_matches(')').split_once('(') else { return elements.len().into() };
    let values = elements.iter().map(|element| field(element, name)).filter(|value| !value.is_null());
    let by_value = |value: &&Value| (value.as_i64(), value.as_str().map(str::to_owned));
    match function {
        "sum" => values.filter_map(Value::as_i64).reduce(|a, b| a + b).into(),
        "min" => values.min_by_key(by_value).cloned().into(),
        "max" => values.max_by_key(by_value).cloned().into(),
        "countDistinct" => BTreeSet::from_iter(values.map(Value::to_string)).len().into(),
        _ => unimplemented!("the oracle has no {function}"),
    }
}

/// Each group's row is only its `_id`.
fn groups(group: &Group, elements: Vec<Element>) -> Vec<Element> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for element in elements {
        groups
            .entry(Vec::from_iter(group.by.iter().map(|name| field(&element, name).as_i64())))
            .or_default()
            .push(element);
    }
    let element = |(keys, members): (Vec<Option<i64>>, Vec<Element>)| {
        let mut shown: Row = group.by.iter().cloned().zip(keys.iter().map(|key| json!(key))).collect();
        let id = if let [only] = keys[..] { json!(only) } else { shown.clone().into() };
        shown.extend(group.aggregates.iter().map(|(name, text)| (name.clone(), aggregate(text, &members))));
        (Row::from_iter([("_id".to_owned(), id)]), shown)
    };
    groups.into_iter().map(element).collect()
}

/// Sorted values are integers or null, which comes first. An `_id` may be an object of those.
fn numbers(value: &Value) -> Vec<Option<i64>> {
    value.as_object().map_or_else(|| vec![value.as_i64()], |parts| parts.values().map(Value::as_i64).collect())
}

fn order(embed: &Embed, a: &Element, b: &Element) -> Ordering {
    let by = |term: &String| match term.strip_prefix('-') {
        Some(name) => field(b, name).as_i64().cmp(&field(a, name).as_i64()),
        None => field(a, term).as_i64().cmp(&field(b, term).as_i64()),
    };
    embed
        .sort
        .iter()
        .map(by)
        .fold(Ordering::Equal, Ordering::then)
        .then(numbers(&a.0["_id"]).cmp(&numbers(&b.0["_id"])))
}

fn joins(embed: &Embed, row: &Row, parent: &Row) -> bool {
    let items = |value: &Value| value.as_array().cloned().unwrap_or_else(|| vec![value.clone()]);
    let overlap = |own: &Value, its: &Value| items(own).iter().any(|item| !item.is_null() && items(its).contains(item));
    embed.matches.iter().chain(&embed.match_any).all(|(own, its)| overlap(&row[own], &parent[its]))
}

impl<'a> Oracle<'a> {
    /// A table's rows, each with its `_id`.
    fn rows(self, name: &str, include_deleted: bool) -> Vec<Row> {
        let Some(table) = self.tables.iter().find(|table| table.projection.name == name) else {
            return Self { view: self.spec.views.iter().find(|view| view.name == name).unwrap(), ..self }.documents();
        };
        let live = table.rows.iter().map(|row| (row, "PUBLIC"));
        let all = live.chain(table.deleted.iter().filter(|_| include_deleted).map(|row| (row, "DELETED")));
        let extra = |row, state| match include_deleted {
            true => json!({"_id": table.id(row), "__STATE__": state}),
            false => json!({"_id": table.id(row)}),
        };
        all.map(|(row, state)| with(row, extra(row, state))).collect()
    }

    fn documents(self) -> Vec<Row> {
        let (view, mut elements) = (self.view, Vec::new());
        for row in self.rows(&view.from, false).into_iter().filter(|row| passes(&view.filter, row, row)) {
            let mut shown = show(&row, &view.fields, &view.rename, &view.computed);
            shown.extend(view.constants.iter().map(|(name, constant)| (name.clone(), constant.0.clone())));
            let matched = self.nest("", Some(&row), &mut shown);
            elements.extend(has(&view.having, &shown, &matched).then_some((row, shown)));
        }
        let elements = if let Some(group) = &view.group { groups(group, elements) } else { elements };
        let document = |(row, mut shown): Element| {
            shown.retain(|name, _| !view.omit.contains(name));
            with(&shown, json!({"_id": row["_id"]}))
        };
        elements.into_iter().map(document).collect()
    }

    fn elements(self, embed: &Embed, parent: &Row) -> Vec<Element> {
        let (mut rows, mut elements) = (self.rows(embed.table(), embed.include_deleted), Vec::new());
        rows.retain(|row| joins(embed, row, parent) && passes(&embed.filter, row, parent));
        for row in rows {
            let mut shown = show(&row, &embed.fields, &embed.rename, &embed.computed);
            let matched = self.nest(&embed.path, Some(&row), &mut shown);
            elements.extend(has(&embed.having, &shown, &matched).then_some((row, shown)));
        }
        let mut elements = if let Some(group) = &embed.group { groups(group, elements) } else { elements };
        elements.sort_by(|a, b| order(embed, a, b));
        elements.truncate(if embed.one.is_some() { 1 } else { embed.limit.map_or(usize::MAX, |limit| limit as usize) });
        elements
    }

    /// Adds to `shown` the embeds that lie directly under `path`, and returns the names of those that have a row. A
    /// flattened embed that matches nothing has no row.
    fn nest(self, path: &str, parent: Option<&Row>, shown: &mut Row) -> Vec<&'a str> {
        let mut matched = Vec::new();
        for embed in &self.view.embed {
            let (above, name) = embed.path.rsplit_once('.').unwrap_or(("", &embed.path));
            if above != path {
                continue;
            }
            let elements = parent.map_or(Vec::new(), |parent| self.elements(embed, parent));
            matched.extend(elements.first().map(|_| name));
            shown.extend(embed.aggregates.iter().map(|(name, text)| (name.clone(), aggregate(text, &elements))));
            if embed.flatten {
                let row = elements.first().map(|(row, _)| row);
                for (column, name) in &embed.rename {
                    set(shown, name, row.map_or(Value::Null, |row| row[column].clone()));
                }
                self.nest(&embed.path, row, shown);
            } else if !embed.hidden {
                let mut values = elements.into_iter().map(|(row, mut element)| {
                    element.retain(|name, _| !embed.omit.contains(name));
                    embed.value.as_ref().map_or(element.into(), |column| row[column].clone())
                });
                let value = if embed.many.is_some() { values.collect() } else { values.next().unwrap_or_default() };
                set(shown, embed.into.as_deref().unwrap_or(name), value);
            }
        }
        matched
    }
}
