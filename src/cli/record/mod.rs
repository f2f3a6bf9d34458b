//! `record`: prints a pipeline's topics as an events file. It prints batch by batch, and joins no consumer group.
//!
//! `topics` chooses what to read, and `transactions` where to stop. `hidden` says which columns must not be in a
//! recording, with the help of `view_columns` and `joins`, and `scrub` replaces their values with those from `stand_in`.

mod hidden;
mod joins;
mod place;
mod scrub;
mod stand_in;
#[cfg(test)]
mod tests;
mod topics;
mod transactions;
mod view_columns;

use std::collections::{BTreeMap, HashSet};
use std::num::NonZeroU64;
use std::ops::Range;

use clap::Args;
use itertools::Itertools;
use serde_json::{Value, json};

use super::args::Source;
use super::offline::count;
use super::print;
use crate::base::error::{Action, Attempt, CANNOT_HIDE, Error, Fault, RECORDING_INCOMPLETE, Result, VARIABLE_INVALID};
use crate::base::settings::{BatchLimit, Env};
use crate::decode::registry::{FetchedSchema, SchemaId};
use crate::decode::{Decoder, schema_ids};
use crate::kafka::client::{KafkaBroker, KafkaSettings};
use crate::kafka::events_file::{self, Schema};
use crate::kafka::{Broker, Partition, Reader, Record, fetch_expected};
use crate::pipeline::Pipeline;
use crate::pipeline::spec::Encoding;
use hidden::Hidden;
use place::Place;
use scrub::Scrubber;
use stand_in::StandIns;

const BATCH: BatchLimit = BatchLimit { records: 1000, bytes: 4 << 20 };

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    choice: Choice,
}

#[derive(Args, Default)]
struct Choice {
    /// Record only this topic of the pipeline. May be repeated
    #[arg(long)]
    topic: Vec<String>,
    /// Record only the topics that this view or projection needs. May be repeated
    #[arg(long, value_name = "NAME")]
    view: Vec<String>,
    /// Record only the first N records of each partition
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroU64>,
    /// Hide this column too, although the pipeline shows it. May be repeated
    #[arg(long, value_name = "PROJECTION.COLUMN")]
    hide: Vec<String>,
    /// Record this column's real values, although the pipeline omits or masks it. May be repeated
    #[arg(long, value_name = "PROJECTION.COLUMN")]
    keep: Vec<String>,
    /// Go on when rows lack this hidden column, as before it was added to its table. May be repeated
    #[arg(long, value_name = "PROJECTION.COLUMN")]
    allow_missing: Vec<String>,
    /// Leave this record out, such as one that the pipeline cannot read. May be repeated
    #[arg(long, value_name = "TOPIC:PARTITION:OFFSET")]
    skip: Vec<Place>,
    /// Record every byte as it is in Kafka, with the columns that the pipeline omits or masks
    #[arg(long, conflicts_with_all = ["hide", "keep", "allow_missing"])]
    raw: bool,
}

pub async fn record(env: &Env, options: Options) -> Attempt<()> {
    let pipeline = options.source.load().await?;
    let settings = KafkaSettings::from_env(env, &pipeline.name)?;
    let (group, broker) = (settings.group.clone(), KafkaBroker::new(settings)?);
    let mut notes = Vec::new();
    let output = |line: Value| print(format_args!("{line}\n"));
    let outcome =
        write((&broker, &group), &pipeline, Decoder::from_env(env)?, &options.choice, output, &mut notes).await;
    notes.iter().for_each(|note| eprintln!("note: {note}"));
    outcome
}

struct Recorder<'a, Output> {
    broker: &'a dyn Broker,
    pipeline: &'a Pipeline,
    decoder: Decoder,
    /// By projection. `None` if the projection hides nothing.
    scrubbers: Vec<Option<Scrubber<'a>>>,
    /// The schemas that have been printed.
    schemas: HashSet<SchemaId>,
    /// The transaction topics to record. Each is read with the encoding of one of its source's projections.
    transactions: Vec<String>,
    limit: u64,
    /// The records to leave out that have not come yet.
    skips: Vec<Place>,
    records: usize,
    output: Output,
    notes: &'a mut Vec<String>,
}

