//! Background cleanup that no record waits for: restores dropped indexes, removes `leftovers` and `withheld` values,
//! and counts `skipped` rows. Every replica does a bounded amount each round, so every task must be safe to do twice.

mod leftovers;
mod skipped;
mod withheld;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bson::{RawBson, RawDocumentBuf};
use tokio_util::sync::CancellationToken;

use crate::base::error::{Action, Attempt, Fault, INDEX_FAILED, INDEX_MISSING, Result, SUPERSEDED};
use crate::base::telemetry;
use crate::pipeline::indexes::Index;
use crate::projection::stage::Context;
use crate::store::formats::{indexes, scope_of};
use crate::store::{self, Fields, Session};

const INTERVAL: Duration = Duration::from_secs(1);
const PAGE: usize = 1_000;
/// Each collection's indexes are checked once in this many rounds.
const INDEX_ROUNDS: usize = 10;

pub struct Housekeeping {
    context: Arc<Context>,
    indexes: Vec<(String, Vec<Index>)>,
    round: usize,
    /// By collection: the last `_id` that was looked at.
    cursors: BTreeMap<&'static str, RawBson>,
    has_removed_withheld: bool,
}

impl Housekeeping {
    pub fn new(context: Arc<Context>) -> Self {
        let indexes = indexes::wanted(&context.pipeline).into_iter().filter(|(_, wanted)| !wanted.is_empty()).collect();
        Self { context, indexes, round: 0, cursors: BTreeMap::new(), has_removed_withheld: false }
    }

    /// Runs until `stop`. Outages are ignored here, because the monitor reports them.
    pub async fn run(mut self, stop: CancellationToken) -> Result<()> {
        while stop.run_until_cancelled(tokio::time::sleep(INTERVAL)).await.is_some() {
            // Building an index can take long, so `stop` cancels the round. The next start builds the index too.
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
        // A task that fails does not keep the others from running.
        let outcomes = [
            self.remove_withheld(session).await,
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
            let message = match self.context.deps.store.create_indexes(collection, wanted).await {
                Ok(0) => continue,
                Ok(_) => format!("an index on {collection} was missing, and is back"),
                // During a reload, rows from different moments may hold the same value of a unique index.
                Err(Fault::Failed(error)) if error.is(INDEX_FAILED) => {
                    format!("it cannot be created yet: {}", error.message)
                }
                Err(fault) => return Err(fault),
            };
            telemetry::report(&INDEX_MISSING.error(message), None);
        }
        Ok(())
    }

    /// The next page of a collection that all projections share, grouped by projection, without other pipelines' data.
    async fn next_page(
        &mut self,
        session: &mut dyn Session,
        collection: &'static str,
        fields: Fields,
    ) -> Attempt<BTreeMap<usize, Vec<RawDocumentBuf>>> {
        let page = session.page(collection, self.cursors.remove(collection), PAGE, fields).await?;
        self.cursors.extend(page.get(PAGE - 1).map(|last| (collection, store::id(last).into())));
        let mut own = BTreeMap::<usize, Vec<RawDocumentBuf>>::new();
        let projections = self.context.pipeline.projections();
        for document in page {
            let name = scope_of(store::id(&document)).map(|(name, _)| name);
            if let Some(index) = projections.iter().position(|projection| Some(projection.name.as_str()) == name) {
                own.entry(index).or_default().push(document);
            }
        }
        Ok(own)
    }
}
