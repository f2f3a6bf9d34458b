//! Converts a condition of erSchema.json, which is a MongoDB filter, to an embed's `match` and `where`. Equalities
//! between two fields that must always hold become the `match`, and everything else becomes CEL.

use std::collections::BTreeMap;

use serde_json::Value;

use super::cel::{self, Kind, Term};
use super::located::{At, all};
use super::sources::{STATE, Source};

const COMPARISONS: [(&str, &str); 6] =
    [("$eq", "=="), ("$ne", "!="), ("$gt", ">"), ("$gte", ">="), ("$lt", "<"), ("$lte", "<=")];
const TAGS: [&str; 5] = ["__string__", "__constant__", "__integer__", "__boolean__", "__fromFile__"];

/// How an embed finds its rows.
#[derive(Clone, Default)]
pub struct Join {
    /// From the embed's column to its parent's column.
    pub matches: BTreeMap<String, String>,
    /// CEL conditions, all of which must hold.
    pub tests: Vec<String>,
    pub include_deleted: bool,
}

fn tagged(text: &str) -> Option<(&str, &str)> {
    text.strip_suffix(']')?.split_once('[').filter(|(tag, _)| TAGS.contains(tag))
}

/// Whether `text` names a field, unlike a tagged constant such as `__string__[open]`.
pub fn is_field(text: &str) -> bool {
    tagged(text).is_none()
}

/// Reads a constant. The caller has checked that the value does not name a field.
pub fn constant(at: &At<'_>) -> Option<Value> {
    match (at.value, at.value.as_str().and_then(tagged)) {
        (_, Some(("__fromFile__", file))) => at.lost(format_args!("{file} is user JavaScript")),
        (_, Some(("__integer__", digits))) => {
            digits.trim().parse::<i64>().ok().map(Value::from).or_else(|| at.invalid("it is not a whole number"))
        }
        (_, Some(("__boolean__", word))) => {
            word.parse::<bool>().ok().map(Value::from).or_else(|| at.invalid("it is neither true nor false"))
        }
        (_, Some((_, text))) => Some(text.into()),
        (Value::Null | Value::Bool(_) | Value::Number(_), _) => Some(at.value.clone()),
        _ => at.lost("only a field or a single constant can stand here"),
    }
}

struct Translation<'a> {
    from: &'a Source,
    to: &'a Source,
    join: Join,
}

/// Returns `None` if any part cannot be converted, because the remaining parts alone would join too many rows.
pub fn translate(condition: &At<'_>, from: &Source, to: &Source, include_deleted: bool) -> Option<Join> {
    if condition.entries()?.is_empty() {
        return condition.invalid("the condition is empty");
    }
    let mut translation = Translation { from, to, join: Join { include_deleted, ..Join::default() } };
    let tests = translation.filter(condition, true)?;
    if translation.join.matches.is_empty() {
        return condition.lost("a join needs an equality between two fields that always holds, outside any $or");
    }
    Some(Join { tests, ..translation.join })
}

fn both(tests: Vec<String>) -> String {
    if tests.is_empty() { "true".to_owned() } else { tests.join(" && ") }
}

fn either(tests: Vec<String>) -> String {
    if tests.is_empty() { "false".to_owned() } else { format!("({})", tests.join(" || ")) }
}

fn not(test: &str) -> String {
    format!("!({test})")
}

impl Translation<'_> {
    /// `must_hold` means that the filter is under no `$or` or negation, so its equalities can go in `match`.
    fn filter(&mut self, filter: &At<'_>, must_hold: bool) -> Option<Vec<String>> {
        let entries = filter.entries()?.into_iter().map(|(key, at)| match key {
            "$and" => Some(all(at.items()?.iter().map(|item| self.filter(item, must_hold)))?.concat()),
            "$or" | "$nor" => {
                let any = either(all(at.items()?.iter().map(|item| self.filter(item, false).map(both)))?);
                Some(vec![if key == "$or" { any } else { not(&any) }])
            }
            _ if key.starts_with('$') => at.lost("this operator is not carried over"),
            field => self.field(field, &at, must_hold),
        });
        Some(all(entries)?.concat())
    }

    fn field(&mut self, field: &str, at: &At<'_>, must_hold: bool) -> Option<Vec<String>> {
        if !at.value.as_object().is_some_and(|object| object.keys().any(|key| key.starts_with('$'))) {
            return self.operator(field, "$eq", at, must_hold);
        }
        Some(all(at.entries()?.iter().map(|(operator, at)| self.operator(field, operator, at, must_hold)))?.concat())
    }

    fn operator(&mut self, field: &str, operator: &str, at: &At<'_>, must_hold: bool) -> Option<Vec<String>> {
        let other = at.value.as_str().filter(|text| is_field(text));
        if let ("$eq", true, Some(other)) = (operator, must_hold && field != STATE, other) {
            let (own, other) = (self.to.column(field, at), self.from.column(other, at));
            let (own, other) = (own?, other?);
            let are_alike = (own.kind == Kind::DateAsText) == (other.kind == Kind::DateAsText);
            if are_alike && !self.join.matches.contains_key(&own.name) {
                self.join.matches.insert(own.name, other.name);
                return Some(Vec::new());
            }
        }
        let own = self.own(field, at)?;
        let test = match operator {
            "$not" => not(&both(self.field(field, at, false)?)),
            "$in" | "$nin" => {
                let any = match other {
                    Some(_) => {
                        let list = self.operand(at)?.text;
                        format!("type({list}) == list && {} in {list}", own.text)
                    }
                    None => either(all(at.items()?.iter().map(|item| self.compare(&own, "==", item)))?),
                };
                if operator == "$in" { any } else { not(&any) }
            }
            _ => match COMPARISONS.iter().find(|(name, _)| *name == operator) {
                Some((_, symbol)) => self.compare(&own, symbol, at)?,
                None => return at.lost("this operator is not carried over"),
            },
        };
        Some(vec![test])
    }

    fn own(&self, field: &str, at: &At<'_>) -> Option<Term> {
        match field {
            STATE if self.join.include_deleted => Some(Term::stored(cel::member("row", STATE), Kind::Text)),
            STATE => Some(Term::constant(&"PUBLIC".into())),
            _ => self.to.column(field, at).map(|column| Term::stored(cel::member("row", &column.name), column.kind)),
        }
    }

    fn operand(&self, at: &At<'_>) -> Option<Term> {
        let Some(field) = at.value.as_str().filter(|text| is_field(text)) else {
            return constant(at).as_ref().map(Term::constant);
        };
        self.from.column(field, at).map(|column| Term::stored(cel::member("parent", &column.name), column.kind))
    }

    fn compare(&self, own: &Term, symbol: &str, at: &At<'_>) -> Option<String> {
        let other = self.operand(at)?;
        let test = cel::compare(own, symbol, &other);
        // A field that is missing on both sides matches nothing.
        let is_between_fields = at.value.as_str().is_some_and(is_field);
        Some(if symbol == "==" && is_between_fields { format!("{} != null && {test}", own.text) } else { test })
    }
}
