//! Collects the names and types of the columns in decoded records, for the column catalogue. Does no I/O.

use std::collections::BTreeMap;

use bson::{RawBsonRef, RawDocument};
use itertools::Itertools;

use crate::base::value::{self, Key, Lookup, fields};
use crate::decode::{Change, Kind, SeenColumn, Shape, Snapshot, Source, Unchanged, has_placeholder};
use crate::pipeline::Projection;
use crate::pipeline::spec::Format;
use crate::projection::computed;
use crate::projection::fold::Item;
use crate::projection::order::{by_position, by_source};
use crate::store::formats::columns::{Catalogue, ColumnWarning};
use crate::store::formats::evidence::Layout;
use crate::store::formats::row::{Row, Version};

/// The most bytes that a checkpoint may use for the column lists of its partition's tables.
const MAX_LAYOUT_BYTES: usize = 64 * 1024;
/// PostgreSQL moves values out of a row (TOAST) once the row has about 2 kB.
const LARGE_VALUE_BYTES: usize = 1024;

/// Notes one record, given as its changes and their shape.
pub fn note(
    seen: &mut Catalogue,
    layouts: &mut Vec<Layout>,
    projection: &Projection,
    (changes, shape): (&[Change], &Shape),
    record: &Version,
) {
    use Snapshot::{First, FirstOfTable, Last, LastOfTable};
    seen.has_rows |= !shape.columns.is_empty();
    seen.ignores_padding |= shape.ignores_padding;
    for (name, seen_column) in shape.iter() {
        match seen.columns.get_mut(name) {
            Some(column) => column.see(seen_column, record.time),
            None => seen.entry(projection, name).into_iter().for_each(|column| column.see(seen_column, record.time)),
        }
    }
    // The first record after a key has changed its type may be a delete. A tombstone's bare key has no sure type.
    for change in changes.iter().filter(|change| change.kind == Kind::Delete && change.source != Source::default()) {
        for (name, cell) in projection.key.iter().zip(change.key.cells()) {
            // A number that is too long for a decimal is text in a key.
            let is_long = |text: &str| text.len() > 34 && text.parse::<f64>().is_ok();
            let kind = value::Kind::of(cell.as_raw_bson_ref()).filter(|_| !cell.as_str().is_some_and(is_long));
            seen.entry(projection, name).into_iter().for_each(|column| column.kinds.extend(kind));
        }
    }
    // An envelope that names no source was not written by a connector, and may leave out its nulls.
    let is_of_table = projection.format != Format::Debezium || record.source.table.or(record.source.position).is_some();
    if shape.is_whole && is_of_table && !projection.is_schemaless() {
        compare_layout(seen, layouts, projection, shape, record);
    }
    if matches!(record.source.snapshot, Some(First | FirstOfTable | LastOfTable | Last)) {
        seen.note_snapshot(record.time);
    }
}

/// Notes the computed columns of a row that is being stored. Returns false if the row has values but lacks one of them.
pub fn note_computed(seen: &mut Catalogue, projection: &Projection, row: &Row) -> bool {
    let columns = row.columns.as_ref().or(row.soft_deleted.as_ref().map(|(_, columns)| columns));
    let mut has_all = true;
    for (columns, name) in columns.into_iter().cartesian_product(projection.computed.keys()) {
        match computed::current(projection, columns, name) {
            Some(value) => seen.computed_entry(projection, name).see(&SeenColumn::of_computed(value), row.version.time),
            None => has_all = false,
        }
    }
    has_all
}

