//! Makes a pipeline the current generation when a replica starts. Every replica runs every step, so each can be
//! repeated. All checks come before the generation changes, so a rejected pipeline leaves the previous one running.
//!
//! Start at `Context::register`. `bases` and `columns` update what is stored about each collection, and `upgrade`
//! examines data of stored format 1. `swap` starts the generation in which staged views replace the outgoing ones.

mod bases;
mod columns;
pub mod swap;
mod upgrade;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use crate::base::clock;
use crate::base::error::{Attempt, COLLECTION_TAKEN, Fault, INTERNAL, KEY_CHANGED, Result};
use crate::pipeline::{PART_PREFIX, Pipeline, STAGED_PREFIX, spec};
use crate::projection::stage::{Context, Dependencies, own_topic};
use crate::store::formats::registration::{self, Claim, Registration, ViewEntry};
use crate::store::formats::transactions::{self, TransactionMarker};
use crate::store::formats::{
    FORMAT, basis, checkpoint, held, indexes, marker, new_token, remove_named, remove_of_streams,
};
use crate::store::retry::retry_on_conflict;
use crate::store::{Fields, Session, transaction};

const COLLECTIONS_AT_ONCE: usize = 8;

/// The spec as JSON. Two versions of a pipeline are the same if this text is.
pub fn spec_text(pipeline: &Pipeline) -> Result<String> {
    serde_json::to_string(&pipeline.spec).map_err(|error| INTERNAL.error(error))
}

impl Context {
    pub async fn register(deps: Dependencies, pipeline: Arc<Pipeline>) -> Attempt<Self> {
        let mut session = deps.store.session().await?;
        let session = session.as_mut();
        // Rejects a newer stored format before anything is written.
        let stored = Registration::load(session, &pipeline.name).await?;
        if let Some(stored) = &stored {
            swap::rename(&deps, session, stored).await?;
        }
        let pipeline = pipeline.with_outgoing(outgoing(stored.as_ref(), &pipeline)?)?;
        unclaimed(session, &pipeline).await?;
        create_trigger_topics(stored.as_ref(), &deps, &pipeline).await?;

        let wanted = indexes::wanted(&pipeline);
        let creations: Vec<_> = wanted.iter().map(|(name, indexes)| deps.store.create_indexes(name, indexes)).collect();
        futures::stream::iter(creations).buffer_unordered(COLLECTIONS_AT_ONCE).try_collect::<Vec<_>>().await?;
        let identities = deps.store.identities().await?;
        let format_1 = retry_on_conflict!(upgrade::examine_format_1(&deps, session, &pipeline))?;

        let seen = stored.as_ref().map(|stored| stored.stamp);
        let registration = retry_on_conflict!(publish(session, &deps, (&pipeline, seen), &identities, &format_1))?;
        let registration = registration.ok_or(Fault::Conflict)?;
        retry_on_conflict!(stamp(session, &registration))?;
        // If another version has registered meanwhile, drop nothing: it may need indexes that this version does not.
        if Registration::load(session, &pipeline.name).await?.is_some_and(|stored| stored.stamp == registration.stamp) {
            let drops: Vec<_> = wanted.iter().map(|(name, indexes)| deps.store.retain_indexes(name, indexes)).collect();
            futures::stream::iter(drops).buffer_unordered(COLLECTIONS_AT_ONCE).try_collect::<()>().await?;
            if identities.contains_key(held::COLLECTION) {
                let removed = registration.views.iter().filter(|entry| entry.definition.is_none());
                let removed = Vec::from_iter(removed.map(|entry| entry.name.as_str()));
                retry_on_conflict!(remove_of_streams(session, held::COLLECTION, &pipeline.name, &removed))?;
            }
            // A removed part or a cancelled swap holds copies of rows, and nobody has a use for them.
            let removed =
                registration.views.iter().filter(|it| it.definition.is_none() && identities.contains_key(&it.name));
            for part in removed.filter(|entry| [PART_PREFIX, STAGED_PREFIX].iter().any(|it| entry.name.starts_with(it)))
            {
                if let Err(fault) = deps.store.drop_collection(&part.name).await {
                    tracing::warn!(collection = part.name, "cannot drop an unused collection: {}", fault.into_error());
                }
            }
        }
        let context = Self::new(deps, pipeline, registration, &identities)?;
        if identities.contains_key(transactions::MARKERS) {
            retry_on_conflict!(remove_unused_markers(session, &context))?;
        }
        Ok(context)
    }
}

