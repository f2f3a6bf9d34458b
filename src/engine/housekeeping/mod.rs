//! Housekeeping that no record waits for. Every replica does it, a bounded share each round, and any of it may be
//! done twice.

mod leftovers;
mod skipped;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bson::{RawBson, RawDocumentBuf};
use tokio_util::sync::CancellationToken;

use crate::base::error::{Action, Attempt, Fault, INDEX_FAILED, INDEX_MISSING, Result, SUPERSEDED};
use crate::base::telemetry;
use crate::pipeline::indexes::Index;
use crate::projection::stage::Context;
use crate::store::formats::indexes;
use crate::store::{self, Fields, Session};

const INTERVAL: Duration = Duration::from_secs(1);
const PAGE: usize = 1_000;
/// Each round looks at the indexes of one collection in this many.
const INDEX_ROUNDS: usize = 10;

pub struct Housekeeping {
    context: Arc<Context>,
    indexes: Vec<(String, Vec<Index>)>,
    round: usize,
    /// By collection: the last `_id` that was looked at.
    cursors: BTreeMap<&'static str, RawBson>,
}

impl Housekeeping {
    pub fn new(context: Arc<Context>) -> Self {
        let indexes = indexes::wanted(&context.pipeline).into_iter().filter(|(_, wanted)| !wanted.is_empty()).collect();
        Self { context, indexes, round: 0, cursors: BTreeMap::new() }
    }

    /// Works until told to stop. Outages are the monitor's to report.
    pub async fn run(mut self, stop: CancellationToken) -> Result<()> {
        while stop.run_until_cancelled(tokio::time::sleep(INTERVAL)).await.is_some() {
            // An index can take long to build, and the next start builds it too.
            match stop.run_until_cancelled(self.round()).await {
                Some(Err(Fault::Failed(error))) if error.code.action == Action::Exit || error.is(SUPERSEDED) => {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn round(&mut self) -> Attempt<()> {
        let mut session = self.context.deps.store.session().await?;
        let session = session.as_mut();
        self.round += 1;
        // One that fails does not hold up the others.
        let outcomes = [
            self.remove_handoffs(session).await,
            self.remove_drafts(session).await,
            self.count_skipped(session).await,
            self.forget_skipped(session).await,
            self.restore_indexes(session).await,
        ];
        outcomes.into_iter().collect()
    }

    async fn restore_indexes(&self, session: &mut dyn Session) -> Attempt<()> {
        for (collection, wanted) in self.indexes.iter().skip(self.round % INDEX_ROUNDS).step_by(INDEX_ROUNDS) {
            // A later generation may have dropped the index on purpose.
            self.context.registration.check_current(session).await?;
            match self.context.deps.store.create_indexes(collection, wanted).await {
                Ok(0) => {}
                Ok(_) => telemetry::report(
                    &INDEX_MISSING.error(format_args!("an index on {collection} was missing, and is back")),
                    None,
                ),
                // A reload may be passing through values that were never unique together.
                Err(Fault::Failed(error)) if error.is(INDEX_FAILED) => telemetry::report(
                    &INDEX_MISSING.error(format_args!("it cannot be created yet: {}", error.message)),
                    None,
                ),
                Err(fault) => return Err(fault),
            }
        }
        Ok(())
    }

    /// The next page of a shared collection, by projection, less what belongs to other pipelines.
    async fn next_page(
        &mut self,
        session: &mut dyn Session,
        collection: &'static str,
        fields: Fields,
    ) -> Attempt<BTreeMap<usize, Vec<RawDocumentBuf>>> {
        let page = session.page(collection, self.cursors.remove(collection), PAGE, fields).await?;
        self.cursors.extend(page.get(PAGE - 1).map(|last| (collection, store::id(last).into())));
        let mut own = BTreeMap::<usize, Vec<RawDocumentBuf>>::new();
        for document in page {
            let name = crate::store::formats::scope_of(store::id(&document)).map(|(name, _)| name);
            if let Some(index) =
                self.context.pipeline.projections().iter().position(|projection| Some(projection.name.as_str()) == name)
            {
                own.entry(index).or_default().push(document);
            }
        }
        Ok(own)
    }
}
