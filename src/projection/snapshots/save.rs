//! Stores the snapshot markers that a batch contained. The transaction must also write the batch's checkpoints.

use std::collections::BTreeMap;

use crate::base::error::Attempt;
use crate::kafka::Record;
use crate::pipeline::Projection;
use crate::projection::records::DecodeState;
use crate::projection::snapshots;
use crate::projection::stage::Context;
use crate::store::Session;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::snapshot::SnapshotMarks;

pub async fn save(
    context: &Context,
    session: &mut dyn Session,
    decode_states: impl Iterator<Item = (&Checkpoint, &DecodeState)> + Send,
) -> Attempt<()> {
    let mut runs = Vec::new();
    for (checkpoint, decode_state) in decode_states {
        let tables = decode_state.snapshot_rows.chunk_by(|(a, _), (b, _)| a.source.table == b.source.table);
        runs.extend(tables.map(|rows| (SnapshotMarks::id(&checkpoint.stream, &rows[0].0), checkpoint, rows)));
    }
    if runs.is_empty() {
        return Ok(());
    }
    let stored = SnapshotMarks::load(session, &Vec::from_iter(runs.iter().map(|(id, ..)| id.as_str()))).await?;
    let now = context.deps.store.now().await?;
    let mut all: BTreeMap<_, _> = stored.iter().map(|marks| (marks.id.as_str(), marks.clone())).collect();
    for (id, checkpoint, rows) in &runs {
        for (row, streamed) in *rows {
            let marks = snapshots::note(all.remove(id.as_str()), checkpoint, *row, *streamed, now);
            all.insert(id, marks);
        }
    }
    SnapshotMarks::save(session, &stored, all.into_values().collect()).await
}

/// Stores any snapshot marker on the record that halted a partition, which is skipped without being read again.
pub async fn save_skipped(
    context: &Context,
    session: &mut dyn Session,
    projection: &Projection,
    (checkpoint, record): (&Checkpoint, &Record),
) -> Attempt<()> {
    let mut decode_state = DecodeState::new(checkpoint);
    decode_state.note_skipped(&mut context.deps.decoder.clone(), projection, record).await?;
    save(context, session, [(checkpoint, &decode_state)].into_iter()).await
}
