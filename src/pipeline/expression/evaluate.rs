//! Evaluates an expression tree. The cel crate's interpreter cannot propagate null as SQL does, or say which input
//! caused a failure. So this file walks the tree, and hands the crate only single calls, through `operators`.

use std::collections::HashMap;
use std::sync::Arc;

use cel::common::ast::{CallExpr, ComprehensionExpr, Expr, ListExpr, MapExpr, operators as op};
use cel::objects::{Key, OptionalValue};
use cel::{IdedExpr, Value};
use itertools::Itertools;

use super::budget::{Budget, FAILURE_STEPS, HEAP_BYTES, SLOT_BYTES, map_bytes};
use super::convert::{self, kind};
use super::patterns::Patterns;
use super::rewrite::{self, descendants, parts};
use super::{library, operators};

pub struct Failure<'a> {
    pub why: String,
    /// The sub-expressions whose values caused the failure.
    pub causes: Vec<&'a IdedExpr>,
}

/// A limit of the budget, which is the fault of the whole expression.
impl From<String> for Failure<'_> {
    fn from(why: String) -> Self {
        Self { why, causes: Vec::new() }
    }
}

type Outcome<'a, T = Value> = Result<T, Failure<'a>>;

fn blame<'a>(cause: &'a IdedExpr) -> impl FnOnce(String) -> Failure<'a> {
    move |why| Failure { why, causes: vec![cause] }
}

pub struct Scope<'a, 'b> {
    inputs: Vec<Value>,
    /// The variables of the enclosing macros, innermost last.
    bound: Vec<(&'a str, Value)>,
    budget: &'b mut Budget,
    patterns: Patterns,
}

impl<'a, 'b> Scope<'a, 'b> {
    pub fn new(inputs: Vec<Value>, budget: &'b mut Budget) -> Self {
        Self { inputs, bound: Vec::new(), budget, patterns: Patterns::default() }
    }

