//! Splits table and column names into words, in any style: `customer_id`, `CustomerID` and `CUSTOMERS_ID` are equal.

use itertools::Itertools;

use crate::cli::draft::{collection_name, free_name};

/// Last words that mark a column as an identifier, as in `customer_no`.
const IDENTIFYING: [&str; 10] = ["id", "uuid", "key", "code", "no", "number", "num", "ref", "fk", "pk"];
/// Conventional prefixes of table names, as in `tbl_customer`.
const PREFIXES: [&str; 4] = ["pr", "tbl", "tb", "t"];

/// The words of a name in lower case, split at punctuation and camelCase boundaries.
fn split(name: &str) -> Vec<String> {
    let (mut spaced, mut after_lower) = (String::new(), false);
    for letter in name.chars() {
        if after_lower && letter.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if letter.is_alphanumeric() { letter } else { ' ' });
        after_lower = letter.is_lowercase();
    }
    spaced.split_whitespace().map(str::to_lowercase).collect()
}

/// The words of a name in lower case and in the singular, without a conventional prefix.
pub fn words(name: &str) -> Vec<String> {
    let all = split(name);
    let prefixed = all.len() > 1 && PREFIXES.contains(&all[0].as_str());
    all.iter().skip(prefixed.into()).map(|word| singular(word)).collect()
}

fn singular(word: &str) -> String {
    let ends = |endings: &[&str]| endings.iter().any(|ending| word.ends_with(ending));
    match word {
        "people" => "person".to_owned(),
        "movies" | "cookies" => word[..word.len() - 1].to_owned(),
        _ if word.len() > 4 && ends(&["ies"]) => format!("{}y", &word[..word.len() - 3]),
        _ if ends(&["sses", "xes", "ches", "shes", "tuses"]) => word[..word.len() - 2].to_owned(),
        _ if word.len() > 2 && ends(&["s"]) && !ends(&["ss", "us", "is"]) => word[..word.len() - 1].to_owned(),
        _ => word.to_owned(),
    }
}

pub fn plural(name: &str) -> String {
    match name.strip_suffix('y').filter(|stem| !stem.ends_with(['a', 'e', 'o', 'u'])) {
        Some(stem) => format!("{stem}ies"),
        None if name.ends_with("child") => format!("{name}ren"),
        None if name.ends_with("person") => format!("{}people", name.trim_end_matches("person")),
        None if name.ends_with("staff") => name.to_owned(),
        None if ["s", "x", "ch", "sh"].iter().any(|ending| name.ends_with(ending)) => format!("{name}es"),
        None => format!("{name}s"),
    }
}

/// What a column identifies: `customer` for `customer_id` or `ID_CUSTOMER`, and no words for `id`.
pub fn stem(column: &str) -> Option<Vec<String>> {
    match &words(column)[..] {
        [stem @ .., last] if IDENTIFYING.contains(&last.as_str()) => Some(stem.to_vec()),
        [first, stem @ ..] if ["id", "fk", "cod"].contains(&first.as_str()) => Some(stem.to_vec()),
        // PostgreSQL turns an unquoted `CustomerId` into `customerid`.
        [only] => only.strip_suffix("id").filter(|stem| stem.len() > 3).map(|stem| vec![singular(stem)]),
        _ => None,
    }
}

/// The pipeline's name: the first part of the topics' names if they all share it, and otherwise empty.
pub fn pipeline<'a>(topics: &[&'a str]) -> &'a str {
    topics.iter().map(|topic| topic.split_once('.').map_or("", |(first, _)| first)).all_equal_value().unwrap_or("")
}

/// A projection name for each topic: the last part of its name, or as many parts as make it unique.
pub fn projections(topics: &[&str]) -> Vec<String> {
    let tail = |topic: &str, count: usize| {
        // Fast Data's topic names end with `.ingestion`.
        let parts: Vec<_> = topic.strip_suffix(".ingestion").unwrap_or(topic).split('.').collect();
        collection_name(&parts[parts.len().saturating_sub(count)..].join("_"))
    };
    let mut names = Vec::<String>::new();
    for topic in topics {
        let is_unique = |count: &usize| {
            let own = tail(topic, *count);
            topics.iter().filter(|other| tail(other, *count) == own).count() == 1
        };
        let count = (1..=topic.split('.').count()).find(is_unique).unwrap_or(1);
        names.push(free_name(&tail(topic, count), |name| names.iter().any(|taken| taken == name)));
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_style_gives_the_same_stem() {
        for column in ["customer_id", "CustomerID", "customerId", "ID_CUSTOMER", "CUSTOMERS_NO", "customerid"] {
            assert_eq!(stem(column), Some(vec!["customer".to_owned()]), "{column}");
        }
        assert_eq!((stem("id"), stem("valid"), stem("name")), (Some(vec![]), None, None));
        assert_eq!(words("pr_categories addresses statuses status"), ["category", "address", "status", "status"]);
    }

    #[test]
    fn projections_get_the_shortest_names_that_differ() {
        let topics = ["db.eu.orders", "db.us.orders", "db.eu.item", "t.dev.erp.stock.ingestion", "a.b_c", "a_b.c", "c"];
        assert_eq!(projections(&topics)[..5], ["eu_orders", "us_orders", "item", "stock", "b_c"]);
        assert_eq!(projections(&["a.x", "a.x.ingestion"]), ["x", "x_2"]);
    }
}
