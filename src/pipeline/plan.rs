//! Resolves a validated `Spec` into the `Pipeline` that the stages use, in which each view is a tree of joins.

use std::collections::BTreeSet;

use itertools::Itertools;
use regex::Regex;

use super::spec::{self, Projection, Spec};
use super::{Node, Placement, suggestion};
use crate::base::error::{PIPELINE_INVALID, Result};
use crate::pipeline::expression::Input;

/// The fields that `timestamps: true` adds to a view's documents.
pub const TIMESTAMPS: [&str; 2] = ["createdAt", "updatedAt"];
/// Kafka's internal topics.
const INTERNAL_TOPICS: [&str; 3] = ["__consumer_offsets", "__transaction_state", "__share_group_state"];

#[derive(Debug)]
pub struct Pipeline {
    pub name: String,
    pub spec: Spec,
    pub views: Vec<View>,
    /// Each projection's compiled `topicPattern`.
    patterns: Vec<Option<Regex>>,
}

#[derive(Debug)]
pub struct View {
    pub name: String,
    /// The root first, and every parent before its children.
    pub nodes: Vec<Node>,
    /// Everything that determines the documents' content, serialised. The view is rebuilt when this text changes.
    pub definition: String,
    /// Whether the view has expressions or aggregates.
    pub has_expressions: bool,
    /// Whether the view has expressions or aggregates, or sorts the rows of any embed.
    pub compares: bool,
}

/// Compiles a `topicPattern` so that it matches only whole topic names.
pub fn topic_regex(pattern: &str) -> Result<Regex, String> {
    // Check the pattern by itself first: `a)|(b` is invalid, but would compile inside the added brackets.
    let regex = Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
    regex.map_err(|error| error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned())
}

impl Pipeline {
    /// Whether any projection or view has `publish`.
    pub fn publishes(&self) -> bool {
        let projections = self.projections().iter().map(|projection| &projection.publish);
        projections.chain(self.spec.views.iter().map(|view| &view.publish)).any(Option::is_some)
    }

    /// Resolves a spec that has passed validation.
    pub fn plan(name: String, spec: Spec) -> Result<Self> {
        let plan = |view: &spec::View| {
            View::plan(view, &spec.projections).map_err(|why| PIPELINE_INVALID.error(why).within(&view.name))
        };
        let views = spec.views.iter().map(plan).collect::<Result<_>>()?;
        let pattern = |projection: &Projection| {
            let pattern = projection.topic_pattern.as_deref().map(topic_regex).transpose();
            pattern.map_err(|why| PIPELINE_INVALID.error(why).within(&projection.name))
        };
        let patterns = spec.projections.iter().map(pattern).collect::<Result<_>>()?;
        Ok(Self { name, spec, views, patterns })
    }

    /// The projections that list or match a topic. Patterns never match Kafka's internal topics, or the pipeline's
    /// heartbeat and `publish` topics.
    pub fn claimants(&self, topic: &str) -> Vec<usize> {
        let holds_no_rows = || {
            let Spec { sources, projections, views } = &self.spec;
            let published =
                projections.iter().flat_map(|it| &it.publish).chain(views.iter().flat_map(|it| &it.publish));
            let heartbeats = sources.iter().flat_map(|source| &source.heartbeat_topic);
            INTERNAL_TOPICS.contains(&topic)
                || published.map(|publish| &publish.topic).chain(heartbeats).any(|own| own == topic)
        };
        let claims = |index: &usize| match &self.patterns[*index] {
            Some(pattern) => pattern.is_match(topic) && !holds_no_rows(),
            None => self.projections()[*index].listed_topics().iter().any(|listed| listed == topic),
        };
        (0..self.patterns.len()).filter(claims).collect()
    }

    pub fn projections(&self) -> &[Projection] {
        &self.spec.projections
    }

    /// The names of the views that read a projection.
    pub fn readers(&self, projection: usize) -> Vec<&str> {
        let readers = self.views.iter().filter(|view| view.nodes.iter().any(|node| node.projection == projection));
        readers.map(|view| view.name.as_str()).collect()
    }

