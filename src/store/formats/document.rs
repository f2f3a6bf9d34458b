//! A view's document. If other views read it as a row, its `_meta` also has what they need and the fields cannot show:
//! `types` restores microseconds and the order of enums, and `ranks` lets an index give a reader's first rows.

use std::collections::BTreeMap;

use bson::raw::cstr;
use bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};
use itertools::{EitherOrBoth, Itertools};

use super::VIEW_FORMAT;
use crate::base::value::{
    Key, Rank, Typed, field, fields, is_identical, may_be_typed, pick, put, replaced, shown_document,
};
use crate::pipeline::paths::{META, escape};
use crate::pipeline::{Node, TIMESTAMPS, View};

/// By field: a list for each type, with the type first and then the places of the plain values that have it.
pub const TYPES: &str = "_meta.types";

/// The stored form of a document. `reserved` holds its columns that are named `_id` or `_meta`.
pub fn stored(view: &View, mut exact: RawDocumentBuf, reserved: RawDocumentBuf) -> RawDocumentBuf {
    let (mut types, mut ranks) = (RawDocumentBuf::new(), RawDocumentBuf::new());
    if view.is_read && may_be_typed(&exact) {
        for (name, value) in fields(&exact) {
            types_in(value).into_iter().for_each(|found| put(&mut types, &escape(name.as_str()), (&found).into()));
        }
    }
    for node in &view.rankings {
        put(&mut ranks, &node.rank_name(), rank(node, &replaced(&exact, id_cell)).as_str().into());
    }
    let mut meta = rawdoc! {"format": VIEW_FORMAT};
    for (name, part) in [(cstr!("columns"), reserved), (cstr!("types"), types), (cstr!("ranks"), ranks)] {
        if !part.is_empty() {
            meta.append(name, part);
        }
    }
    put(&mut exact, META, RawBsonRef::Document(&meta));
    shown_document(exact)
}

/// A stored document, possibly read in part, as a row of the node's table.
pub fn row(node: &Node, document: &RawDocument) -> RawDocumentBuf {
    let types = field(document, META).and_then(|meta| field(meta.as_document()?, "types")?.as_document());
    let mut row = RawDocumentBuf::new();
    for (name, value) in fields(document) {
        if name.as_str() != META && !(node.skips_timestamps && TIMESTAMPS.contains(&name.as_str())) {
            let own = types.and_then(|types| field(types, &escape(name.as_str())));
            let exact = id_cell(name.as_str(), value).or_else(|| Some(with_types(value, own?)));
            row.append(name, exact.as_ref().map_or(value, RawBson::as_raw_bson_ref));
        }
    }
    row
}

/// The text by which an index sorts a row in the node's order.
pub fn rank(node: &Node, row: &RawDocument) -> String {
    let cell = |name| field(row, name).unwrap_or(RawBsonRef::Null);
    node.order()
        .fold(Rank::default(), |rank, term| rank.then(cell(&term.name), term.descends, term.nulls_greatest))
        .text()
}

/// Whether two stored documents differ only in what they keep for the views that read them.
pub fn shows_the_same(a: &RawDocument, b: &RawDocument) -> bool {
    let shown = |document| fields(document).filter(|(name, _)| name.as_str() != META);
    let is_same =
        |pair: EitherOrBoth<_, _>| pair.both().is_some_and(|((a, x), (b, y))| a == b && is_identical(Some(x), Some(y)));
    shown(a).zip_longest(shown(b)).all(is_same) && pick(a, "_meta.columns") == pick(b, "_meta.columns")
}

/// An `_id` that stands for a timestamp with digits below the millisecond, as that timestamp.
fn id_cell(name: &str, value: RawBsonRef<'_>) -> Option<RawBson> {
    value.as_document().filter(|_| name == "_id")?;
    Key::whole_id(value)?.cells().next()
}

/// Copies a value, passing each plain value in it through `change`, in order.
fn each_plain(value: RawBsonRef<'_>, change: &mut impl FnMut(RawBsonRef<'_>) -> RawBson) -> RawBson {
    match value {
        RawBsonRef::Document(inner) => {
            RawBson::Document(fields(inner).map(|(name, value)| (name, each_plain(value, change))).collect())
        }
        RawBsonRef::Array(items) => {
            RawBson::Array(items.into_iter().flatten().map(|item| each_plain(item, change)).collect())
        }
        _ => change(value),
    }
}

fn types_in(value: RawBsonRef<'_>) -> Option<RawArrayBuf> {
    let (mut places, mut place) = (BTreeMap::<String, Vec<i32>>::new(), 0);
    each_plain(value, &mut |plain| {
        let tag = Typed::of(plain).map(|typed| match typed {
            Typed::Instant { nanos, .. } => format!("nanos {nanos}"),
            Typed::Time(_) => "time".to_owned(),
            Typed::Decimal(_) => "decimal".to_owned(),
            Typed::Enum { labels, .. } => format!("enum {labels}"),
        });
        tag.into_iter().for_each(|tag| places.entry(tag).or_default().push(place));
        place += 1;
        RawBson::Null
    });
    let list = |(tag, places): (String, Vec<i32>)| {
        RawArrayBuf::from_iter([RawBson::String(tag)].into_iter().chain(places.into_iter().map(RawBson::Int32)))
    };
    (!places.is_empty()).then(|| places.into_iter().map(list).collect())
}

fn with_types(value: RawBsonRef<'_>, types: RawBsonRef<'_>) -> RawBson {
    let (mut tags, mut places) = (BTreeMap::new(), 0..);
    for list in types.as_array().into_iter().flatten().flatten().filter_map(RawBsonRef::as_array) {
        let mut items = list.into_iter().flatten();
        let tag = items.next().and_then(RawBsonRef::as_str).unwrap_or_default();
        tags.extend(items.filter_map(RawBsonRef::as_i32).map(|place| (place, tag)));
    }
    let typed = |plain: RawBsonRef<'_>, tag: &str| {
        Some(match tag.split_once(' ').unwrap_or((tag, "")) {
            ("nanos", nanos) => Typed::instant(plain.as_datetime()?.timestamp_millis(), nanos.parse().ok()?),
            ("time", _) => Typed::Time(plain.as_str()?).to_bson(),
            ("decimal", _) => Typed::Decimal(plain.as_str()?).to_bson(),
            (_, labels) => Typed::Enum { label: plain.as_str()?, labels }.to_bson(),
        })
    };
    each_plain(value, &mut |plain| {
        places.next().and_then(|place| typed(plain, tags.get(&place)?)).unwrap_or_else(|| plain.into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_gets_back_the_types_that_the_document_does_not_show() {
        let label = |label| Typed::Enum { label, labels: "low\0very high" }.to_bson();
        let lines = bson::rawbson!([{"n": 1, "level": label("low")}, {"level": label("very high"), "text": "low"}]);
        let at = Typed::instant(5, 7_000);
        let exact = rawdoc! {"_id": 1, "a.b": at, "lines": lines, "opens": Typed::Time("09:30").to_bson()};
        let [read, unread] = [true, false]
            .map(|is_read| stored(&View { is_read, ..View::default() }, exact.clone(), RawDocumentBuf::new()));
        assert_eq!(row(&Node::default(), &read), exact);
        assert!(!may_be_typed(&read) && read != unread && shows_the_same(&read, &unread));
    }
}
