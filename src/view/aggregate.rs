//! Aggregates and groups elements that have all been read. Does no I/O. `tally` does the same without reading them.

use std::collections::{BTreeMap, BTreeSet};

use bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use super::object::Object;
use crate::base::value::{self, Key, pick, shown};
use crate::pipeline::expression::Sum;
use crate::pipeline::{Aggregate, Group};

pub const UNGROUPABLE: &str = "a group's key cannot be an array; join it into text, as in tags.join(',')";

/// A row, and the object that is assembled from it.
pub type Element<'a> = (&'a RawDocument, RawDocumentBuf);

/// What a `FIELD` means: the element's field if it has one, or else the row's column.
pub fn field_or_column<'a>((row, object): &'a Element<'_>, name: &str) -> RawBsonRef<'a> {
    pick(object, name).or_else(|| pick(row, name)).unwrap_or(RawBsonRef::Null)
}

/// Bytes that two values share exactly when they are equal, as 1 and 1.0 are.
pub fn identity(value: RawBsonRef<'_>) -> Vec<u8> {
    let alone = RawArrayBuf::from_iter([shown(value)]);
    let key = Key::new([value]).or_else(|| Key::new([RawBsonRef::Document(&bson::rawdoc! {"": alone.clone()})]));
    [&[u8::from(value.as_array().is_some())][..], key.as_ref().map_or(alone.as_bytes(), Key::as_bytes)].concat()
}

pub fn aggregate(aggregate: &Aggregate, elements: &[Element<'_>]) -> Result<RawBson, String> {
    let values = |name| {
        elements.iter().map(move |element| field_or_column(element, name)).filter(|value| *value != RawBsonRef::Null)
    };
    let order = |a: &RawBsonRef<'_>, b: &RawBsonRef<'_>| value::compare(*a, *b);
    let result = match aggregate {
        Aggregate::Count => Ok(RawBson::Int64(elements.len() as i64)),
        Aggregate::CountDistinct(name) => {
            Ok(RawBson::Int64(BTreeSet::from_iter(values(name).map(identity)).len() as i64))
        }
        Aggregate::Sum(name) => Sum::of(values(name)).and_then(|sum| sum.total()),
        Aggregate::Avg(name) => Sum::of(values(name)).and_then(|sum| sum.average()),
        Aggregate::Min(name) => Ok(values(name).min_by(order).map_or(RawBson::Null, Into::into)),
        Aggregate::Max(name) => Ok(values(name).max_by(order).map_or(RawBson::Null, Into::into)),
    };
    result.map_err(|why| format!("{why}; see the values of {}", aggregate.field().map_or("", String::as_str)))
}

/// An element for each group, with no row. An error comes with one of the rows at fault.
pub fn groups<'a>(group: &Group, elements: Vec<Element<'a>>) -> Result<Vec<Element<'a>>, (&'a RawDocument, String)> {
    let mut groups = BTreeMap::<Key, Vec<Element<'a>>>::new();
    for element in elements {
        let key = Key::nullable(group.by.iter().map(|name| field_or_column(&element, name)));
        groups.entry(key.ok_or((element.0, UNGROUPABLE.to_owned()))?).or_default().push(element);
    }
    let element = |members: Vec<Element<'a>>| {
        let mut object = Object::default();
        group.by.iter().for_each(|name| object.named(name, field_or_column(&members[0], name)));
        for (name, function) in &group.aggregates {
            let total = aggregate(function, &members).map_err(|why| (members[0].0, why))?;
            object.named(name, total.as_raw_bson_ref());
        }
        Ok((value::empty(), object.finish().0))
    };
    groups.into_values().map(element).collect()
}
