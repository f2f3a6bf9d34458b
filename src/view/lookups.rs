//! Caches lookup rows from one large build to the next. For example, many order lines embed the same few products.
//!
//! A projection's rows change only in a transaction that also writes one of its checkpoints. So cached rows are valid
//! while a build's snapshot shows the same tokens. `prune` is the exception: it writes the view's checkpoints instead,
//! which makes the worker take those partitions over again, and that clears the cache.

use std::collections::{BTreeMap, BTreeSet};

use super::read::{self, Room, Rows};
use super::select::Scope;
use crate::base::error::Attempt;
use crate::base::value::Key;
use crate::pipeline::{self, Node, View};
use crate::store::Session;
use crate::store::formats::checkpoint;

/// The cache's size for one lane, over all its views.
const MAX_BYTES: usize = 8 << 20;
/// The approximate overhead of a cached key, besides its own bytes and its rows.
const BYTES_PER_KEY: usize = 160;

pub struct LookupCache {
    /// A read of fewer keys bypasses the cache, as checking the tokens would cost more than reading the rows.
    min_keys: usize,
    /// By view name and embed path.
    tables: BTreeMap<(String, String), Table>,
}

#[derive(Default)]
struct Table {
    tokens: Vec<i64>,
    /// A key that matches nothing has an empty group.
    rows: Rows,
    bytes: usize,
}

/// Whether many parents may share one of the node's rows: it is a `one` that is not joined on its parent's whole key.
pub fn is_lookup(view: &View, node: &Node) -> bool {
    let parent = node.parent.map(|parent| &view.nodes[parent]);
    let is_shared = parent.is_some_and(|parent| !parent.key.iter().all(|column| node.parent_columns.contains(column)));
    // A step writes a view's documents without that view's checkpoints, so only a projection's tokens tell of changes.
    !node.many && is_shared && matches!(node.table, pipeline::Table::Projection(_))
}

impl LookupCache {
    pub fn new(batch_records: usize) -> Self {
        Self { min_keys: (batch_records / 16).max(1), tables: BTreeMap::new() }
    }

    /// A disabled cache: every row is read from MongoDB.
    pub fn none() -> Self {
        Self::new(usize::MAX)
    }

    /// `read::read_node` through the cache. Call it in a transaction, so that tokens and rows come from one snapshot.
    pub(super) async fn read_node(
        &mut self,
        session: &mut dyn Session,
        scope: Scope<'_>,
        node: &Node,
        mut keys: BTreeSet<Key>,
        room: &mut Room,
    ) -> Attempt<Rows> {
        if keys.len() < self.min_keys || !is_lookup(scope.view, node) {
            return read::read_node(session, scope, node, keys, room).await;
        }
        let source = scope.pipeline.collection(node.table);
        let checkpoints = checkpoint::load_without_pending(session, &scope.pipeline.name, &[source]).await?;
        let tokens: Vec<_> = checkpoints.iter().map(|checkpoint| checkpoint.token).collect();
        let name = (scope.view.name.clone(), node.path.clone());
        let kept = self.tables.remove(&name).filter(|table| table.tokens == tokens);
        let free = MAX_BYTES.saturating_sub(self.tables.values().map(|table| table.bytes).sum());
        let table = self.tables.entry(name).or_insert(kept.unwrap_or(Table { tokens, ..Table::default() }));

        let mut rows = Rows::with_capacity(keys.len());
        for key in keys.extract_if(.., |key| table.rows.contains_key(key)) {
            let group = table.rows[&key].clone();
            room.take(&group)?;
            rows.insert(key, group);
        }
        let found = read::read_node(session, scope, node, keys.clone(), room).await?;
        for key in keys {
            let group = found.get(&key).map_or(&[][..], Vec::as_slice);
            let bytes = BYTES_PER_KEY + key.as_bytes().len() + read::bytes(group);
            if table.bytes + bytes <= free {
                table.bytes += bytes;
                table.rows.insert(key, group.to_vec());
            }
        }
        rows.extend(found);
        Ok(rows)
    }
}
