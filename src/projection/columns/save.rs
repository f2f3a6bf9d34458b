//! Updates a projection's column catalogue from a batch, in the transaction that writes the batch's rows.

use crate::base::error::{Attempt, COLUMN_GONE};
use crate::decode::Traits;
use crate::pipeline::{Names, Pipeline, Table, Term, View};
use crate::projection::columns;
use crate::store::Session;
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::columns::{Catalogue, Column};
use crate::store::formats::marker;
use crate::store::formats::reload::Request;

/// Whether rows may sort differently under `after` than under `before`, as when an enum's labels were reordered.
fn is_reordered(before: &Catalogue, after: &Catalogue) -> bool {
    after.columns.iter().any(|(name, new)| {
        let unseen = Column::default();
        let old = before.columns.get(name).unwrap_or(&unseen);
        let has_values = before.is_inherited || !old.kinds.is_empty();
        match (&old.labels, &new.labels) {
            (Some(old), Some(new)) => !new.extends(old),
            (None, Some(_)) => has_values,
            _ => before.is_inherited && (new.traits - old.traits).intersects(Traits::TIME | Traits::WIDE),
        }
    })
}

/// Whether a change to the catalogue of the projection at `index` may change documents whose rows have not changed.
fn is_resorted(view: &View, index: usize, before: &Catalogue, after: &Catalogue) -> bool {
    let nodes = Vec::from_iter(view.nodes.iter().filter(|node| node.table == Table::Projection(index)));
    // A stored rank holds a label's place in its enum, so even one more label moves it.
    let is_relabelled = |(name, new): (&String, &Column)| {
        let old = before.columns.get(name).and_then(|old| old.labels.as_ref());
        old.zip(new.labels.as_ref()).is_some_and(|(old, new)| old.in_order().ne(new.in_order()))
    };
    let has_become_column = |term: &Term| {
        term.names == Names::ColumnOrField
            && before.has_rows
            && !before.columns.contains_key(&term.name)
            && after.columns.contains_key(&term.name)
    };
    !nodes.is_empty() && view.compares() && is_reordered(before, after)
        || !nodes.is_empty() && view.stores_types() && after.columns.iter().any(is_relabelled)
        || nodes.iter().flat_map(|node| &node.sort).any(has_become_column)
}

/// Merges `seen` into the stored catalogue and returns the result. Returns `None` if `seen` adds nothing to `known`,
/// the cached catalogue. `nulled` is the result of `observe::nulled`.
pub async fn update_catalogue(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    (index, checkpoint): (usize, &Checkpoint),
    known: Option<&Catalogue>,
    (seen, nulled): (&Catalogue, Vec<(String, i64)>),
) -> Attempt<Option<Catalogue>> {
    let projection = &pipeline.projections()[index];
    let with_seen = |mut catalogue: Catalogue| {
        catalogue.reset_for_pass(checkpoint);
        catalogue.merge(projection, seen);
        nulled.iter().for_each(|(column, at)| catalogue.note_nulled(column, *at));
        catalogue
    };
    if seen.columns.is_empty() || known.is_some_and(|known| with_seen(known.clone()) == *known) {
        return Ok(None);
    }
    let views = || pipeline.views.iter().filter(|view| view.projections.contains(&index));
    let chosen = views().flat_map(|view| view.projections.clone()).chain([index]).collect();
    let mut all = Catalogue::load(session, pipeline.projections(), chosen).await?;
    let before = all.remove(&index).unwrap_or_default();
    let mut after = with_seen(before.clone());

    // In a first load or a reload, a dropped column may come back later in the topic. Until then only the views halt.
    let is_live = checkpoint.reload.is_none() && !checkpoint.is_on_first_load();
    let mut lost = seen.columns.iter().filter(|(_, column)| is_live && column.is_gone());
    if let Some((name, _)) = lost.find(|(name, _)| columns::is_named(pipeline, index, name)) {
        return Err(columns::gone("the pipeline", projection, name).into());
    }
    let own = columns::of_projection(projection, &after).into_iter();
    columns::first_error(own.filter(|found| !found.is(COLUMN_GONE)))?;

    let coarse = columns::mark_coarse_timestamps(pipeline, index, &mut after);
    if after == before {
        return Ok(Some(after));
    }
    if !coarse.is_empty() {
        for mut basis in Basis::load(session, &[&projection.name]).await? {
            basis.request_reload(Request::for_coarse_timestamps(projection, coarse.clone()));
            basis.save(session).await?;
        }
        marker::outdate_for_reload(session, pipeline, index).await?;
    }
    after.save(session).await?;

    // Backfill the views that are reordered or broken. A broken view halts at its next build, which might never come.
    all.insert(index, after);
    let is_outdated = |view: &&View| {
        is_resorted(view, index, &before, &all[&index]) || columns::check_view(pipeline, view, &all).is_err()
    };
    let outdated: Vec<_> = views().filter(is_outdated).map(|view| view.name.as_str()).collect();
    checkpoint::start_backfills(session, &pipeline.name, &outdated).await?;
    Ok(all.remove(&index))
}
