//! Converts a row image, such as Debezium's `after`, into BSON columns. Keeps the columns that the projection stores or
//! computes from, applies their casts, and notes which columns the record left unchanged.

use bson::{RawBson, RawBsonRef};

use super::column::{self, MAX_DEPTH, Mismatch};
use super::edit::column_of;
use super::row::Record;
use super::wire::{Image, Json, Payload, Type};
use super::{Kind, SeenColumn, Unchanged};
use crate::base::error::{BAD_VALUE, CAST_FAILED, Error, OVER_LIMIT, ROW_TOO_LARGE, Result};
use crate::base::value::{Key, Lookup, field, put, trimmed, with_capacity};
use crate::pipeline::Projection;
use crate::pipeline::paths::COMPUTED;
use crate::pipeline::spec::Target;

/// The room that a row starts with.
const USUAL_ROW_BYTES: usize = 256;

/// Whether an image has all of its row's columns.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    /// All columns of a new row, which cannot have unchanged values.
    Inserted,
    /// All columns, though some may be placeholders.
    Whole,
    /// Only the columns that an update changed.
    Changed,
    /// Like `Changed`, but the record does not say whether it is an update or an insert.
    ChangedOrInserted,
}

impl Record<'_> {
    /// An image with no schema takes its key columns' types from the record's key, which may have one.
    pub fn type_of<'t>(&'t self, image: &'t Image<'_>, column: &str, place: usize) -> &'t Type {
        match (&image.of, &self.key) {
            (Type::Any, Ok(Payload::Object(key))) => key.of.member(column, 0),
            (Type::Any, Ok(Payload::Other(_, of))) if self.projection.key == [column] => of,
            (of, _) => of.member(column, place),
        }
    }

    pub fn columns(&self, image: &Image<'_>, key: &Key, mut extent: Extent) -> Result<Kind> {
        let Projection { key: key_columns, columns: wanted, types, .. } = self.projection;
        let (mut row, mut unavailable) = (with_capacity(USUAL_ROW_BYTES), Vec::new());
        let (is_needed, stores) = (self.projection.needed(), self.projection.stored());
        let (mut keys_found, mut shape) = (0, self.shape.borrow_mut());
        shape.is_whole = matches!(extent, Extent::Inserted | Extent::Whole);
        for (place, (column, raw)) in image.members.iter().enumerate() {
            if !is_needed(column) {
                shape.push(column.split('\0').next().unwrap_or_default(), SeenColumn::default());
                continue;
            }
            if column == COMPUTED {
                return Err(OVER_LIMIT.error(format_args!("the column name {COMPUTED:?} is reserved")));
            }
            let name = column::field_name(column).map_err(|mismatch| column_error(column, mismatch))?;
            let json = Json::of(raw).map_err(|_| column_error(column, Mismatch::Not("valid Unicode")))?;
            let in_key = key_columns.iter().any(|name| name == column);
            if self.placeholder.is(&json) && (in_key || !self.is_data(image, column, &json, extent)) {
                match extent {
                    _ if in_key => {}
                    Extent::Inserted | Extent::Whole => {
                        unavailable.push(column.to_owned());
                        row.append(name, RawBsonRef::Null);
                    }
                    // Only an update has placeholders.
                    Extent::Changed | Extent::ChangedOrInserted => extent = Extent::Changed,
                }
                shape.push(column, SeenColumn::default());
                continue;
            }
            keys_found += usize::from(in_key);
            let (of, cast, converted);
            (of, cast) = (self.type_of(image, column, place), types.get(column));
            let value = match (of, &json, cast) {
                (Type::Any | Type::Text, Json::Text(text), None) => RawBsonRef::String(text),
                _ => {
                    converted = self.value(column, &json, of)?;
                    converted.as_raw_bson_ref()
                }
            };
            row.append(name, value);
            let has_default = image.of.has_default(column, place);
            let seen = SeenColumn { has_default, ..SeenColumn::of(value, &json, of, cast) };
            // The catalogue is stored, and these two tell of the value itself.
            shape.push(column, if stores(column) { seen } else { SeenColumn { width: None, unlisted: None, ..seen } });
            column::fits(row.as_bytes()).map_err(|mismatch| column_error(column, mismatch))?;
        }
        if keys_found < key_columns.len() {
            for (column, value) in key_columns.iter().zip(key.cells()) {
                if field(&row, column).is_none() {
                    put(&mut row, column, value.as_raw_bson_ref());
                }
            }
        }
        let has_all = |wanted: &Vec<String>| {
            let row = Lookup::fields(&row);
            wanted
                .iter()
                .map(String::as_str)
                .filter(|column| stores(column))
                .chain(self.projection.inputs())
                .all(|column| row.has(column))
        };
        let unchanged = match extent {
            Extent::Changed if !wanted.as_ref().is_some_and(has_all) => Unchanged::Absent,
            Extent::ChangedOrInserted if !wanted.as_ref().is_some_and(has_all) => Unchanged::AbsentIfAny,
            _ => Unchanged::Named(unavailable),
        };
        Ok(Kind::Upsert { columns: trimmed(row), unchanged })
    }

    /// Whether a value that looks like the placeholder is real data: text in a new row, or part of a MongoDB document.
    fn is_data(&self, image: &Image<'_>, column: &str, json: &Json<'_>, extent: Extent) -> bool {
        let is_text = matches!(self.type_of(image, column, 0), Type::Any | Type::Text)
            && self.projection.types.get(column).is_none_or(|cast| cast.target == Target::String);
        matches!(image.of, Type::Extended)
            || extent == Extent::Inserted && is_text && self.placeholder.is_plain_text(json)
    }

    /// Converts the value at a dotted MongoDB path. Errors name only the column, as the rest of the path may be data.
    pub fn inner_value(&self, path: &str, json: &Json<'_>) -> Result<RawBson> {
        let depth = MAX_DEPTH.saturating_sub(path.matches('.').count());
        column::convert(json, &Type::Extended, depth).map_err(|mismatch| column_error(column_of(path), mismatch))
    }

    /// The label that MySQL's connector means by `a\,b`. It escapes an enum's commas in the binlog, but not in a snapshot.
    fn unescaped_label(&self, json: &Json<'_>, of: &Type) -> Option<Json<'static>> {
        let (Type::Enum(labels), Json::Text(text)) = (of, json) else { return None };
        let is_label = |text: &str| labels.split('\0').any(|label| label == text);
        let is_escaped = text.contains("\\,") && self.connector != Some(r#""postgresql""#) && !is_label(text);
        is_escaped
            .then(|| text.replace("\\,", ","))
            .filter(|label| is_label(label))
            .map(|label| Json::Text(label.into()))
    }

    pub fn value(&self, column: &str, json: &Json<'_>, of: &Type) -> Result<RawBson> {
        let label = self.unescaped_label(json, of);
        let json = label.as_ref().unwrap_or(json);
        let Some(cast) = self.projection.types.get(column) else {
            return column::convert(json, of, MAX_DEPTH).map_err(|mismatch| column_error(column, mismatch));
        };
        match column::cast(json, of, cast.target, MAX_DEPTH) {
            Ok(RawBson::String(text)) if self.projection.key.iter().any(|name| name == column) => {
                Ok(column::precise_timestamp_text(json, of).unwrap_or(text).into())
            }
            Ok(value) => Ok(value),
            Err(_) if cast.or_null => Ok(RawBson::Null),
            Err(Mismatch::Not(what)) => Err(CAST_FAILED.error(format_args!(
                "column {column:?} cannot be cast to {cast}: it holds {} that is not {what}",
                json.kind()
            ))),
            Err(mismatch) => Err(column_error(column, mismatch)),
        }
    }
}

fn column_error(column: &str, mismatch: Mismatch) -> Error {
    let column: String = column.chars().take(128).collect();
    match mismatch {
        Mismatch::Not(what) => BAD_VALUE.error(format_args!("column {column:?} is not {what}, as its type requires")),
        Mismatch::TooDeep => OVER_LIMIT.error(format_args!("column {column:?} is nested over {MAX_DEPTH} levels deep")),
        Mismatch::TooLarge => ROW_TOO_LARGE.error(format_args!("column {column:?} takes the row over 16 MiB")),
        Mismatch::NulInName => OVER_LIMIT.error(format_args!("column {column:?} has a NUL in a field's name")),
    }
}
