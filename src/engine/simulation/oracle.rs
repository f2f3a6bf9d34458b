//! The expected contents of projections and views, computed with naive nested loops over the source's tables. It works
//! from the pipeline as the user wrote it, and shares no logic with the service, so a bug cannot hide in both.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::pipelines::FILTERS;
use super::source::{Row, Table, with};
use crate::pipeline::spec::{Deletes, Embed, View};

/// Documents by their `_id` as JSON text. The documents themselves have no `_id` field.
pub type Documents = BTreeMap<String, Row>;

pub fn projection(table: &Table) -> Documents {
    let deleted = table.deleted.iter().filter(|_| table.projection.deletes == Deletes::Soft);
    let rows = deleted.map(|row| with(row, json!({"__STATE__": "DELETED"}))).chain(table.rows.iter().cloned());
    rows.map(|row| (table.id(&row).to_string(), row)).collect()
}

pub fn view(view: &View, tables: &[Table]) -> Documents {
    let root = named(tables, &view.from);
    let document = |row| {
        let mut shown = show(row, &view.fields, &view.rename, &view.computed);
        shown.extend(view.constants.iter().map(|(name, constant)| (name.clone(), constant.0.clone())));
        nest(view, tables, "", Some(row), &mut shown);
        shown
    };
    let rows = root.rows.iter().filter(|row| passes(&view.filter, row, row));
    rows.map(|row| (root.id(row).to_string(), document(row))).collect()
}

fn named<'a>(tables: &'a [Table], name: &str) -> &'a Table {
    tables.iter().find(|table| table.projection.name == name).unwrap()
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
    for (column, value) in row.iter().filter(|(column, _)| fields.as_ref().is_none_or(|fields| fields.contains(column)))
    {
        set(&mut shown, rename.get(column).unwrap_or(column), value.clone());
    }
    let formula = row["a"].as_i64().unwrap_or(0) * 10 + row["id"].as_i64().unwrap();
    shown.extend(computed.keys().map(|name| (name.clone(), formula.into())));
    shown
}

fn matches(embed: &Embed, table: &Table, parent: &Row) -> Vec<Row> {
    let state =
        |rows: &[Row], state: &str| rows.iter().map(|row| with(row, json!({"__STATE__": state}))).collect::<Vec<_>>();
    let mut rows = match embed.include_deleted {
        true => [state(&table.rows, "PUBLIC"), state(&table.deleted, "DELETED")].concat(),
        false => table.rows.clone(),
    };
    rows.retain(|row| embed.matches.iter().all(|(own, its)| !row[own].is_null() && row[own] == parent[its]));
    rows.retain(|row| passes(&embed.filter, row, parent));
    rows.sort_by(|a, b| order(embed, table, a, b));
    rows.truncate(if embed.one.is_some() { 1 } else { embed.limit.map_or(usize::MAX, |limit| limit as usize) });
    rows
}

fn aggregate(text: &str, rows: &[Row]) -> Value {
    let Some((function, column)) = text.trim_end_matches(')').split_once('(') else { return rows.len().into() };
    let values = rows.iter().filter_map(|row| row[column].as_i64());
    match function {
        "sum" => values.reduce(|a, b| a + b).into(),
        "min" => values.min().into(),
        "max" => values.max().into(),
        _ => unimplemented!("the oracle has no {function}"),
    }
}

/// Adds to `shown` the embeds that lie directly under `path`. A flattened embed that matches nothing has no row.
fn nest(view: &View, tables: &[Table], path: &str, parent: Option<&Row>, shown: &mut Row) {
    for embed in &view.embed {
        let (above, name) = embed.path.rsplit_once('.').unwrap_or(("", &embed.path));
        if above != path {
            continue;
        }
        let table = named(tables, embed.many.as_ref().or(embed.one.as_ref()).unwrap());
        let rows = parent.map_or(Vec::new(), |parent| matches(embed, table, parent));
        shown.extend(embed.aggregates.iter().map(|(name, text)| (name.clone(), aggregate(text, &rows))));
        if embed.flatten {
            for (column, name) in &embed.rename {
                set(shown, name, rows.first().map_or(Value::Null, |row| row[column].clone()));
            }
            nest(view, tables, &embed.path, rows.first(), shown);
        } else if !embed.hidden {
            let mut elements = rows.iter().map(|row| {
                let mut element = show(row, &embed.fields, &embed.rename, &embed.computed);
                nest(view, tables, &embed.path, Some(row), &mut element);
                embed.value.as_ref().map_or(element.into(), |column| row[column].clone())
            });
            let value = if embed.many.is_some() { elements.collect() } else { elements.next().unwrap_or_default() };
            set(shown, embed.into.as_deref().unwrap_or(name), value);
        }
    }
}

/// Sorted columns hold integers or null, which comes first.
fn order(embed: &Embed, table: &Table, a: &Row, b: &Row) -> Ordering {
    let by = |term: &String| match term.strip_prefix('-') {
        Some(column) => b[column].as_i64().cmp(&a[column].as_i64()),
        None => a[term].as_i64().cmp(&b[term].as_i64()),
    };
    embed.sort.iter().chain(&table.projection.key).map(by).fold(Ordering::Equal, Ordering::then)
}
