//! For `inspect`: which rows go into one document, and why another row does not. Each verdict comes from the build's
//! own `select` and `assemble`, applied to one row. Writes nothing.
//!
//! The trace follows the tree that the user wrote. `list` goes down from a document to its rows, and `climb` goes up
//! from one row to the documents that it joins. This file judges a row at one node.

mod climb;
mod list;

use std::collections::BTreeMap;
use std::sync::Arc;

use bson::{RawBsonRef, RawDocumentBuf};
use itertools::Itertools;
use serde::Serialize;

use super::aggregate::field_or_column;
use super::assemble::{self, AssemblyError};
use super::backfill::root_of;
use super::documents::{orders, read_rows};
use super::lookups::LookupCache;
use super::order::Order;
use super::read::Rows;
use super::select::Scope;
use crate::base::error::{Action, Attempt, DOCUMENT_TOO_LARGE, Error, Fault, INTERNAL, Result};
use crate::base::value::{Key, field, pick};
use crate::pipeline::{Node, Pipeline, Table};
use crate::store::formats::row::{self, Version};
use crate::store::formats::table;
use crate::store::{MAX_READ_BYTES, Session};

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    /// The document shows the row, or counts it.
    Included,
    NoSuchRow,
    Deleted,
    Where,
    Having,
    Limit,
    NullJoin,
    /// The row's join values lead to no document, or to another.
    OtherJoin,
    OtherGroup,
    /// The row joins a row that is left out.
    ParentLeftOut,
    /// A view between the row and the document has yet to store it.
    NotBuilt,
    Fails,
    Unknown,
}

/// What becomes of a row. `detail` may quote keys and join values, and no other value.
#[derive(Debug, Clone, PartialEq)]
pub struct Fate {
    pub verdict: Verdict,
    pub detail: String,
}

impl Verdict {
    fn since(self, detail: impl ToString) -> Fate {
        Fate { verdict: self, detail: detail.to_string() }
    }
}

/// A node in the written tree of one of the user's views.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Place {
    pub view: usize,
    pub node: usize,
}

/// A row that the trace has met, or has looked for.
pub struct Entry {
    pub place: Place,
    /// How many entries are above this one. Each follows the entry that it is under.
    pub depth: usize,
    pub key: Option<Key>,
    /// A projection row's last record.
    pub version: Option<Version>,
    pub fate: Fate,
}

/// A stored row or delete marker.
struct Row {
    key: Key,
    /// `None` if the node sees no row there.
    cells: Option<RawDocumentBuf>,
    version: Option<Version>,
}

/// What the build chooses for one parent at a node.
enum Selection {
    /// Every row that passes `where` and `having`.
    All,
    Rows(Vec<Key>),
    /// Each group's key, and its key in the tally if there is one.
    Groups(Vec<(Key, Option<Key>)>),
    /// The build fails, so nothing is chosen.
    Failed,
}

/// Use it within one transaction, so that all it reads is from one snapshot.
pub struct Trace<'a> {
    session: &'a mut dyn Session,
    pipeline: &'a Pipeline,
    /// By built view.
    orders: BTreeMap<usize, Arc<BTreeMap<String, Order>>>,
    max_entries: usize,
    pub entries: Vec<Entry>,
    /// Whether the document has rows that `entries` lacks.
    pub is_cut: bool,
    /// The nodes at which more rows are left out than `entries` lists.
    pub more_left_out: Vec<Place>,
}

/// Separates the errors that would halt a build from other faults.
pub fn caught<T>(outcome: Attempt<T>) -> Attempt<Result<T>> {
    match outcome {
        Err(Fault::Failed(error)) if error.code.action == Action::Halt => Ok(Err(error)),
        Err(Fault::TooLarge) => Ok(Err(too_large())),
        outcome => outcome.map(Ok),
    }
}

fn too_large() -> Error {
    DOCUMENT_TOO_LARGE.error("the rows are too large for one document")
}

fn assembled<T>(outcome: Result<T, AssemblyError>) -> Attempt<T> {
    outcome.map_err(|cause| if let AssemblyError::Failed(error) = cause { error.into() } else { too_large().into() })
}

/// Columns and their values, as in `id = 5` or `(shop, id) = (1, 5)`.
fn equation(columns: &[String], keys: &[Key]) -> String {
    let each = |key: &Key| if columns.len() == 1 { key.to_string() } else { format!("({key})") };
    let names = if columns.len() == 1 { columns[0].clone() } else { format!("({})", columns.join(", ")) };
    format!("{names} = {}", keys.iter().take(5).map(each).chain((keys.len() > 5).then(|| "...".into())).join(" or "))
}

