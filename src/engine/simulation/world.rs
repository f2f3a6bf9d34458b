//! The simulation's shared state: the source, Kafka, MongoDB, the processes, and a record of what has happened so far.
//! One lock is enough, because only one task runs at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::connector::Connector;
use super::group::Coordinator;
use super::hazard::Hazard;
use super::process::Process;
use super::source::{Source, Table};
use super::whole;
use crate::base::clock;
use crate::base::settings::Tuning;
use crate::kafka::Partition;
use crate::kafka::memory::MemoryBroker;
use crate::pipeline::spec::Spec;
use crate::pipeline::{self, Pipeline};
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::memory::MemoryStore;

pub const NAME: &str = "sim";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Symptom {
    /// At the end of the run, a projection, a view or the published events are wrong. Or a commit tears a transaction.
    WrongData,
    /// After the faults have ended, the service does not catch up, or does not report that it has.
    Stuck,
    /// The service halted, exited or marked a projection incomplete, although the data was valid.
    Halted,
    /// The service hit a limit that docs/testing.md lists. The run ends there, and `seeds` does not count it as failed.
    KnownLimit,
    /// A check in `promises` failed during the run, even if the final data would have been right.
    BrokenPromise,
}

#[derive(Debug, Clone)]
pub struct Failure {
    pub symptom: Symptom,
    pub what: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Server {
    Store,
    Broker,
}

pub struct State {
    pub store: MemoryStore,
    pub broker: MemoryBroker,
    pub source: Source,
    pub connector: Connector,
    pub coordinator: Coordinator,
    pub processes: Vec<Process>,
    /// Every version of the pipeline so far. The last is the one that replicas should run.
    pub pipelines: Vec<Arc<Pipeline>>,
    /// Applied to each further version.
    pub adapt: fn(&mut Spec),
    /// How many swaps have been committed.
    pub swaps: usize,
    /// How many commits have been checked against the state after one transaction.
    pub whole_states: usize,
    pub has_realigned: bool,
    /// Whether a BEGIN has come again, with nothing to show that the connector did not resume in the middle.
    pub may_have_resumed: bool,
    pub has_skipped_ends: bool,
    pub tuning: Tuning,

    /// The hazards that may happen. Emptied for the last phase of the run.
    pub hazards: Vec<Hazard>,
    /// One in this many calls may get a fault. Calls that are not `Call::is_work` get fewer.
    pub fault_rarity: u32,
    pub down_until: BTreeMap<Server, Instant>,
    /// A topic that the broker will not create.
    pub refused_topic: Option<String>,
    /// When every stall, outage and late write injected so far will be over.
    pub faults_until: Instant,
    /// By session: when each open transaction began.
    pub transactions: BTreeMap<Vec<u8>, Instant>,
    /// By stream and partition: the highest offset that a checkpoint has ever had.
    pub reached: BTreeMap<(String, i32), i64>,
    /// Whether this run can lose changes.
    pub is_lossy: bool,
    /// The tables whose collection or topic was damaged, so that the checks cannot tell which records were applied.
    pub damaged: BTreeSet<usize>,
    /// When a collection or a topic was last damaged, or MongoDB restored, in milliseconds.
    pub damaged_at: i64,
    /// When the operator last asked for a snapshot.
    pub snapshot_requested_at: Option<Instant>,
    /// The projections for which the operator has yet to request a snapshot, as after a skip.
    pub skipped: BTreeSet<String>,

    /// Whether `Symptom::BrokenPromise` fails the run.
    pub strict: bool,
    pub failure: Option<Failure>,
    pub happened: BTreeSet<Hazard>,
    pub trace: Option<Vec<String>>,
}

#[derive(Clone)]
pub struct World(Arc<Mutex<State>>);

impl World {
    pub fn new(spec: Spec, tuning: Tuning) -> Self {
        let mut state = State {
            store: MemoryStore::default(),
            broker: MemoryBroker::default(),
            source: Source::new(&spec.projections),
            connector: Connector::default(),
            coordinator: Coordinator::default(),
            processes: Vec::new(),
            pipelines: Vec::new(),
            adapt: |_| {},
            swaps: 0,
            whole_states: 0,
            has_realigned: false,
            may_have_resumed: false,
            has_skipped_ends: false,
            tuning,
            hazards: Vec::new(),
            fault_rarity: u32::MAX,
            down_until: BTreeMap::new(),
            refused_topic: None,
            faults_until: Instant::now(),
            transactions: BTreeMap::new(),
            reached: BTreeMap::new(),
            is_lossy: false,
            damaged: BTreeSet::new(),
            damaged_at: -1,
            snapshot_requested_at: None,
            skipped: BTreeSet::new(),
            strict: true,
            failure: None,
            happened: BTreeSet::new(),
            trace: None,
        };
        state.deploy(spec);
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

pub fn parse<T: DeserializeOwned>(document: &bson::RawDocument) -> T {
    bson::deserialize_from_slice(document.as_bytes()).unwrap()
}

impl State {
    pub fn deploy(&mut self, mut spec: Spec) {
        (self.adapt)(&mut spec);
        self.note(format_args!("the pipeline is {}", serde_json::to_string(&spec).unwrap()));
        self.pipelines.push(Arc::new(pipeline::from_spec(NAME.to_owned(), spec).unwrap()));
    }

    pub fn pipeline(&self) -> Arc<Pipeline> {
        self.pipelines.last().unwrap().clone()
    }

    pub fn note(&mut self, what: impl fmt::Display) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:>6} {what}", clock::exact().timestamp_millis()));
        }
    }

