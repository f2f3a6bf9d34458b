//! A valid spec with its names resolved: each view as a tree of joins.

use std::collections::{BTreeMap, BTreeSet};

use super::spec::{self, Projection, Spec, direction};
use crate::error::{PIPELINE_INVALID, Result};

#[derive(Debug)]
pub struct Pipeline {
    pub name: String,
    pub spec: Spec,
    pub views: Vec<View>,
}

#[derive(Debug)]
pub struct View {
    pub name: String,
    /// The root first, and every parent before its children.
    pub nodes: Vec<Node>,
    /// All that decides the documents' content. A view is built again when this text changes.
    pub definition: String,
}

/// The root or an embed.
#[derive(Debug, Default)]
pub struct Node {
    /// The embed's `as`; empty for the root.
    pub path: String,
    /// An index into the pipeline's projections.
    pub projection: usize,
    /// Indexes into the view's nodes.
    pub parent: Option<usize>,
    pub children: Vec<usize>,
    pub many: bool,
    /// The columns by which this node's rows are found: its side of `match`, or the root's key.
    pub columns: Vec<String>,
    /// The parent's side of `match`, in the same order.
    pub parent_columns: Vec<String>,
    pub fields: Option<Vec<String>>,
    pub rename: BTreeMap<String, String>,
    /// Columns and whether each descends, ending with the key.
    pub sort: Vec<(String, bool)>,
    /// Every column that this node shows, joins or sorts by; `None` for all.
    pub used: Option<Vec<String>>,
}

impl Node {
    /// The field that holds this embed in its parent.
    pub fn name(&self) -> &str {
        self.path.rsplit('.').next().unwrap_or_default()
    }
}

impl Pipeline {
    /// Resolves a spec that has passed validation.
    pub fn plan(name: String, spec: Spec) -> Result<Self> {
        let views = spec.views.iter().map(|view| View::plan(view, &spec.projections)).collect::<Result<_>>()?;
        Ok(Self { name, spec, views })
    }

    pub fn projections(&self) -> &[Projection] {
        &self.spec.projections
    }

    /// The projection that a node reads.
    pub fn source(&self, node: &Node) -> &Projection {
        &self.spec.projections[node.projection]
    }
}

impl View {
    fn plan(view: &spec::View, projections: &[Projection]) -> Result<Self> {
        let unknown =
            |what: &str| PIPELINE_INVALID.error(format_args!("view {}: nothing is named {what:?}", view.name));
        let find = |name: &str| projections.iter().position(|p| p.name == name).ok_or_else(|| unknown(name));
        let root = find(&view.from)?;
        let mut nodes = vec![Node {
            projection: root,
            columns: projections[root].key.clone(),
            fields: view.fields.clone(),
            rename: view.rename.clone(),
            ..Node::default()
        }];

        let mut embeds: Vec<&spec::Embed> = view.embed.iter().collect();
        embeds.sort_by_key(|embed| embed.path.matches('.').count());
        for embed in embeds {
            let above = embed.path.rsplit_once('.').map_or("", |(above, _)| above);
            let parent = nodes.iter().position(|node| node.path == above).ok_or_else(|| unknown(above))?;
            let projection = find(embed.many.as_deref().or(embed.one.as_deref()).unwrap_or_default())?;
            let key = &projections[projection].key;
            // In the key's order, a join on the whole key is a look-up by `_id`.
            let mut pairs: Vec<_> = embed.matches.clone().into_iter().collect();
            pairs.sort_by_key(|(own, _)| key.iter().position(|column| column == own));
            let (columns, parent_columns) = pairs.into_iter().unzip();
            let declared = embed.sort.iter().map(|term| direction(term));
            let sort = declared.chain(key.iter().map(|column| (column.as_str(), false)));
            let index = nodes.len();
            nodes[parent].children.push(index);
            nodes.push(Node {
                path: embed.path.clone(),
                projection,
                parent: Some(parent),
                many: embed.many.is_some(),
                columns,
                parent_columns,
                fields: embed.fields.clone(),
                rename: embed.rename.clone(),
                sort: sort.map(|(column, descends)| (column.to_owned(), descends)).collect(),
                ..Node::default()
            });
        }

        for index in 0..nodes.len() {
            nodes[index].used = nodes[index].fields.is_some().then(|| Self::named_columns(&nodes, index));
        }

        let content = spec::View { indexes: Vec::new(), ..view.clone() };
        let definition = serde_json::to_string(&content).map_err(|error| PIPELINE_INVALID.error(error))?;
        Ok(Self { name: view.name.clone(), nodes, definition })
    }

    /// The columns of a node's rows that the view names, each once.
    pub fn named_columns(nodes: &[Node], index: usize) -> Vec<String> {
        let node = &nodes[index];
        let joined = node.children.iter().flat_map(|&child| &nodes[child].parent_columns);
        let sorted = node.sort.iter().map(|(column, _)| column);
        let shown = node.fields.iter().flatten().chain(node.rename.keys());
        BTreeSet::from_iter(shown.chain(&node.columns).chain(joined).chain(sorted)).into_iter().cloned().collect()
    }

    pub fn root(&self) -> &Node {
        &self.nodes[0]
    }

    /// The projections that this view reads.
    pub fn sources(&self) -> BTreeSet<usize> {
        self.nodes.iter().map(|node| node.projection).collect()
    }
}
