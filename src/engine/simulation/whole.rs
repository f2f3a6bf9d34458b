//! Runs with a `transactionTopic`, and the promise that they keep at every commit:
//! - P9: a view whose transaction marker says `whole` equals the oracle's after exactly the transaction that the marker
//!   names, which never goes back. Any other view's documents each show some state that the source has had.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::dice::{one_in, pick};
use super::hazard::{self, Hazard};
use super::oracle;
use super::rest::first_difference;
use super::run::{RunOptions, random_world};
use super::source::{Event, Source, Table};
use super::world::{NAME, State, Symptom, World, parse};
use crate::decode::stable_id;
use crate::kafka::Message;
use crate::pipeline::spec::{self, Spec};
use crate::store::formats::registration::{PIPELINES, Registration};
use crate::store::formats::transactions::{MARKERS, TransactionMarker};
use crate::store::memory::inspect::Written;

pub const TOPIC: &str = "source.transaction";
pub const STREAM: &str = "_viewkeeper_transactions.source";
/// `Event::table` of a BEGIN or an END.
pub const BOUNDARY: usize = usize::MAX;

/// What the source needs in order to provide transaction metadata.
#[derive(Default)]
pub struct Journal {
    /// The open transaction's events so far, by table.
    counts: Option<BTreeMap<String, i64>>,
    /// The tables after each transaction, by its id.
    states: BTreeMap<usize, Vec<Table>>,
}

impl Source {
    fn provide_transactions(&mut self) {
        self.journal = Some(Journal { counts: None, states: [(0, self.tables.clone())].into() });
        self.resend_floor = self.events.len();
    }

    pub fn is_in_transaction(&self) -> bool {
        self.journal.as_ref().is_some_and(|journal| journal.counts.is_some())
    }

    /// Emits BEGIN for the transaction that `source_block` describes.
    pub fn open(&mut self) {
        if let Some(journal) = &mut self.journal {
            journal.counts = Some(BTreeMap::new());
            self.emit_boundary(self.source_block["lsn"].as_i64().unwrap(), Value::Null);
        }
    }

    /// The `transaction` block of the table's next event.
    pub fn label(&mut self, table: &str) -> Value {
        let Some(counts) = self.journal.as_mut().and_then(|journal| journal.counts.as_mut()) else {
            return Value::Null;
        };
        let ordinal = *counts.entry(table.to_owned()).and_modify(|count| *count += 1).or_insert(1);
        let (id, total) = (format!("{}:{}", self.serial, self.source_block["lsn"]), counts.values().sum::<i64>());
        json!({"id": id, "total_order": total, "data_collection_order": ordinal})
    }

    /// Ends the open transaction, if there is one. Some also change a table that no pipeline reads.
    pub fn commit(&mut self) {
        let Some((journal, mut counts)) =
            self.journal.as_mut().and_then(|it| it.counts.take().map(|counts| (it, counts)))
        else {
            return;
        };
        journal.states.insert(self.serial, self.tables.clone());
        counts.extend(one_in(4).then(|| ("unread".to_owned(), 2)));
        let counts = counts.iter().map(|(table, count)| json!({"data_collection": table, "event_count": count}));
        self.emit_boundary(self.commit_lsn(self.serial + 1), counts.collect());
    }

    fn emit_boundary(&mut self, lsn: i64, counts: Value) {
        let (id, time) = (format!("{}:{lsn}", self.serial), &self.source_block["ts_ms"]);
        let status = if counts.is_null() { "BEGIN" } else { "END" };
        let value = json!({"status": status, "id": id, "data_collections": counts, "ts_ms": time});
        let message = Message { value: Some(value.to_string().into_bytes()), ..Message::default() };
        let (id, old_id, serial) = (Value::Null, Value::Null, self.serial);
        let event = Event { table: BOUNDARY, id, old_id, home: None, holder: None, serial, snapshot: None, message };
        self.events.extend((!self.is_blackout).then_some(event));
    }
}

fn number(marker: &TransactionMarker) -> usize {
    marker.transaction.as_ref().map_or(0, |id| stable_id(id).parse().unwrap())
}

