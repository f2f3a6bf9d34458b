//! A node of a view's join tree: the root or one embed, with its names resolved and its expressions compiled.

use std::collections::{BTreeMap, BTreeSet};

use bson::{RawBson, RawBsonRef, RawDocument};
use itertools::Itertools;

use super::Aggregate;
use super::spec::{self, Constant, sort_term};
use crate::base::value::{Key, field};
use crate::pipeline::expression::{Expression, Input};

/// Where a node's rows come from. Each holds an index into the pipeline's projections or views.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Projection(usize),
    /// A row for each document of the view.
    View(usize),
    /// A row for each group whose totals the view keeps. See `parts`.
    Totals(usize),
}

impl Default for Table {
    fn default() -> Self {
        Self::Projection(0)
    }
}

#[derive(Debug, Clone, Default)]
pub struct Node {
    /// The embed's `as`; empty for the root.
    pub path: String,
    pub table: Table,
    /// The table's key columns.
    pub key: Vec<String>,
    /// Whether the table is a view with `timestamps`. They are not among its columns.
    pub skips_timestamps: bool,
    /// Indexes into the view's nodes.
    pub parent: Option<usize>,
    pub children: Vec<usize>,

    pub many: bool,
    /// The columns used to look up this node's rows: its side of the join, or the key for the root.
    pub columns: Vec<String>,
    /// The parent's side of the join, in the same order.
    pub parent_columns: Vec<String>,
    /// The place of the `matchAny` pair in both lists.
    pub any: Option<usize>,
    /// Whether null equals null in `columns`, as it does in a group's key.
    pub matches_nulls: bool,
    pub include_deleted: bool,
    pub filter: Option<Expression>,
    pub having: Option<Expression>,
    pub group: Option<Group>,
    /// The declared terms, and then the key of the rows or groups, to break ties.
    pub sort: Vec<Term>,
    /// The most elements that one parent gets: 1 for a `one`.
    pub limit: Option<usize>,
    /// Whether a parent's first `limit` rows can be read from an index in `sort` order, without reading all its rows.
    pub limits_by_index: bool,

    pub fields: Option<Vec<String>>,
    pub rename: BTreeMap<String, String>,
    pub computed: Vec<(String, Expression)>,
    pub constants: Vec<(String, RawBson)>,
    pub omit: Vec<String>,
    pub value: Option<String>,
    pub placement: Placement,
    /// Aggregates over this node's elements. The results are fields of the parent.
    pub aggregates: Vec<(String, Aggregate)>,

    /// The top-level names that the view defines in this node's objects. They hide unlisted columns of the same name.
    pub taken: BTreeSet<String>,
    /// The columns that the view needs from this node's rows. `None` means all columns.
    pub used: Option<Vec<String>>,
}

/// Where an embed goes in its parent.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Placement {
    /// Under this name, which is nested if it has dots.
    Field(String),
    Flattened,
    #[default]
    Hidden,
}

#[derive(Debug, Clone)]
pub struct Group {
    pub by: Vec<String>,
    pub aggregates: Vec<(String, Aggregate)>,
}

/// One term of a sort.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term {
    pub name: String,
    pub descends: bool,
    /// Whether null counts as greater than every value. By default it counts as less.
    pub nulls_greatest: bool,
    pub names: Names,
}

/// What a sort term names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Names {
    Key,
    Column,
    /// A field that the view makes, so the rows can be sorted only once their elements are assembled.
    Field,
    /// A column if the table has one of this name. Otherwise a flattened embed's column, or a path inside a column.
    ColumnOrField,
}

/// An expression's place in a node. Each can read what the one before it can, and more.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Clause {
    /// Reads columns.
    Where,
    /// Also reads embeds and aggregates.
    Computed,
    /// Also reads computed fields.
    Having,
}

fn compile(all: &BTreeMap<String, String>, has_parent: bool) -> Result<Vec<(String, Expression)>, String> {
    all.iter().map(|(name, text)| Ok((name.clone(), Expression::compile(text, has_parent)?))).collect()
}

