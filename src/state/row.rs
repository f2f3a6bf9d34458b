//! A projection's document: a row or its delete marker, with the position of the record that last changed it.

use std::cmp::Ordering;

use bson::raw::cstr;
use bson::{DateTime, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};
use serde::{Deserialize, Serialize};

use super::{FORMAT, check_format};
use crate::error::{INTERNAL, Result};
use crate::pipeline::{Node, Projection};
use crate::store::{Fields, Query};
use crate::value::{Key, field, fields, put};

pub const STATE: &str = "__STATE__";
pub const META: &str = "_meta";
pub const LIVE: &str = "PUBLIC";
const DELETED: &str = "DELETED";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub epoch: i32,
    pub partition: i32,
    pub offset: i64,
    /// The record's time, in milliseconds since 1970.
    pub time: i64,
    /// The place in the source's own log, if known.
    pub source: Option<i64>,
    /// Under `orderBy: eventTime`: microseconds since 1970, or the source's position.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub event: Option<i64>,
}

impl Version {
    /// Which of two records came later; `None` if nothing tells. Offsets mean something only within one partition.
    pub fn order(&self, other: &Self) -> Option<Ordering> {
        if let Some(order) = self.event.zip(other.event).map(|(a, b)| a.cmp(&b)).filter(|order| order.is_ne()) {
            return Some(order);
        }
        if self.epoch != other.epoch || self.partition == other.partition {
            return Some((self.epoch, self.offset).cmp(&(other.epoch, other.offset)));
        }
        let by_source = self.source.zip(other.source).map_or(Ordering::Equal, |(a, b)| a.cmp(&b));
        Some(self.time.cmp(&other.time).then(by_source)).filter(|order| order.is_ne())
    }

    fn read(meta: &RawDocument) -> Option<Self> {
        Some(Self {
            epoch: field(meta, "epoch")?.as_i32()?,
            partition: field(meta, "partition")?.as_i32()?,
            offset: field(meta, "offset")?.as_i64()?,
            time: field(meta, "time")?.as_datetime()?.timestamp_millis(),
            source: field(meta, "source").and_then(RawBsonRef::as_i64),
            event: field(meta, "event").and_then(RawBsonRef::as_i64),
        })
    }

    fn write(&self, mut meta: RawDocumentBuf) -> RawDocumentBuf {
        meta.append(cstr!("epoch"), self.epoch);
        meta.append(cstr!("partition"), self.partition);
        meta.append(cstr!("offset"), self.offset);
        meta.append(cstr!("time"), DateTime::from_millis(self.time));
        self.source.into_iter().for_each(|source| meta.append(cstr!("source"), source));
        self.event.into_iter().for_each(|event| meta.append(cstr!("event"), event));
        meta
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    pub version: Version,
    /// `None` is a delete marker.
    pub columns: Option<RawDocumentBuf>,
    /// Of a marker under `deletes: soft`: the row's last columns, and the record that gave them.
    pub remains: Option<(Version, RawDocumentBuf)>,
}

fn is_reserved(column: &str) -> bool {
    matches!(column, "_id" | META | STATE)
}

/// Whether a query would take the name for a path, an operator or one of our own fields. Such a column is also kept
/// in `_meta.columns`, under a name that can be indexed; a reserved one only there.
fn is_awkward(column: &str) -> bool {
    is_reserved(column) || column.is_empty() || column.starts_with('$') || column.contains('.')
}

fn escape(column: &str) -> String {
    match column {
        "" => "%".to_owned(),
        _ => column.replace('%', "%25").replace('.', "%2E").replace('$', "%24"),
    }
}

/// Where a query or an index finds a column.
pub fn path(column: &str) -> String {
    if is_awkward(column) { format!("{META}.columns.{}", escape(column)) } else { column.to_owned() }
}

/// The query for the rows whose `columns` form one of the keys. It may return others too. `wanted` names the columns
/// to read, or is `None` for all.
pub fn query(projection: &Projection, columns: &[String], keys: Vec<Key>, wanted: Option<&[String]>) -> Query {
    let query = if columns == projection.key {
        Query::by_id(&projection.name, keys.iter().map(|key| key.to_id(columns)).collect())
    } else {
        Query::by_keys(&projection.name, &columns.iter().map(|column| path(column)).collect::<Vec<_>>(), keys)
    };
    match wanted.filter(|wanted| !wanted.iter().any(|column| is_awkward(column))) {
        Some(wanted) => query.fields(Fields::Only(wanted.iter().cloned().chain([STATE.to_owned()]).collect())),
        None => query,
    }
}

/// The columns of a stored document, or of the part of it that was read; `None` for a delete marker.
pub fn columns(document: &RawDocument) -> Option<RawDocumentBuf> {
    let (columns, live) = split(document);
    live.then_some(columns)
}

/// The same as a node sees it. One that includes deleted rows also gets their state, as a column.
pub fn seen_by(node: &Node, document: &RawDocument) -> Option<RawDocumentBuf> {
    let (mut columns, live) = split(document);
    if !live && (!node.include_deleted || columns.is_empty()) {
        return None;
    }
    if node.include_deleted && field(&columns, STATE).is_none() {
        put(&mut columns, STATE, RawBsonRef::String(if live { LIVE } else { DELETED }));
    }
    Some(columns)
}

/// A node's order within a group, as paths for a query or an index.
pub fn order(node: &Node) -> Vec<(String, bool)> {
    node.order().map(|(column, descends)| (path(column), descends)).collect()
}

/// The columns, and whether the row is live.
fn split(document: &RawDocument) -> (RawDocumentBuf, bool) {
    let (mut columns, mut live, mut aside) = (RawDocumentBuf::new(), false, None);
    for (name, value) in fields(document) {
        match name.as_str() {
            "_id" => {}
            STATE => live = value.as_str() == Some(LIVE),
            META => aside = value.as_document().and_then(|meta| field(meta, "columns")?.as_document()),
            _ => columns.append(name, value),
        }
    }
    for (name, value) in aside.into_iter().flat_map(fields).filter(|(name, _)| is_reserved(name.as_str())) {
        columns.append(name, value);
    }
    (columns, live)
}

impl Row {
    pub fn from_document(document: &RawDocument, projection: &Projection) -> Result<Self> {
        let foreign =
            || INTERNAL.error(format_args!("{} holds a document that viewkeeper did not write", projection.name));
        let meta = field(document, META).and_then(RawBsonRef::as_document).ok_or_else(foreign)?;
        check_format(meta, "a row")?;
        let (version, (columns, live)) = (Version::read(meta).ok_or_else(foreign)?, split(document));
        if live {
            return Ok(Self { version, columns: Some(columns), remains: None });
        }
        let last = field(meta, "last").and_then(RawBsonRef::as_document).and_then(Version::read);
        Ok(Self { version, columns: None, remains: last.map(|last| (last, columns)) })
    }

