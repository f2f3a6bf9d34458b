//! Checks that each projection has topics to read, and that no two projections read the same topic.

use std::collections::HashMap;

use super::{at_most, kafka_name};
use crate::pipeline::limits::{MAX_TOPIC_LENGTH, MAX_TOPICS};
use crate::pipeline::plan::topic_regex;
use crate::pipeline::problem::{Place, Problems};
use crate::pipeline::spec::{Format, Spec};

const ONE_IS_ENOUGH: &str = "a view can use one projection any number of times";

pub fn check(spec: &Spec, projections: &Place, problems: &mut Problems) {
    let (mut listed, mut patterns) = (HashMap::new(), Vec::new());
    for (index, projection) in spec.projections.iter().enumerate() {
        let place = projections.item(index);
        let given = [!projection.topic.is_empty(), !projection.topics.is_empty(), projection.topic_pattern.is_some()];
        if given.into_iter().filter(|is_given| *is_given).count() != 1 {
            problems.add(&place, "give exactly one of `topic`, `topics` and `topicPattern`, and not an empty one");
            continue;
        }
        if !at_most(projection.topics.len(), MAX_TOPICS, &place.key("topics"), problems) {
            continue;
        }
        for (number, topic) in projection.listed_topics().iter().enumerate() {
            let place =
                if projection.topics.is_empty() { place.key("topic") } else { place.key("topics").item(number) };
            kafka_name(topic, MAX_TOPIC_LENGTH, &place, problems);
            match listed.insert(topic, index) {
                Some(first) if first == index => problems.add(&place, "it is listed twice; remove one"),
                Some(first) => {
                    let first = &spec.projections[first].name;
                    let why = format!("the projection {first:?} already reads this topic; {ONE_IS_ENOUGH}");
                    problems.add(&place, why)
                }
                None => {}
            }
        }
        patterns.extend(projection.topic_pattern.as_ref().map(|pattern| (index, pattern)));
    }
    for (index, pattern) in patterns {
        if let Some(problem) = pattern_problem(spec, index, pattern) {
            problems.add(&projections.item(index).key("topicPattern"), problem);
        }
    }
}

/// Checks the `transactionTopic` of the source at `index`, if it has one.
pub fn check_transactions(spec: &Spec, index: usize, place: &Place, problems: &mut Problems) {
    let source = &spec.sources[index];
    let Some(topic) = &source.transaction_topic else { return };
    kafka_name(topic, MAX_TOPIC_LENGTH, place, problems);
    let own = Vec::from_iter(spec.projections.iter().filter(|it| spec.source_of(it) == Some(source)));
    let mut published = (spec.projections.iter().flat_map(|it| &it.publish))
        .chain(spec.views.iter().flat_map(|it| &it.publish))
        .map(|publish| &publish.topic)
        .chain(spec.sources.iter().flat_map(|it| &it.heartbeat_topic));
    if let Some(other) = spec.sources[..index].iter().find(|other| other.transaction_topic.as_ref() == Some(topic)) {
        problems.add(place, format_args!("the source {:?} has the same one; make the two one source", other.name));
    } else if let Some(reader) = spec.projections.iter().find(|it| it.listed_topics().contains(topic)) {
        problems.add(place, format_args!("the projection {:?} reads this topic as a table", reader.name));
    } else if published.any(|other| other == topic) {
        problems.add(place, "this is also a heartbeat or `publish` topic; it is usually <topic.prefix>.transaction");
    } else if let Some(other) = own.iter().find(|it| it.format != Format::Debezium) {
        let why = "only Debezium's envelope says which transaction a change belongs to";
        problems.add(place, format_args!("the projection {:?} needs `format: debezium`: {why}", other.name));
    } else if own.is_empty() {
        problems.add(place, "no projection has this source; name it in a projection's `source`");
    }
}

/// An overlap between two different patterns is detected only at run time, once a topic matches both.
fn pattern_problem(spec: &Spec, index: usize, pattern: &str) -> Option<String> {
    let regex = match topic_regex(pattern) {
        _ if pattern.is_empty() => return Some("it is empty; give a regular expression for the topics' names".into()),
        Ok(regex) => regex,
        Err(why) => return Some(format!("it is not a regular expression: {why}")),
    };
    if let Some(first) = spec.projections[..index].iter().find(|other| other.topic_pattern.as_deref() == Some(pattern))
    {
        return Some(format!("the projection {:?} has the same pattern; {ONE_IS_ENOUGH}", first.name));
    }
    spec.projections.iter().find_map(|other| {
        let topic = other.listed_topics().iter().find(|topic| regex.is_match(topic))?;
        Some(format!("it matches {topic:?}, which the projection {:?} reads; narrow it", other.name))
    })
}
