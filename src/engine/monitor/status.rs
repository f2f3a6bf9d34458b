//! Turns a sample into the status that `/-/status`, `status`, the metrics and the Kubernetes resource all report.

use std::collections::{BTreeMap, BTreeSet};

use bson::DateTime;
use itertools::{Either, Itertools};
use serde::Serialize;

use super::freshness;
use super::progress::{Progress, progress};
use super::sample::Sample;
use super::swap::{self, SwapStatus};
use crate::base::error::{self, Action, Error};
use crate::engine::completeness::members;
use crate::kafka::{Partition, slot_of};
use crate::pipeline::{STAGED_PREFIX, Table, View};
use crate::projection::columns;
use crate::projection::stage::{Context, Feeds, Stream};
use crate::store::formats::checkpoint::Halt;
use crate::store::formats::marker::Reason;

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub pipeline: String,
    pub generation: i64,
    /// Source topics first, grouped by projection, then the trigger topics of each view and its parts, then the
    /// transaction topics.
    pub topics: Vec<TopicStatus>,
    pub views: Vec<ViewStatus>,
    /// The sources whose heartbeats this replica watches.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<SourceStatus>,
    pub warnings: Vec<Warning>,
    /// What is wrong besides halts and pauses.
    #[serde(skip)]
    pub other_problems: Vec<Error>,
    /// The age of the end offsets from which the lags were computed.
    #[serde(skip)]
    pub sample_age_seconds: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TopicState {
    Running,
    /// The topic does not exist.
    Waiting,
    /// Paused by an operator.
    Paused,
    Halted,
}

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TopicStatus {
    pub topic: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub projection: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub view: Option<String>,
    /// For a transaction topic: its source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transactions_of: Option<String>,
    pub state: TopicState,
    pub lag: i64,
    pub partitions: Vec<PartitionStatus>,
    /// The halt of the lowest halted partition.
    pub halt: Option<HaltStatus>,
    /// The halts of all the topic's partitions.
    pub halts: Vec<HaltStatus>,
    /// Why the topic's projection is incomplete, if it is.
    pub incomplete: Option<Incomplete>,
    /// The rows whose last change an operator skipped. A projection with several topics reports them under the first.
    /// For a transaction topic: the events that its released transactions lacked.
    pub skipped_rows: i64,
    #[serde(skip)]
    pub last_audit: Option<AuditSummary>,
}

#[derive(Debug, Clone, Serialize)]
pub struct PartitionStatus {
    pub partition: i32,
    pub offset: i64,
    pub start: i64,
    pub end: i64,
    pub lag: i64,
}

#[derive(Debug, Clone, Serialize)]
pub struct HaltStatus {
    pub code: String,
    pub message: String,
    pub hint: String,
    pub partition: i32,
    pub offset: Option<i64>,
    pub since: String,
    /// The command to run next.
    pub next: String,
    /// The message with the row's key, which only a command may show.
    #[serde(skip)]
    pub detail: String,
}

#[derive(Debug, Clone, Serialize)]
pub struct Incomplete {
    pub code: String,
    pub message: String,
    pub hint: String,
    /// The command to run next, if there is one.
    pub next: Option<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Warning {
    pub code: &'static str,
    pub message: String,
    pub hint: &'static str,
}

#[derive(Debug, Clone, Serialize)]
pub struct SourceStatus {
    pub name: String,
    pub silent: bool,
}

#[derive(Debug, Clone)]
pub struct AuditSummary {
    pub id: String,
    pub action: String,
    pub partition: i32,
    pub from: i64,
    pub to: i64,
}

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ViewStatus {
    pub view: String,
    pub topic: String,
    /// The projections and the views that the view names.
    pub projections: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub views: Vec<String>,
    pub up_to_date: bool,
    pub fresh_as_of: Option<String>,
    /// By source: the last transaction that the view holds.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub transactions: BTreeMap<String, String>,
    pub staleness_seconds: f64,
    pub reason: Option<String>,
    pub code: Option<String>,
    pub skipped_rows: i64,
    /// Triggers not yet built.
    pub lag: i64,
    /// Present during a load or a backfill.
    pub progress: Option<Progress>,
    /// How many documents `onError: holdDocument` holds.
    pub held: u32,
    /// Present while a new definition is built beside this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap: Option<SwapStatus>,
}

impl TopicState {
    pub fn is_stopped(self) -> bool {
        matches!(self, Self::Paused | Self::Halted)
    }

