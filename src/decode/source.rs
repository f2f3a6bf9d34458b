//! Reads a record's source metadata: its position in the WAL or binlog, its time, its table and its snapshot marker.
//! Any field may be missing. `projection::order` uses them to decide which of two records is newer.

use std::borrow::Cow;

use itertools::Itertools;
use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};

use super::event_time;
use super::wire::{Json, Object, Payload};
use crate::pipeline::spec::Format;

#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Source {
    /// The LSN, SCN or binlog position, as one number.
    #[serde(rename = "source")]
    #[serialize_always]
    pub position: Option<i64>,
    /// Always grows from one transaction to the next, which `position` may not. On PostgreSQL it is the LSN of the
    /// commit before this one.
    pub commit: Option<i64>,
    /// PostgreSQL's transaction id.
    pub transaction: Option<i64>,
    /// When the change was made or the row was read, in microseconds since 1970.
    #[serde(rename = "sourceTime")]
    pub time: Option<i64>,
    /// Set for a MySQL truncate, which took effect between `time` and this time. Its `time` is cut to milliseconds, and
    /// without GTIDs is the second in which the statement began to wait for the table. Rows do not store it.
    #[serde(rename = "sourceTimeUntil")]
    pub until: Option<i64>,
    /// A hash of the server's name in a MySQL GTID.
    pub server: Option<i64>,
    /// Two hashes, packed by `join`: of the connector's name, and of the database, schema and table names.
    pub table: Option<i64>,
    /// Identifies the columns of the record's key that the projection's key lacks, if there are any. Two hashes, packed
    /// by `join`: of their names, and of their values.
    #[serde(rename = "recordKey")]
    pub rest: Option<i64>,
    /// A hash of `SHARD_COLUMN`, if Debezium's topic router added that to the record's key. It is not part of `rest`.
    pub shard: Option<i64>,
    /// Set only during decoding, which moves it to `Change::operation`.
    #[serde(skip)]
    pub operation: Option<Operation>,
    /// A hash of the connector's name. Rows do not store it.
    pub connector: Option<i64>,
    /// Set for a snapshot row. A stored row keeps only whether it is set.
    pub snapshot: Option<Snapshot>,
}

/// Whether an upsert is a create or an update, according to its record. A snapshot row is neither.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Create,
    Update,
}

/// A row's place in a snapshot, from Debezium's `source.snapshot`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Snapshot {
    /// The snapshot's first row. If it is also its table's only row, that table gets no end marker.
    First,
    FirstOfTable,
    Row,
    /// A row from the MongoDB connector, which marks only the snapshot's last row.
    Document,
    LastOfTable,
    Last,
    /// A row of an incremental snapshot, or of a stream without markers.
    Unmarked,
}

/// The members of Debezium's `source` that name a table.
pub(super) const TABLE_NAMES: [&str; 4] = ["db", "schema", "table", "collection"];
/// How many bits the second of two joined hashes keeps.
const SECOND_HASH_BITS: u32 = 40;

pub(super) fn hash<'a>(names: impl IntoIterator<Item = Option<Cow<'a, str>>>) -> Option<i64> {
    let mut hasher = None::<Md5>;
    for name in names.into_iter().flatten() {
        let hasher = hasher.get_or_insert_default();
        hasher.update(name.as_bytes());
        hasher.update([0]);
    }
    hasher?.finalize().first_chunk().copied().map(i64::from_le_bytes)
}

/// Packs (number, width in bits) pairs into one position. `None` if a number does not fit, to avoid a wrong position.
fn pack(parts: &[(i64, u32)]) -> Option<i64> {
    parts.iter().try_fold(0, |sum, &(part, bits)| (0..1 << bits).contains(&part).then_some(sum << bits | part))
}

/// A member of `source` as ExtractNewRecordState's `add.fields` names it: `__source_lsn` or `__lsn`. Never `__ts_ms`,
/// which is the connector's time and not the database's.
fn flattened<'a>(members: &Object<'a>, name: &str) -> Option<Json<'a>> {
    let bare = || members.get(&format!("__{name}")).filter(|_| !name.starts_with("ts_"));
    members.get(&format!("__source_{name}")).or_else(bare)
}

/// The names that `Source::table` is a hash of, joined with dots.
pub(super) fn table_name(format: Format, value: &Payload<'_>, origin: &Object<'_>) -> String {
    let Payload::Object(value) = value else { return String::new() };
    let text = |name| match format {
        Format::Debezium => origin.text(name),
        Format::GoldenGate => value.members.text(name).filter(|_| name == "table"),
        _ => flattened(&value.members, name)?.into_text(),
    };
    ["name"].into_iter().chain(TABLE_NAMES).filter_map(text).join(".")
}

impl Source {
    /// Packs two hashes into one number. `split` takes them apart.
    pub fn join(first: i64, second: i64) -> i64 {
        first << SECOND_HASH_BITS | Self::split(second).1
    }

