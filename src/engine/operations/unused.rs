//! Finds and drops what removed views and projections have left behind: their collections and their trigger topics.
//!
//! A dropped projection keeps its checkpoints, audit trail and erasures. If it is added again, the service finds its
//! collection replaced and reloads it, with the same skips and without the erased rows.

use bson::RawBson;
use serde::Serialize;

use crate::base::error::Attempt;
use crate::engine::register::{forget_views, view_names};
use crate::pipeline::STAGED_PREFIX;
use crate::pipeline::spec::Rollout;
use crate::projection::stage::Context;
use crate::store::formats::audit::{self, AuditAction, Entry};
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::registration::{self, Claim};
use crate::store::formats::{handoff, reload, remove_named, scope_of};
use crate::store::retry::retry_on_conflict;
use crate::store::{self, Fields, Session, Writes, transaction};

const PAGE: usize = 1_000;

#[derive(Debug, Default, Serialize)]
pub struct Unused {
    pub collections: Vec<Collection>,
    pub topics: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Collection {
    pub name: String,
    /// An estimate.
    pub documents: i64,
}

impl Unused {
    pub fn is_empty(&self) -> bool {
        self.collections.is_empty() && self.topics.is_empty()
    }
}

/// The pipeline's claims on collections that it no longer has.
async fn claims(context: &Context, session: &mut dyn Session) -> Attempt<Vec<Claim>> {
    let (mut claims, views) = (registration::claims_of(session, context.name()).await?, view_names(&context.pipeline));
    claims.retain(|claim| !context.stream_names().contains(&&*claim.collection) && !views.contains(&claim.collection));
    // A staged collection may still wait for its rename.
    let (renames, identities) = (&context.registration.renames, context.deps.store.identities().await?);
    claims.retain(|claim| !renames.iter().any(|it| it.from == claim.collection && it.is_due(&identities)));
    Ok(claims)
}

pub async fn collections(context: &Context) -> Attempt<Vec<Collection>> {
    let (store, mut found) = (&context.deps.store, Vec::new());
    let (claims, identities) = (claims(context, store.session().await?.as_mut()).await?, store.identities().await?);
    for Claim { collection: name, .. } in claims.into_iter().filter(|it| identities.contains_key(&it.collection)) {
        found.push(Collection { documents: store.count(&name).await?, name });
    }
    Ok(found)
}

pub async fn topics(context: &Context) -> Attempt<Vec<String>> {
    let views = view_names(&context.pipeline);
    let swaps = context.pipeline.spec.views.iter().any(|view| view.rollout == Rollout::Swap);
    // A view's next swap uses the same staged topic again.
    let is_used = |name: &str| views.contains(&if swaps { name.replacen(STAGED_PREFIX, "", 1) } else { name.into() });
    let removed = context.registration.views.iter().filter(|it| it.definition.is_none() && !is_used(&it.name));
    Ok(context.deps.broker.describe(removed.map(|entry| entry.topic.clone()).collect()).await?.into_keys().collect())
}

/// Returns what there was to drop. Each step can be repeated after a crash. If a new generation takes a collection
/// back just as it is dropped, the service notices and fills it again.
pub async fn drop_unused(context: &Context, execute: bool) -> Attempt<Unused> {
    let unused = Unused { collections: collections(context).await?, topics: topics(context).await? };
    if !execute {
        return Ok(unused);
    }
    let mut session = context.deps.store.session().await?;
    let session = session.as_mut();
    for Claim { collection: name, key, .. } in claims(context, session).await? {
        if unused.collections.iter().any(|collection| collection.name == name) {
            retry_on_conflict!(record(context, session, &name))?;
            context.deps.store.drop_collection(&name).await?;
        }
        match key {
            Some(_) => remove_copies(context, session, &name).await?,
            None => retry_on_conflict!(forget_view(context, session, &name))?,
        }
    }
    for topic in &unused.topics {
        context.registration.check_current(session).await?;
        context.deps.broker.delete_topic(topic).await?;
    }
    Ok(unused)
}

async fn record(context: &Context, session: &mut dyn Session, collection: &str) -> Attempt<()> {
    let entry = Entry::new(AuditAction::Drop, "", &Checkpoint::new(context.name(), collection, 0), 0..0);
    transaction!(session, async {
        context.registration.lock_current(session).await?;
        audit::record(context.deps.store.as_ref(), session, &[entry]).await
    })
}

async fn forget_view(context: &Context, session: &mut dyn Session, view: &str) -> Attempt<()> {
    transaction!(session, async {
        context.registration.lock_current(session).await?;
        forget_views(session, context.name(), &[view]).await?;
        remove_named(session, registration::CLAIMS, &[view]).await
    })
}

/// Removes the copies of a projection's rows that are in collections which all projections share.
async fn remove_copies(context: &Context, session: &mut dyn Session, projection: &str) -> Attempt<()> {
    for collection in [handoff::COLLECTION, reload::DRAFTS] {
        let mut after = None::<RawBson>;
        loop {
            let page = session.page(collection, after, PAGE, Fields::Only(Vec::new())).await?;
            let Some(last) = page.last() else { break };
            after = Some(store::id(last).into());
            let own =
                page.iter().map(|it| store::id(it)).filter(|id| scope_of(*id).is_some_and(|it| it.0 == projection));
            context.registration.check_current(session).await?;
            session.write(collection, Writes { delete: own.map(Into::into).collect(), ..Writes::default() }).await?;
        }
    }
    Ok(())
}
