//! CEL's list extension. The cel crate's own does not know decimals or enums, refuses to sort an int with a double, and
//! takes quadratic time for `distinct`.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use cel::Value;
use cel::common::ast::operators as op;
use itertools::Itertools;

use super::budget::{Budget, HEAP_BYTES, SLOT_BYTES};
use super::convert::{plain, unwrapped};
use super::patterns::Patterns;
use super::{decimals, library, operators};

type Items = Result<Vec<Value>, String>;

/// Calls a method of a list. `None` if there is no such method for these arguments.
pub fn call(name: &str, items: &[Value], arguments: &[Value], budget: &mut Budget) -> Option<Result<Value, String>> {
    let made = match (name, arguments) {
        ("distinct", []) => distinct(items, budget),
        ("flatten", []) => flatten(items, 1, budget),
        ("flatten", [Value::Int(depth)]) => flatten(items, *depth, budget),
        ("reverse", []) => Ok(items.iter().rev().cloned().collect()),
        ("slice", [Value::Int(start), Value::Int(end)]) => {
            let range = usize::try_from(*start).ok().zip(usize::try_from(*end).ok());
            let part = range.and_then(|(start, end)| items.get(start..end));
            part.map(<[_]>::to_vec).ok_or_else(|| library::bad_argument(name))
        }
        ("sort", []) => sort(items, budget).map_err(|why| format!("sort() cannot order the items: {why}")),
        _ => return None,
    };
    Some(made.and_then(|mut items| {
        items.shrink_to_fit();
        budget.hold(HEAP_BYTES + items.len() * SLOT_BYTES).map(|()| items.into())
    }))
}

/// Compares two items exactly as the operator does in an expression, and at its cost.
fn holds(operator: &str, a: &Value, b: &Value, budget: &mut Budget) -> Result<bool, String> {
    budget.step(1)?;
    let outcome = operators::apply(operator, false, &[a.clone(), b.clone()], budget, &mut Patterns::default())?;
    Ok(matches!(outcome, Value::Bool(true)))
}

fn flatten(items: &[Value], depth: i64, budget: &mut Budget) -> Items {
    fn add(items: &[Value], depth: u64, flat: &mut Vec<Value>) {
        for item in items {
            match item {
                Value::List(inner) if depth > 0 => add(inner, depth - 1, flat),
                _ => flat.push(item.clone()),
            }
        }
    }
    let depth = depth.try_into().map_err(|_| library::bad_argument("flatten"))?;
    budget.read(items)?;
    let mut flat = Vec::new();
    add(items, depth, &mut flat);
    Ok(flat)
}

/// Keeps the first of equal items. An item is compared only with those that have its fingerprint.
fn distinct(items: &[Value], budget: &mut Budget) -> Items {
    budget.call("distinct", items)?;
    budget.borrow(items.len() * 2 * HEAP_BYTES)?;
    let (mut kept, mut seen) = (Vec::new(), HashMap::<u64, Vec<&Value>>::new());
    'items: for item in items {
        let alike = seen.entry(fingerprint(&plain(item))).or_default();
        for other in alike.iter() {
            if holds(op::EQUALS, item, other, budget)? {
                continue 'items;
            }
        }
        alike.push(item);
        kept.push(item.clone());
    }
    Ok(kept)
}

/// A hash of a result of `plain`. Equal values have the same one, and so may a few others.
fn fingerprint(value: &Value) -> u64 {
    // The hasher has no random seed, so every replica counts the same steps.
    fn hash(value: impl Hash) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
    }
    let value = unwrapped(value);
    let double = decimals::unary("double", value).and_then(Result::ok);
    match double.as_ref().unwrap_or(value) {
        Value::Int(number) => (*number as f64).to_bits(),
        Value::UInt(number) => (*number as f64).to_bits(),
        // Adding zero turns -0.0 into 0.0.
        Value::Float(number) => (number + 0.0).to_bits(),
        // The time 09:30:00 equals '9:30'.
        Value::String(text) if text.contains(':') => hash(text.replace(['0', ':', '.', '-', '+'], "")),
        Value::String(text) => hash(text),
        Value::Bytes(bytes) => hash(bytes),
        Value::List(items) => items.iter().fold(0, |all, item| hash((all, fingerprint(item)))),
        Value::Map(map) => map.map.iter().fold(0, |all, (key, item)| all ^ hash((key.to_string(), fingerprint(item)))),
        other => hash(format!("{other:?}")),
    }
}

/// Puts nulls first, as an embed's `sort` does. Equal items keep their order.
fn sort(items: &[Value], budget: &mut Budget) -> Items {
    budget.borrow(items.len() * 3 * SLOT_BYTES)?;
    let (nulls, others): (Vec<_>, Vec<_>) = items.iter().partition(|item| matches!(unwrapped(item), Value::Null));
    // A lone item of a type without an order fails too.
    if let [only] = others[..] {
        holds(op::GREATER, only, only, budget)?;
    }
    Ok(nulls.into_iter().chain(merge_sort(&others, budget)?).cloned().collect())
}

/// The standard sort cannot stop at a failure, and may panic if the order is not total, as among enums and plain text.
fn merge_sort<'a>(items: &[&'a Value], budget: &mut Budget) -> Result<Vec<&'a Value>, String> {
    if items.len() < 2 {
        return Ok(items.to_vec());
    }
    let (left, right) = items.split_at(items.len() / 2);
    let (left, right) = (merge_sort(left, budget)?, merge_sort(right, budget)?);
    let mut failure = None;
    let merged = left.into_iter().merge_by(right, |a, b| {
        failure.is_some() || !holds(op::GREATER, a, b, budget).map_err(|why| failure = Some(why)).unwrap_or(false)
    });
    let merged = merged.collect();
    failure.map_or(Ok(merged), Err)
}
