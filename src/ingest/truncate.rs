//! Applies a truncate, which stands in one partition and concerns them all.
//!
//! First it is noted in every checkpoint of the topic, so that older records still to come are ignored. Then the
//! older rows are deleted, a page in each transaction. Only then is the record passed, so a crash starts it again.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::Ingest;
use super::fold::{Item, Origin};
use super::order::{Order, by_source};
use super::reading::Reading;
use super::rows::{Changes, Findings};
use crate::decode::{Change, Kind};
use crate::deployment::contend;
use crate::error::{Attempt, Fault};
use crate::state::checkpoint::{self, Checkpoint};
use crate::state::row::{self, Row, Version};
use crate::store::{self, Session, finish};
use crate::value::Key;
use crate::worker::Part;

impl Ingest {
    pub(super) async fn truncate(
        &mut self,
        session: &mut dyn Session,
        part: &mut Part,
        at: Version,
        readings: &[Reading],
    ) -> Attempt<()> {
        let deployment = self.deployment.clone();
        let projection = &deployment.pipeline.projections()[part.stream];
        let order = Changes::under(&part.checkpoint).order(projection);
        // One that is sent again removes no more than it did the first time.
        let is_same = |known: &Version| {
            known.epoch == at.epoch
                && by_source(&known.source, &at.source) == Some(Ordering::Equal)
                && known.source.table == at.source.table
        };
        let at = part.checkpoint.truncated.filter(is_same).unwrap_or(at);
        part.checkpoint = contend!(note(session, &part.checkpoint, at, order))?.ok_or(Fault::Stale)?;

        let (mut after, mut limit) = (None, deployment.site.tuning.batch.records);
        loop {
            let page = session.page(&projection.name, after.clone(), limit, row::bookkeeping()).await?;
            let mut items = Vec::new();
            for document in &page {
                let Some(row) = Row::unless_foreign(document)? else { continue };
                if let Some((key, (last, _))) = Key::from_id(store::id(document), projection.key.len()).zip(row.last())
                    && order.decide(&last, &at)?.is_lt()
                {
                    let change = Change { key, source: at.source, event: None, moved: None, kind: Kind::Delete };
                    // A soft delete that has overtaken the truncate stays, without its columns.
                    let version = if order.is_before(&at, &row.version) { row.version } else { at };
                    items.push(Item { change, version, part: 0, origin: Origin::Truncate });
                }
            }
            let (mut step, readings) = match page.is_empty() {
                true => ([part.clone()], readings),
                false => ([Part { next: part.checkpoint.position, records: Vec::new(), ..part.clone() }], &[][..]),
            };
            let changes =
                BTreeMap::from([(part.stream, Changes { items, truncated: None, ..Changes::under(&part.checkpoint) })]);
            let outcome = self.commit(session, &mut step, (&changes, readings), &mut Findings::default()).await;
            [Part { checkpoint: part.checkpoint, .. }] = step;
            match (outcome, page.last()) {
                (Err(Fault::TooLarge), _) if limit > 1 => limit /= 2,
                (Ok(()), Some(last)) => after = Some(store::id(last).into()),
                (outcome, _) => return outcome,
            }
        }
    }
}

/// Returns the truncating partition's checkpoint as written, or `None` if the partition is no longer ours.
async fn note(session: &mut dyn Session, own: &Checkpoint, at: Version, order: Order) -> Attempt<Option<Checkpoint>> {
    session.begin().await?;
    let body = async {
        let mut all = checkpoint::load(session, &own.pipeline, &[&own.stream]).await?;
        let Some(place) = all.iter().position(|stored| stored.token == own.token) else { return Ok(None) };
        all[place] = own.clone();
        for checkpoint in &mut all {
            // Of two truncates with no order between them, either will do.
            checkpoint.truncated = checkpoint.truncated.filter(|later| order.is_before(&at, later)).or(Some(at));
        }
        checkpoint::save(session, &mut all).await?;
        Ok(Some(all.swap_remove(place)))
    };
    let body = body.await;
    finish(session, body).await
}
