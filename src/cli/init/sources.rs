//! Declares the connectors as the draft's `sources`, so that the service notices when a connector stops, and applies
//! whole transactions.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::sample::{HEARTBEATS, has_prefix};
use super::table::Table;
use super::transactions::TransactionTopic;
use crate::cli::draft::{Draft, Subject, free_name};
use crate::pipeline::spec::{Format, Source};

/// On entry, each projection's `source` is its connector's `topic.prefix`, or `None` if it has no heartbeat topic.
pub fn declare(tables: &mut [Table], transactions: &[TransactionTopic], draft: &mut Draft, notes: &mut Vec<String>) {
    note_missing_heartbeats(tables, draft, notes);
    let watched: BTreeSet<_> = tables.iter().filter_map(|table| table.projection.source.clone()).collect();
    for Table { projection, .. } in tables.iter_mut() {
        let known = transactions.iter().map(TransactionTopic::connector).chain(projection.source.as_deref());
        let own = known.filter(|prefix| has_prefix(&projection.topic, prefix)).max_by_key(|prefix| prefix.len());
        projection.source = own.map(str::to_owned);
    }
    let connectors: BTreeSet<_> = tables.iter().map(|table| table.projection.source.clone()).collect();
    let unwatched = free_name("unwatched", |name| connectors.contains(&Some(name.to_owned())));
    let name = |connector: &Option<String>| connector.clone().unwrap_or_else(|| unwatched.clone());
    let source = |connector: &Option<String>| {
        let own = tables.iter().filter(|table| table.projection.source == *connector).collect_vec();
        let prefix = connector.as_deref();
        Source {
            name: name(connector),
            heartbeat_topic: prefix.filter(|it| watched.contains(*it)).map(|it| format!("{HEARTBEATS}{it}")),
            transaction_topic: prefix.and_then(|it| transaction_topic(it, &own, transactions, draft, notes)),
            max_silence_seconds: None,
        }
    };
    let sources = connectors.iter().map(source).collect_vec();
    if sources.iter().any(|source| source.heartbeat_topic.is_some() || source.transaction_topic.is_some()) {
        draft.spec.sources = sources;
    }
    for Table { projection, .. } in tables {
        projection.source = (draft.spec.sources.len() > 1).then(|| name(&projection.source));
    }
}

fn note_missing_heartbeats(tables: &[Table], draft: &mut Draft, notes: &mut Vec<String>) {
    let unwatched: Vec<_> = tables.iter().filter(|table| table.projection.source.is_none()).collect();
    let [Table { projection, .. }, others @ ..] = &unwatched[..] else { return };
    let (topic, prefix) = (&projection.topic, projection.topic.split('.').next().unwrap_or_default());
    let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
    let note = format!("no heartbeats were found for {topic}{more}, so nothing would notice if a connector stopped");
    let fix = format!(
        "Set the connector's heartbeat.interval.ms to 10000, and name the topic of its heartbeats in the spec, \
         as in sources: [{{name: {prefix}, heartbeatTopic: {HEARTBEATS}{prefix}}}]"
    );
    draft.comment(Subject::File, format!("- {note}. {fix}"));
    notes.push(note);
}

/// The `transactionTopic` for the connector with this prefix and these tables. A comment explains either outcome.
fn transaction_topic(
    prefix: &str,
    tables: &[&Table],
    transactions: &[TransactionTopic],
    draft: &mut Draft,
    notes: &mut Vec<String>,
) -> Option<String> {
    let note = match transactions.iter().filter(|topic| topic.connector() == prefix).collect_vec()[..] {
        [] => {
            if tables.iter().all(|table| table.projection.format == Format::Debezium) {
                let hint = format!(
                    "- A reader may see part of a transaction. To prevent that, give the source \
                     transactionTopic: {prefix}.transaction. A connector with provide.transaction.metadata=true \
                     creates that topic at the first change after its snapshot."
                );
                draft.comment(Subject::File, hint);
            }
            return None;
        }
        [topic] => match topic.obstacle(tables) {
            Some(why) => format!("{} is not used as transactionTopic: {why}", topic.name),
            None => {
                let effect = "the views show only whole transactions, and one replica works while the others stand by";
                draft.comment(Subject::File, format!("- With the transactionTopic {}, {effect}.", topic.name));
                return Some(topic.name.clone());
            }
        },
        ref several => {
            let names = several.iter().map(|topic| &topic.name).join(" and ");
            format!("{names} hold transactions; give the one that the connector writes to as transactionTopic")
        }
    };
    draft.comment(Subject::File, format!("- {note}."));
    notes.push(note);
    None
}
