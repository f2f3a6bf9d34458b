//! Applies a MongoDB source's update description, such as "set `address.city`", to the stored row. Ingest needs this
//! when an update does not carry the whole document. Applying the same edits twice changes nothing.

use bson::{RawArray, RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf};
use itertools::Itertools;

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

fn in_document(
    document: &RawDocument,
    edits: &[PathEdit<'_>],
    depth: usize,
    room: &mut usize,
) -> Option<RawDocumentBuf> {
    let (mut out, mut is_placed) = (RawDocumentBuf::new(), vec![false; edits.len()]);
    let mut by_path = Vec::from_iter(edits.iter().map(|(path, _)| *path).zip(0_usize..));
    by_path.sort_unstable();
    let between = |from: &str, to: &str| {
        let [from, to] = [from, to].map(|bound| by_path.partition_point(|(path, _)| *path < Some(bound)));
        by_path[from..to].iter().map(|(_, place)| *place)
    };
    for (name, old) in fields(document) {
        // An edit that has reached this document cannot be applied along with others.
        by_path.first().map_or(Some(""), |(path, _)| *path)?;
        // The paths that are the name, and those that go on with a dot. The next character after `.` is `/`.
        let [next, inside, past] = ["\0", ".", "/"].map(|end| [name.as_str(), end].concat());
        let mut own = Vec::new();
        for place in between(name.as_str(), &next).chain(between(&inside, &past)).sorted_unstable() {
            if std::mem::replace(&mut is_placed[place], true) {
                return None;
            }
            let (path, edit) = edits[place];
            own.push((path?.get(inside.len()..), edit));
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
    let mut length = array.into_iter().flatten().count();
    let mut by_place = std::collections::BTreeMap::<usize, Vec<PathEdit<'_>>>::new();
    for &(path, edit) in edits {
        match (path, edit) {
            (None, Edit::Truncate(shorter)) if *shorter <= length => length = *shorter,
            (None, _) => return None,
            (Some(path), _) => {
                let (place, rest) = path.split_once('.').map_or((path, None), |(place, rest)| (place, Some(rest)));
                by_place.entry(place.parse().ok()?).or_default().push((rest, edit));
            }
        }
    }
    let (mut old, mut out, mut done) = (array.into_iter().flatten().take(length), RawArrayBuf::new(), 0);
    for (place, own) in by_place {
        *room = room.checked_sub(place.saturating_sub(length.max(done)))?;
        (done..place).for_each(|_| out.push(old.next().unwrap_or(RawBsonRef::Null)));
        out.push(in_value(old.next().unwrap_or(RawBsonRef::Null), &own, depth, room)?);
        done = place + 1;
    }
    old.for_each(|item| out.push(item));
    Some(RawBson::Array(out))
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