    pub fn is_enabled(&self, hazard: Hazard) -> bool {
        self.hazards.contains(&hazard)
    }

    /// Only records that a hazard happened. The caller injects it.
    pub fn strike(&mut self, hazard: Hazard, detail: impl fmt::Display) {
        self.note(format_args!("!! {hazard:?} {detail}"));
        self.happened.insert(hazard);
    }

    pub fn fail(&mut self, symptom: Symptom, what: impl fmt::Display) {
        if self.failure.is_none() && (self.strict || symptom != Symptom::BrokenPromise) {
            self.note(format_args!("FAILED {what}"));
            self.failure = Some(Failure { symptom, what: what.to_string() });
        }
    }

    pub fn is_down(&self, server: Server) -> bool {
        self.down_until.get(&server).is_some_and(|until| Instant::now() < *until)
    }

    pub fn extend_faults(&mut self, until: Instant) {
        self.faults_until = self.faults_until.max(until);
    }

    pub fn documents<T: DeserializeOwned>(&self, collection: &str) -> Vec<T> {
        self.store.documents(collection).iter().map(|document| parse(document)).collect()
    }

    pub fn document<T: DeserializeOwned>(&self, collection: &str, id: &str) -> Option<T> {
        self.store.document(collection, id.into()).map(|document| parse(&document))
    }

    pub fn checkpoints(&self) -> Vec<Checkpoint> {
        self.documents(checkpoint::COLLECTION)
    }

    /// The source's tables, without the columns that the projections of `spec` omit.
    pub fn tables(&self, spec: &Spec) -> Vec<Table> {
        let mut tables = self.source.tables.clone();
        for (table, projection) in tables.iter_mut().zip(&spec.projections) {
            let is_kept = |name: &String| projection.columns.as_ref().is_none_or(|columns| columns.contains(name));
            table.rows.iter_mut().chain(&mut table.deleted).for_each(|row| row.retain(|name, _| is_kept(name)));
        }
        tables
    }

    /// The index of the source table that feeds a stream. `None` for a view's stream.
    pub fn table_of(&self, stream: &str) -> Option<usize> {
        self.source.tables.iter().position(|table| table.projection.name == stream)
    }

    pub fn topic_of(&self, stream: &str) -> String {
        match self.table_of(stream) {
            Some(table) => self.source.tables[table].projection.topic.clone(),
            None if stream == whole::STREAM => whole::TOPIC.to_owned(),
            None => format!("viewkeeper.{NAME}.{stream}"),
        }
    }

    pub fn partition_of(&self, checkpoint: &Checkpoint) -> Partition {
        Partition::new(&self.topic_of(&checkpoint.stream), checkpoint.partition)
    }

    /// Has the connector send its next event to Kafka.
    pub fn send(&mut self, poisoned: bool) {
        self.source.commit();
        let places = self.connector.send(&self.source, &mut self.broker.0.lock(), poisoned);
        self.note_sent(places);
    }

    pub fn send_all(&mut self) {
        while self.connector.can_send(&self.source) {
            self.send(false);
        }
    }

    pub fn note_sent(&mut self, places: Vec<(usize, i32, i64)>) {
        if self.trace.is_none() {
            return;
        }
        for place @ (table, number, offset) in places {
            let message = self.connector.sent[&place].event.message.clone();
            let parts = [message.key, message.value, message.headers.into_iter().next().map(|(_, value)| value)];
            let text = parts.map(|part| String::from_utf8(part.unwrap_or_default()).unwrap()).join(" ");
            self.note(format_args!("sent t{table}/{number}@{offset} {text}"));
        }
    }
}
