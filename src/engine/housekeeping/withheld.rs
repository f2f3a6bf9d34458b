//! Removes a projection's withheld columns from the audit entries and handoffs that were stored before it withheld
//! them. The sweep does that for the rows. What this generation writes has no such values, so one pass is enough.

use super::{Housekeeping, PAGE};
use crate::base::error::Attempt;
use crate::pipeline::Projection;
use crate::projection::computed;
use crate::projection::redaction::redact_entry;
use crate::store::formats::audit::{self, Entry};
use crate::store::formats::handoff::{self, Handoff};
use crate::store::formats::scope_of;
use crate::store::{self, Fields, Query, Session, Writes, transaction};

impl Housekeeping {
    pub(super) async fn remove_withheld(&mut self, session: &mut dyn Session) -> Attempt<()> {
        let withholds = |projection: &&Projection| !self.has_removed_withheld && projection.withholds();
        let projections = Vec::from_iter(self.context.pipeline.projections().iter().filter(withholds));
        for projection in &projections {
            for entry in audit::history(session, self.context.name(), &[&projection.name]).await? {
                self.redact(session, projection, &entry).await?;
            }
        }
        let (mut after, mut has_more) = (None, !projections.is_empty());
        while has_more {
            let page = session.page(handoff::COLLECTION, after, PAGE, Fields::Only(Vec::new())).await?;
            (after, has_more) = (page.last().map(|last| store::id(last).into()), page.len() == PAGE);
            for id in page.iter().map(|document| store::id(document)) {
                let is_own = |projection: &&&Projection| scope_of(id).is_some_and(|(name, _)| name == projection.name);
                if let Some(projection) = projections.iter().find(is_own) {
                    self.convert_handoff(session, projection, id.into()).await?;
                }
            }
        }
        self.has_removed_withheld = true;
        Ok(())
    }

    async fn redact(&self, session: &mut dyn Session, projection: &Projection, entry: &Entry) -> Attempt<()> {
        transaction!(session, async {
            self.context.registration.check_current(session).await?;
            let Some(stored) = audit::whole_entry(session, entry.id).await? else { return Ok(()) };
            let mut entry = stored.clone();
            redact_entry(&mut self.context.deps.decoder.clone(), projection, &mut entry).await?;
            if entry == stored { Ok(()) } else { audit::rewrite(session, &entry).await }
        })
    }

    async fn convert_handoff(
        &self,
        session: &mut dyn Session,
        projection: &Projection,
        id: bson::RawBson,
    ) -> Attempt<()> {
        transaction!(session, async {
            self.context.registration.check_current(session).await?;
            let mut writes = Writes::default();
            for document in session.find(Query::by_id(handoff::COLLECTION, vec![id.clone()]), usize::MAX).await? {
                let mut half = Handoff::from_document(&document)?;
                half.columns = half.columns.map(|columns| computed::convert_aside(projection, &columns));
                writes.change(Some(document), Some(half.to_document(id.clone())));
            }
            session.write(handoff::COLLECTION, writes).await
        })
    }
}
