//! Reads one node's rows for all the documents of a build, usually in one query. A *group* is the rows that share one
//! join key, such as one customer's orders. With a `limit`, only the first rows of a large group are read, by index.

use std::collections::{BTreeSet, HashMap};

use bson::{RawBsonRef, RawDocument, RawDocumentBuf};

use super::select::{Scope, column};
use super::tally;
use crate::base::error::{Attempt, Fault};
use crate::base::value::{Key, field};
use crate::pipeline::{Node, Table, Term, paths};
use crate::store::formats::{row, table};
use crate::store::{MAX_BATCH_READ_BYTES, MAX_READ_BYTES, Query, Session};

/// A query costs about as much as reading this many rows.
const ROWS_PER_QUERY: usize = 32;
/// The memory that a row takes besides its bytes.
const BYTES_PER_ROW: usize = 64;

/// One node's groups, by the value of the node's join `columns`. Each has been through `Scope::sort_and_select`.
pub type Rows = HashMap<Key, Vec<RawDocumentBuf>>;

/// The memory that a build may still take for rows.
#[derive(Clone, Copy)]
pub struct Room {
    bytes: usize,
    /// Whether rows that fail `where` are dropped as they arrive, at the price of evaluating it twice for the others.
    is_thrifty: bool,
}

impl Room {
    pub fn new(bytes: usize) -> Self {
        Self { bytes, is_thrifty: bytes > MAX_BATCH_READ_BYTES }
    }

    pub fn take(&mut self, rows: &[RawDocumentBuf]) -> Attempt<()> {
        self.bytes = self.bytes.checked_sub(bytes(rows)).ok_or(Fault::TooLarge)?;
        Ok(())
    }
}

pub fn bytes(rows: &[RawDocumentBuf]) -> usize {
    rows.iter().map(|row| BYTES_PER_ROW + row.as_bytes().len()).sum()
}

/// What a query has found.
#[derive(Default)]
struct Found {
    rows: Rows,
    /// How many documents MongoDB returned, and the columns of the last if the query has a limit.
    count: usize,
    last: Option<RawDocumentBuf>,
}

impl Found {
    async fn read(
        session: &mut dyn Session,
        scope: Scope<'_>,
        node: &Node,
        (query, keys): (Query, &BTreeSet<Key>),
        mut room: Room,
    ) -> Attempt<Self> {
        let (mut found, order, has_limit) = (Self::default(), scope.order(node), query.limit.is_some());
        let filter = node.filter.as_ref().filter(|_| room.is_thrifty && !node.is_filtered_by_parent());
        let mut keep = |document: &RawDocument| {
            found.count += 1;
            found.last = has_limit.then(|| row::cells(document));
            let Some(row) = table::seen_by(node, document) else { return Ok(()) };
            let own =
                Vec::from_iter(node.keys(&row).into_iter().filter(|key| node.any.is_none() || keys.contains(key)));
            let row = order.typed(row);
            if filter.is_none_or(|filter| filter.holds(|input| column(input, &row, None)) != Ok(false)) {
                for (row, key) in itertools::repeat_n(row, own.len()).zip(own) {
                    room.take(std::slice::from_ref(&row))?;
                    found.rows.entry(key).or_default().push(row);
                }
            }
            Ok(())
        };
        session.find_each(query, &mut keep).await?;
        Ok(found)
    }

    fn selected(mut self, scope: Scope<'_>, node: &Node) -> Attempt<Rows> {
        // A `where` can fail. Go through the groups in key order, so that every attempt reports the same failure.
        let mut groups: Vec<_> = self.rows.iter_mut().collect();
        if node.filter.is_some() {
            groups.sort_by_key(|(key, _)| *key);
        }
        for (_, group) in groups {
            *group = scope.sort_and_select(node, std::mem::take(group))?;
        }
        Ok(self.rows)
    }
}

