//! The sweep: a scan of all of a projection's rows, one page at a time between live batches.
//!
//! At the end of a reload, it keeps, replaces or removes the rows that the reload did not reach. After a snapshot, it
//! counts the rows that are older than the snapshot.

use std::collections::BTreeMap;

use bson::{RawBson, RawBsonRef, RawDocument};

use super::Ingest;
use super::columns::observe;
use super::columns::save::update_catalogue;
use super::fold::Fold;
use super::order::Order;
use super::rows::{Writer, apply_settings};
use crate::base::error::{Attempt, Fault, ROW_NOT_UNIQUE};
use crate::base::value::{Key, field};
use crate::projection::stage::PartitionBatch;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::columns::Catalogue;
use crate::store::formats::reload::{self, Reload};
use crate::store::formats::row::{self, Row};
use crate::store::formats::skipped;
use crate::store::formats::snapshot::{State, Sweep};
use crate::store::formats::tables::Truncates;
use crate::store::{self, MAX_READ_BYTES, Query, Session, finish};

/// What becomes of a row that a reload did not reach.
#[derive(Debug, PartialEq)]
enum SweepAction {
    Stays,
    /// The row stays, and the projection is incomplete.
    Unconfirmed,
    /// The row's draft replaces it.
    Replaced,
    /// The row was pruned and stays deleted, but its soft delete marker gets the draft's values.
    Refilled,
    Removed,
}

/// Decides about an unreached row. A draft means that the topic has the key, but only in records older than the row.
fn sweep_action(row: &Row, draft: Option<&Row>, reload: &Reload, sweep: &Sweep, epoch: i32) -> SweepAction {
    let (request, version) = (&reload.request, &row.version);
    let is_in_range = version.epoch == epoch && sweep.is_in_range(version);
    // If retention deleted the row's record, a draft comes from older records in a partition that the key had left.
    let is_trimmed = reload.trimmed && version.epoch == epoch && !is_in_range;
    let values = row.columns.as_ref().or(row.soft_deleted.as_ref().map(|(_, columns)| columns));
    let has_value =
        |column: &String| values.and_then(|own| field(own, column)).is_some_and(|value| value != RawBsonRef::Null);
    let is_outdated =
        request.outdated.all || !request.outdated.added.is_empty() || request.outdated.recast.iter().any(has_value);
    match (&row.columns, draft) {
        _ if !request.reads => return SweepAction::Stays,
        (_, Some(_)) if request.exact && !is_trimmed => return SweepAction::Replaced,
        (None, Some(draft)) if draft.columns.is_none() => return SweepAction::Replaced,
        // Only a soft delete's marker has values that could be outdated.
        (None, _) if values.is_none() => return SweepAction::Stays,
        (None, Some(draft)) if row.soft_deleted.as_ref().is_some_and(|(last, _)| last.is_at(&draft.version)) => {
            return SweepAction::Refilled;
        }
        (None, None) if request.rekeyed && is_in_range => return SweepAction::Removed,
        (None, _) => return if is_outdated { SweepAction::Unconfirmed } else { SweepAction::Stays },
        _ if request.exact => return SweepAction::Removed,
        _ => {}
    }
    let whole = |place: &usize| sweep.spans[*place].state == State::Whole;
    let is_left_out = sweep.span_of(version).filter(whole).is_some_and(|place| sweep.spans[place].began_after(version));
    let has_whole_snapshot = || (0..sweep.spans.len()).any(|place| whole(&place));
    match draft {
        None if request.new_log && (is_left_out || request.renamed && has_whole_snapshot()) => SweepAction::Removed,
        // The row's record is gone, and so is any later one: a tombstone compacted them away. Or its key changed.
        None if is_in_range && (reload.compacted || request.rekeyed) => SweepAction::Removed,
        // The count after the snapshot reports this row, for `prune`.
        _ if is_left_out => SweepAction::Stays,
        _ if request.new_log && version.epoch < epoch || is_in_range || is_outdated => SweepAction::Unconfirmed,
        _ => SweepAction::Stays,
    }
}

/// Decides about a delete marker that a truncate covers. Its draft is another table's row, which the fold kept hidden.
/// `None` if the usual rules apply.
fn action_after_truncate(row: &Row, draft: &Row, truncated: &Truncates, order: Order) -> Option<SweepAction> {
    let is_truncated = |row: &Row| order.is_truncated(&row.version, truncated);
    if row.is_live() || row.soft_deleted.is_some() || !is_truncated(row) {
        return None;
    }
    // A live draft is outdated only by its own table's delete. Of two delete markers, the later one stays.
    let rival = if draft.is_live() { row.holder(&draft.version) } else { Some(row) };
    let is_outdated = is_truncated(draft) || rival.is_some_and(|rival| order.is_before(&draft.version, &rival.version));
    Some(if is_outdated { SweepAction::Stays } else { SweepAction::Replaced })
}

