//! Applies a truncate. The record is in one partition, but removes its table's older rows from all of them.
//!
//! First the truncate is noted in every checkpoint of the topic, so that older records read later are ignored. Then the
//! older rows are deleted, one page for each call, so that other work can go in between. The checkpoint advances
//! with the last page, so a crash repeats the work.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::Ingest;
use super::collision::load_tables;
use super::fold::{Item, Origin};
use super::order::{Order, by_source};
use super::records::DecodeState;
use super::rows::{Changes, Findings};
use crate::base::error::{Attempt, Fault, TRUNCATE_UNCLEAR};
use crate::decode::{Change, Kind};
use crate::projection::stage::PartitionBatch;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::row::{self, Row, Version};
use crate::store::formats::tables::{Tables, Truncate, Truncates};
use crate::store::retry::retry_on_conflict;
use crate::store::{self, Session, transaction};

impl Ingest {
    pub(super) async fn truncate(
        &mut self,
        session: &mut dyn Session,
        part: &mut PartitionBatch,
        at: Version,
        decode_states: &[DecodeState],
    ) -> Attempt<()> {
        let context = self.context.clone();
        let projection = &context.pipeline.projections()[part.stream];
        let order = Changes::under(&part.checkpoint).order(projection);
        // A re-sent truncate keeps its first version, so it removes no more than it did the first time.
        let is_same = |known: &&Version| {
            known.epoch == at.epoch
                && by_source(&known.source, &at.source) == Some(Ordering::Equal)
                && known.source.table == at.source.table
        };
        let at = *part.checkpoint.truncated.of(&at).find(is_same).unwrap_or(&at);
        let mut tables = Tables::default();
        decode_states.iter().for_each(|decode_state| tables.merge(&decode_state.tables));
        load_tables(session, context.name(), &projection.name, &mut tables).await?;
        let truncate = Truncate { at, formerly: tables.formerly(at.source.table) };
        // A reload of the untrimmed topic brings back any row of another table that is deleted by mistake.
        let will_be_reloaded = part.checkpoint.reading_reload().is_some_and(|reload| !reload.trimmed);
        let other_table = tables.other_than(at.source.table).filter(|_| at.source.table.is_some() && !will_be_reloaded);
        let offset = part.offset();
        let after = match part.progress.truncated_to.clone().filter(|(of, _)| Some(*of) == offset) {
            Some((_, after)) => Some(after),
            None => {
                let noted = retry_on_conflict!(note(session, &part.checkpoint, &truncate, order))?;
                part.checkpoint = noted.ok_or(Fault::Fenced)?;
                None
            }
        };

        loop {
            let page = session.page(&projection.name, after.clone(), part.page, row::meta_fields()).await?;
            let mut items = Vec::new();
            for document in &page {
                let Some(row) = Row::from_document_if_ours(document)? else { continue };
                let Some(key) = row::key_of(projection, document) else { continue };
                let delete = |version| Item::new(Change::new(key, at.source, Kind::Delete), version, Origin::Truncate);
                let Some((last, _)) = row.last().filter(|(last, _)| truncate.concerns(last)) else { continue };
                if order.decide(&last, &at)?.is_lt() {
                    if let Some(other) = other_table.filter(|_| last.source.table.is_none() && row.is_live()) {
                        let own = tables.name(at.source.table).unwrap_or("a table");
                        let rows = format!("some rows of {} may be of {other}", projection.name);
                        return Err(TRUNCATE_UNCLEAR.error(format_args!("{own} was truncated, but {rows}")).into());
                    }
                    // A soft delete that is later than the truncate keeps its version, and loses its columns.
                    items.push(delete(if order.is_before(&at, &row.version) { row.version } else { at }));
                } else if row.displaced.is_some_and(|old| old.is_live() && order.is_before(&old.version, &at)) {
                    items.push(delete(at));
                }
            }
            let last = page.last().filter(|_| page.len() == part.page);
            let (mut step, decode_states) = match last {
                None => ([part.clone()], decode_states),
                Some(_) => {
                    ([PartitionBatch { next: part.checkpoint.position, records: Vec::new(), ..part.clone() }], &[][..])
                }
            };
            let (truncated, tables, is_unsplittable) = (Truncates::default(), tables.clone(), part.page == 1);
            let changes = Changes { items, truncated, tables, is_unsplittable, ..Changes::under(&part.checkpoint) };
            let changes = BTreeMap::from([(part.stream, changes)]);
            match self.commit(session, &mut step, (&changes, decode_states), &mut Findings::default(), None).await {
                Err(Fault::TooLarge) if part.page > 1 => part.page /= 2,
                outcome => {
                    outcome?;
                    [PartitionBatch { checkpoint: part.checkpoint, unsaved: part.unsaved, .. }] = step;
                    part.progress.truncated_to = offset.zip(last.map(|last| store::id(last).into()));
                    part.built = Some(page.len());
                    return Ok(());
                }
            }
        }
    }
}

/// Notes the truncate in all of the stream's checkpoints. Returns `own` as written, or `None` if it was fenced.
async fn note(
    session: &mut dyn Session,
    own: &Checkpoint,
    truncate: &Truncate,
    order: Order,
) -> Attempt<Option<Checkpoint>> {
    transaction!(session, async {
        let mut all = checkpoint::load(session, &own.pipeline, &[&own.stream]).await?;
        let Some(place) = all.iter().position(|stored| stored.token == own.token) else { return Ok(None) };
        all[place] = own.clone();
        let before = all.clone();
        for checkpoint in &mut all {
            // Of two truncates with no order between them, either will do.
            checkpoint.truncated.note(truncate.clone(), |known| order.is_before(&truncate.at, known));
        }
        // Two partitions that each have a truncate must not keep fencing each other back to their first page.
        if all != before {
            checkpoint::save(session, &mut all).await?;
        }
        Ok(Some(all.swap_remove(place)))
    })
}