impl State {
    /// Whether P9 does not hold: changes may be lost or of a table that the service cannot know, or a snapshot may have
    /// been sent under a wrong clock.
    fn may_miss_events(&self) -> bool {
        let has = |hazard| self.happened.contains(&hazard);
        self.is_lossy || has(Hazard::Move) || has(Hazard::Snapshot) && has(Hazard::ProducerClock)
    }

    /// After a crash, the copy of an event that counts may be behind a later transaction's: it may have gone to another
    /// partition, or follow a repeated BEGIN. Or a clock that was set back may make it look older than that BEGIN.
    /// And a repeat that a bad record held back until after a failover has a position that looks new. So has an event
    /// that comes after a realignment has passed its END, if the service has restarted since.
    pub fn may_need_release(&self) -> bool {
        let has = |hazard| self.happened.contains(&hazard);
        self.may_miss_events()
            || has(Hazard::ProducerClock)
            || has(Hazard::Redelivery) && has(Hazard::Poison) && has(Hazard::Failover)
            || has(Hazard::ConnectorCrash)
                && (has(Hazard::AddedPartition) || has(Hazard::Truncate) || self.may_have_resumed || self.has_realigned)
    }

    /// Checks P9 for the views that one commit has written.
    pub fn check_whole(&mut self, journal: &[Written]) {
        // Under these, the rows themselves may be wrong for a time, while the views are not up to date.
        let damages = [Hazard::ReplacedCollection, Hazard::ChangedSettings];
        if self.source.journal.is_none()
            || self.may_miss_events()
            || damages.iter().any(|it| self.happened.contains(it))
        {
            return;
        }
        let mut views = BTreeSet::new();
        for written in journal {
            let [before, after] = [&written.before, &written.after].map(|it| it.as_deref());
            if written.collection != MARKERS {
                views.insert(written.collection.clone());
            } else if let Some(after) = after.map(parse::<TransactionMarker>) {
                if before.is_some_and(|before| number(&parse(before)) > number(&after)) {
                    self.fail(Symptom::BrokenPromise, format_args!("P9: the marker went back to {after:?}"));
                }
                views.insert(after.view);
            }
        }
        for view in views {
            if let Some(fault) = self.torn(&view, journal) {
                // A realignment counts no events, so it misses those that a crashed connector has yet to send again.
                let is_known = self.has_realigned && self.happened.contains(&Hazard::ConnectorCrash)
                    || self.has_unseen_routed_table();
                self.fail(if is_known { Symptom::KnownLimit } else { Symptom::WrongData }, format_args!("P9: {fault}"));
            }
        }
    }

    /// Whether a table that shares its topic has rows, and no checkpoint knows the table by name yet.
    fn has_unseen_routed_table(&self) -> bool {
        let checkpoints = self.checkpoints();
        let is_seen = |name: &String| checkpoints.iter().flat_map(|at| at.tables.names()).any(|it| it.ends_with(name));
        let states = self.source.journal.iter().flat_map(|journal| journal.states.values());
        states.flat_map(|tables| tables.iter().enumerate()).any(|(index, table)| {
            table.rows.iter().filter_map(|row| table.home(row)).any(|home| !is_seen(&format!("t{index}_{home}")))
        })
    }