    pub fn split(joined: i64) -> (i64, i64) {
        (joined >> SECOND_HASH_BITS, joined & ((1 << SECOND_HASH_BITS) - 1))
    }

    /// Whether the record has no source metadata beyond its key, as with a tombstone.
    pub fn is_blank(&self) -> bool {
        *self == Self { rest: self.rest, shard: self.shard, ..Self::default() }
    }

    /// `origin` is the `source` member of Debezium's envelope.
    pub(super) fn of(format: Format, value: &Payload<'_>, origin: &Object<'_>) -> Self {
        let Payload::Object(value) = value else { return Self::default() };
        let members = &value.members;
        match format {
            Format::Debezium => {
                let operation = members.text("op");
                let is_mysql_truncate = operation.as_deref() == Some("t") && origin.has("file");
                let source = Self::of_debezium(operation, |name| origin.get(name));
                // The envelope's own time says when the connector read the truncate from the binlog.
                let until = source.time.filter(|_| is_mysql_truncate).map(|time| {
                    let read = members.get("ts_ms").and_then(|read| read.integer()).unwrap_or(0);
                    read.max(time / 1000).saturating_mul(1000).saturating_add(999)
                });
                Self { until, ..source }
            }
            Format::DebeziumFlat if members.iter().any(|(name, _)| name.starts_with("__") && name != "__deleted") => {
                Self::of_debezium(members.text("__op"), |name| flattened(members, name))
            }
            Format::GoldenGate => Self {
                position: members.get("pos").and_then(|position| position.integer()),
                time: members.text("op_ts").as_deref().and_then(event_time::parse),
                table: hash([members.text("table")]).map(|table| Self::join(0, table)),
                operation: match members.text("op_type").as_deref() {
                    Some("I") => Some(Operation::Create),
                    Some("U") => Some(Operation::Update),
                    _ => None,
                },
                ..Self::default()
            },
            _ => Self::default(),
        }
    }

    fn of_debezium<'a>(operation: Option<Cow<'_, str>>, field: impl Fn(&str) -> Option<Json<'a>>) -> Self {
        let number = |name| field(name)?.integer();
        let text = |name| field(name)?.into_text();

        // Such as `["1050","1100"]`. An incremental snapshot's rows have their position only here.
        let sequence = text("sequence");
        let in_sequence =
            |place| sequence.as_ref()?.split(',').nth(place)?.trim_matches(['[', ']', '"', ' ']).parse().ok();
        let mysql = || pack(&[(text("file")?.rsplit('.').next()?.parse().ok()?, 27), (number("pos")?, 36)]);
        let sql_server = |name| {
            let lsn = text(name)?;
            let mut parts = lsn.split(':').map(|part| i64::from_str_radix(part, 16).ok());
            pack(&[(parts.next()??, 25), (parts.next()??, 26), (parts.next()??, 12)])
        };
        let mongodb = || pack(&[(number("ts_ms")? / 1000, 33), (number("ord")?, 30)]);

        let marker = if field("snapshot") == Some(Json::Bool(true)) { Some("true".into()) } else { text("snapshot") };
        let snapshot = match marker.as_deref() {
            Some("first") => Some(Snapshot::First),
            Some("first_in_data_collection") => Some(Snapshot::FirstOfTable),
            Some("true") if text("collection").is_some() || text("connector").is_some_and(|kind| kind == "mongodb") => {
                Some(Snapshot::Document)
            }
            Some("true") => Some(Snapshot::Row),
            Some("last_in_data_collection") => Some(Snapshot::LastOfTable),
            Some("last") => Some(Snapshot::Last),
            Some("incremental") => Some(Snapshot::Unmarked),
            _ => (operation.as_deref() == Some("r")).then_some(Snapshot::Unmarked),
        };
        let server = text("gtid").and_then(|gtid| Some(gtid.split_once(':')?.0.to_owned().into()));
        let (connector, table) = (hash([text("name")]), hash(TABLE_NAMES.map(text)));
        Self {
            // PostgreSQL has `lsn`, and Oracle `scn`.
            position: (number("lsn").or_else(|| in_sequence(1)).or_else(|| number("scn")).or_else(mysql))
                .or_else(|| sql_server("change_lsn").or_else(|| sql_server("commit_lsn")))
                .or_else(mongodb),
            commit: in_sequence(0).or_else(|| number("commit_scn")).or_else(|| sql_server("commit_lsn")),
            transaction: number("txId").filter(|_| snapshot.is_none()),
            time: number("ts_us").or_else(|| Some(number("ts_ms")?.saturating_mul(1000))),
            until: None,
            server: hash([server]),
            table: table.or(connector).map(|_| Self::join(connector.unwrap_or(0), table.unwrap_or(0))),
            rest: None,
            shard: None,
            operation: match operation.as_deref() {
                Some("c") => Some(Operation::Create),
                Some("u") => Some(Operation::Update),
                _ => None,
            },
            connector,
            snapshot,
        }
    }
}
