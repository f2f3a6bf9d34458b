//! Collects a transaction's events, in Fast Data's formats, and stores them in the outbox.

use std::collections::BTreeMap;

use bson::{DateTime, RawBsonRef, RawDocument};
use serde_json::{Value, json};

use super::json::{plain, time};
use crate::base::clock;
use crate::base::error::{Attempt, EVENT_TOO_LARGE, Result};
use crate::base::value::fields;
use crate::kafka::{number_in_kafka, slot_of};
use crate::pipeline::spec::{EventVersion, Publish};
use crate::pipeline::{Pipeline, Projection, Table, View, paths};
use crate::store::formats::outbox::{self, Event};
use crate::store::formats::registration::TopicList;
use crate::store::formats::row::{self, Version};
use crate::store::{self, Session};

/// An event must fit in a MongoDB document.
const MAX_BYTES: usize = 12 * 1024 * 1024;
const KAFKA_INFO: &str = "__internal__kafkaInfo";

/// The events of one projection or view in one transaction. Does nothing if there is no `publish` setting.
#[derive(Default)]
pub struct Events<'a> {
    pipeline: &'a str,
    publish: Option<&'a Publish>,
    collection: &'a str,
    /// `None` for a view.
    projection: Option<&'a Projection>,
    /// The names of the values in an `_id`.
    key: &'a [String],
    rename: Option<&'a BTreeMap<String, String>>,
    events: Vec<Event>,
    /// A projection's events, each with the record that caused it. `store` adds the topic, which may need a lookup.
    drafts: Vec<(Draft, Version)>,
}

struct Draft {
    key: Value,
    value: Value,
    headers: Vec<(String, String)>,
}

/// The document as JSON, without `_meta`.
fn content(document: &RawDocument) -> Value {
    let shown = fields(document).filter(|(name, _)| name.as_str() != paths::META);
    shown.map(|(name, value)| (name.as_str(), plain(value))).collect()
}

impl<'a> Events<'a> {
    pub fn of_projection(pipeline: &'a Pipeline, index: usize) -> Self {
        let projection = &pipeline.projections()[index];
        let (publish, collection, key) = (projection.publish.as_ref(), &projection.name, &projection.key);
        Self { pipeline: &pipeline.name, publish, collection, projection: Some(projection), key, ..Self::default() }
    }

    pub fn of_view(pipeline: &'a Pipeline, index: usize) -> Self {
        let View { name: collection, spec, .. } = &pipeline.views[index];
        // A view whose root is a view has that view's `_id`.
        let mut keyed = &pipeline.views[index];
        while let Table::View(below) = keyed.root().table {
            keyed = &pipeline.views[below];
        }
        let rename = Some(&spec.rename).filter(|_| spec.group.is_none());
        Self {
            pipeline: &pipeline.name,
            publish: spec.publish.as_ref(),
            collection,
            key: &keyed.key,
            rename,
            ..Self::default()
        }
    }

    /// Adds the event for a row's write, unless the columns are unchanged.
    pub fn row(&mut self, before: Option<&RawDocument>, after: &RawDocument, version: &Version) -> Result<()> {
        let Some(publish) = self.publish else { return Ok(()) };
        let (old, new) = (before.and_then(row::columns), row::columns(after));
        if old == new {
            return Ok(());
        }
        self.add(publish, before.filter(|_| old.is_some()), new.map(|_| after), Some(version))
    }

    /// Adds the event for a view document's write. `before` and `after` must differ.
    pub fn document(&mut self, before: Option<&RawDocument>, after: Option<&RawDocument>) -> Result<()> {
        self.publish.map_or(Ok(()), |publish| self.add(publish, before, after, None))
    }

    /// The key's columns, under the names that the documents have for them.
    fn key(&self, id: RawBsonRef<'_>) -> serde_json::Map<String, Value> {
        let name =
            |column: &str| self.rename.and_then(|rename| rename.get(column)).map_or(column, String::as_str).to_owned();
        match (self.key, id) {
            ([_, _, ..], RawBsonRef::Document(parts)) => {
                fields(parts).map(|(column, value)| (name(column.as_str()), plain(value))).collect()
            }
            (columns, _) => columns.iter().take(1).map(|column| (name(column), plain(id))).collect(),
        }
    }

