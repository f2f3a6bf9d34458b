//! Replaces the hidden columns' values in a record's value, key and headers.
//!
//! It fails rather than pass on what it does not understand. A record must be readable by its projection, and must
//! still be the same change to the same row afterwards.

use std::cell::RefCell;
use std::collections::BTreeSet;

use itertools::Itertools;

use super::hidden::Hidden;
use super::stand_in::StandIns;
use crate::base::error::{Action, CANNOT_HIDE, Result};
use crate::base::value::Key;
use crate::decode::{Decoder, EVENT_TIME_HEADER, Event, Kind, Part, Replacement, replace_columns};
use crate::kafka::Message;
use crate::pipeline::Projection;
use crate::pipeline::spec::{Encoding, Format, Updates};

/// The headers that hold a key.
const KEY_HEADERS: [&str; 2] = ["__debezium.oldkey", "__debezium.newkey"];
/// The other headers that the service reads. The rest are dropped, because a connector can copy any column into one.
const PLAIN_HEADERS: [&str; 3] = [EVENT_TIME_HEADER, "__key_schema_id", "__value_schema_id"];

pub struct Scrubber<'a> {
    hidden: Hidden<'a>,
    stand_ins: StandIns,
    /// The columns whose stand-ins the projection could not read. They get null instead.
    unfit: BTreeSet<String>,
    /// The hidden columns that the last rewritten value had, and those that any record had.
    present: RefCell<BTreeSet<String>>,
    seen: BTreeSet<String>,
    /// The columns that had a value of a kind that has no stand-in.
    emptied: RefCell<BTreeSet<String>>,
    has_rows: bool,
}

/// What must stay the same: a row's key, whether the row is deleted, the source's position and the event time.
type Effect<'a> = (Option<&'a Key>, bool, Option<i64>, Option<i64>);

fn effect(event: &Event) -> Vec<Effect<'_>> {
    match event {
        Event::Changes(changes) => {
            changes.iter().map(|it| (Some(&it.key), it.kind == Kind::Delete, it.source.position, it.event)).collect()
        }
        Event::Truncate { source } => vec![(None, true, source.position, None)],
        Event::NotARow(_) => Vec::new(),
    }
}

impl<'a> Scrubber<'a> {
    pub fn new(hidden: Hidden<'a>, stand_ins: StandIns) -> Self {
        let (unfit, present, seen, emptied) = Default::default();
        Self { hidden, stand_ins, unfit, present, seen, emptied, has_rows: false }
    }

    pub async fn scrub(&mut self, decoder: &mut Decoder, message: &Message) -> Result<Message> {
        let projection = self.hidden.projection;
        let name = &projection.name;
        let original = decoder.decode(projection, message).await.map_err(|error| match error.code.action {
            Action::Halt => CANNOT_HIDE.error(format_args!("{name} hides columns, and cannot read this: {error}")),
            _ => error,
        })?;
        if let Event::NotARow(what @ ("message" | "schema-change")) = original {
            return Err(CANNOT_HIDE.error(format_args!("{name} hides columns, and a {what} record can quote them")));
        }
        let mut scrubbed = self.attempt(decoder, message, &original, &self.unfit).await?;
        let present = self.present.take();
        self.check_names(&original, &present)?;
        if scrubbed.is_none() {
            // Find the columns at fault: each keeps its stand-in in turn, while the others are null.
            for column in &present {
                let others = present.iter().filter(|other| *other != column).cloned().collect();
                if self.attempt(decoder, message, &original, &others).await?.is_none() {
                    self.unfit.insert(column.clone());
                }
            }
            scrubbed = self.attempt(decoder, message, &original, &self.unfit).await?;
        }
        let Some(scrubbed) = scrubbed else {
            let columns = present.iter().join(", ");
            return Err(CANNOT_HIDE.error(format_args!("{name} could not read this without its values of [{columns}]")));
        };
        self.seen.extend(present);
        Ok(scrubbed)
    }

    /// A whole row that lacks a hidden column may have it under another name, after a rename or a typing mistake.
    fn check_names(&mut self, event: &Event, present: &BTreeSet<String>) -> Result<()> {
        let Event::Changes(changes) = event else { return Ok(()) };
        let (projection, is_row) = (self.hidden.projection, changes.iter().any(|change| change.kind != Kind::Delete));
        self.has_rows |= is_row;
        let is_whole = matches!(projection.format, Format::Debezium | Format::DebeziumFlat)
            && !projection.is_schemaless()
            && projection.updates == Updates::Whole;
        match self.hidden.required.iter().find(|column| is_row && is_whole && !present.contains(*column)) {
            Some(column) => Err(CANNOT_HIDE.error(format_args!(
                "the row has no column {column:?} to hide. If the column has another name, hide that name. If the \
                 table lacked it at the time, add --allow-missing {}.{column}",
                projection.name
            ))),
            None => Ok(()),
        }
    }

