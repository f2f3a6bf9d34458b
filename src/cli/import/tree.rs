//! The joins of an imported view as a tree, and their conversion to a pipeline `View`.
//!
//! A *level* is the root or a `many` embed, and has output fields of its own. Each `one` embed is hidden, and read by
//! its level's computed fields. If those need a row from higher in the tree, that row is joined again below the level.

use std::collections::BTreeMap;

use super::cel;
use super::condition::Join;
use super::sources::Sources;
use crate::cli::draft::free_name;
use crate::pipeline::spec::{Constant, Embed, View};

pub const ROOT: usize = 0;

#[derive(Default)]
pub struct Node {
    pub source: usize,
    pub parent: Option<usize>,
    pub is_many: bool,
    pub join: Join,
    /// The name of the Fast Data dependency that this node comes from.
    pub dependency: String,
    /// Each column, with its name in the document.
    pub columns: Vec<(String, String)>,
    pub computed: BTreeMap<String, String>,
    pub constants: BTreeMap<String, Constant>,
    /// The output field of a `many` whose array appears in the document unchanged.
    pub shown_as: Option<String>,
    /// The node's unique name in CEL expressions.
    name: String,
    is_used: bool,
}

#[derive(Default)]
pub struct Tree {
    pub nodes: Vec<Node>,
    /// From a level and a node outside it, to the copy of that node which `reach` joined below the level.
    copies: BTreeMap<(usize, usize), usize>,
}

impl Tree {
    pub fn add(&mut self, dependency: &str, source: usize, parent: Option<usize>, is_many: bool, join: Join) -> usize {
        let plain = dependency.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let plain = plain.trim_start_matches(|letter: char| !letter.is_ascii_alphabetic());
        let wanted = format!("{plain}_{}", if is_many { "rows" } else { "row" });
        let name = free_name(&wanted, |name| self.nodes.iter().any(|node| node.name == name));
        let dependency = dependency.to_owned();
        self.nodes.push(Node { source, parent, is_many, join, dependency, name, ..Node::default() });
        self.nodes.len() - 1
    }

    /// The node, and then its ancestors.
    fn upwards(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |node| self.nodes[*node].parent)
    }

    fn is_level(&self, node: usize) -> bool {
        node == ROOT || self.nodes[node].is_many
    }

    /// Makes `node`'s row readable from `level`. Returns the level itself or a `one` below it, adding joins if needed.
    /// Returns `None` if the path up crosses a join that is not on the parent's key, where a row can have two parents.
    pub fn reach(&mut self, level: usize, node: usize, sources: &Sources) -> Option<usize> {
        if self.upwards(node).find(|above| self.is_level(*above)) == Some(level) {
            return Some(node);
        }
        if let Some(copy) = self.copies.get(&(level, node)) {
            return Some(*copy);
        }
        let Node { source, parent, ref join, ref dependency, .. } = self.nodes[node];
        let (join, dependency) = (join.clone(), dependency.clone());
        let child = self.upwards(level).find(|below| self.nodes[*below].parent == Some(node));
        let (under, join) = match child {
            Some(child) => {
                let pairs = &self.nodes[child].join.matches;
                let back = |key: &String| Some((key.clone(), pairs.iter().find(|(_, own)| *own == key)?.0.clone()));
                let matches = sources.all[source].projection.key.iter().map(back).collect::<Option<_>>()?;
                // A row that is joined through an array can have several parents.
                self.nodes[child].join.may_be_list = None;
                (child, Join { matches, include_deleted: join.include_deleted, ..Join::default() })
            }
            None => (parent.filter(|_| !self.nodes[node].is_many)?, join),
        };
        let under = self.reach(level, under, sources)?;
        let copy = self.add(&dependency, source, Some(under), false, join);
        self.copies.insert((level, node), copy);
        Some(copy)
    }

    pub fn keep(&mut self, node: usize) {
        for above in self.upwards(node).collect::<Vec<_>>() {
            self.nodes[above].is_used = true;
        }
    }

    /// CEL that reads a node below `level`, or one of its columns. It gives `otherwise` if a row on the path is absent.
    pub fn read(&mut self, level: usize, node: usize, column: Option<&str>, otherwise: &str) -> String {
        self.keep(node);
        let nodes: Vec<_> = self.upwards(node).take_while(|above| *above != level).collect();
        let mut steps = nodes.iter().rev().map(|node| self.nodes[*node].name.as_str()).chain(column);
        let (mut path, mut guards) = (steps.next().unwrap_or_default().to_owned(), Vec::new());
        for step in steps {
            guards.push(format!("{path} != null"));
            path = cel::member(&path, step);
        }
        if let Some(column) = column.filter(|column| !self.nodes[node].columns.iter().any(|(own, _)| own == column)) {
            self.nodes[node].columns.push((column.to_owned(), column.to_owned()));
        }
        if guards.is_empty() { path } else { format!("({} ? {path} : {otherwise})", guards.join(" && ")) }
    }

    /// The last part of the embed's `as`, and its `into`.
    fn names(&self, node: usize) -> (&str, Option<&String>) {
        let Node { shown_as, name, .. } = &self.nodes[node];
        let is_free = |shown: &str| !["row", "parent"].contains(&shown) && self.nodes.iter().all(|n| n.name != shown);
        match shown_as {
            Some(shown) if cel::is_identifier(shown) && is_free(shown) => (shown, None),
            _ => (name, shown_as.as_ref()),
        }
    }

    /// The view, without the joins that nothing reads.
    pub fn view(&self, name: String, sources: &Sources) -> View {
        let embed = |index: usize| {
            let node = &self.nodes[index];
            let mut path: Vec<_> = self.upwards(index).take_while(|n| *n != ROOT).map(|n| self.names(n).0).collect();
            path.reverse();
            let projection = Some(sources.all[node.source].projection.name.clone());
            let (one, many) = if node.is_many { (None, projection) } else { (projection, None) };
            let Join { mut matches, match_any, may_be_list, .. } = node.join.clone();
            let match_any = match_any.or_else(|| matches.remove_entry(&may_be_list?)).into_iter().collect();
            Embed {
                path: path.join("."),
                one,
                many,
                matches,
                match_any,
                fields: Some(node.columns.iter().map(|(column, _)| column.clone()).collect()),
                rename: node.columns.iter().filter(|(column, shown)| column != shown).cloned().collect(),
                filter: (!node.join.tests.is_empty()).then(|| node.join.tests.join(" && ")),
                computed: node.computed.clone(),
                constants: node.constants.clone(),
                hidden: node.shown_as.is_none() && node.parent.is_some_and(|parent| self.is_level(parent)),
                into: self.names(index).1.cloned(),
                include_deleted: node.join.include_deleted,
                ..Embed::default()
            }
        };
        let mut embeds: Vec<_> = (1..self.nodes.len()).filter(|index| self.nodes[*index].is_used).map(embed).collect();
        embeds.sort_by(|a, b| a.path.split('.').cmp(b.path.split('.')));
        let Embed { one, fields, rename, computed, constants, .. } = embed(ROOT);
        let from = one.unwrap_or_default();
        View { name, from, fields, rename, computed, constants, embed: embeds, ..View::default() }
    }
}
