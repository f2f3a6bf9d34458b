//! Keeps the rows of lookup tables from one large build to the next, since most documents share them.
//!
//! A projection's rows change only together with one of its checkpoints. So if a snapshot holds the same tokens as the
//! one that rows were read in, it holds the same rows. `prune` is the exception: it changes the view's checkpoints
//! instead, and all is forgotten whenever one of those is taken up afresh.

use std::collections::{BTreeMap, BTreeSet};

use super::read::{self, Rows};
use super::select::Scope;
use crate::base::error::{Attempt, Fault};
use crate::base::value::Key;
use crate::pipeline::Node;
use crate::store::Session;
use crate::store::formats::checkpoint;

/// For one worker, over all its views.
const MAX_BYTES: usize = 8 << 20;
/// About what a kept key takes besides its own bytes and its rows'.
const BYTES_PER_KEY: usize = 160;

pub struct LookupCache {
    /// Fewer keys than this cost less to read than the tokens do.
    min_keys: usize,
    /// By view and embed.
    tables: BTreeMap<(String, String), Table>,
}

#[derive(Default)]
struct Table {
    tokens: Vec<i64>,
    /// A key that matches nothing has an empty group.
    rows: Rows,
    bytes: usize,
}

/// Whether many parents may share one of the node's rows.
fn is_lookup(scope: Scope<'_>, node: &Node) -> bool {
    let parent = node.parent.map(|parent| scope.pipeline.source(&scope.view.nodes[parent]));
    !node.many && parent.is_some_and(|parent| !parent.key.iter().all(|column| node.parent_columns.contains(column)))
}

impl LookupCache {
    pub fn new(batch_records: usize) -> Self {
        Self { min_keys: (batch_records / 16).max(1), tables: BTreeMap::new() }
    }

    /// Keeps nothing, so every row is read.
    pub fn none() -> Self {
        Self::new(usize::MAX)
    }

    pub fn forget(&mut self) {
        self.tables.clear();
    }

    /// Like `read::level`. It must be called in a transaction.
    pub(super) async fn level(
        &mut self,
        session: &mut dyn Session,
        scope: Scope<'_>,
        node: &Node,
        mut keys: BTreeSet<Key>,
        room: &mut usize,
    ) -> Attempt<Rows> {
        if keys.len() < self.min_keys || !is_lookup(scope, node) {
            return read::level(session, scope, node, keys, room).await;
        }
        let checkpoints =
            checkpoint::load_without_pending(session, &scope.pipeline.name, &[&scope.pipeline.source(node).name])
                .await?;
        let tokens: Vec<_> = checkpoints.iter().map(|checkpoint| checkpoint.token).collect();
        let name = (scope.view.name.clone(), node.path.clone());
        let kept = self.tables.remove(&name).filter(|table| table.tokens == tokens);
        let free = MAX_BYTES.saturating_sub(self.tables.values().map(|table| table.bytes).sum());
        let table = self.tables.entry(name).or_insert(kept.unwrap_or(Table { tokens, ..Table::default() }));

        let mut rows = Rows::with_capacity(keys.len());
        for key in keys.extract_if(.., |key| table.rows.contains_key(key)) {
            let group = table.rows[&key].clone();
            *room = room.checked_sub(read::bytes(&group)).ok_or(Fault::TooLarge)?;
            rows.insert(key, group);
        }
        let found = read::level(session, scope, node, keys.clone(), room).await?;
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
