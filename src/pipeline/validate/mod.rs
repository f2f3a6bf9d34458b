//! Checks the rules of a deserialised `Spec`. The plan and the stages rely on these rules and do not check them again.
//! This file checks sources and projections; `view` and `names` check the views.

mod columns;
mod computed;
mod names;
mod topics;
mod view;

use std::collections::HashMap;

use columns::Columns;

use super::limits::*;
use super::problem::{Place, Problems, suggestion};
use super::spec::{EventTime, Format, OrderBy, Projection, Publish, Spec, direction, placeholder_bytes};

pub fn check(name: &str, spec: &Spec) -> Problems {
    let mut found = Problems::default();
    let problems = &mut found;
    kafka_name(name, MAX_PIPELINE_NAME_LENGTH, &Place::default().key("metadata").key("name"), problems);
    let list = |name| Place::default().key("spec").key(name);
    let (projections, views) = (list("projections"), list("views"));
    if spec.projections.is_empty() {
        problems.add(&projections, "the list is empty; add a projection for each topic");
    }
    let few_projections = at_most(spec.projections.len(), MAX_PROJECTIONS, &projections, problems);
    if !(at_most(spec.views.len(), MAX_VIEWS, &views, problems) && few_projections) {
        return found;
    }

    check_sources(spec, &list("sources"), problems);
    topics::check(spec, &projections, problems);
    let mut collections = HashMap::new();
    let mut collection = |name: &str, place: &Place, problems: &mut Problems| {
        collection_name(name, &place.key("name"), problems);
        if let Some(first) = collections.insert(name.to_owned(), place.clone()) {
            let why = format!("{first} is also named {name:?}; each needs a collection of its own");
            problems.add(&place.key("name"), why);
        }
    };
    for (index, projection) in spec.projections.iter().enumerate() {
        let place = projections.item(index);
        collection(&projection.name, &place, problems);
        if spec.source_of(projection).is_none() {
            let names: Vec<_> = spec.sources.iter().map(|source| source.name.as_str()).collect();
            let advice = suggestion(projection.source.as_deref().unwrap_or_default(), &names);
            match &projection.source {
                Some(name) => problems.add(&place.key("source"), format_args!("no source is named {name:?}; {advice}")),
                None if names.is_empty() => {}
                None => problems.add(&place, format_args!("there are several sources, so add `source`: {advice}")),
            }
        }
        check_projection(projection, &place, problems);
        check_publish(projection.publish.as_ref(), spec, &place, problems);
    }
    view::check_circles(spec, &views, problems);
    let mut triggers = HashMap::new();
    for (index, view) in spec.views.iter().enumerate() {
        let place = views.item(index);
        collection(&view.name, &place, problems);
        let earlier = triggers.insert(view.name.replace('.', "_"), &view.name);
        if let Some(first) = earlier.filter(|first| **first != view.name) {
            let why = "Kafka does not tell \".\" from \"_\" in the views' trigger topics";
            problems.add(&place.key("name"), format_args!("too like {first:?}: {why}; rename one"));
        }
        view::check(view, spec, &place, problems);
        check_publish(view.publish.as_ref(), spec, &place, problems);
    }
    found
}

fn check_sources(spec: &Spec, sources: &Place, problems: &mut Problems) {
    if !at_most(spec.sources.len(), MAX_PROJECTIONS, sources, problems) {
        return;
    }
    for (index, source) in spec.sources.iter().enumerate() {
        let place = sources.item(index);
        kafka_name(&source.name, MAX_COLLECTION_NAME_LENGTH, &place.key("name"), problems);
        if spec.sources[..index].iter().any(|other| other.name == source.name) {
            problems
                .add(&place.key("name"), format_args!("another source is also named {:?}; rename one", source.name));
        }
        if let Some(topic) = &source.heartbeat_topic {
            kafka_name(topic, MAX_TOPIC_LENGTH, &place.key("heartbeatTopic"), problems);
        }
        topics::check_transactions(spec, index, &place.key("transactionTopic"), problems);
        let place = place.key("maxSilenceSeconds");
        match source.max_silence_seconds {
            Some(_) if source.heartbeat_topic.is_none() && source.transaction_topic.is_none() => {
                problems.add(&place, "it does nothing without `heartbeatTopic` or `transactionTopic`; add one")
            }
            Some(0) => problems.add(&place, "give at least 1, and several times the connector's heartbeat.interval.ms"),
            _ => {}
        }
    }
}

