//! Drafts one projection from a topic's sample: its format, key, columns and casts. It then decodes the sample with
//! that projection, to warn of records that would halt it.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};

use bson::{RawBson, RawBsonRef, RawDocument};

use super::history::History;
use super::key::{self, commonest};
use super::partitions::Topics;
use super::probe::{self, Found, Probed};
use super::sample::Sample;
use super::secrets::looks_secret;
use super::toast::{self, Origin};
use super::transactions;
use super::types::{self, Advice};
use crate::base::error::{BAD_KEY, Error, Result};
use crate::base::value::{Key, field, fields};
use crate::decode::{Decoder, Event};
use crate::kafka::Message;
use crate::pipeline::spec::{Cast, Format, OnTruncate, Spec};
use crate::pipeline::{self, Projection};

pub struct Table {
    /// For a partitioned table, `topic` is the table's name and `topics` is what to read.
    pub projection: Projection,
    pub topics: Option<Topics>,
    pub history: History,
    pub columns: Vec<Column>,
    /// Whether the topic holds more records than the sample.
    pub is_partial: bool,
    /// Comments to write above the projection.
    pub remarks: Vec<String>,
    /// What the user should act on, such as what is likely to halt the topic.
    pub warnings: Vec<String>,
    /// The key looks secret. Documents would show it as their `_id`, so no view uses this table.
    pub has_secret_key: bool,
    pub is_postgres: bool,
    /// The source's time of the newest sampled change that names no transaction.
    pub unlabelled_at: Option<i64>,
}

pub struct Column {
    pub name: String,
    /// Without nulls.
    pub values: Vec<RawBson>,
    distinct: OnceCell<HashSet<Key>>,
}

impl Column {
    /// The distinct values, compared as a join compares them.
    pub fn distinct(&self) -> &HashSet<Key> {
        self.distinct
            .get_or_init(|| self.values.iter().filter_map(|value| Key::new([value.as_raw_bson_ref()])).collect())
    }
}

type Changes<'a> = [(&'a Message, Box<Found>)];

impl Table {
    /// The inner error says why the topic cannot be a projection.
    pub async fn from_sample(sample: &Sample, decoder: &mut Decoder) -> Result<Result<Self, String>> {
        let (mut changes, mut others) = (Vec::new(), Vec::new());
        for message in &sample.messages {
            match probe::value(decoder, message.value.as_deref().unwrap_or_default()).await? {
                Probed::Change(found) => changes.push((message, found)),
                Probed::Tombstone => {}
                Probed::NotARow(what) => others.push(format!("it holds {what} records, not rows")),
                Probed::Unreadable(error) => others.push(format!("its records cannot be read ({error})")),
            }
        }
        // A flattened Debezium topic may mark only its deletes, so that its other records look like `basic`.
        let is_flat = changes.iter().any(|(_, found)| found.format == Format::DebeziumFlat);
        for (_, found) in changes.iter_mut().filter(|(_, found)| is_flat && found.format == Format::Basic) {
            (found.format, found.origin) = (Format::DebeziumFlat, Origin::Unknown);
        }
        let Some(((format, encoding), _)) = commonest(changes.iter().map(|(_, found)| (found.format, found.encoding)))
        else {
            return Ok(Err(commonest(others).map_or("it holds no rows yet".to_owned(), |(why, _)| why)));
        };
        changes.retain(|(_, found)| (found.format, found.encoding) == (format, encoding));
        let keys = changes.iter().filter_map(|(message, _)| message.key.as_deref().filter(|key| !key.is_empty()));
        let key_encoding = commonest(keys.map(probe::encoding)).map(|(of_keys, _)| of_keys);
        let key_encoding = key_encoding.filter(|of_keys| *of_keys != encoding && format != Format::GoldenGate);
        let rows: Vec<_> = changes.iter().filter_map(|(_, found)| found.row.as_deref()).collect();
        let topic = sample.topic.clone();
        let mut table = Self {
            projection: Projection { topic, format, encoding, key_encoding, ..Default::default() },
            topics: None,
            history: History::default(),
            columns: columns(&rows),
            is_partial: sample.is_partial,
            remarks: Vec::new(),
            warnings: Vec::new(),
            has_secret_key: false,
            unlabelled_at: None,
            is_postgres: changes.iter().any(|(_, found)| matches!(found.origin, Origin::Postgres(_))),
        };
        if let Some(key) = stated_key(&changes, decoder).await? {
            table.projection.key = key;
        } else if let Some(key) = key::guessed(&sample.topic, &rows) {
            table.warnings.push(format!("the records' keys name no columns, so `key: [{}]` is a guess", key[0]));
            table.projection.key = key;
        } else {
            let fix = "give the table a primary key, or set the connector's message.key.columns";
            return Ok(Err(format!("its records have no key that tells their columns; {fix}")));
        }
        table.note_lost_columns(&rows);
        table.leave_out_secrets();
        if let Some((message, found)) = changes.iter().rfind(|(_, found)| found.row.is_some()) {
            let record = message.value.as_deref().unwrap_or_default();
            table.warnings.extend(toast::warning(&found.origin, &table.columns, record));
        }
        match changes.iter().all(|(_, found)| found.has_schema) {
            true => table.cast_key(changes[0].0, decoder).await?,
            false => table.cast_columns(),
        }
        let alone = Projection { name: "alone".to_owned(), ..table.projection.clone() };
        let spec = Spec { projections: vec![alone], ..Spec::default() };
        if let Err(error) = pipeline::from_spec("alone".to_owned(), spec) {
            return Ok(Err(error.message.replace("spec.projections[0].", "its ")));
        }
        table.try_on(sample, decoder).await?;
        table.unlabelled_at = transactions::last_unlabelled(sample, &table.projection, decoder).await?;
        table.projection.source = sample.connector.clone();
        Ok(Ok(table))
    }

