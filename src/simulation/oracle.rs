//! What projections and views should hold: nested loops over the source's tables, from the pipeline as its user wrote
//! it. It shares no code with the service.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use serde_json::Value;

use super::source::{Row, Table};
use crate::pipeline::spec::{Embed, View};

/// By the text of their `_id`, which they do not hold.
pub type Documents = BTreeMap<String, Row>;

pub fn projection(table: &Table) -> Documents {
    table.rows.iter().map(|row| (table.id(row).to_string(), row.clone())).collect()
}

pub fn view(view: &View, tables: &[Table]) -> Documents {
    let root = named(tables, &view.from);
    let document = |row| nest(view, tables, "", row, show(row, &view.fields, &view.rename));
    root.rows.iter().map(|row| (root.id(row).to_string(), document(row))).collect()
}

fn named<'a>(tables: &'a [Table], name: &str) -> &'a Table {
    tables.iter().find(|table| table.projection.name == name).unwrap()
}

fn show(row: &Row, fields: &Option<Vec<String>>, rename: &BTreeMap<String, String>) -> Row {
    let kept = row.iter().filter(|(column, _)| fields.as_ref().is_none_or(|fields| fields.contains(column)));
    kept.map(|(column, value)| (rename.get(column).unwrap_or(column).clone(), value.clone())).collect()
}

/// Adds to `shown` the embeds that lie directly under `path`.
fn nest(view: &View, tables: &[Table], path: &str, parent: &Row, mut shown: Row) -> Row {
    for embed in &view.embed {
        let (above, name) = embed.path.rsplit_once('.').unwrap_or(("", &embed.path));
        if above != path {
            continue;
        }
        let table = named(tables, embed.many.as_ref().or(embed.one.as_ref()).unwrap());
        let matches =
            |row: &&Row| embed.matches.iter().all(|(own, its)| !row[own].is_null() && row[own] == parent[its]);
        let mut rows: Vec<_> = table.rows.iter().filter(matches).collect();
        rows.sort_by(|a, b| order(embed, table, a, b));
        let element = |row| Value::from(nest(view, tables, &embed.path, row, show(row, &embed.fields, &embed.rename)));
        let mut elements = rows.into_iter().map(element);
        let value = if embed.many.is_some() { elements.collect() } else { elements.next().unwrap_or_default() };
        shown.insert(name.to_owned(), value);
    }
    shown
}

/// Sorted columns hold integers or null, which comes first.
fn order(embed: &Embed, table: &Table, a: &Row, b: &Row) -> Ordering {
    let by = |term: &String| match term.strip_prefix('-') {
        Some(column) => b[column].as_i64().cmp(&a[column].as_i64()),
        None => a[term].as_i64().cmp(&b[term].as_i64()),
    };
    embed.sort.iter().chain(&table.projection.key).map(by).fold(Ordering::Equal, Ordering::then)
}