    pub fn name(self) -> &'static str {
        self.into()
    }
}

fn text(time: DateTime) -> String {
    time.try_to_rfc3339_string().unwrap_or_default()
}

pub fn seconds_between(from: DateTime, to: DateTime) -> f64 {
    (to.timestamp_millis() - from.timestamp_millis()).max(0) as f64 / 1e3
}

impl Status {
    pub fn new(context: &Context, sample: &Sample) -> Self {
        let now = sample.stored.time();
        let topics: Vec<_> = (0..context.streams.len()).map(|index| topics(context, index, sample)).collect();
        let status = |(index, view): (usize, &View)| {
            let tables = BTreeSet::from_iter(view.written.iter().map(|node| node.table)).into_iter();
            let (projections, views) = tables.partition_map(|table| {
                let name = context.pipeline.collection(table).trim_start_matches(STAGED_PREFIX).to_owned();
                if let Table::Projection(_) = table { Either::Left(name) } else { Either::Right(name) }
            });
            let (triggers, fresh_as_of) =
                (&topics[context.triggers_of(index)][0], sample.stored.fresh_as_of(&view.name));
            let created_at = context.registration.view(&view.name).map_or(now, |entry| entry.created_at);
            let (reason, code) =
                reason(context, index, sample).map_or((None, None), |reason| (Some(reason.text), reason.code));
            let own = || context.pipeline.with_parts(index).map(|own| context.triggers_of(own));
            ViewStatus {
                view: view.name.clone(),
                topic: triggers.topic.clone(),
                projections,
                views,
                up_to_date: reason.is_none(),
                fresh_as_of: fresh_as_of.map(text),
                transactions: freshness::last_transactions(context, index, sample),
                staleness_seconds: seconds_between(fresh_as_of.unwrap_or(created_at), now),
                reason,
                code,
                skipped_rows: sample.stored.skipped_rows_of_view(context, index),
                lag: own().map(|stream| topics[stream][0].lag).sum(),
                progress: progress(context, index, sample, now),
                held: own().map(|stream| sample.stored.held(&context.streams[stream])).sum(),
                swap: None,
            }
        };
        let mut views = Vec::from_iter(context.pipeline.declared_views().map(status));
        for staged in context.pipeline.whole_views().filter(|(_, view)| view.is_staged()) {
            swap::attach(context, sample, (staged.0, status(staged)), &mut views);
        }
        let heartbeat_states = &sample.source_facts.heartbeat_states;
        let problems = sample.findings.iter().flat_map(|finding| &finding.problem);
        let problems = problems.filter(|error| error.code.action != Action::Halt);
        let silences = heartbeat_states.values().flat_map(|pulse| &pulse.silence);
        Self {
            sources: heartbeat_states
                .iter()
                .map(|(name, pulse)| SourceStatus { name: name.clone(), silent: pulse.silence.is_some() })
                .collect(),
            warnings: columns::warnings(&context.pipeline, &sample.stored.catalogues)
                .into_iter()
                .map(|Error { code, message, .. }| Warning { code: code.id, message, hint: code.hint })
                .collect(),
            other_problems: sample.obstacle.iter().chain(problems).chain(silences).cloned().collect(),
            pipeline: context.name().to_owned(),
            generation: context.registration.generation,
            views,
            topics: topics.concat(),
            sample_age_seconds: sample.kafka.as_ref().map_or(0.0, |kafka| seconds_between(kafka.at, now)),
        }
    }

    /// A line for each halt, pause and other trouble.
    pub fn problems(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for topic in &self.topics {
            let halted = |halt: &HaltStatus| {
                format!("{} is halted{}: {}: {}", topic.topic, halt.place(), halt.code, halt.message)
            };
            lines.extend(topic.halts.iter().map(halted));
            if topic.state == TopicState::Paused {
                lines.push(format!("{} is paused by an operator", topic.topic));
            }
        }
        lines.extend(self.other_problems.iter().map(|trouble| Reason::from(trouble).text));
        lines
    }

    /// Adds the rows' keys to the halts' messages, for someone who has access to the data anyway.
    pub fn with_keys(mut self) -> Self {
        for halt in self.topics.iter_mut().flat_map(|topic| topic.halt.iter_mut().chain(&mut topic.halts)) {
            halt.message = halt.detail.clone();
        }
        self
    }
}

