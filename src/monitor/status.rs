//! The pipeline's state as `/-/status`, `status`, the metrics and the Kubernetes resource all report it. Pure.

use bson::DateTime;
use serde::Serialize;

use super::freshness;
use super::load::{self, Progress};
use super::survey::Survey;
use crate::deployment::{Deployment, Stream};
use crate::error::{RECORDS_LOST, TOPIC_RECREATED};
use crate::state::checkpoint::Halt;

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub pipeline: String,
    pub generation: i64,
    /// Sources first, then each view's trigger topic.
    pub topics: Vec<TopicStatus>,
    pub views: Vec<ViewStatus>,
    /// The age of the end offsets behind the lags.
    #[serde(skip)]
    pub sample_age_seconds: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TopicState {
    Running,
    /// The topic does not exist.
    Waiting,
    /// By an operator.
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
    pub state: TopicState,
    pub lag: i64,
    pub partitions: Vec<PartitionStatus>,
    /// That of the lowest halted partition.
    pub halt: Option<HaltStatus>,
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
    /// The command to run next. `FILE` stands for the pipeline file.
    pub next: String,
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
    pub projections: Vec<String>,
    pub up_to_date: bool,
    pub fresh_as_of: Option<String>,
    pub staleness_seconds: f64,
    pub reason: Option<String>,
    /// Triggers not yet built.
    pub lag: i64,
    /// Present during a load or a backfill.
    pub progress: Option<Progress>,
}

impl TopicState {
    pub fn is_stopped(self) -> bool {
        matches!(self, Self::Paused | Self::Halted)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::Paused => "paused",
            Self::Halted => "halted",
        }
    }
}

fn text(time: DateTime) -> String {
    time.try_to_rfc3339_string().unwrap_or_default()
}

pub fn seconds_between(from: DateTime, to: DateTime) -> f64 {
    (to.timestamp_millis() - from.timestamp_millis()).max(0) as f64 / 1e3
}

impl Status {
    pub fn new(deployment: &Deployment, survey: &Survey, now: DateTime) -> Self {
        let topics: Vec<_> = deployment.streams.iter().map(|stream| topic(stream, survey)).collect();
        let views = deployment.pipeline.views.iter().enumerate().map(|(index, view)| {
            let (marker, triggers) = (survey.stored.markers.get(&view.name), &topics[deployment.triggers_of(index)]);
            let fresh_as_of = marker.and_then(|marker| marker.fresh_as_of);
            let created_at = deployment.catalog.view(&view.name).map_or(now, |entry| entry.created_at);
            // A running replica knows more than a survey does, such as that Kafka is away.
            let told = marker
                .filter(|marker| seconds_between(marker.checked_at, now) < 10.0)
                .and_then(|marker| marker.reason.clone());
            let reason = freshness::reason(deployment, index, survey, fresh_as_of, now).map(|found| match told {
                Some(told) if told == super::KAFKA_AWAY => told,
                _ => found,
            });
            ViewStatus {
                view: view.name.clone(),
                topic: triggers.topic.clone(),
                projections: view.sources().into_iter().map(|source| deployment.streams[source].name.clone()).collect(),
                up_to_date: reason.is_none(),
                fresh_as_of: fresh_as_of.map(text),
                staleness_seconds: seconds_between(fresh_as_of.unwrap_or(created_at), now),
                reason,
                lag: triggers.lag,
                progress: load::progress(deployment, index, survey, now),
            }
        });
        Self {
            pipeline: deployment.name().to_owned(),
            generation: deployment.catalog.generation,
            views: views.collect(),
            topics,
            sample_age_seconds: survey.logs.as_ref().map_or(0.0, |logs| seconds_between(logs.at, now)),
        }
    }

    /// A line for each topic that is paused or halted.
    pub fn stoppages(&self) -> impl Iterator<Item = String> {
        self.topics.iter().filter(|topic| topic.state.is_stopped()).map(|topic| match &topic.halt {
            Some(halt) => format!("{} is halted{}: {}: {}", topic.topic, halt.place(), halt.code, halt.message),
            None => format!("{} is paused by an operator", topic.topic),
        })
    }
}

impl HaltStatus {
    pub fn place(&self) -> String {
        format!(
            " at partition {}{}",
            self.partition,
            self.offset.map(|offset| format!(", offset {offset}")).unwrap_or_default()
        )
    }
}

fn topic(stream: &Stream, survey: &Survey) -> TopicStatus {
    let checkpoints = survey.stored.of(stream);
    let partitions: Vec<_> = survey
        .logs
        .iter()
        .flat_map(|logs| logs.bounds_of(stream))
        .map(|(partition, bounds)| {
            let offset = survey.checkpoint(stream, partition).map_or(bounds.start, |checkpoint| checkpoint.settled());
            PartitionStatus {
                partition,
                offset,
                start: bounds.start,
                end: bounds.end,
                lag: (bounds.end - offset).max(0),
            }
        })
        .collect();
    let halt =
        checkpoints.iter().find_map(|checkpoint| Some(halt(stream, checkpoint.partition, checkpoint.halt.as_ref()?)));
    let state = match () {
        () if checkpoints.iter().any(|checkpoint| checkpoint.paused) => TopicState::Paused,
        () if halt.is_some() => TopicState::Halted,
        () if survey.logs.is_some() && survey.topic(stream).is_none() => TopicState::Waiting,
        () => TopicState::Running,
    };
    TopicStatus {
        topic: stream.topic.clone(),
        projection: stream.is_source().then(|| stream.name.clone()),
        view: (!stream.is_source()).then(|| stream.name.clone()),
        state,
        lag: partitions.iter().map(|partition| partition.lag).sum(),
        partitions,
        halt,
        last_audit: survey.stored.audit.get(&stream.name).map(|entry| AuditSummary {
            id: entry.id.to_hex(),
            action: entry.action.name().to_owned(),
            partition: entry.partition,
            from: entry.from,
            to: entry.to,
        }),
    }
}

fn halt(stream: &Stream, partition: i32, halt: &Halt) -> HaltStatus {
    let (error, topic) = (halt.error(), &stream.topic);
    let next = match () {
        () if error.is(TOPIC_RECREATED) => format!("offsets reset -f FILE --topic {topic} --to-earliest"),
        () if error.is(RECORDS_LOST) => {
            format!("offsets reset -f FILE --topic {topic} --partition {partition} --to-earliest")
        }
        () if stream.is_source() => format!("status -f FILE --record --topic {topic}"),
        () => format!("resume -f FILE --view {}", stream.name),
    };
    HaltStatus {
        code: halt.code.clone(),
        message: halt.message.clone(),
        hint: error.code.hint.to_owned(),
        partition,
        offset: halt.offset,
        since: text(halt.since),
        next: format!("viewkeeper {next}"),
    }
}
