//! Prepares a parsed expression: finds what it reads, refuses unknown functions, and puts our operators in.

use cel::common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, operators as op};
use cel::{ExecutionError, IdedExpr};

use super::{CONTEXT, Input, operators, variable};

/// Evaluation recurses this deep.
const MAX_DEPTH: usize = 100;
const NAMESPACES: [&str; 4] = ["math", "strings", "base64", "optional"];
/// Columns may have these names, so they are types only beside `type(...)`.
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

fn node(expr: Expr) -> IdedExpr {
    IdedExpr { id: 0, expr }
}

pub fn call(name: &str, args: Vec<IdedExpr>) -> IdedExpr {
    node(Expr::Call(CallExpr { func_name: name.to_owned(), target: None, args }))
}

pub fn name(name: String) -> IdedExpr {
    node(Expr::Ident(name))
}

fn null() -> IdedExpr {
    node(Expr::Literal(LiteralValue::Null))
}

/// The library has no type checker, and only says that a function is unknown when it is called.
fn check_known(call: &CallExpr, namespace: Option<&str>) -> Result<(), String> {
    let target = namespace.map(|space| name(space.to_owned())).or(call.target.as_ref().map(|_| null()));
    let trial = CallExpr {
        func_name: call.func_name.clone(),
        target: target.map(Box::new),
        args: call.args.iter().map(|_| null()).collect(),
    };
    match CONTEXT.resolve(&node(Expr::Call(trial))) {
        Err(ExecutionError::UndeclaredReference(_)) => Err(format!("there is no function {}()", call.func_name)),
        _ => Ok(()),
    }
}

impl Rewrite {
    fn free<'a>(&self, tree: &'a IdedExpr) -> Option<&'a str> {
        if let Expr::Ident(name) = &tree.expr { (!self.bound.contains(name)).then_some(name.as_str()) } else { None }
    }

    /// The input that `holder.column` stands for, if the holder is a row.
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
                match &call.args[..] {
                    [holder, IdedExpr { expr: Expr::Literal(LiteralValue::String(column)), .. }] => {
                        self.column(holder, column.inner())
                    }
                    _ => None,
                }
            }
            _ => self
                .free(tree)
                .filter(|name| !(may_be_type && TYPES.contains(name)))
                .map(|name| Input::Name(name.into())),
        }
    }

    fn visit(&mut self, tree: &mut IdedExpr, depth: usize, may_be_type: bool) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err(format!("it is nested over {MAX_DEPTH} deep; split it up"));
        }
        if let Some(input) = self.input(tree, may_be_type) {
            let place = self.inputs.iter().position(|known| *known == input).unwrap_or(self.inputs.len());
            self.inputs.extend((place == self.inputs.len()).then_some(input));
            // A missing column is null, so `has(row.x)` and `row.?x` ask whether it is not.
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
                each.iter_range = call(operators::IN_ORDER, vec![std::mem::take(&mut each.iter_range)]);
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
        let namespace =
            call.target.as_deref().and_then(|target| self.free(target)).filter(|name| NAMESPACES.contains(name));
        check_known(call, namespace)?;
        if namespace.is_none() {
            call.target.iter_mut().try_for_each(|target| self.visit(target, depth, false))?;
        }
        let is_about_types = call.args.iter().any(|arg| matches!(&arg.expr, Expr::Call(of) if of.func_name == "type"));
        // The library appends to a comprehension's result in place only if it sees its own operator there.
        let is_step =
            matches!(call.args.first(), Some(IdedExpr { expr: Expr::Ident(name), .. }) if name.starts_with('@'));
        call.args.iter_mut().try_for_each(|arg| self.visit(arg, depth, is_about_types))?;
        if call.target.is_none() && !is_step {
            call.func_name = operators::replacement(&call.func_name, call.args.len());
        }
        Ok(())
    }
}