/// A view is up to date only if both its marker and this sample say so. The marker can hold what only a running replica
/// knows, for example that Kafka is unreachable or a connector is silent.
fn reason(context: &Context, view: usize, sample: &Sample) -> Option<Reason> {
    let name = &context.pipeline.views[view].name;
    let fresh_as_of = sample.stored.fresh_as_of(name);
    let is_unattended = sample.stored.seconds_without_replica().is_some();
    let marker_reason = match sample.stored.markers.get(name) {
        Some(marker) if !is_unattended || !marker.up_to_date => marker.why(),
        _ => fresh_as_of.map(|_| (&error::SERVICE_STOPPED.error("no replica is running")).into()),
    };
    let is_about_replica = |code: &str| [error::KAFKA_UNREACHABLE.id, error::GROUP_SHARED.id].contains(&code);
    match marker_reason {
        Some(marker_reason) if marker_reason.code.as_deref().is_some_and(is_about_replica) => Some(marker_reason),
        marker_reason => freshness::not_fresh_reason(context, view, sample)
            .or(marker_reason)
            .or_else(|| freshness::delay(context, view, sample, fresh_as_of)),
    }
}

impl HaltStatus {
    pub fn place(&self) -> String {
        let offset = self.offset.map(|offset| format!(", offset {offset}")).unwrap_or_default();
        format!(" at partition {}{offset}", self.partition)
    }
}

/// The topics to show for a stream, at least one, each with its slot if it has one.
fn shown(stream: &Stream, sample: &Sample) -> Vec<(String, Option<i32>)> {
    let Some(members) = &stream.members else { return vec![(stream.topic.clone(), Some(0))] };
    let started = BTreeSet::from_iter(sample.stored.of(stream).iter().map(|checkpoint| slot_of(checkpoint.partition)));
    let (topic_list, mut shown) = (members.topic_list(), BTreeMap::new());
    let new_topics = sample.kafka.iter().flat_map(|kafka| kafka.new_topics_of(stream));
    shown.extend(members.listed().iter().chain(new_topics).map(|topic| (topic.clone(), None)));
    let is_there =
        |slot: i32| started.contains(&slot) || sample.topic(stream).is_some_and(|topic| topic.has_slot(slot));
    let open = topic_list.open().filter(|(slot, _)| is_there(*slot));
    shown.extend(open.map(|(slot, topic)| (topic.to_owned(), Some(slot))));
    if shown.is_empty() { vec![(stream.topic.clone(), None)] } else { shown.into_iter().collect() }
}

/// A halt or a pause stops all of a projection's topics, so each has that state.
fn topics(context: &Context, index: usize, sample: &Sample) -> Vec<TopicStatus> {
    let (stream, arguments) = (&context.streams[index], &context.deps.arguments);
    let checkpoints = sample.stored.of(stream);
    let (mut partitions, mut halts) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    let offsets = sample.kafka.iter().flat_map(|kafka| kafka.bounds_of(stream).zip(kafka.ends_of(stream)));
    for ((number, bounds), (_, end)) in offsets {
        let offset = sample.checkpoint(stream, number).map_or(bounds.start, |checkpoint| checkpoint.settled());
        let partition = stream.in_kafka(number).number;
        let status = PartitionStatus { partition, offset, start: bounds.start, end, lag: (end - offset).max(0) };
        partitions.entry(Some(slot_of(number))).or_default().push(status);
    }
    for (number, found) in checkpoints.iter().filter_map(|at| Some((at.partition, at.halt.as_ref()?))) {
        halts.entry(Some(slot_of(number))).or_default().push(halt(context, stream, number, found));
    }
    let (is_paused, is_halted) = (checkpoints.iter().any(|checkpoint| checkpoint.paused), !halts.is_empty());
    let problem = sample.problem(index).filter(|error| stream.is_source() && error.code.action == Action::NotUpToDate);
    let incomplete = problem.map(|error| incomplete(stream, error, sample, arguments));
    let mut skipped_rows = sample.stored.skipped_rows(stream);
    let status = |(topic, slot): (String, Option<i32>)| {
        let (partitions, halts) =
            (partitions.remove(&slot).unwrap_or_default(), halts.remove(&slot).unwrap_or_default());
        let is_new = sample.kafka.iter().any(|kafka| kafka.new_topics_of(stream).contains(&topic));
        let state = match () {
            () if is_paused => TopicState::Paused,
            () if is_halted => TopicState::Halted,
            () if sample.kafka.is_some() && partitions.is_empty() && !is_new => TopicState::Waiting,
            () => TopicState::Running,
        };
        let last =
            sample.stored.audit.entries.get(&stream.name).into_iter().flatten().rfind(|entry| Some(entry.slot) == slot);
        TopicStatus {
            topic,
            projection: stream.is_source().then(|| stream.name.clone()),
            view: context.owner(stream).map(str::to_owned),
            transactions_of: match stream.feeds {
                Feeds::Transactions(source) => Some(context.pipeline.spec.sources[source].name.clone()),
                _ => None,
            },
            state,
            lag: partitions.iter().map(|partition| partition.lag).sum(),
            partitions,
            halt: halts.first().cloned(),
            halts,
            incomplete: incomplete.clone(),
            skipped_rows: std::mem::take(&mut skipped_rows),
            last_audit: last.map(|entry| AuditSummary {
                id: entry.id.to_hex(),
                action: entry.action.name().to_owned(),
                partition: entry.partition,
                from: entry.from,
                to: entry.to,
            }),
        }
    };
    shown(stream, sample).into_iter().map(status).collect()
}

