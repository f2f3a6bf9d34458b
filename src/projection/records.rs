//! The first step of ingest: decodes one partition's records in order, applying operators' skips and replacements.
//!
//! It also notes what the records reveal about the topic: offset gaps, snapshot markers, tables and columns.

use super::columns::observe;
use super::fold::{Item, Origin};
use super::redaction;
use crate::base::error::{Action, Result};
use crate::base::value::Key;
use crate::decode::{Change, Decoder, Event, Kind, Shape, Snapshot, Source, Unchanged};
use crate::kafka::{Message, Record};
use crate::pipeline::Projection;
use crate::store::formats::audit::{ErasedChange, Overrides};
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::columns::Catalogue;
use crate::store::formats::erasure::Subject;
use crate::store::formats::evidence::{After, Evidence};
use crate::store::formats::row::Version;
use crate::store::formats::tables::Tables;

/// The state of decoding a run of one partition's records. It starts from the checkpoint and is saved with the batch.
#[derive(Debug, Clone)]
pub struct DecodeState {
    epoch: i32,
    pub partition: i32,
    /// The offset that the next record will have, unless there is a gap.
    next: i64,
    /// Whether nothing has been read from the partition yet.
    is_new: bool,
    /// The new `evidence` and `tables` for the checkpoint.
    pub evidence: Evidence,
    pub tables: Tables,
    /// Whether these records had a gap in their offsets.
    pub has_gap: bool,
    /// Whether `GapCheck::check_gap` has recorded in `evidence` how long the topic had gone unread at that gap.
    pub is_gap_checked: bool,
    /// The rows of snapshots that have markers, each with the offset of the last streamed change before it.
    pub snapshot_rows: Vec<(Version, Option<i64>)>,
    /// The columns and types seen in these records.
    pub seen: Catalogue,
    /// The offsets of updates without an old row that contain a null, which may stand for an unchanged value.
    pub ambiguous_nulls: Vec<i64>,
    /// The next record, if it has been decoded already.
    pub decoded: Option<Box<(Event, Shape)>>,
}

pub enum DecodedRecord {
    Changes(Vec<Item>),
    Truncate(Version),
    /// The record changes no row. Holds the reason, which is a metric label.
    Ignored(&'static str),
}

/// An upsert without any column.
pub(super) fn no_values() -> Kind {
    Kind::Upsert { columns: Default::default(), unchanged: Unchanged::Named(Vec::new()) }
}

fn key_hash(change: &Change) -> u32 {
    crc32fast::hash(change.key.as_bytes())
}

/// `Evidence::deleted` after the record at `offset`, which has these changes.
pub fn as_delete(offset: i64, changes: &[Change]) -> Option<(i64, u32)> {
    let [change] = changes else { return None };
    (change.kind == Kind::Delete && change.source.position.is_some()).then(|| (offset, key_hash(change)))
}

/// The changes of a record, even one that cannot be applied: its key alone, or its value alone, may still name the row.
/// `None` if they do not, and for a truncate. Fails only in an outage.
pub async fn identify(
    decoder: &mut Decoder,
    projection: &Projection,
    message: &Message,
) -> Result<Option<Vec<Change>>> {
    match decoder.decode(projection, message).await {
        Ok(Event::Changes(changes)) => return Ok(Some(changes)),
        Ok(Event::NotARow(_)) => return Ok(Some(Vec::new())),
        Ok(Event::Truncate { .. }) => return Ok(None),
        Err(error) if error.code.action != Action::Halt => return Err(error),
        Err(_) => {}
    }
    let untimed = Projection { event_time: None, order_by: Default::default(), ..projection.clone() };
    for part in [Message { value: None, ..message.clone() }, Message { key: None, ..message.clone() }] {
        match decoder.decode(&untimed, &part).await {
            Ok(Event::Changes(mut changes)) => {
                // The key alone reads as a tombstone, but the record has a value.
                changes
                    .iter_mut()
                    .filter(|it| part.value.is_none() && it.moved.is_none())
                    .for_each(|it| it.kind = no_values());
                return Ok(Some(changes));
            }
            Err(error) if error.code.action != Action::Halt => return Err(error),
            _ => {}
        }
    }
    Ok(None)
}

impl DecodeState {
    pub fn new(checkpoint: &Checkpoint) -> Self {
        Self {
            epoch: checkpoint.epoch,
            partition: checkpoint.partition,
            next: checkpoint.position,
            is_new: checkpoint.evidence.opening.is_none() && checkpoint.offset == checkpoint.first_seen.start,
            evidence: checkpoint.evidence.clone(),
            tables: checkpoint.tables.clone(),
            has_gap: false,
            is_gap_checked: false,
            snapshot_rows: Vec::new(),
            seen: Catalogue::default(),
            ambiguous_nulls: Vec::new(),
            decoded: None,
        }
    }

    /// Advances to an offset, and notes a gap if that is beyond the expected one.
    pub fn reach(&mut self, offset: i64) {
        if offset > std::mem::replace(&mut self.next, offset) {
            self.has_gap = true;
            let gaps = self.evidence.gaps.get_or_insert_default();
            gaps.end = gaps.end.max(offset);
        }
    }

