//! Row keys and join keys. Two keys have the same bytes exactly when MongoDB treats their values as equal: 1, 1.0 and
//! the decimal 1.00 are one key, and the text "1" is another.

use std::fmt;

use bson::raw::cstr;
use bson::{Bson, DateTime, RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};
use itertools::Itertools;

use super::order::is_number;
use super::{Typed, field, fields, number, put, relaxed, shown, with_capacity};

/// Room for a key of one number.
const USUAL_BYTES: usize = 16;

/// One or more values in canonical form, held as a BSON document whose fields have empty names.
///
/// A timestamp with digits below the millisecond is `{date, extraNanos}`, as a date alone would merge two keys.
///
/// The bytes are a stored format: they appear in lists of pending keys, and as the keys of trigger records.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(Vec<u8>);

impl Key {
    /// `None` if a value is null, an array, or anything else that cannot be used as an `_id` or in a join.
    pub fn new<'a>(values: impl IntoIterator<Item = RawBsonRef<'a>>) -> Option<Self> {
        Self::build(values, false)
    }

    /// Like `new`, but null is a value like any other, as in a group's key.
    pub fn nullable<'a>(values: impl IntoIterator<Item = RawBsonRef<'a>>) -> Option<Self> {
        Self::build(values, true)
    }

    /// A document's whole `_id` as one value. It is null for the group whose only key is null.
    pub fn whole_id(id: RawBsonRef<'_>) -> Option<Self> {
        Self::nullable([id])
    }

    fn build<'a>(values: impl IntoIterator<Item = RawBsonRef<'a>>, allows_null: bool) -> Option<Self> {
        let mut parts = with_capacity(USUAL_BYTES);
        for value in values {
            match value {
                RawBsonRef::Null | RawBsonRef::Undefined if allows_null => parts.append(cstr!(""), RawBsonRef::Null),
                RawBsonRef::Null | RawBsonRef::Undefined | RawBsonRef::Array(_) => return None,
                RawBsonRef::RegularExpression(_) => return None,
                RawBsonRef::Binary(_) => match Typed::of(value) {
                    Some(Typed::Instant { millis, nanos }) => {
                        parts.append(cstr!(""), rawdoc! {"date": DateTime::from_millis(millis), "extraNanos": nanos})
                    }
                    _ => parts.append(cstr!(""), shown(value)),
                },
                RawBsonRef::Document(_) => parts.append(cstr!(""), canonical(value)?),
                _ if is_number(value) => parts.append(cstr!(""), number::canonical(value)),
                _ => parts.append(cstr!(""), value),
            }
        }
        Some(Self(parts.into_bytes()))
    }

    /// The key formed by these columns of a row. `None` if a column is missing or null.
    pub fn of(row: &RawDocument, columns: &[String]) -> Option<Self> {
        Self::new(columns.iter().map(|column| field(row, column).unwrap_or(RawBsonRef::Null)))
    }

    /// The distinct keys that these columns of a row form, if the column at `any` may be an array: one for each item.
    pub fn each(row: &RawDocument, columns: &[String], any: Option<usize>) -> Vec<Self> {
        let Some((any, items)) = any.and_then(|any| Some((any, field(row, &columns[any])?.as_array()?))) else {
            return Vec::from_iter(Self::of(row, columns));
        };
        let mut values = Vec::from_iter(columns.iter().map(|column| field(row, column).unwrap_or(RawBsonRef::Null)));
        let with_item = |item| {
            values[any] = item;
            Self::new(values.iter().copied())
        };
        items.into_iter().flatten().filter_map(with_item).sorted_unstable().dedup().collect()
    }

    /// The key of a document whose `_id` was made by [`Key::to_id`] from this many columns.
    pub fn from_id(id: RawBsonRef<'_>, columns: usize) -> Option<Self> {
        match columns {
            1 => Self::whole_id(id),
            _ => Self::nullable(fields(id.as_document()?).map(|(_, value)| value)),
        }
    }

    /// The inverse of [`Key::as_bytes`]. `None` unless the bytes are exactly a key in canonical form.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let values = RawDocument::from_bytes(bytes).ok()?.iter().map(|part| part.map(|(_, value)| value));
        Self::nullable(values.collect::<Result<Vec<_>, _>>().ok()?).filter(|key| key.0 == bytes)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn values(&self) -> impl Iterator<Item = RawBsonRef<'_>> {
        RawDocument::from_bytes(&self.0).into_iter().flat_map(fields).map(|(_, value)| value)
    }

    /// The key's values as a row's columns hold them: `{date, extraNanos}` becomes a `Typed::Instant` again.
    pub fn cells(&self) -> impl Iterator<Item = RawBson> {
        let instant = |parts: &RawDocument| {
            let (date, nanos) = (field(parts, "date")?.as_datetime()?, field(parts, "extraNanos")?.as_i32()?);
            Some(Typed::instant(date.timestamp_millis(), nanos))
        };
        self.values().map(move |value| value.as_document().and_then(instant).unwrap_or_else(|| value.into()))
    }

    /// The key to look up in a MongoDB index. Timestamps are cut to milliseconds, so other keys' rows may match too.
    pub fn indexed(self) -> Self {
        if self.values().all(|value| value.as_document().is_none()) {
            return self;
        }
        let cells: Vec<_> = self.cells().collect();
        Self::new(cells.iter().map(|cell| shown(cell.as_raw_bson_ref()))).unwrap_or(self)
    }

    pub fn all_indexed(keys: Vec<Self>) -> Vec<Self> {
        keys.into_iter().map(Self::indexed).sorted_unstable().dedup().collect()
    }

    /// The key as an `_id`: the plain value for one column, or a sub-document in declared order for several.
    pub fn to_id(&self, columns: &[String]) -> RawBson {
        if let ([_], Some(value)) = (columns, self.values().next()) {
            return value.into();
        }
        let mut id = RawDocumentBuf::new();
        for (column, value) in columns.iter().zip(self.values()) {
            // MongoDB rejects a name with a leading `$` inside `_id`.
            match column.strip_prefix('$') {
                Some(rest) => put(&mut id, &format!("%24{rest}"), value),
                None => put(&mut id, column, value),
            }
        }
        RawBson::Document(id)
    }
}

