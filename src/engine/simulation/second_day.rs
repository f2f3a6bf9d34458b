//! Random runs for `rollout: swap` and `onError: holdDocument`, and the promises that those add:
//! - A swapped view never has documents of two definitions.
//! - When a swap is committed, each new view equals the projections as they are stored.
//! - While some documents cannot be built, all the others are right, except those that need their unique values.

use std::collections::BTreeSet;
use std::time::Duration;

use itertools::Itertools;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::dice::{one_in, pick};
use super::hazard::{self, Hazard};
use super::oracle::{self, Documents};
use super::pipelines::{self, RISKY};
use super::promises::json;
use super::run::{RunOptions, random_world};
use super::source::{Row, Table, with};
use super::world::{NAME, State, Symptom, World};
use crate::pipeline::STAGED_PREFIX;
use crate::pipeline::spec::{Constant, OnError, Rollout, Spec, View};
use crate::store::formats::held::{self, Held};
use crate::store::formats::marker::{self, Marker};
use crate::store::formats::registration::{PIPELINES, Registration};

const VERSION: &str = "_version";

/// Makes every view swap, and stamps its documents with its definition.
pub fn swapping(spec: &mut Spec) {
    spec.projections.iter_mut().for_each(|projection| projection.publish = None);
    for view in &mut spec.views {
        let name = format!("{}{VERSION}", view.name);
        view.constants.remove(&name);
        (view.rollout, view.publish) = (Rollout::Swap, None);
        let version = crc32fast::hash(json!(view).to_string().as_bytes());
        view.constants.insert(name, Constant(version.into()));
    }
}

/// Makes every view hold, and those whose root is a projection fail on a third of the rows.
fn holding(spec: &mut Spec) {
    for view in &mut spec.views {
        view.on_error = OnError::HoldDocument;
        if view.from.starts_with('t') {
            view.computed.insert(format!("{}_risky", view.name), RISKY.to_owned());
        }
    }
}

fn fails(row: &Row) -> bool {
    row["note"].as_i64().unwrap() % 3 == 0
}

/// Views are changed twice under load, with time for a swap to end in between.
pub async fn swaps(options: RunOptions<'_>) -> World {
    let hazards = options.hazards.map_or_else(hazard::draw, <[Hazard]>::to_vec);
    let (world, mut chaos) = random_world(options, &hazards, swapping);
    for _ in 0..2 {
        world.shake(&mut chaos, &hazards).await;
        let (spec, unique) = (world.state().pipeline().spec.clone(), hazards.contains(&Hazard::Unique));
        let names = |spec: &Spec| BTreeSet::from_iter(spec.views.iter().map(|view| view.name.clone()));
        let revisions = std::iter::repeat_with(|| pipelines::revise(&spec, unique));
        let next = revisions.take(100).find(|next| names(next) == names(&spec) || one_in(10));
        world.state().deploy(next.unwrap_or(spec));
        // The hazards above would let few views catch up.
        let mild = pick(&[Hazard::Crash, Hazard::Stall, Hazard::FailedCall, Hazard::LateWrite, Hazard::Election]);
        let calm = Vec::from_iter(hazards.iter().copied().filter(|it| *it < Hazard::Redelivery || *it == mild));
        world.state().hazards.clone_from(&calm);
        for _ in 0..2 {
            world.shake(&mut chaos, &calm).await;
        }
        world.state().hazards.clone_from(&hazards);
    }
    world.run_until_caught_up(chaos.replicas).await;
    world
}

/// Rows fail and are mended at random. In the end those that still fail must hold up no others, and are then mended.
pub async fn holds(options: RunOptions<'_>) -> World {
    let mut hazards = options.hazards.map_or_else(hazard::draw, <[Hazard]>::to_vec);
    // The operator's remedy for lost changes adds rows.
    hazards.retain(|hazard| !hazard::is_lossy(&[*hazard]) && *hazard != Hazard::Retention);
    let (world, mut chaos) = random_world(options, &hazards, holding);
    world.shake(&mut chaos, &hazards).await;

    world.end_hazards();
    let deadline = Instant::now().max(world.state().faults_until) + Duration::from_secs(60);
    while world.state().failure.is_none() {
        world.recover(chaos.replicas).await;
        let mut state = world.state();
        state.check_held_are_not_fresh();
        match state.difference_beside_failures() {
            None if state.connector.is_done(&state.source) => break,
            Some(what) if Instant::now() > deadline => state.fail(Symptom::Stuck, what),
            _ => {}
        }
    }
    for _ in 0..pick(&[0, 15]) {
        world.recover(chaos.replicas).await;
        world.state().check_held_are_not_fresh();
    }
    {
        let source = &mut world.state().source;
        for table in 0..source.tables.len() {
            for row in source.tables[table].rows.clone().iter().filter(|row| fails(row)) {
                source.update(table, with(row, json!({"note": 1})), false);
            }
        }
    }
    world.run_until_caught_up(chaos.replicas).await;
    world
}

