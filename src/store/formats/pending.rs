//! Pending keys: the join keys of changed rows, kept in the checkpoint from the rows' commit until their triggers are
//! sent. After a crash in between, the partition's next owner sends the triggers.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Bytes;
use super::row::Version;
use crate::base::error::{INTERNAL, Result};
use crate::base::value::Key;
use crate::pipeline::Pipeline;

/// When the oldest change behind some keys happened, in milliseconds since 1970. Only metrics use it.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Times {
    /// The Kafka record's timestamp.
    pub record: Option<i64>,
    /// The commit time in the source database.
    pub commit: Option<i64>,
}

impl Times {
    pub fn of(version: &Version) -> Self {
        let commit = version.source.time.filter(|_| version.source.snapshot.is_none());
        Self { record: Some(version.time), commit: commit.map(|micros| micros / 1000) }
    }

    pub fn earliest(self, other: Self) -> Self {
        let earliest = |a: Option<i64>, b| a.into_iter().chain(b).min();
        Self { record: earliest(self.record, other.record), commit: earliest(self.commit, other.commit) }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Pending {
    /// By view and node: the old and new values of the node's join columns (`Node::columns`).
    pub keys: BTreeMap<(usize, usize), BTreeSet<Key>>,
    pub time: Times,
}

/// The stored form of `Pending`. It identifies views and nodes by name, because indexes change with the pipeline.
#[derive(Serialize, Deserialize)]
struct Stored {
    time: Option<i64>,
    #[serde(default)]
    commit: Option<i64>,
    nodes: Vec<StoredNode>,
}

#[derive(Serialize, Deserialize)]
struct StoredNode {
    view: String,
    path: String,
    keys: Vec<Bytes>,
}

impl Pending {
    pub fn add(&mut self, view: usize, node: usize, key: Key, time: Times) {
        self.keys.entry((view, node)).or_default().insert(key);
        self.time = self.time.earliest(time);
    }

    pub fn merge(&mut self, other: Self) {
        for (node, keys) in other.keys {
            self.keys.entry(node).or_default().extend(keys);
        }
        self.time = self.time.earliest(other.time);
    }

    pub fn merged(all: impl Iterator<Item = Self>) -> Self {
        let mut merged = Self::default();
        all.for_each(|each| merged.merge(each));
        merged
    }

    /// The names of the views that have keys.
    pub fn views(&self, pipeline: &Pipeline) -> Vec<String> {
        let views = BTreeSet::from_iter(self.keys.keys().map(|(view, _)| *view));
        views.into_iter().map(|view| pipeline.views[view].name.clone()).collect()
    }

    /// One view's keys, with a set for each of its nodes.
    pub fn by_node(&self, pipeline: &Pipeline, view: usize) -> Vec<BTreeSet<Key>> {
        let nodes = 0..pipeline.views[view].nodes.len();
        nodes.map(|node| self.keys.get(&(view, node)).cloned().unwrap_or_default()).collect()
    }

    /// `None` when there are no keys.
    pub fn to_bytes(&self, pipeline: &Pipeline) -> Result<Option<Bytes>> {
        let node = |(&(view, node), keys): (&(usize, usize), &BTreeSet<Key>)| StoredNode {
            view: pipeline.views[view].name.clone(),
            path: pipeline.views[view].nodes[node].path.clone(),
            keys: keys.iter().map(|key| key.as_bytes().to_vec().into()).collect(),
        };
        let stored =
            Stored { time: self.time.record, commit: self.time.commit, nodes: self.keys.iter().map(node).collect() };
        Ok(if stored.nodes.is_empty() { None } else { Some(super::write(&stored)?.into_bytes().into()) })
    }

    /// Drops keys that no longer fit the pipeline. Their view has changed, so it is backfilled anyway.
    pub fn from_bytes(bytes: &[u8], pipeline: &Pipeline) -> Result<Self> {
        let damaged = || INTERNAL.error("a checkpoint's pending keys are damaged");
        let stored: Stored =
            super::read(bson::RawDocument::from_bytes(bytes).map_err(|_| damaged())?, "a pending list")?;
        let mut pending = Self { time: Times { record: stored.time, commit: stored.commit }, ..Self::default() };
        for entry in stored.nodes {
            let Some(view) = pipeline.views.iter().position(|view| view.name == entry.view) else { continue };
            let nodes = &pipeline.views[view].nodes;
            let Some(node) = nodes.iter().position(|node| node.path == entry.path) else { continue };
            for bytes in &entry.keys {
                let key = Key::from_bytes(bytes).ok_or_else(damaged)?;
                if key.values().count() == nodes[node].columns.len() {
                    pending.keys.entry((view, node)).or_default().insert(key);
                }
            }
        }
        Ok(pending)
    }
}
