//! Turns a row's source values into the columns to store: adds the computed columns, and drops the values that the
//! projection does not store. Does no I/O.
//!
//! The result has the field `COMPUTED`, with a fingerprint of each computed column's expression. After a change of
//! settings, that tells a computed `email` from the source's own, and a current value from an outdated one.

use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use crate::base::error::{COMPUTED_FAILED, Result, VALUE_UNAVAILABLE};
use crate::base::value::{Lookup, field, fields, is_identical, put, shown_document, trimmed, with_capacity};
use crate::pipeline::paths::COMPUTED;
use crate::pipeline::{Formula, Projection};

fn fingerprints(row: &RawDocument) -> Option<&RawDocument> {
    field(row, COMPUTED)?.as_document()
}

/// Tests whether a field of the row is a source value.
pub fn is_source(row: &RawDocument) -> impl Fn(&str) -> bool {
    let computed = fingerprints(row).map(Lookup::fields);
    move |name| name != COMPUTED && computed.as_ref().is_none_or(|computed| !computed.has(name))
}

fn filtered(row: &RawDocument, keeps: impl Fn(&str) -> bool) -> RawDocumentBuf {
    fields(row).filter(|(name, _)| keeps(name.as_str())).collect()
}

pub fn source_values(row: &RawDocument) -> RawDocumentBuf {
    filtered(row, is_source(row))
}

/// The row without the source values that the projection does not store.
pub fn without_unstored(projection: &Projection, row: &RawDocument) -> RawDocumentBuf {
    let (is_source, stores) = (is_source(row), projection.stored());
    filtered(row, |name| stores(name) || !is_source(name))
}

/// The row's value of a computed column, if the present expression produced it.
pub fn current<'a>(projection: &Projection, row: &'a RawDocument, name: &str) -> Option<RawBsonRef<'a>> {
    let fingerprint = field(fingerprints(row)?, name)?.as_i32()?;
    field(row, name).filter(|_| projection.fingerprint(name) == Some(fingerprint))
}

/// The columns to store. `known` may give a computed column's value, or leave the column out with `Some(None)`.
/// Otherwise the expression is evaluated, and a missing input is null.
pub fn to_store<'a>(
    projection: &Projection,
    source: &RawDocument,
    known: impl Fn(&str, &Formula) -> Result<Option<Option<RawBsonRef<'a>>>>,
) -> Result<RawDocumentBuf> {
    let (stores, inputs) = (projection.stored(), Lookup::fields(source));
    let (mut row, mut fingerprints) = (with_capacity(source.as_bytes().len()), RawDocumentBuf::new());
    fields(source).filter(|(name, _)| stores(name.as_str())).for_each(|(name, value)| row.append(name, value));
    for (name, formula) in &projection.computed {
        let value = match known(name, formula)? {
            Some(value) => value.map(RawBson::from),
            None => Some(evaluate(formula, &inputs).map_err(|why| {
                COMPUTED_FAILED.error(format_args!("the computed column {}.{name} fails: {why}", projection.name))
            })?),
        };
        if let Some((value, fingerprint)) = value.zip(projection.fingerprint(name)) {
            put(&mut row, name, value.as_raw_bson_ref());
            put(&mut fingerprints, name, RawBsonRef::Int32(fingerprint));
        }
    }
    if !fingerprints.is_empty() {
        put(&mut row, COMPUTED, RawBsonRef::Document(&fingerprints));
    }
    Ok(trimmed(row))
}

fn evaluate(formula: &Formula, inputs: &Lookup<'_, RawBsonRef<'_>>) -> Result<RawBson, String> {
    let value = formula.expression()?.evaluate(|input| inputs.get(Formula::column(input)))?;
    // A row keeps digits below the millisecond only for a whole column.
    if !matches!(value, RawBson::Array(_) | RawBson::Document(_)) {
        return Ok(value);
    }
    let shown = shown_document(bson::rawdoc! {"value": value});
    Ok(field(&shown, "value").map_or(RawBson::Null, Into::into))
}

/// The columns to store after a change. `source` is the completed row, and `is_unknown` selects the inputs that the
/// change left as they were and that are not stored. `results` has the values that were computed beforehand.
pub fn after_change(
    projection: &Projection,
    source: &RawDocument,
    is_unknown: impl Fn(&str) -> bool,
    earlier: Option<&RawDocument>,
    results: Option<&RawDocument>,
) -> Result<RawDocumentBuf> {
    to_store(projection, source, |name, formula| {
        if let Some(result) = results.and_then(|results| current(projection, results, name)) {
            return Ok(Some(Some(result)));
        }
        let Some(unknown) = formula.inputs().find(|input| is_unknown(input)) else { return Ok(None) };
        let unavailable = |why: &str| {
            VALUE_UNAVAILABLE.error(format_args!(
                "the computed column {}.{name} reads {unknown:?}, which the update leaves unchanged and the projection \
                 does not store, {why}; have the source send whole rows, as with REPLICA IDENTITY FULL on PostgreSQL",
                projection.name
            ))
        };
        let kept = earlier.and_then(|earlier| Some((earlier, current(projection, earlier, name)?)));
        let (earlier, value) = kept.ok_or_else(|| unavailable("and has no earlier value to keep"))?;
        let is_source = is_source(earlier);
        let is_same = |input: &str| match field(earlier, input).filter(|_| is_source(input)) {
            None if !projection.stores(input) => is_unknown(input),
            old => is_identical(old, field(source, input)),
        };
        match formula.inputs().find(|input| !is_same(input)) {
            Some(changed) => Err(unavailable(&format!("and {changed:?}, which may have changed"))),
            None => Ok(Some(Some(value))),
        }
    })
}

/// Converts a stored row's columns to the present settings. A computed column that reads a value which is not stored
/// keeps its result. If it has none, it is left out, unless `is_whole` says that the row has all its inputs.
pub fn convert(projection: &Projection, row: &RawDocument, is_whole: bool) -> Result<RawDocumentBuf> {
    let source = source_values(row);
    to_store(projection, &source, |name, formula| {
        let lacks_input = formula.inputs().any(|input| !projection.stores(input) && field(&source, input).is_none());
        let kept = current(projection, row, name);
        Ok((lacks_input && (kept.is_some() || !is_whole)).then_some(kept))
    })
}

/// Like `convert`, for values that no reader sees. If an expression fails, it fails again when they are used.
pub fn convert_aside(projection: &Projection, row: &RawDocument) -> RawDocumentBuf {
    // An empty document stands for erased values.
    if row.is_empty() {
        return row.to_owned();
    }
    convert(projection, row, false).unwrap_or_else(|_| without_unstored(projection, row))
}
