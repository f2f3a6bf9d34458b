//! Guesses what part each table plays: a lookup, a link between two others, a part of another's rows, or events that
//! pile up. The guesses come from names, columns and the sample, and decide only how `views` nests the tables.

use bson::RawBson;
use itertools::Itertools;

use super::links::{Link, table_words};
use super::names::words;
use super::table::{Column, Table};
use super::types::{self, Advice};
use crate::base::value::Key;
use crate::pipeline::spec::Target;

/// A parent with more rows than this in the sample is taken to have no bound.
const MANY_ROWS: usize = 100;

/// Tables that are subjects of their own, and usually own the rows that refer to them.
const SUBJECTS: &[&str] = &["customer", "client", "user", "account", "member", "person", "patient", "employee"];
const LOOKUPS: &[&str] = &[
    "type", "status", "category", "kind", "country", "region", "city", "currency", "language", "tenant", "genre",
    "tag", "label", "role", "address",
];
/// Tables whose rows pile up for as long as their parent lives.
const EVENTS: &[&str] = &[
    "order",
    "invoice",
    "payment",
    "rental",
    "sale",
    "purchase",
    "transaction",
    "transfer",
    "booking",
    "reservation",
    "event",
    "log",
    "history",
    "audit",
    "activity",
    "message",
    "comment",
    "post",
    "review",
    "notification",
    "visit",
    "session",
    "login",
    "ticket",
    "reading",
    "measurement",
];
/// Tables that have a few rows for each row of their owner, even if the rows have a time.
const PARTS: &[&str] =
    &["line", "item", "detail", "address", "phone", "email", "contact", "setting", "preference", "option", "variant"];
/// Words in the names of columns that say when a row was made, and of times that say something else.
const MADE: &[&str] = &["created", "create", "creation", "inserted", "occurred", "placed", "posted", "sent", "added"];
/// Words that say when two rows were linked.
const LINKED: &[&str] = &["joined", "assigned", "granted", "enrolled", "linked", "tagged", "since"];
const NOT_MADE: &[&str] =
    &["updated", "update", "modified", "changed", "last", "birth", "born", "dob", "due", "deleted", "expire", "expiry"];

fn is_named(table: &Table, names: &[&str]) -> bool {
    table_words(table).last().is_some_and(|last| names.contains(&last.as_str()))
}

fn has_word(column: &Column, among: &[&str]) -> bool {
    words(&column.name).iter().any(|word| among.contains(&word.as_str()))
}

fn is_time(table: &Table, column: &Column) -> bool {
    let is_cast = |target| matches!(target, Target::Date | Target::Timestamp(_));
    let is_suggested = |cast: &str| cast == "date" || cast.starts_with("timestamp");
    matches!(column.values.first(), Some(RawBson::DateTime(_)))
        || table.projection.types.get(&column.name).is_some_and(|cast| is_cast(cast.target))
        || matches!(types::advise(column), Some(Advice::Suggest(cast)) if is_suggested(&cast))
}

/// The column that says when a row was made: `created_at`, else one such as `order_date`, else the first other time.
pub fn time_of(table: &Table) -> Option<&Column> {
    let own = table_words(table);
    let times = table.columns.iter().filter(|column| is_time(table, column) && !has_word(column, NOT_MADE));
    times.min_by_key(|column| (!has_word(column, MADE), !words(&column.name).starts_with(&own)))
}

pub struct Roles<'a> {
    pub tables: &'a [Table],
    pub links: &'a [Link],
    /// For each table, the link to its owner, if it has one. These links form no cycle.
    pub owners: Vec<Option<&'a Link>>,
    /// For each table that only links two others, its two links.
    pairs: Vec<Option<[&'a Link; 2]>>,
}

impl<'a> Roles<'a> {
    /// `chosen` are the roots that the user named.
    pub fn of(tables: &'a [Table], links: &'a [Link], chosen: &[usize]) -> Self {
        let pairs = (0..tables.len()).map(|index| pair(index, tables, links)).collect();
        let mut roles = Self { tables, links, owners: vec![None; tables.len()], pairs };
        let ranked = links.iter().map(|link| (roles.ownership(link, chosen), link)).filter(|(rank, _)| *rank > 0);
        for (_, link) in ranked.sorted_by_key(|(rank, _)| std::cmp::Reverse(*rank)) {
            let mut above = std::iter::successors(Some(link.to), |table| roles.owners[*table].map(|owner| owner.to));
            if roles.owners[link.from].is_none() && !above.any(|table| table == link.from) {
                roles.owners[link.from] = Some(link);
            }
        }
        roles
    }

