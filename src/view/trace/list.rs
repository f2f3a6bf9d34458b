//! Lists a document's rows, from the root down and on into the views that it reads, with the rows that join but are
//! left out. The rows of totals are found through the tally's members, since no index may serve that join.

use bson::RawDocumentBuf;
use itertools::Itertools;

use super::{Entry, Fate, Place, Row, Selection, Trace, Verdict, equation};
use crate::base::error::Attempt;
use crate::base::value::Key;
use crate::pipeline::Table;
use crate::pipeline::paths::TOTALS;
use crate::store::formats::totals;
use crate::store::{self, Fields, Query};
use crate::view::backfill::root_of;

/// How many rows that are left out are listed for one parent at one node.
const MAX_LEFT_OUT: usize = 10;

impl Trace<'_> {
    /// Adds the rows of a view's document to `entries`.
    pub async fn list(&mut self, view: usize, root: &Key, depth: usize) -> Attempt<()> {
        let place = Place { view, node: 0 };
        if self.node(place).group.is_none() {
            return match self.fetch(place, root).await? {
                Some(row) => {
                    let (fate, _) = self.judge(place, &row, (None, &Selection::All)).await?;
                    self.add(place, depth, row, fate).await
                }
                None => self.add_missing(place, depth, &self.node(place).key, std::slice::from_ref(root)).await,
            };
        }
        let members = self.members(self.home(place)?.0, std::slice::from_ref(root)).await?;
        if members.is_empty() {
            self.push(place, depth, None, Verdict::NoSuchRow.since("no row is counted in this group"));
        }
        for key in members {
            if !self.has_room() {
                break;
            }
            let Some(row) = self.fetch(place, &key).await? else { continue };
            let fate = match self.judge(place, &row, (None, &Selection::All)).await? {
                (_, Some(group)) if group != *root => {
                    Verdict::OtherGroup.since(format_args!("the row has moved to the group {group}"))
                }
                (fate, _) => fate,
            };
            self.add(place, depth, row, fate).await?;
        }
        Ok(())
    }

    fn has_room(&mut self) -> bool {
        self.is_cut |= self.entries.len() >= self.max_entries;
        !self.is_cut
    }

    fn push(&mut self, place: Place, depth: usize, key: Option<Key>, fate: Fate) {
        self.entries.push(Entry { place, depth, key, version: None, fate });
    }

    /// The keys of the rows that a tally counts in these groups: one more than can be listed, at most.
    async fn members(&mut self, tally: usize, groups: &[Key]) -> Attempt<Vec<Key>> {
        let (part, only_ids) = (&self.pipeline.views[tally], Fields::Only(Vec::new()));
        let totals = self.session.find(totals::query(&part.name, groups).fields(only_ids.clone()), usize::MAX).await?;
        let ids = totals.iter().filter_map(|total| Key::whole_id(store::id(total))).collect();
        let query = Query::by_keys(&part.name, &[TOTALS], ids).first(self.max_entries + 1, Vec::new());
        let members = self.session.find(query.fields(only_ids), usize::MAX).await?;
        Ok(members.iter().filter_map(|member| root_of(member, &part.key)).sorted().dedup().collect())
    }

    /// Adds a row, and then what is under it unless it is left out.
    async fn add(&mut self, place: Place, depth: usize, row: Row, fate: Fate) -> Attempt<()> {
        let goes_on = matches!(fate.verdict, Verdict::Included | Verdict::Fails | Verdict::Unknown);
        self.entries.push(Entry { place, depth, key: Some(row.key.clone()), version: row.version, fate });
        let Some(cells) = row.cells.filter(|_| goes_on) else { return Ok(()) };
        self.list_source(place, depth, &row.key).await?;
        for &node in &self.node(place).children {
            Box::pin(self.list_embed(Place { node, ..place }, depth + 1, &cells)).await?;
        }
        Ok(())
    }

    /// Notes that no row has these values. If the row would be a view's document, that view may tell why.
    async fn add_missing(&mut self, place: Place, depth: usize, columns: &[String], values: &[Key]) -> Attempt<()> {
        let key = values.iter().exactly_one().ok().filter(|_| columns == self.node(place).key);
        let detail = format!("no row of {} has {}", self.table_name(place), equation(columns, values));
        self.push(place, depth, key.cloned(), Verdict::NoSuchRow.since(detail));
        match key {
            Some(key) => self.list_source(place, depth, key).await,
            None => Ok(()),
        }
    }

    /// If the row with this key is a view's document, lists that document's rows.
    async fn list_source(&mut self, place: Place, depth: usize, key: &Key) -> Attempt<()> {
        let Table::View(view) = self.node(place).table else { return Ok(()) };
        match key.values().next().and_then(|id| Key::from_id(id, self.pipeline.views[view].key.len())) {
            Some(root) if self.has_room() => Box::pin(self.list(view, &root, depth + 1)).await,
            _ => Ok(()),
        }
    }

    async fn list_embed(&mut self, place: Place, depth: usize, parent: &RawDocumentBuf) -> Attempt<()> {
        let (node, (home, index)) = (self.node(place), self.home(place)?);
        let values = node.parent_keys(parent);
        if !self.has_room() {
            return Ok(());
        }
        if values.is_empty() {
            let columns = node.parent_columns.join(" or ");
            self.push(
                place,
                depth,
                None,
                Verdict::NullJoin.since(format_args!("the parent's {columns} is null or empty")),
            );
            return Ok(());
        }
        let selection = self.selection(place, parent).await?;
        let chosen = if let Selection::Rows(chosen) = &selection { chosen.clone() } else { Vec::new() };
        let is_known = matches!(selection, Selection::Rows(_));
        let limit = 1 + if is_known { chosen.len() + MAX_LEFT_OUT } else { self.max_entries };
        let joined = match &selection {
            _ if index != 0 => self.keys_by(place, &node.columns, values.clone(), limit).await?,
            Selection::Groups(groups) => {
                self.members(home, &groups.iter().filter_map(|(_, stored)| stored.clone()).collect_vec()).await?
            }
            _ => self.members(home, &values).await?,
        };

        let (known, mut left_out, may_have_more) = (self.entries.len(), 0, joined.len() >= limit);
        for key in chosen.into_iter().chain(joined.into_iter().sorted()).unique() {
            let Some(row) = self.fetch(place, &key).await? else { continue };
            if row.cells.as_ref().is_some_and(|cells| !node.keys(cells).iter().any(|own| values.contains(own))) {
                continue;
            }
            let (fate, _) = self.judge(place, &row, (Some(parent), &selection)).await?;
            let is_left_out = !matches!(fate.verdict, Verdict::Included | Verdict::Fails);
            left_out += usize::from(is_left_out);
            if is_left_out && left_out > MAX_LEFT_OUT {
                continue;
            }
            if !self.has_room() {
                return Ok(());
            }
            self.add(place, depth, row, fate).await?;
        }
        if (left_out > MAX_LEFT_OUT || may_have_more) && !self.more_left_out.contains(&place) {
            self.more_left_out.push(place);
        }
        self.is_cut |= may_have_more && !is_known;
        if self.entries.len() == known && !node.many && index != 0 {
            self.add_missing(place, depth, &node.columns, &values).await?;
        }
        Ok(())
    }
}
