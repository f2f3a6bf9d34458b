//! Converts a condition of erSchema.json, which is a MongoDB filter, to an embed's join and `where`. Equalities between
//! two columns that must always hold become the join, and everything else becomes CEL. If there is no such equality,
//! `link` finds a join on computed columns.

use std::collections::BTreeMap;

use serde_json::Value;

use super::cel::{self, Kind, Term};
use super::link::{self, Link, Side};
use super::located::{At, all};
use super::sources::{Column, STATE, Source};

const ORDERS: [(&str, &str); 4] = [("$gt", ">"), ("$gte", ">="), ("$lt", "<"), ("$lte", "<=")];
const CONNECTIVES: [&str; 3] = ["$and", "$or", "$nor"];
const UNKNOWN_OPERATOR: &str = "this operator is not carried over; add the embed, and write the test in its `where`";
const TAGS: [&str; 5] = ["__string__", "__constant__", "__integer__", "__boolean__", "__fromFile__"];

/// How an embed finds its rows.
#[derive(Clone, Default)]
pub struct Join {
    /// From the embed's column to its parent's column.
    pub matches: BTreeMap<String, String>,
    /// One more such pair, in which an array matches by any of its items.
    pub match_any: Option<(String, String)>,
    /// A column in `matches` whose cast allows an array, unlike its parent's. That pair can be the `matchAny`.
    pub may_be_list: Option<String>,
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
        (_, Some(("__fromFile__", file))) => at
            .lost(format_args!("{file} is user JavaScript; write it in CEL, with `computed`, `aggregates` or `where`")),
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

/// A converted part of a condition: CEL tests that must all hold, and the links that follow from them.
#[derive(Default)]
struct Part {
    tests: Vec<String>,
    links: Vec<Link>,
}

impl Part {
    fn new(test: String, links: impl IntoIterator<Item = Link>) -> Self {
        Self { tests: vec![test], links: links.into_iter().collect() }
    }

    fn all(parts: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        let (tests, links): (Vec<_>, Vec<_>) = all(parts)?.into_iter().map(|part| (part.tests, part.links)).unzip();
        Some(Self { tests: tests.concat(), links: links.concat() })
    }
}

/// The field that a filter's key names.
struct Subject<'a> {
    field: &'a str,
    /// Set if the field is a whole column.
    column: Option<Column>,
    values: Values,
    side: Option<Side>,
}

enum Values {
    /// A value that is compared as a whole.
    One(Term),
    /// A CEL list of the values at a path. As in MongoDB, an array among them matches by any of its items.
    Any(String),
}

impl Subject<'_> {
    fn any(&self, test: impl Fn(&Term) -> String) -> String {
        match &self.values {
            Values::One(term) => test(term),
            Values::Any(list) => format!("{list}.flatten().exists(v, {})", test(&Term::unknown("v".to_owned()))),
        }
    }

    /// A field's value may be an array, which also matches an equal array.
    fn equals(&self, other: &Term, other_side: &Side) -> String {
        let test = self.any(|own| cel::compare(own, "==", other));
        match &self.values {
            Values::Any(list) if other_side.may_be_list => format!("({test} || {} in {list})", other.text),
            _ => test,
        }
    }

    fn link(&self, parents: Vec<Side>) -> Option<Link> {
        let can_match = !parents.is_empty() && parents.iter().all(|side| side.cel != "null");
        Some(Link { own: vec![self.side.clone().filter(|_| can_match)?], parents })
    }
}

struct Translation<'a> {
    from: &'a Source,
    to: &'a Source,
    join: Join,
}

/// Returns `None` if any part cannot be converted, because the remaining parts alone would join too many rows.
pub fn translate(condition: &At<'_>, sources: &mut [Source], from: usize, to: usize, states: Join) -> Option<Join> {
    if condition.entries()?.is_empty() {
        return condition.invalid("the condition is empty");
    }
    let mut translation = Translation { from: &sources[from], to: &sources[to], join: states };
    let Part { tests, links } = translation.filter(condition, None, true)?;
    let mut join = translation.join;
    join.tests.extend(tests);
    if !join.matches.is_empty() || join.match_any.is_some() {
        return Some(join);
    }
    let Some(link) = Link::best(links) else {
        return condition.lost(
            "a join needs an equality that always holds, or an $or of equalities that share a field; add an embed for \
             each branch, or `match` on a constant `computed` column of both projections and test the rest in `where`",
        );
    };
    let pair = link::column(&link.own, &mut sources[to]).zip(link::column(&link.parents, &mut sources[from]));
    let pair = pair.or_else(|| condition.lost("the join needs a `computed` field in the view that it reads"))?;
    match link.has_lists() {
        true => join.match_any = Some(pair),
        false => join.matches.extend([pair]),
    }
    Some(join)
}