/// If the row is live and older than its table's snapshot, returns that snapshot's index in `spans`. Also counts a live
/// row as unconfirmed if its table has no whole snapshot.
fn count(sweep: &mut Sweep, row: &Row) -> Option<usize> {
    row.columns.as_ref()?;
    let place = sweep.span_of(&row.version);
    sweep.unconfirmed += i64::from(place.is_none_or(|place| sweep.spans[place].state != State::Whole));
    place.filter(|place| sweep.spans[*place].began_after(&row.version))
}

/// Counts a row that a reload has written, if `prune` had removed it.
fn count_revived(sweep: &mut Sweep, row: &Row) {
    let is_pruned = sweep.pruned_before.is_some_and(|before| row.version.time < before.timestamp_millis());
    sweep.revived += i64::from(row.columns.is_some() && is_pruned);
}

impl Ingest {
    pub(super) async fn sweep(&self, session: &mut dyn Session, part: &mut PartitionBatch) -> Attempt<()> {
        let mut checkpoint = [part.checkpoint.clone()];
        session.begin().await?;
        let body = async {
            let rows = self.next_page(session, part, &mut checkpoint[0]).await?;
            checkpoint[0].halt.take_if(|halt| halt.offset.is_none());
            checkpoint::save(session, &mut checkpoint).await?;
            Ok(rows)
        };
        let body = body.await.map_err(|fault| match fault {
            Fault::Duplicate(duplicate) => {
                ROW_NOT_UNIQUE.error(format_args!("two rows have the same {}", duplicate.paths.join(", "))).into()
            }
            fault => fault,
        });
        part.built = Some(finish(session, body).await?);
        [part.checkpoint] = checkpoint;
        Ok(())
    }

    /// Sweeps one page, and returns how many rows it had.
    async fn next_page(
        &self,
        session: &mut dyn Session,
        part: &PartitionBatch,
        checkpoint: &mut Checkpoint,
    ) -> Attempt<usize> {
        let Checkpoint { sweep: Some(sweep), reload, pass, epoch, truncated, .. } = checkpoint else { return Ok(0) };
        let (pipeline, limit) = (&self.context.pipeline, part.page);
        let projection = &pipeline.projections()[part.stream];
        let after =
            sweep.after.as_deref().and_then(Key::from_bytes).and_then(|key| key.values().next().map(Into::into));
        let page = session.page(&projection.name, after, limit, row::meta_fields()).await?;
        sweep.after =
            page.last().and_then(|last| Key::new([store::id(last)])).map(|key| key.as_bytes().to_vec().into());
        sweep.is_done = page.len() < limit;

        let (mut unreached, mut older) = (Vec::<RawBson>::new(), BTreeMap::new());
        for document in &page {
            match (Row::from_document_if_ours(document)?, &reload) {
                (Some(row), None) => {
                    let key = |place| Some((row::key_of(projection, document)?, place));
                    older.extend(count(sweep, &row).and_then(key));
                }
                (Some(row), Some(reload)) if reload.request.reads && row.pass == *pass => count_revived(sweep, &row),
                _ => unreached.push(store::id(document).into()),
            }
        }
        // A row whose snapshot record an operator skipped was not left out of the snapshot.
        let skipped = skipped::records(session, &projection.name, older.keys()).await?;
        for (key, place) in older {
            sweep.left_out[place] +=
                i64::from(skipped.get(&key).is_none_or(|record| sweep.spans[place].began_after(record)));
        }
        let Some(reload) = reload else { return Ok(page.len()) };

        let key = |id: RawBsonRef<'_>| {
            Key::from_id(id, projection.key.len()).map(|key| reload::draft_id(&projection.name, &key))
        };
        let ids =
            unreached.iter().filter_map(|id| key(id.as_raw_bson_ref())).filter(|_| reload.request.reads).collect();
        let drafts = session.find(Query::by_id(reload::DRAFTS, ids), MAX_READ_BYTES).await?;
        let drafts: BTreeMap<_, _> = drafts.iter().map(|draft| (Key::new([store::id(draft)]), &**draft)).collect();
        let documents = session.find(Query::by_id(&projection.name, unreached), MAX_READ_BYTES).await?;
        let (mut writer, mut seen) = (Writer::new(pipeline, part.stream), Catalogue::default());
        let fold = Fold { order: Order::of(projection), truncated: truncated.clone(), ..Fold::default() };
        for document in &documents {
            let id = store::id(document);
            let Some(mut row) = Row::from_document_if_ours(document)? else {
                if reload.request.exact {
                    writer.writes.delete.push(id.into())
                } else {
                    sweep.unconfirmed += 1
                }
                continue;
            };
            let draft: Option<&&RawDocument> = key(id).and_then(|id| drafts.get(&Key::new([id.as_raw_bson_ref()])));
            let draft = draft.map(|draft| Row::from_document(draft, projection)).transpose()?;
            // A truncate passes over a stored delete marker, and so leaves that key's draft as it was.
            let draft = draft.filter(|draft| draft.pass == *pass).and_then(|draft| fold.without_truncated(draft));
            let sweep_action = (draft.as_ref())
                .and_then(|draft| action_after_truncate(&row, draft, truncated, Order::of(projection)))
                .unwrap_or_else(|| sweep_action(&row, draft.as_ref(), reload, sweep, *epoch));
            let stored = row.clone();
            match (&sweep_action, draft) {
                (SweepAction::Replaced, Some(draft)) => {
                    count_revived(sweep, &draft);
                    row = draft;
                }
                (SweepAction::Refilled, Some(draft)) => row.soft_deleted = draft.last(),
                _ => {}
            }
            apply_settings(&mut row, projection, reload)?;
            let is_computed = observe::note_computed(&mut seen, projection, &row);
            sweep.unconfirmed += i64::from(
                sweep_action == SweepAction::Unconfirmed || sweep_action == SweepAction::Stays && !is_computed,
            );
            if sweep_action == SweepAction::Removed {
                // A row that moved to another key was never deleted, so not even a soft delete keeps its values.
                if reload.request.rekeyed {
                    (row.columns, row.soft_deleted) = (None, None);
                }
                // Place the marker at the record of the row's values. If later settings give that record this key
                // again, it then brings the row back.
                let version = stored.soft_deleted.map_or(stored.version, |(last, _)| last);
                writer.remove(document, &row, version)?;
            } else if row != stored {
                writer.put(Some(document), row.to_document(id.into()), &row.version)?;
            }
        }
        writer.store(session, false).await?;
        update_catalogue(session, pipeline, (part.stream, &part.checkpoint), None, (&seen, Vec::new())).await?;
        Ok(page.len())
    }
}

