//! Every collection that a pipeline uses, with its indexes.

use std::collections::BTreeMap;

use super::{
    BY_STREAM, audit, basis, checkpoint, columns, handoff, held, marker, outbox, owner, registration, reload, skipped,
    snapshot, transactions,
};
use crate::pipeline::Pipeline;
use crate::pipeline::indexes::{self, Index, ascending};
use crate::pipeline::spec::OnError;

/// The pipeline's projections and views, and the service's own collections.
pub fn wanted(pipeline: &Pipeline) -> BTreeMap<String, Vec<Index>> {
    let mut all = indexes::wanted(pipeline);
    for collection in [
        registration::PIPELINES,
        registration::CLAIMS,
        audit::HEADS,
        basis::COLLECTION,
        columns::COLLECTION,
        marker::HEARTBEATS,
        owner::COLLECTION,
        handoff::COLLECTION,
        reload::DRAFTS,
        skipped::COLLECTION,
    ] {
        all.entry(collection.to_owned()).or_default();
    }
    // A TTL index, because no replica is left to clear a freshness marker when all have been killed.
    let expiry = Some(("upToDate", marker::EXPIRES_AFTER_SECONDS));
    let by_check = Index { expiry, ..ascending(["checkedAt".to_owned()].into_iter()) };
    all.entry(marker::VIEWS.to_owned()).or_default().push(by_check);
    let held =
        pipeline.views.iter().any(|view| view.spec.on_error == OnError::HoldDocument).then_some(held::COLLECTION);
    for collection in [checkpoint::COLLECTION, audit::COLLECTION, snapshot::COLLECTION].into_iter().chain(held) {
        all.entry(collection.to_owned()).or_default().push(ascending(BY_STREAM.into_iter().map(str::to_owned)));
    }
    if pipeline.spec.sources.iter().any(|source| source.transaction_topic.is_some()) {
        all.entry(transactions::MARKERS.to_owned()).or_default();
    }
    if pipeline.publishes() {
        all.entry(outbox::PUBLISHERS.to_owned()).or_default();
        let in_order = ascending(outbox::IN_ORDER.into_iter().map(str::to_owned));
        all.entry(outbox::COLLECTION.to_owned()).or_default().push(in_order);
    }
    all
}
