//! Takes an erased row's values out of the events that wait in the outbox.
//!
//! An event does not say which rows its document was built from. So every unsent event of a document that showed the
//! row is *cleared*: its `before` keeps only the `_id`, and its `after` becomes the document as it is now. Other events
//! of the same views may show the row too, as under a parent that it has left. Those are *doubtful* until they are
//! sent.

use std::collections::{BTreeMap, BTreeSet};

use bson::RawBson;
use serde_json::{Value, json};

use super::json::plain;
use crate::base::error::Attempt;
use crate::base::value::Key;
use crate::pipeline::{Node, Pipeline, Table, View};
use crate::store::Session;
use crate::store::formats::Bytes;
use crate::store::formats::erasure::Subject;
use crate::store::formats::outbox::{self, Event};

/// How many of the outbox's documents are read at once.
const PAGE: usize = 16;

/// A collection's name, and an `_id` as JSON.
type Document = (String, String);

/// The unsent events that may show one row.
pub struct Unsent<'a> {
    pipeline: &'a Pipeline,
    /// The documents whose `_id` is one of the row's keys, and whether that key now has no row.
    keyed: BTreeMap<Document, bool>,
    /// The views in which any other document may have shown the row too.
    embedding: BTreeSet<&'a str>,
    /// Marks the events that have been cleared of this row.
    mark: Bytes,
}

/// The event's document and value. `None` if the event has keys only.
fn parse(event: &Event) -> Option<(Document, Value)> {
    let value: Value = serde_json::from_slice(&event.value).ok()?;
    let collection =
        ["storageNamespace", "projectionName", "singleViewName"].iter().find_map(|it| value[it].as_str())?;
    let id = ["after", "before"].iter().find_map(|side| value[side].get("_id"))?;
    Some(((collection.to_owned(), id.to_string()), value.clone()))
}

impl<'a> Unsent<'a> {
    /// `keys` are those of the row of the projection at `index`, each with whether it now has no row.
    pub fn new(pipeline: &'a Pipeline, index: usize, named: &Key, keys: &BTreeMap<Key, bool>) -> Self {
        let projection = &pipeline.projections()[index];
        let reads = |node: &Node| match node.table {
            Table::Projection(read) => read == index,
            Table::View(read) | Table::Totals(read) => pipeline.views[read].projections.contains(&index),
        };
        let is_rooted = |view: &&View| view.root().table == Table::Projection(index);
        let embeds = |view: &&View| view.nodes.iter().skip(usize::from(is_rooted(view))).any(reads);
        let rooted = pipeline.views.iter().filter(is_rooted).map(|view| &view.name).chain([&projection.name]);
        let id = |key: &Key| plain(key.to_id(&projection.key).as_raw_bson_ref()).to_string();
        let keyed = rooted.flat_map(|name| keys.iter().map(move |(key, is_gone)| ((name.clone(), id(key)), *is_gone)));
        Self {
            pipeline,
            keyed: keyed.collect(),
            embedding: pipeline.views.iter().filter(embeds).map(|view| view.name.as_str()).collect(),
            mark: Subject::Row(named.clone()).id(&projection.name),
        }
    }

    /// Clears the events, in the transaction that has erased the row. `earlier` are the outbox's documents from before
    /// that transaction's writes. Returns how many of their events it has changed.
    pub async fn clear(&self, session: &mut dyn Session, earlier: &[RawBson]) -> Attempt<usize> {
        let all = outbox::all_ids(session, &self.pipeline.name).await?;
        let earlier = BTreeSet::from_iter(earlier.iter().filter_map(RawBson::as_i64));
        // A document's last event has the document as it is now.
        let (mut present, mut holding) = (BTreeMap::<Document, Value>::new(), Vec::new());
        let is_earlier = |id: &RawBson| id.as_i64().is_some_and(|id| earlier.contains(&id));
        for page in all.rchunks(PAGE) {
            for batch in outbox::load(session, page).await?.iter().rev() {
                let mut holds = false;
                for (document, mut value) in batch.events.iter().rev().filter_map(parse) {
                    let is_gone = self.keyed.get(&document);
                    if is_gone.is_some() || !is_earlier(&batch.id()) {
                        let after = if is_gone == Some(&true) { Value::Null } else { value["after"].take() };
                        present.entry(document.clone()).or_insert(after);
                    }
                    holds |= present.contains_key(&document);
                }
                holding.extend(holds.then(|| batch.id()));
            }
        }
        let mut cleared = 0;
        for page in holding.chunks(PAGE) {
            for mut batch in outbox::load(session, page).await? {
                let changed = batch.events.iter_mut().filter_map(|event| self.clear_event(event, &present)).count();
                cleared += if is_earlier(&batch.id()) { changed } else { 0 };
                outbox::rewrite(session, &batch).await?;
            }
        }
        Ok(cleared)
    }

    /// `None` if the event's value stays as it is.
    fn clear_event(&self, event: &mut Event, present: &BTreeMap<Document, Value>) -> Option<()> {
        let (document, mut value) = parse(event)?;
        let now = present.get(&document)?;
        for (side, now) in [("before", &Value::Null), ("after", now)] {
            if let Some(id) = value[side].get("_id") {
                value[side] = if now.is_null() { json!({"_id": id}) } else { now.clone() };
            }
        }
        event.cleared.extend((!event.cleared.contains(&self.mark)).then(|| self.mark.clone()));
        let value = Bytes::from(value.to_string().into_bytes());
        (std::mem::replace(&mut event.value, value) != event.value).then_some(())
    }

    /// The outbox's documents that hold doubtful events, each with the collections of those events.
    pub async fn doubtful(&self, session: &mut dyn Session) -> Attempt<Vec<(RawBson, Vec<String>)>> {
        let mut found = Vec::new();
        for page in outbox::all_ids(session, &self.pipeline.name).await?.chunks(PAGE) {
            for batch in outbox::load(session, page).await? {
                let uncleared = batch.events.iter().filter(|event| !event.cleared.contains(&self.mark));
                let may_show = |it: &Document| self.keyed.contains_key(it) || self.embedding.contains(it.0.as_str());
                let documents = uncleared.filter_map(parse).map(|(document, _)| document).filter(may_show);
                let collections = Vec::from_iter(documents.map(|(collection, _)| collection));
                found.extend((!collections.is_empty()).then(|| (batch.id(), collections)));
            }
        }
        Ok(found)
    }
}
