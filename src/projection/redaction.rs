//! Keeps withheld columns out of the audit trail. A replacement value is stored with null for those columns, and with
//! the results of the computed columns that read them, so that a replay gives the same row.

use bson::{RawDocument, RawDocumentBuf};

use super::computed;
use crate::base::error::{Action, REPLACEMENT_REDACTED, Result};
use crate::base::value::field;
use crate::decode::{Decoder, Event, Kind, Unchanged, redact};
use crate::kafka::Message;
use crate::pipeline::{Formula, Projection};
use crate::store::formats::audit::Entry;

fn reads_redacted(projection: &Projection, entry: &Entry, formula: &Formula) -> bool {
    formula.inputs().any(|input| entry.redacted.iter().any(|column| projection.current_name(column) == input))
}

fn stored_results(entry: &Entry) -> Option<&RawDocument> {
    RawDocument::from_bytes(entry.computed.as_deref()?).ok()
}

/// Removes the withheld columns from an entry, along with all that may hold them: the copy of the failed record, and a
/// replacement that is not JSON. Fails only in an outage.
pub async fn redact_entry(decoder: &mut Decoder, projection: &Projection, entry: &mut Entry) -> Result<()> {
    if !projection.withholds() {
        return Ok(());
    }
    let (record, Some(value)) = (entry.record.take(), entry.replacement.take()) else { return Ok(()) };
    let Some((blanked, columns)) = redact(projection, &value) else { return Ok(()) };
    entry.replacement = Some(blanked.into());
    if columns.is_empty() {
        return Ok(());
    }

    let message = Message { value: Some(value.to_vec()), ..record.map(|it| it.message()).unwrap_or_default() };
    let kind = match decoder.decode(projection, &message).await {
        Ok(Event::Changes(mut changes)) => changes.pop().map(|change| change.kind),
        Err(error) if error.code.action != Action::Halt => return Err(error),
        _ => None,
    };
    if let Some((kind, stated)) = kind.as_ref().and_then(|kind| Some((kind, kind.stated()?))) {
        let is_stated = |input: &str| match kind {
            Kind::Upsert { unchanged: Unchanged::Named(names), .. } => names.iter().all(|name| name != input),
            _ => field(&stated, input).is_some(),
        };
        // Keep only the results. The other columns are in the replacement, where a later `omit` finds them.
        let only_results = Projection { columns: Some(Vec::new()), ..projection.clone() };
        let results = computed::to_store(&only_results, &stated, |name, formula| {
            Ok(match reads_redacted(projection, entry, formula) {
                true => Some(stored_results(entry).and_then(|results| computed::current(projection, results, name))),
                false if formula.inputs().all(is_stated) && formula.inputs().any(|it| columns.contains(it)) => None,
                false => Some(None),
            })
        });
        entry.computed = results.ok().filter(|results| !results.is_empty()).map(|it| it.into_bytes().into());
    }
    entry.redacted.extend(columns);
    Ok(())
}

/// The computed columns that were stored with a replacement, if it has been redacted. Fails if the replacement lacks a
/// value that the present settings need.
pub fn results(projection: &Projection, entry: &Entry) -> Result<Option<RawDocumentBuf>> {
    let lacks = |what: &str| {
        Err(REPLACEMENT_REDACTED.error(format_args!("the audit trail's copy of the replacement lacks {what}")))
    };
    if entry.replacement.is_none() {
        return lacks("its value, as withheld columns can be removed only from plain JSON");
    }
    if let Some(column) = entry.redacted.iter().find(|column| projection.stores(projection.current_name(column))) {
        return lacks(&format!("{column:?}, which {} now stores", projection.name));
    }
    let results = stored_results(entry).map(RawDocument::to_owned).unwrap_or_default();
    let mut needed = projection.computed.iter().filter(|(_, formula)| reads_redacted(projection, entry, formula));
    match needed.find(|(name, _)| computed::current(projection, &results, name).is_none()) {
        Some((name, _)) => lacks(&format!("an input of the computed column {}.{name}", projection.name)),
        None => Ok((!entry.redacted.is_empty()).then_some(results)),
    }
}
