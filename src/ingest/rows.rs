//! The body of an ingest transaction for one projection: read the stored rows, fold, write what differs, and note
//! the join keys that the views must hear of.

use std::collections::{BTreeMap, BTreeSet};

use bson::{RawDocument, RawDocumentBuf};

use super::fold::{Fold, Item};
use crate::error::{Attempt, Fault, ROW_TOO_LARGE, Result};
use crate::pipeline::spec::Deletes;
use crate::pipeline::{Node, Pipeline, Projection};
use crate::publish::Events;
use crate::state::handoff::{self, Handoff, Move};
use crate::state::pending::Pending;
use crate::state::row::{self, Row, Version};
use crate::store::{self, Query, Session, Writes};
use crate::value::{Key, MAX_DOCUMENT_BYTES, field};

/// The most that a transaction reads of one collection before its batch is halved.
const MOST_READ_BYTES: usize = 4 * MAX_DOCUMENT_BYTES;

/// One projection's share of a batch.
#[derive(Debug, Clone, Default)]
pub struct Changes {
    pub items: Vec<Item>,
    pub truncated: Option<Version>,
    /// As in `Fold`. `None` if nothing is known of the other partitions.
    pub complete_until: Option<i64>,
    /// The batch's only record has failed once, and is tried in the way that offends no unique index needlessly.
    pub careful: bool,
}

/// What the transaction has found so far, across projections.
#[derive(Default)]
pub struct Findings {
    /// By part.
    pub pending: BTreeMap<usize, Pending>,
    /// By projection: changes older than their rows.
    pub stale: BTreeMap<usize, usize>,
    /// As in `Fold`.
    pub awaited: BTreeSet<Key>,
}

/// `views` are those that want triggers.
pub async fn apply(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    index: usize,
    changes: &Changes,
    views: &[usize],
    findings: &mut Findings,
) -> Attempt<()> {
    let projection = &pipeline.projections()[index];
    let keys: BTreeSet<_> = changes.items.iter().map(|item| item.change.key.clone()).collect();
    let mut fold = Fold {
        truncated: changes.truncated,
        is_soft: projection.deletes == Deletes::Soft,
        complete_until: changes.complete_until.unwrap_or(i64::MIN),
        ..Fold::default()
    };
    let mut stored = BTreeMap::new();
    for document in
        session.find(row::query(projection, &projection.key, keys.into_iter().collect(), None), MOST_READ_BYTES).await?
    {
        let Some(key) = Key::from_id(store::id(&document), projection.key.len()) else { continue };
        fold.rows.insert(key.clone(), Row::from_document(&document, projection)?);
        stored.insert(key, document);
    }
    let handoffs = read_handoffs(session, projection, &changes.items).await?;
    for (moved, document) in &handoffs {
        fold.handoffs
            .extend(document.as_deref().map(Handoff::from_document).transpose()?.map(|found| (moved.clone(), found)));
    }

    let folded = fold.apply(&changes.items);
    findings.awaited.append(&mut fold.awaited);
    findings.stale.insert(index, fold.stale);
    folded?;

    let mut readers = readers(pipeline, index);
    readers.retain(|(view, ..)| views.contains(view));
    let (mut writes, mut events) = (Writes::default(), Events::of_projection(pipeline, index));
    for (key, (part, time)) in &fold.touched {
        let (before, row) = (stored.get(key).map(|document| &**document), &fold.rows[key]);
        let after = sized(row.to_document(key, projection))?;
        events.row(before, &after, &row.version)?;
        for &(view, place, node) in &readers {
            let [before, after] = [before, Some(&*after)].map(|document| row::seen_by(node, document?));
            for key in affected(node, before.as_deref(), after.as_deref()) {
                findings.pending.entry(*part).or_default().add(view, place, key, *time);
            }
        }
        writes.change(before, Some(after));
    }
    events.store(session).await?;
    if changes.careful || projection.indexes.iter().any(|index| index.unique) {
        writes.reinsert(|_| true);
    }
    session.write(&projection.name, writes).await?;

    let mut writes = Writes::default();
    for (moved, before) in &handoffs {
        writes.change(
            before.as_deref(),
            fold.handoffs.get(moved).map(|after| after.to_document(moved.id(&projection.name))),
        );
    }
    session.write(handoff::COLLECTION, writes).await
}

/// Each key update that the items are part of, with its stored document if it has one.
async fn read_handoffs(
    session: &mut dyn Session,
    projection: &Projection,
    items: &[Item],
) -> Result<BTreeMap<Move, Option<RawDocumentBuf>>, Fault> {
    let moves: BTreeSet<_> = items.iter().filter_map(Item::half_of).collect();
    let ids = moves.iter().map(|moved| moved.id(&projection.name)).collect();
    let found = session.find(Query::by_id(handoff::COLLECTION, ids), MOST_READ_BYTES).await?;
    let mut found: BTreeMap<_, _> =
        found.into_iter().map(|document| (Key::new([store::id(&document)]), document)).collect();
    let with_document = |moved: Move| {
        let document = found.remove(&Key::new([moved.id(&projection.name).as_raw_bson_ref()]));
        (moved, document)
    };
    Ok(moves.into_iter().map(with_document).collect())
}

fn sized(document: RawDocumentBuf) -> Result<RawDocumentBuf> {
    match document.as_bytes().len() {
        bytes if bytes > MAX_DOCUMENT_BYTES => Err(ROW_TOO_LARGE.error(format_args!("the row takes {bytes} bytes"))),
        _ => Ok(document),
    }
}

/// The nodes that read a projection, each with its view's index and its own.
fn readers(pipeline: &Pipeline, projection: usize) -> Vec<(usize, usize, &Node)> {
    let nodes = pipeline
        .views
        .iter()
        .enumerate()
        .flat_map(|(index, view)| view.nodes.iter().enumerate().map(move |(place, node)| (index, place, node)));
    nodes.filter(|(_, _, node)| node.projection == projection).collect()
}

/// The node's old and new join keys, unless nothing that it uses has changed. The old one comes from the stored row,
/// since a message's `before` is often null or made up.
fn affected<'a>(
    node: &'a Node,
    before: Option<&'a RawDocument>,
    after: Option<&'a RawDocument>,
) -> impl Iterator<Item = Key> + 'a {
    let same = match (before, after, &node.used) {
        (Some(before), Some(after), Some(used)) => {
            used.iter().all(|column| field(before, column) == field(after, column))
        }
        _ => before == after,
    };
    [before, after].into_iter().flatten().filter(move |_| !same).filter_map(|row| Key::of(row, &node.columns))
}
