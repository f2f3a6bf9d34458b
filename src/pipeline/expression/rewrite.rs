//! Prepares a parsed expression for evaluation. Replaces each column reference with a numbered input, so that
//! `row.price * 2` becomes `@input0 * 2`, and rejects calls that can never work.

use cel::IdedExpr;
use cel::common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, MapEntryExpr, MapExpr, operators as op};

use super::{Input, functions};

const INPUT: &str = "@input";
/// Limits how deeply evaluation recurses.
const MAX_DEPTH: usize = 100;
/// A column may have one of these names, so they mean types only next to a `type(...)` call, as in `type(x) == int`.
const TYPES: [&str; 9] = ["int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type"];

struct Rewrite {
    has_parent: bool,
    inputs: Vec<Input>,
    /// The variables of the enclosing comprehensions.
    bound: Vec<String>,
}

pub fn rewrite(tree: &mut IdedExpr, has_parent: bool) -> Result<Vec<Input>, String> {
    let mut rewrite = Rewrite { has_parent, inputs: Vec::new(), bound: Vec::new() };
    rewrite.visit(tree, 0, false)?;
    Ok(rewrite.inputs)
}

pub fn variable(input: usize) -> String {
    format!("{INPUT}{input}")
}

pub fn node(expr: Expr) -> IdedExpr {
    IdedExpr { id: 0, expr }
}

fn call(name: &str, args: Vec<IdedExpr>) -> IdedExpr {
    node(Expr::Call(CallExpr { func_name: name.to_owned(), target: None, args }))
}

pub fn name(name: String) -> IdedExpr {
    node(Expr::Ident(name))
}

fn null() -> IdedExpr {
    node(Expr::Literal(LiteralValue::Null))
}

/// The index into the inputs, if this node is an input variable.
pub fn place(tree: &IdedExpr) -> Option<usize> {
    if let Expr::Ident(name) = &tree.expr { name.strip_prefix(INPUT)?.parse().ok() } else { None }
}

/// The function's name and the arguments, if this node is a call.
pub fn parts(tree: &IdedExpr) -> Option<(&str, &[IdedExpr])> {
    if let Expr::Call(call) = &tree.expr { Some((&call.func_name, &call.args)) } else { None }
}

/// A node and all its descendants, in source order.
pub fn descendants(tree: &IdedExpr) -> impl Iterator<Item = &IdedExpr> {
    let mut pending = vec![tree];
    std::iter::from_fn(move || {
        let (next, known) = (pending.pop()?, pending.len());
        match &next.expr {
            Expr::Select(select) => pending.push(&select.operand),
            Expr::List(list) => pending.extend(&list.elements),
            Expr::Map(map) => pending.extend(entries(map).flat_map(|entry| [&entry.key, &entry.value])),
            Expr::Call(call) => pending.extend(call.target.as_deref().into_iter().chain(&call.args)),
            Expr::Comprehension(each) => {
                pending.extend([&each.iter_range, &each.accu_init, &each.loop_step, &each.result])
            }
            _ => {}
        }
        pending[known..].reverse();
        Some(next)
    })
}

pub fn entries(map: &MapExpr) -> impl Iterator<Item = &MapEntryExpr> {
    map.entries.iter().filter_map(|entry| if let EntryExpr::MapEntry(entry) = &entry.expr { Some(entry) } else { None })
}

/// Recognises type names such as `google.protobuf.Timestamp`, which would otherwise be read as a field of a missing
/// column and give null. A type is represented by its name as a string.
fn type_name(tree: &IdedExpr, may_be_type: bool) -> Option<String> {
    let Expr::Select(name) = &tree.expr else { return None };
    let Expr::Select(package) = &name.operand.expr else { return None };
    let is_protobuf =
        package.field == "protobuf" && matches!(&package.operand.expr, Expr::Ident(root) if root == "google");
    (may_be_type && is_protobuf).then(|| format!("google.protobuf.{}", name.field))
}

