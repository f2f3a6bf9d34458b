//! Splits a view into parts, so that its totals are adjusted for each change and never recounted.
//!
//! A *tally* is a part with one *member* document for each row to be counted, which holds the row's group and values.
//! Whoever writes a member also adjusts its group's totals. Every kind of total is made from tallies:
//!
//! | Written as | Built as |
//! |---|---|
//! | A hidden embed's aggregates | A tally by the join key. The embed reads its totals. |
//! | A grouped view | A tally by the group's keys. Each group is a root of the view. |
//! | A grouped embed | A grouped part, by the join key and the group's keys. The embed reads its documents. |
//! | `countDistinct(x)` | A tally by the keys and `x`, and a second tally that counts the groups of the first |

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;

use super::{Aggregate, Names, Node, PART_PREFIX, Placement, Table, Term, View, digest, spec};

/// How a tally's rows are grouped, and which of their values are kept. A group's key is `joined`, `by` and `distinct`.
#[derive(Debug, Clone, Default)]
pub struct Tally {
    /// An embed's join columns. A row with a null there is in no group.
    pub joined: Vec<String>,
    /// The place in `joined` of a column that may be an array. The row is then in a group for each item.
    pub any: Option<usize>,
    pub by: Vec<String>,
    /// The field whose distinct values are counted. A row with a null there is in no group.
    pub distinct: Option<String>,
    /// The fields that are added up, and those of `min` and `max`, each with whether it is a `max`.
    pub sums: Vec<String>,
    pub extremes: Vec<(String, bool)>,
}

impl Tally {
    /// The field names of a group's key.
    pub fn keys(&self) -> Vec<String> {
        numbered("k", self.joined.len() + self.by.len() + usize::from(self.distinct.is_some()))
    }
}

/// Names for a part's fields. The user's own could clash, or hold dots.
fn numbered(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|place| format!("{prefix}{place}")).collect()
}

pub struct Splitter<'a> {
    /// The views planned so far. Parts are added here.
    pub views: &'a mut Vec<View>,
    pub owner: &'a spec::View,
    pub tree: Arc<[Node]>,
    /// What the definitions of the views that the owner reads add to its own.
    pub upstream: String,
}

