//! Runs the service from a `Pipeline` resource, and reports in the resource's status and in Events.
//!
//! ```text
//! resource --> watcher --> select --> service --> report --> reporter --> status, Events
//! ```
//!
//! There is no operator: every replica watches the resource, and the holder of the `lease` writes the status. A running
//! pipeline does not depend on the API server.

mod api;
mod events;
mod lease;
mod report;
mod reporter;
mod resource;
mod select;
mod summary;
mod watcher;

use std::io::Write;
use std::sync::Arc;

use kube::Api;
use tokio::sync::watch;

use crate::base::error::{INTERNAL, RESOURCE_MISSING, Result};
use crate::base::settings::Env;
use crate::pipeline::Pipeline;
use crate::service::{self, Health};
use report::Phase;
use reporter::Reporter;
use resource::Resource;
pub use resource::definition;
use select::Observed;

const TERMINATION_LOG: &str = "/dev/termination-log";

pub async fn run(env: &Env, name: &str) -> Result<()> {
    let client = api::connect().await?;
    // A restarted container keeps its host name. The random suffix stops it from treating the old Lease as its own.
    let identity = format!("{}_{:08x}", env.text("HOSTNAME").unwrap_or("viewkeeper"), fastrand::u32(..));
    let mut reporter = Reporter::new(&client, name, identity);
    let (publish_latest, latest) = watch::channel(None);
    let (offer, pipelines) = watch::channel(None);
    let (publish_health, health) = watch::channel(Health::default());

    let companions = async {
        tokio::join!(
            watcher::resource(Api::default_namespaced(client.clone()), name, publish_latest),
            watcher::spec(latest.clone(), health.clone(), &offer),
            reporter.run(latest.clone(), health.clone()),
        )
    };
    let outcome = tokio::select! {
        outcome = service::run(env, (name, format!("--pipeline {name}")), pipelines, publish_health) => outcome,
        _ = companions => Err(INTERNAL.error("the watch of the Pipeline ended")),
    };
    // Kubernetes shows this file as the container's termination message. The log could expose a row's key.
    if let (Err(error), Ok(mut file)) = (&outcome, std::fs::File::options().write(true).open(TERMINATION_LOG)) {
        let _ = write!(file, "{}: {}", error.code.id, error.message);
    }
    let last = health.borrow().clone();
    reporter.write_final_status(&last, outcome.as_ref().map_or_else(Phase::Failed, |()| Phase::Stopped)).await;
    outcome
}

/// Loads the pipeline that the replicas run, for operations commands given `--pipeline NAME`.
pub async fn load(name: &str) -> Result<Arc<Pipeline>> {
    let client = api::connect().await?;
    let namespace = client.default_namespace().to_owned();
    let resources = Api::<Resource>::default_namespaced(client);
    let found = api::request("reading the Pipeline", resources.get_opt(name)).await?.flatten();
    let missing = || RESOURCE_MISSING.error(format_args!("namespace {namespace} has no Pipeline named {name}"));
    Ok(Observed::new(found.ok_or_else(missing)?).first()?.pipeline)
}