    /// The projection as the draft has it.
    pub fn drafted(&self) -> Projection {
        let (projection, topic) = (self.projection.clone(), String::new());
        match &self.topics {
            Some(Topics::Pattern(pattern)) => Projection { topic, topic_pattern: Some(pattern.clone()), ..projection },
            Some(Topics::Listed(topics)) => Projection { topic, topics: topics.clone(), ..projection },
            None => projection,
        }
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// Warns of columns that the last row lacks: a pipeline halts if it uses a column that was dropped or renamed.
    fn note_lost_columns(&mut self, rows: &[&RawDocument]) {
        let is_relational = self.projection.format == Format::Debezium && !self.projection.is_schemaless();
        let is_lost = |column: &Column| rows.last().is_some_and(|last| field(last, &column.name).is_none());
        let lost =
            Vec::from_iter(self.columns.iter().filter(|it| is_relational && is_lost(it)).map(|it| it.name.clone()));
        if !lost.is_empty() {
            self.warnings.push(format!(
                "its last row lacks {}. If a column was renamed, add `aliases: {{NEW_NAME: [OLD_NAME]}}`; if it was dropped, \
                 do not name it. Otherwise the pipeline halts",
                lost.join(", ")
            ));
        }
    }

    /// Lists only the non-secret columns in `columns`, so that the secrets never reach MongoDB.
    fn leave_out_secrets(&mut self) {
        let key = &self.projection.key;
        if let Some(column) = self.columns.iter().find(|column| key.contains(&column.name) && looks_secret(column)) {
            self.has_secret_key = true;
            self.warnings.push(format!(
                "its key {} looks secret. A key is always stored, so remove the projection unless you need it; no view \
                 uses it",
                column.name
            ));
        }
        let secrets = self.columns.extract_if(.., |column| !key.contains(&column.name) && looks_secret(column));
        let secrets: Vec<_> = secrets.map(|column| column.name).collect();
        if secrets.is_empty() {
            return;
        }
        let unseen = key.iter().filter(|name| self.column(name).is_none());
        self.projection.columns = Some(unseen.chain(self.columns.iter().map(|column| &column.name)).cloned().collect());
        self.warnings.push(format!(
            "what looks secret is left out: {}. Only what `columns` lists is stored, so add to it any column that the \
             sample lacks or the table gains",
            secrets.join(", ")
        ));
    }

    fn cast_columns(&mut self) {
        let mut suggested = Vec::new();
        for column in &self.columns {
            match types::advise(column) {
                // Only suggest a cast on a key column: it can merge two keys, as when it drops microseconds.
                Some(Advice::Cast(target)) if self.projection.key.contains(&column.name) => {
                    suggested.push(format!("{}: {}", column.name, Cast { target, or_null: false }));
                }
                Some(Advice::Cast(target)) => {
                    self.projection.types.insert(column.name.clone(), Cast { target, or_null: false });
                }
                Some(Advice::Suggest(cast)) => suggested.push(format!("{}: {cast}", column.name)),
                None => {}
            }
        }
        if !self.projection.types.is_empty() {
            self.remarks.push("The records have no schema, so `types` follows how their values are spelt.".to_owned());
        }
        if !suggested.is_empty() {
            self.remarks.push(format!("If the table agrees, add to `types`: {{{}}}", suggested.join(", ")));
        }
    }

    /// If the value has a schema and the key does not, finds the casts that make the key agree with the row.
    async fn cast_key(&mut self, message: &Message, decoder: &mut Decoder) -> Result<()> {
        if !probe::decode(decoder, &self.projection, message).await?.is_err_and(|error| error.is(BAD_KEY)) {
            return Ok(());
        }
        for name in self.projection.key.clone() {
            for target in self.column(&name).map(types::for_key).unwrap_or_default() {
                let cast = Cast { target, or_null: false };
                let (key, types) = (vec![name.clone()], [(name.clone(), cast)].into());
                if probe::decode(decoder, &Projection { key, types, ..self.projection.clone() }, message).await?.is_ok()
                {
                    self.projection.types.insert(name, cast);
                    break;
                }
            }
        }
        Ok(())
    }

    async fn try_on(&mut self, sample: &Sample, decoder: &mut Decoder) -> Result<()> {
        let mut failures = Vec::<Error>::new();
        for message in &sample.messages {
            match probe::decode(decoder, &self.projection, message).await? {
                Ok(event) => {
                    self.history.note(&event);
                    if matches!(event, Event::Truncate { .. }) {
                        self.projection.on_truncate = OnTruncate::Apply;
                    }
                }
                Err(error) => failures.push(error),
            }
        }
        for message in &sample.last {
            let event = probe::decode(decoder, &self.projection, message).await?;
            event.iter().for_each(|event| self.history.note_later(event));
        }
        if self.projection.on_truncate == OnTruncate::Apply {
            self.remarks
                .push("The topic holds a truncate. Without `onTruncate: apply` it would halt there.".to_owned());
        }
        if let Some(first) = failures.first() {
            let (failed, all) = (failures.len(), sample.messages.len());
            self.warnings.push(format!("{failed} of its first {all} records would halt it, the first with {first}"));
        }
        Ok(())
    }
}

/// The rows' columns with their values, in order of first appearance.
fn columns(rows: &[&RawDocument]) -> Vec<Column> {
    let (mut columns, mut places) = (Vec::new(), HashMap::new());
    for (name, value) in rows.iter().flat_map(|row| fields(row)) {
        let place = *places.entry(name.as_str()).or_insert_with(|| {
            columns.push(Column { name: name.as_str().to_owned(), values: Vec::new(), distinct: OnceCell::new() });
            columns.len() - 1
        });
        columns[place].values.extend((value != RawBsonRef::Null).then(|| value.into()));
    }
    columns
}

async fn stated_key(changes: &Changes<'_>, decoder: &mut Decoder) -> Result<Option<Vec<String>>> {
    if let Some(told) = changes.iter().find_map(|(_, found)| found.key.clone().filter(|key| !key.is_empty())) {
        return Ok(Some(told));
    }
    let (mut named, mut bare) = (Vec::new(), Vec::new());
    for (message, found) in changes {
        let (bytes, row) = (message.key.as_deref().unwrap_or_default(), found.row.as_deref());
        let object = probe::object(decoder, bytes).await?;
        match key::named(bytes, object.as_deref(), row) {
            Some(columns) => named.push(columns),
            None => bare.extend(row.filter(|_| !bytes.is_empty()).map(|row| (bytes, row))),
        }
    }
    Ok(commonest(named).map(|(columns, _)| columns).or_else(|| key::from_joined_values(&bare)))
}