    /// What a soft delete would keep of it.
    pub fn last(&self) -> Option<(Version, RawDocumentBuf)> {
        self.columns.clone().map(|columns| (self.version, columns)).or_else(|| self.remains.clone())
    }

    pub fn to_document(&self, key: &Key, projection: &Projection) -> RawDocumentBuf {
        let mut document = rawdoc! {"_id": key.to_id(&projection.key)};
        let mut aside = RawDocumentBuf::new();
        for (name, value) in self
            .columns
            .iter()
            .chain(self.remains.iter().map(|(_, columns)| columns))
            .flat_map(|columns| fields(columns))
        {
            if is_awkward(name.as_str()) {
                put(&mut aside, &escape(name.as_str()), value);
            }
            if !is_reserved(name.as_str()) {
                document.append(name, value);
            }
        }
        let mut meta = self.version.write(rawdoc! {"format": FORMAT});
        if let Some((last, _)) = &self.remains {
            meta.append(cstr!("last"), last.write(RawDocumentBuf::new()));
        }
        if !aside.is_empty() {
            meta.append(cstr!("columns"), aside);
        }
        put(&mut document, STATE, RawBsonRef::String(if self.columns.is_some() { LIVE } else { DELETED }));
        put(&mut document, META, RawBsonRef::Document(&meta));
        document
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(epoch: i32, partition: i32, offset: i64, time: i64, source: Option<i64>) -> Version {
        Version { epoch, partition, offset, time, source, event: None }
    }

    #[test]
    fn epoch_then_offset_or_time_then_source_decide() {
        assert_eq!(at(1, 0, 0, 0, None).order(&at(0, 0, 9, 9, None)), Some(Ordering::Greater));
        assert_eq!(at(0, 0, 2, 1, None).order(&at(0, 0, 1, 9, None)), Some(Ordering::Greater));
        assert_eq!(at(0, 1, 9, 1, Some(9)).order(&at(0, 0, 1, 2, Some(1))), Some(Ordering::Less));
        assert_eq!(at(0, 1, 0, 1, Some(9)).order(&at(0, 0, 1, 1, Some(1))), Some(Ordering::Greater));
        assert_eq!(at(0, 1, 9, 1, None).order(&at(0, 0, 1, 1, Some(1))), None);
    }

    #[test]
    fn awkward_columns_are_kept_and_can_be_reached() {
        let projection = Projection { name: "p".into(), key: vec!["id".into()], ..Projection::default() };
        let columns = rawdoc! {"id": 1, "a.b": 2, "$c": 3, "_id": 4, "__STATE__": "DRAFT", "_meta": 5};
        let key = Key::of(&columns, &projection.key).unwrap();
        let row = Row { version: at(0, 1, 2, 3, Some(4)), columns: Some(columns), remains: None };
        let document = row.to_document(&key, &projection);
        assert_eq!(Row::from_document(&document, &projection).unwrap(), row);
        assert_eq!(document.get_i32("_id").unwrap(), 1);
        assert_eq!(path("a.b"), "_meta.columns.a%2Eb");
        assert_eq!(
            document.get_document("_meta").unwrap().get_document("columns").unwrap().get_i32("a%2Eb").unwrap(),
            2
        );
    }
}
