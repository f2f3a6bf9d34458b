//! Converts the Projection Storer's configuration to projections, and the Real-Time Updater's list of pr-update topics
//! to their `publish` settings.

use std::collections::BTreeMap;

use super::cel::Kind;
use super::located::At;
use super::sources::{Column, METADATA, STATE, Source, Sources};
use crate::pipeline::spec::{Cast, Deletes, EventVersion, Format, Publish, Target, Unit};
use crate::pipeline::{Projection, suggestion};

/// A built-in cast of Fast Data: its names in the Projection Storer and the Real-Time Updater, and its equivalent here.
struct DefaultCast([&'static str; 2], Option<Target>, Kind);

const MILLIS: Option<Target> = Some(Target::Timestamp(Some(Unit::Millis)));
const CASTS: [DefaultCast; 9] = [
    DefaultCast(["identity", "defaultIdentity"], None, Kind::Anything),
    DefaultCast(["castToString", "defaultCastToString"], Some(Target::String), Kind::Text),
    DefaultCast(["castToFloat", "defaultCastToFloat"], Some(Target::Double), Kind::Number),
    DefaultCast(["castToInteger", "defaultCastToInteger"], Some(Target::Long), Kind::Number),
    DefaultCast(["castStringToBoolean", "defaultCastStringToBoolean"], Some(Target::Bool), Kind::Unknown),
    DefaultCast(["castToDate", "defaultCastToDate"], MILLIS, Kind::Unknown),
    DefaultCast(["castUnixTimestampToISOString", "defaultCastUnitTimestampToISOString"], MILLIS, Kind::DateAsText),
    DefaultCast(["castToObject", "defaultCastToObject"], Some(Target::Json), Kind::Unknown),
    DefaultCast(["castToArrayOfObject", "defaultCastToArrayOfObject"], Some(Target::Json), Kind::Anything),
];

/// What all of a file's projections share.
struct Settings<'a> {
    system: Option<&'a str>,
    format: Format,
    deletes: Deletes,
    custom_casts: Vec<&'a str>,
}

pub fn read(file: &At<'_>, sources: &mut Sources) {
    file.object(&["version", "settings", "consumer", "producer", "storage", "projections", "$schema"]);
    if let Some(version) = file.get("version").filter(|version| *version.value != 2 && *version.value != "2") {
        version.lose("only version 2 is known, and it was read as that");
    }
    for (key, variables) in [("consumer", "KAFKA_"), ("producer", "KAFKA_"), ("storage", "MONGODB_")] {
        if let Some(connection) = file.get(key) {
            connection.note(format_args!("connections are no part of a pipeline; set the {variables} variables"));
        }
    }
    let settings = settings(file.get("settings"));
    sources.system = sources.system.take().or(settings.system.map(str::to_owned));
    for (name, at) in file.need("projections").and_then(|all| all.entries()).unwrap_or_default() {
        let Some(source) = source(name, &at, &settings) else { continue };
        let is_twin = |other: &&Source| {
            other.projection.name == source.projection.name || other.projection.topic == source.projection.topic
        };
        match sources.all.iter().find(is_twin) {
            Some(twin) => at.lose(format_args!("{} already has this collection or this topic", twin.name)),
            None => sources.all.push(source),
        }
    }
}

fn settings(at: Option<At<'_>>) -> Settings<'_> {
    let mut settings =
        Settings { system: None, format: Format::Basic, deletes: Deletes::Soft, custom_casts: Vec::new() };
    let known = ["systemOfRecords", "systemOfRecord", "enableSoftDelete", "dataSourceAdapter", "castFunctions"];
    let Some(at) = at.filter(|at| at.object(&known).is_some()) else { return settings };
    settings.system = at.get("systemOfRecords").or(at.get("systemOfRecord")).and_then(|system| system.text());
    if at.flag("enableSoftDelete") == Some(false) {
        settings.deletes = Deletes::Hard;
    }
    settings.format = at.get("dataSourceAdapter").and_then(|adapter| format(&adapter)).unwrap_or(Format::Basic);
    for (name, cast) in at.entries_of("castFunctions") {
        cast.lose("a custom cast is user code; write it as a `computed` column of each projection that uses it");
        settings.custom_casts.push(name);
    }
    settings
}

fn format(adapter: &At<'_>) -> Option<Format> {
    let kind = adapter.object(&["type", "filepath"])?.need("type")?;
    match kind.text()? {
        "basic" | "db2" => Some(Format::Basic),
        "golden-gate" => Some(Format::GoldenGate),
        "debezium" => Some(Format::Debezium),
        "custom" => kind.lost("a custom adapter is user code; `format: basic` stands in its place"),
        other => {
            kind.invalid(format_args!("unknown adapter; {}", suggestion(other, &["db2", "golden-gate", "debezium"])))
        }
    }
}

/// A topic's name, and whether the topic is active.
fn topic(at: &At<'_>) -> Option<(String, bool)> {
    Some((at.object(&["name", "active"])?.need("name")?.text()?.to_owned(), at.flag("active") != Some(false)))
}

fn source(name: &str, at: &At<'_>, settings: &Settings<'_>) -> Option<Source> {
    at.object(&["topics", "customStorageNamespace", "primaryKeys", "fieldsMapping"])?;
    let collection = at.get("customStorageNamespace").and_then(|namespace| namespace.text()).unwrap_or(name);
    let Settings { format, deletes, .. } = *settings;
    let mut projection = Projection { name: collection.to_owned(), format, deletes, ..Projection::default() };
    let fields = fields(at, settings, &mut projection);
    let keys = at.need("primaryKeys");
    let topics = at.need("topics")?;
    let ingestion = topics.object(&["ingestion", "prUpdate"])?.need("ingestion")?;
    let is_active;
    (projection.topic, is_active) = topic(&ingestion)?;
    if !is_active {
        ingestion.lose("the topic is not active, but the pipeline reads it; `viewkeeper pause` stops that");
    }
    if let Some((topic, true)) = topics.get("prUpdate").as_ref().and_then(topic) {
        let source = settings.system.map(str::to_owned);
        projection.publish = Some(Publish { topic, version: EventVersion::V2, source, keys_only: false });
    }
    let keys = keys?;
    projection.key = keys.texts()?.into_iter().map(str::to_owned).collect();
    if projection.key.is_empty() {
        return keys.invalid("a projection needs at least one key field");
    }
    let columns = projection.columns.get_or_insert_default();
    for column in &mut projection.key {
        if let Some(mapped) = fields.get(column).filter(|_| !columns.contains(column)) {
            keys.note(format_args!("{column:?} is a targetField; the key is its source field {:?}", mapped.name));
            column.clone_from(&mapped.name);
        } else if !columns.contains(column) {
            columns.push(column.clone());
        }
    }
    Some(Source { name: name.to_owned(), projection, fields: Some(fields), ..Source::default() })
}

fn fields(at: &At<'_>, settings: &Settings<'_>, projection: &mut Projection) -> BTreeMap<String, Column> {
    let mut fields = BTreeMap::new();
    let Some(mapping) = at.need("fieldsMapping") else { return fields };
    let (mut renamed, mut as_text, mut whole) = (Vec::new(), Vec::new(), Vec::new());
    for (name, field) in mapping.entries().unwrap_or_default() {
        if field.object(&["targetField", "castFunction"]).is_none() {
            continue;
        }
        let target = field.get("targetField").and_then(|target| target.text()).unwrap_or(name);
        if METADATA.contains(&target) || target == STATE {
            field.note("left out, as Fast Data drops a field that is named like one of its own");
            continue;
        }
        let DefaultCast(_, cast, kind) =
            *field.get("castFunction").and_then(|at| cast(&at, settings)).unwrap_or(&CASTS[0]);
        if fields.insert(target.to_owned(), Column { name: name.to_owned(), kind }).is_some() {
            field.lose(format_args!("another field is also stored as {target:?}; the views show this one"));
        }
        projection.columns.get_or_insert_default().push(name.to_owned());
        // Fast Data stores null for a value that does not fit.
        projection
            .types
            .extend(cast.map(|target| (name.to_owned(), Cast { target, or_null: target != Target::String })));
        renamed.extend((target != name).then(|| format!("{name} (not {target})")));
        as_text.extend((kind == Kind::DateAsText).then(|| name.to_owned()));
        whole.extend((cast == Some(Target::Long)).then(|| name.to_owned()));
    }
    let differences = [
        (renamed, "the views are translated, but direct readers of the projection find the source's names"),
        (as_text, "the views have ISO text, but direct readers of the projection find a date"),
        (whole, "a number with a fraction becomes null, where Fast Data drops the fraction"),
    ];
    for (columns, difference) in differences.into_iter().filter(|(columns, _)| !columns.is_empty()) {
        mapping.note(format_args!("{difference}: {}", columns.join(", ")));
    }
    fields
}

fn cast(at: &At<'_>, settings: &Settings<'_>) -> Option<&'static DefaultCast> {
    let name = at.text()?;
    let found = CASTS.iter().find(|cast| cast.0.contains(&name) && !settings.custom_casts.contains(&name));
    let result = "the column is stored as it arrives, until you add it to `types` or `computed`";
    found.or_else(|| at.lost(format_args!("{name:?} is not a default cast; {result}")))
}

/// Reads kafkaProjectionUpdates.json into each projection's `publish`.
pub fn read_updates(file: &At<'_>, sources: &mut Sources) {
    for (name, at) in file.entries().unwrap_or_default() {
        let topic = at.object(&["updatesTopic", "strategy"]).and_then(|at| at.need("updatesTopic")?.text());
        let Some(topic) = topic else { continue };
        if let Some(strategy) = at.get("strategy").filter(|strategy| *strategy.value != "__automatic__") {
            strategy.lose("a manual strategy is user code; a document is built again when a row that it joins changes");
        }
        let source = sources.system.clone();
        match sources
            .find(name)
            .map(|index| &mut sources.all[index])
            .filter(|it| !it.is_view)
            .map(|it| &mut it.projection.publish)
        {
            Some(Some(publish)) if publish.topic == topic => {}
            Some(Some(_)) => at.lose("the projection already publishes to another topic, and can have only one"),
            Some(publish) => *publish = Some(Publish { topic: topic.to_owned(), source, ..Publish::default() }),
            None => at.lose("no view joins this projection, and no Projection Storer configuration declares it"),
        }
    }
}