async fn write(
    (broker, group): (&dyn Broker, &str),
    pipeline: &Pipeline,
    decoder: Decoder,
    choice: &Choice,
    output: impl FnMut(Value) -> Result<()>,
    notes: &mut Vec<String>,
) -> Attempt<()> {
    let (hidden, stand_ins) = (Hidden::of(pipeline, choice, notes)?, StandIns::new(&pipeline.spec)?);
    let scrubbers =
        hidden.into_iter().map(|it| (!choice.raw && !it.is_empty()).then(|| Scrubber::new(it, stand_ins.clone())));
    let mut topics = topics::choose((broker, group), pipeline, choice, notes).await?;
    let transactions = topics::of_transactions((broker, group), pipeline, choice, &topics, notes).await?;
    topics.extend(transactions.clone());
    let transactions = transactions.into_keys().collect();
    let limit = choice.limit.map_or(u64::MAX, NonZeroU64::get);
    let (scrubbers, schemas, skips) = (scrubbers.collect(), HashSet::new(), choice.skip.clone());
    let mut recorder = Recorder {
        broker,
        pipeline,
        decoder,
        scrubbers,
        schemas,
        transactions,
        limit,
        skips,
        records: 0,
        output,
        notes,
    };
    let error = match recorder.all(&topics).await {
        Ok(()) => return Ok(()),
        Err(Fault::TopicChanged) => RECORDING_INCOMPLETE.error("a topic was trimmed or recreated while it was read"),
        Err(fault) => fault.into_error(),
    };
    if recorder.records > 0 {
        (recorder.output)(events_file::incomplete_line(&error))?;
    }
    Err(error.into())
}

/// Names the record, and the option that leaves it out if it cannot be hidden.
fn at_record(error: Error, place: &Place) -> Error {
    let Place { partition: Partition { topic, number }, offset } = place;
    let error = match error.is(CANNOT_HIDE) {
        true => CANNOT_HIDE.error(format_args!("{}. To leave this record out, add --skip {place}", error.message)),
        false => error,
    };
    error.within(format_args!("{topic}, partition {number}, offset {offset}"))
}