/// Removes the transaction markers that nothing keeps current any more.
async fn remove_unused_markers(session: &mut dyn Session, context: &Context) -> Attempt<()> {
    let is_used = |marker: &TransactionMarker| {
        let view = context.pipeline.views.iter().position(|view| view.name == marker.view);
        let logs = view.map(|view| context.transactions_of_view(view)).unwrap_or_default();
        let mut sources = context.transaction_streams().filter(|(log, _)| logs.contains(log));
        sources.any(|(_, source)| context.pipeline.spec.sources[source].name == marker.source)
    };
    transaction!(session, async {
        let stored = TransactionMarker::load_all(session, context.name()).await?;
        let unused = Vec::from_iter(stored.iter().filter(|it| !is_used(it)).map(|it| it.id.as_str()));
        let current = Registration::load(session, context.name()).await?.map(|it| it.stamp);
        let is_current = current == Some(context.registration.stamp);
        remove_named(session, transactions::MARKERS, if is_current { &unused } else { &[] }).await
    })
}

fn outgoing(stored: Option<&Registration>, pipeline: &Pipeline) -> Result<Vec<spec::View>> {
    stored.map_or(Ok(Vec::new()), |stored| stored.outgoing_under(&pipeline.spec))
}

/// The names of the views' collections, with those that staged views will take. Those come first.
pub fn view_names(pipeline: &Pipeline) -> Vec<String> {
    pipeline.views.iter().flat_map(|view| [view.final_name(), view.name.clone()]).unique().collect()
}

/// Checks that the pipeline may use its collections, and returns the claims that it has yet to make.
async fn unclaimed(session: &mut dyn Session, pipeline: &Pipeline) -> Attempt<Vec<Claim>> {
    let claim =
        |collection: &String, key| Claim { collection: collection.clone(), pipeline: pipeline.name.clone(), key };
    let projections =
        pipeline.projections().iter().map(|projection| claim(&projection.name, Some(projection.key.clone())));
    let wanted: Vec<_> = projections.chain(view_names(pipeline).iter().map(|view| claim(view, None))).collect();
    let names: Vec<_> = wanted.iter().map(|claim| claim.collection.as_str()).collect();
    let stored = registration::claims(session, &names).await?;

    let mut missing = Vec::new();
    for claim in wanted {
        let name = claim.collection.as_str();
        let taken = |why: &str| COLLECTION_TAKEN.error(format_args!("the collection {name} {why}"));
        let mut held = stored.iter().find(|held| held.collection == name).cloned();
        if held.is_none() && !session.page(name, None, 1, Fields::Only(Vec::new())).await?.is_empty() {
            // Another replica may have claimed the collection and begun to write since the claims were read.
            held = registration::claims(session, &[name]).await?.pop();
            held.as_ref().ok_or_else(|| taken("already holds documents that viewkeeper did not write"))?;
        }
        let refusal = match held {
            None => {
                missing.push(claim);
                continue;
            }
            Some(held) if held == claim => continue,
            Some(held) if held.pipeline != claim.pipeline => {
                taken(&format!("belongs to the pipeline {}", held.pipeline))
            }
            Some(held) => match (held.key, &claim.key) {
                (Some(old), Some(new)) => {
                    KEY_CHANGED.error(format_args!("the key of the projection {name} was {old:?} and is now {new:?}"))
                }
                (Some(_), None) => taken("was a projection, and cannot become a view"),
                (None, _) => taken("was a view, and cannot become a projection"),
            },
        };
        return Err(refusal.into());
    }
    Ok(missing)
}

/// Creates the topics of the views that are not running yet. A generation does no work until it has all its topics, so
/// one that the broker refuses would stop every view.
async fn create_trigger_topics(stored: Option<&Registration>, deps: &Dependencies, pipeline: &Pipeline) -> Attempt<()> {
    let names = view_names(pipeline);
    for entry in entries(stored, deps, pipeline).iter().filter(|it| it.definition.is_none() && names.contains(&it.name))
    {
        deps.broker.create_topic(&entry.topic, entry.partitions).await?;
    }
    Ok(())
}

/// The stored entries, and one without a definition for each new view. A staged view takes the partition count of the
/// view that it will replace, because its totals are kept by partition.
fn entries(stored: Option<&Registration>, deps: &Dependencies, pipeline: &Pipeline) -> Vec<ViewEntry> {
    let mut entries = stored.map(|stored| stored.views.clone()).unwrap_or_default();
    for view in &pipeline.views {
        let mut partitions = deps.tuning.trigger_partitions;
        for name in [view.final_name(), view.name.clone()] {
            match entries.iter().find(|entry| entry.name == name) {
                Some(entry) => partitions = entry.partitions,
                None => {
                    let (topic, created_at) = (own_topic(&deps.group, &name), clock::now());
                    entries.push(ViewEntry { name, topic, partitions, definition: None, since: 0, created_at });
                }
            }
        }
    }
    entries
}