    fn torn(&mut self, name: &str, journal: &[Written]) -> Option<String> {
        let (spec, view) = self.definition(name)?;
        let marker = self.document::<TransactionMarker>(MARKERS, &TransactionMarker::id_of(name, "source"))?;
        spec.sources.first()?.transaction_topic.as_ref()?;
        // A replica of the former definition may commit until the new one has stamped the checkpoints.
        let generation = self.document::<Registration>(PIPELINES, NAME)?.generation;
        if self.checkpoints().iter().any(|at| at.stream == STREAM && at.generation < generation) {
            return None;
        }
        let (states, stored) = (&self.source.journal.as_ref()?.states, self.stored(name));
        if marker.whole && (marker.transaction.is_some() || !stored.is_empty()) {
            self.whole_states += 1;
            let (named, differs) =
                (number(&marker), |tables| first_difference(name, &stored, &oracle::view(&spec, &view, tables)));
            // The marker cannot name a transaction whose END an operator has skipped.
            let mut later = states.range(named..).filter(|_| self.has_skipped_ends);
            let difference = differs(&states[&named]).filter(|_| later.all(|(_, tables)| differs(tables).is_some()));
            return difference.map(|it| format!("after {named}, {it}"));
        }
        let written = journal.iter().filter(|written| written.collection == name).filter_map(|it| it.after.as_deref());
        let mut ids = BTreeSet::from_iter(written.map(|document| super::promises::json(document)["_id"].to_string()));
        ids.retain(|id| stored.contains_key(id));
        for tables in states.values().rev() {
            if ids.is_empty() {
                break;
            }
            let expected = oracle::view(&spec, &view, tables);
            ids.retain(|id| expected.get(id) != stored.get(id));
        }
        ids.first().map(|id| format!("{name} has for {id} what the source never had: {:?}", stored[id]))
    }
}

fn with_setting(spec: &Spec, is_set: bool) -> Spec {
    let (name, transaction_topic) = ("source".to_owned(), Some(TOPIC.to_owned()));
    let source = spec::Source { name, transaction_topic, max_silence_seconds: Some(4), ..spec::Source::default() };
    Spec { sources: Vec::from_iter(is_set.then_some(source)), ..spec.clone() }
}

/// As `run::random`. In some runs the setting is added to a running pipeline, or removed and added again.
pub async fn transactions(options: RunOptions<'_>) -> World {
    let mut hazards = options.hazards.map_or_else(hazard::draw, <[Hazard]>::to_vec);
    hazards.retain(|hazard| *hazard != Hazard::Move || one_in(4));
    let (world, mut chaos) = random_world(options, &hazards, |_| {});
    let set = |is_set| {
        let mut state = world.state();
        let spec = with_setting(&state.pipeline().spec, is_set);
        state.deploy(spec);
    };
    world.state().tuning.transaction_limit = pick(&[1, 3, 8, 1_000, 1_000]);
    if one_in(4) {
        world.shake(&mut chaos, &hazards).await;
    }
    {
        // The records so far carry no transaction.
        let mut state = world.state();
        state.connector.resume();
        state.send_all();
        state.source.provide_transactions();
        state.broker.0.lock().create_topic(TOPIC, 1);
    }
    set(true);
    world.ticks(pick(&[0, 80])).await;
    for is_set in if one_in(6) { &[true, false, true][..] } else { &[true] } {
        if world.state().pipeline().spec.sources.is_empty() == *is_set {
            set(*is_set);
        }
        for _ in 0..pick(&[0, 100, 100]) {
            world.supervise(chaos.replicas);
            world.state().send(false);
            world.tick().await;
        }
        world.shake(&mut chaos, &hazards).await;
    }
    world.run_until_caught_up(chaos.replicas).await;
    world
}

/// The connector sends in Kafka transactions, as with exactly-once delivery. Each commit leaves an offset empty.
pub async fn offsets_have_gaps(options: RunOptions<'_>) -> World {
    let (world, chaos) = random_world(options, &[], |_| {});
    {
        let mut state = world.state();
        state.send_all();
        state.source.provide_transactions();
        state.broker.0.lock().create_topic(TOPIC, 1);
        state.tuning.batch.records = 1;
        let spec = with_setting(&state.pipeline().spec, true);
        state.deploy(spec);
    }
    world.run_until_caught_up(chaos.replicas).await;
    for _ in 0..40 {
        {
            let mut state = world.state();
            (0..pick(&[1, 4])).for_each(|_| _ = state.source.change(&[]));
            state.send_all();
            let mut broker = state.broker.0.lock();
            let sources = broker.segments.iter_mut().filter(|(partition, _)| partition.topic.starts_with("source."));
            sources.for_each(|(_, segment)| segment.bounds.end += 1);
        }
        world.ticks(pick(&[1, 2, 4])).await;
    }
    world.run_until_caught_up(chaos.replicas).await;
    world
}
