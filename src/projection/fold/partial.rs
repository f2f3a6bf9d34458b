//! Partial updates, which omit unchanged values: filling those in, and repairing a row that was filled in too early.

use bson::{RawBsonRef, RawDocument, RawDocumentBuf};

use super::{Fold, Item};
use crate::base::error::{Error, Result, VALUE_UNAVAILABLE};
use crate::base::value::{Lookup, field, fields, put, trimmed};
use crate::decode::edit::{self, FIX_CAPTURE};
use crate::decode::{Kind, Unchanged};
use crate::pipeline::Projection;
use crate::projection::computed;
use crate::projection::order::reflects;
use crate::store::formats::row::{Kept, Row, Version};

/// The columns to store after a change, including the computed ones. `results` is that of the change's `Item`.
pub fn next_columns(
    projection: &Projection,
    (columns, unchanged): (&RawDocumentBuf, &Unchanged),
    results: Option<&RawDocument>,
    earlier: Option<&RawDocument>,
) -> Result<RawDocumentBuf> {
    let is_whole = match unchanged {
        Unchanged::Named(names) => names.is_empty(),
        _ => *unchanged == Unchanged::AbsentIfAny && earlier.is_none(),
    };
    if is_whole && projection.computed.is_empty() {
        return Ok(columns.clone());
    }
    let old = earlier.filter(|_| !is_whole).map(computed::source_values);
    let is_lost = |name: &str| !projection.stores(name) && old.as_ref().is_none_or(|old| field(old, name).is_none());
    let source = match unchanged {
        Unchanged::Named(names) => {
            let kept = names.iter().filter(|name| !is_lost(name)).cloned().collect();
            complete(columns, &Unchanged::Named(kept), old.as_deref())?
        }
        Unchanged::Edited(edits) if edits.iter().any(|(path, _)| is_lost(edit::column_of(path))) => {
            return Err(VALUE_UNAVAILABLE.error(format_args!(
                "the update has no `after`, and changes part of a column that only `computed` reads; {FIX_CAPTURE}"
            )));
        }
        _ => complete(columns, unchanged, old.as_deref())?,
    };
    let is_left_out = |name: &str| match unchanged {
        Unchanged::Named(names) => names.iter().any(|left_out| left_out == name),
        _ => !is_whole && field(columns, name).is_none(),
    };
    computed::after_change(projection, &source, |name| is_left_out(name) && is_lost(name), earlier, results)
}

/// The whole row: the message's columns, with those that it left out taken from the earlier state.
fn complete(
    columns: &RawDocumentBuf,
    unchanged: &Unchanged,
    earlier: Option<&RawDocument>,
) -> Result<RawDocumentBuf, Error> {
    let not_stored = |repair: &str| {
        VALUE_UNAVAILABLE
            .error(format_args!("the update may carry only some columns, but the row is not stored; {repair}"))
    };
    match (unchanged, earlier) {
        (Unchanged::Named(names), _) if names.is_empty() => Ok(columns.clone()),
        (Unchanged::Named(names), _) => {
            let (left_out, old) = (Lookup::names(names), earlier.map(Lookup::fields));
            let mut whole = RawDocumentBuf::new();
            for (name, value) in fields(columns) {
                let unknown = || unknown_value(name.as_str(), columns, earlier);
                let kept = || old.as_ref().and_then(|old| old.get(name.as_str())).ok_or_else(unknown);
                whole.append(name, if left_out.has(name.as_str()) { kept()? } else { value });
            }
            Ok(trimmed(whole))
        }
        (Unchanged::AbsentIfAny, None) => Ok(columns.clone()),
        (Unchanged::Absent, None) => Err(not_stored("it counts as whole if it has all of the projection's `columns`")),
        (Unchanged::Edited(_), None) => Err(not_stored(FIX_CAPTURE)),
        (Unchanged::Absent | Unchanged::AbsentIfAny, Some(earlier)) => Ok(overlay(earlier, columns)),
        (Unchanged::Edited(edits), Some(earlier)) => {
            let edited = edit::apply(earlier, edits).ok_or_else(|| {
                VALUE_UNAVAILABLE.error(format_args!(
                    "the update has no `after`, and changes a path that the stored row lacks or has twice; {FIX_CAPTURE}"
                ))
            })?;
            Ok(overlay(&edited, columns))
        }
    }
}

fn overlay(earlier: &RawDocument, columns: &RawDocument) -> RawDocumentBuf {
    let (old, new) = (Lookup::fields(earlier), Lookup::fields(columns));
    let kept = fields(earlier).map(|(name, old)| (name, new.get(name.as_str()).unwrap_or(old)));
    trimmed(kept.chain(fields(columns).filter(|(name, _)| !old.has(name.as_str()))).collect())
}

/// The halt for an unchanged value that is not stored.
fn unknown_value(column: &str, columns: &RawDocument, earlier: Option<&RawDocument>) -> Error {
    let stored = earlier.into_iter().flat_map(fields).map(|(name, _)| name.as_str());
    let sent = Lookup::fields(columns);
    let gone: Vec<_> = stored.filter(|name| !sent.has(name)).take(8).collect();
    let repair = match (earlier, &gone[..]) {
        (None, _) => "on PostgreSQL, REPLICA IDENTITY FULL prevents this".to_owned(),
        (_, []) => "the column is newer than the row, so take a snapshot or use `resume --replace-value`".to_owned(),
        (_, [former]) => format!("if {former:?} was renamed to it, set `aliases: {{{column}: [{former}]}}`"),
        _ => format!("if one of {gone:?} was renamed to it, say so under the projection's `aliases`"),
    };
    VALUE_UNAVAILABLE
        .error(format_args!("the column {column:?} is sent as unchanged, but no earlier value is stored; {repair}"))
}

