//! Infers foreign keys, which a change stream does not state. A column's name proposes a link, as `customer_id` does to
//! `customer`. The sampled values can only rule a link out.

use bson::RawBson;
use itertools::Itertools;

use super::names::{stem, words};
use super::table::{Column, Table};

/// A link is ruled out if the column has this many distinct values, and none is a key of the fully read table.
const MIN_MISSES_TO_REJECT: usize = 5;
const MAX_CANDIDATES: usize = 5;

pub struct Link {
    pub from: usize,
    /// For each column of the key of `to`, the column of `from` that holds it.
    pub columns: Vec<String>,
    pub to: usize,
}

/// The words of the table's own name: `orders` in `db.eu.orders`, even if its projection is named `eu_orders`.
pub fn table_words(table: &Table) -> Vec<String> {
    words(&super::names::projections(&[&table.projection.topic])[0])
}

fn may_hold(column: &Column, target: &Table, key: &str) -> bool {
    let Some(key) = target.column(key) else { return false };
    let kind = |column: &Column| {
        column.values.first().map(|value| match value {
            RawBson::Int32(_) | RawBson::Int64(_) | RawBson::Double(_) | RawBson::Decimal128(_) => None,
            other => Some(other.element_type()),
        })
    };
    let (own, keys) = (column.distinct(), key.distinct());
    let misses = !target.is_partial && own.len() >= MIN_MISSES_TO_REJECT && own.is_disjoint(keys);
    kind(column).is_none_or(|own| Some(own) == kind(key)) && !misses
}

/// A column's name, split into words once.
struct Name {
    words: Vec<String>,
    stem: Option<Vec<String>>,
}

impl Name {
    fn of(column: &str) -> Self {
        Self { words: words(column), stem: stem(column) }
    }

    /// Whether the name refers to another row of its own table: `parent_id`, or an employee's `manager_id`.
    fn is_superior(&self, table: &[String]) -> bool {
        let is_among = |words: &[String], names: &[&str]| matches!(words, [only] if names.contains(&only.as_str()));
        let stem = self.stem.as_deref().unwrap_or_default();
        let is_of_people = is_among(table, &["employee", "staff", "user", "person"]);
        stem == ["parent"]
            || is_of_people && (is_among(stem, &["manager", "supervisor"]) || self.words == ["report", "to"])
    }

    /// Scores this column name as a reference to `table` with the key `key`. 100 or more means that it names the table,
    /// and less that it matches only the key. Longer matches score higher.
    fn points_at(&self, table: &[String], key: &Self) -> Option<usize> {
        let is_table =
            |words: &[String]| !table.is_empty() && (words.ends_with(table) || words.concat() == table.concat());
        let is_generic = key.stem.as_ref().is_some_and(Vec::is_empty) || key.words == ["name"];
        let before_key = self.words.strip_suffix(&key.words[..]);
        if self.stem.as_deref().is_some_and(is_table) || before_key.is_some_and(is_table) {
            Some(100 + table.len())
        } else if self.words == table {
            Some(100)
        } else {
            before_key.filter(|_| !is_generic && !key.words.is_empty()).map(|_| key.words.len())
        }
    }
}

/// How many leading parts two topic names share. It breaks ties in favour of a table in the same schema.
fn shared_prefix_len(a: &Table, b: &Table) -> usize {
    let (a, b) = (a.projection.topic.rsplit_once('.'), b.projection.topic.rsplit_once('.'));
    a.zip(b).map_or(0, |((a, _), (b, _))| a.split('.').zip(b.split('.')).take_while(|(a, b)| a == b).count())
}

/// All links between the tables, in the order of the referring table.
pub fn find(tables: &[Table]) -> Vec<Link> {
    let simple = tables.iter().enumerate().filter(|(_, table)| table.projection.key.len() == 1);
    let targets: Vec<_> =
        simple.map(|(to, table)| (to, table_words(table), Name::of(&table.projection.key[0]))).collect();
    let mut links = Vec::new();
    for (from, table) in tables.iter().enumerate() {
        for column in &table.columns {
            let (name, is_key) = (Name::of(&column.name), table.projection.key == [column.name.as_str()]);
            let scored = targets.iter().filter_map(|(to, words, key)| {
                let is_parent = *to == from && name.is_superior(words);
                let score = if is_parent { 100 } else { name.points_at(words, key)? };
                let target = &tables[*to];
                may_hold(column, target, &target.projection.key[0])
                    .then(|| ((score, shared_prefix_len(table, target)), *to))
            });
            let winners = scored.max_set_by_key(|(score, _)| *score);
            // A tie gives no link.
            let [(best, to)] = winners[..] else { continue };
            // A table's own key counts as a reference only if it is named after the other table.
            if !is_key || to != from && best.0 >= 100 {
                links.push(Link { from, columns: vec![column.name.clone()], to });
            }
        }
        for (to, target) in tables.iter().enumerate().filter(|(_, target)| target.projection.key.len() > 1) {
            let (key, own) = (&target.projection.key, &table.projection.key);
            let is_held = |name: &String| table.column(name).is_some_and(|column| may_hold(column, target, name));
            let is_specific = key.iter().all(|name| words(name) != ["id"]);
            // A comment has an article and a user, and so has a vote. That does not make it a vote's comment.
            let is_linked =
                |name: &String| links.iter().any(|it: &Link| it.from == from && it.columns == [name.as_str()]);
            let is_named = || table_words(target).last().is_some_and(|last| table_words(table).contains(last));
            let is_chance = key.iter().all(is_linked) && !is_named();
            if is_specific && !is_chance && !own.iter().all(|name| key.contains(name)) && key.iter().all(is_held) {
                links.push(Link { from, columns: key.clone(), to });
            }
        }
    }
    links
}

/// A comment for each column that looks like a reference but has no link, such as `support_rep_id`.
pub fn unexplained(index: usize, tables: &[Table], links: &[Link]) -> Vec<String> {
    let table = &tables[index];
    let is_open = |column: &&Column| {
        let words = words(&column.name);
        words.len() > 1
            && words.last().is_some_and(|last| ["id", "ref", "fk", "by", "to", "via"].contains(&last.as_str()))
            && table.projection.key != [column.name.as_str()]
            && !(table.projection.key.contains(&column.name) && stem(&column.name) == Some(table_words(table)))
            && !links.iter().any(|link| link.from == index && link.columns.contains(&column.name))
    };
    let remark = |column: &Column| {
        let own = column.distinct();
        let fitting = tables.iter().filter_map(|target| {
            let [key] = &target.projection.key[..] else { return None };
            let keys = target.column(key)?.distinct();
            // 90% is enough: a sample of a live table can refer to rows that are deleted or not yet seen.
            let fits = own.intersection(keys).count() * 10 > own.len() * 9;
            fits.then_some((keys.len(), target.projection.name.as_str()))
        });
        let names: Vec<_> = fitting.sorted().take(MAX_CANDIDATES).map(|(_, name)| name).collect();
        let fit = if names.is_empty() { String::new() } else { format!(" Its values fit {}.", names.join(", ")) };
        format!("{} looks like a reference, but its name does not say to what.{fit}", column.name)
    };
    table.columns.iter().filter(is_open).map(remark).collect()
}