    pub fn value(&mut self, tree: &'a IdedExpr) -> Outcome<'a> {
        self.budget.step(1)?;
        let mark = self.budget.held();
        let outcome = self.node(tree);
        self.budget.release(mark, outcome.as_ref().ok());
        outcome
    }

    fn node(&mut self, tree: &'a IdedExpr) -> Outcome<'a> {
        match &tree.expr {
            Expr::Ident(name) => {
                let input = rewrite::place(tree).and_then(|place| self.inputs.get(place));
                let bound = || self.bound.iter().rfind(|(known, _)| known == name).map(|(_, value)| value);
                // A name that is neither an input nor a macro's variable is the name of a type.
                input.or_else(bound).cloned().map_or_else(|| library::constant(tree), Ok).map_err(blame(tree))
            }
            Expr::Select(select) => {
                let (holder, name) = (self.value(&select.operand)?, &select.field);
                if select.test { has(holder, name) } else { field(holder, name, self.budget) }.map_err(blame(tree))
            }
            Expr::Call(call) => self.call(tree, call),
            Expr::List(list) => self.list(list),
            Expr::Map(map) => self.map(map),
            Expr::Comprehension(each) => self.expanded_macro(each),
            _ => {
                let value = library::constant(tree).map_err(blame(tree))?;
                self.budget.hold_new(&value)?;
                Ok(value)
            }
        }
    }

    /// Evaluates a condition. `None` for null.
    fn truth(&mut self, tree: &'a IdedExpr) -> Outcome<'a, Option<bool>> {
        match self.value(tree)? {
            Value::Bool(holds) => Ok(Some(holds)),
            Value::Null => Ok(None),
            other => Err(blame(tree)(format!("a condition must be true or false, not {}", kind(&other)))),
        }
    }

    fn call(&mut self, tree: &'a IdedExpr, call: &'a CallExpr) -> Outcome<'a> {
        match (call.func_name.as_str(), &call.args[..]) {
            (op::CONDITIONAL, [test, then, otherwise]) => {
                let branch = if self.truth(test)? == Some(true) { then } else { otherwise };
                self.value(branch)
            }
            (op::LOGICAL_NOT, [test]) => Ok(self.truth(test)?.map(|holds| !holds).into()),
            (name @ (op::LOGICAL_AND | op::LOGICAL_OR), tests) => {
                and_or(name, tests.iter().map(|test| self.truth(test)))
            }
            // A type is represented by its name, so `type(type(x))` would otherwise give "string".
            ("type", [of]) if matches!(parts(of), Some(("type", _))) => self.value(of).map(|_| "type".into()),
            (name, arguments) => {
                let operands = call.target.as_deref().into_iter().chain(arguments);
                let values = operands.map(|operand| self.value(operand)).collect::<Result<Vec<_>, _>>()?;
                operators::apply(name, call.target.is_some(), &values, self.budget, &mut self.patterns).map_err(|why| {
                    let divisor = arguments.last().filter(|_| why == library::DIVISION_BY_ZERO);
                    blame(divisor.unwrap_or(tree))(why)
                })
            }
        }
    }

    fn list(&mut self, list: &'a ListExpr) -> Outcome<'a> {
        self.budget.hold(HEAP_BYTES + list.elements.len() * SLOT_BYTES)?;
        let mut items = Vec::with_capacity(list.elements.len());
        for (place, item) in list.elements.iter().enumerate() {
            items.extend(present(self.value(item)?, list.optional_indices.contains(&place)));
        }
        Ok(items.into())
    }

    fn map(&mut self, map: &'a MapExpr) -> Outcome<'a> {
        self.budget.hold(map_bytes(map.entries.len()))?;
        let mut entries = HashMap::<Key, Value>::new();
        for entry in rewrite::entries(map) {
            let key = self.value(&entry.key)?;
            self.budget.read(std::slice::from_ref(&key))?;
            let key = match convert::plain(&key) {
                Value::Null => return Ok(Value::Null),
                key => key.try_into().map_err(|key| format!("a map's key cannot be {}", kind(&key))),
            };
            let key = key.map_err(blame(&entry.key))?;
            let value = present(self.value(&entry.value)?, entry.optional);
            if value.and_then(|value| entries.insert(key, value)).is_some() {
                return Err(blame(&entry.key)("a map has the same key twice".to_owned()));
            }
        }
        Ok(entries.into())
    }

    /// Runs `body` with a variable bound to a value from `source`. If the variable causes a failure, so does `source`.
    fn with<T>(
        &mut self,
        (name, value): (&'a str, Value),
        source: &'a IdedExpr,
        body: impl FnOnce(&mut Self) -> Outcome<'a, T>,
    ) -> Outcome<'a, T> {
        self.bound.push((name, value));
        let outcome = body(self);
        self.bound.pop();
        self.budget.step(if outcome.is_err() { FAILURE_STEPS } else { 0 })?;
        outcome.map_err(|mut failure| {
            let is_variable = |node: &IdedExpr| matches!(&node.expr, Expr::Ident(known) if known == name);
            if failure.causes.iter().any(|cause| descendants(cause).any(is_variable)) {
                failure.causes.push(source);
            }
            failure
        })
    }

    /// Evaluates a macro such as `all`. The parser expands each macro to a comprehension, whose step identifies it.
    fn expanded_macro(&mut self, each: &'a ComprehensionExpr) -> Outcome<'a> {
        let Some((name, operands)) = parts(&each.loop_step) else {
            // `optMap` and `optFlatMap` iterate over nothing, and only bind a variable.
            let value = self.value(&each.accu_init)?;
            return self.with((&each.accu_var, value), &each.accu_init, |scope| scope.value(&each.result));
        };
        let source = &each.iter_range;
        let items = match self.value(source)? {
            Value::Null => return Ok(Value::Null),
            Value::List(items) => items,
            // Sort the keys, because a hash map's order differs from run to run.
            Value::Map(map) => {
                self.budget.hold(map.map.len() * SLOT_BYTES)?;
                let keys = Vec::from_iter(map.map.keys().sorted().map(Value::from));
                self.budget.read(&keys)?;
                Arc::new(keys)
            }
            other => return Err(blame(source)(format!("a macro needs a list or a map, not {}", kind(&other)))),
        };
        let items = items.iter().map(|item| (each.iter_var.as_str(), item.clone()));
        let (guard, step) = match (name, operands) {
            // `all` and `exists`
            (op::LOGICAL_AND | op::LOGICAL_OR, [_, test]) => {
                return and_or(name, items.map(|item| self.with(item, source, |scope| scope.truth(test))));
            }
            (op::CONDITIONAL, [guard, step, _]) => (Some(guard), step),
            _ => (None, &each.loop_step),
        };
        let Some((op::ADD, [_, addition])) = parts(step) else {
            return Err(blame(source)("this macro is not supported".to_owned()));
        };
        // `map` and `filter` add a list of one for each item that passes; `exists_one` adds 1.
        let element = if let Expr::List(list) = &addition.expr { list.elements.first() } else { None };
        let mut additions = Vec::new();
        for item in items {
            let added = self.with(item, source, |scope| {
                let passes = guard.map_or(Ok(Some(true)), |guard| scope.truth(guard))? == Some(true);
                passes.then(|| scope.value(element.unwrap_or(addition))).transpose()
            })?;
            if let Some(added) = added {
                self.budget.hold(SLOT_BYTES)?;
                additions.push(added);
            }
        }
        self.budget.hold(HEAP_BYTES)?;
        additions.shrink_to_fit();
        Ok(if element.is_some() { Value::List(Arc::new(additions)) } else { (additions.len() == 1).into() })
    }
}

/// Evaluates `&&` or `||`. A deciding operand wins over a failure, as in CEL, and over a null, as in SQL: `null &&
/// false` is false.
fn and_or<'a>(name: &str, tests: impl Iterator<Item = Outcome<'a, Option<bool>>>) -> Outcome<'a> {
    let deciding = name == op::LOGICAL_OR;
    let mut outcome = Ok(Value::Bool(!deciding));
    for test in tests {
        match test {
            Ok(Some(holds)) if holds == deciding => return Ok(deciding.into()),
            Ok(Some(_)) => {}
            Ok(None) => outcome = outcome.and(Ok(Value::Null)),
            Err(failure) => outcome = outcome.and(Err(failure)),
        }
    }
    outcome
}

/// Unwraps an item of a list or map literal. An item written with `?` is dropped if its optional is empty.
fn present(value: Value, is_optional: bool) -> Option<Value> {
    match convert::opaque::<OptionalValue>(&value) {
        Some(optional) if is_optional => optional.value().cloned(),
        _ => Some(value),
    }
}

fn field(holder: Value, name: &str, budget: &mut Budget) -> Result<Value, String> {
    match &holder {
        Value::Null => Ok(Value::Null),
        Value::Map(map) => Ok(map.map.get(&Key::from(name)).cloned().unwrap_or(Value::Null)),
        _ if convert::opaque::<OptionalValue>(&holder).is_some() => {
            let values = [holder, name.into()];
            budget.call(op::OPT_SELECT, &values)?;
            let value = library::call(op::OPT_SELECT, false, &values)?;
            budget.hold_new(&value).map(|()| value)
        }
        _ => Err(no_fields(&holder, name)),
    }
}

fn has(holder: Value, name: &str) -> Result<Value, String> {
    match (convert::unwrapped(&holder), convert::opaque::<OptionalValue>(&holder)) {
        (Value::Map(map), _) => Ok(map.map.contains_key(&Key::from(name)).into()),
        (Value::Null, _) | (_, Some(_)) => Ok(false.into()),
        _ => Err(no_fields(&holder, name)),
    }
}

fn no_fields(holder: &Value, name: &str) -> String {
    let advice =
        if matches!(holder, Value::String(_)) { " (JSON text needs the cast `json` under `types`)" } else { "" };
    format!("{} has no field {name:?}{advice}", kind(holder))
}
