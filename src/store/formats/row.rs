//! A projection's document: a row's columns or a delete marker, and in `_meta` the position of its last record.
//!
//! That position lets ingest ignore older records, so a replay never brings back old data.

use bson::raw::cstr;
use bson::{DateTime, RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};
use serde::{Deserialize, Serialize};

use super::{FORMAT, check_format};
use crate::base::error::{INTERNAL, Result};
use crate::base::value::{
    Key, Lookup, Typed, field, fields, put, replaced, shown, shown_document, trimmed, with_capacity,
};
use crate::decode::{Snapshot, Source};
use crate::pipeline::paths::{COMPUTED, META, STATE, escape, is_reserved, needs_escape, path};
use crate::pipeline::{Node, Projection};
use crate::store::{self, Fields, Query};

pub const LIVE: &str = "PUBLIC";
/// By column: a timestamp's digits below the millisecond.
const NANOS: &str = "_meta.nanos";
const DELETED: &str = "DELETED";
/// Room for what most documents have besides their columns.
const USUAL_META_BYTES: usize = 288;

/// A record's position in Kafka and in the source database. `projection::order` compares two versions.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub epoch: i32,
    pub partition: i32,
    pub offset: i64,
    /// The record's time, in milliseconds since 1970.
    pub time: i64,
    #[serde(flatten)]
    pub source: Source,
    /// Under `orderBy: eventTime`: microseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub event: Option<i64>,
}

impl Version {
    /// Whether both versions are of the same Kafka record.
    pub fn is_at(&self, other: &Self) -> bool {
        (self.epoch, self.partition, self.offset) == (other.epoch, other.partition, other.offset)
    }

    /// Whether the two records are in different partitions of one epoch, so that either may be read first.
    pub fn is_in_other_partition(&self, other: &Self) -> bool {
        self.epoch == other.epoch && self.partition != other.partition
    }

    pub(super) fn read(meta: &RawDocument) -> Option<Self> {
        let (mut version, mut required) = (Self::default(), 0);
        for (name, value) in fields(meta) {
            required += usize::from(matches!(name.as_str(), "epoch" | "partition" | "offset" | "time"));
            match name.as_str() {
                "epoch" => version.epoch = value.as_i32()?,
                "partition" => version.partition = value.as_i32()?,
                "offset" => version.offset = value.as_i64()?,
                "time" => version.time = value.as_datetime()?.timestamp_millis(),
                "event" => version.event = value.as_i64(),
                "source" => version.source.position = value.as_i64(),
                "commit" => version.source.commit = value.as_i64(),
                "transaction" => version.source.transaction = value.as_i64(),
                "sourceTime" => version.source.time = value.as_i64(),
                "server" => version.source.server = value.as_i64(),
                "table" => version.source.table = value.as_i64(),
                "recordKey" => version.source.rest = value.as_i64(),
                "shard" => version.source.shard = value.as_i64(),
                "snapshot" => version.source.snapshot = Some(Snapshot::Unmarked),
                _ => {}
            }
        }
        (required == 4).then_some(version)
    }

    pub(super) fn write(&self, mut meta: RawDocumentBuf) -> RawDocumentBuf {
        meta.append(cstr!("epoch"), self.epoch);
        meta.append(cstr!("partition"), self.partition);
        meta.append(cstr!("offset"), self.offset);
        meta.append(cstr!("time"), DateTime::from_millis(self.time));
        let numbers = [
            (cstr!("source"), self.source.position),
            (cstr!("commit"), self.source.commit),
            (cstr!("transaction"), self.source.transaction),
            (cstr!("sourceTime"), self.source.time),
            (cstr!("server"), self.source.server),
            (cstr!("table"), self.source.table),
            (cstr!("recordKey"), self.source.rest),
            (cstr!("shard"), self.source.shard),
            (cstr!("event"), self.event),
        ];
        for (name, number) in numbers {
            number.into_iter().for_each(|number| meta.append(name, number));
        }
        if self.source.snapshot.is_some() {
            meta.append(cstr!("snapshot"), true);
        }
        meta
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Row {
    pub version: Version,
    /// `None` is a delete marker.
    pub columns: Option<RawDocumentBuf>,
    /// For a delete marker under `deletes: soft`: the row's last columns, and the record that supplied them.
    pub soft_deleted: Option<(Version, RawDocumentBuf)>,
    pub kept: Option<Kept>,
    /// The `Checkpoint::pass` that wrote the row.
    pub pass: i32,
    pub birth: Birth,
    /// The key's other *holders*: source rows from other tables, or with other record keys, that have had this
    /// projection key. They are stored as delete markers. One that was deleted after this row's last change may have
    /// `soft_deleted`.
    pub others: Vec<Row>,
    /// In a key shift: the row that still had this key when this row arrived, or its delete marker once it has left.
    pub displaced: Option<Box<Row>>,
    /// For a delete marker: the source still has the row, as far as its records tell, and `erase` has removed it here.
    pub is_erased: bool,
}

/// How a table came to have a row. Stored only if another table may have had the row first.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Birth {
    #[default]
    Created,
    /// The table updated the row without having created it, as a renamed table does.
    Inherited,
    /// The table deleted a row that it was never seen to have.
    Unseen,
}

/// The origin of the unchanged (TOAST) values that the row's last record omitted. After partitions have been added, a
/// later change to those values may still be unread in another partition.
#[derive(Debug, Clone, PartialEq)]
pub struct Kept {
    /// None of the values is older than this record.
    pub from: Version,
    /// The values' columns, if all the values are still those of `from`. Otherwise empty.
    pub columns: Vec<String>,
    /// On a delete marker: whether no row has taken values from here, as in a key update whose create had them all.
    pub has_left_whole: bool,
}

impl Birth {
    fn read(meta: &RawDocument) -> Self {
        match field(meta, "birth").and_then(RawBsonRef::as_str) {
            Some("inherited") => Self::Inherited,
            Some("unseen") => Self::Unseen,
            _ => Self::Created,
        }
    }

