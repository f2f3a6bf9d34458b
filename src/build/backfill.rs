//! Builds all of a trigger partition's documents again, a page at a time between live batches: for a new or changed
//! view, and after triggers were lost. The partition's owner does it, so each document keeps its one writer.

use std::collections::BTreeSet;

use bson::{RawBson, RawDocumentBuf};

use super::documents::Roots;
use crate::deployment::Deployment;
use crate::error::Attempt;
use crate::state::checkpoint::{Backfill, Checkpoint};
use crate::state::{row, trigger};
use crate::store::{self, Fields, Session, Writes};
use crate::value::Key;

/// Does the next page's reading and removing, moves the checkpoint's cursor, and returns the roots to build.
pub async fn next_page(
    session: &mut dyn Session,
    deployment: &Deployment,
    index: usize,
    checkpoint: &mut Checkpoint,
    limit: usize,
) -> Attempt<Roots> {
    let Some(Backfill { swept, after }) = checkpoint.backfill.take() else { return Ok(Roots::new()) };
    let view = &deployment.pipeline.views[index];
    let source = deployment.pipeline.source(view.root());
    let after = after.and_then(|bytes| Key::from_bytes(&bytes)).and_then(|key| key.values().next().map(RawBson::from));
    let collection = if swept { &source.name } else { &view.name };
    let page = session.page(collection, after, limit, Fields::Only(Vec::new())).await?;

    // An `_id` of another shape is left from an earlier definition. The first partition removes those.
    let root_of = |document: &RawDocumentBuf| {
        let id = store::id(document);
        Key::from_id(id, source.key.len())
            .filter(|root| Key::new([root.to_id(&source.key).as_raw_bson_ref()]) == Key::new([id]))
    };
    let partitions = deployment.trigger_partitions(index).await?;
    let is_mine = |root: &Option<Key>| {
        root.as_ref().map_or(0, |root| trigger::partition(root, partitions)) == checkpoint.partition
    };
    let mine: Vec<_> = page
        .iter()
        .map(|document| (root_of(document), store::id(document)))
        .filter(|(root, _)| is_mine(root))
        .collect();
    let roots = mine.iter().filter_map(|(root, _)| root.clone());

    checkpoint.halt.take_if(|halt| halt.offset.is_none());
    checkpoint.backfill = match page.last().filter(|_| page.len() == limit) {
        Some(last) => {
            Some(Backfill { swept, after: Key::new([store::id(last)]).map(|key| key.as_bytes().to_vec().into()) })
        }
        None => (!swept).then_some(Backfill { swept: true, after: None }),
    };
    if swept {
        return Ok(roots.map(|root| (root, None)).collect());
    }
    let rows = session.find(row::query(source, &source.key, roots.collect(), Some(&[])), usize::MAX).await?;
    let live: BTreeSet<_> =
        rows.iter().filter(|document| row::columns(document).is_some()).filter_map(root_of).collect();
    let rootless = mine.iter().filter(|(root, _)| !root.as_ref().is_some_and(|root| live.contains(root)));
    session
        .write(&view.name, Writes { delete: rootless.map(|(_, id)| (*id).into()).collect(), ..Writes::default() })
        .await?;
    Ok(Roots::new())
}
