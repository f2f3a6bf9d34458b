//! Applies a truncate, which stands in one partition and concerns them all.
//!
//! First it is noted in every checkpoint of the topic, so that older records still to come are ignored. Then the
//! older rows are deleted, a page in each transaction. Only then is the record passed, so a crash starts it again.

use std::collections::BTreeMap;

use super::Ingest;
use super::fold::{Item, Origin, order};
use super::rows::{Changes, Findings};
use crate::decode::{Change, Kind};
use crate::deployment::contend;
use crate::error::{Attempt, Fault};
use crate::state::checkpoint::{self, Checkpoint};
use crate::state::row::{self, Row, Version};
use crate::store::{self, Fields, Session, finish};
use crate::value::Key;
use crate::worker::Part;

impl Ingest {
    pub(super) async fn truncate(&mut self, session: &mut dyn Session, part: &mut Part, at: Version) -> Attempt<()> {
        let deployment = self.deployment.clone();
        let projection = &deployment.pipeline.projections()[part.stream];
        part.checkpoint = contend!(note(session, &part.checkpoint, at))?.ok_or(Fault::Stale)?;

        let (mut after, mut limit) = (None, deployment.site.tuning.batch.records);
        loop {
            let fields = Fields::Only(vec![row::META.to_owned(), row::STATE.to_owned()]);
            let page = session.page(&projection.name, after.clone(), limit, fields).await?;
            let mut items = Vec::new();
            for document in &page {
                let row = Row::from_document(document, projection)?;
                if let Some((key, (last, _))) = Key::from_id(store::id(document), projection.key.len()).zip(row.last())
                    && order(&last, &at)?.is_lt()
                {
                    let change = Change { key, source: at.source, event: None, moved: None, kind: Kind::Delete };
                    // A soft delete that has overtaken the truncate stays, without its columns.
                    let version = if row.version.order(&at).is_some_and(|age| age.is_gt()) { row.version } else { at };
                    items.push(Item { change, version, part: 0, origin: Origin::Truncate });
                }
            }
            let next = if page.is_empty() { part.next } else { part.checkpoint.position };
            let mut step = [Part { next, records: Vec::new(), ..part.clone() }];
            let changes = BTreeMap::from([(part.stream, Changes { items, ..Changes::default() })]);
            let outcome = self.commit(session, &mut step, &changes, &mut Findings::default()).await;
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
async fn note(session: &mut dyn Session, own: &Checkpoint, at: Version) -> Attempt<Option<Checkpoint>> {
    session.begin().await?;
    let body = async {
        let mut all = checkpoint::load(session, &own.pipeline, &[&own.stream]).await?;
        let Some(place) = all.iter().position(|stored| stored.token == own.token) else { return Ok(None) };
        all[place] = own.clone();
        for checkpoint in &mut all {
            // Of two truncates with no order between them, either will do.
            checkpoint.truncated =
                checkpoint.truncated.filter(|later| at.order(later).is_some_and(|age| age.is_lt())).or(Some(at));
        }
        checkpoint::save(session, &mut all).await?;
        Ok(Some(all.swap_remove(place)))
    };
    let body = body.await;
    finish(session, body).await
}