fn check_projection(projection: &Projection, place: &Place, problems: &mut Problems) {
    let (known, sent) = (Columns::of(Some(projection)), Columns::of_source(projection, []));
    Columns::of(None).list(projection.columns.iter().flatten().map(String::as_str), &place.key("columns"), problems);
    index_width(projection.key.len(), &place.key("key"), problems);
    sent.list(projection.key.iter().map(String::as_str), &place.key("key"), problems);
    computed::check(projection, place, problems);
    if problems.is_full() || projection.computed.len() > MAX_COMPUTED {
        return;
    }
    let read = Columns::of_source(projection, projection.inputs().chain(projection.withheld()));
    for column in projection.types.keys() {
        read.one(column, &place.key("types").key(column), problems);
    }
    let mut old_names = HashMap::new();
    for (column, names) in &projection.aliases {
        let place = place.key("aliases").key(column);
        read.one(column, &place, problems);
        Columns::of(None).list(names.iter().map(String::as_str), &place, problems);
        for (number, name) in names.iter().enumerate() {
            let is_in_use = projection.key.contains(name)
                || projection.omit.contains(name)
                || projection.computed.contains_key(name)
                || projection.named_columns().any(|(_, used)| used == name);
            if let Some(other) = old_names.insert(name, column).filter(|other| *other != column) {
                problems.add(&place.item(number), format_args!("{name:?} is an alias of {other:?} too; keep one"));
            } else if is_in_use {
                let fix = format!("write {column:?} there, or turn the alias round");
                problems.add(&place.item(number), format_args!("the projection also names {name:?} itself; {fix}"));
            }
        }
    }
    if projection.unavailable_value_placeholder.as_deref().is_some_and(|text| placeholder_bytes(text).is_none()) {
        let place = place.key("unavailableValuePlaceholder");
        problems.add(&place, "give the connector's setting: some text, or \"hex:\" and pairs of hexadecimal digits");
    }
    if let Some(EventTime { column, source }) = &projection.event_time {
        let place = place.key("eventTime");
        match (column, source) {
            _ if projection.order_by != OrderBy::EventTime => {
                problems.add(&place, "it does nothing without `orderBy: eventTime`; add that")
            }
            (Some(column), None) => sent.one(column, &place.key("column"), problems),
            (None, Some(_)) if matches!(projection.format, Format::Basic | Format::Db2) => {
                problems.add(&place.key("source"), "this format says nothing of its source; name a `column`")
            }
            (None, Some(_)) => {}
            _ => problems.add(&place, "give exactly one of `column` and `source`"),
        }
    }
    at_most(projection.indexes.len(), MAX_INDEXES, &place.key("indexes"), problems);
    for (number, index) in projection.indexes.iter().enumerate() {
        let place = place.key("indexes").item(number).key("columns");
        index_width(index.columns.len(), &place, problems);
        known.list(index.columns.iter().map(|term| direction(term).0), &place, problems);
    }
}

fn check_publish(publish: Option<&Publish>, spec: &Spec, place: &Place, problems: &mut Problems) {
    let Some(Publish { topic, .. }) = publish else { return };
    let place = place.key("publish").key("topic");
    kafka_name(topic, MAX_TOPIC_LENGTH, &place, problems);
    if let Some(reader) = spec.projections.iter().find(|projection| projection.listed_topics().contains(topic)) {
        problems.add(&place, format_args!("the projection {:?} reads this topic; choose another", reader.name));
    }
}

fn at_most(count: usize, limit: usize, place: &Place, problems: &mut Problems) -> bool {
    if count > limit {
        problems.add(place, format_args!("there are {count}, and the limit is {limit}"));
    }
    count <= limit
}

/// Keys, joins and indexes all become indexes in MongoDB.
fn index_width(columns: usize, place: &Place, problems: &mut Problems) {
    if columns == 0 {
        problems.add(place, "it is empty; name at least one column");
    }
    at_most(columns, MAX_INDEX_FIELDS, place, problems);
}

fn kafka_name(name: &str, longest: usize, place: &Place, problems: &mut Problems) -> bool {
    let allowed = |letter: &char| letter.is_ascii_alphanumeric() || "._-".contains(*letter);
    let why = match name.chars().find(|letter| !allowed(letter)) {
        Some(letter) => format!("{letter:?} is not allowed; use A-Z, a-z, 0-9, \".\", \"_\" and \"-\""),
        None if matches!(name, "" | "." | "..") => format!("{name:?} is not a name; give it one"),
        None if name.len() > longest => format!("it is over {longest} characters; shorten it"),
        None => return true,
    };
    problems.add(place, why);
    false
}

fn collection_name(name: &str, place: &Place, problems: &mut Problems) {
    if !kafka_name(name, MAX_COLLECTION_NAME_LENGTH, place, problems) {
        return;
    }
    if let Some(prefix) = ["_viewkeeper", "system."].iter().find(|prefix| name.starts_with(**prefix)) {
        problems.add(place, format_args!("collections that start with {prefix:?} are reserved; choose another name"));
    } else if name.split('.').any(str::is_empty) {
        problems.add(place, "a collection's name cannot start or end with a dot or have two in a row; remove it");
    }
}
