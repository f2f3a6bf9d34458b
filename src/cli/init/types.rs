//! Chooses casts for records without a schema. A cast is added only if the values show their type, as `2030-01-31`
//! does. If a scale or a unit would be a guess, the cast is only suggested in a comment.

use std::sync::LazyLock;

use bson::{RawBson, RawBsonRef};
use regex::Regex;

use super::names;
use super::table::Column;
use crate::base::value::fields;
use crate::pipeline::spec::{Target, Unit};

const MONEY: [&str; 12] =
    ["price", "amount", "total", "subtotal", "cost", "balance", "salary", "fee", "tax", "discount", "money", "freight"];
const TIME: [&str; 9] = ["at", "on", "date", "day", "time", "timestamp", "ts", "created", "updated"];

pub enum Advice {
    Cast(Target),
    /// A cast to suggest in a comment, in the syntax of `types`.
    Suggest(String),
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a constant pattern")
}

static DATE: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[0-9]{4}-[0-9]{2}-[0-9]{2}Z?$"));
static TIMESTAMP: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[T :][0-9]{2}:[0-9]{2}[0-9:.]*(Z|[+-][0-9:]+)?$"));
static DECIMAL: LazyLock<Regex> = LazyLock::new(|| pattern(r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?$"));
static BASE64: LazyLock<Regex> = LazyLock::new(|| pattern(r"^([A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]{2}$"));

pub fn advise(column: &Column) -> Option<Advice> {
    let values: Vec<_> = column.values.iter().map(RawBson::as_raw_bson_ref).collect();
    values.first()?;
    let words = names::words(&column.name);
    let is_named = |hints: &[&str]| words.iter().any(|word| hints.contains(&word.as_str()));
    let texts: Option<Vec<_>> = values.iter().map(|value| value.as_str()).collect();
    let all = |form: &Regex| texts.as_ref().is_some_and(|texts| texts.iter().all(|text| form.is_match(text)));
    let any = |part: char| texts.iter().flatten().any(|text| text.contains(part));
    let is_scaled = |value: &RawBsonRef<'_>| {
        value.as_document().is_some_and(|object| fields(object).map(|(name, _)| name.as_str()).eq(["scale", "value"]))
    };
    let is_json = |text: &&str| text.starts_with(['{', '[']) && serde_json::from_str::<serde_json::Value>(text).is_ok();
    let suggest = |cast: &str| Some(Advice::Suggest(cast.to_owned()));
    if all(&DATE) {
        Some(Advice::Cast(Target::Date))
    } else if all(&TIMESTAMP) {
        Some(Advice::Cast(Target::Timestamp(None)))
    } else if values.iter().all(is_scaled) || all(&DECIMAL) && any('.') && is_named(&MONEY) {
        Some(Advice::Cast(Target::Decimal(None)))
    } else if all(&DECIMAL) {
        // Only suggest: text such as `1.10` could also be a version number.
        suggest("decimal").filter(|_| any('.'))
    } else if all(&BASE64) && is_named(&MONEY) {
        suggest("decimal(SCALE)")
    } else if texts.as_ref().is_some_and(|texts| texts.iter().all(is_json)) {
        suggest("json")
    } else if is_named(&TIME) {
        let target = guess_time_unit(&values, is_named(&["date", "day", "on"]))?;
        suggest(&crate::pipeline::spec::Cast { target, or_null: false }.to_string())
    } else {
        None
    }
}

/// Guesses the unit of integer times from the median's size: 10 digits are seconds since 1970, and 13 milliseconds.
fn guess_time_unit(values: &[RawBsonRef<'_>], may_be_days: bool) -> Option<Target> {
    let size = |value: &RawBsonRef<'_>| value.as_i64().or(value.as_i32().map(i64::from)).map(i64::unsigned_abs);
    let mut sizes: Vec<_> = values.iter().map(size).collect::<Option<_>>()?;
    sizes.sort_unstable();
    let unit = match sizes.get(sizes.len() / 2)?.checked_ilog10()? {
        2..=4 if may_be_days => return Some(Target::Date),
        9 => Unit::Seconds,
        11 | 12 => Unit::Millis,
        14 | 15 => Unit::Micros,
        17 | 18 => Unit::Nanos,
        _ => return None,
    };
    Some(Target::Timestamp(Some(unit)))
}

/// The casts to try on a key column when only the value has a schema. The caller keeps the first that decodes.
pub fn for_key(column: &Column) -> Vec<Target> {
    match column.values.first() {
        Some(RawBson::DateTime(_)) => {
            let units = [Unit::Millis, Unit::Micros, Unit::Nanos].map(|unit| Target::Timestamp(Some(unit)));
            [Target::Date].into_iter().chain(units).collect()
        }
        Some(RawBson::Decimal128(_)) => (0..=38).map(Some).chain([None]).map(Target::Decimal).collect(),
        Some(RawBson::Binary(_)) => vec![Target::Binary],
        _ => Vec::new(),
    }
}