impl Splitter<'_> {
    /// The tree that builds the owner's documents.
    pub fn split(&mut self) -> Vec<Node> {
        let tree = self.tree.clone();
        let Some(group) = &tree[0].group else { return self.subtree(0) };
        let mut nodes = self.groups(0, Tally { by: group.by.clone(), ..Tally::default() }, &group.aggregates);
        nodes[0].rename = nodes[0].columns.iter().cloned().zip(group.by.iter().cloned()).collect();
        nodes
    }

    /// Whether the embed's elements are the same for every parent with one join key, and only their totals are shown.
    fn is_tallied(&self, node: &Node) -> bool {
        let Some(parent) = node.parent.map(|parent| &self.tree[parent]) else { return false };
        let is_only_counted = node.placement == Placement::Hidden
            && !node.aggregates.is_empty()
            && node.limit.is_none()
            && !parent.computes_from(node.name());
        // An array in the parent has several join keys, and one row could count for two of them. A key is no array.
        let has_one_key = node.any.is_none_or(|any| parent.key.contains(&node.parent_columns[any]));
        let has_many_rows = !node.key.iter().all(|column| node.columns.contains(column));
        (node.group.is_some() || is_only_counted) && has_one_key && has_many_rows && !node.reads_parent()
    }

    /// The node at `top` as a root, with the nodes below it.
    fn subtree(&mut self, top: usize) -> Vec<Node> {
        let (tree, mut places) = (self.tree.clone(), BTreeMap::from([(top, 0)]));
        let Node { path, table, key, skips_timestamps, include_deleted, filter, having, fields, .. } =
            tree[top].clone();
        let Node { rename, computed, constants, omit, taken, used, .. } = tree[top].clone();
        let (columns, matches_nulls) = (key.clone(), true);
        let rows = Node { path, table, key, skips_timestamps, columns, matches_nulls, used, ..Node::default() };
        let mut nodes =
            vec![Node { include_deleted, filter, having, fields, rename, computed, constants, omit, taken, ..rows }];
        for (index, node) in tree.iter().enumerate().skip(top + 1) {
            let Some(&parent) = node.parent.and_then(|parent| places.get(&parent)) else { continue };
            let tally = || Tally { joined: node.columns.clone(), any: node.any, ..Tally::default() };
            let built = match &node.group {
                _ if !self.is_tallied(node) => {
                    places.insert(index, nodes.len());
                    vec![Node { children: Vec::new(), ..node.clone() }]
                }
                Some(group) => vec![self.grouped_embed(index, Tally { by: group.by.clone(), ..tally() })],
                None => {
                    let joined = |totals| Node { parent_columns: node.parent_columns.clone(), ..totals };
                    self.totals(index, tally(), &node.aggregates).into_iter().map(joined).collect()
                }
            };
            built.into_iter().for_each(|child| attach(&mut nodes, parent, child));
        }
        nodes
    }

    /// Adds a part for the node at `index`, and returns the part's index. `role` tells that node's parts apart.
    fn add(&mut self, index: usize, role: &str, nodes: Vec<Node>, tally: Option<Tally>) -> usize {
        let (owner, path) = (self.owner, &self.tree[index].path);
        let name = format!("{PART_PREFIX}{}.{}", owner.name, digest(&format!("{path}\0{role}")));
        // Several tallies of one node share the parts of the embeds below it.
        if let Some(known) = self.views.iter().position(|view| view.name == name) {
            return known;
        }
        // A change elsewhere in the owner does not rebuild the part.
        let below = format!("{path}.");
        let embeds = owner.embed.iter().filter(|embed| embed.path == *path || embed.path.starts_with(&below));
        let content = if index == 0 { owner.content() } else { serde_json::json!(embeds.collect_vec()).to_string() };
        self.views.push(View {
            name,
            owner: owner.name.clone(),
            spec: spec::View { on_error: owner.on_error, ..spec::View::default() },
            written: self.tree.clone(),
            key: nodes[0].columns.clone(),
            definition: digest(&(content + &self.upstream)),
            nodes,
            tally,
            ..View::default()
        });
        self.views.len() - 1
    }

    fn add_tally(&mut self, index: usize, role: &str, tally: Tally) -> Node {
        let (rows, keys) = (self.subtree(index), tally.keys());
        reading(self.add(index, role, rows, Some(tally)), keys)
    }

    /// The nodes that read these aggregates of the node at `index`. The first one's tally has every group.
    fn totals(&mut self, index: usize, grouping: Tally, aggregates: &[(String, Aggregate)]) -> Vec<Node> {
        let (mut tally, mut own, mut distinct) = (grouping.clone(), Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (name, aggregate) in aggregates {
            match aggregate {
                Aggregate::Count => {}
                Aggregate::Sum(field) | Aggregate::Avg(field) => tally.sums.push(field.clone()),
                Aggregate::Min(field) => tally.extremes.push((field.clone(), false)),
                Aggregate::Max(field) => tally.extremes.push((field.clone(), true)),
                Aggregate::CountDistinct(field) => {
                    distinct.entry(field).or_default().push((name.clone(), Aggregate::Count));
                    continue;
                }
            }
            own.push((name.clone(), aggregate.clone()));
        }
        tally.sums = tally.sums.into_iter().unique().collect();
        let path = self.tree[index].path.clone();
        // No `as` has a `$` at its start, so these paths are unique in the view.
        let mut nodes =
            vec![Node { path: format!("${path}"), aggregates: own, ..self.add_tally(index, "totals", tally) }];
        for (field, aggregates) in distinct {
            let by_value = Tally { distinct: Some(field.clone()), ..grouping.clone() };
            let values = as_root(self.add_tally(index, &format!("values of {field}"), by_value));
            let counted = Tally { by: grouping.keys(), ..Tally::default() };
            let counts = self.add(index, &format!("count of {field}"), vec![values], Some(counted));
            nodes.push(Node {
                path: format!("${}${path}", nodes.len()),
                aggregates,
                ..reading(counts, grouping.keys())
            });
        }
        nodes
    }

    /// A tree with a document for each group of the node at `index`.
    fn groups(&mut self, index: usize, grouping: Tally, aggregates: &[(String, Aggregate)]) -> Vec<Node> {
        let totals = self.totals(index, grouping, aggregates);
        let mut nodes = vec![as_root(totals[0].clone())];
        for totals in totals.into_iter().filter(|totals| !totals.aggregates.is_empty()) {
            attach(&mut nodes, 0, Node { parent_columns: totals.columns.clone(), matches_nulls: true, ..totals });
        }
        nodes
    }

    /// A plain embed of a part that has a document for each group.
    fn grouped_embed(&mut self, index: usize, grouping: Tally) -> Node {
        let (node, mut columns) = (self.tree[index].clone(), grouping.keys());
        let Some(group) = &node.group else { return node };
        let totals = numbered("a", group.aggregates.len());
        let aggregates = totals.iter().cloned().zip(group.aggregates.iter().map(|(_, it)| it.clone())).collect_vec();
        let groups = self.groups(index, grouping, &aggregates);
        let table = Table::View(self.add(index, "groups", groups, None));

        let fields = [columns.split_off(node.columns.len()), totals].concat();
        let stored: BTreeMap<_, _> = group.names().zip(&fields).collect();
        let term = |term: &Term| {
            Some(Term { name: stored.get(&term.name)?.to_string(), names: Names::Column, ..term.clone() })
        };
        Node {
            table,
            key: vec!["_id".to_owned()],
            columns,
            sort: node.sort.iter().filter_map(term).collect(),
            limits_by_index: node.limit.is_some(),
            rename: stored.iter().map(|(shown, stored)| (stored.to_string(), shown.to_string())).collect(),
            fields: Some(fields.clone()),
            many: true,
            limit: node.limit,
            path: node.path.clone(),
            parent_columns: node.parent_columns.clone(),
            value: node.value.clone(),
            placement: node.placement.clone(),
            aggregates: node.aggregates.clone(),
            omit: node.omit.clone(),
            ..Node::default()
        }
    }
}

/// A node that reads a tally's groups by their keys.
fn reading(tally: usize, keys: Vec<String>) -> Node {
    Node { table: Table::Totals(tally), key: keys.clone(), columns: keys, ..Node::default() }
}

/// A root whose rows are the keys of a tally's groups.
fn as_root(Node { table, key, columns, .. }: Node) -> Node {
    Node { table, fields: Some(key.clone()), key, columns, matches_nulls: true, ..Node::default() }
}

fn attach(nodes: &mut Vec<Node>, parent: usize, child: Node) {
    let index = nodes.len();
    nodes[parent].children.push(index);
    nodes.push(Node { parent: Some(parent), ..child });
}
