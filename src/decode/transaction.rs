//! Reads Debezium's transaction metadata: the BEGIN and END records of the transaction topic, and the `transaction`
//! block of each change. `engine::transactions` puts the two together.

use itertools::Itertools;

use super::wire::{Json, Object, Part, Payload};
use super::{Decoder, Snapshot, Source, source};
use crate::base::error::{BAD_VALUE, Result, UNKNOWN_SHAPE};
use crate::kafka::Message;
use crate::pipeline::Projection;
use crate::pipeline::spec::Format;

/// No connector's transaction id or table name is nearly this long.
const MAX_NAME_BYTES: usize = 1_024;

/// A record of the transaction topic.
#[derive(Debug, Clone, PartialEq)]
pub struct Boundary {
    /// As Debezium writes it, such as `845:32354224`.
    pub id: String,
    /// The source's time, in milliseconds since 1970.
    pub time: Option<i64>,
    /// Each table with the number of its events. `None` for a BEGIN.
    pub counts: Option<Vec<(String, i64)>>,
}

/// What a record of a table's topic says about its transaction.
#[derive(Debug, Clone, PartialEq)]
pub enum Membership {
    /// The table's event number `ordinal`, counted from 1, in the transaction with this `stable_id`.
    Event { id: String, table: String, ordinal: i64, source: Source },
    /// A change that is a transaction by itself: MySQL's truncate, or a MongoDB write outside a transaction.
    Single(Source),
    /// A change from a connector that provides no transaction metadata.
    Unlabelled(Source),
    /// A row of an initial or a blocking snapshot.
    Snapshot { is_last: bool },
    /// A record that is no change of its own, such as a tombstone or a row of an incremental snapshot.
    Neutral,
}

/// The part of a transaction's id that all its records share. PostgreSQL's `xid:lsn` has another LSN in each.
pub fn stable_id(id: &str) -> &str {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    id.split_once(':').filter(|(xid, lsn)| is_number(xid) && is_number(lsn)).map_or(id, |(xid, _)| xid)
}

fn name(members: &Object<'_>, member: &str) -> Option<String> {
    members.text(member).filter(|text| (1..=MAX_NAME_BYTES).contains(&text.len())).map(Into::into)
}

fn boundary(members: &Object<'_>) -> Option<Boundary> {
    let count = |item: Json<'_>| {
        let Json::Object(raw) = item else { return None };
        let table = Object::parse(raw).ok()?;
        Some((name(&table, "data_collection")?, table.get("event_count")?.integer().filter(|count| *count >= 0)?))
    };
    let counts = match (&*members.text("status")?, members.get("data_collections")) {
        ("BEGIN", _) => None,
        ("END", Some(Json::Array(raw))) => Some(Json::items(raw).ok()?.into_iter().map(count).collect::<Option<_>>()?),
        ("END", _) if members.get("event_count")?.integer() == Some(0) => Some(Vec::new()),
        _ => return None,
    };
    Some(Boundary { id: name(members, "id")?, time: members.get("ts_ms").and_then(|time| time.integer()), counts })
}

fn membership(value: &Payload<'_>) -> Result<(Membership, String)> {
    let members = match value {
        Payload::Nothing => return Ok((Membership::Neutral, String::new())),
        Payload::Object(envelope) => &envelope.members,
        Payload::Other(json, _) => {
            return Err(UNKNOWN_SHAPE.error(format_args!("the value is {}, not an object", json.kind())));
        }
    };
    let Some(operation) = members.text("op").filter(|operation| operation != "m") else {
        return Ok((Membership::Neutral, String::new()));
    };
    let origin = members.object("source").unwrap_or_default();
    let source = Source::of(Format::Debezium, value, &origin);
    let table = source::TABLE_NAMES.into_iter().filter_map(|part| name(&origin, part)).join(".");
    let membership = match (source.snapshot, members.object("transaction")) {
        (Some(Snapshot::Unmarked), _) => Membership::Neutral,
        (Some(marker), _) => Membership::Snapshot { is_last: marker == Snapshot::Last },
        (None, Some(block)) => {
            let ordinal = block.get("data_collection_order").and_then(|it| it.integer()).filter(|it| *it > 0);
            let (id, ordinal) = name(&block, "id")
                .zip(ordinal)
                .ok_or_else(|| BAD_VALUE.error("`transaction` lacks its `id` or its `data_collection_order`"))?;
            Membership::Event { id: stable_id(&id).to_owned(), table: table.clone(), ordinal, source }
        }
        (None, None) if operation == "t" || origin.has("collection") => Membership::Single(source),
        (None, None) => Membership::Unlabelled(source),
    };
    Ok((membership, table))
}

impl Decoder {
    /// Reads a record of the transaction topic, which has the encoding of its connector's `projection`. Gives `None`
    /// for a tombstone.
    pub async fn boundary(&mut self, projection: &Projection, message: &Message) -> Result<Option<Boundary>> {
        let (bytes, mut text) = (message.value.as_deref().unwrap_or_default(), String::new());
        let value = self.unpacker.unpack(Part::Value, projection.encoding, bytes, &message.headers, &mut text).await?;
        let read = match value.unwrapped().unwrap_or(value) {
            Payload::Nothing => return Ok(None),
            Payload::Object(value) => boundary(&value.members),
            Payload::Other(..) => None,
        };
        let problem = "the value is not the BEGIN or END of a transaction; check the name in `transactionTopic`";
        read.map(Some).ok_or_else(|| UNKNOWN_SHAPE.error(problem))
    }

    /// Reads no columns, so `decode` may still fail on the record.
    pub async fn membership(&mut self, projection: &Projection, message: &Message) -> Result<Membership> {
        Ok(self.membership_and_table(projection, message).await?.0)
    }

    /// Also gives the name of the record's table, which is empty if the record names none.
    pub async fn membership_and_table(
        &mut self,
        projection: &Projection,
        message: &Message,
    ) -> Result<(Membership, String)> {
        let (bytes, mut text) = (message.value.as_deref().unwrap_or_default(), String::new());
        let value = self.unpacker.unpack(Part::Value, projection.encoding, bytes, &message.headers, &mut text).await?;
        membership(&value.unwrapped().unwrap_or(value))
    }
}