impl<Output: FnMut(Value) -> Result<()>> Recorder<'_, Output> {
    /// `topics` gives each topic's projection. One partition follows another, so that the same log gives the same file.
    async fn all(&mut self, topics: &BTreeMap<String, usize>) -> Attempt<()> {
        let (broker, names) = (self.broker, Vec::from_iter(topics.keys().cloned()));
        let described = broker.describe(names.clone()).await?;
        if described.len() < names.len() {
            return Err(Fault::TopicChanged);
        }
        let partitions = Vec::from_iter(described.iter().flat_map(|(name, topic)| topic.partitions(name)));
        // The watermarks come first, so that one beyond its partition's stable end shows an open transaction.
        let watermarks = broker.high_watermarks(partitions.clone()).await?;
        let stable = broker.bounds(partitions).await?;
        let mut bounds = stable.clone();
        for topic in &self.transactions {
            let note =
                transactions::cut((broker, &mut self.decoder), self.pipeline, topic, topics, &mut bounds).await?;
            self.notes.extend(note);
        }
        let mut remarks = BTreeMap::<_, Vec<_>>::new();
        let mut reader = broker.reader()?;
        for (partition, offsets) in &bounds {
            let is_whole = self.partition(reader.as_mut(), partition, topics[&partition.topic], offsets).await?;
            let is_open = watermarks.get(partition).is_some_and(|high| *high > stable[partition].end);
            for (applies, remark) in [
                (offsets.start > 0, "Kafka has deleted the first records, so rows may be missing from"),
                (is_open, "the recording ends at a Kafka transaction that is still open, in"),
                (!is_whole, "--limit left out the last records of"),
            ] {
                let topics = remarks.entry(remark).or_default();
                let is_new = applies && topics.last() != Some(&&*partition.topic);
                topics.extend(is_new.then_some(&*partition.topic));
            }
        }
        let now = broker.describe(names).await?;
        if !described.iter().all(|(name, topic)| now.get(name).is_some_and(|now| now.has_same_ids(topic))) {
            return Err(Fault::TopicChanged);
        }
        for scrubber in self.scrubbers.iter().flatten() {
            self.notes.extend(scrubber.finish()?);
        }
        self.notes.extend(self.skips.iter().map(|place| format!("--skip {place} matches no record that was read")));
        remarks.retain(|_, topics| !topics.is_empty());
        self.notes.extend(remarks.iter().map(|(remark, topics)| format!("{remark} {}", topics.join(", "))));
        self.notes.push(format!(
            "recorded {} of {}. They hold real data: read them before you commit them",
            count(self.records, "record"),
            count(bounds.keys().map(|partition| &partition.topic).dedup().count(), "topic")
        ));
        Ok(())
    }

    /// Returns false if the limit left records out.
    async fn partition(
        &mut self,
        reader: &mut dyn Reader,
        partition: &Partition,
        projection: usize,
        offsets: &Range<i64>,
    ) -> Attempt<bool> {
        if offsets.is_empty() {
            return Ok(true);
        }
        reader.start(partition, offsets.start)?;
        let (mut next, mut room) = (offsets.start, self.limit);
        while next < offsets.end {
            for run in fetch_expected(reader, BATCH).await?.into_iter().filter(|run| run.partition == *partition) {
                next = run.next;
                for record in run.records.into_iter().filter(|record| record.offset < offsets.end) {
                    let place = Place { partition: partition.clone(), offset: record.offset };
                    if self.skips.extract_if(.., |skip| *skip == place).count() > 0 {
                        self.notes.push(format!("--skip left out {place}, so its row may be missing or out of date"));
                        continue;
                    }
                    let Some(left) = room.checked_sub(1) else { return reader.stop(partition).map(|()| false) };
                    self.record(partition, projection, record).await.map_err(|error| at_record(error, &place))?;
                    room = left;
                }
            }
        }
        reader.stop(partition).map(|()| true)
    }

    async fn record(&mut self, partition: &Partition, projection: usize, mut record: Record) -> Result<()> {
        for id in schema_ids(&record.message).collect::<Vec<_>>() {
            if self.schemas.insert(id) {
                self.schema(id, projection).await?;
            }
        }
        if let Some(scrubber) = &mut self.scrubbers[projection]
            && !self.transactions.contains(&partition.topic)
        {
            record.message = scrubber.scrub(&mut self.decoder, &record.message).await?;
        }
        self.records += 1;
        (self.output)(events_file::record_line(partition, &record))
    }

    async fn schema(&mut self, id: SchemaId, projection: usize) -> Result<()> {
        let settings = &self.pipeline.projections()[projection];
        let reads_avro = settings.encoding == Encoding::Avro || settings.key_encoding == Some(Encoding::Avro);
        match self.decoder.fetch_schema(id).await {
            Ok(Some(found)) => {
                self.decoder.provide_schema(id, found.clone());
                let FetchedSchema { kind: schema_type, schema, references } = found;
                (self.output)(json!(Schema { schema_id: id.to_string(), schema_type, schema, references }))
            }
            Ok(None) if reads_avro => {
                Err(VARIABLE_INVALID.error("SCHEMA_REGISTRY_URL is not set, and the projection reads Avro"))
            }
            Ok(None) => Ok(()),
            // Damaged bytes can look like a schema's id. The service halts at such a record, and a test may want it.
            Err(error) if error.code.action == Action::Halt => {
                self.notes.push(format!("a record of {} will be unreadable: {error}", settings.name));
                Ok(())
            }
            Err(error) => Err(error),
        }
    }
}
