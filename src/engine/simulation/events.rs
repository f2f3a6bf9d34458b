//! The final checks of the events that `publish` sends: none is unsent, lost or out of order.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::pipelines::EVENTS;
use super::promises::json;
use super::world::State;
use crate::kafka::Partition;
use crate::store::formats::outbox;

/// Removes the timestamps and `_meta` before a comparison, because an event has dates as text.
fn without_times(mut document: Value) -> Value {
    if let Some(fields) = document.as_object_mut() {
        fields.retain(|name, _| !name.ends_with("At") && name != "_meta");
    }
    document
}

impl State {
    pub fn unsent(&self) -> Option<String> {
        (!self.store.documents(outbox::COLLECTION).is_empty()).then(|| "events are unsent".to_owned())
    }

    /// Ignoring re-sent events, each event's `before` must equal the `after` of its document's previous event. The last
    /// event, re-sent or not, must match the stored document.
    pub fn event_mismatch(&self) -> Option<String> {
        let (mut seen, mut chain, mut last) = (BTreeSet::new(), BTreeMap::new(), BTreeMap::new());
        for record in &self.broker.0.lock().segments[&Partition::new(EVENTS, 0)].records {
            let event: Value = serde_json::from_slice(record.message.value.as_ref().unwrap()).unwrap();
            let (before, after) = (&event["before"], &event["after"]);
            let document = if after.is_null() { before } else { after };
            let id = (event["storageNamespace"].as_str().unwrap().to_owned(), document["_id"].to_string());
            if before == after {
                return Some(format!("an event tells of no change: {event}"));
            }
            if seen.insert(event.to_string()) && chain.insert(id.clone(), after.clone()).unwrap_or_default() != *before
            {
                return Some(format!("an event is lost or out of order, before {event}"));
            }
            last.insert(id, without_times(after.clone()));
        }
        let pipeline = self.pipeline();
        let projections = pipeline.projections().iter().map(|source| (&source.name, &source.publish));
        let all = projections.chain(pipeline.spec.views.iter().map(|view| (&view.name, &view.publish)));
        all.filter(|(_, publish)| publish.is_some()).find_map(|(name, _)| {
            let documents =
                self.store.documents(name).into_iter().map(|document| without_times(json(&document).into()));
            let stored: BTreeMap<_, _> = documents
                .filter(|stored| stored["__STATE__"] != "DELETED")
                .map(|stored| (stored["_id"].to_string(), stored))
                .collect();
            let told = last.iter().filter(|((of, _), after)| of == name && !after.is_null());
            let told: BTreeMap<_, _> = told.map(|((_, id), after)| (id.clone(), after.clone())).collect();
            (told != stored).then(|| format!("the last events of {name} say {told:?}, and it holds {stored:?}"))
        })
    }
}
