//! Makes the member document of a row: the keys of its groups, and the values that are added up or compared.

use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf};
use itertools::Itertools;
use sha2::{Digest, Sha256};

use crate::base::error::{Error, Result};
use crate::base::value::{Key, field, fields, put};
use crate::decode::MAX_KEY_BYTES;
use crate::pipeline::Tally;
use crate::pipeline::expression::Sum;
use crate::store::formats::Bytes;
use crate::store::formats::totals::Member;
use crate::view::aggregate::{Element, UNGROUPABLE, field_or_column, identity};
use crate::view::select::Scope;

/// The keys of each group that a row is in. `rest` are those that follow the join columns.
fn groups(tally: &Tally, row: &RawDocument, rest: &[RawBsonRef<'_>]) -> Vec<RawDocumentBuf> {
    let choices = |(place, column): (usize, &String)| match field(row, column) {
        Some(RawBsonRef::Array(items)) if tally.any == Some(place) => items.into_iter().flatten().collect(),
        value => Vec::from_iter(value),
    };
    let joined = tally.joined.iter().enumerate().map(choices).multi_cartesian_product();
    let joined = joined.filter_map(|values| Some((Key::new(values.iter().copied())?, values)));
    let names = tally.keys();
    let keys = |(_, values): (Key, Vec<RawBsonRef<'_>>)| {
        let mut keys = RawDocumentBuf::new();
        names.iter().zip(values.iter().chain(rest)).for_each(|(name, value)| put(&mut keys, name, *value));
        keys
    };
    joined.unique_by(|(key, _)| key.clone()).map(keys).collect()
}

/// `None` if the element is in no group.
pub fn of(scope: Scope<'_>, tally: &Tally, id: RawBson, element: &Element<'_>) -> Result<Option<RawDocumentBuf>> {
    let failed = |what: &str, why: &str| scope.failure(scope.view.root(), element.0, what, why);
    let value = |name: &String| field_or_column(element, name);
    // A hash, because a distinct value may be too long for a key, or an array.
    let distinct = match tally.distinct.as_ref().map(value) {
        Some(RawBsonRef::Null) => return Ok(None),
        distinct => distinct.map(|value| RawBson::from(Bytes::from(Sha256::digest(identity(value)).to_vec()))),
    };
    let rest = Vec::from_iter(tally.by.iter().map(value).chain(distinct.as_ref().map(RawBson::as_raw_bson_ref)));
    let groups = groups(tally, element.0, &rest);
    for keys in &groups {
        let key = Key::nullable(fields(keys).map(|(_, value)| value)).ok_or_else(|| failed("`group`", UNGROUPABLE))?;
        if key.as_bytes().len() > MAX_KEY_BYTES {
            return Err(failed("`group`", &format!("a group's key may have at most {MAX_KEY_BYTES} bytes")));
        }
    }
    for name in &tally.sums {
        let checked = Sum::default().add(value(name), 1);
        checked.map_err(|why| failed("an aggregate", &format!("{why}; see the values of {name}")))?;
    }
    let values = (tally.sums.iter().map(value).collect(), tally.extremes.iter().map(|(name, _)| value(name)).collect());
    Ok((!groups.is_empty()).then(|| Member::document(tally, id, groups, Ok(values))))
}

/// The member of a row that cannot be evaluated. Its groups must follow from its join columns alone.
pub fn failed(tally: &Tally, id: RawBson, row: &RawDocument, error: &Error) -> Option<RawDocumentBuf> {
    // The tally of distinct values leaves it to the one beside it, which has the same rows, to keep the error.
    let groups = Some(groups(tally, row, &[])).filter(|groups| !groups.is_empty() && tally.distinct.is_none())?;
    Some(Member::document(tally, id, groups, Err(error)))
}
