//! Elects the replica that writes the resource's status, with a Kubernetes Lease.
//!
//! The Lease only stops replicas from overwriting each other's numbers. No data depends on it, and each status write is
//! conditional on the resource version, so briefly having two holders is harmless. After its first read, a replica
//! measures expiry on its own clock, from when it last saw the Lease change.
//!
//! `kube-lease-manager` is not used: it compares the clocks of different nodes, notices a released Lease only when it
//! would have expired, and cannot create a Lease under a Role that is limited to that name.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource as _};

use super::api::request;
use super::resource::Resource;
use crate::base::error::Result;

const DURATION_SECONDS: u16 = 15;
const RENEW_EVERY: Duration = Duration::from_secs(5);
const POLL_EVERY: Duration = Duration::from_secs(3);

pub struct Election {
    api: Api<Lease>,
    name: String,
    identity: String,
    /// The Lease as last read or written, and when this replica first saw it in that state.
    observed: Option<(Lease, Instant)>,
    checked: Option<Instant>,
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

/// Judges expiry by the holder's timestamp, for the first read only. A crash-looping replica does not live long enough
/// to watch a dead holder's Lease expire.
fn looks_old(lease: &Lease) -> bool {
    let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
    renewed.is_none_or(|at| Timestamp::now().duration_since(at.0).as_secs() >= DURATION_SECONDS.into())
}

impl Election {
    pub fn new(client: Client, pipeline: &str, identity: String) -> Self {
        let name = format!("viewkeeper-{pipeline}");
        Self { api: Api::default_namespaced(client), name, identity, observed: None, checked: None }
    }

    fn held_within(&self, time: Duration) -> bool {
        self.observed.as_ref().is_some_and(|(lease, at)| holder(lease) == Some(&self.identity) && at.elapsed() < time)
    }

    /// Whether this replica holds the Lease. Also renews the Lease or tries to acquire it, when that is due.
    pub async fn is_leader(&mut self, owner: &Resource) -> Result<bool> {
        if self.held_within(RENEW_EVERY) {
            return Ok(true);
        }
        if self.checked.is_some_and(|at| at.elapsed() < POLL_EVERY) {
            return Ok(false);
        }
        self.try_acquire(owner).await
    }

    /// Takes or renews the Lease now, unless another replica holds it.
    pub async fn try_acquire(&mut self, owner: &Resource) -> Result<bool> {
        self.checked = Some(Instant::now());
        let found = match request("reading the Lease", self.api.get_opt(&self.name)).await?.flatten() {
            Some(lease) => Some(lease),
            None => self.create(owner).await?,
        };
        let Some(mut lease) = found else { return Ok(false) };
        let first_look = self.observed.is_none();
        let unchanged = self.observed.as_ref().filter(|(before, _)| before.spec == lease.spec);
        let since = unchanged.map_or_else(Instant::now, |(_, since)| *since);
        self.observed = Some((lease.clone(), since));
        let ours = holder(&lease) == Some(&self.identity);
        let expired = since.elapsed().as_secs() >= DURATION_SECONDS.into() || (first_look && looks_old(&lease));
        if !ours && holder(&lease).is_some() && !expired {
            return Ok(false);
        }

        let now = Some(MicroTime(Timestamp::now()));
        let before = lease.spec.take().unwrap_or_default();
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(DURATION_SECONDS.into()),
            acquire_time: if ours { before.acquire_time } else { now.clone() },
            renew_time: now,
            ..LeaseSpec::default()
        });
        let written = self.write(&lease).await?;
        if written && !ours {
            tracing::info!(identity = self.identity, "this replica now writes the Pipeline's status");
        }
        Ok(written)
    }

    /// Releases the Lease, so that another replica can take over without waiting for it to expire.
    pub async fn release(&mut self) -> Result<()> {
        if let Some((lease, _)) = self.observed.take().filter(|(lease, _)| holder(lease) == Some(&self.identity)) {
            self.write(&Lease { spec: Some(LeaseSpec::default()), ..lease }).await?;
        }
        Ok(())
    }

    /// Server-side apply, unlike a plain create, works under a Role that names this one Lease.
    async fn create(&self, owner: &Resource) -> Result<Option<Lease>> {
        let owner_references = owner.owner_ref(&()).map(|owner| vec![owner]);
        let metadata = ObjectMeta { name: Some(self.name.clone()), owner_references, ..ObjectMeta::default() };
        let patch = Patch::Apply(Lease { metadata, spec: None });
        request("creating the Lease", self.api.patch(&self.name, &PatchParams::apply("viewkeeper"), &patch)).await
    }

    async fn write(&mut self, lease: &Lease) -> Result<bool> {
        let written = request("writing the Lease", self.api.replace(&self.name, &PostParams::default(), lease)).await?;
        self.observed = written.map(|lease| (lease, Instant::now()));
        Ok(self.observed.is_some())
    }
}