/// Reads the groups of `keys`. Takes their size from `room`, or fails with `TooLarge`.
pub async fn read_node(
    session: &mut dyn Session,
    scope: Scope<'_>,
    node: &Node,
    keys: BTreeSet<Key>,
    room: &mut Room,
) -> Attempt<Rows> {
    let (order, limit) = (scope.order(node), scope.row_limit(node).filter(|_| node.limits_by_index));
    if keys.is_empty() {
        return Ok(Rows::new());
    }
    if let Table::Totals(index) = node.table
        && let Some(tally) = &scope.pipeline.views[index].tally
    {
        return tally::read(session, scope, (node, tally), keys, room).await;
    }
    // Most groups are small, so try one query for all keys. If it reaches its cap, read each group on its own below.
    if limit.is_none() || keys.len() > 1 || !order.is_exact() {
        let wanted = keys.iter().cloned().collect();
        let mut all = table::query(scope.pipeline, node, &node.columns, wanted, node.used.as_deref());
        all.limit = limit.map(|limit| keys.len().saturating_mul(ROWS_PER_QUERY.max(limit.saturating_mul(2))));
        let (most, found) = (all.limit, Found::read(session, scope, node, (all, &keys), *room).await?);
        if most.is_none_or(|most| found.count < most) {
            let rows = found.selected(scope, node)?;
            return rows.values().try_for_each(|group| room.take(group)).map(|()| rows);
        }
    }
    let mut rows = Rows::new();
    for key in keys {
        let group = Group { scope, node, key: &key, room: *room }.first(session, limit.unwrap_or_default()).await?;
        room.take(&group)?;
        rows.insert(key, group);
    }
    Ok(rows)
}

/// Reads the first rows of one group, which may be large.
#[derive(Clone, Copy)]
struct Group<'a> {
    scope: Scope<'a>,
    node: &'a Node,
    key: &'a Key,
    room: Room,
}

impl Group<'_> {
    /// The query for the whole group, or only for its rows that have `label` in the first sort column.
    fn query(self, label: Option<&str>) -> Query {
        let first = self.node.order().map(|term| &term.name).take(usize::from(label.is_some()));
        let columns: Vec<_> = self.node.columns.iter().chain(first).cloned().collect();
        let key = Key::new(self.key.values().chain(label.map(RawBsonRef::String)));
        table::query(self.scope.pipeline, self.node, &columns, Vec::from_iter(key), self.node.used.as_deref())
    }

    async fn find(self, session: &mut dyn Session, query: Query) -> Attempt<Found> {
        Found::read(session, self.scope, self.node, (query, &BTreeSet::from([self.key.clone()])), self.room).await
    }

    fn chosen(self, found: Found) -> Attempt<Vec<RawDocumentBuf>> {
        Ok(found.selected(self.scope, self.node)?.remove(self.key).unwrap_or_default())
    }

    /// The group's first `limit` rows. An index sorts an enum's labels as text, not in their declared order, so if the
    /// first sort column is an enum, the rows are read one label at a time.
    async fn first(self, session: &mut dyn Session, limit: usize) -> Attempt<Vec<RawDocumentBuf>> {
        let labels = &self.scope.order(self.node).labels;
        let first = self.node.order().next().filter(|_| !labels.is_empty());
        let Some(Term { name: column, descends, nulls_greatest, .. }) = first else {
            return self.first_by_index(session, None, limit).await;
        };
        let least = session.find(self.query(None).first(1, vec![(paths::path(column), false)]), MAX_READ_BYTES).await?;
        let has_nulls = least.iter().any(|row| field(row, column).is_none_or(|value| value == RawBsonRef::Null));
        let (mut rows, nulls_lead) = (Vec::new(), descends == nulls_greatest);
        for label in labels.iter().filter(|_| !(has_nulls && nulls_lead)) {
            rows.extend(self.first_by_index(session, Some(label), limit).await?);
            if rows.len() >= limit {
                rows.truncate(limit);
                return Ok(rows);
            }
        }
        if has_nulls { self.first_by_index(session, None, limit).await } else { Ok(rows) }
    }

    /// The first `limit` rows of the group, or of one label. Reads from the start of the index if its order allows.
    async fn first_by_index(
        self,
        session: &mut dyn Session,
        label: Option<&str>,
        limit: usize,
    ) -> Attempt<Vec<RawDocumentBuf>> {
        let (node, order, fixed) = (self.node, self.scope.order(self.node), usize::from(label.is_some()));
        if !order.can_read_by_index(fixed) {
            return self.chosen(self.find(session, self.query(label)).await?);
        }
        // Read more and more rows until the result is certain: some may be deleted, filtered out or tied in the index.
        let mut read_limit = limit + usize::from(!order.is_exact());
        loop {
            let query = self.query(label).first(read_limit, paths::order(node).split_off(fixed));
            let mut found = self.find(session, query).await?;
            let (count, read) = (found.count, found.last.take());
            let group = self.chosen(found)?;
            let can_stop_reading =
                |(chosen, read): (&RawDocumentBuf, _)| order.can_stop_reading(node, chosen, read, fixed);
            if count < read_limit
                || group.len() == limit && group.last().zip(read.as_deref()).is_some_and(can_stop_reading)
            {
                return Ok(group);
            }
            read_limit = read_limit.saturating_mul(4);
        }
    }
}