fn test(text: Option<&str>, has_parent: bool) -> Result<Option<Expression>, String> {
    text.map(|text| Expression::compile(text, has_parent)).transpose()
}

fn constants(all: &BTreeMap<String, Constant>) -> Result<Vec<(String, RawBson)>, String> {
    all.iter().map(|(name, constant)| Ok((name.clone(), constant.to_bson()?))).collect()
}

fn aggregates(all: &BTreeMap<String, String>) -> Result<Vec<(String, Aggregate)>, String> {
    all.iter().map(|(name, text)| Ok((name.clone(), text.parse()?))).collect()
}

fn group(group: Option<&spec::Group>) -> Result<Option<Group>, String> {
    group.map(|group| Ok(Group { by: group.by.clone(), aggregates: aggregates(&group.aggregates)? })).transpose()
}

impl Group {
    /// The names of a group's fields: its keys, then its aggregates.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.by.iter().chain(self.aggregates.iter().map(|(name, _)| name))
    }
}

impl Node {
    /// `reading` has the fields that describe the table.
    pub fn root(view: &spec::View, reading: Self) -> Result<Self, String> {
        Ok(Self {
            columns: reading.key.clone(),
            matches_nulls: true,
            filter: test(view.filter.as_deref(), false)?,
            having: test(view.having.as_deref(), false)?,
            group: group(view.group.as_ref())?,
            fields: view.fields.clone(),
            rename: view.rename.clone(),
            computed: compile(&view.computed, false)?,
            constants: constants(&view.constants)?,
            omit: view.omit.clone(),
            ..reading
        })
    }

    pub fn embed(embed: &spec::Embed, parent: usize, reading: Self) -> Result<Self, String> {
        // Put the join columns in the key's order, so that a join on the whole key is a look-up by `_id`.
        let place_in_key = |(own, _): &(String, String)| reading.key.iter().position(|column| column == own);
        let pairs = embed.matches.clone().into_iter().chain(embed.match_any.clone());
        let (columns, parent_columns): (Vec<_>, _) = pairs.sorted_by_key(place_in_key).unzip();
        let term = |(name, descends, nulls_greatest): (&str, _, _), names| {
            let names = if embed.group.is_some() { Names::Field } else { names };
            Term { name: name.to_owned(), descends, nulls_greatest, names }
        };
        let declared = embed.sort.iter().map(|text| term(sort_term(text), Names::Column));
        let key = embed.group.as_ref().map_or(&reading.key, |group| &group.by);
        let name = embed.path.rsplit('.').next().unwrap_or_default();
        Ok(Self {
            path: embed.path.clone(),
            parent: Some(parent),
            many: embed.many.is_some(),
            any: columns.iter().position(|column| embed.match_any.contains_key(column)),
            columns,
            parent_columns,
            include_deleted: embed.include_deleted,
            filter: test(embed.filter.as_deref(), true)?,
            having: test(embed.having.as_deref(), true)?,
            group: group(embed.group.as_ref())?,
            sort: declared.chain(key.iter().map(|column| term((column, false, false), Names::Key))).collect(),
            limit: if embed.many.is_some() { embed.limit.map(|limit| limit as usize) } else { Some(1) },
            fields: embed.fields.clone(),
            rename: embed.rename.clone(),
            computed: compile(&embed.computed, true)?,
            constants: constants(&embed.constants)?,
            omit: embed.omit.clone(),
            value: embed.value.clone(),
            aggregates: aggregates(&embed.aggregates)?,
            placement: match (embed.hidden, embed.flatten) {
                (true, _) => Placement::Hidden,
                (_, true) => Placement::Flattened,
                _ => Placement::Field(embed.into.clone().unwrap_or_else(|| name.to_owned())),
            },
            ..reading
        })
    }

    /// The last part of `as`, which is the embed's name in expressions.
    pub fn name(&self) -> &str {
        self.path.rsplit('.').next().unwrap_or_default()
    }

