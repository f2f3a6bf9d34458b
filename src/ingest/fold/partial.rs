//! Records that leave out unchanged values: completing them, and mending a row that was completed too early. Pure.

use bson::{RawBsonRef, RawDocument, RawDocumentBuf};

use crate::decode::Unchanged;
use crate::error::{Error, Result, VALUE_UNAVAILABLE};
use crate::state::row::{Kept, Row, Version};
use crate::value::{field, fields};

/// The whole row: the message's columns, with those that it left out taken from the earlier state.
pub fn complete(
    columns: &RawDocumentBuf,
    unchanged: &Unchanged,
    earlier: Option<&RawDocument>,
) -> Result<RawDocumentBuf, Error> {
    let mut whole = RawDocumentBuf::new();
    match unchanged {
        Unchanged::Named(names) if names.is_empty() => return Ok(columns.clone()),
        Unchanged::Named(names) => {
            for (name, value) in fields(columns) {
                let unknown = || {
                    VALUE_UNAVAILABLE.error(format_args!(
                        "the column {:?} is sent as unchanged, but no earlier value is stored",
                        name.as_str()
                    ))
                };
                let kept = || earlier.and_then(|earlier| field(earlier, name.as_str())).ok_or_else(unknown);
                whole
                    .append(name, if names.iter().any(|left_out| left_out == name.as_str()) { kept()? } else { value });
            }
        }
        Unchanged::Absent => {
            let earlier = earlier.ok_or_else(|| {
                VALUE_UNAVAILABLE.error("the update may carry only some columns, but the row is not stored")
            })?;
            fields(earlier).for_each(|(name, old)| whole.append(name, field(columns, name.as_str()).unwrap_or(old)));
            fields(columns)
                .filter(|(name, _)| field(earlier, name.as_str()).is_none())
                .for_each(|(name, new)| whole.append(name, new));
        }
    }
    Ok(whole)
}

/// Where the values come from that a record takes over from `earlier`.
pub fn kept(earlier: &Row, unchanged: &Unchanged, record: &Version) -> Kept {
    let names = if let Unchanged::Named(names) = unchanged { &names[..] } else { &[] };
    // A key that has just come from another partition has been looked for in all of them.
    match earlier.kept.as_ref().filter(|_| earlier.version.partition == record.partition) {
        Some(kept) if names.iter().all(|name| kept.columns.contains(name)) => {
            Kept { from: kept.from, columns: names.to_vec() }
        }
        Some(kept) if kept.columns.is_empty() || names.iter().any(|name| kept.columns.contains(name)) => {
            Kept { from: kept.from, columns: Vec::new() }
        }
        _ => Kept { from: earlier.version, columns: names.to_vec() },
    }
}

/// A row's columns with the kept ones taken from a change that came in between. `Some(None)` if that change left them
/// alone too, and `None` if there is no telling.
pub fn mend(
    row: &RawDocument,
    kept: &Kept,
    between: &RawDocument,
    unchanged: &Unchanged,
) -> Option<Option<RawDocumentBuf>> {
    let Unchanged::Named(left_out) = unchanged else { return None };
    let given = |name: &str| field(between, name).filter(|_| !left_out.iter().any(|other| other == name));
    let newer = |name: &str| given(name).filter(|_| kept.columns.iter().any(|kept| kept == name));
    let pick = |name: &str, old: RawBsonRef<'_>| bson::RawBson::from(newer(name).unwrap_or(old));
    match kept.columns.iter().filter(|name| given(name).is_some()).count() {
        _ if kept.columns.is_empty() => None,
        0 => Some(None),
        count if count < kept.columns.len() => None,
        _ => Some(Some(fields(row).map(|(name, old)| (name, pick(name.as_str(), old))).collect())),
    }
}