    fn write(self, meta: &mut RawDocumentBuf) {
        match self {
            Self::Created => {}
            Self::Inherited => meta.append(cstr!("birth"), "inherited"),
            Self::Unseen => meta.append(cstr!("birth"), "unseen"),
        }
    }
}

impl Kept {
    fn read(kept: &RawDocument) -> Option<Self> {
        let names = field(kept, "columns")?.as_array()?.into_iter();
        let columns = names.map(|name| Some(name.ok()?.as_str()?.to_owned())).collect::<Option<_>>()?;
        Some(Self { from: Version::read(kept)?, columns, has_left_whole: field(kept, "leftWhole").is_some() })
    }

    fn write(&self) -> RawDocumentBuf {
        let columns: RawArrayBuf = self.columns.iter().map(String::as_str).collect();
        let mut kept = rawdoc! {"columns": columns};
        if self.has_left_whole {
            kept.append(cstr!("leftWhole"), true);
        }
        self.from.write(kept)
    }
}

/// The query for the rows whose `columns` form one of the keys. It may return others too. `wanted` names the columns
/// to read, or is `None` for all.
pub fn query(projection: &Projection, columns: &[String], keys: Vec<Key>, wanted: Option<&[String]>) -> Query {
    let query = if columns == projection.key {
        Query::by_id(&projection.name, keys.iter().map(|key| key.to_id(columns)).collect())
    } else {
        let keys = Key::all_indexed(keys);
        Query::by_keys(&projection.name, &columns.iter().map(|column| path(column)).collect::<Vec<_>>(), keys)
    };
    match wanted.filter(|wanted| !wanted.iter().any(|column| needs_escape(column))) {
        Some(wanted) => {
            query.fields(Fields::Only(wanted.iter().cloned().chain([STATE, NANOS].map(str::to_owned)).collect()))
        }
        None => query,
    }
}

/// The key of a stored row or delete marker.
pub fn key_of(projection: &Projection, document: &RawDocument) -> Option<Key> {
    Key::from_id(store::id(document), projection.key.len())
}

/// The columns of a stored row or delete marker, with timestamps at their full precision.
pub fn cells(document: &RawDocument) -> RawDocumentBuf {
    split(document).0
}

/// The columns of a stored row, possibly read in part, as readers see them. `None` for a delete marker.
pub fn columns(document: &RawDocument) -> Option<RawDocumentBuf> {
    let (columns, live) = split(document);
    live.then(|| shown_document(columns))
}

/// The columns as a view's node sees them. A node that includes deleted rows also gets `__STATE__` as a column.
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

/// The columns, and whether the row is live.
fn split(document: &RawDocument) -> (RawDocumentBuf, bool) {
    let (mut columns, mut live, mut aside, mut nanos) = (with_capacity(document.as_bytes().len()), false, None, None);
    for (name, value) in fields(document) {
        match name.as_str() {
            "_id" => {}
            STATE => live = value.as_str() == Some(LIVE),
            META => {
                for (name, part) in value.as_document().into_iter().flat_map(fields) {
                    match name.as_str() {
                        "columns" => aside = part.as_document(),
                        "nanos" => nanos = part.as_document(),
                        _ => {}
                    }
                }
            }
            _ => columns.append(name, value),
        }
    }
    for (name, value) in aside.into_iter().flat_map(fields).filter(|(name, _)| is_reserved(name.as_str())) {
        columns.append(name, value);
    }
    if let Some(nanos) = nanos.map(Lookup::fields) {
        columns = replaced(&columns, |name, value| {
            let millis = value.as_datetime()?.timestamp_millis();
            Some(Typed::instant(millis, nanos.get(&escape(name))?.as_i32()?))
        });
    }
    (trimmed(columns), live)
}

/// Selects a stored document's `_meta` and `__STATE__`, without its columns.
pub fn meta_fields() -> Fields {
    Fields::Only(vec![META.to_owned(), STATE.to_owned()])
}

fn is_erased(meta: &RawDocument) -> bool {
    field(meta, "erased").is_some()
}

impl Row {
    pub fn from_document(document: &RawDocument, projection: &Projection) -> Result<Self> {
        let foreign =
            || INTERNAL.error(format_args!("{} holds a document that viewkeeper did not write", projection.name));
        Self::from_document_if_ours(document)?.ok_or_else(foreign)
    }