/// The most levels that a sub-document used as a key may have.
const MAX_DEPTH: usize = 16;

fn canonical(value: RawBsonRef<'_>) -> Option<RawBson> {
    fn nested(value: RawBsonRef<'_>, depth: usize) -> Option<RawBson> {
        let deeper = depth.checked_sub(1)?;
        Some(match value {
            RawBsonRef::Document(document) => {
                let mut out = RawDocumentBuf::new();
                for part in document {
                    // A query would read a name with a leading `$` as an operator.
                    let (name, value) = part.ok().filter(|(name, _)| !name.as_str().starts_with('$'))?;
                    out.append(name, nested(value, deeper)?);
                }
                RawBson::Document(out)
            }
            RawBsonRef::Array(items) => {
                RawBson::Array(items.into_iter().map(|item| nested(item.ok()?, deeper)).collect::<Option<_>>()?)
            }
            _ if is_number(value) => number::canonical(value),
            _ => value.into(),
        })
    }
    nested(value, MAX_DEPTH)
}

/// Prints the values as relaxed Extended JSON. Errors name a row or a root in this form.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let json = |value: RawBsonRef<'_>| relaxed(Bson::try_from(value).unwrap_or_default()).to_string();
        f.write_str(&self.values().map(json).join(", "))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({self})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(columns: &[&str]) -> Vec<String> {
        columns.iter().map(|name| name.to_string()).collect()
    }

    #[test]
    fn width_and_field_order_do_not_matter_but_type_does() {
        let columns = names(&["a", "b"]);
        let key = |row: RawDocumentBuf| Key::of(&row, &columns);
        assert_eq!(key(rawdoc! {"a": 1, "b": "x"}), key(rawdoc! {"b": "x", "a": 1.0}));
        assert_ne!(key(rawdoc! {"a": 1, "b": "x"}), key(rawdoc! {"a": "1", "b": "x"}));
        assert_ne!(key(rawdoc! {"a": "01", "b": "x"}), key(rawdoc! {"a": "1", "b": "x"}));
        assert_eq!(key(rawdoc! {"a": 1, "b": null}), None);
        assert_eq!(key(rawdoc! {"a": 1}), None);
        assert_eq!(key(rawdoc! {"a": 1, "b": {"$gt": 0}}), None);
    }

    #[test]
    fn a_key_survives_its_id_and_its_bytes() {
        let row = rawdoc! {"a.b": 7_i64, "$c": "x"};
        for columns in [names(&["a.b"]), names(&["$c", "a.b"])] {
            let key = Key::of(&row, &columns).unwrap();
            assert_eq!(Key::from_id(key.to_id(&columns).as_raw_bson_ref(), columns.len()), Some(key.clone()));
            assert_eq!(Key::from_bytes(key.as_bytes()), Some(key));
        }
        assert_eq!(Key::from_bytes(b"not a key"), None);
    }
}
