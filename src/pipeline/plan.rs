//! Resolves a validated `Spec` into the `Pipeline` that the stages use, in which each view is a tree of joins.

use std::sync::Arc;

use itertools::Itertools;
use regex::Regex;
use sha2::{Digest, Sha256};

use super::limits::MAX_VIEWS_WITH_PARTS;
use super::parts::Splitter;
use super::spec::{self, Projection, Spec};
use super::{Node, Table, View, chain, tree};
use crate::base::error::{BAD_REQUEST, PIPELINE_INVALID, Result};

/// Kafka's internal topics.
const INTERNAL_TOPICS: [&str; 3] = ["__consumer_offsets", "__transaction_state", "__share_group_state"];

#[derive(Debug)]
pub struct Pipeline {
    pub name: String,
    pub spec: Spec,
    /// The user's views and their parts. Each comes after the views that it reads.
    pub views: Vec<View>,
    /// During a swap: the old definitions that `views` has beside those of `spec`. See `swap`.
    pub outgoing: Vec<spec::View>,
    /// Each projection's compiled `topicPattern`.
    pub(super) patterns: Vec<Option<Regex>>,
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
        projections.chain(self.views.iter().map(|view| &view.spec.publish)).any(Option::is_some)
    }

    /// Resolves a spec that has passed validation.
    pub fn plan(name: String, spec: Spec) -> Result<Self> {
        let pattern = |projection: &Projection| {
            let pattern = projection.topic_pattern.as_deref().map(topic_regex).transpose();
            pattern.map_err(|why| PIPELINE_INVALID.error(why).within(&projection.name))
        };
        let patterns = spec.projections.iter().map(pattern).collect::<Result<_>>()?;
        let order = chain::order(&spec).map_err(|_| PIPELINE_INVALID.error("the views read each other in a circle"))?;
        let mut pipeline = Self { name, spec, views: Vec::new(), outgoing: Vec::new(), patterns };
        for index in order {
            let view = pipeline.spec.views[index].clone();
            pipeline.add_view(&view).map_err(|why| PIPELINE_INVALID.error(why).within(&view.name))?;
        }
        pipeline.link_views();
        Ok(pipeline)
    }

    /// The projections that list or match a topic. Patterns never match Kafka's internal topics, or the pipeline's
    /// heartbeat, transaction and `publish` topics.
    pub fn claimants(&self, topic: &str) -> Vec<usize> {
        let holds_no_rows = || {
            let (Spec { sources, projections, .. }, views) = (&self.spec, &self.views);
            let published =
                projections.iter().flat_map(|it| &it.publish).chain(views.iter().flat_map(|it| &it.spec.publish));
            let connectors = sources.iter().flat_map(|it| it.heartbeat_topic.iter().chain(&it.transaction_topic));
            INTERNAL_TOPICS.contains(&topic)
                || published.map(|publish| &publish.topic).chain(connectors).any(|own| own == topic)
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

    /// The names of the views that read a projection, directly or through other views.
    pub fn readers(&self, projection: usize) -> Vec<&str> {
        let readers = self.views.iter().filter(|view| view.projections.contains(&projection));
        readers.map(|view| view.name.as_str()).collect()
    }

    /// The names of the views that read a view, directly or through other views.
    pub fn readers_of_view(&self, view: usize) -> Vec<&str> {
        self.views.iter().filter(|it| it.upstream.contains(&view)).map(|it| it.name.as_str()).collect()
    }

    /// The views that applications read, each with its index.
    pub fn declared_views(&self) -> impl Iterator<Item = (usize, &View)> {
        self.whole_views().filter(|(_, view)| !view.is_staged())
    }

    /// The index of the view that a user names.
    pub fn declared_view(&self, name: &str) -> Result<usize> {
        let views = || self.declared_views();
        views().find(|(_, view)| view.name == name).map(|(index, _)| index).ok_or_else(|| {
            let names = views().map(|(_, view)| &view.name).join(", ");
            BAD_REQUEST.error(format_args!("the pipeline has no view {name:?}; its views are: {names}"))
        })
    }

    /// The same with the staged views: all but the parts.
    pub fn whole_views(&self) -> impl Iterator<Item = (usize, &View)> {
        self.views.iter().enumerate().filter(|(_, view)| !view.is_part())
    }

    /// The indexes of a view's parts, and then its own.
    pub fn with_parts(&self, view: usize) -> impl Iterator<Item = usize> {
        (0..=view).filter(move |&index| self.views[index].owner == self.views[view].owner)
    }

    /// The heartbeat topic of the connector that writes a projection's topics.
    pub fn heartbeat_topic(&self, projection: usize) -> Option<&String> {
        self.spec.source_of(&self.projections()[projection])?.heartbeat_topic.as_ref()
    }

    /// The projections of the source at this index.
    pub fn projections_of(&self, source: usize) -> impl Iterator<Item = usize> {
        let is_its = move |index: &usize| {
            self.spec.source_of(&self.projections()[*index]).is_some_and(|it| it.name == self.spec.sources[source].name)
        };
        (0..self.projections().len()).filter(is_its)
    }

    /// The collection that holds a table's rows.
    pub fn collection(&self, table: Table) -> &str {
        match table {
            Table::Projection(index) => &self.projections()[index].name,
            Table::View(index) | Table::Totals(index) => &self.views[index].name,
        }
    }

    /// Plans one of the user's views and its parts. The views that it reads must have been planned.
    fn add_view(&mut self, spec: &spec::View) -> Result<(), String> {
        let tree: Arc<[Node]> = tree::build(spec, |name| self.reading(name))?.into();
        (0..tree.len()).try_for_each(|index| self.check_read_fields(&tree, index))?;
        let read = tree.iter().filter_map(|node| if let Table::View(view) = node.table { Some(view) } else { None });
        let upstream = read.map(|view| format!(" {}", digest(&self.views[view].definition))).unique().join("");

        let known = self.views.len();
        let mut splitter = Splitter { views: &mut self.views, owner: spec, tree: tree.clone(), upstream };
        let (nodes, upstream) = (splitter.split(), splitter.upstream);
        if self.views.len() >= MAX_VIEWS_WITH_PARTS {
            return Err(format!("the views and the parts for their totals are over {MAX_VIEWS_WITH_PARTS}"));
        }
        // Stored format 1 sorted and computed some values differently. The suffix " 2" gets such views rebuilt.
        let is_revised = spec.embed.iter().any(|embed| !embed.sort.is_empty())
            || tree.iter().any(|node| node.expressions().next().is_some() || !node.aggregates.is_empty());
        let suffixes = [(is_revised, " 2"), (self.views.len() > known, " in parts")];
        let suffixes = suffixes.into_iter().filter_map(|(applies, suffix)| applies.then_some(suffix)).join("");
        self.views.push(View {
            name: spec.name.clone(),
            owner: spec.name.clone(),
            spec: spec.clone(),
            key: spec.group.as_ref().map_or(&tree[0].key, |group| &group.by).clone(),
            omitted: tree::omitted(&tree, 0),
            definition: spec.content() + &suffixes + &upstream,
            nodes,
            written: tree,
            ..View::default()
        });
        Ok(())
    }

    /// A node with only the fields that describe the projection or the view of this name.
    fn reading(&self, name: &str) -> Option<Node> {
        if let Some((index, projection)) = self.projections().iter().find_position(|it| it.name == name) {
            return Some(Node { table: Table::Projection(index), key: projection.key.clone(), ..Node::default() });
        }
        let (index, view) = self.views.iter().find_position(|view| view.name == name)?;
        let (key, skips_timestamps) = (vec!["_id".to_owned()], view.spec.timestamps);
        Some(Node { table: Table::View(index), key, skips_timestamps, ..Node::default() })
    }

    /// Tells each view what it reads through others, and each view that is read what its readers need.
    fn link_views(&mut self) {
        for index in 0..self.views.len() {
            let (earlier, [view, ..]) = self.views.split_at_mut(index) else { continue };
            (view.projections, view.upstream, view.depth) = (view.sources(), view.source_views(), 1);
            for read in view.source_views().into_iter().map(|read| &earlier[read]) {
                view.projections.extend(&read.projections);
                view.upstream.extend(&read.upstream);
                view.depth = view.depth.max(read.depth + 1);
            }
            for node in &view.nodes {
                let Table::View(read) = node.table else { continue };
                earlier[read].is_read = true;
                earlier[read].rankings.extend(node.is_ranked().then(|| node.clone()));
            }
        }
        for view in self.views.iter_mut().filter(|view| view.is_read) {
            view.rankings.sort_by_cached_key(Node::rank_name);
            view.rankings.dedup_by_key(|node| node.rank_name());
            view.definition += &format!(" read by [{}]", view.rankings.iter().map(Node::rank_name).join(", "));
        }
    }
}

impl spec::View {
    /// The settings that determine the documents' content, serialised.
    pub(super) fn content(&self) -> String {
        let (rollout, on_error) = Default::default();
        serde_json::json!(Self { indexes: Vec::new(), publish: None, rollout, on_error, ..self.clone() }).to_string()
    }
}

/// A short name that stands for a text.
pub fn digest(text: &str) -> String {
    Sha256::digest(text).iter().take(6).map(|byte| format!("{byte:02x}")).collect()
}