impl<'a> Trace<'a> {
    pub fn new(session: &'a mut dyn Session, pipeline: &'a Pipeline, max_entries: usize) -> Self {
        let (orders, entries, more_left_out) = Default::default();
        Self { session, pipeline, orders, max_entries, entries, is_cut: false, more_left_out }
    }

    fn node(&self, place: Place) -> &'a Node {
        &self.pipeline.views[place.view].written[place.node]
    }

    fn table_name(&self, place: Place) -> &'a str {
        self.pipeline.collection(self.node(place).table)
    }

    /// The view or part that builds a written node's rows, and the node's index there.
    fn home(&self, place: Place) -> Result<(usize, usize)> {
        let written = self.node(place);
        let own = |view: usize| {
            let mut nodes = self.pipeline.views[view].nodes.iter();
            Some((view, nodes.position(|node| node.path == written.path && node.table == written.table)?))
        };
        self.pipeline.with_parts(place.view).find_map(own).ok_or_else(|| INTERNAL.error("no part builds an embed"))
    }

    async fn orders(&mut self, view: usize) -> Attempt<Arc<BTreeMap<String, Order>>> {
        if !self.orders.contains_key(&view) {
            let found = orders(self.session, self.pipeline, &self.pipeline.views[view]).await?;
            self.orders.insert(view, Arc::new(found));
        }
        Ok(self.orders[&view].clone())
    }

    async fn fetch(&mut self, place: Place, key: &Key) -> Attempt<Option<Row>> {
        let node = self.node(place);
        let query = table::query(self.pipeline, node, &node.key, vec![key.clone()], None);
        let Some(stored) = self.session.find(query, MAX_READ_BYTES).await?.pop() else { return Ok(None) };
        let version = match node.table {
            Table::Projection(_) => row::Row::from_document_if_ours(&stored)?.map(|row| row.version),
            _ => None,
        };
        Ok(Some(Row { key: key.clone(), cells: table::seen_by(node, &stored), version }))
    }

    /// The keys of about `limit` stored rows whose `columns` may form one of the `values`.
    async fn keys_by(&mut self, place: Place, columns: &[String], values: Vec<Key>, limit: usize) -> Attempt<Vec<Key>> {
        let node = self.node(place);
        let query = table::query(self.pipeline, node, columns, values, Some(&[])).first(limit, Vec::new());
        let found = self.session.find(query, usize::MAX).await?;
        Ok(found.iter().filter_map(|stored| root_of(stored, &node.key)).collect())
    }

    /// Reads what the build would for these nodes under one row.
    async fn read_below(&mut self, scope: Scope<'_>, nodes: &[usize], row: &RawDocumentBuf) -> Attempt<Vec<Rows>> {
        let keys =
            scope.view.nodes.iter().enumerate().map(|(index, node)| {
                nodes.contains(&index).then(|| node.parent_keys(row)).into_iter().flatten().collect()
            });
        let rows = read_rows(self.session, scope, keys.collect(), &mut LookupCache::none(), MAX_READ_BYTES).await;
        rows.map_err(|(_, fault)| fault)
    }

    async fn selection(&mut self, place: Place, parent: &RawDocumentBuf) -> Attempt<Selection> {
        Ok(caught(self.select(place, parent).await)?.unwrap_or(Selection::Failed))
    }

    async fn select(&mut self, place: Place, parent: &RawDocumentBuf) -> Attempt<Selection> {
        let (written, pipeline) = (self.node(place), self.pipeline);
        let (view, above) = self.home(Place { node: written.parent.unwrap_or_default(), ..place })?;
        let nodes = &pipeline.views[view].nodes;
        // An embed that only gives totals has no node of its own there.
        let Some(index) = nodes.iter().position(|node| node.path == written.path) else { return Ok(Selection::All) };
        let orders = self.orders(view).await?;
        let scope = Scope { pipeline, view: &pipeline.views[view], orders: &orders };
        let parent = scope.order(&nodes[above]).typed(parent.clone());
        let rows = self.read_below(scope, &[index], &parent).await?;
        let elements = assembled(assemble::elements(scope, &rows, index, &parent))?;
        let Some(group) = &written.group else {
            let key = |row| Key::nullable(written.key.iter().filter_map(|column| field(row, column)));
            return Ok(Selection::Rows(elements.iter().filter_map(|(row, _)| key(row)).collect()));
        };
        let groups = elements.iter().filter_map(|(row, object)| {
            let key = Key::nullable(group.by.iter().map(|name| pick(object, name).unwrap_or(RawBsonRef::Null)))?;
            Some((key, field(row, "_id").and_then(|id| Key::from_id(id, written.columns.len() + group.by.len()))))
        });
        Ok(Selection::Groups(groups.collect()))
    }

    /// The fate of a row that joins `parent`, or is a root. If the node groups its rows, also gives the row's group.
    async fn judge(
        &mut self,
        place: Place,
        row: &Row,
        (parent, selection): (Option<&RawDocumentBuf>, &Selection),
    ) -> Attempt<(Fate, Option<Key>)> {
        let node = self.node(place);
        let Some(cells) = &row.cells else { return Ok((Verdict::Deleted.since("the row is deleted"), None)) };
        if matches!(selection, Selection::Rows(chosen) if chosen.contains(&row.key)) {
            return Ok((Verdict::Included.since(""), None));
        }
        let beyond = || match (node.many, node.limit) {
            (true, Some(limit)) => format!("cut by `limit: {limit}`"),
            _ => "not the first match, and `one` takes only that".to_owned(),
        };
        let (fate, group) = match (caught(self.evaluate(place, cells, parent).await)?, selection) {
            (Ok(Err(filtered)), _) => (filtered, None),
            // The build stops at the limit, so it does not matter whether a later row would fail.
            (_, Selection::Rows(_)) if node.limit.is_some() => {
                (Verdict::Limit.since(format_args!("the row is {}", beyond())), None)
            }
            (Err(error), _) => (Verdict::Fails.since(error), None),
            (Ok(Ok(group)), Selection::Failed) if node.limit.is_some() => {
                (Verdict::Unknown.since("the row passes, but the build fails before it has chosen the first"), group)
            }
            (Ok(Ok(Some(group))), Selection::Groups(shown)) if shown.iter().all(|(key, _)| *key != group) => {
                let fate = match node.limit.filter(|limit| shown.len() >= *limit) {
                    Some(_) => Verdict::Limit.since(format_args!("its group {group} is {}", beyond())),
                    None => Verdict::NotBuilt.since(format_args!("the totals lack its group {group} so far")),
                };
                (fate, Some(group))
            }
            (Ok(Ok(group)), _) => {
                let counted = group.as_ref().map(|group| format!("counted in the group {group}"));
                (Verdict::Included.since(counted.unwrap_or_default().trim_end()), group)
            }
        };
        Ok((fate, group))
    }

    /// Applies `where` and `having`. Gives the row's group if it passes both, and otherwise its fate.
    async fn evaluate(
        &mut self,
        place: Place,
        cells: &RawDocumentBuf,
        parent: Option<&RawDocumentBuf>,
    ) -> Attempt<Result<Option<Key>, Fate>> {
        let (pipeline, written, (view, index)) = (self.pipeline, self.node(place), self.home(place)?);
        let (orders, nodes) = (self.orders(view).await?, &pipeline.views[view].nodes);
        let (scope, node) = (Scope { pipeline, view: &pipeline.views[view], orders: &orders }, &nodes[index]);
        let row = scope.order(node).typed(cells.clone());
        let parent = node.parent.zip(parent).map(|(above, parent)| scope.order(&nodes[above]).typed(parent.clone()));

        let spec = &pipeline.views[place.view].spec;
        let embed = spec.embed.iter().find(|embed| embed.path == written.path);
        let (filter, having) = embed.map_or((&spec.filter, &spec.having), |embed| (&embed.filter, &embed.having));
        let quote =
            |clause, text: &Option<String>| format!("`{clause}: {}` is not true", text.as_deref().unwrap_or(""));
        if scope.filter_and_limit(node, [&row], parent.as_deref())?.is_empty() {
            return Ok(Err(Verdict::Where.since(quote("where", filter))));
        }
        let rows = self.read_below(scope, &node.children, &row).await?;
        let Some(object) = assembled(assemble::element(scope, &rows, index, &row, parent.as_deref()))? else {
            return Ok(Err(Verdict::Having.since(quote("having", having))));
        };
        let Some(group) = &written.group else { return Ok(Ok(None)) };
        let element = (&*row, object);
        let key = Key::nullable(group.by.iter().map(|name| field_or_column(&element, name)));
        Ok(Ok(Some(key.ok_or_else(|| scope.failure(node, &row, "`group`", super::aggregate::UNGROUPABLE))?)))
    }
}
