//! The final checks, once faults and changes have ended: there is no lag, the documents equal those of `oracle`, and
//! the freshness markers say that the views are up to date.

use super::oracle::{self, Documents};
use super::promises::json;
use super::world::{Failure, NAME, State, Symptom};
use crate::base::clock;
use crate::base::error::OUT_OF_ORDER;
use crate::pipeline::spec::{Spec, View};
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::marker::{self, Marker};
use crate::store::formats::registration::{self, Registration};
use crate::store::formats::{handoff, held, reload};

impl State {
    /// The first final check that fails, if any.
    pub fn failed_final_check(&self) -> Option<Failure> {
        let failure = |symptom| move |what| Failure { symptom, what };
        (self.backlog().map(failure(Symptom::Stuck)))
            .or_else(|| self.stale_marker().map(|what| Failure { symptom: self.symptom_of_stale_marker(), what }))
            .or_else(|| self.difference().map(failure(Symptom::WrongData)))
            .or_else(|| self.incomplete_projection().map(failure(Symptom::Stuck)))
            .or_else(|| self.leftover().map(failure(Symptom::Stuck)))
            .or_else(|| self.unsent().map(failure(Symptom::Stuck)))
            .or_else(|| self.event_mismatch().map(failure(Symptom::WrongData)))
    }

    fn backlog(&self) -> Option<String> {
        let (pipeline, checkpoints) = (self.pipeline(), self.checkpoints());
        let spec = serde_json::to_string(&pipeline.spec).unwrap();
        let registration = self.document::<Registration>(registration::PIPELINES, NAME);
        let Some(registration) = registration.filter(|registration| registration.spec == spec) else {
            return Some("the pipeline is not registered".to_owned());
        };
        if registration.outgoing.is_some() {
            return Some(format!("the swap has not ended: {:?}", self.documents::<Marker>(marker::VIEWS)));
        }
        let broker = self.broker.0.lock();
        let sources =
            pipeline.projections().iter().map(|source| (&source.name, broker.topics[&source.topic].partitions, None));
        let entries = pipeline.views.iter().filter_map(|view| registration.view(&view.name));
        for (stream, partitions, since) in
            sources.chain(entries.map(|view| (&view.name, view.partitions, Some(view.since))))
        {
            for number in 0..partitions {
                let Some(at) = checkpoints.iter().find(|at| (&at.stream, at.partition) == (stream, number)) else {
                    return Some(format!("{stream}/{number} has no checkpoint"));
                };
                let partition = self.partition_of(at);
                let end = broker.segments.get(&partition).map(|segment| segment.bounds.end);
                let is_read =
                    end == Some(at.position) && broker.topics[&partition.topic].id_of(0) == Some(&at.topic_id);
                let is_busy = at.has_background() || at.held > 0 || at.reload.is_some() || at.view_since != since;
                if !is_read || is_busy || at.paused || at.halt.is_some() {
                    return Some(format!("the log ends at {end:?}, and the checkpoint is {at:?}"));
                }
            }
        }
        None
    }

    fn incomplete_projection(&self) -> Option<String> {
        let doubtful = self.checkpoints().into_iter().find(|at| !at.evidence.doubts.is_empty())?;
        Some(format!("{} has the doubts {:?}", doubtful.id, doubtful.evidence.doubts))
    }

    /// A handoff, a reload's draft or a held root that remains. They have copies of a row's values, and must be deleted after use.
    fn leftover(&self) -> Option<String> {
        let mut documents = [handoff::COLLECTION, reload::DRAFTS, held::COLLECTION]
            .into_iter()
            .flat_map(|collection| self.store.documents(collection));
        // The other half of a key update may have been lost.
        documents.next().filter(|_| !self.is_lossy).map(|document| format!("{:?} is left over", json(&document)))
    }

    fn stale_marker(&self) -> Option<String> {
        self.pipeline().spec.views.iter().find_map(|view| {
            let marker = self.document::<Marker>(marker::VIEWS, &view.name);
            let fresh = marker.as_ref().and_then(|marker| marker.fresh_as_of.filter(|_| marker.up_to_date));
            let is_fresh = fresh.is_some_and(|fresh| fresh.timestamp_millis() > self.connector.last_sent_at);
            (!is_fresh).then(|| format!("the marker of {} is {marker:?}", view.name))
        })
    }

    /// A record from a clock that was an hour ahead wins until then, even over a snapshot under the corrected clock.
    fn symptom_of_stale_marker(&self) -> Symptom {
        let now = clock::exact().timestamp_millis();
        let loses_to_future = |at: &Checkpoint| {
            at.evidence.doubts.iter().any(|doubt| doubt.code == OUT_OF_ORDER.id)
                && at.evidence.drops.as_ref().is_some_and(|drops| drops.winner > now)
        };
        if self.checkpoints().iter().any(loses_to_future) { Symptom::KnownLimit } else { Symptom::Stuck }
    }

    pub fn difference(&self) -> Option<String> {
        let spec = &self.pipeline().spec;
        self.tables(spec)
            .iter()
            .find_map(|table| self.compare(&table.projection.name, &oracle::projection(table)))
            .or_else(|| spec.views.iter().find_map(|view| self.view_difference(spec, view, &view.name)))
    }

    pub fn view_difference(&self, spec: &Spec, view: &View, collection: &str) -> Option<String> {
        self.compare(collection, &oracle::view(spec, view, &self.tables(spec)))
    }

    pub fn compare(&self, collection: &str, expected: &Documents) -> Option<String> {
        first_difference(collection, &self.stored(collection), expected)
    }

    pub fn stored(&self, collection: &str) -> Documents {
        let mut found = Documents::new();
        for mut document in self.store.documents(collection).iter().map(|document| json(document)) {
            let [id, _, state] = ["_id", "_meta", "__STATE__"].map(|name| document.shift_remove(name));
            document.retain(|name, _| !["createdAt", "updatedAt"].contains(&name.as_str()));
            let is_deleted = state.as_ref().is_some_and(|state| state == "DELETED");
            // A hard delete's marker has no other fields, and counts as no row.
            if !is_deleted || !document.is_empty() {
                document.extend(state.filter(|_| is_deleted).map(|state| ("__STATE__".to_owned(), state)));
                found.insert(id.unwrap().to_string(), document);
            }
        }
        found
    }
}

pub fn first_difference(collection: &str, found: &Documents, expected: &Documents) -> Option<String> {
    let id = expected.keys().chain(found.keys()).find(|id| expected.get(*id) != found.get(*id))?;
    let [found, expected] = [found, expected].map(|all| serde_json::to_string(&all.get(id)).unwrap());
    Some(format!("{collection} has for {id}\n  {found}\nand should have\n  {expected}"))
}
