//! The expressions of a `mapping`, with their names resolved to nodes of the tree, and their conversion to CEL.

use serde_json::Value;

use super::cel::{self, Kind, Term};
use super::sources::{Column, Sources};
use super::tree::{ROOT, Tree};
use crate::pipeline::expression::Expression;

#[derive(Clone)]
pub enum Expr {
    Constant(Value),
    /// A column of a node's row, and a path into its value.
    Field(usize, Column, Vec<String>),
    /// The array of rows of a `many` node.
    Rows(usize),
    Object(Vec<(String, Expr)>),
    Select(Select<Expr>),
}

#[derive(Clone)]
pub struct Test {
    pub operator: String,
    pub operands: [Expr; 2],
}

/// A `_select`: the value of the first option whose test holds, or else the default.
#[derive(Clone)]
pub struct Select<T> {
    pub options: Vec<(Test, T)>,
    pub default: Box<T>,
}

impl<T> Select<T> {
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.options.iter().map(|(_, value)| value).chain([&*self.default])
    }

    pub fn try_map<U>(&self, each: impl FnMut(&T) -> Option<U>) -> Option<Select<U>> {
        let mut values = super::located::all(self.values().map(each))?;
        let default = Box::new(values.pop()?);
        Some(Select { options: self.options.iter().map(|(test, _)| test.clone()).zip(values).collect(), default })
    }

    /// The number of expressions in the options' tests.
    pub fn size(&self) -> usize {
        self.options.iter().flat_map(|(test, _)| &test.operands).map(Expr::size).sum()
    }
}

impl Expr {
    pub const NULL: Self = Self::Constant(Value::Null);

    fn size(&self) -> usize {
        1 + match self {
            Self::Object(members) => members.iter().map(|(_, member)| member.size()).sum(),
            Self::Select(select) => select.size() + select.values().map(Self::size).sum::<usize>(),
            _ => 0,
        }
    }
}

/// Writes CEL for the computed fields of one level (the root or a `many`).
pub struct Writer<'a> {
    pub tree: &'a mut Tree,
    pub sources: &'a Sources,
    pub level: usize,
}

/// A type guard repeats its operands, so nested tests grow quickly.
const MAX_TERM_BYTES: usize = 64 * 1024;
pub const OUT_OF_REACH: &str = "it needs a row from further up, past a join that is not on that row's key; \
    add the value in a `computed` field of the outer level";

impl Writer<'_> {
    pub fn write(&mut self, expr: &Expr) -> Result<String, String> {
        let text = self.term(expr)?.text;
        // Safe to strip: a term that starts with a parenthesis ends with the matching one.
        let text = text.strip_prefix('(').and_then(|inner| inner.strip_suffix(')')).unwrap_or(&text);
        Expression::compile(text, self.level != ROOT).map_err(|why| format!("as a computed field, {why}"))?;
        Ok(text.to_owned())
    }

    fn term(&mut self, expr: &Expr) -> Result<Term, &'static str> {
        let term = match expr {
            Expr::Constant(value) => Term::constant(value),
            Expr::Field(node, column, path) => {
                Term::stored(self.column(*node, &column.name)?, column.kind).inside(path)
            }
            Expr::Rows(node) => Term::unknown(self.tree.read(self.level, *node, None, "[]")),
            Expr::Object(members) => {
                let member = |(name, value): &(String, Expr)| {
                    self.term(value).map(|value| format!("{}: {}", cel::quote(name), value.text))
                };
                Term::unknown(format!("{{{}}}", members.iter().map(member).collect::<Result<Vec<_>, _>>()?.join(", ")))
            }
            Expr::Select(select) => self.select(select)?,
        };
        if term.text.len() > MAX_TERM_BYTES { Err("it is too large for one expression") } else { Ok(term) }
    }

    fn select(&mut self, select: &Select<Expr>) -> Result<Term, &'static str> {
        let (mut text, default) = (String::new(), self.term(&select.default)?);
        let mut kind = default.kind;
        for (Test { operator, operands: [left, right] }, value) in &select.options {
            let (test, value) = (cel::compare(&self.term(left)?, operator, &self.term(right)?), self.term(value)?);
            text += &format!("{test} ? {} : ", value.text);
            kind = if kind == value.kind { kind } else { Kind::Unknown };
        }
        Ok(Term { text: format!("({text}{})", default.text), kind, may_be_null: true })
    }

    fn column(&mut self, node: usize, column: &str) -> Result<String, &'static str> {
        if node == self.level {
            return Ok(cel::member("row", column));
        }
        if Some(node) == self.tree.nodes[self.level].parent {
            return Ok(cel::member("parent", column));
        }
        let node = self.tree.reach(self.level, node, self.sources).ok_or(OUT_OF_REACH)?;
        Ok(self.tree.read(self.level, node, Some(column), "null"))
    }
}
