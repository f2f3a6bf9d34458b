//! Makes a pipeline the current generation when a replica starts. Every replica runs every step, so each can be
//! repeated. All checks come before the generation changes, so a rejected pipeline leaves the previous one running.
//!
//! Start at `Context::register`. `bases` and `columns` update what is stored about each collection, and `upgrade`
//! examines data of stored format 1.

mod bases;
mod columns;
mod upgrade;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use crate::base::clock;
use crate::base::error::{Attempt, COLLECTION_TAKEN, INTERNAL, KEY_CHANGED, Result};
use crate::pipeline::{PART_PREFIX, Pipeline};
use crate::projection::stage::{Context, Dependencies, own_topic};
use crate::store::formats::registration::{self, Claim, Registration, ViewEntry};
use crate::store::formats::{FORMAT, checkpoint, indexes, marker, new_token};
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
        unclaimed(session, &pipeline).await?;
        create_trigger_topics(stored.as_ref(), &deps, &pipeline).await?;

        let wanted = indexes::wanted(&pipeline);
        let creations: Vec<_> = wanted.iter().map(|(name, indexes)| deps.store.create_indexes(name, indexes)).collect();
        futures::stream::iter(creations).buffer_unordered(COLLECTIONS_AT_ONCE).try_collect::<Vec<_>>().await?;
        let identities = deps.store.identities().await?;
        let format_1 = retry_on_conflict!(upgrade::examine_format_1(&deps, session, &pipeline))?;

        let registration = retry_on_conflict!(publish(session, &deps, &pipeline, &identities, &format_1))?;
        retry_on_conflict!(stamp(session, &registration))?;
        // If another version has registered meanwhile, drop nothing: it may need indexes that this version does not.
        if Registration::load(session, &pipeline.name).await?.is_some_and(|stored| stored.stamp == registration.stamp) {
            let drops: Vec<_> = wanted.iter().map(|(name, indexes)| deps.store.retain_indexes(name, indexes)).collect();
            futures::stream::iter(drops).buffer_unordered(COLLECTIONS_AT_ONCE).try_collect::<()>().await?;
            // A removed part holds copies of rows, and nobody has a use for it.
            let removed =
                registration.views.iter().filter(|it| it.definition.is_none() && identities.contains_key(&it.name));
            for part in removed.filter(|entry| entry.name.starts_with(PART_PREFIX)) {
                if let Err(fault) = deps.store.drop_collection(&part.name).await {
                    tracing::warn!(collection = part.name, "cannot drop an unused part: {}", fault.into_error());
                }
            }
        }
        Ok(Self::new(deps, pipeline, registration, &identities)?)
    }
}

/// Checks that the pipeline may use its collections, and returns the claims that it has yet to make.
async fn unclaimed(session: &mut dyn Session, pipeline: &Pipeline) -> Attempt<Vec<Claim>> {
    let claim =
        |collection: &String, key| Claim { collection: collection.clone(), pipeline: pipeline.name.clone(), key };
    let projections =
        pipeline.projections().iter().map(|projection| claim(&projection.name, Some(projection.key.clone())));
    let wanted: Vec<_> = projections.chain(pipeline.views.iter().map(|view| claim(&view.name, None))).collect();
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
    for view in &pipeline.views {
        let (topic, partitions) = match stored.and_then(|stored| stored.views.iter().find(|it| it.name == view.name)) {
            Some(entry) if entry.definition.is_some() => continue,
            Some(removed) => (removed.topic.clone(), removed.partitions),
            None => new_trigger_topic(deps, &view.name),
        };
        deps.broker.create_topic(&topic, partitions).await?;
    }
    Ok(())
}

/// The name and the partition count of a new view's trigger topic.
fn new_trigger_topic(deps: &Dependencies, view: &str) -> (String, i32) {
    (own_topic(&deps.group, view), deps.tuning.trigger_partitions)
}

/// Stores the pipeline as a new generation, unless it is the current one.
async fn publish(
    session: &mut dyn Session,
    deps: &Dependencies,
    pipeline: &Pipeline,
    identities: &BTreeMap<String, String>,
    format_1: &upgrade::Format1Data,
) -> Attempt<Registration> {
    transaction!(session, async {
        let stored = Registration::load(session, &pipeline.name).await?;
        let spec = spec_text(pipeline)?;
        if let Some(current) = stored.as_ref().filter(|stored| stored.spec == spec)
            && bases::exist(session, pipeline).await?
        {
            return Ok(current.clone());
        }
        let claims = unclaimed(session, pipeline).await?;
        registration::claim(session, &claims).await?;
        let mut registration = next_generation(stored.as_ref(), spec, deps, pipeline);
        mark_outdated(session, &registration).await?;
        bases::update(session, pipeline, (stored.as_ref(), &mut registration.rosters), identities, format_1).await?;
        registration.save(session, stored.as_ref()).await?;
        Ok(registration)
    })
}

fn next_generation(
    stored: Option<&Registration>,
    spec: String,
    deps: &Dependencies,
    pipeline: &Pipeline,
) -> Registration {
    let generation = stored.map_or(1, |stored| stored.generation + 1);
    let mut views = stored.map(|stored| stored.views.clone()).unwrap_or_default();
    for view in &pipeline.views {
        if views.iter().all(|entry| entry.name != view.name) {
            let (topic, partitions) = new_trigger_topic(deps, &view.name);
            views.push(ViewEntry {
                name: view.name.clone(),
                topic,
                partitions,
                definition: None,
                since: generation,
                created_at: clock::now(),
            });
        }
    }
    for entry in &mut views {
        let definition = pipeline.views.iter().find(|view| view.name == entry.name).map(|view| view.definition.clone());
        if definition != entry.definition {
            (entry.definition, entry.since) = (definition, generation);
        }
    }
    Registration {
        pipeline: pipeline.name.clone(),
        token: new_token(),
        generation,
        stamp: new_token(),
        spec,
        views,
        rosters: stored.map(|stored| stored.rosters.clone()).unwrap_or_default(),
        format: FORMAT,
    }
}

/// Marks changed and removed views as not up to date, in the transaction that stores the new generation.
async fn mark_outdated(session: &mut dyn Session, registration: &Registration) -> Attempt<()> {
    for entry in registration.views.iter().filter(|entry| entry.since == registration.generation) {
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