fn incomplete(stream: &Stream, error: &Error, sample: &Sample, arguments: &str) -> Incomplete {
    let acceptable = [
        error::TOPIC_TRIMMED,
        error::CHANGES_MISSING,
        error::ROWS_UNCONFIRMED,
        error::OUT_OF_ORDER,
        error::DELETE_FROM_OTHER_TABLE,
    ];
    let mut doubts = sample.stored.of(stream).iter().flat_map(|checkpoint| &checkpoint.evidence.doubts);
    let is_revived = doubts.any(|doubt| doubt.code == error::ROWS_LEFT_OUT.id);
    let removed = members::removed_topics(sample, stream).into_iter().next().filter(|_| error.is(error::TOPIC_REMOVED));
    let command = match sample.stored.pruned_before(stream).filter(|_| is_revived) {
        _ if removed.is_some() => Some("prune".to_owned()),
        _ if !error.is(error::ROWS_LEFT_OUT) => acceptable.contains(&error.code).then(|| "accept".to_owned()),
        Some(before) => Some(format!("prune --before {} --assume-whole", text(before))),
        None => Some("prune".to_owned()),
    };
    let topic = removed.map(|removed| removed.topic).or_else(|| stream.topics().into_iter().next());
    Incomplete {
        code: error.code.id.to_owned(),
        message: error.message.clone(),
        hint: error.code.hint.to_owned(),
        next: command.zip(topic).map(|(command, topic)| format!("viewkeeper {command} {arguments} --topic {topic}")),
    }
}

fn halt(context: &Context, stream: &Stream, partition: i32, halt: &Halt) -> HaltStatus {
    let arguments = &context.deps.arguments;
    let (error, Partition { topic, number: partition }) = (halt.error(), stream.in_kafka(partition));
    let next = match () {
        () if let Some(view) = context.owner(stream) => format!("resume {arguments} --view {view}"),
        () if error.is(error::TOPIC_RECREATED) => format!("offsets reset {arguments} --topic {topic} --to-earliest"),
        () if error.is(error::RECORDS_LOST) => {
            format!("offsets reset {arguments} --topic {topic} --partition {partition} --to-earliest")
        }
        () if error.is(error::TRANSACTION_INCOMPLETE) => format!("release {arguments} --topic {topic}"),
        () if error.is(error::TRANSACTIONS_MISSING) || error.is(error::TRANSACTION_PARTITIONS) => {
            format!("explain {}", halt.code)
        }
        () if halt.offset.is_none() => format!("resume {arguments} --topic {topic}"),
        () => format!("status {arguments} --record --topic {topic} --partition {partition}"),
    };
    HaltStatus {
        code: halt.code.clone(),
        message: error.message.clone(),
        hint: error.code.hint.to_owned(),
        partition,
        offset: halt.offset,
        since: text(halt.since),
        next: format!("viewkeeper {next}"),
        detail: error.detailed().to_owned(),
    }
}
