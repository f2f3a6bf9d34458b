//! Decodes one partition's records in order, as operators have amended them, and notes what they say of the topic.

use super::columns::observe;
use super::fold::{Item, Origin};
use crate::base::error::Result;
use crate::decode::{Change, Decoder, Event, Kind, Snapshot, Source};
use crate::kafka::{Message, Record};
use crate::pipeline::Projection;
use crate::store::formats::audit::Amendments;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::columns::Catalogue;
use crate::store::formats::evidence::{After, Evidence};
use crate::store::formats::row::Version;
use crate::store::formats::tables::Tables;

#[derive(Debug, Clone)]
pub struct Reading {
    epoch: i32,
    pub partition: i32,
    /// The next offset, if there is no gap.
    next: i64,
    /// Whether nothing has been read from the partition yet.
    is_new: bool,
    /// These two as they will be stored.
    pub evidence: Evidence,
    pub tables: Tables,
    /// Whether these records have passed a gap in the offsets, and whether `evidence` says what that means.
    pub has_gap: bool,
    pub is_weighed: bool,
    /// Those of marked snapshots, each with the offset of the last streamed change before it.
    pub snapshot_rows: Vec<(Version, Option<i64>)>,
    /// What these records have shown of their columns.
    pub seen: Catalogue,
    /// The offsets of the updates that have a null, which may stand for an unchanged value.
    pub blind: Vec<i64>,
}

pub enum Read {
    Changes(Vec<Item>),
    Truncate(Version),
    /// With the label that counts it.
    Ignored(&'static str),
}

impl Reading {
    pub fn new(checkpoint: &Checkpoint) -> Self {
        Self {
            epoch: checkpoint.epoch,
            partition: checkpoint.partition,
            next: checkpoint.position,
            is_new: checkpoint.evidence.opening.is_none() && checkpoint.offset == checkpoint.first_seen.start,
            evidence: checkpoint.evidence.clone(),
            tables: checkpoint.tables.clone(),
            has_gap: false,
            is_weighed: false,
            snapshot_rows: Vec::new(),
            seen: Catalogue::default(),
            blind: Vec::new(),
        }
    }

    /// Moves on to an offset.
    pub fn reach(&mut self, offset: i64) {
        if offset > std::mem::replace(&mut self.next, offset) {
            self.has_gap = true;
            let gaps = self.evidence.gaps.get_or_insert_default();
            gaps.end = gaps.end.max(offset);
        }
    }

    /// The items are of the batch's first part.
    pub async fn read(
        &mut self,
        decoder: &mut Decoder,
        projection: &Projection,
        amendments: &Amendments,
        record: &Record,
    ) -> Result<Read> {
        self.reach(record.offset);
        self.next += 1;
        let deleted = self.evidence.deleted.take();
        let Some(message) = amendments.message(self.partition, record) else {
            self.pass(decoder, projection, record).await?;
            return Ok(Read::Ignored("skipped"));
        };
        let place = self.place(record);
        let version = |source, event| Version { source, event, ..place };
        let changes = match decoder.decode(projection, &message).await? {
            Event::Changes(changes) => changes,
            Event::NotARow(reason) => return Ok(Read::Ignored(reason)),
            Event::Truncate { source } => {
                self.note(version(source, None));
                self.note_table(decoder, projection, &message, &version(source, None)).await?;
                return Ok(Read::Truncate(version(source, None)));
            }
        };
        if let [change] = &changes[..]
            && change.kind == Kind::Delete
        {
            let place = |offset| Some((offset, crc32fast::hash(change.key.as_bytes())));
            // A tombstone has no position, so it would pass for new where the delete before it was sent again.
            if change.source.position.is_some() {
                self.evidence.deleted = place(record.offset);
            } else if deleted == place(record.offset - 1) && message.value.is_none() {
                return Ok(Read::Ignored("tombstone"));
            }
        }
        let first = version(changes.first().map_or_else(Source::default, |change| change.source), None);
        self.note(first);
        observe::note(&mut self.seen, &mut self.evidence.layouts, projection, (&changes, &decoder.shape), &first);
        let has_null = || decoder.shape.columns.iter().any(|column| column.kind.is_none());
        self.blind.extend((decoder.shape.may_null_unchanged && has_null()).then_some(record.offset));
        self.note_table(decoder, projection, &message, &first).await?;
        let is_pair = changes.len() > 1;
        let item = |change: Change| {
            let (version, is_stray) = (version(change.source, change.event), is_pair && change.kind == Kind::Delete);
            Item { is_stray, ..Item::new(change, version, Origin::Batch) }
        };
        Ok(Read::Changes(changes.into_iter().map(item).collect()))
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

    /// For a record that an operator skipped. It may still be the one that marks a snapshot's start or end.
    pub async fn pass(&mut self, decoder: &mut Decoder, projection: &Projection, record: &Record) -> Result<()> {
        let source = decoder.source(projection, &record.message).await?;
        if source.snapshot.is_some() {
            self.note(Version { source, ..self.place(record) });
        }
        Ok(())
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
            // A tombstone names no connector.
            None if !version.source.is_blank() => evidence.streamed = Some(version),
            None | Some(Snapshot::Unmarked) => {}
            Some(_) => self.snapshot_rows.push((version, streamed.filter(|offset| *offset < version.offset))),
        }
    }
}