    /// The heartbeat topic of the connector that writes a projection's topics.
    pub fn heartbeat_topic(&self, projection: usize) -> Option<&String> {
        self.spec.source_of(&self.projections()[projection])?.heartbeat_topic.as_ref()
    }

    /// The projection that a node reads.
    pub fn source(&self, node: &Node) -> &Projection {
        &self.spec.projections[node.projection]
    }
}

impl View {
    fn plan(view: &spec::View, projections: &[Projection]) -> Result<Self, String> {
        let unknown = |what: &str| format!("nothing is named {what:?}");
        let find = |name: &str| projections.iter().position(|p| p.name == name).ok_or_else(|| unknown(name));
        let root = find(&view.from)?;
        let mut nodes = vec![Node::root(view, root, &projections[root].key)?];

        for embed in view.embed.iter().sorted_by_key(|embed| embed.path.matches('.').count()) {
            let above = embed.path.rsplit_once('.').map_or("", |(above, _)| above);
            let parent = nodes.iter().position(|node| node.path == above).ok_or_else(|| unknown(above))?;
            let projection = find(embed.many.as_deref().or(embed.one.as_deref()).unwrap_or_default())?;
            let index = nodes.len();
            nodes[parent].children.push(index);
            nodes.push(Node::embed(embed, parent, projection, &projections[projection].key)?);
        }

        nodes[0].taken.extend(TIMESTAMPS.into_iter().filter(|_| view.timestamps).map(str::to_owned));
        for index in (0..nodes.len()).rev() {
            let taken = Self::taken(&nodes, index);
            nodes[index].taken.extend(taken);
            // An embed that shows no columns reads only those that the view names, and ignores changes to the others.
            let node = &nodes[index];
            let is_read_whole = node.parent.is_none_or(|parent| nodes[parent].computes_from(node.name()));
            let shows_none = node.value.is_some() || node.placement == Placement::Hidden && !is_read_whole;
            let is_narrow = node.fields.is_some() || shows_none;
            // Reject a computed field that reads a field which this embed does not show: it would always be null.
            let is_missing =
                |name: &&str| !node.taken.contains(*name) && Self::column_shown_as(&nodes, index, name).is_none();
            let missing = Self::read_by_parent(&nodes, index).find(is_missing);
            if let Some(name) = missing.filter(|_| !Self::has_unlisted_flattened_columns(&nodes, index)) {
                let shown = Vec::from_iter(node.taken.iter().map(String::as_str));
                return Err(format!("the embed {} shows no field {name:?}; {}", node.path, suggestion(name, &shown)));
            }
            nodes[index].used = is_narrow.then(|| Self::named_columns(&nodes, index));
        }

        let content = spec::View { indexes: Vec::new(), publish: None, ..view.clone() };
        let has_expressions =
            nodes.iter().any(|node| node.expressions().next().is_some() || !node.aggregates.is_empty());
        let compares = has_expressions || nodes[1..].iter().any(|node| node.order().next().is_some());
        // Stored format 1 sorted and computed some values differently. The suffix " 2" gets such views rebuilt.
        let is_revised = has_expressions || view.embed.iter().any(|embed| !embed.sort.is_empty());
        let definition =
            serde_json::to_string(&content).map_err(|error| error.to_string())? + if is_revised { " 2" } else { "" };
        Ok(Self { name: view.name.clone(), nodes, definition, has_expressions, compares })
    }

    /// Computes `Node::taken` for a node. The node's flattened children must have been computed already.
    fn taken(nodes: &[Node], index: usize) -> Vec<String> {
        let node = &nodes[index];
        let mut names: Vec<_> = node.rename.values().collect();
        names.extend(node.computed.iter().map(|(name, _)| name).chain(node.constants.iter().map(|(name, _)| name)));
        for child in node.children.iter().map(|&child| &nodes[child]) {
            names.extend(child.aggregates.iter().map(|(name, _)| name));
            match &child.placement {
                Placement::Field(name) => names.push(name),
                Placement::Flattened => names.extend(&child.taken),
                Placement::Hidden => {}
            }
        }
        let listed = node.fields.iter().flatten().filter(|column| !node.rename.contains_key(*column)).cloned();
        names.into_iter().filter_map(|name| name.split('.').next()).map(str::to_owned).chain(listed).collect()
    }