    /// Decodes the next record. The items have `part` 0, which the caller corrects in a batch of several partitions.
    pub async fn read(
        &mut self,
        decoder: &mut Decoder,
        projection: &Projection,
        overrides: &Overrides,
        record: &Record,
    ) -> Result<DecodedRecord> {
        self.reach(record.offset);
        self.next += 1;
        let deleted = self.evidence.deleted.take();
        let Some(message) = overrides.message(self.partition, record) else {
            self.note_skipped(decoder, projection, record).await?;
            return Ok(DecodedRecord::Ignored("skipped"));
        };
        let replacement = overrides.replacement(self.partition, record);
        if let Some(entry) = replacement.filter(|entry| !entry.erased.is_empty()) {
            let original = identify(decoder, projection, &record.message).await?.unwrap_or_default();
            return Ok(DecodedRecord::Changes(self.erased_replacement(&entry.erased, &original, record)));
        }
        let results = replacement.map_or(Ok(None), |entry| redaction::results(projection, entry))?;
        let place = self.place(record);
        let version = |source, event| Version { source, event, ..place };
        let event;
        match self.decoded.take() {
            Some(decoded) => (event, decoder.shape) = *decoded,
            None => event = decoder.decode(projection, &message).await?,
        }
        let changes = match event {
            Event::Changes(changes) => changes,
            Event::NotARow(reason) => return Ok(DecodedRecord::Ignored(reason)),
            Event::Truncate { source } => {
                self.note(version(source, None));
                self.note_table(decoder, projection, &message, &version(source, None)).await?;
                return Ok(DecodedRecord::Truncate(version(source, None)));
            }
        };
        // Ignore the tombstone right after a delete. It has no source position, so it would look like a new change even
        // if the delete was re-sent.
        self.evidence.deleted = as_delete(record.offset, &changes);
        if let ([change], None) = (&changes[..], &message.value)
            && deleted == Some((record.offset - 1, key_hash(change)))
        {
            return Ok(DecodedRecord::Ignored("tombstone"));
        }
        let first = version(changes.first().map_or_else(Source::default, |change| change.source), None);
        self.note(first);
        observe::note(&mut self.seen, &mut self.evidence.layouts, projection, (&changes, &decoder.shape), &first);
        let has_null = || decoder.shape.columns.iter().any(|column| column.kind.is_none());
        self.ambiguous_nulls.extend((decoder.shape.may_null_unchanged && has_null()).then_some(record.offset));
        self.note_table(decoder, projection, &message, &first).await?;
        let is_pair = changes.len() > 1;
        let item = |change: Change| {
            let (version, is_one_record_delete) =
                (version(change.source, change.event), is_pair && change.kind == Kind::Delete);
            let is_needed = overrides.has_erasures && !is_one_record_delete;
            let record_key = message.key.as_deref().filter(|_| is_needed).map(Subject::of_record);
            Item {
                is_one_record_delete,
                results: results.clone(),
                record_key,
                ..Item::new(change, version, Origin::Batch)
            }
        };
        Ok(DecodedRecord::Changes(changes.into_iter().map(item).collect()))
    }

    /// The changes of a replaced record whose row has since been erased.
    fn erased_replacement(&mut self, changes: &[ErasedChange], original: &[Change], record: &Record) -> Vec<Item> {
        let place = self.place(record);
        let version = |erased: &ErasedChange| Version { source: erased.source, event: erased.event, ..place };
        changes.first().into_iter().for_each(|first| self.note(version(first)));
        let item = |erased: &ErasedChange| {
            // The settings may since have given the record another key.
            let key =
                if let ([own], [_]) = (original, changes) { own.key.clone() } else { Key::from_bytes(&erased.key)? };
            let change = Change::new(key, erased.source, no_values());
            Some(Item::new(change, version(erased), Origin::Batch).erased())
        };
        changes.iter().filter_map(item).collect()
    }

    async fn note_table(
        &mut self,
        decoder: &mut Decoder,
        projection: &Projection,
        message: &Message,
        version: &Version,
    ) -> Result<()> {
        if !self.tables.note(version) {
            self.tables.add(version, decoder.table(projection, message).await?);
        }
        Ok(())
    }

    /// Handles a record that an operator skipped, which may still be a snapshot's start or end marker.
    pub async fn note_skipped(
        &mut self,
        decoder: &mut Decoder,
        projection: &Projection,
        record: &Record,
    ) -> Result<()> {
        let source = decoder.source(projection, &record.message).await?;
        if source.snapshot.is_some() {
            self.note(Version { source, ..self.place(record) });
        }
        Ok(())
    }

    /// The place of the record last read, with the source position of the last streamed change up to there.
    pub fn reached(&self, record: &Record) -> Version {
        Version { source: self.evidence.streamed.map(|last| last.source).unwrap_or_default(), ..self.place(record) }
    }

    fn place(&self, record: &Record) -> Version {
        let (epoch, partition) = (self.epoch, self.partition);
        Version { epoch, partition, offset: record.offset, time: record.time, ..Version::default() }
    }

    fn note(&mut self, version: Version) {
        let evidence = &mut self.evidence;
        if std::mem::take(&mut self.is_new) {
            evidence.opening = Some(version);
        }
        for doubt in &mut evidence.doubts {
            if let After::Hole { offset, next: next @ None, .. } = &mut doubt.after
                && version.offset >= *offset
            {
                *next = Some(version);
            }
        }
        if let Some(table) =
            version.source.table.filter(|table| evidence.tables.len() < 2 && !evidence.tables.contains(table))
        {
            evidence.tables.push(table);
        }
        let streamed = evidence.streamed.map(|streamed| streamed.offset);
        match version.source.snapshot {
            // A tombstone has no `source`, so it does not count as a streamed change.
            None if !version.source.is_blank() => evidence.streamed = Some(version),
            None | Some(Snapshot::Unmarked) => {}
            Some(_) => self.snapshot_rows.push((version, streamed.filter(|offset| *offset < version.offset))),
        }
    }
}
