//! A node of a view's join tree: the root or one embed, with its names resolved and its expressions compiled.

use std::collections::{BTreeMap, BTreeSet};

use bson::RawBson;
use itertools::Itertools;

use super::Aggregate;
use super::spec::{self, Constant, sort_term};
use crate::pipeline::expression::{Expression, Input};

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
    /// The columns used to look up this node's rows: its side of `match`, or the key for the root.
    pub columns: Vec<String>,
    /// The parent's side of `match`, in the same order.
    pub parent_columns: Vec<String>,
    pub include_deleted: bool,
    pub filter: Option<Expression>,
    /// The sort columns, each with whether it is descending. The key columns come last, to break ties.
    pub sort: Vec<(String, bool)>,
    /// The sort columns in which null counts as greater than every value. By default it counts as less.
    pub nulls_greatest: Vec<String>,
    /// The most rows that one parent gets: 1 for a `one`.
    pub limit: Option<usize>,
    /// Whether a parent's first `limit` rows can be read from an index in `sort` order, without reading all its rows.
    pub limits_by_index: bool,

    pub fields: Option<Vec<String>>,
    pub rename: BTreeMap<String, String>,
    pub computed: Vec<(String, Expression)>,
    pub constants: Vec<(String, RawBson)>,
    pub value: Option<String>,
    pub placement: Placement,
    /// Aggregates over this node's rows. The results are fields of the parent.
    pub aggregates: Vec<(String, Aggregate)>,

    /// The top-level names that the view defines in this node's objects. They hide unlisted columns of the same name.
    pub taken: BTreeSet<String>,
    /// The columns that the view needs from this node's rows. `None` means all columns.
    pub used: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Table {
    Projection(usize),
}

/// Where an embed goes in its parent.
#[derive(Debug, Default, PartialEq)]
pub enum Placement {
    /// Under this name, which is nested if it has dots.
    Field(String),
    Flattened,
    #[default]
    Hidden,
}

fn compile(all: &BTreeMap<String, String>, has_parent: bool) -> Result<Vec<(String, Expression)>, String> {
    all.iter().map(|(name, text)| Ok((name.clone(), Expression::compile(text, has_parent)?))).collect()
}

fn constants(all: &BTreeMap<String, Constant>) -> Result<Vec<(String, RawBson)>, String> {
    all.iter().map(|(name, constant)| Ok((name.clone(), constant.to_bson()?))).collect()
}

impl Node {
    pub fn root(view: &spec::View, projection: usize, key: &[String]) -> Result<Self, String> {
        Ok(Self {
            projection,
            columns: key.to_vec(),
            filter: view.filter.as_deref().map(|text| Expression::compile(text, false)).transpose()?,
            fields: view.fields.clone(),
            rename: view.rename.clone(),
            computed: compile(&view.computed, false)?,
            constants: constants(&view.constants)?,
            ..Self::default()
        })
    }

    pub fn embed(embed: &spec::Embed, parent: usize, projection: usize, key: &[String]) -> Result<Self, String> {
        // Put the join columns in the key's order, so that a join on the whole key is a look-up by `_id`.
        let place_in_key = |(own, _): &(String, String)| key.iter().position(|column| column == own);
        let (columns, parent_columns) = embed.matches.clone().into_iter().sorted_by_key(place_in_key).unzip();
        let declared = embed.sort.iter().map(|term| sort_term(term));
        let nulls_greatest =
            declared.clone().filter(|(.., is_high)| *is_high).map(|(column, ..)| column.into()).collect();
        let declared = declared.map(|(column, descends, _)| (column, descends));
        let sort = declared.chain(key.iter().map(|column| (column.as_str(), false)));
        let aggregates = embed.aggregates.iter().map(|(name, text)| Ok((name.clone(), text.parse()?)));
        let mut node = Self {
            path: embed.path.clone(),
            projection,
            parent: Some(parent),
            many: embed.many.is_some(),
            columns,
            parent_columns,
            include_deleted: embed.include_deleted,
            filter: embed.filter.as_deref().map(|text| Expression::compile(text, true)).transpose()?,
            sort: sort.map(|(column, descends)| (column.to_owned(), descends)).collect(),
            nulls_greatest,
            limit: if embed.many.is_some() { embed.limit.map(|limit| limit as usize) } else { Some(1) },
            fields: embed.fields.clone(),
            rename: embed.rename.clone(),
            computed: compile(&embed.computed, true)?,
            constants: constants(&embed.constants)?,
            value: embed.value.clone(),
            aggregates: aggregates.collect::<Result<_, String>>()?,
            ..Self::default()
        };
        let has_first = embed.limit.is_some() || !node.many && !embed.sort.is_empty();
        node.limits_by_index = has_first && node.columns != key && !node.is_filtered_by_parent();
        node.placement = match (embed.hidden, embed.flatten) {
            (true, _) => Placement::Hidden,
            (_, true) => Placement::Flattened,
            _ => Placement::Field(embed.into.clone().unwrap_or_else(|| node.name().to_owned())),
        };
        Ok(node)
    }

    /// The last part of `as`, which is the embed's name in expressions.
    pub fn name(&self) -> &str {
        self.path.rsplit('.').next().unwrap_or_default()
    }

    /// Whether the node's `where` reads `parent.NAME`, so that a row can pass for one parent and fail for another.
    pub fn is_filtered_by_parent(&self) -> bool {
        self.filter.iter().flat_map(|filter| &filter.inputs).any(|input| matches!(input, Input::Parent(_)))
    }

    /// Whether one of the node's computed fields reads this name without a `row.` or `parent.` prefix.
    pub fn computes_from(&self, name: &str) -> bool {
        let mut inputs = self.computed.iter().flat_map(|(_, expression)| &expression.inputs);
        inputs.any(|input| matches!(input, Input::Name(read) if read == name))
    }

    /// The node's expressions, each with whether it is the `where`.
    pub fn expressions(&self) -> impl Iterator<Item = (&Expression, bool)> {
        let computed = self.computed.iter().map(|(_, expression)| (expression, false));
        self.filter.iter().map(|filter| (filter, true)).chain(computed)
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Input> {
        self.expressions().flat_map(|(expression, _)| &expression.inputs)
    }

    /// The terms of `sort` without repeats, and without the join columns, which are equal in all rows of one parent.
    pub fn order(&self) -> impl Iterator<Item = (&String, bool)> {
        let mut seen: BTreeSet<_> = self.columns.iter().collect();
        self.sort.iter().filter(move |(column, _)| seen.insert(column)).map(|(column, descends)| (column, *descends))
    }
}
