//! Reads the blocks of aggregation.json. A block has `dependencies` (projections or other blocks) and a `mapping` of
//! output fields. A block is read again at each place that uses it, with the dependencies in scope there.

use std::collections::BTreeSet;

use super::expr::{Expr, Select};
use super::located::At;
use super::relations::Relation;
use super::sources::Sources;
use super::tree::Tree;
use crate::pipeline::suggestion;

/// Limits the total work, which doubles at each level if every block uses the next block twice.
const MAX_STEPS: usize = 20_000;
const MAX_NODES: usize = 1000;
const MAX_DEPTH: usize = 16;
const MAX_DEPENDENCIES: usize = 200;

/// The rows of a projection dependency: those of a node of the tree, none, or a choice made by `_select`.
#[derive(Clone)]
pub enum Rows {
    Node(usize),
    Nothing,
    Select(Select<Rows>),
}

impl Rows {
    pub fn nodes(&self) -> Vec<usize> {
        match self {
            Self::Node(node) => vec![*node],
            Self::Nothing => Vec::new(),
            Self::Select(select) => select.values().flat_map(Self::nodes).collect(),
        }
    }
}

#[derive(Clone)]
pub enum Binding {
    Rows(Rows),
    Block,
    /// The dependency could not be converted. That has been reported, and whatever uses it is left out.
    Lost,
}

#[derive(Clone, Default)]
pub struct Scope<'a> {
    /// The dependencies, outermost first.
    pub names: Vec<(&'a str, Binding)>,
    /// The enclosing blocks, to detect cycles.
    blocks: Vec<&'a str>,
    /// The node whose fields are being mapped.
    pub level: usize,
}

impl Scope<'_> {
    pub fn get(&self, name: &str) -> Option<&Binding> {
        self.names.iter().rfind(|(own, _)| *own == name).map(|(_, binding)| binding)
    }

    pub fn suggest(&self, wrong: &str) -> String {
        suggestion(wrong, &self.names.iter().map(|(name, _)| *name).collect::<Vec<_>>())
    }
}

/// The state of converting one view. `dependency`, `mapping` and `view` add more methods.
pub struct Reader<'a, 's> {
    /// The file's `config`.
    pub blocks: At<'a>,
    pub relations: Option<Vec<Relation<'a>>>,
    pub sources: &'s mut Sources,
    pub tree: Tree,
    /// Each key of the view's identifier, with the root's column that holds it.
    pub identifier: Vec<(String, String)>,
    pub used_blocks: BTreeSet<&'a str>,
    pub steps: usize,
}

type Dependencies<'a> = Vec<(&'a str, At<'a>)>;

/// A block's dependencies: first those in `dependencyOrder`, then the rest.
pub fn dependencies<'a>(block: &At<'a>) -> Option<Dependencies<'a>> {
    block.object(&["dependencies", "mapping", "joinDependency", "dependencyOrder"])?;
    let mut dependencies = block.entries_of("dependencies");
    if dependencies.len() > MAX_DEPENDENCIES {
        return block.invalid(format_args!("it has over {MAX_DEPENDENCIES} dependencies"));
    }
    let names: Vec<_> = dependencies.iter().map(|(name, _)| *name).collect();
    let named = |at: At<'a>| {
        let name = at.text()?;
        let unknown = || at.invalid(format_args!("there is no dependency {name:?}; {}", suggestion(name, &names)));
        names.contains(&name).then_some(name).or_else(unknown)
    };
    if let Some(join) = block.get("joinDependency") {
        named(join)?;
    }
    let order = block.get("dependencyOrder").and_then(|order| order.items()).unwrap_or_default();
    let order: Vec<_> = order.into_iter().filter_map(named).collect();
    dependencies.sort_by_key(|(name, _)| order.iter().position(|listed| listed == name).unwrap_or(usize::MAX));
    Some(dependencies)
}

impl<'a> Reader<'a, '_> {
    pub fn count_steps(&mut self, steps: usize) -> Option<()> {
        self.steps += steps;
        if self.steps > MAX_STEPS || self.tree.nodes.len() > MAX_NODES {
            return self.blocks.invalid("the blocks expand to far more than one view can hold");
        }
        Some(())
    }

    /// The output of the block `name`, which a mapping refers to at `at`.
    pub fn block(&mut self, name: &'a str, at: &At<'a>, scope: &Scope<'a>) -> Option<Expr> {
        let mut scope = scope.clone();
        let earlier = scope.blocks.iter().position(|open| *open == name);
        scope.blocks.push(name);
        if let Some(first) = earlier {
            return at.invalid(format_args!("blocks contain each other: {}", scope.blocks[first..].join(" > ")));
        }
        if scope.blocks.len() > MAX_DEPTH {
            return at.invalid(format_args!("blocks nest at most {MAX_DEPTH} deep"));
        }
        self.used_blocks.insert(name);
        let block = self.blocks.get(name)?;
        let pending = dependencies(&block)?;
        if block.get("joinDependency").is_none() {
            block.note("without a joinDependency, the block becomes one nested object");
        }
        self.resolve_remaining(&block, pending, scope)
    }

    pub fn root_block(&mut self, name: &'a str, pending: Dependencies<'a>, root: &'a str) -> Option<Expr> {
        self.used_blocks.insert(name);
        let names = vec![(root, Binding::Rows(Rows::Node(0)))];
        self.resolve_remaining(&self.blocks.get(name)?, pending, Scope { names, blocks: vec![name], level: 0 })
    }

    /// Resolves the `pending` dependencies, then the mapping. Those after the `joinDependency` apply per row.
    fn resolve_remaining(
        &mut self,
        block: &At<'a>,
        mut pending: Dependencies<'a>,
        mut scope: Scope<'a>,
    ) -> Option<Expr> {
        let join = block.get("joinDependency").and_then(|join| join.value.as_str());
        while !pending.is_empty() {
            self.count_steps(1)?;
            // Resolve a dependency only after the one that it joins from, even if it is listed first.
            let next = pending.iter().position(|(name, at)| self.is_ready(name, at, &scope)).unwrap_or(0);
            let (name, at) = pending.remove(next);
            let binding = self.dependency(name, &at, &scope, join == Some(name));
            match (binding, join == Some(name)) {
                (Binding::Rows(rows), true) => return self.arrays(&rows, name, block, &pending, &scope),
                (Binding::Block, true) => return at.invalid("the joinDependency must be a projection"),
                (Binding::Lost, true) => {
                    // Read the rest of the block anyway, to report its other problems.
                    scope.names.push((name, Binding::Lost));
                    self.resolve_remaining(block, pending, scope);
                    return None;
                }
                (binding, false) => scope.names.push((name, binding)),
            }
        }
        self.object(&block.need("mapping")?, &scope)
    }

    fn arrays(
        &mut self,
        rows: &Rows,
        name: &'a str,
        block: &At<'a>,
        pending: &Dependencies<'a>,
        scope: &Scope<'a>,
    ) -> Option<Expr> {
        match rows {
            Rows::Nothing => Some(Expr::Constant(serde_json::json!([]))),
            Rows::Select(select) => {
                self.count_steps(select.size())?;
                select.try_map(|rows| self.arrays(rows, name, block, pending, scope)).map(Expr::Select)
            }
            Rows::Node(level) => {
                let mut scope = Scope { level: *level, ..scope.clone() };
                scope.names.push((name, Binding::Rows(rows.clone())));
                let element = self.resolve_remaining(block, pending.clone(), scope)?;
                self.show(*level, element, &block.get("mapping")?);
                Some(Expr::Rows(*level))
            }
        }
    }
}
