//! Suggests views by nesting the linked tables, by the `roles` that they play.
//!
//! A table is an array only under its owner: an invoice embeds its lines, but a product does not. The table's other
//! references become `one` embeds. A root that the user names also gets every table that refers to it.

use itertools::Itertools;

use super::links::{Link, table_words};
use super::names::{plural, stem, words};
use super::roles::{Roles, time_of};
use super::table::Table;
use crate::base::error::{BAD_REQUEST, Result};
use crate::cli::draft::{Draft, Subject, free_name};
use crate::pipeline::spec::{Embed, View};
use crate::pipeline::suggestion;

const MAX_VIEWS: usize = 50;
const MAX_EMBEDS: usize = 30;
const MAX_OWNED_DEPTH: usize = 3;
/// For example, a line's product and that product's category, but no further.
const MAX_LOOKUP_DEPTH: usize = 2;
/// How many rows of an unbounded table a document shows.
const LATEST_ROWS: u32 = 10;

/// The table that `--root` means: by its projection's name, its topic or the topic's end, or its name in any style.
pub fn root_named(name: &str, tables: &[Table]) -> Result<usize> {
    let tests: [&dyn Fn(&Table) -> bool; 3] = [
        &|table| table.projection.name == name,
        &|table| format!(".{}", table.projection.topic).ends_with(&format!(".{name}")),
        &|table| table_words(table) == words(name),
    ];
    let found = tests.iter().map(|test| tables.iter().positions(test).collect_vec()).find(|found| !found.is_empty());
    let own = |index: &usize| tables[*index].projection.name.as_str();
    let why = match found.as_deref() {
        Some(&[only]) if tables[only].has_secret_key => "its key looks secret, and would be each document's _id".into(),
        Some(&[only]) => return Ok(only),
        Some(several) => format!("it could be {}", several.iter().map(own).join(" or ")),
        None => format!(
            "no usable topic has that table; {}",
            suggestion(name, &(0..tables.len()).map(|it| own(&it)).collect_vec())
        ),
    };
    Err(BAD_REQUEST.error(format_args!("--root {name}: {why}")))
}

/// A table in a view.
#[derive(Clone, Default)]
struct Level<'a> {
    table: usize,
    path: String,
    /// The link that leads to this table. `None` for the root.
    link: Option<&'a Link>,
    /// The tables of the levels that this one is nested in.
    above: Vec<usize>,
    owned_depth: usize,
    lookup_depth: usize,
    /// Whether the level's rows are there because they use the root, as the lines of other orders use a product.
    is_guest: bool,
}

struct Nesting<'a> {
    roles: &'a Roles<'a>,
    view: View,
    /// Whether the user named the root.
    is_chosen: bool,
    draft: &'a mut Draft,
}

/// Adds a view for each of `chosen`, or else for each table that seems to be a subject of its own.
pub fn suggest(tables: &[Table], links: &[Link], chosen: &[usize], draft: &mut Draft) {
    let roles = Roles::of(tables, links, chosen);
    let guessed = (0..tables.len()).filter(|table| chosen.is_empty() && roles.is_root(*table));
    for root in chosen.iter().copied().unique().chain(guessed.take(MAX_VIEWS)) {
        let from = tables[root].projection.name.clone();
        let name = free_name(&format!("{from}_view"), |name| tables.iter().any(|table| table.projection.name == name));
        let about = format!("A document for each row of {from}. `fields` on it or on an embed picks columns.");
        draft.comment(Subject::Collection(name.clone()), about);
        let view = View { name, from, ..View::default() };
        let mut nesting = Nesting { roles: &roles, view, is_chosen: !chosen.is_empty(), draft };
        let mut levels = std::collections::VecDeque::from([Level { table: root, ..Level::default() }]);
        while let Some(level) = levels.pop_front() {
            levels.extend(nesting.expand(&level));
        }
        // Each embed is followed by those inside it. Otherwise the order stays: lookups, then arrays.
        let mut view = nesting.view;
        let paths = view.embed.iter().map(|embed| embed.path.clone()).collect_vec();
        let is_within =
            |own: &str, path: &str| own.strip_prefix(path).is_some_and(|it| it.is_empty() || it.starts_with('.'));
        view.embed
            .sort_by_cached_key(|embed| paths.iter().positions(|path| is_within(&embed.path, path)).collect_vec());
        draft.spec.views.push(view);
    }
}