impl Item {
    /// Whether the change counts as an insert if its key has no row.
    pub(super) fn may_be_insert(&self) -> bool {
        matches!(self.change.kind, Kind::Upsert { unchanged: Unchanged::AbsentIfAny, .. })
    }

    /// Whether the change is a MongoDB update without its full document.
    pub(super) fn is_edit(&self) -> bool {
        matches!(self.change.kind, Kind::Upsert { unchanged: Unchanged::Edited(_), .. })
    }

    /// For an older change from another partition: whether the row lacks its columns, having been created too early.
    pub(super) fn was_missed_by(&self, row: &Row) -> bool {
        let (Kind::Upsert { columns, .. }, Some(own)) = (&self.change.kind, &row.columns) else { return false };
        let own = Lookup::fields(own);
        self.may_be_insert() && fields(columns).any(|(name, _)| !own.has(name.as_str()))
    }
}

impl Fold {
    /// Whether a MongoDB update that cannot be completed no longer matters. The connector sends an update without its
    /// document if the document was deleted before the lookup, and the delete then follows.
    pub(super) fn is_obsolete(&self, item: &Item, items: &[Item]) -> bool {
        let ends_it = |later: &Item| {
            later.change.key == item.change.key
                && later.change.moved.is_none()
                && if later.change.kind == Kind::Delete { !self.is_soft } else { !later.is_partial() }
                && self.order.is_before(&item.version, &later.version)
        };
        item.is_edit() && items.iter().any(ends_it)
    }
}

/// The origin of the values that `record` takes over from the row `earlier`.
pub fn kept(earlier: &Row, unchanged: &Unchanged, record: &Version) -> Kept {
    let names = if let Unchanged::Named(names) = unchanged { &names[..] } else { &[] };
    let inherited = Lookup::names(earlier.kept.iter().flat_map(|kept| &kept.columns));
    // If the key has just changed partition, all partitions were searched for it, so `earlier` has its latest values.
    let (from, columns) = match earlier.kept.as_ref().filter(|_| earlier.version.partition == record.partition) {
        Some(kept) if names.iter().all(|name| inherited.has(name)) => (kept.from, names),
        Some(kept) if kept.columns.is_empty() || names.iter().any(|name| inherited.has(name)) => (kept.from, &[][..]),
        _ => (earlier.version, names),
    };
    Kept { from, columns: columns.to_vec(), has_left_whole: false }
}

/// `Row::kept` for a delete marker that hands no values on. `row` is what the marker replaces. It lets a late change
/// repair a soft-deleted row's values, or show that a one-record key update has removed the wrong row of a key shift.
pub fn kept_by_marker(item: &Item, row: Option<&Row>, has_values: bool) -> Option<Kept> {
    let earlier = row.and_then(|row| row.kept.as_ref().filter(|kept| kept.has_left_whole || row.is_live()));
    let (from, columns) = match earlier {
        Some(kept) if has_values => (kept.from, kept.columns.clone()),
        _ if !item.is_one_record_delete || item.is_erased => return None,
        _ => match row.filter(|row| reflects(&row.version.source, &item.change.source)) {
            Some(repeated) => return repeated.kept.clone(),
            None => (row.map(|row| row.version).unwrap_or_default(), Vec::new()),
        },
    };
    Some(Kept { from, columns, has_left_whole: true })
}

/// Repairs a row's kept values from `between`, a change that was read late and is newer than those values. Returns
/// `Some(None)` if that change omitted them too, and `None` if the right values cannot be known.
pub fn repair(
    projection: &Projection,
    row: &RawDocument,
    kept: &Kept,
    between: &RawDocument,
    unchanged: &Unchanged,
) -> Option<Option<RawDocumentBuf>> {
    let Unchanged::Named(left_out) = unchanged else { return None };
    let (between, left_out, inherited) =
        (Lookup::fields(between), Lookup::names(left_out), Lookup::names(&kept.columns));
    let given = |name: &str| between.get(name).filter(|_| !left_out.has(name));
    let newer = |name: &str| given(name).filter(|_| inherited.has(name));
    match kept.columns.iter().filter(|name| given(name).is_some()).count() {
        _ if kept.columns.is_empty() => None,
        0 => Some(None),
        count if count < kept.columns.len() => None,
        _ => {
            let mut own = computed::source_values(row);
            for name in &kept.columns {
                if field(&own, name).is_none() {
                    put(&mut own, name, RawBsonRef::Null);
                }
            }
            let source: RawDocumentBuf =
                fields(&own).map(|(name, old)| (name, newer(name.as_str()).unwrap_or(old))).collect();
            let is_unknown = |name: &str| !projection.stores(name) && field(&source, name).is_none();
            computed::after_change(projection, &source, is_unknown, Some(row), None).ok().map(Some)
        }
    }
}
