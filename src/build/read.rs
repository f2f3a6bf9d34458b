//! Reads the rows of one level of a view.

use std::collections::{BTreeSet, HashMap};

use bson::RawDocumentBuf;

use super::select::Scope;
use crate::error::Attempt;
use crate::pipeline::Node;
use crate::state::row;
use crate::store::Session;
use crate::value::Key;

/// A query costs about as much as reading this many rows.
const ROWS_PER_QUERY: usize = 32;

/// The rows of one node, arranged, by the value of its `columns`.
pub type Rows = HashMap<Key, Vec<RawDocumentBuf>>;

fn grouped(scope: Scope<'_>, node: &Node, documents: &[RawDocumentBuf]) -> Attempt<Rows> {
    let mut rows = Rows::new();
    for columns in documents.iter().filter_map(|document| row::seen_by(node, document)) {
        if let Some(key) = Key::of(&columns, &node.columns) {
            rows.entry(key).or_default().push(columns);
        }
    }
    // In the documents' order of keys, so that the same failure is met first each time.
    let mut groups: Vec<_> = rows.iter_mut().collect();
    if node.filter.is_some() {
        groups.sort_by_key(|(key, _)| *key);
    }
    for (_, group) in groups {
        *group = scope.arrange(node, std::mem::take(group))?;
    }
    Ok(rows)
}

pub fn bytes(documents: &[RawDocumentBuf]) -> usize {
    documents.iter().map(|document| document.as_bytes().len()).sum()
}

/// Takes what it keeps off `room`, and fails with `TooLarge` when that is not enough.
pub async fn level(
    session: &mut dyn Session,
    scope: Scope<'_>,
    node: &Node,
    keys: BTreeSet<Key>,
    room: &mut usize,
) -> Attempt<Rows> {
    let query = |keys| row::query(scope.pipeline.source(node), &node.columns, keys, node.used.as_deref());
    let limit = node.limit.filter(|_| node.reads_first);
    // Most groups are small, and then one query for all of them is cheapest.
    if limit.is_none() || keys.len() > 1 {
        let mut all = query(keys.iter().cloned().collect());
        all.limit = limit.map(|limit| keys.len().saturating_mul(ROWS_PER_QUERY.max(limit.saturating_mul(2))));
        let (most, documents) = (all.limit, session.find(all, *room).await?);
        if most.is_none_or(|most| documents.len() < most) {
            *room -= bytes(&documents);
            return grouped(scope, node, &documents);
        }
    }
    let (mut rows, limit) = (Rows::new(), limit.unwrap_or_default());
    for key in keys {
        // Rows that are deleted or filtered out make it look further.
        let mut reach = limit;
        loop {
            let documents = session.find(query(vec![key.clone()]).first(reach, row::order(node)), *room).await?;
            let group = grouped(scope, node, &documents)?.remove(&key).unwrap_or_default();
            if group.len() == limit || documents.len() < reach {
                *room = room.saturating_sub(bytes(&group));
                rows.insert(key, group);
                break;
            }
            reach = reach.saturating_mul(4);
        }
    }
    Ok(rows)
}
