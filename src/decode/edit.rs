//! Applies a MongoDB source's update description, such as "set `address.city`", to the stored row. Ingest needs this
//! when an update does not carry the whole document. Applying the same edits twice changes nothing.

use bson::{RawArray, RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use super::column::MAX_DEPTH;
use super::kind::Edit;
use crate::base::value::fields;

/// Advice for error messages: the connector settings that make every update carry its document.
pub const FIX_CAPTURE: &str =
    "set the connector's capture.mode=change_streams_update_full and capture.mode.full.update.type=post_image";

/// Setting an item beyond an array's end pads the array with nulls. More than this many would not fit in a document.
const MAX_PADDING: usize = 2_000_000;

/// The rest of an edit's path, and the edit. The path is `None` once it has reached its target.
type PathEdit<'a> = (Option<&'a str>, &'a Edit);

/// The edited row. `None` if a path leads nowhere or is ambiguous: `a.b` can be a nested field or a field named `a.b`.
pub fn apply(row: &RawDocument, edits: &[(String, Edit)]) -> Option<RawDocumentBuf> {
    let edits: Vec<_> = edits.iter().map(|(path, edit)| (Some(&**path), edit)).collect();
    in_document(row, &edits, MAX_DEPTH + 1, &mut { MAX_PADDING })
}

pub fn column_of(path: &str) -> &str {
    path.split('.').next().unwrap_or(path)
}

/// Strips `name` from a path. For the name `a`, `a.b` gives `Some(Some("b"))`, `a` gives `Some(None)` and `x` `None`.
pub fn strip_field<'a>(path: &'a str, name: &str) -> Option<Option<&'a str>> {
    let rest = path.strip_prefix(name)?;
    if rest.is_empty() { Some(None) } else { rest.strip_prefix('.').map(Some) }
}

fn in_document(
    document: &RawDocument,
    edits: &[PathEdit<'_>],
    depth: usize,
    room: &mut usize,
) -> Option<RawDocumentBuf> {
    let (mut out, mut is_placed) = (RawDocumentBuf::new(), vec![false; edits.len()]);
    for (name, old) in fields(document) {
        let mut own = Vec::new();
        for ((path, edit), is_placed) in edits.iter().zip(&mut is_placed) {
            if let Some(rest) = strip_field((*path)?, name.as_str()) {
                if std::mem::replace(is_placed, true) {
                    return None;
                }
                own.push((rest, *edit));
            }
        }
        match &own[..] {
            [] => out.append(name, old),
            [(None, Edit::Remove)] => {}
            own => out.append(name, in_value(old, own, depth, room)?),
        }
    }
    for ((path, edit), _) in edits.iter().zip(is_placed).filter(|(_, is_placed)| !is_placed) {
        match edit {
            Edit::Set(value) if !(*path)?.contains('.') => {
                out.append(super::column::field_name((*path)?).ok()?, value.as_raw_bson_ref());
            }
            Edit::Remove => {}
            _ => return None,
        }
    }
    Some(out)
}

fn in_array(array: &RawArray, edits: &[PathEdit<'_>], depth: usize, room: &mut usize) -> Option<RawBson> {
    let mut items: Vec<RawBson> = array.into_iter().flatten().map(RawBson::from).collect();
    let mut by_place = std::collections::BTreeMap::<usize, Vec<PathEdit<'_>>>::new();
    for &(path, edit) in edits {
        match (path, edit) {
            (None, Edit::Truncate(length)) if *length <= items.len() => items.truncate(*length),
            (None, _) => return None,
            (Some(path), _) => {
                let (place, rest) = path.split_once('.').map_or((path, None), |(place, rest)| (place, Some(rest)));
                by_place.entry(place.parse().ok()?).or_default().push((rest, edit));
            }
        }
    }
    for (place, own) in by_place {
        if place >= items.len() {
            *room = room.checked_sub(place - items.len())?;
            items.resize(place + 1, RawBson::Null);
        }
        items[place] = in_value(items[place].as_raw_bson_ref(), &own, depth, room)?;
    }
    Some(RawBson::Array(items.into_iter().collect()))
}

fn in_value(old: RawBsonRef<'_>, edits: &[PathEdit<'_>], depth: usize, room: &mut usize) -> Option<RawBson> {
    match (edits, old) {
        ([(None, Edit::Set(value))], _) => Some(value.clone()),
        // Removing an array's item leaves a null in its place.
        ([(None, Edit::Remove)], _) => Some(RawBson::Null),
        (_, RawBsonRef::Document(document)) => {
            in_document(document, edits, depth.checked_sub(1)?, room).map(Into::into)
        }
        (_, RawBsonRef::Array(array)) => in_array(array, edits, depth.checked_sub(1)?, room),
        _ => None,
    }
}