    /// `None` for a document that viewkeeper did not write.
    pub fn from_document_if_ours(document: &RawDocument) -> Result<Option<Self>> {
        let Some(meta) = field(document, META).and_then(RawBsonRef::as_document) else { return Ok(None) };
        check_format(meta, "a row")?;
        let Some(version) = Version::read(meta) else { return Ok(None) };
        let part = |name| field(meta, name).and_then(RawBsonRef::as_document);
        let (mut columns, is_live) = split(document);
        field(meta, "computed").into_iter().for_each(|fingerprints| put(&mut columns, COMPUTED, fingerprints));
        let (columns, soft_deleted) = match is_live {
            true => (Some(columns), None),
            false => (None, part("last").and_then(Version::read).map(|last| (last, columns))),
        };
        let pass = field(meta, "pass").and_then(RawBsonRef::as_i32).unwrap_or_default();
        let others = field(meta, "others").and_then(RawBsonRef::as_array).into_iter().flatten();
        let others = others.filter_map(|other| Self::read_other(other.ok()?.as_document()?)).collect();
        let (kept, displaced) = (part("kept").and_then(Kept::read), part("displaced").and_then(Self::read_nested));
        let (birth, displaced) = (Birth::read(meta), displaced.map(Box::new));
        Ok(Some(Self {
            version,
            columns,
            soft_deleted,
            kept,
            pass,
            birth,
            others,
            displaced,
            is_erased: is_erased(meta),
        }))
    }

    /// Reads a row that is nested in another row's `_meta`, under `others` or `displaced`.
    fn read_nested(aside: &RawDocument) -> Option<Self> {
        let columns = field(aside, "columns").and_then(RawBsonRef::as_document).map(RawDocument::to_owned);
        let (birth, is_erased) = (Birth::read(aside), is_erased(aside));
        Some(Self { version: Version::read(aside)?, columns, birth, is_erased, ..Self::default() })
    }

    fn write_origin(&self, meta: &mut RawDocumentBuf) {
        self.birth.write(meta);
        if self.is_erased {
            meta.append(cstr!("erased"), true);
        }
    }

    fn write_nested(&self) -> RawDocumentBuf {
        let mut aside = self.version.write(RawDocumentBuf::new());
        self.write_origin(&mut aside);
        self.columns.iter().for_each(|columns| aside.append(cstr!("columns"), RawBsonRef::Document(columns)));
        aside
    }

    /// A soft delete's values are under `last`, because `columns` would make the holder live.
    fn read_other(aside: &RawDocument) -> Option<Self> {
        let last = field(aside, "last").and_then(RawBsonRef::as_document).and_then(Self::read_nested);
        Some(Self { soft_deleted: last.and_then(|last| last.last()), ..Self::read_nested(aside)? })
    }

    fn write_other(&self) -> RawDocumentBuf {
        let mut aside = self.write_nested();
        if let Some((version, columns)) = self.soft_deleted.clone() {
            aside.append(cstr!("last"), Self { version, columns: Some(columns), ..Self::default() }.write_nested());
        }
        aside
    }

    pub fn is_live(&self) -> bool {
        self.columns.is_some()
    }

    /// Every holder of the key. The one that readers see need not be the latest, if a delete was read before its create.
    pub fn holders(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.others)
    }

