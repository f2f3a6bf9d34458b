//! The outbox: events that were committed with their writes and are not yet in Kafka. Also the sender's lease.

use bson::{DateTime, RawBson, RawBsonRef};
use serde::{Deserialize, Serialize};

use super::{Bytes, find, find_named, insert, new_token, put};
use crate::base::clock;
use crate::base::error::Attempt;
use crate::base::value::{Key, field};
use crate::kafka::Message;
use crate::store::{Fields, Query, Session, Writes};

pub const COLLECTION: &str = "_viewkeeper_outbox";
pub const PUBLISHERS: &str = "_viewkeeper_publishers";
pub const IN_ORDER: [&str; 2] = ["pipeline", "sequence"];
/// Events are packed into documents of about this size. A larger event gets a document of its own.
const BATCH_BYTES: usize = 256 * 1024;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Event {
    pub key: Bytes,
    pub value: Bytes,
    pub headers: Vec<(String, String)>,
    /// The `_id` of the erasure of each row whose values have been taken out of `value`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cleared: Vec<Bytes>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct EventBatch {
    #[serde(rename = "_id")]
    id: i64,
    pipeline: String,
    /// Higher than that of every batch that its transaction could see. Two writes of one document cannot be concurrent,
    /// so their events are in order.
    sequence: i64,
    pub at: DateTime,
    pub topic: String,
    pub events: Vec<Event>,
}

impl Event {
    pub fn into_message(self) -> Message {
        let headers = self.headers.into_iter().map(|(name, value)| (name, value.into_bytes())).collect();
        Message { key: Some(self.key.0.bytes), value: Some(self.value.0.bytes), headers }
    }
}

impl EventBatch {
    pub fn id(&self) -> RawBson {
        self.id.into()
    }
}

fn of_pipeline(pipeline: &str) -> Query {
    Query::by_keys(COLLECTION, &IN_ORDER[..1], Key::new([RawBsonRef::String(pipeline)]).into_iter().collect())
}

fn first(pipeline: &str, limit: usize, descends: bool) -> Query {
    of_pipeline(pipeline).first(limit, vec![(IN_ORDER[1].to_owned(), descends)])
}

/// Must be called in the transaction of the writes that the events describe.
pub async fn add(session: &mut dyn Session, pipeline: &str, topic: &str, events: Vec<Event>) -> Attempt<()> {
    let last =
        session.find(first(pipeline, 1, true).fields(Fields::Only(vec![IN_ORDER[1].to_owned()])), usize::MAX).await?;
    let sequence = last.first().and_then(|last| field(last, IN_ORDER[1])?.as_i64()).map_or(0, |last| last + 1);
    let (mut event_batches, mut bytes) = (Vec::<EventBatch>::new(), 0);
    for event in events {
        bytes += event.key.len() + event.value.len();
        match event_batches.last_mut() {
            Some(event_batch) if bytes <= BATCH_BYTES => event_batch.events.push(event),
            _ => {
                bytes = event.key.len() + event.value.len();
                let (pipeline, topic) = (pipeline.to_owned(), topic.to_owned());
                let (id, at) = (new_token(), clock::now());
                event_batches.push(EventBatch { id, pipeline, sequence, at, topic, events: vec![event] });
            }
        }
    }
    insert(session, COLLECTION, &event_batches).await
}

/// The oldest `limit` batches. Fails with `TooLarge` if they exceed `max_bytes`.
pub async fn oldest(
    session: &mut dyn Session,
    pipeline: &str,
    limit: usize,
    max_bytes: usize,
) -> Attempt<Vec<EventBatch>> {
    let documents = session.find(first(pipeline, limit, false), max_bytes).await?;
    Ok(documents.iter().map(|document| super::read(document, "an outbox entry")).collect::<Result<_, _>>()?)
}

/// When the oldest unsent event was written.
pub async fn waiting_since(session: &mut dyn Session, pipeline: &str) -> Attempt<Option<DateTime>> {
    #[derive(Deserialize)]
    struct Written {
        at: DateTime,
    }
    let found: Vec<Written> = find(session, first(pipeline, 1, false).fields(Fields::Without(&["events"]))).await?;
    Ok(found.first().map(|oldest| oldest.at))
}

pub fn ids(event_batches: &[EventBatch]) -> Vec<RawBson> {
    event_batches.iter().map(EventBatch::id).collect()
}

/// The ids of all the batches, oldest first.
pub async fn all_ids(session: &mut dyn Session, pipeline: &str) -> Attempt<Vec<RawBson>> {
    let query = of_pipeline(pipeline).fields(Fields::Only(vec![IN_ORDER[1].to_owned()]));
    let mut found = session.find(query, usize::MAX).await?;
    found.sort_by_key(|batch| (batch.get_i64(IN_ORDER[1]).ok(), batch.get_i64("_id").ok()));
    Ok(found.iter().map(|batch| crate::store::id(batch).into()).collect())
}

/// Those of the batches that are still unsent, oldest first.
pub async fn load(session: &mut dyn Session, ids: &[RawBson]) -> Attempt<Vec<EventBatch>> {
    let mut found: Vec<EventBatch> = find(session, Query::by_id(COLLECTION, ids.to_vec())).await?;
    found.sort_by_key(|batch| (batch.sequence, batch.id));
    Ok(found)
}

pub async fn rewrite(session: &mut dyn Session, batch: &EventBatch) -> Attempt<()> {
    session.write(COLLECTION, Writes { replace: vec![super::write(batch)?.into()], ..Writes::default() }).await
}

pub async fn remove(session: &mut dyn Session, ids: Vec<RawBson>) -> Attempt<()> {
    session.write(COLLECTION, Writes { delete: ids, ..Writes::default() }).await
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    #[serde(rename = "_id")]
    pipeline: String,
    token: i64,
    /// Whether a replica released the lease when it stopped.
    pub free: bool,
}

impl Lease {
    pub async fn load(session: &mut dyn Session, pipeline: &str) -> Attempt<Option<Self>> {
        Ok(find_named(session, PUBLISHERS, &[pipeline]).await?.pop())
    }

    /// Takes, renews or frees the lease, provided that it is still as `seen`.
    pub async fn write(session: &mut dyn Session, pipeline: &str, seen: Option<&Self>, free: bool) -> Attempt<Self> {
        let lease = Self { pipeline: pipeline.to_owned(), token: new_token(), free };
        put(session, PUBLISHERS, seen.map(|seen| seen.token), &lease).await?;
        Ok(lease)
    }
}