    /// The columns of a node's rows that the view names, each once.
    pub fn named_columns(nodes: &[Node], index: usize) -> Vec<String> {
        let node = &nodes[index];
        let children = || node.children.iter().map(|&child| &nodes[child]);
        let mut named = node.fields.iter().flatten().chain(node.rename.keys()).chain(&node.columns).collect_vec();
        named.extend(node.sort.iter().map(|(column, _)| column));
        named.extend(children().flat_map(|child| &child.parent_columns));

        let picked = node.aggregates.iter().filter_map(|(_, aggregate)| aggregate.field()).chain(&node.value);
        let is_output = |name: &str| node.taken.contains(name.split('.').next().unwrap_or_default());
        named.extend(picked.filter(|name| !is_output(name)));
        let in_filter = |input| node.filter.iter().any(|filter| filter.inputs.contains(input));
        named.extend(node.inputs().filter_map(|input| match input {
            Input::Name(name) if Self::is_embed_or_aggregate(nodes, index, name) && !in_filter(input) => None,
            Input::Name(name) | Input::Column(name) => Some(name),
            Input::Parent(_) => None,
        }));
        let from_below = children().flat_map(Node::inputs);
        named.extend(from_below.filter_map(|input| if let Input::Parent(name) = input { Some(name) } else { None }));
        let read_by_parent =
            Self::read_by_parent(nodes, index).filter_map(|name| Self::column_shown_as(nodes, index, name));
        named.into_iter().map(String::as_str).chain(read_by_parent).sorted().dedup().map_into().collect()
    }

    /// The fields of a node's objects that its parent's computed fields read.
    fn read_by_parent(nodes: &[Node], index: usize) -> impl Iterator<Item = &str> {
        let (node, parent) = (&nodes[index], nodes[index].parent.filter(|_| nodes[index].value.is_none()));
        let fields = parent.into_iter().flat_map(|parent| &nodes[parent].computed).flat_map(|(_, it)| &it.fields);
        fields.filter(|(of, _)| matches!(of, Input::Name(name) if name == node.name())).map(|(_, name)| name.as_str())
    }

    /// Whether a flattened embed without `fields` adds columns to a node's objects, so that their names are unknown.
    pub fn has_unlisted_flattened_columns(nodes: &[Node], index: usize) -> bool {
        let mut flattened =
            nodes[index].children.iter().filter(|&&child| nodes[child].placement == Placement::Flattened);
        flattened.any(|&child| nodes[child].fields.is_none() || Self::has_unlisted_flattened_columns(nodes, child))
    }

    /// The node's own column that appears under this name in its objects, if there is one.
    pub fn column_shown_as<'a>(nodes: &'a [Node], index: usize, name: &'a str) -> Option<&'a str> {
        let node = &nodes[index];
        let is_own = match &node.fields {
            Some(listed) => listed.iter().any(|column| column == name),
            None => !node.taken.contains(name) && !Self::has_unlisted_flattened_columns(nodes, index),
        };
        let renamed = node.rename.iter().find(|(_, shown)| *shown == name).map(|(column, _)| column.as_str());
        renamed.or((is_own && !node.rename.contains_key(name)).then_some(name))
    }

    /// Whether a node has an embed or an aggregate of this name.
    pub fn is_embed_or_aggregate(nodes: &[Node], index: usize, name: &str) -> bool {
        let mut children = nodes[index].children.iter().map(|&child| &nodes[child]);
        children.any(|child| child.name() == name || child.aggregates.iter().any(|(own, _)| own == name))
    }

    pub fn root(&self) -> &Node {
        &self.nodes[0]
    }

    /// The projections that this view reads.
    pub fn sources(&self) -> BTreeSet<usize> {
        self.nodes.iter().map(|node| node.projection).collect()
    }
}
