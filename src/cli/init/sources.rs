//! Declares the connectors as the draft's `sources`, so that the service notices when a connector stops.

use std::collections::BTreeSet;

use super::sample::HEARTBEATS;
use super::table::Table;
use crate::cli::draft::{Draft, Subject, free_name};
use crate::pipeline::spec::Source;

/// On entry, each projection's `source` is its connector's `topic.prefix`, or `None` if it has no heartbeat topic.
pub fn declare(tables: &mut [Table], draft: &mut Draft, notes: &mut Vec<String>) {
    let connectors: BTreeSet<_> = tables.iter().map(|table| table.projection.source.clone()).collect();
    let unwatched: Vec<_> = tables.iter().filter(|table| table.projection.source.is_none()).collect();
    if let [Table { projection, .. }, others @ ..] = &unwatched[..] {
        let (topic, prefix) = (&projection.topic, projection.topic.split('.').next().unwrap_or_default());
        let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        let note =
            format!("no heartbeats were found for {topic}{more}, so nothing would notice if a connector stopped");
        let fix = format!(
            "Set the connector's heartbeat.interval.ms to 10000, and name the topic of its heartbeats in the spec, \
             as in sources: [{{name: {prefix}, heartbeatTopic: {HEARTBEATS}{prefix}}}]"
        );
        draft.comment(Subject::File, format!("- {note}. {fix}"));
        notes.push(note);
        if connectors.len() == 1 {
            return;
        }
    }
    let unwatched = free_name("unwatched", |name| connectors.contains(&Some(name.to_owned())));
    let name = |connector: &Option<String>| connector.clone().unwrap_or_else(|| unwatched.clone());
    let source = |connector: &Option<String>| Source {
        transaction_topic: None,
        name: name(connector),
        heartbeat_topic: connector.as_ref().map(|prefix| format!("{HEARTBEATS}{prefix}")),
        max_silence_seconds: None,
    };
    draft.spec.sources = connectors.iter().map(source).collect();
    for Table { projection, .. } in tables {
        projection.source = (connectors.len() > 1).then(|| name(&projection.source));
    }
}