    fn add(
        &mut self,
        publish: &Publish,
        before: Option<&RawDocument>,
        after: Option<&RawDocument>,
        origin: Option<&Version>,
    ) -> Result<()> {
        let (operation, id) = match (before, after) {
            (None, Some(after)) => ("INSERT", store::id(after)),
            (Some(_), Some(after)) => ("UPDATE", store::id(after)),
            (Some(before), None) => ("DELETE", store::id(before)),
            (None, None) => return Ok(()),
        };
        let (key, now) = (self.key(id), time(clock::now()));
        let (names, source): (Vec<_>, _) = (key.keys().collect(), publish.source.as_deref().unwrap_or(self.pipeline));
        let kind = if self.projection.is_none() { "sv-update" } else { "pr-update" };
        let headers = vec![("messageSchema".to_owned(), json!({"type": kind, "version": publish.version}).to_string())];
        let mut value = match publish.version {
            EventVersion::V1 => {
                json!({"operationType": operation, "operationTimestamp": now, "documentId": plain(id), "source": source})
            }
            EventVersion::V2 => {
                json!({"operation": {"type": operation, "timestamp": now}, "source": source, "storageNamespace": self.collection, "primaryKeys": names})
            }
        };
        match (publish.version, origin) {
            (EventVersion::V1, Some(_)) => {
                (value["projectionName"], value["primaryKeys"]) = (self.collection.into(), json!(names));
                value[KAFKA_INFO] = Value::Null;
            }
            (EventVersion::V1, None) => value["singleViewName"] = self.collection.into(),
            (EventVersion::V2, _) => {}
        }
        for (side, document) in [("before", before), ("after", after)] {
            if !publish.keys_only && (document.is_some() || publish.version == EventVersion::V2) {
                value[side] = document.map_or(Value::Null, content);
            }
        }
        let draft = Draft { key: Value::Object(key), value, headers };
        match origin {
            Some(origin) => self.drafts.push((draft, *origin)),
            None => self.push(draft)?,
        }
        Ok(())
    }

    fn push(&mut self, Draft { key, value, headers }: Draft) -> Result<()> {
        let (key, value) = (key.to_string(), value.to_string());
        if value.len() > MAX_BYTES {
            let (collection, bytes) = (self.collection, value.len());
            return Err(EVENT_TOO_LARGE
                .for_row(key, |key| format!("the event for the key{key} of {collection} has {bytes} bytes")));
        }
        let (key, value) = (key.into_bytes().into(), value.into_bytes().into());
        self.events.push(Event { key, value, headers, cleared: Vec::new() });
        Ok(())
    }

    pub async fn store(mut self, session: &mut dyn Session) -> Attempt<()> {
        let Some(publish) = self.publish.filter(|_| self.events.len() + self.drafts.len() > 0) else { return Ok(()) };
        let Some(source) = self.projection else {
            return outbox::add(session, self.pipeline, &publish.topic, self.events).await;
        };
        let mut topic_list = None;
        if self.drafts.iter().any(|(_, at)| source.topic.is_empty() || slot_of(at.partition) > 0) {
            topic_list =
                TopicList::load(session, self.pipeline).await?.into_iter().find(|own| own.projection == source.name);
        }
        for (mut draft, at) in std::mem::take(&mut self.drafts) {
            let member = topic_list.as_ref().and_then(|topic_list| topic_list.member(at.partition));
            let (topic, partition) =
                (member.map_or(&source.topic, |member| &member.topic), number_in_kafka(at.partition));
            let sent = time(DateTime::from_millis(at.time));
            match publish.version {
                EventVersion::V1 => {
                    draft.value[KAFKA_INFO] = json!({"topic": topic, "partition": partition, "offset": at.offset, "key": draft.key, "timestamp": sent});
                }
                EventVersion::V2 => {
                    let context = json!({"ingestion": {"topic": topic, "partitionID": partition, "offset": at.offset, "timestamp": sent}});
                    draft.headers.push(("context".to_owned(), context.to_string()));
                }
            }
            self.push(draft)?;
        }
        outbox::add(session, self.pipeline, &publish.topic, self.events).await
    }
}
