//! Chooses the topics to record, from the pipeline, the options and the topics that Kafka has.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::Choice;
use super::transactions::left_out;
use crate::base::error::{Attempt, BAD_REQUEST, RECORDING_INCOMPLETE, Result};
use crate::kafka::Broker;
use crate::pipeline::{Pipeline, suggestion};
use crate::projection::stage::own_topic;

/// The projections that a view reads, or the projection itself.
fn needed_by(pipeline: &Pipeline, name: &str) -> Result<BTreeSet<usize>> {
    let projections = || pipeline.projections().iter().map(|projection| projection.name.as_str());
    let views = || pipeline.views.iter().filter(|view| !view.is_part());
    let own = projections().position(|own| own == name).map(|index| [index].into());
    own.or_else(|| views().find(|view| view.name == name).map(|view| view.projections.clone())).ok_or_else(|| {
        let advice = suggestion(name, &views().map(|view| view.name.as_str()).chain(projections()).collect_vec());
        BAD_REQUEST.error(format_args!("the pipeline has no view or projection named {name:?}; {advice}"))
    })
}

/// Each topic, with the index of its projection. `group` gives the trigger topics, which no pattern matches.
pub async fn choose(
    (broker, group): (&dyn Broker, &str),
    pipeline: &Pipeline,
    choice: &Choice,
    notes: &mut Vec<String>,
) -> Attempt<BTreeMap<String, usize>> {
    let mut whole = BTreeSet::new();
    for name in &choice.view {
        whole.extend(needed_by(pipeline, name)?);
    }
    if choice.view.is_empty() && choice.topic.is_empty() {
        whole.extend(0..pipeline.projections().len());
    }
    if let Some(topic) = choice.topic.iter().find(|topic| pipeline.claimants(topic).is_empty()) {
        let listed = pipeline.projections().iter().flat_map(|it| it.listed_topics()).map(String::as_str).collect_vec();
        let advice = if listed.is_empty() { "no topicPattern matches it".into() } else { suggestion(topic, &listed) };
        return Err(BAD_REQUEST.error(format_args!("the pipeline does not read the topic {topic:?}; {advice}")).into());
    }

    let mut chosen = BTreeMap::new();
    let triggers = pipeline.views.iter().map(|view| own_topic(group, &view.name)).collect_vec();
    for topic in broker.topic_names().await?.into_iter().filter(|topic| !triggers.contains(topic)) {
        let claimants = pipeline.claimants(&topic);
        if !choice.topic.contains(&topic) && !claimants.iter().any(|index| whole.contains(index)) {
            continue;
        }
        match claimants[..] {
            [index] => drop(chosen.insert(topic, index)),
            _ => {
                let names = claimants.iter().map(|index| &pipeline.projections()[*index].name).join(" and ");
                return Err(RECORDING_INCOMPLETE.error(format_args!("{topic} matches the projections {names}")).into());
            }
        }
    }

    let mut missing = choice.topic.iter().filter(|topic| !chosen.contains_key(*topic)).cloned().collect_vec();
    for (index, projection) in whole.into_iter().map(|index| (index, &pipeline.projections()[index])) {
        let listed = projection.listed_topics().iter().filter(|topic| !chosen.contains_key(*topic));
        let pattern = projection.topic_pattern.iter().filter(|_| !chosen.values().contains(&index));
        match projection.allow_missing_topic {
            true => notes.extend(listed.chain(pattern).map(|topic| format!("Kafka has no topic {topic}"))),
            false => missing.extend(listed.chain(pattern).cloned()),
        }
    }
    if missing.is_empty() {
        return Ok(chosen);
    }
    let missing = missing.iter().unique().join(", ");
    Err(RECORDING_INCOMPLETE.error(format_args!("Kafka has no topic {missing}, or this account may not see it")).into())
}

/// The transaction topics to record beside `chosen`, each with a projection of its source. A transaction topic counts
/// every change, so it is left out if the options leave out some of its source's changes.
pub async fn of_transactions(
    (broker, group): (&dyn Broker, &str),
    pipeline: &Pipeline,
    choice: &Choice,
    chosen: &BTreeMap<String, usize>,
    notes: &mut Vec<String>,
) -> Attempt<BTreeMap<String, usize>> {
    let mut found = BTreeMap::new();
    for (index, source) in pipeline.spec.sources.iter().enumerate() {
        let own = pipeline.projections_of(index).collect_vec();
        let recorded = chosen.values().find(|projection| own.contains(projection));
        let Some((topic, projection)) = source.transaction_topic.as_ref().zip(recorded) else { continue };
        let triggers = pipeline.views.iter().map(|view| own_topic(group, &view.name)).collect_vec();
        let is_own =
            |name: &String| !triggers.contains(name) && pipeline.claimants(name).iter().any(|it| own.contains(it));
        let all = broker.topic_names().await?;
        if !all.contains(topic) {
            notes.push(format!("Kafka has no topic {topic}"));
        } else if choice.limit.is_some()
            || choice.skip.iter().map(|place| &place.partition.topic).any(|name| name == topic || is_own(name))
            || all.iter().any(|name| is_own(name) && !chosen.contains_key(name))
        {
            notes.push(left_out(topic, "the options leave out changes that it counts"));
        } else {
            found.insert(topic.clone(), *projection);
        }
    }
    Ok(found)
}