impl<'a> Nesting<'a> {
    /// Adds the embeds directly below `level` to the view, and returns the levels that may have embeds of their own.
    fn expand(&mut self, level: &Level<'a>) -> Vec<Level<'a>> {
        let Roles { tables, links, .. } = *self.roles;
        let is_new = |link: &&Link| !level.link.is_some_and(|came_by| std::ptr::eq(came_by, *link));
        let above = [&level.above[..], &[level.table]].concat();
        let (mut below, mut lacks_room) = (Vec::new(), Vec::new());

        // A payment under a customer's rental does not show that customer again.
        let is_shown =
            |link: &Link| level.above.contains(&link.to) && role(link, tables) == table_words(&tables[link.to]);
        let looks_up = |link: &&Link| link.from == level.table && level.lookup_depth < MAX_LOOKUP_DEPTH;
        // An employee shows a manager, but an order's clerk does not, nor does that manager.
        let is_loop = |link: &Link| link.from == link.to && level.lookup_depth > 0;
        for link in links.iter().filter(looks_up).filter(is_new).filter(|link| !is_shown(link) && !is_loop(link)) {
            if self.view.embed.len() >= MAX_EMBEDS {
                lacks_room.push(link.to);
                continue;
            }
            let path = self.path(level, &role(link, tables).join("_"), "row");
            self.view.embed.push(self.lookup(path.clone(), link));
            let (link, table, lookup_depth) = (Some(link), link.to, level.lookup_depth + 1);
            below.push(Level { table, path, link, above: above.clone(), lookup_depth, ..level.clone() });
        }

        let may_own = level.lookup_depth == 0 && level.owned_depth < MAX_OWNED_DEPTH && !level.is_guest;
        for link in links.iter().filter(|link| may_own && link.to == level.table).filter(is_new) {
            let (is_owned, is_root) = (self.roles.is_owner(link), level.link.is_none());
            let other_side = self.roles.other_side(link).filter(|other| !level.above.contains(&other.to));
            let is_short_list = other_side.is_some() && (is_root || !self.roles.is_unbounded(link));
            if !(is_owned || is_short_list || is_root && self.is_chosen) {
                continue;
            }
            if self.view.embed.len() + 3 > MAX_EMBEDS {
                lacks_room.push(link.from);
                continue;
            }
            let path = self.rows(level, link, other_side);
            if other_side.is_none() && link.from != link.to {
                let (table, owned_depth, is_guest) = (link.from, level.owned_depth + 1, !is_owned);
                below.push(Level {
                    table,
                    path,
                    link: Some(link),
                    above: above.clone(),
                    owned_depth,
                    is_guest,
                    lookup_depth: 0,
                });
            }
        }
        if !lacks_room.is_empty() {
            let names = lacks_room.iter().unique().map(|table| &tables[*table].projection.name).join(", ");
            let place = if level.path.is_empty() { &self.view.from } else { &level.path };
            let remark = format!("To keep the view small, {place} does not embed {names}.");
            self.draft.comment(Subject::Collection(self.view.name.clone()), remark);
        }
        below
    }

    fn lookup(&self, path: String, link: &Link) -> Embed {
        let target = &self.roles.tables[link.to].projection;
        let matches = target.key.iter().cloned().zip(link.columns.iter().cloned()).collect();
        Embed { path, one: Some(target.name.clone()), matches, ..Embed::default() }
    }

    /// Embeds the rows that refer to `level`, and returns the path of the embed that shows them. With `other_side`,
    /// they are a link table's rows, and each is shown as the row that it leads to.
    fn rows(&mut self, level: &Level<'_>, link: &Link, other_side: Option<&Link>) -> String {
        let tables = self.roles.tables;
        let (child, parent) = (&tables[link.from], &tables[link.to].projection);
        let matches = link.columns.iter().cloned().zip(parent.key.iter().cloned()).collect();
        let (name, table) = (self.name_of_rows(link, other_side), Some(child.projection.name.clone()));
        let capacity = self.capacity(link);
        let (name, names) = (format!("{name}{capacity}"), format!("{}{capacity}", plural(&name)));
        let mut embed = Embed { matches, many: table.clone(), ..Embed::default() };
        let mut remarks = Vec::new();
        if other_side.is_some() {
            remarks.push(format!("Many to many, through {}.", child.projection.name));
        }
        if child.projection.key.iter().all(|column| link.columns.contains(column)) {
            (embed.path, embed.one, embed.many) = (self.path(level, &name, "row"), table, None);
        } else if self.roles.is_unbounded(link) {
            let all = self.path(level, &format!("all_{names}"), "rows");
            let count = self.name(level, &format!("{name}_count"), "total");
            let aggregates = [(count.clone(), "count".to_owned())].into();
            let remark =
                format!("These can grow without end, so a document has {count} and {LATEST_ROWS} of the rows.");
            self.draft.comment(Subject::Embed(self.view.name.clone(), all.clone()), remark);
            self.view.embed.push(Embed { path: all, hidden: true, aggregates, ..embed.clone() });

            let time = time_of(child).map(|column| &column.name);
            let key = child.projection.key.iter().filter(|column| !link.columns.contains(column));
            embed.sort = time.into_iter().chain(key).unique().map(|column| format!("-{column}")).collect();
            (embed.path, embed.limit) = (self.path(level, &format!("latest_{names}"), "rows"), Some(LATEST_ROWS));
            remarks.extend(
                time.is_none().then(|| "No column says when a row was made, so `sort` takes the highest keys.".into()),
            );
        } else {
            embed.path = self.path(level, &names, "rows");
            let advice = "A document holds 16 MiB: if these grow without end, add `sort` and `limit`.";
            remarks.extend((level.link.is_none() && other_side.is_none()).then(|| advice.to_owned()));
        }
        let path = embed.path.clone();
        if !remarks.is_empty() {
            self.draft.comment(Subject::Embed(self.view.name.clone(), path.clone()), remarks.join(" "));
        }
        embed.fields = other_side.map(|_| Vec::new());
        self.view.embed.push(embed);
        if let Some(other) = other_side {
            let inner = Level { table: link.from, path: path.clone(), ..Level::default() };
            let inner = self.path(&inner, &role(other, tables).join("_"), "row");
            self.view.embed.push(Embed { flatten: true, ..self.lookup(inner, other) });
        }
        path
    }

    /// `_as_lead` for `lead_person_id`, if a link table gives the person other teams too. Otherwise empty.
    fn capacity(&self, link: &Link) -> String {
        if self.roles.rival(link).is_none() {
            return String::new();
        }
        let (role, parent) = (role(link, self.roles.tables), table_words(&self.roles.tables[link.to]));
        format!("_as_{}", role.strip_suffix(&parent[..]).filter(|rest| !rest.is_empty()).unwrap_or(&role).join("_"))
    }

    /// In the singular: `line` for an invoice's `invoice_line`, and `tag` for what a post's `post_tag` leads to.
    fn name_of_rows(&self, link: &Link, other_side: Option<&Link>) -> String {
        let Roles { tables, links, .. } = *self.roles;
        let (child, parent) = (table_words(&tables[link.from]), table_words(&tables[link.to]));
        let own = child.strip_prefix(&parent[..]).filter(|rest| !rest.is_empty()).unwrap_or(&child).to_vec();
        let has_twin = links.iter().filter(|other| (other.from, other.to) == (link.from, link.to)).count() > 1;
        let chosen = match (other_side, role(link, tables)) {
            (Some(other), _) => role(other, tables),
            (None, role) if link.from == link.to && role == ["parent"] => vec!["child".to_owned()],
            (None, role) if link.from == link.to && role == ["manager"] => vec!["report".to_owned()],
            (None, _) if self.roles.rival(link).is_some() => own,
            (None, role) if has_twin || link.from == link.to => [role, own].concat(),
            (None, _) => own,
        };
        if chosen.is_empty() { "item".to_owned() } else { chosen.join("_") }
    }

    /// `wanted`, or else with the suffix, so that the name is neither a column of the level nor another of its fields.
    fn name(&self, level: &Level<'_>, wanted: &str, suffix: &str) -> String {
        let is_taken = |name: &str| {
            let has = |embed: &Embed| match embed.path.rsplit_once('.').unwrap_or(("", &embed.path)) {
                (parent, own) if parent == level.path => own == name || embed.aggregates.contains_key(name),
                _ => false,
            };
            self.roles.tables[level.table].column(name).is_some() || self.view.embed.iter().any(has)
        };
        if is_taken(wanted) { free_name(&format!("{wanted}_{suffix}"), is_taken) } else { wanted.to_owned() }
    }

    fn path(&self, level: &Level<'_>, wanted: &str, suffix: &str) -> String {
        let name = self.name(level, if wanted.is_empty() { "item" } else { wanted }, suffix);
        if level.path.is_empty() { name } else { format!("{}.{name}", level.path) }
    }
}

/// What the referenced row is to the referring one: `billing address` for `billing_address_id`, or else its table.
fn role(link: &Link, tables: &[Table]) -> Vec<String> {
    let parent = &tables[link.to];
    match &link.columns[..] {
        [column] if words(column) == ["report", "to"] => Some(vec!["manager".to_owned()]),
        [column] if words(column) != words(&parent.projection.key[0]) => stem(column).filter(|it| !it.is_empty()),
        _ => None,
    }
    .unwrap_or_else(|| table_words(parent))
}