/// Stores the pipeline as a new generation, unless it is the current one. Returns `None` if a swap has begun or ended
/// since the generation with the stamp `seen` was read, so that all must be prepared again.
async fn publish(
    session: &mut dyn Session,
    deps: &Dependencies,
    (pipeline, seen): (&Pipeline, Option<i64>),
    identities: &BTreeMap<String, String>,
    format_1: &upgrade::Format1Data,
) -> Attempt<Option<Registration>> {
    transaction!(session, async {
        let stored = Registration::load(session, &pipeline.name).await?;
        let has_new_renames = stored.as_ref().is_some_and(|it| !it.renames.is_empty() && Some(it.stamp) != seen);
        if has_new_renames || outgoing(stored.as_ref(), pipeline)? != pipeline.outgoing {
            return Ok(None);
        }
        let spec = spec_text(pipeline)?;
        if let Some(current) = stored.as_ref().filter(|stored| stored.spec == spec)
            && bases::exist(session, pipeline).await?
        {
            return Ok(Some(current.clone()));
        }
        let claims = unclaimed(session, pipeline).await?;
        registration::claim(session, &claims).await?;
        let mut registration = next_generation(stored.as_ref(), spec, deps, pipeline)?;
        mark_outdated(session, &registration).await?;
        let removed =
            registration.views.iter().filter(|it| it.definition.is_none() && it.since == registration.generation);
        let cancelled = removed.map(|entry| entry.name.as_str()).filter(|name| name.contains(STAGED_PREFIX));
        forget_views(session, &pipeline.name, &Vec::from_iter(cancelled)).await?;
        bases::update(session, pipeline, (stored.as_ref(), &mut registration.rosters), identities, format_1).await?;
        registration.save(session, stored.as_ref()).await?;
        Ok(Some(registration))
    })
}

fn next_generation(
    stored: Option<&Registration>,
    spec: String,
    deps: &Dependencies,
    pipeline: &Pipeline,
) -> Result<Registration> {
    let generation = stored.map_or(1, |stored| stored.generation + 1);
    let mut views = entries(stored, deps, pipeline);
    for entry in &mut views {
        let definition = pipeline.views.iter().find(|view| view.name == entry.name).map(|view| view.definition.clone());
        if definition != entry.definition {
            (entry.definition, entry.since) = (definition, generation);
        }
    }
    let outgoing = Some(&pipeline.outgoing).filter(|views| !views.is_empty()).map(serde_json::to_string);
    Ok(Registration {
        outgoing: outgoing.transpose().map_err(|error| INTERNAL.error(error))?,
        lull: None,
        renames: Vec::new(),
        pipeline: pipeline.name.clone(),
        token: new_token(),
        generation,
        stamp: new_token(),
        spec,
        views,
        rosters: stored.map(|stored| stored.rosters.clone()).unwrap_or_default(),
        format: FORMAT,
    })
}

/// Removes the bookkeeping of views whose collections are gone, or about to be. A later view of the same name then
/// starts from nothing.
pub async fn forget_views(session: &mut dyn Session, pipeline: &str, views: &[&str]) -> Attempt<()> {
    if views.is_empty() {
        return Ok(());
    }
    remove_of_streams(session, checkpoint::COLLECTION, pipeline, views).await?;
    remove_of_streams(session, held::COLLECTION, pipeline, views).await?;
    remove_named(session, basis::COLLECTION, views).await?;
    marker::forget(session, pipeline, views).await
}

/// Marks changed and removed views as not up to date, in the transaction that stores the new generation.
async fn mark_outdated(session: &mut dyn Session, registration: &Registration) -> Attempt<()> {
    let is_built = |entry: &ViewEntry| registration.renames.iter().any(|rename| rename.to == entry.name);
    for entry in registration.views.iter().filter(|entry| entry.since == registration.generation && !is_built(entry)) {
        let reason =
            if entry.definition.is_some() { marker::REBUILDING } else { "the view has been removed from the pipeline" };
        marker::mark_not_up_to_date(session, &[&entry.name], reason.into()).await?;
    }
    Ok(())
}

/// Stamps every checkpoint with the generation. From then on no older replica can write, so a backfill that starts
/// afterwards misses nothing.
async fn stamp(session: &mut dyn Session, registration: &Registration) -> Attempt<()> {
    transaction!(session, async {
        let mut older = checkpoint::load_all(session, &registration.pipeline).await?;
        older.retain(|checkpoint| checkpoint.generation < registration.generation);
        older.iter_mut().for_each(|checkpoint| checkpoint.generation = registration.generation);
        checkpoint::save(session, &mut older).await
    })
}