    /// Ranks how likely the referenced table is to own the referring rows, as an invoice owns its lines. 0 means never.
    fn ownership(&self, link: &Link, chosen: &[usize]) -> u8 {
        let (child, parent) = (&self.tables[link.from], &self.tables[link.to]);
        match () {
            () if self.pairs[link.from].is_some() => 0,
            () if table_words(child).starts_with(&table_words(parent)) => 6,
            () if is_named(parent, LOOKUPS) => 0,
            () if child.projection.key.starts_with(&link.columns) => 5,
            // An employee serves an order, and a customer has it.
            () if is_named(parent, &["employee"]) && !is_named(child, SUBJECTS) => 2,
            () if is_named(parent, SUBJECTS) => 4,
            () if is_named(child, SUBJECTS) => 0,
            () if is_named(parent, &["order"]) => 3,
            () => (parent.columns.len() > 2 || chosen.contains(&link.to)).into(),
        }
    }

    /// If the link comes from a link table, that table's other link.
    pub fn other_side(&self, link: &Link) -> Option<&'a Link> {
        self.pairs[link.from]?.into_iter().find(|other| !std::ptr::eq(*other, link))
    }

    /// The link from a link table to the referring table, if that link table joins the same two tables as `link`: a
    /// team has a lead, and also members.
    pub fn rival(&self, link: &Link) -> Option<&'a Link> {
        let mut incoming = self.links.iter().filter(|own| own.to == link.from && link.from != link.to);
        incoming.find(|own| self.other_side(own).is_some_and(|other| other.to == link.to))
    }

    pub fn is_owner(&self, link: &Link) -> bool {
        self.owners[link.from].is_some_and(|owner| std::ptr::eq(owner, link))
    }

    /// Whether a table gets a view when the user names no root.
    pub fn is_root(&self, table: usize) -> bool {
        let mut incoming = self.links.iter().filter(|link| link.to == table && link.from != table).peekable();
        let refers = self.links.iter().any(|link| link.from == table);
        let stands_alone = incoming.peek().is_none() || is_named(&self.tables[table], SUBJECTS);
        // `film` lists its actors, because the link table is `film_actor`.
        let leads = |link: &Link| match self.other_side(link) {
            Some(other) => {
                let is_first =
                    |link: &Link| table_words(&self.tables[link.from]).starts_with(&table_words(&self.tables[link.to]));
                is_first(link) || !is_first(other) && !is_named(&self.tables[table], LOOKUPS)
            }
            None => self.is_owner(link),
        };
        // A team does not belong to its lead alone, if `team_member` joins it to other people.
        let is_free = self.owners[table].is_none_or(|owner| self.rival(owner).is_some_and(leads));
        is_free && self.pairs[table].is_none() && (incoming.any(leads) || refers && stands_alone)
    }

    /// Whether one parent can have any number of the rows that refer to it through this link.
    pub fn is_unbounded(&self, link: &Link) -> bool {
        let (child, parent) = (&self.tables[link.from], &self.tables[link.to]);
        let most = |name: &String| {
            let values = child.column(name).into_iter().flat_map(|column| &column.values);
            values.filter_map(|value| Key::new([value.as_raw_bson_ref()])).counts().into_values().max().unwrap_or(0)
        };
        let is_part = is_named(child, PARTS) || table_words(child).starts_with(&table_words(parent));
        match () {
            () if child.topics.is_some() || link.columns.iter().all(|name| most(name) > MANY_ROWS) => true,
            () if self.pairs[link.from].is_some() => is_named(parent, LOOKUPS),
            () if link.from == link.to => is_named(child, EVENTS),
            // The rows that use a product, a country or a clerk.
            () if !self.is_owner(link) => true,
            // An order has few payments. A customer has many.
            () if is_named(parent, EVENTS) && is_named(child, &["payment", "invoice"]) => false,
            () => is_named(child, EVENTS) || !is_part && time_of(child).is_some(),
        }
    }
}

/// The two links of a table that has nothing else, but perhaps an id of its own and the times of its rows.
fn pair<'a>(index: usize, tables: &[Table], links: &'a [Link]) -> Option<[&'a Link; 2]> {
    let (table, pair) = (&tables[index], links.iter().filter(|link| link.from == index).collect_array::<2>()?);
    let key = &table.projection.key;
    let is_linked = |name: &String| pair.iter().any(|link| link.columns.contains(name));
    // With one row for each pair, any time is the link's. Otherwise one such as `viewed_at` marks a log.
    let is_once = key.iter().all(is_linked);
    let is_bare = |column: &Column| {
        // `left_at` may be null throughout the sample.
        let is_unset = column.values.is_empty() && words(&column.name).last().is_some_and(|last| last == "at");
        let is_about_row = is_once || [MADE, LINKED, NOT_MADE].iter().any(|among| has_word(column, among));
        let is_stamp = (is_time(table, column) || is_unset) && is_about_row;
        is_linked(&column.name) || *key == [column.name.as_str()] || is_stamp
    };
    // With an id of its own, `inventory` could have just `film_id` and `store_id`. A link table names what it links.
    let names = |link: &&Link| table_words(&tables[link.to]).iter().all(|word| table_words(table).contains(word));
    let is_keyed_by_both = pair.iter().all(|link| link.columns.iter().all(|name| key.contains(name)));
    let is_link = (is_keyed_by_both || pair.iter().all(names)) && !links.iter().any(|link| link.to == index);
    (is_link && table.columns.iter().all(is_bare)).then_some(pair)
}
