//! Lists the documents that `onError: holdDocument` holds. The list has rows' keys, so only commands show it.

use serde::Serialize;

use crate::base::error::Attempt;
use crate::projection::stage::Context;
use crate::store::formats::held;

#[derive(Debug, Clone, Serialize)]
pub struct HeldDocument {
    /// The view's name in the pipeline file.
    pub view: String,
    /// The collection that lacks the document: the view's own, a part's, or a staged view's.
    pub collection: String,
    pub root: String,
    pub code: String,
    pub message: String,
    pub since: String,
}

/// In the order of the views, and then oldest first.
pub async fn list(context: &Context) -> Attempt<Vec<HeldDocument>> {
    let views = &context.pipeline.views;
    let names = Vec::from_iter(views.iter().map(|view| view.name.as_str()));
    let mut stored = held::load(context.deps.store.session().await?.as_mut(), context.name(), &names).await?;
    stored.sort_by_key(|held| held.since);
    let of_views = views.iter().flat_map(|view| {
        stored.iter().filter(|held| held.stream == view.name).map(|held| HeldDocument {
            view: view.declared_name().to_owned(),
            collection: view.name.clone(),
            root: held.root().map(|root| root.to_string()).unwrap_or_default(),
            code: held.code.clone(),
            message: held.message.clone(),
            since: held.since.try_to_rfc3339_string().unwrap_or_default(),
        })
    });
    Ok(of_views.collect())
}