    /// The holder that a record is about: this row, or one of `others`.
    pub fn holder(&self, record: &Version) -> Option<&Self> {
        self.holders().find(|holder| holder.version.is_same_row(record))
    }

    /// The row's last columns and their record, which a soft delete would keep.
    pub fn last(&self) -> Option<(Version, RawDocumentBuf)> {
        self.columns.clone().map(|columns| (self.version, columns)).or_else(|| self.soft_deleted.clone())
    }

    pub fn to_document(&self, id: RawBson) -> RawDocumentBuf {
        let (mut aside, mut nanos) = (RawDocumentBuf::new(), RawDocumentBuf::new());
        let soft_deleted = self.soft_deleted.iter().map(|(_, columns)| columns);
        let shown_columns = self.columns.iter().chain(soft_deleted);
        let bytes: usize = shown_columns.clone().map(|columns| columns.as_bytes().len()).sum();
        let mut document = with_capacity(bytes + USUAL_META_BYTES);
        document.append(cstr!("_id"), id);
        let mut fingerprints = None;
        for (name, value) in shown_columns.flat_map(|columns| fields(columns)) {
            if name.as_str() == COMPUTED {
                fingerprints = Some(value);
                continue;
            }
            if let Some(Typed::Instant { nanos: rest, .. }) = Typed::of(value) {
                put(&mut nanos, &escape(name.as_str()), RawBsonRef::Int32(rest));
            }
            let value = shown(value);
            if needs_escape(name.as_str()) {
                put(&mut aside, &escape(name.as_str()), value);
            }
            if !is_reserved(name.as_str()) {
                document.append(name, value);
            }
        }
        let mut meta = with_capacity(USUAL_META_BYTES);
        meta.append(cstr!("format"), FORMAT);
        let mut meta = self.version.write(meta);
        if let Some((last, _)) = &self.soft_deleted {
            meta.append(cstr!("last"), last.write(RawDocumentBuf::new()));
        }
        if let Some(kept) = &self.kept {
            meta.append(cstr!("kept"), kept.write());
        }
        if self.pass != 0 {
            meta.append(cstr!("pass"), self.pass);
        }
        self.write_origin(&mut meta);
        if !self.others.is_empty() {
            meta.append(cstr!("others"), self.others.iter().map(Self::write_other).collect::<RawArrayBuf>());
        }
        if let Some(displaced) = &self.displaced {
            meta.append(cstr!("displaced"), displaced.write_nested());
        }
        fingerprints.into_iter().for_each(|fingerprints| meta.append(cstr!("computed"), fingerprints));
        if !aside.is_empty() {
            meta.append(cstr!("columns"), aside);
        }
        if !nanos.is_empty() {
            meta.append(cstr!("nanos"), nanos);
        }
        put(&mut document, STATE, RawBsonRef::String(if self.columns.is_some() { LIVE } else { DELETED }));
        put(&mut document, META, RawBsonRef::Document(&meta));
        trimmed(document)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn awkward_columns_are_kept_and_can_be_reached() {
        let projection = Projection { name: "p".into(), key: vec!["id".into()], ..Projection::default() };
        let columns = rawdoc! {"id": 1, "a.b": 2, "$c": 3, "_id": 4, "__STATE__": "DRAFT", "_meta": 5};
        let key = Key::of(&columns, &projection.key).unwrap();
        let source = Source { position: Some(4), commit: Some(5), time: Some(6), table: Some(7), ..Source::default() };
        let version = Version { partition: 1, offset: 2, time: 3, source, ..Version::default() };
        let kept = Some(Kept { from: Version::default(), columns: vec!["a.b".into()], has_left_whole: true });
        let source = Source { rest: Some(9), shard: Some(10), ..source };
        let others = vec![Row {
            version: Version { source, ..version },
            birth: Birth::Unseen,
            is_erased: true,
            ..Row::default()
        }];
        let displaced = Some(Box::new(Row { columns: Some(columns.clone()), ..Row::default() }));
        let (columns, birth) = (Some(columns), Birth::Inherited);
        let row =
            Row { version, columns, soft_deleted: None, kept, pass: 8, birth, others, displaced, is_erased: false };
        let document = row.to_document(key.to_id(&projection.key));
        assert_eq!(Row::from_document(&document, &projection).unwrap(), row);
        assert_eq!(document.get_i32("_id").unwrap(), 1);
        assert_eq!(path("a.b"), "_meta.columns.a%2Eb");
        let aside = document.get_document("_meta").unwrap().get_document("columns").unwrap();
        assert_eq!(aside.get_i32("a%2Eb").unwrap(), 2);
    }
}