#[cfg(test)]
mod tests {
    use bson::{DateTime, rawdoc};

    use super::*;
    use crate::store::formats::reload::Request;
    use crate::store::formats::row::Version;
    use crate::store::formats::tables::Truncate;

    #[test]
    fn a_truncated_row_gives_way_to_another_tables_draft_unless_that_is_outdated() {
        let marker = |table, offset| {
            let mut version = Version { offset, ..Version::default() };
            version.source.table = Some(table);
            Row { version, ..Row::default() }
        };
        let live = |table, offset| Row { columns: Some(rawdoc! {"id": 1}), ..marker(table, offset) };
        let mut truncated = Truncates::default();
        for table in [1, 3] {
            truncated.note(Truncate { at: marker(table, 9).version, formerly: Vec::new() }, |_| false);
        }
        let row = Row { others: vec![marker(2, 3)], ..marker(1, 6) };
        let action = |row: &Row, draft| action_after_truncate(row, &draft, &truncated, Order::default());
        assert_eq!(action(&row, live(2, 5)), Some(SweepAction::Replaced));
        assert_eq!(action(&row, marker(2, 7)), Some(SweepAction::Replaced));
        for outdated in [live(2, 2), marker(2, 3), live(3, 5)] {
            assert_eq!(action(&row, outdated), Some(SweepAction::Stays));
        }
        assert_eq!(action(&marker(1, 10), live(2, 5)), None);
    }

    #[test]
    fn an_exact_reload_takes_no_row_back_to_before_a_record_that_retention_has_taken() {
        let request = Request { exact: true, ..Request::reading("an operator asked") };
        let reload =
            Reload { request, since: DateTime::MIN, until: 0, trimmed: true, compacted: false, is_overtaken: false };
        let sweep = Sweep { starts: vec![(0, 0), (1, 4)], ..Sweep::default() };
        let draft = Row { columns: Some(rawdoc! {"id": 1}), ..Row::default() };
        let at = |offset, columns| {
            let row =
                Row { version: Version { partition: 1, offset, ..Version::default() }, columns, ..Row::default() };
            sweep_action(&row, Some(&draft), &reload, &sweep, 0)
        };
        assert_eq!(at(4, draft.columns.clone()), SweepAction::Replaced);
        assert_eq!(at(3, draft.columns.clone()), SweepAction::Removed);
        assert_eq!(at(3, None), SweepAction::Stays);
    }
}
