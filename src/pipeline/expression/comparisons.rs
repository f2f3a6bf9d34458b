//! Finds what an expression compares, so that the service can check it against the column catalogue. For example,
//! `total > 10` cannot work if `total` holds text.

use cel::IdedExpr;
use cel::common::ast::{Expr, LiteralValue, operators as op};
use itertools::Itertools;

use super::rewrite::{descendants, parts, place};
use super::{Input, functions};
use crate::base::value::Kind;

/// One side of a comparison.
#[derive(Debug, Clone, PartialEq)]
pub enum Operand {
    Input(Input),
    /// A field of an input, or of its items: `shop.name`, or `o.total` in `orders.all(o, ...)`.
    Field(Input, String),
    /// An operand whose kind follows from the expression's text, such as `1` or `timestamp(x)`.
    Known(Kind),
}

/// The first two test for equality.
const COMPARING: [&str; 6] = [op::EQUALS, op::NOT_EQUALS, op::LESS, op::LESS_EQUALS, op::GREATER, op::GREATER_EQUALS];

fn known(tree: &IdedExpr) -> Option<Kind> {
    match &tree.expr {
        Expr::Literal(LiteralValue::Boolean(_)) => Some(Kind::Bool),
        Expr::Literal(LiteralValue::Int(_) | LiteralValue::UInt(_) | LiteralValue::Double(_)) => Some(Kind::Number),
        Expr::Literal(LiteralValue::String(_)) => Some(Kind::Text),
        Expr::Literal(LiteralValue::Bytes(_)) => Some(Kind::Binary),
        Expr::List(_) => Some(Kind::Array),
        Expr::Map(_) => Some(Kind::Object),
        Expr::Call(call) if call.func_name == op::NEGATE => known(call.args.first()?),
        Expr::Call(call) => functions::find(&call.func_name, call.target.is_some())?.gives,
        _ => None,
    }
}

/// Like `known`, but also follows operators and macros.
pub fn result(tree: &IdedExpr) -> Option<Kind> {
    let is_null = |tree: &IdedExpr| matches!(tree.expr, Expr::Literal(LiteralValue::Null));
    match (&tree.expr, parts(tree)) {
        (Expr::Select(select), _) => select.test.then_some(Kind::Bool),
        // `map` and `filter` start from a list. `optMap` and `optFlatMap` have no call as their step.
        (Expr::Comprehension(each), _) => parts(&each.loop_step)
            .map(|_| if matches!(each.accu_init.expr, Expr::List(_)) { Kind::Array } else { Kind::Bool }),
        (_, Some((name, _))) if COMPARING.contains(&name) => Some(Kind::Bool),
        (_, Some((op::IN | op::LOGICAL_NOT | op::LOGICAL_AND | op::LOGICAL_OR, _))) => Some(Kind::Bool),
        (_, Some((op::MULTIPLY | op::DIVIDE | op::MODULO, _))) => Some(Kind::Number),
        (_, Some((op::ADD, sides))) => sides.iter().find_map(result),
        // A date less a value is either a date or a duration.
        (_, Some((op::SUBSTRACT | op::NEGATE, sides))) => {
            sides.iter().find_map(result).filter(|it| *it == Kind::Number)
        }
        (_, Some((op::CONDITIONAL, [_, branches @ ..]))) => {
            branches.iter().filter(|branch| !is_null(branch)).map(result).all_equal_value().ok()?
        }
        (Expr::Call(call), Some(("reverse", _))) => result(call.target.as_deref()?),
        _ => known(tree),
    }
}

/// If `tree` selects a field of an input or of its items, returns that input and field. `whole` is the full expression.
fn field(whole: &IdedExpr, tree: &IdedExpr, inputs: &[Input]) -> Option<(Input, String)> {
    let Expr::Select(select) = &tree.expr else { return None };
    let item_of = || {
        let Expr::Ident(item) = &select.operand.expr else { return None };
        let binds = descendants(whole).filter_map(|node| match &node.expr {
            Expr::Comprehension(each) if each.iter_var == *item => Some(each),
            _ => None,
        });
        let innermost = binds.filter(|each| descendants(&each.loop_step).any(|node| std::ptr::eq(node, tree))).last();
        place(&innermost?.iter_range)
    };
    let at = place(&select.operand).or_else(item_of).filter(|_| !select.test)?;
    Some((inputs[at].clone(), select.field.clone()))
}

pub fn fields(tree: &IdedExpr, inputs: &[Input]) -> Vec<(Input, String)> {
    descendants(tree).filter_map(|node| field(tree, node, inputs)).collect()
}

/// Matches `row.?x.orValue(default)` in the form that `rewrite` produces, and returns the value and the default.
fn defaulted(tree: &IdedExpr) -> Option<(&IdedExpr, &IdedExpr)> {
    let arguments = |tree, function| parts(tree).filter(|(name, _)| *name == function).map(|(_, args)| args);
    let (default, Expr::Call(call)) = (arguments(tree, "orValue")?.first()?, &tree.expr) else { return None };
    let present = arguments(call.target.as_deref()?, op::CONDITIONAL)?.get(1)?;
    Some((arguments(present, "optional.of")?.first()?, default))
}

fn read(whole: &IdedExpr, tree: &IdedExpr, inputs: &[Input]) -> Option<Operand> {
    let tree = defaulted(tree).map_or(tree, |(value, _)| value);
    match place(tree) {
        Some(at) => Some(Operand::Input(inputs[at].clone())),
        None => field(whole, tree, inputs).map(|(input, name)| Operand::Field(input, name)),
    }
}

/// The inputs and fields that the expression compares with `<`, `<=`, `>` or `>=`, or adds to each other.
pub fn ordered(tree: &IdedExpr, inputs: &[Input]) -> Vec<Operand> {
    let mut found = Vec::new();
    for (name, arguments) in descendants(tree).filter_map(parts) {
        let sides = Vec::from_iter(arguments.iter().filter_map(|side| read(tree, side, inputs)));
        if COMPARING[2..].contains(&name) || name == op::ADD && sides.len() == 2 {
            found.extend(sides);
        }
    }
    found
}

pub fn find(tree: &IdedExpr, inputs: &[Input]) -> Vec<[Operand; 2]> {
    let calls = || descendants(tree).filter_map(parts);
    let read = |node| read(tree, node, inputs);
    let guarded: Vec<_> = calls().filter(|(name, _)| *name == "type").filter_map(|(_, of)| read(of.first()?)).collect();
    let input = |node| read(node).filter(|operand| !guarded.contains(operand));
    let operand = |tree| input(tree).or_else(|| known(tree).map(Operand::Known));
    let pair = |a, b| Some([operand(a)?, operand(b)?]);
    let condition = |tree| Some([input(tree)?, Operand::Known(Kind::Bool)]);
    let mut found = Vec::new();
    for call in calls() {
        match call {
            (name, [a, b]) if COMPARING.contains(&name) => found.extend(pair(a, b)),
            (op::IN, [needle, IdedExpr { expr: Expr::List(list), .. }]) => {
                found.extend(list.elements.iter().filter_map(|item| pair(needle, item)));
            }
            (op::LOGICAL_NOT | op::LOGICAL_AND | op::LOGICAL_OR, tests) => {
                found.extend(tests.iter().filter_map(condition));
            }
            (op::CONDITIONAL, [test, ..]) => found.extend(condition(test)),
            _ => {}
        }
    }
    found
}
