//! Lists the indexes that the registration would create and drop, and tries each new unique one on the stored data.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::report::{IndexChange, IndexPlan};
use super::{OWN_PREFIX, Rehearsal, within_limits};
use crate::base::error::{Attempt, INDEX_FAILED};
use crate::pipeline::Pipeline;
use crate::pipeline::indexes::{self, Index};
use crate::store::mongo::{IndexChanges, MongoStore};

/// How many pairs of documents are named for one index.
const MAX_DUPLICATES: usize = 10;

/// By collection: the first field of each index that a query in MongoDB can use now.
pub type Existing = BTreeMap<String, Vec<String>>;

impl Rehearsal<'_> {
    /// `written` is the pipeline as its file has it, which is what runs once any swap has ended.
    pub(super) async fn compare_indexes(&mut self, mongo: &MongoStore, written: &Pipeline) -> Attempt<Existing> {
        let mut existing = Existing::new();
        for (collection, wanted) in indexes::wanted(&self.context.pipeline) {
            let IndexChanges { missing, refusals, leading, .. } = mongo.index_changes(&collection, &wanted).await?;
            self.report.refusals.extend(refusals.iter().map(Into::into));
            for (name, index) in missing.iter().filter(|(_, index)| index.unique) {
                self.try_unique(&collection, name, index).await?;
            }
            existing.insert(collection, leading);
        }
        for (collection, wanted) in indexes::wanted(written).into_iter().filter(|(it, _)| !it.starts_with(OWN_PREFIX)) {
            let IndexChanges { missing, obsolete, .. } = mongo.index_changes(&collection, &wanted).await?;
            let created = missing.into_iter().map(|(name, _)| (IndexChange::Create, name));
            let changes = created.chain(obsolete.into_iter().map(|name| (IndexChange::Drop, name)));
            let plan = |(action, name)| IndexPlan { action, collection: collection.clone(), name };
            self.report.indexes.extend(changes.map(plan));
        }
        Ok(existing)
    }

    /// The service builds an index before it reloads or rebuilds anything, so what counts is the documents of today.
    async fn try_unique(&mut self, collection: &str, name: &str, index: &Index) -> Attempt<()> {
        let subject = format!("the index {name} on {collection}");
        if self.overlay.is_taken(collection) {
            return Ok(());
        }
        if self.options.is_outline {
            self.report.skip(subject, "--outline reads no documents");
            return Ok(());
        }
        let stage = format!("trying {subject}");
        let progress = |done, total| (self.options.progress)(&stage, done, total);
        match within_limits(self.overlay.duplicates((collection, index), MAX_DUPLICATES, &progress).await)? {
            Err(limit) => self.report.give_up(subject, &limit),
            Ok(pairs) if pairs.is_empty() => {}
            Ok(pairs) => {
                let more = if pairs.len() == MAX_DUPLICATES { "; there may be more" } else { "" };
                let pairs = pairs.iter().map(|[one, other]| format!("{one} and {other}")).join("; ");
                let message = format!("{name} on {collection}: stored documents have the same value: {pairs}{more}");
                self.report.refusals.push((&INDEX_FAILED.error(message)).into());
            }
        }
        Ok(())
    }
}
