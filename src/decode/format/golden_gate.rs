//! Reads Oracle GoldenGate's envelope: `op_type`, `pos`, `before` and `after`.

use std::collections::HashSet;

use itertools::Itertools;

use super::envelope::foreign;
use super::{image, no_row, unknown_operation, wrong_format};
use crate::base::error::Result;
use crate::decode::Event;
use crate::decode::image::Extent;
use crate::decode::row::Record;
use crate::decode::wire::Image;

pub fn read(record: &Record<'_>, envelope: &Image<'_>) -> Result<Event> {
    let members = &envelope.members;
    let operation = members.text("op_type").ok_or_else(|| wrong_format(record, members, "has no `op_type`"))?;
    if operation != "T"
        && !(members.has("before") || members.has("after"))
        && let Some(error) = foreign(record, members)
    {
        return Err(error);
    }
    let side = |name| Ok(image(envelope, name)?.map(|image| without_missing(image).0));
    match &*operation {
        "I" => record.upsert(&side("after")?.ok_or_else(|| no_row("I"))?, None, Extent::Whole),
        "U" => {
            let before = side("before")?;
            let (mut after, extent) = without_missing(image(envelope, "after")?.ok_or_else(|| no_row("U"))?);
            // An update may carry only the columns that changed, and then each side may have only part of the key.
            let before = before.map(|mut before| {
                for column in &record.projection.key {
                    match (before.members.raw(column), after.members.raw(column)) {
                        (Some(raw), None) => after.members.insert_if_absent(column, raw),
                        (None, Some(raw)) => before.members.insert_if_absent(column, raw),
                        _ => {}
                    }
                }
                // A column that only `before` has did not change. Copying it may complete the projection's `columns`.
                if let Some(columns) = &record.projection.columns {
                    let old = before.members.lookup();
                    let names = columns.iter().map(String::as_str).chain(record.projection.inputs()).unique();
                    after.members.extend_if_absent(names.filter_map(|name| Some((name, old.get(name)?))));
                }
                before
            });
            record.upsert(&after, before.as_ref(), extent)
        }
        "D" => record.delete(side("before")?.as_ref()),
        "T" => Ok(Event::Truncate { source: record.source }),
        other => Err(unknown_operation(other)),
    }
}

/// Avro cannot omit a column, so GoldenGate sends null and sets `COLUMN_isMissing`. Drops the flags and the missing
/// columns. An image is whole if it has such flags and none is set.
fn without_missing(mut image: Image<'_>) -> (Image<'_>, Extent) {
    let (mut dropped, mut lacks_any) = (HashSet::new(), false);
    for (name, flag) in image.members.iter() {
        if let (Some(column), "true" | "false") = (name.strip_suffix("_isMissing"), flag) {
            lacks_any |= flag == "true";
            dropped.insert(name.to_owned());
            dropped.extend((flag == "true").then(|| column.to_owned()));
        }
    }
    if !dropped.is_empty() {
        image.members.retain(|name| !dropped.contains(name));
    }
    (image, if dropped.is_empty() || lacks_any { Extent::Changed } else { Extent::Whole })
}
