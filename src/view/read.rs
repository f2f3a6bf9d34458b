//! Reads one node's rows for all the documents of a build, usually in one query. A *group* is the rows that share one
//! join key, such as one customer's orders. With a `limit`, only the first rows of a large group are read, by index.

use std::collections::{BTreeSet, HashMap};

use bson::{RawBsonRef, RawDocumentBuf};

use super::select::Scope;
use crate::base::error::Attempt;
use crate::base::value::{Key, field};
use crate::pipeline::{Node, paths};
use crate::store::formats::row;
use crate::store::{Query, Session};

/// A query costs about as much as reading this many rows.
const ROWS_PER_QUERY: usize = 32;

/// One node's groups, by the value of the node's join `columns`. Each has been through `Scope::sort_and_select`.
pub type Rows = HashMap<Key, Vec<RawDocumentBuf>>;

fn grouped(scope: Scope<'_>, node: &Node, documents: &[RawDocumentBuf]) -> Attempt<Rows> {
    let mut rows = Rows::new();
    for columns in documents.iter().filter_map(|document| row::seen_by(node, document)) {
        if let Some(key) = Key::of(&columns, &node.columns) {
            rows.entry(key).or_default().push(scope.order(node).typed(columns));
        }
    }
    // A `where` can fail. Go through the groups in key order, so that every attempt reports the same failure.
    let mut groups: Vec<_> = rows.iter_mut().collect();
    if node.filter.is_some() {
        groups.sort_by_key(|(key, _)| *key);
    }
    for (_, group) in groups {
        *group = scope.sort_and_select(node, std::mem::take(group))?;
    }
    Ok(rows)
}

pub fn bytes(documents: &[RawDocumentBuf]) -> usize {
    documents.iter().map(|document| document.as_bytes().len()).sum()
}

/// Reads the groups of `keys`. Subtracts their size from the byte budget `bytes_left`, or fails with `TooLarge`.
pub async fn read_node(
    session: &mut dyn Session,
    scope: Scope<'_>,
    node: &Node,
    keys: BTreeSet<Key>,
    bytes_left: &mut usize,
) -> Attempt<Rows> {
    let (source, order) = (scope.pipeline.source(node), scope.order(node));
    let limit = node.limit.filter(|_| node.limits_by_index);
    // Most groups are small, so try one query for all keys. If it reaches its cap, read each group on its own below.
    if limit.is_none() || keys.len() > 1 || !order.is_exact() {
        let mut all = row::query(source, &node.columns, keys.iter().cloned().collect(), node.used.as_deref());
        all.limit = limit.map(|limit| keys.len().saturating_mul(ROWS_PER_QUERY.max(limit.saturating_mul(2))));
        let (most, documents) = (all.limit, session.find(all, *bytes_left).await?);
        if most.is_none_or(|most| documents.len() < most) {
            *bytes_left -= bytes(&documents);
            return grouped(scope, node, &documents);
        }
    }
    let mut rows = Rows::new();
    for key in keys {
        let group =
            Group { scope, node, key: &key, bytes_left: *bytes_left }.first(session, limit.unwrap_or_default()).await?;
        *bytes_left = bytes_left.saturating_sub(bytes(&group));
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
    bytes_left: usize,
}

impl Group<'_> {
    /// The query for the whole group, or only for its rows that have `label` in the first sort column.
    fn query(self, label: Option<&str>) -> Query {
        let first = self.node.order().map(|(column, _)| column).take(usize::from(label.is_some()));
        let columns: Vec<_> = self.node.columns.iter().chain(first).cloned().collect();
        let key = Key::new(self.key.values().chain(label.map(RawBsonRef::String)));
        row::query(self.scope.pipeline.source(self.node), &columns, Vec::from_iter(key), self.node.used.as_deref())
    }

    fn chosen(self, documents: &[RawDocumentBuf]) -> Attempt<Vec<RawDocumentBuf>> {
        Ok(grouped(self.scope, self.node, documents)?.remove(self.key).unwrap_or_default())
    }

    /// The group's first `limit` rows. An index sorts an enum's labels as text, not in their declared order, so if the
    /// first sort column is an enum, the rows are read one label at a time.
    async fn first(self, session: &mut dyn Session, limit: usize) -> Attempt<Vec<RawDocumentBuf>> {
        let labels = &self.scope.order(self.node).labels;
        let Some((column, descends)) = self.node.order().next().filter(|_| !labels.is_empty()) else {
            return self.first_by_index(session, None, limit).await;
        };
        let least =
            session.find(self.query(None).first(1, vec![(paths::path(column), false)]), self.bytes_left).await?;
        let has_nulls = least.iter().any(|row| field(row, column).is_none_or(|value| value == RawBsonRef::Null));
        let (mut rows, nulls_lead) = (Vec::new(), descends == self.node.nulls_greatest.contains(column));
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
            return self.chosen(&session.find(self.query(label), self.bytes_left).await?);
        }
        // Read more and more rows until the result is certain: some may be deleted, filtered out or tied in the index.
        let mut read_limit = limit + usize::from(!order.is_exact());
        loop {
            let query = self.query(label).first(read_limit, paths::order(node).split_off(fixed));
            let documents = session.find(query, self.bytes_left).await?;
            let (group, read) = (self.chosen(&documents)?, documents.last().map(|last| row::cells(last)));
            let can_stop_reading =
                |(chosen, read): (&RawDocumentBuf, _)| order.can_stop_reading(node, chosen, read, fixed);
            if documents.len() < read_limit
                || group.len() == limit && group.last().zip(read.as_deref()).is_some_and(can_stop_reading)
            {
                return Ok(group);
            }
            read_limit = read_limit.saturating_mul(4);
        }
    }
}
