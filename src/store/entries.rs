//! Computes a document's entries in an index by MongoDB's multikey rules, for unique indexes and for queries. For
//! example, `{k: 9, a: [1, 2]}` has the entries `(9, 1)` and `(9, 2)` in an index on `k` and `a`.

use std::collections::BTreeMap;

use bson::{RawBsonRef, RawDocument};
use itertools::Itertools;

use crate::base::value::{Key, field};

/// The values of one index entry, each with the position of its path in the index.
type Entry<'a> = Vec<(usize, RawBsonRef<'a>)>;

pub struct Entries {
    /// The entries that contain no null. An empty array and a missing field count as null.
    pub keys: Vec<Key>,
    /// Whether a path leads to an array, or through one.
    pub spans_array: bool,
    /// Whether some entry has a null although every path has a value, as with `["a", null]`.
    pub mixes_nulls: bool,
}

impl Entries {
    pub fn of(document: &RawDocument, paths: &[String]) -> Self {
        let numbered: Vec<_> = paths.iter().map(|path| Some(path.as_str())).enumerate().collect();
        let mut spans_array = false;
        let mut entries = expand(RawBsonRef::Document(document), &numbered, &mut spans_array);
        entries.iter_mut().for_each(|entry| entry.sort_by_key(|(number, _)| *number));
        let is_null = |entry: &Entry<'_>, number: usize| entry[number].1 == RawBsonRef::Null;
        let has_null = |number| entries.iter().any(|entry| is_null(entry, number));
        let has_value = |number| entries.iter().any(|entry| !is_null(entry, number));
        Self {
            keys: entries.iter().filter_map(|entry| Key::new(entry.iter().map(|(_, value)| *value))).collect(),
            spans_array,
            mixes_nulls: (0..paths.len()).any(has_null) && (0..paths.len()).all(has_value),
        }
    }
}

/// `paths` holds the remainder of each path. Paths through the same array take their values from the same element.
fn expand<'a>(value: RawBsonRef<'a>, paths: &[(usize, Option<&str>)], spans_array: &mut bool) -> Vec<Entry<'a>> {
    let RawBsonRef::Array(items) = value else { return descend(value, paths, spans_array) };
    *spans_array = true;
    let items = items.into_iter().flatten().chain(items.is_empty().then_some(RawBsonRef::Null));
    items.flat_map(|item| descend(item, paths, spans_array)).collect()
}

fn descend<'a>(value: RawBsonRef<'a>, paths: &[(usize, Option<&str>)], spans_array: &mut bool) -> Vec<Entry<'a>> {
    let (mut ended, mut below) = (Entry::new(), BTreeMap::<&str, Vec<_>>::new());
    for &(number, path) in paths {
        match path.map(|path| path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)))) {
            Some((name, rest)) => below.entry(name).or_default().push((number, rest)),
            None => ended.push((number, value)),
        }
    }
    let mut entries = vec![ended];
    for (name, paths) in below {
        let inner = value.as_document().and_then(|document| field(document, name)).unwrap_or(RawBsonRef::Null);
        let parts = expand(inner, &paths, spans_array);
        // MongoDB cannot index parallel arrays, and rejects such a document.
        if entries.len() > 1 && parts.len() > 1 {
            return Vec::new();
        }
        entries = entries.iter().flat_map(|entry| parts.iter().map(|part| [&entry[..], part].concat())).collect();
    }
    entries
}

/// The keys by which a query on these paths finds a document. Each path matches by any element of an array.
pub fn query_keys(document: &RawDocument, paths: &[String]) -> Vec<Key> {
    let mut tuples = vec![Vec::new()];
    for path in paths {
        let mut values = Vec::new();
        collect_values(RawBsonRef::Document(document), Some(path), &mut values);
        tuples = tuples.iter().flat_map(|tuple| values.iter().map(|value| [&tuple[..], &[*value]].concat())).collect();
    }
    tuples.into_iter().filter_map(Key::new).sorted_unstable().dedup().collect()
}

fn collect_values<'a>(value: RawBsonRef<'a>, path: Option<&str>, found: &mut Vec<RawBsonRef<'a>>) {
    match (value, path) {
        (RawBsonRef::Array(items), _) => items.into_iter().flatten().for_each(|item| collect_values(item, path, found)),
        (_, None) => found.push(value),
        (RawBsonRef::Document(document), Some(path)) => {
            let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
            if let Some(inner) = field(document, name) {
                collect_values(inner, rest, found);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;

    #[test]
    fn paths_through_one_array_stay_in_one_element() {
        let document = rawdoc! {"k": 9, "a": [{"b": 1, "c": 2}, {"b": 3, "c": [4, 5]}, {"b": 6}]};
        let entries = Entries::of(&document, &["a.c", "k", "a.b"].map(str::to_owned));
        let expected = [[2, 9, 1], [4, 9, 3], [5, 9, 3]].map(|key| Key::new(key.map(RawBsonRef::Int32)).unwrap());
        assert_eq!((entries.keys, entries.spans_array, entries.mixes_nulls), (expected.into(), true, true));
    }

    #[test]
    fn nulls_alone_are_not_mixed() {
        for document in [rawdoc! {"a": []}, rawdoc! {"a": [null, null]}, rawdoc! {"a": null}, rawdoc! {}] {
            let entries = Entries::of(&document, &["a".to_owned()]);
            assert!(entries.keys.is_empty() && !entries.mixes_nulls, "{document:?}");
        }
    }
}