    /// The join keys of one of this node's rows. There are several only under `matchAny`.
    pub fn keys(&self, row: &RawDocument) -> Vec<Key> {
        self.keys_in(row, &self.columns)
    }

    /// The join keys by which a parent's row finds this node's rows.
    pub fn parent_keys(&self, parent: &RawDocument) -> Vec<Key> {
        self.keys_in(parent, &self.parent_columns)
    }

    fn keys_in(&self, row: &RawDocument, columns: &[String]) -> Vec<Key> {
        if !self.matches_nulls {
            return Key::each(row, columns, self.any);
        }
        Vec::from_iter(Key::nullable(columns.iter().map(|column| field(row, column).unwrap_or(RawBsonRef::Null))))
    }

    /// Whether the parent joins upwards on the columns that this node joins it on, so that a walk needs no query here.
    pub fn passes_keys_to(&self, parent: &Self) -> bool {
        self.parent_columns == parent.columns && parent.any.is_none()
    }

    /// Whether the node's `where` reads `parent.NAME`, so that a row can pass for one parent and fail for another.
    pub fn is_filtered_by_parent(&self) -> bool {
        self.filter.iter().flat_map(|filter| &filter.inputs).any(|input| matches!(input, Input::Parent(_)))
    }

    pub fn reads_parent(&self) -> bool {
        self.inputs().any(|input| matches!(input, Input::Parent(_)))
    }

    /// Whether the rows alone cannot tell which elements a parent gets, or in what order.
    pub fn selects_elements(&self) -> bool {
        self.having.is_some() || self.group.is_some() || self.sort.iter().any(|term| term.names == Names::Field)
    }

    /// Whether one of the node's computed fields, or its `having`, reads this name without a prefix such as `row.`.
    pub fn computes_from(&self, name: &str) -> bool {
        let later = self.expressions().filter(|(_, clause)| *clause > Clause::Where);
        later.flat_map(|(it, _)| &it.inputs).any(|input| matches!(input, Input::Name(read) if read == name))
    }

    pub fn expressions(&self) -> impl Iterator<Item = (&Expression, Clause)> {
        let computed = self.computed.iter().map(|(_, expression)| (expression, Clause::Computed));
        let having = self.having.iter().map(|having| (having, Clause::Having));
        self.filter.iter().map(|filter| (filter, Clause::Where)).chain(computed).chain(having)
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Input> {
        self.expressions().flat_map(|(expression, _)| &expression.inputs)
    }

    /// The fields that are picked from the node's elements, before any grouping. One that no element has is a column.
    pub fn picked(&self) -> Vec<&String> {
        let (by, aggregates) = match &self.group {
            Some(group) => (&group.by[..], &group.aggregates),
            None => (self.value.as_slice(), &self.aggregates),
        };
        let is_picked = |term: &&Term| self.group.is_none() && term.names >= Names::Field;
        let sorted = self.sort.iter().filter(is_picked).map(|term| &term.name);
        by.iter().chain(aggregates.iter().filter_map(|(_, aggregate)| aggregate.field())).chain(sorted).collect()
    }

    /// The terms of `sort` without repeats, and without the join columns, which are equal in all rows of one join key.
    pub fn order(&self) -> impl Iterator<Item = &Term> {
        let mut seen: BTreeSet<_> = self.columns.iter().collect();
        self.sort.iter().filter(move |term| seen.insert(&term.name))
    }

    /// Whether the node reads the first rows of a view, by the rank that each of its documents has for `order`.
    pub fn is_ranked(&self) -> bool {
        self.limits_by_index && matches!(self.table, Table::View(_))
    }

    /// The name of that rank. Nodes with the same order share it.
    pub fn rank_name(&self) -> String {
        let term = |term: &Term| format!("{}{}{}", u8::from(term.descends), u8::from(term.nulls_greatest), term.name);
        super::digest(&self.order().map(term).join("\0"))
    }
}