/// Finds added and dropped columns by comparing a whole row with its table's previous row. Only the same partition is
/// compared, because another partition may still be reading records from before an `ALTER`.
fn compare_layout(
    seen: &mut Catalogue,
    layouts: &mut Vec<Layout>,
    projection: &Projection,
    shape: &Shape,
    record: &Version,
) {
    let Some(place) = layouts.iter().position(|layout| layout.source.table == record.source.table) else {
        layouts.insert(0, Layout { names: shape.names.clone(), offset: record.offset, source: record.source });
        let mut bytes = 0;
        return layouts.retain(|layout| {
            bytes += layout.names.len() + size_of::<Layout>();
            bytes <= MAX_LAYOUT_BYTES
        });
    };
    layouts[..=place].rotate_right(1);
    let layout = &mut layouts[0];
    // A lower position means a re-sent or replayed record, unless its time is later, as after a failover.
    let is_repeat = by_position(&record.source, &layout.source).is_some_and(|order| order.is_lt())
        && by_source(&record.source, &layout.source).is_some();
    if record.offset <= layout.offset || is_repeat {
        return;
    }
    (layout.offset, layout.source) = (record.offset, record.source);
    if layout.names == shape.names {
        return;
    }
    let names = std::mem::replace(&mut layout.names, shape.names.clone());
    if shape.names.len() > MAX_LAYOUT_BYTES {
        layouts.remove(0);
    }
    let current = projection.current_names();
    let before: Vec<_> = names.split_terminator('\0').map(|name| current.get(name).unwrap_or(name)).collect();
    let now: Vec<_> = shape.names.split_terminator('\0').collect();
    let (had, has) = (Lookup::names(&before), Lookup::names(&now));
    for (name, seen_column) in shape.iter().filter(|(name, _)| !had.has(name)) {
        let Some(column) = seen.entry(projection, name) else { continue };
        column.gone = Some((record.time, false));
        if seen_column.has_default {
            column.mishaps.insert(ColumnWarning::Added, record.time);
        }
    }
    // Formats other than Debezium's can omit a column that still exists. A rename keeps the column's position.
    let is_renamed = |place: usize| before.len() == now.len() && !had.has(now[place]);
    for (place, name) in before.iter().enumerate().filter(|(_, name)| !has.has(name)) {
        let Some(column) = seen.entry(projection, name) else { continue };
        column.mishaps.insert(ColumnWarning::Stopped, record.time);
        column.successor = is_renamed(place).then(|| now[place].to_owned());
        if projection.format == Format::Debezium || column.successor.is_some() {
            column.gone = Some((record.time, true));
        }
    }
}

/// Whether Debezium has no placeholder for such a value, and PostgreSQL may have moved it out of its row.
fn is_at_risk(value: RawBsonRef<'_>) -> bool {
    match value {
        RawBsonRef::Array(items) => items.as_bytes().len() >= LARGE_VALUE_BYTES && !has_placeholder(items),
        RawBsonRef::Document(parts) => parts.as_bytes().len() >= LARGE_VALUE_BYTES,
        _ => false,
    }
}

/// The columns in which an update without its old row replaced a large value with null, each with the record's time.
/// `stored` gives the rows as they were before the items, and `has_ambiguous_null` selects such updates.
pub fn nulled<'a>(
    items: &'a [Item],
    stored: impl Fn(&Key) -> Option<(&'a Version, &'a RawDocument)>,
    has_ambiguous_null: impl Fn(&Version) -> bool,
) -> Vec<(String, i64)> {
    let (mut rows, mut found) = (BTreeMap::new(), Vec::new());
    for Item { change, version, .. } in items {
        let Kind::Upsert { columns, unchanged: Unchanged::Named(left_out) } = &change.kind else { continue };
        // Only a large row can have a large value, so keys whose rows were always small are not tracked.
        let is_large = |row: &RawDocument| row.as_bytes().len() >= LARGE_VALUE_BYTES;
        let earlier = rows.get(&change.key).copied().or_else(|| stored(&change.key).filter(|(_, row)| is_large(row)));
        if earlier.is_some() || is_large(columns) {
            rows.insert(&change.key, (version, &**columns));
        }
        let is_earlier = |at: &Version| at.partition != version.partition || at.offset < version.offset;
        let Some((_, earlier)) = earlier.filter(|(at, _)| has_ambiguous_null(version) && is_earlier(at)) else {
            continue;
        };
        let (columns, left_out) = (Lookup::fields(columns), Lookup::names(left_out));
        for (name, _) in fields(earlier).filter(|(_, value)| is_at_risk(*value)) {
            let name = name.as_str();
            if columns.get(name) == Some(RawBsonRef::Null) && !left_out.has(name) {
                found.push((name.to_owned(), version.time));
            }
        }
    }
    found
}
