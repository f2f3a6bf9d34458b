//! Turns two versions of a large document into a `$set` of what differs, such as `{"orders.3.status": "shipped"}`. That
//! costs MongoDB less than a replace, and keeps the oplog small. The result has the same bytes as a replace would give.

use bson::{RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};
use itertools::{EitherOrBoth, Itertools};

use crate::base::value::{fields, is_identical, put};

/// A smaller document is replaced as cheaply.
const MIN_BYTES: usize = 1024;
/// What one more path costs MongoDB, in bytes of a value that it would write in the same time.
const BYTES_PER_PATH: usize = 200;

type Sets<'a> = Vec<(String, RawBsonRef<'a>)>;

/// `None` if the document is better replaced.
pub fn update(before: &RawDocument, after: &RawDocument) -> Option<RawDocumentBuf> {
    let (mut sets, mut set) = (Sets::new(), RawDocumentBuf::new());
    if after.as_bytes().len() < MIN_BYTES || within("", before, after, false, &mut sets).is_none() || sets.is_empty() {
        return None;
    }
    sets.into_iter().for_each(|(path, value)| put(&mut set, &path, value));
    Some(rawdoc! {"$set": set})
}

/// An object, or an array as the object that BSON stores it as.
fn members(value: RawBsonRef<'_>) -> Option<(&RawDocument, bool)> {
    match value {
        RawBsonRef::Document(object) => Some((object, false)),
        RawBsonRef::Array(items) => Some((RawDocument::from_bytes(items.as_bytes()).ok()?, true)),
        _ => None,
    }
}

/// Adds the paths that differ inside an object or array, and returns their cost. `None` if it must be set whole: its
/// names differ or cannot be part of a path, it has shrunk, or that costs less.
fn within<'a>(
    prefix: &str,
    before: &RawDocument,
    after: &'a RawDocument,
    is_array: bool,
    sets: &mut Sets<'a>,
) -> Option<usize> {
    let mut cost = 0;
    for pair in fields(before).zip_longest(fields(after)) {
        let (old, (name, new)) = match pair {
            EitherOrBoth::Both((was, old), new) if was == new.0 => (Some(old), new),
            EitherOrBoth::Right(new) if is_array => (None, new),
            _ => return None,
        };
        if is_identical(old, Some(new)) {
            continue;
        }
        let name = Some(name.as_str()).filter(|name| !name.is_empty() && !name.contains(['.', '$']))?;
        let (path, known) = (format!("{prefix}{name}"), sets.len());
        let inner = old.and_then(members).zip(members(new)).filter(|(old, new)| old.1 == new.1);
        cost +=
            inner.and_then(|(old, new)| within(&format!("{path}."), old.0, new.0, new.1, sets)).unwrap_or_else(|| {
                sets.truncate(known);
                sets.push((path, new));
                BYTES_PER_PATH
                    + members(new).map_or(new.as_str().map_or(0, str::len), |(whole, _)| whole.as_bytes().len())
            });
    }
    (cost < BYTES_PER_PATH + after.as_bytes().len()).then_some(cost)
}

#[cfg(test)]
mod tests {
    use bson::RawBson;

    use super::*;

    fn set(before: impl Into<RawBson>, after: impl Into<RawBson>) -> RawDocumentBuf {
        let padded = |value: RawBson| rawdoc! {"pad": "x".repeat(MIN_BYTES), "a": value};
        update(&padded(before.into()), &padded(after.into())).unwrap().get_document("$set").unwrap().to_owned()
    }

    #[test]
    fn only_the_differing_paths_are_set() {
        let order = |status: &str| rawdoc! {"note": "n".repeat(500), "status": status};
        let orders = |statuses: &[&str]| RawBson::Array(statuses.iter().map(|status| order(status)).collect());
        assert_eq!(set(orders(&["new", "new"]), orders(&["new", "paid"])), rawdoc! {"a.1.status": "paid"});
        assert_eq!(set(orders(&["new"]), orders(&["new", "paid"])), rawdoc! {"a.1": order("paid")});
        assert_eq!(set(orders(&["new", "paid"]), orders(&["new"])), rawdoc! {"a": orders(&["new"])});
        assert_eq!(set(0.0, -0.0).as_bytes(), rawdoc! {"a": -0.0}.as_bytes());
    }

    #[test]
    fn an_object_is_set_whole_if_paths_cannot_say_what_changed() {
        for (before, after) in [
            (rawdoc! {"x": 1, "y": 2}, rawdoc! {"y": 2, "x": 1}),
            (rawdoc! {"x": 1}, rawdoc! {"x": 1, "b": 2}),
            (rawdoc! {"x.y": 1}, rawdoc! {"x.y": 2}),
            (rawdoc! {"": 1}, rawdoc! {"": 2}),
        ] {
            assert_eq!(set(before, after.clone()), rawdoc! {"a": after});
        }
        assert_eq!(update(&rawdoc! {"a": 1}, &rawdoc! {"a": 2}), None);
    }
}
