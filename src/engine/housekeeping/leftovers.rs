//! Removes the handoffs (the first half of a key update) and drafts (a row that a reload was recomputing) that no
//! record will complete. Both hold a row's values, which must not outlive the row.

use bson::RawDocument;

use super::Housekeeping;
use crate::base::error::Attempt;
use crate::decode::Source;
use crate::kafka::partitions_of;
use crate::projection::order::{by_position, by_source, reflects};
use crate::projection::rows::versions;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::handoff::{self, Handoff, Move};
use crate::store::formats::reload::DRAFTS;
use crate::store::formats::row::{self, Row, Version};
use crate::store::formats::scope_of;
use crate::store::{self, Fields, Session, Writes, transaction};

fn move_of(document: &RawDocument) -> Option<(Move, i32)> {
    Move::from_id(scope_of(store::id(document))?.1)
}

/// Whether a handoff can go: the key update's new row has arrived, or would be ignored as outdated if it did.
fn is_obsolete(moved: &Move, half: Option<Version>, new_row: Option<&Row>, topic: &Checkpoint) -> bool {
    let source = half.map_or(Source { position: moved.position, ..Source::default() }, |half| half.source);
    let is_past =
        |version: &Version, is_live: bool| match half.filter(|_| by_source(&version.source, &source).is_none()) {
            Some(half) => version.time > half.time || is_live && version.time == half.time && moved.position.is_none(),
            // A delete marker that `prune` left keeps its row's snapshot flag, but is not a snapshot row.
            None if !is_live && version.source.snapshot.is_some() => {
                by_position(&version.source, &source).is_some_and(|order| order.is_gt())
            }
            None => reflects(&version.source, &source),
        };
    let is_this_log = |version: &Version| version.epoch == topic.epoch;
    let record = half.unwrap_or_default();
    let may_be_new = |row: &&Row| match half {
        // If only an extra column of the record's key has changed, the old row's marker is under the new key too.
        Some(half) if moved.from == moved.to => {
            !row.version.is_at(&half) && (row.is_live() || row.version.source.position != moved.position)
        }
        Some(half) if half.source.rest.is_none() => row.version.is_same_row(&half),
        _ => true,
    };
    let mut new_rows = new_row.into_iter().flat_map(Row::holders).filter(may_be_new);
    new_rows.any(|row| is_this_log(&row.version) && is_past(&row.version, row.columns.is_some()))
        || topic.truncated.of(&record).any(|truncate| is_this_log(truncate) && is_past(truncate, false))
}

impl Housekeeping {
    /// Call this after reading the page, so that a reload that wrote one of the page's documents is seen.
    pub(super) async fn checkpoint(&self, session: &mut dyn Session, projection: usize) -> Attempt<Option<Checkpoint>> {
        let name = &self.context.streams[projection].name;
        Ok(checkpoint::load_without_pending(session, self.context.name(), &[name]).await?.pop())
    }

    pub(super) async fn remove_handoffs(&mut self, session: &mut dyn Session) -> Attempt<()> {
        for (index, page) in self.next_page(session, handoff::COLLECTION, Fields::Without(&["columns"])).await? {
            // During a reload the stored rows are ahead of the reading, so they do not show which handoffs can go.
            let Some(topic) = self.checkpoint(session, index).await?.filter(|topic| topic.reload.is_none()) else {
                continue;
            };
            let keys = page.iter().filter_map(|document| Some(move_of(document)?.0.to));
            let rows = versions(session, &self.context.pipeline.projections()[index], keys).await?;
            let mut writes = Writes::default();
            for document in &page {
                let (Some((moved, pass)), half) = (move_of(document), Handoff::from_document(document)?.record) else {
                    continue;
                };
                if pass != topic.pass || is_obsolete(&moved, half, rows.get(&moved.to), &topic) {
                    writes.delete.push(store::id(document).into());
                }
            }
            // A newer row does not prove that the create has been read. If record keys have more columns than the
            // projection's key, that row can come from another partition, and the create still needs its handoff.
            let newest = rows.values().flat_map(Row::holders).map(|row| row.version.time).max();
            if !writes.delete.is_empty() && self.is_applied_until(session, index, newest).await? {
                self.remove_unless_reloading(session, handoff::COLLECTION, writes, &topic).await?;
            }
        }
        Ok(())
    }

    /// Whether every partition of the projection has been applied up to this Kafka time, if one is given.
    async fn is_applied_until(&self, session: &mut dyn Session, projection: usize, time: Option<i64>) -> Attempt<bool> {
        let Some(time) = time else { return Ok(true) };
        let (stream, broker) = (&self.context.streams[projection], self.context.deps.broker.as_ref());
        let partitions = partitions_of(broker, vec![stream.topic.clone()]).await?;
        let mut ends = broker.high_watermarks(partitions.clone()).await?;
        ends.extend(broker.offsets_at(partitions, time.saturating_add(1)).await?);
        let checkpoints = checkpoint::load_without_pending(session, self.context.name(), &[&stream.name]).await?;
        let offset_of = |number| checkpoints.iter().find(|at| at.partition == number).map_or(0, |at| at.offset);
        Ok(ends.iter().all(|(partition, end)| offset_of(partition.number) >= *end))
    }

    pub(super) async fn remove_drafts(&mut self, session: &mut dyn Session) -> Attempt<()> {
        for (index, page) in self.next_page(session, DRAFTS, row::meta_fields()).await? {
            let Some(topic) = self.checkpoint(session, index).await?.filter(|topic| topic.reload.is_none()) else {
                continue;
            };
            let delete = page.iter().map(|document| store::id(document).into()).collect();
            self.remove_unless_reloading(session, DRAFTS, Writes { delete, ..Writes::default() }, &topic).await?;
        }
        Ok(())
    }

    /// Deletes in a transaction, so that a delayed delete cannot remove a document that has been written since.
    async fn remove_unless_reloading(
        &self,
        session: &mut dyn Session,
        collection: &str,
        writes: Writes,
        seen: &Checkpoint,
    ) -> Attempt<()> {
        if writes.delete.is_empty() {
            return Ok(());
        }
        transaction!(session, async {
            let now = checkpoint::load_without_pending(session, &seen.pipeline, &[&seen.stream]).await?.pop();
            let is_same = now.is_some_and(|now| now.pass == seen.pass && now.offset >= seen.offset);
            session.write(collection, if is_same { writes } else { Writes::default() }).await
        })
    }
}

#[cfg(test)]
mod tests {
    use bson::RawBsonRef;

    use super::*;
    use crate::base::value::Key;

    fn marker(holder: i64, at: i64) -> Row {
        let source = Source { position: Some(at), time: Some(at), rest: Some(holder), ..Source::default() };
        Row { version: Version { offset: at, time: at, source, ..Version::default() }, ..Row::default() }
    }

    /// The new row's own delete was read before its create, so the create is ignored and never takes the handoff.
    #[test]
    fn a_later_delete_that_readers_do_not_see_makes_a_handoff_obsolete() {
        let key = |id| Key::new([RawBsonRef::Int32(id)]).unwrap();
        let half = marker(1, 20);
        for (from, shown) in [(1, half.clone()), (2, marker(1, 5))] {
            let moved = Move { from: key(from), to: key(1), position: Some(20) };
            for (deleted_at, expected) in [(10, false), (30, true)] {
                let row = Row { others: vec![marker(2, deleted_at)], ..shown.clone() };
                assert_eq!(is_obsolete(&moved, Some(half.version), Some(&row), &Checkpoint::default()), expected);
            }
        }
    }
}