/// The column that a field is in, and the path inside that column.
fn locate<'a>(source: &Source, field: &'a str, at: &At<'_>) -> Option<(Column, Vec<&'a str>)> {
    let Some((column, path)) = field.split_once('.').filter(|_| source.find(field).is_none()) else {
        return Some((source.column(field, at)?, Vec::new()));
    };
    if path.split('.').any(|name| name.parse::<usize>().is_ok()) {
        return at.lost("a position in an array is not carried over; give the projection a `computed` column for it");
    }
    Some((source.column(column, at)?, path.split('.').collect()))
}

/// CEL for the list of values at a path below `start`. As in MongoDB, the path leads into each object of an array.
fn values_at<'a>(start: &str, path: impl IntoIterator<Item = &'a str>) -> String {
    path.into_iter().map(cel::quote).fold(format!("[{start}]"), |list, name| {
        let (of_items, of_object) = (format!("v.map(e, type(e) == map, e[{name}])"), format!("v[{name}]"));
        format!("{list}.map(v, type(v) == list ? {of_items} : [type(v) == map ? {of_object} : null]).flatten()")
    })
}

/// `path` is empty if the field is the whole of `column`.
fn side(field: &str, column: &Column, path: &[&str], cel: String) -> Side {
    let is_stored = path.is_empty() && column.kind != Kind::DateAsText;
    let may_be_list = !path.is_empty() || column.kind == Kind::Anything;
    Side { field: Some(field.to_owned()), column: is_stored.then(|| column.name.clone()), cel, may_be_list }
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
    /// `within` is the array whose item, `m`, the filter tests under `$elemMatch`. `must_hold` means that the filter is
    /// under no `$or`, negation or `$elemMatch`, so its equalities can go in the join.
    fn filter(&mut self, filter: &At<'_>, within: Option<&str>, must_hold: bool) -> Option<Part> {
        Part::all(filter.entries()?.into_iter().map(|(key, at)| match key {
            "$and" => Part::all(at.items()?.iter().map(|item| self.filter(item, within, must_hold))),
            "$or" | "$nor" => {
                let branches = all(at.items()?.iter().map(|item| self.filter(item, within, false)))?;
                let (tests, links) = branches.into_iter().map(|part| (both(part.tests), part.links)).unzip();
                let any = either(tests);
                Some(if key == "$or" { Part::new(any, Link::either(links)) } else { Part::new(not(&any), None) })
            }
            _ if key.starts_with('$') => at.lost(UNKNOWN_OPERATOR),
            _ => {
                let field = within.map_or(key.to_owned(), |array| format!("{array}.{key}"));
                let mut own = self.subject(&field, &at)?;
                if within.is_some() {
                    own.values = Values::Any(values_at("m", key.split('.')));
                }
                self.operators(&own, &at, must_hold)
            }
        }))
    }

    fn operators(&mut self, own: &Subject<'_>, at: &At<'_>, must_hold: bool) -> Option<Part> {
        if !at.value.as_object().is_some_and(|object| object.keys().any(|key| key.starts_with('$'))) {
            return self.operator(own, "$eq", at, must_hold);
        }
        Part::all(at.entries()?.iter().map(|(operator, at)| self.operator(own, operator, at, must_hold)))
    }

    fn operator(&mut self, own: &Subject<'_>, operator: &str, at: &At<'_>, must_hold: bool) -> Option<Part> {
        let field = at.value.as_str().filter(|text| is_field(text));
        if must_hold && field.is_some_and(|field| self.join_on(own, operator, field).is_some()) {
            return Some(Part::default());
        }
        Some(match operator {
            "$not" => Part::new(not(&both(self.operators(own, at, false)?.tests)), None),
            "$nin" => Part::new(not(&both(self.operator(own, "$in", at, false)?.tests)), None),
            "$elemMatch" => self.any_item(own, at)?,
            "$in" if field.is_some() => {
                let (Term { text: list, .. }, side) = self.operand(at)?;
                let any = own.any(|own| format!("{} in {list}", own.text));
                Part::new(format!("type({list}) == list && {any}"), own.link(vec![side]))
            }
            "$in" => {
                let items = all(at.items()?.iter().map(|item| self.equality(own, item)))?;
                let (tests, sides) = items.into_iter().unzip();
                Part::new(either(tests), own.link(sides))
            }
            "$eq" => self.equality(own, at).map(|(test, side)| Part::new(test, own.link(vec![side])))?,
            "$ne" => self.operand(at).map(|(other, side)| Part::new(not(&own.equals(&other, &side)), None))?,
            _ => {
                let symbol = ORDERS.iter().find(|(name, _)| *name == operator).or_else(|| at.lost(UNKNOWN_OPERATOR))?.1;
                let (other, _) = self.operand(at)?;
                Part::new(own.any(|own| cel::compare(own, symbol, &other)), None)
            }
        })
    }

    /// Adds an `$eq` or an `$in` between two whole columns to the join, if the join has room for it.
    fn join_on(&mut self, own: &Subject<'_>, operator: &str, field: &str) -> Option<()> {
        let (own, other, join) = (own.column.clone()?, self.from.find(field)?, &mut self.join);
        let is_taken = join.matches.keys().chain(join.match_any.iter().map(|(own, _)| own)).any(|it| *it == own.name);
        match operator {
            _ if is_taken || (own.kind == Kind::DateAsText) != (other.kind == Kind::DateAsText) => return None,
            "$in" if join.match_any.is_none() && other.kind == Kind::Anything => {
                join.match_any = Some((own.name, other.name));
            }
            "$eq" => {
                if self.to.fields.is_some() && own.kind == Kind::Anything && other.kind != Kind::Anything {
                    join.may_be_list.get_or_insert(own.name.clone());
                }
                join.matches.insert(own.name, other.name);
            }
            _ => return None,
        }
        Some(())
    }

    /// Converts `$elemMatch`, which holds either operators for the item itself or a filter on the item's fields.
    fn any_item(&mut self, own: &Subject<'_>, at: &At<'_>) -> Option<Part> {
        let Values::Any(list) = &own.values else { return at.lost("the field is not known to hold an array") };
        let is_operator = |(key, _): &(&str, _)| key.starts_with('$') && !CONNECTIVES.contains(key);
        let Part { tests, links } = if at.entries()?.iter().any(is_operator) {
            let values = Values::One(Term::unknown("m".to_owned()));
            self.operators(&Subject { values, column: None, side: own.side.clone(), field: own.field }, at, false)?
        } else {
            Part::all([Some(Part::new("type(m) == map".to_owned(), None)), self.filter(at, Some(own.field), false)])?
        };
        Some(Part::new(format!("{list}.exists(v, type(v) == list && v.exists(m, {}))", both(tests)), links))
    }

    fn subject<'f>(&self, field: &'f str, at: &At<'_>) -> Option<Subject<'f>> {
        if field == STATE {
            let state = match self.join.include_deleted {
                true => Term::stored(cel::member("row", STATE), Kind::Text),
                false => Term::constant(&"PUBLIC".into()),
            };
            return Some(Subject { field, column: None, values: Values::One(state), side: None });
        }
        let (column, path) = locate(self.to, field, at)?;
        let whole = Term::stored(cel::member("row", &column.name), column.kind);
        let list = values_at(&whole.text, path.iter().copied());
        let side =
            side(field, &column, &path, if path.is_empty() { whole.text.clone() } else { format!("{list}.flatten()") });
        let values = if side.may_be_list { Values::Any(list) } else { Values::One(whole) };
        Some(Subject { field, column: path.is_empty().then_some(column), values, side: Some(side) })
    }

    /// A constant or a field of the parent, as the embed's `where` reads it and as a side of a join.
    fn operand(&self, at: &At<'_>) -> Option<(Term, Side)> {
        let Some(field) = at.value.as_str().filter(|text| is_field(text)) else {
            let term = Term::constant(&constant(at)?);
            let side = Side { field: None, column: None, cel: term.text.clone(), may_be_list: false };
            return Some((term, side));
        };
        let (column, path) = locate(self.from, field, at)?;
        let read = |row| Term::stored(cel::member(row, &column.name), column.kind).inside(&path);
        Some((read("parent"), side(field, &column, &path, read("row").text)))
    }

    fn equality(&self, own: &Subject<'_>, at: &At<'_>) -> Option<(String, Side)> {
        let (other, side) = self.operand(at)?;
        let test = own.equals(&other, &side);
        // A field that is missing on both sides matches nothing.
        Some((if side.field.is_some() { format!("{} != null && {test}", other.text) } else { test }, side))
    }
}