impl Rewrite {
    /// The identifier's name, unless an enclosing comprehension binds it.
    fn free<'a>(&self, tree: &'a IdedExpr) -> Option<&'a str> {
        if let Expr::Ident(name) = &tree.expr { (!self.bound.contains(name)).then_some(name.as_str()) } else { None }
    }

    /// The input that `holder.column` refers to, if `holder` is `row` or `parent`.
    fn column(&self, holder: &IdedExpr, column: &str) -> Option<Input> {
        match self.free(holder)? {
            "row" => Some(Input::Column(column.to_owned())),
            "parent" if self.has_parent => Some(Input::Parent(column.to_owned())),
            _ => None,
        }
    }

    fn input(&self, tree: &IdedExpr, may_be_type: bool) -> Option<Input> {
        match &tree.expr {
            Expr::Select(select) => self.column(&select.operand, &select.field),
            Expr::Call(call) if [op::INDEX, op::OPT_INDEX, op::OPT_SELECT].contains(&call.func_name.as_str()) => {
                let [holder, index] = &call.args[..] else { return None };
                let Expr::Literal(LiteralValue::String(column)) = &index.expr else { return None };
                self.column(holder, column.inner())
            }
            _ => {
                let name = self.free(tree).filter(|name| !(may_be_type && TYPES.contains(name)))?;
                Some(Input::Name(name.into()))
            }
        }
    }

    fn visit(&mut self, tree: &mut IdedExpr, depth: usize, may_be_type: bool) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err(format!("it is nested over {MAX_DEPTH} deep; split it up"));
        }
        if let Some(input) = self.input(tree, may_be_type) {
            let place = self.inputs.iter().position(|known| *known == input).unwrap_or(self.inputs.len());
            self.inputs.extend((place == self.inputs.len()).then_some(input));
            // A missing column is null, so `has(row.x)` and `row.?x` become tests for `!= null`.
            let (value, is_set) = (name(variable(place)), call(op::NOT_EQUALS, vec![name(variable(place)), null()]));
            *tree = match &tree.expr {
                Expr::Select(select) if select.test => is_set,
                Expr::Call(access) if access.func_name != op::INDEX => call(
                    op::CONDITIONAL,
                    vec![is_set, call("optional.of", vec![value]), call("optional.none", Vec::new())],
                ),
                _ => value,
            };
            return Ok(());
        }
        if let Some(name) = type_name(tree, may_be_type) {
            tree.expr = Expr::Literal(LiteralValue::String(name.into()));
        }
        let depth = depth + 1;
        match &mut tree.expr {
            Expr::Select(select) => self.visit(&mut select.operand, depth, false),
            Expr::List(list) => list.elements.iter_mut().try_for_each(|item| self.visit(item, depth, may_be_type)),
            Expr::Map(map) => map.entries.iter_mut().try_for_each(|entry| match &mut entry.expr {
                EntryExpr::MapEntry(entry) => {
                    self.visit(&mut entry.key, depth, false)?;
                    self.visit(&mut entry.value, depth, false)
                }
                EntryExpr::StructField(_) => Err("there are no message types; write a map".to_owned()),
            }),
            Expr::Call(call) => self.visit_call(call, depth),
            Expr::Comprehension(each) => {
                self.visit(&mut each.iter_range, depth, false)?;
                self.visit(&mut each.accu_init, depth, false)?;
                let outside = self.bound.len();
                self.bound.extend([each.iter_var.clone(), each.accu_var.clone()]);
                for part in [&mut each.loop_cond, &mut each.loop_step, &mut each.result] {
                    self.visit(part, depth, false)?;
                }
                self.bound.truncate(outside);
                Ok(())
            }
            Expr::Ident(_) | Expr::Literal(_) => Ok(()),
            Expr::Struct(_) | Expr::Unspecified => Err("there are no message types; write a map".to_owned()),
        }
    }

    fn visit_call(&mut self, call: &mut CallExpr, depth: usize) -> Result<(), String> {
        // `math.abs(x)` is parsed as a method of `math`.
        let space = call.target.as_deref().and_then(|target| self.free(target));
        let qualified = space.map(|space| format!("{space}.{}", call.func_name));
        if let Some(name) = qualified.filter(|name| functions::find(name, false).is_some()) {
            (call.func_name, call.target) = (name, None);
        }
        call.func_name = call.func_name.trim_start_matches('.').to_owned();
        let is_operator = call.func_name.contains(|sign: char| sign.is_ascii_punctuation() && !"_.".contains(sign));
        if !is_operator {
            functions::check(&call.func_name, call.target.is_some(), call.args.len())?;
        }
        call.target.iter_mut().try_for_each(|target| self.visit(target, depth, false))?;
        let is_about_types = call.args.iter().any(|arg| matches!(parts(arg), Some(("type", _))));
        if let (op::INDEX, [_, IdedExpr { expr: Expr::Literal(LiteralValue::Int(place)), .. }]) =
            (call.func_name.as_str(), &call.args[..])
            && *place.inner() < 0
        {
            return Err("an index cannot be negative; the last item of x is x[size(x) - 1]".to_owned());
        }
        call.args.iter_mut().try_for_each(|arg| self.visit(arg, depth, is_about_types))
    }
}