/// A further document that cannot be written, because the last version of a stuck one still has its unique value.
fn needs_a_value_of(stuck: &BTreeSet<String>, view: &View, [stored, right]: &[Documents; 2]) -> Option<String> {
    let unique_values = |documents: &Documents, id: &String| {
        let document = json!(documents.get(id));
        let paths = view.indexes.iter().filter(|index| index.unique).map(|index| index.fields[0].replace('.', "/"));
        let values = paths.filter_map(|path| Some((document.pointer(&format!("/{path}"))?.clone(), path)));
        Vec::from_iter(values.filter(|(value, _)| !value.is_null()))
    };
    let taken = Vec::from_iter(stuck.iter().flat_map(|id| unique_values(stored, id)));
    let is_blocked = |id: &&String| unique_values(right, id).iter().any(|value| taken.contains(value));
    right.keys().filter(|id| !stuck.contains(*id)).find(is_blocked).cloned()
}

impl State {
    /// Compares the documents that can be built, in the views that read only projections and keep no totals.
    fn difference_beside_failures(&self) -> Option<String> {
        let (pipeline, failing) = (self.pipeline(), |table: &Table, id: &String| {
            table.rows.iter().filter(|row| fails(row)).map(|row| table.id(row).to_string()).contains(id)
        });
        let tables = self.tables(&pipeline.spec);
        pipeline.declared_views().filter(|(_, view)| view.depth == 1).find_map(|(_, view)| {
            let root = &tables[self.table_of(&view.spec.from)?];
            let mut all = [self.stored(&view.name), oracle::view(&pipeline.spec, &view.spec, &tables)];
            let mut stuck =
                BTreeSet::from_iter(all.iter().flat_map(Documents::keys).filter(|id| failing(root, id)).cloned());
            while let Some(id) = needs_a_value_of(&stuck, &view.spec, &all) {
                stuck.insert(id);
            }
            all.iter_mut().for_each(|documents| documents.retain(|id, _| !stuck.contains(id)));
            super::rest::first_difference(&view.name, &all[0], &all[1])
        })
    }

    /// A view that has held a root since before `freshAsOf` lacks a change from before that time.
    fn check_held_are_not_fresh(&mut self) {
        for held in self.documents::<Held>(held::COLLECTION) {
            let fresh = self.document::<Marker>(marker::VIEWS, &held.stream).and_then(|marker| marker.fresh_as_of);
            if fresh > Some(held.since) && !self.happened.contains(&Hazard::ReplicaClock) {
                self.fail(Symptom::WrongData, format_args!("P6: fresh as of {fresh:?}, with {held:?}"));
            }
        }
    }

    /// The spec by which a view's collection is built now, and the view in it. `None` just before a rename.
    pub fn definition(&self, collection: &str) -> Option<(Spec, View)> {
        let registration = self.document::<Registration>(PIPELINES, NAME)?;
        let mut spec: Spec = serde_json::from_str(&registration.spec).unwrap();
        if registration.renames.iter().any(|it| self.store.identity(&it.from).as_ref() == Some(&it.identity)) {
            return None;
        } else if !collection.starts_with(STAGED_PREFIX) {
            spec.views = spec.served(&registration.outgoing().unwrap());
        }
        let view = spec.views.iter().find(|view| view.name == collection.trim_start_matches(STAGED_PREFIX))?.clone();
        Some((spec, view))
    }

    /// Whether a view may have been rebuilt in place: it was removed and added again, or its collection was damaged.
    fn may_mix(&self) -> bool {
        let names = |spec: &Spec| BTreeSet::from_iter(spec.views.iter().map(|view| view.name.clone()));
        self.happened.contains(&Hazard::ReplacedCollection)
            || self.pipelines.iter().any(|pipeline| names(&pipeline.spec) != names(&self.pipelines[0].spec))
    }

    pub fn check_one_definition(&mut self, collection: &str) {
        if !self.pipeline().spec.views.iter().any(|view| view.name == collection && view.rollout == Rollout::Swap) {
            return;
        }
        let own = format!("{collection}{VERSION}");
        let version = |document: &bson::RawDocumentBuf| json(document).get(&own).map(Value::to_string);
        let versions = BTreeSet::from_iter(self.store.documents(collection).iter().map(version));
        if versions.len() > 1 && !self.may_mix() {
            self.fail(Symptom::WrongData, format_args!("{collection} has documents of the definitions {versions:?}"));
        }
    }

    /// Call when a generation has been stored.
    pub fn check_swap(&mut self, registration: &Registration) {
        if registration.renames.is_empty() {
            return;
        }
        self.swaps += 1;
        let spec: Spec = serde_json::from_str(&registration.spec).unwrap();
        let mut tables = self.source.tables.clone();
        for table in &mut tables {
            let rows: Documents = self.stored(&table.projection.name);
            (table.deleted, table.rows) = rows.into_values().partition(|row| row.contains_key("__STATE__"));
            table.deleted.iter_mut().for_each(|row| drop(row.shift_remove("__STATE__")));
        }
        let difference = registration.renames.iter().find_map(|rename| {
            let view = spec.views.iter().find(|view| view.name == rename.to)?;
            self.compare(&rename.from, &oracle::view(&spec, view, &tables))
        });
        if let Some(what) = difference.filter(|_| !self.happened.contains(&Hazard::ReplacedCollection)) {
            self.fail(Symptom::WrongData, format_args!("at the swap, {what}"));
        }
    }
}