    /// The scrubbed record, unless that would be another change. The columns in `nulled` get no stand-in.
    async fn attempt(
        &self,
        decoder: &mut Decoder,
        message: &Message,
        original: &Event,
        nulled: &BTreeSet<String>,
    ) -> Result<Option<Message>> {
        let (projection, headers) = (self.hidden.projection, &message.headers);
        let is_needed = projection.needed();
        let column = |member: &str| {
            let column = self.hidden.column(member)?;
            self.present.borrow_mut().insert(column.clone());
            Some(column)
        };
        let value = |column: &str, raw: &str| match is_needed(column) && !nulled.contains(column) {
            true => {
                let stand_in = self.stand_ins.of(raw);
                self.emptied.borrow_mut().extend((stand_in == "null").then(|| column.to_owned()));
                stand_in
            }
            false => "null".to_owned(),
        };
        let in_value = |text: &str| replace_columns(projection, text, Replacement { column: &column, value: &value });
        let value = match message.value.as_deref() {
            Some(bytes) if !matches!(bytes, b"" | b"null") => {
                let Some(value) = decoder.rewrite(Part::Value, bytes, headers, in_value).await? else {
                    return Ok(None);
                };
                Some(value)
            }
            tombstone => tombstone.map(<[u8]>::to_vec),
        };
        let key = match message.key.as_deref() {
            Some(bytes) => decoder.rewrite(Part::Key, bytes, headers, |text| self.key(text)).await?,
            None => None,
        };
        let header = |(name, bytes): &(String, Vec<u8>)| match KEY_HEADERS.contains(&name.as_str()) {
            true => Some((name.clone(), self.key(str::from_utf8(bytes).ok()?)?.into_bytes())),
            false => PLAIN_HEADERS.contains(&name.as_str()).then(|| (name.clone(), bytes.clone())),
        };
        let scrubbed = Message { key, value, headers: headers.iter().filter_map(header).collect() };
        match decoder.decode(projection, &scrubbed).await {
            Err(error) if error.code.action != Action::Halt => Err(error),
            decoded => Ok(decoded.is_ok_and(|event| effect(&event) == effect(original)).then_some(scrubbed)),
        }
    }

    /// A record's key can have more columns than the projection's. They always get stand-ins, because they tell rows
    /// apart. `None` drops a key that does not name its columns, as `7_north`, and that the service does not read.
    fn key(&self, text: &str) -> Option<String> {
        let projection = self.hidden.projection;
        let has_envelope = matches!(projection.format, Format::Debezium | Format::GoldenGate);
        if projection.key == ["_id"] {
            return Some(text.to_owned());
        }
        let json = serde_json::from_str::<serde_json::Value>(text).unwrap_or_default();
        if !json.get("payload").filter(|_| json.get("schema").is_some()).unwrap_or(&json).is_object() {
            return (!has_envelope && projection.key.len() == 1 && !text.contains("Struct{")).then(|| text.to_owned());
        }
        let as_row = Projection { format: Format::Basic, ..Projection::default() };
        let (column, value) = (|member: &str| self.hidden.column(member), |_: &str, raw: &str| self.stand_ins.of(raw));
        replace_columns(&as_row, text, Replacement { column: &column, value: &value })
    }

    /// Notes on what was hidden. Fails if no row had a column that is to be hidden.
    pub fn finish(&self) -> Result<Vec<String>> {
        let (projection, is_needed) = (self.hidden.projection, self.hidden.projection.needed());
        let name = &projection.name;
        if let Some(column) = self.hidden.required.iter().find(|it| self.has_rows && !self.seen.contains(*it)) {
            return Err(CANNOT_HIDE.error(format_args!(
                "no row of {name} has a column {column:?} to hide, so the output may show it under another name; \
                 delete the output. If the name is right, add --allow-missing {name}.{column}"
            )));
        }
        let (read, unread): (Vec<_>, Vec<_>) = self.seen.iter().partition(|column| is_needed(column));
        let emptied = &*self.emptied.borrow() | &self.unfit;
        let (nulled, read): (Vec<_>, Vec<_>) = read.into_iter().partition(|column| emptied.contains(*column));
        let made_up = match projection.encoding {
            Encoding::Avro => "has made-up text and integers, and empty values of other types such as JSON",
            _ => "has made-up values",
        };
        let made_up = format!("{made_up}, so what the pipeline derives from them is made up too");
        let null = "has null where no made-up value fits, so what the pipeline derives from them differs";
        let notes = [(unread, "has no values"), (read, &made_up), (nulled, null)];
        let notes = notes.into_iter().filter(|(columns, _)| !columns.is_empty());
        let names = |columns: Vec<&String>| columns.iter().map(|column| format!("{name}.{column}")).join(", ");
        Ok(notes.map(|(columns, what)| format!("for {}, the recording {what}", names(columns))).collect())
    }
}
