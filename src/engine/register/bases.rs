//! Updates each collection's basis (its settings and UUID) and each union's list of topics for a new generation.
//! Requests a reload where changed settings need one, for example after a cast is added.

use std::collections::BTreeMap;

use super::columns;
use super::upgrade::Format1Data;
use crate::base::error::{Attempt, INTERNAL, Result};
use crate::pipeline::spec::Spec;
use crate::pipeline::{Pipeline, Projection};
use crate::store::Session;
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::marker;
use crate::store::formats::registration::{PIPELINES, Registration, TopicList};
use crate::store::formats::reload::{Outdated, Request};

fn collections(pipeline: &Pipeline) -> Vec<&str> {
    let projections = pipeline.projections().iter().map(|projection| projection.name.as_str());
    projections.chain(pipeline.views.iter().map(|view| view.name.as_str())).collect()
}

/// Whether every collection has a basis. Data of format 1 has none.
pub async fn exist(session: &mut dyn Session, pipeline: &Pipeline) -> Attempt<bool> {
    let names = collections(pipeline);
    Ok(Basis::load(session, &names).await?.len() == names.len())
}

/// The settings under which a projection last ran.
fn last_settings(basis: &Basis, former: Option<&Spec>) -> Option<Projection> {
    let stated = basis.settings.as_deref().and_then(|settings| serde_json::from_str(settings).ok());
    stated.or_else(|| former?.projections.iter().find(|old| old.name == basis.collection).cloned())
}

/// Starts a union's list of topics. The topic read so far takes slot 0, which its rows and checkpoints already have.
fn first_roster(projection: &Projection, old: Option<&Projection>, checkpoints: &[&Checkpoint]) -> TopicList {
    let mut topic_list = TopicList { projection: projection.name.clone(), ..TopicList::default() };
    if !checkpoints.is_empty() {
        // Format 1 did not keep a removed projection's topic name. Its checkpoints then count as a removed topic's.
        topic_list.add(old.map_or("(unknown)", |old| &old.topic));
    }
    topic_list
}

fn update_basis(
    basis: &mut Basis,
    projection: &Projection,
    old: Option<&Projection>,
    checkpoints: &[&Checkpoint],
) -> Result<()> {
    if checkpoints.is_empty() || basis.topic.is_empty() {
        basis.topic = old.filter(|_| !checkpoints.is_empty()).unwrap_or(projection).topic.clone();
    }
    let request = match old {
        _ if checkpoints.is_empty() => None,
        Some(old) => Request::between(old, projection),
        None => Some(Request {
            lost: true,
            rekeyed: true,
            outdated: Outdated::everything(),
            ..Request::reading("it has been added again")
        }),
    };
    if let Some(request) = request {
        basis.request_reload(request);
    }
    basis.settings = Some(serde_json::to_string(projection).map_err(|error| INTERNAL.error(error))?);
    Ok(())
}

/// Call this in the transaction that replaces the registration `former`.
pub async fn update(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    (former, rosters): (Option<&Registration>, &mut Vec<TopicList>),
    identities: &BTreeMap<String, String>,
    format_1: &Format1Data,
) -> Attempt<()> {
    let former: Option<Spec> = former.and_then(|registration| serde_json::from_str(&registration.spec).ok());
    let names = collections(pipeline);
    let stored: BTreeMap<_, _> =
        Basis::load(session, &names).await?.into_iter().map(|basis| (basis.collection.clone(), basis)).collect();
    let checkpoints = checkpoint::load_without_pending(session, &pipeline.name, &names).await?;
    let identity = |name: &str| identities.get(name).cloned().unwrap_or_default();
    let mut bases = Vec::new();
    for (index, name) in names.into_iter().enumerate() {
        let new =
            || Basis { identity: identity(name), database: identity(PIPELINES), ..Basis::new(&pipeline.name, name) };
        let mut basis = stored.get(name).cloned().unwrap_or_else(new);
        if let Some(projection) = pipeline.projections().get(index) {
            let own: Vec<_> = checkpoints.iter().filter(|checkpoint| checkpoint.stream == name).collect();
            let old = last_settings(&basis, former.as_ref());
            update_basis(&mut basis, projection, old.as_ref(), &own)?;
            let has_roster = |rosters: &[TopicList]| rosters.iter().any(|topic_list| topic_list.projection == name);
            if !has_roster(rosters) && projection.topic.is_empty() {
                rosters.push(first_roster(projection, old.as_ref(), &own));
            }
            let is_changed = |old: &Projection| {
                (old.listed_topics(), &old.topic_pattern) != (projection.listed_topics(), &projection.topic_pattern)
            };
            if has_roster(rosters) && old.as_ref().is_some_and(is_changed) {
                let reason = format!("the topics of {name} have changed");
                marker::mark_not_up_to_date(session, &pipeline.readers(index), reason.as_str().into()).await?;
            }
            if let Some(request) = format_1.reloads.get(name).filter(|_| basis.token.is_none()) {
                basis.request_reload(request.clone());
            }
        }
        bases.push(basis);
    }
    columns::update(session, pipeline, &mut bases, &format_1.samples).await?;
    for index in (0..pipeline.projections().len()).filter(|&index| bases[index].wanted.is_some()) {
        marker::outdate_for_reload(session, pipeline, index).await?;
    }
    bases.retain(|basis| stored.get(&basis.collection) != Some(basis));
    Basis::save_all(session, bases).await
}
