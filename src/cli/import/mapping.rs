//! Converts a block's `mapping` to expressions, and those to the fields of the root or an embed: a plain column or a
//! constant where possible, and otherwise a computed field.

use serde_json::Value;

use super::block::{Binding, Reader, Rows, Scope};
use super::cel::Kind;
use super::condition::{constant, is_field};
use super::expr::{Expr, Select, Test, Writer};
use super::located::{At, all};
use super::sources::{Column, STATE};
use super::tree::ROOT;
use crate::pipeline::spec::Constant;

const OPERATORS: [&str; 6] = ["==", "!=", ">", "<", ">=", "<="];
/// Fields of the root that the service writes itself.
const TAKEN_AT_ROOT: [&str; 4] = ["_id", "_meta", "createdAt", "updatedAt"];

impl<'a> Reader<'a, '_> {
    /// Reads an object of mapped fields. A field that cannot be converted is left out, and the others stay.
    pub fn object(&mut self, at: &At<'a>, scope: &Scope<'a>) -> Option<Expr> {
        let member = |(name, at): (&str, At<'a>)| {
            let value = self.expression(&at, scope)?;
            if name.is_empty() || name.starts_with('$') || name.contains(['.', '\0']) {
                return at.lost("a field's name cannot be empty, start with \"$\" or hold a dot");
            }
            Some((name.to_owned(), value))
        };
        Some(Expr::Object(at.entries()?.into_iter().filter_map(member).collect()))
    }

    fn expression(&mut self, at: &At<'a>, scope: &Scope<'a>) -> Option<Expr> {
        self.count_steps(1)?;
        match (at.value, at.get("_select")) {
            (Value::String(text), _) if is_field(text) => self.reference(text, at, scope),
            (_, Some(select)) => {
                at.object(&["_select"]);
                self.select(&select, scope, Expr::NULL, |reader, at| reader.expression(at, scope)).map(Expr::Select)
            }
            (Value::Object(_), _) => self.object(at, scope),
            _ => constant(at).map(Expr::Constant),
        }
    }

    /// Reads a `_select`. `each` reads an option's value, and `absent` stands in for a missing default.
    pub fn select<T>(
        &mut self,
        at: &At<'a>,
        scope: &Scope<'a>,
        absent: T,
        each: impl Fn(&mut Self, &At<'a>) -> Option<T>,
    ) -> Option<Select<T>> {
        let options = at.object(&["options", "default"])?.need("options")?.items()?;
        let options = all(options.iter().map(|option| {
            let test = option.object(&["when", "value"])?.need("when").and_then(|when| self.test(&when, scope));
            let value = option.entries()?.into_iter().find(|(key, _)| *key == "value").map(|(_, value)| value);
            let value = each(self, &value.or_else(|| option.need("value"))?);
            Some((test?, value?))
        }));
        let default = at.get("default").map_or(Some(absent), |default| each(self, &default));
        Some(Select { options: options?, default: Box::new(default?) })
    }

    fn test(&mut self, when: &At<'a>, scope: &Scope<'a>) -> Option<Test> {
        let [(operator, operands)] = &when.entries()?[..] else { return when.invalid("it must have one operator") };
        if !OPERATORS.contains(operator) {
            return operands.lost(format_args!("unknown operator; use one of {}", OPERATORS.join(" ")));
        }
        let [left, right] = &operands.items()?[..] else { return operands.invalid("it must have two operands") };
        let (left, right) = (self.expression(left, scope), self.expression(right, scope));
        Some(Test { operator: (*operator).to_owned(), operands: [left?, right?] })
    }

    /// Resolves `BLOCK` or `dependency.FIELD`. A dependency's own name may contain dots.
    fn reference(&mut self, text: &'a str, at: &At<'a>, scope: &Scope<'a>) -> Option<Expr> {
        let splits = text.rmatch_indices('.').map(|(dot, _)| (&text[..dot], Some(&text[dot + 1..])));
        let found =
            [(text, None)].into_iter().chain(splits).find_map(|(name, field)| Some((name, scope.get(name)?, field)));
        match found {
            Some((name, Binding::Block, None)) => self.block(name, at, scope),
            Some((_, Binding::Rows(rows), Some(field))) => self.field(rows, field, at),
            Some((_, Binding::Block, Some(_))) => at.lost("only the whole of a block's output can be mapped"),
            Some((_, Binding::Rows(_), None)) => {
                at.lost("a whole record has Fast Data's own fields; add a `one` embed with `fields`")
            }
            Some((name, Binding::Lost, _)) => at.lost(format_args!("left out with {name}")),
            None if self.blocks.get(text).is_some() => at
                .invalid(format_args!("the block {text:?} is not a dependency here; add it with \"type\": \"config\"")),
            None => {
                let name = text.split('.').next().unwrap_or(text);
                at.invalid(format_args!("there is no dependency {name:?} here; {}", scope.suggest(name)))
            }
        }
    }

    fn field(&mut self, rows: &Rows, field: &str, at: &At<'a>) -> Option<Expr> {
        let node = match rows {
            Rows::Node(node) => *node,
            Rows::Nothing => return Some(Expr::NULL),
            Rows::Select(select) => {
                self.count_steps(1 + select.size())?;
                // Only some of the projections in a `_select` may have the field. The others give null.
                let has =
                    |reader: &Self, rows: &Rows| rows.nodes().iter().any(|node| reader.find(*node, field).is_some());
                let is_known = has(self, rows);
                let each = |rows: &Rows| {
                    if is_known && !has(self, rows) { Some(Expr::NULL) } else { self.field(rows, field, at) }
                };
                return select.try_map(each).map(Expr::Select);
            }
        };
        let source = &self.sources.all[self.tree.nodes[node].source];
        self.find(node, field)
            .or_else(|| Some(Expr::Field(node, source.column(field.split('.').next()?, at)?, Vec::new())))
    }

    fn find(&self, node: usize, field: &str) -> Option<Expr> {
        let (source, join) = (&self.sources.all[self.tree.nodes[node].source], &self.tree.nodes[node].join);
        if field == STATE {
            let state = |name: &str| Expr::Field(node, Column { name: name.to_owned(), kind: Kind::Text }, Vec::new());
            if join.include_deleted {
                return Some(state(STATE));
            }
            // The state is PUBLIC if the join found a row, which shows as a key that is not null.
            let is_there = Test { operator: "!=".to_owned(), operands: [state(&source.projection.key[0]), Expr::NULL] };
            let options = vec![(is_there, Expr::Constant("PUBLIC".into()))];
            return Some(Expr::Select(Select { options, default: Box::new(Expr::NULL) }));
        }
        let whole = source.find(field).map(|column| Expr::Field(node, column, Vec::new()));
        whole.or_else(|| {
            let (column, path) = field.split_once('.')?;
            Some(Expr::Field(node, source.find(column)?, path.split('.').map(str::to_owned).collect()))
        })
    }

    /// Adds the mapping's fields to a level, each in the simplest form that a pipeline can express.
    pub fn show(&mut self, level: usize, mapping: Expr, at: &At<'a>) {
        let Expr::Object(members) = mapping else { return };
        for (name, value) in members {
            let at = at.get(&name).unwrap_or(at.clone());
            match level == ROOT && TAKEN_AT_ROOT.contains(&name.as_str()) {
                true => at.lose("the service writes this field itself"),
                false => self.show_as(level, name, value, &at),
            }
        }
    }

    fn show_as(&mut self, level: usize, path: String, value: Expr, at: &At<'a>) {
        let nodes = &mut self.tree.nodes;
        let is_free = |column: &Column| nodes[level].columns.iter().all(|(shown, _)| *shown != column.name);
        match value {
            Expr::Constant(value) => drop(nodes[level].constants.insert(path, Constant(value))),
            Expr::Object(members) if members.is_empty() => {
                nodes[level].constants.insert(path, Constant(serde_json::json!({})));
            }
            Expr::Object(members) => {
                for (name, value) in members {
                    self.show_as(level, format!("{path}.{name}"), value, &at.get(&name).unwrap_or(at.clone()));
                }
            }
            Expr::Field(node, column, inside)
                if node == level && inside.is_empty() && column.kind != Kind::DateAsText && is_free(&column) =>
            {
                nodes[level].columns.push((column.name, path));
            }
            Expr::Rows(node) if nodes[node].parent == Some(level) => {
                nodes[node].shown_as = Some(path);
                self.tree.keep(node);
            }
            value => match (Writer { tree: &mut self.tree, sources: self.sources, level }).write(&value) {
                Ok(cel) => drop(self.tree.nodes[level].computed.insert(path, cel)),
                Err(why) => at.lose(why),
            },
        }
    }
}
