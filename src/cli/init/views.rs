//! Suggests views by nesting the linked tables.
//!
//! Each table has at most one owner, and is an array only under that owner: an invoice embeds its lines, but a product
//! does not. The table's other references become `one` embeds, so a lookup table never collects the rows that use it.

use super::links::{Link, table_words};
use super::names::{plural, stem, words};
use super::table::Table;
use crate::cli::draft::{Draft, Subject, free_name};
use crate::pipeline::spec::{Embed, View};

const MAX_VIEWS: usize = 50;
const MAX_EMBEDS: usize = 30;
const MAX_OWNED_DEPTH: usize = 3;
/// For example, a line's product and that product's category, but no further.
const MAX_LOOKUP_DEPTH: usize = 2;

/// Table names that usually own the rows that refer to them, however few columns the table has.
const LIKELY_OWNERS: [&str; 8] = ["customer", "client", "user", "account", "member", "person", "patient", "order"];
const LOOKUPS: [&str; 10] =
    ["type", "status", "category", "kind", "country", "region", "city", "currency", "language", "tenant"];

/// Ranks how likely the referenced table is to own the referring rows, as an invoice owns its lines. 0 means never.
fn ownership(link: &Link, tables: &[Table]) -> u8 {
    let (child, parent) = (&tables[link.from], &tables[link.to]);
    let name = table_words(parent);
    let is_among = |names: &[&str]| name.last().is_some_and(|last| names.contains(&last.as_str()));
    if table_words(child).starts_with(&name) {
        4
    } else if is_among(&LOOKUPS) {
        0
    } else if child.projection.key.starts_with(&link.columns) {
        3
    } else if is_among(&LIKELY_OWNERS) {
        2
    } else {
        (parent.columns.len() > 2).into()
    }
}

/// For each table, the link to its owner, if it has one. The chosen links form no cycle.
fn owners<'a>(tables: &[Table], links: &'a [Link]) -> Vec<Option<&'a Link>> {
    let mut ranked: Vec<_> = links.iter().map(|link| (ownership(link, tables), link)).collect();
    ranked.sort_by_key(|(rank, _)| std::cmp::Reverse(*rank));
    let mut owners: Vec<Option<&Link>> = vec![None; tables.len()];
    for (_, link) in ranked.into_iter().filter(|(rank, _)| *rank > 0) {
        let mut above = std::iter::successors(Some(link.to), |table| owners[*table].map(|owner| owner.to));
        if owners[link.from].is_none() && !above.any(|table| table == link.from) {
            owners[link.from] = Some(link);
        }
    }
    owners
}

/// A table in a view.
struct Level<'a> {
    table: usize,
    path: String,
    /// The link that leads to this table. `None` for the root.
    link: Option<&'a Link>,
    owned_depth: usize,
    lookup_depth: usize,
}

pub fn suggest(tables: &[Table], links: &[Link], draft: &mut Draft) {
    let owners = owners(tables, links);
    let is_root = |table: &usize| {
        let is_referred_to = links.iter().any(|link| link.to == *table && link.from != *table);
        let owns = owners.iter().flatten().any(|link| link.to == *table);
        owners[*table].is_none() && (owns || !is_referred_to && links.iter().any(|link| link.from == *table))
    };
    for root in (0..tables.len()).filter(is_root).take(MAX_VIEWS) {
        let from = tables[root].projection.name.clone();
        let name = free_name(&format!("{from}_view"), |name| tables.iter().any(|table| table.projection.name == name));
        let mut view = View { name, from, ..View::default() };
        let mut levels = vec![Level { table: root, path: String::new(), link: None, owned_depth: 0, lookup_depth: 0 }];
        let mut next = 0;
        while next < levels.len() {
            let below = expand(&levels[next], tables, links, &owners, &mut view, draft);
            levels.extend(below);
            next += 1;
        }
        view.embed.sort_by(|a, b| a.path.split('.').cmp(b.path.split('.')));
        let about = format!("A document for each row of {}. `fields` on it or on an embed picks columns.", view.from);
        draft.comment(Subject::Collection(view.name.clone()), about);
        draft.spec.views.push(view);
    }
}

/// Adds the embeds directly below `level` to the view, and returns them as the next levels.
fn expand<'a>(
    level: &Level<'_>,
    tables: &[Table],
    links: &'a [Link],
    owners: &[Option<&'a Link>],
    view: &mut View,
    draft: &mut Draft,
) -> Vec<Level<'a>> {
    let Level { table, owned_depth, lookup_depth, .. } = *level;
    let may_own = lookup_depth == 0 && owned_depth < MAX_OWNED_DEPTH;
    let owned = owners.iter().flatten().copied().filter(|link| may_own && link.to == table);
    let is_new = |link: &Link| !level.link.is_some_and(|came_by| std::ptr::eq(came_by, link));
    let looked_up = links.iter().filter(|link| link.from == table && lookup_depth < MAX_LOOKUP_DEPTH && is_new(link));
    let steps = owned.map(|link| (link, true)).chain(looked_up.map(|link| (link, false)));
    let mut below = Vec::new();
    for (link, is_owned) in steps.take(MAX_EMBEDS.saturating_sub(view.embed.len())) {
        let (child, parent) = (&tables[link.from].projection, &tables[link.to].projection);
        let is_many = is_owned && !child.key.iter().all(|column| link.columns.contains(column));
        let path = |name: &str| if level.path.is_empty() { name.to_owned() } else { format!("{}.{name}", level.path) };
        let is_taken = |name: &str| {
            tables[table].column(name).is_some() || view.embed.iter().any(|embed| embed.path == path(name))
        };
        let wanted = embed_name(link, tables, is_owned, is_many);
        let wanted =
            if is_taken(&wanted) { format!("{wanted}_{}", if is_many { "rows" } else { "row" }) } else { wanted };
        let path = path(&free_name(&wanted, is_taken));
        let pairs = link.columns.iter().cloned().zip(parent.key.iter().cloned());
        let (target, matches) = match is_owned {
            true => (link.from, pairs.collect()),
            false => (link.to, pairs.map(|(column, key)| (key, column)).collect()),
        };
        let projection = Some(tables[target].projection.name.clone());
        let (one, many) = if is_many { (None, projection) } else { (projection, None) };
        if is_many && owned_depth == 0 {
            let advice = "A document holds 16 MiB: if these grow without end, add `sort` and `limit`.";
            draft.comment(Subject::Embed(view.name.clone(), path.clone()), advice);
        }
        view.embed.push(Embed { path: path.clone(), one, many, matches, ..Embed::default() });
        let (owned_depth, lookup_depth) = (owned_depth + usize::from(is_owned), lookup_depth + usize::from(!is_owned));
        below.push(Level { table: target, path, link: Some(link), owned_depth, lookup_depth });
    }
    below
}

/// `lines` for an invoice's `invoice_line`, and `billing_address` for `billing_address_id`.
fn embed_name(link: &Link, tables: &[Table], is_owned: bool, is_many: bool) -> String {
    let (child, parent) = (table_words(&tables[link.from]), table_words(&tables[link.to]));
    let chosen = match &link.columns[..] {
        _ if is_owned => child.strip_prefix(&parent[..]).filter(|rest| !rest.is_empty()).unwrap_or(&child).to_vec(),
        [column] if words(column) != words(&tables[link.to].projection.key[0]) => stem(column).unwrap_or(parent),
        _ => parent,
    };
    let name = if chosen.is_empty() { "item".to_owned() } else { chosen.join("_") };
    if is_many { plural(&name) } else { name }
}
