//! Works out up to when a view is complete. Pure.
//!
//! Take a time and the source topics' end offsets. Once ingest has passed those with nothing pending, take the trigger
//! topic's end offsets. Once build has passed those too, the view holds every change that was in Kafka at that time.

use std::collections::VecDeque;

use bson::DateTime;

use super::survey::{Logs, Survey};
use crate::deployment::{Deployment, Stream};
use crate::state::marker::REBUILDING;

/// A view counts as up to date while it is at most this far behind, in milliseconds.
const UP_TO_DATE_WITHIN: i64 = 10_000;
const MOST_PROBES: usize = 32;

/// The end offsets of one topic.
struct Ends {
    stream: usize,
    topic_id: String,
    offsets: Vec<(i32, i64)>,
}

struct Probe {
    at: DateTime,
    sources: Vec<Ends>,
    /// Taken once the sources have been passed.
    triggers: Option<Ends>,
}

/// One view's probes, oldest first.
#[derive(Default)]
pub struct Probes(VecDeque<Probe>);

fn ends(deployment: &Deployment, logs: &Logs, stream: usize) -> Option<Ends> {
    let of = &deployment.streams[stream];
    let offsets = logs.bounds_of(of).map(|(partition, bounds)| (partition, bounds.end)).collect();
    Some(Ends { stream, topic_id: logs.topics.get(&of.topic)?.id.clone(), offsets })
}

fn is_passed(deployment: &Deployment, survey: &Survey, ends: &Ends) -> bool {
    let passed = |&(partition, end): &(i32, i64)| {
        let checkpoint = survey.checkpoint(&deployment.streams[ends.stream], partition);
        checkpoint.is_some_and(|checkpoint| checkpoint.topic_id == ends.topic_id && checkpoint.settled() >= end)
    };
    ends.offsets.iter().all(passed)
}

/// A topic that has never existed holds no changes. One that has gone may have held any.
fn is_deleted(survey: &Survey, stream: &Stream) -> bool {
    survey.logs.is_some() && survey.topic(stream).is_none() && !survey.stored.of(stream).is_empty()
}

impl Probes {
    /// Takes a survey of which both sides are new, and returns the latest time that it proves.
    pub fn advance(&mut self, deployment: &Deployment, view: usize, survey: &Survey) -> Option<DateTime> {
        let (logs, triggers) = (survey.logs.as_ref()?, deployment.triggers_of(view));
        let sources = deployment.pipeline.views[view].sources();
        if !sources.iter().any(|&source| is_deleted(survey, &deployment.streams[source])) {
            let sources = sources.into_iter().filter_map(|source| ends(deployment, logs, source)).collect();
            self.0.push_back(Probe { at: logs.at, sources, triggers: None });
        }
        if self.0.len() > MOST_PROBES {
            // Thinning keeps the oldest, which is the next to succeed under a backlog.
            self.0 = std::mem::take(&mut self.0).into_iter().step_by(2).collect();
        }

        let passed = |ends: &Ends| is_passed(deployment, survey, ends);
        for probe in &mut self.0 {
            // Looked at anew each time, since a restore or a rewind takes ingest back.
            let is_ingested = probe.sources.iter().all(passed);
            probe.triggers = probe.triggers.take().or_else(|| ends(deployment, logs, triggers)).filter(|_| is_ingested);
        }
        if survey.is_backfilling(&deployment.streams[triggers]) {
            return None;
        }
        let proven = self.0.iter().rposition(|probe| probe.triggers.as_ref().is_some_and(passed))?;
        self.0.drain(..=proven).next_back().map(|probe| probe.at)
    }
}

/// Why a view cannot catch up by itself, if it cannot.
pub fn stoppage(deployment: &Deployment, view: usize, survey: &Survey) -> Option<String> {
    let triggers = deployment.triggers_of(view);
    for stream in
        deployment.pipeline.views[view].sources().into_iter().chain([triggers]).map(|index| &deployment.streams[index])
    {
        let what = if stream.is_source() { format!("the topic {}", stream.topic) } else { "the view".to_owned() };
        let checkpoints = survey.stored.of(stream);
        if let Some(halt) = checkpoints.iter().find_map(|checkpoint| checkpoint.halt.as_ref()) {
            return Some(format!("{what} is halted: {}, {}", halt.code, halt.error().code.title.to_lowercase()));
        } else if checkpoints.iter().any(|checkpoint| checkpoint.paused) {
            return Some(format!("{what} is paused by an operator"));
        } else if stream.is_source() && is_deleted(survey, stream) {
            return Some(format!("{what} has been deleted"));
        }
    }
    None
}

/// Why a view is not up to date, or `None` if it is.
pub fn reason(
    deployment: &Deployment,
    view: usize,
    survey: &Survey,
    fresh_as_of: Option<DateTime>,
    now: DateTime,
) -> Option<String> {
    let triggers = deployment.triggers_of(view);
    stoppage(deployment, view, survey).or_else(|| match fresh_as_of {
        _ if survey.logs.is_some() && survey.is_backfilling(&deployment.streams[triggers]) => {
            Some(REBUILDING.to_owned())
        }
        Some(fresh) if now.timestamp_millis() - fresh.timestamp_millis() <= UP_TO_DATE_WITHIN => None,
        Some(_) => Some("the view is behind its sources".to_owned()),
        None => Some("the view has not yet caught up with its sources".to_owned()),
    })
}
